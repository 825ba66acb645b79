"""Speech to text with Whisper, by the method of its paper (Radford and others, 2022).

A window of 30 seconds is heard at a time. The model marks the times at which its sentences end, and the next window
starts at the last of those, so that a sentence which the window cut short is heard again whole.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

from pocketgraph.language import attachments, sound
from pocketgraph.language.agreement import log_softmax
from pocketgraph.language.tokenizer import Tokenizer, sample
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.types import Array

_SAMPLES_PER_TIMESTAMP = 320
_LATEST_FIRST_TIMESTAMP = 50

# A transcript that compresses too well is a loop, and an unlikely one a guess. Either is tried again with more chance.
_TEMPERATURES = 0.0, 0.2, 0.4, 0.6, 0.8, 1.0
_MOST_COMPRESSION, _LEAST_LOG_PROBABILITY = 2.4, -1.0
_SILENCE_PROBABILITY = 0.6
_MOST_DOUBTS, _CLOSE_CALL = 2, 1.0

# The model sometimes passes over a sentence. Speech is loud for about 0.2 seconds a token, so a stretch with far fewer
# tokens than that is heard again by itself.
_MOST_SECONDS_PER_TOKEN, _LEAST_LOST_SECONDS, _MORE_TEXT = 0.25, 1.0, 1.3


@dataclass(frozen=True)
class SpeechSettings:
    window: int
    """In samples."""
    context: int
    end: int
    no_timestamps: int
    """The token before it says that there is no speech, and those after it are the timestamps."""
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]
    languages: Mapping[str, int] = field(default_factory=dict)
    """Empty for a model that knows only English, which takes no `task` either."""
    task: int = 0

    def stored(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def read(stored: bytes, window: Any, vocabulary: Any) -> SpeechSettings:
        try:
            found = SpeechSettings(**json.loads(stored))
            tokens = found.end, found.no_timestamps, found.task, *found.languages.values()
            tokens = *tokens, *found.suppressed, *found.suppressed_first
            are_counts = all(type(number) is int and number >= 0 for number in (found.context, *tokens))
            if are_counts and found.window == window and max(tokens) < vocabulary:
                return found
        except (ValueError, TypeError, AttributeError, RecursionError):
            pass
        raise Error("its settings for speech are damaged; copy or convert it again")


@dataclass(frozen=True)
class _Doubt:
    """The start of a transcript that was nearly chosen."""

    tokens: Sequence[int]
    log_probability: float
    """Of all its tokens together."""
    margin: float
    """By which its last token lost."""


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]
    text: str
    log_probability: float
    """The mean for a token."""
    doubts: Sequence[_Doubt] = ()

    @property
    def loops(self) -> bool:
        return len(self.text.encode()) > _MOST_COMPRESSION * len(zlib.compress(self.text.encode()))

    @property
    def is_likely(self) -> bool:
        return self.log_probability >= _LEAST_LOG_PROBABILITY


def _loud_seconds(window: Array, start: int, stop: int) -> float:
    """Between two samples, the time that is within 20 dB of the window's loud parts."""
    step = _SAMPLES_PER_TIMESTAMP
    powers = np.square(np.pad(window, (0, -len(window) % step))).reshape(-1, step).mean(axis=1)
    loud = powers[start // step : stop // step] > np.percentile(powers, 95) / 100
    return int(loud.sum()) * step / sound.SAMPLE_RATE


class Transcriber:
    """Runs a Whisper file, given as `Interpreter` takes one. One thread at a time may use it."""

    def __init__(self, model: Any, threads: int | None = None) -> None:
        self._interpreter = interpreter = model if isinstance(model, Interpreter) else Interpreter(model, None, threads)
        stored = interpreter._engine.attachments()
        is_whisper = {attachments.SPEECH, attachments.TOKENIZER} <= stored.keys()
        require(is_whisper, "it is no speech model; make one with `convert hf:openai/whisper-tiny`")
        self._tokenizer = Tokenizer(stored[attachments.TOKENIZER])
        sizes = interpreter.inputs[0].shape[-1], interpreter.outputs[0].shape[-1]
        self._settings = SpeechSettings.read(stored[attachments.SPEECH], *sizes)

    def transcribe(self, sound: Any, language: str | None = None) -> str:
        """The words of a sound file, or of float samples at 16 kHz. `language` is a code like "en", or is detected."""
        return "".join(self._windows(sound, language)).strip()

    def _windows(self, recording: Any, language: str | None) -> Iterator[str]:
        """The text of each window in turn."""
        settings, known = self._settings, list(self._settings.languages or ["en"])
        require(language in (None, *known), f"the model knows no language {quoted(language)}; give {', '.join(known)}")
        blocks, unheard, random = sound.blocks(recording), np.zeros(0, np.float32), np.random.default_rng(0)
        while True:
            while len(unheard) <= settings.window and (block := next(blocks, None)) is not None:
                unheard = np.concatenate([unheard, block])
            if not len(unheard):
                return
            window = unheard[: settings.window]
            if not window.any():
                unheard = unheard[settings.window :]
                continue
            first = self._listen(window)
            spoken = language or max(known, key=lambda code: first[settings.languages.get(code, 0)])
            prompt = [settings.languages[spoken], settings.task] if settings.languages else []
            sentences = self._sentences(self._best_attempt(first, prompt, random), len(unheard) <= settings.window)
            text, start = "", 0
            for tokens, stop in sentences:
                if _loud_seconds(window, start, stop) > _LEAST_LOST_SECONDS + _MOST_SECONDS_PER_TOKEN * len(tokens):
                    again = self._best_attempt(self._listen(window[start:stop]), prompt, random)
                    if again.is_likely and not again.loops and len(again.text) > _MORE_TEXT * len(self._text(tokens)):
                        tokens = again.tokens
                text, start = text + self._text(tokens), stop
            yield text
            language, unheard = spoken if text else language, unheard[start:]

    def _listen(self, samples: Array) -> Array:
        return self._interpreter.run(np.pad(samples, (0, self._settings.window - len(samples))))["log_probabilities"]

    def _best_attempt(self, first: Array, prompt: Sequence[int], random: Generator) -> _Attempt:
        """It is empty for silence."""
        may_be_silent = np.exp(first[self._settings.no_timestamps - 1]) > _SILENCE_PROBABILITY
        attempts = []
        for temperature in _TEMPERATURES:
            attempts.append(attempt := self._decode(first, prompt, temperature, random))
            if may_be_silent and not attempt.is_likely:
                return _Attempt([], "", 0.0)
            if attempt.is_likely and not attempt.loops:
                return attempt if temperature else self._reconsidered(attempt, first, prompt, random)
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.log_probability))

    def _reconsidered(self, greedy: _Attempt, first: Array, prompt: Sequence[int], random: Generator) -> _Attempt:
        """What a search with beams is for, in one cache: the closest calls go the other way, and the likeliest wins."""
        doubts = sorted(greedy.doubts, key=lambda doubt: doubt.margin)[:_MOST_DOUBTS]
        others = (self._decode(first, prompt, 0.0, random, doubt) for doubt in doubts)
        return max([greedy, *(other for other in others if not other.loops)], key=lambda each: each.log_probability)

    def _decode(
        self, first: Array, prompt: Sequence[int], temperature: float, random: Generator, start: _Doubt | None = None
    ) -> _Attempt:
        self._interpreter.run(np.int32(1), entry="rewind")
        tokens, total = ([], 0.0) if start is None else (list(start.tokens), start.log_probability)
        unfed, doubts, end = [*prompt, *tokens], [], self._settings.end
        while len(tokens) < self._settings.context - 1 - len(prompt):
            logits = self._interpreter.run(np.array(unfed, np.int32), entry="next")["logits"] if unfed else first.copy()
            allowed = self._allowed(logits, tokens)
            token = sample(allowed, temperature, 0, 1.0, random.random())
            chosen, allowed[token] = float(allowed[token]), -np.inf
            second = int(allowed.argmax())
            if max(token, second) < end and (margin := chosen - float(allowed[second])) < _CLOSE_CALL:
                doubts.append(_Doubt([*tokens, second], total + chosen - margin, margin))
            total += chosen
            if token == end:
                break
            tokens.append(token)
            unfed = [token]
        return _Attempt(tokens, self._text(tokens), total / (len(tokens) + 1), doubts)

    def _allowed(self, logits: Array, tokens: Sequence[int]) -> Array:
        """Log probabilities under the rules of a transcript: each sentence lies between two times, which rise."""
        settings = self._settings
        zero = settings.no_timestamps + 1
        logits[list(settings.suppressed)] = logits[settings.end + 1 : zero] = -np.inf
        times = [token for token in tokens if token >= zero]
        closes = len(tokens) > 1 and tokens[-1] >= zero > tokens[-2]
        if not tokens:
            logits[:zero] = logits[zero + _LATEST_FIRST_TIMESTAMP + 1 :] = -np.inf
        elif closes:
            logits[: settings.end] = logits[zero : times[-1]] = -np.inf
        elif tokens[-1] >= zero:
            logits[zero:] = -np.inf
        else:
            logits[zero : times[-1] + 1] = -np.inf
        logits = log_softmax(logits)
        if np.exp(logits[zero:]).sum() > np.exp(logits[:zero].max()):  # The times share their chance among many tokens.
            logits[:zero] = -np.inf
            return log_softmax(logits)
        return logits

    def _sentences(self, attempt: _Attempt, is_last: bool) -> list[tuple[list[int], int]]:
        """The tokens of each, and the sample at which it ends. One with no end is left for the next window."""
        zero, window = self._settings.no_timestamps + 1, self._settings.window
        sentences, tokens = list[tuple[list[int], int]](), list[int]()
        for token in attempt.tokens:
            if token < zero:
                tokens.append(token)
            elif tokens:
                sentences.append((tokens, min((token - zero) * _SAMPLES_PER_TIMESTAMP, window)))
                tokens = []
        if not sentences:
            return [(tokens, window)]
        if is_last and not tokens and attempt.tokens[-2] < zero:  # The model has opened no further sentence.
            sentences[-1] = sentences[-1][0], window
        return sentences

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(token for token in tokens if token < self._settings.end)
