/* Writes and reads a checkpoint's manifest. Its last key is the checksum of the text before it, so a manifest that can
 * be read vouches for itself, and then for the files that it lists.
 *
 * Most keys are fields of tk_checkpoint_info, which are written and read through tables: the one below, and that of the
 * model's options in model/gpt_options.c. A field that a manifest lacks stays zero. */
#include "store/manifest.h"

#include "base/file.h"
#include "base/utf8.h"
#include "format/content.h"
#include "model/lora.h"
#include "store/digest.h"
#include "store/hf_rope.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

enum { TKI_FIRST_VERSION_WITH_BASE = 2 };

#define TKI_RUN_FIELD(field, kind) TKI_FIELD_OF(tk_checkpoint_info, field, kind, NULL)
#define TKI_RUN_ENUM(field, words) TKI_FIELD_OF(tk_checkpoint_info, field, ENUM, words)

static const tki_field tki_run_fields[] = {
    TKI_RUN_FIELD(step, INTEGER),
    TKI_RUN_ENUM(precision, "fp32 bf16 fp16 "),
    TKI_RUN_FIELD(ranks, INTEGER),
    TKI_RUN_FIELD(iteration, INTEGER),
    TKI_RUN_FIELD(updates, INTEGER),
    TKI_RUN_FIELD(consumed, INTEGER),
    TKI_RUN_FIELD(samples, INTEGER),
    TKI_RUN_FIELD(own_block, BOOL),
    TKI_RUN_FIELD(scaler.scale, REAL),
    TKI_RUN_FIELD(scaler.window, INTEGER),
    TKI_RUN_FIELD(scaler.min_scale, REAL),
    TKI_RUN_FIELD(scaler.hysteresis, INTEGER),
    TKI_RUN_FIELD(scaler.consecutive, BOOL),
    TKI_RUN_FIELD(scaler.patience, INTEGER),
    TKI_RUN_FIELD(scaler.clean, INTEGER),
    TKI_RUN_FIELD(scaler.forgiven, INTEGER),
    TKI_RUN_FIELD(scaler.stuck, INTEGER),
    TKI_RUN_FIELD(adam.beta1, REAL),
    TKI_RUN_FIELD(adam.beta2, REAL),
    TKI_RUN_FIELD(adam.epsilon, REAL),
    TKI_RUN_FIELD(adam.weight_decay, REAL),
    TKI_RUN_FIELD(adam.l2, BOOL),
    TKI_RUN_ENUM(schedule.style,
                 "constant linear cosine exponential plateau polynomial inverse_sqrt wsd_cosine wsd_linear wsd_sqrt "),
    TKI_RUN_ENUM(schedule.formulas, "neox nemo sagemaker transformers deepspeed "),
    TKI_RUN_FIELD(schedule.peak, REAL),
    TKI_RUN_FIELD(schedule.minimum, REAL),
    TKI_RUN_FIELD(schedule.warmup, REAL),
    TKI_RUN_FIELD(schedule.steps, INTEGER),
    TKI_RUN_FIELD(schedule.hold, REAL),
    TKI_RUN_FIELD(schedule.power, REAL),
    TKI_RUN_FIELD(schedule.timescale, REAL),
    TKI_RUN_FIELD(schedule.cycles, REAL),
    TKI_RUN_FIELD(schedule.linear_warmup, BOOL),
};

/* ---- Fields ---- */

/* A field of tk_checkpoint_info, from either table. */
typedef struct tki_manifest_key {
    char name[64];
    tki_field field; /* with its offset in tk_checkpoint_info */
    bool fixed;      /* These two are as in tki_gpt_option. */
    int version;
} tki_manifest_key;

/* Walks the run's fields and then the model's. Returns false past the last. */
static bool tki_manifest_key_at(int index, tki_manifest_key *key) {
    if (index < TKI_COUNT(tki_run_fields)) {
        key->field = tki_run_fields[index];
        key->fixed = false;
        key->version = 1;
        snprintf(key->name, sizeof key->name, "%s", key->field.name);
        return true;
    }
    const tki_gpt_option *option = tki_gpt_option_at(index - TKI_COUNT(tki_run_fields));
    if (!option) return false;
    key->field = option->field;
    key->field.offset += offsetof(tk_checkpoint_info, gpt);
    key->fixed = option->fixed;
    key->version = option->version;
    snprintf(key->name, sizeof key->name, "gpt.%s", key->field.name);
    return true;
}

