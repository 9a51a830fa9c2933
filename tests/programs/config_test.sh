# GPT-NeoX's configuration files, and SageMaker's flags and variables.

# Writes model.yml, and rest.yml with these lines.
configure() {
    cat >model.yml <<-END
		{
		  # as GPT-NeoX's own are written
		  "num-layers": 2, "hidden_size": 32, "num-attention-heads": 2,
		  "seq-length": 16, "max-position-embeddings": 16,
		}
	END
    printf '%s\n' "$@" >rest.yml
    ! "$build/train" --config missing 2>&1 | grep -q "needs libyaml" || skip "install libyaml (libyaml-dev on Debian)"
}

planned() { run 0 "$build/train" --config model.yml rest.yml --dry_run 1 --device cpu "$@"; }
batches() { echo "$(field global_batch_size out) $(field train_batch_size out) $(field gradient_accumulation_steps out)"; }

# config_refused TEXT LINE...
config_refused() {
    message=$1
    shift
    configure "$@"
    run 2 "$build/train" --config model.yml rest.yml --dry_run 1 --device cpu
    has err "error: " "$message"
}

test_a_configuration_trains_as_its_flags_do() {
    in_fp32
    configure "pos-emb: rotary" "rotary-pct: 0.25" "no-weight-tying: True" "gpt-j-residual: true" "init_method: small_init" \
        "output_layer_init_method: wang_init" "attention-config: [[[flash], 2]]" "hidden-dropout: 0.1" \
        "optimizer: {type: Adam, params: {lr: 1e-2, betas: [0.8, 0.9], eps: 1.0e-6}}" "min_lr: 0.001" "weight-decay: 0.05" \
        "gradient_clipping: 0.5" "train-iters: 4" "lr-decay-style: cosine" "warmup: 0.5" "bias-gelu-fusion: true" \
        "train_micro_batch_size_per_gpu: 2" "gas: 2" "train-data-paths: [$work/text]" "save: saves" "load: saves"
    run 0 "$build/train" --config model.yml rest.yml --device cpu --threads 1 --metrics_file configured
    has out "the configuration" "--rotary_pct=0.25" "--beta1=0.8"
    has err "these keys have no effect: bias_gelu_fusion"
    has saves/step-4/manifest.json '"rotary_pct": "0.25"'
    train --model_type gpt_neox --rotary_pct 0.25 --parallel_residual 1 --tie_word_embeddings 0 --init_method small_init \
        --output_layer_init_method wang_init --resid_pdrop 0.1 --embd_pdrop 0.1 --lr 1e-2 --beta1 0.8 --beta2 0.9 \
        --adam_epsilon 1e-6 --min_lr 0.001 --weight_decay 0.05 --grad_clip 0.5 --warmup 0.5 --train_batch_size 2 \
        --gradient_accumulation_steps 2 --seed 1234
    same "$(field loss configured) $(field lr configured)" "$(field loss) $(field lr)"
    run 0 "$build/train" --config model.yml rest.yml --device cpu --max_steps 5
    has out "resuming from saves/step-4"
    run 0 "$build/train" --config model.yml rest.yml --device cpu --max_steps 6 --checkpoint_dir other
    has out "resuming from saves/step-5"
}

test_the_printed_flags_repeat_the_run() {
    configure "train-iters: 3" "train_batch_size: 4" "data-path: $work/text" "fp16: {enabled: true}" "num_gpus: 2" \
        "zero_optimization: {stage: 2}" "tensorboard_dir: it's here"
    run 0 "$build/train" --config model.yml rest.yml --device cpu --split 9,1
    first=$(grep -e '^step' -e '^validation' out | cut -c 1-40)
    run 0 sh -c "'$build/train' $(sed 1d "it's here/trainkit-flags.txt")"
    same "$(grep -e '^step' -e '^validation' out | cut -c 1-40)" "$first"
}

