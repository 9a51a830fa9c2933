/* The trainer's flags: for each its name, attributes, default, range and help. --help prints them in this order.
 *
 * A plain --help shows the examples at the end of this file and the rows with COMMON_FLAG, and has to fit in 60 lines.
 */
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
#define HEADING(topic_, title, note) \
    { .kind = FLAG_HEADING, .topic = (topic_), .name = (title), .help = (note) }
#define ALIAS(name_, of) \
    { .kind = FLAG_ALIAS, .name = #name_, .help = #of }
#define COMMON_ALIAS(name_, of) \
    { .kind = FLAG_ALIAS, .name = #name_, .help = #of, .attributes = COMMON_FLAG }
#define NOTICE(name_, why) \
    { .kind = FLAG_NOTICE, .name = #name_, .help = (why) }

/* The notes that several headings have. */
#define MODEL_NOTE "A pretrained model has its own values. For a new one, --model_type sets those that show no default."
#define DIGITS_NOTE "DIGITS has a 0 or a 1 for each layer, and repeats."
#define PATTERN_NOTE "A PATTERN matches whole names such as block.0.up.weight, with * for any text."
#define MUON_NOTE \
    "The defaults \"with Muon\" are for a new model with --optimizer muon, unless --muon_lr_scaling is changed."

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
    HEADING("config", "Configuration files", NULL),
    FILES(config, ONCE | IS_PATH, "YAML or JSON files in GPT-NeoX's format; flags override them"),
    SWITCH(print_config, ONCE, NULL,
           "before the first step, print every flag that is not at its default [0; 1 with --config]"),

    HEADING("model", "The model", MODEL_NOTE " " DIGITS_NOTE),
    CHOICE(model_type, MODEL | COMMON_FLAG, "gpt2", NULL /* see parse_options */, "the family of a new model"),
    TEXT(hf_pretrained_model_name_or_dir, KEPT | SHAPES_MODEL | IS_PATH, "DIR|NAME",
         "a Hugging Face model or adapter to start from: a folder or a Hub name"),
    COMMON_ALIAS(model_id, hf_pretrained_model_name_or_dir),
    COUNT(num_layers, MODEL | COMMON_FLAG, "4", 1, BIG, "transformer blocks of a new model"),
    COUNT(hidden_width, MODEL | COMMON_FLAG, "128", 1, BIG, "the hidden size of a new model"),
    COUNT(num_heads, MODEL | COMMON_FLAG, "4", 1, BIG, "attention heads of a new model"),
    COUNT(intermediate_size, MODEL, NULL, 1, BIG, "the hidden size of the MLP"),
    ALIAS(llama_intermediate_size, intermediate_size),
    COUNT(num_key_value_heads, MODEL, NULL, 1, BIG,
          "key and value heads; fewer than --num_heads gives grouped-query attention"),
    COUNT(head_dim, MODEL, NULL, 1, BIG, "the size of an attention head [hidden_width / num_heads]"),
    COUNT(sliding_window, MODEL, NULL, 0, BIG,
          "a token attends to at most this many of the latest tokens; 0 is no limit"),
    TEXT(full_attention_layers, MODEL, "DIGITS",
         "the layers that have no sliding window, as in 001 for every third; 0 is none"),
    CHOICE(activation, MODEL, NULL, NULL /* see parse_options */,
           "the MLP's activation; those that end in glu are gated"),
    CHOICE(norm, MODEL, NULL, "layernorm|rmsnorm", "the kind of normalization"),
    REAL(norm_epsilon, MODEL, NULL, FLT_MIN, FLT_MAX, "the small number that a norm adds to the variance"),
    CHOICE(norm_placement, MODEL, NULL, "before|after|around",
           "whether norms come before attention and the MLP, after them, or both"),
    SWITCH(qk_norm, MODEL, NULL, "normalize the queries and the keys of each head"),
    SWITCH(norm_gains, MODEL, NULL, "give norms learned gains; with 0 they have no parameters"),
    SWITCH(embedding_norm, MODEL, NULL, "normalize the embeddings before the first block"),
    CHOICE(pos_emb, MODEL, NULL, "learned|rotary|none", "the kind of position embedding"),
    SWITCH(parallel_residual, MODEL, NULL, "run attention and the MLP side by side on the block's input"),
    SWITCH(attention_bias, MODEL, NULL, "give attention's linear layers biases"),
    SWITCH(mlp_bias, MODEL, NULL, "give the MLP's linear layers biases"),
    SWITCH(tie_word_embeddings, MODEL, NULL, "use the token embedding's weight for the output head too"),
    REAL(embedding_multiplier, MODEL, NULL, 1e-30, 1e30, "multiply the token embeddings by this"),
    REAL(attention_multiplier, MODEL, NULL, 1e-30, 1e30,
         "multiply the attention scores by this [1 / sqrt(head_dim), unless the family sets another]"),
    REAL(residual_multiplier, MODEL, NULL, 1e-30, 1e30,
         "multiply the outputs of attention and the MLP by this before they are added to the residual stream"),
    REAL(logits_scaling, MODEL, NULL, 1e-30, 1e30, "divide the logits by this"),
    REAL(final_logit_softcapping, MODEL, NULL, 0, 1e30, "cap the logits smoothly, as X tanh(logits / X); 0 is no cap"),
    COUNT(vocab_size, MODEL, NULL, 1, INT32_MAX, "the size of the vocabulary [the tokenizer's]"),
    COUNT(make_vocab_size_divisible_by, MODEL, "128", 1, INT32_MAX,
          "pad the vocabulary in memory to a multiple of this, which changes no result"),
    COUNT(max_context_width, MODEL | COMMON_FLAG, "64", 1, INT32_MAX,
          "the most tokens in a sample [1024 for a pretrained model, if its context allows; conversations and other "
          "rows get what they need, up to the model's context, or 2048 if it is new]"),

    HEADING("init", "Dropout and initial weights",
            "A pretrained model has its own dropouts, which flags can change, and no need of initial weights."),
    REAL(resid_pdrop, MODEL, "0", 0, 1, "dropout on the outputs of attention and the MLP"),
    REAL(embd_pdrop, MODEL, "0", 0, 1, "dropout on the embeddings"),
    REAL(attn_pdrop, MODEL, "0", 0, 1, "dropout on the attention weights"),
    REAL(initializer_range, MODEL, "0.02", FLT_MIN, FLT_MAX,
         "the standard deviation of the initial weights; giving it selects the normal init in any family"),
    SWITCH(use_scaled_init_method, MODEL, "1",
           "scale the initial weights of the blocks' output layers by 1 / sqrt(2 x layers) [gpt_neox and nanochat have "
           "inits of their own]"),
    CHOICE(init_method, MODEL, NULL, INIT_WORDS,
           "how the initial weights are drawn [normal; small_init for gpt_neox; nanochat for nanochat]"),
    CHOICE(output_layer_init_method, MODEL, NULL, INIT_WORDS,
           "how the initial weights of the blocks' output layers are drawn [scaled_normal; wang_init for gpt_neox; "
           "zero for nanochat]"),

    HEADING("rope", "Rotary position embeddings", MODEL_NOTE " " DIGITS_NOTE),
    REAL(rotary_pct, MODEL, NULL, FLT_MIN, 1, "the share of a head's channels that RoPE rotates"),
    REAL(rotary_emb_base, MODEL, NULL, 1, FLT_MAX, "the base of RoPE's frequencies, also called theta"),
    SWITCH(rotary_interleaved, MODEL, NULL,
           "rotate pairs of neighbouring channels; 0 pairs a head's first half with its second"),
    TEXT(unrotated_layers, MODEL, "DIGITS", "the layers that have no RoPE, as in 0001 for every fourth; 0 is none"),
    REAL(rope_local_base_freq, MODEL, NULL, 0, 1e30,
         "a separate base for the layers with a sliding window, whose RoPE is then not scaled; 0 is none"),
    CHOICE(rope_scaling_type, MODEL, NULL, "default|llama3|linear|yarn",
           "how to stretch RoPE to a longer context: linear lowers all frequencies, llama3 and yarn only the low ones, "
           "and default none"),
    REAL(rope_scaling_factor, MODEL, NULL, 1, FLT_MAX,
         "the factor by which --rope_scaling_type lowers the frequencies [8]"),
    REAL(rope_scaling_low_freq_factor, MODEL, NULL, FLT_MIN, FLT_MAX,
         "a frequency with fewer cycles than this in the original context is lowered by the whole factor [1]"),
    REAL(rope_scaling_high_freq_factor, MODEL, NULL, FLT_MIN, FLT_MAX,
         "a frequency with more cycles than this in the original context is not lowered [4; 32 for yarn]"),
    COUNT(rope_scaling_original_max_position_embeddings, MODEL, NULL, 1, INT32_MAX,
          "the original context, which the model was first trained with [8192; for yarn, a trained model's own]"),
    NOTICE(patch_neox_rope, "RoPE's angles are always exact"),

    HEADING("sparse", "Sparse attention and gMLP", NULL),
    TEXT(attention_config, MODEL, "KIND,...,N|all",
         "the kinds of layer, and how often that list repeats, as in global,local,all. The other kinds are "
         "sparse_fixed, sparse_variable, bigbird, bslongformer, gmlp and amlp"),
    COUNT(sparsity_block, MODEL, "16", 1, INT32_MAX, "positions in a block of a sparse pattern"),
    COUNT(num_local_blocks, MODEL, NULL, 1, INT32_MAX,
          "blocks in a group of sparse_fixed, or in local's window, of which a block sees the earlier half [4]"),
    COUNT(num_sliding_window_blocks, MODEL, NULL, 1, INT32_MAX,
          "the window of bigbird and bslongformer, of which a block sees the earlier half; also local's, without "
          "--num_local_blocks [3; 4 for local]"),
    COUNT(num_global_blocks, MODEL, "1", 0, INT32_MAX,
          "blocks that every later block sees: the first ones in bigbird, and the last of each group in sparse_fixed"),
    COUNT(num_random_blocks, MODEL, NULL, 0, INT32_MAX,
          "random blocks that each block sees [1 for bigbird; 0 for sparse_variable]"),
    SWITCH(different_layout_per_head, MODEL, "0", "each head draws its own random blocks"),
    TEXT(local_window_blocks, MODEL, "N,...",
         "the sizes of sparse_variable's groups, in blocks; the last size repeats [4]"),
    TEXT(global_block_indices, MODEL, "N,...|none",
         "the blocks that every later block sees, in sparse_variable and bslongformer [0]"),
    TEXT(global_block_end_indices, MODEL, "N,...",
         "turn each of --global_block_indices into a range that ends before this block"),
    COUNT(gmlp_attn_dim, MODEL, "64", 1, INT32_MAX, "the size of amlp's single attention head"),

    HEADING("experts", "Mixture of experts", "A pretrained model has its own values. " DIGITS_NOTE),
    SWITCH(moe, MODEL, "0", "replace each MLP with a mixture of experts; mixtral and qwen3_moe always have them"),
    COUNT(num_local_experts, MODEL, "8", 1, 1024, "experts in each layer [128 for qwen3_moe]"),
    COUNT(num_experts_per_tok, MODEL, "2", 1, 1024, "experts that each token is routed to [8 for qwen3_moe]"),
    COUNT(moe_intermediate_size, MODEL, NULL, 1, BIG,
          "the hidden size of an expert [intermediate_size; 3/8 of hidden_width for qwen3_moe]"),
    TEXT(dense_layers, MODEL, "DIGITS",
         "the layers that keep a plain MLP, as in 10 for every other from the first; 0 is none"),
    SWITCH(norm_topk_prob, MODEL, NULL, "rescale the chosen experts' probabilities so that they add up to 1 [1]"),
    CHOICE(moe_load_balancing, MODEL, "aux_loss", "none|aux_loss|sinkhorn|balanced",
           "how tokens are spread evenly over the experts; balanced sends them to each in turn [none for a pretrained "
           "model, unless its config asks for aux_loss]"),
    REAL(moe_aux_loss_coeff, MODEL, "0.001", 0, 1e30,
         "the weight of the load-balancing loss, with --moe_load_balancing aux_loss"),
    REAL(moe_z_loss_coeff, MODEL, "0", 0, 1e30, "the weight of the router's z-loss, which keeps its logits small"),

    HEADING("lora", "LoRA", "An adapter that is given as --model_id has its own values. " PATTERN_NOTE),
    COUNT(lora_rank, MODEL | COMMON_FLAG, "0", 0, 1 << 16,
          "freeze the model and train LoRA adapters of this rank; 0 is off"),
    REAL(lora_alpha, MODEL, NULL, FLT_MIN, FLT_MAX, "an adapter's output is multiplied by alpha / rank [the rank]"),
    REAL(lora_dropout, MODEL, "0", 0, 1, "dropout on the adapters' inputs"),
    TEXT(lora_layers, MODEL, "PATTERN,...",
         "the linear layers that get an adapter, such as q_proj,v_proj or '*.qkv,*.out' [all those in the blocks]"),
    TEXT(lora_trained, MODEL, "PATTERN,...",
         "parameters to train in full beside the adapters, such as '*norm*,*.bias'"),
    SWITCH(lora_shared_a, MODEL, NULL,
           "give q, k and v one adapter together, and likewise gate and up [1 where transformers has them as one "
           "layer, as in gpt2; otherwise 0]"),
    TEXT(base_model, ONCE | IS_PATH, "DIR|NAME", BASE_MODEL_HELP),

    HEADING("data", "Data",
            "The data may be text, JSON, JSONL, CSV, Parquet, Arrow or files of token ids. Quote a glob, as in "
            "'shards/*train*'."),
    TEXT(training_dir, SETUP | IS_PATH | COMMON_FLAG, "PATH,...",
         "the data: a file, a folder or a glob; several are blended"),
    ALIAS(train_data_paths, training_dir),
    ALIAS(data_path, training_dir),
    TEXT(dataset_path, SETUP | IS_PATH, "DIR",
         "a folder saved by the datasets library, with splits for training and validation"),
    TEXT(train_data_weights, RECIPE, "X,...",
         "each training path's share of the samples [by size; equal with --train_data_paths]"),
    TEXT(test_dir, SETUP | IS_PATH | COMMON_FLAG, "PATH,...",
         "held-out data for validation, given like --training_dir"),
    ALIAS(valid_data_paths, test_dir),
    TEXT(split, RECIPE | COMMON_FLAG, "X,X[,X]",
         "shares of the data to train on, validate on and leave out, as in 98,2"),
    CHOICE(dataset_type, SETUP, "auto", "auto|text|gpt_jsonl|megatron|llmc|nanogpt|uint32|hf",
           "the data's format; auto detects it"),
    CHOICE(data_type, RECIPE, "gpt", "gpt|bert",
           "the training task; only gpt runs here, and bert is build/research --idea masked_lm"),
    TEXT(text_column, RECIPE, "NAME", "the column that holds the text, in JSONL or a table [detected]"),
    TEXT(tokenizer, KEPT | SHAPES_MODEL | IS_PATH | COMMON_FLAG, "PATH",
         "a tokenizer.json or its folder [the model's, or one token a byte]"),
    SWITCH(replace_tokenizer, ONCE, "0", "allow a --tokenizer other than the one that the weights were trained with"),
    TEXT(end_token, RECIPE, "TEXT", "the token that is added after each document and completion [the tokenizer's]"),
    SWITCH(document_mask, RECIPE, "0", "keep attention within each document, and restart the positions at each"),
    TEXT(cache_dir, OUTPUT, "DIR", "where tokenized data is cached [$XDG_CACHE_HOME/trainkit or ~/.cache/trainkit]"),
    COUNT(show_samples, ONCE, "0", 0, 1e6,
          "print this many samples before training, with [[ ]] around the tokens to predict"),
    NOTICE(zipped_data, "gzip is told from the content"),
    NOTICE(data_num_workers, "a thread of each rank always reads one batch ahead"),
    NOTICE(fast_validation, "--validation_batches shortens validation"),
    SWITCH(use_synthetic_data, SETUP | DECIDES_RESULT, "0", "train on random tokens, to test or time a setup"),
    SWITCH(shuffle, RECIPE, "1", "shuffle the samples in each epoch; 0 keeps the files' order"),

    HEADING("batches", "Batches and the run's length",
            "--global_batch_size is --train_batch_size x --gradient_accumulation_steps x the data-parallel ranks. Give "
            "any two of the three flags."),
    COUNT(train_batch_size, ONCE, "12", 1, INT32_MAX,
          "samples in each data-parallel rank's micro-batch [if that does not fit in memory, it is split and the "
          "gradients are accumulated]"),
    ALIAS(per_device_train_batch_size, train_batch_size),
    COUNT(gradient_accumulation_steps, ONCE, "1", 1, INT32_MAX, "micro-batches in each optimizer step"),
    COUNT(global_batch_size, DECIDES_RESULT | COMMON_FLAG, NULL, 1, INT32_MAX,
          "samples in each step, over all ranks [12 for each data-parallel rank]"),
    TEXT(rampup_batch_size, RECIPE, "START,STEP,SAMPLES",
         "raise the global batch from START, STEP at a time, during the first SAMPLES samples"),
    COUNT(max_steps, KEPT | COMMON_FLAG, "1000", 0, BIG,
          "steps to train; with 0 the model is only evaluated [a pretrained model trains for --epochs instead]"),
    ALIAS(max_training_steps, max_steps),
    ALIAS(max_train_steps, max_steps),
    REAL(epochs, KEPT | COMMON_FLAG, NULL, 0, 1e9,
         "passes over the data, unless --max_steps is given [3 for a pretrained model]"),
    ALIAS(num_train_epochs, epochs),
    TEXT(limit_train_batches, KEPT, "N|X.X",
         "shorten each epoch to this many steps or, if the number has a point, to this share of them"),
    COUNT(seed, RECIPE, "12345", 0, 1e19, "the seed of the weights, the dropout and the order of samples"),

    HEADING("chat", "Conversations", NULL),
    SWITCH(chat, RECIPE, NULL,
           "1 applies the chat template to plain prompts and completions too, and 0 never applies it [only to "
           "messages, instructions, and questions with answers]"),
    TEXT(chat_template, ONCE | IS_PATH, "FILE|NAME", CHAT_TEMPLATE_HELP),
    ALIAS(chat_template_path, chat_template),
    TEXT(chat_template_kwargs, RECIPE, "JSON", CHAT_TEMPLATE_KWARGS_HELP),
    SWITCH(assistant_only_loss, RECIPE, "1", "train only on the assistant's turns; 0 trains on all tokens"),
    TEXT(messages_column, RECIPE, "NAME", "the column with a list of messages [messages or conversations]"),
    TEXT(prompt_column, RECIPE, "NAME", "the column of questions [instruction, prompt, question, query or input]"),
    TEXT(completion_column, RECIPE, "NAME", "the column of answers [output, completion, response or answer]"),

    HEADING("schedule", "The learning rate and its schedule",
            MUON_NOTE " Giving --lr_decay_style replaces all of Muon's schedule."),
    REAL(lr, RECIPE | COMMON_FLAG, "1e-3", 0, FLT_MAX,
         "the peak learning rate [0.03 with Muon; for a pretrained model 2e-5, or 2e-4 with LoRA]"),
    ALIAS(learning_rate, lr),
    REAL(min_lr, RECIPE, "0", 0, FLT_MAX,
         "the learning rate at the end of the decay [1e-7 with --lr_scheduler_type polynomial]"),
    CHOICE(lr_decay_style, RECIPE, "cosine",
           "constant|linear|cosine|exponential|plateau|polynomial|inverse_sqrt|wsd|wsd_linear|wsd_sqrt",
           "the shape of the decay. plateau and the wsd (warmup-stable-decay) styles first stay at the peak; see "
           "--plateau [wsd_linear with Muon]"),
    COUNT(lr_decay_iters, RECIPE, NULL, 1, BIG, "the step at which the decay ends [the last step]"),
    REAL(lr_decay_fraction, RECIPE, "1", FLT_MIN, 1e3,
         "the point at which the decay ends, as a share of the run's steps"),
    REAL(warmup, RECIPE, "0.05", 0, 1,
         "the length of the warm-up, as a share of --lr_decay_iters [0 with Muon's schedule or --lr_scheduler_type]"),
    COUNT(warmup_steps, RECIPE, NULL, 0, BIG, "the length of the warm-up in steps, in place of --warmup"),
    ALIAS(num_warmup_steps, warmup_steps),
    REAL(plateau, RECIPE, "0", 0, 1,
         "the time at the peak in the plateau and wsd styles, as a share of --lr_decay_iters [with Muon, until "
         "40% of the run is over]"),
    REAL(lr_power, RECIPE, "1", FLT_MIN, FLT_MAX, "the exponent of the polynomial decay"),
    CHOICE(lr_compat, RECIPE, "neox", "neox|nemo|sagemaker|transformers|deepspeed",
           "the training library whose exact formulas the schedule follows [transformers with --lr_scheduler_type]"),
    CHOICE(lr_scheduler_type, ONCE, NULL,
           "linear|cosine|polynomial|constant|constant_with_warmup|inverse_sqrt|warmup_stable_decay",
           "a schedule by transformers' name; it sets --lr_decay_style and --lr_compat"),

    HEADING("optimizer", "The optimizer", MUON_NOTE " " PATTERN_NOTE),
    CHOICE(optimizer, RECIPE | COMMON_FLAG, "adam", "adam|onebit_adam|muon|adamw",
           "adam and adamw are AdamW; muon trains the blocks' matrices with Muon, and the rest with Adam"),
    REAL(adam_lr, RECIPE, NULL, FLT_MIN, FLT_MAX,
         "with Muon, the peak rate of the parameters that Adam trains [lr / 3 x sqrt(128 / hidden_width); lr with "
         "match_rms_adamw]"),
    REAL(embedding_lr, RECIPE, NULL, FLT_MIN, FLT_MAX,
         "with Muon, the peak rate of the token embedding [adam_lr; 10 x lr for a new nanochat, except with "
         "match_rms_adamw]"),
    REAL(muon_momentum, RECIPE, "0.9", 0, 1, "Muon's Nesterov momentum"),
    COUNT(muon_ns_steps, RECIPE, "5", 1, 99, "Newton-Schulz iterations in each step of Muon"),
    CHOICE(muon_lr_scaling, RECIPE, "original", "original|match_rms_adamw",
           "how Muon scales a matrix's rate by its shape; match_rms_adamw makes its steps as large as AdamW's "
           "[match_rms_adamw for a pretrained model]"),
    COUNT(freeze_step, RECIPE, "400", 1, BIG,
          "with onebit_adam, the step at which the variance is frozen; from then on ranks exchange only the signs of "
          "their momenta"),
    SWITCH(use_adamw, RECIPE, "1", "decouple the weight decay, as AdamW does; 0 adds it to the gradient"),
    REAL(weight_decay, RECIPE, "0.1", 0, FLT_MAX,
         "the weight decay. Biases and norms get none, and with --optimizer muon only Muon's matrices get any [0.02 "
         "with Muon]"),
    REAL(beta1, RECIPE, "0.9", 0, 1, "the decay of Adam's first moment [0.8 with Muon]"),
    REAL(beta2, RECIPE, "0.95", 0, 1, "the decay of Adam's second moment"),
    REAL(adam_epsilon, RECIPE, "1e-8", FLT_MIN, FLT_MAX,
         "the small number added to Adam's denominator [1e-10 with Muon]"),
    REAL(grad_clip, RECIPE, "1", -FLT_MAX, INFINITY, "clip the gradients to this norm; 0 does not clip"),
    REAL(grad_norm_type, RECIPE, "2", FLT_MIN, INFINITY, "the p of the p-norm that --grad_clip limits, or inf"),
    TEXT(freeze, RECIPE, "PATTERN,...", "parameters not to train, such as 'tokens.*,block.0.*'"),
    TEXT(lr_scales, RECIPE, "PATTERN=X,...",
         "multiply these parameters' learning rates, as in 'tokens.*=0.1,*.bias=2'"),
    TEXT(weight_decays, RECIPE, "PATTERN=X,...",
         "give these parameters their own weight decay, as in 'tokens.*=0,positions.*=0'"),

    HEADING("device", "The device", NULL),
    CHOICE(device, ONCE | OWN_TO_RANK | COMMON_FLAG, "auto", "auto|cpu|cuda", "auto is a GPU if there is one"),
    COUNT(gpu, ONCE | OWN_TO_RANK, "0", 0, INT32_MAX,
          "the index of the GPU; further ranks on a machine take the next ones"),
    COUNT(threads, ONCE | OWN_TO_RANK, NULL, 1, INT32_MAX,
          "CPU threads for each rank [the cores, divided among the machine's ranks]"),
    TEXT(isa, ONCE | OWN_TO_RANK, "NAME",
         "the CPU's instruction set: amx, avx512_bf16, avx512, avx2, bfmmla, neon or portable [the best that this CPU "
         "has]"),

    HEADING("precision", "Precision", NULL),
    CHOICE(precision, RECIPE, "auto", "auto|fp32|bf16|fp16|fp8",
           "auto is bf16 on a GPU, and fp32 on a CPU. A CPU with AMX gets bf16 too, for a new model or LoRA"),
    SWITCH(tf32, RECIPE, "0", "let a GPU use TF32 for fp32 matrix products, which is faster and less exact"),
    SWITCH(bf16, ONCE, NULL, "1 is the same as --precision bf16"),
    SWITCH(fp16, ONCE, NULL, "1 is the same as --precision fp16"),
    SWITCH(fp8, RECIPE, "0", "train the blocks' linear layers in FP8, and by default the rest in bf16"),
    COUNT(fp8_amax_history_len, RECIPE, "1024", 1, 65536,
          "the steps for which FP8 remembers each tensor's largest magnitude"),
    CHOICE(fp8_amax_compute_algo, RECIPE, "max", "max|most_recent",
           "whether FP8's scales follow the largest of the remembered magnitudes, or the latest"),
    REAL(loss_scale, RECIPE, "0", 0, FLT_MAX, "with fp16, a fixed loss scale; 0 adjusts it during the run"),
    REAL(initial_loss_scale, RECIPE, "65536", FLT_MIN, FLT_MAX, "the first value of the dynamic loss scale"),
    COUNT(loss_scale_window, RECIPE, "1000", 1, BIG, "steps without an overflow after which the loss scale doubles"),
    REAL(min_loss_scale, RECIPE, "1", FLT_MIN, FLT_MAX, "the lowest value of the dynamic loss scale"),
    COUNT(hysteresis, RECIPE, "2", 1, BIG, "overflows that it takes before the loss scale starts to halve"),
    SWITCH(consecutive_hysteresis, RECIPE, "0", "count overflows toward --hysteresis only if they come in a row"),
    COUNT(max_overflows, KEPT, "20", 0, BIG,
          "stop after this many overflows in a row at the lowest loss scale; 0 never stops"),
    NOTICE(attention_in_fp32, "the softmax is always in fp32"),
    NOTICE(query_key_layer_scaling, "attention scores are always in fp32, and cannot overflow fp16"),

    HEADING("parallelism", "Parallelism",
            "Under mpirun, srun or torchrun the launcher starts the ranks, and --nproc is not needed. "
            "The ranks that the tensor, context and pipeline degrees leave over are data-parallel."),
    COUNT(nproc, SETUP | OWN_TO_RANK | COMMON_FLAG, "1", 1, 1 << 20,
          "ranks (parallel workers) to start on this machine; each takes a GPU or a share of the cores"),
    COUNT(tensor_parallel_degree, LAYOUT, "1", 1, 1 << 20, "ranks that split each layer's weights"),
    COUNT(context_parallel_degree, LAYOUT, "1", 1, 1 << 20, "ranks that split each sample's tokens"),
    CHOICE(cp_comm_type, LAYOUT, "p2p", "p2p|all_gather",
           "how context-parallel ranks share keys and values: p2p passes them round a ring"),
    COUNT(expert_parallel_degree, LAYOUT, "1", 1, 1024,
          "ranks that split a mixture's experts, taken from the data- and context-parallel ones"),
    SWITCH(global_token_shuffle, LAYOUT, "0",
           "expert-parallel ranks shuffle their tokens among themselves before routing"),
    NOTICE(moe_all_to_all_dispatcher, "tokens always go straight to their experts' ranks"),
    SWITCH(sequence_parallel, LAYOUT, "0",
           "tensor-parallel ranks also split the tokens in norms, dropouts and residuals, which saves memory"),
    SWITCH(prescaled_batch, LAYOUT, "1",
           "tensor-parallel ranks share one micro-batch; with 0 each adds its own, which multiplies the batch"),
    COUNT(zero_stage, LAYOUT, "0", 0, 3,
          "what the data-parallel ranks shard: 1 the optimizer's state, 2 also the gradients, and 3 also the weights "
          "[3 with --shard_degree]"),
    SWITCH(shard_optimizer_state, LAYOUT, "0", "1 is the same as --zero_stage 1"),
    CHOICE(sharding_strategy, LAYOUT, "no_shard", "no_shard|shard_grad_op|full_shard|hybrid_shard|_hybrid_shard_zero2",
           "FSDP's names for ZeRO stages 0, 2 and 3; the hybrid ones are stages 3 and 2 within each machine"),
    COUNT(shard_degree, LAYOUT, "0", 0, 1 << 20,
          "shard only within groups of this many ranks; 0 is all ranks, or one machine's with a hybrid strategy"),
    CHOICE(placement_strategy, LAYOUT, "megatron", "megatron|cluster|spread|DPT|DTP|PDT|PTD|TDP|TPD",
           "how ranks are numbered over the pipeline (P), data (D) and tensor (T) axes; the last letter's ranks are "
           "neighbours. megatron is PDT, cluster DPT and spread TPD"),
    REAL(bucket_cap_mb, SETUP, "25", 0, 1e9, "MiB of gradients that ranks sum in one exchange"),
    CHOICE(reduce_dtype, SETUP, "fp32", "fp32|bf16",
           "the type in which ranks sum gradients; bf16 sends half the bytes"),
    REAL(distributed_timeout, SETUP | OWN_TO_RANK, "600", 1e-3, 1e9,
         "end the run after waiting this many seconds for another rank"),
    TEXT(rendezvous_dir, OUTPUT, "DIR",
         "a folder that all ranks share, through which NCCL starts if there is no MPI [.trainkit]"),
    NOTICE(forward_prefetch, "the next block's weights are always gathered ahead"),
    NOTICE(backward_fetch_policy, "the next block's weights are always gathered ahead"),
    NOTICE(limit_all_gathers, "only one block is ever gathered ahead"),
    NOTICE(auto_wrap_policy, "each block is a unit of sharding"),
    NOTICE(use_orig_params, "parameters always keep their names and groups"),
    NOTICE(distributed_backend, "the device and the launcher decide between NCCL, MPI and threads"),
    NOTICE(same_seed, "the weights and the order of samples never depend on the rank"),

    HEADING("pipeline", "Pipeline parallelism", NULL),
    COUNT(pipeline_parallel_degree, LAYOUT, "1", 1, 64, "pipeline stages, which split the layers among them"),
    COUNT(virtual_pipeline_degree, LAYOUT, "1", 1, 1024,
          "separate chunks of layers on each stage; more chunks mean less idle time and more exchanges"),
    TEXT(partition_assignment, LAYOUT, "N,...",
         "the number of layers in each chunk [equal, with any left over going to the last chunks]"),
    SWITCH(manual_partition, LAYOUT, "1",
           "0 gives the chunks equal FLOPs, counting the output head, in place of equal numbers of layers"),
    COUNT(microbatches, LAYOUT, "1", 1, INT32_MAX,
          "split each --train_batch_size into this many micro-batches, as SageMaker does"),
    COUNT(active_microbatches, LAYOUT, NULL, 1, INT32_MAX,
          "the most micro-batches whose activations a stage keeps for the backward pass [the number of stages]"),

    HEADING("memory", "Memory and dry runs", NULL),
    SWITCH(activation_checkpointing, SETUP, "0",
           "save memory by recomputing activations in the backward pass [1 with a --recompute flag, or if the default "
           "batch fits in no other way]"),
    ALIAS(gradient_checkpointing, activation_checkpointing),
    CHOICE(recompute_method, SETUP, "uniform", "uniform|block",
           "uniform recomputes all layers, in groups; block recomputes only the first layers"),
    COUNT(recompute_num_layers, SETUP, "1", 1, INT32_MAX,
          "layers in each recomputed group or, with --recompute_method block, the number of layers to recompute"),
    SWITCH(offload_activations, SETUP, "0", "keep the activations that the backward pass needs in host memory"),
    COUNT(activation_loading_horizon, SETUP, "1", 1, INT32_MAX, "fetch offloaded activations this many blocks ahead"),
    SWITCH(offload_optimizer, SETUP, "0", "keep the master weights and Adam's moments in host memory"),
    SWITCH(cpu_offload, SETUP, "0", "keep the weights in host memory, as well as the optimizer's state"),
    SWITCH(enable_memory_profiling, ONCE, "0",
           "report the memory of weights, gradients, optimizer and activations, and the bytes that ranks exchange"),
    REAL(memory_limit_gib, SETUP | OWN_TO_RANK, NULL, 0, 1e9,
         "the memory that each rank may use; 0 is no limit. With --dry_run 1, list the parallel layouts that fit in it "
         "[the free memory]"),
    SWITCH(dry_run, ONCE | COMMON_FLAG, "0", "print the run's memory and FLOPs as JSON, and do not train"),

    HEADING("checkpoints", "Checkpoints and resuming",
            "A run also saves a checkpoint when it ends or is interrupted. On a resume, flags that are left out keep "
            "the checkpoint's values in place of their defaults."),
    TEXT(checkpoint_dir, ONCE | IS_PATH | IS_OUTPUT | COMMON_FLAG, "DIR",
         "keep checkpoints here [in --model_dir, until the model is saved]"),
    COUNT(checkpoint_freq, KEPT, "1000", 1, BIG,
          "steps between checkpoints [a run with no --checkpoint_dir saves by --checkpoint_minutes alone]"),
    REAL(checkpoint_minutes, KEPT, "30", 0, 1e9, "the most minutes between checkpoints; 0 is no limit"),
    TEXT(extra_save_iters, KEPT, "N,...",
         "further steps to save checkpoints at, which are never deleted; 0 is before the first step"),
    COUNT(num_kept_checkpoints, KEPT, "2", 0, BIG, "how many of the latest checkpoints are kept; 0 keeps all"),
    CHOICE(checkpoint_type, KEPT, "sharded", "sharded|local|use_pg_with_util|async_sharded|async_local",
           "the async types write in the background; all types write the same format"),
    SWITCH(whole_checkpoints, KEPT, "0", "with LoRA, keep the frozen weights too, so that no base model is needed"),
    TEXT(resume_from_checkpoint, ONCE | IS_PATH | COMMON_FLAG, "DIR|auto",
         "resume from a checkpoint, or from the latest in a folder, with its flags; auto takes this run's own latest, "
         "if there is one"),
    SWITCH(new_data, ONCE, "0", "resume although the data has changed"),
    SWITCH(new_seed, ONCE, "0", "resume with another --seed, which repeats some samples and skips others"),
    SWITCH(finetune, ONCE, "0",
           "with --resume_from_checkpoint, take only the weights, and start a new run with the defaults of a "
           "pretrained model"),
    SWITCH(load_partial, ONCE, "0", "resume from --checkpoint_dir; it is an error if that has no checkpoint"),
    SWITCH(load_full, ONCE, "0", "start from the Hugging Face model in --model_dir"),

    HEADING("logging", "Logs and metrics", NULL),
    COUNT(logging_freq, SETUP, "50", 1, BIG, "steps between lines of progress"),
    COUNT(logging_freq_for_avg, SETUP, NULL, 1, BIG,
          "steps between lines that show averages over those steps [only at the end]"),
    SWITCH(timers, SETUP, "0", "also show the time of each phase of a step, for the fastest and the slowest rank"),
    REAL(peak_tflops, SETUP, NULL, FLT_MIN, FLT_MAX,
         "the peak TFLOP/s of one GPU or CPU machine, for the utilization (MFU) that is shown [measured on a CPU; "
         "known for an A100, H100 or H200]"),
    TEXT(metrics_file, OUTPUT, "FILE", "append one JSON object to this file for each step and each validation"),
    TEXT(tensorboard_dir, OUTPUT, "DIR", "write TensorBoard's event files to this folder"),
    SWITCH(ci, ONCE, "0", "print SageMaker's metrics at the end, and check --time_to_train, --throughput and --loss"),
    REAL(time_to_train, ONCE, NULL, 0, FLT_MAX, "with --ci 1, fail a run that takes this many seconds or more"),
    REAL(throughput, ONCE, NULL, 0, FLT_MAX,
         "with --ci 1, fail a run that trains on this many samples a second or fewer"),
    REAL(loss, ONCE, NULL, 0, FLT_MAX, "with --ci 1, fail a run whose last loss is this or more"),

    HEADING("validation", "Validation",
            "A run validates on --test_dir or --split after its last step, and a fine-tune before its first too. With "
            "--max_steps 0 it only validates."),
    COUNT(validation_freq, SETUP | COMMON_FLAG, NULL, 1, BIG, "steps between validations [none in between]"),
    COUNT(validation_batches, SETUP, "0", 0, BIG, "the most batches in a validation; 0 is all of the held-out data"),
    COUNT(val_batch_size, SETUP, NULL, 1, INT32_MAX,
          "samples in each data-parallel rank's batch of validation [train_batch_size]"),
    TEXT(limit_val_batches, SETUP, "N|X.X",
         "limit each validation to this many global batches or, if the number has a point, to this share of them; 0 "
         "turns validation off"),
    TEXT(multiple_choice_file, SETUP | IS_PATH, "FILE",
         "questions in HellaSwag's format, whose accuracy each validation reports"),
    TEXT(multiple_choice_scores, OUTPUT, "FILE",
         "append one JSON object to this file for each question in each validation"),
    SWITCH(load_best_model_at_end, RECIPE, "0",
           "make the model with the lowest held-out loss the result; the run then validates ten times unless "
           "--validation_freq is given [1 with --early_stopping_patience]"),
    COUNT(early_stopping_patience, RECIPE, "0", 0, BIG,
          "stop after this many validations in a row with no lower loss; 0 never stops"),

    HEADING("output", "The final model",
            "With --checkpoint_dir and --save_final_model 1, the default --model_dir is model in that folder."),
    SWITCH(save_final_model, SETUP, NULL,
           "write the model as a Hugging Face folder at the end [1; but without --model_dir, 0 with --checkpoint_dir, "
           "--adapter_dir or synthetic data]"),
    ALIAS(save_final_full_model, save_final_model),
    TEXT(model_dir, OUTPUT | COMMON_FLAG, "DIR",
         "the folder for the final model [a new trainkit-run-N; none with --checkpoint_dir or --adapter_dir]"),
    TEXT(adapter_dir, OUTPUT, "DIR", "a folder for the final LoRA adapters alone, in PEFT's format"),
    SWITCH(overwrite, ONCE, "0", "replace a model, an adapter or an unfinished run in --model_dir or --adapter_dir"),
    CHOICE(save_dtype, KEPT, "fp32", "fp32|bf16|fp16", "the type of the final model's or adapter's weights"),
    REAL(max_shard_size_gb, KEPT, "5", 0, 1e6, "the most gigabytes of weights in one file of the final model"),

    HEADING("samples", "Generated samples", NULL),
    COUNT(sample_tokens, SETUP | COMMON_FLAG, "0", 0, 1e8,
          "tokens of text to generate at the end [64 with --sample_freq]"),
    COUNT(sample_freq, SETUP, NULL, 1, BIG, "steps between generated samples [only at the end]"),
    TEXT(sample_prompt, SETUP, "TEXT",
         "the text that a sample continues, or that a chat model answers [a line break; \"Hello!\" for a chat model]"),
    REAL(sample_temperature, SETUP, "0.8", 0, FLT_MAX, "the temperature of the sample; 0 is greedy"),

    HEADING("debugging", "Debugging", PATTERN_NOTE),
    TEXT(watch, ONCE, "PATTERN,...", "print statistics of these parameters or activations, and their gradients"),
    SWITCH(check_finite, ONCE, "0", "stop at the first op that produces an infinity or a NaN, and name it"),

    HEADING("transformers", "Flags of transformers and TRL", NULL),
    ALIAS(model_name_or_path, hf_pretrained_model_name_or_dir),
    ALIAS(tokenizer_name, tokenizer),
    ALIAS(output_dir, model_dir),
    ALIAS(overwrite_output_dir, overwrite),
    ALIAS(dataset_name, training_dir),
    ALIAS(train_file, training_dir),
    ALIAS(validation_file, test_dir),
    ALIAS(dataset_text_field, text_column),
    ALIAS(max_length, max_context_width),
    ALIAS(max_seq_length, max_context_width),
    ALIAS(per_device_eval_batch_size, val_batch_size),
    ALIAS(warmup_ratio, warmup),
    ALIAS(adam_beta1, beta1),
    ALIAS(adam_beta2, beta2),
    ALIAS(max_grad_norm, grad_clip),
    ALIAS(lora_r, lora_rank),
    ALIAS(lora_target_modules, lora_layers),
    ALIAS(logging_steps, logging_freq),
    ALIAS(logging_dir, tensorboard_dir),
    ALIAS(eval_steps, validation_freq),
    ALIAS(save_steps, checkpoint_freq),
    ALIAS(save_total_limit, num_kept_checkpoints),
    ALIAS(lora_modules_to_save, lora_trained),
    ALIAS(eos_token, end_token),
    ALIAS(completion_only_loss, assistant_only_loss),
    CHOICE(optim, ONCE, NULL, "adamw_torch|adamw_torch_fused", "both mean the default optimizer, AdamW"),
    CHOICE(metric_for_best_model, ONCE, NULL, "loss|eval_loss",
           "both mean the held-out loss, which is the only such metric"),
    CHOICE(eval_strategy, SETUP, NULL, "no|steps|epoch",
           "when to validate during the run; steps is every --eval_steps, or else every --logging_steps"),
    ALIAS(evaluation_strategy, eval_strategy),
    CHOICE(save_strategy, KEPT, NULL, "no|steps|epoch",
           "when to save checkpoints during the run; steps is every --save_steps, or else every 500"),
    SWITCH(use_peft, ONCE, "0", "1 is the same as --lora_rank 16 --lora_alpha 32, unless those are given"),
    SWITCH(use_cpu, ONCE, "0", "1 is the same as --device cpu"),
    NOTICE(packing, "padding is never computed, and rows never see each other"),
    NOTICE(dtype, "see --precision and --save_dtype"),
    NOTICE(torch_dtype, "see --precision and --save_dtype"),
    NOTICE(lora_task_type, "every model is a causal language model"),
    NOTICE(logging_strategy, "see --logging_steps"),
    NOTICE(run_name, "a run is known by its folder"),
    NOTICE(report_to, "see --tensorboard_dir and --metrics_file"),
    NOTICE(attn_implementation, "attention never stores its scores"),
    NOTICE(dataloader_num_workers, "a thread of each rank always reads one batch ahead"),
    NOTICE(trust_remote_code, "no code of a model is ever run"),

    HEADING("sagemaker", "Other flags of SageMaker's scripts", NULL),
    SWITCH(do_train, ONCE, "1", "0 is the same as --max_steps 0, which only validates"),
    SWITCH(do_eval, ONCE, "1", "0 is the same as --limit_val_batches 0, which never validates"),
    NOTICE(delayed_param, "no rank ever builds more than its part of the model"),
    NOTICE(clean_cache, "memory is reused from step to step"),
    NOTICE(log_reduced_training_loss, "the loss is always that of all ranks"),
    NOTICE(summary_first_pdrop, "a language model has no summary head"),
    NOTICE(use_smp_flash_attn, "attention never stores its scores"),
    NOTICE(use_smp_implementation, "there is one implementation"),
    NOTICE(smp_version, "there is one implementation"),
    NOTICE(framework, "there is one implementation"),
    NOTICE(fused_softmax, "the softmax is always fused into attention"),
    NOTICE(fused_bias_gelu, "the bias and the activation are always fused into the matrix product"),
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

static const char usage[] =
    "Trains, fine-tunes or evaluates a GPT. For example:\n"
    "  # Pretrain a new model on a text. Ctrl-C saves its work.\n"
    "  build/train --training_dir input.txt --model_type nanochat --optimizer muon \\\n"
    "      --checkpoint_dir saves --model_dir my-gpt --sample_tokens 200\n"
    "  # Resume that run.\n"
    "  build/train --resume_from_checkpoint saves\n"
    "  # Only evaluate a model.\n"
    "  build/train --model_id my-gpt --test_dir held_out.txt --max_steps 0\n"
    "  # Fine-tune a chat model with LoRA.\n"
    "  build/train --model_id HuggingFaceTB/SmolLM2-135M-Instruct --training_dir chats.jsonl \\\n"
    "      --lora_rank 16 --model_dir tuned\n"
    "  # Train on two ranks, or see what a larger model would need on eight GPUs.\n"
    "  build/train --training_dir input.txt --nproc 2\n"
    "  build/train --dry_run 1 --device cuda --nproc 8 --num_layers 24 --hidden_width 2048 --num_heads 16\n";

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
