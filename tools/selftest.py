"""`pocketgraph devices --check`: a sample of the conformance suite, on every kernel set and delegate of this machine.

Each runs in a child process, this module, so that an illegal instruction or a driver's crash is a line of the report.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pocketgraph.devices import host
from pocketgraph.runtime import conformance, registry
from pocketgraph.runtime.conformance import Result, Verdict
from pocketgraph.runtime.conformance_cases import CASES
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.errors import Error

_MARK = "pocketgraph-check "  # Drivers and plug-ins print to standard output too.
_SECONDS = 300
_THREADS = 2
# A GPU compiles a program for each storage and family of ops, so the sample keeps to the common ones.
_SAMPLE = (
    *(f"{storage}/{family}*" for storage in ("float32", "int8") for family in ("conv ", "linear", "chain", "add")),
    *(f"{storage}/{op}" for storage in ("float32", "int8") for op in ("mul", "relu6", "average_pool", "softmax")),
    *("int8/quantize", "int8/dequantize"),
)


@dataclass
class Outcome:
    subject: str
    passed: int = 0
    declined: int = 0
    failures: list[str] = field(default_factory=list)
    skipped: str = ""
    """Why it was not tried, if so."""


def check_machine(kernel_sets: tuple[str, ...], absent: Mapping[str, str]) -> Iterator[Outcome]:
    """`absent` says, for a delegate whose hardware is not here, why."""
    jobs = [(f"cpu {name}", "cpu", {"POCKETGRAPH_ISA": name}) for name in kernel_sets] or [("cpu", "cpu", {})]
    jobs += [(name, name, {}) for name in sorted(registry.installed().keys() - {"cpu", "reference"})]

    def outcome(job: tuple[str, str, dict[str, str]]) -> Outcome:
        return Outcome(job[0], skipped=absent[job[1]]) if job[1] in absent else _in_child(*job)

    with ThreadPoolExecutor(host.default_threads()) as pool:
        yield from pool.map(outcome, jobs)


def _in_child(subject: str, delegate: str, variables: dict[str, str]) -> Outcome:
    command = [sys.executable, "-P", "-m", __name__, delegate]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))} | variables
    try:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
        )
        output, ending = child.stdout, child.returncode and _ending(child)
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"it did not finish in {_SECONDS} s"

    outcome, running = Outcome(subject), "starting"
    for line in output.decode(errors="replace").splitlines():
        if not line.startswith(_MARK):
            continue
        report = json.loads(line.removeprefix(_MARK))
        running = report["case"]
        outcome.passed += report.get("verdict") == Verdict.PASSED
        outcome.declined += report.get("verdict") == Verdict.DECLINED
        if report.get("verdict") == Verdict.FAILED:
            outcome.failures.append(f"{running}: {report['detail']}")
    if ending:
        outcome.failures.append(f"{running}: {ending}")
    return outcome


def _ending(child: subprocess.CompletedProcess[bytes]) -> str:
    if child.returncode < 0:
        return f"it crashed ({signal.strsignal(-child.returncode)})"
    return (child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"])[-1]


def _report(fields: Mapping[str, object]) -> None:
    print(f"\n{_MARK}{json.dumps(fields)}", flush=True)


def _main(name: str) -> None:
    try:
        delegate = registry.find(name)(Options(threads=_THREADS))
    except Error as error:
        _report(vars(Result("starting", Verdict.FAILED, str(error))))
        return
    for case in conformance.names(_SAMPLE):
        _report({"case": case})
        _report(vars(conformance.check_case(delegate, case, CASES[case]())))


if __name__ == "__main__":
    _main(sys.argv[1])
