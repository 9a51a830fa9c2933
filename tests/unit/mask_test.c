/* Block masks, through the public calls. */
#include "device/shapes.h"
#include "model/generate.h"
#include "models.h"
#include "ops/mask.h"

enum { LENGTH = 23, HEADS = 2, SIZE = 3, COUNT = LENGTH * HEADS * SIZE };

static bool scattered(const void *user, int64_t head, int64_t query, int64_t key) {
    return (void)user, (head + 2 * query + key * key) % 3 != 0 && query != 2;
}

static tk_mask *mask_of(tk_context *tk, int64_t block, int64_t length, int64_t heads) {
    return tk_mask_new(tk, (tk_mask_desc){block, length, heads, scattered, NULL});
}

/* With q and k of 0, a query's result is the mean of the values that it sees. */
static tk_tensor attend(tk_context *tk, const float *values, tk_layer layer) {
    static const float zeros[COUNT];
    const tk_shape shape = {4, {1, LENGTH, HEADS, SIZE}};
    const tk_tensor q = tk_tensor_new(tk, (tk_tensor_desc){shape, .values = zeros});
    layer.head_size = SIZE;
    const tk_tensor v = tk_tensor_new(tk, (tk_tensor_desc){shape, .values = values ? values : zeros});
    return tk_attention(tk, "attn", (tk_qkv){q, q, v}, &layer);
}

TEST(a_query_sees_and_is_charged_for_just_the_keys_of_its_blocks) {
    tk_context *tk = tiny_open(TK_F32), *dry = tk_open((tk_context_desc){.backend = tk_shapes_only()});
    float v[COUNT], y[COUNT];
    for (int i = 0; i < COUNT; i++) v[i] = (float)tiny_draw(1, (uint64_t)i, 1, 9);
    for (int64_t block = 0; block <= 5; block++) {
        const int64_t layouts = block % 3, size = block ? block : 16;
        const tk_mask *mask = mask_of(tk, block, LENGTH + 9 * block, layouts),
                      *shapes = mask_of(dry, block, LENGTH, layouts);
        for (int variant = 0; variant < 4; variant++) {
            tk_layer layer = {.window = variant % 2 ? 7 : 0, .bidirectional = variant / 2, .mask = mask};
            const double before = tk_work_of(tk).flops;
            double pairs = 0;
            tk_read(tk, attend(tk, v, layer), 0, COUNT, y);
            for (int64_t at = 0; at < COUNT; at++) {
                const int64_t query = at / SIZE / HEADS, head = layouts > 1 ? at / SIZE % HEADS : 0;
                double sum = 0, seen = 0;
                for (int64_t key = layer.window ? tki_max(0, query - 6) : 0; key < (variant / 2 ? LENGTH : query + 1);
                     key++)
                    if (scattered(NULL, head, query / size, key / size))
                        sum += v[at + (key - query) * HEADS * SIZE], seen++;
                CHECK_NEAR(y[at], seen > 0 ? sum / seen : 0, 1e-5);
                pairs += seen;
            }
            CHECK_NEAR(tk_work_of(tk).flops - before, 4 * pairs, 1e-6);
            layer.mask = shapes, attend(dry, v, layer);
        }
    }
    CHECK(tk_work_of(dry).flops == tk_work_of(tk).flops);
    CHECK(tk_close(tk) == 0 && tk_close(dry) == 0);
}

TEST(a_mask_that_does_not_fit_is_refused) {
    tk_context *tk = tiny_open(TK_F32), *other = tiny_open(TK_F32);
    CHECK(!tk_mask_new(NULL, (tk_mask_desc){0}) && !tk_mask_new(tk, (tk_mask_desc){.length = 8}));
    CHECK_ERROR(tk, "tk_mask_new", "sees");
    CHECK(!mask_of(tk, 4, 0, 1));
    CHECK_ERROR(tk, "a length is 1 to", "not 0");
    CHECK(!mask_of(tk, INT64_MAX, INT64_MAX, 1));
    CHECK_ERROR(tk, "a length is 1 to");
    CHECK(!mask_of(tk, -4, 8, 1));
    CHECK_ERROR(tk, "at least 1", "-4");
    CHECK(!mask_of(tk, 4, 8, -2));
    CHECK_ERROR(tk, "at least 1", "-2");
    CHECK(!mask_of(tk, 1, 65537, 1));
    CHECK_ERROR(tk, "more than 65536 blocks");
    CHECK(!mask_of(tk, 4, 8, INT64_MAX));
    CHECK_ERROR(tk, "the mask");
    attend(tk, NULL, (tk_layer){.mask = mask_of(tk, 4, LENGTH - 1, 1)});
    CHECK_ERROR(tk, "attn", "22 positions, too few for 23");
    attend(tk, NULL, (tk_layer){.mask = mask_of(tk, 4, LENGTH, 3)});
    CHECK_ERROR(tk, "attn", "3 heads, but there are 2");
    attend(tk, NULL, (tk_layer){.mask = mask_of(other, 4, LENGTH, 1)});
    CHECK_ERROR(tk, "attn", "another context");
    const int64_t before = tk_memory_of(tk, TK_MEMORY_WEIGHTS).now;
    tk_mask *mask = mask_of(tk, INT64_MAX, LENGTH, 1);
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    tk_mask_free(mask);
    CHECK_ERROR(tk, "tk_mask_free", "a tape");
    tk_tape_free(tape);
    CHECK(tk_memory_of(tk, TK_MEMORY_WEIGHTS).now > before);
    tk_mask_free(mask), tk_mask_free(NULL);
    CHECK(tk_memory_of(tk, TK_MEMORY_WEIGHTS).now == before);
    CHECK(tk_close(tk) == 0 && tk_close(other) == 0);
}

static void make_mask(tk_context *tk) { mask_of(tk, 4, LENGTH, HEADS); }

TEST(a_mask_survives_running_out_of_memory) { test_each_allocation((tk_context_desc){.threads = 1}, make_mask); }

static tk_tensor masked_block(tk_context *tk, tk_tensor x, const tk_layer *given) {
    tk_layer layer = *given;
    layer.mask = given->user;
    return tk_gpt_block(tk, x, &layer);
}

TEST(masked_generation_equals_the_full_pass) {
    for (int64_t window = 0; window <= 9; window += 9) {
        tk_context *tk = tiny_open(TK_F32);
        tk_gpt_desc gpt = tiny_family(TK_LLAMA, 2);
        gpt.window = window, gpt.tied = false, gpt.init_deviation = 1;
        gpt.block = masked_block, gpt.user = mask_of(tk, 3, TINY_CONTEXT, gpt.heads);
        tk_model *model = tk_gpt(tk, gpt);
        int32_t tokens[TINY_CONTEXT] = {1, 2, 3, 4};
        tk_generate(model, (tk_generate_desc){tokens, 4, .count = TINY_CONTEXT - 4});
        const tiny_values logits = tiny_logits(tk, model, tokens, 1, TINY_CONTEXT);
        int changes = 0;
        for (int64_t at = 4; at < TINY_CONTEXT; at++) {
            const float *row = logits.at + (at - 1) * TINY_VOCAB;
            for (int i = 0; i < TINY_VOCAB; i++) CHECK(row[i] <= row[tokens[at]]);
            changes += tokens[at] != tokens[at - 1];
        }
        CHECK(changes > 9 && model && !model->frame.habits.uncachable);
        CHECK(tk_close(tk) == 0);
    }
}
