"""A whole model in the C library, as an app runs it. For a file with a stored program, Python decodes no graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pocketgraph.delegates.cpu import _native, library
from pocketgraph.runtime.engine import Engine, Handover
from pocketgraph.runtime.forks import LOADING
from pocketgraph.runtime.signature import Signature, TensorInfo
from pocketgraph.schema.errors import Error

if TYPE_CHECKING:
    from pocketgraph.runtime.source import ModelSource
    from pocketgraph.schema.types import Array


def open_session(source: ModelSource, threads: int, is_cpu_named: bool, seed: int) -> Session | None:
    """None if a node has no kernel, or if the plan asks for another delegate and the user did not overrule it."""
    kernel_set, handle = library.host_kernel_set(), _open_file(source) or _open_decoded(source)
    if handle is None:
        return None
    try:
        entries, labels, planned_for = _native.describe(handle)
    except UnicodeDecodeError:  # The reader says what is wrong with it.
        return None
    if planned_for and (not is_cpu_named or "reference" in planned_for):
        return None
    signatures = {name: Signature(*(tuple(map(_info, side)) for side in sides)) for name, *sides in entries}
    try:
        return Session(source, handle, signatures, labels, threads, kernel_set, seed)
    except Handover:
        return None


def _open_file(source: ModelSource) -> object | None:
    """Whatever the library makes of a file that it cannot open, the reader has the last word on it."""
    if source.content is None:
        return None
    try:
        return _native.open_file(source.content, source.checksum, source.is_mapped, library.current_limits())
    except _native.Failure:
        return None


def _open_decoded(source: ModelSource) -> object | None:
    """With a program that is made on the spot, for an older file or a model that was never saved."""
    with LOADING:
        from pocketgraph.delegates.cpu import program

    try:
        return program.lend(source.model, program.stored_programs(source.model))
    except library.Unsupported:
        return None


def _info(fields: Any) -> TensorInfo:
    name, shape, dtype, scale, zero_point = fields
    return TensorInfo(name, tuple(shape), np.dtype(dtype), *((scale, zero_point) if scale else ()))


class Session(Engine):
    def __init__(
        self,
        source: ModelSource,
        handle: object,
        signatures: dict[str, Signature],
        labels: list[str],
        threads: int,
        kernel_set: str,
        seed: int,
    ) -> None:
        super().__init__(signatures, labels)
        self._source, self._handle = source, handle
        self._positions: dict[str | None, int] = {None: 0} | {name: i for i, name in enumerate(signatures)}
        self._latest: str | None = None
        outputs = tuple(tuple((info.name, info.dtype) for info in each.outputs) for each in signatures.values())
        try:
            self._session = _native.open_session(handle, threads, kernel_set, seed, np.ndarray, np.empty, outputs)
        except _native.Failure as failure:
            raise library.as_error(failure) from None
        if all(isinstance(size, int) for info in self.signature(None).inputs for size in info.shape):
            try:
                _native.prepare(self._session, 0)
            except _native.Failure as failure:
                raise self._explained(failure) from None

    def run(self, entry: str | None, inputs: tuple[Any, ...]) -> dict[str, Array]:
        try:
            outputs = _native.run(self._session, self._positions[entry], inputs)
        except KeyError:
            outputs = None
        except _native.Failure as failure:
            raise self._explained(failure, entry, inputs) from None
        if outputs is None:
            return self.run(entry, self.signature(entry).arrange(inputs))
        self._latest = entry
        return outputs

    def reset(self) -> None:
        _native.reset(self._session)

    def attachments(self) -> dict[str, bytes]:
        if self._source.content is None:
            return dict(self._source.model.attachments)
        return {name.decode(errors="replace"): content for name, content in _native.attachments(self._handle)}

    def placement(self) -> dict[str, str]:
        return {node.name: "cpu" for node in self._source.model.entry(self._latest).graph.walk()}

    def _explained(self, failure: _native.Failure, entry: str | None = None, inputs: tuple[Any, ...] = ()) -> Exception:
        """The ops' own type rules say more of a wrong shape than the library does."""
        error = library.as_error(failure)
        if isinstance(error, library.Unsupported):
            return Handover(_native.states(self._session))
        if inputs and failure.args[0] == library.BAD_ARGUMENT:
            try:
                self._source.check_shapes(entry, [array.shape for array in inputs])
            except Error as fuller:
                return fuller
        return error
