"""Coverage-guided fuzzing of each parser, with checksums repaired, under a cap of 2 GB. It needs atheris.

    python -m benchmarks.fuzz pocket|npu|onnx|tflite [SECONDS | FINDING]
    python -m benchmarks.sanitizers address -- -m benchmarks.fuzz pocket 1

Half of the changes are libFuzzer's own, and half are the tests' structured ones. What a parser accepts is also run.
Anything raised but `Error` is a finding: it is saved in build/fuzz, and giving its path runs it again.

The second command runs the corpus that the first has built on a sanitizer build of the kernels. It finds no new inputs,
as libFuzzer gets no coverage beside that runtime.
"""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import atheris
import numpy as np

_CALL_SECONDS, _MOST_MEGABYTES = 60, 2048


@dataclass
class Target:
    seeds: list[bytes]
    changed: Callable[[bytes, Random], bytes]
    attempt: Callable[[bytes], object]


def pocket():
    from tests.schema import damage

    def changed(content, random):
        return random.choice([damage.with_changed_bytes, damage.with_changed_graph])(content, random)

    return Target(damage.originals(), changed, lambda content: damage.runs(damage.with_checksum(content)))


def npu():
    from pocketgraph.delegates.npu.encoding import encode, seal
    from tests.delegates.npu.test_damage import Victim, mutated

    victim = Victim()

    def changed(_, random):
        name = random.choice(["stream", "stream", "claims", "segments", "allocations"])
        return encode(replace(victim.executable, **{name: mutated(getattr(victim.executable, name), random)}))

    return Target([victim.blob], changed, lambda blob: victim.is_refused(seal(blob[:-4])))


def _converted_and_run(model):
    from pocketgraph.converter import passes
    from pocketgraph.schema import writer
    from tests.schema.damage import runs

    runs(writer.serialize(passes.optimize(model)))


def onnx():
    from pocketgraph.converter.formats.onnx.reader import load
    from tests.converter.formats.onnx import damage

    return Target(
        [proto.SerializeToString() for proto in damage.sources()],
        lambda content, random: damage.damaged(damage.onnx.ModelProto.FromString(content), random),
        lambda content: _converted_and_run(load(content)),
    )


def tflite():
    from pocketgraph.converter.formats.tflite.reader import from_bytes
    from tests.converter.formats.tflite import test_damage as damage

    def changed(content, random):
        change = random.choice([damage.with_changed_bytes, damage.with_changed_graph])
        return change(content, np.random.default_rng(random.getrandbits(32)))

    return Target(damage.originals(), changed, lambda content: _converted_and_run(from_bytes(content)))


TARGETS = {make.__name__: make for make in (pocket, npu, onnx, tflite)}


def main(name, budget="600"):
    # Left on, the hook also instruments the modules that are imported on first use.
    atheris.instrument_imports(include=["pocketgraph"]).__enter__()
    from pocketgraph.schema.errors import Error
    from tests.schema.damage import LIMITS

    warnings.simplefilter("ignore")
    target, folder = TARGETS[name](), Path("build/fuzz", name)
    os.environ.update(LIMITS)
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (folder / f"seed-{number}").write_bytes(seed)

    def mutate(content, most, seed):
        if (random := Random(seed)).random() < 0.5:
            with suppress(Exception):  # The structured changes need a file that is still mostly sound.
                return target.changed(content, random)[:most]
        return atheris.Mutate(content, min(len(content), most) or most)

    def attempt(content):
        with suppress(Error):
            target.attempt(content)

    work = [f"-max_total_time={budget}", str(folder)] if budget.isdigit() else [budget]
    bounds = [f"-timeout={_CALL_SECONDS}", f"-rss_limit_mb={_MOST_MEGABYTES}", "-len_control=0", "-max_len=131072"]
    atheris.Setup([sys.argv[0], *bounds, f"-artifact_prefix={folder}-", *work], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
