/* The command line of build/tokenize. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct options {
    const char *input, *output, *tokenizer;
    bool overwrite;
    int64_t threads; /* 0 for one on each core */
} options;

/* Exits on --help, on --version and on a mistake. */
options parse_options(int argc, char **argv);
