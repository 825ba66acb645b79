"""Memory beside Arm's Vela (`pip install ethos-u-vela`, in any environment), on the same int8 .tflite files.

The first pair of figures is the least SRAM with no feature map spilled. Both sides hold the input whole from the start
and the output to the end, align buffers to 16 bytes, and keep weights apart. The second pair is the bytes of feature
maps, input and output included, that cross the bus with 384 KiB of SRAM. Cycles are not compared: the machines differ.
"""

import argparse
import csv
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.npu.models import npu_part, print_header, print_row, quantized
from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.delegate import machine_of
from pocketgraph.delegates.npu.executable import Role
from pocketgraph.delegates.npu.figures import measure
from pocketgraph.delegates.npu.machine import MOST_SRAM_BYTES, Machine
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.devices import load_profile
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph

_FOR_SIZE = "--accelerator-config ethos-u55-128 --optimise Size"
_FOR_SPEED = (
    "--accelerator-config ethos-u65-256 --optimise Performance --config Arm/vela.ini "
    "--system-config Ethos_U65_High_End --memory-mode Dedicated_Sram --arena-cache-size"
)
_RESOLUTION = 1.01


def run_vela(program: str, path: Path, flags: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([program, path, *flags.split(), "--output-dir", folder], check=True, capture_output=True)
        (summary,) = Path(folder).glob("*summary*.csv")
        return next(csv.DictReader(summary.read_text().splitlines()))


def least_feature_bytes(graph: Graph, machine: Machine) -> int:
    """By bisection. The figure is the highest address of a feature map, in a stream that the verifier has passed."""
    machine = replace(machine, sram_bytes=MOST_SRAM_BYTES)
    too_few = max(value.type.nbytes for value in graph.inputs) - 1
    enough = 4 * max(node.output.type.nbytes + node.inputs[0].type.nbytes for node in graph.nodes)
    best = None
    while enough > too_few * _RESOLUTION + 16:
        limit = round((too_few * enough) ** 0.5)
        try:
            best = compile_graph(
                graph, machine, settings=Settings(spill=False, resident_edges=True, feature_bytes=limit)
            )
        except Error:
            too_few = limit
        else:
            enough = max(b.address + b.size for b in best.executable.allocations if b.role is not Role.WEIGHTS)
    assert best is not None
    verify(best.executable, best.network)
    assert measure(best).spill_bytes == 0
    return enough


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--vela", default="vela", help="the program")
    arguments, machine = parser.parse_args(), machine_of(load_profile("microcontroller"))
    print_header("model", "least SRAM, bytes: Vela", "ours", "ratio", "feature maps off chip, bytes: Vela", "ours")
    for path in arguments.models:
        graph = npu_part(quantized(path))
        theirs = float(run_vela(arguments.vela, path, _FOR_SIZE)["sram_memory_used"]) * 1024
        ours = least_feature_bytes(graph, machine)
        summary = run_vela(arguments.vela, path, f"{_FOR_SPEED} {machine.sram_bytes}")
        their_traffic = sum(float(summary[f"dram_feature_map_{way}_bytes"]) for way in ("read", "write"))
        figures = measure(compile_graph(graph, machine))
        traffic = their_traffic, figures.input_bytes + figures.output_bytes + figures.spill_bytes
        print_row(path.stem, f"{theirs:,.0f}", f"{ours:,}", f"{ours / theirs:.2f}", *(f"{n:,.0f}" for n in traffic))


if __name__ == "__main__":
    main()
