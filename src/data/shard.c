/* Writes and reads shards, whose layout shard.h gives. Only the footer has a checksum, so the reader checks every
 * offset that it follows. */
#include "data/shard.h"

#include "base/random.h"

#include <string.h>

enum { TKI_WRITTEN_AT_ONCE = 1 << 20 };

static uint64_t tki_shard_check(tki_shard_footer footer, uint64_t key) {
    const int64_t numbers[] = {footer.version, footer.size,    footer.width, footer.count,      footer.largest,
                               footer.is_text, footer.longest, footer.ids,   footer.has_own_ids};
    for (int i = 0; i < TKI_COUNT(numbers); i++) key = tki_key_at(key, (uint64_t)numbers[i]);
    return tki_key_at(key, footer.fingerprint);
}

void tki_adopt_cache_error(tki_env *env, const tki_env *other) {
    if (other->failed && other->code == TK_ERROR_FILE)
        tki_fail_as(env, TK_ERROR_CACHE, "cannot use the cache folder: %s", other->message);
    tki_adopt_error(env, other);
}

static void tki_shard_flush(tki_env *env, tki_shard_writer *writer) {
    if (!writer->file.open || env->failed) return;
    tki_env writing;
    tki_env_init(&writing, env->allocator);
    tki_writer_write(&writing, &writer->file, writer->bytes, writer->used);
    tki_adopt_cache_error(env, &writing);
    writer->used = 0;
}

/* Adds `size` bytes to the shard, and returns them for the caller to fill; NULL on failure. */
static char *tki_shard_room(tki_env *env, tki_shard_writer *writer, int64_t size) {
    if (writer->used >= TKI_WRITTEN_AT_ONCE) tki_shard_flush(env, writer);
    writer->bytes = (char *)tki_grow(env, writer->bytes, &writer->capacity, writer->used + size + 1, 1, "tokens");
    if (env->failed) return NULL;
    writer->used += size;
    writer->footer.size += size;
    return writer->bytes + writer->used - size;
}

static void tki_shard_put(tki_env *env, tki_shard_writer *writer, const void *from, int64_t size) {
    char *to = tki_shard_room(env, writer, size);
    if (to && size) memcpy(to, from, (size_t)size);
}

/* Writes each id as `width` bytes, the lowest first. */
static void tki_shard_put_ids(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width) {
    char *to = tki_shard_room(env, writer, count * width);
    if (!to) return;
    for (int64_t i = 0; i < count; i++) {
        writer->footer.largest = tki_max(writer->footer.largest, ids[i]);
        for (int byte = 0; byte < width; byte++) *to++ = (char)((uint32_t)ids[i] >> (8 * byte));
    }
}

void tki_shard_add_tokens(tki_env *env, tki_shard_writer *writer, const int32_t *ids, int64_t count, int width) {
    writer->footer.width = width;
    writer->footer.count += count;
    tki_shard_put_ids(env, writer, ids, count, width);
}

/* Writes the index page that holds the latest row. */
static void tki_shard_put_page(tki_env *env, tki_shard_writer *writer) {
    const int64_t page = (writer->footer.count - 1) / TKI_PAGE_ROWS;
    const int64_t rows = writer->footer.count - page * TKI_PAGE_ROWS;
    writer->page_offsets = (int64_t *)tki_grow(env, writer->page_offsets, &writer->page_offsets_capacity, page + 1,
                                               sizeof(int64_t), "the places of rows");
    if (env->failed) return;
    writer->page_offsets[page] = writer->footer.size;
    tki_shard_put(env, writer, writer->page, rows * (int64_t)sizeof *writer->page);
}

