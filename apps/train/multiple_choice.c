/* An ending's log-likelihood is the sum over its tokens of log p(token | the context and the tokens before it).
 *
 * Each ending becomes one sample, called a window, or several if it is longer than the model's context. The windows are
 * sorted by length, so that a batch holds those of about one length, and as many as fit the positions that memory was
 * planned for. Every rank forms the same batches and gets all of their results, so all come to the same choices. */
#include "multiple_choice.h"

#include "layout.h"
#include "metrics.h"

#include <math.h>
#include <stdlib.h>

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* ---- Windows ---- */

/* An ending that fits the context is scored at once. A longer one is scored half a context at a time, so that each of
 * its tokens has at least the other half to go by. */
static int64_t scored_at_once(const ending *e, int64_t context) {
    return e->scored <= context ? e->scored : (context + 1) / 2;
}

/* Each window reaches as far back from its last target as the context allows. */
static void add_windows(multiple_choice *m, int64_t index, int64_t context) {
    const ending *e = &m->set.endings[index];
    for (int64_t next_target = e->count - e->scored; next_target < e->count;) {
        const int64_t scored = smaller(scored_at_once(e, context), e->count - next_target);
        const int64_t last_target = next_target + scored - 1;
        const int64_t length = smaller(last_target, context);
        m->windows[m->window_count++] = (window){index, last_target - length, length, scored};
        next_target += scored;
    }
}

/* No two windows compare as equal, so the order does not depend on the C library's qsort. */
static int compare_windows(const void *first, const void *second) {
    const window *a = first;
    const window *b = second;
    if (a->length != b->length) return a->length > b->length ? -1 : 1;
    if (a->ending != b->ending) return a->ending < b->ending ? -1 : 1;
    if (a->first != b->first) return a->first < b->first ? -1 : 1;
    return 0;
}

static bool is_too_long(const question_set *set, const question *q, int64_t context) {
    for (int64_t i = 0; i < q->ending_count; i++) {
        const int64_t positions = set->endings[q->first_ending + i].count - 1; /* The last token is only a target. */
        if (positions > context) return true;
    }
    return false;
}

static void note_long_questions(const question_set *set, const options *o, int64_t context) {
    int64_t too_long = 0;
    for (int64_t i = 0; i < set->question_count; i++)
        if (is_too_long(set, &set->questions[i], context)) too_long++;
    if (too_long)
        notice("%s: %lld of %lld questions are longer than the model's context of %lld, and lose their start",
               o->multiple_choice_file, (long long)too_long, (long long)set->question_count, (long long)context);
}

int64_t cut_into_windows(multiple_choice *m, const options *o, int64_t context) {
    question_set *set = &m->set;
    if (!set->question_count) return 0;
    note_long_questions(set, o, context);
    int64_t count = 0;
    for (const ending *e = set->endings; e < set->endings + set->ending_count; e++) {
        const int64_t at_once = scored_at_once(e, context);
        count += (e->scored + at_once - 1) / at_once;
    }
    m->windows = arena_take(&set->memory, count * (int64_t)sizeof *m->windows);
    for (int64_t i = 0; i < set->ending_count; i++) add_windows(m, i, context);
    qsort(m->windows, (size_t)m->window_count, sizeof *m->windows, compare_windows);
    m->log_likelihoods = arena_take(&set->memory, set->ending_count * (int64_t)sizeof *m->log_likelihoods);
    return m->windows[0].length;
}

/* ---- Batches ---- */

int64_t planned_question_length(const options *o) {
    return o->longest_question > o->longest_sample ? o->longest_question : o->longest_sample;
}

/* The windows of that length that one rank can take. Each counts as one position more, for what the library keeps about
 * a sample, and context parallelism pads it to two equal pieces a rank. */
