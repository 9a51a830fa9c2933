/* The tokenizer has no normalizer and adds no space, so that decoding gives back the very text. */
#include "tokenizer_json.h"

#include "alphabet.h"
#include "apps/cli/json.h"

#include <stdio.h>
#include <string.h>

/* What a word is. Merges never cross from one word into the next. The rules are those of GPT-4 and Llama 3, except that
 * combining marks count as letters: they are the vowels of scripts such as Devanagari and Thai. */
static const char split_pattern[] =
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)"           /* the end of an English contraction */
    "|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+" /* letters, with the space or the sign before them */
    "|\\p{N}{1,3}"                           /* up to three digits */
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*"  /* signs, with the space before them and the line breaks after them */
    "|\\s*[\\r\\n]+"                         /* white space up to its last line break */
    "|\\s+(?!\\S)|\\s+";                     /* other white space, whose last character is left to the next word */

static const char byte_level_step[] =
    "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, \"use_regex\": false}";

static tk_bytes bytes_of(const char *string) { return (tk_bytes){string, (int64_t)strlen(string)}; }

static void add_number(text_builder *text, int64_t number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%lld", (long long)number);
    add_text(text, digits);
}

static void add_special_tokens(text_builder *text, token_list special) {
    add_text(text, "  \"added_tokens\": [");
    for (int64_t id = 0; id < special.count; id++) {
        if (id > 0) add_text(text, ",");
        add_text(text, "\n    {\"id\": ");
        add_number(text, id);
        add_text(text, ", \"content\": ");
        add_json_string(text, bytes_of(special.names[id]));
        add_text(text, ", \"single_word\": false, \"lstrip\": false, \"rstrip\": false, \"normalized\": false, "
                       "\"special\": true}");
    }
    add_text(text, "\n  ],\n");
}

tk_bytes tokenizer_head(arena *memory, token_list special) {
    text_builder text = {.memory = memory};
    add_text(&text, "{\n  \"version\": \"1.0\",\n  \"truncation\": null,\n  \"padding\": null,\n");
    add_special_tokens(&text, special);
    add_text(&text, "  \"normalizer\": null,\n");
    add_text(&text, "  \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [\n");
    add_text(&text, "    {\"type\": \"Split\", \"pattern\": {\"Regex\": ");
    add_json_string(&text, bytes_of(split_pattern));
    add_text(&text, "}, \"behavior\": \"Isolated\", \"invert\": false},\n    ");
    add_text(&text, byte_level_step);
    add_text(&text, "\n  ]},\n  \"post_processor\": null,\n  \"decoder\": ");
    add_text(&text, byte_level_step);
    add_text(&text, ",\n");
    return built_text(&text);
}

/* The name of each byte and each merge. A merge's name is those of its two tokens. */
static const tk_bytes *name_tokens(arena *memory, learned_merges learned) {
    tk_bytes *names = arena_take(memory, (BYTE_TOKENS + learned.count) * (int64_t)sizeof *names);
    const alphabet bytes = byte_alphabet();
    for (int i = 0; i < BYTE_TOKENS; i++) {
        text_builder name = {.memory = memory};
        add_character(&name, bytes.character_of_token[i]);
        names[i] = built_text(&name);
    }
    for (int64_t i = 0; i < learned.count; i++) {
        const merge joined = learned.merges[i];
        names[BYTE_TOKENS + i] =
            bytes_of(arena_format(memory, "%s%s", names[joined.left].bytes, names[joined.right].bytes));
    }
    return names;
}

static void add_vocab_entry(text_builder *text, tk_bytes name, int64_t id) {
    if (id > 0) add_text(text, ",");
    add_text(text, "\n      ");
    add_json_string(text, name);
    add_text(text, ": ");
    add_number(text, id);
}

/* A merge is written as "left right", which every version of `tokenizers` reads. No name of a byte is a space. */
tk_bytes tokenizer_model(arena *memory, token_list special, learned_merges learned) {
    const tk_bytes *names = name_tokens(memory, learned);
    text_builder text = {.memory = memory};
    add_text(&text, "  \"model\": {\n    \"type\": \"BPE\",\n    \"vocab\": {");
    for (int64_t i = 0; i < special.count; i++) add_vocab_entry(&text, bytes_of(special.names[i]), i);
    for (int64_t i = 0; i < BYTE_TOKENS + learned.count; i++) add_vocab_entry(&text, names[i], special.count + i);
    add_text(&text, "\n    },\n    \"merges\": [");
    for (int64_t i = 0; i < learned.count; i++) {
        const merge joined = learned.merges[i];
        if (i > 0) add_text(&text, ",");
        add_text(&text, "\n      ");
        add_json_string(&text,
                        bytes_of(arena_format(memory, "%s %s", names[joined.left].bytes, names[joined.right].bytes)));
    }
    add_text(&text, "\n    ]\n  }\n}\n");
    return built_text(&text);
}
