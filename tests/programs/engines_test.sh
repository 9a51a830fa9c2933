# How the CPU's product engines are chosen. tests/unit/engine_test.c checks their arithmetic.

has_amx() { tiny --isa amx >/dev/null 2>&1; }

test_without_permission_for_amx_the_vectors_run() {
    [ "$(uname -sm)" = "Linux x86_64" ] || return 0 # nowhere else is there a permission to refuse
    link_program "$root/tests/vendoring/signal_stack.c" -std=c11
    run 0 ./program
    has out 'cannot run the instruction set "amx"' "loss 2.1 on CPU ("
    same "$(grep -c 'CPU (amx\|it has amx' out)" 0
}

test_auto_is_bf16_with_amx_and_fp32_without() {
    expected="in fp32 on CPU ("
    if has_amx; then expected="in bf16 on CPU (amx"; fi
    train --precision auto
    has out "$expected"
    train --precision auto --isa portable
    has out "in fp32 on CPU (portable"
    train --model_dir base
    train --model_id base
    has out "in fp32 on CPU ("
    train --model_id base --lora_rank 2
    has out "$expected"
    train --bf16 0
    has out "in fp32 on CPU ("
}

# A change of --isa stands for a move to another machine.
test_a_resumed_run_keeps_the_precision_that_auto_chose() {
    set -- "$build/train" --num_layers 1 --hidden_width 16 --num_heads 2 --max_context_width 16 --device cpu --threads 1 \
        --training_dir "$work/text" --lr_decay_style constant
    run 0 "$@" --checkpoint_dir vectors --max_steps 2 --isa portable
    run 0 "$@" --resume_from_checkpoint vectors --max_steps 3
    has out "resuming from" "in fp32 on CPU ("

    run 0 "$@" --checkpoint_dir best --max_steps 2
    chosen=$(grep -o ' in [a-z0-9]* on CPU' out)
    run 0 "$@" --resume_from_checkpoint best --max_steps 3 --isa portable
    has out "resuming from" "$chosen (portable"
    run 0 "$@" --resume_from_checkpoint best --max_steps 4 --isa portable --precision auto
    has out "resuming from" "$chosen (portable"
}

# The first run's --precision stands for what auto chose on another machine.
test_the_same_command_goes_on_where_auto_would_choose_otherwise() {
    for chosen in fp32 bf16; do
        set -- --num_layers 1 --hidden_width 16 --num_heads 2 --max_context_width 16 --device cpu --threads 1 \
            --training_dir "$work/text" --max_steps 4 --model_dir $chosen --checkpoint_freq 2 --num_kept_checkpoints 2
        run 0 "$build/train" "$@" --precision $chosen
        rm -r $chosen/checkpoints/step-4
        find $chosen -maxdepth 1 -type f -exec rm {} +
        if [ $chosen = bf16 ]; then set -- "$@" --isa portable; fi
        run 0 "$build/train" "$@"
        has out "resuming from" "in $chosen on CPU"
    done
}

test_the_cpu_has_an_mfu_without_a_flag() {
    # shellcheck disable=SC2034 # tiny reads it
    peak=
    for flags in "" "--precision bf16" "--precision fp16" "--isa portable" "--nproc 2 --threads 2"; do
        # shellcheck disable=SC2086 # a list of flags
        train $flags
        has out "  MFU "
    done
}
