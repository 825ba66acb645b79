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


PROSE = """It's late, and we'll walk the 12345 steps home; they've said I'd manage, haven't they? I'M SURE YOU'RE RIGHT.
    def f(x):\r\n\t\treturn x  +  3.14159   # naïve café, Ångström\n\n\n
Привет, мир! Καλημέρα. مرحبا ٣٤٥ שלום नमस्ते दुनिया สวัสดี 你好，世界。こんにちは 안녕하세요 👩‍🚀 🇫🇷 ½ Ⅷ """  # noqa: RUF001

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENIZERS = "gpt2", "spaced", "smollm", "digit runs", "qwen", "llama3"
SPECIAL = ["<|end|>", "<|turn|>", "<|start|>"]

CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|turn|>system\nBe brief.<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def tokenizer(kind="smollm", size=396):
    """Byte-level BPE with the steps of one family. It is trained across words, so that every wrong cut shows."""
    library = need("tokenizers")
    steps, made = library.pre_tokenizers, library.Tokenizer(library.models.BPE(ignore_merges=kind == "llama3"))
    made.pre_tokenizer, made.decoder = steps.ByteLevel(False, use_regex=False), library.decoders.ByteLevel()
    alphabet = [] if kind == "digit runs" else steps.ByteLevel.alphabet()
    settings = {"vocab_size": size, "special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    made.train_from_iterator([PROSE], library.trainers.BpeTrainer(**settings))
    made.add_tokens(["<think>", "<th", "→→"])
    if kind in ("qwen", "llama3"):
        words = steps.Split(library.Regex(_WORDS % (r"\p{N}" + "{1,3}" * (kind == "llama3"))), "isolated")
        made.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    elif kind in ("smollm", "digit runs"):
        made.pre_tokenizer = steps.Sequence([steps.Digits(kind == "smollm"), steps.ByteLevel(False)])
    else:
        made.pre_tokenizer = steps.ByteLevel(kind == "spaced")
    if kind == "qwen":
        made.normalizer = library.normalizers.NFC()
    if kind == "llama3":
        made.post_processor = library.processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 2)])
    return made


def save_chat_model(folder, **settings):
    """Gives transformers' model and tokenizer."""
    (model := decoder(**{"max_position_embeddings": 300, **settings})).save_pretrained(folder)
    wrapped = need("transformers").PreTrainedTokenizerFast(tokenizer_object=tokenizer(), eos_token=SPECIAL[0])
    wrapped.chat_template = CHAT_TEMPLATE
    wrapped.save_pretrained(folder)
    return model, wrapped


def greedy(model, tokens, count):
    """What transformers generates, without the end token."""
    torch = need("torch")
    made = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False, pad_token_id=0)
    return [token for token in made[0, len(tokens) :].tolist() if token != 0]


def save_whisper(folder):
    """Its window is 2 seconds. Gives transformers' model and feature extractor."""
    transformers, words = need("transformers"), tokenizer("gpt2", 330)
    names = ["endoftext", "startoftranscript", "en", "de", "transcribe", "nospeech", "notimestamps"]
    end = words.get_vocab_size()
    words.add_special_tokens([f"<|{name}|>" for name in names])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 40}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end),
        decoder_start_token_id=end + 1,
        vocab_size=end + len(names) + 101,
        d_model=32,
        max_source_positions=100,
        max_target_positions=24,
    )
    (model := seeded(transformers.AutoModelForSpeechSeq2Seq, config)).save_pretrained(folder)
    words.save(str(folder / "tokenizer.json"))
    special = {"lang_to_id": {"<|en|>": end + 2, "<|de|>": end + 3}, "task_to_id": {"transcribe": end + 4}}
    change_json(folder / "generation_config.json", no_timestamps_token_id=end + 6, begin_suppress_tokens=[], **special)
    return model, transformers.WhisperFeatureExtractor(chunk_length=2)
