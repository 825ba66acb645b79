"""A free size may turn out to be 1 or 0. The model is then right, or does not take that size and says so."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Notice
from tests.converter.formats.onnx.support import both_ways, floats, imported, parse
from tests.support import run_reference

SQUEEZE = "(float[n,1,4] x) => (float[?] y) { s = Squeeze(x) y = Softmax <axis=0> (s) }"


def test_a_squeeze_of_all_axes_fixes_a_free_batch():
    with pytest.warns(Notice, match="only n = 1; .* --input-shape"):
        model = both_ways(parse(SQUEEZE), floats(1, 1, 4))
    with pytest.raises(pg.Error, match="--input-shape"):
        run_reference(model, floats(3, 1, 4))


@pytest.mark.parametrize(("batch", "size"), [(1, 1), (3, 3), (dims.symbol("n", 2, 9), 2)])
def test_a_squeeze_that_the_given_shape_settles(batch, size):
    both_ways(parse(SQUEEZE), floats(size, 1, 4), shapes={"x": (batch, 1, 4)})


@pytest.mark.parametrize(
    ("text", "shapes"), [(SQUEEZE, {"x": (dims.symbol("n", 1, 9), 1, 4)}), (SQUEEZE.replace("n,1", "1,n"), None)]
)
def test_any_other_squeeze_of_a_size_that_may_be_1_is_refused(text, shapes):
    with pytest.raises(pg.Error, match=r"Squeeze .* whether n is 1; .* --input-shape"):
        imported(parse(text), shapes)


def test_a_branch_that_squeezes_narrows_the_size():
    """This is how PyTorch exports `squeeze(1)`."""
    text = """(float[2,n] x) => (float[?] y) { v = Slice(x, zero, far, one, four) size = Shape <start=1> (v)
        single = Equal(size, one)
        y = If(single) <then_branch = a () => (float[2] p) { p = Squeeze(v, one) },
            else_branch = b () => (float[2,?] q) { q = Identity(v) }> }"""
    proto = parse(text, zero=[0], one=[1], four=[4], far=[1 << 62])
    with pytest.warns(Notice, match="only n from 1 to 4"):
        model = both_ways(proto, floats(2, 4))
    with pytest.raises(pg.Error, match="--input-shape"):
        run_reference(model, floats(2, 5))
    both_ways(proto, floats(2, 5), shapes={"x": (2, dims.symbol("n", 5, 99))})


@pytest.mark.parametrize("nodes", ["s = Add(a, b)", "size = Shape(b) s = Expand(a, size)"])
@pytest.mark.parametrize("sizes", [(1, 3), (3, 1), (3, 3), (1, 1)])
def test_either_size_may_be_the_one_that_is_broadcast(nodes, sizes):
    text = f"""(float[n] a, float[m] b) => (float[?] y, int64[1] length) {{
        {nodes} y = Slice(s, last, far, zero, last) length = Shape(s) }}"""
    both_ways(parse(text, last=[-1], far=[-(1 << 62)], zero=[0]), *map(floats, sizes))


def test_a_size_that_a_reshape_would_read_as_copy():
    text = "(float[n,3] x) => (float[?,?] y) { n = Shape <end=1> (x) to = Concat <axis=0> (any, n) y = Reshape(x, to) }"
    both_ways(parse(text, any=[-1]), floats(1, 3))
    with pytest.raises(pg.Error, match=r"Reshape .* n may be 0; .* --input-shape"):
        imported(parse(text, any=[-1]), {"x": (dims.symbol("n", 0, 9), 3)})


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_slices_of_short_axes(size):
    text = """(float[n] x) => (float[?] inner, float[?] tail, float[?] all) {
        inner = Slice(x, one, last) n = Shape(inner) from = Neg(n) tail = Slice(x, from, far)
        all = Concat <axis=0> (inner, x) }"""
    both_ways(parse(text, one=[1], last=[-1], far=[1 << 62]), floats(size), shapes={"x": (dims.symbol("n", 0, 9),)})


@pytest.mark.parametrize("size", [1, 2])
def test_a_resize_to_one_pixel(size):
    text = """(float[1,1,4,5] x, float[1,1,h,3] like) => (float[1,1,?,3] y) { to = Shape(like)
        y = Resize <mode="linear", coordinate_transformation_mode="pytorch_half_pixel"> (x, "", "", to) }"""
    both_ways(parse(text), floats(1, 1, 4, 5), np.zeros((1, 1, size, 3), np.float32))


@pytest.mark.parametrize("size", [5, 9, 10])
def test_a_scale_that_float32_does_not_hold(size):
    """In float32, 90 times 1.3 is less than 117."""
    proto = parse(
        '(float[1,1,h,2] x) => (float[1,1,?,2] y) { y = Resize <mode="linear"> (x, "", scales) }',
        scales=np.float32([1, 1, 1.3, 1]),
    )
    both_ways(proto, floats(1, 1, size, 2), shapes={"x": (1, 1, dims.symbol("h", 4, 89), 2)})
    with pytest.raises(pg.Error, match="--input-shape"):
        imported(proto, {"x": (1, 1, dims.symbol("h", 4, 90), 2)})
