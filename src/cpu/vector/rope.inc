/* Rotary position embeddings. An angle is held as a phase: a 32-bit integer in which 2^32 is a full circle. A frequency
 * times a position then wraps round by itself, and loses no bits at far positions. */

#define TKV_QUARTER_CIRCLE 0x40000000U
#define TKV_HALF_CIRCLE 0x80000000U

/* The sine of a phase. sin(x) = sin(pi - x) brings it within a quarter circle of 0, where a short series serves. */
TKV_INLINE tkv_float TKV(sine)(tkv_bits phase) {
    const float radians_per_unit = 1.46291808e-9F; /* 2 pi / 2^32 */
    const tkv_int is_far = (tkv_int)(phase + TKV_QUARTER_CIRCLE) < 0;
    const tkv_int folded = (tkv_int)tkv_select(is_far, (tkv_float)(TKV_HALF_CIRCLE - phase), (tkv_float)phase);
    const tkv_float x = __builtin_convertvector(folded, tkv_float) * radians_per_unit;
    const tkv_float square = x * x;
    tkv_float series = tkv_all(1);
    TKI_UNROLL
    for (int n = 12; n > 0; n -= 2)
        series = tkv_fma(series * square, tkv_all(-1.0F / (float)(n * (n + 1))), tkv_all(1));
    return x * series;
}

/* partners[c] = the element of x that channel c is paired with. */
TKV_INLINE void TKV(gather_partners)(float *partners, const float *x, const tki_rope_args *args) {
    if (args->interleaved) {
        for (int64_t c = 0; c < 2 * args->pairs; c++) partners[c] = x[c ^ 1];
    } else {
        memcpy(partners, x + args->pairs, (size_t)args->pairs * sizeof *x);
        memcpy(partners + args->pairs, x, (size_t)args->pairs * sizeof *x);
    }
}

/* y[c] = x[c] cos(angle[c]) + x[partner of c] sin(angle[c]) for the rotated channels of each head, and x[c] for the
 * rest. The first channel of a pair has the negative angle. A task is some rows. */
TKV_FUNCTION void TKV(rope)(const void *job, int64_t task, int thread) {
    const tki_rope_args *args = (const tki_rope_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t size = args->head_size;
    const int64_t rotated = 2 * args->pairs;
    const int64_t buffer_size = TKI_MAX_HEAD_SIZE + TKV_LANES;
    float *frequencies = tki_job_scratch(job, thread); /* each channel's phase at position 1, as bits */
    float *cosines = frequencies + buffer_size;
    float *sines = cosines + buffer_size;
    float *x = sines + buffer_size;
    float *partners = x + buffer_size;
    for (int64_t c = 0; c < rotated; c++) {
        const uint32_t frequency = tki_channel_frequency(args, c);
        memcpy(frequencies + c, &frequency, sizeof frequency);
    }
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const uint32_t position = (uint32_t)tki_position_of_row(&args->position_map, r, args->positions);
        for (int64_t c = 0; c < rotated; c += TKV_LANES) {
            const tkv_bits phase = (tkv_bits)tkv_load(frequencies + c) * position;
            tkv_store(sines + c, TKV(sine)(phase) * args->scale);
            tkv_store(cosines + c, TKV(sine)(phase + TKV_QUARTER_CIRCLE) * args->scale);
        }
        for (int64_t head = 0; head < args->heads; head++) {
            tkv_read_row(x, tki_view_at(args->x, r, head * size), size);
            TKV(gather_partners)(partners, x, args);
            for (int64_t c = 0; c < rotated; c += TKV_LANES) {
                const tkv_float own = tkv_load(x + c);
                const tkv_float sine_term = tkv_load(partners + c) * tkv_load(sines + c);
                const tkv_float y = tkv_fma(own, tkv_load(cosines + c), sine_term);
                tkv_store(x + c, tkv_select(tkv_count_from(c) < (int32_t)rotated, y, own));
            }
            tkv_write_row(tki_view_at(args->y, r, head * size), x, size);
        }
    }
}
