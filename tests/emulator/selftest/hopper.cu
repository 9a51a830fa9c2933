/* The tile copier, its barriers and wgmma. */
#include "cases.h"

enum Slip { no_slip, no_copy_wait, no_product_wait, too_many_bytes, misaligned_box, operand_overrun };
enum { ROWS = 50, COLUMNS = 16 };

struct Boxes {
    CUtensorMap map;
};

/* d[64, 64] = x x^T, for an x that is smaller than its box. */
static __global__ void gram(const Boxes boxes, float *out, Slip slip) {
    TKI_DYNAMIC_SHARED(memory);
    char *panel = memory + (0 - tki_shared_address(memory)) % 1024;
    uint64_t *barrier = (uint64_t *)(panel + 9 * 1024);
    if (threadIdx.x == 0) tki_barrier_init(barrier, 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        tki_barrier_expect(barrier, 64 * 128 + (slip == too_many_bytes));
        tki_copy_box(panel + 128 * (slip == misaligned_box), &boxes.map, make_int4(0, 0, 0, 0), barrier);
    }
    if (slip != no_copy_wait) tki_barrier_wait(barrier, 0);
    float d[8][4] = {};
    const uint32_t operand = tki_shared_address(panel) / 16;
    tki_wgmma_begin();
    tki_wgmma_transposed<true, 64, false>(d, operand, operand + (slip == operand_overrun ? 4096 / 16 : 0));
    tki_wgmma_commit();
    if (slip != no_product_wait) tki_wgmma_wait<0>();
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int e = 0; e < 32; e++) out[(row + e % 4 / 2 * 8) * 64 + column + e / 4 * 8 + e % 2] = d[e / 4][e % 4];
    tki_barrier_wait(barrier, 0);
    tki_wgmma_wait<0>();
}

static void run_gram(Slip slip) {
    std::vector<__nv_bfloat16> x(ROWS * COLUMNS);
    for (size_t i = 0; i < x.size(); i++) x[i] = (float)(i * 37 % 61) - 30;
    std::vector<float> expected(64 * 64);
    for (int m = 0; m < ROWS; m++)
        for (int n = 0; n < ROWS; n++)
            for (int k = 0; k < COLUMNS; k++)
                expected[m * 64 + n] += (float)x[m * COLUMNS + k] * (float)x[n * COLUMNS + k];
    Buffer<__nv_bfloat16> in(x);
    Buffer<float> out(expected.size());
    const cuuint64_t sizes[] = {COLUMNS, ROWS, 1, 1}, strides[] = {2 * COLUMNS, 16, 16};
    const cuuint32_t box[] = {64, 64, 1, 1}, steps[] = {1, 1, 1, 1};
    Boxes boxes;
    CHECK(emulator::hopper::encode_tensor_map(&boxes.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, in.data, sizes, strides,
                                              box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                              CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
    OK(launch({1, 128, 11 << 10}, gram, boxes, out.data, slip));
    CHECK(out.read() == expected);
}

CASE(box_wait) { run_gram(bug ? no_copy_wait : no_slip); }
CASE(wgmma_wait) { run_gram(bug ? no_product_wait : no_slip); }
CASE(expected_bytes) { run_gram(bug ? too_many_bytes : no_slip); }
CASE(wgmma_overrun) { run_gram(bug ? operand_overrun : no_slip); }
CASE(box_alignment) { run_gram(bug ? misaligned_box : no_slip); }
