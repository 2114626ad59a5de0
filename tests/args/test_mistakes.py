"""No setting is silently dropped or misread: each is used, refused, or named in a warning."""

import json

import pytest

from stoker.args import speculative
from stoker.args.flags import FLAGS, GROUPS
from stoker.args.json_keys import SCHEMAS
from stoker.config import Secret, StructuredOutputsConfig
from stoker.engine.generation_config import LogitsProcessorConfig
from stoker.ipc.model_info import ModelInfo
from stoker.models.layers.rotary_embedding import RopeConfig
from stoker.multimodal.registry import MultiModalRegistry
from stoker.sampling_params import SamplingDefaults
from tests.args.command_lines import config_of, error_of, notices_of

KEY = "s3cr3t"
JSON_FLAGS = [flag.name for flag in FLAGS if flag.arg_type.is_json]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "f.yaml").write_text(text)
        return "m --config f.yaml"

    return write


@pytest.mark.parametrize("parent", JSON_FLAGS)
def test_a_security_flag_inside_any_json_flag_is_refused(file, parent):
    names = [flag.name[2:] for flag in GROUPS["security"]]
    for name in (*names, "hf-token", "api_key", "API_KEY", "apiKey", "api-keys", "ssl_certfile"):
        for nesting, indent in (("  a: 1", "  "), ("  a:", "    ")):
            message = error_of(file(f"{parent[2:]}:\n{nesting}\n{indent}{name}: {KEY}"))
            assert message.startswith("f.yaml, line 3: ")
            assert "Did you mean the flag" in message
            assert KEY not in message
        for typed in (f"{parent}.{name} {KEY}", f"{parent} '{json.dumps({name: KEY})}'"):
            message = error_of(f"m {typed}")
            assert "Did you mean the flag" in message
            assert KEY not in message


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("hf-overrides:\n  max-model-len: 8", 2, "the flag --max-model-len"),
        ("default-chat-template-kwargs:\n  max_num_seqs: 8", 2, "the flag --max-num-seqs"),
        ("compilation-config:\n  mode: 3\n  host: 127.0.0.1", 3, "the flag --host"),
        (f"chat-template: |\n  {{{{ 1 }}}}\n  api-key: {KEY}", 1, "--api-key on line 3"),
        (f"served-model-name:\n  - a\n  - api-key: {KEY}", 1, "api-key on line 3 is a flag"),
        (f"served-model-name: a\n  api-key {KEY}", 1, "runs on to line 2"),
        (f"served-model-name: a\n  api-key: {KEY}", 2, "indented too far"),
        (f"hf-overrides: {{api-key:{KEY}}}", 1, "the flag --api-key"),
        ("override-generation-config:\ntemperature: 0", 2, "under `override-generation-config:`"),
        ("override-generation-config:\n  Top_P: 0.5", 2, "mean top_p?"),
        ("override-generation-config:\n  temprature: 0", 2, "mean temperature?"),
        ("override-generation-config:\n  max_tokens: 5", 2, "mean max_new_tokens?"),
        ("seed: 1\noverride-generation-config.top-k: 5", 2, "mean top_k?"),
        ("hf-overrides:\n  rope_scaling: {}\n  factor: 4", 3, "directly under rope_"),
        ("hf-overrides:\n  rope_scaling:\n    Factor: 4", 3, "mean factor?"),
        ("default-chat-template-kwargs:\n  enable-thinking: false", 2, "mean enable_thinking?"),
        ("default-chat-template-kwargs:\n  enable_thinking: 'false'", 2, "takes for true"),
        ("default-chat-template-kwargs:\n  language: no", 2, "as booleans"),
        ("speculative-config:\n  Method: ngram", 2, "mean method?"),
        ("limit-mm-per-prompt:\n  images: 0", 2, "mean image?"),
        ("limit-mm-per-prompt:\n  image:\n  count: 0", 3, "directly under image"),
        (f"api-key: {KEY}\nport: 1\napi-key: {KEY}2", 3, "first on line 1"),
        ("max-model-len: 1\nmax_model_len: 2", 2, "first on line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", 2, "first on line 1"),
        ("hf-overrides:\n  a: 1\n  a: 2", 3, "first on line 2"),
        ("max-num-seqs: 0500", 1, "octal"),
        ("override-generation-config:\n  top_k: 050", 2, "octal"),
        ("stall-timeout: 1:30", 1, "base 60"),
        ("hf-overrides:\n  a: 12:30", 2, "base 60"),
        ("kv-store: off", 1, "as booleans"),
        ("api-key: no", 1, "as booleans"),
        ("api-key: ${VLLM_API_KEY}", 1, "Set VLLM_API_KEY"),
        (f"api-key: [a, '${{K:-{KEY}}}']", 1, "holds a variable"),
        (f"api-key: $my_{KEY}", 1, "holds a variable"),
        ("api-key: $apiKey", 1, "holds a variable"),
        ("api-key: ${{ secrets.KEY }}", 1, "holds a variable"),
        ("api-key: ${ KEY }", 1, "holds a variable"),
        ("kv-store: /data/run_$id", 1, "holds a variable"),
        ("kv-store: /data/run$ID", 1, "holds a variable"),
        ("api-key: sk-$SUFFIX", 1, "holds a variable"),
        ("api-key: '{{ vault_key }}'", 1, "holds a variable"),
        ("hf-token: $(TOKEN)", 1, "Set HF_TOKEN"),
        ("download-dir: $HOME/models", 1, "holds a variable"),
        ("allowed-origins: ['${ORIGIN}']", 1, "holds a variable"),
        ("default-chat-template-kwargs:\n  name: ${NAME}", 2, "name holds a variable"),
    ],
)
def test_a_mistake_in_the_file_is_refused_with_its_line(file, text, line, expected):
    message = error_of(file(text))
    assert message.startswith(f"f.yaml, line {line}: ")
    assert expected in message
    assert KEY not in message


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("""--hf-overrides '{"a": {"b": 1, "b": 2}}'""", "b is given more than once"),
        ("""--hf-overrides.a '{"b": 1, "b": 2}'""", "b is given more than once"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "both whole and key by key"),
        ("--hf-overrides.a.b 2 --hf-overrides.a 1", "both whole and key by key"),
        ("--default-chat-template-kwargs.enable_thinking no", "takes for true"),
        ("--limit-mm-per-prompt 4", "expected JSON"),
        ("--limit-mm-per-prompt Image=4", "mean image?"),
        ("--limit-mm-per-prompt image=4,image=0", "more than once"),
        ("""--additional-config "{'api-key': 'a'}" """, "the flag --api-key"),
        ("--api-key '${KEY}'", "holds a variable"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused(flags, expected):
    assert expected in error_of(f"m {flags}")


@pytest.mark.parametrize("typed", ["--hf-overrides {}", "--hf-overrides.a 1"])
def test_a_flag_is_not_lost_with_a_value_that_the_command_line_overrides(file, typed):
    line = file(f"hf-overrides:\n  api-key: {KEY}")
    assert "line 2: --hf-overrides: api-key has no effect" in error_of(f"{line} {typed}")


def test_an_unexpanded_key_in_the_environment_is_refused():
    assert "holds a variable" in error_of("m", VLLM_API_KEY="$(KEY)")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            "override-generation-config: {do_sample: true, bos_token_id: 1}",
            "do_sample, bos_token_id",
        ),
        ("speculative-config: {method: ngram, enforce_eager: true}", "enforce_eager"),
        ("limit-mm-per-prompt: {image: {count: 1, width: 9}, video: 0}", "width, video"),
        ("structured-outputs-config: {backend: xgrammar}", "backend"),
        ("default-chat-template-kwargs: {add_generation_prompt: false}", "add_generation_prompt"),
        (
            "additional-config: {scheduler: {enable_chunked_prefill: true}}",
            "enable_chunked_prefill",
        ),
        ("hf-overrides: {max_model_len: 8}", "does not set the flag --max-model-len"),
        ("hf-overrides: {rope_theta: 9}\nrope-theta: 8", "overrides the key rope_theta"),
        (
            "default-chat-template-kwargs:\n  enable_thinking:",
            "line 2: enable_thinking has no value",
        ),
        ("ssl-certfile:", "--ssl-certfile has no value"),
    ],
)
def test_a_key_that_is_not_used_is_named(file, text, named):
    assert named in " ".join(notices_of(file(text)))


