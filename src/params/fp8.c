/* Choosing the layers that are trained in FP8, and updating their scales. See fp8.h. */
#include "params/fp8.h"

#include <float.h>

static void tki_fp8_destroy(tki_object *object) {
    tki_fp8 *fp8 = (tki_fp8 *)object;
    tki_pool_give(object->tk->pool, fp8->largest);
    tki_pool_give(object->tk->pool, fp8->forms);
    tki_free(&object->tk->env, fp8->kept);
    tki_free(&object->tk->env, fp8->scalings);
    tki_free(&object->tk->env, fp8->records);
    tki_free(&object->tk->env, fp8->gathered);
}

/* A scaling's row of the records: its scale, and then its history. */
static float *tki_fp8_record_at(const tki_fp8 *fp8, int64_t index) {
    return fp8->records + index * (1 + fp8->desc.history);
}

static bool tki_has_fp8_widths(tk_shape shape) {
    return shape.rank > 1 && shape.size[shape.rank - 1] % TKI_FP8_MULTIPLE == 0 &&
           shape.size[shape.rank - 2] % TKI_FP8_MULTIPLE == 0;
}

static bool tki_takes_fp8(const tki_param *param) { return param->in_product && tki_has_fp8_widths(param->info.shape); }

/* It is an error if there are none, or if tensor parallelism leaves a layer widths that FP8 cannot take. */
static int64_t tki_count_scalings(const tk_params *params) {
    int64_t count = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_takes_fp8(p)) continue;
        count += TKI_SCALINGS;
        const tk_shape part = tki_part_shape(&p->split, p->info.shape);
        if (!tki_has_fp8_widths(part))
            tki_fail(&params->object.tk->env, "%s: FP8 needs multiples of %d, and the tensor degree leaves a rank %s",
                     p->info.name, TKI_FP8_MULTIPLE, tki_describe(part).text);
    }
    if (!count)
        tki_fail(&params->object.tk->env, "FP8 needs a linear layer in a block, with widths that are multiples of %d",
                 TKI_FP8_MULTIPLE);
    return count;
}

/* The bytes of each FP8 form that this rank keeps of a parameter. */
static int64_t tki_kept_form_bytes(const tki_param *param) {
    if (!tki_takes_fp8(param) || param->owner->gathers_on_demand) return 0;
    return tki_round_up(param->stored, TKI_ALIGNMENT);
}

/* Gives each weight that keeps its forms the memory for them. */
static void tki_place_kept_forms(const tk_params *params, tki_fp8 *fp8) {
    int64_t bytes = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) bytes += 2 * tki_kept_form_bytes(p);
    if (bytes) fp8->forms = tki_pool_take(params->object.tk->pool, bytes, TK_MEMORY_WEIGHTS);
    if (!fp8->forms) return;
    uint8_t *next = (uint8_t *)fp8->forms->data;
    int64_t index = 0;
    for (const tki_param *p = params->list; p < params->list + params->count; p++) {
        if (!tki_takes_fp8(p)) continue;
        tki_kept_forms *kept = &fp8->kept[index];
        kept->plain = next;
        kept->transposed = next + tki_kept_form_bytes(p);
        fp8->scalings[index * TKI_SCALINGS + TKI_OF_WEIGHT].kept = kept;
        next += 2 * tki_kept_form_bytes(p);
        index++;
    }
}

static tki_fp8 *tki_fp8_new(const tk_params *params, tk_fp8 desc) {
    tk_context *tk = params->object.tk;
    const int64_t count = tki_count_scalings(params);
    tki_fp8 *fp8 = (tki_fp8 *)tki_object_new(tk, sizeof *fp8, tki_fp8_destroy, "FP8's scales");
    if (!fp8) return NULL;
    fp8->desc = desc;
    fp8->count = count;
    fp8->scalings = (tki_scaling *)tki_alloc(&tk->env, count, sizeof(tki_scaling), "FP8's scales");
    fp8->records = (float *)tki_alloc(&tk->env, count * (1 + desc.history), sizeof(float), "FP8's scales");
    fp8->gathered = (double *)tki_alloc(&tk->env, count, sizeof(double), "FP8's scales");
    fp8->kept = (tki_kept_forms *)tki_alloc(&tk->env, count / TKI_SCALINGS, sizeof(tki_kept_forms), "FP8's scales");
    fp8->largest = tki_take_zeros(tk->pool, count, sizeof(uint32_t), TK_MEMORY_OPTIMIZER);
    if (tk_ok(tk)) tki_place_kept_forms(params, fp8);
    if (!tk_ok(tk)) {
        tki_object_free(&fp8->object);
        return NULL;
    }
    for (int64_t i = 0; i < count; i++) {
        tki_scaling *scaling = &fp8->scalings[i];
        scaling->type = i % TKI_SCALINGS == TKI_OF_GRADIENT ? TK_E5M2 : TK_E4M3;
        scaling->scale = 1;
        scaling->largest = (uint32_t *)fp8->largest->data + i;
        tki_fp8_record_at(fp8, i)[0] = scaling->scale;
    }
    return fp8;
}

static bool tki_may_rescale(tk_context *tk) {
    if (tk->graph->tapes.live) tki_fail(&tk->env, "FP8's scales cannot change while a tape may still use them");
    return tk_ok(tk);
}

