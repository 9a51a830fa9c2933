/* Each kind of exchange, against its definition. */
#include "ranks/ranks.h"

#include <stdlib.h>

/* Small whole numbers, whose sums every type holds exactly. */
static float element(int world_rank, int64_t index) {
    return (float)(((int64_t)world_rank * 7 + index * 3 + index / 31) % 23 - 11);
}

typedef struct buffer {
    tki_span *span;
    char *data;
    tk_type type;
    int64_t count;
} buffer;

static buffer filled(tk_context *tk, tk_type type, int64_t count, int world_rank) {
    buffer b = {tki_pool_take(tk->pool, (count + 1) * 4, TK_MEMORY_ACTIVATIONS), NULL, type, count};
    char *host = calloc((size_t)count, 4);
    if (!host || !b.span) abort();
    b.data = b.span->data + tki_type_size(type); /* aligned to no more than an element */
    for (int64_t i = 0; i < count; i++) {
        const float value = element(world_rank, i);
        if (type == TK_I32) ((int32_t *)host)[i] = (int32_t)value;
        if (type != TK_I32) tki_narrow(host + i * tki_type_size(type), type, &value, 1);
    }
    tki_upload(tk->device, b.data, host, count * tki_type_size(type));
    free(host);
    return b;
}

/* Frees the buffer too. The caller frees the result. */
static float *emptied(tk_context *tk, buffer b) {
    float *values = calloc((size_t)b.count, 4);
    int32_t *stored = calloc((size_t)b.count, 4);
    if (!values || !stored) abort();
    tki_download(tk->device, stored, b.data, b.count * tki_type_size(b.type));
    for (int64_t i = 0; b.type == TK_I32 && i < b.count; i++) values[i] = (float)stored[i];
    if (b.type != TK_I32) tki_widen(values, stored, b.type, b.count);
    tki_pool_give(tk->pool, b.span);
    free(stored);
    return values;
}

typedef struct party {
    tk_group group;
    tk_place place;
    int world_ranks[MOST_RANKS];
} party;

static party party_of(tk_context *tk, tk_group group) {
    party p = {group, tk_place_in(tk, group), {0}};
    double ranks[MOST_RANKS] = {0};
    ranks[p.place.rank] = tk_world_of(tk).rank;
    tk_sum_over(tk, group, ranks, MOST_RANKS);
    for (int i = 0; i < MOST_RANKS; i++) p.world_ranks[i] = (int)ranks[i];
    return p;
}

static float expected(const party *p, const tk_exchange *e, int64_t i) {
    const int64_t own_row = p->place.rank * e->count;
    if (e->kind == TK_BROADCAST || e->kind == TK_RECEIVE) return element(p->world_ranks[e->peer], i);
    if (e->kind == TK_ALL_GATHER || e->kind == TK_ALL_TO_ALL)
        return element(p->world_ranks[i / e->count], i % e->count + (e->kind == TK_ALL_TO_ALL ? own_row : 0));
    float sum = 0;
    for (int r = 0; r < p->place.size; r++)
        sum += element(p->world_ranks[r], i + (e->kind == TK_ALL_REDUCE ? 0 : own_row));
    return sum;
}

static void check_result(tk_context *tk, const party *p, const tk_exchange *e, buffer to) {
    float *got = emptied(tk, to);
    int64_t wrong = 0;
    for (int64_t i = 0; i < to.count; i++) wrong += got[i] != expected(p, e, i);
    CHECKF(!wrong, "kind %d, type %d, group %d: %lld of %lld are wrong", e->kind, e->type, p->group, (long long)wrong,
           (long long)to.count);
    free(got);
}

/* Starts every collective before it waits for any, and waits for the last first. */
static void check_collectives(tk_context *tk, const party *p, tk_type type, int64_t count, bool in_place) {
    const int rank = tk_world_of(tk).rank, size = p->place.size;
    tk_exchange list[TK_SEND];
    buffer from[TK_SEND], to[TK_SEND];
    tk_ticket tickets[TK_SEND];
    for (tk_exchange_kind kind = TK_ALL_REDUCE; kind < TK_SEND; kind++) {
        from[kind] = filled(tk, type, count * (kind == TK_REDUCE_SCATTER || kind == TK_ALL_TO_ALL ? size : 1), rank);
        to[kind] = filled(tk, type, count * (kind == TK_ALL_GATHER || kind == TK_ALL_TO_ALL ? size : 1), 100);
        list[kind] = (tk_exchange){kind, from[kind].data, to[kind].data, count, type, size - 1};
        if (in_place && kind != TK_REDUCE_SCATTER && kind != TK_ALL_TO_ALL) {
            char *own = to[kind].data + (kind == TK_ALL_GATHER ? p->place.rank * count * tki_type_size(type) : 0);
            tki_copy_bytes(tk->device, own, from[kind].data, count * tki_type_size(type));
            list[kind].from = own;
        }
        tickets[kind] = tk_exchange_start(tk, p->group, &list[kind], 1);
    }
    for (int kind = TK_SEND - 1; kind >= 0; kind--) {
        tk_exchange_wait(tk, tickets[kind]);
        check_result(tk, p, &list[kind], to[kind]);
        tki_pool_give(tk->pool, from[kind].span);
    }
}

