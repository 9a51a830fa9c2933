/* Floats, random numbers, names, threads and the pool. */
#include "base/names.h"
#include "base/system.h"
#include "base/threads.h"
#include "check.h"
#include "device/shapes.h"

#include <math.h>

TEST(narrow_floats_match_worked_values) {
    const float inputs[] = {1,        -2.5F,    65504,      65519,      65520,     0x1p-14F,
                            0x1p-24F, 0x1p-25F, 0x1.8p-24F, 0x1.002p0F, 0x1.006p0F};
    const uint16_t halves[] = {0x3C00, 0xC100, 0x7BFF, 0x7BFF, 0x7C00, 0x0400, 0x0001, 0, 0x0002, 0x3C00, 0x3C02};
    for (int i = 0; i < TKI_COUNT(inputs); i++) CHECKF(tki_f16_from(inputs[i]) == halves[i], "%a", inputs[i]);
    for (uint32_t half = 0; half <= 0x7C00; half++) CHECK(tki_f16_from(tki_f16_to_float((uint16_t)half)) == half);
    CHECK(tki_f16_to_float(0x3555) == 0x1.554p-2F && tki_f16_to_float(0x03FF) == 1023 * 0x1p-24F);
    CHECK(tki_bf16_from(tki_float_of(0x3F808000)) == 0x3F80 && tki_bf16_from(tki_float_of(0x3F818000)) == 0x3F82);
}

TEST(non_finite_values_are_told_by_their_bits) {
    const float infinity = tki_float_of(0x7F800000), nan = tki_float_of(0x7FFFFFFF);
    CHECK(!tki_is_finite(infinity) && !tki_is_finite(nan) && !tki_is_finite(tki_nan()) && tki_is_finite(1e308));
    CHECK(tki_is_infinity(infinity) && !tki_is_infinity(nan) && !tki_is_within(nan, 0, 1));
    CHECK((tki_bf16_from(nan) & 0x7FFF) > 0x7F80 && (tki_f16_from(nan) & 0x7FFF) > 0x7C00);
}

TEST(normal_draws_have_the_moments_of_the_normal_distribution) {
    enum { COUNT = 200000 };
    static float draws[COUNT];
    tki_normals(draws, 1, 0, COUNT);
    double moments[5] = {0}, neighbours = 0;
    for (int i = 0; i < COUNT; i++) {
        for (int order = 1; order < 5; order++) moments[order] += pow(draws[i], order) / COUNT;
        neighbours += (double)draws[i] * draws[i ^ 1] / COUNT;
    }
    CHECK_NEAR(moments[1], 0, 0.01), CHECK_NEAR(moments[2], 1, 0.015), CHECK_NEAR(moments[3], 0, 0.04);
    CHECK_NEAR(moments[4], 3, 0.1), CHECK_NEAR(neighbours, 0, 0.015);
    float part[4];
    tki_normals(part, 1, 1001, 4);
    for (int i = 0; i < 4; i++) CHECK(part[i] == draws[1001 + i]);
}

TEST(permutations_are_whole_and_fair) {
    for (int64_t count = 1; count < 300; count += 7) {
        bool seen[300] = {0};
        for (int64_t i = 0; i < count; i++) seen[tki_permute((uint64_t)count, i, count)] = true;
        CHECK(!memchr(seen, false, (size_t)count));
    }
    int places[5] = {0};
    for (uint64_t key = 0; key < 5000; key++) places[tki_permute(tki_key_at(0, key), 0, 5)]++;
    for (int i = 0; i < 5; i++) CHECK_NEAR(places[i], 1000, 120);
}

TEST(patterns_match_whole_names) {
    CHECK(tki_matches("block.*.bias", "block.10.up.bias") && tki_matches("*", "") &&
          tki_matches("block.?.*", "block.3.a"));
    CHECK(tki_matches("*a*b", "aabab") && tki_matches("a**", "a"));
    CHECK(!tki_matches("block.?.*", "block.13.a") && !tki_matches("bias", "up.bias") && !tki_matches("*.b", "a.bc"));
}

