# Runs that cannot start or go on. Each ends with a message that names the cause.

test_a_missing_file_is_named() {
    refused 1 "absent.txt: cannot open: No such file" --training_dir absent.txt
    refused 1 "absent.txt: cannot open" --test_dir absent.txt
    refused 1 "absent: not a folder" --hf_pretrained_model_name_or_dir ./absent
    refused 1 "absent: there is no such folder here and no such model" --model_id absent
}

test_a_text_needs_one_token_more_than_the_context() {
    for bytes in 0 1 16; do
        text $bytes >short.txt
        refused 1 "short.txt: is too short: it has $bytes token" --training_dir short.txt
        has err "needs 17" --max_context_width
    done
    text 17 >short.txt
    train --training_dir short.txt
    has out "in an epoch: 1"
}

test_an_id_outside_the_vocabulary_points_to_its_flag() {
    printf '{"input_ids": [1, 2]}\n{"input_ids": [1, 256, 3]}\n' >rows.jsonl
    refused 1 "rows.jsonl, line 2" --training_dir rows.jsonl
    has err "id 256 is outside the vocabulary of 256" --vocab_size
    train --training_dir rows.jsonl --vocab_size 257
    refused 1 "id 116 is outside the vocabulary of 100" --vocab_size 100
    echo '{"input_ids": [1, 2], "labels": [1, -1]}' >rows.jsonl
    refused 1 "label -1 is negative" --training_dir rows.jsonl
}

test_binary_data_points_to_the_format_flag() {
    { printf '\000\001\002' && text 100; } >data.bin
    refused 1 "give the format as text (see --dataset_type)" --training_dir data.bin
    train --training_dir data.bin --dataset_type text
}

test_impossible_shapes_name_their_numbers() {
    refused 2 "--num_heads 5 does not divide --hidden_width 32" --num_heads 5
    refused 2 "--num_layers must be at least 1, not 0" --num_layers 0
    refused 1 "not 1000000000000" --hidden_width 1e12
    refused 1 "not 1000000000" --num_layers 1e9
}

test_an_absent_device_is_an_error() {
    refused 1 "--device cuda" --device cuda
    refused 1 'cannot run the instruction set "mmx"' --isa mmx
}

test_outputs_that_cannot_be_written_fail_before_training() {
    : >plain
    refused 1 "plain/metrics: cannot write the metrics" --metrics_file plain/metrics
    refused 1 "plain: cannot make the folder" --save_final_model 1 --model_dir plain/model
}

# The sanitizers reserve terabytes of addresses, so there the limit is their allocator's.
with_little_memory() (
    # shellcheck disable=SC3045 # every common shell has ulimit -v
    case ${CFLAGS:-} in
    *-fsanitize=*)
        limit=exitcode=99:allocator_may_return_null=1:max_allocation_size_mb=100
        export ASAN_OPTIONS=$limit TSAN_OPTIONS=$limit
        ;;
    *) ulimit -v 100000 ;;
    esac
    "$@"
)

test_a_failed_allocation_is_an_error() {
    [ "$(uname)" = Linux ] || skip "needs Linux, which enforces ulimit -v"
    run 0 with_little_memory tiny
    run 1 with_little_memory tiny --hidden_width 2048 --num_heads 16 --memory_limit_gib 0
    has err "error: out of memory: could not allocate" "bytes for weights"
    run 1 with_little_memory tiny --train_batch_size 20000 --memory_limit_gib 0
    has err "error: out of memory: could not allocate" "bytes for activations"
}

test_a_diverged_run_stops() {
    run 1 tiny --lr 1e30 --warmup 0 --max_steps 50 --max_overflows 3
    has err "infinite or NaN in 3 steps in a row" --check_finite
    same "$(field skipped)" "false true true"
    same "$(pick "$(field grad_norm)" 2 3)" "null null"
}

test_check_finite_names_the_first_op() {
    train
    losses=$(field loss)
    train --check_finite 1
    same "$(field loss)" "$losses"
    run 1 tiny --check_finite 1 --precision fp16 --initializer_range 1e6
    has err "the first non-finite value is" "in the forward pass of tokens"
    run 1 tiny --check_finite 1 --precision fp16 --initial_loss_scale 1e30
    has err "in the backward pass of head"
}

# The unit tests fail each of the library's allocations, and count leaks. FAULTS_PER_CALLER=9999 fails them all here too.
test_each_allocation_of_the_trainer_may_fail() {
    getconf GNU_LIBC_VERSION >/dev/null 2>&1 || skip "needs glibc"
    # shellcheck disable=SC2086 # it may have flags
    run 0 ${CC:-cc} -shared -fPIC "$root/tests/programs/heap_faults.c" -o faults.so
    model=$root/tests/fixtures/gpt2_untied
    set -- --model_id "$model" --training_dir "$model/rows.jsonl" --split 3,2 --train_batch_size 2 --max_steps 2 \
        --device cpu --threads 1 --checkpoint_dir saves --resume_from_checkpoint auto --metrics_file metrics \
        --tensorboard_dir board --save_final_model 1 --model_dir saved --lr_scales '*.bias=2' --warmup 0 --lr_decay_iters 2 \
        --peak_tflops 1
    run 0 "$build/train" "$@" --max_steps 1
    mv saves first && cp -R first saves
    run 0 "$build/train" "$@"
    mv saved unbroken
    export FAULTS_PER_CALLER="${FAULTS_PER_CALLER:-4}"
    at=0
    while at=$((at + 1)) && rm -rf saves saved board && cp -R first saves; do
        ended=0
        LD_PRELOAD=$PWD/faults.so FAULT_AT=$at "$build/train" "$@" >out 2>err || ended=$?
        grep -q 'fault in' out || break
        case $ended in
        0) cmp -s saved/model.safetensors unbroken/model.safetensors || fail "allocation $at changed the model" ;;
        1) grep -q -E '^error: .*(memory|start a thread)' err || fail "allocation $at:" "$(cat err)" ;;
        *) fail "allocation $at: exit status $ended" "$(cat err)" ;;
        esac
    done
    holds "$ended == 0 && $at > 30"
}
