"""From a picture on disk to an input tensor."""

import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, Notice, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.limits import Limit
from pocketgraph.schema.model import Layout, Preprocessing
from pocketgraph.schema.types import Array, DType

_PIXELS = Limit("POCKETGRAPH_MAX_PICTURE_PIXELS", 1 << 28, "pixels")
_HUGE_PIXELS = 1 << 26
"""A picture with more is not held whole where that can be avoided."""

_NEARLY_BLACK = 16
"""What 12 bits of data reach, out of 255, when they are stored as 16."""

_NOT_PICTURES = "BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"
"""Pillow recognizes these, but cannot decode them by itself."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also writes the tags anew, and fails on one of the wrong type."""

_PILLOW_SETTINGS = threading.Lock()


def is_picture(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return file.format not in _NOT_PICTURES
    except Error:
        return False


def load_image(source: Path | Image.Image, name: str, value: Value, preprocessing: Preprocessing | None) -> Array:
    """The picture as a batch of one for the input `value`, in that input's layout and stored type.

    Without stored pre-processing, a float input gets pixels from 0 to 1, and an 8-bit one their whole range.
    """
    steps = preprocessing or Preprocessing()
    layout = steps.layout or _layout(name, value)
    shape = (1,) * (4 - len(value.shape)) + value.shape
    require(len(value.shape) in (3, 4), f"input {quoted(name)} has shape {value.shape}, which is no picture; use .npy")
    channels, height, width = shape[1:] if layout is Layout.NCHW else (shape[3], *shape[1:3])
    require(channels in (1, 3), f"input {quoted(name)} has {channels} channels, which is no picture; use .npy")
    side = max(steps.resize, dims.bounds(height)[1], dims.bounds(width)[1])
    mode = "L" if channels == 1 else "RGB"
    picture = source.convert(mode) if isinstance(source, Image.Image) else _decode(source, mode, side)
    picture = _fit(picture, height, width, steps.resize)
    pixels = np.asarray(picture).reshape(picture.height, picture.width, -1)
    if value.dtype in (DType.UINT8, DType.INT8) and (preprocessing is None or value.quantization is None):
        stored = (pixels.astype(np.int16) + value.dtype.range[0]).astype(value.dtype.numpy)
    else:
        counts = {len(steps.mean), len(steps.std)}
        require(
            counts <= {1, channels}, f"input {quoted(name)} has {channels} channel(s); give as many in --mean, --std"
        )
        require(value.type.real.dtype.is_float, f"input {quoted(name)} is {value.dtype}, which is no picture; use .npy")
        normalized = (pixels / np.float32(255) - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32)
        grid = value.quantization
        stored = normalized.astype(value.dtype.numpy) if grid is None else grid.quantize(normalized)
    stored = np.ascontiguousarray(stored.transpose(2, 0, 1) if layout is Layout.NCHW else stored)
    return stored[None] if len(value.shape) == 4 else stored


def seen_part(
    path: Path, name: str, value: Value, shape: tuple[int, ...], preprocessing: Preprocessing | None
) -> tuple[Image.Image, Array, Array, Array]:
    """The upright picture, then the corner and the size of the part that became an input of `shape`, and that size
    in the input's pixels. Each is a width and a height.
    """
    steps, picture = preprocessing or Preprocessing(), _decode(path, "RGB", _HUGE_PIXELS)
    rows, columns = shape[-2:] if (steps.layout or _layout(name, value)) is Layout.NCHW else shape[-3:-1]
    pixels, whole = np.array([columns, rows]), np.array(picture.size)
    size = pixels / max(steps.resize / whole.min(), *(pixels / whole))
    return picture, (whole - size) / 2, size, pixels


def _layout(name: str, value: Value) -> Layout:
    first, last = (len(value.shape) >= 3 and value.shape[axis] in (1, 3) for axis in (-3, -1))
    if first == last:
        raise Error(f"input {quoted(name)} has shape {value.shape}, which shows no axis of colours; give it as .npy")
    return Layout.NCHW if first else Layout.NHWC


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Pillow's own limit on pixels, which is global, is below a phone's 200 megapixels. Ours stands in for it."""
    with _PILLOW_SETTINGS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Image.MAX_IMAGE_PIXELS, pillow_limit = _PIXELS.value // 2, Image.MAX_IMAGE_PIXELS  # It refuses twice this.
        try:
            with Image.open(path) as file:
                yield file
        except Image.DecompressionBombError as error:
            raise Error(f"it has over {_PIXELS.value:,} pixels; scale it down, or raise {_PIXELS.variable}") from error
        except UnidentifiedImageError as error:
            raise Error("it cannot be read as a picture; save it as JPEG or PNG") from error
        except (OSError, ValueError, SyntaxError, RuntimeError, EOFError, TypeError, struct.error) as error:
            raise Error(f"it cannot be read as a picture ({getattr(error, 'strerror', None) or error})") from error
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _decode(path: Path, mode: str, side: int) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, and with what is transparent on white.

    A huge JPEG is decoded at a fraction of its size, which stays well above the `side` that it will be scaled to.
    """
    doubts = []
    with _opened(path) as picture:
        if picture.width * picture.height > _HUGE_PIXELS:
            picture.draft(None, (4 * side, 4 * side))
        if picture.format != "MPO" and getattr(picture, "is_animated", False):  # A phone's JPEG holds a preview too.
            doubts.append("has several frames, and only the first is read")
        tags = picture.getexif()
        picture.load()
        if not isinstance(orientation := tags.get(ExifTags.Base.Orientation, 1), Real):
            doubts.append("has a damaged orientation tag, and is not turned")
        if picture.mode == "F" or picture.mode.startswith("I"):
            picture = _in_eight_bits(picture, tags)
            if not np.any(np.asarray(picture) > _NEARLY_BLACK):
                doubts.append("is nearly black in its 16 bits; if it uses only the low ones, give it as .npy")
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert(mode)
    for doubt in doubts:
        warnings.warn(f"{quoted(path)} {doubt}", Notice, stacklevel=2)
    return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture


def _in_eight_bits(picture: Image.Image, tags: Image.Exif) -> Image.Image:
    """Deep grey, which Pillow would clip to 255. Its 32-bit mode is 16 bits wide for a PNG or a PGM."""
    has_range = picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PNG", "PPM"))
    require(has_range, "its pixels are floats, or signed or 32-bit integers, of no stated range; give it as .npy")
    white = 4095 if picture.format == "TIFF" and tags.get(ExifTags.Base.BitsPerSample) in (12, (12,)) else 65535
    return Image.fromarray(np.rint(np.asarray(picture) * np.float32(255 / white)).astype(np.uint8))


def _fit(picture: Image.Image, height: Dim, width: Dim, shorter_side: int) -> Image.Image:
    if shorter_side:
        picture = _scaled(picture, shorter_side / min(picture.size))
    rows, columns = _nearest(picture.height, height), _nearest(picture.width, width)
    cover = max(rows / picture.height, columns / picture.width)
    if cover > 1 or not shorter_side:
        picture = _scaled(picture, cover)
    left, top = (picture.width - columns) // 2, (picture.height - rows) // 2
    return picture.crop((left, top, left + columns, top + rows))


def _nearest(size: int, declared: Dim) -> int:
    """A free size takes the picture's, within its bounds."""
    low, high = dims.bounds(declared)
    return min(max(size, low), high)


def _scaled(picture: Image.Image, factor: float) -> Image.Image:
    width, height = (max(round(size * factor), 1) for size in picture.size)
    _PIXELS.check(width * height, f"scaled to {width} by {height}, it")
    return picture.resize((width, height), Image.Resampling.BICUBIC)
