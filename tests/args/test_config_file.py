"""Reading `--config`: values stay as typed, and a mistake names its line."""

from pathlib import Path

import pytest

from stoker.config import Secret
from tests.args.command_lines import config_of, error_of, notices_of

SAMPLE = """\
# A deployment
model: org/modèle
served-model-name: [1.10, no]
api-key: 0123
max_model_len: 8K
enable-prefix-caching: false
enforce-eager: yes
quantization: null
allowed-origins: ["*"]
disable-access-log-for-endpoints: [/health, /version]
hf-overrides:
  rope_theta: 1e6
  first: &shared {factor: 4, name: "4", window: 4K, tied: false}
  second: {<<: *shared, factor: 2.5}
"""


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def write(text: str, encoding: str = "utf-8") -> str:
    Path("f.yaml").write_bytes(text.encode(encoding))
    return "--config f.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_values_stay_as_typed_however_the_file_was_saved(encoding: str, newline: str) -> None:
    config = config_of(write(SAMPLE.replace("\n", newline), encoding))
    assert (config.model.name, config.model.max_model_len) == ("org/modèle", 8192)
    assert (config.http.served_model_names, config.http.api_keys) == (
        ("1.10", "no"),
        (Secret("0123"),),
    )
    assert (config.cache.enable_prefix_caching, config.device.enforce_eager) == (False, True)
    assert (config.http.cors.allowed_origins, config.log.disable_access_log_for_endpoints) == (
        ("*",),
        ("/health", "/version"),
    )
    shared = {"factor": 4, "name": "4", "window": 4096, "tied": False}
    assert config.model.hf_overrides == {
        "rope_theta": 1e6,
        "first": shared,
        "second": {**shared, "factor": 2.5},
    }


def test_the_command_line_wins_without_a_warning() -> None:
    write(SAMPLE)
    line = "m --max-model-len None --config=f.yaml --enable-prefix-caching --api-key k"
    config = config_of(line)
    assert (config.model.name, config.model.max_model_len) == ("m", None)
    assert (config.cache.enable_prefix_caching, config.http.api_keys) == (True, (Secret("k"),))
    assert notices_of(line) == []


def test_dotted_keys_of_file_and_command_line_combine() -> None:
    line = f"m {write('hf-overrides.a: 1')}"
    assert config_of(f"{line} --hf-overrides.b 2").model.hf_overrides == {"a": 1, "b": 2}
    assert config_of(f"{line} --hf-overrides {{}}").model.hf_overrides == {}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_is_an_error(text: str) -> None:
    assert "holds no settings" in error_of(f"m {write(text)}")


@pytest.mark.parametrize(
    ("second_line", "expected"),
    [
        ("prot: 1", "Did you mean --port?"),
        ("port: 99999", "--port 99999: expected"),
        ("port: [1, 2]", "expected one value"),
        ("revision: true", "expected a value"),
        ("nnodes: 2", "not supported"),
        ("api-key:", "the key is empty"),
        ("api-key: []", "the key is empty"),
        ("api-key: false", "the key is empty"),
        ("api-key: [a, null]", "the key is empty"),
        ("config: other.yaml", "cannot name another"),
        ("hf-overrides: {a: .nan}", "NaN"),
        ("\tport: 1", "a tab"),
        ("port:\u00a01", "no-break space"),
        ("```", "Markdown fence"),
        ("port 1", "could not find expected ':'"),
        ("port: \x01", "control character"),
        ("host: !!python/object/apply:os.getcwd []", "put quotes"),
        ("hf-overrides: &a {b: *a}", "nested too deeply"),
    ],
)
def test_a_mistake_names_its_line(second_line: str, expected: str) -> None:
    message = error_of("m " + write(f"seed: 1\n{second_line}"))
    assert message.startswith("f.yaml, line 2")
    assert expected in message


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_an_alias_bomb_is_refused(form: str) -> None:
    levels = [f"  k{n}: &k{n} " + form.format(f"*k{n - 1}, " * 9) for n in range(1, 12)]
    bomb = "\n".join(["hf-overrides:", "  k0: &k0 {a: 1}", *levels])
    assert "too large" in error_of(f"m {write(bomb)}")


def test_files_that_cannot_be_used() -> None:
    assert "no such file" in error_of("m --config missing.yaml")
    assert ".yaml or .yml" in error_of("m --config f.json")
    assert "more than once" in error_of("m --config a.yaml --config b.yaml")
    assert "not UTF-8" in error_of("m " + write("model: é", "latin-1"))
    assert "expected lines" in error_of("m " + write("- port"))
    assert "nested too deeply" in error_of("m " + write("- " * 2000))
