/* Trains one of the experiments on the bytes of a text, on any device and layout.
 * The run is a small Llama with AdamW and a cosine schedule, and an experiment replaces the parts that it names. */
#include "examples/research/research.h"
#include "apps/cli/flags.h"
#include "apps/cli/gpu.h"
#include "apps/cli/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const experiment *const lists[] = {qk_norm, custom_op, sparse_attention, gmlp, onebit_adam, latent_attention,
                                          muon,    masked_lm, encoder_decoder,  NULL};

enum { CPU, CUDA }; /* the words of --device */
enum { BYTE_VOCAB = 256 };
static const tk_type precisions[] = {TK_F32, TK_BF16, TK_F16}; /* the words of --precision */

/* The values of the flags, each under its flag's name. */
static const char *idea, *text, *checkpoint_dir;
static int64_t steps, stop_after, layers, width, heads, context, batch, micro_batch, seed, logging_freq;
static int64_t nproc, threads, tensor, pipeline, zero_stage;
static double lr, beta1, clip;
static bool shuffle, recompute;
static int device, precision;

#define ROW(kind_, name_, ...) \
    { .kind = (kind_), .name = #name_, .value = &(name_), __VA_ARGS__ }
#define TEXT(name, shape, help_) ROW(FLAG_TEXT, name, .choices = (shape), .help = (help_))
#define NUMBER(kind, name, standard_, least_, most_, help_) \
    ROW(kind, name, .standard = (standard_), .least = (least_), .most = (most_), .help = (help_))
#define COUNT(name, standard, least, help) NUMBER(FLAG_COUNT, name, standard, least, INT32_MAX, help)
#define CHOICE(name, standard_, choices_, help_) \
    ROW(FLAG_CHOICE, name, .standard = (standard_), .choices = (choices_), .help = (help_))

static flag flags[] = {
    TEXT(idea, "NAME", "the experiment to run; leave it out to list them"),
    TEXT(text, "FILE", "the text to train on"),
    COUNT(steps, "1000", 1, "steps to train, which the learning rate's schedule spans"),
    COUNT(stop_after, NULL, 0, "stop early after this step, without changing the schedule"),
    TEXT(checkpoint_dir, "DIR", "resume from this folder if it has a checkpoint, and save one there at the end"),
    COUNT(layers, "4", 1, "transformer blocks"),
    COUNT(width, "128", 1, "the hidden size"),
    COUNT(heads, "4", 1, "attention heads in a layer"),
    COUNT(context, "64", 1, "tokens in a sample"),
    COUNT(batch, "12", 1, "samples in a step, over all ranks"),
    COUNT(micro_batch, "0", 0, "samples that a rank processes at once; 0 is its whole share of the batch"),
    NUMBER(FLAG_REAL, lr, "2e-3", 0, 1, "the peak learning rate, after a warm-up of 5% and before a cosine decay"),
    NUMBER(FLAG_REAL, beta1, "0.9", 0, 1, "the decay of Adam's first moment"),
    NUMBER(FLAG_REAL, clip, "1", 0, 1e30, "clip the gradients to this norm; 0 does not clip"),
    COUNT(seed, "1", 0, "the seed of the initial weights and of the order of samples"),
    NUMBER(FLAG_SWITCH, shuffle, "1", 0, 0, "shuffle the samples"),
    COUNT(logging_freq, "100", 1, "steps between lines of progress"),
    CHOICE(device, "cpu", "cpu|cuda", "where to run"),
    CHOICE(precision, "fp32", "fp32|bf16|fp16", "the type of weights and activations"),
    COUNT(threads, "0", 0, "CPU threads for each rank; 0 divides the cores among the ranks"),
    COUNT(nproc, "0", 0, "ranks to start in this process; 0 is one, or those that a launcher such as mpirun started"),
    COUNT(tensor, "1", 1, "ranks that split each layer's weights (tensor parallelism)"),
    COUNT(pipeline, "1", 1, "pipeline stages, which split the layers among them"),
    NUMBER(FLAG_COUNT, zero_stage, "0", 0, 3,
           "what the data-parallel ranks shard: 1 the optimizer's state, 2 also the gradients, and 3 also the weights"),
    NUMBER(FLAG_SWITCH, recompute, "0", 0, 0, "save memory by recomputing activations in the backward pass"),
};

static const char usage[] = "Trains one of the ideas in examples/research on a text. For example:\n"
                            "  build/research --idea qk_norm --text input.txt\n";

/* The loader's next batch. If the experiment rewrites samples, it is a copy in `room`, which holds two batches of ids.
 */
static tk_batch next_batch(tk_context *tk, const experiment *e, tk_loader *loader, int32_t *room) {
    const int64_t consumed = tk_loader_info_of(loader).consumed;
    tk_batch b = tk_next(loader);
    if (!e->sample || !tk_ok(tk)) return b;

    const size_t count = (size_t)(b.samples * b.length);
    int32_t *tokens = room;
    int32_t *targets = room + count;
    memcpy(tokens, b.tokens, count * sizeof *tokens);
    memcpy(targets, b.targets, count * sizeof *targets);
    const tk_range own = tk_share_of(tk, b.samples); /* this rank reads no others */
    for (int64_t i = own.first; i < own.first + own.count; i++) {
        const int64_t length = b.lengths ? b.lengths[i] : b.length;
        e->sample(tk, consumed + i, tokens + i * b.length, targets + i * b.length, length);
    }
    b.tokens = tokens;
    b.targets = targets;
    return b;
}

static int64_t bytes_sent(const tk_context *tk) {
    int64_t bytes = 0;
    const tk_work work = tk_work_of(tk);
    for (size_t kind = 0; kind < sizeof work.bytes / sizeof *work.bytes; kind++) bytes += work.bytes[kind];
    return bytes;
}

/* Returns whether there was a checkpoint. Some experiments have the same parameters as others, so one that another
 * experiment saved is refused by its name. */
static bool resume(tk_context *tk, tk_run *run) {
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, checkpoint_dir);
    const tk_checkpoint_info saved = tk_checkpoint_info_of(checkpoint);
    const char *before = setting_named(saved.settings, "idea");
    if (before && strcmp(before, idea) != 0) {
        char message[1024];
        snprintf(message, sizeof message, "%s is from --idea %s", saved.path, before);
        tk_fail(tk, message);
    }
    run->step = tk_resume(checkpoint, *run);
    return checkpoint != NULL;
}

