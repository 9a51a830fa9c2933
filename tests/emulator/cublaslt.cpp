/* Stands in for the five cuBLASLt calls that need a GPU. Descriptors are the real library's, which stores any value.
 *
 * Types and epilogues without a kernel give CUBLAS_STATUS_NOT_SUPPORTED. A mistake in a call is a fault even where the
 * real library returns a status, because a caller that falls back on failure would hide it.
 *
 * EMULATOR_CUBLAS plays a less helpful library: `no-epilogues` finds algorithms for plain products only, `nothing`
 * finds none at all, `late-refusal` finds them for epilogues and then refuses to run them, and `erf` computes the exact
 * GELU.
 *
 * An algorithm serves other sizes than it was found for only if cublasLtMatmulAlgoCheck has accepted them. That refuses
 * a size of 13, so that callers meet a refusal too. */
#include "cublaslt_counts.h"
#include "emulator.h"
#include "product.h"

#include <algorithm>
#include <array>
#include <cublasLt.h>
#include <inttypes.h>
#include <mutex>
#include <set>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, ...) ((condition) ? (void)0 : emulator_fault("cuBLASLt: " __VA_ARGS__))

struct cublasLtContext {
    int device;
};

namespace {
using namespace emulator;

enum Operand { A, B, C, D, BIAS, AUX, WORKSPACE, OPERANDS };
const char *const names[OPERANDS] = {"A", "B", "C", "D", "the bias", "aux", "the workspace"};

/* What the descriptors say. Only the bias and aux have data until cublasLtMatmul supplies the rest. */
struct Problem {
    Matrix operands[OPERANDS];
    int32_t compute, scale, transpose_a, transpose_b;
    uint32_t epilogue;
    int8_t fast_sums;
};

/* What a cublasLtMatmulAlgo_t holds here: all that the heuristic was told. */
struct Algorithm {
    uint64_t kind, fingerprint, workspace;
    uint32_t alignments[WORKSPACE];
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t), "");

struct Work {
    Product product;
    Matrix workspace;
};

std::mutex mutex;                                /* guards the four below */
std::set<std::pair<uint64_t, uint64_t>> checked; /* the fingerprints of an algorithm and of a problem that it suits */
std::set<cublasLtHandle_t> handles;
emulator_cublas_counts counts;
int64_t refusals;

bool playing(const char *mode) {
    const char *set = getenv("EMULATOR_CUBLAS");
    if (!set || !*set) return false;
    auto is = [&](const char *name) { return strcmp(set, name) == 0; };
    REQUIRE(is("no-epilogues") || is("late-refusal") || is("erf") || is("nothing"),
            "EMULATOR_CUBLAS is '%s', not no-epilogues, late-refusal, erf or nothing", set);
    return is(mode);
}

void check_handle(cublasLtHandle_t handle) { REQUIRE(handles.count(handle), "the handle is not a live one"); }

