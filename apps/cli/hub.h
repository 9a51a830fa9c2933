/* Models by name, from the Hugging Face Hub, in the cache that huggingface_hub uses too. */
#pragma once
#include <stdbool.h>

typedef enum hub_files {
    HUB_SMALL_FILES, /* the configuration, the tokenizer and the chat template */
    HUB_ALL_FILES    /* those and the weights, which may be a PEFT adapter's */
} hub_files;

/* Whether there is no file or folder at this path, and it has the form of a name on the Hub. */
bool is_hub_name(const char *path);
/* The folder of a model. A path that is not a name on the Hub, or is NULL, is returned as it is. A name gives its
 * snapshot in the cache, into which the missing files are downloaded first. The result lasts as long as the program.
 * On failure it prints an error, and exits with 1. */
const char *model_folder(const char *path, hub_files files);