/* A value of an enum, and the word that a manifest has for it. */
typedef struct tki_enum_word {
    int value;
    char text[48];
} tki_enum_word;

/* Walks the words of a field's enum. Returns false past the last. */
static bool tki_enum_word_at(const tki_field *field, int index, tki_enum_word *word) {
    if (field->kind == TKI_FIELD_FAMILY) {
        tki_family family;
        if (!tki_family_row(index, &family)) return false;
        word->value = (int)family.id;
        snprintf(word->text, sizeof word->text, "%s", family.stored_name);
        return true;
    }
    const char *at = field->words;
    for (int i = 0; i < index && *at; i++) at += strcspn(at, " ") + 1;
    word->value = index;
    snprintf(word->text, sizeof word->text, "%.*s", (int)strcspn(at, " "), at);
    return *at != '\0';
}

static void tki_write_enum(tki_env *env, tki_text *text, const tki_manifest_key *key, const void *from) {
    int value;
    memcpy(&value, from, sizeof value);
    tki_enum_word word;
    for (int i = 0; tki_enum_word_at(&key->field, i, &word); i++) {
        if (word.value != value) continue;
        tki_text_string(env, text, word.text);
        return;
    }
    tki_fail(env, "tk_save: no %s is numbered %d", key->name, value);
}

static void tki_read_enum(tki_json json, const tki_manifest_key *key, void *to) {
    tki_enum_word word;
    for (int i = 0; tki_enum_word_at(&key->field, i, &word); i++) {
        if (!tki_json_is(json, word.text)) continue;
        memcpy(to, &word.value, sizeof word.value);
        return;
    }
    tki_text known = TK_ZERO;
    for (int i = 0; tki_enum_word_at(&key->field, i, &word); i++) tki_text_add(json.env, &known, " %s", word.text);
    if (known.bytes)
        tki_fail_as(json.env, TK_ERROR_UNSUPPORTED, "%s: %s is none of:%s", json.path, key->name, known.bytes);
    tki_text_close(json.env, &known);
}

/* A longer integer could not be read back. */
static void tki_write_integer_field(tki_env *env, tki_text *text, const char *name, int64_t value) {
    if (fabs((double)value) >= 1e18) tki_fail(env, "tk_save: %s has more than 18 digits", name);
    tki_text_add(env, text, "%lld", (long long)value);
}

static void tki_write_text_field(tki_env *env, tki_text *text, const char *value) {
    if (value) {
        tki_text_string(env, text, value);
    } else {
        tki_text_add(env, text, "null");
    }
}

static void tki_write_field(tki_env *env, tki_text *text, const tki_manifest_key *key, const tk_checkpoint_info *info) {
    const char *value = (const char *)info + key->field.offset;
    switch (key->field.kind) {
    case TKI_FIELD_INTEGER:
    case TKI_FIELD_SIZE:
    case TKI_FIELD_SIZE_OR_NULL:
    case TKI_FIELD_TOKEN: tki_write_integer_field(env, text, key->name, *(const int64_t *)value); break;
    case TKI_FIELD_REAL:
    case TKI_FIELD_REAL_OR_NULL:
    case TKI_FIELD_POSITIVE: tki_text_number(env, text, *(const double *)value); break;
    case TKI_FIELD_BOOL:
    case TKI_FIELD_NEGATED: tki_text_add(env, text, *(const bool *)value ? "true" : "false"); break;
    case TKI_FIELD_TEXT: tki_write_text_field(env, text, *(const char *const *)value); break;
    case TKI_FIELD_LAYERS: tki_text_string(env, text, ((const tk_layer_set *)value)->pattern); break;
    case TKI_FIELD_FACTORS: tki_write_rope_factors(env, text, (const float *)value); break;
    case TKI_FIELD_ENUM:
    case TKI_FIELD_ACTIVATION:
    case TKI_FIELD_FAMILY: tki_write_enum(env, text, key, value); break;
    }
}

