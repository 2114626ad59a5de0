"""CPU and memory limits, as read from a fake /proc and /sys."""

import pytest

from stoker import system


def fake_root(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return tmp_path


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/memory.max": 1 << 28,
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
}
CGROUP_V1 = {
    "proc/self/cgroup": "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 1 << 28,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 350000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2])
def test_the_limits_of_an_ancestor_cgroup_apply(tmp_path, monkeypatch, files):
    monkeypatch.setattr(system, "allowed_cores", lambda: set(range(64)))
    root = fake_root(tmp_path, files)
    assert (system.memory_limit(root), system.usable_cores(root)) == (1 << 28, 3)


def test_two_threads_of_one_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "allowed_cores", lambda: {0, 1, 4})
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {path.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    assert system.usable_cores(fake_root(tmp_path, files)) == 2
