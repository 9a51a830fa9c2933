/* A backend of plain loops in double precision, written from the formulas in device/kernels.h.
 * It is meant to be plainly right, and shares no arithmetic with the kernels. An operand that a case lacks has no data:
 * get reads it as 0 and put ignores it, so the loops need not ask. */
#include "ops/reference_each.h"
#include "ops/reference_route.h"
#include "ops/table.h"

#include <math.h>
#include <stdlib.h>

static double get(tki_view view, int64_t row, int64_t column) {
    float value = 0;
    if (view.data) tki_widen(&value, tki_view_at(view, row, column).data, view.type, 1);
    return value;
}

static void put(tki_view view, int64_t row, int64_t column, double value) {
    if (view.accumulate) value += get(view, row, column);
    if (view.data) tki_narrow(tki_view_at(view, row, column).data, view.type, &(float){(float)value}, 1);
}

static double *doubles(int64_t count) {
    double *memory = calloc((size_t)count, sizeof *memory);
    if (!memory) abort();
    return memory;
}

/* A dense copy, transposed if asked, which keeps the inner loops quick. */
static double *copy_of(tki_view view, int64_t rows, int64_t columns, bool transposed) {
    double *copy = doubles(rows * columns);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++) copy[r * columns + c] = get(view, transposed ? c : r, transposed ? r : c);
    return copy;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static double activate(tk_activation activation, double z) {
    switch (activation) {
    case TK_GELU_TANH: return z * (1 + tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))) / 2;
    case TK_RELU: return fmax(z, 0);
    case TK_RELU2: return fmax(z, 0) * fmax(z, 0);
    case TK_SILU: return z / (1 + exp(-z));
    case TK_GELU: return z * (1 + erf(z / sqrt(2))) / 2;
    case TK_GELU_SIGMOID: return z / (1 + exp(-1.702 * z));
    default: return z;
    }
}

/* By finite differences, so that no derivative is written down twice. They look left, as ReLU's slope at 0 is 0. */
static double slope(tk_activation activation, double z) {
    return (activate(activation, z) - activate(activation, z - 1e-8)) / 1e-8;
}

/* The factor that dropout gives an element. */
static double kept(const tki_dropout *dropout, uint64_t key, int64_t index) {
    if (!dropout->threshold) return 1;
    return tki_mask_bits(key, (uint32_t)index) < dropout->threshold ? 0 : dropout->scale;
}

/* Applies the epilogue to one element, and stores and returns it. */
static double finish(const tki_epilogue *then, int64_t row, int64_t column, double v) {
    v += get(then->bias, 0, column);
    put(then->save_z, row, column, v);
    if (then->saved_z.data) {
        v *= slope(then->activation, get(then->saved_z, row, column));
    } else {
        v = activate(then->activation, v);
    }
    if (then->dropout.threshold) v *= kept(&then->dropout, tki_dropout_row_key(&then->dropout, row), column);
    v += get(then->residual, row, column);
    put(then->out, row, column, v);
    return v;
}

static void plain_map(const tki_map_args *a) {
    for (int64_t c = 0; c < a->columns; c++) {
        double sum = 0;
        for (int64_t r = 0; r < a->rows; r++) sum += finish(&a->then, r, c, a->scale * get(a->x, r, c));
        put(a->column_sums, 0, c, sum);
    }
}

/* Leaves the normalised row in n, and returns 1 / deviation. */
static double normalise(const tki_norm_args *a, int64_t r, double *n, double *mean) {
    double variance = 0;
    *mean = 0;
    for (int64_t c = 0; a->centered && c < a->columns; c++) *mean += get(a->x, r, c) / (double)a->columns;
    for (int64_t c = 0; c < a->columns; c++) variance += pow(get(a->x, r, c) - *mean, 2) / (double)a->columns;
    const double inverse = 1 / sqrt(variance + a->epsilon);
    for (int64_t c = 0; c < a->columns; c++) n[c] = (get(a->x, r, c) - *mean) * inverse;
    return inverse;
}

static double gain_at(const tki_norm_args *a, int64_t column) { return a->gain.data ? get(a->gain, 0, column) : 1; }

