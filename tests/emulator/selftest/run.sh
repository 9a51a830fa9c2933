#!/bin/sh
# The emulator's own tests. `make test-emulator` builds the three modes and runs this.
BUILD=${BUILD:-build}
unset EMULATOR_DEVICES EMULATOR_MEMORY EMULATOR_CAPABILITY EMULATOR_ORDER EMULATOR_SEED EMULATOR_TIMEOUT
passed=0 failed=0

# expect MESSAGE MODE ORDER CASE [bug]: the case must fail with MESSAGE or, if that is empty, succeed in silence.
expect() {
    message=$1 mode=$2 order=$3
    shift 3
    # shellcheck disable=SC2086 # a list of settings
    output=$(env $settings EMULATOR_ORDER="$order" timeout 60 "$BUILD/emulator-$mode/selftest/core" "$@" 2>&1)
    status=$?
    if [ -z "$message" ]; then
        [ $status -eq 0 ] && [ -z "$output" ]
    else
        [ $status -ne 0 ] && printf '%s\n' "$output" | grep -q -e "$message"
    fi && passed=$((passed + 1)) && return
    failed=$((failed + 1))
    printf 'FAILED %s (%s, %s): wanted "%s", got status %d\n%s\n' "$*" "$mode" "$order" "$message" $status "$output"
}

# correct CASE [SETTINGS]: it passes in every mode and order. The lines that follow are about its twin with the bug.
correct() {
    name=$1 settings=$2
    for each_mode in plain sanitize race; do
        for each_order in forward reverse shuffle; do expect "" $each_mode $each_order "$name"; done
    done
}
caught() { expect "$3" "$1" "$2" "$name" bug; }
missed() { expect "" "$1" "$2" "$name" bug; }

correct barrier
missed plain forward
caught plain reverse "wrong result"
caught plain shuffle "wrong result"
caught race forward "race on shared memory.*a read follows a write by thread 0 of this block"
correct warp_barrier
caught plain reverse "wrong result"
caught race forward "race on shared memory.*a read follows a write"
correct half_warp_barrier
caught race forward "race on shared memory"
correct write_after_read
missed plain forward
caught race forward "race on shared memory.*a write follows a read"
correct between_blocks
missed plain shuffle
caught race forward "race on global memory.*of another block"
correct neighbouring_bytes
caught race forward "race on global memory.*a write follows a write by thread 0 of this block"

correct lane_returned
caught plain forward "__shfl_xor_sync with mask 0xffffffff is not reached by lane 5, which has returned"
correct lane_at_barrier
caught plain forward "not reached by lane 5, which is at __syncthreads"
correct lane_in_other_call
caught plain forward "not reached by lane 5, which is at __ballot_sync"
correct different_barriers
caught plain forward "threads are at different __syncthreads"

correct global_overrun
caught sanitize forward "AddressSanitizer: use-after-poison"
correct static_overrun
caught sanitize forward "AddressSanitizer: global-buffer-overflow"
correct dynamic_overrun
caught sanitize forward "AddressSanitizer: \(use-after-poison\|unknown-crash\)"
correct misaligned
caught sanitize forward "misaligned address.*requires 16 byte alignment"
correct starts_as_nan
correct large_memory_starts_as_nan
correct too_much_shared
caught plain forward "40960 static and 8193 dynamic bytes are too much shared memory"

correct box_wait EMULATOR_CAPABILITY=90
caught plain forward "wrong result"
correct wgmma_wait EMULATOR_CAPABILITY=90
caught plain forward "wrong result"
correct expected_bytes EMULATOR_CAPABILITY=90
caught plain forward "deadlock: 128 threads wait at a barrier in shared memory"
correct wgmma_overrun EMULATOR_CAPABILITY=90
caught plain forward "wgmma: 16 bytes at .* are outside shared memory"
correct box_alignment EMULATOR_CAPABILITY=90
caught plain forward "a box of 8192 bytes at .* is misaligned"

correct copy_wait
caught plain forward "wrong result"
correct copy_late_wait
caught plain forward "wrong result"
caught race forward "race on shared memory"
correct copy_source_overrun
caught plain forward "cp.async: 16 bytes at .* are outside device memory"
caught sanitize forward "cp.async: 16 bytes at .* are outside device memory"
correct copy_target_overrun
caught sanitize forward "cp.async: 16 bytes at .* are outside shared memory"

correct shuffles
correct product
caught plain forward "wrong result"
caught race forward "race on shared memory"
correct ldmatrix_overrun
caught sanitize forward "ldmatrix: 16 bytes at .* are outside shared memory"
correct ldmatrix_misaligned
caught plain forward "ldmatrix: the shared address .* is not aligned"

correct host_access
for each_mode in plain sanitize race; do caught $each_mode forward "the host accessed memory of device 0"; done
correct host_pointer
caught plain forward "points to pageable host memory"
correct copy_overrun
caught plain forward "target of a copy: 17 bytes"
correct other_device EMULATOR_DEVICES=2
caught plain forward "memory of another device"
correct out_of_memory EMULATOR_MEMORY=1000000
correct memory_leak
caught plain forward "leaked 1 device allocations, the first of 12 bytes"
correct stream_leak
caught plain forward "leaked 1 streams"
correct event_leak
caught plain forward "leaked 1 events"

correct event_wait
caught plain forward "wrong result"
correct early_overwrite
caught plain reverse "wrong result"
correct default_stream
caught plain forward "wrong result"
correct pinned_source
caught plain forward "wrong result"
correct events
correct query_does_not_block EMULATOR_TIMEOUT=1
correct joint_work EMULATOR_DEVICES=2
settings="$settings EMULATOR_TIMEOUT=1"
caught plain forward "deadlock: .* device 0 waits in a meeting"

correct launch_limits
correct no_driver EMULATOR_DEVICES=0
correct devices "EMULATOR_DEVICES=3 EMULATOR_CAPABILITY=75"
correct failing_call
correct ranges
caught plain forward "nvtxRangePop without a push"
expect "EMULATOR_ORDER is 'sideways'" plain sideways devices

echo "$passed passed, $failed failed"
[ $failed -eq 0 ]
