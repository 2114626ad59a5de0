"""The helpers that programs import from vLLM beside its engines."""

import ipaddress
import json
import shutil

import psutil
import pytest

from stoker import EngineArgs
from stoker.renderers.hf import resolve_chat_template
from stoker.tokenizers import get_tokenizer
from stoker.utils.network_utils import get_ip
from tests.support.tiny import TEMPLATE


def test_get_tokenizer_passes_keywords_on_and_truncates_on_the_left(tiny):
    tokenizer = get_tokenizer(tiny(), tokenizer_mode="auto", revision=None, pad_token="</s>")
    assert (tokenizer.pad_token, tokenizer.truncation_side) == ("</s>", "left")
    assert get_tokenizer(tiny(), truncation_side="right").truncation_side == "right"
    with pytest.raises(ValueError, match="lacks tokenizer_mode='mistral'"):
        get_tokenizer(tiny(), tokenizer_mode="mistral")


def test_a_chat_template_comes_from_the_caller_the_tokenizer_or_the_processor(tiny, tmp_path):
    def resolve(directory, given=None):
        model_config = EngineArgs(model=directory).create_model_config()
        tokenizer = get_tokenizer(model_config.tokenizer)
        return resolve_chat_template(tokenizer, given, None, model_config=model_config)

    assert resolve(tiny(), "{{ given }}") == "{{ given }}"
    assert resolve(tiny()) == TEMPLATE

    model = shutil.copytree(tiny(), tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    assert resolve(model) is None

    (model / "chat_template.json").write_text('{"chat_template": "{{ processor }}"}')
    assert resolve(model) == "{{ processor }}"


def test_get_ip_is_the_variable_or_an_address_of_this_machine(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.9")
    assert get_ip() == "127.0.0.9"
    monkeypatch.delenv("VLLM_HOST_IP")
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    assert str(ipaddress.IPv4Address(get_ip())) in own
