/* What the general ops share. They all run the one kernel of device/formulas.h, and differ in its formula and in the
 * strides of its operands.
 *
 * They also have to notice when they mix tokens, which means that a token's result depends on other tokens or on its
 * position. Generation's cache and context parallelism would then be wrong. An activation's first two axes are its
 * samples and positions. A tokenless value, which is made of parameters and constants alone, has no such axes.
 *
 * A *wide* value is in fp32 whatever the context's precision. The general ops take it as it is, and their result is
 * then wide too. A gradient has the type of its value, so it stays in fp32 for as long as the values do. */
#pragma once
#include "ops/operands.h"

enum {
    TKI_TOKEN_AXES = 2,        /* samples and positions */
    TKI_MAX_EXACT_ID = 1 << 24 /* the kernel reads ids as floats */
};

/* A value as an operand. Its axes are the last ones of TK_MAX_RANK. Those of size 1 have a step of 0, so they are
 * broadcast in an input and reduced in an output. NULL gives an operand that is 0 everywhere. */
TKI_API tki_strided tki_strided_of(const tki_value *x);
TKI_API tki_strided tki_strided_constant(double constant);
/* As tki_strided_of, but a tk_constant gives its number in fp32, so that it is not rounded before it is used. */
TKI_API tki_strided tki_strided_unrounded(const tki_value *x);
/* The same operand from index `first` on, along an axis of a tensor of that rank. */
TKI_API tki_strided tki_strided_from(tki_strided x, int rank, int axis, int64_t first);

/* The gradient of a node's output, as an operand. */
static inline tki_strided tki_strided_dy(const tki_node *node) {
    return tki_strided_of(node->outputs[0].value->gradient);
}

/* A handle's value, if it holds ids or real numbers. A wide value stays wide. */
TKI_API tki_value *tki_use_any_real_or_ids(tk_context *tk, const char *name, tk_tensor x);
/* The type of a general op's result: fp32 if an operand other than a constant is, and otherwise the context's. */
TKI_API tk_type tki_result_type(const tk_context *tk, tki_value *const *operands, int count);

/* The arguments for formula(a, b, c) over `shape`. c is 1 until the caller sets in[2]. */
TKI_API tki_each_args tki_formula_of(int formula, tk_shape shape, tki_strided a, tki_strided b);
/* The arguments for a plain copy. */
TKI_API tki_each_args tki_copy_of(tk_shape shape, tki_strided from);
/* Runs the kernel into `out`. Nothing runs if `out` has no data. */
TKI_API void tki_compute(tk_context *tk, tki_strided out, tki_each_args args);
/* Runs it into a new value that has x's shape but for a size of 1 along `axis`, which is thus reduced. */
TKI_API tki_value *tki_compute_reduced(tk_context *tk, const tki_value *x, int axis, tk_type type, tki_each_args args);
/* Adds the result to x's gradient, if it needs one. */
TKI_API void tki_compute_gradient(tk_context *tk, tki_value *x, tki_each_args args);
/* x's gradient, zeroed if it is new, for an op that adds to parts of it. It has no data if x needs none. */
TKI_API tki_strided tki_gradient_so_far(tk_context *tk, tki_value *x);

/* Declares that the op mixes tokens. That turns generation's cache off, and is an error under context parallelism. */
TKI_API void tki_mix_tokens(tk_context *tk, const char *name);
/* Declares that if broadcasting x to this rank does it: either x is tokenless and varies along the result's samples or
 * positions, or it is an activation whose own samples and positions move to other axes. */
TKI_API void tki_note_broadcast(tk_context *tk, const char *name, const tki_value *x, int rank);
/* Records whether y is tokenless. If it is, and has the shape [1, n, ...], the layers could take it for a sample, since
 * they do not keep track of that. So it then counts as mixing tokens. */
TKI_API void tki_note_origin(tk_context *tk, const char *name, tki_value *y, bool tokenless);
/* Gathers *x for an op along `axis`, which counts from the end if it is negative. Returns the axis counted from the
 * start. On failure it returns -1, and *x is NULL. */
TKI_API int tki_use_axis(tk_context *tk, const char *name, tki_value **x, int axis);
/* Gives the operands of an elementwise op one split, and returns it. They are gathered if their shapes differ, or if
 * the split has padding. */
TKI_API tki_tensor_split tki_share_elements(tk_context *tk, const char *name, tki_value **operands, int count);
/* The shape to which a and b broadcast, or one with no axes if they do not. The last `kept` axes are simply a's. */
TKI_API tk_shape tki_broadcast(tk_shape a, tk_shape b, int kept);
