"""The CPU delegate's speed against LiteRT, ONNX Runtime and OpenVINO, as the tables of docs/performance.md.

    python -m benchmarks.speed FOLDER [--public MODELS] [--chart docs/speed.svg]

The runtimes take turns, and a figure such as 1.30 (1.28 to 1.33) is our speed over a peer's: the median of the rounds,
and its quartiles. Converted models are kept in --cache: empty it after a change to the converter.
A case that raises ends the benchmark, so that no mean is taken over only the cases that worked.
"""

import argparse
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed import chart, contenders, footprint, overheads
from benchmarks.speed.cases import Case, Files
from benchmarks.speed.contenders import LITERT, ONNX_RUNTIME, OPENVINO, OURS
from benchmarks.speed.race import Outcome, limits, race
from pocketgraph.delegates.cpu.library import host_kernel_set
from pocketgraph.devices import host
from pocketgraph.schema.errors import Notice

_PARTS = "zoo", "footprint", "public", "unseen", "overheads"
_FOOTPRINT_ROUNDS = 5
_PEERS = LITERT, ONNX_RUNTIME, OPENVINO
_UNFAIR_TO_PEERS = "MobileNetV3", "int8"
"""The peers fall off their fast paths on it, so it is shown but kept out of the means."""

Results = dict[tuple[str, str], dict[str, Outcome]]


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def _compare(title: str, cases: Sequence[Case], threads: int, rates: dict[str, float]) -> Results:
    peers, results = [peer for pairing in cases[0].pairings for peer in pairing.peers], {}

    def rows() -> Iterator[list[str]]:
        for case in cases:
            results[case.name, case.precision] = outcomes = race(case, threads)
            ours = outcomes[peers[0]].our_seconds
            share = [f"{case.pairings[0].macs / ours / threads / rates[case.precision]:.0%}"] if rates else []
            times = (cell for peer in peers for cell in (_milliseconds(outcomes[peer].seconds), str(outcomes[peer])))
            yield [f"{case.name} {case.precision}".strip(), _milliseconds(ours), *share, *times]

    columns = (head for peer in peers for head in (f"{peer}, ms", "our speed over it"))
    _table(title, ["model", "ours, ms", *["share of the limit"] * bool(rates), *columns], rows())
    fair, summaries = [found for case, found in results.items() if case != _UNFAIR_TO_PEERS], {}
    if LITERT in peers:
        summaries[LITERT] = [found[LITERT].speed for found in fair]
    if len(peers) > 1:
        summaries["the fastest peer"] = [min(each.speed for each in found.values()) for found in fair]
    print()
    for peer, speeds in summaries.items():
        if speeds:
            mean = statistics.geometric_mean(speeds)
            print(f"Against {peer}: from {min(speeds):.2f} to {max(speeds):.2f}, with a geometric mean of {mean:.2f}.")
    return results


def _footprints(cases: Sequence[Case], runner: Path) -> None:
    heads = "from Python", "from C", "from C, preferring memory", LITERT
    medians = []
    for case in cases:
        first = case.pairings[0]
        ways = (
            partial(footprint.in_python, OURS, first.ours, first.inputs),
            partial(footprint.in_c, runner, first.ours, first.inputs),
            partial(footprint.in_c, runner, first.ours, first.inputs, "--prefer-memory"),
            partial(footprint.in_python, LITERT, first.theirs, first.inputs),
        )
        rounds = [[way() for way in ways] for _ in range(_FOOTPRINT_ROUNDS)]
        medians.append(np.median(rounds, axis=0))
    cells = ([str(footprint.Footprint(*each)) for each in row] for row in medians)
    rows = ([f"{case.name} {case.precision}", *row] for case, row in zip(cases, cells, strict=True))
    _table("Time to the first result, and peak memory", ["model", *heads], rows)
    print()
    ratios = np.array(medians)[:, :-1] / np.array(medians)[:, -1:]
    for head, (times, peaks) in zip(heads, ratios.transpose(1, 2, 0), strict=False):
        time, peak = (f"{statistics.geometric_mean(x):.2f} (at most {x.max():.2f})" for x in (times, peaks))
        print(f"Over LiteRT's, {head}: time {time}, memory {peak}.")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path, help="the folder that benchmarks.zoo wrote")
    parser.add_argument("--public", type=Path, help="a folder of .tflite files")
    parser.add_argument("--cache", type=Path, help="by default, speed/ in the zoo")
    parser.add_argument("--runner", type=Path, default="build/pocketgraph-run", help="as CMake builds it")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--models", default="*", help="a glob, such as 'ResNet*'")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="for the zoo; the rest runs on one")
    parser.add_argument("--chart", type=Path, help="an SVG file to write, of the zoo on the first count of threads")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    warnings.simplefilter("ignore", Notice)
    files, parts = Files(arguments.zoo, arguments.cache or arguments.zoo / "speed", arguments.models), arguments.parts
    files.cache.mkdir(parents=True, exist_ok=True)
    zoo = list(files.zoo_cases()) if "zoo" in parts or "footprint" in parts else []
    public = list(files.public_cases(arguments.public)) if "public" in parts and arguments.public else []
    unseen = list(files.unseen_cases()) if "unseen" in parts else []
    if arguments.prepare:
        if "overheads" in parts:
            files.free_minilm()
        return

    kernel_set, machine = host_kernel_set(), host.processor_name()
    rates, versions = limits(kernel_set), ", ".join(f"{peer} {contenders.version(peer)}" for peer in _PEERS)
    print(f"{machine}, kernel set `{kernel_set}`; {versions}.")
    if rates:
        print(f"One core's limit is {rates['fp32'] / 1e9:.1f} GMAC/s in fp32 and {rates['int8'] / 1e9:.1f} in int8.")
    for threads in arguments.threads if zoo and "zoo" in parts else ():
        count = "one thread" if threads == 1 else f"{threads} threads"
        results = _compare(f"The zoo on {count}", zoo, threads, rates)
        if arguments.chart and threads == arguments.threads[0]:
            title = f"Speed over LiteRT's, higher is better ({machine}, {kernel_set}, {count})"
            arguments.chart.write_text(chart.draw(results, title))
    if zoo and "footprint" in parts:
        _footprints(zoo, arguments.runner)
    if public:
        _compare("Public TFLite models", public, 1, {})
    if unseen:
        _compare("Architectures that the kernels were not tuned on", unseen, 1, rates)
    if "overheads" in parts:
        _table("Overheads", ["what", "measured"], overheads.measure(files))


main()
