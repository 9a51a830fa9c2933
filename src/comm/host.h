/* Exchanging numbers that are in host memory. They pass through the pool, so any transport can carry them. */
#pragma once
#include "comm/mesh.h"

/* An all-gather of `bytes`, a multiple of 4, from each rank. The result is in the ranks' order and lasts until the next
 * call. It is NULL on failure. In a dry run, the other ranks are taken to have the same as this one. */
TKI_API const void *tki_gather(tki_mesh *mesh, tk_group group, const void *own, int64_t bytes);
/* Sets an error that names `what` unless every rank has this key. */
TKI_API void tki_agree(tki_mesh *mesh, uint64_t key, const char *what);
/* Merges the ranks' arrays of 32-bit words in place. Each must be zero on all ranks but one. They are summed as
 * integers, so that every rank gets that one's value exactly. */
TKI_API void tki_merge_over_ranks(tki_mesh *mesh, void *words, int64_t count);
