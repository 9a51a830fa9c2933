#!/bin/sh
# Tests the built programs from outside:  BUILD=build sh tests/programs/run.sh [WORD...]
# A test is a function test_NAME in a *_test.sh file. It runs in an empty folder and ends at its first failed check.
# With words, only the tests whose file or name contains one of them run; -WORD leaves those out.
# SUITE names another folder of such files.
set -u
root=$(cd "$(dirname "$0")/../.." && pwd) || exit 1
build=$(cd "${BUILD:-build}" && pwd) || exit 1
work=${TMPDIR:-/tmp}/trainkit-programs-$$
mkdir -m 700 "$work" || exit 1
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

# A sanitizer's report must not pass for the exit status 1 that many tests expect.
export ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99 TSAN_OPTIONS=exitcode=99 LC_ALL=C
# The tests mean the same on a machine that has a GPU.
export CUDA_VISIBLE_DEVICES=
export XDG_CACHE_HOME="$work/cache"
# A missing folder can look like a model's name. No test may ask the Hub for it, or see the user's models and token.
export HF_HOME="$work/huggingface" HF_HUB_OFFLINE=1
unset HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH

fail() {
    printf '  %s\n' "$@"
    exit 1
}

# Ends the test as skipped; the argument says how to enable it. With CI set, that is a failure.
skip() {
    [ -z "${CI+set}" ] || fail "skipped in CI: $1"
    echo "skipped $name: $1"
    exit 77
}

# run STATUS COMMAND...: checks the exit status, and leaves the output in the files out and err.
run() {
    : >checked
    wanted=$1 status=0
    shift
    last_command=$*
    "$@" >out 2>err || status=$?
    [ "$status" -eq "$wanted" ] || fail "exit status $status, not $wanted: $*" "$(head -n 30 err)"
}

# has FILE TEXT...
has() {
    : >checked
    searched=$1
    shift
    for piece; do
        grep -F -q -e "$piece" "$searched" ||
            fail "no \"$piece\" in $searched after: $last_command" "$(head -n 10 "$searched")"
    done
}

# same GOT WANT, differ GOT OTHER, near GOT WANT TOLERANCE (relative, on lists of numbers), holds AWK_CONDITION
same() {
    : >checked
    [ "$1" = "$2" ] || fail "got:  $1" "want: $2" "after: $last_command"
}

differ() {
    : >checked
    if [ -z "$1" ] || [ "$1" = "$2" ]; then fail "expected something other than \"$1\" after: $last_command"; fi
}

near() {
    : >checked
    awk -v got="$1" -v want="$2" -v tolerance="$3" 'BEGIN {
        count = split(got, a, " ")
        if (count == 0 || count != split(want, b, " ")) exit 1
        for (i = 1; i <= count; i++)
            if (a[i] !~ /^-?[0-9]/ || (a[i] - b[i]) ^ 2 > (tolerance * b[i]) ^ 2) exit 1
    }' || fail "got:  $1" "want: $2 within $3" "after: $last_command"
}

holds() {
    : >checked
    awk "BEGIN { exit !($1) }" || fail "not true: $1" "after: $last_command"
}

# field KEY [FILE]: the key's values in a file of one-line JSON objects, by default the metrics, on one line.
field() {
    sed -n "s/.*\"$1\": \([^,}]*\).*/\1/p" "${2:-metrics}" | awk '{ printf "%s%s", (NR > 1 ? " " : ""), $0 }'
}

# pick LIST PLACE...: those words of a list, counting from 1; 0 is the last.
pick() {
    list=$1
    shift
    echo "$list" | awk -v places="$*" '{
        count = split(places, place, " ")
        for (i = 1; i <= count; i++) printf "%s%s", (i > 1 ? " " : ""), $(place[i] > 0 ? place[i] : NF)
    }'
}

# text BYTES: that much of a text that a tiny model learns quickly.
text() {
    awk -v bytes="$1" 'BEGIN {
        for (i = 0; length(all) < bytes; i++) all = all "the quick brown fox jumps over " i % 7 " lazy dogs\n"
        printf "%s", substr(all, 1, bytes)
    }'
}

