/* One formula for each kernel. traffic.h says what is counted. */
#include "device/traffic.h"

/* The bytes moved for one element of a view. One that is added to is both read and written. */
static int64_t tki_view_traffic(tki_view view) {
    if (!view.data) return 0;
    return view.accumulate ? 2 * tki_type_size(view.type) : tki_type_size(view.type);
}

/* The bytes moved for one element of a result by its epilogue. */
static int64_t tki_epilogue_traffic(const tki_epilogue *then) {
    return tki_view_traffic(then->out) + tki_view_traffic(then->residual) + tki_view_traffic(then->save_z) +
           tki_view_traffic(then->saved_z);
}

int64_t tki_map_traffic(const tki_map_args *args) {
    return args->rows * args->columns * (tki_view_traffic(args->x) + tki_epilogue_traffic(&args->then));
}

/* A GPU's product fuses the bias, the residual, and in some cases GELU. Any other epilogue is a second pass, which
 * reads the output again. A norm that follows is part of that same pass. */
int64_t tki_matmul_traffic(const tki_matmul_args *args) {
    const tki_epilogue *then = &args->then;
    const bool fuses_gelu =
        then->activation == TK_GELU_TANH && tki_type_size(args->a.type) == 2 && !then->residual.data;
    const bool fuses_activation = then->activation == TK_IDENTITY || fuses_gelu;
    int64_t per_element = 0;
    if (then->dropout.threshold || !fuses_activation) per_element += tki_epilogue_traffic(then);
    if (per_element > 0 || args->norm) per_element += tki_view_traffic(then->out);
    if (args->norm) per_element += tki_view_traffic(args->norm->y);
    return args->m * args->n * per_element;
}

/* The bytes written for one element of a result in FP8. */
static int64_t tki_fp8_traffic(const tki_fp8_output *fp8) { return (fp8->plain ? 1 : 0) + (fp8->transposed ? 1 : 0); }

int64_t tki_quantize_traffic(const tki_quantize_args *args) {
    return args->rows * args->columns * (tki_view_traffic(args->x) + tki_fp8_traffic(&args->fp8));
}

int64_t tki_norm_traffic(const tki_norm_args *args) {
    return args->rows * args->columns * (tki_view_traffic(args->x) + tki_view_traffic(args->y));
}

/* A GPU's norm has only a few rows at hand, so the transposed form is a second pass, which reads the plain one. */
int64_t tki_norm_to_fp8_traffic(const tki_norm_to_fp8_args *args) {
    int64_t per_element = tki_view_traffic(args->norm.x) + tki_fp8_traffic(&args->fp8);
    if (args->fp8.transposed) per_element += 1;
    return args->norm.rows * args->norm.columns * per_element;
}

int64_t tki_norm_backward_traffic(const tki_norm_args *args) {
    return args->rows * args->columns *
           (tki_view_traffic(args->x) + tki_view_traffic(args->dy) + tki_view_traffic(args->dx));
}

int64_t tki_embed_traffic(const tki_embed_args *args) {
    const int64_t looked_up = tki_min(args->rows, args->lookup.count);
    return args->columns * (looked_up * tki_view_traffic(args->table) + args->rows * tki_epilogue_traffic(&args->then));
}

int64_t tki_embed_backward_traffic(const tki_embed_args *args) {
    const int64_t looked_up = tki_min(args->rows, args->lookup.count);
    return args->columns * (looked_up * 2 * tki_type_size(args->dtable.type) + args->rows * tki_view_traffic(args->dy));
}

int64_t tki_attention_traffic(const tki_attention_args *args) {
    (void)args;
    return 0;
}

/* Only the column sums of dq, dk and dv count. */
int64_t tki_attention_backward_traffic(const tki_attention_args *args) {
    const int64_t rows = tki_sums_row(args, args->samples, 0);
    const int64_t columns = (args->heads + 2 * args->kv_heads) * args->head_size;
    return rows * columns * tki_view_traffic(args->dq_sums);
}

int64_t tki_decode_traffic(const tki_decode_args *args) {
    (void)args;
    return 0;
}

int64_t tki_merge_traffic(const tki_merge_args *args) {
    return args->length * args->heads * args->head_size * (tki_view_traffic(args->part) + tki_view_traffic(args->y));
}

int64_t tki_rope_traffic(const tki_rope_args *args) {
    return args->rows * args->heads * args->head_size * (tki_view_traffic(args->x) + tki_view_traffic(args->y));
}

