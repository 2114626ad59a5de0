"""A pytest plugin that loads the extension in build/emulated in place of the installed one.

`make test-emulated` builds it there. Subprocesses that a test starts still load the installed one.
"""

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

EXTENSION = Path(__file__).parents[2] / "build" / "emulated" / f"_kernels{EXTENSION_SUFFIXES[0]}"

spec = spec_from_file_location("stoker.ops._kernels", EXTENSION)
kernels = module_from_spec(spec)
spec.loader.exec_module(kernels)
assert kernels.EMULATED, f"{EXTENSION} was built without STOKER_EMULATE"
sys.modules[spec.name] = kernels
