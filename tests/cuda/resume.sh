#!/bin/sh
# Checkpoints that a GPU, real or emulated, has written:  resume.sh TRAINER
set -eu
trainer=$1 work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# train NAME FLAG...: goes on with the run of that name.
train() {
    name=$work/$1
    shift
    "$trainer" --device cuda --use_synthetic_data 1 --vocab_size 50 --num_layers 1 --hidden_width 64 --num_heads 1 \
        --max_context_width 16 --train_batch_size 2 --resid_pdrop 0.1 --attn_pdrop 0.1 --lr 0.01 --lr_decay_iters 4 \
        --checkpoint_dir "$name" --resume_from_checkpoint auto --metrics_file "$name.json" "$@" >/dev/null
}

losses() { sed 's/.*"loss": \([^,]*\),.*/\1/' "$work/$1.json"; }

for precision in bf16 fp16; do
    train whole$precision --precision $precision --max_steps 3
    train parts$precision --precision $precision --max_steps 1 --checkpoint_type async_sharded
    train parts$precision --precision $precision --max_steps 2
    train parts$precision --precision $precision --max_steps 3
    cmp "$work/whole$precision/step-3/rank-00000.safetensors" "$work/parts$precision/step-3/rank-00000.safetensors"
    [ "$(losses whole$precision)" = "$(losses parts$precision)" ]
done

train whole --precision fp32 --max_steps 4
train moved --precision fp32 --max_steps 2
train moved --precision fp32 --max_steps 4 --device cpu
losses whole >"$work/expected"
losses moved | paste - "$work/expected" | awk '
    { error = ($1 - $2) / $2; if (error ^ 2 > worst ^ 2) worst = error }
    END {
        printf "the same bits in bf16 and fp16; on the CPU, the loss goes on to %.1e\n", worst
        exit !(NR == 4 && $2 > 0 && worst ^ 2 < 1e-12)
    }'
