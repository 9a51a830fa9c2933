# The mpirun of Open MPI and of MPICH, on one host and on two.
# shellcheck source=tests/launchers/common.sh
. "$root/tests/launchers/common.sh"

# The bytes that host b has received from host a.
bytes_between_hosts() { "$on" b cat /sys/class/net/eth0/statistics/rx_bytes; }

test_open_mpi_on_one_host() {
    use_trainer openmpi cpu
    use_mpirun openmpi
    export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl=self,vader
    survives USR1 solo "$(table_line '^mpirun')" "4 ranks over MPI"
}

test_mpich_on_one_host() {
    use_trainer mpich cpu
    use_mpirun mpich
    survives USR1 solo "$(table_line '^mpirun')" "4 ranks over MPI"
}

has_saved_or_ended() { grep -qs 'stopped by' train.log || has_ended "$launcher"; }

# preempt_open_mpi SIGNAL LINE: once the ranks have ended, this mpirun stays for twice its odls_base_sigkill_timeout.
# So it is killed after the save, as a scheduler would kill it.
preempt_open_mpi() {
    : >hold
    start a "$2"
    wait_for_hold
    kill "-$1" "$launcher"
    wait_until has_saved_or_ended
    clear_hosts
    finish "$launcher"
    was_stopped_by "SIG$1"
}

test_open_mpi_on_two_hosts() {
    use_trainer openmpi cpu
    use_mpirun openmpi
    use_cluster_flags
    use_slow_saves
    line=$(cluster_line '^mpirun .*--mca')
    preempt_open_mpi USR1 "$line"
    before=$(bytes_between_hosts)
    resumes a "$line" "16 ranks over MPI"
    holds "$(bytes_between_hosts) - $before > 100000"
}

test_open_mpi_on_two_hosts_with_gpus() {
    use_trainer openmpi cuda
    use_mpirun openmpi
    use_cluster_flags
    line=$(cluster_line '^mpirun .*--mca')
    # SIGTERM is passed on only after the whole of this time.
    preempt_open_mpi TERM "$(echo "$line" | sed 's/timeout 60/timeout 6/')"
    resumes a "$line" "16 ranks over NCCL"
}

test_mpich_on_two_hosts() {
    use_trainer mpich cpu
    use_mpirun mpich
    use_cluster_flags
    use_slow_saves
    survives TERM a "$(cluster_line '^mpirun .*-ppn')" "16 ranks over MPI"
}

test_the_mpirun_of_another_mpi_is_an_error() {
    use_trainer mpich cpu
    use_mpirun openmpi
    start a "$(table_line '^mpirun')"
    finish "$launcher"
    has log "mpirun started 4 ranks, but MPI finds 1"

    rm log
    use_trainer openmpi cpu
    use_mpirun mpich
    start a "$(table_line '^mpirun')"
    finish "$launcher"
    has log "mpirun started 4 ranks, but MPI finds 1"
}