static void tki_read_layer_set(tki_json json, tk_layer_set *set) {
    char *pattern = tki_json_string(json);
    if (pattern && strlen(pattern) > TK_MAX_LAYER_PATTERN) tki_json_fail(json, "this pattern of layers is too long");
    if (pattern) snprintf(set->pattern, sizeof set->pattern, "%s", pattern);
    tki_free(json.env, pattern);
}

/* Whether two runs have the same value for a key. */
static bool tki_same_field(tki_env *env, const tki_manifest_key *key, const tk_checkpoint_info *a,
                           const tk_checkpoint_info *b) {
    tki_text of_a = TK_ZERO, of_b = TK_ZERO;
    tki_write_field(env, &of_a, key, a);
    tki_write_field(env, &of_b, key, b);
    const bool same = env->failed || strcmp(of_a.bytes, of_b.bytes) == 0;
    tki_text_close(env, &of_a);
    tki_text_close(env, &of_b);
    return same;
}

/* The first version of the format that has every option that the run uses, so that older readers can open it. */
static int tki_version_for(tki_env *env, const tk_checkpoint_info *info) {
    const tk_checkpoint_info unused = TK_ZERO;
    int version = 1;
    tki_manifest_key key;
    for (int i = 0; tki_manifest_key_at(i, &key); i++)
        if (key.version > version && !tki_same_field(env, &key, info, &unused)) version = key.version;
    return version;
}

static void tki_read_field(tki_json json, const tki_manifest_key *key, tk_checkpoint_info *info) {
    char *value = (char *)info + key->field.offset;
    if (!tki_json_given(json)) return;
    switch (key->field.kind) {
    case TKI_FIELD_INTEGER:
    case TKI_FIELD_SIZE:
    case TKI_FIELD_SIZE_OR_NULL:
    case TKI_FIELD_TOKEN: *(int64_t *)value = tki_json_integer(json); break;
    case TKI_FIELD_REAL:
    case TKI_FIELD_REAL_OR_NULL:
    case TKI_FIELD_POSITIVE: *(double *)value = tki_json_double(json); break;
    case TKI_FIELD_BOOL:
    case TKI_FIELD_NEGATED: *(bool *)value = tki_json_bool(json); break;
    case TKI_FIELD_TEXT: *(const char **)value = tki_json_string(json); break;
    case TKI_FIELD_LAYERS: tki_read_layer_set(json, (tk_layer_set *)value); break;
    case TKI_FIELD_FACTORS: tki_read_rope_factors(json, (float *)value); break;
    case TKI_FIELD_ENUM:
    case TKI_FIELD_ACTIVATION:
    case TKI_FIELD_FAMILY: tki_read_enum(json, key, value); break;
    }
}

/* ---- Writing ---- */

tki_file_name tki_rank_file(int64_t rank, const char *suffix) {
    tki_file_name name;
    snprintf(name.text, sizeof name.text, "rank-%05lld%.16s", (long long)rank, suffix);
    return name;
}

static tk_checkpoint_info tki_info_of_run(tk_run run) {
    const tk_context *tk = run.params->object.tk;
    const tk_gpt_desc *gpt = run.model ? tki_gpt_desc_of(run.model) : NULL;
    tk_checkpoint_info info = TK_ZERO;
    info.step = run.step;
    info.seed = tk->seed;
    info.precision = tk->precision;
    info.ranks = tk->mesh.world.size;
    if (gpt) {
        info.gpt = *gpt;
        info.own_block = gpt->block != tk_gpt_block;
    }
    if (run.model) {
        info.gpt.lora = run.model->desc.lora;
        info.iteration = run.model->iteration;
    }
    info.scaler = run.params->scaler;
    info.schedule = run.schedule;
    info.updates = run.optimizer ? run.optimizer->updates : -1;
    if (run.optimizer) info.adam = run.optimizer->desc;
    info.consumed = run.loader ? tk_loader_info_of(run.loader).consumed : -1;
    info.samples = tk_loader_info_of(run.loader).samples;
    return info;
}

/* Starts a member of an object that is itself a member of the manifest. */
static void tki_write_key(tki_env *env, tki_text *text, bool first, const char *key) {
    tki_text_add(env, text, "%s\n    ", first ? "" : ",");
    tki_text_string(env, text, key);
    tki_text_add(env, text, ": ");
}

