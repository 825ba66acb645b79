"""Converting the nodes of a graph, a subgraph or a function, one after another."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto

from pocketgraph.converter.formats.onnx.nodes import domain_of, op_name, reads, schedule, source_name, text
from pocketgraph.converter.formats.onnx.reader import patterns
from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters import CONVERTERS, EXPANDED
from pocketgraph.converter.formats.onnx.reader.table import Attribute, Datum, Items
from pocketgraph.converter.formats.onnx.reader.tensors import TensorReader
from pocketgraph.converter.formats.onnx.tables import CODES, FOUR_BIT
from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, located, printable, quoted, require
from pocketgraph.schema.graph import Value, constant


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph can see."""

    opset: int
    names: ChainMap[str, Datum]
    attributes: Mapping[str, Any]
    """Those of the call, inside a function."""
    prefix: str = ""
    """What goes before the names of nodes, inside a function of the model."""
    name: str = ""
    """The one name of all nodes, inside a function of the standard."""
    depth: int = 0

    def __getitem__(self, name: str) -> Datum:
        if name not in self.names:
            raise Error(f"nothing makes the tensor {quoted(text(name))}; the file is damaged")
        return self.names[name]


def function_key(name: str, proto: Any) -> tuple[str, str, str]:
    return domain_of(proto), name, proto.overload


def opset_of(proto: Any, default: int) -> int:
    return next((int(opset.version) for opset in proto.opset_import if not domain_of(opset)), default)


class Walker:
    def __init__(self, b: OnnxBuilder, reader: TensorReader, functions: Sequence[Any]) -> None:
        self.b, self.reader = b, reader
        self.functions = {function_key(function.name, function): function for function in functions}
        self._converted = 0

    def graph(self, graph: Any, outer: Scope, *inputs: Datum) -> list[Datum]:
        """The outputs of `graph` for those of its inputs that have no initializer."""
        names = [value.name for value in free_inputs(graph)]
        require(len(names) == len(inputs), f"its graph takes {len(names)} inputs, but is given {len(inputs)}")
        scope = replace(
            outer, names=outer.names.new_child(dict(zip(names, inputs, strict=True))), depth=outer.depth + 1
        )
        outputs = [value.name for value in graph.output]
        nodes = schedule(graph.node, outputs)
        used = {*outputs, *(name for node in nodes for name in reads(node))}
        for tensor in graph.initializer:
            if tensor.name in used:
                scope.names[tensor.name] = self._constant(tensor)
        for tensor in graph.sparse_initializer:
            scope.names[tensor.values.name] = constant(self.reader.sparse(tensor), name=text(tensor.values.name))
        return self._nodes(nodes, outputs, scope)

    def _constant(self, tensor: Any) -> Value:
        value = self.b.folding.admit(constant(self.reader.dense(tensor), name=text(tensor.name)))
        if tensor.data_type in FOUR_BIT:
            self.b.four_bit.add(value)
        return value

    def _nodes(self, nodes: Sequence[Any], outputs: Sequence[str], scope: Scope) -> list[Datum]:
        limits.NESTING.check(scope.depth - 1, "the model")
        nodes = patterns.fuse(nodes, outputs, scope.names)
        self._converted += len(nodes) + 1
        limits.NODES.check(self._converted, "the model")
        used = {*outputs, *(name for node in nodes for name in reads(node))} - {""}
        for node in nodes:
            name = scope.name or scope.prefix + source_name(node)
            kind = printable(op_name(node).removeprefix(f"{patterns.DOMAIN}."))
            with located(kind + f" {quoted(name)}" * (not scope.name)), _with_way_out(), self.b.named(name):
                wanted = tuple(output in used for output in node.output)
                results = self._node(node, scope, wanted)
                for index, output in enumerate(node.output):
                    if index < len(results) and (result := results[index]) is not None:
                        scope.names[output] = result
                    elif wanted[index]:
                        raise Error(f"its output {index} ({quoted(text(output))}) is not supported")
        return [scope[name] for name in outputs]

    def _node(self, node: Any, scope: Scope, wanted: tuple[bool, ...]) -> Sequence[Datum | None]:
        inputs = [scope[name] if name else None for name in node.input]
        attributes = {
            text(attribute.name): found
            for attribute in node.attribute
            if (found := scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute)
            is not None
        }
        if (function := self.functions.get(function_key(node.op_type, node))) is not None:
            inner = replace(scope, prefix=f"{self.b.name}/")
            return self._call(function, inputs, attributes, wanted, inner)
        result = None
        if (converter := CONVERTERS.get(op_name(node))) is not None:
            decoded = {name: self._attribute(attribute, scope) for name, attribute in attributes.items()}
            self.b.opset, self.b.wanted = scope.opset, wanted
            try:
                result = converter(self.b, inputs, decoded)
            except (ArithmeticError, LookupError, ValueError, MemoryError) as error:
                # The standard states many more rules for shapes and attributes than a converter spells out.
                raise _misfit(inputs) from error
        if result is not None:
            return [result] if isinstance(result, Value | Items) else result
        require(op_name(node) in EXPANDED, "the op is not supported")
        function, defaults = _definition(node, inputs, attributes, scope.opset)
        return self._call(function, inputs, defaults | attributes, wanted, replace(scope, name=self.b.name))

    def _call(
        self,
        function: Any,
        inputs: Sequence[Datum | None],
        attributes: dict[str, Any],
        wanted: Sequence[bool],
        outer: Scope,
    ) -> list[Datum | None]:
        require(len(inputs) <= len(function.input), f"it cannot take {len(inputs)} inputs")
        given = {name: datum for name, datum in zip(function.input, inputs, strict=False) if datum is not None}
        scope = replace(
            outer,
            opset=opset_of(function, outer.opset),
            names=ChainMap(given),
            attributes={default.name: default for default in function.attribute_proto} | attributes,
            depth=outer.depth + 1,
        )
        outputs = [name for name, is_read in zip(function.output, wanted, strict=False) if is_read]
        nodes = [_without(node, set(function.input) - set(given)) for node in schedule(function.node, outputs)]
        results = dict(zip(outputs, self._nodes(nodes, outputs, scope), strict=True))
        return [results.get(name) for name in function.output]

    def _attribute(self, attribute: Any, scope: Scope) -> Attribute:
        match attribute.type:
            case AttributeProto.INT:
                return Attribute("int", attribute.i)
            case AttributeProto.FLOAT:
                return Attribute("float", attribute.f)
            case AttributeProto.STRING:
                return Attribute("str", text(attribute.s))
            case AttributeProto.INTS:
                return Attribute("Ints", tuple(attribute.ints))
            case AttributeProto.FLOATS:
                return Attribute("Floats", tuple(attribute.floats))
            case AttributeProto.STRINGS:
                return Attribute("Strings", tuple(map(text, attribute.strings)))
            case AttributeProto.TENSOR:
                return Attribute("Value", self._constant(attribute.t))
            case AttributeProto.SPARSE_TENSOR:
                return Attribute("Value", constant(self.reader.sparse(attribute.sparse_tensor)))
            case AttributeProto.GRAPH:
                return Attribute("Body", partial(self.graph, attribute.g, scope))
        raise Error(f"its attribute {quoted(text(attribute.name))} has a type that is not supported")


