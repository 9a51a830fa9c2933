/* The contract of every kernel: its struct of arguments, and what it computes. Each backend implements all of them.
 *
 * Pointers are device addresses, and sizes are at least 1. Whatever the types of its operands, a kernel computes in
 * fp32, and it gives the same bits on every run. A kernel allocates nothing: its caller supplies any workspace.
 * Operands are views, which carry their own type and stride, so 16-bit storage and slices need no kernels of their own.
 * A backward kernel shares its struct with the forward one, and dx names the gradient of x.
 * The inline functions are arithmetic that has to be the same on every backend. */
#pragma once
#include "base/random.h"
#include "device/blocks.h"
#include "device/formulas.h"
#include "device/places.h"
#include "device/soft_loss.h"

/* BEGIN PUBLIC */
typedef enum tk_activation {
    TK_IDENTITY,
    TK_GELU_TANH, /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, as in GPT-2 */
    TK_RELU,
    TK_RELU2,       /* max(x, 0)^2 */
    TK_SILU,        /* x sigmoid(x) */
    TK_GELU,        /* x times the normal distribution function of x */
    TK_GELU_SIGMOID /* x sigmoid(1.702 x) */
} tk_activation;

/* How a mixture of experts chooses each token's k experts and weights them. z is the token's logits, and p their
 * softmax. */
typedef enum tk_router {
    /* The experts with the largest z. Each is weighted by its p over the sum of p for those chosen, as in Mixtral. */
    TK_ROUTER_TOP,
    /* The same choice, but in training it is made after Sinkhorn's iteration has evened out the load. Each expert is
     * weighted by its p, or by sigmoid(z) if k is 1. */
    TK_ROUTER_SINKHORN,
    /* Token t of a micro-batch takes the experts t k to t k + k - 1, modulo their number. They are weighted as by
     * TK_ROUTER_TOP. */
    TK_ROUTER_BALANCED,
    /* The experts with the largest z, each weighted by its p, as in Qwen's mixtures without norm_topk_prob. */
    TK_ROUTER_TOP_UNNORMALIZED
} tk_router;
/* END PUBLIC */

static inline bool tki_is_activation(tk_activation activation) { return (unsigned)activation <= TK_GELU_SIGMOID; }

/* SiLU and the two approximate GELUs are z sigmoid(z (a + b z^2)). */
TKI_INLINE float tki_sigmoid_a(tk_activation activation) {
    if (activation == TK_SILU) return 1;
    return activation == TK_GELU_SIGMOID ? 1.702F : 1.59576912F; /* 2 sqrt(2 / pi) */
}

TKI_INLINE float tki_sigmoid_b(tk_activation activation) {
    return activation == TK_GELU_TANH ? 0.0713548163F : 0; /* 0.044715 a */
}

/* The normal distribution's tail beyond |z| is its density times this, with t = 1 / (1 + TKI_TAIL_STEP |z|), to within
 * 7.5e-8 (Abramowitz and Stegun, 26.2.17). It is a macro so that it serves vectors too. */
#define TKI_TAIL_STEP 0.2316419F
#define TKI_TAIL_RATIO(t) \
    ((t) * (0.319381530F + (t) * (-0.356563782F + (t) * (1.781477937F + (t) * (-1.821255978F + (t)*1.330274429F)))))
#define TKI_DENSITY_AT_0 0.398942280F

/* A row-major matrix with `stride` elements from one row to the next. An optional one is absent if `data` is NULL. */
typedef struct tki_view {
    void *data;
    int64_t stride;
    tk_type type;
    bool accumulate; /* for an output: add to what is there */
} tki_view;

TKI_INLINE tki_view tki_view_of(void *data, tk_type type, int64_t stride) {
    tki_view view = {data, stride, type, false};
    return view;
}

/* The part of a view that starts at [row, column]. */
TKI_INLINE tki_view tki_view_at(tki_view view, int64_t row, int64_t column) {
    if (view.data) view.data = (char *)view.data + (row * view.stride + column) * tki_type_size(view.type);
    return view;
}

