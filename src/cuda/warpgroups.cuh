/* Hopper's engine of attention (see passes.cuh), and its kernel, which is warp-specialized as in FlashAttention-3.
 *
 * The kernel is persistent: a block stays on its multiprocessor and works through its share of the tiles. It has three
 * warpgroups. The first is the producer, which only starts TMA copies, as far ahead as shared memory allows. The other
 * two are the consumers, or teams. They own 64 rows of a tile each and share the streamed rows. They run freely, so
 * that one can have the tensor cores while the other is in its softmax.
 *
 * The producer and the consumers meet only at the barriers of tki_ring_barriers. They walk the same tiles and steps in
 * the same order, by tki_each_tile and tki_each_run, so no message has to say what a slot holds. */
#pragma once
#include "cuda/hopper.cuh"
#include "cuda/passes.cuh"

/* A tile in shared memory is made of panels of 64 columns, in TMA's 128-byte swizzle. */
enum { TKI_PANEL = 64, TKI_PANEL_ROW_BYTES = 128, TKI_PANEL_ALIGNMENT = 1024 };

enum {
    TKI_TEAMS = 2,
    TKI_HOPPER_SHARED_BYTES = 227 << 10, /* a block's limit */
    TKI_HOPPER_TILE_BYTES = 225 << 10,   /* the bytes of shared memory for tiles */
    TKI_DOUBLED_OWN_BYTES = 72 << 10,    /* the teams' own tiles are double-buffered if one set takes at most this */
    TKI_MAX_STEP_SLOTS = 8,
    TKI_PRODUCER_REGISTERS = 40, /* of a thread. The three warpgroups together nearly fill the 65536. */
    TKI_CONSUMER_REGISTERS = 232
};

TKI_DEVICE void tki_arrive_as_warp(uint64_t *barrier) {
    __syncwarp();
    if (threadIdx.x % TKI_WARP == 0) tki_barrier_arrive(barrier);
}

/* A place in a ring of slots. The producer and each consumer keep their own. */
struct tki_ring_cursor {
    int slot;
    int parity; /* flips with each trip round the ring */
};

/* The barriers of a ring of slots in shared memory, which one thread fills and some warps read, in order. */
template <int SLOTS> struct tki_ring_barriers {
    uint64_t filled[SLOTS]; /* a phase ends when the slot's copies have arrived */
    uint64_t used[SLOTS];   /* a phase ends when every reading warp has released the slot */

    TKI_METHOD void init(int warps) {
        TKI_EACH (i, SLOTS) {
            tki_barrier_init(&filled[i], 1);
            tki_barrier_init(&used[i], warps);
        }
    }

    TKI_DEVICE void advance(tki_ring_cursor &cursor) {
        cursor.slot++;
        if (cursor.slot == SLOTS) cursor = {0, cursor.parity ^ 1};
    }

    /* Waits for the slot to be free, and returns the barrier for the copies that fill it. */
    TKI_METHOD uint64_t *claim(const tki_ring_cursor &cursor, int bytes) {
        tki_barrier_wait(&used[cursor.slot], cursor.parity ^ 1);
        tki_barrier_expect(&filled[cursor.slot], bytes);
        return &filled[cursor.slot];
    }

    TKI_METHOD void await(const tki_ring_cursor &cursor) { tki_barrier_wait(&filled[cursor.slot], cursor.parity); }

    TKI_METHOD void release(tki_ring_cursor &cursor) {
        tki_arrive_as_warp(&used[cursor.slot]);
        advance(cursor);
    }
};

struct tki_warpgroups_job {
    CUtensorMap operands[TKI_MAX_PASS_OPERANDS]; /* each has the axes column, row, head and sample */
    CUtensorMap queries;                         /* likewise, for the dkv pass: a row is one tki_query_stats */
    tki_attention_args args;
    /* An item is two tiles of a head, one from each end, so that under a causal mask all items are equal work. */
    tki_work_items pairs;
};

template <class Pass> static __global__ void tki_warpgroups_kernel(const __grid_constant__ tki_warpgroups_job job);

/* A tensor of 16-bit elements, by column, row, head and sample, and the box of it that one copy takes. */
struct tki_boxed_tensor {
    void *data;
    cuuint64_t columns, rows, heads, samples;
    cuuint64_t row_bytes, head_bytes, sample_bytes; /* the strides */
    cuuint32_t box_columns, box_rows;
};

