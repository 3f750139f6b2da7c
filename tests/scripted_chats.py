"""A chat model that writes a given reply, and that reply as the server's parser takes it apart."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import forerun
from forerun.api.llm import service_of
from forerun.chat.tools import Toolbox

HI = [{"role": "user", "content": "hello"}]
JSON = {"type": "json_object"}


def scripted_model(
    script,
    markers,
    special=True,
    template="",
    ending="",
    source=None,
    may_end=False,
    after="<|im_start|>",
):
    """Writes the script in bytes and markers. `<<think>` spells a marker in bytes. The chat
    template has `template` before the messages, and `ending` after the start of the reply,
    unless `source` replaces it. With `may_end`, the reply ends where the script is forbidden.
    With no script, all tokens are alike. The script starts `after` that token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [marker for marker in markers if marker == "<h1>"]  # as Gemma has it
    built = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(["</s>", "<|im_start|>"])
    (built.add_special_tokens if special else built.add_tokens)(markers)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=built, eos_token="</s>", bos_token="</s>")
    tokenizer.chat_template = template + "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.chat_template += "<|im_start|>" + ending
    tokenizer.chat_template = source or tokenizer.chat_template
    ids, started = [], len(built.encode(ending).ids)
    for part in re.split(f"(<?(?:{'|'.join(map(re.escape, [*markers, '</s>']))}))", script or ""):
        for piece in [part] if part in markers else part.replace("<<", "<"):
            ids += built.encode(piece).ids
    ids.append(tokenizer.eos_token_id)

    def model(tokens):
        if script is None:
            return dict.fromkeys(range(len(tokenizer)), 1 / len(tokenizer))
        token = ids[tokens[::-1].index(built.token_to_id(after)) - started]
        return {tokenizer.eos_token_id: 1e-9 * may_end} | {token: 1.0}

    return forerun.load(model, tokenizer, draft="none")


def joined(pieces):
    texts = {}
    for piece in pieces:
        texts[piece.kind] = texts.get(piece.kind, "") + piece.text
    return texts


def calls_in(pieces):
    calls = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append([piece.text, ""])
        elif piece.kind == "arguments":
            calls[-1][1] += piece.text
    return [(name, json.loads(arguments)) for name, arguments in calls]


def pieces_of(llm, tools=(), required=False, **options):
    service, toolbox = service_of(llm), Toolbox(tools, [t.name for t in tools], required)
    request, make_parser = service.chat(HI, options, toolbox)
    parser, events = make_parser(), [event for _, event in service.submit([request])]
    return [piece for event in events for piece in parser.take(event)], events[-1].reply


def parsed(llm, tools=(), **options):
    pieces, reply = pieces_of(llm, tools, **options)
    return joined(pieces), reply
