/* The loader: which sample comes next, and the thread that prefetches batches.
 *
 * Its only state is its position, the number of samples handed out. A position gives a dataset through the blend, and
 * then a sample of that dataset through a permutation. So seeking takes no time, and a checkpoint stores one number.
 *
 * Batches are double-buffered. The caller has one buffer while the reader thread fills the other. A buffer remembers
 * the position that it was filled for, so a batch that a seek has made useless is simply read again. */
#include "data/loader.h"

#include "base/floats.h"
#include "base/monitor.h"
#include "base/random.h"
#include "base/system.h"
#include "data/blend.h"
#include "data/dataset.h"

#include <string.h>

enum { TKI_CHECKED_IDS = 1 << 22 };  /* tk_load reads this many, over all datasets */
enum { TKI_LEAST_SAMPLE_COST = 64 }; /* a shorter sample counts as this many of those ids */
enum { TKI_NO_POSITION = -1 };

/* A batch and its memory. */
typedef struct tki_batch_buffer {
    int64_t position; /* of its first sample; TKI_NO_POSITION if it holds no batch */
    tk_range share;   /* the samples that this rank reads */
    tk_batch batch;
    int32_t *tokens, *targets;
    int64_t *lengths;
    tki_env env; /* an error in reading it, which counts only if the batch is handed out */
} tki_batch_buffer;

struct tk_loader {
    tki_object object;
    tk_loader_desc desc; /* with its defaults filled in; its pointers are stale after tk_load */
    tk_loader_info info; /* `consumed` is the position */
    tki_dataset *datasets;
    tki_turn *turns;      /* of a blend with weights */
    tki_names identities; /* of its files, for a loader that holds them out */
    uint64_t shuffle_key;
    int64_t batch; /* the current size, which tk_set_batch changes */

    tki_batch_buffer buffers[2];
    tki_batch_buffer *next; /* the caller has the other one */
    tki_thread reader;
    bool lost_reader;    /* this is the child of a fork, which the thread did not survive */
    tki_monitor monitor; /* guards the two flags below */
    bool reading;        /* the reader owns `next` */
    bool closing;
};

/* What is drawn is a group of samples, which usually has just one. */
static int64_t tki_groups_in(const tk_loader *loader, int64_t samples) { return samples / loader->desc.group; }

/* A dataset of the blend, and how many groups it has given before. */
typedef struct tki_draw {
    int64_t dataset, position;
} tki_draw;

static tki_draw tki_draw_by_weight(const tk_loader *loader, int64_t position) {
    const tki_turn turn = loader->turns[position % TKI_BLEND_PERIOD];
    const tki_draw draw = {turn.dataset, position / TKI_BLEND_PERIOD * turn.per_period + turn.earlier};
    return draw;
}

/* The first dataset's turns are spread evenly over the epoch, the second's over the turns that are left, and so on. */
static tki_draw tki_draw_by_size(const tk_loader *loader, int64_t position) {
    int64_t total = tki_groups_in(loader, loader->info.samples);
    int64_t turn = position % total;
    const int64_t epoch = position / total;
    for (int64_t i = 0;; i++) {
        const int64_t size = tki_groups_in(loader, loader->datasets[i].samples);
        const int64_t before = tki_turns_before(turn, size, total);
        if (tki_turns_before(turn + 1, size, total) > before) {
            const tki_draw draw = {i, epoch * size + before};
            return draw;
        }
        turn -= before;
        total -= size;
    }
}

/* A single pass mixes the samples of all datasets in one fixed order. */
static tki_draw tki_draw_once(const tk_loader *loader, int64_t position) {
    tki_draw draw = {0, tki_permute(0, position, tki_groups_in(loader, loader->info.samples))};
    while (draw.position >= tki_groups_in(loader, loader->datasets[draw.dataset].samples)) {
        draw.position -= tki_groups_in(loader, loader->datasets[draw.dataset].samples);
        draw.dataset++;
    }
    return draw;
}

