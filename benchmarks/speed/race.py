"""One case on one count of threads, and the core's limit to hold its time against."""

import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed import contenders
from benchmarks.speed.cases import Case
from benchmarks.speed.contenders import OURS
from pocketgraph.delegates.cpu.library import NATIVE
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.tools.timing import interleaved

_LEAST_FLOAT_DB = 60
_REST_SECONDS = 0.03
"""Before each turn on several threads, so that the last runtime's workers have stopped spinning."""
_PRIMITIVES = {
    "avx2": ("avx2",),
    "avxvnni": ("avx2", "-DPG_VNNI"),
    "avx512": ("avx512",),
    "avx512vnni": ("avx512", "-DPG_VNNI"),
    "neon": ("neon",),
    "dotprod": ("neon", "-DPG_DOT=4"),
}


@dataclass(frozen=True)
class Outcome:
    """Against one peer."""

    our_seconds: float
    seconds: float
    quartiles: tuple[float, ...]
    """Of our speed over the peer's, round by round."""

    @property
    def speed(self) -> float:
        return self.quartiles[1]

    def __str__(self) -> str:
        return "{1:.2f} ({0:.2f} to {2:.2f})".format(*self.quartiles)


def race(case: Case, threads: int) -> dict[str, Outcome]:
    """A float result that differs from a peer's is an error, and not a time."""
    calls = {}
    for pairing in case.pairings:
        if (OURS, pairing.ours) not in calls:
            calls[OURS, pairing.ours] = contenders.load(OURS, pairing.ours, pairing.inputs, threads)
        for peer in pairing.peers:
            calls[peer, pairing.ours] = call = contenders.load(peer, pairing.theirs, pairing.inputs, threads)
            if case.precision == "fp32" and (db := sqnr(call()[0], calls[OURS, pairing.ours]()[0])) < _LEAST_FLOAT_DB:
                raise SystemExit(f"{case.name} agrees with {peer} to only {db:.0f} dB")
    rounds = dict(zip(calls, interleaved(list(calls.values()), _REST_SECONDS * (threads > 1)), strict=True))
    outcomes = {}
    for (peer, path), seconds in rounds.items():
        if peer != OURS:
            ours = rounds[OURS, path]
            quartiles = statistics.quantiles([a / b for a, b in zip(seconds, ours, strict=True)], n=4)
            outcomes[peer] = Outcome(statistics.median(ours), statistics.median(seconds), tuple(quartiles))
    return outcomes


def limits(kernel_set: str) -> dict[str, float]:
    """Multiply-accumulates a second, by precision. Empty for a kernel set whose limit `limit.c` does not reach."""
    if kernel_set not in _PRIMITIVES:
        return {}
    header, *flags = _PRIMITIVES[kernel_set]
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limit"), Path(__file__).with_name("limit.c")
        isa = f'-DISA="{NATIVE}/isa/{header}.h"'
        subprocess.run(["cc", "-O2", "-march=native", isa, *flags, source, "-o", program], check=True)
        return dict(zip(("fp32", "int8"), map(float, subprocess.check_output(program).split()), strict=True))
