# The families and their flags, and build/generate.

generate() { "$build/generate" --device cpu --threads 1 "$@"; }

test_each_family_learns_and_its_export_continues_its_text() {
    for family in gpt_neox llama_v2 llama_v3 mistral mixtral qwen2 qwen3 gemma3_text smollm3 phi3 granite nanochat; do
        steps=150
        [ $family != granite ] || steps=500 # its branches count for little at first
        train --model_type $family --max_steps $steps --lr 1e-2 --save_final_model 1 --model_dir $family \
            --intermediate_size 32 --test_dir "$work/text" --validation_batches 2
        holds "$(field val_loss) < 0.6"
        run 0 generate --model_dir $family --prompt "the quick br" --max_new_tokens 13 --temperature 0
        same "$(cat out)" "own fox jumps"
    done
}

test_flags_turn_one_family_into_another() {
    train --model_type mistral --sliding_window 5 --num_key_value_heads 1 --intermediate_size 24
    mistral=$(field loss)
    train --sliding_window 5 --num_key_value_heads 1 --intermediate_size 24 --activation swiglu --norm rmsnorm \
        --pos_emb rotary --attention_bias 0 --mlp_bias 0 --tie_word_embeddings 0
    same "$(field loss)" "$mistral"
}

test_flags_turn_a_llama_into_the_newer_families() {
    set -- --num_layers 2 --num_key_value_heads 1 --intermediate_size 24 --initializer_range 0.3 --rotary_emb_base 100 \
        --norm_epsilon 1e-6
    while read -r family flags; do
        case $family in
        qwen3_moe) own="--num_local_experts 3 --num_experts_per_tok 2 --moe_intermediate_size 8 --dense_layers 10 --norm_topk_prob 0" ;;
        *) own= ;;
        esac
        # shellcheck disable=SC2086 # these are lists of flags
        train "$@" $own --model_type "$family" </dev/null
        losses=$(field loss)
        # shellcheck disable=SC2086
        train "$@" $own --model_type llama_v2 $flags </dev/null
        same "$(field loss)" "$losses"
    done <<-END
		qwen3 --qk_norm 1
		qwen3_moe --qk_norm 1 --moe 1
		granite --embedding_multiplier 12 --residual_multiplier 0.22 --tie_word_embeddings 1
	END
}

test_a_newer_family_takes_lora_and_resumes_as_it_was() {
    for family in qwen2 qwen3_moe gemma3_text phi3; do
        train --model_type $family --num_layers 2 --max_steps 1 --save_final_model 1 --model_dir $family
        set -- --model_id $family --lora_rank 2 --num_layers 2 --max_steps 4 --lr 1e-2
        train "$@" --checkpoint_dir $family-saves --checkpoint_freq 2 --num_kept_checkpoints 2 --save_final_model 1 --model_dir $family-tuned
        last=$(pick "$(field loss)" 0)
        train "$@" --resume_from_checkpoint $family-saves/step-2
        same "$(pick "$(field loss)" 0)" "$last"
        run 0 generate --model_dir $family-tuned --prompt "the" --max_new_tokens 2
    done
}

test_yarn_starts_from_the_context_of_a_checkpoint() {
    train --model_type gemma3_text --sliding_window 0 --max_steps 1 --max_context_width 8 --checkpoint_dir saves
    train --resume_from_checkpoint saves --finetune 1 --max_steps 1 --max_context_width 16 --rope_scaling_type yarn \
        --model_type gemma3_text --sliding_window 0 --save_final_model 1 --model_dir longer
    has longer/config.json '"original_max_position_embeddings": 8}' '"hidden_activation": "gelu_pytorch_tanh"'
}

