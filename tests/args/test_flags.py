"""The flag table: its consistency, and the Config that each flag gives."""

import re
from pathlib import Path

import msgspec
import pytest

from stoker.args.base import Flag
from stoker.args.envs import ENV_VARS
from stoker.args.flags import FLAGS, GROUPS
from stoker.config import Config, HttpConfig, ModelConfig, Secret, TlsConfig
from tests.args.command_lines import config_of, error_of, notices_of

BARE = Config(model=ModelConfig(name="m"))


def fields_of(struct: type, prefix: str = "") -> set[str]:
    paths = set()
    for field in msgspec.structs.fields(struct):
        inner = TlsConfig if field.name == "tls" else field.type
        if isinstance(inner, type) and issubclass(inner, msgspec.Struct):
            paths |= fields_of(inner, f"{prefix}{field.name}.")
        paths.add(prefix + field.name)
    return paths


def test_the_tables_set_only_fields_that_exist() -> None:
    targets = {row.config_path for row in (*FLAGS, *ENV_VARS) if row.config_path}
    # test_observability.py and test_lora.py cover these, from which optional structs are built.
    optional = ("kv_events.", "tracing.", "lora.")
    targets = {path for path in targets if not path.startswith(optional)}
    assert {
        path
        for path in targets
        if not re.search(r"(hf_overrides|speculative|kv_store)\.|active|\.task", path)
    } <= fields_of(Config)


def test_no_name_is_used_twice() -> None:
    names = [name for row in (*FLAGS, *ENV_VARS) for name in row.names]
    assert len(names) == len(set(names))


def test_the_manual_names_exactly_the_flags_and_variables_in_the_tables() -> None:
    manual = (Path(__file__).parents[2] / "docs" / "flags.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`(-[\w-]+|[A-Z][A-Z\d_]+)", manual))
    known = {name for row in (*FLAGS, *ENV_VARS) for name in row.names}
    assert known - named == set()
    listed = set(re.findall(r"^\| `(--[\w-]+|(?:VLLM|STOKER)_\w+)", manual, re.MULTILINE))
    assert listed - known == set()


def test_defaults_are_those_of_config() -> None:
    assert config_of("m") == BARE
    assert notices_of("m") == []


def test_a_production_command_line() -> None:
    line = (
        "./glm --served-model-name glm z1 --api-key a b -tp 1 --max-model-len 16384 --dtype half"
        " --gpu-memory-utilization 0.95 --enable-chunked-prefill --trust-remote-code --seed 1024"
        " --enforce-eager --host 0.0.0.0 --port 8001 --root-path llm/ --max-num-seqs 256"
    )
    config = config_of(line)
    assert config.model == ModelConfig(name="./glm", max_model_len=16384, dtype="float16")
    assert config.http == HttpConfig(
        host="0.0.0.0",
        port=8001,
        root_path="/llm",
        served_model_names=("glm", "z1"),
        api_keys=(Secret("a"), Secret("b")),
    )
    assert (config.cache.gpu_memory_utilization, config.scheduler.max_num_seqs) == (0.95, 256)
    assert (config.device.enforce_eager, config.sampling.seed) == (True, 1024)
    assert len(notices_of(line)) == 1
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=Config) == config


