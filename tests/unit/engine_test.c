/* bf16 products and attention on each engine that runs here, and on the model of AMX, which runs anywhere. */
#include "amx_model.h"
#include "base/system.h"
#include "check.h"
#include "cpu/amx.h"
#include "cpu/choice.h"
#include "cpu/cpu.h"
#include "ops/compare.h"
#include "train/timing.h"

#include <stdlib.h>

static tki_cpu *cpu_of(tk_context *tk) { return tk->device->state; }

static tk_context *open_isa(const char *name, int threads) {
    return tk_open((tk_context_desc){.isa = name, .precision = TK_BF16, .threads = threads});
}

/* The model of AMX, beside the vector kernels of that instruction set. */
static tk_context *open_model(const char *name, int threads) {
    tk_context *tk = open_isa(name, threads);
    cpu_of(tk)->isa.engine = amx_model_engine();
    return tk;
}

static bool has_amx(void) { return tk_fastest_cpu_precision("amx") == TK_BF16; }

typedef struct engine_case {
    const char *kernel;
    op_shape shape;
    op_options options;
} engine_case;

#define HEADS(samples_, length_, heads_, kv_heads_, size_) \
    .samples = (samples_), .length = (length_), .heads = (heads_), .kv_heads = (kv_heads_), .head_size = (size_)

/* Whole squares and edges, for every form of operand, and several slices, bands, groups and blocks. */
static const engine_case cases[] = {
    {"matmul", {.m = 64, .n = 64, .k = 64}, {0}},
    {"matmul", {.m = 2, .n = 1, .k = 1}, {.offset = 1}},
    {"matmul", {.m = 35, .n = TKI_ENGINE_GROUP + 33, .k = 71}, {.bias = true, .activation = TK_GELU_TANH, .gap = 3}},
    {"matmul", {.m = 40, .n = 140, .k = TKI_ENGINE_DEPTH + 1}, {.residual = true, .dropout = true}},
    {"matmul", {.m = 3, .n = 400, .k = TKI_ENGINE_DEPTH}, {0}},
    {"matmul_dx", {.m = 33, .n = 67, .k = 2 * TKI_ENGINE_DEPTH + 5}, {.activation = TK_SILU, .offset = 1}},
    {"matmul_dx", {.m = 70, .n = 300, .k = 31}, {.accumulate = true}},
    {"matmul_dw", {.m = TKI_ENGINE_BAND + 37, .n = 45, .k = 99}, {.accumulate = true, .gap = 1}},
    {"matmul_dw", {.m = TKI_ENGINE_BAND + 1, .n = 8, .k = TKI_ENGINE_DEPTH + 40}, {0}},
    {"matmul_norm", {.m = 37, .n = 70, .k = 50}, {.bias = true, .residual = true}},
    {"attention", {HEADS(2, 70, 4, 2, 80)}, {.dropout = true, .variant = true, .gap = 8}},
    {"attention", {HEADS(1, TKI_QUERY_BLOCK + 45, 1, 1, 7), .window = 150}, {.variant = true}},
    {"attention", {HEADS(1, 150, 1, 1, 32)}, {0}},
    {"attention", {HEADS(1, 200, 2, 1, 8), .block = 5}, {.bias = true}},
    {"attention_backward", {HEADS(2, 70, 4, 2, 40)}, {.dropout = true, .variant = true, .residual = true}},
    {"attention_backward", {HEADS(1, TKI_QUERY_BLOCK + 45, 1, 1, 7), .window = 150}, {.variant = true}},
    {"attention_backward", {HEADS(1, 150, 1, 1, 32)}, {.accumulate = true}},
    {"attention_backward", {HEADS(1, 200, 2, 1, 8), .block = 5}, {.bias = true}},
    {"attention_backward", {HEADS(1, 290, 1, 1, 3), .window = 100, .block = 24}, {.variant = true}},
};

/* These fill the scratch memory, and would take the model too long. */
static const engine_case large_cases[] = {
    {"matmul", {.m = 2100, .n = 384, .k = (int64_t)2 * TKI_ENGINE_DEPTH}, {0}},
    {"attention_backward", {HEADS(1, TKI_QUERY_BLOCK + 1, 1, 1, TKI_MAX_HEAD_SIZE), .window = 5}, {.variant = true}},
};