test_a_set_of_layers_and_new_tokens_are_checked() {
    refused 2 "--dense_layers takes up to 255 zeros and ones" --moe 1 --dense_layers 1,3
    train --model_type smollm3 --num_layers 2 --unrotated_layers 01 --tokenizer "$root/tests/fixtures/tokenizers/neox.json" \
        --max_steps 1 --save_final_model 1 --model_dir base
    refused 2 "differs from the pretrained model in layer 1" --model_id base --num_layers 2 --unrotated_layers 0
    run 1 "$build/export" --model_id base --add_tokens '<a>,e' --model_dir grown
    has err '"e" is a token already'
    run 1 "$build/export" --model_id base --add_tokens '<a>,' --model_dir grown
    has err "new token 2 is empty"
    run 1 "$build/export" --model_id base --add_tokens '<a>' --model_dir base/. --overwrite 1
    has err "another folder"
    run 0 "$build/export" --model_id base --add_tokens '<a>, <b>' --model_dir grown
    has grown/tokenizer.json '"content": "<b>"'
    train --model_id grown --num_layers 2 --max_steps 1
}

test_each_flag_of_the_block_changes_the_run() {
    set -- --model_type llama_v2 --initializer_range 0.3 --max_steps 1
    train "$@"
    seen=$(field loss)
    while read -r flags; do
        # shellcheck disable=SC2086 # a list of flags
        train "$@" $flags
        case " $seen " in *" $(field loss) "*) fail "$flags changed nothing" ;; esac
        seen="$seen $(field loss)"
        same "$(cat err)" ""
    done <<-END
		--activation geglu
		--activation reglu
		--activation gelu
		--activation openai_gelu
		--activation approx-gelu
		--activation squared-relu
		--head_dim 8
		--norm_epsilon 0.5
		--parallel_residual 1
		--pos_emb none
		--rotary_pct 0.5
		--rotary_emb_base 50
		--rotary_interleaved 1
		--rope_scaling_type llama3 --rope_scaling_original_max_position_embeddings 16
		--rope_scaling_type llama3 --rope_scaling_original_max_position_embeddings 16 --rope_scaling_factor 2
		--init_method xavier_uniform
		--output_layer_init_method wang_init
		--moe 1
		--moe 1 --num_experts_per_tok 3
		--moe 1 --moe_load_balancing sinkhorn
		--moe 1 --moe_load_balancing balanced
	END
}

test_auxiliary_losses_are_logged_beside_the_loss() {
    train --model_type mixtral --moe_load_balancing none --save_final_model 1 --model_dir saved
    plain=$(field loss)
    same "$(field aux_loss)$(field z_loss)" ""
    train --model_type mixtral --moe_aux_loss_coeff 0.5 --moe_z_loss_coeff 0.25
    same "$(pick "$(field loss)" 1)" "$(pick "$plain" 1)"
    differ "$(field loss)" "$plain"
    near "$(pick "$(field aux_loss)" 1) $(pick "$(field z_loss)" 1)" "1 2.162" 0.1 # two even routers of 8 experts
    has out aux_loss z_loss
    train --model_type mixtral --moe_aux_loss_coeff 0.5 --model_dir saved --overwrite 1
    has saved/config.json '"router_aux_loss_coef": 0.5'
    train --hf_pretrained_model_name_or_dir saved
    same "$(field aux_loss)" ""
}

test_a_model_that_could_not_be_saved_is_refused_before_training() {
    refused 1 "cannot be exported as mixtral" --model_type mixtral --moe_load_balancing sinkhorn --save_final_model 1 \
        --model_dir saved
}

test_flags_must_not_contradict_a_pretrained_models_weights() {
    train --model_type llama_v2 --max_steps 0 --save_final_model 1 --model_dir saved --save_dtype bf16 \
        --max_shard_size_gb 0.00002
    has saved/config.json '"torch_dtype": "bfloat16"'
    has saved/model.safetensors.index.json '"lm_head.weight": "model-0000'
    set -- --hf_pretrained_model_name_or_dir saved
    refused 2 "--num_key_value_heads is 1, but the pretrained model has 2" "$@" --num_key_value_heads 1
    refused 2 "--model_type is not" "$@" --model_type mistral
    refused 2 "needs other weights" "$@" --activation gelu
    refused 2 "--moe is 1" "$@" --moe 1
    train "$@" --max_context_width 40 --rotary_emb_base 777 --save_final_model 1 --model_dir longer
    has longer/config.json '"max_position_embeddings": 40' '"rope_theta": 777.0'
    size_of --hf_pretrained_model_name_or_dir longer
    same "$(field max_context_width out)" 40
    whole=$(field activations_bytes out)
    size_of --hf_pretrained_model_name_or_dir longer --max_context_width 10
    holds "$(field activations_bytes out) < $whole / 2"
}

