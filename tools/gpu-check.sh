#!/usr/bin/env bash
# Builds, checks and times the CUDA backend with no network:  gpu-check.sh [--rehearse]
# Every part runs even after one has failed. --rehearse takes the same path with no GPU, on the emulator and CPU PyTorch.
# docs/benchmarks.md describes the parts and the settings.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1
[[ $* == "" || $* == --rehearse ]] || { echo "usage: gpu-check.sh [--rehearse]" >&2 && exit 2; }
rehearsal=${1:-}
: "${BUILD:=build}" "${PYTHON:=python3}" "${NVCC:=nvcc}" "${CUDA_HOME:=/usr/local/cuda}" "${JOBS:=$(nproc)}"
: "${OUT:=$BUILD/gpu-check/logs}" "${SHAPES:=}"
unset MAKEFLAGS MAKELEVEL

# Finds a library under CUDA_HOME or in pip's nvidia/ packages, and links it and its headers into $build/nvidia.
# pip's have no name without a version, and may lie beside the headers of another toolkit.
gather() {
    local library=$1 header=$2 family=$3 root file roots=("$CUDA_HOME" "$CUDA_HOME"/targets/*)
    mapfile -t -O ${#roots[@]} roots < <("$PYTHON" -c 'import glob, sys
for folder in sys.path: print(*glob.glob(folder + "/nvidia/*"), sep="\n")')
    for root in "${roots[@]}"; do
        for file in "$root"/lib{64,}/"lib$library".so.*; do
            [[ -n $root && -e $file && -e $root/include/$header ]] || continue
            ln -sf "$root/include/$family"* "${file%/*}/lib$library".so.* "$build/nvidia"
            ln -sf "$file" "$build/nvidia/lib$library.so"
            echo "$library: $file"
            return
        done
    done
    echo "$library: not found under $CUDA_HOME or in the nvidia/ packages of $PYTHON"
}

# part NAME PERCENT COMMAND...: it has to end within that share of the whole time, counted from the script's start.
# It writes $OUT/NAME.log, and its line of the summary.
part() {
    local name=$1 began=$SECONDS left=$((TIME_LIMIT * $2 / 100 - SECONDS)) status=124 verdict=FAILED
    : >"$OUT/$name.log"
    if ((left > 0)); then
        timeout --kill-after 2 "$left" "${@:3}" >"$OUT/$name.log" 2>&1 </dev/null &
        echo $! >"$results/$name.pid"
        wait $!
        status=$?
        rm "$results/$name.pid"
    fi
    ((status != 0)) || verdict=ok
    ((status != 124)) || verdict="OUT OF TIME"
    printf '%-15s %-11s %4d s  %.100s\n' "$name" "$verdict" $((SECONDS - began)) \
        "$(grep . "$OUT/$name.log" | grep -v '^|' | tail -n 1)" | tee "$results/$name"
    ((status == 0)) || { tail -n 8 "$OUT/$name.log" | cut -c 1-200 | sed 's/^/    /' && : >"$results/failed"; }
}

# timeout puts each part in a process group of its own, which the terminal's Ctrl-C does not reach.
interrupt() {
    cat "$results"/*.pid 2>/dev/null | xargs -r kill
    exit 130
}

if [[ $rehearsal ]]; then
    : "${TIME_LIMIT:=3600}" "${CUDA_ARCHS:=80}"
    gpu="none; this is a REHEARSAL on the emulator and CPU PyTorch, and its times say nothing about a GPU"
else
    : "${TIME_LIMIT:=470}"
    gpu=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1 | head -n 1)
    found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1 | grep -Ex '[0-9]+\.[0-9]' | tr -d . | sort -nu)
    found=${found/90/90a}
    : "${CUDA_ARCHS:=${found:-80}}"
fi
read -r -d '' -a archs <<<"$CUDA_ARCHS"
build=$BUILD/gpu-check/sm$(printf '_%s' "${archs[@]}")
mkdir -p "$build/nvidia" "$OUT" && build=$(cd "$build" && pwd) && results=$(mktemp -d) || exit 1
trap 'rm -rf "$results"' EXIT
trap interrupt INT TERM HUP

{
    echo "GPU: $gpu"
    echo "nvcc: $("$NVCC" --version 2>&1 | tail -n 1)"
    gather cublasLt cublasLt.h cublas
    gather nccl nccl.h nccl
} | tee "$OUT/machine.log"

targets=("$build/train" "$build/bench" "$build/cuda_tests" "$build/rank_tests" cuda cuda-examples)
tests=$build/cuda_tests suffix='' small=() example_sizes=()
sanitizer=(compute-sanitizer --error-exitcode 1 --print-limit 10 --kernel-name kns=tki_)
memcheck=("${sanitizer[@]}" --tool memcheck --report-api-errors no) # the tests provoke such errors
racecheck=("${sanitizer[@]}" --tool racecheck)
synccheck=("${sanitizer[@]}" --tool synccheck)
if [[ $rehearsal ]]; then
    tests=$build/emulator-plain/cuda_tests suffix=_emulated small=(--rehearse) example_sizes=(2 2)
    targets+=("$tests" "${tests%/*}/rank_tests" emulated emulated-examples)
    memcheck=(env EMULATOR_ORDER=shuffle) racecheck=(env EMULATOR_ORDER=reverse) synccheck=(env)
fi
# Between them, these tests run every kernel that has a barrier. They leave out cuBLASLt, whose 16-bit kernels on Hopper
# crash racecheck 13.0 when its filter passes over them.
barriers=(tensor_core_attention long_and_many across_their_blocks)
nccl=() # make looks in the system's folders too
[[ ! -e $build/nvidia/libnccl.so ]] || nccl=(NCCL="$build/nvidia/libnccl.so")

# torch.compile fills its cache while the rest is built and checked.
# shellcheck disable=SC2086 # SHAPES is a list
part compile-peer 60 "$PYTHON" -B bench/step_gpu.py --only-compile "$build/train$suffix" "${small[@]}" $SHAPES &

part build 35 make -s -k -j"$JOBS" BUILD="$build" NVCC="$NVCC" CUDA_HOME="$CUDA_HOME" CUDA_ARCHS="${archs[*]}" \
    CUDA_INCLUDES="-I$build/nvidia" CUDA_LIBRARIES="-L$build/nvidia -Xlinker -rpath,$build/nvidia -lcublasLt" \
    "${nccl[@]}" "${targets[@]}"

# The checks share the GPU, at most JOBS at a time.
check() {
    while (($(jobs -pr | wc -l) >= JOBS)); do wait -n; done
    part "$1" 50 "${@:2}" &
}
check kernels "$tests" backend_test
check parity "$PYTHON" -B bench/parity.py "$build/train$suffix"
check resume sh tests/cuda/resume.sh "$build/train$suffix"
check example "$build/cuda/optimizer_only$suffix"
check machine-code sh tools/check-sass.sh "$build/objects/trainkit_cuda.o" "${archs[@]}"
check memcheck "${memcheck[@]}" "$tests" backend_test
check racecheck "${racecheck[@]}" "$tests" "${barriers[@]}"
check synccheck "${synccheck[@]}" "$tests" "${barriers[@]}"
wait

# NCCL's kernels wait for each other, so they have the GPUs to themselves, as the benchmarks do.
part ranks 66 "${tests%/*}/rank_tests"
part own-kernel 68 "$build/cuda/time_kernel$suffix" "${example_sizes[@]}"
part kernel-speed 83 "$PYTHON" -B bench/kernels.py "$build/bench$suffix" "${small[@]}"
# shellcheck disable=SC2086 # SHAPES is a list
part step-speed 100 "$PYTHON" -B bench/step_gpu.py "$build/train$suffix" "${small[@]}" $SHAPES

{
    echo && cat "$OUT/machine.log"
    echo && grep -h '^|' "$OUT/kernel-speed.log"
    echo && grep -h '^|' "$OUT/step-speed.log"
    echo && (cd "$results" && cat compile-peer build kernels parity resume example machine-code ./*check ranks own-kernel ./*-speed)
    echo "$([[ -e $results/failed ]] && echo FAILED || echo passed) in $SECONDS s; the logs are in $OUT"
} | tee "$OUT/summary.md"
[[ ! -e $results/failed ]]
