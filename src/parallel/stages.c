/* Dividing blocks into chunks, and the hooks that take a pass from chunk to chunk. See stages.h. */
#include "parallel/stages.h"

#include "autograd/sequences.h"
#include "device/shapes.h"

/* ---- Dividing the blocks into chunks ---- */

enum { TKI_BALANCE_BISECTIONS = 50 };

/* Fills the chunks from the last to the first. Each takes as many blocks as cost at most `bound`, and at least one. It
 * leaves a block for each earlier chunk but chunk 0, which gets the rest, if any. Returns the highest cost. */
static double tki_fill_chunks(tki_stages *stages, const double *costs, int64_t blocks, double bound) {
    double highest = 0;
    int64_t end = blocks;
    for (int chunk = stages->chunks - 1; chunk > 0; chunk--) {
        int64_t first = end - 1;
        while (first >= chunk && costs[end] - costs[first - 1] <= bound) first--;
        stages->first_blocks[chunk] = first;
        highest = fmax(highest, costs[end] - costs[first]);
        end = first;
    }
    return fmax(highest, costs[end]);
}

/* Finds, by bisection, the lowest bound on a chunk's cost that all chunks can keep to. */
static void tki_balance_chunks(tki_stages *stages, const double *costs, int64_t blocks) {
    double low = 0;
    double high = costs[blocks];
    for (int i = 0; i < TKI_BALANCE_BISECTIONS; i++) {
        const double bound = (low + high) / 2;
        if (tki_fill_chunks(stages, costs, blocks, bound) <= bound) {
            high = bound;
        } else {
            low = bound;
        }
    }
    tki_fill_chunks(stages, costs, blocks, high);
}

/* In an even division, the last chunks take one each of the blocks that are left over. */
static int64_t tki_even_chunk_size(int64_t blocks, int chunks, int chunk) {
    const bool takes_extra = chunk >= chunks - blocks % chunks;
    return takes_extra ? blocks / chunks + 1 : blocks / chunks;
}

void tki_divide_stages(tk_context *tk, tki_stages *stages, const double *costs, int64_t blocks) {
    const tk_layout *layout = &tk->mesh.layout;
    const int chunks = layout->pipeline * layout->virtual_stages;
    const bool first_may_be_empty = layout->partition || layout->balanced; /* It still has the embedding. */
    const int fewest_blocks = first_may_be_empty ? chunks - 1 : chunks;
    if (blocks < fewest_blocks)
        tki_fail(&tk->env, "%lld blocks are too few for a pipeline of %d stages with %d chunk%s each",
                 (long long)blocks, layout->pipeline, layout->virtual_stages, layout->virtual_stages > 1 ? "s" : "");
    stages->first_blocks = (int64_t *)tki_alloc(&tk->env, chunks + 1, sizeof(int64_t), "the pipeline");
    stages->known_outputs = (tki_known_output *)tki_alloc(&tk->env, blocks, sizeof(tki_known_output), "the pipeline");
    if (!stages->first_blocks || !stages->known_outputs) return;
    stages->chunks = chunks;
    stages->computed = TKI_EVERY_CHUNK;
    for (int i = 0; i < chunks; i++) {
        const int64_t size = layout->partition ? layout->partition[i] : tki_even_chunk_size(blocks, chunks, i);
        stages->first_blocks[i + 1] = stages->first_blocks[i] + size;
    }
    if (stages->first_blocks[chunks] != blocks)
        tki_fail(&tk->env, "the pipeline's partition has %lld blocks, but the model has %lld",
                 (long long)stages->first_blocks[chunks], (long long)blocks);
    if (layout->balanced) tki_balance_chunks(stages, costs, blocks);
}

/* ---- Skipping another stage's block when the shape of its output is known ---- */

static uint64_t tki_key_with_input(uint64_t key, const tki_value *x) {
    if (!x) return tki_key_at(key, 0);
    const tk_shape shape = tki_whole_shape(x);
    key = tki_key_at(key, (uint64_t)shape.rank);
    key = tki_key_at(key, (uint64_t)x->type);
    key = tki_key_at(key, (uint64_t)x->split.ranks);
    if (x->split.ranks) key = tki_key_at(key, (uint64_t)x->split.axis);
    for (int axis = 0; axis < shape.rank; axis++) key = tki_key_at(key, (uint64_t)shape.size[axis]);
    return key;
}

/* A hash of a block's inputs, which is never 0. It also tells whether a tape is open: a block has to run once on a tape
 * before it is skipped on one, since only then are its uses of dropout counted. */
