/* Answers --help from a table of flags. */
#pragma once
#include "flags.h"

/* What a command line asks for with --help or -h, wherever that stands: the word after it, or "" if there is none.
 * Returns NULL if it does not ask for help. */
const char *help_request(flag_table table, int argc, char **argv);

/* Prints the help on `subject`, which is "" for the short help, "all", a topic, or the name of a flag. A topic wins
 * over a flag of the same name. Any other subject is a usage error. */
void print_help(flag_table table, const char *subject);
