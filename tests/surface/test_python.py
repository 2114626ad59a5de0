"""The Python API of docs/offline.md: import paths, signatures and dataclass fields."""

import dataclasses
import inspect
import json
import subprocess
import sys
from pkgutil import resolve_name

import pytest

import stoker
from stoker.sampling_params import RequestOutputKind
from tests.surface.pinned import ADVICE, assert_facts_hold, read_expected

CLEANUPS = "cleanup_dist_env_and_memory destroy_model_parallel destroy_distributed_environment"
OUTPUTS = """RequestOutput CompletionOutput PoolingRequestOutput PoolingOutput
    EmbeddingRequestOutput EmbeddingOutput ClassificationRequestOutput ClassificationOutput
    ScoringRequestOutput ScoringOutput"""
MODULES = {
    "stoker": "__version__ LLM LLMEngine AsyncLLM AsyncLLMEngine EngineArgs AsyncEngineArgs "
    f"SamplingParams PoolingParams TextPrompt TokensPrompt PromptType StokerError {OUTPUTS}",
    "stoker.config": "PoolerConfig",
    "stoker.config.pooler": "PoolerConfig",
    "stoker.distributed": CLEANUPS,
    "stoker.distributed.parallel_state": CLEANUPS,
    "stoker.engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "stoker.engine.async_llm_engine": "AsyncLLMEngine",
    "stoker.engine.llm_engine": "LLMEngine",
    "stoker.inputs": "TextPrompt TokensPrompt PromptType",
    "stoker.logprobs": "Logprob",
    "stoker.lora.request": "LoRARequest",
    "stoker.outputs": OUTPUTS,
    "stoker.pooling_params": "PoolingParams",
    "stoker.renderers.hf": "resolve_chat_template",
    "stoker.sampling_params": "SamplingParams StructuredOutputsParams GuidedDecodingParams "
    "RequestOutputKind",
    "stoker.tokenizers": "get_tokenizer",
    "stoker.transformers_utils.tokenizer": "get_tokenizer",
    "stoker.utils": "FlexibleArgumentParser random_uuid",
    "stoker.utils.network_utils": "get_ip get_open_port",
    "stoker.v1.metrics.reader": "Metric Counter Gauge Histogram Vector",
    "stoker.v1.engine.async_llm": "AsyncLLM",
    "stoker.v1.engine.llm_engine": "LLMEngine",
}
IMPORT_ALL = """
import importlib, json, sys
found = {}
for module, names in json.loads(sys.argv[1]).items():
    found[module] = [n for n in names.split() if hasattr(importlib.import_module(module), n)]
print(json.dumps([found, "torch" in sys.modules]))
"""

CONSTRAINTS = """json=None, regex=None, choice=None, grammar=None, json_object=None,
    disable_any_whitespace=None, disable_additional_properties=None, whitespace_pattern=None,
    structural_tag=None"""
DATACLASSES = {
    "SamplingParams": """n=1, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0,
        temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, seed=None, stop=None, stop_token_ids=None,
        ignore_eos=False, max_tokens=16, min_tokens=0, logprobs=None, prompt_logprobs=None,
        logprob_token_ids=None, detokenize=True, skip_special_tokens=True,
        include_stop_str_in_output=False, truncate_prompt_tokens=None,
        output_kind=RequestOutputKind.CUMULATIVE, structured_outputs=None, guided_decoding=None,
        thinking_token_budget=None, logit_bias=None, allowed_token_ids=None, bad_words=None,
        spaces_between_special_tokens=True, extra_args=None, flat_logprobs=False,
        skip_reading_prefix_cache=None, stream_interval=None, best_of=None, logits_processors=None,
        repetition_detection=None""",
    "RequestOutput": """request_id, prompt, prompt_token_ids, prompt_logprobs, outputs, finished, *,
        num_cached_tokens=0, metrics=None, lora_request=None, kv_transfer_params=None""",
    "CompletionOutput": """index, text, token_ids, cumulative_logprob, logprobs, *,
        finish_reason=None, stop_reason=None, lora_request=None""",
    "PoolingParams": """use_activation=None, dimensions=None, *, task=None, prompt_name=None,
        truncate_prompt_tokens=None, normalize=None""",
    "PoolingRequestOutput": """request_id, outputs, prompt_token_ids, num_cached_tokens, finished,
        *, error=None""",
    "PoolingOutput": "data",
    "EmbeddingOutput": "embedding",
    "ClassificationOutput": "probs",
    "ScoringOutput": "score",
    "sampling_params.StructuredOutputsParams": CONSTRAINTS,
    "sampling_params.GuidedDecodingParams": f"{CONSTRAINTS}, backend=None, disable_fallback=False",
    "logprobs.Logprob": "logprob, rank=None, decoded_token=None",
    "lora.request.LoRARequest": "lora_name, lora_int_id, lora_path=''",
}
POOLING_KEYWORDS = """use_tqdm=True, truncate_prompt_tokens=None, lora_request=None,
    tokenization_kwargs=None"""
