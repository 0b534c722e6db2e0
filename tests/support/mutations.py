"""Fuzz a text reader with small edits of valid tables."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

import occupax as ox


def measure_accepted_fraction(check, texts, pieces, max_examples):
    """The fraction of mutated `texts` for which `check` raises no `InputError`."""
    is_accepted = []
    indices = st.integers(0, max(map(len, texts)))
    edit = st.tuples(indices, st.integers(0, 9), st.sampled_from(pieces))

    @settings(derandomize=True, deadline=None, database=None, max_examples=max_examples)
    @given(st.sampled_from(texts), st.lists(edit, min_size=1, max_size=3))
    def check_mutation(text, edits):
        for index, length, piece in edits:
            text = text[:index] + piece + text[index + length :]
        is_accepted.append(False)
        with suppress(ox.InputError):
            check(text)
            is_accepted[-1] = True

    check_mutation()
    return sum(is_accepted) / len(is_accepted)
