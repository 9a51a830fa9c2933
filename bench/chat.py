"""Times a LoRA fine-tune on conversations beside TRL's SFTTrainer, and prints a Markdown table.

Both train adapters of rank 16 on all linears, in fp32, with the answers as targets, on the same batches. The
conversations have one to three exchanges of words from the README, and their lengths are log-normal, as real ones
roughly are. A side's speed counts the tokens that are not padding, in all steps but the first, and its memory is the
peak resident size of its process. Run it on a quiet machine, with a Python that has trl and peft.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from step import print_row

RANK = 16
MEDIAN_WORDS = {"user": 20, "assistant": 50}
SPREAD, MOST_WORDS = 0.8, 300


class Result(NamedTuple):
    seconds: float
    mebibytes: float
    last_loss: float


def conversations(count: int) -> list[list[dict[str, str]]]:
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    words = [word for word in readme.split() if word.isalpha()]
    draw = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        size = min(MOST_WORDS, 1 + int(MEDIAN_WORDS[role] * draw.lognormvariate(0, SPREAD)))
        start = draw.randrange(len(words) - size)
        return {"role": role, "content": " ".join(words[start : start + size])}

    return [[turn(role) for _ in range(draw.randint(1, 3)) for role in MEDIAN_WORDS] for _ in range(count)]


def train_with_trl(args: argparse.Namespace) -> None:
    """The peer's process. It prints each row's tokens, and writes metrics as build/train does."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def __init__(self) -> None:
            self.last = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                with (args.peer / "metrics").open("a") as metrics:
                    print(
                        json.dumps({"loss": logs["loss"], "step_ms": 1e3 * (time.perf_counter() - self.last)}),
                        file=metrics,
                    )
            self.last = time.perf_counter()

    torch.set_num_threads(args.threads)
    config = trl.SFTConfig(
        output_dir=str(args.peer / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=bool(args.recompute),
        assistant_only_loss=True,
        max_length=None,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=args.batch,
        max_steps=args.steps,
        learning_rate=2e-4,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        config,
        train_dataset=datasets.Dataset.from_list(
            [{"messages": chat} for chat in conversations(args.batch * args.steps)]
        ),
        processing_class=transformers.AutoTokenizer.from_pretrained(args.model),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    (args.peer / "lengths").write_text(json.dumps([len(ids) for ids in trainer.train_dataset["input_ids"]]))
    trainer.train()


def run(command: list[str], scratch: Path) -> Result:
    """It is started by posix_spawn, because wait4 gives the peak memory of that child alone."""
    (scratch / "metrics").unlink(missing_ok=True)
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0)
    if status != 0:
        sys.exit(f"this failed: {' '.join(command)}")
    steps = [json.loads(line) for line in (scratch / "metrics").read_text().splitlines()]
    resident_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(sum(step["step_ms"] for step in steps[1:]) / 1e3, resident_bytes / 2**20, steps[-1]["loss"])


def compare(args: argparse.Namespace, scratch: Path) -> None:
    rows = scratch / "chats.jsonl"
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in conversations(args.batch * args.steps)))
    ours = [str(args.build / "train"), "--device=cpu", "--precision=fp32", f"--threads={args.threads}"]
    ours += [f"--model_id={args.model}", f"--training_dir={rows}", f"--lora_rank={RANK}", "--shuffle=0"]
    ours += [f"--train_batch_size={args.batch}", f"--max_steps={args.steps}", "--lr_scheduler_type=linear"]
    ours += ["--save_final_model=0", f"--metrics_file={scratch / 'metrics'}"]
    theirs = [sys.executable, *sys.argv, f"--peer={scratch}"]
    results = {}
    for recompute, words in enumerate(["", ", recomputing"]):
        results["trainkit" + words] = run([*ours, f"--gradient_checkpointing={recompute}"], scratch)
        results["TRL" + words] = run([*theirs, f"--recompute={recompute}"], scratch)

    timed = json.loads((scratch / "lengths").read_text())[args.batch :]
    print(f"{len(timed)} conversations of {min(timed)} to {max(timed)} tokens, {sum(timed)} in all\n")
    print_row(["", "tokens/s", "MiB", "last loss"])
    print_row(["---", "---:", "---:", "---:"])
    for name, result in results.items():
        print_row([name, f"{sum(timed) / result.seconds:.0f}", f"{result.mebibytes:.0f}", f"{result.last_loss:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--recompute", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.threads < 1 or args.batch < 1 or args.steps < 2:
        parser.error("--threads and --batch must be at least 1, and --steps at least 2")
    if args.peer:
        train_with_trl(args)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args, Path(scratch))


if __name__ == "__main__":
    main()
