"""Probing of this machine: its system, instruction sets, and big and little cores.

Every interpreter imports this as it starts, so it reads a few small files and starts no process.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_CPU_FOLDER = Path("/sys/devices/system/cpu")
_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")

# Each kernel set and the flags of /proc/cpuinfo that it needs, slowest first within an architecture.
_FLAGS_NEEDED = {
    "avx2": {"avx2", "fma"},
    "avxvnni": {"avx2", "fma", "avx_vnni"},
    "avx512vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "neon": {"asimd"},
    "dotprod": {"asimd", "asimddp"},
    "i8mm": {"asimd", "asimddp", "i8mm"},
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAP_BITS = {"asimd": (_AT_HWCAP, 1), "asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_SYSCTL_NAMES = {
    "asimd": "hw.optional.neon",
    "asimddp": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
    "avx2": "hw.optional.avx2_0",
    "fma": "hw.optional.fma",
}


def is_android() -> bool:
    """Python calls the platform `android` from 3.13 on, and `linux` before."""
    return sys.platform == "android" or hasattr(sys, "getandroidapilevel") or "ANDROID_ROOT" in os.environ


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


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The values of `POCKETGRAPH_ISA` that this processor can run, slowest first."""
    flags = _flags()
    return ("portable", *(name for name, needed in _FLAGS_NEEDED.items() if needed <= flags))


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
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        speeds = {core: _read_number(_CPU_FOLDER / f"cpu{core}" / measure) for core in usable}
        if all(speeds.values()):
            return _without_slowest_cluster(speeds)
    return usable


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


def _without_slowest_cluster(speeds: Mapping[int, int]) -> tuple[int, ...]:
    """A phone's middle cores count as big. Cores within a tenth of the fastest differ by binning, not by design."""
    slowest, fastest = min(speeds.values()), max(speeds.values())
    return tuple(core for core, speed in speeds.items() if speed > slowest * 1.05 or speed >= fastest * 0.9)


def _flags() -> set[str]:
    if sys.platform == "darwin":
        return {flag for flag, name in _SYSCTL_NAMES.items() if _sysctl(name)}
    if architecture() == "aarch64":  # An emulator or a sandbox may show another machine's /proc/cpuinfo, or none.
        import ctypes

        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return {flag for flag, (entry, bit) in _HWCAP_BITS.items() if getauxval(entry) >> bit & 1}
    return set(_cpuinfo().get("flags", "").split())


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
