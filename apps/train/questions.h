/* Reads --multiple_choice_file, whose questions are in HellaSwag's format, into tokens. */
#pragma once
#include "apps/cli/arena.h"
#include "options.h"

/* A question's context together with one of its endings. */
typedef struct ending {
    const int32_t *tokens;
    int64_t count;
    int64_t scored; /* The last so many tokens are the ending's own. There is at least one, and one before them. */
} ending;

typedef struct question {
    int64_t first_ending, ending_count; /* in the list of all endings */
    int64_t label;                      /* the right one among its own, from 0 */
} question;

typedef struct question_set {
    arena memory;
    question *questions;
    ending *endings;
    int64_t question_count, ending_count;
} question_set;

/* Whether there is a file of questions, and no flag turns validation off. */
bool asks_questions(const options *o);
/* On every rank together. The set is empty if the run asks none, and after an error. Clear its memory in any case. */
question_set read_questions(const options *o, tk_context *tk, int64_t vocab);
