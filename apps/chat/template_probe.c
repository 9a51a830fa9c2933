/* A probe renders a few messages twice: followed by an answer, and followed by the generation prompt. The first
 * rendering shows where the answer's turn starts. What the second has from that place on is what the model is given. */
#include "template_probe.h"

#include <string.h>

/* The texts of the last message before the answer, and of the answer. No header has their first character. */
#define CUE "7cue7"
#define ANSWER "7answer7"
#define REASONING "7reasoning7"

/* Turns are searched for parts of the prompt, which this keeps quick. */
enum { MOST_PROMPT_BYTES = 4096 };

/* Templates differ in what they take for a message's content, and for the arguments of a tool call. */
typedef enum message_style { PLAIN, ARGUMENTS_AS_TEXT, CONTENT_IN_PARTS, MESSAGE_STYLES } message_style;

static const char *message_source(arena *memory, const char *role, const char *text, message_style style,
                                  const char *other_members) {
    const char *content = style == CONTENT_IN_PARTS ? arena_format(memory, "[{'type': 'text', 'text': '%s'}]", text)
                                                    : arena_format(memory, "'%s'", text);
    return arena_format(memory, "{'role': '%s', 'content': %s%s}", role, content, other_members);
}

static const char *tool_exchange_source(arena *memory, message_style style) {
    const char *arguments = style == ARGUMENTS_AS_TEXT ? "'{}'" : "{}";
    const char *calls = arena_format(
        memory, ", 'tool_calls': [{'id': 'call00001', 'type': 'function', 'function': {'name': 'f', 'arguments': %s}}]",
        arguments);
    const char *call = message_source(memory, "assistant", "", style, calls);
    const char *result = message_source(memory, "tool", CUE, style, ", 'name': 'f', 'tool_call_id': 'call00001'");
    return arena_format(memory, "%s, %s", call, result);
}

/* The messages before the answer, as JSON without the brackets. */
static const char *prompt_source(arena *memory, turn_context context, message_style style) {
    if (context == AFTER_USER) return message_source(memory, "user", CUE, style, "");
    if (context == AFTER_SYSTEM) return message_source(memory, "system", CUE, style, "");
    const char *question = message_source(memory, "user", "question", style, "");
    const char *rest = context == AFTER_TOOL ? tool_exchange_source(memory, style)
                                             : message_source(memory, "assistant", CUE, style, "");
    return arena_format(memory, "%s, %s", question, rest);
}

static json parse_messages(arena *memory, const char *source) {
    const char *array = arena_format(memory, "[%s]", source);
    return parse_json(memory, (tk_bytes){array, (int64_t)strlen(array)}).value;
}

/* The messages before the answer, and then the answer. */
static json answered_messages(arena *memory, turn_context context, message_style style) {
    const char *answer = message_source(memory, "assistant", ANSWER, style, "");
    return parse_messages(memory, arena_format(memory, "%s, %s", prompt_source(memory, context, style), answer));
}

/* Two answers that may open differently from a plain last one: an earlier one, and one with reasoning. */
static json varied_messages(arena *memory, message_style style) {
    const char *question = message_source(memory, "user", "question", style, "");
    const char *plain = message_source(memory, "assistant", ANSWER, style, "");
    const char *reasoned = message_source(memory, "assistant", ANSWER, style, ", 'reasoning_content': '" REASONING "'");
    return parse_messages(memory, arena_format(memory, "%s, %s, %s, %s", question, plain, question, reasoned));
}

/* What follows the last occurrence of the word. Its pointer is NULL if there is none. */
static tk_bytes after_last(tk_bytes text, const char *word) {
    const tk_bytes wanted = {word, (int64_t)strlen(word)};
    for (int64_t end = text.count; end >= wanted.count; end--) {
        const bool may_match = text.bytes[end - 1] == word[wanted.count - 1];
        if (may_match && jinja_ends_with(jinja_between(text, 0, end), wanted))
            return jinja_between(text, end, text.count);
    }
    return (tk_bytes){0};
}

/* The last output for that message that holds the answer, or NULL. */
static const jinja_mark *turn_of_answer(const jinja_output *output, int64_t message) {
    const tk_bytes text = jinja_bytes(output->text);
    const tk_bytes after_answer = after_last(text, ANSWER);
    if (!after_answer.bytes) return NULL;
    const int64_t end = text.count - after_answer.count;
    const int64_t first = end - (int64_t)strlen(ANSWER);
    for (int64_t i = output->mark_count - 1; i >= 0; i--) {
        const jinja_mark *mark = &output->marks[i];
        if (mark->kind == JINJA_MARK_ITERATION && mark->message == message && mark->first <= first && mark->end >= end)
            return mark;
    }
    return NULL;
}

/* What the turn has in common with the prompt. If they part ways, it stops before the tag in which they do: "<think>"
 * and
 * "</think>" have nothing in common. */
