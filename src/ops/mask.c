/* Block masks for attention. See mask.h. */
#include "ops/mask.h"

#include "autograd/sequences.h"

#include "context/ranks.h"

enum { TKI_MOST_MASK_BLOCKS = 1 << 16, TKI_MASK_WORD_BITS = 32 };

/* What the share of pairs that a mask hides depends on. It has no padding, so memcmp can compare two. */
typedef struct tki_mask_use {
    int64_t first_head, heads, length, window, causal;
} tki_mask_use;

struct tk_mask {
    tki_object object;
    int64_t length, heads;
    uint32_t *bits;         /* on the host: the side of the queries, and then that of the keys */
    tki_span *span;         /* the same on the device */
    int64_t side_words;     /* in each of the two */
    tki_mask_side by_query; /* it points to the host's bits */
    tki_mask_use counted;   /* the latest use */
    double hidden;          /* the share of that use's pairs that the mask hides, for counting FLOPs */
};

static void tki_mask_destroy(tki_object *object) {
    tki_pool_give(&object->tk->own_pool, ((tk_mask *)object)->span);
    tki_free(&object->tk->env, ((tk_mask *)object)->bits);
}

/* Context parallelism pads a sample to this. */
static int64_t tki_padded_length(const tk_context *tk, int64_t length) {
    return tki_round_up(length, 2 * (int64_t)tk->mesh.layout.context);
}

static void tki_set_mask_bit(uint32_t *row, int64_t block) {
    row[block / TKI_MASK_WORD_BITS] |= 1U << (block % TKI_MASK_WORD_BITS);
}

/* Asks the caller's function about every pair of blocks, and uploads the bits. Blocks of padding see nothing. */
static void tki_fill_mask(tk_context *tk, tk_mask *mask, tk_mask_desc desc) {
    const int64_t blocks = tki_ceil_div(desc.length, desc.block);
    const int64_t rows = tki_ceil_div(tki_padded_length(tk, desc.length), desc.block);
    const int64_t row_words = tki_ceil_div(rows, TKI_MASK_WORD_BITS);
    const int64_t head_words = rows * row_words;
    mask->length = desc.length;
    mask->heads = desc.heads;
    mask->side_words = tki_size_mul(desc.heads, head_words);
    mask->bits = (uint32_t *)tki_alloc(&tk->env, mask->side_words, 2 * sizeof(uint32_t), "the mask");
    if (!mask->bits) return;
    for (int64_t head = 0; head < desc.heads; head++) {
        uint32_t *by_query = mask->bits + head * head_words;
        uint32_t *by_key = by_query + mask->side_words;
        for (int64_t query = 0; query < blocks; query++) {
            for (int64_t key = 0; key < blocks; key++) {
                if (!desc.sees(desc.user, head, query, key)) continue;
                tki_set_mask_bit(by_query + query * row_words, key);
                tki_set_mask_bit(by_key + key * row_words, query);
            }
        }
    }
    mask->by_query.bits = mask->bits;
    mask->by_query.head_words = desc.heads > 1 ? head_words : 0;
    mask->by_query.words = (uint32_t)row_words;
    mask->by_query.block = tki_divisor_of(desc.block);

    const int64_t bytes = mask->side_words * 2 * (int64_t)sizeof(uint32_t);
    mask->span = tki_pool_take(&tk->own_pool, bytes, TK_MEMORY_WEIGHTS);
    if (mask->span) tki_upload(&tk->own_device, mask->span->data, mask->bits, bytes);
}

static void tki_check_mask_desc(tk_context *tk, tk_mask_desc desc) {
    if (!desc.sees) {
        tki_fail(&tk->env, "tk_mask_new: the mask lacks its function, `sees`");
    } else if (desc.length < 1 || desc.length > TKI_MAX_LENGTH) {
        tki_fail(&tk->env, "tk_mask_new: a length is 1 to %d, not %lld", TKI_MAX_LENGTH, (long long)desc.length);
    } else if (desc.block < 1 || desc.heads < 1) {
        tki_fail(&tk->env, "tk_mask_new: the block and the heads are at least 1, not %lld and %lld",
                 (long long)desc.block, (long long)desc.heads);
    } else if (tki_ceil_div(desc.length, desc.block) > TKI_MOST_MASK_BLOCKS) {
        tki_fail(&tk->env, "tk_mask_new: %lld positions in blocks of %lld are more than %d blocks",
                 (long long)desc.length, (long long)desc.block, TKI_MOST_MASK_BLOCKS);
    }
}

tk_mask *tk_mask_new(tk_context *tk, tk_mask_desc desc) {
    if (!tk_ok(tk)) return NULL;
    if (!desc.block) desc.block = 16;
    if (!desc.heads) desc.heads = 1;
    tki_check_mask_desc(tk, desc);
    desc.block = tki_min(desc.block, desc.length);
    tk_mask *mask = (tk_mask *)tki_object_new(tk, sizeof *mask, tki_mask_destroy, "the mask");
    if (mask) tki_fill_mask(tk, mask, desc);
    if (tk_ok(tk)) return mask;
    tki_object_free((tki_object *)mask);
    return NULL;
}

