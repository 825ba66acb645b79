"""`python -m benchmarks.npu.exact --random 1000` runs many more."""

import pytest

from tests.delegates.npu.networks import check_random_graph


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_is_exact_and_within_its_sram_and_bounds(seed):
    check_random_graph(seed)