static tk_bytes common_header(tk_bytes prompt, tk_bytes turn) {
    int64_t same = 0;
    int64_t open_tag = -1;
    for (; same < prompt.count && same < turn.count && prompt.bytes[same] == turn.bytes[same]; same++) {
        if (prompt.bytes[same] == '<') open_tag = same;
        if (prompt.bytes[same] == '>') open_tag = -1;
    }
    if (same == prompt.count) return prompt;
    if (open_tag >= 0) same = open_tag;
    /* It does not stop inside a character either. */
    while (same > 0 && (prompt.bytes[same] & 0xC0) == 0x80) same--;
    return jinja_between(prompt, 0, same);
}

/* What follows the header's line is text that the prompt fills in for the model, such as "<think>". */
static tk_bytes first_line(tk_bytes header) {
    int64_t end = jinja_skip_space(header, 0);
    while (end < header.count && header.bytes[end] != '\n') end++;
    while (end < header.count && header.bytes[end] == '\n') end++;
    return jinja_between(header, 0, end);
}

/* If the turn opens as the prompt does, but with its reasoning put in, the place of that. Otherwise 0. */
static int64_t place_of_reasoning(tk_bytes prompt, tk_bytes turn) {
    const tk_bytes after = after_last(turn, REASONING);
    if (!after.bytes) return 0;
    const int64_t at = turn.count - after.count - (int64_t)strlen(REASONING);
    if (at >= prompt.count || !jinja_starts_with(prompt, jinja_between(turn, 0, at))) return 0;
    return jinja_starts_with(after, jinja_between(prompt, at, prompt.count)) ? at : 0;
}

static void learn_from_varied_turns(const jinja_output *output, turn_format *format) {
    for (int64_t i = 0; i < output->mark_count; i++) {
        const jinja_mark *mark = &output->marks[i];
        const tk_bytes turn = jinja_between(jinja_bytes(output->text), mark->first, mark->end);
        if (mark->kind != JINJA_MARK_ITERATION || !after_last(turn, ANSWER).bytes) continue;
        format->header = common_header(format->header, turn);
        format->reasoning_at = place_of_reasoning(format->prompt, turn);
    }
}

static tk_bytes padded(tk_bytes prompt, tk_bytes turn) {
    if (!jinja_ends_with(prompt, (tk_bytes){"\n", 1}) || !jinja_starts_with(turn, prompt)) return prompt;
    int64_t end = prompt.count;
    while (end < turn.count && turn.bytes[end] == '\n') end++;
    return jinja_between(turn, 0, end);
}

/* The texts of the result lie in the arena, along with much else. */
static turn_format probe(const jinja_chat_program *template, arena *memory, json variables, turn_context context,
                         message_style style) {
    const turn_format unknown = {0};
    chat conversation = {answered_messages(memory, context, style), .variables = variables, .finds_answers = true};
    const jinja_rendering answered = jinja_render_chat(template, memory, conversation);
    if (answered.error) return unknown;
    const jinja_mark *mark = turn_of_answer(&answered.output, conversation.messages.count);
    if (!mark) return unknown;
    const tk_bytes text = jinja_bytes(answered.output.text);
    const tk_bytes turn = jinja_between(text, mark->first, mark->end);

    chat unanswered = conversation;
    unanswered.messages.count--;
    unanswered.add_generation_prompt = true;
    const jinja_rendering prompted = jinja_render_chat(template, memory, unanswered);
    if (prompted.error) return unknown;

    /* The two may differ before the cue, in a date for example, so they are compared from the cue on. */
    const tk_bytes up_to_turn = after_last(jinja_between(text, 0, mark->first), CUE);
    const tk_bytes up_to_end = after_last(jinja_bytes(prompted.output.text), CUE);
    if (!up_to_turn.bytes || !up_to_end.bytes || !jinja_starts_with(up_to_end, up_to_turn)) return unknown;
    const tk_bytes prompt = jinja_between(up_to_end, up_to_turn.count, up_to_end.count);
    if (prompt.count > MOST_PROMPT_BYTES) return unknown;

    turn_format format = {.is_known = true,
                          .padded_prompt = padded(prompt, turn),
                          .prompt = prompt,
                          .header = first_line(common_header(prompt, turn)),
                          .has_ending = jinja_without_trailing_space(after_last(turn, ANSWER)).count > 0};
    if (context == AFTER_USER && format.header.count > 0) {
        conversation.messages = varied_messages(memory, style);
        const jinja_rendering varied = jinja_render_chat(template, memory, conversation);
        learn_from_varied_turns(&varied.output, &format);
    }
    return format;
}

turn_format probe_turn_format(const jinja_chat_program *template, arena *memory, json variables, turn_context context) {
    turn_format format = {0};
    for (int style = PLAIN; style < MESSAGE_STYLES && !format.is_known; style++) {
        if (style == ARGUMENTS_AS_TEXT && context != AFTER_TOOL) continue;
        arena scratch = {0};
        format = probe(template, &scratch, variables, context, (message_style)style);
        format.padded_prompt = arena_copy(memory, format.padded_prompt.bytes, format.padded_prompt.count);
        format.prompt.bytes = format.padded_prompt.bytes;
        format.header.bytes = format.padded_prompt.bytes;
        arena_clear(&scratch);
    }
    return format;
}
