/* Walks the tensors that a model has in a Hugging Face folder; see hf_names.h. */
#include "store/hf_names.h"

#include "device/shapes.h"
#include "format/json.h"

#include <stdio.h>
#include <string.h>

enum { TKI_QKV_PARTS = 3, TKI_MOST_BLOCK_DIGITS = 8 };

/* How a parameter is stored. Each of its experts, or the whole of it, is `parts` tensors, one after another. */
typedef struct tki_hf_param {
    tk_param_info info;
    int parts;       /* 0 if it has no name */
    int64_t experts; /* 0 unless its first axis counts them */
    int64_t rows[TKI_MOST_HF_PARTS];
    bool transposed;
    float offset;
    int64_t heads; /* as in tki_hf_tensor */

    /* Its names come from one of these. */
    const tk_hf_name *own;
    const tki_layer_names *of_family;
    char block[TKI_MOST_BLOCK_DIGITS + 1]; /* For the family's: "block.3.up.weight" is in block "3", */
    const char *local_name;                /* and is "up.weight" there. */
} tki_hf_param;

int tki_hf_part_count(const char *const *theirs) {
    int parts = 0;
    while (parts < TKI_MOST_HF_PARTS && theirs[parts]) parts++;
    return parts;
}

/* ---- The caller's names ---- */

#define TKI_DIGITS "0123456789"

/* What follows the pattern in a parameter's name, which is nothing or starts with a dot; NULL if it does not fit. */
static const char *tki_hf_ending_after(const char *pattern, const char *name) {
    for (; *pattern; pattern++) {
        size_t matched = *pattern == *name ? 1 : 0;
        if (*pattern == '#') matched = strspn(name, TKI_DIGITS);
        if (!matched) return NULL;
        name += matched;
    }
    return *name == '\0' || *name == '.' ? name : NULL;
}

/* The digits in `name` for the # of that number, from 0, in a pattern that fits it. */
static tk_range tki_hf_number_in(const char *pattern, const char *name, int number) {
    tk_range digits = {0, 0};
    for (; *pattern; pattern++) {
        digits.count = *pattern == '#' ? (int64_t)strspn(name + digits.first, TKI_DIGITS) : 1;
        if (*pattern == '#' && number == 0) break;
        if (*pattern == '#') number--;
        digits.first += digits.count;
    }
    return digits;
}

static void tki_hf_own_name(tki_hf_tensor *tensor, const tki_hf_param *param) {
    const char *name = param->info.name;
    size_t size = 0;
    int numbers = 0;
    for (const char *at = param->own->theirs[tensor->next_part]; *at && size + TKI_MAX_NAME < sizeof tensor->name;
         at++) {
        if (*at != '#') {
            tensor->name[size++] = *at;
            continue;
        }
        const tk_range digits = tki_hf_number_in(param->own->ours, name, numbers++);
        memcpy(tensor->name + size, name + digits.first, (size_t)digits.count);
        size += (size_t)digits.count;
    }
    snprintf(tensor->name + size, sizeof tensor->name - size, "%s", tki_hf_ending_after(param->own->ours, name));
}

static bool tki_hf_find_own_name(const tk_hf_names *names, tki_hf_param *param) {
    for (int64_t i = 0; names && i < names->count && !param->own; i++)
        if (tki_hf_ending_after(names->names[i].ours, param->info.name)) param->own = &names->names[i];
    if (!param->own) return false;
    param->parts = tki_hf_part_count(param->own->theirs);
    param->transposed = param->own->transposed && param->info.shape.rank == 2;
    for (int i = 0; i < param->parts; i++)
        param->rows[i] = param->own->rows[i] ? param->own->rows[i] : param->info.shape.size[0] / param->parts;
    return true;
}

static int64_t tki_count_of_character(const char *text, char character) {
    int64_t count = 0;
    for (; *text; text++)
        if (*text == character) count++;
    return count;
}

