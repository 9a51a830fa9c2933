/* The full trainer, on trainkit's public API.
 *
 * main settles the options (options.c) and the model (model.c), and rehearses a step on shapes alone to find mistakes
 * early (plan.c). Each rank then goes through run.c. */
#define _POSIX_C_SOURCE 200809L
#include "layout.h"
#include "model.h"
#include "plan.h"
#include "planner.h"
#include "report.h"
#include "run.h"
#include "settings.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SECONDS_TO_STOP = 5 };

/* What the ranks of this process share. */
typedef struct job {
    const options *o;
    tk_gpt_desc gpt;
    atomic_bool reported;
    atomic_int stopped_by;
} job;

/* What an alarm that ends the process says. */
static const char *volatile last_words = "";

static void give_up(int signal_number) {
    const ssize_t written = write(STDERR_FILENO, last_words, strlen(last_words));
    (void)signal_number;
    (void)written;
    _exit(1);
}

static void give_up_after(double seconds, const char *words) {
    last_words = words;
    if (signal(SIGALRM, give_up) != SIG_ERR) alarm((unsigned)seconds + SECONDS_TO_STOP);
}

/* Prints the first error of this process. A rank that is stuck must not then keep the process alive. */
static void conclude(job *j, tk_context *tk) {
    if ((fflush(stdout) != 0 || ferror(stdout)) && !j->stopped_by) tk_fail(tk, "cannot write to standard output");
    if (tk_ok(tk) || atomic_exchange(&j->reported, true)) return;
    report_error(j->o, tk);
    if (j->o->world.size > 1) give_up_after(0, "");
}

static void run_rank(tk_context *tk, void *user) {
    job *j = user;
    if (!j->o->threaded) alarm(0);
    if (tk_world_of(tk).rank > 0) mute_notices();
    check_same_flags(j->o, tk);
    j->stopped_by = train(j->o, tk, j->gpt);
    conclude(j, tk);
}

int main(int argc, char **argv) {
    options *o = read_options(argc, argv);
    job j = {.o = o};
    /* With this NCCL orders the groups' exchanges itself, and lets them overlap. Otherwise they run one at a time. */
    if (o->backend) setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
    tk_context *planner = tk_open((tk_context_desc){.backend = tk_shapes_only(), .ranks.count = 1});
    j.gpt = model_of(j.o, planner);
    o->longest_sample = stream_window(o, &j.gpt);
    if (o->save_final_model && tk_ok(planner)) o->export_problem = export_problem_of(j.gpt);
    if (j.o->dry_run && j.o->world.rank == 0) {
        print_plan(j.o, planner, j.gpt);
    } else { /* this finds the errors that need no device and no other rank */
        make_plan(j.o, planner, j.gpt, 0);
    }
    if (j.o->dry_run && j.o->print_config && j.o->world.rank == 0 && tk_ok(planner)) print_flags(stderr, j.o);
    conclude(&j, planner);
    int status = tk_close(planner);
    if (!status && j.o->world.size > 1 && !j.o->threaded) /* MPI_Init has no timeout of its own */
        give_up_after(j.o->distributed_timeout, "error: timed out while the ranks met (see --distributed_timeout)\n");
    if (!status && !j.o->dry_run) status = tk_run_ranks(context_of(j.o), run_rank, &j);
    if (status && !j.reported) print_error("the run ended with an error on another rank, or while its ranks parted");
    if (status || !j.stopped_by) return status;
    return 128 + j.stopped_by; /* as a shell reports a signal */
}
