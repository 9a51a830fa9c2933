"""Writes src/text/char_tables.h:  python tools/char_tables.py > src/text/char_tables.h

These are the sets of characters that patterns can name, and the letters that differ only in case. Like the tables of
unicode_tables.py, they hold what the installed `tokenizers` answers for each character.
"""

import itertools

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers
from unicode_tables import CODES, digits, show, word_characters

CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co Cn"
SCRIPTS = (
    "Arabic Armenian Bengali Bopomofo Cyrillic Devanagari Ethiopic Georgian Greek Gujarati Gurmukhi Han Hangul Hebrew "
    "Hiragana Kannada Katakana Khmer Lao Latin Malayalam Myanmar Oriya Sinhala Tamil Telugu Thai Tibetan"
)
EVERYTHING = "".join(map(chr, CODES))


def matching(pattern: str, text: str = EVERYTHING) -> set[int]:
    return set(map(ord, normalizers.Replace(Regex(f"(?:(?!{pattern})(?m:.))+"), "").normalize_str(text)))


def punctuation() -> set[int]:
    pieces = pre_tokenizers.Punctuation().pre_tokenize_str("".join(f"{code:c}ab" for code in CODES))
    return {ord(piece) for piece, _ in pieces if len(piece) == 1}


def case_pairs() -> list[tuple[int, int]]:
    """Each letter that matches an earlier one when case is ignored, with the first of those."""
    cased = "".join(map(chr, sorted(matching(r"[\p{Changes_When_Casemapped}\p{Cased}]"))))
    pairs = []
    for letter in cased:
        found = pre_tokenizers.Split(Regex(f"(?i:[^{letter}])"), "removed").pre_tokenize_str(cased)
        first = found[0][0][0]
        if first != letter:
            pairs.append((ord(letter), ord(first)))
    return pairs


def named_sets(long_folds: dict[int, str]) -> dict[str, set[int]]:
    sets = {name.lower(): matching(rf"\p{{{name}}}") for name in [*CATEGORIES.split(), *SCRIPTS.split()]}
    sets["space"] = matching(r"\s")
    sets["regex.word"] = matching(r"[\w]")
    sets["regex.bareword"] = matching(r"\w") - sets["regex.word"]
    sets["regex.longfold"] = set(long_folds)
    sets["step.word"] = word_characters()
    sets["step.digit"] = digits()
    sets["step.punctuation"] = punctuation()
    return sets


def differences(numbers: list[int]) -> list[int]:
    return [now - then for then, now in itertools.pairwise([0, *numbers])]


def main() -> None:
    long_folds = {code: chr(code).casefold() for code in CODES if len(chr(code).casefold()) > 1}
    edges = {name: sorted(codes ^ {code + 1 for code in codes}) for name, codes in named_sets(long_folds).items()}
    print(f"/* Sets of characters, which tools/char_tables.py writes from tokenizers {tokenizers.__version__}. */")
    print('#pragma once\n#include "base/api.h"\n\n/* clang-format off */')
    print("/* Each set's name, and how many numbers of tki_named_edges are its own. */")
    print("static const struct { const char *name; int count; } tki_named_sets[] = {")
    rows = [f'{{"{name}",{len(found)}}},' for name, found in edges.items()]
    print("\n".join("".join(rows[at : at + 5]) for at in range(0, len(rows), 5)) + "\n};")
    comment = "For one set after another, where its ranges begin and end, each as the difference from the one before."
    show("tki_named_edges", comment, [step for found in edges.values() for step in differences(found)])
    pairs = case_pairs()
    steps = differences([letter for letter, _ in pairs])
    numbers = [n for step, (letter, first) in zip(steps, pairs, strict=True) for n in (step, letter - first)]
    comment = "A letter, as the difference from the one before, and how far back the first of its other cases is."
    show("tki_case_pairs", comment, numbers)
    starts = sorted({fold[:2] for fold in long_folds.values()})
    comment = "The first two characters of each text that one character folds to, as the sharp s does to ss."
    show("tki_long_folds", comment, [ord(character) for start in starts for character in start])
    print("/* clang-format on */")


if __name__ == "__main__":
    main()
