/* Saving and resuming. tests/programs/checkpoints_test.sh kills the writer, and tests/reference reads its files. */
#define _POSIX_C_SOURCE 200809L
#include "models.h"
#include "store/saver.h"

#include <stdlib.h>
#include <unistd.h>

TEST(checksums_are_xxh64s_in_pieces_of_any_size) {
    /* From the xxhash package for Python. */
    static const struct {
        int size;
        const char *digest;
    } cases[] = {
        {0, "ef46db3751d8e999"},  {3, "27d21238ec29f097"},  {31, "333370a4f13a4975"},
        {32, "ef138d9658145928"}, {77, "717d4252d4c1113f"}, {1000, "61bf9b524472de22"},
    };
    unsigned char bytes[1000];
    for (int i = 0; i < TKI_COUNT(bytes); i++) bytes[i] = (unsigned char)((i * i + 7) % 251);
    for (int i = 0; i < TKI_COUNT(cases); i++)
        for (int piece = 1; piece < 200; piece += 9) {
            tki_checksum sum = {0};
            for (int done = 0; done < cases[i].size; done += piece)
                tki_checksum_add(&sum, bytes + done, tki_min(piece, cases[i].size - done));
            CHECKF(strcmp(tki_checksum_digest(&sum).text, cases[i].digest) == 0, "%d by %d", cases[i].size, piece);
        }
}

enum { BATCH = 6, LENGTH = 8, STEPS = 9 };
static const tk_schedule schedule = {.style = TK_COSINE, .peak = 0.02, .warmup = 2, .steps = STEPS};

/* 18 samples, so that an epoch ends after each third step. */
static const char *data_file(void) {
    char ids[3 * BATCH * LENGTH + 1];
    for (size_t i = 0; i < sizeof ids; i++) ids[i] = (char)tiny_draw(5, i, 1, TINY_VOCAB - 1);
    return test_file("data.txt", ids, sizeof ids);
}

static tk_run start(tk_context *tk, tk_gpt_desc gpt, const char *data) {
    tk_run run = {.model = tk_gpt(tk, gpt), .schedule = schedule};
    run.optimizer = tk_adam(tk_params_of(run.model), (tk_adam_desc){0.9, 0.95, 1e-3, 0.1, false});
    run.loader = tk_load(tk, (tk_loader_desc){.path = data,
                                              .format = TK_DATA_TEXT,
                                              .batch = BATCH,
                                              .length = LENGTH,
                                              .micro_batch = 2,
                                              .on_demand = true});
    return run;
}

static double advance(tk_run *run) {
    const double loss = tk_forward_backward(run->model, tk_next(run->loader));
    tk_step(run->optimizer, (tk_step_desc){.lr = tk_lr(schedule, tk_updates(run->optimizer)), .clip = 1});
    run->step++;
    return loss;
}

static tk_saver *saver_in(tk_context *tk, const char *name, int64_t keep, bool background) {
    return tk_saver_open(tk, (tk_saver_desc){test_path(name), keep, background});
}

static bool exists(const char *name) { return access(test_path(name), F_OK) == 0; }

/* In fp16 the scale is too high at first, and doubles often enough to overflow again. */
static tk_run start_scaled(tk_context *tk, const char *data) {
    const tk_run run = start(tk, tiny_gpt(1), data);
    if (tk->precision == TK_F16)
        tk_set_scaler(tk_params_of(run.model),
                      (tk_scaler){.scale = 1 << 20, .window = 2, .min_scale = 1, .hysteresis = 2});
    return run;
}

TEST(a_run_with_a_loader_and_no_optimizer_goes_on_with_its_dropout_masks) {
    double losses[2];
    const char *data = data_file();
    for (int resumed = 0; resumed < 2; resumed++) {
        tk_context *tk = tiny_open(TK_F32);
        tk_run run = start(tk, tiny_gpt(1), data);
        run.optimizer = NULL;
        if (resumed) {
            tk_resume(tk_checkpoint_open(tk, test_path("run")), run);
        } else {
            tk_forward_backward(run.model, tk_next(run.loader));
            tk_save(saver_in(tk, "run", 1, false), run);
        }
        losses[resumed] = tk_forward_backward(run.model, tk_next(run.loader));
        CHECK(tk_close(tk) == 0);
    }
    CHECK(losses[0] == losses[1]);
}

