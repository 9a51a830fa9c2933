/* The schedule of a pipeline's step, as a list of actions for each stage. It knows nothing of tensors. */
#pragma once
#include "comm/mesh.h"

/* BEGIN PUBLIC */
/* The share of a step that a pipeline's stages wait, if their chunks are equal, a backward pass takes twice a forward
 * pass and exchanges take no time. NaN if the layout or the count is impossible, or memory runs out. */
TK_API double tk_pipeline_bubble(tk_layout layout, int64_t micro_batches);
/* END PUBLIC */

typedef enum tki_action_kind { TKI_SEND, TKI_RECEIVE, TKI_RUN } tki_action_kind;

/* A pass of one micro-batch through one chunk: running it, receiving its input, or sending its result. */
typedef struct tki_action {
    int64_t time;
    tki_action_kind kind;
    bool backward;
    int chunk;
    int64_t round;
} tki_action;

/* Stages are played out in ideal time, and a result is exchanged at the time when the pass that needs it starts. A
 * stage's exchanges of one time are one batch, and all stages start their batches in the order of time. So every send
 * meets its receive even if each batch blocks. */
typedef struct tki_actions {
    tki_action *list; /* for the caller to free */
    int64_t count;
    int64_t duration;
} tki_actions;

/* `layout` has its defaults filled in. */
TKI_API tki_actions tki_actions_of(tki_env *env, const tk_layout *layout, int stage, int64_t rounds);
