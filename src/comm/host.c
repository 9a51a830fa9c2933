/* Each call uploads its numbers to the device, exchanges them there as 32-bit integers, and downloads the result. */
#include "comm/host.h"

enum { TKI_UNITED_AT_ONCE = 1 << 18 }; /* floats, which bounds the device memory that tki_merge_over_ranks takes */

const void *tki_gather(tki_mesh *mesh, tk_group group, const void *own, int64_t bytes) {
    tki_device *device = mesh->pool->device;
    const tk_place place = mesh->places[group];
    if (device->env->failed) return NULL;
    if (place.size == 1) return own;
    const int64_t all = tki_size_mul(bytes, place.size);
    mesh->gathered =
        (char *)tki_grow(device->env, mesh->gathered, &mesh->gathered_capacity, all, 1, "the ranks' numbers");
    tki_span *span = tki_pool_take(mesh->pool, all, TK_MEMORY_ACTIVATIONS);
    if (!span) return NULL;
    char *row = span->data + place.rank * bytes;
    tki_upload(device, row, own, bytes);
    const int64_t words = bytes / tki_type_size(TK_I32);
    tki_exchange_now(mesh->comms[group], tki_exchange_of(TK_ALL_GATHER, row, span->data, words, TK_I32));
    tki_download(device, mesh->gathered, span->data, all);
    tki_pool_give(mesh->pool, span);
    const bool dry_run = !mesh->comms[group]->channel.transport;
    if (dry_run) {
        for (int rank = 0; rank < place.size; rank++) memcpy(mesh->gathered + rank * bytes, own, (size_t)bytes);
    }
    tki_mesh_poll(mesh);
    return device->env->failed ? NULL : mesh->gathered;
}

void tki_agree(tki_mesh *mesh, uint64_t key, const char *what) {
    const uint64_t *keys = (const uint64_t *)tki_gather(mesh, TK_GROUP_WORLD, &key, sizeof key);
    if (!keys) return;
    for (int rank = 1; rank < mesh->world.size; rank++)
        if (keys[rank] != keys[0])
            tki_fail_as(mesh->pool->device->env, TK_ERROR_RANKS, "ranks 0 and %d differ in %s", rank, what);
}

void tki_merge_over_ranks(tki_mesh *mesh, void *words, int64_t count) {
    const int64_t size = sizeof(int32_t);
    tki_span *span = tki_pool_take(mesh->pool, tki_min(count, TKI_UNITED_AT_ONCE) * size, TK_MEMORY_ACTIVATIONS);
    if (!span) return;
    for (int64_t done = 0; done < count; done += TKI_UNITED_AT_ONCE) {
        const int64_t piece = tki_min(count - done, TKI_UNITED_AT_ONCE);
        tki_upload(mesh->pool->device, span->data, (char *)words + done * size, piece * size);
        tki_exchange_now(mesh->comms[TK_GROUP_WORLD],
                         tki_exchange_of(TK_ALL_REDUCE, span->data, span->data, piece, TK_I32));
        tki_download(mesh->pool->device, (char *)words + done * size, span->data, piece * size);
    }
    tki_pool_give(mesh->pool, span);
}