static void plain_norm(const tki_norm_args *a) {
    double *n = doubles(a->columns);
    double mean;
    for (int64_t r = 0; r < a->rows; r++) {
        a->stats[2 * r + 1] = (float)normalise(a, r, n, &mean);
        a->stats[2 * r] = (float)mean;
        for (int64_t c = 0; c < a->columns; c++) put(a->y, r, c, n[c] * gain_at(a, c) + get(a->bias, 0, c));
    }
    free(n);
}

static void plain_matmul(const tki_matmul_args *a) {
    double *left = copy_of(a->a, a->m, a->k, a->a_transposed);
    double *right = copy_of(a->b, a->n, a->k, !a->b_transposed);
    const double scale = tki_is_fp8(a->a.type) ? a->unscale : 1;
    for (int64_t i = 0; i < a->m; i++)
        for (int64_t j = 0; j < a->n; j++) finish(&a->then, i, j, scale * dot(left + i * a->k, right + j * a->k, a->k));
    free(left);
    free(right);
    if (a->norm) plain_norm(a->norm);
}

static void plain_quantize(const tki_quantize_args *a) {
    const tki_fp8_output fp8 = a->fp8;
    const int64_t padded = tki_round_up(a->rows, TKI_FP8_MULTIPLE);
    for (int64_t r = 0; r < padded; r++) {
        for (int64_t c = 0; c < a->columns; c++) {
            const float x = r < a->rows ? (float)get(a->x, r, c) : 0;
            if (r < a->rows) put(tki_view_of(fp8.plain, fp8.type, a->columns), r, c, x * fp8.scale);
            put(tki_view_of(fp8.transposed, fp8.type, padded), c, r, x * fp8.scale);
            *fp8.largest = (uint32_t)tki_max(*fp8.largest, tki_bits_of(fabsf(x)));
        }
    }
}

/* Room for a result that a kernel never stores. The caller frees its data. */
static tki_view unstored(tk_type type, int64_t rows, int64_t columns) {
    return tki_view_of(doubles(rows * columns), type, columns);
}

static void plain_norm_to_fp8(const tki_norm_to_fp8_args *a) {
    tki_norm_args norm = a->norm;
    norm.y = unstored(norm.x.type, norm.rows, norm.columns);
    plain_norm(&norm);
    plain_quantize(&(tki_quantize_args){norm.rows, norm.columns, norm.y, a->fp8});
    free(norm.y.data);
}

static void plain_norm_backward(const tki_norm_args *a) {
    const int64_t width = a->columns;
    double *n = doubles(5 * width); /* a normalised row, and after it room for the four below */
    double *dn = n + width;
    double *dgain = dn + width;
    double *dbias = dgain + width;
    double *dx_sums = dbias + width;
    double mean;
    for (int64_t r = 0; r < a->rows; r++) {
        const double inverse = normalise(a, r, n, &mean);
        double sum = 0;
        for (int64_t c = 0; c < width; c++) {
            dn[c] = get(a->dy, r, c) * gain_at(a, c);
            sum += dn[c];
            dgain[c] += get(a->dy, r, c) * n[c];
            dbias[c] += get(a->dy, r, c);
        }
        const double along = dot(dn, n, width);
        for (int64_t c = 0; c < width; c++) {
            const double dx = inverse * (dn[c] - ((a->centered ? sum : 0) + n[c] * along) / (double)width);
            dx_sums[c] += dx + (a->dx.accumulate ? get(a->dx, r, c) : 0);
            put(a->dx, r, c, dx);
        }
    }
    for (int64_t c = 0; c < width; c++) {
        put(a->dgain, 0, c, dgain[c]);
        put(a->dbias, 0, c, dbias[c]);
        put(a->dx_sums, 0, c, dx_sums[c]);
    }
    free(n);
}

/* The place in the whole sample of this rank's position p. */
static int64_t mapped_position(tki_position_map map, int64_t p) {
    return map.first + p + (p >= map.half ? map.skipped : 0);
}

