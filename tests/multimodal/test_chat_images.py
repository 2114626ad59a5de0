"""Images through a real server, against transformers' own processors and models."""

import json

import pytest
import torch

from tests.support import oracle
from tests.support.images import data_url, noise, part, question, text
from tests.support.script import named_events
from tests.support.server import Server, in_parallel
from tests.support.tiny import IMAGE_TOKENS

CHAT = "/v1/chat/completions"
FLAGS = [
    *("--dtype", "float32", "--max-model-len", 1024, "--max-num-batched-tokens", 50),
    *("--enable-prompt-tokens-details", "--limit-mm-per-prompt", '{"image": 12}'),
]
OPTIONS = {
    "gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40},
    "idefics3": {"do_image_splitting": False},
}


@pytest.fixture(scope="module", params=["gemma3", "idefics3"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def served(family, tiny):
    with Server(tiny(family), *FLAGS) as server:
        yield server


def processor_of(family, directory):
    import transformers

    settings = json.loads((directory / "preprocessor_config.json").read_text())
    names = {key[:-6]: token for key, token in IMAGE_TOKENS["gemma3"].items()}
    extra = {"extra_special_tokens": names} if family == "gemma3" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **extra)
    images = getattr(transformers, f"{family.title()}ImageProcessorPil")(**settings)
    kind = getattr(transformers, f"{family.title()}Processor")
    return (
        kind(images, tokenizer, image_seq_len=16)
        if family == "idefics3"
        else kind(images, tokenizer, image_seq_length=16)
    )


def answer(server, *parts, **fields):
    reply = server.ask(CHAT, question(*parts, **fields))
    choice = reply["choices"][0]
    return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


@pytest.mark.parametrize("options", [False, True])
@pytest.mark.parametrize("sizes", [[(56, 56)], [(200, 61), (9, 30)], [(45, 170), (300, 299)]])
def test_prompt_ids_and_logprobs_are_those_of_transformers(family, tiny, served, sizes, options):
    images = [noise(*size) for size in sizes]
    kwargs = OPTIONS[family] if options else {}
    parts = [each for image in images for each in (part(image), text(" one fire "))]
    body = question(*parts, mm_processor_kwargs=kwargs)
    reply = served.ask(CHAT, body)

    processor = processor_of(family, tiny(family))
    reference = [{"type": "image"}, text(" one fire ")] * len(images)
    prompt = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": reference}], tokenize=False, add_generation_prompt=True
    )
    inputs = processor(
        text=prompt, images=[images], add_special_tokens=False, return_tensors="pt", **kwargs
    )
    ids = inputs["input_ids"][0].tolist()
    choice = reply["choices"][0]
    assert reply["prompt_token_ids"] == ids
    assert served.ask("/tokenize", body)["tokens"] == ids
    extras = {"pixel_values": inputs["pixel_values"]}
    if family == "gemma3":
        extras["token_type_ids"] = torch.nn.functional.pad(inputs["token_type_ids"], (0, 5))
    model = oracle.load_model(tiny(family))
    best = oracle.logprobs(model, ids + choice["token_ids"][:-1], **extras)[-6:].max(-1)
    assert choice["token_ids"] == best.indices.tolist()
    found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert found == pytest.approx(best.values.tolist(), abs=1e-3)


def test_an_image_hits_the_cache_and_one_that_differs_by_a_pixel_does_not(served):
    image, other = noise(56, 56, seed=7), noise(56, 56, seed=7)
    other.putpixel((0, 0), tuple(255 - value for value in image.getpixel((0, 0))))
    usages = [
        served.ask(CHAT, question(part(each), text("fire " * 40)))["usage"]
        for each in (image, image, other)
    ]
    first, again, changed = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert max(first, changed) <= 32
    assert again > usages[1]["prompt_tokens"] - 33


def test_batching_and_a_killed_worker_change_no_bit(served):
    requests = [(text("two"), part(noise(80, 60, seed)), part(noise(30, 60))) for seed in range(4)]
    alone = [answer(served, *parts, cache_salt="alone", max_tokens=200) for parts in requests]

    def ask(parts):
        return answer(served, *parts, max_tokens=200) if parts else served.kill_worker()

    assert in_parallel(ask, [*requests, None])[:-1] == alone
    assert len({str(each) for each in alone}) == len(requests)


