#include "models.h"

#include <stdlib.h>

TEST(wrapped_segments_are_listed_by_name_or_number) {
    tk_context *tk = tiny_open(TK_F32);
    float weights[5] = {1, 2, 3, 4, 5}, gradients[5] = {0, 0, 0, 0, 7}, out[2];
    char name[] = "first";
    const tk_segment segments[] = {{name, weights, gradients, 2, TK_ROLE_GAIN, .type = TK_F32},
                                   {NULL, weights + 2, gradients + 2, 3, TK_ROLE_WEIGHT, .type = TK_F32}};
    tk_params *params = tk_params_wrap(tk, segments, 2);
    name[0] = 'x';
    const tk_param_info first = tk_param_at(params, 0), second = tk_param_at(params, 1);
    CHECK(!strcmp(first.name, "first") && first.count == 2 && first.role == TK_ROLE_GAIN);
    CHECK(!strcmp(second.name, "1") && second.shape.rank == 1 && second.shape.size[0] == 3);
    CHECK(!tk_param_at(params, 2).name && !tk_param_at(params, -1).name && tk_weight_count(params) == 5);
    tk_write_weights(params, "1", 1, 1, (const float[]){9});
    tk_read_weights(params, "1", 1, 2, out);
    CHECK(weights[3] == 9 && out[0] == 9 && out[1] == 5);
    tk_read_gradients(params, "1", 1, 2, out);
    CHECK(out[0] == 0 && out[1] == 7);
    tk_zero_gradients(params);
    CHECK(gradients[4] == 0);
    CHECK(tk_close(tk) == 0);
}

TEST(a_bf16_weight_rounds_ties_away_from_zero) {
    tk_context *tk = tiny_open(TK_F32);
    uint16_t weights[3] = {0};
    float gradients[3] = {0}, out[3];
    tk_params *params = tk_params_wrap(tk, &(tk_segment){"w", weights, gradients, 3, TK_ROLE_BIAS, .type = TK_BF16}, 1);
    const float values[3] = {tki_float_of(0x3F808000), tki_float_of(0xBF808000), tki_float_of(0x3F807FFF)};
    tk_write_weights(params, "w", 0, 3, values);
    for (int pass = 0; pass < 2; pass++) { /* the host splits them first, and then the optimizer's kernel */
        CHECK(weights[0] == 0x3F81 && weights[1] == 0xBF81 && weights[2] == 0x3F80);
        CHECK(((const int16_t *)params->list[0].weights.master)[0] == -32768);
        tk_read_weights(params, "w", 0, 3, out);
        for (int i = 0; i < 3; i++) CHECK(out[i] == values[i]);
        tk_step(tk_adam(params, tk_adamw_defaults()), (tk_step_desc){.lr = 1});
    }
    CHECK(tk_close(tk) == 0);
}

TEST(masters_keep_every_bit_that_is_written) {
    enum { COUNT = 9001, FIRST = 3 };
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        tk_context *tk = tiny_open(TK_F32);
        const tiny_buffers buffers = tiny_wrap(tk, type, COUNT);
        tiny_values want = tiny_weights(buffers.params);
        for (int i = FIRST; i < COUNT; i++)
            want.at[i] = tki_float_of((uint32_t)tki_key_at(1, (uint64_t)i) & 0xFF7FFFFF);
        tk_write_weights(buffers.params, "matrix", FIRST, COUNT - FIRST, want.at + FIRST);
        CHECK(tiny_weights_are(buffers.params, &want));
        tk_close(tk);
        tiny_unwrap(&buffers);
    }
}

