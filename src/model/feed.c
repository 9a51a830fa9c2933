/* Copying between a batch and the rows of a pass. See feed.h. */
#include "model/feed.h"

#include "ops/operands.h"
#include "ops/read.h"

/* ---- From the batch to the pass ---- */

/* One of the batch's arrays. Its elements are floats or ids, which have the same size. */
typedef struct tki_batch_array {
    const void *data; /* If this is NULL, it is all zeros. */
    tk_type type;
    int64_t width;
    bool per_sample;
    uint32_t padding; /* the bits of each element of padding */
} tki_batch_array;

enum { TKI_ELEMENT_BYTES = 4 };

/* The row of the batch's array [samples, length, width] that has token i of a sequence. */
static int64_t tki_row_in_batch(const tki_sequences *sequences, const tki_sequence *sequence, int64_t i) {
    return (sequences->first_sample + sequence->sample) * sequences->batch->length + sequence->index + i;
}

static void tki_fill_with_padding(const tki_batch_array *array, char *host, int64_t rows) {
    for (int64_t i = 0; i < rows * array->width; i++)
        memcpy(host + i * TKI_ELEMENT_BYTES, &array->padding, TKI_ELEMENT_BYTES);
}

/* Fills host[this rank's tokens, width], which starts as zeros. All of a stand-in counts as padding. */
static void tki_copy_to_tokens(const tki_sequences *sequences, const tki_batch_array *array, char *host) {
    const int64_t row_bytes = array->width * TKI_ELEMENT_BYTES;
    for (const tki_sequence *s = sequences->list; s < sequences->list + sequences->count; s++) {
        for (int64_t i = 0; i < s->length; i++) {
            const int64_t row = tki_own_row(sequences, s->row + i);
            if (row < 0) continue;
            if (s->is_padding || sequences->is_stand_in) {
                tki_fill_with_padding(array, host + row * row_bytes, 1);
            } else if (array->data) {
                const int64_t sample = sequences->first_sample + s->sample;
                const int64_t from = array->per_sample ? sample : tki_row_in_batch(sequences, s, i);
                memcpy(host + row * row_bytes, (const char *)array->data + from * row_bytes, (size_t)row_bytes);
            }
        }
    }
}

/* Fills host[samples, width], which starts as zeros. */
static void tki_copy_to_samples(const tki_sequences *sequences, const tki_batch_array *array, char *host) {
    const int64_t row_bytes = array->width * TKI_ELEMENT_BYTES;
    if (sequences->is_stand_in) {
        tki_fill_with_padding(array, host, sequences->samples);
        return;
    }
    memcpy(host, (const char *)array->data + sequences->first_sample * row_bytes,
           (size_t)(sequences->samples * row_bytes));
}

/* The pass's part of an array, in that shape: with a row for each token or, `by_sample`, for each sample. */
static tki_value *tki_upload_array(tk_context *tk, const tki_batch_array *array, tk_shape shape, bool by_sample) {
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const int64_t bytes = tki_size_mul(tki_elements(shape), TKI_ELEMENT_BYTES);
    char *host = (char *)tki_recycler_take(&tk->env, &tk->graph->records, bytes);
    if (!host) return NULL;
    if (by_sample) {
        tki_copy_to_samples(sequences, array, host);
    } else {
        tki_copy_to_tokens(sequences, array, host);
    }
    tki_value *x;
    if (array->type == TK_I32) {
        x = tki_ids_new(tk, shape, (const int32_t *)(void *)host);
    } else {
        x = tki_value_new(tk, TK_F32, shape);
        if (x) tki_upload(tk->device, x->data, host, bytes);
    }
    tki_recycler_give(&tk->graph->records, host);
    return x;
}

/* [lines, positions] from one of the batch's own arrays. */
static tki_value *tki_upload_by_position(tk_context *tk, const void *data, tk_type type, int32_t padding) {
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const tki_batch_array array = {data, type, 1, false, (uint32_t)padding};
    tki_value *x = tki_upload_array(tk, &array, tki_shape_2d(sequences->lines, sequences->positions), false);
    if (x) x->leaf = true;
    return x;
}

