/* A file is a series of messages: a schema, then batches of rows. Each is a flatbuffer followed by a body of buffers.
 */
#define _POSIX_C_SOURCE 200809L
#include "arrow.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LONGEST_PATH = 4096, LONGEST_NAME = 255, MOST_DEPTH = 64, MOST_FIELDS = 1 << 16, VERSIONED_BYTES = 4096 };
enum { SCHEMA = 1, RECORD_BATCH = 3 };
enum { INT = 2, UTF8 = 5, BOOL = 6, LIST = 12, FIXED_LIST = 16, LARGE_UTF8 = 20, LARGE_LIST = 21 };
enum { IDS, LABELS, MASK, TEXT, PROMPT, COMPLETION, COLUMNS };

typedef struct span {
    const unsigned char *bytes;
    int64_t size;
} span;

typedef struct column {
    int type, item_bits; /* the type is 0 if there is no such column, and the bits unless it is a list of integers */
    bool is_signed;
    int64_t fixed_size;
    int64_t fields, buffer; /* that come before it: how many fields, and buffers in a batch */
} column;

typedef struct file {
    char *path;
    span all;
    column columns[COLUMNS];
} file;

typedef struct batch {
    int64_t first_row, file;
    span header, body;
    int64_t table; /* in the header */
} batch;

struct arrow {
    const char *names[COLUMNS];
    int kind; /* IDS, TEXT or PROMPT */
    file *files;
    batch *batches;
    int64_t file_count, batch_count, rows;
    uint64_t version;
    int32_t *numbers; /* a row's ids, labels and mask */
    int64_t room;
    const char *path; /* what is being read, for errors */
    char folder[LONGEST_PATH], error[LONGEST_PATH + 256];
};