TEST(long_segments_of_mixed_types_get_masters_of_their_own) {
    enum { COUNT = 140001 }; /* more than one task's row */
    const uint16_t two[] = {0, 0x4000, 0x4000};
    uint16_t(*weights)[COUNT] = malloc(sizeof(uint16_t[3][COUNT]));
    float(*gradients)[COUNT] = calloc(3, sizeof *gradients), single = 2, last;
    if (!weights || !gradients) abort();
    for (tk_type type = TK_BF16; type <= TK_F16; type++)
        for (int i = 0; i < COUNT; i++) weights[type][i] = two[type], gradients[type][i] = 3;
    const tk_segment segments[] = {{"bf16", weights[TK_BF16], gradients[TK_BF16], COUNT, TK_ROLE_BIAS, .type = TK_BF16},
                                   {"fp32", &single, gradients[TK_F32], 1, TK_ROLE_BIAS, .type = TK_F32},
                                   {"fp16", weights[TK_F16], gradients[TK_F16], COUNT, TK_ROLE_BIAS, .type = TK_F16}};
    tk_context *tk = tiny_open(TK_F32);
    tk_params *params = tk_params_wrap(tk, segments, 3);
    tk_clip(params, 1, tki_float_of(0x7F800000));
    CHECK_NEAR(gradients[TK_F16][COUNT - 1], 1, 1e-6);
    tk_step(tk_adam(params, tk_adamw_defaults()), (tk_step_desc){.lr = 1e-4});
    for (int i = 0; i < 3; i++) {
        tk_read_weights(params, segments[i].name, segments[i].count - 1, 1, &last);
        CHECK_NEAR(last, i == 1 ? 2 : 2 - 1e-4, 2e-7);
    }
    CHECK(tk_close(tk) == 0);
    free(weights);
    free(gradients);
}

TEST(impossible_segments_are_refused) {
    tk_context *tk = tiny_open(TK_F32);
    float w[1], g[1];
    const struct {
        tk_segment second;
        const char *cause;
    } cases[] = {{{"a", w, g, .count = 1}, "two parameters are named a"},
                 {{"b", NULL, g, .count = 1}, "segment b lacks"},
                 {{NULL, w, NULL, .count = 1}, "segment 1 lacks"},
                 {{"b", w, g, .count = 0}, "b: the shape [0] is empty"},
                 {{"b", w, g, .count = INT64_MAX}, "2^53"},
                 {{"b", w, g, 1, .role = (tk_role)7}, "no role is numbered 7"},
                 {{"b", w, g, 1, .type = TK_I32}, "TK_F32, TK_BF16 or TK_F16"}};
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        CHECK(!tk_params_wrap(tk, (const tk_segment[]){{"a", w, g, .count = 1}, cases[i].second}, 2));
        CHECK_ERROR(tk, cases[i].cause);
    }
    CHECK(!tk_params_wrap(tk, NULL, 1));
    CHECK_ERROR(tk, "no segments");
    CHECK(tk_memory_of(tk, TK_MEMORY_TOTAL).now == 0);
    tk_close(tk);
}

TEST(copies_outside_a_parameter_are_refused) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_BF16, 4);
    float host[4] = {0};
    tk_read_weights(buffers.params, "matri*", 0, 1, host);
    CHECK_ERROR(tk, "no parameter is named \"matri*\"");
    tk_write_weights(buffers.params, "matrix", 1, 4, host);
    CHECK_ERROR(tk, "matrix: 4 elements from 1 on", "[4]");
    tk_read_gradients(buffers.params, "matrix", -1, 1, host);
    CHECK_ERROR(tk, "from -1 on");
    tk_read_weights(buffers.params, "matrix", INT64_MAX, INT64_MAX, host);
    CHECK_ERROR(tk, "do not lie in");
    tk_read_weights(buffers.params, "matrix", 0, 1, NULL);
    CHECK_ERROR(tk, "no buffer");
    tk_close(tk);
    tiny_unwrap(&buffers);
}

TEST(a_set_is_freed_only_after_its_optimizers) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F16, 4);
    tk_optimizer *adam = tk_adam(buffers.params, tk_adamw_defaults());
    tk_params_free(buffers.params);
    CHECK_ERROR(tk, "still uses");
    tk_optimizer_free(adam);
    tk_params_free(buffers.params);
    CHECK(tk_memory_of(tk, TK_MEMORY_TOTAL).now == 0);
    CHECK(tk_close(tk) == 0);
    tiny_unwrap(&buffers);
}

static void optimize_own_buffers(tk_context *tk) {
    const tiny_buffers buffers = tiny_wrap(tk, TK_F16, 4);
    tk_step(tk_adam(buffers.params, tk_adamw_defaults()), (tk_step_desc){.lr = 1, .clip = 1});
    tiny_unwrap(&buffers);
}

TEST(wrapping_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, optimize_own_buffers);
}
