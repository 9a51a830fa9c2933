/* What the programs share to read a command line and to report problems: a table of flags, and messages to stderr. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum flag_kind {
    FLAG_HEADING, /* starts a group in --help: `name` is its title, and `help` an optional note on all its flags */
    FLAG_SWITCH,  /* bool: 0 or 1 */
    FLAG_COUNT,   /* int64_t */
    FLAG_REAL,    /* double */
    FLAG_TEXT,    /* const char * */
    FLAG_CHOICE,  /* int: the place of the word among `choices` */
    FLAG_FILES,   /* path_list: all the words up to the next flag */
    FLAG_ALIAS,   /* another name of the flag that `help` names */
    FLAG_NOTICE   /* accepted, with `help` as a notice */
} flag_kind;

/* The attribute of the flags that a plain --help shows. If no flag has it, that shows them all. */
enum { COMMON_FLAG = 1 << 30 };

typedef struct flag {
    flag_kind kind;
    const char *name;
    void *value;
    const char *standard; /* the default, as it would be typed; NULL for none */
    const char *help;     /* one paragraph; it may end with the defaults that `standard` cannot give, in brackets */
    double least, most;   /* of a number */
    const char *choices;  /* "a|b|c"; for a text, the word that stands for it in --help */
    const char *origin;   /* NULL until it is given; then "" for the command line, or what offered it */
    unsigned attributes;  /* COMMON_FLAG, and lower bits whose meaning is the program's own */
    const char *topic;    /* of a heading, and optional: the word with which --help shows this group alone */
} flag;

typedef struct path_list {
    const char **paths;
    int64_t count;
} path_list;

typedef struct number_list {
    double *values;
    int64_t count;
} number_list;

typedef struct flag_table {
    flag *flags;
    int count;
    const char *usage; /* whole lines that say what the program does, and give examples */
    const char *lists; /* optional "a|b": flags that other programs give several values, of which the first counts */
} flag_table;

/* Sets every value. On --help or --version it prints that instead, and exits. */
void parse_flags(flag_table table, int argc, char **argv);
/* The flag of that name, with - and _ alike, or NULL. */
flag *flag_named(flag_table table, const char *typed);
/* The flag of that name. A name that the table lacks is a usage error. */
flag *find_flag(flag_table table, const char *name);
/* Gives a flag a value, unless it has been given one. An error names `origin`. Both texts have to last. */
void offer_flag(flag_table table, const char *name, const char *text, const char *origin);
/* Whether the flag that sets `value` was given, and whether that was on the command line. */
bool flag_given(flag_table table, const void *value);
bool flag_typed(flag_table table, const void *value);
/* What a message calls that flag, with the key that gave it its value if one did. */
const char *flag_label(flag_table table, const void *value);
/* The flag's value as it would be typed, or NULL if it has none. */
const char *flag_text(const flag *f);
/* Whether the flag of that name was never given, and this text of it says no more than its default. */
bool is_default(flag_table table, const char *name, const char *text);

/* A whole text as a number that is not NaN. It may have _ between digits, as in Python and YAML. */
bool parse_real(const char *text, double *value);
/* 0 or 1, or YAML's true, false, yes, no, on or off in any case. */
bool parse_switch(const char *text, bool *value);
/* A list such as "3, 1" of numbers from 0 up, which lasts as long as the program. Anything else is a usage error. */
number_list parse_numbers(const char *flag_name, const char *text);
/* Removes the spaces at the end of a text. */
void trim_end(char *text);
/* The place of a word among "a|b|c", in any case; -1 if it is not there. */
int place_of_word(const char *choices, const char *word);

/* Returns its argument, and exits with "out of memory" if that is NULL. */
void *needed(void *memory);
/* Memory, and a text as printf would write it, that last until the program ends. Both exit if memory runs out. */
void *kept_memory(size_t bytes);
char *formatted(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Each prints one line to stderr. The first then exits with 2. */
_Noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
void print_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
void notice(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Stops the notices of the calling thread, for all ranks but one. */
void mute_notices(void);
