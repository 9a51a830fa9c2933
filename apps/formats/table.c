/* Parquet, CSV and TSV, through DuckDB's C API. Each file gets a database of its own in memory, and the chunks of rows
 * that its streaming queries give become lines of JSON. DuckDB is given the file by its descriptor, since it would take
 * a path for a pattern or a URL. */
#define _POSIX_C_SOURCE 200809L
#include "apps/cli/flags.h"
#include "csv_header.h"
#include "csv_pieces.h"
#include "decoders.h"
#include "table_values.h"
#include "unpacker.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct table {
    bool is_csv;
    arena memory; /* for what lasts as long as the file is open */
    const char *error;
    tk_error_kind code;

    arena chunk_memory;
    text_builder line;      /* the latest row */
    int64_t used;           /* its bytes that the loader has taken */
    double rows_done, rows; /* `rows` is known only of Parquet */
    double share;           /* of the file that has been read */

#ifdef TRAINKIT_DUCKDB
    int descriptor; /* of Parquet */
    csv_header shape;
    csv_pieces pieces;
    double rows_before_piece;
    duckdb_database database;
    duckdb_connection connection;
    duckdb_prepared_statement query;
    duckdb_result result;
    duckdb_data_chunk chunk;
    column columns;
    uint64_t next_row; /* in the chunk */
    tk_bytes *header;  /* of CSV: the cells of its first row, once that has been read */
    bool is_spaced;    /* The header has a space after each separator, so the other rows have one too. */
#endif
} table;

static void refuse(table *t, tk_error_kind code, const char *cause) {
    if (t->error) return;
    t->error = cause;
    t->code = code;
}

#ifdef TRAINKIT_DUCKDB

/* DuckDB's messages run over many lines, and end with advice on options that only its own users have. */
static void refuse_as_duckdb_does(table *t, const char *message) {
    enum { MOST_SHOWN = 100 }; /* bytes of a line, since one of them quotes the row */
    text_builder text = {.memory = &t->memory};
    add_text(&text, t->is_csv ? "cannot be read as a table" : "cannot be read as Parquet");
    if (message && strstr(message, "unicode")) add_text(&text, ", since it is not in UTF-8");
    if (t->rows_before_piece > 0)
        add_text(&text, arena_format(&t->memory, ", counting lines after row %.0f", t->rows_before_piece));
    const char *at = message ? message : "";
    while (*at && strncmp(at, "Possible", strlen("Possible")) != 0 && strncmp(at, "  ", 2) != 0) {
        const size_t length = strcspn(at, "\r\n");
        if (length) add_text(&text, ": ");
        add_bytes(&text, at, length < MOST_SHOWN ? (int64_t)length : MOST_SHOWN);
        at += length;
        at += strspn(at, "\r\n");
    }
    refuse(t, TK_ERROR_CONTENT, built_text(&text).bytes);
}

/* One thread keeps the rows in order and the memory small. Nothing is downloaded, and nothing is written. */
static void connect_to_duckdb(table *t) {
    static const char *const settings[][2] = {
        {"threads", "1"}, {"autoinstall_known_extensions", "false"}, {"autoload_known_extensions", "false"}};
    duckdb_config config = NULL;
    bool connected = duckdb_create_config(&config) == DuckDBSuccess;
    for (size_t i = 0; i < sizeof settings / sizeof *settings && connected; i++)
        connected = duckdb_set_config(config, settings[i][0], settings[i][1]) == DuckDBSuccess;
    connected = connected && duckdb_open_ext(NULL, &t->database, config, NULL) == DuckDBSuccess;
    connected = connected && duckdb_connect(t->database, &t->connection) == DuckDBSuccess;
    duckdb_destroy_config(&config);
    if (!connected) refuse(t, TK_ERROR_NOT_BUILT, "DuckDB does not start");
}

static void start_query(table *t, const char *sql) {
    if (t->error) return;
    duckdb_destroy_data_chunk(&t->chunk);
    duckdb_destroy_result(&t->result);
    duckdb_destroy_prepare(&t->query);
    if (duckdb_prepare(t->connection, sql, &t->query) != DuckDBSuccess) {
        refuse_as_duckdb_does(t, duckdb_prepare_error(t->query));
    } else if (duckdb_execute_prepared_streaming(t->query, &t->result) != DuckDBSuccess) {
        refuse_as_duckdb_does(t, duckdb_result_error(&t->result));
    }
}

/* Returns false at the end of the result, and after an error. */
static bool fetch_chunk(table *t) {
    if (t->error) return false;
    duckdb_destroy_data_chunk(&t->chunk);
    t->chunk = duckdb_stream_fetch_chunk(t->result);
    if (duckdb_result_error(&t->result)) refuse_as_duckdb_does(t, duckdb_result_error(&t->result));
    if (!t->chunk || t->error || !duckdb_data_chunk_get_size(t->chunk)) return false;
    arena_clear(&t->chunk_memory);
    t->line = (text_builder){.memory = &t->chunk_memory};
    t->next_row = 0;
    t->columns = columns_of_chunk(&t->chunk_memory, t->chunk);
    for (int64_t i = 0; i < t->columns.child_count; i++)
        t->columns.children[i].name = json_string(duckdb_column_name(&t->result, (idx_t)i)).text;
    return true;
}

