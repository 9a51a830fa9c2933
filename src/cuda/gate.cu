/* Over [rows, columns], y = activation(z) factor. With dy, the kernels run backward instead:
 *     dfactor = dy activation(z)    and    dz = dy factor activation'(z). */
#include "cuda/gate.cuh"

#include "cuda/quantize.cuh"

/* What a gate reads at one pack. */
template <class Packs> struct tki_gate_inputs { typename Packs::stored z, factor, dy; };

template <class Packs>
TKI_DEVICE tki_gate_inputs<Packs> tki_load_gate_inputs(const tki_gate_args &args, bool backward, int64_t row,
                                                       int64_t column) {
    tki_gate_inputs<Packs> inputs = {};
    inputs.z = Packs::load(args.z, row, column, args.columns);
    if (args.factor.data) inputs.factor = Packs::load(args.factor, row, column, args.columns);
    if (backward) inputs.dy = Packs::load(args.dy, row, column, args.columns);
    return inputs;
}

struct tki_gate_results {
    tki_pack product; /* y going forward, and dfactor going backward */
    tki_pack dz;
};

template <class Packs>
TKI_DEVICE tki_gate_results tki_apply_gate(const tki_gate_args &args, bool backward,
                                           const tki_gate_inputs<Packs> &inputs) {
    const tki_pack ones = {{1, 1, 1, 1, 1, 1, 1, 1}};
    const tki_pack factor = args.factor.data ? Packs::widen(inputs.factor) : ones;
    const tki_pack multiplier = backward ? Packs::widen(inputs.dy) : factor;
    tki_pack x = Packs::widen(inputs.z);
    tki_pack slope = args.activation ? tki_activate(args.activation, x) : ones;
    TKI_EACH (i, TKI_PACK) {
        x.v[i] *= multiplier.v[i];
        slope.v[i] *= multiplier.v[i] * factor.v[i];
    }
    return {x, slope};
}

/* A warp has some columns of a row, and a thread one pack. */
template <class Packs> static __global__ void __launch_bounds__(TKI_BLOCK) tki_gate_kernel(const tki_gate_args args) {
    const unsigned across = (unsigned)tki_ceil_div(args.columns, TKI_WARP_COLUMNS);
    const int64_t row = (int64_t)(blockIdx.x / across) * TKI_WARPS + threadIdx.y;
    const int64_t c = (int64_t)(blockIdx.x % across) * TKI_WARP_COLUMNS + threadIdx.x * TKI_PACK;
    if (row >= args.rows || c >= args.columns) return;
    const bool backward = args.dy.data;
    const tki_gate_results results =
        tki_apply_gate(args, backward, tki_load_gate_inputs<Packs>(args, backward, row, c));
    if (!backward) {
        tki_store_output<Packs>(args.y, row, c, args.columns, results.product);
        return;
    }
    tki_store_output<Packs>(args.dfactor, row, c, args.columns, results.product);
    tki_store_output<Packs>(args.dz, row, c, args.columns, results.dz);
}

void tki_cuda_gate(tki_device *device, const tki_gate_args *args) {
    const tki_grid grid = {"gate", tki_ceil_div(args->rows, TKI_WARPS) * tki_ceil_div(args->columns, TKI_WARP_COLUMNS),
                           dim3(TKI_WARP, TKI_WARPS), 0};
    tki_with_packs(args->columns, {args->z, args->factor, args->y, args->dy, args->dz, args->dfactor},
                   [&](auto packs) { tki_launch(device, tki_gate_kernel<decltype(packs)>, grid, *args); });
}

/* ---- The same, with its result in FP8. A thread has a square, as quantize.cuh describes. ---- */

static_assert((int)TKI_FP8_SUMMED_ROWS == (int)TKI_CAST_TILE, "a tile leaves one row of sums");

/* A thread's square of y, of dz or of dfactor. */
struct tki_gate_square {
    tki_corner at; /* in the whole result */
    tki_fp8_square bytes;
    tki_pack sums; /* over its rows */
};

template <class Packs, tk_type TYPE>
TKI_DEVICE void tki_cast_gate_row(const tki_gate_to_fp8_args &args, tki_gate_square &square, int r, const tki_pack &x,
                                  uint32_t &largest) {
    const uint2 bytes = tki_cast_pack<TYPE>(Packs::rounded(args.gate.z, x), args.fp8.scale, largest);
    tki_store_plain(args.fp8, square.at.top + r, square.at.left, tki_gate_result_columns(&args.gate), bytes);
    square.bytes.set_row(r, bytes);
    tki_add_pack(square.sums, x);
}

