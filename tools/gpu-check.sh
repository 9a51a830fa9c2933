#!/usr/bin/env bash
# Builds, checks and times the CUDA backend with no network:  gpu-check.sh [--rehearse]
# Every part runs even after one has failed. --rehearse takes the same path with no GPU, on the emulator and the CPU.
# docs/benchmarks.md describes the parts and the settings.
# shellcheck disable=SC2317 # the functions part_NAME are called by their names
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1
[[ $* == "" || $* == --rehearse ]] || { echo "usage: gpu-check.sh [--rehearse]" >&2 && exit 2; }
rehearsal=${1:-}
: "${BUILD:=build}" "${PYTHON:=python3}" "${NVCC:=nvcc}" "${CUDA_HOME:=/usr/local/cuda}" "${JOBS:=$(nproc)}"
: "${OUT:=$BUILD/gpu-check/logs}" "${SHAPES:=}" "${PARTS:=}" "${SHAKESPEARE:=}"
unset MAKEFLAGS MAKELEVEL

# The groups of parts, most important first. The parts of a shared group run side by side. The others have the GPUs to
# themselves, because NCCL's kernels wait for each other and benchmarks need quiet.
ORDER=(one-gpu several-ranks other-gpus sanitizers speed)
SHARED="one-gpu other-gpus sanitizers"
declare -A MEMBERS=(
    [one-gpu]="kernels shakespeare-bf16 shakespeare-fp8 masks bias-sums offload experts parity resume example machine-code"
    [several-ranks]="nccl killed-rank bf16-reduction ranks"
    [other-gpus]="sm80 ptx no-code"
    [sanitizers]="memcheck racecheck synccheck"
    [speed]="step-speed kernel-speed own-kernel"
)
SKIPPED=77 # the status of a part that cannot run here

# ---- The parts. Each runs in a shell of its own, and its last line goes into the summary. ----

skip() {
    echo "$1"
    exit "$SKIPPED"
}

# make_for ARCHS FOLDER TARGET...
make_for() {
    local nccl=() # make looks in the system's folders too
    [[ ! -e $libraries/libnccl.so ]] || nccl=(NCCL="$libraries/libnccl.so")
    make -s -k -j"$JOBS" BUILD="$2" NVCC="$NVCC" CUDA_HOME="$CUDA_HOME" CUDA_ARCHS="$1" CUDA_INCLUDES="-I$libraries" \
        CUDA_LIBRARIES="-L$libraries -Xlinker -rpath,$libraries -lcublasLt" "${nccl[@]}" "${@:3}"
}

part_build() {
    local targets=("$build/train" "$build/bench" "$build/cuda_tests" "$build/rank_tests" cuda cuda-examples)
    [[ -z $rehearsal ]] || targets+=("$tests" "$rank_tests" emulated emulated-examples)
    make_for "$CUDA_ARCHS" "$build" "${targets[@]}"
}

part_build_sm80() { make_for 80 "$build_80" "$build_80/train" "$build_80/cuda_tests" cuda; }

# shellcheck disable=SC2086 # SHAPES is a list
part_compile_peer() { "$PYTHON" -B bench/step_gpu.py --only-compile "$trainer" "${small[@]}" $SHAPES; }

part_kernels() { "$tests" backend_test -masked_attention -come_from_sums; }
part_bias_sums() { "$tests" come_from_sums; }
part_offload() { sh tests/cuda/features.sh "$trainer" offload "${small[@]}"; }
part_experts() { sh tests/cuda/features.sh "$trainer" experts "${small[@]}"; }
part_parity() { "$PYTHON" -B bench/parity.py "$trainer"; }
part_resume() { sh tests/cuda/resume.sh "$trainer"; }
part_example() { "$build/cuda/optimizer_only$suffix"; }
part_machine_code() { sh tools/check-sass.sh "$build/objects/trainkit_cuda.o"; }

part_masks() {
    [[ $rehearsal ]] || export ALL_MASKS=1
    "$tests" masked_attention && sh tests/cuda/features.sh "$trainer" masks "${small[@]}"
}

