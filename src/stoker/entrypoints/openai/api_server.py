"""`python -m stoker.entrypoints.openai.api_server --model MODEL`, the same as `stoker serve`."""

import sys

from stoker.cli.main import api_server_main

if __name__ == "__main__":
    sys.exit(api_server_main())
