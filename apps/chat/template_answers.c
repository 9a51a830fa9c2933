/* If a template has {% generation %} marks, those are the answers. Otherwise an assistant's turn is what the template
 * put out while a loop was at that message, and the answer is the part of the turn that a model would have to produce:
 *
 * - It starts after the generation prompt, or after just the header if the turn goes on differently from the prompt.
 *   If the prompt closes the block of reasoning, the model never fills that block, so the answer starts after it.
 * - It leaves out the results of tools that the template prints inside the turn.
 * - If it stops without an end token, it takes the tag that follows, such as <|user|>, since that is how a model stops.
 * - The last one takes an end-of-sequence token that follows the loop.
 *
 * Whatever does not fit this picture is an error, because a wrong mask would train a model badly and in silence. */
#include "template_answers.h"

enum { MOST_TAG_BYTES = 64 };

typedef struct finder {
    arena *memory;
    answer_search search;
    tk_bytes text;
    turn_format formats[TURN_CONTEXTS];
    bool is_probed[TURN_CONTEXTS];
    found_answers found;
    int64_t capacity;
} finder;

/* An iteration's mark, and the marks that lie inside it. */
typedef struct turn {
    const jinja_mark *mark; /* NULL if the message has no turn */
    const jinja_mark *first_inner;
    bool is_repeated; /* Another loop printed something for the same message. */
} turn;

static bool has_role(const finder *f, int64_t message, const char *role) {
    return json_is(json_get(f->search.conversation.messages.items[message], "role"), role);
}

static void add_span(finder *f, int64_t first, int64_t end, int64_t message) {
    found_answers *found = &f->found;
    found->spans = arena_grow(f->memory, found->spans, &f->capacity, found->count + 1, sizeof *found->spans);
    found->spans[found->count++] = (answer_span){first, end, message};
}

/* ---- With generation marks ---- */

/* If the assistant has no message, it is the last of all. */
static int64_t last_assistant_message(const finder *f) {
    const int64_t last = f->search.conversation.messages.count - 1;
    for (int64_t message = last; message >= 0; message--)
        if (has_role(f, message, "assistant")) return message;
    return last;
}

static void find_marked(finder *f) {
    const jinja_output *output = f->search.output;
    const int64_t outside_loops = last_assistant_message(f);
    int64_t previous_end = 0;
    for (int64_t i = 0; i < output->mark_count; i++) {
        const jinja_mark *mark = &output->marks[i];
        if (mark->kind != JINJA_MARK_GENERATION) continue;
        if (mark->first < previous_end) f->found.error = "one {% generation %} mark is inside another";
        add_span(f, mark->first, mark->end, mark->message ? mark->message - 1 : outside_loops);
        previous_end = mark->end;
    }
}

/* ---- Without them ---- */

static void refuse(finder *f, int64_t message, const char *cause) {
    if (f->found.error) return;
    f->found.error =
        arena_format(f->memory,
                     "the answer of message %lld cannot be located, because %s; put {%% generation %%} and "
                     "{%% endgeneration %%} around the assistant's text in the template",
                     (long long)message + 1, cause);
}

/* Variables such as enable_thinking change the generation prompt, so with variables the template is probed anew. */
static turn_format format_of(finder *f, turn_context context) {
    const json variables = f->search.conversation.variables;
    if (variables.count == 0) return f->search.usual_formats[context];
    if (!f->is_probed[context])
        f->formats[context] = probe_turn_format(f->search.template, f->memory, variables, context);
    f->is_probed[context] = true;
    return f->formats[context];
}

static turn_context context_of(const finder *f, int64_t message) {
    if (message == 0 || has_role(f, message - 1, "user")) return AFTER_USER;
    if (has_role(f, message - 1, "assistant")) return AFTER_ASSISTANT;
    if (has_role(f, message - 1, "tool")) return AFTER_TOOL;
    return has_role(f, message - 1, "system") ? AFTER_SYSTEM : AFTER_USER;
}

static bool is_blank(tk_bytes text) { return jinja_skip_space(text, 0) == text.count; }

