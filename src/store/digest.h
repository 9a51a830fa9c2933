/* The checksums by which checkpoints and exports vouch for their files. */
#pragma once
#include "base/file.h"

TKI_API tki_digest tki_digest_of_bytes(const void *bytes, int64_t size);
/* The digest as a number. */
TKI_API uint64_t tki_number_of_checksum(const tki_checksum *sum);
/* Of the whole of an open file, which it reads through the caller's buffer. After an error the result means nothing. */
TKI_API tki_digest tki_digest_of_file(tki_env *env, const tki_file *file, char *buffer, int64_t buffer_bytes);
