/* JSON and safetensors. */
#include "format/safetensors.h"
#include "fuzz.h"

/* Writes what was read, in a form that does not depend on its spelling. */
/* NOLINTNEXTLINE(misc-no-recursion): the reader limits the depth */
static void write_value(tki_json value, tki_text *to) {
    tki_env *env = value.env;
    if (value.kind == TKI_JSON_NULL) tki_text_add(env, to, "null");
    if (value.kind == TKI_JSON_BOOL) tki_text_add(env, to, tki_json_bool(value) ? "true" : "false");
    if (value.kind == TKI_JSON_NUMBER) tki_text_number(env, to, tki_json_double(value));
    if (value.kind == TKI_JSON_STRING) {
        char *string = tki_json_string(value);
        if (string) tki_text_string(env, to, string);
        REQUIRE(env->failed || tki_json_is(value, string));
        tki_free(env, string);
    }
    if (value.kind < TKI_JSON_ARRAY) return;
    const bool is_object = value.kind == TKI_JSON_OBJECT;
    const char *comma = "";
    tki_text_add(env, to, is_object ? "{" : "[");
    for (tki_json item = tki_json_first(value); item.kind; tki_json_next(&item), comma = ",") {
        tki_text_add(env, to, "%s", comma);
        if (is_object) write_value(tki_json_key(item), to), tki_text_add(env, to, ":");
        write_value(item, to);
    }
    tki_text_add(env, to, is_object ? "}" : "]");
}

/* What we write, and our copy of the text, hold the same values as the text. */
void fuzz_json(tk_context *tk, tk_bytes input) {
    tki_env *env = &tk->env;
    tki_text written = {0}, copy = {0};
    tki_text_json(env, &copy, input.bytes, input.count);
    write_value(tki_json_parse(env, "input", input.bytes, input.count), &written);
    const tki_text texts[] = {written, copy};
    for (int i = 0; i < TKI_COUNT(texts) && tk_ok(tk); i++) {
        tki_text again = {0};
        write_value(tki_json_parse(env, "output", texts[i].bytes, texts[i].size), &again);
        REQUIRE(tk_ok(tk) && again.bytes && written.bytes && strcmp(again.bytes, written.bytes) == 0);
        tki_text_close(env, &again);
    }
    tki_text_close(env, &written);
    tki_text_close(env, &copy);
}

/* Each tensor of a file that opens can be read. */
void fuzz_safetensors(tk_context *tk, tk_bytes input) {
    unpack(input);
    tki_safetensors file;
    const bool opened = tki_safetensors_open(&tk->env, &file, "model.safetensors");
    for (int64_t i = 0; opened && i < file.count; i++) {
        const tki_stored *tensor = &file.tensors[i];
        REQUIRE(tki_safetensors_find(&file, tensor->name) == tensor);
        REQUIRE(tensor->offset >= 8 && tensor->bytes <= file.file.size - tensor->offset);
        if (!tki_matches("F32|F16|BF16", tensor->dtype)) continue;
        float *values = tki_alloc(&tk->env, tensor->count, sizeof *values, "a tensor");
        REQUIRE(tki_safetensors_read(&tk->env, &file, tensor, 0, tensor->count, values));
        tki_free(&tk->env, values);
    }
    tki_safetensors_close(&tk->env, &file);
}
