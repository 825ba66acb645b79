"""Orders the layers of parallel branches for the lowest peak of live feature maps.

It is a beam search over the sets of layers that can have run. The source's order stays unless another is lower.
A layer that only shrinks a tensor several times then moves up to just after its maker, so that one cascade holds both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pocketgraph.delegates.npu.compiler.network import Network

_BEAM = 32
_SHRINKS = 3


@dataclass(frozen=True)
class _Prefix:
    peak: int
    live: int
    order: tuple[int, ...]
    done: int  # A bit for each layer.
    ready: frozenset[int]


def reorder(network: Network) -> Network:
    layers, makers = network.layers, network.makers
    inputs = [{read.operand.tensor for read in layer.features} & makers.keys() for layer in layers]
    needs = [_bits([makers[tensor] for tensor in tensors]) for tensors in inputs]
    read_by = {tensor: _bits(readers) for tensor, readers in network.readers.items()}

    def then(prefix: _Prefix, index: int) -> _Prefix:
        done, made = prefix.done | 1 << index, layers[index].output.tensor
        live = prefix.live + made.nbytes
        freed = sum(tensor.nbytes for tensor in (*inputs[index], made) if not read_by[tensor] & ~done)
        ready = (prefix.ready - {index}).union(reader for reader in network.readers[made] if not needs[reader] & ~done)
        return _Prefix(max(prefix.peak, live), live - freed, (*prefix.order, index), done, ready)

    source = _Prefix(0, 0, (), 0, frozenset(index for index, need in enumerate(needs) if not need))
    beam = [source]
    for index in range(len(layers)):
        source = then(source, index)
        longer = (then(prefix, layer) for prefix in beam for layer in sorted(prefix.ready)[:_BEAM])
        best_of_set: dict[int, _Prefix] = {}
        for prefix in sorted(longer, key=lambda prefix: (prefix.peak, prefix.live, prefix.order)):
            best_of_set.setdefault(prefix.done, prefix)
        beam = list(best_of_set.values())[:_BEAM]
    places = {index: float(place) for place, index in enumerate(min(source, beam[0], key=lambda each: each.peak).order)}
    for index, layer in enumerate(layers):
        if (
            len(inputs[index]) == 1 == len(layer.reads)
            and _SHRINKS * layer.output.nbytes <= layer.features[0].operand.nbytes
        ):
            places[index] = places[makers[layer.features[0].operand.tensor]] + 1 / (len(layers) + 1)
    return replace(network, layers=tuple(layers[index] for index in sorted(places, key=places.__getitem__)))


def _bits(positions: Sequence[int]) -> int:
    return sum(1 << position for position in set(positions))
