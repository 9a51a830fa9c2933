# LoRA in the trainer.

make_base() { train --save_final_model 1 --model_dir base; }
adapt() { train --model_id base --lora_rank 2 --lora_alpha 8 --lr 0.02 --test_dir "$work/text" --validation_batches 2 "$@"; }

# loss_of FOLDER
loss_of() {
    train --model_id "$1" --do_train 0 --test_dir "$work/text" --validation_batches 2
    field val_loss
}

test_adapters_start_as_the_base_and_are_merged_into_an_export() {
    in_fp32
    make_base
    train --model_id base --max_steps 1
    first=$(field loss)
    adapt --checkpoint_dir saves --save_final_model 1 --model_dir merged
    # Rank 2 on 2 layers of 32 -> 96, 32 -> 32, 32 -> 128 and 128 -> 32.
    has out "2048 of the parameters are trained"
    near "$(pick "$(field loss)" 1)" "$first" 1e-6
    adapted=$(pick "$(field val_loss)" 0)
    holds "$adapted < $(loss_of base) - 0.01"
    near "$(loss_of merged)" "$adapted" 1e-5
    run 0 "$build/export" --checkpoint saves --model_dir exported
    run 0 cmp merged/model.safetensors exported/model.safetensors
}

test_adapters_resume_on_any_layout() {
    in_fp32
    make_base
    set -- --lora_dropout 0.2 --lora_layers '*.qkv, *.down' --lora_trained '*.bias,norm.*' --lr_decay_iters 4
    adapt "$@"
    has out "1920 of the parameters are trained"
    whole=$(pick "$(field loss)" 3 4)
    adapt "$@" --lora_dropout 0
    differ "$(pick "$(field loss)" 3 4)" "$whole"
    adapt "$@" --max_steps 2 --checkpoint_dir saves
    adapt "$@" --resume_from_checkpoint saves
    same "$(field loss)" "$whole"
    adapt "$@" --resume_from_checkpoint saves --nproc 4 --tensor_parallel_degree 2 --zero_stage 3 --train_batch_size 2
    near "$(field loss)" "$whole" 1e-5
    refused 1 "lora.alpha 8.0, but this one has 2.0" --model_id base --lora_rank 2 --lora_alpha 2 --resume_from_checkpoint saves
}

test_lora_on_gpt2_needs_under_half_the_memory() {
    set -- --num_layers 12 --hidden_width 768 --num_heads 12 --vocab_size 50257 --max_context_width 64 --train_batch_size 4
    size_of "$@"
    full=$(field peak_bytes out)
    size_of "$@" --lora_rank 8
    same "$(field trained_parameters out)" $((12 * 8 * 16 * 768))
    holds "$(field peak_bytes out) < $full / 2"
}

test_mistakes_in_the_flags_of_lora_are_named() {
    make_base
    set -- --model_id base --lora_rank 2
    refused 2 'a choice of the pattern "*.qkv|q_proj"' "$@" --lora_layers '*.qkv,q_proj'
    refused 2 "--lora_trained" "$@" --lora_trained lm_head
    refused 2 "below 1" "$@" --lora_dropout 1
    train --lora_alpha 4 --checkpoint_dir saves
    has err "no effect without --lora_rank"
    refused 1 "build/export" --lora_rank 2 --resume_from_checkpoint saves --finetune 1
    train --lora_rank 2
    has err "adapts random weights"
}

# ---- PEFT's folders, and checkpoints without their base ----

make_llama() { train --model_type llama_v2 --save_final_model 1 --model_dir base "$@"; }
exported() { "$build/export" "$@"; }
greedy() { "$build/generate" --prompt "the " --max_new_tokens 12 --temperature 0 --stop_at_end 0 --device cpu --threads 1 "$@"; }
bytes_of() { wc -c <"$1"; }