/* The dataset and its sample that are handed out after `position` others. */
static const tki_dataset *tki_sample_after(const tk_loader *loader, int64_t position, int64_t *sample) {
    const int64_t turn = tki_groups_in(loader, position);
    tki_draw draw;
    uint64_t key = loader->shuffle_key;
    if (loader->desc.once && loader->desc.dataset_count > 1) {
        draw = tki_draw_once(loader, turn);
    } else {
        draw = loader->turns ? tki_draw_by_weight(loader, turn) : tki_draw_by_size(loader, turn);
        key += (uint64_t)draw.dataset;
    }
    const tki_dataset *dataset = &loader->datasets[draw.dataset];
    const int64_t groups = tki_groups_in(loader, dataset->samples);
    const int64_t epoch = draw.position / groups;
    int64_t place = draw.position % groups;
    if (!loader->desc.in_order) place = tki_permute(tki_key_at(key, (uint64_t)epoch), place, groups);
    *sample = dataset->first + place * loader->desc.group + position % loader->desc.group;
    return dataset;
}

/* A batch's length is known only once all its samples are read, so they are read at the loader's full length. This
 * moves them together, and pads them. */
static void tki_pack_rows(const tk_loader *loader, const tki_batch_buffer *buffer, int32_t *rows, int32_t padding) {
    for (int64_t i = buffer->share.first; i < buffer->share.first + buffer->share.count; i++) {
        int32_t *row = rows + i * buffer->batch.length;
        memmove(row, rows + i * loader->desc.length, (size_t)buffer->lengths[i] * sizeof *row);
        for (int64_t position = buffer->lengths[i]; position < buffer->batch.length; position++)
            row[position] = padding;
    }
}

/* Reads this rank's share of a prepared buffer. Either thread may call it. */
static void tki_read_batch(const tk_loader *loader, tki_batch_buffer *buffer) {
    memset(buffer->lengths, 0, (size_t)buffer->batch.samples * sizeof *buffer->lengths);
    const int64_t end = buffer->share.first + buffer->share.count;
    for (int64_t i = buffer->share.first; i < end && !buffer->env.failed; i++) {
        int64_t sample;
        const tki_dataset *dataset = tki_sample_after(loader, buffer->position + i, &sample);
        int32_t *tokens = buffer->tokens + i * loader->desc.length;
        int32_t *targets = buffer->targets + i * loader->desc.length;
        const int64_t positions = dataset->read(&buffer->env, dataset, sample, tokens, targets);
        buffer->lengths[i] = tki_min(positions, loader->desc.length);
        buffer->batch.length = tki_max(buffer->batch.length, buffer->lengths[i]);
    }
    tki_pack_rows(loader, buffer, buffer->tokens, 0);
    tki_pack_rows(loader, buffer, buffer->targets, TK_IGNORE);
}

/* Hands the next buffer to the reader, or back to the caller. */
static void tki_set_reading(tk_loader *loader, bool reading) {
    tki_lock(&loader->monitor);
    loader->reading = reading;
    tki_notify(&loader->monitor);
    tki_unlock(&loader->monitor);
}

/* Waits until loader->reading has that value. Returns false if the loader is closing. */
static bool tki_await_reading(tk_loader *loader, bool reading) {
    const double hour = 3600; /* any deadline will do, since the wait is repeated */
    tki_lock(&loader->monitor);
    while (loader->reading != reading && !loader->closing) tki_monitor_wait(&loader->monitor, tki_seconds() + hour);
    const bool closing = loader->closing;
    tki_unlock(&loader->monitor);
    return !closing;
}

static void *tki_reader_main(void *argument) {
    tk_loader *loader = (tk_loader *)argument;
    while (tki_await_reading(loader, true)) {
        tki_read_batch(loader, loader->next);
        tki_set_reading(loader, false);
    }
    return NULL;
}

/* Sets the next buffer up for the batch at the loader's position. Returns false if there is none, because a single pass
 * is over or the position would overflow. */
