# What the trainer computes and reports.

# All that a run has computed: its metrics without the times, and its model.
outcome() {
    sed 's/"step_ms": [^,]*//; s/"wall_seconds": [^,}]*//' metrics
    cksum <model/model.safetensors
}

train_and_save() { train --model_dir model --overwrite 1 "$@"; }

test_adamw_is_another_word_for_the_default_optimizer() {
    train --lr_decay_iters 4
    expected=$(pick "$(field loss)" 3 4)
    train --lr_decay_iters 4 --checkpoint_dir saves --max_steps 2
    train --lr_decay_iters 4 --checkpoint_dir saves --resume_from_checkpoint auto --optimizer adamw
    same "$(field loss)" "$expected"
    refused 2 "contradict" --optimizer adamw --use_adamw 0
}

test_a_model_learns_its_text() {
    train --max_steps 120 --lr 1e-2 --logging_freq 100 --sample_tokens 9 --sample_temperature 0 \
        --sample_prompt "the quick "
    near "$(pick "$(field loss)" 1)" 5.545 0.02 # ln 256
    holds "$(pick "$(field loss)" 0) < 1"
    has out "34176 parameters in " "sample:" "the quick brown fox" "tokens/s" "0:00:00 left"
    same "$(awk '$1 == "step" { printf "%s ", $2 }' out)" "1/120 100/120 120/120 "
    same "$(tr -d '\n -~' <out)" "" # no terminal codes in a file
}

test_epochs_count_steps_unless_max_steps_is_given() {
    text 161 >ten_samples.txt
    set -- "$build/train" --num_layers 1 --hidden_width 8 --max_context_width 16 --train_batch_size 4 \
        --device cpu --training_dir ten_samples.txt
    run 0 "$@" --epochs 2
    has out "step 5/5" "in an epoch: 10"
    run 0 "$@" --epochs 1
    has out "step 3/3"
    run 0 "$@" --max_steps 2 --epochs 9
    has out "step 2/2"
}

test_samples_come_in_file_order_or_by_the_seed() {
    text 129 >eight_samples.txt
    set -- --training_dir eight_samples.txt --lr 0
    train "$@" --shuffle 0
    in_order=$(field loss)
    same "$(pick "$in_order" 3 4)" "$(pick "$in_order" 1 2)"
    train "$@"
    shuffled=$(field loss)
    differ "$shuffled" "$in_order"
    differ "$(pick "$shuffled" 3 4)" "$(pick "$shuffled" 1 2)"
    train "$@" --seed 1
    differ "$(field loss)" "$shuffled"
}

test_metrics_are_appended_json_lines() {
    train --max_steps 2
    cp metrics kept
    train --max_steps 1 --metrics_file kept --test_dir "$work/text"
    same "$(field step kept)" "1 2 1 1"
    same "$(field skipped kept)" "false false false"
    same "$(grep -E -c '^\{"step": [0-9]+(, "[a-z_]+": ([0-9][0-9.e+-]*|false))+\}$' kept)" 4
    same "$(field loss kept | grep -E -c '[0-9]\.[0-9]{8}')" 1
    holds "$(pick "$(field step_ms kept)" 1) > 0 && $(field val_loss kept) > 0"
}

test_the_gradient_norm_is_reported_before_clipping() {
    train --grad_clip 0
    norms=$(field grad_norm)
    train --grad_clip 1e-9
    same "$(pick "$(field grad_norm)" 1)" "$(pick "$norms" 1)"
    differ "$(field grad_norm)" "$norms"
    train --grad_norm_type inf
    holds "$(pick "$(field grad_norm)" 1) < $(pick "$norms" 1)"
}

test_a_step_without_targets_is_skipped_and_changes_nothing() {
    row='{"input_ids": [1, 2, 3]}'
    set -- --training_dir rows.jsonl --shuffle 0 --train_batch_size 1 --lr_decay_iters 4 --warmup 0
    echo "$row" >rows.jsonl
    train "$@" --max_steps 3
    losses=$(field loss) rates=$(field lr)
    printf '%s\n' "$row" '{"input_ids": [1, 2], "labels": [-100, -100]}' "$row" >rows.jsonl
    train "$@"
    same "$(field skipped)" "false true false false"
    same "$(pick "$(field loss)" 2 1 3 4)" "null $losses"
    same "$(pick "$(field lr)" 1 3 4)" "$rates"
    has out "1 skipped"
}

