#!/bin/sh
# Several ranks of the trainer against one process:  layouts.sh TRAINER RANKS layouts|bf16-reduction|killed-rank
# RANKS says what they are:
#     processes   processes that exchange over NCCL, and share the GPUs if GPUS says that there are too few
#     threads     threads that exchange over NCCL, which is all that the emulator can do
#     cpus        processes on the CPU that exchange over Open MPI, to rehearse the starting and killing of processes
# shellcheck source=tests/cuda/runs.sh
. "$(dirname "$0")/runs.sh"
trainer=$1 kind=$2 check=$3
device=cuda transport=NCCL
[ "$kind" != cpus ] || device=cpu transport=MPI
TIMEOUT=30 # the seconds for which a rank waits for another
PATIENCE=90 # the seconds for which this script waits for a rank
failures=0

kill_ranks() {
    for file in "$work"/*.pid; do
        if [ -e "$file" ] && [ ! -e "${file%.pid}.status" ]; then kill -s KILL "$(cat "$file")" 2>/dev/null; fi
    done
    wait
}
trap 'kill_ranks; rm -rf "$work"' EXIT

# start NAME SIZE FLAG...: starts a run on that many ranks. Small buckets make several reductions in a step.
start() {
    name=$1 size=$2
    shift 2
    # shellcheck disable=SC2086 # it is a list
    set -- "$trainer" $RECIPE --num_layers 2 --hidden_width 64 --num_heads 2 --max_context_width 16 \
        --global_batch_size 4 --train_batch_size 1 --resid_pdrop 0.1 --attn_pdrop 0.1 --bucket_cap_mb 0.1 \
        --training_dir "$TEXT" --device $device --distributed_timeout $TIMEOUT --rendezvous_dir "$work/$name.meeting" \
        --metrics_file "$work/$name.json" "$@"
    runner=$root/tests/cuda/rank.sh
    if [ "$size" -eq 1 ] || [ "$kind" = threads ]; then
        processes=1
        RANK=0 sh "$runner" "$work/$name" 1 "$@" --nproc "$size" &
    elif [ "$kind" = cpus ]; then
        processes=$size
        mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo \
            --mca btl_vader_single_copy_mechanism none --mca orte_allowed_exit_without_sync 1 \
            -n "$size" sh "$runner" "$work/$name" "$size" "$@" --threads 1 &
    else
        processes=$size
        for rank in $(seq 0 $((size - 1))); do
            RANK=$rank sh "$runner" "$work/$name" "$size" "$@" &
        done
    fi
}

# soon COMMAND...: whether it succeeds before our patience ends.
soon() {
    deadline=$(($(date +%s) + PATIENCE))
    until "$@"; do
        [ "$(date +%s)" -lt $deadline ] || return 1
        sleep 0.1
    done
}

# These are about the run that was started last.
statuses() { cat "$work/$name".*.status 2>/dev/null; }
has_ended() { [ "$(statuses | wc -l)" -eq "$processes" ]; }
is_training_or_has_ended() { [ "$(steps_of "$name" 2>/dev/null | wc -l)" -ge 3 ] || [ -n "$(statuses)" ]; }
show_logs() { tail -v -n 12 "$work/$name".*.log; }

# train NAME SIZE FLAG...: whether a whole run succeeds, over the transport that is to be checked.
train() {
    start "$@"
    soon has_ended
    kill_ranks
    if [ "$(statuses | sort -u)" != 0 ]; then
        show_logs
        echo "$name: the ranks ended with the statuses $(statuses | xargs)"
        return 1
    fi
    [ "$size" -gt 1 ] || return 0
    grep "^$size ranks over $transport" "$work/$name.0.log" && return 0
    echo "$name: the ranks did not exchange over $transport"
    return 1
}

# model PRECISION FLAG...: trains, in one process, the model that the following layouts are compared with.
model() {
    precision=$1
    shift
    model_flags="--precision $precision $*"
    rm -f "$work"/alone.*
    # shellcheck disable=SC2086
    train alone 1 $model_flags || fail "one process could not train with $model_flags"
}

# layout NAME SIZE FLAG...
layout() {
    # shellcheck disable=SC2086
    train "$@" $model_flags && follows "$1" alone "$precision" && return 0
    failures=$((failures + 1))
    # If NCCL cannot start here at all, each further layout would only wait for its timeout.
    [ "$1" != data ] || fail "the simplest layout failed, so the others were not tried"
}

check_layouts() {
    model fp32
    layout data 2
    layout tensor 2 --tensor_parallel_degree 2
    layout pipeline 2 --pipeline_parallel_degree 2
    layout zero-3 2 --zero_stage 3
    layout context 2 --context_parallel_degree 2
    layout offloaded-zero-3 2 --zero_stage 3 --cpu_offload 1
    model bf16
    layout tensor-pipeline 4 --tensor_parallel_degree 2 --sequence_parallel 1 --pipeline_parallel_degree 2
    model fp32 --model_type mixtral --num_key_value_heads 2 --intermediate_size 32 --num_local_experts 4 \
        --moe_load_balancing none
    layout experts 2 --expert_parallel_degree 2
    [ $failures -eq 0 ] || fail "$failures layouts failed"
    echo "8 layouts over $transport give one process's losses"
}

check_bf16_reduction() {
    model bf16
    layout data 2
    layout data-in-bf16 2 --reduce_dtype bf16
    layout zero-3-in-bf16 2 --reduce_dtype bf16 --zero_stage 3
    [ $failures -eq 0 ] || fail "$failures layouts failed"
    if same_bits data-in-bf16 data; then fail "--reduce_dtype bf16 changes no bit, so it had no effect"; fi
    echo "gradients that $transport reduces in bf16 give one process's losses"
}

check_killed_rank() {
    [ "$kind" != threads ] || fail "only a process can be killed"
    start killed 2 --precision bf16 --zero_stage 3 --max_steps 1000000
    if ! soon is_training_or_has_ended || [ -n "$(statuses)" ]; then
        show_logs
        fail "the run did not get going"
    fi
    kill -s KILL "$(cat "$work/killed.1.pid")"
    began=$(date +%s)
    soon has_ended
    seconds=$(($(date +%s) - began))
    show_logs
    has_ended || fail "rank 0 still runs $seconds s after rank 1 was killed"
    [ "$(cat "$work/killed.0.status")" -eq 1 ] || fail "rank 0 ended with the status $(cat "$work/killed.0.status")"
    reason=$(grep '^error: ' "$work/killed.0.log") || fail "rank 0 ended with no message"
    [ $seconds -le $((TIMEOUT + 15)) ] || fail "rank 0 took $seconds s to end, with a timeout of $TIMEOUT s"
    echo "rank 0 ended $seconds s after rank 1 was killed, with $reason"
}

case $check in
layouts) check_layouts ;;
bf16-reduction) check_bf16_reduction ;;
killed-rank) check_killed_rank ;;
*) fail "there is no check $check" ;;
esac
