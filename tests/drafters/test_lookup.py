"""Lookup's index finds what a search of the whole text would."""

from hypothesis import given
from hypothesis import strategies as st

from forerun.drafters.lookup import SuffixIndex

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=60)


@given(TOKENS, TOKENS, TOKENS)
def test_matches_are_the_last_eight_places_of_the_longest_key(start, rest, tail):
    index = SuffixIndex(text := list(start))
    index.update()
    text += rest
    index.update()
    by_length = (
        [at for at in range(length, len(text)) if text[at - length : at] == tail[-length:]]
        for length in (6, 3, 2, 1)
    )
    assert [at for _, at, _ in index.matches(tail)] == next(filter(None, by_length), [])[-8:]
