/* The passes over gradients and weights. A task is a run of elements. */

/* Leaves the totals of this run in the job's results. */
TKV_FUNCTION void TKV(measure)(const void *job, int64_t task, int thread) {
    const tki_measure_args *args = (const tki_measure_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float widened[4096]; /* as many as have their squares summed in fp32 */
    tki_totals totals = TK_ZERO;
    (void)thread;
    for (int64_t start = 0; start < part.columns; start += TKI_COUNT(widened)) {
        const int64_t count = tki_min(TKI_COUNT(widened), part.columns - start);
        const float *x = (const float *)tki_view_at(args->x, 0, part.column + start).data;
        if (args->x.type != TK_F32) tki_widen(widened, x, args->x.type, count), x = widened;
        tkv_float squares = tkv_all(0);
        tkv_int largest = (tkv_int)tkv_all(0), nonzero = largest;
        for (int64_t i = 0; i < count; i += TKV_LANES) {
            tkv_float value = tkv_get(tki_view_of((void *)x, TK_F32, 0), i, count);
            tkv_int size = (tkv_int)value & 0x7FFFFFFF;
            squares = tkv_fma(value, value, squares);
            largest = (tkv_int)tkv_select(size > largest, (tkv_float)size, (tkv_float)largest);
            nonzero -= size != 0;
        }
        int64_t top = 0;
        totals.zeros += count;
        for (int lane = 0; lane < TKV_LANES; lane++) top = tki_max(top, largest[lane]), totals.zeros -= nonzero[lane];
        totals.largest = (uint32_t)tki_max(totals.largest, top);
        if (top == 0) continue;
        if (args->power == 2 && top > tki_bits_of(1e-15F) && top < tki_bits_of(1e15F)) {
            totals.sum += (double)tkv_total(squares) / (args->unit * args->unit);
        } else if (args->power == 0) {
            for (int64_t i = 0; i < count; i++) totals.sum += x[i];
        } else {
            for (int64_t i = 0; i < count; i++) totals.sum += pow(fabs((double)x[i]) / args->unit, args->power);
        }
    }
    ((tki_totals *)((const tki_job *)job)->results)[task] = totals;
}

TKV_INLINE tkv_float TKV(get_master)(tki_weights weights, int64_t i, int64_t count) {
    if (weights.type != TK_BF16)
        return tkv_get(tki_view_of(weights.master ? weights.master : weights.data, TK_F32, 0), i, count);
    tkv_bits remainder = (tkv_extend(tkv_get_shorts(weights.master, i, count)) ^ 0x8000U) - 0x8000U;
    return (tkv_float)((tkv_extend(tkv_get_shorts(weights.data, i, count)) << 16) + remainder);
}

TKV_INLINE void TKV(put_master)(tki_weights weights, int64_t i, int64_t count, tkv_float w) {
    if (weights.type == TK_BF16) {
        tkv_put_shorts(weights.data, i, count, tkv_shorten(((tkv_bits)w + 0x8000U) >> 16));
        tkv_put_shorts(weights.master, i, count, tkv_shorten((tkv_bits)w & 0xFFFFU));
        return;
    }
    if (weights.master) tkv_put_shorts(weights.data, i, count, tkv_to_f16(w));
    tkv_put(tki_view_of(weights.master ? weights.master : weights.data, TK_F32, 0), i, count, w);
}

TKV_FUNCTION void TKV(adam)(const void *job, int64_t task, int thread) {
    const tki_adam_args args = *(const tki_adam_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const tki_view gradients = tki_view_of(args.gradients, TK_F32, 0);
    const tki_view means = tki_view_of(args.m, TK_F32, 0), squares = tki_view_of(args.v, TK_F32, 0);
    const int64_t end = part.column + part.columns;
    (void)thread;
    for (int64_t i = part.column; i < end; i += TKV_LANES) {
        tkv_float w = TKV(get_master)(args.weights, i, end), m = tkv_get(means, i, end), v = tkv_get(squares, i, end);
        tkv_float g = tkv_fma(w, tkv_all(args.l2), tkv_get(gradients, i, end) * args.gradient_scale);
        m = tkv_fma(g - m, tkv_all(args.one_minus_beta1), m);
        v = tkv_fma(g * g - v, tkv_all(args.one_minus_beta2), v);
        tkv_float direction = m / tkv_fma(tkv_sqrt(v), tkv_all(args.v_correction), tkv_all(args.epsilon));
        TKV(put_master)(args.weights, i, end, tkv_fma(direction, tkv_all(-args.rate), w * args.shrink));
        tkv_put(means, i, end, m);
        tkv_put(squares, i, end, v);
        tkv_put(gradients, i, end, tkv_all(0));
    }
}
