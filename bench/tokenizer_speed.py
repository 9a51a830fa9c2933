"""Times build/tokenize beside the `tokenizers` package, on the same threads, and prints Markdown tables.

Our time is that of the whole program, which loads the tokenizer, reads the file and writes a shard. Theirs is only that
of encode_batch_fast, on the text cut into documents beforehand. The two take turns, and a time is the best round's.
The second table is our time on a single word of growing length. Run it on a quiet machine.

With --train it times the training of a tokenizer instead, beside BpeTrainer. Both get the same documents, of which
every tenth is held out to measure the compression. Again our time is the whole program's, which reads JSONL and writes
the tokenizer, and theirs is only that of train_from_iterator. They train once with our split into words, and once with
their usual one, which is GPT-2's.
"""

import argparse
import json
import os
import random
import resource
import string
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

DOCUMENT = 4096  # characters
DOCUMENTS_IN_A_CALL = 256
HELD_OUT_EVERY = 10  # documents


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def time_theirs(tokenizer: Path, text: Path, threads: int) -> float:
    """For a fresh process: the package reads its number of threads once."""
    os.environ.update(RAYON_NUM_THREADS=str(threads), TOKENIZERS_PARALLELISM="true")
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(tokenizer))
    whole = text.read_bytes().decode()
    documents = [whole[at : at + DOCUMENT] for at in range(0, len(whole), DOCUMENT)]
    start = time.perf_counter()
    for at in range(0, len(documents), DOCUMENTS_IN_A_CALL):
        loaded.encode_batch_fast(documents[at : at + DOCUMENTS_IN_A_CALL], add_special_tokens=False)
    return time.perf_counter() - start


def time_ours(build: Path, tokenizer: Path, text: Path, threads: int) -> float:
    flags = [f"--tokenizer={tokenizer}", f"--input={text}", f"--output={text}.bin", f"--threads={threads}"]
    start = time.perf_counter()
    subprocess.run([build / "tokenize", "--overwrite=1", *flags], check=True)
    return time.perf_counter() - start


