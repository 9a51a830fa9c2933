/* The output layer, as the layers that own its weight. ops/loss.h has the ops. */
#pragma once
#include "model/layers.h"

/* BEGIN PUBLIC */
typedef struct tk_head_desc {
    const char *tied_to; /* the name of an embedding whose weight it shares */
    tk_init init;
    double cap; /* The logits become cap tanh(logits / cap), as in Gemma 2; 0 for none. */

    /* The rest changes only the loss. With any option, it is computed from logits in fp32. */
    double label_smoothing; /* This share of the target's probability is spread evenly over the vocabulary. */
    double z_loss;          /* adds this times the square of the log of the softmax's denominator */
    /* With a teacher's logits, usually from tk_call_frozen, the loss is temperature^2 KL(teacher || student), both at
     * that temperature. No gradient flows to them. */
    tk_tensor teacher;
    double temperature;  /* default 1 */
    double target_share; /* The loss is then this share of the cross-entropy, and the rest of the KL. */
} tk_head_desc;

/* The output layer, x[..., width] weight[vocab, width]^T. With no targets it returns those logits. With targets it
 * returns each position's cross-entropy in fp32, times the batch's weight, and 0 for TK_IGNORE. It computes only the
 * positions that have a target, and holds a chunk of logits at a time. That result ends the model: its gradient is
 * formed at once, with the tape's weight, so no op may take it. A batch can ask it for the output "log_probs".
 * In generation it may return wide logits of each sample's last position alone, as [1, samples, vocab]. */
TK_API tk_tensor tk_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc);
/* The log-probability of each target, or 0 for TK_IGNORE, as a wide [sample, position, 1] that ops can take. It too
 * holds only a chunk of logits, which the backward pass forms again, and it too gives the output "log_probs". */
TK_API tk_tensor tk_head_log_probs(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc);
/* Trains a further head too, from any block, on targets of its own. Its losses are multiplied by `weight`, and divided
 * by the count of the batch's own targets. tk_loss_term_at reports them under `name`. With no targets it does nothing.
 */
TK_API void tk_add_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, double weight,
                        tk_head_desc desc);
/* END PUBLIC */
