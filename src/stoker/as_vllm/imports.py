"""Resolves `vllm.X` to the module `stoker.X`, and explains the names that Stoker lacks.

Python drops a hook's message in two cases, so the hooks look at their caller. `from m import x`
replaces an AttributeError with its own ImportError, and a finder that raises would also make
`importlib.util.find_spec` raise, where programs expect None.
"""

import dis
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import InspectLoader, Loader
from importlib.machinery import ModuleSpec
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import cast

import stoker
from stoker.errors import describe_lack


def install(vllm: ModuleType) -> None:
    """Give the package `vllm` Stoker's names and submodules.

    It stays a module of its own, since its `__version__` is not Stoker's.
    """

    def get_name(name: str) -> object:
        if name in vars(vllm)["__all__"]:
            return getattr(stoker, name)
        if name.isidentifier() and importlib.util.find_spec(f"vllm.{name}"):
            return importlib.import_module(f"vllm.{name}")
        raise AttributeError(name)

    names = vars(stoker)["__all__"]
    vars(vllm).update(
        __all__=names, __getattr__=get_name, __dir__=lambda: sorted({*vars(vllm), *names})
    )
    _explain_missing_names(vllm, "vllm")
    sys.meta_path.insert(0, _AliasFinder())


class _AliasFinder:
    """Finds the submodules of `vllm` among Stoker's."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        original = importlib.util.find_spec("stoker" + name.removeprefix("vllm")) if path else None
        if original is None:
            if not _is_loading(sys._getframe(1)):
                return None
            raise ModuleNotFoundError(describe_lack(f"the module {name}"), name=name)
        spec = ModuleSpec(name, _AliasLoader(original), origin=original.origin)
        spec.submodule_search_locations = original.submodule_search_locations
        return spec


class _AliasLoader(Loader):
    """Loads one of Stoker's modules under its own name, and lists it under vLLM's as well."""

    def __init__(self, original: ModuleSpec) -> None:
        self._original = original

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Import the module, and return a placeholder that Python may give its attributes.

        Another thread may take the placeholder before it is replaced, so it has the same names.
        """
        module = importlib.import_module(self._original.name)
        _explain_missing_names(module, spec.name)
        placeholder = ModuleType(spec.name)
        vars(placeholder)["__getattr__"] = partial(getattr, module)
        return placeholder

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = sys.modules[self._original.name]

    def get_code(self, name: str) -> CodeType | None:
        """The module's code, for `python -m`."""
        return cast(InspectLoader, self._original.loader).get_code(self._original.name)


def _explain_missing_names(module: ModuleType, vllm_name: str) -> None:
    """Have the errors for a module's missing attributes say that Stoker lacks them."""
    get_lazy_name: Callable[[str], object] | None = vars(module).get("__getattr__")

    def get_name(name: str) -> object:
        if get_lazy_name:
            try:
                return get_lazy_name(name)
            except AttributeError:
                pass
        caller = sys._getframe(1)
        if name == "__path__" and caller.f_code.co_name == "_find_and_load_unlocked":
            return []  # It is a package in vLLM. Let the finder explain the missing submodule.
        message = describe_lack(f"{vllm_name}.{name}")
        # After an AttributeError, Python looks for a submodule that is still being imported.
        is_submodule = f"{module.__name__}.{name}" in sys.modules
        if _is_importing(caller) and not is_submodule:
            raise ImportError(message, name=vllm_name)
        raise AttributeError(message)

    vars(module)["__getattr__"] = get_name


def _is_importing(frame: FrameType) -> bool:
    """Whether the frame is fetching a name for `from ... import`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


def _is_loading(frame: FrameType) -> bool:
    """Whether the finder called by this frame serves an import or `python -m`, and not a query."""
    callers = [caller.f_code.co_name for caller, _ in islice(traceback.walk_stack(frame), 3)]
    return "_find_and_load_unlocked" in callers or "_get_module_details" in callers
