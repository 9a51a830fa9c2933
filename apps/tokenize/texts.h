/* Reads the texts of --input as build/train reads those of --training_dir. */
#pragma once
#include "counter.h"
#include "options.h"

typedef struct text_reader {
    const options *chosen;
    tk_context *tk;
    tk_tokenizer *tokenizer;    /* between whose words a long text is cut */
    const char *scratch_beside; /* a path in the folder for temporary files */
    counter *counter;           /* is given the texts */
} text_reader;

/* It ends the program if it fails. */
void read_texts(const text_reader *reader);
