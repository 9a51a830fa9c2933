/* What the general ops share. See strided.h. */
#include "ops/strided.h"

#include <stdio.h>

tki_strided tki_strided_constant(double constant) {
    tki_strided x = TK_ZERO;
    x.constant = (float)constant;
    return x;
}

tki_strided tki_strided_of(const tki_value *x) {
    tki_strided strided = TK_ZERO;
    if (!x) return strided;
    strided.data = x->data;
    strided.type = x->type;
    int64_t *steps = strided.step + TK_MAX_RANK - x->shape.rank;
    int64_t dense_step = 1;
    for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
        const bool steps_over_runs = x->run && dense_step >= x->run;
        if (x->shape.size[axis] > 1) steps[axis] = steps_over_runs ? dense_step / x->run * x->stride : dense_step;
        dense_step *= x->shape.size[axis];
    }
    return strided;
}

tki_strided tki_strided_unrounded(const tki_value *x) {
    return x && x->known.constant ? tki_strided_constant(x->known.number) : tki_strided_of(x);
}

tki_strided tki_strided_from(tki_strided x, int rank, int axis, int64_t first) {
    if (x.data) x.data = (char *)x.data + first * x.step[TK_MAX_RANK - rank + axis] * tki_type_size(x.type);
    return x;
}

tki_value *tki_use_any_real_or_ids(tk_context *tk, const char *name, tk_tensor x) {
    tki_value *value = tki_use(tk, name, x);
    return value && value->type == TK_I32 ? value : tki_use_any_real(tk, name, x);
}

tk_type tki_result_type(const tk_context *tk, tki_value *const *operands, int count) {
    for (int i = 0; i < count; i++)
        if (operands[i]->type == TK_F32 && !operands[i]->known.constant) return TK_F32;
    return tk->precision;
}

/* The size of a shape's axis number `back` from the end, where the last is 1. Axes that it lacks have the size 1. */
static int64_t tki_size_from_end(tk_shape shape, int back) {
    return back <= shape.rank ? shape.size[shape.rank - back] : 1;
}

tki_each_args tki_formula_of(int formula, tk_shape shape, tki_strided a, tki_strided b) {
    tki_each_args args = TK_ZERO;
    for (int back = 1; back <= TK_MAX_RANK; back++) args.size[TK_MAX_RANK - back] = tki_size_from_end(shape, back);
    args.formula = formula;
    args.in[0] = a;
    args.in[1] = b;
    args.in[2] = tki_strided_constant(1);
    return args;
}

tki_each_args tki_copy_of(tk_shape shape, tki_strided from) {
    return tki_formula_of(TKI_COPY, shape, from, tki_strided_of(NULL));
}

/* Joins the axes that lie end to end in every operand, and moves the rest toward the end. The kernel's inner loop runs
 * along the last axis, which is then as long as it can be. */
static void tki_coalesce_axes(tki_each_args *args) {
    tki_strided *const operands[TKI_EACH_OPERANDS] = {&args->in[0], &args->in[1], &args->in[2], &args->out};
    int to = TK_MAX_RANK - 1;
    for (int from = TK_MAX_RANK - 2; from >= 0; from--) {
        const int64_t size = args->size[from];
        if (size == 1) continue;
        const bool occupied = args->size[to] > 1;
        bool joins = occupied;
        for (int i = 0; i < TKI_EACH_OPERANDS; i++)
            if (operands[i]->step[from] != operands[i]->step[to] * args->size[to]) joins = false;
        if (!joins) {
            if (occupied) to--;
            for (int i = 0; i < TKI_EACH_OPERANDS; i++) operands[i]->step[to] = operands[i]->step[from];
        }
        args->size[from] = 1;
        args->size[to] *= size;
    }
}

void tki_compute(tk_context *tk, tki_strided out, tki_each_args args) {
    if (!out.data) return;
    args.out = out;
    tki_coalesce_axes(&args);
    tki_run_each(tk->device, &args);
}

tki_value *tki_compute_reduced(tk_context *tk, const tki_value *x, int axis, tk_type type, tki_each_args args) {
    tk_shape shape = x->shape;
    shape.size[axis] = 1;
    tki_value *y = tki_value_new(tk, type, shape);
    tki_compute(tk, tki_strided_of(y), args);
    return y;
}

