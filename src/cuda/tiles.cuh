/* Two engines of attention (see passes.cuh) that run on any GPU, and the kernel that they share. tki_tensor_cores uses
 * mma.sync on 16-bit operands, as FlashAttention-2 does. tki_plain_tiles uses fp32 arithmetic, and takes everything
 * else.
 *
 * A block owns one tile, and is usually one team. Where the output would not fit in one team's registers, the block has
 * two teams that share its tiles. Each forms all of the scores, and keeps half of the output's columns.
 *
 * The streamed tiles are double-buffered: the block copies the next step's while it multiplies this step's. Its dynamic
 * shared memory holds the own tiles, and then two stages of streamed ones. */
#pragma once
#include "cuda/passes.cuh"

enum {
    TKI_TILE_STAGES = 2,
    TKI_LEAST_SHARED_BYTES = 99 << 10 /* a block's limit on sm_86, 89 and 120. The other GPUs allow more. */
};

struct tki_tiles_job {
    tki_attention_args args;
    tki_work_items items; /* one for each block. A head has [tiles of rows, parts] of them. */
    tki_divisor parts;    /* the blocks among which a head's columns are split */
};

/* Where a pass's tiles lie in dynamic shared memory, in bytes. If they do not all fit side by side, the stages overlay
 * the own tiles that only `begin` reads. */
template <class Pass> struct tki_tiles_layout {
    enum {
        OWN_TILE = Pass::engine::ROWS * Pass::engine::ROW_BYTES,
        STREAMED_TILE = Pass::engine::STEP * Pass::engine::ROW_BYTES,
        ALL_OWN = Pass::OWN_OPERANDS * OWN_TILE,
        ALL_STAGES = TKI_TILE_STAGES * TKI_STREAMED_OPERANDS * STREAMED_TILE,
        STATS = TKI_TILE_STAGES * Pass::engine::STEP * (int)sizeof(tki_query_stats), /* in static shared memory */
        OVERLAID = ALL_OWN + ALL_STAGES + STATS > TKI_LEAST_SHARED_BYTES,
        FIRST_STAGE = OVERLAID ? Pass::KEPT_OPERANDS * OWN_TILE : ALL_OWN,
        TOTAL = FIRST_STAGE + ALL_STAGES
    };
    static_assert(ALL_OWN <= TOTAL, "the stages must cover the tiles that they overlay");
    static_assert(TOTAL + STATS <= TKI_LEAST_SHARED_BYTES, "the tiles must fit on every GPU");
};

template <class Pass> static __global__ void tki_tiles_kernel(const __grid_constant__ tki_tiles_job job);

/* What the two engines share. Their products have ended when they return, so there is nothing to wait for. */
template <int STRIPS, int STEP_, int COLUMNS_, int TEAMS_ = 1> struct tki_block_engine {
    enum { ROWS = 64 * STRIPS, STEP = STEP_, COLUMNS = COLUMNS_ }; /* COLUMNS is of one team's output */
    enum { TEAMS = TEAMS_, THREADS = TEAMS * TKI_TEAM };           /* of a block */
    typedef tki_fragment<STRIPS, STEP> scores_type;
    typedef tki_fragment<STRIPS, COLUMNS> output_type;

    TKI_DEVICE bool has_dropout(const tki_attention_args &args) { return args.dropout.threshold; }
    TKI_DEVICE bool has_mask(const tki_attention_args &args) { return args.mask.by_query.bits; }
    template <int PENDING, class Fragment> TKI_DEVICE void wait_for(Fragment &) {}

    template <class Pass> static void launch(tki_device *device, const tki_attention_args &args) {
        const int64_t parts = tki_ceil_div(args.head_size, TEAMS * COLUMNS);
        const int64_t tiles = tki_ceil_div(Pass::OWNS_QUERIES ? args.length : tki_key_count(&args), ROWS);
        const tki_tiles_job job = {args, tki_work_items_of<Pass>(device, args, tiles * parts), tki_divisor_of(parts)};
        const tki_grid grid = {"attention", job.items.count, dim3(THREADS), tki_tiles_layout<Pass>::TOTAL};
        tki_launch(device, tki_tiles_kernel<Pass>, grid, job);
    }
};