/* Describes a tensor to TMA. A box that is a panel wide is swizzled. */
static void tki_encode_tensor_map(tki_device *device, CUtensorMap *map, const tki_boxed_tensor &tensor) {
    enum { AXES = 4 };
    const cuuint64_t sizes[AXES] = {tensor.columns, tensor.rows, tensor.heads, tensor.samples};
    const cuuint64_t strides[AXES - 1] = {tensor.row_bytes, tensor.head_bytes, tensor.sample_bytes};
    const cuuint32_t box[AXES] = {tensor.box_columns, tensor.box_rows, 1, 1};
    const cuuint32_t steps[AXES] = {1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle =
        tensor.box_columns == TKI_PANEL ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
    const auto encode = (decltype(&cuTensorMapEncodeTiled))tki_cuda_of(device)->encode_tensor_map;
    const CUresult status = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, AXES, tensor.data, sizes, strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status == CUDA_SUCCESS) return;
    device->broken = true;
    tki_fail_as(device->env, TK_ERROR_DEVICE, "CUDA failed in cuTensorMapEncodeTiled: error %d", (int)status);
}

/* Each has kernels of its own, so that the commoner ones pay nothing for the others. The last may have dropout too. */
enum tki_extras { TKI_NO_EXTRAS, TKI_WITH_DROPOUT, TKI_WITH_MASK };

/* The engine, for whole, aligned packs of a 16-bit type. A head of fewer than HEAD columns is padded with zeros. */
template <tk_type TYPE, int HEAD, int STEP_, tki_extras EXTRAS> struct tki_warpgroups {
    enum { ROWS = 64, STEP = STEP_, PANELS = HEAD / TKI_PANEL };
    typedef tki_fragment<1, STEP> scores_type;
    typedef tki_fragment<1, HEAD> output_type;
    typedef tki_whole_packs<TYPE> packs;
    typedef const char *tile; /* [PANELS] panels, as tki_wgmma takes them */

    TKI_DEVICE bool has_mask(const tki_attention_args &) { return EXTRAS == TKI_WITH_MASK; }
    TKI_DEVICE bool has_dropout(const tki_attention_args &args) {
        return EXTRAS == TKI_WITH_DROPOUT || (has_mask(args) && args.dropout.threshold);
    }

    /* The byte offset of the pack at [row, column] in a tile of `rows` rows. The xor is the swizzle. */
    TKI_DEVICE int offset(int rows, int row, int column) {
        return (column / TKI_PANEL * rows + row) * TKI_PANEL_ROW_BYTES + ((column / TKI_PACK ^ row) & 7) * 16;
    }

    /* A tile's address as a wgmma descriptor holds it: 18 bits, of which the lowest four are left out. */
    TKI_DEVICE uint32_t operand_of(tile rows) { return tki_shared_address(rows) % (1 << 18) / 16; }

    TKI_DEVICE tki_pack read(tile own, int row, int column) {
        return packs::widen(*(const uint4 *)(own + offset(ROWS, row, column)));
    }

    /* wgmma writes registers behind the compiler's back, so their other uses must not move across its fences. */
    template <class Fragment> TKI_DEVICE void pin(Fragment &x) {
        TKI_EACH (r, x.HELD_ROWS)
            TKI_EACH (c, x.HELD_COLUMNS) tki_pin(x.at(r, c));
    }

    TKI_DEVICE void scores(scores_type &s, tile own, tile streamed) {
        const uint32_t a = operand_of(own), b = operand_of(streamed);
        tki_wgmma_begin();
        /* The product of the first 16 columns overwrites s, and the others add to it. */
        tki_wgmma_transposed<TYPE == TK_BF16, STEP, false>(s.v[0], a, b);
        TKI_EACH (k, HEAD / 16)
            if (k)
                tki_wgmma_transposed<TYPE == TK_BF16, STEP, true>(s.v[0], a + offset(ROWS, 0, 16 * k) / 16,
                                                                  b + offset(STEP, 0, 16 * k) / 16);
        tki_wgmma_commit();
    }

    TKI_DEVICE void accumulate(output_type &out, scores_type &s, tile streamed, int) {
        const uint32_t operand = operand_of(streamed);
        uint32_t a[STEP / 16][4];
        TKI_EACH (k, STEP / 16) s.narrow(TYPE, a[k], 0, k);
        TKI_EACH (i, STEP / 4) tki_pin(a[i / 4][i % 4]);
        /* Without this, the branch around dropout lets the compiler move the rescaling of `out` past the fence. */
        if (EXTRAS == TKI_WITH_MASK) pin(out);
        tki_wgmma_begin();
        TKI_EACH (k, STEP / 16)
            TKI_EACH (n, PANELS)
                tki_wgmma<TYPE == TK_BF16>(&out.v[0][8 * n], a[k], operand + offset(STEP, 16 * k, TKI_PANEL * n) / 16);
        tki_wgmma_commit();
    }

    template <int PENDING, class Fragment> TKI_DEVICE void wait_for(Fragment &x) {
        tki_wgmma_wait<PENDING>();
        pin(x);
    }

    template <class Pass> static void launch(tki_device *device, const tki_attention_args &args);
};

