/* The optimizer's passes over flat arrays: measuring a norm, Adam, and Muon's. A task is a range of elements. */

/* These passes only wait for memory. The processor's own prefetching stops at the end of each page, so they ask for
 * element i + TKV_FETCH_AHEAD of an array as they work on element i. */
#define TKV_FETCH_AHEAD 1024
TKV_INLINE void TKV(fetch_ahead)(const void *array, int64_t i, int64_t element_bytes) {
    tkv_prefetch_line((uintptr_t)array + (uintptr_t)((i + TKV_FETCH_AHEAD) * element_bytes), false);
}

/* Adds x[count] to the totals, for a count of at most TKI_FP32_SUM_TERMS. */
TKV_INLINE void TKV(measure_chunk)(const tki_measure_args *args, const float *x, int64_t count, tki_totals *totals) {
    /* Magnitudes are compared as integers, which order infinity and NaN above all finite numbers. */
    tkv_float squares = tkv_all(0);
    tkv_int largest_by_lane = (tkv_int)tkv_all(0);
    tkv_int nonzeros_by_lane = (tkv_int)tkv_all(0);
    for (int64_t i = 0; i < count; i += TKV_LANES) {
        TKV(fetch_ahead)(x, i, sizeof *x);
        const tkv_float value = tkv_get(tki_view_of((void *)x, TK_F32, 0), i, count);
        const tkv_int magnitude = (tkv_int)((tkv_bits)value & TKI_ALL_BUT_SIGN);
        const tkv_int is_larger = magnitude > largest_by_lane;
        squares = tkv_fma(value, value, squares);
        largest_by_lane = (tkv_int)tkv_select(is_larger, (tkv_float)magnitude, (tkv_float)largest_by_lane);
        nonzeros_by_lane -= magnitude != 0; /* a lane that is true holds -1 */
    }
    int64_t largest = 0;
    totals->zeros += count;
    for (int lane = 0; lane < TKV_LANES; lane++) {
        largest = tki_max(largest, largest_by_lane[lane]);
        totals->zeros -= nonzeros_by_lane[lane];
    }
    totals->largest = (uint32_t)tki_max(totals->largest, largest);
    if (largest == 0) return;

    const bool squares_fit_fp32 = largest > tki_bits_of(1e-15F) && largest < tki_bits_of(1e15F);
    if (args->power == 2 && squares_fit_fp32) {
        totals->sum += (double)tkv_sum_lanes(squares) / (args->unit * args->unit);
    } else if (args->power == 0) {
        for (int64_t i = 0; i < count; i++) totals->sum += x[i];
    } else {
        for (int64_t i = 0; i < count; i++) totals->sum += pow(fabs((double)x[i]) / args->unit, args->power);
    }
}

