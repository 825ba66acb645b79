"""Holding the import of a real `.tflite` file against LiteRT: whole, layer by layer, and exported again."""

from dataclasses import dataclass, replace

import numpy as np

from pocketgraph.converter import passes
from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.encode import write
from pocketgraph.converter.formats.tflite.file import ABSENT, File, Subgraph, Type
from pocketgraph.converter.formats.tflite.reader import from_bytes
from pocketgraph.converter.formats.tflite.runner import TfliteRunner, runtime
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.converter.formats.tflite.writer.tidy import tidied
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error
from tests.support import run_reference

OTHER_KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF"


def loadable(content):
    """LiteRT refuses tflite-micro's own example, whose biases name an axis that they do not have."""

    def mended(tensor):
        wrong = tensor.scaling is not None and len(tensor.shape) == 1 and tensor.scaling.axis
        return replace(tensor, scaling=replace(tensor.scaling, axis=0)) if wrong else tensor

    file = read(content)
    graphs = tuple(replace(graph, tensors=tuple(map(mended, graph.tensors))) for graph in file.subgraphs)
    same = all(new.tensors == old.tensors for new, old in zip(graphs, file.subgraphs, strict=True))
    return content if same else write(replace(file, subgraphs=graphs))


def samples_for(entry, count):
    """Noise, but for images, which are smooth: on white noise a vision model's outputs are all but constant."""
    generator = np.random.default_rng(0)

    def smoothed(x):
        if x.ndim != 4 or x.shape[3] > 4 or min(x.shape[1:3]) < 28:
            return x
        rows, columns = (np.arange(size) * 6 // size for size in x.shape[1:3])
        coarse = x[:, generator.integers(0, x.shape[1], 6)][:, :, generator.integers(0, x.shape[2], 6)]
        return (0.9 * coarse[:, rows][:, :, columns] + 0.1 * x).astype(x.dtype)

    return [[smoothed(x) for x in sample.values()] for sample in random_samples(entry, count)]


def _worst(entry, expected, actual):
    """Of the outputs, each taken over all calls."""
    return min(
        sqnr(*(value.type.to_real(np.stack([call[i] for call in calls])) for calls in (expected, actual)))
        for i, value in enumerate(entry.outputs.values())
    )


@dataclass
class Figures:
    """Signal to noise in dB against LiteRT's default kernels, over a sequence of calls."""

    ours: float
    own_kernels: float
    """The worse of LiteRT's two other kernel sets."""
    exported: float
    """Our export of the import, on LiteRT."""


def whole(content, calls=4, delegates=None, others=OTHER_KERNELS):
    content = loadable(content)
    model = passes.optimize(from_bytes(content))
    interpreter, again, found = Interpreter(model, delegates), export(model), []
    for entry in model.entries:
        samples, key = samples_for(entry, calls), entry.name if len(model.entries) > 1 else None

        def outputs(file, kernels, samples=samples, key=key):
            runner = TfliteRunner(file, entry=key, kernels=kernels)
            return [runner.run(sample) for sample in samples]

        expected, spread = outputs(content, "AUTO"), []
        for kernels in others:
            try:
                spread.append(_worst(entry, expected, outputs(content, kernels)))
            except Error:  # Not every set has every custom op.
                continue
        ours = [list(interpreter.run(*sample, entry=entry.name).values()) for sample in samples]
        exported = outputs(again, "AUTO")
        found.append((_worst(entry, expected, ours), min(spread, default=np.nan), _worst(entry, expected, exported)))
    return Figures(*map(min, zip(*found, strict=True)))


def _alone(graph, operator, arrays):
    """A file of one operator. Integers that are not quantized are sizes and axes, so they become constants."""
    tensors, inputs = list(graph.tensors), []
    for index in dict.fromkeys(operator.inputs):
        if index != ABSENT and tensors[index].data is None and not tensors[index].is_variable:
            fixed = tensors[index].type is Type.INT32 and tensors[index].scaling is None
            data = arrays(index).reshape(-1).view(np.uint8) if fixed else None
            tensors[index] = replace(tensors[index], shape=arrays(index).shape, signature=(), data=data)
            inputs += [] if fixed else [index]
    part = tidied(Subgraph("", tuple(tensors), (operator,), tuple(inputs), operator.outputs))
    return write(File((part,))), [arrays(index) for index in inputs]


def _sound_channels(graph, operator):
    """Where a converter has left a bias near the int32 limit, LiteRT's sum wraps to the other sign. Ours does not."""
    bias = graph.tensors[operator.inputs[-1]]
    if not operator.code.endswith("CONV_2D") or bias.type is not Type.INT32 or bias.data is None:
        return slice(None)
    return np.abs(bias.data.view(np.int32).astype(np.int64)) < 2**31 - 2**25


def layer_steps(content):
    """For each operator with a quantized output, fed LiteRT's own inputs: how many steps we are from its result."""
    content = loadable(content)
    graph = read(content).subgraphs[0]
    layers = [
        operator
        for operator in graph.operators
        if operator.outputs
        and graph.tensors[operator.outputs[0]].scaling is not None
        and operator.code != "READ_VARIABLE"
    ]
    if not layers:
        return {}
    module = runtime()[1]
    interpreter = module.Interpreter(
        model_content=content,
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for index, x in zip(graph.inputs, samples_for(from_bytes(content).entry(), 1)[0], strict=True):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    steps = {}
    for operator in layers:
        part, inputs = _alone(graph, operator, interpreter.get_tensor)
        pairs = zip(TfliteRunner(part).run(inputs), run_reference(from_bytes(part), *inputs), strict=True)
        name = f"{operator.code} {graph.tensors[operator.outputs[0]].name}"
        sound = _sound_channels(graph, operator)
        steps[name] = max(int(np.abs(a.astype(np.int64) - b)[..., sound].max(initial=0)) for a, b in pairs)
    return steps
