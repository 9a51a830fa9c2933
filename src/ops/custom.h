/* Ops with kernels of the caller's. The kit gathers and converts the operands, so that a kernel sees only dense buffers
 * of one type. It cannot know what a backward kernel reads, so it saves all inputs and outputs. */
#pragma once
#include "ops/strided.h"

/* BEGIN PUBLIC */
/* An operand in the device's memory: dense, row-major, and valid during the call. */
typedef struct tk_buffer {
    void *data;
    tk_type type;
    tk_shape shape;
    int64_t count;
} tk_buffer;

/* A forward kernel reads `inputs` and writes `outputs`. A backward kernel reads both and `output_gradients`, and writes
 * those `input_gradients` that have data. All that is to be written starts as zeros. */
typedef struct tk_op_call {
    tk_buffer inputs[TK_MAX_OPERANDS], outputs[TK_MAX_OPERANDS];
    tk_buffer input_gradients[TK_MAX_OPERANDS], output_gradients[TK_MAX_OPERANDS];
    const void *args;
    void *stream; /* the cudaStream_t to launch on */
} tk_op_call;

/* The only call that a kernel may make on the context is tk_fail. */
typedef struct tk_kernels {
    void (*forward)(tk_context *tk, const tk_op_call *call);
    void (*backward)(tk_context *tk, const tk_op_call *call); /* needed only if a gradient reaches the op */
} tk_kernels;

/* How much of its inputs an element of a result depends on. Saying so lets more of the work be divided. A kernel is not
 * told which part it has, so one that depends on the number of a position needs TK_REACH_ALL. */
typedef enum tk_reach {
    /* It may depend on anything. */
    TK_REACH_ALL,
    /* It depends only on its own sample and position, and on parameters. Generation's cache and context parallelism
     * then work. */
    TK_REACH_TOKEN,
    /* It depends only on the same element of each input, and all operands have one shape. Then a kernel may also get
     * just one tensor-parallel rank's part. */
    TK_REACH_ELEMENT
} tk_reach;

typedef struct tk_op_desc {
    tk_kernels cpu, cuda;              /* running on a device that has no kernel is an error */
    tk_tensor inputs[TK_MAX_OPERANDS]; /* up to the first that is no tensor; they may be ids or parameters */
    tk_shape shapes[TK_MAX_OPERANDS];  /* of the outputs, up to the first with no axes; default: one like inputs[0] */
    tk_tensor *more_outputs;           /* optional: receives the outputs after the first */
    const void *args;                  /* passed on; the backward kernel gets a copy of its first args_size bytes, */
    size_t args_size;                  /* or, if this is 0, the pointer itself */
    tk_reach reach;
    /* By default, all real buffers are fp32. With this they are in the outputs' type, which is the context's precision
     * unless an input is in fp32. Parameters' gradients stay fp32. */
    bool native;
} tk_op_desc;

/* Runs an op of yours, and returns its first output. It may be run again in the backward pass, as a block may. Its
 * inputs and outputs are kept until then. */
TK_API tk_tensor tk_op(tk_context *tk, const char *name, tk_op_desc desc);
/* END PUBLIC */