static uint64_t tki_inputs_key(const tk_context *tk, tki_value *const *inputs, int count) {
    uint64_t key = tk->graph->scope.tape ? 1 : 0;
    const tki_sequences *sequences = tk->graph->scope.sequences;
    if (sequences) { /* The block's named inputs have these sizes. */
        key = tki_key_at(key, (uint64_t)sequences->samples);
        key = tki_key_at(key, (uint64_t)sequences->lines);
        key = tki_key_at(key, (uint64_t)sequences->positions);
    }
    for (int i = 0; i < count; i++) key = tki_key_with_input(key, inputs[i]);
    return key | 1;
}

/* NULL if the block's output may not be remembered. A pass that computes no chunk is there to see every op. */
static tki_known_output *tki_known_output_of(const tki_stages *stages, int64_t block) {
    if (stages->computed == TKI_NO_CHUNK || block >= stages->first_blocks[stages->chunks]) return NULL;
    return &stages->known_outputs[block];
}

static tki_value *tki_recall_output(tk_context *tk, const tki_stages *stages, tki_block_entry block) {
    const tki_known_output *known = tki_known_output_of(stages, block.index);
    if (!known || known->key != tki_inputs_key(tk, block.inputs, block.input_count)) return NULL;
    tki_value *x = tki_value_new(tk, known->type, known->shape);
    if (!x) return NULL;
    x->split = known->split;
    x->known.tokenless = known->tokenless;
    return x;
}

static void tki_note_output(tk_context *tk, tki_stages *stages, tki_block_entry block, const tki_value *output) {
    tki_known_output *known = tki_known_output_of(stages, block.index);
    if (!known || !output || output->type == TK_I32 || output->terminal) return;
    for (int i = 0; i < block.input_count; i++)
        if (block.inputs[i] == output) return;
    known->key = tki_inputs_key(tk, block.inputs, block.input_count);
    known->shape = output->shape;
    known->split = output->split;
    known->type = output->type;
    known->tokenless = output->known.tokenless;
}

/* ---- Going from chunk to chunk ---- */

/* Switches to the real device if this pass computes the chunk, and otherwise to the shape-only one. */
static void tki_enter_chunk(tk_context *tk, tki_stages *stages, int chunk) {
    const tk_place place = tk_place_in(tk, TK_GROUP_PIPELINE);
    const bool is_own = chunk % place.size == place.rank;
    const bool computed = stages->computed == TKI_EVERY_CHUNK ? is_own : chunk == stages->computed;
    tk->graph->pipeline.chunk = chunk + 1; /* The graph counts from 1. */
    tk->graph->pipeline.shapes_only = !computed;
    tk->device = computed ? stages->real_device : &stages->shapes_device;
}

static void tki_begin_stages(tk_context *tk, tki_stages *stages) {
    stages->shapes_device.backend = tk_shapes_only();
    stages->shapes_device.env = &tk->env;
    stages->real_device = tk->device;
    tki_enter_chunk(tk, stages, 0);
}

static void tki_end_stages(tk_context *tk, const tki_stages *stages) {
    if (tk->graph->pipeline.chunk != stages->chunks)
        tki_fail(&tk->env, "the model ran fewer blocks than in its first pass");
    tk->graph->pipeline.chunk = 0;
    tk->graph->pipeline.shapes_only = false;
    tk->device = stages->real_device;
}

int64_t tki_post_to_stage(tk_context *tk, tk_exchange_kind kind, const tki_value *x, int chunk) {
    if (!x) return 0;
    tk_exchange exchange = tki_exchange_of(kind, NULL, NULL, tki_elements(x->shape), x->type);
    exchange.peer = chunk % tk->mesh.layout.pipeline;
    if (kind == TK_SEND) {
        exchange.from = x->data;
    } else {
        exchange.to = x->data;
    }
    return tki_post(tki_comm_of(tk, TK_GROUP_PIPELINE), exchange);
}

void tki_boundary_close(tk_context *tk, tki_boundary *boundary) {
    for (int i = 0; i < boundary->count; i++) {
        tki_release(tk, boundary->data[i]);
        tki_release(tk, boundary->gradients[i]);
        tki_release_record(tk, boundary->records[i]);
    }
    memset(boundary, 0, sizeof *boundary);
}

static bool tki_is_among_values(const tki_value *x, tki_value *const *values, int count) {
    for (int i = 0; i < count; i++)
        if (values[i] == x) return true;
    return false;
}

