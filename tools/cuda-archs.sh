#!/bin/sh
# Prints the architectures to compile the CUDA backend for, oldest first:
#     cuda-archs.sh NVCC default [BUILT...]   those of this machine's GPUs, or with none the usual ones
#     cuda-archs.sh NVCC checked              those whose machine code `make check-sass` reads
# BUILT are those of an earlier build. They are kept unless a GPU here needs another, so that a login node and a
# compute node do not keep rebuilding a folder that they share.
set -u
[ $# -ge 2 ] || { echo "usage: cuda-archs.sh NVCC default|checked [BUILT...]" >&2 && exit 2; }
nvcc=$1 wanted=$2
shift 2

usual="80 89 90a 100 120"
checked="80 86 89 90a 100 120" # sm_86 can run the code of sm_80, but gets its own where it is present

known=$($nvcc --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$/\1/p' | sort -n)

# Reads compute capabilities, one a line, and prints for each the newest architecture that nvcc knows and that is no
# newer. A GPU that nvcc does not know runs that one's machine code or PTX. Those before sm_80 are left out.
architectures_for() {
    while read -r capability; do
        echo "$known" | awk -v most="${capability%a}" '$1 >= 80 && $1 <= most + 0' | tail -n 1
    done | sort -nu | sed 's/^90$/90a/' | xargs
}

# shellcheck disable=SC2086 # it is a list
as_far_as_known() { printf '%s\n' $1 | architectures_for; }

present() {
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -Ex '[0-9]+\.[0-9]' | tr -d . |
        architectures_for
}

# serves BUILT NEEDED: whether nvcc knows all of the first list, and that holds all of the second.
serves() {
    for arch in $1; do
        echo "$known" | grep -qx "${arch%[af]}" || return 1
    done
    for arch in $2; do
        case " $1 " in
        *" $arch "*) ;;
        *) return 1 ;;
        esac
    done
}

if [ "$wanted" = checked ]; then
    as_far_as_known "$checked"
    exit
fi
needed=$(present)
if [ $# -gt 0 ] && serves "$*" "$needed"; then
    echo "$*"
elif [ -n "$needed" ]; then
    echo "$needed"
else
    as_far_as_known "$usual"
fi
