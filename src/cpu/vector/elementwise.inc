/* Activations, the epilogue, and the kernels that are little more than an epilogue. */

#define tkv_sigmoid TKV(sigmoid)
TKV_INLINE tkv_float tkv_sigmoid(tkv_float x) { return 1.0F / (1.0F + tkv_exp(-tkv_max(tkv_all(-80.0F), x))); }

/* The normal distribution function, and through `density` its slope. */
TKV_INLINE tkv_float TKV(normal_below)(tkv_float z, tkv_float *density) {
    const tkv_float t = 1.0F / tkv_fma(tkv_max(-z, z), tkv_all(TKI_TAIL_STEP), tkv_all(1));
    *density = tkv_exp(-0.5F * z * z) * TKI_DENSITY_AT_0;
    const tkv_float tail = *density * TKI_TAIL_RATIO(t);
    return tkv_select(z < 0.0F, tail, 1.0F - tail);
}

/* v = activation(v) */
TKV_FUNCTION void TKV(activate)(float *v, int64_t count, tk_activation activation) {
    const tkv_float a = tkv_all(tki_sigmoid_a(activation)), b = tkv_all(tki_sigmoid_b(activation));
    for (int64_t i = 0; i < count; i += TKV_LANES) {
        tkv_float z = tkv_load(v + i), density;
        if (activation == TK_RELU || activation == TK_RELU2) {
            z = tkv_max(tkv_all(0), z);
            tkv_store(v + i, activation == TK_RELU ? z : z * z);
        } else if (activation == TK_GELU) {
            tkv_store(v + i, z * TKV(normal_below)(z, &density));
        } else {
            tkv_store(v + i, z * tkv_sigmoid(z * tkv_fma(z * z, b, a)));
        }
    }
}

/* v *= activation'(z) */
TKV_FUNCTION void TKV(activate_backward)(float *v, int64_t count, tk_activation activation, tki_view z_row) {
    const tkv_float a = tkv_all(tki_sigmoid_a(activation)), b = tkv_all(tki_sigmoid_b(activation));
    for (int64_t i = 0; i < count; i += TKV_LANES) {
        tkv_float z = tkv_get(z_row, i, count), slope;
        if (activation == TK_RELU || activation == TK_RELU2) {
            slope = tkv_select(z > 0.0F, activation == TK_RELU ? tkv_all(1) : z + z, tkv_all(0));
        } else if (activation == TK_GELU) {
            const tkv_float below = TKV(normal_below)(z, &slope);
            slope = tkv_fma(z, slope, below);
        } else {
            tkv_float gate = tkv_sigmoid(z * tkv_fma(z * z, b, a));
            slope = tkv_fma(gate * (1.0F - gate), z * tkv_fma(z * z, 3.0F * b, a), gate);
        }
        tkv_store(v + i, tkv_load(v + i) * slope);
    }
}

TKV_FUNCTION void TKV(add_elements)(float *v, int64_t count, const void *row, tk_type type) {
    int64_t i = 0;
    for (; type == TK_F32 && i + TKV_LANES <= count; i += TKV_LANES)
        tkv_store(v + i, tkv_load(v + i) + tkv_widen(TK_F32, row, i));
    for (; i < count; i += TKV_LANES)
        tkv_store(v + i, tkv_load(v + i) + tkv_get(tki_view_of((void *)row, type, 0), i, count));
}

/* v += row */
#define tkv_add_row TKV(add_row)
TKV_INLINE void tkv_add_row(float *v, int64_t count, tki_view row) { TKV(add_elements)(v, count, row.data, row.type); }

