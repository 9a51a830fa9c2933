#include "train/timing.h"

enum { TKI_MOST_SAMPLES = 255, TKI_PAST_CACHES = 256 << 20 };

int64_t tk_timing_copies(int64_t bytes) { return tki_min(tki_ceil_div(TKI_PAST_CACHES, tki_max(bytes, 1)), 1024); }

/* The seconds that each of the next `runs` runs takes. */
static double tki_time_runs(tk_context *tk, const tk_timing_desc *desc, int64_t *next, int64_t runs) {
    if (tk_ok(tk)) tk->device->backend->lap(tk->device);
    for (int64_t i = 0; i < runs && tk_ok(tk); i++) desc->run(desc->user, (*next)++ % desc->copies);
    return tk_ok(tk) ? tk->device->backend->lap(tk->device) / (double)runs : 0;
}

tk_timing tk_time(tk_context *tk, tk_timing_desc desc) {
    tk_timing timing = TK_ZERO;
    if (tk && (!desc.run || desc.copies < 0 || desc.warmups < 0 || desc.samples < 0 || desc.samples > TKI_MOST_SAMPLES))
        tki_fail(&tk->env, "tk_time needs a function, no negative count, and at most %d samples", TKI_MOST_SAMPLES);
    if (!tk || !tk_ok(tk)) return timing;
    if (!desc.copies) desc.copies = 1;
    if (!desc.samples) desc.samples = 15;
    int64_t next = 0;
    tki_time_runs(tk, &desc, &next, tki_size_mul(desc.copies, tki_max(desc.warmups, 1)));
    const double guess = tki_time_runs(tk, &desc, &next, 2);
    const int64_t runs = guess > 2e-6 ? 1 + (int64_t)(2e-3 / guess) : 1000;
    double sorted[TKI_MOST_SAMPLES] = {0};
    for (int count = 0; count < desc.samples; count++) {
        const double seconds = tki_time_runs(tk, &desc, &next, runs);
        int place = count;
        for (; place > 0 && sorted[place - 1] > seconds; place--) sorted[place] = sorted[place - 1];
        sorted[place] = seconds;
    }
    if (!tk_ok(tk)) return timing;
    timing.median = (sorted[(desc.samples - 1) / 2] + sorted[desc.samples / 2]) / 2;
    timing.least = sorted[0], timing.most = sorted[desc.samples - 1];
    return timing;
}

typedef struct tki_ceiling_work {
    tk_context *tk;
    char *from, *to;
    int64_t side;
} tki_ceiling_work;

static void tki_ceiling_copy(void *user, int64_t copy) {
    const tki_ceiling_work *work = (const tki_ceiling_work *)user;
    (void)copy;
    tki_copy_bytes(work->tk->device, work->to, work->from, TKI_PAST_CACHES);
}

static void tki_ceiling_product(void *user, int64_t copy) {
    const tki_ceiling_work *work = (const tki_ceiling_work *)user;
    const tki_view in = tki_view_of(work->from, work->tk->precision, work->side);
    (void)copy;
    tki_multiply(work->tk, tki_view_of(work->to, in.type, work->side), in, in, TKI_B_TRANSPOSED, work->side, work->side,
                 work->side);
}

tk_ceilings tk_measure_ceilings(tk_context *tk) {
    tk_ceilings ceilings = TK_ZERO;
    if (!tk_ok(tk)) return ceilings;
    tki_span *memory = tki_pool_take(tk->pool, (int64_t)2 * TKI_PAST_CACHES, TK_MEMORY_WEIGHTS);
    if (!memory) return ceilings;
    tki_ceiling_work work = {tk, memory->data, memory->data + TKI_PAST_CACHES, 0};
    tk_timing_desc desc = {tki_ceiling_copy, &work, 1, 5, 1};
    /* Zeros may move faster than real data, so a random piece is repeated through the source. */
    const tki_init_args piece = {1 << 16, 0, {work.from, NULL, TK_F32}, 0, 1, 0, false};
    tki_run_init(tk->device, &piece);
    for (int64_t bytes = 4 * piece.count; bytes < TKI_PAST_CACHES; bytes *= 2)
        tki_copy_bytes(tk->device, work.from + bytes, work.from, bytes);
    double seconds = tk_time(tk, desc).median;
    if (seconds > 0) ceilings.bytes_per_second = 2.0 * TKI_PAST_CACHES / seconds;
    desc.run = tki_ceiling_product;
    for (work.side = 256, seconds = 0; work.side <= 8192 && seconds < 0.02; work.side *= 2) {
        const tki_weights matrix = {work.from, tk->precision == TK_F32 ? NULL : work.to, tk->precision};
        const tki_init_args random = {work.side * work.side, 0, matrix, 0, 1, 0, false};
        tki_run_init(tk->device, &random);
        seconds = tk_time(tk, desc).median;
        const double rate = seconds > 0 ? 2 * (double)(work.side * work.side * work.side) / seconds : 0;
        if (rate > ceilings.flops_per_second) ceilings.flops_per_second = rate;
    }
    tki_pool_give(tk->pool, memory);
    return ceilings;
}
