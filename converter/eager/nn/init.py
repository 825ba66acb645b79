"""Ways to fill a parameter, as in `torch.nn.init`."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.converter.eager.core.context import no_grad
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.randomness import drawn, randn
from pocketgraph.schema.errors import quoted, require

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]


def constant_(tensor: Tensor, val: ArrayLike) -> Tensor:
    with no_grad():
        return tensor.copy_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    with no_grad():
        return tensor.uniform_(a, b)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    with no_grad():
        return tensor.normal_(mean, std)


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    def draw(source: np.random.Generator) -> ArrayLike:
        normal, values = NormalDist(mean, std), source.normal(mean, std, tensor.shape)
        outside = (values < a) | (values > b)
        quantiles = source.uniform(normal.cdf(a), normal.cdf(b), np.count_nonzero(outside))
        values[outside] = [normal.inv_cdf(quantile) for quantile in quantiles.clip(1e-300, 1 - 1e-16)]
        return values.clip(a, b)

    return constant_(tensor, drawn(draw, tensor.dtype))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 0.75}
    is_known = nonlinearity in (*gains, "linear", "sigmoid") or nonlinearity.startswith("conv")
    require(is_known, f"the gain of {quoted(nonlinearity)} is not known")
    return gains.get(nonlinearity, 1.0)


def _fans(tensor: Tensor) -> dict[str, int]:
    require(tensor.ndim >= 2, f"a tensor of shape {tensor.shape} has no fan-in and fan-out")
    outputs, inputs, *window = tensor.shape
    return {"fan_in": max(inputs * math.prod(window), 1), "fan_out": max(outputs * math.prod(window), 1)}


def _xavier(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    require(mode in ("fan_in", "fan_out"), f'mode is {quoted(mode)}; give "fan_in" or "fan_out"')
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0, _xavier(tensor, gain))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = math.sqrt(3) * _xavier(tensor, gain)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return normal_(tensor, 0, _kaiming(tensor, a, mode, nonlinearity))


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    bound = math.sqrt(3) * _kaiming(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    rows, columns = len(tensor), _fans(tensor)["fan_in"]
    q, r = np.linalg.qr(randn(max(rows, columns), min(rows, columns), dtype=np.float64).numpy())
    q = q * np.sign(np.diag(r)) * gain
    return constant_(tensor, (q.T if rows < columns else q).reshape(tensor.shape))