test_the_batch_sizes_are_derived_as_gpt_neox_does() {
    set -- "num_gpus: 8" "model_parallel_size: 2"
    while IFS='|' read -r one two expected; do
        configure "$@" "$one" "$two"
        planned
        same "$(batches) $(field ranks out)" "$expected 8"
    done <<-END
		train_batch_size: 48|train_micro_batch_size_per_gpu: 3|48 3 4
		train_batch_size: 48|gradient_accumulation_steps: 2|48 6 2
		train_micro_batch_size_per_gpu: 3|gas: 5|60 3 5
		train_batch_size: 48||48 12 1
		train_micro_batch_size_per_gpu: 3||12 3 1
	END
    planned --global_batch_size 24
    same "$(batches)" "24 3 2"
    configure "$@" "train_batch_size: 48" "train_micro_batch_size_per_gpu: 3"
    planned --gradient_accumulation_steps 2
    same "$(batches)" "48 6 2"
    config_refused "48" "$@" "train_batch_size: 48" "train_micro_batch_size_per_gpu: 3" "gas: 2"
}

test_precision_zero_and_the_mlp_are_derived_and_flags_win() {
    while IFS='|' read -r line flags expected; do
        configure "num_gpus: 2" "$line"
        # shellcheck disable=SC2086 # a list of flags
        planned $flags
        has err "$expected"
    done <<-END
		||--precision=fp32
		fp16: {enabled: true, initial_scale_power: 12}||--initial_loss_scale=4096
		fp16: {enabled: true}||--precision=fp16
		fp16: {enabled: true, type: bfloat16}||--precision=bf16
		precision: bfloat16||--precision=bf16
		fp16: {enabled: true}|--bf16 1|--precision=bf16
		zero_optimization: {stage: 1, overlap_comm: true}||--zero_stage=1
		zero_optimization: {stage: 1}|--sharding_strategy full_shard|--sharding_strategy=full_shard
		pipe_parallel_size: 2||--pipeline_parallel_degree=2
		zero_optimization: {stage: 2, offload_optimizer: {device: cpu, pin_memory: true}}||--offload_optimizer=1
		zero_optimization: {stage: 3, offload_param: {device: cpu}}||--cpu_offload=1
		optimizer: {type: CPU_Torch_Adam}||--use_adamw=0
		||--beta2=0.999
		|--num_layers 5|--num_layers=5
		train-data-paths: [a, b]||--training_dir=a,b
	END
    configure "activation: swiglu" "intermediate_size: 32768" "mlp_multiple_of: 256"
    planned
    has err "--intermediate_size=11008"
}

test_a_hostfile_and_its_filters_count_the_ranks() {
    printf '# two hosts\na slots=4\n\nb slots=4\n' >hosts
    while IFS='|' read -r line ranks; do
        configure "hostfile: hosts" "$line"
        planned
        same "$(field ranks out)" "$ranks"
    done <<-END
		|8
		include: a@b:0,2|6
		exclude: b:1|7
		exclude: a|4
		num_nodes: 1|4
		num_gpus: 3|3
	END
    config_refused 'no host "c"' "hostfile: hosts" "include: c"
    config_refused 'gives b no slot "4"' "hostfile: hosts" "exclude: b:4"
    config_refused "contradict" "hostfile: hosts" "include: a" "exclude: b"
    configure "hostfile: hosts" "train_iters: 1" "train_batch_size: 8"
    run 2 "$build/train" --config model.yml rest.yml --use_synthetic_data 1
    has err "8 devices on 2 hosts"
    echo "a slots=2" >>hosts
    config_refused "hosts:5: a is there twice" "hostfile: hosts"
    echo "a 4" >hosts
    config_refused "hosts:1: expected NAME slots=N" "hostfile: hosts"
}

test_a_mistake_in_a_configuration_is_named_with_its_place() {
    config_refused "rest.yml:2: num_layers is set already, at model.yml:3" "seed: 1" "num_layers: 3"
    config_refused "rest.yml:1: hiden_dropout is not a key" "hiden_dropout: 0.1"
    config_refused "rest.yml:1: optimizer.params.lr" "optimizer: {params: {lr: fast}}"
    config_refused "rest.yml:1: pos_emb: alibi is not supported" "pos_emb: alibi"
    config_refused "rest.yml:1: use_mup: true is not supported" "use_mup: true"
    config_refused "zero_optimization.Stage is not a key" "zero_optimization: {Stage: 3}"
    config_refused "bf16.enable is not a key" "bf16: {enable: true}"
    config_refused "rest.yml:1: gas contradict" "gas: 4" "gradient_accumulation_steps: 2"
    config_refused "covers 3 layers, but there are 2" "attention_config: [[[global], 3]]"
    config_refused "contradict" "precision: fp32" "fp16: {enabled: true}"
    config_refused "--min_lr" "min_lr: 1"
    config_refused "rest.yml:2:1" "seed: [1,"
    config_refused "not a mapping" "- 1"
    config_refused "second document" "seed: 1" "---" "warmup: 0"
    config_refused "aliases expand too far" "a: &a [*a]"
    config_refused "nested too deeply" "a: [[[[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]]]]"
    run 2 "$build/train" --config missing.yml
    has err "missing.yml: cannot read it"
    echo "num_layers: 2" >rest.yml
    run 2 "$build/train" --config rest.yml
    has err "lacks hidden_size"
}

