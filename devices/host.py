"""Probing of this machine: its system, and its big and little cores.

Every interpreter imports this as it starts, so it reads a few small files and starts no process.
"""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

_CPU_FOLDER = Path("/sys/devices/system/cpu")
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_FASTEST_LITTLE_KHZ = 2_700_000
"""Arm's little cores are clocked below this. The slower cores of a chip with none, at 3.5 GHz, are worth using."""


def is_android() -> bool:
    """Python calls the platform `android` from 3.13 on, and `linux` before."""
    return sys.platform == "android" or hasattr(sys, "getandroidapilevel")


def system() -> str:
    """`Android`, `Linux` or `macOS`."""
    name = os.uname().sysname
    return "Android" if is_android() else {"Darwin": "macOS"}.get(name, name)


def architecture() -> str:
    machine = os.uname().machine
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


def processor_name() -> str:
    """What the system calls the processor, or its architecture where it gives no name."""
    fields = _cpuinfo()
    return fields.get("model name") or fields.get("Hardware") or architecture()


def usable_cores() -> tuple[int, ...]:
    """The numbers of the cores that this process may run on."""
    try:
        return tuple(sorted(getattr(os, "sched_getaffinity")(0)))  # noqa: B009 (macOS has none)
    except (AttributeError, OSError):
        return tuple(range(os.cpu_count() or 1))


def big_cores() -> tuple[int, ...]:
    """The usable cores, less the little ones. Work that is split evenly waits for its slowest core."""
    usable = usable_cores()
    if sys.platform == "darwin":  # It numbers no cores, and tells only how many are fast.
        return usable[: _sysctl("hw.perflevel0.logicalcpu") or len(usable)]
    capacities, clocks = (
        {core: _read_number(_CPU_FOLDER / f"cpu{core}" / name) for core in usable}
        for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
    )
    # A capacity counts the work of a cycle too, so it falls much further on a little core than the clock does.
    speeds, big_share = (capacities, 0.75) if all(capacities.values()) else (clocks, 0.9)
    if not all(speeds.values()):
        return usable
    # Only the slowest cluster can be little: a phone's middle cores count as big.
    least_big = min(min(speeds.values()) * 1.05, max(speeds.values()) * big_share)
    return tuple(core for core in usable if speeds[core] >= least_big or clocks[core] > _FASTEST_LITTLE_KHZ)


def little_cores() -> tuple[int, ...]:
    big = big_cores()
    return tuple(core for core in usable_cores() if core not in big)


def default_threads() -> int:
    """One thread for each big core that this process may use, within its container's share of the processor."""
    threads = len(big_cores())
    quota, _, period = _read(_CGROUP_QUOTA).partition(" ")
    if quota.isdigit() and period.isdigit():
        threads = min(threads, math.ceil(int(quota) / int(period)))
    return max(threads, 1)


def cache_folder() -> Path:
    """Where files that can be made again are kept. The folder may not exist yet."""
    if chosen := os.environ.get("POCKETGRAPH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pocketgraph"


def _cpuinfo() -> dict[str, str]:
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _sysctl(name: str) -> int:
    import ctypes

    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_number(path: Path) -> int:
    text = _read(path)
    return int(text) if text.isdigit() else 0
