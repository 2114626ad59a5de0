"""What `bench serve` may write over, and what a failed write leaves."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from stoker.bench import atomic_write
from stoker.errors import StokerError, UsageError
from tests.bench.mock_server import Response
from tests.support.disks import PAGE, MountNamespace
from tests.support.server import STOKER, clean_environment

SAVE = "--save-result --result-filename out.json"
DATA = '{"prompt": "w1 w2"}\n'


def command(server, *flags):
    small = "--num-prompts 2 --random-input-len 4 --random-output-len 2 --disable-tqdm"
    return [*STOKER, "bench", "serve", "--base-url", server.url, *small.split(), *flags]


def test_a_run_in_which_every_request_failed_replaces_no_result(bench, server):
    bench(SAVE)
    good = Path("out.json").read_bytes()
    server.respond = lambda body: Response([], 500)

    with pytest.raises(StokerError, match=r"No request succeeded\. out\.json keeps its earlier"):
        bench(SAVE)

    assert Path("out.json").read_bytes() == good


@pytest.mark.parametrize("how", ["--save-result", "--append-result"])
@pytest.mark.parametrize("name", ["data", "./sub/../data", "symbolic", "hard", "directory/data"])
def test_the_dataset_is_never_written(bench, server, how, name):
    Path("data").write_text(DATA)
    os.symlink("data", "symbolic")
    os.link("data", "hard")
    os.symlink(".", "directory")
    os.mkdir("sub")

    with pytest.raises(UsageError, match="is the dataset"):
        bench(f"--dataset-name custom --dataset-path data {how} --result-filename {name}")

    assert (Path("data").read_text(), server.received) == (DATA, [])


def test_a_tokenizers_file_is_never_written_but_its_directory_takes_results(bench, words):
    shutil.copytree(words, "model")
    os.symlink("model/tokenizer.json", "out.json")

    with pytest.raises(UsageError, match="a file of the model or its tokenizer"):
        bench(f"--tokenizer model {SAVE}")

    assert Path("out.json").read_bytes() == (words / "tokenizer.json").read_bytes()
    for label in "ab":
        bench(f"--tokenizer model --result-dir model {SAVE} --label {label}")
    assert json.loads(Path("model/out.json").read_text())["label"] == "b"


def test_a_replaced_result_keeps_its_link_and_its_mode(bench):
    Path("real").write_text("old")
    os.chmod("real", 0o600)
    os.symlink("real", "out.json")

    bench(SAVE)

    assert json.loads(Path("real").read_text())["completed"] == 4
    assert stat.S_IMODE(os.stat("real").st_mode) == 0o600
    assert sorted(os.listdir()) == ["out.json", "real"]


def test_runs_with_one_default_name_keep_a_file_each():
    paths = [atomic_write.create_numbered(Path("a-1.0qps.json"), data) for data in (b"1", b"2")]

    assert {path.name: path.read_text() for path in paths} == {
        "a-1.0qps.json": "1",
        "a-1.0qps-2.json": "2",
    }


def test_a_result_on_standard_output_follows_the_table(server, words):
    flags = ["--tokenizer", words, "--save-result", "--result-filename", "/dev/stdout"]
    with open("log", "ab") as log:
        subprocess.run(command(server, *flags), stdout=log, env=clean_environment(), check=True)

    first, *_, last = Path("log").read_text().splitlines()
    assert ("Serving Benchmark Result" in first, json.loads(last)["completed"]) == (True, 2)


@pytest.mark.parametrize(
    ("how", "bound"),
    [
        ("--save-result", False),
        pytest.param("--append-result", False, marks=pytest.mark.full),
        pytest.param("--save-result", True, marks=pytest.mark.full),
    ],
)
def test_a_full_disk_leaves_the_old_file_and_loses_no_measurement(
    server, words, tmp_path, how, bound
):
    disk, old = tmp_path / "disk", '{"date": "earlier"}'
    name = tmp_path / "bound.json" if bound else disk / "out.json"
    flags = ["--tokenizer", words, how, "--result-filename", name, "--label", "x" * PAGE]
    with MountNamespace() as namespace:

        def run():
            environment = clean_environment() | {"TMPDIR": str(tmp_path)}
            words = [*namespace.enter, *command(server, *flags)]
            return subprocess.run(words, env=environment, capture_output=True, text=True)

        namespace.tmpfs(disk, 16 * PAGE)
        file = namespace.outside(disk / "out.json")
        file.write_text(old)
        if bound:
            namespace.bind(disk / "out.json", name)
        filler = namespace.fill(disk)

        done = run()

        assert (done.returncode, file.read_text()) == (1, old), done.stderr
        assert sorted(os.listdir(file.parent)) == ["filler", "out.json"]
        kept = re.search(r"No space left on device.*result is in (\S+)\.", done.stderr)[1]
        assert json.loads(Path(kept).read_text())["completed"] == 2
        filler.unlink()
        assert run().returncode == 0
        assert json.loads(file.read_text().splitlines()[-1])["completed"] == 2
