/* The head's options, weights, further heads, log-probabilities and teachers. Each is compared with the same loss
 * written in general ops on all of the logits, and then with itself in every layout. */
#include "device/shapes.h"
#include "model/feed.h"
#include "model/frozen.h"
#include "ops/constants.h"
#include "ops/gather.h"
#include "ops/objective.h"
#include "ops/reduction.h"
#include "ops/softmax.h"
#include "ranks/scenario.h"

#include <math.h>

static scenario_result got, want;

typedef struct head_case {
    tk_head_desc options;
    bool has_teacher;
    bool reads_teacher; /* An op reads the teacher's logits, so that they are all formed. */
    bool has_weights;
    bool by_log_probs; /* The loss is the square of the log-probability. */
    bool has_second_head;
} head_case;

static const head_case cases[] = {
    {.has_weights = true},
    {.options = {.cap = 1.5, .label_smoothing = 0.2, .z_loss = 0.05}, .has_weights = true},
    {.has_teacher = true},
    {.options = {.cap = 2, .temperature = 2, .target_share = 0.25}, .has_teacher = true, .reads_teacher = true},
    {.options = {.cap = 1.5}, .by_log_probs = true, .has_weights = true},
    {.has_second_head = true, .has_weights = true},
};

static head_case chosen; /* The tests set it before any rank starts. */

#define SECOND_WEIGHT 0.3

typedef struct head_user {
    tk_model *teacher;
} head_user;

static tk_tensor capped_teacher(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc head, const void *user) {
    (void)user;
    head.cap = 3;
    return tk_head(tk, "head", x, inputs.targets, head);
}

static tk_tensor teachers_logits(tk_context *tk, tk_inputs inputs, const head_user *user) {
    return tk_call_frozen(tk, user->teacher, (tk_inputs){.tokens = inputs.tokens});
}

static tk_tensor second_targets(tk_context *tk) {
    return tk_input(tk, "next", (tk_input_desc){.kind = TK_INPUT_TARGETS});
}

static tk_tensor by_options(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard, const void *user) {
    tk_head_desc head = chosen.options;
    head.tied_to = standard.tied_to;
    head.init = standard.init;
    if (chosen.has_teacher) head.teacher = teachers_logits(tk, inputs, user);
    if (chosen.reads_teacher) head.teacher = tk_scale(tk, head.teacher, 1);
    if (chosen.has_second_head) tk_add_head(tk, "second", x, second_targets(tk), SECOND_WEIGHT, (tk_head_desc){0});
    if (!chosen.by_log_probs) return tk_head(tk, "head", x, inputs.targets, head);
    const tk_tensor log_probs = tk_head_log_probs(tk, "head", x, inputs.targets, head);
    return tk_loss(tk, tk_multiply(tk, log_probs, log_probs));
}

static tk_tensor divergence(tk_context *tk, tk_tensor teacher, tk_tensor student, double temperature) {
    const tk_tensor log_q = tk_log_softmax(tk, tk_scale(tk, teacher, 1 / temperature), -1);
    const tk_tensor log_p = tk_log_softmax(tk, tk_scale(tk, student, 1 / temperature), -1);
    const tk_tensor terms = tk_multiply(tk, tk_apply(tk, log_q, TK_EXP), tk_subtract(tk, log_q, log_p));
    return tk_scale(tk, tk_reduce(tk, terms, -1, TK_SUM), temperature * temperature);
}

static tk_tensor blend(tk_context *tk, tk_tensor a, tk_tensor b, double share_of_b) {
    return tk_add(tk, tk_scale(tk, a, 1 - share_of_b), tk_scale(tk, b, share_of_b));
}

static tk_tensor by_general_ops(tk_context *tk, tk_tensor x, tk_inputs inputs, tk_head_desc standard,
                                const void *user) {
    const tk_head_desc o = chosen.options;
    const tk_tensor none = {0};
    if (chosen.has_second_head) {
        const tk_tensor log_p = tk_log_softmax(tk, tk_head(tk, "second", x, none, (tk_head_desc){0}), -1);
        tk_add_loss(tk, "second", tk_scale(tk, tk_gather(tk, log_p, second_targets(tk)), -SECOND_WEIGHT));
    }
    tk_tensor z = tk_head(tk, "head", x, none, standard);
    if (o.cap > 0) z = tk_scale(tk, tk_apply(tk, tk_scale(tk, z, 1 / o.cap), TK_TANH), o.cap);
    const tk_tensor log_p = tk_log_softmax(tk, z, -1);
    const tk_tensor of_target = tk_gather(tk, log_p, inputs.targets);
    if (chosen.by_log_probs) return tk_loss(tk, tk_multiply(tk, of_target, of_target));

    tk_tensor loss = tk_scale(tk, blend(tk, of_target, tk_reduce(tk, log_p, -1, TK_MEAN), o.label_smoothing), -1);
    if (chosen.has_teacher) {
        const tk_tensor kl =
            divergence(tk, teachers_logits(tk, inputs, user), z, o.temperature > 0 ? o.temperature : 1);
        loss = blend(tk, kl, loss, o.target_share);
    }
    const tk_tensor log_sum = tk_apply(tk, tk_reduce(tk, tk_apply(tk, z, TK_EXP), -1, TK_SUM), TK_LOG);
    return tk_loss(tk, tk_add(tk, loss, tk_scale(tk, tk_multiply(tk, log_sum, log_sum), o.z_loss)));
}

