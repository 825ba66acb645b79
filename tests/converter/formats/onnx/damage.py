"""Seeded damage to ONNX models: to their bytes, and to their fields, which gets past the parser."""

import numpy as np

from tests.converter.formats.onnx.support import floats, onnx, parse

_NUMBERS = 0, 1, -1, 2, 3, 5, -2, 7, 255, 100_000, 1 << 31, 1 << 40, -(1 << 40), (1 << 63) - 1, -(1 << 63)


def sources():
    images = """(float[n,2,6,6] x) => (float[n,?] y) {
        a = Conv <pads=[1,1,1,1], strides=[1,1], dilations=[1,1], group=1> (x, w) r = Resize(a, "", scales)
        p = AveragePool <kernel_shape=[2,2], strides=[2,2], ceil_mode=1> (r) t = ConvTranspose <strides=[2,2]> (p, w)
        e = Pad(t, pads) c = Slice(e, one, five, two) s = Shape <end=1> (c) to = Concat <axis=0> (s, any)
        y = Reshape(c, to) }"""
    integers = """(float[2,4] x) => (float[2,4] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear <axis=1> (w, steps) m = Gemm <transB=0> (d, v)
        y = LayerNormalization <axis=-1> (m, steps) }"""
    loops = """(float[3,1,2] x, bool c) => (float[?,?,?] y, float[?,?,?,?] rows) {
        all, h = LSTM <hidden_size=2> (x, w, w)
        y, rows = Loop(trips, "", h) <body = body (int64 i, bool go, float[1,1,2] v)
            => (bool on, float[1,1,2] u, float[1,1,2] row) {
            on = Identity(go) row = Tanh(v)
            u = If(c) <then_branch = a () => (float[1,1,2] p) { p = Add(v, h) },
                else_branch = b () => (float[1,1,2] n) { n = Neg(v) }> }> }"""
    sizes = {"pads": [0, 0, 1, 1] * 2, "one": [1], "five": [5], "two": [2], "any": [-1]}
    return [
        parse(images, w=floats(2, 2, 3, 3), scales=np.float32([1, 1, 2, 2]), **sizes),
        parse(integers, s=np.float32(0.1), z=np.uint8(3), w=np.eye(4, dtype=np.int8), steps=np.float32([1, 2, 3, 4])),
        parse(loops, w=floats(1, 8, 2), trips=np.int64(3)),
    ]


def damaged(proto, generator):
    content = bytearray(proto.SerializeToString())
    match generator.randrange(8):
        case 0:
            return bytes(content[: generator.randrange(len(content))])
        case 1 | 2:
            for _ in range(generator.randint(1, 3)):
                content[generator.randrange(len(content))] = generator.randrange(256)
            return bytes(content)
    copy = onnx.ModelProto.FromString(bytes(content))
    fields = list(_fields(copy.graph))
    for message, field in generator.choices(fields, k=generator.randint(1, 2)):
        _change(message, field, fields, generator)
    return copy.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(inner)


def _change(message, field, fields, generator):
    def other():
        if field.type == field.TYPE_STRING:
            holder, like = generator.choice([pair for pair in fields if pair[1].full_name == field.full_name])
            found = getattr(holder, like.name)
            return found if isinstance(found, str) else generator.choice([*found, ""])
        return generator.choice(_NUMBERS if field.type == field.TYPE_INT64 else range(1, 14))

    value = getattr(message, field.name)
    if field.name == "raw_data" and len(value) >= 8:
        at = generator.randrange(len(value) // 8) * 8
        message.raw_data = value[:at] + np.int64(generator.choice(_NUMBERS)).tobytes() + value[at + 8 :]
    elif field.message_type or field.type == field.TYPE_BYTES or generator.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(value, str | int | float):
        setattr(message, field.name, other())
    elif len(value) and field.type != field.TYPE_FLOAT:
        value[generator.randrange(len(value))] = other()
