"""Check the GPU back end on a GPU, one stage at a time.

`works` asks whether it is right, and `timings` how fast it is. A stage needs no other stage, no
network, no make and no build of Stoker. It unpacks any wheels in .wheels for its own use.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import import_module, metadata
from pathlib import Path
from platform import python_version

from gpu_check import ROOT
from gpu_check.runner import Runner
from gpu_check.sizes import REAL, REHEARSAL
from gpu_check.stages import STAGES, first_case

STAGE_SECONDS = 8 * 60
REHEARSAL_SLOWDOWN = 5  # Of the deadline and of every timeout.
MAX_JOBS = 8


def unpack_wheels(source: Path, target: Path) -> None:
    """Extracts the wheels in `source`, unless they were built for another Python."""
    wheels, python = sorted(source.glob("*.whl")), f"cp3{sys.version_info.minor}"
    abis = {wheel.stem.split("-")[-2] for wheel in wheels}
    if foreign := abis - {"none", "abi3", python}:
        print(f"{source} is not used: it is for {min(foreign)}, and this Python is {python}.")
        return
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)


def set_environment(wheels: Path, rehearse: bool) -> None:
    paths = [str(ROOT / "src"), str(wheels)]
    sys.path[1:1] = [*paths, str(ROOT)]
    os.environ.pop("STOKER_CPU_KERNELS", None)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(paths),
        PYTHONUNBUFFERED="1",
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # Cases are forks, which cannot use a started driver.
        GPU_CHECK="1",
        ON_GPU="" if rehearse else "1",
        TRITON_INTERPRET="1" if rehearse else "0",
    )
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def describe_gpus() -> str:
    """Each GPU's name, driver and compute mode."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_mode", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).strip().replace("\n", "; ")
    except (OSError, subprocess.SubprocessError) as error:
        return f"unknown: {error}"


def package_versions() -> dict[str, str]:
    found = {"python": python_version()}
    for name in ("torch", "triton", "transformers", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "missing"
    return found


def main() -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument(
        "directory", type=Path, help="STAGE.jsonl and STAGE.log are appended to here"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny, on the CPU: the timings mean nothing"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="the cases whose names contain any of these"
    )
    options = parser.parse_args()
    sizes = REHEARSAL if options.rehearse else REAL
    gpus = "simulated" if options.rehearse else describe_gpus()
    first, cases = first_case(gpus), STAGES[options.stage](sizes)
    if options.only:
        for text in options.only:
            if not any(text in case.name for case in [first, *cases]):
                parser.error(f"no case has {text!r} in its name: {[case.name for case in cases]}")
        cases = [case for case in cases if any(text in case.name for text in options.only)]
    try:
        options.directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"the directory for the results cannot be made: {error}")

    slowdown = REHEARSAL_SLOWDOWN if options.rehearse else 1
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as wheels:
        unpack_wheels(ROOT / ".wheels", Path(wheels))
        set_environment(Path(wheels), options.rehearse)
        with Runner(
            options.directory / options.stage,
            sizes,
            versions=package_versions() | {"gpu": gpus},
            deadline=began + STAGE_SECONDS * slowdown,
            slowdown=slowdown,
            jobs=1 if "Exclusive" in gpus else max(1, min(MAX_JOBS, cores // 2)),
        ) as runner:
            runner.run([first])
            if runner.passed:  # The import is then known to work, and no fork has to repeat it.
                import_module("gpu_check.kernels")
                if options.rehearse:
                    import_module("torch._dynamo")  # The simulated GPU's graphs need it.
            runner.run(cases)
    return 0 if runner.passed else 1


if __name__ == "__main__":
    sys.exit(main())