static tk_model *new_teacher(tk_context *tk) {
    tk_gpt_desc gpt = tiny_family(TK_LLAMA, 1);
    gpt.width = 24;
    gpt.head = capped_teacher;
    gpt.frozen = true;
    return tk_gpt(tk, gpt);
}

/* Some weights are 0 and some negative. The second head has a target where the first has. */
static void train_with(tk_head_fn head, tk_context *tk, int64_t micro_batch, scenario_result *result) {
    const head_user user = {chosen.has_teacher ? new_teacher(tk) : NULL};
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.head = head;
    gpt.user = &user;
    tiny_rows rows;
    float weights[TKI_COUNT(rows.targets)];
    int32_t next[TKI_COUNT(rows.targets)];
    tk_batch batch = scenario_batch(&rows, micro_batch);
    for (int64_t i = 0; i < batch.samples * batch.length; i++) {
        weights[i] = (float)(i % 4) - 1;
        next[i] = rows.targets[i] == TK_IGNORE ? TK_IGNORE : (int32_t)(i % TINY_VOCAB);
    }
    const tk_batch_input input = {"next", .ids = next};
    batch.inputs = &input;
    batch.input_count = 1;
    if (chosen.has_weights) batch.weights = weights;
    scenario_train(tk_gpt(tk, gpt), batch, result);
}

static void with_options(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    train_with(by_options, tk, micro_batch, result);
}

static void with_general_ops(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    train_with(by_general_ops, tk, micro_batch, result);
}

TEST(the_heads_options_equal_general_ops_on_all_the_logits) {
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        chosen = cases[i];
        scenario_alone(with_general_ops, &want);
        scenario_alone(with_options, &got);
        scenario_compare(&got, &want, 1e-5, "options");
        CHECK((want.term > 0) == chosen.has_second_head);
    }
}

TEST(the_heads_options_are_alike_in_every_layout) {
    for (int i = 0; i < TKI_COUNT(cases); i++) {
        chosen = cases[i];
        scenario_in_every_layout(with_options);
    }
}

/* A weight of 2 on one target and 0 on the rest, among 10 targets, is a fifth of that target alone. */
TEST(a_weight_of_0_counts_in_the_mean_and_adds_nothing) {
    for (int weighted = 0; weighted < 2; weighted++) {
        tk_context *tk = tiny_open(TK_F32);
        tiny_rows rows;
        const float weights[10] = {[7] = 2};
        tk_batch batch = tiny_batch(&rows, 0, 2, 5);
        for (int i = 0; i < 10 && !weighted; i++)
            if (i != 7) rows.targets[i] = TK_IGNORE;
        if (weighted) batch.weights = weights;
        scenario_train(tk_gpt(tk, tiny_gpt(1)), batch, weighted ? &got : &want);
        CHECK(tk_close(tk) == 0);
    }
    want.loss /= 5;
    for (int64_t i = 0; i < want.gradients.count; i++) want.gradients.at[i] /= 5;
    scenario_compare(&got, &want, 1e-6, "weights");
}

/* ---- Log-probabilities for the host ---- */

static bool is_frozen;

/* The outputs are those of the targets, and then those of the samples. */
static void log_probs_of_batch(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tk_gpt_desc gpt = tiny_gpt(2);
    gpt.frozen = is_frozen;
    tk_model *model = tk_gpt(tk, gpt);
    tiny_rows rows;
    const tk_batch batch = scenario_batch(&rows, micro_batch);
    const int64_t targets = batch.samples * batch.length;
    result->outputs.count = targets + batch.samples;
    tk_log_probs(model, batch, result->outputs.at, NULL);
    tk_log_probs(model, batch, NULL, result->outputs.at + targets);
    tk_score score = {0};
    tk_evaluate(model, batch, &score);
    result->loss = score.loss_sum;
}

