"""`--distributed-executor-backend external_launcher`: an engine in each process of a trainer."""

from collections.abc import Mapping

from msgspec.structs import replace

from stoker.args.error_text import excerpt
from stoker.config import Config
from stoker.errors import UsageError


def place_launched_engine(config: Config, environ: Mapping[str, str]) -> Config:
    """Put the engine on the accelerator of its process, which torchrun gives as LOCAL_RANK.

    In vLLM, the launcher's processes can also be the ranks of one engine. Here the ranks are always
    children of a supervisor, which is what lets it replace them.
    """
    if config.parallel.distributed_executor_backend != "external_launcher":
        return config
    if (world_size := config.parallel.world_size_across_dp) > 1:
        raise UsageError(
            f"--distributed-executor-backend external_launcher cannot run {world_size} ranks: "
            "each process of the launcher gets a whole engine.",
            "Set --tensor-parallel-size and the other parallel sizes to 1, or use a server.",
        )
    local_rank = environ.get("LOCAL_RANK") or "0"
    if not local_rank.isdecimal():
        raise UsageError(f"LOCAL_RANK={excerpt(local_rank)} is not the index of a device.")
    return replace(config, device=replace(config.device, first_index=int(local_rank)))
