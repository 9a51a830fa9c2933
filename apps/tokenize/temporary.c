/* The paths are kept in a list that only grows, which a signal's handler can read at any moment. */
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

typedef struct listed_path {
    const char *path;
    const struct listed_path *older;
} listed_path;

static const listed_path *_Atomic newest;

static void remove_all(void) {
    for (const listed_path *item = newest; item; item = item->older) unlink(item->path);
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
    if (!newest) arrange_removal();
    listed_path *item = kept_memory(sizeof *item);
    const char *slash = strrchr(path, '/');
    const int folder_size = slash ? (int)(slash - path) + 1 : 0;
    char *name = formatted("%.*s.tokenize-XXXXXX", folder_size, path);
    const int descriptor = mkstemp(name);
    if (descriptor < 0) fail("%s: cannot create: %s", path, strerror(errno));
    *item = (listed_path){name, newest};
    newest = item;
    return (temporary){.file = needed(fdopen(descriptor, "wb")), .path = name};
}
