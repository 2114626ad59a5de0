"""Each model family gives the recorded tokens, logprobs and `system_fingerprint`, bit for bit.

The test talks to a real server over HTTP and imports nothing from Stoker, so it stays as it is
through any refactoring. After raising a numerics version or `__version__`, or after adding a case
or changing a tiny checkpoint, record the digests again:

    .venv/bin/pytest tests/surface/test_digests.py --record-digests

The digests are the same on every x86-64 processor: the weights and images are made from integers,
Stoker runs its `portable` kernels, and torch runs its scalar ones.
"""

import base64
import ctypes
import hashlib
import io
import json
import math
import platform
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.server import Server, wait_until

DIGESTS = Path(__file__).with_name("digests.json")
ADVICE = (
    "If that is meant, raise the version number that docs/models.md names for the change, say so "
    "in CHANGELOG.md, and run `pytest tests/surface/test_digests.py --record-digests`."
)

QUICK_FAMILIES = ["gemma3", "glm_moe_dsa", "qwen3_next"]
OTHER_FAMILIES = [
    "deepseek_v3",
    "deepseek_v32",
    "gemma3_text",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "idefics3",
    "llama",
    "ministral",
    "mistral",
    "qwen2",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
]
VISION_FAMILIES = ["gemma3", "idefics3"]
# Each case is a family and the server's flags.
VARIANTS = {
    "llama-w4a8-fp8-cache": ("llama", ["--quantization", "w4a8", "--kv-cache-dtype", "fp8"]),
    "qwen3_moe-tp2-ep": ("qwen3_moe", ["-tp", "2", "--enable-expert-parallel"]),
    "llama-settings": (
        "llama",
        [
            *("--seed", "7", "--logprobs-mode", "processed_logprobs", "--dtype", "float32"),
            *("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
            *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
            *("--structured-outputs-config", '{"disable_any_whitespace": true}'),
            "--override-generation-config",
            '{"top_k": 50, "max_new_tokens": 99, "suppress_tokens": [9], "min_new_tokens": 2}',
        ],
    ),
}

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"seed": 1, "n": 2, "temperature": 0.75, "top_k": 40, "top_p": 0.875, "min_p": 2**-6},
    "penalties": {
        "seed": 2,
        "repetition_penalty": 1.25,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "logit_bias": {"70": 2},
    },
    "prompt logprobs": {"temperature": 0, "prompt_logprobs": 2, "max_tokens": 1},
}
# One token, part of a KV block, and more than a sliding window or a recurrent snapshot's interval.
PROMPT_LENGTHS = [1, 21, 270]
FINGERPRINTED_LIBRARIES = ["jinja2", "llguidance", "pillow", "tokenizers"]


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def random_bytes(seed, *shape):
    """An array of integers from 0 to 255 that depends only on the text `seed`."""
    data = hashlib.shake_128(seed.encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape)


@cache
def libm_digest():
    """Identifies how the C library rounds the functions that the kernels and torch call."""
    libm = ctypes.CDLL("libm.so.6")
    results = []
    for name in ("expf", "logf", "log1pf", "cosf", "sinf", "tanhf", "powf"):
        function = getattr(libm, name)
        function.restype = ctypes.c_float
        extra = [ctypes.c_float(0.3)] if name == "powf" else []
        results += [function(ctypes.c_float(i / 256), *extra) for i in range(1, 4097)]
    return digest(results)


def unambiguous_exponents():
    """Values whose exponential is so near a float32 that every math library returns that one.

    torch computes exp(A_log) with a library that chooses its code by the processor.
    """
    candidates = np.arange(-160, -32) / 32
    exact = np.array([math.exp(x) for x in candidates])
    rounded = exact.astype(np.float32)
    return candidates[abs(exact - rounded) < np.spacing(rounded) / 10]


def make_weight(name, shape):
    """Small integers over powers of two, scaled so that activations stay near unit size."""
    indices = random_bytes(name, *shape)
    if name.endswith("A_log"):
        return unambiguous_exponents().take(indices, mode="wrap")
    values = indices - 128.0
    if name.endswith("bias"):
        return values / 256
    if name.endswith("model.norm.weight"):
        return values / 32  # With mixed signs, so that a tied head does not echo its input.
    if len(shape) == 1:
        return 1 + values / 512
    fan_in = math.prod(shape[1:]) if len(shape) == 4 else shape[-1]
    return values / (64 << fan_in.bit_length() // 2)


def with_integer_weights(checkpoint, directory):
    """Copy a checkpoint, replacing its weights with ones that are the same on every machine."""
    shutil.copytree(checkpoint, directory)
    for shard in directory.glob("*.safetensors"):
        weights = {
            name: torch.from_numpy(make_weight(name, old.shape)).to(old.dtype)
            for name, old in load_file(shard).items()
        }
        save_file(weights, shard, {"format": "pt"})
    return directory


def make_environment(directory):
    """Variables that hide the processor, and the library versions that the fingerprint covers."""
    for library in FINGERPRINTED_LIBRARIES:
        metadata = directory / f"{library}-999.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: {library}\nVersion: 999\n")
    return {
        "STOKER_CPU_KERNELS": "portable",
        "ATEN_CPU_CAPABILITY": "default",
        "PYTHONPATH": str(directory),
    }


