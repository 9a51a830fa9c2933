#define _XOPEN_SOURCE 700
#include "options.h"

#include "checkpoints.h"
#include "data.h"
#include "gpu.h"
#include "layout.h"
#include "model.h"
#include "neox.h"
#include "sagemaker.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static options parsed;

#define BIG 1e15
#define HEADING(title) \
    { FLAG_HEADING, title, NULL, NULL, NULL, 0, 0, NULL, NULL }
#define SWITCH(name, standard, help) \
    { FLAG_SWITCH, #name, &parsed.name, standard, help, 0, 0, NULL, NULL }
#define COUNT(name, standard, least, most, help) \
    { FLAG_COUNT, #name, &parsed.name, standard, help, least, most, NULL, NULL }
#define REAL(name, standard, least, most, help) \
    { FLAG_REAL, #name, &parsed.name, standard, help, least, most, NULL, NULL }
#define TEXT(name, shape, help) \
    { FLAG_TEXT, #name, &parsed.name, NULL, help, 0, 0, shape, NULL }
#define CHOICE(name, standard, choices, help) \
    { FLAG_CHOICE, #name, &parsed.name, standard, help, 0, 0, choices, NULL }
#define ALIAS(name, of) \
    { FLAG_ALIAS, #name, NULL, NULL, #of, 0, 0, NULL, NULL }
#define NOTICE(name, why) \
    { FLAG_NOTICE, #name, NULL, NULL, why, 0, 0, NULL, NULL }

/* A choice lists its words in the order of its enum. */
static flag flags[] = {
    HEADING("Configuration"),
    {FLAG_FILES, "config", &parsed.config, NULL, "GPT-NeoX's YAML or JSON files; flags override them", 0, 0, "FILE...",
     NULL},
    SWITCH(print_config, NULL, "print the flags that the run resolves to, at the start [with --config]"),

    HEADING("Model"),
    CHOICE(model_type, "gpt2", "gpt2|gpt_neox|llama_v2|llama_v3|mistral|mixtral",
           "the family, which sets what has no default here"),
    TEXT(hf_pretrained_model_name_or_dir, "DIR",
         "a Hugging Face folder to start from; it sets the shape and the dropouts"),
    ALIAS(model_id, hf_pretrained_model_name_or_dir),
    COUNT(num_layers, "4", 1, BIG, "transformer blocks"),
    COUNT(hidden_width, "128", 1, BIG, "channels of the residual stream"),
    COUNT(num_heads, "4", 1, BIG, "attention heads"),
    COUNT(intermediate_size, NULL, 1, BIG, "channels inside the MLP"),
    ALIAS(llama_intermediate_size, intermediate_size),
    COUNT(num_key_value_heads, NULL, 1, BIG, "heads of keys and values, each shared by a group of heads"),
    COUNT(head_dim, NULL, 1, BIG, "channels of a head [hidden_width / num_heads]"),
    COUNT(sliding_window, NULL, 0, BIG, "the most keys that a query sees; 0 is all"),
    CHOICE(activation, NULL, ACTIVATION_WORDS, "of the MLP; one that ends in glu is gated"),
    CHOICE(norm, NULL, "layernorm|rmsnorm", "the kind of norm"),
    REAL(norm_epsilon, NULL, FLT_MIN, FLT_MAX, "added to its variance"),
    CHOICE(pos_emb, NULL, "learned|rotary|none", "the kind of positions"),
    SWITCH(parallel_residual, NULL, "attention and the MLP both read the block's input"),
    SWITCH(attention_bias, NULL, "biases on the linears of attention"),
    SWITCH(mlp_bias, NULL, "biases on the linears of the MLP"),
    SWITCH(tie_word_embeddings, NULL, "the head shares the token embedding's weight"),
    COUNT(vocab_size, NULL, 1, INT32_MAX, "token ids [the tokenizer's]"),
    COUNT(max_context_width, "64", 1, INT32_MAX, "the most positions in a sample"),
    REAL(resid_pdrop, "0", 0, 1, "dropout on each block's two outputs"),
    REAL(embd_pdrop, "0", 0, 1, "dropout on the embeddings"),
    REAL(attn_pdrop, "0", 0, 1, "dropout on the attention weights"),
    REAL(initializer_range, "0.02", FLT_MIN, FLT_MAX, "standard deviation of the initial weights"),
    SWITCH(use_scaled_init_method, "1", "divide it by sqrt(2 x layers) for the blocks' outputs"),
    CHOICE(init_method, NULL, INIT_WORDS, "GPT-NeoX's ways to start a weight"),
    CHOICE(output_layer_init_method, NULL, INIT_WORDS, "the same, for the blocks' outputs"),
    COUNT(make_vocab_size_divisible_by, "128", 1, INT32_MAX, "padding in memory, which changes no result"),

    HEADING("Rotary positions"),
    REAL(rotary_pct, NULL, FLT_MIN, 1, "the share of a head's channels that is turned"),
    REAL(rotary_emb_base, NULL, 1, FLT_MAX, "the base of the frequencies"),
    SWITCH(rotary_interleaved, NULL, "pair neighbouring channels, and not the two halves"),
    CHOICE(rope_scaling_type, NULL, "default|llama3", "llama3 slows the low frequencies"),
    REAL(rope_scaling_factor, NULL, 1, FLT_MAX, "by this factor [8]"),
    REAL(rope_scaling_low_freq_factor, NULL, FLT_MIN, FLT_MAX,
         "wholly below so many turns in the original context [1]"),
    REAL(rope_scaling_high_freq_factor, NULL, FLT_MIN, FLT_MAX, "and not at all above so many [4]"),
    COUNT(rope_scaling_original_max_position_embeddings, NULL, 1, INT32_MAX, "that context [8192]"),
    NOTICE(patch_neox_rope, "RoPE's angles are always exact"),

    HEADING("Mixture of experts"),
    SWITCH(moe, "0", "make each MLP a mixture, in any family; mixtral's are already"),
    COUNT(num_local_experts, "8", 1, 1024, "experts in each layer"),
    COUNT(num_experts_per_tok, "2", 1, 1024, "experts for each token"),
    CHOICE(moe_load_balancing, "aux_loss", "none|aux_loss|sinkhorn|balanced",
           "the router; a pretrained model has none"),
    REAL(moe_aux_loss_coeff, "0.001", 0, 1e30, "the factor on aux_loss's term"),
    REAL(moe_z_loss_coeff, "0", 0, 1e30, "the factor on the z-loss, with any router"),

    HEADING("LoRA"),
    COUNT(lora_rank, "0", 0, 1 << 16, "freeze the model, and train adapters of this rank on its linears; 0 is none"),
    REAL(lora_alpha, NULL, FLT_MIN, FLT_MAX, "they are scaled by this / the rank [the rank]"),
    REAL(lora_dropout, "0", 0, 1, "dropout on their inputs"),
    TEXT(lora_layers, "PATTERN,...", "the linears that get one, such as '*.qkv,*.out' [all of the blocks']"),
    TEXT(lora_trained, "PATTERN,...", "other parameters to train, such as '*norm*,*.bias'"),

    HEADING("Data"),
    TEXT(training_dir, "PATH,...", "a file, a folder or a pattern such as 'shards/*train*'; several are blended"),
    ALIAS(train_data_paths, training_dir),
    ALIAS(data_path, training_dir),
    TEXT(dataset_path, "DIR", "a `datasets` folder of splits, for both; it implies saving to --model_dir"),
    TEXT(train_data_weights, "X,...", "their shares of the samples [equal]"),
    TEXT(test_dir, "PATH,...", "the same, for validation"),
    ALIAS(valid_data_paths, test_dir),
    TEXT(split, "X,X[,X]", "shares of the data to train on, validate on and leave unused, such as 98,2"),
    CHOICE(dataset_type, "auto", "auto|text|gpt_jsonl|megatron|llmc|nanogpt|uint32|hf",
           "the format; auto tells it from the content"),
    CHOICE(data_type, "gpt", "gpt", "the task"),
    TEXT(text_column, "NAME", "the documents in JSONL or Arrow [input_ids, or prompt and completion, or text]"),
    TEXT(tokenizer, "PATH", "a tokenizer.json or its folder [the pretrained model's, or one token a byte]"),
    TEXT(end_token, "TEXT", "the token after each document and completion [the tokenizer's]"),
    TEXT(cache_dir, "DIR", "where converted data is kept [~/.cache/trainkit]"),
    NOTICE(zipped_data, "gzip is told from the content"),
    NOTICE(data_num_workers, "a thread of each rank always reads one batch ahead"),
    NOTICE(fast_validation, "--validation_batches shortens validation"),
    SWITCH(use_synthetic_data, "0", "train on random ids"),
    SWITCH(shuffle, "1", "a new order in each epoch; 0 is the files' order"),
    COUNT(train_batch_size, "12", 1, INT32_MAX, "samples in a micro-batch of one data-parallel rank"),
    ALIAS(per_device_train_batch_size, train_batch_size),
    COUNT(gradient_accumulation_steps, "1", 1, INT32_MAX, "micro-batches in a step"),
    COUNT(global_batch_size, NULL, 1, INT32_MAX,
          "samples in a step, on all ranks; any two of these three give the third"),
    TEXT(rampup_batch_size, "START,STEP,SAMPLES", "raise the global batch from START by STEP, over so many samples"),
    COUNT(max_steps, "1000", 0, BIG, "steps to run; if given, it wins over --epochs"),
    ALIAS(max_training_steps, max_steps),
    ALIAS(max_train_steps, max_steps),
    REAL(epochs, NULL, 0, 1e9, "passes over the data"),
    ALIAS(num_train_epochs, epochs),
    TEXT(limit_train_batches, "N|X.X", "the steps that count as one of those, or their share"),
    COUNT(seed, "12345", 0, 1e19, "of the weights, the dropout and the order of samples"),

    HEADING("Learning rate"),
    REAL(lr, "1e-3", 0, FLT_MAX, "the peak"),
    ALIAS(learning_rate, lr),
    REAL(min_lr, "0", 0, FLT_MAX, "the floor of the decay"),
    CHOICE(lr_decay_style, "cosine",
           "constant|linear|cosine|exponential|plateau|polynomial|inverse_sqrt|wsd|wsd_linear|wsd_sqrt", "the curve"),
    COUNT(lr_decay_iters, NULL, 1, BIG, "the step at which the decay ends [the last]"),
    REAL(warmup, "0.05", 0, 1, "the share of those steps that warms up"),
    COUNT(warmup_steps, NULL, 0, BIG, "the same as a count"),
    ALIAS(num_warmup_steps, warmup_steps),
    REAL(plateau, "0", 0, 1, "the share that then stays at the peak, for plateau and wsd"),
    REAL(lr_power, "1", FLT_MIN, FLT_MAX, "for polynomial"),
    CHOICE(lr_compat, "neox", "neox|nemo|sagemaker|transformers|deepspeed", "whose formulas to follow"),
    CHOICE(lr_scheduler_type, NULL,
           "linear|cosine|polynomial|constant|constant_with_warmup|inverse_sqrt|warmup_stable_decay",
           "transformers' name of a curve, with its formulas"),

    HEADING("Optimizer"),
    SWITCH(use_adamw, "1", "0 is Adam with the decay added to the gradient"),
    REAL(weight_decay, "0.1", 0, FLT_MAX, "of all but biases and norms"),
    REAL(beta1, "0.9", 0, 1, "decay of Adam's mean"),
    REAL(beta2, "0.95", 0, 1, "decay of Adam's variance"),
    REAL(adam_epsilon, "1e-8", FLT_MIN, FLT_MAX, "added to Adam's denominator"),
    REAL(grad_clip, "1", -FLT_MAX, INFINITY, "the limit of the gradient norm; 0 for none"),
    REAL(grad_norm_type, "2", FLT_MIN, INFINITY, "that norm's order, or inf"),
    TEXT(freeze, "PATTERN,...", "parameters not to train, such as 'tokens.*,block.0.*'"),
    TEXT(lr_scales, "PATTERN=X,...", "factors on the rate, such as 'tokens.*=0.1,*.bias=2'"),
    TEXT(weight_decays, "PATTERN=X,...", "decays, such as 'tokens.*=0,positions.*=0'"),

    HEADING("Device and precision"),
    CHOICE(device, "auto", "auto|cpu|cuda", "auto is a GPU if there is one"),
    COUNT(gpu, "0", 0, INT32_MAX, "which GPU; further ranks on a machine take the next ones"),
    COUNT(threads, NULL, 1, INT32_MAX, "CPU threads of each rank [its share of the cores]"),
    TEXT(isa, "NAME", "avx512, avx2, neon or portable [the best one here]"),
    CHOICE(precision, "auto", "auto|fp32|bf16|fp16|fp8", "auto is bf16 on a GPU, else fp32; fp8 is bf16 with --fp8 1"),
    SWITCH(tf32, "0", "let a GPU round the operands of fp32 products to 10 bits"),
    SWITCH(bf16, NULL, "1 is --precision bf16"),
    SWITCH(fp16, NULL, "1 is --precision fp16"),
    SWITCH(fp8, "0", "train the blocks' linear layers in FP8; the rest is bf16 unless that is given"),
    COUNT(fp8_amax_history_len, "1024", 1, 65536, "steps whose largest magnitudes are kept"),
    CHOICE(fp8_amax_compute_algo, "max", "max|most_recent", "which of those sets a scale"),
    REAL(loss_scale, "0", 0, FLT_MAX, "a static loss scale, or 0 for a dynamic one; loss scales are for fp16 only"),
    REAL(initial_loss_scale, "65536", FLT_MIN, FLT_MAX, "where the dynamic scale starts"),
    COUNT(loss_scale_window, "1000", 1, BIG, "clean steps that double it"),
    REAL(min_loss_scale, "1", FLT_MIN, FLT_MAX, "overflows halve it down to this"),
    COUNT(hysteresis, "2", 1, BIG, "overflows before it first halves"),
    SWITCH(consecutive_hysteresis, "0", "they have to come in a row"),
    COUNT(max_overflows, "20", 0, BIG, "stop after so many in a row that no lower scale can mend; 0 never stops"),
    NOTICE(attention_in_fp32, "the softmax is always in fp32"),
    NOTICE(query_key_layer_scaling, "attention scores are always in fp32, and cannot overflow fp16"),

    HEADING("Parallelism"),
    COUNT(nproc, "1", 1, 1 << 20, "ranks in this process; under mpirun, srun or torchrun the launcher decides"),
    COUNT(tensor_parallel_degree, "1", 1, 1 << 20, "ranks that split each layer; the rest are data-parallel"),
    COUNT(context_parallel_degree, "1", 1, 1 << 20, "ranks that split each sample's positions"),
    CHOICE(cp_comm_type, "p2p", "p2p|all_gather", "their keys and values go round a ring, or are gathered"),
    COUNT(expert_parallel_degree, "1", 1, 1024, "data- or context-parallel ranks that split a mixture's experts"),
    SWITCH(global_token_shuffle, "0", "those deal their tokens out among themselves before routing"),
    NOTICE(moe_all_to_all_dispatcher, "tokens always go straight to their experts' ranks"),
    SWITCH(sequence_parallel, "0", "tensor-parallel ranks also split the tokens of norms, dropouts and residuals"),
    SWITCH(prescaled_batch, "1", "they share one micro-batch; with 0 each brings its own"),
    COUNT(zero_stage, "0", 0, 3, "1 shards the optimizer's state, 2 the gradients too, and 3 the weights too"),
    SWITCH(shard_optimizer_state, "0", "1 is --zero_stage 1"),
    CHOICE(sharding_strategy, "no_shard", "no_shard|shard_grad_op|full_shard|hybrid_shard|_hybrid_shard_zero2",
           "stages 0, 2 and 3, and 3 and 2 within each machine"),
    COUNT(shard_degree, "0", 0, 1 << 20, "shard within groups of this many, as hybrid_shard does; 0 is all"),
    CHOICE(placement_strategy, "megatron", "megatron|cluster|spread|DPT|DTP|PDT|PTD|TDP|TPD",
           "the order of ranks, slowest first; the words are PDT, DPT and TPD"),
    REAL(bucket_cap_mb, "25", 0, 1e9, "MiB of gradients that are summed together"),
    REAL(distributed_timeout, "600", 1e-3, 1e9, "seconds of waiting for another rank that end the run"),
    TEXT(rendezvous_dir, "DIR", "a folder that all ranks share, to start NCCL with no MPI [.trainkit]"),
    NOTICE(forward_prefetch, "the next block's weights are always gathered ahead"),
    NOTICE(backward_fetch_policy, "the next block's weights are always gathered ahead"),
    NOTICE(limit_all_gathers, "only one block is ever gathered ahead"),
    NOTICE(auto_wrap_policy, "each block is a unit of sharding"),
    NOTICE(use_orig_params, "parameters always keep their names and groups"),
    NOTICE(distributed_backend, "the device and the launcher decide between NCCL, MPI and threads"),
    NOTICE(same_seed, "weights and the order of samples never depend on the rank"),

    HEADING("Pipeline"),
    COUNT(pipeline_parallel_degree, "1", 1, 64, "stages that split the layers"),
    COUNT(virtual_pipeline_degree, "1", 1, 1024, "chunks of layers that each stage takes in turn"),
    TEXT(partition_assignment, "N,...", "the layers of each chunk [equal, with one more for the last]"),
    SWITCH(manual_partition, "1", "0 evens out the chunks' FLOPs instead, the head's among them"),
    COUNT(microbatches, "1", 1, INT32_MAX, "cut each --train_batch_size into so many, as SageMaker does"),
    COUNT(active_microbatches, NULL, 1, INT32_MAX, "the most that wait for their backward pass [the stages]"),

    HEADING("Memory"),
    SWITCH(activation_checkpointing, "0", "recompute activations in the backward pass; the next two imply it"),
    ALIAS(gradient_checkpointing, activation_checkpointing),
    CHOICE(recompute_method, "uniform", "uniform|block",
           "keep the input of each group of n layers, or redo the first n"),
    COUNT(recompute_num_layers, "1", 1, INT32_MAX, "that n"),
    SWITCH(offload_activations, "0", "keep what the backward pass needs in pinned host memory"),
    COUNT(activation_loading_horizon, "1", 1, INT32_MAX, "and fetch it so many blocks ahead"),
    SWITCH(offload_optimizer, "0", "keep the masters and Adam's moments there"),
    SWITCH(cpu_offload, "0", "keep those and the weights there"),
    SWITCH(enable_memory_profiling, "0", "report memory by kind, and the bytes that a step sends"),
    REAL(memory_limit_gib, NULL, 0, 1e9, "refuse a run that needs more on a rank; 0 refuses none [what is free]"),
    SWITCH(dry_run, "0", "train nothing; print the run's size as JSON, and the layouts within that limit"),

    HEADING("Checkpoints"),
    TEXT(checkpoint_dir, "DIR", "where they go; one is also saved at the end, and on SIGTERM or SIGINT"),
    COUNT(checkpoint_freq, "1000", 1, BIG, "steps between them"),
    TEXT(extra_save_iters, "N,...", "more steps to save at; 0 is before the first"),
    COUNT(num_kept_checkpoints, "2", 0, BIG, "the latest that stay; 0 is all"),
    CHOICE(checkpoint_type, "sharded", "sharded|local|use_pg_with_util|async_sharded|async_local",
           "all give one format; the async ones write in the background"),
    TEXT(resume_from_checkpoint, "DIR|auto",
         "a checkpoint or their folder; auto is --checkpoint_dir's latest, if it has any"),
    SWITCH(finetune, "0", "take only its weights, and start at step 1"),
    SWITCH(load_partial, "0", "resume from --checkpoint_dir, which has to have a checkpoint"),
    SWITCH(load_full, "0", "start from the Hugging Face folder --model_dir"),

    HEADING("Seeing the run"),
    COUNT(logging_freq, "50", 1, BIG, "steps between lines of progress"),
    COUNT(logging_freq_for_avg, NULL, 1, BIG, "steps between lines of averages over them [only at the end]"),
    SWITCH(timers, "0", "show each phase's time too, as the least and the most over the ranks"),
    REAL(peak_tflops, NULL, FLT_MIN, FLT_MAX, "of one GPU or machine, for MFU [known for the A100, H100 and H200]"),
    TEXT(metrics_file, "FILE", "append one JSON object for each step and validation"),
    TEXT(tensorboard_dir, "DIR", "write TensorBoard's event files there"),
    SWITCH(ci, "0", "print SageMaker's metrics at the end, and hold a fresh run to these three"),
    REAL(time_to_train, NULL, 0, FLT_MAX, "seconds that it stays below"),
    REAL(throughput, NULL, 0, FLT_MAX, "samples a second that it stays above"),
    REAL(loss, NULL, 0, FLT_MAX, "that its last step stays below"),

    HEADING("Validation and output"),
    COUNT(validation_freq, NULL, 1, BIG, "steps between validations [only after the last]"),
    COUNT(validation_batches, "0", 0, BIG, "the most batches in one; 0 is all of --test_dir"),
    COUNT(val_batch_size, NULL, 1, INT32_MAX, "a data-parallel rank's samples in each [train_batch_size]"),
    TEXT(limit_val_batches, "N|X.X", "NeMo's limit instead: global batches, or a share of --test_dir; 0 is none"),
    SWITCH(save_final_model, "0", "write a Hugging Face folder at the end"),
    ALIAS(save_final_full_model, save_final_model),
    TEXT(model_dir, "DIR", "that folder [model in --checkpoint_dir]"),
    CHOICE(save_dtype, "fp32", "fp32|bf16|fp16", "the type of its weights"),
    REAL(max_shard_size_gb, "5", 0, 1e6, "the most in one of its files"),
    COUNT(sample_tokens, "0", 0, 1e8, "tokens of text to generate at the end"),
    TEXT(sample_prompt, "TEXT", "what they continue [a line break]"),
    REAL(sample_temperature, "0.8", 0, FLT_MAX, "0 is greedy"),

    HEADING("Debugging"),
    TEXT(watch, "PATTERN,...", "print statistics of these parameters or activations, and their gradients"),
    SWITCH(check_finite, "0", "stop at the first op that produces an infinity or a NaN"),

    HEADING("Other flags of SageMaker's scripts"),
    SWITCH(do_train, "1", "0 is --max_steps 0, which only validates"),
    SWITCH(do_eval, "1", "0 is --limit_val_batches 0"),
    NOTICE(delayed_param, "no rank ever builds more than its part of the model"),
    NOTICE(clean_cache, "memory is reused from step to step"),
    NOTICE(log_reduced_training_loss, "the loss is always that of all ranks"),
    NOTICE(summary_first_pdrop, "a language model has no summary head"),
    NOTICE(use_smp_flash_attn, "attention never stores its scores"),
    NOTICE(use_smp_implementation, "there is one implementation"),
    NOTICE(smp_version, "there is one implementation"),
    NOTICE(framework, "there is one implementation"),
    NOTICE(fused_softmax, "it is always fused"),
    NOTICE(fused_bias_gelu, "it is always fused"),
    NOTICE(optimize, "--sequence_parallel 1 saves memory under tensor parallelism"),
    NOTICE(static_mode, "nothing is traced"),
    NOTICE(fast_mode, "nothing is traced"),
    NOTICE(skip_tracing, "nothing is traced"),
    NOTICE(trace_device, "nothing is traced"),
    NOTICE(moe_fp8_checkpoint_attn, "--activation_checkpointing recomputes whole blocks"),
    NOTICE(moe_fp8_checkpoint_moe, "--activation_checkpointing recomputes whole blocks"),
    NOTICE(activation_strategy, "see --recompute_method and --recompute_num_layers"),
    NOTICE(fsdp_transformer_layer_cls_to_wrap, "each block is a unit of sharding"),
    NOTICE(skip_full_optimizer, "the final model never has optimizer state, and a checkpoint always has"),
    NOTICE(use_fsx, "checkpoints always need a folder that all ranks share"),
    NOTICE(preserve_np_state, "validation draws no random numbers"),
    NOTICE(nccl_test_log, "the network is not tested"),
    NOTICE(profile_nsys, "NVTX ranges are always on; start the trainer under nsys"),
    NOTICE(rank, "the launcher tells each process its rank"),
    NOTICE(local_rank, "the launcher tells each process its rank"),
    NOTICE(world_size, "the launcher tells each process its rank"),
};

static const char usage[] = "Trains a GPT. For example:\n"
                            "  train --training_dir input.txt --max_steps 2000 --sample_tokens 300\n"
                            "Flags are --name value or --name=value, with - and _ alike. Defaults are in brackets.\n"
                            "A PATTERN matches whole names such as block.0.up.weight, with * for any text.\n";

#define GIVEN(name) flag_given(parsed.table, &parsed.name)

/* A dry run plans for the device that was named, whether or not it is here. */
static void derive_device(options *o) {
    const char *why_not = NULL;
    if (o->device == DEVICE_CPU || (o->device == DEVICE_CUDA && o->dry_run)) return;
    o->backend = find_gpu(&why_not);
    if (!o->backend && o->device == DEVICE_CUDA) {
        print_error("--device cuda: %s", why_not);
        exit(1);
    }
    if (!o->backend) notice("using the CPU: %s", why_not);
    o->device = o->backend ? DEVICE_CUDA : DEVICE_CPU;
}

static void derive_precision(options *o) {
    const int switched = o->bf16 ? PRECISION_BF16 : o->fp16 ? PRECISION_FP16 : PRECISION_AUTO;
    if (o->precision == PRECISION_FP8 && GIVEN(fp8) && !o->fp8) usage_error("--precision fp8 contradicts --fp8 0");
    if (o->precision == PRECISION_FP8) o->fp8 = true, o->precision = PRECISION_BF16;
    if (!o->fp8 && (GIVEN(fp8_amax_history_len) || GIVEN(fp8_amax_compute_algo)))
        notice("--fp8_amax_history_len and --fp8_amax_compute_algo have no effect without --fp8 1");
    if ((o->bf16 && o->fp16) || (switched && o->precision && switched != o->precision))
        usage_error("--precision, --bf16 and --fp16 contradict each other");
    if (!o->precision)
        o->precision = switched ? switched : o->device == DEVICE_CUDA || o->fp8 ? PRECISION_BF16 : PRECISION_FP32;
    if (o->precision == PRECISION_FP16 && o->loss_scale == 0 && o->min_loss_scale > o->initial_loss_scale)
        usage_error("--min_loss_scale %g is above --initial_loss_scale %g", o->min_loss_scale, o->initial_loss_scale);
}

static void check_together(const options *o) {
    const tk_decay_style style = (tk_decay_style)o->lr_decay_style;
    if (!o->training_dir && !o->use_synthetic_data && !o->dry_run)
        usage_error("there is no data: give --training_dir PATH or --use_synthetic_data 1; see --help");
    if (o->save_final_model && !o->model_dir) usage_error("--save_final_model needs --model_dir");
    if (flag_typed(o->table, &o->warmup) && GIVEN(warmup_steps))
        usage_error("--warmup and --warmup_steps contradict each other");
    if (o->resid_pdrop == 1 || o->embd_pdrop == 1 || o->attn_pdrop == 1 || o->lora_dropout == 1)
        usage_error("a dropout must be below 1");
    if (o->beta1 == 1 || o->beta2 == 1) usage_error("--beta1 and --beta2 must be below 1");
    const char *problem = tk_schedule_problem(schedule_of(o, 1));
    if (problem) usage_error("%s; see --lr, --min_lr, --lr_decay_style and --lr_compat", problem);
    if (o->training_dir && o->use_synthetic_data) notice("--training_dir has no effect with --use_synthetic_data 1");
    if (!o->ci && (GIVEN(time_to_train) || GIVEN(throughput) || GIVEN(loss)))
        notice("--time_to_train, --throughput and --loss have no effect without --ci 1");
    if (GIVEN(max_steps) && flag_typed(o->table, &o->epochs))
        notice("--epochs has no effect with --max_steps; --limit_train_batches shortens each epoch");
    if (o->limit_train_batches && (GIVEN(max_steps) || !GIVEN(epochs)))
        notice("--limit_train_batches has no effect unless --epochs sets the run's length");
    if (o->model_dir && !o->save_final_model && !o->load_full)
        notice("nothing is written to --model_dir without --save_final_model 1");
    if (o->validation_freq && !o->test_dir) notice("--validation_freq has no effect without --test_dir or --split");
    if (o->plateau > 0 && style != TK_PLATEAU && style < TK_WSD_COSINE)
        notice("--plateau has no effect on this decay style");
    if (o->min_lr > 0 && o->lr_compat == TK_LR_TRANSFORMERS && style != TK_POLYNOMIAL && style < TK_WSD_COSINE)
        notice("--min_lr has no effect on this schedule of transformers");
}

/* Whether another flag, or the pretrained model, decides in this one's place. */
static bool is_superseded(const options *o, const flag *f, bool shapes_model) {
    if (f->origin && strcmp(f->origin, "--dataset_path") == 0) return true;
    if (shapes_model && o->hf_pretrained_model_name_or_dir && !f->origin) return true;
    return (o->split && f->value == &o->test_dir) || (GIVEN(warmup_steps) && f->value == &o->warmup);
}

/* The files that go with an export have absolute paths, as it may be made from another folder. */
static const tk_setting *settings_of(const options *o) {
    tk_setting *settings = needed(calloc((size_t)o->table.count + 1, sizeof *settings)), *next = settings;
    bool shapes_model = false;
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) {
        if (f->value == &o->model_type || f->value == &o->training_dir) shapes_model = f->value == &o->model_type;
        if (is_superseded(o, f, shapes_model) || !(next->value = flag_text(f))) continue;
        const bool exported = f->value == &o->tokenizer || f->value == &o->hf_pretrained_model_name_or_dir;
        const char *absolute = exported ? realpath(next->value, NULL) : NULL;
        if (absolute) next->value = absolute;
        next++->name = f->name;
    }
    return settings;
}

const options *read_options(int argc, char **argv) {
    parsed.table = (flag_table){flags, sizeof flags / sizeof *flags, usage,
                                "checkpoint_dir|checkpoint_freq|num_kept_checkpoints|tensorboard_dir"};
    if (tk_launched().rank > 0) mute_notices();
    parse_flags(parsed.table, argc, argv);
    apply_sagemaker_flags(&parsed);
    if (parsed.config.count) apply_neox_config(&parsed);
    if (!GIVEN(print_config)) parsed.print_config = parsed.config.count;
    apply_sagemaker_channels(&parsed);
    derive_checkpoints(&parsed);
    derive_layout(&parsed);
    if (!GIVEN(activation_checkpointing))
        parsed.activation_checkpointing = GIVEN(recompute_method) || GIVEN(recompute_num_layers);
    if (parsed.hf_pretrained_model_name_or_dir && !GIVEN(max_context_width))
        parsed.max_context_width = 0; /* the model's */
    derive_data(&parsed);
    check_together(&parsed);
    derive_device(&parsed);
    derive_precision(&parsed);
    if (parsed.device == DEVICE_CUDA && (GIVEN(threads) || GIVEN(isa)))
        notice("--threads and --isa have no effect on a GPU");
    if (parsed.device == DEVICE_CPU && (parsed.offload_activations || parsed.layout.offload_optimizer) &&
        !parsed.dry_run)
        notice("offloading saves nothing on the CPU");
    if (parsed.device == DEVICE_CPU && (GIVEN(gpu) || parsed.tf32))
        notice("--gpu and --tf32 have no effect on the CPU");
    parsed.settings = settings_of(&parsed);
    return &parsed;
}

tk_context_desc context_of(const options *o) {
    const tk_type precision = o->precision == PRECISION_BF16   ? TK_BF16
                              : o->precision == PRECISION_FP16 ? TK_F16
                                                               : TK_F32;
    return (tk_context_desc){.seed = (uint64_t)o->seed,
                             .precision = precision,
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
    return (int64_t)fmin(BIG, (double)tk_steps_for(o->batching, samples, o->epochs, o->train_limit, done));
}

tk_schedule schedule_of(const options *o, int64_t steps) {
    const int64_t end = o->lr_decay_iters ? o->lr_decay_iters : steps > 0 ? steps : 1;
    const double warmup = GIVEN(warmup_steps) ? (double)o->warmup_steps : o->warmup * (double)end;
    /* transformers turns a share into whole steps by rounding up */
    return (tk_schedule){.style = (tk_decay_style)o->lr_decay_style,
                         .peak = o->lr,
                         .minimum = o->min_lr,
                         .warmup = o->lr_compat == TK_LR_TRANSFORMERS ? ceil(warmup) : warmup,
                         .steps = end,
                         .formulas = (tk_formulas)o->lr_compat,
                         .hold = o->plateau * (double)end,
                         .power = o->lr_power};
}
