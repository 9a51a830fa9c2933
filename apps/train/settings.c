/* The flags as texts: for checkpoints, for hashes and for people. */
#include "settings.h"

#include "apps/cli/printable.h"
#include "apps/cli/text.h"
#include "table.h"

#include <string.h>

enum { LINE_WIDTH = 110 };

const char *saved_setting(const options *o, const char *name) { return setting_named(o->start.info.settings, name); }

/* Whether a pretrained model or another flag decides in this flag's place, so that its value means nothing. */
static bool is_superseded(const options *o, const flag *f) {
    const bool model_decides = o->hf_pretrained_model_name_or_dir && !f->origin && !(f->attributes & IS_PATH);
    if (f->attributes & SHAPES_MODEL) return model_decides;
    if (f->value == &o->test_dir) return o->split;
    if (f->value == &o->warmup) return flag_given(o->table, &o->warmup_steps);
    return false;
}

/* The name that was given for the folder that --tokenizer has become. */
static const char *tokenizer_name(const options *o) {
    const starting_model *start = &o->pretrained;
    if (start->tokenizer_name || !o->tokenizer) return start->tokenizer_name;
    const bool is_under_adapter = start->adapter && o->tokenizer != start->adapter;
    return is_under_adapter ? start->base.name : start->name;
}

/* A resumed run goes on naming the files and the checkpoint that it first began from. */
static const char *recorded_value(const options *o, const flag *f) {
    const char *value = flag_text(f);
    const char *saved = saved_setting(o, f->name);
    if (value && value == o->start.info.companions) return saved;
    if (f->value == &o->hf_pretrained_model_name_or_dir) return o->pretrained.name;
    if (f->value == &o->tokenizer) return tokenizer_name(o);
    if (f->value == &o->resume_from_checkpoint && o->start.own && saved) return saved;
    return value;
}

const tk_setting *settings_of(const options *o) {
    tk_setting *settings = kept_memory((size_t)(o->table.count + 2) * sizeof *settings);
    tk_setting *next = settings;
    const char *given = "";
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) {
        const char *value = is_superseded(o, f) ? NULL : recorded_value(o, f);
        if (!value) continue;
        *next++ = (tk_setting){f->name, value};
        if (f->origin) given = formatted("%s%s%s", given, *given ? "|" : "", f->name);
    }
    next[0] = (tk_setting){GIVEN_FLAGS, given};
    next[1] = (tk_setting){NULL, NULL};
    return settings;
}

static size_t count_settings(const tk_setting *settings) {
    size_t count = 0;
    while (settings[count].name) count++;
    return count;
}

static tk_setting *copy_settings(tk_setting *to, const tk_setting *from) {
    for (; from->name; from++)
        if (from->value) *to++ = *from;
    return to;
}

tk_setting *joined_settings(const tk_setting *first, const tk_setting *second) {
    tk_setting *both = kept_memory((count_settings(first) + count_settings(second) + 1) * sizeof *both);
    tk_setting *end = copy_settings(copy_settings(both, first), second);
    *end = (tk_setting){NULL, NULL};
    return both;
}

/* FNV-1a over the text and its NUL, and then a step that mixes the high bits into the low ones. */
uint64_t hash_text(uint64_t hash, const char *text) {
    const uint64_t prime = 0x100000001B3;
    hash ^= 0xCBF29CE484222325;
    for (size_t i = 0, length = strlen(text); i <= length; i++) hash = (hash ^ (unsigned char)text[i]) * prime;
    return (hash ^ hash >> 32) * prime;
}

uint64_t hash_flags(const options *o, unsigned with, unsigned without) {
    uint64_t sum = 0;
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) {
        const char *value = setting_named(o->settings, f->name);
        if (!value || (f->attributes & with) != with || (f->attributes & without)) continue;
        if (!is_default(o->table, f->name, value)) sum += hash_text(hash_text(0, f->name), value);
    }
    return sum;
}

const char *shell_word(const char *text) {
    static const char harmless[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,/=:";
    static const char quoted_quote[] = "'\\''";
    if (*text && !text[strspn(text, harmless)]) return text;
    char *word = kept_memory(strlen(text) * strlen(quoted_quote) + sizeof "''");
    char *end = word;
    *end++ = '\'';
    for (; *text; text++) {
        const size_t size = *text == '\'' ? strlen(quoted_quote) : 1;
        memcpy(end, *text == '\'' ? quoted_quote : text, size);
        end += size;
    }
    memcpy(end, "'", sizeof "'");
    return make_printable(word);
}

void print_flags(FILE *file, const options *o) {
    size_t width = 0;
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) {
        const char *value = setting_named(o->settings, f->name);
        if (!value || is_default(o->table, f->name, value)) continue;
        const bool follows_dataset_path = o->dataset_path && f->value != &o->dataset_path &&
                                          (f->attributes & IS_PATH) && strcmp(value, o->dataset_path) == 0;
        if (follows_dataset_path) continue;
        if (width && width + strlen(f->name) + strlen(value) > LINE_WIDTH) {
            fputs(" \\\n", file);
            width = 0;
        }
        width += (size_t)fprintf(file, "%s--%s=%s", width ? " " : "    ", f->name, shell_word(value));
    }
    fputc('\n', file);
}
