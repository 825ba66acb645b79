"""From a file to a `Model`: parsing, the survey of its ops, and its inputs and outputs."""

from __future__ import annotations

import json
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.common import Unsupported, input_shapes
from pocketgraph.converter.formats.onnx.nodes import domain_of, op_name, schedule, source_name, subgraphs, text
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import CONVERTERS, EXPANDED
from pocketgraph.converter.formats.onnx.reader.edges import with_quantized_edges
from pocketgraph.converter.formats.onnx.reader.pairs import fold_pairs
from pocketgraph.converter.formats.onnx.reader.squeezed import narrowed
from pocketgraph.converter.formats.onnx.reader.table import Datum
from pocketgraph.converter.formats.onnx.reader.tensors import TensorReader
from pocketgraph.converter.formats.onnx.reader.walk import Scope, Walker, free_inputs, function_key, opset_of
from pocketgraph.converter.formats.onnx.states import States
from pocketgraph.converter.formats.onnx.tables import dtype_of
from pocketgraph.schema import dims, limits, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.files import PathLike, read_bytes
from pocketgraph.schema.graph import Value
from pocketgraph.schema.meanings import with_sample_rate
from pocketgraph.schema.model import InputShapes, Model
from pocketgraph.schema.types import DType
from pocketgraph.schema.verify import check_value, verify

OPSETS = range(7, 30)
_UNNAMED = "", "?", "-1", "None"
"""What exporters call sizes that are free and unrelated."""
_BLOCKED_LAYOUT = (
    "ONNX Runtime has laid out its weights for one processor, and the file does not say which; "
    "convert the original model, or save it with graph_optimization_level ORT_ENABLE_EXTENDED"
)


def read_model(source: PathLike | bytes, shapes: InputShapes) -> Model:
    path, content = (None, source) if isinstance(source, bytes) else (Path(source), read_bytes(source))
    proto = _parse(content)
    del content
    opset = opset_of(proto, OPSETS[-1])
    require(
        opset in OPSETS or (0 < opset < OPSETS[0] and _is_unchanged_since(opset, proto.graph)),
        f"it has opset {opset}, and {OPSETS[0]} to {OPSETS[-1]} are supported; use onnx.version_converter",
    )
    b = OnnxBuilder(text(proto.producer_name))
    walker = Walker(b, TensorReader(path), proto.functions)
    _survey(proto.graph, walker.functions)
    inputs = _add_inputs(b, free_inputs(proto.graph), shapes)
    results = walker.graph(proto.graph, Scope(opset, ChainMap(), {}), *inputs)
    outputs = [_output(b, info, x) for info, x in zip(proto.graph.output, results, strict=True)]
    graph = narrowed(b.graph(*outputs).pruned(), b.squeezed)
    names = _distinct([text(info.name) for info in proto.graph.output])
    model = Model.of(with_quantized_edges(graph.transformed(fold_pairs)), tuple(names))
    texts = {text(entry.key): text(entry.value) for entry in proto.metadata_props}
    states = States.parse(texts, list(model.entry().input_names), names)
    model = Annotations.parse(texts).on(states.on(model))
    verify(model)
    return with_sample_rate(model, _voice_rate(path, texts))


def _voice_rate(path: Path | None, texts: dict[str, str]) -> object:
    """Piper keeps a voice's settings in a file beside it. A voice for sherpa-onnx has them in its metadata."""
    if path is not None and (settings := Path(f"{path}.json")).is_file():
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            return json.loads(read_bytes(settings))["audio"]["sample_rate"]
    return texts.get("sample_rate") if texts.get("model_type") == "vits" else None


def _is_unchanged_since(opset: int, graph: Any) -> bool:
    """Whether each op of an older file has the definition that it still has in the first supported opset."""
    names = {text(node.op_type) for node in graph.node}
    known = not any(map(domain_of, graph.node)) and all(onnx.defs.has(name, OPSETS[0]) for name in names)
    plain = known and not any(next(iter(subgraphs(node)), None) for node in graph.node)
    return plain and all(onnx.defs.get_schema(name, OPSETS[0]).since_version <= opset for name in names)


def _distinct(names: Sequence[str]) -> list[str]:
    """A file may list one tensor as several outputs. The repeats of `y` become `y_1`, `y_2` and so on."""
    listed, result, numbers = set(names), dict[str, None](), defaultdict[str, Iterator[int]](lambda: count(1))
    for name in names:
        others = (other for number in numbers[name] if (other := f"{name}_{number}") not in listed)
        result[next(others) if name in result else name] = None
    return list(result)


