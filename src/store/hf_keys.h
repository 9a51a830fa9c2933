/* Reading and writing single keys of a Hugging Face config.json, by their kinds. */
#pragma once
#include "format/json.h"
#include "model/families.h"

TKI_API const char *tki_hf_key_name(const tki_config_key *key);
/* Whether Python would take the value for true. */
TKI_API bool tki_hf_is_set(tki_json value);
/* Sets an error which says that this word is not among those that are `supported` for the key. */
TKI_API void tki_hf_refuse(tki_json value, const char *key, const char *supported);
/* Sets the field from the object's member. One that is absent leaves the field as it is. */
TKI_API void tki_hf_read_key(tki_json object, const char *name, tki_field_kind kind, void *field);
/* Adds a comma and one member. */
TKI_API void tki_hf_write_key(tki_env *env, tki_text *text, const char *name, tki_field_kind kind, const void *field);
