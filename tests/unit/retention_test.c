/* Which checkpoints stay, what else a checkpoint carries, and what a saver leaves in its folder. */
#define _POSIX_C_SOURCE 200809L
#include "base/lock.h"
#include "base/monitor.h"
#include "device/shapes.h"
#include "models.h"
#include "store/saver.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static tk_tensor table_alone(tk_context *tk, tk_inputs inputs, const void *args) {
    (void)args;
    return tk_head(tk, "head", tk_embedding(tk, "tokens", inputs.tokens, (tk_embedding_desc){.width = 1}),
                   inputs.targets, (tk_head_desc){.tied_to = "tokens"});
}

static tk_run new_run(tk_context *tk) {
    tk_run run = {.model = tiny_model(tk, table_alone, NULL)};
    run.optimizer = tk_adam(tk_params_of(run.model), tk_adamw_defaults());
    return run;
}

static tk_saver *saver_in(tk_context *tk, const char *name, int64_t keep, bool background) {
    return tk_saver_open(tk, (tk_saver_desc){test_path(name), keep, background});
}

static bool exists(const char *name) { return access(test_path(name), F_OK) == 0; }

/* Saves each step of a list such as "1 2p 3d", where p is pinned and d is diverged. */
static void save_steps(tk_saver *saver, tk_run run, const char *steps) {
    while (*steps) {
        char *end;
        run.step = strtoll(steps, &end, 10);
        run.pinned = *end == 'p';
        run.diverged = *end == 'd';
        tk_save(saver, run);
        steps = end + strspn(end, "pd ");
    }
    tk_saver_wait(saver);
}

/* A whole program: it goes on from the folder "run", saves those steps and ends. */
static void resume_and_save(int64_t keep, bool background, const char *steps) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = new_run(tk);
    tk_resume(tk_checkpoint_open(tk, test_path("run")), run);
    save_steps(saver_in(tk, "run", keep, background), run, steps);
    CHECK_OK(tk);
    tk_close(tk);
}

/* Checks all the names in "run", each without its "step-". */
#define CHECK_FOLDER(expected) check_folder(expected, __LINE__)
static void check_folder(const char *expected, int line) {
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    tki_listing listing;
    tki_text names = {0};
    tki_list_folder(&env, &listing, test_path("run"));
    for (int64_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        tki_text_add(&env, &names, "%s%s", i ? " " : "", strncmp(name, "step-", 5) ? name : name + 5);
    }
    const char *found = names.bytes ? names.bytes : "";
    check_that(strcmp(found, expected) == 0, __FILE__, line, "has \"%s\", not \"%s\"", found, expected);
    tki_text_close(&env, &names);
    tki_listing_close(&env, &listing);
}

static tk_checkpoint_info info_in(tk_context *tk, const char *name) {
    return tk_checkpoint_info_of(tk_checkpoint_open(tk, test_path(name)));
}

TEST(pinned_checkpoints_stay_in_later_runs_too_and_do_not_count) {
    resume_and_save(2, false, "0p 1 2p 3 4 5p");
    CHECK_FOLDER("0 2 3 4 5");
    resume_and_save(1, true, "6 7");
    CHECK_FOLDER("0 2 5 7");
}

TEST(a_pinned_step_that_is_saved_again_stays_pinned) {
    resume_and_save(1, false, "1p 1 2 3p");
    resume_and_save(1, false, "3 4 5");
    CHECK_FOLDER("1 1.old 3 3.old 5");
    tk_context *tk = tiny_open(TK_F32);
    CHECK(info_in(tk, "run/step-3").pinned && !info_in(tk, "run/step-5").pinned && tk_close(tk) == 0);
}

