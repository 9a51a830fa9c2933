/* Saving and resuming an optimizer on the caller's buffers, against an unbroken run on one rank. */
#include "context/ranks.h"
#include "models.h"
#include "ops/constants.h"
#include "ops/elementwise.h"
#include "store/saver.h"

#include <math.h>

/* Four tensors of one size. "flat" is split into runs over all ranks, and "columns" by columns over the tensor group.
 * "last" is only on the last stage, with a duplicate on the first, and every rank has all of "bias". */
enum { FLAT, COLUMNS, LAST, BIAS, TENSORS };
enum { ROWS = 5, WIDTH = 12, WHOLE = ROWS * WIDTH, SAVED_STEP = 5, STEPS = 9 };
static const char *const names[TENSORS] = {"flat", "columns", "last", "bias"};

typedef struct job {
    const char *folder;
    tk_type type;
    bool unplaced; /* The segments do not say where they lie. */
    bool background;
    int saves_at, stops_at;
    bool records; /* It writes the results below, and otherwise compares its own with them. */
    float masters[TENSORS][WHOLE];
    tk_scaler scaler;
    int64_t updates;
    const char *error; /* a piece of the error that rank 0 or another is to report */
    bool saw_error;
} job;

typedef struct rank_state {
    tk_segment segments[TENSORS];
    int tensors[TENSORS], count;
    tk_segment places[TENSORS]; /* the same segments, always with their places */
    float weights[TENSORS][WHOLE];
    uint16_t gradients[TENSORS][WHOLE];
    tk_params *params;
    tk_optimizer *adam;
} rank_state;

static int64_t index_in_whole(const tk_segment *place, int64_t i) {
    if (!place->rows) return place->first + i;
    const int64_t width = place->count / ROWS;
    return i / width * WIDTH + place->first + i % width;
}

static tk_segment place_of(tk_context *tk, int tensor) {
    const tk_place world = tk_place_in(tk, TK_GROUP_WORLD);
    const tk_place column = tk_place_in(tk, TK_GROUP_TENSOR);
    const tk_place stage = tk_place_in(tk, TK_GROUP_PIPELINE);
    tk_segment segment = {.name = names[tensor], .count = WHOLE, .whole_count = WHOLE};
    if (tensor == FLAT) { /* The runs have unequal lengths, and the last rank has the first. */
        const int part = world.size - 1 - world.rank;
        segment.split = TK_SPLIT_OVER(TK_GROUP_WORLD);
        segment.first = WHOLE * part * part / (world.size * world.size);
        segment.count = WHOLE * (part + 1) * (part + 1) / (world.size * world.size) - segment.first;
    } else if (tensor == COLUMNS) {
        segment.split = TK_SPLIT_OVER(TK_GROUP_TENSOR);
        segment.rows = ROWS;
        segment.first = WIDTH * column.rank / column.size;
        segment.count = WHOLE / column.size;
    } else if (tensor == LAST) {
        segment.split = TK_SPLIT_OVER(TK_GROUP_PIPELINE);
        segment.duplicate = stage.rank < stage.size - 1;
        if (segment.duplicate && stage.rank > 0) segment.count = 0;
    } else {
        segment.whole_count = 0;
        segment.role = TK_ROLE_BIAS;
    }
    return segment;
}

static void with_momentum(tk_context *tk, tk_update *update, const void *args) {
    (void)args;
    update->states[0] = tk_add(tk, tk_scale(tk, update->states[0], 0.5), update->gradient);
    update->weights = tk_subtract(tk, update->weights, tk_scale(tk, update->states[0], update->lr));
}

