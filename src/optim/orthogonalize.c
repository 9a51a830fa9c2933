/* The Newton-Schulz iteration, with the coefficients of Jordan and others (2024), which torch.optim.Muon has too.
 *
 * The matrix is first divided by its Frobenius norm, so that no singular value is above 1. A round then maps each
 * singular value s to a s + b s^3 + c s^5:
 *
 *     g = x x^T;  p = a + b g + c g^2;  x = p x
 *
 * A tall matrix takes g = x^T x and x = x p instead, so g and p are always squares of the shorter side. */
#include "optim/orthogonalize.h"

#include "params/masters.h"

#define TKI_MUON_A 3.4445F
#define TKI_MUON_B (-4.7750F)
#define TKI_MUON_C 2.0315F
#define TKI_MUON_LEAST_NORM 1e-7F

typedef struct tki_newton_schulz {
    tk_context *tk;
    tk_type type;
    int64_t rows, columns;
    int64_t side; /* the shorter one */
} tki_newton_schulz;

static tki_view tki_new_square(const tki_newton_schulz *ns) {
    return tki_matrix(tki_value_new(ns->tk, ns->type, tki_shape_2d(ns->side, ns->side)));
}

/* to = from / its Frobenius norm. The norm stays on the device. */
static void tki_normalize_matrix(const tki_newton_schulz *ns, tki_view to, tki_view from) {
    tki_device *device = ns->tk->device;
    tki_totals *totals = (tki_totals *)tki_workspace(ns->tk, 1, sizeof(tki_totals) / sizeof(float));
    tki_zero(device, totals, sizeof *totals);
    const tki_measure_args squares = {ns->rows * ns->columns, from, 2, 1, totals, NULL};
    tki_run_measure(device, &squares);
    const tki_normalize_args division = {squares.count, from, to, totals, TKI_MUON_LEAST_NORM};
    tki_run_normalize(device, &division);
}

static void tki_add_to_diagonal(const tki_newton_schulz *ns, tki_view square, float number) {
    const tk_shape shape = {1, {ns->side}};
    tki_strided diagonal = tki_flat_operand(square.data, square.type);
    diagonal.step[TK_MAX_RANK - 1] = square.stride + 1;
    tki_compute(ns->tk, diagonal, tki_formula_of(TKI_ADD, shape, diagonal, tki_strided_constant(number)));
}

/* A new square a b. */
static tki_view tki_square_of_product(const tki_newton_schulz *ns, tki_view a, tki_view b) {
    const tki_view product = tki_new_square(ns);
    tki_multiply(ns->tk, product, a, b, TKI_NEITHER, ns->side, ns->side, ns->side);
    return product;
}

/* A new square x x^T, or x^T x if x is tall. */
static tki_view tki_gram_matrix(const tki_newton_schulz *ns, tki_view x) {
    const tki_view g = tki_new_square(ns);
    if (ns->rows <= ns->columns) {
        tki_multiply(ns->tk, g, x, x, TKI_B_TRANSPOSED, ns->side, ns->side, ns->columns);
    } else {
        tki_multiply(ns->tk, g, x, x, TKI_A_TRANSPOSED, ns->side, ns->side, ns->rows);
    }
    return g;
}

/* A new square a + g (b + c g). */
static tki_view tki_round_polynomial(const tki_newton_schulz *ns, tki_view g) {
    tki_map_args inner = TK_ZERO;
    inner.rows = ns->side;
    inner.columns = ns->side;
    inner.x = g;
    inner.scale = TKI_MUON_C;
    inner.then.out = tki_new_square(ns);
    tki_run_map(ns->tk->device, &inner);
    tki_add_to_diagonal(ns, inner.then.out, TKI_MUON_B);
    const tki_view p = tki_square_of_product(ns, g, inner.then.out);
    tki_add_to_diagonal(ns, p, TKI_MUON_A);
    return p;
}

/* to = p from, or from p if they are tall. */
static void tki_apply_square(const tki_newton_schulz *ns, tki_view to, tki_view p, tki_view from) {
    if (ns->rows <= ns->columns) {
        tki_multiply(ns->tk, to, p, from, TKI_NEITHER, ns->rows, ns->columns, ns->side);
    } else {
        tki_multiply(ns->tk, to, from, p, TKI_NEITHER, ns->rows, ns->columns, ns->side);
    }
}

void tki_orthogonalize(tk_context *tk, tki_view x, int64_t rows, int64_t columns, int rounds) {
    const int64_t mark = tki_mark(tk);
    const tki_newton_schulz ns = {tk, x.type, rows, columns, tki_min(rows, columns)};
    /* A product cannot overwrite its operand, so the matrix goes back and forth between two buffers, and ends in x. */
    const tki_view buffers[2] = {x, tki_matrix(tki_value_new(tk, x.type, tki_shape_2d(rows, columns)))};
    tki_normalize_matrix(&ns, buffers[rounds % 2], x);
    for (int left = rounds; left > 0; left--) {
        const int64_t round_mark = tki_mark(tk);
        const tki_view from = buffers[left % 2];
        const tki_view p = tki_round_polynomial(&ns, tki_gram_matrix(&ns, from));
        tki_apply_square(&ns, buffers[(left - 1) % 2], p, from);
        tki_unwind(tk, round_mark);
    }
    tki_unwind(tk, mark);
}
