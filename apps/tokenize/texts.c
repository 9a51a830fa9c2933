/* The library finds the files, tells their formats and reads them, with the same decoders as the trainer gives it. It
 * reads a file more than once, so what comes through a pipe is first copied to a temporary file. */
#define _POSIX_C_SOURCE 200809L
#include "texts.h"

#include "apps/cli/printable.h"
#include "apps/formats/decoders.h"
#include "report.h"
#include "temporary.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum { COPIED_AT_ONCE = 1 << 16 }; /* bytes */
enum { SHOWN_NAME = 40 };          /* bytes at the end of a path, so that the progress fits on one line */

static bool is_standard_input(const char *path) { return strcmp(path, "-") == 0; }

static bool is_pipe(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode));
}

static const char *name_of(const char *path) { return is_standard_input(path) ? "standard input" : path; }

/* Returns the path of the copy. */
static const char *copy_to_file(const char *path, const char *beside) {
    FILE *from = is_standard_input(path) ? stdin : fopen(path, "rb");
    if (!from) fail("%s: cannot open: %s", path, strerror(errno));
    const temporary copy = create_temporary_beside(beside);
    int64_t copied = 0;
    while (!feof(from) && !ferror(copy.file)) {
        char bytes[COPIED_AT_ONCE];
        const size_t size = fread(bytes, 1, sizeof bytes, from);
        if (ferror(from)) fail("%s: cannot read: %s", name_of(path), strerror(errno));
        copied += (int64_t)fwrite(bytes, 1, size, copy.file);
        if (!is_progress_due()) continue;
        char line[64];
        snprintf(line, sizeof line, "receiving the input: %.1f MB", 1e-6 * (double)copied);
        show_progress(line);
    }
    if (ferror(copy.file) || fclose(copy.file))
        fail("%s: cannot copy it to %s: %s", name_of(path), copy.path, strerror(errno));
    if (from != stdin) fclose(from);
    return copy.path;
}

/* The `user` is the name of the input, since `path` may be that of a copy. */
static void show_reading_progress(void *user, const char *path, double share) {
    (void)path;
    if (!is_progress_due()) return;
    const char *name = user;
    const size_t size = strlen(name);
    const size_t skipped = size > SHOWN_NAME ? size - SHOWN_NAME : 0;
    char line[128];
    snprintf(line, sizeof line, "counting the words of %s%s: %d%%", skipped ? "..." : "", name + skipped,
             (int)(100 * share));
    show_progress(make_printable(line));
}

/* An error about a copy names what the user gave. */
static _Noreturn void fail_to_read(tk_context *tk, const char *path, const char *name) {
    const char *message = tk_error(tk);
    const char *hint = "";
    if (tk_error_code(tk) == TK_ERROR_DATA_COLUMN) hint = " (see --text_column)";
    if (tk_error_code(tk) == TK_ERROR_DATA_FORMAT) hint = " (see --dataset_type)";
    if (strncmp(message, path, strlen(path)) == 0) fail("%s%s%s", name, message + strlen(path), hint);
    fail("%s%s", message, hint);
}

static void read_path(const text_reader *reader, const char *given) {
    const options *chosen = reader->chosen;
    const char *name = name_of(given);
    const bool needs_copy = is_standard_input(given) || is_pipe(given);
    const char *path = needs_copy ? copy_to_file(given, reader->scratch_beside) : given;
    const tk_file_decoder decoders[] = {parquet_decoder(), csv_decoder(), json_array_decoder(), zstd_decoder()};
    const char *const outputs[] = {chosen->output, "/dev/stdout", "/dev/stderr", NULL};
    const tk_loader_desc desc = {.path = path,
                                 .format = (tk_data_format)chosen->dataset_type,
                                 .tokenizer = reader->tokenizer,
                                 .text_column = chosen->text_column,
                                 .progress = show_reading_progress,
                                 .progress_user = (void *)name,
                                 .ignored = outputs,
                                 .decoders = decoders,
                                 .decoder_count = sizeof decoders / sizeof *decoders};
    const tk_loader_info info = tk_read_texts(reader->tk, desc, count_text, reader->counter);
    if (!tk_ok(reader->tk)) fail_to_read(reader->tk, path, name);
    if (chosen->text_column && info.format != TK_DATA_JSONL)
        fail("--text_column needs JSONL or a table, but %s is plain text", name);
    if (info.files_left_out) {
        end_progress();
        notice("%s: %lld of %lld files are left out, as notes or for their format", name,
               (long long)info.files_left_out, (long long)info.files_left_out + info.files);
    }
}

void read_texts(const text_reader *reader) {
    const path_list inputs = reader->chosen->inputs;
    for (int64_t i = 0; i < inputs.count; i++) read_path(reader, inputs.paths[i]);
}
