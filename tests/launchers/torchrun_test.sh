# torchrun, and scripts that set its variables. These ranks meet through a folder.
# shellcheck source=tests/launchers/common.sh
. "$root/tests/launchers/common.sh"

test_torchrun_on_one_host() {
    use_trainer openmpi cuda
    use_torchrun
    survives TERM solo "$(table_line '^torchrun')" "8 ranks over NCCL"
}

# Sets $first and $launcher to the torchrun of each host.
start_on_both_hosts() {
    line=$(cluster_line ' torchrun --nnodes')
    start a "$line"
    first=$launcher
    start b "$(echo "$line" | sed 's/--node-rank 0/--node-rank 1/')"
}

test_torchrun_on_two_hosts() {
    use_trainer none cuda
    use_torchrun
    use_cluster_flags
    use_slow_saves
    : >hold
    start_on_both_hosts
    wait_for_hold
    kill -TERM "$first" "$launcher"
    finish "$first"
    finish "$launcher"
    was_stopped_by SIGTERM

    rm preload
    start_on_both_hosts
    succeeds "$first"
    succeeds "$launcher"
    gave_the_numbers_of_one_process "16 ranks over NCCL"
}

# A launcher of four ranks that sets no LOCAL_WORLD_SIZE.
use_own_launcher() {
    # shellcheck disable=SC2016 # the script expands them
    stand_in bin/launch 'for rank in 0 1 2 3; do
            RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=4 "$@" &
            ranks="$ranks $!"
        done
        for rank in $ranks; do wait $rank || exit; done'
}

test_a_script_that_sets_only_some_variables() {
    use_trainer none cuda
    use_own_launcher
    trains solo "launch build/train --training_dir data" "4 ranks over NCCL"
}

test_a_folder_with_the_caches_of_nfs() {
    use_trainer none cuda
    use_own_launcher
    preload tests/launchers/nfs_cache.c
    trains solo "LOCAL_WORLD_SIZE=4 launch build/train --training_dir data" "4 ranks over NCCL"
}
