"""The names of a checkpoint's small files that Stoker reads. A name may be a glob pattern."""

MODEL = ("config.json", "generation_config.json")
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's.
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
# What quantizers write beside config.json, in place of a quantization_config in it.
QUANTIZATION = ("quantize_config.json", "hf_quant_config.json")
ASCEND_QUANTIZATION = "quant_model_description*.json"

# sentence-transformers' files. Each of its later modules has a subfolder with a config.json.
MODULES = "modules.json"
SENTENCE_TRANSFORMER = "config_sentence_transformers.json"
TRANSFORMER_MODULE = (  # The first that exists counts.
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_xlm-roberta_config.json",
)

TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
TIKTOKEN = "tiktoken.model"
# A tokenizer is built from these when there is no tokenizer.json.
SLOW_TOKENIZER = (
    TIKTOKEN,
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)
# A tokenizer has at least one of these.
VOCABULARY = (
    "tokenizer.json",
    TIKTOKEN,
    "tekken.json",
    "tokenizer.model",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.txt",
)

TEMPLATE = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
