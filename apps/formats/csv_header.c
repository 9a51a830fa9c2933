/* See csv_header.h. */
#include "csv_header.h"

#include <stdbool.h>
#include <string.h>

enum { MOST_LINES_BEFORE = 10 };

typedef struct csv_line {
    int64_t cells;
    bool has_later_cell; /* A cell after the first has a text. A title has none, though a spreadsheet pads it. */
    const char *next;    /* the line after it */
} csv_line;

static csv_line read_line(const char *at, char separator) {
    csv_line line = {.cells = 1};
    bool is_quoted = false;
    for (; *at && (is_quoted || !strchr("\r\n", *at)); at++) {
        if (*at == '"') {
            is_quoted = !is_quoted;
        } else if (*at == separator && !is_quoted) {
            line.cells++;
        } else if (line.cells > 1 && *at != ' ') {
            line.has_later_cell = true;
        }
    }
    if (*at == '\r') at++;
    if (*at == '\n') at++;
    line.next = at;
    return line;
}

/* In a table of one column, a cell may well hold a comma or a semicolon, and must not pass for a later header. */
static bool starts_with_one_name(const char *text) {
    const size_t length = strcspn(text, "\r\n");
    return length > 0 && strcspn(text, " ,;\t\r\n") == length;
}

/* The header is the first line with several names, and its separator is the one that gives it the most. */
csv_header find_csv_header(const char *text) {
    const csv_header one_column = {.separator = ',', .columns = 1};
    if (starts_with_one_name(text)) return one_column;
    const char *at = text;
    for (int64_t skipped = 0; skipped <= MOST_LINES_BEFORE && *at; skipped++) {
        csv_header header = {.lines_before = skipped};
        for (const char *separator = "\t,;"; *separator; separator++) {
            const csv_line line = read_line(at, *separator);
            if (!line.has_later_cell || line.cells <= header.columns) continue;
            header.separator = *separator;
            header.columns = line.cells;
        }
        if (header.columns) return header;
        at = read_line(at, ',').next;
    }
    return one_column;
}
