"""Stop strings in streamed text, beside reasoning and skipped special tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.stop_strings import StopStringMatcher

SPECIAL = "<|end|>"


def run_matcher(pieces, stops, keep=False, reasoning_config=None):
    """Stream the pieces. Returns the text that was released, and the stop string that matched."""
    matcher = StopStringMatcher(stops, keep, reasoning_config)
    out = ""
    for piece in pieces:
        out += matcher.push_skipped(piece) if piece == SPECIAL else matcher.push(piece)
        if matcher.matched:
            return out, matcher.matched
    return out + matcher.push("", is_last=True), matcher.matched


@given(
    pieces=st.lists(st.text("ab茶", max_size=4)),
    stops=st.lists(st.text("ab茶", min_size=1, max_size=5), max_size=3),
    keep=st.booleans(),
)
def test_stop_strings_cut_where_the_first_one_ends(pieces, stops, keep):
    text = "".join(pieces)
    ends = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
    end, start, stop = min(ends, default=(len(text), len(text), None))
    assert run_matcher(pieces, stops, keep) == (text[: end if keep else start], stop)


def test_only_what_could_begin_a_stop_string_is_held_back():
    matcher = StopStringMatcher(["STOP"], False)
    assert [matcher.push(piece) for piece in ("a S", "T", "ILL ", "x")] == ["a ", "", "STILL ", "x"]


@pytest.mark.parametrize(
    ("in_reasoning", "text", "stop", "kept"),
    [
        (True, "a\n\nb</think>\n\nc\n\nd", "\n\n", "a\n\nb</think>\n\nc"),
        (False, "\n<think>a.</think>b.c", ".", "\n<think>a.</think>b"),
        (False, "a.<think>", ".", "a"),
        (False, "<th.", "th", "<"),
        (True, "a\n</think>b", "</think>", "a\n"),
        (True, "a\n</think>\nb", "\n</think>\n", "a"),
        (True, "a</think>\nQ: b", "\nQ:", "a</think>"),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(in_reasoning, text, stop, kept):
    reasoning_config = ReasoningConfig("<think>", "</think>", in_reasoning)
    assert run_matcher([text], [stop], reasoning_config=reasoning_config) == (kept, stop)
    assert run_matcher(text, [stop], reasoning_config=reasoning_config) == (kept, stop)


@pytest.mark.parametrize(
    ("pieces", "stop", "keep", "expected"),
    [
        (["a", SPECIAL, "b"], SPECIAL, False, ("a", SPECIAL)),
        (["a", SPECIAL, "b"], SPECIAL, True, ("a" + SPECIAL, SPECIAL)),
        (["a\n", SPECIAL, "us", "er"], f"\n{SPECIAL}user", False, ("a", f"\n{SPECIAL}user")),
        (["a\n", SPECIAL, "us", "e"], f"\n{SPECIAL}user", False, ("a\nuse", None)),
        (["a", SPECIAL, "b"], f"\n{SPECIAL}", False, ("ab", None)),
        (["a", SPECIAL, "b"], "end", False, ("ab", None)),
    ],
)
def test_a_skipped_special_token_matches_a_stop_string_that_spells_it(pieces, stop, keep, expected):
    assert run_matcher(pieces, [stop], keep) == expected
