"""The memory planner on hard allocation problems (.csv, with lower, upper and size), and on models' CPU arenas."""

import argparse
import csv
import time
from pathlib import Path

import pocketgraph as pg
from pocketgraph.converter.result import Conversion
from pocketgraph.delegates.cpu.library import host_kernel_set
from pocketgraph.delegates.cpu.plans import ARENA, Target, plan_entries
from pocketgraph.runtime.delegate import ALIGNMENT
from pocketgraph.runtime.planner import Buffer, arena_bytes, peak_live_bytes, plan_memory


def _problem(path: Path) -> tuple[list[Buffer], int, int | None]:
    """The buffers, their alignment, and for a model the arena that the C library plans for them."""
    if path.suffix == ".csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows], 1, None
    plan = plan_entries(Conversion.of(pg.convert(path)).model, Target(host_kernel_set()))[0]
    buffers = [(each.first, each.last + 1, each.nbytes) for each in plan.buffers if each.home == ARENA]
    return buffers, ALIGNMENT, plan.arena_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print("| file | buffers | peak live bytes | effort | arena | over the peak | CPU seconds |\n" + "|---" * 7 + "|")
    for path in parser.parse_args().files:
        buffers, alignment, native = _problem(path)
        peak, results = peak_live_bytes(buffers), [] if native is None else [("the library's", native, "")]
        for effort in ("fast", "best") if native is None else ("fast",):
            start = time.process_time()
            size = arena_bytes(buffers, plan_memory(buffers, alignment, effort))
            results.append((effort, size, f"{time.process_time() - start:.2f}"))
        for effort, size, seconds in results:
            cells = path.name, len(buffers), f"{peak:,}", effort, f"{size:,}", f"{size / peak - 1:.1%}", seconds
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
