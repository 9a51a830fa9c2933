"""Prints C that compiles only if the structs and constants of a Python file that uses ctypes are the header's.

python3 ctypes_layout.py FILE.py | cc -std=c11 -I. -fsyntax-only -x c -
"""

import ctypes
import runpy
import sys

# A pointer of any type may be a c_void_p, and an enum is a c_int. Those two are known by their sizes alone.
C_TYPES = {ctypes.c_bool: "bool", ctypes.c_char_p: "const char *", ctypes.c_double: "double", ctypes.c_int64: "int64_t"}


def require(condition: str) -> None:
    print(f'_Static_assert({condition}, "Python has {condition}");')


def require_struct(name: str, struct: type[ctypes.Structure]) -> None:
    require(f"sizeof({name}) == {ctypes.sizeof(struct)}")
    require(f"_Alignof({name}) == {ctypes.alignment(struct)}")
    for field, kind, *_ in struct._fields_:
        if field == "rest":
            continue
        member = f"(({name} *)0)->{field}"
        require(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
        require(f"sizeof({member}) == {ctypes.sizeof(kind)}")
        if kind in C_TYPES:
            require(f"_Generic({member}, {C_TYPES[kind]}: 1, default: 0)")


def main() -> None:
    print('#include "trainkit.h"')
    for name, value in runpy.run_path(sys.argv[1]).items():
        if name.startswith("TK_"):
            require(f"{name} == {value}")
        elif name.startswith("tk_"):
            require_struct(name, value)


if __name__ == "__main__":
    main()
