"""Compares `tokenize --train` with BpeTrainer:  python tests/reference/check_trained_tokenizers.py BUILD

Given the same split into words, the two have to learn the very same merges. The texts are the project's own, and random
ones. SEED in the environment gives others of those.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizer_styles import prose, random_unicode
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

END = "<|endoftext|>"
ROOT = Path(__file__).resolve().parents[2]


def train_theirs(pre_tokenizer, documents, vocab_size, special=()):
    """BpeTrainer would learn from the spelling of special tokens, so the documents are parted at those."""
    for token in [END, *special]:
        documents = [part for document in documents for part in document.split(token)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END, *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


class Checks:
    def __init__(self, program, scratch):
        self.program, self.scratch, self.passed, self.failed = program, scratch, 0, 0
        self.trained = scratch / "tokenizer.json"

    def check(self, holds, text):
        print("ok:" if holds else "FAILED:", text)
        self.passed += bool(holds)
        self.failed += not holds

    def run(self, text, *flags):
        (self.scratch / "input").write_bytes(text.encode())
        command = [self.program, "--input", self.scratch / "input", "--threads", "2", *flags]
        return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout

    def same_merges(self, name, documents, vocab_size, special=()):
        """Returns our tokenizer. One document is given as plain text, and several as JSONL."""
        text = documents[0]
        if len(documents) > 1:
            text = "".join(json.dumps({"text": document}) + "\n" for document in documents)
        flags = ["--train", f"--vocab_size={vocab_size}", f"--output={self.trained}", "--overwrite"]
        flags += ["--dataset_type", "gpt_jsonl" if len(documents) > 1 else "text"]
        self.run(text, *flags, "--special_tokens", ",".join([END, *special]))
        ours = Tokenizer.from_file(str(self.trained))
        theirs = train_theirs(ours.pre_tokenizer, documents, vocab_size, special)
        got, want = (json.loads(tokenizer.to_str()) for tokenizer in (ours, theirs))
        is_same = got["model"] == want["model"] and got["added_tokens"] == want["added_tokens"]
        self.check(is_same, f"{name}: the same vocabulary and {len(want['model']['merges'])} merges")
        return ours

    def same_ids(self, name, ours, text):
        ids = ours.encode(text).ids
        self.check(json.loads(self.run(text, "--tokenizer", self.trained)) == ids, f"{name}: the same ids")
        self.check(ours.decode(ids, skip_special_tokens=False) == text, f"{name}: the text comes back")


def main(scratch):
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads only slow down such small jobs
    checks = Checks(Path(sys.argv[1]).resolve() / "tokenize", scratch)
    rng = random.Random(int(os.environ.get("SEED", "0")))

    # The text is long enough to be cut into pieces, and to be shared among threads.
    paragraphs = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))).split("\n\n")
    held_out = "\n\n".join(paragraphs[::8])
    manual = "\n\n".join(paragraph for number, paragraph in enumerate(paragraphs) if number % 8)
    manual += prose(rng, 20000)
    ours = checks.same_merges("the manual", [manual], 2000)
    checks.same_ids("held-out paragraphs", ours, held_out)
    checks.same_ids("unseen characters", ours, random_unicode(rng, 2000) + END + "".join(map(chr, range(256))))
    usual = train_theirs(pre_tokenizers.ByteLevel(add_prefix_space=False), [manual], 2000)
    ratio = len(ours.encode(held_out)) / len(usual.encode(held_out))
    checks.check(ratio <= 1.01, f"held-out paragraphs take {ratio:.3f} times as many tokens as with GPT-2's split")

    documents = [random_unicode(rng, 100) + END + prose(rng, 50) for _ in range(40)]
    ours = checks.same_merges("random Unicode", documents, 3000, ["<s>", '<"\\>', "cat"])
    checks.same_ids("special tokens", ours, "".join(documents[:5]) + '<"\\>')

    # Pairs overlap in runs of a letter, nearly every count is tied, and the merges run out.
    runs = " ".join("".join(rng.choices("aaab", k=rng.randrange(1, 60))) for _ in range(300))
    checks.same_merges("runs of two letters", [runs], 50000)
    print(f"{checks.passed} passed, {checks.failed} failed, 0 skipped")
    return checks.failed > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
