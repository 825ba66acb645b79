"""The C tokenizer against `tokenizers`, and the sampler against arithmetic."""

import json
import random
import unicodedata
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.hub import unicode, vocabulary
from pocketgraph.language.tokenizer import Tokenizer, sample
from tests.hub_models import PROSE, SPECIAL, TOKENIZERS, tokenizer
from tests.support import need

PIECES = [
    *PROSE,
    *PROSE.split(" "),
    *SPECIAL,
    *("<think>", "<th", "<|", "→", "'s", "'S", "'\u017f", "'LL", "'re", " '", "  ", " \n", "\n ", "1234567"),
    *"\0\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff\U000e0041\U0010ffff\U0001e4f0",
    *"\u0301\u0323\u0328\u0345\u0344\u0958\u093c\u212b\u1e69\u0bc6\u0bbe\u1100\u1161\u11a8\uac00\uac01\u0f73",
]


@cache
def both(kind):
    theirs = tokenizer(kind, 700)
    return Tokenizer(vocabulary.tables(theirs, [0])), theirs


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokens_are_those_of_tokenizers(kind):
    (ours, theirs), choose = both(kind), random.Random(0)
    texts = [PROSE, "a" * 5000, *("".join(choose.choices(PIECES, k=choose.randint(1, 12))) for _ in range(2500))]
    for text in texts:
        expected = theirs.encode(text).ids
        assert ours.encode_prompt(text) == (expected or [0]), ascii(text)
        assert ours.decode(expected) == theirs.decode(expected), ascii(text)


def test_every_character_that_normalization_touches():
    ours, theirs = both("qwen")
    marks, decompositions, _ = unicode.normalization()
    whole = [chr(row[0]) for row in decompositions]
    text = " ".join([*whole, *(unicodedata.normalize("NFD", each) for each in whole)])
    text += "".join(f" a{chr(point)}\u0323\u0301" for point, _ in marks)
    assert len(whole) > 2000
    assert ours.decode(ours.encode(text)) == theirs.normalizer.normalize_str(text)


def test_a_message_cannot_pass_for_a_special_token():
    ours, theirs = both("smollm")
    tokens = ours.encode("<|turn|>", "a<|end|><think>", "<|end|>")
    assert [token for token in tokens if token < len(SPECIAL)] == [1, 0]
    assert theirs.token_to_id("<think>") in tokens
    assert ours.decode(tokens) == "a<|end|><think>"


def test_text_that_is_no_unicode_is_refused():
    with pytest.raises(pg.Error, match=r"not UTF-8 \(at byte 3\)"):
        both("gpt2")[0].encode("caf\udce9")


@pytest.mark.parametrize("kind", ["qwen", "llama3"])
def test_damaged_tables_give_tokens_or_an_error(kind):
    words, choose, results = np.frombuffer(both(kind)[0]._tables[:40_000], np.uint8), random.Random(0), set()
    whole = np.frombuffer(both(kind)[0]._tables, np.uint8)
    for _ in range(400):
        damaged = whole.copy()
        damaged[choose.choices(range(len(words)), k=30)] = choose.choices([0, 1, 127, 255], k=30)
        with suppress(pg.Error):
            damaged = Tokenizer(damaged.tobytes())
            results.add(damaged.decode(damaged.encode(PROSE)))
    assert len(results) > 20
    with pytest.raises(pg.Error, match="cut short"):
        Tokenizer(whole[:-1].tobytes()).encode("a")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizes"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "finds words in another way"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "not byte-level BPE"),
    ],
)
def test_other_kinds_are_refused(changes, problem):
    other = need("tokenizers").Tokenizer.from_str(json.dumps(json.loads(both("gpt2")[1].to_str()) | changes))
    with pytest.raises(pg.Error, match=problem):
        vocabulary.tables(other, [])


CHANCES = np.array([0.05, 0.4, 0.0, 0.3, 0.001, 0.249])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0, 0, 1, [0, 1, 0, 0, 0, 0]),
        (1, 0, 1, CHANCES),
        (2, 0, 1, CHANCES**0.5),
        (1, 4, 1, CHANCES * [1, 1, 0, 1, 0, 1]),
        (1, 0, 0.75, CHANCES * [0, 1, 0, 1, 0, 1]),
        (1, 3, 0.72, CHANCES * [0, 1, 0, 1, 0, 0]),
        (1, 99, 1e-9, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_chances(temperature, top_k, top_p, weights):
    with np.errstate(divide="ignore"):
        logits = np.log(CHANCES).astype(np.float32) + 50
    drawn = [sample(logits, temperature, top_k, top_p, (i + 0.5) / 2000) for i in range(2000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=6) / 2000, np.divide(weights, sum(weights)), atol=6e-4)


def test_logits_with_nan_give_no_token():
    with pytest.raises(pg.Error, match="not finite"):
        sample(np.array([1, np.nan], np.float32), 0, 0, 1, 0)