def _parse(content: bytes) -> Any:
    require(content[4:8] != b"ORTM", "it is in ONNX Runtime's own format; convert the .onnx file that it was made from")
    require(not content.startswith(b"version https://git-lfs"), "it is a Git LFS pointer; run git lfs pull")
    try:
        proto = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Error("it is not an ONNX model, or is damaged; export or copy it again") from error
    # The opsets come after the graph, so a file that is cut between the two parses, and lacks them.
    require(proto.graph.output and proto.opset_import, "it is not a whole ONNX model; export or copy it again")
    return proto


def _survey(graph: Any, functions: dict[tuple[str, str, str], Any]) -> None:
    """Refuse all unsupported ops at once, and functions that would expand without bound, before any work is done."""
    unsupported = Unsupported()
    lengths: dict[tuple[str, str, str], int] = {}

    def length_of(nodes: Sequence[Any], outputs: Iterable[str], depth: int) -> int:
        limits.NESTING.check(depth, "the model")
        total = 0
        for node in schedule(nodes, outputs):
            name, key = op_name(node), function_key(node.op_type, node)
            if domain_of(node) == "com.microsoft.nchwc":
                raise Error(f"{printable(name)} {quoted(source_name(node))}: {_BLOCKED_LAYOUT}")
            if key in functions and key not in lengths:
                lengths[key] = length_of(functions[key].node, functions[key].output, depth + 1)
            elif key not in functions and name not in CONVERTERS and name not in EXPANDED:
                unsupported.add(name, source_name(node))
            total += 1 + lengths.get(key, 0)
            total += sum(length_of(g.node, [value.name for value in g.output], depth + 1) for g in subgraphs(node))
        return total

    length = length_of(graph.node, [value.name for value in graph.output], 0)
    unsupported.check()
    limits.NODES.check(length, "the model")


def _add_inputs(b: OnnxBuilder, infos: Sequence[Any], asked: InputShapes) -> list[Value]:
    symbols = _Symbols()
    declared = {text(info.name): symbols.shape(info) for info in infos}
    shapes = input_shapes(declared, asked)
    for name in asked:
        for axis, (old, new) in enumerate(zip(declared[name] or (), shapes[name], strict=False)):
            if isinstance(old, int) and old != new:
                b.resized.add((axis, old, new))
    b.batches = {shape[0] for name, shape in declared.items() if shape and len(shape) > 1 and name not in asked}
    inputs = []
    for info in infos:
        name = text(info.name)
        with located(f"input {quoted(name)}"), b.named(name):
            value = b.input(name, shapes[name], _declared_dtype(info))
            check_value(value)
            inputs.append(b.widened(value))
    return inputs


class _Symbols:
    """One symbol for each name of a size in the source, and one for each size that has no name."""

    def __init__(self) -> None:
        self._by_source: dict[object, Dim] = {}

    def shape(self, info: Any) -> Shape | None:
        tensor = info.type.tensor_type
        if info.type.HasField("tensor_type") and not tensor.HasField("shape"):
            return None
        limits.RANK.check(len(tensor.shape.dim), f"input {quoted(text(info.name))}")
        return tuple(self._size(size, text(info.name), axis) for axis, size in enumerate(tensor.shape.dim))

    def _size(self, size: Any, input_name: str, axis: int) -> Dim:
        if size.HasField("dim_value") and size.dim_value >= 0:
            return int(size.dim_value)
        name = text(size.dim_param)
        key, name = ((input_name, axis), f"{input_name}_{axis}") if name in _UNNAMED else (name, name)
        if key not in self._by_source:
            taken, name = set(self._by_source.values()), name[:64]
            while dims.symbol(name) in taken:
                name += "_"
            self._by_source[key] = dims.symbol(name)
        return self._by_source[key]


def _declared_dtype(info: Any) -> DType:
    require(info.type.HasField("tensor_type"), "only tensors are supported, not sequences, optionals or maps")
    return dtype_of(info.type.tensor_type.elem_type)


def _output(b: OnnxBuilder, info: Any, result: Datum) -> Value:
    name = text(info.name)
    with located(f"output {quoted(name)}"), b.named(name):
        if not isinstance(result, Value):
            raise Error("only tensors are supported, not sequences")
        found = result.type.real.dtype
        dtype = _declared_dtype(info) if info.type.tensor_type.elem_type else found
        if dtype is DType.FLOAT16 and found is DType.FLOAT32:
            maker = b.producers.get(result)
            widened = maker is not None and isinstance(maker.op, ops.Dequantize) and maker.inputs[0].dtype is dtype
            return maker.inputs[0] if maker is not None and widened else b(ops.Cast(dtype), result)
        require(dtype is found, f"it is declared {dtype}, but is {found}; the file is damaged")
        return b.widened(result)
