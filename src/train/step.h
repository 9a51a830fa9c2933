/* Running a batch through a model, micro-batch by micro-batch.
 *
 * Each data-parallel rank takes a share of the samples, and works through it in *rounds* of one micro-batch. All ranks
 * run the same rounds, so that their collectives match; one that has no targets for a round runs a stand-in. The
 * targets of the whole batch are counted first. Each tape is then told loss scale / that count, so the gradient is the
 * same however the batch is divided. Losses add up on the device, and are read once, at the end. */
#pragma once
#include "data/batch.h"
#include "model/model.h"

/* BEGIN PUBLIC */
/* Adds the gradient of a batch's loss to the model's, and returns that loss: the sum over all of its targets that are
 * not TK_IGNORE, divided by their count, however the batch is split among ranks and micro-batches. With no such target
 * it returns NaN, and the next tk_step is skipped. NaN after an error too; see tk_clear_error. Each call draws new
 * dropout masks. */
TK_API double tk_forward_backward(tk_model *model, tk_batch batch);

/* An auxiliary loss, such as a router's, that is trained on beside the loss of the targets. */
typedef struct tk_loss_term {
    const char *name; /* a router's "aux_loss" or "z_loss", or tk_add_loss's or tk_add_head's; NULL past the last */
    double value;     /* in the latest tk_forward_backward, with its factor and over all layers */
} tk_loss_term;

/* Term number `index`, from 0. Its name lives as long as the model. */
TK_API tk_loss_term tk_loss_term_at(const tk_model *model, int64_t index);

typedef struct tk_score {
    double loss, perplexity; /* the mean over the targets, and e to that; NaN while there are none */
    double loss_sum;
    int64_t targets, samples; /* With tk_sample_loss, each sample counts as one target. */
} tk_score;

/* Runs a batch with no dropout and no gradients, and adds it to a score, which starts as all zero. To get
 * each target's log-probability from the same pass, ask for tk_head's output "log_probs", of width 1. */
TK_API void tk_evaluate(tk_model *model, tk_batch batch, tk_score *score);
/* Runs a batch likewise, and gives every rank the log-probability of each target, [samples, length], and the sum of
 * those for each sample, [samples]. Either array may be NULL. They come from logits in fp32, in any precision, and are
 * 0 where there is no target. */
TK_API void tk_log_probs(tk_model *model, tk_batch batch, float *of_targets, float *of_samples);
/* END PUBLIC */