def test_settings_for_images_are_named_if_the_model_takes_none(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    config = config_of("m --mm-processor-kwargs.max_pixels 9")
    registry = MultiModalRegistry(config, tmp_path, None, {})
    registry.set_model_info(ModelInfo(64, 8, 8))
    assert registry.pipeline is None
    assert "--mm-processor-kwargs is ignored" in caplog.text


def test_what_only_resembles_a_mistake_is_read(file):
    line = file(
        "api-key: [pa$$w0rd, a$Bc, $2b$10$x, $ecret123, a-$Xk3fQ9, '0500', 'no']\n"
        "kv-store: /data/a$b\n"
        "port: '08'\n"
        "chat-template: |\n  model: {{ '$x' }}\n"
        "default-chat-template-kwargs: {enable_thinking: no, a: 'no', b: '0500', c: 'Pay $USD 5'}\n"
    )
    config = config_of(line)
    assert config.http.api_keys == tuple(
        map(Secret, ["pa$$w0rd", "a$Bc", "$2b$10$x", "$ecret123", "a-$Xk3fQ9", "0500", "no"])
    )
    assert config.kv_store.directories == ("/data/a$b",)
    assert (config.http.port, config.chat.chat_template) == (8, "model: {{ '$x' }}\n")
    kwargs = {"enable_thinking": False, "a": "no", "b": "0500", "c": "Pay $USD 5"}
    assert (config.chat.default_chat_template_kwargs, notices_of(line)) == (kwargs, [])


@pytest.mark.parametrize(
    ("flag", "struct", "more"),
    [
        (
            "--override-generation-config",
            SamplingDefaults,
            {"max_new_tokens", "eos_token_id", *LogitsProcessorConfig.__struct_fields__},
        ),
        ("--rope-scaling", RopeConfig, {"type"}),
        ("--speculative-config", speculative._SpeculativeKeys, set()),
        (
            "--structured-outputs-config",
            StructuredOutputsConfig,
            {"reasoning_parser", "reasoning_parser_plugin"},
        ),
    ],
)
def test_each_schema_lists_exactly_the_keys_that_are_read(flag, struct, more):
    assert set(SCHEMAS[flag].used) == {*struct.__struct_fields__, *more}
