/* Checksums of whole buffers and files; see digest.h. */
#include "store/digest.h"

#include <stdlib.h>

tki_digest tki_digest_of_bytes(const void *bytes, int64_t size) {
    tki_checksum sum = TK_ZERO;
    tki_checksum_add(&sum, bytes, size);
    return tki_checksum_digest(&sum);
}

uint64_t tki_number_of_checksum(const tki_checksum *sum) {
    const tki_digest digest = tki_checksum_digest(sum);
    return strtoull(digest.text, NULL, 16);
}

tki_digest tki_digest_of_file(tki_env *env, const tki_file *file, char *buffer, int64_t buffer_bytes) {
    tki_checksum sum = TK_ZERO;
    while (sum.size < file->size) {
        const int64_t size = tki_min(file->size - sum.size, buffer_bytes);
        if (!tki_file_read(env, file, sum.size, buffer, size)) break;
        tki_checksum_add(&sum, buffer, size);
    }
    return tki_checksum_digest(&sum);
}
