"""`pocketgraph devices --calibrate`: a profile whose figures are measured on this machine.

Small networks of the usual kinds of layer are timed on each processor. The figures are then those with which the
partitioner's own estimate comes closest to those times. So they are sustained rates, and not the hardware's limits.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.gpu import drivers
from pocketgraph.devices import Cpu, Gpu, Profile, host
from pocketgraph.runtime import registry
from pocketgraph.runtime.conformance.cases import Case, Maker, Storage, make_case
from pocketgraph.runtime.delegate import Delegate, Options
from pocketgraph.runtime.executable import allocate_arena
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.work import bytes_moved, multiply_accumulates

Clock: TypeAlias = Callable[[], float]

_ROUNDS, _TURN_SECONDS = 3, 0.04
_SAME, _RELU, _RELU6 = (1, 1, 1, 1), ops.RELU.bounds, ops.RELU6.bounds

_CPU_FIGURES = "float_gmacs", "int8_gmacs", "memory_gb_per_s", "op_us"
_LEAST, _MOST = 1e-3, 1e6
"""Of any figure. Both are within what a profile may hold."""
_FIRST_GUESS = {**dict.fromkeys(_CPU_FIGURES, 10.0), "launch_us": 10.0, "transfer_gb_per_s": 10.0}
_MOST_OPENCL_MIB = 1 << 24


# ---- The probes ----


def _plain_convolutions(m: Maker) -> Value:
    x = m.input(1, 28, 28, 64)
    for stride, outputs in (1, 64), (2, 128), (1, 128), (2, 256), (1, 256):
        x = m.layer(ops.Conv((stride, stride), _SAME, clamp=_RELU), x, outputs, 3, 3, x.type.static_shape[-1])
    return x


def _inverted_residuals(m: Maker, side: int, channels: int) -> Value:
    x, wide = m.input(1, side, side, channels), 6 * channels
    for _ in range(2):
        y = m.layer(ops.Conv(clamp=_RELU6), x, wide, 1, 1, channels)
        y = m.layer(ops.Conv(padding=_SAME, groups=wide, clamp=_RELU6), y, wide, 3, 3, 1)
        x = m(ops.ADD, x, m.layer(ops.Conv(), y, channels, 1, 1, wide))
    return x


def _feed_forward(m: Maker) -> Value:
    x = m.input(96, 384)
    return m(ops.ADD, x, m.layer(ops.Linear(), m.layer(ops.Linear(clamp=_RELU), x, 1536, 384), 384, 1536))


def _no_products(m: Maker) -> Value:
    x = y = m.input(1, 56, 56, 96)
    for _ in range(2):
        y = m(ops.MUL, x, m(ops.Softmax(3), m(ops.ADD, x, m(ops.MaxPool((3, 3), (1, 1), _SAME), y))))
    return y


def _tiny_layers(m: Maker, count: int) -> Value:
    x = m.input(1, 16)
    for _ in range(count):
        x = m.layer(ops.Linear(), x, 16, 16)
    return x


def _corner_of_a_large_input(m: Maker) -> Value:
    return m(ops.Slice((0, 0), (2, 2), (1, 1)), m.input(1024, 1024))


def probes() -> list[Case]:
    """The first are bound by arithmetic; then come memory, the cost of an op, a launch, and transfers."""
    early, late = partial(_inverted_residuals, side=56, channels=24), partial(_inverted_residuals, side=14, channels=96)
    layered = _plain_convolutions, early, late, _feed_forward
    many, one = partial(_tiny_layers, count=32), partial(_tiny_layers, count=1)
    others = _no_products, many, one, _corner_of_a_large_input
    cases = [make_case(storage, recipe) for storage in (Storage.FLOAT32, Storage.INT8) for recipe in layered]
    return cases + [make_case(Storage.FLOAT32, recipe) for recipe in others]


# ---- Timing ----


def time_cases(delegate: Delegate, cases: Sequence[Case], clock: Clock = time.perf_counter) -> list[float]:
    """The seconds of one run of each. Other programs only add time, so the best of a few rounds counts."""

    def prepared(case: Case) -> Callable[[], None]:
        program = delegate.load(case.graph)
        outputs = [np.empty(value.type.static_shape, value.dtype.numpy) for value in case.graph.outputs]
        run = partial(program.run, case.inputs, outputs, allocate_arena(program.scratch_bytes))
        run()  # A driver may compile a kernel only now.
        return run

    def turn(run: Callable[[], None]) -> float:
        moments = [clock()]
        while moments[-1] - moments[0] < _TURN_SECONDS:
            run()
            moments.append(clock())
        return float(statistics.median(np.diff(moments)))

    runs = list(map(prepared, cases))
    return list(map(min, zip(*([turn(run) for run in runs] for _ in range(_ROUNDS)), strict=True)))


# ---- Fitting ----


class _Work:
    """What the estimate of one graph follows from, as `cost` of the CPU and GPU delegates has it."""

    def __init__(self, graph: Graph, transfers: bool) -> None:
        self.macs = np.array([multiply_accumulates(node) for node in graph.nodes])
        self.in_integers = np.array([node.inputs[0].quantization is not None for node in graph.nodes])
        self.moved = np.array([bytes_moved(node) for node in graph.nodes])
        self.transferred = sum(value.type.nbytes for value in graph.inputs + graph.outputs) * transfers

    def seconds(self, figures: Mapping[str, float]) -> float:
        computing = self.macs / np.where(self.in_integers, figures["int8_gmacs"], figures["float_gmacs"])
        nanoseconds = np.maximum(computing, self.moved / figures["memory_gb_per_s"]).sum()
        nanoseconds += self.transferred / figures["transfer_gb_per_s"]
        return float(nanoseconds * 1e-9 + (figures["launch_us"] + len(self.macs) * figures["op_us"]) * 1e-6)


@dataclass(frozen=True)
class Fit:
    figures: Mapping[str, float]
    """By their keys in a profile."""
    worst_factor: float
    """By which a probe's estimate is off, either way."""


