"""Reading a conversion's settings, which come as text from the command line or as values from Python."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from pocketgraph.converter.options import Progress, QuantizeOptions, Scheme
from pocketgraph.converter.targets import Format, check_target
from pocketgraph.devices import Profile
from pocketgraph.schema import dims, files
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.model import Model, Preprocessing
from pocketgraph.schema.types import Arithmetic, Rounding
from pocketgraph.schema.verify import check_preprocessing

E = TypeVar("E", bound=StrEnum)


@dataclass(frozen=True)
class Settings:
    """What the user has asked of one conversion."""

    format: Format
    instruction_set: str
    quantization: QuantizeOptions
    calibration: Any
    arithmetic: Arithmetic | None
    rounding: Rounding | None
    """None keeps the source's, as with `arithmetic`, `labels` and each item of `preprocessing`."""
    profile: Profile
    pins: Sequence[tuple[str, str]]
    """Globs over layers, each with its delegate."""
    shapes: Mapping[str, str]
    channels_last: bool
    preprocessing: Mapping[str, Any]
    labels: tuple[str, ...] | None
    disabled_passes: Sequence[str]
    progress: Progress

    def __post_init__(self) -> None:
        budget = self.quantization.min_sqnr
        require(budget is None or isinstance(budget, Real), f"--min-sqnr is {budget!r}; give a number of dB")
        check_target(self.format, self.instruction_set)
        stores_plan = self.format is Format.FLATBUF
        require(stores_plan or not self.pins, f"--to {self.format} stores no placement; leave out --place")
        if self.arithmetic is Arithmetic.FP16:
            require(self.format is Format.FLATBUF, f"--to {self.format} cannot state --arithmetic fp16; leave one out")
            has_halves = self.quantization.scheme is Scheme.FP16
            require(has_halves, "--arithmetic fp16 multiplies float16 weights; give --quantize fp16 with it")

    @property
    def planned(self) -> bool:
        """Whether the file is to say where each node runs."""
        return self.format is Format.FLATBUF and bool(self.profile.accelerators or self.pins)

    def quantizing(self, **changes: Any) -> "Settings":
        return replace(self, quantization=replace(self.quantization, **changes))


def choose(flag: str, value: object, choices: Iterable[E]) -> E:
    choices = list(choices)
    for choice in choices:
        if choice == value:
            return choice
    raise Error(f"{flag} cannot be {quoted(value)}; choose from {', '.join(choices)}")


def several(flag: str, values: str | Iterable[str] | None) -> tuple[str, ...]:
    if values is None:
        return ()
    texts = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    require(all(isinstance(text, str) for text in texts), f"{flag} is {values!r}; give it as on the command line")
    return texts


def pairs(flag: str, example: str, given: Mapping[str, Any] | Iterable[str] | str | None) -> list[tuple[str, Any]]:
    """From a mapping, or from `KEY=VALUE` texts."""
    if isinstance(given, Mapping):
        return list(given.items())
    texts = several(flag, given)
    for text in texts:
        require("=" in text, f"{flag} {quoted(text)} has no '='; write it like {example}")
    return [(key, value) for key, _, value in (text.rpartition("=") for text in texts)]


def parse_shapes(given: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, Shape]:
    """Each size is a number, or a symbol with bounds: `tokens:1..512`. A symbol needs its bounds only once."""
    texts = {name: [size.strip() for size in text.split(",") if text] for name, text in shape_texts(given).items()}
    symbols: dict[str, Dim] = {}
    for size in (size for shape in texts.values() for size in shape):
        if found := re.fullmatch(r"([A-Za-z_]\w*):(\d{1,18})\.\.(\d{1,18})", size, re.ASCII):
            new = dims.symbol(found[1], int(found[2]), int(found[3]))
            require(symbols.setdefault(found[1], new) == new, f"--input-shape gives {found[1]} two different bounds")
            symbols[size] = new

    def parse(size: str) -> Dim:
        if size in symbols:
            return symbols[size]
        if re.fullmatch(r"[A-Za-z_]\w*", size, re.ASCII):
            return dims.symbol(size)
        valid = re.fullmatch(r"\d{1,18}", size, re.ASCII) and int(size) > 0
        require(valid, f"{quoted(size)} in --input-shape is no size; give a number above 0, or a range like n:1..512")
        return int(size)

    return {name: tuple(map(parse, shape)) for name, shape in texts.items()}


def shape_texts(given: Mapping[str, Any] | Iterable[str] | str | None) -> dict[str, str]:
    """Each input's shape as the command line writes it."""
    texts = {}
    for name, shape in pairs("--input-shape", "image=1,3,224,224", given):
        sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
        require(None not in sizes, f"--input-shape has None for a size of {quoted(name)}; name it, as in 'n:1..512'")
        texts[name] = ",".join(map(str, sizes))
    return texts


def with_preprocessing(model: Model, mean: Any = None, std: Any = None, resize: Any = None) -> Model:
    """The model with the settings that are given stored in it, over those that it has."""
    if mean is None and std is None and resize is None:
        return model
    old = model.preprocessing or Preprocessing()
    try:
        new = replace(
            old,
            mean=old.mean if mean is None else _numbers(mean),
            std=old.std if std is None else _numbers(std),
            resize=old.resize if resize is None else operator.index(resize),
        )
    except (TypeError, ValueError):
        raise Error("--mean and --std take numbers like 0.485,0.456,0.406, and --resize one whole number") from None
    check_preprocessing(new)
    for flag, numbers in ("--mean", new.mean), ("--std", new.std):
        require(len(numbers) in (1, 3), f"{flag} has {len(numbers)} numbers; give one, or three as R,G,B")
        scaled = ",".join(f"{number / 255:.4g}" for number in numbers)
        require(max(numbers) <= 2, f"{flag} is for pixels from 0 to 1; for pixels up to 255, write {flag} {scaled}")
    return replace(model, preprocessing=new)


def _numbers(given: Any) -> tuple[float, ...]:
    return tuple(map(float, given.split(",") if isinstance(given, str) else np.ravel(given)))


def read_labels(given: files.PathLike | Sequence[str]) -> tuple[str, ...]:
    """Class names as they are given, or from a text file with one on each line. Blank lines are passed over."""
    if not isinstance(given, str | os.PathLike):
        require(isinstance(given, Iterable) and not isinstance(given, Mapping), "give the labels as a list or a path")
        return tuple(map(str, given))
    labels = tuple(filter(None, map(str.strip, files.read_text(given).split("\n"))))
    require(labels, f"{quoted(given)} holds no labels; write one class name on each line")
    return labels


def check_labels(model: Model) -> None:
    """Labels that are off by one would name every picture wrongly. A batch or a free length does not count classes."""
    entry, count = model.entry(), len(model.labels)
    outputs = list(entry.outputs.values())
    if not count or len(outputs) != 1 or not outputs[0].type.real.dtype.is_float:
        return
    sizes = shape = outputs[0].shape
    if len(shape) > 1 and any(value.shape[:1] == shape[:1] for value in entry.inputs.values()):
        sizes = shape[1:]
    fixed = [size for size in sizes if isinstance(size, int) and size > 1]
    fits = any(dims.may_equal(size, count) for size in fixed or sizes) or (count == 1 and 1 in sizes)
    require(fits, f"there are {count} labels, but the output has shape {shape}; give one for each class")
