import subprocess
import warnings

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.partition import place
from pocketgraph.delegates.gpu import drivers, programs
from pocketgraph.devices import host, load_profile
from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Model
from tests.support import need_program, run_reference

# A driver that is reached as a Pixel's is. It is the installed one, but that the function FAULTY does FAULT instead.
WRAPPER = """
#include <dlfcn.h>
#include <signal.h>
#include <string.h>
static void* real;
static int faulty(void) { FAULT; }
void enableOpenCL(void) { real = dlopen(REAL, RTLD_NOW); }
void* loadOpenCLPointer(const char* name) { return !real ? 0 : strcmp(name, FAULTY) ? dlsym(real, name) : faulty; }
"""
CASE = CASES["float32/relu6"]()


def install_wrapper(folder, monkeypatch, function="", fault="return 0"):
    path, real = folder / "libOpenCL-pixel.so", drivers.choose(allow_cpu=True).library
    defines = [f'-DREAL="{real}"', f'-DFAULTY="{function}"', f"-DFAULT={fault}"]
    command = [need_program("cc"), "-shared", "-fPIC", *defines, "-xc", "-", "-o", path, "-ldl"]
    subprocess.run(command, input=WRAPPER, text=True, check=True)
    monkeypatch.setenv("POCKETGRAPH_OPENCL", str(path))


def run_with_notices(model, delegates):
    """The delegate that ran the node, and what was said. The answer must be right either way."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        interpreter = pg.Interpreter(model, delegates)
    np.testing.assert_array_equal(interpreter.run(*CASE.inputs)["output"], run_reference(CASE.graph, *CASE.inputs)[0])
    return interpreter.placement["relu6"], [str(notice.message) for notice in notices]


def test_no_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_OPENCL", str(tmp_path / "gone.so"))
    delegate, (notice,) = run_with_notices(Model.of(CASE.graph), ["gpu", "reference"])
    assert delegate == "reference"
    assert "no OpenCL driver works" in notice
    assert "gone.so" in notice


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        ("clGetPlatformIDs", "return -1001", "lists no device"),
        ("clGetPlatformIDs", "return raise(SIGKILL)", "crashed (Killed"),
        ("clBuildProgram", "return raise(SIGKILL)", "crashed (Killed"),
        ("clBuildProgram", "return -3", "cannot compile"),
        ("clEnqueueNDRangeKernel", "return 0", "gives a wrong answer to a test kernel"),
    ],
)
def test_a_bad_driver_is_found_out_in_a_child(context, tmp_path, monkeypatch, function, fault, message):
    install_wrapper(tmp_path, monkeypatch, function, fault)
    delegate, (notice,) = run_with_notices(Model.of(CASE.graph), ["gpu", "reference"])
    assert delegate == "reference"
    assert message in notice


def test_a_pixels_driver_hands_out_its_functions(context, tmp_path, monkeypatch):
    install_wrapper(tmp_path, monkeypatch)
    trial = drivers.choose(allow_cpu=True)
    assert trial.library.endswith("libOpenCL-pixel.so")
    assert drivers.open_context(trial).device.name == context.device.name


def test_a_cpu_device_runs_a_plan_only_when_named(context):
    if not context.device.is_cpu:
        pytest.skip("this machine has a real GPU")
    model = place(Model.of(CASE.graph), load_profile("host"), [("*", "gpu")])
    delegate, (notice,) = run_with_notices(model, None)
    assert delegate == "cpu"
    assert "is really a CPU" in notice
    assert run_with_notices(model, ["gpu"]) == ("gpu", [])


def test_android_drivers_are_looked_for_by_path(monkeypatch):
    present = "/vendor/lib64/libOpenCL-pixel.so", "/system/vendor/lib64/egl/libGLES_mali.so"
    monkeypatch.setattr(host, "is_android", lambda: True)
    monkeypatch.setattr("os.path.exists", present.__contains__)
    assert drivers.candidates() == (*present, "libOpenCL.so")
    monkeypatch.setattr(drivers, "survey", lambda allow_cpu: [drivers.Trial("libOpenCL.so", "not found")])
    with pytest.raises(Error, match="pkg install opencl-vendor-driver"):
        drivers.choose(allow_cpu=True)


def test_the_disk_cache_spares_the_compiler_and_survives_damage(context, tmp_path, monkeypatch):
    monkeypatch.setenv("POCKETGRAPH_CACHE", str(tmp_path))
    compiled, compile_ = [], context.compile
    monkeypatch.setattr(context, "compile", lambda *arguments: compiled.append(1) or compile_(*arguments))
    source = "kernel void clear(global int* x) { x[0] = 0; }"
    programs.build(context, source)
    programs.build(context, source)
    assert len(compiled) == 1

    (path,) = tmp_path.glob("opencl/*")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.warns(Notice, match="is damaged, so it is compiled again"):
        programs.build(context, source)
    programs.build(context, source)
    assert len(compiled) == 2
