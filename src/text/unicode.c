/* UTF-8 and NFC, over the tables in unicode_tables.h. NFC follows Unicode Standard Annex 15: decompose, sort the
 * combining marks, compose. Most text cannot change, and is copied as it is. */
#include "text/unicode.h"

#include "base/random.h"
#include "base/utf8.h"
#include "text/unicode_tables.h"

#include <string.h>

/* Hangul syllables are composed by arithmetic, of a leading consonant, a vowel and one of 27 trailing ones or none. */
enum { TKI_SYLLABLE = 0xAC00, TKI_LEAD = 0x1100, TKI_VOWEL = 0x1161, TKI_NO_TAIL = 0x11A7 }; /* the first of each */
enum { TKI_LEADS = 19, TKI_VOWELS = 21, TKI_TAILS = 28 };
enum { TKI_MOST_PARTS = 4 }; /* that a character decomposes into */

/* Reads triples of a character and its two parts, each stored as the difference from the triple before. */
static void tki_unpack_parts(tki_env *env, tki_unicode *unicode, const int32_t *deltas, int count, bool composed) {
    int32_t code = 0;
    int32_t first = 0, second = 0;
    for (int i = 0; i < count; i += 3) {
        code += deltas[i];
        first += deltas[i + 1];
        second += deltas[i + 2];
        tki_pairs_set(env, &unicode->parts, code, 0, first, second);
        if (composed) {
            tki_pairs_set(env, &unicode->composed, first, second, code, 0);
            unicode->kinds[second] |= TKI_CHAR_UNSTABLE;
        } else {
            unicode->kinds[code] |= TKI_CHAR_UNSTABLE;
        }
    }
}

static void tki_unpack_kinds(tki_unicode *unicode) {
    int32_t first = 0;
    for (int i = 0; i < TKI_COUNT(tki_kind_runs); i += 2) {
        const int32_t length = tki_kind_runs[i];
        memset(unicode->kinds + first, tki_kind_runs[i + 1], (size_t)length);
        first += length;
    }
}

static void tki_unpack_combining_classes(tki_env *env, tki_unicode *unicode) {
    int32_t first = 0;
    for (int i = 0; i < TKI_COUNT(tki_order_runs); i += 2) {
        const int32_t length = tki_order_runs[i];
        const int32_t combining_class = tki_order_runs[i + 1];
        for (int32_t code = first; combining_class && code < first + length; code++) {
            tki_pairs_set(env, &unicode->combining_classes, code, 0, combining_class, 0);
            unicode->kinds[code] |= TKI_CHAR_UNSTABLE;
        }
        first += length;
    }
}

void tki_unicode_open(tki_env *env, tki_unicode *unicode, bool nfc) {
    unicode->kinds = (uint8_t *)tki_alloc_raw(env, TKI_CHARS, "Unicode's tables");
    if (!unicode->kinds) return;
    tki_unpack_kinds(unicode);
    for (int i = 0; i < TKI_COUNT(tki_kind_runs); i++)
        unicode->fingerprint = tki_key_at(unicode->fingerprint, (uint64_t)tki_kind_runs[i]);
    if (!nfc) return;

    /* Unicode only ever adds to these tables, so their sizes tell its versions apart. */
    unicode->fingerprint += sizeof tki_order_runs + sizeof tki_composed + sizeof tki_decomposed;
    tki_unpack_combining_classes(env, unicode);
    tki_unpack_parts(env, unicode, tki_composed, TKI_COUNT(tki_composed), true);
    tki_unpack_parts(env, unicode, tki_decomposed, TKI_COUNT(tki_decomposed), false);
    for (int i = 0; i < TKI_VOWELS; i++) unicode->kinds[TKI_VOWEL + i] |= TKI_CHAR_UNSTABLE;
    for (int i = 1; i < TKI_TAILS; i++) unicode->kinds[TKI_NO_TAIL + i] |= TKI_CHAR_UNSTABLE;
}

