"""The names of what a model's file holds beside its graph. docs/internals/language.md describes each."""

CONTEXT = "context"
TOKENIZER = "tokenizer"
CHAT = "chat"
SPEECH = "speech"
TOKENIZER_JSON = "tokenizer.json"
