/* Narrowing a call of attention to one of its sequences. See ragged.h. */
#include "cpu/ragged.h"

static tki_attention_args tki_call_for_sequence(const tki_attention_args *all, int64_t index) {
    const tki_sequence sequence = all->sequences[index];
    tki_attention_args call = *all;
    call.sequences = NULL;
    call.samples = 1;
    call.length = sequence.length;
    call.window = tki_min(all->window, sequence.length);
    call.dropout.first_sample += sequence.sample;
    call.dropout.first_row += sequence.index;
    tki_view *const views[] = {&call.q, &call.k, &call.v, &call.y, &call.dy, &call.dq, &call.dk, &call.dv};
    for (int i = 0; i < TKI_COUNT(views); i++) *views[i] = tki_view_at(*views[i], sequence.row, 0);
    call.log_sums += sequence.row * all->heads;
    if (call.workspace) call.workspace += 2 * all->kv_heads * tki_half_workspace_for(all, sequence.row, index);
    return call;
}

void tki_cpu_ragged_task(const void *job_pointer, int64_t task, int thread) {
    const tki_job *job = (const tki_job *)job_pointer;
    const tki_ragged_job *ragged = (const tki_ragged_job *)job->args;
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t heads = job->rows / ragged->args->samples;
    if (part.column >= ragged->args->sequences[part.row / heads].length) return;
    const tki_attention_args call = tki_call_for_sequence(ragged->args, part.row / heads);

    tki_job alone = *job;
    alone.args = &call;
    alone.rows = heads;
    alone.columns = call.length;
    alone.threads = INT64_MAX; /* more than the workspace has parts, so that each head uses its own part */
    const int64_t blocks = tki_ceil_div(call.length, job->task_columns);
    ragged->regular(&alone, part.row % heads * blocks + part.column / job->task_columns, thread);
}
