"""`stoker as-vllm`, with real programs under it."""

import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

from stoker.as_vllm import VLLM_VERSION
from tests.support.server import STOKER, Server, clean_environment

AS_VLLM = [*STOKER, "as-vllm"]
LACKS = "This is Stoker, not vLLM, and it lacks"


@pytest.fixture
def run(tmp_path):
    """Runs a command under `stoker as-vllm`, in an empty directory."""

    def run_command(*command, input="", **variables):
        environment = clean_environment() | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([*AS_VLLM, *command], input=input, **options)

    return run_command


@pytest.fixture
def run_python(run, tmp_path):
    """Runs a script that must succeed, and returns what it printed."""

    def run_script(source, **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        result = run(sys.executable, "program.py", **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_script


def test_each_module_is_loaded_once_under_both_names(run_python):
    run_python("""
        import importlib, pickle, sys
        import stoker.outputs
        import vllm, vllm.outputs, vllm.engine.arg_utils
        from vllm import SamplingParams
        from vllm.lora import request
        from vllm.v1.engine.async_llm import AsyncEngineArgs

        assert SamplingParams is stoker.SamplingParams is vllm.sampling_params.SamplingParams
        assert request is importlib.import_module("vllm.lora.request") is stoker.lora.request
        assert AsyncEngineArgs is vllm.engine.arg_utils.AsyncEngineArgs
        for name in [name for name in sys.modules if name.startswith("vllm.")]:
            original = name.replace("vllm", "stoker", 1)
            assert sys.modules[name] is sys.modules[original]
            assert sys.modules[name].__spec__.name == original
        assert pickle.loads(pickle.dumps(SamplingParams(n=2))) == SamplingParams(n=2)
        assert "LLM" in dir(vllm) and "torch" not in sys.modules
    """)


def test_threads_may_import_one_module_together(run_python):
    run_python("""
        import sys, threading, vllm, stoker.entrypoints

        class Gate:
            # Holds the first thread inside the real import, and lets a second one begin.
            def find_spec(self, name, path, target=None):
                if name == "stoker.entrypoints.base_engine" and not second.ident:
                    second.start()
                    second.join(0.3)

        def use():
            from vllm.entrypoints.llm import LLM

            found.append(LLM)

        found, second = [], threading.Thread(target=use)
        sys.meta_path.insert(0, Gate())
        use()
        second.join()
        assert found == [vllm.LLM] * 2
    """)


def test_every_way_to_ask_gives_the_version_that_stoker_follows(run, run_python):
    output = run_python("""
        import sys
        from importlib import metadata, util

        assert util.find_spec("vllm").submodule_search_locations
        assert metadata.packages_distributions()["vllm"] == ["vllm"]
        print(metadata.version("vllm"), metadata.distribution("vLLM").version)
        assert "stoker" not in sys.modules

        import stoker, vllm
        from vllm.version import __version__

        print(vllm.__version__, __version__, ".".join(map(str, vllm.__version_tuple__)))
        assert stoker.__version__ == metadata.version("stoker") != __version__
        assert callable(metadata.entry_points(group="console_scripts")["vllm"].load())
    """)
    assert output.split() == [VLLM_VERSION] * 5
    assert run("sh", "-c", "vllm --version").stdout == f"{VLLM_VERSION}\n"


def test_a_missing_name_raises_the_usual_error_and_says_why(run_python):
    cases = [
        ("import vllm.absent.deeper", "ModuleNotFoundError", "the module vllm.absent"),
        ("import vllm.lora.absent", "ModuleNotFoundError", "the module vllm.lora.absent"),
        ("import vllm.outputs.absent", "ModuleNotFoundError", "the module vllm.outputs.absent"),
        ("import_module('vllm.absent')", "ModuleNotFoundError", "the module vllm.absent"),
        ("from vllm import Absent", "ImportError", "vllm.Absent"),
        ("from vllm.lora import absent", "ImportError", "vllm.lora.absent"),
        ("from vllm.outputs import Absent", "ImportError", "vllm.outputs.Absent"),
        ("vllm.Absent", "AttributeError", "vllm.Absent"),
        ("vllm.outputs.Absent", "AttributeError", "vllm.outputs.Absent"),
        ("vllm.EngineArgs().absent", "AttributeError", "EngineArgs.absent"),
    ]
    output = run_python(f"""
        from importlib import import_module, util
        import vllm

        for source in {[source for source, _, _ in cases]} * 2:  # A failure leaves nothing behind.
            try:
                exec(source)
            except Exception as error:
                print(type(error).__name__, error)
        assert util.find_spec("vllm.absent") is None and util.find_spec("vllm.logprobs")
        assert not hasattr(vllm, "absent") and not hasattr(vllm.outputs, "__path__")
    """)
    assert output.splitlines() == [f"{kind} {LACKS} {name}." for _, kind, name in cases] * 2


def test_a_missing_command_or_main_module_says_why(run):
    result = run("vllm", "launch", "render")
    assert (result.returncode, f"{LACKS} the command `launch`" in result.stderr) == (2, True)
    result = run(sys.executable, "-m", "vllm.entrypoints.absent")
    assert (result.returncode, f"{LACKS} the module" in result.stderr) == (1, True)


def test_children_get_stoker_too(run_python):
    output = run_python("""
        import multiprocessing, subprocess, sys

        def get_module():
            from vllm import SamplingParams
            return SamplingParams.__module__

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(get_module), flush=True)
            subprocess.run([sys.executable, "-m", "vllm.entrypoints.cli.main", "-v"], cwd="/")
    """)
    assert output.split() == ["stoker.sampling_params", VLLM_VERSION]


def test_another_vllm_is_hidden_and_the_users_own_path_still_works(run, run_python, tmp_path):
    files = {
        "vllm/__init__.py": "__version__ = '0.9.0'",
        "vllm/only_there.py": "",
        "vllm-0.9.0.dist-info/METADATA": "Name: vllm\nVersion: 0.9.0\n",
        "bin/vllm": "#!/bin/sh\necho 0.9.0",
        "sitecustomize.py": "print('customized')",
        "mine.py": "",
    }
    other = tmp_path / "other"
    for name, text in files.items():
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).write_text(text)
    (other / "bin/vllm").chmod(0o755)
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    variables = {
        "PYTHONPATH": str(other),
        "PATH": f"{other / 'bin'}:{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": str(temporary),
    }
    source = """
        from importlib import metadata, util
        import mine, sitecustomize, vllm

        print(vllm.__version__, metadata.version("vllm"), util.find_spec("vllm.only_there"))
    """
    output = run_python(source, **variables)

    assert output.split()[-4:] == ["customized", VLLM_VERSION, VLLM_VERSION, "None"]
    assert run("vllm", "--version", **variables).stdout.split()[-1] == VLLM_VERSION
    found = {str(path.relative_to(other)) for path in other.rglob("*") if path.is_file()}
    assert found == set(files)
    assert not list(temporary.iterdir())


def test_an_interpreter_without_stoker_is_told_so(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    result = run(tmp_path / "bare/bin/python", "-c", "import vllm")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError: Inside `stoker as-vllm`, vllm is Stoker")
    assert f"{tmp_path}/bare/bin/python cannot import it" in last_line


def test_arguments_streams_and_the_status_pass_through(run):
    script = 'cat; printf "[%s]" "$@" >&2; exit 7'
    result = run("--", "sh", "-c", script, "sh", "--help", "a b", "", input="coal")
    assert (result.returncode, result.stdout, result.stderr) == (7, "coal", "[--help][a b][]")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    command = [*AS_VLLM, "sh", "-c", "echo $$; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
    assert process.returncode == -number


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "no command"),
        (["--model", "m"], 2, "no flag --model"),
        (["no-such-program"], 127, "Cannot run no-such-program"),
        (["./plain.py"], 126, "Put `python` before it"),
        (["TOKEN=secret", "python"], 127, "Set TOKEN before"),
    ],
)
def test_a_command_that_cannot_run(run, tmp_path, words, status, message):
    (tmp_path / "plain.py").touch()
    result = run(*words)
    assert result.returncode == status
    assert message in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", 'exec vllm serve "$@"', "sh"],
        pytest.param(
            [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"],
            marks=pytest.mark.full,
        ),
    ],
)
def test_vllms_ways_to_start_a_server(tiny, command):
    with Server(tiny(), "--max-model-len", 64, command=[*AS_VLLM, *command]) as server:
        assert server.complete("the fire", max_tokens=3, ignore_eos=True)["token_ids"]
        server.process.terminate()
        assert server.process.wait() == 0
