/* Chooses and opens the transports of a mesh. connect.h describes the two steps. */
#include "comm/connect.h"

#include "comm/folder.h"
#include "comm/mpi.h"
#include "device/shapes.h"

enum { TKI_MOST_RANKS = 1 << 20, TKI_DEFAULT_TIMEOUT_SECONDS = 600 };

static void tki_abort_channel(tki_channel *channel) {
    if (channel->transport && !tki_is_inherited(channel)) channel->transport->abort(channel);
}

/* The context's first error calls this, so that no other rank is left waiting. */
static void tki_mesh_abort(void *listener) {
    tki_mesh *mesh = (tki_mesh *)listener;
    tki_abort_channel(&mesh->side.channel);
    tki_abort_channel(tki_world_channel(mesh));
}

/* ---- Before the device opens ---- */

static tk_world tki_requested_world(tk_ranks ranks, const tki_team *team) {
    if (ranks.count == 0) return tk_launched();
    tk_world world = tki_world_of_one();
    world.rank = ranks.rank;
    world.size = ranks.count;
    if (team) {
        world.local_rank = ranks.rank;
        world.local_size = ranks.count;
    }
    return world;
}

static bool tki_check_ranks(tki_env *env, tk_ranks ranks, tk_world world) {
    if (world.size > TKI_MOST_RANKS || world.rank < 0 || world.rank >= world.size)
        tki_fail(env, "there is no rank %d of %d: a world has 1 to %d ranks, numbered from 0", world.rank, world.size,
                 TKI_MOST_RANKS);
    if (!tki_is_within(ranks.timeout, 0, 1e9)) tki_fail(env, "the timeout is 0 to 1e9 seconds, not %g", ranks.timeout);
    int given = 0;
    if (ranks.count) given++;
    if (ranks.mpi_comm_address) given++;
    if (ranks.nccl_comm) given++;
    if (given > 1) tki_fail(env, "give only one of a count of ranks, an MPI_Comm and an ncclComm_t");
    return !env->failed;
}

/* Whether to do without MPI because MPI_Init might end the process, and NCCL can start through the folder instead. */
static bool tki_prefers_folder(const tki_mesh *mesh, tk_ranks ranks, tki_mpi_offer offer) {
#if defined(TRAINKIT_MPI) && !defined(TRAINKIT_NO_IO)
    const bool folder_is_enough = mesh->pool->device->backend->transport && ranks.folder && *ranks.folder;
    return folder_is_enough && !tki_mpi_usually_accepts(offer);
#else
    (void)mesh;
    (void)ranks;
    (void)offer;
    return false;
#endif
}

static bool tki_wants_mpi(const tki_mesh *mesh, tk_ranks ranks) {
    if (ranks.mpi_comm_address) return true;
    if (ranks.count || ranks.nccl_comm) return false;
    const bool dry_run = mesh->pool->device->backend == tk_shapes_only();
    if (mesh->world.size == 1 || dry_run) return false;
    const tki_mpi_offer offer = tki_offered_mpi();
    return offer != TKI_OFFER_NONE && !tki_prefers_folder(mesh, ranks, offer);
}

static void tki_meet_by_mpi(tki_mesh *mesh, tk_ranks ranks) {
    tki_channel *side = &mesh->side.channel;
#ifdef TRAINKIT_MPI
    tki_mpi_open(side, ranks.mpi_comm_address);
    if (!ranks.mpi_comm_address && side->size != mesh->world.size)
        tki_fail_as(side->device->env, TK_ERROR_RANKS,
                    "%s started %d ranks, but MPI finds %d: is this the MPI that it belongs to?", mesh->world.launcher,
                    mesh->world.size, side->size);
    mesh->world.rank = side->rank;
    mesh->world.size = side->size;
#else
    /* The ranks of a launcher may still connect over NCCL, so for them this is no error yet. */
    if (ranks.mpi_comm_address)
        tki_fail_as(side->device->env, TK_ERROR_NOT_BUILT,
                    "an MPI_Comm was given, but trainkit was built without TRAINKIT_MPI");
#endif
}

void tki_mesh_meet(tki_mesh *mesh, tki_pool *pool, tk_ranks ranks, tki_team *team) {
    tki_env *env = pool->device->env;
    mesh->pool = pool;
    mesh->world = tki_requested_world(ranks, team);

    tki_channel channel = TK_ZERO;
    channel.device = pool->device;
    channel.rank = mesh->world.rank;
    channel.size = mesh->world.size;
    channel.timeout = ranks.timeout == 0 ? (double)TKI_DEFAULT_TIMEOUT_SECONDS : ranks.timeout;
    channel.process = tki_process();
    mesh->side.channel = channel;
    *tki_world_channel(mesh) = channel;

    if (!tki_check_ranks(env, ranks, mesh->world)) return;
    if (team) {
        tki_team_join(team, &mesh->side.channel);
    } else if (tki_wants_mpi(mesh, ranks)) {
        tki_meet_by_mpi(mesh, ranks);
    }
    env->on_failure = tki_mesh_abort;
    env->listener = mesh;
}

