"""Compares build/tokenize with `tokenizers`:  python tests/reference/check_tokenizers.py BUILD [FOLDER]

It trains a small tokenizer of each style, and downloads GPT-2's and, where it can, SmolLM2's. FOLDER may hold further
*.json tokenizers, *vocab.json with *merges.txt, and llama.cpp's *.inp and *.out vectors. Each *.txt in the folder above
it is a further text. SEED in the environment gives other random texts.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizer_styles import (
    BYTE_LEVEL,
    FALLBACK,
    PATTERNS,
    TRAINED,
    WORDS,
    prose,
    random_unicode,
    train,
    with_every_pair,
)
from tokenizers import Tokenizer, models, pre_tokenizers

VECTORS = {"gpt2": "gpt-2", "gptj": "gpt-2", "neox": "mpt"}  # how a tokenizer's name begins, and its vectors' name


class Comparison:
    def __init__(self, program, scratch):
        self.program, self.input = program, scratch / "input"
        self.passed = self.failed = 0

    def ids(self, path, text):
        self.input.write_bytes(text.encode())
        command = [self.program, "--tokenizer", path, "--input", self.input, "--threads", "2"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=60).stdout or "null")

    def check(self, path, name, cases):
        for text, want in cases:
            got = self.ids(path, text)
            if got == want:
                continue
            got = got or []
            at = next((i for i, (a, b) in enumerate(zip(got, want, strict=False)) if a != b), min(len(got), len(want)))
            print(f"FAILED {path}, {name}: from id {at} on, {got[at : at + 8]} and not {want[at : at + 8]}")
            self.failed += 1
            return
        self.passed += 1

    def against(self, path, reference, texts):
        for name, group in texts.items():
            wanted = reference.encode_batch_fast(group, add_special_tokens=False)
            self.check(path, name, zip(group, (encoding.ids for encoding in wanted), strict=True))


def published():
    yield hf_hub_download("openai-community/gpt2", "tokenizer.json")
    try:
        yield hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    except OSError as error:
        print(f"left out: SmolLM2's tokenizer could not be downloaded ({type(error).__name__})")


def reference_of(path):
    if not path.name.endswith("vocab.json"):
        return Tokenizer.from_file(str(path))
    tokenizer = Tokenizer(models.BPE.from_file(str(path), str(path).removesuffix("vocab.json") + "merges.txt"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def vectors(folder, path, reference):
    """Each file as one text, with an end token after each vector, so that the tokenizer is loaded once."""
    end = "<|endoftext|>"
    name = next((name for start, name in VECTORS.items() if path.name.startswith(start)), None)
    for inputs in folder.glob(f"*-{name}.gguf.inp"):
        texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = inputs.with_suffix(".out").read_text().split("\n")[:-1]
        ids = [int(word) for line in lines for word in [*line.split(), reference.token_to_id(end)]]
        yield inputs.name, [(end.join(texts) + end, ids)]


def main(scratch):
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads only slow down such small jobs
    folder = Path(sys.argv[2]).resolve(strict=True) if sys.argv[2:] else None
    comparison = Comparison(Path(sys.argv[1]).resolve() / "tokenize", scratch)
    rng = random.Random(int(os.environ.get("SEED", "0")))
    books = {path.name: [path.read_bytes().decode()] for path in folder.parent.glob("*.txt")} if folder else {}
    texts = {
        "random Unicode": [random_unicode(rng, 8000) + "<|endoftext|>" + prose(rng, 4000)],
        "long words": ["".join(rng.choices(WORDS[:11], k=3000)) + "".join(c * 3001 + "x" for c in "a 1\n=\u0301")],
    }
    beginnings = {"short texts": ["", " ", "a", "▁a", "<s>a", " <l>a", "<n>a", *(prose(rng, 3) for _ in range(2))]}
    lines = [line for (book,) in books.values() for line in book[:20000].splitlines(keepends=True)]
    for style in [*BYTE_LEVEL, *FALLBACK, *TRAINED]:
        path = scratch / f"{style}.json"
        train(style, 1500, lines).save(str(path))
        whole_books = books if style in ("llama3", "llama2", "mistral") else {}
        comparison.against(path, reference_of(path), texts | beginnings | whole_books)
        if style in ("neox", "smollm", "falcon", *PATTERNS):
            tokenizer = with_every_pair(reference_of(path), rng)
            tokenizer.save(str(path), pretty=False)
            comparison.against(path, tokenizer, {"every pair of bytes": texts["random Unicode"]})
    extra = sorted(folder.glob("*.json")) if folder else []
    for path in [*map(Path, published()), *extra]:
        reference = reference_of(path)
        comparison.against(path, reference, texts | books)
        for name, cases in vectors(folder, path, reference) if folder else ():
            comparison.check(path, name, cases)
    print(f"{comparison.passed} passed, {comparison.failed} failed, 0 skipped")
    return comparison.failed > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
