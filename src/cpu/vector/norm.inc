/* LayerNorm, and RMSNorm, which is the same with a mean of 0. A task is some whole rows. */

/* Reads the gain, which is 1 if it is absent. Past the row's end it is 0. */
TKV_INLINE void TKV(read_gain)(float *gain, const tki_norm_args *args) {
    if (args->gain.data) {
        tkv_read_row(gain, args->gain, args->columns);
        return;
    }
    for (int64_t i = 0; i < args->columns; i += TKV_LANES)
        tkv_store(gain + i, tkv_keep_first(tkv_all(1), args->columns - i, 0));
}

/* y[r, :] = n gain + bias, where n = (x[r, :] - mean) / deviation. Keeps each row's mean and 1 / deviation. */
TKV_FUNCTION void TKV(norm)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t width = args->columns;
    const int64_t padded = tki_round_up(width, TKV_LANES);
    float *x = tki_job_scratch(job, thread);
    float *gain = x + padded;
    float *bias = gain + padded;
    TKV(read_gain)(gain, args);
    tkv_read_optional_row(bias, args->bias, width);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        tkv_read_row(x, tki_view_at(args->x, r, 0), width);
        tkv_float sum = tkv_all(0);
        if (args->centered) {
            for (int64_t i = 0; i < width; i += TKV_LANES) sum += tkv_load(x + i);
        }
        const float mean = tkv_sum_lanes(sum) / (float)width;

        tkv_float squares = tkv_all(0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            const tkv_float centered = tkv_keep_first(tkv_load(x + i) - mean, width - i, 0);
            squares = tkv_fma(centered, centered, squares);
        }
        const float inverse_deviation = 1 / sqrtf(tkv_sum_lanes(squares) / (float)width + args->epsilon);

        for (int64_t i = 0; i < width; i += TKV_LANES) {
            const tkv_float n = (tkv_load(x + i) - mean) * inverse_deviation;
            tkv_store(x + i, tkv_fma(n, tkv_load(gain + i), tkv_load(bias + i)));
        }
        tkv_write_row(tki_view_at(args->y, r, 0), x, width);
        args->stats[2 * r] = mean;
        args->stats[2 * r + 1] = inverse_deviation;
    }
}

/* With dn = dy gain: dx[r, :] = (dn - mean(dn) - n mean(dn n)) / deviation. RMSNorm has no mean(dn).
 * dgain, dbias and dx_sums are the sums over all rows of dy n, dy and dx. A task leaves those of its own rows in the
 * workspace, as one of the pieces that sum_pieces then adds. */
TKV_FUNCTION void TKV(norm_backward)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_job_part part = tki_job_part_of(job, task);
    const int64_t width = args->columns;
    const int64_t padded = tki_round_up(width, TKV_LANES);
    float *sums = tki_job_scratch(job, thread); /* [3, padded] */
    float *dgain = sums;
    float *dbias = dgain + padded;
    float *dx_sums = dbias + padded;
    float *gain = dx_sums + padded;
    float *n_row = gain + padded;
    float *dn_row = n_row + padded;
    memset(sums, 0, (size_t)(3 * padded) * sizeof *sums);
    TKV(read_gain)(gain, args);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view x_row = tki_view_at(args->x, r, 0);
        const tki_view dy_row = tki_view_at(args->dy, r, 0);
        const float mean = args->stats[2 * r];
        const float inverse_deviation = args->stats[2 * r + 1];
        tkv_float sum_dn = tkv_all(0);
        tkv_float sum_dn_n = tkv_all(0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            const tkv_float dy = tkv_get(dy_row, i, width);
            const tkv_float n = (tkv_get(x_row, i, width) - mean) * inverse_deviation;
            const tkv_float dn = dy * tkv_load(gain + i);
            tkv_store(dgain + i, tkv_fma(dy, n, tkv_load(dgain + i)));
            tkv_store(dbias + i, dy + tkv_load(dbias + i));
            tkv_store(n_row + i, n);
            tkv_store(dn_row + i, dn);
            sum_dn += dn;
            sum_dn_n = tkv_fma(dn, n, sum_dn_n);
        }
        if (!args->dx.data) continue;

        const float mean_dn = args->centered ? tkv_sum_lanes(sum_dn) / (float)width : 0;
        const tkv_float minus_mean_dn_n = tkv_all(-tkv_sum_lanes(sum_dn_n) / (float)width);
        const tki_view dx_row = tki_view_at(args->dx, r, 0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            const tkv_float centered_dn = tkv_load(dn_row + i) - mean_dn;
            tkv_float dx = tkv_fma(tkv_load(n_row + i), minus_mean_dn_n, centered_dn) * inverse_deviation;
            if (dx_row.accumulate) dx += tkv_get(dx_row, i, width);
            tkv_store(dx_sums + i, dx + tkv_load(dx_sums + i));
            tkv_put(dx_row, i, width, dx);
        }
    }
    const int64_t count = tki_norm_sums(args);
    float *piece = args->workspace + task * count * width;
    for (int64_t i = 0; i < count; i++) memcpy(piece + i * width, sums + i * padded, (size_t)width * sizeof *sums);
}