# Trains on 8 blocks of 2 positions, and leaves the losses in $losses.
layered() {
    train --max_steps 2 --sparsity_block 2 --attention_config "$@"
    losses=$(field loss)
}

# sees_all KIND FLAG..., and hides_some
sees_all() { layered "$@" && near "$losses" "$dense" 1e-6; }
hides_some() { layered "$@" && holds "($(pick "$losses" 2) - $(pick "$dense" 2)) ^ 2 > 1e-10"; }

test_each_sparse_pattern_acts_unless_it_covers_the_context() {
    layered global,flash
    dense=$losses
    sees_all local,all --num_local_blocks 14 --num_sliding_window_blocks 2
    has err "--num_sliding_window_blocks has no effect"
    hides_some local,all --num_sliding_window_blocks 13
    sees_all sparse_fixed,2 --num_global_blocks 4
    hides_some sparse_fixed,2
    sees_all sparse_variable,all --local_window_blocks 1,7
    hides_some sparse_variable,all --local_window_blocks 1,7 --global_block_indices none
    sees_all bslongformer,all --global_block_indices 0,3 --global_block_end_indices 3,6
    hides_some bslongformer,all --global_block_indices 0,3
    sees_all bigbird,all --num_random_blocks 8
    hides_some bigbird,all
    shared=$losses
    hides_some bigbird,all --different_layout_per_head 1
    differ "$losses" "$shared"
}

test_attention_config_gives_each_layer_its_kind() {
    configure "attention_config: [[[gmlp], 1], [[global, amlp], 1]]" "gmlp_attn_dim: 8" "train_iters: 1" "train_batch_size: 2"
    sed -i 's/"num-layers": 2/"num-layers": 3/' model.yml
    run 0 "$build/train" --config model.yml rest.yml --device cpu --use_synthetic_data 1 --checkpoint_dir saves
    same "$(grep -o 'block.[0-9].[a-z_]*\(qkv\|spatial\).weight' saves/step-1/manifest.json | xargs)" \
        "block.0.spatial.weight block.1.qkv.weight block.2.spatial.weight block.2.attn_qkv.weight"
    has saves/step-1/manifest.json '"block.2.attn_qkv.weight": [24, 256]'

    configure "attention_config: [[[global, sparse_variable], all]]" "train_iters: 2" "train_batch_size: 4" \
        "sparsity_config: {block: 2, local_window_blocks: [1, 2], global_block_indices: [], num_random_blocks: 1}"
    set -- "$build/train" --config model.yml rest.yml --device cpu --threads 1 --training_dir "$work/text" --metrics_file
    run 0 "$@" configured
    has out "--sparsity_block=2" "--local_window_blocks=1,2" "--global_block_indices=none" "--num_random_blocks=1"
    run 0 "$@" typed --attention_config '[[["global"], 1], [["sparse_variable"], 1]]'
    same "$(field loss typed)" "$(field loss configured)"
    run 0 "$@" swapped --attention_config sparse_variable,global
    differ "$(field loss swapped)" "$(field loss configured)"
}

