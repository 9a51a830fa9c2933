/* The linker sends hub_driver's calls of these functions here. Sleeps and fsync take no time. FAULT may be:
 *
 *     full-disk    the disk is full once 50000 bytes have been written
 *     no-links     the file system has no symbolic links
 *     no-locks     the file system has no flock
 *     fast-clock   six more seconds pass with each write */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int __real_clock_gettime(clockid_t clock, struct timespec *now);
int __real_flock(int descriptor, int operation);
int __real_symlink(const char *target, const char *path);
ssize_t __real_write(int descriptor, const void *bytes, size_t count);

static size_t room_on_disk = 50000;
static time_t skipped_seconds;

static bool has_fault(const char *name) {
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

static int failure(int error) {
    errno = error;
    return -1;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *now) {
    const int result = __real_clock_gettime(clock, now);
    now->tv_sec += skipped_seconds;
    return result;
}

int __wrap_flock(int descriptor, int operation) {
    return has_fault("no-locks") ? failure(ENOSYS) : __real_flock(descriptor, operation);
}

int __wrap_fsync(int descriptor) {
    (void)descriptor;
    return 0;
}

int __wrap_nanosleep(const struct timespec *pause, struct timespec *left) {
    (void)pause, (void)left;
    return 0;
}

int __wrap_symlink(const char *target, const char *path) {
    return has_fault("no-links") ? failure(EPERM) : __real_symlink(target, path);
}

ssize_t __wrap_write(int descriptor, const void *bytes, size_t count) {
    if (has_fault("fast-clock")) skipped_seconds += 6;
    if (has_fault("full-disk")) {
        if (room_on_disk == 0) return failure(ENOSPC);
        if (count > room_on_disk) count = room_on_disk;
        room_on_disk -= count;
    }
    return __real_write(descriptor, bytes, count);
}
