"""What the library promises an app that it lives in: its own names only, no globals, no aborts, no leaks, no races."""

import json
import re

import pytest

from benchmarks.native_build import release_flags
from tests.library import models
from tests.library.builds import HEADER, PROGRAMS, WRAPPED, build_program, output_of


def symbols(path, *flags):
    """The names, without their versions."""
    return {name.partition("@")[0] for name in output_of("nm", "--format=just-symbols", *flags, path).split()}


def test_the_shared_library_exports_the_headers_functions_and_no_more(build):
    declared = set(re.findall(r"^PG_API [^(]*\b(\w+)\(", HEADER.read_text(), re.MULTILINE))
    assert "pg_session_run" in declared
    assert symbols(build / "libpocketgraph.so", "--dynamic", "--defined-only") == declared
    assert (build / "pocketgraph.h").read_text() == HEADER.read_text()


def test_the_static_library_defines_only_names_of_its_own(build):
    names = symbols(build / "libpocketgraph.a", "--extern-only", "--defined-only")
    assert "pg_session_run" in names
    assert {name for name in names if not name.startswith("pg_")} == set()


def test_it_has_no_writable_data(build):
    """Tables of pointers are written only by the loader, which then protects them."""
    rows = re.findall(r"^(\.\S+) +(\d+)", output_of("size", "-A", build / "libpocketgraph.a"), re.MULTILINE)
    filled = {name for name, size in rows if int(size)}
    assert any(name.startswith(".text") for name in filled)
    assert {name for name in filled if re.match(r"\.t?(bss|data)(?!\.rel\.ro)", name)} == set()


def test_it_cannot_abort_or_print_and_needs_only_the_c_library(build):
    imported = symbols(build / "libpocketgraph.so", "--dynamic", "--undefined-only")
    assert "free" in imported
    forbidden = (
        r"abort|assert|exit|raise|(?<!sn)printf|put[sc]|write|perror|stdout|stderr|syslog|getenv|signal|sigaction"
    )
    assert {name for name in imported if re.search(forbidden, name)} == set()
    allocators = {name for name in imported if re.search("alloc|memalign|dup", name)}
    assert allocators <= {"malloc", "calloc", "posix_memalign"}, "programs/allocations.c must make these fail too"
    needed = re.findall(r"NEEDED +(\w+)", output_of("objdump", "-p", build / "libpocketgraph.so"))
    assert set(needed) <= {"libc", "libm", "libpthread", "ld"}


def test_the_kernels_are_compiled_as_for_python(build):
    commands = json.loads((build / "compile_commands.json").read_text())
    (words,) = (each["command"].split() for each in commands if each["file"].endswith("portable.c"))
    assert set(release_flags()) - set(words) == {"-g0"}
    assert [word for word in words if word.startswith("-O")] == ["-O3", "-O2"], "a Release build, where the last counts"


@pytest.fixture(scope="module")
def allocations(build, tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "allocations"
    return build_program(path, [PROGRAMS / "allocations.c"], build, *WRAPPED)


@pytest.mark.parametrize("make", models.ALL)
def test_an_allocation_may_fail_at_any_point(allocations, saved, make):
    assert int(output_of(allocations, saved(make()))) > 5


def test_four_sessions_run_on_one_model_at_once(build, saved, tmp_path):
    program = build_program(tmp_path / "sessions", [PROGRAMS / "sessions.c"], build)
    paths = [saved(make(), f"{make.__name__}.pocket") for make in models.ALL]
    assert int(output_of(program, *paths)) == len(models.ALL)
