/* Trains a byte-level BPE tokenizer on the texts of --input, and writes it to --output as a tokenizer.json. */
#pragma once
#include "options.h"

/* It ends the program if it fails. */
void train(const options *chosen);
