"""Times build/tokenize beside the `tokenizers` package, on the same threads, and prints Markdown tables.

Our time is that of the whole program, which loads the tokenizer, reads the file and writes a shard. Theirs is only that
of encode_batch_fast, on the text cut into documents beforehand. The two take turns, and a time is the best round's.
The second table is our time on a single word of growing length. Run it on a quiet machine.
"""

import argparse
import os
import random
import string
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DOCUMENT = 4096  # characters
DOCUMENTS_IN_A_CALL = 256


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


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, which is repeated to the size")
    parser.add_argument("tokenizers", type=Path, nargs="+", help="tokenizer.json files")
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder that holds tokenize")
    parser.add_argument("--megabytes", type=float, default=10)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    content = args.text.read_bytes()
    text = scratch / "text"
    if not content or min(args.rounds, *args.threads) < 1:
        parser.error("the text must not be empty, and --rounds and --threads must be at least 1")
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
