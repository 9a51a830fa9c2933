# The trainer on the emulator's GPUs.

use_the_emulator() {
    [ -x "$build/train_emulated" ] || skip "run make emulated, which needs the CUDA toolkit and g++ but no GPU"
    # shellcheck disable=SC2034 # tiny reads it
    trainer=train_emulated
}

test_auto_is_a_gpu_in_bf16() {
    use_the_emulator
    train --device auto --max_steps 1
    has out "in bf16 on GPU 0"
    has err "notice: --threads and --isa have no effect on a GPU"
    same "$(grep -c . err)" 1
}

test_a_gpu_follows_the_cpu_and_tf32_rounds() {
    use_the_emulator
    set -- --max_steps 2 --precision fp32 --resid_pdrop 0.2 --attn_pdrop 0.2 --test_dir held_out
    text 100 >held_out
    train "$@"
    cpu="$(field loss) $(field grad_norm) $(field val_loss)"
    train "$@" --device cuda
    gpu="$(field loss) $(field grad_norm) $(field val_loss)"
    near "$gpu" "$cpu" 1e-5
    train "$@" --device cuda --tf32 1
    differ "$(field loss) $(field grad_norm) $(field val_loss)" "$gpu"
    near "$(field loss) $(field grad_norm) $(field val_loss)" "$cpu" 1e-3
}

test_a_gpu_gives_the_cpus_bits_a_byte_and_scores_of_endings() {
    use_the_emulator
    text 33 >held_out
    echo '{"ctx": "the quick", "endings": ["brown fox jumps", "a", "dogs"], "label": 0}' >questions.jsonl
    for device in cpu cuda; do
        train --max_steps 0 --precision fp32 --initializer_range 0.3 --test_dir held_out --device $device \
            --multiple_choice_file questions.jsonl --multiple_choice_scores scores
        echo "$(field val_bits_per_byte) $(sed -n '$s/.*"log_likelihoods": \[\([^]]*\)\].*/\1/p' scores | tr -d ,)" >$device
    done
    near "$(cat cuda)" "$(cat cpu)" 1e-5
}

test_a_gpus_checkpoint_resumes_there_and_on_the_cpu() {
    use_the_emulator
    run 0 sh "$root/tests/cuda/resume.sh" "$build/train_emulated"
    has out "the same bits in bf16 and fp16"
}

test_the_gpu_flag_picks_one() {
    use_the_emulator
    export EMULATOR_DEVICES=2
    train --device cuda --gpu 1 --max_steps 1
    has out "on GPU 1"
    run 1 tiny --device cuda --gpu 2
    has err "error: there is no GPU number 2; CUDA finds 2"
}

test_no_driver_means_the_cpu_or_an_error() {
    use_the_emulator
    export EMULATOR_DEVICES=0
    train --device auto
    has err "notice: using the CPU: CUDA finds no GPU, or no driver"
    refused 1 "--device cuda: CUDA finds no GPU, or no driver" --device cuda
}

# falls_back REASON: --device auto gives that reason and the CPU's losses, and --device cuda gives it as an error.
falls_back() {
    for ranks in 1 2; do
        train --device cpu --nproc $ranks
        cpu=$(field loss)
        train --device auto --nproc $ranks
        has err "notice: using the CPU: $1"
        has out "on CPU"
        same "$(field loss)" "$cpu"
    done
    refused 1 "--device cuda: $1" --device cuda
}

test_a_gpu_that_is_too_old_means_the_cpu_or_an_error() {
    use_the_emulator
    export EMULATOR_CAPABILITY=75
    falls_back "GPU 0 (Emulated GPU, sm_75) is too old: trainkit needs sm_80 or later"
}

test_a_gpu_with_no_code_or_an_old_driver_means_the_cpu_or_an_error() {
    use_the_emulator
    export EMULATOR_LAUNCH_ERROR=209 # cudaErrorNoKernelImageForDevice
    falls_back "GPU 0 (Emulated GPU, sm_89) has no code in this build"
    export EMULATOR_LAUNCH_ERROR=222 # cudaErrorUnsupportedPtxVersion
    falls_back "GPU 0 (Emulated GPU, sm_89) has a driver that is too old"
}

