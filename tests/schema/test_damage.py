"""Behind the checksum, the verifier must stand alone. `benchmarks/fuzz.py` does this at length."""

from contextlib import suppress
from random import Random

import pytest

from pocketgraph.runtime.conformance.cases import CASES
from pocketgraph.schema.errors import Error
from tests.schema import damage


@pytest.fixture(scope="module")
def originals():
    return damage.originals(list(CASES)[::7])


@pytest.mark.parametrize("change", [damage.with_changed_bytes, damage.with_changed_graph])
def test_a_changed_file_runs_or_is_refused(originals, monkeypatch, change):
    for variable, limit in damage.LIMITS.items():
        monkeypatch.setenv(variable, limit)
    random, outcomes = Random(0), []
    for _ in range(500):
        with suppress(Error):
            outcomes.append(damage.runs(change(random.choice(originals), random)))
    assert outcomes.count(True) > 10, "hardly any change got as far as the kernels"