void tk_set_fp8(tk_params *params, tk_fp8 desc) {
    tk_context *tk = tki_params_context(params);
    if (!tki_outside_blocks(tk, "tk_set_fp8") || !tki_may_rescale(tk)) return;
    if (desc.history < 0 || desc.history > TKI_MOST_FP8_HISTORY)
        tki_fail(&tk->env, "FP8's history is 0 to %d steps, not %d", TKI_MOST_FP8_HISTORY, desc.history);
    if (desc.history && tk->device->lacks_fp8)
        tki_fail_as(&tk->env, TK_ERROR_DEVICE, "FP8 needs a GPU of sm_89 or later, and this is %s", tk_device_name(tk));
    tki_fp8 *fp8 = desc.history ? tki_fp8_new(params, desc) : NULL;
    if (!tk_ok(tk)) return;
    tki_object_free((tki_object *)params->fp8);
    params->fp8 = fp8;
    int64_t given = 0;
    for (tki_param *p = params->list; p < params->list + params->count; p++) {
        p->provider.scalings = NULL;
        if (!fp8 || !tki_takes_fp8(p)) continue;
        p->provider.scalings = &fp8->scalings[given];
        given += TKI_SCALINGS;
    }
}

tk_fp8_scales tk_fp8_scales_of(const tk_params *params, const char *name) {
    tk_fp8_scales scales = TK_ZERO;
    const tki_param *param = params ? tki_params_find(params, name) : NULL;
    if (params && !param)
        tki_fail_as(&params->object.tk->env, TK_ERROR_NO_MATCH, "no parameter is named %s", name ? name : "");
    const tki_scaling *of = param ? param->provider.scalings : NULL;
    if (!of) return scales;
    scales.input = of[TKI_OF_INPUT].scale;
    scales.weight = of[TKI_OF_WEIGHT].scale;
    scales.gradient = of[TKI_OF_GRADIENT].scale;
    return scales;
}

float *tki_fp8_records(const tki_param *param) {
    const tki_fp8 *fp8 = param->owner->fp8;
    if (!param->provider.scalings) return NULL;
    return tki_fp8_record_at(fp8, param->provider.scalings - fp8->scalings);
}

void tki_fp8_expire_forms(tk_params *params) {
    tki_fp8 *fp8 = params->fp8;
    for (int64_t i = 0; fp8 && i < fp8->count / TKI_SCALINGS; i++) fp8->kept[i].up_to_date = false;
}

/* A weight's magnitude is noted by its cast, so that has to run again. */
void tki_fp8_forget(tk_params *params) {
    tki_fp8_expire_forms(params);
    if (params->fp8) tki_zero(params->object.tk->device, params->fp8->largest->data, params->fp8->largest->bytes);
}

void tki_fp8_adopt(tk_params *params) {
    tki_fp8 *fp8 = params->fp8;
    if (!fp8 || !tki_may_rescale(params->object.tk)) return;
    for (int64_t i = 0; i < fp8->count; i++) fp8->scalings[i].scale = tki_fp8_record_at(fp8, i)[0];
    tki_fp8_forget(params);
}

/* Adds a step's largest magnitude to a record's history, and sets the record's scale. */
static void tki_push_largest(tk_fp8 desc, tk_type type, float *record, float largest) {
    float *history = record + 1;
    memmove(history + 1, history, (size_t)(desc.history - 1) * sizeof *history);
    history[0] = largest;
    const int considered = desc.most_recent ? 1 : desc.history;
    for (int age = 1; age < considered; age++)
        if (history[age] > largest) largest = history[age];
    if (largest > 0) record[0] = (float)fmin((double)tki_fp8_largest(type) / largest, FLT_MAX);
}

/* Fills `gathered`. The bits of magnitudes, read as integers, order as the magnitudes do, with NaN above infinity. */
static void tki_gather_largest(tk_context *tk, const tki_fp8 *fp8) {
    tki_download(tk->device, fp8->gathered, fp8->largest->data, fp8->count * (int64_t)sizeof(uint32_t));
    for (int64_t i = fp8->count - 1; i >= 0; i--) { /* They are widened in place, so from the last to the first. */
        uint32_t bits;
        memcpy(&bits, (const char *)fp8->gathered + i * (int64_t)sizeof bits, sizeof bits);
        fp8->gathered[i] = bits;
    }
    tk_largest_over(tk, TK_GROUP_WORLD, fp8->gathered, fp8->count);
}

bool tki_fp8_update(tk_params *params) {
    const uint32_t infinity_bits = 0x7F800000U;
    tk_context *tk = params->object.tk;
    tki_fp8 *fp8 = params->fp8;
    if (!fp8 || !params->has_pass || !tki_may_rescale(tk)) return true;
    tki_gather_largest(tk, fp8);
    bool finite = true;
    for (int64_t i = 0; i < fp8->count && tk_ok(tk); i++) {
        const uint32_t bits = (uint32_t)fp8->gathered[i];
        if (bits < infinity_bits) {
            tki_push_largest(fp8->desc, fp8->scalings[i].type, tki_fp8_record_at(fp8, i), tki_float_of(bits));
        } else {
            finite = false;
        }
    }
    tki_fp8_adopt(params);
    return finite;
}
