"""Make a Piper voice speak. It needs `huggingface_hub`, and downloads 64 MB.

    python examples/voice.py ["$(espeak-ng -q --ipa 'Any sentence.')"]

It writes voice.pocket and speech.wav. The model takes phonemes, which espeak-ng makes from text.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from pocketgraph.tools.cli import main

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
HELLO = "həlˈoʊ fɹʌm maɪ pˈɑːkɪt."  # noqa: RUF001


def inputs(settings, phonemes):
    """Piper puts a start and an end around the phonemes, and a blank after each."""
    numbers, scales = settings["phoneme_id_map"], settings["inference"]
    ids = [n for mark in f"^{phonemes}" if mark in numbers for n in numbers[mark] + numbers["_"]] + numbers["$"]
    chosen = np.float32([scales["noise_scale"], scales["length_scale"], scales["noise_w"]])
    return {"input": [ids], "input_lengths": [len(ids)], "scales": chosen}


if __name__ == "__main__":
    # The converter reads the sample rate from the settings, which lie beside the model.
    model, settings = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    np.savez("words.npz", **inputs(json.loads(Path(settings).read_bytes()), " ".join(sys.argv[1:]) or HELLO))
    converted = main(["convert", model, "-o", "voice.pocket"])
    sys.exit(converted or main(["run", "voice.pocket", "words.npz", "--seed", "0", "-o", "speech.wav"]))
