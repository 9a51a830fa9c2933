/* What PEFT calls a model's adapters; see peft_names.h. */
#include "store/peft_names.h"

#include "format/text.h"

#include <stdio.h>

/* ---- The names of target_modules ---- */

/* As in PEFT, a target is the end of a module's name, from a dot on. */
static bool tki_peft_is_target(const char *module, const char *target, size_t length) {
    const size_t whole = strlen(module);
    if (length > whole || strncmp(module + whole - length, target, length) != 0) return false;
    return length == whole || module[whole - length - 1] == '.';
}

/* Adds a choice to the pattern for each module that the target names, and returns whether there is any. */
static bool tki_peft_translate(tki_env *env, tki_text *pattern, const tki_hf_layout *layout, const char *target,
                               size_t length) {
    static const char *const linears[] = {"qkv", "out", "up", "down"};
    const bool is_all = length == strlen("all-linear") && tki_starts_with(target, "all-linear");
    bool found = false;
    for (int i = 0; i < TKI_COUNT(linears); i++) {
        char layer[16];
        snprintf(layer, sizeof layer, "%s.", linears[i]);
        const char *const *modules = tki_layer_names_of(layout, layer)->theirs;
        const int parts = tki_hf_part_count(modules);
        for (int part = 0; part < parts; part++) {
            if (!tki_peft_is_target(modules[part], target, length)) continue;
            tki_text_add(env, pattern, "|block.*.%s", tki_name_of_part(linears[i], parts, part).text);
            found = true;
        }
    }
    if (is_all) tki_text_add(env, pattern, "|*");
    return found || is_all;
}

tk_lora tk_peft_lora(tk_context *tk, tk_family family, tk_lora lora) {
    if (!tk_ok(tk)) return lora;
    if (!tki_is_family(family)) tki_fail(&tk->env, "tk_peft_lora: no model family is numbered %d", family);
    const tki_hf_layout layout = tki_family_of(family).hf.tensors;
    lora.separate_a = tki_hf_part_count(tki_layer_names_of(&layout, "qkv.")->theirs) > 1;
    if (!lora.layers) return lora;

    tki_text pattern = TK_ZERO; /* with a | in front of each choice */
    for (const char *choice = lora.layers; choice;) {
        const size_t length = strcspn(choice, "|");
        if (!tki_peft_translate(&tk->env, &pattern, &layout, choice, length))
            tki_text_add(&tk->env, &pattern, "|%.*s", (int)length, choice);
        choice = choice[length] ? choice + length + 1 : NULL;
    }
    if (tk_ok(tk)) lora.layers = tki_kept_text(tk, pattern.bytes + 1);
    tki_text_close(&tk->env, &pattern);
    return lora;
}

bool tki_matches_only(const char *pattern, const tki_names *all, const tki_names *chosen) {
    for (int64_t i = 0; i < all->count; i++)
        if (tki_matches(pattern, all->text[i]) && tki_names_find(chosen, all->text[i]) < 0) return false;
    return true;
}

/* ---- The walk ---- */

/* Some rows of lora_a or of lora_b, as the tensor `leaf` of a module. */
static tki_hf_tensor tki_peft_rows_of(const tki_param *param, tk_range rows, const char *module, const char *leaf) {
    const int64_t columns = param->info.shape.size[1];
    tki_hf_tensor tensor = TK_ZERO;
    snprintf(tensor.name, sizeof tensor.name, "%.*s.%s.weight", (int)sizeof tensor.name - 32, module, leaf);
    tensor.shape = tki_shape_2d(rows.count, columns);
    tensor.param = param->info.name;
    tensor.first = rows.first * columns;
    tensor.count = rows.count * columns;
    return tensor;
}

/* `rows` are the module's rows of the linear's weight, and lie within the part. */
static void tki_peft_locate_adapter(tki_peft_tensor *tensor, const tki_lora_pair *pair, tki_lora_part part,
                                    tk_range rows) {
    const tk_range of_a = {part.a_row, pair->b->info.shape.size[1]};
    const tk_range of_b = {part.b_row + rows.first - part.rows.first, rows.count};
    tensor->a = tki_peft_rows_of(pair->a, of_a, tensor->module, "lora_A");
    tensor->b = tki_peft_rows_of(pair->b, of_b, tensor->module, "lora_B");
    tensor->b.heads = tensor->of_base.heads; /* Its rows are in the order of the weight's. */
    tensor->part = tki_name_of_part(pair->linear.text, pair->b->parts.count, part.index);
    tensor->shares_a = rows.count < part.rows.count;
}

bool tki_peft_next(tk_model *model, tki_peft_tensor *tensor) {
    const tki_hf_tensor *of_base = &tensor->of_base;
    if (!tki_hf_next(model, false, &tensor->of_base)) return false;
    const tk_param_info param = tki_params_find(model->params, of_base->param)->info;
    memcpy(tensor->module, of_base->name, sizeof tensor->module);
    char *last_dot = strrchr(tensor->module, '.');
    if (last_dot) *last_dot = '\0';
    tensor->is_bias = tki_matches("*.bias", of_base->name);
    tensor->is_frozen = param.frozen;
    tensor->is_adapted = false;
    tensor->has_adapter = false;

    const tki_lora_pair pair = tki_lora_pair_of(model->params, param.name);
    if (!pair.a || !tki_matches("*.weight|*.bias", param.name)) return true;
    const int64_t row_size = param.count / param.shape.size[0];
    const tk_range rows = {of_base->first / row_size, of_base->count / row_size};
    const tki_lora_part part = tki_lora_part_at(&pair, rows.first);
    if (rows.first + rows.count > part.rows.first + part.rows.count)
        return tki_fail_as(&model->object.tk->env, TK_ERROR_UNSUPPORTED,
                           "PEFT has one A for all of %s, but the parts of %s each have their own", tensor->module,
                           pair.linear.text);
    tensor->is_adapted = part.is_adapted;
    tensor->has_adapter = part.is_adapted && tki_matches("*.weight", param.name);
    if (tensor->has_adapter) tki_peft_locate_adapter(tensor, &pair, part, rows);
    return true;
}
