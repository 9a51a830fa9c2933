/* LayerNorm and RMSNorm. A task is a piece of the rows. */

/* y = n gain + bias, where n = (x - mean) / deviation. Keeps the mean and 1 / deviation of each row. */
TKV_FUNCTION void TKV(norm)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t width = args->columns, padded = tki_round_up(width, TKV_LANES);
    float *x = tki_job_scratch(job, thread), *gain = x + padded, *bias = gain + padded;
    tkv_unpack(gain, 0, args->gain, 1, width, 0);
    tkv_unpack(bias, 0, args->bias, 1, args->bias.data ? width : 0, padded);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        tkv_unpack(x, 0, tki_view_at(args->x, r, 0), 1, width, 0);
        tkv_float sum = tkv_all(0), squares = tkv_all(0);
        for (int64_t i = 0; args->centered && i < width; i += TKV_LANES) sum += tkv_load(x + i);
        const float mean = tkv_total(sum) / (float)width;
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            tkv_float centered = tkv_first(tkv_load(x + i) - mean, width - i, 0);
            squares = tkv_fma(centered, centered, squares);
        }
        const float inverse = 1 / sqrtf(tkv_total(squares) / (float)width + args->epsilon);
        for (int64_t i = 0; i < width; i += TKV_LANES)
            tkv_store(x + i, tkv_fma((tkv_load(x + i) - mean) * inverse, tkv_load(gain + i), tkv_load(bias + i)));
        tkv_emit(tki_view_at(args->y, r, 0), x, width);
        args->stats[2 * r] = mean;
        args->stats[2 * r + 1] = inverse;
    }
}

/* With dn = dy gain: dx = (dn - mean(dn) - n mean(dn n)) / deviation, less the mean(dn) for RMSNorm.
 * Leaves this piece's sums of dy n, of dy and of dx in the workspace. */
TKV_FUNCTION void TKV(norm_backward)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t width = args->columns, padded = tki_round_up(width, TKV_LANES);
    float *dgain = tki_job_scratch(job, thread), *dbias = dgain + padded, *dx_sums = dbias + padded;
    float *gain = dx_sums + padded, *n = gain + padded, *dn = n + padded;
    memset(dgain, 0, (size_t)(3 * padded) * sizeof *dgain);
    tkv_unpack(gain, 0, args->gain, 1, width, 0);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view x_row = tki_view_at(args->x, r, 0), dy_row = tki_view_at(args->dy, r, 0);
        const float mean = args->stats[2 * r], inverse = args->stats[2 * r + 1];
        tkv_float sum = tkv_all(0), weighted = tkv_all(0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            tkv_float dy = tkv_get(dy_row, i, width), normal = (tkv_get(x_row, i, width) - mean) * inverse;
            tkv_float dnormal = dy * tkv_load(gain + i);
            tkv_store(dgain + i, tkv_fma(dy, normal, tkv_load(dgain + i)));
            tkv_store(dbias + i, dy + tkv_load(dbias + i));
            tkv_store(n + i, normal);
            tkv_store(dn + i, dnormal);
            sum += dnormal;
            weighted = tkv_fma(dnormal, normal, weighted);
        }
        if (!args->dx.data) continue;
        const float shift = args->centered ? tkv_total(sum) / (float)width : 0;
        const tkv_float slope = tkv_all(-tkv_total(weighted) / (float)width);
        const tki_view dx_row = tki_view_at(args->dx, r, 0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            tkv_float dx = tkv_fma(tkv_load(n + i), slope, tkv_load(dn + i) - shift) * inverse;
            if (dx_row.accumulate) dx += tkv_get(dx_row, i, width);
            tkv_store(dx_sums + i, dx + tkv_load(dx_sums + i));
            tkv_put(dx_row, i, width, dx);
        }
    }
    for (int64_t i = 0, count = tki_norm_sums(args); i < count; i++)
        memcpy(args->workspace + (count * task + i) * width, dgain + i * padded, (size_t)width * sizeof *dgain);
}
