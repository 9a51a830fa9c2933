/* Sets of Unicode characters, as the classes of a regular expression need them.
 *
 * A set is a rising list of edges. Its first range runs from edges[0] up to but not including edges[1], the second from
 * edges[2], and so on. A zeroed set is empty. After a failure to allocate, a set is valid but its content is not. */
#pragma once
#include "text/unicode.h"

typedef struct tki_char_set {
    int32_t *edges;
    int count;
} tki_char_set;

TKI_API bool tki_char_set_has(tki_char_set set, int32_t code);
/* Adds the characters from `first` to `last`, both included. */
TKI_API void tki_char_set_add_range(tki_env *env, tki_char_set *set, int32_t first, int32_t last);
/* Adds the set of char_tables.h that has this name, which is in lower case. One letter stands for all the general
 * categories that begin with it. Returns false if there is no such set. */
TKI_API bool tki_char_set_add_named(tki_env *env, tki_char_set *set, const char *name);
/* Adds the other cases of each letter that the set has. */
TKI_API void tki_char_set_add_cases(tki_env *env, tki_char_set *set);
TKI_API void tki_char_set_unite(tki_env *env, tki_char_set *set, tki_char_set other);
TKI_API void tki_char_set_intersect(tki_env *env, tki_char_set *set, tki_char_set other);
TKI_API void tki_char_set_negate(tki_env *env, tki_char_set *set);
/* Frees the set, and leaves it empty. */
TKI_API void tki_char_set_close(tki_env *env, tki_char_set *set);

/* Whether a character of `first` and one of `second` begin a text that a single character folds to, such as "ss". */
TKI_API bool tki_begins_long_fold(tki_char_set first, tki_char_set second);
/* A hash of the tables, which changes with the version of Unicode. */
TKI_API uint64_t tki_char_tables_fingerprint(void);
