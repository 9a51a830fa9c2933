/* Muon (Jordan and others, 2024): a matrix moves along its momentum, with the singular values of that brought near 1.
 *
 * The momentum is a state like Adam's, of which each rank keeps its slice. Only the orthogonalization needs a whole
 * matrix. One rank does it for each matrix (owners.h), so the ranks share that work and all get the same result. */
#pragma once
#include "optim/owners.h"
#include "optim/rule.h"

/* BEGIN PUBLIC */
/* How Muon's rate follows a matrix's shape. These are the values of adjust_lr_fn in torch.optim.Muon. */
typedef enum tk_muon_scaling {
    TK_MUON_ORIGINAL,   /* x sqrt(max(1, rows / columns)); a usual rate is 0.02 */
    TK_MUON_MATCH_ADAMW /* x 0.2 sqrt(max(rows, columns)), so that AdamW's rate and decay suit Muon too */
} tk_muon_scaling;

typedef struct tk_muon_desc {
    double momentum;
    bool nesterov;
    int ns_steps; /* rounds of Newton-Schulz, which run in fp32 in a context of fp32, and otherwise in bf16 */
    tk_muon_scaling scaling;
    double lr_scale;     /* Muon's rate is tk_step's times this, and times any factor of tk_set_lr_scale. */
    double weight_decay; /* Each update multiplies the weights by 1 - that rate x this. */
} tk_muon_desc;

/* The defaults of torch.optim.Muon: Nesterov momentum of 0.95, five rounds, the original scaling, and decay 0.1. */
TK_API tk_muon_desc tk_muon_defaults(void);
/* END PUBLIC */

/* To groups and checkpoints, Muon is a rule with one state. It has no function, and its args are a tk_muon_desc. */
TKI_API tk_rule tki_muon_rule(const tk_muon_desc *desc);
static inline bool tki_uses_muon(const tki_entry *entry) { return entry->rule && !entry->rule->update; }

/* Whether the description is valid. If not, it sets an error. */
TKI_API bool tki_check_muon(tk_context *tk, tk_muon_desc desc);

/* The matrices of an optimizer's parameters that use Muon, in the order of their turns. */
typedef struct tki_muon_matrices {
    tki_param_matrix *list;
    int64_t count, capacity;
} tki_muon_matrices;

/* Updates those parameters, and zeroes their gradients. Every rank has to call this. `matrices` is only memory, which
 * is kept from step to step. */
TKI_API void tki_apply_muon(const tk_params *params, const tki_entry *entries, tki_muon_matrices *matrices, double lr,
                            float gradient_scale);
