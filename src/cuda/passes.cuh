/* The three passes of FlashAttention: y, dq, and dk with dv. Each is written once, for every engine.
 *
 * A *team* of four warps owns ROWS rows of one head, and keeps their output in registers. The rows of the other side
 * are *streamed* past it, STEP rows in each step. The y and dq passes own queries and stream keys and values. The dkv
 * pass owns keys and streams queries. Every sum has one owner, so there is no atomic. The price is that both backward
 * passes form the scores.
 *
 * An *engine* (tiles.cuh, warpgroups.cuh) supplies the two matrix products for one kind of hardware:
 *     tile         rows of one head that have been fetched, with zeros past the last
 *     has_dropout  whether there is dropout
 *     has_mask     whether there is a block mask
 *     read         a pack of a tile of own rows
 *     scores       starts s[own, streamed] = own[:, head] streamed[:, head]^T
 *     accumulate   starts out[own, columns] += s[own, streamed] streamed[:, columns]
 *     wait_for<N>  waits for a result, and for every product that was started but the latest N
 *
 * The engine's kernel fetches the tiles. It calls a pass's `begin` once, `step` for each streamed tile, and `end`. A
 * step may leave its last products running, and the pass's `wait` waits for them.
 *
 * A pass also has three constants. OWNS_QUERIES tells its side, and OWN_OPERANDS is the number of its tiles of own
 * rows. It reads the first KEPT_OPERANDS of those in every step, and the others only in `begin`. */
#pragma once
#include "cuda/epilogue.cuh"

/* It is finite, so that the difference of two masked scores is not NaN. */
#define TKI_MASKED_SCORE (-1e30F)
#define TKI_METHOD __device__ __forceinline__

enum { TKI_TEAM_WARPS = 4, TKI_TEAM = TKI_TEAM_WARPS * TKI_WARP, TKI_STREAMED_OPERANDS = 2 };

/* ---- Fragments, and where they lie ---- */

/* A thread's part of a [64 STRIPS, COLUMNS] matrix, as tki_mma holds it. Each warp has STRIPS strips of 16 rows. A
 * thread holds two rows of each strip and two columns of every eight, so four neighbouring lanes share a row.
 * Throughout, r and c count the rows and columns that a thread holds, and row(r) and column(c) place them. */
template <int STRIPS, int COLUMNS> struct tki_fragment {
    enum { HELD_ROWS = 2 * STRIPS, HELD_COLUMNS = COLUMNS / 4 };
    float v[STRIPS][COLUMNS / 8][4];

    TKI_METHOD float &at(int r, int c) { return v[r / 2][c / 2][r % 2 * 2 + c % 2]; }
    TKI_DEVICE int warp_row() { return (int)(threadIdx.x % TKI_TEAM / TKI_WARP) * 16 * STRIPS; }
    TKI_DEVICE int row(int r) { return warp_row() + 8 * r + (int)(threadIdx.x % TKI_WARP / 4); }
    TKI_DEVICE int column(int c) { return c / 2 * 8 + (int)(threadIdx.x % 4) * 2 + c % 2; }

    /* Rounds columns 16 k to 16 k + 15 of a strip. The result is laid out as the left operand of a product. */
    TKI_METHOD void narrow(tk_type type, uint32_t a[4], int strip, int k) {
        TKI_EACH (i, 4) {
            const float *pair = &v[strip][2 * k + i / 2][i % 2 * 2];
            a[i] = tki_narrow_pair(type, pair[0], pair[1]);
        }
    }
};

/* Rows of one head, from some row on. */
struct tki_head_rows {
    tki_view view;
    int count, head_size;
};

/* The rows that a team owns, and the heads that it streams past them. */
struct tki_owned_rows {
    int sample;
    int head;                 /* a query head if the rows are queries, and else a KV head */
    int first;                /* the first row */
    int left;                 /* the first column, within the head */
    int first_head, end_head; /* the streamed heads, of which there are several if keys serve a group of heads */

    /* A regular call has the same of these everywhere, so a kernel that takes no other keeps them in no register. */
    int queries, keys;                 /* of the sample */
    int row;                           /* where a sequence starts. Its `sample` is then 0. */
    int dropout_sample, dropout_query; /* what a sequence adds to those coordinates */

    template <bool QUERIES> TKI_METHOD int count() const { return QUERIES ? queries : keys; }
};