template <class Value, class Object, class Name>
Value attribute(cublasStatus_t (*get)(Object, Name, void *, size_t, size_t *), Object object, Name name) {
    Value value;
    size_t written = 0;
    REQUIRE(object && get(object, name, &value, sizeof value, &written) == CUBLAS_STATUS_SUCCESS,
            "a descriptor, layout or preference is null or not initialised");
    return value;
}
#define DESCRIPTOR(type, name) attribute<type>(cublasLtMatmulDescGetAttribute, descriptor, CUBLASLT_MATMUL_DESC_##name)
#define LAYOUT(type, name) attribute<type>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_##name)
#define PREFERENCE(type, name) \
    attribute<type>(cublasLtMatmulPreferenceGetAttribute, preference, CUBLASLT_MATMUL_PREF_##name)

int element_size(const Matrix &m) { return m.type == CUDA_R_32F ? 4 : m.type == CUDA_R_8U || is_fp8(m.type) ? 1 : 2; }
uintptr_t column_start(const Matrix &m, int64_t column) { return (uintptr_t)m.data + column * m.ld * element_size(m); }
uintptr_t column_end(const Matrix &m, int64_t column) { return column_start(m, column) + m.rows * element_size(m); }
size_t span(const Matrix &m) { return column_end(m, m.columns - 1) - column_start(m, 0); }

/* The largest power of two up to 256 that divides the address. */
uint32_t alignment_of(const void *pointer) { return 1u << __builtin_ctzll((uintptr_t)pointer | 256); }

/* Exact, so that slices of one wider matrix may interleave. */
bool overlap(const Matrix &x, const Matrix &y) {
    if (!x.data || !y.data || !x.rows || !y.rows) return false;
    for (int64_t i = 0, j = 0; i < x.columns && j < y.columns;) {
        if (column_end(x, i) <= column_start(y, j))
            i++;
        else if (column_end(y, j) <= column_start(x, i))
            j++;
        else
            return true;
    }
    return false;
}

Matrix read_layout(cublasLtMatrixLayout_t layout, Operand operand) {
    Matrix m = {nullptr, (cudaDataType_t)LAYOUT(uint32_t, TYPE), LAYOUT(int64_t, ROWS), LAYOUT(int64_t, COLS),
                LAYOUT(int64_t, LD)};
    REQUIRE(LAYOUT(int32_t, ORDER) == CUBLASLT_ORDER_COL && LAYOUT(int32_t, BATCH_COUNT) == 1 &&
                !LAYOUT(int64_t, PLANE_OFFSET),
            "%s is row-major, batched or planar, which the stand-in does not implement", names[operand]);
    REQUIRE(std::min(m.rows, m.columns) > 0 && std::max({m.rows, m.columns, m.ld}) <= INT32_MAX,
            "%s is %" PRId64 " x %" PRId64 " with leading dimension %" PRId64 ": empty, or beyond 32 bits",
            names[operand], m.rows, m.columns, m.ld);
    REQUIRE(m.ld >= m.rows || (operand == C && m.ld == 0),
            "the leading dimension of %s is %" PRId64 ", less than its %" PRId64 " rows", names[operand], m.ld, m.rows);
    return m;
}

Problem read_problem(cublasLtMatmulDesc_t descriptor, std::array<cublasLtMatrixLayout_t, 4> layouts) {
    Problem p = {{},
                 DESCRIPTOR(int32_t, COMPUTE_TYPE),
                 DESCRIPTOR(int32_t, SCALE_TYPE),
                 DESCRIPTOR(int32_t, TRANSA),
                 DESCRIPTOR(int32_t, TRANSB),
                 DESCRIPTOR(uint32_t, EPILOGUE),
                 DESCRIPTOR(int8_t, FAST_ACCUM)};
    REQUIRE(DESCRIPTOR(int32_t, POINTER_MODE) == CUBLASLT_POINTER_MODE_HOST && !DESCRIPTOR(void *, A_SCALE_POINTER) &&
                !DESCRIPTOR(void *, B_SCALE_POINTER) && !DESCRIPTOR(void *, C_SCALE_POINTER) &&
                !DESCRIPTOR(void *, D_SCALE_POINTER) && !DESCRIPTOR(void *, AMAX_D_POINTER),
            "scales are in device memory, which the stand-in does not implement");
    REQUIRE((uint32_t)(p.transpose_a | p.transpose_b) <= CUBLAS_OP_T && DESCRIPTOR(int32_t, TRANSC) == CUBLAS_OP_N,
            "the operations must be N or T for A and B, and N for C");
    Matrix *m = p.operands;
    for (Operand operand : {A, B, C, D}) m[operand] = read_layout(layouts[operand], operand);

    int64_t a[2] = {m[A].rows, m[A].columns}, b[2] = {m[B].rows, m[B].columns};
    if (p.transpose_a) std::swap(a[0], a[1]);
    if (p.transpose_b) std::swap(b[0], b[1]);
    REQUIRE(a[1] == b[0] && a[0] == m[D].rows && b[1] == m[D].columns,
            "shapes disagree: op(A) is %" PRId64 " x %" PRId64 ", op(B) %" PRId64 " x %" PRId64 " and D %" PRId64
            " x %" PRId64,
            a[0], a[1], b[0], b[1], m[D].rows, m[D].columns);
    REQUIRE(m[C].rows == m[D].rows && m[C].columns == m[D].columns, "C and D differ in shape");

    auto or_type_of_d = [&](int32_t type) { return type < 0 ? m[D].type : (cudaDataType_t)type; };
    m[BIAS] = {DESCRIPTOR(void *, BIAS_POINTER), or_type_of_d(DESCRIPTOR(int32_t, BIAS_DATA_TYPE)), m[D].rows, 1, 0};
    m[AUX] = {DESCRIPTOR(void *, EPILOGUE_AUX_POINTER), or_type_of_d(DESCRIPTOR(int32_t, EPILOGUE_AUX_DATA_TYPE)),
              m[D].rows, m[D].columns, DESCRIPTOR(int64_t, EPILOGUE_AUX_LD)};
    return p;
}

/* The count of products with this epilogue, or null if it is not implemented. */
int64_t *epilogue_count(uint32_t epilogue) {
    switch (epilogue) {
    case CUBLASLT_EPILOGUE_DEFAULT: return &counts.plain;
    case CUBLASLT_EPILOGUE_BIAS: return &counts.bias;
    case CUBLASLT_EPILOGUE_GELU: return &counts.gelu;
    case CUBLASLT_EPILOGUE_GELU_BIAS: return &counts.gelu_bias;
    case CUBLASLT_EPILOGUE_GELU_AUX: return &counts.gelu_aux;
    case CUBLASLT_EPILOGUE_GELU_AUX_BIAS: return &counts.gelu_aux_bias;
    default: return nullptr;
    }
}

/* FP8 is TN only, on sm_89 and later, with columns of whole 16-byte pieces, and a bias of 16 bits. */
bool supports_fp8(const Problem &p) {
    const Matrix *m = p.operands;
    for (Operand operand : {A, B, C, D})
        if (m[operand].rows * element_size(m[operand]) % 16 || m[operand].ld * element_size(m[operand]) % 16)
            return false;
    return emulator_capability() >= 89 && p.transpose_a && !p.transpose_b && p.compute == CUBLAS_COMPUTE_32F &&
           is_fp8(m[B].type) && (m[A].type == CUDA_R_8F_E4M3 || m[B].type == CUDA_R_8F_E4M3) && !is_fp8(m[D].type) &&
           !(m[BIAS].data && m[BIAS].type == CUDA_R_32F);
}

/* The real-valued rows with fp32 sums in the type table of cublasLtMatmul's documentation. */
bool supported(const Problem &p) {
    const Matrix *m = p.operands;
    cudaDataType_t in = m[A].type, out = m[D].type;
    if (!epilogue_count(p.epilogue) || p.scale != CUDA_R_32F) return false;
    if (m[C].type != out || m[BIAS].type != out || m[AUX].type != out) return false;
    if (is_fp8(in)) return supports_fp8(p);
    if (m[B].type != in || p.fast_sums) return false;
    if (p.compute == CUBLAS_COMPUTE_32F_FAST_TF32) return in == CUDA_R_32F && out == CUDA_R_32F;
    return p.compute == CUBLAS_COMPUTE_32F && (in == CUDA_R_32F || in == CUDA_R_16BF || in == CUDA_R_16F) &&
           (out == in || out == CUDA_R_32F);
}

bool has_algorithm(const Problem &p) {
    return !playing("nothing") && (p.epilogue == CUBLASLT_EPILOGUE_DEFAULT || !playing("no-epilogues"));
}

void check_epilogue(const Problem &p) {
    const uint32_t aux_bit = CUBLASLT_EPILOGUE_GELU_AUX ^ CUBLASLT_EPILOGUE_GELU;
    for (Operand operand : {BIAS, AUX}) {
        bool used = p.epilogue & (operand == AUX ? aux_bit : (uint32_t)CUBLASLT_EPILOGUE_BIAS);
        REQUIRE(used == !!p.operands[operand].data, "epilogue %u %s %s, but its pointer is %s", p.epilogue,
                used ? "uses" : "does not use", names[operand], used ? "null" : "set");
    }
    const Matrix &aux = p.operands[AUX];
    REQUIRE(!aux.data || (aux.ld % 8 == 0 && aux.ld >= aux.rows && aux.ld <= INT32_MAX),
            "the leading dimension of aux is %" PRId64 ": it must be a multiple of 8, and at least D's %" PRId64
            " rows",
            aux.ld, aux.rows);
}

uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15; }