# The rates of steps 1, 6, 12, 51, 91 and 101, with a peak of 1e-3 and 10 of 100 steps to warm up.
rates_are() {
    thousandths=$1
    shift
    train --num_layers 1 --hidden_width 2 --max_context_width 1 --train_batch_size 1 \
        --max_steps 101 --lr_decay_iters 100 --warmup 0.1 --lr 1e-3 --min_lr 5e-5 "$@"
    near "$(pick "$(field lr)" 1 6 12 51 91 101)" "$(echo "$thousandths" | sed 's/[0-9.][0-9.]*/&e-3/g')" 1e-5
}

test_learning_rates_follow_the_worked_numbers() {
    rates_are "0.1 0.5 0.999711 0.607483 0.078646 0.05"
    rates_are "0 0.5 0.99 0.6 0.2 0.2" --lr_compat sagemaker --lr_decay_style linear
    rates_are "0 0.5 1 0.714286 0.142857 0.05" --lr_compat sagemaker --lr_decay_style plateau --plateau 0.2
    rates_are "0 0.5 0.988889 0.555556 0.111111 0" --lr_compat transformers --lr_decay_style linear --min_lr 0
    rates_are "0 0.5 0.979006 0.34321 0.0617284 0.05" --lr_compat transformers --lr_decay_style polynomial --lr_power 2
    rates_are "0 0.5 1 1 0.146447 0" --lr_compat transformers --lr_decay_style wsd --plateau 0.5 --min_lr 0
}

test_validation_counts_each_sample_once() {
    text 113 >seven_samples.txt
    train --test_dir seven_samples.txt --val_batch_size 7
    whole=$(field val_loss)
    train --test_dir seven_samples.txt --val_batch_size 3 --validation_freq 3
    has out "validation at step 3" "on 112 tokens"
    same "$(field step)" "1 2 3 3 4 4"
    near "$(pick "$(field val_loss)" 2)" "$whole" 1e-6
    near "$(pick "$(field val_perplexity)" 2)" "$(awk "BEGIN { print exp($whole) }")" 1e-4
    train --test_dir seven_samples.txt --val_batch_size 3 --validation_batches 2 --validation_freq 2
    has out "on 96 tokens"
    same "$(field step)" "1 2 2 3 4 4"
}

test_validation_leaves_training_as_it_was() {
    train --resid_pdrop 0.1
    losses=$(field loss)
    train --resid_pdrop 0.1 --test_dir "$work/text" --validation_freq 1 --validation_batches 1
    same "$(field loss)" "$losses"
}

test_threads_and_recomputation_change_no_bit() {
    for precision in fp32 bf16 fp16; do
        set -- --precision $precision --hidden_width 96 --max_context_width 70 --max_steps 2 \
            --resid_pdrop 0.1 --embd_pdrop 0.1 --attn_pdrop 0.1 --test_dir "$work/text" --validation_batches 1
        train_and_save "$@"
        same "$(field skipped)" "false false"
        first=$(outcome)
        train_and_save "$@" --threads 2
        has out "2 threads"
        same "$(outcome)" "$first"
        train_and_save "$@" --threads 3 --activation_checkpointing 1
        same "$(outcome)" "$first"
    done
}

test_accumulation_gives_the_whole_batch() {
    in_fp32
    awk 'BEGIN {
        for (row = 0; row < 12; row++) {
            printf "{\"input_ids\": [%d", row
            for (i = 0; i <= row * 5 % 13; i++) printf ", %d", (row * 31 + i * i) % 256
            print "]}"
        }
    }' >rows.jsonl
    set -- --training_dir rows.jsonl --global_batch_size 6 --resid_pdrop 0.2 --attn_pdrop 0.2
    train "$@" --train_batch_size 6
    whole="$(field loss) $(field grad_norm)"
    for size in 1 2; do
        train "$@" --train_batch_size $size
        near "$(field loss) $(field grad_norm)" "$whole" 1e-5
    done
}

# How many different lines --watch has printed for a name and a kind.
variants() { awk -v name="$1" -v kind="$2" '$2 == name && $3 == kind && !seen[$0]++ { n++ } END { print n + 0 }' out; }

