"""Text for a classifier or an encoder. Their tokenizers are of many kinds, so these go through `tokenizers`."""

import warnings
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from pocketgraph.language import attachments
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, Notice, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.model import Entry
from pocketgraph.schema.types import Array


def import_tokenizers(purpose: str) -> ModuleType:
    library = import_extra("tokenizers", "text", purpose)
    advice = 'run: pip install "tokenizers<1"'
    require(library.__version__.startswith("0."), f"{purpose} cannot use tokenizers {library.__version__}; {advice}")
    return library


def text_inputs(text: str, entry: Entry, stored: Mapping[str, bytes]) -> dict[str, Array]:
    """A batch of one. It is cut to the longest that the entry takes, with a notice, and padded to the shortest."""
    advice = "convert the model by its name on the hub, or give its tokens as arrays"
    require(attachments.TOKENIZER_JSON in stored, f"the file holds no tokenizer for --text; {advice}")
    fits = "input_ids" in entry.inputs and len(entry.inputs["input_ids"].shape) == 2
    require(fits, f"the entry point {quoted(entry.name)} takes no tokens; choose another")
    shortest, longest = dims.bounds(entry.inputs["input_ids"].shape[1])
    library = import_tokenizers("reading text for this model")
    try:
        tokenizer = library.Tokenizer.from_buffer(bytes(stored[attachments.TOKENIZER_JSON]))
        padding = tokenizer.padding or {}
        tokenizer.enable_padding(**{**padding, "length": shortest})
        tokenizer.enable_truncation(longest)
        encoded = tokenizer.encode(text.encode(errors="replace").decode())
    except Exception as error:  # It raises plain exceptions.
        raise Error("its tokenizer cannot be read; copy or convert it again, or upgrade tokenizers") from error
    if encoded.overflowing:
        warnings.warn(f"the text is cut to the {longest} tokens that the model takes", Notice, stacklevel=2)
    rows = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    return {name: np.array([rows[name]], value.dtype.numpy) for name, value in entry.inputs.items() if name in rows}