/* A hash of all but the sizes. */
uint64_t kind_of(const Problem &p) {
    uint64_t hash = 1;
    for (int32_t value : {p.compute, p.transpose_a, p.transpose_b, (int32_t)p.epilogue, (int32_t)p.fast_sums})
        hash = mix(hash, value);
    for (Operand operand : {A, B, C, D}) hash = mix(hash, p.operands[operand].type);
    return hash;
}

uint64_t fingerprint(const Problem &p) {
    uint64_t hash = kind_of(p);
    for (const Matrix &m : {p.operands[A], p.operands[B], p.operands[C], p.operands[D]})
        for (int64_t value : {m.rows, m.columns, m.ld}) hash = mix(hash, value);
    if (p.operands[AUX].data) hash = mix(hash, p.operands[AUX].ld);
    return hash;
}

bool suits(const Algorithm &algorithm, const Problem &p) {
    std::lock_guard<std::mutex> lock(mutex);
    return algorithm.fingerprint == fingerprint(p) || checked.count({algorithm.fingerprint, fingerprint(p)});
}

/* The most demanding algorithm that the default preferences allow. */
Algorithm default_algorithm(const Problem &p) {
    return {kind_of(p),
            fingerprint(p),
            0,
            {256, 256, 256, 256, alignment_of(p.operands[BIAS].data), alignment_of(p.operands[AUX].data)}};
}

