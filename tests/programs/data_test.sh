# The trainer's data flags, its tokenizer and Arrow folders.

arrow=$root/tests/fixtures/arrow
tokenizer=$root/tests/fixtures/tokenizers/neox.json

# results FLAG...: the losses and validation losses of a short run, in $results.
results() {
    train "$@"
    results="$(field loss) $(field val_loss)"
}

# agree FLAG...: such a run has the same results as the last one.
agree() {
    before=$results
    results "$@"
    same "$results" "$before"
}

test_a_text_and_its_shard_give_the_same_losses() {
    run 0 "$build/tokenize" --tokenizer "$tokenizer" --input "$work/text" --output llmc.bin
    tail -c +1025 llmc.bin >nano.bin
    results --tokenizer "$tokenizer" --split 9,1
    agree --tokenizer "$tokenizer" --split 9,1 --cache_dir cache
    same "$(find cache -type f | grep -c .)" 1
    agree --tokenizer "$tokenizer" --split 9,1 --training_dir llmc.bin
    agree --tokenizer "$tokenizer" --split 9,1 --training_dir 'n*.bin' --dataset_type nanogpt
    train --tokenizer "$tokenizer" --split 9,1 --cache_dir other --nproc 2 --train_batch_size 2
    near "$(field loss) $(field val_loss)" "$results" 1e-5
    refused 1 "is outside the vocabulary of 256" --training_dir llmc.bin
    refused 1 "header of an llm.c shard" --training_dir nano.bin --dataset_type llmc
}

test_gzip_is_cached_in_the_users_folder() {
    command -v gzip >/dev/null || skip "needs gzip"
    gzip <"$arrow/train.jsonl" >rows.json.gz
    export XDG_CACHE_HOME="$PWD/home"
    results --training_dir "$arrow/train.jsonl"
    [ ! -e home ] || fail "a small file was cached"
    if ! tiny --training_dir rows.json.gz >out 2>err && grep -q TRAINKIT_ZLIB err; then skip "needs zlib's headers"; fi
    agree --training_dir rows.json.gz
    same "$(find home/trainkit -name '*.shard' | grep -c .)" 1
}

test_arrow_folders_give_the_losses_of_their_jsonl() {
    results --training_dir "$arrow/train.jsonl" --test_dir "$arrow/validation.jsonl"
    agree --training_dir "$arrow/ids" --test_dir "$arrow/ids"
    agree --training_dir "$arrow/ids/train" --test_dir "$arrow/ids/validation" --dataset_type hf
    results --training_dir "$arrow/texts.jsonl" --tokenizer "$tokenizer"
    agree --training_dir "$arrow/texts" --tokenizer "$tokenizer"
    results --training_dir "$arrow/texts.jsonl" --text_column body
    agree --training_dir "$arrow/texts" --text_column body
    refused 1 'has no column "title"; name its text column among: body prompt completion' \
        --training_dir "$arrow/texts" --text_column title
    refused 1 'column "labels" does not hold strings' --training_dir "$arrow/ids" --text_column labels
    refused 1 "train, record 2, entry 3: id 26 is outside the vocabulary of 25" --training_dir "$arrow/ids" --vocab_size 25
}

test_a_damaged_arrow_folder_is_named() {
    cp -R "$arrow/texts" copy
    part=copy/data-00000-of-00001.arrow
    whole=$(wc -c <$part)
    for size in 0 3 100 $((whole / 2)) $((whole - 20)) $((whole - 8)); do
        dd if="$arrow/texts/${part#copy/}" of=$part bs=1 count="$size" 2>/dev/null
        refused 1 "$part: is " --training_dir copy
    done
    rm $part
    refused 1 "$part: cannot open" --training_dir copy
    echo '{"_data_files": [{"filename": "../other.arrow"}]}' >copy/state.json
    refused 1 "state.json: a \"filename\" is not the plain name" --training_dir copy
}