@pytest.mark.parametrize(
    ("flags", "path", "value"),
    [
        ("--max-model-len -1", "model.max_model_len", "auto"),
        ("--model-impl transformers", "model.model_impl", "transformers"),
        ("--model-impl vllm", "model.model_impl", "vllm"),
        ("--load-format dummy", "model.dummy_weights", True),
        ("--load-format fastsafetensors", "model.dummy_weights", False),
        ("--tokenizer-mode hf", "model.tokenizer_mode", "hf"),
        ("--tokenizer-mode slow", "model.tokenizer_mode", "hf"),
        ("--log-level DEBUG", "log.level", "DEBUG"),
        ("--logging-config.log_level ERROR", "log.level", "ERROR"),
        ("--log-level DEBUG --logging-config.log_level ERROR", "log.level", "DEBUG"),
        ("--logging-config.formatter json", "log.format", "json"),
        ("--tool-call-parser Kimi_K2", "chat.tool_call_parser", "kimi_k2"),
        ("--tool-call-parser glm47", "chat.tool_call_parser", "glm45"),
        ("--reasoning-parser template", "chat.reasoning_parser", "template"),
        ("--reasoning-config.reasoning_parser qwen3", "chat.reasoning_parser", "qwen3"),
        ("--structured-outputs-config.reasoning_parser qwen3", "chat.reasoning_parser", "qwen3"),
        ("--max-num-active-seqs 4 --max-num-seqs 8", "scheduler.max_num_seqs", 4),
        ("--max-num-active-seqs 9 --max-num-seqs 8", "scheduler.max_num_seqs", 8),
        ("--device-memory-utilization 0.5", "cache.gpu_memory_utilization", 0.5),
        ("--no-trust-request-mm-kwargs", "multimodal.trust_request_mm_kwargs", False),
        ("-q moe_wna16", "model.quantization", None),
        ("-q auto_gptq", "model.quantization", None),
        ("-q auto_awq", "model.quantization", None),
        ("-q modelopt_fp4", "model.quantization", None),
        ("-q modelopt_mixed", "model.quantization", None),
        ("-q gpt_oss_mxfp4", "model.quantization", "mxfp4"),
        ("-q fp8_per_tensor", "model.quantization", "fp8"),
        ("--hf-token", "model.hub.token", None),
        ("--hf-token t", "model.hub.token", Secret("t")),
        ("--dtype float32 --kv-cache-dtype bfloat16", "cache.cache_dtype", "bfloat16"),
        ("--kv-cache-dtype fp8_ds_mla", "cache.cache_dtype", "fp8"),
        ("-dp 8 --data-parallel-size-local 8", "parallel.data_parallel_size", 8),
        ("--block-size 17", "cache.block_size", 32),
        ("--host ''", "http.host", "0.0.0.0"),
        ("--host [::1]", "http.host", "::1"),
        ("--ssl-cert-reqs 0", "http.tls", None),
        (
            """--allowed-origins '["https://a.test"]'""",
            "http.cors.allowed_origins",
            ("https://a.test",),
        ),
        ("--max-logprobs -1", "limits.max_logprobs", -1),
        ("--uvicorn-log-level trace", "log.uvicorn_log_level", "DEBUG"),
        ("--disable-uvicorn-access-log", "log.enable_access_log", False),
        (
            "--disable-access-log-for-endpoints /a,/b",
            "log.disable_access_log_for_endpoints",
            ("/a", "/b"),
        ),
        ("--chat-template '{{ messages }}'", "chat.chat_template", "{{ messages }}"),
        (
            "--rope-theta 1e6 --hf-overrides.a 1 --rope-scaling.factor 4",
            "model.hf_overrides",
            {"a": 1, "rope_theta": 1e6, "rope_scaling": {"factor": 4}},
        ),
    ],
)
def test_values(flags: str, path: str, value: object) -> None:
    found = config_of(f"m {flags}")
    for field in path.split("."):
        found = getattr(found, field)
    assert found == value


@pytest.mark.parametrize(
    "flags",
    [
        "--port 65536",
        "--port ''",
        "--max-num-seqs 0",
        "--max-num-seqs 1.5",
        "--max-model-len 1.5K",
        "--seed 99999999999999999999",
        "--gpu-memory-utilization 0",
        "--gpu-memory-utilization 90",
        "--gpu-memory-utilization nan",
        "--shutdown-timeout inf",
        "--shutdown-timeout -inf",
        "--host localhost:8000",
        "--hf-overrides {a:1}",
        "--hf-overrides []",
        "--hf-overrides.a NaN",
        "--hf-overrides.a 1e999",
        "--hf-overrides.a 99999999999999999999",
        "--allowed-origins *",
        "--enforce-eager=maybe",
        "--chat-template missing.jinja",
        "--chat-template ${DIR}/chat.jinja",
        "--generation-config missing",
        "--ssl-certfile missing.pem",
        "--structured-outputs-config.reasoning_parser a/b",
        "--logging-config.log_level loud",
        "--logging-config.level debug",
        "--enable-log-outputs",
    ],
)
def test_a_bad_value_names_its_flag(flags: str) -> None:
    assert error_of(f"m {flags}").startswith(re.split(r"[ .=]", flags)[0])


