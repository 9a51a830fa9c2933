/* Turns a text file into token ids: a JSON array on standard output, or a shard in llm.c's format. */
#pragma once
#include "options.h"

/* It ends the program if it fails. */
void encode(const options *chosen);
