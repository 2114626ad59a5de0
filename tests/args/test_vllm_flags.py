"""No flag of vLLM is unknown, and none that changes results there is ignored here."""

import json
import re
from pathlib import Path

import pytest

from stoker.args.flags import CHECK_FLAGS, INPUT_FILE, JSON_OUTPUT, OUTPUT_FILE, RUN_BATCH_FLAGS
from stoker.args.keywords import resolve_keywords
from stoker.args.parser import SERVE_PARSER
from stoker.args.resolve import resolve
from stoker.errors import UsageError
from tests.args.command_lines import config_of, error_of, notices_of

LINES = (Path(__file__).parent / "vllm_flags.txt").read_text().splitlines()[1:]
VLLM = [
    (names.split(","), shape, json.loads(default))
    for names, shape, default in (line.split(" ", 2) for line in LINES)
]


def test_every_name_is_known_and_takes_the_same_shape_of_value():
    assert len(VLLM) == 316
    for names, shape, _ in VLLM:
        for name in names:
            flag = SERVE_PARSER.find(name).flag
            assert name in flag.names  # And not only a prefix of another.
            assert flag.arg_type.arity == shape.replace("json", "one"), name
            assert flag.arg_type.is_json or shape != "json", name
        if shape == "switch":
            assert SERVE_PARSER.find(f"--no-{names[0][2:]}").is_negated


def to_argv(name, shape, value):
    if shape == "switch":
        return [name if value else f"--no-{name[2:]}"]
    if shape == "json" and value is not None:
        return [name, json.dumps(value)]
    return [] if value == [] else [name, str(value)]


def test_vllms_defaults_are_accepted_as_flags_and_as_keywords():
    settings = [each for each in VLLM if each[0] != ["--api-key"]]  # "None" would be a key.
    words = [word for names, *rest in settings for word in to_argv(names[0], *rest)]
    keywords = {names[0][2:].replace("-", "_"): default for names, _, default in settings}
    keywords |= {"offload_params": set(), "model_weights": "", "mamba_config": {}}
    keywords |= {"enable_mm_processor_stats": False}
    assert resolve(words, {}).config.model == resolve_keywords(keywords, {})[0].model


@pytest.mark.parametrize(
    "flags",
    [
        "--disable-sliding-window",
        "--hf-config-path other",
        "--quantization-config.linear fp8_per_block",
        "--kv-cache-dtype-skip-layers 0 sliding_window",
        "--mm-encoder-fp8-scale-save-path scales.json",
        "--logits-processors vllm.own:Processor",
        "--model-impl terratorch",
        "--watermark-config.key 42",
        "--use-fp64-gumbel",
        "--tool-strict-level parameter",
        "--fingerprint-mode none",
        "--tokens-only",
        "--device-ids 2,3",
        "--ssl-ciphers ECDHE-RSA-AES256-GCM-SHA384",
        "--enable-ssl-refresh",
        "--h11-max-header-count 16",
        "--guided-decoding-backend xgrammar:disable-any-whitespace",
        "--attention-config.use_non_causal true",
        "--default-chat-template-kwargs.chat_template {{messages}}",
        "--media-io-kwargs.image.rgba_background_color [0,0,0]",
        "--reasoning-config.reasoning_end_str Enough.</think>",
        "--speculative-config.rejection_sample_method synthetic",
        "--aux-output-config.enable_return_routed_experts true",
    ],
)
def test_what_changes_results_or_security_is_refused_with_a_remedy(flags):
    message = error_of(f"m {flags}")
    assert message.startswith(re.split(r"[ .]", flags)[0])
    assert re.search(r"not supported\. \w", message)


@pytest.mark.parametrize(
    "flags",
    [
        "--mamba-cache-mode align",
        "--media-io-kwargs.video.num_frames 40",
        """--model-loader-extra-config '{"enable_multithread_load": true, "num_threads": 8}'""",
        "--mm-encoder-tp-mode data",
        "--no-enable-flashinfer-autotune",
        "--kernel-config.enable_flashinfer_autotune False",
        "--attention-config.use_non_causal false",
        "--numa-bind-cpus 0-3 4-7",
        "--mamba-ssm-cache-dtype float16",
        "--mamba-config.enable_stochastic_rounding true",
        "--attention-config.indexer_kv_dtype mxfp4",
        "-dcp 8",
        "--structured-outputs-config.reasoning_parser_plugin parser.py",
        "--tokenizer-mode deepseek_v4",
        "--tokenizer_mode mistral",
        "--config_format mistral",
        "--load_format mistral",
    ],
)
def test_what_changes_nothing_is_named_in_one_log_line(flags):
    assert config_of(f"m {flags}") == config_of("m")
    assert len(notices_of(f"m {flags}")) == 1


def test_a_parser_plugin_is_not_run_and_its_parsers_name_is_kept(tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("raise SystemExit")
    line = f"m --reasoning-parser-plugin {plugin} --reasoning-parser own"
    assert config_of(line).chat.reasoning_parser == "own"
    [notice] = notices_of(line)
    assert "runs no plugin" in notice


@pytest.mark.parametrize("key", ["quantization_config", "mamba_ssm_cache_dtype", "engram_config"])
def test_a_key_of_config_json_may_have_the_name_of_a_flag(key):
    line = f"m --hf-overrides.{key} null"
    assert (config_of(line).model.hf_overrides, notices_of(line)) == ({key: None}, [])


def test_another_online_quantization_is_refused_with_w8a8_as_the_remedy():
    assert "w8a8" in error_of("m -q int8_per_channel_weight_only")


@pytest.mark.parametrize("files", ["-i a --output_file=b", "--input a --output b", "-i=a -o b"])
def test_the_flags_of_run_batch(files):
    line = f"m {files} --url 0.0.0.0 --output_tmp_dir=/t --no-enable-metrics --seed 1"
    config, notices, values = resolve(line.split(), {}, command_flags=RUN_BATCH_FLAGS)
    assert (config, values[INPUT_FILE], values[OUTPUT_FILE]) == (config_of("m --seed 1"), "a", "b")
    assert [notice.split()[0] for notice in notices] == ["--url", "--output-tmp-dir"]
    with pytest.raises(UsageError, match="--enable-metrics is not supported"):
        resolve([*line.split(), "--enable_metrics"], {}, command_flags=RUN_BATCH_FLAGS)


@pytest.mark.parametrize("size", ["--device-memory 80G", "--device_memory=80GiB"])
def test_the_flags_of_check(size):
    config, _, values = resolve(f"--json m {size}".split(), {}, command_flags=CHECK_FLAGS)
    assert (config.device.memory_bytes, values[JSON_OUTPUT]) == (80 << 30, True)


def test_serve_takes_no_flag_of_another_command():
    assert "Unknown flag --json" in error_of("m --json")
    assert "Unknown flag --input-file" in error_of("m --input-file a")
