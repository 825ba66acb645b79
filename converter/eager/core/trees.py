"""Tensors in nested tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from pocketgraph.converter.eager.core.tensor import Tensor

Path: TypeAlias = tuple[str | int, ...]


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def items(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf in order, with the keys that lead to it."""
    if (children := _children(tree)) is None:
        yield path, tree
    else:
        for key, child in children.items():
            yield from items(child, (*path, key))


def _filled(tree: Any, leaves: Iterator[Any]) -> Any:
    if (children := _children(tree)) is None:
        return next(leaves)
    new = {key: _filled(child, leaves) for key, child in children.items()}
    if isinstance(tree, Mapping):
        return new
    if isinstance(tree, tuple | list):
        return type(tree)(**new) if hasattr(tree, "_fields") else type(tree)(new.values())
    twin = copy.copy(tree)
    for name, value in new.items():
        object.__setattr__(twin, name, value)
    return twin


def flatten(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves, and the function that puts others in their places."""
    leaves = [leaf for _, leaf in items(tree)]
    skeleton = _filled(tree, iter([None] * len(leaves)))
    return leaves, lambda others: _filled(skeleton, iter(others))


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in items(tree) if isinstance(leaf, Tensor)]


def split(tree: Any) -> tuple[list[Tensor], Callable[[Iterable[Tensor]], Any]]:
    """The tensors, and the function that puts others in their places. Leaves that are no tensors stay."""
    leaves, rebuild = flatten(tree)
    fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
    count = len(leaves)

    def join(others: Iterable[Tensor]) -> Any:
        new = iter(others)
        return rebuild([fixed[i] if i in fixed else next(new) for i in range(count)])

    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], join
