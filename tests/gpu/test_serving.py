"""Real servers on an accelerator. The simulated one mostly runs the NPU's operations, for speed."""

import re
import shutil
import time

import psutil
import pytest
import torch

from tests.support import oracle, training
from tests.support.faults import HARMLESS_TOKEN_IDS, Stream, fault_hooks_env, midstream
from tests.support.hooks.sitecustomize import OUT_OF_MEMORY
from tests.support.images import noise, part, question
from tests.support.metrics import Scrape
from tests.support.server import CHAT, Server, fail_to_start, wait_until
from tests.support.simulated_gpu import ON_GPU, TOTAL_BYTES
from tests.support.tiny import write_checkpoint

SMALL = ("--dtype", "float32", "--max-model-len", 512, "--num-gpu-blocks-override", 128)
DEVICE = ("--device", "cuda", "--batch-invariant") if ON_GPU else ("--device", "npu")
IDS = oracle.random_ids(70, 1)
BODY = {
    "prompt": IDS,
    "temperature": 0,
    "allowed_token_ids": HARMLESS_TOKEN_IDS,
    "return_token_ids": True,
}
simulated = pytest.mark.skipif(ON_GPU, reason="the fault is the simulated GPU's")


def environment(sharing="works", **more):
    return fault_hooks_env(**more) if ON_GPU else fault_hooks_env(SIMULATED_GPU=sharing, **more)


def serve(model_dir, *flags, device=DEVICE, **more):
    return Server(model_dir, *SMALL, *device, *flags, env=environment(**more))


def tokens(stream):
    choices, errors = stream.result()
    assert not errors
    return [token for choice in choices[0] for token in choice["token_ids"]]


def device_weight_holder(server):
    return [
        each for each in server.child("weight holder").children() if each.name() == "stoker-device"
    ]


def assert_as_transformers(server, model_dir, ids=IDS, output=4):
    choice = server.complete(
        ids, max_tokens=output, temperature=0, logprobs=0, echo=True, ignore_eos=True
    )
    ids = ids + choice["token_ids"]
    expected = oracle.logprobs(oracle.load_model(model_dir), ids)[range(len(ids) - 1), ids[1:]]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_stream_outlives_its_worker_and_the_weights_are_not_read_again(tiny, tmp_path):
    model_dir, body = shutil.copytree(tiny(), tmp_path / "model"), BODY | {"max_tokens": 150}
    with serve(model_dir) as server:
        assert_as_transformers(server, model_dir)
        expected, (holder,) = tokens(Stream(server, body)), device_weight_holder(server)
        for shard in model_dir.glob("*.safetensors"):
            shard.rename(shard.with_suffix(".gone"))
        with midstream(server, body | {"cache_salt": "new"}) as (stream,):
            stream.wait_decoding()
            server.kill_worker()
        assert tokens(stream) == expected
        assert "the KV cache is kept" in server.log
        assert Scrape(server)("stoker_recomputed_prompt_tokens_total") == 0
        assert device_weight_holder(server) == [holder]

        for shard in model_dir.glob("*.gone"):
            shard.rename(shard.with_suffix(".safetensors"))
        with server.recovering():
            holder.kill()
        assert tokens(Stream(server, body)) == expected
        assert "kept the weights on the device was killed by signal 9" in server.log
        family = psutil.Process(server.process.pid).children(recursive=True)
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


@pytest.mark.full
def test_a_sleep_frees_the_device_and_an_update_is_loaded_onto_it(tiny, tmp_path):
    tuned = write_checkpoint(tmp_path, "llama", seed=1)
    with serve(tiny(), VLLM_SERVER_DEV_MODE="1") as server:
        training.call(server, "/sleep")
        assert not device_weight_holder(server)
        assert "on devices" in server.log
        training.call(server, "/wake_up")
        assert_as_transformers(server, tiny())
        training.update(server, tuned)
        assert_as_transformers(server, tuned)
        with server.recovering():
            device_weight_holder(server)[0].kill()
        training.call(server, "/sleep")
        training.call(server, "/wake_up")
        assert_as_transformers(server, tuned)


@simulated
@pytest.mark.parametrize("end", ["exporter", "importer"])
@pytest.mark.full
def test_where_memory_cannot_be_shared_each_worker_loads_the_weights(tiny, end):
    with serve(tiny(), sharing=end) as server:
        wait_until(lambda: not device_weight_holder(server))
        server.kill_worker()
        assert_as_transformers(server, tiny())
        assert "the KV cache is lost" in server.log
        assert server.log.count("Each new worker will load the weights again") == 1


@pytest.mark.full
@simulated
def test_an_occupied_device_is_refused_at_first_and_awaited_after_a_death(tiny, tmp_path):
    (free := tmp_path / "free").write_text(str(3 << 30))
    status, log = fail_to_start(tiny(), *DEVICE, env=environment(FREE_FILE=str(free)))
    assert status == 1
    assert re.search(r"has 3\S* GiB free of 8\S* GiB, and Stoker needs 7.*utilization 0.37", log)

    free.write_text(str(TOTAL_BYTES))
    with serve(tiny(), "--stall-timeout", 1, FREE_FILE=str(free)) as server, server.recovering():
        free.write_text("0")
        server.worker.kill()
        time.sleep(1.6)
        assert "Serving again" not in server.log
        assert "no progress" not in server.log
        free.write_text(str(TOTAL_BYTES))


@pytest.mark.full
def test_two_ranks_share_graphs_and_tokens_that_the_host_has_not_seen(tmp_path):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    model_dir = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    with serve(model_dir, "-tp", 2, "--max-num-seqs", 1, device=("--device", "cuda")) as server:
        assert_as_transformers(server, model_dir, IDS[:5])


@pytest.mark.full
def test_a_rank_without_memory_is_replaced_and_takes_smaller_steps(tiny):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    with serve(
        tiny(),
        "-pp",
        2,
        "--max-num-batched-tokens",
        128,
        "--no-enable-chunked-prefill",
        "--max-model-len",
        128,
        "--max-num-seqs",
        1,
    ) as server:
        assert_as_transformers(server, tiny(), [OUT_OF_MEMORY, *IDS])
        assert "raised MemoryError: CUDA out of memory" in server.log
        assert server.log.count("Serving again") == 1


@pytest.mark.full
def test_images_and_stored_blocks_are_copied_to_the_device(tiny, tmp_path):
    model_dir, body = tiny("gemma3"), question(part(noise(56, 56)))
    with serve(
        model_dir,
        "--kv-store",
        tmp_path,
        "--no-enable-prefix-caching",
        "--enable-prompt-tokens-details",
    ) as server:
        first = server.ask(CHAT, body)["choices"][0]
        wait_until(lambda: server.complete(IDS, max_tokens=1) and [*tmp_path.rglob("*.kv")])

        def loaded():
            reply = server.ask("/v1/completions", BODY | {"max_tokens": 4})
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"] and reply

        ids = IDS + wait_until(loaded)["choices"][0]["token_ids"]
    truth = oracle.logprobs(oracle.load_model(model_dir), ids[:-1])[-4:, : len(HARMLESS_TOKEN_IDS)]
    assert ids[-4:] == truth.argmax(1).tolist()
    with Server(model_dir, *SMALL, env={"STOKER_CPU_KERNELS": "reference"}) as server:
        assert server.ask(CHAT, body)["choices"][0]["token_ids"] == first["token_ids"]
