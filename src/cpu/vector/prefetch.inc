/* Rows that are wanted soon. A few of their lines are prefetched beside each piece of the arithmetic before, so that no
 * copy waits for memory, and no burst of prefetches holds up the arithmetic's own loads. They are taken
 * in stacks, one line from each of a tile's rows, which share the cost of the loop. */
#define tkv_ahead TKV(ahead)
typedef struct tkv_ahead {
    uintptr_t at, row_end;
    int64_t stride, bytes, rows, stacks_each;
} tkv_ahead;

#define tkv_look_ahead TKV(look_ahead)
TKV_INLINE tkv_ahead tkv_look_ahead(tki_view view, int64_t row, int64_t column, int64_t rows, int64_t columns,
                                    int64_t pieces) {
    const int64_t size = tki_type_size(view.type);
    const uintptr_t first = (uintptr_t)view.data + (uintptr_t)((row * view.stride + column) * size);
    const int64_t bytes = columns * size + (int64_t)(first % 64);
    const tkv_ahead ahead = {first - first % 64,
                             first + (uintptr_t)(columns * size),
                             view.stride * size,
                             bytes,
                             rows,
                             tki_ceil_div(tki_ceil_div(rows, TKV_TILE_ROWS) * tki_ceil_div(bytes, 64), pieces)};
    return ahead;
}

#define tkv_prefetch_line TKV(prefetch_line)
TKV_INLINE void tkv_prefetch_line(uintptr_t address, bool to_write) {
    const void *line = (const void *)address; /* NOLINT(performance-no-int-to-ptr): it may lie outside any array */
    if (to_write) __builtin_prefetch(line, 1, 3);
    if (!to_write) __builtin_prefetch(line, 0, 2);
}

#define tkv_prefetch TKV(prefetch)
TKV_INLINE void tkv_prefetch(tkv_ahead *ahead, bool to_write) {
    const uintptr_t stride = (uintptr_t)ahead->stride;
    for (int64_t i = 0; i < ahead->stacks_each && ahead->rows > 0; i++) {
        const uintptr_t at = ahead->at;
        TKV_UNROLL
        for (uintptr_t r = 0; r < TKV_TILE_ROWS; r++) tkv_prefetch_line(at + r * stride, to_write);
        if ((ahead->at += 64) < ahead->row_end) continue;
        ahead->row_end += TKV_TILE_ROWS * stride, ahead->rows -= TKV_TILE_ROWS;
        ahead->at = ahead->row_end - (uintptr_t)ahead->bytes;
    }
}
