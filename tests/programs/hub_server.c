/* A small Hugging Face Hub on the loopback interface, which serves the folder `hub` of the working folder.
 *
 * It prints its process ID and four URLs, and goes on in the background for a minute at most. The URLs are the Hub's,
 * one with another host, one with another port, and one that refuses connections. The first three answer alike.
 *
 *     hub/REPO/REVISION/FILE        a file; a branch is a link to its commit's folder
 *     hub/REPO/REVISION/FILE.etag   its ETag; with 64 digits it is in LFS, and is redirected to the other host
 *     hub/REPO/REVISION/commit      the commit to name
 *     hub/REPO/token                makes the model gated, and holds the token that may read it
 *     hub/REPO/renamed              the model's new name
 *     hub/plain                     makes it a simpler server, with no redirects and with a bare 404
 *
 * A test plants faults in the folder `faults`. Each request uses up one line of the matching file:
 *
 *     faults/HEAD-FILE, faults/GET-FILE   "STATUS|HEADER|HEADER...", to answer in place of a /resolve/ URL
 *     faults/body-FILE                    "cut BYTES", "stall BYTES", "short BYTES", "long", "corrupt", "ignore-range"
 *                                         or "wrong-range", for the answer that has the contents
 *
 * The file `requests` gets a line for each request, and one for each body that is sent. */
#define _POSIX_C_SOURCE 200809L
#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { HUB, OTHER_HOST, OTHER_PORT, LISTENERS };
enum { LONGEST_TEXT = 2048, LARGEST_FILE = 1 << 22, LIFETIME = 60 /* seconds */ };

typedef struct text {
    char bytes[LONGEST_TEXT];
} text;

typedef struct request {
    int socket;
    text method, path, token;
    long offset;        /* of the Range, or 0 */
    bool is_redirected; /* its path has /contents/ in place of /resolve/ */
    text repo, revision, file;
    bool stalls; /* the connection is to be left open */
} request;

static text urls[LISTENERS];

/* ---- Texts and files ---- */

__attribute__((format(printf, 1, 2))) static text text_of(const char *format, ...) {
    text result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.bytes, sizeof result.bytes, format, arguments);
    va_end(arguments);
    return result;
}

static bool exists(text path) { return access(path.bytes, F_OK) == 0; }

/* The size of the file, of which a missing one has none. */
static long read_file(text path, char *bytes, long room) {
    FILE *file = fopen(path.bytes, "rb");
    if (!file) return 0;
    const size_t size = fread(bytes, 1, (size_t)room, file);
    fclose(file);
    return (long)size;
}

static text first_line(text path) {
    text line = {0};
    read_file(path, line.bytes, LONGEST_TEXT - 1);
    line.bytes[strcspn(line.bytes, "\n")] = '\0';
    return line;
}

static void write_file(text path, const char *mode, const char *contents) {
    FILE *file = fopen(path.bytes, mode);
    if (!file) exit(1);
    fputs(contents, file);
    fclose(file);
}

static void log_line(text line) { write_file(text_of("requests"), "a", line.bytes); }

/* Removes the first line of a file of faults, and returns it. */
static text next_fault(const char *kind, const request *r) {
    const text path = text_of("faults/%s-%s", kind, r->file.bytes);
    text lines = {0};
    read_file(path, lines.bytes, LONGEST_TEXT - 1);
    char *end = strchr(lines.bytes, '\n');
    if (!end) return (text){0};
    write_file(path, "w", end + 1);
    *end = '\0';
    return lines;
}

static text in_revision(const request *r, const char *file, const char *suffix) {
    return text_of("hub/%s/%s/%s%s", r->repo.bytes, r->revision.bytes, file, suffix);
}

/* ---- Answers ---- */

static void send_bytes(const request *r, const char *bytes, long count) {
    while (count > 0) {
        const ssize_t sent = write(r->socket, bytes, (size_t)count);
        if (sent <= 0) return;
        bytes += sent;
        count -= sent;
    }
}

/* `head` is "STATUS|HEADER|HEADER...". */
static void send_head(const request *r, text head, long length) {
    dprintf(r->socket, "HTTP/1.1 %s Status\r\n", strtok(head.bytes, "|"));
    for (const char *header = strtok(NULL, "|"); header; header = strtok(NULL, "|"))
        dprintf(r->socket, "%s\r\n", header);
    dprintf(r->socket, "Content-Length: %ld\r\nConnection: close\r\n\r\n", length);
}

static bool is_get(const request *r) { return strcmp(r->method.bytes, "GET") == 0; }

