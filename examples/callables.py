"""Uses one function as the target and another as its drafter. Both model one rhyme's letters."""

from collections import Counter, defaultdict

import numpy as np

import forerun

TEXT = b"how much wood would a woodchuck chuck if a woodchuck could chuck wood? " * 2


def successors(order):
    counts = defaultdict(Counter)
    for at in range(order, len(TEXT)):
        counts[TEXT[at - order : at]][TEXT[at]] += 1
    return counts


LONG, SHORT = successors(5), successors(2)


def target(tokens):
    """Returns logits for each position, so that one call verifies a whole chain of draft tokens."""
    logits = np.full((len(tokens), 257), -20.0)
    for at in range(len(tokens)):
        for byte, count in LONG[bytes(tokens[max(0, at - 4) : at + 1])].items():
            logits[at, byte] = np.log(count)
    return logits


async def drafter(tokens):
    """Returns the draft as text. A drafter may also return token ids, and need not be async."""
    text = tokens.text.encode()
    for _ in range(4):
        text += bytes(byte for byte, _ in SHORT[text[-2:]].most_common(1))
    return text.decode().removeprefix(tokens.text)


llm = forerun.load(target, tokenizer="bytes", draft=drafter, draft_tokens=4)
reply = llm.generate("how much", max_tokens=70, seed=1)
assert reply.text == llm.generate("how much", max_tokens=70, seed=1, max_draft_tokens=0).text
print(f"how much{reply.text}")
print(f"{reply.stats.tokens} tokens from {reply.stats.passes} calls of the target")
