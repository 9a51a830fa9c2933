# What a release promises: the names in tests/api/promised.txt, and the program beside it.

# Each flag of a program, and each word of a choice. A long list of choices goes on in the next line, after a bar.
flags_of() {
    "$build/$1" --help all | awk '{ if (goes_on) sub(/^ */, ""); goes_on = /\|$/; printf "%s%s", $0, goes_on ? "" : "\n" }' |
        awk -v program="$1" '/^  --/ {
            print program, $1
            for (i = split($2, words, "|"); i > 0 && $2 ~ /^[a-z0-9].*\|/; i--) print program, $1, words[i]
        }'
}

test_the_public_names_are_the_promised_ones() {
    {
        awk -f "$root/tools/api.awk" "$root/trainkit.h" "$root/trainkit_cuda.cuh"
        grep -h '^#.*TRAINKIT_' "$root/trainkit.h" "$root/trainkit_cuda.cuh" | tr -c 'A-Z_' '\n' | grep '^TRAINKIT_'
        for program in train generate tokenize export bench; do flags_of $program; done
    } | sort -u >present
    has present "tk_context *tk_open(tk_context_desc desc)" "train --precision bf16" TRAINKIT_NO_IO
    sort "$root/tests/api/promised.txt" >promised
    [ -z "$(comm -13 present promised)" ] || fail "these were promised, and are gone:" "$(comm -13 present promised)"
    [ -z "$(comm -23 present promised)" ] || fail "add these to tests/api/promised.txt:" "$(comm -23 present promised)"
}

test_each_program_tells_the_version() {
    version=$(sed -n 's/^#define TK_VERSION "\(.*\)"/\1/p' "$root/trainkit.h")
    has "$root/trainkit.h" "#define TK_VERSION_NUMBER $(echo "$version" | awk -F . '{ print 10000 * $1 + 100 * $2 + $3 }') "
    for program in train generate tokenize export bench; do
        run 0 "$build/$program" --version
        same "$(cat out)" "trainkit $version"
    done
}

test_a_program_of_the_first_release_builds_and_works() {
    link_program "$root/tests/api/release_1.c" -std=c11 -Wextra -pedantic
    cp "$work/text" input.txt
    run 0 ./program
    same "$(cat out err)" "all as promised"
}

test_a_program_of_the_second_release_builds_and_works() {
    link_program "$root/tests/api/release_2.c" -std=c11 -Wextra -pedantic
    cp "$work/text" input.txt
    cp -R "$root/tests/fixtures/checkpoint-segments" segments
    run 0 ./program
    same "$(cat out err)" "all as promised"
}
