/* Data folders, the cache's shards and tokenizers. */
#include "base/file.h"
#include "data/loader.h"
#include "data/shard.h"
#include "fuzz.h"

#include <string.h>

enum { VOCAB = 1000 };

void read_decoded_batches(tk_context *tk, const tk_dataset *dataset, const tk_file_decoder *decoder) {
    const tk_loader_desc desc = {.datasets = dataset,
                                 .dataset_count = 1,
                                 .batch = 3,
                                 .length = 5,
                                 .vocab = VOCAB,
                                 .cache = "../cache",
                                 .on_demand = true,
                                 .decoders = decoder,
                                 .decoder_count = decoder ? 1 : 0};
    tk_loader *loader = tk_load(tk, desc);
    for (int step = 0; step < 2; step++) {
        const tk_batch batch = tk_next(loader);
        for (int64_t i = 0; i < batch.samples * batch.length; i++)
            REQUIRE(tki_is_id(batch.tokens[i], false, VOCAB) && tki_is_id(batch.targets[i], true, VOCAB));
    }
    tk_loader_free(loader);
    tki_remove_folder(desc.cache);
}

void read_batches(tk_context *tk, const tk_dataset *dataset) { read_decoded_batches(tk, dataset, NULL); }

/* Text, JSONL, gzip and token shards, each told from its content. */
void fuzz_data(tk_context *tk, tk_bytes input) {
    unpack(input);
    read_batches(tk, &(tk_dataset){.path = "."});
}

/* A shard of rows whose end is whole, and whose content is not. The last byte is their number. */
void fuzz_cache(tk_context *tk, tk_bytes input) {
    if (!input.count) return;
    tki_shard shard = {input.bytes, {.size = input.count - 1, .count = input.bytes[input.count - 1] & 0xFF}};
    read_batches(tk, &(tk_dataset){.read = tki_shard_row, .user = &shard, .records = shard.footer.count});
}

/* The text is the end of the input. In pieces it has the ids of the whole, and those can be decoded. */
void fuzz_tokenizer(tk_context *tk, tk_bytes input) {
    unpack(input);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, ".");
    const int64_t size = tki_min(input.count, 160), piece = 1 + input.count % 13;
    const char *const text = input.bytes + input.count - size;
    const tk_tokens whole = tk_encode(tokenizer, text, size);
    int32_t *ids = tki_alloc(&tk->env, whole.count, sizeof *ids, "ids");
    if (!ids) return;
    memcpy(ids, whole.ids, (size_t)whole.count * sizeof *ids);
    int64_t count = 0;
    for (int64_t at = 0; at < size; at += piece) {
        const tk_tokens part = tk_encode_piece(tokenizer, text + at, tki_min(piece, size - at), at + piece >= size);
        for (int64_t i = 0; i < part.count; i++, count++) REQUIRE(count < whole.count && part.ids[i] == ids[count]);
    }
    REQUIRE(count == whole.count && tk_decode(tokenizer, ids, count).bytes);
    tki_free(&tk->env, ids);
}
