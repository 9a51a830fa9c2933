# JSON arrays, zstd, CSV, TSV and Parquet give the losses of the same rows as JSONL.

tables=$root/tests/fixtures/tables

on_rows() { tiny --chat_template plain --max_context_width 96 --max_steps 2 --save_final_model 0 --training_dir "$@"; }

# losses_of FILE FLAG...
losses_of() {
    run 0 on_rows "$@"
    field loss
}

# is_unreadable FILE TEXT...
is_unreadable() {
    run 1 on_rows "$1"
    has err "$@"
}

needs_duckdb() {
    on_rows "$tables/pairs.parquet" >out 2>err || ! grep -q "DuckDB was left out" err ||
        skip "install DuckDB's C library (libduckdb-devel on conda-forge), and set DUCKDB_PREFIX"
}

needs_compressors() {
    command -v gzip >/dev/null || skip "needs gzip"
    gzip <"$work/text" >text.gz
    command -v zstd >/dev/null || skip "needs zstd"
    zstd -q <"$work/text" >text.zst
    tiny --training_dir text.gz,text.zst >out 2>err || ! grep -q "was left out" err || skip "needs the headers of zlib and libzstd"
}

as_array() { awk 'BEGIN { printf "\357\273\277[" } { gsub(/", "/, "\",\r\n  \""); printf "%s\r\n %s", (NR > 1 ? "," : ""), $0 } END { print "\r\n]" }' "$1"; }

test_a_json_array_is_its_rows() {
    for name in pairs chats ids; do
        as_array "$tables/$name.jsonl" >a.json
        same "$(losses_of a.json)" "$(losses_of "$tables/$name.jsonl")"
    done
    run 0 on_rows a.json
    has out "a JSON array in 1 file"
    sed '$d' a.json >cut.json
    is_unreadable cut.json "ends before its brackets are closed"
    printf '[{"text": "a"},\n 7]' >a.json
    is_unreadable a.json "line 2: expected a row"
    printf '[{"text": "a\nb"}]' >a.json
    is_unreadable a.json "line 1: a string does not end"
    printf '[{"text": "a"}, {"text" "b"}]' >a.json
    is_unreadable a.json "row 2: "
}

test_zstd_and_gzip_hold_any_of_them() {
    needs_compressors
    same "$(losses_of text.zst)" "$(losses_of "$work/text")"
    want=$(losses_of "$tables/pairs.jsonl")
    { head -n 1 "$tables/pairs.jsonl" | zstd -q && tail -n +2 "$tables/pairs.jsonl" | zstd -q; } >a.jsonl.zst
    as_array "$tables/pairs.jsonl" | zstd -q >a.json.zst
    as_array "$tables/pairs.jsonl" | gzip >a.json.gz
    for name in a.jsonl.zst a.json.zst a.json.gz; do
        same "$(losses_of $name)" "$want"
        head -c $(($(wc -c <$name) - 9)) $name >cut.$name
        is_unreadable cut.$name
    done
}

test_parquet_is_its_rows() {
    needs_duckdb
    for name in pairs chats ids; do same "$(losses_of "$tables/$name.parquet")" "$(losses_of "$tables/$name.jsonl")"; done
    mkdir 'x=1'
    cp "$tables/ids.parquet" "x=1/it's [a].parquet"
    cp "$tables/pairs.parquet" "x=1/it's a.parquet"
    same "$(losses_of "x=1/it's [a].parquet")" "$(losses_of "$tables/ids.jsonl")"
    head -c 300 "$tables/chats.parquet" >cut.parquet
    is_unreadable cut.parquet "cannot be read as Parquet"
}

test_csv_is_its_rows_however_it_was_saved() {
    needs_duckdb
    needs_compressors
    want=$(losses_of "$tables/pairs.jsonl")
    printf 'question,answer\n"Say ""a, b""","a,\nb"\n007,\ncafé?,NULL\n' >clean.csv
    printf '\357\273\277Exported today;\r\n;\r\nQuestion ;Answer\r\n"Say ""a, b""";"a,\r\nb"\r\n;\r\n007;\r\nQuestion;Answer\r\ncafé?;NULL' >excel.CSV
    printf '\tquestion\tanswer\n0\t"Say ""a, b"""\t"a,\nb"\n1\t007\t\n2\tcafé?\tNULL\n' >pandas.tsv
    printf 'question, answer\n"Say ""a, b""", "a,\nb"\n  \n007, \ncafé?, NULL\n' >typed.csv
    gzip <clean.csv >a.csv.gz
    zstd -q <clean.csv >a.csv.zst
    for name in clean.csv excel.CSV pandas.tsv typed.csv a.csv.gz a.csv.zst; do same "$(losses_of $name)" "$want"; done
    printf 'messages\n"[{'"'role': 'user', 'content': 'a'}\\n {'role': 'assistant', 'content': 'b'}"']"\n' >numpy.csv
    run 0 on_rows numpy.csv --show_samples 1
    has out 'User:\na\nAssistant:\n[[b\x00\n]]'
    printf 'text\n"one, two"\nthree; four\n' >a.csv
    run 0 on_rows a.csv --max_context_width 20 --show_samples 1
    has out 'o[[ne, two\x00three; four\x00]]'
    printf 'question,answer\na,b\nc,d,e\nf,g\n' >a.csv
    is_unreadable a.csv "Line: 3"
    printf 'question,answer\na,b\nc\nf,g\n' >a.csv
    is_unreadable a.csv "row 3 has fewer cells"
    printf 'question,answer\na,caf\351\n' >a.csv
    is_unreadable a.csv "UTF-8"
    printf 'left,right\na,b\n' >a.csv
    is_unreadable a.csv "row 2" "--prompt_column"
}

# Most of its line breaks lie within quotes, and its other quotes are plain characters.
test_a_long_csv_file_is_cut_only_between_rows() {
    needs_duckdb
    awk 'BEGIN {
        for (i = 0; i < 500; i++) lines = lines "\"\"a\"\",\r\n"
        printf "size,notes,prompt,completion\r\n"
        for (i = 0; i < 2501; i++) printf "5\" disk,\"%s\",%d,\"b\"\r\n", lines, i
    }' >a.csv
    awk 'BEGIN { for (i = 0; i < 2501; i++) printf "{\"prompt\": \"%d\", \"completion\": \"b\"}\n", i }' >a.jsonl
    want=$(losses_of a.jsonl)
    same "$(losses_of a.csv)" "$want"
    has out "2501 rows"
    printf '1,"open,2,3\r\n' >>a.csv
    is_unreadable a.csv "a quote that is never closed"
}
