/* Low-rank adapters (LoRA). An adapted linear computes x weight^T + bias + alpha / rank x dropout(x) a^T b^T. b starts
 * as zero, so an adapter changes nothing at first. An export merges b a into the weight.
 *
 * A linear's output is one or more *parts*, and each part may have an adapter. With `separate_a`, q, k and v are three
 * parts, and the halves of a gated linear two. Otherwise the whole output is one. The adapters of a linear are stacked
 * in its two parameters, in the order of the parts, so a single product gives all of them their inputs:
 *
 *     a[adapters x rank, in]        b[the adapted parts' rows, rank] */
#include "model/lora.h"

#include <stdio.h>

/* ---- Choosing the parts ---- */

static tki_lora_name tki_name_under(const char *prefix, const char *linear, const char *leaf) {
    tki_lora_name name;
    snprintf(name.text, sizeof name.text, "%s%.*s%s", prefix, TKI_MAX_NAME, linear, leaf);
    return name;
}

tki_lora_name tki_name_of_part(const char *linear, int count, int part) {
    static const char *const endings[TKI_MOST_PIECES][TKI_MOST_PIECES] = {{""}, {".gate", ".up"}, {".q", ".k", ".v"}};
    return tki_name_under("", linear, endings[count - 1][part]);
}

bool tki_chooses_part(const char *pattern, const char *linear, int count, int part) {
    return tki_matches(pattern, linear) || tki_matches(pattern, tki_name_of_part(linear, count, part).text);
}

static tki_output_parts tki_parts_of_linear(int64_t width, const int64_t *pieces) {
    tki_output_parts parts = TK_ZERO;
    for (; pieces && parts.count < TKI_MOST_PIECES && pieces[parts.count]; parts.count++)
        parts.widths[parts.count] = pieces[parts.count];
    if (parts.count) return parts;
    parts.count = 1;
    parts.widths[0] = width;
    return parts;
}

tki_output_parts tki_adapted_parts(tk_context *tk, const char *name, int64_t width, const int64_t *pieces) {
    const tki_output_parts none = TK_ZERO;
    const tki_frame *frame = tk_ok(tk) ? tk->graph->scope.frame : NULL;
    if (!frame || !frame->model->desc.lora.rank) return none;
    const tk_lora *lora = &frame->model->desc.lora;
    tki_discovery *discovery = &frame->model->discovery;
    tki_output_parts parts = tki_parts_of_linear(width, lora->separate_a ? pieces : NULL);
    if (discovery->running) tki_names_add(&tk->env, &discovery->linears, name);
    for (int i = 0; i < parts.count; i++) {
        parts.has_block[i] = tki_chooses_part(lora->layers, name, parts.count, i);
        if (discovery->running)
            tki_names_add(&tk->env, &discovery->linears, tki_name_of_part(name, parts.count, i).text);
    }
    return tki_blocks_before(&parts, parts.count) ? parts : none;
}

/* ---- The forward pass ---- */

/* An adapter shares one axis with the weight[out, in]. It is split only if the weight is split along that axis. */
static tki_param_placement tki_adapter_placement(const tki_lora_linear *linear, int shared_axis) {
    tki_param_placement placement = linear->placement;
    placement.split = placement.split && placement.axis == shared_axis;
    placement.in_product = false;
    placement.fused_rows = NULL;
    placement.adapter_of = &linear->parts;
    return placement;
}

/* It starts uniform within 1 / sqrt(in) of 0, as in PEFT. */
static tk_tensor tki_lora_a(tk_context *tk, const tki_lora_linear *linear, int64_t rank, int64_t in) {
    tk_init init = tk_normal(0, 1 / sqrt(3 * (double)in));
    init.uniform = true;
    const int64_t rows = tki_size_mul(tki_blocks_before(&linear->parts, linear->parts.count), rank);
    const tk_param_desc desc = {tki_shape_2d(rows, in), TK_ROLE_WEIGHT, init};
    return tki_param_of(tk, linear->name, "lora_a", desc, tki_adapter_placement(linear, 1));
}

/* It starts as 0. */
static tk_tensor tki_lora_b(tk_context *tk, const tki_lora_linear *linear, int64_t rank) {
    const tki_output_parts *parts = &linear->parts;
    int64_t adapted_widths[TKI_MOST_PIECES] = {0};
    for (int i = 0; i < parts->count; i++)
        if (parts->has_block[i]) adapted_widths[tki_blocks_before(parts, i)] = parts->widths[i];
    tki_param_placement placement = tki_adapter_placement(linear, 0);
    if (parts->count > 1) placement.pieces = adapted_widths;
    placement.fused_rows = placement.pieces;

    tk_init init = tk_normal(0, 0);
    init.uniform = true;
    const tk_param_desc desc = {tki_shape_2d(tki_block_rows_before(parts, parts->count), rank), TK_ROLE_WEIGHT, init};
    return tki_param_of(tk, linear->name, "lora_b", desc, placement);
}

/* The full name of one of the ops that an adapted linear consists of. */
static const char *tki_lora_op_name(tk_context *tk, const tki_lora_linear *linear, const char *leaf) {
    return tki_full_name(tk, tki_name_under("/", linear->name, leaf).text);
}

