"""A batch's input and output files, without an engine."""

import gzip
import hashlib
import json
import os
import shutil
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from stoker.batch import runner as runner
from stoker.batch.input_file import open_input
from stoker.batch.records import BatchRequestOutput, result_id
from stoker.batch.request import parse_request
from stoker.batch.results import open_results
from stoker.config import Config, ModelConfig
from stoker.errors import StokerError
from tests.batch.batches import request_line, results
from tests.support.server import wait_until


def run_without_engine(directory, lines, setup="aa", model="m", fail=(), finish=True):
    """Resume `out`, write results for the pending lines in reverse, and return their ids."""
    (directory / "in").write_text("\n".join(lines))
    with (
        open_input(str(directory / "in")) as input_file,
        open_results(str(directory / "out")) as output,
    ):
        for line in input_file:
            request = line.parse()
            output.index.add_line(line, request, None if request.model == model else request.model)
        output.resume(input_file, ModelConfig(name=model), setup)
        due = [
            (line, digest) for line in input_file if (digest := output.index.pending_digest(line))
        ]
        for line, digest in reversed(due):
            name, key = line.parse().custom_id, result_id(line.number, digest, setup)
            response = {"body": {"model": model, "text": os.urandom(8 * line.number).hex()}}
            output.add(
                line.number, BatchRequestOutput(key, name, response, {} if name in fail else None)
            )
        if finish:
            output.finish()
    return "".join(line.parse().custom_id for line, _ in due)


def request_lines(names):
    return [request_line(name) for name in names]


def stored(path):
    return [line.strip() for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\n \r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_input_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, pack):
    lines = [request_line("a"), request_line("b\u2028")]
    (tmp_path / "in").write_bytes(pack((newline.join(lines) + newline).encode(encoding)))
    with open_input(str(tmp_path / "in")) as input_file:
        assert [line.text for line in input_file] == [line.text for line in input_file] == lines


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_another_encoding_is_named_before_the_output_is_made(tmp_path, encoding):
    (tmp_path / "in").write_text("\r\n".join(request_lines("ab")), encoding=encoding)
    config = Config(model=ModelConfig(name="m"))
    with pytest.raises(StokerError, match="Line 1: It is not UTF-8 text"):
        runner.run_batch(config, str(tmp_path / "in"), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keep", [5, 40, -3])
def test_a_gzip_file_that_was_cut_short_is_named(tmp_path, keep):
    (tmp_path / "in").write_bytes(gzip.compress("\n".join(request_lines("abc")).encode())[:keep])
    with (
        pytest.raises(StokerError, match=r"Cannot read .*in: Compressed file ended"),
        open_input(str(tmp_path / "in")) as input_file,
    ):
        list(input_file)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ('"prompt": "é", "top_p": 1', '"top_p":1.0 , "prompt":"\\u00e9"', True),
        ('"n": 2', '"n": 2, "seed": -1, "stop": null, "stream": false, "model": "m"', True),
        ('"logit_bias": {"1": 2, "3": 4}', '"logit_bias": {"3": 4, "1": 2}', True),
        ('"prompt": "a b"', '"prompt": "a  b"', False),
        ('"stop": ["a", "b"]', '"stop": ["b", "a"]', False),
        ('"seed": 9007199254740992', '"seed": 9007199254740993', False),
        ('"x": {"properties": {"a": 1, "b": 1}}', '"x": {"properties": {"b": 1, "a": 1}}', False),
    ],
)
def test_requests_are_compared_by_content(first, second, same):
    one, other = (
        parse_request(f'{{"custom_id": "a", "url": "/", "body": {{{fields}}}}}').digest()
        for fields in (first, second)
    )
    assert (one == other) is same


def test_inserted_removed_and_reordered_lines(tmp_path):
    run_without_engine(tmp_path, request_lines("abbcd"))
    a, b, second_b, c, d = stored(tmp_path / "out")

    assert run_without_engine(tmp_path, request_lines("dxbab")) == "x"
    assert [line for line in stored(tmp_path / "out") if b'"x"' not in line] == [d, b, a, second_b]
    assert stored(tmp_path / "out.superseded") == [c]


