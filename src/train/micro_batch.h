/* One micro-batch's forward pass: laying its samples out in rows, feeding them to the model, and adding up its losses.
 */
#pragma once
#include "data/batch.h"
#include "model/model.h"

typedef struct tki_micro_batch {
    const tk_batch *batch;
    tk_range samples;         /* If there are none, a stand-in runs, since the rank still has to join each exchange. */
    double sample_weight;     /* what a sample's loss counts for, if a target's counts for 1 */
    int64_t longest_in_batch; /* as in tki_sequences */
} tki_micro_batch;

/* The positions of those samples that the loss counts. */
TKI_API int64_t tki_count_targets(const tk_batch *batch, tk_range samples);
/* The length of the longest sequence in those samples. */
TKI_API int64_t tki_longest_sequence(const tk_batch *batch, tk_range samples);
/* Runs the model, on the open tape if there is one, and adds what it returns to its total loss on the device. */
TKI_API void tki_forward_loss(tk_model *model, tki_micro_batch micro);
