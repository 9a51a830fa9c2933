# build/tokenize --train. In a tokenizer.json, Ġ spells a space and Ċ a line break.

# learn INPUT FLAG...: writes tokenizer.json afresh.
learn() {
    rm -f tokenizer.json
    run 0 "$build/tokenize" --train --output tokenizer.json --input "$@"
}
# refuses STATUS TEXT FLAG...: an error with that text, which leaves no file behind. Later flags override these.
refuses() {
    code=$1 message=$2
    shift 2
    run "$code" "$build/tokenize" --train --input input --output refused.json "$@"
    has err "error: " "$message"
    same "$(find . -name refused.json -o -name '.tokenize*')" ""
}
merges() { sed -n '/"merges"/,$s/^      "\(.*\)",*$/\1/p' tokenizer.json | paste -s -d , -; }
# learns_the_same INPUT FLAG...: as the file `expected` has.
learns_the_same() {
    learn "$@"
    same "$(cksum <tokenizer.json)" "$(cksum <expected)"
}

# At first "u g" stands 5 times and "h u" 4 times, and then "h ug" 4 times. Among equals, the lowest ids go first.
test_training_merges_the_most_frequent_pair_first() {
    printf 'hug hug hug hugs pug' >input
    learn input --vocab_size 262
    same "$(merges) $(cat err)" "u g,h ug,Ġ hug,p ug,Ġ pug "
    has out "262 tokens" "20 bytes with 4 distinct words, at 3.33 bytes a token"
    printf 'hug pugs<|endoftext|>!' >input
    run 0 "$build/tokenize" --tokenizer tokenizer.json --input input
    same "$(cat out)" "[258, 261, 83, 0, 1]"
}

test_training_stops_when_each_word_is_one_token() {
    printf aaaaa >input
    learn input --train 1
    same "$(merges)" "a a,aa a,aa aaa"
    has err "enough for only 260 tokens, not 8192"
    printf a >input
    learn input
    has out "257 tokens"
}

test_training_splits_words_at_signs_and_long_numbers_but_not_at_marks() {
    printf "it's 1234.\nकि" >input
    learn input
    run 0 "$build/tokenize" --tokenizer tokenizer.json --input input
    same "$(wc -w <out | xargs)" 7 # it, 's, the space, 123, 4, the stop with its line break, and the syllable
}

test_training_learns_nothing_from_special_tokens() {
    yes '<|endoftext|>ab<|user|>' | head -n 5000 | tr -d '\n' >input
    learn input --special_tokens '<|user|>,<|pad|>,<|user|>'
    same "$(merges)" "a b"
    printf '<|pad|>ab<|user|><|endoftext|>' >input
    run 0 "$build/tokenize" --tokenizer tokenizer.json --input input
    same "$(cat out)" "[2, 259, 1, 0]"
    learn input --special_tokens '</s>'
    has err "</s> is the end token"
}

# numbered_words COUNT DISTINCT: words of small letters, each after a space. The first DISTINCT of them all differ.
numbered_words() { awk -v count="$1" -v distinct="$2" 'BEGIN { for (i = 0; i < count; i++) printf " %d", i % distinct }' | tr 0-9 a-j; }

# The text makes three batches.
test_training_gives_the_same_file_on_any_threads() {
    numbered_words 120000 7001 >input
    learn input --threads 1 --vocab_size 400
    mv tokenizer.json expected
    learns_the_same input --threads 3 --vocab_size 400
}

test_training_counts_more_words_than_the_table_of_a_thread_holds() {
    numbered_words 190000 140000 >input
    learn input --threads 1 --vocab_size 257
    has out "$(wc -c <input | xargs) bytes with 140000 distinct words"
}

test_training_reads_what_the_trainer_reads() {
    printf 'one two\r\nthree' >input
    learn input
    mv tokenizer.json expected
    mkdir -p folder/inner
    printf '\357\273\277one two\r\n' >folder/a.txt
    printf three >folder/inner/b.txt
    echo notes >folder/README.md
    echo hidden >folder/.hidden
    learns_the_same folder
    has err "1 of 3 files are left out"
    learns_the_same 'folder/**/*.txt'
    learns_the_same folder/a.txt,folder/inner
    printf '%s\n' '{"text": "one two\r\n"}' '{"text": ""}' '{"id": "x", "text": "thr\u0065e"}' >rows
    learns_the_same rows
    sed s/text/body/ rows | learns_the_same - --text_column body
    printf '%s\n' '[{"prompt": "one t", "completion": "wo\r\nthree"}]' >array.json
    learns_the_same array.json
    command -v gzip >/dev/null || skip "needs gzip"
    gzip <rows >rows.gz
    "$build/tokenize" --train --input rows.gz --output trial >out 2>err || ! grep -q TRAINKIT_ZLIB err || skip "needs zlib's headers"
    learns_the_same rows.gz
    same "$(find . -name '.tokenize*')" ""
}

test_training_takes_a_long_word_in_pieces_and_any_bytes_when_asked() {
    head -c 300000 /dev/zero | tr '\0' a >input
    learn input
    has out "300000 bytes with 2 distinct words"
    printf '\000\377\000\377' >input
    refuses 1 "holds binary data"
    learn input --dataset_type text
    same "$(merges)" "Ā ÿ,Āÿ Āÿ"
}

test_training_names_what_is_wrong() {
    : >input
    refuses 1 "holds no text"
    printf '\377\376a\000b\000' | refuses 1 "standard input: is UTF-16" --input -
    echo '{"input_ids": [1, 2]}' >input
    refuses 1 "input, line 1: the row holds token ids"
    echo '{"body": "a"}' >rows.jsonl
    refuses 1 "see --text_column" --input rows.jsonl
    echo text >input
    refuses 1 "is plain text" --text_column body
    refuses 1 "absent: cannot open" --input absent
    refuses 1 "absent/t.json: cannot create" --input absent --output absent/t.json
    refuses 2 "--output is the input" --output ./input --overwrite 1
    refuses 2 "name it tokenizer.json" --output vocab.json
    refuses 2 "at least 258" --vocab_size 257 --special_tokens '<s>'
    refuses 2 'not "<é>"' --special_tokens '<s>,<é>'
    refuses 2 "takes no --tokenizer" --tokenizer input
    refuses 2 "--vocab_size needs --train" --train 0 --vocab_size 300
    run 2 "$build/tokenize" --train --input input
    has err "needs --output"
}

test_training_replaces_a_file_only_when_asked() {
    text 200 >input
    learn input --vocab_size 260
    cp tokenizer.json expected
    run 0 "$build/tokenize" --train --input input --vocab_size 260 --output tokenizer.json
    refuses 1 "tokenizer.json: exists" --vocab_size 261 --output tokenizer.json
    echo "my notes" >notes
    refuses 1 "notes: exists" --input absent --output notes
    same "$(cksum <tokenizer.json) $(cat notes)" "$(cksum <expected) my notes"
    run 0 "$build/tokenize" --train --input input --vocab_size 260 --output notes --overwrite
    same "$(cksum <notes)" "$(cksum <expected)"
}

test_a_trained_tokenizer_may_lie_beside_its_texts_and_names_the_end_token() {
    mkdir books
    text 4000 >books/a.txt
    for _ in first again; do run 0 "$build/tokenize" --train --input books --vocab_size 270 --output books/tokenizer.json; done
    train --training_dir books --tokenizer books/tokenizer.json --max_steps 1 --model_dir model
    has model/config.json '"vocab_size": 270' '"eos_token_id": 0'
    has model/tokenizer_config.json '"eos_token": "<|endoftext|>"'
}
