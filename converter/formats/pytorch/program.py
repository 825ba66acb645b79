"""An exported program as a model: parameters become constants, and buffers that it changes become state."""

import warnings
from collections.abc import Mapping
from typing import Any

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.pytorch import names
from pocketgraph.converter.formats.pytorch.builder import FxBuilder
from pocketgraph.converter.formats.pytorch.complex_numbers import Complex
from pocketgraph.converter.formats.pytorch.export import functional
from pocketgraph.converter.formats.pytorch.guards import guards_of
from pocketgraph.converter.formats.pytorch.narrowing import narrowed
from pocketgraph.converter.formats.pytorch.original import Original
from pocketgraph.converter.formats.pytorch.scalars import scalar_dtype
from pocketgraph.converter.formats.pytorch.sizes import Sizes
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable, constant_of, dtype_of, torch
from pocketgraph.converter.formats.pytorch.walker import Walker
from pocketgraph.schema.errors import Error, Notice, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import MAIN, Entry, InputShapes, Model

_STATE_KINDS = "BUFFER_MUTATION", "PARAMETER_MUTATION"


def import_program(source: Any, shapes: InputShapes, original: Original | None = None) -> Model:
    """`original` is the live module that `source` was exported from, if that is at hand."""
    program = functional(source)
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    specs = zip(program.graph_signature.input_specs, examples, strict=True)
    arguments = dict(
        zip(names.input_names(source), (x for spec, x in specs if spec.kind.name == "USER_INPUT"), strict=True)
    )
    inputs = {name: x for name, x in arguments.items() if torch().is_tensor(x)}
    sizes = Sizes(inputs, program.range_constraints, shapes)
    declared = {name: sizes.shape(x) if name in inputs else None for name, x in arguments.items()}
    model = _convert(program, arguments, sizes)
    original = original or Original.of_program(source, list(arguments.values()))
    return narrowed(model, guards_of((source, program), declared, sizes), sizes, original)


def _convert(program: Any, arguments: Mapping[str, Any], sizes: Sizes) -> Model:
    signature, walker = program.graph_signature, Walker(Unsupported())
    g = FxBuilder(sizes, walker.inline)
    changed = tuple(spec.target for spec in signature.output_specs if spec.kind.name in _STATE_KINDS)
    tensors = {**program.state_dict, **program.constants}
    try:
        given = iter([_input(g, name, x) for name, x in arguments.items()])
        input_names = tuple(value.name for value in g.inputs)
        states = {name: constant_of(tensors[name], name) for name in changed}
        stored = _constants(tensors, states, g)
    except Untranslatable as form:
        raise Error(f"the model works {form}, which is not supported; give it real numbers of 8 bits or more") from None
    operands = [
        next(given) if spec.kind.name == "USER_INPUT" else stored.get(spec.target) for spec in signature.input_specs
    ]
    results = walker.inline(g, program.graph_module, operands)
    walker.unsupported.check()
    outputs, writes = _results(g, program, results, states)
    graph = g.graph(*outputs.values(), *writes).pruned()
    return Model((Entry(MAIN, graph, input_names, tuple(outputs), changed, changed),), states)


def _input(g: FxBuilder, name: str, example: Any) -> Any:
    """An argument that is not a tensor is part of the program."""
    is_free = isinstance(example, torch().types.py_sym_types)
    require(not is_free, f"input {quoted(name)} is a free Python number; pass it as a tensor")
    if not torch().is_tensor(example):
        return example
    require(not example.is_complex(), f"input {quoted(name)} is complex; pass it through torch.view_as_real")
    return g.input(name, g.sizes.shape(example), dtype_of(example.dtype))


def _constants(tensors: dict[str, Any], states: dict[str, Value], g: FxBuilder) -> dict[str, Value | Complex]:
    """What each parameter and buffer reads as. Tied weights are one constant."""
    by_memory: dict[object, Value | Complex] = {}
    found: dict[str, Value | Complex] = {name: g.input(name, x.shape, x.dtype) for name, x in states.items()}
    for name, x in tensors.items():
        if name not in found and torch().is_tensor(x):
            require(not x.is_meta, f"{quoted(name)} has no data; load the weights before exporting")
            if x.layout != torch().strided:
                raise Untranslatable("on sparse tensors")
            key = x.data_ptr(), x.dtype, tuple(x.shape), x.stride()
            if key not in by_memory:
                parts = [constant_of(part, name) for part in ((x.real, x.imag) if x.is_complex() else (x,))]
                by_memory[key] = Complex(*parts) if x.is_complex() else parts[0]
            found[name] = by_memory[key]
    return found


def _results(
    g: FxBuilder, program: Any, results: list[Any], states: dict[str, Value]
) -> tuple[dict[str, Value], list[Value]]:
    """The outputs by name, and the new contents of the states."""
    outputs: dict[str, Value] = {}
    writes, output_names = [], iter(names.output_names(program))
    nodes = next(iter(reversed(program.graph.nodes))).args[0]
    for spec, node, result in zip(program.graph_signature.output_specs, nodes, results, strict=True):
        if spec.kind.name in _STATE_KINDS:
            require(isinstance(result, Value), f"the buffer {quoted(spec.target)} is not real; keep real tensors")
            state = states[spec.target]
            writes.append(g.broadcast(g.tensor(result, state.dtype), state.shape))
        elif spec.kind.name == "USER_INPUT_MUTATION":
            message = f"the model changes its input {quoted(spec.target)} in place; the converted model leaves it alone"
            warnings.warn(message, Notice, stacklevel=1)
        elif spec.kind.name == "USER_OUTPUT":
            name = next(output_names)
            require(not isinstance(result, Complex | str), f"output {quoted(name)} is not real; return real tensors")
            if isinstance(result, Value):
                outputs[name] = result
            elif result is not None:
                outputs[name] = g.tensor(result, scalar_dtype(node.meta["val"] if hasattr(node, "meta") else node))
    require(outputs, "the model returns no tensor")
    return outputs, writes