/* A block's shared memory. */
template <class Pass> struct tki_warpgroups_storage {
    typedef typename Pass::engine Engine;
    typedef char own_tiles[Pass::OWN_OPERANDS][Engine::PANELS][Engine::ROWS * TKI_PANEL_ROW_BYTES];
    struct alignas(TKI_PANEL_ALIGNMENT) step_tiles {
        char tiles[2][Engine::PANELS][Engine::STEP * TKI_PANEL_ROW_BYTES];
    };
    enum {
        STEP_QUERIES = Pass::OWNS_QUERIES ? 0 : Engine::STEP,
        STEP_BYTES = sizeof(step_tiles) + STEP_QUERIES * sizeof(tki_query_stats),
        OWN_SLOTS = TKI_TEAMS * sizeof(own_tiles) <= TKI_DOUBLED_OWN_BYTES ? 2 : 1,
        FITTING = (TKI_HOPPER_TILE_BYTES - TKI_TEAMS * OWN_SLOTS * sizeof(own_tiles)) / STEP_BYTES,
        SLOTS = (int)FITTING < TKI_MAX_STEP_SLOTS ? (int)FITTING : (int)TKI_MAX_STEP_SLOTS
    };

    own_tiles own[TKI_TEAMS][OWN_SLOTS];
    step_tiles steps[SLOTS];
    tki_query_stats queries[SLOTS][Pass::OWNS_QUERIES ? 1 : Engine::STEP]; /* a box goes to a multiple of 128 bytes */
    tki_ring_barriers<OWN_SLOTS> own_rings[TKI_TEAMS];
    tki_ring_barriers<SLOTS> ring;
};

/* Calls visit(the tile, the team's rows in it) for each of the block's tiles.
 *
 * The block takes every gridDim.x-th pair. n is twice the pair's number, plus 0 for its late tile and 1 for its early
 * one. The teams swap halves between the two, which evens out their work too. */
template <class Pass, class Visit> TKI_DEVICE void tki_each_tile(const tki_warpgroups_job &job, int team, Visit visit) {
    enum { ROWS = Pass::engine::ROWS };
    const unsigned tiles = ((unsigned)job.args.length + TKI_TEAMS * ROWS - 1) / (TKI_TEAMS * ROWS);
#pragma unroll 1
    for (unsigned n = 2 * blockIdx.x; n < 2 * (unsigned)job.pairs.count; n += n % 2 ? 2 * gridDim.x - 1 : 1) {
        const unsigned pair = tki_remainder(n / 2, job.pairs.per_head);
        if (n % 2 && 2 * pair + 1 == tiles) continue; /* the middle tile has no partner */
        tki_owned_rows tile = job.pairs.head_of<Pass>(job.args, n / 2);
        tki_owned_rows own = tile;
        tile.first = (int)(n % 2 ? pair : tiles - 1 - pair) * TKI_TEAMS * ROWS;
        own.first = tile.first + (n % 2 ? TKI_TEAMS - 1 - team : team) * ROWS;
        visit(tile, own);
    }
}

/* The producer's thread for one team: copies that team's own rows of each tile. */
template <class Pass>
TKI_DEVICE void tki_copy_own_tiles(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage, int team) {
    tki_ring_cursor cursor = {};
    tki_each_tile<Pass>(job, team, [&](const tki_owned_rows &, const tki_owned_rows &at) {
        uint64_t *barrier = storage.own_rings[team].claim(cursor, sizeof storage.own[team][0]);
        TKI_EACH (i, Pass::OWN_OPERANDS)
            TKI_EACH (panel, Pass::engine::PANELS)
                tki_copy_box(storage.own[team][cursor.slot][i][panel], &job.operands[i],
                             make_int4(panel * TKI_PANEL, at.first, at.head, at.sample), barrier);
        storage.own_rings[team].advance(cursor);
    });
}

