/* A conversation with a model on standard input and output. */
#pragma once
#include "encode.h"

typedef struct talk {
    tk_context *tk;
    tk_model *model;
    const tk_gpt_desc *gpt;
    const chat_encoder *encoder;
    tk_generate_desc sampling; /* its count and the options of its sampling */
    const char *system;        /* optional */
    const char *question;      /* optional: the only one, so that nothing is read */
    void (*print)(tk_bytes text);
} talk;

/* Answers each line of standard input, until that ends. Errors are set on the context. */
void hold_conversation(talk t);
/* Whether the token ends an answer or a text of this model. The encoder is optional. */
bool is_end_token(const tk_gpt_desc *gpt, const tk_tokenizer *tokenizer, const chat_encoder *encoder, int32_t token);
