/* Each rank writes a question file with a nonce in it, and rank 0 writes an answer file with that nonce and the id. A
 * rank believes only an answer that repeats its nonce, so no file of an earlier launch can pass for one of this launch.
 * It then removes both files, which tells rank 0 that it is done. */
#include "comm/folder.h"

#include "base/file.h"
#include "base/launcher.h"
#include "base/monitor.h"
#include "base/system.h"

#include <stdio.h>
#include <string.h>

/* The content of both files. A nonce is never 0. */
typedef struct tki_id_file {
    uint64_t nonce;
    tki_unique_id id;
} tki_id_file;

enum { TKI_FOLDER_PAUSE = 20 }; /* milliseconds */

static char *tki_id_file_path(tki_env *env, const char *folder, int rank, const char *kind) {
    char name[80];
    snprintf(name, sizeof name, "trainkit-%016llx-%d.%s", (unsigned long long)tki_job_key(), rank, kind);
    return tki_join_path(env, folder, name);
}

/* The nonce is 0 if the file is missing or too short, which is no error. */
static tki_id_file tki_read_id_file(const tki_env *env, const char *path) {
    tki_id_file content = TK_ZERO;
    tki_env quiet;
    tki_env_init(&quiet, env->allocator);
    tki_file file = TK_ZERO;
    if (path && tki_file_open(&quiet, &file, path)) tki_file_read(&quiet, &file, 0, &content, sizeof content);
    if (quiet.failed) content.nonce = 0;
    tki_file_close(&quiet, &file);
    return content;
}

/* An NFS client remembers for up to a minute which names a folder has and lacks. Opening the folder makes it ask the
 * server whether that still holds. Nothing is read, since a listing would grow with the number of ranks. */
static void tki_refresh_folder(const tki_env *env, const char *folder) {
    tki_env quiet; /* It takes the error that a folder is no file, which comes after the opening. */
    tki_env_init(&quiet, env->allocator);
    tki_file file = TK_ZERO;
    tki_file_open(&quiet, &file, folder);
    tki_file_close(&quiet, &file);
}

static void tki_fail_to_meet(const tki_channel *world, const char *folder, int awaited) {
    const bool by_torchrun = strcmp(tk_launched().launcher, "torchrun") == 0;
    tki_fail_as(world->device->env, TK_ERROR_TIMEOUT,
                "%s: timed out after %g s of waiting there for rank %d; all ranks have to share that folder%s", folder,
                world->timeout, awaited, by_torchrun ? ", and to spell MASTER_ADDR alike" : "");
}

/* Sleeps between two looks at the folder, and sets an error once the wait for rank `awaited` has been too long. */
static void tki_folder_pause(const tki_channel *world, const char *folder, int awaited, double began) {
    if (tki_seconds() - began > world->timeout) tki_fail_to_meet(world, folder, awaited);
    tki_pause(TKI_FOLDER_PAUSE);
    tki_refresh_folder(world->device->env, folder);
}

static void tki_ask_for_id(const tki_channel *world, const char *folder, tki_unique_id *id) {
    tki_env *env = world->device->env;
    char *question = tki_id_file_path(env, folder, world->rank, "question");
    char *answer = tki_id_file_path(env, folder, world->rank, "answer");
    tki_id_file asked = TK_ZERO;
    tki_id_file heard = TK_ZERO;
    asked.nonce = tki_nonce() | 1;
    const double began = tki_seconds();
    if (!env->failed) tki_write_file(env, question, &asked, sizeof asked);
    while (!env->failed) {
        heard = tki_read_id_file(env, answer);
        if (heard.nonce == asked.nonce) break;
        tki_folder_pause(world, folder, 0, began);
    }
    *id = heard.id;
    tki_remove_file(env, answer);
    tki_remove_file(env, question);
    tki_free(env, question);
    tki_free(env, answer);
}

/* Answers a rank's question if it is new, and returns whether the rank has taken an answer. `answered` is the
 * last nonce of that rank which was answered. */
static bool tki_answer_rank(tki_env *env, const char *folder, int rank, const tki_unique_id *id, uint64_t *answered) {
    char *question = tki_id_file_path(env, folder, rank, "question");
    char *answer = tki_id_file_path(env, folder, rank, "answer");
    const tki_id_file content = {tki_read_id_file(env, question).nonce, *id};
    if (!env->failed && content.nonce && content.nonce != *answered) {
        tki_write_file(env, answer, &content, sizeof content);
        *answered = content.nonce;
    }
    const bool taken = !env->failed && *answered && tki_path_kind_of(question) == TKI_PATH_MISSING;
    tki_free(env, question);
    tki_free(env, answer);
    return taken;
}

static void tki_hand_out_id(const tki_channel *world, const char *folder, const tki_unique_id *id) {
    tki_env *env = world->device->env;
    uint64_t *answered = (uint64_t *)tki_alloc(env, world->size, sizeof *answered, "meeting the other ranks");
    const double began = tki_seconds();
    int served = 1; /* All ranks below this have the id. */
    while (served < world->size && !env->failed) {
        for (int rank = served; rank < world->size; rank++) {
            const bool taken = tki_answer_rank(env, folder, rank, id, &answered[rank]);
            if (taken && rank == served) served++;
        }
        if (served < world->size) tki_folder_pause(world, folder, served, began);
    }
    tki_free(env, answered);
}

void tki_pass_through_folder(const tki_channel *world, const char *folder, tki_unique_id *id) {
    if (!tki_make_folders(world->device->env, folder)) return;
    if (world->rank == 0) {
        tki_hand_out_id(world, folder, id);
    } else {
        tki_ask_for_id(world, folder, id);
    }
}
