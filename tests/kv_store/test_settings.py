"""The flags, connectors and UCM files that configure a KV store."""

import json
import os
import shlex

import pytest

from stoker.args.resolve import resolve
from stoker.config import KVStoreConfig
from stoker.errors import UsageError

GIB = 1 << 30
YAML = """\
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "/a:/b"
      io_direct: true
      cache_buffer_capacity_gb: 128
      posix_capacity_gb: 1024  # In all.
      timeout_ms: 30000

use_layerwise: true
"""
FROM_YAML = KVStoreConfig(
    memory_bytes=128 * GIB, directories=("/a", "/b"), capacity_bytes=1 << 40, direct_io=True
)


def connector(name, role="kv_both", **extra):
    content = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config {shlex.quote(json.dumps(content | {'kv_rank': 0}))}"


def store_of(flags):
    return resolve(["m", *shlex.split(flags)], {}).config.kv_store


def from_file(directory, data):
    (path := directory / "ucm.yaml").write_bytes(data)
    return store_of(connector("UCMConnector", "kv_consumer", UCM_CONFIG_FILE=str(path)))


OLD_UCM = {"ucm_connector_name": "UcmNfsStore", "ucm_connector_config": {"storage_backends": "/a"}}
TIERED = {"cpu_bytes_to_use": 1e9, "secondary_tiers": [{"type": "fs", "root_dir": "/a"}]}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kv-offloading-size 0 --kv-transfer-config {}", None),
        ("--kv-store /a", {"directories": ("/a",), "capacity_bytes": 32 * GIB}),
        ("--kv-store /a:b/ --kv-store-size 2GiB", {"directories": ("/a", os.path.abspath("b"))}),
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", {"memory_bytes": 3 * GIB // 2}),
        (
            connector("OffloadingConnector", **TIERED),
            {"memory_bytes": 10**9, "directories": ("/a",)},
        ),
        (connector("OffloadingConnector") + " --kv-offloading-size 1", {"memory_bytes": GIB}),
        (
            connector("SharedStorageConnector", "kv_consumer", shared_storage_path="/a"),
            {"directories": ("/a",), "is_kv_consumer": True, "is_kv_producer": False},
        ),
        (
            connector("ExampleConnector", "kv_producer"),
            {"is_kv_consumer": False, "is_kv_producer": True},
        ),
        (
            connector("UnifiedCacheConnectorV1", "kv_consumer", **OLD_UCM),
            {
                "memory_bytes": 0,
                "directories": ("/a",),
                "capacity_bytes": None,
                "is_kv_producer": True,
            },
        ),
    ],
)
def test_a_spelling_sets_the_store(flags, expected):
    store = store_of(flags)
    assert (store and {name: getattr(store, name) for name in expected}) == expected


