/* Settles the options before any rank starts. A flag's value comes from the first of these that has one: the command
 * line, the configuration files, the environment, the checkpoint, the defaults of the job, and the table. */
#define _XOPEN_SOURCE 700
#include "options.h"

#include "apps/cli/gpu.h"
#include "data.h"
#include "destination.h"
#include "inherit.h"
#include "layout.h"
#include "muon.h"
#include "neox.h"
#include "pretrained.h"
#include "sagemaker.h"
#include "settings.h"
#include "start.h"
#include "table.h"
#include "transformers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define GIVEN(name) flag_given(o->table, &o->name)

/* A dry run plans for the device that was named, whether or not it is here. */
static void derive_device(options *o) {
    if (o->device == DEVICE_CPU || (o->device == DEVICE_CUDA && o->dry_run)) return;
    o->backend = choose_gpu((gpu_request){.required = o->device == DEVICE_CUDA,
                                          .gpu = (int)o->gpu,
                                          .local_rank = o->world.local_rank,
                                          .ranks = o->threaded ? o->world.size : 1});
    o->device = o->backend ? DEVICE_CUDA : DEVICE_CPU;
}

/* The precision that the switches --bf16 and --fp16 ask for. */
static int switched_precision(const options *o) {
    if (o->bf16) return PRECISION_BF16;
    return o->fp16 ? PRECISION_FP16 : PRECISION_AUTO;
}

/* A run that goes on keeps its precision, whatever this machine would choose. That includes a command that is only run
 * again, which would otherwise not know its own checkpoints. */
static int automatic_precision(const options *o) {
    if (o->fp8) return PRECISION_BF16;
    const bool refuses_bf16 = GIVEN(bf16) && !o->bf16;
    const char *saved = o->start.weights_alone ? NULL : saved_setting(o, "precision");
    if (saved && strcmp(saved, "fp32") == 0) return PRECISION_FP32;
    if (saved && strcmp(saved, "bf16") == 0 && !refuses_bf16) return PRECISION_BF16;
    if (o->device == DEVICE_CUDA) return PRECISION_BF16;
    /* Fine-tuning takes steps far below the spacing of bf16 weights, so a short run would learn much less. Adapters
     * start from zero, and do not have that problem. */
    const bool tunes_weights = is_fine_tuning(o) && !o->lora_rank;
    if (refuses_bf16 || tunes_weights) return PRECISION_FP32;
    return tk_fastest_cpu_precision(o->isa) == TK_BF16 ? PRECISION_BF16 : PRECISION_FP32;
}

static void derive_precision(options *o) {
    if (o->precision == PRECISION_FP8) {
        if (GIVEN(fp8) && !o->fp8) usage_error("--precision fp8 contradicts --fp8 0");
        o->fp8 = true;
        o->precision = PRECISION_BF16;
    }
    if (!o->fp8 && (GIVEN(fp8_amax_history_len) || GIVEN(fp8_amax_compute_algo)))
        notice("--fp8_amax_history_len and --fp8_amax_compute_algo have no effect without --fp8 1");
    const int switched = switched_precision(o);
    if (o->precision == PRECISION_AUTO) o->precision = switched;
    if ((o->bf16 && o->fp16) || (switched != PRECISION_AUTO && switched != o->precision))
        usage_error("--precision, --bf16 and --fp16 contradict each other");
    if (o->precision == PRECISION_AUTO) o->precision = automatic_precision(o);
    if (o->precision == PRECISION_FP16 && o->loss_scale == 0 && o->min_loss_scale > o->initial_loss_scale)
        usage_error("--min_loss_scale %g is above --initial_loss_scale %g", o->min_loss_scale, o->initial_loss_scale);
}

