/* From JSON to a template's variables. The values are tagged with the messages that they come from. */
#include "jinja_chat.h"

#include "jinja_render.h"

enum {
    /* Each limit is a base, plus an amount for each byte of the input. A value counts as BYTES_PER_VALUE of those. */
    BASE_STEPS = 4000000,
    BASE_MEMORY = 64 << 20,
    BASE_OUTPUT = 16 << 20,
    STEPS_PER_BYTE = 64,
    MEMORY_PER_BYTE = 64,
    OUTPUT_PER_BYTE = 16,
    BYTES_PER_VALUE = 16,
    /* Some published templates go through all messages for each message, so they get more for each pair of those. */
    STEPS_PER_PAIR = 128,
    MEMORY_PER_PAIR = 32,
    MOST_PAIRED_MESSAGES = 10000
};

typedef struct chat_job {
    const jinja_chat_program *template;
    chat conversation;
    jinja_run *run;
    int64_t input_bytes;
    jinja_output output;
} chat_job;

static jinja_value convert(chat_job *job, const json *source, bool is_from_prompt);

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
static jinja_value convert_container(chat_job *job, const json *source, bool is_from_prompt) {
    jinja_run *run = job->run;
    jinja_value container;
    jinja_descend(run);
    if (source->kind == JSON_OBJECT) {
        container = jinja_new_dict(run, source->count);
        for (int64_t i = 0; i < source->count; i++) {
            const json *member = &source->items[i];
            jinja_dict_set(run, container.dict, jinja_string(member->key), convert(job, member, is_from_prompt));
        }
    } else {
        jinja_value *items = jinja_take(run, source->count, sizeof *items);
        for (int64_t i = 0; i < source->count; i++) items[i] = convert(job, &source->items[i], is_from_prompt);
        container = (jinja_value){.kind = JINJA_LIST, .items = items, .count = source->count};
    }
    jinja_ascend(run);
    return container;
}

/* NOLINTNEXTLINE(misc-no-recursion): jinja_descend limits the depth */
static jinja_value convert(chat_job *job, const json *source, bool is_from_prompt) {
    job->input_bytes += BYTES_PER_VALUE + source->text.count + source->key.count;
    switch (source->kind) {
    case JSON_BOOL: return jinja_bool(source->integer != 0);
    case JSON_INTEGER: return jinja_integer(source->integer);
    case JSON_REAL: return jinja_float(source->real);
    case JSON_ARRAY:
    case JSON_OBJECT: return convert_container(job, source, is_from_prompt);
    case JSON_STRING: break;
    default: return jinja_none();
    }
    jinja_value string = jinja_string(source->text);
    string.is_from_prompt = is_from_prompt;
    string.starts_with_prompt = is_from_prompt;
    return string;
}

static jinja_value convert_tool_responses(chat_job *job, const json *source) {
    jinja_value responses = jinja_empty_list();
    for (int64_t i = 0; i < source->count; i++) {
        jinja_value response = convert(job, &source->items[i], true);
        response.message = JINJA_TOOL_RESPONSE;
        jinja_add_item(job->run, &responses, response);
    }
    return responses;
}

/* `number` counts from 1. */
static jinja_value convert_message(chat_job *job, const json *source, int32_t number) {
    if (source->kind != JSON_OBJECT || !job->conversation.finds_answers) return convert(job, source, false);
    const bool is_prompt = !json_is(json_get(*source, "role"), "assistant");
    const jinja_value message = jinja_new_dict(job->run, source->count);
    job->input_bytes += BYTES_PER_VALUE;
    for (int64_t i = 0; i < source->count; i++) {
        const json *member = &source->items[i];
        const bool is_content = jinja_spells(member->key, "content");
        const bool is_responses = jinja_spells(member->key, "tool_responses") && member->kind == JSON_ARRAY;
        jinja_value value =
            is_responses ? convert_tool_responses(job, member) : convert(job, member, is_content && is_prompt);
        if (is_content || jinja_spells(member->key, "role")) value.message = number;
        jinja_dict_set(job->run, message.dict, jinja_string(member->key), value);
    }
    return message;
}

