"""Fixtures for the benchmark's tests: a tokenizer, a mock server and the command."""

import json
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from stoker.cli.bench import main
from tests.bench.mock_server import MockServer

Bench = Callable[[str], int]

TEMPLATE = (
    "{% for message in messages %}w7 {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} w8{% endif %}{{ tail }}"
)


@pytest.fixture(scope="session")
def words(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A tokenizer whose tokens are the words w0 to w499, and which adds a BOS."""
    directory = tmp_path_factory.mktemp("words")
    names = ["<unk>", "<s>", *(f"w{number}" for number in range(500))]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(names[:2])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"bos_token": "<s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture
def server() -> Iterator[MockServer]:
    with MockServer() as running:
        yield running


@pytest.fixture(autouse=True)
def _isolated(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def bench(server: MockServer, words: Path) -> Bench:
    """Run the command against the mock, with a small load that the given flags override."""
    base = ["--base-url", server.url, "--tokenizer", str(words)]
    small = "--num-prompts 4 --random-input-len 8 --random-output-len 3 --max-concurrency 1"
    return lambda flags: main([*base, *small.split(), *shlex.split(flags)])
