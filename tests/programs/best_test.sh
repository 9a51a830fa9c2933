# The best checkpoint, early stopping, and samples during a run.

# The held-out text has the training text's letters in another order, so its loss falls and then rises.
overfit() {
    text 600 | tr abcdefghijklmnopqrstuvwxyz bcdefghijklmnopqrstuvwxyza | sed 's/[a-z]/& /3' >held_out
    train --test_dir held_out --lr 0.01 --lr_decay_style constant --max_steps 60 --validation_freq 4 "$@"
}

lowest_loss() { field val_loss | tr ' ' '\n' | sort -g | head -n 1; }
step_of_loss() { grep -F "\"val_loss\": $1," metrics | field step - | cut -d ' ' -f 1; }

# loss_of FLAG...
loss_of() {
    train --test_dir held_out --max_steps 0 "$@"
    field val_loss
}

test_the_result_is_the_model_with_the_lowest_held_out_loss() {
    in_fp32
    overfit --model_dir plain
    plain=$(field loss) lowest=$(lowest_loss)
    step=$(step_of_loss "$lowest")
    holds "$step > 4 && $step < 48"
    overfit --load_best_model_at_end 1 --model_dir tuned
    same "$(field loss)" "$plain"
    has out "the result is that of step $step,"
    same "$(loss_of --model_id tuned)" "$lowest"
    run 1 test -e tuned/checkpoints

    overfit --load_best_model_at_end 1 --checkpoint_dir saves --checkpoint_freq 5 --num_kept_checkpoints 1 --nproc 2 \
        --train_batch_size 2 --zero_stage 3
    same "$(echo saves/step-* saves/best/step-*)" "saves/step-60 saves/best/step-$step"
    near "$(loss_of --resume_from_checkpoint saves/best)" "$lowest" 1e-4
}

test_a_run_stops_early_at_the_same_step_however_it_is_resumed() {
    in_fp32
    overfit --early_stopping_patience 3 --model_dir whole
    step=$(step_of_loss "$(lowest_loss)")
    same "$(pick "$(field step)" 0)" $((step + 12))
    has out "stopping early, as the held-out loss has not fallen since step $step"
    overfit --early_stopping_patience 3 --model_dir whole
    has out "has finished already"

    overfit --early_stopping_patience 3 --checkpoint_dir saves --extra_save_iters $((step - 1)),$((step + 5))
    for from in $((step + 12)) $((step + 5)) $((step - 1)); do
        overfit --checkpoint_dir saves --resume_from_checkpoint saves/step-$from --model_dir from-$from
        same "$(pick "$(field step)" 0)" $((step + 12))
        run 0 cmp whole/model.safetensors from-$from/model.safetensors
    done
}

test_the_best_adapter_is_kept_too() {
    in_fp32
    train --model_dir base
    overfit --model_id base --lora_rank 2 --lr 0.03 --early_stopping_patience 2 --adapter_dir adapter
    has out "stopping early"
    lowest=$(grep -v '"step": 0,' metrics | field val_loss - | tr ' ' '\n' | sort -g | head -n 1)
    same "$(loss_of --model_id adapter)" "$lowest"
}

test_the_best_checkpoint_needs_data_and_a_place() {
    refused 2 "needs held-out data" --early_stopping_patience 2
    refused 2 "needs a place" --load_best_model_at_end 1 --split 9,1 --save_final_model 0
}

test_samples_during_a_run_change_nothing() {
    train --max_steps 6 --resid_pdrop 0.1
    plain=$(field loss)
    train --max_steps 2 --lr_decay_iters 6 --resid_pdrop 0.1 --sample_tokens 20 --sample_prompt 'the '
    early=$(sed -n '/^the /,$p' out)
    train --max_steps 6 --resid_pdrop 0.1 --sample_freq 2 --sample_tokens 20 --sample_prompt 'the '
    same "$(field loss)" "$plain"
    same "$(grep -a -c '^sample after step' out)" 2
    same "$(sed -n '/^sample after step 2/,/^sample after step 4/p' out | sed '1d;$d')" "$early"
}
