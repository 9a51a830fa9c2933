"""Trains a small tokenizer of each style with `tokenizers`, and makes texts that are hard to tokenize.

As a program, it writes the unit tests' fixtures:  python tests/reference/tokenizer_styles.py
"""

import json
import random
import unicodedata
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The patterns by which each of these styles splits a text before ByteLevel.
PATTERNS = {
    "llama3": [LLAMA3],
    "olmo2": [LLAMA3],
    "qwen2": [LLAMA3.replace("{1,3}", "")],
    "tekken": [
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
    ],
    "deepseek": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ\u30a0-ヿ]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
    ],
    "nanochat": [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
    ],
    "thousands": [r"(?=(\d{3})+(?!\d))"],
}
BYTE_LEVEL = ["gpt2", "prefix", "neox", "smollm", "digit_runs", "unknown", "fused_unknown", "falcon", *PATTERNS]
FALLBACK = ["llama2", "mistral", "always", "never", "split", "gemma"]
# These are what a trainer writes, with no change.
TRAINED = {
    "whitespace": [pre_tokenizers.Whitespace()],
    "metaspace": [pre_tokenizers.Metaspace(), pre_tokenizers.Digits(), pre_tokenizers.Punctuation()],
    "spaced_words": [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()],
    "one_word": [],
}
FIXTURES = ["neox", "llama3", "smollm", "llama2", "mistral", "gemma", "metaspace", "whitespace", "deepseek", "falcon"]

WORDS = "the then there other and hand band sing singing in rain naïve café Straße мир привет 日本語 한국어 सूर्य".split()  # noqa: SIM905
ODDITIES = [
    *"'s 'S 't 're 'RE 've 'm 'll 'Ll 'd 'l '\u017f ' '' 1 12 1234567 3.14 ½ ² \u0663 . , ! ?! ... -- = _".split(),  # noqa: SIM905
    *"<s> </s> <s <l> <r> <lr> <n> <nr> <n>> cat cats ▁ ▁▁ <0x41> Ġ aaaa abab 🙂 👩‍🔬".split(),  # noqa: SIM905
    *"e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u0958 \u1100\u1161\u11a8 \u0344 =\u0338 \u0301 \uf900".split(),  # noqa: SIM905
    *[" ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\u2000", "\x85", "\x1c", "\x04"],
]
MARKED = [chr(c) for c in range(0x30000) if unicodedata.combining(chr(c)) or unicodedata.decomposition(chr(c))]


def prose(rng, count):
    return "".join(rng.choice(ODDITIES) if rng.random() < 0.4 else " " + rng.choice(WORDS) for _ in range(count))


def random_unicode(rng, count):
    def character(end):
        code = rng.randrange(end)
        return " " if 0xD800 <= code <= 0xDFFF else chr(code)

    makers = [
        lambda: character(rng.choice([0x80, 0x80, 0x800, 0x3000, 0x10000, 0x20000, 0x110000])),
        lambda: unicodedata.normalize(rng.choice(["NFC", "NFD"]), rng.choice(MARKED)),
        lambda: rng.choice(MARKED) + chr(rng.randrange(0x300, 0x370)),
        lambda: "".join(chr(rng.randrange(0x1100, 0x1200)) for _ in range(3)),
        lambda: prose(rng, 3),
    ]
    return "".join(rng.choice(makers)() for _ in range(count))


