/* Map, column sums, and the embedding with its gradient. */
#include "cuda/elementwise.cuh"

enum {
    TKI_MAP_ROWS = 2,     /* that a thread takes at a time */
    TKI_MAP_BLOCKS = 1056 /* about as many as a map with sums launches: two waves of an H100 */
};

struct tki_map_job {
    tki_map_args args;
    tki_lookup lookup;  /* says which row of x each row reads. If its `positions` is 0, each reads its own. */
    int64_t piece_rows; /* the rows of a block */
    unsigned across;    /* the blocks that lie side by side in those rows */
};

/* out[rows, columns] = epilogue(scale x), and workspace[piece, columns] = the sum of those over a piece's rows. A block
 * has one piece, and a pack of columns for each threadIdx.x. With ONLY_SUMS the epilogue is empty and has no output. */
template <class Packs, bool ONLY_SUMS>
static __global__ void __launch_bounds__(TKI_BLOCK, TKI_ONE_ON_SM_120_ELSE(TKI_THREE_FROM_SM_100_ON))
    tki_map_kernel(const tki_map_job job) {
    enum { AT_ONCE = ONLY_SUMS || Packs::AT_ONCE == 1 ? (int)Packs::AT_ONCE : (int)TKI_MAP_ROWS };
    const tki_map_args &args = job.args;
    const int64_t piece = blockIdx.x / job.across;
    const int64_t left = (int64_t)(blockIdx.x % job.across) * blockDim.x * TKI_PACK;
    const int64_t column = left + threadIdx.x * TKI_PACK;
    /* A thread past the last column has no rows, but stays for the barriers of the sum. */
    const int64_t end = column < args.columns ? tki_min(args.rows, (piece + 1) * job.piece_rows) : 0;
    tki_pack sums = {};
    for (int64_t top = piece * job.piece_rows + threadIdx.y * AT_ONCE; top < end; top += blockDim.y * AT_ONCE) {
        typename Packs::stored loaded[AT_ONCE] = {};
        tki_epilogue_inputs<Packs> inputs[AT_ONCE];
        TKI_EACH (r, AT_ONCE) {
            const int64_t row = tki_min(top + r, end - 1);
            const int64_t source = !ONLY_SUMS && job.lookup.positions ? tki_look_up(&job.lookup, row) : row;
            if (ONLY_SUMS || (args.x.data && source >= 0))
                loaded[r] = Packs::load(args.x, source, column, args.columns);
            if (!ONLY_SUMS) inputs[r] = tki_load_epilogue_inputs<Packs>(args.then, row, column, args.columns);
        }
        TKI_EACH (r, AT_ONCE) {
            tki_pack x = Packs::widen(loaded[r]);
            TKI_EACH (i, TKI_PACK) x.v[i] *= args.scale;
            if (top + r < end)
                tki_add_pack(
                    sums, ONLY_SUMS ? x : tki_apply_epilogue(args.then, top + r, column, args.columns, x, inputs[r]));
        }
    }
    if (args.column_sums.data)
        tki_reduce_columns(sums, args.workspace + piece * args.columns + left, args.columns - left, false);
}

/* out[part][columns] = the sum of pieces[:, part, columns]. A block has one pack of one part, so that even a narrow
 * output makes many blocks. */
static __global__ void __launch_bounds__(TKI_BLOCK) tki_sum_pieces_kernel(const tki_sum_job job) {
    __shared__ tki_pack of_warps[TKI_WARPS];
    const int64_t part = blockIdx.x % (unsigned)job.parts;
    const int64_t column = (int64_t)(blockIdx.x / (unsigned)job.parts) * TKI_PACK;
    /* This is job.out[part]. A variable index or a named reference would make nvcc copy the job to local memory. */
    const tki_view out = part == 2 ? job.out[2] : (part ? job.out[1] : job.out[0]);
    if (!out.data) return;
    tki_pack sums = {};
    for (int64_t piece = threadIdx.x; piece < job.count; piece += blockDim.x)
        tki_add_pack(sums, tki_load_floats(job.pieces + (piece * job.parts + part) * job.columns + column,
                                           job.columns - column));
    TKI_EACH (i, TKI_PACK) sums.v[i] = tki_reduce_lanes<TKI_WARP>(sums.v[i], tki_plus());
    if (threadIdx.x % TKI_WARP == 0) of_warps[threadIdx.x / TKI_WARP] = sums;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (unsigned warp = 1; warp < blockDim.x / TKI_WARP; warp++) tki_add_pack(sums, of_warps[warp]);
    tki_store_output(out, 0, column, job.columns, sums);
}