TEST(a_run_that_is_resumed_at_every_step_has_the_bits_of_an_unbroken_one) {
    static tiny_values unbroken;
    const char *data = data_file(), *const names[] = {"fp32", "bf16", "fp16"};
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        double losses[STEPS];
        tk_context *tk = tiny_open(type);
        tk_run run = start_scaled(tk, data);
        for (int step = 0; step < STEPS; step++) losses[step] = advance(&run);
        unbroken = tiny_weights(tk_params_of(run.model));
        const int64_t updates = tk_updates(run.optimizer);
        const tk_scaler scaler = tk_scaler_of(tk_params_of(run.model));
        CHECKF(type == TK_F16 ? updates > 2 && updates < STEPS - 1 : updates == STEPS, "%d updates", (int)updates);
        tk_close(tk);
        for (int step = 0; step <= STEPS; step++) {
            run = start_scaled(tk = tiny_open(type), data);
            run.step = tk_resume(tk_checkpoint_open(tk, test_path(names[type])), run);
            CHECK(run.step == step);
            if (step < STEPS) {
                CHECKF(advance(&run) == losses[step], "%s, step %d", names[type], step);
                tk_save(saver_in(tk, names[type], 1, step % 2), run);
                advance(&run); /* which a save in the background must not see */
            } else {
                const tk_scaler now = tk_scaler_of(tk_params_of(run.model));
                CHECK(tiny_weights_are(tk_params_of(run.model), &unbroken) && tk_updates(run.optimizer) == updates);
                CHECK(now.scale == scaler.scale && now.clean == scaler.clean && now.forgiven == scaler.forgiven);
            }
            CHECK_OK(tk);
            CHECK(tk_close(tk) == 0);
        }
    }
}

typedef struct leg {
    const char *data, *folder;
    tk_family family;
    bool background;
    int steps;
    tiny_values weights;
} leg;

static void run_leg(tk_context *tk, void *user) {
    leg *l = user;
    tk_gpt_desc gpt = tiny_family(l->family, 2);
    if (gpt.mixture.experts) gpt.mixture.experts = 4;
    tk_run run = start(tk, gpt, l->data);
    run.step = tk_resume(tk_checkpoint_open(tk, l->folder), run);
    for (int i = 0; i < l->steps; i++) advance(&run);
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){l->folder, 1, l->background});
    tk_save(saver, run);
    tk_saver_wait(saver);
    CHECK(tk_saved_step(saver) == run.step);
    tiny_values *weights = malloc(sizeof *weights);
    if (weights) *weights = tiny_weights(tk_params_of(run.model));
    if (weights && tk_world_of(tk).rank == 0) l->weights = *weights;
    free(weights);
    CHECK_OK(tk);
}

/* Each layout loads what the one before wrote. With no step between, every weight has to keep its bits. */
TEST(checkpoints_pass_between_all_layouts) {
    static const struct {
        int ranks;
        tk_layout layout;
    } layouts[] = {{4, {.tensor = 2, .zero_stage = 3}},
                   {3, {.zero_stage = 1}},
                   {2, {.tensor = 2}},
                   {6, {.tensor = 2, .zero_stage = 2, .placement = "TPD"}},
                   {4, {.zero_stage = 3, .shard_degree = 2}},
                   {16, {.tensor = 2, .pipeline = 2, .context = 2, .expert = 2, .zero_stage = 1}},
                   {1, {0}},
                   {4, {.pipeline = 2, .expert = 2, .offload_optimizer = true, .offload_weights = true}}};
    static leg alone, moved;
    static tiny_values before;
    const char *data = data_file();
    for (tk_family family = TK_GPT2; family <= TK_MIXTRAL; family += TK_MIXTRAL) {
        alone = (leg){data, test_path(family ? "a" : "b"), family, .steps = TKI_COUNT(layouts)};
        CHECK(tk_run_ranks((tk_context_desc){.seed = 1, .threads = 1}, run_leg, &alone) == 0);
        moved = (leg){data, test_path(family ? "c" : "d"), family, .steps = 0};
        for (int i = 0; i < 2 * TKI_COUNT(layouts); i++) {
            before = moved.weights, moved.steps = i % 2, moved.background = i % 3 == 1;
            const tk_context_desc desc = {
                .seed = 1, .threads = 1, .ranks.count = layouts[i / 2].ranks, .layout = layouts[i / 2].layout};
            CHECK(tk_run_ranks(desc, run_leg, &moved) == 0);
            if (i && !moved.steps) CHECKF(tiny_same(&moved.weights, &before), "layout %d", i / 2);
        }
        CHECK_NEAR(tiny_distance(&moved.weights, &alone.weights), 0, 1e-5);
    }
}

