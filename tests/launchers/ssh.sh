#!/bin/sh
# ssh.sh [OPTION...] HOST WORD...: stands in for ssh between the test's hosts. As with ssh, the command starts in a new
# session and another folder, and inherits almost no variables.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
on=$(dirname "$(readlink -f "$0")")/on.sh
cd /
exec setsid --wait env -i PATH="$PATH" TMPDIR="$TMPDIR" HOME="$HOME" "$on" "$host" sh -c "$*"
