"""Names on the hub. Its client is replaced, so no connection is opened."""

from types import SimpleNamespace

import pytest

from tests.hub_models import decoder
from tests.support import need


@pytest.fixture
def hub(monkeypatch):
    client = need("huggingface_hub")
    monkeypatch.setattr(client, "try_to_load_from_cache", lambda model, name: None)
    return lambda download: monkeypatch.setattr(client, "hf_hub_download", download)


def failure(kind, status=None, cause=None):
    """Its constructors differ between releases."""
    kind = getattr(need("huggingface_hub.errors"), kind)
    error = kind.__new__(kind)
    error.response, error.__cause__ = status and SimpleNamespace(status_code=status), cause
    return error


def test_a_name_gives_a_file_of_that_name(cli, hub, tmp_path):
    decoder().save_pretrained(tmp_path / "cache")

    def download(model, name):
        assert model == "some/Tiny-0.1B"
        if not (tmp_path / "cache" / name).exists():
            raise failure("HfHubHTTPError", 404)
        return tmp_path / "cache" / name

    hub(download)
    for _ in range(2):
        result = cli("convert hf:some/Tiny-0.1B --json")
    assert result.json["output"] == "Tiny-0.1B.pocket"
    assert "it has no tokenizer.json" in result.err


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (("RepositoryNotFoundError", 401), "has no such model"),
        (("GatedRepoError", 403), "is gated"),
        (("LocalEntryNotFoundError", None, OSError("no route")), "cannot be reached"),
        (("HfHubHTTPError", 500), "try again"),
        (("HFValidationError",), "no name of a model"),
    ],
)
def test_a_failure_says_which_it_is(cli, hub, error, said):
    def download(model, name):
        raise failure(*error)

    hub(download)
    message = cli.error("convert hf:some/model")
    assert message.startswith('error: "hf:some/model": ')
    assert said in message
