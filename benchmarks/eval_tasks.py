"""Writes local tasks for lm-eval, from made-up facts, so that an evaluation needs no download.

    python benchmarks/eval_tasks.py DIR --questions 100
    stoker as-vllm lm_eval --model vllm --model_args pretrained=MODEL --batch_size auto \\
        --include_path DIR --tasks ledger_choice

`ledger_choice` has four choices and five shots. As in MMLU, every question has the same shots, and
`ledger_choice_sampled` draws them anew for each. `ledger_answer` generates the answer, and
`ledger_text` measures perplexity. The sentences are model-written.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import yaml

NUM_SHOTS = 5
PEOPLE = ("Ada", "Bruno", "Clara", "Dmitri", "Elena", "Farid", "Greta", "Hugo", "Imani", "Jonas")
GOODS = ("coal", "timber", "wool", "salt", "copper", "barley", "fresh fish", "window glass")
TOWNS = ("Leeds", "Porto", "Graz", "Lyon", "Turku", "Ghent", "Split", "Bergen")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")


def make_document(rng: random.Random) -> dict[str, Any]:
    """Four deliveries, and a question about one of them."""
    people, goods, towns = (rng.sample(names, 4) for names in (PEOPLE, GOODS, TOWNS))
    text = " ".join(
        f"On {rng.choice(DAYS)}, {person} took {rng.randint(2, 99)} crates of {good} to {town}."
        for person, good, town in zip(people, goods, towns, strict=True)
    )
    asked = rng.randrange(4)
    choices = rng.sample(goods, 4)
    return {
        "text": text,
        "question": f"What did {people[asked]} take to {towns[asked]}?",
        "choices": choices,
        "label": choices.index(goods[asked]),
        "answer": goods[asked],
    }


def write_tasks(directory: Path, num_questions: int) -> None:
    """Write the documents, and a YAML file for each task."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    data_files = {}
    for split, count in (("train", 10 * NUM_SHOTS), ("test", num_questions)):
        path = directory.absolute() / f"{split}.jsonl"
        path.write_text("".join(json.dumps(make_document(rng)) + "\n" for _ in range(count)))
        data_files[split] = str(path)
    dataset: dict[str, Any] = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": data_files},
        "test_split": "test",
        "metadata": {"version": 1},
    }
    question: dict[str, Any] = {
        "fewshot_split": "train",
        "doc_to_text": "{{text}}\nQuestion: {{question}}\nAnswer:",
    }
    choice = question | {
        "output_type": "multiple_choice",
        "num_fewshot": NUM_SHOTS,
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    answer = question | {
        "output_type": "generate_until",
        "num_fewshot": 1,
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [
            {
                "name": "stripped",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    }
    text = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    }
    tasks: dict[str, dict[str, Any]] = {
        "ledger_choice": choice | {"fewshot_config": {"sampler": "first_n"}},
        "ledger_choice_sampled": choice,
        "ledger_answer": answer,
        "ledger_text": text,
    }
    for name, task in tasks.items():
        (directory / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | dataset | task))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--questions", type=int, default=100)
    args = parser.parse_args()
    write_tasks(args.directory, args.questions)


if __name__ == "__main__":
    main()
