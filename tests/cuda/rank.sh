#!/bin/sh
# Runs one rank of a job on this machine, with the variables that torchrun would set:  rank.sh PREFIX SIZE COMMAND...
# The rank is RANK, or the one that mpirun gave. It leaves PREFIX.RANK.pid and .log, and in the end .status.
# GPUS is the number of GPUs here.
set -u
export RANK="${RANK:-$OMPI_COMM_WORLD_RANK}" WORLD_SIZE="$2"
export LOCAL_RANK="$RANK" LOCAL_WORLD_SIZE="$WORLD_SIZE" NCCL_DEBUG="${NCCL_DEBUG:-WARN}"
files=$1.$RANK
shift 2

# NCCL refuses two ranks on one GPU of one host. It knows a host by a hash of NCCL_HOSTID, so each rank claims a host
# of its own, and they meet over loopback sockets. The GPU runs their kernels in turns.
if [ "$WORLD_SIZE" -gt "${GPUS:-1}" ]; then
    export NCCL_HOSTID="trainkit-rank-$RANK" NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1
    export NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0 # NVLink between hosts and through a switch needs distinct GPUs
fi

"$@" >"$files.log" 2>&1 &
echo $! >"$files.pid"
wait $!
echo $? >"$files.ending"
mv "$files.ending" "$files.status"
