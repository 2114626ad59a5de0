"""transformers' side of the text: its chat template, tokenizer and image processor."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image

from stoker.checkpoint.hf_processor import HfProcessor, ProcessorOutput
from stoker.config import Config
from stoker.errors import StokerError
from stoker.text.template import Message, load_template
from stoker.verify import prompts
from stoker.verify.checkpoint import transformers_errors
from stoker.verify.engine_run import Sample
from stoker.verify.prompts import Prompt
from stoker.verify.report import Agreement, Difference, TextResult

_EXCERPT_CHARACTERS = 30
_EXCERPT_TOKENS = 4


class TextComparison(NamedTuple):
    """How the texts and token ids of all samples compare."""

    results: list[TextResult]
    differences: list[Difference]
    notes: list[str]


class ReferenceText:
    """Chooses the prompts that transformers can render, and checks Stoker's rendering of them."""

    def __init__(
        self, config: Config, directory: Path, image_dir: Path | None, accept_overrides: bool
    ) -> None:
        """`directory` has the tokenizer, and `image_dir` the processor of a vision model."""
        self.prompts = [prompts.PLAIN, prompts.UNUSUAL]
        self.notes: list[str] = []
        self.image_inputs: ProcessorOutput | None = None  # For the image prompt.
        self._config = config
        self._directory = directory
        self._texts: dict[str, str] = {}  # By the prompt's name.
        with transformers_errors(f"load the tokenizer in {directory}"):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                directory, trust_remote_code=False, mistral_format=False
            )
            templates = self._tokenizer.chat_template
            if (directory / "chat_template.json").exists():  # Only a processor reads this file.
                settings, _ = transformers.ProcessorMixin.get_processor_dict(directory)
                templates = settings.get("chat_template") or templates
        self.ignores_template_flag = bool(
            config.chat.chat_template and templates and not accept_overrides
        )
        if config.chat.chat_template and not self.ignores_template_flag:
            templates = _read_flag_templates(directory, config.chat.chat_template)
        self._tokenizer.chat_template = templates
        if not templates:
            self.notes.append("The model has no chat template, so no conversation was compared.")
            return
        self._add_conversation(prompts.CHAT)
        self._add_conversation(prompts.SYSTEM)
        self._add_conversation(prompts.TOOLS, prompts.TOOLS_WITHOUT_CALL)
        if image_dir:
            self._add_image(image_dir)

    def compare(self, samples: list[Sample]) -> TextComparison:
        comparison = TextComparison([], [], [])
        for sample in samples:
            template = self._compare_template(sample, comparison)
            token_ids = self._compare_token_ids(sample, comparison)
            name, num_tokens = sample.prompt.name, len(sample.prompt_ids)
            comparison.results.append(TextResult(name, num_tokens, template, token_ids))
        return comparison

    @property
    def image_prompt_ids(self) -> list[int]:
        assert self.image_inputs
        return list(self.image_inputs.text_inputs["input_ids"][0].tolist())

    def _add_conversation(self, *choices: Prompt) -> None:
        """Add the first prompt that the template prints whole, from strings or from content parts.

        Stoker rewrites a conversation of which the template would drop or refuse a part, and
        transformers has nothing to compare that with.
        """
        for prompt in choices:
            for messages in (list(prompt.messages), list(map(_with_parts, prompt.messages))):
                with suppress(StokerError):
                    text = self._render(messages, tools=list(prompt.tools) or None)
                    if all(each in text for each in prompts.required_texts(prompt)):
                        self.prompts.append(prompt)
                        self._texts[prompt.name] = text
                        return
        self.notes.append(
            f"The {choices[0].name} prompt was left out: in transformers, the chat template "
            "refuses or drops a part of it."
        )

    def _add_image(self, directory: Path) -> None:
        prompt = prompts.make_image_prompt()
        assert prompt.image
        message = _with_parts(prompt.messages[0])
        message["content"].insert(0, {"type": "image"})
        try:
            with transformers_errors("process an image"):
                self.image_inputs = HfProcessor(directory)(
                    self._render([message]),
                    [Image.open(io.BytesIO(prompt.image))],
                    self._config.multimodal.mm_processor_kwargs,
                )
        except StokerError as error:
            self.notes.append(f"No image was compared: {str(error).rstrip('.')}.")
            return
        self.prompts.append(prompt)

    def _render(self, messages: list[Message], **variables: Any) -> str:
        variables = self._config.chat.default_chat_template_kwargs | variables
        variables |= {"tokenize": False, "add_generation_prompt": True}
        with transformers_errors("render the chat template"):
            return str(self._tokenizer.apply_chat_template(messages, **variables))

    def _compare_template(self, sample: Sample, comparison: TextComparison) -> Agreement:
        name = sample.prompt.name
        expected = self._texts.get(name)
        if expected is None or sample.text is None:
            return "not_compared"
        if sample.text == expected:
            return "same"
        if sample.template_text == expected:
            comparison.notes.append(
                "The template renders tools alike on both sides. Stoker then adds instructions "
                "for calling them, since the template shows no format of calls that it knows."
            )
            return "same"
        start = _common_length(sample.text, expected)
        excerpt = slice(max(0, start - _EXCERPT_CHARACTERS // 2), start + _EXCERPT_CHARACTERS)
        message = (
            f"The chat template renders the {name} prompt differently from character {start}: "
            f"{sample.text[excerpt]!r} in Stoker, and {expected[excerpt]!r} in transformers."
        )
        comparison.differences.append(Difference("template", name, message))
        return "differs"

    def _compare_token_ids(self, sample: Sample, comparison: TextComparison) -> Agreement:
        """Compare the ids of Stoker's own text, so that a wrong template is reported only once."""
        if sample.text is None:
            return "not_compared"
        name = sample.prompt.name
        if sample.prompt.image:
            expected = self.image_prompt_ids
        else:
            expected = _encode(self._tokenizer, sample)
        if sample.prompt_ids == expected:
            return "same"
        where = self._describe_ids(sample.prompt_ids, expected)
        if self._follows_tokenizer_json(sample):
            comparison.notes.append(
                f"transformers rebuilds this tokenizer as a {type(self._tokenizer).__name__}, "
                f"which splits the {name} prompt differently from the checkpoint's tokenizer.json "
                f"{where}. Stoker follows the file, or transformers with --tokenizer-mode hf."
            )
            return "as_tokenizer_json"
        message = f"The token ids of the {name} prompt differ {where}."
        comparison.differences.append(Difference("token_ids", name, message))
        return "differs"

    def _follows_tokenizer_json(self, sample: Sample) -> bool:
        """Whether Stoker is meant to follow tokenizer.json, and gives exactly that file's ids."""
        has_file = (self._directory / "tokenizer.json").exists()
        if sample.prompt.image or not has_file or self._config.model.tokenizer_mode == "hf":
            return False
        with transformers_errors(f"load {self._directory}/tokenizer.json"):
            from_file = transformers.TokenizersBackend.from_pretrained(self._directory)
        return _encode(from_file, sample) == sample.prompt_ids

    def _describe_ids(self, ours: list[int], theirs: list[int]) -> str:
        start = _common_length(ours, theirs)

        def excerpt(ids: list[int]) -> Iterator[str]:
            for token in ids[start : start + _EXCERPT_TOKENS]:
                yield f"{token} {self._tokenizer.decode([token])!r}"

        return (
            f"from token {start}: [{', '.join(excerpt(ours))}] in Stoker, and "
            f"[{', '.join(excerpt(theirs))}] in transformers"
        )


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that two sequences share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _encode(tokenizer: Any, sample: Sample) -> list[int]:
    # A chat template writes the special tokens itself.
    return list(tokenizer.encode(sample.text, add_special_tokens=not sample.prompt.messages))


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _read_flag_templates(directory: Path, source: str) -> dict[str, str]:
    """The templates in --chat-template, by the names that transformers selects them with."""
    template = load_template(directory, {}, source)
    assert template
    return {"default": template.source, "tool_use": (template.tool_use_template or template).source}
