# Runs that stop and go on.

# resumed FOLDER FLAG...: a run with dropout, shuffling and a schedule, whose epochs end within steps 3 and 8 and with 5.
resumed() {
    [ -e short ] || text 161 >short
    folder=$1
    shift
    train --training_dir short --resid_pdrop 0.2 --attn_pdrop 0.2 --embd_pdrop 0.2 --lr 0.01 --lr_decay_iters 9 \
        --warmup_steps 2 --checkpoint_dir "$folder" --resume_from_checkpoint auto "$@"
    sed 's/, "step_ms": [^,]*//; s/, "wall_seconds": [^,}]*//' metrics >>"$folder.metrics"
}

same_runs() {
    same "$(cat "$1.metrics")" "$(cat "$2.metrics")"
    run 0 cmp "$1/step-$3/rank-00000.safetensors" "$2/step-$3/rank-00000.safetensors"
}

test_a_run_that_stops_at_every_step_has_the_bits_of_an_unbroken_one() {
    while read -r flags; do
        rm -rf whole* parts*
        # shellcheck disable=SC2086 # a list of flags
        set -- $flags
        resumed whole "$@" --max_steps 9
        skipped=$(field skipped) consumed=$(field consumed_samples)
        for last in 1 2 3 4 5 6 7 8 9; do resumed parts "$@" --max_steps $last; done
        has out "resuming from parts/step-8"
        same "$(cat err)" ""
        same_runs parts whole 9
        case $flags in
        *fp16*) has parts.metrics '"skipped": true' '"skipped": false' && differ "${skipped#*false true}" "$skipped" ;;
        *rampup*) same "$consumed" "2 4 8 14 20 26 32 38 44" ;;
        esac
    done <<-END
		--precision fp32
		--precision fp16 --initial_loss_scale 262144 --loss_scale_window 1 --checkpoint_type async_local
		--precision bf16 --nproc 2 --zero_stage 3 --train_batch_size 1 --global_batch_size 6 --rampup_batch_size 2,2,8
	END
}

test_a_checkpoint_of_tensor_and_sharded_ranks_goes_on_with_one_rank_and_with_three() {
    in_fp32
    set -- --train_batch_size 1 --global_batch_size 6
    resumed whole "$@" --max_steps 6
    resumed one "$@" --max_steps 3 --nproc 4 --tensor_parallel_degree 2 --zero_stage 3
    cp -R one three && cp one.metrics three.metrics
    resumed one "$@" --max_steps 6
    resumed three "$@" --max_steps 6 --nproc 3 --zero_stage 2
    for moved in one three; do
        near "$(field loss $moved.metrics)" "$(field loss whole.metrics)" 1e-6
        near "$(field grad_norm $moved.metrics)" "$(field grad_norm whole.metrics)" 1e-5
    done
}

test_processes_and_threads_resume_each_others_checkpoints() {
    use_mpi
    resumed whole --nproc 2 --zero_stage 3 --max_steps 6
    launcher="$mpirun 2"
    resumed parts --zero_stage 3 --max_steps 2 --checkpoint_type async_sharded --checkpoint_freq 1
    launcher=
    resumed parts --nproc 2 --zero_stage 3 --max_steps 4
    launcher="$mpirun 2"
    resumed parts --zero_stage 3 --max_steps 6
    same_runs parts whole 6
}

# The fixture stands for what users have stored, so it is never written again. Its manifest has the flags that made it.
test_format_version_1_opens_and_goes_on() {
    in_fp32
    set -- --num_layers 1 --hidden_width 8 --global_batch_size 8 --max_steps 5 --vocab_size 128 --make_vocab_size_divisible_by 1
    resumed whole "$@"
    mkdir old && cp -R "$root/tests/fixtures/checkpoint-v1" old/step-3
    resumed old "$@"
    has old/step-3/manifest.json '"version": 1,'
    same "$(field step) $(field consumed_samples) $(cat err)" "4 5 32 40 "
    near "$(field loss) $(field grad_norm) $(field lr)" \
        "$(for key in loss grad_norm lr; do pick "$(field $key whole.metrics)" 4 5 && echo; done | xargs)" 1e-5
}

# started FLAG...: a run without end in the background, once it has taken a step. Its process is $!.
started() {
    : >log
    "$build/train" --num_layers 1 --hidden_width 16 --num_heads 2 --max_context_width 16 --train_batch_size 2 --device cpu \
        --threads 1 --training_dir "$work/text" --resid_pdrop 0.1 --lr_decay_iters 1000 --logging_freq 1 --peak_tflops 1 \
        --checkpoint_dir saves --resume_from_checkpoint auto --max_steps 1000000 "$@" >log 2>>notices &
    until grep -q '^step ' log; do
        kill -0 $! 2>/dev/null || grep -q '^step ' log || fail "it did not start" "$(cat notices)"
        sleep 0.002
    done
}

step_in_log() { sed -n "s|^$1\([0-9]*\).*|\1|p" log | awk '{ step = $0 } END { print step + 0 }'; }
losses_in() { sed -n 's/^{"step": \([0-9]*\), "loss": \([^,]*\),.*}$/\1 \2/p' "$@" | sort -u | sort -n; }

