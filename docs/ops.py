"""Writes docs/ops.md from the code's own tables: `python docs/ops.py`. A test checks that the page is current."""

import textwrap
from importlib import import_module
from pathlib import Path

from pocketgraph.schema import ops

PAGE = Path(__file__).with_suffix(".md")
BACKENDS = {
    "CPU": "delegates.cpu",
    "GPU": "delegates.gpu",
    "NPU": "delegates.npu",
    "TFLite": "converter.formats.tflite.writer",
    "Core ML": "converter.formats.coreml",
    "ONNX": "converter.formats.onnx.writer",
    "C": "converter.formats.c",
}
IMPORTERS = {"PyTorch": "pytorch", "ONNX": "onnx.reader", "TFLite": "tflite.reader"}

INTRODUCTION = """\
# Ops

`python docs/ops.py` writes this page from the code.

## Delegates and exporters

A mark means that the op is taken for some types and attributes at least; `pocketgraph inspect` says why a particular
node is not. The reference delegate runs every op. Their definitions are in [schema/ops](../schema/ops).
"""


def supported(module):
    return import_module(f"pocketgraph.{module}").supported_ops()


def page():
    columns = [supported(module) for module in BACKENDS.values()]
    lines = [INTRODUCTION, f"| op | {' | '.join(BACKENDS)} |", "|---|" + ":-:|" * len(BACKENDS)]
    lines += [f"| `{name}` | {' | '.join('✓' * (name in c) for c in columns)} |" for name in sorted(ops.NAMES)]
    for title, module in IMPORTERS.items():
        names = sorted(supported(f"converter.formats.{module}"))
        listed = textwrap.fill(", ".join(f"`{name}`" for name in names), 120, break_on_hyphens=False)
        lines += ["", f"## Read from {title}: {len(names)} ops", "", listed]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
