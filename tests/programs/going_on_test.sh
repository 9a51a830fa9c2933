# A checkpoint knows its flags, and knows its data, tokenizer and base model by their content.

tokenizers=$root/tests/fixtures/tokenizers

model_of() { cksum <"$1/model.safetensors"; }
bare() { "$build/train" --device cpu --threads 1 "$@"; }

# A small pretrained model with a tokenizer in base/, and its data in answers.jsonl.
make_base() {
    train --tokenizer "$tokenizers/neox.json" --model_dir base
    awk 'BEGIN { for (i = 0; i < 12; i++) printf "{\"prompt\": \"fox %d\", \"completion\": \" dogs\"}\n", i }' >answers.jsonl
}

tune() {
    bare --model_id base --training_dir answers.jsonl --global_batch_size 4 --lr 1e-4 --max_steps 4 --checkpoint_dir saves \
        --resume_from_checkpoint auto --save_final_model 1 --model_dir tuned "$@"
}

test_a_checkpoint_needs_no_other_flag_from_any_folder() {
    make_base
    set -- --model_id base --training_dir answers.jsonl --split 3,1 --lora_rank 2 --resid_pdrop 0.1 --train_batch_size 1 \
        --gradient_accumulation_steps 2 --nproc 2 --zero_stage 3 --precision bf16 --seed 7 --epochs 3 --extra_save_iters 3
    run 0 bare "$@" --checkpoint_dir saves --model_dir tuned --metrics_file m.jsonl --whole_checkpoints 1
    mv tuned whole
    cp m.jsonl whole.jsonl && : >m.jsonl
    rm -r base saves/step-7
    mkdir elsewhere
    (cd elsewhere && run 0 bare --resume_from_checkpoint ../saves && has out "ZeRO stage 3" && same "$(cat err)" "")
    same "$(field loss m.jsonl) $(field val_loss m.jsonl)" \
        "$(pick "$(field loss whole.jsonl)" 4 5 6 7) $(pick "$(field val_loss whole.jsonl)" 0)"
    same "$(model_of tuned)" "$(model_of whole)"
    run 0 cmp tuned/tokenizer.json whole/tokenizer.json
    run 0 test -e saves/step-7/manifest.json
}

test_a_branch_or_a_copy_leaves_the_first_runs_files_alone() {
    train --checkpoint_dir saves --model_dir model --checkpoint_freq 2
    before=$(cat metrics saves/*/manifest.json model/model.safetensors | cksum)
    run 0 bare --resume_from_checkpoint saves/step-2 --lr 0.01
    has out "saved the model in trainkit-run-1"
    cp -R saves copy
    run 0 bare --resume_from_checkpoint copy --max_steps 6
    has out "saved the model in copy/model"
    run 0 bare --resume_from_checkpoint saves --do_train 0 --test_dir "$work/text"
    has out "validation at step 4"
    same "$(cat metrics saves/*/manifest.json model/model.safetensors | cksum)" "$before"
}

test_a_flag_that_is_left_out_keeps_its_value() {
    set -- --checkpoint_dir saves --resume_from_checkpoint auto
    train "$@" --lr 0.004 --lr_decay_style constant --warmup_steps 0 --gradient_accumulation_steps 2
    train "$@" --max_steps 5 --train_batch_size 2
    same "$(field lr) $(field consumed_samples) $(cat err)" "0.004 40 "
}

test_a_finished_run_says_so_and_a_changed_one_is_refused() {
    make_base
    run 0 tune
    first=$(model_of tuned)
    run 0 tune
    has out "had finished already" "its model is in tuned"
    same "$(grep -c 'saved the model' out || :)" 0

    cp answers.jsonl copy && mv copy answers.jsonl
    cp -R base copy && rm -r base && mv copy base
    run 0 tune
    has out "had finished already"

    run 1 tune --lr 2e-4
    has err "nothing would be trained with --lr 0.0002 (was 0.0001)" "raise --max_steps"
    cp answers.jsonl first.jsonl
    sed 's/fox 7/fox 8/' first.jsonl >answers.jsonl && touch -r first.jsonl answers.jsonl
    run 1 tune
    has err "the data in answers.jsonl has changed" "--new_data 1"
    run 1 tune --max_steps 6
    run 1 bare --resume_from_checkpoint saves --max_steps 6
    has err "has changed"
    cp first.jsonl answers.jsonl
    mv base first && train --tokenizer "$tokenizers/neox.json" --model_dir base --seed 2
    run 1 tune --max_steps 6
    has err "base is not the model that saves/step-4 began from" "leave out --model_id"
    same "$(model_of tuned)" "$first"

    rm -r base && mv first base
    echo '{"prompt": "more", "completion": " data"}' >>answers.jsonl
    run 0 tune --max_steps 6 --new_data 1
    differ "$(model_of tuned)" "$first"
}