static void log_probs_from_logits(tk_context *tk, int64_t micro_batch, scenario_result *result) {
    tk_model *model = tk_gpt(tk, tiny_gpt(2));
    tiny_rows rows;
    const tk_batch batch = scenario_batch(&rows, micro_batch);
    float *of_samples = result->outputs.at + batch.samples * batch.length;
    result->outputs.count = batch.samples * batch.length + batch.samples;
    for (int64_t sample = 0; sample < batch.samples; sample++) {
        const tiny_values logits = tiny_logits(tk, model, rows.tokens + sample * batch.length, 1, rows.lengths[sample]);
        for (int64_t i = 0; i < rows.lengths[sample]; i++) {
            const int32_t target = rows.targets[sample * batch.length + i];
            if (target == TK_IGNORE) continue;
            double sum = 0;
            for (int id = 0; id < TINY_VOCAB; id++) sum += exp((double)logits.at[i * TINY_VOCAB + id]);
            const double log_prob = logits.at[i * TINY_VOCAB + target] - log(sum);
            result->outputs.at[sample * batch.length + i] = (float)log_prob;
            of_samples[sample] += (float)log_prob;
            result->loss -= log_prob;
        }
    }
}

TEST(log_probs_are_those_of_the_logits_in_every_layout) {
    is_frozen = false;
    scenario_alone(log_probs_from_logits, &want);
    scenario_alone(log_probs_of_batch, &got);
    scenario_compare(&got, &want, 1e-6, "log-probabilities");
    scenario_in_every_layout(log_probs_of_batch);
    is_frozen = true;
    scenario_in_every_layout(log_probs_of_batch);
}

/* ---- Memory and errors ---- */

/* All the logits of the teacher would be 8,192 x 65,536 x 4 bytes, which is 2 GiB. */
TEST(a_teachers_logits_and_capped_ones_exist_only_in_chunks) {
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .precision = TK_BF16, .ranks.count = 1});
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.vocab = 1 << 16;
    gpt.head = capped_teacher;
    const head_user user = {tk_gpt(tk, gpt)};
    chosen = (head_case){.options = {.cap = 30}, .has_teacher = true};
    gpt.head = by_options;
    gpt.user = &user;
    static const int32_t zeros[8192];
    tk_forward_backward(tk_gpt(tk, gpt), (tk_batch){zeros, zeros, .samples = 256, .length = 32});
    CHECK(tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).peak < (int64_t)400 << 20);
    CHECK(tk_close(tk) == 0);
}

TEST(what_a_head_cannot_do_is_refused) {
    tk_context *tk = tiny_open(TK_F32);
    tk_gpt_desc gpt = tiny_gpt(1);
    gpt.vocab = 12;
    const head_user user = {tk_gpt(tk, gpt)};
    gpt = tiny_gpt(1);
    gpt.head = by_options;
    gpt.user = &user;
    chosen = (head_case){.has_teacher = true};
    tk_gpt(tk, gpt);
    CHECK_ERROR(tk, "the teacher's logits are [1, 32, 12], but the student's are [1, 32, 11]");
    chosen = (head_case){.options = {.label_smoothing = 1.5}};
    tk_gpt(tk, gpt);
    CHECK_ERROR(tk, "label smoothing", "1.5");
    chosen = (head_case){.options = {.z_loss = 1}, .by_log_probs = true};
    tk_gpt(tk, gpt);
    CHECK_ERROR(tk, "log-probabilities take no");
    tk_call_frozen(tk, user.teacher, (tk_inputs){0});
    CHECK_ERROR(tk, "no model is running");
    tiny_rows rows;
    tk_batch batch = tiny_batch(&rows, 0, 1, 2);
    tk_forward_backward(new_teacher(tk), batch);
    CHECK_ERROR(tk, "the model is frozen");
    batch.weights = (const float[]){1, (float)tki_nan()};
    tk_forward_backward(user.teacher, batch);
    CHECK_ERROR(tk, "sample 0, position 1: the weight is not finite");
    CHECK(tk_close(tk) == 0);
}

static void distil_once(tk_context *tk) {
    chosen = (head_case){.has_teacher = true, .has_weights = true, .has_second_head = true};
    with_options(tk, 0, &got);
}

static void square_once(tk_context *tk) {
    chosen = (head_case){.by_log_probs = true, .has_weights = true};
    with_options(tk, 0, &got);
}

TEST(heads_survive_each_failed_allocation) {
    test_each_allocation((tk_context_desc){.threads = 1}, distil_once);
    test_each_allocation((tk_context_desc){.threads = 1}, square_once);
}
