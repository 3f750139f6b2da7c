"""Streams the reply of one OpenAI-compatible endpoint, and shows another's drafts ahead of it.

forerun serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 &
forerun serve HuggingFaceTB/SmolLM2-1.7B-Instruct --port 8002 &
python examples/two_endpoints.py http://127.0.0.1:8001/v1 http://127.0.0.1:8002/v1 "The moon is"

It needs the package `openai`. An endpoint that gives only text cannot verify drafts in one call, so
the reply comes no sooner. The drafts are something to show meanwhile.
"""

import asyncio
import os
import sys

from openai import AsyncOpenAI

import forerun


async def endpoint(client, max_tokens):
    """Returns a function that asks the endpoint's first model what comes next."""
    model = (await client.models.list()).data[0].id

    async def next_text(tokens):
        completion = await client.completions.create(
            model=model, prompt=tokens.text, max_tokens=max_tokens, temperature=0
        )
        return completion.choices[0].text

    return next_text


async def main(draft_url, target_url, prompt):
    # Each endpoint gets its own key, and neither gets OPENAI_API_KEY unasked.
    async with (
        AsyncOpenAI(base_url=draft_url, api_key=os.getenv("DRAFT_KEY", "none")) as small,
        AsyncOpenAI(base_url=target_url, api_key=os.getenv("TARGET_KEY", "none")) as large,
    ):
        draft, target = await endpoint(small, 3), await endpoint(large, 12)
        llm = forerun.load(target, tokenizer="bytes", draft=draft)
        async for event in llm.astream(prompt, drafts=True, max_tokens=200):  # a token is a byte
            if event.draft:
                print(f"draft: {event.text!r}")
    stats = event.reply.stats
    print(f"reply: {event.reply.text!r}")
    print(f"{stats.accepted} of {stats.drafted} drafted bytes were right")


if len(sys.argv) != 4:
    sys.exit(__doc__)
asyncio.run(main(*sys.argv[1:]))