/* The smallest model, for the tests that try every byte. */
static tk_tensor table_alone(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    return tk_head(tk, "head", tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 1}),
                   inputs.targets, (tk_head_desc){.tied_to = "tokens"});
}

static void check_refused(tk_context *tk, const char *name, const char *bytes, int64_t size) {
    const char *path = test_file(name, bytes, (size_t)size);
    CHECK(!tk_checkpoint_open(tk, test_path("run/step-7")));
    CHECK_ERROR(tk, path, "damaged");
}

TEST(a_file_that_is_cut_changed_or_missing_is_named) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = {.model = tiny_model(tk, table_alone, NULL), .step = 7};
    tk_save(saver_in(tk, "run", 0, false), run);
    const char *const names[] = {"run/step-7/manifest.json", "run/step-7/rank-00000.safetensors"};
    for (int i = 0; i < TKI_COUNT(names); i++) {
        static char whole[4096], changed[4096];
        FILE *file = fopen(test_path(names[i]), "rb");
        const int64_t size = file ? (int64_t)fread(whole, 1, sizeof whole - 1, file) : 0;
        CHECK(file && size > 100 && fclose(file) == 0);
        for (int64_t at = 0; at < size; at++) {
            check_refused(tk, names[i], whole, at);
            memcpy(changed, whole, sizeof whole), changed[at] = (char)(changed[at] ^ 1 << at % 8);
            check_refused(tk, names[i], changed, size);
        }
        check_refused(tk, names[i], whole, size + 1);
        for (int64_t half = 0; half < 2; half++) {
            memcpy(changed, whole, sizeof whole), memset(changed + half * (size / 2), 0, (size_t)size / 2);
            check_refused(tk, names[i], changed, size);
        }
        remove(test_path(names[i]));
        CHECK(!tk_checkpoint_open(tk, test_path("run")));
        CHECK_ERROR(tk, names[i], "No such file", "no checkpoint beside it is whole");
        test_file(names[i], whole, (size_t)size);
    }
    CHECK(tk_resume(tk_checkpoint_open(tk, test_path("run")), run) == 7 && tk_close(tk) == 0);
}

TEST(the_latest_whole_checkpoint_is_found_and_a_later_version_is_no_damage) {
    tk_context *tk = tiny_open(TK_F32);
    tk_run run = {.model = tiny_model(tk, table_alone, NULL)};
    CHECK(!tk_checkpoint_open(tk, test_path("run")) && tk_latest_step(tk, test_path("run")) == -1);
    tk_saver *saver = saver_in(tk, "run", 0, false);
    test_text("run/step-500/notes.txt", "no checkpoint"), test_text("run/step-600", "nor this"),
        test_text("run/step-0700/manifest.json", "");
    CHECK(!tk_checkpoint_open(tk, test_path("run")) && tk_resume(NULL, run) == 0 && CHECK_OK(tk));
    const int64_t steps[] = {2, 9, 10, 100};
    for (int i = 0; i < TKI_COUNT(steps); i++) run.step = steps[i], tk_save(saver, run);
    test_text("run/step-100/rank-00000.safetensors", "");
    const tk_checkpoint_info info = tk_checkpoint_info_of(tk_checkpoint_open(tk, test_path("run")));
    CHECK(info.step == 10 && info.passed_over == 1 && strstr(info.damage, "step-100/rank-00000") &&
          strstr(info.path, "step-10"));
    CHECK(tk_latest_step(tk, test_path("run")) == 100);
    tki_text text = {0};
    tki_text_add(&tk->env, &text, "{\"format\": \"trainkit checkpoint\", \"version\": 3, \"files\": {");
    tki_manifest_end(&tk->env, &text);
    test_text("run/step-100/manifest.json", text.bytes);
    tki_text_close(&tk->env, &text);
    CHECK(!tk_checkpoint_open(tk, test_path("run")));
    CHECK_ERROR(tk, "step-100/manifest.json", "format version 3");
    tk_close(tk);
}

