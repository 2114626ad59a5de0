"""Every way to ask for a store."""

import json
import os
import shlex

import pytest

from stoker.cli.resolve import resolve
from stoker.config import StoreConfig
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
FROM_YAML = StoreConfig(memory=128 * GIB, directories=("/a", "/b"), capacity=1 << 40, direct=True)


def connector(name, role="kv_both", **extra):
    content = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    return f"--kv-transfer-config {shlex.quote(json.dumps(content | {'kv_rank': 0}))}"


def store_of(flags):
    return resolve(["m", *shlex.split(flags)], {})[0].store


def from_file(folder, data):
    (path := folder / "ucm.yaml").write_bytes(data)
    return store_of(connector("UCMConnector", "kv_consumer", UCM_CONFIG_FILE=str(path)))


OLD_UCM = {"ucm_connector_name": "UcmNfsStore", "ucm_connector_config": {"storage_backends": "/a"}}
TIERED = {"cpu_bytes_to_use": 1e9, "secondary_tiers": [{"type": "fs", "root_dir": "/a"}]}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kv-offloading-size 0 --kv-transfer-config {}", None),
        ("--kv-store /a", {"directories": ("/a",), "capacity": 32 * GIB}),
        ("--kv-store /a:b/ --kv-store-size 2GiB", {"directories": ("/a", os.path.abspath("b"))}),
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", {"memory": 3 * GIB // 2}),
        (connector("OffloadingConnector", **TIERED), {"memory": 10**9, "directories": ("/a",)}),
        (connector("OffloadingConnector") + " --kv-offloading-size 1", {"memory": GIB}),
        (
            connector("SharedStorageConnector", "kv_consumer", shared_storage_path="/a"),
            {"directories": ("/a",), "loads": True, "saves": False},
        ),
        (connector("ExampleConnector", "kv_producer"), {"loads": False, "saves": True}),
        (
            connector("UnifiedCacheConnectorV1", "kv_consumer", **OLD_UCM),
            {"memory": 0, "directories": ("/a",), "capacity": None, "saves": True},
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
        (BOMB, "(nested too deeply|ucm_connectors)"),  # Newer releases of PyYAML defuse it.
    ],
    ids=range(9),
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
    ],
)
def test_a_broken_setting_is_named(flags, named):
    with pytest.raises(UsageError, match=named):
        store_of(flags)
