"""Small seeded models in the form that transformers saves."""

import json

from tests.support import need

_LLAMA = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
}
_GPT2 = {"vocab_size": 400, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 96}


def seeded(kind, config):
    """transformers starts biases at 0 and norms at 1, which would hide one that is left out."""
    torch = need("torch")
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def decoder(family="llama", **settings):
    transformers = need("transformers")
    settings = {**(_GPT2 if family == "gpt2" else _LLAMA), "bos_token_id": 0, "eos_token_id": 0, **settings}
    return seeded(transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(family, **settings))


def logits(model, tokens):
    torch = need("torch")
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
