"""The formats that a conversion can write."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from pocketgraph.delegates.cpu import program
from pocketgraph.delegates.cpu.library import known_kernel_sets
from pocketgraph.schema import dims, files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.model import Model
from pocketgraph.schema.randomness import without_key
from pocketgraph.schema.specialize import free_sizes, specialize


class Format(StrEnum):
    FLATBUF = "flatbuf"
    TFLITE = "tflite"
    COREML = "coreml"
    ONNX = "onnx"
    C = "c"

    @property
    def suffix(self) -> str:
        return {Format.FLATBUF: ".pocket", Format.COREML: ".mlpackage"}.get(self, f".{self}")

    @property
    def is_ours(self) -> bool:
        """Whether it runs on our own kernels."""
        return self in (Format.FLATBUF, Format.C)


def write(
    model: Model, format: Format, path: Path, instruction_set: str = "portable", float16: bool = False
) -> dict[str, object]:
    """Gives what only the exporter knows, for the summary. Each is imported on use, as some need optional packages."""
    match format:
        case Format.FLATBUF:
            program.save(model, path)
        case Format.TFLITE:
            from pocketgraph.converter.formats.tflite import writer as tflite

            files.write_bytes(path, tflite.export(without_key(model)))
        case Format.ONNX:
            from pocketgraph.converter.formats.onnx import writer as onnx

            files.write_bytes(path, onnx.export(without_key(model)))
        case Format.COREML:
            from pocketgraph.converter.formats import coreml

            coreml.save(without_key(model), path, float16)
        case Format.C:
            from pocketgraph.converter.formats import c

            exported = c.save(model, path, instruction_set)
            return {"header": str(exported.header), "arena_bytes": exported.arena_bytes}
    return {}


def check_target(format: Format, instruction_set: str) -> None:
    known = known_kernel_sets()
    require(instruction_set in known, f"--target cannot be {quoted(instruction_set)}; choose from {', '.join(known)}")
    require(instruction_set == "portable" or format is Format.C, "--target is for --to c; leave it out")


def check_sizes_from_data(model: Model, format: Format) -> None:
    """C and Core ML plan their memory before they see any data."""
    for entry in model.entries if format in (Format.C, Format.COREML) else ():
        for node in entry.graph.binders.values():
            raise Error(
                f"--to {format} needs sizes that are known before the model runs, and {quoted(node.name)} computes "
                "one; convert to flatbuf, onnx or tflite, or cut the model before that node"
            )


def with_fixed_sizes(model: Model, needed_by: str) -> Model:
    """For a target that takes no symbols: a free batch size becomes 1, and any other free size is an error."""
    entries = []
    for entry in model.entries:
        batches = dims.symbols(value.shape[0] for value in entry.graph.inputs if len(value.shape) > 1)
        entry = entry.with_graph(specialize(entry.graph, {size.name: max(size.low, 1) for size in batches}))
        for name, value in entry.inputs.items():
            if free_sizes([value]):
                shape = ",".join(map(str, value.shape))
                raise Error(
                    f"{needed_by} needs fixed sizes; give {quoted(name)} numbers in --input-shape {name}={shape}"
                )
        entries.append(entry)
    return replace(model, entries=tuple(entries))
