"""The steps of a verification: run Stoker, run transformers, judge, and locate a difference.

Stoker's engine has exited before transformers loads its weights, so memory holds one at a time.
"""

import gc
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

from stoker import __version__
from stoker.errors import StokerError
from stoker.verify import reference_model, rounding, scoring
from stoker.verify.checkpoint import describe_changes
from stoker.verify.engine_run import EngineResult, Sample, run_engine
from stoker.verify.job import Job
from stoker.verify.plan import Plan
from stoker.verify.reference_text import ReferenceText
from stoker.verify.report import Difference, Location, Report, Run, TextResult
from stoker.verify.served_model import ServedModel
from stoker.weights.quantization import read_quant_config

log = logging.getLogger(__name__)

_MAX_CHANGES_SHOWN = 5


def verify(job: Job, scratch: Path) -> Report:
    """Compare Stoker with transformers. `scratch` is an empty directory for large files."""
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # By default a GPU's float32 convolutions round.
    return _Verifier(job).run(scratch)


class _Verifier:
    """One verification, and what it has found so far."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._plan = plan = Plan(job)
        image_dir = plan.reference.directory if plan.takes_images else None
        self._text = ReferenceText(plan.config, plan.tokenizer_dir, image_dir, job.accept_overrides)
        self._notes: list[str] = []
        self._differences: dict[str, Difference] = {}  # The first of each kind.
        self._location: Location | None = None

    def run(self, scratch: Path) -> Report:
        plan = self._plan
        plan.fetch_weights(scratch)
        served = ServedModel(plan.config, plan.served)
        result = self._run_stoker(served)
        texts = self._compare_texts(result)
        runs = [self._compare_logprobs(served, result)]
        if not served.is_float32:
            runs += self._repeat_in_float32(served.in_float32(result.max_model_len))
        notes = [*self._explain(runs), *plan.notes, *self._text.notes, *self._notes]
        return Report(
            verdict="fail" if self._differences else "pass",
            model=plan.served.name,
            reference_model=plan.reference.name,
            model_impl="native" if served.is_native else "transformers",
            stoker_version=__version__,
            transformers_version=transformers.__version__,
            num_layers=plan.stack.num_layers,
            num_layers_compared=plan.num_layers,
            prompts=texts,
            runs=runs,
            differences=list(self._differences.values()),
            first_difference=self._location,
            notes=list(dict.fromkeys(notes)),
        )

    def _add(self, differences: Iterable[Difference]) -> None:
        """One fault shows in most prompts, and the report's tables have them all."""
        for difference in differences:
            self._differences.setdefault(difference.kind, difference)

    def _run_stoker(self, served: ServedModel) -> EngineResult:
        log.info("Running the prompts through Stoker in %s", served.spec.dtype)
        return run_engine(served.config, self._text.prompts, self._plan.long_tokens)

    def _repeat_in_float32(self, served: ServedModel) -> list[Run]:
        try:
            result = self._run_stoker(served)
        except StokerError as error:
            self._notes.append(f"Stoker could not run a second time, in float32: {error}")
            return []
        return [self._compare_logprobs(served, result)]

    def _compare_texts(self, result: EngineResult) -> list[TextResult]:
        comparison = self._text.compare(result.samples)
        self._add(comparison.differences)
        self._notes += [*comparison.notes, *result.notes]
        for name, reason in result.refusals.items():
            message = f"Stoker refuses the {name} prompt, which transformers takes: {reason}"
            self._add([Difference("request", name, message)])
        longest = max(len(sample.token_ids) for sample in result.samples)
        for name, length in self._plan.lengths_to_pass.items():
            if longest <= length < result.max_model_len:
                self._notes.append(
                    f"No prompt reaches past the model's {name} of {length:,} tokens, which would "
                    "take too long."
                )
        return comparison.results

    def _compare_logprobs(self, served: ServedModel, result: EngineResult) -> Run:
        log.info("Running the same tokens through transformers")
        device = served.spec.ops.device
        model = reference_model.load_model(self._plan.reference, device.torch_device)
        samples = [each.on_one_side_of(served.long_sequence_threshold) for each in result.samples]
        run = self._judge(served, model, list(self._comparable(model, samples)))
        del model
        gc.collect()
        device.synchronize()  # The next engine needs the device's memory.
        return run

    def _comparable(self, model: PreTrainedModel, samples: list[Sample]) -> Iterator[Sample]:
        """The samples, less what transformers could not match with an image's embeddings."""
        for sample in samples:
            if not sample.prompt.image:
                yield sample
            elif sample.prompt_ids == self._text.image_prompt_ids:
                yield sample.ending_at(getattr(model.config, "image_token_id", None))

    def _judge(self, served: ServedModel, model: PreTrainedModel, samples: list[Sample]) -> Run:
        spec = served.spec
        reference = self._plan.reference
        is_dequantized = read_quant_config(reference.directory, reference.hf_config) is not None
        if is_dequantized:
            self._notes.append(
                "transformers ran the quantized weights as floats, which Stoker's own reader "
                "unpacked. To check that too, name the float original with --reference-model."
            )
        is_original = bool(spec.quant_specs) and not is_dequantized
        if is_original:
            self._notes.append(
                "Against the float original, the tolerance has to cover the quantization, so only "
                "a gross fault shows. Leave out --reference-model for the strict comparison."
            )
        matrices = reference_model.find_matrices(model, spec)
        self._add(rounding.round_weights(spec, matrices))
        noise = rounding.Noise(spec, matrices, served.cache_dtype, is_original)
        image_inputs = self._text.image_inputs
        measurements = reference_model.measure(model, noise, samples, image_inputs)
        judge = scoring.Judge(measurements, noise.has_top_k)
        results = []
        differing = []
        for measurement in measurements:
            if judge.suspects_near_ties(measurement):
                measurement = reference_model.measure_near_ties(
                    model, noise, measurement, image_inputs
                )
            result, differences = judge.judge(measurement)
            results.append(result)
            self._add(differences)
            if any(difference.kind == "logprobs" for difference in differences):
                differing.append(measurement.sample)
        if differing and served.is_float32 and not is_original:
            self._locate(served, model, differing)
        perplexity, reference_perplexity = scoring.perplexities(measurements[0])
        return Run(
            dtype=spec.dtype,
            quantization=served.quantization,
            kv_cache_dtype=served.cache_dtype,
            kernels=spec.ops.description,
            rounding=noise.descriptions,
            noise=judge.noise,
            tolerance_factor=scoring.SPAN_FACTOR,
            perplexity=perplexity,
            reference_perplexity=reference_perplexity,
            prompts=results,
        )

    def _locate(self, served: ServedModel, model: PreTrainedModel, samples: list[Sample]) -> None:
        sample = next((each for each in samples if not each.prompt.image), None)
        if sample is None:
            message = "Only the image differs, so the fault is in its preprocessing or its encoder."
            self._location = Location(None, None, "vision", message)
            return
        log.info("Looking for the first layer that differs")
        self._location = served.locate_difference(model, sample)
        if self._location is None:
            self._notes.append(
                "Every layer agrees when the model runs alone on one rank. So the difference comes "
                "from batching, the prefix cache, speculation or parallelism, or is very small."
            )

    def _explain(self, runs: list[Run]) -> Iterator[str]:
        """Name the likely causes of the differences: above all, what only Stoker was given."""
        plan = self._plan
        kinds = self._differences.keys()
        flags = self._job.config.model
        if "logprobs" in kinds:
            if runs[-1].agrees:
                yield (
                    "The logprobs agree in float32. So the fault is in the kernels for this dtype, "
                    "quantization or KV cache, or in speculation, which that run leaves out."
                )
            ours, theirs = map(reference_model.describe_config, (plan.served, plan.reference))
            if changes := list(describe_changes(ours, theirs)):
                yield f"The configs differ: {'; '.join(changes[:_MAX_CHANGES_SHOWN])}."
        suspects = []
        if "logprobs" in kinds and flags.hf_overrides != plan.reference_config.hf_overrides:
            suspects.append("--hf-overrides")
        if kinds & {"template", "request"} and self._text.ignores_template_flag:
            suspects.append("--chat-template")
        has_tokenizer_flag = flags.tokenizer or flags.tokenizer_revision
        if kinds & {"template", "token_ids"} and has_tokenizer_flag:
            suspects.append("--tokenizer")
        if suspects and not self._job.accept_overrides:
            yield (
                f"Only Stoker was given {' and '.join(suspects)}. If you mean to change the model "
                "so, pass --accept-overrides, and transformers will follow."
            )