test_an_adapter_goes_out_and_is_taken_wherever_a_model_is() {
    in_fp32
    make_llama
    adapt --lora_layers q_proj,v_proj,up_proj --lora_trained 'norm.*' --adapter_dir adapter --model_dir merged --checkpoint_dir saves
    # Rank 2 on 2 layers of 32 -> 32, 32 -> 32 and 32 -> 128, and one gain.
    has out "1184 of the parameters are trained" "saved the adapter in adapter"
    adapted=$(pick "$(field val_loss)" 0)
    has adapter/adapter_config.json '"base_model_name_or_path": "base"' '["q_proj", "v_proj", "up_proj"]' '["model.norm"]'
    same "$(cd adapter && echo *)" \
        "adapter_config.json adapter_model.safetensors generation_config.json tokenizer.json tokenizer_config.json"
    same "$(loss_of adapter)" "$adapted"

    run 0 exported --checkpoint saves --adapter_dir again
    run 0 cmp adapter/adapter_model.safetensors again/adapter_model.safetensors
    run 0 exported --model_id adapter --model_dir remerged
    run 0 cmp merged/model.safetensors remerged/model.safetensors
    wanted=$(greedy --model_dir merged)
    mkdir elsewhere
    same "$(cd elsewhere && greedy --model_dir ../adapter)" "$wanted"

    train --model_id adapter --lr 0.02 --adapter_dir further --checkpoint_dir further-saves --checkpoint_freq 2
    has out "1184 of the parameters are trained"
    last=$(pick "$(field loss)" 3 4)
    has further/adapter_config.json '"base_model_name_or_path": "base"' '"lora_alpha": 8,'
    rm -r adapter
    train --resume_from_checkpoint further-saves/step-2
    same "$(field loss)" "$last"

    mv base moved
    run 1 exported --model_id further --model_dir lost
    has err "--base_model"
    run 0 exported --model_id further --base_model moved --model_dir found
    run 1 tiny --model_id further --base_model moved --lora_alpha 4
    has err "the alpha 8, but the model has 2 and 4"
    refused 2 "has to include 'norm.weight'" --model_id further --base_model moved --lora_trained 'tokens.*'
}

test_an_adapter_alone_has_its_checkpoints_and_replaces_no_other() {
    in_fp32
    make_llama
    set -- --model_id base --lora_rank 2 --adapter_dir adapter
    train "$@" --checkpoint_freq 2 --nproc 2 --tensor_parallel_degree 2
    mv adapter/adapter_model.safetensors whole.safetensors
    rm -r adapter/adapter_config.json adapter/checkpoints/step-4
    run 0 "$build/train" --resume_from_checkpoint adapter --device cpu --threads 1
    run 0 cmp whole.safetensors adapter/adapter_model.safetensors
    same "$(echo trainkit-run-*)" "trainkit-run-*"

    rm -r adapter
    train "$@"
    run 1 test -e adapter/checkpoints
    train "$@"
    has out "finished already, and its adapter is in adapter"
    refused 1 "--overwrite 1" "$@" --lr 0.1
    train "$@" --lr 0.1 --overwrite 1
    refused 2 "never replaces a model" "$@" --adapter_dir base --overwrite 1
    refused 2 "is the base model" "$@" --model_dir base --overwrite 1
    refused 1 "another folder than --model_dir" "$@" --adapter_dir both --model_dir both/
    refused 1 "RoPE" "$@" --adapter_dir longer --rope_scaling_type linear
    refused 2 "give --lora_rank" --model_id base --adapter_dir none
}

