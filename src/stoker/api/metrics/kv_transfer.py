"""The metrics of KV transfer, which only a server with the NixlConnector has."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from stoker.api.metrics.definitions import timings_series
from stoker.engine.kv_transfer.resolver import TicketOutcome
from stoker.engine.metrics import Family, counter, histogram
from stoker.ipc.store_messages import TransferReport


def ticket_metrics(outcomes: Counter[str]) -> Iterator[Family]:
    yield counter(
        "stoker_kv_transfer_tickets",
        "Tickets that were issued, and those that were received, by what became of them.",
        [({"outcome": outcome}, outcomes[outcome]) for outcome in get_args(TicketOutcome)],
    )


def transfer_metrics(report: TransferReport) -> Iterator[Family]:
    """What the KV store's process counts. Every API server gets the whole report."""
    yield counter(
        "stoker_kv_transfer_pulls",
        "Transfers from prefill servers, by how they ended.",
        [({"outcome": outcome}, count) for outcome, count in report.outcomes.items()],
    )
    yield counter(
        "stoker_kv_transfer_bytes",
        "Bytes of KV blocks that were transferred.",
        [
            ({"direction": "sent"}, report.sent_bytes),
            ({"direction": "received"}, report.received_bytes),
        ],
    )
    yield counter(
        "stoker_kv_transfer_refused_connections",
        "Connections to the transfer port that proved no ticket, or were one too many.",
        [({}, report.refused_connections)],
    )
    yield histogram(
        "stoker_kv_transfer_seconds",
        "Time of a complete transfer, from connecting to its last block.",
        timings_series(report.durations),
    )
