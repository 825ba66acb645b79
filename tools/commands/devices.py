import platform
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import pocketgraph
from pocketgraph.delegates.gpu import drivers
from pocketgraph.devices import Cpu, Gpu, Profile, builtin_names, host, load_profile
from pocketgraph.runtime import registry
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.tools import calibration, selftest, terminal


def run(arguments: Namespace) -> int:
    if arguments.calibrate:
        return _calibrate(arguments)
    require(arguments.output is None, "-o names the profile that --calibrate writes; add --calibrate")
    machine = _machine()
    profiles = [load_profile(name) for name in builtin_names()]
    result: dict[str, Any] = {"machine": machine, "profiles": list(map(asdict, profiles))}
    if not arguments.json:
        _print_machine(machine)
    outcomes = []
    if arguments.check:
        absent = {} if machine["opencl"]["device"] else {"gpu": "no OpenCL device works"}
        terminal.say("note", "checking each kernel set and delegate against the reference")
        outcomes = list(selftest.check_machine(machine["kernel_sets"], absent))
        result["check"] = list(map(asdict, outcomes))
    if arguments.json:
        terminal.print_json(result)
    else:
        _print_check(outcomes) if arguments.check else _print_profiles(profiles)
    return int(any(outcome.failures for outcome in outcomes))


def _calibrate(arguments: Namespace) -> int:
    require(arguments.output, "--calibrate writes a profile; name it, as in -o my-phone.toml")
    output = Path(arguments.output)
    require(output.suffix.lower() == ".toml", f"cannot write {quoted(output)}: a profile's name ends in .toml")
    files.check_destination(output)
    terminal.say("note", "timing small networks on each processor; other work on this machine would lower the figures")
    found = calibration.calibrate(printable(output.stem))
    files.write_bytes(output, found.profile.to_toml().encode())
    if arguments.json:
        terminal.print_json({"output": str(output), **asdict(found)})
        return 0
    terminal.line(f"Wrote {output}, {found.profile.description}")
    rows = []
    for title, each in ("cpu", found.profile.cpu), ("gpu", found.profile.gpu):
        if each is None:
            rows.append((title, f"left out: {found.gpu_problem}"))
            continue
        rows.append((title, f"{_rates(each)}, {each.memory_gb_per_s:g} GB/s, {each.op_us:g} µs an op"))
        if isinstance(each, Gpu):
            rows.append(("", f"{each.launch_us:g} µs a launch, and transfers at {each.transfer_gb_per_s:g} GB/s"))
        rows.append(("", f"these give each network's time to within a factor of {found.worst_factors[title]:.1f}"))
    terminal.fields(rows)
    return 0


def _rates(processor: Cpu | Gpu) -> str:
    return f"{processor.float_gmacs:g} GMAC/s in float, {processor.int8_gmacs:g} in int8"


def _machine() -> dict[str, Any]:
    return {
        "pocketgraph": pocketgraph.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": host.system(),
        "architecture": host.architecture(),
        "processor": host.processor_name(),
        "big_cores": host.big_cores(),
        "little_cores": host.little_cores(),
        "threads": host.default_threads(),
        **_kernel_sets(),
        "opencl": _opencl(),
        "delegates": sorted(registry.installed()),
    }


def _kernel_sets() -> dict[str, Any]:
    """A broken installation is what this command is run for, so it is reported and not raised."""
    try:
        registry.find("cpu")
    except Error as error:
        return {"kernel_sets": (), "kernel_set": None, "cpu_problem": str(error)}
    from pocketgraph.delegates.cpu.library import host_kernel_set, usable_kernel_sets

    return {"kernel_sets": usable_kernel_sets(), "kernel_set": host_kernel_set(), "cpu_problem": None}


def _opencl() -> dict[str, Any]:
    try:
        trial = drivers.choose(allow_cpu=True)
    except Error as error:
        return {"device": None, "problem": str(error)}
    others = [other.problem for other in drivers.survey(allow_cpu=True) if other.problem and other.device]
    found = {"device": trial.device, "driver": trial.driver, "library": trial.library, "is_cpu": trial.is_cpu}
    return found | {"problem": "; ".join(others) or None}


def _print_machine(machine: dict[str, Any]) -> None:
    big, little, opencl = len(machine["big_cores"]), len(machine["little_cores"]), machine["opencl"]
    cores = f"{big} big and {little} little" if little else str(big)
    sets = (name + " (in use)" * (name == machine["kernel_set"]) for name in machine["kernel_sets"])
    gpu = [opencl["problem"]] if opencl["problem"] else []
    if opencl["device"]:
        notes = ["really a CPU, so it is used only when --delegate names gpu"] * opencl["is_cpu"]
        gpu = [opencl["device"], *notes, opencl["driver"], *gpu]
    terminal.line("This machine")
    terminal.fields(
        [
            ("software", "pocketgraph {pocketgraph}, Python {python}, NumPy {numpy}".format_map(machine)),
            ("system", "{system} on {architecture}".format_map(machine)),
            ("processor", machine["processor"]),
            ("cores", f"{cores}; --threads defaults to {machine['threads']}"),
            ("kernel sets", machine["cpu_problem"] or ", ".join(sets)),
            *(("" if index else "OpenCL", text) for index, text in enumerate(gpu)),
            ("NPU", "simulated, so it is used only when --delegate names npu"),
            ("delegates", ", ".join(machine["delegates"])),
        ]
    )


def _print_profiles(profiles: list[Profile]) -> None:
    terminal.line()
    terminal.line("Profiles, for convert --device. Their figures are estimates; --calibrate measures this machine.")
    rows = []
    for profile in profiles:
        rows.append((profile.name, profile.description))
        for title, each in ("cpu", profile.cpu), ("gpu", profile.gpu):
            if each is not None:
                rows.append(("", f"  {title}: {_rates(each)}"))
        if npu := profile.npu:
            speed = f"{npu.macs_per_cycle:,} MACs a cycle at {npu.clock_mhz:g} MHz"
            memory = f"{npu.sram_kib:,} KiB of SRAM, {npu.dram_bytes_per_cycle} bytes a cycle to DRAM"
            rows.append(("", f"  npu: {speed}, {memory}"))
    terminal.fields(rows)


def _print_check(outcomes: list[selftest.Outcome]) -> None:
    terminal.line()
    terminal.line("Against the reference")
    rows = []
    for outcome in outcomes:
        verdict = f"FAILED: {len(outcome.failures)} failed," if outcome.failures else "ok:"
        counts = f"{verdict} {outcome.passed} passed" + f", {outcome.declined} declined" * bool(outcome.declined)
        rows.append((outcome.subject, f"skipped: {outcome.skipped}" if outcome.skipped else counts))
        rows += [("", f"  {failure}") for failure in outcome.failures]
    terminal.fields(rows)
