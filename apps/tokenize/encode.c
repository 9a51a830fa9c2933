/* The text is encoded piece by piece, so it may be of any size. The ids go to a sink, which spells them as JSON or as
 * the integers of a shard. */
#define _POSIX_C_SOURCE 200809L
#include "encode.h"

#include "apps/cli/flags.h"
#include "output.h"
#include "report.h"
#include "trainkit.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { PIECE_BYTES = 1 << 22 }; /* of text that are encoded at once */
enum { IDS_AT_ONCE = 4096 };    /* that are written */
enum { LONGEST_ID = 12 };       /* bytes in JSON, with its comma and its space */

/* An llm.c shard starts with 256 int32s, of which the first three are its magic number, its version and its tokens. */
enum { HEADER_BYTES = 1024, MAGIC_16 = 20240520, VERSION_16 = 1, MAGIC_32 = 20240801, VERSION_32 = 7 };

typedef struct input_file {
    FILE *file;
    const char *name;
    struct stat status;
} input_file;

/* Where the ids go. */
typedef struct sink {
    output out;
    int width;     /* the bytes of an id in a shard; 0 for JSON */
    int64_t count; /* of the ids so far */
} sink;

static char *put_little_endian(char *at, uint32_t number, int width) {
    for (int i = 0; i < width; i++) *at++ = (char)((number >> (8 * i)) & 0xFF);
    return at;
}