# shakespeare PRECISION
shakespeare() {
    local text=$SHAKESPEARE
    [[ -z $rehearsal || $text ]] || text=README.md
    [[ $text ]] || skip "set SHAKESPEARE to the path of the Tiny Shakespeare text"
    REHEARSAL=$rehearsal sh tests/cuda/shakespeare.sh "$text" "$trainer" --device cuda --precision "$1"
}

part_shakespeare_bf16() { shakespeare bf16; }

part_shakespeare_fp8() {
    ((capability >= 89)) || skip "FP8 needs a GPU of sm_89 or later"
    shakespeare fp8
}

# on_processes CHECK. The emulator's NCCL joins only threads, so a rehearsal has its processes on the CPU.
on_processes() {
    if [[ -z $rehearsal ]]; then
        GPUS=$gpus sh tests/cuda/layouts.sh "$trainer" processes "$1"
        return
    fi
    [[ $1 == killed-rank ]] || EMULATOR_DEVICES=4 sh tests/cuda/layouts.sh "$trainer" threads "$1" || return
    mpirun --version 2>&1 | grep 'Open MPI' >/dev/null || skip "ranks as processes are rehearsed only with Open MPI"
    sh tests/cuda/layouts.sh "$build/train" cpus "$1"
}

part_nccl() { on_processes layouts; }
part_killed_rank() { on_processes killed-rank; }
part_bf16_reduction() { on_processes bf16-reduction; }
part_ranks() { "$rank_tests"; }

# A newer GPU compiles this build's PTX, and so runs the mma.sync attention and the FP8 casts of sm_80.
part_sm80() {
    if [[ $rehearsal ]]; then
        EMULATOR_CAPABILITY=80 "$tests" backend_test
    else
        "$build_80/cuda_tests" backend_test
    fi
}

# Between them, these tests run every kernel that has a barrier, and they start none of cuBLASLt's. Its 16-bit kernels on
# Hopper crash racecheck 13.0 when a filter passes over them. Its PTX is for the newest GPUs only, so on any other it has
# no kernels under CUDA_FORCE_PTX_JIT.
WITHOUT_CUBLAS=(tensor_core_attention long_and_many across_their_blocks)

part_ptx() {
    [[ -z $rehearsal ]] || export EMULATOR_CUBLAS=nothing
    CUDA_FORCE_PTX_JIT=1 "$tests" "${WITHOUT_CUBLAS[@]}" masked_attention many_segments
}

part_no_code() {
    if [[ $rehearsal ]]; then
        EMULATOR_LAUNCH_ERROR=209 sh tests/cuda/fallback.sh "$trainer" # cudaErrorNoKernelImageForDevice
        return
    fi
    ((capability >= 90)) || skip "this GPU runs the machine code of sm_80, so it always has code"
    CUDA_DISABLE_PTX_JIT=1 CUDA_CACHE_DISABLE=1 sh tests/cuda/fallback.sh "$build_80/train"
}

# sanitize TOOL ORDER TEST...: in a rehearsal, an order of the emulator's threads takes the tool's place.
sanitize() {
    local options=(--tool "$1" --error-exitcode 1 --print-limit 10 --kernel-name kns=tki_)
    [[ $1 != memcheck ]] || options+=(--report-api-errors no) # the tests provoke such errors
    if [[ $rehearsal ]]; then
        EMULATOR_ORDER=$2 "$tests" "${@:3}"
    else
        compute-sanitizer "${options[@]}" "$tests" "${@:3}"
    fi
}

part_memcheck() { sanitize memcheck shuffle backend_test; }
part_racecheck() { sanitize racecheck reverse "${WITHOUT_CUBLAS[@]}"; }
part_synccheck() { sanitize synccheck forward "${WITHOUT_CUBLAS[@]}"; }

# shellcheck disable=SC2086
part_step_speed() { "$PYTHON" -B bench/step_gpu.py "$trainer" "${small[@]}" $SHAPES; }
part_kernel_speed() { "$PYTHON" -B bench/kernels.py "$build/bench$suffix" "${small[@]}"; }
part_own_kernel() { "$build/cuda/time_kernel$suffix" ${rehearsal:+2 2}; }

# ---- The machine ----

ask_gpus() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null; }