TKI_DEVICE uint64_t tki_query_key(const tki_attention_args &args, const tki_owned_rows &at, int query) {
    return tki_dropout_query_key(&args.dropout, at.sample + at.dropout_sample, at.head, at.dropout_query + query);
}

/* Numbers the work of a pass, as [samples, own heads, per_head] items. */
struct tki_work_items {
    tki_divisor per_head;
    tki_divisor heads;
    tki_divisor group; /* the query heads of each KV head */
    int64_t count;

    /* An item's sample and heads, as in a regular call. The caller fills in its first row and column. */
    template <class Pass> TKI_METHOD tki_owned_rows head_of(const tki_attention_args &args, unsigned item) const {
        const int head = (int)tki_remainder(tki_quotient(item, per_head), heads);
        const int streamed = Pass::OWNS_QUERIES ? (int)tki_quotient(head, group) : head * (int)group.value;
        tki_owned_rows at = {};
        at.queries = (int)args.length;
        at.keys = (int)args.length;
        at.sample = (int)tki_quotient(tki_quotient(item, per_head), heads);
        at.head = head;
        at.first_head = streamed;
        at.end_head = streamed + (Pass::OWNS_QUERIES ? 1 : (int)group.value);
        return at;
    }
};

template <class Pass>
static tki_work_items tki_work_items_of(tki_device *device, const tki_attention_args &args, int64_t per_head) {
    const int64_t heads = Pass::OWNS_QUERIES ? args.heads : args.kv_heads;
    const int64_t count = args.samples * heads * per_head;
    tki_work_items items = {};
    if (count > 1 << 30) {
        tki_fail_as(device->env, TK_ERROR_UNSUPPORTED, "attention: %lld tiles are too many for one launch",
                    (long long)count);
        return items;
    }
    items.per_head = tki_divisor_of(per_head);
    items.heads = tki_divisor_of(heads);
    items.group = tki_divisor_of(args.heads / args.kv_heads);
    items.count = count;
    return items;
}

/* The queries' rows of a view, or else the keys', from `first` on. */
template <bool QUERIES>
TKI_DEVICE tki_head_rows tki_rows_from(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                                       int head, int first) {
    const int64_t row = at.sample * args.length + at.row + first;
    return {tki_view_at(view, row, head * args.head_size), at.count<QUERIES>() - first, (int)args.head_size};
}

/* ---- Writing a team's output ---- */

/* Four neighbouring lanes each have one pair of elements of each of four packs. Two rounds of swaps transpose that, so
 * that the lane with number `lane` among them ends with the whole pack of that number. */
TKI_DEVICE void tki_transpose_pairs(tki_pack &x, int lane) {
    TKI_EACH (round, 2) {
        TKI_EACH (i, TKI_PACK) {
            const int bit = 1 << round;
            if (i & (2 * bit)) continue;
            float &low = x.v[i], &high = x.v[i | (2 * bit)];
            const float taken = __shfl_xor_sync(TKI_ALL_LANES, lane & bit ? low : high, bit);
            low = lane & bit ? taken : low;
            high = lane & bit ? high : taken;
        }
    }
}

/* Writes factor x a team's output to its rows of `view`, in whole packs, 16 x 16 elements a warp at a time. */
template <class Packs, bool OWNS_QUERIES, int STRIPS, int COLUMNS>
TKI_DEVICE void tki_store_tile(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                               tki_fragment<STRIPS, COLUMNS> &out, float factor) {
    const tki_head_rows to = tki_rows_from<OWNS_QUERIES>(args, view, at, at.head, at.first);
    const int lane = (int)(threadIdx.x % 4);
    TKI_EACH (strip, STRIPS)
        TKI_EACH (k, COLUMNS / 16) {
            tki_pack x;
            TKI_EACH (i, TKI_PACK) x.v[i] = out.v[strip][2 * k + i / 2 % 2][i / 4 * 2 + i % 2] * factor;
            tki_transpose_pairs(x, lane);
            const int row = out.row(2 * strip + lane / 2);
            const int column = at.left + 16 * k + lane % 2 * TKI_PACK;
            if (row < to.count && column < to.head_size) tki_store_output<Packs>(to.view, row, column, to.head_size, x);
        }
}

/* A reduce-scatter between two lanes whose numbers differ in `bit`. The lower gets the sum of their `a`, and the higher
 * the sum of their `b`. */
TKI_DEVICE float tki_reduce_scatter_lanes(float a, float b, int bit) {
    return (threadIdx.x & bit ? b : a) + __shfl_xor_sync(TKI_ALL_LANES, threadIdx.x & bit ? a : b, bit);
}