/* Writes an id without printf, since this runs once for each token. */
static char *put_decimal(char *at, int32_t number) {
    char digits[10];
    int count = 0;
    do {
        digits[count++] = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    while (count) *at++ = digits[--count];
    return at;
}

static void put_header(const sink *to) {
    const bool is_16_bit = to->width == sizeof(uint16_t);
    char header[HEADER_BYTES] = {0};
    char *at = put_little_endian(header, is_16_bit ? MAGIC_16 : MAGIC_32, sizeof(uint32_t));
    at = put_little_endian(at, is_16_bit ? VERSION_16 : VERSION_32, sizeof(uint32_t));
    put_little_endian(at, (uint32_t)to->count, sizeof(uint32_t));
    seek_output(&to->out, 0);
    write_output(&to->out, header, sizeof header);
}

/* Spells the next id as the sink wants it, and returns where that ends. */
static char *spell_id(const sink *to, char *at, int32_t id) {
    if (to->width) return put_little_endian(at, (uint32_t)id, to->width);
    if (to->count) {
        *at++ = ',';
        *at++ = ' ';
    }
    return put_decimal(at, id);
}

static void put_tokens(sink *to, tk_tokens tokens) {
    if (to->width && to->count + tokens.count > INT32_MAX)
        fail("%s: a shard holds at most 2^31 - 1 tokens; split the input into several files", to->out.name);
    for (int64_t first = 0; first < tokens.count; first += IDS_AT_ONCE) {
        char bytes[IDS_AT_ONCE * LONGEST_ID];
        char *at = bytes;
        for (int64_t i = first; i < tokens.count && i < first + IDS_AT_ONCE; i++) {
            at = spell_id(to, at, tokens.ids[i]);
            to->count++;
        }
        write_output(&to->out, bytes, (size_t)(at - bytes));
    }
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static sink open_json(const struct stat *input) {
    struct stat output;
    if (S_ISREG(input->st_mode) && fstat(STDOUT_FILENO, &output) == 0 && is_same_file(&output, input))
        usage_error("standard output is the input file");
    return (sink){.out = {.file = stdout, .name = "standard output"}};
}

static void close_json(const sink *to) {
    if (puts("]") < 0 || fflush(stdout)) fail("%s: cannot write: %s", to->out.name, strerror(errno));
}

static sink open_shard(const options *chosen, const struct stat *input, int64_t vocab) {
    struct stat old;
    if (!chosen->overwrite && stat(chosen->output, &old) == 0 && is_same_file(&old, input))
        usage_error("--output is the input file, %s", chosen->output);
    sink to = {.out = open_output(chosen, "shard")};
    to.width = vocab <= UINT16_MAX + 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    seek_output(&to.out, HEADER_BYTES); /* The header comes last, once the count is known. */
    return to;
}

/* Ids give the text away, so nobody may read the shard who may not read the input. */
static mode_t allowed_permissions(const sink *to, const struct stat *input) {
    struct stat shard;
    const bool has_same_group = fstat(fileno(to->out.file), &shard) == 0 && shard.st_gid == input->st_gid;
    const bool group_reads = input->st_mode & S_IRGRP;
    const bool all_read = group_reads && input->st_mode & S_IROTH;
    mode_t allowed = S_IRWXU;
    if (all_read || (group_reads && has_same_group)) allowed |= S_IRWXG;
    if (all_read) allowed |= S_IRWXO;
    return allowed;
}

static void close_shard(const sink *to, const struct stat *input) {
    put_header(to);
    seek_output(&to->out, HEADER_BYTES + to->count * to->width);
    close_output(&to->out, allowed_permissions(to, input));
}

static void show_encoding_progress(int64_t done, int64_t size, int64_t tokens, double elapsed) {
    const double megabytes = 1e-6 * (double)done;
    char of_all[64] = "";
    if (size > 0)
        snprintf(of_all, sizeof of_all, " of %.1f (%.0f%%)", 1e-6 * (double)size, 100 * (double)done / (double)size);
    char line[256];
    snprintf(line, sizeof line, "%.1f MB%s, %lld tokens, %.1f MB/s", megabytes, of_all, (long long)tokens,
             megabytes / (elapsed + 1e-9));
    show_progress(line);
}

/* Any bytes can be encoded, so these mistakes would pass unseen. */
static void warn_if_not_text(const char *path, const char *bytes, size_t size) {
    static const struct {
        const char *start, *kind, *remedy;
    } mistakes[] = {{"\x1F\x8B", "gzip", "pipe it through zcat"},
                    {"\xFF\xFE", "UTF-16", "pipe it through iconv -f UTF-16 -t UTF-8"},
                    {"\xFE\xFF", "UTF-16", "pipe it through iconv -f UTF-16 -t UTF-8"},
                    {"\xEF\xBB\xBF", "text with a byte order mark", "tail -c +4 drops the mark, as the trainer does"},
                    {"version https://git-lfs", "a Git LFS pointer", "git lfs pull fetches the file itself"}};
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        if (size > strlen(mistakes[i].start) && memcmp(bytes, mistakes[i].start, strlen(mistakes[i].start)) == 0)
            notice("%s looks like %s, and its bytes are encoded as they are; %s", path, mistakes[i].kind,
                   mistakes[i].remedy);
}

static void encode_input(tk_context *tk, tk_tokenizer *tokenizer, const input_file *input, sink *to) {
    const bool is_json = to->width == 0;
    const bool ids_go_to_terminal = is_json && isatty(STDOUT_FILENO);
    const bool shows_progress = isatty(STDERR_FILENO) && !ids_go_to_terminal;
    const double started = seconds_now();
    static char piece[PIECE_BYTES];
    int64_t done = 0;
    bool last = false;
    while (!last) {
        const size_t size = fread(piece, 1, sizeof piece, input->file);
        if (ferror(input->file)) fail("%s: cannot read: %s", input->name, strerror(errno));
        last = size < sizeof piece;
        if (done == 0) warn_if_not_text(input->name, piece, size);
        const tk_tokens tokens = tk_encode_piece(tokenizer, piece, (int64_t)size, last);
        if (!tk_ok(tk)) fail("%s: %s", input->name, tk_error(tk));
        if (is_json && done == 0) write_output(&to->out, "[", 1); /* only now, so that an early error prints nothing */
        put_tokens(to, tokens);
        done += (int64_t)size;
        if (shows_progress) show_encoding_progress(done, input->status.st_size, to->count, seconds_now() - started);
    }
}

static input_file open_input(const char *name) {
    input_file input = {.name = name};
    input.file = strcmp(name, "-") == 0 ? stdin : fopen(name, "rb");
    if (!input.file || fstat(fileno(input.file), &input.status)) fail("%s: cannot open: %s", name, strerror(errno));
    if (S_ISDIR(input.status.st_mode)) fail("%s: is a folder, not a file", name);
    return input;
}

void encode(const options *chosen) {
    const input_file input = open_input(chosen->input);
    tk_context *tk = tk_open((tk_context_desc){.threads = (int)chosen->threads});
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, chosen->tokenizer);
    if (!tk_ok(tk)) fail("%s", tk_error(tk));

    if (chosen->output) {
        sink shard = open_shard(chosen, &input.status, tk_tokenizer_info_of(tokenizer).vocab);
        encode_input(tk, tokenizer, &input, &shard);
        close_shard(&shard, &input.status);
    } else {
        sink json = open_json(&input.status);
        encode_input(tk, tokenizer, &input, &json);
        close_json(&json);
    }
    end_progress();
    fclose(input.file);
    tk_close(tk);
}
