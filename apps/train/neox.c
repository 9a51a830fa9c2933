/* Turns the keys of GPT-NeoX's configuration files into flags. Each key that is followed is taken by one of the apply
 * functions, and neox_keys.c checks that the others change no result. */
#define _POSIX_C_SOURCE 200809L
#include "neox.h"

#include "attention_config.h"
#include "data.h"
#include "entries.h"
#include "hostfile.h"
#include "neox_keys.h"
#include "paths.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct config {
    options *o;
    entries all;
} config;

/* Whether the flag was on the command line. */
#define TYPED(name) flag_typed(c->o->table, &c->o->name)

/* Keys that are a flag by another name, with GPT-NeoX's default where it is not the flag's. */
static const struct {
    const char *key, *flag, *standard;
} plain_keys[] = {
    {"num_layers", "num_layers", NULL},
    {"hidden_size", "hidden_width", NULL},
    {"num_attention_heads", "num_heads", NULL},
    {"num_kv_heads", "num_key_value_heads", NULL},
    {"sliding_window_width", "sliding_window", NULL},
    {"sparsity_config.block", "sparsity_block", NULL},
    {"sparsity_config.num_local_blocks", "num_local_blocks", NULL},
    {"sparsity_config.num_sliding_window_blocks", "num_sliding_window_blocks", NULL},
    {"sparsity_config.num_global_blocks", "num_global_blocks", NULL},
    {"sparsity_config.num_random_blocks", "num_random_blocks", NULL},
    {"sparsity_config.different_layout_per_head", "different_layout_per_head", NULL},
    {"sparsity_config.local_window_blocks", "local_window_blocks", NULL},
    {"sparsity_config.global_block_end_indices", "global_block_end_indices", NULL},
    {"gmlp_attn_dim", "gmlp_attn_dim", NULL},
    {"gpt_j_residual", "parallel_residual", "0"},
    {"use_bias_in_attn_linear", "attention_bias", "1"},
    {"use_bias_in_mlp", "mlp_bias", "1"},
    {"hidden_dropout", "resid_pdrop", NULL},
    {"hidden_dropout", "embd_pdrop", NULL},
    {"attention_dropout", "attn_pdrop", NULL},
    {"init_method_std", "initializer_range", NULL},
    {"init_method", "init_method", "normal"},
    {"output_layer_init_method", "output_layer_init_method", "scaled_normal"},
    {"make_vocab_size_divisible_by", "make_vocab_size_divisible_by", NULL},
    {"seed", "seed", "1234"},
    {"optimizer.params.lr", "lr", NULL},
    {"optimizer.params.eps", "adam_epsilon", NULL},
    {"min_lr", "min_lr", NULL},
    {"lr_decay_style", "lr_decay_style", "linear"},
    {"lr_decay_iters", "lr_decay_iters", NULL},
    {"warmup", "warmup", "0.01"},
    {"weight_decay", "weight_decay", NULL},
    {"gradient_clipping", "grad_clip", NULL},
    {"clip_grad", "grad_clip", NULL},
    {"fp16.loss_scale", "loss_scale", NULL},
    {"fp16.loss_scale_window", "loss_scale_window", NULL},
    {"fp16.hysteresis", "hysteresis", NULL},
    {"fp16.consecutive_hysteresis", "consecutive_hysteresis", NULL},
    {"fp16.min_loss_scale", "min_loss_scale", NULL},
    {"model_parallel_size", "tensor_parallel_degree", NULL},
    {"sequence_parallel", "sequence_parallel", NULL},
    {"checkpoint_activations", "activation_checkpointing", "0"},
    {"checkpoint_in_cpu", "offload_activations", NULL},
    {"checkpoint_num_layers", "recompute_num_layers", NULL},
    {"save", "checkpoint_dir", NULL},
    {"checkpoint_factor", "checkpoint_freq", NULL},
    {"save_interval", "checkpoint_freq", NULL},
    {"extra_save_iters", "extra_save_iters", NULL},
    {"keep_last_n_checkpoints", "num_kept_checkpoints", "0"},
    {"finetune", "finetune", NULL},
    {"log_interval", "logging_freq", "100"},
    {"tensorboard_dir", "tensorboard_dir", NULL},
    {"wall_clock_breakdown", "timers", NULL},
    {"peak_theoretical_tflops", "peak_tflops", NULL},
};

/* These three take a key, and return its value or else `standard`. */
static const char *text_at(const config *c, const char *key, const char *standard) {
    const entry *e = take(c->all, key);
    return e && *e->value ? e->value : standard;
}

