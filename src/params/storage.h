/* The memory of parameters: a model's flat buffers, or the caller's own.
 *
 * A model has one buffer each for weights, masters and gradients, in which every tensor is aligned. A parameter's
 * pointers are always to its own slice, even where the buffer holds the other slices around that. A rank initialises
 * only its slices, from the seed, the name and the index in the whole, so the values do not depend on the layout. */
#pragma once
#include "params/units.h"

/* BEGIN PUBLIC */
/* A value of tk_segment.split that names one tk_group. Join several with |. Beside 1 << group it has a high bit,
 * which keeps it apart from any group's own number. */
#define TK_SPLIT_OVER(group) (0x10001U << (group))

/* A buffer of yours, in the device's memory, aligned as its elements are. It has to outlive the set, and no two buffers
 * of a set may overlap: give a tied weight once, with the sum of its gradients. */
typedef struct tk_segment {
    const char *name; /* It is copied. The default is the segment's number. */
    void *weights;
    float *gradients; /* NULL if you give gradients16 */
    int64_t count;
    tk_role role;
    tk_type type; /* of the weights; 16-bit ones get fp32 masters, so change them only by tk_write_weights */
    /* With several ranks, these make norms and totals count each element once. `split` has TK_SPLIT_OVER(group) for
     * each tk_group whose ranks hold different elements in this segment's place; all other ranks hold copies. A plain
     * 1 << group does too, but is refused where it could be a group's own number and the norm would then differ. */
    unsigned split;
    bool duplicate; /* another rank counts these elements, as with a later stage's copy of a tied weight */

    /* Gradients of 16 bits, in place of `gradients`, and their type: TK_BF16 or TK_F16. tk_step unscales and clips them
     * in fp32. tk_clip and tk_unscale work in place, so they round their results to that type. */
    void *gradients16;
    tk_type gradient_type;

    /* Optional: where a split segment lies in the whole tensor of its name, which has `whole_count` elements. With
     * these, a checkpoint resumes on ranks that divide the tensor in any other way. Without them, it resumes only where
     * the groups of `split` have the same sizes. The segment is the tensor's elements from number `first` on. If the
     * tensor is a matrix of `rows` rows that is split by columns, it is count / rows columns from column `first` on. */
    int64_t whole_count, first, rows;
} tk_segment;

/* Each rank gives its own segments, which may be none if there are several ranks. Summing their gradients over the
 * ranks is up to you: see tk_exchange_start. */
TK_API tk_params *tk_params_wrap(tk_context *tk, const tk_segment *segments, int64_t count);
/* END PUBLIC */

/* Gives every entry of a model its slice, its place in the flat buffers, and its initial values. */
TKI_API void tki_params_initialize(tk_params *params);
/* Allocates the gradients of all that are not frozen, unless that has been done. */
TKI_API void tki_params_need_gradients(tk_params *params);
/* Finds element `index` of the whole parameter. `first` is its index in this rank's slice, or -1 if it is not there.
 * `count` is how many elements from there on follow it in the slice, or are likewise absent. */
TKI_API tk_range tki_find_in_slice(const tki_param *param, int64_t index);
