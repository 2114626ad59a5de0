"""`stoker run-batch`, with an engine."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from tests.batch.batches import request_line, results, run, start, texts
from tests.support.disks import PAGE, MountNamespace
from tests.support.server import CHAT, COMPLETIONS, wait_until

FORMAT_1_FILES = Path(__file__).with_name("batch_format_1")
SEED = ("--seed", "7")
COUNT = 300


def sampled_lines():
    """All have the same request. Some share a custom_id too, or say that they have no seed."""
    body = {"prompt": "fire", "max_tokens": 30, "ignore_eos": True}
    seeds = [{}, {"seed": None}, {"seed": -1}]
    return [request_line(f"r{i % 290}", **body, **seeds[i % 3]) for i in range(COUNT)]


@pytest.fixture(scope="module")
def reference_run(tiny, tmp_path_factory):
    """The directory of an uninterrupted run of `sampled_lines`."""
    directory = tmp_path_factory.mktemp("whole")
    (directory / "in").write_text("\n".join(sampled_lines()))
    status, log = run(tiny(), directory, *SEED)
    assert status == 0, log
    return directory


def test_a_killed_run_resumes_and_gives_the_samples_of_an_uninterrupted_one(
    tiny, reference_run, tmp_path
):
    shutil.copy(reference_run / "in", tmp_path)
    out = tmp_path / "out"
    with start(tiny(), tmp_path, *SEED) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 20)
        process.kill()
    kept = out.read_bytes().splitlines()[:-1]
    assert len(kept) < COUNT - 1
    out.write_bytes(out.read_bytes()[:-9])  # The last write is torn.

    status, log = run(tiny(), tmp_path, *SEED)

    assert (status, f"{len(kept)} of {COUNT} lines were done before" in log) == (0, True), log
    assert set(kept) <= set(out.read_bytes().splitlines())  # Each run gives a reply a new id.
    assert texts(out) == texts(reference_run / "out")
    assert len(set(texts(out))) == COUNT
    assert "300 were cut short by max_tokens; 10 repeat a custom_id, first on line 291" in log


@pytest.mark.full
def test_a_moved_model_and_an_edited_input_keep_what_matches_in_a_bind_mounted_file(
    tiny, reference_run, tmp_path
):
    moved = shutil.copytree(tiny(), tmp_path / "moved", copy_function=shutil.copyfile)
    lines = [json.loads(line) for line in sampled_lines()[:290]][::-1]
    lines[5]["body"]["prompt"] = "edited"
    lines[6]["body"]["model"] = str(moved)
    lines.insert(0, json.loads(request_line("new")))
    spaced = (json.dumps(line, sort_keys=True, separators=(" ,", " : ")) for line in lines)
    (tmp_path / "in").write_bytes(gzip.compress("\r\n".join(spaced).encode()))
    mounted_file = Path(shutil.copy(reference_run / "out", tmp_path / "behind"))
    before = set(mounted_file.read_bytes().splitlines())

    with MountNamespace() as namespace:
        namespace.bind(mounted_file, tmp_path / "out")
        status, log = run(moved, tmp_path, *SEED, enter=namespace.enter)

    assert (status, "289 of 291 lines were done before" in log) == (0, True), log
    assert [result["custom_id"] for result in results(mounted_file)] == [
        x["custom_id"] for x in lines
    ]
    superseded = tmp_path / "out.superseded"
    assert str(superseded) in log
    gone = before - set(mounted_file.read_bytes().splitlines())
    assert (len(gone), set(superseded.read_bytes().splitlines())) == (11, gone)


@pytest.mark.full
def test_results_of_other_weights_are_redone_and_kept(tiny, reference_run, tmp_path):
    """tests/engine/test_fingerprint.py has the flags that do the same."""
    model = shutil.copytree(tiny(), tmp_path / "model", copy_function=shutil.copyfile)
    shard = next(model.glob("*.safetensors"))
    data = shard.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    shard.write_bytes(data[:header] + bytes(byte ^ 0x80 for byte in data[header:]))
    (tmp_path / "in").write_text("\n".join(sampled_lines()[:3]))
    before = b"".join((reference_run / "out").read_bytes().splitlines(keepends=True)[:3])
    (tmp_path / "out").write_bytes(before)

    status, log = run(model, tmp_path, *SEED)

    assert (status, "3 earlier results are of other weights or flags" in log) == (0, True), log
    assert (tmp_path / "out.superseded").read_bytes() == before
    assert len(set(texts(tmp_path / "out") + texts(tmp_path / "out.superseded"))) == 6


@pytest.mark.full
def test_a_run_resumes_on_a_nearly_full_disk(tiny, reference_run, tmp_path):
    shutil.copy(reference_run / "in", tmp_path)
    done = (reference_run / "out").read_bytes().splitlines(keepends=True)
    failed = json.loads(done[3]) | {"response": None, "error": {"message": "The worker died."}}
    before = [*done[:3], json.dumps(failed).encode() + b"\n", *done[4:-40]]

    with MountNamespace() as namespace:
        namespace.tmpfs(tmp_path / "disk", 1 << 20)
        out = namespace.outside(tmp_path / "disk/out")
        out.write_bytes(b"".join(before))
        filler = namespace.fill(tmp_path / "disk", free=PAGE)

        status, log = run(tiny(), tmp_path, *SEED, output="disk/out", enter=namespace.enter)
        assert (status, "No space left on device" in log) == (1, True), log
        assert len(before) <= len(results(out)) < COUNT

        filler.unlink()
        namespace.fill(tmp_path / "disk", free=(len(b"".join(done[-41:])) // PAGE + 1) * PAGE)
        status, log = run(tiny(), tmp_path, *SEED, output="disk/out", enter=namespace.enter)
        assert (status, "not in the input's order" in log) == (0, True), log
        assert sorted(texts(out)) == sorted(texts(reference_run / "out"))
        assert set(done[4:-40]) <= {line.lstrip() for line in out.read_bytes().splitlines(True)}


def test_output_of_format_1_resumes(tiny, tmp_path):
    """The first release wrote the output, for the first five lines and a model of this name."""
    repository, commit = tmp_path / "hub/models--tests--tiny", "0" * 40
    shutil.copytree(tiny(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    shutil.copy(FORMAT_1_FILES / "input.jsonl", tmp_path / "in")
    out = Path(shutil.copy(FORMAT_1_FILES / "output.jsonl", tmp_path / "out"))
    before = out.read_bytes().splitlines()

    status, log = run("tests/tiny", tmp_path, "--download-dir", tmp_path / "hub")

    assert (status, "4 of 6 lines were done before" in log) == (0, True), log
    after = out.read_bytes().splitlines()
    assert [after[i] == before[i] for i in range(5)] == [True, True, False, True, True]
    assert [result["error"] is None for result in results(out)] == [
        True,
        True,
        False,
        True,
        True,
        True,
    ]
    assert not (tmp_path / "out.superseded").exists()


def test_what_http_accepts_is_accepted_and_a_bad_line_fails_alone(tiny, server, tmp_path):
    messages, plain = [{"role": "user", "content": "a"}], {"prompt": "a", "seed": 1}
    cut = {"seed": 1, "ignore_eos": True}
    like_plain = [
        request_line("stream", **plain, stream=True, stream_options={"include_usage": True}),
        request_line("nan", **plain, unknown=float("nan"), huge=10**30),
        request_line("query", f"{COMPLETIONS}/?api-version=1", **plain),
        request_line("absolute", f"http://localhost:8000{COMPLETIONS}", **plain),
        request_line("prefix", f"/api{COMPLETIONS}", **plain),
    ]
    lines = [
        request_line("chat", CHAT, messages=messages, max_tokens=2, **cut),
        "",
        '{"custom_id": "torn", "url": ',
        request_line("range", prompt="a", top_p=7),
        request_line("route", "/v1/nothing", prompt="a"),
        request_line("message", "/v1/messages", messages=messages),
        request_line("response", "/v1/responses", input="a", max_output_tokens=2, **cut),
        request_line("anthropic", "/v1/messages", messages=messages, max_tokens=2, **cut),
        json.dumps(json.loads(request_line("half", prompt="a \ud83d", max_tokens=2, **cut))),
        request_line("twins", prompt=["a", "a"], ignore_eos=True),
        *like_plain,
    ]
    (tmp_path / "in").write_text("\r\n".join(lines), encoding="utf-8-sig")

    status, log = run(tiny(), tmp_path, "--root-path", "/api", *SEED)

    assert status == 0, log
    found = results(tmp_path / "out")
    failed = {result["custom_id"]: result["error"]["line"] for result in found if result["error"]}
    assert (len(found), failed) == (14, {"torn": 3, "range": 4, "route": 5, "message": 6})
    assert "Line 4: top_p" in log
    expected = server.ask(COMPLETIONS, plain)["choices"]
    assert [result["response"]["body"]["choices"] for result in found[-5:]] == [expected] * 5
    assert len({twin["text"] for twin in found[-6]["response"]["body"]["choices"]}) == 2
    truncated = 10 if expected[0]["finish_reason"] == "length" else 5
    assert f"10 lines succeeded and 4 failed; {truncated} were cut short by max_tokens" in log
