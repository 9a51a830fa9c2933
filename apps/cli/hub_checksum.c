/* A file is hashed from the disk once it is whole. That covers the part that an earlier process downloaded too. */
#define _POSIX_C_SOURCE 200809L
#include "hub_checksum.h"

#ifdef TRAINKIT_CURL
#include "flags.h"
#include "hub_name.h"

#include <errno.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Takes what a function of libcrypto returned. Those fail where a system's policy forbids the hash. */
static bool succeeded(int result) {
    if (result != 1) errno = ENOTSUP;
    return result == 1;
}

static bool start_hash(arena *memory, EVP_MD_CTX *hash, int descriptor, const char *etag) {
    if (strlen(etag) == HUB_SHA256_DIGITS) return succeeded(EVP_DigestInit_ex(hash, EVP_sha256(), NULL));
    struct stat status;
    if (fstat(descriptor, &status) != 0) return false;
    if (!succeeded(EVP_DigestInit_ex(hash, EVP_sha1(), NULL))) return false;
    /* Git hashes this header, with its NUL, before the contents. */
    const char *header = arena_format(memory, "blob %lld", (long long)status.st_size);
    return succeeded(EVP_DigestUpdate(hash, header, strlen(header) + 1));
}

static bool add_contents(EVP_MD_CTX *hash, int descriptor) {
    char piece[1 << 16];
    for (off_t offset = 0;;) {
        const ssize_t count = pread(descriptor, piece, sizeof piece, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return count == 0;
        if (!succeeded(EVP_DigestUpdate(hash, piece, (size_t)count))) return false;
        offset += count;
    }
}

static const char *finish_hash(arena *memory, EVP_MD_CTX *hash) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    if (!succeeded(EVP_DigestFinal_ex(hash, digest, &size))) return NULL;
    text_builder digits = {.memory = memory};
    for (unsigned i = 0; i < size; i++) add_text(&digits, arena_format(memory, "%02x", digest[i]));
    return built_text(&digits).bytes;
}

const char *hub_hash_file(arena *memory, int descriptor, const char *etag) {
    EVP_MD_CTX *hash = needed(EVP_MD_CTX_new());
    const char *digits = NULL;
    if (start_hash(memory, hash, descriptor, etag) && add_contents(hash, descriptor))
        digits = finish_hash(memory, hash);
    const int problem = errno;
    EVP_MD_CTX_free(hash);
    errno = problem;
    return digits;
}
#endif
