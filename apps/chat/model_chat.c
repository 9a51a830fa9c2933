/* The files are those of transformers, in its order: chat_template.jinja, and then the "chat_template" of
 * tokenizer_config.json or chat_template.json. */
#define _POSIX_C_SOURCE 200809L
#include "model_chat.h"

#include "apps/cli/flags.h"
#include "apps/cli/hub.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static const char chatml[] = "{% for message in messages %}"
                             "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
                             "{% endfor %}"
                             "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

/* It needs no special token but the one that every base model has learned to end a text with. */
static const char plain[] = "{% for message in messages %}"
                            "{{ message.role | capitalize + ':\\n' + message.content }}"
                            "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n' }}"
                            "{% endfor %}"
                            "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}";

uint64_t hash_bytes(uint64_t hash, tk_bytes bytes) {
    hash ^= 0xCBF29CE484222325;
    for (int64_t i = 0; i < bytes.count; i++) hash = (hash ^ (unsigned char)bytes.bytes[i]) * 0x100000001B3;
    return hash;
}

static bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static json read_object(arena *memory, model_chat *found, const char *path) {
    const parsed_json file = read_json_file(memory, path);
    if (!found->error) found->error = file.error;
    return file.value;
}

/* Python reads a text file without its carriage returns, and editors may add a byte order mark. */
static const char *read_source(arena *memory, const char *path) {
    const tk_bytes file = read_whole_file(memory, path);
    if (!file.bytes) return NULL;
    text_builder text = {.memory = memory};
    for (int64_t i = strncmp(file.bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; i < file.count; i++)
        if (strncmp(file.bytes + i, "\r\n", 2) != 0) add_bytes(&text, file.bytes + i, 1);
    return built_text(&text).bytes;
}

/* A configuration has one template, or a list of them with names. */
static const char *source_in_config(json config) {
    json template = json_get(config, "chat_template");
    const json list = template;
    for (int64_t i = 0; list.kind == JSON_ARRAY && i < list.count; i++)
        if (json_is(json_get(list.items[i], "name"), "default")) template = json_get(list.items[i], "template");
    return template.kind == JSON_STRING ? template.text.bytes : NULL;
}

static void look_in_folder(arena *memory, model_chat *found, const char *folder) {
    static const char *const configs[] = {"tokenizer_config.json", "chat_template.json"};
    if (!folder || found->source) return;
    found->origin = arena_format(memory, "%s/chat_template.jinja", folder);
    found->source = read_source(memory, found->origin);
    if (!found->source && errno != ENOENT && errno != ENOTDIR)
        found->error = arena_format(memory, "%s: %s", found->origin, strerror(errno));
    for (size_t i = 0; i < sizeof configs / sizeof *configs && !found->source; i++) {
        found->origin = arena_format(memory, "%s/%s", folder, configs[i]);
        found->source = source_in_config(read_object(memory, found, found->origin));
    }
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && strcmp(text + strlen(text) - strlen(ending), ending) == 0;
}

static void take_given(arena *memory, model_chat *found, const char *given, bool adds_begin) {
    found->origin = given;
    const int built_in = place_of_word("chatml|plain", given);
    if (built_in >= 0) {
        found->source = arena_format(memory, "%s%s", adds_begin ? "{{ bos_token }}" : "", built_in ? plain : chatml);
        return;
    }
    const bool is_file_name = ends_with(given, ".jinja") || ends_with(given, ".json");
    const char *path = is_file_name ? given : model_folder(given, HUB_SMALL_FILES);
    if (is_folder(path)) {
        look_in_folder(memory, found, path);
    } else {
        found->source = read_source(memory, path);
        if (!found->source) usage_error("--chat_template: cannot read %s: %s", path, strerror(errno));
        if (ends_with(path, ".json")) found->source = source_in_config(read_object(memory, found, path));
    }
    if (found->error) usage_error("--chat_template: %s", found->error);
    if (!found->source) usage_error("--chat_template: %s has no chat template", given);
}

/* As for the tokenizer itself, the files beside its main file count only if that has its usual name. */
static const char *folder_of_tokenizer(arena *memory, const char *path) {
    if (!path || is_folder(path)) return path;
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    if (place_of_word("tokenizer.json|vocab.json", name) < 0) return NULL;
    return arena_format(memory, "%.*s.", (int)(name - path), path);
}

/* A token is its text, or an object that has the text as its "content". */
static void add_named_tokens(arena *memory, model_chat *found, json config) {
    for (int64_t i = 0; config.kind == JSON_OBJECT && i < config.count; i++) {
        const json member = config.items[i];
        const json text = member.kind == JSON_OBJECT ? json_get(member, "content") : member;
        if (ends_with(member.key.bytes, "_token") && text.kind == JSON_STRING)
            found->variables = json_with(memory, found->variables, member.key.bytes, text);
    }
}

static void add_token(arena *memory, model_chat *found, const char *name, tk_tokenizer *tokenizer, int32_t id) {
    if (id < 0) return;
    const tk_bytes text = tk_decode(tokenizer, &id, 1);
    const json token = {.kind = JSON_STRING, .text = arena_copy(memory, text.bytes, text.count)};
    found->variables = json_with(memory, found->variables, name, token);
}

static void add_special_tokens(arena *memory, model_chat *found, const char *folder, tk_tokenizer *tokenizer) {
    const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    const bool is_bytewise = info.vocab == 256 && info.end_token < 0; /* Its texts end in a byte of 0. */
    add_token(memory, found, "bos_token", tokenizer, info.begin_token);
    add_token(memory, found, "eos_token", tokenizer, is_bytewise ? 0 : info.end_token);
    if (!folder) return;
    const json config = read_object(memory, found, arena_format(memory, "%s/tokenizer_config.json", folder));
    add_named_tokens(memory, found,
                     read_object(memory, found, arena_format(memory, "%s/special_tokens_map.json", folder)));
    add_named_tokens(memory, found, json_get(config, "extra_special_tokens"));
    add_named_tokens(memory, found, config);
}

static void add_requested_variables(arena *memory, model_chat *found, const char *text) {
    const parsed_json given = parse_json(memory, json_string(text).text);
    if (given.value.kind != JSON_OBJECT)
        usage_error("--chat_template_kwargs takes a JSON object, such as '{\"enable_thinking\": false}', not %s", text);
    for (int64_t i = 0; i < given.value.count; i++)
        found->variables = json_with(memory, found->variables, given.value.items[i].key.bytes, given.value.items[i]);
    found->hash = hash_bytes(found->hash, json_string(text).text);
}

model_chat find_model_chat(arena *memory, chat_request request, tk_tokenizer *tokenizer) {
    model_chat found = {.variables.kind = JSON_OBJECT};
    const char *folder = folder_of_tokenizer(memory, request.tokenizer);
    if (request.given) {
        take_given(memory, &found, request.given, tk_tokenizer_info_of(tokenizer).adds_begin);
    } else {
        look_in_folder(memory, &found, folder);
        found.is_tokenizers = found.source != NULL;
        look_in_folder(memory, &found, request.base);
    }
    add_special_tokens(memory, &found, folder, tokenizer);
    if (request.end_token)
        found.variables = json_with(memory, found.variables, "eos_token", json_string(request.end_token));
    if (found.source) found.hash = hash_bytes(0, json_string(found.source).text);
    if (request.variables) add_requested_variables(memory, &found, request.variables);
    return found;
}
