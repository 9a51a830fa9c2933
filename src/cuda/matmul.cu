/* A product runs in cuBLASLt, with its epilogue if cuBLASLt can fuse that. Otherwise a plain product is followed by one
 * pass of our own. cuBLASLt's heuristic chooses an algorithm for each new problem, and the choice is cached.
 *
 * An expert's rows change with every step, and would fill the cache with problems that never come again. Such a product
 * takes the algorithm of a *typical* problem, whose size is rounded up, if cuBLASLt confirms that it suits the real
 * one. So the choice still depends on the sizes alone, and not on the order in which they came.
 *
 * cuBLASLt is column-major, so it is given the transposed problem: out^T[n, m] = b^T a^T. Its A is our b, and its B our
 * a. It computes D = epilogue(alpha A B + beta C), and can keep the input of its GELU in AUX. */
#include "cuda/matmul.cuh"

#include <cublasLt.h>

enum {
    TKI_LT_WORKSPACE = 32 << 20, /* bytes */
    TKI_LT_CHOICES = 1024,       /* entries in the cache of algorithms */
    TKI_LT_PROBES = 8            /* entries that are tried before the last of them is replaced */
};

/* The operands. The first four are matrices with layouts. */
enum { TKI_LT_A, TKI_LT_B, TKI_LT_C, TKI_LT_D, TKI_LT_BIAS, TKI_LT_AUX, TKI_LT_OPERANDS };
enum { TKI_LT_MATRICES = TKI_LT_BIAS };

/* All that the choice of an algorithm depends on. It has no padding, so its bytes can be compared. */
struct tki_lt_problem {
    int64_t m, n, k; /* m is 0 in an empty entry of the cache */
    int64_t a_transposed, b_transposed;
    int64_t epilogue; /* a cublasLtEpilogue_t */
    int64_t adds_c;
    struct {
        int64_t stride;
        int64_t type;
        int64_t alignment; /* of its address, in bytes, up to TKI_ALIGNMENT */
    } operands[TKI_LT_OPERANDS];
};

struct tki_lt_choice {
    tki_lt_problem problem;
    bool found; /* a refusal is cached too */
    cublasLtMatmulAlgo_t algorithm;
};

struct tki_lt_state {
    cublasLtHandle_t handle;
    void *workspace;
    tki_lt_choice choices[TKI_LT_CHOICES]; /* a hash table, in which a new problem may replace an old one */
};

struct tki_lt_descriptors {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layouts[TKI_LT_MATRICES];
};

static bool tki_lt_check(tki_device *device, cublasStatus_t status, const char *what) {
    if (status == CUBLAS_STATUS_SUCCESS) return true;
    device->broken = true;
    return tki_fail_as(device->env, TK_ERROR_DEVICE, "cuBLASLt failed in %s: %s", what, cublasLtGetStatusName(status));
}

#define TKI_LT(device, call, ...) tki_lt_check(device, call(__VA_ARGS__), #call)

void tki_cuda_open_cublas(tki_device *device) {
    tki_lt_state *cublas = (tki_lt_state *)tki_alloc(device->env, 1, sizeof *cublas, "cuBLASLt's algorithms");
    if (!cublas) return;
    tki_cuda_of(device)->cublas = cublas;
    cublas->workspace = tki_cuda_allocate(device, TKI_LT_WORKSPACE, "cuBLASLt's workspace");
    if (cublas->workspace) TKI_LT(device, cublasLtCreate, &cublas->handle);
}

void tki_cuda_close_cublas(tki_device *device) {
    tki_lt_state *cublas = tki_cuda_of(device) ? tki_cuda_of(device)->cublas : NULL;
    if (!cublas) return;
    tki_cuda_release(device, cublas->workspace);
    if (cublas->handle) TKI_LT(device, cublasLtDestroy, cublas->handle);
    tki_free(device->env, cublas);
}

template <class T>
static void tki_lt_set(tki_device *device, tki_lt_descriptors *lt, cublasLtMatmulDescAttributes_t attribute, T value) {
    TKI_LT(device, cublasLtMatmulDescSetAttribute, &lt->product, attribute, &value, sizeof value);
}

static cudaDataType tki_lt_type(tk_type type) {
    switch (type) {
    case TK_BF16: return CUDA_R_16BF;
    case TK_F16: return CUDA_R_16F;
    case TK_I32: return CUDA_R_32I;
    case TK_E4M3: return CUDA_R_8F_E4M3;
    case TK_E5M2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
    }
}

