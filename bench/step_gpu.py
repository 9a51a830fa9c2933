"""Times a whole bf16 training step of build/train on a GPU beside compiled PyTorch, and prints a Markdown table.

Each side runs in a process of its own, and a time is its median step. A row is printed as soon as it is known.
"""

import argparse
import importlib.metadata
import subprocess
import sys
from pathlib import Path

from step import SHAPE_HELP, UNTIMED_STEPS, Shape, parse_shape, print_row, run

# GPT-2 124M and Llama 3.2 1B. The trainer pads GPT-2's vocabulary to this size in any case, so PyTorch is given it too.
DEFAULT_SHAPES = (Shape(12, 768, 12, 50304, 1024, 32), Shape(16, 2048, 32, 128256, 2048, 8, 8, 8192))
REHEARSAL_SHAPES = (Shape(1, 64, 2, 128, 16, 2, 1, 96),)
TIMED_STEPS = 30


def has_fp8(trainer: list[str]) -> bool:
    tried = subprocess.run([*trainer, "--fp8=1", "--max_steps=0"], capture_output=True, text=True, check=False)
    return "FP8 needs a GPU" not in tried.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=Path)
    parser.add_argument("shapes", nargs="*", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, and PyTorch on the CPU")
    parser.add_argument("--only-compile", action="store_true", help="fill torch.compile's cache for a later run")
    args = parser.parse_intermixed_args()
    shapes = args.shapes or (REHEARSAL_SHAPES if args.rehearse else DEFAULT_SHAPES)
    ours = [str(args.trainer), "--use_synthetic_data=1", "--device=cuda", "--precision=bf16"]
    peer = [sys.executable, str(Path(__file__).with_name("step_torch.py")), "--compile", "--precision=bf16"]
    peer.append("--device=cpu" if args.rehearse else "--device=cuda")
    if args.only_compile:
        for shape in shapes:
            run(peer, {**shape.flags(), "max_steps": UNTIMED_STEPS + 1})
        return
    print_row(["shape", "trainkit ms", "tokens/s", "TFLOP/s", "compiled PyTorch ms", "speed-up", "in FP8, ms"])
    print_row(["---", *["---:"] * 6])
    for shape in shapes:
        flags = {**shape.flags(), "max_steps": UNTIMED_STEPS + TIMED_STEPS}
        own, theirs = (run(program, flags).milliseconds for program in (ours, peer))
        tokens = shape.max_context_width * shape.train_batch_size
        rates = [f"{tokens / own * 1e3:.0f}", f"{shape.flops() / own / 1e9:.4g}"]
        fp8 = f"{run([*ours, '--fp8=1'], flags).milliseconds:.1f}" if has_fp8(ours) else ""
        print_row([str(shape), f"{own:.1f}", *rates, f"{theirs:.1f}", f"{theirs / own:.2f}x", fp8])
    print(f"beside PyTorch {importlib.metadata.version('torch')}")


if __name__ == "__main__":
    main()
