/* Reads build/bench's flags. A size that is not given is the one that the kernel has in a step of GPT-2 124M. */
#include "options.h"

#include "apps/cli/flags.h"
#include "device.h"
#include "internals.h"

enum { WIDTH = 768, HIDDEN = 4 * WIDTH, VOCAB = 50257, CONTEXT = 1024, HEADS = 12, GPU_SAMPLES = 32 };

static options parsed;
static const char *kernel;
static int device, precision, activation;
static int64_t gpu, threads, gap, offset;

#define HEADING(title, note) \
    { .kind = FLAG_HEADING, .name = (title), .help = (note) }
#define ROW(kind_, name_, value_, standard_, ...) \
    { .kind = (kind_), .name = (name_), .value = &(value_), .standard = (standard_), __VA_ARGS__ }
#define SWITCH(name, value, standard, help_) ROW(FLAG_SWITCH, name, value, standard, .help = (help_))
#define COUNT(name, value, standard, least_, most_, help_) \
    ROW(FLAG_COUNT, name, value, standard, .least = (least_), .most = (most_), .help = (help_))
#define WORD(kind, name, value, standard, choices_, help_) \
    ROW(kind, name, value, standard, .choices = (choices_), .help = (help_))
#define SIZE(name, most, help) COUNT(#name, parsed.given.name, NULL, 1, most, help)

/* A choice lists its words in the order of its enum. */
static flag flags[] = {
    HEADING("Kernels", NULL),
    WORD(FLAG_TEXT, "kernel", kernel, "all", "NAME", "the kernel to time, or all"),
    SWITCH("list", parsed.list, "0", "list the kernels, with their sizes and variants"),

    HEADING("Sizes", "The defaults are those of GPT-2 124M, with 32 x 1024 tokens on a GPU and 1 x 1024 on the CPU."),
    SIZE(m, INT32_MAX, "rows of the output"),
    SIZE(n, INT32_MAX, "columns of the output; for cross_entropy, the vocabulary"),
    SIZE(k, INT32_MAX, "the inner dimension of a product, or the rows of an embedding table"),
    SIZE(samples, INT32_MAX, "samples in attention's batch"),
    SIZE(length, 1 << 30, "tokens in a sample"),
    SIZE(heads, 1 << 16, "query heads"),
    SIZE(kv_heads, 1 << 16, "key and value heads [--heads]"),
    SIZE(head_size, TKI_MAX_HEAD_SIZE, "the size of an attention head"),
    SIZE(window, INT32_MAX, "the sliding window of attention, in tokens [none]"),

    HEADING("Options, for the kernels that have them", NULL),
    WORD(FLAG_CHOICE, "activation", activation, "none", "none|gelu|relu|relu2|silu|gelu_exact|gelu_sigmoid",
         "the activation that is applied to the result"),
    SWITCH("bias", parsed.op.bias, "0", "add a bias to the result, or give a norm one"),
    SWITCH("residual", parsed.op.residual, "0", "add a residual to the result"),
    SWITCH("dropout", parsed.op.dropout, "0", "apply a dropout of 0.25 to the result"),
    SWITCH("accumulate", parsed.op.accumulate, "0",
           "add to the outputs; a product then ignores --bias, --activation and the like"),
    SWITCH("variant", parsed.op.variant, "0", "time the kernel's second mode, which --list 1 names"),
    COUNT("gap", gap, "0", 0, 1 << 20, "unused elements after each row"),
    COUNT("offset", offset, "0", 0, 1 << 20, "unused elements in front of each operand, to misalign it"),

    HEADING("Device and precision", NULL),
    WORD(FLAG_CHOICE, "device", device, "auto", "auto|cpu|cuda", "auto is a GPU if there is one"),
    COUNT("gpu", gpu, "0", 0, INT32_MAX, "the index of the GPU"),
    COUNT("threads", threads, NULL, 1, INT32_MAX, "CPU threads [one for each core]"),
    WORD(FLAG_TEXT, "isa", parsed.context.isa, NULL, "NAME",
         "the CPU's instruction set: amx, avx512_bf16, avx512, avx2, bfmmla, neon or portable [the best that this CPU "
         "has]"),
    WORD(FLAG_CHOICE, "precision", precision, "auto", "auto|fp32|bf16|fp16",
         "auto is bf16 on a GPU or a CPU with AMX, and otherwise fp32"),
    SWITCH("tf32", parsed.context.tf32, "0", "let a GPU use TF32 for fp32 matrix products"),

    HEADING("Timing", NULL),
    COUNT("warmups", parsed.warmups, "1", 1, INT32_MAX, "untimed runs on each set of operands"),
    COUNT("repeats", parsed.repeats, "15", 1, 255, "timings to take the median of, each of 2 ms or more"),
    COUNT("copies", parsed.copies, NULL, 1, 1024, "sets of operands to use in turn [enough to overflow the caches]"),
    SWITCH("ceilings", parsed.ceilings, "1", "measure the peak bandwidth and FLOP/s, and show shares of them"),
    SWITCH("json", parsed.json, "0", "print one JSON object for each kernel"),
};

static const char usage[] = "Times trainkit's kernels: all of them, or the one that --kernel names. For example:\n"
                            "  build/bench --kernel matmul --m 1024 --n 3072 --k 768 --bias 1 --activation gelu\n";

static const flag_table table = {.flags = flags, .count = TKI_COUNT(flags), .usage = usage};

static int64_t given_or(int64_t given, int64_t standard) { return given ? given : standard; }

