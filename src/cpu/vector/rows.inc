/* Arithmetic on vectors, and access to rows of any type and length. A row's last elements go through the same
 * arithmetic as the rest, so that no result depends on where a task begins or ends. */

#define tkv_load TKV(load)
TKV_INLINE tkv_float tkv_load(const void *from) {
    tkv_float x;
    memcpy(&x, from, sizeof x);
    return x;
}

#define tkv_store TKV(store)
TKV_INLINE void tkv_store(void *to, tkv_float x) { memcpy(to, &x, sizeof x); }

#define tkv_select TKV(select)
TKV_INLINE tkv_float tkv_select(tkv_int mask, tkv_float yes, tkv_float no) {
    return (tkv_float)(((tkv_int)yes & mask) | ((tkv_int)no & ~mask));
}

/* first, first + 1, ... */
#define tkv_count_from TKV(count_from)
TKV_INLINE tkv_int tkv_count_from(int64_t first) {
    static const uint32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (tkv_int)((tkv_bits)tkv_load(lanes) + (uint32_t)first);
}

/* The first `count` lanes of x, then `rest`. */
#define tkv_first TKV(first)
TKV_INLINE tkv_float tkv_first(tkv_float x, int64_t count, float rest) {
    return count >= TKV_LANES ? x : tkv_select(tkv_count_from(0) < (int32_t)count, x, tkv_all(rest));
}

#define tkv_total TKV(total)
TKV_INLINE float tkv_total(tkv_float x) {
    TKV_UNROLL
    for (int span = 1; span < TKV_LANES; span *= 2) x = tkv_zip_low(x, x) + tkv_zip_high(x, x);
    return x[0];
}

/* e^x to 3e-7 for x <= 88, and exactly 0 from -88 down: 2^n e^r with |r| <= ln(2) / 2, and e^r from its series. */
#define tkv_exp TKV(exp)
TKV_INLINE tkv_float tkv_exp(tkv_float x) {
    x = tkv_max(tkv_all(-88.0F), x);
    tkv_int exponent = __builtin_convertvector(tkv_fma(x, tkv_all(1.44269504F), tkv_all(127.5F)), tkv_int);
    tkv_float n = __builtin_convertvector((tkv_int)((tkv_bits)exponent - 127U), tkv_float);
    tkv_float r = tkv_fma(n, tkv_all(-1.42860677e-6F), tkv_fma(n, tkv_all(-0.693145752F), x));
    tkv_float series = tkv_fma(r, tkv_all(1.0F / 720), tkv_all(1.0F / 120));
    series = tkv_fma(r, tkv_fma(r, series, tkv_all(1.0F / 24)), tkv_all(1.0F / 6));
    series = tkv_fma(r, tkv_fma(r, series, tkv_all(0.5F)), tkv_all(1));
    return tkv_fma(r, series, tkv_all(1)) * (tkv_float)((tkv_bits)exponent << 23);
}

/* The dropout factor of each lane: 0 or the scale. The vector form of tki_mask_bits. */
#define tkv_dropout TKV(dropout)
TKV_INLINE tkv_float tkv_dropout(tkv_bits index_plus_key, tkv_bits key_high, uint32_t threshold, float scale) {
    tkv_bits x = (index_plus_key ^ index_plus_key >> 16) * TKI_MIX_1 + key_high;
    x = (x ^ x >> 15) * TKI_MIX_2;
    return tkv_select((x ^ x >> 16) >= threshold, tkv_all(scale), tkv_all(0));
}

/* Rows that end within a vector pass through a buffer. These two are kept out of line. */
TKV_FUNCTION tkv_float TKV(load_some)(const void *from, int64_t bytes) {
    tkv_float x = tkv_all(0);
    memcpy(&x, from, (size_t)bytes);
    return x;
}

TKV_FUNCTION void TKV(store_some)(void *to, tkv_float x, int64_t bytes) { memcpy(to, &x, (size_t)bytes); }

