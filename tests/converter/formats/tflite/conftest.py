import importlib.util

import pytest

from tests.support import missing, need


@pytest.fixture(autouse=True)
def _packages():
    need("tflite")
    if not any(map(importlib.util.find_spec, ("ai_edge_litert", "tflite_runtime"))):
        missing("neither ai-edge-litert nor tflite-runtime is installed")