test_other_kinds_of_layers_resume_on_any_layout_and_only_as_they_were() {
    in_fp32
    set -- --max_steps 4 --lr_decay_iters 4 --different_layout_per_head 1 --gmlp_attn_dim 8
    layered bigbird,amlp "$@"
    whole=$(pick "$losses" 3 4)
    layered bigbird,amlp "$@" --max_steps 2 --checkpoint_dir saves
    set -- "$@" --resume_from_checkpoint saves
    layered '[[bigbird],1],[[amlp],1]' "$@"
    same "$losses $(cat err)" "$whole "
    layered bigbird,amlp "$@" --nproc 4 --tensor_parallel_degree 2 --pipeline_parallel_degree 2 --microbatches 2
    near "$losses" "$whole" 1e-5
    refused 1 "its layers are bigbird,amlp, but these are amlp,bigbird" --attention_config amlp,bigbird --resume_from_checkpoint saves
    layered local,amlp "$@" --finetune 1
    has err "layers were bigbird,amlp"
    layered bigbird,amlp "$@" --finetune 1 --num_global_blocks 2
    has err "--num_global_blocks is 2 and was 1"
    layered local,all --checkpoint_dir sparse
    run 1 tiny --attention_config global,all --resume_from_checkpoint sparse
    has err "but these are global,all"
    run 1 "$build/export" --checkpoint sparse --model_dir exported
    has err "layers are local,all"
    train --checkpoint_dir dense
    refused 1 "its layers are all global" --attention_config local,all --resume_from_checkpoint dense
}

test_what_layers_and_optimizers_cannot_do_is_refused() {
    config_refused "rest.yml:1: attention_config: rwkv is not supported" "attention_config: [[[rwkv], 2]]"
    config_refused "a pattern of 3 does not divide 2 layers" "attention_config: [[[local, local, global], all]]"
    config_refused "be a whole number" "attention_config: [[[local, global], 0.5], [[local], 1]]"
    config_refused "lacks its count" "attention_config: [[[local]], [[global], 1]]"
    config_refused "rest.yml:2: partition_activations is not for gmlp" "attention_config: [gmlp, global]" "partition_activations: true"
    config_refused "sparsity_config.num_local_blocks, which is" "sparsity_config: {num_local_blocks: 0}"
    config_refused "whole numbers from 1 up" "sparsity_config: {local_window_blocks: [2, 0]}"
    config_refused "local_window_blocks is empty" "sparsity_config: {local_window_blocks: []}"
    config_refused "one end above each" "sparsity_config: {global_block_indices: [0, 4], global_block_end_indices: [2]}"
    config_refused "horizontal_global_attention: true is not supported" "sparsity_config: {horizontal_global_attention: true}"
    config_refused "takes no sharding" "optimizer: {type: OneBitAdam}" "num_gpus: 2" "zero_optimization: {stage: 1}"
    refused 2 "more than the 4 blocks" --attention_config sparse_fixed,all --num_global_blocks 5
    refused 2 "no --context_parallel_degree" --attention_config gmlp,all --nproc 2 --context_parallel_degree 2
    refused 2 "cannot hold sparse attention" --attention_config local,all --save_final_model 1 --model_dir model
    refused 2 "examples/research/masked_lm.c, which build/research --idea masked_lm" --data_type BERT
}

test_one_bit_adam_follows_deepspeeds_schedule_and_resumes() {
    configure "optimizer: {type: OneBitAdam, params: {lr: 0.001, freeze_step: 3}}" "train_iters: 8" "lr_decay_iters: 6" \
        "warmup: 0.5" "lr_decay_style: cosine" "min_lr: 0.0001" "num_gpus: 2" "train_batch_size: 4" "checkpoint_factor: 5"
    set -- "$build/train" --config model.yml rest.yml --device cpu --threads 1 --training_dir "$work/text"
    run 0 "$@" --metrics_file metrics --enable_memory_profiling 1 --checkpoint_dir saves
    has err "lr_decay_style and min_lr have no effect"
    near "$(field lr)" "0 0 0.0005 0.000792481 0.001 0.001 0.0005 0" 1e-6
    holds "$(pick "$(field all_to_all)" 3) == 0 && $(pick "$(field all_reduce)" 4) == 0"
    holds "16 * $(pick "$(field all_to_all)" 4) < $(pick "$(field all_reduce)" 3)"
    run 0 "$@" --dry_run 1
    same "$(field all_to_all out)" "$(pick "$(field all_to_all)" 0)"
    run 0 "$@" --metrics_file resumed --resume_from_checkpoint saves/step-5
    same "$(field loss resumed)" "$(pick "$(field loss)" 6 7 8)"
    run 1 "$@" --resume_from_checkpoint saves --optimizer adam --lr_compat neox --max_steps 9
    has err "another rule"
}

