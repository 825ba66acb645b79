"""What `convert` returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pocketgraph.converter import targets
from pocketgraph.converter.check import Check
from pocketgraph.converter.targets import Format
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.model import Model


@dataclass(frozen=True)
class Report:
    format: Format
    instruction_set: str
    sources: tuple[Path, ...]
    """The files that were read: the model, and any samples, labels or device profile."""
    scheme: str
    ops_before: int
    check: Check | None
    notes: tuple[str, ...]


class Converted:
    """A converted model. Save it, or give it to `Interpreter` as it is."""

    def __init__(self, model: Model, report: Report) -> None:
        self._model, self._report = model, report

    @property
    def sqnr(self) -> float | None:
        """The signal to noise of its worst output against the source's, in dB; None if it could not be measured."""
        check = self._report.check
        return check.sqnr if check and check.outputs else None

    def save(self, path: PathLike) -> None:
        """Write it in the format that `convert` was asked for: whole or not at all, and over no file that it read."""
        self._write(Path(path))

    def _write(self, path: Path) -> dict[str, object]:
        check_destination(path, self._report.sources, self._report.format)
        return targets.write(self._model, self._report.format, path, self._report.instruction_set)

    def __repr__(self) -> str:
        report, nodes = self._report, self._model.node_count
        noise = f", {self.sqnr:.1f} dB on {report.check.inputs}" if report.check and self.sqnr is not None else ""
        return f"<converted model: {report.format}, {report.scheme}, {nodes} ops{noise}>"


def check_destination(path: Path, sources: Iterable[Path], format: Format) -> None:
    """As `files.check_destination`, and a suffix must not promise another format."""
    package = format is Format.COREML and path.suffix == format.suffix
    require(
        package or format is not Format.COREML, f"cannot write {quoted(path)}: a Core ML package ends in .mlpackage"
    )
    files.check_destination(path, *sources, may_be_folder=package)
    for other in Format:
        if path.suffix.lower() == other.suffix and other is not format:
            advice = f"convert with --to {other}, or end in {format.suffix}"
            raise Error(f"cannot write {quoted(path)}: the model is for --to {format}; {advice}")