/* Elements i, i + 1, ... of a row of `count` 16-bit words, with zeros past its end. */
#define tkv_get_shorts TKV(get_shorts)
TKV_INLINE tkv_short tkv_get_shorts(const void *row, int64_t i, int64_t count) {
    tkv_short x;
    if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        memcpy(&x, (const char *)row + 2 * i, sizeof x);
    } else {
        tkv_float some = TKV(load_some)((const char *)row + 2 * i, 2 * (count - i));
        memcpy(&x, &some, sizeof x);
    }
    return x;
}

#define tkv_put_shorts TKV(put_shorts)
TKV_INLINE void tkv_put_shorts(void *row, int64_t i, int64_t count, tkv_short x) {
    if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        memcpy((char *)row + 2 * i, &x, sizeof x);
    } else {
        tkv_float some = tkv_all(0);
        memcpy(&some, &x, sizeof x);
        TKV(store_some)((char *)row + 2 * i, some, 2 * (count - i));
    }
}

/* Elements i, i + 1, ... of a row of `count`, as floats, with zeros past its end. */
#define tkv_get TKV(get)
TKV_INLINE tkv_float tkv_get(tki_view row, int64_t i, int64_t count) {
    if (row.type == TK_F32) {
        const float *from = (const float *)row.data + i;
        return __builtin_expect(i + TKV_LANES <= count, 1) ? tkv_load(from) : TKV(load_some)(from, 4 * (count - i));
    }
    tkv_short x = tkv_get_shorts(row.data, i, count);
    return row.type == TK_BF16 ? (tkv_float)(tkv_extend(x) << 16) : tkv_from_f16(x);
}

/* Writes them, up to the row's end. */
#define tkv_put TKV(put)
TKV_INLINE void tkv_put(tki_view row, int64_t i, int64_t count, tkv_float x) {
    if (row.type == TK_BF16) {
        tkv_bits bits = (tkv_bits)x;
        tkv_int nan = (tkv_int)(bits & 0x7FFFFFFFU) > 0x7F800000;
        x = tkv_select(nan, (tkv_float)(bits | 0x400000U), (tkv_float)(bits + 0x7FFFU + (bits >> 16 & 1U)));
        tkv_put_shorts(row.data, i, count, tkv_shorten((tkv_bits)x >> 16));
    } else if (row.type == TK_F16) {
        tkv_put_shorts(row.data, i, count, tkv_to_f16(x));
    } else if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        tkv_store((float *)row.data + i, x);
    } else {
        TKV(store_some)((float *)row.data + i, x, 4 * (count - i));
    }
}

/* A whole vector of a type that the caller knows. */
#define tkv_widen TKV(widen)
TKV_INLINE tkv_float tkv_widen(tk_type type, const void *row, int64_t i) {
    return tkv_get(tki_view_of((void *)row, type, 0), i, i + TKV_LANES);
}

/* The rest of a row from element i on, in any type. */
TKV_FUNCTION void TKV(unpack_rest)(float *to, const void *row, tk_type type, int64_t i, int64_t count, int64_t padded) {
    for (int64_t at = i; at < tki_max(count, padded); at += TKV_LANES)
        tkv_store(to + at,
                  at < count && !tki_is_fp8(type) ? tkv_get(tki_view_of((void *)row, type, 0), at, count) : tkv_all(0));
    if (tki_is_fp8(type)) tki_widen(to, row, type, count);
}

TKV_INLINE void TKV(unpack_as)(tk_type type, float *to, int64_t to_stride, const tki_view *from, int64_t rows,
                               int64_t columns, int64_t padded) {
    const int64_t whole = from->type == type ? columns - columns % ((int64_t)2 * TKV_LANES) : 0;
    const int64_t stride = from->stride * tki_type_size(from->type);
    const char *row = (const char *)from->data;
    for (; rows > 0; rows--, to += to_stride, row += rows ? stride : 0) {
        for (int64_t i = 0; i < whole; i += (int64_t)2 * TKV_LANES) {
            const tkv_float low = tkv_widen(type, row, i), high = tkv_widen(type, row, i + TKV_LANES);
            tkv_store(to + i, low), tkv_store(to + i + TKV_LANES, high);
        }
        if (whole < tki_max(columns, padded)) TKV(unpack_rest)(to, row, from->type, whole, columns, padded);
    }
}

