/* The arithmetic behind the figures of speed: the time of each phase, and the FLOPs of a sample. */
#define _POSIX_C_SOURCE 200809L
#include "speed.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

const char *const phase_names[PHASES] = {"data", "forward_backward", "update", "validation", "checkpoint"};

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

tk_work add_work(tk_work work, tk_work more, int64_t times) {
    work.flops += more.flops * (double)times;
    work.calls += more.calls * (double)times;
    work.traffic += more.traffic * (double)times;
    for (int kind = 0; kind <= TK_SEND; kind++) {
        const double bytes = (double)work.bytes[kind] + (double)more.bytes[kind] * (double)times;
        work.bytes[kind] = bytes > 1e18 ? (int64_t)1e18 : work.bytes[kind] + more.bytes[kind] * times;
    }
    return work;
}

void end_phase(const options *o, tk_context *tk, timers *t, phase p, double *since) {
    if (o->timers) tk_wait(tk);
    const double now = seconds_now();
    t->spent[p] += now - *since;
    *since = now;
}

/* The least of some numbers is minus the largest of their negatives, so one exchange gives both. */
void range_over_ranks(tk_context *tk, timers own, timers *least, timers *most) {
    double both[2][PHASES];
    for (int p = 0; p < PHASES; p++) {
        both[0][p] = -own.spent[p];
        both[1][p] = own.spent[p];
    }
    tk_largest_over(tk, TK_GROUP_WORLD, (double *)both, sizeof both / sizeof(double));
    for (int p = 0; p < PHASES; p++) {
        least->spent[p] = -both[0][p];
        most->spent[p] = both[1][p];
    }
}

/* The FLOPs for each multiply-add of a weight's product: 2 in the forward pass, and in the backward pass 2 for the
 * weight's gradient and 2 for the input's, where those are needed. */
static double flops_per_multiply(bool is_trained, bool input_needs_gradient) {
    double flops = 2;
    if (is_trained) flops += 2;
    if (input_needs_gradient) flops += 2;
    return flops;
}

/* The parameters come in the order of the forward pass, and their names tell which products each is part of. */
flop_rule flop_rule_of(const options *o, learner l, tk_gpt_desc gpt) {
    const int64_t channels = gpt.head_size ? gpt.head_size * gpt.heads : gpt.width;
    const tk_params *params = tk_params_of(l.model);
    flop_rule rule = {.window = gpt.window};
    bool backward_reaches = false; /* Some earlier parameter is trained. */
    for (int64_t i = 0; tk_param_at(params, i).name; i++) {
        const tk_param_info param = tk_param_at(params, i);
        const bool is_token_table = strcmp(param.name, "tokens.weight") == 0; /* If tied, it is also the head. */
        const bool only_looked_up = strcmp(param.name, "positions.weight") == 0 || (is_token_table && !gpt.tied);
        const double each = flops_per_multiply(!param.frozen, backward_reaches || is_token_table);
        /* Attention is two products forward and four backward, for each channel of each pair of positions. */
        const double attention_each = backward_reaches ? 12 : 4;
        if (strstr(param.name, ".spatial.")) { /* A gMLP mixes positions over channels 4 times as wide as the model. */
            if (strstr(param.name, ".weight")) rule.per_pair += each * 4 * (double)gpt.width;
        } else if (param.shape.rank > 1 && !only_looked_up) {
            const bool is_experts = param.shape.rank == 3;
            const double share = is_experts ? (double)gpt.mixture.active / (double)gpt.mixture.experts : 1;
            rule.per_token += each * share * (double)param.count;
        }
        if (strstr(param.name, ".attn_out.weight")) rule.per_pair += attention_each * (double)o->gmlp_attn_dim;
        if (strstr(param.name, ".out.weight")) {
            const int64_t layer = strtol(param.name + strlen("block."), NULL, 10);
            double *per_pair = tk_has_layer(&gpt.full_layers, layer) ? &rule.per_pair : &rule.per_pair_in_window;
            *per_pair += attention_each * (double)channels * seen_share(l.tk, &gpt, o->longest_sample, layer);
        }
        if (!param.frozen) backward_reaches = true;
    }
    return rule;
}

double flops_of(flop_rule rule, int64_t length) {
    const double tokens = (double)length;
    const double seen = rule.window && rule.window < length ? (double)rule.window : tokens;
    const double pairs = tokens * (tokens + 1) / 2;
    const double pairs_in_window = tokens * seen - seen * (seen - 1) / 2;
    return rule.per_token * tokens + rule.per_pair * pairs + rule.per_pair_in_window * pairs_in_window;
}

double peak_flops(const options *o, tk_context *tk) {
    /* NVIDIA's dense TFLOP/s in 16 bits. The first whose name the GPU has counts. */
    static const struct {
        const char *name;
        double tflops;
    } gpus[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835}, {"H100", 989}, {"H200", 989}, {"A100", 312}};
    const int devices = o->backend ? o->world.size : o->world.size / o->world.local_size;
    if (o->peak_tflops > 0) return o->peak_tflops * 1e12 * devices;
    if (!o->backend) return tk_measure_peak(tk) * o->world.size;
    for (size_t i = 0; i < sizeof gpus / sizeof *gpus && o->precision != PRECISION_FP32; i++)
        if (strstr(tk_device_name(tk), gpus[i].name) && !strstr(tk_device_name(tk), "MIG"))
            return gpus[i].tflops * 1e12 * devices;
    return 0;
}
