/* Continues prompts greedily, all in one batch:  generate_batch FOLDER STOP_TOKEN PROMPT...
 * Each gets a line of its new tokens, as id:log-probability. */
#include "trainkit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_PROMPTS = 16, PROMPT = 32, NEW_TOKENS = 24 };

int main(int argc, char **argv) {
    static int32_t prompts[MOST_PROMPTS][PROMPT], tokens[MOST_PROMPTS][PROMPT + NEW_TOKENS];
    static int64_t prompt_lengths[MOST_PROMPTS], lengths[MOST_PROMPTS];
    static float log_probs[MOST_PROMPTS][PROMPT + NEW_TOKENS];
    const int count = argc - 3;
    if (count < 1 || count > MOST_PROMPTS) return 2;

    tk_context *tk = tk_open((tk_context_desc){.threads = 1});
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, argv[1]);
    tk_model *model = tk_gpt(tk, tk_hf_config(tk, argv[1]));
    tk_hf_load(model, argv[1]);
    for (int i = 0; i < count && tk_ok(tk); i++) {
        const tk_tokens prompt = tk_encode_prompt(tokenizer, argv[3 + i], (int64_t)strlen(argv[3 + i]));
        prompt_lengths[i] = prompt.count < PROMPT ? prompt.count : PROMPT;
        memcpy(prompts[i], prompt.ids, (size_t)prompt_lengths[i] * sizeof *prompt.ids);
    }
    const int32_t stop_token = (int32_t)strtol(argv[2], NULL, 10);
    tk_generate_batch(model, (tk_generate_batch_desc){prompts[0], count, PROMPT, prompt_lengths, .count = NEW_TOKENS,
                                                      .stop_tokens = &stop_token, .stop_count = 1, .tokens = tokens[0],
                                                      .lengths = lengths, .log_probs = log_probs[0]});
    for (int i = 0; i < count; i++) {
        for (int64_t at = prompt_lengths[i]; at < lengths[i]; at++) printf("%d:%.7g ", tokens[i][at], log_probs[i][at]);
        printf("\n");
    }
    if (!tk_ok(tk)) fprintf(stderr, "%s\n", tk_error(tk));
    return tk_close(tk);
}