static void start_parquet(table *t, const char *path) {
    t->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (t->descriptor < 0) refuse(t, TK_ERROR_FILE, arena_format(&t->memory, "cannot open it: %s", strerror(errno)));
    const char *rows = arena_format(&t->memory, "read_parquet('/dev/fd/%d')", t->descriptor);
    start_query(t, arena_format(&t->memory, "SELECT count(*) FROM %s", rows));
    if (fetch_chunk(t)) t->rows = (double)*(const int64_t *)t->columns.children[0].data;
    start_query(t, arena_format(&t->memory, "SELECT * FROM %s", rows));
}

/* The header is read as a row, so that none of the file's text enters the query. A null is then a cell that its row
 * lacks, and not an empty one. */
static bool query_next_piece(table *t) {
    const bool is_first = !t->pieces.file;
    const tk_file_chunk piece = next_csv_piece(&t->pieces);
    if (piece.error) refuse(t, piece.code, piece.error);
    if (!piece.bytes) return false;
    t->rows_before_piece = t->rows_done;
    arena scratch = {0};
    text_builder columns = {.memory = &scratch};
    for (long long i = 0; i < t->shape.columns; i++)
        add_text(&columns, arena_format(&scratch, "%s'c%lld': 'VARCHAR'", i ? ", " : "", i));
    start_query(t, arena_format(&scratch,
                                "SELECT * FROM read_csv('/dev/fd/%d', auto_detect = false, header = false, "
                                "columns = {%s}, delim = '%c', quote = '\"', escape = '\"', skip = %lld, "
                                "max_line_size = %d, parallel = false, null_padding = true, nullstr = '\x01')",
                                fileno(t->pieces.file), built_text(&columns).bytes, t->shape.separator,
                                is_first ? (long long)t->shape.lines_before : 0, LONGEST_CSV_ROW));
    arena_clear(&scratch);
    return !t->error;
}

static void start_csv(table *t, const char *path) {
    enum { PEEKED_BYTES = 1 << 16 };
    char *start = arena_take(&t->memory, PEEKED_BYTES + 1);
    peek_text(path, start, PEEKED_BYTES);
    t->shape = find_csv_header(start);
    t->pieces.separator = t->shape.separator;
    t->pieces.source = needed(open_unpacker(path));
}

static void start_table(table *t, const char *path) {
    t->descriptor = -1;
    connect_to_duckdb(t);
    if (t->is_csv) {
        start_csv(t, path);
    } else {
        start_parquet(t, path);
    }
}

/* Returns false at the end of the file, and after an error. */
static bool next_chunk(table *t) {
    if (t->query && fetch_chunk(t)) return true;
    while (t->is_csv && !t->error && query_next_piece(t))
        if (fetch_chunk(t)) return true;
    return false;
}

static void end_table(table *t) {
    duckdb_destroy_data_chunk(&t->chunk);
    duckdb_destroy_result(&t->result);
    duckdb_destroy_prepare(&t->query);
    duckdb_disconnect(&t->connection);
    duckdb_close(&t->database);
    if (t->descriptor >= 0) close(t->descriptor);
    close_csv_pieces(&t->pieces);
}

static tk_bytes trimmed(tk_bytes text) {
    while (text.count && text.bytes[text.count - 1] == ' ') text.count--;
    while (text.count && text.bytes[0] == ' ') text = (tk_bytes){text.bytes + 1, text.count - 1};
    return text;
}

static void read_header(table *t, uint64_t row) {
    t->header = arena_take(&t->memory, t->columns.child_count * (int64_t)sizeof *t->header);
    t->is_spaced = true;
    for (int64_t i = 0; i < t->columns.child_count; i++) {
        const tk_bytes cell = string_at(&t->columns.children[i], row);
        const tk_bytes name = trimmed(cell);
        if (i > 0 && name.bytes == cell.bytes) t->is_spaced = false;
        t->header[i] = arena_copy(&t->memory, name.bytes, name.count);
    }
}

/* Spreadsheets leave empty rows, and files that were joined repeat their header. */
static bool holds_data(const table *t, uint64_t row) {
    bool is_empty = true;
    bool is_header = true;
    for (int64_t i = 0; i < t->columns.child_count; i++) {
        const tk_bytes cell = trimmed(string_at(&t->columns.children[i], row));
        if (cell.count) is_empty = false;
        if (cell.count != t->header[i].count || memcmp(cell.bytes, t->header[i].bytes, (size_t)cell.count) != 0)
            is_header = false;
    }
    return !is_empty && !is_header;
}

