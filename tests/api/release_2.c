/* A program written against release 2.0.0, which has to build and pass with every later one. Never edit it: add a file
 * for a later release. It is linked with the implementation. It reads input.txt and a copy of
 * tests/fixtures/checkpoint-segments called `segments`, and writes to the current folder. */
#include "trainkit.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#if TK_VERSION_NUMBER < 20000
#error "this needs trainkit 2.0.0 or later"
#endif

enum { LENGTH = 8, SAMPLES = 2, WIDTH = 16, VOCAB = 256 };

static const int32_t tokens[SAMPLES][LENGTH] = {{1, 2, 3, 4, 5, 6, 7, 8}, {9, 8, 7, 6}};
static const int32_t targets[SAMPLES][LENGTH] = {{2, 3, 4, 5, 6, 7, 8, 9}, {8, 7, 6, 5}};
static const int64_t lengths[SAMPLES] = {8, 4};

static void expect(tk_context *tk, bool holds, const char *what) {
    char message[256];
    snprintf(message, sizeof message, "expected: %s", what);
    if (!holds) tk_fail(tk, message);
}

static bool near(double got, double want) { return fabs(got - want) < 1e-4; }

/* Whether the error is of that kind. If so, it is cleared. */
static bool clear_expected_error(tk_context *tk, tk_error_kind code) {
    return tk_error_code(tk) == code && tk_clear_error(tk);
}

static tk_batch small_batch(void) {
    return (tk_batch){
        .tokens = tokens[0], .targets = targets[0], .samples = SAMPLES, .length = LENGTH, .lengths = lengths};
}

static tk_gpt_desc small_gpt(tk_family family) {
    tk_gpt_desc gpt = tk_gpt_preset(family, /* layers */ 2, WIDTH, /* heads */ 2, VOCAB);
    gpt.context = LENGTH;
    gpt.kv_heads = 2;
    gpt.head_size = 8;
    gpt.hidden = 32;
    return gpt;
}

static double loss_of(tk_model *model) {
    tk_score score = TK_ZERO;
    tk_evaluate(model, small_batch(), &score);
    return score.loss;
}

static void train(tk_model *model, tk_optimizer *optimizer, int steps) {
    for (int step = 0; step < steps; step++) {
        tk_forward_backward(model, small_batch());
        tk_step(optimizer, (tk_step_desc){.lr = 0.02, .clip = 1});
    }
}

static void use_error_codes(tk_context *tk) {
    tk_hf_config(tk, "absent");
    expect(tk, clear_expected_error(tk, TK_ERROR_FILE), "a missing file has its code");
    if (!tk_ok(tk)) return;
    tk_fail_as(tk, TK_ERROR_BUSY, "busy");
    expect(tk, clear_expected_error(tk, TK_ERROR_BUSY), "a program chooses its error's code");
}

static void use_general_ops(tk_context *tk) {
    const tk_scope scope = tk_scope_begin(tk);
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){.shape = {2, {1, 2}}, .values = (float[]){-5, 1}});
    const tk_tensor parts[] = {tk_clamp(tk, x, 0, 2), tk_minimum(tk, x, tk_constant(tk, 0))}; /* 0 1, and -5 0 */
    const tk_tensor sums = tk_cumulative_sum(tk, tk_concat_many(tk, parts, 2, -1), -1);       /* 0 1 -4 -4 */
    const tk_tensor id = tk_tensor_new(tk, (tk_tensor_desc){.shape = {1, {1}}, .ids = (int32_t[]){1}});
    const tk_tensor picked = tk_scope_end(tk, scope, tk_gather(tk, tk_log_softmax(tk, tk_widen(tk, sums), -1), id));
    float got = 0;
    tk_read(tk, picked, 0, 1, &got);
    expect(tk, near(got, 1 - log(1 + exp(1) + 2 * exp(-4))), "the general ops follow their formulas");
}

/* A model with no vocabulary. Each sample's loss is the sum of its input, times a gain that starts as 1. */
static tk_tensor sum_inputs(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)inputs;
    (void)args;
    const tk_tensor gain = tk_param(tk, "gain", (tk_param_desc){.shape = {1, {1}}, .role = TK_ROLE_GAIN});
    const tk_tensor x = tk_input(tk, "x", (tk_input_desc){.kind = TK_INPUT_VALUES});
    const tk_tensor sums = tk_per_sample(tk, tk_multiply(tk, x, gain), TK_SAMPLE_SUM);
    tk_output(tk, "sums", sums);
    return tk_sample_loss(tk, sums);
}

static void use_inputs_and_outputs(tk_context *tk) {
    float sums[2] = {0};
    const tk_batch_input input = {.name = "x", .values = (float[]){1, 2, 3, 4}};
    const tk_batch_output output = {.name = "sums", .values = sums, .per_sample = true};
    const tk_batch batch = {
        .samples = 2, .length = 2, .inputs = &input, .input_count = 1, .outputs = &output, .output_count = 1};
    tk_model *model = tk_model_new(tk, (tk_model_desc){.forward = sum_inputs, .context = 2});
    const double loss = tk_forward_backward(model, batch);
    expect(tk, near(loss, 5) && near(sums[0], 3) && near(sums[1], 7), "a model reads inputs and fills outputs");
}

