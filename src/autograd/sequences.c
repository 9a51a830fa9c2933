/* Making and reading the description of a pass's sequences. See sequences.h. */
#include "autograd/sequences.h"

tki_sequences *tki_sequences_new(tk_context *tk, tki_sequences_desc desc) {
    tki_graph *graph = tki_graph_of(tk);
    if (!graph) return NULL;
    const tk_place alone = {0, 1};
    const tk_place context = desc.divided ? tk->mesh.places[TK_GROUP_CONTEXT] : alone;
    const int64_t line_length =
        context.size > 1 ? tki_round_up(desc.line_length, 2 * (int64_t)context.size) : desc.line_length;
    if (tki_size_mul(desc.lines, line_length) > INT32_MAX) {
        tki_fail(&tk->env, "a pass has at most 2^31 - 1 tokens, not %lld lines of %lld", (long long)desc.lines,
                 (long long)line_length);
        return NULL;
    }
    const int64_t list_bytes = (desc.most_sequences + desc.lines) * (int64_t)sizeof(tki_sequence);
    tki_sequences *sequences =
        (tki_sequences *)tki_recycler_take(&tk->env, &graph->records, (int64_t)sizeof *sequences + list_bytes);
    if (!sequences) return NULL;
    sequences->refs = 1;
    sequences->samples = desc.samples;
    sequences->lines = desc.lines;
    sequences->line_length = line_length;
    sequences->positions = line_length / context.size;
    sequences->context = context;
    sequences->list = (tki_sequence *)(sequences + 1);
    sequences->sample_weight = context.rank == 0 ? 1 : 0;
    return sequences;
}

static int32_t tki_next_row(const tki_sequences *sequences) {
    if (!sequences->count) return 0;
    const tki_sequence last = sequences->list[sequences->count - 1];
    return last.row + last.length;
}

void tki_add_sequence(tki_sequences *sequences, tki_sequence sequence) {
    if (!sequence.length) return;
    sequence.row = tki_next_row(sequences);
    sequences->list[sequences->count++] = sequence;
    sequences->longest = tki_max(sequences->longest, sequence.length);
    if (sequence.is_padding) return;
    sequences->end_position = tki_max(sequences->end_position, (int64_t)sequence.position + sequence.length);
    const bool starts_its_own_line = sequence.row == sequence.sample * sequences->line_length;
    if (!starts_its_own_line || sequence.index || sequence.position) sequences->has_places = true;
}

void tki_end_line(tki_sequences *sequences, int64_t line) {
    tki_sequence padding = TK_ZERO;
    padding.length = (int32_t)((line + 1) * sequences->line_length - tki_next_row(sequences));
    padding.sample = (int32_t)line;
    padding.index = (int32_t)(sequences->line_length - padding.length);
    padding.is_padding = true;
    tki_add_sequence(sequences, padding);
}

tki_sequences *tki_plain_rectangle(tk_context *tk, int64_t lines, int64_t length) {
    const tki_sequences_desc desc = {lines, lines, length, lines, false};
    tki_sequences *sequences = tki_sequences_new(tk, desc);
    for (int64_t line = 0; sequences && line < lines; line++) {
        tki_sequence whole_line = TK_ZERO;
        whole_line.length = (int32_t)length;
        whole_line.sample = (int32_t)line;
        tki_add_sequence(sequences, whole_line);
    }
    return sequences;
}

static void tki_fill_places(const tki_sequences *sequences, tki_place *places) {
    for (const tki_sequence *s = sequences->list; s < sequences->list + sequences->count; s++) {
        for (int32_t i = 0; i < s->length; i++) {
            const int64_t row = tki_own_row(sequences, s->row + i);
            const tki_place place = {s->sample, s->index + i, s->position + i};
            if (row >= 0) places[row] = place;
        }
    }
}

