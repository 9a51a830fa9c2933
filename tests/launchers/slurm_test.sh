# Slurm: a cluster of one node on its loopback, and one of two nodes. Each test starts daemons of its own.
# shellcheck source=tests/launchers/common.sh
. "$root/tests/launchers/common.sh"

# write_slurm_conf CONTROLLER NODES. Each node claims 8 cores and 8 GPUs.
write_slurm_conf() {
    cat >"$slurm/slurm.conf" <<-END
		ClusterName=test
		SlurmctldHost=$1
		SlurmUser=root
		AuthInfo=socket=$slurm/munge
		CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
		StateSaveLocation=$slurm/state
		SlurmdSpoolDir=$slurm/spool-%n
		SlurmctldPidFile=$slurm/controller.pid
		SlurmdPidFile=$slurm/%n.pid
		TmpFS=$slurm
		MailProg=/bin/true
		ProctrackType=proctrack/linuxproc
		TaskPlugin=task/none
		SelectType=select/cons_tres
		SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
		SlurmdParameters=config_overrides
		MessageTimeout=60
		GresTypes=gpu
		NodeName=$2 CPUs=8 Gres=gpu:8
		PartitionName=all Nodes=ALL Default=YES MaxTime=60
	END
    # Slurm wants a device for each GPU. These have the numbers of /dev/null.
    for gpu in 0 1 2 3 4 5 6 7; do mknod "$slurm/gpu$gpu" c 1 3; done
    echo "Name=gpu File=$slurm/gpu[0-7]" >"$slurm/gres.conf"
    # The hosts have no cgroups. Nothing here uses this plugin, which unlike the default does not look for them.
    echo CgroupPlugin=cgroup/v1 >"$slurm/cgroup.conf"
}

# start_daemon HOST COMMAND...
start_daemon() { "$on" "$@" 2>err || fail "$2 did not start" "$(tail -n 5 err "$slurm"/*.log)"; }

are_nodes_idle() { [ "$("$on" "$controller" sinfo --noheader --format %t 2>/dev/null)" = idle ]; }

# use_slurm NODE...: the first one is the controller too.
use_slurm() {
    for program in munged slurmctld slurmd srun; do
        command -v $program >/dev/null || skip "install Slurm (slurmctld, slurmd, slurm-client and munge on Debian)"
    done
    controller=$1
    slurm=$(mktemp -d) # The path of a socket has to be short.
    mkdir "$slurm/state"
    write_slurm_conf "$controller" "$(echo "$@" | tr ' ' ,)"
    export SLURM_CONF="$slurm/slurm.conf"

    (umask 077 && head -c 128 /dev/urandom >"$slurm/key")
    start_daemon "$controller" munged --force --key-file "$slurm/key" --socket "$slurm/munge" \
        --pid-file "$slurm/munge.pid" --seed-file "$slurm/seed" --log-file "$slurm/munged.log"
    start_daemon "$controller" slurmctld -L "$slurm/slurmctld.log"
    for node; do start_daemon "$node" slurmd -N "$node" -L "$slurm/$node.log"; done
    wait_until are_nodes_idle
}

only_job() { "$on" "$controller" squeue --noheader --format %i --states running; }

# survives_command SIGNAL LINE TEXT COMMAND...: that command, with the job's number after it, stops the run by the signal.
survives_command() {
    signal=$1 line=$2 text=$3
    shift 3
    : >hold
    start "$controller" "$line"
    wait_for_hold
    "$on" "$controller" "$@" "$(only_job)"
    finish "$launcher"
    was_stopped_by "$signal"
    resumes "$controller" "$line" "$text"
}

test_srun_with_pmix_on_one_node() {
    use_trainer openmpi cpu
    use_slurm solo
    export SLURM_NTASKS=4 OMPI_MCA_btl=self,vader
    survives_command SIGUSR1 "$(table_line '^srun --mpi=pmix')" "4 ranks over MPI" scancel --signal USR1
}

test_srun_with_pmi2_on_one_node() {
    use_trainer mpich cpu
    use_slurm solo
    export SLURM_NTASKS=4
    survives_command SIGTERM "$(table_line '^srun --mpi=pmi2')" "4 ranks over MPI" scancel
}

# The cluster's default is a PMI that the trainer's MPI does not speak, or none.
test_srun_starts_gpus_whatever_its_pmi() {
    use_trainer openmpi cuda
    use_slurm solo
    line=$(table_line '^srun build')
    trains solo "SLURM_NTASKS=4 SLURM_MPI_TYPE=none $line" "4 ranks over NCCL"
    trains solo "SLURM_NTASKS=4 SLURM_MPI_TYPE=pmi2 $line" "4 ranks over NCCL"
    use_trainer mpich cuda
    trains solo "SLURM_NTASKS=4 SLURM_MPI_TYPE=pmix $line" "4 ranks over NCCL"
}

test_srun_with_the_right_pmi_needs_no_folder() {
    use_trainer openmpi cuda
    use_slurm solo
    : >.trainkit # No folder can have this name now.
    trains solo "SLURM_NTASKS=4 OMPI_MCA_btl=self,vader $(table_line '^srun --mpi=pmix')" "4 ranks over NCCL"
    use_trainer mpich cuda
    trains solo "SLURM_NTASKS=4 $(table_line '^srun --mpi=pmi2')" "4 ranks over NCCL"
}

# The job's limit is cut to less than the line's warning time. Slurm looks at the limits twice a minute.
test_srun_on_two_nodes_warns_of_its_time_limit() {
    use_trainer openmpi cuda
    use_slurm a b
    use_cluster_flags
    use_slow_saves
    survives_command SIGTERM "$(cluster_line '^srun')" "16 ranks over NCCL" scontrol update TimeLimit=4 JobId
}

# mpirun starts the first node's ranks itself, and the second's in a step of the job.
test_mpirun_in_a_job_of_two_nodes() {
    use_trainer none cuda
    use_slurm a b
    for mpi in openmpi mpich; do
        use_mpirun $mpi
        unset HYDRA_LAUNCHER_EXEC
        trains a "salloc --nodes 2 --ntasks-per-node 2 $(table_line '^mpirun')" "4 ranks over NCCL"
    done
}

test_a_batch_script_passes_a_signal_to_its_mpirun() {
    use_trainer openmpi cpu
    use_mpirun openmpi
    use_slurm a b
    use_slow_saves
    stand_in job.sh "exec $(table_line '^mpirun')"
    # sbatch's own --wait looks at the job too seldom.
    # shellcheck disable=SC2016 # the script expands it
    stand_in bin/submit 'sbatch --nodes 2 --ntasks-per-node 2 --output job.log --open-mode append job.sh || exit
        while [ "$(squeue --noheader)" ]; do sleep 0.2; done'
    survives_command SIGUSR1 submit "4 ranks over MPI" scancel --batch --signal USR1
}

# With one rank on each node, torchrun's ranks inherit a PMI of the right size, but not its connection.
test_torchrun_in_a_job_of_two_nodes() {
    use_trainer mpich cuda
    use_torchrun
    use_slurm a b
    trains a "srun --mpi=pmi2 --nodes 2 torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint a --no-python \
        build/train --training_dir data" "2 ranks over NCCL"
}