def digest_completions(server, **fields):
    """Digest the replies to several prompts that run in one batch."""
    prompts = [random_bytes(f"prompt {length}", length).tolist() for length in PROMPT_LENGTHS]
    body = {"prompt": prompts, "max_tokens": 20, "logprobs": 3, "return_token_ids": True}
    results = []
    for choice in server.ask("/v1/completions", body | fields)["choices"]:
        logprobs = choice["logprobs"]
        prompt_logprobs = [
            {token: [entry["logprob"], entry["rank"]] for token, entry in position.items()}
            for position in (choice["prompt_logprobs"] or [None])[1:]
        ]
        results.append([choice["token_ids"], choice["text"], choice["finish_reason"]])
        results.append([logprobs["token_logprobs"], logprobs["top_logprobs"], prompt_logprobs])
    return digest(results)


def digest_chat(server, content):
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 8,
        "seed": 3,
        "logprobs": True,
        "top_logprobs": 3,
        "return_token_ids": True,
    }
    reply = server.ask("/v1/chat/completions", body)
    (choice,) = reply["choices"]
    logprobs = [
        [top["logprob"] for top in token["top_logprobs"]] for token in choice["logprobs"]["content"]
    ]
    return digest([reply["prompt_token_ids"], choice["token_ids"], logprobs])


def image_part(width, height):
    file = io.BytesIO()
    Image.fromarray(random_bytes("image", height, width, 3)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def compute_digests(server, family):
    digests = {name: digest_completions(server, **fields) for name, fields in SAMPLINGS.items()}
    digests["chat"] = digest_chat(server, "hello world")
    if family in VISION_FAMILIES:
        text = {"type": "text", "text": "what is this"}
        digests["images"] = digest_chat(server, [image_part(90, 60), text, image_part(56, 56)])
    if family != "gemma3":  # Its fingerprint covers torch's version.
        reply = server.ask("/v1/completions", {"prompt": [1], "max_tokens": 1})
        digests["system_fingerprint"] = reply["system_fingerprint"]
    return digests


@pytest.fixture
def check_digests(request):
    """Compares a case's digests with the recorded ones, or records them."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the digests were recorded on x86-64 Linux")
    recorded = json.loads(DIGESTS.read_text())
    is_recording = request.config.getoption("--record-digests")
    if not is_recording and recorded["libm"] != libm_digest():
        pytest.skip("the digests were recorded with a C library that rounds differently")

    def check(case, digests):
        if is_recording:
            recorded.update({"libm": libm_digest(), case: digests})
            DIGESTS.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
        assert digests == recorded.get(case), f"The bits of {case} have changed. {ADVICE}"

    return check


@pytest.fixture
def serve(tiny, tmp_path):
    """Starts a server on a family's tiny checkpoint, with integer weights."""

    def start(family, *flags):
        model = with_integer_weights(tiny(family), tmp_path / "model")
        environment = make_environment(tmp_path / "libraries")
        return Server(model, "--max-model-len", 512, *flags, env=environment)

    return start


@pytest.mark.parametrize(
    "family",
    [*QUICK_FAMILIES, *(pytest.param(name, marks=pytest.mark.full) for name in OTHER_FAMILIES)],
)
def test_a_family_gives_the_recorded_bits(check_digests, serve, family):
    with serve(family) as server:
        check_digests(family, compute_digests(server, family))


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_give_the_recorded_bits(check_digests, serve, variant):
    family, flags = VARIANTS[variant]
    with serve(family, *flags) as server:
        check_digests(variant, compute_digests(server, family))


def test_speculation_a_grammar_and_the_kv_store_give_the_recorded_bits(
    check_digests, serve, tmp_path
):
    store = tmp_path / "store"
    flags = ["--spec-method", "ngram", "--ngram-prompt-lookup-max", 2, "--kv-store", store]
    with serve("llama", *flags) as server:

        def store_keys():
            return sorted(path.stem for path in store.glob("*/*/*.kv"))

        # The store drops writes until it has counted its files, so ask until the blocks are there.
        def has_stored_two_blocks():
            server.complete(list(range(33)), max_tokens=1)
            return len(store_keys()) >= 2

        wait_until(has_stored_two_blocks)
        digests = {"store keys": digest(store_keys())} | compute_digests(server, "llama")
        grammar = {"regex": "[a-z]{8} [0-9]{4}"}
        digests["grammar"] = digest_completions(server, seed=4, structured_outputs=grammar)
        # With so few tokens to choose from, n-grams repeat and some draft tokens are accepted.
        digests["speculation"] = digest_completions(
            server, prompt=[70, 71] * 4, seed=5, max_tokens=64, allowed_token_ids=[70, 71]
        )
        metrics = server.get("/metrics").text.splitlines()

    (accepted,) = [m for m in metrics if m.startswith("vllm:spec_decode_num_accepted_tokens_total")]
    assert float(accepted.split()[-1]) > 0
    check_digests("llama-speculation", digests)
