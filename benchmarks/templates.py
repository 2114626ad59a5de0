"""Checks chat templates: that Stoker renders as transformers does, and reads their calls back.

The oracle shares nothing with the parsers or their derivation: transformers renders random turns,
and what follows the generation prompt is taken as the model's output. That is parsed whole and in
random pieces, and must give back the turn's reasoning, content and calls. This is done with the
parser that Stoker chooses, with vLLM's name for it where the file's name tells the model, and with
`--tool-call-parser template`. Exits with 1 if any result is wrong.
"""

import argparse
import copy
import json
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from stoker.args.arg_types import TOOL_CALL_PARSER
from stoker.config import TEMPLATE_PARSER, ChatConfig
from stoker.engine.chat.renderer import ChatRenderer, Conversation, RenderedPrompt
from stoker.errors import GenerationFailed, StokerError
from stoker.text.derive.probes import common_prefix
from stoker.text.events import Content, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.output_parser import OutputParser
from stoker.text.template import load_template

Json = dict[str, Any]

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTION = {"role": "user", "content": "Plan my trip."}
SWITCHES = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
TYPES = {
    "search": {"query": "string", "page": "integer", "exact": "boolean"},
    "search_all": {"terms": "array", "filter": "object", "score": "number"},
    "files.write": {"path": "string", "text": "string"},
    "ping": {},
}
WORDS = [
    "Zürich",
    "42",
    "true",
    "it's",
    'a "b"',
    "x < y",
    "[0]",
    "{k: v}",
    "a\\b",
    "(1, 2)",
    "東京",
]
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")
# vLLM's --tool-call-parser for a model, by a pattern for its file's name. The first match counts.
VLLM_PARSERS = {
    r"deepseek.?v3\.2": "deepseek_v32",
    r"deepseek.?v3\.1": "deepseek_v31",
    r"deepseek.?v3": "deepseek_v3",
    r"deepseek.?v4(?!\.1)": "deepseek_v4",
    r"gemma.?4": "gemma4",
    r"glm.?4.[56]|glm4moe": "glm45",
    r"glm.?(4\.7|5)": "glm47",
    r"gpt.?oss": "openai",
    r"granite.?3": "granite",
    r"granite.?4\.[01]": "granite4",
    r"kimi.?k2": "kimi_k2",
    r"lfm2": "lfm2",
    r"llama.?4.*pythonic": "llama4_pythonic",
    r"llama.?4": "llama4_json",
    r"^(meta.)?(llama.)+?3.[123]|^llama3": "llama3_json",
    r"minimax.?m2": "minimax_m2",
    r"mi(ni)?stral": "mistral",
    r"nemotron.?3|qwen3.([56]|coder)": "qwen3_coder",
    r"olmo.?3": "olmo3",
    r"phi.?4.mini": "phi4_mini_json",
    r"seed.?oss": "seed_oss",
    r"^qw|hermes|smollm3": "hermes",
}


class Turn(NamedTuple):
    """What the assistant says."""

    reasoning: str
    content: str
    calls: list[tuple[str, Json]]


class Verdict(NamedTuple):
    """The result of one check, and the reason or the numbers behind it."""

    word: str
    detail: str