test_fifty_kills_cost_no_finished_save() {
    for ranks in 1 4; do
        rm -rf saves killed-* unbroken whole
        saved=0 kills=0 type=sharded
        pauses=$(awk 'BEGIN { srand(); for (i = 0; i < 50; i++) printf "%.4f\n", rand() / 50 }')
        for pause in $pauses; do
            set -- --nproc $ranks --zero_stage $((ranks - 1))
            kills=$((kills + 1))
            [ $kills -le 25 ] || type=async_sharded
            started "$@" --checkpoint_freq 2 --num_kept_checkpoints 1 --checkpoint_type $type --metrics_file killed-$kills
            sleep "$pause"
            kill -KILL $!
            wait $! 2>/dev/null || same $? 137
            from=$(step_in_log "resuming from saves/step-") announced=$(step_in_log "saved the checkpoint of step ")
            holds "$from >= $saved"
            saved=$((announced > from ? announced : from))
        done
        last=$(($(losses_in killed-* | awk 'END { print $1 }') + 2))
        started "$@" --max_steps $last --num_kept_checkpoints 1 --metrics_file killed-last && wait $!
        holds "$(step_in_log "resuming from saves/step-") >= $saved && $saved > 0"
        started "$@" --max_steps $last --metrics_file unbroken --checkpoint_dir whole && wait $!
        same "$(losses_in killed-*)" "$(losses_in unbroken)"
        run 0 cmp saves/step-$last/rank-0000$((ranks - 1)).safetensors whole/step-$last/rank-0000$((ranks - 1)).safetensors
        same "$(find saves -name manifest.json)$(grep -v 'no effect' notices || :)" saves/step-$last/manifest.json
    done
}

test_a_signal_finishes_the_step_and_saves_it() {
    while read -r signal code flags; do
        # shellcheck disable=SC2086 # a list of flags
        started $flags --save_final_model 1
        kill "-$signal" $!
        ended=0 && wait $! || ended=$?
        last=$(step_in_log "step ")
        same "$ended $(step_in_log "saved the checkpoint of step ")" "$code $last"
        has log "stopped by SIG$signal after step $last"
        run 0 test -e "saves/step-$last/manifest.json"
        run 1 test -e saves/model
        rm -r saves
    done <<-END
		TERM 143
		INT 130 --checkpoint_type async_sharded
		TERM 143 --nproc 3 --zero_stage 3 --checkpoint_type async_sharded
	END
}

test_a_log_whose_reader_has_gone_stops_the_run_with_a_checkpoint() {
    { tiny --checkpoint_dir saves --max_steps 1000000 --checkpoint_freq 1000000 --logging_freq 1 2>notices || echo $? >ended; } |
        grep -q '^step 2/'
    same "$(cat ended) $(find saves -name manifest.json)" "141 saves/step-$(pick "$(field step)" 0)/manifest.json"
}

test_a_signal_cuts_a_validation_short_after_the_save() {
    dd if=/dev/zero of=endless bs=1 count=0 seek=10000000000 2>/dev/null
    started --test_dir endless --dataset_type text --validation_freq 1 --checkpoint_freq 1
    until grep -q "saved the checkpoint of step 1" log; do kill -0 $! && sleep 0.01; done
    kill -TERM $!
    ended=0 && wait $! || ended=$?
    same "$ended $(grep -c validation log || :)" "143 0"
}

test_a_fault_at_any_write_sync_or_rename_leaves_a_whole_checkpoint() {
    [ "$(uname)" = Linux ] || skip "it needs Linux"
    # shellcheck disable=SC2086 # it may have flags
    run 0 ${CC:-cc} -shared -fPIC "$root/tests/programs/faults.c" -o faults.so -ldl
    export ASAN_OPTIONS="$ASAN_OPTIONS:verify_asan_link_order=0"
    for layout in "--nproc 1" "--nproc 2 --zero_stage 1 --checkpoint_type async_sharded"; do
        # shellcheck disable=SC2086 # a list of flags
        set -- $layout --model_type llama_v2 --num_layers 1 --tie_word_embeddings 1 --num_kept_checkpoints 1 \
            --lr_decay_iters 9 --checkpoint_dir saves --resume_from_checkpoint auto
        rm -rf first saves
        train "$@" --max_steps 1
        cp -R saves first
        train "$@" --max_steps 3
        expected=$(pick "$(field loss)" 0)
        for fault in full kill; do
            at=0 && : >calls
            while at=$((at + 1)) && rm -r saves && cp -R first saves; do
                launcher="env LD_PRELOAD=$PWD/faults.so FAULT=$fault FAULT_AT=$at" ended=0
                tiny "$@" --max_steps 2 >faulty 2>err || ended=$?
                # shellcheck disable=SC2034 # tiny reads it
                launcher=
                grep '^fault in' faulty >>calls || break
                if [ $fault = full ]; then
                    same $ended 1
                    has err "error: " " saves" "No space left on device"
                    run 0 diff -r first/step-1 saves/step-1
                fi
                train "$@" --max_steps 3
                has out "resuming from"
                same "$(pick "$(field loss)" 0) $(cat err) $(find saves -type f -path 'saves/*/*' ! -path 'saves/step-3/*')" \
                    "$expected  "
            done
            same "$ended" 0
            has calls write fsync rename
        done
    done
}
