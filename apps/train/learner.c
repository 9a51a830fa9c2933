/* Builds the model and its optimizer, and applies the flags that name parameters by pattern. */
#include "learner.h"

#include "examples/research/research.h"
#include "muon.h"
#include "report.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An item of a list of patterns, with its number if the list has them. */
typedef struct item {
    char text[256];
    double number;
} item;

/* Takes the next item off a list such as "a,b", or "a=1,b=2" if `numbered`. Returns false at its end. */
static bool next_item(const char **list, const char *flag_name, bool numbered, item *next) {
    if (!*list || !**list) return false;
    *list += strspn(*list, " ");
    const size_t length = strcspn(*list, ",");
    if (length >= sizeof next->text) usage_error("--%s: a pattern is longer than any name", flag_name);
    snprintf(next->text, sizeof next->text, "%.*s", (int)length, *list);
    *list += length;
    if (**list == ',') ++*list;
    trim_end(next->text);
    if (!numbered) return true;
    char *equals = strchr(next->text, '=');
    if (!equals || !parse_real(equals + 1, &next->number) || next->number < 0 || next->number > FLT_MAX)
        usage_error("--%s takes PATTERN=NUMBER items with finite numbers from 0 up, not \"%s\"", flag_name, next->text);
    *equals = '\0';
    trim_end(next->text);
    return true;
}

/* Makes a usage error of the library's complaint that a pattern matches nothing, with the names that there are. */
static void check_matched(learner l, const char *flag_name, const char *pattern) {
    if (tk_error_code(l.tk) != TK_ERROR_NO_MATCH) return;
    char names[1024] = "";
    const tk_params *params = tk_params_of(l.model);
    for (int64_t i = 0; tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        const size_t used = strlen(names);
        if (strncmp(param.name, "block.", 6) != 0 || strncmp(param.name, "block.0.", 8) == 0)
            snprintf(names + used, sizeof names - used, " %s", param.name);
    }
    const bool watching = strcmp(flag_name, "watch") == 0;
    usage_error("--%s: \"%s\" matches nothing. A pattern has to match a whole name, with * for any text. "
                "The parameters, with block.0 standing for each block, are:%s%s",
                flag_name, pattern, names, watching ? ". Activations have names such as block.0 and block.0.attn" : "");
}

int64_t trained_count(learner l) {
    const tk_params *params = tk_params_of(l.model);
    int64_t count = 0;
    for (int64_t i = 0; tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        if (!param.frozen) count += param.count;
    }
    return count;
}

/* Routers, adapters and a gMLP's mixing of positions are never in FP8. The first block stands for all. */
void note_layers_without_fp8(const options *o, learner l) {
    static const char first_block[] = "block.0.";
    const tk_params *params = tk_params_of(l.model);
    for (int64_t i = 0; o->fp8 && tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        if (param.shape.rank < 2 || strncmp(param.name, first_block, strlen(first_block)) != 0) continue;
        if (strstr(param.name, "router") || strstr(param.name, "lora_") || strstr(param.name, "spatial")) continue;
        if (tk_fp8_scales_of(params, param.name).weight == 0)
            notice("each layer's %s is not in FP8, as its widths are not multiples of 16",
                   param.name + strlen(first_block));
    }
}

static void freeze_parameters(const options *o, learner l) {
    item next;
    for (const char *list = o->freeze; next_item(&list, "freeze", false, &next);) {
        tk_freeze(tk_params_of(l.model), next.text);
        check_matched(l, "freeze", next.text);
    }
    if (tk_ok(l.tk) && !trained_count(l)) tk_fail(l.tk, "every parameter is frozen (see --freeze)");
}

static tk_optimizer *new_optimizer(const options *o, learner l, const tk_gpt_desc *gpt) {
    const tk_adam_desc adam = {.beta1 = o->beta1,
                               .beta2 = o->beta2,
                               .epsilon = o->adam_epsilon,
                               .weight_decay = o->weight_decay,
                               .l2 = !o->use_adamw};
    tk_params *params = tk_params_of(l.model);
    if (o->optimizer == OPTIMIZER_MUON) {
        tk_optimizer *muon = new_muon(o, params, adam, adam_rates_of(o, gpt));
        if (tk_error_code(l.tk) == TK_ERROR_NO_MATCH)
            usage_error("--optimizer muon has nothing to train, as --freeze covers all of the blocks' matrices");
        return muon;
    }
    tk_optimizer *optimizer = tk_adam(params, adam);
    if (o->optimizer == OPTIMIZER_ONEBIT_ADAM) use_onebit_adam(optimizer, adam, o->freeze_step);
    return optimizer;
}

static void add_optimizer(const options *o, learner *l, const tk_gpt_desc *gpt) {
    l->optimizer = new_optimizer(o, *l, gpt);
    item next;
    for (const char *list = o->lr_scales; next_item(&list, "lr_scales", true, &next);) {
        tk_set_lr_scale(l->optimizer, next.text, next.number);
        check_matched(*l, "lr_scales", next.text);
    }
    if (o->optimizer == OPTIMIZER_MUON) apply_adam_rates(l->optimizer, adam_rates_of(o, gpt));
    for (const char *list = o->weight_decays; next_item(&list, "weight_decays", true, &next);) {
        tk_set_weight_decay(l->optimizer, next.text, next.number);
        check_matched(*l, "weight_decays", next.text);
    }
}

/* Only a pipeline stage's own ranks see its activations, so the first rank of each stage prints. */
static void add_watches(const options *o, learner l) {
    const bool prints = tk_place_in(l.tk, TK_GROUP_TENSOR).rank == 0 && tk_place_in(l.tk, TK_GROUP_CONTEXT).rank == 0 &&
                        tk_place_in(l.tk, TK_GROUP_DATA).rank == 0;
    item next;
    for (const char *list = o->watch; next_item(&list, "watch", false, &next);) {
        tk_watch(l.model, next.text, prints ? report_array : NULL, l.tk);
        check_matched(l, "watch", next.text);
    }
    tk_watch_finite(l.model, o->check_finite);
}

learner make_learner(const options *o, tk_context *tk, tk_gpt_desc gpt) {
    learner l = {.tk = tk, .masks = make_masks(tk, &gpt)};
    l.model = tk_gpt(tk, gpt);
    if (tk_error_code(tk) == TK_ERROR_NO_MATCH) usage_error("%s (see --lora_layers and --lora_trained)", tk_error(tk));
    tk_set_recompute(l.model, recompute_of(o));
    tk_set_scaler(tk_params_of(l.model), scaler_of(o));
    if (o->fp8) {
        const tk_fp8 fp8 = {(int)o->fp8_amax_history_len, o->fp8_amax_compute_algo == AMAX_MOST_RECENT};
        tk_set_fp8(tk_params_of(l.model), fp8);
    }
    freeze_parameters(o, l);
    add_optimizer(o, &l, &gpt);
    add_watches(o, l);
    return l;
}

void close_learner(learner l) { free(l.masks); }

tk_step_result update(const options *o, learner l, double lr) {
    return tk_step(l.optimizer, (tk_step_desc){.lr = lr, .clip = o->grad_clip, .norm_p = o->grad_norm_type});
}