def documents_in(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def train_ours(build: Path, documents: Path, vocab_size: int, threads: int, output: Path) -> Timing:
    flags = [f"--input={documents}", f"--vocab_size={vocab_size}", f"--threads={threads}", f"--output={output}"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    subprocess.run([build / "tokenize", "--train", "--overwrite=1", *flags], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Timing(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def train_theirs(split_as: Path | None, documents: Path, vocab_size: int, threads: int, output: Path) -> Timing:
    """For a fresh process. It splits words as the tokenizer `split_as` does, or else as GPT-2 does."""
    os.environ.update(RAYON_NUM_THREADS=str(threads), TOKENIZERS_PARALLELISM="true")
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    if split_as:
        tokenizer.pre_tokenizer = Tokenizer.from_file(str(split_as)).pre_tokenizer
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = documents_in(documents)
    start, cpu_start = time.perf_counter(), time.process_time()
    tokenizer.train_from_iterator(texts, trainer)
    timing = Timing(time.perf_counter() - start, time.process_time() - cpu_start)
    tokenizer.save(str(output))
    return timing


def bytes_per_token(tokenizer: Path, documents: Path) -> float:
    """For a fresh process. The package does the encoding, whoever trained the tokenizer."""
    from tokenizers import Tokenizer

    texts = documents_in(documents)
    tokens = sum(len(encoding) for encoding in Tokenizer.from_file(str(tokenizer)).encode_batch_fast(texts))
    return sum(len(text.encode()) for text in texts) / tokens


def compare_training(args: argparse.Namespace, scratch: Path) -> None:
    whole = args.text.read_bytes().decode()
    lines = [json.dumps({"text": whole[at : at + DOCUMENT]}) + "\n" for at in range(0, len(whole), DOCUMENT)]
    training, held_out = scratch / "training.jsonl", scratch / "held_out.jsonl"
    training.write_text("".join(line for number, line in enumerate(lines) if number % HELD_OUT_EVERY))
    held_out.write_text("".join(lines[::HELD_OUT_EVERY]))
    ours, same_split, usual_split = scratch / "ours.json", scratch / "same.json", scratch / "usual.json"
    names = {ours: "trainkit", same_split: "tokenizers, our split", usual_split: "tokenizers, GPT-2's split"}

    print("| vocabulary | threads | trainer | s | CPU s | time / ours | held-out bytes a token | ours / this |")
    print("|---:|---:|---|---:|---:|---:|---:|---:|")
    for vocab_size in args.train:
        for threads in args.threads:
            job = (training, vocab_size, threads)
            timings: dict[Path, list[Timing]] = {path: [] for path in names}
            for _ in range(args.rounds):
                timings[ours].append(train_ours(args.build, *job, ours))
                for path, split_as in {same_split: ours, usual_split: None}.items():
                    with ProcessPoolExecutor(1) as process:
                        timings[path].append(process.submit(train_theirs, split_as, *job, path).result())
            with ProcessPoolExecutor(1) as process:
                compression = {path: process.submit(bytes_per_token, path, held_out).result() for path in names}
            for path, name in names.items():
                best = min(timings[path])
                times = (
                    f"{best.seconds:.2f} | {best.cpu_seconds:.2f} | {best.seconds / min(timings[ours]).seconds:.1f}x"
                )
                sizes = f"{compression[path]:.4f} | {compression[ours] / compression[path]:.2%}"
                print(f"| {vocab_size} | {threads} | {name} | {times} | {sizes} |", flush=True)


def compare_encoding(args: argparse.Namespace, scratch: Path) -> None:
    content = args.text.read_bytes()
    text = scratch / "text"
    repeats = max(1, round(args.megabytes * 1e6 / len(content)))
    text.write_bytes(content * repeats)
    megabytes = len(content) * repeats / 1e6

    print("| tokenizer | threads | trainkit, MB/s | tokenizers, MB/s | ratio |\n|---|---:|---:|---:|---:|")
    for tokenizer in args.tokenizers:
        for threads in args.threads:
            ours = theirs = float("inf")
            for _ in range(args.rounds):
                ours = min(ours, time_ours(args.build, tokenizer, text, threads))
                with ProcessPoolExecutor(1) as process:
                    theirs = min(theirs, process.submit(time_theirs, tokenizer, text, threads).result())
            speeds = f"{megabytes / ours:.1f} | {megabytes / theirs:.1f} | {theirs / ours:.1f}x"
            print(f"| {tokenizer} | {threads} | {speeds} |", flush=True)

    print("\n| tokenizer | one word of | 2.5 MB, s | 5 MB, s | 10 MB, s |\n|---|---|---:|---:|---:|")
    letters = "".join(random.Random(0).choices(string.ascii_lowercase, k=10**7))
    for tokenizer in args.tokenizers:
        for name, word in {"one letter": "a" * 10**7, "random letters": letters}.items():
            times = []
            for part in (4, 2, 1):
                text.write_text(word[: len(word) // part])
                times.append(min(time_ours(args.build, tokenizer, text, 1) for _ in range(args.rounds)))
            print(f"| {tokenizer} | {name} | {' | '.join(f'{seconds:.2f}' for seconds in times)} |", flush=True)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, which for encoding is repeated to the size")
    parser.add_argument("tokenizers", type=Path, nargs="*", help="tokenizer.json files to encode with")
    parser.add_argument("--train", type=int, nargs="+", metavar="VOCAB_SIZE", help="the sizes of tokenizers to train")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds tokenize")
    parser.add_argument("--megabytes", type=float, default=10, help="of text to encode")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.tokenizers) == bool(args.train):
        parser.error("give either tokenizers to encode with, or --train")
    if not args.text.stat().st_size or min(args.rounds, *args.threads) < 1:
        parser.error("the text must not be empty, and --rounds and --threads must be at least 1")
    if args.train:
        compare_training(args, scratch)
    else:
        compare_encoding(args, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