/* The turn of each message. A loop that is inside the iteration for some message makes no turns of its own. */
static turn *find_turns(const finder *f) {
    const jinja_output *output = f->search.output;
    turn *turns = arena_take(f->memory, f->search.conversation.messages.count * (int64_t)sizeof *turns);
    for (int64_t i = output->mark_count - 1; i >= 0; i--) {
        const jinja_mark *mark = &output->marks[i];
        if (mark->kind != JINJA_MARK_ITERATION) continue;
        while (i > 0 && output->marks[i - 1].first >= mark->first) i--;
        if (mark->message < 1 || is_blank(jinja_between(f->text, mark->first, mark->end))) continue;
        turn *known = &turns[mark->message - 1];
        *known = (turn){mark, &output->marks[i], known->mark != NULL};
    }
    return turns;
}

/* How many bytes at the text's start are the prompt with reasoning put into its empty block, or 0. */
static int64_t size_through_reasoning(tk_bytes text, turn_format format) {
    const tk_bytes before = jinja_between(format.prompt, 0, format.reasoning_at);
    const tk_bytes after = jinja_between(format.prompt, format.reasoning_at, format.prompt.count);
    if (!jinja_starts_with(text, before)) return 0;
    for (int64_t at = before.count; at < text.count; at++)
        if (jinja_starts_with(jinja_between(text, at, text.count), after)) return at + after.count;
    return 0;
}

/* How many bytes at the text's start are the format's prompt, or else its header. It is 0 if neither is there. */
static int64_t opening_size(tk_bytes text, turn_format format) {
    if (!jinja_starts_with(text, format.header)) return 0;
    if (jinja_starts_with(text, format.padded_prompt)) return format.padded_prompt.count;
    if (jinja_starts_with(text, format.prompt)) return format.prompt.count;
    const int64_t size = format.reasoning_at > 0 ? size_through_reasoning(text, format) : 0;
    return size > 0 ? size : format.header.count;
}

/* How many bytes of a turn come before the answer, or -1 if the turn lacks the header that it should have. */
static int64_t size_before_answer(finder *f, tk_bytes text, int64_t message) {
    const turn_format usual = format_of(f, AFTER_USER);
    const turn_format special = format_of(f, context_of(f, message));
    const int64_t usual_size = opening_size(text, usual);
    const int64_t special_size = opening_size(text, special);
    if (usual_size > 0 || special_size > 0) return usual_size > special_size ? usual_size : special_size;
    /* The first turn may hold a preamble, which only a header would tell from the answer. */
    if (message > 0 && (special.is_known ? special : usual).header.count == 0) return 0;
    /* Something else may come first, such as the token that begins the text. */
    for (int64_t at = 0; at < text.count && usual.header.count > 0; at++) {
        const int64_t size = opening_size(jinja_between(text, at, text.count), usual);
        if (size > 0) return at + size;
    }
    return -1;
}

/* Some templates print the generation prompt inside their loop, after the last message. */
static int64_t end_of_turn(finder *f, const jinja_mark *mark, int64_t answer_first) {
    const tk_bytes answer = jinja_between(f->text, answer_first, mark->end);
    const tk_bytes prompt = format_of(f, AFTER_USER).prompt;
    const bool ends_with_prompt = mark->end == f->text.count && !is_blank(prompt) && jinja_ends_with(answer, prompt);
    return ends_with_prompt ? mark->end - prompt.count : mark->end;
}

/* The place after the tag such as <|user|> that starts at `at`, or `at` if there is none. */
static int64_t end_of_tag(tk_bytes text, int64_t at) {
    if (at == text.count || text.bytes[at] != '<') return at;
    for (int64_t i = at + 1; i < text.count && i < at + MOST_TAG_BYTES; i++) {
        if (text.bytes[i] == '>') return i + 1;
        if (text.bytes[i] == '<' || jinja_is_space(text.bytes[i] & 0xFF)) break;
    }
    return at;
}

static bool is_tool_result(const finder *f, const jinja_mark *mark) {
    if (mark->kind != JINJA_MARK_ITERATION) return false;
    return mark->message == JINJA_TOOL_RESPONSE || has_role(f, mark->message - 1, "tool");
}

/* Adds the spans from `first` to `end`, without the tools' results in between. */
static void add_spans_around_results(finder *f, turn t, int64_t first, int64_t end) {
    const int64_t message = t.mark->message - 1;
    for (const jinja_mark *inner = t.first_inner; inner < t.mark; inner++) {
        if (!is_tool_result(f, inner) || inner->end <= first) continue;
        if (inner->first > first) add_span(f, first, inner->first, message);
        first = inner->end;
    }
    if (first < end) add_span(f, first, end, message);
}