test_each_rank_asks_about_the_gpu_that_it_would_take() {
    use_the_emulator
    export EMULATOR_CAPABILITY=75 EMULATOR_DEVICES=3
    refused 1 "GPU 1 (Emulated GPU, sm_75) is too old" --device cuda --gpu 1
    export RANK=2 LOCAL_RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3
    refused 1 "GPU 1 (Emulated GPU, sm_75) is too old" --device cuda --gpu 2
}

test_a_wrong_number_or_a_full_gpu_is_no_reason_to_use_the_cpu() {
    use_the_emulator
    run 1 tiny --device auto --gpu 1
    has err "error: there is no GPU number 1"
    export EMULATOR_LAUNCH_ERROR=2 # cudaErrorMemoryAllocation
    run 1 tiny --device auto
    has err "error: CUDA failed" "out of memory"
}

test_ranks_on_a_gpu_and_on_the_cpu_do_not_train_together() {
    use_the_emulator
    use_mpi
    set -- "$build/train_emulated" --use_synthetic_data 1 --vocab_size 50 --num_layers 1 --hidden_width 32 \
        --num_heads 1 --max_context_width 16 --max_steps 1 --precision fp32 --distributed_timeout 20
    # shellcheck disable=SC2086 # a command and its flags
    run 1 $mpirun 1 "$@" : -n 1 env EMULATOR_CAPABILITY=75 "$@"
    has err "error: 1 of the 2 ranks would use a GPU, and the rest the CPU"
    # shellcheck disable=SC2086
    run 1 $mpirun 1 "$@" --device cuda : -n 1 env EMULATOR_CAPABILITY=75 "$@" --device cuda
    has err "sm_75) is too old"
    export EMULATOR_CAPABILITY=75
    # shellcheck disable=SC2086
    run 0 $mpirun 2 "$@"
    has out "2 ranks over MPI" "on CPU"
}

test_a_gpu_that_is_too_small_is_an_error() {
    use_the_emulator
    export EMULATOR_CAPABILITY=80 EMULATOR_MEMORY=40000000
    run 1 tiny --device cuda --hidden_width 512
    has err "error: the run needs" "the free memory is"
}

test_the_planner_and_the_fit_check_leave_nccl_the_same_room() {
    use_the_emulator
    export EMULATOR_DEVICES=2
    set -- --device cuda --nproc 2 --max_steps 1 --train_batch_size 2 --zero_stage 1
    train "$@"
    grep -q "over NCCL" out || skip "the emulator was built without nccl.h"
    train "$@" --dry_run 1
    same "$(field nccl_reserve out)" $((768 << 20))
    needed=$(($(field peak_bytes out) + (768 << 20)))
    enough=$(awk "BEGIN { printf \"%.17g\", $needed / 2 ^ 30 }")
    too_little=$(awk "BEGIN { printf \"%.17g\", ($needed - 1) / 2 ^ 30 }")
    layout="--tensor_parallel_degree 1 --sequence_parallel 0 --pipeline_parallel_degree 1 --context_parallel_degree 1"
    layout="$layout --expert_parallel_degree 1 --zero_stage 1 --activation_checkpointing 0"

    train "$@" --memory_limit_gib "$enough"
    train "$@" --memory_limit_gib "$enough" --dry_run 1
    grep -q -e "$layout" out || fail "the planner does not list a layout that fits"
    run 1 tiny "$@" --memory_limit_gib "$too_little"
    has err "a rank needs" "is left for NCCL"
    train "$@" --memory_limit_gib "$too_little" --dry_run 1
    if grep -q -e "$layout" out; then fail "the planner lists a layout that is refused"; fi

    export EMULATOR_MEMORY=$((768 << 20))
    run 1 tiny "$@"
    has err "the free memory is" "is left for NCCL"
}