tk_inputs tki_feed_batch(tk_context *tk) {
    tki_sequences *sequences = tk->graph->scope.sequences;
    const tk_batch *batch = sequences->batch;
    tk_inputs inputs = TK_ZERO;
    if (batch->tokens) inputs.tokens = tki_handle(tk, tki_upload_by_position(tk, batch->tokens, TK_I32, 0));
    tki_value *targets = tki_upload_by_position(tk, batch->targets, TK_I32, TK_IGNORE);
    if (batch->targets) {
        inputs.targets = tki_handle(tk, targets);
    } else {
        sequences->counted = tki_retain(targets);
    }
    if (batch->weights) sequences->weights = tki_retain(tki_upload_by_position(tk, batch->weights, TK_F32, 0));
    return inputs;
}

/* ---- Named inputs ---- */

/* The batch's input of that name, or NULL and an error if it has none that fits. */
static const tk_batch_input *tki_find_input(tk_context *tk, const tk_batch *batch, const char *name,
                                            tk_input_desc desc) {
    const tk_batch_input *input = batch->inputs;
    const tk_batch_input *end = batch->input_count ? input + batch->input_count : input;
    while (input != end && strcmp(input->name, name) != 0) input++;
    if (input == end) {
        tki_fail(&tk->env, "the model reads the input \"%s\", which the batch does not have", name);
    } else if ((input->ids != NULL) != (desc.kind != TK_INPUT_VALUES)) {
        tki_fail(&tk->env, "the input \"%s\" holds %s, but the model reads it as %s", name,
                 input->ids ? "ids" : "values", input->ids ? "values" : "ids");
    } else if (tki_width_or_1(input->width) != desc.width) {
        tki_fail(&tk->env, "the input \"%s\" has a width of %lld, but the model reads %lld", name,
                 (long long)tki_width_or_1(input->width), (long long)desc.width);
    } else if (desc.per_sample && !input->per_sample) {
        tki_fail(&tk->env, "the input \"%s\" has a row for each position, but the model reads one for each sample",
                 name);
    }
    return tk_ok(tk) ? input : NULL;
}

static tk_shape tki_input_shape(const tki_sequences *sequences, tk_input_desc desc) {
    if (desc.per_sample) return tki_shape_2d(sequences->samples, desc.width);
    const tk_shape shape = {desc.kind == TK_INPUT_VALUES ? 3 : 2, {sequences->lines, sequences->positions, desc.width}};
    return shape;
}

/* A value that no result depends on has a gradient of 0, but 0 times an infinity is a NaN. So it is 1/2, which can be
 * divided by and has a logarithm, as has 1 minus it. A model that mixes positions can see its padding, and gets zeros.
 */
static uint32_t tki_padding_of_input(const tk_context *tk, tk_input_kind kind) {
    if (kind == TK_INPUT_TARGETS) return (uint32_t)TK_IGNORE;
    const tki_scope *scope = &tk->graph->scope;
    const bool is_unseen = scope->sequences->is_stand_in || !scope->frame->habits.mixes_positions;
    return kind == TK_INPUT_VALUES && is_unseen ? tki_bits_of(0.5F) : 0;
}

static tki_value *tki_input_value(tk_context *tk, const char *name, tk_input_desc desc) {
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const bool follows_shapes = tk->device != &tk->own_device;
    if (!sequences || (!sequences->batch && !follows_shapes)) {
        tki_fail(&tk->env, "the model reads the input \"%s\", but only tk_forward_backward and tk_evaluate have any",
                 name);
        return NULL;
    }
    const tk_shape shape = tki_input_shape(sequences, desc);
    if (!tki_check_shape(tk, name, shape)) return NULL;
    tki_batch_array array = TK_ZERO;
    array.type = desc.kind == TK_INPUT_VALUES ? TK_F32 : TK_I32;
    if (!sequences->batch) return tki_value_new(tk, array.type, shape);
    const tk_batch_input *input = tki_find_input(tk, sequences->batch, name, desc);
    if (!input) return NULL;
    array.data = input->ids ? (const void *)input->ids : (const void *)input->values;
    array.width = desc.width;
    array.per_sample = input->per_sample;
    array.padding = tki_padding_of_input(tk, desc.kind);
    return tki_upload_array(tk, &array, shape, desc.per_sample);
}

