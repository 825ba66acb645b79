"""Runs the CPU delegate under the sanitizers: address and undefined behaviour for the kernels, threads for the pool.

    python -m benchmarks.sanitizers [address] [thread]             the conformance suite, on every kernel set
    python -m benchmarks.sanitizers address -- ARGUMENT ...        any other Python command

Builds are kept in build/sanitizers until a C source changes. CC chooses the compiler, which must be a gcc.
"""

import os
import platform
import subprocess
import sys

from benchmarks.native_build import ROOT, build

FLAGS = {
    "address": ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}

# The properties' tiny caches and low bar for sharing make even small tensors go through strips and threads.
SUITE = ["-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "tests/delegates/cpu/test_properties.py"]
SUITES = {"address": [*SUITE, "tests/delegates/cpu/test_direct.py"], "thread": SUITE}


def environment(sanitizer):
    """That of a Python process whose `import pocketgraph` finds a build with this sanitizer."""
    folder, compiler = ROOT / "build/sanitizers" / sanitizer, os.environ.get("CC", "gcc")
    build(folder, [compiler, "-O1", "-g1", "-fno-omit-frame-pointer", *FLAGS[sanitizer]])
    runtime = subprocess.check_output([compiler, f"-print-file-name={RUNTIMES[sanitizer]}"], text=True).strip()
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "LD_PRELOAD": runtime,
        "PYTHONMALLOC": "malloc",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python frees little as it exits.
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",  # Its threads are not instrumented.
    }


def run(sanitizer, arguments):
    # ThreadSanitizer before gcc 13 cannot start where addresses are as random as newer kernels make them.
    prefix = ["setarch", platform.machine(), "-R"] if sanitizer == "thread" else []
    variables = environment(sanitizer)
    preload = f"LD_PRELOAD={variables.pop('LD_PRELOAD')}"
    return subprocess.run([*prefix, "env", preload, sys.executable, *arguments], env=variables, cwd=ROOT).returncode


def main(arguments):
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    chosen, command = arguments[:cut] or list(FLAGS), arguments[cut + 1 :]
    if not set(chosen) <= set(FLAGS):
        sys.exit(__doc__)
    statuses = {sanitizer: run(sanitizer, command or SUITES[sanitizer]) for sanitizer in chosen}
    print(", ".join(f"{name}: {'FAILED' if status else 'clean'}" for name, status in statuses.items()))
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
