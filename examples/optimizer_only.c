/* AdamW, a schedule and clipping on buffers of your own, with no model and no tape. It fits y = w . x + b, with
 * gradients that are written out by hand. Given a folder, it saves checkpoints there and goes on from the latest.
 *     cc -O2 -I. -DTRAINKIT_IMPLEMENTATION examples/optimizer_only.c -o optimizer_only -lm -pthread
 *     ./optimizer_only [FOLDER]
 * The macro compiles the library into this file. */
#include "trainkit.h"

#include <math.h>
#include <stdio.h>

enum { FEATURES = 3, POINTS = 32, STEPS = 600 };

/* The parameters, each with its gradient. tk_step updates the first and zeroes the second. */
static float w[FEATURES], dw[FEATURES];
static float b, db;

/* Returns the mean squared error against y = 2 x0 - 3 x1 + 0.5 x2 + 1, and adds its gradient to dw and db. */
static double forward_backward(void) {
    double loss = 0;
    for (int point = 0; point < POINTS; point++) {
        const double x[FEATURES] = {sin(point), cos(2 * point), sin(3 * point + 1)};
        const double y = 2 * x[0] - 3 * x[1] + 0.5 * x[2] + 1;
        double error = b - y;
        for (int i = 0; i < FEATURES; i++) error += w[i] * x[i];
        for (int i = 0; i < FEATURES; i++) dw[i] += (float)(2 * error * x[i] / POINTS);
        db += (float)(2 * error / POINTS);
        loss += error * error / POINTS;
    }
    return loss;
}

int main(int argc, char **argv) {
    tk_context *tk = tk_open((tk_context_desc){.threads = 1});
    const tk_segment segments[] = {
        {.name = "w", .weights = w, .gradients = dw, .count = FEATURES},
        {.name = "b", .weights = &b, .gradients = &db, .count = 1, .role = TK_ROLE_BIAS}, /* so it is not decayed */
    };
    tk_optimizer *adamw = tk_adam(tk_params_wrap(tk, segments, 2), tk_adamw_defaults());
    tk_set_lr_scale(adamw, "b", 0.5); /* the bias learns at half the rate */
    const tk_schedule schedule = {.style = TK_COSINE, .peak = 0.05, .warmup = 20, .steps = STEPS};

    /* A checkpoint holds w and b, Adam's moments and its count of updates. */
    tk_run run = {.optimizer = adamw};
    tk_saver *saver = NULL;
    if (argc > 1) {
        saver = tk_saver_open(tk, (tk_saver_desc){.folder = argv[1], .keep = 2});
        run.step = tk_resume(tk_checkpoint_open(tk, argv[1]), run); /* 0 if there is none yet */
    }

    while (run.step < STEPS && tk_ok(tk)) {
        const double loss = forward_backward();
        const double lr = tk_lr(schedule, tk_updates(adamw));
        const tk_step_result result = tk_step(adamw, (tk_step_desc){.lr = lr, .clip = 1});
        run.step++;
        if (run.step % 100 == 0) {
            printf("step %d loss %.6f gradient norm %.4f\n", (int)run.step, loss, result.gradients.norm);
            tk_save(saver, run); /* With no saver it does nothing. */
        }
    }
    printf("y = %.2f x0 %+.2f x1 %+.2f x2 %+.2f\n", w[0], w[1], w[2], b);
    if (tk_ok(tk) && forward_backward() > 1e-3) tk_fail(tk, "the fit did not converge");
    if (!tk_ok(tk)) fprintf(stderr, "%s\n", tk_error(tk));
    return tk_close(tk);
}
