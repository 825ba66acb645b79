"""Random graphs, dense in the patterns that passes look for, give the same results before and after."""

import numpy as np
import pytest

from pocketgraph.converter import passes
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization
from tests.support import run_reference

BATCH, OTHER = dims.symbol("batch", 1, 8), dims.symbol("other", 1, 8)


class RandomGraph:
    def __init__(self, seed, quantized):
        self.rng = np.random.default_rng(seed)
        self.quantizations = [Quantization(DType.INT8, 0.05, 3), Quantization(DType.INT8, 0.08, -9)] * quantized
        self.b = Builder()
        shape = (BATCH if seed % 3 == 0 else 1 + seed % 2, *(self.pick([1, 2, 4, 6]) for _ in range(3)))
        self.values = [self.b.input("x", shape, quantization=self.storage())]
        self.other = self.b.input("y", (OTHER, 1, 1, 1), quantization=self.storage())
        sizes = self.pick([{"batch": batch, "other": other} for batch, other in ((3, 3), (1, 3), (3, 1))])
        self.samples = [self.sample(value, sizes) for value in self.b.inputs]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.values) < 14:
            try:
                x = self.values[-1] if self.rng.random() < 0.8 else self.pick(self.values)
                y = self.pick(steps)(x)
            except Error:
                continue  # The op does not take this tensor.
            if y.shape and dims.bounds(dims.product(y.shape))[1] < 20_000:
                self.values.append(y)
        self.graph = self.b.graph(self.values[-1], self.pick(self.values))

    def sample(self, value, sizes):
        x = self.rng.normal(size=[dims.substitute(size, sizes) for size in value.shape]).astype(np.float32)
        return value.quantization.quantize(x) if value.quantization else x

    def before_and_after(self):
        optimized = passes.optimize(Model.of(self.graph))
        assert [v.type for v in optimized.graph.outputs] == [v.type for v in self.graph.outputs]
        return zip(run_reference(self.graph, *self.samples), run_reference(optimized, *self.samples), strict=True)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def storage(self):
        return self.pick(self.quantizations) if self.quantizations else None

    def axis(self, x):
        return int(self.rng.integers(x.type.rank))

    def weight(self, *shape, layer=False):
        real = self.rng.normal(scale=0.5, size=dims.static(shape)).astype(np.float32)
        found = self.storage()
        if found and layer:
            found = Quantization(DType.INT8, self.rng.uniform(0.01, 0.02, shape[0]), axis=0)
        return self.b.constant(found.quantize(real) if found else real, found)

    def emit(self, op, *inputs):
        return self.b(op, *inputs, quantization=self.storage())

    def add_transpose(self, x):
        return self.b(ops.Transpose(tuple(self.rng.permutation(x.type.rank).tolist())), x)

    def add_merge(self, x):
        i = self.axis(x)
        return self.b(ops.Reshape((*x.shape[:i], dims.product(x.shape[i : i + 2]), *x.shape[i + 2 :])), x)

    def add_split(self, x):
        i, parts = self.axis(x), self.pick([1, 2])
        if x.type.rank > 4 or x.shape[i] % parts != 0:
            return x
        return self.b(ops.Reshape((*x.shape[:i], parts, x.shape[i] // parts, *x.shape[i + 1 :])), x)

    def add_spatial(self, x):
        image = self.b(ops.TO_NHWC, x)
        if self.rng.random() < 0.5:
            image = self.b(ops.Pad((0, 1, 0, 0), (0, 1, 2, 0), value=self.pick([0.0, 0.0, -1.0])), image)
        padding = self.pick([(0, 0, 0, 0), (1, 0, 1, 1)])
        pools = ops.MaxPool((2, 3), padding=padding), ops.AveragePool((2, 2), padding=padding)
        if self.rng.random() < 0.3:
            return self.b(ops.TO_NCHW, self.b(self.pick(pools), image))
        weight = self.weight(4, 2, 2, image.shape[3], layer=True)
        return self.b(ops.TO_NCHW, self.emit(ops.Conv(padding=padding), image, weight))

    def add_linear(self, x):
        if self.rng.random() < 0.5:
            x = self.b(ops.Reshape((x.shape[0], dims.product(x.shape[1:]))), x)
        if self.quantizations:
            return self.emit(ops.Linear(), x, self.weight(4, x.shape[-1], layer=True))
        return self.emit(ops.Matmul(), x, self.weight(x.shape[-1], 4))

    def add_batch_norm(self, x):
        variance = self.b.constant(self.rng.uniform(0.5, 2, int(x.shape[-1])).astype(np.float32))
        return self.emit(ops.BatchNorm(), x, *(self.weight(x.shape[-1]) for _ in range(3)), variance)

    def add_activation(self, x):
        op = self.pick([ops.RELU, ops.Clamp((-1.0, 0.5)), ops.Clamp((1.0, 2.0)), ops.Unary(ops.UnaryKind.SIGMOID)])
        return self.emit(op, x)

    def add_constant_operand(self, x):
        shape = [self.pick([1, 1, size]) if isinstance(size, int) else 1 for size in x.shape][self.axis(x) :]
        op = self.pick([ops.ADD, ops.SUB, ops.MUL, ops.Binary(ops.BinaryKind.MAXIMUM)])
        return self.emit(op, *self.pick([(x, self.weight(*shape)), (self.weight(*shape), x)]))

    def add_join(self, x):
        others = [
            v for v in self.values if all(b in (1, a) for a, b in zip(x.shape[::-1], v.shape[::-1], strict=False))
        ]
        return self.emit(self.pick([ops.ADD, ops.MUL, ops.SUB]), x, self.pick(others))

    def add_other_input(self, x):
        """Either of the two free sizes may be the 1 that broadcasts."""
        return self.emit(ops.ADD, x, self.other) if x.type.rank == 4 and x.shape[0] in (1, BATCH) else x

    def add_concat(self, x):
        return self.emit(ops.Concat(self.axis(x)), x, self.pick([v for v in self.values if v.shape == x.shape]))

    def add_slice(self, x):
        axis, (start, step) = self.axis(x), self.pick([(0, 2), (1, 1), (None, -1)])
        first, length = ops.Slice.extent(int(x.shape[axis]), start, None, step)
        return self.b(ops.Slice.along(x.shape, axis, first, length, step), x) if length else x

    def add_gather(self, x):
        return self.b(ops.Gather(self.axis(x)), x, self.b.constant(np.array(self.pick([-1, [0], [0, -1]]))))

    def add_reduce(self, x):
        kind = self.pick([ops.ReduceKind.MEAN, ops.ReduceKind.MAX])
        return self.emit(ops.Reduce(kind, tuple({self.axis(x), self.axis(x)}), self.pick([True, False])), x)


@pytest.mark.parametrize("block", range(4))
def test_float_graphs_keep_their_results(block):
    for seed in range(block * 60, block * 60 + 60):
        for old, new in RandomGraph(seed, quantized=False).before_and_after():
            size = np.abs(old[np.isfinite(old)]).max(initial=1)
            np.testing.assert_allclose(new, old, rtol=0, atol=1e-5 * size, err_msg=f"seed {seed}")


@pytest.mark.parametrize("block", range(2))
def test_quantized_graphs_keep_every_bit(block):
    for seed in range(block * 60, block * 60 + 60):
        for old, new in RandomGraph(seed, quantized=True).before_and_after():
            np.testing.assert_array_equal(new, old, err_msg=f"seed {seed}")
