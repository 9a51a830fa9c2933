/* Turns a text file into token ids: a JSON array on standard output, or a shard in llm.c's format. */
#define _POSIX_C_SOURCE 200809L
#define TRAINKIT_IMPLEMENTATION
#include "trainkit.h"

#include "train/printable.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char usage[] =
    "usage: tokenize --tokenizer PATH --input FILE [--output FILE] [--threads N]\n"
    "Prints the file's token ids as a JSON array. It adds no special tokens.\n"
    "  --tokenizer PATH  a tokenizer.json, a vocab.json beside its merges.txt, or their folder;\n"
    "                    default: one token a byte\n"
    "  --input FILE      the text; - is standard input\n"
    "  --output FILE     writes a token shard in llm.c's format instead\n"
    "  --threads N       default: every core\n"
    "  --help, --version\n";

enum { PIECE_BYTES = 1 << 22, HEADER_WORDS = 256, BATCH = 4096, LONGEST_MESSAGE = 8192 };

typedef struct options {
    const char *tokenizer, *input, *output;
    int threads;
} options;

typedef struct sink {
    FILE *file;
    const char *name;
    int width; /* the bytes of an id in a shard; 0 for JSON */
    int64_t count;
} sink;

/* The shard until it is whole. It is removed on an error or a signal. */
static char temporary[4096];
static bool progress_shown;

static _Noreturn __attribute__((format(printf, 2, 3))) void fail(int status, const char *format, ...) {
    char line[LONGEST_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%stokenize: %s%s\n", progress_shown ? "\n" : "", make_printable(line),
            status == 2 ? " (see --help)" : "");
    if (*temporary) unlink(temporary);
    exit(status);
}

static void on_signal(int number) {
    unlink(temporary);
    signal(number, SIG_DFL);
    raise(number);
}

static options parse_options(int argc, char **argv) {
    options chosen = {0};
    const char *threads = "0", *const names[] = {"--tokenizer", "--input", "--output", "--threads"};
    const char **values[] = {&chosen.tokenizer, &chosen.input, &chosen.output, &threads};
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            fputs(usage, stdout);
            exit(0);
        }
        if (strcmp(argv[i], "--version") == 0) exit(puts("trainkit " TK_VERSION) < 0);
        const size_t size = strcspn(argv[i], "=");
        int flag = 0;
        while (flag < 4 && (strlen(names[flag]) != size || strncmp(argv[i], names[flag], size) != 0)) flag++;
        if (flag == 4) fail(2, "unknown flag %s; there are --tokenizer, --input, --output and --threads", argv[i]);
        const char *value = argv[i][size] ? argv[i] + size + 1 : argv[++i];
        if (!value || !*value) fail(2, "%s needs a value", names[flag]);
        *values[flag] = value;
    }
    char *end;
    const long count = strtol(threads, &end, 10);
    if (*end || count < 0 || count > 1024) fail(2, "--threads takes a number from 0 to 1024, not %s", threads);
    chosen.threads = (int)count;
    if (!chosen.input) fail(2, "--input is needed");
    return chosen;
}

static void put(const sink *to, const void *bytes, size_t size) {
    if (fwrite(bytes, 1, size, to->file) != size) fail(1, "%s: cannot write: %s", to->name, strerror(errno));
}

static char *put_little_endian(char *at, uint32_t number, int width) {
    for (int i = 0; i < width; i++) *at++ = (char)(number >> 8 * i & 0xFF);
    return at;
}

static char *put_decimal(char *at, int32_t number) {
    char digits[10];
    int count = 0;
    do digits[count++] = (char)('0' + number % 10);
    while (number /= 10);
    while (count) *at++ = digits[--count];
    return at;
}

static void put_header(const sink *to) {
    char header[4 * HEADER_WORDS] = {0};
    char *at = put_little_endian(header, to->width == 2 ? 20240520 : 20240801, 4);
    at = put_little_endian(at, to->width == 2 ? 1 : 7, 4);
    put_little_endian(at, (uint32_t)to->count, 4);
    if (fseek(to->file, 0, SEEK_SET)) fail(1, "%s: cannot write: %s", to->name, strerror(errno));
    put(to, header, sizeof header);
}

static void put_tokens(sink *to, tk_tokens tokens) {
    if (to->width && to->count + tokens.count > INT32_MAX)
        fail(1, "%s: a shard holds at most 2^31 - 1 tokens; split the input into several files", to->name);
    for (int64_t first = 0; first < tokens.count; first += BATCH) {
        char bytes[BATCH * 12], *at = bytes;
        for (int64_t i = first; i < tokens.count && i < first + BATCH; i++, to->count++) {
            if (!to->width && to->count) *at++ = ',', *at++ = ' ';
            at = to->width ? put_little_endian(at, (uint32_t)tokens.ids[i], to->width) : put_decimal(at, tokens.ids[i]);
        }
        put(to, bytes, (size_t)(at - bytes));
    }
}

