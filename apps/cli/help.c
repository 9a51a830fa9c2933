/* Every view of the help is a choice among the rows of the program's one table, so each text is written only once.
 *
 *   --help        the examples, the rows with COMMON_FLAG and the topics; or everything, if no row has COMMON_FLAG
 *   --help all    the examples and every row
 *   --help TOPIC  the heading with that topic, and the rows up to the next heading
 *   --help FLAG   that flag's row, under its heading
 *
 * The table's texts have no line breaks. They are wrapped here. */
#include "help.h"

#include <stdio.h>
#include <string.h>

enum { LINE_WIDTH = 100, TEXT_COLUMN = 30, CHOICES_COLUMN = 6, LEAST_GAP = 2 };

/* ---- The command line ---- */

/* Whether the word after this one is a text, such as a prompt, and so may be "-h". */
static bool is_followed_by_text(flag_table table, const char *word) {
    if (strncmp(word, "--", 2) != 0 || strchr(word, '=')) return false;
    const flag *f = flag_named(table, word + 2);
    if (!f) return false;
    if (f->kind == FLAG_ALIAS) f = find_flag(table, f->help);
    return f->kind == FLAG_TEXT || f->kind == FLAG_FILES;
}

const char *help_request(flag_table table, int argc, char **argv) {
    static const char joined_form[] = "--help=";
    for (int i = 1; i < argc; i++) {
        if (strncmp(argv[i], joined_form, strlen(joined_form)) == 0) return argv[i] + strlen(joined_form);
        const bool is_long_form = strcmp(argv[i], "--help") == 0;
        const bool is_short_form = strcmp(argv[i], "-h") == 0 && !is_followed_by_text(table, argv[i - 1]);
        if (!is_long_form && !is_short_form) continue;
        if (i + 1 == argc) return "";
        const char *next = argv[i + 1];
        if (next[0] != '-') return next;
        /* A flag with more words after it is part of a command, and not the subject of the request. */
        const bool ends_with_flag = i + 2 == argc && strncmp(next, "--", 2) == 0 && flag_named(table, next + 2);
        return ends_with_flag ? next : "";
    }
    return NULL;
}

/* ---- Wrapping ---- */

/* Ends the line, and returns the column that the next one has been indented to. */
static int start_line(int indent) {
    printf("\n%*s", indent, "");
    return indent;
}

/* Prints words, and ends the line. The output is at the column `indent`, where further lines start too. */
static void print_wrapped(const char *text, int indent) {
    int column = indent;
    while (*text) {
        const int length = (int)strcspn(text, " ");
        const bool is_first_word = column == indent;
        if (!is_first_word && column + 1 + length > LINE_WIDTH) {
            column = start_line(indent);
        } else if (!is_first_word) {
            column += printf(" ");
        }
        column += printf("%.*s", length, text);
        text += length;
        text += strspn(text, " ");
    }
    printf("\n");
}

/* Prints "a|b|c" from `column` on, and returns the column that it ends at. A line may break after a bar. */
static int print_choices(const char *choices, int column) {
    while (*choices) {
        int length = (int)strcspn(choices, "|");
        if (choices[length] == '|') length++;
        if (column + length > LINE_WIDTH) column = start_line(CHOICES_COLUMN);
        column += printf("%.*s", length, choices);
        choices += length;
    }
    return column;
}

/* ---- One row ---- */

/* What stands for the flag's value. */
static const char *placeholder_of(const flag *f) {
    if (f->choices) return f->choices;
    switch (f->kind) {
    case FLAG_SWITCH: return "0|1";
    case FLAG_COUNT: return "N";
    case FLAG_REAL: return "X";
    default: return "...";
    }
}

/* Returns the flag's description with its default put in. For the default 1e-3, "the rate [0.03 with Muon]" becomes
 * "the rate [1e-3; 0.03 with Muon]". */
static const char *description_of(const flag *f) {
    if (f->kind == FLAG_ALIAS) return formatted("the same as --%s", f->help);
    if (f->kind == FLAG_NOTICE) return formatted("no effect: %s", f->help);
    if (!f->standard) return f->help;
    const char *bracket = strrchr(f->help, '[');
    const bool has_other_defaults = bracket && f->help[strlen(f->help) - 1] == ']';
    if (!has_other_defaults) return formatted("%s [%s]", f->help, f->standard);
    return formatted("%.*s[%s; %s", (int)(bracket - f->help), f->help, f->standard, bracket + 1);
}

