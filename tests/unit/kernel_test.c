/* The CPU kernels of every instruction set that runs here, against the reference. */
#include "check.h"
#include "cpu/isa.h"
#include "ops/compare.h"

#include <math.h>
#include <stdlib.h>

static void for_isas(void (*check)(tk_context *tk), bool with_engines) {
    tki_isa isas[TKI_MOST_ISAS];
    for (int i = 0, count = tki_list_isas(isas); i < count; i++) {
        if (isas[i].engine && !(with_engines && tki_isa_usable(&isas[i]))) continue;
        tk_context *tk = tk_open((tk_context_desc){.isa = isas[i].name, .threads = 2});
        CHECK(strstr(tk_device_name(tk), isas[i].name));
        check(tk);
        tk_close(tk);
    }
}

static void for_each_isa(void (*check)(tk_context *tk)) { for_isas(check, true); }

/* For checks with no bf16 product, which an engine would only repeat. */
static void for_each_width(void (*check)(tk_context *tk)) { for_isas(check, false); }

TEST(the_expected_instruction_set_is_there_and_others_are_refused) {
    tk_context *tk = tk_open((tk_context_desc){.isa = getenv("EXPECT_ISA") ? getenv("EXPECT_ISA") : "portable"});
    CHECK_OK(tk);
    tk_close(tk);
    tk = tk_open((tk_context_desc){.isa = "mmx"});
    CHECK(!tk_clear_error(tk));
    CHECK_ERROR(tk, "\"mmx\"", "portable");
    tk_close(tk);
}

static void check_table(tk_context *tk) {
    for (int i = 0; i < op_table_size; i++) compare_row(tk, &op_table[i], 30);
}

TEST(every_kernel_equals_the_reference) { for_each_isa(check_table); }

/* Each of these errors is smaller than the type's tolerance would be for an output of size 1. */
TEST(the_comparison_notices_errors_in_small_gradients) {
    const op_shape logits = {.m = 5, .n = 5000};
    const op_shape long_heads = {.samples = 1, .length = 600, .heads = 1, .kv_heads = 1, .head_size = 8};
    const op_options bf16_both_ways = {.type = TK_BF16, .variant = true};
    const struct {
        const char *kernel;
        op_shape shape;
        op_options options;
        planted_error error;
    } cases[] = {
        {"cross_entropy", logits, {.type = TK_F32}, {"logits", .below = 1e-5F, .factor = 1.001F}},
        {"cross_entropy", logits, {.type = TK_BF16}, {"logits", .below = 1e-3F, .factor = 0}},
        {"attention_backward", long_heads, bf16_both_ways, {"dv", .below = 0.2F, .factor = 1.06F}},
        {"norm_backward", {.m = 8, .n = 64}, {.type = TK_BF16}, {"dx", .below = 0.01F, .factor = 1.5F}},
    };
    tk_context *tk = tk_open((tk_context_desc){0});
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const op_row *row = op_named(cases[i].kernel);
        compare_case(tk, row, cases[i].shape, cases[i].options);
        CHECKF(notices_planted_error(tk, row, cases[i].shape, cases[i].options, cases[i].error), "case %d", i);
    }
    tk_close(tk);
}

/* Sizes that take more than one block, slice, piece or run. */
static uint64_t compare_large_cases(tk_context *tk) {
    static const struct {
        const char *name;
        op_shape shape;
    } cases[] = {
        {"matmul", {.m = TKI_GEMM_ROWS + 5, .n = 9, .k = TKI_GEMM_DEPTH + 1}},
        {"matmul", {.m = 11, .n = 2 * TKI_GEMM_COLUMNS + 3, .k = 2 * TKI_GEMM_DEPTH + 7}},
        {"matmul_dx", {.m = 50, .n = TKI_GEMM_COLUMNS + 1, .k = TKI_GEMM_DEPTH}},
        {"matmul_dw", {.m = TKI_GEMM_ROWS + 1, .n = 17, .k = TKI_GEMM_DEPTH + 30}},
        {"map", {.m = 700, .n = 70}},
        {"map", {.m = 2, .n = TKI_MAX_NORM_WIDTH + 9}},
        {"norm_backward", {.m = 700, .n = 70}},
        {"norm_backward", {.m = 1, .n = TKI_MAX_NORM_WIDTH}},
        {"embed_backward", {.m = 300, .n = 100, .k = 7}},
        {"attention",
         {.samples = 1, .length = 2 * TKI_QUERY_BLOCK + 3, .heads = 2, .kv_heads = 1, .head_size = 8, .window = 150}},
        {"attention_backward",
         {.samples = 1, .length = TKI_QUERY_BLOCK + 40, .heads = 2, .kv_heads = 2, .head_size = 8}},
        {"attention_backward",
         {.samples = 1,
          .length = TKI_QUERY_BLOCK + 1,
          .heads = 1,
          .kv_heads = 1,
          .head_size = TKI_MAX_HEAD_SIZE,
          .window = 5}},
        {"cross_entropy", {.m = 5, .n = 50257}},
        {"measure", {.m = 1, .n = 70001}},
        {"adam", {.m = 1, .n = 70001}},
        {"momentum", {.m = 1, .n = 20001}},
        {"normalize", {.m = 1, .n = 20001}},
        {"descend", {.m = 1, .n = 20001}},
        {"matmul", {.m = 1, .n = 1001, .k = 85}},
        {"attention_backward",
         {.samples = 1, .length = 2 * TKI_QUERY_BLOCK + 9, .heads = 2, .kv_heads = 1, .head_size = 8, .window = 150}},
    };
    uint64_t hash = 0;
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        const op_options options = {
            .bias = true, .residual = i > 5, .dropout = true, .variant = i == 4, .seed = (uint64_t)i};
        hash = tki_key_at(hash, compare_case(tk, op_named(cases[i].name), cases[i].shape, options));
    }
    return hash;
}

