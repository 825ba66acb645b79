"""A convolutional network's features of a large picture: its cost for each pixel, beside that at its own size.

The features are all that comes before the first node that is not an image. Exits with 1 if a bit differs.
"""

import argparse
from itertools import takewhile
from pathlib import Path

from benchmarks.npu.models import npu_part, print_header, print_row, quantized
from pocketgraph.delegates.npu.compiler import compile_graph
from pocketgraph.delegates.npu.delegate import machine_of
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.devices import load_profile
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph
from tests.delegates.npu.networks import assert_exact


def features(graph: Graph, size: tuple[int, int] | None) -> Graph:
    """Its picture must be its only input, and have three channels."""
    b, (picture,) = Builder(), graph.inputs
    sides = iter(size or ())
    shape = [length if length in (1, 3) else next(sides, length) for length in picture.type.static_shape]
    new = {picture: b.input(picture.name, shape, quantization=picture.quantization)}
    for node in takewhile(lambda node: node.output.type.rank == 4 and node.output.shape[1] != 1, graph.nodes):
        inputs = (new.get(value, value) for value in node.inputs)
        with b.named(node.name):
            new[node.output] = b(node.op, *inputs, quantization=node.output.quantization)
    return b.graph(b.nodes[-1].output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[1080, 1920], metavar=("HEIGHT", "WIDTH"))
    arguments, machine = parser.parse_args(), machine_of(load_profile("microcontroller"))
    model = quantized(arguments.model)
    print_header("picture", "SRAM, bytes", "traffic for each pixel, bytes", "simulated cycles for each pixel")
    for size in None, tuple(arguments.size):
        graph = features(npu_part(model), size)
        compiled, (picture,) = compile_graph(graph, machine, model.rounding), graph.inputs
        figures, pixels = measure(compiled), picture.type.size // 3
        costs = (f"{count / pixels:.1f}" for count in (figures.dram_bytes, figures.cycles))
        print_row(picture.shape, f"{figures.sram_peak_bytes:,}", *costs)
        verify(compiled.executable, compiled.network)
        assert_exact(graph, compiled, model.rounding)


if __name__ == "__main__":
    main()
