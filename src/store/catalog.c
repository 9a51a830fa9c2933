/* Pools the ranks' segments into the tensors of a checkpoint; see catalog.h. Each rank sends a list of its pieces to
 * all others. They all sort the same pieces in the same way, so they agree on who saves what, and on any error. */
#include "store/catalog.h"

#include "base/utf8.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct tki_catalog_tensor {
    int64_t count;
    const tki_param *own;
} tki_catalog_tensor;

/* What becomes of one of this rank's segments. */
typedef struct tki_catalog_segment {
    int64_t tensor;
    bool saves;
} tki_catalog_segment;

typedef struct tki_catalog {
    tki_object object;
    tk_params *params;
    tki_names names;
    tki_catalog_tensor *tensors; /* numbered as the names are */
    int64_t tensor_capacity;
    tki_catalog_segment *segments; /* numbered as the set's list is */
} tki_catalog;

/* A segment as the ranks exchange it. In a rank's list, the name of its tensor follows it. A count of 0 ends the list.
 */
typedef struct tki_catalog_piece {
    int64_t count, whole_count, first, rows;
    int64_t rank, segment; /* whose it is, and its number there */
    int64_t tensor;        /* The receiver fills this in. */
    int32_t counted;       /* in norms */
    int32_t name_bytes;    /* with the terminator and any padding */
} tki_catalog_piece;

typedef struct tki_piece_list {
    tki_catalog_piece *pieces;
    int64_t count, capacity;
} tki_piece_list;

static void tki_catalog_destroy(tki_object *object) {
    tki_catalog *catalog = (tki_catalog *)object;
    tki_env *env = &object->tk->env;
    catalog->params->catalog = NULL;
    tki_names_close(env, &catalog->names);
    tki_free(env, catalog->tensors);
    tki_free(env, catalog->segments);
}

/* ---- This rank's pieces ---- */

static int64_t tki_whole_count_of(const tki_param *segment) {
    return segment->place.whole_count ? segment->place.whole_count : segment->count;
}

/* Whether a name comes back from a checkpoint as it went in. */
static bool tki_is_storable_name(const char *name) {
    const char *const end = name + strlen(name);
    for (const char *at = name; at < end; at += tki_utf8_size(at, end))
        if (!tki_utf8_size(at, end)) return false;
    return end - name < TKI_MAX_NAME;
}

/* There is room for the longest name, and for a place in every group. */
typedef struct tki_piece_name {
    char text[TKI_MAX_NAME + 200];
} tki_piece_name;

/* The name of the tensor that a segment is a piece of. */
static tki_piece_name tki_piece_name_of(const tki_param *segment) {
    static const char groups[][12] = {"world", "tensor", "context", "data", "expert", "shard", "replica", "pipeline"};
    const tki_mesh *mesh = &segment->owner->object.tk->mesh;
    tki_piece_name name = TK_ZERO;
    snprintf(name.text, TKI_MAX_NAME, "%s", segment->info.name);
    if (segment->place.whole_count) return name;
    for (int group = 0; group < TKI_COUNT(groups); group++) {
        const tk_place place = mesh->places[group];
        if (!(segment->place.split & (1U << group)) || place.size == 1) continue;
        const size_t used = strlen(name.text);
        snprintf(name.text + used, sizeof name.text - used, " (%.11s %d/%d)", groups[group], place.rank, place.size);
    }
    return name;
}

/* Writes this rank's list, unless `to` is NULL, and returns its bytes. The piece that ends it is left as it is. */
static int64_t tki_pack_pieces(const tk_params *params, char *to) {
    const int64_t piece_bytes = sizeof(tki_catalog_piece);
    int64_t bytes = 0;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *segment = &params->list[i];
        const tki_piece_name name = tki_piece_name_of(segment);
        const int64_t name_size = (int64_t)strlen(name.text) + 1;
        tki_catalog_piece piece = TK_ZERO;
        piece.count = segment->count;
        piece.whole_count = tki_whole_count_of(segment);
        piece.first = segment->place.first;
        piece.rows = segment->place.rows;
        piece.rank = params->object.tk->mesh.world.rank;
        piece.segment = i;
        piece.counted = segment->counted;
        piece.name_bytes = (int32_t)tki_round_up(name_size, 4); /* tki_gather moves words of 4 bytes. */
        if (to) {
            memcpy(to + bytes, &piece, sizeof piece);
            memcpy(to + bytes + piece_bytes, name.text, (size_t)name_size);
        }
        bytes += piece_bytes + piece.name_bytes;
    }
    return bytes + piece_bytes;
}