void tki_cuda_sum_pieces(tki_device *device, const tki_sum_job &job) {
    const dim3 threads((unsigned)tki_min(tki_round_up(job.count, TKI_WARP), TKI_BLOCK));
    const tki_grid grid = {"sum_pieces", job.parts * tki_ceil_div(job.columns, TKI_PACK), threads, 0};
    if (job.out[0].data || job.out[1].data || job.out[2].data) tki_launch(device, tki_sum_pieces_kernel, grid, job);
}

/* The map kernel, reading x through a lookup if there is one. */
static void tki_cuda_map_rows(tki_device *device, const tki_map_args &args, tki_lookup lookup) {
    const tki_epilogue &then = args.then;
    const bool sums = args.column_sums.data;
    const bool only_sums = args.x.data && !then.out.data && !then.bias.data && !then.residual.data &&
                           !then.save_z.data && !then.activation && !then.dropout.threshold;
    const dim3 threads = sums || args.rows >= TKI_WARPS ? dim3(TKI_WARP, TKI_WARPS) : dim3(TKI_BLOCK);
    const int64_t across = tki_ceil_div(args.columns, (int64_t)threads.x * TKI_PACK);
    const int64_t rows_at_once = (int64_t)TKI_MAP_ROWS * threads.y;
    int64_t piece_rows = rows_at_once;
    if (sums) {
        const int64_t most_pieces = tki_min(tki_most_pieces(args.rows), tki_ceil_div(TKI_MAP_BLOCKS, across));
        /* The kernel that only sums takes twice as many rows at once. */
        piece_rows = tki_round_up(tki_ceil_div(args.rows, most_pieces), 2 * rows_at_once);
    }
    const int64_t pieces = tki_ceil_div(args.rows, piece_rows);

    const tki_map_job job = {args, lookup, piece_rows, (unsigned)across};
    const tki_grid grid = {"map", pieces * across, threads, 0};
    const tki_views views = {args.x, then.out, then.bias, then.residual, then.save_z, then.saved_z};
    tki_with_packs(args.columns, views, [&](auto packs) {
        typedef decltype(packs) Packs;
        tki_launch(device, only_sums ? tki_map_kernel<Packs, true> : tki_map_kernel<Packs, false>, grid, job);
    });

    tki_sum_job sum = {};
    sum.out[0] = args.column_sums;
    sum.pieces = args.workspace;
    sum.count = pieces;
    sum.parts = 1;
    sum.columns = args.columns;
    tki_cuda_sum_pieces(device, sum);
}

void tki_cuda_map(tki_device *device, const tki_map_args *args) { tki_cuda_map_rows(device, *args, {}); }

void tki_cuda_embed(tki_device *device, const tki_embed_args *args) {
    tki_map_args map = {};
    map.rows = args->rows;
    map.columns = args->columns;
    map.x = args->table;
    map.scale = 1;
    map.then = args->then;
    tki_cuda_map_rows(device, map, args->lookup);
}

struct tki_scatter_job {
    tki_embed_args args;
    unsigned buckets; /* a power of two. A row of the table is in the bucket that its low bits name. */
};

enum { TKI_SCATTER_ROWS = 2048 /* that a warp looks through at a time */, TKI_MOST_BUCKETS = 512 };

/* A warp looks through TKI_SCATTER_ROWS rows from `top` on, and lists in order those whose ids are in this block's
 * bucket. Returns how many there are. */