/* An error or a redirect. As on the Hub it has a body, which must not end up in a file. */
static void answer(const request *r, text head) {
    const char *body = "This is not the file.";
    send_head(r, head, (long)strlen(body));
    if (is_get(r)) send_bytes(r, body, (long)strlen(body));
}

static void send_contents(request *r, text headers, char *contents, long size) {
    text fault = next_fault("body", r);
    char *space = strchr(fault.bytes, ' ');
    const long limit = space ? strtol(space, NULL, 10) : LARGEST_FILE;
    if (space) *space = '\0';

    long start = r->offset;
    if (strcmp(fault.bytes, "ignore-range") == 0) start = 0;
    if (strcmp(fault.bytes, "wrong-range") == 0) start /= 2;
    if (strcmp(fault.bytes, "corrupt") == 0) contents[size - 1] ^= 1;
    if (strcmp(fault.bytes, "long") == 0) size = LARGEST_FILE;
    r->stalls = strcmp(fault.bytes, "stall") == 0;
    if (start > 0 && start >= size) {
        answer(r, text_of("416"));
        return;
    }
    const long count = size - start < limit ? size - start : limit;
    const long promised = strcmp(fault.bytes, "short") == 0 ? count : size - start;
    log_line(text_of("sent %s from %ld\n", r->file.bytes, start));
    if (start > 0) {
        send_head(r, text_of("206|%s|Content-Range: bytes %ld-%ld/%ld", headers.bytes, start, size - 1, size),
                  promised);
    } else {
        send_head(r, text_of("200|%s", headers.bytes), promised);
    }
    send_bytes(r, contents + start, count);
}

static void answer_with_file(request *r, text commit) {
    static char contents[LARGEST_FILE];
    const long size = read_file(in_revision(r, r->file.bytes, ""), contents, LARGEST_FILE);
    const text etag = first_line(in_revision(r, r->file.bytes, ".etag"));
    const bool is_in_lfs = strlen(etag.bytes) == 64;

    if (!r->is_redirected && !exists(text_of("hub/plain"))) {
        const text path = text_of("/%s/contents/%s/%s", r->repo.bytes, r->revision.bytes, r->file.bytes);
        const text linked = text_of("X-Repo-Commit: %s|X-Linked-Etag: \"%s\"", commit.bytes, etag.bytes);
        if (is_in_lfs) {
            const char *cdn = urls[OTHER_HOST].bytes;
            answer(r, text_of("302|%s|X-Linked-Size: %ld|Location: %s%s", linked.bytes, size, cdn, path.bytes));
        } else {
            answer(r, text_of("307|%s|Location: %s", linked.bytes, path.bytes));
        }
        return;
    }
    text headers = text_of("X-Repo-Commit: %s|ETag: \"%s\"", commit.bytes, etag.bytes);
    if (r->is_redirected && is_in_lfs) headers = text_of("ETag: \"the CDN's own\"");
    if (is_get(r)) {
        send_contents(r, headers, contents, size);
    } else {
        send_head(r, text_of("200|%s", headers.bytes), size);
    }
}

static void answer_missing(const request *r, text head) {
    answer(r, exists(text_of("hub/plain")) ? text_of("404") : head);
}

static void answer_resolve(request *r) {
    const text fault = next_fault(r->method.bytes, r);
    const text new_name = first_line(text_of("hub/%s/renamed", r->repo.bytes));
    const text token = first_line(text_of("hub/%s/token", r->repo.bytes));
    const text commit = first_line(in_revision(r, "commit", ""));
    if (fault.bytes[0]) {
        answer(r, fault);
    } else if (new_name.bytes[0]) {
        answer(r, text_of("307|Location: /%s/resolve/%s/%s", new_name.bytes, r->revision.bytes, r->file.bytes));
    } else if (!exists(text_of("hub/%s", r->repo.bytes))) {
        answer_missing(r, text_of("%d|X-Error-Code: RepoNotFound", r->token.bytes[0] ? 404 : 401));
    } else if (token.bytes[0] && strcmp(token.bytes, r->token.bytes) != 0) {
        answer(r, text_of("%d|X-Error-Code: GatedRepo", r->token.bytes[0] ? 403 : 401));
    } else if (!commit.bytes[0]) {
        answer_missing(r, text_of("404|X-Error-Code: RevisionNotFound"));
    } else if (!exists(in_revision(r, r->file.bytes, ""))) {
        answer_missing(r, text_of("404|X-Error-Code: EntryNotFound|X-Repo-Commit: %s", commit.bytes));
    } else {
        answer_with_file(r, commit);
    }
}

