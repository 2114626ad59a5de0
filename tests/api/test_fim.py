"""Fill-in-the-middle: the prompt of each format, and `suffix` on a server's completions."""

import shutil

import openai
import pytest

from stoker.engine.fim import FimPromptBuilder
from stoker.engine.request import GenerationRequest, SamplingFields
from stoker.errors import RequestError
from stoker.text.fim import find_fim_tokens
from stoker.text.tokenizer import Tokenizer
from tests.support.server import Server
from tests.support.tiny import write_tokenizer

# The openai package marks its client for completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PREFIX, SUFFIX = "the first(", ")\n and the last"
QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
DEEPSEEK = [f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")]
# Each format's tokens, and its prompt as the publisher writes it.
PSM = "{0}{prefix}{1}{suffix}{2}"
FORMATS = {
    "qwen": (QWEN, PSM),
    "starcoder": (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], PSM),
    "santacoder": (["<fim-prefix>", "<fim-suffix>", "<fim-middle>"], PSM),
    "deepseek": (DEEPSEEK, PSM),
    "glm": (["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"], PSM),
    "falcon": (["<|prefix|>", "<|suffix|>", "<|middle|>"], PSM),
    "seed": (["<[fim-suffix]>", "<[fim-prefix]>", "<[fim-middle]>"], "{0}{suffix}{1}{prefix}{2}"),
    "codellama": (["▁<PRE>", "▁<SUF>", "▁<MID>"], "{0}{space}{prefix}{1}{suffix}{2}"),
    "codestral": (["[SUFFIX]", "[PREFIX]", "[MIDDLE]"], "{0}{suffix}{1}{space}{prefix}"),
}


def build_prompt(directory):
    tokenizer = Tokenizer(directory)
    request = GenerationRequest(
        prompts=[PREFIX], sampling_fields=SamplingFields(), add_special_tokens=True, suffix=SUFFIX
    )

    def encode(text, request, _):
        return tokenizer.encode(text, special=request.add_special_tokens)

    tokens = find_fim_tokens(tokenizer)
    return FimPromptBuilder(request, tokenizer, tokens, encode, None).build(PREFIX)


@pytest.mark.parametrize("byte_level", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_the_prompt_is_the_publishers(tmp_path, name, byte_level):
    tokens, layout = FORMATS[name]
    tokenizer = write_tokenizer(tmp_path, byte_level, special=tokens)
    text = layout.format(*tokens, prefix=PREFIX, suffix=SUFFIX, space="" if byte_level else " ")
    assert build_prompt(tmp_path) == tokenizer.encode(text).ids


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    directory = shutil.copytree(tiny(), tmp_path_factory.mktemp("fim") / "model")
    return directory, write_tokenizer(directory, special=QWEN)


@pytest.fixture(scope="module")
def complete(model):
    with Server(model[0], "--max-model-len", 128) as server:
        completions = server.client().completions

        def complete(prompt=PREFIX, **fields):
            fields = {"temperature": 0, "max_tokens": 4, "return_token_ids": True} | fields
            return completions.create(model="", prompt=prompt, extra_body=fields)

        yield complete


def write_prompt(prefix=PREFIX, suffix=SUFFIX):
    return PSM.format(*QWEN, prefix=prefix, suffix=suffix)


def test_a_suffix_gives_the_completion_of_the_written_prompt(complete, model):
    expected = complete(write_prompt())
    reply = complete(suffix=SUFFIX)
    assert (reply.choices, reply.usage) == (expected.choices, expected.usage)

    prompts = [PREFIX, *(model[1].encode(PREFIX, add_special_tokens=s).ids for s in (True, False))]
    texts = [choice.text for choice in complete(prompts, suffix=SUFFIX).choices]
    assert texts == [expected.choices[0].text] * 3


def test_the_prompt_or_the_suffix_may_be_empty(complete):
    assert complete("", suffix=SUFFIX).choices == complete(write_prompt(prefix="")).choices
    assert complete(suffix="").choices == complete().choices


@pytest.mark.parametrize("token", [QWEN[0], QWEN[3]])
def test_the_formats_tokens_end_the_middle(complete, model, token):
    bias = {"logit_bias": {model[1].token_to_id(token): 100}}
    for suffix in (SUFFIX, ""):
        (choice,) = complete(suffix=suffix, **bias).choices
        assert (choice.text, choice.finish_reason) == ("", "stop")
    for fields in ({}, {"suffix": SUFFIX, "ignore_eos": True}):
        assert complete(**fields, **bias).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("prefix", "suffix", "kept"),
    [
        ("0" * 9000 + "123456", "78" + "9" * 9000, ("123456", "78")),
        ("1", "23456789", ("1", "2345678")),
        ("12345678", "9", ("2345678", "9")),
        ("1", "2", ("1", "2")),
    ],
    ids=["both", "suffix", "prefix", "neither"],
)
def test_truncation_keeps_the_text_around_the_middle(complete, model, prefix, suffix, kept):
    (choice,) = complete(prefix, suffix=suffix, truncate_prompt_tokens=12).choices
    assert choice.prompt_token_ids == model[1].encode(write_prompt(*kept)).ids


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"echo": True}, "suffix"),
        ({"suffix": [1]}, "suffix"),
        ({"suffix": "9" * 9000}, "suffix"),
        ({"suffix": "9" * 125}, "prompt"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, "truncation_side"),
    ],
)
def test_what_cannot_go_with_a_suffix_is_refused_by_name(complete, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        complete(**{"suffix": SUFFIX} | fields)
    assert error.value.param == param


def test_a_tokenizer_without_the_tokens_refuses_a_suffix(tmp_path):
    write_tokenizer(tmp_path, special=QWEN[:2])
    with pytest.raises(RequestError, match="tokenizer has no tokens for it"):
        build_prompt(tmp_path)
