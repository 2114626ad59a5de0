"""Compare Stoker with its peers, and with the machine's limits, on fixed workloads.

A peer is a shell command that serves the OpenAI API on 127.0.0.1, or the URL of a server that is
running. In a command, {port} is the port to listen on, {concurrency} the number of requests at
once, and {context} the tokens of context that they need together. Servers run one at a time.
NAME@edit,schema=... gives a peer other settings for those workloads.
"""

import argparse
import math
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from limits import PRECISIONS, Shape, measure_machine, throughput_limit
from measure import FIRST_ID, Trial, is_url, measure
from plot import plot_results
from results import STOKER, Measurement, Results, WorkloadResults, load, save
from servers import HOST
from table import markdown
from workloads import WORKLOADS

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
from stoker.errors import StokerError
from stoker.progress import print_status

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a hub id or a directory (default: %(default)s)")
    add("--precision", choices=PRECISIONS, default="bfloat16", help="for Stoker and the limit")
    add(
        "--stoker-flags",
        metavar="FLAGS",
        default="",
        help="extra flags, as --stoker-flags='--a --b'",
    )
    add(
        "--peer", metavar="NAME=COMMAND|URL", action="append", default=[], help="a peer; repeatable"
    )
    add("--workloads", nargs="+", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    add("--repeats", type=int, default=1, help="runs on each started server; the median counts")
    add("--time-limit", metavar="SECONDS", type=float, default=1800, help="for each run (1800)")
    add("--output", metavar="DIR", type=Path, help="for results.json, table.md and plot.svg")
    add("--from", metavar="JSON", dest="saved", nargs="+", type=Path, help="plot saved results")
    args = parser.parse_args(argv)
    args.workloads = list(dict.fromkeys(",".join(args.workloads).split(",")))
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    if args.repeats < 1 or not 0 < args.time_limit < math.inf:
        parser.error("--repeats and --time-limit must be numbers above 0")
    if args.saved and args.peer:
        parser.error("--from runs nothing, so it takes no --peer")
    args.servers = {STOKER: stoker_command(args.model, args.precision, args.stoker_flags)}
    args.workload_servers = {name: {} for name in WORKLOADS}
    for peer in args.peer:
        label, _, server = peer.partition("=")
        name, _, only = label.partition("@")
        if only and not set(only.split(",")) <= WORKLOADS.keys():
            parser.error(f"--peer {label}: the workloads are {', '.join(WORKLOADS)}")
        targets = [args.workload_servers[each] for each in only.split(",") if each] or [
            args.servers
        ]
        for servers in targets:
            if name in ("", STOKER, *servers) or not (is_url(server) or "{port}" in server):
                parser.error(
                    "each --peer needs its own name, =, and a URL or a command with {port}"
                )
            servers[name] = server
    return args


def stoker_command(model: str, precision: str, flags: str) -> str:
    words = [sys.executable, "-m", "stoker", "serve", model, "--device", "cpu", "--host", HOST]
    if precision != "bfloat16":
        words += ["--quantization", precision]
    return f"{shlex.join(words)} --port {{port}} {flags}".strip()


def compare(args: argparse.Namespace) -> Results:
    shape = Shape.read(find_model(ModelConfig(name=args.model), weights=False) / "config.json")
    if shape.vocab <= FIRST_ID:
        raise StokerError(f"The prompts need over {FIRST_ID} token ids; there are {shape.vocab}.")
    machine = measure_machine()
    print_status(f"{machine}.")
    results = Results(
        model=args.model,
        precision=args.precision,
        stoker_flags=args.stoker_flags,
        machine=machine,
        workloads={},
    )
    # Every server gets the same prompts, and none has seen them in an earlier comparison.
    seed = os.urandom(8).hex()
    for name in args.workloads:
        workload = WORKLOADS[name]
        trial = Trial(workload, shape.vocab, args.repeats, args.time_limit, seed + name)
        results.workloads[name] = WorkloadResults(
            workload,
            throughput_limit(machine, shape, PRECISIONS[args.precision], workload),
            {
                who: try_measure(f"{name}, {who}", server, trial)
                for who, server in (args.servers | args.workload_servers[name]).items()
            },
        )
        if args.output:  # Saved each time, so that an interrupted run keeps what it finished.
            save(results, args.output / "results.json")
    return results


def try_measure(title: str, server: str, trial: Trial) -> Measurement:
    """Measure one server. A failure becomes a measurement with an error."""
    print_status(f"{title}: starting")
    try:
        measurement = measure(server, trial)
    except StokerError as error:
        print_status(f"{title}: failed. {error}")
        # Results get published, and the server's output below this line may be private.
        return Measurement(error=str(error).splitlines()[0].rstrip(":"))
    print_status(
        f"{title}: {measurement.rate:.1f} tokens/s" if measurement.rate else f"{title}: timed out"
    )
    return measurement


def main(argv: Sequence[str]) -> int:
    args = parse(argv)
    try:
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
        comparisons = [load(path) for path in args.saved] if args.saved else [compare(args)]
        table = markdown(comparisons)
        print(table)
        if args.output:
            (args.output / "table.md").write_text(table + "\n", encoding="utf-8")
            plot_results(comparisons, args.output / "plot.svg")
    except (StokerError, OSError) as error:
        print_status(str(error))
        return 1
    if args.saved:
        return 0
    workloads = comparisons[0].workloads.values()
    failed = any(
        measurement.error for result in workloads for measurement in result.by_server.values()
    )
    return 1 if failed else 0


if __name__ == "__main__":
    # A server has its own process group and sees none of these, so they must unwind to stop it.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
