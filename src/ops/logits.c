/* Logits that are formed only when they are read. See logits.h. */
#include "ops/logits.h"

enum { TKI_LOGITS_X, TKI_LOGITS_TABLE }; /* the recipe's operands */

static void tki_cap_in_place(tk_context *tk, const tki_value *logits, float cap) {
    const tki_strided z = tki_strided_of(logits);
    tki_compute(tk, z, tki_formula_of(TKI_DIVIDE, logits->shape, z, tki_strided_constant(cap)));
    tki_compute(tk, z, tki_formula_of(TK_TANH, logits->shape, z, z));
    tki_compute(tk, z, tki_formula_of(TKI_MULTIPLY, logits->shape, z, tki_strided_constant(cap)));
}

static tki_logits_source tki_source_in_recipe(const tki_value *logits) {
    tki_logits_source source = TK_ZERO;
    source.x = logits->memory.recipe->operands[TKI_LOGITS_X];
    source.table = logits->memory.recipe->operands[TKI_LOGITS_TABLE];
    source.cap = logits->memory.recipe->args.cap;
    return source;
}

static void tki_form_logits(tk_context *tk, tki_value *logits, const tki_fp8_output *fp8) {
    const tki_logits_source source = tki_source_in_recipe(logits);
    tki_multiply(tk, tki_matrix(logits), tki_matrix(source.x), tki_matrix(source.table), TKI_B_TRANSPOSED,
                 tki_rows(logits), tki_columns(logits), tki_columns(source.x));
    if (source.cap > 0) tki_cap_in_place(tk, logits, source.cap);
    (void)fp8; /* The recipe does not offer that. */
}

tki_logits_source tki_source_of_logits(const tki_value *logits) {
    const tki_logits_source none = TK_ZERO;
    if (!tki_is_deferred(logits) || logits->memory.recipe->run != tki_form_logits) return none;
    return tki_source_in_recipe(logits);
}

tk_tensor tki_deferred_logits(tk_context *tk, const char *name, tk_tensor input, tk_tensor weights, double cap) {
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_real(tk, name, input)));
    tki_value *table = tki_use_table(tk, name, weights);
    if (!x || !table) return tki_finish_op(tk, mark, name, NULL);
    tki_trace_number(tk, cap);
    tk_shape shape = x->shape;
    shape.size[shape.rank - 1] = tki_whole_shape(table).size[0];
    tki_value *logits = tki_part_without_data(tk, TK_F32, shape, tki_split_like(table->split, shape, shape.rank - 1));
    if (!logits) return tki_finish_op(tk, mark, name, NULL);

    tki_recipe recipe = TK_ZERO;
    recipe.run = tki_form_logits;
    recipe.operands[TKI_LOGITS_X] = x;
    recipe.operands[TKI_LOGITS_TABLE] = table;
    recipe.args.cap = (float)cap;
    tki_defer(tk, logits, &recipe);
    if (tk->graph->pipeline.shapes_only) tki_materialize(tk, logits); /* A later chunk would run it for real. */
    return tki_finish_op(tk, mark, name, logits);
}
