import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import missing

pytest_plugins = ["tests.commands"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public models and photographs that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "models").is_dir():
        missing("../shared is not there")
    return folder


@pytest.fixture
def install_delegates(tmp_path_factory, monkeypatch):
    """Declares entry points, `name="module:Class"`, as pip does. It gives a folder from which modules are imported."""

    def install(**points):
        folder = tmp_path_factory.mktemp("site")
        (info := folder / "plugin-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
        lines = ["[pocketgraph.delegates]", *(f"{name} = {target}" for name, target in points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(folder)
        return folder

    return install
