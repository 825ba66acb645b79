"""pocketgraph.h for ctypes, so that a test calls the shared library as an app would."""

import ctypes as c
from enum import IntEnum

import numpy as np

MAX_RANK = 12
TYPES = ["float32", "float16", "float64", None, "int8", "int16", "int32", "int64"]
TYPES += ["uint8", "uint16", "uint32", "uint64", "bool"]

Status = IntEnum(
    "Status", "OK BAD_ARGUMENT CANNOT_READ BAD_FILE UNSUPPORTED OUT_OF_MEMORY OVER_LIMIT BAD_DATA CANCELLED", start=0
)
Sizes = c.c_int64 * MAX_RANK
IsCancelled = c.CFUNCTYPE(c.c_bool, c.c_void_p)


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


CTensor = struct(type=c.c_int, rank=c.c_int32, shape=Sizes, data=c.c_void_p, bytes=c.c_size_t)
ModelOptions = struct(size=c.c_size_t, skip_checksum=c.c_bool, max_tensor_bytes=c.c_int64, max_loop_trips=c.c_int64)
SessionOptions = struct(
    size=c.c_size_t,
    threads=c.c_int32,
    prefer_memory=c.c_bool,
    kernel_set=c.c_char_p,
    is_cancelled=IsCancelled,
    context=c.c_void_p,
    has_seed=c.c_bool,
    seed=c.c_uint64,
)
Picture = struct(pixels=c.c_void_p, width=c.c_int32, height=c.c_int32, pixel_bytes=c.c_int32, row_bytes=c.c_size_t)
ModelInfo = struct(
    entry_count=c.c_size_t,
    label_count=c.c_size_t,
    labels=c.POINTER(c.c_char_p),
    attachment_count=c.c_size_t,
    planned_for=c.c_char_p,
)
EntryInfo = struct(name=c.c_char_p, input_count=c.c_size_t, output_count=c.c_size_t, has_sizes_from_data=c.c_bool)
TensorInfo = struct(
    name=c.c_char_p,
    type=c.c_int,
    rank=c.c_int32,
    shape=Sizes,
    size_names=c.c_char_p * MAX_RANK,
    least=Sizes,
    most=Sizes,
    scale=c.c_float,
    zero_point=c.c_int32,
)
Attachment = struct(name=c.c_char_p, data=c.c_void_p, bytes=c.c_size_t)


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{Status(status).name}: {message}")


def tensor(array):
    return CTensor(TYPES.index(array.dtype.name), array.ndim, Sizes(*array.shape), array.ctypes.data, array.nbytes)


def tensors(arrays):
    return (CTensor * len(arrays))(*map(tensor, arrays))


def array_for(described):
    return np.zeros(described.shape[: described.rank], TYPES[described.type])


class Library:
    """What it opens is closed with it."""

    def __init__(self, path):
        self.functions, self._opened = c.CDLL(str(path)), []
        self.functions.pg_version.restype = self.functions.pg_session_kernel_set.restype = c.c_char_p

    def call(self, name, *arguments):
        """A function that gives a status. Python's integers are passed as 64 bits wide."""
        error = c.create_string_buffer(512)
        widened = [c.c_int64(each) if isinstance(each, int) else each for each in arguments]
        if status := getattr(self.functions, f"pg_{name}")(*widened, error):
            raise Failure(status, error.value.decode())

    def info(self, kind, name, model, *indices):
        function = getattr(self.functions, f"pg_model_{name}")
        function.restype = c.POINTER(kind)
        found = function(model, *map(c.c_size_t, indices))
        return found.contents if found else None

    def model(self, *source, how="model_open", **options):
        handle = c.c_void_p()
        self.call(how, *source, c.byref(ModelOptions(c.sizeof(ModelOptions), **options)), c.byref(handle))
        self._opened.append((self.functions.pg_model_close, handle))
        return handle

    def session(self, model, **options):
        handle = c.c_void_p()
        self.call("session_open", model, c.byref(SessionOptions(c.sizeof(SessionOptions), **options)), c.byref(handle))
        self._opened.append((self.functions.pg_session_close, handle))
        return handle

    def run(self, session, *inputs, entry=0):
        """An entry of one output."""
        described = CTensor()
        self.call("session_prepare", session, entry, tensors(inputs), len(inputs), c.byref(described), 1)
        output = array_for(described)
        self.call("session_run", session, entry, tensors(inputs), len(inputs), tensors([output]), 1)
        return output

    def preprocess(self, model, pixels):
        height, width, pixel_bytes = pixels.shape
        picture, described = Picture(pixels.ctypes.data, width, height, pixel_bytes, pixels.strides[0]), CTensor()
        self.call("model_preprocess", model, 0, 0, c.byref(picture), c.byref(described))
        array = array_for(described)
        assert described.bytes == array.nbytes
        self.call("model_preprocess", model, 0, 0, c.byref(picture), tensors([array]))
        return array

    def close(self):
        """In the order of opening, so that models go before their sessions."""
        while self._opened:
            close, handle = self._opened.pop(0)
            close(handle)