/* ---- After the device has opened ---- */

/* Returns whether every rank now has rank 0's id. */
static bool tki_pass_id(tki_mesh *mesh, const char *folder, tki_unique_id *id) {
    tki_channel *side = &mesh->side.channel;
    tki_env *env = side->device->env;
    if (env->failed) return false;
    if (side->transport) {
        const tk_exchange broadcast = tki_exchange_of(TK_BROADCAST, id, id, TKI_COUNT(id->words), TK_I32);
        const int64_t ticket = 1;
        side->transport->start(side, &broadcast, 1, ticket);
        if (!env->failed) side->transport->wait(side, ticket);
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

/* Each process chooses its own backend, and a program may fall back to the CPU on one machine alone. Such ranks would
 * wait for each other on different transports, or train at the CPU's pace, so this is checked first. */
static void tki_agree_on_kind_of_device(tki_channel *side) {
    tki_env *env = side->device->env;
    const float own = side->device->backend->devices ? 1 : 0;
    float on_gpus = 0;
    const tk_exchange sum = tki_exchange_of(TK_ALL_REDUCE, &own, &on_gpus, 1, TK_F32);
    const int64_t ticket = 1;
    side->transport->start(side, &sum, 1, ticket);
    if (!env->failed) side->transport->wait(side, ticket);
    if (env->failed || on_gpus == 0 || (int)on_gpus == side->size) return;
    tki_fail_as(env, TK_ERROR_RANKS,
                "%d of the %d ranks would use a GPU, and the rest the CPU: ask for the same device on all",
                (int)on_gpus, side->size);
}

static bool tki_wants_device_transport(const tki_channel *world, tk_ranks ranks, const tki_team *team) {
    const tk_backend *backend = world->device->backend;
    if (!backend->transport) return false;
    const bool ranks_share_a_gpu = team && world->size > backend->devices(world->device); /* NCCL refuses that. */
    return ranks.nccl_comm || (world->size > 1 && !ranks_share_a_gpu);
}

static void tki_connect_devices(tki_mesh *mesh, tk_ranks ranks) {
    tki_channel *world = tki_world_channel(mesh);
    const tki_transport *transport = world->device->backend->transport;
    tki_unique_id id = TK_ZERO;
    if (!ranks.nccl_comm) {
        if (world->rank == 0) transport->identify(world->device, &id);
        if (!tki_pass_id(mesh, ranks.folder, &id)) return;
    }
    world->transport = transport;
    world->alarm = mesh->side.channel.alarm;
    transport->open(world, &id, ranks.nccl_comm);
    mesh->world.rank = world->rank;
    mesh->world.size = world->size;
}

static void tki_fail_without_transport(const tki_mesh *mesh) {
    const tki_device *device = mesh->pool->device;
    const char *starter = *mesh->world.launcher ? mesh->world.launcher : "the program";
    const char *advice = device->backend->devices ? "build with TRAINKIT_NCCL, or with TRAINKIT_MPI and use mpirun"
                                                  : "on CPUs, build with TRAINKIT_MPI and use mpirun, or srun with "
                                                    "--mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH)";
    tki_fail_as(device->env, TK_ERROR_NOT_BUILT, "%s started %d ranks, but they have no way to meet: %s", starter,
                mesh->world.size, advice);
}

void tki_mesh_connect(tki_mesh *mesh, tk_ranks ranks, const tki_team *team) {
    tki_channel *world = tki_world_channel(mesh);
    tki_channel *side = &mesh->side.channel;
    const tk_backend *backend = world->device->backend;
    tki_env *env = world->device->env;
    if (ranks.nccl_comm && !backend->transport)
        tki_fail_as(env, TK_ERROR_NOT_BUILT,
                    "an ncclComm_t was given, but the backend is not CUDA built with TRAINKIT_NCCL");
    if (!env->failed && side->transport && !team) tki_agree_on_kind_of_device(side);
    if (env->failed) return;
    world->rank = side->rank;
    world->size = side->size;
    if (tki_wants_device_transport(world, ranks, team)) {
        tki_connect_devices(mesh, ranks);
    } else if (side->transport) {
        *world = *side;
        side->transport = NULL;
    } else if (world->size > 1 && backend != tk_shapes_only()) {
        tki_fail_without_transport(mesh);
    }
    if (world->transport) mesh->world.transport = world->transport->name;
}
