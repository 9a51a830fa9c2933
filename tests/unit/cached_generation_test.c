/* Generation gives the text of a model that is run on the whole prefix, whatever its blocks make of their length. */
#include "context/ranks.h"
#include "model/generate.h"
#include "models.h"
#include "ops/arrange.h"
#include "ops/concat.h"
#include "ops/elementwise.h"
#include "ops/map.h"

/* Adds the activations of the position before, which the first position lacks. */
static tk_tensor add_previous(tk_context *tk, tk_tensor x) {
    const int64_t length = tk_shape_of(tk, x).size[1];
    const tk_tensor zeros = tk_scale(tk, tk_slice(tk, x, 1, 0, 1), 0);
    return tk_add(tk, x, tk_concat(tk, zeros, tk_slice(tk, x, 1, 0, length - 1), 1));
}

typedef enum habit {
    SHIFTS_PAST_ONE,
    SHIFTS_WHEN_SHORT,
    SHIFTS_PAST_THREE_UNTIL_FULL,
    NEGATES_PAST_ONE,
    SCALES_BY_LENGTH,
    READS_ONLY_ITS_WIDTH,
    HABITS
} habit;

static tk_tensor block_with_habit(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_shape shape = tk_shape_of(tk, x);
    const int64_t length = shape.size[1];
    const habit which = *(const habit *)layer->user;
    if (which == SHIFTS_PAST_ONE && length > 1) x = add_previous(tk, x);
    if (which == SHIFTS_WHEN_SHORT && length > 1 && length < 8) x = add_previous(tk, x);
    if (which == SHIFTS_PAST_THREE_UNTIL_FULL && length > 3 && length < TINY_CONTEXT) x = add_previous(tk, x);
    if (which == NEGATES_PAST_ONE && length > 1) x = tk_scale(tk, x, -1);
    if (which == SCALES_BY_LENGTH) x = tk_scale(tk, x, (double)length);
    if (which == READS_ONLY_ITS_WIDTH) x = tk_scale(tk, x, 1 / (double)shape.size[2]);
    return tk_gpt_block(tk, x, layer);
}

static int32_t likeliest_after(tk_context *tk, tk_model *model, const int32_t *tokens, int64_t length) {
    const tiny_values logits = tiny_logits(tk, model, tokens, 1, length);
    const float *last = logits.at + (length - 1) * TINY_VOCAB;
    int32_t best = 0;
    for (int32_t id = 1; id < TINY_VOCAB; id++)
        if (last[id] > last[best]) best = id;
    return best;
}

static void generate_with_each_habit(tk_context *tk, void *user) {
    enum { TOTAL = 24 };
    (void)user;
    for (habit which = SHIFTS_PAST_ONE; which < HABITS; which++) {
        tk_gpt_desc gpt = tiny_gpt(2);
        gpt.tied = false;
        gpt.init_deviation = 1;
        gpt.block = block_with_habit;
        gpt.user = &which;
        tk_model *model = tk_gpt(tk, gpt);
        int32_t tokens[TOTAL] = {3};
        tk_generate(model, (tk_generate_desc){tokens, 1, .count = TOTAL - 1});
        int wrong = 0;
        for (int64_t at = 1; at < TOTAL; at++) wrong += tokens[at] != likeliest_after(tk, model, tokens, at);
        CHECKF(!wrong, "habit %d: %d tokens differ", which, wrong);
        CHECK_OK(tk);
        CHECKF(model && model->frame.habits.uncachable == (which != READS_ONLY_ITS_WIDTH), "habit %d", which);
        tk_model_free(model);
    }
}

TEST(a_block_that_looks_at_its_length_generates_as_without_a_cache) {
    const tk_layout layouts[] = {{.tensor = 2}, {.pipeline = 2}, {.zero_stage = 3}};
    CHECK(!tk_run_ranks((tk_context_desc){.seed = 1, .threads = 1, .ranks.count = 1}, generate_with_each_habit, NULL));
    for (int i = 0; i < TKI_COUNT(layouts); i++) {
        const tk_context_desc desc = {.seed = 1, .threads = 1, .ranks.count = 2, .layout = layouts[i]};
        CHECKF(!tk_run_ranks(desc, generate_with_each_habit, NULL), "layout %d", i);
    }
}