def byte_level(style, corpus, size):
    unknown = {"unk_token": "<s>", "fuse_unk": style == "fused_unknown"} if "unknown" in style else {}
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3", **unknown))
    options = {"behavior": "removed", "invert": True} if style == "olmo2" else {"behavior": "isolated"}
    steps = [pre_tokenizers.Split(Regex(pattern), **options) for pattern in PATTERNS.get(style, [])]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix", use_regex=not steps))
    if style == "falcon":  # has steps that see the spelled bytes
        after = [pre_tokenizers.Digits(), pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated")]
        steps = [pre_tokenizers.Punctuation("contiguous"), *steps, *after]
    if style in ("smollm", "digit_runs"):
        steps.insert(0, pre_tokenizers.Digits(individual_digits=style == "smollm"))
    # Trained on whole lines, it has merges across words, so that a missed split changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if style in ("neox", "qwen2"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = [] if unknown or style == "smollm" else pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=size, max_token_length=10, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps[1:] else steps[0]
    config = json.loads(tokenizer.to_str())
    if style == "llama3":  # leaves tokens that only ignore_merges reaches
        del config["model"]["merges"][::5]
    return config


def byte_fallback(style, corpus, size, rng):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "limit_alphabet": 60, "show_progress": False}
    corpus = ["▁" + line.replace(" ", "▁").replace("<0x", "").replace("\0", "") for line in corpus]
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=size - 220, max_token_length=8, **options))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        steps + ([] if style in ("never", "gemma") else [decoders.Strip(" ", left=1)])
    )
    if style == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif style == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        scheme = {"mistral": "first", "split": "always"}.get(style, style)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=style == "split")
    if style == "always":
        tokenizer.normalizer = normalizers.NFC()
    config = json.loads(tokenizer.to_str())
    vocab = config["model"]["vocab"]
    # As in a conversion from SentencePiece, every way to make a token is a merge. One style has them in any order.
    merges = [[t[:i], t[i:]] for t in vocab for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab]
    if style == "never":
        rng.shuffle(merges)
    config["model"]["merges"] = merges
    vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
    return config


def as_trained(style, corpus, size):
    tokenizer = Tokenizer(models.BPE(unk_token=None if style == "one_word" else "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(TRAINED[style])
    if style in ("metaspace", "spaced_words"):
        tokenizer.decoder = decoders.Metaspace()
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    tokenizer.train_from_iterator([*corpus, "a\0\0b " * 99], trainers.BpeTrainer(vocab_size=size, **options))
    return json.loads(tokenizer.to_str())


def train(style, size, more_text=()):
    rng = random.Random(1)
    corpus = [prose(rng, 30) for _ in range(200)] + list(more_text)
    if style in BYTE_LEVEL:
        config = byte_level(style, corpus, size)
    elif style in FALLBACK:
        config = byte_fallback(style, corpus, size, rng)
    else:
        config = as_trained(style, corpus, size)
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<lr>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("cat", single_word=True, normalized=False),
            AddedToken("<n>", normalized=True),
            AddedToken("<n>>", normalized=True, single_word=True),
            AddedToken("<nr>", normalized=True, rstrip=True),
            AddedToken("other and", normalized=style != "mistral"),
            AddedToken("\u212b.", normalized=True),
        ]
    )
    if style == "neox":
        tokenizer.add_tokens(["  ", "   "])
    if style in ("llama3", "llama2", "mistral"):
        begin = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=begin)
    return tokenizer


def with_every_pair(tokenizer, rng):
    """The same steps, with a merge for each two bytes: a wrong split of any text is then likely to show."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in alphabet for b in alphabet]
    rng.shuffle(merges)
    tokens = alphabet + [a + b for a, b in merges]
    changed = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    changed.normalizer, changed.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return changed


def write_fixtures():
    folder = Path(__file__).parents[1] / "fixtures" / "tokenizers"
    folder.mkdir(exist_ok=True)
    rng = random.Random(2)
    texts = ["", " ", "the", " the", "<s>the</s> the", *(prose(rng, 12) for _ in range(40)), prose(rng, 400)]
    texts.append("".join(rng.choice(WORDS[:11]) for _ in range(200)))
    cases = {"texts": texts}
    for style in FIXTURES:
        tokenizer = train(style, 400)
        (folder / f"{style}.json").write_text(tokenizer.to_str() + "\n", encoding="utf-8")
        cases[style] = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        if style in ("llama2", "mistral", "gemma", "whitespace"):
            cases[f"{style} decoded"] = tokenizer.decode_batch(cases[style], skip_special_tokens=False)
    lines = [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in cases.items()]
    (folder / "cases.json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    write_fixtures()
