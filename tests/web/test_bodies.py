"""Cutting a request's body into messages."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbwatch.errors import TooLargeError
from ebbwatch.web.backend.intake import MAX_EVENTS, split_body
from ebbwatch.web.guard import MAX_BODY_BYTES

TEXTS = st.text('\\",[]{}é', max_size=5)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=5
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, min_size=2, max_size=5))
def test_an_arrays_limit_is_exact(items):
    body = json.dumps(items, separators=(",", ":")).encode()
    assert list(map(json.loads, split_body(body, False, len(items)))) == items
    with pytest.raises(TooLargeError):
        split_body(body, False, len(items) - 1)


def test_a_long_array_is_refused_without_being_decoded():
    body = b"[" + b"0," * (MAX_BODY_BYTES // 2 - 2) + b"0]"
    with pytest.raises(TooLargeError):
        split_body(b"[0,0]", False, 1)  # loads the kernel
    tracemalloc.start()
    try:
        with pytest.raises(TooLargeError):
            split_body(body, False, MAX_EVENTS)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
