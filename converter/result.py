"""What a conversion gives: `Conversion` for the commands, and `Converted`, its public face."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketgraph.converter import targets
from pocketgraph.converter.check.conversion import Check
from pocketgraph.converter.check.export import ExportCheck, check_export
from pocketgraph.converter.check.findings import Tally
from pocketgraph.converter.options import Scheme
from pocketgraph.converter.settings import Settings
from pocketgraph.converter.targets import Format
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.model import Model


@dataclass(frozen=True)
class Conversion:
    model: Model
    settings: Settings
    """With the scheme that was really used."""
    files_read: tuple[Path, ...]
    """The model, and any samples, labels or device profile."""
    ops_before: int
    checks: Sequence[Check]
    """The first is on the most real inputs that there were. Empty if the model could be run on none."""
    notes: tuple[str, ...]
    remedy: tuple[str, ...] = ()
    """The flags to add, if quantization has damaged the model."""
    in_halves: Tally | None = None
    """With half-precision arithmetic, against the graph as read, on the inputs of the first check."""

    @staticmethod
    def of(converted: Converted) -> Conversion:
        return converted._conversion

    def write(self, path: Path) -> tuple[dict[str, object], ExportCheck | None]:
        """Gives what only the format's writer knows, and the check of a file that another runtime runs."""
        format, float16 = self.settings.format, self.settings.quantization.scheme is Scheme.FP16
        check_destination(path, self.files_read, format)
        facts = targets.write(self.model, format, path, self.settings.instruction_set, float16)
        return facts, None if format.is_ours else check_export(self.model, format, path, self.checks)


class Converted:
    """A converted model. Save it, or give it to `Interpreter` as it is."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._model = conversion.model  # `Interpreter`, which may not import the converter, looks for this name.

    @property
    def sqnr(self) -> float | None:
        """The signal to noise of its worst output against the source's, in dB; None if it could not be measured.

        Print the model to see on which inputs. Integer outputs that differ, such as class numbers, have no such figure.
        """
        return self._conversion.checks[0].accuracy.sqnr if self._conversion.checks else None

    def save(self, path: PathLike) -> None:
        """Write it in the format that `convert` was asked for: whole or not at all, and over no file that it read.

        A file for another runtime is then tried in that runtime, with a warning if it gives other results.
        """
        self._conversion.write(Path(path))

    def __repr__(self) -> str:
        settings, checks = self._conversion.settings, self._conversion.checks
        what = f"{settings.format}, {settings.quantization.scheme}, {self._model.node_count} ops"
        halves = f"; {tally} with fp16 arithmetic" if (tally := self._conversion.in_halves) else ""
        return f"<converted model: {what}, {checks[0] if checks else 'not checked'}{halves}>"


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