/* Leaves the totals of the task's elements in the job's results. */
TKV_FUNCTION void TKV(measure)(const void *job, int64_t task, int thread) {
    const tki_measure_args *args = (const tki_measure_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    float widened[TKI_FP32_SUM_TERMS];
    tki_totals totals = TK_ZERO;
    (void)thread;
    for (int64_t start = 0; start < part.columns; start += TKI_FP32_SUM_TERMS) {
        const int64_t count = tki_min(TKI_FP32_SUM_TERMS, part.columns - start);
        const void *x = tki_view_at(args->x, 0, part.column + start).data;
        if (args->x.type != TK_F32) {
            tkv_read_row(widened, tki_view_at(args->x, 0, part.column + start), count);
            x = widened;
        }
        TKV(measure_chunk)(args, (const float *)x, count, &totals);
    }
    tki_totals *results = (tki_totals *)tki_job_results(job);
    results[task] = totals;
}

/* The master of a bf16 weight is stored as the weight (its upper half, rounded) and a signed 16-bit remainder. */
#define TKV_HALF_OF_16_BITS 0x8000U

/* The fp32 masters of weights that are not bf16. An fp32 weight is its own. */
TKV_INLINE tki_view TKV(whole_masters)(tki_weights weights) {
    return tki_view_of(weights.master ? weights.master : weights.data, TK_F32, 0);
}

/* The fp32 masters of the weights i, i + 1, ... of `count`. */
TKV_INLINE tkv_float TKV(get_master)(tki_weights weights, int64_t i, int64_t count) {
    if (weights.type != TK_BF16) return tkv_get(TKV(whole_masters)(weights), i, count);
    const tkv_bits stored = tkv_extend(tkv_get_shorts(weights.master, i, count));
    const tkv_bits remainder = (stored ^ TKV_HALF_OF_16_BITS) - TKV_HALF_OF_16_BITS; /* extends its sign */
    const tkv_bits upper = tkv_extend(tkv_get_shorts(weights.data, i, count)) << 16;
    return (tkv_float)(upper + remainder);
}

/* Writes those masters, and the weights that they round to. */
TKV_INLINE void TKV(put_master)(tki_weights weights, int64_t i, int64_t count, tkv_float w) {
    if (weights.type == TK_BF16) {
        tkv_put_shorts(weights.data, i, count, tkv_shorten(((tkv_bits)w + TKV_HALF_OF_16_BITS) >> 16));
        tkv_put_shorts(weights.master, i, count, tkv_shorten((tkv_bits)w & 0xFFFFU));
        return;
    }
    if (weights.master) tkv_put_shorts(weights.data, i, count, tkv_to_f16(w));
    tkv_put(TKV(whole_masters)(weights), i, count, w);
}

/* One step of Adam, as tki_adam_args gives it, which also zeroes the gradients. Where `gradient_type` is a constant,
 * the loop does not branch on it. */
TKV_INLINE void TKV(adam_as)(tk_type gradient_type, const void *job, int64_t task) {
    const tki_adam_args args = *(const tki_adam_args *)tki_job_args(job); /* a copy, which no store can alias */
    const tki_job_part part = tki_job_part_of(job, task);
    const tki_view gradients = tki_view_of(args.gradients, gradient_type, 0);
    const tki_view first_moments = tki_view_of(args.m, TK_F32, 0);
    const tki_view second_moments = tki_view_of(args.v, TK_F32, 0);
    const int64_t end = part.column + part.columns;
    const int64_t weight_bytes = tki_type_size(args.weights.type);
    const int64_t master_bytes = args.weights.type == TK_BF16 ? sizeof(uint16_t) : sizeof(float);
    const int64_t gradient_bytes = gradient_type == TK_F32 ? sizeof(float) : sizeof(uint16_t);
    for (int64_t i = part.column; i < end; i += TKV_LANES) {
        TKV(fetch_ahead)(args.gradients, i, gradient_bytes);
        TKV(fetch_ahead)(args.m, i, sizeof(float));
        TKV(fetch_ahead)(args.v, i, sizeof(float));
        TKV(fetch_ahead)(args.weights.data, i, weight_bytes);
        if (args.weights.master) TKV(fetch_ahead)(args.weights.master, i, master_bytes);
        tkv_float w = TKV(get_master)(args.weights, i, end);
        tkv_float m = tkv_get(first_moments, i, end);
        tkv_float v = tkv_get(second_moments, i, end);
        const tkv_float g = tkv_fma(w, tkv_all(args.l2), tkv_get(gradients, i, end) * args.gradient_scale);
        m = tkv_fma(g - m, tkv_all(args.one_minus_beta1), m);
        v = tkv_fma(g * g - v, tkv_all(args.one_minus_beta2), v);
        const tkv_float direction = m / tkv_fma(tkv_sqrt(v), tkv_all(args.v_correction), tkv_all(args.epsilon));
        w = tkv_fma(direction, tkv_all(-args.rate), w * args.shrink);
        TKV(put_master)(args.weights, i, end, w);
        tkv_put(first_moments, i, end, m);
        tkv_put(second_moments, i, end, v);
        tkv_put(gradients, i, end, tkv_all(0));
    }
}

TKV_FUNCTION void TKV(adam)(const void *job, int64_t task, int thread) {
    const tk_type gradient_type = ((const tki_adam_args *)tki_job_args(job))->gradient_type;
    (void)thread;
    if (gradient_type == TK_F32) {
        TKV(adam_as)(TK_F32, job, task);
    } else {
        TKV(adam_as)(gradient_type, job, task);
    }
}

/* Updates Muon's momentum, writes the direction that follows from it, and zeroes the gradients. */
TKV_FUNCTION void TKV(momentum)(const void *job, int64_t task, int thread) {
    const tki_momentum_args args = *(const tki_momentum_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const tki_view momenta = tki_view_of(args.m, TK_F32, 0);
    const int64_t end = part.column + part.columns;
    (void)thread;
    for (int64_t i = part.column; i < end; i += TKV_LANES) {
        const tkv_float g = tkv_get(args.gradients, i, end) * args.gradient_scale;
        tkv_float m = tkv_get(momenta, i, end);
        m = tkv_fma(g - m, tkv_all(args.one_minus_momentum), m);
        tkv_put(momenta, i, end, m);
        tkv_put(args.gradients, i, end, tkv_all(0));
        if (args.direction.data) tkv_put(args.direction, i, end, tkv_fma(g - m, tkv_all(args.look_ahead), m));
    }
}

TKV_FUNCTION void TKV(normalize)(const void *job, int64_t task, int thread) {
    const tki_normalize_args args = *(const tki_normalize_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const float factor = tki_normalizing_factor(&args);
    const int64_t end = part.column + part.columns;
    (void)thread;
    for (int64_t i = part.column; i < end; i += TKV_LANES) tkv_put(args.y, i, end, tkv_get(args.x, i, end) * factor);
}

TKV_FUNCTION void TKV(descend)(const void *job, int64_t task, int thread) {
    const tki_descend_args args = *(const tki_descend_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t end = part.column + part.columns;
    (void)thread;
    for (int64_t i = part.column; i < end; i += TKV_LANES) {
        const tkv_float decayed = TKV(get_master)(args.weights, i, end) * args.shrink;
        TKV(put_master)(args.weights, i, end, tkv_fma(tkv_get(args.direction, i, end), tkv_all(-args.rate), decayed));
    }
}