/* Whether content of another role lies in one of the spans from that one on. */
static bool holds_prompt(const finder *f, turn t, int64_t span) {
    const answer_span *spans = f->found.spans;
    for (const jinja_mark *inner = t.first_inner; inner < t.mark; inner++) {
        if (inner->kind != JINJA_MARK_PROMPT) continue;
        while (span < f->found.count && spans[span].end <= inner->first) span++;
        if (span < f->found.count && spans[span].first < inner->end) return true;
    }
    return false;
}

/* Whether content of another role starts at that place. Its mark would be the first to end after the place. */
static bool prompt_starts_at(const jinja_output *output, int64_t at) {
    int64_t low = 0;
    int64_t high = output->mark_count;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (output->marks[middle].end <= at) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < output->mark_count && output->marks[low].first == at && output->marks[low].starts_with_prompt;
}

/* Lengthens the spans from that one on by the token with which the model would stop. */
static void add_stop_tokens(finder *f, int64_t span, int64_t turn_end) {
    const bool has_ending = format_of(f, AFTER_USER).has_ending;
    for (; span < f->found.count; span++) {
        answer_span *answer = &f->found.spans[span];
        const bool lacks_ending = answer->end < turn_end || !has_ending;
        if (lacks_ending && !prompt_starts_at(f->search.output, answer->end))
            answer->end = end_of_tag(f->text, answer->end);
    }
}

static void find_answer(finder *f, turn t, int64_t message) {
    const char *problem = NULL;
    if (!format_of(f, AFTER_USER).is_known) problem = "the template does not show where an answer starts";
    if (!t.mark) problem = "no loop over the messages prints it";
    if (t.is_repeated) problem = "several loops print something for it";
    if (problem) {
        refuse(f, message, problem);
        return;
    }
    const int64_t skipped = size_before_answer(f, jinja_between(f->text, t.mark->first, t.mark->end), message);
    if (skipped < 0) {
        refuse(f, message, "no header shows where it starts in its turn");
        return;
    }
    const int64_t first = t.mark->first + skipped;
    const int64_t end = end_of_turn(f, t.mark, first);
    const int64_t first_span = f->found.count;
    add_spans_around_results(f, t, first, end);
    if (holds_prompt(f, t, first_span)) refuse(f, message, "its turn holds the content of another message");
    if (first == end) add_span(f, first, end, message);
    add_stop_tokens(f, first_span, end);
    if (f->found.count == first_span || f->found.spans[first_span].end == first)
        refuse(f, message, "its turn has nothing after its header");
}

/* Phi-3 ends a conversation with the end-of-sequence token, after its loop. */
static void add_final_token(finder *f) {
    const chat *conversation = &f->search.conversation;
    answer_span *last = &f->found.spans[f->found.count - 1];
    json token = json_get(conversation->variables, "eos_token");
    if (token.kind == JSON_ABSENT) token = json_get(f->search.template->special_tokens, "eos_token");
    if (token.kind != JSON_STRING || last->message != conversation->messages.count - 1) return;
    const tk_bytes rest = jinja_between(f->text, last->end, f->text.count);
    if (rest.count == token.text.count && jinja_starts_with(rest, token.text)) last->end = f->text.count;
}

static void find_unmarked(finder *f) {
    const turn *turns = find_turns(f);
    for (int64_t message = 0; message < f->search.conversation.messages.count && !f->found.error; message++) {
        if (!has_role(f, message, "assistant")) continue;
        const int64_t known = f->found.count;
        find_answer(f, turns[message], message);
        if (known > 0 && f->found.count > known && f->found.spans[known].first < f->found.spans[known - 1].end)
            refuse(f, message, "the template prints the messages in another order");
    }
    if (f->found.count > 0) add_final_token(f);
}

found_answers find_answers(arena *memory, answer_search search) {
    finder f = {.memory = memory, .search = search, .text = jinja_bytes(search.output->text)};
    if (search.template->program->has_generation_marks) {
        find_marked(&f);
    } else {
        find_unmarked(&f);
    }
    return f.found;
}