int64_t tki_gate_traffic(const tki_gate_args *args) {
    int64_t per_element = tki_view_traffic(args->z) + tki_view_traffic(args->factor);
    if (args->dy.data) {
        per_element += tki_view_traffic(args->dy) + tki_view_traffic(args->dz) + tki_view_traffic(args->dfactor);
    } else {
        per_element += tki_view_traffic(args->y);
    }
    return args->rows * args->columns * per_element;
}

int64_t tki_gate_to_fp8_traffic(const tki_gate_to_fp8_args *args) {
    const tki_gate_args *gate = &args->gate;
    const int64_t read = tki_view_traffic(gate->z) + tki_view_traffic(gate->factor) + tki_view_traffic(gate->dy);
    const int64_t columns = tki_gate_result_columns(gate);
    int64_t bytes = gate->rows * (gate->columns * read + columns * tki_fp8_traffic(&args->fp8));
    if (args->sums) bytes += tki_ceil_div(gate->rows, TKI_FP8_SUMMED_ROWS) * columns * (int64_t)sizeof(float);
    return bytes;
}

/* It reads the logits. */
int64_t tki_route_traffic(const tki_route_args *args) { return args->tokens * args->experts * (int64_t)sizeof(float); }

/* It reads them, and writes their gradient. */
int64_t tki_route_backward_traffic(const tki_route_args *args) { return 2 * tki_route_traffic(args); }

int64_t tki_combine_traffic(const tki_combine_args *args) {
    return args->tokens * args->columns *
           (args->active * tki_view_traffic(args->x) + tki_epilogue_traffic(&args->then));
}

int64_t tki_combine_backward_traffic(const tki_combine_args *args) {
    return args->tokens * args->columns *
           (args->active * (tki_view_traffic(args->x) + tki_view_traffic(args->dx)) + tki_view_traffic(args->dy));
}

int64_t tki_cross_entropy_traffic(const tki_cross_entropy_args *args) {
    const bool writes_gradient = args->gradient && !args->stats;
    return args->rows * args->padded * tki_view_traffic(args->logits) * (writes_gradient ? 2 : 1);
}

int64_t tki_logit_stats_traffic(const tki_soft_loss_args *args) {
    return args->rows * args->vocab * (tki_view_traffic(args->logits) + tki_view_traffic(args->teacher));
}

int64_t tki_soft_loss_traffic(const tki_soft_loss_args *args) {
    if (!args->dlogits.data) return 0;
    return tki_logit_stats_traffic(args) + args->rows * args->padded * tki_view_traffic(args->dlogits);
}

int64_t tki_measure_traffic(const tki_measure_args *args) {
    int64_t bytes = 0;
    for (; args; args = args->next) bytes += args->count * tki_view_traffic(args->x);
    return bytes;
}

int64_t tki_init_traffic(const tki_init_args *args) {
    return args->count * (tki_type_size(args->weights.type) + tki_master_size(args->weights.type));
}

int64_t tki_momentum_traffic(const tki_momentum_args *args) {
    const int64_t read_and_written = tki_view_traffic(args->gradients) + (int64_t)sizeof *args->m;
    return args->count * (2 * read_and_written + tki_view_traffic(args->direction));
}

int64_t tki_normalize_traffic(const tki_normalize_args *args) {
    return args->count * (tki_view_traffic(args->x) + tki_view_traffic(args->y));
}

int64_t tki_descend_traffic(const tki_descend_args *args) {
    const int64_t weight = tki_type_size(args->weights.type) + tki_master_size(args->weights.type);
    return args->count * (2 * weight + tki_view_traffic(args->direction));
}

/* It reads and writes each weight, its master, its gradient and its two moments. */
int64_t tki_adam_traffic(const tki_adam_args *args) {
    const int64_t moments = 2 * sizeof(float);
    int64_t bytes = 0;
    for (; args; args = args->next) {
        const int64_t weight = tki_type_size(args->weights.type) + tki_master_size(args->weights.type);
        bytes += 2 * args->count * (weight + tki_type_size(args->gradient_type) + moments);
    }
    return bytes;
}

/* An operand counts once along the axes where it is broadcast or reduced. */
static int64_t tki_strided_traffic(const tki_each_args *args, const tki_strided *x) {
    if (!x->data) return 0;
    int64_t bytes = x->remainders ? (int64_t)sizeof(float) : tki_type_size(x->type);
    for (int axis = 0; axis < TK_MAX_RANK; axis++)
        if (x->step[axis] != 0) bytes *= args->size[axis];
    return bytes;
}

int64_t tki_each_traffic(const tki_each_args *args) {
    int64_t bytes = tki_strided_traffic(args, &args->out) * (args->accumulate ? 2 : 1);
    for (int i = 0; i < TKI_EACH_INPUTS; i++) bytes += tki_strided_traffic(args, &args->in[i]);
    return bytes;
}
