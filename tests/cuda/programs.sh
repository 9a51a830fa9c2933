#!/bin/sh
# Whole CUDA programs, from outside. It needs nvcc but no GPU; `make test-cuda-programs` builds them and runs this.
set -u
root=$(cd "$(dirname "$0")/../.." && pwd) || exit 1
build=$(cd "${BUILD:-build}" && pwd) || exit 1
work=$(mktemp -d) && cd "$work" || exit 1
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
# The real runtime is to find no GPU, even on a machine that has one.
export CUDA_VISIBLE_DEVICES=-1 LC_ALL=C
passed=0 failed=0

# expect STATUS PATTERNS COMMAND...: the exit status, and a line of the output for each line of PATTERNS.
expect() {
    wanted=$1 patterns=$2
    shift 2
    "$@" >output 2>&1
    status=$?
    missing=$(printf '%s\n' "$patterns" | while read -r pattern; do grep -Eq -e "$pattern" output || echo "$pattern"; done)
    if [ $status -eq "$wanted" ] && [ -z "$missing" ]; then
        passed=$((passed + 1))
    else
        failed=$((failed + 1))
        echo "FAILED $*: status $status, wanted $wanted${missing:+; no line matches: $missing}"
        head -n 20 output | sed 's/^/  /'
    fi
}

# Vendoring. Each route builds tests/cuda/vendored.c in a folder that holds only it and the two headers.
# The device code stops at PTX, since `make cuda` shows that it assembles. It never runs, so an nvcc that can is told
# not to optimise it.
quickly=$("${NVCC:-nvcc}" --help | grep -q -e --Ofast-compile && echo --Ofast-compile=max)

vendor() { mkdir "$1" && cd "$1" && cp "$root/trainkit.h" "$root/trainkit_cuda.cuh" "$root/tests/cuda/vendored.c" .; }
nvcc_ptx() {
    "${NVCC:-nvcc}" -arch=compute_80 ${quickly:+"$quickly"} -Werror all-warnings "$@" -o program -lcublasLt \
        -Xlinker -rpath,"${CUDA_HOME:-/usr/local/cuda}/lib64"
}

c_and_two_lines() (
    [ -z "${NCCL:-}" ] || set -- -DTRAINKIT_NCCL -L"${NCCL%/*}" -Xlinker -rpath,"${NCCL%/*}" -lnccl
    vendor two_files &&
        printf '#define TRAINKIT_CUDA_IMPLEMENTATION\n#include "trainkit_cuda.cuh"\n' >cuda.cu &&
        ${CC:-cc} -c vendored.c && nvcc_ptx vendored.o cuda.cu "$@" && ./program
)

one_cu_file() (
    vendor one_file &&
        { echo '#define TRAINKIT_CUDA_IMPLEMENTATION' && cat vendored.c; } >main.cu &&
        nvcc_ptx main.cu && ./program
)

for route in c_and_two_lines one_cu_file; do
    expect 0 '^CUDA finds no GPU, or no driver
        ^the loss fell on CPU' $route
done

# With no GPU.

train() {
    program=$1
    shift
    "$build/$program" --num_layers 1 --hidden_width 32 --num_heads 1 --max_context_width 16 --train_batch_size 2 \
        --training_dir "$root/LICENSE" --lr 1e-2 --max_steps 2 --save_final_model 0 "$@"
}

bench() {
    program=$1
    shift
    "$build/$program" --m 6 --n 24 --k 16 --samples 1 --length 9 --heads 2 --head_size 32 --copies 2 --repeats 1 \
        --ceilings 0 "$@"
}

