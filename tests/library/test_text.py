"""Text in and out of the library, from C and Java, against transformers."""

import ctypes
import subprocess

import pytest

import pocketgraph as pg
from tests.hub_models import greedy, save_chat_model
from tests.library.builds import PROGRAMS, ROOT, build_program, output_of
from tests.support import need_program


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = save_chat_model(folder)
    pg.convert(folder).save(folder / "chat.pocket")
    return folder / "chat.pocket", model, tokenizer


def turn(tokenizer, *messages):
    return tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def agrees(actual, tokenizer, tokens):
    """C has no NUL in a text, and holds back a character that is not finished."""
    expected = tokenizer.decode(tokens, skip_special_tokens=True).replace("\0", "\ufffd")
    return len(actual) > 5 and expected in (actual, f"{actual}\ufffd")


def test_a_second_turn_follows_the_tokens_of_the_first(build, made):
    (path, model, tokenizer), library = made, ctypes.CDLL(build / "libpocketgraph.so")
    opened, generator, piece = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_char_p()
    assert library.pg_model_open(bytes(path), None, ctypes.byref(opened), None) == 0
    assert library.pg_generator_open(opened, None, None, ctypes.byref(generator), None) == 0
    library.pg_model_close(opened)

    def answer(count):
        for _ in range(count):
            assert library.pg_generator_next(generator, ctypes.byref(piece), None) == 0
            yield (piece.value or b"").decode()

    assert library.pg_generator_chat(generator, b"Hello", None) == 0
    first = turn(tokenizer, {"role": "user", "content": "Hello"})
    said = greedy(model, first, 16)
    assert agrees("".join(answer(16)), tokenizer, said)
    over_limit, bad_argument = 6, 1
    assert library.pg_generator_chat(generator, b"1" * 300, None) == over_limit
    assert library.pg_generator_chat(generator, b"caf\xe9", None) == bad_argument
    assert library.pg_generator_chat(generator, b"Why?", None) == 0
    second = tokenizer.encode("<|end|>\n<|turn|>user\nWhy?<|end|>\n<|turn|>assistant\n")
    assert agrees("".join(answer(16)), tokenizer, greedy(model, first + said + second, 16))

    assert library.pg_generator_complete(generator, b"1" * 300, None) == 0
    assert [library.pg_generator_next(generator, ctypes.byref(piece), None) for _ in range(2)] == [0, over_limit]
    library.pg_generator_close(generator)


def test_the_example_chats_until_the_context_is_full(build, made, tmp_path):
    program = build_program(tmp_path / "chat", [ROOT / "examples/chat.c"], build, "-Wall", "-Wextra", "-Werror")
    ended = subprocess.run([program, made[0]], input="Hello\n" * 20, capture_output=True, encoding="utf-8")
    assert (ended.returncode, "context of 300 tokens is full" in ended.stderr) == (2, True)
    assert len(ended.stdout) > 20
    assert not {*map(chr, [*range(9), *range(11, 32), *range(127, 160)])} & set(ended.stdout)


def test_java_generates_the_same_text(build, made, tmp_path):
    (path, model, tokenizer), jar = made, build / "pocketgraph.jar"
    output_of(need_program("javac"), "-encoding", "UTF-8", "-cp", jar, "-d", tmp_path, PROGRAMS / "Chat.java")
    flags = "-Xcheck:jni", "-XX:+DisplayVMOutputToStdout", f"-Djava.library.path={build}", "-cp", f"{jar}:."
    assert output_of("java", *flags, "Chat", path, cwd=tmp_path) == "OVER_LIMIT\ntrue\nthe generator is closed\n"
    question = turn(tokenizer, {"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello, 世界 🐝"})
    for name, prompt in ("answer", question), ("completion", tokenizer.encode("Once")):
        assert agrees((tmp_path / name).read_bytes().decode(), tokenizer, greedy(model, prompt, 20))
