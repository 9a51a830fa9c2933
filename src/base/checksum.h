/* XXH64 with a seed of 0, which `xxhsum -H1` computes too. */
#pragma once
#include "base/api.h"

/* It starts as all zero. */
typedef struct tki_checksum {
    uint64_t lanes[4];
    int64_t size;
    unsigned char rest[32]; /* the last size % 32 bytes */
} tki_checksum;

TKI_API void tki_checksum_add(tki_checksum *sum, const void *from, int64_t bytes);

typedef struct tki_digest {
    char text[17]; /* in hexadecimal */
} tki_digest;

TKI_API tki_digest tki_checksum_digest(const tki_checksum *sum);