/* The row of this rank's table that token r looks up, or a negative number if another rank has it. */
static int64_t table_row(tki_lookup lookup, int64_t r) {
    const int64_t id =
        lookup.ids ? lookup.ids[r] : mapped_position(lookup.position_map, (r + lookup.first_row) % lookup.positions);
    const int64_t row = id - lookup.first_id;
    return row < lookup.count ? row : -1;
}

static void plain_embed(const tki_embed_args *a) {
    for (int64_t r = 0; r < a->rows; r++)
        for (int64_t c = 0; c < a->columns; c++)
            finish(&a->then, r, c, table_row(a->lookup, r) < 0 ? 0 : get(a->table, table_row(a->lookup, r), c));
}

static void plain_embed_backward(const tki_embed_args *a) {
    tki_view dtable = a->dtable;
    dtable.accumulate = true;
    for (int64_t r = 0; r < a->rows; r++)
        for (int64_t c = 0; c < a->columns && table_row(a->lookup, r) >= 0; c++)
            put(dtable, table_row(a->lookup, r), c, get(a->dy, r, c));
}

static bool in_mask(const tki_mask_side *mask, int64_t head, int64_t i, int64_t j) {
    if (!mask->bits) return true;
    const int64_t row = (mask->first_own + i) / mask->block.value;
    const int64_t bit = (mask->first_other + j) / mask->block.value;
    const uint32_t word = mask->bits[head * mask->head_words + row * mask->words + bit / 32];
    return (word >> (bit % 32)) & 1;
}

static bool sees(const tki_attention_args *a, int64_t head, int64_t i, int64_t j) {
    return i - a->window < j && (j <= i || !a->causal) && in_mask(&a->mask.by_query, head, i, j);
}

/* A row of `sums` covers 16 positions, of which the first overwrites it. */
static void add_to_sums(const tki_attention_args *a, tki_view sums, int64_t sample, int64_t i, int64_t column,
                        double value) {
    sums.accumulate = i % 16 != 0;
    put(sums, sample * ((a->length + 15) / 16) + i / 16, column, value);
}

/* Dense copies of one head's operands in one sample, each [length, head_size]. */
typedef struct head_copy {
    int64_t sample, head;
    int64_t first_row, first_column; /* of its q, y and their gradients */
    double *q, *k, *v, *y, *dy;
    double *p; /* [length]: the softmax of one query */
} head_copy;

static head_copy copy_head(const tki_attention_args *a, int64_t sample, int64_t head) {
    const int64_t n = a->length, keys = n + a->extra_keys, d = a->head_size;
    const int64_t kv_column = head / (a->heads / a->kv_heads) * d;
    head_copy h = {.sample = sample, .head = head, .first_row = sample * n, .first_column = head * d};
    h.q = copy_of(tki_view_at(a->q, h.first_row, h.first_column), n, d, false);
    h.k = copy_of(tki_view_at(a->k, h.first_row, kv_column), keys, d, false);
    h.v = copy_of(tki_view_at(a->v, h.first_row, kv_column), keys, d, false);
    h.y = copy_of(tki_view_at(a->y, h.first_row, h.first_column), n, d, false);
    h.dy = copy_of(tki_view_at(a->dy, h.first_row, h.first_column), n, d, false);
    h.p = doubles(keys);
    return h;
}

static void free_head(head_copy *h) {
    free(h->q);
    free(h->k);
    free(h->v);
    free(h->y);
    free(h->dy);
    free(h->p);
}

/* Sets h->p for query i, and returns the sum of its exponentials, which is 0 if it sees no key. */
static double softmax_of_query(const tki_attention_args *a, const head_copy *h, int64_t i) {
    const int64_t d = a->head_size;
    double total = 0;
    for (int64_t j = 0; j < a->length + a->extra_keys; j++) {
        h->p[j] = sees(a, h->head, i, j) ? exp(a->scale * dot(h->q + i * d, h->k + j * d, d)) : 0;
        total += h->p[j];
    }
    for (int64_t j = 0; total > 0 && j < a->length + a->extra_keys; j++) h->p[j] /= total;
    return total;
}

