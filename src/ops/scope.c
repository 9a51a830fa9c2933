/* Scopes that free temporaries. See scope.h. */
#include "ops/scope.h"

tk_scope tk_scope_begin(tk_context *tk) {
    const int64_t mark = tki_mark(tk);
    const tk_shape one = {1, {1}};
    tk_scope scope = TK_ZERO;
    if (tki_value_over(tk, TK_I32, one, NULL)) scope.id = tk->graph->handles.slots[mark].id;
    return scope;
}

/* The place of the scope's marker on the stack. If the scope cannot end here, it sets an error and returns -1. */
static int64_t tki_find_scope_marker(tk_context *tk, tk_scope scope) {
    int64_t place = scope.id ? tki_mark(tk) - 1 : -1;
    while (place >= 0 && tk->graph->handles.slots[place].id != scope.id) place--;
    const char *problem;
    if (!scope.id) {
        problem = "the scope is missing; tk_scope_begin makes one";
    } else if (place < 0) {
        problem = "the scope has ended already: by this call, with an enclosing scope, or with the block that began it";
    } else if (place < tk->graph->scope.first_slot) {
        problem = "the scope began outside this block, and has to end there";
    } else {
        return place;
    }
    tki_fail(&tk->env, "tk_scope_end: %s", problem);
    return -1;
}

/* Retains the tensors' values, so that they outlive their handles. Returns a record that lists them, or NULL. */
static tki_value **tki_retain_kept(tk_context *tk, const tk_tensor *kept, int count) {
    if (!count || !tk || !tk_ok(tk)) return NULL;
    const int64_t bytes = count * (int64_t)sizeof(void *);
    tki_value **values = (tki_value **)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (!values) return NULL;
    for (int i = 0; i < count; i++) values[i] = kept[i].id ? tki_retain(tki_peek(tk, "tk_scope_end", kept[i])) : NULL;
    return values;
}

void tk_scope_end_many(tk_context *tk, tk_scope scope, tk_tensor *kept, int count) {
    if (count < 0 || (count && !kept)) {
        if (tk) tki_fail(&tk->env, "tk_scope_end_many: the count, %d, is negative or has no array", count);
        count = 0;
    }
    const int64_t place = tk ? tki_find_scope_marker(tk, scope) : -1;
    tki_value **values = tki_retain_kept(tk, kept, count);
    if (place >= 0) {
        tki_unwind(tk, place + 1);
        /* Dropping the marker also reclaims the slots just below it whose handles were dropped in the scope. */
        const tk_tensor marker = {scope.id};
        tk_drop(tk, marker);
    }
    for (int i = 0; i < count; i++) {
        tki_value *value = values ? values[i] : NULL;
        kept[i] = tki_handle(tk, value);
        tki_release(tk, value);
    }
    if (values) tki_recycler_give(&tk->graph->records, (void *)values);
}

tk_tensor tk_scope_end(tk_context *tk, tk_scope scope, tk_tensor kept) {
    tk_scope_end_many(tk, scope, &kept, 1);
    return kept;
}
