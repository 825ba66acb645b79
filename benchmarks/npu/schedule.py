"""Off-chip traffic and simulated cycles against their bounds; with --switches, with each optimization off in turn."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.npu.models import npu_part, print_header, print_row, quantized
from benchmarks.npu.vela import in_least_sram
from pocketgraph.delegates.npu.compiler import Settings, compile_graph
from pocketgraph.delegates.npu.compiler.settings import SWITCHES
from pocketgraph.delegates.npu.delegate import NpuProgram, machine_of, read_blob
from pocketgraph.delegates.npu.encoding import encode
from pocketgraph.delegates.npu.figures import coverage, measure
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.devices import load_profile
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph
from tests.delegates.npu.networks import random_inputs, run_program

Costs = Callable[[Graph, Machine, Settings], list[int]]


def against_bounds(paths: list[Path], machine: Machine) -> None:
    seconds = "compile, s", "load, s", "simulate, s"
    traffic = "traffic, MB", "over its bound", "over the whole model's"
    cycles = "simulated cycles", "over their bound", "MAC array used"
    print_header("model", "nodes on the NPU", "MACs", *traffic, *cycles, *seconds)
    for path in paths:
        model = quantized(path)
        graph, times = npu_part(model), [time.process_time()]
        blob = encode(compile_graph(graph, machine, model.rounding).executable)
        times.append(time.process_time())
        compiled = read_blob(graph, blob, machine, model.rounding)
        program = NpuProgram(compiled, verified=True)
        times.append(time.process_time())
        run_program(program, graph, random_inputs(graph))
        times.append(time.process_time())
        figures, whole = measure(compiled), coverage(model.graph, [compiled])
        print_row(
            path.stem,
            f"{whole.nodes} of {whole.model_nodes}",
            f"{whole.mac_share:.0%}",
            f"{figures.dram_bytes / 1e6:.2f}",
            f"{figures.dram_bytes / figures.dram_bound_bytes:.2f}",
            f"{figures.dram_bytes / whole.model_dram_bound_bytes:.2f}",
            f"{figures.cycles:,}",
            f"{figures.cycles / figures.cycles_bound:.2f}",
            f"{figures.mac_utilization:.0%}",
            *(f"{times[step + 1] - times[step]:.2f}" for step in range(3)),
        )


def worth_of_switches(paths: list[Path], machine: Machine, costs: Costs) -> None:
    """Each cell has the costs, over those with everything on."""
    graphs = [npu_part(quantized(path)) for path in paths]
    best = {graph: costs(graph, machine, Settings()) for graph in graphs}

    def worth(graph: Graph, settings: Settings) -> str:
        try:
            found = costs(graph, machine, settings)
        except Error:
            return "does not fit"
        return ", ".join(f"{cost / least:.2f}" for cost, least in zip(found, best[graph], strict=True))

    print_header("switch off", *(path.stem for path in paths))
    for name, off in [*((switch, [switch]) for switch in SWITCHES), ("all", SWITCHES)]:
        print_row(name, *(worth(graph, Settings(**dict.fromkeys(off, False))) for graph in graphs))


def _traffic_and_cycles(graph: Graph, machine: Machine, settings: Settings) -> list[int]:
    figures = measure(compile_graph(graph, machine, settings=settings))
    return [figures.dram_bytes, figures.cycles]


def _least_sram(graph: Graph, machine: Machine, settings: Settings) -> list[int]:
    return [in_least_sram(graph, machine, settings).sram_peak_bytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="microcontroller")
    parser.add_argument("--sram-kib", type=int)
    parser.add_argument("--switches", action="store_true")
    parser.add_argument("--least-sram", action="store_true", help="with --switches, compare the least SRAM instead")
    arguments = parser.parse_args()
    machine = machine_of(load_profile(arguments.device))
    if arguments.sram_kib:
        machine = replace(machine, sram_bytes=arguments.sram_kib << 10)
    if arguments.switches:
        worth_of_switches(arguments.models, machine, _least_sram if arguments.least_sram else _traffic_and_cycles)
    else:
        against_bounds(arguments.models, machine)


if __name__ == "__main__":
    main()
