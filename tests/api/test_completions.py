"""/v1/completions: the reply, sampling, stopping, logprobs and truncation."""

import pytest

from tests.support import oracle
from tests.support.server import COMPLETIONS, in_parallel
from tests.support.tiny import VOCAB

SEEDED = {"seed": 3, "max_tokens": 40, "ignore_eos": True}


def ids_of(server, text):
    return server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def forced(server, text):
    """Fields that make the model repeat the one token that spells `text`."""
    return {"logit_bias": {str(*ids_of(server, text)): 100}}


def test_the_shape_of_a_reply(server):
    reply = server.ask(COMPLETIONS, {"prompt": [1, 2], "ignore_eos": True, "request_id": "r"})
    assert (reply["id"], reply["object"], reply["model"]) == ("cmpl-r", "text_completion", "m")
    assert reply["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 16,
        "total_tokens": 18,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": None,
    }
    unused = ("logprobs", "stop_reason", "token_ids", "prompt_logprobs", "prompt_token_ids")
    (choice,) = reply["choices"]
    assert choice == {
        "index": 0,
        "text": choice["text"],
        "finish_reason": "length",
    } | dict.fromkeys(unused)


@pytest.mark.parametrize(
    "fields", [{}, {"echo": True}, {"stop": ["e", "th"]}, {"stream_interval": 7}]
)
def test_a_stream_joins_to_the_whole_reply(server, fields):
    body = {"prompt": ["hello 茶", "coal"], "n": 2, "logprobs": 2} | SEEDED | fields
    whole = server.ask(COMPLETIONS, body)
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.ask(COMPLETIONS, body | stream)

    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert all(part["finish_reason"] is None for part in parts[:-1])
        assert parts[-1]["finish_reason"] == choice["finish_reason"]
        for key, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values


def test_the_same_reply_alone_and_in_a_batch_with_a_prefix_cache_hit(server):
    prompt = oracle.random_ids(300, 5)

    def ask(i):
        if i:
            return server.complete(oracle.random_ids(20 * i, i), max_tokens=100)
        return server.ask(COMPLETIONS, {"prompt": prompt, "logprobs": 5} | SEEDED)

    alone = ask(0)
    batched = in_parallel(ask, range(16))[0]

    assert alone["choices"] == batched["choices"]
    cached = [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (alone, batched)]
    assert cached == [0, 288]


def test_sample_i_has_seed_plus_i_even_past_the_batch_size(server):
    body = {"prompt": "a", "n": 150, "seed": 10, "max_tokens": 8, "return_token_ids": True}
    choices = server.ask(COMPLETIONS, body)["choices"]
    assert [choice["index"] for choice in choices] == list(range(150))
    assert choices[140] == server.complete("a", seed=150, max_tokens=8) | {"index": 140}


def test_requests_without_a_seed_differ(server):
    first, second = (server.complete("a", max_tokens=30, ignore_eos=True) for _ in range(2))
    assert first["token_ids"] != second["token_ids"]


@pytest.mark.parametrize(
    ("token", "fields", "text", "tokens", "reason"),
    [
        ("</s>", {}, "", 1, None),
        ("<|end|>", {}, "", 1, "id"),
        (
            "</s>",
            {"include_stop_str_in_output": True, "skip_special_tokens": False},
            "</s>",
            1,
            None,
        ),
        (" coal", {"stop_token_ids": "id"}, "", 1, "id"),
        (" coal", {"stop": "al c"}, " co", 2, "al c"),
        (
            " coal",
            {"stop": ["l coal", "l c"], "include_stop_str_in_output": True},
            " coal c",
            2,
            "l c",
        ),
        (" coal", {"stop": "oa", "min_tokens": 2}, " coal coal c", 3, "oa"),
    ],
)
def test_ways_to_stop(server, token, fields, text, tokens, reason):
    ids = ids_of(server, token)
    fields = {key: ids if value == "id" else value for key, value in fields.items()}
    choice = server.complete("a", **forced(server, token), **fields)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == (
        text,
        ids * tokens,
        "stop",
    )
    assert choice["stop_reason"] == (ids[0] if reason == "id" else reason)


def test_ways_not_to_stop(server):
    (eos,) = ids_of(server, "</s>")
    bias = forced(server, "</s>")
    assert server.complete("a", **bias, ignore_eos=True)["token_ids"] == [eos] * 16
    assert server.complete("a", **bias, min_tokens=5)["token_ids"].index(eos) == 5
    held = server.complete("a", **forced(server, " coal"), stop="coal!", max_tokens=2)
    assert held["text"] == " coal coal"