TEST(only_files_that_a_saver_wrote_are_removed) {
    tk_context *tk = tiny_open(TK_F32);
    tk_run run = {.model = tiny_model(tk, table_alone, NULL), .step = 2};
    tk_save(saver_in(tk, "archive", 0, false), run);
    tk_saver *saver = saver_in(tk, "run", 2, false);
    CHECK(symlink(test_path("archive/step-2"), test_path("run/step-1")) == 0);
    test_text("run/step-2/manifest.json", "another program's"), test_text("run/step-5/notes.txt", "in the way");
    for (run.step = 3; run.step <= 7; run.step++) {
        tk_save(saver, run);
        if (run.step == 3) test_text("run/step-3/notes.txt", "mine");
    }
    CHECK(exists("archive/step-2/manifest.json") && exists("run/step-2/manifest.json") &&
          exists("run/step-5.old/notes.txt"));
    CHECK(exists("run/step-3/notes.txt") && !exists("run/step-3/manifest.json") &&
          !exists("run/step-3/rank-00000.safetensors"));
    CHECK(!exists("run/step-4") && !exists("run/step-5") && exists("run/step-6") && !exists("run/.trainkit-saving"));
    for (int again = 0; again < 2; again++) run.step = 6, tk_save(saver, run);
    CHECK(exists("run/step-6.old/manifest.json") && exists("run/step-6.old2/manifest.json") &&
          exists("run/step-7.old/manifest.json"));
    CHECK(tk_checkpoint_info_of(tk_checkpoint_open(tk, test_path("run"))).step == 6);
    CHECK(!saver_in(tk, "run", 2, false));
    CHECK_ERROR(tk, "another run is saving");
    tk_saver_free(saver);
    CHECK(saver_in(tk, "run", 2, false) && tk_close(tk) == 0);
}

static tk_tensor block_with_another_norm(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    return tk_rmsnorm(tk, "extra", tk_gpt_block(tk, x, layer));
}

TEST(another_model_is_refused_before_anything_changes) {
    static tiny_values before;
    tk_context *tk = tiny_open(TK_F32);
    tk_run run = start(tk, tiny_gpt(2), data_file());
    advance(&run);
    tk_save(saver_in(tk, "run", 0, false), run);
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, test_path("run"));
    const char *const differences[][2] = {{"layers 2", "has 1"},
                                          {"heads 2", "has 4"},
                                          {"activation \"gelu_tanh\"", "\"relu\""},
                                          {"positions.weight is [32, 16]", "[16, 16]"},
                                          {"this model has block.0.extra.weight", "does not"}};
    for (int i = 0; i < TKI_COUNT(differences); i++) {
        tk_gpt_desc gpt = tiny_gpt(i == 0 ? 1 : 2);
        if (i == 1) gpt.heads = 4;
        if (i == 2) gpt.activation = TK_RELU;
        if (i == 3) gpt.context = 16;
        if (i == 4) gpt.block = block_with_another_norm;
        tk_model *model = tk_gpt(tk, gpt);
        before = tiny_weights(tk_params_of(model));
        CHECK(tk_resume(checkpoint, (tk_run){.model = model}) == 0);
        CHECK_ERROR(tk, differences[i][0], differences[i][1]);
        CHECK(tiny_weights_are(tk_params_of(model), &before));
    }
    tk_resume(checkpoint, (tk_run){.model = tiny_model(tk, table_alone, NULL)});
    CHECK_ERROR(tk, "tokens.weight is [11, 16]", "[11, 1]");
    tk_resume(checkpoint, (tk_run){.model = tk_gpt(tk, tiny_gpt(2)), .optimizer = run.optimizer});
    CHECK_ERROR(tk, "the optimizer is not the model's");
    tk_close(tk);
}