for tool in train bench; do
    expect 0 '^notice: using the CPU: CUDA finds no GPU, or no driver
        CPU \(' $tool $tool --device auto
    expect 1 '^error: --device cuda: CUDA finds no GPU, or no driver' $tool $tool --device cuda
done
expect 1 '^CUDA failed: ' "$build/cuda/optimizer_only"
expect 1 '^CUDA finds no GPU, or no driver' "$build/cuda/time_kernel" 1 1

# What make builds, on machines that are made up of an nvcc and an nvidia-smi which only answer questions.

# machine RELEASE ARCHITECTURES CAPABILITIES: the toolkit's version, what it knows, and the GPUs that are present.
machine() {
    mkdir -p bin
    printf '#!/bin/sh\n[ "$*" = --version ] && echo "Cuda compilation tools, release %s, V0" || printf "sm_%%s\\n" %s\n' \
        "$1" "$2" >bin/nvcc
    printf '#!/bin/sh\nprintf "%%s\\n" %s\n' "$3" >bin/nvidia-smi
    chmod +x bin/*
}

make_there() (
    unset MAKEFLAGS CUDA_ARCHS CUDA_HOME NVCC NCCL
    PATH=$work/bin:$PATH make -s -C "$root" BUILD="$work/made" "$@"
)

archs() { make_there "$work/made/cuda-archs" "$@" && cat made/cuda-archs; }
fresh_archs() { rm -f made/cuda-archs && archs "$@"; }

cuda_12="75 80 86 87 89 90" cuda_13="75 80 86 87 88 89 90 100 110 103 120 121"
machine 12.0 "$cuda_12" ""
expect 0 '^80 89 90a$' fresh_archs
machine 12.0 "$cuda_12" "12.0" # it gets the PTX of the newest that nvcc knows
expect 0 '^90a$' fresh_archs
machine 13.0 "$cuda_13" "7.5"
expect 0 '^80 89 90a 100 120$' fresh_archs
machine 13.0 "$cuda_13" "12.0 7.5 9.0 8.6 9.0"
expect 0 '^86 90a 120$' fresh_archs
machine 13.0 "$cuda_13" "9.0" # the last build serves it
expect 0 '^86 90a 120$' archs
machine 13.0 "$cuda_13" "8.9"
expect 0 '^89$' archs
expect 0 '^80 90$' archs CUDA_ARCHS="80 90"

# Prints what `make` would do, unless that involves the CUDA backend.
all_under_an_old_nvcc() { make_there -n all >commands && ! grep trainkit_cuda commands && cat commands; }
machine 11.8 "$cuda_12" "8.0"
expect 0 'CUDA is left out. .* is of CUDA 11.8, and the CUDA backend needs 12.0 or later
    -o .*/made/train ' all_under_an_old_nvcc
expect 2 'is of CUDA 11.8, and the CUDA backend needs 12.0 or later' make_there cuda

# On the emulator.

# Prints the loss of the first step and of the last, on the emulator and then on the CPU.
losses() {
    for program in "train_emulated --device cuda" "train --device cpu"; do
        rm -f metrics
        # shellcheck disable=SC2086 # a program and its flag
        train $program --precision "$1" --initial_loss_scale 256 --max_steps 20 --metrics_file metrics >/dev/null &&
            sed -n '1p; $p' metrics | sed 's/.*"loss": \([^,]*\),.*/\1/'
    done | xargs
}

learns_like_the_cpu() {
    losses "$1" | awk -v limit="$2" '{
        print
        if (NF == 4 && $2 < $1 - 1 && ($2 / $4 - 1) ^ 2 < limit ^ 2) print "it learns"
    }'
}

expect 0 '^it learns' learns_like_the_cpu fp32 1e-5
expect 0 '^it learns' learns_like_the_cpu bf16 4e-3
expect 0 '^it learns' learns_like_the_cpu fp16 1e-3

every_kernel=$("$build/bench" --list 1 | awk '{ print "^" $1 " .* [0-9.]+ +[0-9]+% " }')
expect 0 "^GPU 0 .*, bf16
    $every_kernel" bench bench_emulated --bias 1 --residual 1 --dropout 1
expect 0 '"kernel": "norm", "device": "GPU 0 .*"m": 32768, "n": 1,' \
    "$build/bench_emulated" --kernel norm --n 1 --copies 1 --repeats 1 --ceilings 0 --json 1
expect 1 '^error: out of memory: the operands of map .* GPU 0' "$build/bench_emulated" --kernel map --m 1e9 --ceilings 0

expect 0 '^notice: using the CPU: GPU 0 .*sm_75. is too old
    CPU \(' env EMULATOR_CAPABILITY=75 "$build/bench_emulated" --kernel norm --m 2 --copies 1 --repeats 1 --ceilings 0

# Shuffled, so that work on the wrong stream would come out of turn.
export EMULATOR_ORDER=shuffle
expect 0 '^0 of 1003 weights differ from the host.s on GPU 0' "$build/cuda/optimizer_only_emulated" 1003
expect 0 '^0 of 6144 values differ on GPU 0
    ^mine +[0-9.]+ us
    ^trainkit +[0-9.]+ us' "$build/cuda/time_kernel_emulated" 2 2

echo "$passed passed, $failed failed, 0 skipped"
[ $failed -eq 0 ]