/* y[i] = the sum over j of dropout(p[j]) v[j]. */
static void attend(const tki_attention_args *a, const head_copy *h, int64_t i) {
    const int64_t d = a->head_size;
    const uint64_t key = tki_dropout_query_key(&a->dropout, h->sample, h->head, i);
    const double total = softmax_of_query(a, h, i);
    double *y = doubles(d);
    for (int64_t j = 0; j < a->length + a->extra_keys; j++) {
        const double weight = h->p[j] * kept(&a->dropout, key, j);
        for (int64_t c = 0; weight > 0 && c < d; c++) y[c] += weight * h->v[j * d + c];
    }
    for (int64_t c = 0; c < d; c++) put(a->y, h->first_row + i, h->first_column + c, y[c]);
    a->log_sums[(h->sample * a->heads + h->head) * a->length + i] = total == 0 ? TKI_LOG_OF_NOTHING : (float)log(total);
    free(y);
}

/* Writes dq[i], and adds query i's part to dk and dv. It reads y as the forward pass rounded it. */
static void attend_backward(const tki_attention_args *a, const head_copy *h, int64_t i, double *dk, double *dv) {
    const int64_t d = a->head_size;
    const uint64_t key = tki_dropout_query_key(&a->dropout, h->sample, h->head, i);
    const double *dy = h->dy + i * d;
    const double dy_dot_y = dot(dy, h->y + i * d, d);
    double *dq = doubles(d);
    softmax_of_query(a, h, i);
    for (int64_t j = 0; j < a->length + a->extra_keys; j++) {
        if (!sees(a, h->head, i, j)) continue;
        const double keep = kept(&a->dropout, key, j);
        const double dscore = a->scale * h->p[j] * (keep * dot(dy, h->v + j * d, d) - dy_dot_y);
        for (int64_t c = 0; c < d; c++) {
            dq[c] += dscore * h->k[j * d + c];
            dk[j * d + c] += dscore * h->q[i * d + c];
            dv[j * d + c] += h->p[j] * keep * dy[c];
        }
    }
    for (int64_t c = 0; c < d; c++) {
        put(a->dq, h->first_row + i, h->first_column + c, dq[c]);
        add_to_sums(a, a->dq_sums, h->sample, i, h->first_column + c, dq[c]);
    }
    free(dq);
}

/* The call that has a sample, and the sample's number in it. A sequence gets a call of its own. */
static tki_attention_args call_with(const tki_attention_args *all, int64_t *sample) {
    tki_attention_args a = *all;
    if (!a.sequences) return a;
    const tki_sequence s = a.sequences[*sample];
    tki_view *views[] = {&a.q, &a.k, &a.v, &a.y, &a.dy, &a.dq, &a.dk, &a.dv};
    for (int i = 0; i < TKI_COUNT(views); i++) *views[i] = tki_view_at(*views[i], s.row, 0);
    a.length = s.length;
    a.log_sums += s.row * a.heads;
    a.dropout.first_sample += s.sample;
    a.dropout.first_row += s.index;
    *sample = 0;
    return a;
}

static void plain_attention(const tki_attention_args *all) {
    for (int64_t number = 0; number < all->samples; number++) {
        int64_t sample = number;
        const tki_attention_args a = call_with(all, &sample);
        for (int64_t head = 0; head < a.heads; head++) {
            head_copy h = copy_head(&a, sample, head);
            for (int64_t i = 0; i < a.length; i++) attend(&a, &h, i);
            free_head(&h);
        }
    }
}

/* The query heads that share one head of keys and values, which gets the sum of their gradients. */
static void attend_group_backward(const tki_attention_args *a, int64_t sample, int64_t kv_head) {
    const int64_t group = a->heads / a->kv_heads;
    const int64_t d = a->head_size;
    double *dk = doubles((a->length + a->extra_keys) * d);
    double *dv = doubles((a->length + a->extra_keys) * d);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        head_copy h = copy_head(a, sample, head);
        for (int64_t i = 0; i < a->length; i++) attend_backward(a, &h, i, dk, dv);
        free_head(&h);
    }
    for (int64_t j = 0; j < a->length + a->extra_keys; j++) {
        for (int64_t c = 0; c < d; c++) {
            put(a->dk, sample * a->length + j, kv_head * d + c, dk[j * d + c]);
            put(a->dv, sample * a->length + j, kv_head * d + c, dv[j * d + c]);
            add_to_sums(a, a->dk_sums, sample, j, kv_head * d + c, dk[j * d + c]);
            add_to_sums(a, a->dv_sums, sample, j, kv_head * d + c, dv[j * d + c]);
        }
    }
    free(dk);
    free(dv);
}

