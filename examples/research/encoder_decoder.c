/* An encoder and a decoder with cross-attention, as a model function of its own. It learns to write a text backwards.
 * A sample is the source, which fills half of the context, and then the decoder's inputs. */
#include "research.h"

#include <math.h>
#include <stdio.h>

enum { START = 256 }; /* the decoder's first input */

/* [sample, head, position, head_size] */
static tk_tensor heads_of(tk_context *tk, const char *name, tk_tensor x, const tk_layer *layer) {
    const tk_shape shape = tk_shape_of(tk, x);
    x = tk_linear(tk, name, x, (tk_linear_desc){.width = layer->width, .no_bias = true});
    return tk_transpose(tk, tk_reshape(tk, x, (tk_shape){4, {shape.size[0], shape.size[1], layer->heads, -1}}), 1, 2);
}

/* Its queries and its keys differ in length, so it is made of general ops. */
static tk_tensor cross_attention(tk_context *tk, tk_tensor x, tk_tensor source, const tk_layer *layer) {
    const tk_tensor q = heads_of(tk, "cross_q", tk_rmsnorm(tk, "cross_norm", x), layer);
    const tk_tensor k = heads_of(tk, "cross_k", source, layer);
    const tk_tensor v = heads_of(tk, "cross_v", source, layer);
    const tk_tensor scores =
        tk_scale(tk, tk_matmul(tk, q, tk_transpose(tk, k, 2, 3)), 1 / sqrt((double)layer->head_size));
    const tk_tensor y = tk_transpose(tk, tk_matmul(tk, tk_softmax(tk, scores, -1), v), 1, 2);
    return tk_linear(tk, "cross_out", tk_reshape(tk, y, tk_shape_of(tk, x)),
                     (tk_linear_desc){.width = layer->width, .no_bias = true, .residual = x});
}

/* Both streams pass through every block, so that a pipeline can cut the model between any two. */
enum { SOURCE, TARGET, STREAMS };

static void encode(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    const tk_layer *layer = args;
    out[SOURCE] = tk_gpt_block(tk, in[SOURCE], layer), out[TARGET] = in[TARGET];
    if (layer->index == layer->count - 1) out[SOURCE] = tk_rmsnorm(tk, "/source_norm", out[SOURCE]);
}

static void decode(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    out[SOURCE] = in[SOURCE];
    out[TARGET] = tk_gpt_block(tk, cross_attention(tk, in[TARGET], in[SOURCE], args), args);
}

static tk_tensor embed(tk_context *tk, tk_tensor ids, int64_t first, int64_t count, int64_t width) {
    const tk_tensor x =
        tk_embedding(tk, "tokens", tk_slice(tk, ids, 1, first, count), (tk_embedding_desc){.width = width});
    return tk_add_positions(tk, "positions", x);
}

static tk_tensor forward(tk_context *tk, tk_inputs inputs, const void *args) {
    tk_layer layer = *(const tk_layer *)args;
    /* A model has to take any length: a short sample's last token goes to the decoder. */
    const int64_t length = tk_shape_of(tk, inputs.tokens).size[1], half = layer.context / 2;
    const int64_t first = length > half ? half : length - 1;
    tk_tensor x[STREAMS];
    x[SOURCE] = embed(tk, inputs.tokens, 0, first ? first : 1, layer.width);
    x[TARGET] = embed(tk, inputs.tokens, first, length - first, layer.width);
    for (int64_t i = 0; i < 2 * layer.count; i++) {
        layer.index = i % layer.count, layer.bidirectional = i < layer.count;
        char name[32];
        snprintf(name, sizeof name, "%s.%d", layer.bidirectional ? "encoder" : "decoder", (int)layer.index);
        tk_block(tk, name,
                 (tk_block_desc){layer.bidirectional ? encode : decode, x, STREAMS, x, STREAMS, &layer, sizeof layer});
    }
    if (inputs.targets.id) inputs.targets = tk_slice(tk, inputs.targets, 1, first, length - first);
    return tk_head(tk, "head", tk_rmsnorm(tk, "norm", x[TARGET]), inputs.targets, (tk_head_desc){0});
}

static tk_model *model(tk_context *tk, tk_gpt_desc gpt, const char *name) {
    const tk_layer layer = {.count = (gpt.layers + 1) / 2,
                            .width = gpt.width,
                            .hidden = 4 * gpt.width,
                            .heads = gpt.heads,
                            .head_size = gpt.width / gpt.heads,
                            .activation = TK_GELU,
                            .rms = true,
                            .context = gpt.context};
    (void)name;
    return tk_model_new(tk, (tk_model_desc){forward, &layer, sizeof layer, .vocab = START + 1, .context = gpt.context});
}

static void sample(tk_context *tk, int64_t number, int32_t *tokens, int32_t *targets, int64_t length) {
    const int64_t half = length / 2;
    (void)tk, (void)number;
    for (int64_t i = 0; i < length; i++) {
        targets[i] = i >= half && i < 2 * half ? tokens[2 * half - 1 - i] : TK_IGNORE;
        if (i >= half) tokens[i] = i == half ? START : targets[i - 1];
    }
}

const experiment encoder_decoder[] = {{"encoder_decoder", .model = model, .sample = sample}, {0}};
