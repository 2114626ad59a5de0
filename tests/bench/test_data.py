"""The benchmark's datasets."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import tokenizers

from stoker.bench.config import FileDataset, RandomDataset
from stoker.bench.datasets.reader import Entry, read_entries
from stoker.bench.datasets.synthetic import sample_random
from stoker.errors import StokerError
from stoker.text.tokenizer import Tokenizer
from tests.bench.conftest import Bench
from tests.bench.mock_server import MockServer

LINES = '{"prompt": "é\u2028a", "output_tokens": 3}\n{"prompt": "b", "output_tokens": "4"}\n'


def read(content: bytes) -> list[Entry]:
    Path("data.jsonl").write_bytes(content)
    return read_entries(FileDataset(format="custom", path=Path("data.jsonl")))


def test_random_prompts_follow_the_lengths_and_the_seed(words: Path) -> None:
    data = RandomDataset(
        input_len=11, output_len=2, input_range_ratio=0.25, output_range_ratio=0.9, prefix_len=4
    )
    tokenizer = Tokenizer(words)

    requests = sample_random(data, tokenizer, 200, seed=1)

    texts = [str(request.prompt).split() for request in requests]
    assert {len(text) - 4 for text in texts} == set(range(7, 14))  # The BOS is one of the 11.
    assert [request.prompt_len for request in requests] == [len(text) + 1 for text in texts]
    assert {request.max_tokens for request in requests} == {1, 2, 3, 4}
    assert len({tuple(text[:4]) for text in texts}) == 1
    assert not any(word.startswith("<") for text in texts for word in text)
    assert requests == sample_random(data, tokenizer, 200, seed=1)
    assert requests != sample_random(data, tokenizer, 200, seed=2)


def test_prompts_are_refitted_when_tokens_merge(tmp_path: Path) -> None:
    vocabulary = {token: i for i, token in enumerate([*"abcdefgh", "ab", "ef"])}
    merging = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("e", "f")]))
    merging.decoder = tokenizers.decoders.Fuse()
    merging.save(str(tmp_path / "tokenizer.json"))

    requests = sample_random(RandomDataset(input_len=40, output_len=1), Tokenizer(tmp_path), 20, 0)

    assert {len(merging.encode(request.prompt).ids) for request in requests} == {40}


def test_prefixes_are_shared_evenly(bench: Bench, server: MockServer) -> None:
    bench(
        "--dataset-name prefix_repetition --num-prompts 10 --prefix-repetition-num-prefixes 3 "
        "--prefix-repetition-prefix-len 6 --prefix-repetition-suffix-len 4 --output-len 2"
    )

    texts = [tuple(body["prompt"].split()) for body in server.bodies]
    assert sorted(Counter(text[:6] for text in texts).values()) == [3, 3, 4]
    assert len({text[6:] for text in texts}) == 10
    assert {len(text) for text in texts} == {10}
    assert {(body["max_tokens"], "ignore_eos" in body) for body in server.bodies} == {(2, False)}


@pytest.mark.parametrize(
    ("flags", "sent"),
    [
        ("--num-prompts 0", [(5, 7)]),
        ("--num-prompts 3", [(5, 7)] * 3),
        ("--num-prompts 3 --no-oversample --sharegpt-output-len 2", [(5, 2), (6, 2)]),
    ],
)
def test_sharegpt_keeps_conversations_of_a_usable_size(
    bench: Bench, server: MockServer, flags: str, sent: list[tuple[int, int]]
) -> None:
    sizes = [(5, 6, 50), (2, 9), (1024, 9), (6, 1), (9,), ()]
    conversations = [{"conversations": [{"value": "w1 " * n} for n in turns]} for turns in sizes]
    Path("talks.json").write_text(json.dumps(conversations, indent=1))

    bench(f"--dataset-name sharegpt --dataset-path talks.json --disable-shuffle {flags}")

    assert [(len(body["prompt"].split()), body["max_tokens"]) for body in server.bodies] == sent


def test_sharegpt_leaves_out_system_turns(bench: Bench, server: MockServer) -> None:
    system, human, gpt = (
        {"from": speaker, "value": "w1 " * n}
        for speaker, n in (("system", 9), ("human", 5), ("gpt", 6))
    )
    conversations = [[system, human, gpt], [system, human], [system, system, human, system, gpt]]
    Path("talks.json").write_text(json.dumps([{"conversations": turns} for turns in conversations]))

    bench("--dataset-name sharegpt --dataset-path talks.json --num-prompts 0")

    sent = [(len(body["prompt"].split()), body["max_tokens"]) for body in server.bodies]
    assert sent == [(5, 7)] * 2


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {"prompt": "w7 w1 w8", "max_tokens": 256}),
        ("--skip-chat-template --custom-output-len -1", {"prompt": "w1", "max_tokens": 5}),
        ("""--chat-template-kwargs '{"tail": " w9"}'""", {"prompt": "w7 w1 w8 w9"}),
        ("--skip-tokenizer-init --output-len 2", {"prompt": "w1", "max_tokens": 2}),
        ("--backend openai-chat", {"messages": [{"role": "user", "content": "w1"}]}),
    ],
)
def test_a_custom_prompt_is_templated_at_most_once(
    bench: Bench, server: MockServer, flags: str, fields: dict[str, object]
) -> None:
    Path("own.jsonl").write_text('{"prompt": "w1", "output_tokens": 5}')

    bench(f"--dataset-name custom --dataset-path own.jsonl --num-prompts 1 {flags}")

    assert {key: server.bodies[0][key] for key in fields} == fields


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\n \r\n\r\n", "\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(encoding: str, line_end: str) -> None:
    entries = read(LINES.replace("\n", line_end).encode(encoding))

    assert entries == [Entry("é\u2028a", output_len=3), Entry("b", output_len=4)]


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b'{"prompt": "a",}', "line 4: not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "line 4: not UTF-8"),
        (b'{"text": "a"}', 'line 4: expected text under "prompt"'),
        (b'"a"', "line 4: expected a JSON object"),
        (b'{"prompt": ""}', 'line 4: "prompt" is empty'),
        (b'{"prompt": "a", "output_tokens": 2.5}', "line 4: an output length of -1 needs"),
    ],
)
def test_a_bad_line_is_reported_by_number(tail: bytes, message: str) -> None:
    with pytest.raises(StokerError, match=re.escape(f"data.jsonl, {message}")):
        read(LINES.encode() + b"\n" + tail)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_named(encoding: str) -> None:
    with pytest.raises(StokerError, match="not UTF-8 text"):
        read('{"prompt": "é"}'.encode(encoding))


def test_an_empty_file_is_refused() -> None:
    with pytest.raises(StokerError, match="holds no prompts"):
        read(b"\n\n")