void check_operands(const Problem &p, const Algorithm &algorithm, float beta, int device) {
    const Matrix *m = p.operands;
    REQUIRE(suits(algorithm, p), "the algorithm was not found for this problem");
    REQUIRE(m[A].data && m[B].data && m[D].data && (m[C].data || beta == 0), "A, B, C or D is null");
    REQUIRE(m[WORKSPACE].data || !m[WORKSPACE].rows, "the workspace is null, but its size is not 0");
    REQUIRE((uint64_t)m[WORKSPACE].rows >= algorithm.workspace,
            "the workspace has %" PRId64 " bytes, but the algorithm needs %" PRIu64, m[WORKSPACE].rows,
            algorithm.workspace);
    REQUIRE(alignment_of(m[WORKSPACE].data) == 256, "the workspace is not aligned to 256 bytes");
    for (Operand operand : {A, B, C, D, BIAS, AUX})
        REQUIRE((uintptr_t)m[operand].data % algorithm.alignments[operand] == 0,
                "%s is aligned to %u bytes, but the heuristic was promised %u", names[operand],
                alignment_of(m[operand].data), algorithm.alignments[operand]);
    for (Operand operand : {A, B, C, D})
        REQUIRE(!is_fp8(m[A].type) || alignment_of(m[operand].data) >= 16, "FP8 needs %s aligned to 16 bytes",
                names[operand]);
    /* No preference covers these two, and real kernels have faulted on a bias with less. */
    for (Operand operand : {BIAS, AUX})
        REQUIRE(alignment_of(m[operand].data) >= 16, "%s is not aligned to 16 bytes", names[operand]);
    for (int i = 0; i < OPERANDS; i++)
        REQUIRE(!m[i].data || !m[i].rows || emulator_device_of(m[i].data, span(m[i])) == device,
                "%s (%zu bytes) is not within one allocation on device %d", names[i], span(m[i]), device);

    bool in_place = m[C].data == m[D].data;
    REQUIRE(!in_place || m[C].ld == m[D].ld, "C is D, but their layouts differ");
    for (Operand written : {D, AUX, WORKSPACE})
        for (int other = 0; other < OPERANDS; other++)
            REQUIRE(other == written || (other == C && in_place) || !overlap(m[written], m[other]), "%s overlaps %s",
                    names[written], names[other]);
}

void run(void *user) {
    Work *work = (Work *)user;
    /* Spoils whatever the caller hoped to keep in the workspace; its start only, for speed. */
    if (work->workspace.rows) memset(work->workspace.data, 0xff, std::min<int64_t>(work->workspace.rows, 4096));
    multiply(work->product);
    delete work;
}

} // namespace

