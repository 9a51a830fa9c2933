/* Giving each matrix of the parameters to one rank, its *owner*, for work that needs all of it.
 *
 * A parameter is one matrix or several: q, k and v, the halves of a gated linear, or those of each expert. The ranks
 * hold a matrix on three levels, as params.h explains:
 *
 *     the tensor group    each rank has a *share* of the matrix's rows or columns, which is one range of its part
 *     the shard group     each rank has a *fragment* of that share, where its slice overlaps it; this may be empty
 *     the copies          each rank has the same fragment
 *
 * The ranks take the matrices in *turns*, in which each owns at most one. Within the owner's copy, fragments are joined
 * into shares, and shares into the whole. The result goes back the same way, and is then broadcast to the other copies.
 * So no rank needs memory for more than a few matrices, however many ranks there are. */
#pragma once
#include "params/storage.h"

/* A rank's number on each of those levels. */
typedef struct tki_holder {
    int tensor, shard, copy;
} tki_holder;

typedef struct tki_param_matrix {
    const tki_param *param;
    int64_t rows, columns;
    int64_t share_first; /* where this rank's share starts in its part */

    /* These hold during the matrix's turn. */
    tki_holder owner;
    tk_range in_slice; /* this rank's fragment */
    tki_view fragment; /* memory for that */
    tki_view share;    /* Only ranks in the owner's copy and with its number in the shard group have this. */
    bool sends;        /* This rank is in the owner's copy, so the owner needs its fragment. */
} tki_param_matrix;

/* Whether the parameter consists of matrices that can be given to owners. If not, this says why. */
TKI_API const char *tki_matrix_problem(const tki_param *param);
/* Lists the matrices that this rank has a share of, and returns their number. `list` may be NULL. */
TKI_API int64_t tki_list_matrices(const tki_param *param, tki_param_matrix *list);
/* Puts them in the order of their turns, in which matrices of like size are together. All ranks agree on it. */
TKI_API void tki_order_matrices(tki_param_matrix *list, int64_t count);

typedef struct tki_owners_turn {
    tk_context *tk;
    tki_param_matrix *matrices;
    int count;
    tk_type type;                    /* in which they travel */
    tki_holder self, sizes;          /* this rank, and the size of each level */
    tki_comm *tensor, *shard, *copy; /* the levels' communicators */
    const tki_param_matrix *owned;   /* NULL if this rank has none in this turn */
    tki_view shares;                 /* those of that matrix, one after the other */
    tki_view whole;                  /* that matrix, which is the same memory unless its shares are columns */
} tki_owners_turn;

/* Starts a turn with as many of the `left` matrices as there are ranks for. Its memory lasts until the stack is
 * unwound. The caller then fills the fragment of each matrix that `sends`. Any other fragment is the memory of its own
 * gradients, which the result overwrites. */
TKI_API tki_owners_turn tki_begin_turn(tki_param_matrix *matrices, int64_t left, tk_type type);
/* Moves the fragments into each owner's `whole`, and back from there to all ranks' fragments. */
TKI_API void tki_send_to_owners(const tki_owners_turn *turn);
TKI_API void tki_send_from_owners(const tki_owners_turn *turn);
