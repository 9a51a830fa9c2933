/* Chat templates, and the programs' JSON. An input's first line is a conversation, and the rest is a template. */
#define JOINED_HEADER
#include "apps/chat/template.h"
#include "fuzz.h"

#include <string.h>

static bool same_text(tk_bytes a, tk_bytes b) {
    return a.count == b.count && memcmp(a.bytes, b.bytes, (size_t)a.count) == 0;
}

/* Whatever the bytes are, they come back from being written as a JSON string. */
static void check_quoting(arena *memory, tk_bytes text) {
    text_builder quoted = {.memory = memory};
    add_json_string(&quoted, text);
    const parsed_json back = parse_json(memory, built_text(&quoted));
    REQUIRE(!back.error && back.value.kind == JSON_STRING && same_text(back.value.text, text));
}

static void check_answers(rendered_chat rendered, json messages) {
    int64_t previous_end = 0;
    for (int64_t i = 0; i < rendered.answer_count; i++) {
        const answer_span span = rendered.answers[i];
        REQUIRE(previous_end <= span.first && span.first <= span.end && span.end <= rendered.text.count);
        REQUIRE(span.message >= 0 && span.message < messages.count);
        previous_end = span.end;
    }
}

static void check_renderings(const chat_template *template, arena *memory, json request, bool may_print_time) {
    chat conversation = {json_get(request, "messages"), json_get(request, "tools"), json_get(request, "variables"),
                         .add_generation_prompt = json_given(json_get(request, "prompt"))};
    const rendered_chat plain = render_chat(template, memory, conversation);
    if (plain.error) return;
    REQUIRE(plain.text.bytes[plain.text.count] == '\0' && plain.answer_count == 0);
    conversation.finds_answers = true;
    const rendered_chat searched = render_chat(template, memory, conversation);
    if (searched.error) return;
    REQUIRE(may_print_time || same_text(plain.text, searched.text));
    check_answers(searched, conversation.messages);
}

static bool mentions(tk_bytes text, const char *word) {
    const int64_t size = (int64_t)strlen(word);
    for (int64_t at = 0; at + size <= text.count; at++)
        if (memcmp(text.bytes + at, word, (size_t)size) == 0) return true;
    return false;
}

void fuzz_template(tk_context *tk, tk_bytes input) {
    (void)tk;
    const char *line_end = input.count ? memchr(input.bytes, '\n', (size_t)input.count) : NULL;
    if (!line_end) return;
    const tk_bytes line = {input.bytes, line_end - input.bytes};
    const tk_bytes source = {line_end + 1, input.count - line.count - 1};
    arena memory = {0};
    check_quoting(&memory, line);
    /* The source ends where the input does, so that reading past its end is caught. */
    parse_json(&memory, source);
    const parsed_json request = parse_json(&memory, line);
    REQUIRE((request.error != NULL) == (request.value.kind == JSON_ABSENT));
    const json tokens = json_with(&memory, (json){0}, "eos_token", json_string("</s>"));
    const compiled_template compiled = compile_chat_template(&memory, source, tokens);
    REQUIRE((compiled.error != NULL) == (compiled.template == NULL));
    if (compiled.template)
        check_renderings(compiled.template, &memory, request.value, mentions(source, "strftime_now"));
    arena_clear(&memory);
}
