"""The Python API's methods for training loops, called as TRL and verl call them."""

import asyncio
import threading

import pytest
import torch
from safetensors.torch import load_file

from stoker import LLM, AsyncLLM, SamplingParams
from stoker.distributed.weight_transfer.base import WeightTransferUpdateRequest
from stoker.engine.training import part_writer
from stoker.supervisor.training.staging import MAX_FILES
from tests.support import oracle
from tests.support.tiny import write_checkpoint

PARAMS = SamplingParams(seed=1, max_tokens=8, logprobs=1, ignore_eos=True)
NORM = "model.norm.weight"


def summarize(output):
    return output.outputs[0].token_ids, output.outputs[0].logprobs


def sample(llm):
    return summarize(llm.generate("the fire", PARAMS, use_tqdm=False)[0])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder of other weights, their tensors, and what a new engine on them generates."""
    folder = write_checkpoint(tmp_path_factory.mktemp("tuned"), "llama", seed=1)
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    with LLM(folder, max_model_len=256) as llm:
        return folder, tensors, sample(llm)


@pytest.fixture(scope="module")
def running_llm(tiny):
    keywords = {"enable_sleep_mode": True, "distributed_executor_backend": "external_launcher"}
    with LLM(tiny(), max_model_len=256, **keywords) as llm:
        yield llm


@pytest.fixture
def llm(running_llm, tiny):
    """An engine that is awake and has the first weights after each test."""
    yield running_llm
    if running_llm.get_weight_version() != "default":
        running_llm.reload_weights(weights_path=tiny(), weight_version="default")
    running_llm.wake_up()
    running_llm.resume_generation()


def test_a_step_of_trls_colocate_mode(llm, tuned, monkeypatch):
    _, tensors, expected = tuned
    monkeypatch.setattr(part_writer, "_FULL_BYTES", 20_000)  # So that there are several parts.

    def gather():
        """Like a sharded trainer, it overwrites each tensor once the next is asked for."""
        for name, tensor in tensors.items():
            assert threading.current_thread() is threading.main_thread()
            transposed = tensor.t().float().contiguous().requires_grad_()
            yield name, transposed.t()
            transposed.data.fill_(torch.nan)

    llm.sleep(level=2)
    assert llm.wake_up(tags=["weights"]) is False
    model_runner = llm.llm_engine.model_executor.driver_worker.model_runner
    model_runner.reload_weights(weights_iterator=gather(), is_checkpoint_format=True)
    assert llm.reset_prefix_cache() is True
    llm.llm_engine.reset_encoder_cache()
    assert llm.wake_up(tags=["kv_cache"]) is True
    assert sample(llm) == expected


def test_tensors_loaded_one_at_a_time_make_one_update(llm, tuned):
    _, tensors, expected = tuned
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    for name, tensor in tensors.items():
        assert model.load_weights([(name, tensor)]) == {name}
    (output,) = llm.generate("the fire", PARAMS, use_tqdm=False)
    assert summarize(output) == expected


def test_an_update_in_parts_and_then_the_last_folder_again(llm, tuned):
    folder, tensors, expected = tuned
    assert llm.collective_rpc("reload_weights", kwargs={"weights_path": folder}) == [None]
    llm.start_weight_update()
    llm.update_weights(WeightTransferUpdateRequest({"tensors": {NORM: 2 * tensors[NORM]}}))
    assert sample(llm) == expected
    llm.finish_weight_update("doubled")
    assert llm.get_weight_version() == "doubled"
    assert sample(llm) != expected
    llm.collective_rpc("reload_weights")
    assert sample(llm) == expected


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ((NORM, torch.ones(3)), NORM),
        (("model.other.weight", torch.ones(3)), "model.other.weight"),
        ((NORM, [1.0]), "torch tensor"),
        ((NORM, torch.ones(3, device="meta")), "does not hold all"),
        ((NORM, torch.ones(3, dtype=torch.complex64)), "complex64"),
    ],
)
def test_a_bad_tensor_changes_nothing(llm, tuned, last, words):
    before = sample(llm)
    others = [pair for pair in tuned[1].items() if pair[0] != NORM]
    with pytest.raises(ValueError, match=words):
        llm.reload_weights([*others, last])
    assert (llm.get_weight_version(), sample(llm)) == ("default", before)


def test_ctrl_c_during_an_update_changes_nothing(llm, tuned):
    def interrupted():
        yield from tuned[1].items()
        raise KeyboardInterrupt

    before = sample(llm)
    llm.start_weight_update()
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights({"update_info": {"tensors": interrupted()}})
    with pytest.raises(ValueError, match="update"):
        llm.finish_weight_update()
    assert sample(llm) == before


def test_an_iterator_that_was_used_up_is_no_update(llm):
    for tensors in (iter([]), {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}):
        with pytest.raises(ValueError, match=r"no tensors|none of the model's tensors"):
            llm.reload_weights(tensors, weight_version="step 2")
    assert llm.get_weight_version() == "default"


def test_nothing_is_installed_after_a_call_has_failed(llm, tuned):
    before, norm = sample(llm), {NORM: tuned[1][NORM]}
    llm.start_weight_update()
    llm.update_weights({"update_info": {"tensors": norm}})
    with pytest.raises(ValueError, match="update_info"):
        llm.update_weights({"tensors": norm})
    with pytest.raises(ValueError, match="No weight update"):
        llm.finish_weight_update()

    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    with pytest.raises(ValueError, match="torch tensor"):
        model.load_weights([("other", [1.0])])
    for call in (lambda: model.load_weights(norm), llm.reset_prefix_cache):
        with pytest.raises(ValueError, match="earlier call of load_weights"):
            call()
    assert sample(llm) == before


def test_calls_of_load_weights_share_a_part_and_the_last_one_counts(llm, tuned):
    _, tensors, expected = tuned
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    model.load_weights({NORM: 2 * tensors[NORM]})
    for index in range(MAX_FILES + 1):  # Names that the model ignores.
        model.load_weights({f"model.{index}.rotary_emb.inv_freq": torch.ones(1)})
    model.load_weights(tensors)
    assert sample(llm) == expected


def test_the_thread_that_paused_cannot_wait_for_itself(llm):
    before = sample(llm)
    llm.sleep(level=0)
    llm.enqueue("the fire", PARAMS)
    with pytest.raises(ValueError, match="wake_up"):
        sample(llm)
    with pytest.raises(ValueError, match="wake_up"):
        llm.wait_for_completion()
    llm.wake_up(["scheduling"])
    assert [summarize(each) for each in llm.wait_for_completion(use_tqdm=False)] == [before]


def test_no_code_of_the_callers_is_run(llm, tiny):
    with pytest.raises(ValueError, match="runs no code"):
        llm.collective_rpc(lambda worker: worker.model_runner)
    with pytest.raises(ValueError, match=r"worker_extension_cls.*reload_weights"):
        LLM(tiny(), worker_extension_cls="verl.Extension")


def test_the_calls_that_verl_makes_of_an_async_engine(tiny, tuned):
    _, tensors, expected = tuned

    async def train(engine):
        await engine.reset_mm_cache()
        await engine.sleep(level=2)
        await engine.reset_encoder_cache()
        await engine.wake_up(tags=["weights"])
        assert await engine.is_sleeping()
        await engine.reload_weights(tensors, weight_version="1")
        await engine.wake_up(tags=["kv_cache"])
        assert await engine.reset_prefix_cache(reset_connector=True)
        await engine.pause_generation(wait_for_inflight_requests=False, clear_cache=True)
        assert await engine.is_paused()
        await engine.resume_generation()
        outputs = [each async for each in engine.generate("the fire", PARAMS, "a")]
        return await engine.get_weight_version(), summarize(outputs[-1])

    with AsyncLLM(tiny(), max_model_len=256) as engine:
        assert asyncio.run(train(engine)) == ("1", expected)


def test_a_sampling_mask_has_the_tokens_that_transformers_filters_leave(tiny):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    keywords = {"dtype": "float32", "max_model_len": 256, "logprobs_mode": "processed_logprobs"}
    params = SamplingParams(seed=1, max_tokens=6, top_k=30, top_p=0.8, logprobs=2, ignore_eos=True)
    with LLM(tiny(), return_sampling_mask=True, **keywords) as llm:
        (output,) = llm.generate("the fire", params, use_tqdm=False)
        (plain,) = llm.generate("the fire", SamplingParams(top_k=10**6), use_tqdm=False)
        with pytest.raises(ValueError, match="top_k"):
            llm.generate("the fire", SamplingParams(top_p=0.8))
    assert plain.outputs[0].logprobs is None
    (completion,) = output.outputs
    ids = output.prompt_token_ids + completion.token_ids[:-1]
    scores = oracle.logprobs(oracle.load_model(tiny()), ids)[-6:]
    scores = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(30)(None, scores))
    expected = [row.isfinite().nonzero().flatten().tolist() for row in scores]
    assert completion.sampling_mask.token_ids == expected
    for token, position, row in zip(completion.token_ids, completion.logprobs, scores, strict=True):
        assert set(position) == {token, *row.topk(2).indices.tolist()}