/* Whatever changes a file's line ends to CRLF changes those within its cells too. */
static tk_bytes with_plain_line_ends(arena *memory, tk_bytes cell) {
    if (!memchr(cell.bytes, '\r', (size_t)cell.count)) return cell;
    text_builder text = {.memory = memory};
    for (int64_t i = 0; i < cell.count; i++) {
        const bool starts_crlf = cell.bytes[i] == '\r' && i + 1 < cell.count && cell.bytes[i + 1] == '\n';
        if (!starts_crlf) add_bytes(&text, cell.bytes + i, 1);
    }
    return built_text(&text);
}

static void add_csv_row(table *t, uint64_t row) {
    for (int64_t i = 0; i < t->columns.child_count; i++) {
        add_text(&t->line, i ? "," : "{");
        add_json_string(&t->line, t->header[i]);
        add_text(&t->line, ":");
        tk_bytes cell = string_at(&t->columns.children[i], row);
        if (i > 0 && t->is_spaced && cell.count && cell.bytes[0] == ' ')
            cell = (tk_bytes){cell.bytes + 1, cell.count - 1};
        add_json_string(&t->line, with_plain_line_ends(&t->chunk_memory, cell));
    }
    if (is_null(&t->columns.children[t->columns.child_count - 1], row))
        refuse(t, TK_ERROR_CONTENT,
               arena_format(&t->memory,
                            "row %.0f has fewer cells than the header; a text with a line break needs double quotes",
                            t->rows_done + 1));
    add_text(&t->line, "}");
}

/* Puts the next row in `line`, and returns false if there is none. A row of CSV that is not data gives a blank line, so
 * that rows have the numbers that a spreadsheet shows. */
static bool next_line(table *t) {
    const bool has_row = t->chunk && t->next_row < duckdb_data_chunk_get_size(t->chunk);
    if (!has_row && !next_chunk(t)) return false;
    t->share = t->is_csv ? t->pieces.share : t->rows_done / (t->rows + 1);
    const uint64_t row = t->next_row++;
    t->line.count = 0;
    if (!t->is_csv) {
        add_value(&t->line, &t->columns, row);
    } else if (!t->header) {
        read_header(t, row);
    } else if (holds_data(t, row)) {
        add_csv_row(t, row);
    }
    add_text(&t->line, "\n");
    return !t->error;
}

#else

static void start_table(table *t, const char *path) {
    (void)path;
    refuse(t, TK_ERROR_NOT_BUILT,
           "is a Parquet, CSV or TSV table, and DuckDB was left out: save it as JSONL, or install DuckDB's C library "
           "(libduckdb-devel on conda-forge) and build again with DUCKDB_PREFIX set to its folder");
}

static void end_table(table *t) { (void)t; }

static bool next_line(table *t) {
    (void)t;
    return false;
}

#endif

/* ---- The decoders ---- */

static table *open_table(const char *path, bool is_csv) {
    table *t = calloc(1, sizeof *t);
    if (!t) return NULL;
    t->is_csv = is_csv;
    start_table(t, path);
    return t;
}

static tk_file_chunk read_table(void *file, char *to, int64_t room) {
    table *t = file;
    if (t->used == t->line.count) {
        if (t->error || !next_line(t)) return (tk_file_chunk){.share = 1, .error = t->error, .code = t->code};
        t->used = 0;
        t->rows_done++;
    }
    const int64_t size = t->line.count - t->used < room ? t->line.count - t->used : room;
    memcpy(to, t->line.bytes + t->used, (size_t)size);
    t->used += size;
    return (tk_file_chunk){.bytes = size, .share = t->share};
}

static void close_table(void *file) {
    table *t = file;
    end_table(t);
    arena_clear(&t->chunk_memory);
    arena_clear(&t->memory);
    free(t);
}

static bool starts_with(const char *bytes, int64_t size, const char *start) {
    return (size_t)size >= strlen(start) && memcmp(bytes, start, strlen(start)) == 0;
}

static bool is_parquet(void *user, const char *path, const char *bytes, int64_t size) {
    (void)user;
    const bool has_magic = starts_with(bytes, size, "PAR1");
    return has_magic && (has_extension(path, "parquet") || starts_with(bytes + size - 4, 4, "PAR1"));
}

/* What only has the name of a table is left to the library, whose message says what it is instead. */
static bool is_csv(void *user, const char *path, const char *bytes, int64_t size) {
    (void)user;
    if (!has_extension(path, "csv|tsv")) return false;
    if (compression_of(bytes, size)) return true;
    const bool is_utf16 = size > 0 && memchr(bytes, '\0', size < 4 ? (size_t)size : 4);
    return !is_utf16 && !starts_with(bytes, size, "version https://git-lfs");
}

static void *open_parquet(void *user, const char *path) {
    (void)user;
    return open_table(path, false);
}

static void *open_csv(void *user, const char *path) {
    (void)user;
    return open_table(path, true);
}

tk_file_decoder parquet_decoder(void) {
    return (tk_file_decoder){"Parquet", true, is_parquet, open_parquet, read_table, close_table, NULL};
}

tk_file_decoder csv_decoder(void) {
    return (tk_file_decoder){"CSV or TSV", true, is_csv, open_csv, read_table, close_table, NULL};
}
