"""An exported program as a model: parameters become constants, and buffers that it changes become state."""

import warnings
from collections.abc import Iterator
from typing import Any

from pocketgraph.converter.importers.common import Unsupported
from pocketgraph.converter.importers.pytorch.context import Context
from pocketgraph.converter.importers.pytorch.export import functional
from pocketgraph.converter.importers.pytorch.guards import check_guards
from pocketgraph.converter.importers.pytorch.scalars import scalar_dtype
from pocketgraph.converter.importers.pytorch.signal import Complex
from pocketgraph.converter.importers.pytorch.sizes import Sizes
from pocketgraph.converter.importers.pytorch.tensors import Untranslatable, constant_of, dtype_of, torch
from pocketgraph.converter.importers.pytorch.walker import Walker
from pocketgraph.schema.errors import Error, Notice, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import MAIN, Entry, InputShapes, Model

_STATE_KINDS = "BUFFER_MUTATION", "PARAMETER_MUTATION"


def import_program(source: Any, shapes: InputShapes) -> Model:
    program = functional(source)
    signature, module = program.graph_signature, program.graph_module
    examples = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    inputs = {
        spec.arg.name: example
        for spec, example in zip(signature.input_specs, examples, strict=True)
        if spec.kind.name == "USER_INPUT" and torch().is_tensor(example)
    }
    sizes = Sizes(inputs, program.range_constraints, shapes)
    check_guards(source, sizes)

    walker = Walker(Unsupported())
    c = Context(sizes, walker.inline)
    changed = [spec.target for spec in signature.output_specs if spec.kind.name in _STATE_KINDS]
    tensors = {**program.state_dict, **program.constants}
    try:
        given = {name: c.input(name, sizes.shape(x), dtype_of(x.dtype)) for name, x in inputs.items()}
        states = {name: constant_of(tensors[name], name) for name in changed}
        stored = _constants(tensors, states, c)
    except Untranslatable as form:
        raise Error(f"the model works {form}, which is not supported; give it real numbers of 8 bits or more") from None
    results = walker.inline(c, module, [_argument(spec, given, stored) for spec in signature.input_specs])
    walker.unsupported.check()

    outputs, writes = _results(c, program, results, states)
    graph = c.graph(*outputs.values(), *writes).pruned()
    return Model((Entry(MAIN, graph, tuple(inputs), tuple(outputs), tuple(changed), tuple(changed)),), states)


def _constants(tensors: dict[str, Any], states: dict[str, Value], c: Context) -> dict[str, Value | Complex]:
    """What each parameter and buffer reads as. Tied weights are one constant."""
    by_memory: dict[object, Value | Complex] = {}
    found: dict[str, Value | Complex] = {name: c.input(name, x.shape, x.dtype) for name, x in states.items()}
    for name, x in tensors.items():
        if name not in found and torch().is_tensor(x):
            require(not x.is_meta, f"{quoted(name)} has no data; load the weights before exporting")
            key = x.data_ptr(), x.dtype, tuple(x.shape), x.stride()
            if key not in by_memory:
                real = constant_of(torch().view_as_real(x) if x.is_complex() else x, name)
                by_memory[key] = Complex(real) if x.is_complex() else real
            found[name] = by_memory[key]
    return found


def _argument(spec: Any, given: dict[str, Value], stored: dict[str, Value | Complex]) -> Any:
    if spec.kind.name != "USER_INPUT":
        return stored.get(spec.target)
    if spec.arg.name in given:
        return given[spec.arg.name]
    require(hasattr(spec.arg, "value"), f"input {quoted(spec.arg.name)} is a free Python number; pass it as a tensor")
    return spec.arg.value  # A Python argument is part of the program.


def _results(
    c: Context, program: Any, results: list[Any], states: dict[str, Value]
) -> tuple[dict[str, Value], list[Value]]:
    """The outputs by name, and the new contents of the states."""
    outputs: dict[str, Value] = {}
    writes, names = [], _leaf_names(program.call_spec.out_spec, "")
    nodes = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node, result in zip(program.graph_signature.output_specs, nodes, results, strict=True):
        if spec.kind.name in _STATE_KINDS:
            state = states[spec.target]
            writes.append(c.broadcast(c.tensor(result, state.dtype), state.shape))
        elif spec.kind.name == "USER_INPUT_MUTATION":
            message = f"the model changes its input {quoted(spec.target)} in place; the converted model leaves it alone"
            warnings.warn(message, Notice, stacklevel=1)
        elif spec.kind.name == "USER_OUTPUT":
            name = next(names)
            require(not isinstance(result, Complex | str), f"output {quoted(name)} is not real; return real tensors")
            while name in outputs:
                name += "_"
            if isinstance(result, Value):
                outputs[name] = result
            elif result is not None:
                outputs[name] = c.tensor(result, scalar_dtype(node.meta["val"] if hasattr(node, "meta") else node))
    require(outputs, "the model returns no tensor")
    return outputs, writes


def _leaf_names(tree: Any, prefix: str) -> Iterator[str]:
    """Keys and field names where the source has them; `output`, or `output_0` and so on, where it has none."""
    if tree.is_leaf():
        yield prefix or "output"
        return
    children = tree.children() if hasattr(tree, "children") else tree.children_specs
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists the fields that are set, and then those that are None.
    named = isinstance(keys, list | tuple) and len(keys) == len(children)
    for i, child in enumerate(children):
        name = f"{prefix}{'_' * bool(prefix)}{keys[i]}" if named else f"{prefix or 'output'}_{i}"
        yield from _leaf_names(child, name)