/* If `view` is present, writes factor x the column sums of each warp's 16 rows. A bias takes them for its gradient. */
template <int STRIPS, int COLUMNS>
TKI_DEVICE void tki_store_column_sums(const tki_attention_args &args, const tki_view &view, const tki_owned_rows &at,
                                      tki_fragment<STRIPS, COLUMNS> &out, float factor) {
    static_assert(TKI_SUMMED_POSITIONS == 16 && STRIPS == 1, "a warp's rows make one sum");
    const int lane = (int)(threadIdx.x % TKI_WARP);
    const int rows = (int)args.length - at.first;
    if (COLUMNS > TKI_MAX_SUMMED_HEAD_SIZE || !view.data || out.warp_row() >= rows) return;
    float *to = (float *)view.data + tki_sums_row(&args, at.sample, at.first + out.warp_row()) * view.stride +
                at.head * args.head_size;
    TKI_EACH (k, COLUMNS / 16) {
        float x[4] = {};
        TKI_EACH (r, 2)
            TKI_EACH (c, 4) x[c] += out.row(r) < rows ? out.at(r, 4 * k + c) : 0;
        /* Lanes that are 4, 8 and 16 apart hold the same columns of other rows. */
        const float low = tki_reduce_scatter_lanes(x[0], x[1], 4);
        const float high = tki_reduce_scatter_lanes(x[2], x[3], 4);
        const float half = tki_reduce_scatter_lanes(low, high, 8);
        const float sum = half + __shfl_xor_sync(TKI_ALL_LANES, half, 16);
        const int column = at.left + 16 * k + out.column(lane / 4);
        if (lane < 16 && column < args.head_size) to[column] = sum * factor;
    }
}

/* ---- Masks: causal, sliding-window and block-sparse ---- */

/* The first (x) and the last (y) of the keys that a query sees, or of the queries that see a key, leaving the block
 * mask aside. The first may be negative. */
template <bool QUERY>
TKI_DEVICE int2 tki_visible_range(const tki_attention_args &args, const tki_owned_rows &at, int row) {
    const int last = at.count<!QUERY>() - 1;
    const int behind = (int)args.window - 1;
    if (QUERY) return make_int2(row - behind, args.causal ? min(row, last) : last);
    return make_int2(args.causal ? row : 0, min(row, last - behind) + behind);
}

/* The streamed rows that `rows` own rows need, leaving the block mask aside. The range begins on a whole step. */
template <class Pass>
TKI_DEVICE tki_range tki_streamed_range(const tki_attention_args &args, const tki_owned_rows &at, int rows) {
    enum { STEP = Pass::engine::STEP };
    const int begin = max(0, tki_visible_range<Pass::OWNS_QUERIES>(args, at, at.first).x) / STEP * STEP;
    const bool has_rows = at.first < at.count<Pass::OWNS_QUERIES>();
    const int end = has_rows ? tki_visible_range<Pass::OWNS_QUERIES>(args, at, at.first + rows - 1).y + 1 : 0;
    return {begin, end};
}

/* The first unbroken run of `steps` that the block mask leaves in a streamed head. It is empty if none is left. */
template <class Pass>
TKI_DEVICE tki_range tki_next_steps(const tki_attention_args &args, const tki_owned_rows &at, int rows, int head,
                                    tki_range steps) {
    if (!Pass::engine::has_mask(args)) return steps;
    const tki_mask_side *mask = Pass::OWNS_QUERIES ? &args.mask.by_query : &args.mask.by_key;
    const int query_head = Pass::OWNS_QUERIES ? at.head : head;
    steps = tki_next_allowed(mask, query_head, {at.first, min(at.first + rows, at.count<Pass::OWNS_QUERIES>())}, steps);
    if (steps.begin < steps.end) steps.begin &= -Pass::engine::STEP; /* down to a whole step */
    return steps;
}

/* What the backward passes need to know of a query. The dq pass leaves it in the workspace for the dkv pass. */
struct __align__(16) tki_query_stats {
    float shift; /* -log2 of its softmax's denominator */
    float dy_y;  /* dy . y, which the FlashAttention paper calls D */
    uint64_t dropout_key;
};

/* The index of a query's log_sum, and of its tki_query_stats. */
TKI_DEVICE int64_t tki_query_index(const tki_attention_args &args, const tki_owned_rows &at, int head, int query) {
    return at.row * args.heads + (at.sample * args.heads + head) * at.queries + query;
}

