"""Finds an OpenCL device that works. No driver is loaded into this process before it has passed a trial in a child."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from dataclasses import dataclass, replace

from pocketgraph.delegates.gpu import probe
from pocketgraph.delegates.gpu.opencl import Context, Library, OpenClError
from pocketgraph.devices import child, host

_TRIAL_SECONDS = 60
_ANDROID_NAMES = (
    "libOpenCL.so",  # Adreno, and most phones with Mali or PowerVR
    "libOpenCL-pixel.so",
    "egl/libGLES_mali.so",  # Mali, where the vendor made no link to it
    "libPVROCL.so",
)


@dataclass(frozen=True)
class Trial:
    """What came of trying one device, or a library that offered none."""

    library: str
    problem: str  # Empty if the device works.
    device: str = ""
    index: int = -1
    is_cpu: bool = False
    driver: str = ""


def candidates() -> tuple[str, ...]:
    """The libraries to try, in order."""
    if chosen := os.environ.get("POCKETGRAPH_OPENCL"):
        return (chosen,)
    if hasattr(ctypes.CDLL(None), "clGetPlatformIDs") and os.environ.get("LD_PRELOAD"):  # As Oclgrind does.
        return ("",)
    if host.system() == "macOS":
        return ("/System/Library/Frameworks/OpenCL.framework/OpenCL",)
    if not host.is_android():
        return ("libOpenCL.so.1",)
    lib = "lib64" if sys.maxsize > 1 << 32 else "lib"
    paths = [f"{sys.base_prefix}/opt/vendor/lib/libOpenCL.so"]  # Termux's opencl-vendor-driver
    paths += [f"{root}/{lib}/{name}" for root in ("/vendor", "/system/vendor") for name in _ANDROID_NAMES]
    return (*dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)), "libOpenCL.so")


def survey(allow_cpu: bool = True) -> list[Trial]:
    """Every trial up to the first real GPU that works."""
    trials: list[Trial] = []
    for library in candidates():
        trials += _try_library(library, allow_cpu)
        if any(not trial.problem and not trial.is_cpu for trial in trials):
            break
    return trials


def choose(allow_cpu: bool) -> Trial:
    """The best device that works; or raises, saying what is wrong with each."""
    trials = survey(allow_cpu)
    if working := [trial for trial in trials if not trial.problem]:
        return min(working, key=lambda trial: trial.is_cpu)
    if problems := [trial.problem for trial in trials if trial.device]:
        raise OpenClError("; ".join(problems))
    if host.is_android():
        advice = "pkg install opencl-vendor-driver, and for Adreno set LD_LIBRARY_PATH=/vendor/lib64:$PREFIX/lib"
    else:
        advice = "install your GPU's OpenCL driver, or set POCKETGRAPH_OPENCL to its path"
    raise OpenClError(f"no OpenCL driver works ({'; '.join(trial.problem for trial in trials)}); {advice}")


@functools.cache
def open_context(trial: Trial) -> Context:
    library = Library(trial.library)
    devices = library.devices()
    if trial.index >= len(devices):
        raise OpenClError(f"{trial.device} is no longer listed by its driver")
    return Context(library, devices[trial.index])


@functools.cache
def _try_library(library: str, allow_cpu: bool) -> tuple[Trial, ...]:
    trials: list[Trial] = []
    while True:
        reports, failure = child.run(probe.__name__, [library, str(len(trials)), str(allow_cpu)], _TRIAL_SECONDS)
        failure = failure or "ended the process"
        for report in reports:
            if (problem := report["problem"]) is not None:
                named = "device" in report or library in problem
                trials.append(replace(Trial(library, **report), problem=problem if named else f"{library} {problem}"))
        if not reports:
            return tuple(trials) or (Trial(library, f"{library} {failure}"),)
        if reports[-1]["problem"] is not None:
            return tuple(trials)
        # The child died in a trial. Another starts at the next device.
        trials.append(replace(Trial(library, **reports[-1]), problem=f"{reports[-1]['device']} {failure}"))
