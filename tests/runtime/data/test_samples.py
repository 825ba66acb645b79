"""Pictures and arrays as people really have them: each gives the clean file's sample, or an error with the cause."""

import os
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import pocketgraph as pg
from pocketgraph.converter.eager.capture.model import capture
from pocketgraph.runtime.data import images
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


TEXT, SHORT = 2, 3


def exif(*tags):
    """Each is its number, type, count and value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def turned():
    tags = Image.Exif()
    tags[0x0112] = 6  # A viewer turns it a quarter clockwise.
    return Image.fromarray(np.rot90(COLOUR)), {"exif": tags}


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
        ("turned.tiff", *turned(), COLOUR),
        ("deep.tiff", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY),
        ("deep.pgm", Image.fromarray(GREY.astype(np.int32) * 257), {}, GREY),
        ("mistyped.png", turned()[0], {"exif": exif((0x112, SHORT, 1, b"\6"), (0x11B, TEXT, 3, b"96"))}, COLOUR),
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.jpg", exif=exif((0x112, SHORT, 1, bytes([orientation]))))
    with Image.open(path) as file:
        np.testing.assert_allclose(picture(path), normalized(np.asarray(ImageOps.exif_transpose(file))), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "pixels", "options", "message"),
    [
        ("a.png", GREY.astype(np.uint16) * 4, {}, "nearly black"),
        ("a.tif", GREY, {"save_all": True, "append_images": [Image.fromarray(GREY.T)]}, "only the first"),
        ("a.jpg", GREY, {"exif": exif((0x112, TEXT, 2, b"6"))}, "not turned"),
    ],
)
def test_a_picture_that_may_not_be_what_was_meant_is_warned_of(tmp_path, name, pixels, options, message):
    Image.fromarray(pixels).save(tmp_path / name, **options)
    with pytest.warns(Notice, match=f"{name}.*{message}"):
        picture(tmp_path / name)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_of_no_stated_range_are_refused(tmp_path, dtype):
    Image.fromarray(GREY.astype(dtype)).save(path := tmp_path / "a.tif")
    with pytest.raises(Error, match=r"a\.tif.*no stated range"):
        picture(path)


def test_the_limit_on_pixels_is_ours_and_not_pillows(tmp_path, monkeypatch):
    Image.new("L", (512, 512), 51).save(path := tmp_path / "a.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(images, "_HUGE_PIXELS", 1000)
    np.testing.assert_allclose(picture(path), normalized(np.full((8, 8), 51)), atol=1e-6)
    monkeypatch.setenv("POCKETGRAPH_MAX_PICTURE_PIXELS", "100000")
    with pytest.raises(Error, match="over 100,000 pixels"):
        picture(path)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_thin_picture_is_not_scaled_beyond_the_limit(tmp_path):
    Image.new("L", (60000, 1)).save(path := tmp_path / "a.png")
    with pytest.raises(Error, match="over the limit"):
        picture(path, shape=(1, 3, 224, 224))


def names(samples, folder):
    return [samples.origin(i).strip('"').removeprefix(f"{folder}/") for i in range(len(samples))]


def test_a_folders_files_are_read_or_named(tmp_path):
    folder, read = tmp_path / "photos", ["a/1.JPEG", "a/2.jfif", "b/deep/no suffix", "link/3.png"]
    for name in *read[:3], "../elsewhere/3.png", "__MACOSX/1.jpg", "a/._1.jpg", ".cache/3.png":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR).save(folder / name, "JPEG")
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    (folder / "a/loop").symlink_to(folder)
    (folder / "gone.png").symlink_to("nowhere")
    (folder / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    os.mkfifo(folder / "pipe.png")
    with pytest.warns(Notice, match=': ".cache", "a/loop", "gone.png", "phone.heic", "pipe.png"$'):
        samples = load_samples(folder, entry((1, 3, 8, 8)), STEPS)
    assert names(samples, folder) == read
    assert len(list(samples)) == len(read)


def test_frames_come_by_their_numbers_where_state_carries_over(tmp_path):
    total, frames = pg.zeros(1, 2), ["clip2/frame2.npy", "clip2/frame10.npy", "clip10/frame1.npy"]
    stream = capture(lambda x: total.add_(x), (pg.zeros(1, 2),)).entry()
    for name in frames:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, floats(0, 1, 2))
    assert names(load_samples(tmp_path, stream), tmp_path) == frames
    assert names(load_samples(tmp_path, entry((1, 2))), tmp_path) == sorted(frames)
    with pytest.warns(Notice, match="not in the order of their numbers"):
        load_samples(sorted(f"{tmp_path}/{name}" for name in frames), stream)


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
