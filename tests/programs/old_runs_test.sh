# Runs that a release began go on as they would have with it, and what it stored opens.
# Each folder of tests/fixtures/runs-VERSION is the working folder of such a run, which was lost after its checkpoint of
# step 4. `flags` is its command, and `expected.jsonl` has the metrics that the release gave for steps 5 to 8. The folders
# were made in /tmp/trainkit, so the absolute paths in them lead nowhere. They stand for what users have stored, and never
# change.

# copy_run VERSION NAME
copy_run() { cp -R "$root/tests/fixtures/runs-$1/$2/." .; }

# go_on_with VERSION NAME
go_on_with() {
    copy_run "$@"
    # shellcheck disable=SC2046 # a list of flags
    run 0 "$build/train" $(cat flags)
    grep '"grad_norm"' metrics >steps
    for key in step consumed_samples; do same "$(field $key steps)" "$(field $key expected.jsonl)"; done
    for key in loss lr grad_norm; do near "$(field $key steps)" "$(field $key expected.jsonl)" 1e-5; done
}

test_an_old_run_on_bytes_goes_on() {
    go_on_with 1.0.0 bytes
}

test_an_old_blend_goes_on_with_its_equal_weights() {
    go_on_with 1.0.0 blend
}

test_an_old_run_of_lora_goes_on_with_its_rate_and_its_tokenizer() {
    go_on_with 1.0.0 lora
}

# A nanochat model in format 2, with a tokenizer that build/tokenize learned. The command gives none of the run's flags.
test_an_old_run_of_muon_goes_on_with_its_momentum() {
    go_on_with 2.0.0 muon
}

test_an_old_checkpoint_has_its_tokenizer() {
    copy_run 2.0.0 muon
    mv tokenizer.json learned.json
    run 0 "$build/export" --checkpoint saves --model_dir exported
    printf '<|user|>the lazy dogs<|endoftext|>' >prompt.txt
    for tokenizer in learned.json exported; do
        run 0 "$build/tokenize" --tokenizer $tokenizer --input prompt.txt
        same "$(cat out)" "[1, 85, 73, 70, 222, 77, 260, 90, 222, 264, 267, 0]"
    done
}

# Separate adapters on a Gemma 3, whose weights the checkpoint leaves to the folder `base`.
test_an_old_run_of_lora_goes_on_with_the_weights_of_its_base() {
    go_on_with 2.0.0 lora
}

# The folder `adapter` is the export of that run's step 4, and `adapter.jsonl` has the run's validation at that step.
test_an_old_adapter_gives_the_loss_of_its_run() {
    copy_run 2.0.0 lora
    run 0 "$build/train" --model_id adapter --training_dir rows.jsonl --test_dir rows.jsonl --max_steps 0 \
        --save_final_model 0 --device cpu --threads 1 --precision fp32 --metrics_file metrics
    near "$(field val_loss)" "$(field val_loss adapter.jsonl)" 1e-5
}

test_an_old_export_is_known_by_its_record() {
    copy_run 2.0.0 lora
    cp -R adapter edited
    run 0 "$build/export" --checkpoint saves --adapter_dir adapter
    echo >>edited/tokenizer.json
    run 1 "$build/export" --checkpoint saves --adapter_dir edited
    has err tokenizer.json --overwrite
}