static uint64_t compare_cases(tk_context *tk, const engine_case *list, int count) {
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) {
        op_options options = list[i].options;
        options.type = TK_BF16;
        options.seed = (uint64_t)i;
        hash = tki_key_at(hash, compare_case(tk, op_named(list[i].kernel), list[i].shape, options));
    }
    return hash;
}

/* Compares the cases with the reference, closes the context, and returns a hash of the results. */
static uint64_t bits_of_cases(tk_context *tk) {
    const uint64_t hash = compare_cases(tk, cases, TKI_COUNT(cases));
    CHECK_OK(tk);
    tk_close(tk);
    return hash;
}

TEST(each_engine_equals_the_reference_with_the_same_bits_on_any_threads) {
    tki_isa isas[TKI_MOST_ISAS];
    const int count = tki_list_isas(isas);
    bool has_engine = false;
    for (int i = 0; i < count; i++) {
        const char *name = isas[i].name;
        if (!isas[i].engine || !tki_isa_usable(&isas[i])) continue;
        has_engine = true;
        const uint64_t alone = bits_of_cases(open_isa(name, 1));
        CHECKF(alone == bits_of_cases(open_isa(name, 5)), "%s", name);
        tk_context *in_fp32 = tk_open((tk_context_desc){.isa = name});
        CHECK(strstr(tk_device_name(in_fp32), "unit idle"));
        tk_close(in_fp32);
        CHECKF(alone != bits_of_cases(open_isa("portable", 1)), "%s gave the bits of fp32 products", name);
    }
    /* A processor with none has to refuse them all, and not run something else under their names. */
    const char *const engines[] = {"amx", "avx512_bf16", "bfmmla"};
    for (int i = 0; i < TKI_COUNT(engines) && !has_engine; i++) {
        tk_context *tk = open_isa(engines[i], 1);
        CHECK_ERROR(tk, engines[i]);
        tk_close(tk);
    }
}

TEST(the_largest_blocks_of_an_engine_fit_in_scratch_memory) {
    for (int threads = 1; threads <= 2; threads++) {
        tk_context *tk = open_isa(NULL, threads);
        const int first = threads - 1; /* two threads would halve the product's block, but they split the attention */
        compare_cases(tk, large_cases + first, TKI_COUNT(large_cases) - first);
        tk_close(tk);
    }
}

TEST(the_model_of_amx_equals_the_reference_beside_each_width_of_vector) {
    tki_isa isas[TKI_MOST_ISAS];
    const int count = tki_list_isas(isas);
    uint64_t last = 0;
    for (int i = 0; i < count; i++)
        if (!isas[i].engine) last = bits_of_cases(open_model(isas[i].name, 5));
    CHECK(last == bits_of_cases(open_model("portable", 1)));
}

TEST(the_model_of_amx_passes_on_non_finite_values_and_skips_hidden_blocks) {
    tk_context *tk = open_model(NULL, 2);
    check_non_finite_values(tk);
    check_hidden_blocks(tk);
    tk_close(tk);
}

/* Numbers of any sign and size, from the subnormal to those whose products overflow. `spread` is in powers of two. */
static void draw_square(tki_bf16_pair *square, uint64_t key, int exponent, int spread) {
    uint16_t numbers[2 * TKI_SQUARE_SIZE];
    for (int i = 0; i < TKI_COUNT(numbers); i++) {
        const uint64_t bits = tki_key_at(key, (uint64_t)i);
        const int biased = exponent + (int)((bits >> 32) % (uint64_t)spread);
        numbers[i] = (uint16_t)((bits & 0x807F) | (unsigned)biased << 7);
    }
    memcpy(square, numbers, sizeof numbers);
}

static void multiply_on(const tki_engine *engine, const tki_bf16_pair *a, const tki_bf16_pair *b, void *c) {
    tki_square_product product = {.a = a, .b = b, .squares = 1, .c = c, .c_stride = TKI_SQUARE};
    engine->begin();
    engine->multiply(&product);
    product.accumulate = true;
    engine->multiply(&product);
    engine->end();
}