/* A step's streamed rows: keys and values, or else queries, their dy and their tki_query_stats. */
template <class Engine> struct tki_streamed {
    int head, first;
    typename Engine::tile tiles[2];
    const tki_query_stats *queries;
};

/* Bit c is set if a thread's column(c) is less than column(0) + count. */
TKI_DEVICE uint32_t tki_held_below(int count) {
    const int held = count / 8 * 2 + min(count % 8, 2);
    if (count <= 0) return 0;
    return held >= 32 ? ~0U : (1U << held) - 1;
}

/* Takes a bit for each of a thread's columns, and clears those that the block mask hides from the row `own`. The
 * columns lie among the streamed rows from `first`, which is column(0), to `last`. */
TKI_DEVICE uint32_t tki_held_unmasked(const tki_mask_side &mask, int head, int own, int first, int last,
                                      uint32_t held) {
    const uint32_t *row = tki_mask_row(&mask, head, own);
    const int block = (int)mask.block.value;
    uint32_t index = tki_quotient(mask.first_other + first, mask.block);
#pragma unroll 1
    for (int start = (int)(index * block - mask.first_other) - first; start <= last - first; start += block, index++) {
        const bool visible = (row[index / 32] >> (index % 32)) & 1;
        if (!visible) held &= tki_held_below(start) | ~tki_held_below(start + block);
    }
    return held;
}

/* Sets the hidden elements of s[own, streamed] to `masked`. Most steps lie wholly below the diagonal and within the
 * window, which the first and last own rows show, and those return at once. */
template <class Engine, bool OWNS_QUERIES>
TKI_DEVICE void tki_apply_masks(const tki_attention_args &args, typename Engine::scores_type &s,
                                const tki_owned_rows &at, const tki_streamed<Engine> &rows, float masked) {
    const tki_mask_side &blocks = OWNS_QUERIES ? args.mask.by_query : args.mask.by_key;
    const int own = at.first, streamed = rows.first;
    const int last_own = at.count<OWNS_QUERIES>() - 1, last = at.count<!OWNS_QUERIES>() - 1;
    const bool all_seen = !Engine::has_mask(args) &&
                          tki_visible_range<OWNS_QUERIES>(args, at, own + Engine::ROWS - 1).x <= streamed &&
                          tki_visible_range<OWNS_QUERIES>(args, at, own).y >= streamed + Engine::STEP - 1;
    if (__builtin_expect(all_seen, 1)) return;
    TKI_EACH (r, s.HELD_ROWS) {
        const int2 reach = tki_visible_range<OWNS_QUERIES>(args, at, own + s.row(r));
        const int first_held = streamed + s.column(0);
        uint32_t seen = tki_held_below(reach.y + 1 - first_held) & ~tki_held_below(reach.x - first_held);
        if (Engine::has_mask(args))
            seen = tki_held_unmasked(blocks, OWNS_QUERIES ? at.head : rows.head, min(own + s.row(r), last_own),
                                     min(first_held, last), min(streamed + Engine::STEP - 1, last), seen);
        TKI_EACH (c, s.HELD_COLUMNS) s.at(r, c) = seen & (1U << c) ? s.at(r, c) : masked;
    }
}

/* ---- The passes ---- */

enum { TKI_MAX_PASS_OPERANDS = 5 };

/* A pass's operands: its own ones, and then the two that are streamed. */
struct tki_pass_operands {
    tki_view views[TKI_MAX_PASS_OPERANDS];
};

/* y[queries, head] = dropout(softmax(scale q k^T)) v, by the online softmax: whenever a row's maximum rises, its sum
 * and its y so far shrink to match. Keeps the log of each query's denominator for the backward passes. */
