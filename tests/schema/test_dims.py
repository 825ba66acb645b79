"""Symbolic sizes must agree with Python's integers, whatever they simplify to."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error

SYMBOLS = {"n": dims.symbol("n", 1, 40), "m": dims.symbol("m", 3, 9)}
trees = st.recursive(
    st.sampled_from(list(SYMBOLS)) | st.integers(-9, 9),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum]), tree, tree)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod, dims.ceil_div]), tree, st.integers(1, 8) | st.just("m")
        )
    ),
    max_leaves=8,
)


def worked_out(tree, names):
    if isinstance(tree, tuple):
        return tree[0](worked_out(tree[1], names), worked_out(tree[2], names))
    return names.get(tree, tree)


@settings(max_examples=400)
@given(trees, st.integers(1, 40), st.integers(3, 9))
def test_an_expression_gives_what_integers_give(tree, n, m):
    size, expected = worked_out(tree, SYMBOLS), worked_out(tree, {"n": n, "m": m})
    assert dims.substitute(size, {"n": n, "m": m}) == expected
    assert dims.bounds(size)[0] <= expected <= dims.bounds(size)[1]
    assert dims.substitute(dims.parse(str(size), SYMBOLS), {"n": n, "m": m}) == expected


@settings(max_examples=200)
@given(trees, trees, st.integers(1, 40), st.integers(3, 9))
def test_what_is_proved_by_cases_holds(first, second, n, m):
    a, b = worked_out(first, SYMBOLS), worked_out(second, SYMBOLS)
    for low, high in (a, b), (a, dims.maximum(a, b)), (dims.maximum(a, b), a), (a, dims.minimum(a, b)):
        if dims.at_most_by_cases(low, high):
            assert dims.substitute(high - low, {"n": n, "m": m}) >= 0


def test_a_size_that_doubles_in_length_is_refused_early():
    def grown(size):
        for _ in range(60):
            size = dims.minimum(size, size // 2 + SYMBOLS["m"])

    with pytest.raises(Error, match=r"too long.*--input-shape"):
        grown(SYMBOLS["n"])


def test_equal_sizes_are_known_to_be_equal():
    n, m = SYMBOLS.values()
    assert (n + 1) * m - m == m * n
    assert (4 * n + 2) // 2 == 2 * n + 1
    assert n * m * 6 // (m * 3) == 2 * n
    assert n - n == 0
    assert not dims.may_equal(m, 10)


def test_a_comparison_that_the_bounds_do_not_settle_is_refused():
    assert SYMBOLS["m"] < 10
    with pytest.raises(Error, match="m"):
        bool(SYMBOLS["m"] < 5)


@pytest.mark.parametrize(
    "text", ["", "k", "n ** 99", "n // 0", "print(1)", "n.real", "1.5", "(" * 500 + "n" + ")" * 500]
)
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(Error):
        dims.parse(text, SYMBOLS)
