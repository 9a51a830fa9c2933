#!/bin/sh
# Whole runs on one GPU, large enough for copies and kernels to overlap:
#     features.sh TRAINER offload|experts|masks [--rehearse]
# --rehearse takes sizes that suit the emulator.
# shellcheck source=tests/cuda/runs.sh
. "$(dirname "$0")/runs.sh"
trainer=$1 feature=$2
sizes="--num_layers 4 --hidden_width 512 --num_heads 8 --max_context_width 512 --train_batch_size 4"
[ "${3:-}" != --rehearse ] ||
    sizes="--num_layers 2 --hidden_width 32 --num_heads 1 --max_context_width 48 --train_batch_size 2"

# train NAME FLAG...: at a higher rate, a token that rounding sends to another expert would change the later steps.
train() {
    name=$1
    shift
    # shellcheck disable=SC2086 # they are lists
    "$trainer" $RECIPE $sizes --lr 1e-4 --training_dir "$TEXT" --device cuda --precision bf16 "$@" \
        --metrics_file "$work/$name.json" >/dev/null || fail "the run $name failed"
}

# A copy that a kernel overtakes would change some bits.
check_offload() {
    train resident --gradient_accumulation_steps 2
    for flags in "--offload_activations 1" "--offload_optimizer 1" "--cpu_offload 1" \
        "--cpu_offload 1 --offload_activations 1 --activation_loading_horizon 2"; do
        rm -f "$work/offloaded.json"
        # shellcheck disable=SC2086
        train offloaded --gradient_accumulation_steps 2 $flags
        same_bits offloaded resident || fail "$flags changes the losses or the norms"
    done
    echo "offloading activations, the optimizer and the weights changes no bit"
}

# follows_the_cpu FLAG...: in bf16 the GPU follows the CPU's fp32, and repeats its own bits.
follows_the_cpu() {
    train cpu "$@" --device cpu --precision fp32
    train "$feature" "$@"
    train again "$@"
    same_bits "$feature" again || fail "two runs on the GPU differ"
    follows "$feature" cpu bf16
}

case $feature in
offload) check_offload ;;
experts) follows_the_cpu --model_type mixtral --num_key_value_heads 1 --intermediate_size 128 --num_local_experts 16 ;;
masks) follows_the_cpu --attention_config bigbird,sparse_fixed,all --num_local_blocks 2 ;;
*) fail "there is no feature $feature" ;;
esac
