"""The `stoker` command: dispatch, exit statuses and help."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stoker import __version__
from stoker.args.envs import ENV_VARS
from stoker.args.flags import FLAGS
from stoker.cli.main import UNSUPPORTED_COMMANDS, main
from stoker.errors import WillNotFit
from stoker.kv_store.directory import ROOT_NAME

Capture = pytest.CaptureFixture[str]


@pytest.fixture
def serve(monkeypatch: pytest.MonkeyPatch) -> Mock:
    """A mock of the server, in an environment that has none of its variables."""
    mock = Mock(return_value=7)
    monkeypatch.setitem(sys.modules, "stoker.supervisor.server", SimpleNamespace(serve=mock))
    monkeypatch.setattr("stoker.logs.configure", mock.configure_logs)
    for name in list(os.environ):
        if name.startswith(("VLLM_", "STOKER_", "OMP_")):
            monkeypatch.delenv(name)
    return mock


def test_serve_logs_its_notices_and_returns_the_servers_status(
    serve: Mock, caplog: pytest.LogCaptureFixture
) -> None:
    with caplog.at_level(logging.INFO, "stoker"):
        assert main(["serve", "m", "--port", "0", "--swap-space", "4"]) == 7
    assert serve.call_args.args[0].http.port == 0
    serve.configure_logs.assert_called_once_with(serve.call_args.args[0].log)
    assert caplog.messages == ["--swap-space is ignored: it tuned an earlier vLLM."]


def test_exit_statuses(serve: Mock, capsys: Capture) -> None:
    assert main(["serve", "m", "--prot", "1"]) == 2
    assert "Did you mean --port?" in capsys.readouterr().err
    serve.assert_not_called()

    serve.side_effect = WillNotFit("Too big.", "Use less.")
    assert main(["serve", "m"]) == 1
    assert capsys.readouterr() == ("", "stoker: Too big. Use less.\n")

    serve.side_effect = KeyboardInterrupt
    assert main(["serve", "m"]) == 130


def test_a_broken_pipe_that_is_not_stdout_is_not_hidden(serve: Mock) -> None:
    serve.side_effect = BrokenPipeError
    with pytest.raises(BrokenPipeError):
        main(["serve", "m"])


def test_bench_serve_gets_the_arguments_that_follow(monkeypatch: pytest.MonkeyPatch) -> None:
    bench = Mock(return_value=3)
    monkeypatch.setattr("stoker.cli.bench.main", bench)
    assert main(["bench", "serve", "--help"]) == 3
    bench.assert_called_once_with(["--help"])


@pytest.mark.parametrize("command", UNSUPPORTED_COMMANDS)
def test_unsupported_commands_are_refused_by_name(command: str, capsys: Capture) -> None:
    assert main(command.split()) == 2
    assert (
        f"This is Stoker, not vLLM, and it lacks the command `{command}`" in capsys.readouterr().err
    )


def test_version_and_a_mistyped_command(capsys: Capture) -> None:
    assert main(["-v"]) == 0
    assert capsys.readouterr().out == f"{__version__}\n"
    assert main(["server", "m"]) == 2
    assert "Did you mean serve?" in capsys.readouterr().err


def test_help_topics(capsys: Capture) -> None:
    def shown(*words: str) -> str:
        assert main(["serve", *words]) == 0
        return capsys.readouterr().out.replace("[no-]", "")

    assert len(shown("--no-such-flag", "--help").splitlines()) < 35
    everything = shown("--help=all")
    assert all(row.name in everything for row in (*FLAGS, *ENV_VARS))
    assert "--ssl-keyfile" in shown("--help=security")
    assert "--port" not in shown("--help=security")
    assert "--max-lora-rank" in shown("--help=LoRA")
    assert main(["serve", "--help=zzz"]) == 2


def test_help_imports_nothing_heavy() -> None:
    script = (
        "import sys; before = set(sys.modules); from stoker.cli.main import main\n"
        "main(['--help']); main(['serve', '--help=all']); main(['serve', 'm', '--port', 'x'])\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    imported = set(run.stdout.splitlines()[-1].split()) - sys.stdlib_module_names
    assert imported <= {"stoker", "msgspec", "typing_extensions"}


@pytest.mark.parametrize("module", ["stoker", "stoker.entrypoints.openai.api_server"])
def test_a_closed_pipe_is_quiet(module: str) -> None:
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as stdout:
        run = subprocess.run(
            [sys.executable, "-m", module, "--help"], stdout=stdout, stderr=subprocess.PIPE
        )
    assert (run.returncode, run.stderr) == (141, b"")


def test_the_stores_flags_take_underscores(tmp_path, capsys: Capture) -> None:
    (tmp_path / "a_b" / ROOT_NAME).mkdir(parents=True)
    for words in (["--older_than", "7d"], ["--older_than=7d"]):
        assert main(["store", "prune", str(tmp_path / "a_b"), *words]) == 0
        assert "Removed" in capsys.readouterr().out
