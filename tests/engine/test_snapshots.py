"""A hybrid's requests reuse their prefixes through snapshots, within the cache's budget."""

import json
from itertools import cycle

import pytest
from support import (
    CHATML,
    Oracle,
    eager,
    engine_of,
    held_pages,
    logits_of,
    random_ids,
    run_together,
    save_adapter,
    save_tiny,
    sentencepiece_tokenizer,
)
from tiny_families import FAMILIES

from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput
from forerun.drafters.model import ModelDrafter

OPTIONS = {"max_tokens": 20, "temperature": 1.0, "seed": 3, "logprobs": 1}
# As Qwen3.5's does, it opens the thoughts in a reply's header, and leaves them out of past turns.
THINKING = CHATML + "<think>\n"


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2"])
def folder(request, tmp_path_factory):
    (family, settings), built = FAMILIES[request.param], sentencepiece_tokenizer()
    sizes = {"vocab_size": built.get_vocab_size(), "max_position_embeddings": 4096}
    folder = save_tiny(tmp_path_factory.mktemp("hybrid"), family, **settings | sizes)
    built.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": THINKING}))
    return folder


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder)


def same(reply, other):
    return (reply.token_ids, reply.logprobs) == (other.token_ids, other.logprobs)


@pytest.fixture
def prefilled(target, monkeypatch):
    """Gets the number of rows of each of the target's passes."""
    counts, forward = [], target.model.forward

    def count(batch, layers):
        counts.append(sum(len(rows.tokens) for rows in batch))
        return forward(batch, layers)

    monkeypatch.setattr(target.model, "forward", count)
    return counts


def test_each_turn_reads_only_from_the_last_replys_header_on(target, folder):
    drafter = ModelDrafter(load_target(folder).model)
    llm, chat, header = eager(target, drafter, rows=4), [], 0
    for turn in range(10):
        chat.append({"role": "user", "content": "hello world " * (turn + 1)})
        reply, prompt = llm.generate(chat, **OPTIONS), llm.encode(chat)
        assert reply.stats.cached_tokens == header
        assert reply.stats.accepted > 5
        header = len(prompt) - 1 - prompt[::-1].index(llm.encode("<|im_start|>", raw=True)[-1])
        assert same(reply, eager(target).generate(chat, **OPTIONS))
        chat.append({"role": "assistant", "content": "hello"})
    engine_of(llm)
    assert len(drafter.cache.open(llm.encode(chat), "").tokens) == header


def test_a_turn_that_keeps_the_reply_starts_at_its_end_and_can_be_edited(target):
    llm, prompt = eager(target), random_ids(50)
    prompt += llm.generate(prompt, **OPTIONS).token_ids
    for question in (random_ids(40, seed=1), random_ids(40, seed=2)):
        reply = llm.generate(prompt + question, **OPTIONS)
        assert reply.stats.cached_tokens >= len(prompt) - 2
        assert same(reply, eager(target).generate(prompt + question, **OPTIONS))


def test_a_system_prompt_is_read_twice_at_most(target):
    llm, system = eager(target), random_ids(1300)
    prompts = [system + random_ids(40, seed=seed) for seed in (1, 2, 3)]
    replies = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
    first, second, third = (reply.stats.cached_tokens for reply in replies)
    assert (first, third) == (0, 1300)
    assert 1024 <= second < 1300
    assert same(replies[2], eager(target).generate(prompts[2], **OPTIONS))


def test_requests_with_one_prompt_fork_it(target, prefilled):
    replies = run_together(eager(target), [random_ids(200)] * 4, **OPTIONS)
    assert sum(prefilled) == 200 + 3 + 4 * 19
    assert all(same(reply, replies[0]) for reply in replies)


def test_a_preempted_request_reads_only_a_row_again(target, prefilled):
    def preempt(engine):
        if len(prefilled) == 8:
            engine._preempt(engine.requests[0])

    (reply,) = run_together(eager(target), [random_ids(100)], preempt, **OPTIONS)
    assert sum(prefilled) == 100 + 19 + 1
    assert same(reply, eager(target).generate(random_ids(100), **OPTIONS))


def test_states_and_snapshots_count_in_the_budget(folder):
    target, sizes = load_target(folder), []
    pools = [*target.model.pools, *vars(target.model.state_pools).values()]
    budget, prompts = 3 * target.model.cache_bytes(200), [random_ids(60, n) for n in range(12)]
    llm = eager(target, cache_bytes=budget)

    def measure(engine):
        sizes.append(sum(len(pool.holders) * pool.page_bytes for pool in pools))
        assert sizes[-1] <= engine.cache.size()

    replies = run_together(llm, prompts, measure, **OPTIONS)
    assert 0.4 * budget < max(sizes) <= budget
    engine_of(llm).cache.clear()
    assert held_pages(target.model) == 0
    assert all(
        same(r, eager(target).generate(p, **OPTIONS)) for r, p in zip(replies, prompts, strict=True)
    )


def test_a_drafter_that_alternates_leaves_plain_decodings_bits(target):
    prompt, options = random_ids(30), OPTIONS | {"max_tokens": 60}
    plain, turns = (
        eager(target).generate(prompt, **options),
        cycle([(4, 0), (0, 0), (2, 2), (0, 0)]),
    )

    def draft(tokens):
        right, wrong = next(turns)
        future = plain.token_ids[len(tokens) - len(prompt) :]
        return future[:right] + [(token + 1) % 101 for token in future[right : right + wrong]]

    class Alternating(Oracle):
        def _propose(self, own):
            node = 0
            for token in draft(own.context.tokens):
                node = own.add(node, token, 0.99)

    reply = eager(target, Alternating({}), chain=4).generate(prompt, **options)
    assert same(reply, plain)
    assert min(reply.stats.accepted, reply.stats.rejected) >= 10


@pytest.mark.parametrize("family", ["qwen3.5 moe", "lfm2 moe", "gemma 4 small"])
def test_a_jury_of_adapters_shares_layers_and_prefixes(family, tmp_path):
    base = save_tiny(tmp_path / "base", FAMILIES[family][0], **FAMILIES[family][1])
    modules = {"qwen3.5 moe": ["in_proj_qkv"], "lfm2 moe": ["in_proj"]}.get(family, ["k_proj"])
    adapter = save_adapter(
        tmp_path / "adapter", base, target_modules=modules, layers_to_transform=[2]
    )
    jury, prompt = load_target(base, jurors=[adapter]), random_ids(40)
    sequence = jury.model.new_sequence()
    (output,) = jury.model.forward([ForwardInput.chain(sequence, prompt, 40)])
    assert len(jury.model.parts) == 1
    alone = [logits_of(load_target(member).model, prompt).tobytes() for member in (base, adapter)]
    assert [logits.tobytes() for logits in output.members.values()] == alone
    assert alone[0] != alone[1]
    llm = eager(load_target(base, jurors=[adapter], jury_rule="product"))
    first, again = (llm.generate(prompt, **OPTIONS) for _ in range(2))
    assert same(first, again)
    assert again.stats.cached_tokens == 39