/* For whole, aligned packs of a 16-bit type, and heads of exactly HEAD columns. A tile is in shared memory. */
template <tk_type TYPE, int HEAD, int STRIPS, int STEP, int TEAMS = 1>
struct tki_tensor_cores : tki_block_engine<STRIPS, STEP, HEAD / TEAMS, TEAMS> {
    /* The eight rows of an ldmatrix are an odd number of 16 bytes apart, so that they lie in different banks. That
     * takes 16 bytes of padding after each row. The widest heads have no room for so much, so their rows are PAIRED: in
     * every 16 rows, row i + 8 directly follows row i, and the padding follows the pair. Either way, 16 rows take
     * 16 PITCH elements. */
    enum { PAIRED = HEAD > 128, PITCH = PAIRED ? HEAD + 4 : HEAD + 8, ROW_BYTES = 2 * PITCH };
    typedef tki_block_engine<STRIPS, STEP, HEAD / TEAMS, TEAMS> base;
    typedef tki_whole_packs<TYPE> packs;
    typedef const uint16_t *tile;

    /* The index in a tile of a row's first element. */
    TKI_DEVICE int start_of(int row) {
        if (!PAIRED) return row * PITCH;
        const int pair = row / 16 * 8 + row % 8;
        return pair * 2 * PITCH + row / 8 % 2 * HEAD;
    }