static double number_at(const config *c, const char *key, double standard) {
    const entry *e = take(c->all, key);
    if (e && (!parse_real(e->value, &standard) || fabs(standard) > 1e12))
        usage_error("%s takes a number, not \"%s\"", e->origin, e->value);
    return standard;
}

static bool switch_at(const config *c, const char *key, bool standard) {
    const entry *e = take(c->all, key);
    if (e && !parse_switch(e->value, &standard)) usage_error("%s takes true or false, not \"%s\"", e->origin, e->value);
    return standard;
}

/* Offers the flag a value that follows from the key, whether or not that is in the files. */
static void offer(const config *c, const char *flag_name, const char *key, const char *value) {
    const entry *e = take(c->all, key);
    if (value) offer_flag(c->o->table, flag_name, value, e ? e->origin : formatted("GPT-NeoX's default %s", key));
}

/* Offers the flag the key's own value. */
static void pass_on(const config *c, const char *flag_name, const char *key, const char *standard) {
    offer(c, flag_name, key, text_at(c, key, standard));
}

_Noreturn static void unsupported(const entry *e) { usage_error("%s: %s is not supported", e->origin, e->value); }

/* The word's place among the choices. The first is the default. */
static int choice_at(const config *c, const char *key, const char *choices) {
    const entry *e = take(c->all, key);
    const int place = e ? place_of_word(choices, e->value) : 0;
    if (e && place < 0) usage_error("%s: %s is not supported; these are: %s", e->origin, e->value, choices);
    return place;
}

static void require(const config *c, const char *key, bool typed) {
    if (!typed && !take(c->all, key)) usage_error("the configuration lacks %s", key);
}

/* Plain attention needs no flag, so it suits a --num_layers that is not the files'. */
static void apply_attention(const config *c) {
    const entry *e = take(c->all, "attention_config");
    const entry *globals = take(c->all, "sparsity_config.global_block_indices");
    if (globals) offer(c, "global_block_indices", globals->key, *globals->value ? globals->value : "none");
    for (const entry *key = c->all.list; key < c->all.list + c->all.count; key++)
        if (key != globals && !*key->value && fnmatch("sparsity_config.*", key->key, 0) == 0)
            usage_error("%s is empty", key->origin);
    if (e) {
        const layer_kinds kinds =
            read_layer_kinds(e->value, (int64_t)number_at(c, "num_layers", (double)c->o->num_layers), e->origin);
        if (!is_standard(&kinds) || kinds.discarded) offer(c, "attention_config", e->key, e->value);
    }
    if (!c->o->attention_config) return;
    const layer_kinds kinds =
        read_layer_kinds(c->o->attention_config, c->o->num_layers, flag_label(c->o->table, &c->o->attention_config));
    if (has_gmlp(&kinds) && switch_at(c, "partition_activations", false))
        usage_error("%s is not for gmlp and amlp layers", take(c->all, "partition_activations")->origin);
}

/* Returns whether the MLP is gated. */
static bool apply_mlp(const config *c) {
    static const struct {
        const char *word; /* of --activation */
        bool gated;
    } activations[] = {{"gelu", false}, {"relu", false}, {"silu", false}, {"silu", false},
                       {"geglu", true}, {"reglu", true}, {"swiglu", true}};
    const int activation = choice_at(c, "activation", "gelu|relu|swish|silu|geglu|reglu|swiglu");
    offer(c, "activation", "activation", activations[activation].word);
    const bool gated = activations[activation].gated;
    if (take(c->all, "intermediate_size") && take(c->all, "expansion_factor"))
        usage_error("intermediate_size and expansion_factor contradict each other");
    const double multiple = fmax(1, number_at(c, "mlp_multiple_of", 1));
    double hidden =
        number_at(c, "intermediate_size", trunc(number_at(c, "expansion_factor", 4) * (double)c->o->hidden_width));
    if (gated) hidden = trunc(trunc(hidden * 2 / 3) / 2); /* Each of its halves gets a third. */
    offer(c, "intermediate_size", "intermediate_size", formatted("%.0f", ceil(hidden / multiple) * multiple));
    return gated;
}

/* With every option set, the family decides only what the model is exported as. */
static const char *family_to_export(const options *o, bool learns_positions, bool is_like_llama) {
    if (learns_positions) return "gpt2";
    if (!is_like_llama) return "gpt_neox";
    return o->sliding_window ? "mistral" : "llama_v2";
}

