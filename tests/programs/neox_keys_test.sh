# The keys of GPT-NeoX and DeepSpeed that change no result, and those that need working out.

# configured STATUS LINE...: a run of 4 steps from a configuration with these lines.
configured() {
    ! "$build/train" --config missing 2>&1 | grep -q "needs libyaml" || skip "install libyaml (libyaml-dev on Debian)"
    expected=$1
    shift
    printf '%s\n' "num_layers: 1" "hidden_size: 8" "num_attention_heads: 1" "max_position_embeddings: 8" "train_iters: 4" \
        "train_batch_size: 4" "train_data_paths: [${paths:-$work/text}]" "$@" >model.yml
    rm -f metrics
    run "$expected" "$build/train" --config model.yml --device cpu --threads 1 --metrics_file metrics --save_final_model 0
}

test_keys_that_change_no_result_are_accepted() {
    configured 0
    plain=$(field loss)
    configured 0 "fp16: {enabled: false, auto_cast: true}" "zero_optimization: {load_from_fp32_weights: false}" \
        "te_mha: false" "te_fp8_format: hybrid" "moe_num_experts: 1" "moe_top_k: 2" "temperature: 0.7" "profile: true" \
        "prescale_gradients: true" "curriculum_learning: {enabled: false, min_difficulty: 8}" "mup_init_scale: 2" \
        "deepspeed_extra_args: {csv_monitor: {enabled: true}, amp: {enabled: false}}" "test_label_data_paths: [a]"
    same "$(field loss)" "$plain"
    has err "these keys have no effect: te_fp8_format, moe_top_k, temperature, profile"
}

test_keys_that_would_change_the_result_are_refused_as_unsupported() {
    for line in "moe_num_experts: 8" "te_mha: true" "curriculum_learning: {enabled: true}" "train_label_data_paths: [a]" \
        "zero_optimization: {zero_quantized_gradients: true}" "deepspeed_extra_args: {amp: {enabled: true}}" \
        "scheduler: {type: WarmupLR}" "optimizer: {params: {amsgrad: true}}"; do
        configured 2 "$line"
        has err "model.yml:8: ${line%%:*}" "is not supported"
    done
}

test_lr_decay_fraction_is_a_share_of_the_steps() {
    configured 0 "lr_decay_iters: 2"
    rates=$(field lr)
    configured 0 "lr_decay_fraction: 0.7"
    same "$(field lr)" "$rates"
    configured 0 "lr_decay_fraction: 1" "lr_decay_iters: 2"
    same "$(field lr)" "$rates"
    configured 2 "lr_decay_fraction: 0"
    has err "has to be above 0"
}

test_a_configurations_blend_has_equal_weights() {
    printf '%0200d' 0 >small
    paths="$work/text, small"
    configured 0 "train_data_weights: [1, 1]"
    equal=$(field loss)
    configured 0
    has out "--train_data_weights=1,1"
    same "$(field loss)" "$equal"
}

test_a_configuration_sets_the_reduce_dtype() {
    for line in "communication_data_type: bf16" "communication_data_type: bfp16" \
        "deepspeed_extra_args: {communication_data_type: bf16}"; do
        configured 0 "$line"
        has out "--reduce_dtype=bf16"
    done
    configured 0 "fp32_allreduce: false" "precision: bfloat16"
    has out "--reduce_dtype=bf16"
    for line in "fp32_allreduce: true" "communication_data_type: fp32" "communication_data_type: fp16"; do
        configured 0 "$line" "precision: bfloat16"
        same "$(grep -c -e --reduce_dtype=bf16 out)" 0
    done
    has err "gradients are not summed in fp16"
    configured 0 "fp32_allreduce: false"
    same "$(grep -c -e --reduce_dtype=bf16 out)" 0
}
