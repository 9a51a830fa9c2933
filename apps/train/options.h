/* The trainer's flags, and what follows from them. */
#pragma once
#include "apps/chat/model_chat.h"
#include "apps/cli/base_model.h"
#include "apps/cli/flags.h"
#include "trainkit.h"

/* The words of the flags that are choices, in their order in table.c. */
enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };
enum { REDUCE_IN_FP32, REDUCE_IN_BF16 };
enum { PRECISION_AUTO, PRECISION_FP32, PRECISION_BF16, PRECISION_FP16, PRECISION_FP8 /* becomes `fp8` */ };
enum { OPTIMIZER_ADAM, OPTIMIZER_ONEBIT_ADAM, OPTIMIZER_MUON, OPTIMIZER_ADAMW /* read as OPTIMIZER_ADAM */ };
enum { DATA_GPT, DATA_BERT };
enum { AMAX_LARGEST, AMAX_MOST_RECENT };
enum { RECOMPUTE_UNIFORM, RECOMPUTE_BLOCK };
enum { NO_SHARD, SHARD_GRAD_OP, FULL_SHARD, HYBRID_SHARD, HYBRID_SHARD_ZERO2 };
enum { NEVER, EVERY_FEW_STEPS, EVERY_EPOCH }; /* of --eval_strategy and --save_strategy */
enum { CONTEXT_RING, CONTEXT_ALL_GATHER };
enum { CHECKPOINT_SHARDED, CHECKPOINT_LOCAL, CHECKPOINT_WITH_UTIL, CHECKPOINT_ASYNC_SHARDED, CHECKPOINT_ASYNC_LOCAL };

enum { MOST_NPROC = 1024 };

/* The checkpoint that a run starts from, as its manifest describes it. */
typedef struct run_start {
    const char *path;        /* a checkpoint or their folder; NULL for a fresh start */
    tk_checkpoint_info info; /* all zero for a fresh start */
    bool weights_alone;      /* --finetune takes nothing else from it */
    bool own;                /* it is in the folder that this run saves to, so this is the same run */
    bool unasked;            /* it was found in --model_dir, and no flag says to resume */
} run_start;

/* The pretrained model that a run starts from, or that its checkpoint began from. Each text may be NULL. */
typedef struct starting_model {
    const char *name;           /* --model_id, as it was given */
    const char *folder;         /* what that names; a run that has a checkpoint may do without it */
    const char *adapter;        /* the same folder, if the run starts from the adapter in it */
    tk_gpt_desc adapted;        /* the model that this adapter makes of its base, without the options of LoRA */
    base_model base;            /* the whole model, which for an adapter is the one under it */
    const char *config;         /* the folder with the base's config.json, which may be a checkpoint's copy */
    const char *tokenizer_name; /* --tokenizer, as it was given */
} starting_model;

/* A field is named after its flag. After read_options, those that follow from others are filled in.
 * The table knows a flag by the address of its field, so only the original can say whether one was given. */
