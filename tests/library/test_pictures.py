"""pg_model_preprocess gives the bytes that Python gets from Pillow."""

import ctypes as c

import numpy as np
import PIL
import pytest
from PIL import Image

from pocketgraph.runtime.data.images import load_image
from pocketgraph.schema import dims
from pocketgraph.schema.model import Layout, Preprocessing
from pocketgraph.schema.types import DType, Quantization
from tests.library import models
from tests.library.binding import CTensor, Failure, Picture, tensors
from tests.support import missing

IMAGENET = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 19, Layout.NCHW)
HEIGHT, WIDTH = dims.symbol("height", 8, 40), dims.symbol("width", 12, 64)
SIZES = (1, 1), (16, 16), (19, 30), (7, 5), (61, 93), (200, 37), (3, 400), (400, 3)


def noise(height, width, channels=3):
    return np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)


@pytest.fixture
def opened(library, saved):
    return lambda *arguments, **options: library.model(bytes(saved(models.identity(*arguments, **options))))


@pytest.mark.parametrize(
    ("shape", "stored", "steps"),
    [
        ((1, 3, 16, 16), DType.FLOAT32, IMAGENET),
        ((1, 3, 24, 10), DType.FLOAT32, IMAGENET),
        ((dims.symbol("batch", 1, 4), 3, 16, 16), DType.FLOAT16, IMAGENET),
        ((1, 3, 16, 16), Quantization(DType.INT8, 0.015, -14), IMAGENET),
        ((1, 3, 16, 16), Quantization(DType.INT16, 7e-5), IMAGENET),
        ((1, 3, HEIGHT, WIDTH), DType.FLOAT32, IMAGENET),
        ((1, 3, 3, 3), DType.FLOAT32, Preprocessing(layout=Layout.NHWC)),
        ((1, HEIGHT, WIDTH, 3), DType.FLOAT32, None),
        ((1, 1, 16, WIDTH), DType.FLOAT32, Preprocessing((0.5,), (0.5,))),
        ((15, 9, 1), Quantization(DType.UINT8, 1 / 128, 128), Preprocessing((0.5,), (0.5,), 11)),
        ((3, 16, 16), DType.UINT8, IMAGENET),
        ((1, 16, 16, 3), Quantization(DType.INT8, 0.5, 3), None),
    ],
)
def test_it_gives_pillows_bytes(library, saved, tmp_path, shape, stored, steps):
    if int(PIL.__version__.partition(".")[0]) < 13:
        missing("Pillow before 13 scales the axes of a tall picture in the other order")
    kind = {"quantization": stored} if isinstance(stored, Quantization) else {"dtype": stored}
    source = models.identity(shape, preprocessing=steps, **kind)
    model = library.model(bytes(saved(source)))
    for height, width in SIZES:
        padded = noise(height, width + 3, 4)
        rgba, rgb = padded[:, :width], padded[:, :width, :3].copy()
        Image.fromarray(rgb).save(tmp_path / "picture.png")
        expected = load_image(tmp_path / "picture.png", "x", source.graph.inputs[0], steps)
        np.testing.assert_array_equal(library.preprocess(model, rgb), expected, strict=True)
        np.testing.assert_array_equal(library.preprocess(model, rgba), expected, strict=True)


def test_only_the_centre_of_a_long_strip_is_scaled(library, opened):
    """Scaled whole, it would take 150 GB."""
    strip = np.zeros((1, 1_000_000, 3), np.uint8)
    strip[:, 499_990:500_010] = 10, 20, 30
    assert (library.preprocess(opened((1, 224, 224, 3), DType.UINT8), strip) == (10, 20, 30)).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pixels": None}, "no pixels"),
        ({"width": 0}, "no pixels"),
        ({"height": -1}, "no pixels"),
        ({"width": 2**31 - 1}, "scale it down"),
        ({"width": 20000, "height": 20000}, "scale it down"),
        ({"pixel_bytes": 1}, "3 for RGB"),
        ({"row_bytes": 11}, "row_bytes is 11"),
        ({"row_bytes": -12}, "row_bytes"),
    ],
)
def test_a_bad_picture_is_refused(library, opened, change, words):
    pixels = noise(4, 4)
    fields = {"pixels": pixels.ctypes.data, "width": 4, "height": 4, "pixel_bytes": 3, "row_bytes": 12}
    with pytest.raises(Failure, match=f"BAD_ARGUMENT.*{words}"):
        library.call(
            "model_preprocess", opened((3, 4, 4)), 0, 0, c.byref(Picture(**fields | change)), c.byref(CTensor())
        )


def test_a_small_tensor_and_a_wrong_index_are_refused(library, opened):
    model, pixels, small = opened((3, 4, 4)), noise(4, 4), np.zeros(47, np.float32)
    picture = c.byref(Picture(pixels.ctypes.data, 4, 4, 3, 12))
    with pytest.raises(Failure, match="needs 192 bytes"):
        library.call("model_preprocess", model, 0, 0, picture, tensors([small]))
    assert not small.any()
    with pytest.raises(Failure, match="no input 1"):
        library.call("model_preprocess", model, 0, 1, picture, c.byref(CTensor()))


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 10), {}, "no axis of 1 or 3 colours"),
        ((1, 3, 8, 3), {}, "no axis of 1 or 3 colours"),
        ((1, 8, 8, 3), {"preprocessing": IMAGENET}, "no axis of 1 or 3 colours"),
        ((1, 8, 8, 3), {"dtype": DType.INT32}, "holds no picture"),
        ((1, 1, 8, 8), {"preprocessing": IMAGENET}, "--mean and --std"),
        ((1, 17000, 17000, 3), {"dtype": DType.UINT8}, "in all"),
    ],
)
def test_an_input_that_takes_no_picture_says_why(library, opened, shape, options, words):
    with pytest.raises(Failure, match=words):
        library.preprocess(opened(shape, **options), noise(8, 8))
