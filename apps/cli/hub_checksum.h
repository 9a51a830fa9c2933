/* The hashes by which the Hub names a file's contents. */
#pragma once
#include "arena.h"

/* The hash of an open file, in hexadecimal and of the same kind as `etag`: SHA-256 for 64 digits, and for 40 the SHA-1
 * that git gives a blob. On failure it returns NULL and sets errno. */
const char *hub_hash_file(arena *memory, int descriptor, const char *etag);
