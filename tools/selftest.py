"""`pocketgraph devices --check`: conformance cases and random networks, on each kernel set and delegate that is here.

Each runs in a child process, this module, so that an illegal instruction or a driver's crash is a line of the report.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pocketgraph.devices import child, host
from pocketgraph.runtime import conformance, registry
from pocketgraph.runtime.conformance import Verdict
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.errors import Error

_SECONDS = 300
_THREADS = 2
# A GPU compiles a program for each storage and family of ops, so it gets few networks, and the cases are common ones.
_NETWORKS, _NETWORKS_ON_A_GPU = 60, 12
_SAMPLE = (
    *(f"{storage}/{family}*" for storage in ("float32", "int8") for family in ("conv ", "linear", "chain", "add")),
    *(f"{storage}/{op}" for storage in ("float32", "int8") for op in ("mul", "relu6", "average_pool", "softmax")),
    *("int8/quantize", "int8/dequantize", "dynamic/linear", "float32/layer_norm"),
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
    reports, failure = child.run(__name__, [delegate], _SECONDS, **variables)
    verdicts = [report.get("verdict") for report in reports]
    failures = [
        f"{report['case']}: {report['detail']}" for report in reports if report.get("verdict") == Verdict.FAILED
    ]
    if failure:
        failures.append(f"{reports[-1]['case'] if reports else 'starting'}: it {failure}")
    return Outcome(subject, verdicts.count(Verdict.PASSED), verdicts.count(Verdict.DECLINED), failures)


def _main(name: str) -> None:
    try:
        delegate = registry.find(name)(Options(threads=_THREADS))
    except Error as error:
        child.report(case="starting", verdict=Verdict.FAILED, detail=str(error))
        return
    for case in conformance.names(_SAMPLE):
        child.report(case=case)
        child.report(**vars(conformance.check_case(delegate, case, CASES[case]())))
    _try_networks(name)


def _try_networks(delegate: str) -> None:
    from pocketgraph.tools.random_networks.network import draw
    from pocketgraph.tools.random_networks.trial import Trial, judge, on_delegate, shrunk

    backend, is_first = on_delegate(delegate), True
    setting = f"POCKETGRAPH_ISA={os.environ['POCKETGRAPH_ISA']} " if "POCKETGRAPH_ISA" in os.environ else ""
    for seed in range(_NETWORKS_ON_A_GPU if delegate == "gpu" else _NETWORKS):
        case, network = f"random network {seed}", draw(seed)
        child.report(case=case)
        result = judge(Trial(network), backend)
        detail = result.detail
        if result.verdict is Verdict.FAILED and is_first:  # Shrinking takes a hundred runs or so.
            small, is_first = shrunk(network, backend), False
            command = shlex.join(["python", "-m", "pocketgraph.tools.random_networks", delegate, small.case])
            detail = f"{small.detail}; to repeat it: {setting}{command}"
        child.report(case=case, verdict=result.verdict, detail=detail)


if __name__ == "__main__":
    _main(sys.argv[1])