def test_a_mistaken_run_is_undone_by_the_right_one(tmp_path):
    run_without_engine(tmp_path, request_lines("abc"))
    os.chmod(tmp_path / "out", 0o600)
    before = stored(tmp_path / "out")

    assert run_without_engine(tmp_path, request_lines("abc"), setup="bb") == "abc"
    assert run_without_engine(tmp_path, request_lines("z")) == "z"
    assert run_without_engine(tmp_path, request_lines("abc")) == ""
    assert stored(tmp_path / "out") == before
    assert run_without_engine(tmp_path, request_lines("abc"), setup="bb") == ""
    assert len(stored(tmp_path / "out.superseded")) == 7
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("out*")} == {0o600}
    (tmp_path / "out").unlink()
    assert run_without_engine(tmp_path, request_lines("abc")) == "abc"


def test_a_line_keeps_its_result_under_the_models_old_name_or_its_new_one(tmp_path):
    run_without_engine(tmp_path, [request_line(name, model="old") for name in "abc"], model="old")
    renamed = [
        request_line("a", model="old"),
        request_line("b", model="new"),
        request_line("c", model="another"),
    ]
    assert run_without_engine(tmp_path, renamed, model="new") == "c"


def test_results_stay_in_the_output_if_they_cannot_be_moved_out(tmp_path):
    run_without_engine(tmp_path, request_lines("ab"))
    before = stored(tmp_path / "out")
    (tmp_path / "out.superseded").mkdir()

    with pytest.raises(StokerError, match=r"Cannot move the results.*Nothing was changed"):
        run_without_engine(tmp_path, request_lines("ab"), setup="bb")
    assert stored(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("save", "redone"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), ""),
        (lambda data: data.rstrip(), ""),
        (lambda data: data + data, ""),
        (lambda data: data.replace(b'{"id":', b'{"note": 1, "id": '), ""),
        (lambda data: data[:-20] + b"\0" * 99, "c"),
        (lambda data: data.replace(b'"b","response"', b'"b'), "b"),
    ],
)
def test_an_output_that_was_saved_again_or_damaged_resumes(tmp_path, save, redone):
    run_without_engine(tmp_path, request_lines("abc"))
    (tmp_path / "out").write_bytes(save((tmp_path / "out").read_bytes()))

    assert run_without_engine(tmp_path, request_lines("abcd")) == redone + "d"
    assert [result["custom_id"] for result in results(tmp_path / "out")] == list("abcd")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("my notes", "line 1 is not a result of run-batch"),
        ("\n\n" + request_line("a"), "line 3 is not a result of run-batch"),
        ('{"id":"vllm-1","response":null,"error":null}\n', "is not a result of run-batch"),
        ("\0" * 9, "is not a result of run-batch"),
        ("\x18\x01", "is not a result of run-batch"),
        ('{"id":"stoker-3-1-ab","response":null,"error":null}\n', "format 3, from a later Stoker"),
    ],
)
def test_a_file_that_is_not_its_own_is_never_written(tmp_path, content, words):
    (tmp_path / "out").write_text(content)
    with pytest.raises(StokerError, match=words):
        run_without_engine(tmp_path, request_lines("a"))
    assert (tmp_path / "out").read_text() == content


def test_a_run_resumes_without_space_to_sort_its_output(tmp_path, monkeypatch, caplog):
    run_without_engine(tmp_path, request_lines("abc"), fail="b", finish=False)
    full_disk = SimpleNamespace(f_blocks=1, f_bavail=0, f_frsize=4096)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstatvfs", lambda fd: full_disk)
        assert run_without_engine(tmp_path, request_lines("abc")) == "b"

    assert [result["custom_id"] for result in results(tmp_path / "out")] == list("cab")
    assert "not in the input's order" in caplog.text
    assert run_without_engine(tmp_path, request_lines("abc")) == ""
    assert [result["custom_id"] for result in results(tmp_path / "out")] == list("abc")


def test_two_runs_cannot_share_an_output(tmp_path):
    with open_results(str(tmp_path / "out")), pytest.raises(StokerError, match="Another run"):
        run_without_engine(tmp_path, request_lines("a"))


def write_format_1(directory, model):
    """The result of line `a`, in `out`."""
    digest = hashlib.sha256(f"{model}@\n{request_line('a')}".encode()).hexdigest()[:24]
    response = {"body": {"model": str(model)}}
    old = {"id": f"stoker-1-1-{digest}", "custom_id": "a", "response": response, "error": None}
    (directory / "out").write_text(json.dumps(old) + "\n")
    return old


