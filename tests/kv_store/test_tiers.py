"""The KV store's tiers: the file format, eviction, capacity and failing disks."""

import errno
import hashlib
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from blake3 import blake3

from stoker.cli.main import main
from stoker.config import KVStoreConfig
from stoker.ipc.store_messages import OFFLINE, StoreReport
from stoker.kv_store import bounded_threads, disk
from stoker.kv_store.directory import StoreDirectory
from stoker.kv_store.tiers import TieredStore
from tests.support.kv_store import InProcessStore, entry_files, poll_until

PAYLOAD_BYTES = 40_000
MIB = 1 << 20


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def put(store, numbers):
    for number in numbers:
        store.tiers.write(key(number), key(number) * (PAYLOAD_BYTES // 32))
        store.wait_for_writes()


def held(store, numbers):
    """The numbers whose entry_files the store returns intact."""
    reads = {number: store.tiers.read(key(number), PAYLOAD_BYTES).result() for number in numbers}
    return [number for number, data in reads.items() if data == key(number) * (PAYLOAD_BYTES // 32)]


@pytest.fixture(autouse=True)
def probe_often(monkeypatch, caplog):
    monkeypatch.setattr(disk, "MIN_PROBE_INTERVAL_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "stoker")


def test_version_1_is_laid_out_as_the_docs_say(tmp_path):
    rest = (key(0) + (5).to_bytes(8, "little") + b"hello").ljust(4096 - 48, b"\0")
    data = b"STOKERKV" + (1).to_bytes(8, "little") + blake3(rest).digest() + rest
    path = tmp_path / "stoker-kv-v1" / key(0).hex()[:2] / f"{key(0).hex()}.kv"
    StoreDirectory(str(tmp_path)).write(key(0), b"hello")
    assert path.read_bytes() == data
    assert [each.stat().st_mode & 7 for each in (path, *path.parents[:2])] == [0, 0, 0]
    assert StoreDirectory(str(tmp_path)).read(key(0), 4096) == b"hello"


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_the_least_recently_used_goes_first(tmp_path, tier):
    with (
        InProcessStore(memory_bytes=3 * MIB)
        if tier == "memory"
        else InProcessStore(tmp_path, capacity_bytes=4 * MIB) as store
    ):
        put(store, range(60))
        time.sleep(0.02)  # A file's clock is coarse.
        assert store.tiers.touch(key(0)).result()
        put(store, range(60, 110))
        kept = held(store, range(110))
    assert {0, *range(50, 110)} <= set(kept)
    assert not set(range(1, 25)) & set(kept)
    assert store.report.used_bytes <= store.report.capacity_bytes


def test_memory_is_capped_with_a_warning(caplog):
    tiers = TieredStore(StoreReport())
    tiers.open(KVStoreConfig(memory_bytes=128 << 30), available_bytes=MIB)
    assert tiers.report.tiers[0].capacity_bytes == MIB
    assert "capped at 1 MiB of the 128.0 GiB" in caplog.text


def test_directories_stripe_and_memory_takes_what_is_read(tmp_path):
    directories = tmp_path / "a", tmp_path / "b"
    with InProcessStore(*directories) as store:
        put(store, range(40))
    assert sorted(len(entry_files(directory)) for directory in directories)[0] > 10
    with InProcessStore(*directories, memory_bytes=8 * MIB) as store:
        assert held(store, range(50)) == list(range(40))
        poll_until(lambda: store.tiers.report.tiers[0].written_bytes == 40 * PAYLOAD_BYTES)
        for path in entry_files(directories[0]):
            path.unlink()
        assert held(store, range(40)) == list(range(40))


def test_two_writers_stay_within_the_capacity_and_spare_what_is_not_ours(tmp_path):
    root = tmp_path / "stoker-kv-v1"
    foreign = [tmp_path / "a.kv", root / "notes", root / "00/b.kv", root / f"zz/{'0' * 64}.kv"]
    foreign += [root / "writers/c.json", tmp_path / f"elsewhere/{'01' * 32}.kv"]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (1, 1))
    link = root / "00" / f"{'0' * 64}.kv"
    link.symlink_to(foreign[-1])
    sizes = []
    pause = threading.Barrier(2)

    def write(first):
        with InProcessStore(tmp_path, capacity_bytes=6 * MIB) as store:
            for start in range(first, first + 300, 20):
                put(store, range(start, start + 20))
                if pause.wait() == 0:
                    sizes.append(sum(path.lstat().st_size for path in root.rglob("*")))
                pause.wait()

    writers = [threading.Thread(target=write, args=(first,)) for first in (0, 1000)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(sizes) == 15
    assert 5 * MIB < sizes[-1] <= max(sizes) <= 6 * MIB
    assert all(path.exists() for path in (*foreign, link))


def test_direct_io_works_or_falls_back(tmp_path, monkeypatch, caplog):
    with InProcessStore(tmp_path, direct_io=True) as store:
        put(store, range(3))
        assert held(store, range(4)) == [0, 1, 2]
    real = os.open

    def refuse_direct(path, flags, *rest):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest)

    caplog.clear()
    monkeypatch.setattr(os, "open", refuse_direct)
    with InProcessStore(tmp_path, direct_io=True) as store:
        put(store, [3])
        assert held(store, range(4)) == [0, 1, 2, 3]
    assert caplog.text.count("has no direct I/O") == 1


@pytest.mark.parametrize(
    ("code", "state"),
    [(errno.ENOSPC, "read-only"), (errno.EROFS, "read-only"), (errno.EIO, OFFLINE)],
)
def test_a_disk_that_refuses_is_reported_once_and_used_again_later(
    tmp_path, monkeypatch, caplog, code, state
):
    real = os.write
    refusals = []

    def refuse(descriptor, data):
        if len(data) <= 4096:
            return real(descriptor, data)
        refusals.append(code)
        raise OSError(code, os.strerror(code))

    with InProcessStore(tmp_path, capacity_bytes=8 * MIB) as store:
        put(store, [0])
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", refuse)
            put(store, range(1, 9))
            poll_until(lambda: len(refusals) > 6)
            assert store.report.state == state
            assert held(store, range(9)) == ([0] if state == "read-only" else [])
        poll_until(lambda: store.report.state == "ok")
        put(store, [9])
        assert held(store, range(10)) == [0, 9]
    assert [caplog.text.count(text) for text in (os.strerror(code), "works again")] == [1, 1]
    assert not list(tmp_path.rglob("*.part"))


def test_calls_that_never_return_take_a_bounded_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "STALL_SECONDS", 0.05)
    monkeypatch.setattr(disk, "MAX_PROBE_INTERVAL_SECONDS", 0.01)
    never = threading.Event()
    before = threading.active_count()
    monkeypatch.setattr(StoreDirectory, "stat", lambda *_: never.wait())
    try:
        with InProcessStore(tmp_path) as store:
            for _ in range(2 * bounded_threads.MAX_THREADS_FACTOR):
                poll_until(lambda: store.report.state == "ok")
                answers = [store.tiers.has(key(number)) for number in range(100)]
                assert not any(answer.result(10) for answer in answers)
            assert (
                threading.active_count() - before
                <= bounded_threads.MAX_THREADS_FACTOR * (disk.READ_THREADS + 1) + 1
            )
    finally:
        never.set()


KILLED_HALF_WAY = """
import os, sys
from stoker.kv_store.directory import StoreDirectory
write = os.write
os.write = lambda file, data: (write(file, data[:5000]), os.kill(os.getpid(), 9))
StoreDirectory(sys.argv[1]).write(bytes.fromhex(sys.argv[2]), bytes(40_000))
"""


def test_a_writer_that_is_killed_leaves_the_entry_as_it_was(tmp_path):
    with InProcessStore(tmp_path) as store:
        put(store, [0])
        command = [sys.executable, "-c", KILLED_HALF_WAY, tmp_path, key(0).hex()]
        assert subprocess.run(command, check=False).returncode == -9
        assert held(store, [0]) == [0]
    (left,) = tmp_path.rglob("*.part")
    os.utime(left, (1, 1))
    with InProcessStore(tmp_path, capacity_bytes=8 * MIB):
        poll_until(lambda: not left.exists())


def test_the_command_shows_verifies_and_prunes(tmp_path, capsys):
    def command(*words):
        status = main(["store", words[0], str(tmp_path), *words[1:]])
        out, error = capsys.readouterr()
        return status, " ".join((out + error).split())

    assert "holds no KV store" in command("show")[1]
    with InProcessStore(tmp_path) as store:
        put(store, range(100))
        path_of = StoreDirectory(str(tmp_path)).path_of
        for number in range(100):
            os.utime(path_of(key(number)), (0, time.time() - 3600 * (99.5 - number)))
        assert "Entries 100 Unfinished 0 Bytes 4 MiB" in command("show")[1]
        assert command("verify")[0] == 0
        Path(path_of(key(99))).write_bytes(b"x")
        status, text = command("verify")
        assert (status, f"Corrupt 1 {path_of(key(99))} is cut short" in text) == (1, True)
        assert '"removed": 0' in command("prune", "--json")[1]
        assert "Removed 5 " in command("prune", "--corrupt", "--older-than", "4d")[1]
        assert held(store, range(100)) == list(range(4, 99))
        command("prune", "--size", "2M")
        assert held(store, range(100)) == list(range(75, 99))
        assert command("prune", "--older-than", "7")[0] == command("show", "--size", "1")[0] == 2
        command("prune", "--size", "0")
    assert entry_files(tmp_path) == []


def test_an_entry_that_comes_again_is_left_in_place_unless_it_is_damaged(tmp_path):
    with InProcessStore(tmp_path, capacity_bytes=8 * MIB) as store:
        put(store, [0])
        (path,) = entry_files(tmp_path)
        os.utime(path, (1, 1))
        inode = path.stat().st_ino
        put(store, [0])
        assert (path.stat().st_ino, store.report.written_bytes) == (inode, PAYLOAD_BYTES)
        assert path.stat().st_mtime > 1
        os.truncate(path, 5000)
        put(store, [0])
        assert held(store, [0]) == [0]
