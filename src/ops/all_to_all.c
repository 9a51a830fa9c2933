/* An all-to-all exchange of a tensor. See all_to_all.h. */
#include "ops/all_to_all.h"

tk_tensor tk_all_to_all(tk_context *tk, tk_tensor input, tk_group group) {
    const int64_t mark = tki_mark(tk);
    const int ranks = tk_place_in(tk, group).size;
    const char *name = tki_full_name(tk, "all_to_all");
    tki_value *x = tki_use_any_real(tk, name, input);
    if (!x) return tki_finish_op(tk, mark, NULL, NULL);
    if (tk->graph->scope.frame || (x->needs_gradient && tk->graph->scope.tape))
        tki_fail(&tk->env, "%s: it has no gradient, and cannot be called in a model", name);
    if ((unsigned)group > TK_GROUP_PIPELINE) tki_fail(&tk->env, "%s: there is no group %d", name, (int)group);
    if (x->shape.size[0] != ranks)
        tki_fail(&tk->env, "%s: %s does not start with the group's size, %d", name, tki_describe(x->shape).text, ranks);

    x = tki_dense(tk, x);
    tki_value *y = x ? tki_value_new(tk, x->type, x->shape) : NULL;
    if (!y) return tki_finish_op(tk, mark, NULL, NULL);
    const int64_t per_rank = tki_elements(x->shape) / ranks;
    tki_exchange_now(tki_comm_of(tk, group), tki_exchange_of(TK_ALL_TO_ALL, x->data, y->data, per_rank, x->type));
    return tki_finish_op(tk, mark, NULL, y);
}
