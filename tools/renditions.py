"""A model's outputs for people: a detector's boxes drawn on its picture, and a voice's sound as a WAV file."""

import colorsys
import io
import wave
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from pocketgraph.runtime.data.folders import IMAGE_SUFFIXES
from pocketgraph.runtime.data.samples import Sample
from pocketgraph.schema import files, meanings
from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.schema.meanings import Detections
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.types import Array

_LEAST_SCORE = 0.5

Render: TypeAlias = Callable[[Sample, Mapping[str, Array]], str]
"""Writes the file for one sample and its outputs, and says what it holds."""


def renderer(model: Model, entry: Entry, path: Path, data: Sequence[str], count: int) -> Render | None:
    """None unless the suffix of `path` is a picture's or a sound's. `Error` if the model and the data give none."""
    render: Callable[..., str]
    if path.suffix.lower() == ".wav":
        if (rate := meanings.sample_rate(model)) is None:
            raise Error("the model does not say that its output is sound, or at which rate; end -o in .npz")
        render = partial(_write_sound, rate)
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        if (found := Detections.of(model, entry)) is None:
            raise Error("the model has no outputs that are known to be boxes and scores; end -o in .npz")
        is_picture = len(data) == len(entry.inputs) == 1 and data[0].lower().endswith(IMAGE_SUFFIXES)
        require(is_picture, "boxes are drawn on a picture; give one as DATA")
        render = partial(_draw, model, entry, found, Path(data[0].removeprefix(f"{entry.input_names[0]}=")))
    else:
        return None
    require(count == 1, f"{quoted(path)} can hold the result of one sample, not of {count}; give them one at a time")

    def real(sample: Sample, outputs: Mapping[str, Array]) -> str:
        return render(path, sample, {name: value.type.to_real(outputs[name]) for name, value in entry.outputs.items()})

    return real


def _write_sound(rate: int, path: Path, sample: Sample, outputs: Mapping[str, Array]) -> str:
    name, sound = next(iter(outputs.items()))
    is_mono = sound.dtype.kind == "f" and sound.size in (0, *sound.shape)
    require(is_mono, f"output {quoted(name)} is {sound.dtype}{list(sound.shape)}, not one sound; give a batch of one")
    require(not np.isnan(sound).any(), f"output {quoted(name)} holds NaN; check the inputs")
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(np.clip(sound, -1, 1) * 32767).astype(np.int16).tobytes())
    files.write_bytes(path, content.getvalue())
    return f"{sound.size / rate:.1f} s of sound"


def _draw(
    model: Model,
    entry: Entry,
    found: Detections,
    source: Path,
    path: Path,
    sample: Sample,
    outputs: Mapping[str, Array],
) -> str:
    from PIL import Image, ImageDraw

    from pocketgraph.runtime.data.images import seen_part

    ((name, value),) = entry.inputs.items()
    picture, corner, size, pixels = seen_part(source, name, value, sample[name].shape, model.preprocessing)
    scores = outputs[found.scores].ravel()
    classes = outputs[found.classes].ravel() if found.classes in outputs else np.full(scores.shape, -1)
    is_paired = outputs[found.boxes].size == 4 * scores.size == 4 * classes.size
    require(is_paired, f"output {quoted(found.boxes)} does not hold one box for each score; end -o in .npz")
    boxes = outputs[found.boxes].reshape(-1, 2, 2)
    boxes = np.sort(corner + (boxes[..., ::-1] if found.fractions_y_first else boxes / pixels) * size, axis=1)
    is_real = np.arange(scores.size) < (outputs[found.count].sum() if found.count in outputs else scores.size)
    shown = np.flatnonzero(is_real & (scores >= _LEAST_SCORE) & np.isfinite(boxes.sum((1, 2)) + classes))
    canvas, width = ImageDraw.Draw(picture), max(min(picture.size) // 200, 1)
    for i in shown[np.argsort(scores[shown])]:
        kind, box = int(classes[i]), np.clip(boxes[i], 0, np.array(picture.size) - 1).round().ravel().tolist()
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(kind * 0.618 % 1, 0.6, 1))
        label = model.labels[kind] if 0 <= kind < len(model.labels) else str(kind) * (kind >= 0)
        text, font_size = f"{printable(label)} {scores[i]:.0%}", 6 + 5 * width
        canvas.rectangle(box, outline=colour, width=width)
        canvas.rectangle(canvas.textbbox(box[:2], text, font_size=font_size), fill=colour)
        canvas.text(box[:2], text, fill="black", font_size=font_size)
    content = io.BytesIO()
    try:
        picture.save(content, Image.registered_extensions()[path.suffix.lower()])
    except (KeyError, OSError, ValueError):
        raise Error(f"a picture cannot be written as {quoted(path.suffix)}; end -o in .png or .jpg") from None
    files.write_bytes(path, content.getvalue())
    return f"the {len(shown)} of {is_real.sum()} boxes that score {_LEAST_SCORE} or more"
