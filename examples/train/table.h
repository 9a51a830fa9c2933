/* The list of the trainer's flags. */
#pragma once
#include "options.h"

#define MOST_COUNT 1e15

/* The process's one set of options, as the command line gives them. It exits if that is wrong. */
options *parse_options(int argc, char **argv);
