/* For LD_PRELOAD: makes a process see the folder .trainkit as a Linux NFS client would during one minute.
 *
 * A name that was once missing stays missing, and one that was there stays there for `stat`. The cache is dropped when
 * the process opens the folder itself or changes it. nfs(5) describes this under "Directory entry caching". */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define FOLDER ".trainkit"

typedef struct entry {
    char path[128];
    bool exists;
    struct stat status;
} entry;

enum { MOST_ENTRIES = 64 };
static entry entries[MOST_ENTRIES];
static int entry_count;

static bool is_in_folder(const char *path) { return strncmp(path, FOLDER "/", strlen(FOLDER "/")) == 0; }

static const entry *look_up(const char *path) {
    for (int i = 0; i < entry_count; i++)
        if (strcmp(entries[i].path, path) == 0) return &entries[i];
    if (entry_count == MOST_ENTRIES) entry_count = 0;
    entry *added = &entries[entry_count++];
    snprintf(added->path, sizeof added->path, "%s", path);
    added->exists = fstatat(AT_FDCWD, path, &added->status, 0) == 0;
    return added;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
int stat(const char *path, struct stat *status) {
    if (!is_in_folder(path)) return fstatat(AT_FDCWD, path, status, 0);
    const entry *cached = look_up(path);
    if (!cached->exists) {
        errno = ENOENT;
        return -1;
    }
    *status = cached->status;
    return 0;
}

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const int mode = flags & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    if (strcmp(path, FOLDER) == 0) entry_count = 0;
    if (is_in_folder(path) && !(flags & O_CREAT) && !look_up(path)->exists) {
        errno = ENOENT;
        return -1;
    }
    return openat(AT_FDCWD, path, flags, mode);
}

int rename(const char *from, const char *to) {
    if (is_in_folder(to)) entry_count = 0;
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
