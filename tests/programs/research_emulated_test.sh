# The experiments of examples/research on the CUDA emulator, the custom op's own kernels among them.

# shellcheck source=/dev/null
. "$root/tests/programs/research_test.sh"

use_emulated() {
    [ -x "$build/$1" ] || skip "run make emulated, which needs the CUDA toolkit and g++ but no GPU"
    # shellcheck disable=SC2034 # research reads it
    program=$1
}

emulated() {
    use_emulated research_emulated
    experiment "$@" --device cuda
    unset program
}

test_each_experiment_is_the_same_on_the_emulator() {
    for idea in qk_norm $BLOCKS muon; do
        set -- "$idea" --batch 1 --steps 2
        experiment "$@"
        cpu=$(numbers)
        emulated "$@"
        near "$(numbers)" "$cpu" 1e-5
    done
}

# Both go on from the warm-up's last step but one. A short warm-up would leave second moments near 0, whose
# rounding decides the size of a step.
test_onebit_adam_compresses_the_same_on_the_emulator() {
    set -- onebit_adam --nproc 2 --layers 1 --batch 2 --steps 80
    export EMULATOR_DEVICES=2
    experiment "$@" --checkpoint_dir on_cpu --stop_after 19
    cp -R on_cpu on_gpu
    experiment "$@" --checkpoint_dir on_cpu --stop_after 23
    cpu=$(numbers)
    emulated "$@" --checkpoint_dir on_gpu --stop_after 23
    near "$(numbers)" "$cpu" 1e-5
}

test_qk_norm_resumes_on_the_emulator() {
    resumes_exactly 1 emulated qk_norm --layers 1 --batch 1 --steps 2
    goes_through sharded emulated sharded
}

test_a_custom_op_without_cuda_kernels_is_refused_on_the_emulator() {
    use_emulated research_emulated_c
    run 1 research custom_op --device cuda
    has err "error: " "snake: the op has no forward kernel for CUDA"
    same "$(grep -c . err) $(cat out)" "1 "
}
