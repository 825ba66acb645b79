"""Subgraph calls and variables. Graphs have no side effects, so a branch or loop carries the states it may touch."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pocketgraph.converter.formats.tflite.file import DeclaredTensor, Operator, Type
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.converter.formats.tflite.reader.items import Item, Resource, Variant, as_value
from pocketgraph.converter.formats.tflite.reader.scope import Scope, SourceFile, variable_name
from pocketgraph.converter.formats.tflite.reader.walk import inline
from pocketgraph.schema import ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.graph import Graph, Value, constant


def _handle(operator: Operator) -> Resource:
    return Resource("/".join(filter(None, (operator.options.get(key) for key in ("container", "shared_name")))))


def find_states(source: SourceFile) -> None:
    """Give every variable its first value: zeros, or what the subgraph under CALL_ONCE assigns to it."""
    initializers: dict[int, None] = {}
    for index, subgraph in enumerate(source.file.subgraphs):
        for position, tensor in enumerate(subgraph.tensors):
            if tensor.is_variable:
                source.add_state(variable_name(index, position, tensor), tensor)
        handles: dict[int, str] = {}
        for operator in subgraph.operators:
            match operator.code, operator.inputs, operator.outputs:
                case "VAR_HANDLE", _, (handle,):
                    handles[handle] = _handle(operator).name
                case ("READ_VARIABLE", (handle,), (held,)) | ("ASSIGN_VARIABLE", (handle, held), _) if (
                    handle in handles
                ):
                    name = handles[handle]
                    if name not in source.states:
                        source.add_state(name, subgraph.tensors[held])
                case "CALL_ONCE", _, _:
                    initializers[operator.options.get("init_subgraph_index", 0)] = None
    for index in initializers:
        scope = Scope(source, is_inner=True)
        scope.variables = dict(source.states)
        inline(scope, index, [])
        graph = scope.graph(*scope.variables.values()).pruned()
        for node in graph.nodes:
            require(not node.op.subgraphs, "its variables are set up by a loop or branch; give them constants instead")
            source.allot(node.output)
        arrays = evaluate_graph(graph, [])
        for (name, value), array in zip(scope.variables.items(), arrays, strict=True):
            source.states[name] = constant(array, value.quantization, name)


@converts("CALL_ONCE")
def call_once(call: Call) -> list[Item]:
    return []


@converts("VAR_HANDLE")
def var_handle(call: Call) -> Resource:
    return _handle(call.operator)


def _variable(call: Call) -> str:
    handle = call.item(0)
    if not isinstance(handle, Resource) or handle.name not in call.scope.variables:
        raise Variant("of a variable whose type is not declared")
    return handle.name


@converts("READ_VARIABLE")
def read_variable(call: Call) -> Value:
    return call.scope.variables[_variable(call)]


@converts("ASSIGN_VARIABLE")
def assign_variable(call: Call) -> list[Item]:
    call.scope.assign(_variable(call), call.operand(1))
    return []


def _touches_states(source: SourceFile, indices: Collection[int]) -> bool:
    pending, seen = list(indices), set(indices)
    while pending:
        subgraph = source.subgraph(pending.pop())
        if any(tensor.is_variable or tensor.type is Type.RESOURCE for tensor in subgraph.tensors):
            return True
        for operator in subgraph.operators:
            called = {index for key, index in operator.options.items() if key.endswith("subgraph_index")} - seen
            pending += called
            seen |= called
    return False


def _as_declared(scope: Scope, item: Item, tensor: DeclaredTensor) -> Item:
    if isinstance(item, Resource):
        return item
    return scope.widened(scope.value(item)) if tensor.type is Type.FLOAT32 else scope.value(item)


def _operands(call: Call, first: int) -> list[Item]:
    """The items from position `first` on, each stored exactly as it is declared."""
    return [_as_declared(call.scope, call.item(i), call.declared(i)) for i in range(first, len(call.items))]


def _values(items: Sequence[Item]) -> list[Value]:
    return [as_value(item) for item in items if not isinstance(item, Resource)]


def _subgraph(call: Call, index: int, operands: Sequence[Item], fixed: Collection[int], states: Sequence[str]) -> Graph:
    """Subgraph `index` as a function of the operands and the states. The operands at `fixed` never change in it."""
    source = call.scope.source
    scope, inputs = Scope(source, is_inner=True), list(operands)
    for position, operand in enumerate(operands):
        if isinstance(operand, Value):
            inner = scope.input(operand.name, operand.shape, operand.dtype, operand.quantization)
            if position in fixed:
                source.folding.known.alias(inner, operand)
            inputs[position] = operand if position in fixed and operand.is_constant else inner
    for name in states:
        held = call.scope.variables[name]
        scope.variables[name] = scope.input(name, held.shape, held.dtype, held.quantization)
    results, subgraph = inline(scope, index, inputs), source.subgraph(index)
    declared = [subgraph.tensors[position] for position in subgraph.outputs]
    outputs = _values([_as_declared(scope, *pair) for pair in zip(results, declared, strict=True)])
    return scope.graph(*outputs, *scope.variables.values()).pruned()


def _carried_states(call: Call, indices: Collection[int]) -> list[str]:
    return list(call.scope.variables) if _touches_states(call.scope.source, indices) else []


def _run(call: Call, op: ops.ControlFlow, inputs: Sequence[Value], states: Sequence[str]) -> Sequence[Value]:
    variables = call.scope.variables
    outputs = call.apply(op, [*inputs, *(variables[name] for name in states)])
    count = len(outputs) - len(states)
    variables.update(zip(states, outputs[count:], strict=True))
    return outputs[:count]


@converts("IF")
def if_(call: Call) -> Sequence[Item]:
    indices = call.option("then_subgraph_index"), call.option("else_subgraph_index")
    predicate, operands = call.operand(0), _operands(call, 1)
    if predicate.is_constant and predicate.type.size == 1:
        return inline(call.scope, indices[not predicate.elements.item()], operands)
    states = _carried_states(call, indices)
    then, otherwise = (_subgraph(call, index, operands, range(len(operands)), states) for index in indices)
    return _run(call, ops.If(then, otherwise), [predicate, *_values(operands)], states)


@converts("WHILE")
def while_(call: Call) -> Sequence[Item]:
    indices = call.option("cond_subgraph_index"), call.option("body_subgraph_index")
    operands, states = _operands(call, 0), _carried_states(call, indices)
    loop = call.scope.source.subgraph(indices[1])
    fixed = {i for i, (before, after) in enumerate(zip(loop.inputs, loop.outputs, strict=False)) if before == after}
    condition, body = (_subgraph(call, index, operands, fixed, states) for index in indices)
    require(len(body.inputs) == len(body.outputs), "its body gives another number of tensors than it takes")
    if any(before.shape != after.shape for before, after in zip(body.inputs, body.outputs, strict=True)):
        raise Variant("with tensors that change their shape")
    condition = Graph(condition.inputs, condition.nodes, condition.outputs[:1]).pruned()
    results = iter(_run(call, ops.While(condition, body), _values(operands), states))
    finals = [item if isinstance(item, Resource) else next(results) for item in operands]
    return [operands[i] if i in fixed else final for i, final in enumerate(finals)]


@converts("STABLEHLO_COMPOSITE")
def composite(call: Call) -> Sequence[Item]:
    """A fused op that carries its decomposition, which is what we read."""
    return inline(
        call.scope, call.option("decomposition_subgraph_index"), [call.item(i) for i in range(len(call.items))]
    )
