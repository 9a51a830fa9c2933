#!/bin/sh
# Fuzzes one target after another:  sh tests/fuzz/run.sh FUZZER SECONDS [TARGET...]
# With 0 seconds each gets a fixed number of runs from a fixed seed. Otherwise it gets that time, and goes on from the
# inputs that earlier runs kept beside the fuzzer. An input that fails is left there too.
set -u
fuzzer=$(cd "$(dirname "$1")" && pwd)/${1##*/} seconds=$2
shift 2
home=${fuzzer%/*}
work=$(mktemp -d /dev/shm/trainkit-XXXXXX 2>/dev/null || mktemp -d) || exit 1 # each run writes files
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
sh "$(dirname "$0")/seeds.sh" "$work/seeds" || exit 1
# shellcheck disable=SC2046 # a list of words
[ $# -gt 0 ] || set -- $(ls "$work/seeds")

# round TARGET KEPT OPTION...: one process, in an empty folder.
round() (
    rm -rf "$work/folder" && mkdir -p "$work/folder" "$2" && cd "$work/folder" || exit 1
    export FUZZ_TARGET="$1" HF_HOME="$work/hub" ASAN_OPTIONS=quarantine_size_mb=32 UBSAN_OPTIONS=print_stacktrace=1
    # Options keep their memory until the trainer ends, which is also why a round's runs are limited.
    case $1 in config | flags) ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 && set -- "$@" -detect_leaks=0 ;; esac
    [ ! -f "$work/seeds/.$1" ] || set -- "$@" -dict="$work/seeds/.$1"
    shift
    "$fuzzer" "$@" "$work/seeds/$FUZZ_TARGET" -close_fd_mask=3 -timeout=20 -len_control=0 \
        -artifact_prefix="$home/$FUZZ_TARGET-" >"$work/log" 2>&1
)

fuzz() {
    if [ "$seconds" -eq 0 ]; then
        case $1 in json | safetensors | cache) runs=5000 ;; data | arrow | config | rows) runs=2000 ;; *) runs=500 ;; esac
        round "$1" "$work/kept/$1" -seed=1 -runs=$runs
        return
    fi
    case $1 in config | flags) runs=20000 ;; *) runs=-1 ;; esac
    end=$(($(date +%s) + seconds)) total=0
    while left=$((end - $(date +%s))) && [ $left -gt 0 ]; do
        round "$1" "$home/kept/$1" -max_total_time=$left -runs=$runs || return 1
        total=$((total + $(awk '$1 == "Done" { print $2 }' "$work/log")))
    done
    echo "$1: $total runs, $(sed -n 's/.*DONE *cov: \([0-9]*\).*/\1/p' "$work/log") edges"
}

passed=0 failed=0
for target; do
    if fuzz "$target"; then
        passed=$((passed + 1))
    else
        grep -v '^#[0-9]' "$work/log" | cut -c 1-200 | tail -n 60
        echo "FAILED $target; to repeat it, in an empty folder: FUZZ_TARGET=$target $fuzzer INPUT"
        failed=$((failed + 1))
    fi
done
echo "$passed passed, $failed failed, 0 skipped"
[ "$failed" -eq 0 ]
