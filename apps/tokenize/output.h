/* The file that the program writes. It is written under a temporary name, and gets its own only once it is whole.
 *
 * An existing file is not replaced without --overwrite. It is compared with what would be written instead, so that the
 * same command can be run twice. Each function ends the program if it fails. */
#pragma once
#include "options.h"

#include <stdio.h>
#include <sys/stat.h>

typedef struct output {
    FILE *file;
    const char *name;
    const char *kind;           /* what it holds, such as "shard" */
    const char *temporary_path; /* of `file`, if that is a new one */
    bool compares;              /* `file` is the existing one, which is only read */
    bool replaces;              /* the new one may take the place of another */
} output;

/* Opens --output. It fails now, before any work is done, if the file cannot be made. */
output open_output(const options *chosen, const char *kind);
void write_output(const output *to, const void *bytes, size_t size);
void seek_output(const output *to, long offset);
/* Gives the file its name, with no permissions beyond the `allowed` ones. Its position has to be at its end. */
void close_output(const output *to, mode_t allowed);
