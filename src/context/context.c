/* Opening and closing a context, its error, and its list of objects. context.h has the rules. */
#include "context/context.h"

#include "base/system.h"
#include "cpu/cpu.h"
#include "device/shapes.h"

/* ---- Opening and closing ---- */

/* This rank's share of the machine's cores. The threads of a team have one affinity mask, so they divide that too. */
static int tki_cores_for_rank(tk_world world, bool in_team) {
    if (!in_team) return tki_usable_cores(world.local_size);
    return (int)tki_max(tki_usable_cores(1) / world.local_size, 1);
}

/* The ranks on a machine take the GPUs in turn, from desc.device on. But a caller who gives a communicator or a stream
 * has chosen each rank's device too. A number that is out of range is left for the backend to refuse. */
static int tki_device_for_rank(const tk_context *tk, const tk_context_desc *desc) {
    const tk_backend *backend = tk->device->backend;
    const int devices = backend->devices ? backend->devices(tk->device) : 0;
    const bool chosen_by_caller = desc->ranks.mpi_comm_address || desc->ranks.nccl_comm || desc->stream;
    if (chosen_by_caller || desc->device < 0 || desc->device >= devices) return desc->device;
    return (desc->device + tk->mesh.world.local_rank % devices) % devices;
}

static void tki_open_own_device(tk_context *tk, const tk_context_desc *desc, bool in_team) {
    tki_device_options options = TK_ZERO;
    options.threads = desc->threads;
    options.cores = tki_cores_for_rank(tk->mesh.world, in_team);
    options.isa = desc->isa;
    options.precision = desc->precision;
    options.ordinal = tki_device_for_rank(tk, desc);
    options.stream = desc->stream;
    options.tf32 = desc->tf32;
    tk->threads = options.threads > 0 ? options.threads : options.cores;
    tk->device->backend->open(tk->device, options);
}

/* Ranks that differed in these options would make different exchanges, or train different models. */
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
                               layout->offload_weights,
                               layout->reduce_type};
    uint64_t key = tki_key_named(0, layout->placement);
    const int chunks = layout->partition ? layout->pipeline * layout->virtual_stages : 0;
    for (int i = 0; i < chunks; i++) key = tki_key_at(key, (uint64_t)layout->partition[i]);
    for (int i = 0; i < TKI_COUNT(numbers); i++) key = tki_key_at(key, (uint64_t)numbers[i]);
    key = tki_key_at(key, tk->seed);
    key = tki_key_at(key, tk->precision);
    tki_agree(&tk->mesh, key, "the seed, the precision or the layout");
}

/* A backend that cannot be used is an error, and the CPU stands in for it, so that the context can still be closed. */
static const tk_backend *tki_choose_backend(tki_env *env, const tk_backend *wanted) {
    if (!wanted) return tki_cpu_backend();
    if (wanted->version == TKI_BACKEND_VERSION) return wanted;
    tki_fail(env, "tk_open: the backend was built with another version of trainkit.h");
    return tki_cpu_backend();
}

/* A context whose parts point to each other, but whose device and mesh are not open yet. */
static tk_context *tki_context_new(const tk_context_desc *desc) {
    tki_env env;
    tki_env_init(&env, desc->allocator);
    tk_context *tk = (tk_context *)tki_alloc(&env, 1, sizeof *tk, "the context");
    if (!tk) return NULL;
    tk->env = env;
    tk->process = tki_process();
    tk->seed = desc->seed;
    tk->precision = desc->precision;
    tk->device = &tk->own_device;
    tk->device->backend = tki_choose_backend(&tk->env, desc->backend);
    tk->device->env = &tk->env;
    tk->pool = &tk->own_pool;
    tk->pool->device = tk->device;
    tk->host_pool.device = tk->device;
    tk->host_pool.mover = tk->device->backend->mover;
    return tk;
}

tk_context *tk_open(tk_context_desc desc) { return tki_open(desc, NULL); }

tk_context *tki_open(tk_context_desc desc, tki_team *team) {
    tk_context *tk = tki_context_new(&desc);
    if (!tk) return NULL;
    if ((desc.allocator.allocate == NULL) != (desc.allocator.release == NULL))
        tki_fail(&tk->env, "tk_open: an allocator needs both its allocate and its release function");
    if (!tki_is_real_type(desc.precision)) tki_fail(&tk->env, "tk_open: precision must be TK_F32, TK_BF16 or TK_F16");

    /* The rank decides which device to open, and the device which transport to use. */
    tki_mesh_meet(&tk->mesh, tk->pool, desc.ranks, team);
    if (tk_ok(tk)) tki_open_own_device(tk, &desc, team != NULL);
    tki_mesh_connect(&tk->mesh, desc.ranks, team);
    tki_mesh_arrange(&tk->mesh, desc.layout);
    if (tk_ok(tk)) tki_agree_on_options(tk);
    tki_mesh_divide(&tk->mesh);
    tk->device->broken = !tk_ok(tk); /* so that tk_clear_error keeps an error from here */
    return tk;
}