test_the_planner_offers_only_what_one_bit_adam_and_gmlp_take() {
    set -- --nproc 2 --num_layers 2 --hidden_width 32 --memory_limit_gib 1
    size_of "$@" --attention_config gmlp,local
    same "$(field layouts_that_fit out) $(grep -c 'context_parallel_degree 2' out)" "3 0"
    size_of "$@" --optimizer onebit_adam
    same "$(field layouts_that_fit out) $(grep -c 'zero_stage 0' out)" "4 4"
    refused 1 "a rank needs" --optimizer onebit_adam --nproc 2 --memory_limit_gib 1e-5
}

test_sagemakers_channels_give_the_data_unless_flags_do() {
    text 100 >held_out
    train --test_dir held_out
    expected="$(field loss) $(field val_loss)"
    export SM_CHANNEL_TRAIN=missing SM_CHANNEL_TEST=held_out
    train
    same "$(field loss) $(field val_loss)" "$expected"
    SM_CHANNEL_TRAIN=$work/text
    run 0 "$build/train" --device cpu --num_layers 1 --max_steps 1
    has out "in an epoch: 62" "validation at step 1"
}

test_a_scheduler_type_brings_the_formulas_of_transformers() {
    train --lr_scheduler_type linear --learning_rate 0.3 --num_warmup_steps 1 --max_train_steps 4
    near "$(pick "$(field lr)" 2 3 4)" "0.3 0.2 0.1" 1e-7
    same "$(pick "$(field lr)" 1)" 0
}

# NeMo's example: 16 seven times, 32 three times, 48 twice, and then 64.
test_the_batch_ramps_up_and_limits_cut_epochs_and_validation() {
    train --train_batch_size 16 --global_batch_size 64 --rampup_batch_size 16,16,300 --max_steps 13 --num_layers 1
    same "$(field consumed_samples)" "16 32 48 64 80 96 112 144 176 208 256 304 368"
    refused 2 "ramp" --train_batch_size 16 --global_batch_size 64 --rampup_batch_size 16,32,300
    set -- "$build/train" --device cpu --num_layers 1 --hidden_width 8 --max_context_width 16 --train_batch_size 10 \
        --training_dir "$work/text" --test_dir "$work/text"
    run 0 "$@" --epochs 2 --limit_train_batches 0.1 --limit_val_batches 3
    has out "steps: 4," "on 480 tokens"
    run 0 "$@" --epochs 2 --limit_train_batches 3 --limit_val_batches 0.2
    has out "steps: 6," "on 800 tokens"
    run 1 "$@" --limit_val_batches 0.01
    has err "less than one"
}

test_the_fsdp_scripts_flags_train_validate_each_epoch_and_save() {
    train --save_final_model 1 --model_dir base
    run 0 "$build/train" --device cpu --model_id base --dataset_path "$root/tests/fixtures/arrow/ids" --model_dir tuned \
        --per_device_train_batch_size 2 --num_train_epochs 2 --gradient_checkpointing True --forward_prefetch False \
        --fsdp_transformer_layer_cls_to_wrap GPT2Block --lr_scheduler_type linear --num_warmup_steps 2 --tensorboard_dir log
    same "$(grep -c '^validation' out) $(grep -c 'has no effect' err)" "3 2"
    first=$(grep '^validation' out)
    run 0 sh -c "'$build/train' $(sed 1d log/trainkit-flags.txt) --overwrite 1"
    same "$(grep '^validation' out)" "$first"
    has tuned/config.json gpt2
    train --test_dir "$work/text" --do_train False
    same "$(field step) $(grep -c val_loss metrics)" "0 1"
    train --test_dir "$work/text" --do_eval False
    same "$(field step)" "1 2 3 4"
}

# flags_in COLUMN: of the table in docs/configs.md.
flags_in() { sed -n '/^## SageMaker/,$p' "$root/docs/configs.md" | grep '^| [A-Z].* | .* | ' | cut -d '|' -f "$1" | grep -o '[a-z0-9_]*`' | tr -d '`'; }

test_the_table_of_sagemakers_flags_is_true() {
    run 0 "$build/train" --help all
    holds "$(flags_in 3 | wc -l) > 80 && $(flags_in 4 | wc -l) > 30"
    kinds=$(awk '/^  --/ { printf "\n" } { printf "%s ", $0 }' out | awk '{ print $1, /no effect:/ ? "notice" : "works" }')
    for name in $(flags_in 3); do same "$(echo "$kinds" | grep -e "^--$name ")" "--$name works"; done
    for name in $(flags_in 4); do same "$(echo "$kinds" | grep -e "^--$name ")" "--$name notice"; done
}