def define_tool(name: str) -> Json:
    properties = {key: {"type": kind, "description": key} for key, kind in TYPES[name].items()}
    for schema in properties.values():
        if schema["type"] == "array":
            schema["items"] = {"type": "string"}
        elif schema["type"] == "object":
            schema |= {"properties": {}, "additionalProperties": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": name, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [define_tool(name) for name in TYPES]


def make_turn(rng: random.Random, tags: list[str]) -> Turn:
    """A random turn. Its string arguments contain the template's own tags, whole and cut short."""

    def text(words: list[str]) -> str:
        return rng.choice([" ", " and ", "\n  or "]).join(rng.choices(words, k=rng.randint(1, 4)))

    def value(kind: str) -> object:
        return {
            "string": text(WORDS + [f"a {tag[: rng.choice([-1, None])]} z" for tag in tags[:8]]),
            "integer": rng.randint(-50, 5000),
            "number": rng.randint(-999, 999) / 8,
            "boolean": rng.random() < 0.5,
            "array": [text(WORDS) for _ in range(rng.randint(0, 3))],
            "object": {"in": {"ids": [1, 2.5, None, True], "label": text(WORDS)}, "out": {}},
        }[kind]

    rng.shuffle(tags)
    calls = [
        (name, {key: value(kind) for key, kind in TYPES[name].items() if rng.random() < 0.8})
        for name in rng.choices(list(TYPES), k=rng.choice([0, 1, 1, 1, 2, 3]))
    ]
    content = f"Well: {text(WORDS)}." if not calls or rng.random() < 0.4 else ""
    return Turn(f"Think: {text(WORDS)}.", content, calls)


class Oracle:
    """Writes what a model would write for a turn, with transformers' rendering of its template."""

    def __init__(self, source: str) -> None:
        self._source = source
        call = Turn("", "", [("search", {"query": "sample"})])
        texts = {
            form: self._render(call, form, {}).rpartition(QUESTION["content"])[2]
            for form in ("object", "text", "id", "metadata")
        }
        usable = [form for form, text in texts.items() if "search" in text and "sample" in text]
        # Python's spelling of a mapping means that the template expects JSON text.
        self.form = next(
            (f for f in usable if "{'query'" not in texts[f]), next(iter(usable), None)
        )
        answer = self._render(Turn("", "sample", []), "", {})
        self._turn_end = answer.partition("sample")[2]

    def write(self, turn: Turn) -> Iterator[tuple[Json, str, Turn]]:
        """Each way to write the turn: the template's variables, the output and what it says."""
        for switches, reasoning in product(SWITCHES, ("", turn.reasoning)):
            prompt = self._render(None, "", switches)
            text = self._render(turn._replace(reasoning=reasoning), self.form, switches)
            output = find_output(prompt, text)
            if output is None or not self._shows_calls(turn, output):
                continue
            content = turn.content if turn.content in output else ""
            said = Turn(reasoning if reasoning in output else "", content, turn.calls)
            if content and text == self._render(Turn(content, "", turn.calls), self.form, switches):
                said = Turn(content, "", turn.calls)
            yield switches, self._stop(output), said

    def render(self, messages: list[Json], variables: Json, is_prompt: bool = True) -> str:
        """transformers' text for these messages, or "" if the template fails."""
        try:
            rendered, _ = render_jinja_template(
                [messages],
                tools=TOOLS,
                chat_template=self._source,
                add_generation_prompt=is_prompt,
                **SPECIAL_TOKENS,
                **variables,
            )
        except Exception:  # A template can raise anything.
            return ""
        return str(rendered[0])

    def _shows_calls(self, turn: Turn, output: str) -> bool:
        """Whether the template wrote every call and key. Some write only a turn's first call."""
        words = Counter(word for name, arguments in turn.calls for word in (name, *arguments))
        names = re.findall(r"files\.write|\w+", output)
        return all(names.count(word) >= count for word, count in words.items())

    def _stop(self, output: str) -> str:
        """Cut an output where the model would stop, which is before the tag that ends its turn."""
        last_tag = re.compile(rf"({TAG.pattern})\s*$")
        if last_tag.search(self._turn_end):
            return last_tag.sub("", output)
        return output.removesuffix(self._turn_end)

    def _render(self, turn: Turn | None, form: str | None, switches: Json) -> str:
        messages = [QUESTION, *(make_messages(turn, form) if turn else ())]
        return self.render(messages, switches, is_prompt=turn is None)


def find_output(prompt: str, text: str) -> str | None:
    """What a model writes after the prompt to arrive at this text, or None if it cannot."""
    if prompt and text.startswith(prompt):
        return text.removeprefix(prompt)
    # A prompt may have <think> where the template leaves it out of a finished turn.
    found = re.search(r"<think>\s*(</think>\s*)?$", prompt)
    if not found or not text.startswith(header := prompt[: found.start()]):
        return None
    output = text.removeprefix(header)
    return None if "think>" in output[:20] else ("" if found[1] else "</think>") + output


def make_messages(turn: Turn, form: str | None) -> list[Json]:
    """A turn as messages, in one of the forms in which templates take calls."""
    message: Json = {"role": "assistant", "content": turn.content}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    calls = []
    for index, (name, arguments) in enumerate(turn.calls):
        text = json.dumps(arguments, ensure_ascii=False)
        if form == "metadata":
            calls.append({"role": "assistant", "metadata": name, "content": text})
            continue
        function = {"name": name, "arguments": text if form == "text" else arguments}
        call_id = f"functions.{name}:{index}" if form == "id" else f"a1B2c3D4{index}"
        calls.append({"id": call_id, "type": "function", "function": function})
    if form == "metadata":
        return [message, *calls] if turn.content else calls
    return [message | {"tool_calls": calls} if calls else message]


def parse(prompt: RenderedPrompt, pieces: list[str]) -> Turn | str:
    """Parse an output as a server would. Returns the error's text if there is one."""
    parser = OutputParser(
        prompt.reasoning,
        prompt.tool_parser.make_factory(prompt.tool_config.tools),
        split=True,
        parallel=True,
        answer_markers=prompt.answer_markers,
    )
    try:
        events = [event for piece in pieces for event in parser.push(piece)]
        events += parser.push("", Finish("stop", None))
    except GenerationFailed as error:
        return str(error)
    calls: list[list[str]] = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[event.index][1] += event.text
    texts = ("".join(e.text for e in events if isinstance(e, k)) for k in (Reasoning, Content))
    return Turn(*texts, [(name, json.loads(arguments)) for name, arguments in calls])


def split_randomly(rng: random.Random, text: str) -> list[str]:
    cuts = sorted(rng.sample(range(len(text) + 1), len(text) // rng.choice([1, 4])))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def is_same(parsed: Turn | str, said: Turn) -> bool:
    """Whether two turns are equal, but for the white space around their texts."""
    if isinstance(parsed, str):
        return False
    first, second = (
        json.dumps([turn.reasoning.strip(), turn.content.strip(), turn.calls], sort_keys=True)
        for turn in (parsed, said)
    )
    return first == second


def make_renderer(source: str, parser_name: str | None) -> ChatRenderer:
    config = ChatConfig(tool_call_parser=parser_name and TOOL_CALL_PARSER.parse(parser_name))
    return ChatRenderer(config, None, load_template(Path(), SPECIAL_TOKENS, source))


def make_conversations(rng: random.Random, form: str | None) -> Iterator[list[Json]]:
    """A random conversation with tools, at each point where the model is to answer."""
    messages = [{"role": "system", "content": "Be brief."}] * rng.randint(0, 1) + [QUESTION]
    yield list(messages)
    for _ in range(2):
        turn = make_turn(rng, [])
        turn = turn._replace(reasoning=rng.choice(["", turn.reasoning]))
        messages += make_messages(turn, "id" if form == "id" else "object")
        for call in messages[-1].get("tool_calls", ()):
            result = f"Result {len(messages)}."
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if not turn.calls:
            messages.append({"role": "user", "content": "And then?"})
        yield list(messages)


def with_text_arguments(messages: list[Json]) -> list[Json]:
    """The messages with each call's arguments as JSON text, as a client sends them."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def judge_prompts(source: str, num_turns: int, seed: int, name: str | None = None) -> Verdict:
    """Whether Stoker's prompts are transformers'.

    Where transformers fails, or leaves out tools, calls or results, Stoker must render them. Such a
    template is "adapted".
    """
    oracle = Oracle(source)
    try:
        renderer = make_renderer(source, name)
    except StokerError as error:
        return Verdict("refused", str(error))
    rng = random.Random(seed)
    num_same = num_adapted = 0
    for _ in range(num_turns):
        for messages in make_conversations(rng, oracle.form):
            # Harmony's template has no switch, and Stoker lowers the effort in place of one.
            switches = {} if renderer.uses_harmony else rng.choice(SWITCHES)
            sent = with_text_arguments(messages)
            expected = oracle.render(sent if oracle.form == "text" else messages, switches)
            try:
                text = renderer.render(
                    Conversation(messages=sent, tools=TOOLS, chat_template_kwargs=switches)
                )
            except StokerError as error:
                return Verdict("wrong", str(error))
            needed = Counter(TYPES.keys())
            needed.update(c["function"]["name"] for m in sent for c in m.get("tool_calls", ()))
            needed.update(m["content"] for m in sent if m["role"] in ("tool", "system"))
            if not _has_all(text, needed):
                return Verdict("wrong", f"a tool, a call or a result is missing from {text!r}")
            if text == expected:
                num_same += 1
            elif (
                not _has_all(expected, needed)
                or (oracle.form is None and "tool_calls" in str(sent))
                or _drops_later_calls(oracle, messages)
            ):
                num_adapted += 1
            else:
                at = max(0, len(common_prefix(text, expected)) - 20)
                return Verdict("wrong", f"{text[at:][:120]!r} is not {expected[at:][:120]!r}")
    return Verdict("adapted" if num_adapted else "same", f"{num_same} of {num_same + num_adapted}")


def _drops_later_calls(oracle: Oracle, messages: list[Json]) -> bool:
    """Whether a turn has several calls, and transformers' text is the same with only its first."""
    cut = [m | {"tool_calls": m["tool_calls"][:1]} if "tool_calls" in m else m for m in messages]
    return cut != messages and oracle.render(cut, {}) == oracle.render(messages, {})


def _has_all(text: str, words: Counter[str]) -> bool:
    return all(len(re.findall(rf"{re.escape(w)}(?!_all)", text)) >= n for w, n in words.items())


def judge(source: str, num_turns: int, seed: int, name: str | None = TEMPLATE_PARSER) -> Verdict:
    """Whether the parser of this name, or the default one, reads back the template's calls."""
    oracle = Oracle(source)
    if oracle.form is None:
        return Verdict("no calls", "")
    try:
        renderer = make_renderer(source, name)
    except StokerError as error:
        reason = str(error).partition("because ")[2].partition(". Pass a")[0]
        return Verdict("refused", reason or str(error))
    rng = random.Random(seed)
    tags = sorted(set(TAG.findall(source)))
    num_outputs = num_calls = 0
    for _ in range(num_turns):
        for switches, output, said in oracle.write(make_turn(rng, tags)):
            conversation = Conversation(
                messages=[QUESTION], tools=TOOLS, chat_template_kwargs=switches
            )
            prompt = renderer.render_prompt(conversation)
            whole = parse(prompt, [output])
            if not is_same(whole, said):
                return Verdict("wrong", f"{output!r} gives {whole}, not {said}")
            if parse(prompt, split_randomly(rng, output)) != whole:
                return Verdict("wrong", f"{output!r} parses differently when streamed")
            num_outputs += 1
            num_calls += len(said.calls)
    if not num_calls:
        return Verdict("unchecked", "no rendering of a call continues the generation prompt")
    return Verdict("round-trips", f"{num_outputs} outputs, {num_calls} calls")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="Holds the templates, as *.jinja")
    parser.add_argument("--turns", type=int, default=30, help="Random turns for each template")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (paths := sorted(args.directory.glob("*.jinja"))):
        parser.error(f"{args.directory} has no *.jinja files")
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for path in paths:
        source = path.read_text(encoding="utf-8-sig")
        name = next((v for k, v in VLLM_PARSERS.items() if re.search(k, path.stem.lower())), None)
        checks = {"prompts": (judge_prompts, None), "default": (judge, None)}
        if name:
            checks |= {"named prompts": (judge_prompts, name), "named": (judge, name)}
        checks["derived"] = (judge, TEMPLATE_PARSER)
        verdicts = {k: check(source, args.turns, args.seed, v) for k, (check, v) in checks.items()}
        print(f"{path.stem:32}", ", ".join(f"{k}: {v.word}" for k, v in verdicts.items()))
        for check, verdict in verdicts.items():
            totals[check][verdict.word] += 1
            if verdict.word in ("wrong", "refused", "unchecked"):
                print(f"    {check}: {verdict.detail}")
    print(f"\nOf {len(paths)} templates:")
    for check, counts in totals.items():
        print(f"  {check:14}", ", ".join(f"{n} {word}" for word, n in counts.most_common()))
    return 1 if any(counts["wrong"] for counts in totals.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