static void start(rank_state *r, tk_context *tk, const job *j) {
    memset(r, 0, sizeof *r);
    for (int tensor = 0; tensor < TENSORS; tensor++) {
        tk_segment segment = place_of(tk, tensor);
        if (!segment.count) continue;
        r->places[r->count] = segment;
        if (j->unplaced) segment.whole_count = segment.first = segment.rows = 0;
        segment.weights = r->weights[r->count];
        segment.type = j->type;
        segment.gradients16 = r->gradients[r->count];
        segment.gradient_type = TK_BF16;
        r->tensors[r->count] = tensor;
        r->segments[r->count++] = segment;
    }
    r->params = tk_params_wrap(tk, r->segments, r->count);
    tk_scaler scaler = tk_dynamic_scaler();
    scaler.window = 4;
    scaler.hysteresis = 1;
    tk_set_scaler(r->params, scaler);
    r->adam = tk_adam(r->params, tk_adamw_defaults());
    tk_set_betas(r->adam, "flat", 0.5, 0.8);
    tk_set_rule(r->adam, "bias", (tk_rule){.name = "momentum", .update = with_momentum, .states = 1});
}

/* The gradients depend on the weights that the caller sees. Step 2 overflows. */
static void advance(rank_state *r, int64_t step) {
    for (int s = 0; s < r->count; s++) {
        float weights[WHOLE];
        tki_widen(weights, r->weights[s], r->segments[s].type, r->segments[s].count);
        for (int64_t i = 0; i < r->segments[s].count; i++) {
            const uint64_t key = (uint64_t)step * TENSORS + (uint64_t)r->tensors[s];
            const float goal = (float)tiny_draw(key, (uint64_t)index_in_whole(&r->places[s], i), -9, 9);
            r->gradients[s][i] = tki_bf16_from(step == 2 ? INFINITY : (weights[i] - goal) * 1024);
        }
    }
    tk_step(r->adam, (tk_step_desc){.lr = 0.3});
}

static void record_or_compare(const rank_state *r, job *j) {
    for (int s = 0; s < r->count; s++) {
        float masters[WHOLE];
        float *whole = j->masters[r->tensors[s]];
        tk_read_weights(r->params, r->segments[s].name, 0, r->segments[s].count, masters);
        for (int64_t i = 0; i < r->segments[s].count; i++) {
            const int64_t at = index_in_whole(&r->places[s], i);
            if (j->records) whole[at] = masters[i];
            CHECKF(masters[i] == whole[at] && masters[i] != 0, "%s[%lld]", r->segments[s].name, (long long)at);
        }
    }
    const tk_scaler scaler = tk_scaler_of(r->params);
    if (j->records) {
        j->scaler = scaler;
        j->updates = tk_updates(r->adam);
    }
    CHECK(scaler.scale == j->scaler.scale && scaler.clean == j->scaler.clean && tk_updates(r->adam) == j->updates);
}

static void note_error(tk_context *tk, job *j) {
    if (j->error && strstr(tk_error(tk), j->error)) __atomic_store_n(&j->saw_error, true, __ATOMIC_RELAXED);
    if (!j->error) CHECK_OK(tk);
}

static void train(tk_context *tk, void *user) {
    job *j = user;
    rank_state r;
    start(&r, tk, j);
    tk_run run = {.optimizer = r.adam};
    if (!j->records) run.step = tk_resume(tk_checkpoint_open(tk, j->folder), run);
    if (tk_ok(tk)) CHECK(run.step == (j->records || j->saves_at ? 0 : SAVED_STEP));
    tk_saver *saver = NULL;
    if (j->saves_at) saver = tk_saver_open(tk, (tk_saver_desc){.folder = j->folder, .background = j->background});
    while (run.step < j->stops_at && tk_ok(tk)) {
        advance(&r, run.step++);
        if (run.step == j->saves_at) tk_save(saver, run);
    }
    tk_saver_wait(saver);
    if (tk_ok(tk) && run.step == STEPS) record_or_compare(&r, j);
    note_error(tk, j);
}

typedef struct grid {
    int ranks, tensor, pipeline;
} grid;

static int run_on(grid g, void (*run)(tk_context *tk, void *user), job *j) {
    const tk_context_desc desc = {.threads = 1,
                                  .ranks = {.count = g.ranks, .timeout = 120},
                                  .layout = {.tensor = g.tensor, .pipeline = g.pipeline}};
    return tk_run_ranks(desc, run, j);
}

