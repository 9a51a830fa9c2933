/* Token and position embeddings. See embedding.h. */
#include "ops/embedding.h"

/* The kernel's arguments that both directions share. */
static tki_embed_args tki_embed_args_of(const tk_context *tk, const tki_value *ids, const tki_value *table,
                                        const tki_value *y) {
    tki_embed_args args = TK_ZERO;
    args.rows = tki_rows(y);
    args.columns = tki_columns(y);
    args.lookup.ids = ids ? (const int32_t *)ids->data : NULL;
    args.lookup.positions = tki_whole_shape(y).size[1];
    args.lookup.first_row = tki_split_range(&y->split).first;
    args.lookup.first_id = tki_split_range(&table->split).first;
    args.lookup.count = table->shape.size[0];
    args.lookup.position_map = tki_position_map_of(tki_sequences_of(tk, tki_whole_shape(y)), args.lookup.positions);
    return args;
}

/* dtable[ids[r], :] += dz[r, :]. The kernel touches only those rows, so a new gradient is zeroed first. */
static void tki_embed_backward(tk_context *tk, tki_node *node) {
    tki_value *table = node->inputs[TKI_WEIGHT].value;
    tki_embed_args args = tki_embed_args_of(tk, node->inputs[TKI_X].value, table, node->outputs[0].value);
    args.dy = tki_matrix(tki_epilogue_backward(tk, node));
    args.dtable = tki_gradient_view(tk, table, args.columns);
    if (!args.dtable.data) return;
    if (!args.dtable.accumulate) tki_copy(tk, table->gradient, NULL, false);
    tki_run_embed_backward(tk->device, &args);
}

static void tki_check_learned_positions(tk_context *tk, const char *name, tk_shape residual, int64_t learned) {
    if (residual.rank != 3)
        tki_fail(&tk->env, "%s: the input %s is not [sample, position, channel]", name, tki_describe(residual).text);
    const tki_sequences *sequences = tki_sequences_of(tk, residual);
    const int64_t length = sequences ? sequences->end_position : residual.size[1];
    if (length > learned)
        tki_fail(&tk->env, "%s: a length of %lld is past the %lld learned positions", name, (long long)length,
                 (long long)learned);
}

static tki_value *tki_embed_forward(tk_context *tk, tki_fused_desc desc) {
    const tki_epilogue_desc epilogue = desc.epilogue;
    const tki_epilogue_desc none = TK_ZERO;
    const bool vocab_parallel = desc.weight && desc.weight->split.ranks;
    if (vocab_parallel) desc.epilogue = none;
    const tki_fused_op fused = tki_begin_fused_op(tk, &desc);
    if (!fused.y || !desc.weight) return NULL;
    if (fused.node) tki_save(&fused.node->inputs[TKI_X]);

    tki_embed_args args = tki_embed_args_of(tk, desc.x, desc.weight, fused.y);
    args.table = tki_matrix(desc.weight);
    args.then = fused.then;
    tki_run_embed(tk->device, &args);
    if (!vocab_parallel) return fused.y;
    return tki_unfused_epilogue(tk, desc.name, tki_summed(tk, desc.name, fused.y), epilogue);
}

tk_tensor tki_embed(tk_context *tk, const char *name, tk_tensor ids, tk_tensor table, tki_epilogue_desc epilogue) {
    static const tki_op op = {tki_embed_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const int64_t table_rows = tki_shape_of(tk, table).size[0];
    const bool by_position = !ids.id && epilogue.residual.id;
    const tki_value *residual = by_position ? tki_use(tk, name, epilogue.residual) : NULL;

    tki_fused_desc desc = TK_ZERO;
    desc.op = &op;
    desc.name = name;
    desc.epilogue = epilogue;
    desc.weight = tki_use_table(tk, name, table);
    if (!by_position) desc.x = tki_use_ids(tk, name, ids, table_rows, false);
    desc.shape = tki_shape_of(tk, by_position ? epilogue.residual : ids);
    if (!desc.weight || !tk_ok(tk)) return tki_finish_op(tk, mark, name, NULL);
    if (by_position) {
        tki_check_learned_positions(tk, name, desc.shape, table_rows);
    } else if (desc.shape.rank != 2) {
        tki_fail(&tk->env, "%s: the input %s is not [sample, position]", name, tki_describe(desc.shape).text);
    }
    desc.shape.rank = 3;
    desc.shape.size[2] = tki_columns(desc.weight);

    /* Under sequence parallelism, each rank looks up just its own positions. */
    if (residual && tki_is_split_along(residual, TKI_TOKENS) && desc.weight->leaf && !desc.weight->split.ranks) {
        desc.split = residual->split;
        desc.weight = tki_applied_to(tk, name, desc.weight, &desc.split);
    }
    return tki_finish_op(tk, mark, name, tki_embed_forward(tk, desc));
}
