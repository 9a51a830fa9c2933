/* Names, shapes, reference counts, handles and the making of values. See tensor.h. */
#include "autograd/tensor.h"

#include <stdio.h>

/* A handle's id has the index of its slot in its low bits, and a serial number above those. Its top bit is always set,
 * so that it is never 0. */
enum { TKI_SLOT_BITS = 22, TKI_MOST_SLOTS = 1 << TKI_SLOT_BITS };
#define TKI_HANDLE_TOP_BIT ((uint64_t)1 << 63)

#define TKI_TOO_MANY_ELEMENTS ((int64_t)1 << 53)

static void tki_graph_destroy(tki_object *object) {
    tki_graph *graph = (tki_graph *)object;
    tki_free(&object->tk->env, graph->handles.slots);
    tki_names_close(&object->tk->env, &graph->names);
    tki_recycler_close(&object->tk->env, &graph->records);
    object->tk->graph = NULL;
}

tki_graph *tki_graph_of(tk_context *tk) {
    if (!tk_ok(tk)) return NULL;
    if (tk->graph) return tk->graph;
    tk->graph = (tki_graph *)tki_object_new(tk, sizeof(tki_graph), tki_graph_destroy, "the table of tensors");
    /* Serial numbers start at a hash of the context, so that another context's handles are stale here. */
    if (tk->graph) tk->graph->handles.serial = tki_key_at(0, (uintptr_t)tk);
    return tk->graph;
}

/* ---- Names and shapes ---- */

const char *tki_full_name(tk_context *tk, const char *name) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return "";
    char full[TKI_MAX_NAME];
    int prefix = (int)graph->scope.path_length;
    if (!name) name = "";
    if (name[0] == '/') {
        prefix = 0;
        name++;
    }
    const int length = snprintf(full, sizeof full, "%.*s%s", prefix, graph->path, name);
    if (length == prefix) tki_fail(&tk->env, "an op or parameter under \"%s\" has no name", full);
    if (length >= TKI_MAX_NAME - 1) tki_fail(&tk->env, "the name \"%s...\" is over %d bytes", full, TKI_MAX_NAME - 2);
    tki_trace_name(tk, full);
    int64_t number = tk_ok(tk) ? tki_names_add(&tk->env, &graph->names, full) : -1;
    return number < 0 ? "" : graph->names.text[number];
}

int64_t tki_elements(tk_shape shape) {
    int64_t count = 1;
    for (int i = 0; i < shape.rank; i++) count = tki_size_mul(count, shape.size[i]);
    return count;
}

bool tki_same_shape(tk_shape a, tk_shape b) {
    return a.rank == b.rank && memcmp(a.size, b.size, (size_t)a.rank * sizeof a.size[0]) == 0;
}

bool tki_check_shape(tk_context *tk, const char *op, tk_shape shape) {
    if (!tk_ok(tk)) return false;
    if (shape.rank < 1 || shape.rank > TK_MAX_RANK)
        return tki_fail(&tk->env, "%s: a shape has 1 to %d axes, not %d", op, TK_MAX_RANK, shape.rank);
    for (int i = 0; i < shape.rank; i++)
        if (shape.size[i] < 1) return tki_fail(&tk->env, "%s: the shape %s is empty", op, tki_describe(shape).text);
    if (tki_elements(shape) < TKI_TOO_MANY_ELEMENTS) return true;
    return tki_fail(&tk->env, "%s: the shape %s has 2^53 elements or more", op, tki_describe(shape).text);
}

tk_shape tki_shape_2d(int64_t rows, int64_t columns) {
    tk_shape shape = {2, {rows, columns}};
    return shape;
}

tki_shape_text tki_describe(tk_shape shape) {
    tki_shape_text out = {"[]"};
    int used = 1;
    for (int i = 0; i < shape.rank; i++) {
        const char *after = i + 1 < shape.rank ? ", " : "]";
        used += snprintf(out.text + used, sizeof out.text - (size_t)used, "%lld%s", (long long)shape.size[i], after);
    }
    return out;
}

tki_view tki_view_by(const tki_value *x, int64_t columns) {
    if (!x) return tki_view_of(NULL, TK_F32, 0);
    return tki_view_of(x->data, x->type, x->run ? x->stride : columns);
}

tki_view tki_matrix(const tki_value *x) { return tki_view_by(x, x ? tki_columns(x) : 0); }

/* ---- Reference counts ---- */

tki_value *tki_retain_record(tki_value *x) {
    if (x) x->refs.record++;
    return x;
}

/* NOLINTBEGIN(misc-no-recursion): it goes only from a value to its gradient, base, attachment or recipe. */
void tki_release_record(tk_context *tk, tki_value *x) {
    if (!x) return;
    x->refs.record--;
    if (x->refs.record) return;
    tki_release(tk, x->gradient);
    tki_release_record(tk, x->packed.buffer);
    tki_recycler_give(&tk->graph->records, x->known.targets);
    tki_recycler_give(&tk->graph->records, x);
}