test_generate_samples_by_its_seed_and_uses_the_folders_tokenizer() {
    train --model_type llama_v2 --tokenizer "$root/tests/fixtures/tokenizers/llama2.json" --max_steps 100 --lr 1e-2 \
        --save_final_model 1 --model_dir saved --cache_dir cache
    set -- generate --model_dir saved --prompt "the quick" --max_new_tokens 30
    run 0 "$@" --temperature 0
    greedy=$(cat out)
    same "$(echo "$greedy" | head -n 1 | cut -c 1-10)" " brown fox"
    run 0 "$@" --temperature 5 --top_k 1
    same "$(cat out)" "$greedy"
    run 0 "$@" --temperature 5 --top_p 1e-9
    same "$(cat out)" "$greedy"
    run 0 "$@" --temperature 5
    sampled=$(cksum <out)
    run 0 "$@" --temperature 5
    same "$(cksum <out)" "$sampled"
    run 0 "$@" --temperature 5 --seed 1
    differ "$(cksum <out)" "$sampled"
    rm saved/tokenizer.json
    run 1 "$@"
    has err "has no tokenizer"
    refused 1 "has no tokenizer" --hf_pretrained_model_name_or_dir saved
}

test_a_tuned_model_stops_at_the_end_token_that_it_learned() {
    echo '{"prompt": "Q:", "completion": " yes"}' >rows.jsonl
    set -- --training_dir rows.jsonl --max_steps 60 --lr 1e-2 --save_final_model 1
    train "$@" --model_dir first
    run 0 generate --model_dir first --prompt Q: --temperature 0
    same "$(wc -c <out | tr -d ' ') $(cat out)" "5  yes"
    echo '{"temperature": 0.6, "eos_token_id": [7], "more": {"a": [1, "}"]} }' >first/generation_config.json
    train "$@" --hf_pretrained_model_name_or_dir first --end_token '#' --model_dir second
    run 0 generate --model_dir second --prompt Q: --temperature 0
    same "$(cat out)" " yes"
    same "$(tr -d '\n' <second/generation_config.json)" \
        '{  "eos_token_id": [0, 7, 35],  "temperature": 0.6,  "more": {"a": [1, "}"]}}'
}

test_an_export_names_its_tokenizer_and_replaces_an_earlier_one() {
    set -- --max_steps 0 --model_dir saved --overwrite 1
    train "$@" --tokenizer "$root/tests/fixtures/tokenizers/llama2.json"
    has saved/tokenizer_config.json '"tokenizer_class": "PreTrainedTokenizerFast"' '"eos_token": "</s>"'
    cp saved/tokenizer_config.json before
    train "$@" --hf_pretrained_model_name_or_dir saved
    run 0 cmp before saved/tokenizer_config.json
    train "$@"
    same "$(cd saved && echo *)" "config.json model.safetensors tokenizer.json tokenizer_config.json"
    has saved/tokenizer.json '"merges": []'
}

test_flags_with_no_effect_say_so() {
    train --model_type mixtral --moe 0 --mlp_bias 1 --end_token . --max_steps 0 --save_final_model 1 --model_dir saved
    has err "--moe 0 has no effect" "--mlp_bias has no effect" "--end_token is not added"
    train --hf_pretrained_model_name_or_dir saved --init_method small_init
    has err "no effect on a pretrained model"
}

test_generate_names_what_is_missing() {
    run 2 generate
    has err "give --model_dir"
    run 1 generate --model_dir ./gpt2
    has err "gpt2: not a folder"
    run 2 generate --model_dir . --top_p 0
    has err "--top_p"
}
