/* Temporary files, which are removed when the program exits or one of the usual signals ends it. */
#pragma once
#include <stdio.h>

typedef struct temporary {
    FILE *file; /* open for writing */
    const char *path;
} temporary;

/* Creates a hidden file, which only its owner can read, in the folder that `path` lies in. An error names `path`. */
temporary create_temporary_beside(const char *path);
