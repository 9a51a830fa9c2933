/* Attention, with its KV cache. See attention.h. */
#include "ops/attention.h"

#include "ops/bias_sums.h"
#include "ops/ring.h"
#include "ops/rows.h"

#include <float.h>
#include <math.h>

enum { TKI_QUERIES, TKI_KEYS, TKI_VALUES, TKI_ATTENTION_INPUTS };

static void tki_view_qkv(tki_attention_args *args, const tki_value *q, const tki_value *k, const tki_value *v) {
    args->q = tki_view_by(q, args->heads * args->head_size);
    args->k = tki_view_by(k, args->kv_heads * args->head_size);
    args->v = tki_view_by(v, args->kv_heads * args->head_size);
}

static void tki_attention_backward(tk_context *tk, tki_node *node) {
    tki_attention_args args = *(const tki_attention_args *)node->state;
    tki_value *q = node->inputs[TKI_QUERIES].value;
    tki_value *k = node->inputs[TKI_KEYS].value;
    tki_value *v = node->inputs[TKI_VALUES].value;
    tki_view_qkv(&args, q, k, v);
    args.y = tki_matrix(node->outputs[0].value);
    args.log_sums = (float *)node->extras[0].value->data;
    args.dy = tki_matrix(node->outputs[0].value->gradient);
    args.dq = tki_gradient_view(tk, q, args.heads * args.head_size);
    args.dk = tki_gradient_view(tk, k, args.kv_heads * args.head_size);
    args.dv = tki_gradient_view(tk, v, args.kv_heads * args.head_size);
    tki_offer_attention_bias_sums(tk, node, &args);
    if (tki_is_divided(tk->graph->scope.sequences)) {
        tki_ring_attention_backward(tk, &args);
    } else {
        args.workspace = tki_workspace(tk, 1, tki_attention_workspace(&args));
        tki_attend(tk, &args);
    }
}

/* The number of heads of an operand, or 0 if it does not fit the queries' samples and positions, or the head size. */
static int64_t tki_heads_of(tk_shape x, tk_shape q, int64_t head_size) {
    if (x.rank < 3 || x.size[0] != q.size[0] || x.size[1] != q.size[1]) return 0;
    if (x.rank == 4) return x.size[3] == head_size ? x.size[2] : 0;
    return x.size[2] % head_size == 0 ? x.size[2] / head_size : 0;
}

/* Says what attends to what: whole lines, or else the sequences of the pass. A causal mask keeps the padding at a
 * line's end from its tokens in any case, and regular calls are the fastest. */
static void tki_set_attended_sequences(const tki_sequences *sequences, tk_shape q, bool causal,
                                       tki_attention_args *args) {
    args->samples = q.size[0];
    args->length = sequences ? sequences->line_length : q.size[1];
    if (!sequences || (!sequences->has_places && (causal || sequences->count == sequences->lines))) return;
    args->sequences = sequences->device_list;
    args->sequence_rows = sequences->lines * sequences->line_length;
    args->samples = sequences->count;
    args->length = sequences->longest;
}

/* Checks the operands' shapes, and sets the kernel's sizes from them. */
static bool tki_set_attention_sizes(tk_context *tk, const char *name, const tk_shape qkv[TKI_ATTENTION_INPUTS],
                                    tki_attention_desc desc, tki_attention_args *args) {
    if (desc.head_size < 1 || desc.head_size > TKI_MAX_HEAD_SIZE)
        return tki_fail(&tk->env, "%s: a head's size is 1 to %d, not %lld", name, TKI_MAX_HEAD_SIZE,
                        (long long)desc.head_size);
    if (desc.window < 0) return tki_fail(&tk->env, "%s: the window, %lld, is negative", name, (long long)desc.window);
    const tk_shape q = qkv[TKI_QUERIES];
    args->head_size = desc.head_size;
    args->heads = tki_heads_of(q, q, desc.head_size);
    args->kv_heads = tki_heads_of(qkv[TKI_KEYS], q, desc.head_size);
    const int64_t value_heads = tki_heads_of(qkv[TKI_VALUES], q, desc.head_size);
    if (!args->heads || !args->kv_heads || args->heads % args->kv_heads != 0 || args->kv_heads != value_heads)
        return tki_fail(&tk->env, "%s: q %s, k %s and v %s do not fit each other with heads of size %lld", name,
                        tki_describe(q).text, tki_describe(qkv[TKI_KEYS]).text, tki_describe(qkv[TKI_VALUES]).text,
                        (long long)desc.head_size);
    if (tki_is_divided(tk->graph->scope.sequences) && !tki_sequences_of(tk, q))
        return tki_fail(&tk->env, "%s: q %s does not have the positions that the context group has divided", name,
                        tki_describe(q).text);
    tki_set_attended_sequences(tki_sequences_of(tk, q), q, desc.causal, args);
    if (args->length > TKI_MAX_LENGTH)
        return tki_fail(&tk->env, "%s: a length is at most %d, not %lld", name, TKI_MAX_LENGTH,
                        (long long)args->length);
    return true;
}