static void apply_model(const config *c) {
    enum { LEARNED, ROTARY };
    enum { LAYERNORM, RMSNORM };
    require(c, "num_layers", TYPED(num_layers));
    require(c, "hidden_size", TYPED(hidden_width));
    require(c, "num_attention_heads", TYPED(num_heads));
    require(c, "max_position_embeddings", TYPED(max_context_width));
    const int positions = choice_at(c, "pos_emb", "learned|rotary|none");
    const bool rms = choice_at(c, "norm", "layernorm|rmsnorm") == RMSNORM;
    const double most = number_at(c, "max_position_embeddings", INT32_MAX);
    const double length = number_at(c, "seq_length", most);
    if (length > most) usage_error("seq_length, %.0f, is above max_position_embeddings, %.0f", length, most);
    if (length < most && positions == LEARNED) notice("only the %.0f positions of seq_length are learned", length);
    offer(c, "max_context_width", "seq_length", formatted("%.15g", length));
    pass_on(c, "pos_emb", "pos_emb", "learned");
    if (c->o->pos_emb == ROTARY) {
        pass_on(c, "rotary_pct", "rotary_pct", "1");
        pass_on(c, "rotary_emb_base", "rotary_emb_base", "10000");
    }
    pass_on(c, "norm", "norm", "layernorm");
    pass_on(c, "norm_epsilon", rms ? "rms_norm_epsilon" : "layernorm_epsilon", rms ? "1e-8" : "1e-5");
    if (!switch_at(c, "use_bias_in_norms", true) && !rms) unsupported(take(c->all, "use_bias_in_norms"));
    offer(c, "tie_word_embeddings", "no_weight_tying", switch_at(c, "no_weight_tying", false) ? "0" : "1");
    const bool gated = apply_mlp(c);
    apply_attention(c);
    const char *family = family_to_export(c->o, positions == LEARNED, rms && gated);
    if (!c->o->hf_pretrained_model_name_or_dir) offer(c, "model_type", "family", family);
}

/* 1-bit Adam brings DeepSpeed's WarmupDecayLR, which has to be offered before the files' own schedule. */
static void apply_optimizer_type(const config *c) {
    enum { CPU_TORCH_ADAM = 3, ONEBIT_ADAM };
    const char *const key = "optimizer.type";
    const int type = choice_at(c, key, "adam|adamw|cpu_adam|cpu_torch_adam|onebitadam");
    if (type == ONEBIT_ADAM) offer(c, "optimizer", key, "onebit_adam");
    if (c->o->optimizer != OPTIMIZER_ONEBIT_ADAM) {
        offer(c, "use_adamw", key, type == CPU_TORCH_ADAM ? "0" : "1"); /* the others decay as AdamW does */
        return;
    }
    pass_on(c, "freeze_step", "optimizer.params.freeze_step", NULL);
    offer(c, "lr_compat", key, "deepspeed");
    if (c->o->lr_compat != TK_LR_DEEPSPEED) return;
    offer(c, "lr_decay_style", key, "linear");
    offer(c, "min_lr", key, "0");
    if (strcmp(text_at(c, "lr_decay_style", "linear"), "linear") != 0 || number_at(c, "min_lr", 0) != 0)
        notice("lr_decay_style and min_lr have no effect with OneBitAdam, whose rate falls to 0 in a line");
}

/* As in GPT-NeoX, lr_decay_iters comes first, and 1-bit Adam's schedule has no such share. */
static void apply_decay_fraction(const config *c) {
    const entry *e = take(c->all, "lr_decay_fraction");
    if (!e) return;
    if (number_at(c, e->key, 1) <= 0) usage_error("%s has to be above 0, not %s", e->origin, e->value);
    const options *o = c->o;
    if (o->lr_decay_iters || o->optimizer == OPTIMIZER_ONEBIT_ADAM) {
        notice("lr_decay_fraction has no effect with %s", o->lr_decay_iters ? "lr_decay_iters" : "OneBitAdam");
    } else {
        offer(c, "lr_decay_fraction", e->key, e->value);
    }
}

