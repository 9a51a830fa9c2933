/* A conversation is rendered once and tokenized as one text, as transformers does it. A token is a target if it has
 * a byte of an answer.
 *
 * Templates pass over what they were not written for, such as tool calls or a system prompt, and a model would then
 * learn to answer what it cannot see. So trial conversations find out what a template shows, and the rest is refused.
 */
#include "encode.h"

#include <string.h>

/* ---- Where tokens lie in the text ---- */

typedef struct encoded {
    tk_bytes text;
    int32_t *ids;
    int64_t count;
    int64_t *starts; /* [count + 1]: where each token starts in `decoded` */
    tk_bytes decoded;

    /* Offsets are looked up in rising order, each from the one before. */
    int64_t earlier, latest; /* the last two, in the text */
    int64_t latest_decoded;
    int64_t token; /* No token before this one reaches the latest offset. */
} encoded;

static encoded encode_text(tk_tokenizer *tokenizer, arena *memory, tk_bytes text) {
    const tk_tokens tokens = tk_encode(tokenizer, text.bytes, text.count);
    encoded e = {.text = text, .ids = arena_take(memory, tokens.count * (int64_t)sizeof *e.ids), .count = tokens.count};
    for (int64_t i = 0; i < e.count; i++) e.ids[i] = tokens.ids[i];
    return e;
}

/* A token that ends within a character decodes to nothing, and so starts where that character does. */
static void place_tokens(tk_tokenizer *tokenizer, arena *memory, encoded *e) {
    text_builder decoded = {.memory = memory};
    e->starts = arena_take(memory, (e->count + 1) * (int64_t)sizeof *e->starts);
    for (int64_t i = 0; i < e->count; i++) {
        const tk_bytes piece = tk_decode_piece(tokenizer, &e->ids[i], 1, i + 1 == e->count);
        add_bytes(&decoded, piece.bytes, piece.count);
        e->starts[i + 1] = decoded.count;
    }
    e->decoded = built_text(&decoded);
}

static int64_t size_after_round_trip(tk_tokenizer *tokenizer, const encoded *e, int64_t first, int64_t end) {
    const tk_tokens tokens = tk_encode(tokenizer, e->text.bytes + first, end - first);
    return tk_decode(tokenizer, tokens.ids, tokens.count).count;
}

/* Where an offset in the text lies in the decoded tokens. The two differ if the tokenizer normalizes, or adds or strips
 * spaces. Then the text since the latest offset takes the same round trip, after some that came before it, since a
 * tokenizer treats the start of a text specially. */
static int64_t decoded_offset(tk_tokenizer *tokenizer, encoded *e, int64_t offset) {
    if (offset <= e->latest) return e->latest_decoded;
    int64_t size = offset - e->latest;
    const bool is_unchanged =
        e->latest_decoded + size <= e->decoded.count &&
        memcmp(e->text.bytes + e->latest, e->decoded.bytes + e->latest_decoded, (size_t)size) == 0;
    if (!is_unchanged) {
        size = size_after_round_trip(tokenizer, e, e->earlier, offset);
        size -= size_after_round_trip(tokenizer, e, e->earlier, e->latest);
    }
    e->earlier = e->latest;
    e->latest = offset;
    if (size > 0) e->latest_decoded += size;
    return e->latest_decoded;
}

/* The tokens that have a part of bytes `first` to end - 1 of the text, which come after those of the call before. */
static tk_range tokens_of_bytes(tk_tokenizer *tokenizer, encoded *e, int64_t first, int64_t end) {
    if (first >= end) return (tk_range){0};
    first = decoded_offset(tokenizer, e, first);
    end = decoded_offset(tokenizer, e, end);
    while (e->token < e->count && e->starts[e->token] < first && e->starts[e->token + 1] <= first) e->token++;
    tk_range range = {e->token, 0};
    while (range.first + range.count < e->count && e->starts[range.first + range.count] < end) range.count++;
    return range;
}

/* The offset of a word within bytes `first` to end - 1 of a text, or -1. */
static int64_t find_word(tk_bytes text, int64_t first, int64_t end, tk_bytes word) {
    for (int64_t at = first; at + word.count <= end; at++)
        if (memcmp(text.bytes + at, word.bytes, (size_t)word.count) == 0) return at;
    return -1;
}

