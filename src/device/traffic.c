#include "device/traffic.h"

/* Of one element of a view, which may be absent or be added to. */
static int64_t tki_touched(tki_view view) { return !view.data ? 0 : tki_type_size(view.type) * (1 + view.accumulate); }

static int64_t tki_touched_after(const tki_epilogue *then) {
    return tki_touched(then->out) + tki_touched(then->residual) + tki_touched(then->keep_z) +
           tki_touched(then->slope_at);
}

int64_t tki_map_traffic(const tki_map_args *args) {
    return args->rows * args->columns * (tki_touched(args->x) + tki_touched_after(&args->then));
}

/* A norm that follows such a pass is part of it. */
int64_t tki_matmul_traffic(const tki_matmul_args *args) {
    const tki_epilogue *then = &args->then;
    const bool gelu = then->activation == TK_GELU_TANH && tki_type_size(args->a.type) == 2 && !then->residual.data;
    const int64_t pass = then->dropout.threshold || (then->activation && !gelu) ? tki_touched_after(then) : 0;
    return args->m * args->n *
           ((pass || args->norm ? tki_touched(then->out) : 0) + pass + (args->norm ? tki_touched(args->norm->y) : 0));
}

int64_t tki_quantize_traffic(const tki_quantize_args *args) {
    return args->rows * args->columns * (tki_touched(args->x) + !!args->plain + !!args->turned);
}

int64_t tki_norm_traffic(const tki_norm_args *args) {
    return args->rows * args->columns * (tki_touched(args->x) + tki_touched(args->y));
}

int64_t tki_norm_backward_traffic(const tki_norm_args *args) {
    return args->rows * args->columns * (tki_touched(args->x) + tki_touched(args->dy) + tki_touched(args->dx));
}

int64_t tki_embed_traffic(const tki_embed_args *args) {
    const int64_t looked_up = tki_min(args->rows, args->lookup.count);
    return args->columns * (looked_up * tki_touched(args->table) + args->rows * tki_touched_after(&args->then));
}

int64_t tki_embed_backward_traffic(const tki_embed_args *args) {
    const int64_t looked_up = tki_min(args->rows, args->lookup.count);
    return args->columns * (looked_up * 2 * tki_type_size(args->dtable.type) + args->rows * tki_touched(args->dy));
}

int64_t tki_attention_traffic(const tki_attention_args *args) { return (void)args, 0; }
int64_t tki_decode_traffic(const tki_decode_args *args) { return (void)args, 0; }

int64_t tki_attention_backward_traffic(const tki_attention_args *args) {
    return tki_sums_row(args, args->samples, 0) * (args->heads + 2 * args->kv_heads) * args->head_size *
           tki_touched(args->dq_sums);
}

int64_t tki_merge_traffic(const tki_merge_args *args) {
    return args->length * args->heads * args->head_size * (tki_touched(args->part) + tki_touched(args->y));
}

int64_t tki_rope_traffic(const tki_rope_args *args) {
    return args->rows * args->heads * args->head_size * (tki_touched(args->x) + tki_touched(args->y));
}

int64_t tki_gate_traffic(const tki_gate_args *args) {
    const int64_t rest = args->dy.data ? tki_touched(args->dy) + tki_touched(args->dz) + tki_touched(args->dfactor)
                                       : tki_touched(args->y);
    return args->rows * args->columns * (tki_touched(args->z) + tki_touched(args->factor) + rest);
}

int64_t tki_route_traffic(const tki_route_args *args) { return 4 * args->tokens * args->experts; }
int64_t tki_route_backward_traffic(const tki_route_args *args) { return 8 * args->tokens * args->experts; }

int64_t tki_combine_traffic(const tki_combine_args *args) {
    return args->tokens * args->columns * (args->active * tki_touched(args->x) + tki_touched_after(&args->then));
}

int64_t tki_combine_backward_traffic(const tki_combine_args *args) {
    return args->tokens * args->columns *
           (args->active * (tki_touched(args->x) + tki_touched(args->dx)) + tki_touched(args->dy));
}

int64_t tki_cross_entropy_traffic(const tki_cross_entropy_args *args) {
    return args->rows * args->padded * tki_touched(args->logits) * (args->gradient && !args->survey ? 2 : 1);
}

int64_t tki_measure_traffic(const tki_measure_args *args) {
    int64_t bytes = 0;
    for (; args; args = args->next) bytes += args->count * tki_touched(args->x);
    return bytes;
}

int64_t tki_init_traffic(const tki_init_args *args) {
    return args->count * (tki_type_size(args->weights.type) + tki_master_size(args->weights.type));
}

int64_t tki_adam_traffic(const tki_adam_args *args) {
    int64_t bytes = 0;
    for (; args; args = args->next)
        bytes += 2 * args->count * (12 + tki_type_size(args->weights.type) + tki_master_size(args->weights.type));
    return bytes;
}

int64_t tki_each_traffic(const tki_each_args *args) {
    int64_t bytes = 0;
    for (int i = 0; i < 4; i++) {
        const tki_strided *x = i < 3 ? &args->in[i] : &args->out;
        int64_t count = x->data ? 1 + (i == 3 && args->accumulate) : 0;
        for (int axis = 0; axis < TK_MAX_RANK; axis++) count *= x->step[axis] ? args->size[axis] : 1;
        bytes += count * (x->remainders ? 4 : tki_type_size(x->type));
    }
    return bytes;
}