/* Describes an operand that is [rows, columns] to cuBLASLt, after any transposition. */
static void tki_lt_layout(tki_device *device, cublasLtMatrixLayout_t layout, const tki_view &view, int64_t rows,
                          int64_t columns, bool transposed) {
    const uint64_t stored_rows = transposed ? columns : rows;
    const uint64_t stored_columns = transposed ? rows : columns;
    TKI_LT(device, cublasLtMatrixLayoutInit, layout, tki_lt_type(view.type), stored_rows, stored_columns, view.stride);
}

/* Fills in the descriptors of one call. They live on the stack, so that a step allocates nothing. */
static void tki_lt_describe(tki_device *device, const tki_lt_problem &p, const tki_view *operands,
                            tki_lt_descriptors *lt) {
    const bool tf32 = tki_cuda_of(device)->tf32 && operands[TKI_LT_A].type == TK_F32;
    TKI_LT(device, cublasLtMatmulDescInit, &lt->product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
           CUDA_R_32F);
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_TRANSA, (int32_t)(p.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_TRANSB, (int32_t)(p.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE, (uint32_t)p.epilogue);
    /* Two E4M3 operands are a forward pass, where tensor cores may keep the sum to themselves, in fewer bits. Gradients
     * sum over far more terms, and have their partial sums moved to fp32. */
    if (operands[TKI_LT_B].type == TK_E4M3) tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_FAST_ACCUM, (int8_t)1);
    if (operands[TKI_LT_BIAS].data)
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[TKI_LT_BIAS].data);
    if (operands[TKI_LT_AUX].data) {
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, operands[TKI_LT_AUX].data);
        tki_lt_set(device, lt, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, operands[TKI_LT_AUX].stride);
    }
    tki_lt_layout(device, &lt->layouts[TKI_LT_A], operands[TKI_LT_A], p.n, p.k, p.b_transposed);
    tki_lt_layout(device, &lt->layouts[TKI_LT_B], operands[TKI_LT_B], p.k, p.m, p.a_transposed);
    tki_lt_layout(device, &lt->layouts[TKI_LT_C], operands[TKI_LT_C], p.n, p.m, false);
    tki_lt_layout(device, &lt->layouts[TKI_LT_D], operands[TKI_LT_D], p.n, p.m, false);
}

/* Asks the heuristic for its best algorithm. Finding none is not an error. */
static void tki_lt_search(tki_device *device, tki_lt_descriptors *lt, tki_lt_choice *choice) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const uint64_t workspace = TKI_LT_WORKSPACE;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* a split k is summed in fp32, in order */
    cublasLtMatmulPreferenceOpaque_t preferences;
    TKI_LT(device, cublasLtMatmulPreferenceInit, &preferences);
    TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           &workspace, sizeof workspace);
    TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           &reductions, sizeof reductions);
    for (int i = 0; i < TKI_LT_MATRICES; i++) {
        const uint32_t alignment = (uint32_t)choice->problem.operands[i].alignment;
        TKI_LT(device, cublasLtMatmulPreferenceSetAttribute, &preferences, alignments[i], &alignment, sizeof alignment);
    }
    cublasLtMatmulHeuristicResult_t best = {};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        tki_cuda_of(device)->cublas->handle, &lt->product, &lt->layouts[TKI_LT_A], &lt->layouts[TKI_LT_B],
        &lt->layouts[TKI_LT_C], &lt->layouts[TKI_LT_D], &preferences, 1, &best, &count);
    /* An epilogue that it does not offer may be reported as an invalid value. */
    const bool has_epilogue = choice->problem.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
    const bool refused =
        status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_INVALID_VALUE && has_epilogue);
    choice->found = false;
    choice->algorithm = best.algo;
    if (refused) return;
    if (tki_lt_check(device, status, "cublasLtMatmulAlgoGetHeuristic")) choice->found = count > 0;
}

