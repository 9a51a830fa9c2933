/* Runs every test, or those whose file or name contains one of the arguments. An argument -WORD leaves tests out.
 * With TEST_TIMES set, it times each. */
#define _XOPEN_SOURCE 700
#include "check.h"
#include "base/system.h"

#include <ftw.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <stdatomic.h>
#endif

enum { MOST_PRINTED = 10 };

static test_case *first_test, **last_test = &first_test;
static _Atomic int checks, failures; /* ranks check from their own threads */
static const char *skipped_because;
static char folder[512];
static char **paths;
static int path_count;

void test_register(test_case *test) {
    *last_test = test;
    last_test = &test->next;
}

bool check_that(bool holds, const char *file, int line, const char *format, ...) {
    checks++;
    if (holds || failures++ >= MOST_PRINTED) return holds;
    va_list arguments;
    va_start(arguments, format);
    printf("  %s:%d: ", file, line);
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
    return false;
}

bool check_near(double got, double want, double tolerance, const char *file, int line, const char *text) {
    bool holds = tki_is_finite(got) && fabs(got - want) <= tolerance;
    return check_that(holds, file, line, "%s is %.9g, not %.9g within %g", text, got, want, tolerance);
}

bool check_error(tki_env *env, const char *file, int line, const char *const *pieces) {
    bool holds = check_that(env->failed, file, line, "no error; expected one with \"%s\"", pieces[0]);
    for (; holds && *pieces; pieces++)
        holds = check_that(strstr(env->message, *pieces), file, line, "no \"%s\" in: %s", *pieces, env->message);
    env->failed = false;
    return holds;
}

void test_skip(const char *how) { skipped_because = how; }

const char *test_path(const char *name) {
    size_t size = strlen(folder) + strlen(name) + 2;
    char *path = malloc(size), **grown = realloc(paths, (size_t)(path_count + 1) * sizeof *paths);
    if (!path || !grown) abort();
    snprintf(path, size, "%s/%s", folder, name);
    paths = grown;
    return paths[path_count++] = path;
}

const char *test_file(const char *name, const void *bytes, size_t size) {
    char *path = (char *)test_path(name);
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    remove(path); /* a loader may still be reading the old file through its mapping */
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file)) abort();
    return path;
}

const char *test_text(const char *name, const char *text) { return test_file(name, text, strlen(text)); }

#ifdef __SANITIZE_ADDRESS__
/* The address sanitizer maps every large block afresh, and a sweep opens thousands of contexts, each with megabytes of
 * scratch memory. So a few such blocks are kept, and are poisoned while nobody has them. */
enum { LEAST_KEPT_BYTES = 4 << 20, MOST_KEPT_BYTES = 16 << 20, KEPT_BLOCKS = 16 };
enum { EMPTY, TAKEN, SPARE };
static struct kept_block {
    _Atomic int state;
    _Atomic size_t bytes;
    void *_Atomic memory;
} kept[KEPT_BLOCKS];

static bool take(struct kept_block *block, int state) {
    return atomic_compare_exchange_strong(&block->state, &state, TAKEN);
}

void *test_malloc(size_t bytes) {
    if (bytes < LEAST_KEPT_BYTES || bytes > MOST_KEPT_BYTES) return malloc(bytes);
    for (struct kept_block *block = kept; block < kept + KEPT_BLOCKS; block++) {
        if (block->bytes == bytes && take(block, SPARE)) {
            ASAN_UNPOISON_MEMORY_REGION(block->memory, bytes);
            return block->memory;
        }
        if (take(block, EMPTY)) {
            block->memory = malloc(bytes);
            if (!block->memory) abort();
            block->bytes = bytes;
            return block->memory;
        }
    }
    return malloc(bytes);
}

void test_free(void *memory) {
    for (struct kept_block *block = kept; memory && block < kept + KEPT_BLOCKS; block++) {
        if (block->memory != memory) continue;
        if (block->state != TAKEN) abort(); /* It is freed twice. */
        ASAN_POISON_MEMORY_REGION(memory, block->bytes);
        block->state = SPARE;
        return;
    }
    free(memory);
}
#else
void *test_malloc(size_t bytes) { return malloc(bytes); }
void test_free(void *memory) { free(memory); }
#endif

static void *counted_allocate(void *user, size_t bytes) {
    test_heap *heap = user;
    void *memory = ++heap->calls == heap->fail_at ? NULL : test_malloc(bytes);
    heap->live += memory != NULL;
    return memory;
}

static void counted_release(void *user, void *memory) {
    ((test_heap *)user)->live--;
    test_free(memory);
}

tk_allocator test_allocator(test_heap *heap) { return (tk_allocator){counted_allocate, counted_release, heap}; }

void test_each_allocation(tk_context_desc desc, void (*body)(tk_context *tk)) {
    for (int64_t fail_at = 1;; fail_at++) {
        test_heap heap = {.fail_at = fail_at};
        desc.allocator = test_allocator(&heap);
        if (!desc.ranks.count) desc.ranks.count = 1; /* It works alone under mpirun too. */
        tk_context *tk = tk_open(desc);
        body(tk);
        bool finished = heap.calls < fail_at;
        CHECKF(finished ? tk_ok(tk) : strstr(tk_error(tk), "out of memory") != NULL, "allocation %lld: \"%s\"",
               (long long)fail_at, tk_error(tk));
        tk_close(tk);
        CHECKF(heap.live == 0, "allocation %lld: %lld leaked", (long long)fail_at, (long long)heap.live);
        if (finished) return;
    }
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void run(const test_case *test) {
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/trainkit-test-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(folder)) abort();
    checks = failures = 0;
    skipped_because = NULL;
    test->run();
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    while (path_count) free(paths[--path_count]);
    if (skipped_because && getenv("CI")) CHECKF(false, "skipped in CI: %s", skipped_because);
    if (!skipped_because && !checks) CHECKF(false, "the test checked nothing");
}

static bool is_chosen(const test_case *test, char **words) {
    bool asked = false, named = false;
    for (; *words; words++) {
        const bool leaves_out = **words == '-';
        const bool found = strstr(test->file, *words + leaves_out) || strstr(test->name, *words + leaves_out);
        if (found && leaves_out) return false;
        asked |= !leaves_out, named |= found;
    }
    return named || !asked;
}

int main(int argc, char **argv) {
    int passed = 0, failed = 0, skipped = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (const test_case *test = first_test; test; test = test->next) {
        if (!is_chosen(test, argv + (argc > 0))) continue;
        const double start = tki_seconds();
        run(test);
        if (getenv("TEST_TIMES")) printf("%7.2f s  %s: %s\n", tki_seconds() - start, test->file, test->name);
        if (failures) {
            printf("FAILED %s: %s\n", test->file, test->name);
            failed++;
        } else if (skipped_because) {
            printf("skipped %s: %s\n", test->name, skipped_because);
            skipped++;
        } else {
            passed++;
        }
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed || passed + skipped == 0;
}
