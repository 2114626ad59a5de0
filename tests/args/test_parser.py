"""vLLM's spelling rules for flags and their values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.args.flags import DEFAULT_MODEL, FLAGS
from stoker.args.resolve import resolve
from stoker.errors import UsageError
from tests.args.command_lines import config_of, error_of, notices_of


@pytest.mark.parametrize(
    "line",
    [
        "m --max-model-len 32768",
        "m --max_model_len=32768",
        "m --max-model 32K",
        "m --max-model-len 32.768k",
        "--max-model-len 32K m",
        "--max-model-len 32K -- m",
        "--model m --max-model-len 32K",
    ],
)
def test_spellings_of_one_flag(line: str) -> None:
    model = config_of(line).model
    assert (model.name, model.max_model_len) == ("m", 32768)


@pytest.mark.parametrize(
    ("text", "count"), [("32.3k", 32_300), ("2m", 2_000_000), ("4G", 4 << 30), ("1t", 10**12)]
)
def test_suffixes(text: str, count: int) -> None:
    assert config_of(f"m --kv-cache-memory-bytes {text}").cache.kv_cache_memory_bytes == count


@pytest.mark.parametrize(
    ("flags", "on"),
    [
        ("--enable-prefix-caching", True),
        ("--no-enable-prefix-caching", False),
        ("--no_enable_prefix", False),
        ("--enable-prefix-caching=False", False),
        ("--enable-prefix-caching false", False),
        ("--no-enable-prefix-caching --enable-prefix-caching", True),
    ],
)
def test_switches(flags: str, on: bool) -> None:
    assert config_of(f"{flags} m").cache.enable_prefix_caching is on


@pytest.mark.parametrize("flags", ["-O3", "-O=3", "-O 3", "-O.level=3", "-cc.mode 3"])
def test_short_flags(flags: str) -> None:
    [notice] = notices_of(f"m {flags}")
    assert "is ignored" in notice


def test_dotted_keys_build_json() -> None:
    config = config_of(
        "m --hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0"
        " --hf-overrides.window 4K --hf-overrides.tied False --hf-overrides.ids+ 1,b"
        " --hf-overrides.ids+ 3"
    )
    assert config.model.hf_overrides == {
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
        "window": 4096,
        "tied": False,
        "ids": [1, "b", 3],
    }


def test_dotted_keys_replace_a_whole_value_and_say_so() -> None:
    line = """m --hf-overrides.b 2 --hf-overrides '{"a": 1}'"""
    assert config_of(line).model.hf_overrides == {"b": 2}
    assert "only the dotted keys" in notices_of(line)[0]


def test_suffixes_inside_json_but_not_inside_its_strings() -> None:
    config = config_of("""m --hf-overrides '{"a": 32k, "b": "32k", "c": [1K]}'""")
    assert config.model.hf_overrides == {"a": 32000, "b": "32k", "c": [1024]}


def test_a_repeat_warns_and_the_last_wins() -> None:
    assert config_of("m --port 1 --port=2").http.port == 2
    assert notices_of("m --port 1 --port=2") == [
        "--port is given more than once; the last one wins."
    ]


def test_none_and_empty_leave_a_flag_unset() -> None:
    assert config_of("m --revision None --max-model-len '' --hf-overrides None") == config_of("m")


def test_where_the_model_comes_from() -> None:
    assert config_of("").model.name == DEFAULT_MODEL
    assert "stoker serve MODEL" in notices_of("--model m")[0]
    assert resolve(["--model", "m"], {}, expect_model_flag=True).notices == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --max-modle-len 1", "Unknown flag --max-modle-len. Did you mean --max-model-len?"),
        ("m -port 1", "Did you mean --port?"),
        ("m —port 1", "Did you mean --port?"),
        ("m --ssl-ce x", "could be --ssl-certfile or --ssl-cert-reqs"),
        ("m --port", "--port needs a value"),
        ("m --port --seed 1", "--port needs a value"),
        ("m --port.a 1", "--port takes no dotted keys"),
        ("m '--port 1'", "--port is joined to its value"),
        ("m --port 1 2", "Unexpected argument 2 after --port"),
        ("m --api-key = k", "no spaces"),
        ("a b", "More than one model"),
        ("''", "expected a Hugging Face model id or a directory"),
        ("--served-model-name x m", "Put the model first"),
        ("m --hf-overrides.a..b 1", "empty part"),
    ],
)
def test_mistakes_are_named(line: str, expected: str) -> None:
    assert expected in error_of(line)


NAMES = st.sampled_from([name for flag in FLAGS for name in flag.names])
ENDINGS = st.sampled_from(["", "=", ".", ".a", ".a+", ".a.b=1", "=nan", "=[", "=\udcff", "=\0"])


@given(
    st.lists(
        st.builds(str.__add__, NAMES, ENDINGS) | st.text("-=.,1kKa{[ é", max_size=6), max_size=5
    )
)
def test_any_arguments_give_a_config_or_a_usage_error(words: list[str]) -> None:
    try:
        config = resolve(words, {}).config
    except UsageError:
        return
    assert config.model.name