@pytest.mark.parametrize(
    ("change", "now", "redone"),
    [
        (lambda old: old.rename(old.with_name("renamed")), "models/renamed", ""),
        (lambda old: old.parent.rename(old.parent.with_name("disk")), "disk/first", ""),
        (lambda old: old.symlink_to(old.rename(old.with_name("new"))), "models/new", ""),
        (shutil.rmtree, "models/second", "a"),
        (lambda old: None, "other/first", "a"),
    ],
    ids=["renamed", "parent moved", "link left", "deleted", "still there"],
)
def test_format_1_follows_a_directory_that_moved_and_no_other(tmp_path, change, now, redone):
    root = tmp_path.resolve()
    for name in ("models/first", "models/second", "other/first"):
        (root / name).mkdir(parents=True)
    write_format_1(root, root / "models/first")
    # File times move in ticks.
    wait_until(lambda: root.touch() or root.stat().st_mtime > (root / "out").stat().st_mtime)
    change(root / "models/first")

    assert run_without_engine(root, request_lines("ab"), model=str(root / now)) == redone + "b"
    assert run_without_engine(root, request_lines("ab"), model=str(root / now)) == ""


@pytest.mark.parametrize("saved_over", [False, True])
def test_format_1_is_kept_unless_the_weights_were_saved_after_it(tmp_path, saved_over):
    model = tmp_path.resolve()
    (tmp_path / "model.safetensors").touch()
    old = write_format_1(tmp_path, model)
    if saved_over:
        os.utime(tmp_path / "out", (1, 1))
    compact = json.dumps(json.loads(request_line("a")), separators=(",", ":"))

    assert run_without_engine(tmp_path, [compact], model=str(model)) == ("a" if saved_over else "")
    assert results(tmp_path / ("out.superseded" if saved_over else "out")) == [old]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kill_at_any_point_loses_no_result(tmp_path, monkeypatch, in_place):
    """The files are copied before each change and halfway through each write, and then resumed."""
    directory, edited, copies = tmp_path / "run", request_lines("hgxeacb"), []
    directory.mkdir()
    if in_place:
        (directory / ".out.stoker-draft").mkdir()  # As if its directory could not be written.
    run_without_engine(directory, request_lines("abcdefgh"), fail="cg", finish=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    successes = set()

    def copy():
        for line in stored(directory / "out"):
            if line.startswith(b'{"id"') and line.endswith(b'"error":null}') and whole(line):
                successes.add(line)
        copies.append((shutil.copytree(directory, tmp_path / str(len(copies))), set(successes)))

    def whole(line):
        return line in before or line in written

    def pwrite(descriptor, data, offset, real=os.pwrite):
        copy()
        real(descriptor, data[: len(data) // 2], offset)
        copy()
        written.add(data.strip())
        return real(descriptor, data, offset)

    def after_copy(function):
        return lambda *arguments: (copy(), function(*arguments))[1]

    before, written = set(stored(directory / "out")), set()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        patch.setattr(os, "ftruncate", after_copy(os.ftruncate))
        patch.setattr(os, "replace", after_copy(os.replace))
        assert run_without_engine(directory, edited) == "gxc"
    copy()

    assert (len(copies) > 40, len(successes)) == (True, 9)
    for killed, finished in copies:
        run_without_engine(killed, edited)
        assert [result["custom_id"] for result in results(killed / "out")] == list("hgxeacb")
        assert [result["custom_id"] for result in results(killed / "out.superseded")] == list("fd")
        assert finished <= {*stored(killed / "out"), *stored(killed / "out.superseded")}


class BusyEngineThread:
    """Takes `room` requests at once, refuses the rest with 503, and always refuses line 5."""

    max_in_flight = 8

    def __init__(self, room):
        self.room = room
        self.accepted = []

    def submit(self, task):
        future = Future()
        if len(self.accepted) >= self.room or task.number == 5:
            future.set_result(runner._Response(503, b""))
        else:
            self.accepted.append(future)
        return future

    def check_alive(self):
        pass


def test_a_line_refused_because_the_queue_is_full_is_retried(monkeypatch):
    engine_thread = BusyEngineThread(room=2)

    class FinishingQueue(runner.SimpleQueue):
        def get(self):
            if self.empty():
                engine_thread.accepted.pop(0).set_result(runner._Response(200, b""))
            return super().get()

    monkeypatch.setattr(runner, "SimpleQueue", FinishingQueue)
    monkeypatch.setattr(runner, "_post", lambda app, task: task)
    tasks = (runner._Task(number, "", "", "", b"") for number in range(30))

    responses = runner._run_tasks(engine_thread, None, tasks)
    statuses = sorted((task.number, response.status) for task, response in responses)

    assert statuses == [(number, 503 if number == 5 else 200) for number in range(30)]
