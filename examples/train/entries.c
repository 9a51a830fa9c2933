#define _POSIX_C_SOURCE 200809L
#include "entries.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const entry *take(entries all, const char *key) {
    for (entry *e = all.list; e < all.list + all.count; e++)
        if (strcmp(e->key, key) == 0) return e->taken = true, e;
    return NULL;
}

#ifndef TRAINKIT_YAML

entries read_entries(path_list files) {
    print_error("%s: --config needs libyaml: install it (libyaml-dev on Debian), and run make clean all",
                files.paths[0]);
    exit(1);
}

#else
#include <yaml.h>

/* Aliases can make a small file stand for a huge one, so these limits are on what it expands to. */
enum { MOST_ENTRIES = 4096, MOST_DEPTH = 16, MOST_NODES = 1 << 20, MOST_FILE_BYTES = 1 << 22, LONGEST_KEY = 256 };

typedef struct reader {
    const char *path;
    yaml_document_t document;
    entries *all;
    int64_t nodes, bytes;
} reader;

static const yaml_node_t *node_at(reader *r, int index, int depth) {
    const yaml_node_t *node = yaml_document_get_node(&r->document, index);
    r->bytes += node->type == YAML_SCALAR_NODE ? (int64_t)node->data.scalar.length : 0;
    if (depth > MOST_DEPTH || ++r->nodes > MOST_NODES || r->bytes > MOST_FILE_BYTES)
        usage_error("%s:%zu: is nested too deeply, or its aliases expand too far", r->path, node->start_mark.line + 1);
    return node;
}

static const char *text_of(const reader *r, const yaml_node_t *node) {
    const char *text = (const char *)node->data.scalar.value;
    if (node->type != YAML_SCALAR_NODE || strlen(text) != node->data.scalar.length)
        usage_error("%s:%zu: expected a word or a number here", r->path, node->start_mark.line + 1);
    return text;
}

static bool is_null(const yaml_node_t *node) {
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!node->data.scalar.length ||
            place_of_word("null|Null|NULL|~|None", (const char *)node->data.scalar.value) >= 0);
}

/* NOLINTBEGIN(misc-no-recursion): node_at limits the depth */
static void print_value(reader *r, FILE *to, const yaml_node_t *node, int depth, bool inner) {
    if (node->type != YAML_SEQUENCE_NODE) {
        fputs(node->type == YAML_MAPPING_NODE ? "{...}" : text_of(r, node), to);
        return;
    }
    if (inner) fputc('[', to);
    for (const int *item = node->data.sequence.items.start; item < node->data.sequence.items.top; item++) {
        if (item > node->data.sequence.items.start) fputc(',', to);
        print_value(r, to, node_at(r, *item, depth + 1), depth + 1, true);
    }
    if (inner) fputc(']', to);
}

static void add_mapping(reader *r, const yaml_node_t *mapping, const char *prefix, int depth) {
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start; pair < mapping->data.mapping.pairs.top;
         pair++) {
        const yaml_node_t *name = node_at(r, pair->key, depth), *value = node_at(r, pair->value, depth);
        char key[LONGEST_KEY];
        const size_t length = (size_t)snprintf(key, sizeof key, "%s%s%s", prefix, depth ? "." : "", text_of(r, name));
        for (char *dash = key; !depth && (dash = strchr(dash, '-'));) *dash = '_';
        char *origin = formatted("%s:%zu: %s", r->path, name->start_mark.line + 1, key);
        if (length >= sizeof key || r->all->count == MOST_ENTRIES)
            usage_error("%s: is too long a key, or one too many", origin);
        for (const entry *e = r->all->list; e < r->all->list + r->all->count; e++)
            if (strncmp(e->key, key, length) == 0 && (!e->key[length] || e->key[length] == '.'))
                usage_error("%s is set already, at %s", origin, e->origin);
        if (value->type == YAML_MAPPING_NODE) add_mapping(r, value, key, depth + 1);
        if (value->type == YAML_MAPPING_NODE || is_null(value)) continue;
        char *text = NULL;
        size_t size;
        FILE *stream = needed(open_memstream(&text, &size));
        print_value(r, stream, value, depth, false);
        r->all->list[r->all->count++] =
            (entry){formatted("%s", key), formatted("%s", (char *)needed(fclose(stream) ? NULL : text)), origin, false};
        free(text);
    }
}
/* NOLINTEND(misc-no-recursion) */

_Noreturn static void refuse_syntax(const char *path, const yaml_parser_t *parser) {
    if (parser->error == YAML_READER_ERROR)
        usage_error("%s: is not YAML text: %s at byte %zu", path, parser->problem, parser->problem_offset);
    usage_error("%s:%zu:%zu: %s", path, parser->problem_mark.line + 1, parser->problem_mark.column + 1,
                parser->problem ? parser->problem : "out of memory");
}

/* libyaml takes quadratic time on deep nesting, so a first pass over its events stops at the limit. */
static void check_depth(const char *path, const unsigned char *text, size_t size) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) needed(NULL);
    yaml_parser_set_input_string(&parser, text, size);
    for (int depth = 0, documents = 0, type = 0; type != YAML_STREAM_END_EVENT;) {
        yaml_event_t event;
        if (!yaml_parser_parse(&parser, &event)) refuse_syntax(path, &parser);
        type = (int)event.type;
        depth += (type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT) -
                 (type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT);
        if (depth > MOST_DEPTH) usage_error("%s:%zu: is nested too deeply", path, event.start_mark.line + 1);
        if (type == YAML_DOCUMENT_START_EVENT && documents++)
            usage_error("%s:%zu: a second document begins; give it as a file of its own", path,
                        event.start_mark.line + 1);
        yaml_event_delete(&event);
    }
    yaml_parser_delete(&parser);
}

static void add_file(entries *all, const char *path) {
    static unsigned char text[MOST_FILE_BYTES + 1];
    FILE *file = fopen(path, "rb");
    const size_t size = file ? fread(text, 1, sizeof text, file) : 0;
    if (!file || ferror(file) || fclose(file)) usage_error("%s: cannot read it: %s", path, strerror(errno));
    if (size > MOST_FILE_BYTES) usage_error("%s: is too large for a configuration", path);
    check_depth(path, text, size);
    reader r = {.path = path, .all = all};
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) needed(NULL);
    yaml_parser_set_input_string(&parser, text, size);
    if (!yaml_parser_load(&parser, &r.document)) refuse_syntax(path, &parser);
    const yaml_node_t *root = yaml_document_get_root_node(&r.document);
    if (!root || root->type != YAML_MAPPING_NODE) usage_error("%s: is not a mapping of keys to values", path);
    add_mapping(&r, root, "", 0);
    yaml_document_delete(&r.document);
    yaml_parser_delete(&parser);
}

entries read_entries(path_list files) {
    static entry list[MOST_ENTRIES];
    entries all = {list, 0};
    for (int64_t i = 0; i < files.count; i++) add_file(&all, files.paths[i]);
    return all;
}

#endif