@pytest.mark.parametrize(
    ("grammar", "stop", "fields", "text", "reason"),
    [
        ('root ::= "1,2,3"', ",", {}, "1,2,3", ","),
        ('root ::= "[0]"', "]", {}, "[0]", "]"),
        ('root ::= "1" (",1")*', ",", {}, "1", ","),
        ('root ::= "1,2" ","?', ",", {"min_tokens": 9}, "1,2", ","),
        ('root ::= "1,2"', ",", {"include_stop_str_in_output": True}, "1,2", None),
        ('root ::= "1"+', "<|start|>", {}, "1", "<|start|>"),
        (
            'start: "1" <|end|> "2"',
            "<|end|>",
            {"skip_special_tokens": False},
            "1<|end|>2",
            "<|end|>",
        ),
        ('start: "1" </s> "2"', "<|end|>", {"skip_special_tokens": False}, "1</s>2", "<|end|>"),
    ],
)
def test_no_token_stops_a_reply_inside_its_grammar(server, grammar, stop, fields, text, reason):
    bias = {ids_of(server, stop)[0]: 100, ids_of(server, "</s>")[0]: 50}
    sampling = {
        "guided_grammar": grammar,
        "stop_token_ids": ids_of(server, stop),
        "logit_bias": bias,
    }
    choice = server.complete("a", **sampling, **fields)
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    assert choice["stop_reason"] == (ids_of(server, reason)[0] if reason else None)


def test_bad_words_ban_only_the_token_that_would_complete_them(server):
    fire, coal = ids_of(server, " fire coal")
    sampling = {"allowed_token_ids": [fire, coal], "max_tokens": 40, "seed": 1, "temperature": 2}
    assert " fire coal" in server.complete("a", **sampling)["text"]
    assert " fire coal" not in server.complete("a", **sampling, bad_words=["fire coal"])["text"]
    assert server.complete("a", **sampling, bad_words=["coal"])["text"] == " fire" * 40


def test_penalties_count_the_output_and_repetition_the_prompt_too(server):
    sampling = {"temperature": 0, "allowed_token_ids": list(range(30)), "max_tokens": 60}

    def variety(**penalty):
        return len(set(server.complete("a", **sampling, **penalty)["token_ids"]))

    assert variety(frequency_penalty=-2) < variety() < variety(presence_penalty=2)
    assert variety(frequency_penalty=2) > variety()
    biased = {"logit_bias": {"7": 60, "8": 50}, "temperature": 0, "max_tokens": 1}
    assert server.complete([7], **biased, repetition_penalty=2)["token_ids"] == [8]
    assert server.complete([9], **biased, repetition_penalty=2)["token_ids"] == [7]


def test_logprobs_are_raw_and_rank_the_prompts_token(server, tiny):
    prompt = oracle.random_ids(70, 2)
    fields = {"logprobs": 3, "prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    choice = server.complete(prompt, **fields, max_tokens=1, temperature=0.1, logit_bias={"9": 100})
    reference = oracle.logprobs(oracle.load_model(tiny()), prompt)

    (top,) = choice["logprobs"]["top_logprobs"]
    assert (next(iter(top)), len(top)) == ("token_id:9", 4)
    for name, value in top.items():
        assert value == pytest.approx(float(reference[-1, int(name[9:])]), abs=0.15)
    assert choice["prompt_logprobs"][0] is None
    for token, row, entries in zip(
        prompt[1:], reference, choice["prompt_logprobs"][1:], strict=False
    ):
        assert entries[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=0.15)
        assert {entry["rank"] for entry in entries.values()} == {1, 2, entries[str(token)]["rank"]}


def test_logprob_token_ids_replace_the_top_logprobs(server):
    fields = {"logprobs": 2, "logprob_token_ids": [4, 5], "return_tokens_as_token_ids": True}
    tops = [
        server.complete("a", **fields, max_tokens=1, allowed_token_ids=[token])["logprobs"][
            "top_logprobs"
        ]
        for token in (4, 5)
    ]
    assert tops[0] == tops[1]
    assert set(tops[0][0]) == {"token_id:4", "token_id:5"}


def test_an_id_past_the_tokenizers_vocabulary_is_empty_text_and_a_valid_prompt(server):
    choice = server.complete("a", logit_bias={str(VOCAB - 1): 100}, logprobs=2, max_tokens=3)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", [""] * 3)
    assert server.complete(choice["token_ids"], max_tokens=0, echo=True)["text"] == ""
    assert server.ask("/detokenize", {"tokens": choice["token_ids"]}) == {"prompt": ""}


@pytest.mark.parametrize(("side", "kept"), [("left", [3, 4]), ("right", [1, 2])])
def test_truncation(server, side, kept):
    choice = server.complete([1, 2, 3, 4], truncate_prompt_tokens=2, truncation_side=side)
    assert choice["prompt_token_ids"] == kept


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_a_long_text_keeps_the_tokens_of_the_whole(server, side):
    text = "".join(f"{number} tons of coal, " for number in range(9000))
    whole = server.ask("/tokenize", {"prompt": text})["tokens"]
    choice = server.complete(text, truncate_prompt_tokens=900, truncation_side=side, max_tokens=1)
    assert choice["prompt_token_ids"] == (
        whole[:1] + whole[-899:] if side == "left" else whole[:900]
    )


def test_a_failure_after_the_stream_began_is_one_error_event(server):
    body = {"prompt": "a", "allowed_token_ids": ids_of(server, " coal"), "bad_words": ["coal coal"]}
    chunk, failure = server.ask(COMPLETIONS, body | {"stream": True})
    assert (chunk["choices"][0]["text"], failure["error"]["code"]) == (" coal", 400)
    assert server.post(COMPLETIONS, body).json == failure


def test_two_running_requests_may_share_an_id(server):
    def ask(seed):
        return server.complete("a", **SEEDED | {"seed": seed, "request_id": "same"})

    assert in_parallel(ask, range(4)) == list(map(ask, range(4)))
