/* Parses a command line by a table of flags. help.c prints the help from the same table.
 *
 * A flag remembers where its value came from. The command line is read first, and every later source, such as a
 * configuration file or a checkpoint, only "offers" values to the flags that have none yet. */
#define _POSIX_C_SOURCE 200809L
#include "flags.h"

#include "help.h"
#include "printable.h"
#include "trainkit.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { LONGEST_NAME = 64, LONGEST_NUMBER = 400 };

/* A message may quote the user's text, so it is made safe for a terminal. */
static void print_message(const char *prefix, const char *format, va_list arguments) {
    char line[2048];
    vsnprintf(line, sizeof line, format, arguments);
    fprintf(stderr, "%s%s\n", prefix, make_printable(line));
}

void usage_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message("error: ", format, arguments);
    va_end(arguments);
    exit(2);
}

void print_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message("error: ", format, arguments);
    va_end(arguments);
}

static _Thread_local bool notices_are_silent;

void mute_notices(void) { notices_are_silent = true; }

void notice(const char *format, ...) {
    if (notices_are_silent) return;
    va_list arguments;
    va_start(arguments, format);
    print_message("notice: ", format, arguments);
    va_end(arguments);
}

void *needed(void *memory) {
    if (memory) return memory;
    print_error("out of memory");
    exit(1);
}

/* Memory that lasts until the program ends, linked so that a leak checker finds it in use. */
void *kept_memory(size_t bytes) {
    struct kept {
        struct kept *older;
        double room[];
    };
    static _Atomic(struct kept *) newest;
    struct kept *kept = needed(malloc(sizeof *kept + bytes));
    kept->older = atomic_exchange(&newest, kept);
    return kept->room;
}

char *formatted(const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    char *text = kept_memory(size);
    vsnprintf(text, size, format, again);
    va_end(again);
    va_end(arguments);
    return text;
}

void trim_end(char *text) {
    size_t length = strlen(text);
    while (length && text[length - 1] == ' ') length--;
    text[length] = '\0';
}

static bool is_digit(char c) { return isdigit((unsigned char)c); }

bool parse_real(const char *text, double *value) {
    if (strlen(text) > LONGEST_NUMBER) return false;
    char plain[LONGEST_NUMBER + 1];
    size_t length = 0;
    for (const char *c = text; *c; c++) {
        const bool separates_digits = *c == '_' && c > text && is_digit(c[-1]) && is_digit(c[1]);
        if (!separates_digits) plain[length++] = *c;
    }
    plain[length] = '\0';
    char *end;
    *value = strtod(plain, &end);
    const bool may_be_nan = strpbrk(text, "aA"); /* isnan would be compiled away under -Ofast. */
    return end != plain && !*end && !may_be_nan;
}

int place_of_word(const char *choices, const char *word) {
    for (int place = 0; *choices; place++) {
        const size_t length = strcspn(choices, "|");
        if (length == strlen(word) && strncasecmp(choices, word, length) == 0) return place;
        choices += length;
        if (*choices == '|') choices++;
    }
    return -1;
}

bool parse_switch(const char *text, bool *value) {
    const bool on = place_of_word("1|true|yes|on", text) >= 0;
    const bool off = place_of_word("0|false|no|off", text) >= 0;
    if (on || off) *value = on;
    return on || off;
}

number_list parse_numbers(const char *flag_name, const char *text) {
    number_list list = {.values = kept_memory((strlen(text) + 1) * sizeof(double))};
    for (const char *at = text;; at++) {
        const size_t length = strcspn(at, ",");
        char item[LONGEST_NUMBER + 2]; /* One byte more than parse_real takes, so that it refuses what was cut. */
        snprintf(item, sizeof item, "%.*s", (int)length, at);
        trim_end(item);
        double number;
        if (!parse_real(item, &number) || number < 0 || number > 1e18)
            usage_error("--%s takes numbers from 0 up with commas between them, not \"%s\"", flag_name, text);
        list.values[list.count++] = number;
        at += length;
        if (!*at) return list;
    }
}

/* What an error calls the flag. */
static const char *label_of(const flag *f) {
    return f->origin && *f->origin ? formatted("%s, which is --%s,", f->origin, f->name) : formatted("--%s", f->name);
}

static int64_t parse_count(const flag *f, const char *text) {
    char *end;
    errno = 0;
    int64_t count = strtoll(text, &end, 10);
    if (end != text && !*end && !errno) return count;
    double real; /* 1e4 will do too */
    if (!parse_real(text, &real) || fabs(real) > 9e15 || real != floor(real))
        usage_error("%s takes a whole number, not \"%s\"", label_of(f), text);
    return (int64_t)real;
}

