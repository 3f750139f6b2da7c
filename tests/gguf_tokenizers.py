"""Tokenizers as llama.cpp's converter writes them into a GGUF file's metadata."""

import json

from gguf import TokenType
from gguf_files import save_gguf
from support import CHATML, sentencepiece_tokenizer, tiny_model


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokenizer_keys(backend, **keys):
    """Returns the keys for a tokenizer of the tokenizers library, by default a byte-level one."""
    described = json.loads(backend.to_str())
    tokens = [backend.id_to_token(index) for index in range(backend.get_vocab_size())]
    types = [int(TokenType.BYTE if t.startswith("<0x") else TokenType.NORMAL) for t in tokens]
    for added in described["added_tokens"]:
        types[added["id"]] = int(TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    merges = [" ".join(merge) for merge in described["model"]["merges"]]
    return ggml(**{"model": "gpt2", "tokens": tokens, "token_type": types, "merges": merges} | keys)


def sentencepiece_keys(template=CHATML, **keys):
    """Returns the keys for `support.sentencepiece_tokenizer`."""
    backend = sentencepiece_tokenizer()
    merges = json.loads(backend.to_str())["model"]["merges"]
    ranks = {backend.token_to_id("".join(merge)): rank for rank, merge in enumerate(merges)}
    scores = [-float(ranks.get(index, 99)) for index in range(backend.get_vocab_size())]
    own = {"model": "llama", "merges": None, "scores": scores}
    return tokenizer_keys(backend, **own | keys) | {"tokenizer.chat_template": template}


def with_tokens(keys, added):
    """Returns the keys with more tokens, which `added` maps to their types."""
    more = ggml(tokens=added, token_type=map(int, added.values()), scores=[0.0] * len(added))
    return keys | {key: [*keys[key], *values] for key, values in more.items() if keys.get(key)}


def chat_gguf(path, keys=None, seed=0, **options):
    """Saves the model of `support.with_tokenizer` as a GGUF file."""
    keys = sentencepiece_keys() | (keys or {})
    model = tiny_model(seed=seed, vocab_size=len(keys["tokenizer.ggml.tokens"]))
    return save_gguf(path, model, keys=keys, **options)
