/* The forms of all texts that become part of a path in the Hub's cache: names, commits, ETags and file names. */
#pragma once
#include <stdbool.h>

enum {
    HUB_LONGEST_PART = 96, /* of an organization's or a model's name, as on the Hub */
    HUB_LONGEST_FILE = 200,
    HUB_SHA1_DIGITS = 40,
    HUB_SHA256_DIGITS = 64
};

typedef struct hub_name {
    char repo[2 * HUB_LONGEST_PART + 2]; /* "org/name", or a bare "name" */
    char revision[HUB_LONGEST_FILE + 1]; /* a branch, a tag or a commit; "main" if none was given */
} hub_name;

/* Splits "org/name@revision", and returns whether the text has that form. It does not look at the disk. */
bool hub_parse_name(const char *text, hub_name *name);

/* Whether the text is a whole commit hash. */
bool hub_is_commit(const char *text);
/* Whether the text is a SHA-1 or a SHA-256, which are the ETags that a download can be verified by. */
bool hub_is_etag(const char *text);
/* Whether the text names a file directly in a folder, and needs no escape in a URL. */
bool hub_is_file_name(const char *text);