/* Takes v, the `count` results from [row, column] on, through the epilogue in place, and writes them out. */
#define tkv_finish TKV(finish)
TKV_FUNCTION void tkv_finish(const tki_epilogue *then, float *v, int64_t row, int64_t column, int64_t count) {
    if (then->bias.data) tkv_add_row(v, count, tki_view_at(then->bias, 0, column));
    if (then->keep_z.data) tkv_emit(tki_view_at(then->keep_z, row, column), v, count);
    if (then->activation && then->slope_at.data) {
        TKV(activate_backward)(v, count, then->activation, tki_view_at(then->slope_at, row, column));
    } else if (then->activation) {
        TKV(activate)(v, count, then->activation);
    }
    if (then->dropout.threshold) {
        const tki_dropout dropout = then->dropout;
        uint64_t key = tki_dropout_row_key(&dropout, row);
        tkv_bits key_high = (tkv_bits)tkv_all(0) + (uint32_t)(key >> 32);
        for (int64_t i = 0; i < count; i += TKV_LANES) {
            tkv_bits index = (tkv_bits)tkv_count_from(column + i) + (uint32_t)key;
            tkv_store(v + i, tkv_load(v + i) * tkv_dropout(index, key_high, dropout.threshold, dropout.scale));
        }
    }
    if (then->residual.data) tkv_add_row(v, count, tki_view_at(then->residual, row, column));
    if (then->out.data) tkv_emit(tki_view_at(then->out, row, column), v, count);
}

/* A task is a piece of the rows, and at most TKI_SCRATCH / 2 columns. */
TKV_FUNCTION void TKV(map)(const void *job, int64_t task, int thread) {
    const tki_map_args *args = (const tki_map_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t padded = tki_round_up(part.columns, TKV_LANES);
    const float scale = args->scale;
    float *v = tki_job_scratch(job, thread), *sums = v + padded;
    if (args->column_sums.data) memset(sums, 0, (size_t)padded * sizeof *sums);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        tki_view x = tki_view_at(args->x, r, part.column);
        tkv_unpack(v, 0, x, 1, x.data ? part.columns : 0, padded);
        for (int64_t i = 0; x.data && scale != 1 && i < padded; i += TKV_LANES)
            tkv_store(v + i, scale * tkv_load(v + i));
        tkv_finish(&args->then, v, r, part.column, part.columns);
        if (args->column_sums.data) tkv_add_row(sums, padded, tki_view_of(v, TK_F32, 0));
    }
    if (!args->column_sums.data) return;
    int64_t piece = part.row / ((const tki_job *)job)->task_rows;
    memcpy(args->workspace + piece * args->columns + part.column, sums, (size_t)part.columns * sizeof *sums);
}

TKV_FUNCTION void TKV(sum_pieces)(const void *job, int64_t task, int thread) {
    const tki_sum_pieces_args *args = (const tki_sum_pieces_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const tki_view pieces = tki_view_of((void *)args->pieces, TK_F32, args->stride);
    float *sums = tki_job_scratch(job, thread);
    tkv_unpack(sums, 0, tki_view_at(pieces, 0, part.column), 1, part.columns, 0);
    for (int64_t p = 1; p < args->count; p++) tkv_add_row(sums, part.columns, tki_view_at(pieces, p, part.column));
    tkv_emit(tki_view_at(args->out, 0, part.column), sums, part.columns);
}

TKV_FUNCTION void TKV(embed)(const void *job, int64_t task, int thread) {
    const tki_embed_args *args = (const tki_embed_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *v = tki_job_scratch(job, thread);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const int64_t id = tki_look_up(&args->lookup, r);
        if (id >= 0) tkv_unpack(v, 0, tki_view_at(args->table, id, part.column), 1, part.columns, 0);
        if (id < 0) memset(v, 0, (size_t)tki_round_up(part.columns, TKV_LANES) * sizeof *v);
        tkv_finish(&args->then, v, r, part.column, part.columns);
    }
}

/* A task is some columns of every row, so that no two threads add to one element. */
TKV_FUNCTION void TKV(embed_backward)(const void *job, int64_t task, int thread) {
    const tki_embed_args *args = (const tki_embed_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *v = tki_job_scratch(job, thread);
    tki_view dtable = args->dtable;
    dtable.accumulate = true;
    for (int64_t r = 0; r < args->rows; r++) {
        const int64_t id = tki_look_up(&args->lookup, r);
        if (id < 0) continue;
        tkv_unpack(v, 0, tki_view_at(args->dy, r, part.column), 1, part.columns, 0);
        tkv_emit(tki_view_at(dtable, id, part.column), v, part.columns);
    }
}