static void plain_attention_backward(const tki_attention_args *all) {
    for (int64_t number = 0; number < all->samples; number++) {
        int64_t sample = number;
        const tki_attention_args a = call_with(all, &sample);
        for (int64_t kv_head = 0; kv_head < a.kv_heads; kv_head++) attend_group_backward(&a, sample, kv_head);
    }
}

static void plain_merge(const tki_merge_args *a) {
    tki_view y = a->y;
    y.accumulate = false;
    for (int64_t r = 0; r < a->length; r++) {
        for (int64_t head = 0; head < a->heads; head++) {
            const double old = a->y.accumulate ? exp(get(a->log_sums, head, r)) : 0;
            const double added = exp((double)a->part_log_sums[head * a->length + r]);
            for (int64_t c = head * a->head_size; c < (head + 1) * a->head_size; c++)
                put(y, r, c, ((old > 0 ? old * get(y, r, c) : 0) + added * get(a->part, r, c)) / (old + added));
            put(a->log_sums, head, r, log(old + added));
        }
    }
}

static void decode_head(const tki_decode_args *a, int64_t s, int64_t head) {
    const int64_t size = a->head_size;
    const int64_t column = head / (a->heads / a->kv_heads) * size;
    const int64_t position = a->sequences[s].position;
    tki_mask_side mask = a->mask;
    mask.first_own = 0;
    mask.first_other = 0;
    double *y = doubles(size);
    double total = 0;
    for (int64_t j = 0; j <= position; j++) {
        if (j <= position - a->window || !in_mask(&mask, head, position, j)) continue;
        const int64_t row = a->sequences[s].sample * a->room + j;
        double score = 0;
        for (int64_t c = 0; c < size; c++) score += get(a->q, s, head * size + c) * get(a->k, row, column + c);
        total += exp(a->scale * score);
        for (int64_t c = 0; c < size; c++) y[c] += exp(a->scale * score) * get(a->v, row, column + c);
    }
    for (int64_t c = 0; c < size; c++) put(a->y, s, head * size + c, total == 0 ? 0 : y[c] / total);
    free(y);
}

static void plain_decode(const tki_decode_args *a) {
    for (int64_t s = 0; s < a->samples; s++)
        for (int64_t head = 0; head < a->heads; head++) decode_head(a, s, head);
}

static void plain_rope(const tki_rope_args *a) {
    for (int64_t r = 0; r < a->rows; r++) {
        for (int64_t left = 0; left < a->heads * a->head_size; left += a->head_size) {
            for (int64_t i = 0; i < a->pairs; i++) {
                const int64_t first = left + (a->interleaved ? 2 * i : i);
                const int64_t second = first + (a->interleaved ? 1 : a->pairs);
                const double angle = (double)mapped_position(a->position_map, r % a->positions) * a->frequencies[i] *
                                     0x1p-32 * 2 * acos(-1);
                const double x = a->scale * get(a->x, r, first), y = a->scale * get(a->x, r, second);
                put(a->y, r, first, x * cos(angle) - y * sin(angle));
                put(a->y, r, second, y * cos(angle) + x * sin(angle));
            }
            for (int64_t c = left + 2 * a->pairs; c < left + a->head_size; c++) put(a->y, r, c, get(a->x, r, c));
        }
    }
}

static void plain_gate(const tki_gate_args *a) {
    for (int64_t r = 0; r < a->rows; r++) {
        for (int64_t c = 0; c < a->columns; c++) {
            const double z = get(a->z, r, c);
            const double factor = a->factor.data ? get(a->factor, r, c) : 1;
            const double dy = get(a->dy, r, c);
            if (!a->dy.data) put(a->y, r, c, activate(a->activation, z) * factor);
            put(a->dz, r, c, dy * factor * slope(a->activation, z));
            put(a->dfactor, r, c, dy * activate(a->activation, z));
        }
    }
}

