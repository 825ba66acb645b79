"""Runs two of the library's tests harder than CI can, on each small model and on any that are named.

    python -m benchmarks.library_stress [MODEL.pocket ...]

Four sessions run on one model at once, under ThreadSanitizer. Then each allocation of the small models is made to fail
in turn, in a build where every object is an allocation of its own.

It needs cmake and clang-19. The build is kept in build/library/stress.
"""

import sys

from tests.library import models
from tests.library.builds import CLANG, PROGRAMS, ROOT, WRAPPED, build_program, build_sanitized, output_of

FOLDER = ROOT / "build/library/stress"
SANITIZER = "-fsanitize=thread"


def program(name, *flags):
    return build_program(FOLDER / name, [PROGRAMS / f"{name}.c"], FOLDER, SANITIZER, *flags, compiler=CLANG)


def main(paths):
    build_sanitized(FOLDER, SANITIZER)
    small = [models.save(make(), FOLDER / f"{make.__name__}.pocket") for make in models.ALL]
    print(f"no race in {int(output_of(program('sessions'), *small, *paths))} models", flush=True)
    allocations = program("allocations", *WRAPPED)
    print(f"no fault or leak at {sum(int(output_of(allocations, path)) for path in small)} failed allocations")


if __name__ == "__main__":
    main(sys.argv[1:])
