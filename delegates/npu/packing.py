"""How weights are stored in DRAM: a Golomb-Rice code, which the DMA's decoder undoes on the way into SRAM.

A weight less `centre` is folded onto 0, 1, 2, ... in the order 0, -1, 1, -2, ... A packed run of weights then holds,
each from a whole byte:

- if `sparse`, a bit for each weight that says whether it is other than 0. The rest is of those weights, less 1.
- `bits` planes, each with one of the low bits of every weight.
- if `unary`, the high bits of each weight, as that many 0s and a 1.

Plain int4 is four planes and nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pocketgraph.delegates.npu.machine import ceil_div
from pocketgraph.schema.errors import require
from pocketgraph.schema.types import Array

_WORTHWHILE = 0.98  # Of their size, that packed weights must come under.
_PADDING_BITS = 64


@dataclass(frozen=True)
class Codec:
    centre: int
    """A byte."""
    bits: int
    unary: bool = False
    sparse: bool = False

    @property
    def is_legal(self) -> bool:
        return 0 <= self.centre < 256 and 0 <= self.bits < 8

    def size(self, weights: Array) -> int:
        """The bytes that `pack` gives. `Error` if it would lose a bit."""
        codes = self._codes(weights)
        high = int(np.add.reduce(codes >> self.bits, dtype=np.int64))
        require(self.unary or not high, "weights do not fit their code")
        planes = self.sparse * ceil_div(weights.size, 8) + self.bits * ceil_div(codes.size, 8)
        return planes + self.unary * ceil_div(codes.size + high, 8)

    def pack(self, weights: Array) -> Array:
        codes = self._codes(weights)
        parts = [np.packbits(_folded(weights, self.centre))] if self.sparse else []
        parts.append(np.packbits(codes & _PLANES[: self.bits], axis=1).ravel())
        if self.unary and codes.size:
            ends = np.cumsum((codes >> self.bits).astype(np.intp) + 1)
            marks = np.zeros(ends[-1] + 1, np.uint8)
            marks[ends] = 1
            parts.append(np.packbits(marks[1:]))
        return np.concatenate(parts)

    def unpack(self, packed: Array, count: int) -> Array:
        """The weights' bytes."""
        at = self.sparse * ceil_div(count, 8)
        places = np.flatnonzero(np.unpackbits(packed[:at], count=count)) if self.sparse else np.arange(count)
        plane = ceil_div(len(places), 8)
        planes = packed[at : at + self.bits * plane].reshape(self.bits, plane)
        codes = np.bitwise_or.reduce(np.unpackbits(planes, axis=1, count=len(places)) * _PLANES[: self.bits], axis=0)
        if self.unary:
            ends = np.flatnonzero(np.unpackbits(packed[at + planes.size :]).view(bool))
            codes |= (np.diff(ends, prepend=-1) - 1).astype(np.uint8) << self.bits
        folded = np.zeros(count, np.uint8)
        folded[places] = codes + self.sparse
        return np.asarray(((folded >> 1) ^ -(folded & 1)) + np.uint8(self.centre))

    def _codes(self, weights: Array) -> Array:
        folded = _folded(weights, self.centre)
        return folded[folded != 0] - np.uint8(1) if self.sparse else folded


NIBBLES = Codec(0, 4)
_PLANES = (1 << np.arange(8)).astype(np.uint8)[:, None]


def best_codec(weights: Array, zero_point: int) -> Codec | None:
    """The one that packs these 8-bit integers smallest, or None if they are as well left as they are."""
    centre = zero_point % 256
    counts, sizes = np.bincount(_folded(weights, centre), minlength=256), {}
    for sparse in False, True:
        coded = counts[sparse:]
        for bits in range(8):
            high = int(coded @ (np.arange(len(coded)) >> bits))
            size = sparse * weights.size + (bits + (high > 0)) * int(coded.sum()) + high
            sizes[Codec(centre, bits, high > 0, sparse)] = size or np.inf  # Every run must take a byte.
    best = min(sizes, key=sizes.__getitem__)
    return best if sizes[best] + _PADDING_BITS < _WORTHWHILE * 8 * weights.size else None


def _folded(weights: Array, centre: int) -> Array:
    signed = weights.reshape(-1).view(np.int8)
    if centre:
        signed = signed - np.uint8(centre).view(np.int8)
    return np.asarray((signed + signed) ^ (signed >> 7)).view(np.uint8)