test_frozen_parameters_stay() {
    train --lr 0.05 --warmup 0 --freeze 'tokens.* , block.0.*' --watch '*.weight'
    same "$(variants tokens.weight value) $(variants block.0.up.weight value) $(variants block.1.up.weight value)" "1 1 4"
    same "$(variants tokens.weight gradient) $(variants block.1.up.weight gradient)" "0 4"
    train --dry_run 1 --freeze 'tokens.*'
    same "$(field parameters out) $(field trained_parameters out)" "34176 $((34176 - 256 * 32))"
}

test_groups_set_rates_and_decays() {
    train --lr 0.02 --weight_decay 0
    plain=$(field loss)
    train --lr 0.01 --weight_decay 9 --lr_scales '*=0,*=2' --weight_decays '*=0'
    near "$(field loss)" "$plain" 1e-6
    train --lr 0.02 --weight_decay 9
    decayed=$(field loss)
    differ "$decayed" "$plain"
    train --lr 0.02 --weight_decay 9 --use_adamw 0
    differ "$(field loss)" "$decayed"
    train --lr 0.05 --warmup 0 --lr_scales 'positions.*=0' --watch '*.weight'
    same "$(variants positions.weight value) $(variants tokens.weight value)" "1 4"
}

test_a_saved_model_carries_on() {
    in_fp32
    set -- --test_dir "$work/text" --validation_batches 1 --shuffle 0
    train --save_final_model 1 --model_dir deep/first --max_steps 20 --lr 1e-2 "$@"
    has deep/first/config.json '"model_type": "gpt2"' '"n_embd": 32'
    trained=$(field val_loss)
    holds "$trained < 4"
    set -- --hf_pretrained_model_name_or_dir deep/first --seed 9 "$@"
    train_and_save "$@" --max_steps 0
    same "$(field val_loss)" "$trained"
    run 0 cmp model/model.safetensors deep/first/model.safetensors
    train "$@"
    near "$(pick "$(field loss)" 1)" "$trained" 1e-6
    holds "$(pick "$(field val_loss)" 0) < $trained"
    refused 2 "--num_layers is 1, but the pretrained model has 2" "$@" --num_layers 1
    refused 2 "is 17, but the pretrained model has learned only 16 positions" "$@" --max_context_width 17
    echo '{}' >deep/first/tokenizer.json
    refused 1 "deep/first/tokenizer.json" "$@"
    train "$@" --training_dir "$root/tests/fixtures/arrow/ids" --test_dir "$root/tests/fixtures/arrow/ids"
}

test_fp16_recovers_from_a_huge_loss_scale_and_learns() {
    train --precision fp16 --initial_loss_scale 4294967296 --max_steps 100 --lr 1e-2
    same "$(pick "$(field loss_scale)" 1 2 3 4)" "4294967296 4294967296 2147483648 1073741824"
    same "$(pick "$(field skipped)" 1 4 0)" "true true false"
    same "$(pick "$(field grad_norm)" 1)" null
    same "$(pick "$(field lr)" 1 4)" "0.002 0.002"
    holds "$(pick "$(field loss)" 0) < 1.5"
    train --fp16 1 --initial_loss_scale 4 --loss_scale_window 2
    same "$(field loss_scale)" "4 4 8 8"
    train --fp16 1 --loss_scale 4 --loss_scale_window 2
    same "$(field loss_scale)" "4 4 4 4"
}

test_watch_prints_values_and_gradients() {
    train --max_steps 1
    losses=$(field loss)
    train --max_steps 1 --watch 'block.1.attn,norm.weight' --activation_checkpointing 1
    same "$(awk '$1 == "watch" { printf "%s %s, ", $2, $3 }' out)" \
        "block.1.attn value, block.1.attn gradient, norm.weight value, norm.weight gradient, "
    has out "mean  1.000e+00  rms 1.000e+00  max 1.000e+00  non-finite 0"
    same "$(field loss)" "$losses"
}

test_fp8_says_where_it_does_not_apply() {
    train --precision fp8 --intermediate_size 100
    has out "parameters in fp8"
    has err "up.weight is not in FP8" "down.weight is not in FP8"
    train --fp8 1 --fp16 1
    has out "parameters in fp16+fp8"
    same "$(cat err)" ""
    train --fp8_amax_history_len 4
    has err "no effect without --fp8 1"
    refused 2 "contradict" --precision fp8 --fp16 1
    run 1 tiny --precision fp8 --hidden_width 48 --nproc 2 --tensor_parallel_degree 2
    has err "FP8 needs multiples of 16, and the tensor degree leaves a rank"
}
