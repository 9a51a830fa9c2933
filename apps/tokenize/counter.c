/* The caller gathers texts into batches, and leaves those for the other threads. When they have enough waiting, it
 * counts the batch itself. So reading overlaps with counting, and only a few batches are in memory at once.
 *
 * Each thread counts into a small table of its own, with no lock. Whenever that fills up, the thread adds it to the
 * totals. Those are many tables with a lock each, so that threads seldom wait for one another. */
#include "counter.h"

#include "apps/cli/flags.h"
#include "report.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 64 }; /* One reader cannot keep more of them busy. */
enum { BATCH_BYTES = 1 << 18, WAITING_FOR_EACH_THREAD = 2 };
enum { MOST_OWN_WORD_BYTES = 1 << 21 }; /* in a thread's own table */

typedef struct listed_text {
    const struct listed_text *next;
    int64_t size;
    char bytes[];
} listed_text;

typedef struct batch {
    const listed_text *texts;
    arena memory;
} batch;

/* What one thread counts with. A tokenizer serves one thread at a time, so each has its own. */
typedef struct worker {
    counter *shared;
    pthread_t thread;
    tk_context *tk;
    tk_tokenizer *tokenizer;
} worker;

struct counter {
    const char *tokenizer_path;
    int threads;

    /* Only the caller's thread uses these. */
    worker workers[MOST_THREADS]; /* The first is the caller. */
    int running;                  /* of the workers; another is started with each batch */
    word_table own_words;
    batch gathered;

    pthread_mutex_t lock; /* guards the next three */
    batch waiting[WAITING_FOR_EACH_THREAD * MOST_THREADS];
    int waiting_count;
    bool is_finished;       /* no more batches will come */
    pthread_cond_t changed; /* tells the workers of a batch, or of the end */

    word_counts totals;
    pthread_mutex_t total_locks[WORD_TABLES];
};

static void load_tokenizer(worker *w) {
    w->tk = tk_open((tk_context_desc){.backend = tk_shapes_only(), .threads = 1, .ranks.count = 1});
    w->tokenizer = tk_tokenizer_load(w->tk, w->shared->tokenizer_path);
    if (!tk_ok(w->tk)) fail("%s", tk_error(w->tk));
}

/* A tk_text_fn, whose `user` is a word_table. */
static void count_word(void *user, const char *bytes, int64_t size) {
    for (; size > LONGEST_WORD; size -= LONGEST_WORD) {
        add_word(user, one_word(bytes, LONGEST_WORD));
        bytes += LONGEST_WORD;
    }
    add_word(user, one_word(bytes, (int32_t)size));
}

/* The high bits of a word's hash choose its table, since the low ones choose its slot there. */
static void move_to_totals(counter *c, word_table *words) {
    for (int64_t i = 0; i < words->capacity; i++) {
        const counted_word word = words->slots[i];
        if (!word.bytes) continue;
        const uint64_t table = (uint64_t)word.hash * WORD_TABLES >> 32;
        pthread_mutex_lock(&c->total_locks[table]);
        add_word(&c->totals.tables[table], word);
        pthread_mutex_unlock(&c->total_locks[table]);
    }
    clear_word_table(words);
}

/* Counts a batch into the thread's own table, and frees the batch. */
static void count_batch(const worker *w, word_table *words, batch counted) {
    for (const listed_text *text = counted.texts; text; text = text->next)
        tk_split_words(w->tokenizer, text->bytes, text->size, count_word, words);
    if (!tk_ok(w->tk)) fail("%s", tk_error(w->tk));
    arena_clear(&counted.memory);
    if (words->memory.bytes >= MOST_OWN_WORD_BYTES) move_to_totals(w->shared, words);
}

/* Waits for a batch. Returns false once there are no more. */
static bool take_batch(counter *c, batch *taken) {
    pthread_mutex_lock(&c->lock);
    while (c->waiting_count == 0 && !c->is_finished) pthread_cond_wait(&c->changed, &c->lock);
    const bool has_batch = c->waiting_count > 0;
    if (has_batch) {
        c->waiting_count--;
        *taken = c->waiting[c->waiting_count];
    }
    pthread_mutex_unlock(&c->lock);
    return has_batch;
}

static void count_until_finished(const worker *w, word_table *words) {
    batch taken;
    while (take_batch(w->shared, &taken)) count_batch(w, words, taken);
    move_to_totals(w->shared, words);
    tk_close(w->tk);
}

static void *run_worker(void *argument) {
    worker *w = argument;
    word_table own_words = {0};
    load_tokenizer(w);
    count_until_finished(w, &own_words);
    return NULL;
}

static void start_worker(counter *c) {
    worker *w = &c->workers[c->running];
    w->shared = c;
    const int status = pthread_create(&w->thread, NULL, run_worker, w);
    if (status != 0) fail("could not start thread %d of %d: %s", c->running + 1, c->threads, strerror(status));
    c->running++;
}

/* Leaves a batch for the other threads. Returns false if they have enough to do. */
static bool offer_batch(counter *c, batch offered) {
    pthread_mutex_lock(&c->lock);
    const bool has_room = c->waiting_count < WAITING_FOR_EACH_THREAD * (c->running - 1);
    if (has_room) {
        c->waiting[c->waiting_count] = offered;
        c->waiting_count++;
        pthread_cond_signal(&c->changed);
    }
    pthread_mutex_unlock(&c->lock);
    return has_room;
}

counter *start_counting(const char *tokenizer_path, int threads) {
    counter *c = needed(calloc(1, sizeof *c));
    c->tokenizer_path = tokenizer_path;
    c->threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->changed, NULL);
    for (int i = 0; i < WORD_TABLES; i++) pthread_mutex_init(&c->total_locks[i], NULL);
    c->workers[0].shared = c;
    load_tokenizer(&c->workers[0]);
    c->running = 1;
    return c;
}

void count_text(void *user, const char *bytes, int64_t size) {
    counter *c = user;
    listed_text *text = arena_take(&c->gathered.memory, (int64_t)sizeof *text + size);
    text->next = c->gathered.texts;
    text->size = size;
    memcpy(text->bytes, bytes, (size_t)size);
    c->gathered.texts = text;
    if (c->gathered.memory.bytes < BATCH_BYTES) return;

    if (c->running < c->threads) start_worker(c);
    if (!offer_batch(c, c->gathered)) count_batch(&c->workers[0], &c->own_words, c->gathered);
    c->gathered = (batch){0};
}

word_counts finish_counting(counter *c) {
    pthread_mutex_lock(&c->lock);
    c->is_finished = true;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);

    count_batch(&c->workers[0], &c->own_words, c->gathered);
    count_until_finished(&c->workers[0], &c->own_words);
    for (int i = 1; i < c->running; i++) pthread_join(c->workers[i].thread, NULL);

    const word_counts totals = c->totals;
    for (int i = 0; i < WORD_TABLES; i++) pthread_mutex_destroy(&c->total_locks[i]);
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->lock);
    free(c);
    return totals;
}
