# The programs' --help.

train_help() { run 0 "$build/train" "$@"; }

# The flags that the last help has an entry for, one a line.
entries() { sed -n 's/^  --\([a-z0-9_]*\) .*/\1/p' out; }

# The last help as one line, so that a check does not depend on where its texts are wrapped.
unwrapped() { tr '\n' ' ' <out | tr -s ' '; }

# rows KIND_PATTERN: the names in those rows of the trainer's table.
rows() { sed -n "s/^    $1(\([a-z0-9_]*\),.*/\1/p" "$root/apps/train/table.c" | sort; }

# The words at the end of the short help.
topics() { "$build/train" --help | sed '1,/The topics are:$/d' | tr -d ,; }

test_each_help_fits_a_screen_and_starts_with_an_example() {
    for program in train generate export tokenize bench research; do
        run 0 "$build/$program" --help
        holds "$(wc -l <out) <= 60"
        head -n 3 out >start
        has start "  build/$program --"
        mv out plain
        run 0 "$build/$program" --help all
        same "$(awk 'length > 100 || /null/' plain out)$(cat err)" ""
        [ $program = train ] || same "$(cat out)" "$(cat plain)"
    done
}

test_every_flag_is_under_all_and_under_one_topic() {
    rows '[A-Z_]*' >in_table
    holds "$(wc -l <in_table) > 300"
    train_help --help all
    same "$(entries | sort | comm -3 in_table -)" ""
    for topic in $(topics); do
        [ "$topic" != all ] || continue
        train_help --help "$topic"
        has out "(--help $topic)"
        entries >>in_topics
    done
    same "$(sort in_topics | comm -3 in_table -)" ""
}

test_the_short_help_has_the_flags_of_its_examples_and_none_without_effect() {
    train_help --help
    entries | sort >shown
    sed '/^$/q' out | tr ' ' '\n' | sed -n 's/^--//p' | sort -u >in_examples
    has in_examples lora_rank
    same "$(comm -13 shown in_examples)" ""
    rows NOTICE >without_effect
    has without_effect packing
    same "$(comm -12 shown without_effect)" ""
}

test_help_is_answered_wherever_it_stands() {
    plain=$("$build/train" --help)
    for words in -h --help= '--help --lr 1' '--lr 1 --help' '--lr --help' '--lr x -h' '--shuffle -h' \
        '--unknown 1 --help' '--packing 1 --help' '--config a.yml -h' '--model_dir --help'; do
        # shellcheck disable=SC2086 # a list of words
        train_help $words
        same "$(cat out err)" "$plain"
    done
    topic=$("$build/train" --help lora)
    differ "$topic" "$plain"
    for words in --help=lora '-h lora' '--help LoRA' '--lr 1 --help lora --unknown'; do
        # shellcheck disable=SC2086
        train_help $words
        same "$(cat out err)" "$topic"
    done
}

test_a_text_may_be_the_short_form_of_help() {
    size_of --sample_prompt -h --eos_token -h
    has out '"peak_bytes"'
}

test_help_shows_one_flag_unless_a_topic_has_its_name() {
    for words in '--help num_layers' '-h num-layers' --help=--num_layers '--help --num_layers'; do
        # shellcheck disable=SC2086
        train_help $words
        same "$(entries)" num_layers
        has out "(--help model)" " [4]"
    done
    train_help --help lora_r
    same "$(entries | tr '\n' ' ')" "lora_r lora_rank "
    train_help --help packing
    has out "no effect: "
    train_help --help optimizer
    has out "  --optimizer adam|" "  --weight_decay X"
    run 0 "$build/generate" --help top_k
    same "$(entries)" top_k
}

test_an_unknown_topic_is_a_usage_error_that_lists_the_topics() {
    run 2 "$build/train" --help loras
    has err 'error: there is no help on "loras"'
    same "$(cat out)$(sed 's/.*topics: //' err | tr -d ,)" "$(topics | xargs)"
}

# stated FLAG TEXT: the help of that flag has this text.
stated() {
    train_help --help "$1"
    unwrapped >entry
    has entry "$2"
}

test_the_stated_defaults_of_muon_are_those_that_a_run_gets() {
    size_of --optimizer muon --print_config 1
    tr ' ' '\n' <err | sed -n 's/^--//p' >settings
    for flag in lr weight_decay beta1 adam_epsilon lr_decay_style warmup; do
        value=$(sed -n "s/^$flag=//p" settings)
        stated $flag "; $value with Muon"
    done
    stated lr "[1e-3; 0.03 with Muon;"
}

# The examples run as written and in their order. Their trainer adds flags that make the model tiny and the run short.
test_the_examples_of_the_short_help_run() {
    cp "$work/text" input.txt
    text 200 >held_out.txt
    echo '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}' >chats.jsonl
    chat_model=HuggingFaceTB/SmolLM2-135M-Instruct
    mkdir build HuggingFaceTB
    train --tokenizer "$root/tests/fixtures/tokenizers/neox.json" --max_steps 0 --model_dir $chat_model
    echo '{% for m in messages %}{{ m.content + eos_token }}{% endfor %}' >$chat_model/chat_template.jinja
    cat >build/train <<END
#!/bin/sh
case "\$*" in
*--dry_run* | *--model_id*) ;;
*--resume_from_checkpoint*) set -- "\$@" --max_steps 3 ;;
*) set -- "\$@" --num_layers 1 --hidden_width 16 --num_heads 2 --max_context_width 16 --max_steps 2 ;;
esac
exec '$build/train' "\$@" --threads 1
END
    chmod +x build/train

    train_help --help
    sed '1d; /^$/q' out >examples.sh
    run 0 sh -e examples.sh
    has out "Muon's rate" "resum" "validation" "of the parameters are trained" "2 ranks over" '"peak_bytes"'
    has my-gpt/config.json nanochat
    has tuned/config.json gpt2
}
