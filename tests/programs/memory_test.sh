# Dry runs, memory accounting, and the refusal of runs that cannot fit.

peaks_in() {
    for kind in weights gradients optimizer activations peak; do
        printf '%s ' "$(pick "$(field ${kind}_bytes "$1")" 0)"
    done
}

# Big enough for the pool to grow several times.
medium() { tiny --num_layers 3 --hidden_width 64 --max_context_width 64 --train_batch_size 6 --max_steps 2 "$@"; }

dry_run_is_exact() {
    run 0 medium "$@" --dry_run 1
    [ ! -e metrics ] || fail "a dry run wrote metrics"
    planned=$(peaks_in out)
    holds "$(field peak_bytes out) > 0"
    run 0 medium "$@" --enable_memory_profiling 1
    same "$(tail -n 5 out | awk '{ printf "%s ", $NF }')" "$planned"
}

test_a_dry_run_gives_the_real_peak() {
    dry_run_is_exact
    same "$(peaks_in metrics)" "$planned"
    dry_run_is_exact --precision bf16 --attn_pdrop 0.1 --resid_pdrop 0.1
    dry_run_is_exact --precision fp16 --gradient_accumulation_steps 2
    dry_run_is_exact --activation_checkpointing 1 --threads 2
    dry_run_is_exact --recompute_num_layers 2 --precision bf16
    dry_run_is_exact --recompute_method block --freeze 'tokens.*,block.0.*'
    dry_run_is_exact --model_type nanochat --optimizer muon --train_batch_size 1 --max_context_width 2
}

test_a_dry_run_covers_validation_and_sampling() {
    dry_run_is_exact --train_batch_size 1 --test_dir "$work/text" --val_batch_size 24
    dry_run_is_exact --train_batch_size 1 --test_dir "$work/text" --val_batch_size 24 --validation_freq 1
    dry_run_is_exact --train_batch_size 1 --sample_tokens 70 --activation_checkpointing 1
    # Here the sample's logits are larger than the loss's chunk of them, and set the peak.
    dry_run_is_exact --num_layers 1 --hidden_width 2 --vocab_size 60000 --max_context_width 700 --train_batch_size 1 \
        --max_steps 1 --use_synthetic_data 1 --sample_tokens 1 --sample_prompt "$(printf '%0700d' 0)"
}

test_a_dry_run_sizes_gpt2_without_data() {
    set -- --num_layers 12 --hidden_width 768 --num_heads 12 --vocab_size 50257 --max_context_width 1024 \
        --train_batch_size 4
    size_of "$@"
    same "$(field parameters out)" 124439808
    near "$(field weights_bytes out) $(field optimizer_bytes out)" "$((124439808 * 4)) $((124439808 * 8))" 1e-3
    stored=$(field activations_bytes out)
    size_of "$@" --activation_checkpointing 1
    holds "$(field activations_bytes out) * 4 <= $stored"
}

test_a_model_beyond_any_machine_is_refused() {
    refused 1 "but the free memory is" --num_layers 96 --hidden_width 98304 --num_heads 768
    has err "the run needs" "TiB" "a smaller model"
}

# advice_works BYTES FLAG...: the run is refused under that limit, and fits once the advice is pasted onto it.
advice_works() {
    limit=$1
    shift
    run 0 medium "$@" --dry_run 1
    needed=$(field peak_bytes out) samples=$(field global_batch_size out)
    set -- "$@" --memory_limit_gib "$(awk "BEGIN { printf \"%.17g\", $limit / 2 ^ 30 }")"
    run 1 medium "$@"
    has err "the run needs $needed bytes" "--memory_limit_gib allows"
    advice=$(awk -F 'Adding ' '{ for (i = 2; i <= NF; i++) { sub(/ brings.*/, "", $i); printf "%s ", $i } }' err)
    # shellcheck disable=SC2086 # the advice is several words
    run 0 medium "$@" $advice --enable_memory_profiling 1
    has out "samples in a step: $samples,"
    holds "$(pick "$(tail -n 1 out)" 0) <= $limit"
}

test_the_advice_of_a_refusal_works() {
    run 0 medium --train_batch_size 4 --dry_run 1
    advice_works "$(field peak_bytes out)" --train_batch_size 12 --global_batch_size 24
    same "$advice" "--train_batch_size 4 --gradient_accumulation_steps 6 "

    run 0 medium --train_batch_size 2 --test_dir "$work/text" --dry_run 1
    advice_works "$(field peak_bytes out)" --train_batch_size 2 --test_dir "$work/text" --val_batch_size 60

    set -- --num_layers 6 --hidden_width 128 --max_context_width 256 --max_steps 1 --train_batch_size 2
    run 0 medium "$@" --train_batch_size 1 --activation_checkpointing 1 --precision bf16 --dry_run 1
    advice_works "$(field peak_bytes out)" "$@" --fp16 1
    same "$advice" \
        "--train_batch_size 1 --gradient_accumulation_steps 2 --activation_checkpointing 1 --fp16 0 --precision bf16 "
}
