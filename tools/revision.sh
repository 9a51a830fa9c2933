#!/bin/sh
# Prints which code this folder holds: its commit, whether that was modified, and a checksum of the sources.
# A copy with no .git takes the commit from COMMIT, or from what `git archive` wrote here. It cannot tell whether it was
# modified, but its checksum is the one that this script prints in a checkout of the same code.
set -u
cd "$(dirname "$0")/.." || exit 1
export LC_ALL=C
# shellcheck disable=SC2016 # git archive replaces it
archived='$Format:%H$'

if [ -e .git ] && head=$(git rev-parse HEAD 2>/dev/null); then
    if [ -z "$(git status --porcelain)" ]; then
        commit="$head, not modified"
    else
        commit="$head, MODIFIED"
    fi
elif [ -n "${COMMIT:-}" ]; then
    commit="$COMMIT according to COMMIT, perhaps modified"
elif [ "${archived#?Format}" = "$archived" ]; then
    commit="$archived from an archive, perhaps modified"
else
    commit="unknown, since there is no .git and COMMIT is not set"
fi

checksum=$(find Makefile trainkit.h trainkit_cuda.cuh apps bench examples src tests tools -type f \
    ! -name revision.sh ! -name '*.pyc' -exec sha256sum {} + | sort | sha256sum | cut -c 1-16)
echo "$commit; the sources' checksum is $checksum"
