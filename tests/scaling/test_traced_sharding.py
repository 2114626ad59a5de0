"""Tensor parallelism on the Transformers backend, with a thread for each rank.

test_layouts.py has it behind real servers.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stoker import models
from stoker.config import DeviceConfig, ParallelConfig, RankInfo
from stoker.models import standalone
from stoker.ops import open_device
from stoker.ops.interface import ConvSpec, KVSpec, LinearAttentionSpec
from stoker.weights.headers import read_headers
from stoker.weights.sharding import ParallelState
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec
from tests.support import oracle, published

IDS = oracle.random_ids(40, seed=3)


class ThreadGroup:
    """One rank's collectives, among threads. It records the width of each all-reduce."""

    def __init__(self, rank, inputs, barrier):
        self.rank, self.inputs, self.barrier = rank, inputs, barrier
        self.reduced_widths = []

    def exchange(self, x):
        self.inputs[self.rank] = x.clone()
        self.barrier.wait()
        parts = list(self.inputs)
        self.barrier.wait()
        return parts

    def all_reduce(self, x, collective_id):
        self.reduced_widths.append(x.shape[1])
        return torch.stack(self.exchange(x)).sum(0)

    def all_gather(self, x, width, collective_id):
        return torch.cat(self.exchange(x), 1)


def load_ranks(directory, tp_size):
    config = json.loads((directory / "config.json").read_text())
    inputs, barrier = [None] * tp_size, threading.Barrier(tp_size, timeout=60)
    ranks = []
    for rank in range(tp_size):
        parallel = ParallelState(RankInfo(ParallelConfig(tensor_parallel_size=tp_size), rank))
        ops = open_device(DeviceConfig(device_type="cpu", num_threads=1))
        spec = ModelSpec(ops, "float32", parallel)
        model = models.build(config, spec, model_impl="transformers")
        standalone.load_weights(spec, CheckpointSource(read_headers(directory), spec, None))
        parallel.tp_group = ThreadGroup(rank, inputs, barrier)
        ranks.append((model, spec))
    return ranks


def assert_agrees_with_transformers(directory, ranks):
    def prefill(rank):
        return standalone.compute_logits(*rank, [IDS], chunks=[25, 15])[0].log_softmax(-1)

    with ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(prefill, ranks))
    expected = oracle.logprobs(oracle.load_model(directory), IDS)
    for result in results:
        assert (result - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "tp_size", "caches"),
    [
        # Mamba-2 with a group for each rank, with one for all, and with one for every two.
        ("nemotron_h_latent", {}, 4, {ConvSpec(112, 4), LinearAttentionSpec(1, 3, 32, 16)}),
        ("granitemoehybrid", {}, 2, {ConvSpec(192, 4), LinearAttentionSpec(1, 4, 32, 32)}),
        ("nemotron_h", {"n_groups": 2}, 4, {ConvSpec(112, 4), LinearAttentionSpec(1, 3, 32, 16)}),
        ("lfm2_moe", {}, 2, {ConvSpec(64, 3)}),
    ],
)
def test_a_rank_has_only_its_part_of_a_recurrent_state(
    tmp_path, monkeypatch, name, changes, tp_size, caches
):
    monkeypatch.setitem(published.CONFIGS, name, published.CONFIGS[name] | changes)
    ranks = load_ranks(published.write_checkpoint(tmp_path, name), tp_size)
    for _, spec in ranks:
        assert {each.spec for each in spec.caches if not isinstance(each.spec, KVSpec)} == caches
    assert_agrees_with_transformers(tmp_path, ranks)


def test_a_norm_over_all_heads_leaves_a_rank_its_part_of_the_projections(tmp_path):
    ranks = load_ranks(published.write_checkpoint(tmp_path, "olmo3"), 2)
    query = "model.layers.0.self_attn.q_proj.weight"
    for _, spec in ranks:
        (weight,) = (each for each in spec.matrices if query in each.parts)
        assert 2 * weight.shape[0] == sum(rows for rows, _ in weight.parts.values())
    assert_agrees_with_transformers(tmp_path, ranks)


def test_experts_with_biases_are_summed_once_for_each_token(tmp_path):
    ranks = load_ranks(published.write_checkpoint(tmp_path, "gpt_oss"), 2)
    assert_agrees_with_transformers(tmp_path, ranks)
    model, _ = ranks[0]
    assert set(model.parallel_state.tp_group.reduced_widths) == {model.hidden_size}
