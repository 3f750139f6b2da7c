"""A chat model that writes a given reply, and that reply as the server's parser takes it apart."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import forerun
from forerun.api.llm import service_of
from forerun.chat.inputs import with_parser
from forerun.chat.tools import Toolbox, form_for

HI = [{"role": "user", "content": "hello"}]
JSON = {"type": "json_object"}


def scripted_model(script, markers, special=True, template="", ending=""):
    """Writes the script in bytes and markers. `<<think>` spells a marker in bytes. The chat
    template has `template` before the messages, and `ending` after the start of the reply."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    built = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(["</s>", "<|im_start|>"])
    (built.add_special_tokens if special else built.add_tokens)(markers)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=built, eos_token="</s>")
    tokenizer.chat_template = template + "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.chat_template += "<|im_start|>" + ending
    ids, started = [], len(built.encode(ending).ids)
    for part in re.split(f"(<?(?:{'|'.join(map(re.escape, [*markers, '</s>']))}))", script):
        for piece in [part] if part in markers else part.replace("<<", "<"):
            ids += built.encode(piece).ids
    ids.append(tokenizer.eos_token_id)

    def model(tokens):
        return {ids[tokens[::-1].index(built.token_to_id("<|im_start|>")) - started]: 1.0}

    return forerun.load(model, tokenizer, draft="none")


def joined(pieces):
    texts = {}
    for piece in pieces:
        texts[piece.kind] = texts.get(piece.kind, "") + piece.text
    return texts


def parsed(llm, tools=(), **options):
    service = service_of(llm)
    toolbox = Toolbox(form_for(service.tokenizer), tools, [t.name for t in tools])
    request = service.request(HI, options, toolbox=toolbox)
    request, make_parser = with_parser(request, toolbox)
    parser, events = make_parser(), [event for _, event in service.submit([request])]
    pieces = [p for e in events for p in parser.push(e.token_ids, e.text, e.reply is not None)]
    return joined(pieces), events[-1].reply
