/* A flag that is left out on a resume keeps the value that the run had, and does not fall back to its default.
 *
 * Only the flags that were given are taken over, so that the defaults of the others follow from them as they did at
 * first. A flag's attributes in table.c say when it is taken over. */
#define _XOPEN_SOURCE 700
#include "inherit.h"

#include "data.h"
#include "destination.h"
#include "paths.h"
#include "settings.h"
#include "start.h"
#include "table.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GIVEN(name) flag_given(o->table, &o->name)

static const char origin[] = "the checkpoint's setting";

/* Flags that are ways to say one thing. If the command gives one of them, the checkpoint supplies none. */
static const char *const alternatives[] = {
    "max_steps|epochs",        "warmup|warmup_steps",
    "split|test_dir",          "validation_batches|limit_val_batches",
    "precision|bf16|fp16|fp8", "lr_decay_iters|lr_decay_fraction",
};

/* What the command, its configuration files and the environment have settled before any flag is taken over. */
typedef struct command {
    bool leaves_all;    /* It names no data, so it stands for the whole earlier command. */
    bool keeps_layout;  /* It has the checkpoint's number of ranks, and no layout of its own. */
    bool keeps_outputs; /* It is the same run, and its checkpoints have not been moved or copied. */
} command;

static bool is_from_checkpoint(const flag *f) { return f->origin == origin; }

bool is_inherited(const options *o, const void *value) {
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++)
        if (f->value == value) return is_from_checkpoint(f);
    return false;
}

static bool is_from_release_1_0(const options *o) { return saved_setting(o, "seed") && !saved_setting(o, GIVEN_FLAGS); }

/* The checkpoints of 1.0.0 do not say which flags were given, and that release gave a pretrained model the table's rate
 * and length. It recorded a pretrained model's own flags only if they were given. */
static bool was_given_in_release_1_0(const options *o, const flag *f, const char *value) {
    const char *base = saved_setting(o, "hf_pretrained_model_name_or_dir");
    if (f->value == &o->tokenizer && base && strcmp(value, base) == 0) return false;
    if (f->value == &o->max_steps && !saved_setting(o, "epochs")) return true;
    if (f->value == &o->lr || !f->standard || (base && (f->attributes & SHAPES_MODEL))) return true;
    if (f->kind == FLAG_REAL) return strtod(value, NULL) != strtod(f->standard, NULL);
    return strcmp(value, f->standard) != 0;
}

static bool was_given(const options *o, const flag *f, const char *value) {
    if (f->value == &o->precision) return true; /* What `auto` chose stays, on any device. */
    const char *given = saved_setting(o, GIVEN_FLAGS);
    return given ? place_of_word(given, f->name) >= 0 : was_given_in_release_1_0(o, f, value);
}

static bool has_given_alternative(const options *o, const flag *f) {
    for (size_t i = 0; i < sizeof alternatives / sizeof *alternatives; i++) {
        if (place_of_word(alternatives[i], f->name) < 0) continue;
        for (const flag *other = o->table.flags; other < o->table.flags + o->table.count; other++)
            if (other->origin && !is_from_checkpoint(other) && place_of_word(alternatives[i], other->name) >= 0)
                return true;
    }
    return false;
}

static bool applies(const options *o, const command *c, const flag *f) {
    if (o->start.weights_alone) return f->attributes & SHAPES_MODEL;
    if (f->value == &o->train_data_weights && !c->leaves_all)
        return split_paths(o->training_dir).count == split_paths(saved_setting(o, f->name)).count;
    /* That the earlier run wanted no model is no reason for a branch, or a command with --model_dir, to save none. */
    if (f->value == &o->save_final_model && (!o->start.own || o->model_dir)) return false;
    if (f->attributes & KEPT_ON_RESUME) return true;
    if (!(f->attributes & KEPT_WITH_DATA) || !c->leaves_all) return false;
    if (f->value == &o->nproc) return tk_launched().size == 1;
    if (f->attributes & DEPENDS_ON_RANKS) return c->keeps_layout;
    /* 1.0.0 did not record where it saved. A wrong --model_dir harms nothing, since it is claimed before it is written.
     */
    if (f->value == &o->model_dir && is_from_release_1_0(o)) return o->start.own;
    if (f->attributes & IS_OUTPUT) return c->keeps_outputs;
    return true;
}

/* The folder that the run's relative paths start from. If the checkpoints lay within that folder and have been moved or
 * copied together with the file at `path`, that is the new place. */
static const char *project_folder(const options *o, const char *path) {
    const char *started_in = saved_setting(o, STARTED_IN);
    const char *saved_in = saved_setting(o, SAVED_IN);
    const char *lies_in = parent_of(o->start.info.path);
    if (!started_in || !saved_in || !lies_in || strncmp(saved_in, started_in, strlen(started_in)) != 0)
        return started_in;
    const char *within = saved_in + strlen(started_in);
    const int root_length = (int)strlen(lies_in) - (int)strlen(within);
    if (root_length <= 0 || strcmp(lies_in + root_length, within) != 0) return started_in;
    const char *root = formatted("%.*s", root_length, lies_in);
    const int first_name = (int)strcspn(path, "/,*?");
    return access(formatted("%s/%.*s", root, first_name, path), F_OK) == 0 ? root : started_in;
}