/* ---- All ranks' pieces ---- */

/* Notes a piece in the list, and its tensor in the catalog. */
static void tki_add_catalog_piece(tki_catalog *catalog, tki_piece_list *list, tki_catalog_piece piece,
                                  const char *name) {
    tk_context *tk = catalog->object.tk;
    tki_env *env = &tk->env;
    const int64_t known = catalog->names.count;
    catalog->tensors = (tki_catalog_tensor *)tki_grow(env, catalog->tensors, &catalog->tensor_capacity, known + 1,
                                                      sizeof *catalog->tensors, "the ranks' segments");
    list->pieces = (tki_catalog_piece *)tki_grow(env, list->pieces, &list->capacity, list->count + 1, sizeof piece,
                                                 "the ranks' segments");
    if (env->failed) return;
    piece.tensor = tki_names_add(env, &catalog->names, name);
    if (piece.tensor < 0) return;
    list->pieces[list->count++] = piece;

    tki_catalog_tensor *tensor = &catalog->tensors[piece.tensor];
    if (piece.tensor == known) {
        tensor->count = piece.whole_count;
        tensor->own = NULL;
    }
    if (tensor->count != piece.whole_count)
        tki_fail(env, "segment %s: its whole has %lld elements on one rank and %lld on rank %lld; check its split",
                 name, (long long)tensor->count, (long long)piece.whole_count, (long long)piece.rank);
    if (piece.rank != tk->mesh.world.rank) return;
    if (tensor->own) tki_fail(env, "two segments would be saved as %s; rename one", name);
    tensor->own = &catalog->params->list[piece.segment];
    catalog->segments[piece.segment].tensor = piece.tensor;
}

static void tki_unpack_pieces(tki_catalog *catalog, tki_piece_list *list, const char *from) {
    while (tk_ok(catalog->object.tk)) {
        tki_catalog_piece piece;
        memcpy(&piece, from, sizeof piece);
        if (!piece.count) return;
        tki_add_catalog_piece(catalog, list, piece, from + sizeof piece);
        from += sizeof piece + (size_t)piece.name_bytes;
    }
}

static void tki_gather_pieces(tki_catalog *catalog, tki_piece_list *list) {
    tk_context *tk = catalog->object.tk;
    double most_bytes = (double)tki_pack_pieces(catalog->params, NULL);
    tk_largest_over(tk, TK_GROUP_WORLD, &most_bytes, 1);
    const int64_t bytes = (int64_t)most_bytes;
    char *own = (char *)tki_alloc(&tk->env, bytes, 1, "the ranks' segments");
    if (!own) return;
    tki_pack_pieces(catalog->params, own);
    const char *all = (const char *)tki_gather(&tk->mesh, TK_GROUP_WORLD, own, bytes);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++) tki_unpack_pieces(catalog, list, all + rank * bytes);
    tki_free(&tk->env, own);
}

/* By tensor, then by place, and then by rank. */
static int tki_compare_catalog_pieces(const void *a, const void *b) {
    const tki_catalog_piece *left = (const tki_catalog_piece *)a;
    const tki_catalog_piece *right = (const tki_catalog_piece *)b;
    if (left->tensor != right->tensor) return left->tensor < right->tensor ? -1 : 1;
    if (left->first != right->first) return left->first < right->first ? -1 : 1;
    if (left->rank != right->rank) return left->rank < right->rank ? -1 : 1;
    return 0;
}

/* Walks the sorted pieces of one tensor along a row. It checks that each starts where the one before it ends, or is a
 * copy of that one, and has the first of the copies saved. */
