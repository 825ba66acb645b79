"""How a layer is cut into tasks and chunks, and which algorithm it gets: from its shape and the cache alone.

None of these choices changes an integer result, and only the choice of Winograd's algorithm changes a float one.
"""

from __future__ import annotations

from typing import NamedTuple

from pocketgraph.delegates.cpu.abi import PG, Struct
from pocketgraph.delegates.cpu.target import Target

TILE_ROWS = 24
"""A multiple of the height of every tile."""
_FINISHED_ROWS, _MOST_ROWS = 48, 240
_BYTES_PER_CYCLE = 5
"""What one core draws from beyond its own caches."""


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit


def step_cycles(arithmetic: int, target: Target) -> float:
    """Of one step of one vector, at two instructions a cycle."""
    if arithmetic == PG.PAIRS:
        return 0.5 if target.kernels.has_vnni else 1
    return 2 / target.kernels.dot if arithmetic == PG.BYTES else 0.5


class Window(NamedTuple):
    height: int
    width: int
    out_height: int
    out_width: int
    kernel_y: int = 1
    kernel_x: int = 1
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1
    pad_top: int = 0
    pad_left: int = 0

    @property
    def struct(self) -> Struct:
        return Struct("pg_window", **self._asdict())

    @property
    def taps(self) -> int:
        return self.kernel_y * self.kernel_x

    @property
    def pixels(self) -> int:
        return self.out_height * self.out_width

    @property
    def halo(self) -> int:
        """Input lines that neighbouring strips both read."""
        return max((self.kernel_y - 1) * self.dilation_y + 1 - self.stride_y, 0)

    @property
    def is_whole_image(self) -> bool:
        return self == Window(self.height, self.width, 1, 1, self.height, self.width)

    @property
    def is_pointwise(self) -> bool:
        return self == Window(self.height, self.width, self.height, self.width)


class Product(NamedTuple):
    """The shape of a convolution as a kernel runs it."""

    window: Window
    images: int
    groups: int
    inputs: int
    outputs: int
    """Like `inputs`, the channels of one group."""
    arithmetic: int

    @property
    def read_size(self) -> int:
        return 4 if self.arithmetic == PG.FLOAT else 2 if self.arithmetic == PG.PAIRS else 1

    @property
    def depth(self) -> int:
        """No fewer than its steps."""
        return self.window.taps * round_up(self.inputs * self.read_size, 8 if self.read_size == 1 else 4) // 4

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.outputs * self.depth * 4

    def cycles(self, target: Target) -> float:
        """The steps, an epilogue, and the weights' way from memory."""
        vectors = self.images * self.window.pixels * self.groups * divide_up(self.outputs, target.kernels.lanes)
        return (
            vectors * (self.depth * step_cycles(self.arithmetic, target) + 3) + self.weight_bytes / _BYTES_PER_CYCLE / 2
        )


class Split(NamedTuple):
    images: int
    lines: int
    parts: int = 1

    @property
    def struct(self) -> Struct:
        return Struct("pg_split", images=self.images, lines=self.lines, parts=self.parts)


