"""Random tensors. All come from one generator, which `manual_seed` sets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.eager.core.context import context
from pocketgraph.converter.eager.core.symbolic import as_shape
from pocketgraph.converter.eager.core.tensor import Tensor, wrap
from pocketgraph.converter.eager.functions.creation import as_dtype, check_device, like
from pocketgraph.schema import dims
from pocketgraph.schema.errors import require
from pocketgraph.schema.types import Array, DType

generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Make initial weights, dropout and random tensors repeat. The numbers are not PyTorch's."""
    generator.bit_generator.state = np.random.default_rng(int(seed) % 2**64).bit_generator.state


def drawn(
    draw: Callable[[np.random.Generator], ArrayLike], dtype: Any, device: object = None, requires_grad: bool = False
) -> Tensor:
    """The tensor that `draw` gives. Under `pg.jit` it is an input of the graph, drawn afresh for each call."""
    check_device(device)

    def sample(source: np.random.Generator) -> Array:
        return np.asarray(draw(source), as_dtype(dtype).numpy)

    trace = context.trace
    return wrap(sample(generator) if trace is None else trace.random_input(sample)).requires_grad_(requires_grad)


def _shape(sizes: tuple[Any, ...], size: Any) -> tuple[int, ...]:
    return dims.static(as_shape(sizes if size is None else [size]))


def rand(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    dtype = as_dtype(dtype or DType.FLOAT32)
    require(dtype.is_float, f"rand gives floats, not {dtype}; use randint")
    return drawn(lambda source: source.random(_shape(sizes, size), dtype.numpy), dtype, **options)


def randn(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    dtype = as_dtype(dtype or DType.FLOAT32)
    require(dtype.is_float, f"randn gives floats, not {dtype}; use randint")
    return drawn(lambda source: source.standard_normal(_shape(sizes, size)), dtype, **options)


def randint(low: Any = 0, high: Any = None, size: Any = None, *, dtype: Any = None, **options: Any) -> Tensor:
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    require(low < high, f"there is no integer from {low} up to {high}")
    return drawn(lambda source: source.integers(low, high, _shape((), size)), dtype or DType.INT64, **options)


def randperm(n: int, *, dtype: Any = None, **options: Any) -> Tensor:
    return drawn(lambda source: source.permutation(n), dtype or DType.INT64, **options)


def normal(mean: Any, std: Any, size: Any = None, **options: Any) -> Tensor:
    """Without `size`, `mean` or `std` is a tensor, and gives the shape."""
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    requires_grad = options.pop("requires_grad", False)
    noise = randn_like(mean + std) if size is None else randn(size, **options)
    result: Tensor = noise * std + mean
    return result.requires_grad_(requires_grad)


def bernoulli(input: Tensor) -> Tensor:
    return (rand_like(input) < input).to(input.dtype)


def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draws from each row of weights by an exponential race: the class with the largest weight over its time wins."""
    weights = input.detach()
    if context.trace is None:
        needed = 1 if replacement else num_samples
        usable = weights.isfinite().all() and (weights >= 0).all() and ((weights > 0).sum(-1) >= needed).all()
        require(usable, f"multinomial needs finite weights that are not negative, with {needed} above 0 in each row")
    weights = weights.unsqueeze(-2) if replacement else weights
    shape = (*input.shape[:-1], num_samples, input.shape[-1]) if replacement else input.shape
    speeds = weights / drawn(lambda source: source.standard_exponential(shape), input.dtype)
    return speeds.argmax(-1) if replacement else speeds.argsort(-1, True)[..., :num_samples]


rand_like, randn_like = like(rand), like(randn)
