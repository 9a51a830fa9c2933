/* fp32 weights are their own masters. fp16 keeps its masters apart, and bf16 keeps each as the weight plus a remainder,
 * which the general kernel joins and splits by itself. See masters.h. */
#include "params/masters.h"

tki_strided tki_flat_operand(void *data, tk_type type) {
    tki_strided flat = TK_ZERO;
    flat.data = data;
    flat.type = type;
    flat.step[TK_MAX_RANK - 1] = 1;
    return flat;
}

static bool tki_masters_are_apart(tki_weights memory) { return memory.type == TK_F16 && memory.master; }

tki_strided tki_masters_of(tki_weights memory) {
    if (tki_masters_are_apart(memory)) return tki_flat_operand(memory.master, TK_F32);
    tki_strided masters = tki_flat_operand(memory.data, memory.type);
    if (memory.type == TK_BF16) masters.remainders = (int16_t *)memory.master;
    return masters;
}

void tki_compute_masters(tk_context *tk, tki_weights to, int64_t count, tki_each_args formula) {
    if (!count) return;
    tki_compute(tk, tki_masters_of(to), formula);
    if (!tki_masters_are_apart(to)) return;
    const tk_shape shape = {1, {count}};
    tki_compute(tk, tki_flat_operand(to.data, to.type), tki_copy_of(shape, tki_masters_of(to)));
}