/* An element is dropped if tki_mask_bits(its row's key, its column) < threshold, and otherwise multiplied by `scale`.
 * A row's key is a hash of its global coordinates, so the mask does not depend on how ranks split the tensor. */
typedef struct tki_dropout {
    uint32_t threshold; /* 0 turns dropout off */
    float scale;
    uint64_t key;                  /* a hash of the seed, the iteration and the op's name */
    int64_t first_sample;          /* in the global batch */
    int64_t positions;             /* rows in a sample or, if the map has places, in a token */
    int64_t first_row;             /* of this rank's part of the tensor; for attention, its first query */
    int64_t first_column;          /* likewise; for attention, its first head */
    tki_position_map position_map; /* attention does not use it */
    int64_t first_key;             /* only attention uses it */
} tki_dropout;

/* tki_mask_bits adds the column to the key's low half. Adding to that half beforehand thus shifts all columns. */
TKI_INLINE uint64_t tki_dropout_shift_key(uint64_t key, int64_t first_column) {
    const uint64_t high_half = (key >> 32) << 32;
    return high_half | (uint32_t)(key + (uint64_t)first_column);
}

/* The key of one of this rank's rows. */
TKI_INLINE uint64_t tki_dropout_row_key(const tki_dropout *dropout, int64_t row) {
    row += dropout->first_row;
    int64_t sample = row / dropout->positions;
    int64_t position = row % dropout->positions;
    if (dropout->position_map.places) {
        const tki_place place = dropout->position_map.places[sample];
        sample = place.sample;
        position += place.index * dropout->positions;
    } else {
        position = tki_global_position(&dropout->position_map, position);
    }
    const uint64_t sample_key = tki_key_at(dropout->key, (uint64_t)(dropout->first_sample + sample));
    return tki_dropout_shift_key(tki_key_at(sample_key, (uint64_t)position), dropout->first_column);
}

/* The key of one query's row of attention probabilities. */
TKI_INLINE uint64_t tki_dropout_query_key(const tki_dropout *dropout, int64_t sample, int64_t head, int64_t query) {
    const uint64_t sample_key = tki_key_at(dropout->key, (uint64_t)(dropout->first_sample + sample));
    const uint64_t head_key = tki_key_at(sample_key, (uint64_t)(dropout->first_column + head));
    const uint64_t query_key = tki_key_at(head_key, (uint64_t)(dropout->first_row + query));
    return tki_dropout_shift_key(query_key, dropout->first_key);
}

/* The epilogue: what a kernel does to its result v[rows, columns] before it writes it. In a forward pass, that is
 *     z = v + bias;  out = dropout(activation(z)) + residual
 * In a backward pass, v is a gradient, and the z that the forward pass saved is given:
 *     out = dropout(v activation'(z)) + residual */
typedef struct tki_epilogue {
    tki_view out;
    tki_view bias;     /* optional [columns] */
    tki_view residual; /* optional [rows, columns] */
    tki_view save_z;   /* optional output [rows, columns]: z, saved for the backward pass */
    tki_view saved_z;  /* optional [rows, columns]: a saved z, which selects the second form */
    tk_activation activation;
    tki_dropout dropout;
} tki_epilogue;

/* A sum over rows is formed in at most this many pieces, which are then added in order. */
static inline int64_t tki_most_pieces(int64_t rows) {
    const int64_t rows_per_piece = 32;
    const int64_t limit = 1024;
    return tki_min(tki_ceil_div(rows, rows_per_piece), limit);
}

/* epilogue(scale x[rows, columns]), with x = 0 if it is absent. `out` may be x, or absent. */
typedef struct tki_map_args {
    int64_t rows, columns;
    tki_view x;
    float scale;
    tki_epilogue then;
    tki_view column_sums; /* optional output [columns]: the results summed over rows, before `out` rounds them */
    float *workspace;     /* [tki_most_pieces(rows), columns]; needed only for column_sums */
} tki_map_args;