TEST(diverged_checkpoints_never_push_out_sound_ones) {
    resume_and_save(2, false, "0 1 2 3d 4d 5d");
    CHECK_FOLDER("1 2 4 5");
    resume_and_save(2, true, "6d");
    CHECK_FOLDER("1 2 5 6");
    tk_context *tk = tiny_open(TK_F32);
    tk_saver *saver = saver_in(tk, "run", 2, false);
    CHECK(info_in(tk, "run").diverged && !info_in(tk, "run/step-2").diverged);
    tk_fail(tk, "the loss is too high");
    CHECK(tk_saver_sound_step(saver) == 2);
    tk_close(tk);
    resume_and_save(2, false, "7");
    CHECK_FOLDER("2 6 7");
    resume_and_save(2, false, "8");
    CHECK_FOLDER("7 8");
}

typedef struct spoiled_run {
    const char *folder;
    bool background;
    float value;
} spoiled_run;

/* The last element is in the last rank's slice, so rank 0 learns of it only from a receipt. */
static void save_spoiled_weights(tk_context *tk, void *user) {
    const spoiled_run *spoiled = user;
    const tk_run run = {.model = tk_gpt(tk, tiny_gpt(1))};
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){spoiled->folder, 1, spoiled->background});
    save_steps(saver, run, "1");
    tk_write_weights(tk_params_of(run.model), "tokens.weight", TINY_VOCAB * 16 - 1, 1, &spoiled->value);
    save_steps(saver, run, "2 3");
    CHECK(tk_saver_sound_step(saver) == 1);
    CHECK(tk_checkpoint_info_of(tk_checkpoint_open(tk, spoiled->folder)).diverged);
    CHECK_OK(tk);
}

TEST(weights_that_are_not_finite_mark_a_checkpoint_as_diverged) {
    const uint32_t nan_and_infinities[] = {0x7FC00000, 0x7F800000, 0xFF800000};
    const char *const folders[] = {"fp32", "bf16", "fp16"};
    for (tk_type type = TK_F32; type <= TK_F16; type++) {
        spoiled_run spoiled = {test_path(folders[type]), type == TK_BF16, tki_float_of(nan_and_infinities[type])};
        const tk_context_desc desc = {
            .threads = 1, .precision = type, .ranks.count = 1 + (int)type, .layout.zero_stage = 1};
        CHECK(tk_run_ranks(desc, save_spoiled_weights, &spoiled) == 0);
    }
}

TEST(checkpoints_of_another_run_are_never_pruned) {
    resume_and_save(2, false, "1 2");
    tk_context *tk = tiny_open(TK_F32);
    const tk_run fresh = new_run(tk);
    tk_saver *saver = saver_in(tk, "run", 1, false);
    save_steps(saver, fresh, "3 4");
    save_steps(saver_in(tk, "elsewhere", 1, false), new_run(tk), "4");
    const tk_run moved = new_run(tk);
    tk_resume(tk_checkpoint_open(tk, test_path("elsewhere")), moved);
    save_steps(saver, moved, "5 6");
    const tk_run tuned = new_run(tk);
    tk_resume(tk_checkpoint_open(tk, test_path("run")), (tk_run){.model = tuned.model});
    save_steps(saver, tuned, "7 8");
    CHECK(tk_close(tk) == 0);
    CHECK_FOLDER("1 2 4 6 8");
}

TEST(a_damaged_checkpoint_is_not_one_of_those_that_are_kept) {
    resume_and_save(0, false, "1 2 3 4");
    test_text("run/step-2/manifest.json", "{}");
    test_text("run/step-3/rank-00000.safetensors", "cut");
    resume_and_save(3, false, "5");
    CHECK_FOLDER("1 2 3 4 5");
    resume_and_save(3, false, "6");
    CHECK_FOLDER("2 4 5 6");
}

TEST(damage_during_a_run_does_not_cost_the_checkpoint_before_it) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = new_run(tk);
    tk_saver *saver = saver_in(tk, "run", 2, false);
    save_steps(saver, run, "1 2");
    remove(test_path("run/step-2/rank-00000.safetensors"));
    CHECK(tk_saver_sound_step(saver) == 1);
    save_steps(saver, run, "3");
    CHECK(tk_close(tk) == 0);
    CHECK_FOLDER("1 2 3");
}

