import os

import pytest

from pocketgraph.delegates.gpu import drivers
from pocketgraph.schema.errors import Error
from tests.support import missing


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    """To hand over a binary, PoCL compiles each kernel a second time."""
    monkeypatch.setenv("POCKETGRAPH_CACHE", os.devnull)


@pytest.fixture(scope="session")
def context():
    try:
        return drivers.open_context(drivers.choose(allow_cpu=True))
    except Error as error:
        return missing(str(error))
