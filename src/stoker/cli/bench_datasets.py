"""Turns the dataset flags of `bench serve` and `bench throughput` into a dataset's settings."""

from argparse import Namespace

from stoker.bench.config import (
    Dataset,
    FileDataset,
    PrefixRepetitionDataset,
    RandomDataset,
    RerankDataset,
)
from stoker.errors import UsageError


def build_dataset(args: Namespace, *, may_apply_template: bool) -> Dataset:
    """Check the flags against each other. Only `custom` prompts ever get the chat template."""
    if args.dataset_name in ("sharegpt", "custom"):
        return _build_file_dataset(args, may_apply_template)
    return _build_synthetic_dataset(args)


def _build_synthetic_dataset(
    args: Namespace,
) -> RandomDataset | RerankDataset | PrefixRepetitionDataset:
    name = args.dataset_name
    if args.dataset_path:
        raise UsageError(
            f"The {name} dataset reads no --dataset-path.",
            "Pass --dataset-name sharegpt or custom.",
        )
    if args.num_prompts < 1:
        raise UsageError(f"--num-prompts must be 1 or more for the {name} dataset.")
    if args.output_len == -1:
        raise UsageError(f"--output-len must be 1 or more for the {name} dataset.")
    input_len = args.random_input_len if args.input_len is None else args.input_len
    if name == "random-rerank":
        if args.no_reranker and min(args.num_prompts, args.random_batch_size) < 2:
            raise UsageError(
                "With --no-reranker, the query is one of a request's inputs.",
                "Raise --random-batch-size and --num-prompts to 2 or more.",
            )
        return RerankDataset(
            input_len=input_len,
            range_ratio=args.random_range_ratio[0],
            batch_size=args.random_batch_size,
            is_cross_encoder=not args.no_reranker,
        )
    if name == "random":
        return RandomDataset(
            input_len=input_len,
            output_len=args.output_len or args.random_output_len,
            input_range_ratio=args.random_range_ratio[0],
            output_range_ratio=args.random_range_ratio[1],
            prefix_len=args.random_prefix_len,
            batch_size=args.random_batch_size,
        )
    dataset = PrefixRepetitionDataset(
        prefix_len=args.prefix_repetition_prefix_len,
        suffix_len=args.prefix_repetition_suffix_len,
        num_prefixes=args.prefix_repetition_num_prefixes,
        output_len=args.output_len or args.prefix_repetition_output_len,
        shuffle=not args.disable_shuffle,
    )
    if args.num_prompts < dataset.num_prefixes:
        raise UsageError(
            f"{args.num_prompts} prompts cannot cover {dataset.num_prefixes} prefixes.",
            "Raise --num-prompts or lower --prefix-repetition-num-prefixes.",
        )
    if dataset.prefix_len + dataset.suffix_len == 0:
        raise UsageError("The prefix and suffix lengths cannot both be 0.")
    return dataset


def _build_file_dataset(args: Namespace, may_apply_template: bool) -> FileDataset:
    if not args.dataset_path:
        raise UsageError(f"The {args.dataset_name} dataset needs --dataset-path.")
    is_custom = args.dataset_name == "custom"
    output_len = args.output_len or (
        args.custom_output_len if is_custom else args.sharegpt_output_len
    )
    return FileDataset(
        format=args.dataset_name,
        path=args.dataset_path,
        output_len=None if output_len == -1 else output_len,
        shuffle=not args.disable_shuffle,
        oversample=not args.no_oversample,
        apply_template=is_custom and may_apply_template and not args.skip_chat_template,
        chat_template_kwargs=args.chat_template_kwargs or {},
    )
