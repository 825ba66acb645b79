"""The angles of rotary position embedding, with the scalings that stretch it to a longer context."""

import math

import numpy as np

from pocketgraph.converter.formats.hub.config import Config
from pocketgraph.schema.types import Array


def rotary_tables(config: Config, head_size: int, context: int) -> tuple[Array, Array]:
    """Cosines and sines, each (context, head_size / 2)."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    base = rope.number("rope_theta", config.number("rope_theta", 10_000))
    for settings in config, rope:
        settings.choice("partial_rotary_factor", [1])
    frequencies, gain = base ** -(np.arange(0, head_size, 2) / head_size), 1.0
    kinds = "default", "linear", "dynamic", "llama3", "yarn"
    rope.pass_over("type")
    match rope.choice("rope_type" if rope.get("rope_type") else "type", kinds):
        case "linear":
            frequencies /= rope.number("factor")
        case "dynamic":  # It acts only past max_position_embeddings, which a context never is.
            rope.pass_over("factor")
        case "llama3":
            frequencies = _llama3(rope, frequencies)
        case "yarn":
            frequencies, gain = _yarn(rope, frequencies, base, config.count("max_position_embeddings"))
    rope.check_all_honoured()
    angles = np.outer(np.arange(context), frequencies)
    return gain * np.cos(angles), gain * np.sin(angles)


def _blend(frequencies: Array, factor: float, kept: Array) -> Array:
    """Each is slowed by `factor` where `kept` is 0, and stays where it is 1."""
    kept = kept.clip(0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / factor))


def _llama3(rope: Config, frequencies: Array) -> Array:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    return _blend(frequencies, rope.number("factor"), (turns - low) / max(high - low, 1e-9))


def _yarn(rope: Config, frequencies: Array, base: float, longest: int) -> tuple[Array, float]:
    """Peng and others, "YaRN" (2023). It also gives a gain for queries and keys."""
    trained = rope.count("original_max_position_embeddings", longest)
    factor = rope.number("factor", longest / trained)

    def pair_that_makes(turns: float) -> float:
        return len(frequencies) * math.log(trained / (2 * math.pi * turns), base)

    first, last = pair_that_makes(rope.number("beta_fast", 32)), pair_that_makes(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    kept = 1 - (np.arange(len(frequencies)) - first) / (last - first or 1e-3)
    return _blend(frequencies, factor, kept), rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
