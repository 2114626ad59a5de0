"""Tests on real weights: SmolLM2-135M-Instruct, as published."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.support import oracle

TEXT = topics["objects"][:1500]  # Real prose, at hand wherever Python is.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


# transformers is slow in bfloat16 on most CPUs, so `make test` takes only the start of the text.
@pytest.mark.parametrize("length", [200, pytest.param(len(TEXT), marks=pytest.mark.full)])
def test_bfloat16_errs_at_most_twice_as_much_as_transformers_does(real_model, real_server, length):
    choice = real_server.complete(TEXT[:length], max_tokens=0, echo=True, logprobs=0)
    ids = choice["prompt_token_ids"]
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    truth, reference = (
        oracle.logprobs(oracle.load_model(real_model, dtype), ids)[range(len(ids) - 1), ids[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    for measure in (torch.max, torch.mean):
        assert measure((ours - truth).abs()) <= 2 * measure((reference - truth).abs())


def test_the_openai_client_chats_streamed_and_not(real_server):
    ask = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    chat = real_server.client().chat.completions

    whole = chat.create(**ask)
    chunks = list(chat.create(**ask, stream=True))

    assert "Paris" in whole.choices[0].message.content
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason


@pytest.mark.parametrize("text", [TEXT, "茶 🙂 naïve\r\n\t<|im_end|>  x"], ids=["prose", "unusual"])
def test_prompts_are_tokenized_as_transformers_does(real_model, real_server, text):
    reference = transformers.AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "user", "content": text}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    assert real_server.ask("/tokenize", {"messages": messages})["tokens"] == expected
    assert real_server.ask("/detokenize", {"tokens": expected})["prompt"] == reference.decode(
        expected
    )
