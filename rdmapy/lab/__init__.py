"""Real RDMA on a machine that has none: a throwaway QEMU guest with Soft-RoCE.

`run` starts a guest. `Link` and `KernelTarget` are for the code that runs inside it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmapy.lab.errors import LabError, LabTimeout
    from rdmapy.lab.guest import inside
    from rdmapy.lab.launch import run
    from rdmapy.lab.link import Link, LinkEnd
    from rdmapy.lab.target import KernelNamespace, KernelTarget

__all__ = [
    "KernelNamespace",
    "KernelTarget",
    "LabError",
    "LabTimeout",
    "Link",
    "LinkEnd",
    "inside",
    "run",
]

# Every pytest run imports this package for the plugin, so its parts load at first use.
_MODULES = {
    "KernelNamespace": "target",
    "KernelTarget": "target",
    "LabError": "errors",
    "LabTimeout": "errors",
    "Link": "link",
    "LinkEnd": "link",
    "inside": "guest",
    "run": "launch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
