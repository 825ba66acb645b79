"""Writing ONNX models, float and QDQ. The modules below need the `onnx` package, so they are imported on use."""

from pocketgraph.schema.decomposition import written_ops
from pocketgraph.schema.errors import located
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.model import Model

__all__ = ["export", "supported_ops"]


def export(model: Model) -> bytes:
    """The model's first entry point, in standard ops of the lowest opset that serves, from 18 on."""
    import_extra("onnx", "onnx", "writing ONNX")
    from pocketgraph.converter.formats.onnx.writer.model import write_model

    with located("cannot write ONNX"):
        return write_model(model)


def supported_ops() -> frozenset[str]:
    import_extra("onnx", "onnx", "writing ONNX")
    from pocketgraph.converter.formats.onnx.writer import table, writers  # noqa: F401 (they register themselves)

    return written_ops(table.WRITERS)
