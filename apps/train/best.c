/* The best checkpoint has a folder and a saver of its own, within the folder of the others, so no pruning touches it.
 * It records its own loss, and patience is counted from its step. So a resumed run needs no other state. */
#include "best.h"

#include "apps/cli/text.h"
#include "metrics.h"
#include "settings.h"

#include <stdlib.h>
#include <string.h>

#define BEST_LOSS "run.best_loss"
#define BEST_COURSE "run.best_course"

best open_best(const checkpoints *c, const run_identity *identity, uint64_t held_out) {
    best b = {0};
    if (!c->o->load_best_model_at_end || !c->saver) return b;
    b.folder = formatted("%s/best", c->folder);
    b.course = formatted("%s %016llx", identity->id, (unsigned long long)held_out);
    b.saver = tk_saver_open(c->tk, (tk_saver_desc){.folder = b.folder, .keep = 1});
    if (!goes_on(c) && tk_latest_step(c->tk, b.folder) >= 0)
        notice("%s has the best checkpoint of an earlier run, which stays until you remove it", b.folder);
    tk_checkpoint *earlier = goes_on(c) ? tk_checkpoint_peek(c->tk, b.folder) : NULL;
    const tk_checkpoint_info info = tk_checkpoint_info_of(earlier);
    const char *course = setting_named(info.settings, BEST_COURSE);
    const char *loss = setting_named(info.settings, BEST_LOSS);
    if (course && loss && strcmp(course, b.course) == 0) {
        b.step = info.step;
        b.loss = strtod(loss, NULL);
    }
    tk_checkpoint_free(earlier);
    return b;
}

bool keep_if_best(best *b, const checkpoints *c, int64_t step, double loss, const health *h) {
    if (!b->saver || !is_finite(loss) || (b->step && (loss >= b->loss || step == b->step))) return false;
    record_state(c, h);
    const tk_setting facts[] = {{BEST_LOSS, formatted("%.17g", loss)}, {BEST_COURSE, b->course}, {NULL, NULL}};
    tk_run run = c->run;
    run.settings = joined_settings(facts, c->run.settings);
    run.step = step;
    run.pinned = false;
    run.diverged = false;
    tk_save(b->saver, run);
    b->step = step;
    b->loss = loss;
    return true;
}

bool is_out_of_patience(const best *b, int64_t step, int64_t validation_freq, int64_t patience) {
    return patience && b->step && step / validation_freq - b->step / validation_freq >= patience;
}

const char *path_of_best(const best *b) { return formatted("%s/step-%lld", b->folder, (long long)b->step); }

void load_best(const best *b, const checkpoints *c) {
    tk_checkpoint *kept = tk_checkpoint_open(c->tk, path_of_best(b));
    if (!kept) fail(c->tk, "%s: the best checkpoint is gone", path_of_best(b));
    /* With the weights alone the model would count as another run's, whose checkpoints are not its to discard. */
    tk_run run = c->run;
    run.base = c->o->pretrained.base.folder;
    tk_resume(kept, run);
    tk_checkpoint_free(kept);
}
