"""ONNX's own node cases through the importer: `python -m benchmarks.onnx_cases [--export] [--verbose] [PATTERN]`.

All inputs after the first are made constants, unless `--free`. The exit status is 1 if any case is wrong or crashes.
"""

import argparse
import re
import sys
from collections import Counter

from tests.converter.onnx_cases import Verdict, judge, node_cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the cases' names")
    parser.add_argument("--free", action="store_true", help="leave all inputs free")
    parser.add_argument("--export", action="store_true", help="export each import, and run that on ONNX Runtime")
    parser.add_argument("--verbose", action="store_true", help="list the refusals too")
    arguments = parser.parse_args()
    counts: Counter[Verdict] = Counter()
    for case in node_cases():
        if re.search(arguments.pattern, case.name):
            verdict, reason = judge(case, free=arguments.free, exported=arguments.export)
            counts[verdict] += 1
            if verdict.is_fault or (arguments.verbose and verdict is not Verdict.RIGHT):
                print(f"{case.name}: {verdict}: {reason}", file=sys.stderr)
    print("| cases | " + " | ".join(Verdict) + " |\n" + "|---" * (1 + len(Verdict)) + "|")
    print(f"| {counts.total()} | " + " | ".join(str(counts[verdict]) for verdict in Verdict) + " |")
    return int(any(verdict.is_fault for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