test_a_finished_run_without_checkpoints_is_not_trained_again() {
    train --model_dir model
    train --model_dir model --threads 2
    has out "has finished already"
    run 1 test -e metrics
    train --model_dir model --overwrite 1
    same "$(field step)" "1 2 3 4"
}

test_another_seed_has_to_be_asked_for() {
    set -- --checkpoint_dir saves --resume_from_checkpoint auto
    train "$@"
    refused 1 "has the seed 12345" "$@" --seed 3 --max_steps 5
    train "$@" --seed 3 --max_steps 5 --new_seed 1
}

test_an_extension_at_a_rate_of_0_is_refused() {
    set -- --checkpoint_dir saves --resume_from_checkpoint auto
    train "$@" --max_steps 20
    refused 1 "the rate is 0 after step 20" "$@" --max_steps 40 --lr_decay_iters 20
    cp -R saves floor
    train "$@" --checkpoint_dir floor --max_steps 40 --lr_decay_iters 20 --min_lr 1e-4
    same "$(pick "$(field lr)" 1 0)" "0.0001 0.0001"
    run 0 bare --resume_from_checkpoint saves --max_steps 40 --metrics_file longer
    holds "$(pick "$(field lr longer)" 1) > 4e-4"
}

test_a_checkpoint_carries_its_tokenizer() {
    mkdir words && cp "$tokenizers/neox.json" words/tokenizer.json
    set -- --checkpoint_dir saves --resume_from_checkpoint auto --vocab_size 2000 --num_kept_checkpoints 1 --checkpoint_freq 1
    train "$@" --tokenizer words
    cp "$tokenizers/smollm.json" words/tokenizer.json
    refused 1 "words is not the tokenizer that the weights were trained with" "$@" --tokenizer words --max_steps 6
    train "$@" --max_steps 6 --model_dir model --sample_tokens 2
    run 0 cmp model/tokenizer.json "$tokenizers/neox.json"
    refused 1 "--replace_tokenizer 1" --model_id model --tokenizer words
    train --model_id model --tokenizer words --replace_tokenizer 1 --model_dir replaced
    run 0 cmp replaced/tokenizer.json "$tokenizers/smollm.json"
    train --model_id model --tokenizer "$tokenizers/neox.json"
}

test_a_fine_tune_knows_the_checkpoint_that_it_began_from() {
    train --checkpoint_dir first && train --checkpoint_dir second --seed 2
    set -- --finetune 1 --resume_from_checkpoint
    train "$@" first --checkpoint_dir from-first
    train "$@" second --checkpoint_dir from-second
    train "$@" from-first --model_dir model
    refused 1 "--overwrite 1" "$@" from-second --model_dir model
    rm -r first && mv second first
    refused 1 "first/step-4 is no longer the checkpoint that from-first/step-4 began from" "$@" first --checkpoint_dir from-first
}

test_a_damaged_copy_of_the_tokenizer_is_passed_over() {
    train --tokenizer "$tokenizers/neox.json" --checkpoint_dir saves --checkpoint_freq 2
    : >saves/step-4/companions/tokenizer.json
    run 0 bare --resume_from_checkpoint saves
    has out "resuming from saves/step-2"
}

test_a_copied_project_reads_its_own_data() {
    mkdir first && text 500 >first/a.txt
    (cd first && train --training_dir a.txt --checkpoint_dir saves)
    cp -R first second && text 600 >second/a.txt
    run 1 bare --resume_from_checkpoint second/saves --max_steps 5
    has err "second/a.txt has changed"
    mv first moved
    run 0 bare --resume_from_checkpoint moved/saves --max_steps 5
    has out "moved/a.txt"
}
