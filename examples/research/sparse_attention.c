/* GPT-NeoX's sparse attention. A pattern says which blocks of keys a block of queries sees, and the causal mask applies
 * on top. Attention skips the others. */
#include "research.h"

#include <string.h>

sparsity sparsity_defaults(sparse_pattern pattern) {
    return (sparsity){pattern,
                      .block = 16,
                      .window = pattern <= SPARSE_FIXED ? 4 : 3,
                      .global_count = 1,
                      .random_count = pattern == BIGBIRD,
                      .groups = {1, {4}},
                      .globals = {1, {0}}};
}

static bool is_global(const sparsity *s, int64_t block) {
    for (int64_t n = 0; n < s->globals.count; n++)
        if (block >= s->globals.at[n] && block < (s->globals_ends.count ? s->globals_ends.at[n] : s->globals.at[n] + 1))
            return true;
    return false;
}

static int64_t group_of(const block_list *sizes, int64_t block) {
    int64_t n = 0;
    for (; n + 1 < sizes->count && block >= sizes->at[n]; n++) block -= sizes->at[n];
    return n + block / sizes->at[n];
}

typedef struct layout {
    const tk_context *tk;
    sparsity s;
    int64_t layer;
} layout;

/* Whether j is among the distinct blocks that row i draws from 0 to i. Each draw swaps a place of a list in order
 * with a later one, so following j's place tells whether it is taken. */
static bool is_drawn(const layout *l, int64_t head, int64_t i, int64_t j) {
    for (int64_t n = 0; n < l->s.random_count && n <= i; n++) {
        const double draw = tk_uniform(l->tk, "blocks", (uint64_t)(l->layer << 32 | head), (uint64_t)(i << 32 | n));
        const int64_t taken = n + (int64_t)(draw * (double)(i + 1 - n));
        if (taken == j) return true;
        if (j == n) j = taken;
    }
    return false;
}

static bool sees(const void *user, int64_t head, int64_t i, int64_t j) {
    const layout *l = user;
    const sparsity *s = &l->s;
    if (j > i) return false;
    const bool near = j >= i - s->window / 2;
    switch (s->pattern) {
    case SPARSE_FIXED: return j / s->window == i / s->window || j % s->window >= s->window - s->global_count;
    case SPARSE_VARIABLE:
        return group_of(&s->groups, j) == group_of(&s->groups, i) || is_global(s, j) || is_drawn(l, head, i, j);
    case BIGBIRD: return near || j < s->global_count || is_drawn(l, head, i, j);
    case BSLONGFORMER: return near || is_global(s, j) || is_global(s, i);
    default: return near;
    }
}

tk_mask *sparse_mask(tk_context *tk, sparsity s, int64_t length, int64_t heads, int64_t layer) {
    const layout l = {tk, s, layer};
    return tk_mask_new(tk, (tk_mask_desc){s.block, length, s.per_head ? heads : 1, sees, &l});
}

double sparse_share(const tk_context *tk, sparsity s, int64_t length, int64_t layer) {
    const layout l = {tk, s, layer};
    int64_t pairs = 0;
    for (int64_t i = 0; i * s.block < length; i++) {
        const int64_t rest = length - i * s.block, queries = rest < s.block ? rest : s.block;
        for (int64_t j = 0; j <= i; j++)
            if (sees(&l, 0, i, j)) pairs += j < i ? queries * s.block : queries * (queries + 1) / 2;
    }
    return 2 * (double)pairs / (double)(length * (length + 1));
}

/* Every other layer is sparse, as in GPT-3. */
static tk_tensor block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_layer own = *layer;
    own.mask = layer->index % 2 ? layer->user : NULL;
    return tk_gpt_block(tk, x, &own);
}

static tk_model *model(tk_context *tk, tk_gpt_desc gpt, const char *name) {
    sparse_pattern pattern = LOCAL;
    while (strcmp(sparse_attention[pattern].name, name) != 0) pattern++;
    sparsity s = sparsity_defaults(pattern);
    s.block = 4; /* to suit a short context */
    gpt.user = sparse_mask(tk, s, gpt.context, gpt.heads, 0);
    return tk_gpt(tk, gpt);
}

const experiment sparse_attention[] = {
    {"local", block, .model = model},           {"sparse_fixed", block, .model = model},
    {"sparse_variable", block, .model = model}, {"bigbird", block, .model = model},
    {"bslongformer", block, .model = model},    {0}};