static void apply_optimizer(const config *c) {
    const char *betas = text_at(c, "optimizer.params.betas", "0.9,0.999");
    const char *comma = strchr(betas, ',');
    offer(c, "beta1", "optimizer.params.betas", formatted("%.*s", (int)strcspn(betas, ","), betas));
    offer(c, "beta2", "optimizer.params.betas", comma ? comma + 1 : "");
    const bool by_steps = take(c->all, "train_iters");
    const bool by_epochs = take(c->all, "train_epochs");
    if (by_steps && by_epochs) usage_error("train_iters and train_epochs contradict each other");
    if (!c->o->dry_run) require(c, "train_iters", by_epochs || TYPED(epochs) || TYPED(max_steps));
    if (!TYPED(epochs)) pass_on(c, "max_steps", "train_iters", NULL);
    pass_on(c, "epochs", "train_epochs", NULL);
    const options *o = c->o; /* WarmupDecayLR's warm-up is a share of the run, and not of the decay */
    if (o->optimizer == OPTIMIZER_ONEBIT_ADAM && o->lr_compat == TK_LR_DEEPSPEED && o->lr_decay_iters &&
        !TYPED(warmup) && flag_given(o->table, &o->max_steps))
        offer(c, "warmup_steps", "warmup", formatted("%.0f", trunc((double)o->max_steps * o->warmup)));
}

static void apply_precision(const config *c) {
    enum { UNSAID, FP32, FP16, BF16 };
    static const char *const words = "|fp32|fp16|bfloat16";
    static const char *const flags[] = {"fp32", "fp32", "fp16", "bf16"};
    const int named = choice_at(c, "precision", words);
    const int type = choice_at(c, "fp16.type", words);
    const bool fp16 = switch_at(c, "fp16.enabled", false);
    const bool bf16 = switch_at(c, "deepspeed_extra_args.bf16.enabled", switch_at(c, "bf16.enabled", false));
    int enabled = fp16 ? FP16 : UNSAID;
    if (bf16 || (type ? type : named) == BF16) enabled = BF16;
    if ((fp16 && bf16) || (named && enabled && named != enabled))
        usage_error("precision, fp16 and bf16 contradict each other");
    if (!TYPED(bf16) && !TYPED(fp16)) offer(c, "precision", "precision", flags[enabled ? enabled : named]);
    offer(c, "initial_loss_scale", "fp16.initial_scale_power",
          formatted("%.17g", exp2(number_at(c, "fp16.initial_scale_power", 16))));
}

/* DeepSpeed names the type in which gradients are summed. GPT-NeoX's older switch chooses between fp32 and the model's
 * own type, so this comes after the precision. */
static void apply_reduce_type(const config *c) {
    enum { UNSAID, FP32, FP16, BF16, BFP16 };
    const char *const passed_on = "deepspeed_extra_args.communication_data_type";
    const char *const words = "|fp32|fp16|bf16|bfp16";
    const char *key = "communication_data_type";
    int named = choice_at(c, key, words);
    if (take(c->all, passed_on)) {
        key = passed_on;
        named = choice_at(c, key, words);
    }
    const bool in_models_type = !switch_at(c, "fp32_allreduce", true);
    const bool model_is_bf16 = c->o->precision == PRECISION_BF16 || c->o->bf16;
    if (named == FP16) {
        notice("%s: gradients are not summed in fp16; see --reduce_dtype", key);
    } else if (named != UNSAID) {
        offer(c, "reduce_dtype", key, named == FP32 ? "fp32" : "bf16");
    } else if (in_models_type && model_is_bf16) {
        offer(c, "reduce_dtype", "fp32_allreduce", "bf16");
    }
}

/* ZeRO has an older switch and a newer device for each of the two things that it offloads. */
static void apply_offload(const config *c, const char *flag_name, const char *switch_key, const char *device_key) {
    enum { NOWHERE, CPU, NVME };
    if (switch_at(c, switch_key, false)) offer(c, flag_name, switch_key, "1");
    const int device = choice_at(c, device_key, "none|cpu|nvme");
    if (device != NOWHERE) offer(c, flag_name, device_key, "1");
    if (device == NVME) notice("%s: the host's memory is used in place of nvme", device_key);
}

static void apply_layout(const config *c) {
    if (number_at(c, "pipe_parallel_size", 0) > 1) pass_on(c, "pipeline_parallel_degree", "pipe_parallel_size", NULL);
    apply_offload(c, "offload_optimizer", "zero_optimization.cpu_offload",
                  "zero_optimization.offload_optimizer.device");
    apply_offload(c, "cpu_offload", "zero_optimization.cpu_offload_param", "zero_optimization.offload_param.device");
}

