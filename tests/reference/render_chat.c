/* Renders conversations with chat templates:  render_chat [TEMPLATE_FILE] < REQUESTS
 *
 * Each line of the input is a JSON object. Its "template" and "special_tokens" replace those of the lines before it, or
 * the file. If it has "messages", and optionally the other fields of a `chat`, it gets a line of output:
 *     {"text": "...", "answers": [[first, end, message], ...]}    or    {"error": "..."}
 * With "repeat", it is rendered that many times, for timing. All of this runs on a thread with a small stack. */
#define _POSIX_C_SOURCE 200809L
#include "apps/chat/template.h"
#include "apps/cli/flags.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* AddressSanitizer makes every frame several times as large. */
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
enum { STACK_BYTES = 4 << 20 };
#else
enum { STACK_BYTES = 512 << 10 };
#endif

typedef struct session {
    arena lasting; /* the template, and the request that it came in */
    compiled_template compiled;
} session;

static void print_result(arena *memory, rendered_chat result) {
    text_builder line = {.memory = memory};
    add_text(&line, result.error ? "{\"error\": " : "{\"text\": ");
    add_json_string(&line, result.error ? json_string(result.error).text : result.text);
    if (!result.error) add_text(&line, ", \"answers\": [");
    for (int64_t i = 0; i < result.answer_count; i++) {
        const answer_span span = result.answers[i];
        add_text(&line, arena_format(memory, "%s[%lld, %lld, %lld]", i ? ", " : "", (long long)span.first,
                                     (long long)span.end, (long long)span.message));
    }
    add_text(&line, result.error ? "}\n" : "]}\n");
    fwrite(line.bytes, 1, (size_t)line.count, stdout);
}

static rendered_chat render(const session *s, arena *memory, json request) {
    if (!s->compiled.template) return (rendered_chat){.error = s->compiled.error};
    const chat conversation = {.messages = json_get(request, "messages"),
                               .tools = json_get(request, "tools"),
                               .variables = json_get(request, "variables"),
                               .add_generation_prompt = json_get(request, "add_generation_prompt").integer != 0,
                               .finds_answers = json_get(request, "finds_answers").integer != 0};
    for (int64_t i = 1; i < json_get(request, "repeat").integer; i++) {
        arena passing = {0};
        render_chat(s->compiled.template, &passing, conversation);
        arena_clear(&passing);
    }
    return render_chat(s->compiled.template, memory, conversation);
}

static void serve(session *s, tk_bytes line) {
    arena memory = {0};
    const parsed_json request = parse_json(&memory, line);
    if (request.error) usage_error("a request is not JSON: %s", request.error);
    const json source = json_get(request.value, "template");
    if (source.kind == JSON_STRING) {
        arena_clear(&s->lasting);
        s->lasting = memory;
        memory = (arena){0};
        s->compiled = compile_chat_template(&s->lasting, source.text, json_get(request.value, "special_tokens"));
    }
    if (json_given(json_get(request.value, "messages"))) print_result(&memory, render(s, &memory, request.value));
    arena_clear(&memory);
}

static void *serve_all(void *path) {
    session s = {.compiled.error = "no template was given"};
    if (path) {
        const tk_bytes source = read_whole_file(&s.lasting, path);
        if (!source.bytes) usage_error("%s cannot be read", (const char *)path);
        s.compiled = compile_chat_template(&s.lasting, source, (json){0});
    }
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) serve(&s, (tk_bytes){line, size});
    free(line);
    arena_clear(&s.lasting);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc > 2) usage_error("usage: render_chat [TEMPLATE_FILE] < REQUESTS");
    pthread_attr_t attributes;
    pthread_t thread;
    if (pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, STACK_BYTES) ||
        pthread_create(&thread, &attributes, serve_all, argv[1]))
        usage_error("a thread cannot be started");
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    return 0;
}
