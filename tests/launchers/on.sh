#!/bin/sh
# on.sh HOST COMMAND...: becomes that command, in the host's network namespace and under its name.
# shellcheck disable=SC2016 # the inner shell expands them
exec ip netns exec "$1" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$@"
