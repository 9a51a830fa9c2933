/* Sampling from a model. See generate.c. */
#pragma once
#include "model/kv_cache.h"

/* BEGIN PUBLIC */
typedef struct tk_generate_desc {
    int32_t *tokens;    /* [prompt + count]: the prompt, and room for what follows it */
    int64_t prompt;     /* its length, which is at least 1 */
    int64_t count;      /* the most new tokens */
    double temperature; /* 0 takes the likeliest token */
    uint64_t draw;      /* another number gives another sample under the same seed */
    int64_t top_k;      /* samples among only this many of the likeliest, and any that tie with them; 0 is all */
    double top_p;       /* then keeps the fewest tokens whose probabilities make up this share; 0 is all */
    bool (*go_on)(void *user, int32_t token); /* optional: is shown each new token, and returns whether to go on */
    void *user;
    tk_kv_cache *cache; /* optional */
    /* Divides the logit of each token that the text has already, or multiplies it if it is negative; 0 is none. */
    double repetition_penalty;
} tk_generate_desc;

/* Continues a prompt, and returns the number of new tokens. Each sees the last `context` tokens before it.
 * While they all fit, attention keeps its keys and values, and the model runs on one position at a time. A model that
 * attends both ways, mixes positions by other ops, makes or reads tensors of its own, or chooses its ops or their
 * arguments by its length, runs on all of them for each token. */
TK_API int64_t tk_generate(tk_model *model, tk_generate_desc desc);

/* A result has a row of prompt_length + count tokens for each sample. The samples of one prompt are consecutive. */
typedef struct tk_generate_batch_desc {
    const int32_t *prompts; /* [prompt_count, prompt_length] */
    int64_t prompt_count, prompt_length;
    const int64_t *prompt_lengths; /* optional [prompt_count]: each one's own, which is at least 1 */
    int64_t samples;               /* of each prompt; default 1 */
    int64_t count;                 /* the most new tokens of each */
    const int32_t *stop_tokens;    /* optional: each of these ends a sample, and is its last token */
    int64_t stop_count;

    /* These are as in tk_generate_desc. Sample number i is what tk_generate gives for draw + i, up to rounding. */
    double temperature;
    uint64_t draw;
    int64_t top_k;
    double top_p;

    int64_t micro_batch; /* how many of a rank's samples are generated at once, which bounds the cache; default: all */

    int32_t *tokens;  /* receives the rows: each has its prompt, then the new tokens, and then zeros */
    int64_t *lengths; /* receives each row's length, with its prompt */
    /* Optional rows like the tokens': receives each new token's log-probability, and 0 elsewhere. That is the model's
     * own, before the temperature, top_k and top_p. */
    float *log_probs;
} tk_generate_batch_desc;

/* Continues many prompts at once. One pass gives a token to every sample, so the weights are read once for them all.
 * Every rank has to call it with the same prompts. The data group divides the samples, and every rank gets them all. */
TK_API void tk_generate_batch(tk_model *model, tk_generate_batch_desc desc);
/* END PUBLIC */
