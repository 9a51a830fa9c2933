# The measures that compare across runs: bits a byte, the totals of tokens and time, and multiple-choice accuracy.

tokenizers=$root/tests/fixtures/tokenizers

# ---- Bits a byte ----

# in_bits LOSS: a loss in nats, as bits.
in_bits() { awk "BEGIN { printf \"%.9g\", $1 / log(2) }"; }

# A model whose weights are all but zero, so that every target's loss is the logarithm of the vocabulary's size.
validate_guessing() { train --max_steps 0 --initializer_range 1e-20 --vocab_size 512 "$@"; }

test_bits_a_byte_of_plain_bytes_are_the_loss_in_bits() {
    text 113 >held_out
    train --test_dir held_out
    near "$(field val_bits_per_byte)" "$(in_bits "$(field val_loss)")" 1e-6
    has out " bits/byte  on 112 tokens"
}

test_bits_a_byte_count_the_bytes_of_text_and_no_end_token() {
    # The completion has 12 bytes in 8 characters. The second row has no target but the end token.
    printf '%s\n' '{"prompt": "the", "completion": " and \u65e5\u672c."}' '{"prompt": "the", "completion": ""}' >rows.jsonl
    for tokenizer in "" "$tokenizers/neox.json" "$tokenizers/llama2.json"; do
        validate_guessing --test_dir rows.jsonl ${tokenizer:+--tokenizer "$tokenizer"}
        targets=$(sed -n 's/^validation.* on \([0-9]*\) tokens/\1/p' out)
        near "$(field val_bits_per_byte)" "$(awk "BEGIN { print 9 * ($targets - 2) / 12 }")" 1e-5
    done
}

test_bits_a_byte_are_left_out_where_the_text_is_unknown() {
    echo '{"input_ids": [70, 71, 72]}' >known.jsonl
    echo '{"input_ids": [70, 71, 511]}' >beyond.jsonl
    validate_guessing --test_dir known.jsonl --tokenizer "$tokenizers/neox.json"
    near "$(field val_bits_per_byte)" 9 1e-5
    validate_guessing --test_dir known.jsonl
    same "$(grep -c val_loss metrics) $(cat metrics out | grep -c bits || :)" "1 0"
    validate_guessing --test_dir beyond.jsonl --tokenizer "$tokenizers/neox.json"
    same "$(grep -c val_loss metrics) $(cat metrics out | grep -c bits || :)" "1 0"
}

# ---- Totals ----

