# What the tests of all launchers share. The checks and the variables are those of tests/programs/run.sh.
# shellcheck shell=sh disable=SC2154

on=$root/tests/launchers/on.sh
STEPS=5

# These follow a command's own flags. They make the manual's model tiny, and leave its layout alone.
TINY="--num_layers 2 --hidden_width 32 --num_heads 4 --max_context_width 16 --train_batch_size 1 --global_batch_size 8 \
    --max_steps $STEPS --resid_pdrop 0.1 --attn_pdrop 0.1 --precision fp32 --threads 1 --logging_freq 1 \
    --distributed_timeout 100 --metrics_file metrics"

# ---- Setting up ----

# stand_in PATH BODY
stand_in() {
    printf '#!/bin/sh\n%s\n' "$2" >"$1"
    chmod +x "$1"
}

# Ends whatever a test has left running on its hosts.
clear_hosts() {
    for host in solo a b; do
        ip netns pids $host | xargs -r kill -KILL 2>/dev/null || :
    done
}

# use_trainer MPI DEVICE: makes build/train the trainer that has that MPI (none, openmpi or mpich), on the CPU or on
# the GPUs of gpus.c. It loads the library that a file named `preload` holds.
use_trainer() {
    [ "${HAS_HOSTS:-}" ] || skip "run it as root on Linux, with iproute2 installed and the right to make namespaces"
    case $1 in
    openmpi) [ -x "$build/launchers/train-$1" ] || skip "install Open MPI (libopenmpi-dev and openmpi-bin on Debian)" ;;
    mpich) [ -x "$build/launchers/train-$1" ] || skip "install MPICH (libmpich-dev and mpich on Debian)" ;;
    esac
    trap clear_hosts EXIT
    mkdir -p bin build data
    cp "$work/text" data/a.txt
    PATH=$PWD/bin:$PATH
    ln -sf "$root/tests/launchers/ssh.sh" bin/ssh
    stand_in build/train "[ ! -e preload ] || export LD_PRELOAD='$PWD/preload'
        exec '$build/launchers/train-$1' \"\$@\" $TINY --device $2"

    # There are more ranks than cores, and the hosts' shared memory is not to carry what their network should.
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 \
        OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp \
        OMPI_MCA_btl_vader_single_copy_mechanism=none UCX_TLS=self,tcp
}

# use_mpirun MPI: makes mpirun that MPI's, whichever the machine prefers.
use_mpirun() {
    command -v "mpirun.$1" >/dev/null || skip "install mpirun.$1 (openmpi-bin or mpich on Debian)"
    stand_in bin/mpirun "exec mpirun.$1 \"\$@\""
    export HYDRA_LAUNCHER_EXEC="$PWD/bin/ssh"
}

use_torchrun() {
    stand_in bin/its_python "XDG_CACHE_HOME='$USER_CACHE' exec '$PYTHON' \"\$@\""
    its_python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null ||
        skip "install PyTorch, or set PYTHON to one that has it"
    stand_in bin/torchrun 'exec its_python -m torch.distributed.run "$@"'
}

# preload SOURCE: the ranks load that library, until the file `preload` is removed.
preload() {
    # shellcheck disable=SC2086 # CC may hold flags
    run 0 ${CC:-cc} -shared -fPIC "$root/$1" -o preload -ldl
}

# ---- The manual's commands ----

# cluster_line PATTERN: the command in docs/choosing-a-layout.md that matches, on one line.
cluster_line() {
    sed -e ':more' -e '/\\$/ { N; s/\\\n *//; b more' -e '}' "$root/docs/choosing-a-layout.md" | grep -e "$1" >found || :
    [ "$(wc -l <found)" -eq 1 ] || fail "not one command in the manual matches $1" >&2
    cat found
}

# Exports the FLAGS that those commands use.
use_cluster_flags() {
    assignment=$(cluster_line '^FLAGS=')
    eval "export $assignment"
}

# table_line PATTERN: the command in the table of docs/parallelism.md that matches, with flags in place of its dots.
table_line() {
    grep '^| .*build/train' "$root/docs/parallelism.md" | tr '`' '\n' | grep -e "$1" >found || :
    [ "$(wc -l <found)" -eq 1 ] || fail "not one command in the manual matches $1" >&2
    sed 's/\.\.\./--training_dir data --zero_stage 1 --checkpoint_dir saves --resume_from_checkpoint auto/' found
}

# ---- Running ----

# start HOST LINE: starts a shell command in the background, and sets $launcher to its process.
start() {
    last_command=$2
    "$on" "$1" sh -c "exec env $2" >>log 2>&1 </dev/null &
    launcher=$!
}

logs() { cat ./*log 2>/dev/null | tail -n 12; }

# wait_until COMMAND...: for at most two minutes.
wait_until() {
    deadline=$(($(date +%s) + 120))
    until "$@"; do
        [ "$(date +%s)" -lt $deadline ] || fail "timed out before: $*" "$(logs)"
        sleep 0.1
    done
}

has_ended() { ! kill -0 "$1" 2>/dev/null; }

# finish PROCESS: waits for a launcher's end, and sets $status.
finish() {
    wait_until has_ended "$1"
    status=0
    wait "$1" || status=$?
}

succeeds() {
    finish "$1"
    [ "$status" -eq 0 ] || fail "exit status $status: $last_command" "$(logs)"
}

is_held_or_over() { [ -e held ] || has_ended "$launcher"; }

# Waits until a run that was started with a file named `hold` stands still, a few steps in. See hold.c.
wait_for_hold() {
    wait_until is_held_or_over
    [ -e held ] || fail "it ended too early: $last_command" "$(logs)"
    rm held
}

# ---- Checks ----

# was_stopped_by SIGNAL: the run has saved its latest step, which is not its last.
was_stopped_by() {
    stopped_at=$(pick "$(field step)" 0)
    holds "$stopped_at < $STEPS"
    [ -e "saves/step-$stopped_at/manifest.json" ] || fail "step $stopped_at was not saved: $last_command" "$(logs)"
    cat ./*log >all
    has all "stopped by $1 after step $stopped_at"
}

numbers() { echo "$(field loss "$1") $(field grad_norm "$1")"; }

# gave_the_numbers_of_one_process TEXT: each step was trained once, by ranks whose log has that text.
gave_the_numbers_of_one_process() {
    cat ./*log >all
    has all "$1"
    same "$(field step)" "$(seq -s ' ' $STEPS)"
    # shellcheck disable=SC2086 # a list of flags
    [ -e alone ] || "$build/launchers/train-none" $TINY --training_dir data --device cpu --metrics_file alone >out 2>&1
    near "$(numbers metrics)" "$(numbers alone)" 1e-5
}

# trains HOST LINE TEXT: the command trains from the start to the end.
trains() {
    rm -rf saves metrics log
    start "$1" "$2"
    succeeds "$launcher"
    gave_the_numbers_of_one_process "$3"
}

# survives SIGNAL HOST LINE TEXT: the launcher gets that signal while it trains, and the same command then goes on.
survives() {
    : >hold
    start "$2" "$3"
    wait_for_hold
    kill "-$1" "$launcher"
    finish "$launcher"
    was_stopped_by "SIG$1"
    resumes "$2" "$3" "$4"
}

# resumes HOST LINE TEXT
resumes() {
    rm -f preload
    start "$1" "$2"
    succeeds "$launcher"
    gave_the_numbers_of_one_process "$3"
}

# Saves take three seconds, so a launcher that does not wait for one loses it.
use_slow_saves() { preload tests/programs/slow_save.c; }