def chunking(depth: int, rows: int, expanded: bool, target: Target) -> tuple[int, int]:
    """The steps of a chunk of weights, which are even, and the rows that are finished at a time.

    A chunk shares the second-level cache with the next one and with the rows. Weights that are expanded for only a few
    rows go through the first-level cache.
    """
    step_bytes = 4 * target.kernels.columns
    most = max(
        (min(16 << 10, target.cache_bytes // 6) if expanded and rows <= TILE_ROWS else target.cache_bytes // 6)
        // step_bytes,
        2,
    )
    chunk = round_up(divide_up(depth, divide_up(depth, most)), 2)
    return chunk, min(rows, _FINISHED_ROWS if depth <= most else _MOST_ROWS)


def _cut(images: int, height: int, most: int, panels: int, by_panels: bool, threads: int, multiple: int = 1) -> Split:
    """Even strips of at most about `most` lines, in a count that threads can share; or else shared panels."""
    strips = divide_up(height, max(most, 1))
    if images * strips % threads == 0 or images * strips >= 4 * threads:
        parts = 1
    elif by_panels or height < threads:
        parts = min(panels, threads)
    else:
        strips, parts = min(round_up(strips, threads), height), 1
    return Split(images, min(round_up(divide_up(height, strips), multiple), height), parts)


def _threads(cycles: float, target: Target) -> int:
    return max(min(target.threads, int(2 * cycles / target.shared_cycles)), 1)


def _shares_evenly(panels: int, threads: int) -> bool:
    return round_up(panels, threads) <= 1.15 * panels


def split_product(p: Product, target: Target) -> Split:
    """Every strip reads all weights, so strips grow with the weights until they fill half the cache."""
    w, threads = p.window, _threads(p.cycles(target), target)
    line_bytes = w.stride_y * w.width * p.groups * p.inputs * p.read_size
    budget = min(max(p.weight_bytes, 16 << 10), target.cache_bytes // 2)
    most = max(
        budget // line_bytes,
        divide_up(min(96, target.cache_bytes >> 12), w.out_width),
        min(2 * w.halo, target.cache_bytes // 2 // line_bytes),
    )
    panels = p.groups * divide_up(p.outputs, target.kernels.columns)
    by_panels = p.weight_bytes > line_bytes * w.out_height and (
        _shares_evenly(panels, threads) or w.pixels < TILE_ROWS * threads
    )
    return _cut(p.images, w.out_height, most, panels, by_panels, threads, 6 if w.out_width == 1 else 1)


def _winograd_rows(p: Product, tile: int, target: Target) -> int:
    """Rows of tiles in a strip. Small weights stay in the cache beside it; large ones stream, so it should be long."""
    points, across = (tile + 2) ** 2, divide_up(p.window.out_width, tile)
    row_bytes = across * points * (p.inputs * p.read_size + 4 * min(p.outputs, target.kernels.columns))
    weight_bytes = points * p.inputs * p.outputs * p.read_size
    if weight_bytes <= target.cache_bytes * 0.6:
        return max(int(target.cache_bytes * 0.8 - weight_bytes) // 2 // row_bytes, divide_up(12, across))
    return max(target.cache_bytes // row_bytes, divide_up(TILE_ROWS, across))


def split_winograd(p: Product, tile: int, target: Target) -> Split:
    rows, threads = divide_up(p.window.out_height, tile), _threads(p.cycles(target), target)
    panels, tiles = divide_up(p.outputs, target.kernels.columns), rows * divide_up(p.window.out_width, tile)
    by_panels = p.outputs > 2 * tiles and _shares_evenly(panels, threads)
    return _cut(p.images, rows, _winograd_rows(p, tile, target), panels, by_panels, threads)


def winograd_tiles(p: Product, target: Target) -> list[int]:
    """The sizes of tile that should beat the direct product on one image, best first."""
    w, lanes = p.window, target.kernels.lanes
    shape = w.kernel_y, w.kernel_x, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x, p.groups
    if shape != (3, 3, 1, 1, 1, 1, 1) or p.inputs < 16 or lanes == 1:
        return []
    real, vectors = p.arithmetic == PG.FLOAT, divide_up(p.outputs, lanes)
    step = step_cycles(PG.FLOAT if real else PG.PAIRS, target)
    steps = p.inputs if real else divide_up(p.inputs, 2)

    def overlapped(compute: float, weight_bytes: float) -> float:
        fetch = weight_bytes / _BYTES_PER_CYCLE
        return max(compute, fetch) + 0.2 * min(compute, fetch)

    def cycles(tile: int) -> float:
        rows, points = divide_up(w.out_height, tile), (tile + 2) ** 2
        tiles, weight_bytes = rows * divide_up(w.out_width, tile), 4 * points * steps * p.outputs
        passes = divide_up(rows, _winograd_rows(p, tile, target)) if weight_bytes > target.cache_bytes * 0.6 else 1
        transforms = tiles * points * 6 * (divide_up(steps, lanes) + vectors)
        return transforms + overlapped(1.1 * tiles * points * vectors * (steps * step + 2), passes * weight_bytes)

    products = w.pixels * vectors * p.depth * step_cycles(p.arithmetic, target)
    direct = overlapped(products, 9 * p.inputs * p.outputs * (4 if real else 1))
    return sorted((tile for tile in (2, 4) if cycles(tile) < 0.9 * direct), key=cycles)


def is_thin(p: Product, target: Target) -> bool:
    """Whether vectors along the window beat one vector of outputs. A partial vector costs about as much as three."""
    w, lanes = p.window, target.kernels.lanes
    run = p.inputs * (w.kernel_x if w.dilation_x == 1 else 1)
    vectors = p.depth // run * (run // lanes + 3 * (run % lanes > 0))
    return p.groups == 1 and 2 * p.outputs <= lanes and p.outputs * (vectors + 6) < 0.7 * p.depth


def filters_bytes(w: Window, expanded: bool) -> bool:
    """Whether a depthwise window has a filter of bytes, and that saves instructions.

    After a convolution it does not for 3x3 with stride 2, since four inputs are narrowed to int8 for each output.
    """
    across = w.stride_x <= 2 if w.kernel_x in (3, 5) else (w.kernel_x, w.stride_x) == (7, 1)
    return across and w.dilation_x == 1 and w.kernel_y <= 7 and not (expanded and w.stride_x == 2 and w.kernel_x == 3)


def block_cycles(middle: Product, others: list[Product], target: Target) -> float:
    vectors = middle.images * middle.window.pixels * divide_up(middle.groups, target.kernels.lanes)
    return vectors * (middle.window.taps / 2 + 4) + sum(other.cycles(target) for other in others)


def split_block(expand: Product | None, middle: Product, project: Product | None, target: Target) -> Split | None:
    """None if the last layer is better run by itself, because strips for every thread would be too short.

    Strips compute their halo again, so they fill half the cache, or more if that is too few lines.
    """
    w, kernels = middle.window, target.kernels
    others = [layer for layer in (expand, project) if layer]
    threads = _threads(block_cycles(middle, others, target), target)
    plane_line = (
        (w.width + w.kernel_x) * middle.read_size * min(round_up(middle.groups, kernels.lanes), kernels.columns)
    )
    filtered_line = w.out_width * middle.groups * project.read_size if project else 0
    budget = target.cache_bytes // 2 if expand else target.cache_bytes // 8
    most = max((budget - w.halo * plane_line) // (w.stride_y * plane_line + filtered_line), 1)
    if not project:
        panels = divide_up(middle.groups, kernels.columns)
        by_panels = _shares_evenly(panels, threads) and w.out_height < 16 * threads
        return _cut(middle.images, w.out_height, max(most, 2 * w.halo), panels, by_panels, threads)
    least = max(divide_up(96, w.out_width), divide_up(3 * w.halo, w.stride_y) if expand else 1)
    tallest = max(most, divide_up(w.out_height, max(w.out_height // least, 1)))
    split = _cut(middle.images, w.out_height, tallest, 1, False, threads)
    enough = middle.images * divide_up(w.out_height, split.lines) >= threads
    return split if enough and split.lines >= min(least, w.out_height) else None
