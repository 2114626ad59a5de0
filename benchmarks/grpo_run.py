"""One run of TRL's GRPO, for grpo.py. It runs under `stoker as-vllm`.

It leaves the trained weights in DIRECTORY, and in DIRECTORY/run.json what the engine generated.
"""

import argparse
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from vllm import LLM, SamplingParams

TOPICS = ("a steam engine", "the sea", "a city at night", "winter", "an old friend")
PROMPTS = [f"Here is one sentence about {topic}:" for topic in TOPICS]
PROBE = {"max_tokens": 16, "top_k": 50, "seed": 1, "logprobs": 0, "ignore_eos": True}


def reward_short_words(completions: list[str], **unused: object) -> list[float]:
    return [text.count(" ") / (1 + len(text)) for text in completions]


def make_trainer(arguments: argparse.Namespace) -> GRPOTrainer:
    config = GRPOConfig(
        output_dir=str(arguments.directory),
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        top_k=0 if arguments.server else 50,  # Only colocate mode gets the masks that this needs.
        learning_rate=1e-3 if arguments.server else 1e-5,
        use_vllm=True,
        vllm_mode="server" if arguments.server else "colocate",
        vllm_server_base_url=arguments.server,
        vllm_enable_sleep_mode=arguments.sleep,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return GRPOTrainer(
        arguments.model,
        reward_short_words,
        config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        # On a CPU, TRL's server mode sends only adapters.
        peft_config=LoraConfig(r=8, target_modules="all-linear") if arguments.server else None,
    )


def read_counter(llm: LLM, name: str) -> int:
    return sum(each.value for each in llm.get_metrics() if each.name == name)


def find_worker() -> psutil.Process:
    """The newest of this program's workers. One that an update has replaced may be exiting."""
    workers = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == "stoker-worker":
                workers.append(child)
    return max(workers, key=psutil.Process.create_time)


@contextmanager
def killing_worker(llm: LLM) -> Iterator[None]:
    """Kill the worker as soon as the block has generated a token."""
    num_tokens = read_counter(llm, "vllm:generation_tokens")
    has_ended = threading.Event()

    def kill() -> None:
        while read_counter(llm, "vllm:generation_tokens") == num_tokens:
            if has_ended.wait(0.002):
                break
        find_worker().kill()

    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill)
        try:
            yield
        finally:
            has_ended.set()
    killed.result()


def probe(llm: LLM) -> dict:
    """A seeded request, with the tokens and logprobs that the engine gives for it."""
    completion = llm.generate(PROMPTS[0], SamplingParams(**PROBE), use_tqdm=False)[0].outputs[0]
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    output = [list(completion.token_ids), [step[token].logprob for token, step in steps]]
    return {"prompt": PROMPTS[0], "fields": PROBE, "output": output}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--sleep", action="store_true")
    parser.add_argument("--kill-at", type=int, help="the rollout during which the worker dies")
    parser.add_argument("--server", help="a server's URL, to train an adapter in server mode")
    arguments = parser.parse_args()

    trainer = make_trainer(arguments)
    generation = trainer.vllm_generation
    generate, sync_weights = generation.generate, generation.sync_weights
    report = {"rollouts": [], "sync_seconds": []}

    def recorded_generate(*args: object, **keywords: object) -> tuple:
        is_faulty = len(report["rollouts"]) == arguments.kill_at
        with killing_worker(generation.llm) if is_faulty else nullcontext():
            result = generate(*args, **keywords)
        report["rollouts"].append(result[:3])  # The prompts, the completions and their logprobs.
        return result

    def timed_sync_weights() -> None:
        start = time.monotonic()
        sync_weights()
        report["sync_seconds"].append(time.monotonic() - start)

    generation.generate, generation.sync_weights = recorded_generate, timed_sync_weights
    trainer.train()
    trainer.save_model()
    generation.sync_weights()  # The last step's weights, which no rollout has asked for.
    if not arguments.server:
        generation.llm.wake_up()
        report["probe"] = probe(generation.llm)
        report["resumed"] = read_counter(generation.llm, "stoker_requests_resumed")
    (arguments.directory / "run.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
