/* Moving saved activations to the host and back. See offload.h. */
#include "parallel/offload.h"

/* A context's state of offload. */
typedef struct tki_offloader {
    tki_object object;
    tki_node *leaving; /* the end of the group that is on its way to the host, or NULL */
} tki_offloader;

/* What offload knows of one value. */
typedef struct tki_offload_record {
    tki_span *host_copy; /* NULL unless the value's data has been sent */
    int64_t group_refs;  /* while a group is sent: the references to the data that it has accounted for */
} tki_offload_record;

typedef enum tki_offload_place { TKI_ON_DEVICE, TKI_LEAVING, TKI_ON_HOST, TKI_RETURNING } tki_offload_place;

/* The state of the node that ends a group. */
typedef struct tki_offload_group {
    tki_offload_place place;
    tki_move_ticket ticket; /* of its latest copy. Those to the host are awaited before any starts back. */
    tki_node *previous;     /* the node that ends the group before, if there is one */
} tki_offload_group;

/* Makes the record if the value has none. Returns NULL on failure. */
static tki_offload_record *tki_offload_record_of(tk_context *tk, tki_value *x) {
    if (!x->memory.offload)
        x->memory.offload =
            (tki_offload_record *)tki_recycler_take(&tk->env, &tk->graph->records, sizeof(tki_offload_record));
    return x->memory.offload;
}

static void tki_free_offload_record(tk_context *tk, tki_offload_record *record) {
    tki_pool_give(&tk->host_pool, record->host_copy);
    tki_recycler_give(&tk->graph->records, record);
}

static const tki_span *tki_host_copy_of(const tki_value *x) {
    return x->memory.offload ? x->memory.offload->host_copy : NULL;
}

/* The value that owns the memory which x is a view of; x itself if it is no view. */
static tki_value *tki_memory_owner_of(tki_value *x) {
    while (x->memory.base) x = x->memory.base;
    return x;
}

typedef void (*tki_saved_visitor)(tk_context *tk, tki_offload_group *group, tki_value *x);

/* Visits the value of each saved edge of the group that `end` ends. */
static void tki_visit_saved(tk_context *tk, tki_node *end, tki_saved_visitor visit) {
    tki_offload_group *group = (tki_offload_group *)end->state;
    for (const tki_node *node = end->earlier; node && node != group->previous; node = node->earlier)
        for (const tki_edge *edge = node->inputs; edge < node->extras + node->extra_count; edge++)
            if (edge->saved && edge->value) visit(tk, group, edge->value);
}

/* Counts one of the group's references to x, and sends x once the group has all of them. A view that only the group
 * needs counts as one such reference to its base. */
static void tki_send_saved(tk_context *tk, tki_offload_group *group, tki_value *x) {
    while (true) {
        tki_offload_record *record = tki_offload_record_of(tk, x);
        if (!record) return;
        record->group_refs++;
        if (record->group_refs != x->refs.data) return;
        if (!x->memory.base) break;
        x = x->memory.base;
    }
    if (!x->memory.span) return;
    const int64_t bytes = x->memory.span->bytes;
    tki_span *copy = tki_pool_take(&tk->host_pool, bytes, TK_MEMORY_ACTIVATIONS);
    x->memory.offload->host_copy = copy;
    if (copy) group->ticket = tki_move(tk->device, TKI_TO_HOST, copy->data, x->data, bytes);
}

/* Clears what tki_send_saved counted, so that the next group starts from 0. */
static void tki_reset_group_refs(tk_context *tk, tki_offload_group *group, tki_value *x) {
    (void)tk;
    (void)group;
    for (; x; x = x->memory.base)
        if (x->memory.offload) x->memory.offload->group_refs = 0;
}

/* Frees the device memory of a value that has arrived on the host. */
static void tki_free_saved(tk_context *tk, tki_offload_group *group, tki_value *x) {
    (void)group;
    tki_value *owner = tki_memory_owner_of(x);
    if (!tki_host_copy_of(owner)) return;
    tki_pool_give(tk->pool, owner->memory.span);
    owner->memory.span = NULL;
    owner->data = NULL;
}