/* Each name that is listed, path that is formed and manifest that is read takes an allocation. */
static int64_t work_of_saves(const char *folder, int64_t saves, int64_t keep, bool pinned) {
    test_heap heap = {0};
    tk_context *tk = tk_open((tk_context_desc){.threads = 1, .allocator = test_allocator(&heap)});
    tk_run run = new_run(tk);
    tk_saver *saver = saver_in(tk, folder, keep, false);
    int64_t before = 0;
    for (run.step = 0; run.step < saves; run.step++) {
        if (run.step == saves - 4) before = heap.calls;
        run.pinned = pinned && run.step % 2;
        tk_save(saver, run);
    }
    const int64_t work = heap.calls - before;
    CHECK(tk_close(tk) == 0);
    return work;
}

TEST(a_save_is_no_more_work_for_the_checkpoints_before_it) {
    CHECK(work_of_saves("a", 60, 10000, false) == work_of_saves("b", 12, 10000, false));
    CHECK(work_of_saves("c", 60, 0, false) == work_of_saves("d", 12, 0, false));
    CHECK(work_of_saves("e", 60, 2, true) == work_of_saves("f", 12, 2, true));
    CHECK(work_of_saves("g", 60, 40, false) == work_of_saves("h", 12, 4, false));
}

TEST(a_saver_leaves_nothing_but_checkpoints) {
    tk_context *tk = tiny_open(TK_F32);
    CHECK(mkdir(test_path("run"), 0777) == 0);
    tk_saver *saver = saver_in(tk, "run/a/b/", 1, false);
    CHECK(!saver_in(tk, "run/a/b", 1, false) && tk_error_code(tk) == TK_ERROR_BUSY);
    CHECK_ERROR(tk, "another run is saving");
    CHECK(exists("run/a/b/.trainkit-lock") && tk_saver_sound_step(saver) == -1);
    tk_saver_free(saver);
    CHECK(exists("run") && tk_close(tk) == 0);
    CHECK_FOLDER("");
    test_text("run/.trainkit-lock", "");
    test_text("run/.trainkit-saving/companions/config.json", "of a run that was killed");
    resume_and_save(1, true, "1");
    CHECK_FOLDER("1");
}

typedef struct contest {
    const char *folder;
    int holders, overlaps, wins; /* These are atomic. */
} contest;

static void *claim_again_and_again(void *argument) {
    contest *shared = argument;
    for (int attempt = 0; attempt < 3000; attempt++) {
        tki_env env;
        tki_env_init(&env, (tk_allocator){0});
        tki_folder_lock lock = {0};
        if (tki_lock_folder(&env, &lock, shared->folder, ".trainkit-lock")) {
            if (__atomic_fetch_add(&shared->holders, 1, __ATOMIC_SEQ_CST))
                __atomic_fetch_add(&shared->overlaps, 1, __ATOMIC_SEQ_CST);
            __atomic_fetch_add(&shared->wins, 1, __ATOMIC_SEQ_CST);
            tki_pause(0);
            __atomic_fetch_sub(&shared->holders, 1, __ATOMIC_SEQ_CST);
        }
        tki_unlock_folder(&env, &lock);
    }
    return NULL;
}

TEST(two_runs_never_hold_a_folder_though_its_lock_file_comes_and_goes) {
    tki_env env;
    tki_env_init(&env, (tk_allocator){0});
    contest shared = {.folder = test_path("run")};
    tki_thread threads[4] = {0};
    for (int i = 0; i < TKI_COUNT(threads); i++)
        CHECK(tki_thread_start(&env, &threads[i], claim_again_and_again, &shared, "a test"));
    for (int i = 0; i < TKI_COUNT(threads); i++) tki_thread_join(&threads[i]);
    CHECKF(shared.wins > 0 && shared.overlaps == 0, "%d of %d overlap", shared.overlaps, shared.wins);
}

