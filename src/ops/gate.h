/* Gated activations, such as SwiGLU: y[..., :n] = activation(z[..., :n]) z[..., n:], for z[..., 2 n]. It saves z.
 * In FP8 a plain activation is this op too, since its kernel can write y and dz in FP8. */
#pragma once
#include "ops/operands.h"

typedef struct tki_gate_desc {
    tk_activation activation;
    bool gated;     /* If not, y = activation(z). */
    bool defers_dz; /* z is the result of an FP8 product, and no other op reads it. */
} tki_gate_desc;

/* The result may be deferred. */
TKI_API tki_value *tki_gate(tk_context *tk, const char *name, tki_value *z, tki_gate_desc desc);

/* The kernel's inputs, for an op that runs it itself. Unless `gated`, it is a plain activation of all of z. */
TKI_API tki_gate_args tki_gate_of(const tki_value *z, tk_activation activation, bool gated);
/* Runs the kernel backward with those inputs. dz has z's shape. */
TKI_API void tki_run_gate_backward(tk_context *tk, tki_gate_args args, tki_view dy, tki_view dz);
