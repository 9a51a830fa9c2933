/* Continues a text, or holds a conversation, with the model of a Hugging Face folder or a checkpoint. */
#define _POSIX_C_SOURCE 200809L
#include "apps/chat/talk.h"
#include "apps/cli/flags.h"
#include "apps/cli/gpu.h"
#include "apps/cli/stored_model.h"
#include "apps/cli/text.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { AUTO, CPU, CUDA };

static const char *model_dir, *checkpoint, *tokenizer_path, *prompt, *system_prompt, *template_path, *template_kwargs;
static int64_t max_new_tokens, top_k, seed, threads, gpu;
static double temperature, top_p, repetition_penalty;
static bool stop_at_end, replace_tokenizer, chats;
static int device, precision;

#define ROW(kind_, name_, value_, ...) \
    { .kind = (kind_), .name = (name_), .value = &(value_), __VA_ARGS__ }
#define TEXT(name, value, shape, help_) ROW(FLAG_TEXT, name, value, .choices = (shape), .help = (help_))
#define NUMBER(kind, name, standard_, least_, most_, help_) \
    ROW(kind, #name, name, .standard = (standard_), .least = (least_), .most = (most_), .help = (help_))
#define CHOICE(name, choices_, help_) \
    ROW(FLAG_CHOICE, #name, name, .standard = "auto", .choices = (choices_), .help = (help_))

static flag flags[] = {
    TEXT("model_dir", model_dir, "DIR|NAME",
         "the model: a Hugging Face folder, a name on the Hub, a PEFT adapter or a checkpoint"),
    TEXT("checkpoint", checkpoint, "DIR",
         "in place of --model_dir: a checkpoint, or a folder of them to take the latest from"),
    BASE_MODEL_FLAG,
    TEXT("tokenizer", tokenizer_path, "PATH", "a tokenizer.json or its folder [the model's, or one token a byte]"),
    NUMBER(FLAG_SWITCH, replace_tokenizer, "0", 0, 0,
           "allow a --tokenizer other than the one that the weights were trained with"),
    TEXT("prompt", prompt, "TEXT", "the text to continue [the model's begin token, or a line break]"),
    ROW(FLAG_SWITCH, "chat", chats, .standard = "0",
        .help = "hold a conversation: answer each line of standard input, or only --prompt"),
    TEXT("system_prompt", system_prompt, "TEXT", "with --chat 1, the system message"),
    TEXT("chat_template", template_path, "FILE|NAME", CHAT_TEMPLATE_HELP),
    TEXT("chat_template_kwargs", template_kwargs, "JSON", CHAT_TEMPLATE_KWARGS_HELP),
    NUMBER(FLAG_COUNT, max_new_tokens, "100", 0, 1e8, "the most tokens to generate [1024 with --chat 1]"),
    NUMBER(FLAG_REAL, temperature, "0.8", 0, FLT_MAX,
           "the sampling temperature; 0 is greedy [with --chat 1, the model's, or 0 if it does not sample]"),
    NUMBER(FLAG_COUNT, top_k, "0", 0, INT32_MAX,
           "sample only among this many of the likeliest tokens; 0 is all [with --chat 1, the model's, or 50]"),
    NUMBER(FLAG_REAL, top_p, "1", FLT_MIN, 1,
           "sample only among the likeliest tokens that together have this probability [with --chat 1, the model's]"),
    NUMBER(FLAG_REAL, repetition_penalty, "1", FLT_MIN, FLT_MAX,
           "above 1, tokens that are already in the text become less likely [with --chat 1, the model's]"),
    NUMBER(FLAG_SWITCH, stop_at_end, "1", 0, 0, "stop at an end token of the model or the tokenizer"),
    NUMBER(FLAG_COUNT, seed, "12345", 0, 1e19, "the seed of the sampling"),
    CHOICE(device, "auto|cpu|cuda", "auto is a GPU if there is one"),
    NUMBER(FLAG_COUNT, gpu, "0", 0, INT32_MAX, "the index of the GPU"),
    NUMBER(FLAG_COUNT, threads, NULL, 1, INT32_MAX, "CPU threads [one for each core]"),
    CHOICE(precision, "auto|fp32|bf16|fp16", "auto is bf16 on a GPU, and fp32 on a CPU"),
};

static const char usage[] = "Prints a model's continuation of a text, or its answers in a conversation. For example:\n"
                            "  build/generate --model_dir my-gpt --prompt 'Once upon a time' --max_new_tokens 50\n"
                            "  build/generate --model_dir tuned --chat 1\n";

static const flag_table table = {flags, sizeof flags / sizeof *flags, usage, NULL};

typedef struct printer {
    tk_tokenizer *tokenizer;
    const tk_gpt_desc *gpt;
} printer;

static void print_text(tk_bytes text) {
    if (isatty(STDOUT_FILENO))
        print_safely(text);
    else if (text.count)
        fwrite(text.bytes, 1, (size_t)text.count, stdout);
}

static bool print_token(void *user, int32_t token) {
    const printer *p = user;
    const tk_tokenizer_info info = tk_tokenizer_info_of(p->tokenizer);
    if (stop_at_end && is_end_token(p->gpt, p->tokenizer, NULL, token)) return false;
    if (token < info.vocab)
        print_text(tk_decode_piece(p->tokenizer, &token, 1, false)); /* a model may have spare rows */
    return fflush(stdout) == 0;
}

/* With no --prompt, the model starts from its begin token, or from a line break if it has none. */
static tk_tokens encode_prompt(tk_tokenizer *tokenizer, const int32_t *begin_token) {
    if (prompt && *prompt) return tk_encode_prompt(tokenizer, prompt, (int64_t)strlen(prompt));
    if (*begin_token >= 0) return (tk_tokens){begin_token, 1};
    return tk_encode_prompt(tokenizer, "\n", 1);
}

static tk_generate_desc sampling_of_flags(void) {
    return (tk_generate_desc){.count = max_new_tokens,
                              .temperature = temperature,
                              .top_k = top_k,
                              .top_p = top_p,
                              .repetition_penalty = repetition_penalty};
}

static void continue_prompt(tk_context *tk, tk_model *model, tk_gpt_desc gpt, tk_tokenizer *tokenizer) {
    const tk_tokenizer_info info = tk_tokenizer_info_of(tokenizer);
    const int32_t begin_token = info.begin_token >= 0 ? info.begin_token : (int32_t)gpt.begin_token;
    const tk_tokens ids = encode_prompt(tokenizer, &begin_token);
    int32_t *tokens = calloc((size_t)(ids.count + max_new_tokens) + 1, sizeof *tokens);
    if (!tokens) tk_fail_as(tk, TK_ERROR_MEMORY, "out of memory: could not allocate the tokens");
    if (tokens && tk_ok(tk)) {
        for (int64_t i = 0; i < ids.count; i++) tokens[i] = ids.ids[i];
        if (ids.count > gpt.context)
            notice("the model sees only the last %lld of the prompt's %lld tokens", (long long)gpt.context,
                   (long long)ids.count);
        /* Decoding the prompt first gives the continuation its leading space. A begin token alone is no text. */
        if (ids.ids != &begin_token) tk_decode_piece(tokenizer, tokens, ids.count, false);
        printer p = {tokenizer, &gpt};
        tk_generate_desc desc = sampling_of_flags();
        desc.tokens = tokens;
        desc.prompt = ids.count;
        desc.go_on = print_token;
        desc.user = &p;
        tk_generate(model, desc);
        print_text(tk_decode_piece(tokenizer, tokens, 0, true));
        if (tk_ok(tk)) putchar('\n');
    }
    free(tokens);
}

/* Takes the flags that were not given from generation_config.json, as transformers does. Unless that file or a flag
 * asks for sampling, the answers are greedy. */
static void offer_models_sampling(tk_context *tk, arena *memory, const char *folder) {
    static const char *const followed[] = {"temperature", "top_k", "top_p", "repetition_penalty"};
    const char *path = folder ? formatted("%s/generation_config.json", folder) : "";
    const parsed_json config = read_json_file(memory, path);
    if (config.error) tk_fail_as(tk, TK_ERROR_CONTENT, config.error);
    const bool asks_for_sampling =
        flag_given(table, &temperature) || flag_given(table, &top_k) || flag_given(table, &top_p);
    if (!asks_for_sampling && !json_get(config.value, "do_sample").integer) offer_flag(table, "temperature", "0", path);
    for (size_t i = 0; i < sizeof followed / sizeof *followed; i++) {
        const json value = json_get(config.value, followed[i]);
        const bool means_all = strcmp(followed[i], "top_k") == 0 && value.real < 0; /* vLLM's -1 */
        if (json_is_number(value))
            offer_flag(table, followed[i], means_all ? "0" : formatted("%.17g", value.real), path);
    }
    offer_flag(table, "temperature", "1", path);
    offer_flag(table, "top_k", "50", path);
    offer_flag(table, "max_new_tokens", "1024", "--chat");
    if (json_get(config.value, "min_p").real > 0) notice("the model's min_p is not implemented, and has no effect");
}

/* A mistake in the template shows before the weights are loaded. */
static void talk_with(tk_context *tk, const stored_model *stored, const char *tokenizer_source,
                      tk_tokenizer *tokenizer) {
    arena memory = {0};
    const chat_request request = {
        .given = template_path, .variables = template_kwargs, .tokenizer = tokenizer_source, .base = stored->base};
    const model_chat found = find_model_chat(&memory, request, tokenizer);
    const chat_encoder encoder = open_chat_encoder(&memory, &found, tokenizer);
    if (encoder.error) tk_fail(tk, encoder.error);
    offer_models_sampling(tk, &memory, stored->base);
    tk_model *model = load_stored_model(tk, stored);
    if (tk_ok(tk))
        hold_conversation(
            (talk){tk, model, &stored->gpt, &encoder, sampling_of_flags(), system_prompt, prompt, print_text});
    arena_clear(&memory);
}

int main(int argc, char **argv) {
    parse_flags(table, argc, argv);
    if (!chats && (system_prompt || template_path || template_kwargs))
        usage_error("--system_prompt, --chat_template and --chat_template_kwargs need --chat 1");
    if (chats && !stop_at_end) usage_error("--stop_at_end 0 and --chat 1 contradict each other");
    if (!model_dir && !checkpoint)
        usage_error("there is no model: give --model_dir DIR or --checkpoint DIR; --help has examples");
    if (model_dir && checkpoint) usage_error("--model_dir and --checkpoint both name the model: give only one");
    const gpu_request request = {.required = device == CUDA, .gpu = (int)gpu, .ranks = 1};
    const tk_backend *backend = device == CPU ? NULL : choose_gpu(request);
    const tk_type types[] = {backend ? TK_BF16 : TK_F32, TK_F32, TK_BF16, TK_F16}; /* by the words of --precision */
    tk_context *tk = tk_open((tk_context_desc){.seed = (uint64_t)seed,
                                               .precision = types[precision],
                                               .backend = backend,
                                               .threads = (int)threads,
                                               .device = backend ? (int)gpu : 0,
                                               .ranks.count = 1});
    const stored_model stored = checkpoint ? open_checkpoint_model(tk, checkpoint) : open_stored_model(tk, model_dir);
    const char *source = choose_tokenizer(tk, &stored, tokenizer_path, replace_tokenizer);
    if (!source && stored.gpt.vocab > 256) tk_fail(tk, NO_TOKENIZER);
    tk_tokenizer *tokenizer = tk_tokenizer_load(tk, source);
    if (chats && tk_ok(tk)) {
        talk_with(tk, &stored, source, tokenizer);
    } else {
        tk_model *model = load_stored_model(tk, &stored);
        if (tk_ok(tk)) continue_prompt(tk, model, stored.gpt, tokenizer);
    }
    if (fflush(stdout) != 0 || ferror(stdout)) tk_fail_as(tk, TK_ERROR_FILE, "cannot write to standard output");
    if (!tk_ok(tk)) print_error("%s", tk_error(tk));
    return tk_close(tk);
}
