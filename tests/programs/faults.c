/* For LD_PRELOAD: call number FAULT_AT that changes a file kills the process if FAULT is "kill", or else finds the disk
 * full. It says so on standard output. The calls inside stdio are not seen. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fails(const char *call, bool needs_room) {
    static atomic_long calls;
    const char *fault = getenv("FAULT"), *at = getenv("FAULT_AT");
    const bool kills = fault && strcmp(fault, "kill") == 0;
    if (!at || !(kills || needs_room) || ++calls != strtol(at, NULL, 10)) return false;
    printf("fault in %s\n", call);
    fflush(stdout);
    if (kills) raise(SIGKILL);
    errno = ENOSPC;
    return true;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */
#define INTERPOSE(type, name, needs_room, parameters, arguments) \
    type name parameters {                                       \
        type(*real) parameters;                                  \
        *(void **)&real = dlsym(RTLD_NEXT, #name);               \
        return fails(#name, needs_room) ? -1 : real arguments;   \
    }

INTERPOSE(ssize_t, write, true, (int file, const void *from, size_t bytes), (file, from, bytes))
INTERPOSE(int, fsync, true, (int file), (file))
INTERPOSE(int, rename, true, (const char *from, const char *to), (from, to))
INTERPOSE(int, unlink, false, (const char *path), (path))
INTERPOSE(int, rmdir, false, (const char *path), (path))
/* NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */
