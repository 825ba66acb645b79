"""What tflite-micro runs. A file with fixed rounding is meant for it, so whatever it would not run is named.

The table holds the builtins that the writer uses, with the types that tflite-micro's reference kernels take.
"""

import warnings
from collections.abc import Mapping, Sequence

from pocketgraph.converter.formats.tflite.file import DeclaredTensor, Type
from pocketgraph.converter.formats.tflite.writer.versions import Use
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Notice, quoted
from pocketgraph.schema.graph import Node
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.specialize import example_sizes

MOST_JOINED = 10
"""The inputs of one CONCATENATION."""

_MOST_NAMED = 3

_FLOATS = {Type.FLOAT32}
_SCALED = {Type.FLOAT32, Type.INT8, Type.INT16}
_GROUPS: dict[str, set[Type]] = {
    "ABS CEIL COS CUMSUM ELU EXP FLOOR FLOOR_DIV FLOOR_MOD LOG LOG_SOFTMAX NEG ROUND RSQRT SIN SQRT": _FLOATS,
    "DIV": _FLOATS | {Type.INT32},
    "ARG_MAX ARG_MIN GATHER GATHER_ND HARD_SWISH PRELU REDUCE_MAX REDUCE_MIN RELU RELU6": _FLOATS | {Type.INT8},
    "RESIZE_BILINEAR MIRROR_PAD": _FLOATS | {Type.INT8},
    "AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D": _SCALED,
    "MEAN RESIZE_NEAREST_NEIGHBOR SELECT_V2 SOFTMAX SUM TANH TRANSPOSE TRANSPOSE_CONV": _SCALED,
    "ADD DYNAMIC_UPDATE_SLICE MUL PAD PADV2 SUB": _SCALED | {Type.INT32},
    "MAXIMUM MINIMUM": _SCALED | {Type.INT32, Type.INT64},
    "SLICE STRIDED_SLICE": _SCALED | {Type.INT32, Type.BOOL},
    "CAST": _SCALED | {Type.INT32, Type.UINT32, Type.BOOL},
    "CONCATENATION": _SCALED | {Type.INT32, Type.INT64, Type.BOOL},
    "RESHAPE": _SCALED | {Type.INT32, Type.INT64, Type.UINT8, Type.BOOL},
    "DEQUANTIZE QUANTIZE": _SCALED | {Type.UINT8},
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL": {Type.BOOL},
    "ASSIGN_VARIABLE BROADCAST_TO CALL_ONCE IF READ_VARIABLE SHAPE VAR_HANDLE WHILE": set(Type),
}
_TYPES = {code: types for codes, types in _GROUPS.items() for code in codes.split()}

_MOST_AXES = {"BROADCAST_TO": 5, "CONCATENATION": 6}
_LAYERS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"


def _typed_by(use: Use) -> Sequence[DeclaredTensor]:
    """The tensors whose types choose the kernel."""
    if use.code in ("CAST", "DEQUANTIZE", "QUANTIZE"):
        return use.inputs[0], use.outputs[0]
    return use.inputs[:1] if use.code in ("ARG_MAX", "ARG_MIN") else use.outputs[:1]


def _lack(use: Use) -> str | None:
    """What tflite-micro would need to run `use`."""
    if use.code not in _TYPES:
        return use.code
    for tensor in _typed_by(use):
        if tensor.type not in _TYPES[use.code]:
            return f"{use.code} on {tensor.type.name.lower()}"
    if any(0 in tensor.shape for tensor in use.outputs):
        return "empty tensors"
    if use.code in _LAYERS and use.hybrid:
        return f"{use.code} on float32 with quantized weights"
    if use.code in _MOST_AXES and len(use.outputs[0].shape) > _MOST_AXES[use.code]:
        return f"{use.code} on more than {_MOST_AXES[use.code]} axes"
    return None


def _has_one_size(entry: Entry) -> bool:
    """A free batch counts as fixed, since the file is written for a batch of 1."""
    fixed = all(dims.is_static(value.shape[value.type.rank > 1 :]) for value in entry.graph.inputs)
    return fixed and set(example_sizes(entry.graph).values()) <= {1}


def _some(nodes: Sequence[Node]) -> str:
    names = list(dict.fromkeys(map(str, nodes)))
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def warn_of_limits(model: Model, written: Mapping[Use, Node]) -> None:
    """`written` has each operator of the file, with the node of `model` that it was written for."""
    lacking: dict[str, list[Node]] = {}
    floats: list[Node] = []
    for use, node in written.items():
        if lack := _lack(use):
            lacking.setdefault(lack, []).append(node)
        elif use.code == "DEQUANTIZE" and use.inputs[0].data is None and node.output.quantization is not None:
            floats.append(node)
    texts = [
        f"tflite-micro cannot run {_some(nodes)}, since it has no {lack}; {_way_out(lack)}"
        for lack, nodes in lacking.items()
    ]
    if floats:
        texts.append(f"tflite-micro computes {_some(floats)} in float32, since it has no integer kernel that fits")
    if len(model.entries) > 1:
        texts.append(f"tflite-micro runs only the entry point {quoted(model.entries[0].name)}; convert each on its own")
    if not all(map(_has_one_size, model.entries)) or any(use.code == "SHAPE" for use in written):
        texts.append("tflite-micro takes no free sizes; fix them with --input-shape")
    for text in texts:
        warnings.warn(text, Notice, stacklevel=1)


def _way_out(lack: str) -> str:
    if lack.endswith("int64"):
        return "use int32 there in the source model"
    if lack.endswith(("float16", "int4", "int16", "weights")):
        return "use --quantize int8 with --calibration"
    return "change that layer in the source model, or run the file on LiteRT"
