/* A key that becomes no flag is accepted only if the run has the same result without it. These lists cover the
 * arguments of GPT-NeoX and the configuration of DeepSpeed. Each has fnmatch's patterns, with spaces between them. */
#define _POSIX_C_SOURCE 200809L
#include "neox_keys.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* Keys that are accepted only with the value that turns their feature off. They come before the idle ones. */
static const char neutral_values[] =
    "use_qk_layernorm=0 gpt_j_tied=0 eod_mask_loss=0 use_mup=0 coord_check=0 save_base_shapes=0 use_bnb_optimizer=0 "
    "z_loss=0 moe_num_experts=1 opt_pos_emb_offset=0 weight_by_num_documents=0 pack_impl=packed dataset_impl=gpt2 "
    "train_impl=normal checkpoint_scale=linear no_load_optim=0 use_checkpoint_lr_scheduler=0 onnx_safe=0 "
    "te_columnparallel=0 te_rowparallel=0 te_layernorm_mlp=0 te_mha=0 te_fp8_mha=0 serve_model_weights=0 "
    "curriculum_seqlen=0 exit_interval=0 "
    "sparsity_config.num_different_global_patterns=1 sparsity_config.horizontal_global_attention=0 "
    "sparsity_config.attention=unidirectional "
    "optimizer.params.adam_w_mode=1 optimizer.params.bias_correction=1 optimizer.params.amsgrad=0 "
    "fp16.fp16_master_weights_and_grads=0 zero_optimization.zero_quantized_*=0 "
    "amp.enabled=0 autotuning.enabled=0 curriculum_learning.enabled=0 data_efficiency.enabled=0 elasticity.enabled=0 "
    "soft_prompt_tuning.enabled=0 progressive_layer_drop.enabled=0 eigenvalue.enabled=0 "
    "compression_training.*.enabled=0";

/* Keys that change no result, whatever their value. */
static const char *const idle_keys[] = {
    /* Kernels, and where they round. */
    "*_fusion use_flashattn_swiglu fused_kernels_build_path attention_softmax_in_fp32 apply_query_key_layer_scaling "
    "fp16_lm_cross_entropy fp16.fp16 fp16.auto_cast bf16.immediate_grad_update bf16.check_grad_overflow data_types.* "
    "use_cpu_initialization rotary_save_freqs_buffer optimizer.params.torch_adam optimizer.params.fused "
    "optimizer.params.foreach optimizer.params.set_grad_none graph_harvesting",
    /* Memory and communication. */
    "partition_activations synchronize_each_layer contiguous_checkpointing deepspeed_activation_checkpointing "
    "activation_checkpointing.* output_layer_parallelism pipe_partition_method distributed_backend "
    "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
    "lazy_mpu_init aio.* optimizer.params.cuda_aware optimizer.params.comm_backend_name zero_allow_untested_optimizer "
    "zero_force_ds_cpu_optimizer",
    /* ZeRO's tuning. */
    "zero_optimization.*_bucket_size zero_optimization.allgather_partitions zero_optimization.overlap_comm "
    "zero_optimization.reduce_scatter zero_optimization.contiguous_gradients zero_optimization.stage3_* "
    "zero_optimization.sub_group_size zero_optimization.round_robin_gradients zero_optimization.offload_*.* "
    "zero_optimization.cpu_offload_use_pin_memory zero_optimization.use_multi_rank_bucket_allreduce "
    "zero_optimization.load_from_fp32_weights zero_optimization.elastic_checkpoint zero_optimization.*_threshold "
    "zero_optimization.max_live_parameters zero_optimization.max_reuse_distance zero_optimization.legacy_stage1 "
    "zero_optimization.gather_16bit_weights_on_model_save zero_optimization.ignore_unused_parameters "
    "zero_optimization.zero_hpz_partition_size zero_optimization.mics_* zero_optimization.memory_efficient_linear "
    "zero_optimization.pipeline_loading_checkpoint zero_optimization.override_module_apply",
    /* Reading data and writing checkpoints. */
    "num_workers data_impl mmap_warmup use_shared_fs short_seq_prob test_*data_paths test_data_weights "
    "*_test_*data_paths "
    "checkpoint_validation_with_forward_pass override_lr_scheduler no_save_optim no_save_rng no_load_rng checkpoint.* "
    "s3_chunk_size",
    /* Logs and profiles. */
    "steps_per_print log_dir log_grad_* log_param_norm log_optimizer_states log_gradient_noise_scale "
    "gradient_noise_scale_* char_level_ppl use_wandb wandb_* wandb.* use_comet comet_* comet.* tensorboard.* "
    "csv_monitor.* comms_logger.* flops_profiler.* memory_profiling memory_profiling_path memory_breakdown profile "
    "profile_step_* profile_backward dump_state git_hash",
    /* Launchers. */
    "launcher deepspeed deepspeed_slurm deepspeed_mpi deepscale deepscale_config master_addr master_port no_ssh_check "
    "force_multi account comment adlr_autoresume adlr_autoresume_interval autotuning_run",
    /* What GPT-NeoX works out for itself, or leaves to the fp16 section. */
    "rank local_rank world_size is_pipe_parallel padded_vocab_size do_train do_valid do_test user_script "
    "config_files.* "
    "batch_size lr optimizer_type zero_stage zero_reduce_scatter zero_contiguous_gradients zero_reduce_bucket_size "
    "zero_allgather_bucket_size dynamic_loss_scale loss_scale loss_scale_window hysteresis min_scale",
    /* Generating and evaluating, which are other programs of GPT-NeoX. */
    "text_gen_type temperature top_p top_k return_logits maximum_tokens prompt_end sample_input_file "
    "sample_output_file "
    "num_samples recompute eval_results_prefix eval_tasks",
    /* The settings of features that are off, since turning one on is refused or takes these keys. */
    "rotary_pct rotary_emb_base layernorm_epsilon rms_norm_epsilon scalenorm_epsilon optimizer.params.freeze_step "
    "rpe_* "
    "param_sharing_style mamba_* dim_att head_size ffn_dim moe_* mup_* base_shapes_file te_fp8_* dpo_* kto_* kl_* "
    "fp32_reinforce reinforce_leave_one_out precompute_model_name weight_server_port online_dataserver_* "
    "weighted_sampler_alpha allow_chopped amp.* autotuning.* curriculum_learning.* data_efficiency.* elasticity.* "
    "soft_prompt_tuning.* progressive_layer_drop.* eigenvalue.* compression_training.*"};

