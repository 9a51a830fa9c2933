"""Times build/train's CPU step on two threads against one, and in bf16 against fp32, and prints a Markdown table.

The three take turns, and a time is the median step of the best round.
"""

import argparse
from pathlib import Path

from step import DEFAULT_SHAPES, SHAPE_HELP, UNTIMED_STEPS, compare, parse_shape, print_row

SETTINGS = (["--threads=1"], ["--threads=2"], ["--threads=2", "--precision=bf16"])
FLOPS_IN_A_ROUND = 2e11


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = [[str(args.build / "train"), "--use_synthetic_data=1", "--device=cpu", *more] for more in SETTINGS]
    print_row(["shape", "1 thread, ms", "2 threads, ms", "scaling", "bf16, ms", "of fp32's speed"])
    print_row(["---", *["---:"] * 5])
    for shape in args.shapes or map(parse_shape, DEFAULT_SHAPES):
        flags = {**shape.flags(), "max_steps": UNTIMED_STEPS + min(200, max(1, int(FLOPS_IN_A_ROUND / shape.flops())))}
        one, two, bf16 = (result.milliseconds for result in compare(programs, flags, args.rounds))
        print_row([str(shape), f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}x", f"{bf16:.1f}", f"{two / bf16:.2f}x"])


if __name__ == "__main__":
    main()