static bool tki_prepare_next_buffer(tk_loader *loader) {
    const tk_loader_desc *desc = &loader->desc;
    tki_batch_buffer *buffer = loader->next;
    const int64_t position = loader->info.consumed;
    const int64_t samples = desc->once ? tki_min(loader->batch, loader->info.samples - position) : loader->batch;
    const bool exists = samples > 0 && position <= INT64_MAX - samples;
    buffer->batch.tokens = buffer->tokens;
    buffer->batch.targets = buffer->targets;
    buffer->batch.samples = samples;
    /* It grows to the longest sample. Ranks that read different samples need one length for the outputs that they
     * merge. */
    const bool is_shared = tk_place_in(loader->object.tk, TK_GROUP_DATA).size > 1;
    buffer->batch.length = is_shared ? tki_min(loader->info.longest, desc->length) : 1;
    buffer->batch.lengths = buffer->lengths;
    buffer->batch.micro_batch = desc->micro_batch;
    buffer->position = exists ? position : (int64_t)TKI_NO_POSITION;
    const tk_range groups = tk_share_of(loader->object.tk, tki_groups_in(loader, samples));
    buffer->share.first = groups.first * desc->group;
    buffer->share.count = groups.count * desc->group;
    buffer->env.failed = false;
    return exists;
}

/* Drops what the next buffer holds, and has the reader fill it if there is a reader. */
static void tki_prefetch_batch(tk_loader *loader) {
    loader->next->position = TKI_NO_POSITION;
    if (!loader->reader.running) return;
    if (tki_prepare_next_buffer(loader)) tki_set_reading(loader, true);
}

/* Waits until the next buffer is the caller's. In the child of a fork the reader is gone, and may have held the lock or
 * left the buffer half filled, so from then on batches are read on demand. */
static void tki_wait_for_reader(tk_loader *loader) {
    if (tki_thread_is_lost(&loader->reader)) {
        loader->reader.running = false;
        loader->next->position = TKI_NO_POSITION;
        loader->lost_reader = true;
    }
    if (loader->reader.running) tki_await_reading(loader, false);
}

/* A fork may have stopped the reader inside a callback, whose locks would then never be released. */
static bool tki_callback_is_unsafe(const tk_loader *loader) {
    for (int64_t i = 0; loader->lost_reader && i < loader->desc.dataset_count; i++)
        if (loader->datasets[i].row && loader->datasets[i].row != tki_shard_row) return true;
    return false;
}

/* The buffer that holds the batch at the loader's position, or the error in reading it. If that batch was not
 * prefetched, it is read now. Returns NULL once a single pass is over. */
static tki_batch_buffer *tki_next_batch_buffer(tk_loader *loader) {
    tki_wait_for_reader(loader);
    tki_batch_buffer *buffer = loader->next;
    if (buffer->position == loader->info.consumed) return buffer;
    const bool prepared = tki_prepare_next_buffer(loader);
    if (buffer->batch.samples <= 0) return NULL;
    if (!prepared) {
        tki_fail(&buffer->env, "tk_next: cannot count past 2^63 samples");
    } else if (tki_callback_is_unsafe(loader)) {
        tki_fail(&buffer->env, "tk_next: the loader's thread was reading a callback before this process was forked; "
                               "load with on_demand, or after the fork");
    } else {
        tki_read_batch(loader, buffer);
    }
    return buffer;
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
    for (int i = 0; i < TKI_COUNT(loader->buffers); i++) {
        tki_batch_buffer *buffer = &loader->buffers[i];
        tki_free(env, buffer->tokens);
        tki_free(env, buffer->targets);
        tki_free(env, buffer->lengths);
    }
    tki_free(env, loader->datasets);
    tki_free(env, loader->turns);
    tki_names_close(env, &loader->identities);
}

