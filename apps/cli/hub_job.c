/* A step that fails leaves its problem in the job and returns. Only hub.c decides whether that ends the program. */
#include "hub_job.h"

#include "flags.h"
#include "printable.h"

#include <errno.h>
#include <string.h>

bool hub_fail(hub_job *job, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    job->problem = arena_vformat(job->memory, format, arguments);
    va_end(arguments);
    return false;
}

bool hub_fail_to_store(hub_job *job, const char *file, int error) {
    const char *advice = "";
    if (error == EROFS || error == EACCES || error == EPERM) {
        job->cache_is_read_only = true;
        advice = "; set HF_HUB_CACHE to a folder that you can write to";
    } else if (error == ENOSPC || error == EDQUOT) {
        advice = "; make room there, or set HF_HUB_CACHE to a folder on another disk";
    }
    return hub_fail(job, "cannot store %s in the cache %s: %s%s", file, job->settings.cache, strerror(error), advice);
}

void hub_notice(const hub_job *job, const char *format, ...) {
    if (tk_launched().rank > 0) return;
    va_list arguments;
    va_start(arguments, format);
    notice("%s: %s", job->given, arena_vformat(job->memory, format, arguments));
    va_end(arguments);
}

const char *hub_quotable(const hub_job *job, const char *text) {
    enum { LONGEST_QUOTE = 400 };
    const char *token = job->settings.token;
    text_builder quote = {.memory = job->memory};
    while (*text && quote.count < LONGEST_QUOTE) {
        if (token && strncmp(text, token, strlen(token)) == 0) {
            add_text(&quote, "[token]");
            text += strlen(token);
        } else {
            add_bytes(&quote, text, 1);
            text++;
        }
    }
    return quote.count ? make_printable(quote.bytes) : "";
}
