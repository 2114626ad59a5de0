"""Writes tiny pooling checkpoints with random weights, in the published layouts."""

import string
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny
from tests.support.tiny import VOCAB, WORDS, write_json

HIDDEN = 64
MAX_LEN = 512  # Of the encoders' positions.
MAX_SEQ_LENGTH = 256  # In sentence-transformers' files.
NER_LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTIMENTS = ["NEGATIVE", "NEUTRAL", "POSITIVE"]
QUERY_PROMPT = "what this: "
FALSE_TOKEN, TRUE_TOKEN = "n", "y"
# As vLLM's examples run Qwen3-Reranker, for "qwen3_original_rerank".
RERANKER_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": [FALSE_TOKEN, TRUE_TOKEN],
    "is_original_qwen3_reranker": True,
}

BERT = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 160}
BERT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": MAX_LEN}
ROBERTA = BERT | {"max_position_embeddings": MAX_LEN + 2, "pad_token_id": 1, "layer_norm_eps": 1e-5}
DISTILBERT = {"vocab_size": VOCAB, "dim": HIDDEN, "hidden_dim": 160, "n_layers": 2, "n_heads": 4}
MODERNBERT = BERT | {"num_hidden_layers": 4, "local_attention": 16, "classifier_pooling": "mean"}
MODERNBERT |= {"global_rope_theta": 5000.0, "local_rope_theta": 100.0, "pad_token_id": 1}
MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
# By model_type: the start of transformers' class names, and the config.
ENCODERS = {
    "bert": ("Bert", BERT | {"pad_token_id": 1}),
    "roberta": ("Roberta", ROBERTA | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRoberta", ROBERTA | {"type_vocab_size": 1}),
    "mpnet": ("MPNet", ROBERTA),
    "distilbert": ("DistilBert", DISTILBERT | {"max_position_embeddings": MAX_LEN}),
    "modernbert": ("ModernBert", MODERNBERT),
}
# By the end of a model's name: the end of its class name, and its labels.
HEADS = {
    "base": ("Model", []),
    "embed": ("Model", []),  # With sentence-transformers' files.
    "mlm": ("ForMaskedLM", []),
    "rerank": ("ForSequenceClassification", ["LABEL_0"]),
    "classify": ("ForSequenceClassification", SENTIMENTS),
    "ner": ("ForTokenClassification", NER_LABELS),
}


def tiny_pooling_model(directory: Path, name: str, **changes) -> Path:
    """Write the model named FAMILY_HEAD, such as bert_embed, with these changes to its config.

    A family is an encoder's model_type, or one of `tiny.FAMILIES`. "qwen3_original_rerank" is a
    causal model, whose config has what vLLM's examples pass as overrides.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if name == "qwen3_original_rerank":
        changes = {"tie_word_embeddings": True, "torch_dtype": "float32"} | changes
        tiny.write_checkpoint(directory, "qwen3", **changes)
        config = tiny.describe("qwen3", **changes) | RERANKER_OVERRIDES
        write_json(directory / "config.json", config)
        return directory
    family, _, head = name.rpartition("_")
    if family in ENCODERS:
        _write_encoder(directory, family, head, changes)
    else:
        _write_decoder(directory, family, head, changes)
    return directory


def write_modules(directory, *modes, normalize=True, prompts=None, **transformer):
    """Add sentence-transformers' files, in the layout of its versions 2 to 4."""
    switches = {"cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "lasttoken"}
    pooling = {f"pooling_mode_{mode}": mode in modes for mode in sorted({*switches, *modes})}
    (directory / "1_Pooling").mkdir(exist_ok=True)
    write_json(directory / "1_Pooling/config.json", {"word_embedding_dimension": HIDDEN} | pooling)
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalize]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(directory / "modules.json", modules)
    settings = {"max_seq_length": MAX_SEQ_LENGTH, "do_lower_case": False} | transformer
    write_json(directory / "sentence_bert_config.json", settings)
    write_json(directory / "config_sentence_transformers.json", {"prompts": prompts or {}})


def _write_encoder(directory, family, head, changes):
    stem, config = ENCODERS[family]
    suffix, labels = HEADS[head]
    config = config | {"model_type": family, "architectures": [stem + suffix]}
    write_json(directory / "config.json", config | _describe_labels(labels) | changes)
    _write_wordpiece_tokenizer(directory, has_token_types=family == "bert")
    _write_weights(directory, family, stem + suffix)
    if head == "embed":
        write_modules(directory, "mean_tokens", prompts={"query": QUERY_PROMPT, "document": ""})


def _write_decoder(directory, family, head, changes):
    """An embedding model is like Qwen3-Embedding: a base model under a causal one's name."""
    suffix, labels = HEADS[head]
    config = tiny.describe(family, hidden_size=HIDDEN, torch_dtype="float32")
    class_name = config["architectures"][0].removesuffix("ForCausalLM") + suffix
    if head != "embed":
        config["architectures"] = [class_name]
    write_json(directory / "config.json", config | _describe_labels(labels) | changes)
    tiny.write_tokenizer(directory)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.TEMPLATE}
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    write_json(directory / "tokenizer_config.json", settings | tokens)
    _write_weights(directory, family, class_name)
    if head == "embed":
        write_modules(directory, "lasttoken", prompts={"query": QUERY_PROMPT, "document": ""})


def _describe_labels(labels):
    if not labels:
        return {}
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def _write_wordpiece_tokenizer(directory, has_token_types):
    """A lower-casing WordPiece of a few words, and of single ASCII characters."""
    special = {"cls": "[CLS]", "pad": "[PAD]", "sep": "[SEP]", "unk": "[UNK]", "mask": "[MASK]"}
    letters = string.ascii_lowercase + string.digits
    tokens = [*special.values(), *WORDS, *letters, *string.punctuation]
    tokens += [f"##{letter}" for letter in letters]
    tokenizer = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if has_token_types else "[CLS] $A [SEP] [SEP] $B [SEP]",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    inputs = ["input_ids", *["token_type_ids"] * has_token_types, "attention_mask"]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": MAX_LEN}
    settings |= {f"{role}_token": token for role, token in special.items()}
    write_json(directory / "tokenizer_config.json", settings | {"model_input_names": inputs})


def _write_weights(directory, family, class_name):
    """Names and shapes are taken from transformers, so that they check Stoker's."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(directory)
    with torch.device("meta"):
        state_dict = getattr(transformers, class_name)(config).state_dict()
    generator = torch.Generator().manual_seed(zlib.crc32(family.encode()))
    tensors = {
        name: tiny.draw(family, name, tensor.shape, generator).float()
        for name, tensor in state_dict.items()
    }
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
