# build/tokenize.

tokenize() { "$build/tokenize" --tokenizer "$root/tests/fixtures/tokenizers/llama3.json" "$@"; }
# numbers TYPE SKIP FILE: the file's unsigned numbers from that byte on, one a line.
numbers() { od -A n -v -t "$1" -j "$2" "$3" | tr -s ' ' '\n' | sed '/^$/d'; }

test_tokenize_prints_a_json_array() {
    printf 'a\000\377' >input
    run 0 "$build/tokenize" --input=input
    same "$(cat out)" "[97, 0, 255]"
    run 0 tokenize --input - </dev/null
    same "$(cat out err)" "[]"
    printf '\037\213\010' >input
    run 0 tokenize --input input
    has err "looks like gzip"
}

test_tokenize_writes_the_same_ids_to_a_shard() {
    text 20000 >input
    run 0 tokenize --input input
    tr -d '[],' <out | tr ' ' '\n' >ids
    run 0 tokenize --input input --output shard
    same "$(cat out err)" ""
    same "$(numbers u4 0 shard | head -n 4 | xargs)" "20240520 1 $(wc -l <ids | xargs) 0"
    same "$(numbers u2 1024 shard | cksum)" "$(cksum <ids)"
}

test_tokenize_widens_a_shard_for_a_large_vocabulary() {
    echo '{"a": 70000}' >vocab.json
    echo '#version: 0.2' >merges.txt
    printf aa >input
    run 0 "$build/tokenize" --tokenizer . --input input --output shard
    same "$(numbers u4 0 shard | sed -n '1,3p;257,$p' | xargs)" "20240801 7 2 70000 70000"
}

# The program reads 4 MiB at a time, which is inside a word here.
test_tokenize_joins_the_pieces_of_a_large_input() {
    echo 'the other hand band singing' >line
    run 0 tokenize --input line
    each=$(wc -w <out)
    yes "$(cat line)" | head -n 160000 >input
    run 0 tokenize --input input --output shard --threads 2
    same "$(wc -c <shard | xargs)" $((1024 + 2 * 160000 * each))
}

limited() { (ulimit -f 4 && tokenize "$@"); }

test_tokenize_keeps_the_old_shard_when_a_write_fails() {
    mkdir folder
    echo old >folder/shard
    text 20000 >input
    run 1 limited --input input --output folder/shard --overwrite 1
    has err "folder/shard: cannot write"
    same "$(ls -A folder) $(cat folder/shard)" "shard old"
}

test_tokenize_names_what_is_wrong() {
    echo text >input
    run 2 tokenize
    has err "--input is needed"
    run 2 tokenize --inptu input
    has err "unknown flag --inptu"
    run 2 tokenize --input
    has err "--input needs a value"
    run 2 tokenize --input input --threads two
    has err "--threads takes a whole number"
    run 2 tokenize --input input --output ./input
    has err "is the input file"
    run 1 tokenize --input absent
    has err "absent: cannot open"
    run 1 tokenize --input input --output absent/shard
    has err "absent/shard: cannot create"
    run 1 tokenize --input input --tokenizer input
    has err "input, line 1, column 1: invalid JSON"
    run 0 tokenize --help
    has out "--output FILE"
}

test_tokenize_replaces_a_file_only_when_asked() {
    text 20000 >input
    run 0 tokenize --input input --output shard
    run 0 tokenize --input input --output shard
    run 0 tokenize --input - --output shard <input
    cp shard first
    { cat shard && echo more; } >longer
    echo "my notes" >notes
    : >empty
    for kept in notes empty longer; do
        before=$(cksum <$kept)
        run 1 tokenize --input input --output $kept
        has err "$kept: exists" "--overwrite 1"
        same "$(cksum <$kept)" "$before"
    done
    ln -s absent dangling
    run 1 tokenize --input input --output dangling
    run 1 tokenize --input notes --output shard
    same "$(cksum <shard)" "$(cksum <first)"
    run 2 sh -c "'$build/tokenize' --input notes >>notes"
    same "$(cat notes)" "my notes"
    run 0 tokenize --input input --output notes --overwrite 1
    same "$(cksum <notes) $(find . -name '.tokenize*')" "$(cksum <first) "
}

test_tokenize_writes_a_shard_that_is_no_more_readable_than_its_input() {
    umask 022
    text 100 >input
    for modes in 644:644 640:640 600:600 400:600 777:644; do
        chmod "${modes%:*}" input
        run 0 tokenize --input input --output "shard-$modes"
        same "$(find "shard-$modes" -perm "${modes#*:}")" "shard-$modes"
    done
    chmod 600 input
    run 0 tokenize --input input --output shard-644:644
    same "$(find shard-644:644 -perm 600)" shard-644:644
}