void tk_mask_free(tk_mask *mask) {
    tk_context *tk = mask ? mask->object.tk : NULL;
    if (tk && tk->graph && (tk->graph->tapes.live || tk->graph->scope.depth)) {
        tki_fail(&tk->env, "tk_mask_free: a block is running, or a tape may still use the mask");
    } else {
        tki_object_free((tki_object *)mask);
    }
}

/* 1 + 2 + ... + n */
static double tki_triangular_number(int64_t n) { return n > 0 ? (double)n * (double)(n + 1) / 2 : 0; }

/* How many pairs of these queries and keys have the key at most `ahead` positions past the query. That is a rectangle
 * below a diagonal, counted by inclusion and exclusion of the triangles at its four corners. */
static double tki_pairs_up_to(tki_range queries, tki_range keys, int64_t ahead) {
    return tki_triangular_number(ahead + queries.end - keys.begin) -
           tki_triangular_number(ahead + queries.begin - keys.begin) -
           tki_triangular_number(ahead + queries.end - keys.end) +
           tki_triangular_number(ahead + queries.begin - keys.end);
}

/* How many of their pairs the causal mask and the window allow. */
static double tki_pairs_within(tki_mask_use use, tki_range queries, tki_range keys) {
    return tki_pairs_up_to(queries, keys, use.causal ? 0 : use.length) - tki_pairs_up_to(queries, keys, -use.window);
}

/* The share of those pairs that the block mask hides, averaged over this rank's heads. */
static double tki_hidden_share(const tki_mask_side *by_query, tki_mask_use use) {
    const tki_range all = tki_range_of(0, use.length);
    const int64_t layouts = by_query->head_words ? use.heads : 1;
    const int64_t block = by_query->block.value;
    double seen = 0;
    for (int64_t head = use.first_head; head < use.first_head + layouts; head++) {
        for (int64_t query = 0; query < use.length; query += block) {
            const tki_range queries = tki_range_of(query, tki_min(query + block, use.length));
            tki_range keys = TK_ZERO;
            while (keys.end < all.end) {
                keys = tki_next_allowed(by_query, head, queries, tki_range_of(keys.end, all.end));
                seen += tki_pairs_within(use, queries, keys);
            }
        }
    }
    return 1 - seen / (double)layouts / tki_pairs_within(use, all, all);
}

/* The mask if it is one of the context's, and otherwise NULL. It never reads one that may have been freed. */
static tk_mask *tki_find_mask(const tk_context *tk, const tk_mask *mask) {
    tki_object *object = tk->newest;
    while (object && object != (const tki_object *)mask) object = object->older;
    return object && object->destroy == tki_mask_destroy ? (tk_mask *)object : NULL;
}

static bool tki_check_mask_fits(tk_context *tk, const char *name, const tk_mask *mask, int64_t heads, int64_t length) {
    if (mask->heads > 1 && mask->heads != heads)
        return tki_fail(&tk->env, "%s: the mask has layouts for %lld heads, but there are %lld", name,
                        (long long)mask->heads, (long long)heads);
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const int64_t needed = tki_running_cache(tk) ? sequences->end_position : length;
    const int64_t covered = tki_is_divided(sequences) ? tki_padded_length(tk, mask->length) : mask->length;
    if (needed > covered)
        return tki_fail(&tk->env, "%s: the mask has %lld positions, too few for %lld", name, (long long)mask->length,
                        (long long)needed);
    return tk_ok(tk);
}

void tki_use_mask(tk_context *tk, const char *name, const tk_mask *given, int64_t heads, tki_attention_args *args) {
    tk_mask *mask = tki_find_mask(tk, given);
    if (!mask) {
        tki_fail(&tk->env, "%s: the mask belongs to another context, or has been freed", name);
        return;
    }
    tki_mask_use use = TK_ZERO;
    use.length = args->length;
    if (!tki_check_mask_fits(tk, name, mask, heads, use.length)) return;
    use.first_head = args->heads < heads ? tk_place_in(tk, TK_GROUP_TENSOR).rank * args->heads : 0;
    use.heads = args->heads;
    use.window = args->window;
    use.causal = args->causal;
    if (memcmp(&use, &mask->counted, sizeof use) != 0) {
        mask->counted = use;
        mask->hidden = tki_hidden_share(&mask->by_query, use);
    }

    /* The two sides differ only in their bits, which the kernel reads on the device. */
    const uint32_t *bits = (const uint32_t *)mask->span->data + use.first_head * mask->by_query.head_words;
    args->mask.by_query = mask->by_query;
    args->mask.by_query.bits = bits;
    args->mask.by_key = mask->by_query;
    args->mask.by_key.bits = bits + mask->side_words;
    args->mask.hidden = mask->hidden;
}