enum { TKI_MAX_NORM_WIDTH = 1 << 17 };

/* y[r, :] = (x[r, :] - mean) / sqrt(variance + epsilon) gain + bias, where the mean is 0 unless `centered`.
 * The backward kernel reads x, gain, stats and dy, and writes whichever of dx, dgain, dbias and dx_sums it has. */
typedef struct tki_norm_args {
    int64_t rows, columns;
    bool centered;
    float epsilon;
    tki_view x, gain, bias, y; /* gain and bias are optional */
    float *stats;              /* [rows, 2]: the mean and 1 / deviation */
    tki_view dy, dx, dgain, dbias;
    tki_view dx_sums; /* [columns]: the final dx, with what it accumulates to, summed over rows before rounding */
    float *workspace; /* backward: [tki_most_pieces(rows), tki_norm_sums, columns] */
} tki_norm_args;

/* How many sums over rows the backward kernel forms: dgain, dbias and perhaps dx_sums. */
TKI_INLINE int64_t tki_norm_sums(const tki_norm_args *args) { return args->dx_sums.data ? 3 : 2; }

/* epilogue(a[m, k] b[k, n]). A transposed operand is stored as a[k, m] or b[n, k]. a and b have one type, and the
 * output has that type or fp32. It overlaps no input, and accumulates only if the epilogue is otherwise empty.
 * A backend that cannot fuse the epilogue rounds the product to the output's type first.
 *
 * An FP8 product has its operands stored as a[m, k] and b[n, k], and b is E4M3. Its n and k are multiples of
 * TKI_FP8_MULTIPLE, and every row of a, b and the output is aligned to 16 bytes. If a is E4M3 too, as in a forward
 * pass, a GPU may keep fewer bits of the sums. */
typedef struct tki_matmul_args {
    int64_t m, n, k;
    tki_view a, b;
    bool a_transposed, b_transposed;
    tki_epilogue then;
    const tki_norm_args *norm; /* optional: a norm whose x is the output, to be run in the same pass if possible */
    float unscale;             /* multiplies an FP8 product, to undo the scales of its operands */
    /* These say that a size differs from step to step, as an expert's rows do. A backend that prepares for each shape
     * then prepares for a range of sizes at once. */
    bool m_varies, k_varies;
} tki_matmul_args;

enum { TKI_FP8_MULTIPLE = 16 };

/* Where a kernel puts a result x[rows, columns] in FP8. It rounds scale x to that type, and raises *largest to the bits
 * of max |x|, which is the amax. The number of columns is a multiple of TKI_FP8_MULTIPLE, and zeros pad each row of the
 * transposed form to such a multiple. Both forms are optional, dense and aligned. */
typedef struct tki_fp8_output {
    tk_type type;
    float scale;
    uint8_t *plain, *transposed; /* [rows, columns], and its transpose */
    uint32_t *largest;
} tki_fp8_output;

/* Casts x[rows, columns] to FP8. */
typedef struct tki_quantize_args {
    int64_t rows, columns;
    tki_view x;
    tki_fp8_output fp8;
} tki_quantize_args;

/* The norm kernel and then the cast of its y, which is rounded to x's type but never stored. The FP8 type is E4M3, and
 * the plain form has to be present. */
typedef struct tki_norm_to_fp8_args {
    tki_norm_args norm;
    tki_fp8_output fp8;
} tki_norm_to_fp8_args;

/* Which row of an embedding table each row of the result takes. */
typedef struct tki_lookup {
    const int32_t *ids; /* [rows], or NULL for a position embedding, where a row's id is its global position */
    int64_t positions, first_row; /* of a line, and where this rank's rows start among those of the pass */
    int64_t first_id, count;      /* the ids that this rank's table holds */
    tki_position_map position_map;
} tki_lookup;