void tki_upload_sequences(tk_context *tk, tki_sequences *sequences) {
    if (!sequences || !tk_ok(tk)) return;
    if (!sequences->has_places && sequences->count == sequences->lines && !sequences->cache) return;
    /* Sequence parallelism may pad the tokens by less than one for each rank. */
    const int64_t tokens = sequences->lines * sequences->positions + tk->mesh.places[TK_GROUP_TENSOR].size;
    const int64_t list_bytes = sequences->count * (int64_t)sizeof(tki_sequence);
    const int64_t place_bytes = sequences->has_places ? tokens * (int64_t)sizeof(tki_place) : 0;
    char *host = (char *)tki_recycler_take(&tk->env, &tk->graph->records, list_bytes + place_bytes);
    if (!host) return;
    memcpy(host, sequences->list, (size_t)list_bytes);
    if (sequences->has_places) tki_fill_places(sequences, (tki_place *)(host + list_bytes));
    sequences->tables = tki_pool_take(tk->pool, list_bytes + place_bytes, TK_MEMORY_ACTIVATIONS);
    if (sequences->tables) {
        tki_upload(tk->device, sequences->tables->data, host, list_bytes + place_bytes);
        sequences->device_list = (const tki_sequence *)sequences->tables->data;
        if (sequences->has_places) sequences->places = (const tki_place *)(sequences->tables->data + list_bytes);
    }
    tki_recycler_give(&tk->graph->records, host);
}

void tki_release_sequences(tk_context *tk, tki_sequences *sequences) {
    if (!sequences) return;
    sequences->refs--;
    if (sequences->refs) return;
    tki_pool_give(tk->pool, sequences->tables);
    tki_release(tk, sequences->counted);
    tki_release(tk, sequences->weights);
    tki_recycler_give(&tk->graph->records, sequences);
}

const tki_sequences *tki_sequences_of(const tk_context *tk, tk_shape shape) {
    const tki_sequences *sequences = tk->graph ? tk->graph->scope.sequences : NULL;
    if (!sequences || shape.rank < 2) return NULL;
    return shape.size[0] == sequences->lines && shape.size[1] == sequences->positions ? sequences : NULL;
}

tki_sequences *tki_take_sequences(tk_context *tk, tk_shape shape) {
    if (!tki_sequences_of(tk, shape)) return tki_plain_rectangle(tk, shape.size[0], shape.size[1]);
    tk->graph->scope.sequences->refs++;
    return tk->graph->scope.sequences;
}

tki_row_home tki_home_of_row(const tki_sequences *sequences, int64_t row) {
    tki_row_home home = {0, row};
    if (!tki_is_divided(sequences)) return home;
    const int ranks = sequences->context.size;
    const int64_t piece_length = sequences->positions / 2;
    const int64_t column = row % sequences->line_length;
    const int piece = (int)(column / piece_length);
    home.rank = piece < ranks ? piece : 2 * ranks - 1 - piece;
    home.row = row / sequences->line_length * sequences->positions + column % piece_length;
    if (piece >= ranks) home.row += piece_length;
    return home;
}

int64_t tki_own_row(const tki_sequences *sequences, int64_t row) {
    const tki_row_home home = tki_home_of_row(sequences, row);
    return home.rank == sequences->context.rank ? home.row : -1;
}

tki_position_map tki_position_map_of(const tki_sequences *sequences, int64_t line_rows) {
    tki_position_map map = TK_ZERO;
    if (sequences) map.places = sequences->places;
    if (!tki_is_divided(sequences)) return map;
    const int later_ranks = sequences->context.size - 1 - sequences->context.rank;
    map.half = line_rows / 2;
    map.first = sequences->context.rank * map.half;
    map.skipped = 2 * map.half * later_ranks;
    return map;
}

void tki_note_row_numbers(tk_context *tk) {
    tki_frame *frame = tk->graph->scope.frame;
    if (!frame) return;
    frame->habits.uncachable = true;
    frame->habits.mixes_positions = true;
}

void tki_expose_positions(tk_context *tk, const char *call) {
    const tki_frame *frame = tk && tk->graph ? tk->graph->scope.frame : NULL;
    if (!frame) return;
    tki_note_row_numbers(tk);
    if (tk->mesh.layout.context > 1)
        tki_fail(&tk->env, "%s cannot be called in a model whose positions the context group divides", call);
    /* A trace only asks, and generation runs such a pass again. */
    const tki_sequences *sequences = tk->graph->scope.sequences;
    if (sequences && sequences->has_places && !sequences->cache && !frame->habits.trace)
        tki_fail(&tk->env, "%s was called in a packed pass, but not in the run on shapes that came just before it",
                 call);
}
