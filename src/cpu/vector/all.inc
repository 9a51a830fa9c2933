/* The vector kernels, for the instruction set that the includer has chosen. */
#include "cpu/vector/primitives.inc"

#include "cpu/vector/rows.inc"

#include "cpu/vector/prefetch.inc"

#include "cpu/vector/elementwise.inc"

#include "cpu/vector/matmul.inc"

#include "cpu/vector/attention.inc"

#include "cpu/vector/position.inc"

#include "cpu/vector/mixing.inc"

#include "cpu/vector/norm.inc"

#include "cpu/vector/loss.inc"

#include "cpu/vector/update.inc"

static const tki_isa TKV(table) = {TKV_NAME,           TKV_TILE_ROWS,       TKV_TILE_COLUMNS,  TKV(map),
                                   TKV(sum_pieces),    TKV(matmul),         TKV(norm),         TKV(norm_backward),
                                   TKV(embed),         TKV(embed_backward), TKV(attention),    TKV(attention_backward),
                                   TKV(cross_entropy), TKV(measure),        TKV(adam),         TKV(decode),
                                   TKV(rope),          TKV(gate),           TKV(combine),      TKV(combine_backward),
                                   TKV(merge),         TKV(row_product),    TKV(attention_dq), TKV(attention_dkv)};

#undef TKV_ISA
#undef TKV_NAME
#undef TKV_TARGET
#undef TKV_LANES
#undef TKV_TILE_ROWS
#undef TKV_TILE_VECTORS
#undef TKV_STRIP_ROWS
#undef TKV_STRIP_VECTORS