FUNCTIONS = {
    "LLM": "model, **keywords",
    "LLM.generate": """self, prompts=None, sampling_params=None, *, use_tqdm=True,
        lora_request=None, priority=None, tokenization_kwargs=None, prompt_token_ids=None""",
    "LLM.chat": """self, messages, sampling_params=None, use_tqdm=True, lora_request=None,
        priority=None, chat_template=None, chat_template_content_format='auto',
        add_generation_prompt=True, continue_final_message=False, tools=None,
        chat_template_kwargs=None, tokenization_kwargs=None, mm_processor_kwargs=None""",
    "LLM.embed": f"self, prompts, *, pooling_params=None, {POOLING_KEYWORDS}",
    "LLM.classify": f"self, prompts, *, pooling_params=None, {POOLING_KEYWORDS}",
    "LLM.encode": f"self, prompts, pooling_params=None, *, pooling_task=None, {POOLING_KEYWORDS}",
    "LLM.score": f"""self, data_1, data_2, /, *, pooling_params=None, chat_template=None,
        {POOLING_KEYWORDS}""",
    "LLM.enqueue": """self, prompts, sampling_params=None, lora_request=None, priority=None,
        use_tqdm=True, tokenization_kwargs=None""",
    "LLM.enqueue_chat": """self, messages, sampling_params=None, use_tqdm=True, lora_request=None,
        priority=None, **chat_options""",
    "LLM.wait_for_completion": "self, output_type=None, *, use_tqdm=True",
    "LLM.get_metrics": "self",
    "LLM.from_engine_args": "engine_args",
    "LLM.get_default_sampling_params": "self",
    "LLM.get_tokenizer": "self",
    "LLM.reset_prefix_cache": "self",
    "LLM.shutdown": "self",
    "LLM.__enter__": "self",
    "LLMEngine.from_engine_args": "engine_args, **unused",
    "LLMEngine.add_request": """self, request_id, prompt, params, arrival_time=None,
        lora_request=None, tokenization_kwargs=None, priority=0""",
    "LLMEngine.abort_request": "self, request_ids",
    "LLMEngine.step": "self",
    "LLMEngine.has_unfinished_requests": "self",
    "LLMEngine.get_num_unfinished_requests": "self",
    "LLMEngine.get_tokenizer": "self",
    "LLMEngine.reset_prefix_cache": "self",
    "LLMEngine.shutdown": "self",
    "AsyncLLM.from_engine_args": "engine_args, **unused",
    "AsyncLLM.shutdown": "self",
    "EngineArgs": "model=None, **keywords",
    "EngineArgs.add_cli_args": "parser",
    "EngineArgs.from_cli_args": "args",
    "AsyncEngineArgs": "model=None, **keywords",
    "AsyncEngineArgs.add_cli_args": "parser",
    "AsyncEngineArgs.from_cli_args": "args",
    "SamplingParams.clone": "self",
    "SamplingParams.from_optional": "**values",
    "CompletionOutput.finished": "self",
    "utils.random_uuid": "",
    "distributed.cleanup_dist_env_and_memory": "shutdown_ray=False",
    "distributed.destroy_model_parallel": "",
    "distributed.destroy_distributed_environment": "",
}
ASYNC_FUNCTIONS = {
    "AsyncLLM.generate": """self, prompt, sampling_params, request_id, *, lora_request=None,
        tokenization_kwargs=None, trace_headers=None, priority=0""",
    "AsyncLLM.encode": """self, prompt, pooling_params, request_id, lora_request=None,
        trace_headers=None, priority=0, tokenization_kwargs=None""",
    "AsyncLLM.get_supported_tasks": "self",
    "AsyncLLM.abort": "self, request_id",
    "AsyncLLM.check_health": "self",
    "AsyncLLM.get_model_config": "self",
    "AsyncLLM.get_tokenizer": "self",
    "AsyncLLM.reset_prefix_cache": "self",
}
TRAINING_METHODS = {
    "sleep": "self, level=1, mode='abort'",
    "release_kv_cache_memory": "self",
    "wake_up": "self, tags=None",
    "is_sleeping": "self",
    "pause_generation": "self, *, mode='abort', clear_cache=True",
    "resume_generation": "self",
    "is_paused": "self",
    "reset_mm_cache": "self",
    "reset_encoder_cache": "self",
    "reload_weights": """self, weights_iterator=None, weights_path=None,
        is_checkpoint_format=True, weight_version=None""",
    "init_weight_transfer_engine": "self, request",
    "shutdown_weight_transfer_engine": "self",
    "start_weight_update": "self",
    "update_weights": "self, request",
    "finish_weight_update": "self, weight_version=None",
    "update_weight_version": "self, new_version",
    "get_weight_version": "self",
    "collective_rpc": "self, method, timeout=None, args=(), kwargs=None",
}
for method, signature in TRAINING_METHODS.items():
    FUNCTIONS[f"LLM.{method}"] = FUNCTIONS[f"LLMEngine.{method}"] = signature
    ASYNC_FUNCTIONS[f"AsyncLLM.{method}"] = signature