/* A gate's y, or its dz and dfactor side by side, in that type. The caller frees its data. */
static tki_view gate_result(tki_gate_args gate, tk_type type) {
    const bool has_dfactor = gate.dy.data && gate.factor.data;
    const tki_view result = unstored(type, gate.rows, has_dfactor ? 2 * gate.columns : gate.columns);
    if (gate.dy.data) {
        gate.dz = result;
    } else {
        gate.y = result;
    }
    if (has_dfactor) gate.dfactor = tki_view_at(result, 0, gate.columns);
    plain_gate(&gate);
    return result;
}

static void plain_gate_to_fp8(const tki_gate_to_fp8_args *a) {
    const tki_view rounded = gate_result(a->gate, a->gate.z.type);
    const tki_view unrounded = gate_result(a->gate, TK_F32);
    const int64_t columns = rounded.stride;
    plain_quantize(&(tki_quantize_args){a->gate.rows, columns, rounded, a->fp8});
    tki_view sums = tki_view_of(a->sums, TK_F32, columns);
    for (int64_t r = 0; r < a->gate.rows; r++) {
        sums.accumulate = r % 128 != 0;
        for (int64_t c = 0; c < columns; c++) put(sums, r / 128, c, get(unrounded, r, c));
    }
    free(rounded.data);
    free(unrounded.data);
}

static void plain_combine(const tki_combine_args *a) {
    for (int64_t t = 0; t < a->tokens; t++) {
        for (int64_t c = 0; c < a->columns; c++) {
            double sum = 0;
            for (int64_t i = t * a->active; i < (t + 1) * a->active; i++)
                sum += (a->weights ? a->weights[i] : 1) * get(a->x, a->slots[i], c);
            finish(&a->then, t, c, sum);
        }
    }
}

static void plain_combine_backward(const tki_combine_args *a) {
    for (int64_t i = 0; i < a->tokens * a->active; i++) {
        double sum = 0;
        for (int64_t c = 0; c < a->columns; c++) {
            sum += get(a->dy, i / a->active, c) * get(a->x, a->slots[i], c);
            put(a->dx, a->slots[i], c, a->weights[i] * get(a->dy, i / a->active, c));
        }
        a->dweights[i] = (float)sum;
    }
}

static void plain_cross_entropy(const tki_cross_entropy_args *a) {
    for (int64_t r = 0; r < a->rows; r++) {
        const bool counts = a->targets[r] != TK_IGNORE;
        const int64_t target = a->targets[r] - a->first_id;
        double total = 0;
        double top = -HUGE_VAL;
        double at_target = 0;
        for (int64_t c = 0; !a->rank_stats && c < a->vocab; c++) {
            const double x = get(a->logits, r, c);
            total += exp(x);
            top = fmax(top, x);
            if (c == target) at_target = x;
        }
        for (int64_t i = 0; a->rank_stats && i < a->ranks; i++) {
            const tki_softmax_stats part = a->rank_stats[i * a->rows + r];
            total += part.sum * exp((double)part.top);
            at_target += part.at_target;
        }
        if (a->stats) {
            a->stats[r] = counts ? (tki_softmax_stats){(float)top, (float)(total / exp(top)), (float)at_target}
                                 : (tki_softmax_stats){0};
            continue;
        }
        const double weight = a->weights ? a->weights[r] : 1;
        a->losses[r] = counts ? (float)(weight * (log(total) - at_target)) : 0;
        for (int64_t c = 0; a->gradient && c < a->padded; c++) {
            const double one_hot = c == target ? 1 : 0;
            const double gradient = weight * a->weight * (exp(get(a->logits, r, c)) / total - one_hot);
            put(a->logits, r, c, counts && c < a->vocab ? gradient : 0);
        }
    }
}

static double capped(double x, double cap) { return cap > 0 ? cap * tanh(x / cap) : x; }

