#!/bin/sh
# A trainer whose backend has no code for this GPU, real or emulated:  fallback.sh TRAINER
# shellcheck source=tests/cuda/runs.sh
. "$(dirname "$0")/runs.sh"
trainer=$1

# expect DEVICE STATUS PATTERN
expect() {
    # shellcheck disable=SC2086 # it is a list
    "$trainer" $RECIPE --num_layers 1 --hidden_width 32 --num_heads 1 --max_context_width 16 --training_dir "$TEXT" \
        --device "$1" >"$work/log" 2>&1
    status=$?
    cat "$work/log"
    [ $status -eq "$2" ] || fail "--device $1 ended with the status $status, not $2"
    grep -q "$3" "$work/log" || fail "--device $1 did not say: $3"
}

expect auto 0 '^notice: using the CPU: GPU .* has no code in this build'
expect cuda 1 '^error: --device cuda: GPU .* has no code in this build'
echo "with no code for the GPU, --device auto uses the CPU and --device cuda is an error"
