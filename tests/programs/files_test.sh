# Files and command lines as people save them, the limits of the trainer's readers, and what reaches a terminal.

shape='num_layers: 2
hidden_size: 32
num_attention_heads: 2
max_position_embeddings: 16'

# resolved STATUS FILE: a dry run of that configuration, which leaves its flags in err.
resolved() {
    ! "$build/train" --config missing 2>&1 | grep -q "needs libyaml" || skip "install libyaml (libyaml-dev on Debian)"
    run "$1" "$build/train" --config "$2" --dry_run 1 --device cpu
}

# repeated COUNT FORMAT: the format for each number from 1.
repeated() { awk -v count="$1" -v format="$2" 'BEGIN { for (i = 1; i <= count; i++) printf format, i }'; }

test_a_configuration_may_be_saved_in_any_way() {
    printf '%s\nmin_lr: 0.0001\ngradient_clipping: 2\nno_weight_tying: true\ngpt_j_residual: false\ntrain_iters: 1000\n' "$shape" >clean.yml
    resolved 0 clean.yml
    clean=$(cat err)
    mkdir "mes réglages"
    {
        printf '\357\273\277train-iters: 1_000\r\n\r\ngpt_j_residual: off\r\nno_weight_tying: Yes  # untied\r\n'
        printf '%s\r\ngradient_clipping: 2.\r\nmin_lr: 1e-4' "$shape"
    } >"mes réglages/été.yml"
    resolved 0 "mes réglages/été.yml"
    same "$(cat err)" "$clean"
}

test_a_script_with_crlf_is_named() {
    refused 2 '"saves?" ends in a carriage return' --checkpoint_dir "$(printf 'saves\r')"
}

test_a_configuration_past_a_limit_is_refused() {
    { echo "$shape" && repeated 4092 'wandb_%0240d: 1\n'; } >a.yml
    resolved 0 a.yml
    echo "one_more:" >>a.yml
    resolved 2 a.yml
    has err "a.yml:4097: one_more: a configuration has at most 4096 keys"
    printf '%s\nnum_gpus: 4294967296\nnum_nodes: 4294967296\n' "$shape" >a.yml
    resolved 2 a.yml
    has err "the configuration's devices" "must be at most"
    repeated 1 '%0256d: 1\n' >a.yml
    resolved 2 a.yml
    has err "a key has at most 255 bytes"
    repeated 5000 '- &a%d 1\n' >a.yml
    resolved 2 a.yml
    has err "a.yml:4097: has over 4096 anchors"
    repeated 5000 '%%TAG !a%d! b\n' >a.yml
    resolved 2 a.yml
    has err "a.yml:4097: has over 4096 anchors, aliases and tags"
    repeated 300000 '- %d\n' >a.yml
    resolved 2 a.yml
    has err "has over 262144 values"
    repeated 4200 '# %01000d\n' >a.yml
    resolved 2 a.yml
    has err "the limit is 4 MiB"
}

test_an_arrow_folder_that_was_changed_on_its_way_says_how() {
    cp -R "$root/tests/fixtures/arrow/ids/train" copy
    cp copy/state.json whole
    sed '/00001-of/,$d' whole >copy/state.json
    refused 1 "state.json: is cut short" --training_dir copy
    printf '\377\376{\000' >copy/state.json
    refused 1 "state.json: is UTF-16" --training_dir copy
    echo '{"_data_files": [{"filename": ".."}]}' >copy/state.json
    refused 1 "is not the plain name" --training_dir copy
    cp whole copy/state.json
    echo "version https://git-lfs.github.com/spec/v1" >copy/data-00001-of-00002.arrow
    refused 1 "00002.arrow: is a Git LFS pointer" --training_dir copy
}

test_names_reach_a_terminal_without_its_commands() {
    name=$(printf 'é\033[2J\302\2332J\233') shown='é?[2J??2J?'
    refused 2 "$shown" "$name"
    run 1 "$build/tokenize" --input "$name"
    has err "$shown: cannot open"
    name=$(printf 'é\033[2J\302\2332J') shown='é?[2J??2J'
    printf '\357\273\277text' >"$name.txt"
    run 0 "$build/tokenize" --input "$name.txt"
    has err "$shown.txt looks like text with a byte order mark"
    train --max_steps 1 --save_final_model 1 --model_dir "$name"
    has out "saved the model in $shown"
}
