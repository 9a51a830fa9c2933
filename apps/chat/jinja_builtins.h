/* Filters, tests, methods and global functions. Each is a C function and a row in the table at the end of its file. */
#pragma once
#include "jinja_value.h"

enum { JINJA_MOST_PARAMETERS = 4, JINJA_ANY_ARGUMENTS = -1 };

typedef struct jinja_arguments {
    const jinja_value *positional;
    int64_t positional_count;
    const jinja_value *keywords; /* Each name is followed by its value. */
    int64_t keyword_count;
} jinja_arguments;

typedef struct jinja_call {
    jinja_run *run;
    const struct jinja_builtin *builtin;
    jinja_value subject; /* what is filtered or tested, or whose method this is */
    /* The arguments in the order of the builtin's parameters. One that was not given is JINJA_OMITTED. */
    jinja_value parameters[JINJA_MOST_PARAMETERS];
    jinja_arguments arguments; /* as they were given; they last only as long as the call */
} jinja_call;

typedef struct jinja_builtin {
    const char *name;
    jinja_value (*function)(const jinja_call *call); /* NULL if Python has it, but it is not implemented */
    int least, most; /* arguments. With JINJA_ANY_ARGUMENTS for `most`, the function reads `arguments` itself. */
    const char *keywords[JINJA_MOST_PARAMETERS]; /* the parameters' names, if they can be given by name */
    int variant;                                 /* for a function that serves several rows */
    bool changes_receiver;                       /* The sandbox hides such a method. */
} jinja_builtin;

/* Each returns NULL if there is none of that name. A table ends with a row that has no name. */
const jinja_builtin *jinja_find_in_table(const jinja_builtin *table, tk_bytes name);
const jinja_builtin *jinja_find_filter(tk_bytes name);
const jinja_builtin *jinja_find_sequence_filter(tk_bytes name); /* a part of the above */
const jinja_builtin *jinja_find_test(tk_bytes name);
const jinja_builtin *jinja_find_method(jinja_kind receiver, tk_bytes name);
const jinja_builtin *jinja_find_function(tk_bytes name);
/* Whether a value of any kind has such a method. */
bool jinja_is_method_name(tk_bytes name);

jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                               jinja_arguments arguments);

/* An argument that has to be of that kind. */
jinja_value jinja_string_argument(const jinja_call *call, jinja_value argument);
int64_t jinja_integer_argument(const jinja_call *call, jinja_value argument, int64_t if_omitted);
/* The arguments that were given by name, as a dict. */
jinja_value jinja_keyword_dict(const jinja_call *call);
