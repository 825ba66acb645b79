"""Fuzzes libpocketgraph with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer.

    python -m benchmarks.fuzz_library [--minutes N]
    python -m benchmarks.fuzz_library FINDING ...

Each file is opened, described, prepared and run on every kernel set that this processor has. A crash, a leak, undefined
behaviour, or a file that takes over a minute is a finding: it is saved in build/fuzz/library/findings, and giving its
path runs it again. The build and the corpus are kept in build/fuzz/library; remove `seeds` there to make them anew.

It needs cmake, and clang-19 with its runtime. Making the seeds needs PyTorch.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from enum import Enum
from pathlib import Path

from pocketgraph.schema import files, ops
from pocketgraph.schema.ops.attributes import attributes
from tests.library.builds import CLANG, HEADER, ROOT, build_program, build_sanitized

FOLDER = ROOT / "build/fuzz/library"
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"
# Tracing each comparison would take most of the kernels' time, and the mutator has its own numbers.
COVERAGE = "-fsanitize=fuzzer-no-link", "-fno-sanitize-coverage=trace-cmp,stack-depth"
LIMITS = "-timeout=60", "-rss_limit_mb=2560", "-malloc_limit_mb=1024", "-len_control=0", "-max_len=131072"


def build():
    library = build_sanitized(FOLDER / "objects", *SANITIZERS, *COVERAGE)
    sources = sorted(Path(__file__).parent.glob("*.c"))
    flags = *SANITIZERS, "-fsanitize=fuzzer", "-fno-sanitize-coverage=trace-cmp,stack-depth", f"-I{HEADER.parents[1]}"
    return build_program(FOLDER / "fuzzer", sources, library, *flags, compiler=CLANG)


def write_seeds(folder):
    from benchmarks.fuzz_library import seeds  # It imports PyTorch.

    with files.replacing(folder) as staged:
        staged.mkdir()
        for content in seeds.files():
            (staged / hashlib.sha1(content).hexdigest()).write_bytes(content)


def write_dictionary(path):
    """The names of ops, attributes and the members of their enumerations, and pieces of formulas."""
    words = {*ops.OPS, "min(", "//", "*", "+", "-", "(", ")", ",", "9223372036854775807"}
    for key in ops.OPS:
        for name, attribute in attributes(key).items():
            is_enumeration = isinstance(attribute.element, type) and issubclass(attribute.element, Enum)
            words |= {name, *(map(str, attribute.element) if is_enumeration else ())}
    path.write_text("".join(f'"{word}"\n' for word in sorted(words)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("findings", nargs="*", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()

    fuzzer, work = build(), options.findings
    if not work:
        seeds, corpus, findings, dictionary = (FOLDER / name for name in ("seeds", "corpus", "findings", "words.dict"))
        if not seeds.exists():
            write_seeds(seeds)
        corpus.mkdir(exist_ok=True)
        findings.mkdir(exist_ok=True)
        write_dictionary(dictionary)
        seconds = max(round(60 * options.minutes), 1)
        work = f"-max_total_time={seconds}", f"-dict={dictionary}", f"-artifact_prefix={findings}/", corpus, seeds
    variables = {"UBSAN_OPTIONS": "print_stacktrace=1"} | dict(os.environ)
    return subprocess.run([fuzzer, *LIMITS, "-print_final_stats=1", *work], env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
