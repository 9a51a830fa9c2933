"""Compares build/tokenize with `tokenizers` on random pre-tokenizers:  python tests/reference/check_patterns.py BUILD

Each case is a random pattern, or a random sequence of steps before a random kind of BPE. Its vocabulary has a merge for
every two characters of the text, so that a wrong split shows in the ids. Texts are long enough to be cut for threads.
SEED in the environment gives other cases, and CASES more of them.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, pre_tokenizers

LETTERS = "aabbcsSkKxéÉ\u017f\u212a\u03c3ςΣ日あ12²\u0663   \n\n\r\t\xa0'.,-_$▁\u0301\0🙂"
ESCAPES = r"\s \S \d \D \w \W \h \n \r \t \x61 \x{e9} \u65e5 \. \- \$"
PROPERTIES = "L Lu Ll Lo M N Nd P S Z C Han Latin Greek ^L Letter"
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
COPIES = 50  # of a text, so that the program cuts it at several places while the reference has little to read
# What a random pattern may be refused for. docs/tokenizers.md lists these.
REFUSALS = [
    "repeating what can be empty",
    "ignoring the case of",
    "an automaton of more than",
    'prepend_scheme "first"',
]
# Oniguruma does not repeat a look-ahead, and gives up where it takes exponential time.
THEIR_REFUSALS = ["target of repeat operator is invalid", "retry-limit-in-match"]


def member(rng):
    kind = rng.random()
    if kind < 0.5:
        return rng.choice([letter for letter in LETTERS if letter not in ".-$"])
    if kind < 0.75:
        return rng.choice(ESCAPES.split())
    return f"\\{rng.choice('pppP')}{{{rng.choice(PROPERTIES.split())}}}"


def brackets(rng, depth=0):
    def members():
        makers = [lambda: member(rng)] * 6 + [lambda: rng.choice(["a-c", "A-Z", "0-9", "!-/", "ぁ-龥"])]
        makers += [] if depth else [lambda: brackets(rng, 1)]
        return "".join(rng.choice(makers)() for _ in range(rng.randint(1, 3)))

    return f"[{rng.choice(['', '', '^'])}{members()}{'&&' + members() if rng.random() < 0.1 else ''}]"


def term(rng, depth):
    quantifiers = ["", "", "", "", "?", "*", "+", "+", "??", "*?", "+?", "{2}", "{1,3}", "{2,}", "{,2}", "{1,2}?"]
    kind = rng.random()
    if kind < 0.03:
        return rng.choice(["$", r"\z"])
    if kind < 0.13 and depth < 2:
        return f"({rng.choice(['?=', '?!'])}{pattern(rng, depth + 1)})"
    if kind < 0.28 and depth < 2:
        return f"({rng.choice(['', '?:', '?i:', '?i:', '?-i:'])}{pattern(rng, depth + 1)}){rng.choice(quantifiers)}"
    single = rng.choice([member(rng), member(rng), brackets(rng), brackets(rng), "."])
    return single + rng.choice([*quantifiers, "?+", "*+", "++", "{1,2}+", "{2}?"])


def pattern(rng, depth=0):
    count = rng.randint(1, 2 if depth else 4)
    return "|".join("".join(term(rng, depth) for _ in range(rng.randint(1, 3))) for _ in range(count))


def split(rng):
    source = {"Regex": pattern(rng)} if rng.random() < 0.9 else {"String": rng.choice([" ", ".", "ab", "\n\n", ""])}
    return {"type": "Split", "pattern": source, "behavior": rng.choice(BEHAVIORS), "invert": rng.random() < 0.3}


def other_step(rng):
    scheme = rng.choice(["always", "first", "never"])
    metaspace = {"replacement": rng.choice("▁▁_"), "prepend_scheme": scheme, "split": rng.random() < 0.5}
    return rng.choice(
        [
            split(rng),
            {"type": "Metaspace", **metaspace},
            {"type": "Metaspace", **metaspace},
            {"type": "Digits", "individual_digits": rng.random() < 0.5},
            {"type": "Punctuation", "behavior": rng.choice(BEHAVIORS)},
            {"type": "CharDelimiterSplit", "delimiter": rng.choice(" x日")},
            {"type": rng.choice(["Whitespace", "Whitespace", "WhitespaceSplit", "BertPreTokenizer"])},
        ]
    )


def model(rng, byte_level, is_plain):
    alphabet = sorted(set(LETTERS + "\u1e31\u015b\u0107\xe1"))
    if byte_level:
        spelled = pre_tokenizers.ByteLevel(use_regex=False).pre_tokenize_str("".join(alphabet))[0][0]
        alphabet = sorted(set(spelled))
    config = {"type": "BPE"}
    others = []
    if not is_plain:
        alphabet = rng.sample(alphabet, len(alphabet) - rng.choice([0, 4]))
        config.update(unk_token=rng.choice(["<unk>", None]), fuse_unk=rng.random() < 0.5)
        config.update(ignore_merges=rng.random() < 0.2, byte_fallback=not byte_level and rng.random() < 0.5)
        others = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(rng.choice([256, 256, 0xE0])))]
    symbols = alphabet + (["<unk>", "<0xC3>", "<0xA9>"] if others and rng.random() < 0.3 else [])
    merges = [[left, right] for left in symbols for right in symbols]
    merges = rng.sample(merges, len(merges) if is_plain else len(merges) // 2)
    tokens = [*alphabet, *others, *map("".join, merges), "aab"]
    return config | {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


def description(rng, is_plain):
    """A plain case has one Split, and shows every mistake of it. The others try how steps and models go together."""
    steps = [split(rng)] if is_plain else [other_step(rng) for _ in range(rng.randint(0, 3))]
    byte_level = not is_plain and rng.random() < 0.4
    if byte_level:
        options = {"add_prefix_space": rng.random() < 0.3, "use_regex": rng.random() < 0.5, "trim_offsets": True}
        steps.append({"type": "ByteLevel", **options})
        steps += [step for step in [other_step(rng)] if step["type"] != "Metaspace" and rng.random() < 0.4]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizers = [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}, replace]
    normalizers = [step for step in normalizers if not is_plain and rng.random() < 0.2]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model(rng, byte_level, is_plain),
    }


def random_text(rng):
    """Many short documents, since a pattern behaves differently at the end of one."""
    documents = ["".join(c * rng.choice([1, 1, 1, 2, 4]) for c in rng.choices(LETTERS, k=size)) for size in range(40)]
    return "<s>".join(rng.sample(documents, len(documents)))


def compare(program, folder, rng, is_plain):
    """Returns "passed", "failed" or "refused"."""
    config = description(rng, is_plain)
    text = random_text(rng) + "<s>"
    try:
        reference = Tokenizer.from_str(json.dumps(config))
        reference.add_special_tokens(["<s>"])
        want = reference.encode(text).ids + reference.encode("<s>" + text).ids[1:] * (COPIES - 1)
    except BaseException as error:  # a panic in Rust is no Exception
        if not any(refusal in str(error) for refusal in THEIR_REFUSALS):
            raise
        return "refused"
    reference.save(str(folder / "case.json"), pretty=False)
    (folder / "input").write_bytes(text.encode() * COPIES)
    command = [program, "--tokenizer", folder / "case.json", "--input", folder / "input", "--threads", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if any(refusal in result.stderr for refusal in REFUSALS):
        return "refused"
    if result.returncode == 0 and json.loads(result.stdout) == want:
        return "passed"
    print(f"FAILED {json.dumps([config['normalizer'], config['pre_tokenizer']])} {result.stderr}")
    return "failed"


def main(folder):
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.environ["RUST_BACKTRACE"] = "0"
    program = Path(sys.argv[1]).resolve() / "tokenize"
    seed, cases = int(os.environ.get("SEED", "0")), int(os.environ.get("CASES", "300"))
    outcomes = [compare(program, folder, random.Random(f"{seed} {case}"), case % 2 == 0) for case in range(cases)]
    passed, failed, refused = map(outcomes.count, ["passed", "failed", "refused"])
    print(f"{refused} of {cases} random cases were refused by one side, for a known reason")
    if refused > cases // 4:
        print("FAILED: that is more than a quarter of them")
        failed += 1
    print(f"{passed} passed, {failed} failed, 0 skipped")
    return failed > 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
