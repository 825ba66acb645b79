"""`TextGenerator`, `generate` and `compare`, against transformers."""

import io
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.language.generator import TextGenerator
from pocketgraph.tools import terminal
from tests.hub_models import PROSE, greedy, logits, save_chat_model
from tests.support import need, sqnr

HELLO = {"role": "user", "content": " Hello, 世界\n"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = save_chat_model(folder)
    pg.convert(folder).save(folder / "chat.pocket")
    return folder, model, tokenizer


@pytest.fixture
def path(made):
    return made[0] / "chat.pocket"


@pytest.fixture
def answer(made):
    """transformers' own. A character that is cut short at the end is left out."""
    _, model, tokenizer = made

    def answer(prompt, count):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return tokenizer.decode(greedy(model, tokenizer.encode(prompt), count), skip_special_tokens=True)

    return answer


def same(actual, expected):
    return len(actual) > 5 and expected in (actual, f"{actual}\ufffd")


def test_feeding_whole_in_pieces_or_one_by_one(made, path):
    tokens, generator = np.random.default_rng(0).integers(0, 400, 290), pg.TextGenerator(path, threads=2)
    expected = logits(made[1], tokens)
    assert sqnr(expected, generator.feed(tokens, all_logits=True)) > 55
    generator.reset()
    assert sqnr(expected[269], generator.feed(tokens[:270])) > 55
    for bad, problem in (
        (tokens[:31], "context of 300 tokens is full"),
        ([400], "outside 0 to 399"),
        ([], "one or more"),
    ):
        with pytest.raises(pg.Error, match=problem):
            generator.feed(bad)
    assert sqnr(expected[270:], [generator.feed([token]) for token in tokens[270:]]) > 55


def test_a_chat_reads_only_what_is_new(path, answer, monkeypatch):
    generator, fed = pg.TextGenerator(path), []
    first = "".join(generator.chat([HELLO], max_tokens=24, temperature=0))
    assert same(first, answer([HELLO], 24))
    append = generator._append
    monkeypatch.setattr(generator, "_append", lambda tokens: fed.append(len(tokens)) or append(tokens))
    history = [HELLO, {"role": "assistant", "content": "Good day."}, {"role": "user", "content": "Why?"}]
    assert same("".join(generator.chat(history, max_tokens=24, temperature=0)), answer(history, 24))
    assert fed[0] < len(generator._tokens) - 24 - 30
    history = [{"role": "system", "content": "Be kind."}, HELLO]
    assert same("".join(generator.chat(history, max_tokens=24, temperature=0)), answer(history, 24))


def test_it_stops_at_an_end_token(made, tmp_path):
    _, model, tokenizer = made
    tokens = greedy(model, tokenizer.encode("Once"), 12)
    save_chat_model(tmp_path, eos_token_id=[0, tokens[-1]])
    text = "".join(pg.TextGenerator(pg.convert(tmp_path)).complete("Once", temperature=0))
    assert text.rstrip("\ufffd") == tokenizer.decode(tokens[: tokens.index(tokens[-1])], True).rstrip("\ufffd")


def test_a_character_that_spans_tokens_comes_whole(made, path, monkeypatch):
    script = iter([*made[2].encode("é🦩水"), 0])
    monkeypatch.setattr("pocketgraph.language.generator.sample", lambda x, *_: next(script) if len(x) > 1 else 0)
    assert list(pg.TextGenerator(path).complete("a")) == ["é", "🦩", "水"]


def test_a_seed_repeats(path):
    generator = pg.TextGenerator(path)
    texts = ["".join(generator.complete("Once", 20, temperature=1.5, seed=seed)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_an_interrupted_call_leaves_no_trace(made, path, monkeypatch):
    generator, tokens = pg.TextGenerator(path), list(range(280))
    generator.feed(tokens[:5])
    run = generator._interpreter.run

    def interrupted(*inputs, entry):
        run(*inputs, entry=entry)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(generator._interpreter, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generator.feed(tokens)
    assert sqnr(logits(made[1], tokens[:9])[-1], generator.feed(tokens[5:9])) > 55


def test_misuse_is_refused(path):
    generator = pg.TextGenerator(path)
    for messages in [], "Hello", [HELLO, HELLO], [{"role": "tool", "content": ""}], [{"role": "user", "content": 1}]:
        with pytest.raises(pg.Error, match="message"):
            generator.chat(messages)
    for settings in {"temperature": -1}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": -1}, {"max_tokens": 1.5}, {"seed": -1}:
        with pytest.raises(pg.Error, match="give"):
            generator.complete("a", **settings)
    next(earlier := generator.complete("a", temperature=0))
    next(generator.complete("b", temperature=0))
    with pytest.raises(pg.Error, match="used since"):
        next(earlier)


def test_generate_prints_the_text_alone(cli, path, answer):
    greedily = f"generate {path} --temperature 0 --max-tokens 20"
    assert same(cli(f"{greedily} --json", HELLO["content"]).json["answers"][0], answer([HELLO], 20))
    (text,) = cli(f"{greedily} --json --raw", "Once").json["answers"]
    assert same(text, answer("Once", 20))
    result = cli(f"{greedily} --raw", "Once")
    assert (result.out, result.err) == (terminal._CONTROLS.sub(lambda c: ascii(c[0])[1:-1], text) + "\n", "")
    assert "no language model" in cli.error("generate small.pocket Hello")
    assert "top-p" in cli.error(f"generate {path} --top-p 2")
    assert "use `pocketgraph generate`" in cli.error(f"run {path} --text Hello")


def test_what_a_model_says_cannot_drive_the_terminal(capsys):
    terminal.stream("a\x1b[2J\x9b\r\u202e\n\t👩\u200d🚀")
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\r\\u202e\n\t👩\u200d🚀"


def test_a_full_context_is_said(cli, path):
    assert "context of 300 tokens is full" in cli.error(f"generate {path}", "a 1 " * 200)
    result = cli(f"generate {path} --raw --temperature 0", "1" * 295)
    assert result.out.strip()
    assert "cut short" in result.err


def test_a_chat_goes_on_after_ctrl_c(cli, path, monkeypatch):
    chat, seen = TextGenerator.chat, []

    def interrupted_once(self, messages, **settings):
        seen.append(messages)
        yield from islice(chat(self, messages, **settings), 3)
        if len(seen) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(TextGenerator, "chat", interrupted_once)
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\r\n"))
    first, _ = cli(f"generate {path} --temperature 0 --json --system", "Be kind.").json["answers"]
    assert [message["content"] for message in seen[1]] == ["Be kind.", "One", first, "Two"]


def test_generating_needs_only_numpy(path):
    code = f"""
import sys
before = set(sys.modules)
import pocketgraph as pg
list(pg.TextGenerator({str(path)!r}).chat([{HELLO!r}], 3))
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name for name in loaded.split() if name[0] != "_"} <= {"pocketgraph", "numpy", "flatbuffers"}


def test_compare_gives_the_figures_that_pytorch_does(cli, made, path, tmp_path):
    torch, (folder, model, tokenizer) = need("torch"), made
    other, _ = save_chat_model(tmp_path / "other", rms_norm_eps=0.01)
    cli("convert other")
    (tmp_path / "text.txt").write_text(text := PROSE.replace("\r", "")[:150], encoding="utf-8")
    same_model, changed = cli(f"compare {folder} {path} other.pocket --inputs text.txt --json").json["comparisons"]
    tokens = torch.tensor(tokenizer.encode(text))
    half = (len(tokens) - 1) // 2
    p, q = (torch.tensor(logits(each, tokens[:-1].tolist())[half:]).log_softmax(1) for each in (model, other))
    assert (same_model["kl_divergence"], same_model["same_top_token"]) == (pytest.approx(0, abs=1e-6), 1)
    assert changed["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=0.02)
    assert changed["perplexity"] == pytest.approx(
        torch.nn.functional.nll_loss(q, tokens[half + 1 :]).exp().item(), rel=1e-3
    )
    assert "KL divergence" in cli(f"compare {path} other.pocket --inputs text.txt").out
    assert "--inputs text.txt" in cli.error(f"compare {folder} {path}")
    assert "--inputs text.txt" in cli.error(f"compare {path} other.pocket")