/* Adds up the sums of the 16 squares in each column of a tile. The first of those stores the total if it `is_inside`
 * the result. The whole block has to call it. */
TKI_DEVICE void tki_store_tile_sums(const tki_gate_to_fp8_args &args, const tki_gate_square &square, bool is_inside) {
    enum { LANES_ACROSS = 8, WARPS_ACROSS = 2 };
    __shared__ __align__(16) tki_pack of_warps[TKI_WARPS][LANES_ACROSS];
    const unsigned lane = threadIdx.x % TKI_WARP, warp = threadIdx.x / TKI_WARP;
    tki_pack sums = square.sums;
    TKI_EACH (i, TKI_PACK) {
        sums.v[i] += __shfl_xor_sync(TKI_ALL_LANES, sums.v[i], LANES_ACROSS);
        sums.v[i] += __shfl_xor_sync(TKI_ALL_LANES, sums.v[i], 2 * LANES_ACROSS);
    }
    __syncthreads();
    if (lane < LANES_ACROSS) of_warps[warp][lane] = sums;
    __syncthreads();
    if (lane >= LANES_ACROSS || warp >= WARPS_ACROSS || !is_inside) return;
    for (unsigned below = warp + WARPS_ACROSS; below < TKI_WARPS; below += WARPS_ACROSS)
        tki_add_pack(sums, of_warps[below][lane]);
    const int64_t row = square.at.top / TKI_CAST_TILE;
    tki_store_floats(args.sums + row * tki_gate_result_columns(&args.gate) + square.at.left, TKI_PACK, sums);
}

template <class Packs, bool BACKWARD>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_gate_to_fp8_kernel(const tki_gate_to_fp8_args args) {
    constexpr tk_type TYPE = BACKWARD ? TK_E5M2 : TK_E4M3;
    const tki_gate_args &gate = args.gate;
    const tki_corner at = tki_corner_of_square(gate.columns);
    const bool is_inside = at.top < tki_round_up(gate.rows, TKI_FP8_MULTIPLE) && at.left < gate.columns;
    const bool has_dfactor = BACKWARD && gate.factor.data;
    tki_gate_square first = {at, {}, {}}; /* of y or of dz */
    tki_gate_square dfactor = {{at.top, at.left + gate.columns}, {}, {}};
    uint32_t largest = 0;
    if (is_inside) {
        TKI_EACH (batch, TKI_PACK / Packs::AT_ONCE) {
            tki_gate_inputs<Packs> inputs[Packs::AT_ONCE];
            TKI_EACH (i, Packs::AT_ONCE) {
                const int64_t row = tki_min(at.top + batch * Packs::AT_ONCE + i, gate.rows - 1);
                inputs[i] = tki_load_gate_inputs<Packs>(gate, BACKWARD, row, at.left);
            }
            TKI_EACH (i, Packs::AT_ONCE) {
                const int r = batch * Packs::AT_ONCE + i;
                if (at.top + r >= gate.rows) continue; /* The padding stays zeros. */
                const tki_gate_results results = tki_apply_gate(gate, BACKWARD, inputs[i]);
                tki_cast_gate_row<Packs, TYPE>(args, first, r, BACKWARD ? results.dz : results.product, largest);
                if (has_dfactor) tki_cast_gate_row<Packs, TYPE>(args, dfactor, r, results.product, largest);
            }
        }
        first.bytes.store_transposed(args.fp8, gate.rows, first.at);
        if (has_dfactor) dfactor.bytes.store_transposed(args.fp8, gate.rows, dfactor.at);
    }
    if (BACKWARD && args.sums) {
        tki_store_tile_sums(args, first, is_inside);
        if (has_dfactor) tki_store_tile_sums(args, dfactor, is_inside);
    }
    tki_note_largest(args.fp8, largest);
}

void tki_cuda_gate_to_fp8(tki_device *device, const tki_gate_to_fp8_args *args) {
    const tki_gate_args &gate = args->gate;
    tki_with_packs(gate.columns, {gate.z, gate.factor, gate.dy}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel = gate.dy.data ? tki_gate_to_fp8_kernel<Packs, true> : tki_gate_to_fp8_kernel<Packs, false>;
        tki_launch(device, kernel, tki_grid_of_tiles("gate_to_fp8", gate.rows, gate.columns), *args);
    });
}