TEST(names_keep_their_numbers_as_the_set_grows) {
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    tki_names names = {0};
    for (int i = 0; i < 2000; i++) {
        char name[16];
        snprintf(name, sizeof name, "n%d", i % 1000);
        CHECK(tki_names_add(&env, &names, name) == i % 1000);
    }
    CHECK(tki_names_find(&names, "n1000") == -1 && names.count == 1000);
    tki_names_close(&env, &names);
}

TEST(the_lowest_quota_of_a_cgroup_and_its_parents_counts) {
    test_text("two/proc/self/cgroup", "0::/jobs/mine\n");
    test_text("two/sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
    CHECK(tki_cgroup_cores(test_path("two")) == INT32_MAX);
    test_text("two/sys/fs/cgroup/cpu.max", "800000 100000\n");
    CHECK(tki_cgroup_cores(test_path("two")) == 8);
    test_text("two/sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
    CHECK(tki_cgroup_cores(test_path("two")) == 3);
    test_text("one/proc/self/cgroup", "4:memory:/other\n3:cpu,cpuacct:/job\n0::/\n");
    test_text("one/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "200000\n");
    test_text("one/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "50000\n");
    CHECK(tki_cgroup_cores(test_path("one")) == 4);
}

static void count_task(const void *job, int64_t task, int thread) { ((int *)job)[task] += thread >= 0 && thread < 4; }

TEST(every_task_runs_exactly_once) {
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    tki_threads *threads = tki_threads_open(&env, 4);
    int runs[20] = {0};
    for (int round = 0; round < 2100; round++) tki_threads_run(threads, count_task, runs, round % 21);
    for (int task = 0; task < 20; task++) CHECK(runs[task] == 100 * (20 - task));
    tki_threads_close(&env, threads);
}

/* A seeded run of takes and gives, each span filled with its own number. */
static void churn(tk_context *tk) {
    tki_span *live[32] = {0};
    for (uint64_t i = 0; i < 600 + 32; i++) {
        const uint64_t bits = tki_key_at(3, i), slot = i < 600 ? bits % 32 : i - 600;
        tki_span *span = live[slot];
        if (span) CHECK(span->data[0] == (char)slot && span->data[span->bytes - 1] == (char)slot);
        tki_pool_give(tk->pool, span);
        live[slot] = span =
            i < 600 ? tki_pool_take(tk->pool, 1 + (int64_t)(bits >> (45 + bits % 12)), TK_MEMORY_ACTIVATIONS) : NULL;
        if (span) CHECK((uintptr_t)memset(span->data, (int)slot, (size_t)span->bytes) % TKI_ALIGNMENT == 0);
    }
}

TEST(the_pool_never_overlaps_and_a_repeat_allocates_nothing) {
    test_heap heap = {0};
    tk_context *tk = tk_open((tk_context_desc){.allocator = test_allocator(&heap), .threads = 1});
    churn(tk);
    const int64_t total = tk_memory_of(tk, TK_MEMORY_TOTAL).now;
    churn(tk);
    CHECK(tk_memory_of(tk, TK_MEMORY_TOTAL).peak == total && tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now == 0);
    const int64_t calls = heap.calls;
    churn(tk);
    CHECK(heap.calls == calls);
    CHECK(tk_close(tk) == 0 && heap.live == 0);
}

TEST(sizes_past_any_memory_are_refused) {
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only()});
    CHECK(tki_pool_take(tk->pool, (int64_t)1 << 50, TK_MEMORY_WEIGHTS));
    CHECK(!tki_pool_take(tk->pool, tki_size_mul(INT64_MAX, 3), TK_MEMORY_GRADIENTS));
    CHECK_ERROR(tk, "out of memory", "gradients");
    tk_close(tk);
}
