/* The output layer and what is computed from its logits, as two ops. Neither ever holds all of the logits.
 *
 * The loss is terminal. A tape knows its weight beforehand, so the forward pass adds to the table's gradient at once,
 * and saves only dx, which the backward pass hands on.
 *
 * The targets' log-probabilities are an op like any other. It saves x, the table and the targets, and its backward pass
 * forms the logits again. */
#pragma once
#include "ops/head_chunks.h"

typedef struct tki_head_operands {
    const char *name; /* a full one */
    tk_tensor x, table, targets;
    int64_t most_logits; /* in a chunk: TKI_LOGITS_CHUNK, except in tests */
} tki_head_operands;

typedef struct tki_head_loss_desc {
    tki_soft_loss loss; /* The op fills in the vocabulary. */
    tk_tensor teacher;  /* optional */
    double factor;
    bool takes_weights;   /* the batch's */
    bool is_wide;         /* The logits are in fp32 even if no option needs that. */
    tk_tensor *log_probs; /* optional: receives those too, with no gradient */
} tki_head_loss_desc;

/* Each position's loss, in fp32 and in the targets' shape. */
TKI_API tk_tensor tki_head_loss(tk_context *tk, tki_head_operands operands, tki_head_loss_desc desc);
/* Each target's log-probability, in fp32 and in the targets' shape with a last axis of 1. A cap of 0 is none. */
TKI_API tk_tensor tki_head_log_probs(tk_context *tk, tki_head_operands operands, double cap);
