"""A store that another user could have planted, or can write, is refused."""

import os
import stat

import pytest

from stoker.ipc.store_messages import OFFLINE
from stoker.kv_store import disk, permissions
from stoker.kv_store.directory import ROOT_NAME, StoreDirectory
from tests.args.command_lines import config_of
from tests.support.kv_store import InProcessStore, poll_until

KEY = bytes(32)
OTHER_USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def public(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MIN_PROBE_INTERVAL_SECONDS", 0.01)
    return make_directory(tmp_path / "public", 0o1777)


def make_directory(path, mode, owner=-1):
    path.mkdir(exist_ok=True)
    os.chown(path, owner, -1)
    path.chmod(mode)
    return path


def link(path, target, owner):
    path.symlink_to(target)
    os.lchown(path, owner, -1)
    return path


def is_accepted(path):
    directory = StoreDirectory(str(path), check_permissions=True)
    try:
        directory.write(KEY, b"block")
    except permissions.UnsafePath:
        return False
    return directory.read(KEY, 4096) == b"block"


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o2777, 0o703])
@pytest.mark.parametrize("name", ["", ROOT_NAME])
def test_a_directory_that_anyone_can_write_is_refused(public, name, mode):
    make_directory(make_directory(public / "kv", 0o700) / name, mode)
    assert not is_accepted(public / "kv")
    assert not list(public.rglob("*.kv"))


@as_root
@pytest.mark.parametrize("planted", ["directory", "parent", "shared", "link", "target"])
def test_what_another_user_planted_is_refused(public, tmp_path, planted):
    path = public / "kv"
    private = make_directory(tmp_path / "private", 0o700)
    if planted == "link":
        link(path, private, OTHER_USER)
    elif planted == "target":
        link(path, make_directory(public / "theirs", 0o755, OTHER_USER).name, os.geteuid())
    else:
        make_directory(path, 0o2770 if planted == "shared" else 0o755, OTHER_USER)
    assert not is_accepted(path / "inner" if planted == "parent" else path)
    assert not list(tmp_path.rglob(ROOT_NAME))


@as_root
def test_a_store_that_is_shared_on_purpose_is_accepted(public, tmp_path, monkeypatch):
    team = make_directory(tmp_path / "team", 0o2770, OTHER_USER)
    make_directory(team / ROOT_NAME, 0o2770, OTHER_USER + 1)
    assert is_accepted(team)
    monkeypatch.setattr(permissions, "TEMPORARY_DIRECTORIES", ())
    monkeypatch.setenv("TMPDIR", "/elsewhere")
    assert is_accepted(make_directory(public / "scratch", 0o2770, OTHER_USER))


@pytest.mark.parametrize("umask", [0o000, 0o007, 0o022])
def test_our_own_directories_are_accepted_under_any_umask(public, tmp_path, request, umask):
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    assert is_accepted(public / "new" / "kv")
    assert is_accepted(link(public / "link", tmp_path, os.geteuid()))


def test_an_unsafe_store_is_offline_and_not_read_until_it_is_safe(public, caplog):
    StoreDirectory(str(public / "kv")).write(KEY, b"block")
    root = make_directory(public / "kv" / ROOT_NAME, 0o777)
    with InProcessStore(public / "kv") as store:
        poll_until(lambda: store.report.state == OFFLINE)
        assert f"anyone can write {root}" in caplog.text
        assert store.tiers.read(KEY, 5).result() is None
        root.chmod(0o700)
        poll_until(lambda: store.report.state == "ok")
        assert store.tiers.read(KEY, 5).result() == b"block"
        root.chmod(0o777)
        assert store.tiers.read(KEY, 5).result() is None


def test_the_shared_storage_connector_defaults_to_a_private_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = config_of("m --kv-transfer-config.kv_connector SharedStorageConnector").kv_store
    path = tmp_path / "cache" / "stoker" / "kv"
    assert store.directories == (str(path),)
    assert not (tmp_path / "cache").exists()
    assert is_accepted(path)
    assert stat.S_IMODE((path / ROOT_NAME).stat().st_mode) == 0o700
