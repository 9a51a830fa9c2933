/* The three ways to read a sample, and then the tki_serve functions, which set a dataset up for each kind of source.
 * tki_dataset_open, at the end, chooses among them. */
#include "data/dataset.h"

#include "base/random.h"
#include "data/stream.h"

#include <math.h>
#include <string.h>

enum { TKI_SYNTHETIC_SAMPLES = 65536 };    /* in an epoch */
enum { TKI_MOST_MEASURED_ROWS = 1 << 22 }; /* to count the tokens of more would delay the start */

static int64_t tki_read_random(tki_env *env, const tki_dataset *dataset, int64_t sample, int32_t *ids,
                               int32_t *targets) {
    (void)env;
    const uint64_t key = tki_key_at(dataset->key, (uint64_t)sample);
    const uint64_t vocab = (uint64_t)dataset->vocab;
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

/* Cached rows are read through a mapping, and to touch one past the end of its file would kill the process. */
static bool tki_check_cached_rows(tki_env *env, const tki_dataset *dataset) {
    const tki_file *file = &dataset->cached.file;
    if (!file->path) return true;
    tki_env own; /* A shard that was removed, and so cannot be visited, is still whole in the mapping. */
    tki_env_init(&own, env->allocator);
    tki_file now;
    if (tki_file_visit(&own, &now, file, NULL)) tki_check_not_truncated(env, file, &now);
    tki_file_leave(&now, file);
    return !env->failed;
}

static int64_t tki_read_row(tki_env *env, const tki_dataset *dataset, int64_t sample, int32_t *ids, int32_t *targets) {
    if (!tki_check_cached_rows(env, dataset)) return 0;
    const tk_data_record row = dataset->row(dataset->user, sample);
    const tk_data_record of_ids = TK_ZERO; /* the kind of record that it has to be */
    const char *problem = tki_record_problem(row, of_ids);
    const char *name = dataset->cached.file.path ? dataset->cached.file.path : dataset->name;
    if (problem)
        return tki_fail_as(env, row.error ? TK_ERROR_CONTENT : TK_ERROR_INVALID, "%s, record %lld: %s", name,
                           (long long)sample, problem);
    for (int64_t i = 0; i < tki_min(row.count, dataset->length + 1); i++) {
        const int32_t label = row.labels ? row.labels[i] : row.ids[i];
        const bool id_fits = tki_is_id(row.ids[i], false, dataset->vocab);
        if (!id_fits || !tki_is_id(label, true, dataset->vocab)) {
            const tki_cause cause =
                id_fits ? tki_not_an_id(label, true, dataset->vocab) : tki_not_an_id(row.ids[i], false, dataset->vocab);
            return tki_fail_as(env, TK_ERROR_VOCABULARY, "%s, record %lld, entry %lld: %s", name, (long long)sample,
                               (long long)i, cause.text);
        }
        ids[i] = row.ids[i];
        if (i) targets[i - 1] = label;
    }
    return tki_max(row.count - 1, 0);
}

/* Narrows the dataset to the run of its samples that `from` and `to` ask for. */
static void tki_use_samples(tki_dataset *dataset, int64_t all, const tki_dataset_setup *setup) {
    const tk_loader_desc *desc = setup->desc;
    if (desc->group > 1 && !dataset->row)
        tki_fail_as(&setup->tk->env, TK_ERROR_DATA_FORMAT, "%s: is a stream of tokens, but groups are made of rows",
                    dataset->name);
    if (all % desc->group)
        tki_fail_as(&setup->tk->env, TK_ERROR_DATA_SIZE, "%s: its %lld rows do not make whole groups of %lld",
                    dataset->name, (long long)all, (long long)desc->group);
    const int64_t groups = all / desc->group;
    const int64_t first_group = desc->from > 0 ? (int64_t)llround(desc->from * (double)groups) : 0;
    const int64_t end_group = desc->to < 1 ? (int64_t)llround(desc->to * (double)groups) : groups;
    dataset->first = first_group * desc->group;
    dataset->samples = (end_group - first_group) * desc->group;
    if (dataset->samples < 1)
        tki_fail_as(&setup->tk->env, TK_ERROR_DATA_SIZE,
                    "%s: its %lld samples are too few for the split to leave this part any", dataset->name,
                    (long long)all);
}

static void tki_serve_random(tki_dataset *dataset, const tki_dataset_setup *setup) {
    dataset->read = tki_read_random;
    dataset->key = tki_key_named(setup->tk->seed, "synthetic");
    dataset->fingerprint = tki_key_named((uint64_t)dataset->vocab, "synthetic");
    dataset->length = setup->desc->window;
    dataset->longest = dataset->length;
    tki_use_samples(dataset, TKI_SYNTHETIC_SAMPLES, setup);
    dataset->tokens = tki_size_mul(dataset->samples, dataset->length + 1);
}

static void tki_serve_stream(tki_dataset *dataset, const tki_dataset_setup *setup) {
    tki_env *env = &setup->tk->env;
    if (env->failed) return;
    const tki_part *last = &dataset->corpus.parts[dataset->corpus.count - 1];
    const int64_t tokens = last->start + last->count;
    const int64_t window = setup->desc->window;
    if (tokens <= window)
        tki_fail_as(env, TK_ERROR_DATA_SIZE,
                    "%s: is too short: it has %lld tokens, and a sample of length %lld needs %lld", dataset->name,
                    (long long)tokens, (long long)window, (long long)window + 1);
    dataset->read = tki_read_window;
    dataset->length = window;
    dataset->longest = window;
    tki_use_samples(dataset, (tokens - 1) / window, setup);
    dataset->tokens = dataset->samples * window + 1;
}

/* Serves the first `rows` of dataset->row, which are not measured yet. */
static void tki_serve_rows(tki_dataset *dataset, int64_t rows, const tki_dataset_setup *setup) {
    if (rows < 1) tki_fail_as(&setup->tk->env, TK_ERROR_DATA_SIZE, "%s: holds no rows", dataset->name);
    dataset->read = tki_read_row;
    dataset->length = setup->desc->length;
    dataset->longest = dataset->length;
    dataset->tokens = -1;
    tki_use_samples(dataset, rows, setup);
}

/* Counts a row in `longest` and `tokens`. One that cannot be read gives its error when a batch needs it. */
static void tki_measure_row(tki_dataset *dataset, tk_data_record row) {
    const int64_t ids = row.error ? dataset->length + 1 : tki_min(row.count, dataset->length + 1);
    dataset->longest = tki_max(dataset->longest, ids - 1);
    dataset->tokens += tki_max(ids, 0);
}

static void tki_measure_rows(tki_dataset *dataset) {
    dataset->longest = 0;
    dataset->tokens = 0;
    for (int64_t i = 0; i < dataset->samples; i++)
        tki_measure_row(dataset, dataset->row(dataset->user, dataset->first + i));
}

/* A callback may be slow, so one pass over its rows gives the fingerprint, `longest` and `tokens`. */
static void tki_hash_and_measure_rows(tki_dataset *dataset, int64_t rows) {
    tki_checksum sum = TK_ZERO;
    dataset->longest = 0;
    dataset->tokens = 0;
    for (int64_t i = 0; i < rows; i++) {
        const tk_data_record row = dataset->row(dataset->user, i);
        tki_hash_record(&sum, row);
        if (i >= dataset->first && i - dataset->first < dataset->samples) tki_measure_row(dataset, row);
    }
    dataset->fingerprint = tki_hash_value(&sum);
}

static void tki_serve_callback(tki_dataset *dataset, const tk_dataset *source, const tki_dataset_setup *setup) {
    dataset->row = source->read;
    dataset->user = source->user;
    tki_serve_rows(dataset, source->records, setup);
    if (!tk_ok(setup->tk)) return;
    const bool sampled = tki_sample_records(source, setup->budget, &dataset->fingerprint);
    if (!sampled) tki_hash_and_measure_rows(dataset, source->records);
}

static void tki_serve_converted_rows(tki_dataset *dataset, const tki_dataset_setup *setup) {
    const tki_shard_footer *footer = &dataset->cached.shard.footer;
    dataset->row = tki_shard_row;
    dataset->user = &dataset->cached.shard;
    tki_serve_rows(dataset, footer->count, setup);
    if (!tk_ok(setup->tk)) return;
    dataset->longest = tki_min(dataset->length, footer->longest - 1);
    if (dataset->samples == footer->count && footer->longest <= dataset->length + 1) {
        dataset->tokens = footer->ids;
    } else if (dataset->samples <= TKI_MOST_MEASURED_ROWS) {
        tki_measure_rows(dataset);
    }
}

/* The shard becomes the stream's only part, which takes over its file. */
static void tki_serve_converted_stream(tki_dataset *dataset, const tki_dataset_setup *setup) {
    tki_env *env = &setup->tk->env;
    tki_cached *cached = &dataset->cached;
    tki_part *part = tki_corpus_add(env, &dataset->corpus);
    if (!part) return;
    part->count = cached->shard.footer.count;
    part->width = (int)cached->shard.footer.width;
    if (cached->memory) {
        part->memory = cached->memory;
        part->file.path = tki_copy_string(env, dataset->name);
    } else {
        part->file = cached->file;
        memset(cached, 0, sizeof *cached);
        dataset->corpus.working_folder = tki_working_folder(env);
        tki_part_set_aside(env, part);
    }
    tki_serve_stream(dataset, setup);
}

/* The shard takes the place of the files. */
static void tki_serve_converted(tki_dataset *dataset, const tk_dataset *source, const tki_dataset_setup *setup) {
    const tki_conversion conversion = {setup->tk, setup->desc, source, &dataset->corpus};
    if (!tki_cached_open(&conversion, &dataset->cached)) return;
    tki_corpus_close(&setup->tk->env, &dataset->corpus);
    const tki_shard_footer footer = dataset->cached.shard.footer;
    dataset->is_text = footer.is_text;
    dataset->has_own_ids = footer.has_own_ids;
    dataset->fingerprint = footer.fingerprint;
    if (footer.width) {
        tki_serve_converted_stream(dataset, setup);
    } else {
        tki_serve_converted_rows(dataset, setup);
    }
}

static void tki_serve_files(tki_dataset *dataset, const tk_dataset *source, const tki_dataset_setup *setup) {
    tki_env *env = &setup->tk->env;
    tki_corpus *corpus = &dataset->corpus;
    if (!tki_corpus_open(env, corpus, source, setup->desc, setup->exclusions)) return;
    dataset->format = corpus->format;
    dataset->is_text = corpus->format == TK_DATA_TEXT;
    dataset->files = corpus->count;
    if (tki_table_decoder(corpus->parts)) dataset->table_format = corpus->parts->packing.decoder->name;
    dataset->files_left_out = corpus->files_left_out;
    dataset->files_held_out = corpus->files_held_out;
    if (corpus->left_out.path) dataset->left_out = tki_copy_string(env, corpus->left_out.path);
    dataset->fingerprint = tki_hash_corpus(env, corpus, setup->budget);
    bool converted = corpus->format == TK_DATA_JSONL || (corpus->format == TK_DATA_TEXT && setup->desc->tokenizer);
    for (int64_t i = 0; i < corpus->count && !env->failed; i++) {
        if (tki_is_packed(corpus->parts[i].packing)) converted = true;
        tki_names_add(env, setup->identities, corpus->parts[i].identity.text);
    }
    if (env->failed) return;
    if (converted) {
        tki_serve_converted(dataset, source, setup);
    } else {
        tki_stream_open(env, corpus);
        tki_serve_stream(dataset, setup);
    }
}

void tki_dataset_open(tki_dataset *dataset, tk_dataset source, const tki_dataset_setup *setup) {
    tki_env *env = &setup->tk->env;
    const tk_loader_desc *desc = setup->desc;
    if (!source.format) source.format = source.read ? TK_DATA_CALLBACK : desc->format;
    if (!source.text_column) source.text_column = desc->text_column;
    if ((unsigned)source.format > TK_DATA_CALLBACK) tki_fail(env, "tk_load: unknown format %d", (int)source.format);
    const bool is_callback = source.format == TK_DATA_CALLBACK;
    if (is_callback != (source.read != NULL))
        tki_fail(env, "tk_load: a dataset must have a callback if its format is TK_DATA_CALLBACK, and only then");
    const bool is_files = !is_callback && source.format != TK_DATA_SYNTHETIC;
    if (is_files && (!source.path || !*source.path)) tki_fail(env, "tk_load: needs the path of a file or a folder");
    /* A callback that is named after a file or a folder is taken to read it. */
    if (source.read && source.path) tki_add_identity(env, setup->identities, source.path);
    if (!source.path) source.path = source.read ? "the callback" : "synthetic data";
    dataset->name = tki_copy_string(env, source.path);
    if (env->failed) return;
    dataset->format = source.format;
    dataset->vocab = desc->vocab;
    if (source.format == TK_DATA_SYNTHETIC) {
        tki_serve_random(dataset, setup);
    } else if (!source.read) {
        tki_serve_files(dataset, &source, setup);
    } else if (source.records > 0 && source.read(source.user, 0).text.bytes) {
        tki_serve_converted(dataset, &source, setup);
    } else {
        tki_serve_callback(dataset, &source, setup);
    }
}

void tki_dataset_close(tki_env *env, tki_dataset *dataset) {
    tki_corpus_close(env, &dataset->corpus);
    tki_cached_close(env, &dataset->cached);
    tki_free(env, dataset->name);
    tki_free(env, dataset->left_out);
}
