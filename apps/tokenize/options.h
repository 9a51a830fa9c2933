/* The command line of build/tokenize. */
#pragma once
#include "apps/cli/flags.h"

#define END_TOKEN "<|endoftext|>"

typedef struct token_list {
    const char **names;
    int64_t count;
} token_list;

typedef struct options {
    const char *input, *output;
    bool overwrite;
    int64_t threads; /* 0 for one on each core */

    /* For encoding. */
    const char *tokenizer;

    /* For training. */
    bool train;
    int64_t vocab_size;
    const char *special_tokens, *text_column;
    int dataset_type;   /* a tk_data_format */
    path_list inputs;   /* the paths in `input` */
    token_list special; /* END_TOKEN, and then those in `special_tokens` */
} options;

/* Exits on --help, on --version and on a mistake. */
options parse_options(int argc, char **argv);