static double log_sum_exp(const double *x, int64_t count, double temperature) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += exp(x[i] / temperature);
    return log(sum);
}

/* One row's loss, straight from its definition. z and u are capped. */
static double soft_loss_of_row(const tki_soft_loss *o, const double *z, const double *u, int64_t target) {
    const double t = o->temperature;
    const double log_sum = log_sum_exp(z, o->vocab, 1);
    const double warm_log_sum = log_sum_exp(z, o->vocab, t);
    const double teacher_log_sum = log_sum_exp(u, o->vocab, t);
    double cross_entropy = 0, divergence = 0;
    for (int64_t c = 0; c < o->vocab; c++) {
        const double wanted = (c == target ? 1 - (double)o->smoothing : 0) + (double)o->smoothing / (double)o->vocab;
        const double log_q = u[c] / t - teacher_log_sum;
        cross_entropy -= wanted * (z[c] - log_sum);
        divergence += exp(log_q) * (log_q - (z[c] / t - warm_log_sum));
    }
    return (1 - (double)o->teacher_share) * cross_entropy + o->teacher_share * t * t * divergence +
           o->z_loss * log_sum * log_sum;
}

/* The reference needs no statistics, and takes a single rank. */
static void plain_logit_stats(const tki_soft_loss_args *a) { (void)a; }

/* The gradient is by finite differences, so that no derivative is written down twice. */
static void plain_soft_loss(const tki_soft_loss_args *a) {
    const double step = 1e-4;
    double *z = doubles(2 * a->vocab);
    double *u = z + a->vocab;
    for (int64_t r = 0; r < a->rows; r++) {
        const int64_t target = a->targets[r];
        const bool counts = target != TK_IGNORE;
        const double weight = a->weights ? a->weights[r] : 1;
        for (int64_t c = 0; c < a->vocab; c++) {
            z[c] = capped(get(a->logits, r, c), a->loss.cap);
            u[c] = capped(get(a->teacher, r, c), a->loss.teacher_cap);
        }
        if (a->losses) a->losses[r] = counts ? (float)(weight * soft_loss_of_row(&a->loss, z, u, target)) : 0;
        if (a->log_probs) a->log_probs[r] = counts ? (float)(z[target] - log_sum_exp(z, a->vocab, 1)) : 0;
        for (int64_t c = 0; a->dlogits.data && c < a->padded; c++) {
            double rise = 0;
            for (int side = -1; counts && c < a->vocab && side <= 1; side += 2) {
                z[c] = capped(get(a->logits, r, c) + side * step, a->loss.cap);
                rise += side * soft_loss_of_row(&a->loss, z, u, target);
                z[c] = capped(get(a->logits, r, c), a->loss.cap);
            }
            put(a->dlogits, r, c, weight * a->weight * rise / (2 * step));
        }
    }
    free(z);
}

static void plain_measure(const tki_measure_args *a) {
    for (; a; a = a->next)
        for (int64_t i = 0; i < a->count; i++) {
            const double x = get(a->x, 0, i);
            const uint32_t size = tki_bits_of((float)x) & 0x7FFFFFFF;
            a->totals->sum += a->power == 0 ? x : pow(fabs(x / a->unit), a->power);
            if (size == 0) a->totals->zeros++;
            if (size > a->totals->largest) a->totals->largest = size;
        }
}

static void plain_init(const tki_init_args *a) {
    for (int64_t i = 0; i < a->count; i++) {
        float draw;
        tki_normals(&draw, a->key, a->first + i, 1);
        if (a->uniform) draw = (float)(sqrt(3) * (2 * tki_uniform(a->key, (uint64_t)(a->first + i)) - 1));
        tki_weights_split(tki_weights_at(a->weights, i), &(float){(float)(a->mean + (double)a->deviation * draw)}, 1);
    }
}

