/* The epilogue that a linear, an embedding and a map can have fused into their kernel:
 *     z = result + bias;  y = dropout(activation(z)) + residual
 * Each part is optional. It saves z if there is an activation. The dropout mask is not saved, but drawn again from its
 * key. An op calls tki_begin_fused_op before its kernel, and starts its backward pass with tki_epilogue_backward. */
#pragma once
#include "ops/operands.h"

/* An epilogue as a layer asks for it. All zeros is none. */
typedef struct tki_epilogue_desc {
    tk_tensor bias;     /* [columns] */
    tk_tensor residual; /* in the result's shape */
    tk_activation activation;
    double dropout;
} tki_epilogue_desc;

/* The inputs of a node with an epilogue. */
enum { TKI_X, TKI_WEIGHT, TKI_BIAS, TKI_RESIDUAL, TKI_FUSED_INPUTS };
/* Its extras: the activation's argument, and a linear's x in FP8. */
enum { TKI_Z, TKI_TRANSPOSED_X, TKI_FUSED_EXTRAS };

/* Its state. */
typedef struct tki_fused_state {
    tk_activation activation;
    tki_dropout dropout;
    float scale;                 /* a map's factor; 1 for the other ops */
    const tki_scaling *scalings; /* a linear's, if it runs in FP8 */
} tki_fused_state;

typedef struct tki_fused_desc {
    const tki_op *op;
    const char *name;
    tki_value *x, *weight;  /* either may be absent */
    tk_shape shape;         /* of the whole output */
    tki_tensor_split split; /* of the output */
    bool wide;              /* The output and the residual are in fp32, whatever the context's precision. */
    tki_epilogue_desc epilogue;
} tki_fused_desc;

typedef struct tki_fused_op {
    tki_value *y;      /* NULL on failure */
    tki_epilogue then; /* for the kernel's arguments */
    tki_node *node;    /* NULL if nothing is recorded */
} tki_fused_op;

/* Whether an output with this split can have that epilogue: a dropout mask has to find its global coordinates. */
TKI_API bool tki_split_allows_epilogue(const tki_tensor_split *split, tki_epilogue_desc epilogue);
/* Makes an op's output, its kernel's epilogue and its node. The op then runs its kernel and saves its own inputs. */
TKI_API tki_fused_op tki_begin_fused_op(tk_context *tk, const tki_fused_desc *desc);
/* Takes dy back through the epilogue in one pass, and gives the residual and the bias their gradients. Returns dz, the
 * gradient of the op's own result, or NULL on failure. */
TKI_API tki_value *tki_epilogue_backward(tk_context *tk, const tki_node *node);
