"""Names for the tensors in nested arguments and results: `image`, `batch_mask`, `output_0`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pocketgraph.converter.formats.pytorch.tensors import torch


def argument_names(arguments: Mapping[str, Any]) -> list[str]:
    """One for each leaf of the arguments, tensor or not."""
    pytree = torch().utils._pytree
    paths = pytree.tree_flatten_with_path(dict(arguments))[0]
    return _distinct("_".join(re.findall(r"\w+", pytree.keystr(path))) for path, _ in paths)


def input_names(program: Any) -> list[str]:
    """Those of `forward`, as the placeholders' own are in lower case, and changed where Python has the same name."""
    placeholders = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    if not (parameters := program.module_call_graph[0].signature.forward_arg_names):
        return placeholders
    args, kwargs = torch().utils._pytree.tree_unflatten(placeholders, program.call_spec.in_spec)
    return argument_names(dict(zip(parameters, [*args, *kwargs.values()], strict=True)))


def output_names(program: Any) -> list[str]:
    """Keys and field names where the source has them; `output`, or `output_0` and so on, where it has none."""
    return _distinct(_leaf_names(program.call_spec.out_spec, ""))


def _leaf_names(tree: Any, prefix: str) -> Iterator[str]:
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


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
