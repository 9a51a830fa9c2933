/* The paths are kept in a fixed table, which a signal's handler can read at any moment. */
#define _POSIX_C_SOURCE 200809L
#include "temporary.h"

#include "apps/cli/flags.h"
#include "report.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_FILES = 4 };

static const char *paths[MOST_FILES];
static atomic_int path_count;

static void remove_all(void) {
    for (int i = 0; i < path_count; i++) unlink(paths[i]);
}

static void on_signal(int number) {
    remove_all();
    signal(number, SIG_DFL);
    raise(number);
}

/* A signal that the parent process ignores, as nohup does, stays ignored. */
static void arrange_removal(void) {
    atexit(remove_all);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        const bool was_ignored = signal(signals[i], on_signal) == SIG_IGN;
        if (was_ignored) signal(signals[i], SIG_IGN);
    }
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on the size of files gives an ordinary error */
}

temporary create_temporary_beside(const char *path) {
    if (path_count == 0) arrange_removal();
    if (path_count == MOST_FILES) fail("%s: cannot create: there are too many temporary files", path);
    const char *slash = strrchr(path, '/');
    const int folder_size = slash ? (int)(slash - path) + 1 : 0;
    char *name = formatted("%.*s.tokenize-XXXXXX", folder_size, path);
    const int descriptor = mkstemp(name);
    if (descriptor < 0) fail("%s: cannot create: %s", path, strerror(errno));
    paths[path_count] = name;
    path_count++;
    return (temporary){.file = needed(fdopen(descriptor, "wb")), .path = name};
}