/* ---- Requests ---- */

/* What follows `start` in the request, up to the end of its line. */
static text line_after(const char *head, const char *start) {
    const char *found = strstr(head, start);
    if (!found) return (text){0};
    found += strlen(start);
    return text_of("%.*s", (int)strcspn(found, "\r"), found);
}

static bool read_request(request *r) {
    text head = {0};
    for (size_t size = 0; !strstr(head.bytes, "\r\n\r\n");) {
        const ssize_t count = read(r->socket, head.bytes + size, LONGEST_TEXT - 1 - size);
        if (count <= 0) return false;
        size += (size_t)count;
    }
    r->token = line_after(head.bytes, "uthorization: Bearer "); /* Python's name for it starts with a small letter. */
    const text range = line_after(head.bytes, "Range: bytes=");
    r->offset = strtol(range.bytes, NULL, 10);
    return sscanf(head.bytes, "%15s %1023s", r->method.bytes, r->path.bytes) == 2;
}

/* Splits /REPO/resolve/REVISION/FILE. An escaped slash in the revision stays as it is. */
static bool split_path(request *r) {
    const char *path = r->path.bytes;
    const char *middle = strstr(path, "/resolve/");
    r->is_redirected = !middle;
    if (!middle) middle = strstr(path, "/contents/");
    if (!middle || middle == path || strstr(path, "..")) return false;
    r->repo = text_of("%.*s", (int)(middle - path - 1), path + 1);
    return sscanf(middle, "/%*[a-z]/%1023[^/]/%1023s", r->revision.bytes, r->file.bytes) == 2;
}

static void serve(int socket, int listener) {
    static const char *const names[] = {[HUB] = "hub", [OTHER_HOST] = "other-host", [OTHER_PORT] = "other-port"};
    request r = {.socket = socket};
    if (read_request(&r)) {
        log_line(text_of("%s %s %s token=%s\n", names[listener], r.method.bytes, r.path.bytes, r.token.bytes));
        if (!split_path(&r)) {
            answer(&r, text_of("404"));
        } else if (r.is_redirected) {
            answer_with_file(&r, first_line(in_revision(&r, "commit", "")));
        } else {
            answer_resolve(&r);
        }
    }
    if (!r.stalls) close(socket);
}

/* A socket at that address. If `*port` is 0, the system chooses it. */
static int bound_socket(const char *host, int *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)*port)};
    socklen_t size = sizeof address;
    inet_pton(AF_INET, host, &address.sin_addr);
    const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    if (descriptor < 0 || bind(descriptor, (struct sockaddr *)&address, size) != 0 ||
        getsockname(descriptor, (struct sockaddr *)&address, &size) != 0) {
        perror(host);
        exit(1);
    }
    *port = ntohs(address.sin_port);
    return descriptor;
}

static struct pollfd listener_at(const char *host, int *port, text *url) {
    const int descriptor = bound_socket(host, port);
    if (listen(descriptor, SOMAXCONN) != 0) exit(1);
    *url = text_of("http://%s:%d", host, *port);
    return (struct pollfd){.fd = descriptor, .events = POLLIN};
}

int main(void) {
    int port = 0, other_port = 0, refusing_port = 0;
    struct pollfd listeners[LISTENERS];
    listeners[HUB] = listener_at("127.0.0.1", &port, &urls[HUB]);
    listeners[OTHER_HOST] = listener_at("127.0.0.2", &port, &urls[OTHER_HOST]);
    listeners[OTHER_PORT] = listener_at("127.0.0.1", &other_port, &urls[OTHER_PORT]);
    bound_socket("127.0.0.1", &refusing_port); /* It holds the port, and does not listen. */

    const pid_t child = fork();
    if (child < 0) return 1;
    if (child > 0) {
        printf("%ld %s %s %s http://127.0.0.1:%d\n", (long)child, urls[HUB].bytes, urls[OTHER_HOST].bytes,
               urls[OTHER_PORT].bytes, refusing_port);
        return 0;
    }
    if (!freopen("/dev/null", "w", stdout)) return 1; /* Whoever reads the line above waits for the pipe's end. */
    signal(SIGPIPE, SIG_IGN);
    alarm(LIFETIME);
    while (poll(listeners, LISTENERS, -1) > 0) {
        for (int i = 0; i < LISTENERS; i++) {
            if (!listeners[i].revents) continue;
            const int socket = accept(listeners[i].fd, NULL, NULL);
            if (socket >= 0) serve(socket, i);
        }
    }
    return 1;
}