/* Calls visit(streamed head, steps) for each unbroken run of a tile's steps. */
template <class Pass, class Visit>
TKI_DEVICE void tki_each_run(const tki_attention_args &args, const tki_owned_rows &tile, Visit visit) {
    enum { ROWS = TKI_TEAMS * Pass::engine::ROWS, STEP = Pass::engine::STEP };
    const tki_range range = tki_streamed_range<Pass>(args, tile, ROWS);
    for (int head = tile.first_head; head < tile.end_head; head++) {
        int from = range.begin;
        do {
            const tki_range steps = tki_next_steps<Pass>(args, tile, ROWS, head, {from, range.end});
            visit(head, steps);
            from = (steps.end + STEP - 1) & -STEP; /* up to a whole step */
        } while (Pass::engine::has_mask(args) && from < range.end);
    }
}

/* The producer's thread for the streamed rows: copies every step of each tile, for both teams. */
template <class Pass>
TKI_DEVICE void tki_copy_steps(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage) {
    typedef typename Pass::engine Engine;
    tki_ring_cursor cursor = {};
    tki_each_tile<Pass>(job, 0, [&](const tki_owned_rows &tile, const tki_owned_rows &) {
        tki_each_run<Pass>(job.args, tile, [&](int head, tki_range steps) {
#pragma unroll 1
            for (int first = steps.begin; first < steps.end; first += Engine::STEP, storage.ring.advance(cursor)) {
                uint64_t *barrier = storage.ring.claim(cursor, storage.STEP_BYTES);
                TKI_EACH (i, TKI_STREAMED_OPERANDS)
                    TKI_EACH (panel, Engine::PANELS)
                        tki_copy_box(storage.steps[cursor.slot].tiles[i][panel], &job.operands[Pass::OWN_OPERANDS + i],
                                     make_int4(panel * TKI_PANEL, first, head, tile.sample), barrier);
                if (!Pass::OWNS_QUERIES)
                    tki_copy_box(storage.queries[cursor.slot], &job.queries, make_int4(0, first, head, tile.sample),
                                 barrier);
            }
        });
    });
}

/* A consumer's place in the ring of steps, which it keeps from one tile to the next. */
template <class Pass> struct tki_consumer {
    typedef typename Pass::engine Engine;
    tki_warpgroups_storage<Pass> &storage;
    tki_ring_cursor next;

    /* Releases each of `all` steps, since the other team may need them, but computes only those within `own`. */
    TKI_METHOD void take_steps(Pass &pass, const tki_attention_args &args, const tki_owned_rows &at, int head,
                               tki_range all, tki_range own) {
#pragma unroll 1
        for (int first = all.begin; first < all.end; first += Engine::STEP) {
            storage.ring.await(next);
            const auto &tiles = storage.steps[next.slot].tiles;
            if (first >= own.begin && first < own.end) {
                pass.step(args, at, {head, first, {tiles[0][0], tiles[1][0]}, storage.queries[next.slot]});
                pass.wait();
            }
            storage.ring.release(next);
        }
    }
};

/* A consumer: runs the pass over the team's rows of each tile. */
template <class Pass>
TKI_DEVICE void tki_run_consumer(const tki_warpgroups_job &job, tki_warpgroups_storage<Pass> &storage, int team) {
    const tki_attention_args &args = job.args;
    tki_consumer<Pass> worker = {storage, {}};
    tki_ring_cursor own_cursor = {};
    tki_each_tile<Pass>(job, team, [&](const tki_owned_rows &tile, const tki_owned_rows &at) {
        const tki_range reached = tki_streamed_range<Pass>(args, at, Pass::engine::ROWS);
        const char *own[Pass::OWN_OPERANDS];
        TKI_EACH (i, Pass::OWN_OPERANDS) own[i] = storage.own[team][own_cursor.slot][i][0];
        Pass pass;
        storage.own_rings[team].await(own_cursor);
        pass.begin(args, at, own);
        tki_each_run<Pass>(args, tile,
                           [&](int head, tki_range steps) { worker.take_steps(pass, args, at, head, steps, reached); });
        storage.own_rings[team].release(own_cursor);
        pass.end(args, at);
    });
}