SIGNATURES = DATACLASSES | FUNCTIONS | ASYNC_FUNCTIONS


def parameter_facts(function):
    """What a call can rely on: each parameter's name, position and default."""
    facts = set()
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            facts.add(("**", "takes any keyword"))
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts.add((parameter.name, "is a keyword"))
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts.add((parameter.name, f"is at position {position}"))
            if parameter.default is not parameter.empty:
                facts.add((parameter.name, f"defaults to {parameter.default!r}"))
    return facts


def required_parameters(function):
    return {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def test_every_name_imports_from_its_documented_path_without_torch():
    output = subprocess.run(
        [sys.executable, "-c", IMPORT_ALL, json.dumps(MODULES)], capture_output=True, text=True
    )
    assert output.returncode == 0, f"{output.stderr}\n{ADVICE}"
    found, has_imported_torch = json.loads(output.stdout)
    assert found == {module: names.split() for module, names in MODULES.items()}, ADVICE
    assert not has_imported_torch, ADVICE


def test_a_name_is_the_same_object_at_every_path():
    for module, names in MODULES.items():
        for name in set(names.split()) & set(MODULES["stoker"].split()):
            assert resolve_name(f"{module}:{name}") is getattr(stoker, name), ADVICE
    assert stoker.AsyncLLMEngine is stoker.AsyncLLM, ADVICE


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_fitted_the_signature_still_does(name):
    pinned = eval(f"(lambda {SIGNATURES[name]}: None)")
    try:
        found = resolve_name(f"stoker.{name}")
    except (AttributeError, ImportError):
        pytest.fail(f"stoker.{name} is gone. {ADVICE}")

    assert_facts_hold(parameter_facts(pinned), parameter_facts(found))
    assert required_parameters(found) <= required_parameters(pinned), ADVICE
    is_async = inspect.iscoroutinefunction(found) or inspect.isasyncgenfunction(found)
    assert is_async == (name in ASYNC_FUNCTIONS), ADVICE
    if name in DATACLASSES:
        fields = {field.name for field in dataclasses.fields(found)}
        assert fields >= inspect.signature(pinned).parameters.keys(), ADVICE


def test_prompts_enums_properties_and_errors():
    text, tokens = stoker.TextPrompt, stoker.TokensPrompt
    assert text.__required_keys__ == {"prompt"}, ADVICE
    assert text.__optional_keys__ >= {"cache_salt", "multi_modal_data", "mm_processor_kwargs"}
    assert tokens.__required_keys__ == {"prompt_token_ids"}, ADVICE
    assert tokens.__optional_keys__ >= {"prompt", "cache_salt"}, ADVICE
    kinds = {kind.name: kind.value for kind in RequestOutputKind}
    assert kinds.items() >= {"CUMULATIVE": 0, "DELTA": 1, "FINAL_ONLY": 2}.items(), ADVICE
    assert {"errored", "is_running"} <= set(dir(stoker.AsyncLLM)), ADVICE
    with pytest.raises(stoker.StokerError) as caught:
        stoker.EngineArgs(no_such_keyword=1)
    assert isinstance(caught.value, ValueError), ADVICE


def test_engine_args_has_a_field_for_each_flag():
    flags = {name for name, _ in read_expected("commands", "serve") if name.startswith("--")}
    keywords = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    assert keywords <= {field.name for field in dataclasses.fields(stoker.EngineArgs)}, ADVICE
