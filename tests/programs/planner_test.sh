# Dry runs of layouts, and the search for those that fit.

# work_in TEXT: its FLOPs and the bytes of each kind.
work_in() { echo "$1" | sed -n 's/.*\("flops": [^}]*}\).*/\1/p'; }

test_the_plan_has_the_bytes_and_the_flops_of_a_real_step() {
    while read -r flags; do
        # shellcheck disable=SC2086 # a list of flags
        set -- --num_layers 4 --hidden_width 64 --train_batch_size 1 --max_steps 2 $flags
        train "$@" --enable_memory_profiling 1
        real=$(tail -n 1 metrics)
        train "$@" --dry_run 1
        first=$(grep -m 1 '"memory"' out)
        same "$(work_in "$first")" "$(work_in "$real")"
        differ "$(work_in "$first")" ""
        for kind in weights:weights_bytes activations:activations_bytes total:peak_bytes host:host_bytes; do
            same "$(echo "$first" | field "${kind%:*}" /dev/stdin)" "$(echo "$real" | field "${kind#*:}" /dev/stdin)"
        done
    done <<-END
		--nproc 2 --zero_stage 2 --gradient_accumulation_steps 7 --precision fp8
		--nproc 2 --zero_stage 1 --gradient_accumulation_steps 16 --freeze tokens.weight,block.0.up.weight
		--nproc 4 --pipeline_parallel_degree 2 --virtual_pipeline_degree 2 --zero_stage 3 --gradient_accumulation_steps 13
		--nproc 4 --tensor_parallel_degree 2 --context_parallel_degree 2 --cpu_offload 1 --offload_activations 1
		--nproc 2 --pipeline_parallel_degree 2 --activation_checkpointing 1 --gradient_accumulation_steps 11
	END
}

test_an_even_router_sends_the_planned_bytes() {
    in_fp32
    set -- --model_type mixtral --moe_load_balancing balanced --nproc 2 --expert_parallel_degree 2 --max_steps 2
    train "$@" --enable_memory_profiling 1
    real=$(work_in "$(tail -n 1 metrics)")
    train "$@" --dry_run 1
    same "$(work_in "$(grep '"memory"' out)")" "$real"
    same "$(field send out)" $((2 * 4 * 64 * 32 * 4)) # in 2 layers, 4 times: half of the 128 rows of 32 floats
}

test_each_stage_has_a_plan_and_the_fullest_gives_the_peak() {
    size_of --nproc 8 --pipeline_parallel_degree 4 --partition_assignment 0,1,1,2 --placement_strategy spread --microbatches 4
    same "$(field bubble out) $(grep -c '"memory"' out)" "0.4286 4"
    same "$(field peak_bytes out)" "$(field total out | tr ' ' '\n' | sort -n | tail -n 1)"
    holds "$(pick "$(field flops out)" 1) == 0 && $(pick "$(field flops out)" 4) > 2 * $(pick "$(field flops out)" 2)"
    has out '"left_out": "'
}

test_very_long_steps_and_clusters_of_many_machines_are_planned() {
    size_of --nproc 2 --pipeline_parallel_degree 2 --gradient_accumulation_steps 999
    same "$(field bubble out)" 0.0010
    size_of --nproc 2 --pipeline_parallel_degree 2 --gradient_accumulation_steps 100000000
    same "$(field bubble out)" 0.0000
    size_of --nproc 32 --shard_degree 8
    eight=$(field peak_bytes out)
    size_of --nproc 32 --sharding_strategy hybrid_shard
    same "$(field peak_bytes out)" "$eight"
}

test_the_advice_for_a_pipeline_fits_every_stage() {
    set -- --nproc 2 --pipeline_parallel_degree 2 --microbatches 4 --vocab_size 2000 --memory_limit_gib 0.016 --max_steps 1 \
        --train_batch_size 12 --precision fp32
    run 1 "$build/train" --use_synthetic_data 1 "$@"
    has err "a rank of the fullest stage needs"
    # shellcheck disable=SC2046 # a list of flags
    run 0 "$build/train" --use_synthetic_data 1 "$@" $(tail -n 1 err | grep -o -e '--[a-z_]* [0-9bf]\+ ' | xargs)
}

test_the_layouts_that_fit_are_listed_by_their_bytes_and_do_fit() {
    set -- --nproc 4 --hidden_width 512 --gradient_accumulation_steps 2 --train_batch_size 2
    size_of "$@" --memory_limit_gib 0.11
    grep '"flags"' out >listed
    holds "$(field peak_bytes out) > 0.11 * 2 ^ 30 && $(wc -l <listed) > 3"
    same "$(field sent listed)" "$(field sent listed | tr ' ' '\n' | sort -n | xargs)"
    while read -r line; do
        # shellcheck disable=SC2046 # a list of flags
        size_of "$@" $(echo "$line" | cut -d '"' -f 4)
        same "$(field peak_bytes out) $(field global_batch_size out)" "$(echo "$line" | field peak /dev/stdin) 16"
        holds "$(field peak_bytes out) <= 0.11 * 2 ^ 30"
    done <listed
    size_of "$@" --memory_limit_gib 0.001
    has out '"layouts_that_fit": 0, "layouts": []'
}

# A sample more adds this many passes over 64 x 32 floats: 5 for the embeddings, 5 for each of 5 norms and 1 for each of
# the 4 that add to a gradient, 12 + 12 for the activation in each layer, and 16 over the logits. The biases add no pass,
# but in each layer the sums of dq, dk and dv are written and read, a row for every 16 positions. A position also has a
# token, a target and a loss.
test_the_plan_counts_the_traffic_outside_products_and_attention() {
    in_fp32
    set -- --num_layers 2 --hidden_width 32 --max_context_width 64 --vocab_size 256
    size_of "$@" --train_batch_size 8
    calls=$(field calls out) traffic=$(field traffic out)
    size_of "$@" --train_batch_size 9
    same "$(field calls out) $(($(field traffic out) - traffic))" "$calls $(((98 * 64 + 2 * 3 * 2 * 4) * 32 * 4 + 3 * 64 * 4))"
}

# FP8 pays only if its casts move far fewer bytes than its products save time for.
test_fp8_adds_little_traffic() {
    size_of --num_layers 12 --hidden_width 768 --num_heads 12 --vocab_size 50257 --max_context_width 1024 \
        --train_batch_size 32 --precision fp8
    same "$(($(field traffic out) <= 40000000000))" 1
    set -- --model_type llama_v3 --num_layers 16 --hidden_width 2048 --num_heads 32 --num_key_value_heads 8 \
        --intermediate_size 8192 --vocab_size 32000 --max_context_width 2048 --train_batch_size 8
    size_of "$@" --precision bf16
    in_bf16=$(field traffic out)
    size_of "$@" --precision fp8
    same "$((4 * $(field traffic out) <= 5 * in_bf16))" 1
}

test_reduce_dtype_bf16_halves_the_planned_sums() {
    for kind in all_reduce:0 reduce_scatter:3; do
        size_of --nproc 4 --zero_stage "${kind#*:}"
        whole=$(field "${kind%:*}" out)
        same "$(field nccl_reserve out)" 0
        size_of --nproc 4 --zero_stage "${kind#*:}" --reduce_dtype bf16
        holds "$whole > 0 && 2 * $(field "${kind%:*}" out) == $whole"
    done
}