/* Keys that ask for a missing feature with any value. They are listed so that the error does not call them unknown. */
static const char unsupported_keys[] = "*_label_data_paths *_reward_data_paths pos_*_data_paths neg_*_data_paths "
                                       "num_unique_layers iteration s3_path scheduler.* sparse_attention.*";

/* The first item of the list whose pattern, up to any =, fits the key; NULL if there is none. */
static const char *find_listed(const char *list, const char *key) {
    for (const char *at = list; *at; at += strspn(at, " ")) {
        char pattern[64];
        snprintf(pattern, sizeof pattern, "%.*s", (int)strcspn(at, " ="), at);
        if (fnmatch(pattern, key, 0) == 0) return at;
        at += strcspn(at, " ");
    }
    return NULL;
}

/* A value as the list of neutral ones spells it. */
static const char *plain_spelling(const char *value) {
    bool on;
    if (parse_switch(value, &on)) return on ? "1" : "0";
    double number;
    if (parse_real(value, &number)) return formatted("%g", number);
    return value;
}

static bool is_idle(const char *key) {
    for (size_t i = 0; i < sizeof idle_keys / sizeof *idle_keys; i++)
        if (find_listed(idle_keys[i], key)) return true;
    return false;
}

/* Exits if the entry would change the result. Returns whether it deserves a notice, which one that is off does not. */
static bool check_entry(const entry *e) {
    const char *const passed_on = "deepspeed_extra_args."; /* these go into DeepSpeed's configuration as they are */
    const char *key = e->key;
    if (strncmp(key, passed_on, strlen(passed_on)) == 0) key += strlen(passed_on);
    const char *neutral = find_listed(neutral_values, key);
    if (neutral) {
        const char *off = strchr(neutral, '=') + 1;
        if (strcmp(plain_spelling(e->value), formatted("%.*s", (int)strcspn(off, " "), off)) == 0) return false;
    } else if (is_idle(key)) {
        return !find_listed("zero_optimization.* fp16.*", key); /* nearly every file has these */
    }
    if (neutral || find_listed(unsupported_keys, key)) usage_error("%s: %s is not supported", e->origin, e->value);
    usage_error("%s is not a key that the trainer knows; docs/configs.md lists those", e->origin);
}

void check_untaken_keys(entries all) {
    char idle[2000] = ""; /* as much as a notice shows */
    const char *last = "";
    for (const entry *e = all.list; e < all.list + all.count; e++) {
        if (e->taken || !check_entry(e)) continue;
        const char *top = formatted("%.*s", (int)strcspn(e->key, "."), e->key);
        const size_t used = strlen(idle);
        if (strcmp(top, last) != 0) snprintf(idle + used, sizeof idle - used, "%s%s", used ? ", " : "", top);
        last = top;
    }
    if (*idle) notice("these keys have no effect: %s", idle);
}