static void refuse_contradictions(const options *o) {
    if (o->data_type == DATA_BERT)
        usage_error("the trainer has no --data_type bert: the masked language model is examples/research/masked_lm.c, "
                    "which build/research --idea masked_lm trains");
    if (o->optimizer == OPTIMIZER_ONEBIT_ADAM && !o->use_adamw)
        usage_error("1-bit Adam always decays as AdamW does, which contradicts --use_adamw 0");

    const bool only_evaluates = o->max_steps == 0 && (o->test_dir || o->multiple_choice_file || o->sample_tokens);
    if (!o->training_dir && !o->use_synthetic_data && !o->dry_run && !only_evaluates)
        usage_error("there is no data: give --training_dir PATH or --use_synthetic_data 1; see --help for examples, "
                    "and --help data");
    if (flag_typed(o->table, &o->warmup) && GIVEN(warmup_steps))
        usage_error("--warmup and --warmup_steps contradict each other");
    if (GIVEN(lr_decay_iters) && flag_typed(o->table, &o->lr_decay_fraction))
        usage_error("--lr_decay_iters and --lr_decay_fraction contradict each other");
    if (o->resid_pdrop == 1 || o->embd_pdrop == 1 || o->attn_pdrop == 1 || o->lora_dropout == 1)
        usage_error("a dropout must be below 1");
    if (o->beta1 == 1 || o->beta2 == 1) usage_error("--beta1 and --beta2 must be below 1");
    const char *problem = tk_schedule_problem(schedule_of(o, 1));
    if (problem) usage_error("%s; see --lr, --min_lr, --lr_decay_style and --lr_compat in --help schedule", problem);
}

static bool is_wsd(tk_decay_style style) {
    return style == TK_WSD_COSINE || style == TK_WSD_LINEAR || style == TK_WSD_SQRT;
}

static void note_flags_without_effect(const options *o) {
    const tk_decay_style style = (tk_decay_style)o->lr_decay_style;
    if (o->optimizer != OPTIMIZER_ONEBIT_ADAM && GIVEN(freeze_step))
        notice("--freeze_step has no effect without --optimizer onebit_adam");
    if (o->training_dir && o->use_synthetic_data) notice("--training_dir has no effect with --use_synthetic_data 1");
    if (!o->ci && (GIVEN(time_to_train) || GIVEN(throughput) || GIVEN(loss)))
        notice("--time_to_train, --throughput and --loss have no effect without --ci 1");
    if (GIVEN(max_steps) && flag_typed(o->table, &o->epochs))
        notice("--epochs has no effect with --max_steps; --limit_train_batches shortens each epoch");
    if (o->limit_train_batches && (GIVEN(max_steps) || !GIVEN(epochs)))
        notice("--limit_train_batches has no effect unless --epochs sets the run's length");
    if (o->validation_freq && !o->test_dir && !o->multiple_choice_file)
        notice("--validation_freq has no effect without --test_dir or --split");
    if (o->multiple_choice_scores && !o->multiple_choice_file)
        notice("--multiple_choice_scores has no effect without --multiple_choice_file");
    if (o->plateau > 0 && style != TK_PLATEAU && !is_wsd(style)) notice("--plateau has no effect on this decay style");
    if (o->min_lr > 0 && o->lr_compat == TK_LR_TRANSFORMERS && style != TK_POLYNOMIAL && !is_wsd(style))
        notice("--min_lr has no effect on this schedule of transformers");
}

bool is_fine_tuning(const options *o) { return o->hf_pretrained_model_name_or_dir || o->start.weights_alone; }

/* The rate and the length that suit a new model would wreck one that is trained already. */
static void offer_fine_tuning_defaults(options *o) {
    const char *const origin = "the default for a pretrained model";
    offer_flag(o->table, "lr", o->lora_rank ? "2e-4" : "2e-5", origin);
    if (!GIVEN(max_steps) && !o->use_synthetic_data) offer_flag(o->table, "epochs", "3", origin);
}

/* Both words name one optimizer, so a run that began with one goes on with the other. */
static void read_adamw_as_adam(options *o) {
    if (o->optimizer != OPTIMIZER_ADAMW) return;
    if (!o->use_adamw) usage_error("--optimizer adamw and --use_adamw 0 contradict each other");
    o->optimizer = OPTIMIZER_ADAM;
}

