/* Reads the pre-tokenizer of a tokenizer.json, and turns each of its kinds into the steps of pre_tokenizer.h. */
#pragma once
#include "text/encoding.h"

/* The patterns that `tokenizers` builds in, and that fingerprints have to know too. */
#define TKI_BYTE_LEVEL_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define TKI_DIGITS_PATTERN "\\p{step.digit}"

/* The `source_hash` of a step that splits by this pattern. */
TKI_API uint64_t tki_hash_pattern(const char *text, int64_t size, bool is_literal);

/* It takes that member of the file. The normalizer has to be read first. */
TKI_API void tki_read_pre_tokenizer(tki_encoding *encoding, tki_json pre_tokenizer);
/* Adds the steps of a ByteLevel pre-tokenizer. Errors are reported at `place`. */
TKI_API void tki_add_byte_level(tki_encoding *encoding, tki_json place, bool add_prefix_space, bool use_regex);