/* The base's folder, as an absolute path, and a checksum of each parameter that is left to it. */
static void tki_write_base(tki_env *env, tki_text *text, tk_run run) {
    char *working_folder = *run.base == '/' ? NULL : tki_working_folder(env);
    char *absolute = working_folder ? tki_join_path(env, working_folder, run.base) : NULL;
    tki_text_add(env, text, "\n  },\n  \"base.folder\": ");
    tki_text_string(env, text, absolute ? absolute : run.base);
    tki_free(env, absolute);
    tki_free(env, working_folder);

    tki_text_add(env, text, ",\n  \"base.checksums\": {");
    bool first = true;
    for (const tki_param *param = run.params->list; param < run.params->list + run.params->count; param++) {
        if (!tki_is_left_to_base(param)) continue;
        tki_write_key(env, text, first, param->info.name);
        tki_text_add(env, text, "\"%016llx\"", (unsigned long long)param->origin.checksum);
        first = false;
    }
}

void tki_manifest_begin(tki_env *env, tki_text *text, tk_run run) {
    const tk_checkpoint_info info = tki_info_of_run(run);
    const bool has_base = run.params->base_stamp != 0;
    const int version = (int)tki_max(tki_version_for(env, &info), has_base ? TKI_FIRST_VERSION_WITH_BASE : 1);
    tki_text_add(env, text, "{\n  \"format\": \"trainkit checkpoint\",\n  \"version\": %d,\n  \"seed\": \"%llu\"",
                 version, (unsigned long long)info.seed);
    tki_manifest_key key;
    for (int i = 0; tki_manifest_key_at(i, &key); i++) {
        if (key.version > version) continue;
        tki_text_add(env, text, ",\n  \"%s\": ", key.name);
        tki_write_field(env, text, &key, &info);
    }
    tki_text_add(env, text, ",\n  \"gpt.end_tokens\": [");
    for (int64_t i = 0; i < tki_min(info.gpt.end_tokens.count, TK_MAX_END_TOKENS); i++)
        tki_text_add(env, text, "%s%lld", i ? ", " : "", (long long)info.gpt.end_tokens.ids[i]);
    tki_text_add(env, text, "],\n  \"settings\": {");
    for (const tk_setting *setting = run.settings; setting && setting->name; setting++) {
        tki_write_key(env, text, setting == run.settings, setting->name);
        tki_text_string(env, text, setting->value ? setting->value : "");
    }
    tki_text_add(env, text, "\n  },\n  \"parameters\": {");
    for (int64_t i = 0; i < tki_saved_tensor_count(run.params); i++) {
        const tki_saved_tensor tensor = tki_saved_tensor_at(run.params, i);
        tki_write_key(env, text, i == 0, tensor.name);
        tki_text_add(env, text, "%s", tki_describe(tensor.shape).text);
    }
    if (has_base) tki_write_base(env, text, run);
    tki_text_add(env, text, "\n  },\n  \"files\": {");
    /* The other half is left for the list of files. */
    if (text->size > TKI_MOST_MANIFEST_BYTES / 2) tki_fail(env, "tk_save: the settings are too large for a manifest");
}

static void tki_write_file_entry(tki_env *env, tki_text *text, bool first, const char *name, const tki_checksum *sum) {
    tki_write_key(env, text, first, name);
    tki_text_add(env, text, "{\"bytes\": %lld, \"xxh64\": \"%s\"}", (long long)sum->size,
                 tki_checksum_digest(sum).text);
}

void tki_manifest_add_file(tki_env *env, tki_text *text, int64_t rank, const tki_checksum *sum) {
    tki_write_file_entry(env, text, rank == 0, tki_rank_file(rank, ".safetensors").text, sum);
}

void tki_manifest_add_standing(tki_env *env, tki_text *text, tki_standing standing) {
    tki_text_add(env, text, "\n  },\n  \"run\": \"%016llx\"", (unsigned long long)standing.run_id);
    tki_text_add(env, text, ",\n  \"pinned\": %s", standing.pinned ? "true" : "false");
    tki_text_add(env, text, ",\n  \"diverged\": %s", standing.diverged ? "true" : "false");
    tki_text_add(env, text, ",\n  \"companions\": {");
}

