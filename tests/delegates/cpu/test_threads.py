import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pocketgraph.delegates.cpu import CpuDelegate
from pocketgraph.runtime.delegate import Options
from pocketgraph.runtime.executable import allocate_arena
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder

SIZE = 128
X = np.arange(SIZE * SIZE, dtype=np.float32).reshape(SIZE, SIZE)
TASKS = Path("/proc/self/task")


def rotation(delegate, layers):
    """Each layer moves the columns one to the right, with enough work for threads to share."""
    b = Builder()
    x, weight = b.input("x", X.shape), b.constant(np.roll(np.eye(SIZE, dtype=np.float32), 1, 0))
    for _ in range(layers):
        x = b(ops.Linear(), x, weight)
    return delegate.load(b.graph(x))


def run(program, out=None):
    out = np.empty_like(X) if out is None else out
    program.run([X], [out], allocate_arena(program.scratch_bytes))
    return out


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.skipif(not TASKS.is_dir(), reason="it reads Linux's /proc")
def test_workers_start_when_needed_sleep_when_idle_and_end_with_the_delegate():
    before = set(TASKS.iterdir())
    program = rotation(CpuDelegate(Options(threads=3)), 2)
    assert set(TASKS.iterdir()) <= before
    run(program)
    workers = set(TASKS.iterdir()) - before
    assert len(workers) == 2
    assert eventually(lambda: all("State:\tS" in (worker / "status").read_text() for worker in workers))
    np.testing.assert_array_equal(run(program), np.roll(X, 2, 1))
    del program
    assert eventually(lambda: not workers & set(TASKS.iterdir()))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_workers_of_its_own():
    program = rotation(CpuDelegate(Options(threads=3)), 3)
    run(program)
    if not (child := os.fork()):
        right = False
        try:
            signal.alarm(60)
            right = np.array_equal(run(program), np.roll(X, 3, 1))
            del program
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(run(program), np.roll(X, 3, 1))


def test_programs_that_share_a_pool_can_run_at_once():
    delegate = CpuDelegate(Options(threads=2))
    programs = [rotation(delegate, layers) for layers in (3, 4, 5)]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda program: [run(program) for _ in range(5)], programs))
    for layers, outputs in zip((3, 4, 5), results, strict=True):
        assert all(np.array_equal(out, np.roll(X, layers, 1)) for out in outputs)


def test_ctrl_c_ends_a_long_run_and_leaves_the_pool_usable():
    delegate, b, size = CpuDelegate(Options(threads=2)), Builder(), 1024
    x = b(ops.Reshape((8 * SIZE, size)), b(ops.Broadcast((8 * size // SIZE, SIZE, SIZE)), b.input("x", X.shape)))
    weight = b.constant(np.eye(size, dtype=np.float32))
    for _ in range(500):  # Half a trillion products: seconds on any two cores.
        x = b(ops.Linear(), x, weight)
    program, out = delegate.load(b.graph(b(ops.Slice((0, 0), X.shape, (1, 1)), x))), np.full_like(X, -1)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.15)
        with pytest.raises(KeyboardInterrupt):
            run(program, out)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert (out == -1).all()
    np.testing.assert_array_equal(run(rotation(delegate, 1)), np.roll(X, 1, 1))
