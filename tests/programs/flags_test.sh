# The trainer's command line.

test_flags_take_every_form_and_the_last_one_wins() {
    size_of --train_batch_size 5
    same "$(field train_batch_size out)" 5
    size_of --train-batch_size=6
    same "$(field train_batch_size out)" 6
    size_of --train_batch_size 5 --train-batch-size 1e1
    same "$(field train_batch_size out)" 10
    train --max_training_steps 2 --learning_rate 0.5 --lr_decay_style constant --warmup 0
    same "$(field lr)" "0.5 0.5"
}

test_an_unknown_flag_suggests_the_nearest() {
    refused 2 "unknown flag --num_layer; did you mean --num_layers?" --num_layer 2
    refused 2 "did you mean --weight_decay?" --wieght-decay=0
    refused 2 "did you mean --max_steps?" --steps 2
    refused 2 "unknown flag --000" "--$(printf '%0300d' 0)" 1
}

test_bad_values_are_usage_errors() {
    refused 2 '--max_steps takes a whole number, not "2.5"' --max_steps 2.5
    refused 2 '--max_steps takes a whole number' --max_steps 99999999999999999999
    refused 2 '--lr takes a number, not "nan"' --lr nan
    refused 2 '--lr takes a number, not "1x"' --lr 1x
    refused 2 '--lr must be at least 0, not -1' --lr -1
    refused 2 '--warmup must be at most 1, not 100' --warmup 100
    refused 2 '--shuffle takes 0 or 1, not "maybe"' --shuffle maybe
    refused 2 '--lr needs a value' --lr --shuffle 1
    refused 2 '--lr needs a value' --lr
    refused 2 '--test_dir is empty' --test_dir=
    refused 2 '--precision is one of auto|fp32|bf16|fp16' --precision fp
    refused 2 'expected a flag, but got "in?put"' "$(printf 'in\nput')"
}

test_flags_that_contradict_are_usage_errors() {
    run 2 "$build/train"
    has err "there is no data" --training_dir
    refused 2 "contradict" --precision bf16 --fp16 1
    refused 2 "the minimum learning rate is above the peak" --lr 0.1 --min_lr 0.2
    refused 2 "a dropout must be below 1" --attn_pdrop 1
    refused 2 "--min_loss_scale 8 is above --initial_loss_scale 4" --fp16 1 --min_loss_scale 8 --initial_loss_scale 4
}

test_flags_without_effect_give_one_notice_each() {
    train
    same "$(cat err)" ""
    train --attention_in_fp32 1 --attention_in_fp32 0 --validation_freq 2 --model_dir model --save_final_model 0
    has err "notice: --attention_in_fp32 has no effect" "notice: --validation_freq" "notice: nothing is written"
    same "$(grep -c . err) $(grep -c notice out)" "3 0"
    [ ! -e model ] || fail "a model was written"
}

test_the_cpu_stands_in_for_a_gpu_and_says_so() {
    train --device auto
    has err "notice: using the CPU: " CUDA
    has out " on CPU"
    same "$(grep -c . err)" 1
}

test_gpu_flags_give_a_notice_on_the_cpu() {
    for flag in --gpu --tf32; do
        train $flag 1
        has err "notice: --gpu and --tf32 have no effect on the CPU"
    done
}

test_a_dry_run_plans_for_a_gpu_that_is_not_here() {
    size_of --device cuda
    same "$(field precision out) $(cat err)" '"bf16" '
}

batch_of() {
    size_of "$@"
    batch="$(field train_batch_size out) $(field gradient_accumulation_steps out) $(field global_batch_size out)"
}

test_any_two_batch_flags_give_the_third() {
    batch_of --train_batch_size 3 --gradient_accumulation_steps 4
    same "$batch" "3 4 12"
    batch_of --train_batch_size 3 --global_batch_size 15
    same "$batch" "3 5 15"
    batch_of --gradient_accumulation_steps 4 --global_batch_size 8
    same "$batch" "2 4 8"
    batch_of --global_batch_size 7
    same "$batch" "7 1 7"
    batch_of --train_batch_size 2 --gradient_accumulation_steps 3 --global_batch_size 6
    same "$batch" "2 3 6"
    refused 2 "--global_batch_size 7 is not" --global_batch_size 7
    refused 2 "4 x 3 is 12" --global_batch_size 8 --gradient_accumulation_steps 3
}

test_bad_patterns_name_the_flag_and_the_parameters() {
    for flag in freeze watch; do
        refused 2 "--$flag: \"block.2.*\" matches nothing" "--$flag" 'tokens.*, block.2.*'
        has err "tokens.weight" "block.0.up.bias" "norm.weight"
        same "$(grep -c tk_ err)" 0
    done
    refused 2 '--lr_scales: "tokens" matches nothing' --lr_scales tokens=2
    refused 2 '--weight_decays: "x" matches nothing' --weight_decays 'x = 0'
    refused 2 '--lr_scales takes PATTERN=NUMBER' --lr_scales 'tokens.*'
    refused 2 '--weight_decays takes PATTERN=NUMBER' --weight_decays '*=-1'
    refused 1 'every parameter is frozen (see --freeze)' --freeze '*'
}

test_the_flags_of_transformers_mean_what_ours_do() {
    in_fp32
    set -- --test_dir "$work/text" --validation_batches 1 --max_steps 6
    train "$@" --warmup 0.5 --beta2 0.9 --grad_clip 0.1 --max_context_width 8 --validation_freq 2 --lora_rank 16 --lora_alpha 32 \
        --activation_checkpointing 1 --model_dir ours
    want="$(field loss) $(field val_loss)"
    train "$@" --warmup_ratio 0.5 --adam_beta2 0.9 --max_grad_norm 0.1 --max_length 8 --eval_strategy steps --logging_steps 2 \
        --use_peft --gradient_checkpointing --packing --output_dir theirs --save_steps 2 --save_total_limit 1
    same "$(field loss) $(field val_loss)" "$want"
    has err "--packing has no effect"
    run 0 cmp ours/model.safetensors theirs/model.safetensors
    same "$(ls theirs/checkpoints)" step-6

    # An epoch is 250 samples, and so 2 steps.
    train "$@" --global_batch_size 125 --train_batch_size 125 --eval_strategy epoch --save_strategy epoch --save_total_limit 0 \
        --output_dir epochs
    same "$(grep val_loss metrics | field step -)" "2 4 6"
    same "$(echo epochs/checkpoints/*)" "epochs/checkpoints/step-2 epochs/checkpoints/step-4 epochs/checkpoints/step-6"
}
