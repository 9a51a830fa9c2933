/* Scopes of the caller's, which free temporaries as an op or a block frees its own.
 *
 * A scope is a *marker*: a handle on the context's stack, to a value with no data. Ending the scope unwinds the stack
 * to it. Handles have serial numbers, so a scope that has ended is found, as a stale tensor is. */
#pragma once
#include "autograd/tensor.h"

/* BEGIN PUBLIC */
/* A stretch of a program whose tensor handles all end together. It keeps a loop's memory from growing:
 *
 *     for (int i = 0; i < steps; i++) {
 *         const tk_scope scope = tk_scope_begin(tk);
 *         const tk_tensor next = tk_apply(tk, tk_matmul(tk, state, weights), TK_TANH);
 *         tk_drop(tk, state);
 *         state = tk_scope_end(tk, scope, next);
 *     }
 *
 * Scopes nest, in a model or outside one. Unlike a block, a scope can use the tensors from before it, and changes no
 * name. It ends in the block in which it began, at the latest when that block returns or an enclosing scope ends. */
typedef struct tk_scope {
    uint64_t id;
} tk_scope;

/* Begins a scope. After an error its id is 0. */
TK_API tk_scope tk_scope_begin(tk_context *tk);
/* Ends every handle that was made since the scope began, as tk_drop does, so a tape keeps what it needs. Returns a new
 * handle to `kept`, which may be no tensor. After an error it still frees them all, and returns no tensor. */
TK_API tk_tensor tk_scope_end(tk_context *tk, tk_scope scope, tk_tensor kept);
/* The same for any number of tensors, whose handles it replaces by the new ones. */
TK_API void tk_scope_end_many(tk_context *tk, tk_scope scope, tk_tensor *kept, int count);
/* END PUBLIC */