static bool tki_check_loader_desc(tki_env *env, tk_loader_desc desc) {
    if (desc.batch < 1 || desc.length < 1)
        return tki_fail(env, "tk_load: batch and length must be at least 1, not %lld and %lld", (long long)desc.batch,
                        (long long)desc.length);
    if (desc.window < 0 || desc.window > desc.length)
        return tki_fail(env, "tk_load: window must be from 0 to the length of %lld, not %lld", (long long)desc.length,
                        (long long)desc.window);
    if (desc.micro_batch < 0)
        return tki_fail(env, "tk_load: micro_batch is %lld, but must not be negative", (long long)desc.micro_batch);
    if (desc.group < 1 || desc.batch % desc.group)
        return tki_fail(env, "tk_load: a batch of %lld rows is not made of groups of %lld", (long long)desc.batch,
                        (long long)desc.group);
    if (desc.vocab < 0 || desc.vocab > TKI_MOST_VOCAB)
        return tki_fail(env, "tk_load: vocab must be from 0 to 2^31, not %lld", (long long)desc.vocab);
    if (!tki_is_finite(desc.from + desc.to) || desc.from < 0 || desc.from >= desc.to || desc.to > 1)
        return tki_fail(env, "tk_load: from and to must satisfy 0 <= from < to <= 1");
    if (!desc.datasets || desc.dataset_count < 1 || desc.path)
        return tki_fail(env, "tk_load: needs either a path, or datasets and their count");
    if (!tki_check_decoders(env, "tk_load", &desc)) return false;
    for (const tk_dataset *source = desc.datasets; source < desc.datasets + desc.dataset_count; source++) {
        if (!tki_is_finite(source->weight * TKI_BLEND_PERIOD) || source->weight < 0)
            return tki_fail(env, "tk_load: a weight must be finite and not negative");
        const tk_data_format format = source->format ? source->format : desc.format;
        if (format == TK_DATA_SYNTHETIC && !desc.vocab) return tki_fail(env, "tk_load: synthetic data needs a vocab");
    }
    return true;
}

static bool tki_has_a_target(const int32_t *targets, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (targets[i] != TK_IGNORE) return true;
    return false;
}

/* Reads a dataset's first samples, so that the wrong data fails now and not in training. */
static void tki_check_first_samples(tk_loader *loader, const tki_dataset *dataset) {
    if (dataset->format == TK_DATA_SYNTHETIC) return;
    tki_env *env = &loader->object.tk->env;
    const tki_batch_buffer *buffer = loader->next;
    int64_t budget = tki_ceil_div(TKI_CHECKED_IDS, loader->desc.dataset_count);
    for (int64_t i = 0; i < dataset->samples && budget > 0 && !env->failed; i++) {
        const int64_t positions = dataset->read(env, dataset, dataset->first + i, buffer->tokens, buffer->targets);
        const int64_t kept = tki_min(positions, dataset->length);
        loader->info.checked++;
        if (positions > kept) loader->info.truncated++;
        if (!tki_has_a_target(buffer->targets, kept)) loader->info.without_targets++;
        budget -= tki_max(kept, TKI_LEAST_SAMPLE_COST);
    }
}

/* The files that a dataset has to leave out; NULL if there are none, or if its path was asked for on both sides. */
static const tki_names *tki_held_out_from(const tk_loader *held_out, const char *path) {
    if (!held_out || !path) return NULL;
    for (int64_t i = 0; i < held_out->desc.dataset_count; i++)
        if (strcmp(held_out->datasets[i].name, path) == 0) return NULL;
    return &held_out->identities;
}

/* The token at which the document mask starts afresh. Nothing can tell it from ids alone. */
static int32_t tki_document_end_of(tki_env *env, const tk_loader_desc *desc, const tki_dataset *dataset) {
    if (dataset->row)
        tki_fail(env, "%s: a document mask is for streams, and this has rows, which are apart already", dataset->name);
    if (!dataset->is_text && !desc->tokenizer)
        tki_fail_as(env, TK_ERROR_END_TOKEN, "%s: a document mask needs the tokenizer of these ids, for its end token",
                    dataset->name);
    if (dataset->format == TK_DATA_TEXT && !desc->tokenizer && !desc->end_token)
        tki_fail_as(env, TK_ERROR_END_TOKEN, "%s: a document mask needs to be told the byte that ends a document",
                    dataset->name);
    const int32_t end_token = tki_end_token_of(env, desc);
    if (end_token < 0)
        tki_fail_as(env, TK_ERROR_END_TOKEN, "%s: a document mask needs an end token, and the tokenizer names none",
                    dataset->name);
    return end_token;
}