static bool tki_hf_names_a_parameter(const tk_params *params, const char *pattern) {
    for (int64_t i = 0; i < params->count; i++)
        if (tki_hf_ending_after(pattern, params->list[i].info.name)) return true;
    return false;
}

static void tki_hf_check_own_name(const tk_model *model, const tk_hf_name *name, int64_t index) {
    tki_env *env = &model->object.tk->env;
    if (!name->ours || !name->theirs[0]) {
        tki_fail(env, "tk_hf_set_names: entry %lld needs both names", (long long)index);
        return;
    }
    if (!tki_hf_names_a_parameter(model->params, name->ours))
        tki_fail_as(env, TK_ERROR_NO_MATCH, "tk_hf_set_names: the model has no layer or parameter %s", name->ours);
    for (int i = 0; i < tki_hf_part_count(name->theirs); i++) {
        const char *theirs = name->theirs[i];
        const bool is_plain =
            strspn(theirs, TKI_DIGITS "#._-abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ") == strlen(theirs);
        if (!is_plain || !*theirs || strlen(theirs) >= TKI_MAX_NAME / 2)
            tki_fail(env, "tk_hf_set_names: the name for %s is not 1 to %d letters, digits and ._-#", name->ours,
                     TKI_MAX_NAME / 2 - 1);
        if (tki_count_of_character(theirs, '#') != tki_count_of_character(name->ours, '#'))
            tki_fail(env, "tk_hf_set_names: %s and %s do not have the same number of #", name->ours, theirs);
    }
}

/* The parts of each parameter have to be all of its rows. */
static void tki_hf_check_own_rows(tk_model *model, const tk_hf_names *names) {
    for (int64_t i = 0; i < model->params->count; i++) {
        tki_hf_param param = TK_ZERO;
        param.info = tk_param_at(model->params, i);
        if (model->params->list[i].adapter || !tki_hf_find_own_name(names, &param)) continue;
        int64_t left = param.info.shape.size[0];
        for (int part = 0; part < param.parts && left >= 0; part++)
            left = param.rows[part] > 0 ? left - param.rows[part] : -1;
        if (left != 0)
            tki_fail_as(&model->object.tk->env, TK_ERROR_MISMATCH,
                        "tk_hf_set_names: the parts of %s are not the %lld rows of %s", param.own->ours,
                        (long long)param.info.shape.size[0], param.info.name);
    }
}

void tk_hf_set_names(tk_model *model, const tk_hf_names *names) {
    tk_context *tk = tki_model_context(model);
    if (!tk_ok(tk)) return;
    if (!names || names->count < 0 || (names->count && !names->names)) {
        tki_fail(&tk->env, "tk_hf_set_names: needs a list of names and its count, which may be 0");
        return;
    }
    for (int64_t i = 0; i < names->count; i++) tki_hf_check_own_name(model, &names->names[i], i);
    if (names->config)
        tki_json_expect(tki_json_parse(&tk->env, "config.json", names->config, (int64_t)strlen(names->config)),
                        TKI_JSON_OBJECT);
    if (tk_ok(tk)) tki_hf_check_own_rows(model, names);
    if (tk_ok(tk)) model->hf_names = names;
}

/* ---- A family's names ---- */

static void tki_hf_family_name(tki_hf_tensor *tensor, const tki_hf_layout *layout, const tki_hf_param *param,
                               bool bare) {
    const bool is_head = tki_starts_with(param->local_name, "head.");
    char block[48] = "";
    char expert[64] = "";
    if (param->block[0]) snprintf(block, sizeof block, "%s.%s.", layout->blocks, param->block);
    if (param->experts && layout->experts)
        snprintf(expert, sizeof expert, "%s.%d.", layout->experts, (int)(tensor->next_part / param->parts));
    const char *layer = param->of_family->theirs[tensor->next_part % param->parts];
    const char *leaf = param->local_name + strlen(param->of_family->ours);
    snprintf(tensor->name, sizeof tensor->name, "%s%s%s%s.%s", bare || is_head ? "" : layout->prefix, block, expert,
             layer, leaf);
}

