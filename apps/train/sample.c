/* See sample.h. Every sample uses the same random numbers, so two differ only by what the model has learned. */
#include "sample.h"

#include "apps/chat/talk.h"
#include "apps/cli/text.h"

#include <stdio.h>

typedef struct answer_end {
    const tk_gpt_desc *gpt;
    const chat_encoder *encoder;
} answer_end;

static bool answer_goes_on(void *user, int32_t token) {
    const answer_end *end = user;
    return !is_end_token(end->gpt, end->encoder->tokenizer, end->encoder, token);
}

/* The prompt with room for the sample. */
static tk_generate_desc sampling_of(const options *o, arena *memory, tk_tokens prompt) {
    int32_t *tokens = arena_take(memory, (prompt.count + o->sample_tokens) * (int64_t)sizeof *tokens);
    for (int64_t i = 0; i < prompt.count; i++) tokens[i] = prompt.ids[i];
    return (tk_generate_desc){tokens, prompt.count, .count = o->sample_tokens, .temperature = o->sample_temperature};
}

void rehearse_sample(const options *o, learner l) {
    arena memory = {0};
    tk_generate(l.model, sampling_of(o, &memory, o->prompt));
    arena_clear(&memory);
}

static void print_tokens(tk_tokenizer *tokenizer, int32_t *tokens, int64_t count) {
    const tk_tokens mark = tk_encode(tokenizer, "?", 1);
    for (int64_t i = 0; i < count && mark.count; i++)
        if (tokens[i] >= tk_tokenizer_info_of(tokenizer).vocab) tokens[i] = mark.ids[mark.count - 1];
    print_safely(tk_decode(tokenizer, tokens, count));
    putchar('\n');
}

static void print_answer(const options *o, learner l, arena *memory, answer_end end, bool prints) {
    const json question = new_message(memory, "user", json_string(o->sample_prompt ? o->sample_prompt : "Hello!").text);
    const tk_data_record prompt = encode_chat_prompt(end.encoder, memory, json_appended(memory, (json){0}, question));
    if (prompt.error) {
        notice("there is no sample: %s", prompt.error); /* That is no reason to lose the run. */
        return;
    }
    tk_generate_desc desc = sampling_of(o, memory, (tk_tokens){prompt.ids, prompt.count});
    desc.go_on = answer_goes_on;
    desc.user = &end;
    int32_t *answer = desc.tokens + desc.prompt;
    int64_t count = tk_generate(l.model, desc);
    if (count && !answer_goes_on(&end, answer[count - 1])) count--;
    if (prints && tk_ok(l.tk)) print_tokens(end.encoder->tokenizer, answer, count);
}

static void print_continuation(const options *o, learner l, arena *memory, tk_tokenizer *tokenizer, bool prints) {
    const tk_generate_desc desc = sampling_of(o, memory, o->prompt);
    const int64_t count = desc.prompt + tk_generate(l.model, desc);
    const int64_t begin = tk_tokenizer_info_of(tokenizer).adds_begin ? 1 : 0;
    if (prints && tk_ok(l.tk)) print_tokens(tokenizer, desc.tokens + begin, count - begin);
}

void print_sample(const options *o, learner l, const feeds *data, const tk_gpt_desc *gpt, bool prints) {
    arena memory = {0};
    if (data->has_chats) {
        print_answer(o, l, &memory, (answer_end){gpt, &data->chats.encoder}, prints);
    } else {
        print_continuation(o, l, &memory, data->tokenizer, prints);
    }
    arena_clear(&memory);
}
