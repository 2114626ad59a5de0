"""Every encoder family, with every head, against transformers on tiny checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.errors import CheckpointError, UsageError, WillNotFit
from tests.support.oracle import load_model, random_ids
from tests.support.pooling_models import LoadedModel, assert_close, set_up
from tests.support.tiny import write_json
from tests.support.tiny_pooling import ENCODERS, MAX_LEN, tiny_pooling_model

PAD = 1
# The longest uses every position. Padding tokens in a text shift RoBERTa's and MPNet's positions.
SEQUENCES = [random_ids(37, 0), [PAD, 9, PAD, PAD, 8, 7], [5], [6] * 3 + random_ids(MAX_LEN - 3, 1)]
TASKS = {"base": "token_embed", "mlm": "token_embed"}
TASKS |= {"classify": "classify", "ner": "token_classify"}


@torch.inference_mode()
def run_transformers(directory, sequences, *, base=False, **inputs):
    model = load_model(directory)
    model = model.base_model if base else model
    return [model(torch.tensor([ids]), **inputs)[0][0] for ids in sequences]


def assert_agrees(directory, head):
    actual = LoadedModel(directory).pool(SEQUENCES, task=TASKS[head], use_activation=False)
    assert_close(actual, run_transformers(directory, SEQUENCES, base=head == "mlm"))


def change_config(directory, **changes):
    path = directory / "config.json"
    write_json(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize("head", TASKS)
@pytest.mark.parametrize("family", ENCODERS)
def test_outputs_are_those_of_transformers(tmp_path, family, head):
    assert_agrees(tiny_pooling_model(tmp_path, f"{family}_{head}"), head)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("bert", {"hidden_act": "relu", "hidden_size": 72, "num_attention_heads": 3}),
        ("roberta", {"hidden_act": "silu", "pad_token_id": 0}),
        ("distilbert", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("modernbert", {"classifier_pooling": "cls", "classifier_activation": "silu"}),
        ("modernbert", dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)),
        ("modernbert", {"classifier_bias": True, "global_attn_every_n_layers": 2}),
        ("modernbert", {"sliding_window": 3}),
        (
            "modernbert",
            {
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "local_attention": 7,
                "rope_parameters": {
                    "full_attention": {"rope_type": "default", "rope_theta": 300.0},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
                },
            },
        ),
    ],
)
def test_the_config_is_followed(tmp_path, family, changes):
    assert_agrees(tiny_pooling_model(tmp_path, f"{family}_classify", **changes), "classify")


def test_the_second_text_of_a_pair_has_its_token_type(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_rerank")
    ids, types = SEQUENCES[0], torch.tensor([[0] * 10 + [1] * 27])
    (logit,) = run_transformers(directory, [ids], token_type_ids=types)
    assert_close(LoadedModel(directory).pool([ids], second_segment_start=10), [logit.sigmoid()])


def test_a_bare_encoder_gives_its_first_token_normalized(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_base")
    first_rows = [each[0] for each in run_transformers(directory, SEQUENCES)]
    assert_close(LoadedModel(directory).pool(SEQUENCES), [row / row.norm() for row in first_rows])


def test_a_classifier_converts_to_an_embedder(tmp_path):
    directory = tiny_pooling_model(tmp_path, "distilbert_classify")
    flags = "--convert embed --pooler-config.pooling_type MEAN --pooler-config.normalize false"
    means = [each.mean(0) for each in run_transformers(directory, SEQUENCES, base=True)]
    assert_close(LoadedModel(directory, flags).pool(SEQUENCES), means)


@pytest.mark.parametrize(
    ("changes", "flags", "activate"),
    [
        ({}, "", lambda x: x.softmax(-1)),
        ({"problem_type": "multi_label_classification"}, "", torch.sigmoid),
        ({"problem_type": "regression"}, "", lambda x: x),
        ({"sbert_ce_default_activation_function": "torch.nn.Identity"}, "", lambda x: x),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, "", torch.sigmoid),
        ({}, "--pooler-config.softmax false", lambda x: x),
        ({}, "--pooler-config.normalize false", lambda x: x.softmax(-1)),
        (
            {"problem_type": "multi_label_classification"},
            "--pooler-config.logit_mean 0.5 --pooler-config.logit_sigma 2",
            lambda x: ((x - 0.5) / 2).sigmoid(),
        ),
    ],
)
def test_the_activation_of_scores(tmp_path, changes, flags, activate):
    directory = tiny_pooling_model(tmp_path, "bert_classify", **changes)
    expected = map(activate, run_transformers(directory, SEQUENCES[:2]))
    assert_close(LoadedModel(directory, flags).pool(SEQUENCES[:2]), expected)


def test_old_names_and_buffers_are_read_from_a_pickle(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_ner")
    expected = LoadedModel(directory).pool(SEQUENCES)
    tensors = {"bert.embeddings.position_ids": torch.arange(MAX_LEN)[None]}
    tensors["bert.pooler.dense.bias"] = torch.zeros(4)
    for name, tensor in load_file(directory / "model.safetensors").items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[name] = tensor
    torch.save(tensors, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    assert_close(LoadedModel(directory).pool(SEQUENCES), expected, tolerance=0)


def test_a_tensor_that_nothing_reads_is_refused(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_base")
    path = directory / "model.safetensors"
    extra = "encoder.layer.0.attention.self.distance_embedding.weight"
    save_file(load_file(path) | {extra: torch.zeros(4)}, directory / "other")
    (directory / "other").replace(path)
    with pytest.raises(CheckpointError, match=extra):
        LoadedModel(directory)


@pytest.mark.parametrize("quantization", ["w8a8", "w4a8", "fp8"])
def test_quantized_embeddings_are_near_the_floats(tmp_path, quantization):
    directory = tiny_pooling_model(tmp_path, "mpnet_embed")
    (floats,), (quantized,) = (
        LoadedModel(directory, flags).pool(SEQUENCES[:1]) for flags in ("", f"-q {quantization}")
    )
    assert 0.98 < floats @ quantized < 1 - 1e-6


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bert_base", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert_base", {"hidden_act": "mish"}, "hidden_act"),
        ("bert_base", {"is_decoder": True}, "is_decoder"),
        ("bert_base", {"num_attention_heads": 5}, "does not divide"),
        ("bert_base", {"auto_map": {"AutoModel": "code.BertModel"}}, "runs no code"),
        ("bert_base", {"architectures": ["BertForQuestionAnswering"]}, "--convert embed"),
        ("bert_base", {"model_type": "deberta-v2"}, "cannot pool the model type 'deberta-v2'"),
        ("bert_base", {"model_type": "electra"}, "cannot pool the model type 'electra'"),
        ("bert_rerank", {"sbert_ce_default_activation_function": "os.abort"}, "os.abort"),
        ("mpnet_base", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("modernbert_base", {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling"),
    ],
)
def test_an_unsupported_config_is_refused(tmp_path, name, changes, message):
    directory = tiny_pooling_model(tmp_path, name)
    change_config(directory, **changes)
    with pytest.raises(CheckpointError, match=message):
        set_up(directory)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp 2", "Use --data-parallel-size"),
        ("-pp 2", "Use --data-parallel-size"),
        ("--kv-offloading-size 1", "no KV cache"),
        ("--spec-method ngram --spec-tokens 3", "no tokens to speculate on"),
        ("--model-impl transformers", "only decoders"),
        ("--max-model-len 513", "no positions past 512"),
        ("--hf-overrides.hiden_act relu", "Did you mean hidden_act"),
        ("--pooler-config.task classify", "has embed and token_embed"),
        ("--pooler-config.dimensions 65", "have 64 dimensions"),
        ("--pooler-config.logit_mean 1", "logit_mean would change nothing"),
    ],
)
def test_a_flag_that_an_encoder_cannot_follow_is_refused(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        set_up(tiny_pooling_model(tmp_path, "roberta_embed"), flags)


def test_a_step_has_room_for_the_longest_input(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_embed")
    plans = [
        set_up(directory, flags).plan
        for flags in ("", "--max-num-batched-tokens 100", "--max-model-len 400")
    ]
    sizes = [(plan.max_model_len, plan.max_num_batched_tokens) for plan in plans]
    assert sizes == [(256, 2048), (256, 256), (400, 2048)]
    assert "no KV cache" in plans[0].summary
    with pytest.raises(WillNotFit, match="smaller model"):
        set_up(directory, "--gpu-memory-utilization 0.00001")
