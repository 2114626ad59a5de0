"""A chaos test: mixed load on loopback, while the server's processes, files and log fail.

It goes through several configurations of tiny random models, and compares every answer with an
undisturbed one. It exits with 1 if anything was lost, changed or leaked, or failed unprovoked. The
seed fixes the requests and the order of the faults, but not the step that each fault lands in.
"""

import argparse
import asyncio
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from chaos_run.configurations import CONFIGURATIONS, Configuration, write_model
from chaos_run.report import print_report
from chaos_run.run import ConfigurationRun, Result

MAX_PRINTED_PROBLEMS = 10


def divide_faults(count: int, configurations: list[Configuration]) -> dict[Configuration, int]:
    """Give each configuration its share of the faults. The first also gets the remainder."""
    total = sum(each.share for each in configurations)
    counts = {each: count * each.share // total for each in configurations}
    counts[configurations[0]] += count - sum(counts.values())
    return {each: count for each, count in counts.items() if count}


def describe_failure(result: Result, count: int, options: argparse.Namespace) -> list[str]:
    command = [sys.executable, sys.argv[0], "--only", result.name, f"--faults={count}"]
    command += [f"--seed={options.seed}", f"--stall-timeout={options.stall_timeout:g}"]
    if options.model:
        command.append(f"--model={options.model}")
    return [
        *result.problems[:MAX_PRINTED_PROBLEMS],
        f"The seed is {options.seed}. To repeat: {shlex.join([*command, *options.server_flags])}",
    ]


async def run_all(options: argparse.Namespace, directory: Path) -> list[Result]:
    """Run the configurations, a few at a time. Only the files of one that fails are kept."""
    counts = divide_faults(
        options.faults, [each for each in CONFIGURATIONS if each.name in options.only]
    )
    models = {
        each: options.model or write_model(directory / "models", each.model) for each in counts
    }
    flags = [f"--stall-timeout={options.stall_timeout}", *options.server_flags]
    slots = asyncio.Semaphore(options.jobs)

    async def run_one(configuration: Configuration, count: int) -> Result:
        files = directory / configuration.name
        async with slots:
            run = ConfigurationRun(configuration, options.seed, files)
            result = await run.run(models[configuration], flags, count)
        lines = [f"{result.name}: {result.faults.total():,} faults in {result.seconds:.0f} s"]
        if result.problems:
            lines += [*describe_failure(result, count, options), f"Its logs are in {files}"]
        else:
            shutil.rmtree(files)
        print("\n  ".join(lines), flush=True)
        return result

    return await asyncio.gather(*(run_one(each, count) for each, count in counts.items()))


def parse_options() -> argparse.Namespace:
    names = [each.name for each in CONFIGURATIONS]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the servers.", allow_abbrev=False
    )
    parser.add_argument("--faults", type=int, default=10_000, help="in all the configurations")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="configurations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="configurations that run at once")
    parser.add_argument("--stall-timeout", type=float, default=2, help="raise it on a busy machine")
    parser.add_argument("--model", type=Path, help="to serve in place of the tiny models")
    options, server_flags = parser.parse_known_args()
    options.server_flags = server_flags
    if min(options.faults, options.jobs) < 1:
        parser.error("--faults and --jobs must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    directory = Path(tempfile.mkdtemp(prefix="stoker-chaos-"))
    began = time.monotonic()
    results = asyncio.run(run_all(options, directory))
    print()
    print_report(results, time.monotonic() - began)
    if failed := [result.name for result in results if result.problems]:
        print(f"\nThe server failed in: {', '.join(failed)}.")
        return 1
    shutil.rmtree(directory)
    print("\nThe server passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
