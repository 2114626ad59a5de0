"""A pytest plugin that loads another build of the extension, in place of the installed one.

That is the one in $TEST_KERNELS, or else in build/emulated, where `make test-emulated` builds it.
Subprocesses that a test starts still load the installed one.
"""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

DIRECTORY = Path(os.environ.get("TEST_KERNELS") or Path(__file__).parents[2] / "build" / "emulated")
(EXTENSION,) = DIRECTORY.glob("_kernels*.so")

spec = spec_from_file_location("stoker.ops._kernels", EXTENSION)
kernels = module_from_spec(spec)
spec.loader.exec_module(kernels)
assert {"amx", "neon_bf16"} & set(kernels.supported_isas()), f"{EXTENSION} emulates nothing"
sys.modules[spec.name] = kernels
