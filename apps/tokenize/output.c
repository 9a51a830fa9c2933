/* Writes an output, or compares it with the file that is there. output.h has the rules. */
#define _POSIX_C_SOURCE 200809L
#include "output.h"

#include "apps/cli/flags.h"
#include "report.h"
#include "temporary.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum { COMPARED_AT_ONCE = 1 << 16 }; /* bytes */

static _Noreturn void refuse_to_replace(const output *to) {
    fail("%s: exists, and is not the %s that this command makes; name another --output, or give --overwrite 1",
         to->name, to->kind);
}

static _Noreturn void fail_to_write(const output *to) { fail("%s: cannot write: %s", to->name, strerror(errno)); }

output open_output(const options *chosen, const char *kind) {
    output to = {.name = chosen->output, .kind = kind, .replaces = chosen->overwrite};
    struct stat old;
    const bool exists = stat(to.name, &old) == 0;
    if (!exists && errno == ENAMETOOLONG) fail_to_write(&to);
    if (exists && !S_ISREG(old.st_mode)) fail("%s: cannot write: it is a folder, a pipe or a device", to.name);
    struct stat entry;
    const bool name_is_taken = lstat(to.name, &entry) == 0; /* as it is by a dangling link too */
    if (name_is_taken && !to.replaces) {
        to.compares = true;
        to.file = fopen(to.name, "rb");
        if (!to.file) refuse_to_replace(&to);
    } else {
        const temporary hidden = create_temporary_beside(to.name);
        to.file = hidden.file;
        to.temporary_path = hidden.path;
    }
    return to;
}

/* Checks that these are the next bytes of the existing file. */
static void compare(const output *with, const char *bytes, size_t size) {
    char present[COMPARED_AT_ONCE];
    for (size_t done = 0; done < size; done += sizeof present) {
        const size_t wanted = size - done < sizeof present ? size - done : sizeof present;
        const size_t found = fread(present, 1, wanted, with->file);
        if (ferror(with->file)) fail("%s: cannot read: %s", with->name, strerror(errno));
        if (found != wanted || memcmp(present, bytes + done, wanted) != 0) refuse_to_replace(with);
    }
}

void write_output(const output *to, const void *bytes, size_t size) {
    if (to->compares) {
        compare(to, bytes, size);
    } else if (fwrite(bytes, 1, size, to->file) != size) {
        fail_to_write(to);
    }
}

void seek_output(const output *to, long offset) {
    if (fseek(to->file, offset, SEEK_SET)) fail_to_write(to);
}

/* A new file gets what the umask leaves, and an existing one can only lose permissions. */
static void set_permissions(const output *to, mode_t allowed) {
    struct stat status;
    if (fstat(fileno(to->file), &status)) return;
    const mode_t mask = umask(0); /* it can only be read by setting it */
    umask(mask);
    const mode_t wanted = to->compares ? status.st_mode : 0666 & ~mask;
    fchmod(fileno(to->file), wanted & allowed); /* some file systems have no modes */
}

/* Makes a new name last, where the file system can. */
static void sync_folder_of(const char *path) {
    const char *slash = strrchr(path, '/');
    const char *folder = slash ? formatted("%.*s/", (int)(slash - path), path) : ".";
    const int descriptor = open(folder, O_RDONLY);
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

/* Unlike rename, link fails if a file has taken the name in the meantime. Some file systems have no links. */
static void give_name(const output *to) {
    if (!to->replaces && link(to->temporary_path, to->name) == 0) {
        unlink(to->temporary_path);
    } else if (!to->replaces && errno == EEXIST) {
        fail("%s: another program has made this file in the meantime; it is left as it is", to->name);
    } else if (rename(to->temporary_path, to->name)) {
        fail_to_write(to);
    }
    sync_folder_of(to->name);
}

void close_output(const output *to, mode_t allowed) {
    if (to->compares && fgetc(to->file) != EOF) refuse_to_replace(to);
    set_permissions(to, allowed);
    if (to->compares) {
        fclose(to->file);
        return;
    }
    if (fflush(to->file) || fsync(fileno(to->file)) || fclose(to->file)) fail_to_write(to);
    give_name(to);
}
