"""The flags of pooling models, in the spellings of vLLM's old and new releases."""

import pytest

from stoker.args.keywords import resolve_keywords
from stoker.config import PoolerConfig
from tests.args.command_lines import config_of, error_of


@pytest.mark.parametrize(
    ("flags", "runner", "convert"),
    [
        ("--runner pooling", "pooling", "auto"),
        ("--convert classify", "auto", "classify"),
        ("--task embed", "pooling", "embed"),
        ("--task embedding --runner auto", "pooling", "embed"),
        ("--task classify --runner pooling", "pooling", "classify"),
        ("--task score", "pooling", "auto"),
        ("--task generate --convert none", "generate", "none"),
    ],
)
def test_a_task_stands_for_a_runner_and_a_conversion(flags, runner, convert):
    model = config_of(f"m {flags}").model
    assert (model.runner, model.convert) == (runner, convert)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--pooler-config.pooling_type MEAN", {"pooling_type": "MEAN"}),
        (
            """--override-pooler-config '{"normalize": true, "softmax": false}'""",
            {"normalize": True, "activation": False},
        ),
        (
            """--pooler-config '{"seq_pooling_type": "CLS", "tok_pooling_type": "ALL"}'""",
            {"seq_pooling_type": "CLS"},
        ),
        ("""--pooler-config '{"logit_bias": 2, "task": "classify"}'""", {"logit_mean": 2.0}),
        ("""--pooler-config '{"enable_chunked_processing": false, "step_tag_id": null}'""", {}),
    ],
)
def test_pooler_config(flags, expected):
    task = "classify" if "task" in flags else None
    assert config_of(f"m {flags}").model.pooler == PoolerConfig(task=task, **expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task embed --runner generate", "--task contradicts --runner"),
        ("--convert embed --runner generate", "cannot generate"),
        ("--pooler-config.pooling_type STEP", "pooling_type"),
        ("--pooler-config.tok_pooling_type STEP", "tok_pooling_type"),
        ("--pooler-config.pooling_type CLS --pooler-config.seq_pooling_type CLS", "not both"),
        ("--pooler-config.step_tag_id 4", "step_tag_id is not supported"),
        ("--pooler-config.max_embed_len 9000", "max_embed_len is not supported"),
        ("--pooler-config.enable_chunked_processing true", "enable_chunked_processing is not"),
        ("--pooler-config.dimensions 0", "dimensions"),
        ("--pooler-config.logit_sigma 0", "logit_sigma"),
        ("--pooler-config.normalise true", "Did you mean normalize?"),
        ("--pooler-config.colour red", "colour is not known"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(flags, message):
    assert message in error_of(f"m {flags}")


def test_a_program_may_pass_the_struct():
    pooler = PoolerConfig(pooling_type="LAST", use_activation=False)
    config, _ = resolve_keywords({"model": "m", "pooler_config": pooler}, {})
    assert config.model.pooler == pooler