/* alpha / rank x dropout(x) a^T b^T. The scale goes between the two products, where the tensor is smallest. */
static tk_tensor tki_adapters_term(tk_context *tk, const tki_lora_linear *linear, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    const tk_lora *lora = &tk->graph->scope.frame->model->desc.lora;
    const tki_epilogue_desc nothing = TK_ZERO;
    if (lora->dropout > 0)
        x = tk_dropout(tk, tki_name_under("/", linear->name, ".lora_dropout").text, x, lora->dropout);

    const tk_tensor a = tki_lora_a(tk, linear, lora->rank, tki_shape_of(tk, linear->weight).size[1]);
    tk_tensor low_rank = tki_linear(tk, tki_lora_op_name(tk, linear, ".lora_a"), x, a, nothing, false, NULL, NULL);
    const double scale = lora->alpha / (double)lora->rank;
    if (scale != 1) low_rank = tk_scale(tk, low_rank, scale);

    const tk_tensor b = tki_lora_b(tk, linear, lora->rank);
    const char *b_name = tki_lora_op_name(tk, linear, ".lora_b");
    tk_tensor term;
    if (linear->parts.count == 1) {
        term = tki_linear(tk, b_name, low_rank, b, nothing, false, NULL, NULL);
    } else {
        term = tki_block_diagonal(tk, b_name, low_rank, b, linear->parts);
    }
    return tki_finish_op(tk, mark, NULL, tki_use(tk, linear->name, term));
}

/* The adapters' term is added to the base's sums before they are rounded. It starts far smaller than they are, so after
 * their rounding to 16 bits it would be rounded away. */
tk_tensor tki_adapted(tk_context *tk, const tki_lora_linear *linear, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    tki_epilogue_desc add_adapters = TK_ZERO;
    add_adapters.bias = linear->bias;
    add_adapters.residual = tki_adapters_term(tk, linear, x);
    const char *name = tki_lora_op_name(tk, linear, ".base");
    const tk_tensor y = tki_linear(tk, name, x, linear->weight, add_adapters, false, NULL, NULL);
    return tki_finish_op(tk, mark, NULL, tki_use(tk, linear->name, y));
}

/* ---- Finding and merging a weight's adapters ---- */

tki_lora_pair tki_lora_pair_of(const tk_params *params, const char *param) {
    tki_lora_pair pair = TK_ZERO;
    pair.linear = tki_name_under("", param, "");
    char *last_dot = strrchr(pair.linear.text, '.');
    if (!last_dot) return pair;
    *last_dot = '\0';
    const tki_param *a = tki_params_find(params, tki_name_under("", pair.linear.text, ".lora_a").text);
    const tki_param *b = tki_params_find(params, tki_name_under("", pair.linear.text, ".lora_b").text);
    if (!a || !b || !a->adapter) return pair;
    pair.a = a;
    pair.b = b;
    return pair;
}

static int64_t tki_lora_rank_of(const tki_lora_pair *pair) { return pair->b->info.shape.size[1]; }

tki_lora_part tki_lora_part_at(const tki_lora_pair *pair, int64_t row) {
    const tki_output_parts *parts = &pair->b->parts;
    tki_lora_part part = TK_ZERO;
    while (part.index + 1 < parts->count && row >= part.rows.first + parts->widths[part.index]) {
        part.rows.first += parts->widths[part.index];
        part.index++;
    }
    part.rows.count = parts->widths[part.index];
    part.is_adapted = parts->has_block[part.index];
    part.a_row = tki_blocks_before(parts, part.index) * tki_lora_rank_of(pair);
    part.b_row = tki_block_rows_before(parts, part.index);
    return part;
}

/* product[in] = b_row[rank] a[rank, in] */
static void tki_lora_row(float *product, const float *b_row, const float *a, int64_t rank, int64_t in) {
    memset(product, 0, (size_t)in * sizeof *product);
    for (int64_t r = 0; r < rank; r++)
        for (int64_t c = 0; c < in; c++) product[c] += b_row[r] * a[r * in + c];
}

/* Adds a part's adapter to `out`, which holds some elements of that part of the weight. */
static void tki_merge_part(tk_model *model, const tki_lora_pair *pair, tki_lora_part part, tk_range elements,
                           float *out) {
    /* The range touches `rows` rows of the weight, and may begin and end within one. */
    const int64_t rank = tki_lora_rank_of(pair);
    const int64_t in = pair->a->info.shape.size[1];
    const int64_t first_row = elements.first / in;
    const int64_t rows = (elements.first + elements.count - 1) / in + 1 - first_row;
    tki_env *env = &model->object.tk->env;
    float *a = (float *)tki_alloc(env, rank * in + rows * rank + in, sizeof *a, "merging an adapter");
    if (!a) return;
    float *const b = a + rank * in;
    float *const product = b + rows * rank;
    const int64_t first_b_row = part.b_row + first_row - part.rows.first;
    tk_read_weights(model->params, pair->a->info.name, part.a_row * in, rank * in, a);
    tk_read_weights(model->params, pair->b->info.name, first_b_row * rank, rows * rank, b);

    const float scale = (float)(model->desc.lora.alpha / (double)rank);
    for (int64_t row = 0; row < rows; row++) {
        tki_lora_row(product, b + row * rank, a, rank, in);
        for (int64_t c = 0; c < in; c++) {
            const int64_t at = (first_row + row) * in + c - elements.first;
            if (at >= 0 && at < elements.count) out[at] += scale * product[c];
        }
    }
    tki_free(env, a);
}

void tki_read_merged(tk_model *model, const char *name, int64_t first, int64_t count, float *out) {
    tk_read_weights(model->params, name, first, count, out);
    const tki_lora_pair pair = tki_lora_pair_of(model->params, name);
    if (!pair.a || !tki_matches("*.weight", name)) return;
    const int64_t in = pair.a->info.shape.size[1];
    for (int64_t done = 0; done < count && tk_ok(model->object.tk);) {
        const tki_lora_part part = tki_lora_part_at(&pair, (first + done) / in);
        const int64_t end_of_part = (part.rows.first + part.rows.count) * in;
        const tk_range elements = {first + done, tki_min(count - done, end_of_part - first - done)};
        if (part.is_adapted) tki_merge_part(model, &pair, part, elements, out + done);
        done += elements.count;
    }
}
