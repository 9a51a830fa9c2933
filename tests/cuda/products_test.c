/* What the CUDA backend asks of cuBLASLt for FP8 and for experts, as the emulator counts it. */
#include "cuda/cuda.cuh"
#include "emulator/cublaslt_counts.h"
#include "ops/compare.h"
#include "unit/models.h"

static tk_context *open_gpu(void) {
    return tk_open((tk_context_desc){.seed = 1, .precision = TK_BF16, .backend = tk_cuda()});
}

/* Each of the 2 layers has 4 forward products, in each of 3 steps of 4 micro-batches. */
TEST(only_the_forward_products_of_fp8_accumulate_fast) {
    tk_context *tk = open_gpu();
    const int64_t before = emulator_cublas_counted().fast_sums;
    const bool lacks_fp8 = tk->device->lacks_fp8;
    tiny_fp8_gradients(tk, tiny_gpt_for_fp8(TK_GPT2), lacks_fp8 ? 0 : 8, 0);
    CHECK(emulator_cublas_counted().fast_sums - before == (lacks_fp8 ? 0 : 2 * 4 * 3 * 4));
}

/* The 128 tokens go to other experts in each batch. All counts of rows up to 128 fall in 8 ranges, the stand-in refuses
 * one count, and a mixture has 6 kinds of products. */
TEST(experts_with_changing_rows_share_a_few_algorithms) {
    tk_context *tk = open_gpu();
    tk_gpt_desc gpt = tiny_gpt_for_fp8(TK_MIXTRAL);
    gpt.layers = 1;
    gpt.width = 128; /* so that each expert's rows start at the same alignment */
    gpt.hidden = 128;
    gpt.mixture.experts = 8;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    tk_forward_backward(model, tiny_batch(&rows, 0, 16, 8));
    const int64_t before = emulator_cublas_counted().heuristics;
    for (uint64_t seed = 1; seed < 6; seed++) tk_forward_backward(model, tiny_batch(&rows, seed, 16, 8));
    const int64_t searches = emulator_cublas_counted().heuristics - before;
    CHECKF(searches <= (int64_t)(8 + 1) * 6, "%lld searches", (long long)searches);
    CHECK(tk_close(tk) == 0);
}