/* Records an unbroken run, and saves a shorter one on that grid. The job is then ready to resume. */
static void prepare(job *j, grid g) {
    j->records = true;
    j->stops_at = STEPS;
    CHECK(run_on((grid){1, 1, 1}, train, j) == 0);
    j->records = false;
    j->saves_at = SAVED_STEP;
    j->stops_at = SAVED_STEP + 1;
    CHECK(run_on(g, train, j) == 0);
    j->saves_at = 0;
    j->stops_at = STEPS;
}

TEST(segments_resume_bit_for_bit_on_any_other_layout) {
    const grid grids[] = {{1, 1, 1}, {3, 3, 1}, {4, 2, 2}, {3, 1, 3}, {4, 2, 1}};
    for (int i = 0; i < TKI_COUNT(grids); i++) {
        const char folder[] = {(char)('a' + i), '\0'};
        job j = {.folder = test_path(folder), .type = (tk_type)(i % 3), .background = i % 2};
        prepare(&j, grids[i]);
        for (int k = 0; k < TKI_COUNT(grids); k++) CHECKF(run_on(grids[k], train, &j) == 0, "from %d to %d", i, k);
    }
}

TEST(segments_with_no_place_resume_on_their_own_layout_and_are_refused_on_another) {
    job j = {.folder = test_path("saves"), .type = TK_BF16, .unplaced = true};
    prepare(&j, (grid){4, 2, 2});
    CHECK(run_on((grid){4, 2, 2}, train, &j) == 0);
    j.error = "the checkpoint has columns (tensor 0/2), but this set does not; a split segment resumes";
    CHECK(run_on((grid){4, 4, 1}, train, &j) == 1 && j.saw_error);
}

static tk_segment wrong_places[2];

static void save_wrong_places(tk_context *tk, void *user) {
    job *j = user;
    float weights[8] = {0}, gradients[8] = {0};
    tk_segment segment = wrong_places[tk_world_of(tk).rank];
    segment.name = "w";
    segment.weights = weights;
    segment.gradients = gradients;
    tk_params *params = tk_params_wrap(tk, &segment, 1);
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = j->folder}), (tk_run){.params = params});
    note_error(tk, j);
}

TEST(segments_that_do_not_cover_their_whole_once_are_not_saved) {
    const unsigned split = TK_SPLIT_OVER(TK_GROUP_WORLD);
    const tk_segment half = {.count = 4, .split = split, .whole_count = 8};
    const struct {
        tk_segment first, second;
        const char *error;
    } cases[] = {
        {half, half, "ranks 0 and 1 both place a part of it at element 0"},
        {half, {.count = 5, .split = split, .whole_count = 8, .first = 3}, "both place a part of it at element 3"},
        {half, {.count = 3, .split = split, .whole_count = 8, .first = 5}, "no rank has element 4"},
        {half, {.count = 3, .split = split, .whole_count = 8, .first = 4}, "no rank has element 7"},
        {half, {.count = 4, .split = split, .whole_count = 8, .first = 2, .rows = 2}, "different rows"},
        {{.count = 4}, {.count = 5}, "4 elements on one rank and 5 on rank 1"},
        {half, {.count = 4, .whole_count = 8, .first = 5}, "4 elements from 5 on do not lie in a row of 8"},
        {half, {.count = 4, .whole_count = 8, .rows = 3}, "divide into 3 rows"},
        {half, {.count = 4, .first = 4}, "need a whole_count"},
    };
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        job j = {.folder = test_path("saves"), .error = cases[i].error};
        wrong_places[0] = cases[i].first;
        wrong_places[1] = cases[i].second;
        CHECKF(run_on((grid){2, 1, 1}, save_wrong_places, &j) == 1 && j.saw_error, "%s", cases[i].error);
    }
}

