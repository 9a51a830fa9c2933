#!/bin/sh
# Checks the machine code of the CUDA backend:  sh tools/check-sass.sh OBJECT [ARCH...]
# The default is each architecture in the object. It needs cuobjdump and nvdisasm, but no GPU. sass.awk has the rules.
set -u
[ $# -gt 0 ] || { echo "usage: check-sass.sh OBJECT [ARCH...]" >&2 && exit 2; }
for tool in cuobjdump nvdisasm; do
    command -v $tool >/dev/null || { echo "$tool is not on the PATH; conda-forge has it as cuda-$tool" >&2 && exit 1; }
done
object=$1 status=0
shift
# shellcheck disable=SC2046 # it is a list
[ $# -gt 0 ] || set -- $(cuobjdump --list-elf "$object" | sed -n 's/.*\.sm_\(.*\)\.cubin$/\1/p' | sort -nu)
[ $# -gt 0 ] || { echo "$object holds no machine code" >&2 && exit 1; }
for arch; do
    cuobjdump --dump-sass --gpu-architecture "sm_$arch" "$object" | c++filt |
        awk -v arch="sm_$arch" -f "$(dirname "$0")/sass.awk" || status=1
done
exit $status
