"""Converting a random network, holding a backend's results against the reference, and shrinking what fails."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from pocketgraph.converter import naming, passes
from pocketgraph.converter.options import QuantizeOptions, Scheme
from pocketgraph.converter.quantize.schemes import quantize
from pocketgraph.delegates.cpu import program
from pocketgraph.runtime.conformance import Result, Verdict
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.types import Array, Rounding
from pocketgraph.tools.random_networks.network import Network, simpler
from pocketgraph.tools.random_networks.tolerance import FLOAT16, MEASURES, Arithmetic, distances, tolerances

Outputs: TypeAlias = Sequence[Sequence[Array]]
"""Those of each run."""


class Declined(Exception):
    """The backend does not take the model, and says so."""


class Trial:
    """One network, with what all backends share: its converted model, its inputs and the reference's outputs."""

    def __init__(self, network: Network) -> None:
        self.network = network
        random = np.random.default_rng(1)
        # The first size comes again at the end, when a backend has kept what it made for it.
        sizes = *network.sizes, network.sizes[0]
        self.inputs = [random.standard_normal((*size, network.channels), np.float32) for size in sizes]

    @cached_property
    def source(self) -> Model:
        return Model(Model.of(self.network.graph()).entries, rounding=Rounding(self.network.rounding))

    @cached_property
    def optimized(self) -> Model:
        return naming.with_unique_names(passes.optimize(self.source))

    @cached_property
    def model(self) -> Model:
        if self.network.scheme == Scheme.NONE:
            return self.optimized
        has_floats = self.source.rounding != "fixed"
        options = QuantizeOptions(
            Scheme(self.network.scheme), float_accumulators=has_floats, float_epilogues=has_floats
        )
        with warnings.catch_warnings(action="ignore", category=Notice):  # Accuracy is not what is tried here.
            quantized = quantize(self.optimized, options, [{"x": x} for x in self.inputs])
        return naming.with_unique_names(quantized.model)

    @cached_property
    def content(self) -> bytes:
        """The `.pocket` file."""
        return program.serialize(self.model)

    @cached_property
    def expected(self) -> Outputs:
        return [evaluate_graph(sized(self.model, x), [x], self.model.rounding) for x in self.inputs]


def sized(model: Model, x: Array) -> Graph:
    return specialize(model.graph, bind(model.entry().inputs, [x.shape]))


@dataclass(frozen=True)
class Backend:
    run: Callable[[Trial], Outputs]
    """A backend that needs fixed sizes may stop after the first run."""
    usual: Arithmetic = field(default_factory=Arithmetic)
    by_scheme: Mapping[str, Arithmetic] = field(default_factory=dict)


def interpret(content: bytes, inputs: Sequence[Array], delegate: str, threads: int) -> Outputs:
    with warnings.catch_warnings(action="error", category=Notice):  # A fall-back would hide a failure to load.
        interpreter = Interpreter(content, [delegate], threads)
        outputs = [list(interpreter.run(x).values()) for x in inputs]
    if delegate not in interpreter.placement.values():
        raise Declined("it takes none of the nodes")
    return outputs


def on_delegate(name: str) -> Backend:
    def run(trial: Trial) -> Outputs:
        return interpret(trial.content, trial.inputs, name, trial.network.threads)

    return Backend(run, by_scheme={} if name == "cpu" else {Scheme.FP16: FLOAT16})


def judge(trial: Trial, backend: Backend) -> Result:
    result = partial(Result, trial.network.to_json())
    arithmetic = backend.by_scheme.get(trial.network.scheme, backend.usual)
    try:
        for x, expected, found in zip(trial.inputs, trial.expected, backend.run(trial), strict=False):
            if problem := difference(trial.model, x, expected, found, arithmetic):
                return result(Verdict.FAILED, f"on an input of {x.shape}, {problem}")
    except Declined as reason:
        return result(Verdict.DECLINED, str(reason))
    except Exception as error:
        return result(Verdict.FAILED, f"it raised {type(error).__name__}: {error}")
    return result(Verdict.PASSED)


def difference(
    model: Model, x: Array, expected: Sequence[Array], found: Sequence[Array], arithmetic: Arithmetic
) -> str | None:
    shapes = [[array.shape for array in arrays] for arrays in (found, expected)]
    if shapes[0] != shapes[1]:
        return f"the outputs have the shapes {shapes[0]}, not {shapes[1]}"
    errors = distances(expected, found)
    if not errors.any():
        return None
    allowed = tolerances(sized(model, x), x, model.rounding, arithmetic, expected)
    for output, measure in np.argwhere(~(errors <= allowed)):
        amounts = f"{errors[output, measure]:.3g} {MEASURES[measure]}, where rounding explains"
        return f"output {output} is off by {amounts} {allowed[output, measure]:.3g}"
    return None


def shrunk(network: Network, backend: Backend) -> Result:
    """The failure of the simplest network found that fails in the same way: a wrong result, or the same exception."""
    failure, tried = judge(Trial(network), backend), {network}
    candidates = simpler(network)
    while (candidate := next(candidates, None)) is not None:
        if candidate not in tried:
            tried.add(candidate)
            result = judge(Trial(candidate), backend)
            if result.verdict is Verdict.FAILED and result.detail.split()[:3] == failure.detail.split()[:3]:
                failure, candidates = result, simpler(candidate)
    return failure