static __attribute__((format(printf, 2, 3))) void refuse(arrow *a, const char *format, ...) {
    if (*a->error) return;
    char cause[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    snprintf(a->error, sizeof a->error, "%.*s: %s", LONGEST_PATH, a->path, cause);
}

/* Every read goes through this. What is out of bounds is empty, and reads as 0. */
static span part(arrow *a, span whole, int64_t offset, int64_t size) {
    if (whole.bytes && offset >= 0 && size >= 0 && offset <= whole.size - size)
        return (span){whole.bytes + offset, size};
    refuse(a, "is cut short or damaged: there are no %lld bytes at offset %lld of a part of %lld", (long long)size,
           (long long)offset, (long long)whole.size);
    return (span){0};
}

static int64_t number_at(arrow *a, span whole, int64_t offset, int size, bool is_signed) {
    const span at = part(a, whole, offset, size);
    uint64_t bits = 0;
    for (int i = 0; i < at.size; i++) bits |= (uint64_t)at.bytes[i] << 8 * i;
    const int spare = is_signed ? 64 - 8 * size : 0;
    return (int64_t)(bits << spare) >> spare;
}

/* Where a table of a flatbuffer has that field, or 0 if it has none. */
static int64_t slot_of(arrow *a, span flat, int64_t table, int64_t slot) {
    const int64_t slots = table - number_at(a, flat, table, 4, true);
    if (4 + 2 * slot >= number_at(a, flat, slots, 2, false)) return 0;
    const int64_t offset = number_at(a, flat, slots + 4 + 2 * slot, 2, false);
    return offset ? table + offset : 0;
}

static int64_t scalar(arrow *a, span flat, int64_t table, int slot, int size) {
    const int64_t at = slot_of(a, flat, table, slot);
    return at ? number_at(a, flat, at, size, size > 1) : 0;
}

static int64_t follow(arrow *a, span flat, int64_t at) { return at ? at + number_at(a, flat, at, 4, false) : 0; }
static int64_t child(arrow *a, span flat, int64_t table, int slot) {
    return follow(a, flat, slot_of(a, flat, table, slot));
}
static int64_t length_of(arrow *a, span flat, int64_t vector) {
    return vector ? number_at(a, flat, vector, 4, false) : 0;
}

/* Counts a field and its buffers, its children's too. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is limited */
static void pass_field(arrow *a, span flat, int64_t field, column *next, int depth) {
    /* The buffers of each type, as Arrow's Schema.fbs numbers them. */
    static const int buffers[] = {-1, 0, 2, 2, 3, 3, 2, 2, 2, 2, 2, 2, 2, 1, -1, 2, 1, 2, 2, 3, 3, 2};
    const int64_t type = scalar(a, flat, field, 2, 1), children = child(a, flat, field, 5);
    const int count = type <= LARGE_LIST ? buffers[type] : -1;
    if (count < 0) refuse(a, "has a column of Arrow's type %d, which is not implemented; remove or cast it", (int)type);
    if (slot_of(a, flat, field, 4))
        refuse(a, "has a dictionary-encoded column, which is not implemented; remove or cast it");
    if (depth > MOST_DEPTH || ++next->fields > MOST_FIELDS)
        refuse(a, "has too many columns: the limits are %d, in %d levels", MOST_FIELDS, MOST_DEPTH);
    next->buffer += count;
    for (int64_t i = 0; i < length_of(a, flat, children) && !*a->error; i++)
        pass_field(a, flat, follow(a, flat, children + 4 + 4 * i), next, depth + 1);
}

static void describe_column(arrow *a, span flat, int64_t field, column *c) {
    c->type = (int)scalar(a, flat, field, 2, 1);
    if (c->type != LIST && c->type != LARGE_LIST && c->type != FIXED_LIST) return;
    if (c->type == FIXED_LIST) c->fixed_size = scalar(a, flat, child(a, flat, field, 3), 0, 4);
    const int64_t item = follow(a, flat, child(a, flat, field, 5) + 4), type = scalar(a, flat, item, 2, 1);
    const int64_t bits = type == INT ? scalar(a, flat, child(a, flat, item, 3), 0, 4) : 0;
    c->item_bits = bits == 8 || bits == 16 || bits == 32 || bits == 64 ? (int)bits : type == BOOL;
    c->is_signed = type == INT && scalar(a, flat, child(a, flat, item, 3), 1, 1);
}

static bool is_used(const arrow *a, int name) {
    return a->kind == IDS ? name <= MASK : a->kind == TEXT ? name == TEXT : name >= PROMPT;
}

static void read_schema(arrow *a, file *f, span flat, int64_t schema) {
    const int64_t fields = child(a, flat, schema, 1);
    if (scalar(a, flat, schema, 0, 2)) refuse(a, "is big-endian");
    char listed[100] = "";
    column next = {0}, *columns = f->columns;
    for (int64_t i = 0; i < length_of(a, flat, fields) && !*a->error; i++) {
        const int64_t field = follow(a, flat, fields + 4 + 4 * i), at = child(a, flat, field, 0);
        const span name = part(a, flat, at + 4, length_of(a, flat, at));
        if (!name.bytes) return;
        snprintf(listed + strlen(listed), sizeof listed - strlen(listed), " %.*s",
                 (int)(name.size < (int64_t)sizeof listed ? name.size : (int64_t)sizeof listed), name.bytes);
        for (int k = 0; k < COLUMNS; k++) {
            if (strlen(a->names[k]) != (size_t)name.size || memcmp(a->names[k], name.bytes, (size_t)name.size) != 0)
                continue;
            columns[k] = next;
            describe_column(a, flat, field, &columns[k]);
        }
        pass_field(a, flat, field, &next, 0);
    }
    if (a->kind < 0)
        a->kind = columns[IDS].type ? IDS : columns[PROMPT].type && columns[COMPLETION].type ? PROMPT : TEXT;
    for (int k = 0; k < COLUMNS; k++) {
        const column c = columns[k];
        if (!is_used(a, k) || (!c.type && (k == LABELS || k == MASK))) continue;
        if (!c.type) refuse(a, "has no column \"%s\"; name its text column among:%s", a->names[k], listed);
        if (k <= MASK ? !c.item_bits : c.type != UTF8 && c.type != LARGE_UTF8)
            refuse(a, "column \"%s\" does not hold %s", a->names[k], k <= MASK ? "lists of integers" : "strings");
    }
}

/* Makes room for one more item after `count`, and zeroes it. */
static void *extend(arrow *a, void *items, int64_t count, size_t size) {
    char *moved = count & (count - 1) ? items : realloc(items, (size_t)(2 * count + 1) * size);
    if (moved) memset(moved + (size_t)count * size, 0, size);
    if (!moved) refuse(a, "out of memory");
    return moved ? moved : items;
}

static void add_batch(arrow *a, batch b) {
    const int64_t rows = scalar(a, b.header, b.table, 0, 8);
    if (slot_of(a, b.header, b.table, 3))
        refuse(a, "is compressed, which is not implemented; save it with save_to_disk");
    if (rows < 0 || rows > b.body.size)
        refuse(a, "is damaged: a batch of %lld bytes has %lld rows", (long long)b.body.size, (long long)rows);
    a->batches = extend(a, a->batches, a->batch_count, sizeof b);
    if (*a->error) return;
    a->batches[a->batch_count++] = b;
    a->rows += rows;
}

static bool begins_with(span all, const char *start) {
    return all.size >= (int64_t)strlen(start) && memcmp(all.bytes, start, strlen(start)) == 0;
}

static void read_messages(arrow *a, file *f) {
    const int64_t start = f->all.size >= 8 && begins_with(f->all, "ARROW1") ? 8 : 0;
    for (int64_t at = start; !*a->error;) {
        if (at == f->all.size) refuse(a, "is cut short: it ends at offset %lld with no end mark", (long long)at);
        if (f->all.size - at < 8 || number_at(a, f->all, at, 4, true) != -1)
            refuse(a, "is cut short or is not Arrow: no message begins at offset %lld", (long long)at);
        const span header = part(a, f->all, at + 8, number_at(a, f->all, at + 4, 4, true));
        if (!header.size) return;
        const int64_t message = number_at(a, header, 0, 4, false), kind = scalar(a, header, message, 1, 1);
        const span body = part(a, f->all, at + 8 + header.size, scalar(a, header, message, 3, 8));
        const int64_t table = child(a, header, message, 2);
        if (kind != (at == start ? SCHEMA : RECORD_BATCH))
            refuse(a, "has a message of kind %d at offset %lld", (int)kind, (long long)at);
        if (at == start) read_schema(a, f, header, table);
        if (at > start) add_batch(a, (batch){a->rows, f - a->files, header, body, table});
        at += 8 + header.size + body.size;
    }
}

static void note_version(arrow *a, int64_t number) { a->version = (a->version ^ (uint64_t)number) * 0x100000001B3ULL; }

static span map_file(arrow *a, const char *path) {
    struct stat status;
    void *bytes = MAP_FAILED;
    const int descriptor = open(path, O_RDONLY | O_NONBLOCK);
    a->path = path;
    if (descriptor >= 0 && fstat(descriptor, &status) == 0) {
        if (!S_ISREG(status.st_mode) || !status.st_size) refuse(a, "is empty, or not a file");
        if (!*a->error) bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    }
    if (bytes == MAP_FAILED) refuse(a, "cannot open: %s", strerror(errno));
    if (descriptor >= 0) close(descriptor);
    if (bytes == MAP_FAILED) return (span){0};
    const span all = {bytes, status.st_size};
    if (begins_with(all, "version https://git-lfs"))
        refuse(a, "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
    if (begins_with(all, "\xFF\xFE") || begins_with(all, "\xFE\xFF")) refuse(a, "is UTF-16 text; save it as UTF-8");
    note_version(a, all.size);
    note_version(a, status.st_mtime);
#ifdef __APPLE__
    note_version(a, status.st_mtimensec);
#else
    note_version(a, status.st_mtim.tv_nsec);
#endif
    for (int64_t i = 0; i < all.size && i < VERSIONED_BYTES; i++)
        note_version(a, all.bytes[i] + 256 * all.bytes[all.size - 1 - i]);
    return all;
}

static void add_file(arrow *a, const char *path) {
    a->files = extend(a, a->files, a->file_count, sizeof *a->files);
    if (*a->error) return;
    file *f = &a->files[a->file_count++];
    f->path = strdup(path);
    if (!f->path) refuse(a, "out of memory");
    if (f->path) f->all = map_file(a, f->path);
    if (f->all.bytes) read_messages(a, f);
}

/* state.json lists the files in order, as "filename": "NAME". */
static void add_listed_files(arrow *a) {
    char path[LONGEST_PATH + 512];
    snprintf(path, sizeof path, "%s/state.json", a->folder);
    const span state = map_file(a, path);
    char *text = state.bytes ? strndup((const char *)state.bytes, (size_t)state.size) : NULL;
    const char *last = NULL;
    for (const char *at = text; at && !*a->error && (at = strstr(at, "\"filename\""));) {
        char listed[sizeof path];
        at += strlen("\"filename\"");
        a->path = path;
        at += strspn(at, " \t\r\n:");
        const size_t length = *at == '"' ? strcspn(++at, "\"/\\") : 0;
        if (!length || length > LONGEST_NAME || at[length] != '"' || strspn(at, ".") == length) {
            refuse(a, "a \"filename\" is not the plain name of a file");
            break;
        }
        last = at;
        snprintf(listed, sizeof listed, "%s/%.*s", a->folder, (int)length, at);
        add_file(a, listed);
    }
    a->path = path;
    if (!a->file_count) refuse(a, "lists no files");
    if (last && !strchr(last, ']')) refuse(a, "is cut short in its list of files");
    free(text);
    if (state.bytes) munmap((void *)state.bytes, (size_t)state.size);
    a->path = a->folder;
}

static span buffer_of(arrow *a, const batch *b, int64_t number) {
    const int64_t buffers = child(a, b->header, b->table, 2), at = buffers + 4 + 16 * number;
    if (number >= length_of(a, b->header, buffers)) refuse(a, "is damaged: a batch has too few buffers");
    return part(a, b->body, number_at(a, b->header, at, 8, true), number_at(a, b->header, at + 8, 8, true));
}

static bool bit_at(arrow *a, span bits, int64_t place) {
    return number_at(a, bits, place / 8, 1, false) >> place % 8 & 1;
}
static bool is_null(arrow *a, span validity, int64_t place) { return validity.size && !bit_at(a, validity, place); }

/* The items or bytes that a row has in a column. */
static tk_range range_of(arrow *a, const batch *b, const column *c, int64_t row) {
    const int size = c->type >= LARGE_UTF8 ? 8 : 4;
    const span offsets = c->type == FIXED_LIST ? (span){0} : buffer_of(a, b, c->buffer + 1);
    const int64_t first = offsets.bytes ? number_at(a, offsets, row * size, size, true) : row * c->fixed_size;
    const int64_t end = offsets.bytes ? number_at(a, offsets, (row + 1) * size, size, true) : first + c->fixed_size;
    if (first < 0 || end < first || end / 8 > b->body.size) refuse(a, "is damaged: a row's offsets are out of order");
    return *a->error ? (tk_range){0} : (tk_range){first, end - first};
}

static tk_bytes read_text(arrow *a, const batch *b, int name, int64_t row) {
    const column *c = &a->files[b->file].columns[name];
    if (is_null(a, buffer_of(a, b, c->buffer), row)) refuse(a, "\"%s\" is null", a->names[name]);
    const tk_range range = range_of(a, b, c, row);
    const span text = part(a, buffer_of(a, b, c->buffer + 2), range.first, range.count);
    return (tk_bytes){(const char *)text.bytes, text.size};
}

/* Reads the ids, whose count is `*count`, or a list of the same size. NULL if the row has no such list. */
static const int32_t *read_list(arrow *a, const batch *b, int name, int64_t row, int64_t *count) {
    const column *c = &a->files[b->file].columns[name];
    if (!c->type || is_null(a, buffer_of(a, b, c->buffer), row)) return NULL;
    const tk_range range = range_of(a, b, c, row);
    if (name == IDS) *count = range.count;
    if (range.count != *count)
        refuse(a, "\"%s\" has %lld entries, and \"input_ids\" has %lld", a->names[name], (long long)range.count,
               (long long)*count);
    if (*count >= a->room) {
        free(a->numbers);
        a->numbers = calloc(2 * (size_t)*count + 1, 3 * sizeof *a->numbers);
        a->room = a->numbers ? 2 * *count + 1 : 0;
    }
    if (!a->numbers) refuse(a, "out of memory");
    if (!a->numbers) return NULL;
    const int64_t items = c->buffer + (c->type == FIXED_LIST ? 1 : 2);
    const span validity = buffer_of(a, b, items), values = buffer_of(a, b, items + 1);
    const int size = c->item_bits / 8;
    int32_t *to = a->numbers + name * a->room;
    for (int64_t i = 0; i < range.count && !*a->error; i++) {
        const int64_t at = range.first + i;
        const int64_t value = size ? number_at(a, values, at * size, size, c->is_signed) : bit_at(a, values, at);
        if (is_null(a, validity, at)) refuse(a, "entry %lld of \"%s\" is null", (long long)i, a->names[name]);
        if (value > INT32_MAX || value < (c->is_signed ? INT32_MIN : 0))
            refuse(a, "entry %lld of \"%s\" is %lld, which is no id", (long long)i, a->names[name], (long long)value);
        to[i] = (int32_t)value;
    }
    return to;
}

/* Entries whose mask is 0 are dropped from both ends. */
static tk_data_record read_ids(arrow *a, const batch *b, int64_t row) {
    int64_t first = 0, end = 0;
    const int32_t *ids = read_list(a, b, IDS, row, &end);
    if (!ids) refuse(a, "\"input_ids\" is null");
    if (!ids || *a->error) return (tk_data_record){0};
    const int32_t *labels = read_list(a, b, LABELS, row, &end), *mask = read_list(a, b, MASK, row, &end);
    while (mask && first < end && !mask[first]) first++;
    while (mask && first < end && !mask[end - 1]) end--;
    for (int64_t i = first; mask && i < end; i++)
        if (mask[i] != 1)
            refuse(a, "\"attention_mask\" has a %d; it takes 1s, with 0s only at the ends of a row", mask[i]);
    return (tk_data_record){.ids = ids + first, .labels = labels ? labels + first : NULL, .count = end - first};
}

static tk_data_record read_record(void *user, int64_t number) {
    arrow *a = user;
    int64_t low = 0;
    for (int64_t high = a->batch_count; high - low > 1;) {
        const int64_t middle = low + (high - low) / 2;
        *(a->batches[middle].first_row <= number ? &low : &high) = middle;
    }
    const batch *b = &a->batches[low];
    const int64_t row = number - b->first_row;
    a->path = a->files[b->file].path, *a->error = '\0';
    tk_data_record record = a->kind == IDS ? read_ids(a, b, row) : (tk_data_record){0};
    if (a->kind == PROMPT) record.prompt = read_text(a, b, PROMPT, row);
    if (a->kind != IDS) record.text = read_text(a, b, a->kind == PROMPT ? COMPLETION : TEXT, row);
    return *a->error ? (tk_data_record){.error = a->error} : record;
}

static bool holds(const char *folder, const char *name) {
    char path[LONGEST_PATH + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return access(path, F_OK) == 0;
}

static bool is_arrow_file(const char *path) {
    return strlen(path) > 6 && strcmp(path + strlen(path) - 6, ".arrow") == 0 && !holds(path, ".");
}

bool is_arrow(const char *path) {
    return is_arrow_file(path) || holds(path, "dataset_dict.json") ||
           (holds(path, "state.json") && holds(path, "dataset_info.json"));
}

arrow *open_arrow(tk_context *tk, tk_dataset *dataset, bool held_out) {
    arrow *a = calloc(1, sizeof *a);
    if (!a) tk_fail(tk, "out of memory: could not open the Arrow files");
    if (!a) return NULL;
    const char *const path = dataset->path, *const text = dataset->text_column ? dataset->text_column : "text";
    const char *const names[] = {"input_ids", "labels", "attention_mask", text, "prompt", "completion"};
    memcpy(a->names, names, sizeof names);
    a->kind = dataset->text_column ? TEXT : -1;
    a->path = path, a->version = 1;
    for (const char *c = dataset->text_column; c && *c; c++) note_version(a, *c);
    const char *split = !held_out ? "train" : holds(path, "validation") ? "validation" : "test";
    const bool has_splits = holds(path, "dataset_dict.json");
    if (has_splits && !holds(path, split))
        refuse(a, "has no split named %s; give the folder of one", held_out ? "validation or test" : split);
    snprintf(a->folder, sizeof a->folder, "%s%s%s", path, has_splits ? "/" : "", has_splits ? split : "");
    if (holds(path, ".")) {
        add_listed_files(a);
    } else {
        add_file(a, path);
    }
    if (*a->error) tk_fail(tk, a->error);
    dataset->path = a->folder, dataset->format = TK_DATA_CALLBACK;
    dataset->read = read_record, dataset->user = a;
    dataset->records = a->rows, dataset->version = a->version ? a->version : 1;
    return a;
}

void close_arrow(arrow *a) {
    if (!a) return;
    for (file *f = a->files; f && f < a->files + a->file_count; f++) {
        if (f->all.bytes) munmap((void *)f->all.bytes, (size_t)f->all.size);
        free(f->path);
    }
    free(a->files);
    free(a->batches);
    free(a->numbers);
    free(a);
}
