/* Low-rank adapters on linear layers. See lora.c. */
#pragma once
#include "model/model.h"
#include "ops/linear.h"

/* A linear layer of the running model. */
typedef struct tki_lora_linear {
    const char *name; /* a full one */
    tk_tensor weight, bias;
    tki_param_placement placement; /* of the weight */
    tki_output_parts parts;        /* from tki_adapted_parts */
} tki_lora_linear;

typedef struct tki_lora_name {
    char text[TKI_MAX_NAME + 16];
} tki_lora_name;

/* The name by which a pattern chooses one of a linear's `count` parts: "block.0.qkv.k", or "block.0.up.gate". If there
 * is only one part, it is the linear's own. */
TKI_API tki_lora_name tki_name_of_part(const char *linear, int count, int part);
/* Whether a pattern of layers gives that part an adapter. */
TKI_API bool tki_chooses_part(const char *pattern, const char *linear, int count, int part);

/* The parts of a linear's output that can each have an adapter, and which of them have one in the running model. The
 * count is 0 if none has. `pieces` is NULL, or has the TKI_MOST_PIECES widths of what the linear fuses. */
TKI_API tki_output_parts tki_adapted_parts(tk_context *tk, const char *name, int64_t width, const int64_t *pieces);
/* The linear's product and bias, plus its adapters'. */
TKI_API tk_tensor tki_adapted(tk_context *tk, const tki_lora_linear *linear, tk_tensor x);

/* The adapters of one linear. */
typedef struct tki_lora_pair {
    const tki_param *a, *b; /* NULL if it has none. b->parts says which parts they serve. */
    tki_lora_name linear;
} tki_lora_pair;

/* Those of the linear that owns this parameter, such as "block.0.up.weight" or "block.0.up.bias". */
TKI_API tki_lora_pair tki_lora_pair_of(const tk_params *params, const char *param);

/* The adapter of the part that a row of the weight lies in. */
typedef struct tki_lora_part {
    int index;
    bool is_adapted;
    tk_range rows;        /* of the weight */
    int64_t a_row, b_row; /* where it starts in a and in b */
} tki_lora_part;

TKI_API tki_lora_part tki_lora_part_at(const tki_lora_pair *pair, int64_t row);
/* tk_read_weights, with the parameter's adapters added in if it has any. */
TKI_API void tki_read_merged(tk_model *model, const char *name, int64_t first, int64_t count, float *out);
