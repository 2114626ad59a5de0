"""SmolLM2-135M-Instruct, as published."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.support import oracle

TEXT = topics["objects"][:1500]  # Real prose, at hand wherever Python is.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_bfloat16_errs_at_most_twice_as_much_as_transformers_does(real_model, real_server):
    choice = real_server.complete(TEXT, max_tokens=0, echo=True, logprobs=0)
    ids, ours = choice["prompt_token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    truth, theirs = (
        oracle.logprobs(oracle.load_model(real_model, dtype), ids)[range(len(ids) - 1), ids[1:]]
        for dtype in (torch.float32, torch.bfloat16)
    )
    for measure in (torch.max, torch.mean):
        assert measure((ours - truth).abs()) <= 2 * measure((theirs - truth).abs())


def test_the_openai_client_chats_streamed_and_not(real_server):
    ask = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 60}
    chat = real_server.client().chat.completions

    whole, chunks = chat.create(**ask), list(chat.create(**ask, stream=True))

    assert "Paris" in whole.choices[0].message.content
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason


@pytest.mark.parametrize("text", [TEXT, "茶 🙂 naïve\r\n\t<|im_end|>  x"])
def test_prompts_are_tokenized_as_transformers_does(real_model, real_server, text):
    theirs = transformers.AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "user", "content": text}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    assert real_server.ask("/tokenize", {"messages": messages})["tokens"] == expected
    assert real_server.ask("/detokenize", {"tokens": expected})["prompt"] == theirs.decode(expected)
