"""Compares vocabularies by a sample of their tokens, since building a tokenizer takes a second."""

import json
import re

import numpy as np
from gguf import TokenType

from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_text
from forerun.formats.gguf import sampled

Sample = dict[int, str]  # some ordinary tokens, by id


def sample_of(source: Source) -> Sample:
    """Samples a GGUF file's or a tokenizer.json's tokens. Added ones differ within a family."""
    if source.gguf:
        tokens = source.gguf.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list):
            return {}
        types = source.gguf.metadata.get("tokenizer.ggml.token_type")
        if not (isinstance(types, np.ndarray) and len(types) == len(tokens)):
            types = np.full(len(tokens), TokenType.NORMAL)
        ordinary = np.isin(types, (TokenType.NORMAL, TokenType.BYTE))
        return {index: tokens[index] for index in sampled(len(tokens)) if ordinary[index]}
    if not (path := source.checkpoint and source.checkpoint.file("tokenizer.json")):
        return {}
    text = read_text(path)
    if not (found := re.search(r'"vocab"\s*:\s*(?=\{)', text)):
        return {}
    try:  # the merges that follow would take most of the time and memory
        ids = json.JSONDecoder().raw_decode(text, found.end())[0]
    except (ValueError, RecursionError):
        raise ForerunError(f"{path} is not valid JSON: download it again") from None
    wanted = sampled(len(ids))
    return {index: token for token, index in ids.items() if type(index) is int and index in wanted}


def agree(ours: Sample, theirs: Sample) -> bool:
    """Returns whether ids mean the same. Formats differ in which few tokens they call ordinary."""
    shared = ours.keys() & theirs.keys()
    same = sum(ours[index] == theirs[index] for index in shared)
    return same > 0.9 * max(len(ours), len(theirs)) and same >= 0.99 * len(shared)
