/* The trainer's flags: for each its name, attributes, default, range and help. --help prints them in this order. */
#include "table.h"

#include "model.h"

#include <float.h>
#include <math.h>

static options parsed;

#define BIG MOST_COUNT
#define ROW(kind_, name_, attributes_, ...) \
    { .kind = (kind_), .name = #name_, .value = &parsed.name_, .attributes = (attributes_), __VA_ARGS__ }
#define SWITCH(name, attributes, standard_, help_) \
    ROW(FLAG_SWITCH, name, attributes, .standard = (standard_), .help = (help_))
#define COUNT(name, attributes, standard_, least_, most_, help_) \
    ROW(FLAG_COUNT, name, attributes, .standard = (standard_), .least = (least_), .most = (most_), .help = (help_))
#define REAL(name, attributes, standard_, least_, most_, help_) \
    ROW(FLAG_REAL, name, attributes, .standard = (standard_), .least = (least_), .most = (most_), .help = (help_))
#define TEXT(name, attributes, shape, help_) ROW(FLAG_TEXT, name, attributes, .choices = (shape), .help = (help_))
#define FILES(name, attributes, help_) ROW(FLAG_FILES, name, attributes, .choices = "FILE...", .help = (help_))
#define CHOICE(name, attributes, standard_, choices_, help_) \
    ROW(FLAG_CHOICE, name, attributes, .standard = (standard_), .choices = (choices_), .help = (help_))
#define HEADING(title) \
    { .kind = FLAG_HEADING, .name = (title) }
#define ALIAS(name_, of) \
    { .kind = FLAG_ALIAS, .name = #name_, .help = #of }
#define NOTICE(name_, why) \
    { .kind = FLAG_NOTICE, .name = #name_, .help = (why) }

/* The usual sets of the attributes that table.h explains. */
enum {
    ONCE = 0,                            /* It holds for this start of the run alone. */
    KEPT = KEPT_ON_RESUME,               /* It stays with the run. */
    RECIPE = KEPT | DECIDES_RESULT,      /* It stays, and a change is reported. */
    MODEL = RECIPE | SHAPES_MODEL,       /* It stays with the weights. */
    SETUP = KEPT_WITH_DATA,              /* It stays only if the whole command is left to the checkpoint. */
    LAYOUT = SETUP | DEPENDS_ON_RANKS,   /* The same, on the same number of ranks. */
    OUTPUT = SETUP | IS_PATH | IS_OUTPUT /* The same, if the checkpoints have not moved. */
};

/* A choice lists its words in the order of its enum. */
static flag flags[] = {
    HEADING("Configuration"),
    FILES(config, ONCE | IS_PATH, "GPT-NeoX's YAML or JSON files; flags override them"),
    SWITCH(print_config, ONCE, NULL, "print the flags that the run resolves to, at the start [with --config]"),

    HEADING("Model"),
    CHOICE(model_type, MODEL, "gpt2", NULL /* see parse_options */, "the family, which sets what has no default here"),
    TEXT(hf_pretrained_model_name_or_dir, KEPT | SHAPES_MODEL | IS_PATH, "DIR|NAME",
         "a Hugging Face model or a PEFT adapter to start from, as a folder or a name\n"
         "on the Hub; it sets the shape and the dropouts"),
    ALIAS(model_id, hf_pretrained_model_name_or_dir),
    COUNT(num_layers, MODEL, "4", 1, BIG, "transformer blocks"),
    COUNT(hidden_width, MODEL, "128", 1, BIG, "channels of the residual stream"),
    COUNT(num_heads, MODEL, "4", 1, BIG, "attention heads"),
    COUNT(intermediate_size, MODEL, NULL, 1, BIG, "channels inside the MLP"),
    ALIAS(llama_intermediate_size, intermediate_size),
    COUNT(num_key_value_heads, MODEL, NULL, 1, BIG, "heads of keys and values, each shared by a group of heads"),
    COUNT(head_dim, MODEL, NULL, 1, BIG, "channels of a head [hidden_width / num_heads]"),
    COUNT(sliding_window, MODEL, NULL, 0, BIG, "the most keys that a query sees; 0 is all"),
    TEXT(full_attention_layers, MODEL, "DIGITS", "layers without that window, as in 001 for every third; 0 is none"),
    CHOICE(activation, MODEL, NULL, NULL /* see parse_options */, "of the MLP; one that ends in glu is gated"),
    CHOICE(norm, MODEL, NULL, "layernorm|rmsnorm", "the kind of norm"),
    REAL(norm_epsilon, MODEL, NULL, FLT_MIN, FLT_MAX, "what a norm adds to its variance"),
    CHOICE(norm_placement, MODEL, NULL, "before|after|around",
           "norms on the inputs of attention and the MLP, their results, or both"),
    SWITCH(qk_norm, MODEL, NULL, "a norm of each head of queries and keys"),
    CHOICE(pos_emb, MODEL, NULL, "learned|rotary|none", "the kind of positions"),
    SWITCH(parallel_residual, MODEL, NULL, "attention and the MLP both read the block's input"),
    SWITCH(attention_bias, MODEL, NULL, "biases on the linears of attention"),
    SWITCH(mlp_bias, MODEL, NULL, "biases on the linears of the MLP"),
    SWITCH(tie_word_embeddings, MODEL, NULL, "the head shares the token embedding's weight"),
    REAL(embedding_multiplier, MODEL, NULL, 1e-30, 1e30, "a factor on the token embedding"),
    REAL(attention_multiplier, MODEL, NULL, 1e-30, 1e30, "the factor on attention's scores [1 / sqrt(head_dim)]"),
    REAL(residual_multiplier, MODEL, NULL, 1e-30, 1e30, "a factor on the results of attention and the MLP"),
    REAL(logits_scaling, MODEL, NULL, 1e-30, 1e30, "a divisor of the logits"),
    REAL(final_logit_softcapping, MODEL, NULL, 0, 1e30, "the logits become this x tanh(logits / this); 0 is no cap"),
    COUNT(vocab_size, MODEL, NULL, 1, INT32_MAX, "token ids [the tokenizer's]"),
    COUNT(max_context_width, MODEL, "64", 1, INT32_MAX,
          "the most positions in a sample; by default rows get more if they need it,\n"
          "and a pretrained model gets 1024 of a stream"),
    REAL(resid_pdrop, MODEL, "0", 0, 1, "dropout on each block's two outputs"),
    REAL(embd_pdrop, MODEL, "0", 0, 1, "dropout on the embeddings"),
    REAL(attn_pdrop, MODEL, "0", 0, 1, "dropout on the attention weights"),
    REAL(initializer_range, MODEL, "0.02", FLT_MIN, FLT_MAX, "standard deviation of the initial weights"),
    SWITCH(use_scaled_init_method, MODEL, "1",
           "scale the initial weights of the blocks' outputs by 1 / sqrt(2 x layers)"),
    CHOICE(init_method, MODEL, NULL, INIT_WORDS, "how initial weights are drawn, by GPT-NeoX's names"),
    CHOICE(output_layer_init_method, MODEL, NULL, INIT_WORDS, "how those of the blocks' output layers are drawn"),
    COUNT(make_vocab_size_divisible_by, MODEL, "128", 1, INT32_MAX,
          "pad the vocabulary in memory to a multiple of this; no result changes"),

    HEADING("Rotary positions"),
    REAL(rotary_pct, MODEL, NULL, FLT_MIN, 1, "the share of a head's channels that RoPE rotates"),
    REAL(rotary_emb_base, MODEL, NULL, 1, FLT_MAX, "the base of the frequencies"),
    SWITCH(rotary_interleaved, MODEL, NULL, "pair neighbouring channels, and not the two halves"),
    TEXT(unrotated_layers, MODEL, "DIGITS", "layers without RoPE, as in 0001 for every fourth; 0 is none"),
    REAL(rope_local_base_freq, MODEL, NULL, 0, 1e30,
         "the base in layers with a window, which are then not scaled; 0 is none"),
    CHOICE(rope_scaling_type, MODEL, NULL, "default|llama3|linear|yarn",
           "linear slows all frequencies, and the other two the low ones"),
    REAL(rope_scaling_factor, MODEL, NULL, 1, FLT_MAX, "the factor by which they are slowed [8]"),
    REAL(rope_scaling_low_freq_factor, MODEL, NULL, FLT_MIN, FLT_MAX,
         "frequencies with fewer cycles in the original context are fully slowed [1]"),
    REAL(rope_scaling_high_freq_factor, MODEL, NULL, FLT_MIN, FLT_MAX,
         "frequencies with more cycles in the original context are not slowed [4; 32 for yarn]"),
    COUNT(rope_scaling_original_max_position_embeddings, MODEL, NULL, 1, INT32_MAX,
          "the context of the first training [8192, or for yarn a trained model's]"),
    NOTICE(patch_neox_rope, "RoPE's angles are always exact"),

    HEADING("Sparse attention and gMLP"),
    TEXT(attention_config, MODEL, "KIND,...,N|all",
         "each layer's kind, such as global,local,all; also gmlp, amlp, sparse_fixed,\n"
         "sparse_variable, bigbird and bslongformer"),
    COUNT(sparsity_block, MODEL, "16", 1, INT32_MAX, "positions in a block; the flags below count in blocks"),
    COUNT(num_local_blocks, MODEL, NULL, 1, INT32_MAX,
          "the size of sparse_fixed's groups, and of local's two-sided window [4]"),
    COUNT(num_sliding_window_blocks, MODEL, NULL, 1, INT32_MAX,
          "the window of bigbird and bslongformer [3], or of local"),
    COUNT(num_global_blocks, MODEL, "1", 0, INT32_MAX,
          "blocks that all see: bigbird's first, or the last in a sparse_fixed group"),
    COUNT(num_random_blocks, MODEL, NULL, 0, INT32_MAX,
          "random blocks that each block sees [bigbird 1, sparse_variable 0]"),
    SWITCH(different_layout_per_head, MODEL, "0", "each head draws its own random blocks"),
    TEXT(local_window_blocks, MODEL, "N,...", "sparse_variable's groups, of which the last repeats [4]"),
    TEXT(global_block_indices, MODEL, "N,...|none", "blocks that all see, in sparse_variable and bslongformer [0]"),
    TEXT(global_block_end_indices, MODEL, "N,...", "make each global index a range that ends before this block"),
    COUNT(gmlp_attn_dim, MODEL, "64", 1, INT32_MAX, "channels of amlp's one head"),

    HEADING("Mixture of experts"),
    SWITCH(moe, MODEL, "0", "make each MLP a mixture, in any family; mixtral's and qwen3_moe's are already"),
    COUNT(num_local_experts, MODEL, "8", 1, 1024, "experts in each layer; qwen3_moe has 128"),
    COUNT(num_experts_per_tok, MODEL, "2", 1, 1024, "experts for each token; qwen3_moe has 8"),
    COUNT(moe_intermediate_size, MODEL, NULL, 1, BIG,
          "channels inside an expert [intermediate_size, or qwen3_moe's own]"),
    TEXT(dense_layers, MODEL, "DIGITS", "layers without experts, as in 10 for every other from the first; 0 is none"),
    SWITCH(norm_topk_prob, MODEL, NULL,
           "the chosen experts' weights add up to 1; otherwise they are their probabilities"),
    CHOICE(moe_load_balancing, MODEL, "aux_loss", "none|aux_loss|sinkhorn|balanced",
           "how the router balances its experts; none for a pretrained model"),
    REAL(moe_aux_loss_coeff, MODEL, "0.001", 0, 1e30, "the factor on the balancing loss of aux_loss"),
    REAL(moe_z_loss_coeff, MODEL, "0", 0, 1e30, "the factor on the z-loss, with any router"),

    HEADING("LoRA"),
    COUNT(lora_rank, MODEL, "0", 0, 1 << 16,
          "freeze the model, and train adapters of this rank on its linears; 0 is none"),
    REAL(lora_alpha, MODEL, NULL, FLT_MIN, FLT_MAX, "adapters are scaled by this divided by the rank [the rank]"),
    REAL(lora_dropout, MODEL, "0", 0, 1, "dropout on the adapters' inputs"),
    TEXT(lora_layers, MODEL, "PATTERN,...",
         "the linears that get an adapter, such as q_proj,v_proj or '*.qkv,*.out'\n"
         "[all in the blocks]"),
    TEXT(lora_trained, MODEL, "PATTERN,...", "other parameters to train, such as '*norm*,*.bias'"),
    SWITCH(lora_shared_a, MODEL, NULL,
           "give q, k and v one adapter, and likewise gate and up [1 where transformers\n"
           "fuses them too, as in gpt2; on a resume, as the checkpoint has it]"),
    TEXT(base_model, ONCE | IS_PATH, "DIR|NAME",
         "the model under an adapter or a checkpoint of LoRA [the one that it names]"),

    HEADING("Data"),
    TEXT(training_dir, SETUP | IS_PATH, "PATH,...",
         "a file, a folder or a pattern such as 'shards/*train*'; several are blended"),
    ALIAS(train_data_paths, training_dir),
    ALIAS(data_path, training_dir),
    TEXT(dataset_path, SETUP | IS_PATH, "DIR", "a `datasets` folder of splits, for training and validation"),
    TEXT(train_data_weights, RECIPE, "X,...",
         "the paths' shares of the samples [by size; equal with --train_data_paths]"),
    TEXT(test_dir, SETUP | IS_PATH, "PATH,...", "held-out data for validation, given like --training_dir"),
    ALIAS(valid_data_paths, test_dir),
    TEXT(split, RECIPE, "X,X[,X]", "shares of the data to train on, validate on and leave unused, such as 98,2"),
    CHOICE(dataset_type, SETUP, "auto", "auto|text|gpt_jsonl|megatron|llmc|nanogpt|uint32|hf",
           "the format; auto tells it from the content"),
    CHOICE(data_type, RECIPE, "gpt", "gpt|bert", "the task; bert is build/research --idea masked_lm"),
    TEXT(text_column, RECIPE, "NAME", "the column of documents in JSONL or Arrow [told from the columns]"),
    TEXT(tokenizer, KEPT | SHAPES_MODEL | IS_PATH, "PATH",
         "a tokenizer.json or its folder [the pretrained model's, or one token a byte]"),
    SWITCH(replace_tokenizer, ONCE, "0", "allow a --tokenizer other than the one that the weights were trained with"),
    TEXT(end_token, RECIPE, "TEXT", "the token after each document and completion [the tokenizer's]"),
    SWITCH(document_mask, RECIPE, "0", "start attention and positions afresh after each end token of a stream"),
    TEXT(cache_dir, OUTPUT, "DIR", "where converted data is kept [~/.cache/trainkit]"),
    COUNT(show_samples, ONCE, "0", 0, 1e6, "print so many samples before training, with their targets in [[ ]]"),
    NOTICE(zipped_data, "gzip is told from the content"),
    NOTICE(data_num_workers, "a thread of each rank always reads one batch ahead"),
    NOTICE(fast_validation, "--validation_batches shortens validation"),
    SWITCH(use_synthetic_data, SETUP | DECIDES_RESULT, "0", "train on random ids"),
    SWITCH(shuffle, RECIPE, "1", "a new order in each epoch; 0 is the files' order"),
    COUNT(train_batch_size, ONCE, "12", 1, INT32_MAX,
          "samples in a micro-batch of one data-parallel rank; by default a batch that\n"
          "does not fit the memory is cut into smaller ones"),
    ALIAS(per_device_train_batch_size, train_batch_size),
    COUNT(gradient_accumulation_steps, ONCE, "1", 1, INT32_MAX, "micro-batches in a step"),
    COUNT(global_batch_size, DECIDES_RESULT, NULL, 1, INT32_MAX,
          "samples in a step: micro-batch x accumulation x data-parallel ranks"),
    TEXT(rampup_batch_size, RECIPE, "START,STEP,SAMPLES",
         "raise the global batch from START by STEP, over so many samples"),
    COUNT(max_steps, KEPT, "1000", 0, BIG, "steps to run; if given, it wins over --epochs"),
    ALIAS(max_training_steps, max_steps),
    ALIAS(max_train_steps, max_steps),
    REAL(epochs, KEPT, NULL, 0, 1e9, "passes over the data [3 for a pretrained model]"),
    ALIAS(num_train_epochs, epochs),
    TEXT(limit_train_batches, KEPT, "N|X.X", "shorten an epoch to so many steps, or to this share of its steps"),
    COUNT(seed, RECIPE, "12345", 0, 1e19, "the seed of the weights, the dropout and the order of samples"),

    HEADING("Learning rate"),
    REAL(lr, RECIPE, "1e-3", 0, FLT_MAX, "the peak rate; for a pretrained model 2e-5, or 2e-4 with LoRA"),
    ALIAS(learning_rate, lr),
    REAL(min_lr, RECIPE, "0", 0, FLT_MAX, "the rate that the decay ends at"),
    CHOICE(lr_decay_style, RECIPE, "cosine",
           "constant|linear|cosine|exponential|plateau|polynomial|inverse_sqrt|wsd|wsd_linear|wsd_sqrt",
           "the curve of the decay"),
    COUNT(lr_decay_iters, RECIPE, NULL, 1, BIG, "the step at which the decay ends [the last]"),
    REAL(lr_decay_fraction, RECIPE, "1", FLT_MIN, 1e3, "end the decay after this share of the run's steps instead"),
    REAL(warmup, RECIPE, "0.05", 0, 1, "the warm-up, as a share of the steps up to the decay's end"),
    COUNT(warmup_steps, RECIPE, NULL, 0, BIG, "the warm-up, in steps"),
    ALIAS(num_warmup_steps, warmup_steps),
    REAL(plateau, RECIPE, "0", 0, 1, "the share of those steps spent at the peak, for plateau and wsd"),
    REAL(lr_power, RECIPE, "1", FLT_MIN, FLT_MAX, "the exponent of the polynomial decay"),
    CHOICE(lr_compat, RECIPE, "neox", "neox|nemo|sagemaker|transformers|deepspeed",
           "the trainer whose formulas for the schedule to follow"),
    CHOICE(lr_scheduler_type, ONCE, NULL,
           "linear|cosine|polynomial|constant|constant_with_warmup|inverse_sqrt|warmup_stable_decay",
           "transformers' name of a curve, with its formulas"),

    HEADING("Optimizer"),
    CHOICE(optimizer, RECIPE, "adam", "adam|onebit_adam", "1-bit Adam's ranks exchange signs in place of gradients"),
    COUNT(freeze_step, RECIPE, "400", 1, BIG, "the update at which 1-bit Adam freezes its variance"),
    SWITCH(use_adamw, RECIPE, "1", "0 is Adam with the decay added to the gradient"),
    REAL(weight_decay, RECIPE, "0.1", 0, FLT_MAX, "the weight decay of all but biases and norms"),
    REAL(beta1, RECIPE, "0.9", 0, 1, "decay of Adam's mean"),
    REAL(beta2, RECIPE, "0.95", 0, 1, "decay of Adam's variance"),
    REAL(adam_epsilon, RECIPE, "1e-8", FLT_MIN, FLT_MAX, "added to Adam's denominator"),
    REAL(grad_clip, RECIPE, "1", -FLT_MAX, INFINITY, "the limit of the gradient norm; 0 for none"),
    REAL(grad_norm_type, RECIPE, "2", FLT_MIN, INFINITY, "the order of the gradient norm, or inf"),
    TEXT(freeze, RECIPE, "PATTERN,...", "parameters not to train, such as 'tokens.*,block.0.*'"),
    TEXT(lr_scales, RECIPE, "PATTERN=X,...", "factors on the rate, such as 'tokens.*=0.1,*.bias=2'"),
    TEXT(weight_decays, RECIPE, "PATTERN=X,...", "weight decays by name, such as 'tokens.*=0,positions.*=0'"),

    HEADING("Device and precision"),
    CHOICE(device, ONCE | OWN_TO_RANK, "auto", "auto|cpu|cuda", "auto is a GPU if there is one"),
    COUNT(gpu, ONCE | OWN_TO_RANK, "0", 0, INT32_MAX,
          "the number of the GPU; further ranks on a machine take the next ones"),
    COUNT(threads, ONCE | OWN_TO_RANK, NULL, 1, INT32_MAX, "CPU threads of each rank [its share of the cores]"),
    TEXT(isa, ONCE | OWN_TO_RANK, "NAME",
         "amx, avx512_bf16, avx512, avx2, bfmmla, neon or portable [the best one here]"),
    CHOICE(precision, RECIPE, "auto", "auto|fp32|bf16|fp16|fp8",
           "auto is bf16 on a GPU, and with AMX unless fully fine-tuning"),
    SWITCH(tf32, RECIPE, "0", "let a GPU round the operands of fp32 products to 10 bits"),
    SWITCH(bf16, ONCE, NULL, "1 is --precision bf16"),
    SWITCH(fp16, ONCE, NULL, "1 is --precision fp16"),
    SWITCH(fp8, RECIPE, "0", "train the blocks' linear layers in FP8, and by default the rest in bf16"),
    COUNT(fp8_amax_history_len, RECIPE, "1024", 1, 65536,
          "the steps for which FP8 remembers each tensor's largest magnitude"),
    CHOICE(fp8_amax_compute_algo, RECIPE, "max", "max|most_recent", "which of the remembered magnitudes sets a scale"),
    REAL(loss_scale, RECIPE, "0", 0, FLT_MAX,
         "a static loss scale, or 0 for a dynamic one; loss scales are for fp16 only"),
    REAL(initial_loss_scale, RECIPE, "65536", FLT_MIN, FLT_MAX, "where the dynamic loss scale starts"),
    COUNT(loss_scale_window, RECIPE, "1000", 1, BIG, "steps without an overflow after which the loss scale doubles"),
    REAL(min_loss_scale, RECIPE, "1", FLT_MIN, FLT_MAX, "the lowest that overflows may take the loss scale"),
    COUNT(hysteresis, RECIPE, "2", 1, BIG, "overflows before the loss scale first halves"),
    SWITCH(consecutive_hysteresis, RECIPE, "0", "count those overflows only if they come in a row"),
    COUNT(max_overflows, KEPT, "20", 0, BIG,
          "stop after so many overflows in a row at the lowest scale; 0 never stops"),
    NOTICE(attention_in_fp32, "the softmax is always in fp32"),
    NOTICE(query_key_layer_scaling, "attention scores are always in fp32, and cannot overflow fp16"),

    HEADING("Parallelism"),
    COUNT(nproc, SETUP | OWN_TO_RANK, "1", 1, 1 << 20,
          "ranks in this process; under mpirun, srun or torchrun the launcher decides"),
    COUNT(tensor_parallel_degree, LAYOUT, "1", 1, 1 << 20, "ranks that split each layer; the rest are data-parallel"),
    COUNT(context_parallel_degree, LAYOUT, "1", 1, 1 << 20, "ranks that split each sample's positions"),
    CHOICE(cp_comm_type, LAYOUT, "p2p", "p2p|all_gather",
           "context-parallel keys and values go round a ring, or are gathered"),
    COUNT(expert_parallel_degree, LAYOUT, "1", 1, 1024,
          "data- or context-parallel ranks that split a mixture's experts"),
    SWITCH(global_token_shuffle, LAYOUT, "0",
           "expert-parallel ranks shuffle their tokens among themselves before routing"),
    NOTICE(moe_all_to_all_dispatcher, "tokens always go straight to their experts' ranks"),
    SWITCH(sequence_parallel, LAYOUT, "0",
           "tensor-parallel ranks also split the tokens of norms, dropouts and residuals"),
    SWITCH(prescaled_batch, LAYOUT, "1", "tensor-parallel ranks share a micro-batch; with 0 each brings its own"),
    COUNT(zero_stage, LAYOUT, "0", 0, 3, "1 shards the optimizer's state, 2 the gradients too, and 3 the weights too"),
    SWITCH(shard_optimizer_state, LAYOUT, "0", "1 is --zero_stage 1"),
    CHOICE(sharding_strategy, LAYOUT, "no_shard", "no_shard|shard_grad_op|full_shard|hybrid_shard|_hybrid_shard_zero2",
           "FSDP's names for ZeRO 0, 2 and 3, and for 3 and 2 within a machine"),
    COUNT(shard_degree, LAYOUT, "0", 0, 1 << 20, "shard within groups of this many, as hybrid_shard does; 0 is all"),
    CHOICE(placement_strategy, LAYOUT, "megatron", "megatron|cluster|spread|DPT|DTP|PDT|PTD|TDP|TPD",
           "the ranks' axes, slowest first; the words are PDT, DPT and TPD"),
    REAL(bucket_cap_mb, SETUP, "25", 0, 1e9, "MiB of gradients that are summed together"),
    CHOICE(reduce_dtype, SETUP, "fp32", "fp32|bf16",
           "the type in which ranks sum gradients; bf16 sends half the bytes"),
    REAL(distributed_timeout, SETUP | OWN_TO_RANK, "600", 1e-3, 1e9,
         "end the run after waiting so many seconds for another rank"),
    TEXT(rendezvous_dir, OUTPUT, "DIR", "a folder that all ranks share, to start NCCL with no MPI [.trainkit]"),
    NOTICE(forward_prefetch, "the next block's weights are always gathered ahead"),
    NOTICE(backward_fetch_policy, "the next block's weights are always gathered ahead"),
    NOTICE(limit_all_gathers, "only one block is ever gathered ahead"),
    NOTICE(auto_wrap_policy, "each block is a unit of sharding"),
    NOTICE(use_orig_params, "parameters always keep their names and groups"),
    NOTICE(distributed_backend, "the device and the launcher decide between NCCL, MPI and threads"),
    NOTICE(same_seed, "weights and the order of samples never depend on the rank"),

    HEADING("Pipeline"),
    COUNT(pipeline_parallel_degree, LAYOUT, "1", 1, 64, "stages that split the layers"),
    COUNT(virtual_pipeline_degree, LAYOUT, "1", 1, 1024, "chunks of layers that each stage takes in turn"),
    TEXT(partition_assignment, LAYOUT, "N,...", "the layers of each chunk [equal, with one more for the last]"),
    SWITCH(manual_partition, LAYOUT, "1", "0 divides the layers by their FLOPs, counting the head's"),
    COUNT(microbatches, LAYOUT, "1", 1, INT32_MAX, "cut each --train_batch_size into so many, as SageMaker does"),
    COUNT(active_microbatches, LAYOUT, NULL, 1, INT32_MAX,
          "the most micro-batches that wait for their backward pass [the stages]"),

    HEADING("Memory"),
    SWITCH(activation_checkpointing, SETUP, "0",
           "recompute activations in the backward pass; --recompute_* implies it"),
    ALIAS(gradient_checkpointing, activation_checkpointing),
    CHOICE(recompute_method, SETUP, "uniform", "uniform|block",
           "recompute all layers in groups (uniform), or only the first ones (block)"),
    COUNT(recompute_num_layers, SETUP, "1", 1, INT32_MAX, "layers in each recomputed group or, with block, in all"),
    SWITCH(offload_activations, SETUP, "0", "keep what the backward pass needs in pinned host memory"),
    COUNT(activation_loading_horizon, SETUP, "1", 1, INT32_MAX, "fetch offloaded activations so many blocks ahead"),
    SWITCH(offload_optimizer, SETUP, "0", "keep the master weights and Adam's moments in host memory"),
    SWITCH(cpu_offload, SETUP, "0", "keep the optimizer's state and the weights in host memory"),
    SWITCH(enable_memory_profiling, ONCE, "0", "report memory by kind, and the bytes that a step sends"),
    REAL(memory_limit_gib, SETUP | OWN_TO_RANK, NULL, 0, 1e9,
         "refuse a run that needs more on a rank; 0 refuses none [what is free]"),
    SWITCH(dry_run, ONCE, "0", "train nothing; print the run's size as JSON, and layouts that fit the limit"),

    HEADING("Checkpoints"),
    TEXT(checkpoint_dir, ONCE | IS_PATH | IS_OUTPUT, "DIR",
         "the checkpoints' folder; one is also saved however the run ends\n"
         "[checkpoints in --model_dir, which go once the model is saved]"),
    COUNT(checkpoint_freq, KEPT, "1000", 1, BIG, "steps between checkpoints"),
    REAL(checkpoint_minutes, KEPT, "30", 0, 1e9, "the most minutes between checkpoints; 0 is no limit"),
    TEXT(extra_save_iters, KEPT, "N,...", "more steps to save at, which are kept for good; 0 is before the first"),
    COUNT(num_kept_checkpoints, KEPT, "2", 0, BIG, "how many of the latest checkpoints are kept; 0 keeps all"),
    CHOICE(checkpoint_type, KEPT, "sharded", "sharded|local|use_pg_with_util|async_sharded|async_local",
           "all give one format; the async ones write in the background"),
    SWITCH(whole_checkpoints, KEPT, "0", "with LoRA, keep the frozen weights too, so that no base model is needed"),
    TEXT(resume_from_checkpoint, ONCE | IS_PATH, "DIR|auto",
         "a checkpoint or their folder, which supplies the flags that are left out;\n"
         "auto is the run's own latest, if it has any"),
    SWITCH(new_data, ONCE, "0", "resume although the data has changed"),
    SWITCH(new_seed, ONCE, "0", "resume with another --seed, which repeats some samples and skips others"),
    SWITCH(finetune, ONCE, "0", "take only the checkpoint's weights, and start at step 1"),
    SWITCH(load_partial, ONCE, "0", "resume from --checkpoint_dir, which has to have a checkpoint"),
    SWITCH(load_full, ONCE, "0", "start from the Hugging Face folder --model_dir"),

    HEADING("Seeing the run"),
    COUNT(logging_freq, SETUP, "50", 1, BIG, "steps between lines of progress"),
    COUNT(logging_freq_for_avg, SETUP, NULL, 1, BIG, "steps between lines of averages over them [only at the end]"),
    SWITCH(timers, SETUP, "0", "show each phase's time too, as the least and the most over the ranks"),
    REAL(peak_tflops, SETUP, NULL, FLT_MIN, FLT_MAX,
         "one GPU's or machine's peak, for MFU [a CPU's, A100's, H100's or H200's]"),
    TEXT(metrics_file, OUTPUT, "FILE", "append one JSON object for each step and validation"),
    TEXT(tensorboard_dir, OUTPUT, "DIR", "write TensorBoard's event files there"),
    SWITCH(ci, ONCE, "0", "print SageMaker's metrics at the end, and apply the three limits below"),
    REAL(time_to_train, ONCE, NULL, 0, FLT_MAX, "with --ci, fail a run that takes so many seconds or more"),
    REAL(throughput, ONCE, NULL, 0, FLT_MAX, "with --ci, fail a run that has so many samples a second or fewer"),
    REAL(loss, ONCE, NULL, 0, FLT_MAX, "with --ci, fail a run whose last loss is this or more"),

    HEADING("Validation and output"),
    COUNT(validation_freq, SETUP, NULL, 1, BIG, "steps between validations [only after the last]"),
    COUNT(validation_batches, SETUP, "0", 0, BIG, "the most batches in a validation; 0 is all of --test_dir"),
    COUNT(val_batch_size, SETUP, NULL, 1, INT32_MAX,
          "samples in a data-parallel rank's batch of validation [train_batch_size]"),
    TEXT(limit_val_batches, SETUP, "N|X.X", "limit a validation to so many global batches, or to a share; 0 is none"),
    SWITCH(save_final_model, SETUP, NULL,
           "write a Hugging Face folder at the end [1, but 0 for synthetic data or with\n"
           "--checkpoint_dir or --adapter_dir, unless --model_dir is given]"),
    ALIAS(save_final_full_model, save_final_model),
    TEXT(model_dir, OUTPUT, "DIR", "the final model's folder [model in --checkpoint_dir, or a new trainkit-run-N]"),
    TEXT(adapter_dir, OUTPUT, "DIR", "a folder for the final adapters alone, which PEFT loads"),
    SWITCH(overwrite, ONCE, "0", "replace a model, an adapter or an unfinished run that those folders hold"),
    CHOICE(save_dtype, KEPT, "fp32", "fp32|bf16|fp16", "the type of the final model's or adapter's weights"),
    REAL(max_shard_size_gb, KEPT, "5", 0, 1e6, "the most gigabytes of weights in one of its files"),
    COUNT(sample_tokens, SETUP, "0", 0, 1e8, "tokens of text to generate at the end"),
    TEXT(sample_prompt, SETUP, "TEXT", "the text that the sample continues [a line break]"),
    REAL(sample_temperature, SETUP, "0.8", 0, FLT_MAX, "the temperature of the sample; 0 is greedy"),

    HEADING("Debugging"),
    TEXT(watch, ONCE, "PATTERN,...", "print statistics of these parameters or activations, and their gradients"),
    SWITCH(check_finite, ONCE, "0", "stop at the first op that produces an infinity or a NaN"),

    HEADING("Other flags of SageMaker's scripts"),
    SWITCH(do_train, ONCE, "1", "0 is --max_steps 0, which only validates"),
    SWITCH(do_eval, ONCE, "1", "0 is --limit_val_batches 0"),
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

options *parse_options(int argc, char **argv) {
    parsed.table = (flag_table){flags, sizeof flags / sizeof *flags, usage,
                                "checkpoint_dir|checkpoint_freq|num_kept_checkpoints|tensorboard_dir"};
    find_flag(parsed.table, "model_type")->choices = family_words();
    find_flag(parsed.table, "activation")->choices = activation_words();
    parsed.program = argv[0];
    if (tk_launched().rank > 0) mute_notices();
    parse_flags(parsed.table, argc, argv);
    return &parsed;
}