/* ---- Tool calls, as each template wants them ---- */

static json adapted_call(const chat_encoder *encoder, arena *memory, json call) {
    const json function = json_get(call, "function");
    const json arguments = json_get(function, "arguments");
    if (encoder->takes_text_arguments || arguments.kind != JSON_STRING) return call;
    const json parsed = parse_json(memory, arguments.text).value;
    if (parsed.kind != JSON_OBJECT) return call;
    return json_with(memory, call, "function", json_with(memory, function, "arguments", parsed));
}

static json adapted_message(const chat_encoder *encoder, arena *memory, json message) {
    if (json_is(json_get(message, "role"), "developer") && !encoder->shows_developer)
        return json_with(memory, message, "role", json_string("system"));
    const json calls = json_get(message, "tool_calls");
    if (!calls.count) return message;
    json adapted = {.kind = JSON_ARRAY, .items = arena_take(memory, calls.count * (int64_t)sizeof calls)};
    for (; adapted.count < calls.count; adapted.count++)
        adapted.items[adapted.count] = adapted_call(encoder, memory, calls.items[adapted.count]);
    if (encoder->takes_null_content && json_is(json_get(message, "content"), ""))
        message = json_with(memory, message, "content", (json){.kind = JSON_NULL});
    return json_with(memory, message, "tool_calls", adapted);
}

static rendered_chat render(const chat_encoder *encoder, arena *memory, chat c) {
    const json given = c.messages;
    c.messages.items = arena_take(memory, given.count * (int64_t)sizeof given);
    for (int64_t i = 0; i < given.count; i++) c.messages.items[i] = adapted_message(encoder, memory, given.items[i]);
    rendered_chat result = render_chat(encoder->template, memory, c);
    if (result.error) result.error = arena_format(memory, "the chat template of %s, %s", encoder->origin, result.error);
    return result;
}

/* ---- Trials ---- */

#define TRIAL_QUESTION "{'role': 'user', 'content': 'TrialQuestion'}"
#define TRIAL_ANSWER "{'role': 'assistant', 'content': 'TrialAnswer'}"
#define TRIAL_EXCHANGE TRIAL_QUESTION ", " TRIAL_ANSWER
#define TRIAL_SYSTEM "{'role': 'system', 'content': 'TrialSystem'}"

static json trial_value(arena *memory, const char *text) { return parse_json(memory, json_string(text).text).value; }

static bool shows(rendered_chat rendering, const char *word) {
    return !rendering.error && find_word(rendering.text, 0, rendering.text.count, json_string(word).text) >= 0;
}

/* A template that raises an error is not one that passes over something. Its message will tell the user more. */
static bool shows_or_raises(rendered_chat rendering, const char *word) {
    return rendering.error || shows(rendering, word);
}

static rendered_chat render_trial(const chat_encoder *encoder, arena *memory, const char *messages, const char *tools) {
    return render(encoder, memory,
                  (chat){.messages = trial_value(memory, messages), .tools = trial_value(memory, tools)});
}

static void try_system_prompts(chat_encoder *encoder, arena *memory) {
    static const char first[] = "[" TRIAL_SYSTEM ", " TRIAL_EXCHANGE "]";
    static const char later[] =
        "[{'role': 'system', 'content': 'A'}, " TRIAL_EXCHANGE ", " TRIAL_SYSTEM ", " TRIAL_EXCHANGE "]";
    encoder->shows_system = shows_or_raises(render_trial(encoder, memory, first, ""), "TrialSystem");
    encoder->shows_later_system = shows_or_raises(render_trial(encoder, memory, later, ""), "TrialSystem");
}

