/* The whole conversation goes through the template again at each turn, since a template may rewrite earlier turns, as
 * Qwen3's drops their reasoning. The KV cache spares the model all that has stayed the same. */
#define _POSIX_C_SOURCE 200809L
#include "talk.h"

#include "apps/cli/flags.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct session {
    talk t;
    tk_kv_cache *cache;
    arena history; /* holds the messages */
    json messages;
    text_builder answer; /* so far */
    bool has_ended;      /* The answer has, with an end token. */
} session;

bool is_end_token(const tk_gpt_desc *gpt, const tk_tokenizer *tokenizer, const chat_encoder *encoder, int32_t token) {
    for (int64_t i = 0; i < gpt->end_tokens.count; i++)
        if (token == gpt->end_tokens.ids[i]) return true;
    return token == tk_tokenizer_info_of(tokenizer).end_token || (encoder && token == encoder->turn_end);
}

static void add_turn(session *s, const char *role, tk_bytes text) {
    s->messages = json_appended(&s->history, s->messages, new_message(&s->history, role, text));
}

/* A question is a line, and goes on in the next if it ends in a backslash. Blank lines are skipped. The result is
 * empty at the end of the input. */
static tk_bytes read_question(arena *memory) {
    const bool is_typed = isatty(STDIN_FILENO);
    text_builder question = {.memory = memory};
    char *line = NULL;
    size_t capacity = 0;
    for (bool goes_on = true; goes_on;) {
        if (is_typed) fputs(question.count ? "... " : "> ", stderr);
        ssize_t length = getline(&line, &capacity, stdin);
        if (length < 0 && is_typed) fputc('\n', stderr);
        if (length < 0) break;
        while (length && (line[length - 1] == '\n' || line[length - 1] == '\r')) length--;
        const ssize_t mark = length >= 3 && strncmp(line, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
        const bool is_blank = (ssize_t)strspn(line + mark, " \t") >= length - mark;
        if (is_blank && !question.count) continue;
        goes_on = length && line[length - 1] == '\\';
        if (goes_on) line[length - 1] = '\n';
        add_bytes(&question, line + mark, length - mark);
    }
    free(line);
    return built_text(&question);
}

/* Drops the oldest question and its answer, and returns false if there are none but the latest question. */
static bool forget_oldest_turn(session *s) {
    const int64_t first = s->t.system ? 1 : 0;
    json *all = &s->messages;
    if (all->count < first + 3) return false;
    all->count -= 2;
    memmove(all->items + first, all->items + first + 2, (size_t)(all->count - first) * sizeof *all->items);
    return true;
}

/* The conversation's tokens, from which the oldest turns are dropped until there is some room for an answer. */
static tk_data_record fitted_prompt(session *s, arena *memory) {
    const int64_t context = s->t.gpt->context;
    const int64_t room = s->t.sampling.count < context / 4 ? s->t.sampling.count : context / 4;
    tk_data_record prompt = encode_chat_prompt(s->t.encoder, memory, s->messages);
    int64_t forgotten = 0;
    for (; !prompt.error && prompt.count + room > context && forget_oldest_turn(s); forgotten++)
        prompt = encode_chat_prompt(s->t.encoder, memory, s->messages);
    if (forgotten)
        notice("the model's context of %lld tokens is full, so it no longer sees the first turns", (long long)context);
    return prompt;
}

static void add_to_answer(session *s, tk_bytes text) {
    add_bytes(&s->answer, text.bytes, text.count);
    s->t.print(text);
}

static bool take_token(void *user, int32_t token) {
    session *s = user;
    tk_tokenizer *tokenizer = s->t.encoder->tokenizer;
    s->has_ended = is_end_token(s->t.gpt, tokenizer, s->t.encoder, token);
    if (s->has_ended) return false;
    const bool is_spare_row = token >= tk_tokenizer_info_of(tokenizer).vocab;
    if (!is_spare_row) add_to_answer(s, tk_decode_piece(tokenizer, &token, 1, false));
    return fflush(stdout) == 0;
}

static void generate_answer(session *s, arena *memory, tk_data_record prompt) {
    tk_generate_desc desc = s->t.sampling;
    const int64_t room = s->t.gpt->context - prompt.count;
    if (desc.count > room) desc.count = room;
    desc.tokens = arena_take(memory, (prompt.count + desc.count) * (int64_t)sizeof *desc.tokens);
    memcpy(desc.tokens, prompt.ids, (size_t)prompt.count * sizeof *desc.tokens);
    desc.prompt = prompt.count;
    desc.cache = s->cache;
    desc.go_on = take_token;
    desc.user = s;
    s->answer = (text_builder){.memory = &s->history};
    s->has_ended = false;
    tk_generate(s->t.model, desc);
    add_to_answer(s, tk_decode_piece(s->t.encoder->tokenizer, desc.tokens, 0, true));
    if (!tk_ok(s->t.tk)) return;
    putchar('\n');
    fflush(stdout);
    if (!s->has_ended)
        notice("the answer is cut off after %lld tokens, by %s", (long long)desc.count,
               desc.count < s->t.sampling.count ? "the model's context" : "--max_new_tokens");
    add_turn(s, "assistant", built_text(&s->answer));
}

static void answer(session *s, tk_bytes question) {
    arena memory = {0};
    add_turn(s, "user", question);
    const tk_data_record prompt = fitted_prompt(s, &memory);
    if (prompt.error) {
        tk_fail(s->t.tk, prompt.error);
    } else if (prompt.count >= s->t.gpt->context) {
        tk_fail(s->t.tk, arena_format(&memory, "the question takes %lld tokens, but the model's context has only %lld",
                                      (long long)prompt.count, (long long)s->t.gpt->context));
    } else {
        generate_answer(s, &memory, prompt);
    }
    arena_clear(&memory);
}

void hold_conversation(talk t) {
    session s = {.t = t, .cache = tk_kv_cache_new(t.model), .messages.kind = JSON_ARRAY};
    if (t.system) add_turn(&s, "system", json_string(t.system).text);
    if (t.question) answer(&s, json_string(t.question).text);
    while (!t.question && tk_ok(t.tk) && !ferror(stdout)) {
        const tk_bytes question = read_question(&s.history);
        if (!question.count) break;
        answer(&s, question);
    }
    tk_kv_cache_free(s.cache);
    arena_clear(&s.history);
}
