"""The commands of docs/flags.md: flags, aliases, values, defaults, variables and exit statuses."""

import json
import re
import subprocess
import sys
from itertools import product, zip_longest

import pytest

import stoker
from tests.support.server import STOKER, clean_environment
from tests.surface.pinned import ADVICE, assert_pinned

API_SERVER = [sys.executable, "-m", "stoker.entrypoints.openai.api_server"]
COULD_NOT_START, BAD_USAGE = 1, 2
# Documented values that the help does not list.
VALUES = {
    "--dtype": "half float",
    "--quantization": "auto_awq auto_gptq moe_wna16 inc auto-round modelopt None",
    "--max-model-len": "auto -1 25.6k 32K",
    "--load-format": "hf fastsafetensors instanttensor mistral runai_streamer",
    "--config-format": "mistral",
    "--tokenizer-mode": "slow mistral deepseek_v32 deepseek_v4",
    "--kv-cache-dtype": "fp8_e4m3 fp8_per_token_head fp8_ds_mla fp8_e5m2",
    "--spec-method": "ngram",
    "--generation-config": "auto vllm",
    "--tool-call-parser": "hermes glm4 glm45 glm47 qwen3_coder deepseek_v3 deepseek_v31 "
    "llama3_json mistral pythonic",
    "--reasoning-parser": "deepseek_r1 deepseek_v3 qwen3 glm45",
    "--runner": "generate",
}
CONFIG_FILE = """\
served-model-name: [smol, 1.10]
max-model-len: 8K
enable-prefix-caching: false
override-generation-config:
  {temperature: 0.2, top_p: 0.9, top_k: 5, min_p: 0.1, repetition_penalty: 1.1, max_new_tokens: 9}
speculative-config:
  {method: ngram, num_speculative_tokens: 3, prompt_lookup_min: 2, prompt_lookup_max: 4}
structured-outputs-config:
  {disable_any_whitespace: true, disable_additional_properties: true, enable_in_reasoning: true}
logging-config: {log_level: info}
reasoning-config: {reasoning_parser: qwen3}
limit-mm-per-prompt: {image: 2}
"""
UCM_FILE = """\
ucm_connectors:
  - ucm_connector_name: UcmPipelineStore
    ucm_connector_config:
      store_pipeline: Cache|Posix
      storage_backends: blocks
      cache_buffer_capacity_gb: 1
      posix_capacity_gb: 1
      io_direct: false
"""
CONNECTORS = {
    "UCMConnector": {"UCM_CONFIG_FILE": "ucm.yaml"},
    "UnifiedCacheConnectorV1": {"UCM_CONFIG_FILE": "ucm.yaml"},
    "OffloadingConnector": {
        "cpu_bytes_to_use": 1 << 30,
        "secondary_tiers": [{"type": "fs", "root_dir": "blocks"}],
    },
    "SharedStorageConnector": {"shared_storage_path": "blocks"},
    "ExampleConnector": {"shared_storage_path": "blocks"},
}


@pytest.fixture
def run(tmp_path):
    """Runs a command in an empty directory."""

    def run_command(*words, command=STOKER, **variables):
        return subprocess.run(
            [*command, *words],
            cwd=tmp_path,
            env=clean_environment() | {"COLUMNS": "200"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run_command


def help_facts(text):
    """What a help page says of each flag and variable: its support, aliases, values and default."""
    facts = set()
    for entry in re.findall(r"^  (?:-|[A-Z]+_).*(?:\n {3,}.*)*", text, re.MULTILINE):
        usage, *lines = re.split(r"\s{2,}", entry.strip().replace("[no-]", ""))
        meaning = " ".join(lines)
        names = re.findall(r"(?:^|, )(-[\w-]+|[A-Z][A-Z0-9_]+)", usage)
        words = ["known", *names]
        if not meaning.startswith("Refused"):
            words.append("accepted")
            if not meaning.startswith("Ignored"):
                words.append("works")
        if values := re.search(r"[ =]([\w-]+(?:\|[\w-]+)+)", usage):
            words += [f"takes={value}" for value in values[1].split("|")]
        if default := re.search(r"\(default: (\S+)\)", meaning):
            words.append(f"default={default[1]}")
        facts.update(product(names, words))
    return facts


def assert_settings_are_accepted(run, *flags):
    """With settings that are right, `stoker check` gets as far as the missing model."""
    result = run("check", "./absent", "--port", "0", *flags)
    assert (result.returncode, "absent" in result.stderr) == (COULD_NOT_START, True), (
        f"{result.stderr}\n{ADVICE}"
    )
    return result.stderr


def test_the_flags_and_variables_of_serve(run):
    assert_pinned("commands", "serve", help_facts(run("serve", "--help=all").stdout))


@pytest.mark.parametrize(
    "command",
    [
        *("check", "verify", "chat", "complete", "run-batch", "store"),
        *("bench serve", "bench latency", "bench throughput"),
    ],
)
def test_the_flags_of_the_other_commands(run, command):
    result = run(*command.split(), "--help")
    assert result.returncode == 0, ADVICE
    assert_pinned("commands", command, help_facts(result.stdout))


def test_the_documented_values_are_accepted(run):
    columns = [[f"{flag}={value}" for value in values.split()] for flag, values in VALUES.items()]
    for flags in zip_longest(*columns):
        assert_settings_are_accepted(run, *filter(None, flags))


def test_the_spelling_rules(run):
    flags = "--max_num_seqs=8 --block-s 32 --no-enable-prefix-caching --enforce-eager=false"
    flags += " --hf-overrides.rope_scaling.factor 4 --hf-overrides.eos_token_id+ 1,2"
    assert_settings_are_accepted(run, *flags.split())


def test_the_keys_of_the_config_file_and_of_json_flags(run, tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG_FILE)
    assert "WARNING" not in assert_settings_are_accepted(run, "--config", "config.yaml"), ADVICE


@pytest.mark.parametrize("connector", CONNECTORS)
def test_the_keys_of_a_kv_connector(run, tmp_path, connector):
    (tmp_path / "ucm.yaml").write_text(UCM_FILE)
    config = {"kv_connector": connector, "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = CONNECTORS[connector]
    log = assert_settings_are_accepted(run, "--kv-transfer-config", json.dumps(config))
    assert "WARNING" not in log, ADVICE


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--help", 0),
        pytest.param("collect-env", 0, marks=pytest.mark.full),
        ("no-such-command", BAD_USAGE),
        ("serve ./absent --port 0", COULD_NOT_START),
        ("serve ./absent --no-such-flag", BAD_USAGE),
        ("serve ./absent --config absent.yaml", BAD_USAGE),
        ("run-batch --model ./absent", BAD_USAGE),
        ("bench serve --num-prompts many", BAD_USAGE),
        ("store show absent", COULD_NOT_START),
        ("store prune absent --size 100", BAD_USAGE),
    ],
)
def test_exit_statuses(run, line, status):
    result = run(*line.split())
    assert result.returncode == status, f"{result.stderr}\n{ADVICE}"


def test_a_wrong_variable_is_bad_usage(run):
    assert run("serve", "./absent", VLLM_API_KEY="").returncode == BAD_USAGE, ADVICE


def test_the_version_and_vllms_module_path(run):
    assert run("--version").stdout.strip() == stoker.__version__, ADVICE
    result = run("--model", "./absent", "--port", "0", command=API_SERVER)
    assert (result.returncode, "absent" in result.stderr) == (COULD_NOT_START, True), ADVICE
