"""ONNX's own node cases through the importer: `python -m benchmarks.onnx_cases [--on WHAT] [--verbose] [PATTERN]`.

All inputs after the first are made constants, unless `--free`. The exit status is 1 if any case is wrong or crashes.
"""

import argparse
import re
import sys
from collections import Counter

import pocketgraph as pg
from pocketgraph.converter import passes
from tests.converter.formats.onnx.cases import Verdict, judge, node_cases
from tests.converter.formats.onnx.support import run_exported
from tests.support import run_reference


def _on_cpu(model, *inputs):
    return list(pg.Interpreter(passes.optimize(model), ["cpu"], threads=1).run(*inputs).values())


_RUNS = {"reference": run_reference, "cpu": _on_cpu, "export": run_exported}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the cases' names")
    parser.add_argument("--free", action="store_true", help="leave all inputs free")
    parser.add_argument("--on", choices=_RUNS, default="reference", help="what runs each import")
    parser.add_argument("--verbose", action="store_true", help="list the refusals too")
    arguments = parser.parse_args()
    counts: Counter[Verdict] = Counter()
    for case in node_cases():
        if re.search(arguments.pattern, case.name):
            verdict, reason = judge(case, _RUNS[arguments.on], free=arguments.free)
            counts[verdict] += 1
            if verdict.is_fault or (arguments.verbose and verdict is not Verdict.RIGHT):
                print(f"{case.name}: {verdict}: {reason}", file=sys.stderr)
    print("| cases | " + " | ".join(Verdict) + " |\n" + "|---" * (1 + len(Verdict)) + "|")
    print(f"| {counts.total()} | " + " | ".join(str(counts[verdict]) for verdict in Verdict) + " |")
    return int(any(verdict.is_fault for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
