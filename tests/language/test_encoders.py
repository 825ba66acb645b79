"""The tokenizers of classifiers and encoders."""

import pytest

from pocketgraph import Error
from pocketgraph.language.encoders import import_tokenizers
from tests.support import need


def test_tokenizers_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr(need("tokenizers"), "__version__", "1.0.1")
    with pytest.raises(Error, match=r'cannot use tokenizers 1\.0\.1; run: pip install "tokenizers<1"'):
        import_tokenizers("reading a tokenizer")
