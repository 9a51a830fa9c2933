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
TKV_INLINE void TKV(tile_of)(int64_t rows, int64_t vectors, const tkv_operands *shape, const float *a, const float *b,
                             float *c) {
    const int64_t a_row = shape->a_row, a_step = shape->a_step, b_step = shape->b_step, c_row = shape->c_row;
    tkv_float sums[8][TKV_TILE_VECTORS], b_row[TKV_TILE_VECTORS];
    TKV_UNROLL
    for (int64_t i = 0; i < rows; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < vectors; j++) sums[i][j] = tkv_all(0);
    }
    _Pragma("GCC unroll 4") for (int64_t k = shape->depth; k > 0; k--, a += a_step, b += b_step) {
        TKV_UNROLL
        for (int64_t j = 0; j < vectors; j++) b_row[j] = tkv_load(b + j * TKV_LANES);
        TKV_UNROLL
        for (int64_t i = 0; i < rows; i++) {
            tkv_float a_all = tkv_all(a[i * a_row]);
            TKV_UNROLL
            for (int64_t j = 0; j < vectors; j++) sums[i][j] = tkv_fma(a_all, b_row[j], sums[i][j]);
        }
    }
    const bool accumulate = shape->accumulate;
    TKV_UNROLL
    for (int64_t i = 0; i < rows; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            float *to = c + i * c_row + j * TKV_LANES;
            tkv_store(to, accumulate ? tkv_load(to) + sums[i][j] : sums[i][j]);
        }
    }
}

#define tkv_tile TKV(tile)
TKV_FUNCTION void tkv_tile(const tkv_operands *shape, const float *a, const float *b, float *c) {
    TKV(tile_of)(TKV_TILE_ROWS, TKV_TILE_VECTORS, shape, a, b, c);
}

#define tkv_strip_tile TKV(strip_tile)
TKV_FUNCTION void tkv_strip_tile(const tkv_operands *shape, const float *a, const float *b, float *c) {
    TKV(tile_of)(TKV_STRIP_ROWS, TKV_STRIP_VECTORS, shape, a, b, c);
}

