/* What all ops share: checked operands, dropout keys and the counting of work.
 *
 * Every op has the same outline. It marks the stack of handles, looks up its operands, gathers or splits them as its
 * kernel needs, runs the kernel, records a node that saves what the backward pass will read, and ends in tki_finish_op,
 * which frees its temporaries. Errors are sticky: a step that fails returns NULL, and later steps do nothing.
 *
 * Two things keep generation's cache right. An op passes each argument that is no tensor to tki_trace_number, so that a
 * model whose ops depend on its length is noticed. And its result is `known.tokenless` if all its operands are, which
 * says that it was made of parameters and constants alone, and so has no axis of positions. */
#pragma once
#include "ops/product.h"
#include "parallel/split.h"

/* Whether a layer's result from x is tokenless, as it is from a result of tk_per_sample. With three axes or more, the
 * layers take any tensor for an activation. */
static inline bool tki_has_no_positions(const tki_value *x) {
    return tki_is_tokenless(x) && tki_whole_shape(x).rank <= 2;
}

/* Describes a node with one output, and with no extras or state until the caller asks for them. */
static inline tki_node_desc tki_node_desc_of(const tki_op *op, const char *name, tki_value *const *inputs,
                                             int input_count, tki_value *const *output) {
    tki_node_desc desc = TK_ZERO;
    desc.op = op;
    desc.name = name;
    desc.inputs = inputs;
    desc.input_count = input_count;
    desc.outputs = output;
    desc.output_count = 1;
    return desc;
}

/* A handle's value, if it holds real numbers and is not a loss. It is rounded to the context's precision if it is a
 * *wide* one, which is in fp32 whatever that precision, as log-probabilities are. */
TKI_API tki_value *tki_use_real(tk_context *tk, const char *op, tk_tensor x);
/* The same for an op that keeps a wide value wide. */
TKI_API tki_value *tki_use_any_real(tk_context *tk, const char *op, tk_tensor x);
/* The same two, but the value may still be deferred. */
TKI_API tki_value *tki_peek_real(tk_context *tk, const char *op, tk_tensor x);
TKI_API tki_value *tki_peek_any_real(tk_context *tk, const char *op, tk_tensor x);
/* x itself if it has that type, and otherwise a copy that has, through which its gradient flows. */
TKI_API tki_value *tki_as_type(tk_context *tk, const char *op, tki_value *x, tk_type type);
/* x itself if the rows of its last axis are evenly spaced, as kernels need them, and otherwise a dense copy. */
TKI_API tki_value *tki_as_rows(tk_context *tk, const char *op, tki_value *x);
/* A real value as such rows, for an op that needs them whole: it is gathered if it is split along its last axis. */
TKI_API tki_value *tki_use_rows(tk_context *tk, const char *op, tk_tensor x);
/* An embedding table. It is gathered unless each rank has one range of its rows. */
TKI_API tki_value *tki_use_table(tk_context *tk, const char *op, tk_tensor x);
/* A handle's value, if it holds ids from 0 to count - 1, and TK_IGNORE only if `may_ignore`. */
TKI_API tki_value *tki_use_ids(tk_context *tk, const char *op, tk_tensor x, int64_t count, bool may_ignore);

/* The dropout of op `name`, which is off unless a tape is open. Each call on a tape gives another mask.
 * The caller says where its rows lie. */
TKI_API tki_dropout tki_dropout_for(tk_context *tk, const char *name, double probability);
/* Adds terms[count] to what the model reports of an auxiliary loss, once however often the block runs. With no terms,
 * it only makes the name known. The op forms their gradient itself. */
TKI_API void tki_report_loss(tk_context *tk, const char *name, const float *terms, int64_t count);
/* Runs the attention kernel, backward if there is a dy, and counts its FLOPs. Its sequences, if it has any, are
 * the running pass's. */
TKI_API void tki_attend(tk_context *tk, const tki_attention_args *args);
