"""Reading ONNX models, opset 7 to 29. The modules below need the `onnx` package, so they are imported on use."""

from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.model import InputShapes, Model

__all__ = ["load", "supported_ops"]


def load(path: PathLike | bytes, shapes: InputShapes | None = None) -> Model:
    """The model in an .onnx file, or in its contents. Sizes that neither it nor `shapes` fixes become symbols."""
    import_extra("onnx", "onnx", "reading ONNX")
    from pocketgraph.converter.formats.onnx.reader.model import read_model

    return read_model(path, shapes or {})


def supported_ops() -> frozenset[str]:
    import_extra("onnx", "onnx", "reading ONNX")
    from pocketgraph.converter.formats.onnx.reader.converters import CONVERTERS, EXPANDED

    return frozenset(name for name in (*CONVERTERS, *EXPANDED) if not name.startswith("pocketgraph."))