static void check_range(const flag *f, double value, const char *text) {
    if (value < f->least) usage_error("%s must be at least %.10g, not %s", label_of(f), f->least, text);
    if (value > f->most) usage_error("%s must be at most %.10g, not %s", label_of(f), f->most, text);
}

static void add_path(path_list *list, const char *path) {
    list->paths = needed(realloc(list->paths, (size_t)(list->count + 1) * sizeof *list->paths));
    list->paths[list->count++] = path;
}

static void set_flag(const flag *f, const char *text) {
    switch (f->kind) {
    case FLAG_SWITCH:
        if (!parse_switch(text, f->value)) usage_error("%s takes 0 or 1, not \"%s\"", label_of(f), text);
        break;
    case FLAG_COUNT:
        *(int64_t *)f->value = parse_count(f, text);
        check_range(f, (double)*(int64_t *)f->value, text);
        break;
    case FLAG_REAL:
        if (!parse_real(text, f->value)) usage_error("%s takes a number, not \"%s\"", label_of(f), text);
        check_range(f, *(double *)f->value, text);
        break;
    case FLAG_CHOICE:
        *(int *)f->value = place_of_word(f->choices, text);
        if (*(int *)f->value < 0) usage_error("%s is one of %s, not \"%s\"", label_of(f), f->choices, text);
        break;
    case FLAG_TEXT:
        if (!*text) usage_error("%s is empty", label_of(f));
        *(const char **)f->value = text;
        break;
    case FLAG_FILES:
        if (!*text) usage_error("%s is empty", label_of(f));
        add_path(f->value, text);
        break;
    default: break;
    }
}

static int smaller(int a, int b) { return a < b ? a : b; }

/* The Levenshtein distance of two names, except that a typed name that is a part of the other counts as 1. */
static int edit_distance(const char *typed, const char *name) {
    const int length = (int)strlen(typed);
    if (length > 2 && strstr(name, typed)) return 1;
    int row[LONGEST_NAME + 1]; /* row[j]: the edits from the first j typed letters to the name's letters so far */
    for (int j = 0; j <= length; j++) row[j] = j;
    for (; *name; name++) {
        int diagonal = row[0];
        row[0]++;
        for (int j = 1; j <= length; j++) {
            const int by_replacing = *name == typed[j - 1] ? diagonal : diagonal + 1;
            const int by_inserting_or_deleting = 1 + smaller(row[j], row[j - 1]);
            diagonal = row[j];
            row[j] = smaller(by_replacing, by_inserting_or_deleting);
        }
    }
    return row[length];
}

/* Of equally near names, the shortest is the likeliest to be meant. */
static const char *nearest_name(flag_table table, const char *typed) {
    const char *nearest = "help";
    int fewest_edits = edit_distance(typed, nearest);
    for (const flag *f = table.flags; f < table.flags + table.count; f++) {
        if (f->kind == FLAG_HEADING) continue;
        const int edits = edit_distance(typed, f->name);
        if (edits < fewest_edits || (edits == fewest_edits && strlen(f->name) < strlen(nearest))) {
            nearest = f->name;
            fewest_edits = edits;
        }
    }
    return nearest;
}

/* Copies a name as the table spells it: up to any =, and with _ for -. */
static void copy_name(char name[LONGEST_NAME + 1], const char *typed) {
    snprintf(name, LONGEST_NAME + 1, "%.*s", (int)strcspn(typed, "="), typed);
    for (char *c = name; *c; c++)
        if (*c == '-') *c = '_';
}

flag *flag_named(flag_table table, const char *typed) {
    char name[LONGEST_NAME + 1];
    copy_name(name, typed);
    for (flag *f = table.flags; f < table.flags + table.count; f++)
        if (f->kind != FLAG_HEADING && strcmp(f->name, name) == 0) return f;
    return NULL;
}

flag *find_flag(flag_table table, const char *name) {
    flag *f = flag_named(table, name);
    if (f) return f;
    usage_error("unknown flag --%s; did you mean --%s? --help all lists every flag", name, nearest_name(table, name));
}

/* A shell keeps the CR of a script's CRLF in the line's last word, and a backslash before it continues no line. */
static void refuse_carriage_returns(int argc, char **argv) {
    for (int i = 1; i < argc; i++)
        if (*argv[i] && argv[i][strlen(argv[i]) - 1] == '\r')
            usage_error("\"%s\" ends in a carriage return; save the script with LF line ends, not CRLF", argv[i]);
}