static void try_tools(chat_encoder *encoder, arena *memory) {
    static const char tools[] = "[{'type': 'function', 'function': {'name': 'trial', 'description': 'TrialTool', "
                                "'parameters': {'type': 'object', 'properties': {'word': {'type': 'string', "
                                "'description': 'A word.'}}, 'required': ['word']}}}]";
    static const char with_call[] =
        "[" TRIAL_QUESTION
        ", {'role': 'assistant', 'content': '', 'tool_calls': [{'id': 'abcdefghi', 'type': 'function', "
        "'function': {'name': 'trial', 'arguments': '{\"word\": \"TrialArgument\"}'}}]}, {'role': 'tool', 'name': "
        "'trial', 'tool_call_id': 'abcdefghi', 'content': 'TrialResult'}, " TRIAL_ANSWER "]";
    static const struct {
        bool null_content, text_arguments;
    } ways[] = {{false, false}, {true, false}, {false, true}, {true, true}};
    encoder->shows_tools = shows_or_raises(render_trial(encoder, memory, "[" TRIAL_EXCHANGE "]", tools), "TrialTool");
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++) {
        chat_encoder attempt = *encoder;
        attempt.takes_null_content = ways[i].null_content;
        attempt.takes_text_arguments = ways[i].text_arguments;
        if (!shows(render_trial(&attempt, memory, with_call, tools), "TrialArgument")) continue;
        *encoder = attempt;
        break;
    }
    encoder->shows_results = shows_or_raises(render_trial(encoder, memory, with_call, tools), "TrialResult");
}

/* Special tokens are spelled in brackets, such as <|im_end|> or [EOS]. */
static bool looks_special(tk_bytes text) {
    return text.count > 2 && text.bytes[0] && strchr("<[", text.bytes[0]) && strchr(">]", text.bytes[text.count - 1]);
}

/* Generation stops at one token, so an answer has to end in one. That is the end token, or else a special one. */
static void try_answer(chat_encoder *encoder, arena *memory, json end_token) {
    const chat trial = {.messages = trial_value(memory, "[" TRIAL_QUESTION ", " TRIAL_ANSWER "]"),
                        .finds_answers = true};
    const rendered_chat rendering = render(encoder, memory, trial);
    encoder->untrainable = rendering.error;
    if (rendering.error) return;
    const tk_bytes word = json_string("TrialAnswer").text;
    const int64_t end = rendering.answer_count ? rendering.answers[rendering.answer_count - 1].end : 0;
    const int64_t at = find_word(rendering.text, 0, end, word);
    if (at < 0) {
        encoder->untrainable =
            arena_format(memory, "the chat template of %s does not show an answer's text", encoder->origin);
        return;
    }
    encoded e = encode_text(encoder->tokenizer, memory, rendering.text);
    place_tokens(encoder->tokenizer, memory, &e);
    const tk_range tail = tokens_of_bytes(encoder->tokenizer, &e, at + word.count, end);
    for (int64_t i = tail.first; i < tail.first + tail.count && encoder->turn_end < 0; i++) {
        const tk_bytes text = tk_decode(encoder->tokenizer, &e.ids[i], 1);
        const bool is_end_token =
            text.count == end_token.text.count && find_word(text, 0, text.count, end_token.text) == 0;
        if (text.count && (is_end_token || looks_special(text))) encoder->turn_end = e.ids[i];
    }
    if (encoder->turn_end >= 0) return;
    encoder->untrainable = arena_format(
        memory,
        "the chat template of %s ends an answer with \"%.*s\", which is not one special token, so the model could not "
        "learn to stop: give --chat_template plain, or add the template's tokens with build/export --add_tokens",
        encoder->origin, (int)strcspn(rendering.text.bytes + at + word.count, "\n"),
        rendering.text.bytes + at + word.count);
}

chat_encoder open_chat_encoder(arena *memory, const model_chat *found, tk_tokenizer *tokenizer) {
    chat_encoder encoder = {.origin = found->origin, .tokenizer = tokenizer, .turn_end = -1, .error = found->error};
    if (!encoder.error && !found->source) encoder.error = NO_CHAT_TEMPLATE;
    if (encoder.error) return encoder;
    const compiled_template compiled = compile_chat_template(memory, json_string(found->source).text, found->variables);
    encoder.template = compiled.template;
    if (compiled.error) {
        encoder.error = arena_format(memory, "the chat template of %s, %s", found->origin, compiled.error);
        return encoder;
    }
    /* Many templates print any role that they are given, though their models have never seen it. */
    encoder.shows_developer = strstr(found->source, "'developer'") || strstr(found->source, "\"developer\"");
    try_system_prompts(&encoder, memory);
    try_tools(&encoder, memory);
    try_answer(&encoder, memory, json_get(found->variables, "eos_token"));
    return encoder;
}

/* ---- Conversations ---- */

