/* The part of a tokenizer's fingerprint that comes from its options.
 *
 * The fingerprint of the ids is a sum over facts, so that their order and spelling in the files do not matter.
 * Checkpoints store it, so it has to stay the same from one release to the next. */
#pragma once
#include "text/encoding.h"

TKI_API uint64_t tki_hash_fact(const char *name, int64_t a, int64_t b);

/* The sum of the facts of the normalizer, the pre-tokenizer and the model's options. */
TKI_API uint64_t tki_hash_options(const tki_encoding *encoding);
/* A hash of the Unicode tables that the ids depend on. */
TKI_API uint64_t tki_hash_unicode_tables(const tki_encoding *encoding);