/* For a block's last rows. With fewer sums than these, each would only wait for its own last product. */
#define TKV_LOW_ROWS (8 / TKV_TILE_VECTORS)
TKV_FUNCTION void TKV(low_tile)(const tkv_operands *shape, const float *a, const float *b, float *c) {
    TKV(tile_of)(TKV_LOW_ROWS, TKV_TILE_VECTORS, shape, a, b, c);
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

#define TKV_BAND_ROW ((int64_t)TKI_GEMM_DEPTH + 16)
#define TKV_TURNED_LEAD 16 /* rows */

/* Copies a[depth, rows] to band[rows / tile, depth, tile]. */
TKV_FUNCTION void TKV(pack_turned_a)(float *band, tki_view a, int64_t depth, int64_t rows) {
    const int64_t whole = rows - rows % TKV_TILE_ROWS;
    const int64_t size = tki_type_size(a.type);
    float line[TKI_GEMM_BAND];
    for (int64_t k = 0; k < depth; k++, band += TKV_TILE_ROWS) {
        const uintptr_t soon = (uintptr_t)a.data + (uintptr_t)((k + TKV_TURNED_LEAD) * a.stride * size);
        TKV_UNROLL
        for (int64_t i = 0; i <= TKI_GEMM_BAND; i += 16)
            tkv_prefetch_line(soon + (uintptr_t)(tki_min(i, rows - 1) * size), false);
        const float *from = a.type == TK_F32 ? (const float *)a.data + k * a.stride : line;
        if (a.type != TK_F32) tkv_unpack(line, 0, tki_view_at(a, k, 0), 1, rows, 0);
        TKV_UNROLL
        for (int64_t i = 0; i < TKI_GEMM_BAND; i += TKV_TILE_ROWS)
            if (i < whole) memcpy(band + i * TKV_BAND_ROW, from + i, TKV_TILE_ROWS * sizeof *band);
        TKV_UNROLL
        for (int64_t i = 0; i < TKV_TILE_ROWS; i++)
            if (whole + i < rows) band[whole * TKV_BAND_ROW + i] = from[whole + i];
    }
}

/* Of an operand that is stored as [count, depth] or, if `across`, as [depth, count]. */
TKV_INLINE tkv_ahead TKV(operand_ahead)(tki_view view, bool across, int64_t first, int64_t count, int64_t k,
                                        int64_t depth, int64_t tiles) {
    return tkv_look_ahead(view, across ? k : first, across ? first : k, across ? depth : count, across ? count : depth,
                          tiles);
}

/* One slice of k of one block, on its way down the rows. */
#define tkv_sweep TKV(sweep)
typedef struct tkv_sweep {
    const tki_matmul_args *args;
    tki_share part;
    tkv_operands tile;
    const float *panels;
    int64_t tiles; /* across the block */
    bool last;
    bool direct; /* whole strips need no scratch memory and no epilogue */
    tkv_ahead next_a, next_b;
} tkv_sweep;

/* One strip of tiles, from `row` on. */
TKV_INLINE void TKV(multiply_strip)(tkv_sweep *s, const float *a, float *sums, int64_t row, int64_t rows) {
    const tki_epilogue *then = &s->args->then;
    const int64_t column = s->part.column, columns = s->part.columns;
    const tki_view *const ends[] = {&then->out, &then->keep_z, &then->residual, &then->slope_at};
    tkv_ahead ahead[TKI_COUNT(ends)];
    int count = 0;
    const int written = then->keep_z.data ? 2 : 1;
    for (int i = 0; s->last && i < TKI_COUNT(ends); i++)
        if (ends[i]->data) ahead[count++] = tkv_look_ahead(*ends[i], row, column, rows, columns, s->tiles);
    tkv_operands tile = s->tile;
    const bool direct = s->direct && rows == TKV_TILE_ROWS;
    if (direct) {
        sums = (float *)tki_view_at(then->out, row, column).data;
        tile.c_row = then->out.stride, tile.accumulate = then->out.accumulate;
    }
    const float *panel = s->panels;
    for (int64_t j = 0; j < columns; j += TKV_TILE_COLUMNS, panel += TKV_PANEL(tile.depth)) {
        tkv_prefetch(&s->next_a, false), tkv_prefetch(&s->next_b, false);
        for (int i = 0; i < count; i++) tkv_prefetch(&ahead[i], i < written);
        (rows > TKV_LOW_ROWS ? tkv_tile : TKV(low_tile))(&tile, a, panel, sums + j);
    }
    if (!s->last || direct) return;
    for (int64_t j = 0; tki_is_fp8(s->args->a.type) && j < TKV_TILE_ROWS * tile.c_row; j += TKV_LANES)
        tkv_store(sums + j, tkv_load(sums + j) * s->args->unscale);
    for (int64_t r = 0; r < rows; r++) tkv_finish(then, sums + r * tile.c_row, row + r, column, columns);
}

/* Whether the epilogue only stores or adds the sums as they are. */
TKV_INLINE bool TKV(is_plain)(const tki_matmul_args *args) {
    const tki_epilogue *then = &args->then;
    return then->out.data && then->out.type == TK_F32 && !tki_is_fp8(args->a.type) && !then->bias.data &&
           !then->keep_z.data && !then->activation && !then->dropout.threshold && !then->residual.data;
}

/* One block of the result. For each slice of k, b is packed and stays in the second-level cache while bands of a
 * pass over it. Sums gather in fp32 scratch memory, and leave through the epilogue while they are hot. What a
 * tile computes beyond an edge is never read. */
TKV_FUNCTION void TKV(matmul)(const void *job, int64_t task, int thread) {
    const tki_matmul_args *args = (const tki_matmul_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const bool turned = args->a_transposed;
    const int64_t slice = tki_ceil_div(args->k, tki_ceil_div(args->k, TKI_GEMM_DEPTH));
    const int64_t band_rows = turned ? TKI_GEMM_BAND : TKV_TILE_ROWS;
    float *band = tki_job_scratch(job, thread), *panels = band + (int64_t)TKI_GEMM_BAND * TKV_BAND_ROW;
    float *sums = panels + TKI_GEMM_COLUMNS / TKV_TILE_COLUMNS * TKV_PANEL(TKI_GEMM_DEPTH);
    tkv_sweep s = TK_ZERO;
    s.args = args, s.part = part, s.panels = panels, s.tiles = tki_ceil_div(part.columns, TKV_TILE_COLUMNS);
    s.tile.a_step = turned ? TKV_TILE_ROWS : 1, s.tile.b_step = TKV_TILE_COLUMNS,
    s.tile.c_row = s.tiles * TKV_TILE_COLUMNS;
    s.direct = slice == args->k && part.columns == s.tile.c_row && TKV(is_plain)(args);
    for (int64_t k = 0; k < args->k; k += slice) {
        const int64_t depth = tki_min(slice, args->k - k), next_depth = tki_min(slice, args->k - k - depth);
        s.tile.depth = depth, s.tile.accumulate = k > 0, s.last = !next_depth;
        TKV(pack_b)(panels, args, part, k, depth);
        s.next_b = TKV(operand_ahead)(args->b, !args->b_transposed, part.column, s.last ? 0 : part.columns, k + depth,
                                      next_depth, s.tiles * tki_ceil_div(part.rows, TKV_TILE_ROWS));
        for (int64_t top = 0; top < part.rows; top += band_rows) {
            const int64_t rows = tki_min(band_rows, part.rows - top), row = part.row + top,
                          below = part.rows - top - rows;
            if (turned) TKV(pack_turned_a)(band, tki_view_at(args->a, k, row), depth, rows);
            if (!turned) tkv_unpack(band, TKV_BAND_ROW, tki_view_at(args->a, row, k), rows, depth, 0);
            s.tile.a_row = turned ? 1 : TKV_BAND_ROW;
            s.next_a = TKV(operand_ahead)(args->a, turned, below ? row + rows : part.row,
                                          tki_min(band_rows, below    ? below
                                                             : s.last ? 0
                                                                      : part.rows),
                                          below ? k : k + depth, below ? depth : next_depth,
                                          s.tiles * tki_ceil_div(rows, TKV_TILE_ROWS));
            for (int64_t i = 0; i < rows; i += TKV_TILE_ROWS) TKV(multiply_strip)
            (&s, band + i * TKV_BAND_ROW, slice < args->k ? sums + (top + i) * s.tile.c_row : sums, row + i,
             tki_min(TKV_TILE_ROWS, rows - i));
        }
    }
}

#define TKV_DOTS 4
#define TKV_DOT_LEAD 512 /* bytes */

/* sums[j] = b[j, :] . a for TKV_DOTS of the part's columns j, which lie far apart, so that several streams come from
 * memory at once. Whole cache lines of b are read as `type`, if they have it. */
TKV_INLINE void TKV(dots)(tk_type type, const tki_matmul_args *args, tki_share part, int64_t j, float *sums) {
    const int64_t apart = tki_ceil_div(part.columns, TKV_DOTS), depth = args->k, size = tki_type_size(type);
    const int64_t per_line = 64 / size, whole = args->b.type == type ? depth - depth % per_line : 0;
    const void *a = args->a.data;
    tki_view b[TKV_DOTS];
    tkv_float dots[TKV_DOTS];
    TKV_UNROLL
    for (int r = 0; r < TKV_DOTS; r++)
        b[r] = tki_view_at(args->b, part.column + tki_min(j + r * apart, part.columns - 1), 0), dots[r] = tkv_all(0);
    for (int64_t line = 0; line < whole; line += per_line) {
        TKV_UNROLL
        for (int r = 0; r < TKV_DOTS; r++) {
            tkv_prefetch_line((uintptr_t)b[r].data + (uintptr_t)(line * size) + TKV_DOT_LEAD, false);
            TKV_UNROLL
            for (int64_t i = 0; i < per_line; i += TKV_LANES)
                dots[r] = tkv_fma(tkv_widen(type, a, line + i), tkv_widen(type, b[r].data, line + i), dots[r]);
        }
    }
    TKV_UNROLL
    for (int r = 0; r < TKV_DOTS; r++) {
        for (int64_t i = whole; i < depth; i += TKV_LANES)
            dots[r] = tkv_fma(tkv_get(args->a, i, depth), tkv_get(b[r], i, depth), dots[r]);
        sums[j + r * apart] = tkv_total(dots[r]);
    }
}

/* Some columns of a product whose a is one row and whose b is transposed, as in generation. Nothing is worth packing.
 */
TKV_FUNCTION void TKV(row_product)(const void *job, int64_t task, int thread) {
    const tki_matmul_args *args = (const tki_matmul_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *sums = tki_job_scratch(job, thread);
    for (int64_t j = 0; j < tki_ceil_div(part.columns, TKV_DOTS); j++) {
        if (args->b.type == TK_F32) TKV(dots)(TK_F32, args, part, j, sums);
        if (args->b.type != TK_F32) TKV(dots)(TK_BF16, args, part, j, sums);
    }
    tkv_finish(&args->then, sums, 0, part.column, part.columns);
}
