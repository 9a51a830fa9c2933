/* Copying ranges of weights and gradients between the host and the ranks' slices. See access.h. */
#include "params/access.h"

#include "params/fp8.h"

/* The named parameter, or NULL and an error if there is none or the range or the host's buffer is wrong. */
static tki_param *tki_param_with_range(tk_params *params, const char *name, int64_t first, int64_t count,
                                       const float *host) {
    if (!tk_ok(tki_params_context(params))) return NULL;
    tki_env *env = &params->object.tk->env;
    tki_param *param = tki_params_find(params, name);
    if (!param) {
        tki_fail_as(env, TK_ERROR_NO_MATCH, "no parameter is named \"%s\"", name ? name : "");
    } else if (first < 0 || count < 0 || count > param->info.count - first) {
        tki_fail(env, "%s: %lld elements from %lld on do not lie in %s", name, (long long)count, (long long)first,
                 tki_describe(param->info.shape).text);
    } else if (!host) {
        tki_fail(env, "%s: there is no buffer to copy with", name);
    }
    return env->failed ? NULL : param;
}

/* Weights and masters on their way between the host and the device. */
typedef struct tki_staged_weights {
    union {
        float wide[TKI_STAGING];
        uint16_t narrow[TKI_STAGING];
    } data, master;
} tki_staged_weights;

static tki_weights tki_staged_as(tki_staged_weights *staged, tk_type type) {
    const tki_weights weights = {&staged->data, type == TK_F32 ? NULL : &staged->master, type};
    return weights;
}

/* The run of at most `left` elements from `index` on. One in this rank's slice also has to fit the staging buffer. */
static tk_range tki_next_run(const tki_param *param, int64_t index, int64_t left) {
    tk_range run = tki_find_in_slice(param, index);
    run.count = tki_min(run.count, left);
    if (run.first >= 0) run.count = tki_min(run.count, TKI_STAGING);
    return run;
}

/* Reads the elements of the range that lie in `slice`, which is this rank's of the weights or of the gradient. */
static void tki_read_own_runs(const tki_param *param, tki_weights slice, int64_t first, int64_t count, float *out) {
    tk_context *tk = param->owner->object.tk;
    tki_staged_weights buffer;
    const tki_weights host = tki_staged_as(&buffer, slice.type);
    for (int64_t done = 0; done < count;) {
        const tk_range run = tki_next_run(param, first + done, count - done);
        if (run.first >= 0) {
            const tki_weights from = tki_weights_at(slice, run.first);
            tki_download(tk->device, host.data, from.data, run.count * tki_type_size(from.type));
            if (from.master) tki_download(tk->device, host.master, from.master, run.count * tki_master_size(from.type));
            if (!tk_ok(tk)) return;
            if (from.master) {
                tki_weights_join(out + done, host, run.count);
            } else {
                tki_widen(out + done, host.data, host.type, run.count);
            }
        }
        done += run.count;
    }
}

/* Reads the whole range, from whichever ranks have it. */
static void tki_read_slices(const tki_param *param, tki_weights slice, int64_t first, int64_t count, float *out) {
    tk_context *tk = param->owner->object.tk;
    const bool in_pipeline = param->unit && tk->mesh.layout.pipeline > 1;
    const bool divided = param->split.ranks || param->shards > 1 || param->expert || in_pipeline;
    if (!divided) {
        tki_read_own_runs(param, slice, first, count, out);
        return;
    }
    memset(out, 0, (size_t)count * sizeof *out);
    if (param->counted) tki_read_own_runs(param, slice, first, count, out);
    tki_merge_over_ranks(&tk->mesh, out, count);
}

void tk_read_weights(tk_params *params, const char *name, int64_t first, int64_t count, float *out) {
    const tki_param *param = tki_param_with_range(params, name, first, count, out);
    if (param) tki_read_slices(param, param->weights, first, count, out);
}

void tk_write_weights(tk_params *params, const char *name, int64_t first, int64_t count, const float *values) {
    tki_param *param = tki_param_with_range(params, name, first, count, values);
    if (!param) return;
    if (!tki_weights_will_change(params, param)) return;
    tki_staged_weights buffer;
    const tki_weights host = tki_staged_as(&buffer, param->weights.type);
    for (int64_t done = 0; done < count;) {
        const tk_range run = tki_next_run(param, first + done, count - done);
        if (run.first >= 0) {
            const tki_weights to = tki_weights_at(param->weights, run.first);
            tki_weights_split(host, values + done, run.count);
            tki_upload(params->object.tk->device, to.data, host.data, run.count * tki_type_size(to.type));
            tki_upload(params->object.tk->device, to.master, host.master, run.count * tki_master_size(to.type));
        }
        done += run.count;
    }
}

void tk_read_gradients(tk_params *params, const char *name, int64_t first, int64_t count, float *out) {
    const tki_param *param = tki_param_with_range(params, name, first, count, out);
    if (!param) return;
    memset(out, 0, (size_t)count * sizeof *out);
    if (!tki_is_trained(param)) return;
    tki_settle_gradients(params);
    const tki_weights slice = {tki_gradients_of(param).data, NULL, param->gradient_type};
    tki_read_slices(param, slice, first, count, out);
    for (int64_t i = 0; i < count; i++) out[i] = (float)(out[i] / tki_gradient_scale(params));
}

void tk_zero_gradients(tk_params *params) {
    if (!tk_ok(tki_params_context(params))) return;
    /* A loss adds its head's gradient in the forward pass, and that part would be lost. */
    if (params->wrote_early && !tki_check_no_pass_waits(params, "tk_zero_gradients")) return;
    tki_settle_gradients(params);
    tki_reset_gradients(params);
    tki_fp8_forget(params);
}
