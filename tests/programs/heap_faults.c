/* For LD_PRELOAD with glibc: allocation number FAULT_AT of the process fails, libc's own among them. It says so on
 * standard output. Only the first FAULTS_PER_CALLER from each place in the code are counted. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier) */
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *memory, size_t bytes);

enum { SLOTS = 65521 };
static atomic_long calls_left, per_caller, calls_from[SLOTS];

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

/* This runs after the constructors of the libraries that the program links, whose allocations are not ours. */
__attribute__((constructor)) static void start_counting(void) {
    calls_left = setting("FAULT_AT"), per_caller = setting("FAULTS_PER_CALLER");
}

static bool fails(const void *caller) {
    static const char words[] = "fault in malloc\n";
    if (++calls_from[(uintptr_t)caller % SLOTS] > per_caller) return false;
    if (--calls_left != 0 || write(STDOUT_FILENO, words, sizeof words - 1) < 0) return false;
    errno = ENOMEM;
    return true;
}

void *malloc(size_t bytes) { return fails(__builtin_return_address(0)) ? NULL : __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) {
    return fails(__builtin_return_address(0)) ? NULL : __libc_calloc(count, bytes);
}
void *realloc(void *memory, size_t bytes) {
    return fails(__builtin_return_address(0)) ? NULL : __libc_realloc(memory, bytes);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier) */
