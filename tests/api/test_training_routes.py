"""The routes for training loops: who may call them, their shapes, and each way to send weights."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save

from stoker.api.training.routes import ROUTES
from stoker.distributed.weight_transfer.nccl_common import trainer_init
from stoker.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer
from tests.support.faults import midstream, slow_steps_env, varied_body
from tests.support.server import JSON, STOKER, Server, clean_environment
from tests.support.tiny import write_checkpoint

DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
BYTES = {"Content-Type": "application/octet-stream"}
MY_PAGE = "http://mine.example"
NORM = "model.norm.weight"
METHODS_AND_PATHS = [(method, path) for path, methods in ROUTES.items() for method in methods]


def sample(server):
    choice = server.complete("the fire", seed=1, max_tokens=8, logprobs=1, ignore_eos=True)
    return choice["token_ids"], choice["logprobs"]


def post(server, path, body=None):
    """Post a request that must succeed. As trainers do, it may have no body and no headers."""
    response = server.post(path, body, headers={} if body is None else JSON)
    assert response.status == 200, response.text
    return response.json if response.text else None


def error_of(response, status=400):
    assert response.status == status, response.text
    return response.json["error"]["message"]


def reload(server, folder, **more):
    kwargs = {"weights_path": str(folder)} | more
    return post(server, "/collective_rpc", {"method": "reload_weights", "kwargs": kwargs})


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder of other weights, their tensors, and what a new server on them answers."""
    folder = write_checkpoint(tmp_path_factory.mktemp("tuned"), "llama", seed=1)
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    with Server(folder, "--max-model-len", 1024) as server:
        return folder, tensors, sample(server)


@pytest.fixture(scope="module")
def running_dev_server(tiny):
    flags = ("--max-model-len", 1024, "--allowed-origins", json.dumps([MY_PAGE, "*"]))
    with Server(tiny(), *flags, env=DEV_MODE | slow_steps_env()) as server:
        yield server


@pytest.fixture
def dev_server(running_dev_server, tiny):
    """A server with the routes on, which is awake and has the first weights after each test."""
    server = running_dev_server
    yield server
    if server.get("/weight_info").json != {"weight_version": "default", "has_weights": True}:
        reload(server, tiny(), weight_version="default")
    post(server, "/wake_up")
    post(server, "/resume")
    post(server, "/shutdown_weight_transfer_engine")


def init_info(port):
    return {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}


@pytest.fixture
def reserved_port():
    """A port that nothing else is given, and at which `trainer_init` can still listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def posting(server, path, body):
    """Post while the block runs. It yields the future of the response."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(server.post, path, body)


@pytest.fixture
def sender(dev_server, reserved_port):
    info = init_info(reserved_port)
    with posting(dev_server, "/init_weight_transfer_engine", {"init_info": info}) as response:
        sender = trainer_init(info)
    assert response.result().status == 200
    return sender


def stream_tensors(server, sender, declared, sent):
    """Send tensors as TRL does, and return the response of /update_weights."""
    info = {
        "names": list(declared),
        "dtype_names": [str(each.dtype).removeprefix("torch.") for each in declared.values()],
        "shapes": [list(each.shape) for each in declared.values()],
    }
    with posting(server, "/update_weights", {"update_info": info}) as response:
        packed_nccl_broadcast_producer(sent, sender, 0, lambda pair: pair[1])
    return response.result()


def test_the_routes_are_off_and_say_how_to_turn_them_on(server):
    for method, path in METHODS_AND_PATHS:
        assert "VLLM_SERVER_DEV_MODE=1" in error_of(server.request(method, path), 404)


def test_the_routes_need_the_api_key(agent_server):
    assert {agent_server.request(*each).status for each in METHODS_AND_PATHS} == {401}