static sink open_shard(const char *path, const struct stat *input, int64_t vocab) {
    struct stat old;
    if (stat(path, &old) == 0) {
        if (!S_ISREG(old.st_mode)) fail(1, "%s: cannot write: it is a folder, a pipe or a device", path);
        if (old.st_dev == input->st_dev && old.st_ino == input->st_ino) fail(2, "--output is the input file, %s", path);
    }
    const char *slash = strrchr(path, '/');
    const int folder = slash ? (int)(slash - path) + 1 : 0;
    if (folder > (int)sizeof temporary - 32) fail(1, "%s: the path is too long", path);
    snprintf(temporary, sizeof temporary, "%.*s.tokenize-XXXXXX", folder, path);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP}, descriptor = mkstemp(temporary);
    for (int i = 0; i < 3; i++)
        if (signal(signals[i], on_signal) == SIG_IGN) signal(signals[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    const mode_t mask = umask(0);
    umask(mask);
    const sink to = {descriptor < 0 ? NULL : fdopen(descriptor, "wb"), path, vocab <= 65536 ? 2 : 4, 0};
    if (!to.file) fail(1, "%s: cannot create: %s", path, strerror(errno));
    fchmod(descriptor, 0666 & ~mask); /* some file systems have no modes */
    put_header(&to);
    return to;
}

static void close_shard(const sink *to) {
    put_header(to);
    if (fflush(to->file) || fsync(fileno(to->file)) || fclose(to->file) || rename(temporary, to->name))
        fail(1, "%s: cannot write: %s", to->name, strerror(errno));
    char *slash = strrchr(temporary, '/');
    if (slash) slash[1] = '\0';
    const int folder = open(slash ? temporary : ".", O_RDONLY);
    if (folder < 0) return;
    fsync(folder); /* makes the rename last, where the file system can */
    close(folder);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void show_progress(int64_t done, int64_t size, int64_t tokens, double elapsed) {
    fprintf(stderr, "\r%.1f MB", 1e-6 * (double)done);
    if (size > 0) fprintf(stderr, " of %.1f (%.0f%%)", 1e-6 * (double)size, 100 * (double)done / (double)size);
    fprintf(stderr, ", %lld tokens, %.1f MB/s\033[K", (long long)tokens, 1e-6 * (double)done / (elapsed + 1e-9));
    progress_shown = true;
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
    char name[LONGEST_MESSAGE];
    snprintf(name, sizeof name, "%s", path);
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        if (size > strlen(mistakes[i].start) && memcmp(bytes, mistakes[i].start, strlen(mistakes[i].start)) == 0)
            fprintf(stderr, "tokenize: %s looks like %s, and its bytes are encoded as they are; %s\n",
                    make_printable(name), mistakes[i].kind, mistakes[i].remedy);
}

int main(int argc, char **argv) {
    const options chosen = parse_options(argc, argv);
    FILE *input = strcmp(chosen.input, "-") == 0 ? stdin : fopen(chosen.input, "rb");
    struct stat status;
    if (!input || fstat(fileno(input), &status)) fail(1, "%s: cannot open: %s", chosen.input, strerror(errno));
    if (S_ISDIR(status.st_mode)) fail(1, "%s: is a folder, not a file", chosen.input);
    tk_context *tk = tk_open((tk_context_desc){.threads = chosen.threads});
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, chosen.tokenizer);
    if (!tk_ok(tk)) fail(1, "%s", tk_error(tk));

    sink to = {stdout, "standard output", 0, 0};
    if (chosen.output) to = open_shard(chosen.output, &status, tk_tokenizer_info_of(tokenizer).vocab);
    const bool watched = isatty(STDERR_FILENO) && (chosen.output || !isatty(STDOUT_FILENO));
    const double started = seconds();
    static char piece[PIECE_BYTES];
    for (int64_t done = 0, last = false; !last;) {
        const size_t size = fread(piece, 1, sizeof piece, input);
        if (ferror(input)) fail(1, "%s: cannot read: %s", chosen.input, strerror(errno));
        last = size < sizeof piece;
        if (!done) warn_if_not_text(chosen.input, piece, size);
        const tk_tokens tokens = tk_encode_piece(tokenizer, piece, (int64_t)size, last);
        if (!tk_ok(tk)) fail(1, "%s: %s", chosen.input, tk_error(tk));
        if (!chosen.output && !done) put(&to, "[", 1);
        put_tokens(&to, tokens);
        done += (int64_t)size;
        if (watched) show_progress(done, status.st_size, to.count, seconds() - started);
    }
    if (chosen.output) close_shard(&to);
    if (!chosen.output && (puts("]") < 0 || fflush(stdout))) fail(1, "%s: cannot write: %s", to.name, strerror(errno));
    if (progress_shown) fputc('\n', stderr);
    fclose(input);
    return tk_close(tk);
}
