"""A random network as a small value, which can be drawn from a seed, written on a command line, and made simpler."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from pocketgraph.converter.options import Scheme
from pocketgraph.schema import dims
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.types import Rounding
from pocketgraph.tools.random_networks.layers import KINDS, Layer, build

# A choice that stands several times is drawn more often. Those that backends fuse or specialize lead.
_KINDS = [*KINDS, *["depthwise"] * 6, *["conv", "pointwise", "clamp"] * 3, *["activation", "residual", "linear"] * 2]
_SCHEMES = [*(scheme for scheme in Scheme if scheme is not Scheme.INT4_DYNAMIC), Scheme.NONE, *[Scheme.INT8] * 3]
"""int4-dynamic gives convolutions what int8-dynamic does. Its own kernels have recipes in the CPU's tests."""
_CHANNELS = 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 33, 48, 65
_SIDES = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 23, 30
_WINDOWS = *[(3, 3)] * 6, (1, 1), (2, 2), (5, 5), (7, 7), (3, 1), (5, 1), (1, 3), (1, 7), (2, 3), (4, 3)
_BACKBONE_EVERY, _BACKBONE_KINDS = 7, (*["conv", "pointwise"] * 3, "depthwise", "depthwise", "clamp", "residual")
_TAPS = 1, 2, 3, 3, 3, 5, 5, 7, 8


class Network(NamedTuple):
    layers: tuple[Layer, ...]
    sizes: tuple[tuple[int, ...], ...]
    """The input's batch, height and width in successive runs. An axis on which they differ is free."""
    channels: int = 1
    scheme: str = Scheme.NONE
    rounding: str = Rounding.FLOAT32
    threads: int = 1

    def graph(self) -> Graph:
        axes = zip(("batch", "height", "width"), zip(*self.sizes, strict=True), strict=True)
        shape = [dims.symbol(name, min(each), max(each)) if len(set(each)) > 1 else each[0] for name, each in axes]
        return build((*shape, self.channels), self.layers)

    def to_json(self) -> str:
        return json.dumps(_changed_fields(self) | {"layers": list(map(_changed_fields, self.layers))})


def from_json(text: str) -> Network:
    fields = json.loads(text)
    layers, sizes = tuple(Layer(**layer) for layer in fields["layers"]), tuple(map(tuple, fields["sizes"]))
    return Network(**fields | {"layers": layers, "sizes": sizes})


def _changed_fields(value: Network | Layer) -> dict[str, Any]:
    return {name: field for name, field in value._asdict().items() if field != value._field_defaults.get(name)}


def draw(seed: int) -> Network:
    """Most take a picture. The others take a signal, such as sound, that lies down one column or along one row."""
    choose = random.Random(seed).choice
    form = choose(["picture"] * 5 + ["column"] * 2 + ["row"])

    def laid_out(picture: tuple[int, int], signal: int) -> tuple[int, int]:
        return {"picture": picture, "column": (signal, 1), "row": (1, signal)}[form]

    def layer() -> Layer:
        rows, columns = laid_out(choose(_WINDOWS), choose(_TAPS))
        return Layer(
            kind=choose(_KINDS),
            channels=choose(_CHANNELS),
            rows=rows,
            columns=columns,
            stride=choose([1, 1, 1, 1, 1, 2, 2, 3]),
            dilation=choose([1] * 7 + [2]),
            padded=choose([0, 1, 1, 2]),
            variant=choose(range(100)),
            output=choose([0] * 11 + [1]),
        )

    def size() -> tuple[int, ...]:
        return choose([1, 1, 1, 2, 3]), *laid_out((choose(_SIDES), choose(_SIDES)), choose([*_SIDES, 49, 100]))

    sizes = [size()]
    if choose([False, False, True]):
        sizes.append(tuple(choose(pair) for pair in zip(sizes[0], size(), strict=True)))
    scheme = choose(_SCHEMES)
    network = Network(
        layers=tuple(layer() for _ in range(choose(range(2, 9)))),
        sizes=tuple(dict.fromkeys(sizes)),
        channels=choose(_CHANNELS),
        scheme=scheme,
        rounding=choose([Rounding.FLOAT32, *Rounding]) if scheme in (Scheme.INT8, Scheme.INT16X8) else Rounding.FLOAT32,
        threads=choose([1, 1, 2, 3, 4]),
    )
    return _as_backbone(network, random.Random(seed)) if seed % _BACKBONE_EVERY == 2 else network


def _as_backbone(network: Network, generator: random.Random) -> Network:
    """With the wide 3x3 layers and blocks of an image model, for which backends keep algorithms such as Winograd's."""
    choose, between = generator.choice, generator.randint
    layers = (
        layer._replace(kind=choose(_BACKBONE_KINDS), channels=between(24, 72), rows=3, columns=3, dilation=1, padded=1)
        for layer in network.layers
    )
    sizes = ((1, between(12, 30), between(12, 30)) for _ in network.sizes)
    return network._replace(layers=tuple(layers), sizes=tuple(sizes), channels=between(24, 72))


def simpler(network: Network) -> Iterator[Network]:
    """The networks that are one step simpler, the largest steps first."""
    layers, sizes = network.layers, network.sizes
    for index in reversed(range(len(layers) if len(layers) > 1 else 0)):
        yield network._replace(layers=(*layers[:index], *layers[index + 1 :]))
    for size in sizes if len(sizes) > 1 else ():
        yield network._replace(sizes=(size,))
    for changed in _simpler_fields(network):
        yield network._replace(**changed)
    for index, layer in enumerate(layers):
        for changed in _simpler_fields(layer):
            yield network._replace(layers=(*layers[:index], layer._replace(**changed), *layers[index + 1 :]))
    for index, size in enumerate(sizes):
        for axis, length in enumerate(size):
            for shorter in _lower(length, 1):
                changed_size = *size[:axis], shorter, *size[axis + 1 :]
                yield network._replace(sizes=(*sizes[:index], changed_size, *sizes[index + 1 :]))


def _simpler_fields(value: Network | Layer) -> Iterator[dict[str, Any]]:
    for name, field in _changed_fields(value).items():
        if (default := value._field_defaults.get(name)) is not None:
            for other in _lower(field, default) if isinstance(field, int) else [default]:
                yield {name: other}


def _lower(number: int, least: int) -> list[int]:
    return sorted(other for other in {least, number // 2, number - 1} if least <= other < number)