emulator_cublas_counts emulator_cublas_counted(void) {
    std::lock_guard<std::mutex> lock(mutex);
    counts.handles = (int64_t)handles.size();
    return counts;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    if (emulator_call_fails()) return CUBLAS_STATUS_ALLOC_FAILED;
    std::lock_guard<std::mutex> lock(mutex);
    handles.insert(*handle = new cublasLtContext{emulator_stream_device(nullptr)});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    bool fails = emulator_call_fails();
    std::lock_guard<std::mutex> lock(mutex);
    check_handle(handle);
    handles.erase(handle);
    delete handle;
    return fails ? CUBLAS_STATUS_INTERNAL_ERROR : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    if (emulator_call_fails()) return CUBLAS_STATUS_INTERNAL_ERROR;
    std::lock_guard<std::mutex> lock(mutex);
    check_handle(handle);
    counts.heuristics++;
    REQUIRE(requested > 0 && results && found, "the heuristic has no room for a result");
    Problem p = read_problem(descriptor, {a, b, c, d});
    if (!supported(p)) return CUBLAS_STATUS_NOT_SUPPORTED;
    check_epilogue(p);

    Algorithm algorithm = default_algorithm(p);
    algorithm.workspace = PREFERENCE(uint64_t, MAX_WORKSPACE_BYTES);
    algorithm.alignments[A] = PREFERENCE(uint32_t, MIN_ALIGNMENT_A_BYTES);
    algorithm.alignments[B] = PREFERENCE(uint32_t, MIN_ALIGNMENT_B_BYTES);
    algorithm.alignments[C] = PREFERENCE(uint32_t, MIN_ALIGNMENT_C_BYTES);
    algorithm.alignments[D] = PREFERENCE(uint32_t, MIN_ALIGNMENT_D_BYTES);
    for (Operand operand : {A, B, C, D}) {
        uint32_t bytes = algorithm.alignments[operand];
        REQUIRE(bytes >= (uint32_t)element_size(p.operands[operand]) && !(bytes & (bytes - 1)),
                "the minimum alignment of %s is %u, not a power of two that holds an element", names[operand], bytes);
    }

    /* The real library has both ways to say that it found nothing. */
    if (!has_algorithm(p) && refusals++ % 2 == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
    *found = has_algorithm(p);
    if (*found) {
        results[0] = {{}, algorithm.workspace, CUBLAS_STATUS_SUCCESS, 1, {}};
        memcpy(&results[0].algo, &algorithm, sizeof algorithm);
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                       cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t *algo,
                                       cublasLtMatmulHeuristicResult_t *result) {
    std::lock_guard<std::mutex> lock(mutex);
    check_handle(handle);
    REQUIRE(algo && result, "the check has no algorithm, or no room for its result");
    const Problem p = read_problem(descriptor, {a, b, c, d});
    Algorithm algorithm;
    memcpy(&algorithm, algo, sizeof algorithm);
    const bool refused_size = p.operands[B].rows == 13 || p.operands[B].columns == 13;
    if (!supported(p) || algorithm.kind != kind_of(p) || refused_size) return CUBLAS_STATUS_NOT_SUPPORTED;
    checked.insert({algorithm.fingerprint, fingerprint(p)});
    result->workspaceSize = algorithm.workspace;
    result->state = CUBLAS_STATUS_SUCCESS;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    if (emulator_call_fails()) return CUBLAS_STATUS_EXECUTION_FAILED;
    Problem p = read_problem(descriptor, {a_layout, b_layout, c_layout ? c_layout : d_layout, d_layout});
    if (!supported(p) || (!algo && !has_algorithm(p))) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (p.epilogue != CUBLASLT_EPILOGUE_DEFAULT && playing("late-refusal")) return CUBLAS_STATUS_NOT_SUPPORTED;
    check_epilogue(p);
    for (const void *scale : {alpha, beta})
        REQUIRE(scale && !emulator_is_device(scale, sizeof(float)), "alpha and beta must be in host memory");
    Algorithm algorithm = default_algorithm(p);
    if (algo) memcpy(&algorithm, algo, sizeof algorithm);

    Matrix *m = p.operands;
    m[A].data = (void *)a, m[B].data = (void *)b, m[C].data = (void *)c, m[D].data = d;
    m[WORKSPACE] = {workspace, CUDA_R_8U, (int64_t)workspace_bytes, 1, 0};
    int device = emulator_stream_device(stream);
    check_operands(p, algorithm, *(const float *)beta, device);
    {
        std::lock_guard<std::mutex> lock(mutex);
        check_handle(handle);
        REQUIRE(handle->device == device && emulator_stream_device(nullptr) == device,
                "the handle's device, the stream's and the current one differ");
        counts.products++;
        counts.fast_sums += p.fast_sums;
        ++*epilogue_count(p.epilogue);
    }
    Gelu gelu = !(p.epilogue & CUBLASLT_EPILOGUE_GELU) ? Gelu::none : playing("erf") ? Gelu::erf : Gelu::tanh;
    Product product = {m[A],
                       m[B],
                       m[C],
                       m[D],
                       m[BIAS],
                       m[AUX],
                       !!p.transpose_a,
                       !!p.transpose_b,
                       p.compute == CUBLAS_COMPUTE_32F_FAST_TF32,
                       *(const float *)alpha,
                       *(const float *)beta,
                       gelu};
    emulator_enqueue(stream, run, new Work{product, m[WORKSPACE]});
    return CUBLAS_STATUS_SUCCESS;
}
