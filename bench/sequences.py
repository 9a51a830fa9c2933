"""Times a GPT-2 124M step on rows of unequal length, and prints a Markdown table.

The batch has one row of 1,024 tokens and fifteen of 32. build/train runs it packed, and then row by row. transformers
runs it padded, four rows at a time so that it fits in memory. They take turns, and a time is a side's best round.
Run it on a quiet machine, with a Python that has PyTorch and transformers.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from step import UNTIMED_STEPS, Flags, print_row, run

LENGTHS = [1024] + [32] * 15
VOCAB, PADDED_ROWS, TIMED_STEPS = 50257, 4, 3


def time_ours(build: Path, rows: Path, micro_batch: int, threads: int) -> float:
    """The median step, in milliseconds."""
    flags: Flags = {"num_layers": 12, "hidden_width": 768, "num_heads": 12, "vocab_size": VOCAB}
    flags |= {"max_context_width": max(LENGTHS), "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    flags |= {"training_dir": str(rows), "global_batch_size": len(LENGTHS), "train_batch_size": micro_batch}
    flags |= {"max_steps": UNTIMED_STEPS + TIMED_STEPS, "threads": threads, "save_final_model": 0}
    return run([str(build / "train"), "--device=cpu", "--precision=fp32"], flags).milliseconds


def time_theirs(ids: torch.Tensor) -> float:
    """One step in milliseconds, after one on a single short row that allocates the gradients and the moments."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(ids[:1, :32], labels=ids[:1, :32], use_cache=False).loss.backward()
    optimizer.step()
    masks = torch.arange(ids.shape[1]) < torch.tensor(LENGTHS)[:, None]
    start = time.perf_counter()
    for rows, mask in zip(ids.split(PADDED_ROWS), masks.split(PADDED_ROWS), strict=True):
        model(rows, attention_mask=mask, labels=rows.masked_fill(~mask, -100), use_cache=False).loss.backward()
    optimizer.step()
    return 1e3 * (time.perf_counter() - start)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds train")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if args.threads < 1 or args.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()

    # A row of n positions takes n + 1 ids, since the last is only a target.
    ids = torch.randint(VOCAB, (len(LENGTHS), max(LENGTHS) + 1))
    rows = scratch / "rows.jsonl"
    lines = (json.dumps({"input_ids": row[: length + 1].tolist()}) for row, length in zip(ids, LENGTHS, strict=True))
    rows.write_text("\n".join(lines))
    packed = one_by_one = padded = float("inf")
    for _ in range(args.rounds):
        packed = min(packed, time_ours(args.build, rows, len(LENGTHS), args.threads))
        one_by_one = min(one_by_one, time_ours(args.build, rows, 1, args.threads))
        padded = min(padded, time_theirs(ids[:, :-1].contiguous()))
    print_row(["", "ms", "of the packed batch's"])
    print_row(["---", "---:", "---:"])
    for name, milliseconds in ("packed", packed), ("row by row", one_by_one), ("transformers, padded", padded):
        print_row([name, f"{milliseconds:.0f}", f"{milliseconds / packed:.2f}x"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
