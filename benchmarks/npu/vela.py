"""The least SRAM beside Arm's Vela (`pip install ethos-u-vela`, in any environment), on the same int8 .tflite files.

On both sides no feature map leaves the chip, the input is whole in SRAM from the start and the output to the end, and
buffers are aligned to 16 bytes. Every byte of SRAM counts, whether it holds feature maps, weights or tables.
Cycles are not compared: the machines differ.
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
from pocketgraph.delegates.npu.figures import Figures, measure
from pocketgraph.delegates.npu.machine import ALIGNMENT, Machine
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.devices import load_profile
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph

_FOR_SIZE = "--accelerator-config", "ethos-u55-128", "--optimise", "Size"
_RESOLUTION = 1.01


def run_vela(program: str, path: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([program, path, *_FOR_SIZE, "--output-dir", folder], check=True, capture_output=True)
        (summary,) = Path(folder).glob("*summary*.csv")
        return next(csv.DictReader(summary.read_text().splitlines()))


def in_least_sram(graph: Graph, machine: Machine, settings: Settings) -> Figures:
    """By bisection. The figures are those of a stream that the verifier has passed."""
    too_few = max(value.type.nbytes for value in graph.inputs) - 1
    enough = 4 * max(node.output.type.nbytes + node.inputs[0].type.nbytes for node in graph.nodes)
    best, on_chip = None, replace(settings, spill=False, resident_edges=True)
    while enough > too_few * _RESOLUTION + ALIGNMENT:
        limit = round((too_few * enough) ** 0.5)
        try:
            best, enough = compile_graph(graph, replace(machine, sram_bytes=limit), settings=on_chip), limit
        except Error:
            too_few = limit
    if best is None:
        raise Error(f"it does not fit in {enough} bytes")
    verify(best.executable, best.network)
    figures = measure(best)
    assert figures.spill_bytes == 0
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--vela", default="vela", help="the program")
    arguments, machine = parser.parse_args(), machine_of(load_profile("microcontroller"))
    print_header(
        *("model", "least SRAM, bytes: Vela", "ours", "ratio"),
        *("weights read, bytes: Vela", "ours", "our simulated cycles, over those in 384 KiB"),
    )
    for path in arguments.models:
        graph, summary = npu_part(quantized(path)), run_vela(arguments.vela, path)
        ours, roomy = in_least_sram(graph, machine, Settings()), measure(compile_graph(graph, machine))
        theirs = float(summary["sram_memory_used"]) * 1024
        print_row(
            path.stem,
            f"{theirs:,.0f}",
            f"{ours.sram_peak_bytes:,}",
            f"{ours.sram_peak_bytes / theirs:.2f}",
            f"{float(summary['off_chip_flash_weight_read_bytes']):,.0f}",
            f"{ours.weight_bytes + ours.table_bytes:,}",
            f"{ours.cycles / roomy.cycles:.2f}",
        )


if __name__ == "__main__":
    main()
