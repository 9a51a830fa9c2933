/* Summing a model's gradients over the ranks.
 *
 * Backward passes add to a rank's *local* gradients. Those of a unit are then summed in two steps:
 *   1. A reduce-scatter over the shard group gives each rank the sum for its own slice. From ZeRO stage 2 on, it
 *      follows every backward pass, so that the local gradients can be freed. Stage 1 does it once a step, and
 *      stage 0 never.
 *   2. After the step's last pass, an all-reduce sums each slice over its copies. Slices are collected in *buckets*, so
 *      that small ones travel together.
 * A marker on the tape starts each unit's sum, which then overlaps with the backward pass of the units before it. At
 * most one reduce-scatter is in flight. Whatever reads gradients first *settles* them, which finishes all that is
 * outstanding. So the markers affect only timing and memory, and more passes may be added even after a sum.
 *
 * If the layout's reduce_type is bf16, both steps exchange *narrowed* copies of the fp32 gradients. Beside those of the
 * reduce-scatter in flight, only the copies of the last two buckets of each kind exist at a time. */
#pragma once
#include "params/params.h"

/* Where this rank's backward passes add to the parameter's gradient, until its unit is next closed. */
TKI_API float *tki_open_gradient(tki_param *param);
/* Says that a backward pass is through with the unit. It starts the reduce-scatter from ZeRO stage 2 on, and
 * both steps if this is the step's last pass. */
TKI_API void tki_close_unit(tk_params *params, tki_unit *unit, bool last);
/* Afterwards every rank's own slices hold the sum of all ranks' passes. */
TKI_API void tki_settle_gradients(tk_params *params);
/* Each stage of a pipeline that uses a parameter has a copy. These two go before and after a step's passes, with the
 * gradients settled: the first leaves the sum so far to one copy, and the second gives all of them the new sum. */
TKI_API void tki_leave_sum_to_first_stage(tk_params *params);
TKI_API void tki_sum_over_stages(tk_params *params);
/* Zeroes the gradients, and calls the next. No sum of them may be in flight. */
TKI_API void tki_clear_gradients(tk_params *params);
/* Notes that the gradients are all zero again, as an optimizer's update leaves them. */
TKI_API void tki_forget_gradients(tk_params *params);
