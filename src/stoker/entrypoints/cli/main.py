"""The `vllm` command: `stoker`, except that it reports the version of vLLM that Stoker follows."""

import sys
from typing import NoReturn

from stoker.as_vllm import VLLM_VERSION
from stoker.cli.main import main as stoker_main

__all__ = ["main"]


def main() -> NoReturn:
    if sys.argv[1:2] in (["-v"], ["--version"]):
        print(VLLM_VERSION)
        sys.exit(0)
    sys.exit(stoker_main())


if __name__ == "__main__":
    main()
