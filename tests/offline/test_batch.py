"""`stoker run-batch`."""

import json
import subprocess

import pytest

from stoker.offline.batch.lines import open_source
from tests.support.server import CHAT, COMPLETIONS, STOKER, clean_environment, wait_until


def order(name, url=COMPLETIONS, **body):
    body = body or {"prompt": f"fire {name} é", "seed": 0, "max_tokens": 30}
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def start(model, folder):
    command = [
        *STOKER,
        "run-batch",
        "-i",
        "in",
        "-o",
        "out",
        "--model",
        model,
        "--max-num-seqs",
        "8",
    ]
    return subprocess.Popen(
        command, cwd=folder, env=clean_environment(), stderr=subprocess.PIPE, text=True
    )


def run(model, folder):
    process = start(model, folder)
    log = process.communicate(timeout=240)[1]
    return process.returncode, log


def results(folder):
    return [json.loads(line) for line in (folder / "out").read_bytes().splitlines()]


def test_a_killed_run_goes_on_and_writes_each_result_once(tiny, server, tmp_path):
    (tmp_path / "in").write_text("\n".join(order(f"r{i}") for i in range(600)))
    out = tmp_path / "out"
    with start(tiny(), tmp_path) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 50)
        process.kill()
    kept = out.read_bytes().splitlines()[:-1]
    assert len(kept) < 599
    out.write_bytes(out.read_bytes()[:-9])  # The last write is torn.

    status, log = run(tiny(), tmp_path)
    assert (status, f"{len(kept)} of 600 lines were done before" in log) == (0, True), log
    assert [result["custom_id"] for result in results(tmp_path)] == [f"r{i}" for i in range(600)]
    assert set(kept) <= set(out.read_bytes().splitlines())  # Each run would give it a new id.
    expected = server.ask(COMPLETIONS, json.loads(order("r599"))["body"])["choices"]
    assert results(tmp_path)[-1]["response"]["body"]["choices"] == expected

    (tmp_path / "in").write_text(order("another"))
    before, (status, log) = out.read_bytes(), run(tiny(), tmp_path)
    assert (status != 0, "another input or model" in log, out.read_bytes()) == (True, True, before)


def test_bad_lines_are_reported_by_number_and_cost_no_other(tiny, tmp_path):
    messages = [{"role": "user", "content": "a"}]
    lines = [
        order("chat", CHAT, messages=messages, max_tokens=2),
        "",
        '{"custom_id": "torn", "url": ',
        order("range", prompt="a", top_p=7),
        order("route", "/v1/nothing", prompt="a"),
        order("stream", prompt="a", stream=True),
        order("response", "/v1/responses", input="a", max_output_tokens=2),
        order("message", "/v1/messages", messages=messages),
    ]
    (tmp_path / "in").write_text("\r\n".join(lines), encoding="utf-16")
    status, log = run(tiny(), tmp_path)
    assert status == 0, log
    failed = {r["custom_id"]: r["error"] and r["error"]["line"] for r in results(tmp_path)}
    expected = {"torn": 3, "range": 4, "route": 5, "stream": 6, "message": 8}
    assert failed == {"chat": None, "response": None} | expected
    assert "Line 4: top_p" in log


def test_a_file_that_is_not_its_own_is_never_written(tmp_path):
    (tmp_path / "in").write_text(order("a"))
    (tmp_path / "out").write_text("my notes")
    status, log = run("unused", tmp_path)
    assert (status != 0, (tmp_path / "out").read_text()) == (True, "my notes")
    assert "is not a result of run-batch" in log


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\n \r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_input_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = [order("a"), order("b\u2028")]
    (tmp_path / "in").write_bytes((newline.join(lines) + newline).encode(encoding))
    with open_source(str(tmp_path / "in")) as source:
        assert [line.text for line in source] == [line.text for line in source] == lines