static jinja_value convert_messages(chat_job *job) {
    const json messages = job->conversation.messages;
    if (messages.kind != JSON_ARRAY) jinja_fail(job->run, "the messages are not an array");
    if (messages.count == 0) jinja_fail(job->run, "the conversation has no messages");
    if (messages.count > INT32_MAX) jinja_fail(job->run, "the conversation has too many messages");
    jinja_value *items = jinja_take(job->run, messages.count, sizeof *items);
    for (int64_t i = 0; i < messages.count; i++) items[i] = convert_message(job, &messages.items[i], (int32_t)(i + 1));
    return (jinja_value){.kind = JINJA_LIST, .items = items, .count = messages.count};
}

/* The last member with that key, or NULL. */
static const json *member_of(const json *object, tk_bytes key) {
    if (object->kind != JSON_OBJECT) return NULL;
    for (int64_t i = object->count - 1; i >= 0; i--)
        if (object->items[i].key.count == key.count && jinja_starts_with(object->items[i].key, key))
            return &object->items[i];
    return NULL;
}

static jinja_value global_named(chat_job *job, tk_bytes name, jinja_value messages) {
    const chat *conversation = &job->conversation;
    if (jinja_spells(name, "messages")) return messages;
    if (jinja_spells(name, "add_generation_prompt")) return jinja_bool(conversation->add_generation_prompt);
    if (jinja_spells(name, "tools") && json_given(conversation->tools))
        return convert(job, &conversation->tools, false);
    const json *given = member_of(&conversation->variables, name);
    if (!given) given = member_of(&job->template->special_tokens, name);
    if (given) return convert(job, given, false);
    if (jinja_spells(name, "tools") || jinja_spells(name, "documents")) return jinja_none();
    const jinja_builtin *function = jinja_find_function(name);
    return function ? (jinja_value){.kind = JINJA_FUNCTION, .builtin = function} : jinja_undefined(name);
}

static jinja_limits limits_for(int64_t bytes, int64_t messages) {
    const int64_t paired = messages < MOST_PAIRED_MESSAGES ? messages : MOST_PAIRED_MESSAGES;
    const int64_t pairs = paired * paired;
    return (jinja_limits){.steps = BASE_STEPS + STEPS_PER_BYTE * bytes + STEPS_PER_PAIR * pairs,
                          .memory = BASE_MEMORY + MEMORY_PER_BYTE * bytes + MEMORY_PER_PAIR * pairs,
                          .output = BASE_OUTPUT + OUTPUT_PER_BYTE * bytes};
}

static void render(jinja_run *run, void *context) {
    chat_job *job = context;
    const jinja_program *program = job->template->program;
    const jinja_value messages = convert_messages(job);
    jinja_value *slots = jinja_take(run, program->slot_count, sizeof *slots);
    for (int64_t i = 0; i < program->globals->count; i++) {
        const tk_bytes name = jinja_bytes(jinja_dict_key(program->globals, i));
        slots[jinja_dict_value(program->globals, i).integer] = global_named(job, name, messages);
    }
    /* The limits are for the template's own work, and can only be known now. */
    run->steps = 0;
    run->bytes_taken = 0;
    run->most = limits_for(job->input_bytes, messages.count);
    job->output = jinja_render(run, program, slots, job->conversation.finds_answers);
}

jinja_rendering jinja_render_chat(const jinja_chat_program *template, arena *memory, chat conversation) {
    jinja_run run = {.memory = memory, .most = {INT64_MAX, INT64_MAX, INT64_MAX}};
    chat_job job = {.template = template, .conversation = conversation, .run = &run};
    if (!jinja_try(&run, render, &job)) return (jinja_rendering){.error = run.error};
    return (jinja_rendering){.output = job.output};
}