op_shape shape_of(const options *o, const op_row *row) {
    const int64_t samples = o->context.backend ? GPU_SAMPLES : 1;
    const int64_t tokens = samples * CONTEXT;
    const op_shape given = o->given;
    if (strchr(row->sizes, 'a'))
        return (op_shape){.samples = given_or(given.samples, samples),
                          .length = given_or(given.length, CONTEXT),
                          .heads = given_or(given.heads, HEADS),
                          .kv_heads = given_or(given.kv_heads, given_or(given.heads, HEADS)),
                          .head_size = given_or(given.head_size, WIDTH / HEADS),
                          .window = given.window};
    /* The embeddings get many tokens on the CPU too: the rows that a few would read stay in the cache. */
    const struct {
        const char *name;
        int64_t m, n, k;
    } usual[] = {{"any other", tokens, WIDTH, WIDTH},
                 {"matmul", tokens, HIDDEN, WIDTH},
                 {"matmul_dx", tokens, WIDTH, HIDDEN},
                 {"matmul_dw", HIDDEN, WIDTH, tokens},
                 {"matmul_fp8", tokens, HIDDEN, WIDTH},
                 {"quantize", tokens, HIDDEN, 0},
                 {"matmul_norm", tokens, WIDTH, HIDDEN},
                 {"embed", (int64_t)GPU_SAMPLES * CONTEXT, WIDTH, VOCAB},
                 {"embed_backward", (int64_t)GPU_SAMPLES * CONTEXT, WIDTH, VOCAB},
                 {"cross_entropy", tokens / 8, VOCAB, 0},
                 {"cross_entropy_part", tokens / 8, VOCAB, 0},
                 {"measure", VOCAB, WIDTH, 0},
                 {"adam", VOCAB, WIDTH, 0},
                 {"momentum", HIDDEN, WIDTH, 0},
                 {"normalize", HIDDEN, WIDTH, 0},
                 {"descend", HIDDEN, WIDTH, 0}};
    int i = TKI_COUNT(usual) - 1; /* the search ends at the first entry */
    while (i > 0 && strcmp(usual[i].name, row->name) != 0) i--;
    return (op_shape){.m = given_or(given.m, usual[i].m),
                      .n = given_or(given.n, usual[i].n),
                      .k = strchr(row->sizes, 'k') ? given_or(given.k, usual[i].k) : 0};
}

static const op_row *row_named(const char *name) {
    for (int i = 0; i < op_table_size; i++)
        if (strcmp(op_table[i].name, name) == 0) return &op_table[i];
    usage_error("there is no kernel \"%s\"; --list 1 names them", name);
}

static bool ignores_a_given_size(const op_row *row) {
    const op_shape given = parsed.given;
    const op_shape read = shape_of(&parsed, row);
    const bool for_attention =
        given.samples || given.length || given.heads || given.kv_heads || given.head_size || given.window;
    if ((given.m || given.n) && !read.m) return true;
    if (given.k && !read.k) return true;
    return for_attention && !read.samples;
}

static void choose_rows(void) {
    if (strcmp(kernel, "all") == 0) {
        parsed.rows = op_table;
        parsed.row_count = op_table_size;
        return;
    }
    parsed.rows = row_named(kernel);
    parsed.row_count = 1;
    if (ignores_a_given_size(parsed.rows))
        usage_error("%s was given a size that it does not have; --list 1 names each kernel's", kernel);
    if (parsed.op.variant && !parsed.rows->variant) usage_error("%s has no --variant", kernel);
}

/* Kernels trust their callers, so the limits that the ops enforce are checked here. */
static void check_shape(const op_row *row) {
    const op_shape s = shape_of(&parsed, row);
    if (s.heads && s.heads % s.kv_heads)
        usage_error("%s: --kv_heads %lld does not divide --heads %lld", row->name, (long long)s.kv_heads,
                    (long long)s.heads);
    if (s.samples * s.length > INT32_MAX) usage_error("%s: --samples x --length is at most %d", row->name, INT32_MAX);
    if (strstr(row->name, "norm") && s.n > TKI_MAX_NORM_WIDTH)
        usage_error("%s: a norm's width, --n, is at most %d, not %lld", row->name, TKI_MAX_NORM_WIDTH, (long long)s.n);
}

static tk_type choose_precision(bool on_gpu) {
    enum { AUTO, FP32, BF16, FP16 }; /* the words of --precision */
    switch (precision) {
    case FP32: return TK_F32;
    case BF16: return TK_BF16;
    case FP16: return TK_F16;
    default: return on_gpu ? TK_BF16 : tk_fastest_cpu_precision(parsed.context.isa);
    }
}

const options *read_options(int argc, char **argv) {
    tk_context_desc *context = &parsed.context;
    parse_flags(table, argc, argv);
    choose_rows();
    if (parsed.list) return &parsed;
    context->backend = choose_backend(device, (int)gpu);
    context->precision = choose_precision(context->backend != NULL);
    context->threads = (int)threads;
    context->device = context->backend ? (int)gpu : 0;
    if (context->backend && (threads || context->isa)) notice("--threads and --isa have no effect on a GPU");
    if (!context->backend && (gpu || context->tf32)) notice("--gpu and --tf32 have no effect on the CPU");
    parsed.op.type = context->precision;
    parsed.op.activation = (tk_activation)activation;
    parsed.op.gap = (int)gap;
    parsed.op.offset = (int)offset;
    for (int i = 0; i < parsed.row_count; i++) check_shape(&parsed.rows[i]);
    return &parsed;
}