static void tki_assign_pieces(tki_catalog *catalog, const tki_catalog_piece *pieces, int64_t count) {
    tk_context *tk = catalog->object.tk;
    const char *name = catalog->names.text[pieces->tensor];
    int64_t covered = 0;
    bool counted = false; /* Norms count one of the copies so far. Two that they count hold different elements. */
    for (const tki_catalog_piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->rows != pieces->rows) tki_fail(&tk->env, "segment %s: the ranks give it different rows", name);
        const bool same_place = piece > pieces && piece->first == piece[-1].first && piece->count == piece[-1].count;
        if (same_place && !(counted && piece->counted)) {
            counted = counted || piece->counted;
            continue;
        }
        if (piece->first > covered) break;
        if (piece->first < covered)
            tki_fail(&tk->env, "segment %s: ranks %lld and %lld both place a part of it at element %lld", name,
                     (long long)piece[-1].rank, (long long)piece->rank, (long long)piece->first);
        if (piece->rank == tk->mesh.world.rank) catalog->segments[piece->segment].saves = true;
        covered += piece->count / piece->rows;
        counted = piece->counted != 0;
    }
    if (covered < pieces->whole_count / pieces->rows)
        tki_fail(&tk->env, "segment %s: no rank has element %lld of its whole", name, (long long)covered);
}

static void tki_fill_catalog(tki_catalog *catalog) {
    tki_env *env = &catalog->object.tk->env;
    const tk_params *params = catalog->params;
    for (int64_t i = 0; i < params->count; i++)
        if (!tki_is_storable_name(params->list[i].info.name))
            tki_fail(env, "the name of segment number %lld cannot be saved: it has to be UTF-8 of fewer than %d bytes",
                     (long long)i, TKI_MAX_NAME);
    catalog->segments = (tki_catalog_segment *)tki_alloc(env, params->count, sizeof *catalog->segments, "a catalog");
    tki_piece_list list = TK_ZERO;
    tki_gather_pieces(catalog, &list);
    if (list.count) qsort(list.pieces, (size_t)list.count, sizeof *list.pieces, tki_compare_catalog_pieces);
    for (int64_t first = 0; first < list.count && !env->failed;) {
        int64_t end = first + 1;
        while (end < list.count && list.pieces[end].tensor == list.pieces[first].tensor) end++;
        tki_assign_pieces(catalog, &list.pieces[first], end - first);
        first = end;
    }
    tki_free(env, list.pieces);
}

bool tki_need_catalog(tk_params *params) {
    tk_context *tk = params->object.tk;
    if (!params->wrapped || params->catalog) return tk_ok(tk);
    tki_catalog *catalog = (tki_catalog *)tki_object_new(tk, sizeof *catalog, tki_catalog_destroy, "a catalog");
    if (!catalog) return false;
    catalog->params = params;
    params->catalog = catalog;
    tki_fill_catalog(catalog);
    if (!tk_ok(tk)) tki_object_free(&catalog->object);
    return tk_ok(tk);
}

/* ---- Looking things up ---- */

int64_t tki_saved_tensor_count(const tk_params *params) {
    return params->catalog ? params->catalog->names.count : params->count;
}

tki_saved_tensor tki_saved_tensor_at(const tk_params *params, int64_t index) {
    const tki_catalog *catalog = params->catalog;
    tki_saved_tensor tensor = TK_ZERO;
    if (catalog) {
        tensor.name = catalog->names.text[index];
        tensor.shape.rank = 1;
        tensor.shape.size[0] = catalog->tensors[index].count;
        tensor.own = catalog->tensors[index].own;
    } else {
        tensor.own = &params->list[index];
        tensor.name = tensor.own->info.name;
        tensor.shape = tensor.own->info.shape;
    }
    return tensor;
}

int64_t tki_find_saved_tensor(const tk_params *params, const char *name) {
    return tki_names_find(params->catalog ? &params->catalog->names : &params->names, name);
}

tki_saved_tensor tki_saved_tensor_of(const tki_param *param) {
    const tk_params *params = param->owner;
    const int64_t index = param - params->list;
    return tki_saved_tensor_at(params, params->catalog ? params->catalog->segments[index].tensor : index);
}

bool tki_saves_slice(const tki_param *param) {
    const tk_params *params = param->owner;
    return params->catalog ? params->catalog->segments[param - params->list].saves : param->counted;
}

tk_range tki_find_saved_element(const tki_param *param, int64_t index) {
    if (!param->owner->wrapped) return tki_find_in_slice(param, index);
    const int64_t row_length = tki_whole_count_of(param) / param->place.rows;
    const int64_t width = param->count / param->place.rows;
    const int64_t column = index % row_length;
    const int64_t own_column = column - param->place.first;
    tk_range run = {-1, row_length - column};
    if (own_column < 0) {
        run.count = -own_column;
    } else if (own_column < width) {
        run.first = index / row_length * width + own_column;
        run.count = width - own_column;
    }
    return run;
}
