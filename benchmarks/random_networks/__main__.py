"""Runs random networks on kernel sets, delegates and exports, against the reference, and shrinks those that fail.

python -m benchmarks.random_networks --count 2000
python -m benchmarks.random_networks --on avxvnni dotprod --count 100
"""

import argparse
import shlex
import sys
import time
from collections import Counter, defaultdict

from benchmarks.random_networks import backends
from pocketgraph.runtime.conformance import Verdict
from pocketgraph.tools.random_networks.network import draw, from_json
from pocketgraph.tools.random_networks.trial import Trial, judge, shrunk

EVERY = {"neon": 8, "dotprod": 8, "i8mm": 8, "gpu": 8, "coreml": 20, "c": 10}
"""Unless they are named, the slow backends take one network in so many."""
MOST_SHRUNK = 5
"""Failures on one backend. Later ones are printed as they were drawn."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--on", nargs="+", choices=[*backends.NAMES, "all"], help="these, each on every network")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first network")
    parser.add_argument("--network", type=from_json, help="run only this one, as a failure printed it")
    arguments = parser.parse_args()
    names = backends.NAMES if arguments.on in (None, ["all"]) else arguments.on
    every = {} if arguments.on or arguments.network else EVERY
    seeds = range(arguments.first, arguments.first + arguments.count)
    counts, reasons, seconds = defaultdict(Counter), defaultdict(Counter), Counter()
    if arguments.network:
        print(Trial(arguments.network).model.graph)

    with backends.opened(names) as opened:
        for seed in [0] if arguments.network else seeds:
            trial = Trial(arguments.network or draw(seed))
            for position, (name, backend) in enumerate(opened.items()):
                if (seed + position) % every.get(name, 1):
                    continue
                start = time.perf_counter()
                result = judge(trial, backend)
                seconds[name] += time.perf_counter() - start
                counts[name][result.verdict] += 1
                if result.verdict is Verdict.DECLINED:
                    reasons[name][result.detail] += 1
                if result.verdict is Verdict.FAILED:
                    if not arguments.network and counts[name][Verdict.FAILED] <= MOST_SHRUNK:
                        result = shrunk(trial.network, backend)
                    print(f"FAILED on {name}, seed {seed}: {result.detail}")
                    print(f"  python -m {__package__} --on {name} --network {shlex.quote(result.case)}", flush=True)

    for name in names:
        verdicts = ", ".join(f"{counts[name][verdict]} {verdict}" for verdict in Verdict)
        print(f"{name}: {verdicts}, in {seconds[name]:.1f} s")
        for reason, count in reasons[name].most_common():
            print(f"  {count} declined: {reason}")
    return any(each[Verdict.FAILED] for each in counts.values())


if __name__ == "__main__":
    sys.exit(main())
