#include "data/loader.h"

#include "base/floats.h"
#include "base/monitor.h"
#include "base/random.h"
#include "base/system.h"
#include "data/blend.h"
#include "data/dataset.h"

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
    tk_dataset only = TK_ZERO;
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
    const tk_batch none = TK_ZERO;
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
    tk_loader_info none = TK_ZERO;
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