/* Whether a name is that of a file within its folder, and comes back from JSON as it went in. */
static bool tki_is_plain_companion_name(const char *name) {
    if (!*name || strcmp(name, ".") == 0 || strcmp(name, "..") == 0 || strpbrk(name, "/\\")) return false;
    const char *const end = name + strlen(name);
    for (const char *at = name; at < end; at += tki_utf8_size(at, end))
        if (!tki_utf8_size(at, end)) return false;
    return true;
}

void tki_manifest_add_companions(tki_env *env, tki_text *text, const tk_companions *companions) {
    for (int64_t i = 0; i < companions->count && !env->failed; i++) {
        const tki_companion *file = &companions->files[i];
        if (!tki_is_plain_companion_name(file->name))
            tki_fail(env, "tk_save: the companion \"%s\" does not have a plain file name", file->name);
        tki_checksum sum = TK_ZERO;
        tki_checksum_add(&sum, file->bytes, file->size);
        tki_write_file_entry(env, text, i == 0, file->name, &sum);
    }
}

/* The seal is the last two lines of a manifest, in every version. It holds the checksum of all that comes before them.
 */
static tki_file_name tki_seal_of(const char *text, int64_t size) {
    tki_file_name seal;
    snprintf(seal.text, sizeof seal.text, "  \"xxh64\": \"%s\"\n}\n", tki_digest_of_bytes(text, size).text);
    return seal;
}

void tki_manifest_end(tki_env *env, tki_text *text) {
    tki_text_add(env, text, "\n  },\n");
    if (!env->failed) tki_text_add(env, text, "%s", tki_seal_of(text->bytes, text->size).text);
}

/* ---- Reading ---- */

static void tki_read_settings(tki_env *env, tki_json object, tk_checkpoint_info *info) {
    int64_t count = 0;
    for (tki_json item = tki_json_first(object); item.kind; tki_json_next(&item)) count++;
    tk_setting *setting = (tk_setting *)tki_alloc(env, count + 1, sizeof *setting, "a checkpoint's settings");
    info->settings = setting;
    for (tki_json item = tki_json_first(object); setting && item.kind; tki_json_next(&item)) {
        setting->name = tki_json_string(tki_json_key(item));
        setting->value = tki_json_string(item);
        setting++;
    }
}

uint64_t tki_read_digits(tki_json json, int base) {
    char *digits = tki_json_string(json);
    const uint64_t number = digits ? strtoull(digits, NULL, base) : 0;
    tki_free(json.env, digits);
    return number;
}

/* One pass over the text finds a batch of keys. A pass for each key would be slow for a large manifest. */
enum { TKI_KEYS_A_PASS = 96 };

/* Reads the keys from number `first` on, and returns how many there were. */
static int tki_read_some_fields(tki_json all, int first, tk_checkpoint_info *info) {
    tki_manifest_key keys[TKI_KEYS_A_PASS];
    const char *names[TKI_KEYS_A_PASS];
    tki_json values[TKI_KEYS_A_PASS];
    int count = 0;
    for (; count < TKI_KEYS_A_PASS && tki_manifest_key_at(first + count, &keys[count]); count++)
        names[count] = keys[count].name;
    if (count) tki_json_pick(all, names, values, count);
    for (int i = 0; i < count; i++) tki_read_field(values[i], &keys[i], info);
    return count;
}

static void tki_read_fields(tki_json all, tk_checkpoint_info *info) {
    int first = 0;
    while (tki_read_some_fields(all, first, info) == TKI_KEYS_A_PASS) first += TKI_KEYS_A_PASS;
    tk_end_tokens *ends = &info->gpt.end_tokens;
    tki_json id = tki_json_first(tki_json_get(all, "gpt.end_tokens"));
    while (id.kind && ends->count < TK_MAX_END_TOKENS) ends->ids[ends->count++] = tki_json_take_integer(&id);
    info->seed = tki_read_digits(tki_json_get(all, "seed"), 10);
}

/* A manifest that names no run is the first of one, whose id is the manifest's own checksum. */
static tki_standing tki_read_standing(tki_json all) {
    enum { RUN, SEAL, PINNED, DIVERGED, KEYS };
    const char *const keys[KEYS] = {"run", "xxh64", "pinned", "diverged"};
    tki_json values[KEYS];
    tki_json_pick(all, keys, values, KEYS);
    tki_standing standing;
    standing.run_id = tki_read_digits(tki_json_given(values[RUN]) ? values[RUN] : values[SEAL], 16);
    standing.pinned = tki_json_given(values[PINNED]) && tki_json_bool(values[PINNED]);
    standing.diverged = tki_json_given(values[DIVERGED]) && tki_json_bool(values[DIVERGED]);
    return standing;
}

