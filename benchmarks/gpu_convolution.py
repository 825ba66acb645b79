"""Times the GPU delegate's convolution kernels against a plain one that computes one output in each work item.

Both take their sizes as arguments and run on the same device. Times are of the kernels alone: the best of several.
"""

import struct
import time
from dataclasses import dataclass

import numpy as np

from pocketgraph.delegates.gpu import GpuDelegate, drivers
from pocketgraph.delegates.gpu.executor import Memory
from pocketgraph.delegates.gpu.lowering import table
from pocketgraph.delegates.gpu.opencl import Context, Kernel, Queue
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.types import Array

RUNS = 7
BASELINE = """
kernel void baseline(global const float* x, global const float* weights, global float* y, int size, int channels,
                     int out_size, int outputs, int window, int stride, int groups) {
    int id = get_global_id(0), output = id % outputs, pixel = id / outputs, depth = channels / groups;
    if (pixel >= out_size * out_size) return;
    int top = pixel / out_size * stride - window / 2, left = pixel % out_size * stride - window / 2;
    int first = output / (outputs / groups) * depth;
    float sum = 0.0f;
    for (int i = 0; i < window; i++) {
        for (int j = 0; j < window; j++) {
            if (top + i < 0 || top + i >= size || left + j < 0 || left + j >= size) continue;
            global const float* a = x + ((top + i) * size + left + j) * channels + first;
            global const float* w = weights + ((output * window + i) * window + j) * depth;
            for (int c = 0; c < depth; c++) sum += a[c] * w[c];
        }
    }
    y[id] = sum;
}
"""


@dataclass(frozen=True)
class Layer:
    name: str
    size: int
    channels: int
    outputs: int
    window: int
    stride: int = 1
    groups: int = 1


LAYERS = (
    Layer("first layer, 3x3", 224, 3, 32, 3, stride=2),
    Layer("3x3, 64 channels", 56, 64, 64, 3),
    Layer("3x3, 512 channels", 7, 512, 512, 3),
    Layer("1x1, 24 to 144", 56, 24, 144, 1),
    Layer("1x1, 576 to 96", 14, 576, 96, 1),
    Layer("depthwise 3x3", 56, 144, 144, 3, groups=144),
    Layer("depthwise 5x5", 14, 672, 672, 5, groups=672),
)


def ours(layer: Layer, x: Array, weights: Array) -> tuple[float, Array]:
    b, op = Builder(), ops.Conv((layer.stride, layer.stride), (layer.window // 2,) * 4, groups=layer.groups)
    graph = b.graph(b(op, b.input("x", x.shape), b.constant(weights)))
    program, y = GpuDelegate().load(graph), np.empty(graph.outputs[0].type.static_shape, np.float32)
    return min(program.profile([x], [y], np.empty(0))[0].seconds for _ in range(RUNS)), y


def baseline(context: Context, layer: Layer, x: Array, weights: Array, y: Array) -> float:
    memory, queue = Memory(context), Queue(context)
    buffers = [memory.upload(table(array, np.float32)) for array in (x, weights, y)]
    sizes = layer.size, layer.channels, y.shape[1], layer.outputs, layer.window, layer.stride, layer.groups
    kernel = Kernel(context.compile(BASELINE), "baseline", buffers + [struct.pack("i", n) for n in sizes], y.size)
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        queue.launch(kernel)
        queue.finish()
        times.append(time.perf_counter() - start)
    queue.read(buffers[2], y.ctypes.data, y.nbytes)
    return min(times)


def main() -> None:
    context, random = drivers.open_context(drivers.choose(allow_cpu=True)), np.random.default_rng(0)
    print(f"OpenCL device: {context.device.name} ({context.device.driver})\n")
    print("| fp32 layer | baseline, ms | ours, ms | speed-up | ours, GMAC/s |\n|---|---|---|---|---|")
    for layer in LAYERS:
        x = random.standard_normal((1, layer.size, layer.size, layer.channels), np.float32)
        shape = layer.outputs, layer.window, layer.window, layer.channels // layer.groups
        weights = random.standard_normal(shape, np.float32)
        fast, y = ours(layer, x, weights)
        expected = np.zeros_like(y)
        slow = baseline(context, layer, x, weights, expected)
        assert sqnr(expected, y) > 100, "the two kernels disagree"
        rate = y.size * weights[0].size / fast / 1e9
        print(f"| {layer.name} | {slow * 1e3:.1f} | {fast * 1e3:.1f} | {slow / fast:.1f} | {rate:.1f} |", flush=True)


if __name__ == "__main__":
    main()
