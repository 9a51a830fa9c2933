"""Runs several checks after one import of PyTorch and transformers, which takes seconds.

    python tests/reference/together.py NAME,NAME... ARGUMENT...

Each check_NAME.py gets the arguments and a forked process of its own, and is followed by the line that tools/total.awk
expects, which has its exit status.
A check that has to choose its packages before it imports transformers cannot be among them.
"""

import multiprocessing
import runpy
import sys
from pathlib import Path

import transformers.modeling_utils  # noqa: F401 (it imports PyTorch, and all that the models share)


def run(name, arguments):
    script = str(Path(__file__).with_name(f"check_{name}.py"))
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


def main():
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for name in sys.argv[1].split(","):
        process = multiprocessing.get_context("fork").Process(target=run, args=(name, sys.argv[2:]))
        process.start()
        process.join()
        print(f"suite ended with {abs(process.exitcode)}", flush=True)


if __name__ == "__main__":
    main()