/* The table's row for row r, or -1 if another rank has it. */
TKI_INLINE int64_t tki_look_up(const tki_lookup *lookup, int64_t r) {
    int64_t id;
    if (lookup->ids) {
        id = lookup->ids[r];
    } else {
        id = tki_position_of_row(&lookup->position_map, lookup->first_row + r, lookup->positions);
    }
    const int64_t row = id - lookup->first_id;
    return row >= 0 && row < lookup->count ? row : -1;
}

/* epilogue(table[row for r, :]), or of zeros if there is none.
 * The backward kernel adds dy[r, :] to that row of dtable, in the order of the rows. */
typedef struct tki_embed_args {
    int64_t rows, columns;
    tki_lookup lookup;
    tki_view table;
    tki_epilogue then;
    tki_view dy, dtable;
} tki_embed_args;

enum {
    TKI_MAX_HEAD_SIZE = 512,
    TKI_MAX_SUMMED_HEAD_SIZE = 64, /* past this, Hopper lacks the registers for the column sums below */
    TKI_SUMMED_POSITIONS = 16
};

/* Stands for log(0), but is finite. */
#define TKI_LOG_OF_NOTHING (-1e30F)

/* y = dropout(softmax(scale q k^T)) v for each sample and head. A row of q or y is one token's [heads, head_size], and
 * a row of k or v its [kv_heads, head_size]. Query i sees the keys j with i - window < j, and j <= i if `causal`,
 * that the mask allows. If there are none, its y is 0 and its log_sum is TKI_LOG_OF_NOTHING.
 * The backward kernel reads all of those and dy, and writes those of dq, dk and dv that are present.
 *
 * A regular call has samples of one length, with as many keys as queries. There are two other kinds:
 *     With `sequences`, each of those is a sample, with its own rows and its own coordinates for dropout. `length` is
 *     the longest, and a sequence's log_sums start at its row x heads.
 *     With `extra_keys`, there is one sample, it is not causal, and the window leaves each query a key. */
typedef struct tki_attention_args {
    int64_t samples, length, heads, kv_heads, head_size;
    int64_t window; /* at most `length` */
    bool causal;
    float scale;
    tki_dropout dropout;
    tki_view q, k, v, y;
    float *log_sums; /* [samples, heads, length]: the log of each softmax's denominator */
    tki_view dy, dq, dk, dv;
    float *workspace; /* backward: [tki_attention_workspace] */
    tki_block_mask mask;
    /* Optional fp32 outputs, from which a bias gets its gradient. Each row is the sum, before rounding, of
     * TKI_SUMMED_POSITIONS rows of one sample's dq, dk or dv. Those three must be present, and must not accumulate.
     * The call has to be regular. */
    tki_view dq_sums, dk_sums, dv_sums;
    const tki_sequence *sequences; /* optional [samples] */
    int64_t sequence_rows;         /* of all of those together */
    int64_t extra_keys;            /* how many more keys there are than queries; it may be negative */
} tki_attention_args;

TKI_INLINE int64_t tki_key_count(const tki_attention_args *args) { return args->length + args->extra_keys; }

/* The row of those sums that a position is added to. tki_sums_row(args, args->samples, 0) is the number of rows. */
TKI_INLINE int64_t tki_sums_row(const tki_attention_args *args, int64_t sample, int64_t position) {
    return sample * tki_ceil_div(args->length, TKI_SUMMED_POSITIONS) + position / TKI_SUMMED_POSITIONS;
}

/* The floats of the backward pass's workspace that one KV head takes, for that many rows of that many samples, and
 * for just one of dk and dv. On the CPU it holds that gradient, with room for whole tiles. On a GPU the two together
 * hold four numbers for each query that uses the head. */
static inline int64_t tki_half_workspace_for(const tki_attention_args *args, int64_t rows, int64_t samples) {
    const int64_t tile_rows = 32; /* the most that any backend's tile has, which is a CPU engine's square */
    const int64_t tile_columns = 32;
    const int64_t columns = tki_max(args->head_size, 2 * args->heads / args->kv_heads);
    return (rows + samples * tile_rows) * tki_round_up(columns, tile_columns);
}

