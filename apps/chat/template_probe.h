/* Learns how a template starts and ends an assistant's turn, by rendering tiny conversations. */
#pragma once
#include "jinja_chat.h"

/* Some templates start an answer differently depending on the role of the message before it. */
typedef enum turn_context { AFTER_USER, AFTER_TOOL, AFTER_SYSTEM, AFTER_ASSISTANT, TURN_CONTEXTS } turn_context;

/* The three texts are ways for a turn to open, and each starts with the next. */
typedef struct turn_format {
    bool is_known; /* It is not if the template refuses such a conversation, or prints it in no loop. */
    /* The prompt, with any line breaks that the template prints after one that ends it. They make one token with it. */
    tk_bytes padded_prompt;
    /* What the model is given of its turn: the generation prompt, such as "<|im_start|>assistant\n<think>\n". It is
     * empty if the turn before ends with the cue, as with Mistral's "[/INST]". */
    tk_bytes prompt;
    tk_bytes header; /* the prompt's start that all turns have, such as "<|im_start|>assistant\n" */
    /* If the prompt holds an empty block of reasoning, as with thinking off: where a turn has its reasoning. Or 0. */
    int64_t reasoning_at;
    bool has_ending; /* Something other than white space follows the content. */
} turn_format;

/* `variables` is as in a chat. The texts of the result lie in the arena. */
turn_format probe_turn_format(const jinja_chat_program *template, arena *memory, json variables, turn_context context);