int tk_close(tk_context *tk) {
    if (!tk) return 1;
    const bool inherited = tk->process != tki_process();
    if (!inherited) tki_mesh_drain(&tk->mesh);
    while (tk->newest) tki_object_free(tk->newest);
    if (inherited) return tk->env.failed ? 1 : 0;
    tki_mesh_close(&tk->mesh);
    tki_pool_close(&tk->host_pool);
    tki_pool_close(tk->pool);
    tk->device->backend->close(tk->device);
    tki_env env = tk->env; /* The allocator has to outlive the context that holds it. */
    tki_free(&env, tk);
    return env.failed ? 1 : 0;
}

/* ---- The error ---- */

bool tk_ok(const tk_context *tk) { return tk && !tk->env.failed; }

const char *tk_error(const tk_context *tk) {
    if (!tk) return "out of memory: could not allocate the context";
    return tk->env.failed ? tk->env.message : "";
}

tk_error_kind tk_error_code(const tk_context *tk) {
    if (!tk) return TK_ERROR_MEMORY;
    return tk->env.failed ? tk->env.code : TK_ERROR_NONE;
}

void tk_fail(tk_context *tk, const char *message) { tk_fail_as(tk, TK_ERROR_CALLER, message); }

void tk_fail_as(tk_context *tk, tk_error_kind code, const char *message) {
    if (code == TK_ERROR_NONE) code = TK_ERROR_CALLER;
    if (tk) tki_fail_as(&tk->env, code, "%s", message ? message : "failed");
}

bool tk_clear_error(tk_context *tk) {
    if (!tk) return false;
    const bool has_transport = tk->mesh.world.transport[0] != '\0'; /* An error has aborted it for good. */
    if (tk->own_device.broken || has_transport) return tk_ok(tk);
    tk->env.failed = false;
    for (tki_object *object = tk->newest; object; object = object->older)
        if (object->recover) object->recover(object);
    return tk_ok(tk);
}

/* ---- The device ---- */

const char *tk_device_name(const tk_context *tk) { return tk ? tk->own_device.description : ""; }

int tk_threads_of(const tk_context *tk) { return tk_ok(tk) ? tk->threads : 0; }

void *tk_stream_of(const tk_context *tk) { return tk ? tk->own_device.stream : NULL; }

void tk_wait(tk_context *tk) {
    if (tk_ok(tk)) tk->device->backend->lap(tk->device);
}

tk_memory tk_memory_of(const tk_context *tk, tk_memory_kind kind) {
    const tk_memory none = TK_ZERO;
    if (!tk) return none;
    if (kind == TK_MEMORY_HOST) return tk->host_pool.accounts[TK_MEMORY_TOTAL];
    return (unsigned)kind <= TK_MEMORY_TOTAL ? tk->own_pool.accounts[kind] : none;
}

tk_work tk_work_of(const tk_context *tk) {
    tk_work work = TK_ZERO;
    if (!tk) return work;
    work.flops = tk->own_device.flops;
    work.calls = tk->own_device.calls;
    work.traffic = tk->own_device.traffic;
    for (int group = 0; group < TKI_GROUPS; group++) {
        for (int kind = 0; kind < TKI_EXCHANGE_KINDS; kind++)
            if (kind != TK_RECEIVE) work.bytes[kind] += tk->mesh.own_comms[group].sent[kind];
    }
    return work;
}

/* NCCL's buffers take about 10 MiB for each connection, and a ring or a tree has a few on each of up to 32 channels. */
enum { TKI_COMMUNICATOR_BYTES = 768 << 20 };

int64_t tk_nccl_reserve_of(const tk_context *tk) {
    if (!tk) return 0;
    const tk_backend *backend = tk->own_device.backend;
    const bool dry_run = backend == tk_shapes_only();
    int64_t bytes = 0;
    for (int group = 0; group < TKI_GROUPS; group++) {
        const tki_channel *channel = &tk->mesh.own_comms[group].channel;
        const bool over_nccl = channel->transport && channel->transport == backend->transport;
        if (channel->size > 1 && (over_nccl || dry_run)) bytes += TKI_COMMUNICATOR_BYTES;
    }
    return bytes;
}

int64_t tk_memory_available(tk_context *tk) {
    if (!tk_ok(tk)) return 0;
    const int64_t free_bytes = tk->device->backend->available(tk->device);
    if (free_bytes == 0) return 0;
    return tki_max(free_bytes - tk_nccl_reserve_of(tk), 1);
}

/* ---- Objects ---- */

void *tki_object_new(tk_context *tk, int64_t bytes, void (*destroy)(tki_object *object), const char *what) {
    if (!tk) return NULL;
    tki_object *object = (tki_object *)tki_alloc(&tk->env, 1, bytes, what);
    if (!object) return NULL;
    object->tk = tk;
    object->destroy = destroy;
    object->process = tki_process();
    object->older = tk->newest;
    tk->newest = object;
    return object;
}

void tki_object_free(tki_object *object) {
    if (!object) return;
    tki_object **link = &object->tk->newest;
    while (*link != object) link = &(*link)->older;
    *link = object->older;
    if (object->process != tki_process()) return;
    object->destroy(object);
    tki_free(&object->tk->env, object);
}

/* ---- Random numbers for the caller ---- */

double tk_uniform(const tk_context *tk, const char *name, uint64_t sequence, uint64_t index) {
    uint64_t key = tki_key_named(tk ? tk->seed : 0, "uniform");
    key = tki_key_named(key, name ? name : "");
    key = tki_key_at(key, sequence);
    return tki_uniform(key, index);
}