/* The same for one sample of a call that has no sequences. */
static inline int64_t tki_attention_half_workspace(const tki_attention_args *args) {
    return tki_half_workspace_for(args, tki_max(args->length, tki_key_count(args)), 1);
}

/* The floats of the whole workspace. */
static inline int64_t tki_attention_workspace(const tki_attention_args *args) {
    if (args->sequence_rows)
        return 2 * args->kv_heads * tki_half_workspace_for(args, args->sequence_rows, args->samples);
    return 2 * args->kv_heads * args->samples * tki_attention_half_workspace(args);
}

/* Merges `part`, which is attention over some further keys, into y and its log_sums. Unless y accumulates, they start
 * from no keys at all.
 *     new = log(exp(log_sums) + exp(part_log_sums));  y = y exp(log_sums - new) + part exp(part_log_sums - new) */
typedef struct tki_merge_args {
    int64_t length, heads, head_size;
    tki_view part, y;           /* [length, heads x head_size]; y is fp32 */
    const float *part_log_sums; /* [heads, length] */
    tki_view log_sums;          /* likewise, in fp32 */
} tki_merge_args;

/* Updates one query's log_sum. Returns the factor for its part, and sets `old_share` to the factor for its y. */
TKI_INLINE float tki_merge_share(const tki_merge_args *args, int64_t row, int64_t head, float *old_share) {
    float *log_sum = (float *)args->log_sums.data + head * args->log_sums.stride + row;
    const float part = args->part_log_sums[head * args->length + row];
    const float before = args->y.accumulate ? *log_sum : TKI_LOG_OF_NOTHING;
    const float top = fmaxf(part, before);
    const float old = expf(before - top);
    const float added = expf(part - top);
    *log_sum = top + logf(old + added);
    *old_share = old / (old + added);
    return added / (old + added);
}

/* y[s, heads, head_size] = softmax(scale q[s] k^T) v for the one new token of each sequence s. The sequence's keys and
 * values, the token's own among them, are the rows of k and v from its sample x room on. It sees those in its window
 * that the mask allows, and its y is 0 if there are none. */
typedef struct tki_decode_args {
    int64_t samples, heads, kv_heads, head_size;
    const tki_sequence *sequences; /* [samples] */
    int64_t room, window;          /* The window is at most the room. */
    float scale;
    tki_view q, k, v, y;
    float *workspace; /* [samples, heads, window] */
    tki_mask_side mask;
} tki_decode_args;

/* What the query of one sequence and head works on. Its views start at the head's first column. */
typedef struct tki_decode_query {
    int64_t keys;
    tki_view q, k, v, y;
    float *scores; /* [keys] */
    tki_mask_side mask;
} tki_decode_query;

TKI_INLINE tki_decode_query tki_decode_query_of(const tki_decode_args *args, int64_t s, int64_t head) {
    const tki_sequence sequence = args->sequences[s];
    const int64_t kv_column = head / (args->heads / args->kv_heads) * args->head_size;
    tki_decode_query query;
    query.keys = tki_min(args->window, (int64_t)sequence.position + 1);
    const int64_t first_key = sequence.position + 1 - query.keys;
    query.q = tki_view_at(args->q, s, head * args->head_size);
    query.y = tki_view_at(args->y, s, head * args->head_size);
    query.k = tki_view_at(args->k, sequence.sample * args->room + first_key, kv_column);
    query.v = tki_view_at(args->v, sequence.sample * args->room + first_key, kv_column);
    query.scores = args->workspace + (s * args->heads + head) * args->window;
    query.mask = args->mask;
    query.mask.first_own = (uint32_t)sequence.position;
    query.mask.first_other = (uint32_t)first_key;
    return query;
}

