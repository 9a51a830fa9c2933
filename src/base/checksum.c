/* XXH64. The primes, the rotations and the order of the steps are those that its specification fixes. */
#include "base/checksum.h"

#include <stdio.h>
#include <string.h>

#define TKI_PRIME_1 0x9E3779B185EBCA87ULL
#define TKI_PRIME_2 0xC2B2AE3D27D4EB4FULL
#define TKI_PRIME_3 0x165667B19E3779F9ULL
#define TKI_PRIME_4 0x85EBCA77C2B2AE63ULL
#define TKI_PRIME_5 0x27D4EB2F165667C5ULL

static uint64_t tki_xxh_rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

/* Mixes a word into a lane. */
static uint64_t tki_xxh_round(uint64_t lane, uint64_t word) {
    return tki_xxh_rotate(lane + word * TKI_PRIME_2, 31) * TKI_PRIME_1;
}

/* Reads a little-endian word of 4 or 8 bytes, at any alignment. Unless it is inlined, each word costs a call of
 * memcpy. */
static inline uint64_t tki_xxh_word(const unsigned char *at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, at, bytes);
    return word;
}

/* The lanes are copied to variables so that they stay in registers. */
static void tki_xxh_add_stripes(tki_checksum *sum, const unsigned char *at, int64_t stripes) {
    uint64_t a = sum->lanes[0];
    uint64_t b = sum->lanes[1];
    uint64_t c = sum->lanes[2];
    uint64_t d = sum->lanes[3];
    for (; stripes > 0; stripes--, at += TKI_STRIPE_BYTES) {
        a = tki_xxh_round(a, tki_xxh_word(at, 8));
        b = tki_xxh_round(b, tki_xxh_word(at + 8, 8));
        c = tki_xxh_round(c, tki_xxh_word(at + 16, 8));
        d = tki_xxh_round(d, tki_xxh_word(at + 24, 8));
    }
    sum->lanes[0] = a;
    sum->lanes[1] = b;
    sum->lanes[2] = c;
    sum->lanes[3] = d;
}

void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes) {
    if (bytes <= 0) return;
    if (sum->size == 0) {
        sum->lanes[0] = TKI_PRIME_1 + TKI_PRIME_2;
        sum->lanes[1] = TKI_PRIME_2;
        sum->lanes[3] = 0 - TKI_PRIME_1;
    }

    /* The first bytes go to the stripe that the last call left unfinished. */
    const int64_t held = sum->size % TKI_STRIPE_BYTES;
    const int64_t filling = held ? tki_min(bytes, TKI_STRIPE_BYTES - held) : 0;
    memcpy(sum->rest + held, from, (size_t)filling);
    if (held + filling == TKI_STRIPE_BYTES) tki_xxh_add_stripes(sum, sum->rest, 1);

    const unsigned char *at = (const unsigned char *)from + filling;
    const int64_t left = bytes - filling;
    const int64_t stripes = left / TKI_STRIPE_BYTES;
    tki_xxh_add_stripes(sum, at, stripes);
    memcpy(sum->rest, at + stripes * TKI_STRIPE_BYTES, (size_t)(left % TKI_STRIPE_BYTES));
    sum->size += bytes;
}

static uint64_t tki_xxh_merge_lanes(const uint64_t lanes[4]) {
    uint64_t x = tki_xxh_rotate(lanes[0], 1) + tki_xxh_rotate(lanes[1], 7);
    x += tki_xxh_rotate(lanes[2], 12) + tki_xxh_rotate(lanes[3], 18);
    for (int i = 0; i < 4; i++) x = (x ^ tki_xxh_round(0, lanes[i])) * TKI_PRIME_1 + TKI_PRIME_4;
    return x;
}

/* Mixes in the bytes after the last whole stripe: eight at a time, then four, and then singly. */
static uint64_t tki_xxh_add_tail(uint64_t x, const unsigned char *at, const unsigned char *end) {
    for (; end - at >= 8; at += 8)
        x = tki_xxh_rotate(x ^ tki_xxh_round(0, tki_xxh_word(at, 8)), 27) * TKI_PRIME_1 + TKI_PRIME_4;
    for (; end - at >= 4; at += 4)
        x = tki_xxh_rotate(x ^ (tki_xxh_word(at, 4) * TKI_PRIME_1), 23) * TKI_PRIME_2 + TKI_PRIME_3;
    for (; at < end; at++) x = tki_xxh_rotate(x ^ (*at * TKI_PRIME_5), 11) * TKI_PRIME_1;
    return x;
}

static uint64_t tki_xxh_avalanche(uint64_t x) {
    x = (x ^ (x >> 33)) * TKI_PRIME_2;
    x = (x ^ (x >> 29)) * TKI_PRIME_3;
    return x ^ (x >> 32);
}

tki_digest tki_checksum_digest(const tki_checksum *sum) {
    uint64_t x = sum->size < TKI_STRIPE_BYTES ? TKI_PRIME_5 : tki_xxh_merge_lanes(sum->lanes);
    x += (uint64_t)sum->size;
    x = tki_xxh_add_tail(x, sum->rest, sum->rest + sum->size % TKI_STRIPE_BYTES);
    tki_digest digest;
    snprintf(digest.text, sizeof digest.text, "%016llx", (unsigned long long)tki_xxh_avalanche(x));
    return digest;
}
