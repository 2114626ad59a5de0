"""The result of `stoker verify`, which is also its JSON, and the same as text."""

import textwrap
from typing import Literal

from msgspec import Struct

from stoker.logs import escape_control_chars

FORMAT_VERSION = 1
_WIDTH = 100

# as_tokenizer_json: transformers differs from its own tokenizer.json, and Stoker follows the file.
Agreement = Literal["same", "differs", "as_tokenizer_json", "not_compared"]


class TextResult(Struct, frozen=True):
    """Whether both sides turned a prompt into the same text, and that text into the same ids."""

    name: str
    num_tokens: int
    template: Agreement
    token_ids: Agreement


class LogprobsResult(Struct, frozen=True, kw_only=True):
    """How one prompt's logprobs and generated tokens compare. Errors are in nats."""

    name: str
    agrees: bool
    num_positions: int
    num_generated: int
    num_generated_same: int  # Those that are transformers' first choice too.
    # Of the span of positions that is nearest to its tolerance, or furthest past it.
    error: float
    tolerance: float
    flips_near_ties: bool  # Whether the noise includes flipping each near tie of a top-k.
    max_error: float  # At any one position.
    max_tolerance: float | None  # None: the model picks experts or keys, and a near tie may flip.


class Run(Struct, frozen=True, kw_only=True):
    """One start of the engine, and its comparison with transformers."""

    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    kernels: str
    rounding: list[str]  # What was rounded in transformers to measure the noise.
    noise: float  # The median error that this caused.
    tolerance_factor: float
    perplexity: float  # Stoker's, over the text of the plain prompt or the first that ran.
    reference_perplexity: float
    prompts: list[LogprobsResult]

    @property
    def agrees(self) -> bool:
        return all(prompt.agrees for prompt in self.prompts)


class Difference(Struct, frozen=True):
    """One reason for the verdict "fail"."""

    kind: Literal["template", "token_ids", "logprobs", "generated", "weights", "request"]
    prompt: str | None
    message: str


class Location(Struct, frozen=True):
    """The first place in the model whose output differs."""

    layer: int | None  # None: outside the decoder layers.
    module: str | None  # transformers' name for it.
    operation: str
    message: str


class Report(Struct, frozen=True, kw_only=True):
    """Everything that a verification found."""

    format_version: int = FORMAT_VERSION
    verdict: Literal["pass", "fail"]
    model: str
    reference_model: str
    model_impl: Literal["native", "transformers"]
    stoker_version: str
    transformers_version: str
    num_layers: int
    num_layers_compared: int
    prompts: list[TextResult]
    runs: list[Run]
    differences: list[Difference]
    first_difference: Location | None
    notes: list[str]


def format_report(report: Report) -> str:
    path = "native" if report.model_impl == "native" else "Transformers backend"
    against = f"transformers {report.transformers_version}"
    if report.reference_model != report.model:
        against += f" on {report.reference_model}"
    lines = [f"{report.model} ({path}), against {against}", ""]
    lines.append(f"  {'prompt':<10}{'tokens':>7}   {'template':<12}token ids")
    for prompt in report.prompts:
        template, token_ids = map(_format_agreement, (prompt.template, prompt.token_ids))
        lines.append(f"  {prompt.name:<10}{prompt.num_tokens:>7}   {template:<12}{token_ids}")
    for run in report.runs:
        lines += ["", *_format_run(run)]
    findings = [difference.message for difference in report.differences]
    if report.first_difference:
        findings.append(report.first_difference.message)
    for title, items in (("Differences", findings), ("Notes", report.notes)):
        if items:
            lines += ["", f"{title}:", *(_wrap(item, "  - ") for item in items)]
    return "\n".join([*lines, "", _format_verdict(report)])


def _format_agreement(agreement: Agreement) -> str:
    return {
        "same": "same",
        "differs": "DIFFERS",
        "as_tokenizer_json": "as tokenizer.json",
        "not_compared": "-",
    }[agreement]


def _format_run(run: Run) -> list[str]:
    precision = f"{run.dtype} with {run.quantization}" if run.quantization else run.dtype
    lines = [
        f"In {precision}, KV cache in {run.kv_cache_dtype}, {run.kernels}:",
        f"  {'prompt':<10}{'same greedy tokens':>18}{'logprob error':>16}{'tolerance':>12}"
        f"{'largest error':>16}",
    ]
    for prompt in run.prompts:
        same = f"{prompt.num_generated_same} of {prompt.num_generated}"
        lines.append(
            f"  {prompt.name:<10}{same:>18}{prompt.error:>16.2g}{prompt.tolerance:>12.2g}"
            f"{prompt.max_error:>16.2g}   {'ok' if prompt.agrees else 'DIFFERS'}"
        )
    explanation = (
        f"The tolerance is {run.tolerance_factor:g} times the noise at the same positions. The "
        f"noise, typically {run.noise:.2g}, is how far transformers' own float32 logprobs move "
        f"when it rounds {', and '.join(run.rounding)}."
    )
    if names := [prompt.name for prompt in run.prompts if prompt.flips_near_ties]:
        explanation += (
            f" For {' and '.join(names)}, it also took the other expert or key at each near tie."
        )
    perplexity = (
        f"Perplexity on a paragraph of English: {run.perplexity:,.2f}, and "
        f"{run.reference_perplexity:,.2f} in transformers."
    )
    return [*lines, _wrap(explanation, "  "), _wrap(perplexity, "  ")]


def _format_verdict(report: Report) -> str:
    scope = ""
    if report.num_layers_compared < report.num_layers:
        scope = f" in the first {report.num_layers_compared} of {report.num_layers} layers"
    if report.verdict == "pass":
        return f"PASS: Stoker agrees with transformers{scope}."
    kinds = dict.fromkeys(difference.kind.replace("_", " ") for difference in report.differences)
    return f"FAIL: Stoker differs from transformers{scope}: {', '.join(kinds)}."


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(
        escape_control_chars(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
