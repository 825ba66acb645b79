"""The memory planner on hard allocation problems (.csv, with lower, upper and size), and on models' CPU arenas."""

import argparse
import csv
import time
from pathlib import Path
from unittest import mock

import pocketgraph as pg
from pocketgraph.runtime import planner
from pocketgraph.runtime.planner import Buffer, arena_bytes, peak_live_bytes, plan_memory


def _problem(path: Path) -> tuple[list[Buffer], int]:
    """The buffers and their alignment. A model's are the largest request that the CPU delegate makes in loading it."""
    if path.suffix == ".csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows], 1
    model = pg.convert(path)
    with mock.patch("pocketgraph.delegates.cpu.calls.plan_memory", wraps=planner.plan_memory) as spy:
        pg.Interpreter(model, ["cpu"], threads=1)
    return max((call.args for call in spy.call_args_list), key=lambda arguments: peak_live_bytes(arguments[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print("| file | buffers | peak live bytes | effort | arena | over the peak | CPU seconds |\n" + "|---" * 7 + "|")
    for path in parser.parse_args().files:
        buffers, alignment = _problem(path)
        peak = peak_live_bytes(buffers)
        for effort in ("fast", "best") if path.suffix == ".csv" else ("fast",):
            start = time.process_time()
            size = arena_bytes(buffers, plan_memory(buffers, alignment, effort))
            seconds = time.process_time() - start
            cells = (
                path.name,
                len(buffers),
                f"{peak:,}",
                effort,
                f"{size:,}",
                f"{size / peak - 1:.1%}",
                f"{seconds:.2f}",
            )
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