/* Two messages go round a ring in one batch, and have to arrive in order. */
static void check_ring(tk_context *tk, const party *p, tk_type type, int64_t count) {
    const int size = p->place.size, next = (p->place.rank + 1) % size, previous = (p->place.rank + size - 1) % size;
    const buffer from = filled(tk, type, count + 1, tk_world_of(tk).rank);
    const buffer to[2] = {filled(tk, type, count, 100), filled(tk, type, count + 1, 100)};
    const tk_exchange list[] = {{TK_RECEIVE, NULL, to[0].data, count, type, previous},
                                {TK_SEND, from.data, NULL, count, type, next},
                                {TK_RECEIVE, NULL, to[1].data, count + 1, type, previous},
                                {TK_SEND, from.data, NULL, count + 1, type, next}};
    tk_exchange_wait(tk, tk_exchange_start(tk, p->group, list, 4));
    check_result(tk, p, &list[0], to[0]);
    check_result(tk, p, &list[2], to[1]);
    tki_pool_give(tk->pool, from.span);
}

static void exchange_in_each_group(tk_context *tk, void *user) {
    (void)user;
    if (!CHECK_OK(tk)) return;
    CHECK(strcmp(tk_world_of(tk).transport, ranks_transport) == 0);
    for (tk_group group = TK_GROUP_WORLD; group <= TK_GROUP_DATA; group++) {
        const party p = party_of(tk, group);
        for (tk_type type = TK_F32; type <= TK_I32; type++) {
            const int64_t count = type == (tk_type)group ? 70001 : 1 + 6 * (int)type;
            check_collectives(tk, &p, type, count, false);
            check_collectives(tk, &p, type, count, true);
            if (p.place.size > 1) check_ring(tk, &p, type, count);
        }
    }
    CHECK_OK(tk);
}

TEST(every_exchange_equals_its_definition) {
    on_ranks(3, (tk_context_desc){0}, exchange_in_each_group, NULL);
    on_ranks(4, (tk_context_desc){.layout = {.tensor = 2}}, exchange_in_each_group, NULL);
}

/* For each group in the enum's order, the ranks that are in it with rank 0 and with rank 5. */
typedef struct grid {
    tk_layout layout;
    const char *of_0, *of_5;
} grid;

static void check_grid(tk_context *tk, void *user) {
    const grid *g = user;
    char text[128] = "", *end = text;
    for (tk_group group = TK_GROUP_TENSOR; group <= TK_GROUP_PIPELINE; group++) {
        const party p = party_of(tk, group);
        for (int i = 0; i < p.place.size; i++) *end++ = (char)('0' + p.world_ranks[i]);
        *end++ = group < TK_GROUP_PIPELINE ? ' ' : '\0';
    }
    const int rank = tk_world_of(tk).rank;
    if (rank == 0 || rank == 5) CHECKF(strcmp(text, rank ? g->of_5 : g->of_0) == 0, "rank %d is in %s", rank, text);
    CHECK_OK(tk);
}

TEST(groups_follow_megatrons_order_and_the_other_placements) {
    /* tensor, context, data, expert, shard, replica, pipeline */
    grid grids[] = {
        {{.tensor = 2, .pipeline = 2}, "01 0 02 0 0 02 04", "45 5 57 5 5 57 15"},
        {{.tensor = 2, .pipeline = 2, .placement = "DPT"}, "01 0 04 0 0 04 02", "45 5 15 5 5 15 57"},
        {{.tensor = 2, .pipeline = 2, .placement = "TPD"}, "04 0 01 0 0 01 02", "15 5 45 5 5 45 57"},
        {{.tensor = 2, .context = 2, .expert = 4, .zero_stage = 1}, "01 02 04 0246 0246 0 0", "45 57 15 1357 1357 5 5"},
        {{.expert = 2, .zero_stage = 3, .shard_degree = 4}, "0 0 01234567 01 0123 04 0", "5 5 01234567 45 4567 15 5"}};
    for (int i = 0; i < TKI_COUNT(grids); i++)
        on_ranks(8, (tk_context_desc){.layout = grids[i].layout}, check_grid, &grids[i]);
}
