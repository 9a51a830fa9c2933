/* The product of a few rows with a transposed matrix, out[m, n] = epilogue(a[m, k] b[n, k]^T), as in generation.
 * Each element of b is used so seldom that nothing is worth packing, and the speed is near that of reading b from
 * memory. Every result is one dot product, whose bits do not depend on m. */

#define TKV_DOTS 4 /* columns whose dot products are formed side by side */
#define TKV_DOT_ROWS (TKV_TILE_ROWS * TKV_TILE_VECTORS >= 16 ? 4 : 2) /* and rows, as far as the registers go */

/* Where a call of dot_products works, within the task's part. */
#define tkv_dot_place TKV(dot_place)
typedef struct tkv_dot_place {
    tki_job_part part;
    int64_t row; /* the first of its rows */
    /* Its columns are j, j + apart, j + 2 apart, ... Those rows of b lie far apart, so that several streams come from
     * memory at once. */
    int64_t j, apart;
    int64_t prefetch_bytes[TKV_DOTS]; /* how far ahead of itself it fetches each of those streams */
    float *sums;                      /* [m rounded up to TKV_DOT_ROWS, stride] */
    int64_t stride;
} tkv_dot_place;

/* sums[i, c] = a[i, :] . b[c, :] for `rows` rows i and the place's columns c. One past the end repeats the last.
 * `fast_type` and `rows` are constants. If the operands have that type, whole cache lines are read with no branch. */
TKV_INLINE void TKV(dot_products)(tk_type fast_type, int rows, const tki_matmul_args *args, const tkv_dot_place *at) {
    const int64_t depth = args->k;
    const int64_t size = tki_type_size(fast_type);
    const int64_t per_line = TKV_CACHE_LINE / size;
    const int64_t whole = args->b.type == fast_type ? depth - depth % per_line : 0;
    tki_view a[TKV_DOT_ROWS];
    tki_view b[TKV_DOTS];
    tkv_float dots[TKV_DOT_ROWS][TKV_DOTS];
    TKI_UNROLL
    for (int i = 0; i < rows; i++) a[i] = tki_view_at(args->a, tki_min(at->row + i, args->m - 1), 0);
    TKI_UNROLL
    for (int c = 0; c < TKV_DOTS; c++) {
        b[c] = tki_view_at(args->b, at->part.column + tki_min(at->j + c * at->apart, at->part.columns - 1), 0);
        TKI_UNROLL
        for (int i = 0; i < rows; i++) dots[i][c] = tkv_all(0);
    }
    for (int64_t line = 0; line < whole; line += per_line) {
        TKI_UNROLL
        for (int c = 0; c < TKV_DOTS; c++)
            tkv_prefetch_line((uintptr_t)b[c].data + (uintptr_t)(line * size + at->prefetch_bytes[c]), false);
        TKI_UNROLL
        for (int64_t k = line; k < line + per_line; k += TKV_LANES) {
            tkv_float a_parts[TKV_DOT_ROWS];
            TKI_UNROLL
            for (int i = 0; i < rows; i++) a_parts[i] = tkv_get_whole(fast_type, a[i].data, k);
            TKI_UNROLL
            for (int c = 0; c < TKV_DOTS; c++) {
                const tkv_float b_part = tkv_get_whole(fast_type, b[c].data, k);
                TKI_UNROLL
                for (int i = 0; i < rows; i++) dots[i][c] = tkv_fma(a_parts[i], b_part, dots[i][c]);
            }
        }
    }
    for (int64_t k = whole; k < depth; k += TKV_LANES) {
        TKI_UNROLL
        for (int c = 0; c < TKV_DOTS; c++) {
            const tkv_float b_part = tkv_get(b[c], k, depth);
            TKI_UNROLL
            for (int i = 0; i < rows; i++) dots[i][c] = tkv_fma(tkv_get(a[i], k, depth), b_part, dots[i][c]);
        }
    }
    TKI_UNROLL
    for (int i = 0; i < rows; i++) {
        float *sums = at->sums + (at->row + i) * at->stride + at->j;
        TKI_UNROLL
        for (int c = 0; c < TKV_DOTS; c++) sums[c * at->apart] = tkv_sum_lanes(dots[i][c]);
    }
}

TKV_INLINE void TKV(dots_of_one_row)(const tki_matmul_args *args, tkv_dot_place *at) {
    for (int c = 0; c < TKV_DOTS; c++) at->prefetch_bytes[c] = 512;
    for (at->j = 0; at->j < at->apart; at->j++) {
        if (args->b.type == TK_F32) {
            TKV(dot_products)(TK_F32, 1, args, at);
        } else {
            TKV(dot_products)(TK_BF16, 1, args, at);
        }
    }
}

/* The groups of rows share the fetching of b's next rows, so that memory is busy all the while. */
TKV_INLINE void TKV(dots_of_several_rows)(const tki_matmul_args *args, tkv_dot_place *at) {
    const int64_t groups = tki_ceil_div(args->m, TKV_DOT_ROWS);
    const int64_t row_bytes = args->b.stride * tki_type_size(TK_F32);
    for (at->j = 0; at->j < at->apart; at->j++) {
        for (int64_t group = 0; group < groups; group++) {
            at->row = group * TKV_DOT_ROWS;
            for (int c = 0; c < TKV_DOTS; c++) at->prefetch_bytes[c] = c * groups / TKV_DOTS == group ? row_bytes : 0;
            TKV(dot_products)(TK_F32, TKV_DOT_ROWS, args, at);
        }
    }
}

/* A task is some columns of the result. Several rows have to be in fp32. */
TKV_FUNCTION void TKV(row_product)(const void *job, int64_t task, int thread) {
    const tki_matmul_args *args = (const tki_matmul_args *)tki_job_args(job);
    tkv_dot_place at = TK_ZERO;
    at.part = tki_job_part_of(job, task);
    at.part.rows = args->m;
    at.apart = tki_ceil_div(at.part.columns, TKV_DOTS);
    at.sums = tki_job_scratch(job, thread);
    at.stride = tki_round_up(at.part.columns, TKV_LANES);
    if (args->m == 1) {
        TKV(dots_of_one_row)(args, &at);
    } else {
        TKV(dots_of_several_rows)(args, &at);
    }
    tkv_epilogue(&args->then, at.sums, at.stride, at.part);
}