void tki_compute_gradient(tk_context *tk, tki_value *x, tki_each_args args) {
    const tki_view view = tki_gradient_view(tk, x, 1);
    args.accumulate = view.accumulate;
    if (view.data) tki_compute(tk, tki_strided_of(x->gradient), args);
}

tki_strided tki_gradient_so_far(tk_context *tk, tki_value *x) {
    const tki_view view = tki_gradient_view(tk, x, 1);
    if (view.data && !view.accumulate) tki_copy(tk, x->gradient, NULL, false);
    return tki_strided_of(view.data ? x->gradient : NULL);
}

void tki_mix_tokens(tk_context *tk, const char *name) {
    char call[TKI_MAX_NAME + 64]; /* the name and the words below */
    snprintf(call, sizeof call, "%s, which mixes positions or tells them apart,", name);
    tki_expose_positions(tk, call);
}

static bool tki_broadcast_mixes_tokens(const tki_value *x, int rank) {
    const tk_shape shape = tki_whole_shape(x);
    const int added_axes = rank - shape.rank;
    if (!tki_is_tokenless(x)) return added_axes != 0;
    for (int axis = 0; axis < shape.rank && added_axes + axis < TKI_TOKEN_AXES; axis++)
        if (shape.size[axis] > 1) return true;
    return false;
}

void tki_note_broadcast(tk_context *tk, const char *name, const tki_value *x, int rank) {
    if (tki_broadcast_mixes_tokens(x, rank)) tki_mix_tokens(tk, name);
}

void tki_note_origin(tk_context *tk, const char *name, tki_value *y, bool tokenless) {
    const tk_shape shape = tki_whole_shape(y);
    const bool looks_like_a_sample = shape.rank > TKI_TOKEN_AXES && shape.size[0] == 1 && shape.size[1] > 1;
    y->known.tokenless = tokenless;
    if (tokenless && looks_like_a_sample) tki_mix_tokens(tk, name);
}

int tki_use_axis(tk_context *tk, const char *name, tki_value **x, int axis) {
    if (!*x) return -1;
    const tk_shape shape = tki_whole_shape(*x);
    if (axis < -shape.rank || axis >= shape.rank)
        tki_fail(&tk->env, "%s: %s has no axis %d", name, tki_describe(shape).text, axis);
    if (axis < 0) axis += shape.rank;
    tki_trace_number(tk, axis);
    if (axis < TKI_TOKEN_AXES && !tki_is_tokenless(*x)) tki_mix_tokens(tk, name);
    *x = tki_whole(tk, name, *x);
    return *x ? axis : -1;
}

/* Padding rules a split out because a formula could make it infinite, and a later product would spread that. */
static bool tki_can_share_split(tki_tensor_split split, tki_value *const *operands, int count) {
    if (split.shares[0] * split.ranks != split.pieces[0]) return false;
    for (int i = 0; i < count; i++) {
        const tki_value *x = operands[i];
        if (x->known.constant) continue;
        if (x->type == TK_I32 || !tki_same_shape(tki_whole_shape(x), split.whole)) return false;
    }
    return true;
}

tki_tensor_split tki_share_elements(tk_context *tk, const char *name, tki_value **operands, int count) {
    const tki_tensor_split none = TK_ZERO;
    tki_tensor_split split = none;
    for (int i = 0; i < count && !split.ranks; i++) split = operands[i]->split;
    if (!tki_can_share_split(split, operands, count)) split = none;
    for (int i = 0; i < count; i++)
        if (!operands[i]->known.constant) operands[i] = tki_resplit(tk, name, operands[i], split);
    return split;
}

tk_shape tki_broadcast(tk_shape a, tk_shape b, int kept) {
    const tk_shape none = TK_ZERO;
    tk_shape both = none;
    both.rank = (int)tki_max(a.rank, b.rank);
    for (int back = 1; back <= both.rank; back++) {
        const int64_t a_size = tki_size_from_end(a, back);
        const int64_t b_size = back > kept ? tki_size_from_end(b, back) : 1;
        if (a_size != b_size && a_size != 1 && b_size != 1) return none;
        both.size[both.rank - back] = tki_max(a_size, b_size);
    }
    return both;
}