def test_only_a_page_that_is_named_may_call_them(dev_server):
    for origin in ("http://other.example", "null"):
        for method, path in METHODS_AND_PATHS:
            response = dev_server.request(method, path, headers={"Origin": origin})
            assert "--allowed-origins" in error_of(response, 403)
    assert dev_server.get("/is_sleeping").json == {"is_sleeping": False}
    assert dev_server.post("/resume", None, headers={"Origin": MY_PAGE}).status == 200


def test_sleep_pause_and_the_resets_have_vllms_shapes(dev_server):
    expected = sample(dev_server)
    assert post(dev_server, "/sleep?level=1").items() >= {"status": "sleeping", "level": 1}.items()
    assert dev_server.get("/is_sleeping").json == {"is_sleeping": True}
    assert post(dev_server, "/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert post(dev_server, "/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
    assert post(dev_server, "/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    assert dev_server.get("/is_paused").json == {"is_paused": True}
    assert post(dev_server, "/resume") == {"status": "resumed"}
    assert post(dev_server, "/reset_prefix_cache?reset_external=true") == {"success": True}
    assert post(dev_server, "/reset_mm_cache") is post(dev_server, "/reset_encoder_cache") is None
    assert dev_server.get("/get_world_size").json == {"world_size": 1}
    assert sample(dev_server) == expected


def test_all_requests_can_be_aborted(dev_server):
    with midstream(dev_server, varied_body(0, max_tokens=900)) as (stream,):
        assert post(dev_server, "/abort_requests", {}) == {"status": "aborted", "aborted": 1}
    choices, errors = stream.result()
    assert (choices[0][-1]["finish_reason"], errors) == ("abort", [])


def test_server_info_has_what_trl_reads(dev_server):
    config = dev_server.get("/server_info?config_format=json").json["vllm_config"]
    model = config["model_config"]
    assert (model["dtype"], model["quantization"]) == ("torch.bfloat16", None)
    assert (model["logprobs_mode"], model["return_sampling_mask"]) == ("raw_logprobs", False)
    assert (config["lora_config"], config["parallel_config"]["data_parallel_size"]) == (None, 1)
    assert isinstance(dev_server.get("/server_info").json["vllm_config"], str)


def test_weights_from_a_folder(dev_server, tuned):
    folder, _, expected = tuned
    assert reload(dev_server, folder, weight_version="step-1") == {"results": [None]}
    assert sample(dev_server) == expected
    assert dev_server.get("/weight_info").json["weight_version"] == "step-1"
    assert post(dev_server, "/update_weight_version", {"new_version": "best"})["success"]
    assert dev_server.get("/weight_info").json["weight_version"] == "best"


def test_weights_from_safetensors_bodies_count_only_at_the_finish(dev_server, tuned):
    _, tensors, expected = tuned
    before = sample(dev_server)
    post(dev_server, "/start_weight_update")
    pairs = list(tensors.items())
    for part in (pairs[::2], pairs[1::2]):
        assert dev_server.post("/update_weights", save(dict(part)), headers=BYTES).status == 200
    assert sample(dev_server) == before
    reply = post(dev_server, "/finish_weight_update", {"weight_version": "7"})
    assert (reply["weight_version"], sample(dev_server)) == ("7", expected)


def test_weights_from_a_trainers_stream(dev_server, sender, tuned):
    _, tensors, expected = tuned
    wide = {name: tensor.float() for name, tensor in tensors.items()}
    post(dev_server, "/start_weight_update", {"is_checkpoint_format": True})
    for part in ({NORM: wide.pop(NORM)}, wide):
        assert stream_tensors(dev_server, sender, part, part.items()).status == 200
    post(dev_server, "/finish_weight_update")
    assert sample(dev_server) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda pairs: pairs[:-1], "sent no more tensors"),
        (lambda pairs: [*pairs, pairs[0]], "where update_info has no more tensors"),
        (lambda pairs: [(name, tensor.double()) for name, tensor in pairs], "(float64 "),
    ],
)
def test_a_stream_that_differs_from_its_description_changes_nothing(
    dev_server, sender, tuned, change, words
):
    _, tensors, _ = tuned
    before = sample(dev_server)
    post(dev_server, "/start_weight_update")
    response = stream_tensors(dev_server, sender, tensors, change(list(tensors.items())))
    assert words in error_of(response)
    assert dev_server.post("/finish_weight_update", {}).status == 400
    assert sample(dev_server) == before


