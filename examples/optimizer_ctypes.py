"""AdamW and clipping from Python's ctypes, on buffers that Python owns. It fits y = w . x + b.

    cc -O2 -shared -fPIC -DTRAINKIT_IMPLEMENTATION -x c trainkit.h -o libtrainkit.so -lm -pthread
    python3 examples/optimizer_ctypes.py ./libtrainkit.so

The buffers here are ctypes arrays. You can also pass the address of a contiguous float32 array on the CPU:
`array.ctypes.data` in NumPy, or `tensor.data_ptr()` in PyTorch.
"""

import ctypes as ct
import math
import os
import sys

# Structs grow from one release to the next. Those below are this release's, on a 64-bit system.
VERSION = "2.0.0"
TK_ROLE_WEIGHT = 0
TK_ROLE_BIAS = 1


# A field called `rest` stands for options that stay zero, which is their default.
# Its length pads the struct to the size that it has in trainkit.h.
class tk_context_desc(ct.Structure):
    _fields_ = (
        ("seed", ct.c_uint64),
        ("precision", ct.c_int),
        ("backend", ct.c_void_p),
        ("threads", ct.c_int),
        ("rest", ct.c_int64 * 23),
    )


class tk_segment(ct.Structure):
    _fields_ = (
        ("name", ct.c_char_p),
        ("weights", ct.c_void_p),
        ("gradients", ct.c_void_p),
        ("count", ct.c_int64),
        ("role", ct.c_int),
        ("type", ct.c_int),
        ("rest", ct.c_int64 * 6),
    )


class tk_adam_desc(ct.Structure):
    _fields_ = (
        ("beta1", ct.c_double),
        ("beta2", ct.c_double),
        ("epsilon", ct.c_double),
        ("weight_decay", ct.c_double),
        ("l2", ct.c_bool),
    )


class tk_step_desc(ct.Structure):
    _fields_ = (("lr", ct.c_double), ("clip", ct.c_double), ("norm_p", ct.c_double))


class tk_gradient_stats(ct.Structure):
    _fields_ = (("norm", ct.c_double), ("zeros", ct.c_int64), ("overflow", ct.c_bool))


class tk_step_result(ct.Structure):
    _fields_ = (("gradients", tk_gradient_stats), ("loss_scale", ct.c_double), ("skipped", ct.c_bool))


def load(path: str) -> ct.CDLL:
    """Opens the library and declares the functions that are used here. Every handle is a c_void_p."""
    lib = ct.CDLL(os.path.abspath(path))

    def declare(name: str, result: type, *arguments: type) -> None:
        function = getattr(lib, name)
        function.restype = result
        function.argtypes = arguments

    declare("tk_version", ct.c_char_p)
    version = lib.tk_version().decode()
    if version != VERSION:
        sys.exit(f"{path} is trainkit {version}, but the structs here are those of {VERSION}")
    declare("tk_open", ct.c_void_p, tk_context_desc)
    declare("tk_close", ct.c_int, ct.c_void_p)
    declare("tk_ok", ct.c_bool, ct.c_void_p)
    declare("tk_error", ct.c_char_p, ct.c_void_p)
    declare("tk_params_wrap", ct.c_void_p, ct.c_void_p, ct.POINTER(tk_segment), ct.c_int64)
    declare("tk_adamw_defaults", tk_adam_desc)
    declare("tk_adam", ct.c_void_p, ct.c_void_p, tk_adam_desc)
    declare("tk_step", tk_step_result, ct.c_void_p, tk_step_desc)
    return lib


FEATURES = 3
POINTS = 32
STEPS = 600

# The weights w and the bias b, with their gradients. tk_step updates the parameters and zeroes the gradients.
w, dw = (ct.c_float * FEATURES)(), (ct.c_float * FEATURES)()
b, db = ct.c_float(), ct.c_float()


def forward_backward() -> float:
    """Returns the mean squared error against y = 2 x0 - 3 x1 + 0.5 x2 + 1, and adds its gradient to dw and db."""
    loss = 0.0
    for point in range(POINTS):
        x = (math.sin(point), math.cos(2 * point), math.sin(3 * point + 1))
        y = 2 * x[0] - 3 * x[1] + 0.5 * x[2] + 1
        error = sum(w[i] * x[i] for i in range(FEATURES)) + b.value - y
        for i in range(FEATURES):
            dw[i] += 2 * error * x[i] / POINTS
        db.value += 2 * error / POINTS
        loss += error * error / POINTS
    return loss


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit("usage: optimizer_ctypes.py LIBRARY")
    lib = load(sys.argv[1])
    tk = lib.tk_open(tk_context_desc(threads=1))
    segments = (tk_segment * 2)(
        tk_segment(b"w", ct.addressof(w), ct.addressof(dw), FEATURES, TK_ROLE_WEIGHT),
        tk_segment(b"b", ct.addressof(b), ct.addressof(db), 1, TK_ROLE_BIAS),
    )
    adam = lib.tk_adamw_defaults()
    adam.weight_decay = 0
    adamw = lib.tk_adam(lib.tk_params_wrap(tk, segments, len(segments)), adam)

    for step in range(1, STEPS + 1):
        loss = forward_backward()
        result = lib.tk_step(adamw, tk_step_desc(lr=0.05 * (1 - step / STEPS), clip=1))
        # An error sticks to the context and later calls do nothing, so this one check is enough.
        if not lib.tk_ok(tk):
            sys.exit(lib.tk_error(tk).decode())
        if step == 1 or step % 100 == 0:
            print(f"step {step} loss {loss:.6f} gradient norm {result.gradients.norm:.4f}")
    print(f"y = {w[0]:.2f} x0 {w[1]:+.2f} x1 {w[2]:+.2f} x2 {b.value:+.2f}")
    return int(lib.tk_close(tk))


if __name__ == "__main__":
    sys.exit(main())
