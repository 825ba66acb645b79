"""What a run costs beside its kernels, and how time and memory grow with its inputs."""

import statistics
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np

import pocketgraph as pg
from benchmarks.speed import contenders
from benchmarks.speed.cases import Files
from pocketgraph.runtime.loader import Loader
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind
from pocketgraph.tools.timing import interleaved

Row = tuple[str, str]


def _one_node(size: int) -> pg.Interpreter:
    b = Builder()
    return pg.Interpreter(Model.of(b.graph(b(ops.RELU, b.input("x", (size,))))), threads=1)


def _call() -> Iterator[Row]:
    run = partial(_one_node(4).run, np.ones(4, np.float32))
    (seconds,) = interleaved([lambda: [run() for _ in range(100)]])
    yield "a `run` call on a model of one node", f"{statistics.median(seconds) * 1e4:.1f} µs"


def _allocation() -> Iterator[Row]:
    interpreter, x = pg.Interpreter(_free_network(), threads=1), np.ones((1, 128, 128, 3), np.float32)
    interpreter.run(x)
    tracemalloc.start()
    outputs = interpreter.run(x)
    peak = tracemalloc.get_traced_memory()[1] - sum(output.nbytes for output in outputs.values())
    tracemalloc.stop()
    yield "allocated by a run of a small network, beside its outputs", f"{peak:,} bytes"


def _sentence(tokens: int, count: int) -> list[np.ndarray]:
    """Token numbers, a mask, and segment numbers if the model takes them."""
    ids = np.random.default_rng(tokens).integers(1000, 30_000, (1, tokens))
    return [ids, np.ones_like(ids), np.zeros_like(ids)][:count]


def _new_length(files: Files) -> Iterator[Row]:
    """The first run at a length less the second. Short sentences show the difference best."""
    interpreter, extra = pg.Interpreter(files.free_minilm(), threads=1), []
    for tokens in range(40, 3, -1):
        inputs, start = _sentence(tokens, len(interpreter.inputs)), time.perf_counter()
        interpreter.run(*inputs)
        middle = time.perf_counter()
        interpreter.run(*inputs)
        extra.append((middle - start) - (time.perf_counter() - middle))
    yield "getting MiniLM ready for a new number of tokens", f"{statistics.median(extra[1:]) * 1e3:.2f} ms"


def _mixed_lengths(files: Files) -> Iterator[Row]:
    """Each round has new interpreters, so every length is new once. Packing is done before the clock starts."""
    (source,) = files.exported("minilm_free")
    path, lengths = files.converted(source, f"{source.stem}.f32"), np.random.default_rng(0).integers(5, 65, 80).tolist()
    ratios = []
    for _ in range(5):
        ours, theirs = pg.Interpreter(path, threads=1), contenders.onnx_runtime_session(source, 1)
        names = [port.name for port in ours.inputs]
        calls, seconds = (ours.run, partial(theirs.run, None)), np.zeros(2)
        for i, tokens in enumerate([4, *lengths]):
            feeds = dict(zip(names, _sentence(tokens, len(names)), strict=True))
            for which, call in enumerate(calls):
                start = time.perf_counter()
                call(feeds)
                seconds[which] += time.perf_counter() - start if i else 0
        ratios.append(seconds[1] / seconds[0])
    yield "fp32 MiniLM on 80 sentences of 5 to 64 tokens: speed over ONNX Runtime", f"{statistics.median(ratios):.2f}"


def _free_network() -> Model:
    """A stem and three inverted residual blocks, for any batch and size."""
    b, random, same, relu6 = Builder(), np.random.default_rng(0), (1, 1, 1, 1), ops.RELU6.bounds

    def conv(op: ops.Conv, x, *shape: int):
        return b(op, x, b.constant(random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)))

    x = b.input("image", (*map(dims.symbol, ("batch", "height", "width")), 3))
    x = conv(ops.Conv((2, 2), same, clamp=relu6), x, 32, 3, 3, 3)
    for _ in range(3):
        wide = conv(ops.Conv(clamp=relu6), x, 128, 1, 1, 32)
        wide = conv(ops.Conv(padding=same, groups=128, clamp=relu6), wide, 128, 3, 3, 1)
        x = b(ops.ADD, x, conv(ops.Conv(), wide, 32, 1, 1, 128))
    return Model.of(b.graph(b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), x)))


def _growth() -> Iterator[Row]:
    model, shapes = _free_network(), [(1, 128, 128, 3), (1, 320, 512, 3), (10, 128, 128, 3)]
    interpreter, entry = pg.Interpreter(model, threads=1), model.entry()
    rounds = interleaved([partial(interpreter.run, np.ones(shape, np.float32)) for shape in shapes])
    seconds = list(map(statistics.median, rounds))
    arenas = [Loader(model, [], 1).load(entry, bind(entry.inputs, [shape])).arena_bytes for shape in shapes]
    for i, what in (1, "pixels"), (2, "batch"):
        yield f"time and arena at ten times the {what}", f"{seconds[i] / seconds[0]:.1f}x, {arenas[i] / arenas[0]:.1f}x"


def _idle() -> Iterator[Row]:
    interpreter = pg.Interpreter(_free_network(), threads=4)
    interpreter.run(np.ones((1, 128, 128, 3), np.float32))
    start = time.process_time()
    time.sleep(1)
    yield "CPU time of three workers in the second after a run", f"{(time.process_time() - start) * 1e3:.1f} ms"


def measure(files: Files) -> list[Row]:
    return [*_call(), *_allocation(), *_new_length(files), *_mixed_lengths(files), *_growth(), *_idle()]
