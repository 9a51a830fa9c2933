/* Chat templates. A template passes through these files:
 *
 *     jinja_lexer.c, jinja_parse_*.c, jinja_scopes.c     from its source to a tree
 *     jinja_chat.c, jinja_render.c, jinja_evaluate.c     from the tree and a conversation to text, with marks
 *     template_probe.c, template_answers.c               from the marks to the spans of the answers
 *
 * The other jinja_*.c files are Python's values, and what a template can do with them. */
#include "template.h"

#include "template_answers.h"

#include <string.h>

enum { MOST_SOURCE_BYTES = 1 << 20, MOST_COMPILING_STEPS = 100000000, MOST_COMPILING_MEMORY = 256 << 20 };

struct chat_template {
    jinja_chat_program jinja;
    turn_format formats[TURN_CONTEXTS]; /* only if it has no generation marks */
};

typedef struct compilation {
    tk_bytes source;
    jinja_program *program;
} compilation;

static void compile(jinja_run *run, void *context) {
    compilation *job = context;
    if (job->source.count > MOST_SOURCE_BYTES)
        jinja_fail(run, "the template is longer than %d MiB", MOST_SOURCE_BYTES >> 20);
    job->program = jinja_parse(run, job->source);
    jinja_assign_slots(run, job->program);
}

compiled_template compile_chat_template(arena *memory, tk_bytes source, json special_tokens) {
    jinja_run run = {.memory = memory, .most = {.steps = MOST_COMPILING_STEPS, .memory = MOST_COMPILING_MEMORY}};
    compilation job = {.source = source};
    if (!jinja_try(&run, compile, &job)) return (compiled_template){.error = run.error};
    chat_template *template = arena_take(memory, sizeof *template);
    template->jinja = (jinja_chat_program){job.program, special_tokens};
    for (int context = AFTER_USER; context < TURN_CONTEXTS && !job.program->has_generation_marks; context++) {
        template->formats[context] = probe_turn_format(&template->jinja, memory, (json){0}, (turn_context)context);
        /* Without the first, the others are of no use. */
        if (!template->formats[AFTER_USER].is_known) break;
    }
    return (compiled_template){.template = template};
}

static rendered_chat render_in_scratch(const chat_template *template, arena *scratch, chat conversation) {
    const jinja_rendering rendering = jinja_render_chat(&template->jinja, scratch, conversation);
    if (rendering.error) return (rendered_chat){.error = rendering.error};
    const tk_bytes text = jinja_bytes(rendering.output.text);
    if (!conversation.finds_answers) return (rendered_chat){.text = text};
    const answer_search search = {&template->jinja, template->formats, conversation, &rendering.output};
    const found_answers found = find_answers(scratch, search);
    if (found.error) return (rendered_chat){.error = found.error};
    return (rendered_chat){.text = text, .answers = found.spans, .answer_count = found.count};
}

/* What the template computes on the way is freed at once, and only the result is copied to the caller's arena. */
rendered_chat render_chat(const chat_template *template, arena *memory, chat conversation) {
    arena scratch = {0};
    rendered_chat result = render_in_scratch(template, &scratch, conversation);
    result.text = arena_copy(memory, result.text.bytes, result.text.count);
    if (result.error) result.error = arena_format(memory, "%s", result.error);
    if (result.answer_count > 0) {
        const int64_t size = result.answer_count * (int64_t)sizeof *result.answers;
        result.answers = memcpy(arena_take(memory, size), result.answers, (size_t)size);
    }
    arena_clear(&scratch);
    return result;
}
