#!/bin/sh
# What the checks of whole training runs share. They source this file.
# A run has a name, and leaves its metrics in $work/NAME.json.
set -u
root=$(cd "$(dirname "$0")/../.." && pwd) || exit 1
work=$(mktemp -d) || exit 1
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM
unset RANK # rank.sh sets it
export LC_ALL=C XDG_CACHE_HOME="$work/cache"

# A few steps on the bytes of a text. Adam's usual epsilon would turn the rounding noise of a gradient that should be 0
# into full steps.
# shellcheck disable=SC2034 # the checks read it
RECIPE="--max_steps 4 --lr 1e-3 --warmup 0 --lr_decay_style constant --adam_epsilon 1e-3 --save_final_model 0"
# shellcheck disable=SC2034
TEXT=$root/trainkit.h

fail() {
    echo "$*"
    exit 1
}

# steps_of NAME: a line for each step, with its loss and its gradient's norm.
steps_of() { sed -n 's/.*"loss": \([^,}]*\).*"grad_norm": \([^,}]*\).*/\1 \2/p' "$work/$1.json"; }

# same_bits NAME OTHER
same_bits() { [ -n "$(steps_of "$1")" ] && [ "$(steps_of "$1")" = "$(steps_of "$2")" ]; }

# follows NAME REFERENCE PRECISION: whether all four steps are within that precision's rounding of the reference's.
# The limits for bf16 are those of bench/parity.py.
follows() {
    case $3 in
    fp32) set -- "$1" "$2" 1e-5 1e-5 ;;
    bf16) set -- "$1" "$2" 0.0039 0.0156 ;;
    esac
    steps_of "$2" >"$work/reference"
    steps_of "$1" | paste - "$work/reference" | awk -v name="$1" -v loss_limit="$3" -v norm_limit="$4" '
        function worse(worst, got, wanted) {
            error = (got > wanted ? got - wanted : wanted - got) / wanted
            return error > worst ? error : worst
        }
        NF == 4 && $1 ~ /^[0-9]/ && $2 ~ /^[0-9]/ && $3 + 0 > 0 && $4 + 0 > 0 {
            steps++
            loss = worse(loss, $1, $3)
            norm = worse(norm, $2, $4)
        }
        END {
            printf "%s: in %d steps the loss is off by %.1e and the norm by %.1e; the limits are %.1e and %.1e\n",
                name, steps, loss, norm, loss_limit, norm_limit
            exit !(steps == 4 && NR == 4 && loss <= loss_limit + 0 && norm <= norm_limit + 0)
        }'
}
