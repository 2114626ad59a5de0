"""The KV store behind real servers, with several ranks, killed processes and a frozen mount."""

import json
import os
import signal
from contextlib import ExitStack

import pytest

from tests.support.images import noise, part, question, text
from tests.support.kv_store import entry_files
from tests.support.metrics import Scrape
from tests.support.mounts import Mount, can_mount
from tests.support.oracle import random_ids
from tests.support.server import CHAT, COMPLETIONS, Server, wait_until

FLAGS = ("--max-model-len", 512, "--num-gpu-blocks-override", 256, "--no-enable-prefix-caching")
FLAGS += ("--enable-prompt-tokens-details",)
# The family, the flags, and the tokens of a hit.
LAYOUTS = [
    ("llama", "-tp 2", 96),
    pytest.param("gemma3_text", "-tp 2 -pp 2", 96, marks=pytest.mark.full),
    pytest.param("qwen3_next", "-tp 2", 80, marks=pytest.mark.full),
    pytest.param("qwen3_next", "-pp 3", 80, marks=pytest.mark.full),
    pytest.param("granitemoehybrid", "-tp 2", 80, marks=pytest.mark.full),
    pytest.param("glm_moe_dsa", "-tp 2 -dp 2 -ep", 96, marks=pytest.mark.full),
    pytest.param("llama", "-dp 2 -asc 2", 96, marks=pytest.mark.full),
]


def ask(server, seed=0):
    """Return a completion's choices, and its number of cached tokens."""
    body = {"prompt": random_ids(100, seed), "max_tokens": 8, "logprobs": 3, "seed": 1}
    reply = server.ask(COMPLETIONS, body | {"ignore_eos": True})
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def wait_for_hit(server, expected, seed=0, tokens=96):
    """Repeat a request until it hits, since a load that is late on a busy machine is a miss."""

    def hits():
        choices, cached = ask(server, seed)
        assert choices == expected
        return cached == tokens

    wait_until(hits)


@pytest.mark.parametrize(("family", "layout", "tokens"), LAYOUTS)
def test_every_rank_gets_its_own_shard_back(tiny, tmp_path, family, layout, tokens):
    with Server(tiny(family), *FLAGS, *layout.split(), "--kv-store", tmp_path) as server:
        expected, cached = ask(server)
        assert cached == 0
        if family == "glm_moe_dsa":  # MLA's latent rows are stored once, not by each rank.
            wait_until(lambda: len(entry_files(tmp_path)) == 6)
        with server.recovering():  # No rank then has anything left in its KV cache.
            server.rank(1).send_signal(signal.SIGSEGV)
        wait_for_hit(server, expected, tokens=tokens)


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_blocks_are_shared_only_under_the_same_image(tiny, tmp_path, family):
    def ask_about_image(seed):
        reply = server.ask(CHAT, question(part(noise(56, 56, seed)), text("one fire " * 40)))
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server(tiny(family), *FLAGS, "--kv-store", tmp_path) as server:
        expected, _ = ask_about_image(0)
        wait_until(lambda: ask_about_image(0)[1] > 64)
        assert ask_about_image(0)[0] == expected
        other, cached = ask_about_image(1)
        assert (other != expected, cached <= 16) == (True, True)


@pytest.mark.full
@pytest.mark.skipif(not can_mount(), reason="needs bindfs and /dev/fuse")
def test_a_frozen_mount_holds_up_nothing(tiny, tmp_path):
    with Mount(tmp_path) as mount, ExitStack() as stack:
        store = {"store_pipeline": "Posix", "storage_backends": str(mount.path)}
        settings = {"ucm_connector_name": "UcmPipelineStore", "ucm_connector_config": store}
        (mount.behind / "ucm.yaml").write_text(json.dumps({"ucm_connectors": [settings]}))
        flags = (*FLAGS, "--kv-transfer-config.kv_connector", "UCMConnector")
        key = "--kv-transfer-config.kv_connector_extra_config.UCM_CONFIG_FILE"
        with mount.frozen():
            server = stack.enter_context(Server(tiny(), *flags, key, mount.path / "ucm.yaml"))
            assert "ucm.yaml could not be read within 3 s" in server.log
            expected, _ = ask(server)
        wait_for_hit(server, expected)
        with mount.frozen():
            assert ask(server)[0] == expected
            wait_until(lambda: "is offline" in server.log)
            assert ask(server) == (expected, 0)
            assert server.get("/health").status == 200
            wait_until(lambda: Scrape(server)("stoker_store_state", state="set_aside") == 1)
        wait_for_hit(server, expected)
        wait_until(lambda: "works again" in server.log)
        assert server.log.count("is offline") == 1
        with mount.frozen():
            assert ask(server, 1)[1] == 0
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 0


def test_the_memory_tier_outlives_a_worker_and_the_stores_process_is_replaced(tiny):
    with Server(tiny(), *FLAGS, "--kv-offloading-size", 0.1, "--stall-timeout", 2) as server:
        expected, _ = ask(server)
        server.crash_worker()
        wait_for_hit(server, expected)
        scrape = Scrape(server)
        hits = scrape("vllm:external_prefix_cache_hits_total")
        assert hits == scrape("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        assert hits >= 96 > scrape("vllm:prefix_cache_hits_total") == 0
        asked = scrape("vllm:external_prefix_cache_queries_total")
        assert asked == scrape("vllm:prompt_tokens_total")

        store = server.child("store")
        assert os.readlink(f"/proc/{store.pid}/fd/2") == os.devnull
        assert store.net_connections() == []
        store.suspend()
        assert ask(server) == (expected, 0)
        wait_until(lambda: "made no progress" in server.log)
        wait_for_hit(server, expected)
        server.child("store").kill()
        assert ask(server)[0] == expected
        wait_until(lambda: Scrape(server)("stoker_store_restarts_total") == 2)
        assert Scrape(server)("stoker_store_written_bytes_total") > 0
        assert Scrape(server)("stoker_worker_restarts_total") == 1
