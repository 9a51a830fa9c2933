/* --model_id names a model or an adapter, in a folder or on the Hub. Here that becomes the folders that the rest of the
 * trainer reads, while checkpoints and adapters go on recording the names as they were typed. */
#define _XOPEN_SOURCE 700
#include "pretrained.h"

#include "apps/cli/text.h"
#include "paths.h"
#include "report.h"
#include "settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static hub_files files_needed(const options *o) { return o->dry_run ? HUB_SMALL_FILES : HUB_ALL_FILES; }

/* ---- A fresh start ---- */

/* A flag that is typed still wins, and tk_peft_load then refuses any that the stored tensors contradict. */
static void offer_lora_flags(const options *o, tk_lora lora) {
    const char *const origin = "the adapter's config";
    offer_flag(o->table, "lora_rank", formatted("%lld", (long long)lora.rank), origin);
    offer_flag(o->table, "lora_alpha", formatted("%.17g", lora.alpha), origin);
    offer_flag(o->table, "lora_dropout", formatted("%.17g", lora.dropout), origin);
    offer_flag(o->table, "lora_layers", formatted("%s", lora.layers), origin);
    if (!lora.trained) return;
    /* Frozen, they would be neither the base's nor in the next adapter. */
    if (o->lora_trained && !strstr(o->lora_trained, lora.trained))
        usage_error("the adapter holds other parameters too, so --lora_trained has to include '%s'", lora.trained);
    if (!o->lora_trained) notice("the adapter also holds these parameters, which are trained too: %s", lora.trained);
    offer_flag(o->table, "lora_trained", formatted("%s", lora.trained), origin);
}

static void start_from_adapter(options *o) {
    starting_model *start = &o->pretrained;
    tk_context *tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    start->adapter = start->folder;
    start->base = base_of_adapter(tk, start->adapter, o->base_model, files_needed(o));
    start->adapted = tk_peft_config(tk, start->adapter, start->base.folder);
    if (!tk_ok(tk)) {
        report_error(o, tk);
        exit(1);
    }
    offer_lora_flags(o, start->adapted.lora);
    start->adapted.lora = (tk_lora){0}; /* The flags have it now, and its patterns end with the context. */
    tk_close(tk);
}

static void start_afresh(options *o) {
    starting_model *start = &o->pretrained;
    start->name = o->hf_pretrained_model_name_or_dir;
    start->folder = o->load_full ? start->name : model_or_adapter_folder(start->name, files_needed(o));
    if (is_adapter(start->folder)) {
        start_from_adapter(o);
    } else if (o->base_model) {
        usage_error("--base_model goes with an adapter or a checkpoint; a model to start from is --model_id");
    } else if (start->name) {
        note_unused_adapter(start->folder);
        start->base = base_at(start->name, start->folder);
    }
    start->config = start->base.folder;
    o->hf_pretrained_model_name_or_dir = has_tokenizer(start->adapter) ? start->adapter : start->config;
}

/* ---- A start from a checkpoint ---- */

/* The name that the run began with is not looked up again: it may be a folder that has gone, or a branch on the Hub
 * that has moved on from the checkpoint's commit. */
static bool is_worth_opening(const options *o, const char *name) {
    if (!name) return false;
    if (access(name, F_OK) == 0) return true;
    const char *saved = saved_setting(o, "hf_pretrained_model_name_or_dir");
    return is_hub_name(name) && strcmp(name, saved) != 0;
}

static void start_from_checkpoint(options *o) {
    starting_model *start = &o->pretrained;
    const char *model = o->hf_pretrained_model_name_or_dir;
    const bool has_copies = model && model == o->start.info.companions;
    start->name = has_copies ? o->named_base : model;
    if (!has_copies || is_worth_opening(o, start->name)) start->folder = model_folder(start->name, files_needed(o));
    start->config = has_copies ? model : start->folder;
    o->hf_pretrained_model_name_or_dir = start->config;

    if (start->folder && !is_adapter(start->folder) && !o->base_model) {
        start->base = base_at(start->name, start->folder);
    } else {
        start->base = base_of_checkpoint(o->start.info, o->base_model, files_needed(o));
    }
    const bool needs_base = o->start.info.base || o->adapter_dir;
    if (needs_base && !o->dry_run) fetch_base(&start->base);
    if (o->base_model && !needs_base) notice("--base_model has no effect, since the checkpoint has all its weights");
}

void find_pretrained(options *o) {
    if (o->tokenizer != o->start.info.companions) {
        o->pretrained.tokenizer_name = o->tokenizer;
        o->tokenizer = model_folder(o->tokenizer, HUB_SMALL_FILES);
    }
    if (o->start.path && !o->start.unasked) {
        start_from_checkpoint(o);
    } else {
        start_afresh(o);
    }
}

/* ---- The weights ---- */

void load_pretrained(const options *o, tk_model *model) {
    const starting_model *start = &o->pretrained;
    if (start->adapter) {
        tk_peft_load(model, start->adapter, start->base.folder);
    } else if (start->folder) {
        tk_hf_load(model, start->folder);
    }
}

const char *base_for_checkpoints(const options *o) {
    const char *folder = o->pretrained.base.folder;
    const bool will_be_replaced = is_same_folder(folder, o->model_dir);
    return o->lora_rank && !o->whole_checkpoints && !will_be_replaced ? real_path_of(folder) : NULL;
}