TEST(what_a_checkpoint_lacks_is_an_error_before_anything_changes) {
    static tiny_values before;
    tk_context *tk = tiny_open(TK_F32);
    const char *data = data_file();
    tk_run frozen = start(tk, tiny_gpt(1), data), run = start(tk, tiny_gpt(1), data);
    tk_freeze(tk_params_of(frozen.model), "block.0.up.*");
    advance(&frozen);
    tk_save(saver_in(tk, "frozen", 0, false), frozen);
    tk_save(saver_in(tk, "weights", 0, false), (tk_run){.model = frozen.model});
    before = tiny_weights(tk_params_of(run.model));
    tk_resume(tk_checkpoint_open(tk, test_path("frozen")), run);
    CHECK_ERROR(tk, "no optimizer state for block.0.up.weight");
    tk_resume(tk_checkpoint_open(tk, test_path("weights")), run);
    CHECK_ERROR(tk, "was saved with no optimizer");
    CHECK(tiny_weights_are(tk_params_of(run.model), &before));
    CHECK(tk_resume(tk_checkpoint_open(tk, test_path("frozen")), (tk_run){.model = run.model}) == 1);
    before = tiny_weights(tk_params_of(frozen.model));
    CHECK(tiny_weights_are(tk_params_of(run.model), &before) && tk_updates(run.optimizer) == 0 && tk_close(tk) == 0);
}

TEST(the_manifest_gives_back_what_it_was_given) {
    const tk_setting settings[] = {{"a \"b\"", "c\n\xC3\xA9"}, {"empty", ""}, {NULL, NULL}};
    tk_context *tk = tk_open((tk_context_desc){.seed = UINT64_MAX, .precision = TK_BF16, .threads = 1});
    tk_gpt_desc gpt = tiny_family(TK_LLAMA3, 1);
    gpt.end_tokens = (tk_end_tokens){2, {3, 9}};
    tk_run run = start(tk, gpt, data_file());
    run.settings = settings;
    tk_seek(run.loader, ((int64_t)1 << 40) + 1);
    tk_save(saver_in(tk, "run", 0, false), run);
    const tk_checkpoint_info info = tk_checkpoint_info_of(tk_checkpoint_open(tk, test_path("run/step-0")));
    if (!CHECK_OK(tk)) return;
    CHECK(info.seed == UINT64_MAX && info.precision == TK_BF16 && info.consumed == ((int64_t)1 << 40) + 1 &&
          info.samples == 18);
    CHECK(info.gpt.family == TK_LLAMA3 && info.gpt.rope.high == 3 && info.gpt.kv_heads == 2 &&
          info.gpt.end_tokens.ids[1] == 9 && !info.own_block);
    CHECK(info.schedule.style == TK_COSINE && info.schedule.peak == 0.02 && info.adam.epsilon == 1e-3);
    CHECK(!strcmp(info.settings[0].name, settings[0].name) && !strcmp(info.settings[0].value, settings[0].value) &&
          !info.settings[2].name);
    tk_close(tk);
}

TEST(memory_for_the_background_can_be_taken_ahead) {
    int64_t taken[2];
    for (int background = 0; background < 2; background++) {
        test_heap heap = {0};
        tk_context *tk = tk_open((tk_context_desc){.threads = 1, .allocator = test_allocator(&heap)});
        const tk_run run = {.model = tiny_model(tk, table_alone, NULL)};
        tk_saver *saver = saver_in(tk, "run", 0, background);
        const int64_t before = heap.live;
        tk_saver_reserve(saver, run);
        taken[background] = heap.live - before;
        tk_save(saver, run);
        tk_saver_wait(saver);
        const int64_t for_the_runs_id = 1;
        CHECK(heap.live - before == taken[background] + for_the_runs_id && tk_close(tk) == 0);
    }
    CHECK(taken[0] == 0 && taken[1] > 0);
}

static void save_and_resume(tk_context *tk) {
    tk_run run = {.model = tiny_model(tk, table_alone, NULL), .settings = (tk_setting[]){{"a", "b"}, {NULL, NULL}}};
    run.optimizer = tk_adam(tk_params_of(run.model), tk_adamw_defaults());
    static int attempts;
    char folder[32];
    snprintf(folder, sizeof folder, "run-%d", attempts++);
    for (int turn = 0; turn < 3; turn++) {
        tk_saver *saver = saver_in(tk, folder, 1, turn == 1);
        run.step = tk_resume(tk_checkpoint_open(tk, test_path(folder)), run) + 1;
        tk_save(saver, run);
        tk_saver_free(saver);
    }
}

TEST(checkpoints_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, save_and_resume);
}