static void tki_list_file(tki_manifest *manifest, const char *folder, const char *name, tki_json entry) {
    tki_env *env = entry.env;
    manifest->files = (tki_listed_file *)tki_grow(env, manifest->files, &manifest->file_capacity,
                                                  manifest->file_count + 1, sizeof *manifest->files, "a manifest");
    if (env->failed) return;
    tki_listed_file *file = &manifest->files[manifest->file_count++];
    file->path = tki_join_path(env, folder, name);
    file->bytes = tki_json_integer(tki_json_get(entry, "bytes"));
    file->checksum = tki_read_digits(tki_json_get(entry, "xxh64"), 16);
}

static void tki_read_rank_files(tki_manifest *manifest, const char *folder, tki_json files) {
    for (tki_json entry = tki_json_first(files); entry.kind; tki_json_next(&entry)) {
        const tki_file_name name = tki_rank_file(manifest->file_count, ".safetensors");
        if (!tki_json_is(tki_json_key(entry), name.text)) tki_json_fail(entry, "this is not the next rank's file");
        tki_list_file(manifest, folder, name.text, entry);
    }
}

static void tki_read_companion_files(tki_manifest *manifest, const char *folder, tki_json files) {
    if (!tki_json_given(files)) return;
    tki_env *env = files.env;
    tki_json entry = tki_json_first(files);
    if (entry.kind) manifest->info.companions = tki_join_path(env, folder, TKI_COMPANIONS_FOLDER);
    for (; entry.kind; tki_json_next(&entry)) {
        char *name = tki_json_string(tki_json_key(entry));
        if (name && !tki_is_plain_companion_name(name))
            tki_fail_as(env, TK_ERROR_CONTENT, "%s: the companion \"%s\" does not have a plain file name",
                        manifest->path, name);
        if (name) tki_list_file(manifest, manifest->info.companions, name, entry);
        tki_free(env, name);
    }
}

static void tki_read_base(tki_manifest *manifest, tki_json all) {
    const tki_json folder = tki_json_get(all, "base.folder");
    if (!tki_json_given(folder)) return;
    manifest->info.base = tki_json_string(folder);
    manifest->base_checksums = tki_json_get(all, "base.checksums");
    tki_json_expect(manifest->base_checksums, TKI_JSON_OBJECT);
}

static void tki_read_manifest(tki_env *env, tki_manifest *manifest, const char *folder, tki_json all) {
    tk_checkpoint_info *info = &manifest->info;
    if (!tki_json_is(tki_json_get(all, "format"), "trainkit checkpoint"))
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: is not a checkpoint's", manifest->path);
    const int64_t version = tki_json_integer(tki_json_get(all, "version"));
    if (version < 1 || version > TKI_CHECKPOINT_VERSION)
        tki_fail_as(env, TK_ERROR_UNSUPPORTED, "%s: has format version %lld, and this trainkit reads up to %d",
                    manifest->path, (long long)version, TKI_CHECKPOINT_VERSION);
    tki_read_fields(all, info);
    tki_read_settings(env, tki_json_get(all, "settings"), info);
    manifest->standing = tki_read_standing(all);
    info->pinned = manifest->standing.pinned;
    info->diverged = manifest->standing.diverged;
    manifest->parameters = tki_json_get(all, "parameters");
    tki_json_expect(manifest->parameters, TKI_JSON_OBJECT);
    if (version >= TKI_FIRST_VERSION_WITH_BASE) tki_read_base(manifest, all);
    tki_read_rank_files(manifest, folder, tki_json_get(all, "files"));
    if (manifest->file_count != info->ranks || info->step < 0 || info->iteration < 0)
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: its counts are impossible", manifest->path);
    tki_read_companion_files(manifest, folder, tki_json_get(all, "companions"));
}

