# The small examples.

test_minimal_lowers_its_loss() {
    run 0 "$build/minimal" "$work/text" 12
    losses=$(awk '$1 == "step" && $3 == "loss" { printf "%s ", $4 }' out)
    near "$(pick "$losses" 1)" 5.545 0.05 # ln 256
    holds "$(pick "$losses" 0) < $(pick "$losses" 1) - 0.1"
    holds "$(grep -a -v '^step ' out | wc -c) > 20" # the sample
}

test_minimal_names_a_missing_file() {
    run 1 "$build/minimal" absent.txt
    has err "absent.txt: cannot open"
}

test_optimizer_only_converges() {
    run 0 "$build/optimizer_only"
    same "$(cat err)" ""
}

test_optimizer_only_goes_on_from_its_checkpoint() {
    run 0 "$build/optimizer_only" saves
    cp saves/step-600/rank-00000.safetensors unbroken
    rm -r saves/step-600
    run 0 "$build/optimizer_only" saves
    same "$(grep -c '^step ' out)" 1
    run 0 cmp unbroken saves/step-600/rank-00000.safetensors
}

# A model of bytes in the folder `base`, and pairs that prefer one ending.
make_base_and_pairs() {
    run 0 "$build/train" --training_dir "$work/text" --num_layers 1 --hidden_width 16 --num_heads 2 --max_steps 1 \
        --max_context_width 64 --model_dir base
    for prompt in a bb ccc dddd; do echo "{\"prompt\": \"$prompt\", \"chosen\": \" yes\", \"rejected\": \" no\"}"; done >pairs.jsonl
}

# last_figure NAME: what the last line of `out` has after that word.
last_figure() { tail -n 1 out | sed "s/.* $1 \([^ ]*\).*/\1/"; }

test_dpo_and_the_reward_model_learn_a_preference() {
    make_base_and_pairs
    run 0 "$build/dpo" --model base --data pairs.jsonl --output tuned --steps 20 --lr 1e-2 --batch 4
    has out "step 1 loss 0.6931 margin 0.0000"
    holds "$(last_figure loss) < 0.5"
    run 0 "$build/generate" --model_dir tuned --prompt a --max_new_tokens 2
    run 0 "$build/reward_model" --model base --data pairs.jsonl --output scorer --steps 20 --lr 1e-2 --batch 4
    same "$(last_figure accuracy)" 1.00
    run 0 "$build/score" scorer "a yes" "a no"
    holds "$(head -n 1 out) > $(tail -n 1 out) + 0.5"
    run 1 "$build/reward_model" --model base --data pairs.jsonl --output scorer --steps 1
    has err "choose another --output"
}

test_post_training_checks_its_flags_and_its_output_first() {
    make_base_and_pairs
    run 2 "$build/dpo" --model base --data pairs.jsonl
    has err "usage: dpo --model FOLDER --data PAIRS --output FOLDER"
    run 2 "$build/grpo" --model base --output tuned --data pairs.jsonl
    has err "cannot take --data pairs.jsonl"
    run 1 "$build/distill" --model base --teacher base --data "$work/text" --output base
    same "$(cat out)" ""
    run 1 "$build/dpo" --model base --data pairs.jsonl --output tuned --length 2
    has err "no room left for their completions"
    run 0 "$build/grpo" --model base --output tuned --steps 1 --batch 8
    run 1 "$build/grpo" --model base --output tuned --steps 2 --batch 8
    same "$(cat out)" ""
}

# command_of SOURCE: the arguments of cc in its first comment.
command_of() { sed -n 's/^ \*  *cc //p' "$1"; }

# Generating the library's code is what takes time. So each command is checked as it is up to that point, and is then
# run with a compiled library in place of its macro. One is also run whole.
test_each_builds_by_the_command_in_its_first_comment() {
    ln -s "$root/trainkit.h" "$root/examples" .
    compile library.o library.c
    ln -s "$objects/library.o" .
    for source in examples/*.c; do
        run 0 sh -c "${CC:-cc} $(command_of "$source") -fsyntax-only"
        run 0 sh -c "${CC:-cc} $(command_of "$source" | sed 's/ -DTRAINKIT_IMPLEMENTATION / library.o /') -O0"
    done
    run 2 ./minimal # training is slow at -O0
    has err usage
    run 0 sh -c "${CC:-cc} $(command_of examples/optimizer_only.c) -O0"
    run 0 ./optimizer_only
}
