"""Random tensors. Unless they are given a `Generator`, all come from the one that `manual_seed` sets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.symbolic import as_dim, as_shape
from pocketgraph.converter.eager.core.tensor import Tensor, wrap
from pocketgraph.converter.eager.functions.creation import as_dtype, check_device, like
from pocketgraph.schema import ops, selection
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.dims import Shape, static
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType


class Generator:
    """A source of random numbers of its own, for the `generator` argument. The numbers are not PyTorch's."""

    def __init__(self, device: object = "cpu") -> None:
        check_device(device)
        self._source = np.random.default_rng()
        self.manual_seed(67280421310721)  # PyTorch's, so that a new one repeats as it does there.

    def manual_seed(self, seed: int) -> Generator:
        self._seed = int(seed) % 2**64
        self._source.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        return self

    def seed(self) -> int:
        return self.manual_seed(int(np.random.default_rng().integers(2**63)))._seed

    def initial_seed(self) -> int:
        return self._seed


_default = Generator()
_default.seed()
generator = _default._source


def manual_seed(seed: int) -> Generator:
    """Make initial weights, dropout and random tensors repeat. The numbers are not PyTorch's."""
    return _default.manual_seed(seed)


def drawn(
    draw: Callable[[np.random.Generator], ArrayLike],
    dtype: Any,
    build: Callable[[Builder], Value] | None = None,
    *,
    device: object = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """The tensor that `draw` gives. Under `pg.jit` it is an input of the graph, drawn afresh for each call.

    A converted model draws it with the nodes that `build` adds, from the interpreter's seed.
    """
    check_device(device)

    def sample(source: np.random.Generator) -> Array:
        return np.asarray(draw(source), as_dtype(dtype).numpy)

    payload: Array | Value
    if (trace := context.trace) is None:
        payload = sample((generator or _default)._source)
    elif trace.deploying and build is not None:
        payload = trace.builder.cast(build(trace.builder), as_dtype(dtype))
    else:
        require(generator in (None, _default), "a generator cannot be captured; leave it out, or draw outside")
        payload = trace.random_input(sample)
    return wrap(payload).requires_grad_(requires_grad)


def _shape(sizes: tuple[Any, ...], size: Any) -> Shape:
    return as_shape(sizes if size is None else [size])


def rand(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    dtype, shape = as_dtype(dtype or DType.FLOAT32), _shape(sizes, size)
    require(dtype.is_float, f"rand gives floats, not {dtype}; use randint")
    return drawn(lambda s: s.random(static(shape), dtype.numpy), dtype, lambda b: b.draw("uniform", shape), **options)


def randn(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    dtype, shape = as_dtype(dtype or DType.FLOAT32), _shape(sizes, size)
    require(dtype.is_float, f"randn gives floats, not {dtype}; use randint")
    return drawn(lambda s: s.standard_normal(static(shape)), dtype, lambda b: b.draw("normal", shape), **options)


def randint(low: Any = 0, high: Any = None, size: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    require(low < high, f"there is no integer from {low} up to {high}")
    shape = _shape((), size)
    build = partial(selection.random_integers, shape=shape, low=low, high=high)
    return drawn(lambda source: source.integers(low, high, static(shape)), dtype or DType.INT64, build, **options)


def randperm(n: int, *, dtype: Any = None, **options: Any) -> Tensor:
    def build(b: Builder) -> Value:
        return b.apply(ops.TopK(as_dim(n), 0), [b.draw("uniform", (as_dim(n),))])[1]

    return drawn(lambda source: source.permutation(n), dtype or DType.INT64, build, **options)


def normal(mean: Any, std: Any, size: Any = None, **options: Any) -> Tensor:
    """Without `size`, `mean` or `std` is a tensor, and gives the shape."""
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    requires_grad = options.pop("requires_grad", False)
    noise = randn_like(mean + std, **options) if size is None else randn(size, **options)
    result: Tensor = noise * std + mean
    return result.requires_grad_(requires_grad)


def bernoulli(input: Tensor, *, generator: Generator | None = None) -> Tensor:
    return (rand_like(input, generator=generator) < input).to(input.dtype)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draws from each row of weights by an exponential race: the class with the largest weight over its time wins."""
    weights = input.detach()
    if context.trace is None:
        needed = 1 if replacement else num_samples
        usable = weights.isfinite().all() and (weights >= 0).all() and ((weights > 0).sum(-1) >= needed).all()
        require(usable, f"multinomial needs finite weights that are not negative, with {needed} above 0 in each row")
    weights = weights.unsqueeze(-2) if replacement else weights
    shape = (*input.shape[:-1], num_samples, input.shape[-1]) if replacement else input.shape

    def build(b: Builder) -> Value:
        return b.unary("neg", b.unary("log", b.draw("uniform", as_shape(shape))))

    speeds = weights / drawn(lambda source: source.standard_exponential(shape), input.dtype, build, generator=generator)
    return speeds.argmax(-1) if replacement else speeds.argsort(-1, True)[..., :num_samples]


rand_like, randn_like = like(rand), like(randn)
