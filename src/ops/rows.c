/* Lists of rows. See rows.h. */
#include "ops/rows.h"

tki_row_list tki_row_list_new(tk_context *tk, int64_t count) {
    tki_row_list list = TK_ZERO;
    list.count = count;
    if (tk_ok(tk))
        list.host = (int32_t *)tki_recycler_take(&tk->env, &tk->graph->records, count * (int64_t)sizeof(int32_t));
    for (int64_t i = 0; list.host && i < count; i++) list.host[i] = TKI_NO_ROW;
    return list;
}

void tki_upload_row_list(tk_context *tk, tki_row_list *list) {
    if (!list->host) return;
    const tki_value *ids = tki_value_new(tk, TK_I32, tki_shape_2d(1, list->count));
    if (ids) {
        tki_upload(tk->device, ids->data, list->host, list->count * (int64_t)sizeof(int32_t));
        list->device = (const int32_t *)ids->data;
    }
    tki_recycler_give(&tk->graph->records, list->host);
    list->host = NULL;
}

tki_row_list tki_part_of_list(tki_row_list list, int64_t first, int64_t count) {
    if (list.device) list.device += first;
    list.count = count;
    return list;
}

static tki_embed_args tki_lookup_by(tki_row_list list, int64_t columns) {
    tki_embed_args args = TK_ZERO;
    args.rows = list.count;
    args.columns = columns;
    args.lookup.ids = list.device;
    args.lookup.positions = 1;
    args.lookup.count = INT32_MAX;
    return args;
}

void tki_gather_rows(tk_context *tk, tki_view to, tki_view from, tki_row_list list, int64_t columns) {
    tki_embed_args args = tki_lookup_by(list, columns);
    args.table = from;
    args.then.out = to;
    if (to.data) tki_run_embed(tk->device, &args);
}

void tki_add_to_rows(tk_context *tk, tki_view to, tki_view from, tki_row_list list, int64_t columns) {
    tki_embed_args args = tki_lookup_by(list, columns);
    args.dy = from;
    args.dtable = to;
    tki_run_embed_backward(tk->device, &args);
}
