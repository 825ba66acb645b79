"""The compiler's switches. Each optimization has one, so that its worth can be measured."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Switches:
    fuse_tables: bool = True
    """Apply a table activation in the output stage of the convolution before it."""
    in_place: bool = True
    """Make the parts of a concat or a channel shuffle in their places, and read splits and transposes in theirs."""
    reorder: bool = True
    """Order branches for the lowest peak of live bytes."""
    recompute: bool = True
    """Make a feature map twice rather than spill it, where that is cheaper."""
    keep_on_chip: bool = True
    """Leave whole feature maps in SRAM between groups."""
    overwrite: bool = True
    """Let an elementwise layer write over an input that nothing needs any more."""
    cascade: bool = True
    """Run several layers stripe by stripe, through rolling buffers."""
    cascade_branches: bool = True
    """Carry a cascade through tensors that have more than one reader."""
    column_strips: bool = True
    """Cut a group into strips of columns, and compute their overlaps twice."""
    slice_cascades: bool = True
    """Cut cascades into slices of channels, as a single layer always can be."""
    stream_weights: bool = True
    """Let a cascade load a layer's weights anew for each tile, and so hold only one layer's."""
    best_cuts: bool = True
    """Choose the groups by dynamic programming. Otherwise take, each time, the shortest that spills nothing."""
    double_buffer: bool = True
    """Give each buffer that a DMA fills or drains room for the next stripe or slice."""
    prefetch: bool = True
    """Load weights into spare SRAM while earlier layers run."""
    compress_weights: bool = True
    """Store weights in DRAM in the code that packs them smallest."""


@dataclass(frozen=True)
class Settings(Switches):
    """With constraints on the schedule, to ask how little SRAM a model can do with."""

    spill: bool = True
    """Whether feature maps may go to DRAM at all."""
    resident_edges: bool = False
    """Hold each input whole in SRAM from the start, and each output to the end, as on a chip with no DRAM."""


SWITCHES = tuple(field.name for field in fields(Switches))
