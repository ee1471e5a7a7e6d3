import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npamp_guard.formats.json_edit import spliced

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "a", ",", "é"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("ab,:"), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES, VALUES, st.sampled_from([None, 2]))
def test_the_result_is_the_edited_document(before, after, indent):
    original = json.dumps(before, indent=indent).encode()
    assert spliced(original, before) == original
    assert json.dumps(json.loads(spliced(original, after)), sort_keys=True) == json.dumps(
        after, sort_keys=True
    )


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda items: items.insert(0, "new"), b' ["new",1e400, {"a" : "x", "b": 0.10}, 1.50 ] '),
        (lambda items: items.pop(0), b' [ {"a" : "x", "b": 0.10}, 1.50 ] '),
        (lambda items: items[1].update(a="y"), b' [1e400, {"a" : "y", "b": 0.10}, 1.50 ] '),
        (lambda items: items[1].pop("a"), b' [1e400, { "b": 0.10}, 1.50 ] '),
        (
            lambda items: (items[1].update(a="y"), items.insert(2, True)),
            b' [1e400, {"a" : "y", "b": 0.10},true, 1.50 ] ',
        ),
    ],
)
def test_what_was_not_edited_keeps_its_spelling(edit, expected):
    original = b' [1e400, {"a" : "x", "b": 0.10}, 1.50 ] '
    edit(document := json.loads(original))
    assert spliced(original, document) == expected