static void tki_hf_split_name(tki_hf_param *param) {
    param->local_name = param->info.name;
    if (!tki_starts_with(param->info.name, "block.")) return;
    const char *number = param->info.name + strlen("block.");
    const char *dot = strchr(number, '.');
    if (!dot) return;
    memcpy(param->block, number, (size_t)tki_min(dot - number, TKI_MOST_BLOCK_DIGITS));
    param->local_name = dot + 1;
}

static void tki_hf_find_family_name(const tk_gpt_desc *gpt, const tki_hf_layout *layout, tki_hf_param *param) {
    const tk_shape shape = param->info.shape;
    tki_hf_split_name(param);
    param->of_family = tki_layer_names_of(layout, param->local_name);
    if (!param->of_family) return;
    param->parts = tki_hf_part_count(param->of_family->theirs);
    param->experts = shape.rank == 3 ? shape.size[0] : 0;
    param->transposed = layout->transposed && param->block[0] && shape.rank == 2;

    /* Parts have equal numbers of rows, except that k and v may have fewer heads than q. */
    const int64_t rows = shape.size[param->experts ? 1 : 0];
    for (int i = 0; i < param->parts; i++) param->rows[i] = rows / param->parts;
    if (!tki_starts_with(param->local_name, "qkv.")) return;
    if (param->parts == TKI_QKV_PARTS) {
        param->rows[1] = rows / (gpt->heads + 2 * gpt->kv_heads) * gpt->kv_heads;
        param->rows[2] = param->rows[1];
        param->rows[0] = rows - 2 * param->rows[1];
    }
    if (layout->qkv_by_head && rows == TKI_QKV_PARTS * gpt->heads * gpt->head_size) param->heads = gpt->heads;
}

/* ---- The walk ---- */

static tki_hf_param tki_hf_param_of(const tk_model *model, const tki_hf_layout *layout, int64_t index) {
    tki_hf_param param = TK_ZERO;
    param.info = tk_param_at(model->params, index);
    const tk_gpt_desc *gpt = tki_gpt_desc_of(model);
    if (!tki_hf_find_own_name(model->hf_names, &param) && gpt) tki_hf_find_family_name(gpt, layout, &param);
    const bool has_own_offset = param.own && param.own->gain_offset != 0;
    if (param.info.role == TK_ROLE_GAIN)
        param.offset = has_own_offset ? (float)param.own->gain_offset : layout->gain_offset;
    return param;
}

/* Says which elements the parameter's next part is, and how the file orders them. */
static void tki_hf_locate(tki_hf_tensor *tensor, const tki_hf_param *param) {
    const tk_shape whole = param->info.shape;
    tk_shape shape = param->experts ? tki_shape_2d(whole.size[1], whole.size[2]) : whole;
    shape.size[0] = param->rows[tensor->next_part % param->parts];
    tensor->param = param->info.name;
    tensor->first = tensor->next_part == 0 ? 0 : tensor->first + tensor->count;
    tensor->count = tki_elements(shape);
    tensor->heads = param->heads;
    tensor->offset = param->offset;
    tensor->transposed = param->transposed;
    tensor->shape = param->transposed ? tki_shape_2d(shape.size[1], shape.size[0]) : shape;
}

static bool tki_hf_is_chosen(const tk_model *model, const tki_hf_layout *layout, tki_hf_choice choice, int64_t index) {
    const tki_param *param = &model->params->list[index];
    if (param->adapter || (choice.wanted && !choice.wanted[index])) return false;
    if (choice.pattern && !tki_matches(choice.pattern, param->info.name)) return false;
    return !choice.standard_only || tki_hf_param_of(model, layout, index).parts > 0;
}