void tki_unicode_close(tki_env *env, tki_unicode *unicode) {
    tki_free(env, unicode->kinds);
    tki_free(env, unicode->combining_classes.slots);
    tki_free(env, unicode->parts.slots);
    tki_free(env, unicode->composed.slots);
}

/* The first byte of a character has `size` ones, a zero and its highest bits. Each later byte holds six more. */
tki_char tki_wide_char_at(const char *at, const char *end) {
    const int size = tki_utf8_size(at, end);
    if (!size) {
        const tki_char invalid = {TKI_INVALID_BYTE + (*at & 0xFF), 1};
        return invalid;
    }
    tki_char found = {*at & (0x7F >> size), size};
    for (int i = 1; i < size; i++) found.code = (found.code << 6) | (at[i] & 0x3F);
    return found;
}

tki_char tki_char_before(const char *start, const char *at) {
    int size = 1;
    while (size < 4 && size < at - start && tki_continues_char(at[-size])) size++;
    const tki_char found = tki_char_at(at - size, at);
    return found.size == size ? found : tki_char_at(at - 1, at);
}

int tki_put_char(char *to, int32_t code) {
    const bool is_invalid_byte = code >= TKI_INVALID_BYTE && code <= TKI_INVALID_BYTE + 0xFF;
    if (code < 0x80 || is_invalid_byte) {
        *to = (char)(code & 0xFF);
        return 1;
    }
    int size = 2;
    if (code >= 0x800) size = 3;
    if (code >= 0x10000) size = 4;
    for (int i = size - 1; i > 0; i--) {
        to[i] = (char)(0x80 | (code & 0x3F));
        code >>= 6;
    }
    const int leading_ones = (0xFF00 >> size) & 0xFF;
    *to = (char)(leading_ones | code);
    return size;
}

/* 0 for a starter, which is any character but a combining mark. */
static int32_t tki_combining_class(const tki_unicode *unicode, int32_t code) {
    const tki_pair *found = tki_pairs_find(&unicode->combining_classes, code, 0);
    return found ? found->first : 0;
}

/* Writes a character's full decomposition, and returns its length. Only a first part has parts of its own. Hangul stays
 * whole, since it would be put together again. */
static int tki_decompose(const tki_unicode *unicode, int32_t code, int32_t *to) {
    int32_t seconds[TKI_MOST_PARTS]; /* from the last to the first */
    int count = 0;
    for (;;) {
        const tki_pair *parts = tki_pairs_find(&unicode->parts, code, 0);
        if (!parts) break;
        if (parts->second) seconds[count++] = parts->second;
        code = parts->first;
    }
    to[0] = code;
    for (int i = 0; i < count; i++) to[count - i] = seconds[i];
    return count + 1;
}

/* The character that the two make, or 0. */
static int32_t tki_compose(const tki_unicode *unicode, int32_t first, int32_t second) {
    /* These are unsigned, so that a code below its range becomes one far above it. */
    const uint32_t lead = (uint32_t)(first - TKI_LEAD);
    const uint32_t vowel = (uint32_t)(second - TKI_VOWEL);
    const uint32_t syllable = (uint32_t)(first - TKI_SYLLABLE);
    const uint32_t tail = (uint32_t)(second - TKI_NO_TAIL);
    if (lead < TKI_LEADS && vowel < TKI_VOWELS) return TKI_SYLLABLE + (int32_t)(lead * TKI_VOWELS + vowel) * TKI_TAILS;
    const bool lacks_tail = syllable < TKI_LEADS * TKI_VOWELS * TKI_TAILS && syllable % TKI_TAILS == 0;
    if (lacks_tail && tail > 0 && tail < TKI_TAILS) return first + (int32_t)tail;
    const tki_pair *whole = tki_pairs_find(&unicode->composed, first, second);
    return whole ? whole->first : 0;
}

