"""pocketgraph.h serves every program that was written against a released one, with or without compiling it again."""

import re
import subprocess

import pytest

from tests.library.builds import HEADER, ROOT, output_of
from tests.support import need_program

MAY_GROW = (
    "pg_model_options",
    "pg_session_options",
    "pg_generator_options",
    "pg_model_info",
    "pg_entry_info",
    "pg_tensor_info",
    "pg_attachment",
)
"""Structs that state their size, or that only the library allocates."""


def promises_of(header):
    """C that compiles, after another header, only if that one keeps this one's functions, numbers and layouts."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    lines = re.findall(r"^PG_API [^;]*;", code, re.MULTILINE)
    lines += [f"SAME({name}, {number});" for name, number in re.findall(r"\b(PG_\w+)(?: =)? (\d+)\b", code)]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code, re.DOTALL):
        lines.append(f"typedef struct {{{body}}} old_{name};")
        for field in re.findall(r"(\w+)(?:\[\w+\])?(?:\)\(.*?\))?[;,]", body):
            old, new = f"&((old_{name} *)0)->{field}", f"&(({name} *)0)->{field}"
            lines.append(f"SAME(offsetof({name}, {field}), offsetof(old_{name}, {field}));")
            lines.append(f"SAME(__builtin_types_compatible_p(__typeof__({old}), __typeof__({new})), 1);")
        if name not in MAY_GROW:
            lines.append(f"SAME(sizeof({name}), sizeof(old_{name}));")
    return "\n".join(["#define SAME(a, b) _Static_assert((a) == (b), #a)", *lines])


def what_breaks(released, current):
    """The compiler's complaints, if any. A function that has gone shows where it is named before it is declared."""
    names = re.findall(r"^PG_API [^(]*\b(\w+)\(", released, re.MULTILINE)
    uses = "".join(f"extern __typeof__({name}) {name};\n" for name in names)
    command = need_program("cc"), "-std=c11", "-fsyntax-only", "-Werror", "-x", "c", "-"
    return subprocess.run(command, input=current + uses + promises_of(released), capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    "released", sorted(ROOT.glob("tests/compatibility/*/pocketgraph.h")), ids=lambda p: p.parent.name
)
def test_a_released_header_is_still_served(released):
    assert what_breaks(released.read_text(), HEADER.read_text()) == ""


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("} pg_model_info;", "int more; } pg_model_info;", False),
        ("PG_STATUS_CANCELLED = 8", "PG_STATUS_CANCELLED = 8, PG_STATUS_MORE = 9", False),
        ("} pg_tensor;", "int more; } pg_tensor;", True),
        ("size_t entry_count;", "int more; size_t entry_count;", True),
        ("float scale;", "int32_t scale;", True),
        ("bool (*is_cancelled)", "int (*is_cancelled)", True),
        ("PG_STATUS_CANCELLED = 8", "PG_STATUS_CANCELLED = 9", True),
        ("PG_MAX_RANK 12", "PG_MAX_RANK 16", True),
        ("pg_session_reset(", "pg_session_restart(", True),
        ("int descriptor", "long descriptor", True),
    ],
)
def test_what_counts_as_a_break(old, new, breaks):
    header = HEADER.read_text()
    assert old in header
    assert bool(what_breaks(header, header.replace(old, new))) == breaks


@pytest.mark.parametrize(("compiler", "language", "standard"), [("cc", "c", "c99"), ("c++", "c++", "c++11")])
def test_it_stands_alone_in_strict_c_and_cpp(compiler, language, standard):
    flags = f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"
    assert output_of(need_program(compiler), *flags, "-x", language, HEADER) == ""
