/* Has the model answer multiple-choice questions, by the log-likelihood that it gives to each ending. */
#pragma once
#include "questions.h"

/* One sample for the model: a run of an ending's tokens. */
typedef struct window {
    int64_t ending;
    int64_t first, length; /* The model gets `length` of that ending's tokens, from `first` on. */
    int64_t scored;        /* The last so many of those positions have a target. */
} window;

typedef struct multiple_choice {
    question_set set; /* Its memory has the arrays below too. */
    window *windows;  /* from the longest to the shortest */
    int64_t window_count;
    double *log_likelihoods; /* of each ending, as of the latest scoring */

    /* One batch. Each data-parallel rank gets at most `positions` of it. */
    int64_t positions;
    int32_t *tokens, *targets;
    int64_t *lengths;
    float *sums;
} multiple_choice;

/* The endings that the model prefers: by their log-likelihood, and by that for each token. */
typedef struct choice {
    int64_t by_sum, by_mean;
} choice;

/* The shares of the questions that each way of choosing gets right. They are NaN unless all scores are finite. */
typedef struct accuracy {
    double by_sum, by_mean;
} accuracy;

/* Cuts the set's endings into windows that fit the model's context, and returns the length of the longest, or 0. */
int64_t cut_into_windows(multiple_choice *m, const options *o, int64_t context);
/* Makes room for the batches that the memory was planned for. */
void size_question_batches(multiple_choice *m, const options *sized);
/* On every rank together: scores one batch, which starts at that window, and returns the window that comes next. A
 * scoring starts at 0, and is complete once that is `window_count`. */
int64_t score_windows(multiple_choice *m, const options *sized, tk_model *model, int64_t first);
choice choice_for(const multiple_choice *m, const question *q);
accuracy accuracy_of(const multiple_choice *m);

/* The positions in each sample of the largest batch of questions, which has as many samples as one of validation. */
int64_t planned_question_length(const options *o);
