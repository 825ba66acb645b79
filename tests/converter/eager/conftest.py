import pytest

import pocketgraph as pg
from tests.support import need


@pytest.fixture(scope="session")
def torch():
    return need("torch")


@pytest.fixture(autouse=True)
def _seeded():
    pg.manual_seed(0)