template <class Engine> struct tki_y_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = true, OWN_OPERANDS = 1, KEPT_OPERANDS = 1, HELD_ROWS = Engine::output_type::HELD_ROWS };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) { return {{a.q, a.k, a.v}}; }

    typename Engine::tile q;
    typename Engine::output_type y;
    float row_max[HELD_ROWS]; /* of the scores so far, before `scale` */
    float row_sum[HELD_ROWS]; /* each of a row's four threads sums its own columns */
    uint64_t dropout_keys[HELD_ROWS];

    TKI_METHOD void begin(const tki_attention_args &args, const tki_owned_rows &at, const typename Engine::tile *own) {
        q = own[0];
        y = {};
        TKI_EACH (r, HELD_ROWS) {
            row_max[r] = TKI_MASKED_SCORE / 2; /* far above a masked score, whose weight is then 0 */
            row_sum[r] = 0;
            dropout_keys[r] = Engine::has_dropout(args) ? tki_query_key(args, at, at.first + y.row(r)) : 0;
        }
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &keys) {
        const float scale = args.scale * TKI_LOG2_E;
        typename Engine::scores_type p;
        Engine::scores(p, q, keys.tiles[0]);
        Engine::template wait_for<0>(p);
        tki_apply_masks<Engine, true>(args, p, at, keys, TKI_MASKED_SCORE);
        TKI_EACH (r, HELD_ROWS) {
            float largest = row_max[r];
            TKI_EACH (c, p.HELD_COLUMNS) largest = fmaxf(largest, p.at(r, c));
            largest = tki_reduce_lanes<4>(largest, tki_larger());
            const float shrink = tki_exp2((row_max[r] - largest) * scale);
            const float shift = -largest * scale;
            row_max[r] = largest;
            row_sum[r] *= shrink;
            TKI_EACH (c, y.HELD_COLUMNS) y.at(r, c) *= shrink;
            TKI_EACH (c, p.HELD_COLUMNS) {
                p.at(r, c) = tki_exp2(fmaf(p.at(r, c), scale, shift));
                row_sum[r] += p.at(r, c);
            }
        }
        if (Engine::has_dropout(args))
            TKI_EACH (r, HELD_ROWS)
                TKI_EACH (c, p.HELD_COLUMNS)
                    p.at(r, c) *= tki_dropout_factor(args.dropout, dropout_keys[r], keys.first + p.column(c));
        Engine::accumulate(y, p, keys.tiles[1], at.left);
    }

    TKI_METHOD void wait() { Engine::template wait_for<0>(y); }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        TKI_EACH (r, HELD_ROWS) {
            const int query = at.first + y.row(r);
            const float sum = tki_reduce_lanes<4>(row_sum[r], tki_plus());
            const bool sees_no_key = Engine::has_mask(args) && sum == 0;
            const float inverse = sees_no_key ? 0 : __fdividef(1, sum);
            TKI_EACH (c, y.HELD_COLUMNS) y.at(r, c) *= inverse;
            if (query < at.queries && at.left + y.column(0) == 0)
                args.log_sums[tki_query_index(args, at, at.head, query)] =
                    sees_no_key ? TKI_LOG_OF_NOTHING : row_max[r] * args.scale + logf(sum);
        }
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.y, at, y, 1);
    }
};

/* What both backward passes do first in a step. Over [own, streamed] rows, it forms
 *     p = dropout(softmax(scale q k^T))    and    ds = softmax (dropout(dy v^T) - dy . y).
 * The exponentials run while dy v^T does. query(r, c) is the tki_query_stats of an element. */
template <class Engine, bool OWNS_QUERIES, class Query>
TKI_DEVICE void tki_softmax_backward(const tki_attention_args &args, const tki_owned_rows &at,
                                     const typename Engine::tile (&own)[2], const tki_streamed<Engine> &streamed,
                                     typename Engine::scores_type &p, typename Engine::scores_type &ds, Query query) {
    Engine::scores(p, own[0], streamed.tiles[0]);
    Engine::scores(ds, own[1], streamed.tiles[1]);
    Engine::template wait_for<1>(p);
    TKI_EACH (c, p.HELD_COLUMNS)
        TKI_EACH (r, p.HELD_ROWS) p.at(r, c) = tki_exp2(fmaf(p.at(r, c), args.scale * TKI_LOG2_E, query(r, c).shift));
    tki_apply_masks<Engine, OWNS_QUERIES>(args, p, at, streamed, 0);
    Engine::template wait_for<0>(ds);
    if (Engine::has_dropout(args)) {
        TKI_EACH (c, p.HELD_COLUMNS)
            TKI_EACH (r, p.HELD_ROWS) {
                const int key = OWNS_QUERIES ? streamed.first + p.column(c) : at.first + p.row(r);
                const float weight = p.at(r, c);
                p.at(r, c) *= tki_dropout_factor(args.dropout, query(r, c).dropout_key, key);
                ds.at(r, c) = p.at(r, c) * ds.at(r, c) - weight * query(r, c).dy_y;
            }
    } else {
        TKI_EACH (c, p.HELD_COLUMNS)
            TKI_EACH (r, p.HELD_ROWS) ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - query(r, c).dy_y);
    }
}

