#include "train/actions.h"

#include <stdlib.h>

typedef struct tki_play {
    const tk_layout *layout;
    int64_t rounds;
    int chunks;
    int64_t
        passes; /* of a stage in one direction. Interleaving takes the rounds in whole groups, so some are left out */
    int64_t *starts;        /* [2, rounds, chunks], plus 1; 0 until it is known */
    int64_t *done, *clocks; /* of each stage */
} tki_play;

static int64_t tki_duration_of(tki_action pass) { return pass.backward ? 2 : 1; }

static int64_t *tki_start_of(const tki_play *play, tki_action pass) {
    return &play->starts[(pass.backward * play->rounds + pass.round) * play->chunks + pass.chunk];
}

/* Some forward passes to fill the pipeline, then one of each in turn, and then the backward passes that are left. */
static tki_action tki_pass_at(const tki_play *play, int stage, int64_t index) {
    const int64_t stages = play->layout->pipeline, each = play->layout->virtual_stages, behind = stages - 1 - stage;
    const int64_t active = play->layout->active_micro_batches;
    const int64_t filling = each > 1 ? 2 * behind + (each - 1) * stages : active ? tki_min(behind, active - 1) : behind;
    const int64_t warm = tki_min(filling, play->passes), steady = index - warm;
    tki_action pass = {0, TKI_RUN, false, 0, 0};
    pass.backward = steady >= 2 * (play->passes - warm) || (steady > 0 && steady % 2);
    const int64_t number = steady < 0                            ? index
                           : steady >= 2 * (play->passes - warm) ? index - play->passes
                                                                 : steady / 2 + (pass.backward ? 0 : warm);
    const int64_t local = number / stages % each;
    pass.chunk = (int)((pass.backward ? each - 1 - local : local) * stages + stage);
    pass.round = number / (stages * each) * stages + number % stages;
    return pass;
}

/* The pass on another stage that this one follows or, with a `way` of 1, that follows it. Its chunk may not exist. */
static tki_action tki_pass_beside(tki_action pass, int way) {
    pass.chunk += pass.backward ? -way : way;
    return pass;
}

static bool tki_is_pass(const tki_play *play, tki_action pass) { return pass.chunk >= 0 && pass.chunk < play->chunks; }

/* Takes a stage as far as it can go, and returns whether it moved. */
static bool tki_play_stage(const tki_play *play, int stage) {
    const int64_t before = play->done[stage];
    for (; play->done[stage] < 2 * play->passes; play->done[stage]++) {
        const tki_action pass = tki_pass_at(play, stage, play->done[stage]), source = tki_pass_beside(pass, -1);
        if (pass.round >= play->rounds) continue;
        if (tki_is_pass(play, source) && !*tki_start_of(play, source)) break;
        const int64_t ready = tki_is_pass(play, source) ? *tki_start_of(play, source) - 1 + tki_duration_of(source) : 0;
        const int64_t start = tki_max(ready, play->clocks[stage]);
        *tki_start_of(play, pass) = start + 1, play->clocks[stage] = start + tki_duration_of(pass);
    }
    return play->done[stage] > before;
}

/* Exchanges come before any pass that has not ended by their time, so that they go on while it runs. */
static int tki_compare_actions(const void *first, const void *second) {
    const tki_action *pair[2] = {(const tki_action *)first, (const tki_action *)second};
    int64_t keys[2];
    for (int i = 0; i < 2; i++)
        keys[i] = pair[i]->kind == TKI_RUN ? 8 * (pair[i]->time + tki_duration_of(*pair[i])) - 1
                                           : 8 * pair[i]->time + 2 * (int64_t)pair[i]->kind + pair[i]->backward;
    return (keys[0] > keys[1]) - (keys[0] < keys[1]);
}

static void tki_list_actions(const tki_play *play, int stage, tki_actions *actions) {
    for (int64_t i = 0; i < 2 * play->passes; i++) {
        tki_action pass = tki_pass_at(play, stage, i);
        if (pass.round >= play->rounds) continue;
        pass.time = *tki_start_of(play, pass) - 1;
        actions->list[actions->count++] = pass;
        pass.kind = TKI_RECEIVE;
        if (tki_is_pass(play, tki_pass_beside(pass, -1))) actions->list[actions->count++] = pass;
        if (!tki_is_pass(play, tki_pass_beside(pass, 1))) continue;
        pass.kind = TKI_SEND, pass.time = *tki_start_of(play, tki_pass_beside(pass, 1)) - 1;
        actions->list[actions->count++] = pass;
    }
    qsort(actions->list, (size_t)actions->count, sizeof *actions->list, tki_compare_actions);
}

tki_actions tki_actions_of(tki_env *env, const tk_layout *layout, int stage, int64_t rounds) {
    const int stages = layout->pipeline, each = layout->virtual_stages;
    tki_play play = {
        layout, rounds, stages * each, tki_size_mul(each > 1 ? tki_round_up(rounds, stages) : rounds, each),
        NULL,   NULL,   NULL};
    tki_actions actions = TK_ZERO;
    play.done = (int64_t *)tki_alloc(env, tki_size_add(tki_size_mul(rounds, play.chunks), stages), 2 * sizeof(int64_t),
                                     "the pipeline's schedule");
    actions.list = (tki_action *)tki_alloc(env, play.passes + 1, 6 * sizeof(tki_action), "the pipeline's schedule");
    if (play.done && actions.list) {
        play.clocks = play.done + stages, play.starts = play.clocks + stages;
        for (bool moved = true; moved;) {
            moved = false;
            for (int i = 0; i < stages; i++) moved |= tki_play_stage(&play, i);
        }
        for (int i = 0; i < stages; i++) actions.duration = tki_max(actions.duration, play.clocks[i]);
        tki_list_actions(&play, stage, &actions);
    }
    tki_free(env, play.done);
    return actions;
}

static double tki_step_duration(tki_env *env, const tk_layout *layout, int64_t micro_batches) {
    const tki_actions actions = tki_actions_of(env, layout, 0, micro_batches);
    tki_free(env, actions.list);
    return (double)actions.duration;
}

/* Each further micro-batch in a full pipeline adds the same time, so two shorter steps stand for a very long one. */
double tk_pipeline_bubble(tk_layout layout, int64_t micro_batches) {
    const tk_allocator standard = TK_ZERO;
    tki_env env;
    tki_env_init(&env, standard);
    if (micro_batches < 1 || !tki_settle_pipeline(&env, &layout)) return tki_nan();
    const int64_t half = (int64_t)64 * layout.pipeline;
    double duration = tki_step_duration(&env, &layout, tki_min(micro_batches, 2 * half));
    if (micro_batches > 2 * half)
        duration +=
            (duration - tki_step_duration(&env, &layout, half)) * (double)(micro_batches - 2 * half) / (double)half;
    return env.failed ? tki_nan() : 1 - 3.0 * layout.virtual_stages * (double)micro_batches / duration;
}
