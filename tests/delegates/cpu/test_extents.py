"""The native side trusts nothing of a call but what it has measured."""

import numpy as np
import pytest

from pocketgraph.delegates.cpu import _native, usable_kernel_sets
from pocketgraph.delegates.cpu.abi import KERNELS, PG, Struct
from pocketgraph.delegates.cpu.target import KERNEL_SETS

ROWS, LENGTH = 3, 5
BYTES = 4 * ROWS * LENGTH
SOFTMAX = bytes(Struct("pg_softmax", rows=ROWS, length=LENGTH, share=1, type=PG.F32, out_type=PG.F32))
INPUT, OUTPUT, SCRATCH, CONSTANT = ((buffer, 0) for buffer in range(4))


def program(operands=(OUTPUT, INPUT), kernel="softmax_float", params=SOFTMAX, sizes=(BYTES, BYTES, 0), space=None):
    call = kernel, params, operands, space, False
    return _native.make_program("portable", (call,), 1, sizes, (np.zeros(BYTES, np.uint8),), 1)


def run(made, *arrays):
    return _native.run(made, _native.make_pool(1), (*arrays, np.empty(0, np.uint8)))


def test_a_call_that_fits_exactly_runs():
    out = np.empty(ROWS * LENGTH, np.float32)
    assert run(program(), np.ones_like(out), out) is None
    np.testing.assert_allclose(out, 1 / LENGTH, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"sizes": (BYTES - 1, BYTES, 0)}, "outside a buffer"),
        ({"sizes": (BYTES, BYTES - 1, 0)}, "outside a buffer"),
        ({"operands": (OUTPUT, (0, 4))}, "outside a buffer"),
        ({"operands": (OUTPUT, (0, -4))}, "outside a buffer"),
        ({"operands": (SCRATCH, INPUT)}, "outside a buffer"),
        ({"operands": (OUTPUT, (4, 0))}, "names no buffer"),
        ({"operands": (OUTPUT,)}, "is missing"),
        ({"operands": (INPUT, INPUT)}, "write to an input"),
        ({"operands": (CONSTANT, INPUT)}, "write to an input or a constant"),
        ({"kernel": "no_such"}, "no kernel"),
        ({"params": SOFTMAX[:-4]}, "wrong size"),
        ({"kernel": "softmax_quantized"}, "contradict"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        program(**changes)


def test_working_space_is_checked():
    params = bytes(Struct("pg_suppress", boxes=2, limit=1))
    with pytest.raises(ValueError, match="outside a buffer"):
        program((OUTPUT, INPUT, INPUT, (1, 8)), "suppress", params, space=SCRATCH)


def test_each_run_checks_its_buffers():
    x = np.ones(ROWS * LENGTH, np.float32)
    with pytest.raises(ValueError, match="has 56 bytes, not 60"):
        run(program(), x, x[1:].copy())
    with pytest.raises(ValueError, match="contiguous"):
        run(program(), np.ones(2 * x.size, np.float32)[::2], x)
    with pytest.raises(ValueError, match="read-only"):
        run(program(), x, np.frombuffer(x.tobytes()[:BYTES], np.float32))
    with pytest.raises(ValueError, match="not those of this program"):
        run(program(), x)


@pytest.mark.parametrize("kernel", KERNELS)
def test_parameters_of_zero_are_refused_before_anything_is_divided_by_them(kernel):
    with pytest.raises(ValueError, match="contradict"):
        _native.measure(kernel, bytes(Struct(KERNELS[kernel].params)), (8, 2, 0))


def test_python_packs_for_the_tiles_that_were_compiled():
    assert _native.kernel_sets() == {name: KERNEL_SETS[name].tiling for name in usable_kernel_sets()}
