"""`bench` for a language model: tokens a second on a prompt, and in decoding at two depths."""

import statistics
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pocketgraph.devices import host
from pocketgraph.language.generator import TextGenerator
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import files
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.model import Model
from pocketgraph.tools import terminal

_PROMPT, _DECODED, _DEPTH, _ROUNDS = 512, 32, 1900, 3
_REST_SECONDS = 0.05
"""Before each turn, so that the other runtime's workers have stopped spinning."""


class _Decoder(Protocol):
    def reset(self) -> None: ...

    def feed(self, ids: Sequence[int], /) -> object: ...


class _LlamaCpp:
    def __init__(self, path: Path, threads: int, context: int, vocabulary: int) -> None:
        try:
            from llama_cpp import Llama, __version__
        except ImportError:
            raise Error(f"timing {quoted(path)} needs llama.cpp; run `pip install llama-cpp-python`") from None
        with files.reading(path), path.open("rb") as file:
            require(file.read(4) == b"GGUF", f"{quoted(path)} is not a GGUF file; check the path")
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
        try:
            self._llama = Llama(str(path), n_ctx=context, **options)
        except ValueError:
            raise Error(f"llama.cpp cannot load {quoted(path)}; convert it again, or upgrade it") from None
        require(self._llama.n_vocab() >= vocabulary, f"{quoted(path)} has a smaller vocabulary; give the same model")
        self.runtime = f"llama-cpp-python {__version__}"

    def reset(self) -> None:
        self._llama.reset()

    def feed(self, ids: Sequence[int], /) -> None:
        self._llama.eval(ids)


@dataclass(frozen=True)
class _Test:
    name: str
    depth: int
    """The tokens in the cache at first. At a depth, each round carries on from the last."""
    calls: int
    tokens_in_a_call: int


def _tests(context: int) -> list[_Test]:
    prompt, decoded = min(_PROMPT, context), max(min(_DECODED, context // 8), 1)
    tests = [_Test(f"prompt of {prompt}", 0, 1, prompt), _Test("decoding at the start", 0, decoded, 1)]
    depth = min(_DEPTH, context - _ROUNDS * decoded)
    return tests + [_Test(f"decoding at depth {depth}", depth, decoded, 1)] * (depth > 0)


def run(arguments: Namespace, model: Model, threads: int) -> int:
    context, vocabulary = int(model.metadata["context"]), int(model.graph.outputs[0].shape[-1])
    decoders: list[tuple[str, str, _Decoder]] = []
    for name in arguments.model, *arguments.against:
        if Path(name).suffix.lower() == ".gguf":
            peer = _LlamaCpp(Path(name), threads, context, vocabulary)
            decoders.append((name, peer.runtime, peer))
        else:
            decoders.append((name, "pocketgraph", TextGenerator(Interpreter(name, arguments.delegate, threads))))
    ids, tests = np.random.default_rng(0).integers(vocabulary, size=context).tolist(), _tests(context)
    rows: list[dict[str, Any]] = []
    for test in terminal.progress(tests, "Timing", len(tests)):
        speeds = _race([decoder for _, _, decoder in decoders], test, ids)
        for i, (name, runtime, _) in enumerate(decoders):
            row = {"test": test.name, "model": name, "runtime": runtime}
            ratio = statistics.median(ours / theirs for ours, theirs in zip(speeds[0], speeds[i], strict=True))
            rows.append(row | {"tokens_per_second": statistics.median(speeds[i])} | ({"our_speed": ratio} if i else {}))
    result = {"machine": host.processor_name(), "threads": threads, "results": rows}
    terminal.print_json(result) if arguments.json else _print(result)
    return 0


def _race(decoders: Sequence[_Decoder], test: _Test, ids: list[int]) -> list[list[float]]:
    """For each decoder, its tokens a second in each round. They take turns, so that a busy machine slows all alike."""
    for decoder in decoders:
        decoder.reset()
        decoder.feed(ids[: test.depth or test.tokens_in_a_call])
    rounds = [[_turn(decoder, test, ids) for decoder in decoders] for _ in range(_ROUNDS)]
    return [list(speeds) for speeds in zip(*rounds, strict=True)]


def _turn(decoder: _Decoder, test: _Test, ids: list[int]) -> float:
    if not test.depth:
        decoder.reset()
    time.sleep(_REST_SECONDS)
    seconds = []
    for call in range(test.calls):
        start = time.perf_counter()
        decoder.feed(ids[call : call + test.tokens_in_a_call])
        seconds.append(time.perf_counter() - start)
    return test.tokens_in_a_call / statistics.median(seconds)


def _print(result: dict[str, Any]) -> None:
    terminal.line(f"{result['machine']}, {result['threads']} thread(s)")
    has_peers = any("our_speed" in row for row in result["results"])
    terminal.table(
        ["", "model", "runtime", ">tokens/s", ">our speed over it" * has_peers],
        (
            [
                "" if "our_speed" in row else row["test"],
                row["model"],
                row["runtime"],
                f"{row['tokens_per_second']:.1f}",
                f"{row['our_speed']:.2f}x" if "our_speed" in row else "",
            ]
            for row in result["results"]
        ),
    )