/* dq[queries, head] = scale ds k. It also computes each tki_query_stats, and so has to run before the dkv pass. */
template <class Engine> struct tki_dq_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = true, OWN_OPERANDS = 3, KEPT_OPERANDS = 2, HELD_ROWS = Engine::output_type::HELD_ROWS };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) {
        return {{a.q, a.dy, a.y, a.k, a.v}};
    }

    typename Engine::tile q_and_dy[2];
    typename Engine::output_type dq;
    tki_query_stats queries[HELD_ROWS];

    TKI_METHOD void begin(const tki_attention_args &args, const tki_owned_rows &at, const typename Engine::tile *own) {
        TKI_EACH (r, HELD_ROWS) {
            const int query = min(at.first + dq.row(r), at.queries - 1);
            queries[r].shift = -TKI_LOG2_E * args.log_sums[tki_query_index(args, at, at.head, query)];
            queries[r].dy_y = 0;
            queries[r].dropout_key = Engine::has_dropout(args) ? tki_query_key(args, at, query) : 0;
        }
        for (int c = (int)(threadIdx.x % 4) * TKI_PACK; c < args.head_size; c += 4 * TKI_PACK)
            TKI_EACH (r, HELD_ROWS) {
                const tki_pack dy = Engine::read(own[1], dq.row(r), c);
                const tki_pack y = Engine::read(own[2], dq.row(r), c);
                TKI_EACH (i, TKI_PACK) queries[r].dy_y += dy.v[i] * y.v[i];
            }
        TKI_EACH (r, HELD_ROWS) queries[r].dy_y = tki_reduce_lanes<4>(queries[r].dy_y, tki_plus());
        q_and_dy[0] = own[0];
        q_and_dy[1] = own[1];
        dq = {};
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &keys) {
        typename Engine::scores_type p, ds;
        tki_softmax_backward<Engine, true>(args, at, q_and_dy, keys, p, ds,
                                           [&](int r, int) -> const tki_query_stats & { return queries[r]; });
        Engine::accumulate(dq, ds, keys.tiles[0], at.left);
    }

    TKI_METHOD void wait() { Engine::template wait_for<0>(dq); }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        TKI_EACH (r, HELD_ROWS)
            if (at.first + dq.row(r) < at.queries && at.left + dq.column(0) == 0)
                ((tki_query_stats *)args.workspace)[tki_query_index(args, at, at.head, at.first + dq.row(r))] =
                    queries[r];
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dq, at, dq, args.scale);
        tki_store_column_sums(args, args.dq_sums, at, dq, args.scale);
    }
};

/* dv[keys, head] = p^T dy and dk[keys, head] = scale ds^T q, summed over the queries of every head that uses this KV
 * head. Its own rows are keys, so the fragments p and ds are already transposed. */
template <class Engine> struct tki_dkv_pass {
    typedef Engine engine;
    enum { OWNS_QUERIES = false, OWN_OPERANDS = 2, KEPT_OPERANDS = 2 };
    static __host__ __device__ tki_pass_operands operands(const tki_attention_args &a) {
        return {{a.k, a.v, a.q, a.dy}};
    }

    typename Engine::tile k_and_v[2];
    typename Engine::output_type dk, dv;

    TKI_METHOD void begin(const tki_attention_args &, const tki_owned_rows &, const typename Engine::tile *own) {
        k_and_v[0] = own[0];
        k_and_v[1] = own[1];
        dv = {};
        dk = {};
    }

    TKI_METHOD void step(const tki_attention_args &args, const tki_owned_rows &at, const tki_streamed<Engine> &rows) {
        typename Engine::scores_type p, ds;
        tki_softmax_backward<Engine, false>(args, at, k_and_v, rows, p, ds, [&](int, int c) -> const tki_query_stats & {
            return rows.queries[p.column(c)];
        });
        Engine::accumulate(dv, p, rows.tiles[1], at.left);
        Engine::accumulate(dk, ds, rows.tiles[0], at.left);
    }

    TKI_METHOD void wait() {
        Engine::template wait_for<0>(dv);
        Engine::template wait_for<0>(dk);
    }

    TKI_METHOD void end(const tki_attention_args &args, const tki_owned_rows &at) {
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dk, at, dk, args.scale);
        tki_store_tile<typename Engine::packs, OWNS_QUERIES>(args, args.dv, at, dv, 1);
        tki_store_column_sums(args, args.dk_sums, at, dk, args.scale);
        tki_store_column_sums(args, args.dv_sums, at, dv, 1);
    }
};
