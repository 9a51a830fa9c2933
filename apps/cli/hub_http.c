/* Redirects are followed here and not by libcurl. The Hub describes a large file in the headers of a redirect, and the
 * rule for the token then does not depend on libcurl's version. */
#define _POSIX_C_SOURCE 200809L
#include "hub_http.h"

#ifdef TRAINKIT_CURL
#include "flags.h"
#include "hub_progress.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MOST_REDIRECTS = 10, MOST_UNWANTED_BYTES = 1 << 20, RECEIVE_BUFFER_BYTES = 1 << 18 };

struct hub_client {
    arena *memory;
    hub_settings settings;
    const char *origin; /* of the endpoint */
    CURL *curl;
    bool was_answered; /* some request has had an answer, so there is a network */
};

/* A request, as it goes from one URL to the next. */
typedef struct request {
    hub_client *client;
    const char *url;
    bool with_token;
    const hub_receiver *receiver; /* NULL for HEAD */
    int64_t offset;
    double timeout;
    /* The rest is about the present URL. */
    hub_reply reply;
    double last_heard;
    int64_t unwanted_bytes; /* of the body of an error or a redirect */
} request;

/* ---- URLs ---- */

/* The URL's "scheme://host:port", or NULL unless it is an http or https URL. */
static const char *origin_of(arena *memory, const char *url) {
    CURLU *parsed = needed(curl_url());
    char *scheme = NULL, *host = NULL, *port = NULL;
    if (curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK) {
        curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0);
        curl_url_get(parsed, CURLUPART_HOST, &host, 0);
        curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT);
    }
    const char *origin = NULL;
    if (scheme && host && port && place_of_word("http|https", scheme) >= 0)
        origin = arena_format(memory, "%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return origin;
}

static bool is_https(const char *url) { return strncasecmp(url, "https:", strlen("https:")) == 0; }

/* ---- What libcurl calls ---- */

static hub_reply empty_reply(void) {
    return (hub_reply){.length = -1, .linked_size = -1, .range_start = -1, .retry_after = -1};
}

/* The number at the start of the text, or -1. */
static int64_t leading_number(const char *text) {
    if (!isdigit((unsigned char)*text)) return -1;
    errno = 0;
    const long long number = strtoll(text, NULL, 10);
    return errno ? -1 : number;
}

static void keep_header(hub_reply *reply, const char *name, const char *value) {
    if (strcasecmp(name, "X-Repo-Commit") == 0) reply->commit = value;
    if (strcasecmp(name, "ETag") == 0) reply->etag = value;
    if (strcasecmp(name, "X-Linked-Etag") == 0) reply->linked_etag = value;
    if (strcasecmp(name, "X-Error-Code") == 0) reply->error_code = value;
    if (strcasecmp(name, "X-Error-Message") == 0) reply->error_message = value;
    if (strcasecmp(name, "Content-Length") == 0) reply->length = leading_number(value);
    if (strcasecmp(name, "X-Linked-Size") == 0) reply->linked_size = leading_number(value);
    if (strcasecmp(name, "Retry-After") == 0) reply->retry_after = leading_number(value);
    if (strcasecmp(name, "Content-Range") == 0 && strncasecmp(value, "bytes ", strlen("bytes ")) == 0)
        reply->range_start = leading_number(value + strlen("bytes "));
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    request *r = context;
    r->last_heard = hub_seconds();
    size_t length = size * count;
    while (length > 0 && isspace((unsigned char)bytes[length - 1])) length--;
    char *line = arena_format(r->client->memory, "%.*s", (int)length, bytes);
    char *colon = strchr(line, ':');
    if (strncmp(line, "HTTP/", strlen("HTTP/")) == 0) {
        /* The headers so far were a proxy's, or those of an interim answer. */
        r->reply = empty_reply();
        const char *space = strchr(line, ' ');
        if (space) r->reply.status = (int)leading_number(space + 1);
    } else if (colon) {
        *colon = '\0';
        keep_header(&r->reply, line, colon + 1 + strspn(colon + 1, " \t"));
    }
    return size * count;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    request *r = context;
    const int64_t length = (int64_t)(size * count);
    bool go_on;
    if (r->receiver && (r->reply.status == 200 || r->reply.status == 206)) {
        go_on = r->receiver->take(r->receiver->context, &r->reply, bytes, length);
    } else {
        r->unwanted_bytes += length;
        go_on = r->unwanted_bytes <= MOST_UNWANTED_BYTES;
    }
    /* The time that a slow disk took is not the server's silence. */
    r->last_heard = hub_seconds();
    return go_on ? size * count : 0;
}

/* Ends a request that has stalled. */
static int on_tick(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send, curl_off_t sent) {
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    const request *r = context;
    if (r->receiver) r->receiver->tick(r->receiver->context);
    return hub_seconds() - r->last_heard > r->timeout;
}

/* ---- One URL ---- */