bool tki_hf_next(tk_model *model, bool bare, tki_hf_tensor *tensor) {
    const tk_gpt_desc *gpt = tki_gpt_desc_of(model);
    const tki_hf_layout layout = tki_family_of(gpt ? gpt->family : TK_GPT2).hf.tensors;
    const int64_t count = model->params->count;
    while (tensor->next_param < count && !tki_hf_is_chosen(model, &layout, tensor->choice, tensor->next_param))
        tensor->next_param++;
    if (tensor->next_param == count || !tk_ok(model->object.tk)) return false;

    const tki_hf_param param = tki_hf_param_of(model, &layout, tensor->next_param);
    if (!param.parts) {
        tki_fail_as(&model->object.tk->env, TK_ERROR_UNSUPPORTED,
                    "the parameter %s has no counterpart in transformers; tk_hf_set_names can give it one",
                    param.info.name);
        return false;
    }
    if (param.own) {
        tki_hf_own_name(tensor, &param);
    } else {
        tki_hf_family_name(tensor, &layout, &param, bare);
    }
    tki_hf_locate(tensor, &param);
    tensor->of_vocabulary = model->params->list[tensor->next_param].vocabulary && param.parts == 1 && !param.transposed;

    tensor->next_part++;
    if (tensor->next_part == tki_max(param.experts, 1) * param.parts) {
        tensor->next_param++;
        tensor->next_part = 0;
    }
    return true;
}

tk_range tki_hf_run(const tki_hf_tensor *tensor, int64_t at) {
    tk_range run = {tensor->first + at, tensor->count - at};
    if (tensor->heads) { /* The file has [head, q or k or v, ...], and we have [q or k or v, head, ...]. */
        const int64_t per_head = tensor->count / TKI_QKV_PARTS / tensor->heads;
        const int64_t head = at / per_head / TKI_QKV_PARTS;
        const int64_t part = at / per_head % TKI_QKV_PARTS;
        const int64_t within = at % per_head;
        run.first = (part * tensor->heads + head) * per_head + within;
        run.count = per_head - within;
    }
    if (!tensor->transposed) run.count = tki_min(run.count, TKI_HF_PIECE);
    return run;
}

float *tki_hf_buffer(tk_model *model, const tki_hf_tensor *start) {
    int64_t most = TKI_HF_PIECE;
    for (tki_hf_tensor tensor = *start; tki_hf_next(model, false, &tensor);)
        most = tki_max(most, tki_hf_run(&tensor, 0).count);
    return (float *)tki_alloc_raw(&model->object.tk->env, tki_size_mul(most, 2 * sizeof(float)), "converting weights");
}

float *tki_transposed_copy(float *buffer, int64_t rows, int64_t columns) {
    const int64_t band = 16; /* rows at a time, so that the writes fill whole cache lines */
    float *to = buffer + rows * columns;
    for (int64_t top = 0; top < rows; top += band)
        for (int64_t c = 0; c < columns; c++)
            for (int64_t r = top; r < tki_min(rows, top + band); r++) to[c * rows + r] = buffer[r * columns + c];
    return to;
}

tk_context *tki_open_shapes_beside(const tk_context *tk) {
    tk_context_desc desc = TK_ZERO;
    desc.backend = tk_shapes_only();
    desc.threads = 1;
    desc.allocator = tk->env.allocator;
    desc.ranks.count = 1;
    return tk_open(desc);
}

bool tki_hf_check_model(tk_model *model, const char *call, const char *folder) {
    tk_context *tk = tki_model_context(model);
    if (!tk_ok(tk)) return false;
    if (!folder || !*folder) tki_fail(&tk->env, "%s: no folder was given", call);
    if (!tki_gpt_desc_of(model) && !model->hf_names)
        tki_fail_as(&tk->env, TK_ERROR_UNSUPPORTED, "%s: the model was not made by tk_gpt, so it needs tk_hf_set_names",
                    call);
    return tk_ok(tk);
}