def test_typed_image_tokens_are_only_tokens(family, served):
    typed = "".join(IMAGE_TOKENS[family].values())
    plain = served.ask(CHAT, question(text("a"), part(noise(9, 9))))["usage"]["prompt_tokens"]
    reply = served.ask(CHAT, question(text("a" + typed), part(noise(9, 9)), text(typed)))
    assert reply["usage"]["prompt_tokens"] == plain + 2 * len(IMAGE_TOKENS[family])


def test_an_image_in_a_tool_result_or_a_system_message_is_seen(served):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def reply(first, second):
        messages = [
            {"role": "user", "content": "one"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": [part(noise(9, 9, first))]},
            {"role": "system", "content": [text("two"), part(noise(9, 9, second))]},
        ]
        return str(answer(served, messages=messages))

    assert len({reply(0, 0), reply(1, 0), reply(0, 1)}) == 3


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_never_splits_an_image(family, served, side):
    parts = text("one two"), part(noise(9, 9)), text("fire coal")
    full = served.ask(CHAT, question(*parts))["prompt_token_ids"]
    token = max(full, key=full.count)
    for kept in range(1, len(full) + 2, 5):
        fields = {"truncate_prompt_tokens": kept, "truncation_side": side, "max_tokens": 1}
        ids = served.ask(CHAT, question(*parts, **fields))["prompt_token_ids"]
        start = len(full) - len(ids) if side == "left" else 0
        assert ids[1:] == full[start + 1 : start + len(ids)]  # The start token is kept.
        assert min(kept, len(full)) - 17 < len(ids) <= kept
        assert ids.count(token) % 16 == 0


@pytest.mark.parametrize(
    ("parts", "fields", "message"),
    [
        ([part(noise(2, 2))] * 13, {}, "13 images, and the limit is 12"),
        ([part(noise(2, 2)), text("fire " * 1020)], {}, "1024"),
        ([part(noise(2, 2))], {"mm_processor_kwargs": {"zoom": 2}}, "'zoom'"),
        ([part(noise(2, 2))], {"n": -1}, "n must be"),
        ([text("a"), part(b"words")], {}, "messages[0].content[1] is not a JPEG"),
        ([{"type": "image_url", "image_url": {}}], {}, "url must be a string"),
        ([part("file:///a.png")], {}, "--allowed-local-media-path"),
        ([{"type": "input_audio"}], {}, "'input_audio'"),
    ],
)
def test_a_bad_request_is_told_why(served, parts, fields, message):
    response = served.post(CHAT, question(*parts, **fields))
    assert response.status == 400
    assert message in response.json["error"]["message"]


def test_every_protocol_shows_the_model_the_same_image(served):
    url = data_url(noise(70, 50))
    fields = {"temperature": 0, "max_tokens": 8}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}

    def asked(image):
        return [{"role": "user", "content": [image, text("fire")]}]

    chat = served.ask(CHAT, {"messages": asked(part(url))} | fields)
    expected = chat["choices"][0]["message"]["content"]
    image = {"type": "image", "source": source}
    message = served.ask("/v1/messages", {"messages": asked(image)} | fields)
    image_url = {"type": "input_image", "image_url": url}
    response = served.ask("/v1/responses", {"input": asked(image_url)} | fields)
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == expected
    background = {"input": asked(image_url), "background": True, "stream": True} | fields
    last = named_events(served.post("/v1/responses", background))[-1]
    assert last["response"]["output"][0]["content"][0]["text"] == expected

    def count(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        body = {"messages": [{"role": "user", "content": [result]}]}
        return served.ask("/v1/messages/count_tokens", body)["input_tokens"]

    assert count(image) - count() >= 16
    broken = {"input": asked(image_url | {"image_url": "data:image/png;base64,AAAA"})}
    assert "input[0].content[0]" in served.post("/v1/responses", broken).json["error"]["message"]
