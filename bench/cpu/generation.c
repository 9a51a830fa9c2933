/* Times greedy generation from a random GPT-2 124M beside its limit: the time that the same threads take only to read
 * the weights that a token needs. Then it times 16 samples at once. All take turns, and count their best round. */
#include "bench/internals.h"

#include <stdio.h>

enum { TOKENS = 64, SAMPLES = 16, ROUNDS = 7, READS = 8, STREAMS = 4, TASK_BYTES = 1 << 20 };

typedef uint64_t words __attribute__((vector_size(16)));
enum { WORDS_IN_A_CACHE_LINE = 64 / sizeof(words) };

/* Loads once from each cache line. A few streams at once keep more loads in flight than one does. */
static void read_task(const void *memory, int64_t task, int thread) {
    const int64_t each = TASK_BYTES / STREAMS / sizeof(words);
    const volatile words *from = (const words *)memory + task * STREAMS * each;
    (void)thread;
    for (int64_t i = 0; i < each; i += WORDS_IN_A_CACHE_LINE)
        for (int stream = 0; stream < STREAMS; stream++) (void)from[stream * each + i];
}

/* Sample i has the one token i for its prompt. Returns the seconds that it took. */
static double generate_together(tk_model *model, int32_t tokens[SAMPLES][1 + TOKENS]) {
    int32_t prompts[SAMPLES];
    int64_t lengths[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) prompts[i] = i;
    const double start = tki_seconds();
    tk_generate_batch(model, (tk_generate_batch_desc){.prompts = prompts,
                                                      .prompt_count = SAMPLES,
                                                      .prompt_length = 1,
                                                      .count = TOKENS,
                                                      .tokens = tokens[0],
                                                      .lengths = lengths});
    return tki_seconds() - start;
}

static void race(tk_context *tk, tk_model *model, tki_threads *threads, const tk_gpt_desc *gpt) {
    const tk_params *params = tk_params_of(model);
    /* A token reads all weights but the table of positions. */
    const int64_t bytes = (tk_weight_count(params) - gpt->context * gpt->width) * tki_type_size(tk->precision);
    const int64_t tasks = bytes / TASK_BYTES;
    double token_seconds = 1e30;
    double bytes_per_second = 0;
    double batch_seconds = 1e30;
    int same = 0; /* rounds whose sample has the same tokens alone as in the batch */
    for (int round = 0; round < ROUNDS; round++) {
        int32_t together[SAMPLES][1 + TOKENS];
        batch_seconds = fmin(batch_seconds, generate_together(model, together));
        int32_t tokens[1 + TOKENS] = {round};
        const double start = tki_seconds();
        tk_generate(model, (tk_generate_desc){.tokens = tokens, .prompt = 1, .count = TOKENS});
        const double middle = tki_seconds();
        for (int i = 0; i < READS; i++) tki_threads_run(threads, read_task, params->weights->data, tasks);
        token_seconds = fmin(token_seconds, (middle - start) / TOKENS);
        bytes_per_second = fmax(bytes_per_second, (double)(READS * tasks * TASK_BYTES) / (tki_seconds() - middle));
        if (memcmp(tokens, together[round], sizeof tokens) == 0) same++;
    }
    printf("| %s | %.1f | %.1f | %.1f | %.0f%% |", tk->precision == TK_F32 ? "fp32" : "bf16", 1 / token_seconds,
           (double)bytes / token_seconds / 1e9, bytes_per_second / 1e9,
           100 * (double)bytes / token_seconds / bytes_per_second);
    const double batch_rate = SAMPLES * TOKENS / batch_seconds;
    printf(" %.0f | %.1fx | %d of %d |\n", batch_rate, batch_rate * token_seconds, same, ROUNDS);
}

int main(void) {
    const tk_gpt_desc gpt = tk_gpt_preset(TK_GPT2, /* layers */ 12, /* width */ 768, /* heads */ 12, /* vocab */ 50257);
    const tk_type types[] = {TK_F32, TK_BF16};
    printf("| precision | tokens/s | GB/s | only reading, GB/s | share | %d samples, tokens/s | speed-up | the same "
           "text |\n",
           SAMPLES);
    printf("|---|---:|---:|---:|---:|---:|---:|---:|\n");
    for (int i = 0; i < TKI_COUNT(types); i++) {
        tk_context *tk = tk_open((tk_context_desc){.precision = types[i]});
        tk_model *model = tk_gpt(tk, gpt);
        tki_threads *threads = model ? tki_threads_open(&tk->env, tk->threads) : NULL;
        if (threads) {
            race(tk, model, threads, &gpt);
            tki_threads_close(&tk->env, threads);
        }
        if (!tk_ok(tk)) fprintf(stderr, "error: %s\n", tk_error(tk));
        if (tk_close(tk)) return 1;
    }
    return 0;
}