/* The launcher decides how many ranks there are. With none, those of one machine are threads. */
static void apply_devices(const config *c) {
    const char *named = text_at(c, "hostfile", NULL);
    const char *hostfile = named ? named : "/job/hostfile";
    const char *include = text_at(c, "include", NULL);
    const char *exclude = text_at(c, "exclude", NULL);
    const int64_t nodes = (int64_t)fmax(0, number_at(c, "num_nodes", 0));
    const int64_t launched = tk_launched().size;
    cluster asked = {nodes ? nodes : 1, 0};
    const double devices = number_at(c, "global_num_gpus", trunc(number_at(c, "num_gpus", 0)) * (double)asked.hosts);
    asked.devices = (int64_t)fmax(0, fmin(devices, 1e15));
    if (asked.devices < 1 && access(hostfile, F_OK) == 0) asked = read_hostfile(hostfile, include, exclude, nodes);
    if (asked.devices < 1 && (named || include || exclude))
        notice("there is no hostfile %s, so the launcher or --nproc decides the ranks", hostfile);
    if (asked.devices < 1 || TYPED(nproc)) return;
    if (launched > 1 && launched != asked.devices)
        notice("the configuration has %lld devices, but %lld ranks were started", (long long)asked.devices,
               (long long)launched);
    if (launched == 1 && asked.hosts > 1 && !c->o->dry_run)
        usage_error("the configuration has %lld devices on %lld hosts: start that many ranks with mpirun or srun, or "
                    "give --nproc",
                    (long long)asked.devices, (long long)asked.hosts);
    if (launched == 1)
        offer_flag(c->o->table, "nproc", formatted("%lld", (long long)asked.devices), "the configuration's devices");
}

/* Any two sizes give the third, so the files supply only as many as the command line leaves open. */
static void apply_batch(const config *c) {
    const char *rounds = take(c->all, "gradient_accumulation_steps") ? "gradient_accumulation_steps" : "gas";
    const char *const keys[] = {"train_batch_size", "train_micro_batch_size_per_gpu", rounds};
    const char *const flags[] = {"global_batch_size", "train_batch_size", "gradient_accumulation_steps"};
    const bool typed[] = {TYPED(global_batch_size), TYPED(train_batch_size), TYPED(gradient_accumulation_steps)};
    int open = 2;
    for (int i = 0; i < 3; i++)
        if (typed[i]) open--;
    if (open == 2)
        open = 3; /* The files' own three sizes are all taken, so that they are checked against each other. */
    if (!take(c->all, keys[0])) require(c, keys[1], typed[0] || typed[1] || c->o->dry_run);
    for (int i = 0; i < 3; i++) {
        if (!take(c->all, keys[i]) || typed[i] || open <= 0) continue;
        pass_on(c, flags[i], keys[i], NULL);
        open--;
    }
    take(c->all, "gas");
    if (take(c->all, "zero_optimization.stage") && !TYPED(sharding_strategy) && !TYPED(shard_optimizer_state) &&
        !TYPED(shard_degree))
        pass_on(c, "zero_stage", "zero_optimization.stage", NULL);
}

/* GPT-NeoX gives the datasets of a blend equal shares, where the trainer's own default follows their sizes. */
static void offer_equal_weights(const config *c, const char *paths) {
    const int64_t count = split_paths(paths).count;
    if (count > 1) offer(c, "train_data_weights", "train_data_weights", equal_weights(count));
}

static void apply_data(const config *c) {
    const char *whole = text_at(c, "data_path", NULL);
    const char *train = text_at(c, "train_data_paths", NULL);
    /* The command line may name the training data, or the held-out data, in the files' place. */
    const bool replaced = c->o->training_dir || c->o->use_synthetic_data;
    const bool held_out = c->o->test_dir || c->o->split;
    if (whole && train) usage_error("data_path and train_data_paths contradict each other");
    const bool split = take(c->all, "split");
    const bool valid = take(c->all, "valid_data_paths");
    if (!replaced) pass_on(c, "training_dir", whole ? "data_path" : "train_data_paths", NULL);
    if (take(c->all, "train_data_weights") && !replaced) pass_on(c, "train_data_weights", "train_data_weights", NULL);
    if (train && !replaced) offer_equal_weights(c, train);
    if (!held_out && !c->o->use_synthetic_data && (whole || (split && !train)))
        pass_on(c, "split", "split", "969,30,1");
    if (!held_out && !replaced) pass_on(c, "test_dir", "valid_data_paths", NULL);
    if (!held_out && replaced && valid)
        notice("valid_data_paths is left out with the configuration's other data; see --test_dir and --split");
    if (take(c->all, "valid_data_weights"))
        notice("valid_data_weights has no effect: validation counts each sample once");
    const char *interval = text_at(c, "eval_interval", "1000");
    const char *batches = text_at(c, "eval_iters", "100");
    if (!c->o->test_dir && !c->o->split) return;
    if (strcmp(interval, "0") != 0) offer(c, "validation_freq", "eval_interval", interval);
    if (!TYPED(validation_batches)) offer(c, "limit_val_batches", "eval_iters", batches);
}

