"""Walking an FX graph: arguments, names, and a check of each result against the type that PyTorch gives it."""

import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS, FxBuilder
from pocketgraph.converter.formats.pytorch.complex_numbers import Complex, complex_converter
from pocketgraph.converter.formats.pytorch.scalars import convert_scalar
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of, dtype_of, torch
from pocketgraph.schema.errors import Error, located, quoted
from pocketgraph.schema.graph import Value
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.types import TensorType

_IMMATERIAL = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "generator"}
"""Arguments that say where a result lies, or what its type is, which is read off the result."""

_MISSING = object()
"""Stands for a result that could not be converted, and whose type is not known either."""


def op_name(target: Any) -> str:
    """`conv2d`, `add.Tensor`, `cond`, or with a namespace, `torchvision::nms`."""
    if hasattr(target, "_schema"):
        return str(target.name().removeprefix("aten::"))
    return str(getattr(target, "__name__", target))


@dataclass
class Walker:
    unsupported: Unsupported

    def inline(self, g: FxBuilder, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """Convert the nodes that the module's outputs need, and return those. Assertions are thereby dropped."""
        nodes = list(module.graph.nodes)
        values = dict(zip((node for node in nodes if node.op == "placeholder"), arguments, strict=True))
        needed = {nodes[-1]}
        for node in reversed(nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        for node in nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = constant_of(found, node.target) if torch().is_tensor(found) else found
            elif node.op == "call_function" and node in needed:
                values[node] = self._convert(g, node, values)
        results = torch().fx.node.map_arg(nodes[-1].args[0], values.__getitem__)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _convert(self, g: FxBuilder, node: Any, values: dict[Any, Any]) -> Any:
        name, expected = op_name(node.target), node.meta.get("val")
        g.node, g.name = node, _source_name(node, values, name.partition(".")[0].strip("_"))
        function = _function_name(node.args[0] if name == "getitem" else node)
        place = _source_name(node, values, function)
        is_scalar = isinstance(expected, (*torch().types.py_sym_types, int, float)) and name not in CONVERTERS
        try:
            if not (is_scalar or name in CONVERTERS or name == "getitem"):
                raise Untranslatable(_why_not(node))
            operands = [values[operand] for operand in node.all_input_nodes]
            if any(operand is _MISSING for operand in operands):
                return _stand_in(g, expected)
            args, kwargs = torch().fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            with located(f"{function} {quoted(place)}"):
                if name == "getitem":
                    return _item(*args)
                result = convert_scalar(g, name, args) if is_scalar else _call(g, node.target, args, kwargs)
                g.node = node
                return _checked(g, result, expected)
        except Untranslatable as form:
            self.unsupported.add(f"{function} {form}".strip(), place)
            return _stand_in(g, expected)


def _item(results: Sequence[Any], index: int) -> Any:
    if index >= len(results) or results[index] is None:
        raise Untranslatable(f"with its result {index + 1} in use")
    return results[index]


def _call(g: FxBuilder, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves = torch().utils._pytree.tree_leaves((args, kwargs, g.node.meta.get("val")))
    is_complex = any(isinstance(x, Complex) or (torch().is_tensor(x) and x.is_complex()) for x in leaves)
    converter = complex_converter(op_name(target), g) if is_complex else CONVERTERS[op_name(target)]
    if hasattr(target, "_schema"):
        given = {**kwargs, **{argument.name: x for argument, x in zip(target._schema.arguments, args, strict=False)}}
        arguments = [(a, _given(a, given)) for a in target._schema.arguments if a.name not in _IMMATERIAL]
        args = [value for argument, value in arguments if not argument.kwarg_only]
        kwargs = {argument.name: value for argument, value in arguments if argument.kwarg_only}
    try:
        inspect.signature(converter).bind(g, *args, **kwargs)
    except TypeError:
        raise Untranslatable("with the arguments of this PyTorch version") from None
    return converter(g, *args, **kwargs)


def _given(argument: Any, given: dict[str, Any]) -> Any:
    """One number may stand for a list of them, as in `kernel_size=2`."""
    value = given.get(argument.name, argument.default_value)
    return [value] if argument.N and isinstance(value, int) else value


def _checked(g: FxBuilder, result: Any, expected: Any) -> Any:
    if isinstance(result, list | tuple) and isinstance(expected, list | tuple):
        return [_checked(g, *pair) for pair in zip(result, expected, strict=False)]
    if isinstance(result, Complex):
        return Complex(*(g.broadcast(g.tensor(part), g.sizes.shape(expected)) for part in (result.real, result.imag)))
    if isinstance(result, Value) and torch().is_tensor(expected):
        g.sizes.adopt(expected, result.shape)
        if not same_shape(result.shape, shape := g.sizes.shape(expected)):
            raise Error(f"it converts to shape {result.shape}, where PyTorch has {shape}; please report this")
        return g.tensor(result, dtype_of(expected.dtype))
    return result


def _stand_in(g: FxBuilder, expected: Any) -> Any:
    """A value of the right type, so that the walk can go on and find every unsupported op."""
    if isinstance(expected, list | tuple):
        return [_stand_in(g, item) for item in expected]
    try:
        if torch().is_tensor(expected):
            return Value("", TensorType(dtype_of(expected.dtype), g.sizes.shape(expected)))
    except Untranslatable:
        pass
    return _MISSING


def _why_not(node: Any) -> str:
    return "with these arguments" if {(name := _function_name(node)), f"_{name}"} & CONVERTERS.keys() else ""


def _function_name(node: Any) -> str:
    """What the module's code called, such as `batch_norm`, and not the op that PyTorch has made of that."""
    name = op_name(node.target)
    if hasattr(node.target, "_schema") and "::" not in name and "torch_fn" in node.meta:
        name = node.meta["torch_fn"][1].partition(".")[2]
    name = name.partition(".")[0].strip("_")
    return {"getitem": "indexing", "setitem": "assignment by index"}.get(name, name)


def _source_name(node: Any, values: dict[Any, Any], function: str) -> str:
    """The module's path for the op of a layer; for a function called in a module, the function's name follows."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    owns_weight = any(getattr(values[operand], "name", "") == f"{path}.weight" for operand in node.all_input_nodes)
    if path and (owns_weight or str(kind).startswith("torch.nn.modules.")):
        return str(path)
    return f"{path}.{function}" if path else function
