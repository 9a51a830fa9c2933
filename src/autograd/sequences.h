/* The description of a pass's sequences: which sample, document and position each row of its tensors belongs to.
 *
 * A pass's tensors are [lines, positions, ...], and its rows are counted through all lines. They are laid out in one of
 * two ways:
 *
 *     A rectangle has a line for each sample, with padding after a sample that is shorter than the longest.
 *     A packed pass has a single line, in which the samples follow each other with no padding between them.
 *
 * Either way, a list of *sequences* covers every row. A sequence is a run of tokens that attend only to each other: a
 * sample, a document within one, or padding. Ops that treat each token alone never look at any of this. Attention reads
 * the list, and RoPE, position embeddings and dropout read each token's place from a table that is made from it.
 *
 * Context parallelism divides every line into 2 x ranks pieces, of which rank r holds piece r from the start and piece
 * r from the end. That balances the work of causal attention. The list describes whole lines all the same.
 *
 * A pass with no description, and a tensor whose first two axes are not the pass's, is a rectangle with no padding. */
#pragma once
#include "autograd/tensor.h"

/* The keys and values of the positions that generation has been through. Each sample has `room` rows of each layer. */
typedef struct tki_cache {
    int64_t samples, room;
    tki_value **layers; /* [samples x room, 2 x kv_heads x head_size] for each call of attention, retained */
    int64_t count, capacity;
    int64_t calls; /* of attention, so far in this pass */
} tki_cache;

typedef struct tki_sequences {
    int64_t refs;
    int64_t samples;
    int64_t lines, line_length; /* of whole lines */
    int64_t positions;          /* this rank's, in each line */
    tk_place context;           /* among the ranks that divide the lines; rank 0 of 1 if they are not divided */

    tki_sequence *list; /* in the order of their rows */
    int64_t count;
    int64_t longest;      /* of those */
    int64_t end_position; /* one past the last position of any token that is not padding */
    bool has_places;      /* A token's line and column do not tell its sample and position. */

    /* The tables on the device, which are there only if a kernel may need them. */
    tki_span *tables;
    const tki_sequence *device_list;
    const tki_place *places; /* for this rank's tokens */

    /* The rest is optional. */
    tki_cache *cache;
    const struct tk_batch *batch; /* has the pass's named inputs and outputs, from `first_sample` on */
    int64_t first_sample;
    int64_t longest_in_batch; /* of the sequences of all passes and ranks, if the model has a short_context */
    bool is_stand_in;         /* The pass has no real samples, so its named inputs are all padding. */
    tki_value *counted;       /* retained; stands in for the targets if there are none: TK_IGNORE for padding, or 0 */
    tki_value *weights;       /* retained; [lines, positions] in fp32: the factor on each position's loss */
    double sample_weight;     /* what a sample's loss counts for on this rank, if a target's counts for 1 */
} tki_sequences;

typedef struct tki_sequences_desc {
    int64_t samples, lines;
    int64_t line_length;    /* It is rounded up if the context group has to divide it. */
    int64_t most_sequences; /* not counting padding */
    bool divided;           /* among the context group */
} tki_sequences_desc;

/* A description with an empty list and one reference, or NULL on failure. */
TKI_API tki_sequences *tki_sequences_new(tk_context *tk, tki_sequences_desc desc);
/* Adds a sequence after the last. It sets the row. One that has no tokens is left out. */
TKI_API void tki_add_sequence(tki_sequences *sequences, tki_sequence sequence);
/* Fills what is left of that line with padding. */
TKI_API void tki_end_line(tki_sequences *sequences, int64_t line);
/* A finished description of a rectangle with no padding that is not divided. */
TKI_API tki_sequences *tki_plain_rectangle(tk_context *tk, int64_t lines, int64_t length);
/* Gives a finished list its tables. A pass that only follows shapes needs none. */
TKI_API void tki_upload_sequences(tk_context *tk, tki_sequences *sequences);
/* Drops a reference. It accepts NULL. */
TKI_API void tki_release_sequences(tk_context *tk, tki_sequences *sequences);

/* The running pass's description if a tensor of that whole shape has its lines and positions, and otherwise NULL. */
TKI_API const tki_sequences *tki_sequences_of(const tk_context *tk, tk_shape shape);

/* The same with a reference that the caller has to drop, and with a plain rectangle in place of NULL. It is NULL only
 * on failure. */
TKI_API tki_sequences *tki_take_sequences(tk_context *tk, tk_shape shape);

static inline bool tki_is_divided(const tki_sequences *sequences) { return sequences && sequences->context.size > 1; }
static inline tki_cache *tki_running_cache(const tk_context *tk) {
    return tk->graph->scope.sequences ? tk->graph->scope.sequences->cache : NULL;
}

/* Where a row of the whole pass is kept. */
typedef struct tki_row_home {
    int rank;    /* in the context group */
    int64_t row; /* among that rank's */
} tki_row_home;

TKI_API tki_row_home tki_home_of_row(const tki_sequences *sequences, int64_t row);
/* The number of a row of the whole pass among this rank's, or -1 if another rank has it. */
TKI_API int64_t tki_own_row(const tki_sequences *sequences, int64_t row);
/* How kernels find the places of this rank's tokens, if each line has that many of its rows. It accepts NULL. */
TKI_API tki_position_map tki_position_map_of(const tki_sequences *sequences, int64_t line_rows);
/* For an op whose result depends on the number of a token's row, and so on the layout in any case. It is as
 * tki_expose_positions, but is no error under context parallelism. */
TKI_API void tki_note_row_numbers(tk_context *tk);