static void apply_tokenizer(const config *c) {
    const char *path = text_at(c, "vocab_file", NULL);
    const char *merges = text_at(c, "merge_file", NULL);
    const bool needs_none = c->o->dry_run || c->o->use_synthetic_data;
    const entry *type = take(c->all, "tokenizer_type");
    if (c->o->tokenizer) return;
    if (TYPED(vocab_size) && (!path || access(path, F_OK) != 0)) {
        if (path && !needs_none) notice("there is no %s, so the data has to be token ids", path);
        return;
    }
    enum { GPT2_BPE, HUGGING_FACE, CHARACTERS };
    const int kind = choice_at(c, "tokenizer_type", "GPT2BPETokenizer|HFTokenizer|CharLevelTokenizer");
    if (kind == CHARACTERS) offer(c, "vocab_size", "tokenizer_type", "512");
    if (kind == CHARACTERS || (!path && !type)) return;
    if (!path) usage_error("%s needs vocab_file; or give --tokenizer or --vocab_size", type->origin);
    const int stem = (int)strlen(path) - (int)strlen("vocab.json");
    if (kind == GPT2_BPE && merges && (stem < 0 || strcmp(merges, formatted("%.*smerges.txt", stem, path)) != 0))
        usage_error("vocab_file and merge_file have to be named NAMEvocab.json and NAMEmerges.txt, in one folder");
    offer(c, "tokenizer", "vocab_file", path);
}

/* Whether two paths are spelled alike but for "./" in front and slashes behind. */
static bool is_same_path(const char *a, const char *b) {
    while (strncmp(a, "./", 2) == 0) a += 2;
    while (strncmp(b, "./", 2) == 0) b += 2;
    while (*a && *a == *b) {
        a++;
        b++;
    }
    return !a[strspn(a, "/")] && !b[strspn(b, "/")];
}

/* A `load` that names the run's own folder, as most files have it, means to resume if there is anything there. */
static void apply_load(const config *c) {
    const char *load = text_at(c, "load", NULL);
    const char *save = text_at(c, "save", "");
    if (!load || c->o->resume_from_checkpoint || c->o->load_partial) return;
    if (access(formatted("%s/latest", load), F_OK) == 0 && !c->o->dry_run)
        usage_error("%s holds GPT-NeoX's own checkpoints: convert one to a Hugging Face folder, and start from that",
                    load);
    const bool own = c->o->checkpoint_dir && is_same_path(load, c->o->checkpoint_dir);
    const bool unused = is_same_path(load, save) && access(load, F_OK) != 0;
    offer(c, "resume_from_checkpoint", "load", own || unused ? "auto" : load);
}

static void check_synonyms(const config *c) {
    static const char *const pairs[][2] = {{"gradient_accumulation_steps", "gas"},
                                           {"gradient_clipping", "clip_grad"},
                                           {"checkpoint_factor", "save_interval"}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        const entry *a = take(c->all, pairs[i][0]);
        const entry *b = take(c->all, pairs[i][1]);
        if (a && b && number_at(c, a->key, 0) != number_at(c, b->key, 0))
            usage_error("%s and %s contradict each other", a->origin, b->origin);
    }
}

void apply_neox_config(options *o) {
    const config c = {o, read_entries(o->config)};
    apply_optimizer_type(&c);
    for (size_t i = 0; i < sizeof plain_keys / sizeof *plain_keys; i++)
        pass_on(&c, plain_keys[i].flag, plain_keys[i].key, plain_keys[i].standard);
    check_synonyms(&c);
    apply_model(&c);
    apply_optimizer(&c);
    apply_decay_fraction(&c);
    apply_precision(&c);
    apply_reduce_type(&c);
    apply_layout(&c);
    apply_devices(&c);
    apply_batch(&c);
    apply_data(&c);
    apply_tokenizer(&c);
    apply_load(&c);
    check_untaken_keys(c.all);
}
