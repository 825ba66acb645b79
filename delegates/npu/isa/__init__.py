"""The instruction set: each instruction's fields, what makes it legal, and its cycles.

Instructions name bytes, never tensors. `simulator/arithmetic.py` says what each computes. An instruction writes its
field `target` and reads its other views. All views are in SRAM, but the source of a load and the target of a store.
"""

from pocketgraph.delegates.npu.isa.base import Instruction, Load, LoadWeights, Operation, Store, Transfer, Trap, Wait
from pocketgraph.delegates.npu.isa.fields import Pair, Scaling, Stage, Window, pack_multiplier, unpack_multiplier
from pocketgraph.delegates.npu.isa.matrix import Convolve, Depthwise, Matmul
from pocketgraph.delegates.npu.isa.vector import (
    Add,
    AddFixed,
    Combine,
    Copy,
    Fill,
    Multiply,
    Pool,
    Reduce,
    Resample,
    Softmax,
)

__all__ = [
    "OPCODES",
    "Add",
    "AddFixed",
    "Combine",
    "Convolve",
    "Copy",
    "Depthwise",
    "Fill",
    "Instruction",
    "Load",
    "LoadWeights",
    "Matmul",
    "Multiply",
    "Operation",
    "Pair",
    "Pool",
    "Reduce",
    "Resample",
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
    *(Wait, LoadWeights, Load, Store),
    *(Convolve, Depthwise, Matmul),
    *(Pool, Reduce, Add, AddFixed, Multiply, Softmax, Resample, Copy, Fill),
)
"""An instruction's opcode is its position here."""
