"""Makes a large feature map twice, where that is cheaper than spilling it.

In a squeeze-and-excite, one reader sums a feature map and another multiplies it by a gate that follows from those sums.
No cascade can hold both readers unless the map is whole in SRAM. So the second may get a copy of the layers that make
the map: one cascade sums it as it passes, and another makes it again once the gate is known.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pocketgraph.delegates.npu.compiler.costs import TRAFFIC_PRICE
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine

_LONGEST_CHAIN = 4
_FITS = 0.85  # The share of SRAM that a whole feature map can take, beside the rings of the layers around it.
_FITS_BESIDE = 0.4  # And that the source of a chain can keep while the chain runs twice.


def with_recomputation(network: Network, machine: Machine, settings: Settings) -> Network:
    layers, late = list(network.layers), _late_readers(network)
    chains: dict[int, list[Layer]] = {}
    repeated: set[Layer] = set()
    for tensor, readers in late.items():
        if tensor.nbytes <= _FITS * machine.sram_bytes or tensor in network.outputs:
            continue
        priced = [
            (_cost(chain, network, machine), chain) for chain in _chains(network, tensor) if repeated.isdisjoint(chain)
        ]
        cost, chain = min(priced, key=lambda item: item[0], default=(0.0, []))
        if not chain or (settings.spill and cost >= TRAFFIC_PRICE * machine.bus_cycles(2 * tensor.nbytes)):
            continue
        repeated.update(chain)
        twins = {layer.output.tensor: replace(layer.output.tensor) for layer in chain}
        copies = (
            replace(layer, output=replace(layer.output, tensor=twins[layer.output.tensor]), repeats=layer)
            for layer in chain
        )
        chains.setdefault(readers[0], []).extend(_reading(layer, twins) for layer in copies)
        for index in readers:
            layers[index] = _reading(layers[index], {tensor: twins[tensor]})
    return replace(
        network, layers=tuple(each for i, layer in enumerate(layers) for each in (*chains.get(i, ()), layer))
    )


def _late_readers(network: Network) -> dict[Storage, list[int]]:
    """The layers that read a tensor row by row, but cannot start until all of it has been made."""
    found: dict[Storage, list[int]] = {}
    ancestors: list[int] = []  # For each layer, a bit for itself and for each layer that it depends on.
    finished: list[int] = []  # And for each that must have run to its end before it starts.
    for index, layer in enumerate(network.layers):
        reads = [
            (read, maker) for read in layer.features if (maker := network.makers.get(read.operand.tensor)) is not None
        ]
        ancestors.append(1 << index)
        finished.append(0)
        for read, maker in reads:
            ancestors[index] |= ancestors[maker]
            finished[index] |= finished[maker] if read.needs[0] else ancestors[maker]
        for tensor in dict.fromkeys(
            read.operand.tensor for read, maker in reads if read.needs[0] and finished[index] >> maker & 1
        ):
            found.setdefault(tensor, []).append(index)
    return {tensor: readers for tensor, readers in found.items() if readers[0] != network.readers[tensor][0]}


def _chains(network: Network, tensor: Storage) -> Iterator[list[Layer]]:
    """The runs of layers of one input each that make a tensor from one that is at most half its size."""
    chain: list[Layer] = []
    source = tensor
    while len(chain) < _LONGEST_CHAIN and source in network.makers:
        chain = [network.layers[network.makers[source]], *chain]
        if len(chain[0].features) != 1:
            return
        source = chain[0].features[0].operand.tensor
        if 2 * source.nbytes <= tensor.nbytes:
            yield chain


def _cost(chain: list[Layer], network: Network, machine: Machine) -> float:
    source, traffic = chain[0].features[0].operand.tensor, sum(layer.parameter_bytes for layer in chain)
    if source.nbytes > _FITS_BESIDE * machine.sram_bytes:
        traffic += source.nbytes * (2 if source in network.makers else 1)
    works = [layer.work(machine) for layer in chain]
    return sum(work.mac_cycles + work.other_cycles for work in works) + TRAFFIC_PRICE * machine.bus_cycles(traffic)


def _reading(layer: Layer, twins: dict[Storage, Storage]) -> Layer:
    reads = {
        name: replace(read, operand=replace(read.operand, tensor=twins.get(read.operand.tensor, read.operand.tensor)))
        for name, read in layer.reads.items()
    }
    return replace(layer, reads=reads)
