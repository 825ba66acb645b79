"""Finds an OpenCL device that works. No driver is loaded into this process before it has passed a trial in a child."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from pocketgraph.delegates.gpu import probe
from pocketgraph.delegates.gpu.opencl import Context, Library, OpenClError
from pocketgraph.devices import host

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
        reports, ending = _run_probe(library, len(trials), allow_cpu)
        for report in reports:
            problem = report["problem"]
            if problem is not None:
                named = "device" in report or library in problem
                trials.append(Trial(library, **(report | {"problem": problem if named else f"{library} {problem}"})))
        if not reports:
            return (*trials, Trial(library, f"{library} {ending}")) if not trials else tuple(trials)
        if reports[-1]["problem"] is not None:
            return tuple(trials)
        # The child died in a trial. Another starts at the next device.
        trials.append(Trial(library, **(reports[-1] | {"problem": f"{reports[-1]['device']} {ending}"})))


def _run_probe(library: str, skip: int, allow_cpu: bool) -> tuple[list[dict[str, Any]], str]:
    """The child's reports, and words for how it ended in case they stop short."""
    command = [sys.executable, "-P", "-m", probe.__name__, library, str(skip), str(allow_cpu)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        child = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_SECONDS, check=False
        )
        output, ending = child.stdout, f"crashed when tried (exit status {child.returncode})"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"did not answer in {_TRIAL_SECONDS} s"
    except OSError as error:
        output, ending = b"", f"could not be tried, since Python did not start: {error.strerror}"
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line.removeprefix(probe.MARK)) for line in lines if line.startswith(probe.MARK)], ending
