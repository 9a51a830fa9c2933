/* The optimizer: Adam or AdamW, with Muon or rules of the caller's for some of the parameters.
 *
 * A step makes two passes. The first measures the gradients, which decides the clipping and whether to skip the update.
 * The second unscales, clips, updates and zeroes them in one kernel. A rank updates only its own slices, and has all
 * their states in one flat buffer. */
#pragma once
#include "optim/clip.h"
#include "optim/muon.h"

/* BEGIN PUBLIC */
typedef struct tk_optimizer tk_optimizer;

typedef struct tk_adam_desc {
    double beta1, beta2, epsilon;
    double weight_decay; /* for parameters of TK_ROLE_WEIGHT; biases and gains get none */
    bool l2;             /* add the decay to the gradient, as torch.optim.Adam does; otherwise this is AdamW */
} tk_adam_desc;

/* The defaults of torch.optim.AdamW: betas 0.9 and 0.999, epsilon 1e-8, decay 0.01. */
TK_API tk_adam_desc tk_adamw_defaults(void);
/* An optimizer of all the parameters that are not frozen. It takes 8 bytes for each element of a rank's slices. */
TK_API tk_optimizer *tk_adam(tk_params *params, tk_adam_desc desc);
/* An optimizer that updates the weights of all linear layers and experts within blocks by Muon, as torch.optim.Muon
 * would. It leaves embeddings, heads, routers, adapters and vectors to Adam. Each of q, k and v, each half of a gated
 * linear and each expert counts as a matrix of its own. Muon takes 4 bytes for each element of a rank's slices. */
TK_API tk_optimizer *tk_muon(tk_params *params, tk_muon_desc muon, tk_adam_desc adam);
/* Frees an optimizer before tk_close would. It accepts NULL. */
TK_API void tk_optimizer_free(tk_optimizer *optimizer);

/* Parameter groups. These give the matching parameters a factor on the learning rate, a weight decay that applies
 * whatever their role, or betas or an epsilon of their own. The latest call that matches wins. A checkpoint does not
 * hold groups and tk_resume leaves them as they are, so make the same calls in a run that resumes. */
TK_API void tk_set_lr_scale(tk_optimizer *optimizer, const char *pattern, double scale);
TK_API void tk_set_weight_decay(tk_optimizer *optimizer, const char *pattern, double decay);
TK_API void tk_set_betas(tk_optimizer *optimizer, const char *pattern, double beta1, double beta2);
TK_API void tk_set_epsilon(tk_optimizer *optimizer, const char *pattern, double epsilon);
/* As tk_set_lr_scale, but the factor multiplies the one that each parameter has. */
TK_API void tk_multiply_lr_scale(tk_optimizer *optimizer, const char *pattern, double factor);

/* Updates the matching parameters by Muon in Adam's place, if tk_muon's choice does not suit. A segment of yours has to
 * be a whole matrix, and to give its whole_count and rows. This sets the parameters' weight decay, which
 * tk_set_weight_decay may then change. Call it before the first tk_step and before tk_resume. */
TK_API void tk_set_muon(tk_optimizer *optimizer, const char *pattern, tk_muon_desc desc);

/* Updates the matching parameters by a rule of yours in Adam's place, with the same clipping, loss scaling, groups and
 * checkpoints. Call it before the first tk_step and before tk_resume. The latest call that matches wins. */
TK_API void tk_set_rule(tk_optimizer *optimizer, const char *pattern, tk_rule rule);

typedef struct tk_step_desc {
    double lr;
    double clip;   /* the limit of the gradient norm; 0 for none */
    double norm_p; /* that norm's order, as for tk_clip */
} tk_step_desc;

typedef struct tk_step_result {
    tk_gradient_stats gradients; /* before clipping */
    double loss_scale;           /* the scale that those gradients carried */
    bool skipped;
} tk_step_result;

/* Unscales, clips, updates the weights and zeroes the gradients. If the gradients overflowed, or the batch had no
 * target, it only zeroes them: the weights, the moments and tk_updates stay. Overflows past the scaler's patience
 * are an error. Here an element that is still too large to square in fp32 after clipping is an overflow too.
 * It is an error while a tape that ran the model waits for its backward pass. */
TK_API tk_step_result tk_step(tk_optimizer *optimizer, tk_step_desc desc);
/* The number of steps so far that were not skipped. Pass it to tk_lr. */
TK_API int64_t tk_updates(const tk_optimizer *optimizer);
/* END PUBLIC */

/* A rule with its name. A copy of its arguments follows it, and is aligned for any type. */
typedef struct __attribute__((aligned(16))) tki_kept_rule {
    tk_rule rule;
    char name[TKI_MAX_RULE_NAME + 1];
    struct tki_kept_rule *older;
} tki_kept_rule;

struct tk_optimizer {
    tki_object object;
    tk_params *params;
    tk_adam_desc desc;
    tki_entry *entries;   /* one for each parameter */
    tki_kept_rule *rules; /* the latest first */
    tki_span *moments;    /* the states of all entries */
    tki_muon_matrices muon;
    int64_t updates;
};

/* Sets the count of updates. Once that reaches a rule's local_after, the replicas stop summing their gradients. */
TKI_API void tki_set_updates(tk_optimizer *optimizer, int64_t updates);
