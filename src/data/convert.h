/* Converts text, JSONL or a callback's texts into a shard, or passes the texts on unencoded. convert.c has the rules.
 */
#pragma once
#include "data/corpus.h"
#include "data/shard.h"

typedef struct tki_conversion {
    tk_context *tk;
    const tk_loader_desc *desc; /* with its defaults filled in */
    const tk_dataset *source;   /* likewise */
    const tki_corpus *corpus;   /* empty for a callback */
} tki_conversion;

/* The id that follows each document and completion; -1 if the tokenizer names none. */
TKI_API int32_t tki_end_token_of(tki_env *env, const tk_loader_desc *desc);
/* A hash that changes with whatever the shard depends on, apart from the files. */
TKI_API uint64_t tki_conversion_key(const tki_conversion *conversion);
/* Is called often during a conversion, with the share of it that is done, from 0 to 1. */
typedef void (*tki_conversion_progress)(void *user, double share);
/* Adds all the data to the shard. */
TKI_API void tki_convert(const tki_conversion *conversion, tki_shard_writer *shard, tki_conversion_progress progress,
                         void *progress_user);
/* Gives the corpus's texts to `take` instead, as tk_read_texts describes. */
TKI_API void tki_pass_texts(const tki_conversion *conversion, tk_text_fn take, void *user,
                            tki_conversion_progress progress, void *progress_user);
