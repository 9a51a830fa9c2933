/* The variables, their older names and their defaults follow huggingface_hub's constants.py, so that both find the same
 * cache and the same token. */
#define _POSIX_C_SOURCE 200809L
#include "hub_settings.h"

#include "flags.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { USUAL_TIMEOUT = 10, LONGEST_TIMEOUT = 24 * 60 * 60 }; /* in seconds */

/* The variable's value, or `otherwise` if it has none. */
static const char *variable_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_true(const char *value) { return value && place_of_word("1|on|yes|true", value) >= 0; }

static const char *home_folder(void) {
    const char *home = variable_or("HOME", NULL);
    if (home) return home;
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : NULL;
}

/* Adds the value of the $NAME or ${NAME} at `dollar`, and returns what follows it. One that is not set stays. */
static const char *add_variable(text_builder *text, const char *dollar) {
    const bool has_braces = dollar[1] == '{';
    const char *name = has_braces ? dollar + 2 : dollar + 1;
    const char *end = name;
    while (isalnum((unsigned char)*end) || *end == '_') end++;
    const char *value = getenv(arena_copy(text->memory, name, end - name).bytes);
    if (!value || (has_braces && *end != '}')) {
        add_text(text, "$");
        return dollar + 1;
    }
    add_text(text, value);
    return has_braces ? end + 1 : end;
}

/* The path with a leading ~ and its variables expanded, since a job's settings often do not pass through a shell. */
static const char *expanded(arena *memory, const char *path) {
    if (!path) return NULL;
    text_builder text = {.memory = memory};
    if (path[0] == '~' && (path[1] == '/' || path[1] == '\0')) {
        const char *home = home_folder();
        if (!home) return NULL;
        add_text(&text, home);
        path++;
    }
    while (*path) {
        if (*path == '$') {
            path = add_variable(&text, path);
        } else {
            add_bytes(&text, path, 1);
            path++;
        }
    }
    return built_text(&text).bytes;
}

/* The token without line ends and surrounding spaces, or NULL if that leaves nothing. */
static const char *cleaned_token(arena *memory, const char *token) {
    if (!token) return NULL;
    while (isspace((unsigned char)*token)) token++;
    const char *end = token + strlen(token);
    while (end > token && isspace((unsigned char)end[-1])) end--;
    text_builder text = {.memory = memory};
    for (const char *at = token; at < end; at++)
        if (*at != '\r' && *at != '\n') add_bytes(&text, at, 1);
    return text.count ? text.bytes : NULL;
}

/* The token of the environment, or else the one that `hf auth login` saved. */
static const char *find_token(arena *memory, const char *hf_home) {
    if (is_true(getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return NULL;
    const char *token = cleaned_token(memory, variable_or("HF_TOKEN", getenv("HUGGING_FACE_HUB_TOKEN")));
    if (token) return token;
    const char *path = expanded(memory, variable_or("HF_TOKEN_PATH", arena_format(memory, "%s/token", hf_home)));
    if (!path) return NULL;
    return cleaned_token(memory, read_whole_file(memory, path).bytes);
}

static const char *find_endpoint(arena *memory) {
    const char *endpoint = variable_or("HF_ENDPOINT", "https://huggingface.co");
    int64_t length = (int64_t)strlen(endpoint);
    while (length > 0 && endpoint[length - 1] == '/') length--;
    return arena_copy(memory, endpoint, length).bytes;
}

static double find_timeout(const char *name) {
    double seconds = 0;
    if (!parse_real(variable_or(name, "0"), &seconds) || seconds <= 0) return USUAL_TIMEOUT;
    return seconds < LONGEST_TIMEOUT ? seconds : LONGEST_TIMEOUT;
}

hub_settings hub_read_settings(arena *memory) {
    const char *all_caches = variable_or("XDG_CACHE_HOME", "~/.cache");
    const char *hf_home = variable_or("HF_HOME", arena_format(memory, "%s/huggingface", all_caches));
    const char *usual_cache = variable_or("HUGGINGFACE_HUB_CACHE", arena_format(memory, "%s/hub", hf_home));
    /* huggingface_hub read these two before its version 1, and reads SSL_CERT_FILE since. */
    const char *older_bundle = variable_or("REQUESTS_CA_BUNDLE", variable_or("CURL_CA_BUNDLE", NULL));

    hub_settings settings = {0};
    settings.cache = expanded(memory, variable_or("HF_HUB_CACHE", usual_cache));
    settings.endpoint = find_endpoint(memory);
    settings.token = find_token(memory, hf_home);
    settings.offline = is_true(variable_or("HF_HUB_OFFLINE", getenv("TRANSFORMERS_OFFLINE")));
    settings.certificate_file = variable_or("SSL_CERT_FILE", older_bundle);
    settings.certificate_folder = variable_or("SSL_CERT_DIR", NULL);
    settings.head_timeout = find_timeout("HF_HUB_ETAG_TIMEOUT");
    settings.download_timeout = find_timeout("HF_HUB_DOWNLOAD_TIMEOUT");
    return settings;
}