/* Starts to copy a value back. Its data gets a new address, so a view has to be pointed at it again. */
static void tki_fetch_saved(tk_context *tk, tki_offload_group *group, tki_value *x) {
    tki_value *owner = tki_memory_owner_of(x);
    const tki_span *copy = tki_host_copy_of(owner);
    if (!copy) return;
    if (!owner->memory.span) {
        owner->memory.span = tki_pool_take(tk->pool, copy->bytes, TK_MEMORY_ACTIVATIONS);
        if (!owner->memory.span) return;
        owner->data = owner->memory.span->data;
        group->ticket = tki_move(tk->device, TKI_TO_DEVICE, owner->data, copy->data, copy->bytes);
    }
    int64_t offset = 0;
    for (const tki_value *view = x; view != owner; view = view->memory.base) offset += view->memory.base_offset;
    x->data = (char *)owner->data + offset;
}

/* Starts to fetch this group, and as many of the earlier ones as the layout's horizon says. */
static void tki_offload_group_backward(tk_context *tk, tki_node *node) {
    for (int ahead = 0; node && ahead <= tk->mesh.layout.offload_horizon; ahead++) {
        tki_offload_group *group = (tki_offload_group *)node->state;
        if (group->place == TKI_ON_HOST) {
            tki_visit_saved(tk, node, tki_fetch_saved);
            group->place = TKI_RETURNING;
        }
        node = group->previous;
    }
}

/* The node that ends a group is freed just before the group's own nodes run, so they wait for their data here. */
static void tki_offload_group_dispose(tk_context *tk, tki_node *node) {
    tki_offloader *offloader = tk->graph->offloader;
    tki_wait_for_move(tk->device, ((tki_offload_group *)node->state)->ticket);
    if (offloader->leaving == node) offloader->leaving = NULL;
}

/* Waits for the group that is on its way to the host, and frees its device memory. */
static void tki_finish_sending(tk_context *tk, tki_offloader *offloader) {
    if (!offloader->leaving) return;
    tki_offload_group *group = (tki_offload_group *)offloader->leaving->state;
    tki_wait_for_move(tk->device, group->ticket);
    tki_visit_saved(tk, offloader->leaving, tki_free_saved);
    group->place = TKI_ON_HOST;
    offloader->leaving = NULL;
}

/* The end_group hook. At most one group is on its way to the host at a time. */
static void tki_offload_end_group(tk_context *tk, bool send) {
    static const tki_op op = {tki_offload_group_backward, tki_offload_group_dispose, true};
    tki_graph *graph = tk->graph;
    if (!tk_ok(tk) || !graph->scope.tape || graph->pipeline.shapes_only) return;
    tki_finish_sending(tk, graph->offloader);
    tki_node *node = tki_append_marker(tk, &op, "offload", sizeof(tki_offload_group));
    if (!node) return;
    tki_offload_group *group = (tki_offload_group *)node->state;
    group->previous = node->earlier;
    while (group->previous && group->previous->op != &op) group->previous = group->previous->earlier;
    if (!send) return;
    tki_visit_saved(tk, node, tki_send_saved);
    tki_visit_saved(tk, node, tki_reset_group_refs);
    group->place = TKI_LEAVING;
    graph->offloader->leaving = node;
}

/* The offloader is newer than the graph, so tk_close destroys it first. */
static void tki_offloader_destroy(tki_object *object) { object->tk->graph->offloader = NULL; }

void tki_install_offload(tk_context *tk) {
    static const tki_offload_hooks hooks = {tki_offload_end_group, tki_free_offload_record};
    tki_graph *graph = tki_graph_of(tk);
    if (!graph || graph->offloader || !tk->mesh.layout.offload_activations) return;
    graph->offloader = (tki_offloader *)tki_object_new(tk, sizeof(tki_offloader), tki_offloader_destroy, "offload");
    if (graph->offloader) graph->offload_hooks = &hooks;
}
