"""`--api-key-file`: how the file is read, and what a running server does as it changes."""

import logging
import os
import subprocess

import pytest

from stoker.args.resolve import resolve
from stoker.config import Secret
from stoker.config.key_file import MAX_BYTES, parse_keys
from stoker.errors import UsageError
from stoker.supervisor import key_watcher
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, JSON, STOKER, Server, clean_environment, wait_until

ALICE, BOB, CAROL = (f"sk-PRIVATE-{name}-0123456789" for name in ("alice", "bob", "carol"))


def secrets(*keys):
    return tuple(map(Secret, keys))


@pytest.mark.parametrize(
    "text",
    [
        f"{ALICE}\n{BOB}\n",
        f"{ALICE}\n{BOB}",
        f"\ufeff{ALICE}\r\n{BOB}\r\n",
        f"{ALICE}\r{BOB}\r",
        f"\n  \n\t{ALICE}\u00a0\n\n{BOB}\n{ALICE}\n\n",
        f"# Zoë's keys\n{ALICE}  # alice, until May\n#{CAROL}\n{BOB}\t#\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(text):
    assert parse_keys("keys", text.encode()) == secrets(ALICE, BOB)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no key"),
        (b"# PRIVATE\n\n", "holds no key"),
        (f"{ALICE}\nbob {BOB}\n".encode(), "Line 2 .* more than a key"),
        (f"{ALICE},{BOB}\n".encode(), "Line 1 .* more than a key"),
        (f'"{ALICE}"\n'.encode(), "more than a key"),
        (f"VLLM_API_KEY={ALICE}\n".encode(), "more than a key"),
        (b"${PRIVATE}\n", "variable"),
        (f"{ALICE}\n".encode("utf-16"), "not printable ASCII.*UTF-8"),
        (bytes(100), "not printable ASCII"),
        (b"PRIVATE\n" * MAX_BYTES, "larger than"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, data, cause):
    path = tmp_path / "keys"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(UsageError, match=f"(?s){cause}") as raised:
        resolve(["m", "--api-key-file", str(path)], {})
    assert "PRIVATE" not in str(raised.value).replace(str(path), "")


def test_the_file_is_the_only_source_of_keys(tmp_path):
    (path := tmp_path / "keys").write_text(ALICE)
    flags = ["m", "--api-key-file", str(path)]
    for more, environment in ((["--api-key", BOB], {}), ([], {"VLLM_API_KEY": BOB})):
        with pytest.raises(UsageError, match="cannot be used with --api-key-file"):
            resolve([*flags, *more], environment)
    with pytest.raises(UsageError):  # An unset shell variable must not open the server.
        resolve(["m", "--api-key-file", ""], {})


def test_check_reads_the_file(tmp_path):
    (path := tmp_path / "keys").write_text("\n")
    command = [*STOKER, "check", "m", "--api-key-file", path]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert (done.returncode, "holds no key" in done.stderr) == (2, True)


def test_no_cut_of_a_file_gives_a_short_key_or_part_of_one_in_use():
    data = f"{ALICE}\n{CAROL}\n".encode()
    for length in range(len(data)):
        try:
            keys = parse_keys("keys", data[:length], secrets(ALICE, BOB))
        except UsageError:
            continue
        assert keys[0] == Secret(ALICE)
        assert all(len(key.value) >= 16 for key in keys)


class Watched:
    """A key file and its watcher, in this process."""

    def __init__(self, path):
        self.path = path
        self.write(f"{ALICE}\n")
        self.watcher = key_watcher.KeyFileWatcher(str(path), secrets(ALICE))

    def write(self, text):
        (new := self.path.with_name("new")).write_text(text)
        new.replace(self.path)

    def wait_for(self, *keys, is_stale=False):
        expected = key_watcher.ApiKeys(secrets(*keys), is_stale)
        wait_until(lambda: self.watcher.update() or self.watcher.latest == expected)


@pytest.fixture
def watched(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(key_watcher, "READ_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(key_watcher, "log", logging.getLogger("test"))
    watched = Watched(tmp_path / "keys")
    yield watched
    watched.watcher.close()


@pytest.mark.parametrize("text", [None, "", ALICE[:20], f"{ALICE}\nsk", "a b\n"])
def test_a_bad_file_keeps_the_last_good_keys_and_is_logged_once(watched, caplog, text):
    watched.path.unlink() if text is None else watched.write(text)
    for _ in range(3):
        watched.wait_for(ALICE, is_stale=True)
    watched.write(BOB)
    watched.wait_for(BOB)
    assert caplog.text.count("The last good keys stay in use") == 1


def test_a_read_that_stalls_blocks_nobody(watched, caplog, monkeypatch):
    monkeypatch.setattr(key_watcher, "STALL_SECONDS", 0.05)
    os.mkfifo(pipe := watched.path.with_name("pipe"))
    holder = os.open(pipe, os.O_RDWR)  # A read of the pipe waits until this is closed.
    pipe.replace(watched.path)
    watched.wait_for(ALICE, is_stale=True)
    assert "has taken over" in caplog.text
    watched.write(f"{BOB}\n")
    os.close(holder)
    watched.wait_for(BOB)


def mount_secret(directory, *keys):
    """Replace `directory`/keys as the kubelet does: by swapping the link to a new directory."""
    (version := directory / f"..{len(list(directory.iterdir()))}").mkdir()
    (version / "keys").write_text("\n".join(keys))
    (directory / "..new").symlink_to(version.name)
    (directory / "..new").replace(directory / "..data")
    if not (directory / "keys").is_symlink():
        (directory / "keys").symlink_to("..data/keys")


def test_a_running_server_follows_the_file(tiny, tmp_path):
    mount_secret(tmp_path, ALICE)
    with Server(tiny(), "--api-key-file", tmp_path / "keys") as server:

        def statuses():
            headers = [{"Authorization": f"Bearer {key}"} for key in (ALICE, BOB, "")]
            return [server.get("/v1/models", headers=each).status for each in headers]

        assert statuses() == [200, 401, 401]
        mount_secret(tmp_path, BOB)
        wait_until(lambda: statuses() == [401, 200, 401])


@pytest.mark.full
def test_keys_come_and_go_and_each_keeps_what_is_its_own(tiny, tmp_path):
    mount_secret(tmp_path, ALICE)
    flags = "--api-key-file", tmp_path / "keys", "--enable-prompt-tokens-details"
    with Server(tiny(), *flags, "--api-server-count", 2) as server:

        def status(key, path="/v1/models"):
            return server.get(path, headers={"x-api-key": key}).status

        def post(key, path, **body):
            return server.post(path, body, headers=JSON | {"x-api-key": key}).json

        def cached_tokens(key):
            reply = post(key, COMPLETIONS, prompt=random_ids(70, 3), max_tokens=1)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        def wait_at_each_api_server(condition):
            for other in server.children("api"):
                other.suspend()
                try:
                    wait_until(condition)
                finally:
                    other.resume()

        assert (status(BOB), status(""), cached_tokens(ALICE)) == (401, 401, 0)
        stored = post(ALICE, "/v1/responses", input="a", max_output_tokens=2)
        hers = f"/v1/responses/{stored['id']}"

        mount_secret(tmp_path, BOB, ALICE)
        wait_at_each_api_server(lambda: status(BOB) == 200)
        assert (cached_tokens(BOB), cached_tokens(ALICE)) == (0, 64)
        assert (status(BOB, hers), status(ALICE, hers)) == (404, 200)

        mount_secret(tmp_path, CAROL)
        wait_at_each_api_server(lambda: (status(ALICE), status(CAROL)) == (401, 200))
        assert (cached_tokens(CAROL), status(CAROL, hers)) == (0, 404)

        # A replacement has neither the file nor the first keys to go by.
        mount_secret(tmp_path)
        wait_until(lambda: Scrape(server)("stoker_api_key_file_stale") == 1)
        for api_server in server.children("api"):
            with server.recovering():
                api_server.kill()
        assert [status(key) for key in ("", ALICE, CAROL)] == [401, 401, 200]

        mount_secret(tmp_path, ALICE)
        wait_at_each_api_server(lambda: status(ALICE, hers) == 200)
        assert cached_tokens(ALICE) == 64
        assert server.log.count("holds no key") == 1
        assert "PRIVATE" not in server.log + Scrape(server).text
