/* Which of a model's files trainkit reads, and whether a snapshot has them. */
#pragma once
#include "hub.h"
#include "hub_cache.h"

#define HUB_CONFIG "config.json"
#define HUB_WEIGHTS "model.safetensors"
#define HUB_WEIGHTS_INDEX "model.safetensors.index.json"
#define HUB_ADAPTER_CONFIG "adapter_config.json"
#define HUB_ADAPTER_WEIGHTS "adapter_model.safetensors"

/* The small files are in two lists, which end with NULL. Every model, adapter or tokenizer has one of the main files at
 * least. The extra files only add to those. */
extern const char *const hub_main_files[];
extern const char *const hub_extra_files[];

typedef struct hub_shards {
    const char **names; /* each once, and each a name that hub_is_file_name accepts */
    int64_t count;
    const char *error; /* NULL, or what is wrong with the index; it may quote the index */
} hub_shards;

/* The shards that the snapshot's index lists. */
hub_shards hub_list_shards(hub_snapshot snapshot);

/* Whether the snapshot has a configuration and all the weights that go with it. */
bool hub_has_model(hub_snapshot snapshot);
bool hub_has_adapter(hub_snapshot snapshot);
/* Whether the snapshot is complete, as far as can be told without the Hub. Python marks only some of the files that a
 * commit lacks, so a small file that is not there is taken not to exist. */
bool hub_is_complete(hub_snapshot snapshot, hub_files files);
