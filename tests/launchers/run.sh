#!/bin/sh
# Runs the trainer under real launchers:  BUILD=build PYTHON=python3 sh tests/launchers/run.sh [WORD...]
#
# The tests get three hosts, each a network namespace: `solo` has only its loopback, and a veth pair joins `a` and `b`.
# All of it lives in private namespaces for mounts, processes and the network. So nothing listens on this machine's
# addresses, and the kernel ends every daemon and removes every file when this script ends, however it ends.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export SUITE=tests/launchers PATH="$PATH:/usr/sbin:/sbin"
# The harness gives the tests an empty cache folder, but the Python may keep its packages in the user's.
export USER_CACHE="${XDG_CACHE_HOME:-$HOME/.cache}"
# Each test runs in a folder of its own, from where a relative path would lead nowhere.
export PYTHON="${PYTHON:-python3}"
case $PYTHON in /*) ;; */*) PYTHON=$PWD/$PYTHON ;; esac
private="unshare --mount --pid --net --ipc --fork --kill-child --mount-proc"

make_hosts() {
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    mkdir /run/tmp
    export TMPDIR=/run/tmp
    printf '127.0.0.1 localhost solo\n192.0.2.1 a\n192.0.2.2 b\n' >/run/hosts
    mount --bind /run/hosts /etc/hosts

    for host in solo a b; do
        ip netns add $host
        ip -n $host link set lo up
    done
    # Slurm resolves names only on a host that has some address beside 127.0.0.1.
    ip -n solo address add 127.0.0.2/8 dev lo
    ip link add eth0 netns a type veth peer name eth0 netns b
    ip -n a address add 192.0.2.1/24 dev eth0
    ip -n b address add 192.0.2.2/24 dev eth0
    ip -n a link set eth0 up
    ip -n b link set eth0 up
    # A link takes up to a second to report its carrier, and until then MPICH passes it over.
    for host in a b; do
        until ip -n $host link show eth0 | grep -q 'state UP'; do sleep 0.1; done
    done
}

if [ "${1:-}" = --inside ]; then
    shift
    make_hosts
    export HAS_HOSTS=1
elif command -v ip >/dev/null && [ "$(id -u)" -eq 0 ] && $private true 2>/dev/null; then
    exec $private sh "$0" --inside "$@"
fi
exec sh "$here/../programs/run.sh" "$@"
