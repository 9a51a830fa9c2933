/* Splits a template's source into tokens. */
#pragma once
#include "jinja_value.h"

typedef enum jinja_token_kind {
    JINJA_TOKEN_TEXT, /* what lies between tags, without the white space that they remove */
    JINJA_TOKEN_NAME,
    JINJA_TOKEN_STRING,
    JINJA_TOKEN_NUMBER,
    JINJA_TOKEN_SYMBOL, /* an operator or a bracket, or one of {{ }} {% %} */
    JINJA_TOKEN_END
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    int line;
    jinja_value value; /* a number, or else a string */
} jinja_token;

/* The last token is JINJA_TOKEN_END. The tokens do not point into the source. */
const jinja_token *jinja_tokenize(jinja_run *run, tk_bytes source);
