/* All the vector kernels, for the instruction set that isa.c has chosen, and their table. Each file uses only those
 * before it. The blank lines keep clang-format from sorting them. */
#include "cpu/vector/primitives.inc"

#include "cpu/vector/math.inc"

#include "cpu/vector/rows.inc"

#include "cpu/vector/prefetch.inc"

#include "cpu/vector/epilogue.inc"

#include "cpu/vector/elementwise.inc"

#include "cpu/vector/tile.inc"

#include "cpu/vector/pack.inc"

#include "cpu/vector/matmul.inc"

#include "cpu/vector/engine_pack.inc"

#include "cpu/vector/engine_product.inc"

#include "cpu/vector/row_product.inc"

#include "cpu/vector/scores.inc"

#include "cpu/vector/attention_tiles.inc"

#include "cpu/vector/attention_engine.inc"

#include "cpu/vector/attention.inc"

#include "cpu/vector/decode.inc"

#include "cpu/vector/rope.inc"

#include "cpu/vector/mixing.inc"

#include "cpu/vector/norm.inc"

#include "cpu/vector/loss.inc"

#include "cpu/vector/soft_loss.inc"

#include "cpu/vector/update.inc"

#define TKV_TABLE_ENTRY(name) TKV(name),
static const tki_vector_kernels TKV(table) = {TKV_TILE_ROWS, TKV_TILE_COLUMNS, TKV(spin),
                                              TKI_VECTOR_TASKS(TKV_TABLE_ENTRY)};

/* These differ for the next instruction set. All other macros are defined again with the same text, which C allows. */
#undef TKV_ISA
#undef TKV_TARGET
#undef TKV_LANES
#undef TKV_TILE_ROWS
#undef TKV_TILE_VECTORS
#undef TKV_STRIP_ROWS
#undef TKV_STRIP_VECTORS