@pytest.mark.parametrize(
    "flags",
    [
        "--quantization gguf",
        "--kv-cache-dtype nvfp4",
        "--prefill-context-parallel-size 4",
        "--data-parallel-size-local 4 -dp 8",
        "--data-parallel-size-local 0",
        "--quantization bitsandbytes",
        "--omni",
        "--data-parallel-backend ray",
        "--device tpu",
        "--load-format gguf",
        "--tokenizer-mode kimi_audio",
        "--task transcription",
        "--runner draft",
        "--convert reward",
        "--cpu-offload-gb 4",
        "--default-mm-loras.image adapter",
        "--middleware auth.Check",
        "--kv-transfer-config.kv_connector MooncakeConnector",
    ],
)
def test_what_is_not_implemented_is_refused_by_name(flags: str) -> None:
    message = error_of(f"m {flags}")
    assert message.startswith(re.split(r"[ .]", flags)[0])
    assert re.search(r"not supported\. \w", message)


def test_every_refusal_is_reported_in_one_run() -> None:
    assert len(error_of("m -pcp 4 -q gguf --omni").splitlines()) == 3


def test_neutral_values_of_refused_flags_draw_no_warning() -> None:
    line = "m -tp 1 -pp=1 -dp1 -q None --no-enable-lora --cpu-offload-gb 0 --task auto"
    assert (config_of(line), notices_of(line)) == (BARE, [])


@pytest.mark.parametrize("flag", GROUPS["ignored"], ids=lambda flag: flag.name)
def test_an_ignored_flag_changes_nothing_and_logs_one_line(flag: Flag) -> None:
    value = "" if flag.arg_type.arity == "switch" else "{}" if flag.arg_type.is_json else "2"
    assert config_of(f"m {flag.name} {value}") == BARE
    [notice] = notices_of(f"m {flag.name} {value}")
    assert notice.startswith(f"{flag.name} is ignored")


def test_a_changed_value_is_announced() -> None:
    assert notices_of("m --block-size 8") == ["--block-size 8: rounded up to 16, a multiple of 16."]
    assert notices_of("m --block-size 32") == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_chat_template_in_another_encoding_is_named(tmp_path: Path, encoding: str) -> None:
    (tmp_path / "file").write_text("{{ 1 }}", encoding=encoding)
    assert "not UTF-8" in error_of(f"m --chat-template {tmp_path}/file")


def test_a_template_of_vllms_repository_is_read_if_present_and_never_replaced(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    path = Path("examples/tool_chat_template_llama3.1_json.jinja")
    assert "vLLM's repository" in error_of(f"m --chat-template {path}")
    assert "vLLM" not in error_of("m --chat-template examples/mine.jinja")
    path.parent.mkdir()
    path.write_text("{{ messages }}")
    assert config_of(f"m --chat-template {path}").chat.chat_template == "{{ messages }}"


def test_files_are_read_or_checked(tmp_path: Path) -> None:
    file = tmp_path / "file"
    file.write_bytes("{{ 'é' }}\r\n".encode("utf-8-sig"))
    assert config_of(f"m --chat-template {file}").chat.chat_template == "{{ 'é' }}\n"
    assert config_of(f"m --ssl-certfile {file}").http.tls == TlsConfig(certfile=str(file))
    assert error_of(f"m --ssl-keyfile {file}") == "--ssl-keyfile needs --ssl-certfile."
    assert "needs --ssl-ca-certs" in error_of(f"m --ssl-certfile {file} --ssl-cert-reqs 2")