# Finds a library under CUDA_HOME or in pip's nvidia/ packages, and links it and its headers into $libraries.
# pip's have no name without a version, and may lie beside the headers of another toolkit.
gather() {
    local library=$1 header=$2 family=$3 root file roots=("$CUDA_HOME" "$CUDA_HOME"/targets/*)
    mapfile -t -O ${#roots[@]} roots < <("$PYTHON" -c 'import glob, sys
for folder in sys.path: print(*glob.glob(folder + "/nvidia/*"), sep="\n")')
    for root in "${roots[@]}"; do
        for file in "$root"/lib{64,}/"lib$library".so.*; do
            [[ -n $root && -e $file && -e $root/include/$header ]] || continue
            ln -sf "$root/include/$family"* "${file%/*}/lib$library".so.* "$libraries"
            ln -sf "$file" "$libraries/lib$library.so"
            echo "$file"
            return
        done
    done
    echo "not found under $CUDA_HOME or in the nvidia/ packages of $PYTHON"
}

# version_in HEADER PREFIX: the version that a gathered header defines.
version_in() {
    sed -En "s/^#define $2_(MAJOR|MINOR|PATCH) +([0-9]+).*/\2/p" "$libraries/$1" 2>/dev/null | paste -s -d .
}

describe_machine() {
    local cublas nccl
    cublas=$(gather cublasLt cublasLt.h cublas)
    nccl=$(gather nccl nccl.h nccl)
    echo "commit: $(sh tools/revision.sh)"
    echo "date: $(date -u '+%F %R UTC')"
    echo "GPU: $gpu"
    echo "driver: $driver"
    echo "toolkit: $("$NVCC" --version 2>&1 | grep release), compiling for $CUDA_ARCHS"
    echo "cuBLASLt: $(version_in cublas_api.h CUBLAS_VER) $cublas"
    echo "NCCL: $(version_in nccl.h NCCL) $nccl"
}

# ---- Running the parts ----

is_in() { [[ " $2 " == *" $1 "* ]]; }

# Sets $chosen to the parts that PARTS names, alone or by their group, in their order.
choose_parts() {
    local group name known=${ORDER[*]}
    chosen=()
    for group in "${ORDER[@]}"; do
        known+=" ${MEMBERS[$group]}"
        for name in ${MEMBERS[$group]}; do
            if [[ -z $PARTS ]] || is_in "$name" "$PARTS" || is_in "$group" "$PARTS"; then chosen+=("$name"); fi
        done
    done
    for name in $PARTS; do
        is_in "$name" "$known" || { echo "there is no part $name; PARTS takes: $known" >&2 && exit 2; }
    done
}

is_chosen() { is_in "$1" "${chosen[*]}"; }

# Runs a part's function for at most so many seconds, in a process group of its own so that all of it can be stopped.
# The status is 124 if the time ran out.
run_for() {
    local name=$1 deadline=$((SECONDS + $2)) group
    set -m
    "part_${name//-/_}" >"$OUT/$name.log" 2>&1 </dev/null &
    group=$!
    set +m
    echo "$group" >"$results/$name.pid"
    while kill -0 "$group" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.2; done
    if kill -0 "$group" 2>/dev/null; then
        kill -- "-$group"
        sleep 2
        kill -s KILL -- "-$group"
        return 124
    fi 2>/dev/null
    wait "$group"
}

# part NAME: runs it, and writes $OUT/NAME.log and its line of the summary. So that one which hangs leaves time for the
# others, it gets at most half of TIME_LIMIT, unless it is the build or the only one.
part() {
    local name=$1 began=$SECONDS left=$((TIME_LIMIT - SECONDS)) verdict=FAILED
    if [[ $name != build ]] && ((${#chosen[@]} > 1 && left > TIME_LIMIT / 2)); then left=$((TIME_LIMIT / 2)); fi
    ((left > 0)) || return
    run_for "$name" $left
    case $? in
    0) verdict=ok ;;
    "$SKIPPED") verdict=skipped ;;
    124) verdict="OUT OF TIME" ;;
    esac
    rm "$results/$name.pid"
    printf '%-16s %-11s %4d s  %.120s\n' "$name" "$verdict" $((SECONDS - began)) \
        "$(grep . "$OUT/$name.log" | grep -v '^|' | tail -n 1)" | tee "$results/$name"
    [[ $verdict == ok || $verdict == skipped ]] || tail -n 8 "$OUT/$name.log" | cut -c 1-200 | sed 's/^/    /'
    summarize
}

has_passed() { grep -Eq "^$1 +(ok|skipped) " "$results/$1" 2>/dev/null; }

run_group() {
    local name
    for name in ${MEMBERS[$1]}; do
        is_chosen "$name" || continue
        if is_in "$1" "$SHARED"; then
            while (($(jobs -pr | wc -l) >= JOBS)); do wait -n; done
            part "$name" &
        else
            part "$name"
        fi
    done
}

# Writes $OUT/summary.md. It is written after each part, so that a run which is killed still leaves one.
summarize() {
    local name unfinished=() skipped draft=$OUT/.summary-$BASHPID
    for name in "${chosen[@]}"; do has_passed "$name" || unfinished+=("$name"); done
    {
        cat "$OUT/machine.log"
        for name in kernel-speed step-speed; do
            [[ ! -e $results/$name ]] || { echo && grep '^|' "$OUT/$name.log"; }
        done
        echo
        cat "$results"/{build,build-sm80,compile-peer} 2>/dev/null
        for name in "${chosen[@]}"; do cat "$results/$name" 2>/dev/null || printf '%-16s NOT RUN\n' "$name"; done
        if ((${#unfinished[@]})); then
            echo "FAILED in $SECONDS s; the logs are in $OUT. To run what did not pass, give PARTS=\"${unfinished[*]}\""
        else
            skipped=$(cd "$results" && cat "${chosen[@]}" | grep -Ec '^[^ ]+ +skipped ')
            echo "passed in $SECONDS s, with $skipped of ${#chosen[@]} parts skipped; the logs are in $OUT"
        fi
    } >"$draft"
    mv "$draft" "$OUT/summary.md"
    ((${#unfinished[@]} == 0))
}

# The terminal's Ctrl-C does not reach the parts' process groups.
interrupt() {
    jobs -p | xargs -r kill 2>/dev/null
    cat "$results"/*.pid 2>/dev/null | sed 's/^/-/' | xargs -r kill -- 2>/dev/null
    exit 130
}

choose_parts
if [[ $rehearsal ]]; then
    : "${TIME_LIMIT:=7200}" "${CUDA_ARCHS:=80}"
    gpu="none; this is a REHEARSAL on the emulator and the CPU, and its times say nothing about a GPU"
    driver=none gpus=1 capability=${EMULATOR_CAPABILITY:-89}
else
    : "${TIME_LIMIT:=570}" "${CUDA_ARCHS:=$(sh tools/cuda-archs.sh "$NVCC" default)}"
    capability=$(ask_gpus compute_cap | grep -Ex '[0-9]+\.[0-9]' | head -n 1 | tr -d .)
    [[ $capability ]] || { echo "nvidia-smi finds no GPU; \`make gpu-rehearsal\` needs none" >&2 && exit 1; }
    gpus=$(ask_gpus name | wc -l)
    [[ -z ${CUDA_VISIBLE_DEVICES:-} ]] || gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l)
    gpu="$gpus x $(ask_gpus name,memory.total | head -n 1), sm_$capability"
    driver=$(ask_gpus driver_version | head -n 1)
fi

mkdir -p "$BUILD/gpu-check/nvidia" "$OUT" && folder=$(cd "$BUILD/gpu-check" && pwd) && results=$(mktemp -d) || exit 1
trap 'rm -rf "$results"' EXIT
trap interrupt INT TERM HUP
libraries=$folder/nvidia build=$folder/sm_${CUDA_ARCHS// /_} build_80=$folder/sm_80
tests=$build/cuda_tests suffix='' small=()
[[ -z $rehearsal ]] || tests=$build/emulator-plain/cuda_tests suffix=_emulated small=(--rehearse)
trainer=$build/train$suffix rank_tests=${tests%/*}/rank_tests
describe_machine | tee "$OUT/machine.log"

# torch.compile fills its cache, and the second build is made, while the first group runs.
if is_chosen step-speed; then part compile-peer & fi
part build &
wait $!
if has_passed build; then
    if is_chosen sm80 || is_chosen no-code; then part build-sm80 & fi
    for group in "${ORDER[@]}"; do
        run_group "$group"
        wait
    done
fi
wait

summarize
status=$?
echo && cat "$OUT/summary.md"
exit $status
