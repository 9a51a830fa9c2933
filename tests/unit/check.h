/* The test harness. A test file defines its cases with TEST; check.c finds and runs them. */
#pragma once
#include "context/context.h"

#include <stdio.h>

typedef struct test_case {
    const char *file, *name;
    void (*run)(void);
    struct test_case *next;
} test_case;

void test_register(test_case *test);

#define TEST(name)                                                    \
    static void test_##name(void);                                    \
    __attribute__((constructor)) static void register_##name(void) {  \
        static test_case test = {__FILE__, #name, test_##name, NULL}; \
        test_register(&test);                                         \
    }                                                                 \
    static void test_##name(void)

/* A failed check prints its place and lets the test go on. Each returns whether it held. */
#define CHECK(condition) check_that((condition), __FILE__, __LINE__, "%s", #condition)
#define CHECKF(condition, ...) check_that((condition), __FILE__, __LINE__, __VA_ARGS__)
#define CHECK_NEAR(got, want, tolerance) check_near((got), (want), (tolerance), __FILE__, __LINE__, #got)
#define CHECK_OK(tk) check_that(tk_ok(tk), __FILE__, __LINE__, "unexpected error: %s", tk_error(tk))
/* The error holds every one of the given pieces of text. It is cleared afterwards. */
#define CHECK_ERROR(owner, ...) \
    check_error(CHECK_ENV(owner), __FILE__, __LINE__, (const char *const[]){__VA_ARGS__, NULL})
#define CHECK_ENV(owner) _Generic((owner), tk_context * : (tki_env *)(owner), tki_env * : (owner))

bool check_that(bool holds, const char *file, int line, const char *format, ...) TKI_PRINTF(4, 5);
bool check_near(double got, double want, double tolerance, const char *file, int line, const char *text);
bool check_error(tki_env *env, const char *file, int line, const char *const *pieces);

/* Counts the running test as skipped; `how` says how to enable it. With CI set, that is a failure. */
void test_skip(const char *how);

/* A path in a folder that is emptied after each test. The string lives until then. */
const char *test_path(const char *name);
/* Writes a file there, making its folders, and returns its path. */
const char *test_file(const char *name, const void *bytes, size_t size);
const char *test_text(const char *name, const char *text);

/* malloc and free for a test's own allocator, which are quicker under the address sanitizer. */
void *test_malloc(size_t bytes);
void test_free(void *memory);

/* Counts live allocations, and refuses the one numbered `fail_at`, counting from 1. */
typedef struct test_heap {
    int64_t calls, live, fail_at;
} test_heap;
tk_allocator test_allocator(test_heap *heap);

/* Runs `body` again and again, failing its first allocation, then its second, and so on until it succeeds. Each run
 * must end in an "out of memory" error and leave nothing allocated. */
void test_each_allocation(tk_context_desc desc, void (*body)(tk_context *tk));