/* The cache's entry for a problem, after a search if the problem is new. */
static tki_lt_choice *tki_lt_choose(tki_device *device, const tki_lt_problem &problem, const tki_view *operands) {
    int64_t words[sizeof problem / sizeof(int64_t)];
    memcpy(words, &problem, sizeof problem);
    uint64_t hash = 0;
    for (int64_t word : words) hash = tki_key_at(hash, (uint64_t)word);
    tki_lt_choice *choice = NULL;
    for (uint64_t probe = 0; probe < TKI_LT_PROBES; probe++) {
        choice = &tki_cuda_of(device)->cublas->choices[(hash + probe) % TKI_LT_CHOICES];
        if (memcmp(&choice->problem, &problem, sizeof problem) == 0) return choice;
        const bool is_empty = choice->problem.m == 0;
        if (is_empty) break;
    }
    choice->problem = problem;
    tki_lt_descriptors lt;
    tki_lt_describe(device, problem, operands, &lt);
    tki_lt_search(device, &lt, choice);
    return choice;
}

static cublasLtEpilogue_t tki_lt_epilogue(const tki_epilogue &then) {
    const bool bias = then.bias.data != NULL;
    if (!then.activation) return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    if (then.save_z.data) return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

static tki_lt_problem tki_lt_problem_of(const tki_matmul_args &args, const tki_epilogue &then,
                                        const tki_view *operands) {
    tki_lt_problem problem = {};
    problem.m = args.m;
    problem.n = args.n;
    problem.k = args.k;
    problem.a_transposed = args.a_transposed;
    problem.b_transposed = args.b_transposed;
    problem.epilogue = tki_lt_epilogue(then);
    problem.adds_c = then.residual.data || then.out.accumulate;
    for (int i = 0; i < TKI_LT_OPERANDS; i++) {
        const uintptr_t address = (uintptr_t)operands[i].data | TKI_ALIGNMENT;
        problem.operands[i].stride = operands[i].stride;
        problem.operands[i].type = operands[i].type;
        problem.operands[i].alignment = (int64_t)(address & -address); /* its lowest set bit */
    }
    return problem;
}

/* Rounds up to one of four sizes in each doubling, all of which FP8 can take. */
static int64_t tki_typical_size(int64_t size) {
    int64_t step = TKI_FP8_MULTIPLE;
    while (8 * step < size) step *= 2;
    return tki_round_up(size, step);
}

/* The choice for the typical problem of a product whose size varies, or NULL if it does not suit the real one, `lt`. */
static tki_lt_choice *tki_lt_choose_typical(tki_device *device, tki_matmul_args args, const tki_epilogue &then,
                                            const tki_view *real_operands, tki_lt_descriptors *lt) {
    tki_view operands[TKI_LT_OPERANDS];
    memcpy(operands, real_operands, sizeof operands);
    if (args.m_varies) args.m = tki_typical_size(args.m);
    if (args.k_varies) args.k = tki_typical_size(args.k);
    /* Where a size is the length of an operand's rows, the stride follows it. */
    if (args.k_varies && args.b_transposed) operands[TKI_LT_A].stride = args.k;
    if (args.k_varies && !args.a_transposed) operands[TKI_LT_B].stride = args.k;
    if (args.m_varies && args.a_transposed) operands[TKI_LT_B].stride = args.m;
    tki_lt_choice *choice = tki_lt_choose(device, tki_lt_problem_of(args, then, operands), operands);
    if (device->env->failed || !choice->found) return NULL;

    cublasLtMatmulHeuristicResult_t needs = {};
    const cublasStatus_t status = cublasLtMatmulAlgoCheck(
        tki_cuda_of(device)->cublas->handle, &lt->product, &lt->layouts[TKI_LT_A], &lt->layouts[TKI_LT_B],
        &lt->layouts[TKI_LT_C], &lt->layouts[TKI_LT_D], &choice->algorithm, &needs);
    return status == CUBLAS_STATUS_SUCCESS && needs.workspaceSize <= TKI_LT_WORKSPACE ? choice : NULL;
}

/* Runs the product that `lt` describes. Returns false, with no error, if cuBLASLt refuses the algorithm, as it may even
 * for one that its own heuristic chose. */
static bool tki_lt_run(tki_device *device, const tki_matmul_args &args, bool adds_c, const tki_view *operands,
                       tki_lt_descriptors *lt, const cublasLtMatmulAlgo_t &algorithm) {
    const tki_cuda *cuda = tki_cuda_of(device);
    const float alpha = tki_is_fp8(args.a.type) ? args.unscale : 1;
    const float beta = adds_c ? 1 : 0;
    const cublasStatus_t status =
        cublasLtMatmul(cuda->cublas->handle, &lt->product, &alpha, operands[TKI_LT_A].data, &lt->layouts[TKI_LT_A],
                       operands[TKI_LT_B].data, &lt->layouts[TKI_LT_B], &beta, operands[TKI_LT_C].data,
                       &lt->layouts[TKI_LT_C], operands[TKI_LT_D].data, &lt->layouts[TKI_LT_D], &algorithm,
                       cuda->cublas->workspace, TKI_LT_WORKSPACE, cuda->stream);
    return status != CUBLAS_STATUS_NOT_SUPPORTED && tki_lt_check(device, status, "cublasLtMatmul");
}

/* Runs the product with an epilogue that tki_lt_fuses accepts. Returns false, with no error, if cuBLASLt has no
 * algorithm for it. */
static bool tki_lt_multiply(tki_device *device, const tki_matmul_args &args, const tki_epilogue &then) {
    tki_view operands[TKI_LT_OPERANDS];
    operands[TKI_LT_A] = args.b;
    operands[TKI_LT_B] = args.a;
    operands[TKI_LT_C] = then.residual.data ? then.residual : then.out;
    operands[TKI_LT_D] = then.out;
    operands[TKI_LT_BIAS] = then.bias;
    operands[TKI_LT_AUX] = then.save_z;
    const tki_lt_problem problem = tki_lt_problem_of(args, then, operands);
    tki_lt_descriptors lt;
    tki_lt_describe(device, problem, operands, &lt);
    if (!tki_cuda_enter(device)) return false;
    if (args.m_varies || args.k_varies) {
        const tki_lt_choice *typical = tki_lt_choose_typical(device, args, then, operands, &lt);
        if (typical && tki_lt_run(device, args, problem.adds_c, operands, &lt, typical->algorithm)) return true;
        if (device->env->failed) return false;
    }
    tki_lt_choice *choice = tki_lt_choose(device, problem, operands);
    if (device->env->failed || !choice->found) return false;
    choice->found = tki_lt_run(device, args, problem.adds_c, operands, &lt, choice->algorithm);
    return choice->found;
}

/* Whether to ask cuBLASLt to fuse the whole epilogue. */
static bool tki_lt_fuses(const tki_matmul_args &args) {
    const tki_epilogue &then = args.then;
    if (tki_is_fp8(args.a.type)) {
        /* FP8 may have GELU only where z is not kept, so recomputation would change bits. It has no fp32 bias. */
        if (then.activation) return false;
        if (then.bias.data && then.bias.type == TK_F32) return false;
    }
    const tki_view others[] = {then.bias, then.residual, then.save_z};
    for (const tki_view &view : others)
        if (view.data && (view.type != then.out.type || (uintptr_t)view.data % TKI_PACK_ALIGNMENT)) return false;
    if (then.dropout.threshold || then.saved_z.data) return false;
    if (!then.activation) return !then.save_z.data;

    /* Its GELU is documented as the tanh form. In 16 bits, even the exact form would be within the rounding. */
    if (then.activation != TK_GELU_TANH || then.out.type == TK_F32) return false;
    /* It would add the residual before GELU, where ours comes after. */
    if (then.residual.data) return false;
    /* Keeping z takes rows of whole packs. We ask that even if z is not kept, so recomputation changes no bit. */
    return then.out.stride % TKI_PACK == 0 && then.save_z.stride % TKI_PACK == 0;
}

/* Applies the epilogue, and any norm, in one pass over a product that was stored without them. */
static void tki_finish_plain_product(tki_device *device, const tki_matmul_args *args) {
    if (args->norm) {
        tki_cuda_epilogue_and_norm(device, &args->then, args->norm);
        return;
    }
    tki_map_args map = {};
    map.rows = args->m;
    map.columns = args->n;
    map.x = args->then.out;
    map.scale = 1;
    map.then = args->then;
    tki_cuda_map(device, &map);
}

void tki_cuda_matmul(tki_device *device, const tki_matmul_args *args) {
    bool fused = false;
    if (tki_lt_fuses(*args)) fused = tki_lt_multiply(device, *args, args->then);
    if (fused) {
        if (args->norm) tki_cuda_norm(device, args->norm);
        return;
    }
    tki_epilogue plain = {};
    plain.out = args->then.out;
    if (!tki_lt_multiply(device, *args, plain))
        tki_fail_as(device->env, TK_ERROR_DEVICE,
                    "cuBLASLt has no algorithm for a product of [%lld, %lld] and [%lld, %lld]", (long long)args->m,
                    (long long)args->k, (long long)args->k, (long long)args->n);
    tki_finish_plain_product(device, args);
}
