/* Each form is a list of what is allowed, so that nothing that passes can leave the folder that it is joined to. */
#include "hub_name.h"

#include <string.h>

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static bool consists_of(const char *text, const char *characters) { return text[strspn(text, characters)] == '\0'; }

/* An organization or a model, which starts and ends with a letter, a digit or an underscore. */
static bool is_repo_part(const char *part, size_t length) {
    if (length == 0 || length > HUB_LONGEST_PART) return false;
    if (strspn(part, WORD_CHARACTERS ".-") != length) return false;
    return strchr(WORD_CHARACTERS, part[0]) && strchr(WORD_CHARACTERS, part[length - 1]);
}

/* The rules of huggingface_hub's validate_repo_id. The cache writes "--" for the slash, so no name may hold that. */
static bool is_repo(const char *repo) {
    if (strstr(repo, "--") || strstr(repo, "..")) return false;
    const char *extension = strrchr(repo, '.');
    if (extension && strcmp(extension, ".git") == 0) return false;
    const char *slash = strchr(repo, '/');
    if (!slash) return is_repo_part(repo, strlen(repo));
    return is_repo_part(repo, (size_t)(slash - repo)) && is_repo_part(slash + 1, strlen(slash + 1));
}

/* A revision may have several components, as "refs/pr/1" has. As in git, none is empty or starts with a dot. */
static bool is_revision(const char *revision) {
    if (!consists_of(revision, WORD_CHARACTERS ".-+/")) return false;
    for (const char *component = revision;;) {
        const size_t length = strcspn(component, "/");
        if (length == 0 || component[0] == '.') return false;
        if (component[length] == '\0') return true;
        component += length + 1;
    }
}

bool hub_parse_name(const char *text, hub_name *name) {
    const size_t repo_length = strcspn(text, "@");
    const char *revision = text[repo_length] ? text + repo_length + 1 : "main";
    const size_t revision_length = strlen(revision);
    if (repo_length >= sizeof name->repo || revision_length >= sizeof name->revision) return false;
    memset(name, 0, sizeof *name);
    memcpy(name->repo, text, repo_length);
    memcpy(name->revision, revision, revision_length + 1);
    return is_repo(name->repo) && is_revision(name->revision);
}

static bool is_hash(const char *text, size_t digits) {
    return strlen(text) == digits && consists_of(text, "0123456789abcdef");
}

bool hub_is_commit(const char *text) { return is_hash(text, HUB_SHA1_DIGITS); }

bool hub_is_etag(const char *text) { return is_hash(text, HUB_SHA1_DIGITS) || is_hash(text, HUB_SHA256_DIGITS); }

bool hub_is_file_name(const char *text) {
    if (text[0] == '\0' || text[0] == '.' || strlen(text) > HUB_LONGEST_FILE) return false;
    return consists_of(text, WORD_CHARACTERS ".-");
}
