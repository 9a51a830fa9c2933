/* The kernels that only cast or only transpose. quantize.cuh says how threads divide the work. */
#include "cuda/quantize.cuh"

/* Writes fp8(scale x) as [rows, columns] and as [columns, padded rows], and raises the amax to max |x|. */
template <class Packs, tk_type TYPE>
static __global__ void __launch_bounds__(TKI_BLOCK) tki_quantize_kernel(const tki_quantize_args args) {
    const tki_corner at = tki_corner_of_square(args.columns);
    uint32_t largest = 0;
    if (at.top < tki_round_up(args.rows, TKI_FP8_MULTIPLE) && at.left < args.columns) {
        typename Packs::stored loaded[TKI_PACK];
        TKI_EACH (r, TKI_PACK)
            loaded[r] = Packs::load(args.x, tki_min(at.top + r, args.rows - 1), at.left, args.columns);
        tki_fp8_square square;
        TKI_EACH (r, TKI_PACK) {
            const uint2 bytes = tki_cast_pack<TYPE>(Packs::widen(loaded[r]), args.fp8.scale, largest);
            if (at.top + r >= args.rows) continue; /* The padding stays zeros. */
            tki_store_plain(args.fp8, at.top + r, at.left, args.columns, bytes);
            square.set_row(r, bytes);
        }
        square.store_transposed(args.fp8, args.rows, at);
    }
    tki_note_largest(args.fp8, largest);
}

void tki_cuda_quantize(tki_device *device, const tki_quantize_args *args) {
    tki_with_packs(args->columns, {args->x}, [&](auto packs) {
        typedef decltype(packs) Packs;
        const auto kernel =
            args->fp8.type == TK_E4M3 ? tki_quantize_kernel<Packs, TK_E4M3> : tki_quantize_kernel<Packs, TK_E5M2>;
        tki_launch(device, kernel, tki_grid_of_tiles("quantize", args->rows, args->columns), *args);
    });
}

struct tki_transpose_job {
    tki_fp8_output fp8;
    int64_t rows, columns;
};

/* A thread has two squares side by side, so that it loads 16 bytes at a time. To the grid, they are one.
 * The bound on blocks keeps ptxas from spilling for the sake of a fourth. */
static __global__ void __launch_bounds__(TKI_BLOCK, 2) tki_transpose_fp8_kernel(const tki_transpose_job job) {
    tki_corner at = tki_corner_of_square(job.columns / 2);
    at.left *= 2;
    if (at.top >= tki_round_up(job.rows, TKI_FP8_MULTIPLE) || at.left >= job.columns) return;
    uint4 loaded[TKI_PACK];
    TKI_EACH (r, TKI_PACK)
        loaded[r] = *(const uint4 *)(job.fp8.plain + tki_min(at.top + r, job.rows - 1) * job.columns + at.left);
    tki_fp8_square first, second;
    TKI_EACH (r, TKI_PACK) {
        if (at.top + r >= job.rows) continue; /* The padding stays zeros. */
        first.set_row(r, make_uint2(loaded[r].x, loaded[r].y));
        second.set_row(r, make_uint2(loaded[r].z, loaded[r].w));
    }
    first.store_transposed(job.fp8, job.rows, at);
    second.store_transposed(job.fp8, job.rows, {at.top, at.left + TKI_PACK});
}

void tki_cuda_transpose_fp8(tki_device *device, const tki_fp8_output &fp8, int64_t rows, int64_t columns) {
    const tki_grid grid = tki_grid_of_tiles("transpose_fp8", rows, columns / 2);
    tki_launch(device, tki_transpose_fp8_kernel, grid, tki_transpose_job{fp8, rows, columns});
}