typedef struct options {
    flag_table table;
    const char *program;        /* the trainer, as the command line names it */
    const tk_setting *settings; /* every flag that has a value */
    path_list config;
    bool print_config;

    int model_type;
    /* find_pretrained replaces it by the folder with the model's tokenizer, which on a resume is the checkpoint's. */
    const char *hf_pretrained_model_name_or_dir;
    const char *named_base; /* that flag as the command gave it */
    const char *base_model;
    starting_model pretrained;
    int64_t num_layers, hidden_width, num_heads, intermediate_size, vocab_size, max_context_width;
    int64_t make_vocab_size_divisible_by;
    double resid_pdrop, embd_pdrop, attn_pdrop, initializer_range;
    bool use_scaled_init_method;
    int64_t num_key_value_heads, head_dim, sliding_window;
    int activation, norm, pos_emb, init_method, output_layer_init_method;
    bool parallel_residual, attention_bias, mlp_bias, tie_word_embeddings;
    bool qk_norm, norm_gains, embedding_norm;
    int norm_placement;
    const char *full_attention_layers, *unrotated_layers, *dense_layers;
    double norm_epsilon;
    double embedding_multiplier, attention_multiplier, residual_multiplier, logits_scaling, final_logit_softcapping;
    tk_tokenizer_info tokens;

    double rotary_pct, rotary_emb_base, rope_scaling_factor, rope_scaling_low_freq_factor,
        rope_scaling_high_freq_factor;
    int64_t rope_scaling_original_max_position_embeddings;
    double rope_local_base_freq;
    int rope_scaling_type;
    bool rotary_interleaved;

    const char *attention_config, *local_window_blocks, *global_block_indices, *global_block_end_indices;
    int64_t sparsity_block, num_local_blocks, num_sliding_window_blocks, num_global_blocks, num_random_blocks;
    bool different_layout_per_head;
    int64_t gmlp_attn_dim;

    bool moe, norm_topk_prob;
    int64_t moe_intermediate_size, num_local_experts, num_experts_per_tok;
    int moe_load_balancing;
    double moe_aux_loss_coeff, moe_z_loss_coeff;

    int64_t lora_rank;
    double lora_alpha, lora_dropout;
    const char *lora_layers, *lora_trained;
    bool lora_shared_a;

    const char *training_dir, *test_dir, *train_data_weights, *split; /* with a split, test_dir is training_dir */
    path_list train_paths, test_paths;
    bool validates; /* There is held-out data, and no flag turns validation off. */
    double *weights, split_ends[2];
    int dataset_type, data_type;
    const char *tokenizer, *end_token, *text_column, *cache_dir;
    const char *tokenizer_problem; /* why the pretrained model's cannot be loaded */
    tk_tokens prompt;              /* of --sample_prompt */
    bool use_synthetic_data, shuffle, document_mask, replace_tokenizer;
    int64_t show_samples;
    int64_t longest_sample; /* no flag: the positions that memory is planned for */
    int64_t train_batch_size, gradient_accumulation_steps, global_batch_size;
    const char *rampup_batch_size, *limit_train_batches, *limit_val_batches, *dataset_path;
    tk_batching batching;
    tk_limit train_limit, val_limit;
    int64_t max_steps, seed;
    double epochs;

    bool chat, assistant_only_loss;
    const char *chat_template, *chat_template_kwargs, *messages_column, *prompt_column, *completion_column;
    model_chat model_chat;

    double lr, min_lr, warmup, plateau, lr_power, lr_decay_fraction;
    int lr_decay_style, lr_compat, lr_scheduler_type;
    int64_t lr_decay_iters, warmup_steps;
    int optimizer;
    int64_t freeze_step;
    double adam_lr, embedding_lr, muon_momentum;
    int64_t muon_ns_steps;
    int muon_lr_scaling;
    bool use_adamw;
    double weight_decay, beta1, beta2, adam_epsilon, grad_clip, grad_norm_type;
    const char *freeze, *lr_scales, *weight_decays;

    int device, precision, reduce_dtype;
    const tk_backend *backend; /* NULL for the CPU */
    int64_t gpu, threads;
    const char *isa;
    bool bf16, fp16, fp8, tf32, consecutive_hysteresis;
    int64_t fp8_amax_history_len;
    int fp8_amax_compute_algo;
    double loss_scale, initial_loss_scale, min_loss_scale;
    int64_t loss_scale_window, hysteresis, max_overflows;

    int64_t nproc, tensor_parallel_degree, zero_stage, shard_degree;
    int64_t pipeline_parallel_degree, virtual_pipeline_degree, microbatches, active_microbatches;
    int64_t context_parallel_degree, expert_parallel_degree, activation_loading_horizon;
    const char *partition_assignment;
    int sharding_strategy, placement_strategy, cp_comm_type;
    bool manual_partition, global_token_shuffle, offload_activations, cpu_offload, offload_optimizer;
    bool sequence_parallel, prescaled_batch, shard_optimizer_state;
    double bucket_cap_mb, distributed_timeout;
    const char *rendezvous_dir;
    tk_world world;
    bool threaded; /* the ranks are this process's threads */
    int64_t data_ranks;
    tk_layout layout;

    bool activation_checkpointing, enable_memory_profiling, dry_run;
    int recompute_method;
    int64_t recompute_num_layers;
    double memory_limit_gib;

    const char *checkpoint_dir, *resume_from_checkpoint, *extra_save_iters;
    number_list extra_saves;
    int64_t checkpoint_freq, num_kept_checkpoints;
    double checkpoint_minutes;
    int checkpoint_type;
    bool whole_checkpoints;
    run_start start;
    bool new_data, new_seed, finetune, load_partial, load_full, do_train, do_eval;

    int64_t logging_freq, logging_freq_for_avg;
    const char *metrics_file, *tensorboard_dir;
    bool timers, ci;
    double peak_tflops, time_to_train, throughput, loss;

    int64_t validation_freq, validation_batches, val_batch_size, sample_tokens, sample_freq;
    int64_t early_stopping_patience;
    const char *multiple_choice_file, *multiple_choice_scores;
    int64_t longest_question; /* no flag: the positions of the longest, once they have been read */
    int eval_strategy, save_strategy, optim, metric_for_best_model;
    bool load_best_model_at_end, use_peft, use_cpu;
    const char *model_dir, *adapter_dir, *sample_prompt, *watch;
    double sample_temperature, max_shard_size_gb;
    int save_dtype;
    bool save_final_model, overwrite, check_finite;
    const char *export_problem; /* why a Hugging Face folder cannot hold the model; NULL if it can */
} options;

/* Reads the command line, and exits if it is wrong. There is one set of options in a process. */
options *read_options(int argc, char **argv);

/* Whether the run starts from trained weights, with a new optimizer and schedule. */
bool is_fine_tuning(const options *o);

/* The fewest bytes of optimizer state that a trained weight has: Muon's one fp32 state, or Adam's two. */
double least_state_bytes(const options *o);

/* The options as the library takes them. */
tk_context_desc context_of(const options *o);
tk_scaler scaler_of(const options *o);
tk_recompute recompute_of(const options *o);
/* The steps of a run with this many samples in an epoch. */
int64_t steps_of(const options *o, int64_t samples, tk_progress done);
tk_schedule schedule_of(const options *o, int64_t steps);
