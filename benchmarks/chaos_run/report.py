"""Prints a run's results as Markdown tables."""

from collections import Counter
from collections.abc import Iterable

from chaos_run.run import Result
from chaos_run.schedule import FAULTS

# What shows that the faults met the features, by the server's metric.
EVIDENCE = {
    "stoker_requests_resumed_total": "requests resumed",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:spec_decode_num_accepted_tokens_total": "draft tokens accepted",
    "vllm:external_prefix_cache_hits_total": "tokens loaded from a store",
    "stoker_kv_transfer_pulls_total": "transfers",
    "stoker_store_corrupt_entries_total": "corrupt entries found",
    "stoker_store_errors_total": "failed calls to the store's disk",
    "stoker_incident_files_dropped_total": "incident files dropped",
    "stoker_log_lines_dropped_total": "log lines dropped",
}


def print_report(results: list[Result], seconds: float) -> None:
    _print_faults(results)
    print()
    _print_totals(results, seconds)


def _print_faults(results: list[Result]) -> None:
    faults = _total(result.faults for result in results)
    hits = _total(result.hits for result in results)
    milliseconds = _total(result.fault_milliseconds for result in results)
    print("| Fault | Count | Hit work in flight | Seconds each |\n|---|--:|--:|--:|")
    for name in [fault.name for fault in FAULTS if faults[fault.name]]:
        count = faults[name]
        seconds = milliseconds[name] / count / 1000
        print(f"| {name} | {count:,} | {hits[name] / count:.0%} | {seconds:.2f} |")


def _print_totals(results: list[Result], seconds: float) -> None:
    num_faults = sum(result.faults.total() for result in results)
    num_hits = sum(result.hits.total() for result in results)
    num_failures = sum(result.num_failures for result in results)
    num_in_step = sum(result.num_failures_in_step for result in results)
    outcomes = _total(result.outcomes for result in results)
    metrics = _total(result.metrics for result in results)
    pairs = [pair for result in results for pair in zip(result.before, result.after, strict=False)]
    growth = max((after.memory_bytes - before.memory_bytes for before, after in pairs), default=0)

    def before_and_after(attribute: str) -> str:
        before, after = (sum(getattr(each[i], attribute).total() for each in pairs) for i in (0, 1))
        return f"{before:,} before and {after:,} after"

    rows = {
        "Faults": f"{num_faults:,} in {seconds:,.0f} s, in {len(results)} configurations. "
        f"{num_hits / max(num_faults, 1):.1%} hit work in flight",
        "Workers": f"{num_failures:,} failed, {num_in_step:,} of them in a step, and "
        f"{sum(result.num_caches_kept for result in results):,} left their KV cache to the next",
        "Answers": f"{outcomes['identical']:,} identical, {outcomes['changed']:,} changed and "
        f"{outcomes['lost']:,} lost. Clients dropped {outcomes['dropped']:,} more, and "
        f"{outcomes['lost with an API server']:,} ended with their API server",
        "The servers counted": ", ".join(
            f"{metrics[name]:,.0f} {meaning}" for name, meaning in EVIDENCE.items()
        ),
        "Processes": before_and_after("processes"),
        "Descriptors": before_and_after("fds"),
        "Memory": f"A server grew by {growth / (1 << 20):.1f} MiB at most",
        "Problems": f"{sum(len(result.problems) for result in results):,}",
    }
    print("| What | Result |\n|---|---|")
    for what, text in rows.items():
        print(f"| {what} | {text} |")


def _total(counters: Iterable[Counter[str]]) -> Counter[str]:
    return sum(counters, Counter())
