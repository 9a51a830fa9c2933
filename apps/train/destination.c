/* A run that trains always has a place for its result, unless its flags ask for none.
 *
 * With --checkpoint_dir alone, the result is the last checkpoint. Otherwise it is a Hugging Face folder, which is
 * --model_dir or a new folder, or an adapter in --adapter_dir, or both. Until those are written, the checkpoints lie
 * in the model's folder or, if none is named, in the adapter's. */
#define _XOPEN_SOURCE 700
#include "destination.h"

#include "paths.h"
#include "report.h"
#include "table.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define GIVEN(name) flag_given(o->table, &o->name)

const char *checkpoints_in(const char *result_dir) {
    const bool has_slash = result_dir[strlen(result_dir) - 1] == '/';
    return formatted("%s%scheckpoints", result_dir, has_slash ? "" : "/");
}

/* --load_full reads --model_dir, and --do_train 0 has nothing new to write there. */
static bool writes_model_dir(const options *o) {
    if (GIVEN(save_final_model)) return o->model_dir && o->save_final_model;
    return o->model_dir && !o->load_full && o->do_train;
}

const char *checkpoint_folder(const options *o) {
    if (o->checkpoint_dir) return o->checkpoint_dir;
    if (writes_model_dir(o)) return checkpoints_in(o->model_dir);
    return o->adapter_dir && o->do_train ? checkpoints_in(o->adapter_dir) : NULL;
}

/* build/generate reads its --model_dir, so it is easy to expect the same of a run that only validates. */
static void refuse_model_dir_as_input(const options *o) {
    const bool has_weights = o->hf_pretrained_model_name_or_dir || o->start.path;
    if (!o->model_dir || has_weights || o->max_steps > 0 || o->overwrite) return;
    if (access(formatted("%s/config.json", o->model_dir), F_OK) == 0)
        usage_error("--model_dir names where the result goes: to start from the model in %s, give it as --model_id",
                    o->model_dir);
}

static void derive_adapter_dir(options *o) {
    if (!o->do_train && o->adapter_dir) {
        if (flag_typed(o->table, &o->adapter_dir)) notice("nothing is written to --adapter_dir with --do_train 0");
        o->adapter_dir = NULL;
    }
    if (!o->adapter_dir) return;
    if (!o->lora_rank) usage_error("--adapter_dir needs adapters: give --lora_rank, or an adapter as --model_id");
    if (!o->pretrained.base.name) usage_error("--adapter_dir needs a pretrained model to adapt: give --model_id");
    refuse_model_as_adapter_dir(o->adapter_dir);
}

void derive_destination(options *o) {
    refuse_model_dir_as_input(o);
    derive_adapter_dir(o);
    if (writes_model_dir(o)) {
        offer_flag(o->table, "save_final_model", "1", "--model_dir");
    } else if (o->model_dir) {
        if (flag_typed(o->table, &o->model_dir) && flag_typed(o->table, &o->save_final_model) && !o->load_full)
            notice("nothing is written to --model_dir with --save_final_model 0");
        o->model_dir = NULL;
    }
    const bool has_other_place = o->checkpoint_dir || o->adapter_dir;
    if (!GIVEN(save_final_model)) o->save_final_model = !has_other_place && !o->use_synthetic_data && o->do_train;
    if (o->save_final_model && o->checkpoint_dir && !o->model_dir)
        o->model_dir = formatted("%s/model", o->checkpoint_dir);
    /* Any other run may replace its base, and then its checkpoints hold all their weights. */
    const bool needs_base = o->adapter_dir || o->pretrained.adapter || o->start.info.base;
    if (needs_base) refuse_base_as_model_dir(&o->pretrained.base, o->model_dir);

    const bool asks_for_checkpoints = GIVEN(checkpoint_freq) || GIVEN(extra_save_iters) || GIVEN(checkpoint_type);
    if (asks_for_checkpoints && !has_other_place && !o->save_final_model && !o->dry_run && !o->start.path)
        notice("no checkpoints are written without --checkpoint_dir");
    if (o->extra_save_iters) o->extra_saves = parse_numbers("extra_save_iters", o->extra_save_iters);
}

