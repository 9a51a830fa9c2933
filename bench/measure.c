/* Times one row of the op table. The runs go round many sets of operands, so that none is in a cache at its turn.
 * A kernel that updates in place sees its own results again, so this file keeps them ordinary numbers, and fails if
 * it cannot: infinities and subnormals run at another speed. */
#include "measure.h"

static bool same_name(const char *name, const char *other) { return strcmp(name, other) == 0; }

/* A context with an error allocates nothing, so preparing a case on one only describes the operands. */
static op_case describe(const op_row *row, op_shape shape, op_options op) {
    tk_context *failed = tk_open((tk_context_desc){.backend = tk_shapes_only()});
    tk_fail(failed, "sizes only");
    op_case c = {0};
    if (failed) c = op_prepare(failed, row, shape, op);
    tk_close(failed);
    return c;
}

/* How often a run has to read or write each element of an operand. */
static int passes_over(const op_row *row, const op_buffer *b) {
    const bool only_for_forward = same_name(b->name, "y") || same_name(b->name, "norm_bias");
    if (same_name(row->name, "norm_backward") && only_for_forward) return 0;
    if (b->use == OP_SCRATCH) return 0;
    return b->use == OP_UPDATED ? 2 : 1;
}

static int64_t bytes_moved(const op_row *row, const op_case *c) {
    int64_t bytes = 0;
    for (const op_buffer *b = c->buffers; b < c->buffers + c->buffer_count; b++) {
        /* Of an embedding table, a run touches at most one row for each token. */
        const bool looked_up = same_name(b->name, "table") || same_name(b->name, "dtable");
        const int64_t rows = looked_up ? tki_min(b->rows, c->shape.m) : b->rows;
        bytes += passes_over(row, b) * rows * b->columns * tki_type_size(b->view.type);
    }
    return bytes;
}

/* The table's values are made for one run. These changes make every run do the same work on ordinary numbers. */
static void make_repeatable(const op_row *row, op_case *c) {
    if (same_name(row->name, "adam")) {
        /* It zeroes its gradients, after which the moments and the weights would decay into subnormals. */
        tki_adam_args *adam = &c->args.adam;
        adam->one_minus_beta1 = 0;
        adam->one_minus_beta2 = 0;
        adam->shrink = 1;
        adam->rate = 1e-6F;
    }
    if (same_name(row->name, "momentum")) c->args.momentum.one_minus_momentum = 0; /* likewise */
    if (same_name(row->name, "cross_entropy") || same_name(row->name, "cross_entropy_part")) {
        /* A row with an ignored target is not read, so there are none. */
        int32_t *targets = tki_alloc(&c->tk->env, c->shape.m, sizeof *targets, "the targets");
        for (int64_t i = 0; targets && i < c->shape.m; i++)
            targets[i] = (int32_t)(tki_key_at(0, (uint64_t)i) % (uint64_t)c->shape.n);
        tki_upload(c->tk->device, (void *)c->args.cross_entropy.targets, targets,
                   c->shape.m * (int64_t)sizeof *targets);
        tki_free(&c->tk->env, targets);
    }
}

static bool is_ordinary(float value) {
    const uint32_t magnitude = tki_bits_of(value) & 0x7FFFFFFF;
    const uint32_t exponent = magnitude >> 23; /* 0 for a subnormal, and 0xFF for an infinity or a NaN */
    return magnitude == 0 || (exponent != 0 && exponent != 0xFF);
}

/* Looks at the start of each operand that is updated in place. bf16's masters are remainders, and not numbers. */
static void check_drift(const op_row *row, const op_case *c) {
    enum { MOST = 1024 };
    for (const op_buffer *b = c->buffers; b < c->buffers + c->buffer_count; b++) {
        if (b->use != OP_UPDATED || same_name(b->name, "masters")) continue;
        const int64_t count = tki_min(b->columns, MOST);
        float stored[MOST] = {0};
        float values[MOST];
        tki_download(c->tk->device, stored, b->view.data, count * tki_type_size(b->view.type));
        tki_widen(values, stored, b->view.type, count);
        for (int64_t i = 0; i < count; i++) {
            if (!is_ordinary(values[i]))
                tki_fail(&c->tk->env, "repeated runs of %s took %s to %g, so its time would mislead; try more --copies",
                         row->name, b->name, values[i]);
        }
    }
}

static void run_set(void *sets, int64_t copy) {
    const op_case *c = (const op_case *)sets + copy;
    c->run(c);
}

/* The number of sets of operands. Sets the context's error if they do not fit in the device's memory. */
static int64_t choose_copies(tk_context *tk, const options *o, const op_row *row, const op_case *plan) {
    int64_t held = 0;
    int64_t without_scratch = 0;
    for (const op_buffer *b = plan->buffers; b < plan->buffers + plan->buffer_count; b++) {
        held = tki_size_add(held, b->bytes);
        if (b->use != OP_SCRATCH) without_scratch = tki_size_add(without_scratch, b->bytes);
    }
    const int64_t copies = o->copies ? o->copies : tk_timing_copies(without_scratch);
    const int64_t total = tki_size_mul(held, copies);
    const int64_t available = tk_memory_available(tk); /* 0 if it is not known */
    const int64_t limit = available ? available : TKI_TOO_LARGE - 1;
    if (total > limit)
        tki_fail(&tk->env, "out of memory: the operands of %s take %.4g GiB, and %s has %.4g GiB free", row->name,
                 (double)total / (1 << 30), tk_device_name(tk), (double)available / (1 << 30));
    return copies;
}

measurement measure(tk_context *tk, const options *o, const op_row *row) {
    measurement result = {.shape = shape_of(o, row)};
    const op_case plan = describe(row, result.shape, o->op);
    result.copies = choose_copies(tk, o, row, &plan);
    op_case *sets = tki_alloc(&tk->env, result.copies, sizeof *sets, "the sets of operands");
    if (!sets) return result;
    result.bytes = bytes_moved(row, &plan);
    result.flops = plan.flops;
    for (int64_t i = 0; i < result.copies; i++) {
        sets[i] = op_prepare(tk, row, result.shape, o->op);
        make_repeatable(row, &sets[i]);
    }
    const tk_timing_desc timing = {
        .run = run_set, .user = sets, .copies = result.copies, .samples = (int)o->repeats, .warmups = (int)o->warmups};
    result.seconds = tk_time(tk, timing);
    check_drift(row, sets);
    for (int64_t i = 0; i < result.copies; i++) op_release(&sets[i]);
    tki_free(&tk->env, sets);
    return result;
}
