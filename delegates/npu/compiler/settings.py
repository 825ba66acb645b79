"""The compiler's switches. Each optimization has one, so that its worth can be measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    fuse_tables: bool = True
    """Apply a table activation in the output stage of the convolution before it, or in the concat after it."""
    reorder: bool = True
    """Order branches for the lowest peak of live bytes."""
    keep_on_chip: bool = True
    """Leave whole feature maps in SRAM between groups."""
    cascade: bool = True
    """Run several layers stripe by stripe, through rolling buffers."""
    cascade_branches: bool = True
    """Carry a cascade through tensors that have more than one reader."""
    best_cuts: bool = True
    """Choose the groups by dynamic programming. Otherwise take, each time, the shortest that spills nothing."""
    double_buffer: bool = True
    """Give each buffer that a DMA fills or drains room for the next stripe or slice."""
    prefetch: bool = True
    """Load weights into spare SRAM while earlier layers run."""

    # What follows constrains the schedule, to ask how little SRAM a model can do with.
    spill: bool = True
    """Whether feature maps may go to DRAM at all."""
    resident_edges: bool = False
    """Hold each input whole in SRAM from the start, and each output to the end, as on a chip with no DRAM."""


SWITCHES = (
    "fuse_tables",
    "reorder",
    "keep_on_chip",
    "cascade",
    "cascade_branches",
    "best_cuts",
    "double_buffer",
    "prefetch",
)
