"""From a picture on disk to an input tensor."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Layout, Preprocessing
from pocketgraph.schema.types import Array, DType


def load_image(path: Path, name: str, value: Value, preprocessing: Preprocessing | None) -> Array:
    """The picture as a batch of one for the input `value`, in that input's layout and stored type.

    Without stored pre-processing, a float input gets pixels from 0 to 1, and an 8-bit one their whole range.
    """
    steps = preprocessing or Preprocessing()
    layout = steps.layout or _layout(name, value)
    shape = (1,) * (4 - len(value.shape)) + value.shape
    require(len(value.shape) in (3, 4), f"input {quoted(name)} has shape {value.shape}, which is no picture; use .npy")
    channels, height, width = shape[1:] if layout is Layout.NCHW else (shape[3], *shape[1:3])
    require(channels in (1, 3), f"input {quoted(name)} has {channels} channels, which is no picture; use .npy")
    picture = _fit(_decode(path).convert("L" if channels == 1 else "RGB"), height, width, steps.resize)
    pixels = np.asarray(picture).reshape(picture.height, picture.width, -1)
    if value.dtype in (DType.UINT8, DType.INT8) and (preprocessing is None or value.quantization is None):
        stored = (pixels.astype(np.int16) + value.dtype.range[0]).astype(value.dtype.numpy)
    else:
        counts = {len(steps.mean), len(steps.std)}
        require(
            counts <= {1, channels}, f"input {quoted(name)} has {channels} channel(s); give as many in --mean, --std"
        )
        require(value.type.real.dtype.is_float, f"input {quoted(name)} is {value.dtype}, which is no picture; use .npy")
        real = (pixels / np.float32(255) - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32)
        stored = real.astype(value.dtype.numpy) if value.quantization is None else value.quantization.quantize(real)
    stored = np.ascontiguousarray(stored.transpose(2, 0, 1) if layout is Layout.NCHW else stored)
    return stored[None] if len(value.shape) == 4 else stored


def _layout(name: str, value: Value) -> Layout:
    first, last = (len(value.shape) >= 3 and value.shape[axis] in (1, 3) for axis in (-3, -1))
    if first == last:
        raise Error(f"input {quoted(name)} has shape {value.shape}, which shows no axis of colours; give it as .npy")
    return Layout.NCHW if first else Layout.NHWC


def _decode(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and with what is transparent on white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as file:
                picture = ImageOps.exif_transpose(file)
                picture.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Error(f"it cannot be read as a picture ({getattr(error, 'strerror', None) or error})") from error
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to 255.
        return Image.fromarray(np.rint(np.asarray(picture).clip(0, 65535) / 257).astype(np.uint8))
    require(picture.mode != "F", "its pixels are floats of no stated range; give it as .npy")
    if picture.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture


def _fit(picture: Image.Image, height: Dim, width: Dim, shorter_side: int) -> Image.Image:
    def scaled(factor: float) -> Image.Image:
        size = max(round(picture.width * factor), 1), max(round(picture.height * factor), 1)
        return picture if size == picture.size else picture.resize(size, Image.Resampling.BICUBIC)

    if shorter_side:
        picture = scaled(shorter_side / min(picture.size))
    # A free size takes the picture's, within its bounds.
    rows, columns = (
        min(max(has, dims.bounds(d)[0]), dims.bounds(d)[1])
        for has, d in ((picture.height, height), (picture.width, width))
    )
    cover = max(rows / picture.height, columns / picture.width)
    if cover > 1 or not shorter_side:
        picture = scaled(cover)
    left, top = (picture.width - columns) // 2, (picture.height - rows) // 2
    return picture.crop((left, top, left + columns, top + rows))
