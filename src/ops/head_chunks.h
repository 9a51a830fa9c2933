/* The work of the output layer: logits = x[..., width] table[vocab, width]^T, a loss on them, and its gradients.
 *
 * All the logits would be the largest tensor of a step, so only a chunk of their rows exists at a time, and each chunk
 * is turned into gradients at once. Rows that have no target are left out from the start, so a prompt costs the head
 * nothing. Where ranks divide the vocabulary, they exchange a few sums for each row. */
#pragma once
#include "ops/logits.h"
#include "ops/rows.h"

/* Each chunk reads the table twice and rewrites its gradient. That takes a CPU as long as the products of some tens of
 * rows, and a GPU as long as those of 750, so a chunk must not be small. It has TKI_LOGITS_CHUNK logits or, if that is
 * more, a quarter of the rows, up to TKI_MOST_CHUNK_ROWS. */
enum { TKI_LOGITS_CHUNK = 1 << 25, TKI_MOST_CHUNK_ROWS = 8192 };

typedef struct tki_head_job {
    tki_value *x; /* whole, or split by tokens if the table is split */
    tki_value *table;
    const tki_value *targets;
    int64_t most_logits; /* in a chunk */

    /* If this is set, the logits are in fp32 and the loss has these options. If not, they are in x's type, and the loss
     * is the plain cross-entropy, which has a faster kernel. */
    const tki_soft_loss *soft;
    const tki_value *teacher; /* optional: its logits, which are deferred or else split as the student's would be */

    const tki_value *weights; /* optional: a factor in fp32 on each position's loss */
    float factor;             /* on all of them */

    const tki_value *losses, *log_probs; /* optional outputs in fp32, for each position; the second needs `soft` */
    bool gradient;                       /* It adds to the table's gradient, and returns x's. */
    float gradient_weight;               /* on the losses, for that */
} tki_head_job;

/* Returns x's gradient, split as x is, or NULL if there is none. */
TKI_API tki_value *tki_run_head(tk_context *tk, const tki_head_job *job);