const char *const *outputs_of(const options *o) {
    const char **outputs = kept_memory((size_t)(o->table.count + 4) * sizeof *outputs);
    const char **next = outputs;
    for (const flag *f = o->table.flags; f < o->table.flags + o->table.count; f++)
        if ((f->attributes & IS_OUTPUT) && flag_text(f)) *next++ = flag_text(f);
    const bool tokenizer_is_file = o->tokenizer && !selects_files(o->tokenizer);
    if (tokenizer_is_file) *next++ = o->tokenizer; /* build/tokenize may have written it beside its texts. */
    *next++ = "/dev/stdout";                       /* These lead to the log, if it is a file. */
    *next++ = "/dev/stderr";
    *next = NULL;
    return outputs;
}

static const char *new_folder_name(long long number) { return formatted("trainkit-run-%lld", number); }

/* mkdir gives each number to only one of several runs that start together. */
static long long make_new_folder(tk_context *tk) {
    long long number = 1;
    while (mkdir(new_folder_name(number), 0777) != 0) {
        if (errno != EEXIST) {
            fail(tk, "cannot make the folder %s for the result: %s (name a --model_dir, or give --save_final_model 0)",
                 new_folder_name(number), strerror(errno));
            break;
        }
        number++;
    }
    return number;
}

destination choose_destination(const options *o, tk_context *tk, bool trains) {
    destination d = {.model_dir = o->model_dir};
    const bool wants_model = o->save_final_model && (trains || flag_typed(o->table, &o->save_final_model));
    if (d.model_dir || !wants_model || !tk_ok(tk)) return d;
    double number = tk_world_of(tk).rank == 0 ? (double)make_new_folder(tk) : 0;
    tk_largest_over(tk, TK_GROUP_WORLD, &number, 1);
    if (!tk_ok(tk)) return d;
    d.model_dir = new_folder_name((long long)number);
    d.made = true;
    return d;
}

destination adapter_destination(const options *o) {
    return (destination){.model_dir = o->adapter_dir, .of_adapter = true};
}

void claim_destination(destination *d, const options *o, tk_context *tk, const char *run_id, const char *result_id) {
    if (!d->model_dir) return;
    if (d->of_adapter && is_same_folder(o->adapter_dir, o->model_dir))
        fail(tk,
             "--adapter_dir has to be another folder than --model_dir, or transformers would load only the adapter");
    d->exports = d->of_adapter || !o->export_problem;
    d->claim = tk_hf_claim_open(tk, d->model_dir, (tk_hf_claim_desc){.owner = run_id, .overwrite = o->overwrite});
    d->label = formatted("%s in type %d and shards of %g GB", result_id, o->save_dtype, o->max_shard_size_gb);
    const char *present = tk_hf_label_of(d->claim);
    if (!present || o->overwrite) return;
    d->has_result = strcmp(present, d->label) == 0;
    /* Runs that begin alike have one id, but only the run that has the checkpoints may replace its model. */
    if (!d->has_result && !o->start.own)
        tk_fail_as(tk, TK_ERROR_EXISTS,
                   formatted("%s: holds the %s of an earlier run", d->model_dir, kind_of_result(d)));
}

void check_disk_space(tk_context *tk, const char *folder, double bytes) {
    struct statvfs disk;
    const bool is_known = statvfs(folder, &disk) == 0 && disk.f_blocks > 0; /* Some mounts of buckets give no size. */
    if (!is_known) return;
    const double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    if (free_bytes < bytes)
        fail(tk,
             "%s: saving the run takes %s, but its disk has only %s free: make room, or name another --model_dir or "
             "--checkpoint_dir",
             folder, size_text((int64_t)bytes).text, size_text((int64_t)free_bytes).text);
}

void export_model(destination *d, const options *o, tk_model *model, const tk_companions *companions) {
    const tk_hf_desc desc = {.type = (tk_type)o->save_dtype,
                             .shard_bytes = 1 + (int64_t)(o->max_shard_size_gb * 1e9),
                             .companions = companions,
                             .claim = d->claim,
                             .label = d->label,
                             .end_token = o->end_token};
    if (d->of_adapter) {
        tk_peft_save(model, d->model_dir, peft_base_of(&o->pretrained.base), desc);
    } else {
        tk_hf_save(model, d->model_dir, desc);
    }
}

void release_destination(destination *d, const tk_context *tk) {
    tk_hf_claim_free(d->claim);
    if (d->made && tk_world_of(tk).rank == 0) rmdir(d->model_dir); /* This fails unless nothing was saved. */
}