/* Whether the text ends with its own checksum. If not, the error tries to say what happened to the file. */
static bool tki_check_seal(tki_env *env, const char *path, const char *text, int64_t size) {
    const char *foreign = tki_foreign_content(text, size);
    if (foreign) return tki_fail_as(env, TK_ERROR_CONTENT, "%s: is %s", path, foreign);
    if (size >= 2 && memcmp(text + size - 2, "\r\n", 2) == 0)
        return tki_fail_as(env, TK_ERROR_CONTENT,
                           "%s: its checksum is wrong, as its line ends were changed to CRLF; change them back to LF",
                           path);
    const int64_t covered = size - (int64_t)strlen(tki_seal_of("", 0).text);
    if (covered < 0 || memcmp(text + covered, tki_seal_of(text, covered).text, (size_t)(size - covered)) != 0)
        return tki_fail_as(env, TK_ERROR_CONTENT, "%s: is damaged or was edited: its checksum is wrong", path);
    return true;
}

bool tki_manifest_open(tki_env *env, tki_manifest *manifest, const char *folder) {
    memset(manifest, 0, sizeof *manifest);
    manifest->path = tki_join_path(env, folder, TKI_MANIFEST);
    tki_file file;
    tki_file_open(env, &file, manifest->path);
    const int64_t size = file.size;
    if (size > TKI_MOST_MANIFEST_BYTES)
        tki_fail_as(env, TK_ERROR_CONTENT, "%s: is too large for a manifest: the limit is %d MiB", manifest->path,
                    TKI_MOST_MANIFEST_BYTES >> 20);
    manifest->text = (char *)tki_alloc_raw(env, size + 1, "a manifest");
    tki_file_read(env, &file, 0, manifest->text, size);
    tki_file_close(env, &file);
    if (env->failed || !tki_check_seal(env, manifest->path, manifest->text, size)) return false;
    manifest->sealed = true;
    tki_read_manifest(env, manifest, folder, tki_json_parse(env, manifest->path, manifest->text, size));
    return !env->failed;
}

void tki_manifest_close(tki_env *env, tki_manifest *manifest) {
    for (const tk_setting *setting = manifest->info.settings; setting && setting->name; setting++) {
        tki_free(env, (void *)setting->name);
        tki_free(env, (void *)setting->value);
    }
    tki_free(env, (void *)manifest->info.settings);
    tki_free(env, (void *)manifest->info.gpt.lora.layers);
    tki_free(env, (void *)manifest->info.gpt.lora.trained);
    for (int64_t i = 0; i < manifest->file_count; i++) tki_free(env, manifest->files[i].path);
    tki_free(env, manifest->files);
    tki_free(env, (void *)manifest->info.companions);
    tki_free(env, (void *)manifest->info.base);
    tki_free(env, manifest->text);
    tki_free(env, manifest->path);
    memset(manifest, 0, sizeof *manifest);
}

/* ---- Comparing with a model ---- */

/* Compares the options that the weights depend on, as their texts. Unless both models came from tk_gpt, only their
 * adapters can be compared. */
static void tki_compare_models(tki_env *env, const tki_manifest *manifest, const tk_model *model) {
    tk_checkpoint_info own = manifest->info;
    if (own.gpt.layers && tki_gpt_desc_of(model)) own.gpt = *tki_gpt_desc_of(model);
    own.gpt.lora = model->desc.lora;
    tki_manifest_key key;
    for (int i = 0; tki_manifest_key_at(i, &key); i++) {
        if (!key.fixed) continue;
        tki_text saved = TK_ZERO, wanted = TK_ZERO;
        tki_write_field(env, &saved, &key, &manifest->info);
        tki_write_field(env, &wanted, &key, &own);
        if (saved.bytes && wanted.bytes && strcmp(saved.bytes, wanted.bytes) != 0)
            tki_fail_as(env, TK_ERROR_MISMATCH, "%s: the checkpoint's model has %s %s, but this one has %s",
                        manifest->path, key.field.name, saved.bytes, wanted.bytes);
        tki_text_close(env, &saved);
        tki_text_close(env, &wanted);
    }
}