/* RoPE. Rotates the first `pairs` pairs of channels of each head of x[rows, heads, head_size], and copies the rest.
 * Pair i is the channels i and i + pairs or, if interleaved, 2 i and 2 i + 1. Its angle is the position times its
 * frequency, in units where 2^32 is a full circle. That product of integers wraps round by itself, and loses no bits at
 * any position. The rotated channels are also multiplied by `scale`. y does not overlap x. */
typedef struct tki_rope_args {
    int64_t rows, heads, head_size, pairs;
    int64_t positions; /* of a line */
    tki_position_map position_map;
    bool interleaved;
    float scale;
    tki_view x, y;
    uint32_t frequencies[TKI_MAX_HEAD_SIZE / 2]; /* each pair's frequency */
} tki_rope_args;

/* The frequency of channel c, which is negative for the first of a pair. With that sign, both channels follow one rule:
 * y[c] = x[c] cos(angle) + x[partner of c] sin(angle). */
TKI_INLINE uint32_t tki_channel_frequency(const tki_rope_args *args, int64_t c) {
    bool is_second;
    int64_t pair;
    if (args->interleaved) {
        is_second = c % 2 != 0;
        pair = c / 2;
    } else {
        is_second = c >= args->pairs;
        pair = is_second ? c - args->pairs : c;
    }
    const uint32_t frequency = args->frequencies[pair];
    return is_second ? frequency : 0 - frequency;
}

/* y = activation(z) factor over [rows, columns], where an absent factor is 1. With dy it runs backward instead, and
 * writes dz and, if there is a factor, dfactor. */
typedef struct tki_gate_args {
    int64_t rows, columns;
    tk_activation activation;
    tki_view z, factor, y;
    tki_view dy, dz, dfactor;
} tki_gate_args;

enum { TKI_FP8_SUMMED_ROWS = 128 };

/* The gate kernel and then the cast of its result, which is rounded to z's type but never stored. Going forward, the
 * result is y and the FP8 type is E4M3. Going backward, it is dz with any dfactor to its right, and the type is E5M2.
 */
typedef struct tki_gate_to_fp8_args {
    tki_gate_args gate;
    tki_fp8_output fp8;
    /* An optional, dense output of the backward pass, from which a bias gets its gradient. Each row is the sum of
     * TKI_FP8_SUMMED_ROWS rows of the result, before any rounding. */
    float *sums;
} tki_gate_to_fp8_args;

/* The columns of that result. */
TKI_INLINE int64_t tki_gate_result_columns(const tki_gate_args *args) {
    return args->dy.data && args->factor.data ? 2 * args->columns : args->columns;
}

/* A mixture's router. Chooses `active` experts for each token, and sorts those routes by expert and then by token.
 * A route's place in that order is its slot. The backward kernel reads all of that and dweights, and writes dlogits,
 * which include the gradient of loss_weight x the terms. */
typedef struct tki_route_args {
    int64_t tokens, experts, active;
    tk_router router;
    const float *logits;    /* [tokens, experts] */
    const int32_t *targets; /* optional [tokens]: a token with TK_IGNORE is routed, but does not count */
    float *workspace;       /* optional [tokens + 1, experts + 1]: if present, Sinkhorn evens out the load first */
    int32_t *choices;       /* [tokens, active]: each route's expert */
    float *weights;         /* [tokens, active]: each route's weight */
    int32_t *slots;         /* [tokens, active]: each route's slot */
    int32_t *sources;       /* [tokens x active]: each slot's token */
    int32_t *counts;        /* [2, experts]: each expert's routes, and those of them whose tokens count */
    float aux_loss, z_loss;
    /* Optional [2, tokens]: each token's auxiliary losses, which are 0 for a token that does not count.
     *     aux_loss x experts x the sum over the experts of (probability x fraction of the counted routes)
     *     z_loss x logsumexp(logits)^2 */
    float *terms;
    const float *dweights;
    float loss_weight;
    float *dlogits;
} tki_route_args;

