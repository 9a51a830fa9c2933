/* Spells a byte-level BPE tokenizer as Hugging Face's tokenizer.json. The ids are those of the special tokens, then of
 * the bytes, and then of the merges. The file is its head followed by its model. */
#pragma once
#include "merges.h"
#include "options.h"

/* All that is known before training: the special tokens, and how a text is split into words. */
tk_bytes tokenizer_head(arena *memory, token_list special);
/* The vocabulary and the merges. */
tk_bytes tokenizer_model(arena *memory, token_list special, learned_merges learned);