    /* Starts to copy COUNT rows, a pack a thread in each round. Rows past the last become zeros. */
    template <int COUNT> TKI_DEVICE tile fetch(char *storage, const tki_head_rows &rows) {
        enum { ROW_THREADS = HEAD / TKI_PACK, THREADS = base::THREADS, ROWS_AT_ONCE = THREADS / ROW_THREADS };
        static_assert(THREADS % ROW_THREADS || COUNT % ROWS_AT_ONCE == 0, "a round would pass the last row");
        const int first = (int)(threadIdx.x / ROW_THREADS);
        const int column = (int)(threadIdx.x % ROW_THREADS) * TKI_PACK;
        const uint16_t *start = (const uint16_t *)rows.view.data;
        const uint16_t *from = start + first * rows.view.stride + column;
        TKI_EACH (round, (COUNT + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
            const int row = first + round * ROWS_AT_ONCE;
            if (THREADS % ROW_THREADS == 0 || (first < ROWS_AT_ONCE && row < COUNT))
                tki_copy_async((uint16_t *)storage + start_of(row) + column, row < rows.count ? from : start,
                               row < rows.count);
            from += ROWS_AT_ONCE * rows.view.stride;
        }
        return (tile)storage;
    }

    TKI_DEVICE tki_pack read(tile own, int row, int column) {
        return packs::widen(*(const uint4 *)(own + start_of(row) + column));
    }

    /* d[16, 16] += a[16, 16] b[16, 16], as two products of 8 columns. */
    TKI_DEVICE void multiply(float (*d)[4], const uint32_t a[4], const uint32_t b[4]) {
        TKI_EACH (half, 2) {
            if (TYPE == TK_BF16) {
                tki_mma_bf16(d[half], a, b[2 * half], b[2 * half + 1]);
            } else {
                tki_mma_f16(d[half], a, b[2 * half], b[2 * half + 1]);
            }
        }
    }

    TKI_DEVICE void scores(tki_fragment<STRIPS, STEP> &s, tile own, tile streamed) {
        const int lane = (int)threadIdx.x % TKI_WARP;
        /* Each lane points ldmatrix at one row of one 8 x 8 quarter of a 16 x 16 operand. */
        own += start_of(s.warp_row() + lane % 16) + lane / 16 * 8;
        streamed += start_of(lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 8;
        s = {};
        TKI_EACH (k, HEAD / 16) {
            uint32_t a[STRIPS][4], b[4];
            TKI_EACH (strip, STRIPS) tki_ldmatrix(a[strip], own + 16 * (strip * PITCH + k));
            TKI_EACH (n, STEP / 16) {
                tki_ldmatrix(b, streamed + 16 * (n * PITCH + k));
                TKI_EACH (strip, STRIPS) multiply(&s.v[strip][2 * n], a[strip], b);
            }
        }
    }

    TKI_DEVICE void accumulate(typename base::output_type &out, tki_fragment<STRIPS, STEP> &s, tile streamed,
                               int left) {
        const int lane = (int)threadIdx.x % TKI_WARP;
        streamed += start_of(lane % 16) + lane / 16 * 8;
        if (TEAMS > 1) streamed += left; /* A lone team has the whole head. */
        TKI_EACH (k, STEP / 16) {
            uint32_t a[STRIPS][4], b[4];
            TKI_EACH (strip, STRIPS) s.narrow(TYPE, a[strip], strip, k);
            TKI_EACH (n, base::COLUMNS / 16) {
                tki_ldmatrix_transposed(b, streamed + 16 * (k * PITCH + n));
                TKI_EACH (strip, STRIPS) multiply(&out.v[strip][2 * n], a[strip], b);
            }
        }
    }
};

/* For any type, head size and alignment. Each product stages slices of its operands in shared memory as floats, and a
 * block computes COLUMNS of a head's output. */
struct tki_plain_tiles : tki_block_engine<1, 32, 64> {
    enum { SLICE = 32, ROW_BYTES = 0 }; /* a tile stays in global memory */
    typedef tki_any_packs packs;
    typedef tki_head_rows tile;
    /* The operands of a product. The extra column puts neighbouring rows in different banks. */
    struct work {
        float left[ROWS][SLICE + 1];
        float right[STEP][COLUMNS + 1];
    };

    TKI_DEVICE work &shared() {
        __shared__ work slices;
        return slices;
    }

    template <int COUNT> TKI_DEVICE tile fetch(char *, const tki_head_rows &rows) { return rows; }

    TKI_DEVICE tki_pack read(const tile &rows, int row, int column) {
        return row < rows.count && column < rows.head_size ? tki_load_pack(rows.view, row, column, rows.head_size)
                                                           : tki_pack();
    }

    /* Copies `width` columns of a tile, from column `left` on, to shared memory. */
    template <int COUNT, int PITCH>
    TKI_DEVICE void stage(float (&to)[COUNT][PITCH], const tile &rows, int left, int width) {
        for (int piece = (int)threadIdx.x; piece < COUNT * width / TKI_PACK; piece += TKI_TEAM) {
            const int row = piece / (width / TKI_PACK);
            const int column = piece % (width / TKI_PACK) * TKI_PACK;
            const tki_pack x = read(rows, row, left + column);
            TKI_EACH (i, TKI_PACK) to[row][column + i] = x.v[i];
        }
    }

    /* Adds one outer product to a thread's sums. `left` points to the factor of its first row. `right` points to that
     * of its first column, and the factors of neighbouring columns are `step` floats apart. */
    template <int COUNT>
    TKI_DEVICE void add_product(tki_fragment<1, COUNT> &sums, const float *left, const float *right, int step) {
        const float upper = left[0], lower = left[8 * (SLICE + 1)];
        TKI_EACH (i, COUNT / 8) {
            const float even = right[8 * i * step], odd = right[(8 * i + 1) * step];
            float(&to)[4] = sums.v[0][i];
            to[0] += upper * even;
            to[1] += upper * odd;
            to[2] += lower * even;
            to[3] += lower * odd;
        }
    }

    TKI_DEVICE void scores(scores_type &s, const tile &own, const tile &streamed) {
        work &w = shared();
        scores_type sums = {};
        for (int left = 0; left < own.head_size; left += SLICE) {
            __syncthreads();
            stage(w.left, own, left, SLICE);
            stage(w.right, streamed, left, SLICE);
            __syncthreads();
            for (int k = 0; k < SLICE && left + k < own.head_size; k++)
                add_product(sums, &w.left[s.row(0)][k], &w.right[s.column(0)][k], COLUMNS + 1);
        }
        s = sums;
    }

    TKI_DEVICE void accumulate(output_type &out, scores_type &s, const tile &streamed, int left) {
        work &w = shared();
        __syncthreads();
        TKI_EACH (r, s.HELD_ROWS)
            TKI_EACH (c, s.HELD_COLUMNS) w.left[s.row(r)][s.column(c)] = s.at(r, c);
        stage(w.right, streamed, left, COLUMNS);
        __syncthreads();
        output_type sums = out;
        for (int k = 0; k < STEP && k < streamed.count; k++)
            add_product(sums, &w.left[out.row(0)][k], &w.right[k][out.column(0)], 1);
        out = sums;
    }
};

/* This block's tile, and this team's columns of it. Under a causal mask the last queries and the first keys have the
 * most work, so they go first. */
template <class Pass> TKI_DEVICE tki_owned_rows tki_owned_rows_of(const tki_tiles_job &job) {
    typedef typename Pass::engine Engine;
    const unsigned rising = tki_remainder(blockIdx.x, job.items.per_head);
    const unsigned item = Pass::OWNS_QUERIES ? job.items.per_head.value - 1 - rising : rising;
    tki_owned_rows at = job.items.head_of<Pass>(job.args, blockIdx.x);
    if (job.args.sequences) {
        const tki_sequence sequence = job.args.sequences[at.sample];
        at.sample = 0;
        at.row = sequence.row;
        at.queries = sequence.length;
        at.dropout_sample = sequence.sample;
        at.dropout_query = sequence.index;
    }
    at.keys = at.queries + (int)job.args.extra_keys;
    at.first = (int)tki_quotient(item, job.parts) * Engine::ROWS;
    at.left = (int)tki_remainder(item, job.parts) * Engine::TEAMS * Engine::COLUMNS;
    if (Engine::TEAMS > 1) at.left += (int)(threadIdx.x / TKI_TEAM) * Engine::COLUMNS;
    return at;
}

/* Runs a pass over one tile.
 * Asking for two teams on a multiprocessor leaves a thread all 255 registers, so the compiler spills none. */
template <class Pass>
static __global__ void __launch_bounds__(Pass::engine::THREADS, 2 / Pass::engine::TEAMS)
    tki_tiles_kernel(const __grid_constant__ tki_tiles_job job) {
    typedef typename Pass::engine Engine;
    typedef tki_tiles_layout<Pass> Layout;
    const tki_attention_args &args = job.args;
    TKI_DYNAMIC_SHARED(memory);
    __shared__ tki_query_stats queries[TKI_TILE_STAGES][Pass::OWNS_QUERIES ? 1 : Engine::STEP];
    const tki_pass_operands operands = Pass::operands(args);
    const tki_owned_rows at = tki_owned_rows_of<Pass>(job);
    if (at.first >= at.count<Pass::OWNS_QUERIES>()) return; /* The grid has the longest sequence's tiles for each. */
    const tki_range range = tki_streamed_range<Pass>(args, at, Engine::ROWS);

    /* Starts to copy one step's rows into a stage. */
    const auto fetch = [&](int stage, int head, int first) {
        tki_streamed<Engine> rows = {head, first, {}, queries[stage]};
        TKI_EACH (i, TKI_STREAMED_OPERANDS) {
            char *to = memory + Layout::FIRST_STAGE + (TKI_STREAMED_OPERANDS * stage + i) * Layout::STREAMED_TILE;
            rows.tiles[i] = Engine::template fetch<Engine::STEP>(
                to, tki_rows_from<!Pass::OWNS_QUERIES>(args, operands.views[Pass::OWN_OPERANDS + i], at, head, first));
        }
        const int query = first + (int)threadIdx.x;
        if (!Pass::OWNS_QUERIES && threadIdx.x < Engine::STEP) {
            const bool exists = query < at.queries;
            const int64_t index = tki_query_index(args, at, head, exists ? query : 0);
            tki_copy_async(&queries[stage][threadIdx.x], (tki_query_stats *)args.workspace + index, exists);
        }
        return rows;
    };

    typename Engine::tile own[Pass::OWN_OPERANDS];
    TKI_EACH (i, Pass::OWN_OPERANDS)
        own[i] = Engine::template fetch<Engine::ROWS>(
            memory + i * Layout::OWN_TILE,
            tki_rows_from<Pass::OWNS_QUERIES>(args, operands.views[i], at, at.head, at.first));

    /* Finds the next step, and fetches it as `next`. `steps` is what is left of a run of steps in `head`. Once there
     * are no more, `head` is at.end_head. */
    int head = at.first_head;
    tki_range steps = {range.begin, range.begin};
    tki_streamed<Engine> next = {};
    const auto fetch_next = [&](int stage) {
        while (steps.begin >= steps.end && head < at.end_head) {
            if (steps.begin >= range.end) {
                head++;
                steps.begin = range.begin;
            }
            if (head < at.end_head)
                steps = tki_next_steps<Pass>(args, at, Engine::ROWS, head, {steps.begin, range.end});
        }
        if (head < at.end_head) next = fetch(stage, head, steps.begin);
        steps.begin += Engine::STEP;
    };

    /* The first step's rows arrive together with the own rows, unless they have to wait for the room. */
    if (!Layout::OVERLAID) fetch_next(0);
    tki_copy_wait();
    __syncthreads();
    Pass pass;
    pass.begin(args, at, own);
    if (Layout::OVERLAID) {
        __syncthreads();
        fetch_next(0);
        tki_copy_wait();
        __syncthreads();
    }
    for (int stage = 1; head < at.end_head; stage ^= 1) {
        const tki_streamed<Engine> now = next;
        fetch_next(stage);
        pass.step(args, at, now);
        tki_copy_wait();
        __syncthreads();
    }
    pass.end(args, at);
}