/* Lists, once each, the block's inputs that a chunk has made. The model's own inputs are on every stage already. */
static int tki_find_boundary_values(tk_context *tk, tki_block_entry block, tki_value **found) {
    int count = 0;
    for (int i = 0; i < block.input_count; i++) {
        tki_value *x = block.inputs[i];
        if (!x || !x->origin.chunk || tki_is_among_values(x, found, count)) continue;
        if (count == TKI_MOST_BOUNDARY_VALUES) {
            tki_fail(&tk->env, "at most %d tensors can pass from one stage to the next", TKI_MOST_BOUNDARY_VALUES);
            break;
        }
        found[count++] = x;
    }
    return count;
}

/* Hands the results of a chunk that was computed to the schedule or, with no schedule, sends them now. */
static void tki_send_chunk_outputs(tk_context *tk, const tki_stages *stages, tki_value *const *values, int count,
                                   int next_chunk) {
    if (stages->out) {
        for (int i = 0; i < count; i++) {
            stages->out->data[i] = tki_retain(tki_dense(tk, values[i]));
            stages->out->records[i] = tki_retain_record(values[i]);
        }
        stages->out->count = count;
    } else {
        for (int i = 0; i < count; i++) tki_post_to_stage(tk, TK_SEND, tki_dense(tk, values[i]), next_chunk);
        tki_drain(tki_comm_of(tk, TK_GROUP_PIPELINE));
    }
}

/* Has the schedule fill the inputs of a chunk that is to be computed or, with no schedule, receives them now. */
static void tki_receive_chunk_inputs(tk_context *tk, const tki_stages *stages, tki_value *const *values, int count,
                                     int previous_chunk) {
    if (stages->in) {
        for (int i = 0; i < count; i++) stages->in->records[i] = tki_retain_record(values[i]);
        stages->in->count = count;
        stages->receive_inputs(stages->user);
    } else {
        for (int i = 0; i < count; i++) tki_post_to_stage(tk, TK_RECEIVE, values[i], previous_chunk);
        tki_drain(tki_comm_of(tk, TK_GROUP_PIPELINE));
    }
}

static void tki_replace_reference(tk_context *tk, tki_value **reference, tki_value *old, tki_value *replacement) {
    if (*reference != old) return;
    *reference = tki_retain(replacement);
    tki_release(tk, old);
}

/* Makes a value of the new chunk to stand for one of the chunk before. It replaces the old one among the block's inputs
 * and behind the forward function's handles, so later blocks can use it too. The tape starts afresh from it. */
static tki_value *tki_replace_boundary_value(tk_context *tk, tki_value *old, tki_block_entry block) {
    tki_graph *graph = tk->graph;
    tki_value *x = tki_value_new(tk, old->type, old->shape);
    if (!x) return NULL;
    x->split = old->split;
    x->needs_gradient = graph->scope.tape && old->type != TK_I32;
    x->known.ids = old->known.ids;
    x->known.tokenless = old->known.tokenless;
    for (int i = 0; i < block.input_count; i++) tki_replace_reference(tk, &block.inputs[i], old, x);
    for (int64_t i = graph->scope.first_slot; i < graph->handles.count; i++)
        tki_replace_reference(tk, &graph->handles.slots[i].value, old, x);
    return x;
}

/* The enter_block hook. If the block starts a chunk, this takes the pass across the boundary. */
static bool tki_stages_enter_block(tk_context *tk, tki_stages *stages, tki_block_entry block) {
    const int next_chunk = tk->graph->pipeline.chunk; /* The running chunk's number from 1 is the next one's from 0. */
    if (!tk_ok(tk) || next_chunk == stages->chunks || stages->first_blocks[next_chunk] != block.index) return false;
    const int64_t mark = tki_mark(tk);
    tki_value *values[TKI_MOST_BOUNDARY_VALUES];
    const int count = tki_find_boundary_values(tk, block, values);
    if (!tk->graph->pipeline.shapes_only) tki_send_chunk_outputs(tk, stages, values, count, next_chunk);
    tki_unwind(tk, mark);
    tki_end_offload_group(tk, true);

    tki_enter_chunk(tk, stages, next_chunk);
    for (int i = 0; i < count; i++) values[i] = tki_replace_boundary_value(tk, values[i], block);
    tki_unwind(tk, mark);
    if (!tk->graph->pipeline.shapes_only && tk_ok(tk))
        tki_receive_chunk_inputs(tk, stages, values, count, next_chunk - 1);
    return true;
}

void tki_install_stages(tki_frame *frame, tki_stages *stages) {
    static const tki_pipeline_hooks hooks = {tki_begin_stages, tki_stages_enter_block, tki_recall_output,
                                             tki_note_output, tki_end_stages};
    frame->pipeline_hooks = &hooks;
    frame->stages = stages;
}

void tki_stages_close(tk_context *tk, tki_stages *stages) {
    tki_free(&tk->env, stages->first_blocks);
    tki_free(&tk->env, stages->known_outputs);
}