/* epilogue(the sum over j of weights[t, j] x[slots[t, j], :]), with weights of 1 if there are none.
 * The backward kernel reads x and dy, and writes dx, which may be x, and dweights. */
typedef struct tki_combine_args {
    int64_t tokens, active, columns;
    const int32_t *slots;
    const float *weights;
    tki_view x;
    tki_epilogue then;
    tki_view dy, dx;
    float *dweights;
} tki_combine_args;

/* The softmax statistics of some of a row's logits x. Those of several parts can be merged into the whole row's. */
typedef struct tki_softmax_stats {
    float top;       /* max x */
    float sum;       /* of exp(x - max x) */
    float at_target; /* the target's logit if it is among them, and otherwise 0 */
} tki_softmax_stats;

/* losses[r] = -weights[r] log softmax(logits[r, :vocab])[targets[r]], or 0 for TK_IGNORE. With `gradient`, logits[r,
 * :padded] is overwritten by the gradient of weight x losses[r], which is 0 on the padding. Where ranks split the
 * vocabulary, each runs the kernel twice on its own columns, of which it may have none. The first run only writes the
 * rank's softmax statistics. The second reads those of all ranks, and does the rest. */
typedef struct tki_cross_entropy_args {
    int64_t rows, vocab, padded;
    tki_view logits;
    const int32_t *targets;
    float *losses;
    bool gradient;
    float weight;
    const float *weights;                /* optional [rows] */
    int64_t first_id;                    /* the token that column 0 stands for */
    tki_softmax_stats *stats;            /* for the first run, [rows]: its only output, with zeros for TK_IGNORE */
    const tki_softmax_stats *rank_stats; /* for the second run, [ranks, rows] */
    int64_t ranks;
} tki_cross_entropy_args;

/* The statistics of a whole row, from those of all ranks. */
TKI_INLINE tki_softmax_stats tki_merge_softmax_stats(const tki_cross_entropy_args *args, int64_t row) {
    tki_softmax_stats all = {args->rank_stats[row].top, 0, 0};
    for (int64_t i = 1; i < args->ranks; i++) all.top = fmaxf(all.top, args->rank_stats[i * args->rows + row].top);
    for (int64_t i = 0; i < args->ranks; i++) {
        const tki_softmax_stats part = args->rank_stats[i * args->rows + row];
        all.sum += part.sum == 0 ? 0 : part.sum * expf(part.top - all.top);
        all.at_target += part.at_target;
    }
    return all;
}

/* The head's loss with all of its options, which device/soft_loss.h defines. It is two kernels. `logit_stats` writes
 * this rank's statistics of each row. Once those of all ranks are there, `soft_loss` writes the rest. A row whose
 * target is TK_IGNORE gets zeros everywhere. */
typedef struct tki_soft_loss_args {
    int64_t rows, vocab, padded; /* This rank may have no column of the vocabulary. */
    int64_t first_id;            /* the token that column 0 stands for */
    tki_soft_loss loss;
    tki_view logits;  /* in fp32, before the cap */
    tki_view teacher; /* optional [rows, vocab]: the teacher's, before its cap */
    const int32_t *targets;
    tki_logit_stats *stats; /* [ranks, rows] */
    int64_t rank, ranks;
    const float *weights; /* optional [rows] */
    float *losses;        /* optional [rows], with their weights */
    float *log_probs;     /* optional [rows]: of the targets */
    tki_view dlogits;     /* optional [rows, padded]: the gradient of weight x losses[r]. It may be the logits. */
    float weight;
} tki_soft_loss_args;

/* What the measure kernel adds up. It starts as all zeros. */
typedef struct tki_totals {
    double sum;
    int64_t zeros;    /* how many elements were 0 */
    uint32_t largest; /* the bits of max |x|; those of infinity or above if some x is not finite */
} tki_totals;

/* Measuring and Adam take a linked list of up to this many arrays, which a GPU does in one launch. */
enum { TKI_MOST_LISTED = 32 };

