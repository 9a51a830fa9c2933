/* A batch: what a loader gives and a training step takes. It needs no files, so it is here on its own. */
#pragma once
#include "base/env.h"

/* BEGIN PUBLIC */
/* Numbers that go with a batch, which the model reads by tk_input. They are divided as the samples are. */
typedef struct tk_batch_input {
    const char *name;
    const float *values; /* [samples, length, width] */
    const int32_t *ids;  /* instead of values: [samples, length] */
    int64_t width;       /* default 1 */
    bool per_sample;     /* The array has no axis of positions. */
} tk_batch_input;

/* Room for numbers that the model hands out by tk_output. Every rank gets those of all samples. Padding gets zeros. */
typedef struct tk_batch_output {
    const char *name;
    float *values;   /* [samples, length, width] */
    int64_t width;   /* default 1 */
    bool per_sample; /* The array has no axis of positions. */
} tk_batch_output;

/* One step's samples, in host memory. A loader makes these, and so can you. The arrays have the shape of the global
 * batch, but each rank reads only the samples that tk_share_of gives it. */
typedef struct tk_batch {
    const int32_t *tokens;  /* [samples, length]; NULL for a model that has no vocabulary */
    const int32_t *targets; /* [samples, length]: the id that each position should predict, or TK_IGNORE. If this is
                               NULL, the model gets no targets, and its loss counts every position. */
    int64_t samples, length;
    const int64_t *lengths; /* optional [samples]: each sample's own length; the padding after it is not read */
    int64_t micro_batch;    /* how many of a rank's samples go through the model at once; default: all */

    /* Optional [samples, length]: a factor on each target's loss, which may be 0 or negative. It does not change the
     * count of targets that their sum is divided by. */
    const float *weights;

    /* With this, each `end_token` among the tokens ends a document. The next starts at position 0, and attends to no
     * earlier one. */
    bool document_mask;
    int32_t end_token;

    /* Optional: the arrays that the model reads by tk_input, and those that it fills by tk_output. */
    const tk_batch_input *inputs;
    int64_t input_count;
    const tk_batch_output *outputs;
    int64_t output_count;
} tk_batch;
/* END PUBLIC */

static inline int64_t tki_sample_length(const tk_batch *batch, int64_t sample) {
    return batch->lengths ? batch->lengths[sample] : batch->length;
}

/* A named input's or output's width, with its default. */
static inline int64_t tki_width_or_1(int64_t width) { return width ? width : 1; }

static inline int64_t tki_output_elements(const tk_batch *batch, const tk_batch_output *output) {
    const int64_t rows = output->per_sample ? batch->samples : tki_size_mul(batch->samples, batch->length);
    return tki_size_mul(rows, tki_width_or_1(output->width));
}
