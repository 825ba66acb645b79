"""TFLite models whose sizes depend on data, against LiteRT."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.targets import Format
from tests.converter.formats.tflite.files import sketched
from tests.sizes.support import assert_gives
from tests.support import need

need("ai_edge_litert")


def numbers(s, *values):
    return s.given(np.int32(values))


RECIPES = {
    "where": lambda s: s("WHERE", s.given(s.floats(3, 4) > 0), gives=[np.int64]),
    "where, none": lambda s: s("WHERE", s.given(s.floats(3, 4) > 9), gives=[np.int64]),
    "unique": lambda s: s("UNIQUE", numbers(s, 4, 1, 4, 7, 1), gives=[np.int32, np.int32], idx_out_type=2),
    "slice": lambda s: s("SLICE", s.input(5, 4), numbers(s, 1, 2), numbers(s, 3, -1)),
    "strided slice": lambda s: s(
        "STRIDED_SLICE", s.input(7, 6), numbers(s, 1, -1), numbers(s, -1, 0), [2, -2], begin_mask=1
    ),
    "top k": lambda s: s("TOPK_V2", s.input(2, 6), s.given(np.int32(3)), gives=[np.float32, np.int32]),
    "range": lambda s: s("RANGE", *(s.given(np.int32(n)) for n in (-2, 7, 2)), gives=[np.int32]),
    "tile": lambda s: s("TILE", s.input(2, 3), numbers(s, 2, 3)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_import_agrees_with_litert(name, tmp_path):
    file = sketched(RECIPES[name])
    (path := tmp_path / "model.tflite").write_bytes(file.content)
    model = pg.convert(path, tuple(file.inputs))
    assert_gives(model, file.inputs, open_file(Format.TFLITE, path).run(file.inputs))
