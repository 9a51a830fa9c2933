/* HTTP requests through libcurl. The token goes only to the scheme, host and port of the Hub's endpoint. */
#pragma once
#include "hub_settings.h"

typedef struct hub_client hub_client;

/* The outcome of a request, after its redirects. A header that is absent is NULL or -1. The texts are the server's, and
 * have not been checked. */
typedef struct hub_reply {
    const char *failure; /* NULL, or why no whole answer arrived */
    bool is_transient;   /* the same request may well succeed later */
    int status;
    const char *commit;        /* X-Repo-Commit */
    const char *etag;          /* ETag */
    const char *linked_etag;   /* X-Linked-Etag, which is that of the file behind a redirect */
    const char *error_code;    /* X-Error-Code */
    const char *error_message; /* X-Error-Message */
    int64_t length;            /* Content-Length */
    int64_t linked_size;       /* X-Linked-Size */
    int64_t range_start;       /* the first byte of Content-Range */
    int64_t retry_after;       /* Retry-After, in seconds */
} hub_reply;

/* What takes the body of an answer with the status 200 or 206. */
typedef struct hub_receiver {
    /* Takes the next piece, and returns whether to go on. */
    bool (*take)(void *context, const hub_reply *reply, const char *bytes, int64_t count);
    /* Is called often while data flows, and about once a second while none does. */
    void (*tick)(void *context);
    void *context;
} hub_receiver;

/* Returns NULL if the endpoint is not an http or https URL. The client keeps its connections open between requests. */
hub_client *hub_open_client(arena *memory, hub_settings settings);
void hub_close_client(hub_client *client);

/* Asks for a file's headers. It stops at a redirect that describes the file, as the one to the Hub's CDN does. */
hub_reply hub_head(hub_client *client, const char *url);
/* Asks for a file's contents from that offset on. A server may send all of them instead, with the status 200. */
hub_reply hub_get(hub_client *client, const char *url, int64_t offset, hub_receiver receiver);
