"""The instruction set: each instruction's fields, what makes it legal, and its cycles.

Instructions name bytes, never tensors. `simulator/arithmetic.py` says what each computes. An instruction writes its
field `target` and reads its other views. All views are in SRAM, but the source of a load and the target of a store.
"""

from pocketgraph.delegates.npu.isa.base import Instruction, Operation, Trap, Wait
from pocketgraph.delegates.npu.isa.fields import Scaling, Stage, Window, pack_multiplier, unpack_multiplier
from pocketgraph.delegates.npu.isa.matrix import Convolve, Depthwise, Matmul
from pocketgraph.delegates.npu.isa.transfers import DecodeWeights, Load, LoadRows, LoadWeights, Store, Transfer
from pocketgraph.delegates.npu.isa.vector import (
    Add,
    AddFixed,
    Combine,
    Copy,
    Fill,
    Gather,
    Multiply,
    Normalize,
    Pool,
    Reduce,
    Resample,
    Rescale,
    Softmax,
)

__all__ = [
    "OPCODES",
    "Add",
    "AddFixed",
    "Combine",
    "Convolve",
    "Copy",
    "DecodeWeights",
    "Depthwise",
    "Fill",
    "Gather",
    "Instruction",
    "Load",
    "LoadRows",
    "LoadWeights",
    "Matmul",
    "Multiply",
    "Normalize",
    "Operation",
    "Pool",
    "Reduce",
    "Resample",
    "Rescale",
    "Scaling",
    "Softmax",
    "Stage",
    "Store",
    "Transfer",
    "Trap",
    "Wait",
    "Window",
    "pack_multiplier",
    "unpack_multiplier",
]

OPCODES: tuple[type[Instruction], ...] = (
    *(Wait, LoadWeights, DecodeWeights, Load, LoadRows, Store),
    *(Convolve, Depthwise, Matmul),
    *(Pool, Reduce, Add, AddFixed, Multiply, Softmax, Normalize, Resample, Gather, Copy, Fill, Rescale),
)
"""An instruction's opcode is its position here."""