tk_tensor tk_input(tk_context *tk, const char *name, tk_input_desc desc) {
    const int64_t mark = tki_mark(tk);
    desc.width = tki_width_or_1(desc.width);
    if (tk && (!name || (unsigned)desc.kind > TK_INPUT_TARGETS || (desc.kind != TK_INPUT_VALUES && desc.width != 1)))
        tki_fail(&tk->env, "tk_input needs a name and a kind, and ids have a width of 1");
    if (!tk || !name || !tki_running_model(tk, name)) return tki_finish_op(tk, mark, NULL, NULL);
    tki_trace_name(tk, name);
    tki_value *x = tki_input_value(tk, name, desc);
    if (x) x->known.tokenless = desc.per_sample;
    return tki_finish_op(tk, mark, NULL, x);
}

/* ---- Named outputs ---- */

const tk_batch_output *tki_wanted_output(tk_context *tk, const char *name) {
    tk_model *model = tki_running_model(tk, name);
    if (!tk || !model || tk->graph->scope.nested) return NULL;
    if (model->discovery.running) tki_names_add(&tk->env, &model->discovery.outputs, name);
    const tk_batch *batch = tk->graph->scope.sequences ? tk->graph->scope.sequences->batch : NULL;
    for (int64_t i = 0; batch && i < batch->output_count; i++)
        if (strcmp(batch->outputs[i].name, name) == 0) return &batch->outputs[i];
    return NULL;
}

static bool tki_check_output(tk_context *tk, const tk_batch_output *output, const tki_value *x) {
    const tki_sequences *sequences = tk->graph->scope.sequences;
    const tk_shape shape = tki_whole_shape(x);
    const int64_t width = tki_width_or_1(output->width);
    const int64_t rows = output->per_sample ? sequences->samples : sequences->lines * sequences->positions;
    const bool has_those_rows = output->per_sample ? shape.size[0] == rows : tki_sequences_of(tk, shape) != NULL;
    if (has_those_rows && tki_elements(shape) == rows * width) return true;
    return tki_fail(&tk->env, "the output \"%s\" has room for %lld numbers for each %s, but the model gives %s",
                    output->name, (long long)width, output->per_sample ? "sample" : "position",
                    tki_describe(shape).text);
}

/* Each number is left by one rank alone. The step then merges the ranks' arrays. */
static void tki_copy_to_batch(const tki_sequences *sequences, const tk_batch_output *output, const float *host) {
    const int64_t width = tki_width_or_1(output->width);
    const size_t row_bytes = (size_t)width * sizeof *host;
    if (output->per_sample) {
        if (sequences->context.rank == 0)
            memcpy(output->values + sequences->first_sample * width, host, (size_t)sequences->samples * row_bytes);
        return;
    }
    for (const tki_sequence *s = sequences->list; s < sequences->list + sequences->count; s++) {
        for (int64_t i = 0; i < s->length && !s->is_padding; i++) {
            const int64_t row = tki_own_row(sequences, s->row + i);
            if (row >= 0)
                memcpy(output->values + tki_row_in_batch(sequences, s, i) * width, host + row * width, row_bytes);
        }
    }
}

void tk_output(tk_context *tk, const char *name, tk_tensor input) {
    if (tk && !name) tki_fail(&tk->env, "tk_output needs a name");
    if (!name || !tki_peek_any_real(tk, name, input)) return;
    const tk_batch_output *output = tki_wanted_output(tk, name);
    tki_value *x = output ? tki_use(tk, name, input) : NULL;
    if (!x || !tki_check_output(tk, output, x)) return;
    const tki_scope *scope = &tk->graph->scope;
    if (scope->replaying || scope->sequences->is_stand_in || tk->graph->pipeline.shapes_only) return;

    const int64_t count = tki_elements(tki_whole_shape(x));
    float *host = (float *)tki_recycler_take(&tk->env, &tk->graph->records, count * (int64_t)sizeof *host);
    if (!host) return;
    tki_read(tk, x, 0, count, host);
    if (tk_place_in(tk, TK_GROUP_TENSOR).rank == 0 && tki_stage_has_results(scope->frame->model))
        tki_copy_to_batch(scope->sequences, output, host);
    tki_recycler_give(&tk->graph->records, host);
}
