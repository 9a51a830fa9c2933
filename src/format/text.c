#include "format/text.h"

#include "base/floats.h"
#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void tki_text_add(tki_env *env, tki_text *text, const char *format, ...) {
    if (env->failed) return;
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (size < 0) tki_fail(env, "cannot write a piece of text of 2 GiB or more");
    text->bytes = (char *)tki_grow(env, text->bytes, &text->capacity, text->size + size + 1, 1, "a text");
    if (env->failed) return;
    va_start(arguments, format);
    text->size += vsnprintf(text->bytes + text->size, (size_t)size + 1, format, arguments);
    va_end(arguments);
}

void tki_text_string(tki_env *env, tki_text *text, const char *string) {
    tki_text_add(env, text, "\"");
    for (const char *end = env->failed ? string : string + strlen(string); string < end;) {
        int size = tki_utf8_size(string, end);
        if (!size || (unsigned char)*string < ' ' || *string == 0x7F) {
            tki_text_add(env, text, "\\u%04x", size ? (unsigned)*string : 0xFFFDU);
        } else {
            tki_text_add(env, text, "%s%.*s", *string == '"' || *string == '\\' ? "\\" : "", size, string);
        }
        string += tki_max(size, 1);
    }
    tki_text_add(env, text, "\"");
}

void tki_text_number(tki_env *env, tki_text *text, double number) {
    if (!tki_is_finite(number)) {
        tki_text_add(env, text, "null");
        return;
    }
    char local[64]; /* snprintf and strtod agree on its decimal point, which may be several bytes */
    int decimals = 0;
    for (;; decimals++) {
        snprintf(local, sizeof local, "%.*e", decimals, number);
        if (decimals == 16 || strtod(local, NULL) == number) break;
    }
    int64_t exponent = strtol(strrchr(local, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(local, sizeof local, "%.*f", (int)tki_max(decimals - exponent, 1), number);
    size_t before = strspn(local, "0123456789+-e"), point = strcspn(local + before, "0123456789");
    tki_text_add(env, text, "%.*s%s%s", (int)before, local, point ? "." : "", local + before + point);
}

void tki_text_close(tki_env *env, tki_text *text) {
    tki_free(env, text->bytes);
    memset(text, 0, sizeof *text);
}
