"""Formats results as a Markdown table."""

from collections.abc import Mapping, Sequence

from results import STOKER, Measurement, Results

# The columns where lower is better: a measurement's field, its divisor, and its format.
COSTS = [
    ("first_token_seconds", 1e-3, ",.0f"),
    ("token_seconds", 1e-3, ",.1f"),
    ("start_seconds", 1, ".1f"),
    ("memory_bytes", 2**20, ",.0f"),
]
HEADER = (
    "| Workload | Server | Tokens/s | Range | Share of the limit | First token (ms) "
    "| Per token (ms) | Start-up (s) | Peak PSS (MiB) |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
)
RATIOS = "A ratio above 1 favours Stoker in tokens/s, and a ratio below 1 in the other columns."
PARTIAL = "† Leaves out a peer that has no such figure."


def markdown(comparisons: Sequence[Results]) -> str:
    return "\n\n".join(map(format_comparison, comparisons))


def format_comparison(results: Results) -> str:
    rows = []
    has_peers = False
    for name, result in results.workloads.items():
        own = [
            [server, *format_measurement(measurement, result.limit)]
            for server, measurement in result.by_server.items()
        ]
        own.append(["*The limit*", f"{result.limit:,.1f}", *[""] * (2 + len(COSTS))])
        if not all(name.startswith(STOKER) for name in result.by_server):
            own.append(["**Stoker / best peer**", *format_ratios(result.by_server)])
            has_peers = True
        label = f"{name} ({result.workload.counted})"
        rows += [["" if index else label, *cells] for index, cells in enumerate(own)]
    table = "\n".join([HEADER, *(f"| {' | '.join(cells)} |" for cells in rows)])
    notes = [f"{results.machine}."]
    if has_peers:
        notes.append(RATIOS)
    if "†" in table:
        notes.append(PARTIAL)
    return "\n\n".join([f"**{results.title}**", table, "\n".join(notes)])


def format_measurement(measurement: Measurement, limit: float) -> list[str]:
    if measurement.rate:
        spread = "-"
        if len(measurement.rates) > 1:
            spread = f"{min(measurement.rates):,.1f} to {max(measurement.rates):,.1f}"
        cells = [f"{measurement.rate:,.1f}", spread, f"{measurement.rate / limit:.0%}"]
    elif measurement.rate_bound:
        cells = [
            f"timed out: ≤ {measurement.rate_bound:,.1f}",
            "-",
            f"≤ {measurement.rate_bound / limit:.0%}",
        ]
    else:
        cells = ["failed", "-", "-"]
    for field, unit, style in COSTS:
        value = getattr(measurement, field)
        cells.append("-" if value is None else format(value / unit, style))
    return cells


def format_ratios(by_server: Mapping[str, Measurement]) -> list[str]:
    own = by_server[STOKER]
    peers = [measurement for name, measurement in by_server.items() if not name.startswith(STOKER)]
    costs = [
        cost_ratio(getattr(own, field), [getattr(peer, field) for peer in peers])
        for field, _, _ in COSTS
    ]
    return [rate_ratio(own, peers), "", "", *costs]


def rate_ratio(own: Measurement, peers: Sequence[Measurement]) -> str:
    def at_most(measurement: Measurement) -> float:
        return measurement.rate or measurement.rate_bound or 0

    best = max(peers, key=at_most)
    if not (at_most(own) and at_most(best)) or (own.rate_bound and best.rate_bound):
        return "-"
    ratio = f"{at_most(own) / at_most(best):.2f}"
    if own.rate_bound:
        ratio = f"≤ {ratio}"
    elif best.rate_bound:
        ratio = f"≥ {ratio}"
    return ratio if all(map(at_most, peers)) else f"{ratio} †"


def cost_ratio(own: float | None, peers: Sequence[float | None]) -> str:
    # Zero counts as missing too: it is the time per token of a reply that came in one piece.
    known = [value for value in peers if value]
    if not (own and known):
        return "-"
    ratio = f"{own / min(known):.2f}"
    return ratio if len(known) == len(peers) else f"{ratio} †"
