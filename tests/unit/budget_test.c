/* Batch sizes and limits, against numbers worked from DeepSpeed's and NeMo's rules. */
#include "check.h"
#include "data/loader.h"
#include "train/budget.h"

static bool derives(tk_batching b, int64_t global, int64_t micro, int64_t accumulation) {
    return !tk_derive_batching(&b) && b.global == global && b.micro == micro && b.accumulation == accumulation;
}

static bool refuses(tk_batching b, const char *why) {
    const char *problem = tk_derive_batching(&b);
    return problem && strstr(problem, why);
}

static const tk_progress fresh;

TEST(any_two_batch_sizes_give_the_third) {
    CHECK(derives((tk_batching){48, 4, 3, .ranks = 4}, 48, 4, 3));
    CHECK(derives((tk_batching){48, 4, 0, .ranks = 4}, 48, 4, 3));
    CHECK(derives((tk_batching){48, 0, 3, .ranks = 4}, 48, 4, 3));
    CHECK(derives((tk_batching){0, 4, 3, .ranks = 4}, 48, 4, 3));
    CHECK(derives((tk_batching){48, 0, 0, .ranks = 4}, 48, 12, 1));
    CHECK(derives((tk_batching){.micro = 4}, 4, 4, 1));
    CHECK(refuses((tk_batching){.accumulation = 3}, "it takes the global batch or the micro-batch"));
    CHECK(refuses((tk_batching){50, 4, 0, .ranks = 4}, "is not the micro-batch times"));
    CHECK(refuses((tk_batching){2, 0, 0, .ranks = 4}, "is not the micro-batch times"));
    CHECK(refuses((tk_batching){.micro = -1}, "negative"));
    CHECK(refuses((tk_batching){0, INT64_MAX, INT64_MAX, .ranks = INT64_MAX}, "too large"));
}

TEST(the_batch_ramps_up_in_equal_stages) {
    tk_batching b = {64, 4, 0, 2, 16, 16, 300};
    const int64_t sizes[] = {16, 16, 16, 16, 16, 16, 16, 32, 32, 32, 48, 48, 64, 64};
    CHECK(!tk_derive_batching(&b));
    for (int64_t step = 0, consumed = 0; step < TKI_COUNT(sizes); consumed += sizes[step++]) {
        CHECKF(tk_batch_after(b, consumed) == sizes[step], "step %d", (int)step);
        CHECK(tk_steps_for(b, consumed, 1, (tk_limit){0}, fresh) == step &&
              tk_steps_for(b, consumed + 1, 1, (tk_limit){0}, fresh) == step + 1);
    }
    CHECK(derives((tk_batching){64, 4, 0, 2, 64, 16, 300}, 64, 4, 8));
    CHECK(tk_batch_after((tk_batching){64, 4, 8, 2, 64, 16, 300}, 0) == 64);
    CHECK(refuses((tk_batching){64, 4, 0, 2, 16, 32, 300}, "do not end at the global batch"));
    CHECK(refuses((tk_batching){64, 4, 0, 2, 4, 12, 300}, "multiples of the micro-batch"));
    CHECK(refuses((tk_batching){64, 4, 0, 2, 80, 16, 300}, "a start from 1"));
}

TEST(limits_shorten_epochs_and_validations) {
    const tk_batching b = {.global = 10, .micro = 2, .accumulation = 5, .ranks = 1};
    CHECK(tk_steps_for(b, 95, 2, (tk_limit){0}, fresh) == 19 &&
          tk_steps_for(b, 95, 2, (tk_limit){TK_LIMIT_SHARE, 1}, fresh) == 19);
    CHECK(tk_steps_for(b, 95, 2, (tk_limit){0}, (tk_progress){50, 100}) == 59);
    CHECK(tk_steps_for(b, 95, 2, (tk_limit){TK_LIMIT_BATCHES, 4}, fresh) == 8);
    CHECK(tk_steps_for(b, 95, 2, (tk_limit){TK_LIMIT_BATCHES, 40}, fresh) == 19);
    CHECK(tk_steps_for(b, 95, 3, (tk_limit){TK_LIMIT_SHARE, 0.5}, fresh) == 12);
    const struct {
        tk_limit limit;
        int64_t batches;
    } cases[] = {{{TK_UNLIMITED, 0}, 43},      {{TK_LIMIT_BATCHES, 3}, 15}, {{TK_LIMIT_BATCHES, 30}, 43},
                 {{TK_LIMIT_BATCHES, 0}, 0},   {{TK_LIMIT_SHARE, 1}, 43},   {{TK_LIMIT_SHARE, 0}, 0},
                 {{TK_LIMIT_SHARE, 0.01}, -1}, {{TK_LIMIT_SHARE, 0.05}, 5}, {{TK_LIMIT_SHARE, 0.55}, 20}};
    for (int i = 0; i < TKI_COUNT(cases); i++)
        CHECKF(tk_validation_batches(b, 43, cases[i].limit) == cases[i].batches, "case %d", i);
}

TEST(a_loader_changes_its_batch_and_skips_no_sample) {
    tk_context *tk = tk_open((tk_context_desc){.threads = 1});
    tk_loader *loader = tk_load(
        tk, (tk_loader_desc){
                .path = test_text("text", "abcdefghijklmnopqrstuvwxyz"), .batch = 4, .length = 1, .in_order = true});
    for (int64_t size = 1, first = 0; size <= 4; first += size++) {
        tk_set_batch(loader, size);
        const tk_batch batch = tk_next(loader);
        CHECK(batch.samples == size && batch.tokens[0] == 'a' + first && batch.targets[size - 1] == 'a' + first + size);
    }
    tk_set_batch(loader, 5);
    CHECK_ERROR(tk, "1 to 4 samples, not 5");
    tk_close(tk);
}