/* A path, or a list of them, as it has to be spelled here, since the run may have been started in another folder. */
static const char *relocated(const options *o, const char *list) {
    const char *folder = project_folder(o, list);
    if (!folder || access(folder, F_OK) != 0 || is_same_file(folder, ".")) return list;
    const char *whole = *list == '/' ? list : formatted("%s/%s", folder, list);
    if (access(whole, F_OK) == 0) return whole;
    const path_list paths = split_paths(list);
    const char *result = "";
    for (int64_t i = 0; i < paths.count; i++) {
        const char *path = paths.paths[i];
        if (*path != '/') path = formatted("%s/%s", folder, path);
        result = i ? formatted("%s,%s", result, path) : path;
    }
    return result;
}

static void inherit_flag(options *o, const command *c, const flag *f) {
    const char *value = saved_setting(o, f->name);
    if (!value || !applies(o, c, f) || !was_given(o, f, value) || has_given_alternative(o, f)) return;
    /* 1.0.0 recorded a 0 for a count that another flag had turned off. */
    if (f->kind == FLAG_COUNT && f->least > 0 && strcmp(value, "0") == 0) return;
    offer_flag(o->table, f->name, f->attributes & IS_PATH ? relocated(o, value) : value, origin);
}

/* The checkpoint has copies of the tokenizer and of the base model's small files, so the originals are not needed. */
static void use_companions(options *o) {
    const char *copies = o->start.info.companions;
    if (!copies) return;
    if (saved_setting(o, "tokenizer")) offer_flag(o->table, "tokenizer", copies, origin);
    if (!saved_setting(o, "hf_pretrained_model_name_or_dir")) return;
    offer_flag(o->table, "hf_pretrained_model_name_or_dir", copies, origin);
    o->hf_pretrained_model_name_or_dir = copies;
}

/* A run of 1.0.0 goes on with the samples that it had: that release blended equally, and cut a stream into windows as
 * long as a pretrained model's whole context. It knew no conversations, and read such rows by their other columns. */
static void keep_samples_of_release_1_0(options *o) {
    const int64_t datasets = split_paths(o->training_dir).count;
    offer_flag(o->table, "chat", "0", origin);
    if (datasets > 1) offer_flag(o->table, "train_data_weights", equal_weights(datasets), origin);
    if (o->hf_pretrained_model_name_or_dir && o->start.info.gpt.context)
        offer_flag(o->table, "max_context_width", formatted("%lld", (long long)o->start.info.gpt.context), origin);
}

static bool keeps_layout(const options *o) {
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++)
        if (f->origin && (f->attributes & DEPENDS_ON_RANKS)) return false;
    if (tk_launched().size > 1) return tk_launched().size == o->start.info.ranks;
    if (GIVEN(nproc)) return o->nproc == o->start.info.ranks;
    const char *nproc = saved_setting(o, "nproc");
    return nproc && strtoll(nproc, NULL, 10) == o->start.info.ranks;
}

/* A checkpoint that was copied, or that came from someone else, must not decide where this run writes. */
static bool keeps_outputs(const options *o) {
    const char *saved_in = saved_setting(o, SAVED_IN);
    const char *lies_in = parent_of(o->start.info.path);
    return o->start.own && saved_in && lies_in && strcmp(saved_in, lies_in) == 0;
}

void inherit_flags(options *o) {
    if (!o->start.path || o->start.unasked) return;
    const command c = {!names_data(o), keeps_layout(o), keeps_outputs(o)};
    use_companions(o);
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++) inherit_flag(o, &c, f);
    const bool loses_metrics = saved_setting(o, "metrics_file") && !o->metrics_file;
    if (c.leaves_all && o->start.own && loses_metrics)
        notice("--metrics_file is taken over only from a checkpoint that is known to be where it was saved");
    if (is_from_release_1_0(o) && !o->start.weights_alone) keep_samples_of_release_1_0(o);
}

static int64_t saved_count(const options *o, const char *name) {
    const char *value = saved_setting(o, name);
    const long long count = value ? strtoll(value, NULL, 10) : 0;
    return count > 0 && count <= INT32_MAX ? count : 0;
}

/* The global batch decides the result, so it stays unless the command sets it. The micro-batch stays if it can, so that
 * the bits do too. A command that gives --train_batch_size, as the run's first one did, sets the global batch by it. */
void inherit_batch(options *o, int64_t ranks) {
    const int64_t global = saved_count(o, "global_batch_size");
    if (!global || o->start.weights_alone || o->start.unasked) return;
    const char *given = saved_setting(o, GIVEN_FLAGS);
    const bool global_was_given = given && place_of_word(given, "global_batch_size") >= 0;
    const bool accumulated = saved_count(o, "gradient_accumulation_steps") > 1;
    bool keeps_global = !GIVEN(train_batch_size) && !GIVEN(gradient_accumulation_steps);
    if (GIVEN(train_batch_size) != GIVEN(gradient_accumulation_steps)) {
        const int64_t size = GIVEN(train_batch_size) ? o->train_batch_size : o->gradient_accumulation_steps;
        keeps_global = (global_was_given || accumulated) && global % (size * ranks) == 0;
    }
    if (keeps_global) offer_flag(o->table, "global_batch_size", formatted("%lld", (long long)global), origin);

    const int64_t micro = saved_count(o, given ? FITTED_MICRO_BATCH : "train_batch_size");
    if (micro && !GIVEN(gradient_accumulation_steps) && o->global_batch_size % (micro * ranks) == 0)
        offer_flag(o->table, "train_batch_size", formatted("%lld", (long long)micro), origin);
}