def fit(graphs: Sequence[Graph], seconds: Sequence[float], transfers: bool) -> Fit:
    """Least squares on the logarithms, as the times differ a thousandfold. Each figure in turn tries a range of values,
    which narrows. The estimate has flat stretches, where a method that follows a slope would stop."""
    works = [_Work(graph, transfers) for graph in graphs]

    def misses(figures: Mapping[str, float]) -> list[float]:
        return [math.log(work.seconds(figures) / taken) for work, taken in zip(works, seconds, strict=True)]

    figures = dict(_FIRST_GUESS)
    for reach in np.geomspace(math.log(1000), 0.01, 24):
        factors = sorted(np.exp(np.linspace(-reach, reach, 13)), key=lambda factor: abs(math.log(factor)))
        for key in figures:
            tried = [figures | {key: float(np.clip(figures[key] * factor, _LEAST, _MOST))} for factor in factors]
            figures = min(tried, key=lambda each: math.hypot(*misses(each)))
    rounded = {key: float(f"{figure:.3g}") for key, figure in figures.items()}
    return Fit(rounded, math.exp(max(map(abs, misses(rounded)))))


# ---- The profile ----


@dataclass(frozen=True)
class Calibration:
    profile: Profile
    worst_factors: Mapping[str, float]
    """Of each processor's fit."""
    gpu_problem: str | None
    """Why the profile has no GPU, if it has none."""


def calibrate(name: str, measure: Callable[[Delegate, Sequence[Case]], list[float]] = time_cases) -> Calibration:
    cases, threads = probes(), host.default_threads()

    def fitted(delegate: str) -> Fit:
        seconds = measure(registry.find(delegate)(Options(threads=threads)), cases)
        return fit([case.graph for case in cases], seconds, transfers=delegate == "gpu")

    fits = {"cpu": fitted("cpu")}  # Its launch is the cost of a call from Python, which no plan can save.
    description = f"measured on {host.processor_name()} with {threads} thread{'s' * (threads > 1)}"
    gpu, problem = None, None
    try:
        trial = drivers.choose(allow_cpu=True)
        fits["gpu"] = fitted("gpu")
    except Error as error:
        problem = str(error)
    else:
        buffer_mib = min(max(drivers.open_context(trial).device.max_buffer_bytes >> 20, 1), _MOST_OPENCL_MIB)
        gpu = Gpu(**fits["gpu"].figures, max_buffer_mib=buffer_mib)  # type: ignore[arg-type]
        description += f", and on {trial.device}" + ", which is really a CPU" * trial.is_cpu
    cpu = Cpu(**{key: fits["cpu"].figures[key] for key in _CPU_FIGURES})
    profile = Profile(name=name, description=description, cpu=cpu, gpu=gpu)
    return Calibration(profile, {processor: each.worst_factor for processor, each in fits.items()}, problem)
