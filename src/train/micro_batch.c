/* Describing a micro-batch, and running it forward. See micro_batch.h, and autograd/sequences.h for the two layouts. */
#include "train/micro_batch.h"

#include "model/feed.h"
#include "model/trace.h"

int64_t tki_count_targets(const tk_batch *batch, tk_range samples) {
    int64_t count = 0;
    for (int64_t sample = samples.first; sample < samples.first + samples.count; sample++)
        for (int64_t i = 0; i < tki_sample_length(batch, sample); i++)
            if (!batch->targets || batch->targets[sample * batch->length + i] != TK_IGNORE) count++;
    return count;
}

/* ---- Laying the samples out ---- */

/* The length of the document that starts at that position of a sample. Without the mask it is the rest of the sample.
 */
static int64_t tki_document_length(const tk_batch *batch, int64_t sample, int64_t first) {
    const int64_t length = tki_sample_length(batch, sample);
    for (int64_t i = first; batch->document_mask && batch->tokens && i < length; i++)
        if (batch->tokens[sample * batch->length + i] == batch->end_token) return i + 1 - first;
    return length - first;
}

int64_t tki_longest_sequence(const tk_batch *batch, tk_range samples) {
    int64_t longest = 0;
    for (int64_t sample = samples.first; sample < samples.first + samples.count; sample++) {
        for (int64_t first = 0; first < tki_sample_length(batch, sample);) {
            const int64_t length = tki_document_length(batch, sample, first);
            longest = tki_max(longest, length);
            first += length;
        }
    }
    return longest;
}

typedef struct tki_micro_batch_sizes {
    int64_t tokens, longest_sample, documents;
    bool has_inner_ends; /* Some sample has more than one document. */
} tki_micro_batch_sizes;

static tki_micro_batch_sizes tki_measure_micro_batch(const tki_micro_batch *micro) {
    tki_micro_batch_sizes sizes = TK_ZERO;
    for (int64_t sample = micro->samples.first; sample < micro->samples.first + micro->samples.count; sample++) {
        const int64_t length = tki_sample_length(micro->batch, sample);
        sizes.tokens += length;
        sizes.longest_sample = tki_max(sizes.longest_sample, length);
        for (int64_t first = 0; first < length; first += tki_document_length(micro->batch, sample, first)) {
            sizes.documents++;
            if (first > 0) sizes.has_inner_ends = true;
        }
    }
    return sizes;
}

static tki_sequences *tki_lay_out(tk_context *tk, const tki_micro_batch *micro, tki_micro_batch_sizes sizes,
                                  bool packed) {
    tki_sequences_desc desc = TK_ZERO;
    desc.samples = micro->samples.count;
    desc.lines = packed ? 1 : micro->samples.count;
    desc.line_length = tki_max(packed ? sizes.tokens : sizes.longest_sample, 1);
    desc.most_sequences = sizes.documents;
    desc.divided = true;
    tki_sequences *sequences = tki_sequences_new(tk, desc);
    if (!sequences) return NULL;
    for (int64_t i = 0; i < micro->samples.count; i++) {
        const int64_t sample = micro->samples.first + i;
        tki_sequence document = TK_ZERO;
        document.sample = (int32_t)i;
        for (; document.index < tki_sample_length(micro->batch, sample); document.index += document.length) {
            document.length = (int32_t)tki_document_length(micro->batch, sample, document.index);
            tki_add_sequence(sequences, document);
        }
        if (!packed) tki_end_line(sequences, i);
    }
    if (packed) tki_end_line(sequences, 0);
    sequences->batch = micro->batch;
    sequences->first_sample = micro->samples.first;
    sequences->longest_in_batch = micro->longest_in_batch;
    sequences->sample_weight *= micro->sample_weight;
    return sequences;
}

/* One group of samples, each with a single token that counts for nothing. */
static tki_sequences *tki_lay_out_stand_in(const tk_model *model, const tk_batch *batch) {
    const int64_t group = model->desc.group;
    const tki_sequences_desc desc = {group, group, 1, group, true};
    tki_sequences *sequences = tki_sequences_new(model->object.tk, desc);
    if (!sequences) return NULL;
    for (int64_t i = 0; i < group; i++) {
        tki_sequence token = TK_ZERO;
        token.length = 1;
        token.sample = (int32_t)i;
        tki_add_sequence(sequences, token);
        tki_end_line(sequences, i);
    }
    sequences->batch = batch;
    sequences->is_stand_in = true;
    sequences->sample_weight = 0;
    return sequences;
}

/* Packs the samples if that saves padding, and if the model allows it. A watch shows a line for each sample. */
static tki_sequences *tki_describe_micro_batch(tk_model *model, const tki_micro_batch *micro) {
    tk_context *tk = model->object.tk;
    const tk_batch *batch = micro->batch;
    if (!micro->samples.count) return tki_lay_out_stand_in(model, batch);
    const tki_micro_batch_sizes sizes = tki_measure_micro_batch(micro);
    const tki_pass_kind kind = {batch->tokens != NULL, batch->targets != NULL, true};
    tki_sequences *rectangle = tki_lay_out(tk, micro, sizes, false);
    const bool has_padding = sizes.tokens < micro->samples.count * sizes.longest_sample;
    if (rectangle && has_padding && !model->frame.observe) {
        tki_sequences *packed = tki_lay_out(tk, micro, sizes, true);
        const bool packs = packed && tki_packs_alike(model, rectangle, packed, kind);
        tki_release_sequences(tk, packs ? rectangle : packed);
        if (packs) return packed;
    }
    if (sizes.has_inner_ends && !model->is_built_in) tki_trace_of(model, rectangle, kind); /* to learn its habits */
    if (sizes.has_inner_ends && !model->is_built_in && model->frame.habits.mixes_positions)
        tki_fail(&tk->env,
                 "the document mask cannot keep documents apart in a model that mixes positions by general ops");
    return rectangle;
}

/* ---- Running it ---- */

static void tki_add_to_total_loss(tk_model *model, const tki_value *losses) {
    tk_context *tk = model->object.tk;
    if (!losses->terminal && tk->graph->scope.sequences->batch->targets)
        tki_fail(&tk->env, "the model was given targets, but did not return tk_head's losses");
    if (!losses->terminal)
        tki_fail(&tk->env, "the batch has no targets, and the model did not return a loss of its own");
    if (!losses->memory.span) return; /* Only a pipeline's last chunk computes them. */
    tki_measure_args sum = TK_ZERO;
    sum.count = tki_elements(losses->shape);
    sum.x = tki_matrix(losses);
    sum.unit = 1;
    sum.totals = (tki_totals *)model->frame.losses.memory->data;
    tki_run_measure(tk->device, &sum);
}

void tki_forward_loss(tk_model *model, tki_micro_batch micro) {
    tk_context *tk = model->object.tk;
    tki_sequences *sequences = tki_describe_micro_batch(model, &micro);
    if (!sequences) return;
    const int64_t mark = tki_mark(tk);
    tki_upload_sequences(tk, sequences);
    tk->graph->scope.sequences = sequences;
    const tki_value *losses = tki_use(tk, "the model", tki_forward(model, tki_feed_batch(tk)));
    if (losses) tki_add_to_total_loss(model, losses);
    tk->graph->scope.sequences = NULL;
    tki_unwind(tk, mark);
    tki_release_sequences(tk, sequences);
}
