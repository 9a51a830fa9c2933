/* Each checkpoint records the totals among its settings, so a resumed run goes on counting where that was saved. The
 * time between two starts is not counted, and neither is work that was lost and has to be done again. */
#include "totals.h"

#include "apps/cli/text.h"
#include "settings.h"
#include "speed.h"

#include <math.h>
#include <stdlib.h>

/* The positions of an average sample. The data's count of tokens has one more for each row, which is only a target. */
static double average_length(tk_loader_info data) {
    if (!data.has_rows || data.tokens < 0) return (double)data.longest;
    return (double)(data.tokens - data.samples) / (double)data.samples;
}

/* Release 1.0.0 recorded only the samples. Those of a stream have one length, so there the result is exact. */
static int64_t tokens_from_samples(tk_checkpoint_info saved, tk_loader_info data) {
    if (saved.consumed == 0) return 0;
    if (data.has_rows || !data.samples)
        notice("the checkpoint has no count of tokens, so consumed_tokens goes on from an estimate");
    const double length = data.samples ? average_length(data) : (double)saved.gpt.context;
    return llround((double)saved.consumed * length);
}

running_totals start_totals(tk_checkpoint_info saved, tk_loader_info data) {
    const char *tokens = setting_named(saved.settings, RUN_TOKENS);
    const char *seconds = setting_named(saved.settings, RUN_SECONDS);
    running_totals running = {.started = seconds_now()};
    running.tokens = tokens ? strtoll(tokens, NULL, 10) : tokens_from_samples(saved, data);
    if (seconds) running.earlier_seconds = strtod(seconds, NULL);
    return running;
}

totals totals_now(const running_totals *running) {
    const double since_start = seconds_now() - running->started;
    return (totals){running->tokens, running->earlier_seconds + since_start};
}
