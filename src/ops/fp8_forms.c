/* Making the FP8 forms of a product's operands. See fp8_forms.h. */
#include "ops/fp8_forms.h"

static bool tki_is_training_in_a_block(const tk_context *tk) {
    const tki_scope *scope = &tk->graph->scope;
    return scope->tape && scope->depth > 1; /* the model's own function has the depth 1 */
}

const tki_scaling *tki_scalings_of(const tk_context *tk, const tki_value *weight) {
    if (!weight || !weight->param.provider) return NULL;
    return tki_is_training_in_a_block(tk) ? weight->param.provider->scalings : NULL;
}

bool tki_may_feed_fp8(const tk_context *tk, int64_t columns) {
    const tki_frame *frame = tk->graph->scope.frame;
    if (!frame || !frame->in_fp8 || tk->graph->pipeline.shapes_only) return false;
    return tki_is_training_in_a_block(tk) && columns % TKI_FP8_MULTIPLE == 0;
}

tki_factor tki_factor_of(tki_view x, const tki_scaling *scalings, int which) {
    tki_factor factor = TK_ZERO;
    factor.x = x;
    if (scalings) factor.scaling = &scalings[which];
    return factor;
}

tki_factor tki_factor_of_value(tki_value *x, const tki_scaling *scalings, int which) {
    tki_factor factor = tki_factor_of(tki_matrix(x), scalings, which);
    if (tki_is_deferred(x)) factor.deferred = x;
    return factor;
}

/* Writes a factor's forms to that memory. Either may be NULL. */
static void tki_write_fp8_forms(tk_context *tk, const tki_factor *factor, tk_shape shape, void *plain,
                                void *transposed) {
    tki_quantize_args args = TK_ZERO;
    args.fp8.type = factor->scaling->type;
    args.fp8.scale = factor->scaling->scale;
    args.fp8.largest = factor->scaling->largest;
    args.fp8.plain = (uint8_t *)plain;
    args.fp8.transposed = (uint8_t *)transposed;
    if (factor->deferred) {
        factor->deferred->memory.recipe->run(tk, factor->deferred, &args.fp8);
        return;
    }
    args.rows = shape.size[0];
    args.columns = shape.size[1];
    args.x = factor->x;
    tki_run_quantize(tk->device, &args);
}

void tki_quantize(tk_context *tk, tki_factor *factor, int64_t rows, int64_t columns, bool plain, bool transposed) {
    const tki_scaling *scaling = factor->scaling;
    if (!scaling || !(plain || transposed)) return;
    const tk_shape shape = tki_shape_2d(rows, columns);
    const tk_shape transposed_shape = tki_shape_2d(columns, tki_round_up(rows, TKI_FP8_MULTIPLE));
    if (plain) factor->plain = tki_value_new(tk, scaling->type, shape);
    if (transposed) factor->transposed = tki_value_new(tk, scaling->type, transposed_shape);
    if (!tk_ok(tk)) return;
    tki_write_fp8_forms(tk, factor, shape, plain ? factor->plain->data : NULL,
                        transposed ? factor->transposed->data : NULL);
}

/* Casts every matrix of a weight. Each has this shape, whose sizes are multiples of 16, so there is no padding. */
static void tki_update_kept_forms(tk_context *tk, const tki_value *weight, const tki_scaling *scalings,
                                  tk_shape shape) {
    tki_kept_forms *kept = scalings[TKI_OF_WEIGHT].kept;
    for (int64_t row = 0; row < tki_rows(weight); row += shape.size[0]) {
        const tki_factor matrix = tki_factor_of(tki_view_at(tki_matrix(weight), row, 0), scalings, TKI_OF_WEIGHT);
        const int64_t first = row * shape.size[1];
        tki_write_fp8_forms(tk, &matrix, shape, kept->plain + first, kept->transposed + first);
    }
    kept->up_to_date = tk_ok(tk);
}

tki_factor tki_factor_of_weight(tk_context *tk, const tki_value *weight, const tki_scaling *scalings, int64_t index) {
    const int64_t out = weight->shape.size[weight->shape.rank - 2];
    const int64_t in = tki_columns(weight);
    tki_factor factor = tki_factor_of(tki_view_at(tki_matrix(weight), index * out, 0), scalings, TKI_OF_WEIGHT);
    const bool is_the_parameter = weight->param.provider != NULL; /* and not a copy that ranks have gathered */
    const tki_kept_forms *kept = scalings && is_the_parameter ? factor.scaling->kept : NULL;
    if (!kept) return factor;
    if (!kept->up_to_date) tki_update_kept_forms(tk, weight, scalings, tki_shape_2d(out, in));
    const int64_t first = index * out * in;
    factor.plain = tki_value_over(tk, factor.scaling->type, tki_shape_2d(out, in), kept->plain + first);
    factor.transposed = tki_value_over(tk, factor.scaling->type, tki_shape_2d(in, out), kept->transposed + first);
    return factor;
}