/* A stable sort by combining class. It makes one pass for each class that occurs, so a long run takes linear time. */
static void tki_sort_marks(const tki_unicode *unicode, const int32_t *marks, int64_t count, int32_t *to) {
    int64_t done = 0;
    int32_t wanted = 0;
    while (done < count) {
        int32_t next_higher = INT32_MAX;
        for (int64_t i = 0; i < count; i++) {
            const int32_t found = tki_combining_class(unicode, marks[i]);
            if (found == wanted) to[done++] = marks[i];
            if (found > wanted && found < next_higher) next_higher = found;
        }
        wanted = next_higher;
    }
}

/* Canonical ordering: the starters stay where they are, and each run of marks between them is sorted. */
static void tki_order_marks(const tki_unicode *unicode, const int32_t *codes, int64_t count, int32_t *to) {
    int64_t first = 0;
    while (first < count) {
        int64_t end = first;
        while (end < count && tki_combining_class(unicode, codes[end])) end++;
        tki_sort_marks(unicode, codes + first, end - first, to + first);
        if (end < count) to[end] = codes[end];
        first = end + 1;
    }
}

/* Canonical composition, in place. A character joins the last starter if the two compose, unless one of the same or a
 * higher class stands between them. Returns how many are left. */
static int64_t tki_compose_all(const tki_unicode *unicode, int32_t *codes, int64_t count) {
    int64_t kept = 0;
    int64_t starter = -1;
    for (int64_t i = 0; i < count; i++) {
        const int32_t own_class = tki_combining_class(unicode, codes[i]);
        const bool reaches_starter =
            starter >= 0 && (starter == kept - 1 || tki_combining_class(unicode, codes[kept - 1]) < own_class);
        const int32_t whole = reaches_starter ? tki_compose(unicode, codes[starter], codes[i]) : 0;
        if (whole) {
            codes[starter] = whole;
        } else {
            if (own_class == 0) starter = kept;
            codes[kept++] = codes[i];
        }
    }
    return kept;
}

static void tki_append_cluster(const tki_unicode *unicode, tki_scratch *scratch, tki_buffer *buffer, const char *at,
                               const char *end) {
    const int64_t most = 2 * (end - at); /* no character has more parts than twice its bytes */
    int32_t *parts = (int32_t *)tki_buffer_room(scratch, &scratch->symbols, 2 * most * (int64_t)sizeof *parts);
    char *to = (char *)tki_buffer_room(scratch, buffer, 4 * most);
    if (!parts || !to) return;
    int64_t count = 0;
    while (at < end) {
        const tki_char next = tki_char_at(at, end);
        count += tki_decompose(unicode, next.code, parts + count);
        at += next.size;
    }
    int32_t *ordered = parts + most;
    tki_order_marks(unicode, parts, count, ordered);
    count = tki_compose_all(unicode, ordered, count);
    for (int64_t i = 0; i < count; i++) to += tki_put_char(to, ordered[i]);
    buffer->size = to - buffer->bytes;
}

static const char *tki_skip_unstable(const tki_unicode *unicode, const char *at, const char *end) {
    while (at < end) {
        const tki_char next = tki_char_at(at, end);
        if (!(unicode->kinds[next.code] & TKI_CHAR_UNSTABLE)) break;
        at += next.size;
    }
    return at;
}

/* Only a cluster can change, which is a run of unstable characters together with the character before it. */
void tki_append_nfc(const tki_unicode *unicode, tki_scratch *scratch, tki_buffer *buffer, const char *at,
                    const char *end) {
    const char *copied = at; /* all before this has been appended */
    const char *cluster = at;
    while (at < end) {
        const tki_char next = tki_char_at(at, end);
        if (unicode->kinds[next.code] & TKI_CHAR_UNSTABLE) {
            at = tki_skip_unstable(unicode, at, end);
            tki_buffer_add(scratch, buffer, copied, cluster - copied);
            tki_append_cluster(unicode, scratch, buffer, cluster, at);
            copied = at;
        } else {
            cluster = at;
            at += next.size;
        }
    }
    tki_buffer_add(scratch, buffer, copied, end - copied);
}