void tki_shard_add_row(tki_env *env, tki_shard_writer *writer, tk_data_record row) {
    tki_shard_footer *footer = &writer->footer;
    tki_row_place *place = &writer->page[footer->count % TKI_PAGE_ROWS];
    place->offset = footer->size;
    place->count = (int32_t)tki_min(row.count, INT32_MAX);
    place->has_labels = row.labels != NULL;
    footer->count++;
    footer->longest = tki_max(footer->longest, place->count);
    footer->ids += place->count;
    tki_shard_put_ids(env, writer, row.ids, place->count, sizeof(int32_t));
    if (row.labels) tki_shard_put_ids(env, writer, row.labels, place->count, sizeof(int32_t));
    if (footer->count % TKI_PAGE_ROWS == 0) tki_shard_put_page(env, writer);
}

/* The bytes of the table that has each index page's offset. */
static int64_t tki_page_table_size(int64_t rows) {
    return tki_ceil_div(rows, TKI_PAGE_ROWS) * (int64_t)sizeof(int64_t);
}

void tki_shard_finish(tki_env *env, tki_shard_writer *writer, uint64_t key) {
    const int64_t rows = writer->footer.width ? 0 : writer->footer.count;
    if (rows % TKI_PAGE_ROWS) tki_shard_put_page(env, writer);
    tki_shard_put(env, writer, writer->page_offsets, tki_page_table_size(rows));
    tki_free(env, writer->page_offsets);
    tki_shard_footer footer = writer->footer;
    footer.version = TKI_SHARD_VERSION;
    footer.check = tki_shard_check(footer, key);
    tki_shard_put(env, writer, &footer, sizeof footer);
    tki_shard_flush(env, writer);
}

bool tki_shard_open(tki_shard *shard, const char *bytes, int64_t size, uint64_t key) {
    const int64_t footer_offset = size - (int64_t)sizeof shard->footer;
    if (footer_offset < 0) return false;
    shard->bytes = bytes;
    memcpy(&shard->footer, bytes + footer_offset, sizeof shard->footer);
    return shard->footer.version == TKI_SHARD_VERSION && shard->footer.size == footer_offset &&
           shard->footer.check == tki_shard_check(shard->footer, key);
}

static bool tki_shard_holds(const tki_shard *shard, int64_t offset, int64_t size) {
    return offset >= 0 && offset <= shard->footer.size - size;
}

/* Copies bytes of the shard, if it has them. */
static bool tki_shard_get(const tki_shard *shard, int64_t offset, void *to, int64_t size) {
    if (!tki_shard_holds(shard, offset, size)) return false;
    memcpy(to, shard->bytes + offset, (size_t)size);
    return true;
}

/* Looks a row up in the index. Returns false if the index is damaged. */
static bool tki_shard_find_row(const tki_shard *shard, int64_t number, tki_row_place *place) {
    const int64_t page_table = shard->footer.size - tki_page_table_size(shard->footer.count);
    int64_t page_offset;
    const int64_t table_entry = page_table + number / TKI_PAGE_ROWS * (int64_t)sizeof page_offset;
    if (!tki_shard_get(shard, table_entry, &page_offset, sizeof page_offset)) return false;
    if (!tki_shard_holds(shard, page_offset, 0)) return false;
    const int64_t page_entry = page_offset + number % TKI_PAGE_ROWS * (int64_t)sizeof *place;
    if (!tki_shard_get(shard, page_entry, place, sizeof *place)) return false;

    if (place->count < 0 || (place->has_labels != 0 && place->has_labels != 1)) return false;
    const int64_t id_size = sizeof(int32_t);
    const int64_t arrays = place->has_labels ? 2 : 1;
    return place->offset % id_size == 0 && tki_shard_holds(shard, place->offset, arrays * place->count * id_size);
}

tk_data_record tki_shard_row(void *shard, int64_t number) {
    const tki_shard *self = (const tki_shard *)shard;
    tk_data_record row = TK_ZERO;
    tki_row_place place;
    if (!tki_shard_find_row(self, number, &place)) {
        row.error = "the cached file is damaged; remove it";
        return row;
    }
    row.ids = (const int32_t *)(const void *)(self->bytes + place.offset);
    row.labels = place.has_labels ? row.ids + place.count : NULL;
    row.count = place.count;
    return row;
}
