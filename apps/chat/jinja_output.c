/* Output, and the marks that travel with captured output. */
#include "jinja_output.h"

static void append_mark(jinja_run *run, jinja_output *output, jinja_mark mark) {
    output->marks = jinja_grow(run, output->marks, &output->mark_capacity, output->mark_count + 1, sizeof mark);
    output->marks[output->mark_count++] = mark;
}

void jinja_add_mark(jinja_run *run, jinja_output *output, jinja_mark_kind kind, int64_t first, int32_t message) {
    append_mark(run, output, (jinja_mark){kind, message, first, .end = output->text.count});
}

/* The capture whose whole text the string is, or NULL. */
static jinja_capture *capture_of(jinja_value string) {
    jinja_capture *capture = string.buffer ? string.buffer->capture : NULL;
    if (!capture) return NULL;
    const jinja_value whole = capture->output.text;
    return string.bytes == whole.bytes && string.count == whole.count ? capture : NULL;
}

void jinja_emit(jinja_run *run, jinja_output *output, jinja_value string) {
    const int64_t first = output->text.count;
    if (string.count > run->most.output - first)
        jinja_fail(run, "the template puts out more than %lld MiB of text", (long long)(run->most.output >> 20));
    jinja_add_string(run, &output->text, string);
    jinja_capture *capture = capture_of(string);
    if (!capture) {
        const jinja_mark mark = {JINJA_MARK_PROMPT, 0, first, output->text.count, string.starts_with_prompt};
        if (string.is_from_prompt && string.count > 0) append_mark(run, output, mark);
        return;
    }
    jinja_spend(run, capture->output.mark_count);
    for (int64_t i = 0; i < capture->output.mark_count; i++) {
        jinja_mark mark = capture->output.marks[i];
        mark.first += first;
        mark.end += first;
        append_mark(run, output, mark);
    }
    capture->generation_line = 0;
}

jinja_value jinja_captured(jinja_run *run, jinja_output output, jinja_capture **newest) {
    if (output.mark_count == 0) return output.text;
    /* Even an empty text needs a buffer to carry its marks. */
    jinja_reserve(run, &output.text, 0);
    jinja_capture *capture = jinja_take(run, 1, sizeof *capture);
    *capture = (jinja_capture){.output = output, .older = *newest};
    jinja_spend(run, output.mark_count);
    for (int64_t i = 0; i < output.mark_count; i++)
        if (output.marks[i].kind == JINJA_MARK_GENERATION) capture->generation_line = run->line;
    output.text.buffer->capture = capture;
    *newest = capture;
    return output.text;
}

void jinja_check_captures(jinja_run *run, const jinja_capture *newest) {
    for (const jinja_capture *capture = newest; capture; capture = capture->older) {
        if (!capture->generation_line) continue;
        run->line = capture->generation_line;
        jinja_fail(run, "a {%% generation %%} mark is in a macro or a block whose text is not printed unchanged, so "
                        "its place is not known");
    }
}
