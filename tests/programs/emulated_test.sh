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

test_a_gpu_that_is_too_old_or_too_small_is_an_error() {
    use_the_emulator
    export EMULATOR_CAPABILITY=75
    run 1 tiny --device cuda
    has err "sm_75) is too old"
    export EMULATOR_CAPABILITY=80 EMULATOR_MEMORY=40000000
    run 1 tiny --device cuda --hidden_width 512
    has err "error: the run needs" "the free memory is"
}