/* Only rank 1 has a segment. */
static void save_with_an_empty_rank(tk_context *tk, void *user) {
    const job *j = user;
    const int count = tk_world_of(tk).rank;
    float weight = 3, gradient = 1;
    const tk_segment segment = {"w", &weight, &gradient, 1, .split = TK_SPLIT_OVER(TK_GROUP_WORLD)};
    const tk_run run = {.optimizer = tk_adam(tk_params_wrap(tk, &segment, count), tk_adamw_defaults()), .step = 1};
    tk_save(tk_saver_open(tk, (tk_saver_desc){.folder = j->folder}), run);
    weight = 0;
    CHECK(tk_resume(tk_checkpoint_open(tk, j->folder), run) == 1);
    CHECK(weight == (count ? 3 : 0));
}

TEST(a_rank_with_no_segments_saves_and_resumes) {
    job j = {.folder = test_path("saves")};
    CHECK(run_on((grid){2, 1, 1}, save_with_an_empty_rank, &j) == 0);
}

TEST(a_run_of_segments_is_checked_and_pruned_as_a_models_is) {
    tk_context *tk = tiny_open(TK_F32);
    const tiny_buffers buffers = tiny_wrap(tk, TK_F32, 9);
    const tiny_buffers larger = tiny_wrap(tk, TK_F32, 10);
    tk_optimizer *adam = tk_adam(buffers.params, tk_adamw_defaults());
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = test_path("saves"), .keep = 1});
    for (int64_t step = 1; step <= 2; step++) tk_save(saver, (tk_run){.optimizer = adam, .step = step});
    CHECK(!tk_checkpoint_open(tk, test_path("saves/step-1")));
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, test_path("saves"));
    tk_resume(checkpoint, (tk_run){.params = larger.params});
    CHECK_ERROR(tk, "matrix is [9], but this set's is [10]");
    tk_save(saver, (tk_run){.optimizer = adam, .params = larger.params});
    CHECK_ERROR(tk, "the optimizer is not the set's");
    tk_save(saver, (tk_run){.step = 3});
    CHECK_ERROR(tk, "needs a model, an optimizer or parameters");
    tk_model *model = tk_gpt(tk, tiny_gpt(1));
    tk_save(saver, (tk_run){.optimizer = tk_adam(tk_params_of(model), tk_adamw_defaults())});
    CHECK_ERROR(tk, "the run needs that model");
    tk_save(saver, (tk_run){.model = model, .params = larger.params});
    CHECK_ERROR(tk, "the parameters are not the model's");
    float weight = 0, gradient = 0;
    tk_save(saver, (tk_run){.params = tk_params_wrap(tk, &(tk_segment){"\xFF", &weight, &gradient, .count = 1}, 1)});
    CHECK_ERROR(tk, "has to be UTF-8");

    tk_optimizer_free(adam);
    tk_params_free(buffers.params);
    tk_saver_discard(saver);
    CHECK(tk_saver_sound_step(saver) == -1 && tk_close(tk) == 0);
    tiny_unwrap(&buffers);
    tiny_unwrap(&larger);
}

static const char *attempts_folder;

static void save_and_resume(tk_context *tk) {
    static float weights[3], gradients[3];
    static int
        attempt; /* Each has a new folder, as what a failed one leaves would add to the next one's allocations. */
    char folder[600];
    snprintf(folder, sizeof folder, "%s/%d", attempts_folder, attempt++);
    const tk_segment segments[] = {{"a", weights, gradients, .count = 2},
                                   {"b", weights + 2, gradients + 2, .count = 1}};
    tk_params *params = tk_params_wrap(tk, segments, 2);
    const tk_run run = {.optimizer = tk_adam(params, tk_adamw_defaults())};
    tk_saver *saver = tk_saver_open(tk, (tk_saver_desc){.folder = folder});
    tk_save(saver, run);
    const tk_checkpoint *checkpoint = tk_checkpoint_open(tk, folder);
    tk_resume(checkpoint, run);
    tk_checkpoint_load_some(checkpoint, params, "b");
}

TEST(saving_segments_survives_each_failed_allocation) {
    attempts_folder = test_path("attempts");
    test_each_allocation((tk_context_desc){.threads = 1}, save_and_resume);
}
