/* These are the files that src/store/companions_read.c and src/store/hf_weights.c read, and those of a PEFT adapter. */
#include "hub_contents.h"

#include "hub_name.h"
#include "json.h"

#include <string.h>

const char *const hub_main_files[] = {
    HUB_CONFIG, HUB_ADAPTER_CONFIG, "tokenizer.json", "vocab.json", "tokenizer.model", NULL,
};

const char *const hub_extra_files[] = {
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    NULL,
};

static bool is_listed(hub_shards shards, const char *name) {
    /* Neighbouring tensors are mostly in one shard, so the search starts with the newest. */
    for (int64_t i = shards.count - 1; i >= 0; i--)
        if (strcmp(shards.names[i], name) == 0) return true;
    return false;
}

hub_shards hub_list_shards(hub_snapshot snapshot) {
    arena *memory = snapshot.cache.memory;
    const parsed_json index = read_json_file(memory, hub_snapshot_path(snapshot, HUB_WEIGHTS_INDEX));
    if (index.error) return (hub_shards){.error = index.error};
    const json map = json_get(index.value, "weight_map");
    if (map.kind != JSON_OBJECT || map.count == 0) return (hub_shards){.error = "it lists no shards"};

    hub_shards shards = {.names = arena_take(memory, map.count * (int64_t)sizeof *shards.names)};
    for (const json *entry = map.items; entry < map.items + map.count; entry++) {
        if (entry->kind != JSON_STRING) return (hub_shards){.error = "a shard's name is not a string"};
        const char *name = entry->text.bytes;
        const bool holds_nul = (int64_t)strlen(name) != entry->text.count;
        if (holds_nul || !hub_is_file_name(name))
            return (hub_shards){.error = arena_format(memory, "a shard is not a plain file name: \"%s\"", name)};
        if (!is_listed(shards, name)) shards.names[shards.count++] = name;
    }
    return shards;
}

bool hub_has_model(hub_snapshot snapshot) {
    if (!hub_snapshot_has(snapshot, HUB_CONFIG)) return false;
    if (hub_snapshot_has(snapshot, HUB_WEIGHTS)) return true;
    const hub_shards shards = hub_list_shards(snapshot);
    for (int64_t i = 0; i < shards.count; i++)
        if (!hub_snapshot_has(snapshot, shards.names[i])) return false;
    return !shards.error;
}

bool hub_has_adapter(hub_snapshot snapshot) {
    return hub_snapshot_has(snapshot, HUB_ADAPTER_CONFIG) && hub_snapshot_has(snapshot, HUB_ADAPTER_WEIGHTS);
}

bool hub_is_complete(hub_snapshot snapshot, hub_files files) {
    if (files == HUB_ALL_FILES) return hub_has_adapter(snapshot) || hub_has_model(snapshot);
    for (const char *const *file = hub_main_files; *file; file++)
        if (hub_snapshot_has(snapshot, *file)) return true;
    return false;
}
