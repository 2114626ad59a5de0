"""However a key is mistyped, it reaches no message."""

from pathlib import Path

import pytest

from tests.args.command_lines import config_of, error_of, notices_of

KEY = "s3cr3t"


@pytest.mark.parametrize(
    "line",
    [
        f"m --api-kye {KEY}",
        f"m --api-kye={KEY}",
        f"m --api-key -{KEY}",
        f"m --api-key a -{KEY}",
        f"m --api-key a --{KEY}",
        f"m --api-key=a {KEY}",
        f"m --api-key{KEY}",
        f"m --api-key.{KEY}",
        f"m --api-key:{KEY}",
        f"m '--api-key {KEY}'",
        f"m —api-key={KEY}",
        f"m --seed 1 VLLM_API_KEY={KEY}",
        f"m --port '80 --api-key {KEY}'",
        f"m --api-key '{KEY}\x01'",
        f"m --hf-token a {KEY}",
        f"m --hf-token {KEY}é",
        f"m --kv-transfer-config.password {KEY}",
        f"--api-key {KEY} m",
    ],
)
def test_errors_on_the_command_line(line: str) -> None:
    assert KEY not in error_of(line)


@pytest.mark.parametrize(
    "text",
    [
        f"api-key:{KEY}",
        f"{{api-key:{KEY}}}",
        f"api-key: *{KEY}",
        f"api-key: !{KEY}",
        f"api-key: &{KEY}",
        f"api-key: %{KEY}",
        f"api-key: '{KEY}",
        f"api-key: {KEY}: x",
        f"api-key: {{{KEY}}}",
        f"api-kye: {KEY}",
        f"port: 80\n  api-key:{KEY}",
    ],
)
def test_errors_in_the_config_file(text: str, tmp_path: Path) -> None:
    (tmp_path / "f.yaml").write_text(text)
    message = error_of(f"m --config {tmp_path}/f.yaml")
    assert KEY not in message.replace(str(tmp_path), "")


def test_warnings_and_the_config_itself() -> None:
    line = f"m --api-key {KEY} --api-key {KEY} --hf-token {KEY} --hf-token={KEY}"
    notices = notices_of(line, VLLM_API_KEY=KEY, VLLM_APIKEY=KEY)
    assert len(notices) == 3
    assert KEY not in f"{notices} {config_of(line)}"
    assert KEY not in error_of("m", VLLM_API_KEY=f"{KEY}\x01")


def test_a_typo_after_a_key_is_still_named() -> None:
    assert "Did you mean --max-model-len?" in error_of(f"m --api-key {KEY} --max-modle-len 1")


@pytest.mark.parametrize("flags", ["--api-key ''", "--api-key=", "--api-key a ' '", "--api-key"])
def test_an_empty_key_never_opens_the_server(flags: str) -> None:
    assert error_of(f"m {flags}").startswith("--api-key")