static tk_model *train_with_muon(tk_context *tk) {
    tk_model *model = tk_gpt(tk, small_gpt(TK_NANOCHAT));
    tk_muon_desc muon = tk_muon_defaults();
    muon.ns_steps = 4;
    muon.scaling = TK_MUON_MATCH_ADAMW;
    tk_optimizer *optimizer = tk_muon(tk_params_of(model), muon, tk_adamw_defaults());
    tk_set_muon(optimizer, "*.up.weight", tk_muon_defaults());
    tk_set_betas(optimizer, "*", 0.8, 0.95);
    tk_set_epsilon(optimizer, "*", 1e-10);
    tk_multiply_lr_scale(optimizer, "tokens.weight", 2);
    train(model, optimizer, 4);
    expect(tk, loss_of(model) < log(VOCAB) - 0.5, "Muon lowers the loss");

    float of_samples[SAMPLES] = {0};
    tk_log_probs(model, small_batch(), NULL, of_samples);
    const double mean = (of_samples[0] + of_samples[1]) / (double)(lengths[0] + lengths[1]);
    expect(tk, near(-mean, loss_of(model)), "the log-probabilities make up the loss");
    return model;
}

/* `user` is the address of the teacher. */
static tk_tensor distilling_head(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc head, const void *user) {
    tk_model *teacher = *(tk_model *const *)user;
    if (inputs.targets.id) head.teacher = tk_call_frozen(tk, teacher, (tk_inputs){.tokens = inputs.tokens});
    return tk_head(tk, "head", x, inputs.targets, head);
}

static void distill(tk_context *tk, tk_model *teacher) {
    tk_gpt_desc gpt = small_gpt(TK_NANOCHAT);
    gpt.head = distilling_head;
    gpt.user = (const void *)&teacher;
    tk_model *student = tk_gpt(tk, gpt);
    expect(tk, loss_of(student) > 0.01, "a new student differs from its teacher");
    tk_blend_weights(tk_params_of(student), tk_params_of(teacher), "*", 1);
    expect(tk, near(loss_of(student), 0), "a copy of the teacher has nothing to learn");
    tk_model_free(student);
}

static void generate(tk_context *tk, tk_model *model) {
    int32_t alone[4] = {1};
    tk_kv_cache *cache = tk_kv_cache_new(model);
    tk_generate(model, (tk_generate_desc){.tokens = alone, .prompt = 1, .count = 1, .cache = cache});
    tk_generate(model, (tk_generate_desc){.tokens = alone, .prompt = 2, .count = 2, .cache = cache});
    tk_kv_cache_free(cache);

    int32_t rows[2][4] = {{0}};
    int64_t row_lengths[2] = {0};
    tk_generate_batch(model, (tk_generate_batch_desc){.prompts = (int32_t[]){9, 1},
                                                      .prompt_count = 2,
                                                      .prompt_length = 1,
                                                      .count = 3,
                                                      .tokens = rows[0],
                                                      .lengths = row_lengths});
    expect(tk, row_lengths[1] == 4 && memcmp(alone, rows[1], sizeof alone) == 0, "a batch generates the same");
}

static void export_a_base(tk_context *tk) {
    tk_gpt_desc gpt = small_gpt(TK_QWEN3);
    gpt.block = tk_gpt_block;
    tk_model *model = tk_gpt(tk, gpt);
    static const tk_hf_names as_qwen3 = TK_ZERO;
    tk_hf_set_names(model, &as_qwen3);
    tk_hf_claim *claim = tk_hf_claim_open(tk, "base", (tk_hf_claim_desc){.owner = "first"});
    tk_hf_save(model, "base", (tk_hf_desc){.claim = claim, .label = "untrained"});
    tk_hf_claim_free(claim);

    claim = tk_hf_claim_open(tk, "base", (tk_hf_claim_desc){.owner = "first"});
    const char *label = tk_hf_label_of(claim);
    expect(tk, label && strcmp(label, "untrained") == 0, "an export keeps its label");
    tk_hf_claim_free(claim);
    tk_hf_claim_open(tk, "base", (tk_hf_claim_desc){.owner = "second"});
    expect(tk, clear_expected_error(tk, TK_ERROR_EXISTS), "another owner cannot replace an export");
}

