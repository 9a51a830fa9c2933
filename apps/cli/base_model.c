/* A base is known by the name that was typed, which is what an adapter's config gets. That name may be a relative path,
 * or a branch on the Hub that moves on, so a checkpoint also keeps the real path and the commit. */
#define _XOPEN_SOURCE 700
#include "base_model.h"

#include "flags.h"
#include "text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool has_file(const char *folder, const char *name) {
    return folder && access(formatted("%s/%s", folder, name), F_OK) == 0;
}

static bool has_weights(const char *folder) {
    return has_file(folder, "model.safetensors") || has_file(folder, "model.safetensors.index.json");
}

static const char *real_folder(const char *path) {
    char real[PATH_MAX];
    return realpath(path, real) ? formatted("%s", real) : NULL;
}

bool is_same_folder(const char *a, const char *b) {
    struct stat of_a, of_b;
    if (!a || !b || stat(a, &of_a) != 0 || stat(b, &of_b) != 0) return false;
    return of_a.st_dev == of_b.st_dev && of_a.st_ino == of_b.st_ino;
}

/* ---- Adapters ---- */

bool is_adapter(const char *folder) { return has_file(folder, "adapter_config.json") && !has_weights(folder); }

void note_unused_adapter(const char *folder) {
    if (has_file(folder, "adapter_config.json") && has_weights(folder))
        notice("%s holds a whole model, so the adapter beside it is not used", folder);
}

const char *model_or_adapter_folder(const char *name, hub_files files) {
    const char *folder = model_folder(name, files);
    return files == HUB_SMALL_FILES && is_adapter(folder) ? model_folder(name, HUB_ALL_FILES) : folder;
}

base_model base_at(const char *name, const char *folder) {
    base_model base = {.name = name, .folder = folder};
    const char *last_slash = strrchr(folder, '/');
    const bool is_snapshot = last_slash && strcmp(name, folder) != 0; /* Its folder is named after its commit. */
    if (is_snapshot) base.pinned = formatted("%.*s@%s", (int)strcspn(name, "@"), name, last_slash + 1);
    return base;
}

base_model base_of_adapter(tk_context *tk, const char *adapter, const char *given, hub_files files) {
    if (given) return base_at(given, model_folder(given, files));
    const tk_peft_base stored = tk_peft_base_of(tk, adapter);
    if (!stored.name) {
        tk_fail_as(tk, TK_ERROR_BASE, formatted("%s: the adapter does not name its base model", adapter));
        return (base_model){0};
    }
    const char *name = formatted("%s", stored.name);
    /* A relative path starts where the adapter was trained, which most often is the folder that holds it. */
    const char *beside = formatted("%s/../%s", adapter, name);
    const bool is_here = has_file(name, "config.json");
    const bool is_beside = *name != '/' && has_file(beside, "config.json");
    if (is_here && is_beside && !is_same_folder(name, beside)) {
        tk_fail_as(tk, TK_ERROR_BASE, formatted("%s: the adapter's base model may be %s or %s", adapter, name, beside));
        return (base_model){0};
    }
    if (is_here || is_beside) return (base_model){.name = name, .folder = is_here ? name : beside};
    if (!is_hub_name(name)) {
        tk_fail_as(tk, TK_ERROR_BASE, formatted("%s: the adapter's base model, %s, is not there", adapter, name));
        return (base_model){0};
    }
    if (stored.revision) name = formatted("%s@%s", name, stored.revision);
    notice("the adapter's base model is %s on the Hub, unless --base_model names another", name);
    return base_at(name, model_folder(name, files));
}

tk_peft_base peft_base_of(const base_model *base) {
    const char *revision = base->pinned ? strchr(base->name, '@') : NULL;
    if (!revision) return (tk_peft_base){.name = base->name};
    return (tk_peft_base){formatted("%.*s", (int)(revision - base->name), base->name), revision + 1};
}

/* ---- Checkpoints ---- */

static bool ends_name(char character) { return character == '/' || character == '\0'; }

/* The length of the path of the deepest folder that holds both, or is one of them. */
static size_t shared_length(const char *a, const char *b) {
    size_t shared = 0;
    for (size_t i = 0;; i++) {
        if (ends_name(a[i]) && ends_name(b[i])) shared = i;
        if (a[i] != b[i] || !a[i]) return shared;
    }
}

/* Where the base is if it was moved or copied together with the checkpoints, or NULL. All three are real paths. */
static const char *moved_base(const char *base, const char *saved_in, const char *lies_in) {
    const size_t shared = shared_length(base, saved_in);
    const char *path = lies_in;
    for (const char *at = saved_in + shared; *at; at++)
        if (*at == '/') path = formatted("%s/..", path);
    path = formatted("%s%s", path, base + shared);
    return has_weights(path) ? real_folder(path) : NULL;
}

/* The checkpoints of release 1.0.0 have only the flag, as an absolute path, and those of other programs only the
 * folder.
 */
base_model base_of_checkpoint(tk_checkpoint_info info, const char *given, hub_files files) {
    if (given) return base_at(given, model_folder(given, files));
    base_model base = {setting_named(info.settings, BASE_NAME), setting_named(info.settings, BASE_PINNED),
                       setting_named(info.settings, BASE_FOLDER)};
    if (!base.name) base.name = setting_named(info.settings, "hf_pretrained_model_name_or_dir");
    if (!base.name) base.name = info.base;
    if (!base.folder) base.folder = info.base ? info.base : base.name;

    const char *saved_in = setting_named(info.settings, SAVED_IN);
    const char *lies_in = real_folder(formatted("%s/..", info.path));
    if (!base.name || base.pinned || !saved_in || !lies_in || strcmp(saved_in, lies_in) == 0) return base;
    const char *moved = moved_base(base.folder, saved_in, lies_in);
    if (!moved || strcmp(moved, base.folder) == 0) return base;
    base.folder = moved;
    if (*base.name == '/') base.name = moved;
    return base;
}

void fetch_base(base_model *base) {
    if (base->pinned && !has_weights(base->folder)) base->folder = model_folder(base->pinned, HUB_ALL_FILES);
}

const char *base_to_compare(const base_model *base) {
    if (has_weights(base->folder)) return base->folder;
    notice("the base model is not in %s, so nothing checks that the adapter fits it; see --base_model", base->folder);
    return NULL;
}

/* ---- Destinations ---- */

void refuse_model_as_adapter_dir(const char *adapter_dir) {
    if (has_file(adapter_dir, "config.json"))
        usage_error("%s has a config.json, and an adapter never replaces a model: name another --adapter_dir",
                    adapter_dir);
}

void refuse_base_as_model_dir(const base_model *base, const char *model_dir) {
    if (is_same_folder(base->folder, model_dir))
        usage_error("%s is the base model, without which the adapter or the checkpoint is of no use: name another "
                    "--model_dir",
                    model_dir);
}
