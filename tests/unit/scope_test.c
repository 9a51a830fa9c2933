/* Scopes that free temporaries. */
#include "models.h"
#include "ops/constants.h"
#include "ops/scope.h"

static float first_of(tk_context *tk, tk_tensor x) {
    float first = 0;
    tk_read(tk, x, 0, 1, &first);
    return first;
}

static int64_t bytes_in_use(const tk_context *tk) { return tk_memory_of(tk, TK_MEMORY_ACTIVATIONS).now; }

TEST(a_loop_of_scopes_takes_no_more_memory_or_handles_as_it_goes) {
    tk_context *tk = tiny_open(TK_F32);
    tk_tensor state = tk_filled(tk, tki_shape_2d(16, 16), 0);
    const int64_t bytes = bytes_in_use(tk);
    for (int i = 0; i < 100; i++) {
        const tk_scope scope = tk_scope_begin(tk);
        const tk_tensor next = tk_add(tk, tk_scale(tk, state, 1), tk_constant(tk, 1));
        tk_drop(tk, state);
        state = tk_scope_end(tk, scope, next);
    }
    CHECK(first_of(tk, state) == 100);
    CHECK(bytes > 0 && bytes_in_use(tk) == bytes && tki_mark(tk) == 1);
    CHECK_OK(tk);
    tk_close(tk);
}

/* Multiplies by x and adds to a sum, three times, so the sum is x^2 + x^3 + x^4. */
static void sum_powers_in_scopes(tk_context *tk) {
    const tk_tensor x = tk_tensor_new(tk, (tk_tensor_desc){{1, {1}}, (const float[]){2}, .needs_gradient = true});
    tk_tape *tape = tk_record(tk, (tk_tape_desc){0});
    const tk_scope outer = tk_scope_begin(tk);
    tk_tensor kept[3] = {x, tk_constant(tk, 0), {0}};
    for (int i = 0; i < 3; i++) {
        const tk_scope inner = tk_scope_begin(tk);
        kept[0] = tk_multiply(tk, tk_scale(tk, kept[0], 1), x);
        kept[1] = tk_add(tk, kept[1], kept[0]);
        tk_scope_end_many(tk, inner, kept, 3);
    }
    const tk_tensor sum = tk_scope_end(tk, outer, kept[1]);
    tk_backward(tape, sum, tk_constant(tk, 1));
    const float gradient = first_of(tk, tk_gradient_of(tk, x));
    if (tk_ok(tk)) CHECK(first_of(tk, sum) == 28 && gradient == 48 && !kept[2].id);
}

TEST(a_tape_keeps_what_it_needs_from_nested_scopes) {
    test_each_allocation((tk_context_desc){.threads = 1}, sum_powers_in_scopes);
}

static void end_the_callers_scope(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *scope) {
    out[0] = tk_scope_end(tk, *(const tk_scope *)scope, in[0]);
}

static void leave_a_scope_open(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *place) {
    **(tk_scope *const *)place = tk_scope_begin(tk);
    out[0] = tk_scale(tk, in[0], 2);
}

TEST(misusing_a_scope_is_an_error_that_says_how) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_tensor none = {0};
    tk_scope_end(tk, (tk_scope){0}, none), CHECK_ERROR(tk, "the scope is missing");
    const tk_tensor x = tk_constant(tk, 1);
    const tk_scope outer = tk_scope_begin(tk);
    tk_scope inner = tk_scope_begin(tk);
    const tk_tensor temporary = tk_scale(tk, x, 2);
    tk_tensor y;
    tk_block(tk, "b", (tk_block_desc){end_the_callers_scope, &x, 1, &y, 1, &outer, 0});
    CHECK_ERROR(tk, "began outside this block");
    CHECK(!tk_scope_end(tk, outer, none).id && tk_ok(tk));
    tk_scale(tk, temporary, 2), CHECK_ERROR(tk, "stale");
    tk_scope_end(tk, outer, x), CHECK_ERROR(tk, "has ended already");
    tk_scope_end(tk, inner, x), CHECK_ERROR(tk, "has ended already");
    tk_scope_end(tk, tk_scope_begin(tk), temporary), CHECK_ERROR(tk, "tk_scope_end", "stale");
    tk_scope_end_many(tk, tk_scope_begin(tk), NULL, 2), CHECK_ERROR(tk, "has no array");
    CHECK(tki_mark(tk) == 1);

    tk_scope *const place = &inner;
    tk_block(tk, "b", (tk_block_desc){leave_a_scope_open, &x, 1, &y, 1, (const void *)&place, 0});
    CHECK(first_of(tk, y) == 2);
    tk_scope_end(tk, inner, y), CHECK_ERROR(tk, "has ended already");
    tk_close(tk);
    CHECK(!tk_scope_end(NULL, tk_scope_begin(NULL), x).id);
}

TEST(a_scope_frees_its_tensors_after_an_error_too) {
    tk_context *tk = tiny_open(TK_F32);
    const tk_scope scope = tk_scope_begin(tk);
    const tk_tensor x = tk_filled(tk, tki_shape_2d(16, 16), 0);
    tk_fail(tk, "the first error");
    CHECK(!tk_scope_end(tk, scope, x).id);
    CHECK(bytes_in_use(tk) == 0 && tki_mark(tk) == 0);
    CHECK_ERROR(tk, "the first error");
    tk_close(tk);
}
