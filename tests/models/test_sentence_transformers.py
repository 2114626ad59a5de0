"""Checkpoints that sentence-transformers saves, against what it computes from them."""

import json

import pytest
import torch

from stoker.checkpoint.checksums import model_checksums
from stoker.errors import CheckpointError
from tests.support import tiny as tiny_models
from tests.support.pooling_models import LoadedModel, assert_close, set_up
from tests.support.tiny import write_json
from tests.support.tiny_pooling import HIDDEN, tiny_pooling_model, write_modules

TEXTS = ["hello world", "", "the red engine and the green train 123 " * 3]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPT = "what you: "


@pytest.fixture(scope="module")
def library():
    """sentence-transformers, which takes seconds to import."""
    import sentence_transformers

    torch.manual_seed(0)
    return sentence_transformers


@pytest.fixture(scope="module")
def modules(library):
    return library.sentence_transformer.modules


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(tiny_pooling_model(tmp_path_factory.mktemp("base"), "bert_base"))


def save(model, directory, **options):
    model.save(str(directory), create_model_card=False, **options)
    return directory


def tokenize(model, inputs):
    return [model.preprocess([each])["input_ids"][0].tolist() for each in inputs]


def assert_embeds_alike(library, directory):
    model = library.SentenceTransformer(str(directory), device="cpu")
    ours = LoadedModel(directory)
    assert_close(ours.pool(tokenize(model, TEXTS)), model.encode(TEXTS, batch_size=1))
    assert ours.max_model_len == model.max_seq_length
    assert ours.info.output_size == model.get_embedding_dimension()


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode(library, modules, base, tmp_path, include_prompt):
    pooling = modules.Pooling(HIDDEN, MODES[::-1], include_prompt=include_prompt)
    model = library.SentenceTransformer(
        modules=[modules.Transformer(base), pooling],
        prompts={"query": PROMPT},
        default_prompt_name="query",
    )
    ours = LoadedModel(save(model, tmp_path))
    assert (ours.info.default_prompt_name, ours.info.prompts["query"]) == ("query", PROMPT)
    assert ours.info.include_prompt == include_prompt

    (prompt_ids,) = tokenize(model, [PROMPT])
    actual = ours.pool(
        tokenize(model, [PROMPT + text for text in TEXTS]),
        num_excluded_tokens=0 if include_prompt else len(prompt_ids) - 1,
    )
    assert_close(actual, model.encode(TEXTS, batch_size=1))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_dense_layers_and_norms(library, modules, base, tmp_path, safe_serialization):
    norm = modules.LayerNorm(24)
    torch.nn.init.normal_(norm.norm.weight)
    model = library.SentenceTransformer(
        modules=[
            modules.Transformer(base, max_seq_length=100),
            modules.Pooling(HIDDEN, ["cls", "mean"]),
            modules.Dense(2 * HIDDEN, 48),
            modules.Dropout(),
            modules.Dense(48, 48, activation_function=torch.nn.GELU(), use_residual=True),
            modules.Dense(48, 24, bias=False, activation_function=None, use_residual=True),
            norm,
            modules.Normalize(),
        ]
    )
    assert_embeds_alike(library, save(model, tmp_path, safe_serialization=safe_serialization))


@pytest.mark.parametrize("name", ["mpnet_mlm", "qwen3_embed"])
def test_the_files_of_older_versions(library, tmp_path, name):
    directory = tiny_pooling_model(tmp_path, name)
    modes = ["weightedmean_tokens", "max_tokens", "cls_token"]
    write_modules(directory, *modes, normalize=False, max_seq_length=90)
    assert_embeds_alike(library, directory)


def test_a_saved_truncation_is_the_default_cut(library, modules, base, tmp_path):
    layers = [modules.Transformer(base), modules.Pooling(HIDDEN), modules.Normalize()]
    model = library.SentenceTransformer(modules=layers, truncate_dim=16)
    ours = LoadedModel(save(model, tmp_path))
    expected = model.encode(TEXTS, normalize_embeddings=True)
    assert_close(ours.pool(tokenize(model, TEXTS)), expected)
    assert ours.info.matryoshka_dimensions == ()


