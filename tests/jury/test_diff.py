"""The diff marks every position at which the jury overruled its drafting member."""

from dataclasses import replace

import numpy as np
import pytest
from support import eager, random_ids, save_adapter

import forerun
from forerun.api.loading import load_target


def wanting(name, likes):
    """Returns a member that gives these chances to the byte after the prompt, and then ends."""

    def member(tokens):
        logits = np.full((len(tokens), 257), -30.0)
        logits[1:, 256] = 0
        logits[0, [*map(ord, likes)]] = np.log([*likes.values()])
        return logits

    member.__name__ = name
    return member


def test_a_token_that_was_never_drafted_shows_as_overruled():
    one, other = wanting("one", {"P": 0.6, "B": 0.4}), wanting("other", {"P": 0.01, "B": 0.99})
    llm = forerun.load(one, "bytes", jurors=[other], draft="none")
    event, last = llm.stream("?", temperature=0, drafts=True)
    assert (event.text, event.overruled, event.objector) == ("B", "P", "other")
    jury = last.reply.jury
    assert (jury.draft_text, jury.final_text) == ("[-P-](other)", "{+B+}(other)")


def test_an_abstention_shows_what_it_stopped():
    llm = forerun.load(wanting("one", {"P": 1}), "bytes", jurors=[wanting("other", {"B": 1})])
    reply = llm.generate("?", trace=True)
    assert (reply.finish_reason, reply.jury.draft_text) == ("abstain", "[-P-](other)")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("drafting", [0, 1])
def test_the_marks_are_where_the_member_alone_writes_otherwise(
    tiny_folder, tmp_path, temperature, drafting
):
    members = [tiny_folder, save_adapter(tmp_path, tiny_folder, layers_to_transform=[1])]
    jury, alone = load_target(members[0], jurors=members[1:]), eager(load_target(members[drafting]))
    prompt, options = random_ids(5), {"seed": 1, "temperature": temperature, "max_tokens": 40}
    options |= {"repetition_penalty": 1.2, "logit_bias": {4: 1}}
    marks = []
    for chain in (0, None, 3):
        llm = jury.with_draft(f"juror:{members[drafting]}", draft_tokens=chain)
        *_, last = events = [e for e in llm.stream(prompt, drafts=True, **options) if not e.draft]
        marks.append([event.overruled is not None for event in events])
    ids = last.reply.token_ids
    # Forcing the jury's tokens leaves the member with the same noise at each position.
    own = [own_choice(alone, prompt, ids[:at], options) for at in range(len(ids))]
    expected = [a != b for a, b in zip(own, ids, strict=True)]
    assert marks == [expected] * 3
    assert 0 < sum(expected) < len(ids)


def own_choice(llm, prompt, forced, options):
    request = llm._request(prompt, options | {"max_tokens": len(forced) + 1}, False, False, False)
    return list(llm._events(replace(request, forced=forced)))[-1].token_ids[0]