# in_order NUMBER...: each is above the one before.
in_order() {
    while [ $# -gt 1 ]; do
        holds "$1 < $2"
        shift
    done
}

test_the_totals_count_no_padding_and_go_on_across_a_resume() {
    # With its end token, each row has as many positions as bytes. A step takes all four, which have 20.
    for completion in a abc abcde abcdefg; do echo "{\"prompt\": \"x\", \"completion\": \"$completion\"}"; done >rows.jsonl
    set -- --training_dir rows.jsonl --test_dir rows.jsonl --nproc 2 --train_batch_size 2 --checkpoint_dir saves \
        --resume_from_checkpoint auto
    train "$@" --max_steps 20
    same "$(pick "$(field consumed_tokens)" 1 2 20 21)" "20 40 400 400"
    # shellcheck disable=SC2046 # a list of numbers
    in_order 0 $(field wall_seconds)
    saved=$(sed -n 's/.*"run.seconds": "\([^"]*\)".*/\1/p' saves/step-20/manifest.json)
    in_order "$(pick "$(field wall_seconds)" 20)" "$saved"
    train "$@" --max_steps 21
    same "$(field consumed_tokens)" "420 420"
    # shellcheck disable=SC2046
    in_order "$saved" $(field wall_seconds)
    train --training_dir rows.jsonl --resume_from_checkpoint saves --finetune 1 --max_steps 1
    same "$(field consumed_tokens)" 20
}

test_the_totals_go_on_from_the_samples_of_a_checkpoint_of_the_first_release() {
    cp -R "$root/tests/fixtures/runs-1.0.0/bytes/." .
    # shellcheck disable=SC2046 # a list of flags
    run 0 "$build/train" $(cat flags)
    length=$(sed -n 's/^data: .* of \([0-9]*\) positions.*/\1/p' out)
    same "$(pick "$(field consumed_tokens)" 1)" "$(($(pick "$(field consumed_samples)" 1) * length))"
    same "$(grep -c estimate err || :)" 0
}

# ---- Multiple choice ----

# Questions on the text that the tiny model learns, in the forms that HellaSwag's files have. The last is labelled wrongly.
write_questions() {
    cat >questions.jsonl <<-'END'
		{"ind": 1, "ctx": "the quick", "endings": ["dogs", "brown", "over", "lazy"], "label": 1}
		{"ctx_a": "fox", "ctx_b": "jumps", "endings": ["over", "fox"], "label": "0"}
		{"ctx_a": "lazy", "ctx_b": "", "endings": ["quick", "jumps", "dogs"], "label": 2}
		{"ctx": "brown", "ctx_a": "unused", "endings": ["fox", "the"], "label": 1}
	END
}

# Those, and questions whose context and whose ending are longer than the tiny model's context.
write_long_questions() {
    write_questions
    cat >>questions.jsonl <<-'END'
		{"ctx": "the quick brown fox jumps", "endings": ["over", "the"], "label": 0}
		{"ctx": "the", "endings": ["quick brown fox jumps over 3 lazy dogs", "a", ""], "label": 0}
	END
}

ask() {
    rm -f scores
    train --multiple_choice_file questions.jsonl --multiple_choice_scores scores "$@"
}

# listed KEY: the numbers in that list of each question, on one line.
listed() { sed "s/.*\"$1\": \[\([^]]*\)\].*/\1/; s/,//g" scores | xargs; }

test_multiple_choice_follows_what_a_model_learns_and_needs_no_other_data() {
    write_questions
    ask --max_steps 80 --lr 1e-2 --validation_freq 40 --model_dir model
    same "$(grep acc_norm metrics | field step -) $(grep -c val_loss metrics || :) $(cat err)" "40 80 0 "
    has out "multiple choice at step 80  acc 0.7500  acc_norm 0.7500  on 4 questions"
    tail -n 4 scores >last && mv last scores
    same "$(field choice scores) / $(field label scores) / $(listed tokens)" "1 0 2 0 / 1 0 2 1 / 5 6 5 5 5 4 6 6 5 4 4"
}

# They would go through the cache if they were data.
test_compressed_questions_need_no_cache() {
    write_questions
    command -v gzip >/dev/null || skip "needs gzip"
    gzip <questions.jsonl >questions.gz
    if ! tiny --training_dir questions.gz >out 2>err && grep -q TRAINKIT_ZLIB err; then skip "needs zlib's headers"; fi
    ask --max_steps 80 --lr 1e-2 --model_dir model
    mkdir elsewhere && cd elsewhere || exit
    mv ../questions.gz .
    run 0 env XDG_CACHE_HOME="$PWD/cache" "$build/train" --max_steps 0 --model_id ../model \
        --multiple_choice_file questions.gz --device cpu
    has out "multiple choice at step 0  acc 0.7500  acc_norm 0.7500"
    same "$(echo ./*)" "./checked ./err ./out ./questions.gz"
}

test_multiple_choice_by_the_sum_favours_short_endings_and_leaves_training_alone() {
    echo '{"ctx": "a", "endings": ["bcd", "e"], "label": 1}' >questions.jsonl
    ask --max_steps 0 --initializer_range 1e-20
    near "$(listed log_likelihoods)" "$(awk 'BEGIN { print -4 * log(256), -2 * log(256) }')" 1e-5
    same "$(field choice scores) $(field choice_norm scores) $(field acc) $(field acc_norm)" "1 0 1 0"
    train --resid_pdrop 0.2
    alone=$(field loss)
    ask --resid_pdrop 0.2 --validation_freq 1
    same "$(field loss)" "$alone"
    ask --do_eval 0
    same "$(field acc)" ""
}

test_multiple_choice_and_bits_a_byte_are_the_same_in_each_layout() {
    in_fp32
    write_long_questions
    sed 's/"ctx[_a]*"/"text"/' questions.jsonl >held_out.jsonl
    set -- --max_steps 0 --initializer_range 0.3 --test_dir held_out.jsonl --val_batch_size 2
    ask "$@"
    notice="notice: questions.jsonl: 2 of 6 questions are longer than the model's context of 16, and lose their start"
    numbers="$(listed log_likelihoods) $(field val_bits_per_byte)"
    choices="$(field choice scores) $(field choice_norm scores) $(field acc) $(field acc_norm)"
    while read -r flags; do
        # shellcheck disable=SC2086 # a list of flags
        ask "$@" $flags
        near "$(listed log_likelihoods) $(field val_bits_per_byte)" "$numbers" 1e-5
        same "$(field choice scores) $(field choice_norm scores) $(field acc) $(field acc_norm)" "$choices"
        same "$(grep question err)" "$notice"
    done <<-END
		--val_batch_size 50
		--nproc 3 --zero_stage 3
		--nproc 4 --tensor_parallel_degree 2 --sequence_parallel 1 --zero_stage 1
		--nproc 4 --pipeline_parallel_degree 2
		--nproc 3 --context_parallel_degree 3
	END
}

test_multiple_choice_stays_within_the_memory_of_the_dry_run() {
    in_fp32
    write_long_questions
    for copy in 1 2 3 4; do cat questions.jsonl questions.jsonl >"$copy" && mv "$copy" questions.jsonl; done
    set -- --train_batch_size 1 --val_batch_size 40 --max_steps 1 --hidden_width 128
    train "$@" --dry_run 1
    without=$(field peak_bytes out)
    ask "$@" --dry_run 1
    planned=$(field peak_bytes out)
    ask "$@" --enable_memory_profiling 1
    used=$(pick "$(tail -n 1 out)" 0)
    holds "$without < $used && $used <= $planned"
}

test_a_signal_cuts_multiple_choice_short() {
    # These take many seconds.
    awk 'BEGIN { for (i = 0; i < 2000; i++) printf "{\"ctx\": \"%0500d\", \"endings\": [\"a\", \"b\"], \"label\": 0}\n", i }' >long
    : >log
    "$build/train" --num_layers 2 --hidden_width 64 --max_context_width 512 --train_batch_size 1 --device cpu --threads 1 \
        --training_dir "$work/text" --multiple_choice_file long --max_steps 1 --checkpoint_dir saves >log 2>err &
    until grep -q "saved the checkpoint of step 1" log; do kill -0 $! && sleep 0.01; done
    kill -TERM $!
    ended=0 && wait $! || ended=$?
    same "$ended $(grep -c "multiple choice at" log || :)" "143 0"
    has log "stopped by SIGTERM after step 1"
}

test_a_wrong_question_is_refused_with_its_line_before_training() {
    while IFS='|' read -r cause line; do
        printf '%s\n\n%s\n' '{"ctx": "a", "endings": ["b", "c"], "label": 0}' "$line" >wrong.jsonl
        refused 1 "wrong.jsonl, line 3: $cause" --multiple_choice_file wrong.jsonl
    done <<-'END'
		the question has no label|{"ctx": "a", "endings": ["b", "c"]}
		the question has no label|{"ctx": "a", "endings": ["b", "c"], "label": ""}
		the question has no label|{"ctx": "a", "endings": ["b", "c"], "label": -1}
		"label" has to be the number of the right ending, from 0 to 1|{"ctx": "a", "endings": ["b", "c"], "label": 2}
		"label" has to be|{"ctx": "a", "endings": ["b", "c"], "label": "B"}
		"label" has to be|{"ctx": "a", "endings": ["b", "c"], "label": 0.5}
		the question has neither "ctx" nor "ctx_a"|{"text": "a", "endings": ["b", "c"], "label": 0}
		"ctx" is not a string|{"ctx": 1, "endings": ["b", "c"], "label": 0}
		the context has no token|{"ctx": "", "endings": ["b", "c"], "label": 0}
		the question has no "endings"|{"ctx": "a", "label": 0}
		"endings" is not a list of strings|{"ctx": "a", "endings": ["b", 1], "label": 0}
		"endings" has fewer than two|{"ctx": "a", "endings": ["b"], "label": 0}
		the line is not a JSON object|7
		column 12: expected a comma|{"ctx": "a"
	END
    refused 1 "--multiple_choice_file: missing.jsonl" --multiple_choice_file missing.jsonl
    write_questions
    refused 1 "line 1: the token 116 is outside the model's vocabulary" --multiple_choice_file questions.jsonl --vocab_size 100
    echo '{"input_ids": [1, 2, 299]}' >ids.jsonl
    refused 1 "needs --tokenizer" --multiple_choice_file questions.jsonl --training_dir ids.jsonl --vocab_size 300
}