test_a_checkpoint_of_lora_needs_its_base_unless_that_is_at_risk() {
    in_fp32
    mkdir project && cd project || return
    make_llama
    adapt --checkpoint_dir whole --whole_checkpoints 1
    adapt --checkpoint_dir saves --checkpoint_freq 2
    last=$(pick "$(field loss)" 3 4)
    has saves/step-4/manifest.json '"version": 2,'
    file=step-4/rank-00000.safetensors
    holds "$(bytes_of whole/$file) - $(bytes_of saves/$file) > 0.98 * $(bytes_of base/model.safetensors)"
    run 2 exported --checkpoint saves --model_dir base --overwrite 1
    cd .. && mv project renamed
    wanted=$(greedy --checkpoint renamed/whole)
    same "$(greedy --checkpoint renamed/saves)" "$wanted"

    mv renamed/base moved
    refused 1 "as --base_model" --resume_from_checkpoint renamed/saves/step-2
    run 1 greedy --checkpoint renamed/saves
    has err "no such folder" "as --base_model"
    for flag in --base_model --model_id; do
        train --resume_from_checkpoint renamed/saves/step-2 $flag moved
        same "$(field loss)" "$last"
    done
    make_llama --seed 2
    run 1 exported --checkpoint renamed/saves --base_model base --model_dir wrong
    has err "other values"

    adapt --checkpoint_dir over --model_dir base --overwrite 1
    wanted=$(greedy --model_dir base)
    same "$(greedy --checkpoint over)" "$wanted"
    run 1 exported --checkpoint over --adapter_dir twice
    has err "is not the base that the adapter was trained on"
}

test_a_checkpoint_of_the_first_release_becomes_an_exact_adapter() {
    cp -R "$root/tests/fixtures/runs-1.0.0/lora/." .
    run 0 exported --checkpoint saves --base_model base --model_dir merged --adapter_dir adapter
    has adapter/adapter_config.json '"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"'
    run 0 exported --model_id adapter --model_dir remerged
    run 0 cmp merged/model.safetensors remerged/model.safetensors
    run 1 cmp merged/model.safetensors base/model.safetensors
    wanted=$(greedy --model_dir merged)
    same "$(greedy --checkpoint saves --tokenizer base)" "$wanted"
}

# in_cache FOLDER NAME COMMIT: puts a model into the Hub's cache, and moves the main branch there.
in_cache() {
    repo=$HF_HUB_CACHE/models--org--$2
    mkdir -p "$repo/snapshots" "$repo/refs"
    mv "$1" "$repo/snapshots/$3"
    printf %s "$3" >"$repo/refs/main"
}

test_a_base_from_the_hub_is_recorded_by_its_name_and_its_commit() {
    export HF_HUB_CACHE="$PWD/cache"
    first=1111111111111111111111111111111111111111
    make_llama
    in_cache base tiny $first
    adapt --model_id org/tiny --tokenizer org/tiny --checkpoint_dir saves --checkpoint_freq 2 --adapter_dir adapter
    last=$(pick "$(field loss)" 3 4)
    has adapter/adapter_config.json '"base_model_name_or_path": "org/tiny"' '"revision": null'
    has saves/step-2/manifest.json '"hf_pretrained_model_name_or_dir": "org/tiny"' '"tokenizer": "org/tiny"' "org/tiny@$first"
    in_cache adapter adapter $first
    wanted=$(greedy --checkpoint saves --tokenizer org/tiny)
    same "$(greedy --model_dir org/adapter 2>err)" "$wanted"

    make_llama --seed 2
    in_cache base tiny 2222222222222222222222222222222222222222
    mv cache moved && export HF_HUB_CACHE="$PWD/moved"
    adapt --model_id org/tiny --resume_from_checkpoint saves/step-2
    same "$(field loss)" "$last"
    run 0 exported --checkpoint saves --base_model org/tiny@$first --adapter_dir pinned
    has pinned/adapter_config.json '"base_model_name_or_path": "org/tiny"' "\"revision\": \"$first\""
}

test_an_adapter_takes_no_other_base_of_the_same_name_and_keeps_its_rank() {
    mkdir elsewhere
    make_base
    adapt --adapter_dir adapter
    train --model_id adapter --use_peft --save_final_model 0
    has out "2048 of the parameters are trained"
    cd elsewhere || exit 1
    train --seed 2 --model_dir base
    run 1 "$build/export" --model_id ../adapter --model_dir merged
    has err "may be base or ../adapter/../base" "--base_model"
}