static void tki_add_to_info(tk_loader *loader, const tki_dataset *dataset) {
    tki_env *env = &loader->object.tk->env;
    tk_loader_info *info = &loader->info;
    if (!info->format) {
        info->format = dataset->format;
        info->table_format = dataset->table_format;
    }
    if (dataset->is_text || dataset->has_own_ids) info->has_text = true;
    if (dataset->has_own_ids) info->has_own_ids = true;
    if (dataset->row) info->has_rows = true;
    info->files += dataset->files;
    info->files_left_out += dataset->files_left_out;
    info->files_held_out += dataset->files_held_out;
    if (!info->left_out) info->left_out = dataset->left_out;
    if (dataset->is_text && dataset->format != TK_DATA_TEXT) info->end_token = tki_end_token_of(env, &loader->desc);
    if (loader->desc.document_mask) info->end_token = tki_document_end_of(env, &loader->desc, dataset);
    if (__builtin_add_overflow(info->samples, dataset->samples, &info->samples))
        tki_fail(env, "tk_load: cannot count past 2^63 samples");
    info->longest = tki_max(info->longest, tki_max(dataset->longest, 1));
    const bool tokens_are_counted = info->tokens >= 0 && dataset->tokens >= 0;
    info->tokens = tokens_are_counted ? tki_size_add(info->tokens, dataset->tokens) : -1;
    info->fingerprint = tki_key_at(info->fingerprint, dataset->fingerprint);
}

/* Opens each dataset, and checks that all ranks have found the same data. */
static void tki_open_datasets(tk_context *tk, tk_loader *loader) {
    const tk_loader_desc *desc = &loader->desc;
    loader->datasets = (tki_dataset *)tki_alloc(&tk->env, desc->dataset_count, sizeof(tki_dataset), "the datasets");
    if (desc->dataset_count > 1 && !desc->once && tki_has_weights(&tk->env, desc->datasets, desc->dataset_count))
        loader->turns = tki_blend(&tk->env, desc->datasets, desc->dataset_count);
    tki_hash_budget budget = tki_hash_budget_for(desc->dataset_count);
    tki_dataset_setup setup = TK_ZERO;
    setup.tk = tk;
    setup.desc = desc;
    setup.exclusions.ignored = desc->ignored;
    setup.budget = &budget;
    setup.identities = &loader->identities;
    uint64_t hash_of_sizes = 0;
    for (int64_t i = 0; i < desc->dataset_count && tk_ok(tk); i++) {
        tki_dataset *dataset = &loader->datasets[i];
        setup.exclusions.held_out = tki_held_out_from(desc->held_out, desc->datasets[i].path);
        tki_dataset_open(dataset, desc->datasets[i], &setup);
        tki_check_first_samples(loader, dataset);
        if (tk_ok(tk)) tki_add_to_info(loader, dataset);
        hash_of_sizes = tki_key_at(hash_of_sizes, (uint64_t)dataset->samples);
    }
    if (tk_ok(tk)) tki_agree(&tk->mesh, hash_of_sizes, "the number of samples in the data");
    if (tk_ok(tk)) tki_agree(&tk->mesh, loader->info.fingerprint, "the content of the data");
}

/* A sample is read as length + 1 ids, of which the last is only a target. So the buffers have room for one id more. */
static void tki_allocate_batch_buffers(tki_env *env, tk_loader *loader) {
    const tk_loader_desc *desc = &loader->desc;
    const int64_t bytes = tki_size_mul(tki_size_mul(desc->batch, desc->length) + 1, sizeof(int32_t));
    for (int i = 0; i < TKI_COUNT(loader->buffers); i++) {
        tki_batch_buffer *buffer = &loader->buffers[i];
        buffer->tokens = (int32_t *)tki_alloc_raw(env, bytes, "a batch");
        buffer->targets = (int32_t *)tki_alloc_raw(env, bytes, "a batch");
        buffer->lengths = (int64_t *)tki_alloc(env, desc->batch, sizeof(int64_t), "a batch");
    }
    loader->next = &loader->buffers[0];
}

static tk_loader_desc tki_with_loader_defaults(tk_loader_desc desc) {
    if (!desc.micro_batch) desc.micro_batch = desc.batch;
    if (!desc.vocab) desc.vocab = TKI_MOST_VOCAB;
    if (!desc.window) desc.window = desc.length;
    const bool is_bytewise = tk_tokenizer_info_of(desc.tokenizer).fingerprint == 0;
    if (is_bytewise) desc.tokenizer = NULL; /* so that text is read in place, and not converted */
    return desc;
}