# The trainer on a tiny model, with a fresh metrics file. Later flags override these.
# It is told a peak, since measuring the processor's takes several times as long as the rest of such a run.
peak=1
tiny() {
    rm -f metrics
    ${launcher:-} "$build/${trainer:-train}" --num_layers 2 --hidden_width 32 --num_heads 2 --max_context_width 16 --train_batch_size 4 \
        --max_steps 4 --device cpu --threads 1 --training_dir "$work/text" --metrics_file metrics ${peak:+--peak_tflops $peak} \
        ${fp32:+--precision fp32} "$@"
}

# For a test that counts bytes, or compares to fp32's rounding: the default precision depends on the processor.
in_fp32() { fp32=1; }

train() { run 0 tiny "$@"; }
size_of() { run 0 "$build/train" --dry_run 1 --device cpu ${fp32:+--precision fp32} "$@"; }

# refused STATUS TEXT FLAG...: one line of error with that text, before any training.
refused() {
    code=$1 message=$2
    shift 2
    run "$code" tiny "$@"
    has err "error: " "$message"
    same "$(awk 'END { print NR }' err) $(cat out)" "1 "
}

# compile OBJECT SOURCE FLAG...: builds a file of tests/vendoring into $objects, where later tests find it.
# -O0 is quick, and keeps unused code in the object. With -fPIC it can go into a shared library.
compile() {
    objects=$work/vendored object=$1 source=$2
    shift 2
    if [ ! -d "$objects" ]; then
        mkdir -p "$objects/third_party"
        cp "$root"/tests/vendoring/* "$objects"
        cp "$root/trainkit.h" "$objects/third_party"
    fi
    [ ! -e "$objects/$object" ] || return 0
    # shellcheck disable=SC2086 # CC may hold flags
    run 0 ${CC:-cc} -std=c11 -O0 -fPIC -Wall -Wextra -pedantic -pthread "$@" -c "$objects/$source" -o "$objects/$object"
    same "$(cat err)" ""
}

# link_program SOURCE FLAG...: builds ./program, with the header's implementation from that shared object unless
# the source asks for its own.
link_program() {
    if ! grep -q '^#define TRAINKIT_IMPLEMENTATION' "$1"; then
        compile library.o library.c
        set -- "$@" "$objects/library.o"
    fi
    # shellcheck disable=SC2086
    run 0 ${CC:-cc} -Wall -Werror -I"$root" "$@" -o program -lm -pthread
}

# Sets $mpirun, which takes the number of ranks.
use_mpi() {
    if [ ! -x "$build/mpi_tests" ] || ! command -v mpirun >/dev/null; then
        skip "install Open MPI (libopenmpi-dev and openmpi-bin on Debian)"
    fi
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader \
        OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl_vader_single_copy_mechanism=none
    export ASAN_OPTIONS="$ASAN_OPTIONS:detect_leaks=0" # Open MPI keeps some memory to the end
    # shellcheck disable=SC2034 # the tests read it
    mpirun="mpirun --oversubscribe --quiet -n"
}

is_chosen() {
    named='' matched=''
    for word; do
        case $word in -*) ;; *) named=1 ;; esac
        case "${file##*/} $name" in *"${word#-}"*) [ "$word" = "${word#-}" ] && matched=1 || return 1 ;; esac
    done
    [ "$matched" ] || [ ! "$named" ]
}

text 4001 >"$work/text"
passed=0 failed=0 skipped=0 last_command=
for file in "$root/${SUITE:-tests/programs}"/*_test.sh; do
    names=$(sed -n 's/^test_\([a-z0-9_]*\)() {$/\1/p' "$file")
    for name in $names; do
        is_chosen "$@" || continue
        started=$(date +%s)
        # Not in an if or a list, where the shell would ignore set -e.
        (
            set -e
            mkdir "$work/$name"
            cd "$work/$name"
            # shellcheck source=/dev/null
            . "$file"
            "test_$name"
            [ -e checked ] || fail "the test checked nothing"
        )
        case $? in
        0) passed=$((passed + 1)) ;;
        77) skipped=$((skipped + 1)) ;;
        *)
            echo "FAILED ${file#"$root"/}: $name"
            failed=$((failed + 1))
            ;;
        esac
        [ -z "${TEST_TIMES:-}" ] || echo "$(($(date +%s) - started)) s $name"
    done
done
echo "$passed passed, $failed failed, $skipped skipped"
[ "$failed" -eq 0 ] && [ $((passed + skipped)) -gt 0 ]
