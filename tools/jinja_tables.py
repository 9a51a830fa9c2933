"""Writes apps/chat/jinja_tables.h:  python tools/jinja_tables.py > apps/chat/jinja_tables.h

Chat templates are written for Python's strings, so the tables hold what this Python answers for each character.
"""

import sys
import textwrap
import unicodedata
from collections.abc import Callable, Iterable

CODES = range(sys.maxunicode + 1)
SIGMA, FINAL_SIGMA = "\u03a3", "\u03c2"


def show(declaration: str, entries: Iterable[str]) -> None:
    print(f"static const {declaration}[] = {{")
    print(
        textwrap.fill(" ".join(f"{entry}," for entry in entries), 120, initial_indent="    ", subsequent_indent="    ")
    )
    print("};")


def braces(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def show_set(name: str, holds: Callable[[str], bool]) -> None:
    members = [False, *(holds(chr(code)) for code in CODES)]
    show(f"int32_t {name}_edges", (str(code) for code in CODES if members[code] != members[code + 1]))


def show_mapping(name: str, convert: Callable[[str], str]) -> None:
    runs: list[list[int]] = []
    expansions = []
    for code in CODES:
        converted = [ord(letter) for letter in convert(chr(code))]
        shift = converted[0] - code
        if len(converted) > 1:
            expansions.append("{" + f"{code},{braces(converted)}" + "}")
        elif shift and runs and continues(runs[-1], code, shift):
            runs[-1][1:3] = [code, code - runs[-1][1]]
        elif shift:
            runs.append([code, code, 1, shift])
    show(f"case_run {name}_runs", map(braces, runs))
    show(f"case_expansion {name}_expansions", expansions)


def continues(run: list[int], code: int, shift: int) -> bool:
    first, last, stride, run_shift = run
    return shift == run_shift and (code - last == stride or (first == last and code - last == 2))


def is_case_ignorable(letter: str) -> bool:
    """Python has no function for this. Such a character is passed over in deciding whether a sigma ends a word."""
    return f"a{letter}{SIGMA}".lower().endswith(FINAL_SIGMA) and not f"{letter}{SIGMA}".lower().endswith(FINAL_SIGMA)


def main() -> None:
    print(f"/* Written by tools/jinja_tables.py, from Unicode {unicodedata.unidata_version}. */")
    print("#pragma once\n#include <stdint.h>\n")
    print("/* Every `stride`-th character from `first` to `last` changes its case by adding `shift`. */")
    print("typedef struct case_run {\n    int32_t first, last, stride, shift;\n} case_run;\n")
    print("/* A character that becomes two or three. */")
    print("typedef struct case_expansion {\n    int32_t code, becomes[3];\n} case_expansion;\n")
    print("/* clang-format off */")
    show_mapping("lower", str.lower)
    show_mapping("upper", str.upper)
    show_mapping("title", str.title)
    print("/* A character is in a set if an odd number of the set's edges are at or below it. */")
    show_set("printable", str.isprintable)
    show_set("digit", str.isdigit)
    show_set("cased", lambda letter: letter.islower() or letter.isupper() or letter.istitle())
    show_set("case_ignorable", is_case_ignorable)
    print("/* clang-format on */")


if __name__ == "__main__":
    main()
