"""Times llm.c's CPU trainer and llama.cpp's generation beside ours, and prints Markdown tables.

You supply those programs. Each side takes its turn in every round, and counts its best. Run it on a quiet machine.

    peers.py --llm_c FOLDER
    peers.py --llama_bench PROGRAM --model FOLDER --gguf fp32=FILE bf16=FILE
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from step import UNTIMED_STEPS, Shape, print_row, run

LLM_C_SHAPE = Shape(12, 768, 12, 50257, 64, 4)  # which its source fixes
TIMED_STEPS = 3
NEW_TOKENS = 128


def llm_c_step_ms(folder: Path, threads: int) -> float:
    """It has no option for the number of steps, so it is stopped once it has printed enough of them."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    command = ["stdbuf", "-oL", "./train_gpt2"]
    times: list[float] = []
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout or []:
            times += map(float, re.findall(r"took ([0-9.]+) ms", line))
            if len(times) == UNTIMED_STEPS + TIMED_STEPS:
                trainer.kill()
                return statistics.median(times[UNTIMED_STEPS:])
    sys.exit(f"train_gpt2 ended early in {folder}: it needs its weights and its data there")


def compare_training(args: argparse.Namespace) -> None:
    trainer = [str(args.build / "train"), "--use_synthetic_data=1", "--device=cpu", "--precision=fp32"]
    flags = {**LLM_C_SHAPE.flags(), "threads": args.threads, "max_steps": UNTIMED_STEPS + TIMED_STEPS}
    rounds = [(run(trainer, flags).milliseconds, llm_c_step_ms(args.llm_c, args.threads)) for _ in range(args.rounds)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print_row(["layers, width, heads, vocab, context, batch", "trainkit ms", "llm.c ms", "speed-up"])
    print_row(["---", *["---:"] * 3])
    print_row([str(LLM_C_SHAPE), f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}x"])


def generation_seconds(args: argparse.Namespace, precision: str, tokens: int) -> float:
    flags = {"model_dir": args.model, "precision": precision, "threads": args.threads, "max_new_tokens": tokens}
    flags |= {"device": "cpu", "temperature": 0, "stop_at_end": 0, "prompt": "The"}
    began = time.perf_counter()
    command = [args.build / "generate", *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def llama_cpp_rate(args: argparse.Namespace, gguf: str) -> float:
    sizes = ["--n-prompt", "0", "--n-gen", str(NEW_TOKENS), "--threads", str(args.threads), "--repetitions", "1"]
    command = [args.llama_bench, "--model", gguf, *sizes, "--output", "json"]
    return float(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"])


def compare_generation(args: argparse.Namespace) -> None:
    """Our time for one token is taken from our time for many, which leaves out the loading of the model."""
    print_row(["trainkit's precision", "llama.cpp's file", "trainkit tokens/s", "llama.cpp tokens/s", "ratio"])
    print_row(["---", "---", *["---:"] * 3])
    for pair in args.gguf:
        precision, gguf = pair.split("=", 1)
        one, many, theirs = [], [], []
        for _ in range(args.rounds):
            one.append(generation_seconds(args, precision, 1))
            many.append(generation_seconds(args, precision, 1 + NEW_TOKENS))
            theirs.append(llama_cpp_rate(args, gguf))
        ours = NEW_TOKENS / (min(many) - min(one))
        print_row([precision, Path(gguf).name, f"{ours:.0f}", f"{max(theirs):.0f}", f"{ours / max(theirs):.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llm_c", type=Path, help="llm.c's folder, with train_gpt2 built and its files in place")
    parser.add_argument("--llama_bench", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--model", type=Path, help="a Hugging Face folder")
    parser.add_argument("--gguf", nargs="+", metavar="PRECISION=FILE", help="its conversions, each with our precision")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train and generate")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not args.llm_c and not args.llama_bench:
        parser.error("give --llm_c or --llama_bench")
    if args.llama_bench and not (args.model and args.gguf and all("=" in pair for pair in args.gguf)):
        parser.error("--llama_bench needs --model, and --gguf with items such as fp32=model.gguf")
    if args.llm_c:
        compare_training(args)
    if args.llama_bench:
        compare_generation(args)


if __name__ == "__main__":
    main()