@pytest.mark.parametrize("kind", ["classifier", "raw logits", "modules", "causal"])
def test_a_saved_cross_encoder(library, modules, base, tmp_path, kind):
    source = tmp_path / "source"
    if kind == "modules":
        dense = modules.Dense(HIDDEN, 1, activation_function=None, module_output_name="scores")
        layers = [modules.Transformer(base), modules.Pooling(HIDDEN, "cls"), dense]
        model = library.CrossEncoder(modules=layers)
    elif kind == "causal":
        tiny_models.write_checkpoint(source, "qwen3", torch_dtype="float32")
        tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
        write_json(source / "tokenizer_config.json", tokens)
        transformer = modules.Transformer(str(source), transformer_task="text-generation")
        score = library.cross_encoder.modules.LogitScore(true_token_id=7, false_token_id=90)
        model = library.CrossEncoder(modules=[transformer, score])
    else:
        activation = torch.nn.Identity() if kind == "raw logits" else None
        tiny_pooling_model(source, "roberta_rerank")
        model = library.CrossEncoder(str(source), activation_fn=activation, max_length=200)
    ours = LoadedModel(save(model, tmp_path / "saved"))

    pair = ("hello you", TEXTS[2])
    second_start = 4 if kind == "modules" else None
    actual = ours.pool(tokenize(model, [pair]), second_segment_start=second_start)
    assert_close(actual, [model.predict([pair])])
    assert ours.max_model_len == model.max_seq_length


def test_a_module_s_files_are_watched_and_hashed(library, modules, base, tmp_path):
    def save_with_new_dense():
        layers = [modules.Transformer(base), modules.Pooling(HIDDEN), modules.Dense(HIDDEN, 8)]
        return LoadedModel(save(library.SentenceTransformer(modules=layers), tmp_path))

    first, second = save_with_new_dense(), save_with_new_dense()
    changed = [path for path in first.checksums if first.checksums[path] != second.checksums[path]]
    assert changed == [str(tmp_path / "2_Dense/model.safetensors")]
    assert first.identity.fingerprint != second.identity.fingerprint
    assert str(tmp_path / "1_Pooling/config.json") in model_checksums([tmp_path])

    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"Cannot read .*2_Dense/model\.safetensors"):
        LoadedModel(tmp_path)


def test_files_saved_on_windows_are_read(tmp_path):
    directory = tiny_pooling_model(tmp_path, "bert_embed")
    expected = set_up(directory).model_info
    for path in directory.rglob("*.json"):
        path.write_bytes(f"\n{path.read_text()}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert set_up(directory).model_info == expected


def module(kind, path):
    return {"path": path, "type": f"sentence_transformers.models.{kind}"}


FIRST = [module("Transformer", ""), module("Pooling", "1_Pooling")]
DENSE = {"in_features": HIDDEN, "out_features": 8}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", {}, "not a valid list of modules"),
        ("modules.json", [*FIRST, module("LSTM", "2_LSTM")], "LSTM' at '2_LSTM', which Stoker"),
        ("modules.json", [{"path": "", "type": "custom.Transformer"}], "custom.Transformer"),
        ("modules.json", [*FIRST, module("Dense", "../other")], "outside the checkpoint"),
        ("modules.json", [*FIRST, module("Normalize", "2"), module("Dense", "3")], "in that place"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Dense/config.json", DENSE | {"in_features": 32}, "of 32 values, and is given 64"),
        ("2_Dense/config.json", DENSE | {"activation_function": "os.abort"}, "os.abort"),
        ("2_Dense/config.json", DENSE | {"module_input_name": "token_embeddings"}, "module_input"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, file, content, message):
    directory = tiny_pooling_model(tmp_path, "bert_embed")
    (directory / "2_Dense").mkdir()
    write_json(directory / "2_Dense/config.json", DENSE)
    write_json(directory / "modules.json", [*FIRST, module("Dense", "2_Dense")])
    (directory / file).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=message):
        set_up(directory)