test_data_that_would_be_misread_is_refused_or_noted() {
    mkdir books splits copies
    cp "$work/text" books/book.txt
    echo '{"text": "a note on the book, long enough for a sample"}' | tee books/about.json copies/a.jsonl >copies/a.jsonl.bak
    refused 1 "there is more plain text beside it, such as books/book.txt" --training_dir books
    echo "a note" >books/book.txt
    train --training_dir books
    has err "1 of 2 files are left out" books/book.txt
    refused 1 "a.jsonl.bak seems to be a copy of a.jsonl" --training_dir copies
    cp "$work/text" splits/wiki.train.raw
    cp "$work/text" splits/invalid.raw
    train --training_dir splits
    cp "$work/text" splits/wiki.dev.raw
    refused 1 "holds both wiki.train.raw and wiki.dev.raw" --training_dir splits
    refused 1 "--text_column needs JSONL, Arrow or a table" --text_column text
    printf '{"body": "one"},\n{"body": "two"},\n' >rows.json
    refused 1 "is named as JSON" --training_dir rows.json
    echo '{"prompt": "a prompt that fills the context", "completion": "x"}' >long.jsonl
    refused 1 "none of its 1 rows has a token to predict within --max_context_width" --training_dir long.jsonl
    echo '{"prompt": "short", "completion": "x"}' >>long.jsonl
    train --training_dir long.jsonl
    has err "1 of 2 rows have no token to predict"
}

test_a_blend_follows_its_weights() {
    echo '{"input_ids": [1, 2, 3]}' >a.jsonl
    echo '{"input_ids": [4, 5]}' >b.jsonl
    cat a.jsonl b.jsonl a.jsonl a.jsonl >a,b.jsonl
    results --training_dir a,b.jsonl --shuffle 0 --train_batch_size 1
    agree --training_dir a.jsonl,b.jsonl --train_data_weights '3, 1' --train_batch_size 1
    refused 2 "has 1 weights, and --training_dir has 2 paths" --training_dir a.jsonl,b.jsonl --train_data_weights 1
    refused 2 "leave out b.jsonl" --training_dir a.jsonl,b.jsonl --train_data_weights 1,0
    refused 2 "has an empty path" --training_dir a.jsonl,
}

test_a_split_holds_out_the_end() {
    text 3201 >first
    tail -c +3201 "$work/text" | dd of=second bs=1 count=401 2>/dev/null
    results --training_dir first --test_dir second
    agree --split "8, 1, 1"
    refused 2 "--split takes the shares" --split 5
    refused 2 "--split takes numbers" --split 5,x
    refused 2 "contradict" --split 5,1 --test_dir second
    refused 1 "too few for the split" --split 1000,1
}

test_the_tokenizer_sets_the_vocabulary_and_spells_the_sample() {
    set -- --sample_tokens 12 --sample_temperature 0 --sample_prompt "the quick"
    train --tokenizer "$tokenizer" --max_steps 120 --lr 1e-2 --save_final_model 1 --model_dir model "$@"
    has out "the quick brown fox"
    cp "$tokenizer" model/tokenizer.json
    train --hf_pretrained_model_name_or_dir model --max_steps 0 "$@"
    has out "the quick brown fox"
    train --tokenizer "$tokenizer" --vocab_size 5000 --max_steps 0 --sample_tokens 20
    has out "?"
    refused 1 "missing.json: cannot open" --tokenizer missing.json
}

# Each window of 16 has two documents of 8 bytes, with their end tokens.
test_a_document_mask_gives_the_losses_of_separate_documents() {
    in_fp32
    text 700 | tr -d '\n' | fold -w 7 | tr '\n' '|' >documents
    set -- --training_dir documents --shuffle 0 --model_type llama_v3
    train "$@" --max_context_width 8 --train_batch_size 8
    apart=$(field loss)
    train "$@" --document_mask 1 --end_token '|'
    near "$(field loss)" "$apart" 1e-5
    train "$@" --document_mask 1 --end_token '|' --nproc 3 --context_parallel_degree 3
    near "$(field loss)" "$apart" 1e-5
    train "$@"
    differ "$(field loss)" "$apart"
    refused 1 "needs to be told the byte that ends a document" "$@" --document_mask 1
    echo '{"input_ids": [1, 2, 3]}' >rows.jsonl
    refused 1 "a document mask is for streams" --training_dir rows.jsonl --document_mask 1
    head -c 400 documents >ids
    refused 1 "needs the tokenizer of these ids" "$@" --training_dir ids --dataset_type nanogpt --document_mask 1 --vocab_size 65536
}