static void train_adapters(tk_context *tk) {
    tk_gpt_desc gpt = tk_hf_config(tk, "base");
    gpt.lora = tk_peft_lora(tk, gpt.family, (tk_lora){.rank = 2, .layers = "q_proj|v_proj"});
    tk_model *model = tk_gpt(tk, gpt);
    tk_hf_load(model, "base");
    expect(tk, tk_peft_check(model, "base"), "PEFT can hold the adapters");
    const double before = loss_of(model);
    train(model, tk_adam(tk_params_of(model), tk_adamw_defaults()), 2);
    expect(tk, !near(loss_of(model), before), "adapters change the model");

    const tk_companions *companions = tk_companions_load(tk, "base", "base");
    tk_peft_save(model, "adapter", (tk_peft_base){.name = "base"}, (tk_hf_desc){.companions = companions});
    const char *base = tk_peft_base_of(tk, "adapter").name;
    tk_model *loaded = tk_gpt(tk, tk_peft_config(tk, "adapter", base));
    tk_peft_load(loaded, "adapter", base);
    expect(tk, near(loss_of(loaded), loss_of(model)), "an adapter's folder gives the model back");

    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = "saves"});
    tk_save(saver, (tk_run){.model = model, .step = 2, .pinned = true, .companions = companions, .base = "base"});
    expect(tk, tk_saver_sound_step(saver) == 2, "the checkpoint is sound");
    const tk_checkpoint_info info = tk_checkpoint_info_of(tk_checkpoint_peek(tk, "saves"));
    expect(tk, info.pinned && info.companions && info.base, "a checkpoint knows its companions and its base");
    tk_model *resumed = tk_gpt(tk, gpt);
    tk_resume(tk_checkpoint_open(tk, "saves"), (tk_run){.model = resumed});
    expect(tk, near(loss_of(resumed), loss_of(model)), "a checkpoint takes its frozen weights from the base");
}

/* A file format whose every file holds the same text. */
typedef struct constant_file {
    const char *text, *unread;
} constant_file;

static bool takes_any_file(void *user, const char *path, const char *bytes, int64_t size) {
    (void)user;
    (void)path;
    (void)bytes;
    (void)size;
    return true;
}

static void *open_constant_file(void *user, const char *path) {
    (void)path;
    constant_file *file = user;
    file->unread = file->text;
    return file;
}

static tk_file_chunk read_constant_file(void *handle, char *to, int64_t room) {
    constant_file *file = handle;
    tk_file_chunk chunk = {.share = 1};
    while (*file->unread && chunk.bytes < room) to[chunk.bytes++] = *file->unread++;
    return chunk;
}

static void close_constant_file(void *handle) { (void)handle; }

static void read_another_format(tk_context *tk) {
    constant_file file = {.text = "ABCDEFGHIJ"};
    const tk_file_decoder decoder = {.name = "constant",
                                     .takes = takes_any_file,
                                     .open = open_constant_file,
                                     .read = read_constant_file,
                                     .close = close_constant_file,
                                     .user = &file};
    const tk_loader_desc desc = {
        .path = "input.txt", .batch = 1, .length = LENGTH, .cache = "cache", .decoders = &decoder, .decoder_count = 1};
    tk_loader *loader = tk_load(tk, desc);
    expect(tk, !tk_next_problem(loader), "the next batch can be read");
    const tk_batch batch = tk_next(loader);
    expect(tk, batch.tokens && batch.tokens[0] == 'A', "the loader reads what a decoder gives it");
    tk_loader_free(loader);
}

/* Two tensor ranks wrote the checkpoint, each with half the columns of a matrix w[2, 4]. They had taken one step of
 * Adam at a rate of 0.125 with no decay, from w[i] = i and with the gradient i + 1. */
static void resume_segments(tk_context *tk) {
    enum { COUNT = 8 };
    static float weights[COUNT], gradients[COUNT];
    const tk_segment whole = {.name = "w", .weights = weights, .gradients = gradients, .count = COUNT};
    const tk_adam_desc adam = {.beta1 = 0.5, .beta2 = 0.75, .epsilon = 1e-8};
    tk_optimizer *optimizer = tk_adam(tk_params_wrap(tk, &whole, 1), adam);
    const int64_t step = tk_resume(tk_checkpoint_open(tk, "segments"), (tk_run){.optimizer = optimizer});
    expect(tk, step == 1 && tk_updates(optimizer) == 1, "a checkpoint of segments has its step");

    for (int i = 0; i < COUNT; i++) gradients[i] = 1;
    tk_step(optimizer, (tk_step_desc){.lr = 1});
    for (int i = 0; i < COUNT; i++) {
        const double first_gradient = i + 1;
        const double mean = (adam.beta1 * first_gradient + 1) / (adam.beta1 + 1);
        const double mean_square = (adam.beta2 * first_gradient * first_gradient + 1) / (adam.beta2 + 1);
        expect(tk, near(weights[i], i - 0.125 - mean / sqrt(mean_square)), "segments go on with their moments");
    }
}

int main(void) {
    tk_context *tk = tk_open((tk_context_desc){.seed = 1, .threads = 1});
    expect(tk, strcmp(tk_version(), TK_VERSION) == 0, "the implementation has the header's version");
    use_error_codes(tk);
    use_general_ops(tk);
    use_inputs_and_outputs(tk);
    tk_model *model = train_with_muon(tk);
    distill(tk, model);
    generate(tk, model);
    export_a_base(tk);
    train_adapters(tk);
    read_another_format(tk);
    resume_segments(tk);
    puts(tk_ok(tk) ? "all as promised" : tk_error(tk));
    return tk_close(tk);
}
