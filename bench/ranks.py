"""Times data parallelism over MPI beside PyTorch's DDP over gloo, with one thread a rank, and prints a Markdown table.

Each rank has the same batch in every run, so perfect scaling multiplies the tokens/s by the number of ranks. The runs
take turns under the same mpirun, and a time is the median step of a run's best round. Run it on a quiet machine.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from step import UNTIMED_STEPS, Shape, compare, parse_shape, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", type=parse_shape, default=Shape(6, 384, 6, 256, 256, 8))
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="steps that are timed in a round")
    args = parser.parse_args()
    if args.ranks < 2 or args.rounds < 1 or args.steps < 1:
        parser.error("--ranks must be at least 2, and --rounds and --steps at least 1")
    mpirun = shutil.which("mpirun")
    if not mpirun:
        sys.exit("mpirun is not on the PATH: install Open MPI")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    sides = {
        "trainkit": [str(args.build / "train"), "--use_synthetic_data=1", "--device=cpu", "--precision=fp32"],
        "PyTorch DDP": [sys.executable, str(Path(__file__).with_name("step_torch.py"))],
    }
    launch = [mpirun, "--use-hwthread-cpus", "--bind-to", "none", "-n"]
    runs = [(name, ranks) for name in sides for ranks in (1, args.ranks)]
    programs = [[*launch, str(ranks), *sides[name]] for name, ranks in runs]
    flags = {**args.shape.flags(), "threads": 1, "max_steps": UNTIMED_STEPS + args.steps}
    results = dict(zip(runs, compare(programs, flags, args.rounds), strict=True))
    tokens = args.shape.train_batch_size * args.shape.max_context_width
    print_row(["", "1 rank, tokens/s", f"{args.ranks} ranks, tokens/s", "scaling"])
    print_row(["---", *["---:"] * 3])
    for name in sides:
        one = tokens / results[name, 1].milliseconds * 1e3
        many = args.ranks * tokens / results[name, args.ranks].milliseconds * 1e3
        print_row([name, f"{one:.0f}", f"{many:.0f}", f"{many / one:.2f}x"])


if __name__ == "__main__":
    main()