static void compare_with_this_processor(void) {
    const int ranges[][2] = {{124, 6}, {100, 60}, {58, 8}, {0, 130}, {180, 14}};
    for (int i = 0; i < TKI_COUNT(ranges); i++) {
        tki_bf16_pair a[TKI_SQUARE_SIZE], b[TKI_SQUARE_SIZE];
        uint32_t real[TKI_SQUARE * TKI_SQUARE], modelled[TKI_SQUARE * TKI_SQUARE];
        draw_square(a, tki_key_at(1, (uint64_t)i), ranges[i][0], ranges[i][1]);
        draw_square(b, tki_key_at(2, (uint64_t)i), ranges[i][0], ranges[i][1]);
        multiply_on(tki_amx_engine(), a, b, real);
        multiply_on(amx_model_engine(), a, b, modelled);
        CHECKF(memcmp(real, modelled, sizeof real) == 0, "range %d", i);
    }
    CHECK(bits_of_cases(open_isa("amx", 2)) == bits_of_cases(open_model("avx512", 2)));
}

/* A recording has cases of four tiles each: a, b, c before the instruction, and c after it. */
static void compare_with_recording(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!CHECKF(file, "cannot open %s", path)) return;
    amx_tile recorded[4];
    int count = 0;
    for (; fread(recorded, sizeof recorded, 1, file) == 1; count++) {
        amx_model_multiply(&recorded[2], &recorded[0], &recorded[1]);
        CHECKF(memcmp(&recorded[2], &recorded[3], sizeof(amx_tile)) == 0, "case %d of %s", count, path);
    }
    CHECK(count > 0);
    fclose(file);
}

/* 2^24 + 1 rounds to 2^24, so one chain over 2^24, 1, -2^24, 1 would give 1. The two chains give 0 + 2. */
static void compare_with_worked_example(void) {
    const uint16_t terms[] = {0x4B80, 0x3F80, 0xCB80, 0x3F80}, ones[] = {0x3F80, 0x3F80};
    amx_tile a = {0}, b = {0}, c = {0};
    memcpy(a.rows[0], terms, sizeof terms);
    memcpy(b.rows[0], ones, sizeof ones);
    memcpy(b.rows[1], ones, sizeof ones);
    amx_model_multiply(&c, &a, &b);
    float sum;
    memcpy(&sum, c.rows[0], sizeof sum);
    CHECK(sum == 2);
}

/* The processor is this one if it has AMX, and the one that AMX_RECORDING names a file of. */
TEST(the_model_of_amx_has_the_bits_of_the_processor) {
    compare_with_worked_example();
    if (has_amx()) compare_with_this_processor();
    const char *recording = getenv("AMX_RECORDING");
    if (recording && *recording) compare_with_recording(recording);
}

TEST(only_bf16_takes_an_engine_by_default) {
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        tk_context *tk = tk_open((tk_context_desc){.precision = type});
        const tki_isa isa = cpu_of(tk)->isa;
        CHECK(!isa.engine || (type == TK_BF16 && isa.gain != TKI_NO_GAIN));
        CHECK((strcmp(isa.name, "amx") == 0) == (type == TK_BF16 && has_amx()));
        tk_close(tk);
    }
    CHECK(tk_fastest_cpu_precision(NULL) == (has_amx() ? TK_BF16 : TK_F32));
    CHECK(tk_fastest_cpu_precision("portable") == TK_F32 && tk_fastest_cpu_precision("mmx") == TK_F32);
}

/* A unit that does 10^15 FLOP/s by the clock, which no vector kernel comes near. */
static double spin_by_the_clock(int64_t rounds) {
    const double seconds = 1e-6 * (double)rounds;
    const double start = tki_seconds();
    while (tki_seconds() - start < seconds) continue;
    return 1e15 * seconds;
}

TEST(the_peak_is_that_of_the_unit_for_the_precision) {
    const tki_engine engine = {.spin = spin_by_the_clock};
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        tk_context *tk = tk_open((tk_context_desc){.precision = type, .threads = 1});
        cpu_of(tk)->isa.engine = &engine;
        const double peak = tk_measure_peak(tk);
        CHECKF(type == TK_BF16 ? peak > 1e13 && peak <= 1e15 : peak > 0 && peak < 1e13, "%g in type %d", peak, type);
        tk_close(tk);
    }
    CHECK(tk_measure_peak(NULL) == 0);
}