static tk_run make_run(tk_context *tk, const experiment *e) {
    tk_run run = {0};
    tk_gpt_desc gpt = tk_gpt_preset(TK_LLAMA, layers, width, heads, BYTE_VOCAB);
    gpt.context = context;
    gpt.block = e->block;
    run.model = e->model ? e->model(tk, gpt, e->name) : tk_gpt(tk, gpt);
    tk_set_recompute(run.model, (tk_recompute){.group = recompute ? 1 : 0});

    const tk_adam_desc adam = {.beta1 = beta1, .beta2 = 0.95, .epsilon = 1e-8, .weight_decay = 0.1};
    run.optimizer = tk_adam(tk_params_of(run.model), adam);
    if (e->optimizer) e->optimizer(run.optimizer, adam, steps);

    const tk_loader_desc data = {
        .path = text, .batch = batch, .length = context, .micro_batch = micro_batch, .in_order = !shuffle};
    run.loader = tk_load(tk, data);
    run.schedule = (tk_schedule){.style = TK_COSINE, .peak = lr, .warmup = 0.05 * (double)steps, .steps = steps};
    return run;
}

static bool is_first_rank(const tk_context *tk) { return tk_world_of(tk).rank == 0; }

static void take_steps(tk_context *tk, const experiment *e, tk_run *run) {
    if (!tk_ok(tk)) return;
    int32_t *room = calloc((size_t)(2 * batch * context), sizeof *room);
    if (!room) {
        tk_fail(tk, "out of memory for a batch");
        return;
    }
    const int64_t first = run->step + 1;
    const int64_t last = stop_after < steps ? stop_after : steps;
    while (run->step < last && tk_ok(tk)) {
        const int64_t sent_before = bytes_sent(tk);
        const double loss = tk_forward_backward(run->model, next_batch(tk, e, run->loader, room));
        const tk_step_desc step = {.lr = tk_lr(run->schedule, tk_updates(run->optimizer)), .clip = clip};
        const double norm = tk_step(run->optimizer, step).gradients.norm;
        run->step++;
        const bool logged = run->step == first || run->step == last || run->step % logging_freq == 0;
        if (logged && is_first_rank(tk) && tk_ok(tk))
            printf("step %lld loss %.9g norm %.9g sent %lld\n", (long long)run->step, loss, norm,
                   (long long)(bytes_sent(tk) - sent_before));
    }
    free(room);
}

/* What each rank runs. */
static void train(tk_context *tk, void *user) {
    const experiment *e = user;
    const tk_setting settings[] = {{"idea", idea}, {0}};
    tk_run run = make_run(tk, e);
    run.settings = settings;
    tk_saver *saver = NULL;
    bool resumed = false;
    if (checkpoint_dir) saver = tk_saver_open(tk, (tk_saver_desc){.folder = checkpoint_dir});
    if (saver) resumed = resume(tk, &run);

    const int64_t started_at = run.step;
    take_steps(tk, e, &run);
    if (!resumed || run.step > started_at) tk_save(saver, run);
    if (is_first_rank(tk) && !tk_ok(tk)) print_error("%s", tk_error(tk));
}

/* The experiment that --idea names. If there is none, it lists them all and exits. */
static const experiment *chosen_experiment(void) {
    const char *names = NULL;
    for (size_t i = 0; lists[i]; i++) {
        for (const experiment *e = lists[i]; e->name; e++) {
            if (idea && strcmp(e->name, idea) == 0) return e;
            names = names ? formatted("%s, %s", names, e->name) : e->name;
        }
    }
    usage_error("--idea is one of %s", names);
}

int main(int argc, char **argv) {
    const flag_table table = {.flags = flags, .count = sizeof flags / sizeof *flags, .usage = usage};
    parse_flags(table, argc, argv);
    if (!flag_given(table, &stop_after)) stop_after = steps;
    const experiment *e = chosen_experiment();
    if (!text) usage_error("--text is needed");
    tk_context_desc desc = {
        .seed = (uint64_t)seed,
        .precision = precisions[precision],
        .threads = (int)threads,
        .ranks.count = (int)nproc,
        .layout = {.tensor = (int)tensor, .pipeline = (int)pipeline, .zero_stage = (int)zero_stage}};
    if (device == CUDA) {
        const char *why_not = NULL;
        desc.backend = find_gpu(&why_not);
        if (!desc.backend) usage_error("--device cuda: %s", why_not);
    }
    return tk_run_ranks(desc, train, (void *)e);
}
