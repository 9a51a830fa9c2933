/*
trainkit.h: train GPT models from C. Generated from src/ by tools/join.awk; to contribute, edit those.

BUILDING

    In one C11 or C++17 file:

        #define TRAINKIT_IMPLEMENTATION
        #include "trainkit.h"

    and build with gcc or clang:  cc -O2 main.c -lm -pthread
    No other flag is needed for speed: AVX-512, AVX2 or NEON kernels are chosen at run time.

    TRAINKIT_STATIC   makes every function static, so that a program can hold several copies.
    TRAINKIT_NO_IO    leaves out files: tokenizers, the loader, checkpoints, and Hugging Face folders.
    TRAINKIT_MPI      lets ranks meet over MPI. Build with mpicc.
    TRAINKIT_ZLIB     lets the loader read gzip. Link with -lz.
    TRAINKIT_FILE     this file's name, in quotes. The file includes itself once for each instruction set, so define
                      this if you rename it and your compiler lacks __FILE_NAME__ (gcc before 12).

TRAINING

    tk_context *tk = tk_open((tk_context_desc){.seed = 1});
    tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, 4, 128, 4, 256);
    gpt.context = 64;
    tk_model *model = tk_gpt(tk, gpt);
    tk_loader *data = tk_load(tk, (tk_loader_desc){.path = "input.txt", .batch = 12, .length = 64});
    tk_optimizer *adamw = tk_adam(tk_params_of(model), tk_adamw_defaults());
    tk_schedule lr = {.style = TK_COSINE, .peak = 1e-3, .warmup = 100, .steps = 2000};
    for (int step = 0; step < lr.steps && tk_ok(tk); step++) {
        printf("%.3f\n", tk_forward_backward(model, tk_next(data)));
        tk_step(adamw, (tk_step_desc){.lr = tk_lr(lr, tk_updates(adamw)), .clip = 1});
    }
    if (!tk_ok(tk)) fprintf(stderr, "%s\n", tk_error(tk));
    return tk_close(tk);

    To change the block, set gpt.block to a function of yours; tk_gpt_block shows how short one is. To change more,
    give any forward function to tk_model_new. For the optimizer alone, on your own buffers, see tk_params_wrap.

    The same program runs on many ranks: start it with a launcher, or through tk_run_ranks, and see tk_layout.
    To stop and go on, on any layout, see tk_save and tk_resume.

RULES THAT HOLD EVERYWHERE

    Errors      The first error sticks to the context. After it, calls do nothing and return NULL, zeros or NaN, which
                every call accepts in turn, so check tk_ok where it suits you. Nothing prints, exits or aborts.
    Ownership   The context owns all that is made from it, and tk_close frees it all. Strings and option structs are
                read during the call only, unless it says otherwise.
    Options     Option structs are passed by value and may grow at their end. Leave zero what you do not set, or start
                from the function that returns their defaults, where there is one.
    Threads     A context, with all that is made from it, is for one thread at a time. Contexts share no memory.
    Numbers     Initial weights, dropout masks and the order of samples depend on the seed, on names and on
                coordinates, never on the order of calls. One build on one instruction set gives the same bits with
                any number of threads, and any layout of ranks gives one process's numbers up to rounding.
    Names       Those that start with tk_ or TK_ are the API. tki_, TKI_, tkv_ and TKV are private.

MIT License

Copyright (c) 2026 The trainkit authors

Permission is hereby granted, free of charge, to any person obtaining a copy
of this software and associated documentation files (the "Software"), to deal
in the Software without restriction, including without limitation the rights
to use, copy, modify, merge, publish, distribute, sublicense, and/or sell
copies of the Software, and to permit persons to whom the Software is
furnished to do so, subject to the following conditions:

The above copyright notice and this permission notice shall be included in all
copies or substantial portions of the Software.

THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR
IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY,
FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE
AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER
LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE
SOFTWARE.
*/
#ifndef TKI_VECTOR_PASS

#ifndef TRAINKIT_H
#define TRAINKIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(TRAINKIT_STATIC)
#define TK_API static __attribute__((unused))
#elif defined(__cplusplus)
#define TK_API extern "C"
#else
#define TK_API extern
#endif

/* A target that the loss leaves out. */
#define TK_IGNORE (-100)

/* ======== The sticky error and the host allocator ================================================================= */

/* Where host memory comes from. `allocate` returns memory aligned as malloc's is, or NULL. Both functions are called
 * only from inside a trainkit call, on the caller's thread. */
typedef struct tk_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} tk_allocator;

/* ======== Element types =========================================================================================== */

/* Element types. TK_I32 holds token ids. The two of FP8 exist only within products: see tk_set_fp8. */
typedef enum tk_type { TK_F32, TK_BF16, TK_F16, TK_I32, TK_E4M3, TK_E5M2 } tk_type;

/* ======== Ranks =================================================================================================== */

typedef struct tk_world {
    int rank, size;
    int local_rank, local_size; /* among the ranks on this machine */
    const char *launcher;       /* "mpirun", "srun" or "torchrun"; "" for none */
    const char *transport;      /* "NCCL", "MPI" or "threads"; "" for none */
} tk_world;

/* What the environment says of this process; rank 0 of 1 if no launcher started it. It has no transport yet. */
TK_API tk_world tk_launched(void);

/* ======== What each kernel of a backend computes. Pointers are device addresses. Whatever the types of its operands */

typedef enum tk_activation {
    TK_IDENTITY,
    TK_GELU_TANH, /* x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, as in GPT-2 */
    TK_RELU,
    TK_RELU2,       /* max(x, 0)^2 */
    TK_SILU,        /* x sigmoid(x) */
    TK_GELU,        /* x times the normal distribution function of x */
    TK_GELU_SIGMOID /* x sigmoid(1.702 x) */
} tk_activation;

/* How a mixture chooses each token's k experts, from its logits z and their softmax p. */
typedef enum tk_router {
    TK_ROUTER_TOP,      /* the largest z, weighted by their p over the sum of those, as in Mixtral */
    TK_ROUTER_SINKHORN, /* in training, the largest after Sinkhorn has evened the load; weighted by p, or sigmoid(z) for
                           k = 1 */
    TK_ROUTER_BALANCED  /* token t of a micro-batch takes experts t k to t k + k - 1 in a circle, weighted as by TOP */
} tk_router;

/* ======== The backend table ======================================================================================= */

/* A kind of device to run on. */
typedef struct tk_backend tk_backend;

/* ======== The shape-only backend ================================================================================== */

/* A backend that stores and computes nothing, and reads back zeros. A program run on it checks every shape, and
 * tk_memory_of then gives the bytes that a real run takes. */
TK_API const tk_backend *tk_shapes_only(void);

/* ======== The pool of device memory =============================================================================== */

typedef enum tk_memory_kind {
    TK_MEMORY_WEIGHTS, /* with their masters */
    TK_MEMORY_GRADIENTS,
    TK_MEMORY_OPTIMIZER,
    TK_MEMORY_ACTIVATIONS, /* with their gradients, and kernels' workspaces */
    TK_MEMORY_TOTAL,       /* taken from the device: all of the above, and the pool's free space */
    TK_MEMORY_HOST         /* taken from the host for what is offloaded, which none of the above counts */
} tk_memory_kind;

typedef struct tk_memory {
    int64_t now, peak; /* bytes */
} tk_memory;

/* ======== Exchanges between ranks ================================================================================= */

/* Among the n ranks of a group, of which this is number r. Sums of 16-bit elements may round after each rank. */
typedef enum tk_exchange_kind {
    TK_ALL_REDUCE,     /* to[count] = the sum of every from[count]; they may be the same buffer */
    TK_REDUCE_SCATTER, /* to[count] = the sum of row r of every from[n, count] */
    TK_ALL_GATHER,     /* row i of to[n, count] = rank i's from[count], which may be that very row */
    TK_BROADCAST,      /* to[count] = the peer's from[count]; they may be the same buffer */
    TK_ALL_TO_ALL,     /* row i of to[n, count] = row r of rank i's from[n, count] */
    TK_SEND,           /* from[count] goes to the peer, which is another rank, */
    TK_RECEIVE         /* and arrives in its to[count], in the order of sending */
} tk_exchange_kind;

typedef struct tk_exchange {
    tk_exchange_kind kind;
    const void *from; /* both in the device's memory; they do not overlap unless the kind allows it */
    void *to;
    int64_t count;
    tk_type type;
    int peer; /* a rank of the group */
} tk_exchange;

/* ======== The layout of ranks ===================================================================================== */

/* The ranks form a grid of tensor x middle x pipeline. Those of the middle hold the same weights, and they are divided
 * in three ways: into context x data, into expert x the rest, and into shard x replica, with the first the fastest. */
typedef enum tk_group {
    TK_GROUP_WORLD,
    TK_GROUP_TENSOR,
    TK_GROUP_CONTEXT,
    TK_GROUP_DATA, /* each takes a share of the batch */
    TK_GROUP_EXPERT,
    TK_GROUP_SHARD,   /* each keeps a slice of every parameter's state */
    TK_GROUP_REPLICA, /* they keep the same slice */
    TK_GROUP_PIPELINE
} tk_group;

/* How the ranks share the work. Every layout gives one process's numbers, up to rounding, unless an op says that it
 * looks at padding or at the rest of its micro-batch. */
typedef struct tk_layout {
    int tensor; /* the sizes of those groups, by default 1; the ranks left over are data-parallel */
    int context, expert,
        pipeline; /* these divide each sample's positions, a mixture's experts, and the outermost blocks */
    /* P, D and T, for pipeline, middle and tensor, from the slowest to the fastest. Default: "PDT", as in Megatron. */
    const char *placement;
    bool sequence_parallel; /* the tensor group divides the tokens wherever it does not divide the channels */
    int zero_stage;         /* 1 shards masters and optimizer state, 2 gradients too, and 3 weights too, */
    int shard_degree;       /* among this many ranks; default: the whole middle */
    int64_t bucket_bytes;   /* gradients are summed once this many are ready; default 25 MiB */

    int virtual_stages;   /* chunks of blocks for each stage of a pipeline; chunk c is on stage c mod pipeline */
    const int *partition; /* the blocks of each chunk, of which the first may have none. By default they are equal, */
    bool balanced;        /* with one more for the last chunks; this evens out their FLOPs, the head's among them */
    int active_micro_batches; /* the most that wait for their backward pass; by default, enough to fill the pipeline */

    bool context_gathers; /* attention gathers all keys and values, rather than passing them round a ring */
    bool shuffle_tokens;  /* in training, the expert group deals its tokens out among itself before they are routed */

    /* These keep things in pinned host memory, and change no bit of a result. */
    bool offload_activations; /* what the backward pass needs, */
    int offload_horizon;      /* which it fetches this many blocks ahead; default 1 */
    bool offload_optimizer;   /* masters and moments */
    bool offload_weights;     /* which are then brought a block at a time, as at ZeRO stage 3 */
} tk_layout;

/* A rank's number in a group, whose ranks are in the world's order. */
typedef struct tk_place {
    int rank, size;
} tk_place;

/* ======== Finding the other ranks ================================================================================= */

/* Where a context finds the other ranks. All zero takes them from the launcher, if there is one: over NCCL on GPUs
 * (TRAINKIT_NCCL), and else over MPI (TRAINKIT_MPI). With neither built in, several ranks are an error.
 * MPI_Init has no timeout, and tk_close waits for the other ranks of MPI to close too. */
typedef struct tk_ranks {
    int count, rank;              /* in place of the launcher's; a count of 1 works alone */
    const void *mpi_comm_address; /* &comm for an MPI_Comm of yours, which is duplicated, */
    void *nccl_comm;              /* or an ncclComm_t of yours, which is too */
    const char *folder;           /* one that all ranks share, through which NCCL starts if there is no MPI */
    double timeout;               /* the seconds of waiting for another rank that are an error; default 600 */
} tk_ranks;

/* ======== Contexts ================================================================================================ */

typedef struct tk_context tk_context;

typedef struct tk_context_desc {
    uint64_t seed;             /* of initial weights, dropout, shuffling and sampling; 0 is a seed like any other */
    tk_type precision;         /* of weights and activations; gradients, masters and sums are always fp32 */
    const tk_backend *backend; /* default: the CPU */
    int threads;               /* default: this rank's share of the cores that may be used */
    const char *isa;           /* "avx512", "avx2", "neon" or "portable"; default: the best that the processor has */
    tk_allocator allocator;    /* default: malloc and free */
    int device;                /* the number of the GPU; further ranks on a machine take the next ones */
    void *stream;              /* a cudaStream_t of yours to work on; default: a new one */
    bool tf32;                 /* lets a GPU round the operands of fp32 products to 10 bits, for speed */
    tk_ranks ranks;
    tk_layout layout;
} tk_context_desc;

/* Opens a context, and joins the other ranks if a launcher started several. It returns NULL only if the context itself
 * could not be allocated; every call accepts that NULL. */
TK_API tk_context *tk_open(tk_context_desc desc);
/* Frees the context and all that was made from it. Returns 0, or 1 if an error was set, as main would. */
TK_API int tk_close(tk_context *tk);

TK_API bool tk_ok(const tk_context *tk);
/* The first error's message, or "". It lives until the error is cleared or the context is closed. */
TK_API const char *tk_error(const tk_context *tk);
/* Sets an error of your own, from a block or a callback, unless one is set already. */
TK_API void tk_fail(tk_context *tk, const char *message);
/* Forgets the error, unless it came from tk_open, the device failed or there are several ranks, and returns tk_ok. A
 * step that failed may have left part of its gradients behind: see tk_zero_gradients. */
TK_API bool tk_clear_error(tk_context *tk);

/* The device in words, such as "CPU (avx2, 8 threads)". */
TK_API const char *tk_device_name(const tk_context *tk);
/* The cudaStream_t on which a GPU's work is queued, for kernels of your own; NULL on the CPU. */
TK_API void *tk_stream_of(const tk_context *tk);
/* Returns once the device has done all the work that was queued. */
TK_API void tk_wait(tk_context *tk);
/* The device memory that this context holds. */
TK_API tk_memory tk_memory_of(const tk_context *tk, tk_memory_kind kind);

/* What this rank has done since the context was opened. */
typedef struct tk_work {
    double flops; /* of the model's products and attention, with recomputation */
    /* That it has sent to other ranks, by tk_exchange_kind, if a collective among n is a ring: n - 1 times its count of
     * elements, or 2 (n - 1) / n times for an all-reduce, and once for a broadcast. */
    int64_t bytes[TK_SEND + 1];
} tk_work;

TK_API tk_work tk_work_of(const tk_context *tk);
/* The bytes that the device has left, or 0 if it cannot tell. */
TK_API int64_t tk_memory_available(tk_context *tk);

/* ======== Working with several ranks ============================================================================== */

/* With several ranks, all of them make the same calls in the same order, with the same arguments unless a call says
 * otherwise, and all get the same results. An error on one ends them all: each call returns within the timeout. */

/* Opens a context, calls `run` with it even if it has an error, closes it, and returns what tk_close does. If
 * desc.ranks.count is above 1, it does so for that many ranks, each on a thread of its own and a GPU of its own if
 * there are enough, and returns 1 if any failed. The allocator then has to be thread-safe. */
TK_API int tk_run_ranks(tk_context_desc desc, void (*run)(tk_context *tk, void *user), void *user);

TK_API tk_world tk_world_of(const tk_context *tk);
/* Rank 0 of 1 if the context did not open. */
TK_API tk_place tk_place_in(const tk_context *tk, tk_group group);

typedef struct tk_range {
    int64_t first, count;
} tk_range;

/* The samples of a batch that this rank reads. The others may hold anything. */
TK_API tk_range tk_share_of(const tk_context *tk, int64_t samples);

typedef struct tk_ticket {
    tk_group group;
    int64_t number;
} tk_ticket;

/* Starts exchanges among a group, after the device's work so far and in any order among themselves. Start a send and
 * a receive together if the peer sends too. The array is read during the call, and the buffers until the wait.
 * A group's exchanges end in order, trainkit's own among them, so the peers must not put theirs off until after a step.
 */
TK_API tk_ticket tk_exchange_start(tk_context *tk, tk_group group, const tk_exchange *exchanges, int64_t count);
/* The device's later work comes after those exchanges, and after the group's earlier ones. */
TK_API void tk_exchange_wait(tk_context *tk, tk_ticket ticket);
/* Replaces numbers in host memory by their sums over a group, taken in the ranks' order. */
TK_API void tk_sum(tk_context *tk, tk_group group, double *values, int64_t count);
/* The same with their largest. */
TK_API void tk_largest(tk_context *tk, tk_group group, double *values, int64_t count);

/* ======== Tensors ================================================================================================= */

/* A handle to a tensor, whose elements never change. All bits zero is no tensor, which is what a failed op returns.
 * A handle made in a block lasts until the block returns, and any other until tk_drop. Using it later is an error. */
typedef struct tk_tensor {
    uint64_t id;
} tk_tensor;

#define TK_MAX_RANK 4

/* Activations are [sample, position, channel...]. */
typedef struct tk_shape {
    int rank;
    int64_t size[TK_MAX_RANK];
} tk_shape;

typedef struct tk_tensor_desc {
    tk_shape shape;
    const float *values; /* row-major; they are copied, and rounded to the context's precision */
    const int32_t *ids;  /* instead of values, for a TK_I32 tensor */
    bool needs_gradient; /* see tk_gradient */
    void *memory;        /* instead of either: device memory of yours in the context's precision, used in place */
} tk_tensor_desc;

TK_API tk_tensor tk_tensor_new(tk_context *tk, tk_tensor_desc desc);
/* Ends a handle early. The memory goes back to the pool unless a tape still needs it. Works after an error too. */
TK_API void tk_drop(tk_context *tk, tk_tensor x);
/* All of it, even if it is split among ranks. No axes after an error. */
TK_API tk_shape tk_shape_of(tk_context *tk, tk_tensor x);
TK_API tk_type tk_type_of(tk_context *tk, tk_tensor x);

/* Which of a model's outermost blocks keep only their inputs, and run again in the backward pass. This trades about
 * a third more arithmetic for memory, and changes no bit of the result. */
typedef struct tk_recompute {
    int group; /* keep only the inputs of each run of this many blocks; 1 is each block, and 0 turns it off */
    int first; /* recompute only this many blocks from the start, of each chunk in a pipeline; 0 is all of them */
} tk_recompute;

/* ======== Tapes =================================================================================================== */

/* A record of ops, to be run backward. tk_forward_backward makes its own; these calls are for other schedules. */
typedef struct tk_tape tk_tape;

typedef struct tk_tape_desc {
    int64_t iteration;    /* dropout masks depend on this, */
    int64_t first_sample; /* and on each sample's place in the global batch */
    double loss_weight;   /* of each target of tk_head: the loss scale / the global batch's targets; default 1 */
    bool last; /* of the step's tapes to run backward, so ranks start to sum each gradient as soon as it is whole */
} tk_tape_desc;

/* Opens a tape. Ops are recorded on it, with dropout on, until the next tk_record or tk_record_end, or until it is
 * freed. Any number of tapes can wait for their backward pass. None of these calls may be made in a block. */
TK_API tk_tape *tk_record(tk_context *tk, tk_tape_desc desc);
TK_API void tk_record_end(tk_context *tk);
/* Runs the tape backward from each tk_head on it and, unless both are no tensor, from `output` with the incoming
 * `gradient`. Adds to the gradients of parameters and of tk_tensor_new's tensors. Always frees the tape. */
TK_API void tk_backward(tk_tape *tape, tk_tensor output, tk_tensor gradient);
/* Frees a tape without running it. tk_head has added to its weight's gradient by then. */
TK_API void tk_tape_free(tk_tape *tape);
/* A new handle to the gradient so far of a tensor that was made with needs_gradient; zeros if nothing reached it. */
TK_API tk_tensor tk_gradient(tk_context *tk, tk_tensor x);

/* ======== Blocks ================================================================================================== */

/* A block's body. It sees no tensors but its inputs and those that it makes, and sets every output. It may be run
 * again in the backward pass, so it should have no effect but its ops. */
typedef void (*tk_block_fn)(tk_context *tk, const tk_tensor *inputs, tk_tensor *outputs, const void *args);

typedef struct tk_block_desc {
    tk_block_fn run;
    const tk_tensor *inputs; /* an entry may be no tensor */
    int input_count;
    tk_tensor *outputs; /* may be the same array as the inputs */
    int output_count;
    const void *args; /* passed on to `run`; a second run gets a copy of its first args_size bytes, */
    size_t args_size; /* or, if this is 0, the pointer itself */
} tk_block_desc;

/* Runs a block. Names inside it get the prefix "name.". When it returns, all that it made is freed, except its outputs
 * and what the backward pass needs. */
TK_API void tk_block(tk_context *tk, const char *name, tk_block_desc desc);

/* ======== Reading tensors ========================================================================================= */

/* Copies elements first to first + count - 1 of a real tensor, in row-major order, to the host. */
TK_API void tk_read(tk_context *tk, tk_tensor x, int64_t first, int64_t count, float *out);
/* The device address of a tensor's elements, for kernels of your own on tk_stream_of. A view is refused, and so is a
 * tensor that is split among ranks. */
TK_API const void *tk_data_of(tk_context *tk, tk_tensor x);

/* ======== Ops with an epilogue ==================================================================================== */

/* a + b, of one shape. */
TK_API tk_tensor tk_add(tk_context *tk, tk_tensor a, tk_tensor b);
TK_API tk_tensor tk_scale(tk_context *tk, tk_tensor x, double factor);
TK_API tk_tensor tk_activate(tk_context *tk, tk_tensor x, tk_activation activation);
/* In training, zeroes each element with this probability and scales the rest up. The mask depends only on the seed,
 * the iteration, the full name and the element's coordinates, so give each dropout a name of its own. */
TK_API tk_tensor tk_dropout(tk_context *tk, const char *name, tk_tensor x, double probability);

/* ======== Mixtures of experts ===================================================================================== */

/* No token is ever dropped. The two losses are means over the positions that have a target, and only those count toward
 * a balance. aux_loss and the routers other than TK_ROUTER_TOP look at the micro-batch, so they alone make a result
 * depend on how the batch is cut. */
typedef struct tk_mixture {
    int64_t experts, active; /* in all, and for each token */
    tk_router router;
    double aux_loss; /* the factor on experts x the sum of each one's share of the routes x its mean probability */
    double z_loss;   /* the factor on logsumexp(the router's logits)^2 */
} tk_mixture;

/* ======== Rotary position embeddings ============================================================================== */

/* Pair i of a head's r turned channels is turned by position x base^(-2 i / r). */
typedef struct tk_rope_desc {
    double share;     /* of a head's channels, from its start; default 1 */
    double base;      /* default 10000 */
    bool interleaved; /* pairs are (2 i, 2 i + 1), and not (i, i + r / 2) */
    /* Llama 3's scaling, unless this is 0: pairs that make fewer than `low` turns in the original context are slowed by
     * this factor, those that make more than `high` are not, and those between are blended. */
    double factor, low, high;
    int64_t original_context;
} tk_rope_desc;

/* ======== Batches of token ids ==================================================================================== */

/* One step's samples, in host memory. A loader makes these, and so can you. It has the shape of the global batch,
 * of which a rank reads only tk_share_of. */
typedef struct tk_batch {
    const int32_t *tokens;  /* [samples, length] */
    const int32_t *targets; /* [samples, length]: the id that each position should predict, or TK_IGNORE */
    int64_t samples, length;
    const int64_t *lengths; /* optional [samples]: the positions from there on are padding, and are not read */
    int64_t micro_batch;    /* a rank's samples that go through the model at once; default: all */
} tk_batch;

#ifndef TRAINKIT_NO_IO

/* ======== Tokenizers ============================================================================================== */

typedef struct tk_tokenizer tk_tokenizer;

typedef struct tk_tokenizer_info {
    int64_t vocab;                  /* the highest id + 1, added tokens included */
    int32_t begin_token, end_token; /* -1 for none */
    bool adds_begin;                /* transformers would put begin_token in front of a text */
    uint64_t fingerprint;           /* changes whenever the ids could, or the fields above */
} tk_tokenizer_info;

/* The results of encoding lie in the tokenizer's memory until it next encodes, and those of decoding until it next
 * decodes. They are all zero after an error. */
typedef struct tk_tokens {
    const int32_t *ids;
    int64_t count;
} tk_tokens;

typedef struct tk_bytes {
    const char *bytes; /* those that a tokenizer returns are followed by a NUL */
    int64_t count;
} tk_bytes;

/* `path` is a tokenizer.json, a vocab.json with its merges.txt beside it, or their folder. NULL gives one token a byte.
 * Byte-level and byte-fallback BPE are implemented; anything else is an error that names it. NULL on failure. */
TK_API tk_tokenizer *tk_tokenizer_load(tk_context *tk, const char *path);
TK_API tk_tokenizer_info tk_tokenizer_info_of(const tk_tokenizer *tokenizer);

/* Adds no special tokens, but finds those that the text spells out. Any bytes will do, NUL and bad UTF-8 too. A long
 * text is shared among the context's threads, and its ids do not depend on their number. */
TK_API tk_tokens tk_encode(tk_tokenizer *tokenizer, const char *text, int64_t bytes);
/* Encodes each of `count` texts by itself, on those threads. Returns their ids one after another, and writes how many
 * each has to `counts`. */
TK_API tk_tokens tk_encode_many(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts);
/* Encodes a text that arrives in pieces, which may end anywhere. The results, one after another, are the ids of the
 * whole. The tokenizer holds back what the next piece could change, about a word, until a piece is the `last`. */
TK_API tk_tokens tk_encode_piece(tk_tokenizer *tokenizer, const char *text, int64_t bytes, bool last);

/* The text of these ids, special tokens spelled out. An id that has no token is an error. */
TK_API tk_bytes tk_decode(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count);
/* Decodes ids that arrive in pieces. The results, one after another, are the text of the whole, and none but the `last`
 * ends inside a UTF-8 character. To print a continuation with its first space, pass the prompt as the first piece. */
TK_API tk_bytes tk_decode_piece(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool last);

/* Optional: tk_close frees a tokenizer too. */
TK_API void tk_tokenizer_free(tk_tokenizer *tokenizer);
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Datasets ================================================================================================ */

/* Data is either rows, each of them a sample, or a stream of tokens. A stream's files are joined and cut into windows
 * of length + 1 tokens, one every `length`; a shorter tail is left out. Text and JSONL may be gzip (TRAINKIT_ZLIB). */
typedef enum tk_data_format {
    /* Told from the content and the name. Other archives, UTF-16, Git LFS pointers, binary data and JSON that is not
     * rows are refused. */
    TK_DATA_AUTO,
    TK_DATA_TEXT, /* a stream, whatever the bytes are, with no special tokens added */
    /* An object a line, which is a tk_data_record. The first row's keys decide among "input_ids" (with optional
     * "labels" and "attention_mask"), "prompt" with "completion", and "text". Entries whose mask is 0 are dropped from
     * both ends of a row, and refused elsewhere. */
    TK_DATA_JSONL,
    TK_DATA_MEGATRON, /* a stream in NAME.bin and NAME.idx; the path is either, or NAME */
    TK_DATA_LLMC,     /* a stream in llm.c's shards */
    TK_DATA_UINT16,   /* a stream of bare ids, as nanoGPT writes; what TK_DATA_AUTO takes any other *.bin for */
    TK_DATA_UINT32,
    TK_DATA_SYNTHETIC, /* uniform ids that depend on the seed and the sample's number, 65536 samples an epoch */
    TK_DATA_CALLBACK   /* the records of tk_dataset.read */
} tk_data_format;

/* One of three things, and the same one throughout a dataset:
 * - ids: a row. Position i predicts label (or else id) i + 1, unless that is TK_IGNORE. Length + 1 ids are kept.
 * - text: a document. Documents that are not empty form a stream, each followed by the end token.
 * - prompt and text: a row of the two joined and the end token, in which the prompt's tokens are not targets.
 * Texts start with the begin token if the tokenizer adds one. */
typedef struct tk_data_record {
    const int32_t *ids, *labels;
    int64_t count;
    tk_bytes text, prompt; /* each is there if its pointer is */
    const char *error;     /* if set, why the record cannot be read */
} tk_data_record;

typedef struct tk_dataset {
    /* A file, a folder, or a folder with a pattern of * and ? for its names. Files are taken in the order of their
     * names' bytes, without hidden ones and subfolders, and without those of other formats unless the format is text.
     * For a callback, this is its name in messages. */
    const char *path;
    tk_data_format format;   /* default: the callback if there is one, else the loader's */
    const char *text_column; /* JSONL is documents under this key; default: the loader's */
    double weight;           /* in a blend; default 1 */

    /* Gives record `number` of `records`, the same each time, in memory that lasts until its next call. Texts are read
     * in order during tk_load. Ids are read as batches need them, by one thread at a time, which may be the loader's.
     */
    tk_data_record (*read)(void *user, int64_t number);
    void *user;
    int64_t records;
    uint64_t version; /* changes whenever the texts do; with 0, their tokens are kept in memory and not cached */
} tk_dataset;

typedef struct tk_loader_desc {
    const char *path;      /* of the one dataset, as in tk_dataset */
    int64_t batch;         /* samples in a whole (global) batch */
    int64_t length;        /* most positions in a sample */
    int64_t micro_batch;   /* copied to each tk_batch; default: batch */
    int64_t vocab;         /* ids must be below it; default: any that is not negative; synthetic data needs it */
    tk_data_format format; /* default: told from the files */
    bool in_order;         /* no shuffling; otherwise the order depends on the context's seed and the epoch */
    bool once; /* one pass, whose last batch may be partial; otherwise a batch runs on into the next epoch */

    /* In place of `path`. Several take turns by weight, each through epochs of its own. A single pass has no use for
     * weights: it mixes every sample once. */
    const tk_dataset *datasets;
    int64_t dataset_count;
    double from, to; /* the run of each dataset's samples to use, as shares of them; `to` defaults to 1 */

    tk_tokenizer *tokenizer; /* default: a token is a byte, and the end token is 0 */
    const char *end_token;   /* its text, in place of the tokenizer's own */
    const char *text_column;
    /* Where JSONL, gzip and tokenized text are kept once converted. Default: $XDG_CACHE_HOME/trainkit or
     * ~/.cache/trainkit, but memory for files that are not gzip and are small, under 4 MiB in all. */
    const char *cache;
    /* Called on every rank while any converts a dataset: a few times a second, and with a share of 1 at the end. */
    void (*progress)(void *user, const char *path, double share);
    void *progress_user;
    bool on_demand; /* read each batch in tk_next; otherwise a thread reads one batch ahead */
} tk_loader_desc;
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Loaders ================================================================================================= */

typedef struct tk_loader tk_loader;

/* The counts are sums over the datasets. */
typedef struct tk_loader_info {
    tk_data_format format;   /* of the first dataset; never TK_DATA_AUTO */
    int64_t samples;         /* in an epoch */
    int64_t consumed;        /* samples handed out so far */
    int64_t checked;         /* samples that tk_load tried, */
    int64_t truncated;       /* the rows among them that are longer than a sample, and are cut, */
    int64_t without_targets; /* and those that have nothing to predict, or nothing left after the cut */
    int64_t files;           /* that the samples come from */
    int64_t files_left_out;  /* for having another format than the data beside them */
    const char *left_out;    /* the path of one of those, the largest of its folder; it lasts as long as the loader */
    bool has_text;           /* some samples depend on the tokenizer */
    int32_t end_token;       /* that follows each document and completion; -1 if there are none */
} tk_loader_info;

/* Opens the data, on every rank together. Returns NULL on failure. Whatever is converted is checked in full; of other
 * data the first few million ids are, and the rest when a batch needs them. Files are mapped, not copied, and must not
 * change while the loader lives. */
TK_API tk_loader *tk_load(tk_context *tk, tk_loader_desc desc);
/* The next batch, in the loader's memory, which lasts until its next call. The batch is as long as its longest sample
 * and at least 1; the others are padded with token 0 and target TK_IGNORE. It is all zero after an error, and once a
 * single pass is over. Only this rank's share is read, and other samples have a length of 0. Allocates nothing. */
TK_API tk_batch tk_next(tk_loader *loader);
TK_API tk_loader_info tk_loader_info_of(const tk_loader *loader);
/* Goes on as if `consumed` samples had been handed out, in constant time. 0 starts a single pass again. */
TK_API void tk_seek(tk_loader *loader, int64_t consumed);
/* Makes the batches that follow this many samples, at most as many as tk_load was given. */
TK_API void tk_set_batch(tk_loader *loader, int64_t samples);
/* Optional: tk_close frees a loader too. Until one of them, it may call a dataset's callback. */
TK_API void tk_loader_free(tk_loader *loader);
#endif /* TRAINKIT_NO_IO */

/* ======== Loss scaling ============================================================================================ */

/* A factor on the loss that keeps small gradients from vanishing in fp16. Its fields are all of its state. */
typedef struct tk_scaler {
    double scale;
    int64_t window;     /* clean steps in a row that double the scale; 0 makes the scale static */
    double min_scale;   /* an overflow halves the scale down to this, */
    int64_t hysteresis; /* but the first hysteresis - 1 of them since the last doubling are forgiven */
    bool consecutive;   /* since the last clean step, instead */
    int64_t patience;   /* overflows in a row, at a scale that cannot fall, that end the run; 0 never ends it */
    int64_t clean, forgiven, stuck; /* the counts toward window, hysteresis and patience */
} tk_scaler;

/* Dynamic from 2^16, with a window of 1000, a minimum of 1, a hysteresis of 2 and a patience of 20. */
TK_API tk_scaler tk_dynamic_scaler(void);
/* Static, with a patience of 20. */
TK_API tk_scaler tk_static_scaler(double scale);
/* Moves the scaler on by one step. Returns false if its patience has run out. */
TK_API bool tk_scaler_update(tk_scaler *scaler, bool overflow);

/* ======== Sets of named parameters ================================================================================ */

/* A set of named parameters with their gradients: a model's (tk_params_of), or buffers of your own.
 * Calls that take a pattern match it against whole names: * is any run of characters, dots too, and ? is any one.
 * A pattern that matches nothing is an error. */
typedef struct tk_params tk_params;

/* Only TK_ROLE_WEIGHT is decayed by default. */
typedef enum tk_role { TK_ROLE_WEIGHT, TK_ROLE_BIAS, TK_ROLE_GAIN } tk_role;

/* Frees a set of tk_params_wrap's before tk_close would. It is an error while an optimizer uses it. */
TK_API void tk_params_free(tk_params *params);

typedef struct tk_param_info {
    const char *name; /* lives as long as the set; NULL past the last parameter */
    tk_shape shape;
    int64_t count;
    tk_role role;
    bool frozen;
} tk_param_info;

/* Parameter number `index`, from 0 and in the order of first use. */
TK_API tk_param_info tk_param_at(const tk_params *params, int64_t index);
/* The number of elements on all ranks, with copies and tied tensors counted once and padding never. */
TK_API int64_t tk_params_count(const tk_params *params);

/* Stops training the matching parameters, for good. Done before the first tk_adam and the first backward pass, it
 * saves their gradients' and their optimizer state's memory too. */
TK_API void tk_freeze(tk_params *params, const char *pattern);

/* The set's gradients are taken to carry this scaler's scale. tk_forward_backward puts it in; norms, clipping and
 * tk_step allow for it, and tk_step updates the scaler. With buffers of your own, multiply your loss by the scale.
 * A model in fp16 starts with tk_dynamic_scaler(), and any other set with tk_static_scaler(1). */
TK_API tk_scaler tk_scaler_of(const tk_params *params);
TK_API void tk_set_scaler(tk_params *params, tk_scaler scaler);

/* ======== The scales of FP8 training ============================================================================== */

typedef struct tk_fp8 {
    int history;      /* the steps whose largest magnitudes are kept, commonly 1024; 0 turns FP8 off */
    bool most_recent; /* a scale follows the newest of those, rather than the largest */
} tk_fp8;

/* Trains the linear layers and experts within a model's blocks in FP8: their inputs and weights as E4M3, and their
 * outputs' gradients as E5M2. A layer whose widths are not multiples of 16 stays in the context's precision, as does
 * everything with no tape. Scales start at 1, each tk_step sets them from the tensors that all ranks have seen, and
 * checkpoints keep them. A GPU has to be sm_89 or later. */
TK_API void tk_set_fp8(tk_params *params, tk_fp8 fp8);

typedef struct tk_fp8_scales {
    double input, weight, gradient;
} tk_fp8_scales;

/* What the operands of that weight's layer are multiplied by before they are rounded; zeros if it is not in FP8. */
TK_API tk_fp8_scales tk_fp8_scales_of(const tk_params *params, const char *name);

/* ======== The memory of parameters ================================================================================ */

/* A buffer of yours, in the device's memory, aligned as its elements are. It has to outlive the set. */
typedef struct tk_segment {
    const char *name; /* copied; default: the segment's number */
    void *weights;
    float *gradients;
    int64_t count;
    tk_role role;
    tk_type type; /* of the weights; 16-bit ones get fp32 masters, so change them only by tk_write_weights */
    /* With several ranks, these make norms and totals count each element once. `split` has the bit 1 << group for each
     * tk_group whose ranks hold different elements in this segment's place; all other ranks hold copies. */
    unsigned split;
    bool duplicate; /* another segment counts these elements, as with the second copy of a tied weight */
} tk_segment;

/* Each rank gives its own segments, which may be none if there are several ranks. Summing their gradients over the
 * ranks is up to you: see tk_exchange_start. */
TK_API tk_params *tk_params_wrap(tk_context *tk, const tk_segment *segments, int64_t count);

/* ======== Reading and writing parameters ========================================================================== */

/* Copy a parameter's elements first to first + count - 1 between the host and its fp32 masters or its gradient.
 * A gradient is read with the loss scale taken out. However ranks divide a model's parameter, every one of them reads
 * the whole range, and writes it with the same values. */
TK_API void tk_read_weights(tk_params *params, const char *name, int64_t first, int64_t count, float *out);
TK_API void tk_write_weights(tk_params *params, const char *name, int64_t first, int64_t count, const float *values);
TK_API void tk_read_gradients(tk_params *params, const char *name, int64_t first, int64_t count, float *out);
/* Gradients add up until this call, or tk_step, zeroes them. */
TK_API void tk_zero_gradients(tk_params *params);

/* ======== Gradient norms ========================================================================================== */

/* Of all the gradients that are not frozen, on all ranks, as one vector that has each element once. */
typedef struct tk_gradient_stats {
    double norm;   /* with the loss scale taken out; NaN on overflow */
    int64_t zeros; /* elements that are exactly 0 */
    bool overflow; /* some element is infinite or NaN, in any copy */
} tk_gradient_stats;

/* `p` is the norm's order: any positive number or INFINITY. Here and below, 0 means 2. */
TK_API tk_gradient_stats tk_measure_gradients(tk_params *params, double p);
/* The 2-norm of all the weights, frozen ones too, as the ops read them. */
TK_API double tk_weight_norm(tk_params *params);
/* Multiplies the gradients by limit / (norm + 1e-6) if that is below 1, and returns their stats from before.
 * An overflow or a limit of 0 or less changes nothing. tk_step can do the same with one pass fewer. */
TK_API tk_gradient_stats tk_clip(tk_params *params, double limit, double p);
/* Loss scaling for an optimizer of your own, with a scaler that you hold in place of the set's. Divides the gradients
 * by its scale unless they overflowed, in which case you should skip the update. Then updates the scaler. */
TK_API tk_gradient_stats tk_unscale(tk_params *params, tk_scaler *scaler);

/* ======== Adam and AdamW ========================================================================================== */

typedef struct tk_optimizer tk_optimizer;

typedef struct tk_adam_desc {
    double beta1, beta2, epsilon;
    double weight_decay; /* of TK_ROLE_WEIGHT; biases and gains get none */
    bool l2;             /* add the decay to the gradient, as torch.optim.Adam does; otherwise this is AdamW */
} tk_adam_desc;

/* torch.optim.AdamW's: betas 0.9 and 0.999, epsilon 1e-8, decay 0.01. */
TK_API tk_adam_desc tk_adamw_defaults(void);
/* An optimizer of all the parameters that are not frozen. It takes 8 bytes for each element of a rank's slices. */
TK_API tk_optimizer *tk_adam(tk_params *params, tk_adam_desc desc);
TK_API void tk_optimizer_free(tk_optimizer *optimizer);

/* Parameter groups: a factor on the learning rate, or a decay whatever the role. The latest call that matches wins. */
TK_API void tk_set_lr_scale(tk_optimizer *optimizer, const char *pattern, double scale);
TK_API void tk_set_weight_decay(tk_optimizer *optimizer, const char *pattern, double decay);

typedef struct tk_step_desc {
    double lr;
    double clip;   /* the limit of the gradient norm; 0 for none */
    double norm_p; /* that norm's order, as for tk_clip */
} tk_step_desc;

typedef struct tk_step_result {
    tk_gradient_stats gradients; /* before clipping */
    double loss_scale;           /* that they carried */
    bool skipped;
} tk_step_result;

/* Unscales, clips, updates the weights and zeroes the gradients. If the gradients overflowed, or the batch had no
 * target, it only zeroes them: the weights, the moments and tk_updates stay. Overflows past the scaler's patience
 * are an error. Here an element that is still too large to square in fp32 after clipping is an overflow too. */
TK_API tk_step_result tk_step(tk_optimizer *optimizer, tk_step_desc desc);
/* The steps so far that were not skipped: the place in a schedule. */
TK_API int64_t tk_updates(const tk_optimizer *optimizer);

/* ======== Learning-rate schedules ================================================================================= */

/* The curve after the warm-up, with x going from 0 there to 1 at the schedule's end. */
typedef enum tk_decay_style {
    TK_CONSTANT,
    TK_LINEAR,       /* peak (1 - x), cut off at the minimum */
    TK_COSINE,       /* from the peak to the minimum */
    TK_EXPONENTIAL,  /* peak e^(-0.693 x), cut off at the minimum */
    TK_PLATEAU,      /* the peak for `hold` steps, then linear */
    TK_POLYNOMIAL,   /* from the peak to the minimum by (1 - x)^power */
    TK_INVERSE_SQRT, /* peak sqrt(timescale / (timescale + steps since the warm-up)), cut off at the minimum */
    TK_WSD_COSINE,   /* warm up from the minimum, stay for `hold` steps, and fall to it again by a cosine, */
    TK_WSD_LINEAR,   /* by a line, */
    TK_WSD_SQRT      /* or by 1 - sqrt(x) */
} tk_decay_style;

/* Whose formulas to follow. All but the first are there to reproduce runs, quirks included. */
typedef enum tk_formulas {
    TK_LR_NEOX,         /* GPT-NeoX's, held at their end value; the warm-up starts at peak / warmup */
    TK_LR_NEMO,         /* the same, with the warm-up (t + 1) / (warmup + 1) */
    TK_LR_SAGEMAKER,    /* the first five styles; starts at 0, and the decay freezes `warmup` steps before the end */
    TK_LR_TRANSFORMERS, /* starts at 0; linear, cosine and inverse_sqrt have no minimum, and the cosine rises again */
    TK_LR_DEEPSPEED     /* WarmupLR (constant) and WarmupDecayLR (linear), whose warm-up is logarithmic */
} tk_formulas;

typedef struct tk_schedule {
    tk_decay_style style;
    double peak, minimum;
    double warmup; /* steps, which need not be whole */
    int64_t steps; /* where the decay ends, the warm-up included */
    tk_formulas formulas;
    double hold;
    double power;       /* default 1 */
    double timescale;   /* default: the warm-up, or 10000 without one */
    double cycles;      /* of transformers' cosine; default 0.5 */
    bool linear_warmup; /* for DeepSpeed's */
} tk_schedule;

/* The rate after `updates` updates, so that the first uses tk_lr(schedule, 0). It is NaN, which tk_step refuses, if
 * the schedule has a problem. */
TK_API double tk_lr(tk_schedule schedule, int64_t updates);
/* What is wrong with a schedule, in words, or NULL. */
TK_API const char *tk_schedule_problem(tk_schedule schedule);

/* ======== Models ================================================================================================== */

typedef struct tk_model tk_model;

typedef struct tk_inputs {
    tk_tensor tokens;  /* ids [sample, position] */
    tk_tensor targets; /* the same shape; no tensor when logits are wanted */
} tk_inputs;

/* A model's forward pass. It returns what tk_head returns: each position's loss or, with no targets, its logits.
 * It has to take any length from 1 to the context. */
typedef tk_tensor (*tk_model_fn)(tk_context *tk, tk_inputs inputs, const void *args);

typedef struct tk_model_desc {
    tk_model_fn forward;
    const void *args; /* passed on to `forward`; the model keeps a copy of its first args_size bytes, */
    size_t args_size; /* or, if this is 0, the pointer itself */
    int64_t vocab;
    int64_t context;        /* the most positions in a sample */
    double init_deviation;  /* of weights that give no tk_init; default 0.02 */
    double norm_epsilon;    /* default 1e-5 */
    int64_t vocab_multiple; /* tables are padded to it in memory, which no result shows; default 128 */
} tk_model_desc;

/* Runs `forward` once on shapes alone to find its parameters, then allocates and initialises them. An initial value
 * depends only on the seed, the parameter's name and its index. Returns NULL on failure. */
TK_API tk_model *tk_model_new(tk_context *tk, tk_model_desc desc);
/* Frees a model before tk_close would. It is an error while an optimizer uses it or any tape is live. */
TK_API void tk_model_free(tk_model *model);
TK_API tk_params *tk_params_of(tk_model *model);
TK_API void tk_set_recompute(tk_model *model, tk_recompute recompute);
/* Runs the model, on the open tape if there is one. The result is yours to drop. It takes whole samples on every
 * rank of a context group. In a pipeline it takes no tape, and every stage gets the result. */
TK_API tk_tensor tk_forward(tk_model *model, tk_inputs inputs);

/* How a parameter starts. All zero is its role's default: random weights, biases of 0 and gains of 1. */
typedef struct tk_init {
    bool given;
    double mean, deviation;
    bool uniform; /* with that mean and deviation; otherwise normal */
    bool xavier;  /* the deviation is multiplied by sqrt(2 / the sum of the last two axes) */
} tk_init;

/* Normally distributed, or constant if the deviation is 0. */
TK_API tk_init tk_normal(double mean, double deviation);

typedef struct tk_param_desc {
    tk_shape shape;
    tk_role role;
    tk_init init;
} tk_param_desc;

/* The running model's parameter of that name, under the current block or, after a leading slash, from the top.
 * Using a name twice ties the uses. A name that tk_model_new did not meet is an error. */
TK_API tk_tensor tk_param(tk_context *tk, const char *name, tk_param_desc desc);

/* ======== Layers ================================================================================================== */

/* A layer called `name` has the parameters "name.weight" and, if it has a bias, "name.bias". */

/* How the tensor group divides a linear's weight. Any op takes any tensor, gathering it if it has to, so this changes
 * only the cost. TK_COLUMNS and then TK_ROWS, with ops on single channels or heads between them, exchange the least. */
typedef enum tk_split {
    TK_WHOLE,   /* every rank has all of it */
    TK_COLUMNS, /* each computes a share of the output's channels */
    TK_ROWS     /* each reads a share of the input's, and they sum their results */
} tk_split;

typedef struct tk_linear_desc {
    int64_t width; /* of the output */
    bool no_bias;
    tk_activation activation;
    double dropout;
    tk_tensor residual;
    tk_init init;      /* of the weight */
    const char *norm;  /* the name of a LayerNorm of the result, to be fused with it, */
    bool rms;          /* or of an RMSNorm; */
    tk_tensor *normed; /* and where that norm's result goes */
    tk_split split;
    bool gated; /* the weight has 2 width rows, and the activation of the first half multiplies the second */
} tk_linear_desc;

/* dropout(activation(x[..., in] weight[width, in]^T + bias)) + residual, fused as far as the backend can. */
TK_API tk_tensor tk_linear(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc);

/* Over the last axis, with the model's epsilon. LayerNorm has a gain and a bias, and RMSNorm a gain. */
TK_API tk_tensor tk_layernorm(tk_context *tk, const char *name, tk_tensor x);
TK_API tk_tensor tk_rmsnorm(tk_context *tk, const char *name, tk_tensor x);

typedef struct tk_embedding_desc {
    int64_t width;
    int64_t count; /* of rows; default: the model's vocabulary */
    tk_init init;
} tk_embedding_desc;

/* weight[ids[sample, position], :]. The tensor group divides the rows of a vocabulary, here and in tk_head. */
TK_API tk_tensor tk_embedding(tk_context *tk, const char *name, tk_tensor ids, tk_embedding_desc desc);
/* x[sample, position, :] + weight[position, :], with a row for each position of the model's context. */
TK_API tk_tensor tk_add_positions(tk_context *tk, const char *name, tk_tensor x);

typedef struct tk_experts_desc {
    tk_mixture mixture;
    int64_t width, hidden; /* of the output, and inside an expert */
    tk_activation activation;
    bool gated;
    double dropout;
    tk_tensor residual;
    tk_init init, output_init; /* of "name.router.weight" and "name.up.weight", and of "name.down.weight" */
} tk_experts_desc;

/* dropout(the weighted sum of each token's experts) + residual, where an expert is two linears with no bias. The
 * experts' weights are stacked, and the tensor group divides their hidden channels. */
TK_API tk_tensor tk_experts(tk_context *tk, const char *name, tk_tensor x, tk_experts_desc desc);

/* What a transformer block is told about itself. */
typedef struct tk_layer {
    int64_t index, count;  /* its place among the model's layers */
    int64_t width, hidden; /* of the residual stream, and inside the MLP */
    int64_t heads, head_size;
    int64_t kv_heads;   /* each serves heads / kv_heads query heads; default: heads */
    int64_t window;     /* query i sees only the keys after i - window; 0 for all */
    bool bidirectional; /* it sees later keys too, padding among them, which depends on the micro-batch */
    bool no_bias;       /* on the linears of attention */
    tk_activation activation;
    double attention_dropout, residual_dropout;
    tk_init output_init;                             /* for the linears that write to the residual stream, */
    tk_init init;                                    /* and for the others */
    bool no_mlp_bias, gated, rms, parallel_residual; /* as in tk_gpt_desc */
    bool rotary;
    tk_rope_desc rope;
    tk_mixture mixture; /* with no experts, the MLP is dense */
} tk_layer;

/* Each is [sample, position, heads, head_size], or has those two as one axis. */
typedef struct tk_qkv {
    tk_tensor q, k, v;
} tk_qkv;

/* One linear whose rows are all of q, then k, then v. The three results are views of its output. The tensor
 * group divides the heads. */
TK_API tk_qkv tk_qkv_project(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer);
/* Turns each head of q or k by its position, as layer->rope says. */
TK_API tk_tensor tk_rope(tk_context *tk, tk_tensor x, const tk_layer *layer);
/* dropout(softmax(q k^T / sqrt(head_size))) v, as [sample, position, heads x head_size]. Scores are never stored. */
TK_API tk_tensor tk_attention(tk_context *tk, const char *name, tk_qkv qkv, const tk_layer *layer);

typedef struct tk_head_desc {
    const char *tied_to; /* the name of an embedding whose weight it shares */
    tk_init init;
} tk_head_desc;

/* The output layer, x[..., width] weight[vocab, width]^T. With no targets it returns those logits. With targets it
 * returns each position's cross-entropy in fp32, 0 for TK_IGNORE, and never holds more than 2^25 logits. That result
 * ends the model: its gradient is formed at once, with the tape's loss_weight, so no op may take it.
 * Under tk_generate it may return the logits of the last position alone. */
TK_API tk_tensor tk_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc);

/* ======== GPT models. They are built on public calls alone ======================================================== */

typedef enum tk_family { TK_GPT2, TK_GPT_NEOX, TK_LLAMA, TK_LLAMA3, TK_MISTRAL, TK_MIXTRAL } tk_family;

typedef enum tk_positions { TK_POSITIONS_LEARNED, TK_POSITIONS_ROTARY, TK_POSITIONS_NONE } tk_positions;

/* GPT-NeoX's ways to start a weight, each with its deviation. s is init_deviation. */
typedef enum tk_init_method {
    TK_INIT_NORMAL,          /* s */
    TK_INIT_SCALED,          /* s / sqrt(2 layers) */
    TK_INIT_SINGLE_RESIDUAL, /* s / sqrt(layers) */
    TK_INIT_SMALL,           /* sqrt(2 / (5 width)) */
    TK_INIT_WANG,            /* 2 / (layers sqrt(width)) */
    TK_INIT_XAVIER_NORMAL,   /* sqrt(2 / (rows + columns)) */
    TK_INIT_XAVIER_UNIFORM,  /* the same, and uniform */
    TK_INIT_ZERO             /* 0, which saves time if the weights are to be loaded */
} tk_init_method;

/* One layer: from the residual stream x[sample, position, width] to the next. It runs as the block "block.N". */
typedef tk_tensor (*tk_layer_fn)(tk_context *tk, tk_tensor x, const tk_layer *layer);

/* The tokens at which generation stops. */
enum { TK_MAX_END_TOKENS = 16 };
typedef struct tk_end_tokens {
    int64_t count;
    int64_t ids[TK_MAX_END_TOKENS];
} tk_end_tokens;

/* Start from tk_gpt_preset. Every field works in every family, which decides only the preset and the export. */
typedef struct tk_gpt_desc {
    tk_family family;
    int64_t layers, width, heads, vocab;
    int64_t context;
    int64_t hidden; /* default: 4 width or, if gated, 8/3 width rounded up to a multiple of 64 */
    tk_activation activation;
    bool tied; /* the head shares the token embedding's weight */
    double embedding_dropout, attention_dropout, residual_dropout;
    double init_deviation, norm_epsilon; /* as in tk_model_desc, */
    int64_t vocab_multiple;              /* and so is this */
    tk_init_method init, output_init;    /* the second is for the linears that write to the residual stream */
    int64_t begin_token, pad_token;      /* only carried between folders; -1 for none */
    tk_end_tokens end_tokens;            /* likewise */
    tk_layer_fn block;                   /* default: tk_gpt_block */
    int64_t kv_heads, head_size;         /* default: heads, and width / heads */
    int64_t window;                      /* as in tk_layer */
    tk_positions positions;
    tk_rope_desc rope;
    bool rms;                  /* RMSNorm in place of LayerNorm */
    bool parallel_residual;    /* x + attention(norm1(x)) + MLP(norm2(x)) */
    bool gated;                /* as in tk_linear_desc: SwiGLU is this with TK_SILU */
    bool no_bias, no_mlp_bias; /* on the linears of attention, and of the MLP */
    tk_mixture mixture;        /* with no experts, the MLP is dense */
} tk_gpt_desc;

/* A family's published choices, its context among them, at the given size. Only GPT-2 has dropout, of 0.1. */
TK_API tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab);
/* Its layers are tokens, positions if they are learned, block.N.{norm1, qkv, out, norm2}, block.N.{up, down} or
 * block.N.experts, norm and, if untied, head. */
TK_API tk_model *tk_gpt(tk_context *tk, tk_gpt_desc desc);
/* The standard layer, which a block of yours may call. */
TK_API tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer);

/* ======== Sampling from a model =================================================================================== */

typedef struct tk_generate_desc {
    int32_t *tokens; /* [prompt + count]: the prompt, and room for what follows it */
    int64_t prompt;  /* at least 1 */
    int64_t count;
    double temperature; /* 0 takes the likeliest token */
    uint64_t draw;      /* another number gives another sample under the same seed */
    int64_t top_k;      /* samples among only this many of the likeliest, and any that tie with them; 0 is all */
    double top_p;       /* and then among the fewest whose probabilities make up this share; 0 is all */
    bool (*go_on)(int32_t token, void *user); /* optional: is shown each new token, and returns whether to go on */
    void *user;
} tk_generate_desc;

/* Continues a prompt, and returns the number of new tokens. Each sees the last `context` tokens before it.
 * While they all fit, attention keeps its keys and values, and the model runs on one position at a time. A model that
 * attends both ways, or that makes or reads tensors of its own, runs on all of them for each token. */
TK_API int64_t tk_generate(tk_model *model, tk_generate_desc desc);

/* ======== Debugging by name ======================================================================================= */

/* A host copy of a parameter, of an activation, or of the gradient of either, with the loss scale taken out.
 * An activation is what a named op or block returned, such as "block.2.attn" or "block.2". */
typedef struct tk_array {
    const char *name;
    bool is_gradient;
    tk_shape shape;
    int64_t count;
    const float *values; /* NULL on failure */
} tk_array;

/* The array is valid during the call, which should make no trainkit call but tk_fail. */
typedef void (*tk_watch_fn)(tk_array array, void *user);

/* Calls `see`, unless it is NULL, with each matching activation and its gradient as they are formed, once for each
 * micro-batch even if they are recomputed, and with each matching parameter and its gradient at the end of
 * tk_forward_backward. The latest copies of the activations are kept for tk_fetch. With several ranks, each sees the
 * activations of its own samples, in full, and one with no targets left sees a single token of padding. */
TK_API void tk_watch(tk_model *model, const char *pattern, tk_watch_fn see, void *user);
/* Ends every watch of the model. */
TK_API void tk_unwatch(tk_model *model);
/* Any parameter as it is now, or the latest of a watched activation. Valid until the next call on this model. */
TK_API tk_array tk_fetch(tk_model *model, const char *name, bool gradient);
/* While on, the first op to produce an infinity or a NaN, forward or backward, sets an error that names it. That
 * includes the overflows that a dynamic loss scale would recover from. Every result is copied to the host. */
TK_API void tk_check_finite(tk_model *model, bool on);

/* ======== The schedule of a pipeline's step ======================================================================= */

/* The share of a step that a pipeline's stages wait, if their chunks are equal, a backward pass takes twice a forward
 * pass and exchanges take no time. NaN if the layout or the count is impossible, or memory runs out. */
TK_API double tk_pipeline_bubble(tk_layout layout, int64_t micro_batches);

/* ======== Running a batch through a model ========================================================================= */

/* Adds the gradient of a batch's loss to the model's, and returns that loss: the sum over all of its targets that are
 * not TK_IGNORE, divided by their count, however the batch is cut among ranks and micro-batches. With no such target it
 * returns NaN, and the next tk_step is skipped. NaN after an error too. Each call draws new dropout masks. */
TK_API double tk_forward_backward(tk_model *model, tk_batch batch);

/* A loss that is trained on beside that one, such as a router's. */
typedef struct tk_loss_term {
    const char *name; /* "aux_loss" or "z_loss"; NULL past the last */
    double value;     /* in the latest tk_forward_backward, with its factor and over all layers */
} tk_loss_term;

TK_API tk_loss_term tk_loss_term_at(const tk_model *model, int64_t index);

typedef struct tk_score {
    double loss, perplexity; /* the mean over the targets, and e to that; NaN while there are none */
    double loss_sum;
    int64_t targets, samples;
} tk_score;

/* Runs a batch with no dropout and no gradients, and adds it to a score, which starts as all zero. */
TK_API void tk_evaluate(tk_model *model, tk_batch batch, tk_score *score);

/* ======== The sizes of batches and the lengths of runs ============================================================ */

/* global = micro x accumulation x ranks, in samples. */
typedef struct tk_batching {
    int64_t global, micro, accumulation;
    int64_t ranks; /* data-parallel; default 1 */
    /* Optional: the global batch rises from the start by increments, in equal stages over so many samples. */
    int64_t ramp_start, ramp_increment, ramp_samples;
} tk_batching;

/* Fills in those of the first four that are 0: any two of three give the third, and with `global` or `micro` alone
 * there is no accumulation. Returns NULL, or what is wrong in words; a size that does not divide is then rounded up. */
TK_API const char *tk_derive_batching(tk_batching *batching);
/* These three take what that has accepted. The global batch after `consumed` samples: see tk_set_batch. */
TK_API int64_t tk_batch_after(tk_batching batching, int64_t consumed);

typedef enum tk_limit_kind { TK_UNLIMITED, TK_LIMIT_BATCHES, TK_LIMIT_SHARE } tk_limit_kind;

/* A limit on the batches of an epoch or of a validation. All zero is none. */
typedef struct tk_limit {
    tk_limit_kind kind;
    double amount; /* global batches, or a share from 0 to 1 of all that there are */
} tk_limit;

/* What a resumed run has behind it, perhaps in batches of another size. */
typedef struct tk_progress {
    int64_t steps, samples;
} tk_progress;

/* The steps, with those that are done, that take `epochs` passes over so many samples. The last is rounded up. A limit
 * shortens an epoch. */
TK_API int64_t tk_steps_for(tk_batching batching, int64_t samples, double epochs, tk_limit limit, tk_progress done);
/* How many of a validation's `available` micro-batches to run: whole global batches, and at least one of those unless
 * the limit is 0 or there are fewer. -1 if a share above 0 comes to less than one micro-batch. */
TK_API int64_t tk_validation_batches(tk_batching batching, int64_t available, tk_limit limit);

/* ======== Timing kernels ========================================================================================== */

typedef struct tk_timing_desc {
    void (*run)(void *user, int64_t copy); /* does the work once, on set number `copy` of its operands */
    void *user;
    int64_t copies; /* sets to go round, so that none is in a cache at its turn; see tk_timing_copies; default 1 */
    int samples;    /* at most 255; default 15 */
    int warmups;    /* untimed runs on each set; default 1 */
} tk_timing_desc;

typedef struct tk_timing {
    double median, least, most; /* seconds for one run */
} tk_timing;

/* Times work by the device's clock; on a GPU it has to be queued on tk_stream_of. After the warm-up, each
 * sample is as many runs as take 2 ms. All zero after an error. */
TK_API tk_timing tk_time(tk_context *tk, tk_timing_desc desc);
/* How many sets of operands of this size come to 256 MiB, more than a cache holds; at most 1024. */
TK_API int64_t tk_timing_copies(int64_t bytes);

typedef struct tk_ceilings {
    double bytes_per_second; /* read plus written, in a copy of 256 MiB */
    double flops_per_second; /* in this backend's product of square random matrices, in the context's precision */
} tk_ceilings;

/* Measures both, in a few seconds. The matrices grow from 256 until a product takes 20 ms, up to 8192. */
TK_API tk_ceilings tk_measure_ceilings(tk_context *tk);

#ifndef TRAINKIT_NO_IO

/* ======== Hugging Face configurations ============================================================================= */

/* The model that a folder's config.json describes, as transformers 4 or 5 writes it: gpt2, gpt_neox, llama, mistral or
 * mixtral. An option that trainkit does not implement is an error. The end tokens include generation_config.json's. */
TK_API tk_gpt_desc tk_hf_config(tk_context *tk, const char *folder);
/* Sets an error that names the option, and returns false, if the model's family in transformers would compute another
 * function: with a block of your own, for example, or a window on a Llama. tk_hf_save checks this too. */
TK_API bool tk_hf_check(tk_context *tk, tk_gpt_desc gpt);
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Reading Hugging Face folders ============================================================================ */

/* Reads the folder's safetensors (fp32, fp16 or bf16; one file or shards) into a model from tk_gpt. They have to hold
 * exactly the model's parameters; that is checked before any weight changes. Each rank keeps its slices as it reads. */
TK_API void tk_hf_load(tk_model *model, const char *folder);
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Writing Hugging Face folders ============================================================================ */

typedef struct tk_hf_desc {
    tk_type type;          /* of the stored weights, which are rounded from the masters */
    int64_t shard_bytes;   /* the most in one file, unless a single tensor has more; default 5e9 */
    const char *tokenizer; /* optional: as for tk_tokenizer_load; its files are copied into the folder */
    const char *base;      /* optional: the folder that the model came from; its generation_config.json is copied */
} tk_hf_desc;

/* Writes a folder that transformers loads, making it if need be. A model that it holds is replaced only once all of the
 * new one is on the disk. Files of that model's tokenizer and settings get ".old" after their names, unless they are
 * replaced; with no `tokenizer` and more than 256 tokens, the folder keeps its tokenizer.
 * The ranks join one tensor at a time, and rank 0 writes. */
TK_API void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc);
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== A checkpoint's manifest.json. docs/checkpoints.md describes the format ================================== */

typedef struct tk_setting {
    const char *name, *value;
} tk_setting;

/* What a checkpoint is made of, or is loaded into. Only the model is needed. */
typedef struct tk_run {
    tk_model *model;         /* its fp32 masters, its scaler and its count of batches, which picks the dropout masks */
    tk_optimizer *optimizer; /* its moments and tk_updates */
    tk_loader *loader;       /* its position */
    int64_t step;            /* names the checkpoint; these three come back in tk_checkpoint_info */
    tk_schedule schedule;
    const tk_setting *settings; /* your configuration, with distinct names, up to one that has no name */
} tk_run;

typedef struct tk_checkpoint_info {
    const char *path; /* of its folder; NULL if there is no checkpoint */
    int64_t step;
    uint64_t seed;
    tk_type precision;
    int64_t ranks;     /* that wrote it */
    tk_gpt_desc gpt;   /* with no layers unless the model came from tk_gpt, and never with a block */
    bool own_block;    /* it had a block of the caller's */
    int64_t iteration; /* the model's count of batches */
    tk_scaler scaler;
    int64_t updates; /* -1 if it has no optimizer */
    tk_adam_desc adam;
    int64_t consumed; /* -1 if it has no loader */
    int64_t samples;  /* in that loader's epoch */
    tk_schedule schedule;
    const tk_setting *settings;
    int64_t passed_over; /* newer checkpoints that are damaged, */
    const char *damage;  /* and what is wrong with the newest of them */
} tk_checkpoint_info;
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Finding checkpoints ===================================================================================== */

typedef struct tk_checkpoint tk_checkpoint;

/* Opens a checkpoint's folder or, in a folder of checkpoints, the one with the highest step that is whole. The ranks
 * share the work of checking every byte. Returns NULL with no error if the folder is missing or has no checkpoint,
 * and with an error that names a file if all that it has are damaged. */
TK_API tk_checkpoint *tk_checkpoint_open(tk_context *tk, const char *path);
/* Its pointers last as long as the checkpoint. All zero for NULL. */
TK_API tk_checkpoint_info tk_checkpoint_info_of(const tk_checkpoint *checkpoint);
/* Loads it into the run's model, optimizer and loader, whatever ranks, backend and precision wrote it, and returns its
 * step. With NULL it returns 0. With no optimizer it loads the weights alone. Hyperparameters stay as you set them, the
 * scaler's too, and so does the seed: with the same ones the run goes on bit for bit. A model of another shape is an
 * error that names the difference, before anything changes. */
TK_API int64_t tk_resume(const tk_checkpoint *checkpoint, tk_run run);
TK_API void tk_checkpoint_free(tk_checkpoint *checkpoint);
/* The highest step among a folder's checkpoints, whole or not, or -1. It reads no file, and needs no other rank. */
TK_API int64_t tk_latest_step(tk_context *tk, const char *folder);
#endif /* TRAINKIT_NO_IO */

#ifndef TRAINKIT_NO_IO

/* ======== Saving checkpoints ====================================================================================== */

typedef struct tk_saver tk_saver;

typedef struct tk_saver_desc {
    const char *folder; /* that all ranks share; it is made if need be, and gets a folder step-N for each checkpoint */
    int64_t keep;       /* once a checkpoint is whole, all but this many of the latest are removed; 0 keeps them all */
    /* tk_save returns once this rank's state is copied to host memory, at most 12 bytes for each of its parameters, and
     * a thread writes it. That thread uses malloc, whatever the context's allocator. */
    bool background;
} tk_saver_desc;

/* It is an error if the folder cannot be written to, or if another saver has it. */
TK_API tk_saver *tk_saver_open(tk_context *tk, tk_saver_desc desc);
/* Optional: takes the host memory for saves in the background now, so that a lack of it shows at the start. */
TK_API void tk_saver_reserve(tk_saver *saver, tk_run run);
/* Saves a run between two steps, after waiting for the save before. Whenever the program or the machine stops, the
 * checkpoint is there whole or not at all. Those of an abandoned run get ".old" after their names: any from this step
 * up, or past the one that the model was resumed from. Only files that a saver wrote are ever removed. With NULL it
 * does nothing. */
TK_API void tk_save(tk_saver *saver, tk_run run);
/* The step of the latest save that is whole, or -1. Only rank 0 can tell before tk_saver_wait. It never waits, and sets
 * the error of a save that has failed in the background. */
TK_API int64_t tk_saved_step(tk_saver *saver);
/* Returns once every save is whole, or has failed. */
TK_API void tk_saver_wait(tk_saver *saver);
/* This and tk_close wait for this rank's save, but only tk_saver_wait tells all ranks how it ended. */
TK_API void tk_saver_free(tk_saver *saver);
#endif /* TRAINKIT_NO_IO */

#endif /* TRAINKIT_H */

/* The section that trainkit_cuda.cuh shares. It is private, and TKI_BACKEND_VERSION numbers it. */
#if (defined(TRAINKIT_IMPLEMENTATION) || defined(TRAINKIT_CUDA_IMPLEMENTATION)) && !defined(TKI_JOINED)
#define TKI_JOINED

/* ======== base/api ================================================================================================ */

/* Linkage, and the few helpers that every module uses. */

/* Internal names start with tki_. They are static in the joined header, and linkable when a module is built alone. */
#ifdef TKI_JOINED
#define TKI_API static __attribute__((unused))
#elif defined(__cplusplus)
#define TKI_API extern "C"
#else
#define TKI_API extern
#endif

/* For the helpers that CUDA kernels call too. */
#ifdef __CUDACC__
#define TKI_INLINE static inline __host__ __device__
#else
#define TKI_INLINE static inline
#endif

/* clang-format off */
#ifdef __cplusplus
#define TKI_ZERO {}
#else
#define TKI_ZERO {0}
#endif
/* clang-format on */

#define TKI_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define TKI_PRINTF(string, first) __attribute__((format(printf, string, first)))

TKI_INLINE int64_t tki_min(int64_t a, int64_t b) { return a < b ? a : b; }
TKI_INLINE int64_t tki_max(int64_t a, int64_t b) { return a > b ? a : b; }
TKI_INLINE int64_t tki_ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0); }
TKI_INLINE int64_t tki_round_up(int64_t a, int64_t multiple) { return tki_ceil_div(a, multiple) * multiple; }

/* Sums and products of sizes (never negative) stop at TKI_TOO_LARGE, which every allocator refuses. */
#define TKI_TOO_LARGE ((int64_t)1 << 61)
static inline int64_t tki_size_add(int64_t a, int64_t b) { return a >= TKI_TOO_LARGE - b ? TKI_TOO_LARGE : a + b; }
static inline int64_t tki_size_mul(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? TKI_TOO_LARGE : tki_min(product, TKI_TOO_LARGE);
}

/* ======== base/env ================================================================================================ */

/* The sticky error and the host allocator: what every module needs of a context. */

typedef struct tki_env {
    tk_allocator allocator;
    bool failed;
    char message[1024];
    void (*on_failure)(void *listener); /* optional: called when the first error has been set */
    void *listener;
} tki_env;

/* An environment with no error, on malloc and free if `allocator` is empty. */
TKI_API void tki_env_init(tki_env *env, tk_allocator allocator);

/* Keeps the message if it is the first, with its control characters replaced. Always returns false. */
TKI_API bool tki_fail(tki_env *env, const char *format, ...) TKI_PRINTF(2, 3);

/* Uninitialised memory, or NULL and an error that names `what`. NULL too once an error is set. */
TKI_API void *tki_alloc_raw(tki_env *env, int64_t bytes, const char *what);
/* The same for `count` zeroed items. */
TKI_API void *tki_alloc(tki_env *env, int64_t count, int64_t size, const char *what);
TKI_API void tki_free(tki_env *env, void *memory);
TKI_API char *tki_copy_string(tki_env *env, const char *text);

/* Returns `items`, moved if need be to hold `needed` of them; new ones are zero. On failure it returns `items`
 * unchanged and sets the error, so `list = tki_grow(env, list, ...)` loses nothing. */
TKI_API void *tki_grow(tki_env *env, void *items, int64_t *capacity, int64_t needed, int64_t size, const char *what);

/* Small records that come and go in every step. They are reused, so that a step asks the system for nothing. */
typedef struct tki_recycler {
    struct tki_recycled *idle[64]; /* by log2 of the size */
    struct tki_recycled *all;
} tki_recycler;

TKI_API void *tki_recycler_take(tki_env *env, tki_recycler *recycler, int64_t bytes); /* zeroed */
TKI_API void tki_recycler_give(tki_recycler *recycler, void *record);
TKI_API void tki_recycler_close(tki_env *env, tki_recycler *recycler); /* frees records still in use too */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *tki_malloc_hook(void *user, size_t bytes) {
    (void)user;
    return malloc(bytes);
}

static void tki_free_hook(void *user, void *memory) {
    (void)user;
    free(memory);
}

void tki_env_init(tki_env *env, tk_allocator allocator) {
    const tk_allocator standard = {tki_malloc_hook, tki_free_hook, NULL};
    memset(env, 0, sizeof *env);
    env->allocator = allocator.allocate && allocator.release ? allocator : standard;
}

bool tki_fail(tki_env *env, const char *format, ...) {
    if (env->failed) return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(env->message, sizeof env->message, format, arguments);
    va_end(arguments);
    for (char *c = env->message; *c; c++)
        if ((unsigned char)*c < 0x20 || *c == 0x7F) *c = '?';
    env->failed = true;
    if (env->on_failure) env->on_failure(env->listener);
    return false;
}

void *tki_alloc_raw(tki_env *env, int64_t bytes, const char *what) {
    if (env->failed) return NULL;
    bool possible = bytes >= 0 && bytes < TKI_TOO_LARGE && (uint64_t)bytes <= SIZE_MAX / 2;
    void *memory = possible ? env->allocator.allocate(env->allocator.user, (size_t)tki_max(bytes, 1)) : NULL;
    if (!memory) tki_fail(env, "out of memory: could not allocate %lld bytes for %s", (long long)bytes, what);
    return memory;
}

void *tki_alloc(tki_env *env, int64_t count, int64_t size, const char *what) {
    int64_t bytes = tki_size_mul(count, size);
    void *memory = tki_alloc_raw(env, bytes, what);
    return memory ? memset(memory, 0, (size_t)bytes) : NULL;
}

void tki_free(tki_env *env, void *memory) {
    if (memory) env->allocator.release(env->allocator.user, memory);
}

char *tki_copy_string(tki_env *env, const char *text) {
    size_t bytes = strlen(text) + 1;
    void *copy = tki_alloc_raw(env, (int64_t)bytes, "a name");
    return copy ? (char *)memcpy(copy, text, bytes) : NULL;
}

void *tki_grow(tki_env *env, void *items, int64_t *capacity, int64_t needed, int64_t size, const char *what) {
    if (needed <= *capacity) return items;
    int64_t larger = tki_max(needed, tki_max(16, 2 * *capacity));
    void *moved = tki_alloc(env, larger, size, what);
    if (!moved) return items;
    if (items) memcpy(moved, items, (size_t)(*capacity * size));
    tki_free(env, items);
    *capacity = larger;
    return moved;
}

/* Stands in front of each record. Its size keeps malloc's alignment. */
typedef struct tki_recycled {
    struct tki_recycled *next_idle, *next;
    int64_t size_class, unused;
} tki_recycled;

void *tki_recycler_take(tki_env *env, tki_recycler *recycler, int64_t bytes) {
    if (env->failed) return NULL;
    int size_class = 6;
    while (((int64_t)1 << size_class) < tki_min(bytes, TKI_TOO_LARGE)) size_class++;
    tki_recycled *header = recycler->idle[size_class];
    if (header) {
        recycler->idle[size_class] = header->next_idle;
    } else {
        int64_t total = (int64_t)sizeof *header + ((int64_t)1 << size_class);
        header = (tki_recycled *)tki_alloc_raw(env, total, "bookkeeping");
        if (!header) return NULL;
        header->size_class = size_class;
        header->next = recycler->all;
        recycler->all = header;
    }
    return memset(header + 1, 0, (size_t)bytes);
}

void tki_recycler_give(tki_recycler *recycler, void *record) {
    if (!record) return;
    tki_recycled *header = (tki_recycled *)record - 1;
    header->next_idle = recycler->idle[header->size_class];
    recycler->idle[header->size_class] = header;
}

void tki_recycler_close(tki_env *env, tki_recycler *recycler) {
    for (tki_recycled *header = recycler->all, *next; header; header = next) {
        next = header->next;
        tki_free(env, header);
    }
    memset(recycler, 0, sizeof *recycler);
}

/* ======== base/floats ============================================================================================= */

/* Element types, and conversions between them on the host. */

#include <string.h>

TKI_INLINE bool tki_is_fp8(tk_type type) { return type >= TK_E4M3; }
TKI_INLINE int64_t tki_type_size(tk_type type) {
    return type == TK_BF16 || type == TK_F16 ? 2 : tki_is_fp8(type) ? 1 : 4;
}
static inline bool tki_is_real_type(tk_type type) { return type == TK_F32 || type == TK_BF16 || type == TK_F16; }

static inline uint32_t tki_bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float tki_float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* These work on the bits, behind a volatile, because -Ofast lets the compiler assume that every number is finite. */
TKI_API bool tki_is_finite(double x);
TKI_API bool tki_is_infinity(double x); /* positive infinity */
TKI_API double tki_nan(void);

/* Whether low <= x <= high; false for NaN and infinities. */
static inline bool tki_is_within(double x, double low, double high) {
    return tki_is_finite(x) && x >= low && x <= high;
}
static inline bool tki_is_at_least(double x, double low) { return tki_is_finite(x) && x >= low; }
static inline bool tki_is_positive(double x) { return tki_is_finite(x) && x > 0; }

/* Narrowing rounds to nearest, ties to even. Overflow gives infinity, and NaN stays NaN. */
TKI_API uint16_t tki_bf16_from(float x);
TKI_API uint16_t tki_f16_from(float x);
TKI_API float tki_f16_to_float(uint16_t half);

/* FP8 rounds likewise, but overflow gives its largest number. */
static inline float tki_fp8_largest(tk_type type) { return type == TK_E4M3 ? 448 : 57344; }
TKI_API uint8_t tki_fp8_from(float x, tk_type type);

/* `count` elements of a real type or of FP8 to and from floats. The typed side may have any alignment. */
TKI_API void tki_widen(float *to, const void *from, tk_type type, int64_t count);
TKI_API void tki_narrow(void *to, tk_type type, const float *from, int64_t count);

/* Weights and their fp32 masters. `master` is NULL for fp32, 16-bit remainders for bf16, and floats for fp16. */
typedef struct tki_weights {
    void *data, *master;
    tk_type type;
} tki_weights;

static inline int64_t tki_master_size(tk_type type) { return type == TK_F32 ? 0 : type == TK_BF16 ? 2 : 4; }

static inline tki_weights tki_weights_at(tki_weights weights, int64_t index) {
    weights.data = (char *)weights.data + index * tki_type_size(weights.type);
    if (weights.master) weights.master = (char *)weights.master + index * tki_master_size(weights.type);
    return weights;
}

/* Floats to and from weights with masters in host memory, losslessly. A bf16 weight is the master rounded half away
 * from zero, so that the master's low 16 bits, read as a signed number, are the difference between the two. */
TKI_API void tki_weights_split(tki_weights to, const float *from, int64_t count);
TKI_API void tki_weights_join(float *to, tki_weights from, int64_t count);

#define TKI_DOUBLE_EXPONENT 0x7FF0000000000000ULL

static uint64_t tki_opaque_bits(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    volatile uint64_t opaque = bits;
    return opaque;
}

bool tki_is_finite(double x) { return (tki_opaque_bits(x) & TKI_DOUBLE_EXPONENT) != TKI_DOUBLE_EXPONENT; }
bool tki_is_infinity(double x) { return tki_opaque_bits(x) == TKI_DOUBLE_EXPONENT; }

double tki_nan(void) {
    volatile uint32_t opaque = 0x7FC00000U;
    return tki_float_of(opaque);
}

uint16_t tki_bf16_from(float x) {
    uint32_t bits = tki_bits_of(x);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1)) >> 16);
}

uint16_t tki_f16_from(float x) {
    uint32_t sign = tki_bits_of(x) >> 16 & 0x8000U, size = tki_bits_of(x) & 0x7FFFFFFFU;
    if (size > 0x7F800000U) return (uint16_t)(sign | 0x7E00U);
    if (size >= 0x477FF000U) return (uint16_t)(sign | 0x7C00U); /* 65520 and above round to infinity */
    if (size <= 0x33000000U) return (uint16_t)sign;             /* 2^-25 and below round to zero */
    bool normal = size >= 0x38800000U;
    uint32_t digits = normal ? size - (112U << 23) : (size & 0x7FFFFFU) | 0x800000U;
    uint32_t dropped = normal ? 13 : 126 - (size >> 23);
    return (uint16_t)(sign | (digits + (1U << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped);
}

float tki_f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16, size = half & 0x7FFFU;
    if (size >= 0x7C00U) return tki_float_of(sign | 0x7F800000U | size << 13);
    if (size >= 0x0400U) return tki_float_of(sign | ((size << 13) + (112U << 23)));
    return tki_float_of(sign | tki_bits_of((float)size / 16777216.0F));
}

uint8_t tki_fp8_from(float x, tk_type type) {
    const uint32_t dropped = type == TK_E4M3 ? 20 : 21, rebias = type == TK_E4M3 ? 120 : 112;
    const uint32_t sign = tki_bits_of(x) >> 24 & 0x80U, top = tki_bits_of(tki_fp8_largest(type));
    uint32_t size = tki_bits_of(x) & 0x7FFFFFFFU, shift = dropped;
    if (size > 0x7F800000U) return 0x7F;
    size = size < top ? size : top;
    if (size >> 23 > rebias) {
        size -= rebias << 23;
    } else { /* subnormal */
        shift = (uint32_t)tki_min(dropped + 1 + rebias - (size >> 23), 31), size = (size & 0x7FFFFFU) | 0x800000U;
    }
    return (uint8_t)(sign | (size + (1U << (shift - 1)) - 1 + (size >> shift & 1)) >> shift);
}

/* E5M2 is the high byte of fp16. E4M3 has one exponent bit less, and no infinity. */
static float tki_fp8_to_float(uint32_t byte, tk_type type) {
    if (type == TK_E5M2 || (byte & 0x7FU) == 0x7FU) return tki_f16_to_float((uint16_t)(byte << 8));
    return 256 * tki_f16_to_float((uint16_t)((byte & 0x80U) << 8 | (byte & 0x7FU) << 7));
}

void tki_widen(float *to, const void *from, tk_type type, int64_t count) {
    if (type == TK_F32) memcpy(to, from, (size_t)count * sizeof *to);
    for (int64_t i = 0; tki_is_fp8(type) && i < count; i++) to[i] = tki_fp8_to_float(((const uint8_t *)from)[i], type);
    for (int64_t i = 0; tki_type_size(type) == 2 && i < count; i++) {
        uint16_t narrow;
        memcpy(&narrow, (const char *)from + 2 * i, sizeof narrow);
        to[i] = type == TK_BF16 ? tki_float_of((uint32_t)narrow << 16) : tki_f16_to_float(narrow);
    }
}

void tki_narrow(void *to, tk_type type, const float *from, int64_t count) {
    if (type == TK_F32) memcpy(to, from, (size_t)count * sizeof *from);
    for (int64_t i = 0; tki_is_fp8(type) && i < count; i++) ((uint8_t *)to)[i] = tki_fp8_from(from[i], type);
    for (int64_t i = 0; tki_type_size(type) == 2 && i < count; i++) {
        uint16_t narrow = type == TK_BF16 ? tki_bf16_from(from[i]) : tki_f16_from(from[i]);
        memcpy((char *)to + 2 * i, &narrow, sizeof narrow);
    }
}

void tki_weights_split(tki_weights to, const float *from, int64_t count) {
    if (to.type == TK_F16) tki_narrow(to.master, TK_F32, from, count);
    if (to.type != TK_BF16) tki_narrow(to.data, to.type, from, count);
    for (int64_t i = 0; to.type == TK_BF16 && i < count; i++) {
        ((uint16_t *)to.data)[i] = (uint16_t)((tki_bits_of(from[i]) + 0x8000U) >> 16);
        ((uint16_t *)to.master)[i] = (uint16_t)tki_bits_of(from[i]);
    }
}

void tki_weights_join(float *to, tki_weights from, int64_t count) {
    if (from.type != TK_BF16) tki_widen(to, from.master ? from.master : from.data, TK_F32, count);
    for (int64_t i = 0; from.type == TK_BF16 && i < count; i++) {
        uint32_t high = ((const uint16_t *)from.data)[i], remainder = ((const uint16_t *)from.master)[i];
        to[i] = tki_float_of((high << 16) + ((remainder ^ 0x8000U) - 0x8000U));
    }
}

/* ======== base/random ============================================================================================= */

/* Counter-based random numbers. A draw is a function of a key and coordinates, so that it never depends on the order
 * of calls, the thread or the rank. */

#include <math.h>

/* The key for coordinate `index` under `key`; also 64 random bits. The mixer's constants are SplitMix64's. */
TKI_INLINE uint64_t tki_key_at(uint64_t key, uint64_t index) {
    uint64_t x = key + 0x9E3779B97F4A7C15ULL * (index + 1);
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

TKI_API uint64_t tki_key_named(uint64_t key, const char *name);

/* Uniform on [0, 1). */
TKI_INLINE double tki_uniform(uint64_t key, uint64_t index) {
    return (double)(tki_key_at(key, index) >> 11) / 9007199254740992.0;
}

/* Uniform, with a mean of 0 and a deviation of 1. */
TKI_INLINE float tki_flat_draw(uint64_t key, int64_t index) {
    return (float)((tki_uniform(key, (uint64_t)index) - 0.5) * 3.4641016151377544);
}

/* 32 random bits for the innermost coordinate of a dropout mask, in operations that vector units have. */
#define TKI_MIX_1 0x7FEB352DU
#define TKI_MIX_2 0x846CA68BU
TKI_INLINE uint32_t tki_mask_bits(uint64_t key, uint32_t index) {
    uint32_t x = index + (uint32_t)key;
    x = (x ^ x >> 16) * TKI_MIX_1 + (uint32_t)(key >> 32);
    x = (x ^ x >> 15) * TKI_MIX_2;
    return x ^ x >> 16;
}

/* Standard normal draws number `even` and even + 1: by Box and Muller, the two coordinates of one point. */
TKI_INLINE void tki_normal_pair(float pair[2], uint64_t key, int64_t even) {
    const double radius = sqrt(-2 * log(1 - tki_uniform(key, (uint64_t)even)));
    const double angle = 6.283185307179586 * tki_uniform(key, (uint64_t)even + 1);
    pair[0] = (float)(radius * cos(angle));
    pair[1] = (float)(radius * sin(angle));
}

/* Standard normal draws number first to first + count - 1. */
TKI_API void tki_normals(float *out, uint64_t key, int64_t first, int64_t count);

/* Where `index` goes in a random permutation of 0 to count - 1. It needs no memory. */
TKI_API int64_t tki_permute(uint64_t key, int64_t index, int64_t count);

uint64_t tki_key_named(uint64_t key, const char *name) {
    for (; *name; name++) key = tki_key_at(key, (unsigned char)*name);
    return tki_key_at(key, 0);
}

void tki_normals(float *out, uint64_t key, int64_t first, int64_t count) {
    for (int64_t even = first - first % 2; even < first + count; even += 2) {
        float pair[2];
        tki_normal_pair(pair, key, even);
        if (even >= first) out[even - first] = pair[0];
        if (even + 1 < first + count) out[even + 1 - first] = pair[1];
    }
}

/* A Feistel network permutes the numbers below a power of four. It is applied until the result is below `count`. */
int64_t tki_permute(uint64_t key, int64_t index, int64_t count) {
    int half = 3;
    while (half < 32 && ((uint64_t)1 << 2 * half) < (uint64_t)count) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1, x = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t left = x >> half, right = x & mask;
            x = right << half | ((left ^ tki_key_at(key, right * 8 + round)) & mask);
        }
    } while (x >= (uint64_t)count);
    return (int64_t)x;
}

/* ======== base/system ============================================================================================= */

/* What the operating system says of this machine. */

/* The cores that this process may use, after its affinity mask and its cgroup's quota, if it is one of so many that
 * share the machine. */
TKI_API int tki_usable_cores(int processes);
/* The bytes that this process could still get without swapping, after its cgroup's limit; 0 if unknown. */
TKI_API int64_t tki_available_memory(void);
/* The time of day, for measuring short spans. */
TKI_API double tki_seconds(void);
/* Asks for huge pages behind a large buffer. A hint only. */
TKI_API void tki_prefer_huge_pages(void *memory, int64_t bytes);

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef struct tki_system_text {
    char text[8192];
} tki_system_text;

/* What follows `label` in a small text file; an empty string if either is missing. */
static const char *tki_system_field(tki_system_text *buffer, const char *path, const char *label) {
    int file = open(path, O_RDONLY);
    if (file < 0) return "";
    ssize_t length = read(file, buffer->text, sizeof buffer->text - 1);
    close(file);
    buffer->text[tki_max(length, 0)] = '\0';
    const char *found = strstr(buffer->text, label);
    return found ? found + strlen(label) : "";
}

static int64_t tki_system_number(const char *path, const char *label) {
    tki_system_text buffer;
    return strtoll(tki_system_field(&buffer, path, label), NULL, 10);
}

int tki_usable_cores(int processes) {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN) / processes, allowed = 0;
    tki_system_text buffer;
    for (const char *c = tki_system_field(&buffer, "/proc/self/status", "Cpus_allowed:"); *c && *c != '\n'; c++) {
        const char digit[2] = {*c, '\0'};
        allowed += __builtin_popcountl(strtoul(digit, NULL, 16));
    }
    if (allowed > 0) cores = tki_min(cores, allowed);
    int64_t quota = tki_system_number("/sys/fs/cgroup/cpu.max", "");
    int64_t period = tki_system_number("/sys/fs/cgroup/cpu.max", " ");
    if (quota > 0 && period > 0) cores = tki_min(cores, tki_ceil_div(quota, period) / processes);
    return (int)tki_max(cores, 1);
}

int64_t tki_available_memory(void) {
    int64_t bytes = 1024 * tki_system_number("/proc/meminfo", "MemAvailable:");
    int64_t limit = tki_system_number("/sys/fs/cgroup/memory.max", "");
    if (limit > 0) bytes = tki_min(bytes, tki_max(1, limit - tki_system_number("/sys/fs/cgroup/memory.stat", "anon ")));
    return bytes;
}

double tki_seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC); /* -std=c11 may hide the monotonic clock */
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#if defined(__linux__) && !defined(MADV_HUGEPAGE)
extern int madvise(void *address, size_t length, int advice); /* -std=c11 hides it */
#endif

void tki_prefer_huge_pages(void *memory, int64_t bytes) {
#ifdef __linux__
    const int64_t huge = 2 << 20;
    const int advise_huge_pages = 14;
    int64_t skipped = (int64_t)(-(uintptr_t)memory % huge), length = (bytes - skipped) / huge * huge;
    if (length > 0) madvise((char *)memory + skipped, (size_t)length, advise_huge_pages);
#else
    (void)memory;
    (void)bytes;
#endif
}

/* ======== base/monitor ============================================================================================ */

/* A lock with a condition, and plain threads: for threads that do different jobs. */

#include <pthread.h>

typedef struct tki_monitor {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} tki_monitor;

TKI_API void tki_monitor_open(tki_monitor *monitor);
TKI_API void tki_monitor_close(tki_monitor *monitor);
static inline void tki_lock(tki_monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
static inline void tki_unlock(tki_monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
static inline void tki_notify(tki_monitor *monitor) { pthread_cond_broadcast(&monitor->changed); }
/* Gives up the lock until a notice comes or tki_seconds() passes the deadline, or for no reason. */
TKI_API void tki_monitor_wait(tki_monitor *monitor, double deadline);

typedef struct tki_thread {
    pthread_t handle;
    bool running;
} tki_thread;

/* Sets an error that names `what` if it cannot. */
TKI_API bool tki_thread_start(tki_env *env, tki_thread *thread, void *(*run)(void *), void *argument, const char *what);
/* Does nothing if it is not running. */
TKI_API void tki_thread_join(tki_thread *thread);

/* Lets other threads run. With 0 it does not sleep. */
TKI_API void tki_pause(int milliseconds);

#include <poll.h>
#include <sched.h>
#include <string.h>
#include <time.h>

void tki_monitor_open(tki_monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->changed, NULL);
}

void tki_monitor_close(tki_monitor *monitor) {
    pthread_cond_destroy(&monitor->changed);
    pthread_mutex_destroy(&monitor->lock);
}

void tki_monitor_wait(tki_monitor *monitor, double deadline) {
    struct timespec until;
    until.tv_sec = (time_t)deadline;
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 999999999);
    pthread_cond_timedwait(&monitor->changed, &monitor->lock, &until);
}

bool tki_thread_start(tki_env *env, tki_thread *thread, void *(*run)(void *), void *argument, const char *what) {
    if (env->failed) return false;
    const int status = pthread_create(&thread->handle, NULL, run, argument);
    thread->running = status == 0;
    return thread->running || tki_fail(env, "could not start a thread for %s: %s", what, strerror(status));
}

void tki_thread_join(tki_thread *thread) {
    if (thread->running) pthread_join(thread->handle, NULL);
    thread->running = false;
}

void tki_pause(int milliseconds) {
    if (milliseconds) poll(NULL, 0, milliseconds); /* -std=c11 may hide nanosleep */
    if (!milliseconds) sched_yield();
}

/* ======== device/kernels ========================================================================================== */

/* What each kernel of a backend computes. Pointers are device addresses. Whatever the types of its operands, a kernel
 * computes in fp32, and it gives the same bits on every run. Sizes are at least 1. */

static inline bool tki_is_activation(tk_activation activation) { return (unsigned)activation <= TK_GELU_SIGMOID; }

/* SiLU and the two approximate GELUs are z sigmoid(z (a + b z^2)). */
TKI_INLINE float tki_sigmoid_a(tk_activation activation) {
    return activation == TK_SILU ? 1 : activation == TK_GELU_SIGMOID ? 1.702F : 1.59576912F;
}
TKI_INLINE float tki_sigmoid_b(tk_activation activation) { return activation == TK_GELU_TANH ? 0.0713548163F : 0; }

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

/* Where a rank's positions lie in their sample: from `first` on, with so many skipped after the first `half`. */
typedef struct tki_spread {
    int64_t first, half, skipped;
} tki_spread;

TKI_INLINE int64_t tki_spread_at(const tki_spread *spread, int64_t position) {
    return spread->first + position + (position < spread->half ? 0 : spread->skipped);
}

/* Element `column` of a row is dropped if tki_mask_bits(row's key, column) < threshold, and else scaled. */
typedef struct tki_dropout {
    uint32_t threshold; /* 0 turns it off */
    float scale;
    uint64_t key;                    /* of the seed, the iteration and the op's name */
    int64_t first_sample;            /* in the global batch */
    int64_t positions;               /* rows in a sample */
    int64_t first_row, first_column; /* of this rank's part of the tensor; for attention, the column is a head */
    tki_spread spread;               /* not for attention, */
    int64_t first_key;               /* which has this instead */
} tki_dropout;

/* tki_mask_bits adds the column to the key's low half, so the first column can go there too. */
TKI_INLINE uint64_t tki_dropout_row_key(const tki_dropout *dropout, int64_t row) {
    row += dropout->first_row;
    uint64_t sample = tki_key_at(dropout->key, (uint64_t)(dropout->first_sample + row / dropout->positions));
    const uint64_t key = tki_key_at(sample, (uint64_t)tki_spread_at(&dropout->spread, row % dropout->positions));
    return key >> 32 << 32 | (uint32_t)(key + (uint64_t)dropout->first_column);
}

TKI_INLINE uint64_t tki_dropout_query_key(const tki_dropout *dropout, int64_t sample, int64_t head, int64_t query) {
    uint64_t key = tki_key_at(dropout->key, (uint64_t)(dropout->first_sample + sample));
    key = tki_key_at(tki_key_at(key, (uint64_t)(dropout->first_column + head)), (uint64_t)(dropout->first_row + query));
    return key >> 32 << 32 | (uint32_t)(key + (uint64_t)dropout->first_key);
}

/* What a kernel does with its result v[rows, columns] on the way out:
 *     z = v + bias;  out = dropout(activation(z)) + residual
 * or, on the way back, when `slope_at` holds that z:
 *     out = dropout(v activation'(z)) + residual */
typedef struct tki_epilogue {
    tki_view out;
    tki_view bias, residual; /* optional: [columns] and [rows, columns] */
    tki_view keep_z;         /* optional output */
    tki_view slope_at;       /* optional */
    tk_activation activation;
    tki_dropout dropout;
} tki_epilogue;

/* A sum over rows is formed in at most this many pieces, which are then added in order. */
static inline int64_t tki_most_pieces(int64_t rows) { return tki_min(tki_ceil_div(rows, 32), 1024); }

/* epilogue(scale x[rows, columns]), with x = 0 if it is absent. `out` may be x, or absent. */
typedef struct tki_map_args {
    int64_t rows, columns;
    tki_view x;
    float scale;
    tki_epilogue then;
    tki_view column_sums; /* optional output [columns]: the results summed over rows, before `out` rounds them */
    float *workspace;     /* [tki_most_pieces(rows), columns], with column_sums */
} tki_map_args;

enum { TKI_MAX_NORM_WIDTH = 1 << 17 };

/* y[r, :] = (x[r, :] - mean) / sqrt(variance + epsilon) gain + bias, where the mean is 0 unless `centered`.
 * The backward kernel reads x, gain, stats and dy, and writes those of dx, dgain and dbias that are present. */
typedef struct tki_norm_args {
    int64_t rows, columns;
    bool centered;
    float epsilon;
    tki_view x, gain, bias, y; /* bias is optional */
    float *stats;              /* [rows, 2]: the mean and 1 / deviation */
    tki_view dy, dx, dgain, dbias;
    float *workspace; /* backward: [tki_most_pieces(rows), 2, columns] */
} tki_norm_args;

/* epilogue(a[m, k] b[k, n]). A transposed operand is stored as a[k, m] or b[n, k]. a and b have one type, and the
 * output has that type or fp32. It overlaps no input, and accumulates only if the epilogue is otherwise empty.
 * A backend that cannot fuse the epilogue rounds the product to the output's type first.
 * Or a[m, k] and b[n, k] are FP8, of which b is E4M3. Then n and k are multiples of TKI_FP8_MULTIPLE, and every row
 * of theirs and of the output is aligned to 16 bytes. */
typedef struct tki_matmul_args {
    int64_t m, n, k;
    tki_view a, b;
    bool a_transposed, b_transposed;
    tki_epilogue then;
    const tki_norm_args *norm; /* optional: a norm whose x is the output, to be run in the same pass if possible */
    float unscale;             /* multiplies a product of FP8 */
} tki_matmul_args;

enum { TKI_FP8_MULTIPLE = 16 };

/* Rounds scale x[rows, columns] to FP8, and raises *largest to the bits of max |x|. The columns are a multiple of
 * TKI_FP8_MULTIPLE, and zeros pad the rows of `turned` to one. Both outputs are optional, dense and aligned. */
typedef struct tki_quantize_args {
    int64_t rows, columns;
    tki_view x;
    float scale;
    tk_type type;
    uint8_t *plain, *turned; /* [rows, columns], and its transpose */
    uint32_t *largest;
} tki_quantize_args;

/* Row r has the id ids[r] or, if `ids` is NULL, its position: (first_row + r) mod positions, spread. A table holds
 * `count` ids. */
typedef struct tki_lookup {
    const int32_t *ids;
    int64_t positions, first_row;
    int64_t first_id, count;
    tki_spread spread;
} tki_lookup;

/* The table's row for row r, or -1 if another rank has it. */
TKI_INLINE int64_t tki_look_up(const tki_lookup *lookup, int64_t r) {
    const int64_t id =
        lookup->ids ? lookup->ids[r] : tki_spread_at(&lookup->spread, (lookup->first_row + r) % lookup->positions);
    return id >= lookup->first_id && id - lookup->first_id < lookup->count ? id - lookup->first_id : -1;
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

enum { TKI_MAX_HEAD_SIZE = 512 };

/* y = dropout(softmax(scale q k^T)) v for each sample and head. A row of q or y is one token's [heads, head_size], and
 * a row of k or v its [kv_heads, head_size]. Query i sees the keys j with i - window < j, and j <= i if `causal`.
 * The backward kernel reads all of those and dy, and writes those of dq, dk and dv that are present. */
typedef struct tki_attention_args {
    int64_t samples, length, heads, kv_heads, head_size;
    int64_t window; /* at most `length` */
    bool causal;
    float scale;
    tki_dropout dropout;
    tki_view q, k, v, y;
    float *log_sums; /* [samples, heads, length]: the log of each softmax's denominator */
    tki_view dy, dq, dk, dv;
    float *workspace; /* backward: [samples, kv_heads, 2, tki_attention_sheet] */
} tki_attention_args;

/* Floats for one head's dk or dv with room for whole tiles, or for two numbers for each query that uses the head. */
static inline int64_t tki_attention_sheet(const tki_attention_args *args) {
    return (args->length + 8) * tki_round_up(tki_max(args->head_size, 2 * args->heads / args->kv_heads), 32);
}

/* Makes y and its log_sums those of attention over the keys of a part too, or of the part alone unless y accumulates:
 *     new = log(exp(log_sums) + exp(part_log_sums));  y = y exp(log_sums - new) + part exp(part_log_sums - new) */
typedef struct tki_merge_args {
    int64_t length, heads, head_size;
    tki_view part, y;           /* [length, heads x head_size]; y is fp32 */
    const float *part_log_sums; /* [heads, length] */
    tki_view log_sums;          /* likewise, in fp32 */
} tki_merge_args;

/* Updates one query's log_sum, and returns the share of its part. */
TKI_INLINE float tki_merge_share(const tki_merge_args *args, int64_t row, int64_t head, float *kept) {
    float *log_sum = (float *)args->log_sums.data + head * args->log_sums.stride + row;
    const float part = args->part_log_sums[head * args->length + row], before = args->y.accumulate ? *log_sum : -1e30F;
    const float top = fmaxf(part, before), old = expf(before - top), added = expf(part - top);
    *log_sum = top + logf(old + added), *kept = old / (old + added);
    return added / (old + added);
}

/* y[heads, head_size] = softmax(scale q k^T) v for one query, which sees all the rows of k and v. */
typedef struct tki_decode_args {
    int64_t keys, heads, kv_heads, head_size;
    float scale;
    tki_view q, k, v, y;
    float *workspace; /* [heads, keys] */
} tki_decode_args;

/* Turns the first `pairs` pairs of channels of each head of x[rows, heads, head_size], and copies the rest. Pair i is
 * the channels i and i + pairs or, interleaved, 2 i and 2 i + 1. Its angle is position x turns[i] / 2^32 of a turn,
 * which a product of integers gives without losing a bit at any position. y does not overlap x. */
typedef struct tki_rope_args {
    int64_t rows, heads, head_size, pairs;
    int64_t positions; /* row r is at r mod positions, */
    tki_spread spread; /* spread by this */
    bool interleaved;
    tki_view x, y;
    uint32_t turns[TKI_MAX_HEAD_SIZE / 2];
} tki_rope_args;

/* Channel c becomes its own cosine part plus its partner's sine part of this angle. */
TKI_INLINE uint32_t tki_channel_turn(const tki_rope_args *args, int64_t c) {
    const bool second = args->interleaved ? c % 2 : c >= args->pairs;
    const uint32_t turn = args->turns[args->interleaved ? c / 2 : second ? c - args->pairs : c];
    return second ? turn : 0 - turn;
}

/* y = activation(z) factor over [rows, columns], where an absent factor is 1. With dy it runs backward instead, and
 * writes dz and, if there is a factor, dfactor. */
typedef struct tki_gate_args {
    int64_t rows, columns;
    tk_activation activation;
    tki_view z, factor, y;
    tki_view dy, dz, dfactor;
} tki_gate_args;

/* Chooses `active` experts for each token, and sorts those routes by expert and then by token. The backward kernel
 * reads all of that and dweights, and writes dlogits, with the gradient of loss_weight x the terms. */
typedef struct tki_route_args {
    int64_t tokens, experts, active;
    tk_router router;
    int64_t first_token;
    const float *logits;    /* [tokens, experts] */
    const int32_t *targets; /* optional [tokens]: a token with TK_IGNORE is routed, but does not count */
    float *workspace;       /* [tokens + 1, experts + 1] makes Sinkhorn's balance; with none, logits choose */
    int32_t *choices;       /* [tokens, active]: the experts, */
    float *weights;         /* their weights, */
    int32_t *slots;         /* and each route's place in the sorted order */
    int32_t *sources;       /* [tokens x active]: each slot's token */
    int32_t *counts;        /* [2, experts]: of all routes, and of those that count */
    float aux_loss, z_loss;
    /* Optional [2, tokens]: aux_loss x experts x the sum over the experts of p x their share of the counted routes, and
     * z_loss x logsumexp(logits)^2. Both are 0 for a token that does not count. */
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

/* Of some logits x of one row: max x, the sum of exp(x - max x), and the target's logit if it is among them. */
typedef struct tki_survey {
    float top, sum, at_target;
} tki_survey;

/* losses[r] = -log softmax(logits[r, :vocab])[targets[r]], or 0 for TK_IGNORE. With `gradient`, logits[r, :padded]
 * is overwritten by the gradient of weight x losses[r], which is 0 on the padding.
 * Where ranks share a vocabulary, each runs it twice on its own columns, which may be none: first with `survey`, and
 * then with the `surveys` of all. */
typedef struct tki_cross_entropy_args {
    int64_t rows, vocab, padded;
    tki_view logits;
    const int32_t *targets;
    float *losses;
    bool gradient;
    float weight;
    int64_t first_id;          /* of column 0 */
    tki_survey *survey;        /* optional [rows]: the only output; zeros for TK_IGNORE */
    const tki_survey *surveys; /* optional [ranks, rows] */
    int64_t ranks;
} tki_cross_entropy_args;

TKI_INLINE tki_survey tki_merge_surveys(const tki_cross_entropy_args *args, int64_t row) {
    tki_survey all = {args->surveys[row].top, 0, 0};
    for (int64_t i = 1; i < args->ranks; i++) all.top = fmaxf(all.top, args->surveys[i * args->rows + row].top);
    for (int64_t i = 0; i < args->ranks; i++) {
        const tki_survey part = args->surveys[i * args->rows + row];
        all.sum += part.sum == 0 ? 0 : part.sum * expf(part.top - all.top);
        all.at_target += part.at_target;
    }
    return all;
}

/* Running totals. All bits zero is the start. */
typedef struct tki_totals {
    double sum;
    int64_t zeros;
    uint32_t largest; /* the bits of max |x|; those of infinity or above if some x is not finite */
} tki_totals;

/* Measuring and Adam take a list of up to this many runs of elements, which a GPU does in one launch. */
enum { TKI_MOST_LISTED = 32 };

/* Adds x[count] to the totals: |x / unit|^power to the sum, or x itself if power is 0. */
typedef struct tki_measure_args {
    int64_t count;
    tki_view x;
    double power, unit;
    tki_totals *totals;
    const struct tki_measure_args *next; /* optional; it differs only in its count and x */
} tki_measure_args;

/* weights[i] = mean + deviation x draw number first + i under `key`: normal, or tki_flat_draw. */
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
    float *gradients, *m, *v;
    float gradient_scale, l2, one_minus_beta1, one_minus_beta2, shrink, rate, v_correction, epsilon;
    const struct tki_adam_args *next; /* optional */
} tki_adam_args;

/* Every kernel, with the type of its arguments. */
#define TKI_KERNELS(X)                        \
    X(map, tki_map_args)                      \
    X(matmul, tki_matmul_args)                \
    X(quantize, tki_quantize_args)            \
    X(norm, tki_norm_args)                    \
    X(norm_backward, tki_norm_args)           \
    X(embed, tki_embed_args)                  \
    X(embed_backward, tki_embed_args)         \
    X(attention, tki_attention_args)          \
    X(attention_backward, tki_attention_args) \
    X(merge, tki_merge_args)                  \
    X(decode, tki_decode_args)                \
    X(rope, tki_rope_args)                    \
    X(gate, tki_gate_args)                    \
    X(route, tki_route_args)                  \
    X(route_backward, tki_route_args)         \
    X(combine, tki_combine_args)              \
    X(combine_backward, tki_combine_args)     \
    X(cross_entropy, tki_cross_entropy_args)  \
    X(measure, tki_measure_args)              \
    X(init, tki_init_args)                    \
    X(adam, tki_adam_args)

/* ======== device/routing ========================================================================================== */

/* A router's arithmetic for one token, which every backend shares. */

enum { TKI_SINKHORN_ROUNDS = 100 };
#define TKI_SINKHORN_TOLERANCE 1e-4F
#define TKI_SINKHORN_EPSILON 1e-8F

TKI_INLINE bool tki_token_counts(const tki_route_args *args, int64_t t) {
    return !args->targets || args->targets[t] != TK_IGNORE;
}

/* Sinkhorn's workspace: a factor for each expert, one for each token, and exp(logit - the token's largest). */
TKI_INLINE float *tki_token_factors(const tki_route_args *args) { return args->workspace + args->experts; }
TKI_INLINE float *tki_affinities(const tki_route_args *args, int64_t t) {
    return args->workspace + args->experts + args->tokens + t * args->experts;
}

TKI_INLINE float tki_top_logit(const tki_route_args *args, int64_t t) {
    float top = args->logits[t * args->experts];
    for (int64_t e = 1; e < args->experts; e++) top = fmaxf(top, args->logits[t * args->experts + e]);
    return top;
}

TKI_INLINE float tki_log_sum(const tki_route_args *args, int64_t t) {
    const float top = tki_top_logit(args, t);
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++) sum += expf(args->logits[t * args->experts + e] - top);
    return top + logf(sum);
}

TKI_INLINE void tki_set_affinities(const tki_route_args *args, int64_t t) {
    const float top = tki_top_logit(args, t);
    for (int64_t e = 0; e < args->experts; e++)
        tki_affinities(args, t)[e] = expf(args->logits[t * args->experts + e] - top);
}

/* Scales the token's row to a sum of 1 / `counted`. One that does not count has no part in the experts' sums. */
TKI_INLINE void tki_balance_token(const tki_route_args *args, int64_t t, float counted) {
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++) sum += tki_affinities(args, t)[e] * args->workspace[e];
    tki_token_factors(args)[t] = tki_token_counts(args, t) ? 1 / counted / (sum + TKI_SINKHORN_EPSILON) : 0;
}

/* The best expert that the token has not chosen yet. A NaN still gives one. */
TKI_INLINE int32_t tki_next_choice(const tki_route_args *args, int64_t t, int64_t made) {
    int32_t best = -1;
    float best_score = 0;
    for (int32_t e = 0; e < args->experts; e++) {
        bool taken = false;
        for (int64_t j = 0; j < made; j++) taken |= args->choices[t * args->active + j] == e;
        const float score =
            args->workspace ? tki_affinities(args, t)[e] * args->workspace[e] : args->logits[t * args->experts + e];
        if (!taken && (best < 0 || score > best_score)) best = e, best_score = score;
    }
    return best;
}

/* Sets the token's choices and weights. */
TKI_INLINE void tki_route_token(const tki_route_args *args, int64_t t) {
    const int64_t k = args->active;
    const float *z = args->logits + t * args->experts;
    int32_t *chosen = args->choices + t * k;
    float *weights = args->weights + t * k, sum = 0;
    for (int64_t j = 0; j < k; j++)
        chosen[j] = args->router == TK_ROUTER_BALANCED ? (int32_t)(((args->first_token + t) * k + j) % args->experts)
                                                       : tki_next_choice(args, t, j);
    float shift = z[chosen[0]];
    for (int64_t j = 1; j < k; j++) shift = fmaxf(shift, z[chosen[j]]);
    if (args->router == TK_ROUTER_SINKHORN) shift = tki_log_sum(args, t);
    for (int64_t j = 0; j < k; j++) sum += weights[j] = expf(z[chosen[j]] - shift);
    for (int64_t j = 0; j < k && args->router != TK_ROUTER_SINKHORN; j++) weights[j] /= sum;
    if (args->router == TK_ROUTER_SINKHORN && k == 1) weights[0] = 1 / (1 + expf(-z[chosen[0]]));
}

/* The auxiliary loss is the sum of each expert's probability times this factor times its count. */
TKI_INLINE float tki_load_factor(const tki_route_args *args) {
    int64_t all = 0;
    for (int64_t e = 0; e < args->experts; e++) all += args->counts[args->experts + e];
    return all ? args->aux_loss * (float)args->experts / (float)all : 0;
}

TKI_INLINE float tki_aux_term(const tki_route_args *args, int64_t t, float log_sum) {
    float sum = 0;
    for (int64_t e = 0; e < args->experts; e++)
        sum += (float)args->counts[args->experts + e] * expf(args->logits[t * args->experts + e] - log_sum);
    return sum * tki_load_factor(args);
}

/* Sets the token's terms, once the counts are known. */
TKI_INLINE void tki_route_terms(const tki_route_args *args, int64_t t) {
    const float log_sum = tki_log_sum(args, t);
    args->terms[t] = tki_token_counts(args, t) ? tki_aux_term(args, t, log_sum) : 0;
    args->terms[args->tokens + t] = tki_token_counts(args, t) ? args->z_loss * log_sum * log_sum : 0;
}

TKI_INLINE void tki_route_token_backward(const tki_route_args *args, int64_t t) {
    const int64_t k = args->active;
    const float *w = args->weights + t * k, *dw = args->dweights + t * k;
    const bool sinkhorn = args->router == TK_ROUTER_SINKHORN;
    const float log_sum = tki_log_sum(args, t), loss_weight = tki_token_counts(args, t) ? args->loss_weight : 0;
    const float load_factor = loss_weight * tki_load_factor(args);
    float *dz = args->dlogits + t * args->experts, mean = 0;
    for (int64_t j = 0; j < k; j++) mean += w[j] * dw[j];
    const float common =
        loss_weight * (2 * args->z_loss * log_sum - tki_aux_term(args, t, log_sum)) - (sinkhorn && k > 1 ? mean : 0);
    for (int64_t e = 0; e < args->experts; e++)
        dz[e] = expf(args->logits[t * args->experts + e] - log_sum) *
                (common + load_factor * (float)args->counts[args->experts + e]);
    for (int64_t j = 0; j < k; j++) dz[args->choices[t * k + j]] += w[j] * (dw[j] - (sinkhorn && k > 1 ? 0 : mean));
}

/* ======== device/backend ========================================================================================== */

/* The backend table: all that the rest of the kit knows of a device. */

/* Raised with any change to the section that trainkit_cuda.cuh shares: this module and all that it includes. */
#define TKI_BACKEND_VERSION 3

enum { TKI_ALIGNMENT = 256 };

/* An open backend. */
typedef struct tki_device {
    const tk_backend *backend;
    tki_env *env;
    void *state;
    void *stream; /* on which its work is queued, if it has one */
    bool broken;  /* its error cannot be cleared */
    char description[96];
    double flops; /* of the products and the attention that ops have run */
    bool lacks_fp8;
} tki_device;

typedef struct tki_device_options {
    int threads, cores; /* those that were asked for, or 0; and this rank's share of the machine */
    const char *isa;
    int ordinal;
    void *stream;
    bool tf32;
} tki_device_options;

/* Host memory that every call of a backend takes as it takes the device's, though more slowly. */
typedef struct tki_mover {
    void *(*pin)(tki_device *device, int64_t bytes, const char *what); /* zeroed; NULL sets the error */
    void (*unpin)(tki_device *device, void *memory);
    /* Starts a copy between the two after the work so far and the earlier moves, and beside later work. */
    int64_t (*move)(tki_device *device, void *to, const void *from, int64_t bytes);
    void (*land)(tki_device *device, int64_t ticket); /* later work comes after that move */
} tki_mover;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member */
#define TKI_KERNEL_ENTRY(name, type) void (*name)(tki_device * device, const type *args);

/* Calls take effect in order. Only `download` and `lap` have to wait for the earlier ones. */
struct tk_backend {
    int version;                                                  /* TKI_BACKEND_VERSION */
    void (*open)(tki_device *device, tki_device_options options); /* sets state and description, or the error */
    void (*close)(tki_device *device);                            /* also after an `open` that failed */
    int64_t (*available)(tki_device *device);                     /* bytes; 0 if unknown */
    void *(*allocate)(tki_device *device, int64_t bytes, const char *what); /* at TKI_ALIGNMENT; NULL sets the error */
    void (*release)(tki_device *device, void *memory);
    void (*zero)(tki_device *device, void *memory, int64_t bytes);
    void (*upload)(tki_device *device, void *to, const void *from, int64_t bytes);
    void (*download)(tki_device *device, void *to, const void *from, int64_t bytes);
    void (*copy)(tki_device *device, void *to, const void *from, int64_t bytes); /* within the device */
    double (*lap)(tki_device *device);                      /* the seconds on the device since the previous lap */
    void (*annotate)(tki_device *device, const char *name); /* optional: opens a profiler's range; NULL closes it */
    /* How many this process sees, or 0 and the error. It needs no `open`. NULL if the backend works in host memory. */
    int (*devices)(tki_device *device);
    const struct tki_transport *transport; /* optional: one that reaches the device's memory */
    const tki_mover *mover;                /* NULL if its memory is the host's */
    TKI_KERNELS(TKI_KERNEL_ENTRY)
};

/* tki_run_matmul(device, &args) and so on. Like the four calls below, they do nothing once an error is set, so a
 * caller may allocate its operands and run a kernel with no check in between. */
#define TKI_KERNEL_CALL(name, type)                                           \
    static inline void tki_run_##name(tki_device *device, const type *args) { \
        if (!device->env->failed) device->backend->name(device, args);        \
    }
TKI_KERNELS(TKI_KERNEL_CALL)

static inline void tki_zero(tki_device *device, void *memory, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->zero(device, memory, bytes);
}

static inline void tki_upload(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->upload(device, to, from, bytes);
}

static inline void tki_download(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->download(device, to, from, bytes);
}

static inline void tki_copy_bytes(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (!device->env->failed && bytes > 0) device->backend->copy(device, to, from, bytes);
}

/* Returns a ticket for tki_land. */
static inline int64_t tki_move(tki_device *device, void *to, const void *from, int64_t bytes) {
    if (device->backend->mover && !device->env->failed && bytes > 0)
        return device->backend->mover->move(device, to, from, bytes);
    tki_copy_bytes(device, to, from, bytes);
    return 0;
}

static inline void tki_land(tki_device *device, int64_t ticket) {
    if (ticket) device->backend->mover->land(device, ticket);
}

static inline void tki_annotate(tki_device *device, const char *name) {
    if (device->backend->annotate) device->backend->annotate(device, name);
}

/* ======== comm/transport ========================================================================================== */

/* Exchanges between ranks, and the table of a transport that carries them. */

/* What a device's transport needs all ranks to share before it can open. */
typedef struct tki_meeting_id {
    int32_t words[32];
} tki_meeting_id;

/* One rank's end of a connection among some ranks. Errors go to its device's env. */
typedef struct tki_channel {
    const struct tki_transport *transport;
    tki_device *device;
    void *state;
    int rank, size;
    double timeout;           /* the seconds after which any wait for another rank is an error */
    const char *const *alarm; /* optional, atomic: NULL until a rank in this process has failed, and then its error */
} tki_channel;

/* Only `abort` and `close` are called once an error is set. A channel stays at one address while it is open. */
typedef struct tki_transport {
    const char *name;
    /* Gives `part`, whose other fields are set, its state: the ranks of one color, in the world's order. */
    void (*split)(tki_channel *world, tki_channel *part, int color);
    /* Starts exchanges that may run in any order, after the device's work so far. Tickets count a channel's batches
     * from 1. Counts are positive. The array is read only during the call. */
    void (*start)(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket);
    /* The device's later work comes after the batches up to that one. */
    void (*wait)(tki_channel *channel, int64_t ticket);
    /* Optional: moves exchanges along, and finds out whether a rank has failed. It does not block. */
    void (*poll)(tki_channel *world);
    /* Ends the exchanges of the world and its parts, and tells the other ranks if it can. It is called once, by the
     * tki_fail that sets the first error, even if that is within another of these calls. */
    void (*abort)(tki_channel *world);
    /* Parts close first, in the same order on every rank. The state may be NULL or half made. */
    void (*close)(tki_channel *channel);

    /* A device's own transport has these two as well. One rank makes an id, and all open the world with it; or they
     * give the caller's own communicator, and `open` sets the rank and the size. */
    void (*identify)(tki_device *device, tki_meeting_id *id);
    void (*open)(tki_channel *world, const tki_meeting_id *id, void *callers);
} tki_transport;

static inline bool tki_fail_to_wait(const tki_channel *channel) {
    return tki_fail(channel->device->env, "timed out after %g s of waiting for the other ranks (%s)", channel->timeout,
                    channel->transport->name);
}

#endif /* the shared section */

#if defined(TRAINKIT_IMPLEMENTATION) && !defined(TKI_IMPLEMENTED)
#define TKI_IMPLEMENTED

#if !defined(TRAINKIT_FILE) && defined(__FILE_NAME__)
#define TRAINKIT_FILE __FILE_NAME__
#elif !defined(TRAINKIT_FILE)
#define TRAINKIT_FILE "trainkit.h"
#endif

/* ======== base/names ============================================================================================== */

/* A set of names, numbered in the order of their arrival, and glob patterns over names. */

#include <string.h>

typedef struct tki_names {
    char **text; /* each stays where it is until the set is closed */
    int64_t count, capacity;
    int64_t *slots; /* a hash table of number + 1 */
    int64_t slot_count;
} tki_names;

/* The name's number, or -1 if it is absent. */
TKI_API int64_t tki_names_find(const tki_names *names, const char *name);
/* The name's number, after adding a copy if it was absent; -1 on failure. */
TKI_API int64_t tki_names_add(tki_env *env, tki_names *names, const char *name);
TKI_API void tki_names_close(tki_env *env, tki_names *names);

/* Whether the whole name fits the pattern, where * is any run of characters, dots too, and ? is any one. */
TKI_API bool tki_matches(const char *pattern, const char *name);
/* Whether any name of the set does. */
TKI_API bool tki_names_match(const tki_names *names, const char *pattern);

static inline bool tki_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

#include <string.h>

/* The slot that holds the name, or the empty one where it would go. */
static int64_t *tki_names_slot(const tki_names *names, const char *name) {
    for (uint64_t hash = tki_key_named(0, name);; hash++) {
        int64_t *slot = &names->slots[hash & (uint64_t)(names->slot_count - 1)];
        if (*slot == 0 || strcmp(names->text[*slot - 1], name) == 0) return slot;
    }
}

int64_t tki_names_find(const tki_names *names, const char *name) {
    return names->count ? *tki_names_slot(names, name) - 1 : -1;
}

static void tki_names_rehash(tki_env *env, tki_names *names) {
    int64_t slot_count = tki_max(64, 2 * names->slot_count);
    int64_t *slots = (int64_t *)tki_alloc(env, slot_count, sizeof *slots, "names");
    if (!slots) return;
    tki_free(env, names->slots);
    names->slots = slots;
    names->slot_count = slot_count;
    for (int64_t i = 0; i < names->count; i++) *tki_names_slot(names, names->text[i]) = i + 1;
}

int64_t tki_names_add(tki_env *env, tki_names *names, const char *name) {
    int64_t known = tki_names_find(names, name);
    if (known >= 0) return known;
    if (2 * names->count >= names->slot_count) tki_names_rehash(env, names);
    names->text = (char **)tki_grow(env, names->text, &names->capacity, names->count + 1, sizeof(char *), "names");
    char *copy = tki_copy_string(env, name);
    if (!copy) return -1;
    names->text[names->count] = copy;
    *tki_names_slot(names, name) = names->count + 1;
    return names->count++;
}

void tki_names_close(tki_env *env, tki_names *names) {
    for (int64_t i = 0; i < names->count; i++) tki_free(env, names->text[i]);
    tki_free(env, names->text);
    tki_free(env, names->slots);
    memset(names, 0, sizeof *names);
}

bool tki_matches(const char *pattern, const char *name) {
    const char *after_star = NULL, *star_end = NULL; /* a mismatch lets the latest star take one more character */
    while (*name) {
        if (*pattern == '*') {
            after_star = ++pattern;
            star_end = name;
        } else if (*pattern == '?' || *pattern == *name) {
            pattern++;
            name++;
        } else if (after_star) {
            pattern = after_star;
            name = ++star_end;
        } else {
            return false;
        }
    }
    return pattern[strspn(pattern, "*")] == '\0';
}

bool tki_names_match(const tki_names *names, const char *pattern) {
    for (int64_t i = 0; i < names->count; i++)
        if (tki_matches(pattern, names->text[i])) return true;
    return false;
}

/* ======== base/launcher =========================================================================================== */

/* Ranks: the copies of a program that train one model together. */

/* Whether the launcher has set up what MPI_Init needs to find the other ranks. */
TKI_API bool tki_launched_for_mpi(void);
/* A number that the ranks of one job share, and that jobs which run at the same time do not. */
TKI_API uint64_t tki_job_key(void);
/* A number that no earlier call, in any process, has returned. */
TKI_API uint64_t tki_nonce(void);

#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

typedef struct tki_launcher {
    const char *name, *rank, *size, *local_rank, *local_size;
} tki_launcher;

/* One launcher may start another, so the innermost come first. A batch script has SLURM_PROCID, but no step. */
static const tki_launcher tki_launchers[] = {
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}};

/* The number that a variable starts with, or -1. */
static int tki_variable(const char *name) {
    const char *text = getenv(name);
    return text && *text >= '0' && *text <= '9' ? (int)tki_min(strtoll(text, NULL, 10), INT32_MAX - 1) : -1;
}

/* Images and job templates export a WORLD_SIZE of 1, which must not hide the ranks of a real launcher. */
static const tki_launcher *tki_find_launcher(bool with_local_rank) {
    for (const tki_launcher *l = tki_launchers; l < tki_launchers + TKI_COUNT(tki_launchers); l++) {
        const bool left_over = l == tki_launchers && tki_variable(l->size) == 1 && !getenv("TORCHELASTIC_RUN_ID");
        if (!left_over && tki_variable(l->rank) >= 0 && tki_variable(l->size) >= 0 &&
            (!with_local_rank || tki_variable(l->local_rank) >= 0))
            return l;
    }
    return NULL;
}

tk_world tk_launched(void) {
    tk_world world = {0, 1, 0, 1, "", ""};
    const tki_launcher *l = tki_find_launcher(true); /* srun may set PMI's rank too, but not its local one */
    if (!l && !(l = tki_find_launcher(false))) return world;
    world.launcher = l->name;
    world.rank = tki_variable(l->rank), world.size = tki_variable(l->size);
    world.local_rank = (int)tki_max(tki_variable(l->local_rank), 0);
    world.local_size = (int)tki_max(tki_variable(l->local_size), (int64_t)world.local_rank + 1);
    return world;
}

bool tki_launched_for_mpi(void) {
    const int size = tk_launched().size;
    return tki_variable("OMPI_COMM_WORLD_SIZE") == size || tki_variable("PMI_SIZE") == size ||
           (getenv("PMIX_RANK") && tki_variable("SLURM_STEP_NUM_TASKS") == size);
}

uint64_t tki_job_key(void) {
    static const char *const names[] = {"TORCHELASTIC_RUN_ID", "MASTER_ADDR",    "MASTER_PORT",
                                        "SLURM_JOB_ID",        "PMIX_NAMESPACE", "SLURM_STEP_ID"};
    /* torchrun may have been started by a different job or step on each machine. */
    const tk_world world = tk_launched();
    const bool elastic = strcmp(world.launcher, "torchrun") == 0;
    struct utsname machine; /* jobs of one machine each may have the same loopback address and port */
    uint64_t key = world.size > 1 && world.local_size == world.size && uname(&machine) >= 0
                       ? tki_key_named(0, machine.nodename)
                       : 0;
    for (int i = elastic ? 0 : 3; i < (elastic ? 3 : TKI_COUNT(names)); i++) {
        const char *text = getenv(names[i]);
        key = tki_key_named(key, text ? text : "");
    }
    return key;
}

uint64_t tki_nonce(void) {
    const uint64_t now = tki_key_at(0, (uint64_t)(tki_seconds() * 1e9));
    return tki_key_at(tki_key_at(now, (uint64_t)getpid()), (uintptr_t)&now);
}

/* ======== base/threads ============================================================================================ */

/* A pool of threads that share numbered tasks. */

typedef struct tki_threads tki_threads;

/* `thread` is 0 for the caller and 1 to count - 1 for the workers. Any task may land on any thread. */
typedef void (*tki_task_fn)(const void *job, int64_t task, int thread);

/* `count` includes the caller. */
TKI_API tki_threads *tki_threads_open(tki_env *env, int count);
TKI_API void tki_threads_close(tki_env *env, tki_threads *threads);
/* Runs tasks 0 to tasks - 1, started in that order, and returns when all have finished. */
TKI_API void tki_threads_run(tki_threads *threads, tki_task_fn run, const void *job, int64_t tasks);

#include <pthread.h>
#include <sched.h>
#include <string.h>

/* Kernels follow each other within microseconds, so an idle thread polls for a few milliseconds before it sleeps. */
enum { TKI_POLLS_PER_YIELD = 64, TKI_POLLS_BEFORE_SLEEP = 1 << 16 };

typedef struct tki_worker {
    tki_threads *pool;
    pthread_t thread;
    int number;
} tki_worker;

struct tki_threads {
    /* A thread reads the job only while it holds one of its tasks, so the caller never waits for idle workers. */
    tki_task_fn run;
    const void *job;
    int64_t tasks;
    int64_t unclaimed, unfinished; /* atomic; unclaimed is -1 once the pool is closing */
    int sleepers;                  /* atomic */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    tki_worker *workers;
    int worker_count;
};

static void tki_poll_pause(int64_t polls) {
    if (polls % TKI_POLLS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void tki_threads_work(tki_threads *pool, int thread) {
    int64_t left = __atomic_load_n(&pool->unclaimed, __ATOMIC_RELAXED);
    while (left > 0) {
        if (!__atomic_compare_exchange_n(&pool->unclaimed, &left, left - 1, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            continue;
        pool->run(pool->job, pool->tasks - left, thread);
        __atomic_fetch_sub(&pool->unfinished, 1, __ATOMIC_RELEASE);
        left = __atomic_load_n(&pool->unclaimed, __ATOMIC_RELAXED);
    }
}

/* Returns false when the pool closes. */
static bool tki_threads_wait(tki_threads *pool) {
    int64_t left = 0;
    for (int64_t polls = 1; polls < TKI_POLLS_BEFORE_SLEEP; polls++) {
        left = __atomic_load_n(&pool->unclaimed, __ATOMIC_RELAXED);
        if (left) return left > 0;
        tki_poll_pause(polls);
    }
    pthread_mutex_lock(&pool->lock);
    __atomic_fetch_add(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
    while ((left = __atomic_load_n(&pool->unclaimed, __ATOMIC_SEQ_CST)) == 0)
        pthread_cond_wait(&pool->wake, &pool->lock);
    __atomic_fetch_sub(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&pool->lock);
    return left > 0;
}

static void tki_threads_announce(tki_threads *pool, int64_t unclaimed) {
    __atomic_store_n(&pool->unclaimed, unclaimed, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&pool->sleepers, __ATOMIC_SEQ_CST) == 0) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *tki_worker_main(void *argument) {
    const tki_worker *worker = (const tki_worker *)argument;
    while (tki_threads_wait(worker->pool)) tki_threads_work(worker->pool, worker->number);
    return NULL;
}

tki_threads *tki_threads_open(tki_env *env, int count) {
    tki_threads *pool = (tki_threads *)tki_alloc(env, 1, sizeof *pool, "the thread pool");
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->workers = (tki_worker *)tki_alloc(env, count - 1, sizeof(tki_worker), "the thread pool");
    while (!env->failed && pool->worker_count < count - 1) {
        tki_worker *worker = &pool->workers[pool->worker_count];
        worker->pool = pool;
        worker->number = pool->worker_count + 1;
        int status = pthread_create(&worker->thread, NULL, tki_worker_main, worker);
        if (status) tki_fail(env, "could not start thread %d of %d: %s", worker->number + 1, count, strerror(status));
        pool->worker_count += status == 0;
    }
    if (!env->failed) return pool;
    tki_threads_close(env, pool);
    return NULL;
}

void tki_threads_close(tki_env *env, tki_threads *threads) {
    if (!threads) return;
    tki_threads_announce(threads, -1);
    for (int i = 0; i < threads->worker_count; i++) pthread_join(threads->workers[i].thread, NULL);
    pthread_cond_destroy(&threads->wake);
    pthread_mutex_destroy(&threads->lock);
    tki_free(env, threads->workers);
    tki_free(env, threads);
}

void tki_threads_run(tki_threads *threads, tki_task_fn run, const void *job, int64_t tasks) {
    if (tasks <= 1 || threads->worker_count == 0) {
        for (int64_t task = 0; task < tasks; task++) run(job, task, 0);
        return;
    }
    threads->run = run;
    threads->job = job;
    threads->tasks = tasks;
    __atomic_store_n(&threads->unfinished, tasks, __ATOMIC_RELAXED);
    tki_threads_announce(threads, tasks);
    tki_threads_work(threads, 0);
    for (int64_t polls = 1; __atomic_load_n(&threads->unfinished, __ATOMIC_ACQUIRE) > 0; polls++) tki_poll_pause(polls);
}
#ifndef TRAINKIT_NO_IO

/* ======== base/checksum =========================================================================================== */

/* XXH64 with a seed of 0, which `xxhsum -H1` computes too. */

/* It starts as all zero. */
typedef struct tki_checksum {
    uint64_t lanes[4];
    int64_t size;
    unsigned char rest[32]; /* the last size % 32 bytes */
} tki_checksum;

TKI_API void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes);

typedef struct tki_digest {
    char text[17]; /* in hexadecimal */
} tki_digest;

TKI_API tki_digest tki_checksum_digest(const tki_checksum *sum);

#include <stdio.h>
#include <string.h>

#define TKI_PRIME_1 0x9E3779B185EBCA87ULL
#define TKI_PRIME_2 0xC2B2AE3D27D4EB4FULL
#define TKI_PRIME_3 0x165667B19E3779F9ULL
#define TKI_PRIME_4 0x85EBCA77C2B2AE63ULL
#define TKI_PRIME_5 0x27D4EB2F165667C5ULL

static uint64_t tki_rotated(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
static uint64_t tki_stirred(uint64_t lane, uint64_t word) {
    return tki_rotated(lane + word * TKI_PRIME_2, 31) * TKI_PRIME_1;
}

static uint64_t tki_word_at(const unsigned char *at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, at, bytes);
    return word;
}

static void tki_add_stripes(tki_checksum *sum, const unsigned char *at, int64_t stripes) {
    uint64_t a = sum->lanes[0], b = sum->lanes[1], c = sum->lanes[2], d = sum->lanes[3];
    for (; stripes > 0; stripes--, at += 32) {
        a = tki_stirred(a, tki_word_at(at, 8)), b = tki_stirred(b, tki_word_at(at + 8, 8));
        c = tki_stirred(c, tki_word_at(at + 16, 8)), d = tki_stirred(d, tki_word_at(at + 24, 8));
    }
    sum->lanes[0] = a, sum->lanes[1] = b, sum->lanes[2] = c, sum->lanes[3] = d;
}

void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes) {
    if (bytes <= 0) return;
    if (!sum->size)
        sum->lanes[0] = TKI_PRIME_1 + TKI_PRIME_2, sum->lanes[1] = TKI_PRIME_2, sum->lanes[3] = 0 - TKI_PRIME_1;
    const int64_t held = sum->size % 32, filling = held ? tki_min(bytes, 32 - held) : 0, left = bytes - filling;
    const unsigned char *at = (const unsigned char *)from + filling;
    memcpy(sum->rest + held, from, (size_t)filling);
    tki_add_stripes(sum, sum->rest, (held + filling) / 32);
    tki_add_stripes(sum, at, left / 32);
    memcpy(sum->rest, at + left / 32 * 32, (size_t)(left % 32));
    sum->size += bytes;
}

tki_digest tki_checksum_digest(const tki_checksum *sum) {
    const uint64_t *lanes = sum->lanes;
    uint64_t x =
        tki_rotated(lanes[0], 1) + tki_rotated(lanes[1], 7) + tki_rotated(lanes[2], 12) + tki_rotated(lanes[3], 18);
    for (int i = 0; i < 4; i++) x = (x ^ tki_stirred(0, lanes[i])) * TKI_PRIME_1 + TKI_PRIME_4;
    x = (sum->size < 32 ? TKI_PRIME_5 : x) + (uint64_t)sum->size;
    const unsigned char *at = sum->rest, *const end = at + sum->size % 32;
    for (; end - at >= 8; at += 8)
        x = tki_rotated(x ^ tki_stirred(0, tki_word_at(at, 8)), 27) * TKI_PRIME_1 + TKI_PRIME_4;
    for (; end - at >= 4; at += 4)
        x = tki_rotated(x ^ tki_word_at(at, 4) * TKI_PRIME_1, 23) * TKI_PRIME_2 + TKI_PRIME_3;
    for (; at < end; at++) x = tki_rotated(x ^ *at * TKI_PRIME_5, 11) * TKI_PRIME_1;
    x = (x ^ x >> 33) * TKI_PRIME_2;
    x = (x ^ x >> 29) * TKI_PRIME_3;
    tki_digest digest;
    snprintf(digest.text, sizeof digest.text, "%016llx", (unsigned long long)(x ^ x >> 32));
    return digest;
}

/* ======== base/file =============================================================================================== */

/* Files and folders. Errors name the path, and once one is set only the calls that close something do any work. Each
 * struct may be closed when it is all zero, and after a call on it failed. */

typedef enum tki_path_kind { TKI_PATH_MISSING, TKI_PATH_FILE, TKI_PATH_FOLDER, TKI_PATH_SPECIAL } tki_path_kind;

/* Links are followed. A path that cannot be examined counts as missing; opening it gives the reason. */
TKI_API tki_path_kind tki_path_kind_of(const char *path);
/* "folder/name", for the caller to free; NULL on failure. */
TKI_API char *tki_join_path(tki_env *env, const char *folder, const char *name);
/* Makes the folder and those above it, where they are missing. */
TKI_API bool tki_make_folders(tki_env *env, const char *path);
/* The user's folder for trainkit's caches, for the caller to free; NULL on failure. */
TKI_API char *tki_cache_home(tki_env *env);
/* Removes a file. One that is missing is no error. */
TKI_API bool tki_remove_file(tki_env *env, const char *path);

/* Replaces any file at `to`. */
TKI_API bool tki_rename(tki_env *env, const char *from, const char *to);
/* Makes renames in it last. A folder that may not be read, or whose file system cannot sync one, is left as it is. */
TKI_API void tki_sync_folder(tki_env *env, const char *path);
/* Removes a folder if it is empty, and returns whether one with something in it is left. A link to one is neither. */
TKI_API bool tki_remove_if_empty(const char *path);
/* Removes a folder of our own and the files in it, as far as it may, whether or not an error is set. */
TKI_API void tki_remove_folder(const char *path);

typedef struct tki_listing {
    char **names;
    int64_t count, capacity;
} tki_listing;

/* The names in a folder, other than "." and "..", in the order of their bytes. */
TKI_API bool tki_list_folder(tki_env *env, tki_listing *listing, const char *path);
TKI_API void tki_listing_close(tki_env *env, tki_listing *listing);

typedef struct tki_file {
    char *path;
    int64_t size, modified; /* in bytes, and in nanoseconds since 1970 */
    const char *bytes;      /* of a mapped file, with no terminator */
    int descriptor;
    bool open;
} tki_file;

/* Maps a whole regular file for reading, and keeps no descriptor. The file must not shrink while it is mapped. */
TKI_API bool tki_file_map(tki_env *env, tki_file *file, const char *path);
/* Opens a regular file for tki_file_read, which unlike a mapping adds nothing to the resident memory. */
TKI_API bool tki_file_open(tki_env *env, tki_file *file, const char *path);
/* Reads exactly `bytes`. One thread at a time may read a tki_file. */
TKI_API bool tki_file_read(tki_env *env, const tki_file *file, int64_t offset, void *to, int64_t bytes);
/* Makes the file if it is missing, and returns whether this call got its lock, which lasts until the file is closed or
 * the process ends. Where the file system has no locks, every call gets it. */
TKI_API bool tki_file_try_lock(tki_env *env, tki_file *file, const char *path);
TKI_API void tki_file_close(tki_env *env, tki_file *file);

/* Writes a file so that, whenever the program or the machine stops, its path holds the old content or all of the new.
 * The bytes go to a hidden file in the same folder, unbuffered. */
typedef struct tki_writer {
    char *path, *folder, *temporary;
    tki_checksum *checksum; /* optional, once it is open: gets all that is written */
    int descriptor;
    bool open;
    bool fleeting; /* it need not outlast the machine, so nothing is synced and the rename is the last step */
} tki_writer;

TKI_API bool tki_writer_open(tki_env *env, tki_writer *writer, const char *path);
TKI_API bool tki_writer_write(tki_env *env, tki_writer *writer, const void *from, int64_t bytes);
/* Syncs the file and gives it its name or, if any error is set, removes it. Returns whether all went well. */
TKI_API bool tki_writer_close(tki_env *env, tki_writer *writer);
/* The three in one. */
TKI_API bool tki_write_file(tki_env *env, const char *path, const void *from, int64_t bytes);
TKI_API bool tki_write_into(tki_env *env, const char *folder, const char *name, const void *from, int64_t bytes);
/* Removes, if it may, the hidden files in a folder that no writer has added to for that many seconds. */
TKI_API void tki_remove_abandoned(tki_env *env, const char *folder, double seconds);

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { TKI_MOST_TRANSFERRED = 1 << 30 }; /* some systems refuse a read or write of 2 GiB */

static bool tki_fail_errno(tki_env *env, const char *action, const char *path) {
    return tki_fail(env, "%s: cannot %s: %s", path, action, strerror(errno));
}

tki_path_kind tki_path_kind_of(const char *path) {
    struct stat status;
    if (stat(path, &status)) return TKI_PATH_MISSING;
    return S_ISREG(status.st_mode) ? TKI_PATH_FILE : S_ISDIR(status.st_mode) ? TKI_PATH_FOLDER : TKI_PATH_SPECIAL;
}

bool tki_remove_file(tki_env *env, const char *path) {
    return !env->failed && (unlink(path) == 0 || errno == ENOENT || tki_fail_errno(env, "remove it", path));
}

bool tki_rename(tki_env *env, const char *from, const char *to) {
    return !env->failed &&
           (rename(from, to) == 0 || tki_fail(env, "%s: cannot move it to %s: %s", from, to, strerror(errno)));
}

bool tki_remove_if_empty(const char *path) { return rmdir(path) && (errno == ENOTEMPTY || errno == EEXIST); }

void tki_remove_folder(const char *path) {
    char inside[4096];
    DIR *folder = tki_remove_if_empty(path) ? opendir(path) : NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (snprintf(inside, sizeof inside, "%s/%s", path, entry->d_name) < (int)sizeof inside) unlink(inside);
    if (folder && closedir(folder) == 0) rmdir(path);
}

char *tki_join_path(tki_env *env, const char *folder, const char *name) {
    if (env->failed || !folder) return NULL;
    size_t length = strlen(folder), size = length + strlen(name) + 2;
    char *path = (char *)tki_alloc_raw(env, (int64_t)size, "a path");
    if (path) snprintf(path, size, "%s%s%s", folder, length && folder[length - 1] != '/' ? "/" : "", name);
    return path;
}

char *tki_cache_home(tki_env *env) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (caches && *caches) return tki_join_path(env, caches, "trainkit");
    if (!home || !*home) tki_fail(env, "there is no cache folder: name one, or set HOME or XDG_CACHE_HOME");
    return tki_join_path(env, home, ".cache/trainkit");
}

bool tki_make_folders(tki_env *env, const char *path) {
    char *part = env->failed ? NULL : tki_copy_string(env, path);
    for (size_t end = 0; part && !env->failed; end++) {
        if (path[end] && (path[end] != '/' || end == 0)) continue;
        part[end] = '\0';
        int reason = mkdir(part, 0777) ? errno : 0;
        if (reason && tki_path_kind_of(part) != TKI_PATH_FOLDER)
            tki_fail(env, "%s: cannot make the folder: %s", part,
                     reason == EEXIST ? "a file has that name" : strerror(reason));
        part[end] = path[end];
        if (!path[end]) break;
    }
    tki_free(env, part);
    return !env->failed;
}

static int tki_compare_names(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

/* opendir and qsort may borrow memory from malloc, but they return it before this call does. */
bool tki_list_folder(tki_env *env, tki_listing *listing, const char *path) {
    memset(listing, 0, sizeof *listing);
    DIR *folder = env->failed ? NULL : opendir(path);
    if (!folder) return !env->failed && tki_fail_errno(env, "list the folder", path);
    while (!env->failed) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry && errno) tki_fail_errno(env, "list the folder", path);
        if (!entry) break;
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        listing->names = (char **)tki_grow(env, listing->names, &listing->capacity, listing->count + 1, sizeof(char *),
                                           "a folder's names");
        char *name = tki_copy_string(env, entry->d_name);
        if (name) listing->names[listing->count++] = name;
    }
    closedir(folder);
    if (listing->count) qsort(listing->names, (size_t)listing->count, sizeof(char *), tki_compare_names);
    return !env->failed;
}

void tki_listing_close(tki_env *env, tki_listing *listing) {
    for (int64_t i = 0; i < listing->count; i++) tki_free(env, listing->names[i]);
    tki_free(env, listing->names);
    memset(listing, 0, sizeof *listing);
}

static int tki_open_descriptor(const char *path, int flags) {
    int descriptor = open(path, flags, 0666);
    if (descriptor >= 0) fcntl(descriptor, F_SETFD, FD_CLOEXEC); /* -std=c11 hides O_CLOEXEC */
    return descriptor;
}

bool tki_file_open(tki_env *env, tki_file *file, const char *path) {
    memset(file, 0, sizeof *file);
    file->path = env->failed ? NULL : tki_copy_string(env, path);
    if (!file->path) return false;
    file->descriptor = tki_open_descriptor(path, O_RDONLY | O_NONBLOCK); /* or a pipe would wait for its writer */
    file->open = file->descriptor >= 0;
    struct stat status;
    if (!file->open || fstat(file->descriptor, &status)) return tki_fail_errno(env, "open", path);
    if (S_ISDIR(status.st_mode)) return tki_fail(env, "%s: is a folder, not a file", path);
    if (!S_ISREG(status.st_mode)) return tki_fail(env, "%s: is a pipe or a device; save it as a regular file", path);
    file->size = status.st_size;
#if defined(__APPLE__)
    const int64_t nanoseconds = status.st_mtimespec.tv_nsec;
#elif defined(__GLIBC__) && !defined(st_mtime) /* -std=c11 hides st_mtim */
    const int64_t nanoseconds = (int64_t)status.st_mtimensec;
#else
    const int64_t nanoseconds = status.st_mtim.tv_nsec;
#endif
    file->modified = (int64_t)((uint64_t)status.st_mtime * 1000000000 + (uint64_t)nanoseconds);
    return true;
}

bool tki_file_map(tki_env *env, tki_file *file, const char *path) {
    if (!tki_file_open(env, file, path)) return false;
    if ((uint64_t)file->size > SIZE_MAX / 2) return tki_fail(env, "%s: is too large for a 32-bit program", path);
    const void *bytes = "";
    if (file->size) bytes = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (bytes == MAP_FAILED) return tki_fail_errno(env, "map into memory", path);
    file->bytes = (const char *)bytes;
    close(file->descriptor);
    file->open = false;
    return true;
}

bool tki_file_read(tki_env *env, const tki_file *file, int64_t offset, void *to, int64_t bytes) {
    if (env->failed) return false;
    if (lseek(file->descriptor, (off_t)offset, SEEK_SET) < 0) return tki_fail_errno(env, "read", file->path);
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = read(file->descriptor, (char *)to + done, (size_t)tki_min(bytes - done, TKI_MOST_TRANSFERRED));
        if (got < 0 && errno != EINTR) return tki_fail_errno(env, "read", file->path);
        if (got == 0)
            return tki_fail(env, "%s: ends before the %lld bytes at offset %lld", file->path, (long long)bytes,
                            (long long)offset);
        done += tki_max(got, 0);
    }
    return true;
}

bool tki_file_try_lock(tki_env *env, tki_file *file, const char *path) {
    memset(file, 0, sizeof *file);
    if (env->failed) return false;
    file->descriptor = tki_open_descriptor(path, O_RDWR | O_CREAT);
    if (file->descriptor < 0 && errno == EACCES && tki_path_kind_of(path)) return true; /* it is another user's */
    file->open = file->descriptor >= 0;
    if (!file->open) return tki_fail_errno(env, "create", path);
    return flock(file->descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void tki_file_close(tki_env *env, tki_file *file) {
    if (file->bytes && file->size) munmap((void *)file->bytes, (size_t)file->size);
    if (file->open) close(file->descriptor);
    tki_free(env, file->path);
    memset(file, 0, sizeof *file);
}

bool tki_writer_open(tki_env *env, tki_writer *writer, const char *path) {
    memset(writer, 0, sizeof *writer);
    if (env->failed) return false;
    if (tki_path_kind_of(path) >= TKI_PATH_FOLDER) /* the rename would replace even a device */
        return tki_fail(env, "%s: cannot write: it is a folder, a pipe or a device", path);
    const char *slash = strrchr(path, '/');
    writer->path = tki_copy_string(env, path);
    writer->folder = tki_copy_string(env, slash ? path : ".");
    if (writer->folder && slash) writer->folder[slash - path + 1] = '\0';
    for (int attempt = 0; !writer->open; attempt++) {
        char name[64];
        snprintf(name, sizeof name, ".trainkit-%lld-%d.tmp", (long long)getpid(), attempt);
        tki_free(env, writer->temporary);
        writer->temporary = tki_join_path(env, writer->folder, name);
        if (!writer->temporary) return false;
        writer->descriptor = tki_open_descriptor(writer->temporary, O_WRONLY | O_CREAT | O_EXCL);
        writer->open = writer->descriptor >= 0;
        if (!writer->open && errno != EEXIST) return tki_fail_errno(env, "create", path);
    }
    return true;
}

bool tki_writer_write(tki_env *env, tki_writer *writer, const void *from, int64_t bytes) {
    if (writer->checksum && !env->failed) tki_checksum_add(writer->checksum, from, bytes);
    for (int64_t done = 0; done < bytes && !env->failed;) {
        size_t piece = (size_t)tki_min(bytes - done, TKI_MOST_TRANSFERRED);
        ssize_t written = write(writer->descriptor, (const char *)from + done, piece);
        if (written < 0 && errno != EINTR) tki_fail_errno(env, "write", writer->path);
        done += tki_max(written, 0);
    }
    return !env->failed;
}

void tki_sync_folder(tki_env *env, const char *path) {
    if (env->failed) return;
    int folder = tki_open_descriptor(path, O_RDONLY);
    if (folder < 0 ? errno != EACCES : fsync(folder) && errno != EINVAL && errno != ENOTSUP)
        tki_fail_errno(env, "sync the folder", path);
    if (folder >= 0) close(folder);
}

bool tki_writer_close(tki_env *env, tki_writer *writer) {
    if (writer->open) {
        if (!env->failed && !writer->fleeting && fsync(writer->descriptor)) tki_fail_errno(env, "sync", writer->path);
        if (close(writer->descriptor)) tki_fail_errno(env, "write", writer->path);
        if (!env->failed && rename(writer->temporary, writer->path)) tki_fail_errno(env, "replace", writer->path);
        if (env->failed) unlink(writer->temporary);
        if (!writer->fleeting) tki_sync_folder(env, writer->folder);
    }
    tki_free(env, writer->path);
    tki_free(env, writer->folder);
    tki_free(env, writer->temporary);
    memset(writer, 0, sizeof *writer);
    return !env->failed;
}

bool tki_write_file(tki_env *env, const char *path, const void *from, int64_t bytes) {
    tki_writer writer;
    if (tki_writer_open(env, &writer, path)) tki_writer_write(env, &writer, from, bytes);
    return tki_writer_close(env, &writer);
}

bool tki_write_into(tki_env *env, const char *folder, const char *name, const void *from, int64_t bytes) {
    char *path = tki_join_path(env, folder, name);
    if (path) tki_write_file(env, path, from, bytes);
    tki_free(env, path);
    return !env->failed;
}

void tki_remove_abandoned(tki_env *env, const char *folder, double seconds) {
    tki_listing listing;
    tki_list_folder(env, &listing, folder);
    for (int64_t i = 0; i < listing.count; i++) {
        char *path = strncmp(listing.names[i], ".trainkit-", 10) ? NULL : tki_join_path(env, folder, listing.names[i]);
        struct stat status;
        if (path && stat(path, &status) == 0 && difftime(time(NULL), status.st_mtime) > seconds) unlink(path);
        tki_free(env, path);
    }
    tki_listing_close(env, &listing);
}

/* ======== format/content ========================================================================================== */

/* What a file's first bytes say of it, and UTF-8. */

TKI_API bool tki_begins_with(const char *bytes, int64_t size, const char *magic);
/* 3 if the bytes begin with UTF-8's byte order mark, else 0. */
TKI_API int64_t tki_bom_size(const char *bytes, int64_t size);
/* For a file that people hand in by mistake (an archive, UTF-16, a Git LFS pointer), what it is and what to do about
 * it, in words that follow "is"; otherwise NULL. */
TKI_API const char *tki_foreign_content(const char *bytes, int64_t size);
/* The size of the well-formed UTF-8 character at `at`, which is before `end`; 0 if there is none. */
TKI_API int tki_utf8_size(const char *at, const char *end);

#include <string.h>

bool tki_begins_with(const char *bytes, int64_t size, const char *magic) {
    return size >= (int64_t)strlen(magic) && memcmp(bytes, magic, strlen(magic)) == 0;
}

int64_t tki_bom_size(const char *bytes, int64_t size) { return tki_begins_with(bytes, size, "\xEF\xBB\xBF") ? 3 : 0; }

/* With no byte order mark, UTF-16 shows as ASCII characters that each have a zero byte on the same side. */
static bool tki_is_bare_utf16(const char *bytes, int64_t size) {
    if (size < 4) return false;
    int zero = bytes[0] != 0;
    for (int64_t i = 0; i + 1 < tki_min(size, 32); i += 2) {
        unsigned char c = (unsigned char)bytes[i + 1 - zero];
        if (bytes[i + zero] || c > '~' || (c < ' ' && c != '\t' && c != '\n' && c != '\r')) return false;
    }
    return true;
}

const char *tki_foreign_content(const char *bytes, int64_t size) {
    const char *const utf16 = "UTF-16 text; save it as UTF-8";
    const char *const arrow = "an Arrow file; the trainer reads the folders that save_to_disk writes";
    const char *const known[][2] = {
        {"version https://git-lfs", "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"},
        {"\xFF\xFE", utf16},
        {"\xFE\xFF", utf16},
        {"\x1F\x8B", "compressed with gzip; unpack it first"},
        {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
        {"\xFD\x37\x7A\x58\x5A", "compressed with xz; unpack it first"},
        {"PK\x03\x04", "a zip archive or a PyTorch checkpoint; unpack or convert it first"},
        {"\xFF\xFF\xFF\xFF", arrow},
        {"ARROW1", arrow},
        {"PAR1\x15", "a Parquet file; convert it to JSONL"},
    };
    for (int i = 0; i < TKI_COUNT(known); i++)
        if (tki_begins_with(bytes, size, known[i][0])) return known[i][1];
    return tki_is_bare_utf16(bytes, size) ? utf16 : NULL;
}

int tki_utf8_size(const char *at, const char *end) {
    const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t code = (unsigned char)*at;
    if (code < 0x80) return 1;
    int size = code >= 0xF0 ? 4 : code >= 0xE0 ? 3 : 2;
    if (code < 0xC0 || code > 0xF4 || end - at < size) return 0;
    code &= 0x7FU >> size;
    for (int i = 1; i < size; i++) {
        if ((at[i] & 0xC0) != 0x80) return 0;
        code = code << 6 | (uint32_t)(at[i] & 0x3F);
    }
    return code >= least[size] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF) ? size : 0;
}

/* ======== format/input ============================================================================================ */

/* A mapped file's text from start to end, unpacked piece by piece if it is gzip. */

typedef struct tki_input {
    const char *at, *end; /* what is at hand; the reader moves `at` past what it has used */
    const tki_file *file;
    void *stream;   /* zlib's */
    int64_t packed; /* bytes of the file that zlib has taken */
    bool finished;  /* nothing comes after `end` */
    char *buffer;
    int64_t capacity;
} tki_input;

/* Brings the first piece to hand, without a byte order mark. Close the input whether or not this succeeds. */
TKI_API bool tki_input_open(tki_env *env, tki_input *input, const tki_file *file, bool zipped);
/* Adds to what is at hand, which may move. Returns false if the input had finished, and on failure. */
TKI_API bool tki_input_more(tki_env *env, tki_input *input);
TKI_API void tki_input_close(tki_env *env, tki_input *input);

/* How far into the file the reader is. */
static inline int64_t tki_input_place(const tki_input *input) {
    return input->stream ? input->packed : input->at - input->file->bytes;
}

#include <string.h>

#ifdef TRAINKIT_ZLIB
#include <zlib.h>

enum { TKI_LEAST_UNPACKED = 1 << 18, TKI_MOST_UNPACKED = 1 << 30, TKI_GZIP_WINDOW = 16 + MAX_WBITS };

static void *tki_zlib_alloc(void *env, uInt count, uInt size) { return tki_alloc((tki_env *)env, count, size, "zlib"); }
static void tki_zlib_free(void *env, void *memory) { tki_free((tki_env *)env, memory); }

static bool tki_start_unpacking(tki_env *env, tki_input *input) {
    z_stream *z = (z_stream *)tki_alloc(env, 1, sizeof *z, "zlib");
    if (!z) return false;
    input->stream = z;
    z->zalloc = tki_zlib_alloc, z->zfree = tki_zlib_free, z->opaque = env;
    return inflateInit2(z, TKI_GZIP_WINDOW) == Z_OK || tki_fail(env, "%s: zlib does not start", input->file->path);
}

/* Fills the buffer after its first `used` bytes. A file may be several members, and be padded with zeros. */
static int64_t tki_unpack(tki_env *env, tki_input *input, int64_t used) {
    const tki_file *file = input->file;
    z_stream *z = (z_stream *)input->stream;
    z->next_out = (Bytef *)input->buffer + used;
    z->avail_out = (uInt)tki_min(input->capacity - used, TKI_MOST_UNPACKED);
    while (z->avail_out && !input->finished && !env->failed) {
        z->next_in = (Bytef *)file->bytes + input->packed;
        z->avail_in = (uInt)tki_min(file->size - input->packed, TKI_MOST_UNPACKED);
        const int status = inflate(z, Z_NO_FLUSH);
        input->packed = (const char *)z->next_in - file->bytes;
        if (status == Z_STREAM_END) {
            while (input->packed < file->size && !file->bytes[input->packed]) input->packed++;
            input->finished = input->packed == file->size;
            inflateReset(z);
        } else if (status != Z_OK) {
            tki_fail(env, "%s, offset %lld: the gzip data is damaged: %s", file->path, (long long)input->packed,
                     z->msg ? z->msg : "it ends early");
        }
    }
    return (char *)z->next_out - input->buffer;
}

bool tki_input_more(tki_env *env, tki_input *input) {
    if (input->finished || env->failed) return false;
    const int64_t kept = input->end - input->at;
    if (kept) memmove(input->buffer, input->at, (size_t)kept);
    input->buffer = (char *)tki_grow(env, input->buffer, &input->capacity, tki_max(2 * kept, TKI_LEAST_UNPACKED), 1,
                                     "unpacked text");
    if (env->failed) return false;
    input->at = input->buffer;
    input->end = input->buffer + tki_unpack(env, input, kept);
    return !env->failed;
}
#else
static bool tki_start_unpacking(tki_env *env, tki_input *input) {
    return tki_fail(env,
                    "%s: is compressed with gzip, and zlib was left out: unpack it, or build with -DTRAINKIT_ZLIB and "
                    "-lz, as make does once zlib's headers are installed",
                    input->file->path);
}

bool tki_input_more(tki_env *env, tki_input *input) { return !input->finished && !env->failed; }
#endif

bool tki_input_open(tki_env *env, tki_input *input, const tki_file *file, bool zipped) {
    memset(input, 0, sizeof *input);
    input->file = file;
    input->finished = !zipped;
    input->at = file->bytes;
    input->end = file->bytes + (zipped ? 0 : file->size);
    if (zipped && tki_start_unpacking(env, input)) tki_input_more(env, input);
    if (!env->failed) input->at += tki_bom_size(input->at, input->end - input->at);
    return !env->failed;
}

void tki_input_close(tki_env *env, tki_input *input) {
#ifdef TRAINKIT_ZLIB
    if (input->stream) inflateEnd((z_stream *)input->stream);
#endif
    tki_free(env, input->stream);
    tki_free(env, input->buffer);
    memset(input, 0, sizeof *input);
}

/* ======== format/json ============================================================================================= */

/* Strict JSON (RFC 8259). A text is checked once and then walked in place, so reading it allocates nothing. */

enum { TKI_JSON_MOST_DEPTH = 128 };

typedef enum tki_json_kind {
    TKI_JSON_ABSENT,
    TKI_JSON_NULL,
    TKI_JSON_BOOL,
    TKI_JSON_NUMBER,
    TKI_JSON_STRING,
    TKI_JSON_ARRAY,
    TKI_JSON_OBJECT
} tki_json_kind;

/* A value in a checked text. The text and its path must outlive it. Once an error is set, every value found is absent
 * and every value read is zero, so a caller may read many and check once. */
typedef struct tki_json {
    tki_env *env;
    const char *path, *text, *end; /* lines are counted from `text`; with no path, errors give only the column */
    const char *at;
    const char *name; /* its key, or its array's, with no terminator */
    int name_size;
    bool is_member;
    tki_json_kind kind;
} tki_json;

/* The value that is the whole text, after a byte order mark if there is one. */
TKI_API tki_json tki_json_parse(tki_env *env, const char *path, const char *text, int64_t size);
/* The value that fills `from` to `end`, a line of `text` for example. */
TKI_API tki_json tki_json_parse_part(tki_env *env, const char *path, const char *text, const char *from,
                                     const char *end);
/* Sets an error that begins with the value's file, line and column. Always returns false. */
TKI_API bool tki_json_fail(tki_json value, const char *format, ...) TKI_PRINTF(2, 3);
/* Sets an error that names the value's key unless it is of that kind. */
TKI_API bool tki_json_expect(tki_json value, tki_json_kind kind);
static inline bool tki_json_given(tki_json value) { return value.kind > TKI_JSON_NULL; }

/* The first byte from `at` on that is not white space, or `end`. */
static inline const char *tki_json_skip_space(const char *at, const char *end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* Walks an array or an object: for (tki_json item = tki_json_first(list); item.kind; tki_json_next(&item)).
 * Any other value is an error, an absent one too. */
TKI_API tki_json tki_json_first(tki_json container);
TKI_API void tki_json_next(tki_json *item);
/* The bytes of its spelling, which starts at value.at. */
TKI_API int64_t tki_json_size(tki_json value);
/* The key of an object's member, as a string value. */
TKI_API tki_json tki_json_key(tki_json member);
/* An object's member, in one pass over the object. It is absent if the key is, or if the object is absent or null.
 * A key that is there twice is an error. `key` must outlive the result. */
TKI_API tki_json tki_json_get(tki_json object, const char *key);
/* The same for `count` keys, still in one pass. */
TKI_API void tki_json_pick(tki_json object, const char *const *keys, tki_json *values, int count);

/* Each of these sets an error if the value is absent or of another kind. */
TKI_API bool tki_json_bool(tki_json value);
TKI_API double tki_json_double(tki_json value);   /* correctly rounded, in any locale */
TKI_API int64_t tki_json_integer(tki_json value); /* of at most 18 digits; 8.0 and 1e3 will do */
TKI_API char *tki_json_string(tki_json value);    /* for the caller to free; one that holds a NUL is refused */
/* Writes a string's bytes, NULs too, and returns how many. They are never more than its spelling has. */
TKI_API int64_t tki_json_unquote(tki_json value, char *to);
/* tki_json_integer and tki_json_next in one, for long arrays. */
TKI_API int64_t tki_json_take_integer(tki_json *item);
/* Whether the value is that string. */
TKI_API bool tki_json_is(tki_json value, const char *string);

/* A text that grows, for writing JSON. It starts as all zero; `bytes` is terminated once something was added. */
typedef struct tki_text {
    char *bytes;
    int64_t size, capacity;
} tki_text;

/* printf's real numbers follow the locale: use tki_text_number for those. */
TKI_API void tki_text_add(tki_env *env, tki_text *text, const char *format, ...) TKI_PRINTF(3, 4);
/* Quoted and escaped. Bytes that are not UTF-8 become U+FFFD. */
TKI_API void tki_text_string(tki_env *env, tki_text *text, const char *string);
/* Rounded to the fewest digits that read back as the same double, and spelled as Python does: 0.1, 2.0, 1e-05.
 * A number that is not finite becomes null. */
TKI_API void tki_text_number(tki_env *env, tki_text *text, double number);
TKI_API void tki_text_close(tki_env *env, tki_text *text);

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool tki_json_fail(tki_json value, const char *format, ...) {
    if (value.env->failed) return false;
    long long line = 1, column = 1;
    for (const char *c = value.text; c < value.at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xC0) != 0x80);
    }
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!value.path) return tki_fail(value.env, "column %lld: %s", column, cause);
    return tki_fail(value.env, "%s, line %lld, column %lld: %s", value.path, line, column, cause);
}

/* The tki_json_check functions return the end of what begins at `at`, or NULL after setting the error. */
static const char *tki_json_refuse(const tki_json *whole, const char *at, const char *wanted) {
    tki_json place = *whole;
    place.at = at;
    char found[16] = "nothing more";
    if (at < whole->end) snprintf(found, sizeof found, *at >= ' ' && *at <= '~' ? "'%c'" : "byte 0x%02X", *at & 0xFF);
    tki_json_fail(place, "invalid JSON: expected %s, found %s", wanted, found);
    return NULL;
}

static bool tki_json_sees(const char *at, const char *end, char c) { return at < end && *at == c; }
static bool tki_json_sees_digit(const char *at, const char *end) { return at < end && *at >= '0' && *at <= '9'; }

static const char *tki_json_check_digits(const tki_json *whole, const char *at) {
    if (!tki_json_sees_digit(at, whole->end)) return tki_json_refuse(whole, at, "a digit");
    while (tki_json_sees_digit(at, whole->end)) at++;
    return at;
}

static const char *tki_json_check_number(const tki_json *whole, const char *at) {
    const char *end = whole->end;
    at += *at == '-';
    at = tki_json_sees(at, end, '0') ? at + 1 : tki_json_check_digits(whole, at);
    if (at && tki_json_sees(at, end, '.')) at = tki_json_check_digits(whole, at + 1);
    if (!at || at == end || (*at != 'e' && *at != 'E')) return at;
    at++;
    return tki_json_check_digits(whole, at + (tki_json_sees(at, end, '+') || tki_json_sees(at, end, '-')));
}

/* The code of the \uXXXX at `at`, or -1. */
static int32_t tki_json_code_unit(const char *at, const char *end) {
    char digits[5] = "";
    if (end - at >= 6 && at[0] == '\\' && at[1] == 'u') memcpy(digits, at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int32_t)strtol(digits, NULL, 16) : -1;
}

/* Decodes the character at *at of a string, and moves past it. Returns its size in UTF-8, or 0 at the closing quote
 * and at anything invalid. Half of a surrogate pair becomes U+FFFD. */
static int tki_json_character(const char **at, const char *end, char out[4]) {
    const char *c = *at, *const escapes = "\"\\/bfnrt";
    if (c >= end || *c == '"' || (unsigned char)*c < ' ') return 0;
    if (*c != '\\') {
        int size = tki_utf8_size(c, end);
        for (int i = 0; i < size; i++) out[i] = *(*at)++;
        return size;
    }
    const char *escape = end - c >= 2 && c[1] ? strchr(escapes, c[1]) : NULL;
    int32_t code = escape ? "\"\\/\b\f\n\r\t"[escape - escapes] : tki_json_code_unit(c, end);
    if (code < 0) return 0;
    *at += escape ? 2 : 6;
    if (code >= 0xD800 && code <= 0xDFFF) {
        int32_t low = tki_json_code_unit(*at, end);
        bool paired = code < 0xDC00 && low >= 0xDC00 && low <= 0xDFFF;
        code = paired ? 0x10000 + (code - 0xD800) * 1024 + (low - 0xDC00) : 0xFFFD;
        *at += paired ? 6 : 0;
    }
    int size = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (int i = size - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(size == 1 ? code : (0xFF00 >> size & 0xFF) | code);
    return size;
}

static const char *tki_json_check_string(const tki_json *whole, const char *at) {
    char unused[4];
    at++;
    do {
        while (at < whole->end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\') at++;
    } while (tki_json_character(&at, whole->end, unused));
    if (tki_json_sees(at, whole->end, '"')) return at + 1;
    if (tki_json_sees(at, whole->end, '\\')) return tki_json_refuse(whole, at + 1, "an escape such as \\n or \\u00e9");
    return tki_json_refuse(whole, at, at < whole->end && *at & 0x80 ? "UTF-8" : "the string's closing quote");
}

/* A key, its colon and the space after that. */
static const char *tki_json_check_key(const tki_json *whole, const char *at) {
    if (!tki_json_sees(at, whole->end, '"')) return tki_json_refuse(whole, at, "a key in double quotes");
    at = tki_json_check_string(whole, at);
    if (!at) return NULL;
    at = tki_json_skip_space(at, whole->end);
    if (!tki_json_sees(at, whole->end, ':')) return tki_json_refuse(whole, at, "':'");
    return tki_json_skip_space(at + 1, whole->end);
}

static const char *tki_json_check_scalar(const tki_json *whole, const char *at) {
    if (tki_json_sees_digit(at, whole->end) || tki_json_sees(at, whole->end, '-'))
        return tki_json_check_number(whole, at);
    if (tki_json_sees(at, whole->end, '"')) return tki_json_check_string(whole, at);
    const char *const words[] = {"true", "false", "null"};
    for (int i = 0; i < TKI_COUNT(words); i++) {
        size_t size = strlen(words[i]);
        if ((size_t)(whole->end - at) >= size && memcmp(at, words[i], size) == 0) return at + size;
    }
    return tki_json_refuse(whole, at, "a value");
}

/* Passes the plain integers at `at` of an array that have a comma after them, which are most of a file of ids. */
static const char *tki_json_skip_integers(const char *at, const char *end) {
    for (;;) {
        const char *after = at;
        while (tki_json_sees_digit(after, end)) after++;
        if (after == at || (*at == '0' && after - at > 1) || !tki_json_sees(after, end, ',')) return at;
        at = tki_json_skip_space(after + 1, end);
    }
}

/* Each turn takes one value or opening bracket, then the closing brackets and the comma that follow. */
static const char *tki_json_check_value(const tki_json *whole, const char *at) {
    const char *end = whole->end;
    char closers[TKI_JSON_MOST_DEPTH];
    for (int depth = 0;;) {
        if (depth) at = closers[depth - 1] == '}' ? tki_json_check_key(whole, at) : tki_json_skip_integers(at, end);
        if (!at) return NULL;
        if (tki_json_sees(at, end, '[') || tki_json_sees(at, end, '{')) {
            if (depth == TKI_JSON_MOST_DEPTH) return tki_json_refuse(whole, at, "at most 128 levels of nesting");
            closers[depth++] = *at == '[' ? ']' : '}';
            at = tki_json_skip_space(at + 1, end);
            if (!tki_json_sees(at, end, closers[depth - 1])) continue;
        } else {
            at = tki_json_check_scalar(whole, at);
            if (!at) return NULL;
            at = tki_json_skip_space(at, end);
        }
        for (; depth && tki_json_sees(at, end, closers[depth - 1]); depth--) at = tki_json_skip_space(at + 1, end);
        if (!depth) return at;
        if (!tki_json_sees(at, end, ','))
            return tki_json_refuse(whole, at, closers[depth - 1] == ']' ? "',' or ']'" : "',' or '}'");
        at = tki_json_skip_space(at + 1, end);
    }
}

static inline tki_json_kind tki_json_kind_at(const char *at, const char *end) {
    if (tki_json_sees_digit(at, end)) return TKI_JSON_NUMBER;
    switch (at < end ? *at : ']') {
    case ']':
    case '}': return TKI_JSON_ABSENT;
    case 'n': return TKI_JSON_NULL;
    case 't':
    case 'f': return TKI_JSON_BOOL;
    case '"': return TKI_JSON_STRING;
    case '[': return TKI_JSON_ARRAY;
    case '{': return TKI_JSON_OBJECT;
    default: return TKI_JSON_NUMBER;
    }
}

tki_json tki_json_parse_part(tki_env *env, const char *path, const char *text, const char *from, const char *end) {
    tki_json whole = {env, path, text, end, from, "", 0, false, TKI_JSON_ABSENT};
    if (env->failed) return whole;
    whole.at = tki_json_skip_space(from, end);
    const char *after = tki_json_check_value(&whole, whole.at);
    if (after && after < end) tki_json_refuse(&whole, after, "nothing after the value");
    if (!env->failed) whole.kind = tki_json_kind_at(whole.at, end);
    return whole;
}

tki_json tki_json_parse(tki_env *env, const char *path, const char *text, int64_t size) {
    const char *foreign = env->failed ? NULL : tki_foreign_content(text, size);
    if (foreign) tki_fail(env, "%s: is %s", path, foreign);
    if (env->failed) return tki_json_parse_part(env, path, text, text, text);
    const char *from = text + tki_bom_size(text, size);
    return tki_json_parse_part(env, path, from, from, text + size);
}

static bool tki_json_mismatch(tki_json value, const char *wanted) {
    const char *const kinds[] = {"missing", "null", "a boolean", "a number", "a string", "an array", "an object"};
    const char *found = kinds[value.kind];
    int size = (int)strlen(found);
    if (value.kind == TKI_JSON_NUMBER && !value.env->failed) {
        found = value.at;
        size = (int)tki_min(tki_json_check_number(&value, found) - found, 40);
    }
    if (!value.name_size) return tki_json_fail(value, "expected %s, found %.*s", wanted, size, found);
    if (!value.kind) return tki_json_fail(value, "\"%.*s\" is missing", value.name_size, value.name);
    return tki_json_fail(value, "expected %s in \"%.*s\", found %.*s", wanted, value.name_size, value.name, size,
                         found);
}

bool tki_json_expect(tki_json value, tki_json_kind kind) {
    const char *const kinds[] = {"nothing", "null", "true or false", "a number", "a string", "an array", "an object"};
    return !value.env->failed && (value.kind == kind || tki_json_mismatch(value, kinds[kind]));
}

/* The end of the checked string at `at`. */
static const char *tki_json_string_end(const char *at, const char *end) {
    for (at++; end - at > 1 && *at != '"'; at++) at += *at == '\\';
    return at < end ? at + 1 : end;
}

/* Moves to the item that follows the bracket or comma at `at`. After the last item, it is absent. */
static inline void tki_json_enter(tki_json *item, const char *at) {
    const char *end = item->end;
    item->kind = TKI_JSON_ABSENT;
    if (at == end || *at == ']' || *at == '}' || item->env->failed) return;
    at = tki_json_skip_space(at + 1, end);
    if (item->is_member && tki_json_sees(at, end, '"')) {
        item->name = at + 1;
        at = tki_json_string_end(at, end);
        item->name_size = (int)tki_min(tki_max(at - 1 - item->name, 0), 200);
        at = tki_json_skip_space(at, end);
        at = tki_json_skip_space(at + (at < end), end);
    }
    item->at = at;
    item->kind = tki_json_kind_at(at, end);
}

tki_json tki_json_first(tki_json container) {
    tki_json item = container;
    item.is_member = container.kind == TKI_JSON_OBJECT;
    bool walkable = item.is_member || tki_json_expect(container, TKI_JSON_ARRAY);
    tki_json_enter(&item, walkable ? item.at : item.end);
    return item;
}

/* The comma or bracket that follows an item. */
static const char *tki_json_after(const tki_json *item) {
    const char *at = item->at, *end = item->end;
    for (int depth = 0; at < end && (depth || (*at != ',' && *at != ']' && *at != '}'));) {
        if (*at == '[' || *at == '{') depth++;
        if (*at == ']' || *at == '}') depth--;
        at = *at == '"' ? tki_json_string_end(at, end) : at + 1;
        while (depth && at < end && *at != '"' && *at < '[') at++; /* digits, commas and spaces */
    }
    return at;
}

void tki_json_next(tki_json *item) {
    if (item->kind) tki_json_enter(item, tki_json_after(item));
}

int64_t tki_json_size(tki_json value) {
    const char *end = value.kind ? tki_json_after(&value) : value.at;
    while (end > value.at && (unsigned char)end[-1] <= ' ') end--;
    return end - value.at;
}

tki_json tki_json_key(tki_json member) {
    bool has_key = member.is_member && member.kind;
    if (has_key) member.at = member.name - 1;
    member.kind = has_key ? TKI_JSON_STRING : TKI_JSON_ABSENT;
    return member;
}

void tki_json_pick(tki_json object, const char *const *keys, tki_json *values, int count) {
    for (int i = 0; i < count; i++) {
        values[i] = object;
        values[i].kind = TKI_JSON_ABSENT;
        values[i].name = keys[i];
        values[i].name_size = (int)strlen(keys[i]);
    }
    if (!tki_json_given(object) || !tki_json_expect(object, TKI_JSON_OBJECT)) return;
    for (tki_json member = tki_json_first(object); member.kind; tki_json_next(&member)) {
        for (int i = 0; i < count; i++) {
            if (!tki_json_is(tki_json_key(member), keys[i])) continue;
            if (values[i].kind) tki_json_fail(tki_json_key(member), "\"%s\" is there twice", keys[i]);
            values[i] = member;
        }
    }
}

tki_json tki_json_get(tki_json object, const char *key) {
    tki_json value;
    tki_json_pick(object, &key, &value, 1);
    return value;
}

bool tki_json_bool(tki_json value) { return tki_json_expect(value, TKI_JSON_BOOL) && *value.at == 't'; }

/* strtod gets the digits and an exponent, with no decimal point for the locale to disagree about. No more than 768
 * digits can matter to the rounding, beyond whether any of the rest is not zero. */
double tki_json_double(tki_json value) {
    enum { TKI_MOST_DIGITS = 800 };
    if (!tki_json_expect(value, TKI_JSON_NUMBER)) return 0;
    char digits[TKI_MOST_DIGITS + 32] = {*value.at == '-' ? '-' : '+', '0'};
    const char *at = value.at + (*value.at == '-'), *end = value.end;
    int64_t size = 2, shift = 0, exponent = 0;
    for (bool in_fraction = false; tki_json_sees_digit(at, end) || tki_json_sees(at, end, '.'); at++) {
        shift -= in_fraction;
        in_fraction |= *at == '.';
        if (*at == '.' || (*at == '0' && size == 2)) continue;
        if (size < TKI_MOST_DIGITS) {
            digits[size++] = *at;
        } else {
            shift++;
            if (*at != '0') digits[size - 1] = '1';
        }
    }
    if (tki_json_sees(at, end, 'e') || tki_json_sees(at, end, 'E')) {
        bool negative = tki_json_sees(++at, end, '-');
        for (at += negative || tki_json_sees(at, end, '+'); tki_json_sees_digit(at, end); at++)
            exponent = tki_size_add(tki_size_mul(exponent, 10), *at - '0');
        shift += negative ? -exponent : exponent;
    }
    snprintf(digits + size, 32, "e%d", (int)tki_max(-9999, tki_min(shift, 9999)));
    double number = strtod(digits, NULL);
    if (!tki_is_finite(number)) tki_json_mismatch(value, "a number that fits a double");
    return value.env->failed ? 0 : number;
}

/* Reads a number that is spelled as at most 18 digits, and returns its end; NULL for any other value. */
static inline const char *tki_json_plain_integer(const tki_json *value, int64_t *number) {
    if (value->kind != TKI_JSON_NUMBER || value->env->failed) return NULL;
    const char *first = value->at + (*value->at == '-'), *at = first, *end = value->end;
    uint64_t size = 0;
    for (; tki_json_sees_digit(at, end); at++) size = 10 * size + (uint64_t)(*at - '0');
    if (at - first > 18 || (at < end && (*at == '.' || *at == 'e' || *at == 'E'))) return NULL;
    *number = first == value->at ? (int64_t)size : -(int64_t)size;
    return at;
}

int64_t tki_json_integer(tki_json value) {
    int64_t plain;
    if (tki_json_plain_integer(&value, &plain)) return plain;
    double number = value.kind == TKI_JSON_NUMBER ? tki_json_double(value) : 0.5;
    if (number != floor(number)) tki_json_mismatch(value, "a whole number");
    if (fabs(number) >= 9007199254740992.0) tki_json_mismatch(value, "a smaller number"); /* it may have been rounded */
    return value.env->failed ? 0 : (int64_t)number;
}

int64_t tki_json_take_integer(tki_json *item) {
    int64_t number;
    const char *after = tki_json_plain_integer(item, &number);
    if (after) {
        tki_json_enter(item, tki_json_skip_space(after, item->end));
    } else {
        number = tki_json_integer(*item);
        tki_json_next(item);
    }
    return number;
}

char *tki_json_string(tki_json value) {
    if (!tki_json_expect(value, TKI_JSON_STRING)) return NULL;
    const char *at = value.at + 1, *end = tki_json_string_end(value.at, value.end);
    char *string = (char *)tki_alloc(value.env, end - value.at, 1, "a string"); /* decoding never lengthens it */
    size_t size = 0;
    for (int added = string != NULL; added; size += (size_t)added) added = tki_json_character(&at, end, string + size);
    if (!string || strlen(string) == size) return string;
    tki_free(value.env, string);
    tki_json_fail(value, "the string holds a NUL character");
    return NULL;
}

int64_t tki_json_unquote(tki_json value, char *to) {
    if (!tki_json_expect(value, TKI_JSON_STRING)) return 0;
    int64_t size = 0;
    for (const char *at = value.at + 1; *at != '"'; size += tki_json_character(&at, value.end, to + size))
        while (*at != '"' && *at != '\\') to[size++] = *at++;
    return size;
}

bool tki_json_is(tki_json value, const char *string) {
    if (value.kind != TKI_JSON_STRING || value.env->failed) return false;
    const char *at = value.at + 1;
    for (char character[4];;) {
        int size = tki_json_character(&at, value.end, character);
        if (!size) return !*string;
        for (int i = 0; i < size; i++)
            if (!*string || *string++ != character[i]) return false;
    }
}

void tki_text_add(tki_env *env, tki_text *text, const char *format, ...) {
    if (env->failed) return;
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (size < 0) tki_fail(env, "cannot write a piece of text of 2 GiB or more");
    text->bytes = (char *)tki_grow(env, text->bytes, &text->capacity, text->size + size + 1, 1, "a text");
    if (env->failed) return;
    va_start(arguments, format);
    text->size += vsnprintf(text->bytes + text->size, (size_t)size + 1, format, arguments);
    va_end(arguments);
}

void tki_text_string(tki_env *env, tki_text *text, const char *string) {
    tki_text_add(env, text, "\"");
    for (const char *end = env->failed ? string : string + strlen(string); string < end;) {
        int size = tki_utf8_size(string, end);
        if (!size || (unsigned char)*string < ' ' || *string == 0x7F) {
            tki_text_add(env, text, "\\u%04x", size ? (unsigned)*string : 0xFFFDU);
        } else {
            tki_text_add(env, text, "%s%.*s", *string == '"' || *string == '\\' ? "\\" : "", size, string);
        }
        string += tki_max(size, 1);
    }
    tki_text_add(env, text, "\"");
}

void tki_text_number(tki_env *env, tki_text *text, double number) {
    if (!tki_is_finite(number)) {
        tki_text_add(env, text, "null");
        return;
    }
    char local[64]; /* snprintf and strtod agree on its decimal point, which may be several bytes */
    int decimals = 0;
    for (;; decimals++) {
        snprintf(local, sizeof local, "%.*e", decimals, number);
        if (decimals == 16 || strtod(local, NULL) == number) break;
    }
    int64_t exponent = strtol(strrchr(local, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(local, sizeof local, "%.*f", (int)tki_max(decimals - exponent, 1), number);
    size_t before = strspn(local, "0123456789+-e"), point = strcspn(local + before, "0123456789");
    tki_text_add(env, text, "%.*s%s%s", (int)before, local, point ? "." : "", local + before + point);
}

void tki_text_close(tki_env *env, tki_text *text) {
    tki_free(env, text->bytes);
    memset(text, 0, sizeof *text);
}

/* ======== format/safetensors ====================================================================================== */

/* The safetensors format: a 64-bit size, that many bytes of JSON, then the tensors' bytes. Those are little-endian, as
 * the host is taken to be. */

enum { TKI_STORED_MOST_RANK = 8, TKI_MOST_HEADER_BYTES = 100000000 };

/* A tensor in a file. */
typedef struct tki_stored {
    const char *name;
    const char *dtype; /* as the file spells it, such as "BF16" */
    int rank;
    int64_t shape[TKI_STORED_MOST_RANK];
    int64_t count;         /* of elements */
    int64_t offset, bytes; /* in the file, for tki_file_read */
} tki_stored;

typedef struct tki_safetensors {
    tki_file file;
    tki_stored *tensors; /* in the header's order */
    int64_t count, capacity;
    tki_json metadata; /* an object of strings, or absent */
    tki_names names;
    char *header;
} tki_safetensors;

/* Reads the header and checks all of it against the file's size. Close the reader whether or not this succeeds. */
TKI_API bool tki_safetensors_open(tki_env *env, tki_safetensors *reader, const char *path);
TKI_API void tki_safetensors_close(tki_env *env, tki_safetensors *reader);
/* NULL, and no error, if the file has no tensor of that name. */
TKI_API const tki_stored *tki_safetensors_find(const tki_safetensors *reader, const char *name);
/* Elements `first` to first + count - 1 of an F32, F16 or BF16 tensor, as floats. */
TKI_API bool tki_safetensors_read(tki_env *env, const tki_safetensors *reader, const tki_stored *tensor, int64_t first,
                                  int64_t count, float *to);

/* Create a file, declare all its tensors and notes, append the tensors' bytes in the same order and in pieces of any
 * size, and finish. Its metadata has "format": "pt", which transformers asks for. */
typedef struct tki_safetensors_writer {
    tki_writer file;
    tki_text entries, notes;
    tki_names names;
    int64_t declared, appended; /* bytes */
    bool started;
} tki_safetensors_writer;

TKI_API bool tki_safetensors_create(tki_env *env, tki_safetensors_writer *writer, const char *path);
TKI_API bool tki_safetensors_declare(tki_env *env, tki_safetensors_writer *writer, const char *name, tk_type type,
                                     int rank, const int64_t *shape);
/* Adds to the metadata. The caller keeps the keys distinct. */
TKI_API bool tki_safetensors_note(tki_env *env, tki_safetensors_writer *writer, const char *key, const char *value);
TKI_API bool tki_safetensors_append(tki_env *env, tki_safetensors_writer *writer, const void *from, int64_t bytes);
/* Frees the writer, so call it after a failure too. The file appears only if it is whole and no error is set. */
TKI_API bool tki_safetensors_finish(tki_env *env, tki_safetensors_writer *writer);

#include <stdlib.h>
#include <string.h>

/* The first four are in tk_type's order. */
static const struct {
    char name[8];
    int size;
} tki_dtypes[] = {{"F32", 4}, {"BF16", 2}, {"F16", 2},     {"I32", 4},     {"F64", 8},    {"C64", 8},
                  {"I64", 8}, {"U64", 8},  {"U32", 4},     {"I16", 2},     {"U16", 2},    {"I8", 1},
                  {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};

/* Reads an array of at most `most` sizes, and returns how many it has. */
static int tki_read_sizes(tki_json array, int64_t *sizes, int most) {
    int count = 0;
    tki_json_expect(array, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(array); item.kind; tki_json_next(&item)) {
        int64_t size = tki_json_integer(item);
        if (size < 0) tki_json_fail(item, "\"%.*s\" holds a negative number", item.name_size, item.name);
        if (count == most) tki_json_fail(item, "\"%.*s\" has more than %d entries", item.name_size, item.name, most);
        if (!item.env->failed) sizes[count++] = size;
    }
    return count;
}

/* Fills in all but the name. The data begins at offset `data` of the file. */
static bool tki_read_entry(tki_json entry, tki_stored *tensor, int64_t data) {
    const char *const keys[] = {"dtype", "shape", "data_offsets"};
    tki_json fields[3];
    tki_json_expect(entry, TKI_JSON_OBJECT);
    tki_json_pick(entry, keys, fields, 3);
    tki_json_expect(fields[0], TKI_JSON_STRING);
    int dtype = 0;
    while (dtype < TKI_COUNT(tki_dtypes) && !tki_json_is(fields[0], tki_dtypes[dtype].name)) dtype++;
    if (dtype == TKI_COUNT(tki_dtypes)) {
        char *name = tki_json_string(fields[0]);
        if (name) tki_fail(entry.env, "%s: tensor %s has the unknown dtype %s", entry.path, tensor->name, name);
        tki_free(entry.env, name);
        return false;
    }
    int64_t range[2] = {0, 0};
    tensor->dtype = tki_dtypes[dtype].name;
    tensor->rank = tki_read_sizes(fields[1], tensor->shape, TKI_STORED_MOST_RANK);
    if (tki_read_sizes(fields[2], range, 2) != 2) return tki_json_fail(fields[2], "\"data_offsets\" needs 2 entries");
    tensor->count = 1;
    for (int i = 0; i < tensor->rank; i++) tensor->count = tki_size_mul(tensor->count, tensor->shape[i]);
    tensor->offset = data + range[0];
    tensor->bytes = tki_size_mul(tensor->count, tki_dtypes[dtype].size);
    if (tensor->bytes == TKI_TOO_LARGE)
        return tki_fail(entry.env, "%s: tensor %s has an impossibly large shape", entry.path, tensor->name);
    return tensor->bytes == range[1] - range[0] ||
           tki_fail(entry.env, "%s: tensor %s needs %lld bytes for its shape, but its data_offsets span %lld",
                    entry.path, tensor->name, (long long)tensor->bytes, (long long)(range[1] - range[0]));
}

static void tki_read_entries(tki_env *env, tki_safetensors *reader, int64_t header_size) {
    const char *path = reader->file.path, *text = reader->header;
    tki_json header = tki_json_parse_part(env, path, text, text, text + header_size);
    tki_json_expect(header, TKI_JSON_OBJECT);
    reader->metadata = tki_json_get(header, "__metadata__");
    if (tki_json_given(reader->metadata) && tki_json_expect(reader->metadata, TKI_JSON_OBJECT))
        for (tki_json note = tki_json_first(reader->metadata); note.kind; tki_json_next(&note))
            tki_json_expect(note, TKI_JSON_STRING);
    for (tki_json entry = tki_json_first(header); entry.kind; tki_json_next(&entry)) {
        if (tki_json_is(tki_json_key(entry), "__metadata__")) continue;
        reader->tensors = (tki_stored *)tki_grow(env, reader->tensors, &reader->capacity, reader->count + 1,
                                                 sizeof(tki_stored), "a file's tensors");
        char *name = tki_json_string(tki_json_key(entry));
        int64_t number = name ? tki_names_add(env, &reader->names, name) : -1;
        if (number >= 0 && number < reader->count) tki_fail(env, "%s: tensor %s is there twice", path, name);
        tki_free(env, name);
        if (number != reader->count) return;
        reader->tensors[reader->count++].name = reader->names.text[number];
        tki_read_entry(entry, &reader->tensors[number], 8 + header_size);
    }
}

static int tki_compare_places(const void *first, const void *second) {
    const tki_stored *a = *(const tki_stored *const *)first, *b = *(const tki_stored *const *)second;
    int64_t order = a->offset != b->offset ? a->offset - b->offset : a->bytes - b->bytes;
    return (order > 0) - (order < 0);
}

/* The tensors must cover the file from `covered` to its end exactly. qsort may borrow from malloc while it runs. */
static void tki_check_coverage(tki_env *env, const tki_safetensors *reader, int64_t covered) {
    const char *path = reader->file.path;
    const tki_stored **sorted = (const tki_stored **)tki_alloc(env, reader->count, sizeof(void *), "a file's tensors");
    if (!sorted) return;
    for (int64_t i = 0; i < reader->count; i++) sorted[i] = &reader->tensors[i];
    qsort(sorted, (size_t)reader->count, sizeof(void *), tki_compare_places);
    for (int64_t i = 0; i < reader->count && !env->failed; i++) {
        if (sorted[i]->offset != covered)
            tki_fail(env, "%s: tensor %s %s, at offset %lld", path, sorted[i]->name,
                     sorted[i]->offset < covered ? "overlaps another" : "follows a gap", (long long)sorted[i]->offset);
        covered += sorted[i]->bytes;
    }
    tki_free(env, sorted);
    if (covered != reader->file.size)
        tki_fail(env, "%s: %s: it has %lld bytes, and its tensors end at %lld", path,
                 covered > reader->file.size ? "is cut short" : "has bytes left over", (long long)reader->file.size,
                 (long long)covered);
}

bool tki_safetensors_open(tki_env *env, tki_safetensors *reader, const char *path) {
    memset(reader, 0, sizeof *reader);
    reader->metadata.env = env;
    char head[32] = "";
    tki_file_open(env, &reader->file, path);
    int64_t size = reader->file.size, head_size = tki_min(size, sizeof head);
    if (!tki_file_read(env, &reader->file, 0, head, head_size)) return false;
    if (size < 8) return tki_fail(env, "%s: is cut short: it has only %lld bytes", path, (long long)size);
    uint64_t header_size;
    memcpy(&header_size, head, 8);
    if (header_size > TKI_MOST_HEADER_BYTES) { /* only now, since a valid size can look like a magic number */
        const char *foreign = tki_foreign_content(head, head_size);
        if (foreign) return tki_fail(env, "%s: is %s", path, foreign);
        return tki_fail(env, "%s: is not a safetensors file: its header would take %llu bytes, and the limit is %d",
                        path, (unsigned long long)header_size, TKI_MOST_HEADER_BYTES);
    }
    int64_t data = 8 + (int64_t)header_size;
    if (data > size)
        return tki_fail(env, "%s: is cut short: it has %lld bytes, and its header ends at %lld", path, (long long)size,
                        (long long)data);
    reader->header = (char *)tki_alloc_raw(env, data - 8, "a safetensors header");
    if (!tki_file_read(env, &reader->file, 8, reader->header, data - 8)) return false;
    tki_read_entries(env, reader, data - 8);
    tki_check_coverage(env, reader, data);
    return !env->failed;
}

void tki_safetensors_close(tki_env *env, tki_safetensors *reader) {
    tki_file_close(env, &reader->file);
    tki_names_close(env, &reader->names);
    tki_free(env, reader->tensors);
    tki_free(env, reader->header);
    memset(reader, 0, sizeof *reader);
}

const tki_stored *tki_safetensors_find(const tki_safetensors *reader, const char *name) {
    int64_t number = tki_names_find(&reader->names, name);
    return number < 0 ? NULL : &reader->tensors[number];
}

bool tki_safetensors_read(tki_env *env, const tki_safetensors *reader, const tki_stored *tensor, int64_t first,
                          int64_t count, float *to) {
    if (env->failed) return false;
    const tki_file *file = &reader->file;
    if (first < 0 || count < 0 || count > tensor->count - first)
        return tki_fail(env, "%s: tensor %s has %lld elements; cannot read %lld from element %lld", file->path,
                        tensor->name, (long long)tensor->count, (long long)count, (long long)first);
    if (strcmp(tensor->dtype, "F32") == 0) return tki_file_read(env, file, tensor->offset + 4 * first, to, 4 * count);
    tk_type type = strcmp(tensor->dtype, "F16") == 0 ? TK_F16 : TK_BF16;
    if (strcmp(tensor->dtype, tki_dtypes[type].name) != 0)
        return tki_fail(env, "%s: tensor %s is %s, not F32, F16 or BF16", file->path, tensor->name, tensor->dtype);
    uint16_t narrow[8192];
    for (int64_t done = 0; done < count; done += TKI_COUNT(narrow)) {
        int64_t piece = tki_min(count - done, TKI_COUNT(narrow));
        if (!tki_file_read(env, file, tensor->offset + 2 * (first + done), narrow, 2 * piece)) return false;
        tki_widen(to + done, narrow, type, piece);
    }
    return true;
}

bool tki_safetensors_create(tki_env *env, tki_safetensors_writer *writer, const char *path) {
    memset(writer, 0, sizeof *writer);
    tki_text_add(env, &writer->notes, "{\"__metadata__\":{\"format\":\"pt\"");
    tki_text_add(env, &writer->entries, "}");
    if (!env->failed) tki_names_add(env, &writer->names, "__metadata__");
    return tki_writer_open(env, &writer->file, path);
}

/* Starts a member of one of the header's two objects. */
static bool tki_add_header_key(tki_env *env, tki_safetensors_writer *writer, tki_text *text, const char *key) {
    if (writer->started) return tki_fail(env, "%s: %s is declared after the data began", writer->file.path, key);
    tki_text_add(env, text, ",");
    tki_text_string(env, text, key);
    tki_text_add(env, text, ":");
    return !env->failed;
}

bool tki_safetensors_declare(tki_env *env, tki_safetensors_writer *writer, const char *name, tk_type type, int rank,
                             const int64_t *shape) {
    tki_text *text = &writer->entries;
    if (!tki_add_header_key(env, writer, text, name)) return false;
    int64_t known = writer->names.count, bytes = tki_type_size(type);
    if (tki_names_add(env, &writer->names, name) != known)
        return tki_fail(env, "%s: tensor %s is declared twice", writer->file.path, name);
    bool possible = rank >= 0 && rank <= TKI_STORED_MOST_RANK;
    tki_text_add(env, text, "{\"dtype\":\"%s\",\"shape\":[", tki_dtypes[type].name);
    for (int i = 0; possible && i < rank; i++) {
        tki_text_add(env, text, "%s%lld", i ? "," : "", (long long)shape[i]);
        possible = shape[i] >= 0;
        bytes = tki_size_mul(bytes, tki_max(shape[i], 0));
    }
    int64_t end = tki_size_add(writer->declared, bytes);
    if (!possible || end == TKI_TOO_LARGE)
        return tki_fail(env, "%s: tensor %s has an impossible shape", writer->file.path, name);
    tki_text_add(env, text, "],\"data_offsets\":[%lld,%lld]}", (long long)writer->declared, (long long)end);
    writer->declared = end;
    return !env->failed;
}

bool tki_safetensors_note(tki_env *env, tki_safetensors_writer *writer, const char *key, const char *value) {
    if (tki_add_header_key(env, writer, &writer->notes, key)) tki_text_string(env, &writer->notes, value);
    return !env->failed;
}

/* Spaces pad the header, so that the data begins at a multiple of 8. */
static void tki_write_header(tki_env *env, tki_safetensors_writer *writer) {
    int64_t unpadded = writer->notes.size + writer->entries.size + 1, size = tki_round_up(unpadded, 8);
    if (size > TKI_MOST_HEADER_BYTES)
        tki_fail(env, "%s: the header would take %lld bytes, and the limit is %d", writer->file.path, (long long)size,
                 TKI_MOST_HEADER_BYTES);
    tki_text_add(env, &writer->entries, "}%*s", (int)(size - unpadded), "");
    tki_writer_write(env, &writer->file, &size, 8);
    tki_writer_write(env, &writer->file, writer->notes.bytes, writer->notes.size);
    tki_writer_write(env, &writer->file, writer->entries.bytes, writer->entries.size);
    writer->started = true;
}

static bool tki_fail_data_size(tki_env *env, const tki_safetensors_writer *writer) {
    return tki_fail(env, "%s: its tensors take %lld bytes, but %lld were given", writer->file.path,
                    (long long)writer->declared, (long long)writer->appended);
}

bool tki_safetensors_append(tki_env *env, tki_safetensors_writer *writer, const void *from, int64_t bytes) {
    if (env->failed) return false;
    if (!writer->started) tki_write_header(env, writer);
    writer->appended += bytes;
    if (writer->appended > writer->declared) return tki_fail_data_size(env, writer);
    return tki_writer_write(env, &writer->file, from, bytes);
}

bool tki_safetensors_finish(tki_env *env, tki_safetensors_writer *writer) {
    if (tki_safetensors_append(env, writer, NULL, 0) && writer->appended != writer->declared)
        tki_fail_data_size(env, writer);
    tki_text_close(env, &writer->entries);
    tki_text_close(env, &writer->notes);
    tki_names_close(env, &writer->names);
    return tki_writer_close(env, &writer->file);
}
#endif /* TRAINKIT_NO_IO */

/* ======== device/shapes =========================================================================================== */

/* The shape-only backend. */

#include <stdio.h>

static void tki_shapes_open(tki_device *device, tki_device_options options) {
    (void)options;
    snprintf(device->description, sizeof device->description, "shapes only");
}

static void tki_shapes_close(tki_device *device) { (void)device; }

static int64_t tki_shapes_available(tki_device *device) {
    (void)device;
    return 0;
}

static void *tki_shapes_allocate(tki_device *device, int64_t bytes, const char *what) {
    (void)device, (void)bytes, (void)what;
    return (void *)(uintptr_t)TKI_ALIGNMENT; /* NOLINT(performance-no-int-to-ptr): never read or written */
}

static void tki_shapes_release(tki_device *device, void *memory) { (void)device, (void)memory; }
static void tki_shapes_zero(tki_device *device, void *memory, int64_t bytes) {
    (void)device, (void)memory, (void)bytes;
}

static void tki_shapes_upload(tki_device *device, void *to, const void *from, int64_t bytes) {
    (void)device, (void)to, (void)from, (void)bytes;
}

static void tki_shapes_download(tki_device *device, void *to, const void *from, int64_t bytes) {
    (void)device, (void)from;
    memset(to, 0, (size_t)bytes);
}

static double tki_shapes_lap(tki_device *device) {
    (void)device;
    return 0;
}

#define TKI_SHAPES_KERNEL(name, type) \
    static void tki_shapes_##name(tki_device *device, const type *args) { (void)device, (void)args; }
TKI_KERNELS(TKI_SHAPES_KERNEL)

#define TKI_SHAPES_ENTRY(name, type) tki_shapes_##name,

const tk_backend *tk_shapes_only(void) {
    static const tk_backend table = {TKI_BACKEND_VERSION,
                                     tki_shapes_open,
                                     tki_shapes_close,
                                     tki_shapes_available,
                                     tki_shapes_allocate,
                                     tki_shapes_release,
                                     tki_shapes_zero,
                                     tki_shapes_upload,
                                     tki_shapes_download,
                                     tki_shapes_upload,
                                     tki_shapes_lap,
                                     NULL,
                                     NULL,
                                     NULL,
                                     NULL,
                                     TKI_KERNELS(TKI_SHAPES_ENTRY)};
    return &table;
}

/* ======== device/pool ============================================================================================= */

/* The pool of device memory, and its accounts. */

/* Memory in use, and the free room that follows it. A region taken from the device starts with a span of no bytes. */
typedef struct tki_span {
    char *data;
    int64_t bytes, room;
    tk_memory_kind kind;
    struct tki_span *previous, *next;
} tki_span;

typedef struct tki_pool {
    tki_device *device;
    const tki_mover *mover; /* if its memory is pinned */
    tki_span *first, *last; /* regions in the order of their making, and each region's spans by address */
    int64_t activation_room;
    tk_memory accounts[TK_MEMORY_TOTAL + 1];
    tki_recycler records;
} tki_pool;

/* Uninitialised memory at TKI_ALIGNMENT, or NULL and an error. */
TKI_API tki_span *tki_pool_take(tki_pool *pool, int64_t bytes, tk_memory_kind kind);
TKI_API void tki_pool_give(tki_pool *pool, tki_span *span);
/* Returns the regions that hold nothing to the device. */
TKI_API void tki_pool_trim(tki_pool *pool);
TKI_API void tki_pool_close(tki_pool *pool);

/* Activations take the first free room that fits, and their regions are kept. A region is added, at the end, only
 * when nothing fits, so a repeated step makes the same choices as the first one and needs no new region.
 * Every other kind lives long, and gets a region of its own that goes back to the device with it. */

enum { TKI_SMALLEST_REGION = 1 << 20, TKI_LARGEST_SHARED_REGION = 64 << 20 };

static void tki_pool_account(tki_pool *pool, tk_memory_kind kind, int64_t change) {
    tk_memory *account = &pool->accounts[kind];
    account->now += change;
    account->peak = tki_max(account->peak, account->now);
}

static void tki_pool_link(tki_pool *pool, tki_span *span, tki_span *after) {
    span->previous = after;
    span->next = after ? after->next : NULL;
    *(after ? &after->next : &pool->first) = span;
    *(span->next ? &span->next->previous : &pool->last) = span;
}

static void tki_pool_unlink(tki_pool *pool, tki_span *span) {
    *(span->previous ? &span->previous->next : &pool->first) = span->next;
    *(span->next ? &span->next->previous : &pool->last) = span->previous;
    tki_recycler_give(&pool->records, span);
}

static tki_span *tki_pool_add_region(tki_pool *pool, int64_t bytes, tk_memory_kind kind) {
    static const char *const kinds[] = {"weights", "gradients", "optimizer state", "activations"};
    tki_device *device = pool->device;
    if (kind == TK_MEMORY_ACTIVATIONS) {
        int64_t eighth = pool->activation_room / 8 / TKI_SMALLEST_REGION * TKI_SMALLEST_REGION;
        bytes = tki_max(bytes, tki_min(tki_max(eighth, TKI_SMALLEST_REGION), TKI_LARGEST_SHARED_REGION));
    }
    if (tki_size_add(bytes, pool->accounts[TK_MEMORY_TOTAL].now) >= TKI_TOO_LARGE) {
        tki_fail(device->env, "out of memory: the %s would take more than 2^61 bytes", kinds[kind]);
        return NULL;
    }
    tki_span *span = (tki_span *)tki_recycler_take(device->env, &pool->records, sizeof *span);
    if (span)
        span->data = (char *)(pool->mover ? pool->mover->pin : device->backend->allocate)(device, bytes, kinds[kind]);
    if (!span || !span->data) {
        tki_recycler_give(&pool->records, span);
        return NULL;
    }
    span->room = bytes;
    tki_pool_link(pool, span, pool->last);
    tki_pool_account(pool, TK_MEMORY_TOTAL, bytes);
    if (kind == TK_MEMORY_ACTIVATIONS) pool->activation_room += bytes;
    return span;
}

tki_span *tki_pool_take(tki_pool *pool, int64_t bytes, tk_memory_kind kind) {
    tki_span *span = (tki_span *)tki_recycler_take(pool->device->env, &pool->records, sizeof *span);
    if (!span) return NULL;
    bytes = tki_round_up(tki_min(tki_max(bytes, 1), TKI_TOO_LARGE), TKI_ALIGNMENT);
    tki_span *before = kind == TK_MEMORY_ACTIVATIONS ? pool->first : NULL;
    while (before && before->room < bytes) before = before->next;
    if (!before) before = tki_pool_add_region(pool, bytes, kind);
    if (!before) {
        tki_recycler_give(&pool->records, span);
        return NULL;
    }
    span->data = before->data + before->bytes;
    span->bytes = bytes;
    span->room = before->room - bytes;
    span->kind = kind;
    before->room = 0;
    tki_pool_link(pool, span, before);
    tki_pool_account(pool, kind, bytes);
    return span;
}

static void tki_pool_release(const tki_pool *pool, void *memory) {
    (pool->mover ? pool->mover->unpin : pool->device->backend->release)(pool->device, memory);
}

/* `head` is the span of no bytes that starts it. */
static void tki_pool_release_region(tki_pool *pool, tki_span *head) {
    tki_pool_release(pool, head->data);
    tki_pool_account(pool, TK_MEMORY_TOTAL, -head->room);
    tki_pool_unlink(pool, head);
}

void tki_pool_give(tki_pool *pool, tki_span *span) {
    if (!span) return;
    tki_span *before = span->previous;
    before->room += span->bytes + span->room;
    tki_pool_account(pool, span->kind, -span->bytes);
    if (span->kind != TK_MEMORY_ACTIVATIONS) tki_pool_release_region(pool, before);
    tki_pool_unlink(pool, span);
}

void tki_pool_trim(tki_pool *pool) {
    for (tki_span *span = pool->first, *next; span; span = next) {
        next = span->next;
        if (span->bytes || (next && next->bytes)) continue;
        pool->activation_room -= span->room;
        tki_pool_release_region(pool, span);
    }
}

void tki_pool_close(tki_pool *pool) {
    for (tki_span *span = pool->first; span; span = span->next)
        if (span->bytes == 0) tki_pool_release(pool, span->data);
    tki_recycler_close(pool->device->env, &pool->records);
}

/* ======== cpu/isa ================================================================================================= */

/* The vector kernels of one instruction set, as tasks for the thread pool. */

/* A product is cut into blocks of at most ROWS x COLUMNS results, and k into slices of at most DEPTH. Each thread
 * packs for itself and k is never shared out, so the bits do not depend on the cut or on the number of threads. */
enum { TKI_GEMM_ROWS = 1056, TKI_GEMM_COLUMNS = 384, TKI_GEMM_DEPTH = 384, TKI_GEMM_BAND = 48 };
/* Attention works on this many queries and keys at a time. */
enum { TKI_QUERY_BLOCK = 256, TKI_KEY_BLOCK = 128 };
/* Floats of scratch memory for each thread: enough for either of the two. */
enum { TKI_SCRATCH = 7 << 17 };

/* A kernel's arguments, and the cut of its rows x columns into tasks. */
typedef struct tki_job {
    const void *args;
    int64_t rows, columns;
    int64_t task_rows, task_columns;
    float *scratch; /* [threads, TKI_SCRATCH] */
    void *results;  /* one for each task, where a kernel has them */
} tki_job;

typedef struct tki_share {
    int64_t row, rows, column, columns;
} tki_share;

static inline tki_share tki_job_share(const void *job_pointer, int64_t task) {
    const tki_job *job = (const tki_job *)job_pointer;
    int64_t down = tki_ceil_div(job->rows, job->task_rows);
    int64_t row = task % down * job->task_rows, column = task / down * job->task_columns;
    tki_share part = {row, tki_min(job->task_rows, job->rows - row), column,
                      tki_min(job->task_columns, job->columns - column)};
    return part;
}

static inline const void *tki_job_args(const void *job) { return ((const tki_job *)job)->args; }
static inline float *tki_job_scratch(const void *job, int thread) {
    return ((const tki_job *)job)->scratch + (int64_t)thread * TKI_SCRATCH;
}

/* out[columns] = the sum of pieces[count, columns], whose rows are `stride` apart. */
typedef struct tki_sum_pieces_args {
    const float *pieces;
    int64_t count, stride;
    tki_view out;
} tki_sum_pieces_args;

typedef struct tki_isa {
    const char *name;
    int64_t tile_rows, tile_columns;
    tki_task_fn map, sum_pieces, matmul, norm, norm_backward, embed, embed_backward;
    tki_task_fn attention, attention_backward, cross_entropy, measure, adam;
    tki_task_fn decode, rope, gate, combine, combine_backward, merge;
} tki_isa;

enum { TKI_MOST_ISAS = 3 };

/* Lists the instruction sets that this processor can run, best first, and returns their number. */
TKI_API int tki_usable_isas(const tki_isa *isas[TKI_MOST_ISAS]);

#include <float.h>
#include <math.h>

/* The kernels in cpu/vector are written once, and compiled here once for each instruction set. */

#define TKI_PASTE(a, b) a##_##b
#define TKI_SUFFIXED(a, b) TKI_PASTE(a, b)
#define TKV(name) TKI_SUFFIXED(tki_##name, TKV_ISA)

#ifdef __CUDACC__
#pragma nv_diag_suppress 1675 /* nvcc passes the pragma on to the host compiler, but warns that it does not know it */
#endif
#define TKV_UNROLL _Pragma("GCC unroll 16")

#if defined(__x86_64__)
#include <immintrin.h>
#define TKV_AVX512
#define TKI_VECTOR_PASS
#include TRAINKIT_FILE
#undef TKI_VECTOR_PASS
#undef TKV_AVX512
#define TKV_AVX2
#define TKI_VECTOR_PASS
#include TRAINKIT_FILE
#undef TKI_VECTOR_PASS
#undef TKV_AVX2
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TKV_NEON
#define TKI_VECTOR_PASS
#include TRAINKIT_FILE
#undef TKI_VECTOR_PASS
#undef TKV_NEON
#endif
#define TKV_PORTABLE
#define TKI_VECTOR_PASS
#include TRAINKIT_FILE
#undef TKI_VECTOR_PASS
#undef TKV_PORTABLE

int tki_usable_isas(const tki_isa *isas[TKI_MOST_ISAS]) {
    int count = 0;
#if defined(__x86_64__)
#ifdef TKI_SIMULATED_AVX512
    isas[count++] = &tki_table_avx512;
#else
    if (__builtin_cpu_supports("avx512f")) isas[count++] = &tki_table_avx512;
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas[count++] = &tki_table_avx2;
#elif defined(__aarch64__)
    isas[count++] = &tki_table_neon;
#endif
    isas[count++] = &tki_table_portable;
    return count;
}

/* ======== cpu/route =============================================================================================== */

/* Routing on the CPU. It is little work beside the experts', so one thread does it. */

TKI_API void tki_cpu_route(tki_device *device, const tki_route_args *args);
TKI_API void tki_cpu_route_backward(tki_device *device, const tki_route_args *args);

static void tki_cpu_balance(const tki_route_args *args) {
    float counted = 0, change = 1;
    for (int64_t t = 0; t < args->tokens; t++) tki_set_affinities(args, t), counted += (float)tki_token_counts(args, t);
    for (int64_t e = 0; e < args->experts; e++) args->workspace[e] = 1;
    for (int round = 0; round < TKI_SINKHORN_ROUNDS && change > TKI_SINKHORN_TOLERANCE; round++) {
        for (int64_t t = 0; t < args->tokens; t++) tki_balance_token(args, t, counted);
        change = 0;
        for (int64_t e = 0; e < args->experts; e++) {
            double sum = TKI_SINKHORN_EPSILON;
            for (int64_t t = 0; t < args->tokens; t++) sum += tki_affinities(args, t)[e] * tki_token_factors(args)[t];
            const float factor = (float)(1 / (sum * (double)args->experts));
            change += fabsf(factor - args->workspace[e]) / (float)args->experts;
            args->workspace[e] = factor;
        }
    }
}

/* A counting sort, whose second row of counts first holds each expert's next slot. */
static void tki_cpu_sort_routes(const tki_route_args *args) {
    const int64_t routes = args->tokens * args->active;
    int32_t *const counts = args->counts, *const second = counts + args->experts;
    memset(counts, 0, (size_t)(2 * args->experts) * sizeof *counts);
    for (int64_t i = 0; i < routes; i++) counts[args->choices[i]]++;
    for (int64_t e = 1; e < args->experts; e++) second[e] = second[e - 1] + counts[e - 1];
    for (int64_t i = 0; i < routes; i++)
        args->sources[args->slots[i] = second[args->choices[i]]++] = (int32_t)(i / args->active);
    memset(second, 0, (size_t)args->experts * sizeof *second);
    for (int64_t i = 0; i < routes; i++) second[args->choices[i]] += tki_token_counts(args, i / args->active);
}

void tki_cpu_route(tki_device *device, const tki_route_args *args) {
    (void)device;
    if (args->workspace) tki_cpu_balance(args);
    for (int64_t t = 0; t < args->tokens; t++) tki_route_token(args, t);
    tki_cpu_sort_routes(args);
    for (int64_t t = 0; args->terms && t < args->tokens; t++) tki_route_terms(args, t);
}

void tki_cpu_route_backward(tki_device *device, const tki_route_args *args) {
    (void)device;
    for (int64_t t = 0; t < args->tokens; t++) tki_route_token_backward(args, t);
}

/* ======== cpu/cpu ================================================================================================= */

/* The CPU backend. */

TKI_API const tk_backend *tki_cpu_backend(void);

#include <stdio.h>

/* This file cuts each kernel into tasks. Where a sum crosses tasks, the cut depends on the shape alone. */

enum { TKI_MOST_THREADS = 1024, TKI_TASK_ELEMENTS = 1 << 14, TKI_MOST_RUNS = 256, TKI_CPU_PIECES = 64 };

typedef struct tki_cpu {
    const tki_isa *isa;
    tki_threads *threads;
    int thread_count;
    float *scratch;
    double lap;
} tki_cpu;

static tki_cpu *tki_cpu_of(const tki_device *device) { return (tki_cpu *)device->state; }

/* The allocator's own pointer is kept in front of the aligned one. */
static void *tki_cpu_allocate(tki_device *device, int64_t bytes, const char *what) {
    char *raw = (char *)tki_alloc_raw(device->env, bytes + TKI_ALIGNMENT, what);
    if (!raw) return NULL;
    char *aligned = raw + (TKI_ALIGNMENT - (uintptr_t)raw % TKI_ALIGNMENT);
    memcpy(aligned - sizeof raw, &raw, sizeof raw);
    tki_prefer_huge_pages(aligned, bytes);
    return aligned;
}

static void tki_cpu_release(tki_device *device, void *memory) {
    void *raw = NULL;
    if (memory) memcpy(&raw, (char *)memory - sizeof raw, sizeof raw);
    tki_free(device->env, raw);
}

static const tki_isa *tki_cpu_choose_isa(tki_env *env, const char *name) {
    const tki_isa *isas[TKI_MOST_ISAS];
    char usable[64] = "";
    for (int i = 0, count = tki_usable_isas(isas); i < count; i++) {
        if (!name || strcmp(name, isas[i]->name) == 0) return isas[i];
        snprintf(usable + strlen(usable), sizeof usable - strlen(usable), "%s%s", i ? ", " : "", isas[i]->name);
    }
    tki_fail(env, "this processor cannot run the instruction set \"%s\"; it has %s", name, usable);
    return NULL;
}

static void tki_cpu_open(tki_device *device, tki_device_options options) {
    if (options.threads < 0 || options.threads > TKI_MOST_THREADS)
        tki_fail(device->env, "%d threads were asked for; the most is %d", options.threads, TKI_MOST_THREADS);
    if (options.ordinal || options.stream) tki_fail(device->env, "a device number or a stream was given for the CPU");
    tki_cpu *cpu = (tki_cpu *)tki_alloc(device->env, 1, sizeof *cpu, "the CPU backend");
    device->state = cpu;
    if (!cpu) return;
    cpu->isa = tki_cpu_choose_isa(device->env, options.isa);
    cpu->thread_count = options.threads ? options.threads : (int)tki_min(options.cores, TKI_MOST_THREADS);
    cpu->threads = tki_threads_open(device->env, cpu->thread_count);
    const int64_t bytes = (int64_t)sizeof(float) * TKI_SCRATCH * cpu->thread_count;
    cpu->scratch = (float *)tki_cpu_allocate(device, bytes, "the threads' scratch memory");
    if (!cpu->scratch) return;
    memset(cpu->scratch, 0, (size_t)bytes);
    snprintf(device->description, sizeof device->description, "CPU (%s, %d thread%s)", cpu->isa->name,
             cpu->thread_count, cpu->thread_count == 1 ? "" : "s");
}

static void tki_cpu_close(tki_device *device) {
    tki_cpu *cpu = tki_cpu_of(device);
    if (!cpu) return;
    tki_threads_close(device->env, cpu->threads);
    tki_cpu_release(device, cpu->scratch);
    tki_free(device->env, cpu);
}

static int64_t tki_cpu_available(tki_device *device) {
    (void)device;
    return tki_available_memory();
}

static double tki_cpu_lap(tki_device *device) {
    const double before = tki_cpu_of(device)->lap;
    return (tki_cpu_of(device)->lap = tki_seconds()) - before;
}

/* Runs a job, and returns the number of its tasks. */
static int64_t tki_cpu_run(tki_device *device, tki_task_fn task, tki_job job) {
    const int64_t tasks = tki_ceil_div(job.rows, job.task_rows) * tki_ceil_div(job.columns, job.task_columns);
    job.scratch = tki_cpu_of(device)->scratch;
    tki_threads_run(tki_cpu_of(device)->threads, task, &job, tasks);
    return tasks;
}

/* At most TKI_CPU_PIECES pieces of the rows, each of them worth a task. */
static tki_job tki_cut_rows(const void *args, int64_t rows, int64_t columns) {
    int64_t task_rows = tki_max(tki_ceil_div(rows, tki_min(tki_most_pieces(rows), TKI_CPU_PIECES)),
                                tki_ceil_div(TKI_TASK_ELEMENTS, columns));
    tki_job job = {args, rows, columns, task_rows, tki_min(columns, TKI_MAX_NORM_WIDTH), NULL, NULL};
    return job;
}

static tki_job tki_cut_whole_rows(const void *args, int64_t rows, int64_t columns) {
    tki_job job = {args, rows, 1, tki_ceil_div(TKI_TASK_ELEMENTS, columns), 1, NULL, NULL};
    return job;
}

/* At most TKI_MOST_RUNS runs of a flat array. */
static tki_job tki_cut_flat(const void *args, int64_t count) {
    tki_job job = {args, 1, count, 1, tki_round_up(tki_ceil_div(count, TKI_MOST_RUNS), TKI_TASK_ELEMENTS), NULL, NULL};
    return job;
}

/* The job's arguments are the source, or NULL for zeros. */
static void tki_cpu_copy_task(const void *job, int64_t task, int thread) {
    const tki_share part = tki_job_share(job, task);
    char *to = (char *)((const tki_job *)job)->results + part.column;
    (void)thread;
    if (tki_job_args(job)) memcpy(to, (const char *)tki_job_args(job) + part.column, (size_t)part.columns);
    if (!tki_job_args(job)) memset(to, 0, (size_t)part.columns);
}

static void tki_cpu_copy(tki_device *device, void *to, const void *from, int64_t bytes) {
    tki_job job = tki_cut_flat(from, bytes);
    job.results = to;
    tki_cpu_run(device, tki_cpu_copy_task, job);
}

static void tki_cpu_zero(tki_device *device, void *memory, int64_t bytes) { tki_cpu_copy(device, memory, NULL, bytes); }

static void tki_cpu_sum_pieces(tki_device *device, const tki_job *cut, const float *pieces, int64_t stride,
                               tki_view out) {
    const tki_sum_pieces_args args = {pieces, tki_ceil_div(cut->rows, cut->task_rows), stride, out};
    const tki_job job = {&args, 1, cut->columns, 1, 1024, NULL, NULL};
    if (out.data) tki_cpu_run(device, tki_cpu_of(device)->isa->sum_pieces, job);
}

static void tki_cpu_map(tki_device *device, const tki_map_args *args) {
    const tki_job job = tki_cut_rows(args, args->rows, args->columns);
    tki_cpu_run(device, tki_cpu_of(device)->isa->map, job);
    tki_cpu_sum_pieces(device, &job, args->workspace, args->columns, args->column_sums);
}

static void tki_cpu_norm(tki_device *device, const tki_norm_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->norm, tki_cut_rows(args, args->rows, args->columns));
}

/* Picks the blocks that keep the busiest thread least busy. Packing an element costs about as much as 16 products. */
static void tki_cpu_matmul(tki_device *device, const tki_matmul_args *args) {
    const tki_cpu *cpu = tki_cpu_of(device);
    const int64_t threads = (double)args->m * (double)args->n * (double)args->k < 1e5 ? 1 : cpu->thread_count;
    const int64_t least_down = tki_ceil_div(args->m, TKI_GEMM_ROWS);
    const int64_t least_across = tki_ceil_div(args->n, TKI_GEMM_COLUMNS);
    tki_job job = {args, args->m, args->n, TKI_GEMM_ROWS, TKI_GEMM_COLUMNS, NULL, NULL};
    int64_t best = INT64_MAX;
    for (int64_t down = least_down; down < least_down + threads; down++) {
        for (int64_t across = least_across; across <= least_across + threads / (down - least_down + 1); across++) {
            int64_t rows = tki_round_up(tki_ceil_div(args->m, down), cpu->isa->tile_rows);
            int64_t columns = tki_round_up(tki_ceil_div(args->n, across), cpu->isa->tile_columns);
            int64_t rounds = tki_ceil_div(tki_ceil_div(args->m, rows) * tki_ceil_div(args->n, columns), threads);
            int64_t cost = rounds * (rows * columns + 16 * (rows + columns));
            if (cost < best) best = cost, job.task_rows = rows, job.task_columns = columns;
        }
    }
    tki_cpu_run(device, cpu->isa->matmul, job);
    if (args->norm) tki_cpu_norm(device, args->norm);
}

/* The CPU has FP8 to serve as a reference, and gains no speed by it. */
static void tki_cpu_quantize_task(const void *job, int64_t task, int thread) {
    const tki_quantize_args args = *(const tki_quantize_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t padded = ((const tki_job *)job)->rows;
    float *x = tki_job_scratch(job, thread);
    uint32_t largest = 0, seen = 0;
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        if (r < args.rows) tki_widen(x, tki_view_at(args.x, r, part.column).data, args.x.type, part.columns);
        if (r >= args.rows) memset(x, 0, (size_t)part.columns * sizeof *x);
        for (int64_t i = 0; i < part.columns; i++) {
            const uint8_t byte = tki_fp8_from(x[i] * args.scale, args.type);
            largest = (uint32_t)tki_max(largest, tki_bits_of(x[i]) & 0x7FFFFFFFU);
            if (args.plain && r < args.rows) args.plain[r * args.columns + part.column + i] = byte;
            if (args.turned) args.turned[(part.column + i) * padded + r] = byte;
        }
    }
    while (seen < largest &&
           !__atomic_compare_exchange_n(args.largest, &seen, largest, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static void tki_cpu_quantize(tki_device *device, const tki_quantize_args *args) {
    const tki_job job = {args, tki_round_up(args->rows, TKI_FP8_MULTIPLE), args->columns, 128, 64, NULL, NULL};
    tki_cpu_run(device, tki_cpu_quantize_task, job);
}

static void tki_cpu_norm_backward(tki_device *device, const tki_norm_args *args) {
    const tki_job job = tki_cut_rows(args, args->rows, args->columns);
    tki_cpu_run(device, tki_cpu_of(device)->isa->norm_backward, job);
    tki_cpu_sum_pieces(device, &job, args->workspace, 2 * args->columns, args->dgain);
    tki_cpu_sum_pieces(device, &job, args->workspace + args->columns, 2 * args->columns, args->dbias);
}

static void tki_cpu_embed(tki_device *device, const tki_embed_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->embed, tki_cut_rows(args, args->rows, args->columns));
}

static void tki_cpu_embed_backward(tki_device *device, const tki_embed_args *args) {
    const int64_t share = tki_round_up(tki_ceil_div(args->columns, tki_cpu_of(device)->thread_count), 32);
    const tki_job job = {args, 1, args->columns, 1, tki_min(share, TKI_SCRATCH), NULL, NULL};
    tki_cpu_run(device, tki_cpu_of(device)->isa->embed_backward, job);
}

static void tki_cpu_attention(tki_device *device, const tki_attention_args *args) {
    const tki_job job = {args, args->samples * args->heads, args->length, 1, TKI_QUERY_BLOCK, NULL, NULL};
    tki_cpu_run(device, tki_cpu_of(device)->isa->attention, job);
}

static void tki_cpu_attention_backward(tki_device *device, const tki_attention_args *args) {
    const tki_job job = {args, args->samples * args->kv_heads, 1, 1, 1, NULL, NULL};
    tki_cpu_run(device, tki_cpu_of(device)->isa->attention_backward, job);
}

static void tki_cpu_merge(tki_device *device, const tki_merge_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->merge,
                tki_cut_whole_rows(args, args->length, args->heads * args->head_size));
}

static void tki_cpu_decode(tki_device *device, const tki_decode_args *args) {
    const tki_job job = {args, args->heads, 1, 1, 1, NULL, NULL};
    tki_cpu_run(device, tki_cpu_of(device)->isa->decode, job);
}

static void tki_cpu_rope(tki_device *device, const tki_rope_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->rope,
                tki_cut_whole_rows(args, args->rows, args->heads * args->head_size));
}

static void tki_cpu_gate(tki_device *device, const tki_gate_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->gate, tki_cut_rows(args, args->rows, args->columns));
}

static void tki_cpu_combine(tki_device *device, const tki_combine_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->combine, tki_cut_rows(args, args->tokens, args->columns));
}

static void tki_cpu_combine_backward(tki_device *device, const tki_combine_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->combine_backward,
                tki_cut_whole_rows(args, args->tokens, args->active * args->columns));
}

static void tki_cpu_cross_entropy(tki_device *device, const tki_cross_entropy_args *args) {
    tki_cpu_run(device, tki_cpu_of(device)->isa->cross_entropy, tki_cut_whole_rows(args, args->rows, args->padded));
}

static void tki_cpu_measure(tki_device *device, const tki_measure_args *args) {
    tki_totals runs[TKI_MOST_RUNS], *totals = args->totals;
    for (; args; args = args->next) {
        tki_job job = tki_cut_flat(args, args->count);
        job.results = runs;
        for (int64_t i = 0, count = tki_cpu_run(device, tki_cpu_of(device)->isa->measure, job); i < count; i++) {
            totals->sum += runs[i].sum;
            totals->zeros += runs[i].zeros;
            totals->largest = (uint32_t)tki_max(totals->largest, runs[i].largest);
        }
    }
}

static void tki_cpu_init_task(const void *job, int64_t task, int thread) {
    const tki_init_args *args = (const tki_init_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *values = tki_job_scratch(job, thread);
    for (int64_t start = part.column; start < part.column + part.columns; start += TKI_TASK_ELEMENTS) {
        const int64_t count = tki_min(TKI_TASK_ELEMENTS, part.column + part.columns - start);
        const bool random = args->deviation != 0;
        if (random && !args->uniform) tki_normals(values, args->key, args->first + start, count);
        for (int64_t i = 0; args->uniform && i < count; i++)
            values[i] = tki_flat_draw(args->key, args->first + start + i);
        for (int64_t i = 0; i < count; i++) values[i] = random ? args->mean + args->deviation * values[i] : args->mean;
        tki_weights_split(tki_weights_at(args->weights, start), values, count);
    }
}

static void tki_cpu_init(tki_device *device, const tki_init_args *args) {
    tki_cpu_run(device, tki_cpu_init_task, tki_cut_flat(args, args->count));
}

static void tki_cpu_adam(tki_device *device, const tki_adam_args *args) {
    for (; args; args = args->next) tki_cpu_run(device, tki_cpu_of(device)->isa->adam, tki_cut_flat(args, args->count));
}

#define TKI_CPU_ENTRY(name, type) tki_cpu_##name,

const tk_backend *tki_cpu_backend(void) {
    static const tk_backend table = {TKI_BACKEND_VERSION,
                                     tki_cpu_open,
                                     tki_cpu_close,
                                     tki_cpu_available,
                                     tki_cpu_allocate,
                                     tki_cpu_release,
                                     tki_cpu_zero,
                                     tki_cpu_copy,
                                     tki_cpu_copy,
                                     tki_cpu_copy,
                                     tki_cpu_lap,
                                     NULL,
                                     NULL,
                                     NULL,
                                     NULL,
                                     TKI_KERNELS(TKI_CPU_ENTRY)};
    return &table;
}

/* ======== comm/comm =============================================================================================== */

/* Communicators: a channel with its queue of exchanges. Every call accepts NULL, and then does nothing. */

typedef struct tki_comm {
    tki_channel channel; /* with no transport if there is one rank, or if the others are imaginary */
    tk_exchange *posted; /* the batch that has yet to start */
    int64_t count, capacity;
    int64_t started, awaited; /* tickets */
    char *staging;            /* host memory, for a transport that cannot reach the device's */
    int64_t staging_capacity;
    int64_t sent[TK_RECEIVE + 1]; /* bytes so far, by kind */
} tki_comm;

/* Adds an exchange to the next batch, and returns that batch's ticket. */
TKI_API int64_t tki_post(tki_comm *comm, tk_exchange exchange);
/* Starts the batch. */
TKI_API void tki_flush(tki_comm *comm);
/* Starts that batch if need be, and waits for it and all earlier ones. */
TKI_API void tki_await(tki_comm *comm, int64_t ticket);
static inline void tki_drain(tki_comm *comm) { tki_await(comm, comm ? comm->started + (comm->count > 0) : 0); }
static inline void tki_exchange_now(tki_comm *comm, tk_exchange exchange) { tki_await(comm, tki_post(comm, exchange)); }
TKI_API void tki_comm_close(tki_comm *comm);

static inline tk_exchange tki_exchange_of(tk_exchange_kind kind, const void *from, void *to, int64_t count,
                                          tk_type type) {
    const tk_exchange exchange = {kind, from, to, count, type, 0};
    return exchange;
}

/* The bytes that this rank reads from `from`, and that it writes to `to`. */
TKI_API int64_t tki_bytes_read(const tki_channel *channel, const tk_exchange *exchange);
TKI_API int64_t tki_bytes_written(const tki_channel *channel, const tk_exchange *exchange);

/* to[count] = the sum, in order and in fp32, of each term's `from` from element `first` on. All is in host memory. */
TKI_API void tki_sum_terms(void *to, const tk_exchange *terms, int term_count, int64_t first, int64_t count);

int64_t tki_bytes_read(const tki_channel *channel, const tk_exchange *exchange) {
    const tk_exchange_kind kind = exchange->kind;
    if (kind == TK_RECEIVE || (kind == TK_BROADCAST && exchange->peer != channel->rank)) return 0;
    const int64_t rows = kind == TK_REDUCE_SCATTER || kind == TK_ALL_TO_ALL ? channel->size : 1;
    return tki_size_mul(exchange->count, rows * tki_type_size(exchange->type));
}

int64_t tki_bytes_written(const tki_channel *channel, const tk_exchange *exchange) {
    const tk_exchange_kind kind = exchange->kind;
    const int64_t rows = kind == TK_SEND ? 0 : kind == TK_ALL_GATHER || kind == TK_ALL_TO_ALL ? channel->size : 1;
    return tki_size_mul(exchange->count, rows * tki_type_size(exchange->type));
}

int64_t tki_post(tki_comm *comm, tk_exchange exchange) {
    if (!comm || !exchange.count) return 0;
    const tki_channel *channel = &comm->channel;
    const int64_t bytes = tki_size_mul(exchange.count, tki_type_size(exchange.type)), others = channel->size - 1;
    const bool once = exchange.kind == TK_BROADCAST || exchange.kind >= TK_SEND;
    const int64_t sent = exchange.kind == TK_ALL_REDUCE ? 2 * (bytes - bytes / channel->size)
                                                        : tki_size_mul(bytes, once ? others > 0 : others);
    comm->sent[exchange.kind] = tki_size_add(comm->sent[exchange.kind], sent);
    if (channel->size == 1 && exchange.from != exchange.to)
        tki_copy_bytes(channel->device, exchange.to, exchange.from, tki_bytes_written(channel, &exchange));
    if (!channel->transport) return 0;
    comm->posted = (tk_exchange *)tki_grow(channel->device->env, comm->posted, &comm->capacity, comm->count + 1,
                                           sizeof exchange, "exchanges");
    if (channel->device->env->failed) return 0;
    comm->posted[comm->count++] = exchange;
    return comm->started + 1;
}

/* Runs the batch to its end on host copies. Those exchanges follow the device's own in the array. */
static void tki_flush_through_host(tki_comm *comm) {
    tki_channel *channel = &comm->channel;
    tki_env *env = channel->device->env;
    int64_t bytes = 0;
    for (const tk_exchange *e = comm->posted; e < comm->posted + comm->count; e++)
        bytes += tki_round_up(tki_bytes_read(channel, e), 16) + tki_round_up(tki_bytes_written(channel, e), 16);
    comm->staging = (char *)tki_grow(env, comm->staging, &comm->staging_capacity, bytes, 1, "exchanges");
    comm->posted =
        (tk_exchange *)tki_grow(env, comm->posted, &comm->capacity, 2 * comm->count, sizeof(tk_exchange), "exchanges");
    if (env->failed) return;
    tk_exchange *copies = comm->posted + comm->count;
    char *next = comm->staging;
    for (int64_t i = 0; i < comm->count; i++) {
        copies[i] = comm->posted[i];
        tki_download(channel->device, next, copies[i].from, tki_bytes_read(channel, &copies[i]));
        copies[i].from = next;
        copies[i].to = next += tki_round_up(tki_bytes_read(channel, &copies[i]), 16);
        next += tki_round_up(tki_bytes_written(channel, &copies[i]), 16);
    }
    if (!env->failed) channel->transport->start(channel, copies, comm->count, comm->started);
    if (!env->failed) channel->transport->wait(channel, comm->awaited = comm->started);
    for (int64_t i = 0; i < comm->count; i++)
        tki_upload(channel->device, comm->posted[i].to, copies[i].to, tki_bytes_written(channel, &copies[i]));
}

void tki_flush(tki_comm *comm) {
    if (!comm || !comm->count || comm->channel.device->env->failed) return;
    tki_channel *channel = &comm->channel;
    comm->started++;
    if (channel->device->backend->devices && !channel->transport->open) {
        tki_flush_through_host(comm);
    } else {
        channel->transport->start(channel, comm->posted, comm->count, comm->started);
    }
    comm->count = 0;
}

void tki_await(tki_comm *comm, int64_t ticket) {
    if (comm && ticket > comm->started) tki_flush(comm);
    if (!comm || ticket <= comm->awaited || comm->channel.device->env->failed) return;
    comm->channel.transport->wait(&comm->channel, comm->awaited = ticket);
}

void tki_comm_close(tki_comm *comm) {
    if (!comm || !comm->channel.device) return;
    if (comm->channel.transport) comm->channel.transport->close(&comm->channel);
    tki_free(comm->channel.device->env, comm->posted);
    tki_free(comm->channel.device->env, comm->staging);
    memset(comm, 0, sizeof *comm);
}

enum { TKI_SUM_BLOCK = 512 };
typedef union tki_sum_block {
    float reals[TKI_SUM_BLOCK];
    uint32_t integers[TKI_SUM_BLOCK];
} tki_sum_block;

void tki_sum_terms(void *to, const tk_exchange *terms, int term_count, int64_t first, int64_t count) {
    const bool integers = terms->type == TK_I32;
    const tk_type type = integers ? TK_F32 : terms->type; /* which widens and narrows bit for bit */
    const int64_t size = tki_type_size(type);
    for (int64_t done = 0; done < count; done += TKI_SUM_BLOCK) {
        const int64_t piece = tki_min(TKI_SUM_BLOCK, count - done);
        tki_sum_block sum = TKI_ZERO, term = TKI_ZERO;
        for (int t = 0; t < term_count; t++) {
            tki_widen(term.reals, (const char *)terms[t].from + (first + done) * size, type, piece);
            for (int i = 0; integers && i < TKI_SUM_BLOCK; i++) sum.integers[i] += term.integers[i];
            for (int i = 0; !integers && i < TKI_SUM_BLOCK; i++) sum.reals[i] += term.reals[i];
        }
        tki_narrow((char *)to + done * size, type, sum.reals, piece);
    }
}

/* ======== comm/team =============================================================================================== */

/* The transport among threads of one process. */

typedef struct tki_team tki_team;

/* The team outlives its channels. Its allocator is called from all of their threads. */
TKI_API tki_team *tki_team_new(tki_env *env, int size);
TKI_API void tki_team_free(tki_env *env, tki_team *team);
/* Opens the world's channel, whose device, rank, size and timeout are set. */
TKI_API void tki_team_join(tki_team *team, tki_channel *world);
/* Fails every exchange of the team from now on, and returns once none touches memory any more. */
TKI_API void tki_team_abort(tki_team *team, int rank, const char *message);

enum { TKI_TEAM_TASK = 1 << 15 }; /* elements */

/* The matching exchanges of a channel's ranks, or a send and its receive. Once every seat is taken, whoever waits for
 * the meeting does its tasks, straight between the ranks' buffers. */
typedef struct tki_meeting {
    struct tki_meeting *next;
    int64_t circle;
    int sender, receiver; /* -1 for a collective */
    int size, arrived, gone;
    int64_t tasks, claimed, done;
    tk_exchange *seats;
    int64_t *tickets; /* of each seat: 0 until it is taken, and -1 once its rank has seen the end */
} tki_meeting;

struct tki_team {
    tki_monitor monitor;
    tki_env env; /* its error is the team's */
    tki_recycler records;
    tki_meeting *meetings; /* oldest first */
    const char *alarm;
    int size;
    int working;     /* threads in a task */
    int idle, ended; /* threads that have waited since the last change, and those that have closed */
    int last_ended;
    int64_t changes;
};

typedef struct tki_member {
    tki_team *team;
    int64_t circle; /* the same for the ranks of one channel, and for no others */
    int64_t splits;
} tki_member;

static void tki_team_changed(void *listener) {
    tki_team *team = (tki_team *)listener;
    __atomic_store_n(&team->alarm, team->env.failed ? team->env.message : NULL, __ATOMIC_RELEASE);
    team->changes++, team->idle = 0;
    tki_notify(&team->monitor);
}

tki_team *tki_team_new(tki_env *env, int size) {
    tki_team *team = (tki_team *)tki_alloc(env, 1, sizeof *team, "the ranks' threads");
    if (!team) return NULL;
    tki_monitor_open(&team->monitor);
    tki_env_init(&team->env, env->allocator);
    team->env.on_failure = tki_team_changed, team->env.listener = team;
    team->size = size;
    return team;
}

void tki_team_free(tki_env *env, tki_team *team) {
    if (!team) return;
    tki_recycler_close(&team->env, &team->records);
    tki_monitor_close(&team->monitor);
    tki_free(env, team);
}

void tki_team_abort(tki_team *team, int rank, const char *message) {
    tki_lock(&team->monitor);
    tki_fail(&team->env, "rank %d failed: %s", rank, message);
    while (team->working) tki_monitor_wait(&team->monitor, tki_seconds() + 1);
    tki_unlock(&team->monitor);
}

/* Unlocks, and makes the team's error, whose text never changes, this rank's own. */
static void tki_team_leave(tki_channel *channel, tki_team *team) {
    const bool failed = team->env.failed;
    tki_unlock(&team->monitor);
    if (failed) tki_fail(channel->device->env, "%s", team->env.message);
}

/* The rank's seat at a meeting, or -1. */
static int tki_seat_at(const tki_meeting *meeting, const tki_channel *channel) {
    if (meeting->circle != ((const tki_member *)channel->state)->circle) return -1;
    if (meeting->sender < 0) return channel->rank;
    return meeting->sender == channel->rank ? 0 : meeting->receiver == channel->rank ? 1 : -1;
}

/* The oldest meeting that lacks this exchange, or a new one. */
static tki_meeting *tki_meeting_for(tki_team *team, const tki_channel *channel, const tk_exchange *exchange) {
    const bool sends = exchange->kind == TK_SEND, receives = exchange->kind == TK_RECEIVE;
    const int sender = sends ? channel->rank : receives ? exchange->peer : -1;
    const int receiver = sends ? exchange->peer : receives ? channel->rank : -1;
    tki_meeting **link = &team->meetings;
    for (; *link; link = &(*link)->next) {
        const int seat = tki_seat_at(*link, channel);
        if (seat >= 0 && (*link)->sender == sender && (*link)->receiver == receiver && !(*link)->tickets[seat])
            return *link;
    }
    const int size = sender < 0 ? channel->size : 2;
    const int64_t bytes = (int64_t)(sizeof(tki_meeting) + (size_t)size * (sizeof(tk_exchange) + sizeof(int64_t)));
    tki_meeting *meeting = *link = (tki_meeting *)tki_recycler_take(&team->env, &team->records, bytes);
    if (!meeting) return NULL;
    meeting->circle = ((const tki_member *)channel->state)->circle;
    meeting->sender = sender, meeting->receiver = receiver, meeting->size = size;
    meeting->tasks = tki_ceil_div(exchange->count, TKI_TEAM_TASK);
    meeting->seats = (tk_exchange *)(meeting + 1);
    meeting->tickets = (int64_t *)(meeting->seats + size);
    return meeting;
}

static void tki_check_meeting(tki_team *team, const tki_meeting *meeting) {
    static const char *const kinds[] = {"all-reduce", "reduce-scatter", "all-gather", "broadcast",
                                        "all-to-all", "send",           "receive"};
    static const char *const types[] = {"fp32", "bf16", "fp16", "int32"};
    const tk_exchange *a = meeting->seats;
    for (const tk_exchange *b = a + 1; b < a + meeting->size; b++)
        if (a->count != b->count || a->type != b->type ||
            (meeting->sender < 0 && (a->kind != b->kind || (a->kind == TK_BROADCAST && a->peer != b->peer))))
            tki_fail(&team->env,
                     "the ranks disagree on an exchange: %s of %lld %s (peer %d), and %s of %lld %s (peer %d)",
                     kinds[a->kind], (long long)a->count, types[a->type], a->peer, kinds[b->kind], (long long)b->count,
                     types[b->type], b->peer);
}

static void tki_team_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    tki_team *team = ((tki_member *)channel->state)->team;
    tki_lock(&team->monitor);
    for (const tk_exchange *exchange = batch; exchange < batch + count; exchange++) {
        tki_meeting *meeting = tki_meeting_for(team, channel, exchange);
        if (!meeting) break;
        meeting->seats[tki_seat_at(meeting, channel)] = *exchange;
        meeting->tickets[tki_seat_at(meeting, channel)] = ticket;
        if (++meeting->arrived < meeting->size) continue;
        tki_check_meeting(team, meeting);
        tki_team_changed(team);
    }
    tki_team_leave(channel, team);
}

/* A task is the same run of elements in every row of every rank. */
static void tki_meeting_task(const tki_meeting *meeting, int64_t task) {
    const tk_exchange *seats = meeting->seats;
    const tk_exchange_kind kind = seats->kind;
    const int64_t first = task * TKI_TEAM_TASK, count = tki_min(TKI_TEAM_TASK, seats->count - first);
    const int64_t size = tki_type_size(seats->type), at = first * size, row = seats->count * size;
    for (int r = kind == TK_SEND; r < meeting->size; r++) {
        char *to = (char *)seats[r].to + at;
        if (kind == TK_REDUCE_SCATTER || (kind == TK_ALL_REDUCE && r == 0)) {
            tki_sum_terms(to, seats, meeting->size, r * seats->count + first, count);
            continue;
        }
        const bool from_all = kind == TK_ALL_GATHER || kind == TK_ALL_TO_ALL;
        for (int i = 0; i < (from_all ? meeting->size : 1); i++) {
            const void *buffer = kind == TK_ALL_REDUCE ? seats->to : seats[kind == TK_BROADCAST ? seats->peer : i].from;
            const char *from = (const char *)buffer + at + (kind == TK_ALL_TO_ALL ? r * row : 0);
            if (from != to + i * row) memcpy(to + i * row, from, (size_t)(count * size));
        }
    }
}

/* Waits for a change, and returns whether there was one. If every other rank waits too, none can come. */
static bool tki_team_idle(tki_team *team, double deadline) {
    const int64_t changes = team->changes;
    if (++team->idle + team->ended == team->size) {
        if (team->ended) tki_fail(&team->env, "rank %d has ended, but others wait for it", team->last_ended);
        tki_fail(&team->env, "the ranks wait for each other in different exchanges");
    }
    while (team->changes == changes && tki_seconds() < deadline) tki_monitor_wait(&team->monitor, deadline);
    return team->changes != changes;
}

/* Returns false if the time ran out. */
static bool tki_meeting_finish(tki_team *team, tki_meeting *meeting, double deadline) {
    while (!team->env.failed && meeting->done < meeting->tasks) {
        if (meeting->arrived < meeting->size || meeting->claimed == meeting->tasks) {
            if (!tki_team_idle(team, deadline)) return false;
            if (meeting->arrived < meeting->size && tki_seconds() >= deadline) return false;
            continue;
        }
        const int64_t task = meeting->claimed++;
        team->working++;
        tki_unlock(&team->monitor);
        tki_meeting_task(meeting, task);
        tki_lock(&team->monitor);
        team->working--;
        if (++meeting->done == meeting->tasks || team->env.failed) tki_team_changed(team);
    }
    return true;
}

static void tki_team_wait(tki_channel *channel, int64_t ticket) {
    tki_team *team = ((tki_member *)channel->state)->team;
    bool in_time = true;
    tki_lock(&team->monitor);
    for (tki_meeting *meeting = team->meetings, *next; meeting; meeting = next) {
        const int seat = tki_seat_at(meeting, channel);
        const bool due = seat >= 0 && meeting->tickets[seat] > 0 && meeting->tickets[seat] <= ticket;
        if (due) in_time = tki_meeting_finish(team, meeting, tki_seconds() + channel->timeout);
        if (!in_time || team->env.failed) break;
        next = meeting->next;
        if (!due) continue;
        meeting->tickets[seat] = -1;
        if (++meeting->gone < meeting->size) continue;
        tki_meeting **link = &team->meetings;
        while (*link != meeting) link = &(*link)->next;
        *link = next;
        tki_recycler_give(&team->records, meeting);
    }
    tki_team_leave(channel, team);
    if (!in_time) tki_fail_to_wait(channel);
}

static void tki_team_split(tki_channel *world, tki_channel *part, int color) {
    tki_member *whole = (tki_member *)world->state;
    tki_member *member = (tki_member *)tki_alloc(world->device->env, 1, sizeof *member, "a group of ranks");
    if (!(part->state = member)) return;
    member->team = whole->team;
    member->circle = ++whole->splits * world->size + color;
}

static void tki_team_poll(tki_channel *world) {
    tki_team *team = ((tki_member *)world->state)->team;
    if (!__atomic_load_n(&team->alarm, __ATOMIC_RELAXED)) return;
    tki_lock(&team->monitor);
    tki_team_leave(world, team);
}

static void tki_team_abort_world(tki_channel *world) {
    const tki_member *member = (const tki_member *)world->state;
    if (member) tki_team_abort(member->team, world->rank, world->device->env->message);
}

static void tki_team_close(tki_channel *channel) {
    tki_member *member = (tki_member *)channel->state;
    if (member && !member->circle) {
        tki_lock(&member->team->monitor);
        member->team->ended++, member->team->last_ended = channel->rank;
        tki_team_changed(member->team);
        tki_unlock(&member->team->monitor);
    }
    tki_free(channel->device->env, member);
}

void tki_team_join(tki_team *team, tki_channel *world) {
    static const tki_transport table = {"threads",      tki_team_split, tki_team_start,
                                        tki_team_wait,  tki_team_poll,  tki_team_abort_world,
                                        tki_team_close, NULL,           NULL};
    tki_member *member = (tki_member *)tki_alloc(world->device->env, 1, sizeof *member, "a group of ranks");
    if (!member) return;
    member->team = team;
    world->transport = &table, world->state = member, world->alarm = &team->alarm;
}

/* ======== comm/mpi ================================================================================================ */

/* The transport over MPI, which TRAINKIT_MPI builds in. */

#ifdef TRAINKIT_MPI
/* Opens the world's channel, whose device and timeout are set, on a copy of the MPI_Comm at that address, or else of
 * MPI_COMM_WORLD. It sets the rank and the size. If it has to call MPI_Init, closing calls MPI_Finalize. */
TKI_API void tki_mpi_open(tki_channel *world, const void *callers);
#endif

#ifdef TRAINKIT_MPI

#include <limits.h>
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX /* its C++ bindings need a library of their own */
#endif
#include <mpi.h>

/* A rank that fails sends its message to every other, on a communicator that carries nothing else. */
typedef struct tki_mpi_job {
    bool initialized_here, told; /* told: the error came from another rank */
    MPI_Comm notices;
    MPI_Request listening;
    char notice[1024];
    MPI_Op sums[2]; /* of bf16 and of fp16 */
} tki_mpi_job;

typedef struct tki_mpi_request {
    MPI_Request handle;
    int64_t ticket;
} tki_mpi_request;

typedef struct tki_mpi {
    tki_mpi_job *job, own_job; /* the job is the world's own */
    MPI_Comm comm;
    tki_mpi_request *requests; /* that have not ended, oldest first */
    int64_t count, capacity;
} tki_mpi;

static bool tki_mpi_check(const tki_channel *channel, int status, const char *call) {
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    if (status != MPI_SUCCESS) MPI_Error_string(status, text, &length);
    return status == MPI_SUCCESS || tki_fail(channel->device->env, "%s failed: %s", call, text);
}

#define TKI_MPI(channel, call, ...) \
    (!(channel)->device->env->failed && tki_mpi_check(channel, call(__VA_ARGS__), #call))

/* Any test moves all of MPI's requests along. */
static void tki_mpi_poll(tki_channel *channel) {
    tki_mpi_job *job = ((tki_mpi *)channel->state)->job;
    MPI_Status status;
    int arrived = 0;
    if (job->listening == MPI_REQUEST_NULL || !TKI_MPI(channel, MPI_Test, &job->listening, &arrived, &status)) return;
    job->told = arrived;
    if (arrived) tki_fail(channel->device->env, "rank %d failed: %s", status.MPI_SOURCE, job->notice);
}

static bool tki_mpi_finish(tki_channel *channel, MPI_Request *request) {
    const double began = tki_seconds();
    for (int done = 0; TKI_MPI(channel, MPI_Test, request, &done, MPI_STATUS_IGNORE) && !done;) {
        tki_mpi_poll(channel);
        if (tki_seconds() - began > channel->timeout) tki_fail_to_wait(channel);
        tki_pause(0);
    }
    return !channel->device->env->failed;
}

/* Goes before a call that blocks, to give it a timeout. */
static bool tki_mpi_barrier(tki_channel *channel, MPI_Comm comm) {
    MPI_Request request;
    return TKI_MPI(channel, MPI_Ibarrier, comm, &request) && tki_mpi_finish(channel, &request);
}

static void tki_mpi_add(const void *in, void *inout, int count, tk_type type) {
    const tk_exchange terms[2] = {tki_exchange_of(TK_ALL_REDUCE, in, NULL, count, type),
                                  tki_exchange_of(TK_ALL_REDUCE, inout, NULL, count, type)};
    tki_sum_terms(inout, terms, 2, 0, count);
}

/* NOLINTBEGIN(readability-non-const-parameter): MPI sets these signatures */
static void tki_mpi_add_bf16(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    tki_mpi_add(in, inout, *count, TK_BF16);
}

static void tki_mpi_add_f16(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    tki_mpi_add(in, inout, *count, TK_F16);
}
/* NOLINTEND(readability-non-const-parameter) */

static void tki_mpi_issue(tki_channel *channel, tk_exchange e, int count, MPI_Request *request) {
    const tki_mpi *mpi = (const tki_mpi *)channel->state;
    const bool narrow = tki_type_size(e.type) == 2;
    MPI_Datatype type = narrow ? MPI_UINT16_T : e.type == TK_F32 ? MPI_FLOAT : MPI_UINT32_T;
    MPI_Op sum = narrow ? mpi->job->sums[e.type == TK_F16] : MPI_SUM;
    const int64_t bytes = count * tki_type_size(e.type);
    const char *own = (const char *)e.to + (e.kind == TK_ALL_GATHER ? channel->rank * bytes : 0);
    const void *from = e.from == own ? MPI_IN_PLACE : e.from;
    if (e.kind == TK_BROADCAST && e.peer == channel->rank && e.from && e.to && e.from != e.to)
        memcpy(e.to, e.from, (size_t)bytes);
    switch (e.kind) {
    case TK_ALL_REDUCE: (void)TKI_MPI(channel, MPI_Iallreduce, from, e.to, count, type, sum, mpi->comm, request); break;
    case TK_REDUCE_SCATTER:
        (void)TKI_MPI(channel, MPI_Ireduce_scatter_block, e.from, e.to, count, type, sum, mpi->comm, request);
        break;
    case TK_ALL_GATHER:
        (void)TKI_MPI(channel, MPI_Iallgather, from, count, type, e.to, count, type, mpi->comm, request);
        break;
    case TK_BROADCAST: (void)TKI_MPI(channel, MPI_Ibcast, e.to, count, type, e.peer, mpi->comm, request); break;
    case TK_ALL_TO_ALL:
        (void)TKI_MPI(channel, MPI_Ialltoall, e.from, count, type, e.to, count, type, mpi->comm, request);
        break;
    case TK_SEND: (void)TKI_MPI(channel, MPI_Isend, e.from, count, type, e.peer, 0, mpi->comm, request); break;
    case TK_RECEIVE: (void)TKI_MPI(channel, MPI_Irecv, e.to, count, type, e.peer, 0, mpi->comm, request); break;
    }
}

/* MPI counts in an int, and its sums take scratch memory of the message's size, so an exchange of one row is cut. */
enum { TKI_MPI_MOST_ELEMENTS = 1 << 24 };

static void tki_mpi_start(tki_channel *channel, const tk_exchange *batch, int64_t count, int64_t ticket) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    tki_env *env = channel->device->env;
    for (int64_t i = 0; i < count; i++) {
        const tk_exchange whole = batch[i];
        const bool rows = whole.kind == TK_REDUCE_SCATTER || whole.kind == TK_ALL_GATHER || whole.kind == TK_ALL_TO_ALL;
        if (rows && whole.count > INT_MAX / channel->size)
            tki_fail(env, "MPI cannot exchange %d rows of %lld elements at once", channel->size,
                     (long long)whole.count);
        const int64_t most = rows ? whole.count : (int64_t)TKI_MPI_MOST_ELEMENTS, size = tki_type_size(whole.type);
        for (int64_t done = 0; done < whole.count; done += most) {
            mpi->requests = (tki_mpi_request *)tki_grow(env, mpi->requests, &mpi->capacity, mpi->count + 1,
                                                        sizeof(tki_mpi_request), "exchanges");
            if (env->failed) return;
            tk_exchange piece = whole;
            if (piece.from) piece.from = (const char *)whole.from + done * size;
            if (piece.to) piece.to = (char *)whole.to + done * size;
            mpi->requests[mpi->count].ticket = ticket;
            tki_mpi_issue(channel, piece, (int)tki_min(most, whole.count - done), &mpi->requests[mpi->count++].handle);
        }
    }
}

static void tki_mpi_wait(tki_channel *channel, int64_t ticket) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    int64_t ended = 0;
    while (ended < mpi->count && mpi->requests[ended].ticket <= ticket)
        tki_mpi_finish(channel, &mpi->requests[ended++].handle);
    mpi->count -= ended;
    if (ended) memmove(mpi->requests, mpi->requests + ended, (size_t)mpi->count * sizeof *mpi->requests);
}

static tki_mpi *tki_mpi_new(tki_channel *channel, tki_mpi_job *job) {
    tki_mpi *mpi = (tki_mpi *)tki_alloc(channel->device->env, 1, sizeof *mpi, "a group of ranks");
    if (!mpi) return NULL;
    mpi->job = job;
    mpi->comm = MPI_COMM_NULL;
    return (tki_mpi *)(channel->state = mpi);
}

static void tki_mpi_split(tki_channel *world, tki_channel *part, int color) {
    const tki_mpi *whole = (const tki_mpi *)world->state;
    tki_mpi *mpi = tki_mpi_new(part, whole->job);
    if (mpi && tki_mpi_barrier(world, whole->comm))
        (void)TKI_MPI(world, MPI_Comm_split, whole->comm, color, world->rank, &mpi->comm);
}

/* MPI cannot cancel a collective, so after this nothing calls MPI again, and its requests stay where they are. */
static void tki_mpi_abort(tki_channel *world) {
    const tki_mpi *mpi = (const tki_mpi *)world->state;
    if (!mpi || mpi->job->listening == MPI_REQUEST_NULL) return;
    MPI_Cancel(&mpi->job->listening);
    const char *message = world->device->env->message;
    const double deadline = tki_seconds() + 1;
    for (int rank = 0; rank < world->size && !mpi->job->told; rank++) {
        MPI_Request request;
        int sent = rank == world->rank;
        if (!sent && MPI_Isend(message, (int)strlen(message), MPI_CHAR, rank, 0, mpi->job->notices, &request)) return;
        while (!sent && MPI_Test(&request, &sent, MPI_STATUS_IGNORE) == MPI_SUCCESS && tki_seconds() < deadline)
            tki_pause(0);
    }
}

/* The barrier lets a rank that has finished learn of a failure, and keeps MPI_Finalize from waiting for ever.
 * On the communicator of the exchanges, it could match one that a rank which is still at work starts. */
static void tki_mpi_end_job(tki_channel *world, tki_mpi *mpi) {
    tki_mpi_job *job = mpi->job;
    if (!tki_mpi_barrier(world, job->notices)) return;
    MPI_Cancel(&job->listening);
    MPI_Wait(&job->listening, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2; i++) MPI_Op_free(&job->sums[i]);
    MPI_Comm_free(&job->notices);
    MPI_Comm_free(&mpi->comm);
    if (job->initialized_here) MPI_Finalize();
}

static void tki_mpi_close(tki_channel *channel) {
    tki_mpi *mpi = (tki_mpi *)channel->state;
    if (!mpi) return;
    if (mpi->job == &mpi->own_job) tki_mpi_end_job(channel, mpi);
    if (mpi->job != &mpi->own_job) (void)TKI_MPI(channel, MPI_Comm_free, &mpi->comm);
    channel->state = NULL;
    tki_free(channel->device->env, mpi->requests);
    tki_free(channel->device->env, mpi);
}

static bool tki_mpi_copy_comm(tki_channel *world, MPI_Comm from, MPI_Comm *to) {
    MPI_Request request;
    return TKI_MPI(world, MPI_Comm_idup, from, to, &request) && tki_mpi_finish(world, &request) &&
           TKI_MPI(world, MPI_Comm_set_errhandler, *to, MPI_ERRORS_RETURN);
}

void tki_mpi_open(tki_channel *world, const void *callers) {
    static const tki_transport table = {"MPI",         tki_mpi_split, tki_mpi_start, tki_mpi_wait, tki_mpi_poll,
                                        tki_mpi_abort, tki_mpi_close, NULL,          NULL};
    tki_mpi *mpi = tki_mpi_new(world, NULL);
    if (!mpi) return;
    world->transport = &table;
    tki_mpi_job *job = mpi->job = &mpi->own_job;
    job->listening = MPI_REQUEST_NULL, job->notices = MPI_COMM_NULL;
    int initialized = 0, finalized = 0, level;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    if (finalized)
        tki_fail(world->device->env, "MPI has been finalized; to open contexts in turn, call MPI_Init yourself first");
    if (!initialized)
        job->initialized_here = TKI_MPI(world, MPI_Init_thread, NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    if (!tki_mpi_copy_comm(world, callers ? *(const MPI_Comm *)callers : MPI_COMM_WORLD, &mpi->comm) ||
        !tki_mpi_copy_comm(world, mpi->comm, &job->notices))
        return;
    MPI_Comm_rank(mpi->comm, &world->rank);
    MPI_Comm_size(mpi->comm, &world->size);
    (void)TKI_MPI(world, MPI_Op_create, tki_mpi_add_bf16, 1, &job->sums[0]);
    (void)TKI_MPI(world, MPI_Op_create, tki_mpi_add_f16, 1, &job->sums[1]);
    (void)TKI_MPI(world, MPI_Irecv, job->notice, (int)sizeof job->notice - 1, MPI_CHAR, MPI_ANY_SOURCE, 0, job->notices,
                  &job->listening);
}
#endif /* TRAINKIT_MPI */
#ifndef TRAINKIT_NO_IO

/* ======== comm/folder ============================================================================================= */

/* Passing an id from rank 0 to the others through a folder that all can reach. */

/* Rank 0 gives the id, and the others receive it. `world` needs only its device, rank, size and timeout. */
TKI_API void tki_pass_through_folder(const tki_channel *world, const char *folder, tki_meeting_id *id);

#include <stdio.h>

/* Each rank asks with a nonce, and believes only an answer that repeats it, so no file of an earlier launch can pass
 * for one of this launch. It then removes both files, which tells rank 0 that it is done. */
typedef struct tki_letter {
    uint64_t nonce;
    tki_meeting_id id;
} tki_letter;

enum { TKI_FOLDER_PAUSE = 20 }; /* milliseconds */

static char *tki_letter_path(tki_env *env, const char *folder, int rank, const char *kind) {
    char name[80];
    snprintf(name, sizeof name, "trainkit-%016llx-%d.%s", (unsigned long long)tki_job_key(), rank, kind);
    return tki_join_path(env, folder, name);
}

/* All zero if the file is missing or is no letter. */
static tki_letter tki_read_letter(const tki_env *env, const char *path) {
    tki_letter letter = TKI_ZERO;
    tki_env quiet;
    tki_env_init(&quiet, env->allocator);
    tki_file file = TKI_ZERO;
    if (!path || !tki_file_open(&quiet, &file, path) || !tki_file_read(&quiet, &file, 0, &letter, sizeof letter))
        letter.nonce = 0;
    tki_file_close(&quiet, &file);
    return letter;
}

static void tki_folder_pause(const tki_channel *world, const char *folder, int awaited, double began) {
    if (tki_seconds() - began > world->timeout)
        tki_fail(world->device->env, "%s: timed out after %g s of waiting there for rank %d", folder, world->timeout,
                 awaited);
    tki_pause(TKI_FOLDER_PAUSE);
}

static void tki_ask_for_id(const tki_channel *world, const char *folder, tki_meeting_id *id) {
    tki_env *env = world->device->env;
    char *question = tki_letter_path(env, folder, world->rank, "question");
    char *answer = tki_letter_path(env, folder, world->rank, "answer");
    tki_letter asked = TKI_ZERO, heard = TKI_ZERO;
    asked.nonce = tki_nonce() | 1;
    const double began = tki_seconds();
    if (!env->failed) tki_write_file(env, question, &asked, sizeof asked);
    while (!env->failed && (heard = tki_read_letter(env, answer)).nonce != asked.nonce)
        tki_folder_pause(world, folder, 0, began);
    *id = heard.id;
    tki_remove_file(env, answer);
    tki_remove_file(env, question);
    tki_free(env, question);
    tki_free(env, answer);
}

/* Answers a rank's question if it is new, and returns whether the rank has taken an answer. */
static bool tki_answer_rank(tki_env *env, const char *folder, int rank, const tki_meeting_id *id, uint64_t *answered) {
    char *question = tki_letter_path(env, folder, rank, "question");
    char *answer = tki_letter_path(env, folder, rank, "answer");
    const tki_letter letter = {tki_read_letter(env, question).nonce, *id};
    if (!env->failed && letter.nonce && letter.nonce != *answered) {
        tki_write_file(env, answer, &letter, sizeof letter);
        *answered = letter.nonce;
    }
    const bool taken = !env->failed && *answered && tki_path_kind_of(question) == TKI_PATH_MISSING;
    tki_free(env, question);
    tki_free(env, answer);
    return taken;
}

static void tki_hand_out_id(const tki_channel *world, const char *folder, const tki_meeting_id *id) {
    tki_env *env = world->device->env;
    uint64_t *answered = (uint64_t *)tki_alloc(env, world->size, sizeof *answered, "meeting the other ranks");
    const double began = tki_seconds();
    for (int served = 1; served < world->size && !env->failed;) {
        for (int rank = served; rank < world->size; rank++)
            served += tki_answer_rank(env, folder, rank, id, &answered[rank]) && rank == served;
        if (served < world->size) tki_folder_pause(world, folder, served, began);
    }
    tki_free(env, answered);
}

void tki_pass_through_folder(const tki_channel *world, const char *folder, tki_meeting_id *id) {
    if (!tki_make_folders(world->device->env, folder)) return;
    if (world->rank == 0) tki_hand_out_id(world, folder, id);
    if (world->rank != 0) tki_ask_for_id(world, folder, id);
}
#endif /* TRAINKIT_NO_IO */

/* ======== comm/mesh =============================================================================================== */

/* The layout of ranks, and the groups that it makes. */

enum {
    TKI_GROUP_COPIES =
        TK_GROUP_PIPELINE + 1, /* replica x tensor: they hold the same slice of a parameter with no cut */
    TKI_GROUP_EXPERT_SHARD,    /* shard and replica among the ranks that have the same experts */
    TKI_GROUP_EXPERT_REPLICA,
    TKI_GROUPS
};

enum { TKI_MOST_STAGES = 64, TKI_MOST_VIRTUAL_STAGES = 1024 };

typedef struct tki_mesh {
    tki_pool *pool;
    tk_world world;
    tk_layout layout; /* with its defaults filled in; shard_degree is 1 at stage 0 */
    char placement[4];
    int *partition;
    tk_place places[TKI_GROUPS];
    tki_comm *comms[TKI_GROUPS]; /* groups of the same ranks share one */
    tki_comm own_comms[TKI_GROUPS];
    tki_comm side;  /* the host's connection, while a device's transport opens or to hear of failures */
    char *gathered; /* by tki_gather */
    int64_t gathered_capacity;
} tki_mesh;

/* Fills in the defaults of a layout's pipeline, and checks it. */
TKI_API bool tki_settle_pipeline(tki_env *env, tk_layout *layout);
/* Checks the layout against the world, whose channel is open, and makes the world's group. */
TKI_API void tki_mesh_arrange(tki_mesh *mesh, tk_layout layout);
/* Makes the other groups. The ranks have to agree on the layout first. */
TKI_API void tki_mesh_divide(tki_mesh *mesh);
/* Whether this is the first of the ranks that hold the same part of something. `split` has the bit 1 << group for each
 * group whose ranks hold different parts. */
TKI_API bool tki_is_first_copy(const tki_mesh *mesh, unsigned split);
TKI_API void tki_mesh_poll(tki_mesh *mesh);
/* Waits for every exchange. */
TKI_API void tki_mesh_drain(tki_mesh *mesh);
TKI_API void tki_mesh_close(tki_mesh *mesh);

#include <stdio.h>

typedef struct tki_coordinates {
    int tensor, middle, pipeline;
} tki_coordinates;

/* A group is the ranks that differ only in some coordinates. Of the middle one, that is its digit from `low` to `high`:
 * they agree on middle % low and on middle / high. */
typedef struct tki_extent {
    int tensor, low, high, pipeline; /* `tensor` and `pipeline` are the group's sizes along those */
} tki_extent;

static int tki_middle_size(const tki_mesh *mesh) {
    return mesh->world.size / mesh->layout.tensor / mesh->layout.pipeline;
}

static tki_coordinates tki_coordinates_of(const tki_mesh *mesh, int rank) {
    tki_coordinates at = TKI_ZERO;
    for (int i = 2; i >= 0; i--) {
        const char axis = mesh->placement[i];
        const int size = axis == 'T'   ? mesh->layout.tensor
                         : axis == 'P' ? mesh->layout.pipeline
                                       : tki_middle_size(mesh);
        *(axis == 'T' ? &at.tensor : axis == 'P' ? &at.pipeline : &at.middle) = rank % size;
        rank /= size;
    }
    return at;
}

static tki_extent tki_extent_of(const tki_mesh *mesh, int group) {
    const tk_layout *l = &mesh->layout;
    const int middle = tki_middle_size(mesh);
    int both = l->shard_degree; /* the least multiple of it and the expert degree */
    while (both % l->expert) both += l->shard_degree;
    const tki_extent extents[TKI_GROUPS] = {{l->tensor, 1, middle, l->pipeline},
                                            {l->tensor, 1, 1, 1},
                                            {1, 1, l->context, 1},
                                            {1, l->context, middle, 1},
                                            {1, 1, l->expert, 1},
                                            {1, 1, l->shard_degree, 1},
                                            {1, l->shard_degree, middle, 1},
                                            {1, 1, 1, l->pipeline},
                                            {l->tensor, l->shard_degree, middle, 1},
                                            {1, l->expert, both, 1},
                                            {1, both, middle, 1}};
    tki_extent extent = extents[group];
    if (extent.low == extent.high) extent.low = extent.high = 1;
    return extent;
}

static bool tki_are_together(tki_extent extent, tki_coordinates a, tki_coordinates b) {
    return a.tensor / extent.tensor == b.tensor / extent.tensor &&
           a.pipeline / extent.pipeline == b.pipeline / extent.pipeline &&
           a.middle % extent.low == b.middle % extent.low && a.middle / extent.high == b.middle / extent.high;
}

bool tki_is_first_copy(const tki_mesh *mesh, unsigned split) {
    const int middle = tki_middle_size(mesh);
    tki_coordinates at = tki_coordinates_of(mesh, mesh->world.rank);
    int below = 1, above = middle; /* the middle's digits below and above these are split */
    for (int group = 0; group < TKI_GROUPS; group++) {
        if (!(split >> group & 1)) continue;
        const tki_extent extent = tki_extent_of(mesh, group);
        at.tensor /= extent.tensor, at.pipeline /= extent.pipeline;
        if (extent.low == 1) below = (int)tki_max(below, extent.high);
        if (extent.high == middle) above = (int)tki_min(above, extent.low);
    }
    return !at.tensor && !at.pipeline && at.middle % above < below;
}

bool tki_settle_pipeline(tki_env *env, tk_layout *l) {
    l->pipeline += !l->pipeline;
    if (l->pipeline < 0 || l->virtual_stages < 0 || l->active_micro_batches < 0)
        return tki_fail(env, "a pipeline's degree, virtual stages and active micro-batches cannot be negative");
    if (l->pipeline > TKI_MOST_STAGES || l->virtual_stages > TKI_MOST_VIRTUAL_STAGES)
        return tki_fail(env, "a pipeline has at most %d stages of %d chunks, not %d of %d", TKI_MOST_STAGES,
                        TKI_MOST_VIRTUAL_STAGES, l->pipeline, l->virtual_stages);
    if (l->pipeline == 1) l->virtual_stages = 1, l->partition = NULL;
    l->virtual_stages += !l->virtual_stages;
    if (l->virtual_stages > 1 && l->active_micro_batches && l->active_micro_batches < 2 * l->pipeline)
        return tki_fail(env, "virtual stages keep up to %d micro-batches active on %d stages, and cannot do with %d",
                        2 * l->pipeline, l->pipeline, l->active_micro_batches);
    if (l->partition && l->balanced) return tki_fail(env, "a pipeline is either balanced or has a partition");
    for (int i = 0; l->partition && i < l->pipeline * l->virtual_stages; i++)
        if (l->partition[i] < (i > 0))
            return tki_fail(env, "chunk %d of the pipeline cannot have %d blocks; only the first may have none", i,
                            l->partition[i]);
    return true;
}

static bool tki_check_layout(tki_env *env, tk_layout l, int ranks) {
    if (l.tensor < 1 || l.context < 1 || l.expert < 1 || l.shard_degree < 0 || l.bucket_bytes < 0 ||
        l.offload_horizon < 0)
        return tki_fail(env, "a layout's degrees, its bucket size and its horizon cannot be negative");
    if (strlen(l.placement) != 3 || !strchr(l.placement, 'D') || !strchr(l.placement, 'P') || !strchr(l.placement, 'T'))
        return tki_fail(env, "the placement \"%s\" is not the letters D, P and T in some order", l.placement);
    if (l.zero_stage < 0 || l.zero_stage > 3) return tki_fail(env, "the ZeRO stage is 0 to 3, not %d", l.zero_stage);
    if (l.shard_degree > 1 && !l.zero_stage)
        return tki_fail(env, "a shard degree of %d needs a ZeRO stage from 1 to 3", l.shard_degree);
    if (ranks % tki_size_mul(tki_size_mul(l.tensor, l.pipeline), l.context))
        return tki_fail(env, "the degrees tensor %d x context %d x pipeline %d do not divide the number of ranks, %d",
                        l.tensor, l.context, l.pipeline, ranks);
    const int middle = ranks / l.tensor / l.pipeline;
    const bool bad_expert = middle % l.expert;
    if (bad_expert || (l.shard_degree && middle % l.shard_degree))
        return tki_fail(env,
                        "the %s degree, %d, does not divide the %d ranks that are left of %d after tensor %d x "
                        "pipeline %d",
                        bad_expert ? "expert" : "shard", bad_expert ? l.expert : l.shard_degree, middle, ranks,
                        l.tensor, l.pipeline);
    return true;
}

static void tki_make_group(tki_mesh *mesh, int group) {
    const tki_extent extent = tki_extent_of(mesh, group);
    const tki_coordinates own = tki_coordinates_of(mesh, mesh->world.rank);
    tk_place *place = &mesh->places[group];
    int first = mesh->world.rank;
    place->rank = 0, place->size = extent.tensor * (extent.high / extent.low) * extent.pipeline;
    for (int rank = mesh->world.rank - 1; rank >= 0; rank--)
        if (tki_are_together(extent, own, tki_coordinates_of(mesh, rank))) place->rank++, first = rank;
    for (int same = 0; same <= group && !mesh->comms[group]; same++) {
        const tki_extent other = tki_extent_of(mesh, same);
        if (memcmp(&other, &extent, sizeof extent) == 0) mesh->comms[group] = &mesh->own_comms[same];
    }
    if (group == TK_GROUP_WORLD || mesh->comms[group] != &mesh->own_comms[group]) return;
    tki_channel *world = &mesh->own_comms[TK_GROUP_WORLD].channel, *part = &mesh->own_comms[group].channel;
    *part = *world;
    part->state = NULL, part->rank = place->rank, part->size = place->size;
    if (part->size == 1) part->transport = NULL;
    if (part->transport) part->transport->split(world, part, first);
}

void tki_mesh_arrange(tki_mesh *mesh, tk_layout layout) {
    tki_env *env = mesh->pool->device->env;
    int *const degrees[] = {&layout.tensor, &layout.context, &layout.expert, &layout.offload_horizon};
    for (int i = 0; i < TKI_COUNT(degrees); i++) *degrees[i] += !*degrees[i];
    if (!layout.placement) layout.placement = "PDT";
    if (!layout.bucket_bytes) layout.bucket_bytes = 25 << 20;
    if (env->failed || !tki_settle_pipeline(env, &layout) || !tki_check_layout(env, layout, mesh->world.size)) return;
    const int64_t bytes = (int64_t)sizeof(int) * layout.pipeline * layout.virtual_stages;
    if (layout.partition && !(mesh->partition = (int *)tki_alloc_raw(env, bytes, "the pipeline"))) return;
    if (layout.partition) layout.partition = (const int *)memcpy(mesh->partition, layout.partition, (size_t)bytes);
    snprintf(mesh->placement, sizeof mesh->placement, "%s", layout.placement);
    mesh->layout = layout;
    mesh->layout.placement = mesh->placement;
    if (!layout.shard_degree) mesh->layout.shard_degree = layout.zero_stage ? tki_middle_size(mesh) : 1;
    if (mesh->layout.shard_degree == 1) mesh->layout.zero_stage = 0;
    if (layout.tensor == 1) mesh->layout.sequence_parallel = false;
    tki_make_group(mesh, TK_GROUP_WORLD);
}

void tki_mesh_divide(tki_mesh *mesh) {
    for (int group = 1; group < TKI_GROUPS && !mesh->pool->device->env->failed; group++) tki_make_group(mesh, group);
}

void tki_mesh_poll(tki_mesh *mesh) {
    tki_channel *const channels[] = {&mesh->own_comms[TK_GROUP_WORLD].channel, &mesh->side.channel};
    for (int i = 0; i < TKI_COUNT(channels); i++)
        if (channels[i]->transport && channels[i]->transport->poll && !channels[i]->device->env->failed)
            channels[i]->transport->poll(channels[i]);
}

void tki_mesh_drain(tki_mesh *mesh) {
    for (int group = 0; group < TKI_GROUPS; group++) tki_drain(mesh->comms[group]);
}

void tki_mesh_close(tki_mesh *mesh) {
    tki_env *env = mesh->pool->device->env;
    for (int group = TKI_GROUPS - 1; group >= 0; group--) tki_comm_close(&mesh->own_comms[group]);
    tki_comm_close(&mesh->side);
    env->on_failure = NULL;
    tki_free(env, mesh->gathered);
    tki_free(env, mesh->partition);
}

/* ======== comm/host =============================================================================================== */

/* Exchanging numbers that are in host memory. They pass through the pool, so any transport can carry them. */

/* Every rank's `bytes`, a multiple of 4, in order and until the next call; NULL on failure. Imaginary ranks have the
 * same as this one. */
TKI_API const void *tki_gather(tki_mesh *mesh, tk_group group, const void *own, int64_t bytes);
/* Sets an error that names `what` unless every rank has this key. */
TKI_API void tki_agree(tki_mesh *mesh, uint64_t key, const char *what);
/* Gives every rank all the floats that one of them has, where the others have zero bits. */
TKI_API void tki_unite(tki_mesh *mesh, float *values, int64_t count);

enum { TKI_UNITED_AT_ONCE = 1 << 18 };

const void *tki_gather(tki_mesh *mesh, tk_group group, const void *own, int64_t bytes) {
    tki_device *device = mesh->pool->device;
    const tk_place place = mesh->places[group];
    if (device->env->failed || place.size == 1) return device->env->failed ? NULL : own;
    const int64_t all = tki_size_mul(bytes, place.size);
    mesh->gathered =
        (char *)tki_grow(device->env, mesh->gathered, &mesh->gathered_capacity, all, 1, "the ranks' numbers");
    tki_span *span = tki_pool_take(mesh->pool, all, TK_MEMORY_ACTIVATIONS);
    if (!span) return NULL;
    char *row = span->data + place.rank * bytes;
    tki_upload(device, row, own, bytes);
    tki_exchange_now(mesh->comms[group], tki_exchange_of(TK_ALL_GATHER, row, span->data, bytes / 4, TK_I32));
    tki_download(device, mesh->gathered, span->data, all);
    tki_pool_give(mesh->pool, span);
    for (int rank = 0; !mesh->comms[group]->channel.transport && rank < place.size; rank++)
        memcpy(mesh->gathered + rank * bytes, own, (size_t)bytes);
    tki_mesh_poll(mesh);
    return device->env->failed ? NULL : mesh->gathered;
}

void tki_agree(tki_mesh *mesh, uint64_t key, const char *what) {
    const uint64_t *keys = (const uint64_t *)tki_gather(mesh, TK_GROUP_WORLD, &key, sizeof key);
    for (int rank = 1; keys && rank < mesh->world.size; rank++)
        if (keys[rank] != keys[0]) tki_fail(mesh->pool->device->env, "ranks 0 and %d differ in %s", rank, what);
}

void tki_unite(tki_mesh *mesh, float *values, int64_t count) {
    tki_span *span = tki_pool_take(mesh->pool, tki_min(count, TKI_UNITED_AT_ONCE) * 4, TK_MEMORY_ACTIVATIONS);
    for (int64_t done = 0; span && done < count; done += TKI_UNITED_AT_ONCE) {
        const int64_t piece = tki_min(count - done, TKI_UNITED_AT_ONCE);
        tki_upload(mesh->pool->device, span->data, values + done, piece * 4);
        tki_exchange_now(mesh->comms[TK_GROUP_WORLD],
                         tki_exchange_of(TK_ALL_REDUCE, span->data, span->data, piece, TK_I32));
        tki_download(mesh->pool->device, values + done, span->data, piece * 4);
    }
    tki_pool_give(mesh->pool, span);
}

/* ======== comm/connect ============================================================================================ */

/* Finding the other ranks. */

/* Before the device opens: sets the world, and opens the host's connection if there is one. From here on, an error
 * ends every rank. */
TKI_API void tki_mesh_meet(tki_mesh *mesh, tki_pool *pool, tk_ranks ranks, tki_team *team);
/* After it: opens the world's channel, on the device's own transport if it can. */
TKI_API void tki_mesh_connect(tki_mesh *mesh, tk_ranks ranks, const tki_team *team);

enum { TKI_MOST_RANKS = 1 << 20 };

static void tki_mesh_abort(void *listener) {
    tki_mesh *mesh = (tki_mesh *)listener;
    tki_channel *const channels[] = {&mesh->side.channel, &mesh->own_comms[TK_GROUP_WORLD].channel};
    for (int i = 0; i < TKI_COUNT(channels); i++)
        if (channels[i]->transport) channels[i]->transport->abort(channels[i]);
}

static void tki_meet_by_mpi(tki_mesh *mesh, tk_ranks ranks) {
    tki_channel *side = &mesh->side.channel;
#ifdef TRAINKIT_MPI
    tki_mpi_open(side, ranks.mpi_comm_address);
    if (!ranks.mpi_comm_address && side->size != mesh->world.size)
        tki_fail(side->device->env, "%s started %d ranks, but MPI finds %d: is this the MPI that it belongs to?",
                 mesh->world.launcher, mesh->world.size, side->size);
    mesh->world.rank = side->rank, mesh->world.size = side->size;
#else
    if (ranks.mpi_comm_address)
        tki_fail(side->device->env, "an MPI_Comm was given, but trainkit was built without TRAINKIT_MPI");
#endif
}

void tki_mesh_meet(tki_mesh *mesh, tki_pool *pool, tk_ranks ranks, tki_team *team) {
    tki_device *device = (mesh->pool = pool)->device;
    tki_env *env = device->env;
    const tk_world given = {ranks.rank, ranks.count, team ? ranks.rank : 0, team ? ranks.count : 1, "", ""};
    const tk_world world = mesh->world = ranks.count ? given : tk_launched();
    const tki_channel channel = {NULL, device, NULL, world.rank, world.size, ranks.timeout == 0 ? 600 : ranks.timeout,
                                 NULL};
    mesh->side.channel = mesh->own_comms[TK_GROUP_WORLD].channel = channel;
    if (world.size > TKI_MOST_RANKS || world.rank < 0 || world.rank >= world.size)
        tki_fail(env, "there is no rank %d of %d: a world has 1 to %d ranks, numbered from 0", world.rank, world.size,
                 TKI_MOST_RANKS);
    if (!tki_is_within(ranks.timeout, 0, 1e9)) tki_fail(env, "the timeout is 0 to 1e9 seconds, not %g", ranks.timeout);
    if (!!ranks.count + !!ranks.mpi_comm_address + !!ranks.nccl_comm > 1)
        tki_fail(env, "give only one of a count of ranks, an MPI_Comm and an ncclComm_t");
    if (env->failed) return;
    if (team) {
        tki_team_join(team, &mesh->side.channel);
    } else if (ranks.mpi_comm_address || (!ranks.count && !ranks.nccl_comm && world.size > 1 &&
                                          tki_launched_for_mpi() && device->backend != tk_shapes_only())) {
        tki_meet_by_mpi(mesh, ranks);
    }
    env->on_failure = tki_mesh_abort, env->listener = mesh;
}

/* Returns whether every rank now has rank 0's id. */
static bool tki_pass_id(tki_mesh *mesh, const char *folder, tki_meeting_id *id) {
    tki_channel *side = &mesh->side.channel;
    tki_env *env = side->device->env;
    const tk_exchange broadcast = tki_exchange_of(TK_BROADCAST, id, id, TKI_COUNT(id->words), TK_I32);
    if (env->failed) return false;
    if (side->transport) {
        side->transport->start(side, &broadcast, 1, 1);
        if (!env->failed) side->transport->wait(side, 1);
        return !env->failed;
    }
#ifndef TRAINKIT_NO_IO
    if (folder && *folder) {
        tki_pass_through_folder(side, folder, id);
        return !env->failed;
    }
#endif
    (void)folder;
    return tki_fail(env, "%d ranks need a way to start %s: a folder that they share, or mpirun with TRAINKIT_MPI",
                    side->size, side->device->backend->transport->name);
}

static void tki_connect_devices(tki_mesh *mesh, tk_ranks ranks) {
    tki_channel *world = &mesh->own_comms[TK_GROUP_WORLD].channel;
    const tki_transport *transport = world->device->backend->transport;
    tki_meeting_id id = TKI_ZERO;
    if (!ranks.nccl_comm && world->rank == 0) transport->identify(world->device, &id);
    if (!ranks.nccl_comm && !tki_pass_id(mesh, ranks.folder, &id)) return;
    world->transport = transport, world->alarm = mesh->side.channel.alarm;
    transport->open(world, &id, ranks.nccl_comm);
    mesh->world.rank = world->rank, mesh->world.size = world->size;
}

void tki_mesh_connect(tki_mesh *mesh, tk_ranks ranks, const tki_team *team) {
    tki_channel *world = &mesh->own_comms[TK_GROUP_WORLD].channel, *side = &mesh->side.channel;
    const tk_backend *backend = world->device->backend;
    tki_env *env = world->device->env;
    if (ranks.nccl_comm && !backend->transport)
        tki_fail(env, "an ncclComm_t was given, but the backend is not CUDA built with TRAINKIT_NCCL");
    if (env->failed) return;
    world->rank = side->rank, world->size = side->size;
    const bool crowded = team && backend->transport && world->size > backend->devices(world->device);
    /* NCCL refuses two ranks on one GPU. */
    if (backend->transport && (ranks.nccl_comm || (world->size > 1 && !crowded))) {
        tki_connect_devices(mesh, ranks);
    } else if (side->transport) {
        *world = *side;
        side->transport = NULL;
    } else if (world->size > 1 && backend != tk_shapes_only()) {
        tki_fail(env, "%s started %d ranks, but they have no way to meet: %s",
                 *mesh->world.launcher ? mesh->world.launcher : "the program", world->size,
                 backend->devices ? "build with TRAINKIT_NCCL, or with TRAINKIT_MPI and use mpirun"
                                  : "on CPUs, build with TRAINKIT_MPI and use mpirun, or srun with --mpi=pmix");
    }
    if (world->transport) mesh->world.transport = world->transport->name;
}

/* ======== context/context ========================================================================================= */

/* Contexts: one rank's error, seed, device and objects. */

/* The first member of each object that tk_close has to free. */
typedef struct tki_object {
    tk_context *tk;
    void (*destroy)(struct tki_object *object); /* frees what the object holds; the rest of it may still be zero */
    struct tki_object *older;
} tki_object;

struct tk_context {
    tki_env env;
    uint64_t seed;
    tk_type precision;
    int threads;        /* for work on the host: as asked for, or this rank's share of the cores */
    tki_device *device; /* where ops run: own_device, except while a model's parameters are being found */
    tki_pool *pool;     /* likewise */
    tki_device own_device;
    tki_pool own_pool, host_pool;
    tki_mesh mesh;
    struct tki_graph *graph; /* made by the first tensor */
    tki_object *newest;
};

/* tk_open for one of the threads of a team, or with none. */
TKI_API tk_context *tki_open(tk_context_desc desc, tki_team *team);

/* A zeroed object of `bytes`, or NULL. tk_close destroys objects newest first. */
TKI_API void *tki_object_new(tk_context *tk, int64_t bytes, void (*destroy)(tki_object *object), const char *what);
TKI_API void tki_object_free(tki_object *object);

/* Ranks that meet through a communicator of the caller's have been given their devices too. */
static tki_device_options tki_options_for(const tk_context *tk, tk_context_desc desc, bool in_team) {
    const tk_world world = tk->mesh.world;
    const int cores = in_team ? tki_usable_cores(1) / world.local_size : tki_usable_cores(world.local_size);
    tki_device_options options = {desc.threads, (int)tki_max(cores, 1), desc.isa, desc.device, desc.stream, desc.tf32};
    const int devices = tk->device->backend->devices ? tk->device->backend->devices(tk->device) : 0;
    if (desc.device >= 0 && desc.device < devices && !desc.ranks.mpi_comm_address && !desc.ranks.nccl_comm &&
        !desc.stream)
        options.ordinal = (desc.device + world.local_rank % devices) % devices;
    return options;
}

static void tki_agree_on_options(tk_context *tk) {
    const tk_layout *layout = &tk->mesh.layout;
    const int64_t numbers[] = {layout->tensor,
                               layout->context,
                               layout->expert,
                               layout->pipeline,
                               layout->sequence_parallel,
                               layout->zero_stage,
                               layout->shard_degree,
                               layout->bucket_bytes,
                               layout->virtual_stages,
                               layout->active_micro_batches,
                               layout->balanced,
                               layout->context_gathers,
                               layout->shuffle_tokens,
                               layout->offload_weights};
    uint64_t key = tki_key_named(0, layout->placement);
    for (int i = 0; layout->partition && i < layout->pipeline * layout->virtual_stages; i++)
        key = tki_key_at(key, (uint64_t)layout->partition[i]);
    for (int i = 0; i < TKI_COUNT(numbers); i++) key = tki_key_at(key, (uint64_t)numbers[i]);
    tki_agree(&tk->mesh, tki_key_at(tki_key_at(key, tk->seed), tk->precision), "the seed, the precision or the layout");
}

tk_context *tk_open(tk_context_desc desc) { return tki_open(desc, NULL); }

tk_context *tki_open(tk_context_desc desc, tki_team *team) {
    tki_env env;
    tki_env_init(&env, desc.allocator);
    tk_context *tk = (tk_context *)tki_alloc(&env, 1, sizeof *tk, "the context");
    if (!tk) return NULL;
    tk->env = env;
    tk->seed = desc.seed;
    tk->precision = desc.precision;
    tk->device = &tk->own_device;
    tk->device->backend =
        desc.backend && desc.backend->version == TKI_BACKEND_VERSION ? desc.backend : tki_cpu_backend();
    if (desc.backend && desc.backend != tk->device->backend)
        tki_fail(&tk->env, "tk_open: the backend was built with another version of trainkit.h");
    tk->device->env = &tk->env;
    tk->pool = &tk->own_pool;
    tk->pool->device = tk->host_pool.device = tk->device;
    tk->host_pool.mover = tk->device->backend->mover;
    if (!desc.allocator.allocate != !desc.allocator.release)
        tki_fail(&tk->env, "tk_open: an allocator needs both its allocate and its release function");
    if (!tki_is_real_type(desc.precision)) tki_fail(&tk->env, "tk_open: precision must be TK_F32, TK_BF16 or TK_F16");
    tki_mesh_meet(&tk->mesh, tk->pool, desc.ranks, team);
    if (tk_ok(tk)) {
        const tki_device_options options = tki_options_for(tk, desc, team);
        tk->threads = options.threads > 0 ? options.threads : options.cores;
        tk->device->backend->open(tk->device, options);
    }
    tki_mesh_connect(&tk->mesh, desc.ranks, team);
    tki_mesh_arrange(&tk->mesh, desc.layout);
    if (tk_ok(tk)) tki_agree_on_options(tk);
    tki_mesh_divide(&tk->mesh);
    tk->device->broken = !tk_ok(tk);
    return tk;
}

int tk_close(tk_context *tk) {
    if (!tk) return 1;
    tki_mesh_drain(&tk->mesh);
    while (tk->newest) tki_object_free(tk->newest);
    tki_mesh_close(&tk->mesh);
    tki_pool_close(&tk->host_pool);
    tki_pool_close(tk->pool);
    tk->device->backend->close(tk->device);
    tki_env env = tk->env;
    tki_free(&env, tk);
    return env.failed;
}

bool tk_ok(const tk_context *tk) { return tk && !tk->env.failed; }

const char *tk_error(const tk_context *tk) {
    return !tk ? "out of memory: could not allocate the context" : tk->env.failed ? tk->env.message : "";
}

void tk_fail(tk_context *tk, const char *message) {
    if (tk) tki_fail(&tk->env, "%s", message ? message : "failed");
}

bool tk_clear_error(tk_context *tk) {
    if (tk && !tk->own_device.broken && !*tk->mesh.world.transport) tk->env.failed = false;
    return tk_ok(tk);
}

const char *tk_device_name(const tk_context *tk) { return tk ? tk->own_device.description : ""; }

void *tk_stream_of(const tk_context *tk) { return tk ? tk->own_device.stream : NULL; }

void tk_wait(tk_context *tk) {
    if (tk_ok(tk)) tk->device->backend->lap(tk->device);
}

tk_memory tk_memory_of(const tk_context *tk, tk_memory_kind kind) {
    const tk_memory none = TKI_ZERO;
    if (tk && kind == TK_MEMORY_HOST) return tk->host_pool.accounts[TK_MEMORY_TOTAL];
    return tk && (unsigned)kind <= TK_MEMORY_TOTAL ? tk->own_pool.accounts[kind] : none;
}

tk_work tk_work_of(const tk_context *tk) {
    tk_work work = TKI_ZERO;
    if (tk) work.flops = tk->own_device.flops;
    for (int group = 0; tk && group < TKI_GROUPS; group++)
        for (int kind = 0; kind <= TK_SEND; kind++) work.bytes[kind] += tk->mesh.own_comms[group].sent[kind];
    return work;
}

int64_t tk_memory_available(tk_context *tk) { return tk_ok(tk) ? tk->device->backend->available(tk->device) : 0; }

void *tki_object_new(tk_context *tk, int64_t bytes, void (*destroy)(tki_object *object), const char *what) {
    tki_object *object = tk ? (tki_object *)tki_alloc(&tk->env, 1, bytes, what) : NULL;
    if (!object) return NULL;
    object->tk = tk;
    object->destroy = destroy;
    object->older = tk->newest;
    tk->newest = object;
    return object;
}

void tki_object_free(tki_object *object) {
    if (!object) return;
    tki_object **link = &object->tk->newest;
    while (*link != object) link = &(*link)->older;
    *link = object->older;
    object->destroy(object);
    tki_free(&object->tk->env, object);
}

/* ======== context/ranks =========================================================================================== */

/* Working with several ranks. */

/* NULL after an error, and while ops run on shapes alone: to find a model's parameters, or in another stage's blocks.
 */
static inline tki_comm *tki_comm_of(tk_context *tk, int group) {
    return tk && tk_ok(tk) && tk->device == &tk->own_device ? tk->mesh.comms[group] : NULL;
}

/* tki_gather, or NULL when that is. */
static inline const void *tki_gather_over(tk_context *tk, tk_group group, const void *own, int64_t bytes) {
    return tki_comm_of(tk, group) ? tki_gather(&tk->mesh, group, own, bytes) : NULL;
}

enum { TKI_MOST_TEAM = 1024 };

typedef struct tki_rank {
    tki_thread thread;
    tk_context_desc desc;
    tki_team *team;
    void (*run)(tk_context *tk, void *user);
    void *user;
    const char *problem; /* that the rank starts with */
    int status;
} tki_rank;

static void *tki_rank_main(void *argument) {
    tki_rank *self = (tki_rank *)argument;
    tk_context *tk = tki_open(self->desc, self->team);
    if (self->problem) tk_fail(tk, self->problem);
    if (self->team && !tk_ok(tk)) tki_team_abort(self->team, self->desc.ranks.rank, tk_error(tk));
    self->run(tk, self->user);
    self->status = tk_close(tk);
    return NULL;
}

int tk_run_ranks(tk_context_desc desc, void (*run)(tk_context *tk, void *user), void *user) {
    if (!run) return 1;
    const int count = desc.ranks.count;
    tki_rank first = {TKI_ZERO, desc, NULL, run, user, NULL, 0}, *others = NULL;
    tki_env env;
    tki_env_init(&env, desc.allocator);
    if (count > TKI_MOST_TEAM) tki_fail(&env, "a process runs at most %d ranks, not %d", TKI_MOST_TEAM, count);
    if (count > 1) {
        first.desc.ranks.rank = 0;
        others = (tki_rank *)tki_alloc(&env, count - 1, sizeof *others, "the ranks' threads");
        first.team = tki_team_new(&env, count);
    }
    for (int i = 0; first.team && i < count - 1; i++) {
        others[i] = first;
        others[i].desc.ranks.rank = i + 1;
        tki_thread_start(&env, &others[i].thread, tki_rank_main, &others[i], "a rank");
    }
    if (env.failed && first.team) tki_team_abort(first.team, 0, env.message);
    if (env.failed && !first.team) { /* a context of one rank carries the error to `run` */
        memset(&first.desc.layout, 0, sizeof first.desc.layout);
        first.desc.ranks.count = 1, first.desc.ranks.rank = 0, first.problem = env.message;
    }
    tki_rank_main(&first);
    for (int i = 0; first.team && i < count - 1; i++) {
        tki_thread_join(&others[i].thread);
        first.status |= others[i].status;
    }
    tki_team_free(&env, first.team);
    tki_free(&env, others);
    return first.status;
}

tk_world tk_world_of(const tk_context *tk) {
    const tk_world alone = {0, 1, 0, 1, "", ""};
    return tk ? tk->mesh.world : alone;
}

tk_place tk_place_in(const tk_context *tk, tk_group group) {
    const tk_place alone = {0, 1};
    return tk && (unsigned)group <= TK_GROUP_PIPELINE && tk->mesh.places[group].size ? tk->mesh.places[group] : alone;
}

tk_range tk_share_of(const tk_context *tk, int64_t samples) {
    const tk_place place = tk_place_in(tk, TK_GROUP_DATA);
    const int64_t each = tki_max(samples, 0) / place.size, more = tki_max(samples, 0) % place.size;
    const tk_range share = {place.rank * each + tki_min(place.rank, more), each + (place.rank < more)};
    return share;
}

static tki_comm *tki_callers_comm(tk_context *tk, const char *call, tk_group group, const void *items, int64_t count) {
    if (tk && (unsigned)group > TK_GROUP_PIPELINE) tki_fail(&tk->env, "%s: no group is numbered %d", call, group);
    if (tk && (count < 0 || (count && !items)))
        tki_fail(&tk->env, "%s: there is no array of %lld items", call, (long long)count);
    return tki_comm_of(tk, (int)group);
}

static bool tki_check_exchange(tki_env *env, const tki_channel *channel, tk_exchange e) {
    if ((unsigned)e.kind > TK_RECEIVE || (unsigned)e.type > TK_I32 || e.count < 0)
        return tki_fail(env, "tk_exchange_start: there is no exchange of kind %d, type %d and count %lld", e.kind,
                        e.type, (long long)e.count);
    const bool paired = e.kind == TK_SEND || e.kind == TK_RECEIVE;
    if ((paired || e.kind == TK_BROADCAST) &&
        (e.peer < 0 || e.peer >= channel->size || (paired && e.peer == channel->rank)))
        return tki_fail(env, "tk_exchange_start: rank %d of %d cannot have the peer %d", channel->rank, channel->size,
                        e.peer);
    const int64_t read = tki_bytes_read(channel, &e), written = tki_bytes_written(channel, &e);
    if ((read && !e.from) || (written && !e.to) || read + written >= TKI_TOO_LARGE)
        return tki_fail(env, "tk_exchange_start: there is no buffer of %lld elements", (long long)e.count);
    const uintptr_t from = (uintptr_t)e.from, to = (uintptr_t)e.to;
    const bool in_place = e.kind == TK_ALL_GATHER ? from == to + (uintptr_t)(channel->rank * read)
                                                  : from == to && (e.kind == TK_ALL_REDUCE || e.kind == TK_BROADCAST);
    if (read && written && !in_place && from < to + (uintptr_t)written && to < from + (uintptr_t)read)
        return tki_fail(env, "tk_exchange_start: the buffers overlap");
    return true;
}

tk_ticket tk_exchange_start(tk_context *tk, tk_group group, const tk_exchange *exchanges, int64_t count) {
    tki_comm *comm = tki_callers_comm(tk, "tk_exchange_start", group, exchanges, count);
    tk_ticket ticket = {group, 0};
    for (int64_t i = 0; comm && i < count && tki_check_exchange(&tk->env, &comm->channel, exchanges[i]); i++)
        ticket.number = tki_max(ticket.number, tki_post(comm, exchanges[i]));
    tki_flush(comm);
    return ticket;
}

void tk_exchange_wait(tk_context *tk, tk_ticket ticket) {
    tki_comm *comm = tki_callers_comm(tk, "tk_exchange_wait", ticket.group, NULL, 0);
    if (comm && ticket.number > comm->started) tki_fail(&tk->env, "tk_exchange_wait: no exchange has that ticket");
    tki_await(comm, ticket.number);
}

static void tki_reduce_numbers(tk_context *tk, tk_group group, double *values, int64_t count, bool largest) {
    if (!tki_callers_comm(tk, largest ? "tk_largest" : "tk_sum", group, values, count) || !count) return;
    const double *all = (const double *)tki_gather(&tk->mesh, group, values, tki_size_mul(count, sizeof *values));
    for (int64_t i = 0; all && i < count; i++) {
        double result = all[i];
        for (int rank = 1; rank < tk->mesh.places[group].size; rank++)
            result = largest ? fmax(result, all[rank * count + i]) : result + all[rank * count + i];
        values[i] = result;
    }
}

void tk_sum(tk_context *tk, tk_group group, double *values, int64_t count) {
    tki_reduce_numbers(tk, group, values, count, false);
}
void tk_largest(tk_context *tk, tk_group group, double *values, int64_t count) {
    tki_reduce_numbers(tk, group, values, count, true);
}

/* ======== tensor/tensor =========================================================================================== */

/* Tensors: their handles, their memory and the scopes that free them. */

enum { TKI_MAX_NAME = 256, TKI_STAGING = 4096 /* elements that pass through the stack at a time */ };

enum { TKI_MOST_PIECES = 3, TKI_TOKENS = -1 };

/* How the tensor group divides a tensor. The axis is some pieces end to end, such as q, k and v, and each rank holds
 * its share of each. Shares past a piece's end are padding, whose gradient is 0. */
typedef struct tki_cut {
    int ranks, rank; /* 0 ranks: no cut, and every rank has it all */
    int axis;        /* TKI_TOKENS is all axes but the last, as one */
    tk_shape whole;
    int64_t pieces[TKI_MOST_PIECES], shares[TKI_MOST_PIECES];
} tki_cut;

struct tki_value;

/* How a parameter's value gets at memory that is there only while it is needed. */
typedef struct tki_loan {
    void (*data)(tk_context *tk, struct tki_value *x);     /* optional: gives it its data again, if that has gone */
    void (*gradient)(tk_context *tk, struct tki_value *x); /* before each write: points its gradient at the place */
    const struct tki_scaling *scalings;                    /* if it is trained in FP8 */
} tki_loan;

/* What a handle refers to. A tape may need the record, to reach the gradient, for longer than it needs the data. */
typedef struct tki_value {
    tk_shape shape; /* of this rank's part */
    tki_cut cut;
    tk_type type;
    void *data;
    int64_t run, stride;    /* a view's elements lie in runs of `run`, `stride` apart; both are 0 if it is dense */
    int64_t padded_rows;    /* of a vocabulary's table, whose data and gradient go on with rows of zeros */
    tki_span *span;         /* the memory that it owns, */
    struct tki_value *base; /* or the value whose memory it shares, */
    tki_loan *loan;         /* or, for a parameter, its owner */
    int64_t links, holds;   /* users of the record, and those among them that use the data */
    int64_t shift;          /* bytes from its base's data to its own */
    tki_span *away;         /* its copy in host memory, if it has been offloaded */
    int64_t accounted;      /* holds, while a parcel is packed */
    int chunk;              /* the graph's, when it was made */

    bool needs_gradient;
    bool leaf;                     /* its gradient outlives the backward pass */
    bool muted;                    /* another rank adds the same gradient to this parameter, so this one adds none */
    bool terminal;                 /* a loss: its gradient has been formed already */
    struct tki_value *gradient;    /* NULL until something flows back */
    struct tki_value *whole;       /* for a part of a split: the record in whose data its gradient is to lie, */
    int64_t offset;                /* from this column on */
    uint64_t group;                /* the run of recomputed blocks that can make its data again */
    int32_t lowest_id, highest_id; /* of the ids other than TK_IGNORE */
    bool has_ignored;
} tki_value;

typedef enum tki_event {
    TKI_SAW_OUTPUT,          /* a named op or block returned this value */
    TKI_SAW_OUTPUT_GRADIENT, /* and this is its whole gradient */
    TKI_SAW_INPUT_GRADIENT   /* the op's backward pass wrote to this gradient */
} tki_event;

/* The keys and values of the positions that generation has been through. */
typedef struct tki_cache {
    int64_t past, room; /* positions */
    tki_value **layers; /* [2, room, kv_heads x head_size] for each call of attention; holds */
    int64_t count, capacity;
    int64_t calls; /* in this pass */
} tki_cache;

enum { TKI_MOST_LOSS_TERMS = 8 };

/* What ops know of the model that is running. */
typedef struct tki_frame {
    struct tk_model *model;
    void (*observe)(struct tki_frame *frame, tki_event event, const char *name, tki_value *value); /* optional */
    tk_recompute recompute;
    int64_t scene;                          /* outermost blocks entered and left in this pass: odd inside one */
    struct tki_node *last_recomputed;       /* in this pass */
    struct tki_stages *stages;              /* optional */
    int64_t first_block;                    /* of the pipeline's chunk */
    void (*enter)(struct tki_frame *frame); /* optional: called in front of each outermost block */
    tki_cache *cache;                       /* optional */
    bool uncachable;                        /* a position's result may depend on more than the cache keeps */
    tki_names terms;                        /* of the auxiliary losses, */
    tki_totals *term_totals;                /* and their sums on the device */
} tki_frame;

/* The state that a block changes on entry and restores on exit. */
typedef struct tki_scope {
    int64_t first_slot; /* handles below it belong to enclosing blocks */
    int depth;
    size_t path_length;
    tki_frame *frame;
    struct tk_tape *tape; /* there is one exactly while training */
    tki_value *targets;   /* of the model's pass, if it has any */
    bool forgetful;       /* in the first run of a recomputed block: nothing is recorded */
    bool replaying;       /* in its second run: nothing is observed */
} tki_scope;

typedef struct tki_slot {
    uint64_t id;
    tki_value *value;
} tki_slot;

/* A context's tensors. Handles form a stack, so leaving a block or an op is unwinding it to a mark. */
typedef struct tki_graph {
    tki_object object;
    tki_slot *slots;
    int64_t slot_count, slot_capacity;
    uint64_t serial;
    tki_scope scope;
    char path[TKI_MAX_NAME]; /* "block.3.", of scope.path_length */
    tki_names names;         /* of every op so far */
    tki_recycler records;
    int64_t forgotten; /* nodes that forgetful runs have left out */
    uint64_t groups;   /* of recomputed blocks, so far */
    int64_t tapes, live_tapes;
    bool retreating; /* the block that runs next is the one before this one */

    int chunk;                /* of the pipeline, from 1; 0 outside a pass that has any */
    bool elsewhere;           /* another stage computes it, so values have no memory and nothing is recorded */
    bool divided, padded;     /* the context group divides the positions; and it has added some to do so */
    struct tki_node *leaving; /* the end of the parcel that is on its way to the host */
} tki_graph;

/* NULL once an error is set. */
TKI_API tki_graph *tki_graph_of(tk_context *tk);

/* The positions in front of the first one of this pass. */
static inline int64_t tki_past(const tk_context *tk) {
    const tki_frame *frame = tk->graph->scope.frame;
    return frame && frame->cache ? frame->cache->past : 0;
}

/* Where this rank's positions lie, if it has that many of each sample. */
TKI_API tki_spread tki_spread_of(const tk_context *tk, int64_t positions);

static inline void tki_forbid_cache(const tk_context *tk) {
    if (tk && tk->graph && tk->graph->scope.frame) tk->graph->scope.frame->uncachable = true;
}

/* For a call through which a model could mix its positions, or tell them apart, unseen. */
TKI_API void tki_expose_positions(tk_context *tk, const char *call);

/* The name under the current block, or `name` itself after a leading slash. It lives as long as the context.
 * Returns "" on failure. */
TKI_API const char *tki_full_name(tk_context *tk, const char *name);

TKI_API int64_t tki_elements(tk_shape shape); /* stops at TKI_TOO_LARGE */
TKI_API bool tki_same_shape(tk_shape a, tk_shape b);
TKI_API bool tki_check_shape(tk_context *tk, const char *op, tk_shape shape);
TKI_API tk_shape tki_shape_2d(int64_t rows, int64_t columns);

typedef struct tki_shape_text {
    char text[TK_MAX_RANK * 24];
} tki_shape_text;
TKI_API tki_shape_text tki_describe(tk_shape shape); /* "[2, 64, 128]" */

static inline tk_shape tki_whole_shape(const tki_value *x) { return x->cut.ranks ? x->cut.whole : x->shape; }
static inline int64_t tki_columns(const tki_value *x) { return x->shape.size[x->shape.rank - 1]; }
static inline int64_t tki_rows(const tki_value *x) { return tki_elements(x->shape) / tki_columns(x); }

/* The value as rows of `columns`, which must be its run if it is a view. No value gives an absent view. */
TKI_API tki_view tki_view_by(const tki_value *x, int64_t columns);
TKI_API tki_view tki_matrix(const tki_value *x); /* by its last axis */

/* A handle's value, or NULL and an error that names `op`. */
TKI_API tki_value *tki_use(tk_context *tk, const char *op, tk_tensor x);
/* A new handle, on top of the stack, which holds the value. */
TKI_API tk_tensor tki_handle(tk_context *tk, tki_value *x);
TKI_API int64_t tki_mark(tk_context *tk);
TKI_API void tki_unwind(tk_context *tk, int64_t mark);

/* Each of these makes a value that lasts until the stack is unwound, unless something holds it by then. */
TKI_API tki_value *tki_value_over(tk_context *tk, tk_type type, tk_shape shape, void *data);
TKI_API tki_value *tki_value_new(tk_context *tk, tk_type type, tk_shape shape);
TKI_API tki_value *tki_value_part(tk_context *tk, tki_value *base, tk_shape shape, int64_t offset, int64_t run);
TKI_API float *tki_workspace(tk_context *tk, int64_t rows, int64_t columns);
/* Gives a dense value that has no data its own, uninitialised. */
TKI_API void tki_value_allocate(tk_context *tk, tki_value *x);

/* A link keeps the record, and a hold keeps the data too. All four accept NULL. */
TKI_API tki_value *tki_link(tki_value *x);
TKI_API void tki_unlink(tk_context *tk, tki_value *x);
TKI_API tki_value *tki_hold(tki_value *x);
TKI_API void tki_release(tk_context *tk, tki_value *x);

/* to = from, or to += from, where either may be a view; with no `from`, zeros. */
TKI_API void tki_copy(tk_context *tk, const tki_value *to, const tki_value *from, bool accumulate);
/* The same for views. Nothing runs if `to` is absent. */
TKI_API void tki_copy_rows(tk_context *tk, tki_view to, tki_view from, int64_t rows, int64_t columns);
/* x, or a copy if it is a view. It records nothing. */
TKI_API tki_value *tki_dense(tk_context *tk, tki_value *x);

#include <stdio.h>

/* A handle is a serial number above the index of its slot. */
enum { TKI_SLOT_BITS = 22 };

static void tki_graph_destroy(tki_object *object) {
    tki_graph *graph = (tki_graph *)object;
    tki_free(&object->tk->env, graph->slots);
    tki_names_close(&object->tk->env, &graph->names);
    tki_recycler_close(&object->tk->env, &graph->records);
    object->tk->graph = NULL;
}

tki_graph *tki_graph_of(tk_context *tk) {
    if (!tk_ok(tk)) return NULL;
    if (tk->graph) return tk->graph;
    tk->graph = (tki_graph *)tki_object_new(tk, sizeof(tki_graph), tki_graph_destroy, "the table of tensors");
    if (tk->graph) tk->graph->serial = tki_key_at(0, (uintptr_t)tk); /* so that another context's handles are stale */
    return tk->graph;
}

const char *tki_full_name(tk_context *tk, const char *name) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return "";
    char full[TKI_MAX_NAME];
    const bool absolute = name && name[0] == '/';
    const int prefix = absolute ? 0 : (int)graph->scope.path_length;
    int length = snprintf(full, sizeof full, "%.*s%s", prefix, graph->path, name ? name + absolute : "");
    if (length == prefix) tki_fail(&tk->env, "an op or parameter under \"%s\" has no name", full);
    if (length >= TKI_MAX_NAME - 1) tki_fail(&tk->env, "the name \"%s...\" is over %d bytes", full, TKI_MAX_NAME - 2);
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
    if (tki_elements(shape) < TKI_TOO_LARGE >> 8) return true;
    return tki_fail(&tk->env, "%s: the shape %s has 2^53 elements or more", op, tki_describe(shape).text);
}

tk_shape tki_shape_2d(int64_t rows, int64_t columns) {
    tk_shape shape = {2, {rows, columns}};
    return shape;
}

tki_shape_text tki_describe(tk_shape shape) {
    tki_shape_text out = {"[]"};
    for (int i = 0, used = 1; i < shape.rank; i++)
        used += snprintf(out.text + used, sizeof out.text - (size_t)used, "%lld%s", (long long)shape.size[i],
                         i + 1 < shape.rank ? ", " : "]");
    return out;
}

tki_view tki_view_by(const tki_value *x, int64_t columns) {
    return x ? tki_view_of(x->data, x->type, x->run ? x->stride : columns) : tki_view_of(NULL, TK_F32, 0);
}

tki_view tki_matrix(const tki_value *x) { return tki_view_by(x, x ? tki_columns(x) : 0); }

tki_value *tki_link(tki_value *x) {
    if (x) x->links++;
    return x;
}

/* NOLINTBEGIN(misc-no-recursion): it goes no deeper than from a value to its gradient, and on to that one's base */
void tki_unlink(tk_context *tk, tki_value *x) {
    if (!x || --x->links) return;
    tki_release(tk, x->gradient);
    tki_unlink(tk, x->whole);
    tki_recycler_give(&tk->graph->records, x);
}

tki_value *tki_hold(tki_value *x) {
    if (x) x->holds++;
    return tki_link(x);
}

void tki_release(tk_context *tk, tki_value *x) {
    if (x && --x->holds == 0) {
        tki_pool_give(tk->pool, x->span);
        tki_pool_give(&tk->host_pool, x->away);
        tki_release(tk, x->base);
        x->data = NULL, x->span = x->away = NULL, x->base = NULL;
    }
    tki_unlink(tk, x);
}
/* NOLINTEND(misc-no-recursion) */

static tki_slot *tki_slot_of(const tki_graph *graph, tk_tensor x) {
    int64_t index = (int64_t)(x.id & ((1U << TKI_SLOT_BITS) - 1));
    return graph && x.id && index < graph->slot_count && graph->slots[index].id == x.id ? &graph->slots[index] : NULL;
}

tki_value *tki_use(tk_context *tk, const char *op, tk_tensor x) {
    const tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    const tki_slot *slot = tki_slot_of(graph, x);
    const bool in_scope = slot && slot - graph->slots >= graph->scope.first_slot;
    if (in_scope && (!graph->chunk || !slot->value->chunk || slot->value->chunk == graph->chunk)) return slot->value;
    tki_fail(&tk->env, "%s: %s", op,
             in_scope ? "a tensor is from an earlier stage of the pipeline; pass it to each block between as an input"
             : slot   ? "a tensor was made outside this block; pass it as one of the block's inputs"
             : x.id   ? "a tensor handle is stale: it was dropped, or the block that made it has returned"
                      : "a tensor is missing");
    return NULL;
}

tk_tensor tki_handle(tk_context *tk, tki_value *x) {
    tk_tensor handle = TKI_ZERO;
    tki_graph *graph = tki_graph_of(tk);
    if (!graph || !x) return handle;
    const int64_t index = graph->slot_count;
    if (index == 1 << TKI_SLOT_BITS) tki_fail(&tk->env, "over %d tensor handles are live; see tk_drop", (int)index);
    graph->slots =
        (tki_slot *)tki_grow(&tk->env, graph->slots, &graph->slot_capacity, index + 1, sizeof(tki_slot), "tensors");
    if (!tk_ok(tk)) return handle;
    handle.id = (uint64_t)1 << 63 | ++graph->serial << TKI_SLOT_BITS | (uint64_t)index;
    graph->slots[index].id = handle.id;
    graph->slots[index].value = tki_hold(x);
    graph->slot_count++;
    return handle;
}

int64_t tki_mark(tk_context *tk) { return tk && tk->graph ? tk->graph->slot_count : 0; }

void tki_unwind(tk_context *tk, int64_t mark) {
    while (tki_mark(tk) > mark) tki_release(tk, tk->graph->slots[--tk->graph->slot_count].value);
}

tki_value *tki_value_over(tk_context *tk, tk_type type, tk_shape shape, void *data) {
    tki_graph *graph = tki_graph_of(tk);
    tki_value *x = graph ? (tki_value *)tki_recycler_take(&tk->env, &graph->records, sizeof *x) : NULL;
    if (!x) return NULL;
    x->shape = shape;
    x->type = type;
    x->data = data;
    x->chunk = graph->chunk;
    if (tki_handle(tk, x).id) return x;
    tki_recycler_give(&graph->records, x);
    return NULL;
}

void tki_value_allocate(tk_context *tk, tki_value *x) {
    int64_t bytes = tki_size_mul(tki_elements(x->shape), tki_type_size(x->type));
    x->span = tk->graph->elsewhere ? NULL : tki_pool_take(tk->pool, bytes, TK_MEMORY_ACTIVATIONS);
    x->data = x->span ? x->span->data : tk->graph->elsewhere ? tk->device->backend->allocate(tk->device, 0, "") : NULL;
}

tki_value *tki_value_new(tk_context *tk, tk_type type, tk_shape shape) {
    tki_value *x = tki_value_over(tk, type, shape, NULL);
    if (x) tki_value_allocate(tk, x);
    return tk_ok(tk) ? x : NULL;
}

tki_value *tki_value_part(tk_context *tk, tki_value *base, tk_shape shape, int64_t offset, int64_t run) {
    const tki_view view = tki_view_at(tki_matrix(base), 0, offset);
    tki_value *part = tki_value_over(tk, view.type, shape, view.data);
    if (!part) return NULL;
    part->base = tki_hold(base);
    part->shift = offset * tki_type_size(view.type);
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
    const int64_t columns = to->run ? to->run : from && from->run ? from->run : tki_columns(to);
    tki_view out = tki_view_by(to, columns);
    out.accumulate = accumulate;
    tki_copy_rows(tk, out, tki_view_by(from, columns), tki_elements(to->shape) / columns, columns);
}

void tki_copy_rows(tk_context *tk, tki_view to, tki_view from, int64_t rows, int64_t columns) {
    tki_map_args map = TKI_ZERO;
    map.rows = rows, map.columns = columns, map.scale = 1, map.x = from, map.then.out = to;
    if (to.data) tki_run_map(tk->device, &map);
}

tki_value *tki_dense(tk_context *tk, tki_value *x) {
    if (!x || !x->run) return x;
    tki_value *dense = tki_value_new(tk, x->type, x->shape);
    tki_copy(tk, dense, x, false);
    return dense;
}

tki_spread tki_spread_of(const tk_context *tk, int64_t positions) {
    const tk_place place = tk->mesh.places[TK_GROUP_CONTEXT];
    const int64_t half = tk->graph->divided && positions % 2 == 0 ? positions / 2 : 0;
    const tki_spread spread = {tki_past(tk) + place.rank * half, half, half * 2 * (place.size - 1 - place.rank)};
    return spread;
}

void tki_expose_positions(tk_context *tk, const char *call) {
    tki_forbid_cache(tk);
    if (tk && tk->graph && tk->graph->scope.frame && tk->mesh.layout.context > 1)
        tki_fail(&tk->env, "%s cannot be called in a model whose positions the context group divides", call);
}

static void tki_write_values(tk_context *tk, const tki_value *x, const float *values) {
    float staged[TKI_STAGING];
    for (int64_t done = 0, count = tki_elements(x->shape); done < count; done += TKI_STAGING) {
        const int64_t piece = tki_min(TKI_STAGING, count - done), size = tki_type_size(x->type);
        tki_narrow(staged, x->type, values + done, piece);
        tki_upload(tk->device, (char *)x->data + done * size, staged, piece * size);
    }
}

/* Noting the range of the ids here lets ops check them with no look at device memory. */
static void tki_write_ids(tk_context *tk, tki_value *x, const int32_t *ids) {
    const int64_t count = tki_elements(x->shape);
    for (int64_t i = 0; i < count; i++) {
        x->has_ignored |= ids[i] == TK_IGNORE;
        if (ids[i] == TK_IGNORE) continue;
        x->lowest_id = (int32_t)tki_min(x->lowest_id, ids[i]);
        x->highest_id = (int32_t)tki_max(x->highest_id, ids[i]);
    }
    tki_upload(tk->device, x->data, ids, count * (int64_t)sizeof *ids);
}

tk_tensor tk_tensor_new(tk_context *tk, tk_tensor_desc desc) {
    tk_tensor handle = TKI_ZERO;
    if (!tki_check_shape(tk, "tk_tensor_new", desc.shape)) return handle;
    if (!desc.values + !desc.ids + !desc.memory != 2)
        tki_fail(&tk->env, "tk_tensor_new: give one of memory, values or ids");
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
    handle.id = tk->graph->slots[mark].id;
    return handle;
}

void tk_drop(tk_context *tk, tk_tensor x) {
    if (!tk || !x.id) return;
    tki_graph *graph = tk->graph;
    tki_slot *slot = tki_slot_of(graph, x);
    if (tk_ok(tk) && (!slot || slot - graph->slots < graph->scope.first_slot)) slot = NULL, tki_use(tk, "tk_drop", x);
    if (!slot) return;
    tki_release(tk, slot->value);
    memset(slot, 0, sizeof *slot);
    while (graph->slot_count > graph->scope.first_slot && !graph->slots[graph->slot_count - 1].id) graph->slot_count--;
}

tk_shape tk_shape_of(tk_context *tk, tk_tensor x) {
    const tk_shape none = TKI_ZERO;
    const tki_value *value = tki_use(tk, "tk_shape_of", x);
    return value ? tki_whole_shape(value) : none;
}

tk_type tk_type_of(tk_context *tk, tk_tensor x) {
    const tki_value *value = tki_use(tk, "tk_type_of", x);
    return value ? value->type : TK_F32;
}

/* ======== tensor/tape ============================================================================================= */

/* Tapes, and the flow of gradients back along them. */

typedef struct tki_edge {
    tki_value *value; /* NULL for an absent operand */
    bool saved;       /* the backward pass reads its data, which the edge holds */
    bool borrowed;    /* it reads a parameter's data, which it has to ask for again */
} tki_edge;

typedef struct tki_node {
    struct tki_node *earlier;
    const struct tki_op *op;
    const char *name;
    tki_frame *frame;
    int input_count, output_count, extra_count;
    tki_edge *inputs, *outputs, *extras; /* one array */
    void *state;
} tki_node;

/* A kind of node. */
typedef struct tki_op {
    void (*backward)(tk_context *tk, tki_node *node); /* runs if an output has a gradient, or if `always` */
    void (*dispose)(tk_context *tk, tki_node *node);  /* optional */
    bool always;
} tki_op;

struct tk_tape {
    tk_context *tk;
    tk_tape_desc desc;
    tki_node *latest;
    int64_t serial;
};

typedef struct tki_node_desc {
    const tki_op *op;
    const char *name;
    tki_value *const *inputs, *const *outputs;
    int input_count, output_count;
    int extra_count;    /* values of the op's own making that it will save */
    size_t state_bytes; /* of node->state, which starts as zeros */
} tki_node_desc;

/* Marks the outputs as needing gradients if an input does and a tape is open. Returns the new node, or NULL if there
 * is nothing to record. */
TKI_API tki_node *tki_record(tk_context *tk, tki_node_desc desc);
/* Appends a node to the open tape, whatever its inputs need. */
TKI_API tki_node *tki_append(tk_context *tk, tki_node_desc desc);
/* Keeps an edge's data until the node has run. */
TKI_API void tki_save(tki_edge *edge);
TKI_API void tki_save_extra(tki_node *node, int index, tki_value *x);
/* Gives the node's borrowed inputs their data, until the stack is unwound. */
TKI_API void tki_borrow_inputs(tk_context *tk, tki_node *node);

static inline bool tki_wants_gradient(const tki_value *x) { return x && x->needs_gradient; }

/* Where a kernel is to put x's gradient, as rows of `columns`; absent if x needs none. */
TKI_API tki_view tki_gradient_view(tk_context *tk, tki_value *x, int64_t columns);
/* Adds a finished gradient to x's. It is shared if it is the first, and copied only if it has to change. */
TKI_API void tki_add_gradient(tk_context *tk, tki_value *x, tki_value *gradient);

/* Shows a result, and later its gradient, to the model's observer, if it has a name. */
TKI_API void tki_publish(tk_context *tk, const char *name, tki_value *result);
/* Ends an op or a block: unwinds to the mark, publishes the result, and returns its handle. */
TKI_API tk_tensor tki_conclude(tk_context *tk, int64_t mark, const char *name, tki_value *result);

TKI_API tk_tape *tki_tape_new(tk_context *tk, tk_tape_desc desc);
/* Runs the nodes, latest first, freeing each as it goes. */
TKI_API void tki_tape_run(tk_tape *tape);
/* Whether no error is set and no block is running; if one is, it sets an error that names `call`. */
TKI_API bool tki_outside_blocks(tk_context *tk, const char *call);

tki_node *tki_append(tk_context *tk, tki_node_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    const int64_t edges = (int64_t)desc.input_count + desc.output_count + desc.extra_count;
    const int64_t state_at = tki_round_up((int64_t)sizeof(tki_node) + edges * (int64_t)sizeof(tki_edge), 16);
    tki_node *node = (tki_node *)tki_recycler_take(&tk->env, &graph->records, state_at + (int64_t)desc.state_bytes);
    if (!node) return NULL;
    node->op = desc.op;
    node->name = desc.name;
    node->frame = graph->scope.frame;
    node->input_count = desc.input_count, node->output_count = desc.output_count, node->extra_count = desc.extra_count;
    node->inputs = (tki_edge *)(node + 1);
    node->outputs = node->inputs + desc.input_count;
    node->extras = node->outputs + desc.output_count;
    node->state = (char *)node + state_at;
    for (int i = 0; i < desc.input_count; i++) node->inputs[i].value = tki_link(desc.inputs[i]);
    for (int i = 0; i < desc.output_count; i++) node->outputs[i].value = tki_link(desc.outputs[i]);
    node->earlier = graph->scope.tape->latest;
    graph->scope.tape->latest = node;
    return node;
}

tki_node *tki_record(tk_context *tk, tki_node_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    bool wanted = false;
    for (int i = 0; i < desc.input_count; i++) wanted |= tki_wants_gradient(desc.inputs[i]);
    if (!graph || !graph->scope.tape || graph->elsewhere || !wanted) return NULL;
    for (int i = 0; i < desc.output_count; i++) desc.outputs[i]->needs_gradient = true;
    graph->forgotten += graph->scope.forgetful;
    return graph->scope.forgetful ? NULL : tki_append(tk, desc);
}

void tki_save(tki_edge *edge) {
    if (!edge->value || edge->saved) return;
    edge->borrowed = edge->value->loan && edge->value->loan->data;
    edge->saved = !edge->borrowed;
    edge->value->holds += edge->saved;
}

void tki_borrow_inputs(tk_context *tk, tki_node *node) {
    for (const tki_edge *edge = node->inputs; edge < node->outputs; edge++) {
        if (!edge->borrowed) continue;
        edge->value->loan->data(tk, edge->value);
        tki_handle(tk, edge->value);
    }
}

void tki_save_extra(tki_node *node, int index, tki_value *x) {
    node->extras[index].value = tki_hold(x);
    node->extras[index].saved = true;
}

static void tki_set_gradient(tk_context *tk, tki_value *x, tki_value *gradient) {
    if (gradient) gradient->cut = x->cut;
    tki_hold(gradient);
    tki_release(tk, x->gradient);
    x->gradient = gradient;
}

/* Makes x's gradient one that may be written, and returns whether it has contents to add to. */
static bool tki_own_gradient(tk_context *tk, tki_value *x) {
    tki_value *before = x->gradient;
    if (x->loan) x->loan->gradient(tk, x);
    if (x->loan || (before && before->holds == 1)) return true;
    const int64_t mark = tki_mark(tk);
    if (x->whole && !x->whole->data) tki_value_allocate(tk, x->whole);
    tki_value *own = x->whole ? tki_value_part(tk, x->whole, x->shape, x->offset, x->run)
                              : tki_value_new(tk, before ? before->type : x->type, x->shape);
    if (before) tki_copy(tk, own, before, false);
    tki_set_gradient(tk, x, own);
    tki_unwind(tk, mark);
    return before;
}

tki_view tki_gradient_view(tk_context *tk, tki_value *x, int64_t columns) {
    if (!tk_ok(tk) || !tki_wants_gradient(x)) return tki_matrix(NULL);
    const bool accumulate = tki_own_gradient(tk, x);
    tki_view view = tki_view_by(x->muted ? NULL : x->gradient, columns);
    view.accumulate = accumulate;
    return view;
}

void tki_add_gradient(tk_context *tk, tki_value *x, tki_value *gradient) {
    if (!tk_ok(tk) || !tki_wants_gradient(x)) return;
    if (!x->gradient && !x->whole && gradient->span) {
        tki_set_gradient(tk, x, gradient);
    } else {
        const bool accumulate = tki_own_gradient(tk, x);
        if (!x->muted) tki_copy(tk, x->gradient, gradient, accumulate);
    }
}

static void tki_observe(tk_context *tk, tki_frame *frame, tki_event event, const char *name, tki_value *x) {
    if (x && frame && frame->observe && tk_ok(tk)) frame->observe(frame, event, name, x);
}

/* A node that stands just after a value's maker, and so runs when the value's gradient is whole. */
static void tki_probe_backward(tk_context *tk, tki_node *node) {
    tki_observe(tk, node->frame, TKI_SAW_OUTPUT_GRADIENT, node->name, node->inputs[0].value->gradient);
}

static const tki_op tki_probe_op = {tki_probe_backward, NULL, true};

void tki_publish(tk_context *tk, const char *name, tki_value *result) {
    const tki_scope *scope = result && tk && tk_ok(tk) ? &tk->graph->scope : NULL;
    if (!scope || !name || !scope->frame || !scope->frame->observe || tk->graph->elsewhere) return;
    if (!scope->replaying) tki_observe(tk, scope->frame, TKI_SAW_OUTPUT, name, result);
    const tki_node_desc probe = {&tki_probe_op, name, &result, NULL, 1, 0, 0, 0};
    tki_record(tk, probe);
}

tk_tensor tki_conclude(tk_context *tk, int64_t mark, const char *name, tki_value *result) {
    tki_hold(result);
    tki_unwind(tk, mark);
    if (tk) tki_mesh_poll(&tk->mesh);
    tki_publish(tk, name, result);
    tk_tensor handle = tki_handle(tk, result);
    tki_release(tk, result);
    return handle;
}

static void tki_tape_pop(tk_tape *tape) {
    tk_context *tk = tape->tk;
    tki_node *node = tape->latest;
    tape->latest = node->earlier;
    if (node->op->dispose) node->op->dispose(tk, node);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i].value) tki_set_gradient(tk, node->outputs[i].value, NULL);
    for (tki_edge *edge = node->inputs; edge < node->extras + node->extra_count; edge++)
        (edge->saved ? tki_release : tki_unlink)(tk, edge->value);
    tki_recycler_give(&tk->graph->records, node);
}

static void tki_observe_inputs(tk_context *tk, const tki_node *node) {
    for (int i = 0; node->output_count && node->frame && node->frame->observe && i < node->input_count; i++) {
        tki_value *x = node->inputs[i].value;
        if (tki_wants_gradient(x) && x->loan) x->loan->gradient(tk, x);
        if (x) tki_observe(tk, node->frame, TKI_SAW_INPUT_GRADIENT, node->name, x->gradient);
    }
}

void tki_tape_run(tk_tape *tape) {
    tk_context *tk = tape->tk;
    for (tki_node *node; (node = tape->latest) && tk_ok(tk); tki_tape_pop(tape)) {
        bool reached = node->op->always;
        for (int i = 0; i < node->output_count; i++)
            reached |= node->outputs[i].value && node->outputs[i].value->gradient;
        if (!reached) continue;
        const int64_t mark = tki_mark(tk);
        tki_annotate(tk->device, node->name);
        tki_borrow_inputs(tk, node);
        if (tk_ok(tk)) node->op->backward(tk, node);
        tki_annotate(tk->device, NULL);
        tki_unwind(tk, mark);
        tki_observe_inputs(tk, node);
        tki_mesh_poll(&tk->mesh);
    }
}

tk_tape *tki_tape_new(tk_context *tk, tk_tape_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    tk_tape *tape = graph ? (tk_tape *)tki_recycler_take(&tk->env, &graph->records, sizeof *tape) : NULL;
    if (!tape) return NULL;
    tape->tk = tk;
    tape->desc = desc;
    tape->serial = ++graph->tapes;
    graph->live_tapes++;
    return tape;
}

bool tki_outside_blocks(tk_context *tk, const char *call) {
    const tki_graph *graph = tki_graph_of(tk);
    return graph && (graph->scope.depth == 0 || tki_fail(&tk->env, "%s cannot be called in a model or a block", call));
}

tk_tape *tk_record(tk_context *tk, tk_tape_desc desc) {
    if (!tki_outside_blocks(tk, "tk_record")) return NULL;
    if (!tki_is_finite(desc.loss_weight)) tki_fail(&tk->env, "tk_record: loss_weight is not finite");
    if (desc.loss_weight == 0) desc.loss_weight = 1;
    return tk->graph->scope.tape = tki_tape_new(tk, desc);
}

void tk_record_end(tk_context *tk) {
    if (tki_outside_blocks(tk, "tk_record_end")) tk->graph->scope.tape = NULL;
}

void tk_tape_free(tk_tape *tape) {
    if (!tape) return;
    tki_graph *graph = tape->tk->graph;
    if (graph->scope.depth) {
        tki_outside_blocks(tape->tk, "tk_tape_free");
        return;
    }
    while (tape->latest) tki_tape_pop(tape);
    if (graph->scope.tape == tape) graph->scope.tape = NULL;
    graph->live_tapes--;
    tki_recycler_give(&graph->records, tape);
}

static void tki_seed_gradient(tk_context *tk, tk_tensor output, tk_tensor gradient) {
    tki_value *y = tki_use(tk, "tk_backward", output), *dy = tki_use(tk, "tk_backward", gradient);
    if (!y || !dy) return;
    if (y->terminal) tki_fail(&tk->env, "tk_backward: a loss takes no incoming gradient; set the tape's loss_weight");
    if (!y->needs_gradient) tki_fail(&tk->env, "tk_backward: the output depends on nothing that needs a gradient");
    if (!tki_same_shape(y->shape, dy->shape) || y->type != dy->type)
        tki_fail(&tk->env, "tk_backward: the gradient %s does not have the shape and type of the output %s",
                 tki_describe(dy->shape).text, tki_describe(y->shape).text);
    tki_add_gradient(tk, y, dy);
}

void tk_backward(tk_tape *tape, tk_tensor output, tk_tensor gradient) {
    if (tape && tki_outside_blocks(tape->tk, "tk_backward")) {
        if (output.id || gradient.id) tki_seed_gradient(tape->tk, output, gradient);
        tki_annotate(tape->tk->device, "backward");
        tape->tk->graph->retreating = true;
        tki_tape_run(tape);
        tape->tk->graph->retreating = false;
        tki_annotate(tape->tk->device, NULL);
    }
    tk_tape_free(tape);
}

tk_tensor tk_gradient(tk_context *tk, tk_tensor x) {
    const int64_t mark = tki_mark(tk);
    const tki_value *value = tki_use(tk, "tk_gradient", x);
    if (value && !(value->leaf && value->needs_gradient))
        tki_fail(&tk->env, "tk_gradient: the tensor was not made with needs_gradient");
    tki_value *copy = value ? tki_value_new(tk, value->type, value->shape) : NULL;
    if (copy) tki_copy(tk, copy, value->gradient, false);
    return tki_conclude(tk, mark, NULL, copy);
}

/* ======== tensor/cut ============================================================================================== */

/* Tensors that the tensor group divides: where the parts lie, and moving between parts and wholes. */

/* Equal shares of an axis, or of each of its `pieces` if they are given. No cut if the group is one rank. If they do
 * not divide, that is an error that names `what`. */
TKI_API tki_cut tki_cut_evenly(tk_context *tk, const char *what, tk_shape whole, int axis, const int64_t *pieces);
/* Equal shares that are a multiple of `multiple`, with zeros after the axis's end. */
TKI_API tki_cut tki_cut_padded(tk_context *tk, tk_shape whole, int axis, int64_t multiple);
/* The same shares of another tensor's axis. */
TKI_API tki_cut tki_cut_like(tki_cut cut, tk_shape whole, int axis);

static inline bool tki_is_cut_along(const tki_value *x, int axis) { return x && x->cut.ranks && x->cut.axis == axis; }
/* The shape of a rank's part of a tensor. */
TKI_API tk_shape tki_part_shape(const tki_cut *cut, tk_shape whole);
/* The first index on the axis that this rank holds, and how many of its share lie before the axis's end. */
TKI_API tk_range tki_cut_range(const tki_cut *cut);
/* Element `index` of the whole, and the run that follows it on the same rank. `first` is its index in this rank's
 * part, or -1 if it is another's. */
TKI_API tk_range tki_locate(const tki_cut *cut, int64_t index);
TKI_API tki_value *tki_part_new(tk_context *tk, tk_type type, tk_shape whole, tki_cut cut);

/* These two record nothing. All of x, which is x itself if it is not cut. */
TKI_API tki_value *tki_gathered(tk_context *tk, tki_value *x);
/* Starts summing every rank's `term`, in place or into a cut of the tokens. The result is there after tki_end_sum. */
TKI_API tki_value *tki_start_sum(tk_context *tk, tki_value *term, tki_cut cut);
static inline void tki_end_sum(tk_context *tk) { tki_drain(tki_comm_of(tk, TK_GROUP_TENSOR)); }

/* These are ops. x under another cut, or x itself if it has that one. */
TKI_API tki_value *tki_recut(tk_context *tk, const char *name, tki_value *x, tki_cut cut);
TKI_API tki_value *tki_whole(tk_context *tk, const char *name, tki_value *x);
/* The sum of every rank's `term`, which nothing else has read; cut by tokens under sequence parallelism. */
TKI_API tki_value *tki_summed(tk_context *tk, const char *name, tki_value *term);
/* A parameter, fresh from tk_param, that an op applies to each row of a tensor with that cut. */
TKI_API tki_value *tki_applied_to(tk_context *tk, const char *name, tki_value *param, const tki_cut *cut);

/* The whole is [outer, length, inner], and the cut is along its middle. */
typedef struct tki_slab {
    int64_t outer, length, inner;
    int64_t part_length;
} tki_slab;

static tki_slab tki_slab_of(const tki_cut *cut) {
    tki_slab slab = {1, 1, 1, 0};
    for (int i = 0; i < cut->whole.rank; i++) {
        const bool on_axis = cut->axis == TKI_TOKENS ? i + 1 < cut->whole.rank : i == cut->axis;
        *(on_axis ? &slab.length : i < cut->axis ? &slab.outer : &slab.inner) *= cut->whole.size[i];
    }
    for (int i = 0; i < TKI_MOST_PIECES; i++) slab.part_length += cut->shares[i];
    return slab;
}

tki_cut tki_cut_padded(tk_context *tk, tk_shape whole, int axis, int64_t multiple) {
    const tk_place place = tk_place_in(tk, TK_GROUP_TENSOR);
    tki_cut cut = TKI_ZERO;
    if (place.size == 1 || !tki_check_shape(tk, "a tensor to be cut", whole)) return cut;
    cut.ranks = place.size, cut.rank = place.rank, cut.axis = axis, cut.whole = whole;
    cut.pieces[0] = tki_slab_of(&cut).length;
    cut.shares[0] = tki_round_up(tki_ceil_div(cut.pieces[0], cut.ranks), multiple);
    return cut;
}

tki_cut tki_cut_evenly(tk_context *tk, const char *what, tk_shape whole, int axis, const int64_t *pieces) {
    tki_cut cut = tki_cut_padded(tk, whole, axis, 1);
    for (int i = 0; cut.ranks && i < TKI_MOST_PIECES; i++) {
        if (pieces) cut.pieces[i] = pieces[i];
        cut.shares[i] = cut.pieces[i] / cut.ranks;
        if (cut.pieces[i] % cut.ranks)
            tki_fail(&tk->env, "%s: the tensor degree, %d, does not divide a width of %lld", what, cut.ranks,
                     (long long)cut.pieces[i]);
    }
    return cut;
}

tki_cut tki_cut_like(tki_cut cut, tk_shape whole, int axis) {
    if (cut.ranks) cut.whole = whole, cut.axis = axis;
    return cut;
}

tk_shape tki_part_shape(const tki_cut *cut, tk_shape whole) {
    if (!cut->ranks) return whole;
    const tki_slab slab = tki_slab_of(cut);
    if (cut->axis == TKI_TOKENS) return tki_shape_2d(slab.part_length, slab.inner);
    whole.size[cut->axis] = slab.part_length;
    return whole;
}

static tk_range tki_share_of_piece(const tki_cut *cut, int piece, int rank) {
    const int64_t first = rank * cut->shares[piece];
    const tk_range range = {first, tki_max(0, tki_min(cut->shares[piece], cut->pieces[piece] - first))};
    return range;
}

tk_range tki_cut_range(const tki_cut *cut) { return tki_share_of_piece(cut, 0, cut->rank); }

tk_range tki_locate(const tki_cut *cut, int64_t index) {
    tk_range run = {index, TKI_TOO_LARGE};
    if (!cut->ranks) return run;
    const tki_slab slab = tki_slab_of(cut);
    int64_t at = index % (slab.length * slab.inner), before = 0;
    int piece = 0;
    for (; at >= cut->pieces[piece] * slab.inner; piece++)
        at -= cut->pieces[piece] * slab.inner, before += cut->shares[piece];
    const int64_t share = cut->shares[piece] * slab.inner, row = index / (slab.length * slab.inner);
    run.count = tki_min(share - at % share, cut->pieces[piece] * slab.inner - at);
    run.first = at / share == cut->rank ? (row * slab.part_length + before) * slab.inner + at % share : -1;
    return run;
}

tki_value *tki_part_new(tk_context *tk, tk_type type, tk_shape whole, tki_cut cut) {
    tki_value *part = tki_value_new(tk, type, tki_part_shape(&cut, whole));
    if (part) part->cut = cut;
    return part;
}

/* Copies one rank's part to its place in the whole, or back. Both are dense. */
static void tki_copy_part(tk_context *tk, const tki_cut *cut, int rank, tki_view part, tki_view whole, bool to_whole) {
    const tki_slab slab = tki_slab_of(cut);
    part.stride = slab.part_length * slab.inner, whole.stride = slab.length * slab.inner;
    for (int i = 0; i < TKI_MOST_PIECES; i++) {
        const tk_range range = tki_share_of_piece(cut, i, rank);
        tki_map_args map = TKI_ZERO;
        map.rows = slab.outer, map.columns = range.count * slab.inner, map.scale = 1;
        *(to_whole ? &map.x : &map.then.out) = part;
        *(to_whole ? &map.then.out : &map.x) = tki_view_at(whole, 0, range.count ? range.first * slab.inner : 0);
        if (range.count) tki_run_map(tk->device, &map);
        part = tki_view_at(part, 0, cut->shares[i] * slab.inner);
        whole = tki_view_at(whole, 0, cut->pieces[i] * slab.inner);
    }
}

tki_value *tki_gathered(tk_context *tk, tki_value *x) {
    if (!x || !x->cut.ranks) return x;
    const tki_cut *cut = &x->cut;
    const int64_t count = tki_elements(x->shape);
    const tki_value *own = tki_dense(tk, x);
    tki_value *parts = tki_value_new(tk, x->type, tki_shape_2d(cut->ranks, count));
    if (!own || !parts) return NULL;
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_TENSOR),
                     tki_exchange_of(TK_ALL_GATHER, own->data, parts->data, count, x->type));
    if (tki_slab_of(cut).outer == 1 && !cut->pieces[1]) { /* they lie in order already, and any padding comes last */
        parts->shape = cut->whole;
        return parts;
    }
    tki_value *whole = tki_value_new(tk, x->type, cut->whole);
    for (int rank = 0; rank < cut->ranks; rank++)
        tki_copy_part(tk, cut, rank, tki_view_at(tki_matrix(parts), rank, 0), tki_matrix(whole), true);
    return whole;
}

static bool tki_same_cut(const tki_cut *a, const tki_cut *b) {
    return a->ranks == b->ranks &&
           (!a->ranks || (a->axis == b->axis && memcmp(a->pieces, b->pieces, sizeof a->pieces) == 0 &&
                          memcmp(a->shares, b->shares, sizeof a->shares) == 0));
}

static tki_value *tki_moved(tk_context *tk, tki_value *x, tki_cut cut) {
    tki_value *whole = tki_gathered(tk, x);
    if (!whole || !cut.ranks) return whole;
    tki_value *part = tki_part_new(tk, x->type, cut.whole, cut);
    if (tki_cut_range(&cut).count < cut.shares[0]) tki_copy(tk, part, NULL, false);
    tki_copy_part(tk, &cut, cut.rank, tki_matrix(part), tki_matrix(tki_dense(tk, whole)), false);
    return part;
}

tki_value *tki_start_sum(tk_context *tk, tki_value *term, tki_cut cut) {
    if (!term) return NULL;
    tki_value *sum = cut.ranks ? tki_part_new(tk, term->type, term->shape, cut) : term;
    const int64_t size = tki_type_size(term->type), bytes = tki_elements(term->shape) * size;
    const int64_t count = sum ? tki_elements(sum->shape) : 0, padding = cut.ranks * count * size - bytes;
    const tki_value *from = padding > 0 ? tki_value_new(tk, term->type, tki_shape_2d(cut.ranks, count)) : term;
    if (!sum || !from) return NULL;
    if (from != term) {
        tki_copy_bytes(tk->device, from->data, term->data, bytes);
        tki_zero(tk->device, (char *)from->data + bytes, padding);
    }
    tki_comm *comm = tki_comm_of(tk, TK_GROUP_TENSOR);
    tki_post(comm,
             tki_exchange_of(cut.ranks ? TK_REDUCE_SCATTER : TK_ALL_REDUCE, from->data, sum->data, count, term->type));
    tki_flush(comm);
    return sum;
}

/* Every rank has all of the gradient of a tensor that is not cut. */
static void tki_recut_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[0].value;
    tki_add_gradient(tk, x, tki_moved(tk, node->outputs[0].value->gradient, x->cut));
}

static tki_value *tki_record_recut(tk_context *tk, const char *name, tki_value *x, tki_value *y) {
    static const tki_op op = {tki_recut_backward, NULL, false};
    const tki_node_desc node = {&op, name, &x, &y, 1, 1, 0, 0};
    if (x != y) tki_record(tk, node);
    return tk_ok(tk) ? y : NULL;
}

tki_value *tki_recut(tk_context *tk, const char *name, tki_value *x, tki_cut cut) {
    if (!x || !tk_ok(tk)) return NULL;
    return tki_same_cut(&x->cut, &cut) ? x : tki_record_recut(tk, name, x, tki_moved(tk, x, cut));
}

tki_value *tki_whole(tk_context *tk, const char *name, tki_value *x) {
    const tki_cut none = TKI_ZERO;
    return tki_recut(tk, name, x, none);
}

tki_value *tki_summed(tk_context *tk, const char *name, tki_value *term) {
    tki_cut cut = TKI_ZERO;
    if (term && tk->mesh.layout.sequence_parallel) cut = tki_cut_padded(tk, term->shape, TKI_TOKENS, 1);
    tki_value *sum = tki_start_sum(tk, term, cut);
    tki_end_sum(tk);
    return tki_record_recut(tk, name, term, sum);
}

tki_value *tki_applied_to(tk_context *tk, const char *name, tki_value *param, const tki_cut *cut) {
    if (!param || !cut->ranks) return tki_whole(tk, name, param);
    if (param->cut.ranks)
        tki_fail(&tk->env, "%s: a parameter that another layer splits cannot serve a split input", name);
    param->muted = false; /* each rank's rows add a term of their own */
    return tk_ok(tk) ? param : NULL;
}

/* ======== tensor/offload ========================================================================================== */

/* Keeping what the backward pass needs in host memory meanwhile. */

/* Ends a *parcel*: the open tape's nodes since the last one. With `send`, the data that only those still hold starts to
 * leave the device, and is gone once the next parcel ends. The backward pass fetches it some parcels ahead. */
TKI_API void tki_end_parcel(tk_context *tk, bool send);

typedef enum tki_parcel_place { TKI_ON_DEVICE, TKI_LEAVING, TKI_ON_HOST, TKI_RETURNING } tki_parcel_place;

/* The state of the node that follows a parcel. */
typedef struct tki_parcel {
    tki_parcel_place place;
    int64_t ticket;   /* of its latest move */
    tki_node *before; /* the node that follows the parcel before, if there is one */
} tki_parcel;

typedef void (*tki_visit_fn)(tk_context *tk, tki_parcel *parcel, tki_value *x);

static void tki_visit_saved(tk_context *tk, tki_node *end, tki_visit_fn visit) {
    tki_parcel *parcel = (tki_parcel *)end->state;
    for (const tki_node *node = end->earlier; node && node != parcel->before; node = node->earlier)
        for (const tki_edge *edge = node->inputs; edge < node->extras + node->extra_count; edge++)
            if (edge->saved && edge->value) visit(tk, parcel, edge->value);
}

/* A value leaves once the parcel has accounted for all of its holds, those of its views among them. */
static void tki_send_saved(tk_context *tk, tki_parcel *parcel, tki_value *x) {
    while (++x->accounted == x->holds && x->base) x = x->base;
    if (x->accounted != x->holds || !x->span) return;
    x->away = tki_pool_take(&tk->host_pool, x->span->bytes, TK_MEMORY_ACTIVATIONS);
    if (x->away) parcel->ticket = tki_move(tk->device, x->away->data, x->data, x->span->bytes);
}

static void tki_forget_saved(tk_context *tk, tki_parcel *parcel, tki_value *x) {
    (void)tk, (void)parcel;
    for (; x; x = x->base) x->accounted = 0;
}

static tki_value *tki_owner_of(tki_value *x) {
    while (x->base) x = x->base;
    return x;
}

static void tki_free_saved(tk_context *tk, tki_parcel *parcel, tki_value *x) {
    (void)parcel;
    if (!(x = tki_owner_of(x))->away) return;
    tki_pool_give(tk->pool, x->span);
    x->span = NULL, x->data = NULL;
}

static void tki_fetch_saved(tk_context *tk, tki_parcel *parcel, tki_value *x) {
    tki_value *owner = tki_owner_of(x);
    if (!owner->away) return;
    if (!owner->span) {
        if (!(owner->span = tki_pool_take(tk->pool, owner->away->bytes, TK_MEMORY_ACTIVATIONS))) return;
        parcel->ticket = tki_move(tk->device, owner->data = owner->span->data, owner->away->data, owner->away->bytes);
    }
    int64_t shift = 0;
    for (const tki_value *view = x; view != owner; view = view->base) shift += view->shift;
    x->data = (char *)owner->data + shift;
}

static void tki_fetch_parcel(tk_context *tk, tki_node *end) {
    tki_parcel *parcel = (tki_parcel *)end->state;
    if (parcel->place == TKI_ON_HOST) tki_visit_saved(tk, end, tki_fetch_saved), parcel->place = TKI_RETURNING;
}

static void tki_parcel_backward(tk_context *tk, tki_node *node) {
    tki_node *next = node;
    for (int ahead = 0; next && ahead <= tk->mesh.layout.offload_horizon; ahead++) {
        tki_fetch_parcel(tk, next);
        next = ((tki_parcel *)next->state)->before;
    }
}

/* This comes between that and the parcel's own nodes. */
static void tki_parcel_dispose(tk_context *tk, tki_node *node) {
    tki_land(tk->device, ((tki_parcel *)node->state)->ticket);
    if (tk->graph->leaving == node) tk->graph->leaving = NULL;
}

void tki_end_parcel(tk_context *tk, bool send) {
    static const tki_op op = {tki_parcel_backward, tki_parcel_dispose, true};
    tki_graph *graph = tk->graph;
    if (!tk_ok(tk) || !tk->mesh.layout.offload_activations || !graph->scope.tape || graph->elsewhere) return;
    if (graph->leaving) {
        tki_parcel *left = (tki_parcel *)graph->leaving->state;
        tki_land(tk->device, left->ticket);
        tki_visit_saved(tk, graph->leaving, tki_free_saved);
        left->place = TKI_ON_HOST, graph->leaving = NULL;
    }
    const tki_node_desc shape = {&op, "offload", NULL, NULL, 0, 0, 0, sizeof(tki_parcel)};
    tki_node *node = tki_append(tk, shape);
    if (!node) return;
    tki_parcel *parcel = (tki_parcel *)node->state;
    for (parcel->before = node->earlier; parcel->before && parcel->before->op != &op;)
        parcel->before = parcel->before->earlier;
    if (!send) return;
    tki_visit_saved(tk, node, tki_send_saved);
    tki_visit_saved(tk, node, tki_forget_saved);
    parcel->place = TKI_LEAVING, graph->leaving = node;
}

/* ======== tensor/stages =========================================================================================== */

/* Dividing a model's pass among the stages of a pipeline.
 *
 * The outermost blocks form *chunks*, which the stages take in turn. Every stage runs the whole forward function, but
 * on shapes alone while it is *elsewhere*: outside the chunk that it computes. What crosses into a chunk is the inputs
 * of its first block. */

enum { TKI_MOST_CROSSING = 8, TKI_EVERY_CHUNK = -1, TKI_NO_CHUNK = -2 };

/* The values at one end of a chunk. */
typedef struct tki_crossing {
    int count;
    tki_value *records[TKI_MOST_CROSSING];                             /* links */
    tki_value *data[TKI_MOST_CROSSING], *gradients[TKI_MOST_CROSSING]; /* holds on what is on its way */
} tki_crossing;

/* The one new tensor that a block returned for inputs of some shapes. */
typedef struct tki_memo {
    uint64_t key; /* of those; 0 if there is none */
    tk_shape shape;
    tki_cut cut;
    tk_type type;
} tki_memo;

typedef struct tki_stages {
    int chunks;      /* 0 if there is no pipeline */
    int64_t *firsts; /* the block that starts each, and the number of blocks */
    tki_memo *memos; /* of each block, which spare running it again elsewhere */

    /* A pass computes one chunk, or each of this stage's in turn, or none. With one, the caller exchanges its two
     * crossings, and `arrive` has to fill the first before it returns. */
    int computed;
    tki_crossing *in, *out;
    void (*arrive)(void *user);
    void *user;

    tki_device shapes, *home;
} tki_stages;

/* Divides `blocks` blocks as the layout says. costs[i] is the work before block i, up to costs[blocks] for all of it.
 */
TKI_API void tki_divide_stages(tk_context *tk, tki_stages *stages, const double *costs, int64_t blocks);

TKI_API void tki_begin_stages(tk_context *tk, tki_stages *stages);
/* Call it as an outermost block is entered. Returns whether it starts a chunk; if so, its inputs have been replaced. */
TKI_API bool tki_cross_into(tk_context *tk, tki_stages *stages, int64_t block, tki_value **inputs, int count);
/* For a block of one output that is elsewhere: that output, or NULL if it has to be run; and noting what it then gave.
 */
TKI_API tki_value *tki_recall_block(tk_context *tk, const tki_stages *stages, int64_t block, tki_value *const *inputs,
                                    int count);
TKI_API void tki_note_block(const tki_stages *stages, int64_t block, tki_value *const *inputs, int count,
                            const tki_value *output);
TKI_API void tki_end_stages(tk_context *tk, const tki_stages *stages);

/* Adds a dense value's exchange with the stage of a chunk to the pipeline group's next batch, and returns its ticket.
 */
TKI_API int64_t tki_post_to_stage(tk_context *tk, tk_exchange_kind kind, const tki_value *x, int chunk);
TKI_API void tki_crossing_close(tk_context *tk, tki_crossing *crossing);

/* From the end, each chunk takes all that fits the bound and leaves a block for each before it but the first, which may
 * have none. Returns the first chunk's cost, or more if another could not keep to the bound. */
static double tki_fill_chunks(tki_stages *stages, const double *costs, int64_t blocks, double bound) {
    double worst = 0;
    int64_t end = blocks;
    for (int chunk = stages->chunks - 1; chunk > 0; end = stages->firsts[chunk--]) {
        int64_t first = end - 1;
        while (first >= chunk && costs[end] - costs[first - 1] <= bound) first--;
        stages->firsts[chunk] = first, worst = fmax(worst, costs[end] - costs[first]);
    }
    return fmax(worst, costs[end]);
}

static void tki_balance_chunks(tki_stages *stages, const double *costs, int64_t blocks) {
    double low = 0, high = costs[blocks];
    for (int i = 0; i < 50; i++) {
        const double bound = (low + high) / 2;
        *(tki_fill_chunks(stages, costs, blocks, bound) <= bound ? &high : &low) = bound;
    }
    tki_fill_chunks(stages, costs, blocks, high);
}

void tki_divide_stages(tk_context *tk, tki_stages *stages, const double *costs, int64_t blocks) {
    const tk_layout *layout = &tk->mesh.layout;
    const int chunks = layout->pipeline * layout->virtual_stages;
    if (blocks < chunks - (layout->partition || layout->balanced))
        tki_fail(&tk->env, "%lld blocks are too few for a pipeline of %d stages with %d chunk%s each",
                 (long long)blocks, layout->pipeline, layout->virtual_stages, layout->virtual_stages > 1 ? "s" : "");
    stages->firsts = (int64_t *)tki_alloc(&tk->env, chunks + 1, sizeof(int64_t), "the pipeline");
    stages->memos = (tki_memo *)tki_alloc(&tk->env, blocks, sizeof(tki_memo), "the pipeline");
    if (!stages->firsts || !stages->memos) return;
    stages->chunks = chunks, stages->computed = TKI_EVERY_CHUNK;
    for (int i = 0; i < chunks; i++)
        stages->firsts[i + 1] =
            stages->firsts[i] +
            (layout->partition ? layout->partition[i] : blocks / chunks + (i >= chunks - blocks % chunks));
    if (stages->firsts[chunks] != blocks)
        tki_fail(&tk->env, "the pipeline's partition has %lld blocks, but the model has %lld",
                 (long long)stages->firsts[chunks], (long long)blocks);
    if (layout->balanced) tki_balance_chunks(stages, costs, blocks);
}

static void tki_enter_chunk(tk_context *tk, tki_stages *stages, int chunk) {
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    const bool here =
        stages->computed == TKI_EVERY_CHUNK ? chunk % place.size == place.rank : chunk == stages->computed;
    tk->graph->chunk = chunk + 1, tk->graph->elsewhere = !here;
    tk->device = here ? stages->home : &stages->shapes;
}

void tki_begin_stages(tk_context *tk, tki_stages *stages) {
    stages->shapes.backend = tk_shapes_only(), stages->shapes.env = &tk->env, stages->home = tk->device;
    tki_enter_chunk(tk, stages, 0);
}

static uint64_t tki_memo_key(tki_value *const *inputs, int count) {
    uint64_t key = 0;
    for (int i = 0; i < count; i++) {
        const tki_value *x = inputs[i];
        key = tki_key_at(key, x ? (uint64_t)(x->type + 8 * (x->cut.ranks ? x->cut.axis + 3 : 1)) : 0);
        for (int axis = 0; x && axis < tki_whole_shape(x).rank; axis++)
            key = tki_key_at(key, (uint64_t)tki_whole_shape(x).size[axis]);
    }
    return key | 1;
}

tki_value *tki_recall_block(tk_context *tk, const tki_stages *stages, int64_t block, tki_value *const *inputs,
                            int count) {
    const tki_memo *memo = block < stages->firsts[stages->chunks] ? &stages->memos[block] : NULL;
    tki_value *x = memo && memo->key == tki_memo_key(inputs, count) ? tki_value_new(tk, memo->type, memo->shape) : NULL;
    if (x) x->cut = memo->cut;
    return x;
}

void tki_note_block(const tki_stages *stages, int64_t block, tki_value *const *inputs, int count,
                    const tki_value *output) {
    bool plain = output && output->type != TK_I32 && !output->terminal && block < stages->firsts[stages->chunks];
    for (int i = 0; i < count; i++) plain &= inputs[i] != output;
    if (!plain) return;
    const tki_memo memo = {tki_memo_key(inputs, count), output->shape, output->cut, output->type};
    stages->memos[block] = memo;
}

void tki_end_stages(tk_context *tk, const tki_stages *stages) {
    if (tk->graph->chunk != stages->chunks) tki_fail(&tk->env, "the model ran fewer blocks than in its first pass");
    tk->graph->chunk = 0, tk->graph->elsewhere = false, tk->device = stages->home;
}

int64_t tki_post_to_stage(tk_context *tk, tk_exchange_kind kind, const tki_value *x, int chunk) {
    if (!x) return 0;
    const tk_exchange exchange = {
        kind,    kind == TK_SEND ? x->data : NULL, kind == TK_SEND ? NULL : x->data, tki_elements(x->shape),
        x->type, chunk % tk->mesh.layout.pipeline};
    return tki_post(tki_comm_of(tk, TK_GROUP_PIPELINE), exchange);
}

void tki_crossing_close(tk_context *tk, tki_crossing *crossing) {
    for (int i = 0; i < crossing->count; i++)
        tki_release(tk, crossing->data[i]), tki_release(tk, crossing->gradients[i]),
            tki_unlink(tk, crossing->records[i]);
    memset(crossing, 0, sizeof *crossing);
}

/* The model's own inputs are on every stage already. */
static int tki_find_crossing(tk_context *tk, tki_value *const *inputs, int count, tki_value **found) {
    int total = 0;
    for (int i = 0; i < count; i++) {
        bool fresh = inputs[i] && inputs[i]->chunk;
        for (int j = 0; j < total; j++) fresh &= found[j] != inputs[i];
        if (fresh && total == TKI_MOST_CROSSING)
            tki_fail(&tk->env, "at most %d tensors can pass from one stage to the next", TKI_MOST_CROSSING);
        if (fresh && total < TKI_MOST_CROSSING) found[total++] = inputs[i];
    }
    return total;
}

static void tki_leave_chunk(tk_context *tk, const tki_stages *stages, tki_value *const *values, int count, int next) {
    for (int i = 0; i < count; i++) {
        tki_value *dense = tki_dense(tk, values[i]);
        if (stages->out) stages->out->records[i] = tki_link(values[i]), stages->out->data[i] = tki_hold(dense);
        if (!stages->out) tki_post_to_stage(tk, TK_SEND, dense, next);
    }
    if (stages->out) stages->out->count = count;
    if (!stages->out) tki_drain(tki_comm_of(tk, TK_GROUP_PIPELINE));
}

/* Makes a value of the new chunk, and puts it wherever the model still has the old one. */
static tki_value *tki_stand_in(tk_context *tk, tki_value *old, tki_value **inputs, int count) {
    tki_graph *graph = tk->graph;
    tki_value *x = tki_value_new(tk, old->type, old->shape);
    if (!x) return NULL;
    x->cut = old->cut, x->needs_gradient = graph->scope.tape && old->type != TK_I32;
    x->lowest_id = old->lowest_id, x->highest_id = old->highest_id, x->has_ignored = old->has_ignored;
    for (int64_t i = graph->scope.first_slot - count; i < graph->slot_count; i++) {
        tki_value **place =
            i < graph->scope.first_slot ? &inputs[graph->scope.first_slot - 1 - i] : &graph->slots[i].value;
        if (*place == old) *place = tki_hold(x), tki_release(tk, old);
    }
    return x;
}

bool tki_cross_into(tk_context *tk, tki_stages *stages, int64_t block, tki_value **inputs, int count) {
    const int chunk = tk->graph->chunk;
    if (!tk_ok(tk) || chunk == stages->chunks || stages->firsts[chunk] != block) return false;
    const int64_t mark = tki_mark(tk);
    tki_value *values[TKI_MOST_CROSSING];
    const int crossing = tki_find_crossing(tk, inputs, count, values);
    if (!tk->graph->elsewhere) tki_leave_chunk(tk, stages, values, crossing, chunk);
    tki_unwind(tk, mark);
    tki_end_parcel(tk, true);
    tki_enter_chunk(tk, stages, chunk);
    for (int i = 0; i < crossing; i++) values[i] = tki_stand_in(tk, values[i], inputs, count);
    tki_unwind(tk, mark);
    if (tk->graph->elsewhere || !tk_ok(tk)) return true;
    for (int i = 0; i < crossing; i++) {
        if (stages->in) stages->in->records[stages->in->count++] = tki_link(values[i]);
        if (!stages->in) tki_post_to_stage(tk, TK_RECEIVE, values[i], chunk - 1);
    }
    if (stages->in) stages->arrive(stages->user);
    if (!stages->in) tki_drain(tki_comm_of(tk, TK_GROUP_PIPELINE));
    return true;
}

/* ======== tensor/block ============================================================================================ */

/* Blocks, and their recomputation. */

/* Runs a model's forward function as a block with no name. */
TKI_API void tki_run_frame(tk_context *tk, tki_frame *frame, tk_block_desc desc, tk_tensor targets);

#include <stdio.h>

/* One run of a block: its values, which the call holds, and the handles that its body sees. Inputs come first. */
typedef struct tki_call {
    const char *name;
    tk_block_desc desc;
    tki_value **values;
    tk_tensor *handles;
} tki_call;

static tki_call tki_call_open(tk_context *tk, const char *name, tk_block_desc desc) {
    const int64_t count = (int64_t)desc.input_count + desc.output_count;
    tki_call call = {name, desc, NULL, NULL};
    call.handles =
        (tk_tensor *)tki_recycler_take(&tk->env, &tk->graph->records, 2 * count * (int64_t)sizeof(tk_tensor));
    if (call.handles) call.values = (tki_value **)(call.handles + count);
    return call;
}

static void tki_call_close(tk_context *tk, const tki_call *call) {
    for (int i = 0; i < call->desc.input_count + call->desc.output_count; i++) tki_release(tk, call->values[i]);
    tki_recycler_give(&tk->graph->records, call->handles);
}

/* Runs the body one level below `scope`. */
static void tki_call_run(tk_context *tk, const tki_call *call, tki_scope scope) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return;
    const tki_scope outer = graph->scope;
    const int inputs = call->desc.input_count;
    char outer_path[TKI_MAX_NAME];
    memcpy(outer_path, graph->path, sizeof outer_path);
    scope.first_slot = graph->slot_count;
    scope.depth++;
    scope.path_length = call->name ? (size_t)snprintf(graph->path, sizeof graph->path, "%s.", call->name) : 0;
    graph->scope = scope;
    for (int i = 0; i < inputs; i++) call->handles[i] = tki_handle(tk, call->values[i]);
    tki_device *device = tk->device; /* which a pipeline changes */
    tki_annotate(device, call->name ? call->name : "forward");
    if (tk_ok(tk)) call->desc.run(tk, call->handles, call->handles + inputs, call->desc.args);
    tki_annotate(device, NULL);
    for (int i = inputs; i < inputs + call->desc.output_count; i++) {
        const char *name = call->name ? call->name : "the model";
        if (!call->handles[i].id) tki_fail(&tk->env, "%s did not return its output %d", name, i - inputs);
        call->values[i] = tki_hold(tki_use(tk, name, call->handles[i]));
    }
    tki_unwind(tk, scope.first_slot);
    graph->scope = outer;
    memcpy(graph->path, outer_path, sizeof outer_path);
}

/* The node of a recomputed block. Its extras are the second run's outputs, and the targets. A copy of the block's
 * arguments follows it. */
typedef struct __attribute__((aligned(16))) tki_replay {
    tk_block_desc desc;
    tk_tape_desc tape_desc;
    uint64_t group;
    tki_node *first_in_group, *next_in_group;
    tk_tape *tape; /* of the second run */
} tki_replay;

/* Runs the block again on a tape of its own. The second run uses the very records of the first run's inputs, so
 * gradients are summed in the same order as with no recomputation. */
static void tki_replay_forward(tk_context *tk, tki_node *node) {
    tki_replay *replay = (tki_replay *)node->state;
    tki_scope scope = TKI_ZERO;
    scope.depth = 1;
    scope.frame = node->frame;
    scope.tape = replay->tape = tki_tape_new(tk, replay->tape_desc);
    scope.replaying = true;
    scope.targets = node->extras[node->output_count].value;
    const tki_call call = tki_call_open(tk, node->name, replay->desc);
    if (!call.values) return;
    tk->graph->retreating = !replay->next_in_group;
    tki_borrow_inputs(tk, node);
    for (int i = 0; i < node->input_count; i++) call.values[i] = tki_hold(node->inputs[i].value);
    tki_call_run(tk, &call, scope);
    for (int i = 0; tk_ok(tk) && i < node->output_count; i++) {
        tki_value *first = node->outputs[i].value, *again = call.values[node->input_count + i];
        if (!first) continue;
        if (!tki_same_shape(first->shape, again->shape) || first->run != again->run || first->type != again->type) {
            tki_fail(&tk->env, "%s returned %s, but %s when it was recomputed", node->name,
                     tki_describe(first->shape).text, tki_describe(again->shape).text);
            break;
        }
        if (!first->data) first->data = again->data, first->base = tki_hold(again);
        tki_save(&node->outputs[i]);
        node->extras[i].value = tki_link(again);
    }
    tki_call_close(tk, &call);
}

static void tki_replay_backward(tk_context *tk, tki_node *node) {
    const tki_replay *replay = (const tki_replay *)node->state;
    /* The last block of a group runs them all again, in order, since each makes the next one's inputs. */
    for (tki_node *next = replay->first_in_group; !replay->tape && tk_ok(tk);
         next = ((tki_replay *)next->state)->next_in_group)
        tki_replay_forward(tk, next);
    for (int i = 0; tk_ok(tk) && i < node->output_count; i++) {
        tki_value *first = node->outputs[i].value;
        if (!first) continue;
        if (first->gradient) tki_add_gradient(tk, node->extras[i].value, first->gradient);
        tki_release(tk, first->gradient);
        first->gradient = NULL;
        tki_release(tk, first); /* early, as nothing reads it any more */
        node->outputs[i].value = NULL;
    }
    if (tk_ok(tk)) tki_tape_run(replay->tape);
}

static void tki_replay_dispose(tk_context *tk, tki_node *node) {
    (void)tk;
    tk_tape_free(((tki_replay *)node->state)->tape);
}

static const tki_op tki_replay_op = {tki_replay_backward, tki_replay_dispose, true};

/* Whether an output is new: not an input handed through, an earlier output again, or a parameter. */
static bool tki_is_made_by(const tki_call *call, int index) {
    for (int i = 0; i < index; i++)
        if (call->values[i] == call->values[index]) return false;
    return !call->values[index]->leaf;
}

static void tki_record_replay(tk_context *tk, const tki_call *call, tki_frame *frame) {
    const tk_block_desc *desc = &call->desc;
    const tki_node_desc shape = {
        &tki_replay_op,    call->name,         call->values,           call->values + desc->input_count,
        desc->input_count, desc->output_count, desc->output_count + 1, sizeof(tki_replay) + desc->args_size};
    tki_node *node = tki_append(tk, shape);
    if (!node) return;
    tki_replay *replay = (tki_replay *)node->state;
    tki_save_extra(node, desc->output_count, tk->graph->scope.targets);
    replay->desc = *desc;
    if (desc->args_size) replay->desc.args = memcpy(replay + 1, desc->args, desc->args_size);
    replay->tape_desc = tk->graph->scope.tape->desc;
    tki_replay *earlier = frame->last_recomputed ? (tki_replay *)frame->last_recomputed->state : NULL;
    if (earlier) earlier->next_in_group = node;
    replay->first_in_group = earlier ? earlier->first_in_group : node;
    replay->group = earlier ? earlier->group : ++tk->graph->groups;
    frame->last_recomputed = node;
    for (int i = 0; i < desc->input_count; i++)
        if (call->values[i] && call->values[i]->group != replay->group) tki_save(&node->inputs[i]);
    for (int i = 0; i < desc->output_count; i++) {
        if (tki_is_made_by(call, desc->input_count + i)) {
            node->outputs[i].value->group = replay->group;
        } else {
            tki_unlink(tk, node->outputs[i].value);
            node->outputs[i].value = NULL;
        }
    }
}

/* Enters an outermost block, and returns whether it is to be recomputed. A group of those is one parcel, as its last
 * block runs them all again. */
static bool tki_enter_block(tk_context *tk, const tki_call *call, tki_frame *frame) {
    const int64_t block = frame->scene++ / 2;
    if (frame->enter) frame->enter(frame);
    if (frame->stages && tki_cross_into(tk, frame->stages, block, call->values, call->desc.input_count))
        frame->first_block = block;
    const tk_recompute recompute = frame->recompute;
    const int64_t index = block - frame->first_block;
    const bool recomputed = recompute.group && tk->graph->scope.tape && (!recompute.first || index < recompute.first);
    if (!recomputed || index % recompute.group == 0) frame->last_recomputed = NULL, tki_end_parcel(tk, true);
    return recomputed;
}

/* Another stage's block is run only to learn the shape of its output, and to keep count of a cache's layers. */
static void tki_call_elsewhere(tk_context *tk, const tki_call *call, tki_scope scope) {
    const tki_frame *frame = scope.frame;
    const int inputs = call->desc.input_count;
    const bool simple = call->desc.output_count == 1 && !frame->cache && frame->stages->computed != TKI_NO_CHUNK;
    const int64_t mark = tki_mark(tk);
    if (simple)
        call->values[inputs] = tki_hold(tki_recall_block(tk, frame->stages, frame->scene / 2, call->values, inputs));
    tki_unwind(tk, mark);
    if (simple && call->values[inputs]) return;
    tki_call_run(tk, call, scope);
    if (simple) tki_note_block(frame->stages, frame->scene / 2, call->values, inputs, call->values[inputs]);
}

/* Returns whether it got far enough to set the outputs. */
static bool tki_run_block(tk_context *tk, const char *name, tk_block_desc desc, tki_scope scope) {
    const tki_call call = tki_call_open(tk, name, desc);
    if (!call.values) return false;
    for (int i = 0; tk_ok(tk) && i < desc.input_count; i++)
        if (desc.inputs[i].id) call.values[i] = tki_hold(tki_use(tk, name ? name : "tk_forward", desc.inputs[i]));
    const bool outermost = scope.frame && scope.depth == 1;
    const bool recomputed = outermost && tki_enter_block(tk, &call, scope.frame);
    const int64_t forgotten = tk->graph->forgotten;
    scope.forgetful |= recomputed;
    (outermost && scope.frame->stages && tk->graph->elsewhere ? tki_call_elsewhere : tki_call_run)(tk, &call, scope);
    if (outermost) scope.frame->scene++;
    if (recomputed && tk->graph->forgotten > forgotten && tk_ok(tk)) tki_record_replay(tk, &call, scope.frame);
    for (int i = 0; i < desc.output_count; i++) {
        tki_value *output = tk_ok(tk) ? call.values[desc.input_count + i] : NULL;
        desc.outputs[i] = tki_conclude(tk, tki_mark(tk), i == 0 ? name : NULL, output);
    }
    tki_call_close(tk, &call);
    return true;
}

void tk_block(tk_context *tk, const char *name, tk_block_desc desc) {
    name = tki_full_name(tk, name);
    if (tk && !desc.run) tki_fail(&tk->env, "%s: the block has no function", name);
    if (tk && (desc.input_count < 0 || desc.output_count < 0 || (desc.input_count && !desc.inputs) ||
               (desc.output_count && !desc.outputs) || (desc.args_size && !desc.args)))
        tki_fail(&tk->env, "%s: the block's inputs, outputs or args do not agree with their counts", name);
    if (tk && tk_ok(tk) && tki_run_block(tk, name, desc, tk->graph->scope)) return;
    if (desc.outputs && desc.output_count > 0)
        memset(desc.outputs, 0, (size_t)desc.output_count * sizeof *desc.outputs);
}

void tki_run_frame(tk_context *tk, tki_frame *frame, tk_block_desc desc, tk_tensor targets) {
    tki_scope scope = tk->graph->scope;
    scope.frame = frame;
    scope.targets = targets.id ? tki_use(tk, "tk_forward", targets) : NULL;
    if (scope.targets && scope.targets->type != TK_I32) scope.targets = NULL;
    frame->scene = frame->first_block = 0;
    if (frame->cache) frame->cache->calls = 0;
    if (frame->stages) tki_begin_stages(tk, frame->stages);
    tki_run_block(tk, NULL, desc, scope);
    tki_end_parcel(tk, false);
    if (frame->stages) tki_end_stages(tk, frame->stages);
}

/* ======== tensor/read ============================================================================================= */

/* Reading tensors. */

TKI_API void tki_read(tk_context *tk, tki_value *x, int64_t first, int64_t count, float *out);

void tki_read(tk_context *tk, tki_value *x, int64_t first, int64_t count, float *out) {
    const int64_t mark = tki_mark(tk);
    x = tki_gathered(tk, x);
    const int64_t run = !x ? 0 : x->run ? x->run : tki_elements(x->shape);
    uint16_t narrow[TKI_STAGING];
    for (int64_t done = 0, piece; x && done < count && tk_ok(tk); done += piece) {
        const int64_t at = first + done;
        const void *from = tki_view_at(tki_view_by(x, run), at / run, at % run).data;
        piece = tki_min(tki_min(count - done, run - at % run), x->type == TK_F32 ? count : (int64_t)TKI_STAGING);
        tki_download(tk->device, x->type == TK_F32 ? (void *)(out + done) : narrow, from,
                     piece * tki_type_size(x->type));
        if (x->type != TK_F32 && tk_ok(tk)) tki_widen(out + done, narrow, x->type, piece);
    }
    tki_unwind(tk, mark);
}

static bool tki_in_pipeline(const tk_context *tk) { return tk->graph->scope.frame && tk->mesh.layout.pipeline > 1; }

const void *tk_data_of(tk_context *tk, tk_tensor x) {
    const tki_value *value = tki_use(tk, "tk_data_of", x);
    tki_expose_positions(tk, "tk_data_of");
    if (value && tki_in_pipeline(tk))
        tki_fail(&tk->env, "tk_data_of cannot be called in a pipeline's model, whose tensors are on one stage only");
    if (value && value->run) tki_fail(&tk->env, "tk_data_of: the tensor is a view; tk_scale by 1 makes a dense copy");
    if (value && value->cut.ranks) tki_fail(&tk->env, "tk_data_of: the tensor is split among ranks");
    return value && tk_ok(tk) ? value->data : NULL;
}

void tk_read(tk_context *tk, tk_tensor x, int64_t first, int64_t count, float *out) {
    tki_value *value = tki_use(tk, "tk_read", x);
    if (!value) return;
    tki_expose_positions(tk, "tk_read");
    if (tki_in_pipeline(tk) && tk->graph->scope.depth == 1)
        tki_fail(&tk->env, "tk_read cannot be called between a pipeline's blocks, as one stage only has the values");
    if (value->type == TK_I32) tki_fail(&tk->env, "tk_read: the tensor holds ids");
    if (!out) tki_fail(&tk->env, "tk_read: there is no buffer");
    if (first < 0 || count < 0 || count > tki_elements(tki_whole_shape(value)) - first)
        tki_fail(&tk->env, "tk_read: %lld elements from %lld on do not lie in %s", (long long)count, (long long)first,
                 tki_describe(tki_whole_shape(value)).text);
    if (tk_ok(tk)) tki_read(tk, value, first, count, out);
}

/* ======== tensor/product ========================================================================================== */

/* Products of matrices, in their own type or in FP8. */

/* How one tensor is brought to FP8. A weight has three. */
typedef struct tki_scaling {
    tk_type type;
    float scale;
    uint32_t *largest; /* on the device: the bits of max |x| since the scale was set */
} tki_scaling;

enum { TKI_OF_INPUT, TKI_OF_WEIGHT, TKI_OF_GRADIENT, TKI_SCALINGS };

/* A weight's scalings if its products are to be FP8 here: in training, and within a block. Otherwise NULL. */
TKI_API const tki_scaling *tki_scalings_of(const tk_context *tk, const tki_value *weight);

/* An operand x[rows, columns]. With a scaling, a product takes one of its FP8 forms, and makes that if it is absent. */
typedef struct tki_factor {
    tki_view x;
    const tki_scaling *scaling;
    tki_value *plain, *turned;
} tki_factor;

/* `scalings` may be NULL. */
static inline tki_factor tki_factor_of(tki_view x, const tki_scaling *scalings, int which) {
    const tki_factor factor = {x, scalings ? scalings + which : NULL, NULL, NULL};
    return factor;
}

/* Makes those forms in one pass, if it has a scaling. They last until the stack is unwound. */
TKI_API void tki_quantize(tk_context *tk, tki_factor *factor, int64_t rows, int64_t columns, bool plain, bool turned);

/* Runs the product of a and b, which stand in for those of `args`, and counts its work. */
TKI_API void tki_run_product(tk_context *tk, tki_matmul_args args, tki_factor a, tki_factor b);

/* Products whose epilogue only writes to `out`. Nothing runs if `out` is absent. */
typedef enum tki_transposed { TKI_NEITHER, TKI_A_TRANSPOSED, TKI_B_TRANSPOSED } tki_transposed;
TKI_API void tki_multiply_factors(tk_context *tk, tki_view out, tki_factor a, tki_factor b, tki_transposed transposed,
                                  int64_t m, int64_t n, int64_t k);
TKI_API void tki_multiply(tk_context *tk, tki_view out, tki_view a, tki_view b, tki_transposed transposed, int64_t m,
                          int64_t n, int64_t k);

const tki_scaling *tki_scalings_of(const tk_context *tk, const tki_value *weight) {
    const tki_scope *scope = &tk->graph->scope;
    return weight && weight->loan && scope->tape && scope->depth > 1 ? weight->loan->scalings : NULL;
}

void tki_quantize(tk_context *tk, tki_factor *factor, int64_t rows, int64_t columns, bool plain, bool turned) {
    const tki_scaling *scaling = factor->scaling;
    if (!scaling || !(plain || turned)) return;
    if (plain) factor->plain = tki_value_new(tk, scaling->type, tki_shape_2d(rows, columns));
    if (turned)
        factor->turned = tki_value_new(tk, scaling->type, tki_shape_2d(columns, tki_round_up(rows, TKI_FP8_MULTIPLE)));
    const tki_quantize_args args = {rows,
                                    columns,
                                    factor->x,
                                    scaling->scale,
                                    scaling->type,
                                    plain ? (uint8_t *)tki_matrix(factor->plain).data : NULL,
                                    turned ? (uint8_t *)tki_matrix(factor->turned).data : NULL,
                                    scaling->largest};
    tki_run_quantize(tk->device, &args);
}

/* The FP8 form whose rows run along k, of a factor that is stored as [size, k] or, if `across`, as [k, size]. */
static tki_view tki_along_depth(tk_context *tk, tki_factor factor, int64_t size, int64_t k, bool across) {
    tki_quantize(tk, &factor, across ? k : size, across ? size : k, !across && !factor.plain, across && !factor.turned);
    return tki_matrix(across ? factor.turned : factor.plain);
}

void tki_run_product(tk_context *tk, tki_matmul_args args, tki_factor a, tki_factor b) {
    const int64_t mark = tki_mark(tk);
    tk->device->flops += 2 * (double)args.m * (double)args.n * (double)args.k;
    args.a = a.x, args.b = b.x;
    if (a.scaling && b.scaling) {
        args.a = tki_along_depth(tk, a, args.m, args.k, args.a_transposed);
        args.b = tki_along_depth(tk, b, args.n, args.k, !args.b_transposed);
        args.a_transposed = false, args.b_transposed = true, args.k = tki_round_up(args.k, TKI_FP8_MULTIPLE);
        args.unscale = (float)(1 / ((double)a.scaling->scale * b.scaling->scale));
    }
    tki_run_matmul(tk->device, &args);
    tki_unwind(tk, mark);
}

void tki_multiply_factors(tk_context *tk, tki_view out, tki_factor a, tki_factor b, tki_transposed transposed,
                          int64_t m, int64_t n, int64_t k) {
    tki_matmul_args args = TKI_ZERO;
    args.m = m, args.n = n, args.k = k, args.then.out = out;
    args.a_transposed = transposed == TKI_A_TRANSPOSED, args.b_transposed = transposed == TKI_B_TRANSPOSED;
    if (out.data) tki_run_product(tk, args, a, b);
}

void tki_multiply(tk_context *tk, tki_view out, tki_view a, tki_view b, tki_transposed transposed, int64_t m, int64_t n,
                  int64_t k) {
    tki_multiply_factors(tk, out, tki_factor_of(a, NULL, 0), tki_factor_of(b, NULL, 0), transposed, m, n, k);
}

/* ======== tensor/operands ========================================================================================= */

/* What the ops share: checked operands and dropout keys. */

/* Ops run attention through this, which counts the work. It runs backward if there is a dy. */
TKI_API void tki_attend(tk_context *tk, const tki_attention_args *args);

/* A handle's value if it is real and no loss. */
TKI_API tki_value *tki_use_real(tk_context *tk, const char *op, tk_tensor x);
/* x, or a copy if the rows of its last axis are not evenly spaced. */
TKI_API tki_value *tki_as_rows(tk_context *tk, const char *op, tki_value *x);
/* Both of those, and gathered if it is cut along its last axis. */
TKI_API tki_value *tki_use_rows(tk_context *tk, const char *op, tk_tensor x);
/* A table of rows, gathered unless each rank has one run of them. */
TKI_API tki_value *tki_use_table(tk_context *tk, const char *op, tk_tensor x);
/* A handle's value if it holds ids below `count`. */
TKI_API tki_value *tki_use_ids(tk_context *tk, const char *op, tk_tensor x, int64_t count, bool may_ignore);
/* The dropout of op `name`, which is off unless a tape is open. */
TKI_API tki_dropout tki_dropout_for(tk_context *tk, const char *name, double probability, int64_t positions);
/* Adds terms[count] to what the model reports of an auxiliary loss, once however often the block runs. With no terms,
 * it only makes the name known. The op forms their gradient itself. */
TKI_API void tki_report_loss(tk_context *tk, const char *name, const float *terms, int64_t count);

tki_value *tki_use_real(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_use(tk, op, x);
    if (value && value->type == TK_I32) tki_fail(&tk->env, "%s: an operand holds ids, not real numbers", op);
    if (value && value->terminal) tki_fail(&tk->env, "%s: an operand is a loss, and no op can follow a loss", op);
    return tk_ok(tk) ? value : NULL;
}

tki_value *tki_use_ids(tk_context *tk, const char *op, tk_tensor x, int64_t count, bool may_ignore) {
    tki_value *ids = tki_use(tk, op, x);
    if (!ids) return NULL;
    if (ids->type != TK_I32) tki_fail(&tk->env, "%s: expected ids, but got real numbers", op);
    int32_t worst = ids->has_ignored && !may_ignore ? TK_IGNORE : ids->lowest_id < 0 ? ids->lowest_id : ids->highest_id;
    if (worst < 0 || worst >= count)
        tki_fail(&tk->env, "%s: id %d is outside the vocabulary of %lld", op, worst, (long long)count);
    return tk_ok(tk) ? ids : NULL;
}

static void tki_pack_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[0].value, node->outputs[0].value->gradient);
}

tki_value *tki_as_rows(tk_context *tk, const char *op, tki_value *x) {
    static const tki_op pack = {tki_pack_backward, NULL, false};
    if (!x || !x->run || x->run == tki_columns(x)) return x;
    tki_value *dense = tki_part_new(tk, x->type, tki_whole_shape(x), x->cut);
    tki_copy(tk, dense, x, false);
    const tki_node_desc node = {&pack, op, &x, &dense, 1, 1, 0, 0};
    tki_record(tk, node);
    return dense;
}

tki_value *tki_use_rows(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *value = tki_use_real(tk, op, x);
    return tki_as_rows(tk, op,
                       value && tki_is_cut_along(value, value->shape.rank - 1) ? tki_whole(tk, op, value) : value);
}

tki_value *tki_use_table(tk_context *tk, const char *op, tk_tensor x) {
    tki_value *table = tki_use_real(tk, op, x);
    return tki_is_cut_along(table, 0) && !table->cut.pieces[1] ? table : tki_whole(tk, op, table);
}

tki_dropout tki_dropout_for(tk_context *tk, const char *name, double probability, int64_t positions) {
    tki_dropout dropout = TKI_ZERO;
    if (!tki_is_within(probability, 0, 1) || probability == 1)
        tki_fail(&tk->env, "%s: a dropout probability is at least 0 and below 1, not %g", name, probability);
    const tk_tape *tape = tk_ok(tk) ? tk->graph->scope.tape : NULL;
    if (!tape || probability == 0) return dropout;
    dropout.threshold = (uint32_t)(probability * 4294967296.0);
    dropout.scale = (float)(1 / (1 - probability));
    dropout.key = tki_key_named(tki_key_at(tki_key_named(tk->seed, "dropout"), (uint64_t)tape->desc.iteration), name);
    dropout.first_sample = tape->desc.first_sample;
    dropout.positions = positions, dropout.spread = tki_spread_of(tk, positions);
    return dropout;
}

void tki_report_loss(tk_context *tk, const char *name, const float *terms, int64_t count) {
    tki_frame *frame = tk_ok(tk) && !tk->graph->scope.replaying ? tk->graph->scope.frame : NULL;
    const int64_t index = frame ? tki_names_add(&tk->env, &frame->terms, name) : -1;
    if (index >= TKI_MOST_LOSS_TERMS)
        tki_fail(&tk->env, "%s: a model has at most %d auxiliary losses", name, TKI_MOST_LOSS_TERMS);
    if (index < 0 || !terms || !tk_ok(tk)) return;
    const tki_measure_args sum = {count, tki_view_of((void *)terms, TK_F32, 0), 0, 1, frame->term_totals + index, NULL};
    tki_run_measure(tk->device, &sum);
}

void tki_attend(tk_context *tk, const tki_attention_args *args) {
    const double length = (double)args->length, window = (double)args->window;
    const double pairs = window * (length - (window - 1) / 2) + (args->causal ? 0 : length * (length - 1) / 2);
    tk->device->flops += (args->dy.data ? 10 : 4) * pairs * (double)(args->samples * args->heads * args->head_size);
    (args->dy.data ? tki_run_attention_backward : tki_run_attention)(tk->device, args);
}

/* ======== tensor/norm ============================================================================================= */

/* LayerNorm and RMSNorm. */

typedef struct tki_norm_desc {
    const char *name;
    tk_tensor gain, bias;
    bool centered;
    double epsilon;
} tki_norm_desc;

TKI_API tk_tensor tki_norm(tk_context *tk, tk_tensor x, tki_norm_desc desc);

/* The same in steps, so that another op's kernel can take the norm in: plan it, run it, and record it. */
typedef struct tki_norm_plan {
    const char *name;
    tki_value *operands[3]; /* x, the gain and the bias */
    tki_value *y, *stats;   /* NULL on failure, or if there was no x */
    tki_norm_args args;
} tki_norm_plan;

TKI_API tki_norm_plan tki_plan_norm(tk_context *tk, tki_value *x, const tki_norm_desc *desc);
TKI_API void tki_record_norm(tk_context *tk, const tki_norm_plan *plan);

tki_norm_plan tki_plan_norm(tk_context *tk, tki_value *x, const tki_norm_desc *desc) {
    tki_norm_plan plan = TKI_ZERO;
    if (!x) return plan;
    tki_norm_args *args = &plan.args;
    plan.name = desc->name;
    plan.operands[0] = x;
    args->x = tki_matrix(x);
    for (int i = 1; i <= (desc->bias.id ? 2 : 1); i++)
        plan.operands[i] =
            tki_applied_to(tk, desc->name, tki_use_real(tk, desc->name, i == 1 ? desc->gain : desc->bias), &x->cut);
    args->gain = tki_matrix(plan.operands[1]), args->bias = tki_matrix(plan.operands[2]);
    args->rows = tki_rows(x), args->columns = tki_columns(x);
    if (args->columns > TKI_MAX_NORM_WIDTH)
        tki_fail(&tk->env, "%s: a norm's width is at most %d, not %lld", desc->name, TKI_MAX_NORM_WIDTH,
                 (long long)args->columns);
    args->centered = desc->centered;
    args->epsilon = (float)desc->epsilon;
    args->y = tki_matrix(plan.y = tki_part_new(tk, x->type, tki_whole_shape(x), x->cut));
    args->stats = (float *)tki_matrix(plan.stats = tki_value_new(tk, TK_F32, tki_shape_2d(args->rows, 2))).data;
    return plan;
}

static void tki_norm_backward(tk_context *tk, tki_node *node) {
    tki_norm_args args = *(const tki_norm_args *)node->state;
    args.x = tki_matrix(node->inputs[0].value), args.gain = tki_matrix(node->inputs[1].value);
    args.stats = (float *)node->extras[0].value->data;
    args.dy = tki_matrix(node->outputs[0].value->gradient);
    args.dx = tki_gradient_view(tk, node->inputs[0].value, args.columns);
    args.dgain = tki_gradient_view(tk, node->inputs[1].value, args.columns);
    args.dbias = tki_gradient_view(tk, node->inputs[2].value, args.columns);
    args.workspace = tki_workspace(tk, tki_most_pieces(args.rows), 2 * args.columns);
    tki_run_norm_backward(tk->device, &args);
}

void tki_record_norm(tk_context *tk, const tki_norm_plan *plan) {
    static const tki_op op = {tki_norm_backward, NULL, false};
    const tki_node_desc shape = {&op, plan->name, plan->operands, &plan->y, 3, 1, 1, sizeof plan->args};
    tki_node *node = tki_record(tk, shape);
    if (!node) return;
    *(tki_norm_args *)node->state = plan->args;
    tki_save(&node->inputs[0]);
    tki_save(&node->inputs[1]);
    tki_save_extra(node, 0, plan->stats);
}

tk_tensor tki_norm(tk_context *tk, tk_tensor x, tki_norm_desc desc) {
    const int64_t mark = tki_mark(tk);
    const tki_norm_plan plan = tki_plan_norm(tk, tki_use_rows(tk, desc.name, x), &desc);
    if (plan.y) tki_run_norm(tk->device, &plan.args);
    tki_record_norm(tk, &plan);
    return tki_conclude(tk, mark, desc.name, plan.y);
}

/* ======== tensor/ops ============================================================================================== */

/* Ops with an epilogue. */

/* What follows an op's result: dropout(activation(result + bias)) + residual. Each part is optional. */
typedef struct tki_ending {
    tk_tensor bias, residual;
    tk_activation activation;
    double dropout;
} tki_ending;

/* The inputs of a node with an ending; its extras, which are the activation's argument and x in FP8; and its state. */
enum { TKI_X, TKI_WEIGHT, TKI_BIAS, TKI_RESIDUAL, TKI_OPERANDS };
enum { TKI_Z, TKI_TURNED_X, TKI_ENDING_EXTRAS };

typedef struct tki_ending_state {
    tk_activation activation;
    tki_dropout dropout;
    float scale;                 /* of a map */
    const tki_scaling *scalings; /* of a product */
} tki_ending_state;

typedef struct tki_begun {
    tki_value *y; /* NULL on failure */
    tki_epilogue then;
    tki_node *node;
} tki_begun;

/* Whether an output with this cut can have that ending: a dropout mask has to find its coordinates. */
TKI_API bool tki_can_end(const tki_cut *cut, tki_ending ending);
/* Makes an op's output, whose whole has that shape, its epilogue and its node. The first two operands are set. */
TKI_API tki_begun tki_begin(tk_context *tk, const tki_op *op, const char *name, tki_value *operands[TKI_OPERANDS],
                            tk_shape shape, tki_cut cut, tki_ending ending);
/* Takes dy back through the epilogue in one pass, serving the residual and the bias, and returns what is left. */
TKI_API tki_value *tki_ending_backward(tk_context *tk, const tki_node *node);
/* An ending as an op of its own; x itself if it is empty. */
TKI_API tki_value *tki_ended(tk_context *tk, const char *name, tki_value *x, tki_ending ending);

bool tki_can_end(const tki_cut *cut, tki_ending ending) {
    const bool along_rows = cut->axis == cut->whole.rank - 1 && !cut->pieces[1];
    return !cut->ranks || ending.dropout == 0 || cut->axis == TKI_TOKENS || along_rows;
}

/* Checks the bias and the residual, and cuts them as the output is. */
static void tki_ending_operands(tk_context *tk, const char *name, tki_value *operands[TKI_OPERANDS], tk_shape shape,
                                tki_cut cut, tki_ending ending) {
    tki_value *bias = ending.bias.id ? tki_use_real(tk, name, ending.bias) : NULL;
    tki_value *residual = ending.residual.id ? tki_use_real(tk, name, ending.residual) : NULL;
    const tk_shape row = {1, {shape.size[shape.rank - 1]}};
    if (bias && !tki_same_shape(tki_whole_shape(bias), row))
        tki_fail(&tk->env, "%s: the bias %s does not fit %s", name, tki_describe(tki_whole_shape(bias)).text,
                 tki_describe(shape).text);
    if (residual && !tki_same_shape(tki_whole_shape(residual), shape))
        tki_fail(&tk->env, "%s: cannot add %s and %s", name, tki_describe(shape).text,
                 tki_describe(tki_whole_shape(residual)).text);
    operands[TKI_BIAS] = cut.ranks && cut.axis == shape.rank - 1 ? tki_recut(tk, name, bias, tki_cut_like(cut, row, 0))
                                                                 : tki_applied_to(tk, name, bias, &cut);
    operands[TKI_RESIDUAL] = tki_as_rows(tk, name, tki_recut(tk, name, residual, cut));
}

tki_begun tki_begin(tk_context *tk, const tki_op *op, const char *name, tki_value *operands[TKI_OPERANDS],
                    tk_shape shape, tki_cut cut, tki_ending ending) {
    tki_begun begun = TKI_ZERO;
    if (!tki_check_shape(tk, name, shape)) return begun;
    tki_ending_operands(tk, name, operands, shape, cut, ending);
    if (!tki_is_activation(ending.activation))
        tki_fail(&tk->env, "%s: no activation is numbered %d", name, ending.activation);
    const int64_t rows = tki_elements(shape) / shape.size[shape.rank - 1];
    tki_ending_state state = {ending.activation,
                              tki_dropout_for(tk, name, ending.dropout, tki_max(1, rows / shape.size[0])), 1, NULL};
    *(cut.axis == TKI_TOKENS ? &state.dropout.first_row : &state.dropout.first_column) = tki_cut_range(&cut).first;
    tki_value *y = tki_part_new(tk, tk->precision, shape, cut), *z = NULL;
    const tki_node_desc node = {op, name, operands, &y, TKI_OPERANDS, 1, TKI_ENDING_EXTRAS, sizeof state};
    if ((begun.node = tki_record(tk, node))) {
        *(tki_ending_state *)begun.node->state = state;
        if (ending.activation) z = tki_part_new(tk, tk->precision, shape, cut);
        tki_save_extra(begun.node, TKI_Z, z);
    }
    begun.then.out = tki_matrix(y);
    begun.then.bias = tki_matrix(operands[TKI_BIAS]);
    begun.then.residual = tki_matrix(operands[TKI_RESIDUAL]);
    begun.then.keep_z = tki_matrix(z);
    begun.then.activation = state.activation;
    begun.then.dropout = state.dropout;
    begun.y = tk_ok(tk) ? y : NULL;
    return begun;
}

tki_value *tki_ending_backward(tk_context *tk, const tki_node *node) {
    const tki_ending_state *state = (const tki_ending_state *)node->state;
    tki_value *dy = node->outputs[0].value->gradient, *dz = dy;
    tki_add_gradient(tk, node->inputs[TKI_RESIDUAL].value, dy);
    tki_map_args map = TKI_ZERO;
    map.rows = tki_rows(dy), map.columns = tki_columns(dy);
    map.x = tki_matrix(dy);
    map.scale = state->scale;
    if (state->activation || state->dropout.threshold || state->scale != 1) {
        if (dy->holds > 1) dz = tki_value_new(tk, dy->type, dy->shape);
        map.then.out = tki_matrix(dz);
        map.then.activation = state->activation;
        map.then.slope_at = tki_matrix(node->extras[TKI_Z].value);
        map.then.dropout = state->dropout;
    }
    map.column_sums = tki_gradient_view(tk, node->inputs[TKI_BIAS].value, map.columns);
    if (map.column_sums.data) map.workspace = tki_workspace(tk, tki_most_pieces(map.rows), map.columns);
    if (map.then.out.data || map.column_sums.data) tki_run_map(tk->device, &map);
    return tk_ok(tk) ? dz : NULL;
}

static void tki_map_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[TKI_X].value, tki_ending_backward(tk, node));
}

/* The result is cut as x is or, if x is whole, as the residual is. */
static tki_value *tki_mapped(tk_context *tk, const char *name, tki_value *x, double scale, tki_ending ending) {
    static const tki_op op = {tki_map_backward, NULL, false};
    if (!x) return NULL;
    const tk_shape shape = tki_whole_shape(x);
    const tki_value *residual = ending.residual.id && !x->cut.ranks ? tki_use(tk, name, ending.residual) : NULL;
    tki_cut cut = residual && tki_same_shape(tki_whole_shape(residual), shape) ? residual->cut : x->cut;
    if (!tki_can_end(&cut, ending)) memset(&cut, 0, sizeof cut);
    tki_value *operands[TKI_OPERANDS] = {x = tki_as_rows(tk, name, tki_recut(tk, name, x, cut))};
    const tki_begun begun = tki_begin(tk, &op, name, operands, shape, cut, ending);
    if (!x || !begun.y) return NULL;
    if (begun.node) ((tki_ending_state *)begun.node->state)->scale = (float)scale;
    tki_map_args map = TKI_ZERO;
    map.rows = tki_rows(x), map.columns = tki_columns(x);
    map.x = tki_matrix(x);
    map.scale = (float)scale;
    map.then = begun.then;
    tki_run_map(tk->device, &map);
    return begun.y;
}

tki_value *tki_ended(tk_context *tk, const char *name, tki_value *x, tki_ending ending) {
    const bool empty =
        !ending.bias.id && !ending.residual.id && !ending.activation && tki_is_within(ending.dropout, 0, 0);
    return empty ? x : tki_mapped(tk, name, x, 1, ending);
}

static tk_tensor tki_map(tk_context *tk, const char *name, tk_tensor x, double scale, tki_ending ending) {
    const int64_t mark = tki_mark(tk);
    name = tki_full_name(tk, name);
    return tki_conclude(tk, mark, name, tki_mapped(tk, name, tki_use_real(tk, name, x), scale, ending));
}

tk_tensor tk_add(tk_context *tk, tk_tensor a, tk_tensor b) {
    tki_ending ending = TKI_ZERO;
    ending.residual = b;
    tki_use(tk, "add", b);
    return tki_map(tk, "add", a, 1, ending);
}

tk_tensor tk_scale(tk_context *tk, tk_tensor x, double factor) {
    const tki_ending ending = TKI_ZERO;
    return tki_map(tk, "scale", x, factor, ending);
}

tk_tensor tk_activate(tk_context *tk, tk_tensor x, tk_activation activation) {
    tki_ending ending = TKI_ZERO;
    ending.activation = activation;
    return tki_map(tk, "activate", x, 1, ending);
}

tk_tensor tk_dropout(tk_context *tk, const char *name, tk_tensor x, double probability) {
    tki_ending ending = TKI_ZERO;
    ending.dropout = probability;
    return tki_map(tk, name, x, 1, ending);
}

/* ======== tensor/gate ============================================================================================= */

/* Gated activations. */

/* The kernel's arguments for rows of z that are [first half, second half] if `gated`. It lacks y, dy, dz and dfactor.
 */
TKI_API tki_gate_args tki_gate_of(const tki_value *z, tk_activation activation, bool gated);
/* Runs that backward, into rows like z's. */
TKI_API void tki_run_gate_backward(tk_context *tk, tki_gate_args args, tki_view dy, tki_view dz);
/* The op: activation(first half of z's last axis) x its second half. */
TKI_API tki_value *tki_gated(tk_context *tk, const char *name, tki_value *z, tk_activation activation);

tki_gate_args tki_gate_of(const tki_value *z, tk_activation activation, bool gated) {
    tki_gate_args args = TKI_ZERO;
    if (!z) return args;
    args.rows = tki_rows(z), args.columns = tki_columns(z) / (gated ? 2 : 1), args.activation = activation;
    args.z = tki_matrix(z);
    if (gated) args.factor = tki_view_at(args.z, 0, args.columns);
    return args;
}

void tki_run_gate_backward(tk_context *tk, tki_gate_args args, tki_view dy, tki_view dz) {
    args.dy = dy, args.dz = dz;
    if (args.factor.data) args.dfactor = tki_view_at(dz, 0, args.columns);
    tki_run_gate(tk->device, &args);
}

static void tki_gated_backward(tk_context *tk, tki_node *node) {
    tki_value *z = node->inputs[0].value;
    tki_run_gate_backward(tk, tki_gate_of(z, *(const tk_activation *)node->state, true),
                          tki_matrix(node->outputs[0].value->gradient), tki_gradient_view(tk, z, tki_columns(z)));
}

tki_value *tki_gated(tk_context *tk, const char *name, tki_value *z, tk_activation activation) {
    static const tki_op op = {tki_gated_backward, NULL, false};
    if (!z) return NULL;
    if (!tki_is_activation(activation)) tki_fail(&tk->env, "%s: no activation is numbered %d", name, activation);
    tk_shape shape = tki_whole_shape(z);
    const int last = shape.rank - 1;
    shape.size[last] /= 2;
    if (tki_is_cut_along(z, last) && (z->cut.pieces[0] != shape.size[last] || z->cut.pieces[2]))
        z = tki_whole(tk, name, z);
    if (!z) return NULL;
    const tki_cut cut = tki_is_cut_along(z, last) ? tki_cut_evenly(tk, name, shape, last, NULL)
                                                  : tki_cut_like(z->cut, shape, z->cut.axis);
    tki_value *y = tki_part_new(tk, z->type, shape, cut);
    tki_gate_args args = tki_gate_of(z, activation, true);
    args.y = tki_matrix(y);
    tki_run_gate(tk->device, &args);
    const tki_node_desc node_shape = {&op, name, &z, &y, 1, 1, 0, sizeof activation};
    tki_node *node = tki_record(tk, node_shape);
    if (node) *(tk_activation *)node->state = activation, tki_save(&node->inputs[0]);
    return y;
}

/* ======== tensor/linear =========================================================================================== */

/* Products with a weight, and lookups in one. They take full names; model/layers gives them their parameters. */

/* x[..., in] weight[out, in]^T. With a norm, *normed is that norm of the result. If the weight is cut along `out`, so
 * is the result; if along `in`, the ranks sum their terms. If `gated`, the activation is tki_gated's. */
TKI_API tk_tensor tki_linear(tk_context *tk, const char *name, tk_tensor x, tk_tensor weight, tki_ending ending,
                             bool gated, const tki_norm_desc *norm, tk_tensor *normed);
/* table[ids[...], :]. With no ids: table[position, :], in the residual's shape. */
TKI_API tk_tensor tki_embed(tk_context *tk, const char *name, tk_tensor ids, tk_tensor table, tki_ending ending);

/* dx[rows, in] = dz weight, and dweight[out, in] = dz^T x. If the ranks divide `out`, each has only a term of dx, and
 * they sum those while they form dweight. */
static void tki_linear_backward(tk_context *tk, tki_node *node) {
    tki_value *x = node->inputs[TKI_X].value, *weight = node->inputs[TKI_WEIGHT].value, *dx = NULL;
    const tki_value *dz = tki_ending_backward(tk, node);
    if (!dz) return;
    const bool in_terms = tki_is_cut_along(weight, 0);
    const int64_t rows = tki_rows(dz), in = tki_columns(x), out = weight->shape.size[0];
    const tki_scaling *scalings = ((const tki_ending_state *)node->state)->scalings;
    const bool gathers = in_terms && weight->needs_gradient && !node->extras[TKI_TURNED_X].value;
    tki_factor input = tki_factor_of(tki_matrix(gathers ? tki_gathered(tk, x) : x), scalings, TKI_OF_INPUT);
    tki_factor gradient = tki_factor_of(tki_matrix(dz), scalings, TKI_OF_GRADIENT);
    input.turned = node->extras[TKI_TURNED_X].value;
    tki_quantize(tk, &gradient, rows, out, x->needs_gradient, weight->needs_gradient);
    if (in_terms && x->needs_gradient) dx = tki_value_new(tk, x->type, tki_whole_shape(x));
    tki_multiply_factors(tk, in_terms ? tki_matrix(dx) : tki_gradient_view(tk, x, in), gradient,
                         tki_factor_of(tki_matrix(weight), scalings, TKI_OF_WEIGHT), TKI_NEITHER, rows, in, out);
    dx = tki_start_sum(tk, dx, x->cut);
    tki_multiply_factors(tk, tki_gradient_view(tk, weight, in), gradient, input, TKI_A_TRANSPOSED, out, in, rows);
    if (dx) tki_end_sum(tk);
    if (dx) tki_add_gradient(tk, x, dx);
}

/* Cuts x and the weight so that they fit each other, and returns the cut of the product. */
static tki_cut tki_fit_product(tk_context *tk, const char *name, tki_value **x, tki_value **weight, tk_shape result,
                               tki_ending ending) {
    const int last = result.rank - 1;
    const tki_cut none = TKI_ZERO;
    tki_cut input = (*x)->cut, output = none;
    if (tki_is_cut_along(*weight, 1)) {
        input = tki_cut_like((*weight)->cut, tki_whole_shape(*x), last);
    } else if (tki_is_cut_along(*weight, 0)) {
        output = tki_cut_like((*weight)->cut, result, last);
        if (!tki_can_end(&output, ending)) *weight = tki_whole(tk, name, *weight), input = output = none;
        if (input.axis != TKI_TOKENS) input = none; /* tokens are gathered for the product only, and saved as parts */
    } else {
        if (input.axis == last || !tki_can_end(&input, ending)) input = none;
        output = tki_cut_like(input, result, input.axis);
        *weight = tki_applied_to(tk, name, *weight, &input);
    }
    *x = tki_as_rows(tk, name, tki_recut(tk, name, *x, input));
    return output;
}

/* Saves what the backward pass needs, and returns `rows`, which is x or all of it, as a factor. FP8 keeps its own form
 * of x in the place of x, unless that would take more room. */
static tki_factor tki_save_factors(tk_context *tk, tki_node *node, const tki_value *rows, const tki_scaling *scalings) {
    tki_factor input = tki_factor_of(tki_matrix(rows), scalings, TKI_OF_INPUT);
    if (!node) return input;
    ((tki_ending_state *)node->state)->scalings = scalings;
    tki_save(&node->inputs[TKI_WEIGHT]);
    if (!node->inputs[TKI_WEIGHT].value->needs_gradient) return input;
    tki_quantize(tk, &input, tki_rows(rows), tki_columns(rows), true, rows == node->inputs[TKI_X].value);
    tki_save_extra(node, TKI_TURNED_X, input.turned);
    if (!input.turned) tki_save(&node->inputs[TKI_X]);
    return input;
}

tk_tensor tki_linear(tk_context *tk, const char *name, tk_tensor input, tk_tensor weights, tki_ending ending,
                     bool gated, const tki_norm_desc *norm, tk_tensor *normed) {
    static const tki_op op = {tki_linear_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_use_real(tk, name, input), *weight = tki_use_real(tk, name, weights);
    if (!x || !weight) return tki_conclude(tk, mark, name, NULL);
    tk_shape shape = tki_whole_shape(x);
    const tk_shape matrix = tki_whole_shape(weight);
    if (matrix.rank != 2 || matrix.size[1] != shape.size[shape.rank - 1])
        tki_fail(&tk->env, "%s: the weight %s does not fit the input %s", name, tki_describe(matrix).text,
                 tki_describe(shape).text);
    shape.size[shape.rank - 1] = matrix.size[0];
    const tki_ending after_gate = {{0}, ending.residual, TK_IDENTITY, ending.dropout},
                     before_gate = {ending.bias, {0}, TK_IDENTITY, 0};
    const tk_activation activation = ending.activation;
    if (gated) ending = before_gate;
    const tki_scaling *scalings = tki_scalings_of(tk, weight);
    const tki_cut cut = tki_fit_product(tk, name, &x, &weight, shape, ending);
    const bool in_terms = tki_is_cut_along(weight, 1), fused = norm && !gated && weight && !weight->cut.ranks;
    const tki_ending nothing = TKI_ZERO;
    tki_value *operands[TKI_OPERANDS] = {x, weight};
    const tki_begun begun = tki_begin(tk, &op, name, operands, shape, cut, in_terms ? nothing : ending);
    const tki_value *rows = tki_is_cut_along(weight, 0) ? tki_gathered(tk, x) : x;
    if (!begun.y || !rows || !weight) return tki_conclude(tk, mark, name, NULL);
    const tki_norm_plan plan = tki_plan_norm(tk, fused ? begun.y : NULL, norm);
    tki_matmul_args product = TKI_ZERO;
    product.m = tki_rows(rows), product.n = weight->shape.size[0], product.k = tki_columns(rows);
    product.b_transposed = true, product.then = begun.then, product.norm = fused ? &plan.args : NULL;
    tki_run_product(tk, product, tki_save_factors(tk, begun.node, rows, scalings),
                    tki_factor_of(tki_matrix(weight), scalings, TKI_OF_WEIGHT));
    tki_value *result = in_terms ? tki_ended(tk, name, tki_summed(tk, name, begun.y), ending) : begun.y;
    if (gated) result = tki_ended(tk, name, tki_gated(tk, name, result, activation), after_gate);
    tki_publish(tk, name, result);
    tki_record_norm(tk, &plan);
    tki_hold(plan.y);
    const tk_tensor y = tki_conclude(tk, mark, NULL, result);
    if (norm) *normed = fused ? tki_conclude(tk, tki_mark(tk), norm->name, plan.y) : tki_norm(tk, y, *norm);
    tki_release(tk, plan.y);
    return y;
}

static tki_embed_args tki_embed_shape(const tk_context *tk, const tki_value *ids, const tki_value *table,
                                      const tki_value *y) {
    const int64_t positions = tki_whole_shape(y).size[1];
    const tki_lookup lookup = {ids ? (const int32_t *)ids->data : NULL,
                               positions,
                               tki_cut_range(&y->cut).first,
                               tki_cut_range(&table->cut).first,
                               table->shape.size[0],
                               tki_spread_of(tk, positions)};
    tki_embed_args args = TKI_ZERO;
    args.rows = tki_rows(y), args.columns = tki_columns(y), args.lookup = lookup;
    return args;
}

static void tki_embed_backward(tk_context *tk, tki_node *node) {
    tki_value *table = node->inputs[TKI_WEIGHT].value;
    tki_embed_args args = tki_embed_shape(tk, node->inputs[TKI_X].value, table, node->outputs[0].value);
    args.dy = tki_matrix(tki_ending_backward(tk, node));
    args.dtable = tki_gradient_view(tk, table, args.columns);
    if (!args.dtable.data) return;
    if (!args.dtable.accumulate) tki_copy(tk, table->gradient, NULL, false);
    tki_run_embed_backward(tk->device, &args);
}

tk_tensor tki_embed(tk_context *tk, const char *name, tk_tensor input, tk_tensor weights, tki_ending ending) {
    static const tki_op op = {tki_embed_backward, NULL, false};
    const int64_t mark = tki_mark(tk), count = tk_shape_of(tk, weights).size[0];
    const tki_value *residual = !input.id && ending.residual.id ? tki_use(tk, name, ending.residual) : NULL;
    tki_value *table = tki_use_table(tk, name, weights);
    tki_value *ids = residual ? NULL : tki_use_ids(tk, name, input, count, false);
    tk_shape shape = tk_shape_of(tk, residual ? ending.residual : input);
    if (!table || !tk_ok(tk)) return tki_conclude(tk, mark, name, NULL);
    if (shape.rank != (residual ? 3 : 2))
        tki_fail(&tk->env, "%s: the input %s is not [sample, position%s]", name, tki_describe(shape).text,
                 residual ? ", channel" : "");
    const int64_t past = residual ? tki_past(tk) : 0;
    if (residual && past + shape.size[1] > count)
        tki_fail(&tk->env, "%s: a length of %lld is past the %lld learned positions", name,
                 (long long)past + shape.size[1], (long long)count);
    shape.rank = 3;
    shape.size[2] = tki_columns(table);
    const bool in_terms = table->cut.ranks;
    tki_cut cut = TKI_ZERO;
    if (!in_terms && table->leaf && residual && tki_is_cut_along(residual, TKI_TOKENS)) {
        cut = residual->cut;
        table = tki_applied_to(tk, name, table, &cut);
    }
    const tki_ending nothing = TKI_ZERO;
    tki_value *operands[TKI_OPERANDS] = {ids, table};
    const tki_begun begun = tki_begin(tk, &op, name, operands, shape, cut, in_terms ? nothing : ending);
    if (!begun.y || !table) return tki_conclude(tk, mark, name, NULL);
    if (begun.node) tki_save(&begun.node->inputs[TKI_X]);
    tki_embed_args args = tki_embed_shape(tk, ids, table, begun.y);
    args.table = tki_matrix(table);
    args.then = begun.then;
    tki_run_embed(tk->device, &args);
    return tki_conclude(tk, mark, name,
                        in_terms ? tki_ended(tk, name, tki_summed(tk, name, begun.y), ending) : begun.y);
}

/* ======== tensor/dispatch ========================================================================================= */

/* Moving runs of rows among the ranks of the expert group. */

/* Each rank has `runs` runs of rows for every rank, in the order of those ranks. It receives them in the order of the
 * runs, and within a run in that of the senders. */
typedef struct tki_dispatch {
    int64_t runs;
    const int32_t *counts; /* [senders, receivers, runs] */
} tki_dispatch;

/* The rows that this rank receives in a run. */
TKI_API int64_t tki_rows_received(tk_context *tk, tki_dispatch plan, int64_t run);
/* Sends the rows of `home` to `away`, or `back` again. Both are dense. */
TKI_API void tki_dispatch_rows(tk_context *tk, tki_dispatch plan, tki_view home, tki_view away, bool back);

/* Fills in counts[ranks, ranks] so that each rank deals its tokens out evenly. Every rank gets at least one. */
TKI_API void tki_plan_deal(tk_context *tk, int64_t tokens, int32_t *counts);
/* An op: the tokens of x as [tokens, channels] once they are dealt or, given the shape that they had, returned. */
TKI_API tki_value *tki_dealt(tk_context *tk, const char *name, tki_value *x, const int32_t *counts,
                             const tk_shape *back);

int64_t tki_rows_received(tk_context *tk, tki_dispatch plan, int64_t run) {
    const tk_place place = tk_place_in(tk, TK_GROUP_EXPERT);
    int64_t rows = 0;
    for (int64_t sender = 0; sender < place.size; sender++)
        rows += plan.counts[(sender * place.size + place.rank) * plan.runs + run];
    return rows;
}

static void tki_post_rows(tki_comm *comm, bool sends, tki_view rows, int64_t count, int64_t peer) {
    const tk_exchange exchange = {sends ? TK_SEND : TK_RECEIVE,
                                  sends ? rows.data : NULL,
                                  sends ? NULL : rows.data,
                                  count * rows.stride,
                                  rows.type,
                                  (int)peer};
    tki_post(comm, exchange);
}

void tki_dispatch_rows(tk_context *tk, tki_dispatch plan, tki_view home, tki_view away, bool back) {
    const tk_place place = tk_place_in(tk, TK_GROUP_EXPERT);
    tki_comm *comm = tki_comm_of(tk, TK_GROUP_EXPERT);
    const int32_t *own = plan.counts + (int64_t)place.rank * place.size * plan.runs;
    tki_view kept = home;
    for (int64_t i = 0; i < place.size * plan.runs; home = tki_view_at(home, own[i++], 0)) {
        if (i == place.rank * plan.runs) kept = home;
        if (i / plan.runs != place.rank) tki_post_rows(comm, !back, home, own[i], i / plan.runs);
    }
    for (int64_t i = 0; i < plan.runs * place.size; i++) {
        const int64_t sender = i % place.size;
        const int64_t count = plan.counts[(sender * place.size + place.rank) * plan.runs + i / place.size];
        if (sender == place.rank) {
            tki_copy_bytes(tk->device, back ? kept.data : away.data, back ? away.data : kept.data,
                           count * away.stride * tki_type_size(away.type));
            kept = tki_view_at(kept, count, 0);
        } else {
            tki_post_rows(comm, back, away, count, sender);
        }
        away = tki_view_at(away, count, 0);
    }
    tki_drain(comm);
}

void tki_plan_deal(tk_context *tk, int64_t tokens, int32_t *counts) {
    const int64_t ranks = tk_place_in(tk, TK_GROUP_EXPERT).size;
    const int32_t own = (int32_t)tokens;
    const int32_t *all = (const int32_t *)tki_gather_over(tk, TK_GROUP_EXPERT, &own, sizeof own);
    for (int64_t i = 0; i < ranks * ranks; i++) {
        const int64_t sender = i / ranks, turn = (i % ranks + ranks - sender) % ranks, has = all ? all[sender] : own;
        counts[i] = (int32_t)(has / ranks + (turn < has % ranks));
    }
}

/* The state is the counts, and then whether the op was the way back. */
static void tki_dealt_backward(tk_context *tk, tki_node *node) {
    const int64_t ranks = tk_place_in(tk, TK_GROUP_EXPERT).size;
    const tki_dispatch plan = {1, (const int32_t *)node->state};
    tki_value *x = node->inputs[0].value, *dx = tki_value_new(tk, x->type, x->shape);
    const tki_view dy = tki_matrix(node->outputs[0].value->gradient);
    const bool was_back = plan.counts[ranks * ranks];
    tki_dispatch_rows(tk, plan, was_back ? dy : tki_matrix(dx), was_back ? tki_matrix(dx) : dy, !was_back);
    tki_add_gradient(tk, x, dx);
}

tki_value *tki_dealt(tk_context *tk, const char *name, tki_value *x, const int32_t *counts, const tk_shape *back) {
    static const tki_op op = {tki_dealt_backward, NULL, false};
    if (!x) return NULL;
    const tki_dispatch plan = {1, counts};
    const size_t ranks = (size_t)tk_place_in(tk, TK_GROUP_EXPERT).size;
    const int64_t columns = x->type == TK_I32 ? 1 : tki_columns(x);
    tki_value *y = tki_value_new(tk, x->type, back ? *back : tki_shape_2d(tki_rows_received(tk, plan, 0), columns));
    const tki_view from = tki_view_by(tki_dense(tk, x), columns), to = tki_view_by(y, columns);
    tki_dispatch_rows(tk, plan, back ? to : from, back ? from : to, back);
    const tki_node_desc shape = {&op, name, &x, &y, 1, 1, 0, (ranks * ranks + 1) * sizeof *counts};
    tki_node *node = tki_record(tk, shape);
    if (node) ((int32_t *)memcpy(node->state, counts, ranks * ranks * sizeof *counts))[ranks * ranks] = back != NULL;
    return y;
}

/* ======== tensor/mixture ========================================================================================== */

/* Mixtures of experts. */

enum { TKI_MAX_EXPERTS = 1024 };

typedef struct tki_mixture_desc {
    tk_mixture mixture;
    tk_tensor router, up, down; /* [experts, in], [experts, hidden or twice that, in] and [experts, out, hidden] */
    bool gated;
    tk_activation activation;
    tki_ending ending;
} tki_mixture_desc;

TKI_API tk_tensor tki_mixture(tk_context *tk, const char *name, tk_tensor x, tki_mixture_desc desc);

/* The tokens' routes are sorted by expert, so that each expert's rows are one matrix. If the tensor group divides the
 * hidden channels, every rank routes alike, and all that it computes from the experts on is one term of a sum. If the
 * expert group divides the experts, the sorted rows visit the ranks that have theirs. */

enum { TKI_MIXED, TKI_ROUTER, TKI_UP, TKI_DOWN, TKI_MIXTURE_INPUTS };
enum { TKI_ROUTING, TKI_UP_RESULTS, TKI_DOWN_RESULTS, TKI_TARGETS, TKI_VISITORS, TKI_MIXTURE_EXTRAS };

/* A node's state. A copy of the counts follows it. */
typedef struct tki_mixture_state {
    tki_route_args route;
    tk_activation activation;
    bool gated, in_fp8;
    tki_dispatch plan; /* a run for each of a rank's experts, with the counts of every rank's routes */
    bool visits;
    int64_t rows; /* that this rank's experts get, or 1 for none */
} tki_mixture_state;

typedef enum tki_expert_product { TKI_FORWARD, TKI_TO_INPUT, TKI_TO_WEIGHT } tki_expert_product;

/* For each expert's rows: y = x weight^T, x = y weight, or weight = y^T x. Nothing runs if that output is absent. */
static void tki_multiply_experts(tk_context *tk, tki_expert_product which, const tki_mixture_state *state,
                                 const tki_value *weights, tki_view x_rows, tki_view weight, tki_view y_rows) {
    const int64_t out = weights->shape.size[1], in = weights->shape.size[2];
    const tki_scaling *scalings = state->in_fp8 && weights->loan ? weights->loan->scalings : NULL;
    tki_factor x = tki_factor_of(x_rows, scalings, TKI_OF_INPUT), w = tki_factor_of(weight, scalings, TKI_OF_WEIGHT),
               y = tki_factor_of(y_rows, scalings, TKI_OF_GRADIENT);
    for (int64_t e = 0; e < weights->shape.size[0] && tk_ok(tk); e++) {
        const int64_t rows = tki_rows_received(tk, state->plan, e);
        if (rows && which == TKI_FORWARD) tki_multiply_factors(tk, y.x, x, w, TKI_B_TRANSPOSED, rows, out, in);
        if (rows && which == TKI_TO_INPUT) tki_multiply_factors(tk, x.x, y, w, TKI_NEITHER, rows, in, out);
        if (rows && which == TKI_TO_WEIGHT) tki_multiply_factors(tk, w.x, y, x, TKI_A_TRANSPOSED, out, in, rows);
        x.x = tki_view_at(x.x, rows, 0), y.x = tki_view_at(y.x, rows, 0), w.x = tki_view_at(w.x, out, 0);
    }
}

static tki_value *tki_rows_by_slot(tk_context *tk, const tki_route_args *route, int64_t columns) {
    return tki_value_new(tk, tk->precision, tki_shape_2d(route->tokens * route->active, columns));
}

static tki_value *tki_rows_by_expert(tk_context *tk, const tki_mixture_state *state, int64_t columns) {
    return tki_value_new(tk, tk->precision, tki_shape_2d(state->rows, columns));
}

/* Room for rows at the experts: `home` itself, unless they visit. */
static tki_view tki_room_away(tk_context *tk, const tki_mixture_state *state, tki_view home) {
    return state->visits && home.data ? tki_matrix(tki_rows_by_expert(tk, state, home.stride)) : home;
}

static void tki_travel(tk_context *tk, const tki_mixture_state *state, tki_view home, tki_view away, bool back) {
    if (state->visits && home.data) tki_dispatch_rows(tk, state->plan, home, away, back);
}

static tki_view tki_sorted_rows(tk_context *tk, const tki_route_args *route, const tki_value *x) {
    const tki_lookup lookup = {route->sources, 1, 0, 0, route->tokens, {0, 0, 0}};
    tki_embed_args args = TKI_ZERO;
    args.rows = route->tokens * route->active, args.columns = tki_columns(x), args.lookup = lookup;
    args.table = tki_matrix(x), args.then.out = tki_matrix(tki_rows_by_slot(tk, route, args.columns));
    tki_run_embed(tk->device, &args);
    return args.then.out;
}

static tki_view tki_hidden_rows(tk_context *tk, const tki_mixture_state *state, const tki_value *z) {
    tki_gate_args args = tki_gate_of(z, state->activation, state->gated);
    args.y = tki_matrix(tki_rows_by_expert(tk, state, args.columns));
    tki_run_gate(tk->device, &args);
    return args.y;
}

static tki_combine_args tki_combine_of(const tki_route_args *route, tki_view rows, int64_t columns) {
    tki_combine_args args = TKI_ZERO;
    args.tokens = route->tokens, args.active = route->active, args.columns = columns;
    args.slots = route->slots, args.weights = route->weights, args.x = rows;
    return args;
}

/* From the gradient of the experts' results to that of their inputs, in slots. Returns an absent view if x needs none.
 */
static tki_view tki_experts_backward(tk_context *tk, const tki_node *node, const tki_value *x, tki_view dslots) {
    const tki_mixture_state *state = (const tki_mixture_state *)node->state;
    const tki_view dresults = tki_room_away(tk, state, dslots);
    tki_travel(tk, state, dslots, dresults, false);
    tki_value *up = node->inputs[TKI_UP].value, *down = node->inputs[TKI_DOWN].value;
    const tki_value *z = node->extras[TKI_UP_RESULTS].value;
    const tki_view hidden = tki_hidden_rows(tk, state, z), dz = tki_matrix(tki_value_new(tk, z->type, z->shape));
    tki_multiply_experts(tk, TKI_TO_WEIGHT, state, down, hidden, tki_gradient_view(tk, down, tki_columns(down)),
                         dresults);
    tki_multiply_experts(tk, TKI_TO_INPUT, state, down, hidden, tki_matrix(down), dresults);
    tki_run_gate_backward(tk, tki_gate_of(z, state->activation, state->gated), hidden, dz);
    const tki_view rows =
        state->visits ? tki_matrix(node->extras[TKI_VISITORS].value) : tki_sorted_rows(tk, &state->route, x);
    tki_multiply_experts(tk, TKI_TO_WEIGHT, state, up, rows, tki_gradient_view(tk, up, tki_columns(up)), dz);
    const tki_view drows = node->inputs[TKI_MIXED].value->needs_gradient ? rows : tki_matrix(NULL);
    tki_multiply_experts(tk, TKI_TO_INPUT, state, up, drows, tki_matrix(up), dz);
    const tki_view home =
        state->visits && drows.data ? tki_matrix(tki_rows_by_slot(tk, &state->route, tki_columns(x))) : drows;
    tki_travel(tk, state, home, drows, true);
    return home;
}

static void tki_lay_routes(tki_route_args *route, const tki_value *memory) {
    const int64_t routes = route->tokens * route->active;
    route->logits = (float *)memory->data, route->weights = (float *)memory->data + route->tokens * route->experts;
    route->choices = (int32_t *)(route->weights + routes), route->slots = route->choices + routes;
    route->sources = route->slots + routes, route->counts = route->sources + routes;
}

static void tki_mixture_backward(tk_context *tk, tki_node *node) {
    tki_route_args *kept = &((tki_mixture_state *)node->state)->route;
    tki_lay_routes(kept, node->extras[TKI_ROUTING].value);
    kept->targets = (const int32_t *)tki_matrix(node->extras[TKI_TARGETS].value).data;
    tki_route_args route = *kept;
    tki_value *input = node->inputs[TKI_MIXED].value, *router = node->inputs[TKI_ROUTER].value;
    const tki_value *x = tki_gathered(tk, input), *results = node->extras[TKI_DOWN_RESULTS].value;
    const tk_shape logits = tki_shape_2d(route.tokens, route.experts);
    tki_value *wide = tki_value_new(tk, TK_F32, logits), *dlogits = tki_value_new(tk, input->type, logits);
    if (!x || !wide || !dlogits) return;
    tki_combine_args back = tki_combine_of(&route, tki_matrix(results), tki_columns(results));
    back.dy = tki_matrix(node->outputs[0].value->gradient), back.dx = back.x;
    route.dweights = back.dweights = tki_workspace(tk, route.tokens, route.active);
    tki_run_combine_backward(tk->device, &back);
    route.dlogits = (float *)wide->data;
    tki_run_route_backward(tk->device, &route);
    tki_copy(tk, dlogits, wide, false);

    const int64_t in = tki_columns(x);
    tki_combine_args sum = tki_combine_of(&route, tki_experts_backward(tk, node, x, back.dx), in);
    tki_value *dx = input->needs_gradient ? tki_value_new(tk, x->type, x->shape) : NULL;
    tki_multiply(tk, tki_matrix(dx), tki_matrix(dlogits), tki_matrix(router), TKI_NEITHER, route.tokens, in,
                 route.experts);
    sum.weights = NULL, sum.then.out = tki_matrix(dx), sum.then.out.accumulate = true;
    if (dx) tki_run_combine(tk->device, &sum);
    const bool in_terms = node->inputs[TKI_UP].value->cut.ranks;
    if (in_terms) dx = tki_start_sum(tk, dx, input->cut);
    tki_multiply(tk, tki_gradient_view(tk, router, in), tki_matrix(dlogits), tki_matrix(x), TKI_A_TRANSPOSED,
                 route.experts, in, route.tokens);
    if (in_terms) tki_end_sum(tk);
    if (dx) tki_add_gradient(tk, input, dx);
}

/* Returns the value that holds the route's arrays, and reads the experts' counts back. Shapes have even ones. */
static tki_value *tki_route_tokens(tk_context *tk, const tki_value *x, const tki_value *router, tki_route_args *route,
                                   int32_t *counts) {
    const int64_t tokens = route->tokens, experts = route->experts, routes = tokens * route->active;
    tki_value *memory = tki_value_new(tk, TK_F32, tki_shape_2d(1, tokens * experts + 4 * routes + 2 * experts));
    if (!memory) return NULL;
    float *logits = (float *)memory->data;
    tki_lay_routes(route, memory);
    const bool training = tk->graph->scope.tape;
    if (training && route->router == TK_ROUTER_SINKHORN) route->workspace = tki_workspace(tk, tokens + 1, experts + 1);
    if (training && (route->aux_loss > 0 || route->z_loss > 0)) route->terms = tki_workspace(tk, 2, tokens);
    tki_multiply(tk, tki_view_of(logits, TK_F32, experts), tki_matrix(x), tki_matrix(router), TKI_B_TRANSPOSED, tokens,
                 experts, tki_columns(x));
    tki_run_route(tk->device, route);
    if (route->aux_loss > 0) tki_report_loss(tk, "aux_loss", route->terms, tokens);
    if (route->z_loss > 0) tki_report_loss(tk, "z_loss", route->terms ? route->terms + tokens : NULL, tokens);
    tki_download(tk->device, counts, route->counts, experts * (int64_t)sizeof *counts);
    int64_t counted = 0;
    for (int64_t e = 0; e < experts; e++) counted += counts[e];
    for (int64_t e = 0; !counted && e < experts; e++) counts[e] = (int32_t)(routes / experts + (e < routes % experts));
    return tk_ok(tk) ? memory : NULL;
}

/* Gives the first row of counts[ranks, experts] to the other ranks, and fills in theirs. */
static void tki_plan_visits(tk_context *tk, tki_mixture_state *state, int32_t *counts) {
    const int64_t ranks = tk_place_in(tk, TK_GROUP_EXPERT).size, experts = state->route.experts;
    const int32_t *all =
        (const int32_t *)tki_gather_over(tk, TK_GROUP_EXPERT, counts, experts * (int64_t)sizeof *counts);
    for (int64_t i = 0; i < ranks * experts; i++) counts[i] = all ? all[i] : counts[i % experts];
    state->plan.runs = experts / ranks, state->plan.counts = counts, state->visits = ranks > 1;
    for (int64_t e = 0; e < state->plan.runs; e++) state->rows += tki_rows_received(tk, state->plan, e);
    state->rows = tki_max(state->rows, 1);
}

/* Fills the results by slot. Returns the rows that visited, if any did. */
static tki_value *tki_run_experts(tk_context *tk, const tki_mixture_state *state, tki_value *const *inputs,
                                  const tki_value *x, const tki_value *z, tki_view results) {
    const tki_value *up = inputs[TKI_UP], *down = inputs[TKI_DOWN];
    tki_value *visitors = state->visits ? tki_rows_by_expert(tk, state, tki_columns(x)) : NULL;
    const tki_view sorted = tki_sorted_rows(tk, &state->route, x), away = tki_room_away(tk, state, results);
    tki_travel(tk, state, sorted, tki_matrix(visitors), false);
    tki_multiply_experts(tk, TKI_FORWARD, state, up, visitors ? tki_matrix(visitors) : sorted, tki_matrix(up),
                         tki_matrix(z));
    tki_multiply_experts(tk, TKI_FORWARD, state, down, tki_hidden_rows(tk, state, z), tki_matrix(down), away);
    tki_travel(tk, state, results, away, true);
    return visitors;
}

/* `counts` is room for those of every rank of the expert group. */
static tki_value *tki_mix(tk_context *tk, const char *name, tki_value *inputs[TKI_MIXTURE_INPUTS], tki_value *targets,
                          const tki_mixture_desc *desc, int32_t *counts) {
    static const tki_op op = {tki_mixture_backward, NULL, false};
    const tki_value *x = tki_gathered(tk, inputs[TKI_MIXED]), *up = inputs[TKI_UP], *down = inputs[TKI_DOWN];
    if (!x || !up || !down) return NULL;
    const tki_scope *scope = &tk->graph->scope;
    tki_mixture_state state = TKI_ZERO;
    tki_route_args *route = &state.route;
    state.activation = desc->activation, state.gated = desc->gated,
    state.in_fp8 = tki_scalings_of(tk, up) || tki_scalings_of(tk, down);
    route->tokens = tki_rows(x), route->experts = desc->mixture.experts, route->active = desc->mixture.active;
    route->router = desc->mixture.router, route->first_token = tki_past(tk);
    route->targets = targets ? (const int32_t *)targets->data : NULL;
    route->aux_loss = (float)desc->mixture.aux_loss, route->z_loss = (float)desc->mixture.z_loss;
    route->loss_weight = scope->tape && up->cut.rank == 0 ? (float)scope->tape->desc.loss_weight : 0;
    tki_value *routing = tki_route_tokens(tk, x, inputs[TKI_ROUTER], route, counts);
    tki_plan_visits(tk, &state, counts);

    tk_shape shape = x->shape;
    const int64_t out = shape.size[shape.rank - 1] = down->shape.size[1];
    tki_value *z = tki_rows_by_expert(tk, &state, up->shape.size[1]), *results = tki_rows_by_slot(tk, route, out);
    tki_value *y = tki_value_new(tk, x->type, shape);
    if (!routing || !y) return NULL;
    tki_value *visitors = tki_run_experts(tk, &state, inputs, x, z, tki_matrix(results));
    tki_combine_args combine = tki_combine_of(route, tki_matrix(results), out);
    combine.then.out = tki_matrix(y);
    tki_run_combine(tk->device, &combine);

    const size_t count_bytes = (size_t)(route->experts * tk->mesh.layout.expert) * sizeof *counts;
    const tki_node_desc node_shape = {
        &op, name, inputs, &y, TKI_MIXTURE_INPUTS, 1, TKI_MIXTURE_EXTRAS, sizeof state + count_bytes};
    tki_node *node = tki_record(tk, node_shape);
    if (!node) return y;
    state.plan.counts = (const int32_t *)memcpy((char *)node->state + sizeof state, counts, count_bytes);
    *(tki_mixture_state *)node->state = state;
    tki_value *const extras[TKI_MIXTURE_EXTRAS] = {routing, z, results, targets, visitors};
    for (int i = 0; i < TKI_MIXTURE_INPUTS; i++) tki_save(&node->inputs[i]);
    for (int i = 0; i < TKI_MIXTURE_EXTRAS; i++) tki_save_extra(node, i, extras[i]);
    return y;
}

static tki_value *tki_deal_and_mix(tk_context *tk, const char *name, tki_value *inputs[TKI_MIXTURE_INPUTS],
                                   const tki_mixture_desc *desc, bool dealt) {
    const int64_t ranks = tk->mesh.layout.expert,
                  bytes = ranks * (desc->mixture.experts + ranks) * (int64_t)sizeof(int32_t);
    int32_t *deal = (int32_t *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (!deal) return NULL;
    tk_shape shape = tki_whole_shape(inputs[TKI_MIXED]);
    const int64_t tokens = tki_elements(shape) / shape.size[shape.rank - 1];
    tki_value *targets = tk->graph->scope.targets;
    if (targets && tki_elements(targets->shape) != tokens) targets = NULL;
    if (dealt) {
        tki_plan_deal(tk, tokens, deal);
        inputs[TKI_MIXED] = tki_dealt(tk, name, inputs[TKI_MIXED], deal, NULL),
        targets = tki_dealt(tk, name, targets, deal, NULL);
    }
    tki_value *y = tk_ok(tk) ? tki_mix(tk, name, inputs, targets, desc, deal + ranks * ranks) : NULL;
    if (y) shape.size[shape.rank - 1] = tki_columns(y);
    if (dealt) y = tki_dealt(tk, name, y, deal, &shape);
    tki_recycler_give(&tk->graph->records, deal);
    return y;
}

static bool tki_check_mixture(tk_context *tk, const char *name, const tki_mixture_desc *desc, tk_shape x) {
    const tk_mixture m = desc->mixture;
    if (m.active < 1 || m.active > m.experts || m.experts > TKI_MAX_EXPERTS)
        return tki_fail(&tk->env, "%s: a token cannot take %lld of %lld experts, of which there are at most %d", name,
                        (long long)m.active, (long long)m.experts, TKI_MAX_EXPERTS);
    if ((unsigned)m.router > TK_ROUTER_BALANCED || !tki_is_activation(desc->activation))
        return tki_fail(&tk->env, "%s: no router is numbered %d, or no activation %d", name, m.router,
                        desc->activation);
    if (!tki_is_within(m.aux_loss, 0, 1e30) || !tki_is_within(m.z_loss, 0, 1e30))
        return tki_fail(&tk->env, "%s: a router's losses have finite factors from 0 up, not %g and %g", name,
                        m.aux_loss, m.z_loss);
    if (tki_elements(x) / x.size[x.rank - 1] > INT32_MAX / m.active)
        return tki_fail(&tk->env, "%s: %s has 2^31 routes or more", name, tki_describe(x).text);
    return true;
}

tk_tensor tki_mixture(tk_context *tk, const char *name, tk_tensor input, tki_mixture_desc desc) {
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_use_real(tk, name, input), *router = tki_use_real(tk, name, desc.router);
    tki_value *up = tki_use_real(tk, name, desc.up), *down = tki_use_real(tk, name, desc.down);
    if (!x || !router || !up || !down || !tki_check_mixture(tk, name, &desc, tki_whole_shape(x)))
        return tki_conclude(tk, mark, name, NULL);
    const bool in_terms = up->cut.ranks && down->cut.ranks;
    if (!in_terms) up = tki_whole(tk, name, up), down = tki_whole(tk, name, down);
    const bool dealt = tk->mesh.layout.shuffle_tokens && tk->mesh.layout.expert > 1 && tk->graph->scope.tape;
    if (dealt || !in_terms || !tki_is_cut_along(x, TKI_TOKENS)) x = tki_as_rows(tk, name, tki_whole(tk, name, x));
    tki_value *inputs[TKI_MIXTURE_INPUTS] = {x, up ? tki_applied_to(tk, name, router, &up->cut) : NULL, up, down};
    tki_value *y = x && tk_ok(tk) ? tki_deal_and_mix(tk, name, inputs, &desc, dealt) : NULL;
    return tki_conclude(tk, mark, name, tki_ended(tk, name, in_terms ? tki_summed(tk, name, y) : y, desc.ending));
}

/* ======== tensor/rope ============================================================================================= */

/* Rotary position embeddings. */

/* x is [sample, position, heads, head_size], or has those two as one axis. */
TKI_API tk_tensor tki_rope(tk_context *tk, tk_tensor x, int64_t head_size, tk_rope_desc desc);

static bool tki_set_turns(tk_context *tk, const char *name, tk_rope_desc desc, tki_rope_args *args) {
    if (tki_is_within(desc.share, 0, 0)) desc.share = 1;
    if (tki_is_within(desc.base, 0, 0)) desc.base = 10000;
    if (!tki_is_within(desc.share, 0, 1) || !tki_is_at_least(desc.base, 1))
        return tki_fail(&tk->env, "%s: RoPE's share is 0 to 1 and its base at least 1, not %g and %g", name, desc.share,
                        desc.base);
    const bool scaled = !tki_is_within(desc.factor, 0, 0);
    if (scaled && !(tki_is_at_least(desc.factor, 1) && tki_is_positive(desc.low) &&
                    tki_is_positive(desc.high - desc.low) && desc.original_context > 0))
        return tki_fail(&tk->env,
                        "%s: RoPE's scaling needs a factor of at least 1, 0 < low < high and an original context, not "
                        "%g, %g, %g and %lld",
                        name, desc.factor, desc.low, desc.high, (long long)desc.original_context);
    const int64_t turned = (int64_t)((double)args->head_size * desc.share);
    if (turned % 2 || !turned)
        return tki_fail(&tk->env, "%s: RoPE turns pairs of channels, but %g of a head of %lld is %lld", name,
                        desc.share, (long long)args->head_size, (long long)turned);
    args->pairs = turned / 2, args->interleaved = desc.interleaved;
    for (int64_t i = 0; i < args->pairs; i++) {
        double turns = pow(desc.base, -(double)i / (double)args->pairs) / 6.283185307179586;
        if (scaled) {
            const double kept =
                fmin(1, fmax(0, (turns * (double)desc.original_context - desc.low) / (desc.high - desc.low)));
            turns *= kept + (1 - kept) / desc.factor;
        }
        args->turns[i] = (uint32_t)llround(turns * 4294967296.0);
    }
    return true;
}

/* A gradient is turned the other way. */
static void tki_rope_backward(tk_context *tk, tki_node *node) {
    tki_rope_args *args = (tki_rope_args *)node->state;
    for (int64_t i = 0; i < args->pairs; i++) args->turns[i] = 0 - args->turns[i];
    args->x = tki_view_by(node->outputs[0].value->gradient, args->heads * args->head_size);
    args->y = tki_gradient_view(tk, node->inputs[0].value, args->heads * args->head_size);
    if (args->y.data) tki_run_rope(tk->device, args);
}

tk_tensor tki_rope(tk_context *tk, tk_tensor input, int64_t head_size, tk_rope_desc desc) {
    static const tki_op op = {tki_rope_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    const char *name = tki_full_name(tk, "rope");
    tki_value *x = tki_use_real(tk, name, input);
    if (!x) return tki_conclude(tk, mark, name, NULL);
    const tk_shape shape = tki_whole_shape(x);
    if (head_size < 1 || head_size > TKI_MAX_HEAD_SIZE || shape.rank < 3 ||
        (shape.rank == 4 ? shape.size[3] != head_size : shape.size[2] % head_size))
        tki_fail(&tk->env, "%s: %s is not [sample, position, heads, head_size] with a head size of %lld, from 1 to %d",
                 name, tki_describe(shape).text, (long long)head_size, TKI_MAX_HEAD_SIZE);
    const bool by_heads = tki_is_cut_along(x, 2) && !x->cut.pieces[1] && tk_ok(tk) &&
                          (shape.rank == 4 || x->cut.shares[0] % head_size == 0);
    if (!by_heads) x = tki_whole(tk, name, x);
    tki_rope_args args = TKI_ZERO;
    args.head_size = head_size;
    if (!x || !tki_set_turns(tk, name, desc, &args)) return tki_conclude(tk, mark, name, NULL);
    args.positions = shape.size[1], args.spread = tki_spread_of(tk, args.positions);
    args.rows = shape.size[0] * shape.size[1], args.heads = tki_elements(x->shape) / args.rows / head_size;
    tki_value *y = tki_part_new(tk, x->type, shape, x->cut);
    args.x = tki_view_by(x, args.heads * head_size), args.y = tki_view_by(y, args.heads * head_size);
    tki_run_rope(tk->device, &args);
    const tki_node_desc node_shape = {&op, name, &x, &y, 1, 1, 0, sizeof args};
    tki_node *node = tki_record(tk, node_shape);
    if (node) *(tki_rope_args *)node->state = args;
    return tki_conclude(tk, mark, name, y);
}

/* ======== tensor/ring ============================================================================================= */

/* Attention over positions that the context group divides. Of 2 n equal pieces, rank r has r and 2 n - 1 - r, so a
 * causal mask gives every rank the same work. */

/* Both take the arguments of this rank's own positions, but with the window of a whole sample. */
TKI_API void tki_ring_attention(tk_context *tk, const tki_attention_args *args);
TKI_API void tki_ring_attention_backward(tk_context *tk, const tki_attention_args *args);

/* A rank's keys and values travel side by side, as one *load* [rows, 2 x width]. Each piece of queries meets each piece
 * of keys in a plain call of the kernel, and the results are merged by their softmaxes' denominators. */
typedef struct tki_ring {
    tk_context *tk;
    tki_comm *comm;
    tk_place place;
    tki_attention_args args;
    int64_t rows, width;
    tki_view loads; /* every rank's if they are gathered, or else two that take turns */
    bool gathered;
    tki_view part;        /* forward: one call's result; */
    float *part_log_sums; /* and in both directions, its denominators */
} tki_ring;

static tki_view tki_ring_loads(const tki_ring *ring, int64_t count) {
    return tki_matrix(tki_value_new(ring->tk, ring->args.k.type, tki_shape_2d(count * ring->rows, 2 * ring->width)));
}

static tki_view tki_load_at(const tki_ring *ring, tki_view loads, int64_t index) {
    return tki_view_at(loads, index * ring->rows, 0);
}

static int tki_source_at(const tki_ring *ring, int step) {
    return (ring->place.rank + ring->place.size - step) % ring->place.size;
}

static tki_view tki_load_of(const tki_ring *ring, int step) {
    return tki_load_at(ring, ring->loads, ring->gathered ? tki_source_at(ring, step) : step % 2);
}

/* Starts to send a load to the next rank, and to receive the previous one's. */
static int64_t tki_pass_on(const tki_ring *ring, tki_view from, tki_view to) {
    const int64_t count = ring->rows * 2 * ring->width;
    const tk_exchange send = {TK_SEND, from.data, NULL, count, from.type, tki_source_at(ring, ring->place.size - 1)},
                      receive = {TK_RECEIVE, NULL, to.data, count, to.type, tki_source_at(ring, 1)};
    tki_post(ring->comm, send);
    const int64_t ticket = tki_post(ring->comm, receive);
    tki_flush(ring->comm);
    return ticket;
}

static tki_ring tki_ring_open(tk_context *tk, const tki_attention_args *args) {
    tki_ring ring = TKI_ZERO;
    ring.tk = tk, ring.comm = tki_comm_of(tk, TK_GROUP_CONTEXT), ring.place = tk_place_in(tk, TK_GROUP_CONTEXT);
    ring.args = *args, ring.rows = args->samples * args->length, ring.width = args->kv_heads * args->head_size;
    ring.gathered = tk->mesh.layout.context_gathers;
    ring.loads = tki_ring_loads(&ring, ring.gathered ? ring.place.size : 2);
    ring.part_log_sums = tki_workspace(tk, args->heads, args->length / 2);
    const tki_view own = tki_load_of(&ring, 0);
    tki_copy_rows(tk, own, args->k, ring.rows, ring.width);
    tki_copy_rows(tk, tki_view_at(own, 0, ring.width), args->v, ring.rows, ring.width);
    if (ring.gathered)
        tki_exchange_now(
            ring.comm, tki_exchange_of(TK_ALL_GATHER, own.data, ring.loads.data, ring.rows * 2 * ring.width, own.type));
    return ring;
}

/* The square in which some queries of one piece see keys of another; its length is 0 if none do. */
typedef struct tki_square {
    int64_t length, window;
    int64_t key;              /* its first, within the piece; its queries start with the piece */
    int64_t query_at, key_at; /* the positions of both in the whole sample */
    bool causal;
} tki_square;

static tki_square tki_square_of(const tki_attention_args *args, int64_t query_piece, int64_t key_piece) {
    const int64_t n = args->length / 2, reach = args->window - (query_piece - key_piece) * n;
    const int64_t unseen = args->causal && key_piece > query_piece ? n : tki_min(n, tki_max(0, 1 - reach));
    const tki_square square = {
        n - unseen,      tki_max(1, tki_min(n, reach)), unseen,
        query_piece * n, key_piece * n + unseen,        args->causal && query_piece == key_piece};
    return square;
}

/* Attends to the load of a step: backward, adding to the load of its gradients, if there is one. A piece meets itself
 * first, so all later results have something to merge with. */
static void tki_meet_load(const tki_ring *ring, int step, tki_view dload) {
    const tki_attention_args *all = &ring->args;
    const int64_t n = all->length / 2, last = 2 * (int64_t)ring->place.size - 1, source = tki_source_at(ring, step);
    for (int64_t i = 0; i < 4 * all->samples && tk_ok(ring->tk); i++) {
        const int64_t sample = i / 4, half = i / 2 % 2, key_half = half ^ i % 2;
        const tki_square square =
            tki_square_of(all, half ? last - ring->place.rank : ring->place.rank, key_half ? last - source : source);
        if (!square.length) continue;
        const int64_t row = (2 * sample + half) * n, key = (2 * sample + key_half) * n + square.key;
        const tki_view log_sums = tki_view_of(all->log_sums + (2 * sample * all->heads + half) * n, TK_F32, 2 * n);
        tki_attention_args call = *all;
        call.samples = 1, call.length = square.length, call.window = square.window, call.causal = square.causal;
        call.dropout.first_sample += sample, call.dropout.first_row = square.query_at;
        call.dropout.first_key = square.key_at;
        call.q = tki_view_at(all->q, row, 0), call.y = tki_view_at(all->y, row, 0);
        call.k = tki_view_at(tki_load_of(ring, step), key, 0), call.v = tki_view_at(call.k, 0, ring->width);
        call.log_sums = ring->part_log_sums;
        if (dload.data) {
            call.dy = tki_view_at(all->dy, row, 0), call.dq = tki_view_at(all->dq, row, 0);
            call.dk = tki_view_at(dload, key, 0), call.dv = tki_view_at(call.dk, 0, ring->width);
            call.dq.accumulate |= step || half != key_half;
            call.dk.accumulate = call.dv.accumulate = true;
            tki_copy_rows(ring->tk, tki_view_of(call.log_sums, TK_F32, call.length), log_sums, call.heads, call.length);
            tki_attend(ring->tk, &call);
        } else {
            tki_merge_args merge = {call.length, call.heads,    call.head_size, ring->part,
                                    call.y,      call.log_sums, log_sums};
            merge.y.accumulate = step || half != key_half;
            call.y = ring->part;
            tki_attend(ring->tk, &call);
            tki_run_merge(ring->tk->device, &merge);
        }
    }
}

/* Does so while the next load is on its way. */
static void tki_ring_step(const tki_ring *ring, int step, tki_view dload) {
    const bool more = !ring->gathered && step + 1 < ring->place.size;
    const int64_t ticket = more ? tki_pass_on(ring, tki_load_of(ring, step), tki_load_of(ring, step + 1)) : 0;
    tki_meet_load(ring, step, dload);
    tki_await(ring->comm, ticket);
}

void tki_ring_attention(tk_context *tk, const tki_attention_args *args) {
    const int64_t mark = tki_mark(tk), columns = args->heads * args->head_size;
    tki_ring ring = tki_ring_open(tk, args);
    ring.part = tki_matrix(tki_value_new(tk, args->y.type, tki_shape_2d(args->length / 2, columns)));
    if (args->y.type != TK_F32) ring.args.y = tki_view_of(tki_workspace(tk, ring.rows, columns), TK_F32, columns);
    for (int step = 0; step < ring.place.size; step++) tki_ring_step(&ring, step, tki_matrix(NULL));
    if (args->y.type != TK_F32) tki_copy_rows(tk, args->y, ring.args.y, ring.rows, columns);
    tki_unwind(tk, mark);
}

/* Around the ring, a load's gradient follows it one step behind, and comes home after the last. Returns that. */
static tki_view tki_circle_backward(const tki_ring *ring) {
    const tki_view dloads = tki_ring_loads(ring, 3), arrived = tki_load_at(ring, dloads, 2);
    const tki_view none = tki_matrix(NULL);
    int64_t ticket = 0;
    for (int step = 0; step < ring->place.size; step++) {
        tki_view dload = tki_load_at(ring, dloads, step % 2);
        tki_copy_rows(ring->tk, dload, none, ring->rows, 2 * ring->width);
        tki_ring_step(ring, step, dload);
        tki_await(ring->comm, ticket);
        dload.accumulate = true;
        if (step) tki_copy_rows(ring->tk, dload, arrived, ring->rows, 2 * ring->width);
        ticket = tki_pass_on(ring, dload, arrived);
    }
    tki_await(ring->comm, ticket);
    return arrived;
}

static tki_view tki_gathered_backward(const tki_ring *ring) {
    const tki_view dloads = tki_ring_loads(ring, ring->place.size), own = tki_ring_loads(ring, 1);
    tki_copy_rows(ring->tk, dloads, tki_matrix(NULL), ring->place.size * ring->rows, 2 * ring->width);
    for (int step = 0; step < ring->place.size; step++)
        tki_ring_step(ring, step, tki_load_at(ring, dloads, tki_source_at(ring, step)));
    tki_exchange_now(ring->comm,
                     tki_exchange_of(TK_REDUCE_SCATTER, dloads.data, own.data, ring->rows * 2 * ring->width, own.type));
    return own;
}

void tki_ring_attention_backward(tk_context *tk, const tki_attention_args *args) {
    const tki_ring ring = tki_ring_open(tk, args);
    const tki_view own = ring.gathered ? tki_gathered_backward(&ring) : tki_circle_backward(&ring);
    tki_copy_rows(tk, args->dk, own, ring.rows, ring.width);
    tki_copy_rows(tk, args->dv, tki_view_at(own, 0, ring.width), ring.rows, ring.width);
}

/* ======== tensor/attention ======================================================================================== */

/* The attention op, and the views of its operands. */

typedef struct tki_attention_desc {
    int64_t head_size;
    bool causal;
    int64_t window; /* 0 for none */
    double dropout;
} tki_attention_desc;

/* q, k and v are [sample, position, heads x head_size], or have heads as an axis. The result is the former. */
TKI_API tk_tensor tki_attention(tk_context *tk, const char *name, const tk_tensor qkv[3], tki_attention_desc desc);

/* Cuts x[sample, position, :] into three views [sample, position, heads[i], head_size], with no copy in either pass. */
TKI_API void tki_split_heads(tk_context *tk, const char *name, tk_tensor x, const int64_t heads[3], int64_t head_size,
                             tk_tensor parts[3]);

#include <math.h>

enum { TKI_MAX_LENGTH = 1 << 30 };

static void tki_view_operands(tki_attention_args *args, const tki_value *q, const tki_value *k, const tki_value *v) {
    args->q = tki_view_by(q, args->heads * args->head_size);
    args->k = tki_view_by(k, args->kv_heads * args->head_size);
    args->v = tki_view_by(v, args->kv_heads * args->head_size);
}

static void tki_attention_backward(tk_context *tk, tki_node *node) {
    tki_attention_args args = *(const tki_attention_args *)node->state;
    tki_view_operands(&args, node->inputs[0].value, node->inputs[1].value, node->inputs[2].value);
    args.y = tki_matrix(node->outputs[0].value), args.log_sums = (float *)node->extras[0].value->data;
    args.dy = tki_matrix(node->outputs[0].value->gradient);
    args.dq = tki_gradient_view(tk, node->inputs[0].value, args.heads * args.head_size);
    args.dk = tki_gradient_view(tk, node->inputs[1].value, args.kv_heads * args.head_size);
    args.dv = tki_gradient_view(tk, node->inputs[2].value, args.kv_heads * args.head_size);
    args.workspace = tki_workspace(tk, args.samples * args.kv_heads * 2, tki_attention_sheet(&args));
    (tk->graph->divided ? tki_ring_attention_backward : tki_attend)(tk, &args);
}

/* The heads of an operand that fits the queries' samples and positions, or 0. */
static int64_t tki_heads_of(tk_shape x, tk_shape q, int64_t head_size) {
    if (x.rank < 3 || x.size[0] != q.size[0] || x.size[1] != q.size[1]) return 0;
    if (x.rank == 4) return x.size[3] == head_size ? x.size[2] : 0;
    return x.size[2] % head_size ? 0 : x.size[2] / head_size;
}

static bool tki_attention_shape(tk_context *tk, const char *name, const tk_shape qkv[3], tki_attention_desc desc,
                                tki_attention_args *args) {
    if (desc.head_size < 1 || desc.head_size > TKI_MAX_HEAD_SIZE)
        return tki_fail(&tk->env, "%s: a head's size is 1 to %d, not %lld", name, TKI_MAX_HEAD_SIZE,
                        (long long)desc.head_size);
    if (desc.window < 0) return tki_fail(&tk->env, "%s: the window, %lld, is negative", name, (long long)desc.window);
    args->head_size = desc.head_size;
    args->heads = tki_heads_of(qkv[0], qkv[0], desc.head_size);
    args->kv_heads = tki_heads_of(qkv[1], qkv[0], desc.head_size);
    if (!args->heads || !args->kv_heads || args->heads % args->kv_heads ||
        args->kv_heads != tki_heads_of(qkv[2], qkv[0], desc.head_size))
        return tki_fail(&tk->env, "%s: q %s, k %s and v %s do not fit each other with heads of size %lld", name,
                        tki_describe(qkv[0]).text, tki_describe(qkv[1]).text, tki_describe(qkv[2]).text,
                        (long long)desc.head_size);
    args->samples = qkv[0].size[0], args->length = qkv[0].size[1];
    if (args->length > TKI_MAX_LENGTH)
        return tki_fail(&tk->env, "%s: a length is at most %d, not %lld", name, TKI_MAX_LENGTH,
                        (long long)args->length);
    const int64_t whole = args->length * (tk->graph->divided ? tk->mesh.layout.context : 1);
    if (!desc.causal && tk->graph->padded)
        return tki_fail(
            &tk->env,
            "%s: attention that is not causal needs a length that is a multiple of %d, twice the context degree", name,
            2 * tk->mesh.layout.context);
    args->window = desc.window ? tki_min(desc.window, whole) : whole;
    args->causal = desc.causal;
    args->scale = (float)(1 / sqrt((double)desc.head_size));
    args->dropout = tki_dropout_for(tk, name, desc.dropout, args->length);
    return tk_ok(tk);
}

/* If any operand is cut, each rank takes its share of the heads. Returns the cut of the result. */
static tki_cut tki_share_heads(tk_context *tk, const char *name, tki_value *qkv[3], tk_shape result,
                               tki_attention_args *args) {
    const tk_place place = tk_place_in(tk, TK_GROUP_TENSOR);
    const tki_cut none = TKI_ZERO;
    const bool shared =
        (qkv[0]->cut.ranks || qkv[1]->cut.ranks || qkv[2]->cut.ranks) && args->kv_heads % place.size == 0;
    for (int i = 0; i < 3; i++)
        qkv[i] =
            tki_recut(tk, name, qkv[i], shared ? tki_cut_evenly(tk, name, tki_whole_shape(qkv[i]), 2, NULL) : none);
    if (!shared) return none;
    args->heads /= place.size, args->kv_heads /= place.size;
    args->dropout.first_column = place.rank * args->heads;
    return tki_cut_evenly(tk, name, result, 2, NULL);
}

/* Adds the pass's keys and values to the cache. After the first pass, which attends as any other, a pass is one
 * position: then this attends to the cache, and returns true. */
static bool tki_attend_from_cache(tk_context *tk, tki_value *const qkv[3], const tki_attention_args *args,
                                  int64_t window) {
    const tki_frame *frame = tk_ok(tk) ? tk->graph->scope.frame : NULL;
    tki_cache *cache = frame ? frame->cache : NULL;
    if (!cache) return false;
    const int64_t width = args->kv_heads * args->head_size, call = cache->calls++;
    cache->layers =
        (tki_value **)tki_grow(&tk->env, cache->layers, &cache->capacity, call + 1, sizeof(tki_value *), "the cache");
    if (call == cache->count && tk_ok(tk))
        cache->layers[cache->count++] =
            tki_hold(tki_value_new(tk, tk->precision, tki_shape_2d(2 * cache->room, width)));
    tki_value *kept = tk_ok(tk) ? cache->layers[call] : NULL;
    if (kept && (tki_columns(kept) != width || args->samples != 1 || cache->past + args->length > cache->room))
        tki_fail(&tk->env, "the model's calls of attention differ from one token to the next");
    if (!kept || !tk_ok(tk)) return true;
    for (int i = 0; i < 2; i++)
        tki_copy(tk, tki_value_part(tk, kept, qkv[1 + i]->shape, (i * cache->room + cache->past) * width, 0),
                 qkv[1 + i], false);
    if (!cache->past) return false;
    const int64_t keys = window ? tki_min(window, cache->past + 1) : cache->past + 1;
    const tki_view k = tki_view_at(tki_matrix(kept), cache->past + 1 - keys, 0);
    const tki_decode_args decode = {keys,
                                    args->heads,
                                    args->kv_heads,
                                    args->head_size,
                                    args->scale,
                                    args->q,
                                    k,
                                    tki_view_at(k, cache->room, 0),
                                    args->y,
                                    tki_workspace(tk, args->heads, cache->room)};
    tki_run_decode(tk->device, &decode);
    return true;
}

tk_tensor tki_attention(tk_context *tk, const char *name, const tk_tensor qkv[3], tki_attention_desc desc) {
    static const tki_op op = {tki_attention_backward, NULL, false};
    const int64_t mark = tki_mark(tk);
    tki_value *operands[3];
    tk_shape shapes[3];
    for (int i = 0; i < 3; i++) operands[i] = tki_use_real(tk, name, qkv[i]), shapes[i] = tk_shape_of(tk, qkv[i]);
    tki_attention_args args = TKI_ZERO;
    if (!tk_ok(tk) || !tki_attention_shape(tk, name, shapes, desc, &args)) return tki_conclude(tk, mark, name, NULL);
    const tk_shape shape = {3, {args.samples, args.length, args.heads * args.head_size}};
    tki_value *y = tki_part_new(tk, tk->precision, shape, tki_share_heads(tk, name, operands, shape, &args));
    tki_value *log_sums = tki_value_new(tk, TK_F32, tki_shape_2d(args.samples * args.heads, args.length));
    tki_view_operands(&args, operands[0], operands[1], operands[2]);
    args.y = tki_matrix(y);
    args.log_sums = (float *)tki_matrix(log_sums).data;
    if (!desc.causal) tki_forbid_cache(tk);
    if (tk_ok(tk) && !tki_attend_from_cache(tk, operands, &args, desc.window))
        (tk->graph->divided ? tki_ring_attention : tki_attend)(tk, &args);
    const tki_node_desc node_shape = {&op, name, operands, &y, 3, 1, 1, sizeof args};
    tki_node *node = tki_record(tk, node_shape);
    if (node) {
        *(tki_attention_args *)node->state = args;
        for (int i = 0; i < 3; i++) tki_save(&node->inputs[i]);
        tki_save(&node->outputs[0]);
        tki_save_extra(node, 0, log_sums);
    }
    return tki_conclude(tk, mark, name, y);
}

/* ---- Splitting. The parts' gradients are written side by side into one buffer, the node's extra. ---- */

static void tki_split_backward(tk_context *tk, tki_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        tki_value *part = node->outputs[i].value;
        if (!part->gradient && tki_gradient_view(tk, part, part->run).data) tki_copy(tk, part->gradient, NULL, false);
    }
    tki_add_gradient(tk, node->inputs[0].value, node->extras[0].value);
}

static void tki_split_dispose(tk_context *tk, tki_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        tki_unlink(tk, node->outputs[i].value->whole);
        node->outputs[i].value->whole = NULL;
    }
}

void tki_split_heads(tk_context *tk, const char *name, tk_tensor input, const int64_t heads[3], int64_t head_size,
                     tk_tensor parts[3]) {
    static const tki_op op = {tki_split_backward, tki_split_dispose, false};
    const int64_t mark = tki_mark(tk);
    const tk_shape all = tk_shape_of(tk, input);
    const int64_t widths[3] = {tki_size_mul(heads[0], head_size), tki_size_mul(heads[1], head_size),
                               tki_size_mul(heads[2], head_size)};
    tki_value *x = tki_use_real(tk, name, input), *views[3] = {NULL, NULL, NULL};
    if (x && all.rank != 3)
        tki_fail(&tk->env, "%s: %s is not [sample, position, channel]", name, tki_describe(all).text);
    if (x && x->cut.ranks) x = tki_recut(tk, name, x, tki_cut_evenly(tk, name, all, 2, widths));
    x = tki_as_rows(tk, name, x);
    for (int64_t i = 0, offset = 0; x && i < 3; i++) {
        const tk_shape shape = {4, {all.size[0], all.size[1], heads[i], head_size}};
        const tki_cut cut = x->cut.ranks ? tki_cut_evenly(tk, name, shape, 2, NULL) : x->cut;
        const tk_shape own = tki_part_shape(&cut, shape);
        views[i] = tki_hold(tki_value_part(tk, x, own, offset, own.size[2] * head_size));
        if (views[i]) views[i]->offset = offset, views[i]->cut = cut;
        offset += own.size[2] * head_size;
    }
    tki_value *whole = x ? tki_value_over(tk, x->type, x->shape, NULL) : NULL;
    const tki_node_desc shape = {&op, name, &x, views, 1, 3, 1, 0};
    tki_node *node = tki_record(tk, shape);
    if (node) tki_save_extra(node, 0, whole);
    tki_unwind(tk, mark);
    for (int i = 0; i < 3; i++) {
        if (node) views[i]->whole = tki_link(whole);
        parts[i] = tki_handle(tk, views[i]);
        tki_release(tk, views[i]);
    }
}

/* ======== tensor/loss ============================================================================================= */

/* The output layer and its loss, as one op. */

/* Each chunk of logits reads the table twice and rewrites its gradient. That takes a CPU as long as the products of
 * some tens of rows, and a GPU of 750. So a chunk is this many logits, or a quarter of a GPU's batch, up to some rows.
 */
enum { TKI_LOGITS_CHUNK = 1 << 25, TKI_MOST_CHUNK_ROWS = 8192 };

/* The fp32 cross-entropy of the logits x[..., width] table[vocab, width]^T at each position, a chunk at a time, where
 * `most_logits` stands for TKI_LOGITS_CHUNK. On a tape, each chunk is turned into gradients while it is at hand. */
TKI_API tk_tensor tki_head_loss(tk_context *tk, const char *name, tk_tensor x, tk_tensor table, tk_tensor targets,
                                int64_t most_logits);

/* The forward pass has done the work. */
static void tki_head_backward(tk_context *tk, tki_node *node) {
    tki_add_gradient(tk, node->inputs[0].value, node->extras[0].value);
}

/* Where ranks share the vocabulary, they pool their surveys of it first. */
static void tki_cross_entropy(tk_context *tk, tki_cross_entropy_args args, const tki_cut *cut) {
    const int64_t mark = tki_mark(tk), floats = args.rows * (int64_t)(sizeof(tki_survey) / sizeof(float));
    tki_survey *surveys = cut->ranks ? (tki_survey *)tki_workspace(tk, cut->ranks, floats) : NULL;
    if (surveys) {
        args.first_id = tki_cut_range(cut).first, args.vocab = tki_cut_range(cut).count;
        args.survey = surveys + cut->rank * args.rows;
        tki_run_cross_entropy(tk->device, &args);
        tki_exchange_now(tki_comm_of(tk, TK_GROUP_TENSOR),
                         tki_exchange_of(TK_ALL_GATHER, args.survey, surveys, floats, TK_F32));
        args.survey = NULL, args.surveys = surveys, args.ranks = cut->ranks;
    }
    tki_run_cross_entropy(tk->device, &args);
    tki_unwind(tk, mark);
}

static tki_value *tki_losses(tk_context *tk, const char *name, tki_value *const operands[2], const tki_value *targets,
                             int64_t most_logits) {
    static const tki_op op = {tki_head_backward, NULL, true};
    tki_value *x = tki_gathered(tk, operands[0]), *table = operands[1];
    if (!x) return NULL;
    const int64_t rows = tki_rows(x), width = tki_columns(x), vocab = table->shape.size[0];
    const int64_t padded = tki_max(vocab, table->padded_rows);
    const int64_t most = tki_max(most_logits / padded, tki_min(tki_ceil_div(rows, 4), TKI_MOST_CHUNK_ROWS));
    tki_value *losses = tki_value_new(tk, TK_F32, targets->shape);
    const tki_node_desc shape = {&op, name, operands, &losses, 2, 1, 1, 0};
    tki_node *node = tki_record(tk, shape);
    tki_value *dx = node && operands[0]->needs_gradient ? tki_value_new(tk, x->type, x->shape) : NULL;
    const tki_view logits = tki_matrix(tki_value_new(tk, x->type, tki_shape_2d(tki_min(rows, most), padded)));
    if (!losses || !tk_ok(tk)) return NULL;
    losses->terminal = true;

    tki_cross_entropy_args entropy = TKI_ZERO;
    entropy.vocab = vocab, entropy.padded = padded, entropy.logits = logits;
    entropy.gradient = node != NULL, entropy.weight = node ? (float)tk->graph->scope.tape->desc.loss_weight : 0;
    const int64_t chunk = tki_ceil_div(rows, tki_ceil_div(rows, most));
    for (int64_t row = 0; row < rows; row += chunk) {
        const int64_t count = entropy.rows = tki_min(chunk, rows - row);
        const tki_view x_chunk = tki_view_at(tki_matrix(x), row, 0);
        tki_multiply(tk, logits, x_chunk, tki_matrix(table), TKI_B_TRANSPOSED, count, padded, width);
        entropy.targets = (const int32_t *)targets->data + row, entropy.losses = (float *)losses->data + row;
        tki_cross_entropy(tk, entropy, &table->cut);
        if (!node) continue;
        tki_multiply(tk, tki_view_at(tki_matrix(dx), row, 0), logits, tki_matrix(table), TKI_NEITHER, count, width,
                     padded);
        if (table->cut.ranks && row + count == rows) dx = tki_start_sum(tk, dx, operands[0]->cut);
        tki_multiply(tk, tki_gradient_view(tk, table, width), logits, x_chunk, TKI_A_TRANSPOSED, padded, width, count);
    }
    if (table->cut.ranks) tki_end_sum(tk);
    if (node) tki_save_extra(node, 0, dx);
    return losses;
}

tk_tensor tki_head_loss(tk_context *tk, const char *name, tk_tensor input, tk_tensor weights, tk_tensor target_ids,
                        int64_t most_logits) {
    const int64_t mark = tki_mark(tk);
    tki_value *x = tki_use_real(tk, name, input), *table = tki_use_table(tk, name, weights);
    if (!tki_is_cut_along(table, 0) || !tki_is_cut_along(x, TKI_TOKENS))
        x = tki_as_rows(tk, name, tki_whole(tk, name, x));
    const tki_value *targets = tki_use_ids(tk, name, target_ids, tk_shape_of(tk, weights).size[0], true);
    if (!x || !table || !targets) return tki_conclude(tk, mark, name, NULL);
    tk_shape positions = tki_whole_shape(x);
    positions.rank--;
    if (!tki_same_shape(positions, targets->shape))
        tki_fail(&tk->env, "%s: the targets %s do not fit the input %s", name, tki_describe(targets->shape).text,
                 tki_describe(tki_whole_shape(x)).text);
    tki_value *const operands[2] = {x, table};
    return tki_conclude(tk, mark, name, tk_ok(tk) ? tki_losses(tk, name, operands, targets, most_logits) : NULL);
}

/* ======== data/batch ============================================================================================== */

/* Batches of token ids. */

#ifndef TRAINKIT_NO_IO

/* ======== data/scratch ============================================================================================ */

/* What tokenizers are made of: a map from pairs of numbers, and buffers that worker threads can use. */

typedef struct tki_pair {
    uint64_t key; /* 0 in an empty slot */
    int32_t first, second;
} tki_pair;

/* Maps two numbers that are not negative to two others. It starts as all zero. */
typedef struct tki_pairs {
    tki_pair *slots;
    int64_t count, capacity;
} tki_pairs;

static inline uint64_t tki_pair_key(int32_t a, int32_t b) { return ((uint64_t)a + 1) << 32 | (uint32_t)b; }

static inline tki_pair *tki_pairs_slot(const tki_pairs *map, uint64_t key) {
    const uint64_t mask = (uint64_t)map->capacity - 1;
    uint64_t at = (key ^ key >> 29) * 0x9E3779B97F4A7C15ULL >> 32 & mask;
    while (map->slots[at].key && map->slots[at].key != key) at = (at + 1) & mask;
    return &map->slots[at];
}

/* The entry, or NULL. */
static inline const tki_pair *tki_pairs_find(const tki_pairs *map, int32_t a, int32_t b) {
    const tki_pair *slot = map->slots ? tki_pairs_slot(map, tki_pair_key(a, b)) : NULL;
    return slot && slot->key ? slot : NULL;
}

/* Adds the entry, or replaces it. */
TKI_API void tki_pairs_set(tki_env *env, tki_pairs *map, int32_t a, int32_t b, int32_t first, int32_t second);

typedef struct tki_buffer {
    char *bytes;
    int64_t size, capacity;
} tki_buffer;

/* One thread's memory for encoding. Only the caller's thread may allocate, so a worker has no `env`: if it runs out of
 * room it is `starved`, and the caller does that piece of work again. */
typedef struct tki_scratch {
    tki_env *env;
    bool starved;
    tki_buffer ids;
    tki_buffer normal, spaced; /* the text after the normalizer, and with the pre-tokenizer's spaces */
    tki_buffer symbols, window;
    struct tki_known_word *words;
} tki_scratch;

/* Room for `bytes` after the buffer's size, which stays as it is. NULL once the scratch is starved. */
TKI_API void *tki_buffer_room(tki_scratch *scratch, tki_buffer *buffer, int64_t bytes);
TKI_API void tki_buffer_add(tki_scratch *scratch, tki_buffer *buffer, const void *from, int64_t bytes);

#include <string.h>

void tki_pairs_set(tki_env *env, tki_pairs *map, int32_t a, int32_t b, int32_t first, int32_t second) {
    if (2 * map->count >= map->capacity) {
        tki_pairs larger = {NULL, map->count, tki_max(4 * map->capacity, 256)};
        larger.slots = (tki_pair *)tki_alloc(env, larger.capacity, sizeof(tki_pair), "a tokenizer's table");
        if (!larger.slots) return;
        for (int64_t i = 0; i < map->capacity; i++)
            if (map->slots[i].key) *tki_pairs_slot(&larger, map->slots[i].key) = map->slots[i];
        tki_free(env, map->slots);
        *map = larger;
    }
    const tki_pair entry = {tki_pair_key(a, b), first, second};
    tki_pair *slot = tki_pairs_slot(map, entry.key);
    map->count += !slot->key;
    *slot = entry;
}

void *tki_buffer_room(tki_scratch *scratch, tki_buffer *buffer, int64_t bytes) {
    const int64_t needed = tki_size_add(buffer->size, tki_max(bytes, 1));
    if (needed > buffer->capacity && scratch->env) {
        const int64_t capacity = tki_max(needed, 2 * buffer->capacity);
        char *moved = (char *)tki_alloc_raw(scratch->env, capacity, "a tokenizer's buffer");
        if (moved) {
            if (buffer->size) memcpy(moved, buffer->bytes, (size_t)buffer->size);
            tki_free(scratch->env, buffer->bytes);
            buffer->bytes = moved;
            buffer->capacity = capacity;
        }
    }
    scratch->starved |= needed > buffer->capacity;
    return scratch->starved ? NULL : buffer->bytes + buffer->size;
}

void tki_buffer_add(tki_scratch *scratch, tki_buffer *buffer, const void *from, int64_t bytes) {
    void *to = bytes ? tki_buffer_room(scratch, buffer, bytes) : NULL;
    if (!to) return;
    memcpy(to, from, (size_t)bytes);
    buffer->size += bytes;
}

/* ======== data/unicode_tables ===================================================================================== */

/* Unicode's tables, which tools/unicode_tables.py writes from tokenizers 0.23.3. */

/* clang-format off */
/* From U+0000 on: a number of characters, and their TKI_CHAR bits. */
static const int32_t tki_kind_runs[] = {
9,0,5,3,18,0,1,3,15,0,10,14,7,0,26,9,4,0,1,8,1,0,26,9,10,0,1,3,26,0,1,3,9,0,1,9,7,0,2,6,1,0,1,9,3,0,1,6,1,9,1,0,3,6,1,0,
23,9,1,0,31,9,1,0,458,9,4,0,12,9,14,0,5,9,7,0,1,9,1,0,1,9,17,0,112,8,5,9,1,0,2,9,2,0,4,9,1,0,1,9,6,0,1,9,1,0,3,9,1,0,1,
9,1,0,20,9,1,0,83,9,1,0,139,9,1,0,7,8,166,9,1,0,38,9,2,0,1,9,6,0,41,9,8,0,45,8,1,0,1,8,1,0,2,8,1,0,2,8,1,0,1,8,8,0,27,9,
4,0,4,9,29,0,11,8,5,0,43,9,21,8,10,14,4,0,2,9,1,8,99,9,1,0,1,9,7,8,2,0,6,8,2,9,2,8,1,0,4,8,2,9,10,14,3,9,2,0,1,9,16,0,1,
9,1,8,30,9,27,8,2,0,89,9,11,8,1,9,14,0,10,14,33,9,9,8,2,9,4,0,1,9,2,0,1,8,2,0,22,9,4,8,1,9,9,8,1,9,3,8,1,9,5,8,18,0,25,
9,3,8,4,0,11,9,5,0,24,9,1,0,6,9,8,0,9,8,42,9,24,8,1,0,33,8,54,9,3,8,1,9,18,8,1,9,7,8,10,9,2,8,2,0,10,14,1,0,16,9,3,8,1,
0,8,9,2,0,2,9,2,0,22,9,1,0,7,9,1,0,1,9,3,0,4,9,2,0,1,8,1,9,7,8,2,0,2,8,2,0,3,8,1,9,8,0,1,8,4,0,2,9,1,0,3,9,2,8,2,0,10,
14,2,9,2,0,6,6,2,0,1,9,1,0,1,8,2,0,3,8,1,0,6,9,4,0,2,9,2,0,22,9,1,0,7,9,1,0,2,9,1,0,2,9,1,0,2,9,2,0,1,8,1,0,5,8,4,0,2,8,
2,0,3,8,3,0,1,8,7,0,4,9,1,0,1,9,7,0,10,14,2,8,3,9,1,8,11,0,3,8,1,0,9,9,1,0,3,9,1,0,22,9,1,0,7,9,1,0,2,9,1,0,5,9,2,0,1,8,
1,9,8,8,1,0,3,8,1,0,3,8,2,0,1,9,15,0,2,9,2,8,2,0,10,14,9,0,1,9,6,8,1,0,3,8,1,0,8,9,2,0,2,9,2,0,22,9,1,0,7,9,1,0,2,9,1,0,
5,9,2,0,1,8,1,9,7,8,2,0,2,8,2,0,3,8,7,0,3,8,4,0,2,9,1,0,3,9,2,8,2,0,10,14,1,0,1,9,6,6,10,0,1,8,1,9,1,0,6,9,3,0,3,9,1,0,
4,9,3,0,2,9,1,0,1,9,1,0,2,9,3,0,2,9,3,0,3,9,3,0,12,9,4,0,5,8,3,0,3,8,1,0,4,8,2,0,1,9,6,0,1,8,14,0,10,14,3,6,13,0,5,8,8,
9,1,0,3,9,1,0,23,9,1,0,16,9,2,0,1,8,1,9,7,8,1,0,3,8,1,0,4,8,7,0,2,8,1,0,3,9,2,0,1,9,2,0,2,9,2,8,2,0,10,14,8,0,7,6,1,0,1,
9,3,8,1,0,8,9,1,0,3,9,1,0,23,9,1,0,10,9,1,0,5,9,2,0,1,8,1,9,7,8,1,0,3,8,1,0,4,8,7,0,2,8,6,0,2,9,1,0,2,9,2,8,2,0,10,14,1,
0,2,9,1,8,12,0,4,8,9,9,1,0,3,9,1,0,41,9,2,8,1,9,7,8,1,0,3,8,1,0,4,8,1,9,5,0,3,9,1,8,7,6,3,9,2,8,2,0,10,14,9,6,1,0,6,9,1,
0,3,8,1,0,18,9,3,0,24,9,1,0,9,9,1,0,1,9,2,0,7,9,3,0,1,8,4,0,6,8,1,0,1,8,1,0,8,8,6,0,10,14,2,0,2,8,13,0,48,9,1,8,2,9,7,8,
5,0,7,9,8,8,1,0,10,14,39,0,2,9,1,0,1,9,1,0,5,9,1,0,24,9,1,0,1,9,1,0,10,9,1,8,2,9,9,8,1,9,2,0,5,9,1,0,1,9,1,0,7,8,1,0,10,
14,2,0,4,9,32,0,1,9,23,0,2,8,6,0,10,14,10,6,1,0,1,8,1,0,1,8,1,0,1,8,4,0,2,8,8,9,1,0,36,9,4,0,20,8,1,0,2,8,5,9,11,8,1,0,
36,8,9,0,1,8,57,0,43,9,20,8,1,9,10,14,6,0,6,9,4,8,4,9,3,8,1,9,3,8,2,9,7,8,3,9,4,8,13,9,12,8,1,9,1,8,10,14,4,8,2,0,38,9,
1,0,1,9,5,0,1,9,2,0,43,9,1,0,333,9,1,0,4,9,2,0,7,9,1,0,1,9,1,0,4,9,2,0,41,9,1,0,4,9,2,0,33,9,1,0,4,9,2,0,7,9,1,0,1,9,1,
0,4,9,2,0,15,9,1,0,57,9,1,0,4,9,2,0,67,9,2,0,3,8,9,0,20,6,3,0,16,9,16,0,86,9,2,0,6,9,3,0,620,9,2,0,17,9,1,3,26,9,5,0,75,
9,3,0,3,14,8,9,7,0,18,9,4,8,9,0,19,9,3,8,11,0,18,9,2,8,12,0,13,9,1,0,3,9,1,0,2,8,12,0,52,9,32,8,3,0,1,9,4,0,1,9,1,8,2,0,
10,14,6,0,10,6,17,0,3,8,1,0,1,8,10,14,6,0,89,9,7,0,5,9,2,8,34,9,1,8,1,9,5,0,70,9,10,0,31,9,1,0,12,8,4,0,12,8,10,0,10,14,
30,9,2,0,5,9,11,0,44,9,4,0,26,9,6,0,10,14,1,6,37,0,23,9,5,8,4,0,53,9,10,8,1,0,29,8,2,0,1,8,10,14,6,0,10,14,13,0,1,9,8,0,
31,8,49,0,5,8,47,9,17,8,8,9,3,0,10,14,17,0,9,8,12,0,3,8,30,9,13,8,2,9,10,14,44,9,14,8,12,0,36,9,20,8,8,0,10,14,3,0,3,9,
10,14,36,9,2,0,11,9,5,0,43,9,2,0,3,9,16,0,3,8,1,0,21,8,4,9,1,8,6,9,1,8,2,9,3,8,1,9,5,0,192,9,64,8,278,9,2,0,6,9,2,0,38,
9,2,0,6,9,2,0,8,9,1,0,1,9,1,0,1,9,1,0,1,9,1,0,31,9,2,0,53,9,1,0,7,9,1,0,1,9,3,0,3,9,1,0,7,9,3,0,4,9,2,0,6,9,4,0,13,9,5,
0,3,9,1,0,7,9,3,0,11,3,1,0,2,8,26,0,2,3,5,0,1,3,15,0,2,8,19,0,1,8,10,0,1,3,16,0,1,6,1,9,2,0,6,6,5,0,1,9,10,6,6,0,13,9,
51,0,33,8,17,0,1,9,4,0,1,9,2,0,10,9,1,0,1,9,3,0,5,9,6,0,1,9,1,0,1,9,1,0,1,9,1,0,4,9,1,0,11,9,2,0,4,9,5,0,5,9,4,0,1,9,1,
0,16,6,35,14,2,9,4,14,1,6,726,0,60,6,26,0,52,8,22,6,630,0,30,6,1132,0,229,9,6,0,4,9,3,8,2,9,9,0,1,6,2,0,38,9,1,0,1,9,5,
0,1,9,2,0,56,9,7,0,1,9,15,0,1,8,23,9,9,0,7,9,1,0,7,9,1,0,7,9,1,0,7,9,1,0,7,9,1,0,7,9,1,0,7,9,1,0,7,9,1,0,32,8,47,0,1,9,
464,0,1,3,4,0,2,9,1,14,25,0,9,14,6,8,1,0,5,9,2,0,3,14,2,9,4,0,86,9,2,0,2,8,2,0,3,9,1,0,90,9,1,0,4,9,5,0,43,9,1,0,94,9,3,
0,4,6,10,0,32,9,48,0,16,9,32,0,10,6,30,0,8,6,1,0,15,6,32,0,10,6,39,0,15,6,320,0,6592,9,64,0,22157,9,67,0,46,9,2,0,269,9,
3,0,16,9,10,14,2,9,20,0,47,9,4,8,1,0,10,8,1,0,31,9,2,8,70,9,10,14,2,8,37,0,9,9,2,0,103,9,2,0,67,9,2,0,2,9,1,0,1,9,1,0,8,
9,21,0,16,9,1,8,3,9,1,8,4,9,1,8,23,9,5,8,4,0,1,8,3,0,6,6,10,0,52,9,12,0,2,8,50,9,18,8,10,0,10,14,6,0,18,8,6,9,3,0,1,9,1,
0,2,9,1,8,10,14,28,9,8,8,2,0,23,9,13,8,12,0,29,9,3,0,4,8,47,9,14,8,14,0,1,9,10,14,6,0,5,9,1,8,10,9,10,14,5,9,1,0,41,9,
14,8,9,0,3,9,1,8,8,9,2,8,2,0,10,14,6,0,23,9,3,0,1,9,3,8,50,9,1,8,1,9,3,8,2,9,2,8,5,9,2,8,1,9,1,8,1,9,24,0,3,9,2,0,11,9,
5,8,2,0,3,9,2,8,10,0,6,9,2,0,6,9,2,0,6,9,9,0,7,9,1,0,7,9,1,0,43,9,1,0,14,9,6,0,115,9,8,8,1,0,2,8,2,0,10,14,6,0,11172,9,
12,0,23,9,4,0,49,9,8452,0,366,9,2,0,106,9,38,0,7,9,12,0,5,9,5,0,1,9,1,8,10,9,1,0,13,9,1,0,5,9,1,0,1,9,1,0,2,9,1,0,2,9,1,
0,108,9,33,0,363,9,18,0,64,9,2,0,54,9,40,0,12,9,4,0,16,8,16,0,16,8,3,0,2,8,24,0,3,8,32,0,5,9,1,0,135,9,19,0,10,14,7,0,
26,9,4,0,1,8,1,0,26,9,11,0,89,9,3,0,6,9,2,0,6,9,2,0,6,9,2,0,3,9,35,0,12,9,1,0,26,9,1,0,19,9,1,0,2,9,1,0,15,9,2,0,14,9,
34,0,123,9,12,0,45,6,12,0,53,14,4,6,17,0,2,6,113,0,1,8,130,0,29,9,3,0,49,9,15,0,1,8,27,6,4,0,32,9,4,6,9,0,20,9,1,14,8,9,
1,14,5,0,38,9,5,8,5,0,30,9,2,0,36,9,4,0,8,9,1,0,5,14,42,0,158,9,2,0,10,14,6,0,36,9,4,0,36,9,4,0,40,9,8,0,52,9,12,0,11,9,
1,0,15,9,1,0,7,9,1,0,2,9,1,0,11,9,1,0,15,9,1,0,7,9,1,0,2,9,3,0,52,9,12,0,311,9,9,0,22,9,10,0,8,9,24,0,6,9,1,0,42,9,1,0,
9,9,69,0,6,9,2,0,1,9,1,0,44,9,1,0,2,9,3,0,1,9,2,0,23,9,2,0,8,6,23,9,2,0,7,6,31,9,8,0,9,6,48,0,19,9,1,0,2,9,5,0,5,6,22,9,
6,6,4,0,26,9,70,0,56,9,4,0,2,6,2,9,16,6,2,0,46,6,1,9,3,8,1,0,2,8,5,0,4,8,4,9,1,0,3,9,1,0,29,9,2,0,3,8,4,0,1,8,9,6,23,0,
29,9,2,6,1,0,29,9,3,6,32,0,8,9,1,0,28,9,2,8,4,0,5,6,16,0,54,9,10,0,22,9,2,0,8,6,19,9,5,0,8,6,18,9,23,0,7,6,80,0,73,9,55,
0,51,9,13,0,51,9,7,0,6,6,36,9,4,8,8,0,10,14,6,0,10,14,28,9,3,0,5,8,1,0,23,9,218,0,31,6,1,0,42,9,1,0,2,8,3,0,2,9,16,0,3,
9,55,0,4,8,29,9,10,6,1,9,8,0,22,9,11,8,4,6,27,0,18,9,4,8,42,0,21,9,7,6,20,0,23,9,9,0,3,8,53,9,15,8,11,0,20,6,10,14,1,8,
2,9,2,8,1,9,9,0,4,8,45,9,11,8,7,0,1,8,13,0,25,9,7,0,10,14,6,0,3,8,36,9,14,8,1,0,10,14,4,0,1,9,2,8,1,9,8,0,35,9,1,8,2,0,
1,9,9,0,3,8,48,9,14,8,4,9,4,0,4,8,1,0,2,8,10,14,1,9,1,0,1,9,4,0,20,6,11,0,18,9,1,0,25,9,12,8,6,0,1,8,2,9,1,8,62,0,7,9,1,
0,1,9,1,0,4,9,1,0,15,9,1,0,10,9,7,0,47,9,12,8,5,0,10,14,6,0,4,8,1,0,8,9,2,0,2,9,2,0,22,9,1,0,7,9,1,0,2,9,1,0,5,9,1,0,2,
8,1,9,7,8,2,0,2,8,2,0,3,8,2,0,1,9,6,0,1,8,5,0,5,9,2,8,2,0,7,8,3,0,5,8,11,0,10,9,1,0,1,9,2,0,1,9,1,0,38,9,1,0,1,9,9,8,1,
0,1,8,2,0,1,8,1,0,4,8,1,0,5,8,1,9,1,8,1,9,13,0,2,8,29,0,53,9,18,8,4,9,5,0,10,14,4,0,1,8,3,9,30,0,48,9,20,8,2,9,1,0,1,9,
8,0,10,14,166,0,47,9,7,8,2,0,9,8,23,0,4,9,2,8,34,0,48,9,17,8,3,0,1,9,11,0,10,14,38,0,43,9,13,8,1,9,7,0,10,14,6,0,20,14,
28,0,27,9,2,0,15,8,4,0,10,14,2,6,4,0,7,9,185,0,44,9,15,8,101,0,64,9,10,14,9,6,12,0,8,9,2,0,1,9,2,0,8,9,1,0,2,9,1,0,24,9,
6,8,1,0,2,8,2,0,4,8,1,9,1,8,1,9,2,8,12,0,10,14,70,0,8,9,2,0,39,9,7,8,2,0,7,8,1,9,1,0,1,9,1,8,27,0,1,9,10,8,40,9,7,8,1,9,
4,8,8,0,1,8,8,0,1,9,11,8,46,9,16,8,3,0,1,9,18,0,73,9,199,0,33,9,15,0,10,14,6,0,9,9,1,0,37,9,8,8,1,0,8,8,1,9,15,0,10,14,
19,6,5,0,30,9,2,0,22,8,1,0,14,8,73,0,7,9,1,0,2,9,1,0,38,9,6,8,3,0,1,8,1,0,2,8,1,0,7,8,1,9,1,8,8,0,10,14,6,0,6,9,1,0,2,9,
1,0,32,9,5,8,1,0,2,8,1,0,5,8,1,9,7,0,10,14,54,0,10,4,246,0,19,9,4,8,9,0,2,8,1,9,1,8,13,9,1,0,34,9,7,8,3,0,5,8,13,0,10,
14,1,8,85,0,1,9,15,0,21,6,43,0,922,9,102,0,111,14,17,0,196,9,2636,0,97,9,15,0,1072,9,16,0,1,8,6,9,15,8,10,0,3995,9,5,0,
583,9,6841,0,30,9,18,8,10,14,1734,0,569,9,7,0,31,9,1,0,10,14,6,0,79,9,1,0,10,14,6,0,30,9,2,0,5,8,11,0,48,9,7,8,9,0,4,9,
12,0,10,14,1,0,7,6,1,0,21,9,5,0,19,9,432,0,45,9,3,0,10,14,198,0,64,9,23,6,105,0,75,9,4,0,1,8,1,9,55,8,7,0,4,8,13,9,64,0,
2,9,1,0,1,9,1,8,11,0,2,8,2,0,3,4,9,0,6136,9,8,0,1238,9,41,0,10,9,8935,0,4,9,1,0,7,9,1,0,2,9,1,0,291,9,15,0,1,9,29,0,3,9,
2,0,1,9,14,0,4,9,8,0,396,9,2308,0,107,9,5,0,13,9,3,0,9,9,7,0,10,9,3,0,2,8,4177,0,10,14,518,0,46,8,2,0,23,8,542,0,5,8,3,
0,6,8,8,0,8,8,2,0,7,8,30,0,4,8,148,0,3,8,123,0,20,6,12,0,20,6,108,0,25,6,135,0,85,9,1,0,71,9,1,0,2,9,2,0,1,9,2,0,2,9,2,
0,4,9,1,0,12,9,1,0,1,9,1,0,7,9,1,0,65,9,1,0,4,9,2,0,8,9,1,0,7,9,1,0,28,9,1,0,4,9,1,0,5,9,1,0,1,9,3,0,7,9,1,0,340,9,2,0,
25,9,1,0,25,9,1,0,31,9,1,0,25,9,1,0,31,9,1,0,25,9,1,0,31,9,1,0,25,9,1,0,31,9,1,0,25,9,1,0,8,9,2,0,50,14,512,0,55,8,4,0,
50,8,8,0,1,8,14,0,1,8,22,0,5,8,1,0,15,8,1104,0,31,9,6,0,6,9,213,0,7,8,1,0,17,8,2,0,7,8,1,0,2,8,1,0,5,8,5,0,62,9,33,0,1,
8,112,0,45,9,3,0,7,8,7,9,2,0,10,14,4,0,1,9,321,0,30,9,1,8,17,0,44,9,4,8,10,14,470,0,28,9,4,8,10,14,214,0,30,9,2,8,1,9,
10,14,485,0,7,9,1,0,4,9,1,0,2,9,1,0,15,9,1,0,197,9,2,0,9,6,7,8,41,0,68,9,7,8,1,9,4,0,10,14,791,0,59,6,1,0,3,6,1,0,4,6,
76,0,45,6,1,0,15,6,194,0,4,9,1,0,27,9,1,0,2,9,1,0,1,9,2,0,1,9,1,0,10,9,1,0,4,9,1,0,1,9,1,0,1,9,6,0,1,9,4,0,1,9,1,0,1,9,
1,0,1,9,1,0,3,9,1,0,2,9,1,0,1,9,2,0,1,9,1,0,1,9,1,0,1,9,1,0,1,9,1,0,1,9,1,0,2,9,1,0,1,9,2,0,4,9,1,0,7,9,1,0,4,9,1,0,4,9,
1,0,1,9,1,0,10,9,1,0,17,9,5,0,3,9,1,0,5,9,1,0,17,9,580,0,13,6,35,0,26,8,6,0,26,8,6,0,26,8,2662,0,10,14,1030,0,42720,9,
32,0,4154,9,6,0,222,9,2,0,5762,9,14,0,7473,9,15,0,622,9,2466,0,542,9,1506,0,4939,9,5,0,4192,9,712016,0,240,8,196112,0,
};
/* Likewise, their canonical combining class. */
static const int32_t tki_order_runs[] = {
768,0,21,230,1,232,4,220,1,232,1,216,5,220,2,202,4,220,2,202,11,220,5,1,4,220,8,230,1,240,1,230,3,220,3,230,2,220,1,0,3,
230,4,220,1,230,1,232,2,220,1,230,1,233,2,234,1,233,2,234,1,233,13,230,275,0,5,230,265,0,1,220,4,230,1,220,3,230,1,222,
1,220,6,230,6,220,2,230,1,220,2,230,1,222,1,228,1,230,1,10,1,11,1,12,1,13,1,14,1,15,1,16,1,17,1,18,2,19,1,20,1,21,1,22,
1,0,1,23,1,0,1,24,1,25,1,0,1,230,1,220,1,0,1,18,72,0,8,230,1,30,1,31,1,32,48,0,1,27,1,28,1,29,1,30,1,31,1,32,1,33,1,34,
2,230,2,220,5,230,1,220,2,230,1,220,16,0,1,35,101,0,7,230,2,0,4,230,1,220,1,230,2,0,2,230,1,0,1,220,2,230,1,220,35,0,1,
36,30,0,1,230,1,220,2,230,1,220,2,230,3,220,1,230,2,220,1,230,1,220,3,230,1,220,1,230,1,220,1,230,1,220,1,230,1,220,2,
230,160,0,7,230,1,220,1,230,34,0,4,230,1,0,9,230,1,0,3,230,1,0,5,230,43,0,3,220,120,0,14,230,1,0,1,220,2,230,1,220,2,
230,1,220,3,230,3,220,1,27,1,28,1,29,3,230,1,220,2,230,2,220,5,230,60,0,1,7,16,0,1,9,3,0,1,230,1,220,2,230,103,0,1,7,16,
0,1,9,110,0,1,7,16,0,1,9,110,0,1,7,16,0,1,9,110,0,1,7,16,0,1,9,127,0,1,9,127,0,1,9,7,0,1,84,1,91,101,0,1,7,16,0,1,9,127,
0,1,9,124,0,1,9,109,0,2,103,1,9,13,0,4,107,108,0,2,118,14,0,4,122,76,0,2,220,27,0,1,220,1,0,1,220,1,0,1,216,55,0,1,129,
1,130,1,0,1,132,5,0,4,130,2,0,1,130,1,0,2,230,1,9,1,0,2,230,62,0,1,220,112,0,1,7,1,0,2,9,82,0,1,220,719,0,3,230,948,0,1,
9,31,0,1,9,157,0,1,9,10,0,1,230,203,0,1,228,143,0,1,222,1,230,1,220,219,0,1,230,1,220,71,0,1,9,20,0,8,230,2,0,1,220,48,
0,5,230,6,220,2,230,1,220,118,0,1,7,15,0,1,9,38,0,1,230,1,220,7,230,54,0,2,9,58,0,1,7,11,0,2,9,67,0,1,7,152,0,3,230,1,0,
1,1,5,220,2,230,4,220,1,230,1,0,7,1,4,0,1,220,6,0,1,230,3,0,2,230,198,0,2,230,1,220,7,230,1,220,2,230,1,234,1,214,1,220,
1,202,37,230,5,0,1,230,1,233,1,220,1,230,1,220,720,0,2,230,2,1,4,230,3,1,2,230,4,0,1,230,3,0,2,1,1,230,1,220,1,230,2,1,
4,220,1,230,3070,0,3,230,141,0,1,9,96,0,32,230,554,0,1,218,1,228,1,232,1,222,2,224,105,0,2,8,30164,0,1,230,4,0,10,230,
32,0,2,230,80,0,2,230,276,0,1,9,189,0,1,9,27,0,18,230,57,0,3,220,37,0,1,9,95,0,1,7,12,0,1,9,239,0,1,230,1,0,2,230,1,220,
2,0,2,230,5,0,2,230,1,0,1,230,52,0,1,9,246,0,1,9,20272,0,1,26,769,0,7,230,7,220,2,230,973,0,1,220,226,0,1,220,149,0,5,
230,1682,0,1,220,1,0,1,230,40,0,1,230,1,1,1,220,4,0,1,9,165,0,1,230,1,220,1375,0,1,9,56,0,1,9,57,0,1,9,1,7,69,0,3,230,
48,0,2,9,62,0,1,7,76,0,1,9,9,0,1,7,106,0,1,9,1,7,178,0,1,7,1,9,81,0,1,7,16,0,1,9,24,0,7,230,3,0,5,230,205,0,1,9,3,0,1,7,
123,0,1,9,1,7,251,0,1,9,1,7,126,0,1,9,118,0,1,9,1,7,115,0,1,9,1299,0,1,9,20144,0,5,1,59,0,7,230,20839,0,1,1,5318,0,2,
216,3,1,3,0,1,226,5,216,8,0,8,220,2,0,5,230,2,220,30,0,4,230,148,0,3,230,3515,0,7,230,1,0,17,230,2,0,7,230,1,0,2,230,1,
0,5,230,2213,0,7,220,109,0,6,230,1,7,988853,0,
};
/* A character and the two that NFC composes it of, each as the difference from the three before. */
static const int32_t tki_composed[] = {
192,65,768,1,0,1,1,0,1,1,0,1,1,0,5,1,0,2,2,2,29,1,2,-39,1,0,1,1,0,1,1,0,6,1,4,-8,1,0,1,1,0,1,1,0,6,2,5,-5,1,1,-3,1,0,1,
1,0,1,1,0,1,1,0,5,3,6,-8,1,0,1,1,0,1,1,0,6,1,4,-7,3,8,-1,1,0,1,1,0,1,1,0,1,1,0,5,1,0,2,2,2,29,1,2,-39,1,0,1,1,0,1,1,0,6,
1,4,-8,1,0,1,1,0,1,1,0,6,2,5,-5,1,1,-3,1,0,1,1,0,1,1,0,1,1,0,5,3,6,-8,1,0,1,1,0,1,1,0,6,1,4,-7,2,0,7,1,-56,-4,1,32,0,1,
-32,2,1,32,0,1,-32,34,1,32,0,1,-30,-39,1,32,0,1,-32,1,1,32,0,1,-32,5,1,32,0,1,-32,5,1,32,0,1,-31,0,1,32,0,3,-31,-8,1,32,
0,1,-32,2,1,32,0,1,-32,1,1,32,0,1,-32,33,1,32,0,1,-32,-28,1,32,0,1,-30,-10,1,32,0,1,-32,4,1,32,0,1,-32,1,1,32,0,1,-32,
32,1,32,0,1,-31,-37,1,32,0,3,-31,1,1,32,0,1,-32,1,1,32,0,1,-32,2,1,32,0,1,-32,34,1,32,0,1,-32,-33,4,1,-5,1,32,0,1,-31,
37,1,32,0,2,-31,-38,1,32,0,1,-32,38,1,32,0,1,-32,-27,1,32,0,5,-30,-11,1,32,0,1,-32,38,1,32,0,1,-32,-27,1,32,0,4,-31,-8,
1,32,0,1,-32,2,1,32,0,1,-32,5,1,32,0,3,-29,-10,1,32,0,1,-32,38,1,32,0,1,-32,-27,1,32,0,1,-31,-11,1,32,0,1,-32,1,1,32,0,
1,-32,37,1,32,0,1,-32,-27,1,32,0,1,-31,27,1,32,0,1,-32,-27,1,32,0,3,-31,-9,1,32,0,1,-32,1,1,32,0,1,-32,2,1,32,0,1,-32,4,
1,32,0,1,-32,1,1,32,0,1,-32,29,1,32,0,1,-30,-38,1,32,0,1,-30,0,1,32,0,1,-32,6,1,1,-7,1,32,0,1,-32,6,1,32,0,1,-32,5,1,32,
0,34,-43,15,1,32,0,14,-26,0,1,32,0,29,-52,-15,1,32,0,1,-24,0,1,32,0,1,-26,0,1,32,0,1,-26,0,1,32,0,1,103,-8,1,32,0,1,-32,
-3,1,32,0,1,-32,11,1,32,0,1,-32,-12,1,32,0,2,-56,4,1,32,0,1,322,0,1,1,0,1,-353,0,1,32,0,3,-159,8,1,32,0,1,-28,0,1,32,0,
1,-28,28,1,32,0,1,379,-36,1,1,0,1,-52,8,1,219,0,1,-552,0,4,-35,-11,1,32,0,3,-25,-1,1,32,0,1,87,1,1,32,0,1,-31,0,1,32,0,
1,-14,0,1,32,0,1,-183,14,1,32,0,1,-32,2,1,32,0,1,-28,-2,1,32,0,1,-32,2,1,32,0,1,-28,-2,1,32,0,1,-32,2,1,32,0,1,-26,-2,1,
32,0,1,-32,2,1,32,0,1,-29,-2,1,32,0,1,-32,2,1,32,0,1,-29,-2,1,32,0,1,-32,2,1,32,0,1,-34,21,1,32,0,1,-31,0,1,32,0,3,-44,
-26,1,32,0,7,-39,-5,1,32,0,1,-28,32,1,32,0,1,113,-35,1,32,0,1,-33,0,1,32,0,1,-166,3,1,32,0,1,447,-3,1,1,0,1,-470,0,1,32,
0,338,47,-3,1,745,0,2,4,0,1,2,0,1,2,0,2,6,0,2,6,0,1,4,0,1,33,0,26,-49,7,1,12,0,1,12,-7,1,4,0,1,2,0,1,2,0,1,18,0,26,-18,
7,1,12,0,1,-6,-7,1,6,0,1,4,0,5,9,0,1,0,7,44,67,-8,1,0,8,2,-2,-7,4,-13,7,5,20,-7,1,-2,-1,1,11,6,11,-11,0,32,32,0,23,-3,
-6,1,0,8,2,-2,-7,4,35,7,5,-28,-7,1,-2,-1,1,11,6,24,49,9,1,1,0,74,-95,-9,1,32,0,14,-38,0,1,32,0,1,-32,2,1,32,0,3,-27,-2,
1,32,0,3,163,2,1,1,0,1,-195,0,1,32,0,1,-31,0,1,32,0,3,-31,-4,1,32,0,1,-32,4,1,32,0,1,-26,0,1,32,0,3,170,0,1,1,0,1,-188,
0,1,32,0,1,-42,-4,1,32,0,1,-32,4,1,32,0,1,-32,3,1,32,0,1,-28,-3,1,32,0,3,-28,0,1,32,0,297,476,843,1,0,1,1,33,0,1,-33,1,
1,35,-1,154,139,0,2,-20,0,17,17,0,598,598,744,8,8,0,3,3,0,151,148,130,1,0,25,380,384,383,3,0,-24,1,0,25,72,75,128,54,52,
-25,1,1,0,1,-1,25,124,128,127,120,121,127,7,7,0,1,0,1,2,0,-20,1,4,19,127,124,105,1,1,0,1,-1,25,142,147,115,2,0,5,1,3,-5,
1,-3,21,584,588,591,2784,2784,2823,2,2,0,2,2,0,2,2,0,2,2,0,4,4,0,41,41,0,2,2,0,3,2,0,1,1,0,2,3,0,701,-6913,-6160,1,32,0,
1,-31,-30,1,32,0,1,-32,28,1,32,0,1,-32,14,1,32,0,1,101,-48,1,32,0,1,-163,6,1,32,0,1,-32,28,1,32,0,1,-32,14,1,32,0,1,-32,
-10,1,32,0,1,-32,6,1,32,0,1,174,-45,1,1,0,1,-1,1,1,1,0,1,-206,44,1,32,0,1,-32,3,1,32,0,1,451,-42,1,1,0,1,-483,1,1,32,0,
1,-31,-3,1,32,0,1,-31,3,1,32,0,1,-32,28,1,32,0,1,-32,-27,1,32,0,1,-32,31,1,32,0,1,-32,7,1,32,0,1,-31,2,1,32,0,1,102,-47,
1,32,0,1,-164,0,1,32,0,1,-32,34,1,32,0,1,-32,14,1,32,0,1,-31,-14,1,32,0,1,7626,-31,1,1,0,1,-7659,45,1,32,0,1,-32,-4,1,
32,0,1,-31,-44,1,32,0,1,-32,6,1,32,0,1,-32,28,1,32,0,1,-31,-28,1,32,0,1,-32,28,1,32,0,1,-32,14,1,32,0,1,-32,-4,1,32,0,1,
103,-44,1,32,0,1,-32,7,1,32,0,1,87,-8,1,1,0,1,-1,1,1,1,0,1,-253,0,1,32,0,1,-32,6,1,32,0,1,-30,0,1,32,0,1,-32,28,1,32,0,
1,7656,-31,1,1,0,1,-7689,45,1,32,0,1,-31,-42,1,32,0,1,-32,28,1,32,0,1,231,-28,1,1,0,1,5,0,1,1,0,1,7425,0,1,1,0,1,-7695,
0,1,32,0,1,-32,28,1,32,0,1,-32,14,1,32,0,1,-32,-4,1,32,0,1,-31,-9,1,32,0,1,-32,12,1,32,0,1,-32,-3,1,32,0,1,243,-44,1,1,
0,1,1,7,1,1,0,1,-277,-5,1,32,0,1,-32,32,1,32,0,1,-31,-35,1,32,0,1,-32,1,1,32,0,1,-32,7,1,32,0,1,-32,-1,1,32,0,1,-32,28,
1,32,0,1,-31,-28,1,32,0,1,-32,1,1,32,0,1,-31,-1,1,32,0,1,-31,-5,1,32,0,1,-32,33,1,32,0,1,-32,14,1,32,0,1,-18,0,1,12,-41,
1,3,2,1,2,0,2,262,-3,5,-318,28,1,32,0,1,-32,-26,1,32,0,1,97,-8,1,32,0,1,-32,-1,1,32,0,1,-32,9,1,32,0,1,-32,-6,1,32,0,1,
7614,-1,1,1,0,1,-7583,-1,1,1,0,1,-1,-1,1,1,0,1,-1,9,1,1,0,1,-1,-6,1,1,0,1,7581,3,1,1,0,1,-7772,29,1,32,0,1,-32,-26,1,32,
0,1,-32,-6,1,32,0,1,101,-2,1,32,0,1,-32,-1,1,32,0,1,-32,9,1,32,0,1,-32,-6,1,32,0,1,7630,-1,1,1,0,1,-7792,7,1,32,0,1,-32,
26,1,32,0,1,-26,0,1,32,0,1,-32,-26,1,32,0,1,101,-8,1,32,0,1,-32,-1,1,32,0,1,-32,9,1,32,0,1,-32,-6,1,32,0,1,7640,-1,1,1,
0,1,-7469,-1,1,1,0,1,-1,-1,1,1,0,1,-1,9,1,1,0,1,-1,-6,1,1,0,1,-1,32,1,1,0,1,-332,0,1,32,0,1,-32,-26,1,32,0,1,314,-8,1,1,
0,1,-1,-1,1,1,0,1,-1,9,1,1,0,1,-1,-6,1,1,0,1,-1,32,1,1,0,1,-343,-35,1,32,0,1,-32,35,1,32,0,1,-32,-26,1,32,0,1,-32,-6,1,
32,0,7,824,16,1,0,1,1,6991,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7024,-47,1,0,1,1,7031,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,
1,1,0,1,-6996,-47,1,0,1,1,7003,-20,1,1,0,1,-1,1,1,1,0,3,-7036,18,1,0,1,1,7043,-20,1,1,0,1,-1,1,1,1,0,3,-7010,18,1,0,1,1,
7017,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7050,-47,1,0,1,1,7057,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7024,-47,1,0,
1,1,7031,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7064,-47,1,0,1,1,7071,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7034,-47,
1,0,1,1,7041,-20,1,1,0,1,-1,1,1,1,0,3,-7074,18,1,0,1,1,7081,-20,1,1,0,1,-1,1,1,1,0,3,-7044,18,1,0,1,1,7051,-20,1,1,0,1,
-1,1,1,1,0,1,-1,65,1,1,0,2,-7084,-46,2,7092,-20,2,0,1,2,0,65,1,-7056,-47,1,0,1,1,7063,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,
1,0,1,-7096,-47,1,0,1,1,7103,-20,1,1,0,1,-1,1,1,1,0,1,-1,65,1,1,0,1,-7096,-66,2,4,0,2,2,0,2,2,0,2,6,0,2,6,0,2,4,0,4,
6967,69,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,17,0,1,1,0,1,1,0,1,
1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,49,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,
1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,-7102,-63,1,0,-2,1,7103,65,1,-7103,0,1,-5,0,2,5,-3,1,7173,3,1,
-7205,-63,1,0,-2,1,0,-4,2,0,69,5,-745,-3,1,7884,3,1,-7101,0,1,-9,0,2,9,-3,1,7183,3,1,-7217,-69,2,2,0,2,0,69,1,7208,-69,
1,0,1,1,0,65,1,-7174,-60,1,0,-2,1,17,-4,4,-17,66,1,17,0,1,-49,-60,1,0,-2,1,0,-4,3,7269,0,1,0,1,1,0,65,1,-7225,-60,1,0,
-2,1,6,-4,2,-10,19,1,0,1,1,4,46,1,6,0,1,-38,-60,1,0,-2,1,0,-4,2,-4,20,1,-761,-20,5,7892,69,1,-7091,0,1,5,0,2,-5,-3,1,
7213,3,1,-7255,-69,2,10,0,2,0,69,414,7655,-13,1,2,0,19,2,0,31,60,0,1,4,0,1,-2,0,53,49,0,5,5,0,3,3,0,24,24,0,2,2,0,27,23,
0,3,7,0,3,2,0,2,3,0,23,-8715,0,2,8740,0,11,-20,0,1,-8721,0,1,2,0,1,8742,0,1,1,0,3,13,0,1,1,0,3,3,0,1,1,0,7,3,0,1,1,0,3,
7,0,1,1,0,3,3,0,1,1,0,35,27,0,1,6,0,1,1,0,1,2,0,49,-47,0,1,1,0,1,20,0,1,1,0,7,32,0,1,1,0,1,1,0,1,1,0,3423,3478,11617,2,
2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,3,3,0,2,2,0,2,2,0,7,7,0,1,0,1,2,3,-1,1,0,1,2,3,-1,1,0,1,
2,3,-1,1,0,1,2,3,-1,1,0,1,23,-53,-1,10,87,0,14,14,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,2,2,0,3,
3,0,2,2,0,2,2,0,7,7,0,1,0,1,2,3,-1,1,0,1,2,3,-1,1,0,1,2,3,-1,1,0,1,2,3,-1,1,0,1,23,-53,-1,3,73,0,1,1,0,1,1,0,1,1,0,4,11,
0,57244,57244,57377,2,2,0,15,10,0,131,140,109,1,1,0,540,533,535,1,0,25,367,370,355,1,0,-10,2,0,13,252,255,242,1,1,0,
};
/* Likewise, those that NFC leaves apart. The second part may be 0. */
static const int32_t tki_decomposed[] = {
832,768,0,1,1,0,2,18,0,1,-11,769,48,-79,-769,10,-638,0,9,124,0,1489,2142,2364,1,1,0,1,1,0,1,5,0,1,5,0,1,1,0,1,9,0,1,4,0,
125,114,128,1,1,0,2,13,0,84,131,128,3,6,0,35,-34,0,1,1,0,1,5,0,3,15,0,254,246,256,1,1,0,998,1056,1147,10,10,0,5,5,0,5,5,
0,5,5,0,13,-27,-2,10,49,-67,2,0,2,1,65,12,2,1,0,9,-66,0,18,33,55,10,10,0,5,5,0,5,5,0,5,5,0,13,-27,-2,4024,-3044,-4021,2,
1,0,2,1,0,2,1,0,2,29,0,2,1,0,2,1,0,62,-72,0,3,51,0,11,-49,0,2,1,0,8,7,0,8,-6,0,8,38,0,8,-34,0,3,-9,0,1,-805,0,10,812,0,
2,3,0,2,-731,0,3,8014,0,1,1,0,293,-7258,0,4,-862,0,1,122,0,510,12099,0,1,1,0,1970,-1324,824,52772,24939,-824,1,-9556,0,
1,10198,0,1,-514,0,1,-7671,0,1,-8351,0,1,1459,0,1,19383,0,1,0,0,1,-17995,0,1,14464,0,1,-15434,0,1,961,0,1,2222,0,1,5235,
0,1,2332,0,1,1722,0,1,379,0,1,318,0,1,1943,0,1,-9869,0,1,793,0,1,958,0,1,773,0,1,4191,0,1,3373,0,1,2183,0,1,-19311,0,1,
1267,0,1,6031,0,1,1815,0,1,5138,0,1,6129,0,1,-16590,0,1,4763,0,1,5602,0,1,919,0,1,-9883,0,1,7951,0,1,1607,0,1,-10581,0,
1,2125,0,1,1619,0,1,1426,0,1,7634,0,1,-16712,0,1,561,0,1,295,0,1,4582,0,1,1551,0,1,1853,0,1,1239,0,1,2330,0,1,1541,0,1,
86,0,1,1939,0,1,2371,0,1,1085,0,1,651,0,1,-9582,0,1,243,0,1,1057,0,1,1577,0,1,3899,0,1,2939,0,1,-5033,0,1,-12791,0,1,
1573,0,1,7516,0,1,1054,0,1,-3612,0,1,1640,0,1,5112,0,1,2613,0,1,-15903,0,1,906,0,1,3505,0,1,967,0,1,309,0,1,3616,0,1,
264,0,1,6164,0,1,-17273,0,1,11705,0,1,-11951,0,1,-16,0,1,10320,0,1,930,0,1,1587,0,1,4740,0,1,-2805,0,1,-10417,0,1,1843,
0,1,8444,0,1,-15557,0,1,3502,0,1,1067,0,1,4981,0,1,489,0,1,-8793,0,1,9700,0,1,-10556,0,1,4074,0,1,-4508,0,1,7871,0,1,
-1876,0,1,6058,0,1,-10591,0,1,1179,0,1,7843,0,1,3400,0,1,1633,0,1,-7920,0,1,9206,0,1,-9000,0,1,-2442,0,1,8167,0,1,-8005,
0,1,4549,0,1,-9911,0,1,699,0,1,96,0,1,5816,0,1,5222,0,1,1416,0,1,2147,0,1,1789,0,1,-16090,0,1,333,0,1,1329,0,1,1401,0,1,
1753,0,1,2617,0,1,2348,0,1,7299,0,1,1213,0,1,1069,0,1,55,0,1,-19507,0,1,5163,0,1,1201,0,1,9195,0,1,-12526,0,1,796,0,1,
112,0,1,666,0,1,2697,0,1,550,0,1,832,0,1,1345,0,1,1066,0,1,635,0,1,3767,0,1,-2616,0,1,2869,0,1,807,0,1,-16691,0,1,140,0,
1,538,0,1,7179,0,1,6138,0,1,488,0,1,-11233,0,1,300,0,1,902,0,1,2099,0,1,4240,0,1,-2249,0,1,-9361,0,1,2069,0,1,1262,0,1,
467,0,1,610,0,1,5014,0,1,183,0,1,2865,0,1,172,0,1,4590,0,1,1218,0,1,82,0,1,208,0,1,-18573,0,1,10787,0,1,6150,0,1,1284,0,
1,-13783,0,1,-4699,0,1,596,0,1,2836,0,1,81,0,1,2394,0,1,1129,0,1,1996,0,1,1140,0,1,3770,0,1,2944,0,1,3857,0,1,-14597,0,
1,12198,0,1,-17317,0,1,5362,0,1,120,0,1,1358,0,1,347,0,1,1389,0,1,336,0,1,786,0,1,1189,0,1,6990,0,1,-18161,0,1,4289,0,1,
13386,0,1,-17997,0,1,3310,0,1,4305,0,1,8512,0,1,-12191,0,1,441,0,1,1747,0,1,2928,0,1,8959,0,1,-17501,0,1,486,0,1,2134,0,
1,2478,0,1,315,0,1,346,0,1,1085,0,1,1825,0,1,476,0,1,2455,0,1,2390,0,1,18,0,1,2283,0,1,1302,0,1,-17315,0,1,7035,0,1,
-6813,0,1,7603,0,1,712,0,1,4450,0,1,4265,0,1,1460,0,1,584,0,1,-14088,0,1,1588,0,1,5149,0,1,-1821,0,1,85,0,1,370,0,1,
-2514,0,1,-551,0,1,6847,0,1,-15512,0,1,13430,0,1,-12540,0,1,-51,0,1,3231,0,1,1069,0,1,6659,0,1,-8529,0,1,4505,0,1,-1642,
0,1,10375,0,1,-1775,0,1,3585,0,1,-3266,0,1,-10936,0,1,-3475,0,1,1152,0,3,666,0,2,3610,0,3,-5270,0,1,8524,0,1,928,0,1,
626,0,1,34,0,1,7,0,1,42,0,1,7623,0,1,-6808,0,1,767,0,2,1621,0,2,1254,0,3,1344,0,1,197,0,4,2034,0,1,13,0,1,44,0,1,1164,0,
1,-3286,0,1,1497,0,1,-18185,0,1,313,0,1,102,0,1,380,0,1,27,0,1,109,0,1,588,0,1,105,0,1,98,0,1,472,0,1,104,0,1,956,0,1,
10,0,1,1062,0,1,212,0,1,38,0,1,100,0,1,861,0,1,147,0,1,175,0,1,500,0,1,1266,0,1,163,0,1,264,0,1,588,0,1,189,0,1,503,0,1,
1135,0,1,173,0,1,11,0,1,-1,0,1,8,0,1,6,0,1,7,0,1,48,0,1,1,0,1,178,0,1,65,0,1,319,0,1,564,0,1,21,0,1,56,0,1,305,0,1,147,
0,1,488,0,1,140,0,1,0,0,1,478,0,1,1209,0,1,134,0,1,363,0,1,56,0,1,410,0,1,53,0,1,686,0,1,130,0,1,1707,0,1,284,0,1,60,0,
1,-14278,0,1,123513,0,1,-114902,0,3,-13298,0,1,911,0,1,-77,0,1,-488,0,1,453,0,1,59,0,1,327,0,1,51,0,1,675,0,1,-72,0,1,
68,0,1,73,0,1,632,0,1,89,0,1,145,0,1,16,0,1,270,0,1,198,0,1,938,0,1,7,0,1,144,0,1,68,0,1,299,0,1,118,0,1,-70,0,1,134,0,
1,-46,0,1,146,0,1,66,0,1,400,0,1,88,0,1,54,0,1,260,0,1,286,0,1,163,0,1,4,0,1,59,0,1,1059,0,1,65,0,1,391,0,1,410,0,1,-16,
0,1,87,0,1,252,0,1,336,0,1,1593,0,1,-1394,0,1,122,0,1,123,0,1,327,0,1,149,0,1,53,0,1,226,0,1,2,0,1,171,0,1,17,0,1,25,0,
1,86,0,1,-10,0,1,396,0,1,485,0,1,271,0,1,187,0,1,224,0,1,153,0,1,330,0,1,199,0,1,845,0,1,157,0,1,906,0,1,456,0,1,69,0,1,
16,0,1,297,0,1,57,0,1,-45,0,1,54,0,1,-3,0,1,-17,0,1,76,0,1,81,0,1,382,0,1,560,0,1,314,0,1,295,0,1,221,0,1,1030,0,1,103,
0,1,115,0,1,133,0,1,36,0,1,12,0,1,48,0,1,727,0,1,1162,0,1,100526,0,1,-6,0,1,2961,0,1,-129080,0,1,1147,0,1,33,0,1,135696,
0,1,2695,0,1,8707,0,1,-122768,0,1,75,0,68,-39349,1460,2,25,3,11,-9,10,1,0,1,1,62816,-1,1,0,1,1,-62841,-11,1,0,1,1,0,4,1,
1,0,1,1,0,1,1,0,1,1,0,1,1,0,1,1,0,2,2,0,1,1,0,1,1,0,1,1,0,1,1,0,2,2,0,2,2,0,1,1,0,2,2,0,1,1,0,2,2,0,1,1,0,1,1,0,1,1,0,1,
1,0,1,-21,-3,1,-4,6,1,10,0,1,9,0,54800,117619,117670,1,1,0,1,7,9,1,0,1,1,0,1,1,0,1,1,0,1,87,90,-13,1,1,0,1,1,9,1,1,0,1,
-1,1,1,1,0,75328,-99199,-119151,1,-5,0,1,9,0,1,111329,0,1,-111042,0,1,78,0,1,13,0,1,71,0,1,120,0,1,31,0,1,78,0,1,-24,0,
1,-7217,0,1,119196,0,1,-111853,0,1,7,0,1,16,0,1,19,0,1,111525,0,1,-118883,0,1,7342,0,1,38,0,1,111550,0,1,-111540,0,1,13,
0,1,-728,0,1,736,0,1,9,0,1,147498,0,1,-147434,0,1,14,0,1,-7460,0,1,7516,0,1,11,0,1,44,0,1,5,0,1,-7522,0,1,7602,0,1,2,0,
1,27,0,1,22,0,1,11,0,1,1,0,1,17,0,1,50,0,1,8,0,1,9,0,1,25,0,1,10,0,1,2,0,1,0,0,1,0,0,1,112301,0,1,-104892,0,1,-7334,0,1,
21,0,1,112516,0,1,-112504,0,1,6,0,1,21,0,1,152,0,1,-102,0,1,16,0,1,32,0,1,58,0,1,84,0,1,26,0,1,67,0,1,16,0,1,33,0,1,0,0,
1,21,0,1,18,0,1,8,0,1,15,0,1,340,0,1,-272,0,1,273,0,1,-198,0,1,35,0,1,-1133,0,1,1767,0,1,-288,0,1,38,0,1,25,0,1,-130,0,
1,167,0,1,-1,0,1,123,0,1,113720,0,1,-113650,0,1,5,0,1,15,0,1,20,0,1,8,0,1,64,0,1,113990,0,1,66,0,1,-113918,0,1,47,0,1,
12,0,1,-79,0,1,142,0,1,-9080,0,1,14,0,1,9228,0,1,54,0,1,0,0,1,114314,0,1,-114181,0,1,21,0,1,15,0,1,12,0,1,114469,0,1,
-114457,0,1,7,0,1,845,0,1,-817,0,1,-9377,0,1,9439,0,1,14,0,1,82,0,1,-51,0,1,115031,0,1,-114849,0,1,114851,0,1,-114808,0,
1,-3,0,1,17,0,1,101,0,1,1,0,1,-9651,0,1,9678,0,1,43,0,1,21,0,1,44,0,1,-9735,0,1,125217,0,1,-125191,0,1,9780,0,1,3,0,1,3,
0,1,20,0,1,148680,0,1,-148628,0,1,115763,0,1,0,0,1,-106800,0,1,-8927,0,1,0,0,1,-9819,0,1,129521,0,1,12066,0,1,-131704,0,
1,9,0,1,-9864,0,1,9911,0,1,51,0,1,10,0,1,34,0,1,136,0,1,-10055,0,1,-30,0,1,10104,0,1,116288,0,1,-116237,0,1,129,0,1,4,0,
1,2,0,1,-2,0,1,46,0,1,20,0,1,36,0,1,-14,0,1,11,0,1,47,0,1,20,0,1,4,0,1,26,0,1,11,0,1,66,0,1,84,0,1,35,0,1,124,0,1,
116668,0,1,-116687,0,1,-65,0,1,108,0,1,27,0,1,97,0,1,116749,0,1,-116687,0,1,-93,0,1,-28,0,1,-10619,0,1,10811,0,1,21,0,1,
31,0,1,-38,0,1,-10763,0,1,10979,0,1,29,0,1,117406,0,1,-117287,0,1,277,0,1,-175,0,1,-11056,0,1,11128,0,1,-11145,0,1,-36,
0,1,5806,0,1,3,0,1,5483,0,1,-100,0,1,6673,0,1,-15572,0,1,9022,0,1,4,0,1,6,0,1,61,0,1,-11,0,1,117872,0,1,-129146,0,1,
11441,0,1,-117,0,1,205,0,1,51,0,1,117736,0,1,-117727,0,1,-111,0,1,245,0,1,-11639,0,1,11685,0,1,97,0,1,71,0,1,190,0,1,
117755,0,1,-117704,0,1,-11971,0,1,12041,0,1,118150,0,1,-118099,0,1,-12038,0,1,12068,0,1,45,0,1,27,0,1,1,0,1,118482,0,1,
-7554,0,1,7663,0,1,-118444,0,1,118894,0,1,-118781,0,1,14,0,1,-102,0,1,175,0,1,40,0,1,57,0,1,-54,0,1,40,0,1,15,0,1,13,0,
1,118681,0,1,-118762,0,1,251,0,1,63,0,1,-12603,0,1,12696,0,1,-4,0,1,118794,0,1,-119000,0,1,373,0,1,118768,0,1,48,0,1,
-118728,0,1,115,0,1,-27,0,1,-3,0,1,-12933,0,1,12980,0,1,51,0,1,-6,0,1,54,0,1,103544,0,1,-103392,0,1,119070,0,1,-118983,
0,1,119311,0,1,-119171,0,1,13,0,1,27,0,1,119736,0,1,-119688,0,1,21,0,1,119968,0,1,223,0,1,-119962,0,1,17,0,1,-13535,0,1,
13561,0,1,-13549,0,1,0,0,1,13711,0,1,21,0,1,21,0,1,20,0,1,69,0,1,-13743,0,1,13833,0,1,120594,0,1,-120568,0,1,120660,0,1,
-120610,0,1,109615,0,1,-109455,0,1,121233,0,1,23,0,1,140,0,1,-135240,0,1,12,0,1,14060,0,1,121343,0,1,-1,0,1,39,0,1,26,0,
1,-121365,0,1,1,0,1,0,0,1,43,0,1,-14097,0,1,14162,0,1,-14149,0,1,80,0,1,136071,0,1,-121807,0,1,62,0,1,64,0,1,-14313,0,1,
136515,0,1,-122064,0,1,122180,0,1,43,0,1,-122166,0,1,92,0,1,-14524,0,1,14609,0,1,10,0,1,5,0,1,122669,0,1,299,0,1,0,0,1,
-122809,0,1,-14572,0,1,137641,0,1,-122853,0,1,3,0,1,-14754,0,1,137817,0,1,-122798,0,1,-14898,0,1,14920,0,1,-5,0,1,29,0,
1,123526,0,1,-123427,0,1,-14946,0,1,15046,0,1,59,0,1,67,0,1,-15121,0,1,138996,0,1,31,0,1,-138990,0,1,139136,0,1,-123743,
0,1,123844,0,1,-123817,0,1,101,0,1,11,0,1,124117,0,1,73,0,1,-124099,0,1,124232,0,1,-124216,0,1,111343,0,1,-126858,0,1,
15581,0,1,81,0,1,-15608,0,1,15667,0,1,-9865,0,1,134386,0,1,14,0,1,-13346,0,1,9,0,1,-111003,0,1,3,0,1,3482,0,1,-19251,0,
1,15910,0,1,-6,0,1,18,0,1,-12266,0,1,12286,0,1,2,0,1,10,0,1,41,0,1,125014,0,1,-125015,0,1,56,0,1,70,0,1,74,0,1,-138,0,1,
154,0,1,42,0,1,112,0,1,-260,0,1,119,0,1,2,0,1,16,0,1,125018,0,1,309,0,1,-150,0,1,-141226,0,1,16326,0,1,2,0,1,35,0,1,
126644,0,1,-126566,0,1,125384,0,1,-141775,0,1,4,0,1,141904,0,1,289,0,1,-142183,0,1,16613,0,1,12,0,1,11,0,1,2,0,1,64,0,1,
-33,0,1,134,0,1,-44,0,1,151,0,1,-81,0,1,67,0,1,27,0,1,-16815,0,1,16906,0,1,32,0,1,-16904,0,1,16999,0,1,3,0,1,126468,0,1,
-126352,0,1,7,0,1,-17065,0,1,17093,0,1,-21567,0,1,148467,0,1,184,0,1,-144040,0,1,9,0,1,17369,0,1,77,0,1,157,0,1,203,0,1,
127059,0,1,-126973,0,1,22,0,1,90,0,1,92,0,1,127416,0,1,-30507,0,1,-96825,0,1,-15,0,1,52,0,1,97006,0,1,-96778,0,1,100,0,
1,128666,0,1,27,0,1,-128345,0,1,93,0,1,32,0,1,128541,0,1,-128531,0,1,285,0,1,159,0,1,1,0,1,-92,0,1,381,0,1,28,0,1,
128997,0,1,-128623,0,1,-19446,0,1,19490,0,1,128960,0,1,-148369,0,1,19677,0,1,-14609,0,1,14705,0,1,129570,0,1,213,0,1,
-149420,0,1,8,0,1,19818,0,1,130090,0,1,-149848,0,1,149988,0,1,-130187,0,1,0,0,1,30,0,1,130445,0,1,-130260,0,1,-19887,0,
1,19958,0,1,126,0,1,27,0,1,60,0,1,-20016,0,1,151394,0,1,-131102,0,1,302,0,1,189,0,1,-20527,0,1,31,0,1,20602,0,1,131943,
0,1,-152534,0,1,152589,0,1,265,0,1,131,0,1,-132054,0,1,-20837,0,1,20899,0,1,5,0,1,7,0,1,10,0,1,7,0,1,37,0,1,132805,0,
};
/* clang-format on */

/* ======== data/unicode ============================================================================================ */

/* Kinds of characters, and normalization form C. */

enum {
    TKI_CHAR_OTHER,
    TKI_CHAR_LETTER,        /* \p{L} */
    TKI_CHAR_NUMBER,        /* \p{N} */
    TKI_CHAR_SPACE,         /* \s */
    TKI_CHAR_CLASS = 3,     /* the bits that hold one of those four */
    TKI_CHAR_DIGIT = 4,     /* to the Digits pre-tokenizer */
    TKI_CHAR_WORD = 8,      /* \w */
    TKI_CHAR_UNSTABLE = 16, /* NFC may replace it, move it or join it to the one before */
    TKI_CHARS = 0x110000,
    TKI_STRAY = 0xDC00 /* a byte that is not UTF-8 counts as this surrogate plus its value */
};

typedef struct tki_unicode {
    uint8_t *kinds;            /* the TKI_CHAR bits of each character */
    tki_pairs orders;          /* (character, 0) to its combining class */
    tki_pairs parts, composed; /* (character, 0) to its two parts, and those to the character */
    uint64_t fingerprint;      /* of the tables */
} tki_unicode;

typedef struct tki_char {
    int32_t code;
    int size;
} tki_char;

/* Unpacks the tables; those of NFC only if it is wanted. */
TKI_API void tki_unicode_open(tki_env *env, tki_unicode *unicode, bool nfc);
TKI_API void tki_unicode_close(tki_env *env, tki_unicode *unicode);

TKI_API tki_char tki_wide_char_at(const char *at, const char *end);
/* The character that begins at `at`, which is before `end`. */
static inline tki_char tki_char_at(const char *at, const char *end) {
    const tki_char ascii = {(unsigned char)*at, 1};
    return ascii.code < 0x80 ? ascii : tki_wide_char_at(at, end);
}
/* The character that ends at `at`, which is after `start`. */
TKI_API tki_char tki_char_before(const char *start, const char *at);
/* Writes a character's 1 to 4 bytes, and returns their number. */
TKI_API int tki_put_char(char *to, int32_t code);

/* Appends the text in NFC to scratch->normal. */
TKI_API void tki_append_nfc(const tki_unicode *unicode, tki_scratch *scratch, const char *at, const char *end);

#include <string.h>

/* Hangul syllables are composed by arithmetic, of a lead, a vowel and one of 27 tails or none. */
enum { TKI_SYLLABLE = 0xAC00, TKI_LEAD = 0x1100, TKI_VOWEL = 0x1161, TKI_NO_TAIL = 0x11A7 };
enum { TKI_LEADS = 19, TKI_VOWELS = 21, TKI_TAILS = 28, TKI_MOST_PARTS = 4 };

static void tki_unpack_parts(tki_env *env, tki_unicode *unicode, const int32_t *steps, int count, bool composed) {
    int32_t code = 0, first = 0, second = 0;
    for (int i = 0; i < count; i += 3) {
        code += steps[i], first += steps[i + 1], second += steps[i + 2];
        tki_pairs_set(env, &unicode->parts, code, 0, first, second);
        if (composed) tki_pairs_set(env, &unicode->composed, first, second, code, 0);
        unicode->kinds[composed ? second : code] |= TKI_CHAR_UNSTABLE;
    }
}

void tki_unicode_open(tki_env *env, tki_unicode *unicode, bool nfc) {
    uint8_t *kinds = unicode->kinds = (uint8_t *)tki_alloc_raw(env, TKI_CHARS, "Unicode's tables");
    if (!kinds) return;
    for (int32_t i = 0, code = 0; i < TKI_COUNT(tki_kind_runs); code += tki_kind_runs[i], i += 2)
        memset(kinds + code, tki_kind_runs[i + 1], (size_t)tki_kind_runs[i]);
    for (int i = 0; i < TKI_COUNT(tki_kind_runs); i++)
        unicode->fingerprint = tki_key_at(unicode->fingerprint, (uint64_t)tki_kind_runs[i]);
    if (!nfc) return;
    unicode->fingerprint += sizeof tki_order_runs + sizeof tki_composed + sizeof tki_decomposed; /* they only grow */
    for (int32_t i = 0, first = 0; i < TKI_COUNT(tki_order_runs); first += tki_order_runs[i], i += 2) {
        for (int32_t code = first; tki_order_runs[i + 1] && code < first + tki_order_runs[i]; code++) {
            tki_pairs_set(env, &unicode->orders, code, 0, tki_order_runs[i + 1], 0);
            kinds[code] |= TKI_CHAR_UNSTABLE;
        }
    }
    tki_unpack_parts(env, unicode, tki_composed, TKI_COUNT(tki_composed), true);
    tki_unpack_parts(env, unicode, tki_decomposed, TKI_COUNT(tki_decomposed), false);
    for (int i = 0; i < TKI_VOWELS; i++) kinds[TKI_VOWEL + i] |= TKI_CHAR_UNSTABLE;
    for (int i = 1; i < TKI_TAILS; i++) kinds[TKI_NO_TAIL + i] |= TKI_CHAR_UNSTABLE;
}

void tki_unicode_close(tki_env *env, tki_unicode *unicode) {
    tki_free(env, unicode->kinds);
    tki_free(env, unicode->orders.slots);
    tki_free(env, unicode->parts.slots);
    tki_free(env, unicode->composed.slots);
}

tki_char tki_wide_char_at(const char *at, const char *end) {
    const int size = tki_utf8_size(at, end);
    tki_char found = {size ? *at & 0x7F >> size : TKI_STRAY + (*at & 0xFF), size ? size : 1};
    for (int i = 1; i < size; i++) found.code = found.code << 6 | (at[i] & 0x3F);
    return found;
}

tki_char tki_char_before(const char *start, const char *at) {
    int size = 1;
    while (size < 4 && size < at - start && (at[-size] & 0xC0) == 0x80) size++;
    const tki_char found = tki_char_at(at - size, at);
    return found.size == size ? found : tki_char_at(at - 1, at);
}

int tki_put_char(char *to, int32_t code) {
    const int size = code >> 8 == TKI_STRAY >> 8 ? 1 : 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (int i = size - 1; i > 0; i--, code >>= 6) to[i] = (char)(0x80 | (code & 0x3F));
    *to = (char)((size == 1 ? code : 0xFF00 >> size | code) & 0xFF);
    return size;
}

static int32_t tki_order_of(const tki_unicode *unicode, int32_t code) {
    const tki_pair *order = tki_pairs_find(&unicode->orders, code, 0);
    return order ? order->first : 0;
}

/* Only a first part has parts of its own. Hangul stays whole, since it would be put together again. */
static int tki_decompose(const tki_unicode *unicode, int32_t code, int32_t *to) {
    int32_t seconds[TKI_MOST_PARTS];
    int count = 0;
    for (const tki_pair *parts; (parts = tki_pairs_find(&unicode->parts, code, 0)); code = parts->first)
        if (parts->second) seconds[count++] = parts->second;
    to[0] = code;
    for (int i = 0; i < count; i++) to[count - i] = seconds[i];
    return count + 1;
}

/* The character that the two make, or 0. */
static int32_t tki_compose(const tki_unicode *unicode, int32_t first, int32_t second) {
    const uint32_t lead = (uint32_t)(first - TKI_LEAD), vowel = (uint32_t)(second - TKI_VOWEL);
    const uint32_t syllable = (uint32_t)(first - TKI_SYLLABLE), tail = (uint32_t)(second - TKI_NO_TAIL);
    if (lead < TKI_LEADS && vowel < TKI_VOWELS) return TKI_SYLLABLE + (int32_t)(lead * TKI_VOWELS + vowel) * TKI_TAILS;
    if (syllable < TKI_LEADS * TKI_VOWELS * TKI_TAILS && syllable % TKI_TAILS == 0 && tail && tail < TKI_TAILS)
        return first + (int32_t)tail;
    const tki_pair *whole = tki_pairs_find(&unicode->composed, first, second);
    return whole ? whole->first : 0;
}

/* Sorts each run of marks by class, in one pass for each class that it has, so that a long run takes linear time. */
static void tki_order_marks(const tki_unicode *unicode, const int32_t *codes, int64_t count, int32_t *to) {
    for (int64_t first = 0, done = 0; first < count; first = done) {
        int64_t end = first;
        while (end < count && tki_order_of(unicode, codes[end])) end++;
        if (end == first) to[done++] = codes[first];
        for (int32_t wanted = 0, next = INT32_MAX; done < end; wanted = next, next = INT32_MAX) {
            for (int64_t i = first; i < end; i++) {
                const int32_t order = tki_order_of(unicode, codes[i]);
                if (order == wanted) to[done++] = codes[i];
                if (order > wanted && order < next) next = order;
            }
        }
    }
}

static void tki_append_cluster(const tki_unicode *unicode, tki_scratch *scratch, const char *at, const char *end) {
    const int64_t most = 2 * (end - at); /* no character has more parts than twice its bytes */
    int32_t *parts = (int32_t *)tki_buffer_room(scratch, &scratch->symbols, 2 * most * (int64_t)sizeof *parts);
    char *to = (char *)tki_buffer_room(scratch, &scratch->normal, 4 * most);
    if (!parts || !to) return;
    int32_t *codes = parts + most;
    int64_t count = 0, kept = 0, starter = -1;
    for (tki_char next; at < end; at += next.size) {
        next = tki_char_at(at, end);
        count += tki_decompose(unicode, next.code, parts + count);
    }
    tki_order_marks(unicode, parts, count, codes);
    for (int64_t i = 0; i < count; i++) {
        const int32_t order = tki_order_of(unicode, codes[i]);
        const bool reaches = starter >= 0 && (starter == kept - 1 || tki_order_of(unicode, codes[kept - 1]) < order);
        const int32_t whole = reaches ? tki_compose(unicode, codes[starter], codes[i]) : 0;
        if (!whole && !order) starter = kept;
        codes[whole ? starter : kept++] = whole ? whole : codes[i];
    }
    for (int64_t i = 0; i < kept; i++) to += tki_put_char(to, codes[i]);
    scratch->normal.size = to - scratch->normal.bytes;
}

/* Only clusters can change: runs of unstable characters, with the character before them. */
void tki_append_nfc(const tki_unicode *unicode, tki_scratch *scratch, const char *at, const char *end) {
    const char *done = at, *cluster = at;
    for (bool unstable = false;;) {
        const tki_char none = TKI_ZERO, next = at < end ? tki_char_at(at, end) : none;
        const bool stable = !(unicode->kinds[next.code] & TKI_CHAR_UNSTABLE);
        if (stable && unstable) {
            tki_buffer_add(scratch, &scratch->normal, done, cluster - done);
            tki_append_cluster(unicode, scratch, cluster, at);
            done = at;
        }
        if (at == end) break;
        if (stable) cluster = at;
        unstable = !stable;
        at += next.size;
    }
    tki_buffer_add(scratch, &scratch->normal, done, end - done);
}

/* ======== data/bpe ================================================================================================ */

/* Byte-pair encoding: a vocabulary, its merges, and the ids of one word. */

/* A thread keeps the ids of recent short words, one word to each slot. */
enum { TKI_KNOWN_WORDS = 1 << 14, TKI_KNOWN_IDS = 6 };
typedef struct tki_known_word {
    uint64_t key[3];            /* the bytes, and in the last one their number */
    int32_t ids[TKI_KNOWN_IDS]; /* then -1 */
} tki_known_word;

typedef struct tki_bpe {
    tki_names names;     /* the tokens as their file spells them: the model's, then the added ones */
    int64_t model_names; /* how many are the model's */
    int32_t *ids;        /* by a name's number */
    int32_t *numbers;    /* by id: the name's number + 1, or 0 */
    int64_t ids_capacity, numbers_capacity, vocab;
    tki_pairs merges;      /* two ids to their rank and the id that they make */
    int32_t byte_ids[256]; /* -1 where there is none */
    int32_t unknown;       /* the id of such a byte; with -1 it is dropped */
    bool fuse_unknown, ignore_merges;
    bool byte_level; /* a word starts as its bytes; otherwise as its characters, and the bytes of those with no token */
} tki_bpe;

/* The id of the token that is spelled so, or -1. */
TKI_API int32_t tki_bpe_find(const tki_bpe *bpe, const char *name);
/* The character that spells a byte in a byte-level vocabulary, and the byte that one spells, or -1. */
TKI_API int32_t tki_byte_spelling(int byte);
TKI_API int tki_spelled_byte(int32_t code);
/* The byte of a token such as <0x0A>, or -1. */
TKI_API int tki_fallback_byte(const char *name);

/* Appends the word's ids to scratch->ids. */
TKI_API void tki_bpe_encode(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size);
TKI_API void tki_bpe_close(tki_env *env, tki_bpe *bpe);

#include <stdlib.h>
#include <string.h>

enum { TKI_BPE_STRIDE = 256 };

int32_t tki_bpe_find(const tki_bpe *bpe, const char *name) {
    const int64_t number = tki_names_find(&bpe->names, name);
    return number < 0 ? -1 : bpe->ids[number];
}

/* Visible Latin-1 bytes spell themselves. The other 68 follow each other from U+0100 on. */
int32_t tki_byte_spelling(int byte) {
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

int tki_spelled_byte(int32_t code) {
    const int byte = code < 0x100 ? code : code < 0x121 ? code - 0x100 : code < 0x143 ? code - 0x121 + 0x7F : 0xAD;
    return tki_byte_spelling(byte) == code ? byte : -1;
}

int tki_fallback_byte(const char *name) {
    const bool is = strncmp(name, "<0x", 3) == 0 && strspn(name + 3, "0123456789ABCDEF") == 2 && name[5] == '>';
    return is && !name[6] ? (int)strtol(name + 3, NULL, 16) : -1;
}

static int32_t tki_model_token(const tki_bpe *bpe, const char *name) {
    const int64_t number = *name ? tki_names_find(&bpe->names, name) : -1;
    return number < 0 || number >= bpe->model_names ? -1 : bpe->ids[number];
}

/* The ids that a word starts as. Returns their number, which is at most its size. */
static int64_t tki_first_symbols(const tki_bpe *bpe, const char *at, const char *end, int32_t *symbols) {
    int64_t count = 0;
    for (bool after_unknown = false; at < end;) {
        char name[5] = "";
        const int size = bpe->byte_level ? 1 : tki_char_at(at, end).size;
        const int32_t whole = bpe->byte_level ? -1 : tki_model_token(bpe, (char *)memcpy(name, at, (size_t)size));
        if (whole >= 0) symbols[count++] = whole;
        for (int i = 0; i < size && whole < 0; i++) {
            const int32_t id = bpe->byte_ids[at[i] & 0xFF];
            if (id >= 0) symbols[count++] = id;
            if (id < 0 && bpe->unknown >= 0 && !(after_unknown && bpe->fuse_unknown)) symbols[count++] = bpe->unknown;
            after_unknown = id < 0;
        }
        at += size;
    }
    return count;
}

/* A token at the place of its first symbol. The next one is `width` places on. */
typedef struct tki_bpe_part {
    int32_t id, width, before, merged;
} tki_bpe_part;

/* `best` is a tournament: leaf count + i holds the rank of merging part i with the next one, and then i, and each
 * node the least of its two children. So the root names the merge to make, the leftmost among equals. */
typedef struct tki_bpe_window {
    uint64_t *best;
    tki_bpe_part *parts;
    int64_t count;
} tki_bpe_window;

static uint64_t tki_rate_merge(const tki_bpe *bpe, tki_bpe_window window, int64_t at) {
    tki_bpe_part *part = &window.parts[at];
    if (at + part->width == window.count) return UINT64_MAX;
    const tki_pair *merge = tki_pairs_find(&bpe->merges, part->id, part[part->width].id);
    if (!merge) return UINT64_MAX;
    part->merged = merge->second;
    return (uint64_t)merge->first << 32 | (uint64_t)at;
}

static void tki_enter_merge(tki_bpe_window window, int64_t at, uint64_t rating) {
    for (at += window.count; at; at /= 2) {
        window.best[at] = rating;
        if (at > 1 && window.best[at ^ 1] < rating) rating = window.best[at ^ 1];
    }
}

/* Makes every merge among `count` symbols, lowest rank first. The result lies in scratch->window; NULL if starved. */
static const tki_bpe_part *tki_merge_window(const tki_bpe *bpe, tki_scratch *scratch, const int32_t *symbols,
                                            int64_t count) {
    const int64_t bytes =
        count > INT32_MAX ? TKI_TOO_LARGE : count * (int64_t)(sizeof(tki_bpe_part) + 2 * sizeof(uint64_t));
    uint64_t *best = (uint64_t *)tki_buffer_room(scratch, &scratch->window, bytes);
    if (!best) return NULL;
    tki_bpe_part *parts = (tki_bpe_part *)(best + 2 * count);
    const tki_bpe_window window = {best, parts, count};
    for (int64_t i = count - 1; i >= 0; i--) {
        const tki_bpe_part part = {symbols[i], 1, (int32_t)i - 1, -1};
        parts[i] = part;
        best[count + i] = tki_rate_merge(bpe, window, i);
    }
    for (int64_t i = count - 1; i > 0; i--) best[i] = best[2 * i] < best[2 * i + 1] ? best[2 * i] : best[2 * i + 1];
    while (best[1] != UINT64_MAX) {
        const int32_t at = (int32_t)(best[1] & INT32_MAX), gone = at + parts[at].width, before = parts[at].before;
        parts[at].id = parts[at].merged;
        parts[at].width += parts[gone].width;
        if (at + parts[at].width < count) parts[at + parts[at].width].before = at;
        tki_enter_merge(window, gone, UINT64_MAX);
        tki_enter_merge(window, at, tki_rate_merge(bpe, window, at));
        if (before >= 0) tki_enter_merge(window, before, tki_rate_merge(bpe, window, before));
    }
    return parts;
}

/* A long word is merged a stride at a time, which takes linear time. Tokens are a word's encoding exactly if each two
 * neighbours are the encoding of their own text. So a window takes in the last few tokens again, and stands if it
 * begins with the token that was there. If not, it takes in twice as many. Returns the number of ids. */
static int64_t tki_merge_word(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size, int32_t *ids) {
    int32_t *symbols = (int32_t *)tki_buffer_room(scratch, &scratch->symbols, 2 * size * (int64_t)sizeof *symbols);
    if (!symbols) return 0;
    int32_t *widths = symbols + size;
    const int64_t total = tki_first_symbols(bpe, word, word + size, symbols);
    int64_t count = 0;
    for (int64_t done = 0, again = 2; done < total;) {
        const int64_t kept = tki_max(count - again, 0);
        int64_t from = done;
        for (int64_t i = kept; i < count; i++) from -= widths[i];
        const int64_t to = tki_min(done + tki_max(done - from, TKI_BPE_STRIDE), total);
        const tki_bpe_part *parts = tki_merge_window(bpe, scratch, symbols + from, to - from);
        if (!parts) return 0;
        again *= 2;
        if (kept && parts->width != widths[kept]) continue;
        count = kept;
        for (int64_t at = 0; at < to - from; at += parts[at].width, count++)
            ids[count] = parts[at].id, widths[count] = parts[at].width;
        done = to, again = 2;
    }
    return count;
}

/* The id of a byte-level word that is a token as it stands, or -1. */
static int32_t tki_whole_word(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size) {
    char *name = (char *)tki_buffer_room(scratch, &scratch->symbols, 2 * size + 1), *to = name;
    if (!name) return -1;
    for (int64_t i = 0; i < size; i++) to += tki_put_char(to, tki_byte_spelling(word[i] & 0xFF));
    *to = '\0';
    return tki_model_token(bpe, name);
}

void tki_bpe_encode(const tki_bpe *bpe, tki_scratch *scratch, const char *word, int64_t size) {
    int32_t *ids = (int32_t *)tki_buffer_room(scratch, &scratch->ids, (size + TKI_KNOWN_IDS) * (int64_t)sizeof *ids);
    if (!ids) return;
    uint64_t key[3] = {0, 0, (uint64_t)size << 56};
    const bool is_short = size < (int64_t)sizeof key;
    for (int i = 0; is_short && i < size; i++) key[i / 8] |= (uint64_t)(word[i] & 0xFF) << i % 8 * 8;
    const uint64_t hash = (key[0] ^ key[0] >> 31 ^ key[1] * 0xBF58476D1CE4E5B9ULL ^ key[2]) * 0x9E3779B97F4A7C15ULL;
    tki_known_word *known = &scratch->words[(hash >> 48) % TKI_KNOWN_WORDS];
    int64_t count = 0;
    if (is_short && known->key[0] == key[0] && known->key[1] == key[1] && known->key[2] == key[2]) {
        memcpy(ids, known->ids, sizeof known->ids);
        for (int i = 0; i < TKI_KNOWN_IDS; i++) count += known->ids[i] >= 0;
    } else {
        *ids = bpe->ignore_merges ? tki_whole_word(bpe, scratch, word, size) : -1;
        count = *ids >= 0 ? 1 : tki_merge_word(bpe, scratch, word, size, ids);
        if (is_short && count <= TKI_KNOWN_IDS && !scratch->starved) {
            memcpy(known->key, key, sizeof key);
            for (int i = 0; i < TKI_KNOWN_IDS; i++) known->ids[i] = i < count ? ids[i] : -1;
        }
    }
    scratch->ids.size += count * (int64_t)sizeof *ids;
}

void tki_bpe_close(tki_env *env, tki_bpe *bpe) {
    tki_names_close(env, &bpe->names);
    tki_free(env, bpe->ids);
    tki_free(env, bpe->numbers);
    tki_free(env, bpe->merges.slots);
}

/* ======== data/encoding =========================================================================================== */

/* A text's way to its ids: added tokens, the normalizer, the split into words, and where a text can be cut. */

/* U+2581, which stands for a space in a byte-fallback vocabulary. */
#define TKI_METASPACE "\xE2\x96\x81"
enum { TKI_METASPACE_CODE = 0x2581, TKI_METASPACE_SIZE = 3 };

typedef enum tki_prefix { TKI_PREFIX_NEVER, TKI_PREFIX_FIRST, TKI_PREFIX_ALWAYS } tki_prefix;
typedef enum tki_digits { TKI_DIGITS_IN_WORDS, TKI_DIGITS_IN_RUNS, TKI_DIGITS_ALONE } tki_digits;
enum { TKI_ADDED_LSTRIP = 1, TKI_ADDED_RSTRIP = 2, TKI_ADDED_SINGLE_WORD = 4, TKI_ADDED_NORMALIZED = 8 };

/* A trie. Node 0 is its root, and the key (node, TKI_ADDED_END) gives the id and options of a token that ends there. */
enum { TKI_ADDED_END = 256 };
typedef struct tki_added {
    tki_pairs edges;
    bool begins[256];
} tki_added;

typedef struct tki_encoding {
    tki_bpe bpe;
    tki_unicode unicode;
    tki_added added[2];         /* those that are found before the normalizer, and after it */
    tki_names contents;         /* their texts, normalized if they are found so */
    tki_pairs added_ids;        /* (id, 0) to the number of its content */
    bool nfc, prepend, replace; /* the normalizer: NFC, a U+2581 in front, and one for each space */
    bool metaspace, split;      /* the pre-tokenizer: a U+2581 for each space, and a new word at each */
    tki_prefix prefix;          /* which pieces between added tokens get a space in front, if they have none */
    tki_digits digits;
    int number_width; /* 0 for GPT-2's pattern; otherwise Llama 3's, with numbers of at most so many characters */
    bool strip;       /* decoding drops a text's first space */
    tki_pairs bonds;  /* neighbouring characters that an added token or a byte-fallback merge can hold together */
} tki_encoding;

/* Notes that a token can span these two characters. TKI_CHARS stands for any. */
TKI_API void tki_bond(tki_env *env, tki_encoding *encoding, int32_t left, int32_t right);
/* Makes texts find an added token. The normalizer and the pre-tokenizer have to be set. */
TKI_API void tki_match_added(tki_env *env, tki_encoding *encoding, const char *content, int32_t id, int options);

/* Appends the ids of a text to scratch->ids. One that `continues` follows a cut. */
TKI_API void tki_encode_text(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                             bool continues);
/* Whether the text has the same ids if it is cut at `at`, whatever follows `end`. It looks at 4 bytes before and
 * TKI_CUT_SIGHT after, and says no if those after are not there. */
enum { TKI_CUT_SIGHT = 8 };
TKI_API bool tki_can_cut(const tki_encoding *encoding, const char *start, const char *at, const char *end);
TKI_API void tki_encoding_close(tki_env *env, tki_encoding *encoding);

#include <string.h>

/* The kind of the character at `at`; -1 at the end. */
static inline int tki_class_at(const tki_encoding *encoding, const char *at, const char *end) {
    return at < end ? encoding->unicode.kinds[tki_char_at(at, end).code] & TKI_CHAR_CLASS : -1;
}

/* Passes at most `most` characters whose bits under `mask` are `bits`. */
static inline const char *tki_skip_chars(const tki_encoding *encoding, const char *at, const char *end, int mask,
                                         int bits, int64_t most) {
    for (; at < end && most; most--) {
        const tki_char next = tki_char_at(at, end);
        if ((encoding->unicode.kinds[next.code] & mask) != bits) break;
        at += next.size;
    }
    return at;
}

static inline const char *tki_skip_class(const tki_encoding *encoding, const char *at, const char *end, int wanted) {
    return tki_skip_chars(encoding, at, end, TKI_CHAR_CLASS, wanted, INT64_MAX);
}

static bool tki_is_newline(char c) { return c == '\r' || c == '\n'; }

/* The end of 's, 't, 're, 've, 'm, 'll or 'd, given what follows the apostrophe; or NULL. */
static const char *tki_contraction_end(const char *at, const char *end, bool any_case) {
    const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    for (int i = 0; i < TKI_COUNT(endings); i++) {
        const char *wanted = endings[i], *c = at;
        while (*wanted && c < end && (any_case ? *c | 0x20 : *c) == *wanted) wanted++, c++;
        if (!*wanted) return c;
    }
    return any_case && at < end && tki_char_at(at, end).code == 0x17F ? at + 2 : NULL; /* the long s folds to s */
}

/* The end of the word at `at`, by one of the two patterns that tki_read_split spells out. */
static const char *tki_word_end(const tki_encoding *encoding, const char *at, const char *end) {
    const int width = encoding->number_width;
    const char *stop = *at == '\'' ? tki_contraction_end(at + 1, end, width) : NULL;
    if (stop) return stop;
    const char *second = at + tki_char_at(at, end).size;
    int kind = tki_class_at(encoding, at, end);
    if (width && kind == TKI_CHAR_NUMBER) return tki_skip_chars(encoding, at, end, TKI_CHAR_CLASS, kind, width);
    const int next = tki_class_at(encoding, second, end);
    if (width && next == TKI_CHAR_LETTER && !tki_is_newline(*at)) kind = next;
    if (*at == ' ' && next >= 0 && !(width && next == TKI_CHAR_NUMBER)) kind = next;
    stop = tki_skip_class(encoding, second, end, kind);
    while (width && kind == TKI_CHAR_OTHER && stop < end && tki_is_newline(*stop)) stop++;
    if (kind != TKI_CHAR_SPACE) return stop;
    for (const char *c = stop; width && c > at; c--)
        if (tki_is_newline(c[-1])) return c;
    return stop == end || stop == second ? stop : stop - tki_char_before(at, stop).size;
}

static void tki_encode_byte_level(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end) {
    while (at < end) {
        const char *stop = encoding->digits ? tki_skip_chars(encoding, at, end, TKI_CHAR_DIGIT, 0, INT64_MAX) : end;
        const int64_t most = encoding->digits == TKI_DIGITS_ALONE ? 1 : INT64_MAX;
        if (stop == at) stop = tki_skip_chars(encoding, at, end, TKI_CHAR_DIGIT, TKI_CHAR_DIGIT, most);
        for (const char *word = at; at < stop; word = at) {
            at = tki_word_end(encoding, word, stop);
            tki_bpe_encode(&encoding->bpe, scratch, word, at - word);
        }
    }
}

static int32_t tki_as_space(int32_t code) { return code == TKI_METASPACE_CODE ? ' ' : code; }

void tki_bond(tki_env *env, tki_encoding *encoding, int32_t left, int32_t right) {
    tki_pairs_set(env, &encoding->bonds, tki_as_space(left), tki_as_space(right), 0, 0);
}

static bool tki_bonded(const tki_encoding *encoding, int32_t left, int32_t right) {
    return tki_pairs_find(&encoding->bonds, tki_as_space(left), tki_as_space(right));
}

/* The whole text is one word, unless Metaspace splits it. But where no merge can cross, its halves merge alone. */
static void tki_encode_fallback(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end) {
    const char *word = at;
    for (int32_t last = 0; at < end;) {
        const tki_char next = tki_char_at(at, end);
        const bool space = next.code == TKI_METASPACE_CODE, likely = space || next.code >= 0x80 || last < 'A';
        if (at > word && likely && ((space && encoding->split) || !tki_bonded(encoding, last, next.code))) {
            tki_bpe_encode(&encoding->bpe, scratch, word, at - word);
            word = at;
        }
        last = next.code;
        at += next.size;
    }
    tki_bpe_encode(&encoding->bpe, scratch, word, end - word);
}

/* Puts U+2581 for each space of the buffer. */
static void tki_replace_spaces(tki_scratch *scratch, tki_buffer *text) {
    int64_t extra = 0, at = text->size;
    for (int64_t i = 0; i < text->size; i++) extra += text->bytes[i] == ' ' ? TKI_METASPACE_SIZE - 1 : 0;
    if (!tki_buffer_room(scratch, text, extra)) return;
    text->size += extra;
    for (char *bytes = text->bytes; extra;) {
        at--;
        bytes[at + extra] = bytes[at];
        if (bytes[at] != ' ') continue;
        extra -= TKI_METASPACE_SIZE - 1;
        for (int i = 0; i < TKI_METASPACE_SIZE; i++) bytes[at + extra + i] = TKI_METASPACE[i];
    }
}

/* Where a piece stands: at the start of a text, after a cut, or after an added token. */
typedef enum tki_text_place { TKI_AT_START, TKI_AT_CUT, TKI_AT_TOKEN } tki_text_place;

/* Encodes a normalized piece that holds no added token, and is not empty. */
static void tki_encode_words(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                             tki_text_place place) {
    const bool spaced = *at == ' ' || (encoding->metaspace && tki_char_at(at, end).code == TKI_METASPACE_CODE);
    const bool prefix =
        !spaced && (place == TKI_AT_START ? encoding->prefix != TKI_PREFIX_NEVER
                                          : place == TKI_AT_TOKEN && encoding->prefix == TKI_PREFIX_ALWAYS);
    if (prefix || encoding->metaspace) {
        scratch->spaced.size = 0;
        tki_buffer_add(scratch, &scratch->spaced, " ", prefix);
        tki_buffer_add(scratch, &scratch->spaced, at, end - at);
        if (encoding->metaspace) tki_replace_spaces(scratch, &scratch->spaced);
        if (scratch->starved) return;
        at = scratch->spaced.bytes, end = at + scratch->spaced.size;
    }
    (encoding->bpe.byte_level ? tki_encode_byte_level : tki_encode_fallback)(encoding, scratch, at, end);
}

/* Leaves the result in scratch->normal. */
static void tki_normalize(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                          tki_text_place place) {
    scratch->normal.size = 0;
    if (encoding->prepend && place != TKI_AT_CUT)
        tki_buffer_add(scratch, &scratch->normal, TKI_METASPACE, TKI_METASPACE_SIZE);
    if (encoding->nfc) tki_append_nfc(&encoding->unicode, scratch, at, end);
    if (!encoding->nfc) tki_buffer_add(scratch, &scratch->normal, at, end - at);
    if (encoding->replace) tki_replace_spaces(scratch, &scratch->normal);
}

void tki_match_added(tki_env *env, tki_encoding *encoding, const char *content, int32_t id, int options) {
    const bool normalized = options & TKI_ADDED_NORMALIZED;
    const char *at = content, *end = content + strlen(content);
    tki_scratch scratch = TKI_ZERO;
    scratch.env = env;
    if (normalized) tki_normalize(encoding, &scratch, at, end, TKI_AT_START);
    if (normalized) tki_buffer_add(&scratch, &scratch.normal, "", 1);
    if (normalized && !scratch.starved) at = scratch.normal.bytes, end = at + scratch.normal.size - 1;
    tki_pairs_set(env, &encoding->added_ids, id, 0, (int32_t)tki_names_add(env, &encoding->contents, at), 0);
    tki_added *added = &encoding->added[normalized];
    added->begins[*at & 0xFF] = true;
    int32_t node = 0;
    for (const char *c = at; c < end; c++) {
        const tki_pair *edge = tki_pairs_find(&added->edges, node, *c & 0xFF);
        const int32_t next = edge ? edge->first : (int32_t)added->edges.count + 1;
        tki_pairs_set(env, &added->edges, node, *c & 0xFF, next, 0);
        node = next;
    }
    tki_pairs_set(env, &added->edges, node, TKI_ADDED_END, id, options);
    int32_t last = TKI_CHARS;
    for (tki_char next; at < end; at += next.size, last = next.code) {
        next = tki_char_at(at, end);
        if (last != TKI_CHARS || options & TKI_ADDED_SINGLE_WORD) tki_bond(env, encoding, last, next.code);
    }
    if (options & (TKI_ADDED_SINGLE_WORD | TKI_ADDED_RSTRIP) || encoding->prefix || encoding->prepend)
        tki_bond(env, encoding, last, TKI_CHARS);
    tki_free(env, scratch.normal.bytes);
    tki_free(env, scratch.symbols.bytes);
}

/* A walk through a text from one added token to the next. */
typedef struct tki_token_walk {
    const char *start, *end;
    const char *search; /* where the last match ended */
    const char *rest;   /* after the last token, and the spaces that it took */
} tki_token_walk;

/* Finds the leftmost token, the longest if there are several. Returns where the text before it ends, and gives its
 * id, or -1 at the end of the text. */
static const char *tki_next_added(const tki_encoding *encoding, const tki_added *added, tki_token_walk *walk,
                                  int32_t *id) {
    const uint8_t *kinds = encoding->unicode.kinds;
    const char *start = walk->start, *end = walk->end;
    for (const char *at = added->edges.count ? walk->search : end; at < end; at++) {
        if (!added->begins[*at & 0xFF]) continue;
        const tki_pair *token = NULL, *edge = NULL;
        const char *stop = at;
        for (const char *c = at;
             c < end && (edge = tki_pairs_find(&added->edges, edge ? edge->first : 0, *c & 0xFF));) {
            const tki_pair *ending = tki_pairs_find(&added->edges, edge->first, TKI_ADDED_END);
            c++;
            if (ending) token = ending, stop = c;
        }
        if (!token) continue;
        if (token->second & TKI_ADDED_SINGLE_WORD &&
            ((at > start && kinds[tki_char_before(start, at).code] & TKI_CHAR_WORD) ||
             (stop < end && kinds[tki_char_at(stop, end).code] & TKI_CHAR_WORD))) {
            at = stop - 1;
            continue;
        }
        while (token->second & TKI_ADDED_LSTRIP && at > walk->rest) {
            const tki_char before = tki_char_before(start, at);
            if ((kinds[before.code] & TKI_CHAR_CLASS) != TKI_CHAR_SPACE) break;
            at -= before.size;
        }
        walk->search = stop;
        if (token->second & TKI_ADDED_RSTRIP)
            stop = tki_skip_class(encoding, stop > walk->rest ? stop : walk->rest, end, TKI_CHAR_SPACE);
        walk->rest = stop;
        *id = token->first;
        return at;
    }
    *id = -1;
    return end;
}

typedef void (*tki_piece_fn)(const tki_encoding *, tki_scratch *, const char *at, const char *end, tki_text_place);

static void tki_encode_around(const tki_encoding *encoding, tki_scratch *scratch, tki_token_walk walk,
                              tki_text_place place, const tki_added *added, tki_piece_fn encode) {
    for (int32_t id = 0; id >= 0 && !scratch->starved; place = TKI_AT_TOKEN) {
        const char *piece = walk.rest, *stop = tki_next_added(encoding, added, &walk, &id);
        if (piece < stop) encode(encoding, scratch, piece, stop, place);
        if (id >= 0) tki_buffer_add(scratch, &scratch->ids, &id, sizeof id);
    }
}

static void tki_encode_raw(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                           tki_text_place place) {
    if (encoding->nfc || encoding->prepend || encoding->replace) {
        tki_normalize(encoding, scratch, at, end, place);
        if (scratch->starved) return;
        at = scratch->normal.bytes, end = at + scratch->normal.size;
    }
    const tki_token_walk walk = {at, end, at, at};
    tki_encode_around(encoding, scratch, walk, place, &encoding->added[1], tki_encode_words);
}

void tki_encode_text(const tki_encoding *encoding, tki_scratch *scratch, const char *at, const char *end,
                     bool continues) {
    const tki_token_walk walk = {at, end, at, at};
    tki_encode_around(encoding, scratch, walk, continues ? TKI_AT_CUT : TKI_AT_START, &encoding->added[0],
                      tki_encode_raw);
}

/* No cut follows a space, which patterns and added tokens look across. Both patterns end a word where its letters or
 * numbers end, and before a space. */
bool tki_can_cut(const tki_encoding *encoding, const char *start, const char *at, const char *end) {
    if (at <= start || end - at < TKI_CUT_SIGHT || (*at & 0xC0) == 0x80) return false;
    const uint8_t *kinds = encoding->unicode.kinds;
    const tki_char left = tki_char_before(start, at), right = tki_char_at(at, end);
    const int kind = kinds[left.code] & TKI_CHAR_CLASS;
    const bool word_ends = *at == ' ' || (kind != TKI_CHAR_OTHER && kind != (kinds[right.code] & TKI_CHAR_CLASS));
    if (kind == TKI_CHAR_SPACE || (encoding->bpe.byte_level && !word_ends)) return false;
    if ((kinds[left.code] | kinds[right.code] | kinds[tki_char_at(at + right.size, end).code]) & TKI_CHAR_UNSTABLE)
        return false;
    return !tki_bonded(encoding, left.code, right.code) && !tki_bonded(encoding, left.code, TKI_CHARS) &&
           !tki_bonded(encoding, TKI_CHARS, right.code);
}

void tki_encoding_close(tki_env *env, tki_encoding *encoding) {
    tki_bpe_close(env, &encoding->bpe);
    tki_unicode_close(env, &encoding->unicode);
    tki_free(env, encoding->added[0].edges.slots);
    tki_free(env, encoding->added[1].edges.slots);
    tki_names_close(env, &encoding->contents);
    tki_free(env, encoding->added_ids.slots);
    tki_free(env, encoding->bonds.slots);
}

/* ======== data/tokenizer_steps ==================================================================================== */

/* The steps of a tokenizer.json that come before and after its model. */

/* Sets the error that this value, which is a `what`, is not implemented, and quotes it. Returns false. */
TKI_API bool tki_not_implemented(tki_json value, const char *what);
/* A boolean that is `standard` if it is absent or null. */
TKI_API bool tki_json_switch(tki_json value, bool standard);

/* Each takes that member of the file. They are called in this order. */
TKI_API void tki_read_normalizer(tki_encoding *encoding, tki_json normalizer);
TKI_API void tki_read_pre_tokenizer(tki_encoding *encoding, tki_json pre_tokenizer);
TKI_API void tki_read_decoder(tki_encoding *encoding, tki_json decoder);
/* The id that it puts in front of a text, as a value of the file; absent if there is none. */
TKI_API tki_json tki_read_post_processor(tki_json post_processor);

bool tki_not_implemented(tki_json value, const char *what) {
    if (value.env->failed) return false;
    if (!value.kind) return tki_json_expect(value, TKI_JSON_STRING);
    const char *end = value.at + 1;
    if (value.kind == TKI_JSON_STRING) {
        for (; *end != '"'; end++) end += *end == '\\';
        end++;
    }
    while (value.kind<TKI_JSON_STRING && * end> ' ' && *end != ',' && *end != '}' && *end != ']') end++;
    const int size = value.kind > TKI_JSON_STRING ? 0 : (int)tki_min(end - value.at, 300);
    return tki_json_fail(value, "%s%s%.*s is not implemented", what, size ? " " : "", size, value.at);
}

bool tki_json_switch(tki_json value, bool standard) { return tki_json_given(value) ? tki_json_bool(value) : standard; }

static bool tki_step_is(tki_json step, const char *type) { return tki_json_is(tki_json_get(step, "type"), type); }

static void tki_need_text(tki_json value, const char *wanted, const char *what) {
    if (!tki_json_is(value, wanted)) tki_not_implemented(value, what);
}

/* The first step of a Sequence, or a step that stands alone; tki_next_step moves on. */
static tki_json tki_first_step(tki_json steps, const char *list) {
    if (tki_step_is(steps, "Sequence")) return tki_json_first(tki_json_get(steps, list));
    if (steps.kind == TKI_JSON_NULL) steps.kind = TKI_JSON_ABSENT;
    return steps;
}

static void tki_next_step(tki_json *step) {
    if (step->is_member) step->kind = TKI_JSON_ABSENT;
    tki_json_next(step);
}

/* Moves past the next step if it is of that type, and gives it in `taken`. */
static bool tki_take_step(tki_json *next, const char *type, tki_json *taken) {
    if (!tki_step_is(*next, type)) return false;
    *taken = *next;
    tki_next_step(next);
    return true;
}

static void tki_no_more_steps(tki_json next, const char *what, const char *known) {
    char *type = next.kind ? tki_json_string(tki_json_get(next, "type")) : NULL;
    if (type) tki_json_fail(next, "the %s \"%.100s\" is not implemented here; there is %s", what, type, known);
    tki_free(next.env, type);
}

static void tki_read_replace(tki_json step, const char *from, const char *to) {
    const tki_json pattern = tki_json_get(step, "pattern"), regex = tki_json_get(pattern, "Regex");
    if (regex.kind) tki_not_implemented(regex, "Replace with the Regex");
    tki_need_text(tki_json_get(pattern, "String"), from, "Replace with the pattern");
    tki_need_text(tki_json_get(step, "content"), to, "Replace with the content");
}

void tki_read_normalizer(tki_encoding *encoding, tki_json normalizer) {
    tki_json next = tki_first_step(normalizer, "normalizers"), step = next;
    encoding->nfc = tki_take_step(&next, "NFC", &step);
    for (;;) { /* these two give the same text in either order */
        if (!encoding->prepend && tki_take_step(&next, "Prepend", &step)) {
            encoding->prepend = true;
            tki_need_text(tki_json_get(step, "prepend"), TKI_METASPACE, "Prepend with");
        } else if (tki_take_step(&next, "Replace", &step)) {
            encoding->replace = true;
            tki_read_replace(step, " ", TKI_METASPACE);
        } else {
            break;
        }
    }
    tki_no_more_steps(next, "normalizer", "NFC, then Prepend and Replace");
}

/* GPT-2's pattern, which ByteLevel has built in, is
 *     's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
 * Llama 3's is below. Qwen 2's differs from it in taking numbers one by one. */
#define TKI_SPLIT_PATTERN(numbers)                                              \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}" numbers \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static void tki_read_split(tki_encoding *encoding, tki_json step) {
    const tki_json pattern = tki_json_get(step, "pattern"), regex = tki_json_get(pattern, "Regex");
    encoding->number_width = tki_json_is(regex, TKI_SPLIT_PATTERN("")) ? 1 : 3;
    if (encoding->number_width == 3)
        tki_need_text(regex.kind ? regex : tki_json_get(pattern, "String"), TKI_SPLIT_PATTERN("{1,3}"),
                      "Split with the pattern");
    tki_need_text(tki_json_get(step, "behavior"), "Isolated", "Split with the behavior");
    const tki_json invert = tki_json_get(step, "invert");
    if (tki_json_switch(invert, false)) tki_not_implemented(invert, "Split with invert");
}

static tki_prefix tki_read_metaspace(tki_json step) {
    tki_need_text(tki_json_get(step, "replacement"), TKI_METASPACE, "Metaspace with the replacement");
    const tki_json scheme = tki_json_get(step, "prepend_scheme");
    if (!tki_json_switch(tki_json_get(step, "add_prefix_space"), true) || tki_json_is(scheme, "never"))
        return TKI_PREFIX_NEVER;
    if (tki_json_is(scheme, "first")) return TKI_PREFIX_FIRST;
    if (tki_json_given(scheme)) tki_need_text(scheme, "always", "Metaspace with the prepend_scheme");
    return TKI_PREFIX_ALWAYS;
}

void tki_read_pre_tokenizer(tki_encoding *encoding, tki_json pre_tokenizer) {
    tki_json next = tki_first_step(pre_tokenizer, "pretokenizers"), step = next;
    encoding->metaspace = tki_take_step(&next, "Metaspace", &step);
    if (encoding->metaspace) {
        encoding->prefix = tki_read_metaspace(step);
        encoding->split = tki_json_switch(tki_json_get(step, "split"), true);
    } else {
        if (tki_take_step(&next, "Digits", &step))
            encoding->digits =
                tki_json_bool(tki_json_get(step, "individual_digits")) ? TKI_DIGITS_ALONE : TKI_DIGITS_IN_RUNS;
        if (tki_take_step(&next, "Split", &step)) tki_read_split(encoding, step);
        encoding->bpe.byte_level = tki_take_step(&next, "ByteLevel", &step);
    }
    tki_no_more_steps(next, "pre-tokenizer", "Metaspace alone, or Digits, then Split, then ByteLevel");
    const bool was_split = encoding->digits || encoding->number_width;
    if (!encoding->bpe.byte_level) {
        if (was_split) tki_not_implemented(tki_json_get(step, "type"), "with no ByteLevel after it, the pre-tokenizer");
        return;
    }
    if (tki_json_switch(tki_json_get(step, "use_regex"), true) == (encoding->number_width > 0))
        tki_not_implemented(step, encoding->number_width ? "ByteLevel with use_regex after Split"
                                                         : "ByteLevel with neither use_regex nor a Split");
    if (tki_json_bool(tki_json_get(step, "add_prefix_space"))) encoding->prefix = TKI_PREFIX_ALWAYS;
    if (encoding->prefix && was_split)
        tki_not_implemented(step, "ByteLevel with add_prefix_space after Digits or Split");
    if (encoding->prepend || encoding->replace)
        tki_not_implemented(step, "ByteLevel after the normalizer Prepend or Replace");
}

/* Decoding always undoes the vocabulary's spelling. All that the file can choose is whether the first space goes. */
void tki_read_decoder(tki_encoding *encoding, tki_json decoder) {
    tki_json next = tki_first_step(decoder, "decoders"), step = next;
    if (encoding->bpe.byte_level) {
        tki_take_step(&next, "ByteLevel", &step);
    } else if (!next.kind) {
        encoding->strip = encoding->prepend || encoding->prefix;
    } else if (tki_take_step(&next, "Metaspace", &step)) {
        encoding->strip = tki_read_metaspace(step) != TKI_PREFIX_NEVER;
    } else {
        if (tki_take_step(&next, "Replace", &step)) tki_read_replace(step, TKI_METASPACE, " ");
        tki_take_step(&next, "ByteFallback", &step);
        if (tki_take_step(&next, "Fuse", &step) && tki_take_step(&next, "Strip", &step)) {
            tki_need_text(tki_json_get(step, "content"), " ", "Strip with the content");
            encoding->strip = true;
            if (tki_json_integer(tki_json_get(step, "start")) != 1 || tki_json_integer(tki_json_get(step, "stop")))
                tki_not_implemented(step, "Strip with other than start 1 and stop 0");
        }
    }
    tki_no_more_steps(next, "decoder",
                      encoding->bpe.byte_level ? "ByteLevel"
                                               : "Metaspace alone, or Replace, ByteFallback, Fuse, then Strip");
}

/* What a post-processor puts after a text is no concern of ours, and ByteLevel only moves offsets. */
tki_json tki_read_post_processor(tki_json post_processor) {
    tki_json next = tki_first_step(post_processor, "processors"), step = next, id = next;
    id.kind = TKI_JSON_ABSENT;
    tki_take_step(&next, "ByteLevel", &step);
    if (tki_take_step(&next, "RobertaProcessing", &step)) {
        id = tki_json_first(tki_json_get(step, "cls"));
        tki_json_next(&id);
    } else if (tki_take_step(&next, "TemplateProcessing", &step)) {
        tki_json item = tki_json_first(tki_json_get(step, "single"));
        const tki_json token = tki_json_get(item, "SpecialToken");
        char *name = token.kind ? tki_json_string(tki_json_get(token, "id")) : NULL;
        if (name) {
            id = tki_json_first(tki_json_get(tki_json_get(tki_json_get(step, "special_tokens"), name), "ids"));
            tki_json second = id;
            tki_json_next(&second);
            tki_json_next(&item);
            if (second.kind || tki_json_get(item, "SpecialToken").kind)
                tki_not_implemented(step, "TemplateProcessing with several tokens in front of a text");
        }
        tki_free(step.env, name);
    }
    tki_take_step(&next, "ByteLevel", &step);
    tki_no_more_steps(next, "post-processor", "ByteLevel, with TemplateProcessing or RobertaProcessing");
    return id;
}

/* ======== data/tokenizer_files ==================================================================================== */

/* Reads a tokenizer from the files of Hugging Face. */

typedef struct tki_tokenizer_files {
    tki_encoding encoding;
    int32_t begin_token, end_token;
    bool adds_begin;
    uint64_t fingerprint;
} tki_tokenizer_files;

/* Fills a zeroed struct. Its encoding has to be closed, after a failure too. */
TKI_API void tki_read_tokenizer(tki_env *env, tki_tokenizer_files *files, const char *path);

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TKI_MOST_TOKENS = 1 << 24 };

/* The fingerprint is a sum over facts, so that their order and spelling in the files do not matter. */
static void tki_note_fact(tki_tokenizer_files *files, const char *name, int64_t a, int64_t b) {
    files->fingerprint += tki_key_at(tki_key_at(tki_key_named(0, name), (uint64_t)a), (uint64_t)b);
}

static void tki_define_token(tki_tokenizer_files *files, tki_json place, const char *name, int64_t id) {
    tki_bpe *bpe = &files->encoding.bpe;
    tki_env *env = place.env;
    const int64_t number = bpe->names.count;
    if (id < 0 || id >= TKI_MOST_TOKENS) tki_json_fail(place, "the id %lld is not from 0 to 2^24 - 1", (long long)id);
    if (env->failed) return;
    bpe->ids = (int32_t *)tki_grow(env, bpe->ids, &bpe->ids_capacity, number + 1, sizeof(int32_t), "a vocabulary");
    bpe->numbers =
        (int32_t *)tki_grow(env, bpe->numbers, &bpe->numbers_capacity, id + 1, sizeof(int32_t), "a vocabulary");
    if (env->failed) return;
    if (tki_names_add(env, &bpe->names, name) != number) tki_json_fail(place, "the token \"%s\" is there twice", name);
    if (bpe->numbers[id])
        tki_json_fail(place, "\"%s\" and \"%s\" both have the id %lld", bpe->names.text[bpe->numbers[id] - 1], name,
                      (long long)id);
    bpe->ids[number] = (int32_t)id;
    bpe->numbers[id] = (int32_t)number + 1;
    bpe->vocab = tki_max(bpe->vocab, id + 1);
    tki_note_fact(files, name, id, -1);
}

static void tki_read_vocab(tki_tokenizer_files *files, tki_json vocab) {
    tki_bpe *bpe = &files->encoding.bpe;
    tki_json_expect(vocab, TKI_JSON_OBJECT);
    for (tki_json item = tki_json_first(vocab); item.kind; tki_json_next(&item)) {
        char *name = tki_json_string(tki_json_key(item));
        if (name) tki_define_token(files, item, name, tki_json_integer(item));
        tki_free(vocab.env, name);
    }
    bpe->model_names = bpe->names.count;
    if (!bpe->model_names) tki_json_fail(vocab, "the vocabulary is empty");
    for (int byte = 0; byte < 256 && !vocab.env->failed; byte++) {
        char name[8] = "";
        if (bpe->byte_level) tki_put_char(name, tki_byte_spelling(byte));
        if (!bpe->byte_level) snprintf(name, sizeof name, "<0x%02X>", byte & 0xFF);
        bpe->byte_ids[byte] = tki_bpe_find(bpe, name);
        if (!bpe->byte_level && bpe->byte_ids[byte] < 0) tki_json_fail(vocab, "byte_fallback needs the token %s", name);
    }
}

/* `text` holds the two tokens with a NUL between them, and is changed. */
static void tki_define_merge(tki_tokenizer_files *files, tki_json place, char *text, int32_t rank) {
    tki_bpe *bpe = &files->encoding.bpe;
    char *seam = text + strlen(text), *second = seam + 1;
    const size_t size = strlen(second);
    const int32_t left = tki_bpe_find(bpe, text), right = tki_bpe_find(bpe, second);
    if (left < 0 || right < 0 || !*text || !size) {
        tki_json_fail(place, "the merge has \"%s\", which is not a token", left < 0 || !*text ? text : second);
        return;
    }
    if (!bpe->byte_level) {
        if (tki_fallback_byte(text) >= 0 || tki_fallback_byte(second) >= 0)
            tki_json_fail(place, "a merge of a byte token, \"%s %s\", is not implemented", text, second);
        tki_bond(place.env, &files->encoding, tki_char_before(text, seam).code,
                 tki_char_at(second, second + size).code);
    }
    memmove(seam, second, size + 1);
    const int32_t merged = tki_bpe_find(bpe, text);
    if (merged < 0) tki_json_fail(place, "the merge makes \"%s\", which is not a token", text);
    tki_pairs_set(place.env, &bpe->merges, left, right, rank, merged);
    tki_note_fact(files, " merge", (int64_t)tki_pair_key(left, right), rank);
}

static void tki_define_spaced_merge(tki_tokenizer_files *files, tki_json place, char *text, int32_t rank) {
    char *space = strchr(text, ' ');
    if (!space || strchr(space + 1, ' ')) {
        tki_json_fail(place, "a merge is two tokens with a space between them, not \"%.100s\"", text);
        return;
    }
    *space = '\0';
    tki_define_merge(files, place, text, rank);
}

static void tki_read_merges(tki_tokenizer_files *files, tki_json merges) {
    tki_env *env = merges.env;
    tki_text pair = TKI_ZERO;
    int32_t rank = 0;
    tki_json_expect(merges, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(merges); item.kind; tki_json_next(&item), rank++) {
        const bool is_pair = item.kind == TKI_JSON_ARRAY;
        tki_json part = is_pair ? tki_json_first(item) : item;
        char *first = tki_json_string(part), *second = NULL;
        if (is_pair) {
            tki_json_next(&part);
            if (part.kind) second = tki_json_string(part);
            tki_json_next(&part);
            if (!second || part.kind) tki_json_fail(item, "a merge is a pair of tokens");
            pair.size = 0;
            if (first && second) tki_text_add(env, &pair, "%s%c%s", first, '\0', second);
            if (pair.size) tki_define_merge(files, item, pair.bytes, rank);
        } else if (first) {
            tki_define_spaced_merge(files, item, first, rank);
        }
        tki_free(env, first);
        tki_free(env, second);
    }
    tki_text_close(env, &pair);
}

static void tki_read_merges_file(tki_env *env, tki_tokenizer_files *files, const tki_file *file) {
    const char *foreign = env->failed ? NULL : tki_foreign_content(file->bytes, file->size);
    if (foreign || !file->size) tki_fail(env, "%s: is %s", file->path, foreign ? foreign : "empty");
    if (env->failed) return;
    const char *text = file->bytes + tki_bom_size(file->bytes, file->size), *end = file->bytes + file->size;
    tki_json place = {env, file->path, text, end, text, "", 0, false, TKI_JSON_ABSENT};
    tki_text line = TKI_ZERO;
    for (int32_t rank = 0; place.at < end && !env->failed;) {
        const char *stop = place.at;
        while (stop < end && *stop != '\n' && *stop != '\r') stop++;
        line.size = 0;
        tki_text_add(env, &line, "%.*s", (int)tki_min(stop - place.at, INT32_MAX), place.at);
        if (line.size != stop - place.at) tki_json_fail(place, "the line holds a NUL character");
        while (line.size && strchr(" \t", line.bytes[line.size - 1])) line.bytes[--line.size] = '\0';
        if (line.size && strncmp(line.bytes, "#version", 8) != 0)
            tki_define_spaced_merge(files, place, line.bytes, rank++);
        place.at = stop + (stop < end);
    }
    tki_text_close(env, &line);
}

static void tki_read_model(tki_tokenizer_files *files, tki_json model) {
    enum { TYPE, VOCAB, MERGES, DROPOUT, PREFIX, SUFFIX, UNKNOWN, FUSE, FALLBACK, IGNORE, KEYS };
    const char *const keys[KEYS] = {
        "type",      "vocab",    "merges",        "dropout",      "continuing_subword_prefix", "end_of_word_suffix",
        "unk_token", "fuse_unk", "byte_fallback", "ignore_merges"};
    tki_json values[KEYS];
    tki_bpe *bpe = &files->encoding.bpe;
    tki_json_expect(model, TKI_JSON_OBJECT);
    tki_json_pick(model, keys, values, KEYS);
    if (values[TYPE].kind && !tki_json_is(values[TYPE], "BPE")) tki_not_implemented(values[TYPE], "the model");
    if (tki_json_given(values[DROPOUT]) && tki_json_double(values[DROPOUT]) != 0)
        tki_not_implemented(values[DROPOUT], "dropout");
    for (int i = PREFIX; i <= SUFFIX; i++)
        if (tki_json_given(values[i]) && !tki_json_is(values[i], "")) tki_not_implemented(values[i], keys[i]);
    if (tki_json_switch(values[FALLBACK], false) == bpe->byte_level)
        tki_not_implemented(model, bpe->byte_level ? "byte_fallback together with ByteLevel"
                                                   : "BPE with neither ByteLevel nor byte_fallback");
    bpe->fuse_unknown = tki_json_switch(values[FUSE], false);
    bpe->ignore_merges = tki_json_switch(values[IGNORE], false);
    if (bpe->ignore_merges && !bpe->byte_level) tki_not_implemented(model, "ignore_merges together with byte_fallback");
    tki_read_vocab(files, values[VOCAB]);
    tki_read_merges(files, values[MERGES]);
    char *unknown = tki_json_given(values[UNKNOWN]) ? tki_json_string(values[UNKNOWN]) : NULL;
    if (unknown) bpe->unknown = tki_bpe_find(bpe, unknown);
    for (int byte = 0; unknown && bpe->unknown < 0 && byte < 256; byte++)
        if (bpe->byte_ids[byte] < 0) tki_json_fail(values[UNKNOWN], "the unk_token \"%s\" is not a token", unknown);
    tki_free(model.env, unknown);
}

/* Adds a token that is given as a string or as an object with options, unless it was added before. Returns its id,
 * which has to be `stated` if that is not negative. */
static int32_t tki_add_token(tki_tokenizer_files *files, tki_json token, int64_t stated, bool special) {
    const char *const keys[] = {"lstrip", "rstrip", "single_word", "normalized", "special", "content"};
    tki_json values[TKI_COUNT(keys)];
    tki_json options_from = token;
    if (token.kind == TKI_JSON_STRING) options_from.kind = TKI_JSON_ABSENT;
    tki_json_pick(options_from, keys, values, TKI_COUNT(keys));
    special = tki_json_switch(values[4], special);
    int options = 0; /* the TKI_ADDED bits, in the order of the keys */
    for (int i = 0; i < 4; i++) options |= tki_json_switch(values[i], 1 << i == TKI_ADDED_NORMALIZED && !special) << i;
    char *content = tki_json_string(token.kind == TKI_JSON_STRING ? token : values[5]);
    if (!content) return -1;
    tki_bpe *bpe = &files->encoding.bpe;
    if (!*content) tki_json_fail(token, "an added token is empty");
    int32_t id = tki_bpe_find(bpe, content);
    if (id < 0) {
        id = (int32_t)bpe->names.count; /* as `tokenizers` numbers them, whatever the file states */
        tki_define_token(files, token, content, id);
    }
    if (stated >= 0 && stated != id)
        tki_json_fail(token, "the added token \"%s\" has the id %lld, but the tokens before it make it %d", content,
                      (long long)stated, id);
    if (!token.env->failed && !tki_pairs_find(&files->encoding.added_ids, id, 0)) {
        tki_match_added(token.env, &files->encoding, content, id, options);
        tki_note_fact(files, " added", id, options);
    }
    tki_free(token.env, content);
    return id;
}

static void tki_read_tokenizer_json(tki_tokenizer_files *files, tki_json whole) {
    enum { MODEL, NORMALIZER, PRE_TOKENIZER, DECODER, POST_PROCESSOR, ADDED, KEYS };
    /* "truncation" and "padding" are left over from the last call before it was saved. transformers ignores them too.
     */
    const char *const keys[KEYS] = {"model",   "normalizer",     "pre_tokenizer",
                                    "decoder", "post_processor", "added_tokens"};
    tki_json values[KEYS];
    tki_encoding *encoding = &files->encoding;
    tki_json_pick(whole, keys, values, KEYS);
    if (values[MODEL].kind != TKI_JSON_OBJECT)
        tki_json_fail(whole, "there is no \"model\": this is not a tokenizer.json");
    tki_read_normalizer(encoding, values[NORMALIZER]);
    tki_read_pre_tokenizer(encoding, values[PRE_TOKENIZER]);
    tki_unicode_open(whole.env, &encoding->unicode, encoding->nfc);
    tki_read_model(files, values[MODEL]);
    tki_read_decoder(encoding, values[DECODER]);
    if (tki_json_given(values[ADDED]))
        for (tki_json item = tki_json_first(values[ADDED]); item.kind; tki_json_next(&item))
            tki_add_token(files, item, tki_json_integer(tki_json_get(item, "id")), false);
    const tki_json begin = tki_read_post_processor(values[POST_PROCESSOR]);
    const int64_t id = begin.kind ? tki_json_integer(begin) : -1;
    if (begin.kind && (id < 0 || id >= encoding->bpe.vocab))
        tki_json_fail(begin, "no token has the id %lld", (long long)id);
    files->adds_begin = begin.kind;
    files->begin_token = (int32_t)id;
}

/* The files of a tokenizer, which stay mapped while it is read. */
enum { TKI_FILE_MAIN, TKI_FILE_MERGES, TKI_FILE_CONFIG, TKI_FILE_SPECIAL, TKI_FILE_ADDED, TKI_TOKENIZER_FILES };

/* Maps the file whose path is the first `size` bytes of `stem`, then `name`. */
static void tki_map_beside(tki_env *env, tki_file *file, const char *stem, size_t size, const char *name, bool needed) {
    tki_text path = TKI_ZERO;
    tki_text_add(env, &path, "%.*s%s", (int)size, stem, name);
    if (path.size && (needed || tki_path_kind_of(path.bytes))) tki_file_map(env, file, path.bytes);
    tki_text_close(env, &path);
}

static tki_json tki_parse_mapped(tki_env *env, const tki_file *file) {
    const tki_json whole =
        file->bytes ? tki_json_parse(env, file->path, file->bytes, file->size) : tki_json_parse(env, "", "{}", 2);
    tki_json_expect(whole, TKI_JSON_OBJECT);
    return whole;
}

static void tki_map_tokenizer(tki_env *env, tki_file *mapped, const char *path) {
    char *inside = NULL;
    if (tki_path_kind_of(path) == TKI_PATH_FOLDER) {
        const char *const names[] = {"tokenizer.json", "vocab.json", "tokenizer.model"};
        int found = 0;
        for (; found < TKI_COUNT(names); found++) {
            tki_free(env, inside);
            inside = tki_join_path(env, path, names[found]);
            if (!inside || tki_path_kind_of(inside)) break;
        }
        if (found == TKI_COUNT(names))
            tki_fail(env, "%s: has neither tokenizer.json nor vocab.json and merges.txt", path);
        if (inside) path = inside;
    }
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path, *end = name + strlen(name);
    if (end - name >= 6 && strcmp(end - 6, ".model") == 0)
        tki_fail(env,
                 "%s: SentencePiece's format is not implemented; AutoTokenizer's save_pretrained converts it to a "
                 "tokenizer.json",
                 path);
    tki_file_map(env, &mapped[TKI_FILE_MAIN], path);
    const bool is_vocab = end - name >= 10 && strcmp(end - 10, "vocab.json") == 0;
    if (is_vocab) tki_map_beside(env, &mapped[TKI_FILE_MERGES], path, (size_t)(end - 10 - path), "merges.txt", true);
    const char *const companions[] = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"};
    for (int i = 0; i < 2 + is_vocab && strcmp(name, is_vocab ? "vocab.json" : "tokenizer.json") == 0; i++)
        tki_map_beside(env, &mapped[TKI_FILE_CONFIG + i], path, (size_t)(name - path), companions[i], false);
    tki_free(env, inside);
}

/* vocab.json and merges.txt do not say how to split a text. They are taken for GPT-2's unless the config objects. */
static void tki_read_gpt2_files(tki_tokenizer_files *files, const tki_file *mapped, tki_json config) {
    tki_env *env = config.env;
    const tki_json kind = tki_json_get(config, "tokenizer_class");
    if (tki_json_given(kind) && !tki_json_is(kind, "GPT2Tokenizer") && !tki_json_is(kind, "GPT2TokenizerFast"))
        tki_not_implemented(kind, "with no tokenizer.json, the tokenizer_class");
    files->encoding.bpe.byte_level = true;
    if (tki_json_switch(tki_json_get(config, "add_prefix_space"), false)) files->encoding.prefix = TKI_PREFIX_ALWAYS;
    files->adds_begin = tki_json_switch(tki_json_get(config, "add_bos_token"), false);
    tki_unicode_open(env, &files->encoding.unicode, false);
    tki_read_vocab(files, tki_parse_mapped(env, &mapped[TKI_FILE_MAIN]));
    tki_read_merges_file(env, files, &mapped[TKI_FILE_MERGES]);
}

/* Adds the tokens of an object from ids to tokens, or from tokens to ids. Those that have to wait for a lower id are
 * added in a later pass, and in the last one they fail. */
static void tki_add_numbered(tki_tokenizer_files *files, tki_json tokens) {
    const tki_names *names = &files->encoding.bpe.names;
    for (bool waiting = tki_json_given(tokens), last = false; waiting;) {
        const int64_t before = names->count;
        waiting = false;
        for (tki_json item = tki_json_first(tokens); item.kind; tki_json_next(&item)) {
            const bool by_id = item.kind == TKI_JSON_OBJECT;
            const int64_t id = by_id ? strtoll(item.name, NULL, 10) : tki_json_integer(item);
            if (id <= names->count || last) tki_add_token(files, by_id ? item : tki_json_key(item), id, false);
            waiting |= id >= names->count && !last;
        }
        last = names->count == before;
    }
}

/* The special tokens that the config and the map name, which transformers adds if the tokenizer has not. */
static void tki_read_special_tokens(tki_tokenizer_files *files, tki_json config, tki_json map) {
    const char *const keys[] = {"bos_token",           "eos_token", "unk_token",  "sep_token",
                                "pad_token",           "cls_token", "mask_token", "additional_special_tokens",
                                "extra_special_tokens"};
    const char *const usual[2][4] = {{"<|begin_of_text|>", "<s>", "<bos>", "<|endoftext|>"},
                                     {"<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>"}};
    const bool map_wins = !tki_json_get(config, "added_tokens_decoder").kind;
    for (int i = 0; i < TKI_COUNT(keys); i++) {
        tki_json value = tki_json_get(map_wins ? map : config, keys[i]);
        if (!value.kind) value = tki_json_get(map_wins ? config : map, keys[i]);
        const bool is_list = i >= TKI_COUNT(keys) - 2, given = tki_json_given(value) && !tki_json_is(value, "");
        int32_t id = given && !is_list ? tki_add_token(files, value, -1, true) : -1;
        if (given && is_list)
            for (tki_json item = tki_json_first(value); item.kind; tki_json_next(&item))
                tki_add_token(files, item, -1, true);
        for (int k = 0; i < 2 && !value.kind && id < 0 && k < 4 && !config.env->failed; k++) {
            id = tki_bpe_find(&files->encoding.bpe, usual[i][k]);
            if (id >= 0 && !tki_pairs_find(&files->encoding.added_ids, id, 0)) id = -1;
        }
        if (i == 0 && files->begin_token < 0) files->begin_token = id;
        if (i == 1) files->end_token = id;
    }
}

void tki_read_tokenizer(tki_env *env, tki_tokenizer_files *files, const char *path) {
    const tki_encoding *encoding = &files->encoding;
    tki_file mapped[TKI_TOKENIZER_FILES];
    memset(mapped, 0, sizeof mapped);
    files->begin_token = files->encoding.bpe.unknown = -1;
    tki_map_tokenizer(env, mapped, path);
    const tki_json config = tki_parse_mapped(env, &mapped[TKI_FILE_CONFIG]);
    const tki_json split = tki_json_get(config, "split_special_tokens"),
                   listed = tki_json_get(config, "added_tokens_decoder");
    if (tki_json_switch(split, false)) tki_not_implemented(split, "split_special_tokens");
    const bool is_gpt2 = mapped[TKI_FILE_MERGES].bytes;
    if (is_gpt2) tki_read_gpt2_files(files, mapped, config);
    if (!is_gpt2) tki_read_tokenizer_json(files, tki_parse_mapped(env, &mapped[TKI_FILE_MAIN]));
    tki_add_numbered(files, listed.kind ? listed : tki_parse_mapped(env, &mapped[TKI_FILE_ADDED]));
    if (is_gpt2 && !env->failed && tki_bpe_find(&encoding->bpe, "<|endoftext|>") >= 0)
        tki_add_token(files, tki_json_parse(env, path, "\"<|endoftext|>\"", 15), -1, true);
    tki_read_special_tokens(files, config, tki_parse_mapped(env, &mapped[TKI_FILE_SPECIAL]));
    files->adds_begin &= files->begin_token >= 0;
    const int64_t options[] = {encoding->nfc,
                               encoding->prepend,
                               encoding->replace,
                               encoding->metaspace,
                               encoding->split,
                               encoding->prefix,
                               encoding->digits,
                               encoding->number_width,
                               encoding->bpe.byte_level,
                               encoding->bpe.ignore_merges,
                               encoding->bpe.unknown,
                               encoding->bpe.fuse_unknown,
                               encoding->bpe.model_names,
                               files->begin_token,
                               files->end_token,
                               files->adds_begin,
                               (int64_t)encoding->unicode.fingerprint};
    for (int i = 0; i < TKI_COUNT(options); i++) tki_note_fact(files, " option", i, options[i]);
    for (int i = 0; i < TKI_TOKENIZER_FILES; i++) tki_file_close(env, &mapped[i]);
}

/* ======== data/tokenizer ========================================================================================== */

/* Tokenizers: text to ids and back, as Hugging Face's `tokenizers` does it. */

#include <string.h>

/* Texts are cut into spans of about TKI_SPAN bytes, and each span is a task. */
enum { TKI_SPAN = 1 << 14, TKI_SPAN_SLACK = 32, TKI_WORKER_ROOM = 1 << 19, TKI_MOST_ENCODERS = 64 };

typedef struct tki_text_span {
    const char *at, *end;
    bool continues;
    int64_t text;         /* its number */
    int64_t draft, count; /* where a worker puts its ids, and how many there were; -1 if the caller has to encode it */
} tki_text_span;

/* A text that is being decoded. */
typedef struct tki_decoding {
    bool begun;
    int held; /* the bytes of an unfinished character */
    char tail[4];
} tki_decoding;

struct tk_tokenizer {
    tki_object object;
    tki_tokenizer_files files; /* with no vocabulary, it is one token a byte */
    tki_scratch own;           /* the caller's; its ids are the result */
    tki_buffer spans, draft, decoded;
    tki_threads *threads; /* started by the first long text */
    tki_scratch *workers;
    int worker_count;
    tki_buffer held; /* by tk_encode_piece */
    bool continues;
    tki_decoding decoding; /* of tk_decode_piece */
};

static void tki_scratch_close(tki_env *env, tki_scratch *scratch) {
    void *const memory[] = {scratch->ids.bytes,     scratch->normal.bytes, scratch->spaced.bytes,
                            scratch->symbols.bytes, scratch->window.bytes, scratch->words};
    for (int i = 0; i < TKI_COUNT(memory); i++) tki_free(env, memory[i]);
}

static void tki_stop_workers(tki_env *env, tk_tokenizer *tokenizer) {
    tki_threads_close(env, tokenizer->threads);
    for (int i = 0; tokenizer->workers && i < tokenizer->worker_count; i++)
        tki_scratch_close(env, &tokenizer->workers[i]);
    tki_free(env, tokenizer->workers);
    tokenizer->threads = NULL, tokenizer->workers = NULL;
}

static void tki_tokenizer_destroy(tki_object *object) {
    tk_tokenizer *tokenizer = (tk_tokenizer *)object;
    tki_env *env = &object->tk->env;
    tki_stop_workers(env, tokenizer);
    tki_scratch_close(env, &tokenizer->own);
    tki_encoding_close(env, &tokenizer->files.encoding);
    void *const memory[] = {tokenizer->spans.bytes, tokenizer->draft.bytes, tokenizer->decoded.bytes,
                            tokenizer->held.bytes};
    for (int i = 0; i < TKI_COUNT(memory); i++) tki_free(env, memory[i]);
}

static tki_known_word *tki_new_known_words(tki_env *env) {
    return (tki_known_word *)tki_alloc(env, TKI_KNOWN_WORDS, sizeof(tki_known_word), "a tokenizer's recent words");
}

tk_tokenizer *tk_tokenizer_load(tk_context *tk, const char *path) {
    tk_tokenizer *tokenizer =
        (tk_tokenizer *)tki_object_new(tk, sizeof *tokenizer, tki_tokenizer_destroy, "a tokenizer");
    if (!tokenizer) return NULL;
    tokenizer->own.env = &tk->env;
    tokenizer->worker_count = (int)tki_min(tk->threads, TKI_MOST_ENCODERS);
    if (path) {
        tki_read_tokenizer(&tk->env, &tokenizer->files, path);
        tokenizer->own.words = tki_new_known_words(&tk->env);
    }
    if (tk_ok(tk)) return tokenizer;
    tk_tokenizer_free(tokenizer);
    return NULL;
}

static bool tki_is_bytewise(const tk_tokenizer *tokenizer) { return !tokenizer->files.encoding.bpe.vocab; }

tk_tokenizer_info tk_tokenizer_info_of(const tk_tokenizer *tokenizer) {
    const tk_tokenizer_info bytewise = {tokenizer ? 256 : 0, -1, -1, false, 0};
    if (!tokenizer || tki_is_bytewise(tokenizer)) return bytewise;
    const tki_tokenizer_files *files = &tokenizer->files;
    const tk_tokenizer_info info = {files->encoding.bpe.vocab, files->begin_token, files->end_token, files->adds_begin,
                                    files->fingerprint};
    return info;
}

/* Whether a call can go ahead with `count` items at `items`. */
static bool tki_begin_call(tk_tokenizer *tokenizer, const char *call, const void *items, int64_t count) {
    if (!tokenizer || !tk_ok(tokenizer->object.tk)) return false;
    tokenizer->own.starved = false; /* the error may have been cleared */
    if (count >= 0 && (items || !count)) return true;
    return tki_fail(tokenizer->own.env, "%s: got %s and a count of %lld", call, items ? "a pointer" : "NULL",
                    (long long)count);
}

static bool tki_start_workers(tk_tokenizer *tokenizer) {
    if (tokenizer->threads) return true;
    tki_env *env = tokenizer->own.env;
    tokenizer->workers = (tki_scratch *)tki_alloc(env, tokenizer->worker_count, sizeof(tki_scratch), "a tokenizer");
    for (int i = 0; tokenizer->workers && i < tokenizer->worker_count; i++) {
        tki_scratch *worker = &tokenizer->workers[i];
        tki_buffer *const buffers[] = {&worker->normal, &worker->spaced, &worker->symbols, &worker->window};
        for (int k = 0; k < TKI_COUNT(buffers); k++) tki_buffer_room(&tokenizer->own, buffers[k], TKI_WORKER_ROOM);
        worker->words = tki_new_known_words(env);
    }
    tokenizer->threads = tki_threads_open(env, tokenizer->worker_count);
    if (!tokenizer->threads) tki_stop_workers(env, tokenizer);
    return tokenizer->threads;
}

static int64_t tki_span_room(const tki_text_span *span) {
    return (span->end - span->at + TKI_SPAN_SLACK) * (int64_t)sizeof(int32_t);
}

static void tki_span_task(const void *job, int64_t task, int thread) {
    const tk_tokenizer *tokenizer = (const tk_tokenizer *)job;
    tki_text_span *span = (tki_text_span *)tokenizer->spans.bytes + task;
    tki_scratch scratch = tokenizer->workers[thread];
    scratch.ids.bytes = tokenizer->draft.bytes + span->draft;
    scratch.ids.capacity = tki_span_room(span);
    tki_encode_text(&tokenizer->files.encoding, &scratch, span->at, span->end, span->continues);
    if (!scratch.starved) span->count = scratch.ids.size / (int64_t)sizeof(int32_t);
}

static void tki_encode_span(tk_tokenizer *tokenizer, const tki_text_span *span) {
    tki_scratch *own = &tokenizer->own;
    if (span->count >= 0) {
        tki_buffer_add(own, &own->ids, tokenizer->draft.bytes + span->draft, span->count * (int64_t)sizeof(int32_t));
    } else if (tki_is_bytewise(tokenizer)) {
        const int64_t bytes = (span->end - span->at) * (int64_t)sizeof(int32_t);
        int32_t *ids = (int32_t *)tki_buffer_room(own, &own->ids, bytes);
        for (const char *c = span->at; ids && c < span->end; c++) *ids++ = *c & 0xFF;
        if (ids) own->ids.size += bytes;
    } else {
        tki_encode_text(&tokenizer->files.encoding, own, span->at, span->end, span->continues);
    }
}

static tk_tokens tki_encode_texts(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts,
                                  bool continues) {
    tki_scratch *own = &tokenizer->own;
    const bool bytewise = tki_is_bytewise(tokenizer);
    int64_t draft = 0, bytes = 0;
    tokenizer->spans.size = own->ids.size = 0;
    for (int64_t i = 0; i < count; i++) {
        counts[i] = 0;
        if (!texts[i].count) continue;
        const char *end = texts[i].bytes + texts[i].count;
        for (tki_text_span span = {texts[i].bytes, NULL, continues, i, 0, -1}; span.at < end; span.at = span.end) {
            span.end = bytewise || end - span.at < TKI_SPAN ? end : span.at + TKI_SPAN;
            while (span.end < end && !tki_can_cut(&tokenizer->files.encoding, span.at, span.end, end)) span.end++;
            span.draft = draft;
            tki_buffer_add(own, &tokenizer->spans, &span, sizeof span);
            draft += tki_span_room(&span);
            span.continues = true;
        }
        bytes += texts[i].count;
    }
    const int64_t spans = tokenizer->spans.size / (int64_t)sizeof(tki_text_span);
    if (!bytewise && tokenizer->worker_count > 1 && spans > 1 && bytes >= 2 * (int64_t)TKI_SPAN &&
        tki_start_workers(tokenizer) && tki_buffer_room(own, &tokenizer->draft, draft))
        tki_threads_run(tokenizer->threads, tki_span_task, tokenizer, spans);
    for (int64_t i = 0; i < spans && !own->env->failed; i++) {
        const tki_text_span *span = (const tki_text_span *)tokenizer->spans.bytes + i;
        const int64_t before = own->ids.size;
        tki_encode_span(tokenizer, span);
        counts[span->text] += (own->ids.size - before) / (int64_t)sizeof(int32_t);
    }
    tki_buffer_room(own, &own->ids, 0); /* so that no ids are not NULL */
    const tk_tokens none = TKI_ZERO,
                    tokens = {(const int32_t *)own->ids.bytes, own->ids.size / (int64_t)sizeof(int32_t)};
    return own->env->failed ? none : tokens;
}

tk_tokens tk_encode(tk_tokenizer *tokenizer, const char *text, int64_t bytes) {
    const tk_tokens none = TKI_ZERO;
    const tk_bytes whole = {text, bytes};
    int64_t count;
    return tki_begin_call(tokenizer, "tk_encode", text, bytes) ? tki_encode_texts(tokenizer, &whole, 1, &count, false)
                                                               : none;
}

tk_tokens tk_encode_many(tk_tokenizer *tokenizer, const tk_bytes *texts, int64_t count, int64_t *counts) {
    const tk_tokens none = TKI_ZERO;
    bool ok = tki_begin_call(tokenizer, "tk_encode_many", counts ? texts : NULL, count);
    for (int64_t i = 0; ok && i < count; i++)
        ok = tki_begin_call(tokenizer, "tk_encode_many", texts[i].bytes, texts[i].count);
    const tk_tokens tokens = ok ? tki_encode_texts(tokenizer, texts, count, counts, false) : none;
    for (int64_t i = 0; counts && !tokens.ids && i < count; i++) counts[i] = 0;
    return tokens;
}

tk_tokens tk_encode_piece(tk_tokenizer *tokenizer, const char *text, int64_t bytes, bool last) {
    tk_tokens tokens = TKI_ZERO;
    if (!tokenizer) return tokens;
    tki_buffer *held = &tokenizer->held;
    const int64_t searched = tki_max(held->size - TKI_CUT_SIGHT, 0);
    if (tki_begin_call(tokenizer, "tk_encode_piece", text, bytes)) tki_buffer_add(&tokenizer->own, held, text, bytes);
    tk_bytes ready = {held->bytes, held->size};
    if (!last && !tki_is_bytewise(tokenizer)) {
        while (ready.count > searched && !tki_can_cut(&tokenizer->files.encoding, held->bytes,
                                                      held->bytes + ready.count, held->bytes + held->size))
            ready.count--;
        if (ready.count == searched) ready.count = 0;
    }
    int64_t count;
    if (tk_ok(tokenizer->object.tk)) tokens = tki_encode_texts(tokenizer, &ready, 1, &count, tokenizer->continues);
    held->size = tokens.ids ? held->size - ready.count : 0; /* an error ends the text */
    if (held->size && ready.count) memmove(held->bytes, held->bytes + ready.count, (size_t)held->size);
    tokenizer->continues = tokens.ids && !last && (tokenizer->continues || ready.count);
    return tokens;
}

/* Appends the bytes that a token stands for, which are no more than those of its name. A byte-level token is plain
 * text if it was added from outside the model, or is not in the byte-level alphabet. */
static void tki_decode_token(tk_tokenizer *tokenizer, int32_t id) {
    const tki_encoding *encoding = &tokenizer->files.encoding;
    const tki_bpe *bpe = &encoding->bpe;
    const char *name = bpe->vocab ? bpe->names.text[bpe->numbers[id] - 1] : "?";
    const int byte = !bpe->vocab ? id : bpe->byte_level ? -1 : tki_fallback_byte(name);
    bool spelled = bpe->byte_level && bpe->numbers[id] <= bpe->model_names;
    for (const char *at = name, *end = name + strlen(name); spelled && at < end; at += tki_char_at(at, end).size)
        spelled = tki_spelled_byte(tki_char_at(at, end).code) >= 0;
    const tki_pair *added = spelled ? NULL : tki_pairs_find(&encoding->added_ids, id, 0);
    if (added) name = encoding->contents.text[added->first];
    const char *end = name + strlen(name);
    char *to = (char *)tki_buffer_room(&tokenizer->own, &tokenizer->decoded, end - name);
    if (!to) return;
    if (byte >= 0) *to++ = (char)byte;
    for (tki_char next; byte < 0 && name < end; name += next.size) {
        next = tki_char_at(name, end);
        const bool space = !bpe->byte_level && next.code == TKI_METASPACE_CODE;
        to += tki_put_char(to, spelled ? TKI_STRAY + tki_spelled_byte(next.code) : space ? ' ' : next.code);
    }
    tokenizer->decoded.size = to - tokenizer->decoded.bytes;
}

/* How many of the last bytes begin a character that they do not finish. */
static int tki_unfinished_bytes(const char *bytes, int64_t size) {
    for (int back = 1; back < 4 && back <= size; back++) {
        const int byte = bytes[size - back] & 0xFF;
        if ((byte & 0xC0) != 0x80)
            return back < (byte >= 0xF0 ? 4 : byte >= 0xE0 ? 3 : byte >= 0xC0 ? 2 : 1) ? back : 0;
    }
    return 0;
}

static tk_bytes tki_decode(tk_tokenizer *tokenizer, tki_decoding *state, const int32_t *ids, int64_t count, bool last) {
    const tki_bpe *bpe = &tokenizer->files.encoding.bpe;
    const int64_t vocab = tk_tokenizer_info_of(tokenizer).vocab;
    tki_scratch *own = &tokenizer->own;
    tki_buffer *text = &tokenizer->decoded;
    tk_bytes result = TKI_ZERO;
    text->size = 0;
    if (tki_begin_call(tokenizer, "tk_decode", ids, count)) tki_buffer_add(own, text, state->tail, state->held);
    for (int64_t i = 0; i < count && !own->env->failed; i++) {
        if (ids[i] < 0 || ids[i] >= vocab || (bpe->vocab && !bpe->numbers[ids[i]])) {
            tki_fail(own->env, "tk_decode: no token has the id %d, at place %lld; the vocabulary has %lld", ids[i],
                     (long long)i, (long long)vocab);
            break;
        }
        tki_decode_token(tokenizer, ids[i]);
    }
    if (!own->env->failed && tki_buffer_room(own, text, 1)) {
        const bool strip = !state->begun && tokenizer->files.encoding.strip && text->size && *text->bytes == ' ';
        state->begun |= text->size > 0;
        state->held = last ? 0 : tki_unfinished_bytes(text->bytes, text->size);
        text->size -= state->held;
        memcpy(state->tail, text->bytes + text->size, (size_t)state->held);
        text->bytes[text->size] = '\0';
        result.bytes = text->bytes + strip, result.count = text->size - strip;
    }
    if (last || !result.bytes) memset(state, 0, sizeof *state);
    return result;
}

tk_bytes tk_decode(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count) {
    const tk_bytes none = TKI_ZERO;
    tki_decoding fresh = TKI_ZERO;
    return tokenizer ? tki_decode(tokenizer, &fresh, ids, count, true) : none;
}

tk_bytes tk_decode_piece(tk_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool last) {
    const tk_bytes none = TKI_ZERO;
    return tokenizer ? tki_decode(tokenizer, &tokenizer->decoding, ids, count, last) : none;
}

void tk_tokenizer_free(tk_tokenizer *tokenizer) { tki_object_free((tki_object *)tokenizer); }

/* ======== data/source ============================================================================================= */

/* Datasets: where samples come from, and what is asked of them. */

static inline bool tki_is_id(int64_t id, bool is_label, int64_t vocab) {
    return (uint64_t)id < (uint64_t)vocab || (is_label && id == TK_IGNORE);
}

typedef struct tki_cause {
    char text[96];
} tki_cause;

/* What is wrong with a number that tki_is_id refuses. */
TKI_API tki_cause tki_not_an_id(int64_t id, bool is_label, int64_t vocab);
/* What is wrong with a callback's record, given the dataset's first; NULL if nothing. */
TKI_API const char *tki_record_problem(tk_data_record record, tk_data_record first);

#include <stdio.h>

tki_cause tki_not_an_id(int64_t id, bool is_label, int64_t vocab) {
    tki_cause cause;
    const char *what = is_label ? "label" : "id", *hint = is_label ? ", and only -100 means no target" : "";
    if (id < 0) snprintf(cause.text, sizeof cause.text, "%s %lld is negative%s", what, (long long)id, hint);
    if (id >= 0)
        snprintf(cause.text, sizeof cause.text, "%s %lld is outside the vocabulary of %lld", what, (long long)id,
                 (long long)vocab);
    return cause;
}

const char *tki_record_problem(tk_data_record record, tk_data_record first) {
    if (record.error) return record.error;
    if (!record.text.bytes != !first.text.bytes || !record.prompt.bytes != !first.prompt.bytes)
        return "it is not of the first record's kind";
    const bool whole = record.text.bytes ? !record.count : !record.prompt.bytes && (record.ids || !record.count);
    if (!whole || (record.prompt.count && !record.prompt.bytes)) return "it needs either ids or a text";
    return record.count < 0 || record.text.count < 0 || record.prompt.count < 0 ? "it has a negative size" : NULL;
}

/* ======== data/corpus ============================================================================================= */

/* The files behind a data path, and their format. */

enum { TKI_LLMC_16 = 20240520, TKI_LLMC_32 = 20240801 }; /* the first four bytes of a shard */

typedef struct tki_part {
    tki_file file;
    tk_data_format format;
    bool zipped;
    /* In a stream: */
    const char *tokens;
    int64_t start, count; /* `start` counts the tokens of earlier parts */
    int width;            /* in bytes; negative for signed tokens */
} tki_part;

typedef struct tki_corpus {
    tk_data_format format; /* of every part; never TK_DATA_AUTO */
    tki_part *parts;       /* of a Megatron pair, the .bin */
    int64_t count, capacity;
    int64_t files_left_out; /* for their format, */
    tki_file left_out;      /* and the largest of them */
} tki_corpus;

/* Maps the files of a tk_dataset's path that hold data. Close the corpus whether or not this succeeds. */
TKI_API bool tki_corpus_open(tki_env *env, tki_corpus *corpus, const char *path, tk_data_format format);
/* A new last part, all zero; NULL on failure. */
TKI_API tki_part *tki_corpus_add(tki_env *env, tki_corpus *corpus);
TKI_API void tki_corpus_close(tki_env *env, tki_corpus *corpus);
/* The path with `ending` in place of its .bin or .idx, or after it if it has neither; for the caller to free. */
TKI_API char *tki_megatron_path(tki_env *env, const char *path, const char *ending);
/* The next newline, or `end`. */
TKI_API const char *tki_line_end(const char *at, const char *end);
/* A little-endian integer of any alignment, with `width` as in tki_part. */
TKI_API int64_t tki_integer_at(const char *at, int width);

#include <string.h>

enum { TKI_SNIFFED_BYTES = 8192 };

const char *tki_line_end(const char *at, const char *end) {
    const char *newline = at < end ? (const char *)memchr(at, '\n', (size_t)(end - at)) : NULL;
    return newline ? newline : end;
}

static const char *tki_name_of(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

int64_t tki_integer_at(const char *at, int width) {
    const int size = width < 0 ? -width : width, spare = 64 - 8 * size;
    uint64_t bits = 0;
    for (int i = 0; i < size; i++) bits |= (uint64_t)(unsigned char)at[i] << 8 * i;
    return width < 0 ? (int64_t)(bits << spare) >> spare : (int64_t)bits;
}

static bool tki_is_json(const char *at, const char *end) {
    tki_env scratch = TKI_ZERO;
    return tki_json_parse_part(&scratch, "", at, at, end).kind >= TKI_JSON_ARRAY;
}

/* Whether `key` is a key here, in any quotes. With an object it describes a column, and with a number it is in a
 * tokenizer's vocabulary. */
static bool tki_mentions(const char *key, const char *at, const char *end) {
    for (const int size = (int)strlen(key); end - at > size + 2; at++) {
        if ((*at != '"' && *at != '\'') || at[size + 1] != *at || memcmp(at + 1, key, (size_t)size) != 0) continue;
        const char *colon = tki_json_skip_space(at + size + 2, end);
        const char *value = colon < end && *colon == ':' ? tki_json_skip_space(colon + 1, end) : end;
        if (value < end && *value != '{' && (*value < '0' || *value > '9')) return true;
    }
    return false;
}

/* Whether the text is meant as JSONL. Broken rows count, so that they give an error and are not learned as text. */
static bool tki_holds_rows(const char *at, const char *end) {
    const char *first = tki_json_skip_space(at, end), *brace = first;
    if (first < end && *first == '[') brace = tki_json_skip_space(first + 1, end);
    if (brace == end || *brace != '{') return false;
    const char *key = tki_json_skip_space(brace + 1, end), *line_end = tki_line_end(first, end);
    if (key == end || (*key != '"' && *key != '\'')) return false;
    if (tki_mentions("input_ids", key, first + tki_max(line_end - first, tki_min(end - first, TKI_SNIFFED_BYTES))) ||
        tki_mentions("text", key, line_end) || tki_mentions("prompt", key, line_end))
        return true;
    const char *second = tki_json_skip_space(line_end, end);
    return second < end && tki_is_json(first, line_end) && tki_is_json(second, tki_line_end(second, end));
}

/* Text has no NUL, and few control characters other than white space and a terminal's escapes. */
static bool tki_is_binary(const char *at, const char *end) {
    int64_t size = tki_min(end - at, TKI_SNIFFED_BYTES), controls = 0;
    for (int64_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)at[i];
        if (c == 0) return true;
        controls += c < '\b' || (c > '\r' && c < ' ' && c != 0x1B);
    }
    return controls > 1 + size / 20;
}

static void tki_check_plain_text(tki_env *env, const tki_part *part) {
    tki_input input;
    if (tki_input_open(env, &input, &part->file, part->zipped)) {
        const char *first = tki_json_skip_space(input.at, input.end), *cause = NULL;
        const char *foreign = tki_foreign_content(input.at, input.end - input.at);
        if (foreign) tki_fail(env, "%s: is %s", part->file.path, foreign);
        if (tki_is_binary(input.at, input.end)) {
            cause = "holds binary data";
        } else if (tki_is_json(first, input.end)) {
            cause = *first == '[' ? "is a JSON array, not JSONL with one object a line" : "is JSON, but not rows";
        } else if (tki_matches("*.json", part->file.path) || tki_matches("*.json.gz", part->file.path)) {
            cause = "is named as JSON, but is not JSONL with one object a line and nothing between them";
        }
        if (cause) tki_fail(env, "%s: %s; to train on its bytes, give the format as text", part->file.path, cause);
    }
    tki_input_close(env, &input);
}

/* Bare ids have no magic number, so one of another format counts only if ids are unlikely to spell it. */
static void tki_check_bare_ids(tki_env *env, const tki_file *file) {
    const char *foreign = tki_foreign_content(file->bytes, file->size);
    if (foreign && !strstr(foreign, "UTF-16") && !strstr(foreign, "gzip"))
        tki_fail(env, "%s: is %s", file->path, foreign);
    int low = 0, high = 0;
    for (int64_t at = 0; at + 4 <= tki_min(file->size, TKI_SNIFFED_BYTES); at += 4) {
        low |= (int)tki_integer_at(file->bytes + at, 2);
        high |= (int)tki_integer_at(file->bytes + at + 2, 2);
    }
    if (file->size >= 256 && low > 15 && high <= 7)
        tki_fail(env, "%s: seems to hold 32-bit ids: put its Megatron .idx beside it, or give the format as uint32",
                 file->path);
}

char *tki_megatron_path(tki_env *env, const char *path, const char *ending) {
    tki_text text = TKI_ZERO;
    const bool replaced = tki_matches("*.bin", path) || tki_matches("*.idx", path);
    tki_text_add(env, &text, "%.*s%s", (int)strlen(path) - 4 * replaced, path, ending);
    return text.bytes;
}

static bool tki_has_index(tki_env *env, const char *path) {
    char *index = tki_megatron_path(env, path, ".idx");
    const bool found = index && tki_path_kind_of(index) == TKI_PATH_FILE;
    tki_free(env, index);
    return found;
}

/* Text, unless the file is meant as something else. */
static tk_data_format tki_format_of(tki_env *env, const tki_part *part) {
    const tki_file *file = &part->file;
    const char *name = tki_name_of(file->path);
    const int64_t magic = file->size >= 4 ? tki_integer_at(file->bytes, 4) : 0;
    if (magic == TKI_LLMC_16 || magic == TKI_LLMC_32) return TK_DATA_LLMC;
    if (tki_matches("*.bin", name)) return tki_has_index(env, file->path) ? TK_DATA_MEGATRON : TK_DATA_UINT16;
    if (tki_matches("*.jsonl", name) || tki_matches("*.ndjson", name)) return TK_DATA_JSONL;
    if (strstr(name, "json") && tki_foreign_content(file->bytes, file->size)) return TK_DATA_JSONL; /* or an error */
    tki_input input;
    const bool rows = tki_input_open(env, &input, file, part->zipped) && tki_holds_rows(input.at, input.end);
    tki_input_close(env, &input);
    return rows ? TK_DATA_JSONL : TK_DATA_TEXT;
}

tki_part *tki_corpus_add(tki_env *env, tki_corpus *corpus) {
    corpus->parts =
        (tki_part *)tki_grow(env, corpus->parts, &corpus->capacity, corpus->count + 1, sizeof(tki_part), "data files");
    return env->failed ? NULL : &corpus->parts[corpus->count++];
}

/* `pattern` is the one that chose it from a folder, if any did. */
static void tki_add_file(tki_env *env, tki_corpus *corpus, const char *path, const char *pattern) {
    const tk_data_format named = corpus->format;
    const bool indexed = tki_path_kind_of(path) ? tki_matches("*.idx", path) : tki_has_index(env, path);
    char *tokens = indexed && named != TK_DATA_TEXT ? tki_megatron_path(env, path, ".bin") : NULL;
    const bool listed = pattern && tokens && tki_path_kind_of(tokens) && tki_matches(pattern, tki_name_of(tokens));
    tki_part *part = listed ? NULL : tki_corpus_add(env, corpus);
    if (part && tki_file_map(env, &part->file, tokens ? tokens : path)) {
        const bool bare = named == TK_DATA_UINT16 || named == TK_DATA_UINT32, binary = tki_matches("*.bin", path);
        part->zipped = tki_begins_with(part->file.bytes, part->file.size, "\x1F\x8B") &&
                       (named != TK_DATA_TEXT || tki_matches("*.gz", path));
        const bool trusted = named == TK_DATA_TEXT || (named && !pattern) || (bare && binary);
        part->format = trusted ? named : tki_format_of(env, part);
        part->zipped &= part->format <= TK_DATA_JSONL;
    }
    tki_free(env, tokens);
}

static void tki_add_folder(tki_env *env, tki_corpus *corpus, const char *folder, const char *pattern) {
    tki_listing listing;
    tki_list_folder(env, &listing, folder);
    for (int64_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        char *path = name[0] == '.' || !tki_matches(pattern, name) ? NULL : tki_join_path(env, folder, name);
        if (path && tki_path_kind_of(path) != TKI_PATH_FOLDER) tki_add_file(env, corpus, path, pattern);
        tki_free(env, path);
    }
    tki_listing_close(env, &listing);
}

/* Leaves out the files that lie beside the data. Those that may be data too are an error, unless a format was named. */
static void tki_keep_one_format(tki_env *env, tki_corpus *corpus) {
    const tki_part *chosen = corpus->parts;
    for (const tki_part *part = chosen; !corpus->format && part < corpus->parts + corpus->count; part++) {
        if (chosen->format == TK_DATA_TEXT) chosen = part;
        if (part->format != TK_DATA_TEXT && part->format != chosen->format)
            tki_fail(env, "%s and %s differ in format: name one format, or choose files by a pattern with *",
                     chosen->file.path, part->file.path);
    }
    if (!corpus->format) corpus->format = chosen->format;
    int64_t kept = 0;
    for (tki_part *part = corpus->parts; part < corpus->parts + corpus->count; part++) {
        if (part->format == corpus->format) {
            corpus->parts[kept++] = *part;
        } else if (corpus->left_out.path && corpus->left_out.size >= part->file.size) {
            tki_file_close(env, &part->file);
        } else {
            tki_file_close(env, &corpus->left_out);
            corpus->left_out = part->file;
        }
    }
    corpus->files_left_out = corpus->count - kept, corpus->count = kept;
}

/* Whether the name has one of the words, with no other letter on either side. */
static bool tki_has_word(const char *name, const char *const *words) {
    for (size_t size; *name; name += size + !size) {
        size = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
        for (const char *const *word = words; *word; word++)
            if (strlen(*word) == size && memcmp(name, *word, size) == 0) return true;
    }
    return false;
}

/* Many datasets keep their splits in one folder, and many people a packed copy or a backup beside a file. */
static void tki_check_one_dataset(tki_env *env, const tki_corpus *corpus, const char *folder) {
    const char *const training[] = {"train", "training", NULL}, *const copies[] = {".gz", ".bak", ".old", ".orig", "~"};
    const char *const held_out[] = {"val", "valid", "validation", "test", "dev", "eval", NULL};
    const char *trained = NULL, *other = NULL, *before = "/";
    for (int64_t i = 0; i < corpus->count; i++) {
        const char *name = tki_name_of(corpus->parts[i].file.path);
        if (tki_has_word(name, training)) {
            trained = name;
        } else if (tki_has_word(name, held_out)) {
            other = name;
        }
        for (int j = 0; j < TKI_COUNT(copies) && tki_starts_with(name, before); j++)
            if (strcmp(name + strlen(before), copies[j]) == 0)
                tki_fail(env, "%s: %s seems to be a copy of %s: choose by a pattern or, for all, add /*", folder, name,
                         before);
        before = name;
    }
    if (trained && other)
        tki_fail(env, "%s: holds both %s and %s: name a file, or add a pattern such as /*train* or, for all, /*",
                 folder, trained, other);
}

bool tki_corpus_open(tki_env *env, tki_corpus *corpus, const char *path, tk_data_format format) {
    memset(corpus, 0, sizeof *corpus);
    corpus->format = format;
    const tki_path_kind kind = tki_path_kind_of(path);
    const char *name = tki_name_of(path);
    if (kind == TKI_PATH_FOLDER) {
        tki_add_folder(env, corpus, path, "*");
    } else if (kind == TKI_PATH_MISSING && strpbrk(name, "*?")) {
        char *folder = tki_copy_string(env, name > path ? path : ".");
        if (folder && name > path) folder[name - path] = '\0';
        tki_add_folder(env, corpus, folder, name);
        tki_free(env, folder);
    } else {
        tki_add_file(env, corpus, path, NULL);
    }
    if (!corpus->count)
        return tki_fail(env, "%s: %s no files, apart from hidden ones and those in subfolders", path,
                        kind ? "holds" : "matches");
    if (!env->failed) tki_keep_one_format(env, corpus);
    if (!corpus->count) tki_fail(env, "%s: holds no %s", path, format == TK_DATA_JSONL ? "JSONL files" : "such shards");
    if (kind == TKI_PATH_FOLDER && !env->failed) tki_check_one_dataset(env, corpus, path);
    for (int64_t i = 0; !format && !env->failed && i < corpus->count; i++) {
        if (corpus->format == TK_DATA_TEXT) tki_check_plain_text(env, &corpus->parts[i]);
        if (corpus->format == TK_DATA_UINT16) tki_check_bare_ids(env, &corpus->parts[i].file);
    }
    return !env->failed;
}

void tki_corpus_close(tki_env *env, tki_corpus *corpus) {
    for (int64_t i = 0; i < corpus->count; i++) tki_file_close(env, &corpus->parts[i].file);
    tki_file_close(env, &corpus->left_out);
    tki_free(env, corpus->parts);
    memset(corpus, 0, sizeof *corpus);
}

/* ======== data/stream ============================================================================================= */

/* Files of tokens as one stream. */

/* Finds the tokens in each part: the bytes of a text, or the ids of a Megatron, llm.c or bare shard. */
TKI_API void tki_stream_open(tki_env *env, tki_corpus *corpus);
/* Reads `count` tokens from `first` on, which the stream has, and sets an error unless all are below `vocab`. */
TKI_API void tki_stream_read(tki_env *env, const tki_corpus *corpus, int64_t first, int64_t count, int32_t *to,
                             int64_t vocab);

#include <string.h>

enum { TKI_LLMC_HEADER = 1024, TKI_MEGATRON_HEADER = 34 };

static void tki_open_llmc(tki_env *env, tki_part *part) {
    const tki_file *file = &part->file;
    int64_t header[3] = {0, 0, 0}; /* magic, version, tokens */
    for (int64_t i = 0; i < 3 && file->size >= TKI_LLMC_HEADER; i++) header[i] = tki_integer_at(file->bytes + 4 * i, 4);
    part->width = header[0] == TKI_LLMC_16 ? 2 : 4;
    const int64_t size = TKI_LLMC_HEADER + header[2] * part->width;
    if (header[0] != TKI_LLMC_16 && header[0] != TKI_LLMC_32)
        tki_fail(env, "%s: does not begin with the 1024-byte header of an llm.c shard", file->path);
    if (header[1] != (part->width == 2 ? 1 : 7))
        tki_fail(env, "%s, offset 4: version %lld of llm.c's shards is not known", file->path, (long long)header[1]);
    if (size != file->size)
        tki_fail(env, "%s: has %lld bytes, but the %lld tokens of its header need %lld", file->path,
                 (long long)file->size, (long long)header[2], (long long)size);
    if (!env->failed) part->tokens += TKI_LLMC_HEADER;
}

/* The sequences lie one after another, so the index is needed only for the tokens' type and for the size. */
static bool tki_read_megatron_index(tki_env *env, tki_part *part, const tki_file *index) {
    const char *const at = index->bytes, *const foreign = tki_foreign_content(at, index->size);
    if (foreign) return tki_fail(env, "%s: is %s", index->path, foreign);
    if (index->size < TKI_MEGATRON_HEADER || memcmp(at, "MMIDIDX\0\0\1\0\0\0\0\0\0", 17) != 0)
        return tki_fail(env, "%s: does not begin as version 1 of Megatron's mmap index does", index->path);
    const int widths[] = {0, 1, -1, -2, -4, -8, 0, 0, 2}, type = (unsigned char)at[17];
    if (type >= TKI_COUNT(widths) || !widths[type])
        return tki_fail(env, "%s, offset 17: type %d is not one of integers", index->path, type);
    part->width = widths[type];
    const int64_t count = tki_integer_at(at + 18, -8), documents = tki_integer_at(at + 26, -8);
    if (tki_min(count, documents) < 0 || tki_max(count, documents) > index->size ||
        TKI_MEGATRON_HEADER + 12 * count + 8 * documents > index->size)
        return tki_fail(env, "%s: has %lld bytes, too few for its %lld sequences and %lld documents", index->path,
                        (long long)index->size, (long long)count, (long long)documents);
    const char *const offsets = at + TKI_MEGATRON_HEADER + 4 * count;
    const int64_t last = count ? tki_integer_at(offsets + 8 * (count - 1), -8) : 0;
    const int64_t last_size = count ? tki_integer_at(offsets - 4, 4) * tki_max(part->width, -part->width) : 0;
    if (last == part->file.size - last_size && (!count || tki_integer_at(offsets, -8) == 0)) return true;
    return tki_fail(env, "%s: has %lld bytes, but %s says that it ends with %lld bytes at offset %lld", part->file.path,
                    (long long)part->file.size, index->path, (long long)last_size, (long long)last);
}

static void tki_open_megatron(tki_env *env, tki_part *part) {
    tki_file index;
    char *path = tki_megatron_path(env, part->file.path, ".idx");
    if (tki_file_map(env, &index, path)) tki_read_megatron_index(env, part, &index);
    tki_file_close(env, &index);
    tki_free(env, path);
}

void tki_stream_open(tki_env *env, tki_corpus *corpus) {
    int64_t start = 0;
    for (tki_part *part = corpus->parts; part < corpus->parts + corpus->count && !env->failed; part++) {
        const tki_file *file = &part->file;
        part->tokens = file->bytes + (part->format == TK_DATA_TEXT ? tki_bom_size(file->bytes, file->size) : 0);
        part->width = part->format == TK_DATA_UINT32 ? 4 : part->format == TK_DATA_UINT16 ? 2 : 1;
        if (part->format == TK_DATA_LLMC) tki_open_llmc(env, part);
        if (part->format == TK_DATA_MEGATRON) tki_open_megatron(env, part);
        const int64_t bytes = file->bytes + file->size - part->tokens, width = tki_max(part->width, -part->width);
        if (bytes % width)
            tki_fail(env,
                     "%s: has %lld bytes, which are not whole %d-bit ids; if it is not cut, give the format as text",
                     file->path, (long long)bytes, 8 * (int)width);
        part->start = start;
        part->count = bytes / width;
        start += part->count;
    }
}

void tki_stream_read(tki_env *env, const tki_corpus *corpus, int64_t first, int64_t count, int32_t *to, int64_t vocab) {
    int64_t low = 0; /* ends as the last part that starts at or before `first` */
    for (int64_t high = corpus->count; high - low > 1;) {
        int64_t middle = low + (high - low) / 2;
        *(corpus->parts[middle].start <= first ? &low : &high) = middle;
    }
    const tki_part *part = &corpus->parts[low];
    for (int64_t i = 0, place = first - part->start; i < count && !env->failed; i++, place++) {
        for (; place == part->count; place = 0) part++;
        const char *at = part->tokens + place * tki_max(part->width, -part->width);
        const int64_t id = tki_integer_at(at, part->width);
        to[i] = (int32_t)id;
        if (!tki_is_id(id, false, vocab))
            tki_fail(env, "%s, token %lld, offset %lld: %s", part->file.path, (long long)place,
                     (long long)(at - (part->file.bytes ? part->file.bytes : part->tokens)),
                     tki_not_an_id(id, false, vocab).text);
    }
}

/* ======== data/jsonl ============================================================================================== */

/* Lines of JSONL as records. */

typedef enum tki_row_kind { TKI_ROWS_UNSEEN, TKI_ROWS_OF_IDS, TKI_ROWS_OF_TEXT, TKI_ROWS_OF_PROMPTS } tki_row_kind;

typedef struct tki_jsonl {
    tki_env env;             /* of its own, whose error has a column but no file or line */
    const char *text_column; /* optional */
    int64_t vocab;
    tki_row_kind kind; /* of the first row */
    char *room;        /* for a record's arrays; the owner frees it */
    int64_t capacity;
} tki_jsonl;

/* The record on a line that is not blank. It lasts until the next call. */
TKI_API tk_data_record tki_jsonl_record(tki_jsonl *jsonl, const char *line, const char *end);

#include <string.h>

/* The entries of a row that are not padding: `first` to end - 1. */
typedef struct tki_row_span {
    int64_t first, end;
} tki_row_span;

/* Returns the size of the mask. */
static int64_t tki_read_mask(tki_json mask, tki_row_span *span) {
    int64_t size = 0;
    span->first = span->end = 0;
    tki_json_expect(mask, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(mask); item.kind; size++) {
        mask.at = item.at;
        bool is_bool = item.kind == TKI_JSON_BOOL;
        int64_t bit = is_bool ? tki_json_bool(item) : tki_json_take_integer(&item);
        if (is_bool) tki_json_next(&item);
        if (bit == 0) continue;
        if (bit != 1) tki_json_fail(mask, "\"attention_mask\" holds %lld, not 0 or 1", (long long)bit);
        if (span->end && span->end != size)
            tki_json_fail(mask, "\"attention_mask\" has a 0 between 1s; only the ends of a row can be padding");
        if (!span->end) span->first = size;
        span->end = size + 1;
    }
    return size;
}

/* Returns how many there are. */
static int64_t tki_read_ids(tki_json array, bool is_labels, int64_t vocab, int32_t *to) {
    int64_t size = 0;
    tki_json_expect(array, TKI_JSON_ARRAY);
    for (tki_json item = tki_json_first(array); item.kind; size++) {
        array.at = item.at;
        const int64_t id = tki_json_take_integer(&item);
        if (!tki_is_id(id, is_labels, vocab)) tki_json_fail(array, "%s", tki_not_an_id(id, is_labels, vocab).text);
        to[size] = (int32_t)id;
    }
    return size;
}

/* `fields` are the ids, the labels and the mask. */
static tk_data_record tki_record_of_ids(const tki_jsonl *jsonl, const tki_json fields[3]) {
    int32_t *const ids = (int32_t *)(void *)jsonl->room;
    const int64_t count = tki_read_ids(fields[0], false, jsonl->vocab, ids);
    tki_row_span span = {0, count};
    for (int i = 1; i < 3; i++) {
        if (!tki_json_given(fields[i])) continue;
        const int64_t size =
            i == 1 ? tki_read_ids(fields[i], true, jsonl->vocab, ids + count) : tki_read_mask(fields[i], &span);
        if (size != count)
            tki_json_fail(fields[i], "\"%.*s\" has %lld entries, and \"input_ids\" has %lld", fields[i].name_size,
                          fields[i].name, (long long)size, (long long)count);
    }
    tk_data_record record = TKI_ZERO;
    if (jsonl->env.failed) return record;
    record.ids = ids + span.first;
    record.labels = tki_json_given(fields[1]) ? record.ids + count : NULL;
    record.count = span.end - span.first;
    return record;
}

static tki_json tki_parse_row(tki_env *env, const char *line, const char *end) {
    const char *at = tki_json_skip_space(line, end);
    const tki_json row = {env, NULL, line, end, at, "", 0, false, TKI_JSON_ABSENT};
    if (*at == '[') tki_json_fail(row, "this is a JSON array; JSONL has one object a line, with no brackets or commas");
    if (*at == '{' && tki_json_skip_space(at + 1, end) == end)
        tki_json_fail(row, "this object spans several lines; JSONL has one object a line");
    const char *carriage_return = (const char *)memchr(at, '\r', (size_t)(end - at));
    if (carriage_return && tki_json_skip_space(carriage_return, end) < end)
        tki_json_fail(row, "a line ends in CR alone; save the file with LF or CRLF line ends");
    return tki_json_parse_part(env, NULL, line, at, end);
}

tk_data_record tki_jsonl_record(tki_jsonl *jsonl, const char *line, const char *end) {
    enum { TKI_IDS, TKI_LABELS, TKI_MASK, TKI_TEXT, TKI_PROMPT, TKI_COMPLETION, TKI_KEYS };
    const char *const column = jsonl->text_column;
    const char *const keys[] = {"input_ids", "labels",    "attention_mask", column ? column : "text",
                                "prompt",    "completion"};
    const tki_json row = tki_parse_row(&jsonl->env, line, end);
    tki_json fields[TKI_KEYS];
    tki_json_expect(row, TKI_JSON_OBJECT);
    tki_json_pick(row, keys, fields, TKI_KEYS);
    if (!jsonl->kind)
        jsonl->kind = column                                                   ? TKI_ROWS_OF_TEXT
                      : fields[TKI_IDS].kind                                   ? TKI_ROWS_OF_IDS
                      : fields[TKI_PROMPT].kind && fields[TKI_COMPLETION].kind ? TKI_ROWS_OF_PROMPTS
                      : fields[TKI_TEXT].kind                                  ? TKI_ROWS_OF_TEXT
                                                                               : TKI_ROWS_UNSEEN;
    if (!jsonl->kind)
        tki_json_fail(row,
                      "the row has no \"input_ids\", \"text\", or \"prompt\" and \"completion\"; name its text column");
    /* A number takes two bytes of the line or more. */
    jsonl->room = (char *)tki_grow(&jsonl->env, jsonl->room, &jsonl->capacity, 2 * (end - line), 1, "a row");
    tk_data_record record = TKI_ZERO;
    if (jsonl->env.failed) {
        record.error = jsonl->env.message;
        return record;
    }
    if (jsonl->kind == TKI_ROWS_OF_IDS) record = tki_record_of_ids(jsonl, fields);
    if (jsonl->kind == TKI_ROWS_OF_PROMPTS) {
        record.prompt.bytes = jsonl->room;
        record.prompt.count = tki_json_unquote(fields[TKI_PROMPT], jsonl->room);
    }
    if (jsonl->kind != TKI_ROWS_OF_IDS) {
        char *const text = jsonl->room + record.prompt.count;
        record.text.bytes = text;
        record.text.count = tki_json_unquote(fields[record.prompt.bytes ? TKI_COMPLETION : TKI_TEXT], text);
    }
    record.error = jsonl->env.failed ? jsonl->env.message : NULL;
    return record;
}

/* ======== data/shard ============================================================================================== */

/* The form in which converted data is kept, in a file or in memory. It is written in one pass, and ends with a
 * tki_shard_end. Before that comes either a stream, or rows of int32: ids, and labels if a row has them. After every
 * TKI_PAGE_ROWS rows stands a page of their places, and after the last page the offsets of all pages. */

enum { TKI_SHARD_VERSION = 1, TKI_PAGE_ROWS = 512 };

typedef struct tki_shard_end {
    int64_t version, size; /* `size` is that of all before this */
    int64_t width;         /* of a stream's tokens; 0 for rows */
    int64_t count;         /* of tokens or rows */
    int64_t largest;       /* id or label */
    int64_t is_text;       /* whether the ids came from a tokenizer */
    uint64_t check;        /* of the above and the key of what was converted */
} tki_shard_end;

typedef struct tki_row_place {
    int64_t offset;
    int32_t count, has_labels;
} tki_row_place;

typedef struct tki_shard_writer {
    tki_writer file; /* if it is not open, `bytes` collects the whole shard */
    char *bytes;
    int64_t used, capacity;
    tki_shard_end end;
    tki_row_place page[TKI_PAGE_ROWS];
    int64_t *pages, pages_capacity;
} tki_shard_writer;

/* A shard takes one or the other. `width` is 1, 2 or 4, and the same each time. */
TKI_API void tki_shard_add_tokens(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width);
TKI_API void tki_shard_add_row(tki_env *env, tki_shard_writer *writer, tk_data_record row);
/* Writes the rest. The file and `bytes` are left to the caller. */
TKI_API void tki_shard_finish(tki_env *env, tki_shard_writer *writer, uint64_t key);

typedef struct tki_shard {
    const char *bytes;
    tki_shard_end end;
} tki_shard;

/* Whether the bytes are a whole shard of this version and key. */
TKI_API bool tki_shard_open(tki_shard *shard, const char *bytes, int64_t size, uint64_t key);
/* A tk_dataset.read for a tki_shard of rows. */
TKI_API tk_data_record tki_shard_row(void *shard, int64_t number);

#include <string.h>

enum { TKI_WRITTEN_AT_ONCE = 1 << 20 };

static uint64_t tki_shard_check(tki_shard_end end, uint64_t key) {
    const int64_t numbers[] = {end.version, end.size, end.width, end.count, end.largest, end.is_text};
    for (int i = 0; i < TKI_COUNT(numbers); i++) key = tki_key_at(key, (uint64_t)numbers[i]);
    return key;
}

static void tki_shard_flush(tki_env *env, tki_shard_writer *writer) {
    if (!writer->file.open) return;
    tki_writer_write(env, &writer->file, writer->bytes, writer->used);
    writer->used = 0;
}

/* Where the shard's next bytes go; NULL on failure. */
static char *tki_shard_room(tki_env *env, tki_shard_writer *writer, int64_t size) {
    if (writer->used >= TKI_WRITTEN_AT_ONCE) tki_shard_flush(env, writer);
    writer->bytes = (char *)tki_grow(env, writer->bytes, &writer->capacity, writer->used + size + 1, 1, "tokens");
    if (env->failed) return NULL;
    writer->used += size;
    writer->end.size += size;
    return writer->bytes + writer->used - size;
}

static void tki_shard_put(tki_env *env, tki_shard_writer *writer, const void *from, int64_t size) {
    char *to = tki_shard_room(env, writer, size);
    if (to && size) memcpy(to, from, (size_t)size);
}

static void tki_shard_put_ids(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width) {
    char *to = tki_shard_room(env, writer, count * width);
    for (int64_t i = 0; to && i < count; i++) {
        writer->end.largest = tki_max(writer->end.largest, ids[i]);
        for (int byte = 0; byte < width; byte++) *to++ = (char)((uint32_t)ids[i] >> 8 * byte);
    }
}

void tki_shard_add_tokens(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width) {
    writer->end.width = width;
    writer->end.count += count;
    tki_shard_put_ids(env, writer, ids, count, width);
}

static void tki_shard_put_page(tki_env *env, tki_shard_writer *writer) {
    const int64_t page = (writer->end.count - 1) / TKI_PAGE_ROWS, rows = writer->end.count - page * TKI_PAGE_ROWS;
    writer->pages = (int64_t *)tki_grow(env, writer->pages, &writer->pages_capacity, page + 1, 8, "the places of rows");
    if (!env->failed) writer->pages[page] = writer->end.size;
    tki_shard_put(env, writer, writer->page, rows * (int64_t)sizeof *writer->page);
}

void tki_shard_add_row(tki_env *env, tki_shard_writer *writer, tk_data_record row) {
    const tki_row_place place = {writer->end.size, (int32_t)tki_min(row.count, INT32_MAX), row.labels != NULL};
    writer->page[writer->end.count++ % TKI_PAGE_ROWS] = place;
    tki_shard_put_ids(env, writer, row.ids, place.count, 4);
    if (row.labels) tki_shard_put_ids(env, writer, row.labels, place.count, 4);
    if (writer->end.count % TKI_PAGE_ROWS == 0) tki_shard_put_page(env, writer);
}

void tki_shard_finish(tki_env *env, tki_shard_writer *writer, uint64_t key) {
    const int64_t rows = writer->end.width ? 0 : writer->end.count;
    if (rows % TKI_PAGE_ROWS) tki_shard_put_page(env, writer);
    tki_shard_put(env, writer, writer->pages, tki_ceil_div(rows, TKI_PAGE_ROWS) * 8);
    tki_free(env, writer->pages);
    tki_shard_end end = writer->end;
    end.version = TKI_SHARD_VERSION;
    end.check = tki_shard_check(end, key);
    tki_shard_put(env, writer, &end, sizeof end);
    tki_shard_flush(env, writer);
}

bool tki_shard_open(tki_shard *shard, const char *bytes, int64_t size, uint64_t key) {
    const int64_t before = size - (int64_t)sizeof shard->end;
    if (before < 0) return false;
    shard->bytes = bytes;
    memcpy(&shard->end, bytes + before, sizeof shard->end);
    return shard->end.version == TKI_SHARD_VERSION && shard->end.size == before &&
           shard->end.check == tki_shard_check(shard->end, key);
}

/* Copies bytes of the shard, if it has them. */
static bool tki_shard_get(const tki_shard *shard, int64_t offset, void *to, int64_t size) {
    return offset >= 0 && offset <= shard->end.size - size && memcpy(to, shard->bytes + offset, (size_t)size);
}

tk_data_record tki_shard_row(void *shard, int64_t number) {
    const tki_shard *self = (const tki_shard *)shard;
    const int64_t size = self->end.size, pages = size - tki_ceil_div(self->end.count, TKI_PAGE_ROWS) * 8;
    int64_t page;
    tki_row_place place;
    tk_data_record row = TKI_ZERO;
    if (!tki_shard_get(self, pages + number / TKI_PAGE_ROWS * 8, &page, 8) || page < 0 || page > size ||
        !tki_shard_get(self, page + number % TKI_PAGE_ROWS * (int64_t)sizeof place, &place, sizeof place) ||
        place.count < 0 || (uint32_t)place.has_labels > 1 || place.offset < 0 || place.offset % 4 ||
        place.offset > size - (int64_t)place.count * (place.has_labels ? 8 : 4)) {
        row.error = "the cached file is damaged; remove it";
        return row;
    }
    row.ids = (const int32_t *)(const void *)(self->bytes + place.offset);
    row.labels = place.has_labels ? row.ids + place.count : NULL;
    row.count = place.count;
    return row;
}

/* ======== data/convert ============================================================================================ */

/* Turning text, JSONL and a callback's texts into a shard. */

typedef struct tki_conversion {
    tk_context *tk;
    const tk_loader_desc *desc; /* these two have their defaults filled in */
    const tk_dataset *source;
    const tki_corpus *corpus; /* empty for a callback */
} tki_conversion;

/* What follows each document and completion; -1 if the tokenizer names nothing. */
TKI_API int32_t tki_end_token_of(tki_env *env, const tk_loader_desc *desc);
/* Changes with whatever the shard depends on. Of a file that is its path, size, time and two ends. */
TKI_API uint64_t tki_conversion_key(const tki_conversion *conversion);
/* Adds all the data to the shard, and often calls `beat` with the share that is done. */
TKI_API void tki_convert(const tki_conversion *conversion, tki_shard_writer *shard,
                         void (*beat)(void *listener, double share), void *listener);

#include <string.h>

enum { TKI_ENCODED_AT_ONCE = 1 << 20, TKI_MOST_WAITING = 4096, TKI_KEYED_BYTES = 4096 };

/* A record whose text, after its prompt, waits to be encoded with others. */
typedef struct tki_waiting {
    int64_t number, size, prompt_size;
} tki_waiting;

typedef struct tki_converter {
    tki_env *env;
    const tk_loader_desc *desc;
    tki_shard_writer *shard;
    void (*beat)(void *listener, double share);
    void *listener;
    double done, total;      /* the bytes of earlier files, and of all */
    const char *path, *unit; /* the source, and what its numbers count */

    tk_tokenizer *tokenizer;
    int32_t begin_token, end_token; /* the first is -1 for none */
    int width;
    bool prompted;
    tki_waiting *waiting;
    tk_bytes *texts; /* for each of those, its prompt and its whole */
    int64_t *counts, count;
    char *text;
    int32_t *ids;
    int64_t text_size, text_capacity, ids_capacity;
} tki_converter;

uint64_t tki_conversion_key(const tki_conversion *conversion) {
    const tk_dataset *source = conversion->source;
    const tk_loader_desc *desc = conversion->desc;
    uint64_t key = tki_key_at(TKI_SHARD_VERSION, tk_tokenizer_info_of(desc->tokenizer).fingerprint);
    key = tki_key_named(key, desc->end_token ? desc->end_token : "");
    key = tki_key_named(key, source->read ? source->path : source->text_column ? source->text_column : "");
    if (source->read) key = tki_key_at(tki_key_at(key, source->version), (uint64_t)source->records);
    for (int64_t i = 0; i < conversion->corpus->count; i++) {
        const tki_part *part = &conversion->corpus->parts[i];
        const int64_t size = part->file.size;
        key = tki_key_named(tki_key_at(key, part->format), part->file.path);
        key = tki_key_at(tki_key_at(key, (uint64_t)size), (uint64_t)part->file.modified);
        for (int64_t at = 0; at < tki_min(size, TKI_KEYED_BYTES); at++)
            key = tki_key_at(key, (uint8_t)part->file.bytes[at] + 256U * (uint8_t)part->file.bytes[size - 1 - at]);
    }
    return key;
}

static void tki_refuse_record(const tki_converter *c, int64_t number, const char *cause) {
    tki_fail(c->env, "%s, %s %lld%c %s", c->path, c->unit, (long long)number, strncmp(cause, "column", 6) ? ':' : ',',
             cause);
}

static void tki_check_encoded(const tki_converter *c, int64_t number, const int32_t *ids, int64_t count) {
    if (!ids) tki_fail(c->env, "tk_load: the tokenizer belongs to a context that has an error");
    for (int64_t i = 0; ids && i < count; i++)
        if (ids[i] >= c->desc->vocab) tki_refuse_record(c, number, tki_not_an_id(ids[i], false, c->desc->vocab).text);
}

/* A prompt is encoded alone too. Its tokens are those on which the two agree, since one may span the seam. */
static void tki_add_encoded(tki_converter *c, int64_t number, tk_tokens prompt, tk_tokens whole) {
    const int64_t first = c->begin_token >= 0, count = first + whole.count + 1;
    c->ids = (int32_t *)tki_grow(c->env, c->ids, &c->ids_capacity, 2 * count, sizeof *c->ids, "a document");
    if (c->env->failed) return;
    int32_t *const ids = c->ids, *const labels = ids + count;
    ids[0] = c->begin_token;
    memcpy(ids + first, whole.ids, (size_t)whole.count * sizeof *ids);
    ids[count - 1] = c->end_token;
    tki_check_encoded(c, number, ids, count);
    if (!c->prompted) {
        tki_shard_add_tokens(c->env, c->shard, ids, count, c->width);
        return;
    }
    int64_t shared = 0;
    while (shared < tki_min(prompt.count, whole.count) && prompt.ids[shared] == whole.ids[shared]) shared++;
    for (int64_t i = 0; i < count; i++) labels[i] = i < first + shared ? TK_IGNORE : ids[i];
    tk_data_record row = TKI_ZERO;
    row.ids = ids, row.labels = labels, row.count = count;
    tki_shard_add_row(c->env, c->shard, row);
}

static void tki_encode_waiting(tki_converter *c) {
    if (!c->count || c->env->failed) return;
    const char *at = c->text;
    for (int64_t i = 0; i < c->count; at += c->waiting[i++].size) {
        const tk_bytes prompt = {at, c->waiting[i].prompt_size}, whole = {at, c->waiting[i].size};
        c->texts[2 * i] = prompt, c->texts[2 * i + 1] = whole;
    }
    const int32_t *ids = tk_encode_many(c->tokenizer, c->texts, 2 * c->count, c->counts).ids;
    tki_check_encoded(c, 0, ids, 0);
    for (int64_t i = 0; ids && i < c->count; i++) {
        const tk_tokens prompt = {ids, c->counts[2 * i]}, whole = {ids + prompt.count, c->counts[2 * i + 1]};
        tki_add_encoded(c, c->waiting[i].number, prompt, whole);
        ids = whole.ids + whole.count;
    }
    c->count = c->text_size = 0;
}

int32_t tki_end_token_of(tki_env *env, const tk_loader_desc *desc) {
    const char *named = desc->end_token;
    if (!named) return desc->tokenizer ? tk_tokenizer_info_of(desc->tokenizer).end_token : 0;
    const int32_t byte = (unsigned char)*named;
    tk_tokens tokens = {&byte, (int64_t)strlen(named)};
    if (desc->tokenizer) tokens = tk_encode(desc->tokenizer, named, tokens.count);
    if (tokens.count != 1)
        tki_fail(env, "the end token \"%s\" is %lld tokens, not one", named, (long long)tokens.count);
    return tokens.count == 1 ? tokens.ids[0] : -1;
}

static void tki_begin_texts(tki_converter *c, bool prompted) {
    const tk_tokenizer_info info = tk_tokenizer_info_of(c->tokenizer);
    c->begin_token = info.adds_begin ? info.begin_token : -1;
    c->end_token = tki_end_token_of(c->env, c->desc);
    if (c->end_token < 0) tki_fail(c->env, "%s: its texts need an end token, and the tokenizer names none", c->path);
    c->prompted = prompted;
    c->shard->end.is_text = true, c->shard->end.width = prompted ? 0 : c->width;
    c->waiting = (tki_waiting *)tki_alloc(c->env, TKI_MOST_WAITING, sizeof *c->waiting, "documents");
    c->texts = (tk_bytes *)tki_alloc(c->env, TKI_MOST_WAITING, 2 * sizeof *c->texts, "documents");
    c->counts = (int64_t *)tki_alloc(c->env, TKI_MOST_WAITING, 2 * sizeof *c->counts, "documents");
}

static void tki_add_record(tki_converter *c, int64_t number, tk_data_record record) {
    if (record.error) tki_refuse_record(c, number, record.error);
    if (c->env->failed) return;
    if (!record.text.bytes) {
        tki_shard_add_row(c->env, c->shard, record);
        return;
    }
    if (!c->waiting) tki_begin_texts(c, record.prompt.bytes);
    const tki_waiting waiting = {number, tki_size_add(record.prompt.count, record.text.count), record.prompt.count};
    c->text = (char *)tki_grow(c->env, c->text, &c->text_capacity, c->text_size + waiting.size + 1, 1, "documents");
    if (c->env->failed || (!waiting.size && !c->prompted)) return;
    if (c->prompted) memcpy(c->text + c->text_size, record.prompt.bytes, (size_t)record.prompt.count);
    memcpy(c->text + c->text_size + record.prompt.count, record.text.bytes, (size_t)record.text.count);
    c->text_size += waiting.size;
    c->waiting[c->count++] = waiting;
    if (c->count == TKI_MOST_WAITING || c->text_size >= TKI_ENCODED_AT_ONCE) tki_encode_waiting(c);
}

static void tki_report_place(const tki_converter *c, const tki_input *input) {
    c->beat(c->listener, (c->done + (double)tki_input_place(input)) / c->total);
}

static void tki_convert_lines(tki_converter *c, tki_input *input, tki_jsonl *jsonl) {
    const char *foreign = tki_foreign_content(input->at, input->end - input->at);
    if (foreign) tki_fail(c->env, "%s: is %s", c->path, foreign);
    c->unit = "line";
    for (int64_t line = 1; !c->env->failed && (input->at != input->end || !input->finished);) {
        const char *end = tki_line_end(input->at, input->end);
        if (end == input->end && !input->finished) {
            tki_input_more(c->env, input);
            continue;
        }
        if (tki_json_skip_space(input->at, end) < end) tki_add_record(c, line, tki_jsonl_record(jsonl, input->at, end));
        input->at = end + (end < input->end), line++;
        tki_report_place(c, input);
    }
    tki_encode_waiting(c);
}

static void tki_convert_text(tki_converter *c, tki_input *input) {
    c->unit = "in the text after offset";
    c->shard->end.is_text = true;
    for (int64_t offset = 0, last = false; !last && !c->env->failed;) {
        if (input->at == input->end) tki_input_more(c->env, input);
        const int64_t size = tki_min(input->end - input->at, TKI_ENCODED_AT_ONCE);
        last = input->finished && input->at + size == input->end;
        const tk_tokens tokens = tk_encode_piece(c->tokenizer, input->at, size, last);
        tki_check_encoded(c, offset, tokens.ids, tokens.count);
        tki_shard_add_tokens(c->env, c->shard, tokens.ids, tokens.count, c->width);
        input->at += size, offset += size;
        tki_report_place(c, input);
    }
    if (c->env->failed) tk_encode_piece(c->tokenizer, "", 0, true); /* so that it holds nothing back */
}

static void tki_convert_files(tki_converter *c, const tki_corpus *corpus, const char *text_column) {
    tki_jsonl jsonl = TKI_ZERO;
    tki_env_init(&jsonl.env, c->env->allocator);
    jsonl.text_column = text_column, jsonl.vocab = c->desc->vocab;
    for (int64_t i = 0; i < corpus->count; i++) c->total += (double)corpus->parts[i].file.size;
    for (const tki_part *part = corpus->parts; part < corpus->parts + corpus->count && !c->env->failed; part++) {
        tki_input input;
        c->path = part->file.path;
        const bool opened = tki_input_open(c->env, &input, &part->file, part->zipped);
        if (opened && part->format == TK_DATA_TEXT) tki_convert_text(c, &input);
        if (opened && part->format == TK_DATA_JSONL) tki_convert_lines(c, &input, &jsonl);
        tki_input_close(c->env, &input);
        c->done += (double)part->file.size;
    }
    tki_free(c->env, jsonl.room);
}

static void tki_convert_callback(tki_converter *c, const tk_dataset *source) {
    c->path = source->path, c->unit = "record";
    tk_data_record first = TKI_ZERO;
    for (int64_t i = 0; i < source->records && !c->env->failed; i++) {
        tk_data_record record = source->read(source->user, i);
        if (i == 0) first = record;
        record.error = tki_record_problem(record, first);
        tki_add_record(c, i, record);
        c->beat(c->listener, (double)i / (double)source->records);
    }
    tki_encode_waiting(c);
}

void tki_convert(const tki_conversion *conversion, tki_shard_writer *shard, void (*beat)(void *listener, double share),
                 void *listener) {
    tki_converter c = TKI_ZERO;
    c.env = &conversion->tk->env, c.desc = conversion->desc, c.shard = shard;
    c.beat = beat, c.listener = listener, c.total = 1;
    c.tokenizer = c.desc->tokenizer ? c.desc->tokenizer : tk_tokenizer_load(conversion->tk, NULL);
    const int64_t vocab = tk_tokenizer_info_of(c.tokenizer).vocab;
    c.width = vocab <= 1 << 8 ? 1 : vocab <= 1 << 16 ? 2 : 4;
    if (conversion->source->read) tki_convert_callback(&c, conversion->source);
    if (!conversion->source->read) tki_convert_files(&c, conversion->corpus, conversion->source->text_column);
    void *const memory[] = {c.waiting, c.texts, c.counts, c.text, c.ids};
    for (int i = 0; i < TKI_COUNT(memory); i++) tki_free(c.env, memory[i]);
    if (!c.desc->tokenizer) tk_tokenizer_free(c.tokenizer);
}

/* ======== data/cache ============================================================================================== */

/* Converting a dataset once, however many ranks, processes and runs want it. */

typedef struct tki_cached {
    tki_shard shard; /* in one of these: */
    tki_file file;
    char *memory;
} tki_cached;

/* Finds or makes the shard. Every rank calls this together. Close `cached` whether or not it succeeds. */
TKI_API bool tki_cached_open(const tki_conversion *conversion, tki_cached *cached);
TKI_API void tki_cached_close(tki_env *env, tki_cached *cached);
/* A shard's name is its key, and it gets that name only when whole, so any number of builders are safe. The lock only
 * saves work. Until all have the shard, the ranks meet in rounds, which a builder joins between pieces of its work, so
 * that no rank waits long for another. */

#include <stdio.h>
#include <string.h>

enum { TKI_MOST_UNCACHED = 4 << 20, TKI_ROUND_MILLISECONDS = 100, TKI_PATIENCE_SECONDS = 600 };

typedef struct tki_build {
    const tki_conversion *conversion;
    tki_cached *cached;
    uint64_t key;
    char *folder, *path, *lock_path; /* NULL for a shard in memory */
    double met;                      /* the time of the last round, */
    bool lacking, building;          /* and whether any rank was then */
    bool reported;
} tki_build;

static void tki_meet(tki_build *build, bool building, double share) {
    const tki_conversion *c = build->conversion;
    double sums[] = {(double)!build->cached->shard.bytes, (double)building, share};
    tk_sum(c->tk, TK_GROUP_WORLD, sums, TKI_COUNT(sums));
    build->lacking = sums[0] > 0, build->building = sums[1] > 0;
    build->reported |= build->lacking;
    share = !build->lacking ? 1 : build->building ? 0.999 * sums[2] / sums[1] : 0;
    if (c->desc->progress && build->reported && tk_ok(c->tk))
        c->desc->progress(c->desc->progress_user, c->source->path, share);
    build->met = tki_seconds();
}

static void tki_beat(void *listener, double share) {
    tki_build *build = (tki_build *)listener;
    const double waited = tki_seconds() - build->met;
    if (waited < 0 || waited * 1000 > TKI_ROUND_MILLISECONDS) tki_meet(build, true, share);
}

/* A shard with an id outside the vocabulary is passed over, since converting again tells where that id is. */
static bool tki_find_shard(tki_env *env, const tki_build *build) {
    tki_cached *cached = build->cached;
    if (!build->path || tki_path_kind_of(build->path) != TKI_PATH_FILE) return false;
    if (tki_file_map(env, &cached->file, build->path) &&
        tki_shard_open(&cached->shard, cached->file.bytes, cached->file.size, build->key) &&
        cached->shard.end.largest < build->conversion->desc->vocab)
        return true;
    tki_cached_close(env, cached);
    return false;
}

static void tki_make_shard(tki_env *env, tki_build *build) {
    tki_shard_writer writer = TKI_ZERO;
    if (build->path) tki_remove_abandoned(env, build->folder, TKI_PATIENCE_SECONDS);
    if (build->path) tki_writer_open(env, &writer.file, build->path);
    tki_convert(build->conversion, &writer, tki_beat, build);
    tki_shard_finish(env, &writer, build->key);
    if (!build->path) {
        build->cached->memory = writer.bytes;
        if (!env->failed) tki_shard_open(&build->cached->shard, writer.bytes, writer.used, build->key);
        return;
    }
    tki_free(env, writer.bytes);
    tki_env dropping = *env; /* over NFS, replacing a rival's shard would break the mappings of other machines */
    dropping.failed = true;
    const bool beaten = tki_find_shard(env, build);
    tki_writer_close(beaten ? &dropping : env, &writer.file);
    if (!beaten && !tki_find_shard(env, build)) tki_fail(env, "%s: changed as soon as it was written", build->path);
}

/* Builds unless another has the lock, or does so anyway once that has taken too long. */
static void tki_try_building(tki_env *env, tki_build *build, bool impatient) {
    tki_file lock = TKI_ZERO;
    tki_env own;
    tki_env_init(&own, env->allocator);
    const bool chosen = !build->path || (tki_make_folders(&own, build->folder) &&
                                         (tki_file_try_lock(&own, &lock, build->lock_path) || impatient));
    if (own.failed) tki_fail(env, "cannot use the cache folder: %s", own.message);
    if (chosen && !tki_find_shard(env, build)) tki_make_shard(env, build);
    if (chosen && build->path) tki_remove_file(&own, build->lock_path); /* one that stays does no harm */
    tki_file_close(env, &lock);
}

static bool tki_fits_memory(const tki_conversion *c) {
    int64_t size = 0;
    for (const tki_part *part = c->corpus->parts; part && part < c->corpus->parts + c->corpus->count; part++)
        size += part->zipped ? (int64_t)TKI_MOST_UNCACHED : part->file.size;
    if (c->source->read) return !c->source->version;
    return !c->desc->cache && size < TKI_MOST_UNCACHED / c->desc->dataset_count;
}

bool tki_cached_open(const tki_conversion *conversion, tki_cached *cached) {
    tki_env *env = &conversion->tk->env;
    tki_build build = TKI_ZERO;
    build.conversion = conversion, build.cached = cached, build.key = tki_conversion_key(conversion);
    build.met = tki_seconds(), build.lacking = true;
    if (!tki_fits_memory(conversion)) {
        char name[32];
        build.folder = conversion->desc->cache ? tki_copy_string(env, conversion->desc->cache) : tki_cache_home(env);
        snprintf(name, sizeof name, "%016llx.shard", (unsigned long long)build.key);
        build.path = tki_join_path(env, build.folder, name);
        snprintf(name, sizeof name, "%016llx.lock", (unsigned long long)build.key);
        build.lock_path = tki_join_path(env, build.folder, name);
    }
    double idle_since = build.met;
    for (bool first = true; build.lacking && !env->failed; first = false) {
        /* One rank of each machine goes first, in case the file system has no locks. */
        const bool may_build = !first || !build.path || tk_world_of(conversion->tk).local_rank == 0;
        if (!cached->shard.bytes && !build.building && !tki_find_shard(env, &build) && may_build)
            tki_try_building(env, &build, build.met - idle_since > TKI_PATIENCE_SECONDS);
        tki_meet(&build, false, 0);
        if (build.building) idle_since = build.met;
        if (build.lacking && !env->failed) tki_pause(TKI_ROUND_MILLISECONDS / 2);
    }
    tki_free(env, build.folder);
    tki_free(env, build.path);
    tki_free(env, build.lock_path);
    return !env->failed;
}

void tki_cached_close(tki_env *env, tki_cached *cached) {
    tki_file_close(env, &cached->file);
    tki_free(env, cached->memory);
    memset(cached, 0, sizeof *cached);
}

/* ======== data/dataset ============================================================================================ */

/* Numbered samples that can be read in any order: a stream's windows, rows of ids, or random ids. */

typedef struct tki_dataset {
    char *name;
    tk_data_format format;
    int64_t length, vocab;
    int64_t files, files_left_out;
    char *left_out; /* the path of the largest of those */
    bool is_text;
    int64_t first, samples; /* the run of its samples that is used */

    /* Puts up to length + 1 ids in `ids`, and what each but the last predicts in `targets`. Returns the positions that
     * the sample has before any cut. It allocates nothing, and any one thread may call it. */
    int64_t (*read)(tki_env *env, const struct tki_dataset *dataset, int64_t sample, int32_t *ids, int32_t *targets);
    tki_corpus corpus;                                 /* of a stream */
    tk_data_record (*row)(void *user, int64_t number); /* of rows */
    void *user;
    uint64_t key; /* of random ids */
    tki_cached cached;
} tki_dataset;

/* `desc` has its defaults filled in. The dataset starts as zero and may not move. Close it even if this fails. */
TKI_API void tki_dataset_open(tk_context *tk, tki_dataset *dataset, tk_dataset source, const tk_loader_desc *desc);
TKI_API void tki_dataset_close(tki_env *env, tki_dataset *dataset);

#include <math.h>
#include <string.h>

enum { TKI_SYNTHETIC_SAMPLES = 65536 };

static int64_t tki_read_random(tki_env *env, const tki_dataset *dataset, int64_t sample, int32_t *ids,
                               int32_t *targets) {
    (void)env;
    const uint64_t key = tki_key_at(dataset->key, (uint64_t)sample), vocab = (uint64_t)dataset->vocab;
    for (int64_t i = 0; i <= dataset->length; i++) ids[i] = (int32_t)(tki_key_at(key, (uint64_t)i) % vocab);
    memcpy(targets, ids + 1, (size_t)dataset->length * sizeof *ids);
    return dataset->length;
}

static int64_t tki_read_window(tki_env *env, const tki_dataset *dataset, int64_t sample, int32_t *ids,
                               int32_t *targets) {
    tki_stream_read(env, &dataset->corpus, sample * dataset->length, dataset->length + 1, ids, dataset->vocab);
    memcpy(targets, ids + 1, (size_t)dataset->length * sizeof *ids);
    return dataset->length;
}

static int64_t tki_read_row(tki_env *env, const tki_dataset *dataset, int64_t sample, int32_t *ids, int32_t *targets) {
    const tk_data_record row = dataset->row(dataset->user, sample), of_ids = TKI_ZERO;
    const char *problem = tki_record_problem(row, of_ids);
    const char *name = dataset->cached.file.path ? dataset->cached.file.path : dataset->name;
    if (problem) return tki_fail(env, "%s, record %lld: %s", name, (long long)sample, problem);
    for (int64_t i = 0; i < tki_min(row.count, dataset->length + 1); i++) {
        const int32_t label = row.labels ? row.labels[i] : row.ids[i];
        const bool id_fits = tki_is_id(row.ids[i], false, dataset->vocab);
        if (!id_fits || !tki_is_id(label, true, dataset->vocab))
            return tki_fail(env, "%s, record %lld, entry %lld: %s", name, (long long)sample, (long long)i,
                            tki_not_an_id(id_fits ? label : row.ids[i], id_fits, dataset->vocab).text);
        ids[i] = row.ids[i];
        if (i) targets[i - 1] = label;
    }
    return tki_max(row.count - 1, 0);
}

static void tki_serve_rows(tki_env *env, tki_dataset *dataset, tk_data_record (*row)(void *, int64_t), void *user,
                           int64_t rows) {
    if (rows < 1) tki_fail(env, "%s: holds no rows", dataset->name);
    dataset->read = tki_read_row, dataset->row = row, dataset->user = user, dataset->samples = rows;
}

static void tki_serve_stream(tki_env *env, tki_dataset *dataset) {
    if (env->failed) return;
    const tki_part *last = &dataset->corpus.parts[dataset->corpus.count - 1];
    const int64_t tokens = last->start + last->count;
    if (tokens <= dataset->length)
        tki_fail(env, "%s: is too short: it has %lld tokens, and a sample of length %lld needs %lld", dataset->name,
                 (long long)tokens, (long long)dataset->length, (long long)dataset->length + 1);
    dataset->read = tki_read_window, dataset->samples = (tokens - 1) / dataset->length;
}

/* The shard takes the place of the files. */
static void tki_serve_shard(tk_context *tk, tki_dataset *dataset, const tk_dataset *source,
                            const tk_loader_desc *desc) {
    tki_env *env = &tk->env;
    const tki_conversion conversion = {tk, desc, source, &dataset->corpus};
    if (!tki_cached_open(&conversion, &dataset->cached)) return;
    tki_corpus_close(env, &dataset->corpus);
    tki_shard *shard = &dataset->cached.shard;
    dataset->is_text = shard->end.is_text;
    if (!shard->end.width) tki_serve_rows(env, dataset, tki_shard_row, shard, shard->end.count);
    tki_part *part = shard->end.width ? tki_corpus_add(env, &dataset->corpus) : NULL;
    if (!part) return;
    part->file.path = tki_copy_string(env, dataset->cached.file.path ? dataset->cached.file.path : dataset->name);
    part->tokens = shard->bytes, part->count = shard->end.count, part->width = (int)shard->end.width;
    tki_serve_stream(env, dataset);
}

static void tki_serve_files(tk_context *tk, tki_dataset *dataset, const tk_dataset *source,
                            const tk_loader_desc *desc) {
    tki_corpus *corpus = &dataset->corpus;
    if (!tki_corpus_open(&tk->env, corpus, source->path, source->format)) return;
    dataset->format = corpus->format, dataset->files = corpus->count, dataset->is_text = corpus->format == TK_DATA_TEXT;
    dataset->files_left_out = corpus->files_left_out;
    if (corpus->left_out.path) dataset->left_out = tki_copy_string(&tk->env, corpus->left_out.path);
    bool converted = corpus->format == TK_DATA_JSONL || (corpus->format == TK_DATA_TEXT && desc->tokenizer);
    for (int64_t i = 0; i < corpus->count; i++) converted |= corpus->parts[i].zipped;
    if (converted) {
        tki_serve_shard(tk, dataset, source, desc);
    } else {
        tki_stream_open(&tk->env, corpus);
        tki_serve_stream(&tk->env, dataset);
    }
}

void tki_dataset_open(tk_context *tk, tki_dataset *dataset, tk_dataset source, const tk_loader_desc *desc) {
    tki_env *env = &tk->env;
    if (!source.format) source.format = source.read ? TK_DATA_CALLBACK : desc->format;
    if (!source.text_column) source.text_column = desc->text_column;
    if ((unsigned)source.format > TK_DATA_CALLBACK) tki_fail(env, "tk_load: unknown format %d", (int)source.format);
    if ((source.format == TK_DATA_CALLBACK) != !!source.read)
        tki_fail(env, "tk_load: a callback is a format of its own");
    if (source.format < TK_DATA_SYNTHETIC && (!source.path || !*source.path))
        tki_fail(env, "tk_load: needs the path of a file or a folder");
    if (!source.path) source.path = source.read ? "the callback" : "synthetic data";
    dataset->name = tki_copy_string(env, source.path);
    if (env->failed) return;
    dataset->format = source.format, dataset->length = desc->length, dataset->vocab = desc->vocab;
    if (source.format == TK_DATA_SYNTHETIC) {
        dataset->key = tki_key_named(tk->seed, "synthetic");
        dataset->read = tki_read_random, dataset->samples = TKI_SYNTHETIC_SAMPLES;
    } else if (!source.read) {
        tki_serve_files(tk, dataset, &source, desc);
    } else if (source.records > 0 && source.read(source.user, 0).text.bytes) {
        tki_serve_shard(tk, dataset, &source, desc);
    } else {
        tki_serve_rows(env, dataset, source.read, source.user, source.records);
    }
    const int64_t all = dataset->samples;
    dataset->first = desc->from > 0 ? (int64_t)llround(desc->from * (double)all) : 0;
    dataset->samples = (desc->to < 1 ? (int64_t)llround(desc->to * (double)all) : all) - dataset->first;
    if (dataset->samples < 1)
        tki_fail(env, "%s: its %lld samples are too few for the split to leave this part any", dataset->name,
                 (long long)all);
}

void tki_dataset_close(tki_env *env, tki_dataset *dataset) {
    tki_corpus_close(env, &dataset->corpus);
    tki_cached_close(env, &dataset->cached);
    tki_free(env, dataset->name);
    tki_free(env, dataset->left_out);
}

/* ======== data/blend ============================================================================================== */

/* Which dataset of a blend each sample comes from. */

/* The order repeats after this many samples, in which each dataset has a whole number of turns. */
enum { TKI_BLEND_PERIOD = 120000 };

typedef struct tki_turn {
    int32_t dataset, before; /* the turns that it has had in this period, */
    int32_t of;              /* and has in all */
} tki_turn;

/* A period's turns, for the caller to free; NULL on failure. As in Megatron, turn i goes to the first dataset with the
 * largest share * max(i, 1) - turns so far. */
TKI_API tki_turn *tki_blend(tki_env *env, const tk_dataset *datasets, int64_t count);

#include <math.h>

static double tki_weight_of(const tk_dataset *dataset) { return dataset->weight > 0 ? dataset->weight : 1; }

/* The turns are dealt in integers, so that ties fall the same way in every build. */
tki_turn *tki_blend(tki_env *env, const tk_dataset *datasets, int64_t count) {
    tki_turn *next = (tki_turn *)tki_alloc(env, count, sizeof *next, "a blend");
    double total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++) total += tki_weight_of(&datasets[i]);
    for (int32_t i = 0, dealt = 0; next && i < count; dealt += next[i++].of) {
        sum += tki_weight_of(&datasets[i]);
        next[i].dataset = i;
        next[i].of = (i == count - 1 ? TKI_BLEND_PERIOD : (int32_t)lround(sum / total * TKI_BLEND_PERIOD)) - dealt;
        if (!next[i].of)
            tki_fail(env, "tk_load: dataset %d has less than 1/%d of the weight, and would never be read", i,
                     TKI_BLEND_PERIOD);
    }
    tki_turn *turns = (tki_turn *)tki_alloc(env, TKI_BLEND_PERIOD, sizeof *turns, "a blend");
    for (int64_t turn = 0; next && turns && turn < TKI_BLEND_PERIOD; turn++) {
        int64_t best = 0, longest = INT64_MIN;
        for (int64_t i = 0; i < count; i++) {
            const int64_t lag = next[i].of * tki_max(turn, 1) - (int64_t)next[i].before * TKI_BLEND_PERIOD;
            if (lag > longest) best = i, longest = lag;
        }
        turns[turn] = next[best];
        next[best].before++;
    }
    tki_free(env, next);
    return turns;
}

/* ======== data/loader ============================================================================================= */

/* Loaders: the samples of datasets, shuffled and put into batches. */

#include <string.h>

#define TKI_MOST_VOCAB ((int64_t)1 << 31)
enum { TKI_CHECKED_IDS = 1 << 22, TKI_LEAST_SAMPLE_COST = 64 };

/* A batch and its memory. */
typedef struct tki_tray {
    int64_t position; /* of its first sample */
    tk_range share;
    tk_batch batch;
    int32_t *tokens, *targets;
    int64_t *lengths;
    tki_env env; /* an error in reading it, which counts only if the batch is handed out */
} tki_tray;

struct tk_loader {
    tki_object object;
    tk_loader_desc desc; /* with its defaults filled in; its pointers are stale after tk_load */
    tk_loader_info info;
    tki_dataset *datasets;
    tki_turn *turns; /* of a blend */
    uint64_t key;
    int64_t batch;
    tki_tray trays[2], *next; /* the caller has the other one */
    tki_thread reader;
    tki_monitor monitor; /* guards these two: */
    bool reading;        /* the reader has `next` */
    bool closing;
};

/* The dataset and its sample that are handed out after `position` others. */
static const tki_dataset *tki_sample_after(const tk_loader *loader, int64_t position, int64_t *sample) {
    const tki_dataset *dataset = loader->datasets;
    uint64_t key = loader->key;
    if (loader->turns) {
        const tki_turn turn = loader->turns[position % TKI_BLEND_PERIOD];
        position = position / TKI_BLEND_PERIOD * turn.of + turn.before;
        dataset += turn.dataset;
        key += (uint64_t)turn.dataset;
    } else if (loader->desc.dataset_count > 1) {
        position = tki_permute(0, position, loader->info.samples);
        for (; position >= dataset->samples; dataset++) position -= dataset->samples;
    }
    const int64_t epoch = position / dataset->samples, place = position % dataset->samples;
    *sample = dataset->first +
              (loader->desc.in_order ? place : tki_permute(tki_key_at(key, (uint64_t)epoch), place, dataset->samples));
    return dataset;
}

/* Moves rows that were read at their full length up to each other, and pads them. */
static void tki_pack_rows(const tk_loader *loader, const tki_tray *tray, int32_t *rows, int32_t padding) {
    for (int64_t i = tray->share.first; i < tray->share.first + tray->share.count; i++) {
        int32_t *row = rows + i * tray->batch.length;
        memmove(row, rows + i * loader->desc.length, (size_t)tray->lengths[i] * sizeof *row);
        for (int64_t position = tray->lengths[i]; position < tray->batch.length; position++) row[position] = padding;
    }
}

static void tki_fill_tray(const tk_loader *loader, tki_tray *tray) {
    memset(tray->lengths, 0, (size_t)tray->batch.samples * sizeof *tray->lengths);
    for (int64_t i = tray->share.first; i < tray->share.first + tray->share.count && !tray->env.failed; i++) {
        int64_t sample, row = i * loader->desc.length;
        const tki_dataset *dataset = tki_sample_after(loader, tray->position + i, &sample);
        const int64_t positions = dataset->read(&tray->env, dataset, sample, tray->tokens + row, tray->targets + row);
        tray->lengths[i] = tki_min(positions, loader->desc.length);
        tray->batch.length = tki_max(tray->batch.length, tray->lengths[i]);
    }
    tki_pack_rows(loader, tray, tray->tokens, 0);
    tki_pack_rows(loader, tray, tray->targets, TK_IGNORE);
}

static void tki_set_reading(tk_loader *loader, bool reading) {
    tki_lock(&loader->monitor);
    loader->reading = reading;
    tki_notify(&loader->monitor);
    tki_unlock(&loader->monitor);
}

/* Returns false if the loader is closing. */
static bool tki_await_reading(tk_loader *loader, bool reading) {
    tki_lock(&loader->monitor);
    while (loader->reading != reading && !loader->closing) tki_monitor_wait(&loader->monitor, tki_seconds() + 3600);
    const bool closing = loader->closing;
    tki_unlock(&loader->monitor);
    return !closing;
}

static void *tki_reader_main(void *argument) {
    tk_loader *loader = (tk_loader *)argument;
    for (; tki_await_reading(loader, true); tki_set_reading(loader, false)) tki_fill_tray(loader, loader->next);
    return NULL;
}

/* Sets the next tray up for the batch at the loader's position. Returns false if there is none. */
static bool tki_lay_tray(tk_loader *loader) {
    const tk_loader_desc *desc = &loader->desc;
    tki_tray *tray = loader->next;
    const int64_t position = loader->info.consumed;
    const int64_t samples = desc->once ? tki_min(loader->batch, loader->info.samples - position) : loader->batch;
    const tk_batch batch = {tray->tokens, tray->targets, samples, 1, tray->lengths, desc->micro_batch};
    tray->batch = batch;
    tray->position = samples > 0 && position <= INT64_MAX - samples ? position : -1;
    tray->share = tk_share_of(loader->object.tk, samples);
    tray->env.failed = false;
    return tray->position >= 0;
}

static void tki_read_ahead(tk_loader *loader) {
    loader->next->position = -1;
    if (loader->reader.running && tki_lay_tray(loader)) tki_set_reading(loader, true);
}

static void tki_loader_destroy(tki_object *object) {
    tk_loader *loader = (tk_loader *)object;
    tki_env *env = &object->tk->env;
    tki_lock(&loader->monitor);
    loader->closing = true;
    tki_notify(&loader->monitor);
    tki_unlock(&loader->monitor);
    tki_thread_join(&loader->reader);
    tki_monitor_close(&loader->monitor);
    for (int64_t i = 0; loader->datasets && i < loader->desc.dataset_count; i++)
        tki_dataset_close(env, &loader->datasets[i]);
    for (tki_tray *tray = loader->trays; tray < loader->trays + 2; tray++) {
        tki_free(env, tray->tokens);
        tki_free(env, tray->targets);
        tki_free(env, tray->lengths);
    }
    tki_free(env, loader->datasets);
    tki_free(env, loader->turns);
}

static bool tki_check_loader_desc(tki_env *env, tk_loader_desc desc) {
    if (desc.batch < 1 || desc.length < 1)
        return tki_fail(env, "tk_load: batch and length must be at least 1, not %lld and %lld", (long long)desc.batch,
                        (long long)desc.length);
    if (desc.micro_batch < 0) return tki_fail(env, "tk_load: micro_batch is %lld", (long long)desc.micro_batch);
    if (desc.vocab < 0 || desc.vocab > TKI_MOST_VOCAB)
        return tki_fail(env, "tk_load: vocab must be from 0 to 2^31, not %lld", (long long)desc.vocab);
    if (!tki_is_finite(desc.from + desc.to) || desc.from < 0 || desc.from >= desc.to || desc.to > 1)
        return tki_fail(env, "tk_load: needs 0 <= from < to <= 1");
    if (!desc.datasets || desc.dataset_count < 1 || desc.path)
        return tki_fail(env, "tk_load: needs either a path, or datasets and their count");
    for (const tk_dataset *source = desc.datasets; source < desc.datasets + desc.dataset_count; source++) {
        if (!tki_is_finite(source->weight * TKI_BLEND_PERIOD) || source->weight < 0)
            return tki_fail(env, "tk_load: a weight must be finite and not negative");
        if ((source->format ? source->format : desc.format) == TK_DATA_SYNTHETIC && !desc.vocab)
            return tki_fail(env, "tk_load: synthetic data needs a vocab");
    }
    return true;
}

/* Reads a dataset's first samples, so that the wrong data fails now and not in training. */
static void tki_try_samples(tk_loader *loader, const tki_dataset *dataset) {
    tki_env *env = &loader->object.tk->env;
    int64_t budget =
        dataset->format == TK_DATA_SYNTHETIC ? 0 : tki_ceil_div(TKI_CHECKED_IDS, loader->desc.dataset_count);
    for (int64_t i = 0; i < dataset->samples && budget > 0 && !env->failed; i++, loader->info.checked++) {
        const int64_t positions =
            dataset->read(env, dataset, dataset->first + i, loader->next->tokens, loader->next->targets);
        loader->info.truncated += positions > dataset->length;
        int64_t ignored = 0;
        while (ignored < tki_min(positions, dataset->length) && loader->next->targets[ignored] == TK_IGNORE) ignored++;
        loader->info.without_targets += ignored == tki_min(positions, dataset->length);
        budget -= tki_max(tki_min(positions, dataset->length), TKI_LEAST_SAMPLE_COST);
    }
}

static void tki_open_datasets(tk_context *tk, tk_loader *loader) {
    const tk_loader_desc *desc = &loader->desc;
    uint64_t sizes = 0;
    loader->datasets = (tki_dataset *)tki_alloc(&tk->env, desc->dataset_count, sizeof(tki_dataset), "the datasets");
    if (desc->dataset_count > 1 && !desc->once)
        loader->turns = tki_blend(&tk->env, desc->datasets, desc->dataset_count);
    for (int64_t i = 0; i < desc->dataset_count && tk_ok(tk); i++) {
        tki_dataset *dataset = &loader->datasets[i];
        tki_dataset_open(tk, dataset, desc->datasets[i], desc);
        tki_try_samples(loader, dataset);
        loader->info.format = loader->datasets->format;
        loader->info.has_text |= dataset->is_text;
        loader->info.files += dataset->files, loader->info.files_left_out += dataset->files_left_out;
        if (!loader->info.left_out) loader->info.left_out = dataset->left_out;
        if (dataset->is_text && dataset->format != TK_DATA_TEXT)
            loader->info.end_token = tki_end_token_of(&tk->env, desc);
        if (__builtin_add_overflow(loader->info.samples, dataset->samples, &loader->info.samples))
            tki_fail(&tk->env, "tk_load: cannot count past 2^63 samples");
        sizes = tki_key_at(sizes, (uint64_t)dataset->samples);
    }
    if (tk_ok(tk)) tki_agree(&tk->mesh, sizes, "the number of samples in the data");
}

tk_loader *tk_load(tk_context *tk, tk_loader_desc desc) {
    tk_dataset only = TKI_ZERO;
    if (!desc.datasets && !desc.dataset_count) {
        only.path = desc.path;
        desc.path = NULL, desc.datasets = &only, desc.dataset_count = 1;
    }
    if (desc.to == 0) desc.to = 1;
    if (!tk_ok(tk) || !tki_check_loader_desc(&tk->env, desc)) return NULL;
    tk_loader *loader = (tk_loader *)tki_object_new(tk, sizeof *loader, tki_loader_destroy, "a loader");
    if (!loader) return NULL;
    tki_env *env = &tk->env;
    tki_monitor_open(&loader->monitor);
    desc.micro_batch = desc.micro_batch ? desc.micro_batch : desc.batch;
    desc.vocab = desc.vocab ? desc.vocab : TKI_MOST_VOCAB;
    if (!tk_tokenizer_info_of(desc.tokenizer).fingerprint) desc.tokenizer = NULL; /* bytes need no converting */
    loader->desc = desc, loader->batch = desc.batch;
    loader->key = tki_key_named(tk->seed, "shuffle");
    loader->next = loader->trays, loader->info.end_token = -1;
    const int64_t bytes = tki_size_mul(tki_size_mul(desc.batch, desc.length) + 1, sizeof(int32_t));
    for (tki_tray *tray = loader->trays; tray < loader->trays + 2; tray++) {
        tray->tokens = (int32_t *)tki_alloc_raw(env, bytes, "a batch"); /* a row's last id lies past its end */
        tray->targets = (int32_t *)tki_alloc_raw(env, bytes, "a batch");
        tray->lengths = (int64_t *)tki_alloc(env, desc.batch, sizeof(int64_t), "a batch");
    }
    tki_open_datasets(tk, loader);
    loader->desc.datasets = NULL;
    if (!desc.on_demand) tki_thread_start(env, &loader->reader, tki_reader_main, loader, "the loader");
    tki_read_ahead(loader);
    if (!env->failed) return loader;
    tk_loader_free(loader);
    return NULL;
}

tk_batch tk_next(tk_loader *loader) {
    const tk_batch none = TKI_ZERO;
    if (!loader || !tk_ok(loader->object.tk)) return none;
    tki_env *env = &loader->object.tk->env;
    tki_await_reading(loader, false);
    tki_tray *tray = loader->next;
    if (tray->position != loader->info.consumed) {
        if (!tki_lay_tray(loader)) {
            if (tray->batch.samples > 0) tki_fail(env, "tk_next: cannot count past 2^63 samples");
            return none;
        }
        tki_fill_tray(loader, tray);
    }
    if (tray->env.failed) {
        tki_fail(env, "%s", tray->env.message);
        tray->position = -1;
        return none;
    }
    loader->info.consumed += tray->batch.samples;
    loader->next = &loader->trays[tray == loader->trays];
    tki_read_ahead(loader);
    return tray->batch;
}

tk_loader_info tk_loader_info_of(const tk_loader *loader) {
    tk_loader_info none = TKI_ZERO;
    none.end_token = -1;
    return loader ? loader->info : none;
}

void tk_seek(tk_loader *loader, int64_t consumed) {
    if (!loader) return;
    if (consumed < 0) tki_fail(&loader->object.tk->env, "tk_seek: the position %lld is negative", (long long)consumed);
    if (tk_ok(loader->object.tk)) loader->info.consumed = consumed;
}

void tk_set_batch(tk_loader *loader, int64_t samples) {
    if (!loader || samples == loader->batch) return;
    if (samples < 1 || samples > loader->desc.batch)
        tki_fail(&loader->object.tk->env, "tk_set_batch: this loader's batches have 1 to %lld samples, not %lld",
                 (long long)loader->desc.batch, (long long)samples);
    if (!tk_ok(loader->object.tk)) return;
    tki_await_reading(loader, false);
    loader->batch = samples;
    tki_read_ahead(loader);
}

void tk_loader_free(tk_loader *loader) { tki_object_free((tki_object *)loader); }
#endif /* TRAINKIT_NO_IO */

/* ======== params/scaler =========================================================================================== */

/* Loss scaling. */

#include <float.h>

tk_scaler tk_static_scaler(double scale) {
    tk_scaler scaler = TKI_ZERO;
    scaler.scale = scale;
    scaler.patience = 20;
    return scaler;
}

tk_scaler tk_dynamic_scaler(void) {
    tk_scaler scaler = tk_static_scaler(65536);
    scaler.window = 1000;
    scaler.min_scale = 1;
    scaler.hysteresis = 2;
    return scaler;
}

bool tk_scaler_update(tk_scaler *scaler, bool overflow) {
    if (!scaler) return false;
    if (!overflow) {
        const bool doubles = scaler->window > 0 && ++scaler->clean >= scaler->window;
        if (doubles && scaler->scale <= FLT_MAX / 2) scaler->scale *= 2;
        if (doubles) scaler->clean = 0;
        if (doubles || scaler->consecutive) scaler->forgiven = 0;
        scaler->stuck = 0;
        return true;
    }
    const bool can_fall = scaler->window > 0 && scaler->scale > scaler->min_scale;
    scaler->clean = 0;
    scaler->stuck += !can_fall;
    if (scaler->forgiven + 1 < scaler->hysteresis) {
        scaler->forgiven++;
    } else if (can_fall) {
        scaler->scale = scaler->scale / 2 > scaler->min_scale ? scaler->scale / 2 : scaler->min_scale;
    }
    return scaler->patience <= 0 || scaler->stuck < scaler->patience;
}

/* ======== params/params =========================================================================================== */

/* Sets of named parameters. */

/* A rank may hold only some experts of a parameter or, in a pipeline, none of it. The tensor group may cut that. What a
 * rank holds of it is then sliced over the shard group, and a rank updates only its own slice. With one rank, that is
 * all of it. */
typedef struct tki_param {
    tki_loan loan;
    tk_params *owner;
    tk_param_info info;    /* of the whole */
    float mean, deviation; /* of its initial values, */
    bool uniform;          /* which are otherwise normal */
    uint64_t stages;       /* in a pipeline, a bit for each that uses it */
    bool expert;           /* the expert group divides it */
    bool in_product;       /* within a block, so FP8 may apply */
    tk_range held;         /* elements of the whole, before the cut */
    tki_cut cut;
    int shards;
    int64_t stored;       /* elements of this rank's part, with the padding that follows them */
    int64_t piece;        /* elements of each slice, padding and all */
    int64_t first, count; /* where its own starts in the part, and its elements before any padding */
    tki_weights weights;  /* of its own slice, */
    float *gradients;     /* and so are these; NULL until they are needed */
    bool counted;         /* of the ranks that have this slice, this one counts it */

    int64_t scene; /* of its first use */
    bool tied;     /* another scene uses it too */
    struct tki_unit *unit;
    int64_t offset, local_offset; /* in its unit's gathered weights, and in its local gradients */
    bool stale;                   /* the other slices have changed since they were gathered */
    bool scattered;               /* it is part of its unit's reduce-scatter */
} tki_param;

typedef enum tki_unit_state {
    TKI_EMPTY,
    TKI_OPEN,      /* this rank's passes have added to its local gradients */
    TKI_SCATTERED, /* those are in the slices of the shard group, or on their way */
    TKI_SUMMED     /* and in every copy of the slices, or on their way */
} tki_unit_state;

/* Parameters that are gathered and summed together: an outermost block's, those between two blocks, or a tied one. */
typedef struct tki_unit {
    tki_param *first, *end;
    int64_t count, local_count; /* elements of its gathered weights, and of its local gradients */
    tki_value *gathered;        /* a link, at stage 3; before that the weights stay in the flat buffer */
    int64_t tickets[2], move;   /* of the latest gather: over the shard group, the experts', and from the host */
    tki_span *local;            /* from stage 2 on, while it is open; likewise */
    tki_unit_state state;
    bool due;     /* to be summed over the copies */
    int64_t tape; /* the serial number of the latest that used it */
} tki_unit;

typedef struct tki_kept_unit {
    tki_unit *unit;
    tki_value *memory; /* a hold, at stage 3 */
} tki_kept_unit;

enum { TKI_KINDS_OF_COPIES = 3 }; /* experts, other parameters that are cut, and the rest */

/* Gradients whose all-reduce has yet to start: `bytes` in all, of which one run is still growing. */
typedef struct tki_bucket {
    float *start;
    int64_t count, bytes;
} tki_bucket;

struct tk_params {
    tki_object object;
    tki_param *list;
    int64_t count, capacity;
    tki_names names; /* numbered as the list is */
    int64_t total;
    tki_span *weights, *masters, *gradients, *totals;
    tk_scaler scaler;
    int64_t users;     /* its model and its optimizers */
    bool fed, reached; /* since the gradients were zeroed: whether a batch was given, and whether a pass was recorded */

    /* The rest is a model's only. */
    struct tki_fp8 *fp8; /* optional; an object of its own */
    int stage;
    bool lent; /* weights are kept as slices, and are whole only while their unit is in use */
    tki_unit *units;
    int64_t unit_count;
    tki_kept_unit current, next;
    tki_unit *scattering;
    tki_span *slices; /* that its reduce-scatter fills */
    int64_t scatter_tickets[2];
    tki_bucket buckets[TKI_KINDS_OF_COPIES];
    tki_pool *weight_pool, *master_pool; /* of any set */
};

static inline int tki_shard_group(bool expert) { return expert ? (int)TKI_GROUP_EXPERT_SHARD : (int)TK_GROUP_SHARD; }
static inline int tki_kind_of_copies(const tki_param *param) { return param->expert ? 0 : param->cut.ranks ? 1 : 2; }
/* The ranks of a stage that hold the same slice. */
static inline int tki_group_of_copies(int kind) {
    return kind == 0 ? (int)TKI_GROUP_EXPERT_REPLICA : kind == 1 ? (int)TK_GROUP_REPLICA : (int)TKI_GROUP_COPIES;
}

static inline tk_context *tki_params_context(const tk_params *params) { return params ? params->object.tk : NULL; }
static inline bool tki_is_trained(const tki_param *param) { return param->gradients && !param->info.frozen; }
static inline int tki_first_stage(const tki_param *param) { return param->stages ? __builtin_ctzll(param->stages) : 0; }
/* Elements from the start of one tensor of a flat buffer to the next, which keeps any type at TKI_ALIGNMENT. */
static inline int64_t tki_flat_size(int64_t count) { return tki_round_up(count, TKI_ALIGNMENT / 2); }
/* The elements that a parameter takes in a flat buffer of own slices, or of all slices. */
static inline int64_t tki_room(const tki_param *param, bool sliced) {
    return tki_flat_size(param->piece * (sliced ? 1 : param->shards));
}
/* All slices of a parameter's weights, below stage 3. */
static inline void *tki_resident_weights(const tki_param *param) {
    return (char *)param->weights.data - param->first * tki_type_size(param->weights.type);
}

TKI_API tk_params *tki_params_new(tk_context *tk);
/* A new entry with no memory yet, or NULL. It stays valid until the next one is added. */
TKI_API tki_param *tki_params_add(tk_params *params, const char *name, tk_shape shape, tk_role role);
/* NULL, and no error, if there is none. */
TKI_API tki_param *tki_params_find(const tk_params *params, const char *name);
/* Whether some parameter matches; if none does, it sets an error that names `call`. */
TKI_API bool tki_params_match(const tk_params *params, const char *call, const char *pattern);
TKI_API bool tki_check_scaler(tk_context *tk, tk_scaler scaler);
/* Zeroed memory from a pool, or NULL. */
TKI_API tki_span *tki_take_zeros(tki_pool *pool, int64_t count, int64_t size, tk_memory_kind kind);

#include <float.h>

static void tki_params_destroy(tki_object *object) {
    tk_params *params = (tk_params *)object;
    tk_context *tk = object->tk;
    tki_mesh_drain(&tk->mesh);
    for (int64_t i = 0; i < params->unit_count; i++) tki_land(tk->device, params->units[i].move);
    tki_release(tk, params->current.memory);
    tki_release(tk, params->next.memory);
    for (int64_t i = 0; i < params->unit_count; i++) {
        tki_unlink(tk, params->units[i].gathered);
        tki_pool_give(tk->pool, params->units[i].local);
    }
    tki_span *const spans[] = {params->gradients, params->totals, params->slices};
    tki_pool_give(params->weight_pool, params->weights);
    tki_pool_give(params->master_pool, params->masters);
    for (int i = 0; i < TKI_COUNT(spans); i++) tki_pool_give(tk->pool, spans[i]);
    tki_free(&tk->env, params->units);
    tki_names_close(&tk->env, &params->names);
    tki_free(&tk->env, params->list);
}

tki_span *tki_take_zeros(tki_pool *pool, int64_t count, int64_t size, tk_memory_kind kind) {
    tki_span *span = tki_pool_take(pool, tki_size_mul(count, size), kind);
    if (span && !pool->mover) tki_zero(pool->device, span->data, span->bytes); /* no pinned state is ever reused */
    return span;
}

tk_params *tki_params_new(tk_context *tk) {
    if (!tk) return NULL;
    tk_params *params = (tk_params *)tki_object_new(tk, sizeof *params, tki_params_destroy, "parameters");
    if (!params) return NULL;
    params->scaler = tk_static_scaler(1);
    params->weight_pool = tk->mesh.layout.offload_weights ? &tk->host_pool : tk->pool;
    params->master_pool = tk->mesh.layout.offload_optimizer ? &tk->host_pool : tk->pool;
    params->totals = tki_take_zeros(tk->pool, 2, sizeof(tki_totals), TK_MEMORY_OPTIMIZER);
    return params;
}

tki_param *tki_params_find(const tk_params *params, const char *name) {
    const int64_t index = name ? tki_names_find(&params->names, name) : -1;
    return index < 0 ? NULL : &params->list[index];
}

tki_param *tki_params_add(tk_params *params, const char *name, tk_shape shape, tk_role role) {
    tki_env *env = &params->object.tk->env;
    if (tki_params_find(params, name)) tki_fail(env, "two parameters are named %s", name);
    if ((unsigned)role > TK_ROLE_GAIN) tki_fail(env, "%s: no role is numbered %d", name, role);
    params->list =
        (tki_param *)tki_grow(env, params->list, &params->capacity, params->count + 1, sizeof(tki_param), "parameters");
    if (env->failed || tki_names_add(env, &params->names, name) < 0) return NULL;
    tki_param *param = &params->list[params->count];
    param->info.name = params->names.text[params->count++];
    param->info.shape = shape;
    param->info.count = param->stored = param->held.count = tki_elements(shape);
    param->shards = 1;
    param->info.role = role;
    param->owner = params;
    return param;
}

void tk_params_free(tk_params *params) {
    if (!params) return;
    if (params->users) {
        tki_fail(&params->object.tk->env, "tk_params_free: a model or an optimizer still uses these parameters");
    } else {
        tki_object_free(&params->object);
    }
}

tk_param_info tk_param_at(const tk_params *params, int64_t index) {
    const tk_param_info none = TKI_ZERO;
    return params && index >= 0 && index < params->count ? params->list[index].info : none;
}

int64_t tk_params_count(const tk_params *params) { return params ? params->total : 0; }

bool tki_params_match(const tk_params *params, const char *call, const char *pattern) {
    if (!tk_ok(tki_params_context(params))) return false;
    if (pattern && tki_names_match(&params->names, pattern)) return true;
    return tki_fail(&params->object.tk->env, "%s: the pattern \"%s\" matches no parameter; names look like %s", call,
                    pattern ? pattern : "", params->count ? params->list[params->count / 2].info.name : "");
}

void tk_freeze(tk_params *params, const char *pattern) {
    if (!tki_params_match(params, "tk_freeze", pattern)) return;
    for (tki_param *p = params->list; p < params->list + params->count; p++)
        p->info.frozen |= tki_matches(pattern, p->info.name);
}

bool tki_check_scaler(tk_context *tk, tk_scaler scaler) {
    if (!tki_is_within(scaler.scale, FLT_MIN, FLT_MAX))
        return tki_fail(&tk->env, "the loss scale, %g, is not a positive fp32 number", scaler.scale);
    if (scaler.window < 0 || scaler.hysteresis < 0 || scaler.patience < 0)
        return tki_fail(&tk->env, "a scaler's window, hysteresis and patience cannot be negative");
    if (scaler.window && !tki_is_within(scaler.min_scale, FLT_MIN, scaler.scale))
        return tki_fail(&tk->env, "the least loss scale, %g, is not above 0 and at most the scale, %g",
                        scaler.min_scale, scaler.scale);
    return true;
}

tk_scaler tk_scaler_of(const tk_params *params) { return params ? params->scaler : tk_static_scaler(1); }

void tk_set_scaler(tk_params *params, tk_scaler scaler) {
    if (tk_ok(tki_params_context(params)) && tki_check_scaler(params->object.tk, scaler)) params->scaler = scaler;
}

/* ======== params/fp8 ============================================================================================== */

/* The scales of FP8 training. */

enum { TKI_MOST_FP8_HISTORY = 1 << 16 };

typedef struct tki_fp8 {
    tki_object object;
    tk_fp8 desc;
    int64_t count; /* of scalings */
    tki_scaling *scalings;
    float *records;    /* [count, 1 + history]: each one's scale, and its largest magnitudes from the newest back */
    tki_span *largest; /* [count] */
    double *gathered;  /* likewise, on the host */
} tki_fp8;

/* A weight's TKI_SCALINGS rows of the records, or NULL. After changing them, call tki_fp8_adopt. */
TKI_API float *tki_fp8_records(const tki_param *param);
TKI_API void tki_fp8_adopt(tk_params *params);
/* Sets the scales from the passes since the last call. Returns false if a tensor of those was not finite, which
 * saturation would hide. */
TKI_API bool tki_fp8_update(tk_params *params);

#include <float.h>

static void tki_fp8_destroy(tki_object *object) {
    tki_fp8 *fp8 = (tki_fp8 *)object;
    tki_pool_give(object->tk->pool, fp8->largest);
    tki_free(&object->tk->env, fp8->scalings);
    tki_free(&object->tk->env, fp8->records);
    tki_free(&object->tk->env, fp8->gathered);
}

static bool tki_has_fp8_widths(tk_shape shape) {
    return shape.rank > 1 && shape.size[shape.rank - 1] % TKI_FP8_MULTIPLE == 0 &&
           shape.size[shape.rank - 2] % TKI_FP8_MULTIPLE == 0;
}

static bool tki_takes_fp8(const tki_param *param) { return param->in_product && tki_has_fp8_widths(param->info.shape); }

static int64_t tki_count_scalings(const tk_params *params) {
    int64_t count = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_takes_fp8(p)) continue;
        count += TKI_SCALINGS;
        const tk_shape part = tki_part_shape(&p->cut, p->info.shape);
        if (!tki_has_fp8_widths(part))
            tki_fail(&params->object.tk->env, "%s: FP8 needs multiples of %d, and the tensor degree leaves a rank %s",
                     p->info.name, TKI_FP8_MULTIPLE, tki_describe(part).text);
    }
    if (!count)
        tki_fail(&params->object.tk->env, "FP8 needs a linear layer in a block, with widths that are multiples of %d",
                 TKI_FP8_MULTIPLE);
    return count;
}

static tki_fp8 *tki_fp8_new(tk_context *tk, tk_fp8 desc, int64_t count) {
    tki_fp8 *fp8 = (tki_fp8 *)tki_object_new(tk, sizeof *fp8, tki_fp8_destroy, "FP8's scales");
    if (!fp8) return NULL;
    fp8->desc = desc, fp8->count = count;
    fp8->scalings = (tki_scaling *)tki_alloc(&tk->env, count, sizeof(tki_scaling), "FP8's scales");
    fp8->records = (float *)tki_alloc(&tk->env, count * (1 + desc.history), sizeof(float), "FP8's scales");
    fp8->gathered = (double *)tki_alloc(&tk->env, count, sizeof(double), "FP8's scales");
    fp8->largest = tki_take_zeros(tk->pool, count, sizeof(uint32_t), TK_MEMORY_OPTIMIZER);
    if (!tk_ok(tk)) return tki_object_free(&fp8->object), (tki_fp8 *)NULL;
    for (int64_t i = 0; i < count; i++) {
        const tki_scaling scaling = {i % TKI_SCALINGS == TKI_OF_GRADIENT ? TK_E5M2 : TK_E4M3, 1,
                                     (uint32_t *)fp8->largest->data + i};
        fp8->scalings[i] = scaling, fp8->records[i * (1 + desc.history)] = 1;
    }
    return fp8;
}

void tk_set_fp8(tk_params *params, tk_fp8 desc) {
    tk_context *tk = tki_params_context(params);
    if (!tki_outside_blocks(tk, "tk_set_fp8")) return;
    if (tk->graph->live_tapes) tki_fail(&tk->env, "tk_set_fp8: a tape may still use the scales");
    if (desc.history < 0 || desc.history > TKI_MOST_FP8_HISTORY)
        tki_fail(&tk->env, "FP8's history is 0 to %d steps, not %d", TKI_MOST_FP8_HISTORY, desc.history);
    if (desc.history && tk->device->lacks_fp8)
        tki_fail(&tk->env, "FP8 needs a GPU of sm_89 or later, and this is %s", tk_device_name(tk));
    tki_fp8 *fp8 = desc.history ? tki_fp8_new(tk, desc, tki_count_scalings(params)) : NULL;
    if (!tk_ok(tk)) return;
    tki_object_free((tki_object *)params->fp8);
    params->fp8 = fp8;
    for (int64_t i = 0, given = 0; i < params->count; i++) {
        tki_param *param = &params->list[i];
        param->loan.scalings = fp8 && tki_takes_fp8(param) ? fp8->scalings + TKI_SCALINGS * given++ : NULL;
    }
}

tk_fp8_scales tk_fp8_scales_of(const tk_params *params, const char *name) {
    tk_fp8_scales scales = TKI_ZERO;
    const tki_param *param = params ? tki_params_find(params, name) : NULL;
    if (params && !param) tki_fail(&params->object.tk->env, "no parameter is named %s", name ? name : "");
    const tki_scaling *of = param ? param->loan.scalings : NULL;
    if (!of) return scales;
    scales.input = of[TKI_OF_INPUT].scale, scales.weight = of[TKI_OF_WEIGHT].scale;
    scales.gradient = of[TKI_OF_GRADIENT].scale;
    return scales;
}

float *tki_fp8_records(const tki_param *param) {
    const tki_fp8 *fp8 = param->owner->fp8;
    return param->loan.scalings ? fp8->records + (param->loan.scalings - fp8->scalings) * (1 + fp8->desc.history)
                                : NULL;
}

void tki_fp8_adopt(tk_params *params) {
    tki_fp8 *fp8 = params->fp8;
    if (!fp8) return;
    for (int64_t i = 0; i < fp8->count; i++) fp8->scalings[i].scale = fp8->records[i * (1 + fp8->desc.history)];
    tki_zero(params->object.tk->device, fp8->largest->data, fp8->largest->bytes);
}

static void tki_push_largest(tk_fp8 desc, tk_type type, float *record, float largest) {
    memmove(record + 2, record + 1, (size_t)(desc.history - 1) * sizeof *record);
    record[1] = largest;
    for (int age = 2; age <= desc.history && !desc.most_recent; age++)
        largest = record[age] > largest ? record[age] : largest;
    if (largest > 0) record[0] = (float)fmin((double)tki_fp8_largest(type) / largest, FLT_MAX);
}

bool tki_fp8_update(tk_params *params) {
    tk_context *tk = params->object.tk;
    tki_fp8 *fp8 = params->fp8;
    if (!fp8 || !params->reached) return true;
    tki_download(tk->device, fp8->gathered, fp8->largest->data, fp8->count * (int64_t)sizeof(uint32_t));
    for (int64_t i = fp8->count - 1; i >= 0; i--) { /* the bits, widened in place, order as the magnitudes do */
        uint32_t bits;
        memcpy(&bits, (const char *)fp8->gathered + i * (int64_t)sizeof bits, sizeof bits);
        fp8->gathered[i] = bits;
    }
    tk_largest(tk, TK_GROUP_WORLD, fp8->gathered, fp8->count);
    bool finite = true;
    for (int64_t i = 0; i < fp8->count && tk_ok(tk); i++) {
        const uint32_t bits = (uint32_t)fp8->gathered[i];
        finite &= bits < 0x7F800000U;
        if (bits < 0x7F800000U)
            tki_push_largest(fp8->desc, fp8->scalings[i].type, fp8->records + i * (1 + fp8->desc.history),
                             tki_float_of(bits));
    }
    tki_fp8_adopt(params);
    return finite;
}

/* ======== params/reduce =========================================================================================== */

/* Summing a model's gradients over the ranks. */

/* Where this rank's backward passes add to the parameter's gradient, until its unit is next closed. */
TKI_API float *tki_open_gradient(tki_param *param);
/* Says that a backward pass is through with the unit. What has to be summed now starts: its slices from stage 2 on,
 * and everything if this is the step's last pass. */
TKI_API void tki_close_unit(tk_params *params, tki_unit *unit, bool last);
/* Afterwards every rank's own slices hold the sum of all ranks' passes. */
TKI_API void tki_settle_gradients(tk_params *params);
/* Each stage of a pipeline that uses a parameter has a copy. These two go before and after a step's passes, with the
 * gradients settled: the first leaves the sum so far to one copy, and the second gives all of them the new sum. */
TKI_API void tki_part_stages(tk_params *params);
TKI_API void tki_sum_over_stages(tk_params *params);
/* Says that the settled gradients are all zero again. */
TKI_API void tki_forget_gradients(tk_params *params);

/* A unit's gradients take two steps: a reduce-scatter over the shard group, and then an all-reduce of each slice over
 * the ranks that hold a copy of it. One unit is in the first step while the backward pass works on the next. */

static tk_place tki_copies_of(const tki_param *param) {
    return param->owner->object.tk->mesh.places[tki_group_of_copies(tki_kind_of_copies(param))];
}

static void tki_post_bucket(tk_params *params, int kind) {
    tki_bucket *bucket = &params->buckets[kind];
    tki_post(tki_comm_of(params->object.tk, tki_group_of_copies(kind)),
             tki_exchange_of(TK_ALL_REDUCE, bucket->start, bucket->start, bucket->count, TK_F32));
    bucket->count = 0;
}

static void tki_start_bucket(tk_params *params, int kind) {
    tki_post_bucket(params, kind);
    tki_flush(tki_comm_of(params->object.tk, tki_group_of_copies(kind)));
    params->buckets[kind].bytes = 0;
}

/* The backward pass meets parameters from the last to the first, so most slices join the bucket's run at its start. */
static void tki_add_to_bucket(tk_params *params, const tki_param *param) {
    const tki_mesh *mesh = &params->object.tk->mesh;
    const int kind = tki_kind_of_copies(param);
    if (tki_copies_of(param).size == 1) return;
    tki_bucket *bucket = &params->buckets[kind];
    const int64_t count = params->stage == 1 ? param->piece : tki_flat_size(param->piece);
    if (param->gradients + count != bucket->start) tki_post_bucket(params, kind);
    bucket->start = param->gradients;
    bucket->count += count;
    bucket->bytes += count * (int64_t)sizeof(float);
    if (bucket->bytes >= mesh->layout.bucket_bytes) tki_start_bucket(params, kind);
}

static void tki_finish_buckets(tk_params *params) {
    for (int kind = 0; kind < TKI_KINDS_OF_COPIES; kind++) tki_start_bucket(params, kind);
    for (int kind = 0; kind < TKI_KINDS_OF_COPIES; kind++)
        tki_drain(tki_comm_of(params->object.tk, tki_group_of_copies(kind)));
}

static void tki_sum_if_due(tk_params *params, tki_unit *unit) {
    if (!unit->due) return;
    for (const tki_param *p = unit->end; p > unit->first; p--)
        if (tki_is_trained(p - 1)) tki_add_to_bucket(params, p - 1);
    unit->due = false, unit->state = TKI_SUMMED;
}

static float *tki_local_gradient(const tki_param *param) {
    const tki_span *local = param->unit->local;
    return local ? (float *)local->data + param->local_offset : param->gradients - param->first;
}

static void tki_add_to_slice(const tki_param *param, float *term, int64_t count) {
    tki_view sum = tki_view_of(param->gradients, TK_F32, 0);
    sum.accumulate = true;
    tki_copy_rows(param->owner->object.tk, sum, tki_view_of(term, TK_F32, 0), 1, count);
}

/* Ends the reduce-scatter in flight, and adds what it brought to this rank's slices. */
static void tki_land_slices(tk_params *params) {
    tk_context *tk = params->object.tk;
    tki_unit *unit = params->scattering;
    if (!unit) return;
    params->scattering = NULL;
    for (int expert = 0; expert < 2; expert++)
        tki_await(tki_comm_of(tk, tki_shard_group(expert)), params->scatter_tickets[expert]);
    float *slice = params->slices ? (float *)params->slices->data : NULL;
    for (const tki_param *p = unit->first; slice && p < unit->end; slice += tki_flat_size(p++->piece)) {
        if (!p->scattered) continue;
        /* At stage 1 the slice is a part of the local gradient, and so of what was summed. */
        if (!unit->local) tki_zero(tk->device, tki_local_gradient(p), p->piece * p->shards * (int64_t)sizeof(float));
        tki_add_to_slice(p, slice, p->piece);
    }
    tki_pool_give(tk->pool, params->slices);
    tki_pool_give(tk->pool, unit->local);
    params->slices = unit->local = NULL;
    tki_sum_if_due(params, unit);
}

static void tki_scatter(tk_params *params, tki_unit *unit) {
    tk_context *tk = params->object.tk;
    tki_land_slices(params);
    int64_t count = 0;
    for (const tki_param *p = unit->first; p < unit->end; p++) count += tki_flat_size(p->piece);
    params->slices = tki_pool_take(tk->pool, count * (int64_t)sizeof(float), TK_MEMORY_ACTIVATIONS);
    if (!params->slices) return;
    float *slice = (float *)params->slices->data;
    for (tki_param *p = unit->first; p < unit->end; slice += tki_flat_size(p++->piece))
        if ((p->scattered = tki_is_trained(p)))
            params->scatter_tickets[p->expert] =
                tki_post(tki_comm_of(tk, tki_shard_group(p->expert)),
                         tki_exchange_of(TK_REDUCE_SCATTER, tki_local_gradient(p), slice, p->piece, TK_F32));
    for (int expert = 0; expert < 2; expert++) tki_flush(tki_comm_of(tk, tki_shard_group(expert)));
    params->scattering = unit, unit->state = TKI_SCATTERED;
}

void tki_close_unit(tk_params *params, tki_unit *unit, bool last) {
    if (unit->state == TKI_OPEN && params->stage && (last || params->stage >= 2)) tki_scatter(params, unit);
    unit->due |= last && (unit->state == TKI_OPEN || unit->state == TKI_SCATTERED);
    if (unit != params->scattering) tki_sum_if_due(params, unit);
}

/* Every copy holds the sum so far. Only the first keeps it, so that the next sum counts it once. */
static void tki_unsum(tk_params *params, const tki_unit *unit) {
    tk_context *tk = params->object.tk;
    tki_finish_buckets(params);
    for (const tki_param *p = unit->first; p < unit->end; p++)
        if (tki_is_trained(p) && tki_copies_of(p).rank)
            tki_zero(tk->device, p->gradients, p->piece * (int64_t)sizeof(float));
}

float *tki_open_gradient(tki_param *param) {
    tk_params *params = param->owner;
    tki_unit *unit = param->unit;
    if (unit == params->scattering) tki_land_slices(params);
    if (unit->state == TKI_SUMMED) tki_unsum(params, unit);
    if (params->stage >= 2 && !unit->local)
        unit->local = tki_take_zeros(params->object.tk->pool, unit->local_count, sizeof(float), TK_MEMORY_ACTIVATIONS);
    unit->state = TKI_OPEN;
    return tk_ok(params->object.tk) ? tki_local_gradient(param) : NULL;
}

void tki_settle_gradients(tk_params *params) {
    if (!params->units || !tk_ok(params->object.tk)) return;
    for (int64_t i = params->unit_count - 1; i >= 0; i--) tki_close_unit(params, &params->units[i], true);
    tki_land_slices(params);
    tki_finish_buckets(params);
}

static bool tki_is_shared(const tki_param *p) { return p->stages & (p->stages - 1) && p->count && tki_is_trained(p); }

void tki_part_stages(tk_params *params) {
    tk_context *tk = params->object.tk;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_is_shared(p) && tki_first_stage(p) != tk_place_in(tk, TK_GROUP_PIPELINE).rank)
            tki_zero(tk->device, p->gradients, p->count * (int64_t)sizeof(float));
}

static void tki_pass_slice(const tki_param *p, tk_exchange_kind kind, void *slice, int stage) {
    const tk_exchange exchange = {
        kind, kind == TK_SEND ? slice : NULL, kind == TK_SEND ? NULL : slice, p->count, TK_F32, stage};
    tki_exchange_now(tki_comm_of(p->owner->object.tk, TK_GROUP_PIPELINE), exchange);
}

/* The first stage adds up and the others get its sum, so all have the same bits. */
void tki_sum_over_stages(tk_params *params) {
    tk_context *tk = params->object.tk;
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_is_shared(p)) continue;
        const int first = tki_first_stage(p);
        if (place.rank != first)
            tki_pass_slice(p, TK_SEND, p->gradients, first), tki_pass_slice(p, TK_RECEIVE, p->gradients, first);
        tki_span *term = place.rank == first
                             ? tki_pool_take(tk->pool, p->count * (int64_t)sizeof(float), TK_MEMORY_ACTIVATIONS)
                             : NULL;
        for (int stage = first + 1; term && stage < place.size; stage++)
            if (p->stages >> stage & 1)
                tki_pass_slice(p, TK_RECEIVE, term->data, stage), tki_add_to_slice(p, (float *)term->data, p->count);
        for (int stage = first + 1; term && stage < place.size; stage++)
            if (p->stages >> stage & 1) tki_pass_slice(p, TK_SEND, p->gradients, stage);
        tki_pool_give(tk->pool, term);
    }
}

void tki_forget_gradients(tk_params *params) {
    for (int64_t i = 0; i < params->unit_count; i++) params->units[i].state = TKI_EMPTY;
    params->fed = params->reached = false;
}

/* ======== params/units ============================================================================================ */

/* Lending a model's parameters to its ops, a unit at a time. */

/* Puts the parameters into units, by the scenes that use them. */
TKI_API void tki_form_units(tk_params *params);
/* This rank's part of the parameter as an operand, until the stack is unwound. Sharded weights are gathered for it. */
TKI_API tki_value *tki_lend(tki_param *param);
/* Call it before this rank's own slice of a parameter changes; NULL is all that are trained. */
TKI_API void tki_weights_will_change(tk_params *params, tki_param *param);

void tki_form_units(tk_params *params) {
    params->units = (tki_unit *)tki_alloc(&params->object.tk->env, params->count, sizeof(tki_unit), "parameters");
    tki_unit *unit = NULL;
    for (tki_param *p = params->list; params->units && p < params->list + params->count; p++) {
        if (!unit || p->tied || unit->first->tied || p->scene != unit->first->scene) {
            unit = &params->units[params->unit_count++];
            unit->first = p;
        }
        p->unit = unit, p->offset = unit->count;
        unit->end = p + 1;
        unit->count = tki_size_add(unit->count, tki_room(p, false));
    }
}

/* Starts to gather what is missing of the unit's weights. If they are lent, it returns their memory, with a hold on it.
 */
static tki_value *tki_gather_unit(tk_params *params, tki_unit *unit) {
    tk_context *tk = params->object.tk;
    if (unit->gathered && unit->gathered->data) return tki_hold(unit->gathered);
    tki_value *memory = NULL;
    if (params->lent) {
        const int64_t mark = tki_mark(tk);
        tki_unlink(tk, unit->gathered);
        memory = unit->gathered = tki_link(tki_hold(tki_value_new(tk, tk->precision, tki_shape_2d(1, unit->count))));
        tki_unwind(tk, mark);
        if (!memory) return NULL;
    }
    for (tki_param *p = unit->first; p < unit->end; p++) {
        if (!memory && !p->stale) continue;
        void *all = memory ? tki_view_at(tki_matrix(memory), 0, p->offset).data : tki_resident_weights(p);
        void *own = p->weights.data;
        if (tk->mesh.layout.offload_weights) {
            const int64_t size = tki_type_size(tk->precision);
            unit->move = tki_move(tk->device, own = (char *)all + p->first * size, p->weights.data, p->piece * size);
            if (p->shards > 1) tki_land(tk->device, unit->move); /* NCCL takes only the device's own memory */
        }
        unit->tickets[p->expert] = tki_post(tki_comm_of(tk, tki_shard_group(p->expert)),
                                            tki_exchange_of(TK_ALL_GATHER, own, all, p->piece, tk->precision));
        p->stale = false;
    }
    for (int expert = 0; expert < 2; expert++) tki_flush(tki_comm_of(tk, tki_shard_group(expert)));
    return memory;
}

static void tki_await_unit(tk_context *tk, const tki_unit *unit) {
    for (int expert = 0; expert < 2; expert++)
        tki_await(tki_comm_of(tk, tki_shard_group(expert)), unit->tickets[expert]);
    tki_land(tk->device, unit->move);
}

static void tki_let_go(tk_params *params, tki_kept_unit *kept) {
    if (kept->unit) tki_await_unit(params->object.tk, kept->unit);
    tki_release(params->object.tk, kept->memory);
    kept->unit = NULL, kept->memory = NULL;
}

/* The unit that is likely to be wanted after this one, or NULL. Going back, only blocks are sure to read weights. */
static tki_unit *tki_unit_after(const tk_params *params, const tki_unit *unit) {
    const bool retreating = params->object.tk->graph->retreating;
    const int step = retreating ? -1 : 1;
    for (int64_t i = unit - params->units + step; i >= 0 && i < params->unit_count; i += step)
        if (params->units[i].count && !params->units[i].first->tied &&
            (!retreating || params->units[i].first->scene % 2))
            return &params->units[i];
    return NULL;
}

/* Keeps this unit and starts on the next, in place of those kept so far. An op that still uses one has its own hold. */
static void tki_move_on(tk_params *params, tki_unit *unit) {
    tki_kept_unit old[2] = {params->current, params->next};
    tki_unit *next = tki_unit_after(params, unit);
    for (int i = 0; i < 2; i++)
        if (old[i].unit != unit && old[i].unit != next) tki_let_go(params, &old[i]);
    params->current.unit = unit, params->current.memory = tki_gather_unit(params, unit);
    params->next.unit = next, params->next.memory = next ? tki_gather_unit(params, next) : NULL;
    for (int i = 0; i < 2; i++) tki_release(params->object.tk, old[i].memory);
}

static void tki_lend_data(tk_context *tk, tki_value *x) {
    const tki_param *param = (const tki_param *)x->loan;
    tk_params *params = param->owner;
    tki_unit *unit = param->unit;
    if (param->loan.data && !param->tied && unit != params->current.unit) tki_move_on(params, unit);
    if (x->base) return;
    x->base = param->loan.data ? tki_gather_unit(params, unit) : NULL;
    tki_await_unit(tk, unit);
    x->data = params->lent ? tki_view_at(tki_matrix(x->base), 0, param->offset).data : tki_resident_weights(param);
}

static void tki_lend_gradient(tk_context *tk, tki_value *x) {
    (void)tk;
    x->gradient->data = tki_open_gradient((tki_param *)x->loan);
}

typedef struct tki_unit_mark {
    tki_unit *unit;
    bool last;
} tki_unit_mark;

static void tki_unit_mark_backward(tk_context *tk, tki_node *node) {
    const tki_unit_mark *mark = (const tki_unit_mark *)node->state;
    (void)tk;
    tki_close_unit(mark->unit->first->owner, mark->unit, mark->last);
}

/* A node in front of a unit's first use on a tape runs after its last use in the backward pass. */
static void tki_mark_unit(tk_context *tk, tki_unit *unit) {
    static const tki_op op = {tki_unit_mark_backward, NULL, true};
    const tk_tape *tape = tk->graph->scope.tape;
    if (!tape || tk->graph->scope.replaying || unit->tape == tape->serial || tk->mesh.world.size == 1) return;
    const tki_node_desc shape = {&op, "gradients", NULL, NULL, 0, 0, 0, sizeof(tki_unit_mark)};
    const tki_unit_mark mark = {unit, tape->desc.last};
    tki_node *node = tki_append(tk, shape);
    if (node) *(tki_unit_mark *)node->state = mark;
    unit->tape = tape->serial;
}

tki_value *tki_lend(tki_param *param) {
    tk_context *tk = param->owner->object.tk;
    tk_shape shape = param->info.shape;
    if (param->expert) shape.size[0] /= tk->mesh.layout.expert;
    shape = tki_part_shape(&param->cut, shape);
    tki_value *x = tki_value_over(tk, tk->precision, shape, NULL);
    if (!x) return NULL;
    x->cut = param->cut, x->leaf = true;
    x->padded_rows = param->stored / tki_columns(x);
    if (param->unit && !param->stored && !tk->graph->elsewhere)
        tki_fail(&tk->env, "%s is used in another stage of the pipeline than in the model's first pass",
                 param->info.name);
    if (!param->unit || !param->stored || tk->graph->elsewhere) { /* any address will do for shapes */
        x->data = param->owner->totals->data;
        return x;
    }
    param->loan.data = param->owner->stage || param->owner->lent ? tki_lend_data : NULL,
    param->loan.gradient = tki_lend_gradient;
    x->loan = &param->loan;
    tki_lend_data(tk, x);
    if (!tki_is_trained(param)) return x;
    x->needs_gradient = true;
    x->muted = !param->cut.ranks && tk->mesh.places[TK_GROUP_TENSOR].rank;
    if ((x->gradient = tki_hold(tki_value_over(tk, TK_F32, shape, NULL)))) x->gradient->cut = param->cut;
    tki_mark_unit(tk, param->unit);
    return x;
}

void tki_weights_will_change(tk_params *params, tki_param *param) {
    if (!params->stage && !params->lent) return;
    tki_let_go(params, &params->current);
    tki_let_go(params, &params->next);
    for (tki_param *p = param ? param : params->list; p < (param ? param + 1 : params->list + params->count); p++) {
        p->stale |= param || tki_is_trained(p);
        tki_unlink(params->object.tk, p->unit->gathered);
        p->unit->gathered = NULL;
    }
}

/* ======== params/storage ========================================================================================== */

/* The memory of parameters: a model's flat buffers, or the caller's own. */

/* Gives every entry of a model its slice, its place in the flat buffers, and its initial values. */
TKI_API void tki_params_initialize(tk_params *params);
/* Allocates the gradients of all that are not frozen, unless that has been done. */
TKI_API void tki_params_need_gradients(tk_params *params);
/* Element `index` of the whole parameter and the run that follows it. `first` is its index in this rank's slice, or -1
 * if it is another's. */
TKI_API tk_range tki_find_in_slice(const tki_param *param, int64_t index);

#include <stdio.h>

tk_range tki_find_in_slice(const tki_param *param, int64_t index) {
    const int64_t at = index - param->held.first;
    tk_range run = {-1, at < 0 ? -at : param->info.count - index};
    if (at < 0 || at >= param->held.count) return run;
    run = tki_locate(&param->cut, at);
    run.count = tki_min(run.count, param->held.count - at);
    if (run.first < 0) return run;
    run.first -= param->first;
    if (run.first < param->piece) run.count = tki_min(run.count, run.first < 0 ? -run.first : param->piece - run.first);
    if (run.first < 0 || run.first >= param->piece) run.first = -1;
    return run;
}

/* Gives each entry's slice its masters, as zeros. Sizes are in bytes here, as the types may differ. */
static void tki_params_add_masters(tk_params *params) {
    int64_t bytes = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        bytes = tki_size_add(bytes, tki_room(p, true) * tki_master_size(p->weights.type));
    if (bytes) params->masters = tki_take_zeros(params->master_pool, bytes, 1, TK_MEMORY_WEIGHTS);
    char *next = params->masters ? params->masters->data : NULL;
    for (tki_param *p = params->list; next && p < params->list + params->count; p++) {
        if (p->weights.type != TK_F32) p->weights.master = next;
        next += tki_room(p, true) * tki_master_size(p->weights.type);
    }
}

/* Slices are whole packs, which keeps each at 16 bytes within its parameter. */
static void tki_slice_param(tk_params *params, tki_param *p) {
    const tki_mesh *mesh = &params->object.tk->mesh;
    const int stage = mesh->places[TK_GROUP_PIPELINE].rank;
    const tk_place shard = mesh->places[tki_shard_group(p->expert)];
    if (mesh->layout.pipeline == 1) p->stages = 1;
    if (!(p->stages >> stage & 1)) p->held.first = p->held.count = p->stored = 0;
    int64_t held = p->held.count; /* by this rank of the tensor group, before any padding */
    if (p->cut.ranks) held = p->stored / p->cut.shares[0] * tki_cut_range(&p->cut).count;
    if (p->cut.pieces[1]) held = p->stored;
    p->shards = shard.size;
    p->piece = p->shards == 1 ? p->stored : tki_round_up(tki_ceil_div(p->stored, p->shards), 8);
    p->first = p->piece * shard.rank;
    p->count = tki_max(0, tki_min(p->piece, held - p->first));
    p->counted = !mesh->places[tki_group_of_copies(tki_kind_of_copies(p))].rank && tki_first_stage(p) == stage;
    p->weights.type = params->object.tk->precision;
    p->stale = true;
}

static void tki_initialize_param(tk_context *tk, const tki_param *p) {
    const uint64_t key = tki_key_named(tki_key_named(tk->seed, "init"), p->info.name);
    for (int64_t index = 0; index < p->info.count && tk_ok(tk);) {
        const tk_range run = tki_find_in_slice(p, index);
        const tki_init_args init = {run.count, index,        tki_weights_at(p->weights, tki_max(run.first, 0)),
                                    p->mean,   p->deviation, key,
                                    p->uniform};
        if (run.first >= 0) tki_run_init(tk->device, &init);
        index += run.count;
    }
}

void tki_params_initialize(tk_params *params) {
    tk_context *tk = params->object.tk;
    params->stage = tk->mesh.layout.zero_stage;
    const bool sliced = params->lent = params->stage == 3 || tk->mesh.layout.offload_weights;
    int64_t total = 0;
    uint64_t key = 0;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        key = tki_key_at(tki_key_at(tki_key_named(key, p->info.name), (uint64_t)p->stored), p->stages);
        tki_slice_param(params, p);
        total = tki_size_add(total, tki_room(p, sliced));
        params->total = tki_size_add(params->total, p->info.count);
        for (int i = 0; i < p->info.shape.rank; i++) key = tki_key_at(key, (uint64_t)p->info.shape.size[i]);
    }
    tki_agree(&tk->mesh, key, "the model's parameters");
    tki_form_units(params);
    params->weights = tki_take_zeros(params->weight_pool, total, tki_type_size(tk->precision), TK_MEMORY_WEIGHTS);
    tki_params_add_masters(params);
    if (!tk_ok(tk)) return;
    char *next = params->weights->data;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        p->weights.data = next + (sliced ? 0 : p->first) * tki_type_size(tk->precision);
        next += tki_room(p, sliced) * tki_type_size(tk->precision);
        tki_initialize_param(tk, p);
    }
}

/* Each kind is one run, for the group that sums it. */
void tki_params_need_gradients(tk_params *params) {
    const bool sliced = params->stage >= 2;
    int64_t totals[TKI_KINDS_OF_COPIES] = {0, 0, 0}, lacking = 0;
    uint64_t key = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (!p->gradients && !p->info.frozen)
            totals[tki_kind_of_copies(p)] += tki_room(p, sliced), key = tki_key_named(key, p->info.name), lacking++;
    if (!lacking) return;
    tki_agree(&params->object.tk->mesh, key, "which parameters are frozen");
    params->gradients =
        tki_take_zeros(params->object.tk->pool, totals[0] + totals[1] + totals[2], sizeof(float), TK_MEMORY_GRADIENTS);
    int64_t next[TKI_KINDS_OF_COPIES] = {0, totals[0], totals[0] + totals[1]};
    for (tki_param *p = params->list; params->gradients && p < params->list + params->count; p++) {
        if (p->info.frozen) continue;
        p->gradients = (float *)params->gradients->data + next[tki_kind_of_copies(p)] + (sliced ? 0 : p->first);
        next[tki_kind_of_copies(p)] += tki_room(p, sliced);
        p->local_offset = p->unit->local_count;
        p->unit->local_count += tki_room(p, false);
    }
}

static void tki_params_add_segment(tk_params *params, tk_segment segment) {
    tk_context *tk = params->object.tk;
    char number[24];
    snprintf(number, sizeof number, "%lld", (long long)params->count);
    const char *name = segment.name ? segment.name : number;
    const tk_shape shape = {1, {segment.count}};
    if (!segment.weights || !segment.gradients)
        tki_fail(&tk->env, "segment %s lacks its weights or its gradients", name);
    if (!tki_is_real_type(segment.type)) tki_fail(&tk->env, "segment %s: weights are TK_F32, TK_BF16 or TK_F16", name);
    if (segment.split >> TKI_GROUP_COPIES)
        tki_fail(&tk->env, "segment %s: its split, %u, has the bit of no group", name, segment.split);
    tki_param *param = tki_check_shape(tk, name, shape) ? tki_params_add(params, name, shape, segment.role) : NULL;
    if (!param) return;
    param->weights.data = segment.weights;
    param->weights.type = segment.type;
    param->gradients = segment.gradients;
    param->count = param->piece = segment.count;
    param->counted = !segment.duplicate && tki_is_first_copy(&tk->mesh, segment.split);
    if (param->counted) params->total += segment.count;
}

tk_params *tk_params_wrap(tk_context *tk, const tk_segment *segments, int64_t count) {
    if (tk && (count < (tk->mesh.world.size == 1) || (count && !segments)))
        tki_fail(&tk->env, "tk_params_wrap: there are no segments");
    tk_params *params = tki_params_new(tk);
    if (!tk || !params) return NULL;
    for (int64_t i = 0; segments && i < count && tk_ok(tk); i++) tki_params_add_segment(params, segments[i]);
    if (tk_ok(tk)) tki_params_add_masters(params);
    for (int64_t i = 0; i < params->count && tk_ok(tk); i++) {
        const tki_param *p = &params->list[i];
        tki_map_args widen = TKI_ZERO;
        widen.rows = 1, widen.columns = p->info.count, widen.scale = 1;
        widen.x = tki_view_of(p->weights.data, TK_F16, 0);
        widen.then.out = tki_view_of(p->weights.master, TK_F32, 0);
        if (p->weights.type == TK_F16) tki_run_map(tk->device, &widen); /* bf16's remainders are right as zeros */
    }
    double total = (double)params->total;
    tk_sum(tk, TK_GROUP_WORLD, &total, 1);
    params->total = (int64_t)total;
    if (tk_ok(tk)) return params;
    tki_object_free(&params->object);
    return NULL;
}

/* ======== params/access =========================================================================================== */

/* Reading and writing parameters. */

static tki_param *tki_params_range(tk_params *params, const char *name, int64_t first, int64_t count,
                                   const float *host) {
    if (!tk_ok(tki_params_context(params))) return NULL;
    tki_env *env = &params->object.tk->env;
    tki_param *param = tki_params_find(params, name);
    if (!param) {
        tki_fail(env, "no parameter is named \"%s\"", name ? name : "");
    } else if (first < 0 || count < 0 || count > param->info.count - first) {
        tki_fail(env, "%s: %lld elements from %lld on do not lie in %s", name, (long long)count, (long long)first,
                 tki_describe(param->info.shape).text);
    } else if (!host) {
        tki_fail(env, "%s: there is no buffer to copy with", name);
    }
    return env->failed ? NULL : param;
}

/* Weights and masters on their way between the host and the device. */
typedef struct tki_staged_weights {
    union {
        float wide[TKI_STAGING];
        uint16_t narrow[TKI_STAGING];
    } data, master;
} tki_staged_weights;

static tki_weights tki_staged(tki_staged_weights *staged, tk_type type) {
    const tki_weights weights = {&staged->data, type == TK_F32 ? NULL : &staged->master, type};
    return weights;
}

static tk_range tki_next_run(const tki_param *param, int64_t index, int64_t left) {
    tk_range run = tki_find_in_slice(param, index);
    run.count = tki_min(run.count, run.first < 0 ? left : tki_min(left, TKI_STAGING));
    return run;
}

/* `slice` is this rank's slice of the weights, or of the gradient. */
static void tki_read_slices(const tki_param *param, tki_weights slice, int64_t first, int64_t count, float *out) {
    tk_context *tk = param->owner->object.tk;
    const bool divided =
        param->cut.ranks || param->shards > 1 || param->expert || (param->unit && tk->mesh.layout.pipeline > 1);
    tki_staged_weights buffer;
    const tki_weights host = tki_staged(&buffer, slice.type);
    if (divided) memset(out, 0, (size_t)count * sizeof *out);
    for (int64_t done = 0; done < count && (param->counted || !divided);) {
        const tk_range run = tki_next_run(param, first + done, count - done);
        if (run.first >= 0) {
            const tki_weights from = tki_weights_at(slice, run.first);
            tki_download(tk->device, host.data, from.data, run.count * tki_type_size(from.type));
            tki_download(tk->device, host.master, from.master, run.count * tki_master_size(from.type));
            if (tk_ok(tk)) tki_weights_join(out + done, host, run.count);
        }
        done += run.count;
    }
    if (divided) tki_unite(&tk->mesh, out, count);
}

void tk_read_weights(tk_params *params, const char *name, int64_t first, int64_t count, float *out) {
    const tki_param *param = tki_params_range(params, name, first, count, out);
    if (param) tki_read_slices(param, param->weights, first, count, out);
}

void tk_write_weights(tk_params *params, const char *name, int64_t first, int64_t count, const float *values) {
    tki_param *param = tki_params_range(params, name, first, count, values);
    if (!param) return;
    tki_weights_will_change(params, param);
    tki_staged_weights buffer;
    const tki_weights host = tki_staged(&buffer, param->weights.type);
    for (int64_t done = 0; done < count;) {
        const tk_range run = tki_next_run(param, first + done, count - done);
        if (run.first >= 0) {
            const tki_weights to = tki_weights_at(param->weights, run.first);
            tki_weights_split(host, values + done, run.count);
            tki_upload(params->object.tk->device, to.data, host.data, run.count * tki_type_size(to.type));
            tki_upload(params->object.tk->device, to.master, host.master, run.count * tki_master_size(to.type));
        }
        done += run.count;
    }
}

void tk_read_gradients(tk_params *params, const char *name, int64_t first, int64_t count, float *out) {
    const tki_param *param = tki_params_range(params, name, first, count, out);
    if (!param) return;
    memset(out, 0, (size_t)count * sizeof *out);
    if (!tki_is_trained(param)) return;
    tki_settle_gradients(params);
    const tki_weights slice = {param->gradients, NULL, TK_F32};
    tki_read_slices(param, slice, first, count, out);
    for (int64_t i = 0; i < count; i++) out[i] = (float)(out[i] / params->scaler.scale);
}

void tk_zero_gradients(tk_params *params) {
    if (!tk_ok(tki_params_context(params))) return;
    tki_settle_gradients(params);
    /* A model's buffer is zeroed whole, since an overflow may have reached the padding. */
    if (params->gradients) tki_zero(params->object.tk->device, params->gradients->data, params->gradients->bytes);
    for (const tki_param *p = params->list; !params->gradients && p < params->list + params->count; p++)
        if (tki_is_trained(p)) tki_zero(params->object.tk->device, p->gradients, p->count * (int64_t)sizeof(float));
    tki_forget_gradients(params);
}

/* ======== optim/clip ============================================================================================== */

/* Gradient norms, clipping and unscaling. */

/* Also sets `largest` to the size of the largest element, loss scale and all, unless there is an overflow. */
TKI_API tk_gradient_stats tki_measure_gradients(tk_params *params, double p, double *largest);
TKI_API void tki_scale_gradients(tk_params *params, double factor);
TKI_API double tki_clip_factor(tk_context *tk, double limit, double norm);
/* tk_scaler_update, with an error when the patience runs out. */
TKI_API void tki_update_scaler(tk_context *tk, tk_scaler *scaler, bool overflow);

#include <float.h>
#include <math.h>

enum { TKI_INFINITY_BITS = 0x7F800000 };

/* Measures the gradients or the weights that this rank counts, or else those of which it has copies. */
static void tki_measure_params(const tk_params *params, bool weights, bool counted, tki_measure_args args) {
    tki_measure_args list[TKI_MOST_LISTED];
    for (const tki_param *p = params->list, *end = p + params->count; p < end;) {
        int listed = 0;
        for (; p < end && listed < TKI_MOST_LISTED; p++) {
            if (!(weights || tki_is_trained(p)) || !p->count || p->counted != counted) continue;
            args.count = p->count,
            args.x = weights ? tki_view_of(p->weights.data, p->weights.type, 0) : tki_view_of(p->gradients, TK_F32, 0);
            if (listed) list[listed - 1].next = &list[listed];
            list[listed++] = args;
        }
        if (listed) tki_run_measure(params->object.tk->device, list);
    }
}

static tki_totals tki_totals_of(tk_params *params, bool weights, double power, double unit) {
    tk_context *tk = params->object.tk;
    tki_totals totals = TKI_ZERO, own[2] = {totals, totals}; /* of what this rank counts, and of its copies */
    tki_totals *running = (tki_totals *)params->totals->data;
    if (!weights) tki_settle_gradients(params);
    tki_zero(tk->device, running, sizeof own);
    for (int i = 0; i < 2; i++) {
        const tki_measure_args args = {0, tki_view_of(NULL, TK_F32, 0), power, unit, running + i, NULL};
        tki_measure_params(params, weights, i == 0, args);
    }
    tki_download(tk->device, own, running, sizeof own);
    if (own[1].largest >= TKI_INFINITY_BITS) own[0].largest = own[1].largest;
    const tki_totals *all = (const tki_totals *)tki_gather(&tk->mesh, TK_GROUP_WORLD, own, sizeof *own);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++) {
        totals.sum += all[rank].sum, totals.zeros += all[rank].zeros;
        totals.largest = (uint32_t)tki_max(totals.largest, all[rank].largest);
    }
    return totals;
}

tk_gradient_stats tki_measure_gradients(tk_params *params, double p, double *largest) {
    tk_gradient_stats stats = TKI_ZERO;
    if (!params) return stats;
    tk_context *tk = params->object.tk;
    const bool infinite = tki_is_infinity(p);
    if (!infinite && !tki_is_at_least(p, 0)) tki_fail(&tk->env, "a norm's order is positive or infinite, not %g", p);
    if (!tk_ok(tk)) return stats;
    const tki_totals totals = tki_totals_of(params, false, 2, 1);
    stats.zeros = totals.zeros;
    stats.overflow = totals.largest >= TKI_INFINITY_BITS;
    if (stats.overflow) {
        stats.norm = tki_nan();
        return stats;
    }
    *largest = tki_float_of(totals.largest);
    if (infinite || *largest == 0) {
        stats.norm = *largest;
    } else if (p == 0 || p == 2) {
        stats.norm = sqrt(totals.sum);
    } else { /* in units of the largest element, no power overflows */
        stats.norm = *largest * pow(tki_totals_of(params, false, p, *largest).sum, 1 / p);
    }
    stats.norm /= params->scaler.scale;
    return stats;
}

tk_gradient_stats tk_measure_gradients(tk_params *params, double p) {
    double largest;
    return tki_measure_gradients(params, p, &largest);
}

double tk_weight_norm(tk_params *params) {
    const double squares = tk_ok(tki_params_context(params)) ? tki_totals_of(params, true, 2, 1).sum : 0;
    return tk_ok(tki_params_context(params)) ? sqrt(squares) : tki_nan();
}

static void tki_multiply_gradients(tk_params *params, double factor) {
    for (const tki_param *p = params->list; factor != 1 && p < params->list + params->count; p++) {
        tki_map_args map = TKI_ZERO;
        map.rows = 1, map.columns = p->count, map.scale = (float)factor;
        map.x = map.then.out = tki_view_of(p->gradients, TK_F32, 0);
        if (tki_is_trained(p) && p->count) tki_run_map(params->object.tk->device, &map);
    }
}

void tki_scale_gradients(tk_params *params, double factor) {
    const bool subnormal = factor < FLT_MIN; /* as one float, it would lose its digits */
    if (subnormal) tki_multiply_gradients(params, FLT_MIN);
    tki_multiply_gradients(params, subnormal ? factor / FLT_MIN : factor);
}

double tki_clip_factor(tk_context *tk, double limit, double norm) {
    if (tki_is_infinity(fabs(limit))) return 1;
    if (!tki_is_finite(limit)) tki_fail(&tk->env, "the limit of the gradient norm is not a number");
    return limit > 0 && limit < norm + 1e-6 ? limit / (norm + 1e-6) : 1;
}

tk_gradient_stats tk_clip(tk_params *params, double limit, double p) {
    const tk_gradient_stats stats = tk_measure_gradients(params, p);
    if (params && !stats.overflow) tki_scale_gradients(params, tki_clip_factor(params->object.tk, limit, stats.norm));
    return stats;
}

void tki_update_scaler(tk_context *tk, tk_scaler *scaler, bool overflow) {
    if (!tk_ok(tk) || tk_scaler_update(scaler, overflow)) return;
    tki_fail(&tk->env,
             "the gradients were infinite or NaN in %lld steps in a row at a loss scale of %g, and none of those steps "
             "changed the weights; lower the learning rate or the scale, or look for the first non-finite value",
             (long long)scaler->stuck, scaler->scale);
}

tk_gradient_stats tk_unscale(tk_params *params, tk_scaler *scaler) {
    const tk_gradient_stats none = TKI_ZERO;
    if (!params) return none;
    tk_context *tk = params->object.tk;
    if (!scaler) tki_fail(&tk->env, "tk_unscale: there is no scaler");
    if (params->scaler.scale != 1 || params->scaler.window)
        tki_fail(&tk->env, "tk_unscale: the set has a scaler of its own, which tk_step applies");
    tk_gradient_stats stats = tk_measure_gradients(params, 2);
    if (!tk_ok(tk) || !scaler || !tki_check_scaler(tk, *scaler)) return stats;
    if (!stats.overflow) tki_scale_gradients(params, 1 / scaler->scale);
    stats.norm /= scaler->scale;
    tki_update_scaler(tk, scaler, stats.overflow);
    return stats;
}

/* ======== optim/adam ============================================================================================== */

/* Adam and AdamW. */

typedef struct tki_adam_entry {
    double lr_scale, weight_decay;
    float *m, *v;
} tki_adam_entry;

struct tk_optimizer {
    tki_object object;
    tk_params *params;
    tk_adam_desc desc;
    tki_adam_entry *entries; /* one for each parameter */
    tki_span *moments;
    int64_t updates;
};

#include <float.h>
#include <math.h>

tk_adam_desc tk_adamw_defaults(void) {
    const tk_adam_desc desc = {0.9, 0.999, 1e-8, 0.01, false};
    return desc;
}

static void tki_adam_destroy(tki_object *object) {
    tk_optimizer *optimizer = (tk_optimizer *)object;
    optimizer->params->users--;
    tki_pool_give(optimizer->params->master_pool, optimizer->moments);
    tki_free(&object->tk->env, optimizer->entries);
}

static bool tki_check_rate(tk_context *tk, const char *what, double value) {
    return tki_is_within(value, 0, FLT_MAX) ||
           tki_fail(&tk->env, "%s must be finite and at least 0, not %g", what, value);
}

static void tki_check_adam(tk_context *tk, tk_adam_desc desc) {
    if (!tki_is_within(desc.beta1, 0, 1) || !tki_is_within(desc.beta2, 0, 1) || desc.beta1 == 1 || desc.beta2 == 1)
        tki_fail(&tk->env, "Adam's betas must be at least 0 and below 1, not %g and %g", desc.beta1, desc.beta2);
    if (!tki_is_within(desc.epsilon, FLT_MIN, FLT_MAX))
        tki_fail(&tk->env, "Adam's epsilon must be positive, not %g; start from tk_adamw_defaults()", desc.epsilon);
    tki_check_rate(tk, "the weight decay", desc.weight_decay);
}

tk_optimizer *tk_adam(tk_params *params, tk_adam_desc desc) {
    tk_context *tk = tki_params_context(params);
    if (tk) tki_check_adam(tk, desc);
    tk_optimizer *optimizer = (tk_optimizer *)tki_object_new(tk, sizeof *optimizer, tki_adam_destroy, "the optimizer");
    if (!optimizer) return NULL;
    optimizer->params = params;
    optimizer->desc = desc;
    params->users++;
    tki_params_need_gradients(params);
    int64_t total = 0, trained = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++)
        if (tki_is_trained(p)) total += tki_flat_size(p->count), trained++;
    if (!trained && params->count) tki_fail(&tk->env, "tk_adam: every parameter is frozen");
    optimizer->moments = tki_take_zeros(params->master_pool, total, 2 * sizeof(float), TK_MEMORY_OPTIMIZER);
    optimizer->entries = (tki_adam_entry *)tki_alloc(&tk->env, params->count, sizeof(tki_adam_entry), "the optimizer");
    if (!tk_ok(tk)) {
        tk_optimizer_free(optimizer);
        return NULL;
    }
    float *next = (float *)optimizer->moments->data;
    for (int64_t i = 0; i < params->count; i++) {
        const tki_param *p = &params->list[i];
        if (!tki_is_trained(p)) continue;
        const tki_adam_entry entry = {1, p->info.role == TK_ROLE_WEIGHT ? desc.weight_decay : 0, next, next + total};
        optimizer->entries[i] = entry;
        next += tki_flat_size(p->count);
    }
    return optimizer;
}

void tk_optimizer_free(tk_optimizer *optimizer) { tki_object_free((tki_object *)optimizer); }

void tk_set_lr_scale(tk_optimizer *optimizer, const char *pattern, double scale) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_lr_scale", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "a factor on the learning rate", scale)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].lr_scale = scale;
}

void tk_set_weight_decay(tk_optimizer *optimizer, const char *pattern, double decay) {
    if (!optimizer || !tki_params_match(optimizer->params, "tk_set_weight_decay", pattern)) return;
    if (!tki_check_rate(optimizer->object.tk, "the weight decay", decay)) return;
    for (int64_t i = 0; i < optimizer->params->count; i++)
        if (tki_matches(pattern, optimizer->params->list[i].info.name)) optimizer->entries[i].weight_decay = decay;
}

static void tki_adam_update(tk_optimizer *optimizer, double lr, double gradient_scale) {
    const tk_adam_desc desc = optimizer->desc;
    const double count = (double)++optimizer->updates, m_correction = 1 / (1 - pow(desc.beta1, count));
    tki_adam_args args = TKI_ZERO;
    if (gradient_scale < FLT_MIN) tki_scale_gradients(optimizer->params, gradient_scale);
    args.gradient_scale = gradient_scale < FLT_MIN ? 1 : (float)gradient_scale;
    args.one_minus_beta1 = (float)(1 - desc.beta1);
    args.one_minus_beta2 = (float)(1 - desc.beta2);
    args.v_correction = (float)(1 / sqrt(1 - pow(desc.beta2, count)));
    args.epsilon = (float)desc.epsilon;
    tki_weights_will_change(optimizer->params, NULL);
    tki_annotate(optimizer->object.tk->device, "adam");
    tki_adam_args list[TKI_MOST_LISTED];
    for (int64_t i = 0; i < optimizer->params->count;) {
        int listed = 0;
        for (; i < optimizer->params->count && listed < TKI_MOST_LISTED; i++) {
            const tki_param *p = &optimizer->params->list[i];
            const tki_adam_entry *entry = &optimizer->entries[i];
            if (!tki_is_trained(p) || !p->count) continue;
            args.count = p->count;
            args.weights = p->weights, args.gradients = p->gradients, args.m = entry->m, args.v = entry->v;
            args.l2 = (float)(desc.l2 ? entry->weight_decay : 0);
            args.shrink = (float)(desc.l2 ? 1 : 1 - lr * entry->lr_scale * entry->weight_decay);
            args.rate = (float)(lr * entry->lr_scale * m_correction);
            if (listed) list[listed - 1].next = &list[listed];
            list[listed++] = args;
        }
        if (listed) tki_run_adam(optimizer->object.tk->device, list);
    }
    tki_annotate(optimizer->object.tk->device, NULL);
}

tk_step_result tk_step(tk_optimizer *optimizer, tk_step_desc desc) {
    tk_step_result result = {{0, 0, false}, 1, true};
    if (!optimizer || !tki_check_rate(optimizer->object.tk, "the learning rate", desc.lr)) return result;
    tk_context *tk = optimizer->object.tk;
    tk_params *params = optimizer->params;
    double largest = 0;
    result.gradients = tki_measure_gradients(params, desc.norm_p, &largest);
    result.loss_scale = params->scaler.scale;
    const double gradient_scale = tki_clip_factor(tk, desc.clip, result.gradients.norm) / result.loss_scale;
    const bool saturated = !tki_fp8_update(params);
    if (!tk_ok(tk)) return result;
    /* An infinite square would stay in the second moment for good. */
    if (saturated || largest * gradient_scale > 1e19)
        result.gradients.overflow = true, result.gradients.norm = tki_nan();
    const bool empty = params->fed && !params->reached;
    result.skipped = empty || result.gradients.overflow;
    if (result.skipped) tk_zero_gradients(params);
    if (!result.skipped) tki_adam_update(optimizer, desc.lr, gradient_scale);
    if (!empty) tki_update_scaler(tk, &params->scaler, result.gradients.overflow);
    tki_forget_gradients(params);
    return result;
}

int64_t tk_updates(const tk_optimizer *optimizer) { return optimizer ? optimizer->updates : 0; }

/* ======== optim/schedule ========================================================================================== */

/* Learning-rate schedules. */

#include <math.h>

const char *tk_schedule_problem(tk_schedule s) {
    const double numbers[] = {s.peak, s.minimum, s.warmup, s.hold, s.power, s.timescale, s.cycles};
    for (int i = 0; i < TKI_COUNT(numbers); i++)
        if (!tki_is_at_least(numbers[i], 0)) return "a schedule's numbers must be finite and at least 0";
    if ((unsigned)s.style > TK_WSD_SQRT || (unsigned)s.formulas > TK_LR_DEEPSPEED) return "unknown style or formulas";
    if (s.minimum > s.peak) return "the minimum learning rate is above the peak";
    if (s.steps < (s.style == TK_CONSTANT || s.style == TK_INVERSE_SQRT ? 0 : 1))
        return "a decay needs at least 1 step";
    if (s.formulas == TK_LR_SAGEMAKER && (s.style > TK_PLATEAU || s.warmup > (double)s.steps))
        return "SageMaker's schedules are constant, linear, cosine, exponential or plateau, and end after their "
               "warm-up";
    if (s.formulas == TK_LR_TRANSFORMERS && (s.style == TK_EXPONENTIAL || s.style == TK_PLATEAU))
        return "transformers has no exponential or plateau schedule";
    if (s.formulas == TK_LR_DEEPSPEED && s.style > TK_LINEAR) return "DeepSpeed's schedules are constant or linear";
    return NULL;
}

static double tki_half_cosine(double x) { return (1 + cos(3.141592653589793 * x)) / 2; }
static double tki_between(tk_schedule s, double share) { return s.minimum + (s.peak - s.minimum) * share; }

/* How far t is on the way from `start` to the end, from 0 to 1. */
static double tki_progress(tk_schedule s, double start, double t) {
    return t < start ? 0 : t >= (double)s.steps ? 1 : (t - start) / ((double)s.steps - start);
}

/* The rate after the warm-up, before it is cut off at the minimum. */
static double tki_decayed(tk_schedule s, double t) {
    const double x = tki_progress(s, s.warmup, t), after_hold = tki_progress(s, s.warmup + s.hold, t);
    const double timescale = s.timescale > 0 ? s.timescale : s.warmup > 0 ? s.warmup : 10000;
    switch (s.style) {
    case TK_LINEAR: return s.peak * (1 - x);
    case TK_COSINE: return tki_between(s, tki_half_cosine(x));
    case TK_EXPONENTIAL: return s.peak * exp(-0.693 * x);
    case TK_PLATEAU: return s.peak * (1 - after_hold);
    case TK_POLYNOMIAL: return tki_between(s, pow(1 - x, s.power > 0 ? s.power : 1));
    case TK_INVERSE_SQRT: return s.peak * sqrt(timescale / (timescale + t - s.warmup));
    case TK_WSD_COSINE: return tki_between(s, tki_half_cosine(after_hold));
    case TK_WSD_LINEAR: return tki_between(s, 1 - after_hold);
    case TK_WSD_SQRT: return tki_between(s, 1 - sqrt(after_hold));
    default: return s.peak;
    }
}

static double tki_sagemaker_lr(tk_schedule s, double t) {
    const double end = fmax(1, (double)s.steps), frozen = fmin(t, end - s.warmup), x = (frozen - s.warmup) / end;
    if (s.warmup > 0 && t <= s.warmup) return s.peak * frozen / s.warmup;
    if (s.style == TK_LINEAR) return fmax(s.minimum, s.peak * (1 - x));
    if (s.style == TK_COSINE) return fmax(s.minimum, s.peak * tki_half_cosine(x));
    if (s.style == TK_EXPONENTIAL) return fmax(s.minimum, s.peak * exp(-0.693 * x));
    return fmax(s.minimum, tki_decayed(s, t));
}

static double tki_transformers_lr(tk_schedule s, double t) {
    if (t < s.warmup) return s.peak * t / s.warmup;
    if (s.style != TK_COSINE) return tki_decayed(s, t);
    return s.peak *
           tki_half_cosine((s.cycles > 0 ? 2 * s.cycles : 1) * (t - s.warmup) / fmax(1, (double)s.steps - s.warmup));
}

static double tki_deepspeed_lr(tk_schedule s, double t) {
    const double warmup = fmax(2, floor(s.warmup)), k = t - 1, end = (double)s.steps;
    if (k < 0) return s.minimum;
    if (k < warmup) return tki_between(s, s.linear_warmup ? k / warmup : log(k + 1) / log(warmup));
    return s.style == TK_CONSTANT ? s.peak : tki_between(s, fmax(0, (end - k) / fmax(1, end - warmup)));
}

double tk_lr(tk_schedule s, int64_t updates) {
    const double t = (double)updates;
    if (tk_schedule_problem(s) || updates < 0) return tki_nan();
    if (s.style >= TK_WSD_COSINE && t < s.warmup) return tki_between(s, t / s.warmup);
    if (s.formulas == TK_LR_SAGEMAKER) return tki_sagemaker_lr(s, t);
    if (s.formulas == TK_LR_TRANSFORMERS) return tki_transformers_lr(s, t);
    if (s.formulas == TK_LR_DEEPSPEED) return tki_deepspeed_lr(s, t);
    if (t >= s.warmup) return fmax(s.minimum, tki_decayed(s, t));
    return s.peak * (s.formulas == TK_LR_NEMO ? (t + 1) / (s.warmup + 1) : fmin(1, fmax(1, t) / s.warmup));
}

/* ======== model/model ============================================================================================= */

/* Models: a forward function, and the parameters that it names. */

struct tk_model {
    tki_object object;
    tk_model_desc desc;
    void *own_args;
    tk_params *params;
    tki_frame frame;
    bool discovering;
    tki_names activations;             /* the names of its ops and blocks */
    struct tki_watcher *watcher;       /* an object of its own, made by the first watch */
    int64_t iteration;                 /* batches trained on */
    int64_t checkpointed;              /* the step that it was last saved as or resumed from; at first the highest */
    int64_t most_tokens[2];            /* in one forward pass so far, without a tape and with one */
    tki_span *totals;                  /* of the loss, and then of the auxiliary ones */
    double terms[TKI_MOST_LOSS_TERMS]; /* their means in the latest batch that was trained on */
    int32_t *staging;                  /* one micro-batch's ids */
    int64_t staging_capacity;
    double *rounds; /* the numbers of the rounds of micro-batches that have a target on some rank */
    int64_t round_capacity;
    tki_stages stages;
    double *costs; /* FLOPs in front of each outermost block, while it is being discovered */
    int64_t cost_capacity;
    struct tki_action *actions; /* this stage's, for a step of so many rounds */
    int64_t action_count, planned_rounds;
    struct tki_flight *flights;
    int64_t flight_capacity;
};

static inline tk_context *tki_model_context(const tk_model *model) { return model ? model->object.tk : NULL; }

/* tk_forward, but only the last stage of a pipeline gets a result that has data. */
TKI_API tk_tensor tki_forward(tk_model *model, tk_inputs inputs);
/* Fills in the fields that were left zero. */
TKI_API void tki_model_defaults(tk_model_desc *desc);
/* The running model, or NULL and an error that names `op`. */
TKI_API tk_model *tki_running_model(tk_context *tk, const char *op);

/* How the layer that first names a parameter wants it kept. All zero is whole on every rank. */
typedef struct tki_keeping {
    bool vocabulary;       /* its rows are padded, and the tensor group divides them */
    bool cut;              /* the tensor group divides */
    int axis;              /* this axis, */
    const int64_t *pieces; /* or each of these three pieces of it */
    bool experts;          /* the expert group divides the first axis */
    bool in_product;       /* it is the weight of a linear layer or of experts */
} tki_keeping;

/* The parameter "owner.leaf", where `owner` is a full name. */
TKI_API tk_tensor tki_param_of(tk_context *tk, const char *owner, const char *leaf, tk_param_desc desc,
                               tki_keeping keeping);

#include <float.h>
#include <stdio.h>

static void tki_model_destroy(tki_object *object) {
    tk_model *model = (tk_model *)object;
    tki_pool_give(object->tk->pool, model->totals);
    tki_names_close(&object->tk->env, &model->activations);
    tki_names_close(&object->tk->env, &model->frame.terms);
    tki_free(&object->tk->env, model->staging);
    void *const arrays[] = {model->rounds, model->own_args, model->stages.firsts, model->stages.memos,
                            model->costs,  model->actions,  model->flights};
    for (int i = 0; i < TKI_COUNT(arrays); i++) tki_free(&object->tk->env, arrays[i]);
}

static void tki_model_body(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tk_model *model = (const tk_model *)args;
    const tk_inputs inputs = {in[0], in[1]};
    out[0] = model->desc.forward(tk, inputs, model->desc.args);
    if (out[0].id) out[0] = tki_handle(tk, tki_whole(tk, "the model", tki_use(tk, "the model", out[0])));
}

/* The regions that smaller passes left in the pool would be too small for this one, and stay unused beside its own. */
static void tki_make_room(tk_context *tk, tk_model *model, tk_tensor ids) {
    const tki_value *value = ids.id ? tki_use(tk, "tk_forward", ids) : NULL;
    const int64_t tokens = value ? tki_elements(value->shape) : 0;
    int64_t *most = &model->most_tokens[tk->graph->scope.tape != NULL];
    if (*most && tokens > tki_max(*most, model->most_tokens[1])) tki_pool_trim(tk->pool);
    *most = tki_max(*most, tokens);
}

tk_tensor tki_forward(tk_model *model, tk_inputs inputs) {
    tk_context *tk = tki_model_context(model);
    tk_tensor output = TKI_ZERO;
    if (!tki_outside_blocks(tk, "tk_forward")) return output;
    if (!model->discovering) tki_make_room(tk, model, inputs.tokens);
    if (tk->graph->scope.tape) {
        tki_params_need_gradients(model->params);
        model->params->reached = true;
    }
    const tk_tensor in[2] = {inputs.tokens, inputs.targets};
    const tk_block_desc body = {tki_model_body, in, 2, &output, 1, model, 0};
    tki_run_frame(tk, &model->frame, body, inputs.targets);
    return output;
}

static tk_tensor tki_from_last_stage(tk_context *tk, int64_t mark, tk_tensor output) {
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    tki_value *own = tki_use(tk, "the model", output), *all = own ? tki_value_new(tk, own->type, own->shape) : NULL;
    if (!all) return tki_conclude(tk, mark, NULL, NULL);
    if (place.rank == place.size - 1) tki_copy(tk, all, own, false);
    const tk_exchange exchange = {TK_BROADCAST, all->data,     all->data, tki_elements(all->shape),
                                  all->type,    place.size - 1};
    tki_exchange_now(tki_comm_of(tk, TK_GROUP_PIPELINE), exchange);
    all->terminal = own->terminal;
    return tki_conclude(tk, mark, NULL, all);
}

tk_tensor tk_forward(tk_model *model, tk_inputs inputs) {
    tk_context *tk = tki_model_context(model);
    if (!model || !model->frame.stages) return tki_forward(model, inputs);
    if (tk->graph->scope.tape)
        tki_fail(&tk->env, "tk_forward: a pipeline is trained by tk_forward_backward, and not on a tape of yours");
    const int64_t mark = tki_mark(tk);
    return tki_from_last_stage(tk, mark, tki_forward(model, inputs));
}

static void tki_note_cost(tki_frame *frame) {
    tk_model *model = frame->model;
    tk_context *tk = model->object.tk;
    model->costs = (double *)tki_grow(&tk->env, model->costs, &model->cost_capacity, frame->scene / 2 + 1,
                                      sizeof(double), "the model");
    if (tk_ok(tk)) model->costs[frame->scene / 2] = tk->device->flops;
}

static void tki_note_activation(tki_frame *frame, tki_event event, const char *name, tki_value *value) {
    (void)event, (void)value;
    tki_names_add(&frame->model->object.tk->env, &frame->model->activations, name);
}

/* Runs one sample of the full length with the context's device swapped for the shape-only one. Once that has told the
 * blocks and their costs, a second run finds the stages of a pipeline that use each parameter. */
static void tki_discover(tk_context *tk, tk_model *model) {
    tki_device device = TKI_ZERO;
    device.backend = tk_shapes_only(), device.env = &tk->env;
    tki_pool pool = TKI_ZERO;
    pool.device = &device;
    tk_tape *const tape = tk->graph->scope.tape;
    tk->device = &device, tk->pool = &pool, tk->graph->scope.tape = NULL;
    model->discovering = true, model->frame.observe = tki_note_activation;
    const int64_t mark = tki_mark(tk);
    const tk_tensor ids = tki_handle(tk, tki_value_new(tk, TK_I32, tki_shape_2d(1, model->desc.context)));
    const tk_inputs inputs = {ids, ids};
    model->frame.enter = tk->mesh.layout.pipeline > 1 ? tki_note_cost : NULL;
    tki_forward(model, inputs);
    if (model->frame.enter) tki_note_cost(&model->frame), model->frame.enter = NULL;
    if (tk->mesh.layout.pipeline > 1 && tk_ok(tk)) {
        tki_divide_stages(tk, &model->stages, model->costs, model->frame.scene / 2);
        model->frame.stages = tk_ok(tk) ? &model->stages : NULL, model->stages.computed = TKI_NO_CHUNK;
        tki_forward(model, inputs);
        model->stages.computed = TKI_EVERY_CHUNK;
    }
    tki_unwind(tk, mark);
    model->discovering = false, model->frame.observe = NULL;
    tk->device = &tk->own_device, tk->pool = &tk->own_pool, tk->graph->scope.tape = tape;
    tki_pool_close(&pool);
}

void tki_model_defaults(tk_model_desc *desc) {
    if (tki_is_within(desc->init_deviation, 0, 0)) desc->init_deviation = 0.02;
    if (tki_is_within(desc->norm_epsilon, 0, 0)) desc->norm_epsilon = 1e-5;
    if (desc->vocab_multiple == 0) desc->vocab_multiple = 128;
}

static bool tki_check_model(tk_context *tk, const tk_model_desc *desc) {
    if (!desc->forward || (desc->args_size && !desc->args))
        tki_fail(&tk->env, "the model lacks its function or its args");
    if (desc->vocab < 1 || desc->vocab > INT32_MAX || desc->context < 1 || desc->context > INT32_MAX)
        tki_fail(&tk->env, "a model's vocabulary and context are 1 to 2^31 - 1, not %lld and %lld",
                 (long long)desc->vocab, (long long)desc->context);
    if (desc->vocab_multiple < 1 || desc->vocab_multiple > INT32_MAX)
        tki_fail(&tk->env, "a vocabulary cannot be padded to a multiple of %lld", (long long)desc->vocab_multiple);
    if (!tki_is_positive(desc->init_deviation) || !tki_is_positive(desc->norm_epsilon))
        tki_fail(&tk->env, "a model's initial deviation and norm epsilon must be positive, not %g and %g",
                 desc->init_deviation, desc->norm_epsilon);
    return tk_ok(tk);
}

static void tki_model_discard(tk_model *model, tk_params *params) {
    if (model) tki_object_free((tki_object *)model->watcher);
    if (params) tki_object_free((tki_object *)params->fp8);
    tki_object_free((tki_object *)model);
    tki_object_free((tki_object *)params);
}

tk_model *tk_model_new(tk_context *tk, tk_model_desc desc) {
    tki_model_defaults(&desc);
    if (!tki_outside_blocks(tk, "tk_model_new") || !tki_check_model(tk, &desc)) return NULL;
    tk_params *params = tki_params_new(tk);
    tk_model *model = (tk_model *)tki_object_new(tk, sizeof *model, tki_model_destroy, "the model");
    if (model) {
        model->desc = desc;
        model->params = params, model->checkpointed = INT64_MAX;
        model->frame.model = model;
        params->users++;
        if (tk->precision == TK_F16) params->scaler = tk_dynamic_scaler();
        if (desc.args_size) model->own_args = tki_alloc_raw(&tk->env, (int64_t)desc.args_size, "the model");
        if (model->own_args) model->desc.args = memcpy(model->own_args, desc.args, desc.args_size);
        model->totals = tki_take_zeros(tk->pool, 1 + TKI_MOST_LOSS_TERMS, sizeof(tki_totals), TK_MEMORY_OPTIMIZER);
        if (model->totals) model->frame.term_totals = (tki_totals *)model->totals->data + 1;
        tki_discover(tk, model);
        if (!params->count) tki_fail(&tk->env, "the model has no parameters");
        if (tk_ok(tk)) tki_params_initialize(params);
    }
    if (tk_ok(tk)) return model;
    tki_model_discard(model, params);
    return NULL;
}

void tk_model_free(tk_model *model) {
    if (!model) return;
    tk_context *tk = model->object.tk;
    if (model->params->users > 1 || tk->graph->live_tapes || tk->graph->scope.depth) {
        tki_fail(&tk->env, "tk_model_free: the model is running, or an optimizer or a tape may still use it");
    } else {
        tki_model_discard(model, model->params);
    }
}

tk_params *tk_params_of(tk_model *model) { return model ? model->params : NULL; }

void tk_set_recompute(tk_model *model, tk_recompute recompute) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, "tk_set_recompute")) return;
    if (recompute.group < 0 || recompute.first < 0 || (recompute.first && !recompute.group))
        tki_fail(&tk->env, "cannot recompute the first %d blocks in groups of %d", recompute.first, recompute.group);
    if (tk_ok(tk)) model->frame.recompute = recompute;
}

tk_model *tki_running_model(tk_context *tk, const char *op) {
    const tki_graph *graph = tki_graph_of(tk);
    if (graph && !graph->scope.frame) tki_fail(&tk->env, "%s: parameters exist only in a model's forward function", op);
    return graph && graph->scope.frame ? graph->scope.frame->model : NULL;
}

tk_init tk_normal(double mean, double deviation) {
    const tk_init init = {true, mean, deviation, false, false};
    return init;
}

static tki_param *tki_declare(tk_model *model, const char *name, tk_param_desc desc, tki_keeping keeping) {
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (!model->discovering)
        tki_fail(env, "%s is a new parameter: a model has to name the same ones in every run", name);
    if (!desc.init.given)
        desc.init = tk_normal(desc.role == TK_ROLE_GAIN, desc.role == TK_ROLE_WEIGHT ? model->desc.init_deviation : 0);
    if (!tki_is_within(desc.init.mean, -FLT_MAX, FLT_MAX) || !tki_is_within(desc.init.deviation, 0, FLT_MAX))
        tki_fail(env, "%s cannot start with mean %g and deviation %g", name, desc.init.mean, desc.init.deviation);
    tki_param *param = tki_params_add(model->params, name, desc.shape, desc.role);
    if (!param) return NULL;
    param->mean = (float)desc.init.mean;
    const int64_t fans =
        desc.shape.size[desc.shape.rank - 1] + (desc.shape.rank > 1 ? desc.shape.size[desc.shape.rank - 2] : 0);
    param->deviation = (float)(desc.init.deviation * (desc.init.xavier ? sqrt(2 / (double)fans) : 1));
    param->uniform = desc.init.uniform;
    param->scene = model->frame.scene;
    const tk_place experts = tk_place_in(tk, TK_GROUP_EXPERT);
    if (keeping.experts && desc.shape.size[0] % experts.size)
        tki_fail(env, "%s: the expert degree, %d, does not divide %lld experts", name, experts.size,
                 (long long)desc.shape.size[0]);
    if (keeping.experts && experts.size > 1 && tk_ok(tk)) {
        param->expert = true, desc.shape.size[0] /= experts.size;
        param->held.count = tki_elements(desc.shape), param->held.first = experts.rank * param->held.count;
    }
    if (keeping.cut) param->cut = tki_cut_evenly(tk, name, desc.shape, keeping.axis, keeping.pieces);
    if (keeping.vocabulary) param->cut = tki_cut_padded(tk, desc.shape, 0, model->desc.vocab_multiple);
    tk_shape stored = tki_part_shape(&param->cut, desc.shape);
    if (keeping.vocabulary) stored.size[0] = tki_round_up(stored.size[0], model->desc.vocab_multiple);
    param->stored = tki_elements(stored);
    return param;
}

static tk_tensor tki_param_named(tk_context *tk, const char *name, tk_param_desc desc, tki_keeping keeping) {
    const int64_t mark = tki_mark(tk);
    tk_model *model = tki_running_model(tk, name);
    if (!model || !tki_check_shape(tk, name, desc.shape)) return tki_conclude(tk, mark, NULL, NULL);
    tki_param *param = tki_params_find(model->params, name);
    if (!param) param = tki_declare(model, name, desc, keeping);
    if (param && !tki_same_shape(param->info.shape, desc.shape))
        tki_fail(&tk->env, "%s is used as %s, but its shape is %s", name, tki_describe(desc.shape).text,
                 tki_describe(param->info.shape).text);
    if (param && param->expert && !keeping.experts)
        tki_fail(&tk->env, "%s is divided among the expert group, so only its mixture can use it", name);
    if (param && model->discovering) param->tied |= param->scene != model->frame.scene;
    if (param && model->discovering) param->in_product |= keeping.in_product && tk->graph->scope.depth > 1;
    if (param && model->discovering && tk->graph->chunk)
        param->stages |= (uint64_t)1 << (tk->graph->chunk - 1) % tk->mesh.layout.pipeline;
    return tki_conclude(tk, mark, NULL, param ? tki_lend(param) : NULL);
}

tk_tensor tk_param(tk_context *tk, const char *name, tk_param_desc desc) {
    const tki_keeping whole = TKI_ZERO;
    return tki_param_named(tk, tki_full_name(tk, name), desc, whole);
}

tk_tensor tki_param_of(tk_context *tk, const char *owner, const char *leaf, tk_param_desc desc, tki_keeping keeping) {
    char name[TKI_MAX_NAME + 16];
    snprintf(name, sizeof name, "%s.%s", owner, leaf);
    return tki_param_named(tk, name, desc, keeping);
}

/* ======== model/layers ============================================================================================ */

/* Layers: ops that own their parameters. */

/* The size of x's last axis, or 0 and an error that names the layer. */
static int64_t tki_width_of(tk_context *tk, const char *name, tk_tensor x) {
    const tki_value *value = tki_use_real(tk, name, x);
    return value ? tki_whole_shape(value).size[tki_whole_shape(value).rank - 1] : 0;
}

static const tki_keeping tki_kept_whole = {false, false, 0, NULL, false, false},
                         tki_kept_as_vocabulary = {true, false, 0, NULL, false, false};

static const tk_init tki_standard_init = {false, 0, 0, false, false};

static tk_tensor tki_weight(tk_context *tk, const char *owner, tk_shape shape, tk_init init, tki_keeping keeping) {
    const tk_param_desc desc = {shape, TK_ROLE_WEIGHT, init};
    return tki_param_of(tk, owner, "weight", desc, keeping);
}

static tk_tensor tki_vector(tk_context *tk, const char *owner, int64_t count, tk_role role, tki_keeping keeping) {
    const tk_param_desc desc = {{1, {count}}, role, tki_standard_init};
    return tki_param_of(tk, owner, role == TK_ROLE_BIAS ? "bias" : "weight", desc, keeping);
}

static tki_norm_desc tki_norm_params(tk_context *tk, const char *full_name, int64_t width, bool centered) {
    const tk_model *model = tki_running_model(tk, full_name);
    tki_norm_desc desc = {full_name,
                          tki_vector(tk, full_name, width, TK_ROLE_GAIN, tki_kept_whole),
                          {0},
                          centered,
                          model ? model->desc.norm_epsilon : 0};
    if (centered) desc.bias = tki_vector(tk, full_name, width, TK_ROLE_BIAS, tki_kept_whole);
    return desc;
}

/* `pieces` are those of the output, if each is to be divided. */
static tk_tensor tki_linear_layer(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc,
                                  const int64_t *pieces) {
    name = tki_full_name(tk, name);
    if (tk && !desc.norm != !desc.normed)
        tki_fail(&tk->env, "%s: a fused norm needs both its name and a place for its result", name);
    if (tk && (unsigned)desc.split > TK_ROWS) tki_fail(&tk->env, "%s: no split is numbered %d", name, desc.split);
    const int64_t halves[3] = {desc.width, desc.width, 0};
    const int64_t rows = desc.gated && desc.width > 0 ? tki_size_mul(2, desc.width) : desc.width;
    if (desc.gated && desc.split == TK_COLUMNS) pieces = halves;
    const tki_keeping keeping = {false, desc.split != TK_WHOLE, desc.split == TK_ROWS, pieces, false, true};
    const tk_tensor weight = tki_weight(tk, name, tki_shape_2d(rows, tki_width_of(tk, name, x)), desc.init, keeping);
    tki_ending ending = {{0}, desc.residual, desc.activation, desc.dropout};
    const bool by_columns =
        desc.split == TK_COLUMNS && tki_is_cut_along(tki_use(tk, name, weight), 0); /* unless it is tied */
    if (!desc.no_bias) ending.bias = tki_vector(tk, name, rows, TK_ROLE_BIAS, by_columns ? keeping : tki_kept_whole);
    if (!desc.normed) return tki_linear(tk, name, x, weight, ending, desc.gated, NULL, NULL);
    const tki_norm_desc norm = tki_norm_params(tk, tki_full_name(tk, desc.norm), desc.width, !desc.rms);
    desc.normed->id = 0;
    return tki_linear(tk, name, x, weight, ending, desc.gated, &norm, desc.normed);
}

tk_tensor tk_linear(tk_context *tk, const char *name, tk_tensor x, tk_linear_desc desc) {
    return tki_linear_layer(tk, name, x, desc, NULL);
}

tk_tensor tk_experts(tk_context *tk, const char *name, tk_tensor x, tk_experts_desc desc) {
    name = tki_full_name(tk, name);
    const int64_t experts = desc.mixture.experts, in = tki_width_of(tk, name, x),
                  halves[3] = {desc.hidden, desc.hidden, 0};
    const int64_t rows = desc.gated && desc.hidden > 0 ? tki_size_mul(2, desc.hidden) : desc.hidden;
    const tk_param_desc router = {tki_shape_2d(experts, in), TK_ROLE_WEIGHT, desc.init};
    const tk_param_desc up = {{3, {experts, rows, in}}, TK_ROLE_WEIGHT, desc.init};
    const tk_param_desc down = {{3, {experts, desc.width, desc.hidden}}, TK_ROLE_WEIGHT, desc.output_init};
    const tki_keeping by_rows = {false, true, 1, desc.gated ? halves : NULL, true, true},
                      by_columns = {false, true, 2, NULL, true, true};
    tki_mixture_desc mixture = {
        desc.mixture, {0}, {0}, {0}, desc.gated, desc.activation, {{0}, desc.residual, TK_IDENTITY, desc.dropout}};
    mixture.router = tki_param_of(tk, name, "router.weight", router, tki_kept_whole);
    mixture.up = tki_param_of(tk, name, "up.weight", up, by_rows);
    mixture.down = tki_param_of(tk, name, "down.weight", down, by_columns);
    return tki_mixture(tk, name, x, mixture);
}

static tk_tensor tki_norm_layer(tk_context *tk, const char *name, tk_tensor x, bool centered) {
    name = tki_full_name(tk, name);
    return tki_norm(tk, x, tki_norm_params(tk, name, tki_width_of(tk, name, x), centered));
}

tk_tensor tk_layernorm(tk_context *tk, const char *name, tk_tensor x) { return tki_norm_layer(tk, name, x, true); }
tk_tensor tk_rmsnorm(tk_context *tk, const char *name, tk_tensor x) { return tki_norm_layer(tk, name, x, false); }

tk_tensor tk_embedding(tk_context *tk, const char *name, tk_tensor ids, tk_embedding_desc desc) {
    name = tki_full_name(tk, name);
    const tk_model *model = tki_running_model(tk, name);
    const int64_t vocab = model ? model->desc.vocab : 0, count = desc.count ? desc.count : vocab;
    const tki_ending nothing = TKI_ZERO;
    const tki_keeping keeping = count == vocab ? tki_kept_as_vocabulary : tki_kept_whole;
    return tki_embed(tk, name, ids, tki_weight(tk, name, tki_shape_2d(count, desc.width), desc.init, keeping), nothing);
}

tk_tensor tk_add_positions(tk_context *tk, const char *name, tk_tensor x) {
    name = tki_full_name(tk, name);
    const tk_model *model = tki_running_model(tk, name);
    const tk_shape shape = tki_shape_2d(model ? model->desc.context : 0, tki_width_of(tk, name, x));
    const tk_tensor no_ids = TKI_ZERO;
    const tki_ending ending = {{0}, x, TK_IDENTITY, 0};
    return tki_embed(tk, name, no_ids, tki_weight(tk, name, shape, tki_standard_init, tki_kept_whole), ending);
}

tk_qkv tk_qkv_project(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer) {
    tk_qkv qkv = TKI_ZERO;
    const char *full = tki_full_name(tk, name);
    if (tk && (!layer || layer->heads < 1 || layer->head_size < 1 || layer->kv_heads < 0))
        tki_fail(&tk->env, "%s: the layer has to give its heads and their size", full);
    if (!tk_ok(tk) || !layer) return qkv;
    const int64_t kv_heads = layer->kv_heads ? layer->kv_heads : layer->heads,
                  heads[3] = {layer->heads, kv_heads, kv_heads};
    const int ranks = tk_place_in(tk, TK_GROUP_TENSOR).size;
    if (layer->heads % ranks || kv_heads % ranks)
        tki_fail(&tk->env, "%s: the tensor degree, %d, does not divide %lld heads with %lld for keys and values", full,
                 ranks, (long long)layer->heads, (long long)kv_heads);
    tk_linear_desc desc = TKI_ZERO;
    int64_t widths[3];
    for (int i = 0; i < 3; i++)
        desc.width = tki_size_add(desc.width, widths[i] = tki_size_mul(heads[i], layer->head_size));
    desc.no_bias = layer->no_bias, desc.split = TK_COLUMNS, desc.init = layer->init;
    tk_tensor parts[3];
    tki_split_heads(tk, full, tki_linear_layer(tk, name, x, desc, widths), heads, layer->head_size, parts);
    qkv.q = parts[0], qkv.k = parts[1], qkv.v = parts[2];
    return qkv;
}

tk_tensor tk_rope(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_layer missing = TKI_ZERO;
    if (!layer) layer = &missing;
    return tki_rope(tk, x, layer->head_size, layer->rope);
}

tk_tensor tk_attention(tk_context *tk, const char *name, tk_qkv qkv, const tk_layer *layer) {
    const tk_layer missing = TKI_ZERO;
    if (!layer) layer = &missing;
    const tk_tensor operands[3] = {qkv.q, qkv.k, qkv.v};
    const tki_attention_desc desc = {layer->head_size, !layer->bidirectional, layer->window, layer->attention_dropout};
    return tki_attention(tk, tki_full_name(tk, name), operands, desc);
}

/* Of one sample. */
static tk_tensor tki_last_position(tk_context *tk, const char *name, tk_tensor input) {
    tki_value *x = tki_as_rows(tk, name, tki_whole(tk, name, tki_use_real(tk, name, input)));
    if (!x || x->shape.rank != 3 || x->shape.size[0] != 1) return input;
    const tk_shape shape = {3, {1, 1, tki_columns(x)}};
    return tki_handle(tk, tki_value_part(tk, x, shape, (x->shape.size[1] - 1) * tki_matrix(x).stride, 0));
}

tk_tensor tk_head(tk_context *tk, const char *name, tk_tensor x, tk_tensor targets, tk_head_desc desc) {
    name = tki_full_name(tk, name);
    const tk_model *model = tki_running_model(tk, name);
    const char *owner = desc.tied_to ? tki_full_name(tk, desc.tied_to) : name;
    const int64_t known = model ? model->params->count : 0;
    const tk_shape shape = tki_shape_2d(model ? model->desc.vocab : 0, tki_width_of(tk, name, x));
    const tk_tensor table = tki_weight(tk, owner, shape, desc.init, tki_kept_as_vocabulary);
    if (model && desc.tied_to && model->params->count > known)
        tki_fail(&tk->env, "%s is tied to %s, but no earlier layer has that name", name, owner);
    if (model && model->frame.cache && !targets.id) x = tki_last_position(tk, name, x);
    const tki_ending nothing = TKI_ZERO;
    return targets.id ? tki_head_loss(tk, name, x, table, targets, TKI_LOGITS_CHUNK)
                      : tki_linear(tk, name, x, table, nothing, false, NULL, NULL);
}

/* ======== model/gpt =============================================================================================== */

/* GPT models. They are built on public calls alone. */

/* Fills in the fields that were left zero. */
TKI_API void tki_gpt_defaults(tk_gpt_desc *gpt);
/* What tk_gpt made the model from, with the defaults filled in; NULL for any other model. */
TKI_API const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model);

#include <math.h>
#include <stdio.h>

enum { TKI_MAX_LAYERS = 1 << 14, TKI_MAX_WIDTH = TKI_MAX_NORM_WIDTH };

tk_gpt_desc tk_gpt_preset(tk_family family, int64_t layers, int64_t width, int64_t heads, int64_t vocab) {
    tk_gpt_desc gpt = TKI_ZERO;
    gpt.family = family;
    gpt.layers = layers, gpt.width = width, gpt.heads = heads, gpt.vocab = vocab;
    gpt.init_deviation = 0.02;
    gpt.norm_epsilon = 1e-5;
    gpt.output_init = TK_INIT_SCALED;
    gpt.begin_token = gpt.pad_token = -1;
    if (family == TK_GPT2) {
        gpt.context = 1024, gpt.activation = TK_GELU_TANH, gpt.tied = true;
        gpt.embedding_dropout = gpt.attention_dropout = gpt.residual_dropout = 0.1;
        return gpt;
    }
    gpt.positions = TK_POSITIONS_ROTARY, gpt.rope.share = 1, gpt.rope.base = 1e4;
    if (family == TK_GPT_NEOX) {
        gpt.context = 2048, gpt.activation = TK_GELU, gpt.rope.share = 0.25, gpt.parallel_residual = true;
        gpt.init = TK_INIT_SMALL, gpt.output_init = TK_INIT_WANG;
        return gpt;
    }
    gpt.context = 4096, gpt.activation = TK_SILU;
    gpt.rms = gpt.gated = gpt.no_bias = gpt.no_mlp_bias = true;
    if (family == TK_LLAMA) return gpt;
    gpt.context = 32768, gpt.hidden = width > 0 ? tki_size_mul(width, 7) / 2 : 0, gpt.kv_heads = heads % 8 ? heads : 8;
    if (family == TK_LLAMA3) gpt.context = 8192, gpt.rope.base = 5e5;
    if (family == TK_MISTRAL) gpt.window = 4096;
    if (family == TK_MIXTRAL) gpt.rope.base = 1e6, gpt.mixture.experts = 8, gpt.mixture.active = 2;
    return gpt;
}

static tk_tensor tki_gpt_norm(tk_context *tk, const char *name, tk_tensor x, bool rms) {
    return rms ? tk_rmsnorm(tk, name, x) : tk_layernorm(tk, name, x);
}

static tk_tensor tki_gpt_mlp(tk_context *tk, tk_tensor x, tk_tensor residual, const tk_layer *layer) {
    const tk_experts_desc experts = {layer->mixture,    layer->width, layer->hidden,
                                     layer->activation, layer->gated, layer->residual_dropout,
                                     residual,          layer->init,  layer->output_init};
    if (layer->mixture.experts) return tk_experts(tk, "experts", x, experts);
    tk_linear_desc up = TKI_ZERO, down = TKI_ZERO;
    up.width = layer->hidden, up.activation = layer->activation, up.gated = layer->gated, up.init = layer->init;
    down.width = layer->width, down.dropout = layer->residual_dropout, down.residual = residual,
    down.init = layer->output_init;
    up.no_bias = down.no_bias = layer->no_mlp_bias;
    up.split = TK_COLUMNS, down.split = TK_ROWS;
    return tk_linear(tk, "down", tk_linear(tk, "up", x, up), down);
}

tk_tensor tk_gpt_block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    tk_qkv qkv = tk_qkv_project(tk, "qkv", tki_gpt_norm(tk, "norm1", x, layer && layer->rms), layer);
    if (!layer || !tk_ok(tk)) return qkv.q;
    if (layer->rotary) qkv.q = tk_rope(tk, qkv.q, layer), qkv.k = tk_rope(tk, qkv.k, layer);
    tk_tensor normed = TKI_ZERO;
    tk_linear_desc out = TKI_ZERO;
    out.width = layer->width, out.no_bias = layer->no_bias, out.init = layer->output_init, out.split = TK_ROWS;
    out.dropout = layer->residual_dropout, out.residual = x;
    if (!layer->parallel_residual) out.norm = "norm2", out.rms = layer->rms, out.normed = &normed;
    const tk_tensor attended = tk_linear(tk, "out", tk_attention(tk, "attn", qkv, layer), out);
    if (layer->parallel_residual) normed = tki_gpt_norm(tk, "norm2", x, layer->rms);
    return tki_gpt_mlp(tk, normed, attended, layer);
}

static tk_init tki_gpt_init(const tk_gpt_desc *gpt, tk_init_method method) {
    const double layers = (double)gpt->layers, width = (double)gpt->width, s = gpt->init_deviation;
    const double deviations[] = {
        s, s / sqrt(2 * layers), s / sqrt(layers), sqrt(2 / (5 * width)), 2 / (layers * sqrt(width)), 1, 1, 0};
    tk_init init = tk_normal(0, deviations[method]);
    init.xavier = method >= TK_INIT_XAVIER_NORMAL, init.uniform = method == TK_INIT_XAVIER_UNIFORM;
    return init;
}

typedef struct tki_gpt_layer {
    tk_layer layer;
    tk_layer_fn block;
} tki_gpt_layer;

static void tki_gpt_run_layer(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tki_gpt_layer *self = (const tki_gpt_layer *)args;
    out[0] = self->block(tk, in[0], &self->layer);
}

static tk_layer tki_gpt_layer_of(const tk_gpt_desc *gpt, int64_t index) {
    tk_layer layer = TKI_ZERO;
    layer.index = index, layer.count = gpt->layers;
    layer.width = gpt->width, layer.hidden = gpt->hidden;
    layer.heads = gpt->heads, layer.kv_heads = gpt->kv_heads, layer.head_size = gpt->head_size,
    layer.window = gpt->window;
    layer.activation = gpt->activation;
    layer.attention_dropout = gpt->attention_dropout, layer.residual_dropout = gpt->residual_dropout;
    layer.init = tki_gpt_init(gpt, gpt->init), layer.output_init = tki_gpt_init(gpt, gpt->output_init);
    layer.no_bias = gpt->no_bias, layer.no_mlp_bias = gpt->no_mlp_bias, layer.gated = gpt->gated, layer.rms = gpt->rms;
    layer.parallel_residual = gpt->parallel_residual, layer.mixture = gpt->mixture;
    layer.rotary = gpt->positions == TK_POSITIONS_ROTARY, layer.rope = gpt->rope;
    return layer;
}

/* Drops x, so that it is kept only if the backward pass needs it, and returns its successor. */
static tk_tensor tki_replace(tk_context *tk, tk_tensor x, tk_tensor next) {
    tk_drop(tk, x);
    return next;
}

static tk_tensor tki_gpt_forward(tk_context *tk, tk_inputs inputs, const void *args) {
    const tk_gpt_desc *gpt = (const tk_gpt_desc *)args;
    const tk_embedding_desc tokens = {gpt->width, 0, tki_gpt_init(gpt, gpt->init)};
    tk_tensor x = tk_embedding(tk, "tokens", inputs.tokens, tokens);
    if (gpt->positions == TK_POSITIONS_LEARNED) x = tki_replace(tk, x, tk_add_positions(tk, "positions", x));
    if (!tki_is_within(gpt->embedding_dropout, 0, 0))
        x = tki_replace(tk, x, tk_dropout(tk, "dropout", x, gpt->embedding_dropout));
    for (int64_t i = 0; i < gpt->layers; i++) {
        char name[32];
        snprintf(name, sizeof name, "block.%d", (int)i);
        const tki_gpt_layer layer = {tki_gpt_layer_of(gpt, i), gpt->block};
        tk_tensor next;
        const tk_block_desc block = {tki_gpt_run_layer, &x, 1, &next, 1, &layer, sizeof layer};
        tk_block(tk, name, block);
        x = tki_replace(tk, x, next);
    }
    const tk_head_desc head = {gpt->tied ? "tokens" : NULL, tokens.init};
    return tk_head(tk, "head", tki_gpt_norm(tk, "norm", x, gpt->rms), inputs.targets, head);
}

void tki_gpt_defaults(tk_gpt_desc *gpt) {
    if (!gpt->hidden)
        gpt->hidden = gpt->gated ? tki_round_up(tki_size_mul(gpt->width, 8) / 3, 64) : tki_size_mul(gpt->width, 4);
    if (!gpt->kv_heads) gpt->kv_heads = gpt->heads;
    if (!gpt->head_size && gpt->heads > 0) gpt->head_size = gpt->width / gpt->heads;
    if (!gpt->block) gpt->block = tk_gpt_block;
    if (tki_is_within(gpt->rope.share, 0, 0)) gpt->rope.share = 1;
    if (tki_is_within(gpt->rope.base, 0, 0)) gpt->rope.base = 1e4;
    tk_model_desc model = TKI_ZERO;
    model.init_deviation = gpt->init_deviation, model.norm_epsilon = gpt->norm_epsilon;
    tki_model_defaults(&model);
    gpt->init_deviation = model.init_deviation, gpt->norm_epsilon = model.norm_epsilon;
}

tk_model *tk_gpt(tk_context *tk, tk_gpt_desc gpt) {
    if (!tk_ok(tk)) return NULL;
    if ((unsigned)gpt.family > TK_MIXTRAL) tki_fail(&tk->env, "no model family is numbered %d", gpt.family);
    if ((unsigned)gpt.positions > TK_POSITIONS_NONE || (unsigned)gpt.init > TK_INIT_ZERO ||
        (unsigned)gpt.output_init > TK_INIT_ZERO)
        tki_fail(&tk->env, "no kind of positions is numbered %d, or no init method %d or %d", gpt.positions, gpt.init,
                 gpt.output_init);
    if (gpt.layers < 1 || gpt.layers > TKI_MAX_LAYERS)
        tki_fail(&tk->env, "a GPT has 1 to %d layers, not %lld", TKI_MAX_LAYERS, (long long)gpt.layers);
    if (gpt.width < 1 || gpt.width > TKI_MAX_WIDTH)
        tki_fail(&tk->env, "a GPT's width is 1 to %d, not %lld", TKI_MAX_WIDTH, (long long)gpt.width);
    if (gpt.heads < 1 || (!gpt.head_size && gpt.width % gpt.heads))
        tki_fail(&tk->env, "%lld heads do not divide a width of %lld", (long long)gpt.heads, (long long)gpt.width);
    if (gpt.kv_heads < 0 || (gpt.kv_heads && gpt.heads % gpt.kv_heads))
        tki_fail(&tk->env, "%lld heads of keys and values do not divide %lld heads", (long long)gpt.kv_heads,
                 (long long)gpt.heads);
    if (!tk_ok(tk)) return NULL;
    tki_agree(&tk->mesh, (uint64_t)gpt.heads, "the number of heads"); /* which no parameter's shape shows */
    tki_gpt_defaults(&gpt);
    const tk_model_desc desc = {
        tki_gpt_forward,   &gpt, sizeof gpt, gpt.vocab, gpt.context, gpt.init_deviation, gpt.norm_epsilon,
        gpt.vocab_multiple};
    return tk_model_new(tk, desc);
}

const tk_gpt_desc *tki_gpt_desc_of(const tk_model *model) {
    return model->desc.forward == tki_gpt_forward ? (const tk_gpt_desc *)model->desc.args : NULL;
}

/* ======== model/generate ========================================================================================== */

/* Sampling from a model. */

#include <math.h>

/* Zeroes all but the fewest of the largest weights whose number, or whose sum, reaches `wanted`. Positive floats are
 * in the order of their bits, so the bar is found a bit at a time. */
static double tki_keep_largest(float *weights, int64_t vocab, bool by_number, double wanted) {
    uint32_t bar = 0;
    for (uint32_t bit = 1U << 29; bit; bit >>= 1) {
        const float raised = tki_float_of(bar | bit);
        double above = 0;
        for (int64_t i = 0; i < vocab; i++) above += weights[i] < raised ? 0 : by_number ? 1 : weights[i];
        if (above >= wanted) bar |= bit;
    }
    double total = 0;
    for (int64_t i = 0; i < vocab; i++) total += weights[i] = weights[i] < tki_float_of(bar) ? 0 : weights[i];
    return total;
}

/* The token at `uniform` in the cumulative softmax of logits / temperature, or -1 if a logit is not finite. */
static int32_t tki_sample(float *logits, int64_t vocab, const tk_generate_desc *desc, double uniform) {
    int32_t best = 0;
    for (int32_t i = 0; i < vocab; i++) {
        if (!tki_is_finite(logits[i])) return -1;
        if (logits[i] > logits[best]) best = i;
    }
    if (desc->temperature == 0) return best;
    const double top = logits[best];
    double total = 0;
    for (int64_t i = 0; i < vocab; i++) total += logits[i] = (float)exp((logits[i] - top) / desc->temperature);
    if (desc->top_k && desc->top_k < vocab) total = tki_keep_largest(logits, vocab, true, (double)desc->top_k);
    if (desc->top_p > 0 && desc->top_p < 1) total = tki_keep_largest(logits, vocab, false, desc->top_p * total);
    double left = uniform * total;
    for (int32_t i = 0; i < vocab; i++)
        if ((left -= logits[i]) < 0) return i;
    return best;
}

static void tki_last_logits(tk_model *model, const int32_t *tokens, int64_t length, float *logits) {
    tk_context *tk = model->object.tk;
    const int64_t mark = tki_mark(tk), vocab = model->desc.vocab;
    const tk_tensor_desc ids = {tki_shape_2d(1, length), NULL, tokens, false, NULL};
    const tk_inputs inputs = {tk_tensor_new(tk, ids), {0}};
    const tk_tensor output = tk_forward(model, inputs);
    const tk_shape shape = tk_shape_of(tk, output), expected = {3, {1, shape.size[1] == 1 ? 1 : length, vocab}};
    if (!tki_same_shape(shape, expected))
        tki_fail(&tk->env, "tk_generate: the model returned %s, not logits %s", tki_describe(shape).text,
                 tki_describe(expected).text);
    tk_read(tk, output, (expected.size[1] - 1) * vocab, vocab, logits);
    tki_unwind(tk, mark);
}

/* Once the context is full, every position moves at each token, and the cache starts again. */
static void tki_logits_for(tk_model *model, const int32_t *tokens, int64_t at, float *logits) {
    tki_cache *cache = model->frame.cache;
    const int64_t length = tki_min(at, model->desc.context);
    if (cache && at > length) cache->past = 0;
    const int64_t fresh = length - (cache ? cache->past : 0);
    tki_last_logits(model, tokens + at - fresh, fresh, logits);
    if (cache) cache->past = length;
}

int64_t tk_generate(tk_model *model, tk_generate_desc desc) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, "tk_generate")) return 0;
    if (!desc.tokens || desc.prompt < 1 || desc.count < 0 || !tki_is_at_least(desc.temperature, 0))
        tki_fail(&tk->env,
                 "tk_generate needs a prompt of at least 1 token, and a count and a temperature of at least 0");
    if (desc.top_k < 0 || !tki_is_within(desc.top_p, 0, 1))
        tki_fail(&tk->env, "tk_generate: top_k is at least 0 and top_p is 0 to 1, not %lld and %g",
                 (long long)desc.top_k, desc.top_p);
    if (!desc.tokens || !tk_ok(tk)) return 0;
    tk_tape *const tape = tk->graph->scope.tape;
    const uint64_t key = tki_key_at(tki_key_named(tk->seed, "generate"), desc.draw);
    float *logits = (float *)tki_alloc(&tk->env, model->desc.vocab, sizeof(float), "logits");
    tki_cache cache = TKI_ZERO;
    cache.room = tki_min(tki_size_add(desc.prompt, tki_min(desc.count, TKI_TOO_LARGE)), model->desc.context);
    int64_t at = desc.prompt;
    for (bool go_on = true; go_on && at - desc.prompt < desc.count && tk_ok(tk);) {
        tk->graph->scope.tape = NULL, model->frame.cache = model->frame.uncachable ? NULL : &cache;
        tki_logits_for(model, desc.tokens, at, logits);
        tk->graph->scope.tape = tape, model->frame.cache = NULL;
        const int32_t token = tki_sample(logits, model->desc.vocab, &desc, tki_uniform(key, (uint64_t)at));
        if (token < 0) tki_fail(&tk->env, "tk_generate: a logit for position %lld is not finite", (long long)at);
        if (!tk_ok(tk)) break;
        desc.tokens[at++] = token;
        go_on = !desc.go_on || desc.go_on(token, desc.user);
    }
    while (cache.count) tki_release(tk, cache.layers[--cache.count]);
    tki_free(&tk->env, cache.layers);
    tki_free(&tk->env, logits);
    return at - desc.prompt;
}

/* ======== model/watch ============================================================================================= */

/* Debugging by name. */

/* Shows the watched parameters. */
TKI_API void tki_watch_params(tk_model *model);

typedef struct tki_watch {
    char *pattern;
    tk_watch_fn see;
    void *user;
} tki_watch;

typedef struct tki_kept {
    tk_array array;
    float *buffer;
    int64_t capacity;
} tki_kept;

typedef struct tki_watcher {
    tki_object object;
    tki_watch *watches;
    int64_t count, capacity;
    bool checks_finite;
    tki_kept *kept; /* each activation and its gradient, and then one spare */
    int64_t spare;
} tki_watcher;

static void tki_watcher_clear(tki_watcher *watcher) {
    while (watcher->count) tki_free(&watcher->object.tk->env, watcher->watches[--watcher->count].pattern);
    for (int64_t i = 0; watcher->kept && i <= watcher->spare; i++) {
        tki_free(&watcher->object.tk->env, watcher->kept[i].buffer);
        memset(&watcher->kept[i], 0, sizeof(tki_kept));
    }
}

static void tki_watcher_destroy(tki_object *object) {
    tki_watcher *watcher = (tki_watcher *)object;
    tki_watcher_clear(watcher);
    tki_free(&object->tk->env, watcher->watches);
    tki_free(&object->tk->env, watcher->kept);
}

static tki_watcher *tki_watcher_of(tk_model *model) {
    tk_context *tk = tki_model_context(model);
    if (!tk_ok(tk)) return NULL;
    if (!model->watcher)
        model->watcher = (tki_watcher *)tki_object_new(tk, sizeof(tki_watcher), tki_watcher_destroy, "watches");
    tki_watcher *watcher = model->watcher;
    if (watcher && !watcher->kept) {
        watcher->spare = 2 * model->activations.count;
        watcher->kept = (tki_kept *)tki_alloc(&tk->env, watcher->spare + 1, sizeof(tki_kept), "watches");
    }
    return tk_ok(tk) ? watcher : NULL;
}

/* Makes room for an array, and returns where its values go. */
static float *tki_keep(tk_context *tk, tki_kept *kept, const char *name, bool gradient, tk_shape shape) {
    const int64_t count = tki_elements(shape);
    kept->buffer = (float *)tki_grow(&tk->env, kept->buffer, &kept->capacity, count, sizeof(float), "a watched tensor");
    const tk_array array = {name, gradient, shape, count, tk_ok(tk) ? kept->buffer : NULL};
    kept->array = array;
    return (float *)array.values;
}

static bool tki_is_watched(const tki_watcher *watcher, const char *name) {
    for (int64_t i = 0; i < watcher->count; i++)
        if (tki_matches(watcher->watches[i].pattern, name)) return true;
    return false;
}

static void tki_show(const tki_watcher *watcher, tk_array array) {
    for (int64_t i = 0; array.values && i < watcher->count && tk_ok(watcher->object.tk); i++) {
        const tki_watch *watch = &watcher->watches[i];
        if (watch->see && tki_matches(watch->pattern, array.name)) watch->see(array, watch->user);
    }
}

static void tki_watcher_observe(tki_frame *frame, tki_event event, const char *name, tki_value *value) {
    tk_model *model = frame->model;
    tk_context *tk = model->object.tk;
    tki_watcher *watcher = model->watcher;
    const bool gradient = event != TKI_SAW_OUTPUT,
               watched = event != TKI_SAW_INPUT_GRADIENT && tki_is_watched(watcher, name);
    const bool checked = watcher->checks_finite && event != TKI_SAW_OUTPUT_GRADIENT;
    if ((!watched && !checked) || value->type == TK_I32) return;
    const int64_t index = watched ? tki_names_find(&model->activations, name) : -1;
    tki_kept *kept = &watcher->kept[index < 0 ? watcher->spare : 2 * index + gradient];
    float *values = tki_keep(tk, kept, name, gradient, tki_whole_shape(value));
    if (!values) return;
    tki_read(tk, value, 0, kept->array.count, values);
    for (int64_t i = 0; gradient && i < kept->array.count; i++)
        values[i] = (float)(values[i] / model->params->scaler.scale);
    if (watched) tki_show(watcher, kept->array);
    for (int64_t i = 0; checked && i < kept->array.count && tk_ok(tk); i++)
        if (!tki_is_finite(values[i]))
            tki_fail(&tk->env, "the first non-finite value is %s in the %s pass of %s, at element %lld of %s",
                     tki_bits_of(values[i]) << 9 ? "a NaN" : "an infinity", gradient ? "backward" : "forward", name,
                     (long long)i, tki_describe(tki_whole_shape(value)).text);
}

static void tki_watcher_attach(tk_model *model) {
    model->frame.observe = model->watcher->count || model->watcher->checks_finite ? tki_watcher_observe : NULL;
}

void tk_watch(tk_model *model, const char *pattern, tk_watch_fn see, void *user) {
    tki_watcher *watcher = tki_outside_blocks(tki_model_context(model), "tk_watch") ? tki_watcher_of(model) : NULL;
    if (!watcher) return;
    tki_env *env = &model->object.tk->env;
    if (!pattern) pattern = "";
    if (!tki_names_match(&model->activations, pattern) && !tki_names_match(&model->params->names, pattern))
        tki_fail(env, "tk_watch: the pattern \"%s\" matches no parameter or activation; names look like %s", pattern,
                 model->params->names.text[model->params->count / 2]);
    watcher->watches = (tki_watch *)tki_grow(env, watcher->watches, &watcher->capacity, watcher->count + 1,
                                             sizeof(tki_watch), "watches");
    const tki_watch watch = {tki_copy_string(env, pattern), see, user};
    if (watch.pattern) watcher->watches[watcher->count++] = watch;
    tki_watcher_attach(model);
}

void tk_unwatch(tk_model *model) {
    if (!tki_outside_blocks(tki_model_context(model), "tk_unwatch") || !model->watcher) return;
    tki_watcher_clear(model->watcher);
    tki_watcher_attach(model);
}

void tk_check_finite(tk_model *model, bool on) {
    if (!tki_outside_blocks(tki_model_context(model), "tk_check_finite") || !tki_watcher_of(model)) return;
    model->watcher->checks_finite = on;
    tki_watcher_attach(model);
}

tk_array tk_fetch(tk_model *model, const char *name, bool gradient) {
    const tk_array none = TKI_ZERO;
    tki_watcher *watcher = tki_watcher_of(model);
    if (!watcher) return none;
    tk_context *tk = model->object.tk;
    const tki_param *param = tki_params_find(model->params, name);
    const int64_t index = param ? watcher->spare : name ? 2 * tki_names_find(&model->activations, name) + gradient : -1;
    if (index < 0) {
        tki_fail(&tk->env, "tk_fetch: no parameter or activation is named \"%s\"", name ? name : "");
        return none;
    }
    tki_kept *kept = &watcher->kept[index];
    if (param) {
        float *values = tki_keep(tk, kept, param->info.name, gradient, param->info.shape);
        (gradient ? tk_read_gradients : tk_read_weights)(model->params, name, 0, param->info.count, values);
    } else if (!kept->array.values) {
        tki_fail(&tk->env, "tk_fetch: %s%s has not been seen; call tk_watch before the pass",
                 gradient ? "the gradient of " : "", name);
    }
    return tk_ok(tk) ? kept->array : none;
}

void tki_watch_params(tk_model *model) {
    for (int64_t i = 0; model->watcher && i < model->params->count; i++) {
        const tki_param *param = &model->params->list[i];
        if (!tki_is_watched(model->watcher, param->info.name)) continue;
        tki_show(model->watcher, tk_fetch(model, param->info.name, false));
        if (tki_is_trained(param)) tki_show(model->watcher, tk_fetch(model, param->info.name, true));
    }
}

/* ======== train/actions =========================================================================================== */

/* The schedule of a pipeline's step, as a list of actions for each stage. It knows nothing of tensors. */

typedef enum tki_action_kind { TKI_SEND, TKI_RECEIVE, TKI_RUN } tki_action_kind;

/* A pass of one micro-batch through one chunk: running it, receiving its input, or sending its result. */
typedef struct tki_action {
    int64_t time;
    tki_action_kind kind;
    bool backward;
    int chunk;
    int64_t round;
} tki_action;

/* Stages are played out in ideal time, and a result is exchanged at the time when the pass that needs it starts. A
 * stage's exchanges of one time are one batch, and all stages start their batches in the order of time. So every send
 * meets its receive even if each batch blocks. */
typedef struct tki_actions {
    tki_action *list; /* for the caller to free */
    int64_t count;
    int64_t duration;
} tki_actions;

/* `layout` has its defaults filled in. */
TKI_API tki_actions tki_actions_of(tki_env *env, const tk_layout *layout, int stage, int64_t rounds);

#include <stdlib.h>

typedef struct tki_play {
    const tk_layout *layout;
    int64_t rounds;
    int chunks;
    int64_t
        passes; /* of a stage in one direction. Interleaving takes the rounds in whole groups, so some are left out */
    int64_t *starts;        /* [2, rounds, chunks], plus 1; 0 until it is known */
    int64_t *done, *clocks; /* of each stage */
} tki_play;

static int64_t tki_duration_of(tki_action pass) { return pass.backward ? 2 : 1; }

static int64_t *tki_start_of(const tki_play *play, tki_action pass) {
    return &play->starts[(pass.backward * play->rounds + pass.round) * play->chunks + pass.chunk];
}

/* Some forward passes to fill the pipeline, then one of each in turn, and then the backward passes that are left. */
static tki_action tki_pass_at(const tki_play *play, int stage, int64_t index) {
    const int64_t stages = play->layout->pipeline, each = play->layout->virtual_stages, behind = stages - 1 - stage;
    const int64_t active = play->layout->active_micro_batches;
    const int64_t filling = each > 1 ? 2 * behind + (each - 1) * stages : active ? tki_min(behind, active - 1) : behind;
    const int64_t warm = tki_min(filling, play->passes), steady = index - warm;
    tki_action pass = {0, TKI_RUN, false, 0, 0};
    pass.backward = steady >= 2 * (play->passes - warm) || (steady > 0 && steady % 2);
    const int64_t number = steady < 0                            ? index
                           : steady >= 2 * (play->passes - warm) ? index - play->passes
                                                                 : steady / 2 + (pass.backward ? 0 : warm);
    const int64_t local = number / stages % each;
    pass.chunk = (int)((pass.backward ? each - 1 - local : local) * stages + stage);
    pass.round = number / (stages * each) * stages + number % stages;
    return pass;
}

/* The pass on another stage that this one follows or, with a `way` of 1, that follows it. Its chunk may not exist. */
static tki_action tki_pass_beside(tki_action pass, int way) {
    pass.chunk += pass.backward ? -way : way;
    return pass;
}

static bool tki_is_pass(const tki_play *play, tki_action pass) { return pass.chunk >= 0 && pass.chunk < play->chunks; }

/* Takes a stage as far as it can go, and returns whether it moved. */
static bool tki_play_stage(const tki_play *play, int stage) {
    const int64_t before = play->done[stage];
    for (; play->done[stage] < 2 * play->passes; play->done[stage]++) {
        const tki_action pass = tki_pass_at(play, stage, play->done[stage]), source = tki_pass_beside(pass, -1);
        if (pass.round >= play->rounds) continue;
        if (tki_is_pass(play, source) && !*tki_start_of(play, source)) break;
        const int64_t ready = tki_is_pass(play, source) ? *tki_start_of(play, source) - 1 + tki_duration_of(source) : 0;
        const int64_t start = tki_max(ready, play->clocks[stage]);
        *tki_start_of(play, pass) = start + 1, play->clocks[stage] = start + tki_duration_of(pass);
    }
    return play->done[stage] > before;
}

/* Exchanges come before any pass that has not ended by their time, so that they go on while it runs. */
static int tki_compare_actions(const void *first, const void *second) {
    const tki_action *pair[2] = {(const tki_action *)first, (const tki_action *)second};
    int64_t keys[2];
    for (int i = 0; i < 2; i++)
        keys[i] = pair[i]->kind == TKI_RUN ? 8 * (pair[i]->time + tki_duration_of(*pair[i])) - 1
                                           : 8 * pair[i]->time + 2 * (int64_t)pair[i]->kind + pair[i]->backward;
    return (keys[0] > keys[1]) - (keys[0] < keys[1]);
}

static void tki_list_actions(const tki_play *play, int stage, tki_actions *actions) {
    for (int64_t i = 0; i < 2 * play->passes; i++) {
        tki_action pass = tki_pass_at(play, stage, i);
        if (pass.round >= play->rounds) continue;
        pass.time = *tki_start_of(play, pass) - 1;
        actions->list[actions->count++] = pass;
        pass.kind = TKI_RECEIVE;
        if (tki_is_pass(play, tki_pass_beside(pass, -1))) actions->list[actions->count++] = pass;
        if (!tki_is_pass(play, tki_pass_beside(pass, 1))) continue;
        pass.kind = TKI_SEND, pass.time = *tki_start_of(play, tki_pass_beside(pass, 1)) - 1;
        actions->list[actions->count++] = pass;
    }
    qsort(actions->list, (size_t)actions->count, sizeof *actions->list, tki_compare_actions);
}

tki_actions tki_actions_of(tki_env *env, const tk_layout *layout, int stage, int64_t rounds) {
    const int stages = layout->pipeline, each = layout->virtual_stages;
    tki_play play = {
        layout, rounds, stages * each, tki_size_mul(each > 1 ? tki_round_up(rounds, stages) : rounds, each),
        NULL,   NULL,   NULL};
    tki_actions actions = TKI_ZERO;
    play.done = (int64_t *)tki_alloc(env, tki_size_add(tki_size_mul(rounds, play.chunks), stages), 2 * sizeof(int64_t),
                                     "the pipeline's schedule");
    actions.list = (tki_action *)tki_alloc(env, play.passes + 1, 6 * sizeof(tki_action), "the pipeline's schedule");
    if (play.done && actions.list) {
        play.clocks = play.done + stages, play.starts = play.clocks + stages;
        for (bool moved = true; moved;) {
            moved = false;
            for (int i = 0; i < stages; i++) moved |= tki_play_stage(&play, i);
        }
        for (int i = 0; i < stages; i++) actions.duration = tki_max(actions.duration, play.clocks[i]);
        tki_list_actions(&play, stage, &actions);
    }
    tki_free(env, play.done);
    return actions;
}

static double tki_step_duration(tki_env *env, const tk_layout *layout, int64_t micro_batches) {
    const tki_actions actions = tki_actions_of(env, layout, 0, micro_batches);
    tki_free(env, actions.list);
    return (double)actions.duration;
}

/* Each further micro-batch in a full pipeline adds the same time, so two shorter steps stand for a very long one. */
double tk_pipeline_bubble(tk_layout layout, int64_t micro_batches) {
    const tk_allocator standard = TKI_ZERO;
    tki_env env;
    tki_env_init(&env, standard);
    if (micro_batches < 1 || !tki_settle_pipeline(&env, &layout)) return tki_nan();
    const int64_t half = (int64_t)64 * layout.pipeline;
    double duration = tki_step_duration(&env, &layout, tki_min(micro_batches, 2 * half));
    if (micro_batches > 2 * half)
        duration +=
            (duration - tki_step_duration(&env, &layout, half)) * (double)(micro_batches - 2 * half) / (double)half;
    return env.failed ? tki_nan() : 1 - 3.0 * layout.virtual_stages * (double)micro_batches / duration;
}

/* ======== train/pipeline ========================================================================================== */

/* Training on a step's micro-batches, in the order of this stage's actions. One stage alone is the simplest pipeline.
 */

/* Opens a tape, runs the model on a round's micro-batch, and returns the tape. */
typedef tk_tape *(*tki_round_fn)(void *user, int64_t round);

/* Afterwards the gradients are settled, those that stages share too. */
TKI_API void tki_run_pipeline(tk_model *model, int64_t rounds, tki_round_fn forward, void *user);

/* One micro-batch in one chunk, from its forward pass until its input's gradient has left. */
typedef struct tki_flight {
    tk_tape *tape;
    tki_crossing in, out;
} tki_flight;

typedef struct tki_pipeline {
    tk_context *tk;
    tk_model *model;
    const tki_action *settled; /* the sends before this one have ended, */
    const tki_action *started; /* the actions before this one have started, */
    const tki_action *running; /* and this is the next pass, or the list's end */
} tki_pipeline;

static tki_flight *tki_flight_of(const tki_pipeline *p, const tki_action *action) {
    const tk_layout *layout = &p->tk->mesh.layout;
    return &p->model->flights[action->round * layout->virtual_stages + action->chunk / layout->pipeline];
}

/* Results leave from one end of a chunk and inputs arrive at the other, and gradients go the other way. */
static tki_crossing *tki_end_for(const tki_pipeline *p, const tki_action *action) {
    tki_flight *flight = tki_flight_of(p, action);
    return (action->kind == TKI_SEND) != action->backward ? &flight->out : &flight->in;
}

/* A hold on the gradient that is to be sent, or on room for the one that is to arrive. */
static tki_value *tki_gradient_to_cross(tk_context *tk, const tki_value *x, bool sends) {
    if (x->type == TK_I32) return NULL;
    if (sends && x->gradient) return tki_hold(x->gradient);
    const int64_t mark = tki_mark(tk);
    tki_value *gradient = tki_hold(tki_value_new(tk, x->type, x->shape));
    if (gradient && sends) tki_copy(tk, gradient, NULL, false);
    tki_unwind(tk, mark);
    return gradient;
}

static int64_t tki_post_crossing(const tki_pipeline *p, const tki_action *action) {
    tki_crossing *end = tki_end_for(p, action);
    const bool sends = action->kind == TKI_SEND;
    int64_t ticket = 0;
    for (int i = 0; i < end->count; i++) {
        if (action->backward) end->gradients[i] = tki_gradient_to_cross(p->tk, end->records[i], sends);
        const tki_value *x = action->backward ? end->gradients[i] : sends ? end->data[i] : end->records[i];
        ticket = tki_max(ticket, tki_post_to_stage(p->tk, sends ? TK_SEND : TK_RECEIVE, x,
                                                   action->chunk + (sends != action->backward ? 1 : -1)));
    }
    return ticket;
}

static void tki_settle_sends(tki_pipeline *p, const tki_action *until) {
    for (; p->settled < until; p->settled++) {
        if (p->settled->kind != TKI_SEND) continue;
        tki_crossing *end = tki_end_for(p, p->settled);
        for (int i = 0; i < end->count; i++) tki_release(p->tk, end->data[i]), end->data[i] = NULL;
        if (p->settled->backward) tki_crossing_close(p->tk, end);
    }
}

/* Starts the exchanges in front of the next pass, and waits for the one that brings its input. */
static void tki_exchange_due(void *user) {
    tki_pipeline *p = (tki_pipeline *)user;
    tki_comm *comm = tki_comm_of(p->tk, TK_GROUP_PIPELINE);
    const tki_action *receive = NULL;
    int64_t ticket = 0;
    for (int64_t latest = comm ? comm->started : 0; p->started < p->running; p->started++) {
        latest = tki_max(latest, tki_post_crossing(p, p->started));
        if (p->started->kind == TKI_RECEIVE) receive = p->started, ticket = latest;
        if (p->started + 1 == p->running || p->started[1].time != p->started->time) tki_flush(comm);
    }
    tki_await(comm, ticket);
    if (receive) tki_settle_sends(p, receive);
}

/* The shape of a chunk's input is known only once the model has been run up to it. */
static void tki_run_forward(tki_pipeline *p, tki_round_fn forward, void *user) {
    tki_flight *flight = tki_flight_of(p, p->running);
    tki_stages *stages = &p->model->stages;
    stages->computed = p->running->chunk, stages->in = &flight->in, stages->out = &flight->out;
    stages->arrive = tki_exchange_due, stages->user = p;
    if (p->running->chunk == 0) tki_exchange_due(p);
    flight->tape = forward(user, p->running->round);
    stages->computed = TKI_EVERY_CHUNK, stages->in = stages->out = NULL, stages->user = NULL;
    p->tk->graph->scope.tape = NULL;
}

static void tki_run_backward(tki_pipeline *p) {
    tki_flight *flight = tki_flight_of(p, p->running);
    const tk_tensor none = TKI_ZERO;
    tki_exchange_due(p);
    for (int i = 0; i < flight->out.count; i++)
        if (flight->out.gradients[i]) tki_add_gradient(p->tk, flight->out.records[i], flight->out.gradients[i]);
    tki_crossing_close(p->tk, &flight->out);
    tk_backward(flight->tape, none, none);
    flight->tape = NULL;
}

static bool tki_plan_actions(tk_model *model, int64_t rounds, int64_t flights) {
    tk_context *tk = model->object.tk;
    model->flights = (tki_flight *)tki_grow(&tk->env, model->flights, &model->flight_capacity, flights,
                                            sizeof(tki_flight), "micro-batches");
    if (tk_ok(tk) && rounds != model->planned_rounds) {
        const tki_actions actions =
            tki_actions_of(&tk->env, &tk->mesh.layout, tk_place_in(tk, TK_GROUP_PIPELINE).rank, rounds);
        tki_free(&tk->env, model->actions);
        model->actions = actions.list, model->action_count = actions.count;
        model->planned_rounds = tk_ok(tk) ? rounds : 0;
    }
    if (tk_ok(tk)) memset(model->flights, 0, (size_t)flights * sizeof(tki_flight));
    return tk_ok(tk);
}

void tki_run_pipeline(tk_model *model, int64_t rounds, tki_round_fn forward, void *user) {
    tk_context *tk = model->object.tk;
    const int64_t flights = rounds * tk->mesh.layout.virtual_stages;
    if (!rounds || !tki_plan_actions(model, rounds, flights)) return;
    tki_part_stages(model->params);
    tki_pipeline p = {tk, model, model->actions, model->actions, model->actions};
    for (; p.running < model->actions + model->action_count && tk_ok(tk); p.running++) {
        if (p.running->kind != TKI_RUN) continue;
        if (p.running->backward) tki_run_backward(&p);
        if (!p.running->backward) tki_run_forward(&p, forward, user);
        p.started = p.running + 1;
    }
    if (tk_ok(tk)) tki_exchange_due(&p);
    tki_drain(tki_comm_of(tk, TK_GROUP_PIPELINE));
    for (tki_flight *flight = model->flights; flight < model->flights + flights; flight++)
        tk_tape_free(flight->tape), tki_crossing_close(tk, &flight->in), tki_crossing_close(tk, &flight->out);
    tki_settle_gradients(model->params);
    tki_sum_over_stages(model->params);
}

/* ======== train/step ============================================================================================== */

/* Running a batch through a model, micro-batch by micro-batch. */

#include <math.h>

static int64_t tki_sample_length(const tk_batch *batch, int64_t sample) {
    return batch->lengths ? batch->lengths[sample] : batch->length;
}

static void tki_check_sample(const tk_model *model, const tk_batch *batch, int64_t sample) {
    tki_env *env = &model->object.tk->env;
    const int64_t length = tki_sample_length(batch, sample), vocab = model->desc.vocab;
    if (length < 0 || length > batch->length)
        tki_fail(env, "sample %lld has a length of %lld in a batch of length %lld", (long long)sample,
                 (long long)length, (long long)batch->length);
    if (length > model->desc.context)
        tki_fail(env, "a sample of %lld positions is longer than the model's context of %lld", (long long)length,
                 (long long)model->desc.context);
    for (int64_t i = 0; i < length && !env->failed; i++) {
        const int32_t token = batch->tokens[sample * batch->length + i],
                      target = batch->targets[sample * batch->length + i];
        const bool bad_token = token < 0 || token >= vocab;
        if (bad_token || (target != TK_IGNORE && (target < 0 || target >= vocab)))
            tki_fail(env, "sample %lld, position %lld: the %s %d is outside the vocabulary of %lld", (long long)sample,
                     (long long)i, bad_token ? "id" : "target", bad_token ? token : target, (long long)vocab);
    }
}

static bool tki_check_batch(const tk_model *model, const tk_batch *batch, const char *call) {
    tk_context *tk = tki_model_context(model);
    if (!tki_outside_blocks(tk, call)) return false;
    if (!batch->tokens || !batch->targets || batch->samples < 1 || batch->length < 1 || batch->micro_batch < 0)
        return tki_fail(&tk->env, "%s: the batch is empty: %lld samples of length %lld, in micro-batches of %lld", call,
                        (long long)batch->samples, (long long)batch->length, (long long)batch->micro_batch);
    const tk_range share = tk_share_of(tk, batch->samples);
    for (int64_t i = 0; i < share.count && tk_ok(tk); i++) tki_check_sample(model, batch, share.first + i);
    return tk_ok(tk);
}

static int64_t tki_count_targets(const tk_batch *batch) {
    int64_t count = 0;
    for (int64_t sample = 0; sample < batch->samples; sample++)
        for (int64_t i = 0; i < tki_sample_length(batch, sample); i++)
            count += batch->targets[sample * batch->length + i] != TK_IGNORE;
    return count;
}

/* This rank's positions of the batch's tokens or targets, as a tensor. */
static tk_tensor tki_ids_tensor(tk_model *model, const tk_batch *batch, int64_t positions, const int32_t *ids,
                                int32_t padding) {
    tk_context *tk = model->object.tk;
    const tki_spread spread = tki_spread_of(tk, positions);
    model->staging = (int32_t *)tki_grow(&tk->env, model->staging, &model->staging_capacity, batch->samples * positions,
                                         sizeof(int32_t), "a micro-batch");
    for (int64_t sample = 0; sample < batch->samples && tk_ok(tk); sample++)
        for (int64_t i = 0, length = tki_sample_length(batch, sample); i < positions; i++) {
            const int64_t at = tki_spread_at(&spread, i);
            model->staging[sample * positions + i] = at < length ? ids[sample * batch->length + at] : padding;
        }
    const tk_tensor_desc desc = {tki_shape_2d(batch->samples, positions), NULL, model->staging, false, NULL};
    return tk_tensor_new(tk, desc);
}

/* Runs the model as far as the longest sample goes, and adds its losses to its totals on the device. A rank with no
 * targets still joins each exchange. */
static void tki_forward_loss(tk_model *model, tk_batch micro) {
    static const int32_t token = 0, no_target = TK_IGNORE;
    const tk_batch padding = {&token, &no_target, 1, 1, NULL, 0};
    tk_context *tk = model->object.tk;
    const int64_t mark = tki_mark(tk), ranks = tk->mesh.layout.context;
    const bool idle = !tki_count_targets(&micro);
    if (idle) micro = padding;
    int64_t longest = 1;
    for (int64_t sample = 0; sample < micro.samples; sample++)
        longest = tki_max(longest, tki_sample_length(&micro, sample));
    const int64_t positions = ranks > 1 ? 2 * tki_ceil_div(longest, 2 * ranks) : longest;
    tk_inputs inputs;
    inputs.tokens = tki_ids_tensor(model, &micro, positions, micro.tokens, 0);
    inputs.targets = tki_ids_tensor(model, &micro, positions, micro.targets, TK_IGNORE);
    tk->graph->padded = positions * ranks > longest && !idle;
    const tki_value *losses = tki_use(tk, "the model", tki_forward(model, inputs));
    tk->graph->padded = false;
    if (losses && !losses->terminal)
        tki_fail(&tk->env, "the model was given targets, but did not return tk_head's losses");
    if (losses && losses->span) { /* on the last stage */
        const tki_measure_args sum = {
            tki_elements(losses->shape), tki_matrix(losses), 0, 1, (tki_totals *)model->totals->data, NULL};
        tki_run_measure(tk->device, &sum);
    }
    tki_unwind(tk, mark);
}

/* In each round, every rank runs one micro-batch of its share. */
typedef struct tki_rounds {
    tk_model *model;
    const tk_batch *batch;
    tk_range share;
    int64_t micro_batch;
    int64_t count; /* of those that have a target on some rank */
    double targets;
    tk_tape_desc training;
} tki_rounds;

static tk_batch tki_micro_batch(const tki_rounds *rounds, int64_t round) {
    const tk_batch *batch = rounds->batch;
    const int64_t before = tki_min(round * rounds->micro_batch, rounds->share.count),
                  first = rounds->share.first + before;
    tk_batch micro = *batch;
    micro.tokens += first * batch->length, micro.targets += first * batch->length;
    if (micro.lengths) micro.lengths += first;
    micro.samples = tki_min(rounds->micro_batch, rounds->share.count - before);
    return micro;
}

static tki_rounds tki_plan_rounds(tk_model *model, const tk_batch *batch) {
    tk_context *tk = model->object.tk;
    const int64_t most = tki_ceil_div(batch->samples, tk_place_in(tk, TK_GROUP_DATA).size);
    tki_rounds rounds = TKI_ZERO;
    rounds.model = model, rounds.batch = batch, rounds.share = tk_share_of(tk, batch->samples);
    rounds.micro_batch = batch->micro_batch ? tki_min(batch->micro_batch, most) : most;
    const int64_t all = tki_ceil_div(most, rounds.micro_batch);
    double *targets = model->rounds =
        (double *)tki_grow(&tk->env, model->rounds, &model->round_capacity, all, sizeof(double), "micro-batches");
    for (int64_t i = 0; i < all && tk_ok(tk); i++) {
        const tk_batch micro = tki_micro_batch(&rounds, i);
        targets[i] = (double)tki_count_targets(&micro);
    }
    tk_sum(tk, TK_GROUP_DATA, targets, all);
    for (int64_t i = 0; i < all && tk_ok(tk); i++)
        if (targets[i] > 0) rounds.targets += targets[i], model->rounds[rounds.count++] = (double)i;
    return rounds;
}

static tk_tape *tki_record_round(void *user, int64_t index) {
    const tki_rounds *rounds = (const tki_rounds *)user;
    const int64_t round = (int64_t)rounds->model->rounds[index];
    tk_tape_desc desc = rounds->training;
    desc.first_sample = rounds->share.first + round * rounds->micro_batch, desc.last = index == rounds->count - 1;
    tk_tape *tape = tk_record(rounds->model->object.tk, desc);
    tki_forward_loss(rounds->model, tki_micro_batch(rounds, round));
    return tape;
}

/* Returns the sum of the losses. */
static double tki_run_rounds(tki_rounds *rounds, bool training) {
    static const tk_group adding[] = {TK_GROUP_DATA, TK_GROUP_CONTEXT, TK_GROUP_PIPELINE};
    tk_model *model = rounds->model;
    tk_context *tk = model->object.tk;
    tk_tape *const callers = tk->graph->scope.tape;
    tk->graph->scope.tape = NULL, tk->graph->divided = tk->mesh.layout.context > 1;
    tki_totals totals[1 + TKI_MOST_LOSS_TERMS];
    memset(totals, 0, sizeof totals);
    tki_zero(tk->device, model->totals->data, sizeof totals);
    if (training) tki_run_pipeline(model, rounds->count, tki_record_round, rounds);
    for (int64_t i = 0; !training && i < rounds->count && tk_ok(tk); i++)
        tki_forward_loss(model, tki_micro_batch(rounds, (int64_t)model->rounds[i]));
    tk->graph->scope.tape = callers, tk->graph->divided = false;
    tki_download(tk->device, totals, model->totals->data, sizeof totals);
    double sums[TKI_COUNT(totals)];
    for (int i = 0; i < TKI_COUNT(totals); i++) sums[i] = totals[i].sum;
    for (int i = 0; i < TKI_COUNT(adding); i++) tk_sum(tk, adding[i], sums, TKI_COUNT(sums));
    for (int i = 0; training && i < TKI_MOST_LOSS_TERMS; i++)
        model->terms[i] = rounds->targets > 0 ? sums[1 + i] / rounds->targets : tki_nan();
    return sums[0];
}

tk_loss_term tk_loss_term_at(const tk_model *model, int64_t index) {
    tk_loss_term term = TKI_ZERO;
    if (model && index >= 0 && index < tki_min(model->frame.terms.count, TKI_MOST_LOSS_TERMS))
        term.name = model->frame.terms.text[index], term.value = model->terms[index];
    return term;
}

double tk_forward_backward(tk_model *model, tk_batch batch) {
    if (!tki_check_batch(model, &batch, "tk_forward_backward")) return tki_nan();
    tki_rounds rounds = tki_plan_rounds(model, &batch);
    const double targets = rounds.targets;
    rounds.training.iteration = model->iteration++;
    rounds.training.loss_weight = targets > 0 ? model->params->scaler.scale / targets : 0;
    model->params->fed = true;
    const double sum = tki_run_rounds(&rounds, true);
    tki_watch_params(model);
    return tk_ok(model->object.tk) && targets > 0 ? sum / targets : tki_nan();
}

void tk_evaluate(tk_model *model, tk_batch batch, tk_score *score) {
    if (!score) tk_fail(tki_model_context(model), "tk_evaluate: there is no score to add to");
    if (!score || !tki_check_batch(model, &batch, "tk_evaluate")) return;
    tki_rounds rounds = tki_plan_rounds(model, &batch);
    const double sum = tki_run_rounds(&rounds, false);
    if (!tk_ok(model->object.tk)) return;
    score->loss_sum += sum;
    score->targets += (int64_t)rounds.targets;
    score->samples += batch.samples;
    score->loss = score->targets ? score->loss_sum / (double)score->targets : tki_nan();
    score->perplexity = exp(score->loss);
}

/* ======== train/budget ============================================================================================ */

/* The sizes of batches and the lengths of runs, as DeepSpeed and NeMo derive them. */

#include <math.h>

#define TKI_MOST_COUNTED 1e18

static const char *tki_ramp_problem(const tk_batching *b) {
    if (!b->ramp_start && !b->ramp_increment && !b->ramp_samples) return NULL;
    if (b->ramp_start < 1 || b->ramp_increment < 1 || b->ramp_samples < 0 || b->ramp_start > b->global)
        return "a ramp needs a start from 1 to the global batch, and an increment of at least 1";
    if ((b->global - b->ramp_start) % b->ramp_increment) return "the ramp's increments do not end at the global batch";
    const int64_t round = b->micro * b->ranks;
    if (b->ramp_start % round || b->ramp_increment % round)
        return "the ramp's start and increment have to be multiples of the micro-batch times the ranks";
    return tki_size_mul(b->ramp_samples, (b->global - b->ramp_start) / b->ramp_increment + 1) == TKI_TOO_LARGE
               ? "the ramp is too long"
               : NULL;
}

const char *tk_derive_batching(tk_batching *b) {
    if (!b || b->global < 0 || b->micro < 0 || b->accumulation < 0 || b->ranks < 0) return "a batch size is negative";
    if (!b->global && !b->micro) return "it takes the global batch or the micro-batch";
    if (!b->ranks) b->ranks = 1;
    const int64_t each = tki_ceil_div(tki_min(b->global, TKI_TOO_LARGE), tki_min(b->ranks, TKI_TOO_LARGE));
    if (!b->accumulation) b->accumulation = b->global && b->micro ? (each - 1) / b->micro + 1 : 1;
    if (!b->micro) b->micro = (each - 1) / b->accumulation + 1;
    const int64_t product = tki_size_mul(tki_size_mul(b->micro, b->accumulation), b->ranks);
    if (product == TKI_TOO_LARGE) return "the global batch is too large to count";
    if (!b->global) b->global = product;
    return b->global == product ? tki_ramp_problem(b)
                                : "the global batch is not the micro-batch times the accumulation times the ranks";
}

static int64_t tki_ramp_stages(tk_batching b) {
    return b.ramp_increment > 0 ? (b.global - b.ramp_start) / b.ramp_increment : 0;
}

int64_t tk_batch_after(tk_batching b, int64_t consumed) {
    if (consumed >= b.ramp_samples || tki_ramp_stages(b) < 1) return b.global;
    return b.ramp_start + b.ramp_increment * (tki_size_mul(tki_max(consumed, 0), tki_ramp_stages(b)) / b.ramp_samples);
}

static int64_t tki_whole_up(double x) { return tki_is_positive(x) ? (int64_t)ceil(fmin(x, TKI_MOST_COUNTED)) : 0; }
static int64_t tki_whole_down(double x) { return tki_is_positive(x) ? (int64_t)fmin(x, TKI_MOST_COUNTED) : 0; }

/* The steps until so many samples have been consumed, a stage of the ramp at a time. */
static int64_t tki_steps_until(tk_batching b, int64_t samples, tk_progress done) {
    int64_t steps = tki_min(tki_max(done.steps, 0), TKI_TOO_LARGE);
    for (int64_t consumed = tki_max(done.samples, 0); consumed < samples && b.global > 0;) {
        const int64_t size = tk_batch_after(b, consumed);
        int64_t end = samples;
        if (size < b.global)
            end = tki_min(
                end, tki_ceil_div(((size - b.ramp_start) / b.ramp_increment + 1) * b.ramp_samples, tki_ramp_stages(b)));
        const int64_t taken = tki_ceil_div(end - consumed, size);
        steps += taken, consumed += taken * size;
    }
    return steps;
}

int64_t tk_steps_for(tk_batching batching, int64_t samples, double epochs, tk_limit limit, tk_progress done) {
    const int64_t steps = tki_steps_until(batching, tki_whole_up(epochs * (double)samples), done);
    if (!limit.kind || batching.global < 1 || (limit.kind == TK_LIMIT_SHARE && limit.amount >= 1)) return steps;
    const int64_t batches = samples / batching.global;
    const double each = limit.kind == TK_LIMIT_SHARE ? limit.amount * (double)batches : limit.amount;
    return tki_min(steps, tki_whole_up(epochs * (double)tki_whole_down(each)));
}

int64_t tk_validation_batches(tk_batching batching, int64_t available, tk_limit limit) {
    const int64_t round = tki_max(1, batching.accumulation);
    if (!limit.kind || (limit.kind == TK_LIMIT_SHARE && limit.amount >= 1)) return available;
    if (limit.kind != TK_LIMIT_SHARE) return tki_min(available, tki_size_mul(tki_whole_down(limit.amount), round));
    const int64_t share = tki_whole_down(limit.amount * (double)available);
    if (!share) return tki_is_positive(limit.amount) ? -1 : 0;
    return tki_min(available, tki_max(round, share / round * round));
}

/* ======== train/timing ============================================================================================ */

/* Timing kernels. */

enum { TKI_MOST_SAMPLES = 255, TKI_PAST_CACHES = 256 << 20 };

int64_t tk_timing_copies(int64_t bytes) { return tki_min(tki_ceil_div(TKI_PAST_CACHES, tki_max(bytes, 1)), 1024); }

/* The seconds that each of the next `runs` runs takes. */
static double tki_time_runs(tk_context *tk, const tk_timing_desc *desc, int64_t *next, int64_t runs) {
    if (tk_ok(tk)) tk->device->backend->lap(tk->device);
    for (int64_t i = 0; i < runs && tk_ok(tk); i++) desc->run(desc->user, (*next)++ % desc->copies);
    return tk_ok(tk) ? tk->device->backend->lap(tk->device) / (double)runs : 0;
}

tk_timing tk_time(tk_context *tk, tk_timing_desc desc) {
    tk_timing timing = TKI_ZERO;
    if (tk && (!desc.run || desc.copies < 0 || desc.warmups < 0 || desc.samples < 0 || desc.samples > TKI_MOST_SAMPLES))
        tki_fail(&tk->env, "tk_time needs a function, no negative count, and at most %d samples", TKI_MOST_SAMPLES);
    if (!tk || !tk_ok(tk)) return timing;
    if (!desc.copies) desc.copies = 1;
    if (!desc.samples) desc.samples = 15;
    int64_t next = 0;
    tki_time_runs(tk, &desc, &next, tki_size_mul(desc.copies, tki_max(desc.warmups, 1)));
    const double guess = tki_time_runs(tk, &desc, &next, 2);
    const int64_t runs = guess > 2e-6 ? 1 + (int64_t)(2e-3 / guess) : 1000;
    double sorted[TKI_MOST_SAMPLES] = {0};
    for (int count = 0; count < desc.samples; count++) {
        const double seconds = tki_time_runs(tk, &desc, &next, runs);
        int place = count;
        for (; place > 0 && sorted[place - 1] > seconds; place--) sorted[place] = sorted[place - 1];
        sorted[place] = seconds;
    }
    if (!tk_ok(tk)) return timing;
    timing.median = (sorted[(desc.samples - 1) / 2] + sorted[desc.samples / 2]) / 2;
    timing.least = sorted[0], timing.most = sorted[desc.samples - 1];
    return timing;
}

typedef struct tki_ceiling_work {
    tk_context *tk;
    char *from, *to;
    int64_t side;
} tki_ceiling_work;

static void tki_ceiling_copy(void *user, int64_t copy) {
    const tki_ceiling_work *work = (const tki_ceiling_work *)user;
    (void)copy;
    tki_copy_bytes(work->tk->device, work->to, work->from, TKI_PAST_CACHES);
}

static void tki_ceiling_product(void *user, int64_t copy) {
    const tki_ceiling_work *work = (const tki_ceiling_work *)user;
    const tki_view in = tki_view_of(work->from, work->tk->precision, work->side);
    (void)copy;
    tki_multiply(work->tk, tki_view_of(work->to, in.type, work->side), in, in, TKI_B_TRANSPOSED, work->side, work->side,
                 work->side);
}

tk_ceilings tk_measure_ceilings(tk_context *tk) {
    tk_ceilings ceilings = TKI_ZERO;
    if (!tk_ok(tk)) return ceilings;
    tki_span *memory = tki_pool_take(tk->pool, (int64_t)2 * TKI_PAST_CACHES, TK_MEMORY_WEIGHTS);
    if (!memory) return ceilings;
    tki_ceiling_work work = {tk, memory->data, memory->data + TKI_PAST_CACHES, 0};
    tk_timing_desc desc = {tki_ceiling_copy, &work, 1, 5, 1};
    /* Zeros may move faster than real data, so a random piece is repeated through the source. */
    const tki_init_args piece = {1 << 16, 0, {work.from, NULL, TK_F32}, 0, 1, 0, false};
    tki_run_init(tk->device, &piece);
    for (int64_t bytes = 4 * piece.count; bytes < TKI_PAST_CACHES; bytes *= 2)
        tki_copy_bytes(tk->device, work.from + bytes, work.from, bytes);
    double seconds = tk_time(tk, desc).median;
    if (seconds > 0) ceilings.bytes_per_second = 2.0 * TKI_PAST_CACHES / seconds;
    desc.run = tki_ceiling_product;
    for (work.side = 256, seconds = 0; work.side <= 8192 && seconds < 0.02; work.side *= 2) {
        const tki_weights matrix = {work.from, tk->precision == TK_F32 ? NULL : work.to, tk->precision};
        const tki_init_args random = {work.side * work.side, 0, matrix, 0, 1, 0, false};
        tki_run_init(tk->device, &random);
        seconds = tk_time(tk, desc).median;
        const double rate = seconds > 0 ? 2 * (double)(work.side * work.side * work.side) / seconds : 0;
        if (rate > ceilings.flops_per_second) ceilings.flops_per_second = rate;
    }
    tki_pool_give(tk->pool, memory);
    return ceilings;
}
#ifndef TRAINKIT_NO_IO

/* ======== store/hf_config ========================================================================================= */

/* Hugging Face configurations. */

/* Adds a comma and the member eos_token_id. */
TKI_API void tki_hf_write_end_tokens(tki_env *env, tki_text *text, const tk_end_tokens *tokens);
/* The text of a config.json, for the caller to close, or an error if transformers could not represent the model. */
TKI_API tki_text tki_hf_config_text(tk_context *tk, tk_gpt_desc gpt, tk_type type);

/* One table of keys serves both reading and writing. A model can be exported if reading its config gives it back. */

typedef struct tki_hf_family {
    const char *type, *architecture;
    int64_t layers, width, heads, vocab, hidden, context; /* transformers' defaults */
} tki_hf_family;

static const tki_hf_family tki_hf_families[] = {{"gpt2", "GPT2LMHeadModel", 12, 768, 12, 50257, 0, 1024},
                                                {"gpt_neox", "GPTNeoXForCausalLM", 44, 6144, 64, 50432, 24576, 2048},
                                                {"llama", "LlamaForCausalLM", 32, 4096, 32, 32000, 11008, 2048},
                                                {"llama", "LlamaForCausalLM", 32, 4096, 32, 32000, 11008, 2048},
                                                {"mistral", "MistralForCausalLM", 32, 4096, 32, 32000, 14336, 131072},
                                                {"mixtral", "MixtralForCausalLM", 32, 4096, 32, 32000, 14336, 131072}};

enum {
    TKI_IN_GPT2 = 1 << TK_GPT2,
    TKI_IN_NEOX = 1 << TK_GPT_NEOX,
    TKI_IN_LLAMA = 1 << TK_LLAMA | 1 << TK_LLAMA3,
    TKI_IN_MIXTRAL = 1 << TK_MIXTRAL,
    TKI_IN_MISTRALS = 1 << TK_MISTRAL | TKI_IN_MIXTRAL,
    TKI_IN_LLAMAS = TKI_IN_LLAMA | TKI_IN_MISTRALS,
    TKI_IN_ROTARY = TKI_IN_NEOX | TKI_IN_LLAMAS,
    TKI_IN_ALL = TKI_IN_GPT2 | TKI_IN_ROTARY
};

typedef enum tki_hf_kind {
    TKI_HF_SIZE,
    TKI_HF_OPTIONAL, /* a size whose null is our 0 */
    TKI_HF_TOKEN,
    TKI_HF_REAL,
    TKI_HF_POSITIVE,
    TKI_HF_SWITCH,
    TKI_HF_OPPOSITE, /* a switch that we have the other way round */
    TKI_HF_ACTIVATION
} tki_hf_kind;

typedef struct tki_hf_key {
    const char *name;
    tki_hf_kind kind;
    size_t offset;
    int read, written; /* by these families. Of two keys for one field, the later wins. */
} tki_hf_key;

#define TKI_HF_KEY(name, kind, field, read, written) \
    { name, TKI_HF_##kind, offsetof(tk_gpt_desc, field), read, written }

static const tki_hf_key tki_hf_keys[] = {
    TKI_HF_KEY("n_layer", SIZE, layers, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("n_embd", SIZE, width, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("n_head", SIZE, heads, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("n_positions", SIZE, context, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("n_inner", OPTIONAL, hidden, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("activation_function", ACTIVATION, activation, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("layer_norm_epsilon", POSITIVE, norm_epsilon, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("embd_pdrop", REAL, embedding_dropout, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("attn_pdrop", REAL, attention_dropout, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("resid_pdrop", REAL, residual_dropout, TKI_IN_GPT2, TKI_IN_GPT2),
    TKI_HF_KEY("num_hidden_layers", SIZE, layers, TKI_IN_ALL, TKI_IN_ROTARY),
    TKI_HF_KEY("hidden_size", SIZE, width, TKI_IN_ALL, TKI_IN_ROTARY),
    TKI_HF_KEY("num_attention_heads", SIZE, heads, TKI_IN_ALL, TKI_IN_ROTARY),
    TKI_HF_KEY("max_position_embeddings", SIZE, context, TKI_IN_ALL, TKI_IN_ROTARY),
    TKI_HF_KEY("intermediate_size", SIZE, hidden, TKI_IN_ROTARY, TKI_IN_ROTARY),
    TKI_HF_KEY("hidden_act", ACTIVATION, activation, TKI_IN_ROTARY, TKI_IN_ROTARY),
    TKI_HF_KEY("attention_dropout", REAL, attention_dropout, TKI_IN_ROTARY, TKI_IN_ROTARY),
    TKI_HF_KEY("attention_bias", OPPOSITE, no_bias, TKI_IN_NEOX | TKI_IN_LLAMA, TKI_IN_NEOX | TKI_IN_LLAMA),
    TKI_HF_KEY("mlp_bias", OPPOSITE, no_mlp_bias, TKI_IN_LLAMA, TKI_IN_LLAMA),
    TKI_HF_KEY("rope_theta", POSITIVE, rope.base, TKI_IN_LLAMAS, TKI_IN_LLAMAS),
    TKI_HF_KEY("partial_rotary_factor", POSITIVE, rope.share, TKI_IN_LLAMAS, 0),
    TKI_HF_KEY("rotary_emb_base", POSITIVE, rope.base, TKI_IN_NEOX, TKI_IN_NEOX),
    TKI_HF_KEY("rotary_pct", POSITIVE, rope.share, TKI_IN_NEOX, TKI_IN_NEOX),
    TKI_HF_KEY("layer_norm_eps", POSITIVE, norm_epsilon, TKI_IN_NEOX, TKI_IN_NEOX),
    TKI_HF_KEY("use_parallel_residual", SWITCH, parallel_residual, TKI_IN_NEOX, TKI_IN_NEOX),
    TKI_HF_KEY("hidden_dropout", REAL, embedding_dropout, TKI_IN_NEOX, 0),
    TKI_HF_KEY("hidden_dropout", REAL, residual_dropout, TKI_IN_NEOX, TKI_IN_NEOX),
    TKI_HF_KEY("rms_norm_eps", POSITIVE, norm_epsilon, TKI_IN_LLAMAS, TKI_IN_LLAMAS),
    TKI_HF_KEY("num_key_value_heads", OPTIONAL, kv_heads, TKI_IN_LLAMAS, TKI_IN_LLAMAS),
    TKI_HF_KEY("head_dim", OPTIONAL, head_size, TKI_IN_LLAMAS, TKI_IN_LLAMAS),
    TKI_HF_KEY("sliding_window", OPTIONAL, window, TKI_IN_MISTRALS, TKI_IN_MISTRALS),
    TKI_HF_KEY("num_local_experts", SIZE, mixture.experts, TKI_IN_MIXTRAL, TKI_IN_MIXTRAL),
    TKI_HF_KEY("num_experts_per_tok", SIZE, mixture.active, TKI_IN_MIXTRAL, TKI_IN_MIXTRAL),
    TKI_HF_KEY("vocab_size", SIZE, vocab, TKI_IN_ALL, TKI_IN_ALL),
    TKI_HF_KEY("tie_word_embeddings", SWITCH, tied, TKI_IN_ALL, TKI_IN_ALL),
    TKI_HF_KEY("initializer_range", POSITIVE, init_deviation, TKI_IN_ALL, TKI_IN_ALL),
    TKI_HF_KEY("bos_token_id", TOKEN, begin_token, TKI_IN_ALL, TKI_IN_ALL),
    TKI_HF_KEY("pad_token_id", TOKEN, pad_token, TKI_IN_ALL, TKI_IN_ALL)};

typedef struct tki_hf_activation {
    const char *name;
    tk_activation activation;
} tki_hf_activation;

/* An export uses the first name of each. */
static const tki_hf_activation tki_hf_activations[] = {{"gelu", TK_GELU},
                                                       {"gelu_python", TK_GELU},
                                                       {"gelu_new", TK_GELU_TANH},
                                                       {"gelu_pytorch_tanh", TK_GELU_TANH},
                                                       {"gelu_fast", TK_GELU_TANH},
                                                       {"gelu_accurate", TK_GELU_TANH},
                                                       {"quick_gelu", TK_GELU_SIGMOID},
                                                       {"relu", TK_RELU},
                                                       {"relu2", TK_RELU2},
                                                       {"silu", TK_SILU},
                                                       {"swish", TK_SILU},
                                                       {"linear", TK_IDENTITY}};

/* ---- Reading ---- */

static void tki_hf_refuse(tki_json value, const char *key, const char *supported) {
    char *name = tki_json_string(value);
    tki_json_fail(value, "%s \"%s\" is not supported; there is %s", key, name ? name : "", supported);
    tki_free(value.env, name);
}

static tk_activation tki_hf_activation_of(tki_json value, const char *key) {
    for (int i = 0; i < TKI_COUNT(tki_hf_activations); i++)
        if (tki_json_is(value, tki_hf_activations[i].name)) return tki_hf_activations[i].activation;
    tki_hf_refuse(value, key, "gelu, gelu_new, quick_gelu, relu, relu2 or silu");
    return TK_IDENTITY;
}

static void tki_hf_read_key(tki_json object, const char *name, tki_hf_kind kind, void *field) {
    const tki_json value = tki_json_get(object, name);
    if (kind == TKI_HF_OPTIONAL && value.kind == TKI_JSON_NULL) *(int64_t *)field = 0;
    if (!tki_json_given(value)) return;
    if (kind <= TKI_HF_TOKEN) {
        const int64_t size = *(int64_t *)field = tki_json_integer(value);
        if (size < 1 && kind != TKI_HF_TOKEN)
            tki_json_fail(value, "%s must be at least 1, not %lld", name, (long long)size);
    } else if (kind <= TKI_HF_POSITIVE) {
        const double real = *(double *)field = tki_json_double(value);
        if (kind == TKI_HF_POSITIVE && !tki_is_positive(real)) tki_json_fail(value, "%s must be positive", name);
    } else if (kind <= TKI_HF_OPPOSITE) {
        *(bool *)field = tki_json_bool(value) == (kind == TKI_HF_SWITCH);
    } else {
        *(tk_activation *)field = tki_hf_activation_of(value, name);
    }
}

/* Adds those that are new. */
static void tki_hf_read_end_tokens(tki_json object, tk_end_tokens *tokens) {
    tki_json item = tki_json_get(object, "eos_token_id");
    const bool is_list = item.kind == TKI_JSON_ARRAY;
    for (item = is_list ? tki_json_first(item) : item; tki_json_given(item); tki_json_next(&item)) {
        const int64_t id = tki_json_integer(item);
        int64_t at = 0;
        while (at < tokens->count && tokens->ids[at] != id) at++;
        if (at == TK_MAX_END_TOKENS) tki_json_fail(item, "a model has at most %d end tokens", TK_MAX_END_TOKENS);
        if (at == tokens->count && at < TK_MAX_END_TOKENS && id >= 0) tokens->ids[tokens->count++] = id;
        if (!is_list) break;
    }
}

/* Returns false if the object is absent or empty. */
static bool tki_hf_read_rope_object(tki_json object, tk_rope_desc *rope) {
    if (!tki_json_given(object) || !tki_json_first(object).kind) return false;
    for (tki_json item = tki_json_first(object); item.kind; tki_json_next(&item))
        if (item.kind == TKI_JSON_OBJECT) tki_json_fail(item, "RoPE for each type of layer is not supported");
    tki_json type = tki_json_get(object, "rope_type");
    if (!tki_json_given(type)) type = tki_json_get(object, "type");
    tki_hf_read_key(object, "rope_theta", TKI_HF_POSITIVE, &rope->base);
    tki_hf_read_key(object, "partial_rotary_factor", TKI_HF_POSITIVE, &rope->share);
    if (!tki_json_given(type) || tki_json_is(type, "default")) return true;
    if (!tki_json_is(type, "llama3")) tki_hf_refuse(type, "rope_type", "default or llama3");
    rope->factor = tki_json_double(tki_json_get(object, "factor"));
    rope->low = tki_json_double(tki_json_get(object, "low_freq_factor"));
    rope->high = tki_json_double(tki_json_get(object, "high_freq_factor"));
    rope->original_context = tki_json_integer(tki_json_get(object, "original_max_position_embeddings"));
    return rope->factor >= 1 || tki_json_fail(object, "RoPE's factor must be at least 1");
}

/* Versions of transformers differ in which of two keys for one thing they follow, so such keys have to agree. */
static void tki_hf_check_echo(tki_json config, const char *key, double used) {
    const tki_json value = tki_json_get(config, key);
    if (tki_json_given(value) && tki_json_double(value) != used)
        tki_json_fail(value, "%s contradicts the other keys of RoPE, or their defaults, which make it %g", key, used);
}

static void tki_hf_read_rope(tki_json config, tk_gpt_desc *gpt) {
    const tki_json older = tki_json_get(config, "rope_scaling");
    tk_rope_desc scaled = gpt->rope, *rope = &gpt->rope;
    const bool has_older = tki_hf_read_rope_object(older, &scaled);
    if (!tki_hf_read_rope_object(tki_json_get(config, "rope_parameters"), rope)) *rope = scaled;
    if (has_older &&
        (scaled.base != rope->base || scaled.share != rope->share || scaled.factor != rope->factor ||
         scaled.low != rope->low || scaled.high != rope->high || scaled.original_context != rope->original_context))
        tki_json_fail(older, "rope_scaling contradicts rope_parameters: keep only one of them");
    if (rope->factor > 0) tki_hf_check_echo(config, "original_max_position_embeddings", (double)rope->original_context);
    if (gpt->family == TK_GPT_NEOX) tki_hf_check_echo(config, "rope_theta", rope->base);
    if (gpt->family == TK_GPT_NEOX) tki_hf_check_echo(config, "partial_rotary_factor", rope->share);
}

/* Refuses the options that would change what the model computes, or how it trains. */
static void tki_hf_refuse_options(tki_json config, const tk_gpt_desc *gpt) {
    static const char *const needed[] = {"scale_attn_weights", "is_causal"};
    static const char *const unwanted[] = {"scale_attn_by_inverse_layer_idx",
                                           "add_cross_attention",
                                           "is_encoder_decoder",
                                           "rope_interleaved",
                                           "quantization_config",
                                           "auto_map",
                                           "pruned_heads",
                                           "router_jitter_noise"};
    for (int i = 0; i < TKI_COUNT(needed); i++) {
        const tki_json value = tki_json_get(config, needed[i]);
        if (tki_json_given(value) && !tki_json_bool(value))
            tki_json_fail(value, "%s is false, which is not supported", needed[i]);
    }
    for (int i = 0; i < TKI_COUNT(unwanted); i++) {
        const tki_json value = tki_json_get(config, unwanted[i]);
        const bool set = value.kind == TKI_JSON_BOOL     ? tki_json_bool(value)
                         : value.kind == TKI_JSON_NUMBER ? tki_json_double(value) != 0
                                                         : tki_json_given(value) && tki_json_first(value).kind;
        if (set)
            tki_json_fail(value, "%s is %s, which is not supported", unwanted[i],
                          value.kind == TKI_JSON_BOOL ? "true" : "set");
    }
    const tki_json types = tki_json_get(config, "layer_types");
    const char *const ours = gpt->window ? "sliding_attention" : "full_attention";
    for (tki_json type = tki_json_given(types) ? tki_json_first(types) : types; tki_json_given(type);
         tki_json_next(&type))
        if (!tki_json_is(type, ours)) tki_hf_refuse(type, "the layer type", ours);
    if (1 << gpt->family & TKI_IN_LLAMAS && gpt->rope.share != 1)
        tki_json_fail(config, "partial_rotary_factor is not supported for this model_type");
}

static tk_gpt_desc tki_hf_parse_config(tki_env *env, const char *path, const char *text, int64_t size) {
    const tki_json config = tki_json_parse(env, path, text, size), type = tki_json_get(config, "model_type");
    int family = 0;
    while (family < TK_MIXTRAL && !tki_json_is(type, tki_hf_families[family].type)) family++;
    const tki_hf_family *known = &tki_hf_families[family];
    if (!tki_json_is(type, known->type)) tki_hf_refuse(type, "model_type", "gpt2, gpt_neox, llama, mistral or mixtral");
    tk_gpt_desc gpt = tk_gpt_preset((tk_family)family, known->layers, known->width, known->heads, known->vocab);
    gpt.hidden = known->hidden, gpt.context = known->context;
    if (family == TK_LLAMA || family == TK_MISTRAL) gpt.norm_epsilon = 1e-6;
    if (family != TK_GPT2) gpt.init = gpt.output_init = TK_INIT_NORMAL;
    for (const tki_hf_key *key = tki_hf_keys; key < tki_hf_keys + TKI_COUNT(tki_hf_keys); key++)
        if (key->read >> family & 1) tki_hf_read_key(config, key->name, key->kind, (char *)&gpt + key->offset);
    tki_hf_read_end_tokens(config, &gpt.end_tokens);
    if (family != TK_GPT2) tki_hf_read_rope(config, &gpt);
    if (family == TK_LLAMA && gpt.rope.factor > 0) gpt.family = TK_LLAMA3;
    bool balances = false;
    double factor = 0.001;
    tki_hf_read_key(config, "output_router_logits", TKI_HF_SWITCH, &balances);
    tki_hf_read_key(config, "router_aux_loss_coef", TKI_HF_REAL, &factor);
    /* transformers takes the mean over the layers, and does not divide the load by the active experts. */
    if (balances) gpt.mixture.aux_loss = factor * (double)gpt.mixture.active / (double)gpt.layers;
    tki_hf_refuse_options(config, &gpt);
    return gpt;
}

tk_gpt_desc tk_hf_config(tk_context *tk, const char *folder) {
    tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, 12, 768, 12, 50257);
    if (!tk_ok(tk)) return gpt;
    if (!folder || tki_path_kind_of(folder) != TKI_PATH_FOLDER) {
        tki_fail(&tk->env, "%s: not a folder; download the model, and give the folder that holds its config.json",
                 folder ? folder : "");
        return gpt;
    }
    char *path = tki_join_path(&tk->env, folder, "config.json");
    tki_file file = TKI_ZERO;
    if (path && tki_file_map(&tk->env, &file, path)) gpt = tki_hf_parse_config(&tk->env, path, file.bytes, file.size);
    tki_file_close(&tk->env, &file);
    tki_free(&tk->env, path);
    path = tki_join_path(&tk->env, folder, "generation_config.json");
    if (path && tki_path_kind_of(path) && tki_file_map(&tk->env, &file, path))
        tki_hf_read_end_tokens(tki_json_parse(&tk->env, path, file.bytes, file.size), &gpt.end_tokens);
    tki_file_close(&tk->env, &file);
    tki_free(&tk->env, path);
    return gpt;
}

/* ---- Writing, in the keys of transformers 4, which 5 reads too ---- */

static void tki_hf_write_key(tki_env *env, tki_text *text, const char *name, tki_hf_kind kind, const void *field) {
    tki_text_add(env, text, ",\n  \"%s\": ", name);
    if (kind <= TKI_HF_TOKEN) {
        const int64_t value = *(const int64_t *)field;
        if (value >= (kind != TKI_HF_TOKEN)) tki_text_add(env, text, "%lld", (long long)value);
        if (value < (kind != TKI_HF_TOKEN)) tki_text_add(env, text, "null");
    } else if (kind <= TKI_HF_POSITIVE) {
        tki_text_number(env, text, *(const double *)field);
    } else if (kind <= TKI_HF_OPPOSITE) {
        tki_text_add(env, text, *(const bool *)field == (kind == TKI_HF_SWITCH) ? "true" : "false");
    } else {
        int named = 0;
        while (tki_hf_activations[named].activation != *(const tk_activation *)field) named++;
        tki_text_string(env, text, tki_hf_activations[named].name);
    }
}

void tki_hf_write_end_tokens(tki_env *env, tki_text *text, const tk_end_tokens *tokens) {
    tki_text_add(env, text, ",\n  \"eos_token_id\": %s", tokens->count > 1 ? "[" : tokens->count ? "" : "null");
    for (int64_t i = 0; i < tokens->count; i++)
        tki_text_add(env, text, "%s%lld", i ? ", " : "", (long long)tokens->ids[i]);
    if (tokens->count > 1) tki_text_add(env, text, "]");
}

/* The first option that changes the function and is not the same in both, or NULL. */
static const char *tki_hf_difference(const tk_gpt_desc *a, const tk_gpt_desc *b) {
    const bool rotary = a->positions == TK_POSITIONS_ROTARY;
    if (a->block != b->block) return "a block of its own";
    if (a->positions != b->positions || (rotary && a->rope.interleaved)) return "its kind of positions";
    if (rotary && a->rope.share != b->rope.share) return "RoPE on a part of each head";
    if (a->kv_heads != b->kv_heads) return "grouped heads of keys and values";
    if (a->head_size != b->head_size || (a->width % a->heads && !(1 << a->family & TKI_IN_MISTRALS)))
        return "its head size";
    if (a->window != b->window) return "a sliding window";
    if (a->rms != b->rms) return "its kind of norm";
    if (a->parallel_residual != b->parallel_residual) return "a parallel residual";
    if (a->gated != b->gated) return a->gated ? "a gated MLP" : "an MLP with no gate";
    if (a->mixture.experts != b->mixture.experts) return a->mixture.experts ? "a mixture of experts" : "a dense MLP";
    if (a->no_bias != b->no_bias || (!a->mixture.experts && a->no_mlp_bias != b->no_mlp_bias))
        return "its choice of biases";
    return a->mixture.experts && a->mixture.router != TK_ROUTER_TOP ? "the Sinkhorn or the balanced router" : NULL;
}

tki_text tki_hf_config_text(tk_context *tk, tk_gpt_desc gpt, tk_type type) {
    static const char *const types[] = {"float32", "bfloat16", "float16"};
    tki_env *env = &tk->env;
    tki_text text = TKI_ZERO;
    if ((unsigned)gpt.family > TK_MIXTRAL || !tki_is_activation(gpt.activation) || !tki_is_real_type(type) ||
        gpt.heads < 1)
        tki_fail(env, "cannot export family %d with activation %d and %lld heads as type %d", gpt.family,
                 gpt.activation, (long long)gpt.heads, type);
    if ((uint64_t)gpt.end_tokens.count > TK_MAX_END_TOKENS)
        tki_fail(env, "a model has at most %d end tokens, not %lld", TK_MAX_END_TOKENS,
                 (long long)gpt.end_tokens.count);
    if (env->failed) return text;
    const tki_hf_family *family = &tki_hf_families[gpt.family];
    tki_gpt_defaults(&gpt);
    tki_text_add(env, &text, "{\n  \"model_type\": \"%s\",\n  \"architectures\": [\"%s\"],\n  \"torch_dtype\": \"%s\"",
                 family->type, family->architecture, types[type]);
    for (const tki_hf_key *key = tki_hf_keys; key < tki_hf_keys + TKI_COUNT(tki_hf_keys); key++)
        if (key->written >> gpt.family & 1)
            tki_hf_write_key(env, &text, key->name, key->kind, (char *)&gpt + key->offset);
    tki_hf_write_end_tokens(env, &text, &gpt.end_tokens);
    if (gpt.mixture.experts && gpt.mixture.aux_loss > 0) {
        const double factor = gpt.mixture.aux_loss * (double)gpt.layers / (double)gpt.mixture.active;
        tki_hf_write_key(env, &text, "router_aux_loss_coef", TKI_HF_REAL, &factor);
    }
    if (gpt.family != TK_GPT2 && gpt.rope.factor > 0) {
        tki_text_add(env, &text, ",\n  \"rope_scaling\": {\"rope_type\": \"llama3\"");
        tki_hf_write_key(env, &text, "factor", TKI_HF_REAL, &gpt.rope.factor);
        tki_hf_write_key(env, &text, "low_freq_factor", TKI_HF_REAL, &gpt.rope.low);
        tki_hf_write_key(env, &text, "high_freq_factor", TKI_HF_REAL, &gpt.rope.high);
        tki_hf_write_key(env, &text, "original_max_position_embeddings", TKI_HF_SIZE, &gpt.rope.original_context);
        tki_text_add(env, &text, "}");
    }
    tki_text_add(env, &text, "\n}\n");
    if (env->failed) return text;
    tk_gpt_desc theirs = tki_hf_parse_config(env, "config.json", text.bytes, text.size);
    tki_gpt_defaults(&theirs);
    const char *difference = tki_hf_difference(&gpt, &theirs);
    if (difference)
        tki_fail(env, "the model cannot be exported as %s, since transformers would not give it %s", family->type,
                 difference);
    return text;
}

bool tk_hf_check(tk_context *tk, tk_gpt_desc gpt) {
    if (!tk_ok(tk)) return false;
    tki_text text = tki_hf_config_text(tk, gpt, TK_F32);
    tki_text_close(&tk->env, &text);
    return tk_ok(tk);
}

/* ======== store/hf_names ========================================================================================== */

/* Where Hugging Face's files keep our parameters. */

#define TKI_HF_SINGLE "model.safetensors"
#define TKI_HF_INDEX "model.safetensors.index.json"
enum { TKI_HF_PIECE = 1 << 18 }; /* elements that are copied at a time */

/* A tensor of the file, which is `count` elements of a parameter from `first` on. Start with all zero. */
typedef struct tki_hf_tensor {
    char name[2 * TKI_MAX_NAME];
    tk_shape shape;
    const char *param;
    int64_t first, count;
    bool transposed;     /* GPT-2 stores its blocks' matrices as [in, out] */
    int64_t heads;       /* unless 0: NeoX stores q, k and v head by head */
    int64_t index, part; /* the parameter, and the part of it, that come next */
} tki_hf_tensor;

/* Moves on to the model's next tensor. Returns false after the last, or an error. A `bare` name has no "model.". */
TKI_API bool tki_hf_next(tk_model *model, bool bare, tki_hf_tensor *tensor);
/* The run that is copied next, from the file's element `at` on; `first` is its place in the parameter. A transposed
 * tensor is one run. */
TKI_API tk_range tki_hf_run(const tki_hf_tensor *tensor, int64_t at);
/* Room for two of the longest run, for the caller to free. */
TKI_API float *tki_hf_buffer(tk_model *model);
/* Transposes buffer[rows, columns] into the memory that follows it, and returns that. */
TKI_API float *tki_transposed_copy(float *buffer, int64_t rows, int64_t columns);
/* The model's description, or NULL and an error unless tk_gpt made it and there is a folder. */
TKI_API const tk_gpt_desc *tki_hf_model(tk_model *model, const char *call, const char *folder);

#include <stdio.h>

enum { TKI_GPT2_NAMES, TKI_NEOX_NAMES, TKI_LLAMA_NAMES };

/* Llama keeps apart what we fuse, so its column has up to three names. */
typedef struct tki_hf_layer {
    const char *ours, *theirs[5];
} tki_hf_layer;

static const tki_hf_layer tki_hf_layers[] = {
    {"tokens.", {"wte", "embed_in", "embed_tokens"}},
    {"positions.", {"wpe"}},
    {"norm.", {"ln_f", "final_layer_norm", "norm"}},
    {"head.", {"lm_head", "embed_out", "lm_head"}},
    {"norm1.", {"ln_1", "input_layernorm", "input_layernorm"}},
    {"norm2.", {"ln_2", "post_attention_layernorm", "post_attention_layernorm"}},
    {"qkv.", {"attn.c_attn", "attention.query_key_value", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}},
    {"out.", {"attn.c_proj", "attention.dense", "self_attn.o_proj"}},
    {"up.", {"mlp.c_fc", "mlp.dense_h_to_4h", "mlp.gate_proj", "mlp.up_proj"}},
    {"down.", {"mlp.c_proj", "mlp.dense_4h_to_h", "mlp.down_proj"}},
    {"experts.router.", {NULL, NULL, "block_sparse_moe.gate"}},
    {"experts.up.", {NULL, NULL, "w1", "w3"}},
    {"experts.down.", {NULL, NULL, "w2"}}};

static void tki_hf_name(tki_hf_tensor *tensor, int style, bool bare, const char *block, const char *layer,
                        int64_t expert, const char *leaf) {
    static const char *const prefixes[] = {"transformer.", "gpt_neox.", "model."};
    char within[96] = "";
    if (block)
        snprintf(within, sizeof within, "%s.%.*s.", style == TKI_GPT2_NAMES ? "h" : "layers",
                 (int)tki_min((int64_t)strcspn(block, "."), 8), block);
    if (expert >= 0) snprintf(within + strlen(within), 48, "block_sparse_moe.experts.%d.", (int)expert);
    snprintf(tensor->name, sizeof tensor->name, "%s%s%s.%s", bare ? "" : prefixes[style], within, layer, leaf);
}

bool tki_hf_next(tk_model *model, bool bare, tki_hf_tensor *tensor) {
    const tk_gpt_desc *gpt = tki_gpt_desc_of(model);
    const tk_param_info param = tk_param_at(model->params, tensor->index);
    if (!param.name || !tk_ok(model->object.tk)) return false;
    const int style = (int)tki_min(gpt->family, TKI_LLAMA_NAMES);
    const char *block = tki_starts_with(param.name, "block.") ? param.name + strlen("block.") : NULL;
    const char *dot = block ? strchr(block, '.') : NULL, *ours = dot ? dot + 1 : param.name;
    const tki_hf_layer *layer = tki_hf_layers, *const end = layer + TKI_COUNT(tki_hf_layers);
    while (layer < end && !tki_starts_with(ours, layer->ours)) layer++;
    if (layer == end || !layer->theirs[style])
        return tki_fail(&model->object.tk->env, "the parameter %s has no counterpart in transformers", param.name);

    const int64_t names = style < TKI_LLAMA_NAMES ? 1 : 1 + !!layer->theirs[3] + !!layer->theirs[4];
    const bool stacked = param.shape.rank == 3, qkv = tki_starts_with(ours, "qkv.");
    const int64_t own = tensor->part % names,
                  columns = param.shape.rank > 1 ? param.shape.size[param.shape.rank - 1] : 1;
    const int64_t rows =
        qkv && names > 1 ? (own ? gpt->kv_heads : gpt->heads) * gpt->head_size : param.shape.size[stacked] / names;
    tki_hf_name(tensor, style, bare || tki_starts_with(ours, "head."), block, layer->theirs[style + own],
                stacked ? tensor->part / names : -1, ours + strlen(layer->ours));
    tensor->param = param.name;
    tensor->first = tensor->part ? tensor->first + tensor->count : 0, tensor->count = rows * columns;
    tensor->transposed = style == TKI_GPT2_NAMES && block && param.shape.rank == 2;
    tensor->heads = style == TKI_NEOX_NAMES && qkv && rows == 3 * gpt->heads * gpt->head_size ? gpt->heads : 0;
    tensor->shape = tensor->transposed ? tki_shape_2d(columns, rows) : tki_shape_2d(rows, columns);
    tensor->shape.rank = (int)tki_min(param.shape.rank, 2);
    if (++tensor->part == names * (stacked ? param.shape.size[0] : 1)) tensor->index++, tensor->part = 0;
    return true;
}

tk_range tki_hf_run(const tki_hf_tensor *tensor, int64_t at) {
    tk_range run = {tensor->first + at, tensor->count - at};
    if (tensor->heads) {
        const int64_t head = tensor->count / 3 / tensor->heads, number = at / head;
        run.first = (number % 3 * tensor->heads + number / 3) * head + at % head, run.count = head - at % head;
    }
    if (!tensor->transposed) run.count = tki_min(run.count, TKI_HF_PIECE);
    return run;
}

float *tki_hf_buffer(tk_model *model) {
    int64_t most = TKI_HF_PIECE;
    for (tki_hf_tensor tensor = TKI_ZERO; tki_hf_next(model, false, &tensor);)
        most = tki_max(most, tki_hf_run(&tensor, 0).count);
    return (float *)tki_alloc_raw(&model->object.tk->env, tki_size_mul(most, 2 * sizeof(float)), "converting weights");
}

float *tki_transposed_copy(float *buffer, int64_t rows, int64_t columns) {
    const int64_t band = 16;
    float *to = buffer + rows * columns;
    for (int64_t top = 0; top < rows; top += band)
        for (int64_t c = 0; c < columns; c++)
            for (int64_t r = top; r < tki_min(rows, top + band); r++) to[c * rows + r] = buffer[r * columns + c];
    return to;
}

const tk_gpt_desc *tki_hf_model(tk_model *model, const char *call, const char *folder) {
    tk_context *tk = tki_model_context(model);
    if (!tk_ok(tk)) return NULL;
    if (!folder || !*folder) tki_fail(&tk->env, "%s: no folder was given", call);
    if (!tki_gpt_desc_of(model)) tki_fail(&tk->env, "%s: the model was not made by tk_gpt", call);
    return tk_ok(tk) ? tki_gpt_desc_of(model) : NULL;
}

/* ======== store/hf_import ========================================================================================= */

/* Reading Hugging Face folders. */

#include <stdio.h>
#include <stdlib.h>

typedef struct tki_hf_stored {
    const tki_safetensors *file;
    const tki_stored *tensor;
    bool used;
} tki_hf_stored;

typedef struct tki_hf_import {
    tki_env *env;
    tk_model *model;
    char *path; /* of the one file, or of the index */
    tki_names file_names, names;
    tki_safetensors *files;
    tki_hf_stored *stored; /* numbered as the names are */
    int64_t capacity;
    bool bare;
    float *buffer;
} tki_hf_import;

/* Sets the path to that file of the folder, and returns whether it is there. */
static bool tki_hf_try(tki_hf_import *import, const char *folder, const char *name) {
    tki_free(import->env, import->path);
    import->path = tki_join_path(import->env, folder, name);
    return import->path && tki_path_kind_of(import->path) != TKI_PATH_MISSING;
}

static void tki_hf_read_index(tki_hf_import *import) {
    tki_file index = TKI_ZERO;
    if (tki_file_map(import->env, &index, import->path)) {
        const tki_json map =
            tki_json_get(tki_json_parse(import->env, import->path, index.bytes, index.size), "weight_map");
        for (tki_json entry = tki_json_first(map); entry.kind; tki_json_next(&entry)) {
            char *name = tki_json_string(entry);
            if (name && strpbrk(name, "/\\"))
                tki_json_fail(entry, "the shard \"%s\" is not a file of this folder", name);
            if (name) tki_names_add(import->env, &import->file_names, name);
            tki_free(import->env, name);
        }
    }
    tki_file_close(import->env, &index);
}

static void tki_hf_list_files(tki_hf_import *import, const char *folder) {
    const char *const single = TKI_HF_SINGLE;
    if (!tki_hf_try(import, folder, single) && tki_hf_try(import, folder, TKI_HF_INDEX)) {
        tki_hf_read_index(import);
        return;
    }
    if (!tki_hf_try(import, folder, single) &&
        (tki_hf_try(import, folder, "pytorch_model.bin") || tki_hf_try(import, folder, "pytorch_model.bin.index.json")))
        tki_fail(import->env,
                 "%s: the weights are in pytorch_model.bin, not in safetensors; convert them in Python with "
                 "AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)",
                 folder);
    tki_hf_try(import, folder, single);
    tki_names_add(import->env, &import->file_names, single);
}

static void tki_hf_open_file(tki_hf_import *import, tki_safetensors *file, const char *path) {
    if (!path || !tki_safetensors_open(import->env, file, path)) return;
    for (const tki_stored *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        if (tki_names_find(&import->names, tensor->name) >= 0)
            tki_fail(import->env, "%s: another shard has %s too", path, tensor->name);
        import->stored = (tki_hf_stored *)tki_grow(import->env, import->stored, &import->capacity,
                                                   import->names.count + 1, sizeof(tki_hf_stored), "tensors' names");
        const int64_t number = import->env->failed ? -1 : tki_names_add(import->env, &import->names, tensor->name);
        if (number < 0) return;
        import->stored[number].file = file, import->stored[number].tensor = tensor;
    }
}

static void tki_hf_check_layers(const tki_hf_import *import, int64_t layers) {
    int64_t stored = 0;
    for (int64_t i = 0; i < import->names.count; i++) {
        const char *name = import->names.text[i], *dot = strchr(name, '.');
        if (!import->bare && dot) name = dot + 1;
        if (tki_starts_with(name, "h.") || tki_starts_with(name, "layers."))
            stored = tki_max(stored, tki_min(strtoll(strchr(name, '.') + 1, NULL, 10), INT32_MAX) + 1);
    }
    if (stored != layers)
        tki_fail(import->env, "%s holds %lld layers, but the model has %lld", import->path, (long long)stored,
                 (long long)layers);
}

static bool tki_hf_read(const tki_hf_import *import, const tki_hf_stored *stored, int64_t first, int64_t count,
                        float *to) {
    return stored && tki_safetensors_read(import->env, stored->file, stored->tensor, first, count, to);
}

static const tki_hf_stored *tki_hf_find(const tki_hf_import *import, const tki_hf_tensor *wanted) {
    const int64_t number = import->stored ? tki_names_find(&import->names, wanted->name) : -1;
    if (number < 0) tki_fail(import->env, "%s has no tensor %s", import->path, wanted->name);
    if (number < 0) return NULL;
    tki_hf_stored *stored = &import->stored[number];
    tk_shape shape = {(int)tki_min(stored->tensor->rank, TK_MAX_RANK), {0}};
    memcpy(shape.size, stored->tensor->shape, sizeof shape.size);
    if (!tki_same_shape(shape, wanted->shape))
        tki_fail(import->env, "%s: %s is %s, but the model needs %s", stored->file->file.path, wanted->name,
                 tki_describe(shape).text, tki_describe(wanted->shape).text);
    stored->used = true;
    return tki_hf_read(import, stored, 0, 1, import->buffer) ? stored : NULL;
}

/* A file may store a tied head a second time. */
static void tki_hf_check_tied_head(const tki_hf_import *import, const char *name) {
    tki_hf_tensor tensor = TKI_ZERO;
    if (tki_names_find(&import->names, name) < 0 || !tki_hf_next(import->model, import->bare, &tensor)) return;
    const tki_hf_stored *tokens = tki_hf_find(import, &tensor);
    snprintf(tensor.name, sizeof tensor.name, "%s", name);
    const tki_hf_stored *head = tki_hf_find(import, &tensor);
    for (int64_t done = 0; done < tensor.count; done += TKI_HF_PIECE) {
        const int64_t count = tki_min(TKI_HF_PIECE, tensor.count - done);
        if (tki_hf_read(import, tokens, done, count, import->buffer) &&
            tki_hf_read(import, head, done, count, import->buffer + count) &&
            memcmp(import->buffer, import->buffer + count, (size_t)count * sizeof(float)) != 0)
            tki_fail(import->env, "%s: %s differs from the embedding, but the model ties the two", import->path, name);
    }
}

static void tki_hf_check_all(tki_hf_import *import, const tk_gpt_desc *gpt) {
    static const char *const buffers[] = {"*.attn.bias", "*.attn.masked_bias", "*.attention.bias",
                                          "*.attention.masked_bias", "*rotary_emb.inv_freq"};
    tki_hf_tensor first = TKI_ZERO;
    import->bare = tki_hf_next(import->model, true, &first) && tki_names_find(&import->names, first.name) >= 0;
    tki_hf_check_layers(import, gpt->layers);
    for (tki_hf_tensor tensor = TKI_ZERO; tki_hf_next(import->model, import->bare, &tensor);)
        tki_hf_find(import, &tensor);
    if (gpt->tied) tki_hf_check_tied_head(import, gpt->family == TK_GPT_NEOX ? "embed_out.weight" : "lm_head.weight");
    for (int64_t i = 0; i < import->names.count; i++) {
        for (int b = 0; b < TKI_COUNT(buffers); b++)
            import->stored[i].used |= tki_matches(buffers[b], import->names.text[i]);
        if (!import->stored[i].used)
            tki_fail(import->env, "%s: the model has no place for the tensor %s", import->path, import->names.text[i]);
    }
}

static void tki_hf_load_tensor(const tki_hf_import *import, const tki_hf_tensor *tensor) {
    const tki_hf_stored *stored = tki_hf_find(import, tensor);
    for (int64_t done = 0; done < tensor->count;) {
        const tk_range run = tki_hf_run(tensor, done);
        if (!tki_hf_read(import, stored, done, run.count, import->buffer)) return;
        const float *values = tensor->transposed
                                  ? tki_transposed_copy(import->buffer, tensor->shape.size[0], tensor->shape.size[1])
                                  : import->buffer;
        tk_write_weights(import->model->params, tensor->param, run.first, run.count, values);
        done += run.count;
    }
}

void tk_hf_load(tk_model *model, const char *folder) {
    const tk_gpt_desc *gpt = tki_hf_model(model, "tk_hf_load", folder);
    if (!gpt) return;
    tki_hf_import import = TKI_ZERO;
    tki_env *env = import.env = &model->object.tk->env;
    import.model = model;
    tki_hf_list_files(&import, folder);
    import.files = (tki_safetensors *)tki_alloc(env, import.file_names.count, sizeof(tki_safetensors), "shards");
    for (int64_t i = 0; import.files && i < import.file_names.count; i++) {
        char *path = tki_join_path(env, folder, import.file_names.text[i]);
        tki_hf_open_file(&import, &import.files[i], path);
        tki_free(env, path);
    }
    if ((import.buffer = tki_hf_buffer(model))) tki_hf_check_all(&import, gpt);
    for (tki_hf_tensor tensor = TKI_ZERO; tki_hf_next(model, import.bare, &tensor);)
        tki_hf_load_tensor(&import, &tensor);
    for (int64_t i = 0; import.files && i < import.file_names.count; i++) tki_safetensors_close(env, &import.files[i]);
    void *const memory[] = {import.files, import.stored, import.buffer, import.path};
    for (int i = 0; i < TKI_COUNT(memory); i++) tki_free(env, memory[i]);
    tki_names_close(env, &import.file_names);
    tki_names_close(env, &import.names);
}

/* ======== store/hf_companions ===================================================================================== */

/* The files that lie beside a Hugging Face model: its tokenizer's, and its settings for generation. */

/* Copies the files of a tokenizer, given as for tk_tokenizer_load, into a folder. */
TKI_API void tki_hf_copy_tokenizer(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt);
/* Copies the generation_config.json of a folder, if it has one, with the model's end tokens in place of its own. */
TKI_API void tki_hf_copy_settings(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt);
/* Adds ".old" to the names of the companions in a folder that `fresh` has no successor for, since a reader would take
 * them for the new model's. Those of a tokenizer count only `with_tokenizer`. */
TKI_API void tki_hf_set_aside(tki_env *env, const char *folder, const char *fresh, bool with_tokenizer);

#include <string.h>

enum { TKI_HF_TOKENIZER, TKI_HF_TOKENIZER_CONFIG, TKI_HF_SETTINGS = 8, TKI_HF_COMPANIONS };
static const char *const tki_hf_companions[TKI_HF_COMPANIONS] = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",     "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja",     "generation_config.json"};

/* Returns false, with no error, if the folder has no such file. */
static bool tki_hf_map_companion(tki_env *env, tki_file *file, const char *folder, int which) {
    char *path = tki_join_path(env, folder, tki_hf_companions[which]);
    const bool found = path && tki_path_kind_of(path) && tki_file_map(env, file, path);
    tki_free(env, path);
    return found;
}

static void tki_hf_copy_file(tki_env *env, const char *path, const char *folder, int which) {
    tki_file file = TKI_ZERO;
    if (tki_file_map(env, &file, path)) tki_write_into(env, folder, tki_hf_companions[which], file.bytes, file.size);
    tki_file_close(env, &file);
}

/* Writes the text, which is a JSON object's members with a comma in front of each, and those of `old` that it lacks. */
static void tki_hf_write_amended(tki_env *env, tki_text *text, tki_json old, const char *folder, int which) {
    tki_text whole = TKI_ZERO;
    if (text->size) tki_text_add(env, &whole, "{%s\n}", text->bytes + 1);
    const tki_json ours = tki_json_parse(env, "", whole.bytes, whole.size);
    for (tki_json item = old.kind ? tki_json_first(old) : old; item.kind; tki_json_next(&item)) {
        char *key = tki_json_string(tki_json_key(item));
        if (key && !tki_json_get(ours, key).kind)
            tki_text_add(env, text, ",\n  \"%.*s\": %.*s", item.name_size, item.name, (int)tki_json_size(item),
                         item.at);
        tki_free(env, key);
    }
    tki_text_add(env, text, "\n}\n");
    if (!env->failed) text->bytes[0] = '{';
    tki_write_into(env, folder, tki_hf_companions[which], text->bytes, text->size);
    tki_text_close(env, &whole);
    tki_text_close(env, text);
}

/* Where no class is named, transformers takes that of the model's family, which splits texts in its own way. */
static void tki_hf_name_class(tki_env *env, const char *folder, const tk_gpt_desc *gpt) {
    tki_file config = TKI_ZERO, tokenizer = TKI_ZERO;
    tki_json old = TKI_ZERO, added = TKI_ZERO;
    if (tki_hf_map_companion(env, &config, folder, TKI_HF_TOKENIZER_CONFIG))
        old = tki_json_parse(env, tki_hf_companions[TKI_HF_TOKENIZER_CONFIG], config.bytes, config.size);
    const bool named = old.kind && tki_json_given(tki_json_get(old, "tokenizer_class"));
    const bool whole = !named && tki_hf_map_companion(env, &tokenizer, folder, TKI_HF_TOKENIZER);
    if (whole)
        added = tki_json_get(tki_json_parse(env, tki_hf_companions[TKI_HF_TOKENIZER], tokenizer.bytes, tokenizer.size),
                             "added_tokens");
    char *merges = tki_join_path(env, folder, "merges.txt");
    if (!named && merges && (whole || tki_path_kind_of(merges))) {
        tki_text text = TKI_ZERO;
        tki_text_add(env, &text, ",\n  \"tokenizer_class\": \"%s\"",
                     whole ? "PreTrainedTokenizerFast" : "GPT2Tokenizer");
        const char *const keys[] = {"bos_token", "eos_token"};
        const int64_t ids[] = {gpt->begin_token, gpt->end_tokens.count ? gpt->end_tokens.ids[0] : -1};
        for (int i = 0; i < 2 && tki_json_given(added); i++) {
            tki_json item = tki_json_first(added);
            while (item.kind && tki_json_integer(tki_json_get(item, "id")) != ids[i]) tki_json_next(&item);
            const tki_json content = tki_json_get(item, "content");
            if (content.kind && !(old.kind && tki_json_get(old, keys[i]).kind))
                tki_text_add(env, &text, ",\n  \"%s\": %.*s", keys[i], (int)tki_json_size(content), content.at);
        }
        tki_hf_write_amended(env, &text, old, folder, TKI_HF_TOKENIZER_CONFIG);
    }
    tki_free(env, merges);
    tki_file_close(env, &tokenizer);
    tki_file_close(env, &config);
}

void tki_hf_copy_tokenizer(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt) {
    tki_text path = TKI_ZERO;
    const bool is_folder = tki_path_kind_of(source) == TKI_PATH_FOLDER;
    const size_t ending = tki_matches("*tokenizer.json", source) ? strlen("tokenizer.json")
                          : tki_matches("*vocab.json", source)   ? strlen("vocab.json")
                                                                 : 0;
    if (!is_folder && (!ending || !tki_path_kind_of(source))) tki_hf_copy_file(env, source, folder, TKI_HF_TOKENIZER);
    for (int i = 0; (is_folder || ending) && i < TKI_HF_SETTINGS; i++, path.size = 0) {
        tki_text_add(env, &path, "%.*s%s%s", (int)(strlen(source) - (is_folder ? 0 : ending)), source,
                     is_folder ? "/" : "", tki_hf_companions[i]);
        if (!env->failed && tki_path_kind_of(path.bytes)) tki_hf_copy_file(env, path.bytes, folder, i);
    }
    tki_text_close(env, &path);
    tki_hf_name_class(env, folder, gpt);
}

void tki_hf_copy_settings(tki_env *env, const char *source, const char *folder, const tk_gpt_desc *gpt) {
    tki_file file = TKI_ZERO;
    if (tki_hf_map_companion(env, &file, source, TKI_HF_SETTINGS)) {
        tki_text text = TKI_ZERO;
        tki_hf_write_end_tokens(env, &text, &gpt->end_tokens);
        tki_hf_write_amended(env, &text, tki_json_parse(env, file.path, file.bytes, file.size), folder,
                             TKI_HF_SETTINGS);
    }
    tki_file_close(env, &file);
}

void tki_hf_set_aside(tki_env *env, const char *folder, const char *fresh, bool with_tokenizer) {
    for (int i = with_tokenizer ? 0 : TKI_HF_SETTINGS; i < TKI_HF_COMPANIONS; i++) {
        char *old = tki_join_path(env, folder, tki_hf_companions[i]);
        char *successor = tki_join_path(env, fresh, tki_hf_companions[i]);
        tki_text aside = TKI_ZERO;
        if (successor && tki_path_kind_of(old) && !tki_path_kind_of(successor))
            tki_text_add(env, &aside, "%s.old", old);
        if (aside.size) tki_rename(env, old, aside.bytes);
        tki_text_close(env, &aside);
        tki_free(env, successor);
        tki_free(env, old);
    }
}

/* ======== store/hf_export ========================================================================================= */

/* Writing Hugging Face folders. */

#include <stdio.h>
#include <string.h>

typedef struct tki_hf_export {
    tki_env *env;
    tk_model *model;
    char *stage; /* the hidden folder in which the files are made */
    tk_hf_desc desc;
    bool writes; /* the other ranks only help to join the tensors */
    bool moving; /* the old model is gone, and some of the new one is still in the stage */
    float *buffer;
    tki_text index; /* its entries */
    int64_t bytes;
} tki_hf_export;

/* Moves past the tensors of the next shard, and returns how many there are. */
static int64_t tki_hf_skip_shard(const tki_hf_export *job, tki_hf_tensor *last) {
    int64_t count = 0, bytes = 0;
    for (tki_hf_tensor next = *last; tki_hf_next(job->model, false, &next); *last = next, count++)
        if ((bytes += next.count * tki_type_size(job->desc.type)) > job->desc.shard_bytes && count) break;
    return count;
}

static void tki_hf_save_tensor(const tki_hf_export *job, const tki_hf_tensor *tensor, tki_safetensors_writer *writer) {
    for (int64_t done = 0; done < tensor->count && !job->env->failed;) {
        const tk_range run = tki_hf_run(tensor, done);
        tk_read_weights(job->model->params, tensor->param, run.first, run.count, job->buffer);
        done += run.count;
        if (!job->writes || job->env->failed) continue;
        float *values = job->buffer, *stored = job->buffer + run.count;
        if (tensor->transposed)
            stored = values, values = tki_transposed_copy(values, tensor->shape.size[1], tensor->shape.size[0]);
        for (int64_t i = 0; job->desc.type == TK_F16 && i < run.count; i++)
            if (tki_is_at_least(fabsf(values[i]), 65520))
                tki_fail(job->env, "%s has a weight of %g, which fp16 cannot hold", tensor->param, values[i]);
        tki_narrow(stored, job->desc.type, values, run.count);
        tki_safetensors_append(job->env, writer, stored, run.count * tki_type_size(job->desc.type));
    }
}

/* The `count` tensors that follow `before`. */
static void tki_hf_save_shard(tki_hf_export *job, const char *name, tki_hf_tensor before, int64_t count) {
    char *path = tki_join_path(job->env, job->stage, name);
    tki_safetensors_writer writer = TKI_ZERO;
    tki_hf_tensor tensor = before;
    if (path && job->writes) tki_safetensors_create(job->env, &writer, path);
    for (int64_t i = 0; i < count && job->writes && tki_hf_next(job->model, false, &tensor); i++) {
        tki_safetensors_declare(job->env, &writer, tensor.name, job->desc.type, tensor.shape.rank, tensor.shape.size);
        tki_text_add(job->env, &job->index, "%s\n    \"%s\": \"%s\"", job->bytes ? "," : "", tensor.name, name);
        job->bytes += tensor.count * tki_type_size(job->desc.type);
    }
    for (int64_t i = 0; i < count && tki_hf_next(job->model, false, &before); i++)
        tki_hf_save_tensor(job, &before, &writer);
    if (job->writes) tki_safetensors_finish(job->env, &writer);
    tki_free(job->env, path);
}

static void tki_hf_save_weights(tki_hf_export *job) {
    int shards = 0;
    for (tki_hf_tensor last = TKI_ZERO; tki_hf_skip_shard(job, &last);) shards++;
    tki_hf_tensor last = TKI_ZERO;
    for (int shard = 1; shard <= shards; shard++) {
        char name[64];
        snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", shard, shards);
        const tki_hf_tensor before = last;
        tki_hf_save_shard(job, shards > 1 ? name : TKI_HF_SINGLE, before, tki_hf_skip_shard(job, &last));
    }
    if (!job->writes || job->env->failed) return;
    tki_text text = TKI_ZERO;
    tki_text_add(job->env, &text, "{\n  \"metadata\": {\"total_size\": %lld},\n  \"weight_map\": {%s\n  }\n}\n",
                 (long long)job->bytes, job->index.bytes);
    if (shards > 1) tki_write_into(job->env, job->stage, TKI_HF_INDEX, text.bytes, text.size);
    tki_text_close(job->env, &text);
}

/* The folder has no config.json meanwhile, so that no reader takes a mixture of two models for one. */
static void tki_hf_move_in(tki_hf_export *job, const char *folder, bool with_tokenizer) {
    static const char *const replaced[] = {"config.json", TKI_HF_SINGLE, TKI_HF_INDEX};
    tki_env *env = job->env;
    tki_listing staged;
    tki_list_folder(env, &staged, job->stage);
    char **paths = (char **)tki_alloc(env, 2 * staged.count + TKI_COUNT(replaced), sizeof(char *), "paths");
    if (paths) { /* nothing that is left to do can then run out of memory halfway */
        char **from = paths + TKI_COUNT(replaced), **to = from + staged.count;
        int64_t config = 0;
        for (int i = 0; i < TKI_COUNT(replaced); i++) paths[i] = tki_join_path(env, folder, replaced[i]);
        for (int64_t i = 0; i < staged.count; i++) {
            from[i] = tki_join_path(env, job->stage, staged.names[i]),
            to[i] = tki_join_path(env, folder, staged.names[i]);
            if (to[i] && tki_path_kind_of(to[i]) >= TKI_PATH_FOLDER)
                tki_fail(env, "%s: cannot write: it is a folder, a pipe or a device", to[i]);
            if (strcmp(staged.names[i], replaced[0]) == 0) config = i;
        }
        tki_hf_set_aside(env, folder, job->stage, with_tokenizer);
        job->moving = !env->failed;
        for (int i = 0; i < TKI_COUNT(replaced); i++) tki_remove_file(env, paths[i]);
        for (int64_t i = 1; i <= staged.count; i++)
            tki_rename(env, from[(config + i) % staged.count], to[(config + i) % staged.count]);
        job->moving &= env->failed;
        tki_sync_folder(env, folder);
        for (char **path = paths; path < to + staged.count; path++) tki_free(env, *path);
    }
    tki_free(env, paths);
    tki_listing_close(env, &staged);
}

/* A companion that cannot be copied is an error, but one that does not cost the weights. */
static void tki_hf_finish(tki_hf_export *job, const char *folder, const tk_gpt_desc *gpt) {
    tki_env side;
    tki_env_init(&side, job->env->allocator);
    if (job->desc.tokenizer) tki_hf_copy_tokenizer(&side, job->desc.tokenizer, job->stage, gpt);
    if (job->desc.base) tki_hf_copy_settings(&side, job->desc.base, job->stage, gpt);
    tki_hf_move_in(job, folder, job->desc.tokenizer || gpt->vocab <= 256);
    if (side.failed) tki_fail(job->env, "%s (the weights are saved in %s)", side.message, folder);
}

void tk_hf_save(tk_model *model, const char *folder, tk_hf_desc desc) {
    const tk_gpt_desc *gpt = tki_hf_model(model, "tk_hf_save", folder);
    if (!gpt) return;
    tk_context *tk = model->object.tk;
    tki_env *env = &tk->env;
    if (tk->device->backend == tk_shapes_only()) tki_fail(env, "tk_hf_save: shapes have no weights to save");
    if (desc.shard_bytes < 0) tki_fail(env, "tk_hf_save: a shard cannot have %lld bytes", (long long)desc.shard_bytes);
    if (!desc.shard_bytes) desc.shard_bytes = 5000000000;
    tki_text config = tki_hf_config_text(tk, *gpt, desc.type);
    tki_hf_export job = TKI_ZERO;
    job.env = env, job.model = model, job.desc = desc, job.writes = tk->mesh.world.rank == 0;
    job.buffer = tki_hf_buffer(model), job.stage = tki_join_path(env, folder, ".trainkit-export");
    const bool stages = job.writes && job.stage;
    if (stages) tki_remove_folder(job.stage); /* a killed export leaves it */
    if (stages) tki_make_folders(env, job.stage);
    if (job.buffer && !env->failed) tki_hf_save_weights(&job);
    if (stages && tki_write_into(env, job.stage, "config.json", config.bytes, config.size))
        tki_hf_finish(&job, folder, gpt);
    if (stages && !job.moving) tki_remove_folder(job.stage);
    tki_agree(&tk->mesh, 0, "saving"); /* no rank goes on before the folder is whole */
    tki_free(env, job.buffer);
    tki_free(env, job.stage);
    tki_text_close(env, &job.index);
    tki_text_close(env, &config);
}

/* ======== store/manifest ========================================================================================== */

/* A checkpoint's manifest.json. docs/checkpoints.md describes the format. */

#define TKI_MANIFEST "manifest.json"
enum { TKI_CHECKPOINT_VERSION = 1, TKI_MOST_MANIFEST_BYTES = 1 << 26 };

typedef struct tki_file_name {
    char text[48];
} tki_file_name;

/* "rank-00003" and an ending. */
TKI_API tki_file_name tki_rank_file(int64_t rank, const char *ending);

/* A manifest's text, all but the entries of its files and its end. */
TKI_API void tki_manifest_begin(tki_env *env, tki_text *text, tk_run run);
/* The entry of a file that has been written. */
TKI_API void tki_manifest_add_file(tki_env *env, tki_text *text, int64_t rank, const tki_checksum *sum);
TKI_API void tki_manifest_end(tki_env *env, tki_text *text);

typedef struct tki_manifest {
    char *path, *text;
    tk_checkpoint_info info; /* without its path and what was passed over */
    tki_json parameters, files;
    bool sealed; /* its checksum is right, so an error in it is no damage: a later trainkit may have written it */
} tki_manifest;

/* Reads a folder's manifest and checks its checksum. Close it whether or not this succeeds. */
TKI_API bool tki_manifest_open(tki_env *env, tki_manifest *manifest, const char *folder);
TKI_API void tki_manifest_close(tki_env *env, tki_manifest *manifest);
/* Sets an error that names the first difference, unless the model has the shape of the manifest's. */
TKI_API bool tki_manifest_fits(const tki_manifest *manifest, const tk_model *model);

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

/* Structs are written and read through one table of their fields. A field that a manifest lacks stays zero. */
typedef enum tki_field_kind { TKI_FIELD_INTEGER, TKI_FIELD_REAL, TKI_FIELD_BOOL, TKI_FIELD_WORD } tki_field_kind;

typedef struct tki_field {
    const char *name;
    size_t offset;
    tki_field_kind kind;
    bool fixed;        /* weights mean something else if it changes */
    const char *words; /* of an enum, in its order and each with a space after it */
} tki_field;

#define TKI_FIELD(name, kind) \
    { #name, offsetof(tk_checkpoint_info, name), TKI_FIELD_##kind, false, NULL }
#define TKI_FIXED(name, kind) \
    { #name, offsetof(tk_checkpoint_info, name), TKI_FIELD_##kind, true, NULL }
#define TKI_WORDS(name, fixed, words) \
    { #name, offsetof(tk_checkpoint_info, name), TKI_FIELD_WORD, fixed, words }
#define TKI_INIT_WORDS "normal scaled single_residual small wang xavier_normal xavier_uniform zero "

/* clang-format off */
static const tki_field tki_fields[] = {
    TKI_FIELD(step, INTEGER), TKI_WORDS(precision, false, "fp32 bf16 fp16 "), TKI_FIELD(ranks, INTEGER),
    TKI_FIELD(iteration, INTEGER), TKI_FIELD(updates, INTEGER), TKI_FIELD(consumed, INTEGER),
    TKI_FIELD(samples, INTEGER), TKI_FIELD(own_block, BOOL),
    TKI_FIELD(scaler.scale, REAL), TKI_FIELD(scaler.window, INTEGER), TKI_FIELD(scaler.min_scale, REAL),
    TKI_FIELD(scaler.hysteresis, INTEGER), TKI_FIELD(scaler.consecutive, BOOL), TKI_FIELD(scaler.patience, INTEGER),
    TKI_FIELD(scaler.clean, INTEGER), TKI_FIELD(scaler.forgiven, INTEGER), TKI_FIELD(scaler.stuck, INTEGER),
    TKI_FIELD(adam.beta1, REAL), TKI_FIELD(adam.beta2, REAL), TKI_FIELD(adam.epsilon, REAL),
    TKI_FIELD(adam.weight_decay, REAL), TKI_FIELD(adam.l2, BOOL),
    TKI_WORDS(schedule.style, false,
              "constant linear cosine exponential plateau polynomial inverse_sqrt wsd_cosine wsd_linear wsd_sqrt "),
    TKI_WORDS(schedule.formulas, false, "neox nemo sagemaker transformers deepspeed "),
    TKI_FIELD(schedule.peak, REAL), TKI_FIELD(schedule.minimum, REAL), TKI_FIELD(schedule.warmup, REAL),
    TKI_FIELD(schedule.steps, INTEGER), TKI_FIELD(schedule.hold, REAL), TKI_FIELD(schedule.power, REAL),
    TKI_FIELD(schedule.timescale, REAL), TKI_FIELD(schedule.cycles, REAL), TKI_FIELD(schedule.linear_warmup, BOOL),
    TKI_WORDS(gpt.family, false, "gpt2 gpt_neox llama llama3 mistral mixtral "),
    TKI_FIXED(gpt.layers, INTEGER), TKI_FIXED(gpt.width, INTEGER), TKI_FIXED(gpt.heads, INTEGER),
    TKI_FIXED(gpt.vocab, INTEGER), TKI_FIXED(gpt.hidden, INTEGER), TKI_FIXED(gpt.kv_heads, INTEGER),
    TKI_FIXED(gpt.head_size, INTEGER), TKI_FIXED(gpt.tied, BOOL), TKI_FIXED(gpt.rms, BOOL),
    TKI_FIXED(gpt.parallel_residual, BOOL), TKI_FIXED(gpt.gated, BOOL), TKI_FIXED(gpt.no_bias, BOOL),
    TKI_FIXED(gpt.no_mlp_bias, BOOL), TKI_FIXED(gpt.mixture.experts, INTEGER),
    TKI_WORDS(gpt.activation, true, "identity gelu_tanh relu relu2 silu gelu gelu_sigmoid "),
    TKI_WORDS(gpt.positions, true, "learned rotary none "),
    TKI_FIXED(gpt.rope.share, REAL), TKI_FIXED(gpt.rope.interleaved, BOOL), TKI_FIELD(gpt.rope.base, REAL),
    TKI_FIELD(gpt.rope.factor, REAL), TKI_FIELD(gpt.rope.low, REAL), TKI_FIELD(gpt.rope.high, REAL),
    TKI_FIELD(gpt.rope.original_context, INTEGER), TKI_FIELD(gpt.context, INTEGER), TKI_FIELD(gpt.window, INTEGER),
    TKI_FIELD(gpt.embedding_dropout, REAL), TKI_FIELD(gpt.attention_dropout, REAL),
    TKI_FIELD(gpt.residual_dropout, REAL), TKI_FIELD(gpt.init_deviation, REAL), TKI_FIELD(gpt.norm_epsilon, REAL),
    TKI_WORDS(gpt.init, false, TKI_INIT_WORDS), TKI_WORDS(gpt.output_init, false, TKI_INIT_WORDS),
    TKI_FIELD(gpt.vocab_multiple, INTEGER), TKI_FIELD(gpt.begin_token, INTEGER), TKI_FIELD(gpt.pad_token, INTEGER),
    TKI_FIELD(gpt.mixture.active, INTEGER), TKI_WORDS(gpt.mixture.router, false, "top sinkhorn balanced "),
    TKI_FIELD(gpt.mixture.aux_loss, REAL), TKI_FIELD(gpt.mixture.z_loss, REAL)};
/* clang-format on */

/* The word with that number, or an empty one. */
static tki_file_name tki_word_of(const tki_field *field, int number) {
    const char *at = field->words;
    for (; number && *at; number--) at += strcspn(at, " ") + 1;
    tki_file_name word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(at, " "), at);
    return word;
}

static void tki_write_field(tki_env *env, tki_text *text, const tki_field *field, const tk_checkpoint_info *info) {
    const char *value = (const char *)info + field->offset;
    int number = 0;
    if (field->kind == TKI_FIELD_INTEGER) tki_text_add(env, text, "%lld", (long long)*(const int64_t *)value);
    if (field->kind == TKI_FIELD_REAL) tki_text_number(env, text, *(const double *)value);
    if (field->kind == TKI_FIELD_BOOL) tki_text_add(env, text, *(const bool *)value ? "true" : "false");
    if (field->kind != TKI_FIELD_WORD) return;
    memcpy(&number, value, sizeof number);
    if (!tki_word_of(field, number).text[0]) tki_fail(env, "tk_save: no %s is numbered %d", field->name, number);
    tki_text_string(env, text, tki_word_of(field, number).text);
}

static void tki_read_field(tki_json json, const tki_field *field, tk_checkpoint_info *info) {
    char *value = (char *)info + field->offset;
    if (!tki_json_given(json)) return;
    if (field->kind == TKI_FIELD_INTEGER) *(int64_t *)value = tki_json_integer(json);
    if (field->kind == TKI_FIELD_REAL) *(double *)value = tki_json_double(json);
    if (field->kind == TKI_FIELD_BOOL) *(bool *)value = tki_json_bool(json);
    if (field->kind != TKI_FIELD_WORD) return;
    int number = 0;
    while (tki_word_of(field, number).text[0] && !tki_json_is(json, tki_word_of(field, number).text)) number++;
    if (!tki_word_of(field, number).text[0]) tki_json_fail(json, "%s is none of: %s", field->name, field->words);
    if (!json.env->failed) memcpy(value, &number, sizeof number);
}

tki_file_name tki_rank_file(int64_t rank, const char *ending) {
    tki_file_name name;
    snprintf(name.text, sizeof name.text, "rank-%05lld%.16s", (long long)rank, ending);
    return name;
}

static tk_checkpoint_info tki_info_of_run(tk_run run) {
    const tk_context *tk = run.model->object.tk;
    const tk_gpt_desc *gpt = tki_gpt_desc_of(run.model);
    tk_checkpoint_info info = TKI_ZERO;
    info.step = run.step, info.seed = tk->seed, info.precision = tk->precision, info.ranks = tk->mesh.world.size;
    if (gpt) info.gpt = *gpt, info.own_block = gpt->block != tk_gpt_block;
    info.iteration = run.model->iteration, info.scaler = run.model->params->scaler, info.schedule = run.schedule;
    info.updates = run.optimizer ? run.optimizer->updates : -1;
    if (run.optimizer) info.adam = run.optimizer->desc;
    info.consumed = run.loader ? tk_loader_info_of(run.loader).consumed : -1;
    info.samples = tk_loader_info_of(run.loader).samples;
    return info;
}

static void tki_write_key(tki_env *env, tki_text *text, bool first, const char *key) {
    tki_text_add(env, text, "%s\n    ", first ? "" : ",");
    tki_text_string(env, text, key);
    tki_text_add(env, text, ": ");
}

void tki_manifest_begin(tki_env *env, tki_text *text, tk_run run) {
    const tk_checkpoint_info info = tki_info_of_run(run);
    tki_text_add(env, text, "{\n  \"format\": \"trainkit checkpoint\",\n  \"version\": %d,\n  \"seed\": \"%llu\"",
                 TKI_CHECKPOINT_VERSION, (unsigned long long)info.seed);
    for (const tki_field *field = tki_fields; field < tki_fields + TKI_COUNT(tki_fields); field++) {
        const bool integer = field->kind == TKI_FIELD_INTEGER;
        if (integer && fabs((double)*(const int64_t *)((const char *)&info + field->offset)) >= 1e18)
            tki_fail(env, "tk_save: %s has more than 18 digits", field->name);
        tki_text_add(env, text, ",\n  \"%s\": ", field->name);
        tki_write_field(env, text, field, &info);
    }
    tki_text_add(env, text, ",\n  \"gpt.end_tokens\": [");
    for (int64_t i = 0; i < tki_min(info.gpt.end_tokens.count, TK_MAX_END_TOKENS); i++)
        tki_text_add(env, text, "%s%lld", i ? ", " : "", (long long)info.gpt.end_tokens.ids[i]);
    tki_text_add(env, text, "],\n  \"settings\": {");
    for (const tk_setting *setting = run.settings; setting && setting->name; setting++) {
        tki_write_key(env, text, setting == run.settings, setting->name);
        tki_text_string(env, text, setting->value ? setting->value : "");
    }
    tki_text_add(env, text, "\n  },\n  \"parameters\": {");
    for (int64_t i = 0; i < run.model->params->count; i++) {
        tki_write_key(env, text, i == 0, run.model->params->list[i].info.name);
        tki_text_add(env, text, "%s", tki_describe(run.model->params->list[i].info.shape).text);
    }
    tki_text_add(env, text, "\n  },\n  \"files\": {");
    if (text->size > TKI_MOST_MANIFEST_BYTES / 2) tki_fail(env, "tk_save: the settings are too large for a manifest");
}

void tki_manifest_add_file(tki_env *env, tki_text *text, int64_t rank, const tki_checksum *sum) {
    tki_write_key(env, text, rank == 0, tki_rank_file(rank, ".safetensors").text);
    tki_text_add(env, text, "{\"bytes\": %lld, \"xxh64\": \"%s\"}", (long long)sum->size,
                 tki_checksum_digest(sum).text);
}

/* The last two lines of every version: the checksum of all that comes before them. */
static tki_file_name tki_seal_of(const char *text, int64_t size) {
    tki_checksum sum = TKI_ZERO;
    tki_checksum_add(&sum, text, size);
    tki_file_name seal;
    snprintf(seal.text, sizeof seal.text, "  \"xxh64\": \"%s\"\n}\n", tki_checksum_digest(&sum).text);
    return seal;
}

void tki_manifest_end(tki_env *env, tki_text *text) {
    tki_text_add(env, text, "\n  },\n");
    if (!env->failed) tki_text_add(env, text, "%s", tki_seal_of(text->bytes, text->size).text);
}

static void tki_read_settings(tki_env *env, tki_json object, tk_checkpoint_info *info) {
    int64_t count = 0;
    for (tki_json item = tki_json_first(object); item.kind; tki_json_next(&item)) count++;
    tk_setting *setting = (tk_setting *)tki_alloc(env, count + 1, sizeof *setting, "a checkpoint's settings");
    info->settings = setting;
    for (tki_json item = tki_json_first(object); setting && item.kind; tki_json_next(&item), setting++)
        setting->name = tki_json_string(tki_json_key(item)), setting->value = tki_json_string(item);
}

static void tki_read_manifest(tki_env *env, tki_manifest *manifest, tki_json all) {
    tk_checkpoint_info *info = &manifest->info;
    if (!tki_json_is(tki_json_get(all, "format"), "trainkit checkpoint"))
        tki_fail(env, "%s: is not a checkpoint's", manifest->path);
    const int64_t version = tki_json_integer(tki_json_get(all, "version"));
    if (version != TKI_CHECKPOINT_VERSION)
        tki_fail(env, "%s: has format version %lld, and this trainkit reads up to %d", manifest->path,
                 (long long)version, TKI_CHECKPOINT_VERSION);
    char *seed = tki_json_string(tki_json_get(all, "seed"));
    if (seed) info->seed = strtoull(seed, NULL, 10);
    tki_free(env, seed);
    const char *names[TKI_COUNT(tki_fields)];
    tki_json values[TKI_COUNT(tki_fields)];
    for (int i = 0; i < TKI_COUNT(tki_fields); i++) names[i] = tki_fields[i].name;
    tki_json_pick(all, names, values, TKI_COUNT(tki_fields));
    for (int i = 0; i < TKI_COUNT(tki_fields); i++) tki_read_field(values[i], &tki_fields[i], info);
    tk_end_tokens *ends = &info->gpt.end_tokens;
    for (tki_json id = tki_json_first(tki_json_get(all, "gpt.end_tokens")); id.kind && ends->count < TK_MAX_END_TOKENS;)
        ends->ids[ends->count++] = tki_json_take_integer(&id);
    tki_read_settings(env, tki_json_get(all, "settings"), info);
    manifest->parameters = tki_json_get(all, "parameters"), manifest->files = tki_json_get(all, "files");
    tki_json_expect(manifest->parameters, TKI_JSON_OBJECT);
    int64_t files = 0;
    for (tki_json file = tki_json_first(manifest->files); file.kind; tki_json_next(&file))
        if (!tki_json_is(tki_json_key(file), tki_rank_file(files++, ".safetensors").text))
            tki_json_fail(file, "this is not the next rank's file");
    if (files != info->ranks || info->step < 0 || info->iteration < 0)
        tki_fail(env, "%s: its counts are impossible", manifest->path);
}

bool tki_manifest_open(tki_env *env, tki_manifest *manifest, const char *folder) {
    memset(manifest, 0, sizeof *manifest);
    manifest->path = tki_join_path(env, folder, TKI_MANIFEST);
    tki_file file;
    tki_file_open(env, &file, manifest->path);
    const int64_t size = file.size, sealed = size - (int64_t)strlen(tki_seal_of("", 0).text);
    if (size > TKI_MOST_MANIFEST_BYTES) tki_fail(env, "%s: is too large for a manifest", manifest->path);
    manifest->text = (char *)tki_alloc_raw(env, size + 1, "a manifest");
    tki_file_read(env, &file, 0, manifest->text, size);
    tki_file_close(env, &file);
    if (env->failed) return false;
    if (sealed < 0 ||
        memcmp(manifest->text + sealed, tki_seal_of(manifest->text, sealed).text, (size_t)(size - sealed)) != 0)
        return tki_fail(env, "%s: is damaged or was edited: its checksum is wrong", manifest->path);
    manifest->sealed = true;
    tki_read_manifest(env, manifest, tki_json_parse(env, manifest->path, manifest->text, size));
    return !env->failed;
}

void tki_manifest_close(tki_env *env, tki_manifest *manifest) {
    for (const tk_setting *setting = manifest->info.settings; setting && setting->name; setting++)
        tki_free(env, (void *)setting->name), tki_free(env, (void *)setting->value);
    tki_free(env, (void *)manifest->info.settings);
    tki_free(env, manifest->text);
    tki_free(env, manifest->path);
    memset(manifest, 0, sizeof *manifest);
}

static void tki_compare_gpts(tki_env *env, const tki_manifest *manifest, const tk_gpt_desc *gpt) {
    tk_checkpoint_info own = TKI_ZERO;
    own.gpt = *gpt;
    for (const tki_field *field = tki_fields; field < tki_fields + TKI_COUNT(tki_fields); field++) {
        if (!field->fixed) continue;
        tki_text saved = TKI_ZERO, wanted = TKI_ZERO;
        tki_write_field(env, &saved, field, &manifest->info), tki_write_field(env, &wanted, field, &own);
        if (saved.bytes && wanted.bytes && strcmp(saved.bytes, wanted.bytes) != 0)
            tki_fail(env, "%s: the checkpoint's model has %s %s, but this one has %s", manifest->path,
                     field->name + strlen("gpt."), saved.bytes, wanted.bytes);
        tki_text_close(env, &saved), tki_text_close(env, &wanted);
    }
}

bool tki_manifest_fits(const tki_manifest *manifest, const tk_model *model) {
    tki_env *env = &model->object.tk->env;
    const tk_params *params = model->params;
    if (manifest->info.gpt.layers && tki_gpt_desc_of(model)) tki_compare_gpts(env, manifest, tki_gpt_desc_of(model));
    bool *found = (bool *)tki_alloc(env, params->count + 1, sizeof *found, "a checkpoint's parameters");
    tki_json all = manifest->parameters;
    all.env = env;
    for (tki_json item = tki_json_first(all); item.kind; tki_json_next(&item)) {
        char *name = tki_json_string(tki_json_key(item));
        const tki_param *param = name ? tki_params_find(params, name) : NULL;
        tk_shape shape = TKI_ZERO;
        for (tki_json size = tki_json_first(item); size.kind && shape.rank < TK_MAX_RANK;)
            shape.size[shape.rank++] = tki_json_take_integer(&size);
        if (name && !param) tki_fail(env, "%s: the checkpoint has %s, but this model does not", manifest->path, name);
        if (param && !tki_same_shape(shape, param->info.shape))
            tki_fail(env, "%s: the checkpoint's %s is %s, but this model's is %s", manifest->path, name,
                     tki_describe(shape).text, tki_describe(param->info.shape).text);
        if (param && found) found[param - params->list] = true;
        tki_free(env, name);
    }
    for (int64_t i = 0; found && i < params->count; i++)
        if (!found[i])
            tki_fail(env, "%s: this model has %s, but the checkpoint does not", manifest->path,
                     params->list[i].info.name);
    tki_free(env, found);
    return !env->failed;
}

/* ======== store/slices ============================================================================================ */

/* A rank's file of a checkpoint: its slices of the masters and of the moments, and where each lies in its parameter. */

enum { TKI_MASTERS, TKI_MEANS, TKI_VARIANCES, TKI_SLICE_KINDS, TKI_FP8_RECORDS = TKI_SLICE_KINDS };

/* A tensor on its way to a file. */
typedef struct tki_slice {
    tki_weights from;
    int64_t count;
    bool on_host;
} tki_slice;

/* It starts as all zero, and may be used again for another file. */
typedef struct tki_slices {
    tki_safetensors_writer writer;
    tki_checksum sum;
    tki_slice *list;
    int64_t count;
    tki_device *device; /* that has them; NULL once they are in the copy */
    char *copy;
    int64_t copy_bytes;
} tki_slices;

/* Begins the file with the slices that this rank counts. All of the file's own memory is from `env`, which need not be
 * the context's. tki_slices_write has to follow, also after an error. */
TKI_API void tki_slices_begin(tki_env *env, tki_slices *slices, const char *path, tk_run run);
/* Takes room for the copy from the context's allocator. This has to come before tki_slices_copy. */
TKI_API void tki_slices_reserve(tk_context *tk, tki_slices *slices, tk_run run);
/* Copies them to host memory, so that training may go on. */
TKI_API void tki_slices_copy(tk_context *tk, tki_slices *slices);
/* Writes and syncs the file. After a copy, any thread may. */
TKI_API bool tki_slices_write(tki_env *env, tki_slices *slices);

/* Adds the elements that a file has of this rank's slices to found[parameter][kind], and loads them if asked. */
TKI_API void tki_slices_read(const char *path, tk_run run, bool load, int64_t *found);

#include <stdio.h>

enum { TKI_SLICE_CHUNK = 1 << 18 /* elements that move at a time */ };

typedef struct tki_tensor_name {
    char text[2 * TKI_MAX_NAME];
} tki_tensor_name;

static tki_tensor_name tki_slice_name(int kind, const tki_param *param) {
    static const char *const kinds[] = {"weights", "adam.m", "adam.v", "fp8"};
    tki_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s/%s", kinds[kind], param->info.name);
    return name;
}

/* This rank's slice of a kind, which has no data if there is none. */
static tki_weights tki_slice_of(tk_run run, int64_t index, int kind) {
    const tki_param *param = &run.model->params->list[index];
    tki_weights slice = {NULL, NULL, TK_F32};
    if (kind == TKI_MASTERS) return param->weights;
    if (run.optimizer && tki_is_trained(param))
        slice.data = kind == TKI_MEANS ? run.optimizer->entries[index].m : run.optimizer->entries[index].v;
    return slice;
}

/* A weight's records of FP8, which all ranks have and the first one saves. They have no data if there are none. */
static tki_slice tki_records_to_save(const tki_param *param) {
    tki_slice slice = {
        {param->owner->object.tk->mesh.world.rank ? NULL : tki_fp8_records(param), NULL, TK_F32}, 0, true};
    if (slice.from.data) slice.count = (int64_t)TKI_SCALINGS * (1 + param->owner->fp8->desc.history);
    return slice;
}

/* Where a slice lies. The parameter is taken as rows of `row` elements; from each row come the runs, end to end; and of
 * all those the slice starts at element `first`. */
typedef struct tki_placing {
    int64_t row, first, taken; /* the last is the runs' total */
    tk_range runs[TKI_MOST_PIECES];
} tki_placing;

static void tki_note_placing(tki_env *env, tki_safetensors_writer *writer, const tki_param *param) {
    const tki_cut *cut = &param->cut;
    int64_t inner = 1, before = 0;
    for (int axis = cut->axis + 1; cut->ranks && axis < cut->whole.rank; axis++) inner *= cut->whole.size[axis];
    const long long row = cut->ranks ? cut->whole.size[cut->axis] * inner : param->info.count;
    /* The experts in front of this rank's are whole rows, and its cut would take as much of each as of its own. */
    const int64_t first = param->first + (param->expert ? param->held.first / param->held.count * param->stored : 0);
    tki_text text = TKI_ZERO;
    tki_text_add(env, &text, "{\"row\": %lld, \"first\": %lld, \"runs\": [", row, (long long)first);
    if (!cut->ranks) tki_text_add(env, &text, "[0, %lld]", row);
    for (int i = 0; cut->ranks && i < TKI_MOST_PIECES && cut->pieces[i]; before += cut->pieces[i++]) {
        const int64_t start = cut->rank * cut->shares[i], count = tki_min(cut->shares[i], cut->pieces[i] - start);
        tki_text_add(env, &text, "%s[%lld, %lld]", i ? ", " : "", (long long)(before + start) * inner,
                     (long long)count * inner);
    }
    tki_text_add(env, &text, "]}");
    if (!env->failed) tki_safetensors_note(env, writer, tki_slice_name(TKI_MASTERS, param).text, text.bytes);
    tki_text_close(env, &text);
}

void tki_slices_begin(tki_env *env, tki_slices *slices, const char *path, tk_run run) {
    const tk_params *params = run.model->params;
    tki_safetensors_create(env, &slices->writer, path);
    memset(&slices->sum, 0, sizeof slices->sum);
    slices->writer.file.checksum = &slices->sum;
    slices->device = params->object.tk->device, slices->count = 0;
    slices->list =
        (tki_slice *)tki_alloc(env, (TKI_SLICE_KINDS + 1) * params->count, sizeof(tki_slice), "a checkpoint's slices");
    for (int64_t i = 0; i < params->count && !env->failed; i++) {
        const tki_param *param = &params->list[i];
        const tki_slice records = tki_records_to_save(param);
        const int64_t shape[2] = {TKI_SCALINGS, records.count / TKI_SCALINGS};
        if (records.count && tki_safetensors_declare(env, &slices->writer, tki_slice_name(TKI_FP8_RECORDS, param).text,
                                                     TK_F32, 2, shape))
            slices->list[slices->count++] = records;
        if (!param->counted || !param->count) continue;
        tki_note_placing(env, &slices->writer, param);
        for (int kind = 0; kind < TKI_SLICE_KINDS; kind++) {
            tki_slice slice = {tki_slice_of(run, i, kind), param->count, false};
            if (slice.from.type == TK_F16)
                slice.from.data = slice.from.master, slice.from.master = NULL, slice.from.type = TK_F32;
            if (slice.from.data && tki_safetensors_declare(env, &slices->writer, tki_slice_name(kind, param).text,
                                                           TK_F32, 1, &slice.count))
                slices->list[slices->count++] = slice;
        }
    }
}

/* Downloads some elements of a slice to 4 bytes each of host memory, and returns them there. */
static tki_weights tki_download_slice(tki_device *device, tki_weights from, int64_t count, void *to) {
    const int64_t bytes = count * tki_type_size(from.type);
    const tki_weights host = {to, from.master ? (char *)to + bytes : NULL, from.type};
    tki_download(device, host.data, from.data, bytes);
    tki_download(device, host.master, from.master, count * tki_master_size(from.type));
    return host;
}

void tki_slices_reserve(tk_context *tk, tki_slices *slices, tk_run run) {
    const tk_params *params = run.model->params;
    int64_t bytes = 0;
    for (int64_t i = 0; i < params->count; i++) {
        bytes += 4 * tki_records_to_save(&params->list[i]).count;
        for (int kind = 0; kind < TKI_SLICE_KINDS && params->list[i].counted; kind++)
            bytes += tki_slice_of(run, i, kind).data ? 4 * params->list[i].count : 0;
    }
    if (bytes <= slices->copy_bytes) return;
    tki_free(&tk->env, slices->copy);
    slices->copy = (char *)tki_alloc_raw(&tk->env, bytes, "the copy that a checkpoint is written from");
    slices->copy_bytes = slices->copy ? bytes : 0;
    if (!slices->copy) return;
    tki_prefer_huge_pages(slices->copy, bytes);
    memset(slices->copy, 0, (size_t)bytes); /* the system gives pages only when they are touched */
}

void tki_slices_copy(tk_context *tk, tki_slices *slices) {
    char *to = slices->copy;
    for (tki_slice *slice = slices->list; to && slice < slices->list + slices->count; to += 4 * slice++->count) {
        if (slice->on_host) slice->from.data = memcpy(to, slice->from.data, (size_t)(4 * slice->count));
        if (!slice->on_host) slice->from = tki_download_slice(tk->device, slice->from, slice->count, to);
    }
    slices->device = NULL;
}

bool tki_slices_write(tki_env *env, tki_slices *slices) {
    float *joined = (float *)tki_alloc_raw(env, (int64_t)2 * TKI_SLICE_CHUNK * sizeof *joined, "writing a checkpoint");
    for (int64_t i = 0; i < slices->count; i++)
        for (int64_t done = 0; done < slices->list[i].count && !env->failed; done += TKI_SLICE_CHUNK) {
            const int64_t count = tki_min(TKI_SLICE_CHUNK, slices->list[i].count - done);
            tki_weights from = tki_weights_at(slices->list[i].from, done);
            if (slices->device && !slices->list[i].on_host)
                from = tki_download_slice(slices->device, from, count, joined + TKI_SLICE_CHUNK);
            if (slices->device && slices->device->env->failed) tki_fail(env, "%s", slices->device->env->message);
            if (from.master && !env->failed) tki_weights_join(joined, from, count);
            tki_safetensors_append(env, &slices->writer, from.master ? joined : from.data, 4 * count);
        }
    tki_free(env, joined);
    tki_free(env, slices->list);
    slices->list = NULL, slices->count = 0;
    return tki_safetensors_finish(env, &slices->writer);
}

static tki_placing tki_read_placing(tki_json note, const tki_param *param, int64_t count) {
    char *text = tki_json_string(note);
    tki_placing placing = TKI_ZERO;
    if (!text) return placing;
    const tki_json all = tki_json_parse(note.env, note.path, text, (int64_t)strlen(text));
    placing.row = tki_json_integer(tki_json_get(all, "row")),
    placing.first = tki_json_integer(tki_json_get(all, "first"));
    bool possible = placing.row > 0 && param->info.count % placing.row == 0 && placing.first >= 0;
    tki_json run = tki_json_first(tki_json_get(all, "runs"));
    for (int64_t i = 0, end = 0; run.kind && possible; tki_json_next(&run), i++) {
        tki_json number = tki_json_first(run);
        const int64_t first = tki_json_take_integer(&number), taken = tki_json_take_integer(&number);
        possible = i < TKI_MOST_PIECES && first >= end && taken >= 0 && (end = first + taken) <= placing.row;
        if (possible) placing.runs[i].first = first, placing.runs[i].count = taken, placing.taken += taken;
    }
    if (!possible || placing.first + count > param->info.count / placing.row * placing.taken)
        tki_fail(note.env, "%s: its slice of %s does not lie in that", note.path, param->info.name);
    tki_free(note.env, text);
    return placing;
}

/* The parameter's element that is number `index` of the slice, and the run that follows it in both. */
static tk_range tki_place_in_whole(const tki_placing *placing, int64_t index) {
    int64_t at = (placing->first + index) % placing->taken;
    const tk_range *run = placing->runs;
    for (; at >= run->count; run++) at -= run->count;
    const tk_range whole = {(placing->first + index) / placing->taken * placing->row + run->first + at,
                            run->count - at};
    return whole;
}

/* Returns how many of its elements are this rank's. With `room`, for three chunks, it loads those. */
static int64_t tki_load_slice(const tki_safetensors *file, const tki_stored *tensor, const tki_placing *placing,
                              const tki_param *param, tki_weights to, float *room) {
    tk_context *tk = param->owner->object.tk;
    int64_t found = 0, read_from = 0, read_to = 0;
    for (int64_t index = 0; index < tensor->count && placing->taken && tk_ok(tk);) {
        const tk_range whole = tki_place_in_whole(placing, index), own = tki_find_in_slice(param, whole.first);
        int64_t count = tki_min(tki_min(whole.count, own.count), tensor->count - index);
        if (own.first >= 0 && room) {
            const tki_weights host = {room + TKI_SLICE_CHUNK, to.master ? room + (int64_t)2 * TKI_SLICE_CHUNK : NULL,
                                      to.type};
            if (index >= read_to) {
                read_from = index, read_to = tki_min(tensor->count, index + TKI_SLICE_CHUNK);
                if (!tki_safetensors_read(&tk->env, file, tensor, read_from, read_to - read_from, room)) break;
            }
            count = tki_min(count, read_to - index);
            tki_weights_split(host, room + (index - read_from), count);
            const tki_weights at = tki_weights_at(to, own.first);
            tki_upload(tk->device, at.data, host.data, count * tki_type_size(to.type));
            tki_upload(tk->device, at.master, host.master, count * tki_master_size(to.type));
        }
        index += count, found += own.first >= 0 ? count : 0;
    }
    return found;
}

/* A longer history is cut short, and a shorter one goes on with zeros. */
static void tki_load_records(const tki_safetensors *file, const tki_param *param) {
    tki_env *env = &param->owner->object.tk->env;
    float *record = tki_fp8_records(param);
    const tki_stored *tensor = record ? tki_safetensors_find(file, tki_slice_name(TKI_FP8_RECORDS, param).text) : NULL;
    if (!tensor) return;
    const int64_t room = 1 + param->owner->fp8->desc.history, saved = tensor->count / TKI_SCALINGS;
    for (int i = 0; i < TKI_SCALINGS && !env->failed; i++, record += room) {
        memset(record, 0, (size_t)room * sizeof *record);
        if (tki_safetensors_read(env, file, tensor, i * saved, tki_min(saved, room), record) &&
            !tki_is_positive(record[0]))
            tki_fail(env, "%s: %s has a scale of %g", file->file.path, tensor->name, (double)record[0]);
    }
}

void tki_slices_read(const char *path, tk_run run, bool load, int64_t *found) {
    tk_params *params = run.model->params;
    tki_env *env = &params->object.tk->env;
    tki_safetensors file;
    tki_safetensors_open(env, &file, path);
    float *room =
        !load ? NULL : (float *)tki_alloc_raw(env, (int64_t)3 * TKI_SLICE_CHUNK * sizeof *room, "reading a checkpoint");
    for (tki_json note = tki_json_first(file.metadata); note.kind; tki_json_next(&note)) {
        char *name = tki_json_string(tki_json_key(note));
        const tki_param *param =
            name && tki_starts_with(name, "weights/") ? tki_params_find(params, name + strlen("weights/")) : NULL;
        tki_free(env, name);
        for (int kind = 0; param && kind < TKI_SLICE_KINDS; kind++) {
            const tki_stored *tensor = tki_safetensors_find(&file, tki_slice_name(kind, param).text);
            const tki_weights to = tki_slice_of(run, param - params->list, kind);
            if (!tensor || !to.data) continue;
            const tki_placing placing = tki_read_placing(note, param, tensor->count);
            found[(param - params->list) * TKI_SLICE_KINDS + kind] +=
                tki_load_slice(&file, tensor, &placing, param, to, room);
        }
    }
    for (int64_t i = 0; load && i < params->count; i++) tki_load_records(&file, &params->list[i]);
    if (load) tki_fp8_adopt(params);
    tki_free(env, room);
    tki_safetensors_close(env, &file);
}

/* ======== store/resume ============================================================================================ */

/* Finding checkpoints, and resuming from them. */

/* "folder/step-1000" and an ending, for the caller to free. */
TKI_API char *tki_step_path(tki_env *env, const char *folder, int64_t step, const char *ending);
/* The highest step below `limit` that has a checkpoint in the folder, whole or not; -1 if there is none. */
TKI_API int64_t tki_step_before(tki_env *env, const char *folder, int64_t limit);
/* Whether a run is one that can be saved or loaded. If not, it sets an error that names `call`. */
TKI_API bool tki_check_run(tk_context *tk, const char *call, tk_run run);

#include <stdio.h>
#include <stdlib.h>

enum { TKI_CHECKED_AT_ONCE = 1 << 20 };

struct tk_checkpoint {
    tki_object object;
    char *folder;
    tki_manifest manifest;
    int64_t passed_over;
    char damage[sizeof(((tki_env *)0)->message)];
};

char *tki_step_path(tki_env *env, const char *folder, int64_t step, const char *ending) {
    char name[64];
    snprintf(name, sizeof name, "step-%lld%s", (long long)step, ending);
    return tki_join_path(env, folder, name);
}

/* Whether a folder has any file of a checkpoint. One that cannot be listed may have. */
static bool tki_is_checkpoint(tki_env *env, const char *path) {
    if (!path || tki_path_kind_of(path) != TKI_PATH_FOLDER) return false;
    tki_listing listing;
    bool found = !tki_list_folder(env, &listing, path);
    for (int64_t i = 0; i < listing.count; i++)
        found |=
            strcmp(listing.names[i], TKI_MANIFEST) == 0 || tki_matches("rank-?????*.safetensors", listing.names[i]);
    tki_listing_close(env, &listing);
    return found;
}

int64_t tki_step_before(tki_env *env, const char *folder, int64_t limit) {
    if (tki_path_kind_of(folder) != TKI_PATH_FOLDER) return -1;
    tki_listing listing;
    tki_list_folder(env, &listing, folder);
    int64_t best = -1;
    for (bool found = false; !found && !env->failed; limit = best) {
        best = -1;
        for (int64_t i = 0; i < listing.count; i++) {
            const char *digits = tki_starts_with(listing.names[i], "step-") ? listing.names[i] + strlen("step-") : "";
            const size_t length = strspn(digits, "0123456789");
            const int64_t step = length && length <= 18 && !digits[length] && (*digits != '0' || length == 1)
                                     ? strtoll(digits, NULL, 10)
                                     : -1;
            if (step < limit) best = tki_max(best, step);
        }
        char *path = best < 0 ? NULL : tki_step_path(env, folder, best, "");
        found = best < 0 || tki_is_checkpoint(env, path);
        tki_free(env, path);
    }
    tki_listing_close(env, &listing);
    return env->failed ? -1 : best;
}

int64_t tk_latest_step(tk_context *tk, const char *folder) {
    if (tk && !folder) tki_fail(&tk->env, "tk_latest_step: there is no folder");
    return tk && tk_ok(tk) && folder ? tki_step_before(&tk->env, folder, INT64_MAX) : -1;
}

static void tki_check_file(tki_env *env, const char *folder, int64_t rank, tki_json entry, char *room) {
    char *path = tki_join_path(env, folder, tki_rank_file(rank, ".safetensors").text);
    const int64_t bytes = tki_json_integer(tki_json_get(entry, "bytes"));
    tki_checksum sum = TKI_ZERO;
    tki_file file;
    if (tki_file_open(env, &file, path) && file.size != bytes)
        tki_fail(env, "%s: is damaged: it has %lld bytes, and was written with %lld", path, (long long)file.size,
                 (long long)bytes);
    while (sum.size < bytes &&
           tki_file_read(env, &file, sum.size, room, tki_min(bytes - sum.size, TKI_CHECKED_AT_ONCE)))
        tki_checksum_add(&sum, room, tki_min(bytes - sum.size, TKI_CHECKED_AT_ONCE));
    if (!env->failed && !tki_json_is(tki_json_get(entry, "xxh64"), tki_checksum_digest(&sum).text))
        tki_fail(env, "%s: is damaged: its checksum is wrong", path);
    tki_file_close(env, &file);
    tki_free(env, path);
}

/* Tries the checkpoint's folder, on every rank together. Damage is no error: it is noted, and the answer is false. */
static bool tki_try_checkpoint(tk_checkpoint *checkpoint, int64_t named_step) {
    tk_context *tk = checkpoint->object.tk;
    char *room = (char *)tki_alloc_raw(&tk->env, TKI_CHECKED_AT_ONCE, "checking a checkpoint");
    if (!room) return false;
    tki_env trial;
    tki_env_init(&trial, tk->env.allocator);
    memset(trial.message, 0, sizeof trial.message);
    tki_manifest_close(&tk->env, &checkpoint->manifest);
    const bool readable = tki_manifest_open(&trial, &checkpoint->manifest, checkpoint->folder);
    if (readable) {
        if (named_step >= 0 && named_step != checkpoint->manifest.info.step)
            tki_fail(&trial, "%s: is misnamed: it holds step %lld", checkpoint->folder,
                     (long long)checkpoint->manifest.info.step);
        int64_t rank = 0;
        for (tki_json entry = tki_json_first(checkpoint->manifest.files); entry.kind; tki_json_next(&entry), rank++)
            if (rank % tk->mesh.world.size == tk->mesh.world.rank)
                tki_check_file(&trial, checkpoint->folder, rank, entry, room);
    }
    tki_free(&tk->env, room);
    if ((checkpoint->manifest.sealed && !readable) || tki_starts_with(trial.message, "out of memory"))
        tki_fail(&tk->env, "%s", trial.message);
    const char *all = (const char *)tki_gather(&tk->mesh, TK_GROUP_WORLD, trial.message, sizeof trial.message);
    for (int rank = 0; all && rank < tk->mesh.world.size; rank++, all += sizeof trial.message) {
        if (!*all) continue;
        if (!checkpoint->passed_over++) memcpy(checkpoint->damage, all, sizeof checkpoint->damage);
        return false;
    }
    return tk_ok(tk);
}

static void tki_checkpoint_destroy(tki_object *object) {
    tki_manifest_close(&object->tk->env, &((tk_checkpoint *)object)->manifest);
    tki_free(&object->tk->env, ((tk_checkpoint *)object)->folder);
}

tk_checkpoint *tk_checkpoint_open(tk_context *tk, const char *path) {
    if (tk && (!path || !*path)) tki_fail(&tk->env, "tk_checkpoint_open: there is no path");
    tk_checkpoint *checkpoint =
        (tk_checkpoint *)tki_object_new(tk, sizeof *checkpoint, tki_checkpoint_destroy, "a checkpoint");
    if (!tk || !checkpoint || !path) return NULL;
    tki_env *env = &tk->env;
    const tki_path_kind kind = tki_path_kind_of(path);
    if (kind != TKI_PATH_MISSING && kind != TKI_PATH_FOLDER)
        tki_fail(env, "%s: is a file, and a checkpoint is a folder", path);
    int64_t step = tki_step_before(env, path, INT64_MAX);
    const bool alone = step < 0 && tki_is_checkpoint(env, path);
    tki_agree(&tk->mesh, (uint64_t)(step - alone), "the checkpoints that they see; they need a shared folder");
    bool whole = alone && (checkpoint->folder = tki_copy_string(env, path)) && tki_try_checkpoint(checkpoint, -1);
    for (; step >= 0 && !whole; step = tki_step_before(env, path, step)) {
        tki_free(env, checkpoint->folder);
        checkpoint->folder = tki_step_path(env, path, step, "");
        whole = tki_try_checkpoint(checkpoint, step);
    }
    if (!whole && checkpoint->passed_over)
        tki_fail(env, "%s%s", checkpoint->damage, alone ? "" : "; no checkpoint beside it is whole");
    if (whole && tk_ok(tk)) return checkpoint;
    tk_checkpoint_free(checkpoint);
    return NULL;
}

tk_checkpoint_info tk_checkpoint_info_of(const tk_checkpoint *checkpoint) {
    tk_checkpoint_info info = TKI_ZERO;
    if (!checkpoint) return info;
    info = checkpoint->manifest.info;
    info.path = checkpoint->folder, info.passed_over = checkpoint->passed_over, info.damage = checkpoint->damage;
    return info;
}

void tk_checkpoint_free(tk_checkpoint *checkpoint) { tki_object_free((tki_object *)checkpoint); }

bool tki_check_run(tk_context *tk, const char *call, tk_run run) {
    if (!tk || !tk_ok(tk)) return false;
    if (tki_model_context(run.model) != tk)
        return tki_fail(&tk->env, "%s: the run needs a model of this context", call);
    if (run.optimizer && run.optimizer->params != run.model->params)
        return tki_fail(&tk->env, "%s: the optimizer is not the model's", call);
    if (tk->device->backend == tk_shapes_only()) return tki_fail(&tk->env, "%s: shapes have no weights", call);
    return tki_outside_blocks(tk, call);
}

/* Goes through the files, to load this rank's slices or only to see that they are all there. */
static void tki_visit_files(const tk_checkpoint *checkpoint, tk_run run, bool load) {
    tki_env *env = &checkpoint->object.tk->env;
    tk_params *params = run.model->params;
    int64_t *found = (int64_t *)tki_alloc(env, TKI_SLICE_KINDS * params->count, sizeof *found, "reading a checkpoint");
    for (int64_t rank = 0; rank < checkpoint->manifest.info.ranks && !env->failed; rank++) {
        char *path = tki_join_path(env, checkpoint->folder, tki_rank_file(rank, ".safetensors").text);
        if (path) tki_slices_read(path, run, load, found);
        tki_free(env, path);
    }
    for (int64_t i = 0; found && i < TKI_SLICE_KINDS * params->count; i++) {
        const tki_param *p = &params->list[i / TKI_SLICE_KINDS];
        const bool masters = i % TKI_SLICE_KINDS == TKI_MASTERS;
        if (found[i] == p->count || (!masters && !(run.optimizer && tki_is_trained(p)))) continue;
        tki_fail(env,
                 masters ? "%s: its files do not hold all of %s"
                         : "%s: has no optimizer state for %s, which was frozen; load the weights alone",
                 checkpoint->folder, p->info.name);
    }
    tki_free(env, found);
}

int64_t tk_resume(const tk_checkpoint *checkpoint, tk_run run) {
    if (!checkpoint || !tki_check_run(checkpoint->object.tk, "tk_resume", run)) return 0;
    tk_context *tk = checkpoint->object.tk;
    const tk_checkpoint_info *info = &checkpoint->manifest.info;
    if ((run.optimizer && info->updates < 0) || (run.loader && info->consumed < 0))
        tki_fail(&tk->env, "%s: was saved with no %s", checkpoint->folder,
                 run.optimizer && info->updates < 0 ? "optimizer" : "loader");
    if (!tk_ok(tk) || !tki_manifest_fits(&checkpoint->manifest, run.model)) return 0;
    tk_params *params = run.model->params;
    tki_visit_files(checkpoint, run, false);
    tk_zero_gradients(params);
    for (int64_t i = 0; i < params->count && tk_ok(tk); i++) tki_weights_will_change(params, &params->list[i]);
    tki_visit_files(checkpoint, run, true);
    tk_seek(run.loader, info->consumed);
    if (run.optimizer && tk_ok(tk)) {
        tk_scaler scaler = params->scaler;
        if (scaler.window && info->scaler.window) {
            scaler.scale = fmax(info->scaler.scale, scaler.min_scale);
            scaler.clean = tki_min(info->scaler.clean, scaler.window - 1), scaler.forgiven = info->scaler.forgiven;
        }
        if (scaler.scale == info->scaler.scale) scaler.stuck = info->scaler.stuck;
        tk_set_scaler(params, scaler);
        run.optimizer->updates = info->updates, run.model->iteration = info->iteration;
    }
    run.model->checkpointed = info->step;
    tki_agree(&tk->mesh, 0, "resuming");
    return tk_ok(tk) ? info->step : 0;
}

/* ======== store/saver ============================================================================================= */

/* Saving checkpoints. */

#include <stdio.h>

/* The ranks write their files into a hidden folder, each followed by a receipt that holds its checksum. Rank 0 collects
 * those into the manifest and renames the folder. So a save in the background needs no communicator. */
struct tk_saver {
    tki_object object;
    char *folder, *stage;
    tk_saver_desc desc;
    tki_file lock;
    tk_world world;
    double timeout;

    /* These are the writer's until it has been joined. */
    tki_env env;
    tki_slices slices;
    tki_text manifest;
    int64_t step, previous; /* checkpoints after the previous step of this run are another's */
    tki_thread thread;
    bool pending;

    int64_t saved;         /* these three are atomic */
    bool ended, abandoned; /* the writer has; and it should not wait for other ranks, as they have failed */
};

static void tki_collect_receipt(tk_saver *saver, int rank, double deadline) {
    tki_env *env = &saver->env;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(rank, ".receipt").text);
    while (!env->failed && !tki_path_kind_of(path)) {
        if (tki_seconds() > deadline || __atomic_load_n(&saver->abandoned, __ATOMIC_ACQUIRE))
            tki_fail(env, "%s: timed out while waiting for the file of rank %d", saver->stage, rank);
        tki_pause(2);
    }
    tki_checksum sum;
    tki_file file;
    if (tki_file_open(env, &file, path) && tki_file_read(env, &file, 0, &sum, sizeof sum))
        tki_manifest_add_file(env, &saver->manifest, rank, &sum);
    tki_file_close(env, &file);
    tki_remove_file(env, path);
    tki_free(env, path);
}

static void tki_set_step_aside(tki_env *env, const char *folder, int64_t step) {
    char *path = tki_step_path(env, folder, step, "");
    for (int attempt = 1; !env->failed && tki_path_kind_of(path); attempt++) {
        char ending[24];
        snprintf(ending, sizeof ending, attempt == 1 ? ".old" : ".old%d", attempt);
        char *aside = tki_step_path(env, folder, step, ending);
        if (aside && !tki_path_kind_of(aside)) tki_rename(env, path, aside);
        tki_free(env, aside);
    }
    tki_free(env, path);
}

/* Removes the files that the manifest lists, and it last, so that a removal that is cut short is taken up again.
 * A folder with no manifest to vouch for it stays, and so does one behind a link, or one that is protected. */
static void tki_remove_checkpoint(tki_env *env, const char *folder) {
    tki_env trial;
    tki_env_init(&trial, env->allocator);
    tki_manifest manifest;
    const bool ours = tki_manifest_open(&trial, &manifest, folder) && tki_remove_if_empty(folder);
    for (int64_t rank = 0; ours && rank <= manifest.info.ranks; rank++) {
        char *path = tki_join_path(
            env, folder, rank < manifest.info.ranks ? tki_rank_file(rank, ".safetensors").text : TKI_MANIFEST);
        if (path) tki_remove_file(&trial, path);
        tki_free(env, path);
    }
    if (ours) tki_remove_if_empty(folder);
    if (trial.failed && tki_starts_with(trial.message, "out of memory")) tki_fail(env, "%s", trial.message);
    tki_manifest_close(&trial, &manifest);
}

static void tki_commit(tk_saver *saver) {
    tki_env *env = &saver->env;
    const char *folder = saver->folder;
    tki_manifest_add_file(env, &saver->manifest, 0, &saver->slices.sum);
    const double deadline = tki_seconds() + saver->timeout;
    for (int rank = 1; rank < saver->world.size; rank++) tki_collect_receipt(saver, rank, deadline);
    tki_manifest_end(env, &saver->manifest);
    tki_write_into(env, saver->stage, TKI_MANIFEST, saver->manifest.bytes, saver->manifest.size);
    tki_set_step_aside(env, folder, saver->step);
    char *path = tki_step_path(env, folder, saver->step, "");
    tki_rename(env, saver->stage, path);
    tki_free(env, path);
    for (int64_t step = INT64_MAX; (step = tki_step_before(env, folder, step)) > saver->previous;)
        if (step != saver->step) tki_set_step_aside(env, folder, step);
    tki_sync_folder(env, folder);
    if (!env->failed) __atomic_store_n(&saver->saved, saver->step, __ATOMIC_RELEASE);
    for (int64_t step = saver->step, kept = 1; saver->desc.keep && (step = tki_step_before(env, folder, step)) >= 0;) {
        path = kept++ < saver->desc.keep ? NULL : tki_step_path(env, folder, step, "");
        if (path) tki_remove_checkpoint(env, path);
        tki_free(env, path);
    }
}

/* Nothing may follow the receipt, as rank 0 may then move the stage and prune. */
static void tki_write_own_part(tk_saver *saver) {
    tki_env *env = &saver->env;
    if (!tki_slices_write(env, &saver->slices) || saver->world.rank == 0) return;
    char *path = tki_join_path(env, saver->stage, tki_rank_file(saver->world.rank, ".receipt").text);
    tki_writer receipt;
    tki_writer_open(env, &receipt, path);
    receipt.fleeting = true;
    tki_writer_write(env, &receipt, &saver->slices.sum, sizeof saver->slices.sum);
    tki_writer_close(env, &receipt);
    tki_free(env, path);
}

static void *tki_writer_main(void *argument) {
    tk_saver *saver = (tk_saver *)argument;
    tki_write_own_part(saver);
    if (saver->world.rank == 0) tki_commit(saver);
    __atomic_store_n(&saver->ended, true, __ATOMIC_RELEASE);
    return NULL;
}

static void tki_join_writer(tk_saver *saver) {
    tki_env *env = &saver->object.tk->env;
    if (env->failed) __atomic_store_n(&saver->abandoned, true, __ATOMIC_RELEASE);
    tki_thread_join(&saver->thread);
    if (saver->env.failed) tki_fail(env, "%s", saver->env.message);
    saver->env.failed = false;
}

/* Rank 0 hears from the others before it waits for its writer, which would otherwise wait for one that has failed. */
void tk_saver_wait(tk_saver *saver) {
    if (!saver || !saver->pending) return;
    tk_context *tk = saver->object.tk;
    if (saver->world.rank > 0 || !saver->thread.running) tki_join_writer(saver);
    tki_agree(&tk->mesh, (uint64_t)saver->step, "the step that they save");
    if (saver->world.rank == 0 && !saver->desc.background && tk_ok(tk)) tki_commit(saver);
    tki_join_writer(saver);
    if (saver->world.rank == 0 && !tk_ok(tk)) tki_remove_folder(saver->stage);
    tki_agree(&tk->mesh, 0, "saving");
    if (tk_ok(tk)) saver->saved = saver->step;
    tki_text_close(&saver->env, &saver->manifest);
    saver->pending = false;
}

int64_t tk_saved_step(tk_saver *saver) {
    if (saver && saver->thread.running && __atomic_load_n(&saver->ended, __ATOMIC_ACQUIRE)) tki_join_writer(saver);
    return saver ? __atomic_load_n(&saver->saved, __ATOMIC_ACQUIRE) : -1;
}

/* Gives the ranks an empty stage, and makes sure that they all see it. */
static bool tki_clear_stage(tk_saver *saver) {
    tk_context *tk = saver->object.tk;
    if (saver->world.rank == 0 && tk_ok(tk)) tki_remove_folder(saver->stage), tki_make_folders(&tk->env, saver->stage);
    tki_agree(&tk->mesh, 0, "saving");
    /* A network file system may remember for a minute that it was missing. */
    for (const double deadline = tki_seconds() + fmin(saver->timeout / 2, 90);
         tk_ok(tk) && !tki_path_kind_of(saver->stage); tki_pause(2))
        if (tki_seconds() > deadline)
            tki_fail(&tk->env, "%s: rank %d does not see what rank 0 puts there; checkpoints need a shared folder",
                     saver->folder, saver->world.rank);
    return tk_ok(tk);
}

static bool tki_get_ready(tk_saver *saver, const char *call, tk_run run) {
    tk_context *tk = saver->object.tk;
    tk_saver_wait(saver);
    if (tki_check_run(tk, call, run) && saver->desc.background) tki_slices_reserve(tk, &saver->slices, run);
    return tk_ok(tk);
}

void tk_saver_reserve(tk_saver *saver, tk_run run) {
    if (saver) tki_get_ready(saver, "tk_saver_reserve", run);
}

void tk_save(tk_saver *saver, tk_run run) {
    if (!saver) return;
    tk_context *tk = saver->object.tk;
    if (run.step < 0) tki_fail(&tk->env, "tk_save: the step, %lld, is negative", (long long)run.step);
    if (!tki_get_ready(saver, "tk_save", run) || !tki_clear_stage(saver)) return;
    saver->pending = true, saver->ended = saver->abandoned = false, saver->step = run.step;
    saver->previous = tki_min(run.model->checkpointed, run.step), run.model->checkpointed = run.step;
    if (saver->world.rank == 0) tki_manifest_begin(&saver->env, &saver->manifest, run);
    char *path = tki_join_path(&saver->env, saver->stage, tki_rank_file(saver->world.rank, ".safetensors").text);
    tki_slices_begin(&saver->env, &saver->slices, path, run);
    tki_free(&saver->env, path);
    if (saver->desc.background) tki_slices_copy(tk, &saver->slices);
    if (saver->desc.background &&
        tki_thread_start(&tk->env, &saver->thread, tki_writer_main, saver, "writing checkpoints"))
        return;
    if (!tk_ok(tk)) tki_fail(&saver->env, "%s", tk_error(tk));
    tki_write_own_part(saver);
    tk_saver_wait(saver);
}

static void tki_saver_destroy(tki_object *object) {
    tk_saver *saver = (tk_saver *)object;
    tki_env *env = &object->tk->env;
    tki_join_writer(saver);
    if (saver->pending && saver->world.rank == 0) tki_remove_folder(saver->stage);
    tki_text_close(&saver->env, &saver->manifest);
    tki_file_close(env, &saver->lock);
    tki_free(env, saver->slices.copy);
    tki_free(env, saver->stage);
    tki_free(env, saver->folder);
}

tk_saver *tk_saver_open(tk_context *tk, tk_saver_desc desc) {
    if (tk && (!desc.folder || !*desc.folder || desc.keep < 0))
        tki_fail(&tk->env, "tk_saver_open: needs a folder, and a count to keep of 0 or more");
    tk_saver *saver = (tk_saver *)tki_object_new(tk, sizeof *saver, tki_saver_destroy, "a saver");
    if (!tk || !saver) return NULL;
    tki_env *env = &tk->env;
    const tk_allocator standard = TKI_ZERO;
    tki_env_init(&saver->env, desc.background ? standard : env->allocator);
    saver->desc = desc, saver->saved = -1, saver->world = tk->mesh.world;
    saver->timeout = tk->mesh.comms[TK_GROUP_WORLD]->channel.timeout;
    saver->folder = tki_copy_string(env, desc.folder),
    saver->stage = tki_join_path(env, desc.folder, ".trainkit-saving");
    char *lock = saver->world.rank == 0 && tki_make_folders(env, desc.folder)
                     ? tki_join_path(env, desc.folder, ".trainkit-lock")
                     : NULL;
    if (lock && !tki_file_try_lock(env, &saver->lock, lock))
        tki_fail(env, "%s: another run is saving its checkpoints there", desc.folder);
    tki_free(env, lock);
    tki_clear_stage(saver);
    tki_agree(&tk->mesh, 0, "saving");
    if (saver->world.rank == 0 && tk_ok(tk)) tki_remove_folder(saver->stage);
    if (tk_ok(tk)) return saver;
    tk_saver_free(saver);
    return NULL;
}

void tk_saver_free(tk_saver *saver) { tki_object_free((tki_object *)saver); }
#endif /* TRAINKIT_NO_IO */

#endif /* TRAINKIT_IMPLEMENTATION */

#else /* TKI_VECTOR_PASS */

/* ======== cpu/vector/all.inc ====================================================================================== */

/* The vector kernels, for the instruction set that the includer has chosen. */

/* ======== cpu/vector/primitives.inc =============================================================================== */

/* All that differs between instruction sets. The rest uses the operators of the compiler's vector types.
 * Each tkv_ name stands for this instruction set's own copy. */

#if defined(TKV_AVX512)
#define TKV_ISA avx512
#define TKV_NAME "avx512"
#ifdef TKI_SIMULATED_AVX512
#define TKV_TARGET
#else
#define TKV_TARGET __attribute__((target("avx512f,fma")))
#endif
#define TKV_LANES 16
#define TKV_TILE_ROWS 8
#define TKV_TILE_VECTORS 2
#elif defined(TKV_AVX2)
#define TKV_ISA avx2
#define TKV_NAME "avx2"
#define TKV_TARGET __attribute__((target("avx2,fma,f16c")))
#define TKV_LANES 8
#define TKV_TILE_ROWS 6
#define TKV_TILE_VECTORS 2
#elif defined(TKV_NEON)
#define TKV_ISA neon
#define TKV_NAME "neon"
#define TKV_TARGET
#define TKV_LANES 4
#define TKV_TILE_ROWS 6
#define TKV_TILE_VECTORS 4
#else
#define TKV_ISA portable
#define TKV_NAME "portable"
#define TKV_TARGET
#define TKV_LANES 4
#define TKV_TILE_ROWS 4
#define TKV_TILE_VECTORS 2
#endif

#define TKV_TILE_COLUMNS ((int64_t)TKV_TILE_VECTORS * TKV_LANES)
#define TKV_FUNCTION static __attribute__((noinline)) TKV_TARGET
#define TKV_INLINE static inline __attribute__((always_inline)) TKV_TARGET

#define tkv_float TKV(floats)
#define tkv_int TKV(ints)
#define tkv_bits TKV(bits)
#define tkv_short TKV(shorts)
typedef float tkv_float __attribute__((vector_size(4 * TKV_LANES)));
typedef int32_t tkv_int __attribute__((vector_size(4 * TKV_LANES))); /* also a comparison's result: -1 or 0 */
typedef uint32_t tkv_bits __attribute__((vector_size(4 * TKV_LANES)));
typedef uint16_t tkv_short __attribute__((vector_size(2 * TKV_LANES)));

#define tkv_all TKV(all)           /* x in every lane */
#define tkv_fma TKV(fma)           /* a b + c */
#define tkv_max TKV(max)           /* b if it is NaN */
#define tkv_sqrt TKV(sqrt)         /* correctly rounded */
#define tkv_zip_low TKV(zip_low)   /* a0 b0 a1 b1 ... from the first halves */
#define tkv_zip_high TKV(zip_high) /* the same from the second halves */
#define tkv_extend TKV(extend)     /* 16 to 32 bits */
#define tkv_shorten TKV(shorten)   /* 32 to 16 bits, of values that fit */
#define tkv_from_f16 TKV(from_f16)
#define tkv_to_f16 TKV(to_f16)

#if defined(TKV_AVX512)
/* The masked forms, with every lane on, spare g++ a false warning about the undefined source of the plain ones. */
TKV_INLINE tkv_float tkv_all(float x) { return _mm512_set1_ps(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return _mm512_fmadd_ps(a, b, c); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return _mm512_mask_sqrt_ps(a, 0xFFFF, a); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) {
    return _mm512_permutex2var_ps(a, _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0), b);
}
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) {
    return _mm512_permutex2var_ps(a, _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8), b);
}
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return (tkv_bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return (tkv_short)_mm512_maskz_cvtepi32_epi16(0xFFFF, (__m512i)a); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)a); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return (tkv_short)_mm512_maskz_cvtps_ph(0xFFFF, a, 0); }
#elif defined(TKV_AVX2)
TKV_INLINE tkv_float tkv_all(float x) { return _mm256_set1_ps(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return _mm256_fmadd_ps(a, b, c); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return _mm256_max_ps(a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return _mm256_sqrt_ps(a); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return (tkv_bits)_mm256_cvtepu16_epi32((__m128i)a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) {
    return (tkv_short)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
}
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return _mm256_cvtph_ps((__m128i)a); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return (tkv_short)_mm256_cvtps_ph(a, 0); }
#elif defined(TKV_NEON)
TKV_INLINE tkv_float tkv_all(float x) { return vdupq_n_f32(x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return vfmaq_f32(c, a, b); }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) { return vmaxq_f32(a, b); }
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return vsqrtq_f32(a); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) { return vzip1q_f32(a, b); }
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) { return vzip2q_f32(a, b); }
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return vmovl_u16(a); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return vmovn_u32(a); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) { return vcvt_f32_f16(vreinterpret_f16_u16(a)); }
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) { return vreinterpret_u16_f16(vcvt_f16_f32(a)); }
#else
TKV_INLINE tkv_float TKV(four)(float a, float b, float c, float d) {
    tkv_float lanes = {a, b, c, d};
    return lanes;
}
TKV_INLINE tkv_float tkv_all(float x) { return TKV(four)(x, x, x, x); }
TKV_INLINE tkv_float tkv_fma(tkv_float a, tkv_float b, tkv_float c) { return a * b + c; }
TKV_INLINE tkv_float tkv_max(tkv_float a, tkv_float b) {
    tkv_int first = a > b;
    return (tkv_float)(((tkv_int)a & first) | ((tkv_int)b & ~first));
}
TKV_INLINE tkv_float tkv_sqrt(tkv_float a) { return TKV(four)(sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])); }
TKV_INLINE tkv_float tkv_zip_low(tkv_float a, tkv_float b) { return TKV(four)(a[0], b[0], a[1], b[1]); }
TKV_INLINE tkv_float tkv_zip_high(tkv_float a, tkv_float b) { return TKV(four)(a[2], b[2], a[3], b[3]); }
TKV_INLINE tkv_bits tkv_extend(tkv_short a) { return __builtin_convertvector(a, tkv_bits); }
TKV_INLINE tkv_short tkv_shorten(tkv_bits a) { return __builtin_convertvector(a, tkv_short); }
TKV_INLINE tkv_float tkv_from_f16(tkv_short a) {
    return TKV(four)(tki_f16_to_float(a[0]), tki_f16_to_float(a[1]), tki_f16_to_float(a[2]), tki_f16_to_float(a[3]));
}
TKV_INLINE tkv_short tkv_to_f16(tkv_float a) {
    tkv_short lanes = {tki_f16_from(a[0]), tki_f16_from(a[1]), tki_f16_from(a[2]), tki_f16_from(a[3])};
    return lanes;
}
#endif

/* ======== cpu/vector/rows.inc ===================================================================================== */

/* Arithmetic on vectors, and access to rows of any type and length. A row's last elements go through the same
 * arithmetic as the rest, so that no result depends on where a task begins or ends. */

#define tkv_load TKV(load)
TKV_INLINE tkv_float tkv_load(const void *from) {
    tkv_float x;
    memcpy(&x, from, sizeof x);
    return x;
}

#define tkv_store TKV(store)
TKV_INLINE void tkv_store(void *to, tkv_float x) { memcpy(to, &x, sizeof x); }

#define tkv_select TKV(select)
TKV_INLINE tkv_float tkv_select(tkv_int mask, tkv_float yes, tkv_float no) {
    return (tkv_float)(((tkv_int)yes & mask) | ((tkv_int)no & ~mask));
}

/* first, first + 1, ... */
#define tkv_count_from TKV(count_from)
TKV_INLINE tkv_int tkv_count_from(int64_t first) {
    static const uint32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (tkv_int)((tkv_bits)tkv_load(lanes) + (uint32_t)first);
}

/* The first `count` lanes of x, then `rest`. */
#define tkv_first TKV(first)
TKV_INLINE tkv_float tkv_first(tkv_float x, int64_t count, float rest) {
    return count >= TKV_LANES ? x : tkv_select(tkv_count_from(0) < (int32_t)count, x, tkv_all(rest));
}

#define tkv_total TKV(total)
TKV_INLINE float tkv_total(tkv_float x) {
    TKV_UNROLL
    for (int span = 1; span < TKV_LANES; span *= 2) x = tkv_zip_low(x, x) + tkv_zip_high(x, x);
    return x[0];
}

/* e^x to 3e-7 for x <= 88, and exactly 0 from -88 down: 2^n e^r with |r| <= ln(2) / 2, and e^r from its series. */
#define tkv_exp TKV(exp)
TKV_INLINE tkv_float tkv_exp(tkv_float x) {
    x = tkv_max(tkv_all(-88.0F), x);
    tkv_int exponent = __builtin_convertvector(tkv_fma(x, tkv_all(1.44269504F), tkv_all(127.5F)), tkv_int);
    tkv_float n = __builtin_convertvector((tkv_int)((tkv_bits)exponent - 127U), tkv_float);
    tkv_float r = tkv_fma(n, tkv_all(-1.42860677e-6F), tkv_fma(n, tkv_all(-0.693145752F), x));
    tkv_float series = tkv_fma(r, tkv_all(1.0F / 720), tkv_all(1.0F / 120));
    series = tkv_fma(r, tkv_fma(r, series, tkv_all(1.0F / 24)), tkv_all(1.0F / 6));
    series = tkv_fma(r, tkv_fma(r, series, tkv_all(0.5F)), tkv_all(1));
    return tkv_fma(r, series, tkv_all(1)) * (tkv_float)((tkv_bits)exponent << 23);
}

/* The dropout factor of each lane: 0 or the scale. The vector form of tki_mask_bits. */
#define tkv_dropout TKV(dropout)
TKV_INLINE tkv_float tkv_dropout(tkv_bits index_plus_key, tkv_bits key_high, uint32_t threshold, float scale) {
    tkv_bits x = (index_plus_key ^ index_plus_key >> 16) * TKI_MIX_1 + key_high;
    x = (x ^ x >> 15) * TKI_MIX_2;
    return tkv_select((x ^ x >> 16) >= threshold, tkv_all(scale), tkv_all(0));
}

/* Rows that end within a vector pass through a buffer. These two are kept out of line. */
TKV_FUNCTION tkv_float TKV(load_some)(const void *from, int64_t bytes) {
    tkv_float x = tkv_all(0);
    memcpy(&x, from, (size_t)bytes);
    return x;
}

TKV_FUNCTION void TKV(store_some)(void *to, tkv_float x, int64_t bytes) { memcpy(to, &x, (size_t)bytes); }

/* Elements i, i + 1, ... of a row of `count` 16-bit words, with zeros past its end. */
#define tkv_get_shorts TKV(get_shorts)
TKV_INLINE tkv_short tkv_get_shorts(const void *row, int64_t i, int64_t count) {
    tkv_short x;
    if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        memcpy(&x, (const char *)row + 2 * i, sizeof x);
    } else {
        tkv_float some = TKV(load_some)((const char *)row + 2 * i, 2 * (count - i));
        memcpy(&x, &some, sizeof x);
    }
    return x;
}

#define tkv_put_shorts TKV(put_shorts)
TKV_INLINE void tkv_put_shorts(void *row, int64_t i, int64_t count, tkv_short x) {
    if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        memcpy((char *)row + 2 * i, &x, sizeof x);
    } else {
        tkv_float some = tkv_all(0);
        memcpy(&some, &x, sizeof x);
        TKV(store_some)((char *)row + 2 * i, some, 2 * (count - i));
    }
}

/* Elements i, i + 1, ... of a row of `count`, as floats, with zeros past its end. */
#define tkv_get TKV(get)
TKV_INLINE tkv_float tkv_get(tki_view row, int64_t i, int64_t count) {
    if (row.type == TK_F32) {
        const float *from = (const float *)row.data + i;
        return __builtin_expect(i + TKV_LANES <= count, 1) ? tkv_load(from) : TKV(load_some)(from, 4 * (count - i));
    }
    tkv_short x = tkv_get_shorts(row.data, i, count);
    return row.type == TK_BF16 ? (tkv_float)(tkv_extend(x) << 16) : tkv_from_f16(x);
}

/* Writes them, up to the row's end. */
#define tkv_put TKV(put)
TKV_INLINE void tkv_put(tki_view row, int64_t i, int64_t count, tkv_float x) {
    if (row.type == TK_BF16) {
        tkv_bits bits = (tkv_bits)x;
        tkv_int nan = (tkv_int)(bits & 0x7FFFFFFFU) > 0x7F800000;
        x = tkv_select(nan, (tkv_float)(bits | 0x400000U), (tkv_float)(bits + 0x7FFFU + (bits >> 16 & 1U)));
        tkv_put_shorts(row.data, i, count, tkv_shorten((tkv_bits)x >> 16));
    } else if (row.type == TK_F16) {
        tkv_put_shorts(row.data, i, count, tkv_to_f16(x));
    } else if (__builtin_expect(i + TKV_LANES <= count, 1)) {
        tkv_store((float *)row.data + i, x);
    } else {
        TKV(store_some)((float *)row.data + i, x, 4 * (count - i));
    }
}

/* to[rows, columns] = from[rows, columns], with zeros after each row up to `padded`, a multiple of the lanes. */
#define tkv_unpack TKV(unpack)
TKV_FUNCTION void tkv_unpack(float *to, int64_t to_stride, tki_view from, int64_t rows, int64_t columns,
                             int64_t padded) {
    for (int64_t r = 0; r < rows; r++, to += to_stride) {
        tki_view row = tki_view_at(from, r, 0);
        int64_t i = 0;
        if (row.type == TK_F32)
            for (; i + TKV_LANES <= columns; i += TKV_LANES) tkv_store(to + i, tkv_load((float *)row.data + i));
        if (tki_is_fp8(row.type)) {
            for (; i < columns; i += TKV_LANES) tkv_store(to + i, tkv_all(0));
            tki_widen(to, row.data, row.type, columns);
        }
        for (; i < columns; i += TKV_LANES) tkv_store(to + i, tkv_get(row, i, columns));
        for (; i < padded; i += TKV_LANES) tkv_store(to + i, tkv_all(0));
    }
}

/* Writes `count` floats, which are readable up to a whole vector, to an output row, or adds them to it. */
#define tkv_emit TKV(emit)
TKV_FUNCTION void tkv_emit(tki_view row, const float *from, int64_t count) {
    int64_t i = 0;
    float *to = (float *)row.data;
    if (row.type == TK_F32 && row.accumulate)
        for (; i + TKV_LANES <= count; i += TKV_LANES) tkv_store(to + i, tkv_load(to + i) + tkv_load(from + i));
    if (row.type == TK_F32 && !row.accumulate)
        for (; i + TKV_LANES <= count; i += TKV_LANES) tkv_store(to + i, tkv_load(from + i));
    for (; i < count; i += TKV_LANES)
        tkv_put(row, i, count, row.accumulate ? tkv_get(row, i, count) + tkv_load(from + i) : tkv_load(from + i));
}

/* to[columns, rows] = from[rows, columns] transposed, with zeros up to whole vectors in both directions. */
#define tkv_transpose TKV(transpose)
TKV_FUNCTION void tkv_transpose(float *to, int64_t to_stride, tki_view from, int64_t rows, int64_t columns) {
    float edge[TKV_LANES * TKV_LANES];
    for (int64_t r = 0; r < rows; r += TKV_LANES) {
        for (int64_t c = 0; c < columns; c += TKV_LANES) {
            tki_view square = tki_view_at(from, r, c);
            if (square.type != TK_F32 || r + TKV_LANES > rows || c + TKV_LANES > columns) {
                if (r + TKV_LANES > rows) memset(edge, 0, sizeof edge);
                tkv_unpack(edge, TKV_LANES, square, tki_min(TKV_LANES, rows - r), tki_min(TKV_LANES, columns - c), 0);
                square = tki_view_of(edge, TK_F32, TKV_LANES);
            }
            tkv_float x[TKV_LANES], zipped[TKV_LANES];
            TKV_UNROLL
            for (int i = 0; i < TKV_LANES; i++) x[i] = tkv_load((const float *)square.data + i * square.stride);
            TKV_UNROLL
            for (int span = 1; span < TKV_LANES; span *= 2) { /* log2(lanes) perfect shuffles transpose a square */
                TKV_UNROLL
                for (int i = 0; i < TKV_LANES; i += 2) {
                    zipped[i] = tkv_zip_low(x[i / 2], x[i / 2 + TKV_LANES / 2]);
                    zipped[i + 1] = tkv_zip_high(x[i / 2], x[i / 2 + TKV_LANES / 2]);
                }
                TKV_UNROLL
                for (int i = 0; i < TKV_LANES; i++) x[i] = zipped[i];
            }
            TKV_UNROLL
            for (int i = 0; i < TKV_LANES; i++) tkv_store(to + (c + i) * to_stride + r, x[i]);
        }
    }
}

/* ======== cpu/vector/elementwise.inc ============================================================================== */

/* Activations, the epilogue, and the kernels that are little more than an epilogue. */

#define tkv_sigmoid TKV(sigmoid)
TKV_INLINE tkv_float tkv_sigmoid(tkv_float x) { return 1.0F / (1.0F + tkv_exp(-tkv_max(tkv_all(-80.0F), x))); }

/* The normal distribution function, and through `density` its slope. */
TKV_INLINE tkv_float TKV(normal_below)(tkv_float z, tkv_float *density) {
    const tkv_float t = 1.0F / tkv_fma(tkv_max(-z, z), tkv_all(TKI_TAIL_STEP), tkv_all(1));
    *density = tkv_exp(-0.5F * z * z) * TKI_DENSITY_AT_0;
    const tkv_float tail = *density * TKI_TAIL_RATIO(t);
    return tkv_select(z < 0.0F, tail, 1.0F - tail);
}

/* v = activation(v) */
TKV_FUNCTION void TKV(activate)(float *v, int64_t count, tk_activation activation) {
    const tkv_float a = tkv_all(tki_sigmoid_a(activation)), b = tkv_all(tki_sigmoid_b(activation));
    for (int64_t i = 0; i < count; i += TKV_LANES) {
        tkv_float z = tkv_load(v + i), density;
        if (activation == TK_RELU || activation == TK_RELU2) {
            z = tkv_max(tkv_all(0), z);
            tkv_store(v + i, activation == TK_RELU ? z : z * z);
        } else if (activation == TK_GELU) {
            tkv_store(v + i, z * TKV(normal_below)(z, &density));
        } else {
            tkv_store(v + i, z * tkv_sigmoid(z * tkv_fma(z * z, b, a)));
        }
    }
}

/* v *= activation'(z) */
TKV_FUNCTION void TKV(activate_backward)(float *v, int64_t count, tk_activation activation, tki_view z_row) {
    const tkv_float a = tkv_all(tki_sigmoid_a(activation)), b = tkv_all(tki_sigmoid_b(activation));
    for (int64_t i = 0; i < count; i += TKV_LANES) {
        tkv_float z = tkv_get(z_row, i, count), slope;
        if (activation == TK_RELU || activation == TK_RELU2) {
            slope = tkv_select(z > 0.0F, activation == TK_RELU ? tkv_all(1) : z + z, tkv_all(0));
        } else if (activation == TK_GELU) {
            const tkv_float below = TKV(normal_below)(z, &slope);
            slope = tkv_fma(z, slope, below);
        } else {
            tkv_float gate = tkv_sigmoid(z * tkv_fma(z * z, b, a));
            slope = tkv_fma(gate * (1.0F - gate), z * tkv_fma(z * z, 3.0F * b, a), gate);
        }
        tkv_store(v + i, tkv_load(v + i) * slope);
    }
}

/* v += row */
#define tkv_add_row TKV(add_row)
TKV_FUNCTION void tkv_add_row(float *v, int64_t count, tki_view row) {
    for (int64_t i = 0; i < count; i += TKV_LANES) tkv_store(v + i, tkv_load(v + i) + tkv_get(row, i, count));
}

/* Takes v, the `count` results from [row, column] on, through the epilogue in place, and writes them out. */
#define tkv_finish TKV(finish)
TKV_FUNCTION void tkv_finish(const tki_epilogue *then, float *v, int64_t row, int64_t column, int64_t count) {
    if (then->bias.data) tkv_add_row(v, count, tki_view_at(then->bias, 0, column));
    if (then->keep_z.data) tkv_emit(tki_view_at(then->keep_z, row, column), v, count);
    if (then->activation && then->slope_at.data) {
        TKV(activate_backward)(v, count, then->activation, tki_view_at(then->slope_at, row, column));
    } else if (then->activation) {
        TKV(activate)(v, count, then->activation);
    }
    if (then->dropout.threshold) {
        const tki_dropout dropout = then->dropout;
        uint64_t key = tki_dropout_row_key(&dropout, row);
        tkv_bits key_high = (tkv_bits)tkv_all(0) + (uint32_t)(key >> 32);
        for (int64_t i = 0; i < count; i += TKV_LANES) {
            tkv_bits index = (tkv_bits)tkv_count_from(column + i) + (uint32_t)key;
            tkv_store(v + i, tkv_load(v + i) * tkv_dropout(index, key_high, dropout.threshold, dropout.scale));
        }
    }
    if (then->residual.data) tkv_add_row(v, count, tki_view_at(then->residual, row, column));
    if (then->out.data) tkv_emit(tki_view_at(then->out, row, column), v, count);
}

/* A task is a piece of the rows, and at most TKI_SCRATCH / 2 columns. */
TKV_FUNCTION void TKV(map)(const void *job, int64_t task, int thread) {
    const tki_map_args *args = (const tki_map_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t padded = tki_round_up(part.columns, TKV_LANES);
    const float scale = args->scale;
    float *v = tki_job_scratch(job, thread), *sums = v + padded;
    if (args->column_sums.data) memset(sums, 0, (size_t)padded * sizeof *sums);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        tki_view x = tki_view_at(args->x, r, part.column);
        for (int64_t i = 0; i < padded; i += TKV_LANES)
            tkv_store(v + i, x.data ? scale * tkv_get(x, i, part.columns) : tkv_all(0));
        tkv_finish(&args->then, v, r, part.column, part.columns);
        if (args->column_sums.data) tkv_add_row(sums, padded, tki_view_of(v, TK_F32, 0));
    }
    if (!args->column_sums.data) return;
    int64_t piece = part.row / ((const tki_job *)job)->task_rows;
    memcpy(args->workspace + piece * args->columns + part.column, sums, (size_t)part.columns * sizeof *sums);
}

TKV_FUNCTION void TKV(sum_pieces)(const void *job, int64_t task, int thread) {
    const tki_sum_pieces_args *args = (const tki_sum_pieces_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const tki_view pieces = tki_view_of((void *)args->pieces, TK_F32, args->stride);
    float *sums = tki_job_scratch(job, thread);
    tkv_unpack(sums, 0, tki_view_at(pieces, 0, part.column), 1, part.columns, 0);
    for (int64_t p = 1; p < args->count; p++) tkv_add_row(sums, part.columns, tki_view_at(pieces, p, part.column));
    tkv_emit(tki_view_at(args->out, 0, part.column), sums, part.columns);
}

TKV_FUNCTION void TKV(embed)(const void *job, int64_t task, int thread) {
    const tki_embed_args *args = (const tki_embed_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *v = tki_job_scratch(job, thread);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const int64_t id = tki_look_up(&args->lookup, r);
        if (id >= 0) tkv_unpack(v, 0, tki_view_at(args->table, id, part.column), 1, part.columns, 0);
        if (id < 0) memset(v, 0, (size_t)tki_round_up(part.columns, TKV_LANES) * sizeof *v);
        tkv_finish(&args->then, v, r, part.column, part.columns);
    }
}

/* A task is some columns of every row, so that no two threads add to one element. */
TKV_FUNCTION void TKV(embed_backward)(const void *job, int64_t task, int thread) {
    const tki_embed_args *args = (const tki_embed_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *v = tki_job_scratch(job, thread);
    tki_view dtable = args->dtable;
    dtable.accumulate = true;
    for (int64_t r = 0; r < args->rows; r++) {
        const int64_t id = tki_look_up(&args->lookup, r);
        if (id < 0) continue;
        tkv_unpack(v, 0, tki_view_at(args->dy, r, part.column), 1, part.columns, 0);
        tkv_emit(tki_view_at(dtable, id, part.column), v, part.columns);
    }
}

/* ======== cpu/vector/matmul.inc =================================================================================== */

/* Matrix products. */

/* The operands of tkv_tile, with their strides in floats. */
#define tkv_operands TKV(operands)
typedef struct tkv_operands {
    int64_t depth;
    int64_t a_row, a_step, b_step, c_row;
    bool accumulate;
} tkv_operands;

/* c[i, j] (+)= sum over k of a[i a_row + k a_step] b[k b_step + j], for one tile, which stays in registers.
 * Every product of the backend, attention's too, is made of these. */
#define tkv_tile TKV(tile)
TKV_FUNCTION void tkv_tile(const tkv_operands *shape, const float *a, const float *b, float *c) {
    const int64_t a_row = shape->a_row, a_step = shape->a_step, b_step = shape->b_step, c_row = shape->c_row;
    tkv_float sums[TKV_TILE_ROWS][TKV_TILE_VECTORS], b_row[TKV_TILE_VECTORS];
    TKV_UNROLL
    for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) sums[i][j] = tkv_all(0);
    }
    for (int64_t k = shape->depth; k > 0; k--, a += a_step, b += b_step) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) b_row[j] = tkv_load(b + j * TKV_LANES);
        TKV_UNROLL
        for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
            tkv_float a_all = tkv_all(a[i * a_row]);
            TKV_UNROLL
            for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) sums[i][j] = tkv_fma(a_all, b_row[j], sums[i][j]);
        }
    }
    const bool accumulate = shape->accumulate;
    TKV_UNROLL
    for (int64_t i = 0; i < TKV_TILE_ROWS; i++) {
        TKV_UNROLL
        for (int64_t j = 0; j < TKV_TILE_VECTORS; j++) {
            float *to = c + i * c_row + j * TKV_LANES;
            tkv_store(to, accumulate ? tkv_load(to) + sums[i][j] : sums[i][j]);
        }
    }
}

/* Floats from one panel of b to the next. The odd row keeps the panels from sharing cache sets. */
#define TKV_PANEL(depth) ((tki_round_up(depth, TKV_LANES) + 1) * TKV_TILE_COLUMNS)

/* Copies b[k : k + depth, the part's columns] to panels[columns / tile, depth, tile]. */
TKV_FUNCTION void TKV(pack_b)(float *panels, const tki_matmul_args *args, tki_share part, int64_t k, int64_t depth) {
    const int64_t rows_at_once = args->b_transposed ? depth : 8;
    for (int64_t r = 0; r < depth; r += rows_at_once) {
        float *panel = panels + r * TKV_TILE_COLUMNS;
        for (int64_t j = 0; j < part.columns; j += TKV_TILE_COLUMNS, panel += TKV_PANEL(depth)) {
            int64_t columns = tki_min(TKV_TILE_COLUMNS, part.columns - j);
            if (args->b_transposed) {
                tkv_transpose(panel, TKV_TILE_COLUMNS, tki_view_at(args->b, part.column + j, k), columns, depth);
            } else {
                tkv_unpack(panel, TKV_TILE_COLUMNS, tki_view_at(args->b, k + r, part.column + j),
                           tki_min(rows_at_once, depth - r), columns, TKV_TILE_COLUMNS);
            }
        }
    }
}

/* One block of the result. For each slice of k, b is packed and stays in the second-level cache while bands of a
 * pass over it. Sums gather in fp32 scratch memory, and leave through the epilogue while they are hot. Tiles are
 * always whole: what they compute beyond an edge is never read. */
TKV_FUNCTION void TKV(matmul)(const void *job, int64_t task, int thread) {
    const tki_matmul_args *args = (const tki_matmul_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t slice = tki_ceil_div(args->k, tki_ceil_div(args->k, TKI_GEMM_DEPTH));
    const int64_t band_rows = args->a_transposed ? TKI_GEMM_BAND : TKV_TILE_ROWS;
    float *band = tki_job_scratch(job, thread), *panels = band + (int64_t)TKI_GEMM_BAND * TKI_GEMM_DEPTH;
    float *sums = panels + TKI_GEMM_COLUMNS / TKV_TILE_COLUMNS * TKV_PANEL(TKI_GEMM_DEPTH);
    tkv_operands tile = TKI_ZERO;
    tile.a_row = args->a_transposed ? 1 : TKI_GEMM_DEPTH + 16;
    tile.a_step = args->a_transposed ? TKI_GEMM_BAND : 1;
    tile.b_step = TKV_TILE_COLUMNS;
    tile.c_row = tki_round_up(part.columns, TKV_TILE_COLUMNS);

    for (int64_t k = 0; k < args->k; k += slice) {
        tile.depth = tki_min(slice, args->k - k);
        tile.accumulate = k > 0;
        TKV(pack_b)(panels, args, part, k, tile.depth);
        for (int64_t top = 0; top < part.rows; top += band_rows) {
            const int64_t rows = tki_min(band_rows, part.rows - top), row = part.row + top;
            if (args->a_transposed) {
                tkv_unpack(band, tile.a_step, tki_view_at(args->a, k, row), tile.depth, rows, 0);
            } else {
                tkv_unpack(band, tile.a_row, tki_view_at(args->a, row, k), rows, tile.depth, 0);
            }
            for (int64_t i = 0; i < rows; i += TKV_TILE_ROWS) {
                float *strip = slice < args->k ? sums + (top + i) * tile.c_row : sums;
                const float *panel = panels;
                for (int64_t j = 0; j < part.columns; j += TKV_TILE_COLUMNS, panel += TKV_PANEL(tile.depth))
                    tkv_tile(&tile, band + i * tile.a_row, panel, strip + j);
                if (k + slice < args->k) continue;
                for (int64_t j = 0; tki_is_fp8(args->a.type) && j < TKV_TILE_ROWS * tile.c_row; j += TKV_LANES)
                    tkv_store(strip + j, tkv_load(strip + j) * args->unscale);
                for (int64_t r = 0; r < tki_min(TKV_TILE_ROWS, rows - i); r++)
                    tkv_finish(&args->then, strip + r * tile.c_row, row + i + r, part.column, part.columns);
            }
        }
    }
}

/* ======== cpu/vector/attention.inc ================================================================================ */

/* Tiled attention. A block of queries is cut into strips one tile wide, and each strip meets a block of keys at a
 * time. Scores are held as [keys, strip], a query to a lane, so that the softmax needs no sums across lanes. */

#define TKV_STRIP TKV_TILE_COLUMNS
#define TKV_MASKED (-1e30F)

/* One thread's buffers for one block of queries of one head. */
#define tkv_head TKV(head)
typedef struct tkv_head {
    const tki_attention_args *args;
    int64_t sample, head, first_query, queries;
    int64_t size;              /* the head size, rounded up to whole tiles */
    int64_t first_key, keys;   /* the block of keys in k and v */
    float *k, *v;              /* [keys, size] */
    float *q_t, *dy_t, *out_t; /* [strips, size + tile rows, strip]; out_t gathers y forward and dq backward */
    float *q, *dy;             /* [queries, size] */
    float *p, *ds;             /* [keys, strip] */
    float *shift, *total;      /* [queries]: the running maximum and sum; backward, the log of the sum and dy . y */
    float *key_low, *key_high; /* [queries]: the bits of each query's dropout key */
} tkv_head;

/* The keys that a strip sees in the current block. */
#define tkv_meeting TKV(meeting)
typedef struct tkv_meeting {
    int64_t query, lane; /* the strip's first query, in the sample and in the block */
    int64_t key, keys;
    int64_t offset; /* of the strip in q_t, dy_t and out_t */
} tkv_meeting;

TKV_INLINE int64_t TKV(strip_offset)(const tkv_head *h, int64_t lane) { return lane * (h->size + TKV_TILE_ROWS); }

TKV_INLINE tki_view TKV(query_rows)(const tkv_head *h, tki_view view, int64_t lane) {
    return tki_view_at(view, h->sample * h->args->length + h->first_query + lane, h->head * h->args->head_size);
}

TKV_INLINE int64_t TKV(keys_begin)(const tkv_head *h, int64_t query) { return tki_max(0, query - h->args->window + 1); }
TKV_INLINE int64_t TKV(keys_end)(const tkv_head *h, int64_t queries_end) {
    return h->args->causal ? tki_min(queries_end, h->args->length) : h->args->length;
}

TKV_FUNCTION void TKV(transpose_strips)(const tkv_head *h, float *to, tki_view from) {
    for (int64_t lane = 0; lane < h->queries; lane += TKV_STRIP)
        tkv_transpose(to + TKV(strip_offset)(h, lane), TKV_STRIP, TKV(query_rows)(h, from, lane),
                      tki_min(TKV_STRIP, h->queries - lane), h->args->head_size);
}

TKV_FUNCTION tkv_head TKV(open_queries)(const tki_attention_args *args, float *scratch, int64_t sample_head,
                                        int64_t first_query) {
    tkv_head h = TKI_ZERO;
    h.args = args;
    h.sample = sample_head / args->heads;
    h.head = sample_head % args->heads;
    h.first_query = first_query;
    h.queries = tki_min(TKI_QUERY_BLOCK, args->length - first_query);
    h.size = tki_round_up(args->head_size, TKV_TILE_COLUMNS);
    const int64_t keys = TKI_KEY_BLOCK + TKV_TILE_ROWS, lanes = tki_round_up(h.queries, TKV_STRIP);
    const int64_t strips = TKV(strip_offset)(&h, lanes);
    h.shift = scratch, h.total = h.shift + lanes, h.key_low = h.total + lanes, h.key_high = h.key_low + lanes;
    h.p = h.key_high + lanes, h.ds = h.p + keys * TKV_STRIP;
    h.k = h.ds + keys * TKV_STRIP, h.v = h.k + keys * h.size;
    h.out_t = h.v + keys * h.size, h.q_t = h.out_t + strips, h.dy_t = h.q_t + strips;
    h.q = h.dy_t + strips, h.dy = h.q + lanes * h.size;
    memset(h.out_t, 0, (size_t)strips * sizeof(float));
    TKV(transpose_strips)(&h, h.q_t, args->q);
    for (int64_t i = 0; args->dropout.threshold && i < h.queries; i++) {
        uint64_t key = tki_dropout_query_key(&args->dropout, h.sample, h.head, first_query + i);
        uint32_t halves[2] = {(uint32_t)key, (uint32_t)(key >> 32)};
        memcpy(h.key_low + i, &halves[0], sizeof(float));
        memcpy(h.key_high + i, &halves[1], sizeof(float));
    }
    return h;
}

/* Moves on to the next block of keys that these queries see. Returns false after the last. */
TKV_FUNCTION bool TKV(next_keys)(tkv_head *h) {
    const tki_attention_args *args = h->args;
    h->first_key = h->keys ? h->first_key + h->keys : TKV(keys_begin)(h, h->first_query);
    h->keys = tki_min(TKI_KEY_BLOCK, TKV(keys_end)(h, h->first_query + h->queries) - h->first_key);
    if (h->keys <= 0) return false;
    int64_t row = h->sample * args->length + h->first_key;
    int64_t column = h->head / (args->heads / args->kv_heads) * args->head_size;
    tkv_unpack(h->k, h->size, tki_view_at(args->k, row, column), h->keys, args->head_size, 0);
    tkv_unpack(h->v, h->size, tki_view_at(args->v, row, column), h->keys, args->head_size, 0);
    return true;
}

TKV_INLINE tkv_meeting TKV(meet)(const tkv_head *h, int64_t lane) {
    tkv_meeting m = {h->first_query + lane, lane, 0, 0, TKV(strip_offset)(h, lane)};
    m.key = tki_max(h->first_key, TKV(keys_begin)(h, m.query));
    m.keys = tki_min(h->first_key + h->keys, TKV(keys_end)(h, m.query + TKV_STRIP)) - m.key;
    return m;
}

/* scores[keys, strip] = by_key[keys, size] strips_t[size, strip] */
TKV_FUNCTION void TKV(scores)(const tkv_head *h, tkv_meeting m, float *scores, const float *by_key,
                              const float *strips_t) {
    const tkv_operands tile = {h->args->head_size, h->size, 1, TKV_STRIP, TKV_STRIP, false};
    for (int64_t j = 0; j < m.keys; j += TKV_TILE_ROWS)
        tkv_tile(&tile, by_key + (m.key - h->first_key + j) * h->size, strips_t + m.offset, scores + j * TKV_STRIP);
}

/* p = q . k where the query sees the key, and TKV_MASKED elsewhere. */
TKV_FUNCTION void TKV(masked_scores)(const tkv_head *h, tkv_meeting m) {
    TKV(scores)(h, m, h->p, h->k, h->q_t);
    const int64_t window = h->args->window, nearest = h->args->causal ? 0 : -h->args->length;
    for (int64_t j = 0; j < m.keys; j++) {
        int64_t back = m.query - (m.key + j); /* how far the key lies behind the strip's first query */
        if (back >= nearest && back + TKV_STRIP <= window) continue;
        for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
            tkv_int distance = tkv_count_from(back + i);
            tkv_int seen = (distance >= (int32_t)nearest) & (distance < (int32_t)window);
            float *score = h->p + j * TKV_STRIP + i;
            tkv_store(score, tkv_select(seen, tkv_load(score), tkv_all(TKV_MASKED)));
        }
    }
}

/* out_t[size, strip] += by_key[keys, size]^T weights[keys, strip] */
TKV_FUNCTION void TKV(gather_by_query)(const tkv_head *h, tkv_meeting m, const float *by_key, const float *weights) {
    const tkv_operands tile = {m.keys, 1, h->size, TKV_STRIP, TKV_STRIP, true};
    for (int64_t c = 0; c < h->args->head_size; c += TKV_TILE_ROWS)
        tkv_tile(&tile, by_key + (m.key - h->first_key) * h->size + c, weights, h->out_t + m.offset + c * TKV_STRIP);
}

/* sheet[keys, size] += weights[keys, strip] by_query[strip, size] */
TKV_FUNCTION void TKV(gather_by_key)(const tkv_head *h, tkv_meeting m, float *sheet, float *weights,
                                     const float *by_query) {
    const tkv_operands tile = {tki_min(TKV_STRIP, h->queries - m.lane), TKV_STRIP, 1, h->size, h->size, true};
    memset(weights + m.keys * TKV_STRIP, 0,
           (size_t)((tki_round_up(m.keys, TKV_TILE_ROWS) - m.keys) * TKV_STRIP) * sizeof(float));
    for (int64_t j = 0; j < m.keys; j += TKV_TILE_ROWS)
        for (int64_t c = 0; c < h->size; c += TKV_TILE_COLUMNS)
            tkv_tile(&tile, weights + j * TKV_STRIP, by_query + m.lane * h->size + c,
                     sheet + (m.key + j) * h->size + c);
}

TKV_INLINE tkv_float TKV(score_dropout)(const tkv_head *h, int64_t lane, int64_t key) {
    return tkv_dropout((tkv_bits)tkv_load(h->key_low + lane) + (uint32_t)key, (tkv_bits)tkv_load(h->key_high + lane),
                       h->args->dropout.threshold, h->args->dropout.scale);
}

/* out_t[:, lanes] *= factor */
TKV_INLINE void TKV(rescale)(const tkv_head *h, int64_t offset, tkv_float factor) {
    float *out = h->out_t + offset;
    for (int64_t c = h->args->head_size; c > 0; c--, out += TKV_STRIP) tkv_store(out, tkv_load(out) * factor);
}

/* Writes out_t to the rows of its queries. */
TKV_FUNCTION void TKV(emit_queries)(const tkv_head *h, tki_view to) {
    for (int64_t lane = 0; lane < h->queries; lane += TKV_STRIP) {
        tki_view strip = tki_view_of(h->out_t + TKV(strip_offset)(h, lane), TK_F32, TKV_STRIP);
        tkv_transpose(h->k, h->size, strip, h->args->head_size, TKV_STRIP);
        for (int64_t i = 0; i < tki_min(TKV_STRIP, h->queries - lane); i++)
            tkv_emit(TKV(query_rows)(h, to, lane + i), h->k + i * h->size, h->args->head_size);
    }
}

/* The online softmax: p = exp(scale p - new maximum), and all that was summed so far shrinks to that maximum. */
TKV_FUNCTION void TKV(softmax_step)(const tkv_head *h, tkv_meeting m) {
    const tkv_float scale = tkv_all(h->args->scale);
    const bool dropout = h->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        float *p = h->p + i;
        tkv_float before = tkv_load(h->shift + m.lane + i), top = before, sum = tkv_all(0);
        for (int64_t j = 0; j < m.keys; j++) top = tkv_max(top, tkv_load(p + j * TKV_STRIP));
        for (int64_t j = 0; j < m.keys; j++) {
            tkv_float weight = tkv_exp((tkv_load(p + j * TKV_STRIP) - top) * scale);
            sum += weight;
            tkv_store(p + j * TKV_STRIP, dropout ? weight * TKV(score_dropout)(h, m.lane + i, m.key + j) : weight);
        }
        tkv_float shrink = tkv_exp((before - top) * scale);
        tkv_store(h->shift + m.lane + i, top);
        tkv_store(h->total + m.lane + i, tkv_fma(tkv_load(h->total + m.lane + i), shrink, sum));
        TKV(rescale)(h, m.offset + i, shrink);
    }
}

/* A task is one block of queries of one head, the blocks with the most keys first. */
TKV_FUNCTION void TKV(attention)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t blocks = tki_ceil_div(args->length, TKI_QUERY_BLOCK), sample_head = task / blocks;
    tkv_head h = TKV(open_queries)(args, tki_job_scratch(job, thread), sample_head,
                                   (blocks - 1 - task % blocks) * TKI_QUERY_BLOCK);
    for (int64_t i = 0; i < tki_round_up(h.queries, TKV_STRIP); i++) h.shift[i] = TKV_MASKED / 2, h.total[i] = 0;
    while (TKV(next_keys)(&h)) {
        for (int64_t lane = 0; lane < h.queries; lane += TKV_STRIP) {
            tkv_meeting m = TKV(meet)(&h, lane);
            if (m.keys <= 0) continue;
            TKV(masked_scores)(&h, m);
            TKV(softmax_step)(&h, m);
            TKV(gather_by_query)(&h, m, h.v, h.p);
        }
    }
    for (int64_t i = 0; i < h.queries; i += TKV_LANES)
        TKV(rescale)(&h, TKV(strip_offset)(&h, i - i % TKV_STRIP) + i % TKV_STRIP, 1.0F / tkv_load(h.total + i));
    TKV(emit_queries)(&h, args->y);
    float *log_sums = args->log_sums + sample_head * args->length + h.first_query;
    for (int64_t i = 0; i < h.queries; i++) log_sums[i] = h.shift[i] * args->scale + logf(h.total[i]);
}

/* From the scores p and ds = dy . v: p = dropout(softmax), and ds = scale softmax (dropout(ds) - dy . y). */
TKV_FUNCTION void TKV(softmax_backward)(const tkv_head *h, tkv_meeting m) {
    const tkv_float scale = tkv_all(h->args->scale);
    const bool dropout = h->args->dropout.threshold;
    for (int64_t i = 0; i < TKV_STRIP; i += TKV_LANES) {
        const tkv_float shift = -tkv_load(h->shift + m.lane + i), dy_y = tkv_load(h->total + m.lane + i);
        float *p = h->p + i, *ds = h->ds + i;
        for (int64_t j = 0; j < m.keys; j++, p += TKV_STRIP, ds += TKV_STRIP) {
            tkv_float weight = tkv_exp(tkv_fma(tkv_load(p), scale, shift));
            tkv_float kept = dropout ? weight * TKV(score_dropout)(h, m.lane + i, m.key + j) : weight;
            tkv_store(p, kept);
            tkv_store(ds, tkv_fma(kept, tkv_load(ds), -weight * dy_y) * scale);
        }
    }
}

/* Writes dq for one block of queries, and adds their share to dk[length, size] and dv[length, size]. */
TKV_FUNCTION void TKV(queries_backward)(tkv_head *h, float *dk, float *dv) {
    const tki_attention_args *args = h->args;
    TKV(transpose_strips)(h, h->dy_t, args->dy);
    tkv_unpack(h->q, h->size, TKV(query_rows)(h, args->q, 0), h->queries, args->head_size, h->size);
    tkv_unpack(h->dy, h->size, TKV(query_rows)(h, args->dy, 0), h->queries, args->head_size, h->size);
    for (int64_t i = 0; i < h->queries; i++) {
        tki_view y = TKV(query_rows)(h, args->y, i);
        tkv_float dot = tkv_all(0);
        for (int64_t c = 0; c < args->head_size; c += TKV_LANES)
            dot = tkv_fma(tkv_get(y, c, args->head_size), tkv_load(h->dy + i * h->size + c), dot);
        h->total[i] = tkv_total(dot);
        h->shift[i] = args->log_sums[(h->sample * args->heads + h->head) * args->length + h->first_query + i];
    }
    while (TKV(next_keys)(h)) {
        for (int64_t lane = 0; lane < h->queries; lane += TKV_STRIP) {
            tkv_meeting m = TKV(meet)(h, lane);
            if (m.keys <= 0) continue;
            TKV(masked_scores)(h, m);
            TKV(scores)(h, m, h->ds, h->v, h->dy_t);
            TKV(softmax_backward)(h, m);
            TKV(gather_by_key)(h, m, dv, h->p, h->dy);
            TKV(gather_by_key)(h, m, dk, h->ds, h->q);
            TKV(gather_by_query)(h, m, h->k, h->ds);
        }
    }
    if (args->dq.data) TKV(emit_queries)(h, args->dq);
}

/* A task is one head of keys and values, with all the queries that use it. */
TKV_FUNCTION void TKV(attention_backward)(const void *job, int64_t task, int thread) {
    const tki_attention_args *args = (const tki_attention_args *)tki_job_args(job);
    const int64_t group = args->heads / args->kv_heads, size = tki_round_up(args->head_size, TKV_TILE_COLUMNS);
    float *dk = args->workspace + 2 * task * tki_attention_sheet(args), *dv = dk + tki_attention_sheet(args);
    memset(dk, 0, (size_t)(2 * tki_attention_sheet(args)) * sizeof *dk);
    for (int64_t sample_head = task * group; sample_head < (task + 1) * group; sample_head++) {
        for (int64_t query = 0; query < args->length; query += TKI_QUERY_BLOCK) {
            tkv_head h = TKV(open_queries)(args, tki_job_scratch(job, thread), sample_head, query);
            TKV(queries_backward)(&h, dk, dv);
        }
    }
    const int64_t row = task / args->kv_heads * args->length, column = task % args->kv_heads * args->head_size;
    for (int64_t j = 0; j < args->length; j++) {
        if (args->dk.data) tkv_emit(tki_view_at(args->dk, row + j, column), dk + j * size, args->head_size);
        if (args->dv.data) tkv_emit(tki_view_at(args->dv, row + j, column), dv + j * size, args->head_size);
    }
}

/* ======== cpu/vector/position.inc ================================================================================= */

/* Rotary positions, and attention in pieces: merging them, and one new position. */

/* The sine of phase / 2^32 turns: folded to within a quarter turn of 0, and then its series. */
TKV_INLINE tkv_float TKV(sine)(tkv_bits phase) {
    const tkv_int behind = (tkv_int)(phase + 0x40000000U) < 0;
    const tkv_float folded = tkv_select(behind, (tkv_float)(0x80000000U - phase), (tkv_float)phase);
    const tkv_float x = __builtin_convertvector((tkv_int)folded, tkv_float) * 1.46291808e-9F, square = x * x;
    tkv_float series = tkv_all(1);
    TKV_UNROLL
    for (int n = 12; n > 0; n -= 2)
        series = tkv_fma(series * square, tkv_all(-1.0F / (float)(n * (n + 1))), tkv_all(1));
    return x * series;
}

/* y = x cos + partner sin, where a pair's first channel has the opposite angle. A task is some rows. */
TKV_FUNCTION void TKV(rope)(const void *job, int64_t task, int thread) {
    const tki_rope_args *args = (const tki_rope_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t size = args->head_size, turned = 2 * args->pairs, room = TKI_MAX_HEAD_SIZE + TKV_LANES;
    float *turns = tki_job_scratch(job, thread), *cosines = turns + room, *sines = cosines + room;
    float *x = sines + room, *partners = x + room;
    for (int64_t c = 0; c < turned; c++) {
        const uint32_t turn = tki_channel_turn(args, c);
        memcpy(turns + c, &turn, sizeof turn);
    }
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const uint32_t position = (uint32_t)tki_spread_at(&args->spread, r % args->positions);
        for (int64_t c = 0; c < turned; c += TKV_LANES) {
            const tkv_bits phase = (tkv_bits)tkv_load(turns + c) * position;
            tkv_store(sines + c, TKV(sine)(phase));
            tkv_store(cosines + c, TKV(sine)(phase + 0x40000000U));
        }
        for (int64_t head = 0; head < args->heads; head++) {
            tkv_unpack(x, 0, tki_view_at(args->x, r, head * size), 1, size, 0);
            for (int64_t c = 0; args->interleaved && c < turned; c++) partners[c] = x[c ^ 1];
            if (!args->interleaved) memcpy(partners, x + args->pairs, (size_t)args->pairs * sizeof *x);
            if (!args->interleaved) memcpy(partners + args->pairs, x, (size_t)args->pairs * sizeof *x);
            for (int64_t c = 0; c < turned; c += TKV_LANES) {
                const tkv_float own = tkv_load(x + c), term = tkv_load(partners + c) * tkv_load(sines + c);
                tkv_store(x + c, tkv_select(tkv_count_from(c) < (int32_t)turned,
                                            tkv_fma(own, tkv_load(cosines + c), term), own));
            }
            tkv_emit(tki_view_at(args->y, r, head * size), x, size);
        }
    }
}

/* A task is some rows. */
TKV_FUNCTION void TKV(merge)(const void *job, int64_t task, int thread) {
    const tki_merge_args *args = (const tki_merge_args *)tki_job_args(job);
    const tki_share rows = tki_job_share(job, task);
    const int64_t size = args->head_size;
    (void)thread;
    for (int64_t i = rows.row * args->heads; i < (rows.row + rows.rows) * args->heads; i++) {
        const int64_t row = i / args->heads, head = i % args->heads;
        const tki_view part = tki_view_at(args->part, row, head * size), y = tki_view_at(args->y, row, head * size);
        float kept;
        const float share = tki_merge_share(args, row, head, &kept);
        for (int64_t c = 0; c < size; c += TKV_LANES)
            tkv_put(y, c, size,
                    tkv_get(part, c, size) * share + (y.accumulate ? tkv_get(y, c, size) * kept : tkv_all(0)));
    }
}

/* A task is one head. */
TKV_FUNCTION void TKV(decode)(const void *job, int64_t head, int thread) {
    const tki_decode_args *args = (const tki_decode_args *)tki_job_args(job);
    const int64_t size = args->head_size, column = head / (args->heads / args->kv_heads) * size;
    float *q = tki_job_scratch(job, thread), *y = q + TKI_MAX_HEAD_SIZE, *scores = args->workspace + head * args->keys;
    const tki_view row = tki_view_of(scores, TK_F32, 0);
    float top = -FLT_MAX;
    tkv_unpack(q, 0, tki_view_at(args->q, 0, head * size), 1, size, 0);
    for (int64_t j = 0; j < args->keys; j++) {
        const tki_view k = tki_view_at(args->k, j, column);
        tkv_float dot = tkv_all(0);
        for (int64_t c = 0; c < size; c += TKV_LANES) dot = tkv_fma(tkv_load(q + c), tkv_get(k, c, size), dot);
        scores[j] = tkv_total(dot) * args->scale;
        top = scores[j] > top ? scores[j] : top;
    }
    tkv_float total = tkv_all(0);
    for (int64_t j = 0; j < args->keys; j += TKV_LANES) {
        const tkv_float weight = tkv_first(tkv_exp(tkv_get(row, j, args->keys) - top), args->keys - j, 0);
        tkv_put(row, j, args->keys, weight);
        total += weight;
    }
    const float inverse = 1 / tkv_total(total);
    memset(y, 0, TKI_MAX_HEAD_SIZE * sizeof *y);
    for (int64_t j = 0; j < args->keys; j++) {
        const tki_view v = tki_view_at(args->v, j, column);
        for (int64_t c = 0; c < size; c += TKV_LANES)
            tkv_store(y + c, tkv_fma(tkv_all(scores[j] * inverse), tkv_get(v, c, size), tkv_load(y + c)));
    }
    tkv_emit(tki_view_at(args->y, 0, head * size), y, size);
}

/* ======== cpu/vector/mixing.inc =================================================================================== */

/* Kernels that mix a few rows, or the two halves of one: gates, and the sum of a token's experts. */

/* A task is a piece of the rows, and at most TKI_SCRATCH / 4 columns. Likewise below. */
TKV_FUNCTION void TKV(gate)(const void *job, int64_t task, int thread) {
    const tki_gate_args *args = (const tki_gate_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t count = part.columns;
    float *v = tki_job_scratch(job, thread), *slope = v + tki_round_up(count, TKV_LANES);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view z = tki_view_at(args->z, r, part.column), factor = tki_view_at(args->factor, r, part.column);
        const tki_view dy = tki_view_at(args->dy, r, part.column);
        tkv_unpack(v, 0, z, 1, count, 0);
        if (args->activation) TKV(activate)(v, count, args->activation);
        for (int64_t i = 0; i < count; i += TKV_LANES) {
            const tkv_float other = factor.data ? tkv_get(factor, i, count) : tkv_all(1);
            const tkv_float back = dy.data ? tkv_get(dy, i, count) : other;
            tkv_store(slope + i, back * other);
            tkv_store(v + i, tkv_load(v + i) * back);
        }
        if (!dy.data || factor.data) tkv_emit(tki_view_at(dy.data ? args->dfactor : args->y, r, part.column), v, count);
        if (dy.data && args->activation) TKV(activate_backward)(slope, count, args->activation, z);
        if (dy.data) tkv_emit(tki_view_at(args->dz, r, part.column), slope, count);
    }
}

TKV_FUNCTION void TKV(combine)(const void *job, int64_t task, int thread) {
    const tki_combine_args *args = (const tki_combine_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float *v = tki_job_scratch(job, thread);
    for (int64_t t = part.row; t < part.row + part.rows; t++) {
        for (int64_t j = 0; j < args->active; j++) {
            const tki_view x = tki_view_at(args->x, args->slots[t * args->active + j], part.column);
            const tkv_float weight = tkv_all(args->weights ? args->weights[t * args->active + j] : 1);
            for (int64_t i = 0; i < part.columns; i += TKV_LANES)
                tkv_store(v + i, tkv_fma(weight, tkv_get(x, i, part.columns), j ? tkv_load(v + i) : tkv_all(0)));
        }
        tkv_finish(&args->then, v, t, part.column, part.columns);
    }
}

/* A task is some whole tokens. */
TKV_FUNCTION void TKV(combine_backward)(const void *job, int64_t task, int thread) {
    const tki_combine_args *args = (const tki_combine_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    (void)thread;
    for (int64_t route = part.row * args->active; route < (part.row + part.rows) * args->active; route++) {
        const tki_view dy = tki_view_at(args->dy, route / args->active, 0),
                       x = tki_view_at(args->x, args->slots[route], 0);
        const tki_view dx = tki_view_at(args->dx, args->slots[route], 0);
        tkv_float dot = tkv_all(0);
        for (int64_t i = 0; i < args->columns; i += TKV_LANES) {
            const tkv_float back = tkv_get(dy, i, args->columns);
            dot = tkv_fma(back, tkv_get(x, i, args->columns), dot);
            tkv_put(dx, i, args->columns, back * args->weights[route]);
        }
        args->dweights[route] = tkv_total(dot);
    }
}

/* ======== cpu/vector/norm.inc ===================================================================================== */

/* LayerNorm and RMSNorm. A task is a piece of the rows. */

/* y = n gain + bias, where n = (x - mean) / deviation. Keeps the mean and 1 / deviation of each row. */
TKV_FUNCTION void TKV(norm)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t width = args->columns, padded = tki_round_up(width, TKV_LANES);
    float *x = tki_job_scratch(job, thread), *gain = x + padded, *bias = gain + padded;
    tkv_unpack(gain, 0, args->gain, 1, width, 0);
    tkv_unpack(bias, 0, args->bias, 1, args->bias.data ? width : 0, padded);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        tkv_unpack(x, 0, tki_view_at(args->x, r, 0), 1, width, 0);
        tkv_float sum = tkv_all(0), squares = tkv_all(0);
        for (int64_t i = 0; args->centered && i < width; i += TKV_LANES) sum += tkv_load(x + i);
        const float mean = tkv_total(sum) / (float)width;
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            tkv_float centered = tkv_first(tkv_load(x + i) - mean, width - i, 0);
            squares = tkv_fma(centered, centered, squares);
        }
        const float inverse = 1 / sqrtf(tkv_total(squares) / (float)width + args->epsilon);
        for (int64_t i = 0; i < width; i += TKV_LANES)
            tkv_store(x + i, tkv_fma((tkv_load(x + i) - mean) * inverse, tkv_load(gain + i), tkv_load(bias + i)));
        tkv_emit(tki_view_at(args->y, r, 0), x, width);
        args->stats[2 * r] = mean;
        args->stats[2 * r + 1] = inverse;
    }
}

/* With dn = dy gain: dx = (dn - mean(dn) - n mean(dn n)) / deviation, less the mean(dn) for RMSNorm.
 * Leaves this piece's sums of dy n and of dy in the workspace. */
TKV_FUNCTION void TKV(norm_backward)(const void *job, int64_t task, int thread) {
    const tki_norm_args *args = (const tki_norm_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t width = args->columns, padded = tki_round_up(width, TKV_LANES);
    float *dgain = tki_job_scratch(job, thread), *dbias = dgain + padded;
    float *gain = dbias + padded, *n = gain + padded, *dn = n + padded;
    memset(dgain, 0, (size_t)(2 * padded) * sizeof *dgain);
    tkv_unpack(gain, 0, args->gain, 1, width, 0);
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view x_row = tki_view_at(args->x, r, 0), dy_row = tki_view_at(args->dy, r, 0);
        const float mean = args->stats[2 * r], inverse = args->stats[2 * r + 1];
        tkv_float sum = tkv_all(0), weighted = tkv_all(0);
        for (int64_t i = 0; i < width; i += TKV_LANES) {
            tkv_float dy = tkv_get(dy_row, i, width), normal = (tkv_get(x_row, i, width) - mean) * inverse;
            tkv_float dnormal = dy * tkv_load(gain + i);
            tkv_store(dgain + i, tkv_fma(dy, normal, tkv_load(dgain + i)));
            tkv_store(dbias + i, dy + tkv_load(dbias + i));
            tkv_store(n + i, normal);
            tkv_store(dn + i, dnormal);
            sum += dnormal;
            weighted = tkv_fma(dnormal, normal, weighted);
        }
        if (!args->dx.data) continue;
        const float shift = args->centered ? tkv_total(sum) / (float)width : 0;
        const tkv_float slope = tkv_all(-tkv_total(weighted) / (float)width);
        for (int64_t i = 0; i < width; i += TKV_LANES)
            tkv_store(dn + i, tkv_fma(tkv_load(n + i), slope, tkv_load(dn + i) - shift) * inverse);
        tkv_emit(tki_view_at(args->dx, r, 0), dn, width);
    }
    memcpy(args->workspace + 2 * task * width, dgain, (size_t)width * sizeof *dgain);
    memcpy(args->workspace + (2 * task + 1) * width, dbias, (size_t)width * sizeof *dbias);
}

/* ======== cpu/vector/loss.inc ===================================================================================== */

/* Surveys a row of logits. With `exponentials`, it keeps there the terms of the sum. */
TKV_FUNCTION tki_survey TKV(survey)(tki_view row, int64_t vocab, int64_t target, float *exponentials) {
    tkv_float top = tkv_all(-FLT_MAX), sum = tkv_all(0);
    double earlier = 0; /* fp32 alone would lose the small terms of a long row */
    for (int64_t i = 0; i < vocab; i += TKV_LANES)
        top = tkv_max(top, tkv_first(tkv_get(row, i, vocab), vocab - i, -FLT_MAX));
    for (int span = 1; span < TKV_LANES; span *= 2) top = tkv_max(tkv_zip_low(top, top), tkv_zip_high(top, top));
    for (int64_t i = 0; i < vocab; i += TKV_LANES) {
        tkv_float exponential = tkv_first(tkv_exp(tkv_get(row, i, vocab) - top), vocab - i, 0);
        if (exponentials) tkv_store(exponentials + i, exponential);
        sum += exponential;
        if ((i + TKV_LANES) % 4096 == 0) earlier += tkv_total(sum), sum = tkv_all(0);
    }
    const tkv_float at_target = target >= 0 && target < vocab ? tkv_get(row, target, target + 1) : tkv_all(0);
    const tki_survey survey = {top[0], (float)(earlier + tkv_total(sum)), at_target[0]};
    return survey;
}

/* Cross-entropy, and its gradient weight (softmax - one-hot) in place of the logits. A task is some rows. */
TKV_FUNCTION void TKV(cross_entropy)(const void *job, int64_t task, int thread) {
    const tki_cross_entropy_args *args = (const tki_cross_entropy_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const int64_t vocab = args->vocab, padded = args->padded;
    /* The exponentials are computed twice if they do not fit. */
    float *kept = vocab < TKI_SCRATCH - TKV_LANES && !args->surveys ? tki_job_scratch(job, thread) : NULL;
    for (int64_t r = part.row; r < part.row + part.rows; r++) {
        const tki_view row = tki_view_at(args->logits, r, 0);
        const bool counts = args->targets[r] != TK_IGNORE;
        const int64_t target = args->targets[r] - args->first_id;
        tki_survey all = TKI_ZERO;
        if (counts) all = args->surveys ? tki_merge_surveys(args, r) : TKV(survey)(row, vocab, target, kept);
        if (args->survey) {
            args->survey[r] = all;
            continue;
        }
        args->losses[r] = counts ? logf(all.sum) - (all.at_target - all.top) : 0;
        if (!args->gradient) continue;
        const float factor = counts ? args->weight / all.sum : 0;
        const bool has_target = counts && target >= 0 && target < vocab;
        const tkv_float at_target = has_target ? tkv_get(row, target, target + 1) - all.top : tkv_all(0);
        int64_t done = 0;
        for (; counts && done < vocab; done += TKV_LANES) {
            tkv_float exponential =
                kept ? tkv_load(kept + done) : tkv_first(tkv_exp(tkv_get(row, done, vocab) - all.top), vocab - done, 0);
            tkv_put(row, done, padded, exponential * factor);
        }
        if (has_target) tkv_put(row, target, target + 1, (tkv_exp(at_target) / all.sum - 1.0F) * args->weight);
        if (done < padded)
            memset(tki_view_at(row, 0, done).data, 0, (size_t)((padded - done) * tki_type_size(row.type)));
    }
}

/* ======== cpu/vector/update.inc =================================================================================== */

/* The passes over gradients and weights. A task is a run of elements. */

/* Leaves the totals of this run in the job's results. */
TKV_FUNCTION void TKV(measure)(const void *job, int64_t task, int thread) {
    const tki_measure_args *args = (const tki_measure_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    float widened[4096]; /* as many as have their squares summed in fp32 */
    tki_totals totals = TKI_ZERO;
    (void)thread;
    for (int64_t start = 0; start < part.columns; start += TKI_COUNT(widened)) {
        const int64_t count = tki_min(TKI_COUNT(widened), part.columns - start);
        const float *x = (const float *)tki_view_at(args->x, 0, part.column + start).data;
        if (args->x.type != TK_F32) tki_widen(widened, x, args->x.type, count), x = widened;
        tkv_float squares = tkv_all(0);
        tkv_int largest = (tkv_int)tkv_all(0), nonzero = largest;
        for (int64_t i = 0; i < count; i += TKV_LANES) {
            tkv_float value = tkv_get(tki_view_of((void *)x, TK_F32, 0), i, count);
            tkv_int size = (tkv_int)value & 0x7FFFFFFF;
            squares = tkv_fma(value, value, squares);
            largest = (tkv_int)tkv_select(size > largest, (tkv_float)size, (tkv_float)largest);
            nonzero -= size != 0;
        }
        int64_t top = 0;
        totals.zeros += count;
        for (int lane = 0; lane < TKV_LANES; lane++) top = tki_max(top, largest[lane]), totals.zeros -= nonzero[lane];
        totals.largest = (uint32_t)tki_max(totals.largest, top);
        if (top == 0) continue;
        if (args->power == 2 && top > tki_bits_of(1e-15F) && top < tki_bits_of(1e15F)) {
            totals.sum += (double)tkv_total(squares) / (args->unit * args->unit);
        } else if (args->power == 0) {
            for (int64_t i = 0; i < count; i++) totals.sum += x[i];
        } else {
            for (int64_t i = 0; i < count; i++) totals.sum += pow(fabs((double)x[i]) / args->unit, args->power);
        }
    }
    ((tki_totals *)((const tki_job *)job)->results)[task] = totals;
}

TKV_INLINE tkv_float TKV(get_master)(tki_weights weights, int64_t i, int64_t count) {
    if (weights.type != TK_BF16)
        return tkv_get(tki_view_of(weights.master ? weights.master : weights.data, TK_F32, 0), i, count);
    tkv_bits remainder = (tkv_extend(tkv_get_shorts(weights.master, i, count)) ^ 0x8000U) - 0x8000U;
    return (tkv_float)((tkv_extend(tkv_get_shorts(weights.data, i, count)) << 16) + remainder);
}

TKV_INLINE void TKV(put_master)(tki_weights weights, int64_t i, int64_t count, tkv_float w) {
    if (weights.type == TK_BF16) {
        tkv_put_shorts(weights.data, i, count, tkv_shorten(((tkv_bits)w + 0x8000U) >> 16));
        tkv_put_shorts(weights.master, i, count, tkv_shorten((tkv_bits)w & 0xFFFFU));
        return;
    }
    if (weights.master) tkv_put_shorts(weights.data, i, count, tkv_to_f16(w));
    tkv_put(tki_view_of(weights.master ? weights.master : weights.data, TK_F32, 0), i, count, w);
}

TKV_FUNCTION void TKV(adam)(const void *job, int64_t task, int thread) {
    const tki_adam_args args = *(const tki_adam_args *)tki_job_args(job);
    const tki_share part = tki_job_share(job, task);
    const tki_view gradients = tki_view_of(args.gradients, TK_F32, 0);
    const tki_view means = tki_view_of(args.m, TK_F32, 0), squares = tki_view_of(args.v, TK_F32, 0);
    const int64_t end = part.column + part.columns;
    (void)thread;
    for (int64_t i = part.column; i < end; i += TKV_LANES) {
        tkv_float w = TKV(get_master)(args.weights, i, end), m = tkv_get(means, i, end), v = tkv_get(squares, i, end);
        tkv_float g = tkv_fma(w, tkv_all(args.l2), tkv_get(gradients, i, end) * args.gradient_scale);
        m = tkv_fma(g - m, tkv_all(args.one_minus_beta1), m);
        v = tkv_fma(g * g - v, tkv_all(args.one_minus_beta2), v);
        tkv_float direction = m / tkv_fma(tkv_sqrt(v), tkv_all(args.v_correction), tkv_all(args.epsilon));
        TKV(put_master)(args.weights, i, end, tkv_fma(direction, tkv_all(-args.rate), w * args.shrink));
        tkv_put(means, i, end, m);
        tkv_put(squares, i, end, v);
        tkv_put(gradients, i, end, tkv_all(0));
    }
}

static const tki_isa TKV(table) = {TKV_NAME,           TKV_TILE_ROWS,       TKV_TILE_COLUMNS, TKV(map),
                                   TKV(sum_pieces),    TKV(matmul),         TKV(norm),        TKV(norm_backward),
                                   TKV(embed),         TKV(embed_backward), TKV(attention),   TKV(attention_backward),
                                   TKV(cross_entropy), TKV(measure),        TKV(adam),        TKV(decode),
                                   TKV(rope),          TKV(gate),           TKV(combine),     TKV(combine_backward),
                                   TKV(merge)};

#undef TKV_ISA
#undef TKV_NAME
#undef TKV_TARGET
#undef TKV_LANES
#undef TKV_TILE_ROWS
#undef TKV_TILE_VECTORS

#endif /* TKI_VECTOR_PASS */
