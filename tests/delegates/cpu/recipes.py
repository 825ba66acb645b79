"""Random graphs for the property tests. Each recipe draws its sizes from the maker's seeded generator."""

import numpy as np

from pocketgraph.runtime.conformance.cases import Storage, block_weight, cached
from pocketgraph.schema import ops
from pocketgraph.schema.types import DType, Quantization

CLAMPS = ops.UNBOUNDED, ops.RELU.bounds, ops.RELU6.bounds, (-0.7, 1.1)
CHANNELS = 1, 2, 3, 5, 8, 13, 16, 17, 24, 31, 32, 40, 49, 64, 71, 96


def pick(m, *choices):
    return choices[m.random.integers(len(choices))]


def between(m, low, high):
    return int(m.random.integers(low, high + 1))


def pair(m, low, high):
    return between(m, low, high), between(m, low, high)


def image(m, channels, least=(1, 1)):
    return m.input(pick(m, 1, 1, 2), least[0] + between(m, 0, 14), least[1] + between(m, 0, 19), channels)


def window(m):
    """A kernel, strides, dilations, padding, and the least image that they fit."""
    kernel = pick(m, (1, 1), (3, 3), (3, 3), (5, 5), pair(m, 1, 7))
    strides, dilations = pick(m, (1, 1), (1, 1), (2, 2), pair(m, 1, 4)), pick(m, (1, 1), (1, 1), pair(m, 1, 3))
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padding = tuple(pick(m, 0, size // 2, size // 2, between(m, 0, size - 1)) for size in reach for _ in range(2))
    least = max(reach[0] - sum(padding[:2]), 1), max(reach[1] - sum(padding[2:]), 1)
    return kernel, strides, dilations, padding, least


def activated(m, x):
    op = pick(m, None, None, None, ops.Unary(ops.UnaryKind.HARD_SWISH), ops.Unary(ops.UnaryKind.SILU), ops.RELU)
    return m(op, x) if op else x


def summed(m, x, other=None):
    operands = x, other or m.input(*x.shape)
    return m(ops.Binary(ops.BinaryKind.ADD, pick(m, *CLAMPS)), *operands[:: pick(m, 1, -1)])


def finished(m, x):
    x = activated(m, x)
    return summed(m, x) if pick(m, True, False, False) else x


def convolution(m):
    kernel, strides, dilations, padding, least = window(m)
    groups = pick(m, 1, 1, 1, 2, 3, 8)
    inputs, outputs = (pick(m, *CHANNELS[: 16 if groups == 1 else 8]) for _ in range(2))
    op = ops.Conv(strides, padding, dilations, groups, pick(m, *CLAMPS))
    x = image(m, groups * inputs, least)
    return finished(m, m.layer(op, x, groups * outputs, *kernel, inputs, bias=pick(m, True, True, False)))


def three_by_three(m):
    """Wide enough for Winograd's algorithm. Narrow groups are merged into one first."""
    inputs, (groups, outputs) = pick(m, 16, 23, 32, 50), pick(m, (1, 16), (1, 29), (1, 64), (1, 70), (2, 8))
    op = ops.Conv((1, 1), pick(m, (1, 1, 1, 1), (0, 0, 0, 0), (2, 0, 0, 1)), groups=groups, clamp=pick(m, *CLAMPS))
    return finished(m, m.layer(op, image(m, groups * inputs, (5, 5)), outputs, 3, 3, inputs))


def depthwise(m):
    kernel, strides, dilations, padding, least = window(m)
    channels = pick(m, *CHANNELS[1:])
    op = ops.Conv(strides, padding, dilations, channels, pick(m, *CLAMPS))
    return finished(m, m.layer(op, image(m, channels, least), channels, *kernel, 1))


def inverted_residual(m):
    """With or without its first and last layers. The first may be a network's stem."""
    kernel, strides, dilations, padding, least = window(m)
    narrow, wide, first = pick(m, *CHANNELS[:10]), pick(m, *CHANNELS[1:]), pick(m, 0, 1, 1, 1, 3)
    x = y = image(m, narrow if first else wide, least)
    if first:
        op = ops.Conv(padding=(first // 2,) * 4, clamp=pick(m, *CLAMPS))
        y = activated(m, m.layer(op, x, wide, first, first, narrow))
    y = activated(m, m.layer(ops.Conv(strides, padding, dilations, wide, pick(m, *CLAMPS)), y, wide, *kernel, 1))
    if pick(m, True, False, False):
        return y
    y = m.layer(ops.Conv(clamp=pick(m, *CLAMPS)), y, narrow, 1, 1, wide)
    return summed(m, y, x if x.shape == y.shape else None) if pick(m, True, False) else y


def real_layer(m, op, x, *shape):
    """An integer layer that gives floats."""
    m.layer(op, x, *shape)
    return m.stored(op, None, *m.builder.nodes.pop().inputs)


def rescaled(m, x):
    """From floats to int8, with or without a factor and an offset, for each channel or for all."""
    for op in ops.MUL, ops.ADD:
        if shape := pick(m, (), (1,), x.shape[-1:], x.shape[-1:]):
            numbers = m.builder.constant(m.random.uniform(-2, 2, shape).astype(np.float32))
            x = m(op, *(x, numbers)[:: pick(m, 1, -1)])
    return m.stored(ops.Quantize(), m.spanning(m.arrays[x]), x)


def channel_scales(m, functions=(None, ops.RELU), float_filter=False):
    """An inverted residual whose layers round by themselves, or give floats that are then scaled and rounded."""

    def layer(op, x, *shape, rounds=True):
        op = op.changed(clamp=pick(m, *CLAMPS))
        if x.quantization is None:
            y = m.stored(op, None, x, m.builder.constant(m.random.normal(0, 0.3, shape).astype(np.float32)))
        elif rounds and pick(m, True, False, False):
            return m.layer(op, x, *shape)
        else:
            y = real_layer(m, op, x, *shape)
        y = m(function, y) if (function := pick(m, *functions)) else y
        return rescaled(m, y) if rounds else y

    kernel, strides, dilations, padding, least = window(m)
    narrow, wide, first = pick(m, *CHANNELS), pick(m, *CHANNELS[3:]), pick(m, 1, 1, 1, 3)
    x = layer(
        ops.Conv(padding=(first // 2,) * 4),
        image(m, narrow, least),
        wide,
        first,
        first,
        narrow,
        rounds=not float_filter,
    )
    x = layer(ops.Conv(strides, padding, dilations, wide), x, wide, *kernel, 1)
    return layer(ops.Conv(), x, narrow, 1, 1, wide, rounds=pick(m, True, False)) if pick(m, True, True, False) else x


def transposed_convolution(m):
    kernel, strides, groups = pair(m, 1, 5), pair(m, 1, 3), pick(m, 1, 1, 2, 5)
    inputs, outputs = pick(m, *CHANNELS[:8]), pick(m, *CHANNELS[:8])
    crop = tuple(between(m, -1, 1) for _ in range(4))
    op = ops.ConvTranspose(strides, crop, pick(m, (1, 1), pair(m, 1, 2)), groups, pick(m, *CLAMPS))
    return finished(m, m.layer(op, image(m, groups * inputs, (3, 3)), groups * outputs, *kernel, inputs))


def linear(m):
    inputs, outputs = pick(m, *CHANNELS, 130, 512, 1100), pick(m, *CHANNELS, 150)
    x = m.input(*pick(m, (1,), (2,), (between(m, 3, 70),), pair(m, 1, 9)), inputs)
    y = m.layer(ops.Linear(pick(m, *CLAMPS)), x, outputs, inputs, bias=pick(m, True, False))
    return m(ops.Unary(ops.UnaryKind.GELU), y) if pick(m, True, False, False) else finished(m, y)


def integer_norm(m):
    length, epsilon = pick(m, 1, 2, 7, 64, 333), pick(m, 0.0, 1e-12, 1e-5, 10.0)
    op, count = pick(m, (ops.LayerNorm(epsilon, True), 2), (ops.RmsNorm(epsilon, True), 1))
    return m(op, m.input(between(m, 1, 9), length), *(m.constant(length) for _ in range(count)))


def matmul(m):
    rows, depth, columns = (between(m, 1, 75) for _ in range(3))
    batches, swapped = pick(m, ((), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((3,), ())), pick(m, True, False)
    second = (columns, depth) if swapped else (depth, columns)
    return m(ops.Matmul(swapped), m.input(*batches[0], rows, depth), m.input(*batches[1], *second))


def pooling(m):
    kernel, strides, dilations, padding, least = window(m)
    x = image(m, pick(m, *CHANNELS), least)
    if dilations != (1, 1) or pick(m, True, False):
        return m(ops.MaxPool(kernel, strides, padding, dilations), x)
    return m(ops.AveragePool(kernel, strides, padding, pick(m, padding, ops.NO_PADDING)), x)


def gate(m):
    """Squeeze and excite."""
    channels, squeezed = pick(m, *CHANNELS), pick(m, *CHANNELS[:8])
    x = image(m, channels)
    mean = m(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x)
    narrow = m.layer(ops.Conv(clamp=ops.RELU.bounds), mean, squeezed, 1, 1, channels)
    weights = m.layer(ops.Conv(), narrow, channels, 1, 1, squeezed)
    gated = m(ops.MUL, x, m(ops.Unary(ops.UnaryKind.HARD_SIGMOID), weights))
    return m.layer(ops.Conv(), gated, squeezed, 1, 1, channels)


def arithmetic(m):
    shape = [between(m, 1, 6) for _ in range(between(m, 0, 3))] + [pick(m, *CHANNELS)]
    other = [pick(m, size, size, 1) for size in shape[between(m, 0, len(shape)) :]]
    operands = m.input(*shape), pick(m, m.input, m.constant)(*other)
    kind = ops.BinaryKind(pick(m, "add", "sub", "mul", "maximum", "prelu"))
    return activated(m, m(ops.Binary(kind, pick(m, *CLAMPS)), *operands[:: pick(m, 1, -1)]))


def affine(m):
    x = image(m, pick(m, *CHANNELS))
    x = pick(m, x, m(ops.Slice((0, 0, 0, 0), (*x.shape[:3], (x.shape[3] + 1) // 2), (1, 1, 1, 1)), x))
    factor, offset = (m.constant(*pick(m, (), x.shape[3:], (1, 1, x.shape[3]))) for _ in range(2))
    return m(ops.Binary(ops.BinaryKind.ADD, pick(m, *CLAMPS)), offset, m(ops.MUL, x, factor))


def huge_biases(m):
    """As other converters write for dead channels: at the ends of int32, with a scale that brings them into range."""
    channels, kernel = pick(m, *CHANNELS[2:]), pick(m, 1, 3, 5)
    x, groups = image(m, channels, (kernel, kernel)), pick(m, 1, channels)
    elements = m.random.integers(-127, 128, (channels, kernel, kernel, channels // groups))
    biases = m.random.choice([-(2**31), 2**31 - 1, 2**30 + 1, 2**24 + 1, 7], channels)
    steps = m.random.integers(1, 100, channels) + m.random.choice([0, 0.5], channels)  # Half lie on a tie.
    scales = steps / (abs(biases) + 9999) / x.quantization.scale
    weight = m.builder.constant(elements, Quantization(DType.INT8, scales, 0, 0))
    bias = m.builder.constant(biases, Quantization(DType.INT32, scales * x.quantization.scale, 0, 0))
    return m.stored(ops.Conv(groups=groups), Quantization(DType.INT8, 1), x, weight, bias)


def few_outputs(m):
    kernel, strides, dilations, padding, least = window(m)
    inputs, op = pick(m, *CHANNELS[3:]), ops.Conv(strides, padding, dilations, clamp=pick(m, *CLAMPS))
    return finished(m, m.layer(op, image(m, inputs, least), between(m, 1, 3), *kernel, inputs))


def one_pixel(m):
    """A convolution whose window covers its image, as in a streaming model."""
    kernel, inputs = pair(m, 1, 3), pick(m, *CHANNELS)
    x = m.input(pick(m, 1, 1, 2), *kernel, inputs)
    if pick(m, True, False):
        return finished(m, m.layer(ops.Conv(groups=inputs), x, inputs, *kernel, 1))
    return finished(m, m.layer(ops.Conv(), x, pick(m, *CHANNELS), *kernel, inputs))


def ranking(m):
    """With ties, and for floats NaN."""
    x = m.random.integers(-4, 5, (*pair(m, 1, 4), between(m, 1, 60))).astype(pick(m, "float32", "int32", "uint8"))
    if x.dtype.kind == "f":
        x[x == 4] = float("nan")
    axis = between(m, 0, 2)
    m.stored(ops.TopK(between(m, 1, x.shape[axis]), axis, pick(m, True, False)), None, m.given(x))
    return m.builder.nodes[-1].outputs


def suppression(m):
    count = between(m, 1, 80)
    scores = m.given(m.random.integers(0, 9, count).astype("float32"))
    op = ops.NonMaxSuppression(between(m, 1, 30), pick(m, 0.0, 0.1, 0.5), pick(m, -1.0, 3.0))
    m.stored(op, None, m.input(count, 4), scores)
    return m.builder.nodes[-1].outputs


def signal(m):
    """A convolution along one axis."""
    channels, taps, dilation = pick(m, 32, 40, 49), between(m, 2, 7), pick(m, 1, 1, 3, 12)
    reach = (taps - 1) * dilation
    op = ops.Conv((1, pick(m, 1, 1, 2)), (0, 0, pick(m, 0, reach // 2), pick(m, 0, reach // 2)), (1, dilation))
    x = m.input(pick(m, 1, 2), 1, reach + between(m, 1, 300), channels)
    return m.layer(op, x, pick(m, *CHANNELS), 1, taps, channels)


def computed_weights(m):
    kernel, strides, dilations, padding, least = window(m)
    groups, depth, outputs = between(m, 1, 3), between(m, 1, 4), between(m, 1, 3)
    op = pick(
        m, ops.Conv(strides, padding, dilations, groups), ops.ConvTranspose(strides, (0, 0, 0, 0), dilations, groups)
    )
    if isinstance(op, ops.ConvTranspose) and min(kernel) > 2:
        op = op.changed(crop=(1, 0, 1, -1))
    weight = pick(m, m.input, m.input, m.constant)(groups * outputs, *kernel, depth)
    return m(op.changed(clamp=pick(m, *CLAMPS)), image(m, groups * depth, least), weight, m.input(groups * outputs))


def non_zero(m):
    m.stored(ops.NonZero(), None, m.given(m.random.random(between(m, 1, 80)) < pick(m, 0, 0.3, 1)))
    return m.builder.nodes[-1].outputs


def regions(m):
    x, count = image(m, pick(m, *CHANNELS)), between(m, 1, 6)
    samples = pick(m, 0, 0, 1, 2, 3, 17)
    op = ops.RoiAlign(pair(m, 1, 4), pick(m, 1, 0.5), samples, pick(m, True, False), pick(m, *ops.RoiPooling))
    boxes = m.given(m.random.uniform(-4, 24, (count, 4)).astype("float32"))
    return m.stored(op, None, x, m.given(m.random.integers(0, x.shape[0], count)), boxes)


def draws(m):
    op = ops.Random(pick(m, *ops.RandomKind), pair(m, 1, 30), between(m, 0, 9))
    return m.stored(op, None, m.given(m.random.integers(-(2**63), 2**63, 2)))


def fourier(m):
    return m(ops.Rfft(), m.input(between(m, 1, 7), pick(m, 1, 2, 64, 400, 211, between(m, 1, 99))))


def nothing(m):
    """Ops that give something for an input with no elements."""
    empty, bits = m.input(3, 0), m.input(5)
    kinds = ops.ReduceKind.SUM, ops.ReduceKind.PROD, ops.ReduceKind.MAX, ops.ReduceKind.MIN
    results = [m(ops.Reduce(kind, (1,)), empty) for kind in kinds]
    results += [m(ops.Matmul(), empty, m.input(0, 4)), m(ops.Linear(clamp=(0, 1)), empty, m.input(5, 0), bits)]
    return [*results, m.stored(ops.BitCast(DType.INT32), None, bits)]


def signed_integers(m):
    """Division and its kin, with every mix of signs and the one quotient that overflows."""
    dtype = pick(m, "int8", "int32", "int64", "float32")
    x, y = m.random.integers(-128, 128, 99), m.random.choice([-7, -2, -1, 1, 3, 8], 99)
    x[0], y[0] = -128, -1
    x, y = m.given(x.astype(dtype)), m.given(y.astype(dtype))
    divisions = [m(ops.Binary(ops.BinaryKind(kind)), x, y) for kind in ("floor_div", "trunc_div", "mod", "fmod")]
    others = [*(ops.Unary(ops.UnaryKind(kind)) for kind in ("abs", "neg", "sign")), ops.RELU, ops.Cumsum(0)]
    return [*divisions, *(m(op, x) for op in others)]


def reduction(m):
    x = image(m, pick(m, *CHANNELS))
    axes = pick(m, (1, 2), (3,), (1,), (0, 2), (0, 1, 2, 3))
    return m(pick(m, ops.Softmax(axes[-1]), ops.Reduce(ops.ReduceKind(pick(m, "mean", "sum", "max")), axes)), x)


def movement(m):
    """Views of views, and the copies that end them."""
    x = image(m, pick(m, *CHANNELS[:10]))
    for _ in range(between(m, 1, 4)):
        shape, axis = x.shape, between(m, 0, 3)
        starts, steps = tuple(between(m, 0, size // 2) for size in shape), tuple(pick(m, 1, 1, 2) for _ in shape)
        sizes = tuple(-((start - size) // step) for size, start, step in zip(shape, starts, steps, strict=True))
        op = pick(
            m,
            ops.Transpose(tuple(map(int, m.random.permutation(4)))),
            ops.TO_NHWC,
            ops.Reshape(shape[::-1]),
            ops.Slice(starts, sizes, steps),
            ops.Pad((0, *pair(m, 0, 2), 0), (0, 0, *pair(m, 0, 9)), ops.PadMode.CONSTANT, 0.5),
            ops.Resize(pair(m, 1, 20), pick(m, *list(ops.Interpolation)[:2]), pick(m, *ops.Coordinates)),
            ops.Concat(axis),
        )
        x = m(op, x, m(ops.RELU, x)) if isinstance(op, ops.Concat) else m(op, x)
    return x


def branches(m):
    """Layers whose results are joined along the channels, as in a fire or inception module."""
    inputs = pick(m, *CHANNELS[:10])
    x = image(m, inputs)
    kernels = [pick(m, 1, 3) for _ in range(between(m, 2, 3))]
    parts = [m.layer(ops.Conv(padding=(k // 2,) * 4), x, pick(m, *CHANNELS[:10]), k, k, inputs) for k in kernels]
    joined = m(ops.Concat(3), *parts, *pick(m, (), (x,), parts[:1]))
    return pick(m, [joined], [joined, parts[0]], [joined, m(ops.RELU, parts[-1])])


def attention(m):
    batch, heads, queries, keys = between(m, 1, 2), between(m, 1, 3), between(m, 1, 60), between(m, 1, 70)
    depth, value_depth, order = pick(m, *CHANNELS[:12]), pick(m, *CHANNELS), ops.Transpose((0, 2, 1, 3))
    sizes = (queries, depth), (keys, depth), (keys, value_depth)
    operands = [m(order, m.input(batch, count, heads, width, low=-1, high=1)) for count, width in sizes]
    mask = pick(m, None, (batch, 1, 1, keys), (queries, keys))
    return m(order, m(ops.Attention(0.3, pick(m, True, False)), *operands, *([m.input(*mask)] if mask else [])))


def blocks(m):
    columns, count, dtype = pick(m, *CHANNELS), between(m, 1, 5), pick(m, DType.INT4, DType.INT8)
    weight, x = block_weight(m, dtype, columns, count), m.input(pick(m, 1, 2, 3, 4, 7, 130), 32 * count)
    y = m(ops.Linear(dynamic=True), x, weight, *pick(m, (), [m.constant(columns)]))
    rows = m(ops.Gather(), weight, m.given(m.random.integers(-columns, columns, 3)))
    return pick(m, y, m(ops.ADD, y, m.input(*y.shape))), rows


def decoding(m):
    positions, features = pick(m, 1, 1, 2, 5, 70), pick(m, *CHANNELS)
    start = pick(m, 0, between(m, 0, 100), 3 * ops.CACHE_TILE - positions)
    mixed, keys = cached(m, positions, start, between(m, 1, 7), 2 * features, pick(m, True, False))
    pairs = pick(m, features, between(m, 1, features))
    return m(ops.Gated(), m(ops.Rotary(), mixed, *(m.input(positions, pairs) for _ in range(2))), mixed), keys


def recurrent(m):
    gates, batch, inputs, size = pick(m, 3, 4), between(m, 1, 3), pick(m, *CHANNELS), pick(m, *CHANNELS[:12])
    op = (ops.Gru if gates == 3 else ops.Lstm)(reverse=pick(m, True, False))
    states = [m.input(batch, size, low=-1, high=1) for _ in range(gates - 2)]
    weights = [m.constant(gates * size, width, low=-0.2, high=0.2) for width in (inputs, size)]
    biases = [m.constant(gates * size) for _ in range(5 - gates)]
    return m(op, m.input(batch, between(m, 1, 5), inputs), *states, *weights, *biases)


# Arm runs few seeds, so the recipes below take every one of their fast paths whatever the seed.


def banded_filters(m):
    """3x3 depthwise layers with odd counts of lines, so wide that a strip is filtered in several bands."""
    channels, lines, width = pick(m, 64, 71), pick(m, 9, 11), between(m, 86, 93)
    results = []
    for stride in 1, 2:
        op = ops.Conv((stride, stride), (1, 1, 1, 1), groups=channels, clamp=pick(m, *CLAMPS))
        results.append(m.layer(op, m.input(1, stride * lines, stride * width, channels), channels, 3, 3, 1))
    return results


def filter_windows(m):
    """Each depthwise window that has a loop of its own, and each epilogue after the commonest."""
    channels = pick(m, 16, 19, 32)
    x = m.input(1, between(m, 4, 7), between(m, 17, 24), channels)
    results = each_epilogue(m, ops.Conv(padding=(1, 1, 1, 1), groups=channels), x, channels, 3, 3, 1)
    for kernel, stride in ((2, 3), 1), ((4, 3), 2), ((5, 5), 1), ((5, 5), 2), ((7, 7), 1):
        padding = (kernel[0] // 2,) * 2 + (kernel[1] // 2,) * 2
        op = ops.Conv((stride, stride), padding, groups=channels, clamp=pick(m, *CLAMPS))
        results.append(activated(m, m.layer(op, x, channels, *kernel, 1)))

    # A dilated window is filtered in floats on every set, so the layer before it stores its integers as floats.
    expanded = m.layer(ops.Conv(), x, 32, 1, 1, channels)
    return [*results, m.layer(ops.Conv(padding=(2, 2, 2, 2), dilations=(2, 2), groups=32), expanded, 32, 3, 3, 1)]


def pixel_filters(m):
    """Depthwise layers whose window is their whole input."""
    channels, kernel = pick(m, 19, 32), pair(m, 2, 3)
    return each_epilogue(m, ops.Conv(groups=channels), m.input(2, *kernel, channels), channels, *kernel, 1)


def each_epilogue(m, op, x, *shape):
    """A layer five times: bare, clamped, with a function that int8 looks up, with hard-swish, and with a residual."""
    bare, clamped = m.layer(op, x, *shape), m.layer(op.changed(clamp=CLAMPS[-1]), x, *shape)
    functions = ops.UnaryKind.GELU, ops.UnaryKind.HARD_SWISH
    with_functions = [m(ops.Unary(kind), m.layer(op, x, *shape)) for kind in functions]
    return [bare, clamped, *with_functions, summed(m, m.layer(op, x, *shape))]


def many_rows(m):
    """Whole tiles and short ones, in a whole panel and a narrow one."""
    inputs, outputs = pick(m, 24, 46), 64 + pick(m, 16, 20, 24, 44)
    x = m.input(between(m, 37, 60), inputs)
    results = each_epilogue(m, ops.Linear(), x, outputs, inputs)
    return [*results, real_layer(m, ops.Linear(), x, outputs, inputs)] if m.storage is Storage.INT8 else results


def long_row(m):
    """One row by more vectors than are summed at a time."""
    inputs = pick(m, 6, 18, 32)
    return each_epilogue(m, ops.Linear(), m.input(1, inputs), between(m, 1030, 1100), inputs)


def transposes(m):
    """Copies that move the last axis, in sheets that are no multiple of a block."""
    orders = (0, 2, 3, 1), (3, 1, 0, 2), (1, 4, 0, 3, 2), (4, 3, 2, 1, 0)
    shapes = ([between(m, 4, 7) for _ in order[1:]] + [between(m, 4, 21)] for order in orders)
    return [m(ops.Transpose(order), m.input(*shape)) for order, shape in zip(orders, shapes, strict=True)]


def many_channels(m):
    """Pools and arithmetic that take several vectors at a time, and then what is left."""
    x = image(m, pick(m, 64, 71, 150), (3, 3))
    pooled = m(ops.MaxPool((3, 3), (2, 2), (1, 1, 1, 1)), x)
    mean = m(ops.Reduce(ops.ReduceKind.MEAN, (1, 2), True), x)
    return [pooled, mean, summed(m, x), m(ops.MUL, x, m.input(*x.shape)), m(ops.Unary(ops.UnaryKind.TANH), x)]


_ACTIVATIONS = Storage.INT8, Storage.FLOAT32, Storage.INT8, Storage.INT16, Storage.UINT8
_WEIGHTS = *_ACTIVATIONS, Storage.INT8, Storage.FLOAT32, Storage.FLOAT16, Storage.INT4

RECIPES = {
    convolution: (*_WEIGHTS, Storage.DYNAMIC),
    three_by_three: (Storage.INT8, Storage.FLOAT32, Storage.DYNAMIC, Storage.INT8, Storage.UINT8),
    signal: (*_WEIGHTS, Storage.DYNAMIC),
    depthwise: (*_WEIGHTS, Storage.DYNAMIC),
    inverted_residual: _WEIGHTS,
    channel_scales: (Storage.INT8,),
    transposed_convolution: _WEIGHTS,
    linear: (*_WEIGHTS, Storage.DYNAMIC, Storage.DYNAMIC),
    blocks: (Storage.FLOAT32,),
    decoding: (Storage.FLOAT32,),
    matmul: (Storage.INT8, Storage.FLOAT32, Storage.INT16),
    integer_norm: _ACTIVATIONS,
    pooling: _ACTIVATIONS,
    gate: _ACTIVATIONS,
    arithmetic: _ACTIVATIONS,
    huge_biases: (Storage.INT8,),
    affine: (Storage.FLOAT32,),
    few_outputs: (Storage.FLOAT32, Storage.FLOAT32, Storage.FLOAT16, Storage.INT8),
    one_pixel: (*_WEIGHTS, Storage.DYNAMIC),
    ranking: (Storage.FLOAT32,),
    suppression: (Storage.FLOAT32,),
    **dict.fromkeys((non_zero, regions, draws, fourier, nothing, computed_weights), (Storage.FLOAT32,)),
    signed_integers: (Storage.FLOAT32,),
    reduction: _ACTIVATIONS,
    movement: (Storage.INT8, Storage.FLOAT32),
    branches: (Storage.INT8, Storage.FLOAT32),
    attention: (Storage.FLOAT32,),
    recurrent: (Storage.FLOAT32, Storage.FLOAT16),
    banded_filters: (Storage.INT8, Storage.INT8, Storage.FLOAT32),
    filter_windows: (Storage.INT8, Storage.FLOAT32),
    pixel_filters: (Storage.INT8, Storage.FLOAT32),
    many_rows: (Storage.INT8, Storage.DYNAMIC, Storage.FLOAT32, Storage.INT4, Storage.INT16),
    long_row: (Storage.INT8, Storage.FLOAT32, Storage.INT4, Storage.FLOAT16, Storage.DYNAMIC, Storage.INT16),
    transposes: (Storage.FLOAT32,),
    many_channels: (Storage.INT8, Storage.FLOAT32),
}
"""Each with the ways of storing its tensors, which seeds take in turn."""
