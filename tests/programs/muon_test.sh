# --optimizer muon in the trainer: its defaults, its three rates, and its checkpoints.

with_muon() { train --model_type nanochat --optimizer muon "$@"; }

test_muon_and_nanochat_learn_in_a_quarter_of_the_steps() {
    set -- --test_dir "$work/text" --validation_batches 4
    train "$@" --max_steps 120
    adamw=$(field val_loss)
    with_muon "$@" --max_steps 30
    holds "$(field val_loss) < $adamw / 2"
    train "$@" --optimizer muon --max_steps 30 # It suits the other families too.
    holds "$(field val_loss) < $adamw"
}

test_a_lower_rate_lowers_all_three_of_muons() {
    with_muon --lr 0.01 --adam_lr 0.001 --embedding_lr 0.1
    losses=$(field loss)
    has out "Muon's rate: 0.01, the embedding's: 0.1, and the others': 0.001"
    with_muon --lr 0.02 --adam_lr 0.002 --embedding_lr 0.2 --lr_scales '*=0.5'
    near "$(field loss)" "$losses" 1e-6
    for other in --adam_lr=0.002 --embedding_lr=0.2 --muon_momentum=0.5 --muon_ns_steps=2 --weight_decay=1; do
        with_muon --lr 0.01 --adam_lr 0.001 --embedding_lr 0.1 $other
        differ "$(field loss)" "$losses"
    done
}

test_muon_resumes_exactly_and_on_other_ranks() {
    in_fp32
    with_muon --max_steps 6 --checkpoint_dir saves --checkpoint_freq 3
    rest=$(pick "$(field loss)" 4 5 6)
    train --max_steps 6 --resume_from_checkpoint saves/step-3
    same "$(field loss)" "$rest"
    train --max_steps 6 --resume_from_checkpoint saves/step-3 --nproc 4 --tensor_parallel_degree 2 --zero_stage 3 \
        --train_batch_size 2
    near "$(field loss)" "$rest" 1e-5
    run 1 tiny --max_steps 6 --resume_from_checkpoint saves/step-3 --optimizer adam
    has err "has no optimizer state for block.0.qkv.weight"
}

test_muon_fine_tunes_at_the_rate_of_any_fine_tune() {
    with_muon --save_final_model 1 --model_dir base
    train --model_id base --optimizer muon
    has out "Muon's rate: 2e-05, the embedding's: 2e-05, and the others': 2e-05"
    refused 2 "which LoRA freezes" --model_id base --optimizer muon --lora_rank 2
    refused 2 "has nothing to train" --optimizer muon --freeze 'block.*'
    refused 2 "--muon_momentum must be below 1" --optimizer muon --muon_momentum 1
    train --adam_lr 0.1
    has err "no effect without --optimizer muon"
}

test_muons_rate_falls_to_zero_whatever_the_warm_up() {
    with_muon --max_steps 10
    rates=$(field lr)
    near "$(pick "$rates" 1 5 8 10)" "0.03 0.03 0.015 0.005" 1e-6
    with_muon --max_steps 10 --lr_decay_style wsd_linear
    same "$(field lr)" "$rates"
    with_muon --max_steps 10 --warmup_steps 2
    same "$(pick "$(field lr)" 5 8 10)" "$(pick "$rates" 5 8 10)"
    with_muon --max_steps 10 --warmup 0.8
    near "$(pick "$(field lr)" 10)" 0.015 1e-6
    with_muon --lr 3e-4
    has err "very low for Muon"
}

test_muon_needs_less_memory_than_adam() {
    size_of --model_type nanochat
    adam=$(field optimizer_bytes out)
    size_of --model_type nanochat --optimizer muon
    holds "$(field optimizer_bytes out) < 0.6 * $adam"
}

test_a_new_run_says_that_it_adds_to_old_metrics() {
    train --metrics_file kept
    train --metrics_file kept
    has err "kept has the metrics of an earlier run"
}
