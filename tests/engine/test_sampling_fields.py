"""Every type that lists the sampling fields agrees with the table in `sampling_params.py`."""

import dataclasses
import math

import msgspec
import pytest

from stoker import SamplingParams
from stoker.api.openai import chat
from stoker.engine.chat.renderer import Conversation
from stoker.engine.request import SamplingFields, StructuredOutputs
from stoker.entrypoints.prompt_parser import ParsedParams
from stoker.ipc.engine_messages import ResolvedSampling
from stoker.ops.interface.sampling import SamplingMetadata
from stoker.sampling_params import SAMPLING_RANGES, SamplingDefaults, StructuredOutputsParams

NEUTRAL = msgspec.structs.asdict(SamplingDefaults())


def test_every_field_in_the_table_has_a_range():
    assert list(SAMPLING_RANGES) == list(NEUTRAL)


@pytest.mark.parametrize(
    "default",
    [SamplingParams(), ResolvedSampling(max_tokens=1), SamplingMetadata()],
    ids=lambda x: type(x).__name__,
)
def test_a_type_has_the_tables_fields_and_neutral_values(default):
    assert {name: getattr(default, name) for name in NEUTRAL} == NEUTRAL


def test_a_request_has_the_tables_fields_and_leaves_them_to_the_model():
    assert {getattr(SamplingFields(), name) for name in NEUTRAL} == {None}


@pytest.mark.parametrize("name", SAMPLING_RANGES)
def test_a_value_is_accepted_at_the_ends_of_its_range_and_refused_past_them(name):
    low, high, exclude_low = SAMPLING_RANGES[name]
    if not exclude_low:
        SamplingParams(**{name: low})
    if high != math.inf:
        SamplingParams(**{name: high})
    for value in (low if exclude_low else low - 1, high + 1, math.nan):
        with pytest.raises(ValueError, match=f"{name} must be"):
            SamplingParams(**{name: value})


def test_sampling_params_and_requests_have_the_same_fields():
    """The conversion ignores unknown fields, so one that a request lacks would have no effect."""
    in_params = {field.name for field in dataclasses.fields(SamplingParams) if field.repr}
    in_request = set(ParsedParams.__struct_fields__)
    assert in_params - in_request == {"guided_decoding"}  # It becomes structured_outputs.
    other_arguments = {"add_special_tokens", "truncation_side", "cache_salt", "priority"}
    other_arguments.add("kv_transfer_params")  # Only a server transfers blocks.
    assert in_request - in_params == other_arguments

    in_params = {field.name for field in dataclasses.fields(StructuredOutputsParams)}
    assert in_params == set(StructuredOutputs.__struct_fields__)


def test_a_chat_request_declares_each_field_of_a_conversation_alike():
    assert all(
        field in msgspec.inspect.type_info(chat.ChatCompletionRequest).fields
        for field in msgspec.inspect.type_info(Conversation).fields
    )


def test_the_engine_is_given_only_the_sampling_fields_of_a_body():
    body = chat.ChatCompletionRequest(messages=[], top_k=3, stream=True)
    assert body.to_sampling_fields() == SamplingFields(top_k=3)
