"""whisper-tiny in int8 beside faster-whisper, on one thread: the words that each misses, and their times in turns.

    python -m benchmarks.speech FOLDER

It needs faster-whisper, transformers, and Debian's pocketsphinx-testdata. Both models are made in FOLDER, once.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import numpy as np

import pocketgraph as pg
from pocketgraph.language import sound

MODEL = "openai/whisper-tiny"
CLIPS = Path("/usr/share/pocketsphinx/test/data/librivox")


def words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower().replace("mr.", "mister"))


def missed(said: list[str], heard: list[str]) -> int:
    """The edit distance."""
    row = list(range(len(heard) + 1))
    for i, word in enumerate(said, 1):
        above, row = row, [i]
        for j, other in enumerate(heard):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def clips() -> list[tuple[np.ndarray, list[str]]]:
    lines = re.findall(r"<s>(.*)</s> \((.*)\)", (CLIPS / "transcription").read_text())
    return [(np.concatenate(list(sound.blocks(CLIPS / f"{name}.wav"))), words(text)) for text, name in lines]


def contenders(folder: Path) -> dict:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    ours, theirs = folder / "whisper-tiny.pocket", folder / "faster-whisper-tiny"
    if not ours.exists():
        pg.convert(f"hf:{MODEL}", quantize="int8-dynamic").save(ours)
    if not theirs.exists():
        TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(str(theirs), quantization="int8")
    transcriber, peer = pg.Transcriber(ours, threads=1), WhisperModel(str(theirs), compute_type="int8", cpu_threads=1)

    def with_beams(count: int):
        return lambda clip: "".join(part.text for part in peer.transcribe(clip, language="en", beam_size=count)[0])

    return {
        "pocketgraph": lambda clip: transcriber.transcribe(clip, language="en"),
        "faster-whisper, greedy": with_beams(1),
        "faster-whisper, 5 beams": with_beams(5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    calls, recordings = contenders(arguments.folder), clips()
    errors = {name: sum(missed(said, words(call(clip))) for clip, said in recordings) for name, call in calls.items()}
    seconds = {name: [] for name in calls}
    for clip, _ in recordings * arguments.rounds:
        for name, call in calls.items():
            start = time.perf_counter()
            call(clip)
            seconds[name].append(time.perf_counter() - start)

    print(f"| | words missed of {sum(len(said) for _, said in recordings)} | seconds for a clip | our speed over it |")
    print("|---|---|---|---|")
    for name, times in seconds.items():
        speed = statistics.median(np.divide(times, seconds["pocketgraph"]))
        print(f"| {name} | {errors[name]} | {statistics.median(times):.3f} | {speed:.2f} |")


if __name__ == "__main__":
    main()
