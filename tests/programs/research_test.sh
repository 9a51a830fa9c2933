# The experiments of examples/research on each layout. tests/reference compares them with PyTorch.

BLOCKS="custom_op local sparse_fixed sparse_variable bigbird bslongformer gmlp amlp latent_attention masked_lm encoder_decoder"
SHARDED="--nproc 8 --tensor 2 --pipeline 2 --zero_stage 3 --recompute 1 --micro_batch 1"

# research IDEA FLAG...: a tiny run. Its context has six blocks, so that each sparse pattern hides some.
research() {
    "$build/${program:-research}" --text "$work/text" --layers 2 --width 16 --heads 2 --context 24 --batch 4 --steps 4 \
        --threads 1 --logging_freq 1 --idea "$@"
}

experiment() { run 0 research "$@"; }
# shellcheck disable=SC2086 # a list of flags
sharded() { experiment "$@" $SHARDED; }

# The loss and the gradient norm of each step of the last run.
numbers() { awk '{ printf "%s%s %s", (NR > 1 ? " " : ""), $4, $6 }' out; }

# resumes_exactly STEP COMMAND...: a run that stops there and goes on ends with the files of one that does not.
resumes_exactly() {
    stop=$1
    shift
    rm -rf whole parts
    "$@" --checkpoint_dir whole
    unbroken=$(numbers)
    "$@" --checkpoint_dir parts --stop_after "$stop"
    begun=$(numbers)
    "$@" --checkpoint_dir parts
    same "$begun $(numbers)" "$unbroken"
    for rank in whole/step-*/*.safetensors; do run 0 cmp "$rank" "parts/${rank#whole/}"; done
}

# goes_through RUNNER...: each takes one of qk_norm's steps, from the checkpoint of the one before.
goes_through() {
    experiment qk_norm --steps $#
    unbroken=$(numbers) joined='' stop=0
    for runner; do
        stop=$((stop + 1))
        "$runner" qk_norm --steps $# --checkpoint_dir relay --stop_after $stop
        joined="$joined $(numbers)"
    done
    near "$joined" "$unbroken" 1e-5
}

test_each_experiment_is_the_same_when_sharded_and_recomputed() {
    for idea in qk_norm $BLOCKS muon; do
        experiment "$idea"
        alone=$(numbers)
        sharded "$idea"
        near "$(numbers)" "$alone" 1e-5
        holds "$(pick "$(tail -n 1 out)" 0) > 0"
    done
}

test_qk_norm_resumes_exactly_and_on_another_layout() {
    resumes_exactly 2 experiment qk_norm
    resumes_exactly 2 sharded qk_norm
    goes_through experiment sharded experiment
}

# onebit_adam warms up for a quarter of the steps.
test_optimizer_rules_resume_exactly() {
    resumes_exactly 2 experiment muon
    resumes_exactly 2 sharded muon
    resumes_exactly 1 experiment onebit_adam --nproc 2
    resumes_exactly 2 experiment onebit_adam --nproc 2
}

test_onebit_adam_sends_a_sixteenth_after_its_warm_up() {
    for replicas in 2 4; do
        experiment onebit_adam --nproc $replicas --width 32 --steps 5
        sent=$(awk '{ printf "%s ", $8 }' out)
        holds "$(pick "$sent" 3) > 0 && 16 * $(pick "$sent" 3) <= $(pick "$sent" 2)"
        same "$(pick "$sent" 4 5)" "$(pick "$sent" 3 3)"
        experiment local --nproc $replicas --width 32 --steps 2
        same "$(pick "$(tail -n 1 out)" 0)" "$(pick "$sent" 2)"
    done
}

test_an_experiment_that_cannot_run_says_why() {
    run 1 research onebit_adam --nproc 2 --zero_stage 1
    has err "error: " "ZeRO stage 0"
    same "$(grep -c . err) $(cat out)" "1 "
    run 2 research qknorm
    has err "error: --idea is one of qk_norm, custom_op, local, " "encoder_decoder"
}

test_a_checkpoint_serves_only_its_own_experiment_and_is_not_written_again() {
    experiment local --checkpoint_dir saves --stop_after 2
    run 1 research bigbird --checkpoint_dir saves
    has err "error: " "step-2" "--idea local"
    experiment local --checkpoint_dir saves --stop_after 2
    same "$(echo saves/*)" saves/step-2
}