/* Checks and sets the window, the scale and dropout. */
static bool tki_set_attention_options(tk_context *tk, const char *name, tki_attention_desc desc,
                                      tki_attention_args *args) {
    args->window = desc.window ? tki_min(desc.window, args->length) : args->length;
    args->causal = desc.causal;
    if (!tki_is_within(desc.scale, 0, FLT_MAX))
        return tki_fail(&tk->env, "%s: the scale of the scores is positive, not %g", name, desc.scale);
    args->scale = (float)(desc.scale > 0 ? desc.scale : 1 / sqrt((double)desc.head_size));
    args->dropout = tki_dropout_for(tk, name, desc.dropout);
    return tk_ok(tk);
}

/* If any operand is split, each rank takes its share of the heads. If the KV heads do not divide among the ranks, the
 * operands are gathered instead. Returns the split of the result. */
static tki_tensor_split tki_share_heads(tk_context *tk, const char *name, tki_value *qkv[TKI_ATTENTION_INPUTS],
                                        tk_shape result, tki_attention_args *args) {
    const int head_axis = 2;
    const tk_place place = tk_place_in(tk, TK_GROUP_TENSOR);
    const tki_tensor_split none = TK_ZERO;
    const bool any_split = qkv[TKI_QUERIES]->split.ranks || qkv[TKI_KEYS]->split.ranks || qkv[TKI_VALUES]->split.ranks;
    const bool shared = any_split && args->kv_heads % place.size == 0;
    for (int i = 0; i < TKI_ATTENTION_INPUTS; i++) {
        const tk_shape whole = tki_whole_shape(qkv[i]);
        const tki_tensor_split split = shared ? tki_split_evenly(tk, name, whole, head_axis, NULL) : none;
        qkv[i] = tki_resplit(tk, name, qkv[i], split);
    }
    if (!shared) return none;
    args->heads /= place.size;
    args->kv_heads /= place.size;
    args->dropout.first_column = place.rank * args->heads;
    return tki_split_evenly(tk, name, result, head_axis, NULL);
}

/* The cache of this call of attention, which the first pass makes as zeros. NULL on failure. */
static const tki_value *tki_kv_cache_layer(tk_context *tk, tki_cache *cache, int64_t width) {
    const int64_t call = cache->calls++;
    cache->layers =
        (tki_value **)tki_grow(&tk->env, cache->layers, &cache->capacity, call + 1, sizeof(tki_value *), "the cache");
    if (call == cache->count && tk_ok(tk)) {
        tki_value *layer = tki_value_new(tk, tk->precision, tki_shape_2d(cache->samples * cache->room, 2 * width));
        tki_copy(tk, layer, NULL, false);
        cache->layers[cache->count++] = tki_retain(layer);
    }
    if (tk_ok(tk) && tki_columns(cache->layers[call]) != 2 * width)
        tki_fail(&tk->env, "the model's calls of attention differ from one token to the next");
    return tk_ok(tk) ? cache->layers[call] : NULL;
}

/* Adds each token's key and value to its row of the cache, which is still zeros. */
static void tki_append_to_kv_cache(tk_context *tk, const tki_sequences *sequences, tki_view layer,
                                   const tki_attention_args *args) {
    const int64_t width = args->kv_heads * args->head_size;
    tki_row_list rows = tki_row_list_new(tk, sequences->line_length);
    for (const tki_sequence *s = sequences->list; rows.host && s < sequences->list + sequences->count; s++)
        for (int32_t i = 0; i < s->length; i++)
            rows.host[s->row + i] = (int32_t)(s->sample * sequences->cache->room + s->position + i);
    tki_upload_row_list(tk, &rows);
    tki_add_to_rows(tk, layer, args->k, rows, width);
    tki_add_to_rows(tk, tki_view_at(layer, 0, width), args->v, rows, width);
}

