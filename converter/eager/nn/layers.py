"""The layers that hold weights, with PyTorch's parameter names, layouts and first values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.eager.functions.creation import full, ones, tensor, zeros
from pocketgraph.converter.eager.functions.randomness import randn
from pocketgraph.converter.eager.nn import functional, init
from pocketgraph.converter.eager.nn.functional.spatial import Sizes, per_axis
from pocketgraph.converter.eager.nn.module import Module, Parameter
from pocketgraph.schema import ops
from pocketgraph.schema.errors import quoted, require


def uniform_parameter(fan_in: int, *shape: int) -> Parameter:
    parameter, bound = Parameter(zeros(shape)), 1 / math.sqrt(max(fan_in, 1))
    init.uniform_(parameter, -bound, bound)
    return parameter


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform_parameter(in_features, out_features, in_features)
        self.bias = uniform_parameter(in_features, out_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = Parameter(randn(num_embeddings, embedding_dim))
        if padding_idx is not None:
            self.weight.data[padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)


class _Filtering(Module):
    _rank: ClassVar[int]

    def _configure(self, inputs: int, outputs: int, window: Sizes, stride: Sizes, dilation: Sizes, groups: int) -> None:
        divides = groups > 0 and inputs % groups == outputs % groups == 0
        require(divides, f"{inputs} input and {outputs} output channels do not make {groups} groups")
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.kernel_size, self.stride, self.dilation = (per_axis(x, self._rank) for x in (window, stride, dilation))

    def _make_weights(self, first: int, second: int, bias: bool) -> None:
        fan_in = second // self.groups * math.prod(self.kernel_size)
        self.weight = uniform_parameter(fan_in, first, second // self.groups, *self.kernel_size)
        self.bias = uniform_parameter(fan_in, self.out_channels) if bias else None


class _Conv(_Filtering):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        is_known = padding_mode in ("zeros", "reflect", "replicate", "circular")
        require(is_known, f"padding_mode is {quoted(padding_mode)}; give zeros, reflect, replicate or circular")
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = padding if isinstance(padding, str) else per_axis(padding, self._rank)
        self.padding_mode = padding_mode
        self._make_weights(out_channels, in_channels, bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            if isinstance(padding, str):
                sides = [ops.same_padding(1, k, 1, d) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
            else:
                sides = [(amount, amount) for amount in padding]
            input, padding = functional.pad(input, sum(reversed(sides), ()), self.padding_mode), "valid"
        convolve = functional.conv1d if self._rank == 1 else functional.conv2d
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class _ConvTranspose(_Filtering):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding, self.output_padding = per_axis(padding, self._rank), per_axis(output_padding, self._rank)
        self._make_weights(in_channels, out_channels, bias)

    def forward(self, input: Tensor) -> Tensor:
        convolve = functional.conv_transpose1d if self._rank == 1 else functional.conv_transpose2d
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(input, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class _Norm(Module):
    def _make_weights(self, shape: Sequence[int] | int, weight: bool, bias: bool) -> None:
        self.weight = Parameter(ones(shape)) if weight else None
        self.bias = Parameter(zeros(shape)) if weight and bias else None


class _BatchNorm(_Norm):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._make_weights(num_features, affine, affine)
        first = {
            "running_mean": zeros(num_features),
            "running_var": ones(num_features),
            "num_batches_tracked": tensor(0),
        }
        for name, value in first.items():
            self.register_buffer(name, value if track_running_stats else None)

    def forward(self, input: Tensor) -> Tensor:
        require(input.ndim in self._ranks, f"{type(self).__name__} cannot take a tensor of shape {input.shape}")
        training = self.running_mean is None or self.training
        momentum: float | Tensor = self.momentum or 0.0
        if training and self.running_mean is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / self.num_batches_tracked if self.momentum is None else momentum
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(input, *statistics, self.weight, self.bias, training, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class LayerNorm(_Norm):
    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape = (
            tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        )
        self.eps = eps
        self._make_weights(normalized_shape, elementwise_affine, bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    def __init__(self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self._make_weights(normalized_shape, elementwise_affine, False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        require(num_channels % num_groups == 0, f"{num_channels} channels do not make {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._make_weights(num_channels, affine, affine)

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(_Norm):
    """Always uses each sample's own statistics, so `momentum` has no effect."""

    _rank: ClassVar[int]

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = False) -> None:
        self.num_features, self.eps = num_features, eps
        self._make_weights(num_features, affine, affine)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == self._rank + 1:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        return functional.group_norm(input, input.shape[1], self.weight, self.bias, self.eps)


class InstanceNorm1d(_InstanceNorm):
    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    _rank = 2


class PReLU(Module):
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.weight = Parameter(full((num_parameters,), float(init)))

    def forward(self, input: Tensor) -> Tensor:
        return functional.prelu(input, self.weight)
