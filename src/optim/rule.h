/* Update rules of the caller's own, written with the general ops.
 *
 * For each parameter, the kit copies the master weights, the states and the gradient into fp32 tensors, runs the rule
 * as a block, and copies its results back. So a rule need not know the precision, nor how the parameter is split. */
#pragma once
#include "params/storage.h"

/* BEGIN PUBLIC */
#define TK_MAX_STATES 4

/* One parameter's update. While a rule runs, every tensor and op is fp32. */
typedef struct tk_update {
    tk_param_info param;
    int64_t number;          /* of this update, from 1 */
    double lr, weight_decay; /* with the parameter's groups applied; the rule has to apply the decay itself */
    tk_tensor gradient;      /* unscaled and clipped */
    bool local;              /* whether the gradient is this replica's own: see local_after */
    /* Set these to their new values, of the same shapes. States start as zeros. */
    tk_tensor weights, states[TK_MAX_STATES], own_state;
    double beta1, beta2, epsilon; /* the optimizer's, with the parameter's groups applied, for a rule that wants them */
} tk_update;

typedef struct tk_rule {
    const char *name; /* of its states in checkpoints: 1 to 31 letters, digits and underscores */
    void (*update)(tk_context *tk, tk_update *update, const void *args);
    const void *args; /* passed on; the optimizer keeps a copy of its first args_size bytes, */
    size_t args_size; /* or, if this is 0, the pointer itself */
    int states;       /* how many states it uses, each of the parameter's size */
    /* By default the tensors have the parameter's shape: ranks gather it, and each keeps its slice of the result. For a
     * mixture, they hold only this rank's experts. With `sliced`, they are just this rank's slice, with one axis. */
    bool sliced;

    /* The rest is for a sliced rule that does the replicas' exchange itself. It needs ZeRO stage 0 and no expert group,
     * and has to cover every parameter. After this many updates, gradients are no longer summed over TK_GROUP_REPLICA:
     * the batch's is the mean of the replicas', and the norm for clipping is the power mean of their norms. */
    int64_t local_after;
    /* Optional: returns the size of own_state for a slice of `count` elements. That state may differ among replicas, so
     * it starts again from zeros if a run is resumed on another layout. */
    int64_t (*own_count)(const tk_context *tk, int64_t count, const void *args);
} tk_rule;
/* END PUBLIC */

enum { TKI_MAX_RULE_NAME = 31 };

/* What an optimizer has for one parameter. Adam's states are its two moments. */
typedef struct tki_entry {
    double lr_scale, weight_decay, beta1, beta2, epsilon;
    const tk_rule *rule; /* NULL for Adam */
    float *states[TK_MAX_STATES];
    float *own; /* the rule's own_state */
    int64_t own_count;
} tki_entry;

static inline int tki_state_count(const tki_entry *entry) { return entry->rule ? entry->rule->states : 2; }

/* Whether the rule can serve the parameters that match. If not, it sets an error. */
TKI_API bool tki_check_rule(const tk_params *params, const char *pattern, const tk_rule *rule);
/* Updates a parameter and zeroes its gradient. Every rank that has a slice of it has to call this. */
TKI_API void tki_apply_rule(const tki_param *param, const tki_entry *entry, int64_t number, double lr,
                            double gradient_scale);
