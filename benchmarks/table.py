"""Results as a Markdown table."""

from collections.abc import Mapping, Sequence

from results import STOKER, Results, Score

# A score's field, the column's unit in the field's own, and the format. Less is better in each.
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
    return "\n\n".join(map(section, comparisons))


def section(results: Results) -> str:
    rows, has_peers = [], False
    for name, contest in results.contests.items():
        own = [[server, *figures(score, contest.limit)] for server, score in contest.scores.items()]
        own.append(["*The limit*", f"{contest.limit:,.1f}", *[""] * (2 + len(COSTS))])
        if len(contest.scores) > 1:
            own.append(["**Stoker / best peer**", *ratios(contest.scores)])
            has_peers = True
        label = f"{name} ({contest.workload.counted})"
        rows += [["" if index else label, *cells] for index, cells in enumerate(own)]
    table = "\n".join([HEADER, *(f"| {' | '.join(cells)} |" for cells in rows)])
    notes = [f"{results.machine}.", RATIOS * has_peers, PARTIAL * ("†" in table)]
    return "\n\n".join([f"**{results.title}**", table, "\n".join(filter(None, notes))])


def figures(score: Score, limit: float) -> list[str]:
    if score.rate:
        spread = f"{min(score.rates):,.1f} to {max(score.rates):,.1f}" if score.rates[1:] else "-"
        cells = [f"{score.rate:,.1f}", spread, f"{score.rate / limit:.0%}"]
    elif score.rate_bound:
        cells = [f"timed out: ≤ {score.rate_bound:,.1f}", "-", f"≤ {score.rate_bound / limit:.0%}"]
    else:
        cells = ["failed", "-", "-"]
    for field, unit, style in COSTS:
        value = getattr(score, field)
        cells.append("-" if value is None else format(value / unit, style))
    return cells


def ratios(scores: Mapping[str, Score]) -> list[str]:
    own, peers = scores[STOKER], [score for name, score in scores.items() if name != STOKER]
    costs = [
        cost_ratio(getattr(own, field), [getattr(peer, field) for peer in peers])
        for field, _, _ in COSTS
    ]
    return [rate_ratio(own, peers), "", "", *costs]


def rate_ratio(own: Score, peers: Sequence[Score]) -> str:
    def at_most(score: Score) -> float:
        return score.rate or score.rate_bound or 0

    best = max(peers, key=at_most)
    if not (at_most(own) and at_most(best)) or (own.rate_bound and best.rate_bound):
        return "-"
    sign = "≤ " if own.rate_bound else "≥ " if best.rate_bound else ""
    return f"{sign}{at_most(own) / at_most(best):.2f}" + " †" * (not all(map(at_most, peers)))


def cost_ratio(own: float | None, peers: Sequence[float | None]) -> str:
    # Zero is no figure either: it is the time per token of a reply that came in one piece.
    known = [value for value in peers if value]
    if not (own and known):
        return "-"
    return f"{own / min(known):.2f}" + " †" * (len(known) < len(peers))