TEST(discarding_removes_only_what_pruning_could) {
    resume_and_save(0, false, "1");
    tk_context *tk = tiny_open(TK_F32);
    tk_saver *saver = saver_in(tk, "run", 0, true);
    save_steps(saver, new_run(tk), "2 3p 4d 5 6");
    test_text("run/step-5/notes.txt", "mine");
    tk_fail(tk, "the model could not be written");
    tk_saver_discard(saver);
    CHECK_ERROR(tk, "could not be written");
    CHECK(exists("run/step-6"));
    tk_saver_discard(saver);
    CHECK(tk_close(tk) == 0 && !exists("run/step-5/manifest.json"));
    CHECK_FOLDER("1 3 5");
}

TEST(a_resumed_run_discards_its_folder_without_having_saved) {
    resume_and_save(2, false, "1 2");
    tk_context *tk = tiny_open(TK_F32);
    tk_saver *saver = saver_in(tk, "run", 2, false);
    tk_resume(tk_checkpoint_open(tk, test_path("run")), new_run(tk));
    tk_saver_discard(saver);
    CHECK(tk_close(tk) == 0 && !exists("run"));
}

TEST(peeking_reads_only_manifests_and_cannot_be_resumed_from) {
    resume_and_save(0, false, "1 2 3");
    remove(test_path("run/step-2/rank-00000.safetensors"));
    test_text("run/step-3/manifest.json", "{}");
    tk_context *shapes = tk_open((tk_context_desc){.backend = tk_shapes_only()});
    const tk_checkpoint_info info = tk_checkpoint_info_of(tk_checkpoint_peek(shapes, test_path("run")));
    CHECK(info.step == 2 && info.passed_over == 1);
    CHECK(!tk_checkpoint_peek(shapes, test_path("missing")) && tk_close(shapes) == 0);
    tk_context *tk = tiny_open(TK_F32);
    CHECK(tk_resume(tk_checkpoint_peek(tk, test_path("run/step-1")), new_run(tk)) == 0);
    CHECK_ERROR(tk, "have not been checked");
    tk_close(tk);
}

TEST(a_run_goes_on_under_another_seed_only_if_it_asks_to) {
    resume_and_save(1, false, "1");
    tk_context *tk = tk_open((tk_context_desc){.seed = 77, .threads = 1});
    tk_run run = new_run(tk);
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, test_path("run"));
    CHECK(tk_resume(checkpoint, run) == 0 && tk_error_code(tk) == TK_ERROR_MISMATCH);
    CHECK_ERROR(tk, "seed", "this run has 77");
    CHECK(tk_resume(checkpoint, (tk_run){.model = run.model}) == 1);
    run.new_seed = true;
    CHECK(tk_resume(checkpoint, run) == 1 && tk_close(tk) == 0);
}

static void check_code_of_opening(tk_context *tk, tk_error_kind code, const char *piece) {
    CHECK(!tk_checkpoint_open(tk, test_path("run")) && tk_error_code(tk) == code);
    CHECK_ERROR(tk, piece);
}

TEST(errors_of_checkpoints_have_their_codes) {
    resume_and_save(1, false, "1");
    tk_context *tk = tiny_open(TK_F32);
    tk_resume(tk_checkpoint_open(tk, test_path("run")), (tk_run){.model = tk_gpt(tk, tiny_gpt(1))});
    CHECK(tk_error_code(tk) == TK_ERROR_MISMATCH);
    CHECK_ERROR(tk, "tokens.weight");
    test_text("run/step-1/rank-00000.safetensors", "cut");
    check_code_of_opening(tk, TK_ERROR_CONTENT, "is damaged");
    tki_text text = {0};
    tki_text_add(&tk->env, &text, "{\"format\": \"trainkit checkpoint\", \"version\": 3, \"files\": {");
    tki_manifest_end(&tk->env, &text);
    test_text("run/step-1/manifest.json", text.bytes);
    tki_text_close(&tk->env, &text);
    check_code_of_opening(tk, TK_ERROR_UNSUPPORTED, "format version 3");
    tk_close(tk);
}