options *read_options(int argc, char **argv) {
    options *o = parse_options(argc, argv);
    apply_sagemaker_flags(o);
    if (o->config.count) apply_neox_config(o);
    if (!GIVEN(print_config)) o->print_config = o->config.count;
    read_adamw_as_adam(o);
    apply_sagemaker_channels(o);
    o->named_base = o->hf_pretrained_model_name_or_dir;
    find_start(o);
    inherit_flags(o);
    find_pretrained(o);
    apply_transformers_flags(o);
    if (is_fine_tuning(o)) offer_fine_tuning_defaults(o);
    settle_muon_flags(o);
    derive_destination(o);
    derive_layout(o);
    if (!GIVEN(activation_checkpointing))
        o->activation_checkpointing = GIVEN(recompute_method) || GIVEN(recompute_num_layers);
    derive_data(o);
    refuse_contradictions(o);
    check_best_flags(o);
    note_flags_without_effect(o);
    derive_device(o);
    derive_precision(o);
    if (o->device == DEVICE_CUDA && (GIVEN(threads) || GIVEN(isa)))
        notice("--threads and --isa have no effect on a GPU");
    if (o->device == DEVICE_CPU && (o->offload_activations || o->layout.offload_optimizer) && !o->dry_run)
        notice("offloading saves nothing on the CPU");
    if (o->device == DEVICE_CPU && (GIVEN(gpu) || o->tf32)) notice("--gpu and --tf32 have no effect on the CPU");
    o->settings = settings_of(o);
    return o;
}

double least_state_bytes(const options *o) { return o->optimizer == OPTIMIZER_MUON ? 4 : 8; }

tk_context_desc context_of(const options *o) {
    static const tk_type types[] = {[PRECISION_FP32] = TK_F32, [PRECISION_BF16] = TK_BF16, [PRECISION_FP16] = TK_F16};
    return (tk_context_desc){.seed = (uint64_t)o->seed,
                             .precision = types[o->precision],
                             .threads = (int)o->threads,
                             .isa = o->isa,
                             .backend = o->backend,
                             .device = o->backend ? (int)o->gpu : 0,
                             .tf32 = o->tf32,
                             .ranks = {.count = o->threaded ? o->world.size : 0,
                                       .folder = o->rendezvous_dir ? o->rendezvous_dir : ".trainkit",
                                       .timeout = o->distributed_timeout},
                             .layout = o->layout};
}

tk_scaler scaler_of(const options *o) {
    const bool scaled = o->precision == PRECISION_FP16;
    tk_scaler scaler = tk_static_scaler(scaled ? o->loss_scale : 1);
    if (scaled && o->loss_scale == 0)
        scaler = (tk_scaler){.scale = o->initial_loss_scale,
                             .window = o->loss_scale_window,
                             .min_scale = o->min_loss_scale,
                             .hysteresis = o->hysteresis,
                             .consecutive = o->consecutive_hysteresis};
    scaler.patience = o->max_overflows;
    return scaler;
}

tk_recompute recompute_of(const options *o) {
    const int layers = (int)o->recompute_num_layers;
    if (!o->activation_checkpointing) return (tk_recompute){0};
    return o->recompute_method == RECOMPUTE_BLOCK ? (tk_recompute){.group = 1, .first = layers}
                                                  : (tk_recompute){.group = layers};
}

int64_t steps_of(const options *o, int64_t samples, tk_progress done) {
    if (GIVEN(max_steps) || !GIVEN(epochs)) return o->max_steps;
    return (int64_t)fmin(MOST_COUNT, (double)tk_steps_for(o->batching, samples, o->epochs, o->train_limit, done));
}

tk_schedule schedule_of(const options *o, int64_t steps) {
    const int64_t share_of_run = (int64_t)fmax(1, floor((double)steps * o->lr_decay_fraction));
    const int64_t end = o->lr_decay_iters ? o->lr_decay_iters : share_of_run;
    const double warmup = GIVEN(warmup_steps) ? (double)o->warmup_steps : o->warmup * (double)end;
    const double hold = GIVEN(plateau) ? o->plateau * (double)end : default_plateau(o, (double)end, warmup);
    /* transformers turns a share into whole steps by rounding up */
    return (tk_schedule){.style = (tk_decay_style)o->lr_decay_style,
                         .peak = o->lr,
                         .minimum = o->min_lr,
                         .warmup = o->lr_compat == TK_LR_TRANSFORMERS ? ceil(warmup) : warmup,
                         .steps = end,
                         .formulas = (tk_formulas)o->lr_compat,
                         .hold = hold,
                         .power = o->lr_power};
}
