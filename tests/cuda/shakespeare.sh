#!/bin/sh
# nanoGPT's CPU recipe on Tiny Shakespeare, for which its README reports a validation loss of 1.88:
#     shakespeare.sh TEXT TRAINER [FLAG...]
# With REHEARSAL set it takes any text and a few steps, after which the loss only has to be below chance.
# shellcheck source=tests/cuda/runs.sh
. "$(dirname "$0")/runs.sh"
text=$1 trainer=$2
shift 2
bytes=$(wc -c <"$text") || exit 1

# A model whose loss is far below the published one can see its targets.
lowest=1.60 highest=1.92
if [ -n "${REHEARSAL:-}" ]; then
    highest=5.54 # the logarithm of 256
    set -- "$@" --num_layers 1 --train_batch_size 1 --max_steps 4 --lr_decay_iters 4 --validation_freq 4 \
        --validation_batches 1 --val_batch_size 1
elif [ "$bytes" -ne 1115394 ]; then
    fail "$text is not Tiny Shakespeare, which has 1115394 bytes"
fi

head -c $((bytes * 9 / 10)) "$text" >"$work/train.txt"
tail -c +$((bytes * 9 / 10 + 1)) "$text" >"$work/validation.txt"
"$trainer" --model_type gpt2 --num_layers 4 --num_heads 4 --hidden_width 128 --max_context_width 64 \
    --resid_pdrop 0 --embd_pdrop 0 --attn_pdrop 0 --train_batch_size 12 --max_steps 2000 \
    --lr 1e-3 --min_lr 1e-4 --lr_decay_style cosine --lr_decay_iters 2000 --warmup 0.05 \
    --weight_decay 0.1 --beta1 0.9 --beta2 0.99 --grad_clip 1 \
    --validation_freq 2000 --validation_batches 140 --val_batch_size 12 --logging_freq 200 --save_final_model 0 \
    --training_dir "$work/train.txt" --test_dir "$work/validation.txt" --metrics_file "$work/run.json" "$@" || exit 1

loss=$(sed -n 's/.*"val_loss": \([^,}]*\).*/\1/p' "$work/run.json" | tail -n 1)
awk -v loss="$loss" -v steps="$(steps_of run | wc -l)" -v lowest=$lowest -v highest=$highest 'BEGIN {
    printf "the validation loss is %.3f after %d steps, and has to be from %s to %s\n", loss, steps, lowest, highest
    exit !(loss ~ /^[0-9]/ && loss + 0 >= lowest && loss + 0 <= highest)
}'
