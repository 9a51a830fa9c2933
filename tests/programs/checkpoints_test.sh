# The flags for checkpoints, and build/export.

steps_in() { (cd "$1" && printf '%s\n' step-* | sort -t - -k 2n | xargs); }

test_checkpoints_come_at_their_steps_and_the_latest_stay() {
    train --checkpoint_dir a/b --checkpoint_freq 4 --extra_save_iters 0,1 --num_kept_checkpoints 0 --max_steps 10
    same "$(steps_in a/b)" "step-0 step-1 step-4 step-8 step-10"
    same "$(sed -n 's/saved the checkpoint of step //p' out | xargs)" "0 1 4 8 10"
    has a/b/step-10/manifest.json '"consumed": 40,' '"num_layers": "2"'
    has a/b/trainkit-flags.txt "# from step 1" "--checkpoint_freq=4"
    for type in sharded local use_pg_with_util async_sharded async_local; do
        train --checkpoint_dir $type --checkpoint_freq 4 --checkpoint_type $type --max_steps 10
        same "$(steps_in $type)" "step-8 step-10"
        run 0 cmp $type/step-8/rank-00000.safetensors a/b/step-8/rank-00000.safetensors
    done
}

test_auto_passes_over_damage_and_never_starts_afresh_because_of_it() {
    set -- --checkpoint_dir saves --checkpoint_freq 2 --resume_from_checkpoint auto
    train "$@"
    losses=$(field loss)
    echo more >>saves/step-4/rank-00000.safetensors
    refused 1 "saves/step-4/rank-00000.safetensors: is damaged" --resume_from_checkpoint saves/step-4
    train "$@" --nproc 2 --train_batch_size 2
    has err "notice: passing over 1 damaged checkpoint: saves/step-4/rank-00000.safetensors"
    near "$(field loss)" "$(pick "$losses" 3 4)" 1e-6
    same "$(steps_in saves)" "step-2 step-4 step-4.old"
    rm saves/step-2/manifest.json saves/step-4/rank-00001.safetensors
    refused 1 "no checkpoint beside it is whole" "$@"
}

test_a_run_never_pushes_out_checkpoints_that_it_does_not_go_on_from() {
    train --checkpoint_dir saves
    train --checkpoint_dir other
    refused 1 "saves has checkpoints already" --checkpoint_dir saves
    refused 1 "saves has checkpoints already" --checkpoint_dir saves --resume_from_checkpoint other
    cp -R other saves/inner
    refused 1 "saves has checkpoints already" --checkpoint_dir saves --resume_from_checkpoint saves/inner
    refused 1 "missing: there is no checkpoint" --resume_from_checkpoint missing
    refused 1 "new: there is no checkpoint" --checkpoint_dir new --load_partial 1
    refused 2 "auto needs --checkpoint_dir" --resume_from_checkpoint auto
    refused 1 "saves/trainkit-flags.txt" --checkpoint_dir saves/trainkit-flags.txt/inside
    same "$(steps_in saves)" step-4
    train --checkpoint_dir saves --load_partial 1 --max_steps 5
    same "$(field step)" 5
}

test_going_back_sets_the_abandoned_checkpoints_aside() {
    train --checkpoint_dir saves --checkpoint_freq 1 --num_kept_checkpoints 0 --max_steps 3
    train --checkpoint_dir saves --resume_from_checkpoint saves/step-1 --max_steps 5 --checkpoint_freq 5
    same "$(steps_in saves)" "step-1 step-2.old step-3.old step-5"
    cp -R saves/step-1 saves/step-9
    train --resume_from_checkpoint saves --max_steps 6
    has err "saves/step-9: is misnamed: it holds step 1"
    same "$(field step)" 6
}

test_a_run_that_began_from_another_is_restarted_by_the_same_command() {
    train --checkpoint_dir base
    set -- --resume_from_checkpoint base --finetune 1 --lr_decay_iters 4
    train "$@"
    expected=$(pick "$(field loss)" 3 4)
    train "$@" --checkpoint_dir saves --max_steps 2
    train "$@" --checkpoint_dir saves
    same "$(field loss)" "$expected"
}

test_epochs_hold_across_a_change_of_the_batch() {
    set -- "$build/train" --device cpu --num_layers 1 --hidden_width 8 --max_context_width 16 --training_dir "$work/text" \
        --epochs 1
    run 0 "$@" --train_batch_size 10 --checkpoint_dir saves --extra_save_iters 10
    run 0 "$@" --train_batch_size 50 --resume_from_checkpoint saves/step-10 --metrics_file metrics
    same "$(field consumed_samples)" "150 200 250"
}

test_export_finds_the_runs_tokenizer_from_another_folder() {
    cp "$root/tests/fixtures/tokenizers/neox.json" tokenizer.json
    train --checkpoint_dir saves --tokenizer tokenizer.json
    mkdir elsewhere && cd elsewhere && cp "$root/tests/fixtures/tokenizers/llama2.json" tokenizer.json
    run 0 "$build/export" --checkpoint ../saves --model_dir model
    run 0 cmp model/tokenizer.json ../tokenizer.json
}

test_another_shape_is_an_error_and_other_changes_are_named() {
    train --checkpoint_dir saves
    set -- --resume_from_checkpoint saves
    refused 1 "has layers 2, but this one has 1" "$@" --num_layers 1
    refused 1 "has heads 2, but this one has 4" "$@" --num_heads 4
    refused 1 "positions.weight is [16, 32], but this model's is [8, 32]" "$@" --max_context_width 8
    text 2000 >other
    train "$@" --max_steps 6 --training_dir other
    has err "ends at step 6 and not 4" "the data has 124 samples, and had 250"
    train "$@" --max_steps 2
    has err "past the run's last step"
}

test_finetune_takes_the_weights_alone() {
    train --checkpoint_dir saves --save_final_model 1
    train --hf_pretrained_model_name_or_dir saves/model
    expected="$(field step) $(field loss)"
    train --resume_from_checkpoint saves --finetune 1
    same "$(field step) $(field loss)" "$expected"
    train --load_full 1 --model_dir saves/model
    same "$(field step) $(field loss)" "$expected"
}

test_a_checkpoint_of_another_shape_is_refused_with_a_way_on() {
    train --checkpoint_dir saves
    refused 1 "the checkpoint's model has" --resume_from_checkpoint saves --num_layers 3
    has err "if you changed a flag, change it back" "--finetune 1"
}

test_export_gives_the_folder_that_the_run_would_have_saved() {
    for flags in "--precision bf16" "--model_type mixtral --nproc 4 --tensor_parallel_degree 2 --zero_stage 3" \
        "--model_type gpt_neox --precision fp16 --tokenizer $root/tests/fixtures/tokenizers/neox.json"; do
        rm -rf saves exported
        # shellcheck disable=SC2086 # a list of flags
        train $flags --checkpoint_dir saves --save_final_model 1
        run 0 "$build/export" --checkpoint saves --model_dir exported
        has out "saved step 4 in exported"
        run 0 diff -r -x .trainkit-model.json exported saves/model
    done
    run 1 "$build/export" --checkpoint missing --model_dir exported
    has err "error: missing: there is no checkpoint"
    run 2 "$build/export" --checkpoint saves
}