static int64_t windows_that_fit(const multiple_choice *m, const options *sized, int64_t length) {
    const int64_t pieces = sized->layout.context > 1 ? 2 * (int64_t)sized->layout.context : 1;
    const int64_t padded = (length + pieces - 1) / pieces * pieces;
    const int64_t fitting = m->positions / (padded + 1);
    const int64_t planned = micro_batch_of(sized, sized->val_batch_size); /* So many fit at any length. */
    return fitting > planned ? fitting : planned;
}

void size_question_batches(multiple_choice *m, const options *sized) {
    if (!m->window_count) return;
    arena *memory = &m->set.memory;
    m->positions = micro_batch_of(sized, sized->val_batch_size) * planned_question_length(sized);
    const int64_t of_all_windows = m->window_count * m->windows[0].length;
    const int64_t most_positions = smaller(m->positions * sized->data_ranks, of_all_windows);
    m->tokens = arena_take(memory, most_positions * (int64_t)sizeof *m->tokens);
    m->targets = arena_take(memory, most_positions * (int64_t)sizeof *m->targets);
    m->lengths = arena_take(memory, m->window_count * (int64_t)sizeof *m->lengths);
    m->sums = arena_take(memory, m->window_count * (int64_t)sizeof *m->sums);
}

static void fill_sample(multiple_choice *m, int64_t sample, int64_t batch_length, const window *w) {
    const int32_t *source = m->set.endings[w->ending].tokens + w->first;
    int32_t *tokens = m->tokens + sample * batch_length;
    int32_t *targets = m->targets + sample * batch_length;
    for (int64_t i = 0; i < w->length; i++) {
        const bool is_scored = i >= w->length - w->scored;
        tokens[i] = source[i];
        targets[i] = is_scored ? source[i + 1] : TK_IGNORE;
    }
    m->lengths[sample] = w->length;
}

int64_t score_windows(multiple_choice *m, const options *sized, tk_model *model, int64_t first) {
    if (first == 0) {
        for (int64_t i = 0; i < m->set.ending_count; i++) m->log_likelihoods[i] = 0;
    }
    const window *windows = m->windows + first;
    tk_batch batch = {.tokens = m->tokens, .targets = m->targets, .length = windows[0].length, .lengths = m->lengths};
    batch.samples = smaller(windows_that_fit(m, sized, batch.length) * sized->data_ranks, m->window_count - first);
    for (int64_t i = 0; i < batch.samples; i++) fill_sample(m, i, batch.length, &windows[i]);
    tk_log_probs(model, batch, NULL, m->sums);
    for (int64_t i = 0; i < batch.samples; i++) m->log_likelihoods[windows[i].ending] += m->sums[i];
    return first + batch.samples;
}

/* ---- Choices ---- */

static double mean_log_likelihood(const multiple_choice *m, int64_t index) {
    return m->log_likelihoods[index] / (double)m->set.endings[index].scored;
}

/* Among equals, the first wins. */
choice choice_for(const multiple_choice *m, const question *q) {
    const int64_t first = q->first_ending;
    choice best = {0, 0};
    for (int64_t i = 1; i < q->ending_count; i++) {
        if (m->log_likelihoods[first + i] > m->log_likelihoods[first + best.by_sum]) best.by_sum = i;
        if (mean_log_likelihood(m, first + i) > mean_log_likelihood(m, first + best.by_mean)) best.by_mean = i;
    }
    return best;
}

accuracy accuracy_of(const multiple_choice *m) {
    const question_set *set = &m->set;
    for (int64_t i = 0; i < set->ending_count; i++)
        if (!is_finite(m->log_likelihoods[i])) return (accuracy){NAN, NAN};
    accuracy right = {0, 0};
    for (const question *q = set->questions; q < set->questions + set->question_count; q++) {
        const choice chosen = choice_for(m, q);
        if (chosen.by_sum == q->label) right.by_sum++;
        if (chosen.by_mean == q->label) right.by_mean++;
    }
    const double count = (double)set->question_count;
    return (accuracy){right.by_sum / count, right.by_mean / count};
}