static void save_with_companion(tk_context *tk, tk_saver *saver, tk_run run, const char *name, int64_t step) {
    tk_companions companions = {0};
    tki_companions_put(&tk->env, &companions, name, "{\0}", 3);
    tki_companions_put(&tk->env, &companions, "empty.txt", "", 0);
    run.companions = &companions;
    run.step = step;
    tk_save(saver, run);
    tki_companions_close(&tk->env, &companions); /* A save in the background is still under way. */
    tk_saver_wait(saver);
}

TEST(companions_are_stored_checked_and_pruned) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = new_run(tk);
    tk_saver *saver = saver_in(tk, "run", 2, true);
    save_with_companion(tk, saver, run, "config.json", 1);
    save_steps(saver, run, "2");
    save_with_companion(tk, saver, run, "config.json", 3);
    CHECK(!exists("run/step-1") && !info_in(tk, "run/step-2").companions);
    const char *folder = info_in(tk, "run").companions;
    CHECK(folder && strcmp(folder, test_path("run/step-3/companions")) == 0);
    char bytes[8];
    FILE *file = fopen(test_path("run/step-3/companions/config.json"), "rb");
    CHECK(file && fread(bytes, 1, sizeof bytes, file) == 3 && memcmp(bytes, "{\0}", 3) == 0 && fclose(file) == 0);
    test_text("run/step-3/companions/config.json", "{ }");
    const tk_checkpoint_info info = info_in(tk, "run");
    CHECK(info.step == 2 && strstr(info.damage, "companions/config.json: is damaged") && tk_close(tk) == 0);
}

TEST(companions_behind_a_link_are_not_removed) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = new_run(tk);
    tk_saver *saver = saver_in(tk, "run", 1, false);
    save_with_companion(tk, saver, run, "config.json", 1);
    CHECK(rename(test_path("run/step-1/companions"), test_path("moved")) == 0);
    CHECK(symlink(test_path("moved"), test_path("run/step-1/companions")) == 0);
    save_steps(saver, run, "2");
    CHECK(!exists("run/step-1/manifest.json") && exists("moved/config.json") && tk_close(tk) == 0);
}

TEST(a_companions_name_has_to_be_plain) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_run run = new_run(tk);
    tk_saver *saver = saver_in(tk, "run", 1, false);
    const char *const names[] = {"../manifest.json", "a\\b", "..", "", "\xFF"};
    for (int i = 0; i < TKI_COUNT(names); i++) {
        save_with_companion(tk, saver, run, names[i], 1);
        CHECK_ERROR(tk, "does not have a plain file name");
    }
    CHECK_FOLDER(".trainkit-lock");
    tki_text text = {0};
    tki_manifest_begin(&tk->env, &text, (tk_run){.model = run.model, .params = tk_params_of(run.model)});
    tki_manifest_add_file(&tk->env, &text, 0, &(tki_checksum){0});
    tki_manifest_add_standing(&tk->env, &text, (tki_standing){0});
    tki_text_add(&tk->env, &text, "\"../../notes.txt\": {\"bytes\": 0, \"xxh64\": \"ef46db3751d8e999\"}");
    tki_manifest_end(&tk->env, &text);
    test_text("run/step-0/manifest.json", text.bytes);
    tki_text_close(&tk->env, &text);
    check_code_of_opening(tk, TK_ERROR_CONTENT, "does not have a plain file name");
    tk_close(tk);
}

static void save_prune_and_discard(tk_context *tk) {
    static int attempts;
    char folder[32];
    snprintf(folder, sizeof folder, "run-%d", attempts++);
    const tk_run run = {.model = tiny_model(tk, table_alone, NULL)};
    tk_saver *saver = saver_in(tk, folder, 1, false);
    if (!saver) return;
    save_with_companion(tk, saver, run, "config.json", 1);
    save_steps(saver, run, "2d 3");
    tk_saver_sound_step(saver);
    tk_saver_discard(saver);
}

TEST(pruning_survives_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, save_prune_and_discard);
}
