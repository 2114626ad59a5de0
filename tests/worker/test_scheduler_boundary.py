"""Only the scheduler changes a sequence, and the model runner needs nothing but its output."""

import inspect
import pickle
from array import array

import pytest

from stoker.config import SpeculativeConfig
from stoker.ipc.engine_messages import Grammar, StructuredOutputSpec, Vocabulary
from stoker.scheduler.sequence import Sequence
from stoker.text.tokenizer import Tokenizer
from stoker.worker.model_runner import ModelRunner
from tests.support.images import tile_item
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids


@pytest.fixture
def writers(monkeypatch):
    """The modules that have set an attribute of a sequence, or changed its tokens."""
    modules = set()

    def note_writer():
        """Add the nearest caller outside this file and the Sequence class."""
        frame = inspect.currentframe()
        while frame.f_globals["__name__"] in (__name__, Sequence.__module__):
            frame = frame.f_back
        modules.add(frame.f_globals["__name__"])

    def watched(method):
        def call(*args):
            note_writer()
            return method(*args)

        return call

    mutators = ("append", "extend", "insert", "pop", "__setitem__", "__delitem__", "__iadd__")
    watched_array = type(
        "WatchedArray", (array,), {m: watched(getattr(array, m)) for m in mutators}
    )

    def set_attribute(sequence, name, value):
        note_writer()
        vars(sequence)[name] = watched_array("i", value) if name == "token_ids" else value

    monkeypatch.setattr(Sequence, "__setattr__", set_attribute)
    return modules


def varied_requests(directory, core):
    """Requests with penalties, prompt logprobs, structured output and, if it can, an image."""
    ends = tuple(Tokenizer(directory).encode("</s><|end|>", special=False))
    spec = StructuredOutputSpec(Vocabulary(str(directory), ends), Grammar("regex", "[ab]{30}", ""))
    common = {"max_tokens": 40, "logprobs": 1}
    requests = [
        make_request(
            0, random_ids(40, 0), allowed_token_ids=(1, 2), repetition_penalty=1.1, **common
        ),
        make_request(1, random_ids(30, 1), prompt_logprobs=1, **common),
        make_request(
            2, random_ids(20, 2), structured_output=spec, stop_token_ids=frozenset(ends), **common
        ),
    ]
    if encoder := core._runner.model.mm_encoder:
        image = tile_item(2, encoder.max_item_tokens, bytes(3 * encoder.config.image_size**2))
        requests.append(make_request(3, random_ids(image.stop + 3, 3), mm_items=[image], **common))
    return requests


@pytest.mark.parametrize(
    ("family", "mode"), [("gemma3", "async"), ("qwen3_next", "ngram"), ("llama", "draft model")]
)
def test_only_the_scheduler_changes_a_sequence(tiny, monkeypatch, writers, family, mode):
    options = {
        "async": {"async_scheduling": True},
        "ngram": {"speculation": SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)},
        "draft model": {
            "speculation": SpeculativeConfig(num_speculative_tokens=3, model=str(tiny())),
            "draft_cost": 0,
        },
    }[mode]
    plain = load_engine_core(tiny(family))
    requests = varied_requests(tiny(family), plain)
    expected = list(map(client_view, run_requests(plain, *requests)))
    execute_model = ModelRunner.execute_model

    def execute_a_copy(runner, batch, previous):
        serialized = pickle.dumps(batch)
        assert Sequence.__module__.encode() not in serialized
        return execute_model(runner, pickle.loads(serialized), previous)

    monkeypatch.setattr(ModelRunner, "execute_model", execute_a_copy)
    core = load_engine_core(tiny(family), chunk=24, blocks=10, max_len=128, **options)

    assert list(map(client_view, run_requests(core, *requests))) == expected
    assert core.scheduler.num_preemptions
    assert {module.rpartition(".")[0] for module in writers} == {"stoker.scheduler"}
