"""A package's public names: loaded at first use, and shown under the package's own path.

A package imports each name under `if TYPE_CHECKING:`, lists it in `__all__`, and calls `publish`.
Those imports never run, but they are in the package's code, so no second table has to repeat them.
"""

from __future__ import annotations

import contextlib
import dis
import importlib
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

# For each module, the names that it defines and the package that exports each.
_exported: dict[str, dict[str, str]] = {}


def publish(package_name: str) -> None:
    """Serve what the calling package imports for its `__all__`, and the submodules it imports."""
    package = sys.modules[package_name]
    sources = {
        name: source
        for name, source in _imports(sys._getframe(1).f_code)
        if name in package.__all__ or source == package_name
    }

    def load(name: str) -> object:
        if name not in sources:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        if sources[name] == package_name:
            return importlib.import_module(f"{package_name}.{name}")
        value = vars(package)[name] = getattr(importlib.import_module(sources[name]), name)
        return value

    # Set here, because a type checker that saw `__getattr__` would accept any misspelt name.
    vars(package).update(__getattr__=load, __dir__=lambda: sorted(sources))
    for name in package.__all__:
        _exported.setdefault(sources[name], {})[name] = package_name
    _on_load(package)


def _imports(code: CodeType) -> Iterator[tuple[str, str]]:
    """The name and the module of each `from module import name`."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            yield instruction.argval, module


class _Package(ModuleType):
    """Hears of each submodule that loads, whoever asked for it: Python binds it to its package."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _on_bind(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle, as Dask and Ray use it, knows only modules of the plain type.
        return importlib.import_module, (self.__name__,)


def _on_bind(package: ModuleType, name: str, value: object) -> None:
    if isinstance(value, ModuleType) and value.__name__ == f"{package.__name__}.{name}":
        _on_load(value)


def _on_load(module: ModuleType) -> None:
    for name, package_name in _exported.get(module.__name__, {}).items():
        value = vars(module).get(name)
        if isinstance(value, type) and value.__module__ == module.__name__:
            _evaluate_annotations(value, module)
            value.__module__ = package_name
    if "__path__" in vars(module):
        module.__class__ = _Package
        for name, value in vars(module).copy().items():
            _on_bind(module, name, value)


def _evaluate_annotations(kind: type, module: ModuleType) -> None:
    """`typing.get_type_hints` looks their names up in `__module__`, which will not have them."""
    annotations = vars(kind).get("__annotations__", {})
    for name, annotation in annotations.items():
        text = getattr(annotation, "__forward_arg__", annotation)  # as a NamedTuple holds it
        if isinstance(text, str):
            # One that only a type checker can evaluate stays as it is.
            with contextlib.suppress(NameError, TypeError):
                annotations[name] = eval(text, vars(module))
