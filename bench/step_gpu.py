"""Times a whole bf16 GPT-2 training step of build/train on a GPU beside compiled PyTorch, and prints a Markdown table.

Each side runs in a process of its own, and a time is its median step. A row is printed as soon as it is known.
"""

import argparse
import importlib.metadata
import sys
from pathlib import Path

from step import UNTIMED_STEPS, Shape, parse_shape, print_row, run

# GPT-2 124M. The trainer pads the vocabulary to this size in any case, so PyTorch is given it too.
DEFAULT_SHAPE = Shape(12, 768, 12, 50304, 1024, 32)
REHEARSAL_SHAPE = Shape(1, 64, 2, 128, 16, 2)
TIMED_STEPS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=Path)
    parser.add_argument("shapes", nargs="*", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, and PyTorch on the CPU")
    args = parser.parse_intermixed_args()
    peer = [sys.executable, str(Path(__file__).with_name("step_torch.py")), "--compile"]
    sides = {
        "trainkit": [str(args.trainer), "--use_synthetic_data=1", "--device=cuda"],
        "PyTorch, compiled": [*peer, "--device=cpu" if args.rehearse else "--device=cuda"],
    }
    print_row(["step of layers, width, heads, vocab, context, batch", "by", "ms", "tokens/s", "TFLOP/s"])
    print_row(["---", "---", *["---:"] * 3])
    for shape in args.shapes or [REHEARSAL_SHAPE if args.rehearse else DEFAULT_SHAPE]:
        flags = {**shape.flags(), "max_steps": UNTIMED_STEPS + TIMED_STEPS}
        tokens = shape.max_context_width * shape.train_batch_size
        for side, program in sides.items():
            seconds = run([*program, "--precision=bf16"], flags).milliseconds / 1e3
            figures = [f"{seconds * 1e3:.1f}", f"{tokens / seconds:.0f}", f"{shape.flops() / seconds / 1e12:.4g}"]
            print_row([str(shape), side, *figures])
    print(f"beside PyTorch {importlib.metadata.version('torch')}")


if __name__ == "__main__":
    main()