tki_value *tki_retain(tki_value *x) {
    if (x) x->refs.data++;
    return tki_retain_record(x);
}

void tki_attach(tki_value *gradient, tki_value *attachment) { gradient->attachment.value = tki_retain(attachment); }

void tki_drop_attachment(tk_context *tk, tki_value *gradient) {
    if (!gradient) return;
    tki_release(tk, gradient->attachment.value);
    gradient->attachment.value = NULL;
}

void tki_drop_recipe(tk_context *tk, tki_value *x) {
    tki_recipe *recipe = x->memory.recipe;
    if (!recipe) return;
    x->memory.recipe = NULL;
    for (int i = 0; i < TKI_RECIPE_OPERANDS; i++) tki_release(tk, recipe->operands[i]);
    tki_recycler_give(&tk->graph->records, recipe);
}

static void tki_free_value_data(tk_context *tk, tki_value *x) {
    tki_pool_give(tk->pool, x->memory.span);
    if (x->memory.offload) tk->graph->offload_hooks->free_record(tk, x->memory.offload);
    tki_release(tk, x->memory.base);
    tki_drop_attachment(tk, x);
    tki_drop_recipe(tk, x);
    x->data = NULL;
    x->memory.span = NULL;
    x->memory.offload = NULL;
    x->memory.base = NULL;
}

void tki_release(tk_context *tk, tki_value *x) {
    if (!x) return;
    x->refs.data--;
    if (x->refs.data == 0) tki_free_value_data(tk, x);
    tki_release_record(tk, x);
}
/* NOLINTEND(misc-no-recursion) */

/* ---- Handles ---- */

/* NULL if the handle is no tensor, or is stale. */
static tki_slot *tki_slot_of(const tki_graph *graph, tk_tensor x) {
    const int64_t index = (int64_t)(x.id % TKI_MOST_SLOTS);
    if (!graph || !x.id || index >= graph->handles.count) return NULL;
    tki_slot *slot = &graph->handles.slots[index];
    return slot->id == x.id ? slot : NULL;
}

static bool tki_slot_is_in_scope(const tki_graph *graph, const tki_slot *slot) {
    return slot && slot - graph->handles.slots >= graph->scope.first_slot;
}

static bool tki_is_from_another_chunk(const tki_graph *graph, const tki_value *x) {
    return graph->pipeline.chunk && x->origin.chunk && x->origin.chunk != graph->pipeline.chunk;
}

tki_value *tki_peek(tk_context *tk, const char *op, tk_tensor x) {
    const tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    const tki_slot *slot = tki_slot_of(graph, x);
    const char *problem;
    if (!x.id) {
        problem = "a tensor is missing";
    } else if (!slot) {
        problem = "a tensor handle is stale: it was dropped, or the block that made it has returned";
    } else if (!tki_slot_is_in_scope(graph, slot)) {
        problem = "a tensor was made outside this block; pass it as one of the block's inputs";
    } else if (tki_is_from_another_chunk(graph, slot->value)) {
        problem = "a tensor is from an earlier stage of the pipeline; pass it to each block between as an input";
    } else {
        return slot->value;
    }
    tki_fail(&tk->env, "%s: %s", op, problem);
    return NULL;
}

tki_value *tki_use(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_peek(tk, op, x);
    tki_materialize(tk, value);
    return tk_ok(tk) ? value : NULL;
}

tk_tensor tki_handle(tk_context *tk, tki_value *x) {
    tk_tensor handle = TK_ZERO;
    tki_graph *graph = tki_graph_of(tk);
    if (!graph || !x) return handle;
    const int64_t index = graph->handles.count;
    if (index == TKI_MOST_SLOTS) tki_fail(&tk->env, "over %d tensor handles are live; see tk_drop", (int)index);
    graph->handles.slots = (tki_slot *)tki_grow(&tk->env, graph->handles.slots, &graph->handles.capacity, index + 1,
                                                sizeof(tki_slot), "tensors");
    if (!tk_ok(tk)) return handle;
    graph->handles.serial++;
    handle.id = TKI_HANDLE_TOP_BIT | (graph->handles.serial << TKI_SLOT_BITS) | (uint64_t)index;
    graph->handles.slots[index].id = handle.id;
    graph->handles.slots[index].value = tki_retain(x);
    graph->handles.count++;
    return handle;
}

int64_t tki_mark(tk_context *tk) { return tk && tk->graph ? tk->graph->handles.count : 0; }

void tki_unwind(tk_context *tk, int64_t mark) {
    while (tki_mark(tk) > mark) {
        tki_handle_stack *handles = &tk->graph->handles;
        handles->count--;
        tki_release(tk, handles->slots[handles->count].value);
    }
}