static void check_large_cases(tk_context *tk) { compare_large_cases(tk); }

TEST(kernels_equal_the_reference_across_their_blocks) { for_each_width(check_large_cases); }

static void check_masked_cases(tk_context *tk) { compare_masked_cases(tk, false), check_hidden_blocks(tk); }

TEST(masked_attention_equals_the_reference) { for_each_isa(check_masked_cases); }

static void check_huge_vocabulary(tk_context *tk) {
    compare_case(tk, op_named("cross_entropy"), (op_shape){.m = 2, .n = TKI_SCRATCH + 3}, (op_options){0});
}

TEST(a_vocabulary_may_be_larger_than_the_scratch_memory) { for_each_width(check_huge_vocabulary); }

TEST(kernels_give_the_same_bits_on_any_number_of_threads) {
    tk_context *one = tk_open((tk_context_desc){.threads = 1}), *five = tk_open((tk_context_desc){.threads = 5});
    CHECK(compare_large_cases(one) == compare_large_cases(five));
    CHECK(compare_masked_cases(one, false) == compare_masked_cases(five, false));
    const op_shape both_ways = {.samples = 1, .length = TKI_QUERY_BLOCK + 9, .heads = 1, .kv_heads = 1, .head_size = 8};
    const op_options options = {.type = TK_BF16, .accumulate = true, .variant = true};
    CHECK(compare_case(one, op_named("attention_backward"), both_ways, options) ==
          compare_case(five, op_named("attention_backward"), both_ways, options));
    for (int i = 0; i < op_table_size; i++)
        CHECKF(compare_row(one, &op_table[i], 10) == compare_row(five, &op_table[i], 10), "%s", op_table[i].name);
    tk_close(one);
    tk_close(five);
}

TEST(non_finite_values_pass_through_kernels) { for_each_isa(check_non_finite_values); }

static void check_padding(tk_context *tk) {
    for (int64_t padded = 8; padded <= 128; padded += 120) {
        float logits[128], loss;
        for (int i = 0; i < padded; i++) logits[i] = i < 5 ? 0 : 100;
        const tki_cross_entropy_args args = {.rows = 1,
                                             .vocab = 5,
                                             .padded = padded,
                                             .logits = tki_view_of(logits, TK_F32, padded),
                                             .targets = &(int32_t){2},
                                             .losses = &loss,
                                             .gradient = true,
                                             .weight = 1};
        tki_run_cross_entropy(tk->device, &args);
        CHECK_NEAR(loss, log(5), 1e-6);
        for (int i = 0; i < padded; i++) CHECK_NEAR(logits[i], i < 5 ? 0.2 - (i == 2) : 0, i < 5 ? 1e-7 : 0);
    }
}

TEST(padding_never_enters_the_softmax) { for_each_width(check_padding); }

/* Every 16-bit value, and the floats halfway to its neighbour and either side of that. */
static void check_rounding(tk_context *tk) {
    enum { COUNT = 4 << 16 };
    static float wide[COUNT], back[COUNT];
    static uint16_t got[COUNT], want[COUNT];
    for (tk_type type = TK_BF16; type <= TK_F16; type++) {
        for (int i = 0; i < COUNT; i++) {
            const uint32_t half = type == TK_BF16 ? 0x8000 : 0x1000, nudges[] = {0, half - 1, half, half + 1};
            tki_widen(&wide[i], &(uint16_t){(uint16_t)(i / 4)}, type, 1);
            wide[i] = tki_float_of(tki_bits_of(wide[i]) + nudges[i % 4]);
        }
        tki_map_args map = {.rows = 1, .columns = COUNT, .x = tki_view_of(wide, TK_F32, 0), .scale = 1};
        map.then.out = tki_view_of(got, type, 0);
        tki_run_map(tk->device, &map);
        tki_narrow(want, type, wide, COUNT);
        tki_widen(back, got, type, COUNT);
        int wrong = 0;
        for (int i = 0; i < COUNT; i++) wrong += tki_is_finite(wide[i]) ? got[i] != want[i] : tki_is_finite(back[i]);
        CHECKF(wrong == 0, "%d values of type %d on %s", wrong, type, tk_device_name(tk));
    }
}

TEST(vector_and_scalar_rounding_agree) { for_each_width(check_rounding); }
