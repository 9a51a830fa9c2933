# The trainer on several ranks.

# The numbers of a run that no layout may change.
numbers() { echo "$(field loss) $(field grad_norm) $(field val_loss)"; }

# Dropout, and 7 samples to validate on, which no number of ranks divides.
train_and_validate() {
    text 113 >held_out
    train --train_batch_size 2 --global_batch_size 24 --max_steps 3 --num_heads 4 --resid_pdrop 0.2 --attn_pdrop 0.2 \
        --embd_pdrop 0.2 --test_dir held_out "$@"
}

test_each_layout_gives_the_numbers_and_the_model_of_one_process() {
    in_fp32
    train_and_validate --save_final_model 1 --model_dir one
    alone=$(numbers)
    train --hf_pretrained_model_name_or_dir one --num_heads 4 --max_steps 0 --test_dir held_out
    saved=$(field val_loss)
    while read -r flags; do
        # shellcheck disable=SC2086 # a list of flags
        train_and_validate $flags --model_dir many --overwrite 1
        near "$(numbers)" "$alone" 1e-5
        same "$(grep -c 'step 3/3' out) $(grep -c 'on 112 tokens' out) $(cat err)" "1 1 "
        # shellcheck disable=SC2086
        train $flags --hf_pretrained_model_name_or_dir many --num_heads 4 --max_steps 0 --test_dir held_out
        near "$(field val_loss)" "$saved" 1e-5
    done <<-END
		--nproc 3 --zero_stage 1
		--nproc 4 --sharding_strategy _hybrid_shard_zero2 --shard_degree 2 --bucket_cap_mb 0
		--nproc 4 --tensor_parallel_degree 4 --prescaled_batch 0
		--nproc 6 --tensor_parallel_degree 2 --sequence_parallel 1 --zero_stage 3 --activation_checkpointing 1
		--nproc 4 --pipeline_parallel_degree 2 --microbatches 2 --active_microbatches 1 --manual_partition 0 --zero_stage 1
		--nproc 6 --pipeline_parallel_degree 2 --partition_assignment 0,2 --context_parallel_degree 3 --cp_comm_type all_gather
	END
}

test_the_flags_of_a_layout_are_named_in_its_line() {
    train --nproc 8 --pipeline_parallel_degree 2 --virtual_pipeline_degree 2 --num_layers 4 --context_parallel_degree 2 \
        --model_type mixtral --expert_parallel_degree 4 --global_token_shuffle 1 --cpu_offload 1 --sample_tokens 3 --max_steps 1
    has out "8 ranks over threads: data 2 x tensor 1 x context 2 x pipeline 2 with 2 chunks each, experts over 4"
    has err "offloading saves nothing on the CPU" "fewer micro-batches than stages"
    same "$(field consumed_samples)" 8
}

test_each_stage_watches_its_own_activations() {
    set -- --max_steps 1 --watch "block.*.up,block.1.up.bias" --microbatches 2
    train "$@"
    grep '^watch' out | sort >alone
    train "$@" --nproc 2 --pipeline_parallel_degree 2
    same "$(grep '^watch' out | sort)" "$(cat alone)"
}

test_each_spelling_of_sharding_names_its_stage() {
    while IFS='|' read -r flags named; do
        # shellcheck disable=SC2086 # a list of flags
        train --nproc 4 --max_steps 0 $flags
        same "$(head -n 1 out)" "4 ranks over threads: data 4 x tensor 1$named"
    done <<-END
		--sharding_strategy no_shard|
		--sharding_strategy shard_grad_op|, ZeRO stage 2 in groups of 4
		--sharding_strategy full_shard|, ZeRO stage 3 in groups of 4
		--sharding_strategy hybrid_shard|, ZeRO stage 3 in groups of 4
		--sharding_strategy _hybrid_shard_zero2 --shard_degree 2|, ZeRO stage 2 in groups of 2
		--sharding_strategy shard_grad_op --shard_degree 2|, ZeRO stage 3 in groups of 2
		--sharding_strategy full_shard --shard_degree 1|
		--shard_degree 2|, ZeRO stage 3 in groups of 2
		--shard_optimizer_state 1 --shard_degree 2|, ZeRO stage 1 in groups of 2
	END
}

test_the_global_batch_counts_the_ranks_that_read() {
    size_of --nproc 8 --tensor_parallel_degree 2 --train_batch_size 3
    same "$(field global_batch_size out) $(field ranks out)" "12 8"
    size_of --nproc 8 --tensor_parallel_degree 2 --train_batch_size 3 --prescaled_batch 0 --global_batch_size 48
    same "$(field gradient_accumulation_steps out)" 2
}

test_layouts_that_do_not_divide_are_refused_with_their_numbers() {
    refused 2 "--tensor_parallel_degree 2 does not divide the number of ranks, 3" --nproc 3 --tensor_parallel_degree 2
    refused 2 "3 does not divide the number of data-parallel ranks, 4" --nproc 4 --shard_degree 3
    refused 2 "4 x 2 on each of 3 ranks is 24" --nproc 3 --global_batch_size 16
    refused 2 "is ZeRO stage 3, but" --nproc 2 --zero_stage 2 --sharding_strategy full_shard
    refused 2 "matches nothing" --nproc 4 --freeze nothing
    refused 2 "tensor 1 x context 2 x pipeline 2 do not divide the number of ranks, 6" --nproc 6 \
        --context_parallel_degree 2 --pipeline_parallel_degree 2
    refused 2 "--microbatches 3 does not divide --train_batch_size 4" --microbatches 3
    set -- --nproc 2 --pipeline_parallel_degree 2 --microbatches 2
    refused 2 "has 3 numbers, but the pipeline has 2 chunks" "$@" --partition_assignment 1,1,1
    refused 2 "whole numbers of layers" "$@" --partition_assignment 1.5,0.5
    refused 1 "partition has 3 blocks, but the model has 2" "$@" --partition_assignment 1,2
    refused 1 "2 blocks are too few for a pipeline of 2 stages with 2 chunks each" "$@" --virtual_pipeline_degree 2
    refused 1 "the expert degree, 3, does not divide 8 experts" --nproc 3 --expert_parallel_degree 3 --moe 1
    refused 1 "the tensor degree, 4, does not divide 2 heads" --nproc 4 --tensor_parallel_degree 4
}

