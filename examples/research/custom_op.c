/* An op with kernels of its own: the Snake activation, y = x + sin(a x)^2 / a, with a learned a for each channel.
 * As C this file has the CPU's kernels, and as CUDA (nvcc -x cu) a GPU's too. */
#include "research.h"

#include <math.h>

#ifdef __global__ /* the compiler is for CUDA */
#include <cuda_runtime.h>
#define ON_BOTH __host__ __device__
#else
#define ON_BOTH
#endif

/* x, y and their gradients are [rows, channels]. A gradient that is not wanted is NULL. */
typedef struct snake_args {
    int64_t rows, channels;
    const float *x, *a, *dy;
    float *y, *dx, *da;
} snake_args;

static snake_args args_of(const tk_op_call *call) {
    const snake_args s = {call->inputs[0].count / call->inputs[1].count,
                          call->inputs[1].count,
                          (float *)call->inputs[0].data,
                          (float *)call->inputs[1].data,
                          (float *)call->output_gradients[0].data,
                          (float *)call->outputs[0].data,
                          (float *)call->input_gradients[0].data,
                          (float *)call->input_gradients[1].data};
    return s;
}

static ON_BOTH void forward_element(const snake_args *s, int64_t i) {
    const float a = s->a[i % s->channels], sine = sinf(a * s->x[i]);
    s->y[i] = s->x[i] + sine * sine / a;
}

/* One thread sums a channel's da in order, so that every run gives the same bits. */
static ON_BOTH void backward_channel(const snake_args *s, int64_t channel) {
    const float a = s->a[channel];
    float da = 0;
    for (int64_t i = channel; i < s->rows * s->channels; i += s->channels) {
        const float sine = sinf(a * s->x[i]), slope = sinf(2 * a * s->x[i]);
        if (s->dx) s->dx[i] = s->dy[i] * (1 + slope);
        da += s->dy[i] * (s->x[i] * slope - sine * sine / a) / a;
    }
    if (s->da) s->da[channel] = da;
}

static void cpu_forward(tk_context *tk, const tk_op_call *call) {
    const snake_args s = args_of(call);
    (void)tk;
    for (int64_t i = 0; i < s.rows * s.channels; i++) forward_element(&s, i);
}

static void cpu_backward(tk_context *tk, const tk_op_call *call) {
    const snake_args s = args_of(call);
    (void)tk;
    for (int64_t channel = 0; channel < s.channels; channel++) backward_channel(&s, channel);
}

#ifdef __global__
template <void (*STEP)(const snake_args *, int64_t)> static __global__ void kernel(snake_args s, int64_t count) {
    const int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) STEP(&s, i);
}

template <void (*STEP)(const snake_args *, int64_t)>
static void launch(tk_context *tk, const tk_op_call *call, int64_t count) {
    const cudaLaunchConfig_t config = {
        dim3((unsigned)((count + 127) / 128)), dim3(128), 0, (cudaStream_t)call->stream, NULL, 0};
    const cudaError_t status = cudaLaunchKernelEx(&config, kernel<STEP>, args_of(call), count);
    if (status != cudaSuccess) tk_fail(tk, cudaGetErrorString(status));
}

static void cuda_forward(tk_context *tk, const tk_op_call *call) {
    launch<forward_element>(tk, call, call->inputs[0].count);
}
static void cuda_backward(tk_context *tk, const tk_op_call *call) {
    launch<backward_channel>(tk, call, call->inputs[1].count);
}
static const tk_kernels on_cuda = {cuda_forward, cuda_backward};
#else
static const tk_kernels on_cuda = {NULL, NULL};
#endif

static tk_tensor snake(tk_context *tk, tk_tensor x, tk_tensor a) {
    tk_op_desc op = TK_ZERO;
    op.cpu.forward = cpu_forward, op.cpu.backward = cpu_backward, op.cuda = on_cuda;
    op.inputs[0] = x, op.inputs[1] = a, op.reach = TK_REACH_TOKEN;
    return tk_op(tk, "snake", op);
}

/* The standard block, with a Snake after it. */
static tk_tensor block(tk_context *tk, tk_tensor x, const tk_layer *layer) {
    const tk_param_desc a = {{1, {layer->width}}, TK_ROLE_GAIN, TK_ZERO};
    return snake(tk, tk_gpt_block(tk, x, layer), tk_param(tk, "snake.a", a));
}

static void snake_alone(tk_context *tk, const tk_tensor *in, tk_tensor *out, const void *args) {
    (void)args;
    out[0] = snake(tk, in[0], in[1]);
}

/* Checks the backward kernel before it is trusted with a run. */
static tk_model *model(tk_context *tk, tk_gpt_desc gpt, const char *name) {
    static const float x[] = {0.3F, -1.2F, 2, 0.7F, -0.4F, 1.1F}, a[] = {0.5F, 1, 1.7F};
    const tk_tensor_desc descs[] = {{{2, {2, 3}}, x, NULL, true, NULL}, {{1, {3}}, a, NULL, true, NULL}};
    const tk_tensor inputs[] = {tk_tensor_new(tk, descs[0]), tk_tensor_new(tk, descs[1])};
    const tk_check_desc check = {{snake_alone, inputs, 2, NULL, 1, NULL, 0}, 0, 0};
    if (tk_type_of(tk, inputs[0]) == TK_F32 && !(tk_check_gradients(tk, check).error < 1e-3))
        tk_fail(tk, "the Snake's backward kernel does not fit its forward kernel");
    (void)name;
    return tk_gpt(tk, gpt);
}

const experiment custom_op[] = {{"custom_op", block, model, NULL, NULL}, TK_ZERO};