/* `name` is the flag's own, or that of one of its aliases. */
static void print_flag_as(const char *name, const flag *f) {
    int column = printf("  --%s ", name);
    column = print_choices(placeholder_of(f), column);
    if (column + LEAST_GAP <= TEXT_COLUMN) {
        printf("%*s", TEXT_COLUMN - column, "");
    } else {
        start_line(TEXT_COLUMN);
    }
    print_wrapped(description_of(f), TEXT_COLUMN);
}

static void print_flag(const flag *f) { print_flag_as(f->name, f); }

static void print_heading(const flag *heading) {
    printf("%s", heading->name);
    if (heading->topic) printf(" (--help %s)", heading->topic);
    printf("\n");
    if (heading->help) print_wrapped(heading->help, 0);
}

/* ---- The views ---- */

static const flag *end_of(flag_table table) { return table.flags + table.count; }

/* The topics with commas between them, and "all" as the last. */
static const char *topic_list(flag_table table) {
    const char *list = "";
    for (const flag *f = table.flags; f < end_of(table); f++)
        if (f->topic) list = formatted("%s%s, ", list, f->topic);
    return formatted("%sall", list);
}

static void print_everything(flag_table table) {
    printf("%s\n", table.usage);
    printf("Flags are --name value or --name=value, with - and _ alike. Defaults are in brackets.\n");
    for (const flag *f = table.flags; f < end_of(table); f++) {
        if (f->kind == FLAG_HEADING) {
            printf("\n");
            print_heading(f);
        } else {
            print_flag(f);
        }
    }
    printf("\n--help FLAG explains one flag, and --version prints the version.\n");
}

static bool has_common_flags(flag_table table) {
    for (const flag *f = table.flags; f < end_of(table); f++)
        if (f->attributes & COMMON_FLAG) return true;
    return false;
}

/* A common alias, such as --model_id, is listed under its own name, with the description of the flag it stands for. */
static void print_short_help(flag_table table) {
    printf("%s\n", table.usage);
    printf("Common flags, as --name value or --name=value. Defaults are in brackets.\n");
    for (const flag *f = table.flags; f < end_of(table); f++) {
        if (!(f->attributes & COMMON_FLAG)) continue;
        const flag *described = f->kind == FLAG_ALIAS ? find_flag(table, f->help) : f;
        print_flag_as(f->name, described);
    }
    printf("\n--help FLAG explains one flag, and --help TOPIC lists more flags. The topics are:\n  ");
    print_wrapped(topic_list(table), 2);
}

static const flag *heading_of_topic(flag_table table, const char *topic) {
    for (const flag *f = table.flags; f < end_of(table); f++)
        if (f->topic && place_of_word(f->topic, topic) >= 0) return f;
    return NULL;
}

static void print_topic(flag_table table, const flag *heading) {
    print_heading(heading);
    for (const flag *f = heading + 1; f < end_of(table) && f->kind != FLAG_HEADING; f++) print_flag(f);
}

/* NULL for a flag that comes before the first heading. */
static const flag *heading_above(flag_table table, const flag *wanted) {
    const flag *heading = NULL;
    for (const flag *f = table.flags; f < wanted; f++)
        if (f->kind == FLAG_HEADING) heading = f;
    return heading;
}

/* An alias is followed by the flag that it stands for. */
static void print_one_flag(flag_table table, const flag *asked) {
    const flag *meant = asked->kind == FLAG_ALIAS ? find_flag(table, asked->help) : asked;
    const flag *heading = heading_above(table, meant);
    if (heading) print_heading(heading);
    if (asked != meant) print_flag(asked);
    print_flag(meant);
}

void print_help(flag_table table, const char *subject) {
    const flag *heading = heading_of_topic(table, subject);
    const flag *named = flag_named(table, subject + strspn(subject, "-"));
    if (!*subject && has_common_flags(table)) {
        print_short_help(table);
    } else if (!*subject || place_of_word("all", subject) >= 0) {
        print_everything(table);
    } else if (heading) {
        print_topic(table, heading);
    } else if (named) {
        print_one_flag(table, named);
    } else {
        usage_error("there is no help on \"%.100s\"; --help takes a flag's name or one of these topics: %s", subject,
                    topic_list(table));
    }
}