/* What the template would pass over in these messages, or NULL. */
static const char *unshown_role(const chat_encoder *encoder, json messages) {
    for (int64_t i = 0; i < messages.count; i++) {
        const json role = json_get(messages.items[i], "role");
        const bool has_text = !json_is(json_get(messages.items[i], "content"), "");
        const bool is_system = json_is(role, "system") || (json_is(role, "developer") && !encoder->shows_developer);
        if (is_system && has_text && !encoder->shows_system) return "a system prompt";
        if (is_system && has_text && i > 0 && !encoder->shows_later_system)
            return "a system prompt after the first message";
        if (json_is(role, "tool") && !encoder->shows_results) return "the results of tools";
    }
    return NULL;
}

/* Whether each tool that a message calls is named in that message's answer. */
static bool shows_calls(json messages, rendered_chat rendering) {
    for (int64_t i = 0; i < messages.count; i++) {
        const json calls = json_get(messages.items[i], "tool_calls");
        for (int64_t k = 0; k < calls.count; k++) {
            const tk_bytes name = json_get(json_get(calls.items[k], "function"), "name").text;
            bool is_named = false;
            for (const answer_span *a = rendering.answers; a < rendering.answers + rendering.answer_count; a++)
                if (a->message == i && find_word(rendering.text, a->first, a->end, name) >= 0) is_named = true;
            if (!is_named) return false;
        }
    }
    return true;
}

static tk_data_record refuse_unshown(const chat_encoder *encoder, arena *memory, const char *what) {
    return (tk_data_record){.error = arena_format(memory,
                                                  "the chat template of %s leaves out %s: remove that from the "
                                                  "conversation, or give a --chat_template that shows it",
                                                  encoder->origin, what)};
}

tk_data_record encode_conversation(const chat_encoder *encoder, arena *memory, conversation c, bool all_tokens) {
    if (c.error) return (tk_data_record){.error = c.error};
    if (encoder->error) return (tk_data_record){.error = encoder->error};
    if (encoder->untrainable) return (tk_data_record){.error = encoder->untrainable};
    if (all_tokens && c.has_weights)
        return (tk_data_record){
            .error = "an answer is marked as one not to learn, which contradicts --assistant_only_loss 0"};
    if (!c.messages.count) return (tk_data_record){.ids = arena_take(memory, 1)};
    const rendered_chat rendering =
        render(encoder, memory,
               (chat){.messages = c.messages, .tools = c.tools, .variables = c.variables, .finds_answers = true});
    if (rendering.error) return (tk_data_record){.error = rendering.error};
    const char *unshown = unshown_role(encoder, c.messages);
    if (c.tools.count && !encoder->shows_tools) unshown = "the list of \"tools\"";
    if (!shows_calls(c.messages, rendering)) unshown = "a tool call";
    if (unshown) return refuse_unshown(encoder, memory, unshown);

    encoded e = encode_text(encoder->tokenizer, memory, rendering.text);
    if (all_tokens) return (tk_data_record){.ids = e.ids, .count = e.count};
    place_tokens(encoder->tokenizer, memory, &e);
    int32_t *labels = arena_take(memory, e.count * (int64_t)sizeof *labels);
    for (int64_t i = 0; i < e.count; i++) labels[i] = TK_IGNORE;
    for (const answer_span *a = rendering.answers; a < rendering.answers + rendering.answer_count; a++) {
        if (a->message < 0 || a->message >= c.messages.count || !c.trained[a->message]) continue;
        const tk_range targets = tokens_of_bytes(encoder->tokenizer, &e, a->first, a->end);
        for (int64_t i = targets.first; i < targets.first + targets.count; i++) labels[i] = e.ids[i];
    }
    return (tk_data_record){.ids = e.ids, .labels = labels, .count = e.count};
}

tk_data_record encode_chat_prompt(const chat_encoder *encoder, arena *memory, json messages) {
    if (encoder->error) return (tk_data_record){.error = encoder->error};
    const rendered_chat rendering =
        render(encoder, memory, (chat){.messages = messages, .add_generation_prompt = true});
    if (rendering.error) return (tk_data_record){.error = rendering.error};
    const char *unshown = unshown_role(encoder, messages);
    if (unshown) return refuse_unshown(encoder, memory, unshown);
    const encoded e = encode_text(encoder->tokenizer, memory, rendering.text);
    return (tk_data_record){.ids = e.ids, .count = e.count};
}
