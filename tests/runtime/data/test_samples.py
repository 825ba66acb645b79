"""Pictures and arrays as people really have them: each gives the clean file's sample, or an error with the cause."""

import numpy as np
import pytest
from PIL import Image

from pocketgraph.runtime.data.samples import load_samples, random_samples
from pocketgraph.schema import dims
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Error, Notice
from pocketgraph.schema.model import Model, Preprocessing
from pocketgraph.schema.types import DType, Quantization
from tests.small_models import floats

GREY = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], axis=-1)
STEPS = Preprocessing(mean=(0.5, 0.25, 0), std=(0.5,))


def entry(*shapes, **type):
    b = Builder()
    return Model.of(b.graph(*(b.input(name, shape, **type) for name, shape in zip("ab", shapes, strict=False)))).entry()


def picture(path, steps=STEPS, shape=(1, 3, 8, 8), **type):
    (sample,) = load_samples(path, entry(shape, **type), steps)
    return sample["a"]


def normalized(pixels):
    return ((np.atleast_3d(pixels) / 255 - [0.5, 0.25, 0]) / 0.5).transpose(2, 0, 1)[None]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    return Image.fromarray(np.rot90(COLOUR)), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "pixels"),
    [
        ("plain.png", Image.fromarray(COLOUR), {}, COLOUR),
        ("un été/LOUD.PNG", Image.fromarray(COLOUR), {}, COLOUR),
        ("grey.png", Image.fromarray(GREY), {}, GREY),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY),
        ("palette.gif", Image.fromarray(COLOUR).quantize(64), {}, COLOUR),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), {}, COLOUR),
        ("clear.png", Image.new("RGBA", (8, 8)), {}, np.full((8, 8), 255)),
        ("print.tiff", Image.fromarray(COLOUR).convert("CMYK"), {}, COLOUR),
        ("turned.png", *turned(), COLOUR),
        ("wide.png", Image.fromarray(np.pad(COLOUR, [(0, 0), (3, 3), (0, 0)])), {}, COLOUR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path, name, image, options, pixels):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(picture(tmp_path / name), normalized(pixels), atol=1e-6)


def test_a_picture_takes_the_input_s_layout_and_type(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(picture(path, None, (1, 8, 8, 3), dtype=DType.UINT8)[0], COLOUR)
    steps, scaled = Preprocessing(), Quantization(DType.INT8, 1 / 255, -128)
    np.testing.assert_array_equal(picture(path, steps, (1, 8, 8, 3), quantization=scaled)[0], COLOUR.astype(int) - 128)
    with pytest.warns(Notice, match="no pre-processing"):
        np.testing.assert_allclose(picture(path, None, (1, 8, 8, 3))[0], COLOUR / 255, atol=1e-6)
    with pytest.raises(Error, match="no axis of colours"):
        picture(path, STEPS, (1, 3, 8, 3))


def test_a_folder_is_searched_through_and_stray_files_are_passed_over(tmp_path):
    for name in "b/deep/2.jpg", "a/1.JPEG", "__MACOSX/1.jpg", "a/._1.jpg", ".cache/3.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not a picture")
    samples = load_samples(tmp_path, entry((1, 3, 8, 8)), STEPS)
    assert [samples.origin(i) for i in range(len(samples))] == [
        f'"{tmp_path / n}"' for n in ("a/1.JPEG", "b/deep/2.jpg")
    ]


@pytest.mark.parametrize("save", [np.save, lambda path, x: np.savez(path, any=x), np.savez_compressed])
@pytest.mark.parametrize(
    "change", [np.asarray, np.float64, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[:, None]]
)
def test_stacked_arrays_are_split_however_they_are_stored(tmp_path, save, change):
    x = floats(0, 5, 2, 3)
    save(tmp_path / "data", change(x))
    samples = [sample["a"] for sample in load_samples(tmp_path, entry((1, 2, 3)))]
    assert all(sample.dtype == np.float32 and sample.flags.c_contiguous for sample in samples)
    np.testing.assert_array_equal(samples, x[:, None])


def test_one_array_may_lack_its_batch_axis():
    (sample,) = load_samples(floats(0, 2, 3), entry((1, 2, 3)))
    np.testing.assert_array_equal(sample["a"], floats(0, 1, 2, 3))


def test_several_inputs_go_by_name(tmp_path):
    a, b = floats(0, 4, 2), floats(1, 4, 3)
    np.savez(tmp_path / "data.npz", b=b, a=a)
    for data in tmp_path / "data.npz", (a, b), {"b": b, "a": a}, [(a[i], b[i]) for i in range(4)]:
        last = load_samples(data, entry((1, 2), (1, 3)))[3]
        assert [(name, x.tolist()) for name, x in last.items()] == [("a", a[3:].tolist()), ("b", b[3:].tolist())]
    with pytest.raises(Error, match="different numbers of samples"):
        load_samples((a, b[:3]), entry((1, 2), (1, 3)))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((0, 3, 8, 8)), "no samples"),
        (np.zeros((5, 8, 8, 3)), r"bad\.npy.*transpose it"),
        (np.stack([np.zeros((3, 8, 8)), np.full((3, 8, 8), np.nan)]), r'sample 1 of ".*bad\.npy".*NaN'),
        (np.full((1, 3, 8, 8), np.inf), "an infinity"),
        (np.array([{}, []], object), "not plain numbers"),
    ],
)
def test_a_bad_array_is_an_error_that_names_it(tmp_path, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(Error, match=message):
        list(load_samples(tmp_path / "bad.npy", entry((1, 3, 8, 8))))


@pytest.mark.parametrize("name", ["cut.npy", "cut.npz", "cut.jpg"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_cut_file_is_an_error_that_names_it(tmp_path, name, kept):
    path = tmp_path / name
    save = {".npy": np.save, ".npz": np.savez, ".jpg": lambda path, _: Image.fromarray(COLOUR).save(path)}
    save[path.suffix](path, floats(0, 4, 3, 8, 8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(Error, match=name):
        list(load_samples(path, entry((1, 3, 8, 8)), STEPS))


def test_noise_for_an_enormous_input_is_refused():
    with pytest.raises(Error, match="over the limit"):
        random_samples(entry((1, dims.symbol("height"), 1 << 20, dims.symbol("width"))))
