"""What a device profile holds. Each field is a key of the TOML file, and `loader` validates by these types.

Every number is positive. profiles/phone.toml explains each key.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, kw_only=True)
class Cpu:
    float_gmacs: float
    int8_gmacs: float
    memory_gb_per_s: float
    op_us: float


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """What the partitioner knows of any processor beside the CPU."""

    ops: tuple[str, ...] = ("*",)
    exclude_ops: tuple[str, ...] = ()
    types: tuple[str, ...] = ("*",)
    launch_us: float
    transfer_gb_per_s: float

    def has_op(self, name: str) -> bool:
        return _matches(name, self.ops) and not _matches(name, self.exclude_ops)

    def has_type(self, name: str) -> bool:
        return _matches(name, self.types)


@dataclass(frozen=True, kw_only=True)
class Gpu(Accelerator):
    float_gmacs: float
    int8_gmacs: float
    memory_gb_per_s: float
    op_us: float
    max_buffer_mib: int


@dataclass(frozen=True, kw_only=True)
class Npu(Accelerator):
    clock_mhz: float
    macs_per_cycle: int
    vector_lanes: int
    sram_kib: int
    dram_bytes_per_cycle: int
    dram_latency_cycles: int
    decoder_weights_per_cycle: int = 16
    max_stride: int
    max_kernel: int
    mac_pj: float
    vector_pj: float
    sram_byte_pj: float
    dram_byte_pj: float


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A device that a model is compiled for: a CPU, and perhaps a GPU, an NPU and processors of plug-in delegates."""

    name: str
    description: str = ""
    cpu: Cpu
    gpu: Gpu | None = None
    npu: Npu | None = None
    plugins: tuple[tuple[str, Accelerator], ...] = ()

    @property
    def accelerators(self) -> dict[str, Accelerator]:
        """Every processor but the CPU, by the name of its delegate."""
        every = [("npu", self.npu), ("gpu", self.gpu), *self.plugins]
        return {name: accelerator for name, accelerator in every if accelerator is not None}

    def to_toml(self) -> str:
        """The whole profile, with no `base`: `parse_profile` gives it back."""
        import tomli_w  # Running a model reads a profile, but never writes one.

        document = dataclasses.asdict(self)
        document["plugins"] = dict(document["plugins"])
        return tomli_w.dumps({key: value for key, value in document.items() if value not in (None, {})})


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