test_a_dry_run_gives_the_real_peak_of_a_rank() {
    set -- --nproc 4 --tensor_parallel_degree 2 --zero_stage 3 --gradient_accumulation_steps 3 --hidden_width 256
    train "$@" --enable_memory_profiling 1
    real=$(pick "$(field peak_bytes)" 0)
    train "$@" --dry_run 1
    same "$(field peak_bytes out)" "$real"
    refused 1 "Adding --zero_stage 3" --nproc 4 --hidden_width 256 --memory_limit_gib 0.02
}

test_an_error_of_any_rank_is_printed_once() {
    refused 1 "missing" --nproc 3 --training_dir missing
    refused 1 "cannot write the metrics" --nproc 3 --metrics_file "$work/text/metrics"
}

test_one_rank_watches_and_samples() {
    in_fp32
    set -- --max_steps 1 --watch block.1.up --sample_tokens 8 --sample_temperature 0 --save_final_model 0
    train "$@"
    grep -v -e '^step ' -e '^average ' -e 'ranks over' out >alone
    train "$@" --nproc 2 --tensor_parallel_degree 2
    same "$(grep -v -e '^step ' -e '^average ' -e 'ranks over' out)" "$(cat alone)"
}

test_a_launcher_with_no_transport_is_an_error() {
    export RANK=1 WORLD_SIZE=2
    refused 1 "torchrun started 2 ranks, but they have no way to meet"
}

test_mpi_passes_the_tests_of_every_transport() {
    use_mpi
    # shellcheck disable=SC2086 # a command
    TRIALS=9 $mpirun 8 "$build/mpi_tests" >out 2>&1 </dev/null || fail "$(sort -u out | head -n 20)"
    same "$(grep -c ' passed, 0 failed, 0 skipped' out)" 8
}

test_mpirun_gives_the_numbers_of_one_process() {
    in_fp32
    use_mpi
    train_and_validate
    alone=$(numbers)
    launcher="$mpirun 4"
    train_and_validate --tensor_parallel_degree 2 --sharding_strategy hybrid_shard --nproc 3
    near "$(numbers)" "$alone" 1e-5
    has out "4 ranks over MPI: data 2 x tensor 2, ZeRO stage 3 in groups of 2"
    same "$(cat err)" "notice: --nproc has no effect: mpirun started the ranks"
}

# Rank 1 of 3 starts after this shell command, or in its background. mpirun is not to end the others for them.
with_rank_1() {
    # shellcheck disable=SC2016 # the script expands them
    printf '[ "$OMPI_COMM_WORLD_RANK" != 1 ] || { %s; }\nexec "$@"\n' "$1" >rank.sh
    # shellcheck disable=SC2034 # tiny reads it
    launcher="$mpirun 3 sh rank.sh"
}

test_an_mpi_rank_that_cannot_read_tells_the_others() {
    use_mpi
    # shellcheck disable=SC2016
    with_rank_1 'set -- "$@" --training_dir missing'
    run 1 tiny
    has err "error: rank 1 failed: missing"
}

test_an_mpi_rank_that_stalls_times_the_others_out() {
    use_mpi
    # shellcheck disable=SC2016
    with_rank_1 '(until [ -s metrics ]; do sleep 0.1; done; kill -STOP $$) & :'
    run 1 tiny --max_steps 1000000 --distributed_timeout 3
    has err "timed out after 3 s" "--distributed_timeout"
}

test_an_mpi_rank_that_dies_ends_the_job() {
    use_mpi
    # shellcheck disable=SC2016
    with_rank_1 '(until [ -s metrics ]; do sleep 0.1; done; kill -KILL $$) & :'
    run 137 tiny --max_steps 1000000
}

test_mpi_ranks_with_different_flags_are_refused() {
    use_mpi
    with_rank_1 "set -- \"\$@\" --lr 0.5"
    run 1 tiny
    has err "started with different flags"
    with_rank_1 "set -- \"\$@\" --zero_stage 1"
    run 1 tiny
    has err "differ in the seed, the precision or the layout"
    with_rank_1 "set -- \"\$@\" --freeze 'norm.*'"
    run 1 tiny
    has err "started with different flags"
}

test_an_mpi_rank_that_never_arrives_times_the_others_out() {
    use_mpi
    with_rank_1 'exec sleep 60'
    run 1 tiny --distributed_timeout 0.1
    has err "timed out while the ranks met"
}

test_reduce_dtype_bf16_rounds_the_gradients_and_stays_with_the_run() {
    set -- --nproc 2 --max_steps 3 --precision fp32 --zero_stage 2
    train "$@"
    exact="$(field loss) $(field grad_norm)"
    train "$@" --reduce_dtype bf16 --checkpoint_dir saved
    differ "$(field loss) $(field grad_norm)" "$exact"
    near "$(field loss) $(field grad_norm)" "$exact" 4e-3
    run 0 "$build/train" --resume_from_checkpoint saved --nproc 2 --max_steps 4 --print_config 1
    has out "--reduce_dtype=bf16"
    train --reduce_dtype bf16 --max_steps 1
    has err "notice: --reduce_dtype has no effect on one rank"
    refused 2 "--reduce_dtype" --reduce_dtype fp16
}