@contextmanager
def _with_way_out() -> Iterator[None]:
    """A refusal gives its way out after a semicolon. One that has none of its own gets the one that always serves."""
    try:
        yield
    except Error as error:
        if "; " not in str(error):
            error.args = (f"{error}; change this node in the source model, or cut the model before it",)
        raise


def _misfit(inputs: Sequence[Datum | None]) -> Error:
    shapes = ", ".join(str(datum.shape) for datum in inputs if isinstance(datum, Value))
    return Error(f"its attributes and its inputs, of shapes {shapes}, do not fit together; export the model again")


def free_inputs(graph: Any) -> list[Any]:
    """An input that has an initializer is a weight, as old exporters list them all."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _without(node: Any, absent: set[str]) -> Any:
    """A function's node, with the optional inputs that its call left out blanked."""
    if absent.isdisjoint(node.input):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else text(name) for name in node.input]
    return copy


def _definition(
    node: Any, inputs: Sequence[Datum | None], attributes: Mapping[str, Any], opset: int
) -> tuple[Any, dict[str, Any]]:
    """The function by which the standard defines an op, and the defaults of its attributes."""
    require(onnx.defs.has(node.op_type, opset), f"this onnx package has no such op at opset {opset}; upgrade it")
    schema = onnx.defs.get_schema(node.op_type, opset)
    defaults = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    call = onnx.NodeProto(
        op_type=node.op_type,
        input=[f"input{i}" * (datum is not None) for i, datum in enumerate(inputs)],
        output=[f"output{i}" * bool(name) for i, name in enumerate(node.output)],
    )
    for name, attribute in attributes.items():
        known = name in schema.attributes and schema.attributes[name].type.value == attribute.type
        require(known, f"its attribute {quoted(name)} is not supported")
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    require(schema.min_input <= len(inputs) <= schema.max_input, f"it cannot take {len(inputs)} inputs")
    require(all(inputs[: schema.min_input]), "it lacks an input")
    require(schema.min_output <= len(node.output) <= schema.max_output, f"it cannot give {len(node.output)} outputs")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    require(versions, f"the op is not supported at opset {opset}")
    version = max((version for version in versions if version <= opset), default=min(versions))
    try:
        if schema.has_function:
            body = schema.get_function_with_opset_version(version)
        else:
            types = [_type_proto(datum).SerializeToString() for datum in inputs]
            body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise _misfit(inputs) from error
    function = onnx.FunctionProto.FromString(body)
    require(function.node, "the standard does not define it for these inputs and attributes")
    return function, defaults


def _type_proto(datum: Datum | None) -> Any:
    if datum is None:
        return onnx.TypeProto()
    if not isinstance(datum, Value):
        raise Error("it takes tensors, not sequences")
    shape = [size if isinstance(size, int) else str(size) for size in datum.shape]
    return onnx.helper.make_tensor_type_proto(CODES[datum.type.real.dtype], shape)