TKI_DEVICE int tki_list_bucket(const tki_scatter_job &job, int64_t top, uint16_t *list) {
    const int rows = (int)tki_min(TKI_SCATTER_ROWS, job.args.rows - top);
    const int lane = (int)threadIdx.x;
    int count = 0;
    for (int row = lane; row - lane < rows; row += TKI_WARP) {
        const int id = row < rows ? (int)tki_look_up(&job.args.lookup, top + row) : -1;
        const bool mine = id >= 0 && ((id ^ blockIdx.x) & (job.buckets - 1)) == 0;
        const unsigned lanes = __ballot_sync(TKI_ALL_LANES, mine);
        if (mine) {
            const int in_lower_lanes = __popc(lanes & ((1U << lane) - 1));
            list[count + in_lower_lanes] = (uint16_t)row;
        }
        count += __popc(lanes);
    }
    return count;
}

/* Adds one pack of each listed row of dy to the table, in order. Several rows are loaded at once, so one that repeats
 * an id among them continues from the earlier one's sum. */
template <class Packs>
TKI_DEVICE void tki_add_listed(const tki_embed_args &args, int64_t top, const uint16_t *list, int count,
                               int64_t column) {
    for (int first = 0; first < count; first += Packs::AT_ONCE) {
        typename Packs::stored dy[Packs::AT_ONCE];
        int64_t ids[Packs::AT_ONCE];
        tki_pack sums[Packs::AT_ONCE];
        TKI_EACH (i, Packs::AT_ONCE) {
            const int64_t row = top + list[min(first + i, count - 1)];
            dy[i] = Packs::load(args.dy, row, column, args.columns);
            ids[i] = tki_look_up(&args.lookup, row);
        }
        TKI_EACH (i, Packs::AT_ONCE) sums[i] = tki_load_pack(args.dtable, ids[i], column, args.columns);
        TKI_EACH (i, Packs::AT_ONCE) {
            TKI_EACH (earlier, i)
                if (ids[earlier] == ids[i]) sums[i] = sums[earlier];
            tki_add_pack(sums[i], Packs::widen(dy[i]));
            if (first + i < count) tki_any_packs::store(args.dtable, ids[i], column, args.columns, sums[i]);
        }
    }
}

/* dtable[id of row r, :] += dy[r, :]. A block owns some columns of one bucket of the table's rows. Its warps look
 * through all the ids, and then it adds its own rows in order, so there is no atomic and no sort. */
template <class Packs>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_embed_backward_kernel(const tki_scatter_job job) {
    __shared__ uint16_t lists[TKI_WARPS][TKI_SCATTER_ROWS];
    __shared__ int counts[TKI_WARPS];
    const int64_t column =
        ((int64_t)(blockIdx.x / job.buckets) * TKI_BLOCK + threadIdx.y * TKI_WARP + threadIdx.x) * TKI_PACK;
    for (int64_t top = 0; top < job.args.rows; top += TKI_WARPS * TKI_SCATTER_ROWS) {
        const int count = tki_list_bucket(job, top + threadIdx.y * TKI_SCATTER_ROWS, lists[threadIdx.y]);
        if (threadIdx.x == 0) counts[threadIdx.y] = count;
        __syncthreads();
        for (int warp = 0; warp < TKI_WARPS && column < job.args.columns; warp++)
            tki_add_listed<Packs>(job.args, top + warp * TKI_SCATTER_ROWS, lists[warp], counts[warp], column);
        __syncthreads();
    }
}

void tki_cuda_embed_backward(tki_device *device, const tki_embed_args *args) {
    unsigned buckets = 1;
    while (buckets < tki_min(TKI_MOST_BUCKETS, tki_most_pieces(args->rows))) buckets *= 2;
    const tki_grid grid = {"embed_backward", buckets * tki_ceil_div(args->columns, (int64_t)TKI_BLOCK * TKI_PACK),
                           dim3(TKI_WARP, TKI_WARPS), 0};
    tki_with_packs(args->columns, {args->dy}, [&](auto packs) {
        tki_launch(device, tki_embed_backward_kernel<decltype(packs)>, grid, tki_scatter_job{*args, buckets});
    });
}
