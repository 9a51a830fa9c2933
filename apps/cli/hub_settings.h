/* What huggingface_hub's environment variables say. A variable that is empty counts as one that is not set. */
#pragma once
#include "arena.h"

typedef struct hub_settings {
    const char *cache;    /* the folder of all models; NULL if no variable names it and the user has no home */
    const char *endpoint; /* the Hub's URL, without a slash at its end */
    const char *token;    /* NULL for none */
    bool offline;
    const char *certificate_file, *certificate_folder; /* whom TLS trusts; NULL for the system's choice */
    double head_timeout, download_timeout;             /* the seconds of silence that end each kind of request */
} hub_settings;

hub_settings hub_read_settings(arena *memory);