@pytest.mark.parametrize(
    "data",
    [YAML.encode(), YAML.replace("\n", "\r\n").encode("utf-8-sig"), YAML.encode("utf-16")],
    ids=["plain", "notepad", "powershell"],
)
def test_ucms_file_is_read_however_it_was_saved(tmp_path, data):
    assert from_file(tmp_path, data) == FROM_YAML


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(20)
)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "holds no settings"),
        (YAML.replace("    ucm_connector_config", "\tucm_connector_config"), "line 3"),
        (YAML.replace("128", "lots"), "ucm_connector_config.cache_buffer_capacity_gb"),
        (YAML.replace("Cache|Posix", "Fake"), "store_pipeline"),
        (YAML.replace("storage_backends", "storage_backend"), "storage_backends"),
        (YAML.replace("1024", "0.001"), "posix_capacity_gb"),
        (YAML + "hit_ratio: 0.5", "hit_ratio"),
        (YAML + "ucm_sparse_config: {ESA: {}}", "ucm_sparse_config"),
        (BOMB, "too large"),
        (
            YAML.replace("      posix", "    posix").replace("      time", "    time"),
            "line 8: .* directly under ucm_connector_config",
        ),
        (YAML + "posix_capacity_gb: 1", "line 12: .* directly under ucm_connector_config"),
        (YAML + "gc:\n  posix_capacity_gb: 1", "line 13: .* directly under ucm_connector_config"),
        (YAML + "ucm_connector_name: UcmNfsStore", "line 12: .* directly under ucm_connectors"),
        (
            YAML.replace("posix_capacity_gb", "POSIX_Capacity_GB"),
            "line 8: .*mean posix_capacity_gb",
        ),
        (
            YAML.replace("posix_capacity_gb", "posix-capacity-gb"),
            "line 8: .*mean posix_capacity_gb",
        ),
        (
            YAML.replace("posix_capacity_gb", "posix_capacity_tb"),
            "line 8: .*mean posix_capacity_gb",
        ),
        (YAML.replace("timeout_ms", "posix_capacity_gb"), "line 9: .*first on line 8"),
        (YAML.replace("1024", "0500"), "line 8: .*octal"),
        (YAML.replace("1024", "10:24"), "line 8: .*base 60"),
        (YAML.replace("1024", "off"), "line 8: .*posix_capacity_gb"),
        (YAML.replace("1024", "500M"), "line 8: .*posix_capacity_gb"),
        (YAML.replace("1024", ""), "line 8: .*posix_capacity_gb"),
        (YAML.replace("/a:/b", "${KV}/a"), "line 5: storage_backends holds a variable"),
        (YAML.replace("/a:/b", "/a:$KV"), "line 5: storage_backends holds a variable"),
    ],
    ids=range(24),
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, text, named):
    with pytest.raises(UsageError, match=f"ucm.yaml.*{named}"):
        from_file(tmp_path, text.encode())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--kv-store-size 1G", "--kv-store-size needs --kv-store"),
        ("--kv-store /a --kv-store-size 100", "--kv-store-size is 100 B"),
        ("--kv-store /a --kv-store-size 0", "--kv-store-size is 0 B"),
        (connector("UCMConnector", UCM_CONFIG_FILE="/no/such.yaml"), "/no/such.yaml: No such"),
        (connector("UCMConnector"), "ucm_connectors"),
        (connector("UCMConnector", "kv_reader"), "kv_role"),
        (connector("OffloadingConnector"), "cpu_bytes_to_use"),
        ("--kv-transfer-config.kv_conector UCMConnector", "kv_conector"),
        ("--kv-transfer-config.UCM_CONFIG_FILE a.yaml", "under kv_connector_extra_config"),
        (connector("UCMConnector", ucm_config_file="a.yaml"), "mean UCM_CONFIG_FILE"),
        (connector("UCMConnector", UCM_CONFIG_FILE="$HOME/a.yaml"), "holds a variable"),
        (connector("UCMConnector", UCM_CONFIG_FILE="a", posix_capacity_gb=1), "in that file"),
        (connector("ExampleConnector", Shared_Storage_Path="/a"), "mean shared_storage_path"),
        (connector("ExampleConnector", kv_load_failure_policy="fail"), "Move it out"),
        (connector("OffloadingConnector", root_dir="/a"), "directly under secondary_tiers"),
        ("--kv-store '$DIR'", "holds a variable"),
    ],
)
def test_a_broken_setting_is_named(flags, named):
    with pytest.raises(UsageError, match=named):
        store_of(flags)


def test_keys_that_are_not_used_are_named(tmp_path):
    text = YAML.replace("Cache|Posix", "Posix") + "metrics_config_path: ${DIR}/m.yaml"
    (path := tmp_path / "ucm.yaml").write_text(text)
    flags = connector("UCMConnector", UCM_CONFIG_FILE=str(path), extra=1)
    notices = " ".join(resolve(["m", *shlex.split(flags)], {}).notices)
    for key in ("kv_rank", "extra", "timeout_ms", "use_layerwise", "metrics_config_path"):
        assert key in notices
    assert "line 7: cache_buffer_capacity_gb has no effect" in notices
