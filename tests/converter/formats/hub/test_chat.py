"""Chat templates, against transformers' own rendering."""

import json

import pytest

import pocketgraph as pg
from pocketgraph.converter.formats.hub.chat import chat_format
from pocketgraph.converter.formats.hub.repository import Repository
from tests.hub_models import CHAT_TEMPLATE, tokenizer
from tests.support import need

TRIMMING = """{{ bos_token }}{% for m in messages %}
[{{ m.role }}]{{ m.content | trim }}<|end|>{% endfor %}[assistant]<think>"""
NO_SYSTEM = """{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}
{{ m.role }}: {{ m.content }};{% endfor %}assistant:"""
TURNS = [{"role": role, "content": f" {i}\n"} for i, role in enumerate(["system", "user", "assistant", "user"])]


def stored(folder, template):
    need("jinja2")
    settings = {"chat_template": template, "bos_token": {"content": "<|start|>"}, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return chat_format(Repository(str(folder)))


@pytest.mark.parametrize(("template", "first"), [(CHAT_TEMPLATE, 0), (TRIMMING, 0), (NO_SYSTEM, 1)])
def test_the_stored_texts_give_what_the_template_does(tmp_path, template, first):
    form, tokens = stored(tmp_path, template), {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    theirs = need("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), chat_template=template, **tokens
    )
    for turns in TURNS[first:], TURNS[1:2]:
        assert "".join(form.parts(turns)) == theirs.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=False
        )


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages.__class__.__mro__ }}", "fails.*unsafe"),
        ("{% for %}", "fails"),
        ("{{ 'a' * 100000 }}", "too long"),
        ("{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}", "fixed texts"),
    ],
)
def test_a_template_that_cannot_be_stored_says_why(tmp_path, template, problem):
    with pytest.raises(pg.Error, match=problem):
        stored(tmp_path, template)