TKV_FUNCTION void TKV(unpack_view)(float *to, int64_t to_stride, const tki_view *from, int64_t rows, int64_t columns,
                                   int64_t padded) {
    if (from->type == TK_BF16) TKV(unpack_as)(TK_BF16, to, to_stride, from, rows, columns, padded);
    if (from->type != TK_BF16) TKV(unpack_as)(TK_F32, to, to_stride, from, rows, columns, padded);
}

/* to[rows, columns] = from[rows, columns], with zeros after each row up to `padded`, a multiple of the lanes. */
#define tkv_unpack TKV(unpack)
TKV_INLINE void tkv_unpack(float *to, int64_t to_stride, tki_view from, int64_t rows, int64_t columns, int64_t padded) {
    TKV(unpack_view)(to, to_stride, &from, rows, columns, padded);
}

TKV_FUNCTION void TKV(emit_row)(void *data, tk_type type, bool accumulate, const float *from, int64_t count) {
    const tki_view row = tki_view_of(data, type, 0);
    int64_t i = 0;
    float *to = (float *)data;
    if (type == TK_F32 && accumulate)
        for (; i + TKV_LANES <= count; i += TKV_LANES) tkv_store(to + i, tkv_load(to + i) + tkv_load(from + i));
    if (type == TK_F32 && !accumulate)
        for (; i + TKV_LANES <= count; i += TKV_LANES) tkv_store(to + i, tkv_load(from + i));
    if (type == TK_BF16 && !accumulate)
        for (; i + TKV_LANES <= count; i += TKV_LANES)
            tkv_put(tki_view_of(data, TK_BF16, 0), i, i + TKV_LANES, tkv_load(from + i));
    for (; i < count; i += TKV_LANES)
        tkv_put(row, i, count, accumulate ? tkv_get(row, i, count) + tkv_load(from + i) : tkv_load(from + i));
}

/* Writes `count` floats, which are readable up to a whole vector, to an output row, or adds them to it. */
#define tkv_emit TKV(emit)
TKV_INLINE void tkv_emit(tki_view row, const float *from, int64_t count) {
    TKV(emit_row)(row.data, row.type, row.accumulate, from, count);
}

/* to[columns, rows] = from[rows, columns] transposed, with zeros up to whole vectors in both directions. */
#define tkv_transpose TKV(transpose)
TKV_FUNCTION void tkv_transpose(float *to, int64_t to_stride, tki_view from, int64_t rows, int64_t columns) {
    float edge[TKV_LANES * TKV_LANES];
    for (int64_t r = 0; r < rows; r += TKV_LANES) {
        for (int64_t c = 0; c < columns; c += TKV_LANES) {
            tki_view square = tki_view_at(from, r, c);
            if (square.type > TK_BF16 || r + TKV_LANES > rows || c + TKV_LANES > columns) {
                if (r + TKV_LANES > rows) memset(edge, 0, sizeof edge);
                tkv_unpack(edge, TKV_LANES, square, tki_min(TKV_LANES, rows - r), tki_min(TKV_LANES, columns - c), 0);
                square = tki_view_of(edge, TK_F32, TKV_LANES);
            }
            tkv_float x[TKV_LANES], zipped[TKV_LANES];
            TKV_UNROLL
            for (int i = 0; i < TKV_LANES; i++)
                x[i] = square.type == TK_F32 ? tkv_widen(TK_F32, square.data, i * square.stride)
                                             : tkv_widen(TK_BF16, square.data, i * square.stride);
            TKV_UNROLL
            for (int span = 1; span < TKV_LANES; span *= 2) { /* log2(lanes) perfect shuffles transpose a square */
                TKV_UNROLL
                for (int i = 0; i < TKV_LANES; i += 2) {
                    zipped[i] = tkv_zip_low(x[i / 2], x[i / 2 + TKV_LANES / 2]);
                    zipped[i + 1] = tkv_zip_high(x[i / 2], x[i / 2 + TKV_LANES / 2]);
                }
                TKV_UNROLL
                for (int i = 0; i < TKV_LANES; i++) x[i] = zipped[i];
            }
            TKV_UNROLL
            for (int i = 0; i < TKV_LANES; i++) tkv_store(to + (c + i) * to_stride + r, x[i]);
        }
    }
}
