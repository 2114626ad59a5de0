"""The environment variables, and how they combine with flags."""

import pytest

from stoker.config import DeviceConfig, Secret
from tests.args.command_lines import config_of, error_of, notices_of


def test_variables_reach_config() -> None:
    config = config_of(
        "m",
        STOKER_HOST="0.0.0.0",
        STOKER_CPU_KERNELS="AVX2",
        OMP_NUM_THREADS="4,2",
        VLLM_CPU_OMP_THREADS_BIND="0-2,8|9-12",
        VLLM_CPU_NUM_OF_RESERVED_CPU="1",
        VLLM_API_KEY="key\n",
        VLLM_LOGGING_LEVEL="warn",
        VLLM_SKIP_MODEL_NAME_VALIDATION="1",
    )
    assert config.device == DeviceConfig(
        kernels="avx2", num_threads=4, cores=(0, 1, 2, 8, 9, 10, 11, 12), num_reserved_cores=1
    )
    assert (config.http.host, config.http.api_keys) == ("0.0.0.0", (Secret("key"),))
    assert (config.log.level, config.http.check_model_name) == ("WARNING", False)


def test_flags_win_over_variables() -> None:
    http = config_of("m --host ::1 --api-key a", STOKER_HOST="0.0.0.0", VLLM_API_KEY="").http
    assert (http.host, http.api_keys) == ("::1", (Secret("a"),))


def test_the_kv_cache_size_variable_wins_over_its_flag_with_a_warning() -> None:
    line = "m --kv-cache-memory-bytes 1G"
    assert config_of(line, VLLM_CPU_KVCACHE_SPACE="4").cache.kv_cache_memory_bytes == 4 << 30
    assert config_of(line, VLLM_CPU_KVCACHE_SPACE="0").cache.kv_cache_memory_bytes == 1 << 30
    assert notices_of(line, VLLM_CPU_KVCACHE_SPACE="4") == [
        "--kv-cache-memory-bytes is ignored: VLLM_CPU_KVCACHE_SPACE sizes the KV cache."
    ]


def test_empty_and_neutral_variables_change_nothing() -> None:
    environ = {
        "STOKER_HOST": "",
        "STOKER_CPU_KERNELS": "auto",
        "VLLM_USE_MODELSCOPE": "False",
        "VLLM_BATCH_INVARIANT": "0",
    }
    assert config_of("m", **environ) == config_of("m")
    assert notices_of("m", **environ) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("VLLM_USE_MODELSCOPE", "True"),
        ("VLLM_MODEL_REDIRECT_PATH", "/models/redirect.json"),
        ("VLLM_MEDIA_CONNECTOR", "own"),
        ("VLLM_CPU_KVCACHE_SPACE", "nan"),
        ("VLLM_CPU_OMP_THREADS_BIND", "7-0"),
        ("VLLM_CPU_OMP_THREADS_BIND", "0-99999"),
        ("STOKER_CPU_KERNELS", "sse"),
        ("OMP_NUM_THREADS", "0"),
        ("VLLM_API_KEY", ""),
    ],
)
def test_a_bad_variable_is_named(name: str, text: str) -> None:
    assert error_of("m", **{name: text}).startswith(name)


def test_unknown_variables_warn_or_fail() -> None:
    [notice] = notices_of("m", VLLM_APIKEY="x", STOKER_SERVICE_PORT="80", PATH="/bin")
    assert notice == "VLLM_APIKEY is not a variable that Stoker reads. Did you mean VLLM_API_KEY?"
    assert error_of("m --fail-on-environ-validation", VLLM_APIKEY="x") == notice
    assert len(notices_of("m --fail-on-environ-validation", VLLM_ATTENTION_BACKEND="x")) == 1


@pytest.mark.parametrize(
    "name", ["VLLM_ROCM_USE_AITER", "VLLM_USE_DEEP_GEMM", "VLLM_USE_FLASHINFER_MOE_FP8"]
)
def test_a_variable_of_vllms_kernels_is_ignored_and_is_not_unknown(name: str) -> None:
    notices = notices_of("m --fail-on-environ-validation", **{name: "1"})
    assert notices == [f"{name} is ignored: it tunes vLLM's kernels."]
