"""The layers that the families share. Each takes its weights as it is made, so none is ever held twice."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pocketgraph.converter.eager.core.tensor import Tensor, apply
from pocketgraph.converter.eager.nn import functional
from pocketgraph.converter.eager.nn.module import Module, Parameter
from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.converter.formats.hub.weights import Weights
from pocketgraph.schema import ops

Activation: TypeAlias = Callable[[Tensor], Tensor]

_RENAMED = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
SMOOTH_ACTIVATIONS = {name: ops.UnaryKind(_RENAMED.get(name, name)) for name in ("silu", "gelu", *_RENAMED)}
"""By their names in config.json."""


def activation(config: Config, key: str, default: str) -> Activation:
    name = config.choice(key, dict.fromkeys([default, *SMOOTH_ACTIVATIONS, "relu"]))
    return partial(apply, ops.RELU if name == "relu" else ops.Unary(SMOOTH_ACTIVATIONS[name]))


def fixed(array: Any) -> Parameter:
    return Parameter(np.asarray(array, np.float32), requires_grad=False)


class Layer(Module):
    """A module that gives one tensor."""

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, **options: Any) -> Tensor: ...


class Linear(Layer):
    def __init__(self, weight: Parameter, bias: Parameter | None = None) -> None:
        self.weight, self.bias = weight, bias

    @staticmethod
    def read(weights: Weights, inputs: int, outputs: int, bias: bool = True) -> "Linear":
        return Linear(
            weights.parameter("weight", outputs, inputs), weights.parameter("bias", outputs) if bias else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Embedding(Layer):
    def __init__(self, weights: Weights, count: int, width: int) -> None:
        self.weight = weights.parameter("weight", count, width)

    def forward(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class LayerNorm(Layer):
    def __init__(self, weights: Weights, width: int, epsilon: float = 1e-5) -> None:
        self.weight, self.bias = weights.parameter("weight", width), weights.parameter("bias", width)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class RmsNorm(Layer):
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self.weight, self.epsilon = weights.parameter("weight", width), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


def head(weights: Weights, embedding: Embedding, is_tied: bool) -> Linear:
    """The layer that gives logits. As in transformers, weights of its own win over a tie."""
    if is_tied and "weight" not in weights:
        return Linear(embedding.weight)
    own = weights.array("weight", *embedding.weight.shape)
    return Linear(embedding.weight if np.array_equal(own, embedding.weight.numpy()) else fixed(own))