static void plain_adam(const tki_adam_args *a) {
    for (; a; a = a->next)
        for (int64_t i = 0; i < a->count; i++) {
            float w;
            tki_weights_join(&w, tki_weights_at(a->weights, i), 1);
            const tki_view gradients = tki_view_of(a->gradients, a->gradient_type, 0);
            const double g = a->gradient_scale * get(gradients, 0, i) + (double)a->l2 * w;
            const double m = (1.0 - a->one_minus_beta1) * a->m[i] + a->one_minus_beta1 * g;
            const double v = (1.0 - a->one_minus_beta2) * a->v[i] + a->one_minus_beta2 * g * g;
            w = (float)((double)a->shrink * w - a->rate * m / (sqrt(v) * a->v_correction + a->epsilon));
            tki_weights_split(tki_weights_at(a->weights, i), &w, 1);
            a->m[i] = (float)m;
            a->v[i] = (float)v;
            put(gradients, 0, i, 0);
        }
}

static void plain_momentum(const tki_momentum_args *a) {
    for (int64_t i = 0; i < a->count; i++) {
        const double g = a->gradient_scale * get(a->gradients, 0, i);
        const double m = (1.0 - a->one_minus_momentum) * a->m[i] + a->one_minus_momentum * g;
        a->m[i] = (float)m;
        put(a->direction, 0, i, (1.0 - a->look_ahead) * m + a->look_ahead * g);
        put(a->gradients, 0, i, 0);
    }
}

static void plain_normalize(const tki_normalize_args *a) {
    for (int64_t i = 0; i < a->count; i++) put(a->y, 0, i, get(a->x, 0, i) / fmax(sqrt(a->totals->sum), a->least));
}

static void plain_descend(const tki_descend_args *a) {
    for (int64_t i = 0; i < a->count; i++) {
        float w;
        tki_weights_join(&w, tki_weights_at(a->weights, i), 1);
        w = (float)((double)a->shrink * w - a->rate * get(a->direction, 0, i));
        tki_weights_split(tki_weights_at(a->weights, i), &w, 1);
    }
}

/* ---- The rest of a backend, on host memory ---- */

static void open_device(tki_device *device, tki_device_options options) {
    (void)device;
    (void)options;
}

static void close_device(tki_device *device) { (void)device; }

static int64_t available(tki_device *device) {
    (void)device;
    return 0;
}

static void *allocate(tki_device *device, int64_t bytes, const char *what) {
    return tki_alloc_raw(device->env, bytes, what);
}
static void release(tki_device *device, void *memory) { tki_free(device->env, memory); }

static void zero(tki_device *device, void *memory, int64_t bytes) {
    (void)device;
    memset(memory, 0, (size_t)bytes);
}

static void copy(tki_device *device, void *to, const void *from, int64_t bytes) {
    (void)device;
    memcpy(to, from, (size_t)bytes);
}

static double lap(tki_device *device) {
    (void)device;
    return 0;
}

#define DEFINE_ENTRY(name, type)                                     \
    static void entry_##name(tki_device *device, const type *args) { \
        (void)device;                                                \
        plain_##name(args);                                          \
    }
TKI_KERNELS(DEFINE_ENTRY)
#define LIST_ENTRY(name, type) .name = entry_##name,

const tk_backend *reference_backend(void) {
    static const tk_backend table = {.version = TKI_BACKEND_VERSION,
                                     .open = open_device,
                                     .close = close_device,
                                     .available = available,
                                     .allocate = allocate,
                                     .release = release,
                                     .zero = zero,
                                     .upload = copy,
                                     .download = copy,
                                     .copy = copy,
                                     .lap = lap,
                                     TKI_KERNELS(LIST_ENTRY)};
    return &table;
}

/* Stores the product, which rounds it, and applies the epilogue to what was stored. */
static void unfused_matmul(tki_device *device, const tki_matmul_args *args) {
    tki_matmul_args product = *args;
    product.then = (tki_epilogue){.out = args->then.out};
    product.norm = NULL;
    entry_matmul(device, &product);
    const tki_map_args epilogue = {
        .rows = args->m, .columns = args->n, .x = args->then.out, .scale = 1, .then = args->then};
    if (!args->then.out.accumulate) plain_map(&epilogue);
    if (args->norm) plain_norm(args->norm);
}

const tk_backend *unfused_reference_backend(void) {
    static tk_backend table;
    table = *reference_backend();
    table.matmul = unfused_matmul;
    return &table;
}