def test_a_trainer_that_fails_midway_ends_the_servers_wait(dev_server, sender, tuned):
    def tensors():
        yield next(iter(tuned[1].items()))
        raise MemoryError

    post(dev_server, "/start_weight_update")
    with pytest.raises(MemoryError):
        stream_tensors(dev_server, sender, tuned[1], tensors())
    assert dev_server.post("/finish_weight_update", {}).status == 400


def test_a_listener_that_is_not_stokers_is_refused(dev_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        body = {"init_info": init_info(listener.getsockname()[1])}
        with posting(dev_server, "/init_weight_transfer_engine", body) as response:
            listener.accept()[0].close()
    assert "stoker as-vllm" in error_of(response.result())


@pytest.mark.parametrize(
    ("body", "headers"),
    [(b"not safetensors", BYTES), (b"{", JSON), ({"update_info": {"names": []}}, JSON)],
)
def test_an_update_with_a_bad_part_cannot_be_finished(dev_server, tuned, body, headers):
    post(dev_server, "/start_weight_update")
    assert dev_server.post("/update_weights", save(tuned[1]), headers=BYTES).status == 200
    assert dev_server.post("/update_weights", body, headers=headers).status == 400
    assert dev_server.post("/finish_weight_update", {}).status == 400
    assert dev_server.get("/weight_info").json["weight_version"] == "default"


def test_a_body_larger_than_memory_is_refused_before_it_is_read(dev_server):
    headers = BYTES | {"Content-Length": str(1 << 50)}
    assert "memory" in error_of(dev_server.post("/update_weights", b"", headers=headers), 413)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/sleep?level=3", None, "level"),
        ("/sleep?level=deep", None, "level"),
        ("/pause?mode=stop", None, "mode"),
        ("/wake_up?tags=all", None, "kv_cache"),
        ("/abort_requests", {"request_ids": ["a"]}, "request_ids is not supported"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weight_version", {}, "new_version"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gA=="}}, "unpickles nothing"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "master_address"),
        ("/init_weight_transfer_engine", {"init_info": {"nccl_unique_id_b64": "AA=="}}, "NCCL"),
        ("/collective_rpc", {"method": "monkey_patch_model"}, "runs no code"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"path": "a"}}, "'path'"),
        ("/collective_rpc", {"method": "reload_weights", "args": [7]}, "weights_path"),
    ],
)
def test_a_bad_call_is_refused_by_name(dev_server, path, body, words):
    assert words in error_of(dev_server.post(path, body))
    assert dev_server.get("/is_sleeping").json == {"is_sleeping": False}


TRL_PROGRAM = """
import sys
import accelerate
from transformers import AutoModelForCausalLM
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.weight_transfer import WeightTransferClient

accelerate.PartialState(cpu=True)
tensors = dict(AutoModelForCausalLM.from_pretrained(sys.argv[2]).named_parameters())
info = {
    "names": list(tensors),
    "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
    "shapes": [list(each.shape) for each in tensors.values()],
}
client = WeightTransferClient(AsyncVLLMClient(sys.argv[1]), info)
client.init_weight_transfer()
client.pause()
client.send_weights(iter(tensors.items()))
client.resume()
client.destroy()
"""


@pytest.mark.full
def test_the_client_of_trls_async_grpo_updates_the_server(dev_server, tuned):
    folder, _, expected = tuned
    command = [*STOKER, "as-vllm", sys.executable, "-c", TRL_PROGRAM, dev_server.url, folder]
    subprocess.run(command, env=clean_environment() | {"VLLM_HOST_IP": "127.0.0.1"}, check=True)
    assert sample(dev_server) == expected