static struct curl_slist *request_headers(const request *r) {
    const hub_client *client = r->client;
    /* Sizes, offsets and hashes are those of the file itself, so it must not be compressed on its way. */
    struct curl_slist *headers = needed(curl_slist_append(NULL, "Accept-Encoding: identity"));
    if (r->offset > 0) {
        const char *range = arena_format(client->memory, "Range: bytes=%lld-", (long long)r->offset);
        headers = needed(curl_slist_append(headers, range));
    }
    if (r->with_token && client->settings.token) {
        const char *authorization = arena_format(client->memory, "Authorization: Bearer %s", client->settings.token);
        headers = needed(curl_slist_append(headers, authorization));
    }
    return headers;
}

static bool is_transient_status(int status) { return status == 408 || status == 429 || status >= 500; }

static bool is_transient_failure(const hub_client *client, CURLcode code) {
    long bytes_sent = 0;
    curl_easy_getinfo(client->curl, CURLINFO_REQUEST_SIZE, &bytes_sent);
    switch (code) {
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return true;
    /* A machine that has never got through probably has no way to the Hub, and should say so at once. */
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_ABORTED_BY_CALLBACK: return client->was_answered || bytes_sent > 0;
    default: return false;
    }
}

/* Asks the present URL, and fills in the reply. */
static void perform(request *r) {
    hub_client *client = r->client;
    CURL *curl = client->curl;
    char details[CURL_ERROR_SIZE] = "";
    struct curl_slist *headers = request_headers(r);
    r->reply = empty_reply();
    r->last_heard = hub_seconds();
    r->unwanted_bytes = 0;

    curl_easy_reset(curl); /* This keeps the connections. */
    curl_easy_setopt(curl, CURLOPT_URL, r->url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, r->receiver ? 0L : 1L);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "trainkit/" TK_VERSION);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, details);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, r);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, r);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, r);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (client->settings.certificate_file) curl_easy_setopt(curl, CURLOPT_CAINFO, client->settings.certificate_file);
    if (client->settings.certificate_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, client->settings.certificate_folder);

    const CURLcode code = curl_easy_perform(curl);
    if (r->reply.status > 0) client->was_answered = true;
    if (code == CURLE_OK || r->unwanted_bytes > MOST_UNWANTED_BYTES) {
        r->reply.is_transient = is_transient_status(r->reply.status);
    } else {
        r->reply.is_transient = is_transient_failure(client, code);
        if (code == CURLE_ABORTED_BY_CALLBACK) {
            r->reply.failure = arena_format(client->memory, "timed out after %g s of silence", r->timeout);
        } else {
            r->reply.failure = arena_format(client->memory, "%s", details[0] ? details : curl_easy_strerror(code));
        }
    }
    /* libcurl may use these while it closes a connection later. */
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(headers);
}

/* ---- Redirects ---- */

/* The whole URL to which the last answer redirects, or NULL. */
static const char *redirect_target(const request *r) {
    char *target = NULL;
    if (!r->reply.failure) curl_easy_getinfo(r->client->curl, CURLINFO_REDIRECT_URL, &target);
    return target ? arena_format(r->client->memory, "%s", target) : NULL;
}

static hub_reply refusal(const char *reason) {
    hub_reply reply = empty_reply();
    reply.failure = reason;
    return reply;
}

static hub_reply follow_redirects(request *r) {
    const bool is_head = !r->receiver;
    r->with_token = true;
    for (int redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
        perform(r);
        const char *target = redirect_target(r);
        if (!target) return r->reply;
        const char *origin = origin_of(r->client->memory, target);
        if (!origin) return refusal("it redirects to a URL that is neither http nor https");
        const bool leaves_hub = strcasecmp(origin, r->client->origin) != 0;

        /* A CDN knows neither the commit nor the file's hash. A redirect within the Hub is for a small file, whose size
         * comes with the next answer, or for a model that has been renamed. */
        const bool describes_file =
            r->reply.commit && r->reply.linked_etag && (leaves_hub || r->reply.linked_size >= 0);
        if (is_head && describes_file) return r->reply;
        /* Contents may come by plain http, since they are verified. The hash that verifies them may not. */
        if (is_head && is_https(r->url) && !is_https(target)) return refusal("it redirects from https to http");

        /* The token stays behind for good, or another host could choose a request that is made with it. */
        if (leaves_hub) r->with_token = false;
        r->url = target;
    }
    return refusal("it redirects too many times");
}

hub_reply hub_head(hub_client *client, const char *url) {
    request r = {.client = client, .url = url, .timeout = client->settings.head_timeout};
    return follow_redirects(&r);
}

hub_reply hub_get(hub_client *client, const char *url, int64_t offset, hub_receiver receiver) {
    request r = {.client = client, .url = url, .receiver = &receiver, .offset = offset};
    r.timeout = client->settings.download_timeout;
    return follow_redirects(&r);
}

hub_client *hub_open_client(arena *memory, hub_settings settings) {
    const char *origin = origin_of(memory, settings.endpoint);
    if (!origin) return NULL;
    hub_client *client = arena_take(memory, sizeof *client);
    client->memory = memory;
    client->settings = settings;
    client->origin = origin;
    client->curl = needed(curl_easy_init()); /* The first call also initializes the library. */
    return client;
}

void hub_close_client(hub_client *client) { curl_easy_cleanup(client->curl); }
#endif