/* Adapters on q and k have the shapes of adapters on q and v, so only the patterns tell which parts they serve. */
static void tki_compare_adapted_parts(tki_env *env, const tki_manifest *manifest, const tki_param *adapter) {
    const char *saved = manifest->info.gpt.lora.layers;
    const tki_lora_name linear = tki_lora_pair_of(adapter->owner, adapter->info.name).linear;
    const tki_output_parts *parts = &adapter->parts;
    for (int i = 0; saved && parts->count > 1 && i < parts->count; i++) {
        if (parts->has_block[i] == tki_chooses_part(saved, linear.text, parts->count, i)) continue;
        tki_fail_as(env, TK_ERROR_MISMATCH, "%s: only %s has an adapter on %s", manifest->path,
                    parts->has_block[i] ? "this model" : "the checkpoint",
                    tki_name_of_part(linear.text, parts->count, i).text);
    }
}

static tk_shape tki_read_saved_shape(tki_json list) {
    tk_shape shape = TK_ZERO;
    tki_json size = tki_json_first(list);
    while (size.kind && shape.rank < TK_MAX_RANK) shape.size[shape.rank++] = tki_json_take_integer(&size);
    return shape;
}

/* What a set of parameters is being compared with. */
typedef struct tki_manifest_comparison {
    const tki_manifest *manifest;
    const tk_params *params;
    const char *pattern; /* NULL for all parameters */
    const char *owner;   /* what messages call the set */
    const char *advice;  /* ends the messages about names */
    bool *found;         /* for each of the set's tensors, whether the manifest has it */
} tki_manifest_comparison;

static bool tki_is_compared(const tki_manifest_comparison *comparison, tki_saved_tensor tensor) {
    if (!comparison->pattern) return true;
    return tensor.own && tki_matches(comparison->pattern, tensor.own->info.name);
}

/* Finds the set's tensor for a member of "parameters". It sets an error if there is none, or if the shapes differ. */
static void tki_match_saved_param(const tki_manifest_comparison *comparison, tki_json member) {
    tki_env *env = member.env;
    const char *path = comparison->manifest->path;
    char *name = tki_json_string(tki_json_key(member));
    if (!name) return;
    const int64_t index = tki_find_saved_tensor(comparison->params, name);
    if (index >= 0) {
        const tki_saved_tensor tensor = tki_saved_tensor_at(comparison->params, index);
        const tk_shape shape = tki_read_saved_shape(member);
        if (tki_is_compared(comparison, tensor) && !tki_same_shape(shape, tensor.shape))
            tki_fail_as(env, TK_ERROR_MISMATCH, "%s: the checkpoint's %s is %s, but this %s's is %s", path, name,
                        tki_describe(shape).text, comparison->owner, tki_describe(tensor.shape).text);
        comparison->found[index] = true;
    } else if (!comparison->pattern) {
        tki_fail_as(env, TK_ERROR_MISMATCH, "%s: the checkpoint has %s, but this %s does not%s", path, name,
                    comparison->owner, comparison->advice);
    }
    tki_free(env, name);
}

bool tki_manifest_fits(const tki_manifest *manifest, tk_run run, const char *pattern) {
    tki_env *env = &run.params->object.tk->env;
    if (run.model && !pattern) tki_compare_models(env, manifest, run.model);
    const int64_t count = tki_saved_tensor_count(run.params);
    tki_manifest_comparison comparison = {manifest, run.params, pattern, "model", "", NULL};
    if (run.params->wrapped) {
        comparison.owner = "set";
        comparison.advice = "; a split segment resumes on another layout only if it was saved with a whole_count";
    }
    comparison.found = (bool *)tki_alloc(env, count + 1, sizeof(bool), "a checkpoint's parameters");
    if (!comparison.found) return false;
    tki_json saved = manifest->parameters;
    saved.env = env; /* The one that it was parsed with is gone. */
    for (tki_json member = tki_json_first(saved); member.kind; tki_json_next(&member))
        tki_match_saved_param(&comparison, member);
    for (int64_t i = 0; i < count; i++) {
        const tki_saved_tensor tensor = tki_saved_tensor_at(run.params, i);
        if (!tki_is_compared(&comparison, tensor)) continue;
        if (!comparison.found[i])
            tki_fail_as(env, TK_ERROR_MISMATCH, "%s: this %s has %s, but the checkpoint does not%s", manifest->path,
                        comparison.owner, tensor.name, comparison.advice);
        if (tensor.own && tensor.own->adapter) tki_compare_adapted_parts(env, manifest, tensor.own);
    }
    tki_free(env, comparison.found);
    return !env->failed;
}