/* ---- Making and copying values ---- */

tki_value *tki_value_over(tk_context *tk, tk_type type, tk_shape shape, void *data) {
    tki_graph *graph = tki_graph_of(tk);
    tki_value *x = graph ? (tki_value *)tki_recycler_take(&tk->env, &graph->records, sizeof *x) : NULL;
    if (!x) return NULL;
    x->shape = shape;
    x->type = type;
    x->data = data;
    x->origin.chunk = graph->pipeline.chunk;
    if (tki_handle(tk, x).id) return x;
    tki_recycler_give(&graph->records, x);
    return NULL;
}

void tki_value_allocate(tk_context *tk, tki_value *x) {
    if (tk->graph->pipeline.shapes_only) {
        /* It gets an address that nothing reads, so that it is not taken as absent. */
        x->memory.span = NULL;
        x->data = tk->device->backend->allocate(tk->device, 0, "");
        return;
    }
    const int64_t bytes = tki_size_mul(tki_elements(x->shape), tki_type_size(x->type));
    x->memory.span = tki_pool_take(tk->pool, bytes, TK_MEMORY_ACTIVATIONS);
    x->data = x->memory.span ? x->memory.span->data : NULL;
}

tki_value *tki_value_new(tk_context *tk, tk_type type, tk_shape shape) {
    tki_value *x = tki_value_over(tk, type, shape, NULL);
    if (x) tki_value_allocate(tk, x);
    return tk_ok(tk) ? x : NULL;
}

void tki_defer(tk_context *tk, tki_value *x, const tki_recipe *recipe) {
    if (!tk_ok(tk)) return;
    x->memory.recipe = (tki_recipe *)tki_recycler_take(&tk->env, &tk->graph->records, sizeof *recipe);
    if (!x->memory.recipe) return;
    *x->memory.recipe = *recipe;
    for (int i = 0; i < TKI_RECIPE_OPERANDS; i++) tki_retain(recipe->operands[i]);
}

void tki_materialize(tk_context *tk, tki_value *x) {
    if (!tki_is_deferred(x)) return;
    tki_value_allocate(tk, x);
    if (!tk_ok(tk)) return;
    x->memory.recipe->run(tk, x, NULL);
    tki_drop_recipe(tk, x);
}

tki_value *tki_value_part(tk_context *tk, tki_value *base, tk_shape shape, int64_t offset, int64_t run) {
    const tki_view view = tki_view_at(tki_matrix(base), 0, offset);
    tki_value *part = tki_value_over(tk, view.type, shape, view.data);
    if (!part) return NULL;
    part->memory.base = tki_retain(base);
    part->memory.base_offset = offset * tki_type_size(view.type);
    part->run = run;
    part->stride = view.stride;
    return part;
}

float *tki_workspace(tk_context *tk, int64_t rows, int64_t columns) {
    return (float *)tki_matrix(tki_value_new(tk, TK_F32, tki_shape_2d(rows, columns))).data;
}

void tki_copy(tk_context *tk, const tki_value *to, const tki_value *from, bool accumulate) {
    if (!tk_ok(tk)) return;
    if (from && !from->run && !to->run && from->type == to->type && !accumulate) {
        tki_copy_bytes(tk->device, to->data, from->data, tki_elements(to->shape) * tki_type_size(to->type));
        return;
    }
    int64_t columns = to->run; /* If either is a view, its runs are the rows of the copy. */
    if (!columns && from) columns = from->run;
    if (!columns) columns = tki_columns(to);
    tki_view out = tki_view_by(to, columns);
    out.accumulate = accumulate;
    tki_copy_rows(tk, out, tki_view_by(from, columns), tki_elements(to->shape) / columns, columns);
}

void tki_copy_rows(tk_context *tk, tki_view to, tki_view from, int64_t rows, int64_t columns) {
    tki_map_args map = TK_ZERO;
    map.rows = rows;
    map.columns = columns;
    map.scale = 1;
    map.x = from;
    map.then.out = to;
    if (to.data) tki_run_map(tk->device, &map);
}

tki_value *tki_dense(tk_context *tk, tki_value *x) {
    if (!x || !x->run) return x;
    tki_value *dense = tki_value_new(tk, x->type, x->shape);
    tki_copy(tk, dense, x, false);
    return dense;
}

/* ---- The trace of a model's ops ---- */

static uint64_t *tki_running_trace(const tk_context *tk) {
    const tki_frame *frame = tk && tk->graph ? tk->graph->scope.frame : NULL;
    return frame ? frame->habits.trace : NULL;
}

void tki_trace_name(const tk_context *tk, const char *name) {
    uint64_t *trace = tki_running_trace(tk);
    if (trace) *trace = tki_key_named(*trace, name);
}

