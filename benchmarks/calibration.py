"""How well a calibrated profile predicts the time of models that it did not measure.

    python -m benchmarks.calibration MODEL.pocket ... [--gpu] [--cpu-time]

`--cpu-time` counts this process's CPU time on one core, for a machine that is busy.
"""

import argparse
import math
import os
import statistics
import time
from functools import partial
from pathlib import Path

from pocketgraph.converter.sources import locate, open_source
from pocketgraph.devices import host, load_profile
from pocketgraph.runtime import registry
from pocketgraph.runtime.conformance.cases import Case
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.specialize import example_sizes, specialize
from pocketgraph.tools.calibration import calibrate, time_cases


def estimate(graph, name, profile):
    """What the partitioner expects of the whole graph as one partition."""
    seconds = sum(map(registry.find(name)(Options(profile=profile)).cost, graph.nodes))
    if name == "cpu":
        return seconds
    transferred = sum(value.type.nbytes for value in graph.inputs + graph.outputs)
    return seconds + profile.gpu.launch_us * 1e-6 + transferred / profile.gpu.transfer_gb_per_s * 1e-9


def report(name, models, profile, measure):
    delegate = registry.find(name)(Options(threads=host.default_threads()))
    guess = load_profile("host" if name == "cpu" else "phone")
    print(f"\n| on the {name} | ms | calibrated estimate over that | `{guess.name}`'s |\n|---|---|---|---|")
    ratios = []
    for path in models:
        entry = open_source(locate(path)).model.entry()
        entry = entry.with_graph(specialize(entry.graph, example_sizes(entry.graph)))
        if any(map(delegate.supports, entry.graph.nodes)):
            continue
        (seconds,) = measure(delegate, [Case(entry.graph, tuple(random_samples(entry, 1)[0].values()), 0)])
        ratios.append([estimate(entry.graph, name, each) / seconds for each in (profile, guess)])
        print(f"| {path.stem} | {seconds * 1e3:.3g} | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f} |", flush=True)
    factors = (math.exp(statistics.mean(abs(math.log(ratio)) for ratio in each)) for each in zip(*ratios, strict=True))
    print("\nOn average they are off by factors of {:.2f} and {:.2f}.".format(*factors))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--gpu", action="store_true", help="run the models on the GPU too")
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        os.sched_setaffinity(0, host.usable_cores()[-1:])
    measure = partial(time_cases, clock=time.process_time if options.cpu_time else time.perf_counter)
    calibration = calibrate("calibrated", measure)
    print(calibration.profile.to_toml(), calibration.worst_factors)
    for name in ["cpu", "gpu"][: 1 + options.gpu]:
        report(name, options.models, calibration.profile, measure)


if __name__ == "__main__":
    main()
