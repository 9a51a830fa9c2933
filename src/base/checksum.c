#include "base/checksum.h"

#include <stdio.h>
#include <string.h>

#define TKI_PRIME_1 0x9E3779B185EBCA87ULL
#define TKI_PRIME_2 0xC2B2AE3D27D4EB4FULL
#define TKI_PRIME_3 0x165667B19E3779F9ULL
#define TKI_PRIME_4 0x85EBCA77C2B2AE63ULL
#define TKI_PRIME_5 0x27D4EB2F165667C5ULL

static uint64_t tki_rotated(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
static uint64_t tki_stirred(uint64_t lane, uint64_t word) {
    return tki_rotated(lane + word * TKI_PRIME_2, 31) * TKI_PRIME_1;
}

static uint64_t tki_word_at(const unsigned char *at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, at, bytes);
    return word;
}

static void tki_add_stripes(tki_checksum *sum, const unsigned char *at, int64_t stripes) {
    uint64_t a = sum->lanes[0], b = sum->lanes[1], c = sum->lanes[2], d = sum->lanes[3];
    for (; stripes > 0; stripes--, at += 32) {
        a = tki_stirred(a, tki_word_at(at, 8)), b = tki_stirred(b, tki_word_at(at + 8, 8));
        c = tki_stirred(c, tki_word_at(at + 16, 8)), d = tki_stirred(d, tki_word_at(at + 24, 8));
    }
    sum->lanes[0] = a, sum->lanes[1] = b, sum->lanes[2] = c, sum->lanes[3] = d;
}

void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes) {
    if (bytes <= 0) return;
    if (!sum->size)
        sum->lanes[0] = TKI_PRIME_1 + TKI_PRIME_2, sum->lanes[1] = TKI_PRIME_2, sum->lanes[3] = 0 - TKI_PRIME_1;
    const int64_t held = sum->size % 32, filling = held ? tki_min(bytes, 32 - held) : 0, left = bytes - filling;
    const unsigned char *at = (const unsigned char *)from + filling;
    memcpy(sum->rest + held, from, (size_t)filling);
    tki_add_stripes(sum, sum->rest, (held + filling) / 32);
    tki_add_stripes(sum, at, left / 32);
    memcpy(sum->rest, at + left / 32 * 32, (size_t)(left % 32));
    sum->size += bytes;
}

tki_digest tki_checksum_digest(const tki_checksum *sum) {
    const uint64_t *lanes = sum->lanes;
    uint64_t x =
        tki_rotated(lanes[0], 1) + tki_rotated(lanes[1], 7) + tki_rotated(lanes[2], 12) + tki_rotated(lanes[3], 18);
    for (int i = 0; i < 4; i++) x = (x ^ tki_stirred(0, lanes[i])) * TKI_PRIME_1 + TKI_PRIME_4;
    x = (sum->size < 32 ? TKI_PRIME_5 : x) + (uint64_t)sum->size;
    const unsigned char *at = sum->rest, *const end = at + sum->size % 32;
    for (; end - at >= 8; at += 8)
        x = tki_rotated(x ^ tki_stirred(0, tki_word_at(at, 8)), 27) * TKI_PRIME_1 + TKI_PRIME_4;
    for (; end - at >= 4; at += 4)
        x = tki_rotated(x ^ tki_word_at(at, 4) * TKI_PRIME_1, 23) * TKI_PRIME_2 + TKI_PRIME_3;
    for (; at < end; at++) x = tki_rotated(x ^ *at * TKI_PRIME_5, 11) * TKI_PRIME_1;
    x = (x ^ x >> 33) * TKI_PRIME_2;
    x = (x ^ x >> 29) * TKI_PRIME_3;
    tki_digest digest;
    snprintf(digest.text, sizeof digest.text, "%016llx", (unsigned long long)(x ^ x >> 32));
    return digest;
}