tk_loader *tk_load(tk_context *tk, tk_loader_desc desc) {
    tk_dataset only = TK_ZERO;
    if (!desc.datasets && !desc.dataset_count) {
        only.path = desc.path;
        desc.path = NULL;
        desc.datasets = &only;
        desc.dataset_count = 1;
    }
    if (desc.to == 0) desc.to = 1;
    if (!desc.group) desc.group = 1;
    if (!tk_ok(tk) || !tki_check_loader_desc(&tk->env, desc)) return NULL;
    tk_loader *loader = (tk_loader *)tki_object_new(tk, sizeof *loader, tki_loader_destroy, "a loader");
    if (!loader) return NULL;
    tki_env *env = &tk->env;
    tki_monitor_open(&loader->monitor);
    loader->desc = tki_with_loader_defaults(desc);
    loader->batch = desc.batch;
    loader->shuffle_key = tki_key_named(tk->seed, "shuffle");
    loader->info.end_token = -1;
    tki_allocate_batch_buffers(env, loader);
    tki_open_datasets(tk, loader);
    loader->desc.datasets = NULL;
    if (!desc.on_demand) tki_thread_start(env, &loader->reader, tki_reader_main, loader, "the loader");
    tki_prefetch_batch(loader);
    if (!env->failed) return loader;
    tk_loader_free(loader);
    return NULL;
}

tk_batch tk_next(tk_loader *loader) {
    const tk_batch none = TK_ZERO;
    if (!loader || !tk_ok(loader->object.tk)) return none;
    tki_batch_buffer *buffer = tki_next_batch_buffer(loader);
    if (!buffer) return none;
    if (!tki_adopt_error(&loader->object.tk->env, &buffer->env)) {
        buffer->position = TKI_NO_POSITION;
        return none;
    }
    loader->info.consumed += buffer->batch.samples;
    loader->next = buffer == &loader->buffers[0] ? &loader->buffers[1] : &loader->buffers[0];
    tk_batch batch = buffer->batch;
    batch.document_mask = loader->desc.document_mask;
    batch.end_token = loader->info.end_token;
    tki_prefetch_batch(loader);
    return batch;
}

const char *tk_next_problem(tk_loader *loader) {
    if (!loader) return "there is no loader";
    if (!tk_ok(loader->object.tk)) return tk_error(loader->object.tk);
    const tki_batch_buffer *buffer = tki_next_batch_buffer(loader);
    return buffer && buffer->env.failed ? buffer->env.message : NULL;
}

tk_loader_info tk_loader_info_of(const tk_loader *loader) {
    tk_loader_info none = TK_ZERO;
    none.end_token = -1;
    return loader ? loader->info : none;
}

void tk_seek(tk_loader *loader, int64_t consumed) {
    if (!loader) return;
    if (consumed < 0) tki_fail(&loader->object.tk->env, "tk_seek: the position %lld is negative", (long long)consumed);
    if (consumed % loader->desc.group)
        tki_fail(&loader->object.tk->env, "tk_seek: the position %lld is inside a group", (long long)consumed);
    if (tk_ok(loader->object.tk)) loader->info.consumed = consumed;
}

void tk_set_batch(tk_loader *loader, int64_t samples) {
    if (!loader || samples == loader->batch) return;
    if (samples < 1 || samples > loader->desc.batch)
        tki_fail(&loader->object.tk->env, "tk_set_batch: this loader's batches have 1 to %lld samples, not %lld",
                 (long long)loader->desc.batch, (long long)samples);
    if (samples % loader->desc.group)
        tki_fail(&loader->object.tk->env, "tk_set_batch: %lld rows are not whole groups", (long long)samples);
    if (!tk_ok(loader->object.tk)) return;
    tki_wait_for_reader(loader);
    loader->batch = samples;
    tki_prefetch_batch(loader);
}

void tk_loader_free(tk_loader *loader) { tki_object_free((tki_object *)loader); }