/* Runs a pass. Built for any architecture but sm_90a it is empty, and is never launched. */
template <class Pass>
static __global__ void __launch_bounds__((TKI_TEAMS + 1) * TKI_TEAM, 1)
    tki_warpgroups_kernel(const __grid_constant__ tki_warpgroups_job job) {
#if TKI_HAS_HOPPER
    TKI_DYNAMIC_SHARED(memory);
    const uint32_t padding = (0 - tki_shared_address(memory)) % TKI_PANEL_ALIGNMENT;
    auto &storage = *(tki_warpgroups_storage<Pass> *)(memory + padding);
    /* The shuffle tells the compiler that this is the same in all lanes. */
    const int warp = __shfl_sync(TKI_ALL_LANES, (int)(threadIdx.x / TKI_WARP), 0);
    if (threadIdx.x == 0) {
        storage.ring.init(TKI_TEAM_WARPS * TKI_TEAMS);
        TKI_EACH (team, TKI_TEAMS) storage.own_rings[team].init(TKI_TEAM_WARPS);
    }
    __syncthreads();
    if (warp < TKI_TEAM_WARPS) {
        /* The producer has a thread for each ring, in warps of their own so that none holds up another. */
        tki_lower_registers<TKI_PRODUCER_REGISTERS>();
        if (threadIdx.x % TKI_WARP == 0 && warp < TKI_TEAMS) tki_copy_own_tiles(job, storage, warp);
        if (threadIdx.x == (TKI_TEAM_WARPS - 1) * TKI_WARP) tki_copy_steps(job, storage);
    } else {
        tki_raise_registers<TKI_CONSUMER_REGISTERS>();
        tki_run_consumer(job, storage, warp / TKI_TEAM_WARPS - 1);
    }
#else
    (void)job;
#endif
}

/* An operand [samples x length, heads x head_size], in boxes of a panel's width. */
static tki_boxed_tensor tki_boxed_operand(const tki_attention_args &args, tki_view view, int64_t heads, int box_rows) {
    tki_boxed_tensor tensor = {};
    tensor.data = view.data;
    tensor.columns = args.head_size;
    tensor.rows = args.length;
    tensor.heads = heads;
    tensor.samples = args.samples;
    tensor.row_bytes = view.stride * sizeof(uint16_t);
    tensor.head_bytes = args.head_size * sizeof(uint16_t);
    tensor.sample_bytes = tensor.row_bytes * args.length;
    tensor.box_columns = TKI_PANEL;
    tensor.box_rows = box_rows;
    return tensor;
}

/* The workspace, which holds tki_query_stats[samples, heads, length]. */
static tki_boxed_tensor tki_boxed_queries(const tki_attention_args &args, int box_rows) {
    tki_boxed_tensor tensor = {};
    tensor.data = args.workspace;
    tensor.columns = sizeof(tki_query_stats) / sizeof(uint16_t);
    tensor.rows = args.length;
    tensor.heads = args.heads;
    tensor.samples = args.samples;
    tensor.row_bytes = sizeof(tki_query_stats);
    tensor.head_bytes = tensor.row_bytes * args.length;
    tensor.sample_bytes = tensor.head_bytes * args.heads;
    tensor.box_columns = (cuuint32_t)tensor.columns;
    tensor.box_rows = box_rows;
    return tensor;
}

template <tk_type TYPE, int HEAD, int STEP, tki_extras EXTRAS>
template <class Pass>
void tki_warpgroups<TYPE, HEAD, STEP, EXTRAS>::launch(tki_device *device, const tki_attention_args &args) {
    tki_warpgroups_job job = {};
    job.args = args;
    job.pairs = tki_work_items_of<Pass>(device, args, tki_ceil_div(args.length, 2 * TKI_TEAMS * ROWS));
    if (!tki_cuda_enter(device)) return;

    const tki_pass_operands operands = Pass::operands(args);
    const int64_t own_heads = Pass::OWNS_QUERIES ? args.heads : args.kv_heads;
    const int64_t streamed_heads = Pass::OWNS_QUERIES ? args.kv_heads : args.heads;
    for (int i = 0; i < Pass::OWN_OPERANDS; i++)
        tki_encode_tensor_map(device, &job.operands[i], tki_boxed_operand(args, operands.views[i], own_heads, ROWS));
    for (int i = Pass::OWN_OPERANDS; i < Pass::OWN_OPERANDS + TKI_STREAMED_OPERANDS; i++)
        tki_encode_tensor_map(device, &job.operands[i],
                              tki_boxed_operand(args, operands.views[i], streamed_heads, STEP));
    if (!Pass::OWNS_QUERIES) tki_encode_tensor_map(device, &job.queries, tki_boxed_queries(args, STEP));

    constexpr int shared_bytes = (int)sizeof(tki_warpgroups_storage<Pass>) + TKI_PANEL_ALIGNMENT;
    static_assert(shared_bytes <= TKI_HOPPER_SHARED_BYTES, "the tiles must fit on Hopper");
    const tki_grid grid = {"attention", tki_min(job.pairs.count, tki_cuda_of(device)->multiprocessors),
                           dim3((TKI_TEAMS + 1) * TKI_TEAM), shared_bytes};
    tki_launch(device, tki_warpgroups_kernel<Pass>, grid, job);
}