void tki_trace_number(const tk_context *tk, double number) {
    uint64_t *trace = tki_running_trace(tk);
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    if (trace) *trace = tki_key_at(*trace, bits);
}

/* ---- The public calls ---- */

/* Rounds the values to x's type on the host, and uploads them. */
static void tki_write_values(tk_context *tk, const tki_value *x, const float *values) {
    float staged[TKI_STAGING];
    const int64_t total = tki_elements(x->shape);
    const int64_t size = tki_type_size(x->type);
    for (int64_t done = 0; done < total; done += TKI_STAGING) {
        const int64_t count = tki_min(TKI_STAGING, total - done);
        tki_narrow(staged, x->type, values + done, count);
        tki_upload(tk->device, (char *)x->data + done * size, staged, count * size);
    }
}

/* Noting the range of the ids here lets ops check them with no look at device memory, and the copy of
 * targets tells a head which rows it can leave out. */
static void tki_write_ids(tk_context *tk, tki_value *x, const int32_t *ids) {
    const int64_t count = tki_elements(x->shape);
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] == TK_IGNORE) {
            x->known.ids.has_ignored = true;
            continue;
        }
        x->known.ids.lowest = (int32_t)tki_min(x->known.ids.lowest, ids[i]);
        x->known.ids.highest = (int32_t)tki_max(x->known.ids.highest, ids[i]);
    }
    const int64_t bytes = count * (int64_t)sizeof *ids;
    tki_upload(tk->device, x->data, ids, bytes);
    if (x->known.ids.has_ignored) x->known.targets = (int32_t *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (x->known.targets) memcpy(x->known.targets, ids, (size_t)bytes);
}

tki_value *tki_ids_new(tk_context *tk, tk_shape shape, const int32_t *ids) {
    tki_value *x = tki_value_new(tk, TK_I32, shape);
    if (x) tki_write_ids(tk, x, ids);
    return tk_ok(tk) ? x : NULL;
}

static bool tki_has_one_source(const tk_tensor_desc *desc) {
    if (desc->values) return !desc->ids && !desc->memory;
    if (desc->ids) return !desc->memory;
    return desc->memory != NULL;
}

tk_tensor tk_tensor_new(tk_context *tk, tk_tensor_desc desc) {
    tk_tensor handle = TK_ZERO;
    if (!tki_check_shape(tk, "tk_tensor_new", desc.shape)) return handle;
    if (!tki_has_one_source(&desc)) tki_fail(&tk->env, "tk_tensor_new: give one of memory, values or ids");
    tki_expose_positions(tk, "tk_tensor_new");
    if (desc.ids && desc.needs_gradient) tki_fail(&tk->env, "tk_tensor_new: ids have no gradient");
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_value_over(tk, desc.ids ? TK_I32 : tk->precision, desc.shape, desc.memory);
    if (x && !desc.memory) tki_value_allocate(tk, x);
    if (x && x->data && desc.ids) tki_write_ids(tk, x, desc.ids);
    if (x && x->data && desc.values) tki_write_values(tk, x, desc.values);
    if (!x || !tk_ok(tk)) {
        tki_unwind(tk, mark);
        return handle;
    }
    x->needs_gradient = desc.needs_gradient;
    x->leaf = true;
    handle.id = tk->graph->handles.slots[mark].id; /* the handle that x was made with */
    return handle;
}

void tk_drop(tk_context *tk, tk_tensor x) {
    if (!tk || !x.id) return;
    tki_graph *graph = tk->graph;
    tki_slot *slot = tki_slot_of(graph, x);
    if (tk_ok(tk) && !tki_slot_is_in_scope(graph, slot)) {
        tki_use(tk, "tk_drop", x); /* for its error */
        return;
    }
    if (!slot) return;
    tki_release(tk, slot->value);
    memset(slot, 0, sizeof *slot);
    /* Empty slots are reused only once they are on top of the stack. */
    while (graph->handles.count > graph->scope.first_slot && !graph->handles.slots[graph->handles.count - 1].id)
        graph->handles.count--;
}

tk_shape tki_shape_of(tk_context *tk, tk_tensor x) {
    const tk_shape none = TK_ZERO;
    const tki_value *value = tki_peek(tk, "tk_shape_of", x);
    return value ? tki_whole_shape(value) : none;
}

tk_shape tk_shape_of(tk_context *tk, tk_tensor x) {
    const tki_graph *graph = tki_graph_of(tk);
    if (graph && graph->scope.frame) graph->scope.frame->habits.asks_shapes = true;
    return tki_shape_of(tk, x);
}

tk_type tk_type_of(tk_context *tk, tk_tensor x) {
    const tki_value *value = tki_peek(tk, "tk_type_of", x);
    return value ? value->type : TK_F32;
}
