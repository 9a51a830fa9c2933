/* Matrix products. */

/* The operands of tkv_tile, with their strides in floats. */
#define tkv_operands TKV(operands)
typedef struct tkv_operands {
    int64_t depth;
    int64_t a_row, a_step, b_step, c_row;
    bool accumulate;
} tkv_operands;

/* c[i, j] (+)= sum over k of a[i a_row + k a_step] b[k b_step + j], for one tile, which stays in registers.
 * Every product of the backend, attention's too, is made of these. */
#define tkv_tile TKV(tile)
TKV_FUNCTION void tkv_tile(const tkv_operands *shape, const float *a, const float *b, float *c) {
    const int64_t a_row = shape->a_row, a_step = shape->a_step, b_step = shape->b_step, c_row = shape->c_row;
    tkv_float sums[TKV_TILE_ROWS][TKV_TILE_VECTORS], b_row[TKV_TILE_VECTORS];
    TKV_UNROLL
    for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) sums[i][j] = tkv_all(0);
    }
    for (int64_t k = shape->depth; k > 0; k--, a += a_step, b += b_step) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) b_row[j] = tkv_load(b + j * TKV_LANES);
        TKV_UNROLL
        for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
            tkv_float a_all = tkv_all(a[i * a_row]);
            TKV_UNROLL
            for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) sums[i][j] = tkv_fma(a_all, b_row[j], sums[i][j]);
        }
    }
    const bool accumulate = shape->accumulate;
    TKV_UNROLL
    for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) {
            float *to = c + i * c_row + j * TKV_LANES;
            tkv_store(to, accumulate ? tkv_load(to) + sums[i][j] : sums[i][j]);
        }
    }
}

/* Floats from one panel of b to the next. The odd row keeps the panels from sharing cache sets. */
#define TKV_PANEL(depth) ((tki_round_up(depth, TKV_LANES) + 1) * TKV_TILE_COLUMNS)

/* Copies b[k : k + depth, the part's columns] to panels[columns / tile, depth, tile]. */
TKV_FUNCTION void TKV(pack_b)(float *panels, const tki_matmul_args *args, tki_share part, int64_t k, int64_t depth) {
    const int64_t rows_at_once = args->b_transposed ? depth : 8;
    for (int64_t r = 0; r < depth; r += rows_at_once) {
        float *panel = panels + r * TKV_TILE_COLUMNS;
        for (int64_t j = 0; j < part.columns; j += TKV_TILE_COLUMNS, panel += TKV_PANEL(depth)) {
            int64_t columns = tki_min(TKV_TILE_COLUMNS, part.columns - j);
            if (args->b_transposed) {
                tkv_transpose(panel, TKV_TILE_COLUMNS, tki_view_at(args->b, part.column + j, k), columns, depth);
            } else {
                tkv_unpack(panel, TKV_TILE_COLUMNS, tki_view_at(args->b, k + r, part.column + j),
                           tki_min(rows_at_once, depth - r), columns, TKV_TILE_COLUMNS);
            }
        }
    }
}

/* One block of the result. For each slice of k, b is packed and stays in the second-level cache while bands of a
 * pass over it. Sums gather in fp32 scratch memory, and leave through the epilogue while they are hot. Tiles are
 * always whole: what they compute beyond an edge is never read. */
TKV_FUNCTION void TKV(matmul)(const void *job, int64_t task, int thread) {
    const tki_matmul_args *args = (const tki_matmul_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t slice = tki_ceil_div(args->k, tki_ceil_div(args->k, TKI_GEMM_DEPTH));
    const int64_t band_rows = args->a_transposed ? TKI_GEMM_BAND : TKV_TILE_ROWS;
    float *band = tki_job_scratch(job, thread), *panels = band + (int64_t)TKI_GEMM_BAND * TKI_GEMM_DEPTH;
    float *sums = panels + TKI_GEMM_COLUMNS / TKV_TILE_COLUMNS * TKV_PANEL(TKI_GEMM_DEPTH);
    tkv_operands tile = TKI_ZERO;
    tile.a_row = args->a_transposed ? 1 : TKI_GEMM_DEPTH + 16;
    tile.a_step = args->a_transposed ? TKI_GEMM_BAND : 1;
    tile.b_step = TKV_TILE_COLUMNS;
    tile.c_row = tki_round_up(part.columns, TKV_TILE_COLUMNS);

    for (int64_t k = 0; k < args->k; k += slice) {
        tile.depth = tki_min(slice, args->k - k);
        tile.accumulate = k > 0;
        TKV(pack_b)(panels, args, part, k, tile.depth);
        for (int64_t top = 0; top < part.rows; top += band_rows) {
            const int64_t rows = tki_min(band_rows, part.rows - top), row = part.row + top;
            if (args->a_transposed) {
                tkv_unpack(band, tile.a_step, tki_view_at(args->a, k, row), tile.depth, rows, 0);
            } else {
                tkv_unpack(band, tile.a_row, tki_view_at(args->a, row, k), rows, tile.depth, 0);
            }
            for (int64_t i = 0; i < rows; i += TKV_TILE_ROWS) {
                float *strip = slice < args->k ? sums + (top + i) * tile.c_row : sums;
                const float *panel = panels;
                for (int64_t j = 0; j < part.columns; j += TKV_TILE_COLUMNS, panel += TKV_PANEL(tile.depth))
                    tkv_tile(&tile, band + i * tile.a_row, panel, strip + j);
                if (k + slice < args->k) continue;
                for (int64_t j = 0; tki_is_fp8(args->a.type) && j < TKV_TILE_ROWS * tile.c_row; j += TKV_LANES)
                    tkv_store(strip + j, tkv_load(strip + j) * args->unscale);
                for (int64_t r = 0; r < tki_min(TKV_TILE_ROWS, rows - i); r++)
                    tkv_finish(&args->then, strip + r * tile.c_row, row + i + r, part.column, part.columns);
            }
        }
    }
}
