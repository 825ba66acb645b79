"""The commands and their flags. Nothing heavy is imported here, so `--help` and `run` start quickly."""

import argparse
import math
import re
from typing import Any, NoReturn

from pocketgraph.schema.errors import Error
from pocketgraph.schema.version import __version__

_MODEL = "a .py, .pt2, .onnx, .tflite or .pocket file (the suffix may be left out), hf:ORG/NAME, or its folder"
_DATA = "a picture, a .npy, a .npz keyed by input name, or a folder of them"
_FLAG = re.compile(r"-\S+")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Before Python 3.12, argparse gives up on an optional PROMPT or DATA at the first flag after the model."""
        parsed, left = super().parse_known_args(args, namespace)
        words = left[1:] if left[:1] == ["--"] else [] if any(_FLAG.fullmatch(word) for word in left) else left
        if words and "data" in parsed:
            parsed.data += words
        elif len(words) == 1 and getattr(parsed, "prompt", "") is None:
            (parsed.prompt,) = words
        else:
            return parsed, left
        return parsed, []


def decibels(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError
    return value


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="pocketgraph", description="Take a neural network from a laptop to a phone.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"pocketgraph {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for declare in _convert, _run, _generate, _compare, _bench, _inspect, _devices:
        summary = declare.__doc__
        command = commands.add_parser(declare.__name__[1:], help=summary, description=summary, allow_abbrev=False)
        declare(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return top


def _convert(command: argparse.ArgumentParser) -> None:
    """Fuse, quantize and place a model, check the result, and write it."""
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add(
        "--to", default="flatbuf", metavar="FORMAT", help="flatbuf (a .pocket file; default), tflite, coreml, onnx or c"
    )
    add("-o", "--output", metavar="PATH", help="default: the model's name with the format's suffix, in this folder")
    add("--target", default="portable", metavar="ISA", help="with --to c, the kernel set (default: portable)")
    add("--input-shape", action="append", metavar="NAME=SHAPE", help="as in image=1,3,224,224 or ids=1,tokens:1..512")
    add("--context", type=count, metavar="N", help="the tokens that a language model can hold (default: 2048)")
    add("--channels-last", action="store_true", help="take images as (batch, height, width, channels)")
    add("--disable-pass", action="append", metavar="NAME", help="leave out a graph pass; may repeat")

    add = command.add_argument_group("quantization").add_argument
    add("--quantize", metavar="SCHEME", help="none (default), int8, int8-dynamic, int16x8, fp16, int4 or int4-dynamic")
    add("--arithmetic", help="fp32 (default), or with --quantize fp16 also fp16, on the Arm cores that have it")
    add("--calibration", metavar="DATA", help=f"{_DATA}; or 'synthetic', to make samples from batch norm statistics")
    add("--effort", default="fast", help="fast (default), or best, which learns how to round each weight")
    add("--rounding", help="float32 (default), or fixed, for processors without floating point")
    add("--min-sqnr", type=decibels, metavar="DB", help="raise layers' precision until signal to noise is this high")
    add("--keep-float", action="append", metavar="GLOB", help="source layers to leave in float; may repeat")
    add("--no-widen", action="store_true", help="keep every layer in int8, even where that damages the model")
    add("--io-type", default="float32", metavar="TYPE", help="of inputs and outputs: float32 (default), int8 or uint8")

    add = command.add_argument_group("placement").add_argument
    add("--device", default="host", help="host (default), phone, microcontroller, or a profile's .toml file")
    add("--place", action="append", metavar="GLOB=DELEGATE", help="pin source layers to a delegate; may repeat")

    add = command.add_argument_group("pictures (stored in the file)").add_argument
    add("--mean", metavar="R,G,B", help="subtracted from pixels, which run from 0 to 1")
    add("--std", metavar="R,G,B", help="what they are then divided by")
    add("--resize", type=count, metavar="N", help="length of the shorter side before the centre is cropped")
    add("--labels", metavar="FILE", help="class names, one on each line")


def _execution(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--delegate", metavar="NAMES", help="in order of preference, as in npu,gpu,cpu; or reference")
    add("--threads", type=count, metavar="N", help="default: the number of big cores")


def _run(command: argparse.ArgumentParser) -> None:
    """Run a converted model."""
    add = command.add_argument
    add("model", metavar="MODEL.pocket")
    add("data", nargs="*", metavar="DATA", help=f"{_DATA}; NAME=FILE for each input; or sound (default: noise)")
    add("-o", "--output", metavar="OUT", help="a .npz of the outputs, a picture with boxes, or a voice's .wav")
    add("--entry", metavar="NAME", help="the entry point (default: the first)")
    add("--text", action="append", help="a sentence for a text classifier or encoder, in place of DATA; may repeat")
    add("--language", metavar="CODE", help="of a recording, as in en; by default the model detects it")
    add("--seed", type=int, metavar="N", help="make the model's random ops repeat")
    _execution(command)


def _generate(command: argparse.ArgumentParser) -> None:
    """Answer a prompt with a language model, or chat with it."""
    add = command.add_argument
    add("model", metavar="MODEL.pocket")
    add("prompt", nargs="?", metavar="PROMPT", help="without one, each line of standard input is a turn of a chat")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--system", metavar="TEXT", help="the system message (default: the model's own)")
    add("--max-tokens", type=count, metavar="N", help="of each answer (default: until the model ends it)")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token (default: 0.6)")
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens (default: 0, for all)")
    add("--top-p", type=float, metavar="P", help="and among the fewest of those that hold this share (default: 0.9)")
    add("--seed", type=int, metavar="N", help="makes the choices repeat")
    _execution(command)


def _compare(command: argparse.ArgumentParser) -> None:
    """Hold other models' outputs against one model's, each in its own runtime."""
    add = command.add_argument
    add("model", metavar="MODEL", help=f"the reference: {_MODEL}")
    add("others", nargs="*", metavar="OTHER", help="the same kinds, or .mlpackage")
    add("--with", dest="formats", metavar="FORMATS", help="also export MODEL and run that: tflite, coreml, onnx")
    add("--inputs", metavar="DATA", help=f"{_DATA} (default: seeded noise)")
    add("--per-layer", action="store_true", help="feed each layer the reference's inputs; name the first that departs")
    add("--min-sqnr", type=decibels, metavar="DB", help="to pass (default: 60 for float32, 35 for fp16, 15 quantized)")


def _bench(command: argparse.ArgumentParser) -> None:
    """Time a converted model, interleaved with other runtimes."""
    add = command.add_argument
    add("model", metavar="MODEL.pocket")
    add("--against", nargs="+", action="extend", default=[], metavar="FILE", help=".tflite, .onnx, .gguf or .pocket")
    add("--inputs", metavar="DATA", help=f"{_DATA}; the first sample is used (default: seeded noise)")
    add("--per-layer", action="store_true", help="time each fused step")
    add("--trace", metavar="OUT.json", help="write a timeline for Perfetto, with a track for each processor")
    add("--sram-sweep", action="store_true", help="simulated NPU cycles and traffic against the size of its SRAM")
    _execution(command)


def _inspect(command: argparse.ArgumentParser) -> None:
    """Show a model's inputs, outputs, memory and nodes, where each node runs, and why."""
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--html", metavar="OUT.html", help="write a self-contained report")
    add("--graph", action="store_true", help="print the graph in its text form")
    add("--npu-listing", action="store_true", help="print the NPU's instructions")


def _devices(command: argparse.ArgumentParser) -> None:
    """Show the device profiles, and what this machine has."""
    add = command.add_mutually_exclusive_group().add_argument
    add("--check", action="store_true", help="test every kernel set and delegate here")
    add("--calibrate", action="store_true", help="measure the CPU and GPU here, and write a profile for --device")
    command.add_argument("-o", "--output", metavar="FILE.toml", help="with --calibrate, the profile to write")
