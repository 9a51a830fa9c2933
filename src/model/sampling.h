/* Choosing the next token from a row of logits, on the host. */
#pragma once
#include "base/env.h"
#include "base/floats.h"

/* These are as in tk_generate_desc. */
typedef struct tki_sampling {
    double temperature;
    int64_t top_k;
    double top_p;
} tki_sampling;

TKI_API bool tki_check_sampling(tki_env *env, const char *call, const tki_sampling *sampling);
/* The token at `uniform` in the cumulative softmax of logits[vocab] / temperature, or -1 if a logit is not finite.
 * weights[vocab] is room to work in. */
TKI_API int32_t tki_sample(const float *logits, float *weights, int64_t vocab, const tki_sampling *desc,
                           double uniform);
/* log softmax(logits)[token] */
TKI_API float tki_log_prob_of(const float *logits, int64_t vocab, int32_t token);
