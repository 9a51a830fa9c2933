#include "data/dataset.h"

#include "base/random.h"
#include "data/stream.h"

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
    const tk_data_record row = dataset->row(dataset->user, sample), of_ids = TK_ZERO;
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