/* Ends a program that had only to print something. */
static _Noreturn void exit_after_printing(void) {
    if (fflush(stdout) == 0 && !ferror(stdout)) exit(0);
    print_error("cannot write to standard output");
    exit(1);
}

/* Sets the flag that `words` starts with, and returns how many of the `count` words it took. */
static int parse_flag(flag_table table, char **words, int count) {
    if (strncmp(words[0], "--", 2) != 0)
        usage_error("expected a flag, but got \"%s\"; a list has commas and no spaces; see --help", words[0]);
    char name[LONGEST_NAME + 1];
    copy_name(name, words[0] + 2);
    flag *f = find_flag(table, name);
    if (f->kind == FLAG_ALIAS) {
        f->origin = "";
        f = find_flag(table, f->help);
    }

    const char *equals = strchr(words[0], '=');
    const bool is_bare = !equals && (count == 1 || strncmp(words[1], "--", 2) == 0);
    if (is_bare && f->kind != FLAG_SWITCH && f->kind != FLAG_NOTICE) usage_error("--%s needs a value", name);
    if (f->kind == FLAG_NOTICE && !f->origin) notice("--%s has no effect: %s", f->name, f->help);
    f->origin = "";
    if (is_bare) { /* as transformers' switches are written */
        set_flag(f, "1");
        return 1;
    }
    set_flag(f, equals ? equals + 1 : words[1]);
    int taken = equals ? 1 : 2;

    const bool takes_more = f->kind == FLAG_FILES || (table.lists && place_of_word(table.lists, f->name) >= 0);
    for (; takes_more && taken < count && words[taken][0] != '-'; taken++) {
        if (f->kind == FLAG_FILES) {
            set_flag(f, words[taken]);
        } else {
            notice("--%s uses only its first value, and not %s", f->name, words[taken]);
        }
    }
    return taken;
}

void parse_flags(flag_table table, int argc, char **argv) {
    refuse_carriage_returns(argc, argv);
    const char *subject = help_request(table, argc, argv);
    if (subject) {
        print_help(table, subject);
        exit_after_printing();
    }
    for (const flag *f = table.flags; f < table.flags + table.count; f++)
        if (f->standard) set_flag(f, f->standard);
    for (int i = 1; i < argc;) {
        if (strcmp(argv[i], "--version") == 0) {
            puts("trainkit " TK_VERSION);
            exit_after_printing();
        }
        i += parse_flag(table, argv + i, argc - i);
    }
}

void offer_flag(flag_table table, const char *name, const char *text, const char *origin) {
    flag *f = find_flag(table, name);
    if (f->origin) return;
    f->origin = origin;
    set_flag(f, text);
}

static const flag *flag_of(flag_table table, const void *value) {
    static const flag unknown = {.name = ""};
    for (const flag *f = table.flags; f < table.flags + table.count; f++)
        if (f->value == value) return f;
    return &unknown;
}

const char *flag_label(flag_table table, const void *value) { return label_of(flag_of(table, value)); }

bool flag_given(flag_table table, const void *value) { return flag_of(table, value)->origin; }

bool flag_typed(flag_table table, const void *value) {
    const char *origin = flag_of(table, value)->origin;
    return origin && !*origin;
}

bool is_default(flag_table table, const char *name, const char *text) {
    const flag *f = find_flag(table, name);
    return !f->origin && f->standard && (f->kind == FLAG_REAL || strcmp(text, f->standard) == 0);
}

/* The shorter of two spellings that reads back as the same number. */
static const char *real_text(double value) {
    const char *text = formatted("%.15g", value);
    return strtod(text, NULL) == value ? text : formatted("%.17g", value);
}

static const char *word_at(const char *choices, int place) {
    for (; place > 0; place--) choices += strcspn(choices, "|") + 1;
    return formatted("%.*s", (int)strcspn(choices, "|"), choices);
}

/* A switch or a count that has no default and was not given may still have been derived, to something other than 0. */
const char *flag_text(const flag *f) {
    const bool is_set = f->standard || f->origin;
    switch (f->kind) {
    case FLAG_TEXT: return *(const char **)f->value;
    case FLAG_SWITCH:
        if (*(bool *)f->value) return "1";
        return is_set ? "0" : NULL;
    case FLAG_COUNT: {
        const long long count = *(int64_t *)f->value;
        return is_set || count ? formatted("%lld", count) : NULL;
    }
    case FLAG_REAL: return is_set ? real_text(*(double *)f->value) : NULL;
    case FLAG_CHOICE: return is_set ? word_at(f->choices, *(int *)f->value) : NULL;
    default: return NULL;
    }
}