/* Attends from each sequence's one token to the cached ones in its window, itself included. */
static void tki_attend_to_kv_cache(tk_context *tk, const tki_sequences *sequences, tki_view layer,
                                   const tki_attention_args *args, int64_t window) {
    tki_decode_args decode = TK_ZERO;
    decode.samples = sequences->count;
    decode.heads = args->heads;
    decode.kv_heads = args->kv_heads;
    decode.head_size = args->head_size;
    decode.sequences = sequences->device_list;
    decode.room = sequences->cache->room;
    decode.window = window ? tki_min(window, decode.room) : decode.room;
    decode.scale = args->scale;
    decode.q = args->q;
    decode.k = layer;
    decode.v = tki_view_at(layer, 0, args->kv_heads * args->head_size);
    decode.y = args->y;
    decode.workspace = tki_workspace(tk, decode.samples * args->heads, decode.window);
    decode.mask = args->mask.by_query;
    tki_run_decode(tk->device, &decode);
}

/* In generation, a pass whose sequences all start at position 0 fills the cache, and attends as any other. In the other
 * passes each sequence is one token. */
static void tki_attention_forward(tk_context *tk, const tki_sequences *sequences, const tki_attention_args *args,
                                  int64_t window) {
    if (sequences && sequences->cache) {
        const tki_value *layer = tki_kv_cache_layer(tk, sequences->cache, args->kv_heads * args->head_size);
        if (!layer) return;
        tki_append_to_kv_cache(tk, sequences, tki_matrix(layer), args);
        if (sequences->list[0].position > 0) {
            tki_attend_to_kv_cache(tk, sequences, tki_matrix(layer), args, window);
            return;
        }
    }
    if (tki_is_divided(sequences)) {
        tki_ring_attention(tk, args);
    } else {
        tki_attend(tk, args);
    }
}

tk_tensor tki_attention(tk_context *tk, const char *name, const tk_tensor qkv[3], tki_attention_desc desc) {
    static const tki_op op = {tki_attention_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_value *inputs[TKI_ATTENTION_INPUTS];
    tk_shape shapes[TKI_ATTENTION_INPUTS];
    for (int i = 0; i < TKI_ATTENTION_INPUTS; i++) {
        inputs[i] = tki_use_real(tk, name, qkv[i]);
        shapes[i] = tki_shape_of(tk, qkv[i]);
    }
    tki_attention_args args = TK_ZERO;
    if (!tk_ok(tk) || !tki_set_attention_sizes(tk, name, shapes, desc, &args) ||
        !tki_set_attention_options(tk, name, desc, &args))
        return tki_finish_op(tk, mark, name, NULL);

    const int64_t all_heads = args.heads;
    const tk_shape shape = {3, {shapes[0].size[0], shapes[0].size[1], all_heads * args.head_size}};
    const tki_sequences *sequences = tki_sequences_of(tk, shape);
    const tki_tensor_split split = tki_share_heads(tk, name, inputs, shape, &args);
    tki_value *y = tki_part_new(tk, tk->precision, shape, split);
    if (desc.mask) tki_use_mask(tk, name, desc.mask, all_heads, &args);
    tki_value *log_sums = tki_value_new(tk, TK_F32, tki_shape_2d(shape.size[0] * args.heads, shape.size[1]));
    tki_view_qkv(&args, inputs[TKI_QUERIES], inputs[TKI_KEYS], inputs[TKI_VALUES]);
    args.y = tki_matrix(y);
    args.log_sums = (float *)tki_matrix(log_sums).data;
    tki_trace_number(tk, desc.scale);
    tki_trace_number(tk, desc.causal);
    tki_trace_number(tk, desc.dropout);
    tki_trace_number(tk, (double)desc.head_size);
    tki_trace_number(tk, (double)desc.window);
    tki_trace_number(tk, (double)(uintptr_t)desc.mask);
    if (!desc.causal || (tki_running_cache(tk) && !sequences)) tki_forbid_cache(tk);
    if (tk_ok(tk)) tki_attention_forward(tk, sequences, &args, desc.window);

    tki_node_desc node_desc = tki_node_desc_of(&op, name, inputs, TKI_ATTENTION_INPUTS, &y);
    node_desc.extra_count = 1;
    node_desc.state_bytes = sizeof args;
    tki_node *node = tki_record(tk, node_desc);
    if (node) {
        *(tki_attention_args *)node->state = args;
        for (int i = 0; i < TKI_ATTENTION_INPUTS; i++) tki_save(&node->inputs[i]);
        tki_save(&node->outputs[0]);
        tki_save_extra(node, 0, log_sums);
    }
    return tki_finish_op(tk, mark, name, y);
}
