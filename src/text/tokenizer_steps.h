/* The steps of a tokenizer.json that come before and after its words: the normalizer, the decoder and the
 * post-processor. Each is one step or a Sequence of them. Only the sequences that real models use are implemented, as
 * options of a tki_encoding. Anything else is an error that names it, and is never ignored. */
#pragma once
#include "format/json.h"
#include "text/encoding.h"

/* Sets the error that this value, which is a `what`, is not implemented, and quotes it. Returns false. */
TKI_API bool tki_not_implemented(tki_json value, const char *what);
/* Reads a boolean, or returns `fallback` if the value is absent or null. */
TKI_API bool tki_json_bool_or(tki_json value, bool fallback);
/* Reads a string that has to be one character. */
TKI_API int32_t tki_json_char(tki_json value);
/* Reads which words a Metaspace step, of the pre-tokenizer or of the decoder, puts a space in front of. */
TKI_API tki_prefix tki_read_prepend_scheme(tki_json step);

/* Each takes that member of the file. The decoder is read after the pre-tokenizer and the model. */
TKI_API void tki_read_normalizer(tki_encoding *encoding, tki_json normalizer);
TKI_API void tki_read_decoder(tki_encoding *encoding, tki_json decoder);
/* Returns the id that it puts in front of a text, as a value of the file; absent if there is none. */
TKI_API tki_json tki_read_post_processor(tki_json post_processor);
