"""What calibration and tracing measure, against plain arithmetic."""

import numpy as np
import pytest

from pocketgraph.converter.quantize.affine import Affine
from pocketgraph.converter.quantize.gradients import gradients
from pocketgraph.converter.quantize.histogram import Histogram
from pocketgraph.converter.quantize.ranges import Ranges
from pocketgraph.converter.quantize.rounding import Moments
from pocketgraph.schema.types import DType
from tests.converter.quantize.networks import RELU, Network, named, noise


@pytest.mark.parametrize(("groups", "widest"), [(1, 768), (1, 45), (2, 768), (12, 768)])
def test_moments_follow_a_factor_and_an_offset_for_each_channel(groups, widest):
    b, rng = Network(), np.random.default_rng(0)
    layer = named(b.model(b.conv("layer", b.input("x", (1, 4, 4, 12)), 12, groups=groups)), "layer")
    patches, weight = rng.normal(1, 1, (3000, 9, 12)).astype(np.float32), layer.inputs[1].real
    function, moments = Affine(rng.uniform(0.2, 5, 12), rng.normal(size=12)), Moments(layer, widest)
    for batch in np.split(patches, 6):
        moments.add(batch)
    moments.flush()
    moved = (patches * function.factors + function.offsets).reshape(3000, 9, groups, -1)
    results = np.einsum("ptgc,gotc->pgo", moved, weight.reshape(groups, 12 // groups, 9, -1)).reshape(3000, 12)
    found = moments.through(function, layer)
    np.testing.assert_allclose(found.mean_output(weight), results.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(found.deviations(weight), results.std(axis=0), rtol=0.05)


@pytest.mark.parametrize("count", [1, 5], ids=["in NumPy", "captured"])
def test_the_gradient_is_that_of_the_output_in_focus(count):
    b = Network()
    x = b.input("x", (1, 8))
    hidden = b.linear("first", x, 16, RELU)
    score, other = b.linear("score", hidden, 1), b.linear("other", hidden, 4)
    model = b.model(score, other)
    first, last = (named(model, name).inputs[1].real for name in ("first", "score"))
    passes = list(gradients(model, [x, other], noise(model, count), [{score: np.array(True)}]))
    assert len(passes) == count
    for arrays, grads in passes:
        expected = (last * (arrays[hidden] > 0)) @ first / np.abs(arrays[score])
        np.testing.assert_allclose(np.abs(grads[x]), np.abs(expected), rtol=1e-3, atol=1e-6)
        assert not grads[other].any()


@pytest.mark.parametrize(
    ("shape", "sides", "least", "most"),
    [((1, 2, 2, 8), np.asarray, 0.6, 0.92), ((1, 2, 2, 8), np.abs, 0.92, 1), ((1, 4, 8), np.asarray, 0.92, 1.1)],
    ids=["two-sided feature map", "one-sided feature map", "sequence"],
)
def test_only_a_two_sided_feature_map_has_its_peaks_clipped(shape, sides, least, most):
    b, histogram = Network(), Histogram()
    hidden = b.linear("first", b.input("x", shape), 8)
    graph = b.graph(b.linear("last", hidden, 8))
    histogram.add(x := sides(np.random.default_rng(0).laplace(size=60_000)))
    grid = Ranges(graph, {hidden: histogram}).quantization(hidden, DType.INT8)
    assert least < grid.scale * 255 / np.ptp(x) < most + 1e-3