/* Adds x[count] to the totals: |x / unit|^power to the sum, or x itself if power is 0. */
typedef struct tki_measure_args {
    int64_t count;
    tki_view x;
    double power, unit;
    tki_totals *totals;
    const struct tki_measure_args *next; /* optional; it differs only in its count and x */
} tki_measure_args;

/* weights[i] = mean + deviation x the random number that `key` gives for the index first + i. That number is normal, or
 * uniform, with a mean of 0 and a deviation of 1. */
typedef struct tki_init_args {
    int64_t count, first;
    tki_weights weights;
    float mean, deviation;
    uint64_t key;
    bool uniform;
} tki_init_args;

/* One pass over `count` elements of any alignment, which also zeroes the gradients:
 *     g = gradient_scale gradient + l2 w;  m += (1 - beta1) (g - m);  v += (1 - beta2) (g^2 - v)
 *     w = shrink w - rate m / (sqrt(v) v_correction + epsilon) */
typedef struct tki_adam_args {
    int64_t count;
    tki_weights weights;
    void *gradients;
    tk_type gradient_type; /* fp32, bf16 or fp16 */
    float *m, *v;
    float gradient_scale, l2, one_minus_beta1, one_minus_beta2, shrink, rate, v_correction, epsilon;
    const struct tki_adam_args *next; /* optional */
} tki_adam_args;

/* Muon's three passes over `count` elements of any alignment. This one comes first, and also zeroes the gradients:
 *     g = gradient_scale gradient;  m += (1 - momentum) (g - m);  direction = m + look_ahead (g - m) */
typedef struct tki_momentum_args {
    int64_t count;
    tki_view gradients;
    float *m;
    tki_view direction; /* optional */
    float gradient_scale, one_minus_momentum, look_ahead;
} tki_momentum_args;

/* y = x / max(sqrt(totals->sum), least), where the measure kernel has summed the squares of x. y may be x. */
typedef struct tki_normalize_args {
    int64_t count;
    tki_view x, y;
    const tki_totals *totals;
    float least;
} tki_normalize_args;

TKI_INLINE float tki_normalizing_factor(const tki_normalize_args *args) {
    return 1 / fmaxf((float)sqrt(args->totals->sum), args->least);
}

/* w = shrink w - rate direction */
typedef struct tki_descend_args {
    int64_t count;
    tki_weights weights;
    tki_view direction;
    float shrink, rate;
} tki_descend_args;

/* Every kernel, with the type of its arguments. The backend table and the tki_run_ calls are made from this list. */
#define TKI_KERNELS(X)                        \
    X(map, tki_map_args)                      \
    X(matmul, tki_matmul_args)                \
    X(quantize, tki_quantize_args)            \
    X(norm, tki_norm_args)                    \
    X(norm_to_fp8, tki_norm_to_fp8_args)      \
    X(norm_backward, tki_norm_args)           \
    X(embed, tki_embed_args)                  \
    X(embed_backward, tki_embed_args)         \
    X(attention, tki_attention_args)          \
    X(attention_backward, tki_attention_args) \
    X(merge, tki_merge_args)                  \
    X(decode, tki_decode_args)                \
    X(rope, tki_rope_args)                    \
    X(gate, tki_gate_args)                    \
    X(gate_to_fp8, tki_gate_to_fp8_args)      \
    X(route, tki_route_args)                  \
    X(route_backward, tki_route_args)         \
    X(combine, tki_combine_args)              \
    X(combine_backward, tki_combine_args)     \
    X(cross_entropy, tki_cross_entropy_args)  \
    X(logit_stats, tki_soft_loss_args)        \
    X(soft_loss, tki_soft_loss_args)          \
    X(measure, tki_measure_args)              \
    X(init, tki_init_args)                    \
    X(adam, tki_adam_args)                    \
    X(momentum, tki_momentum_args)            \
    X(normalize, tki_normalize_args)          \
    X(descend, tki_descend_args)              \
    X(each, tki_each_args)
