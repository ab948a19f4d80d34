"""Pulumi components, usable in any Pulumi program.

Each name is imported on first use, so that a program loads only the SDKs that it needs. A module makes a component
public by listing it in its `__all__`.
"""

import importlib
import pkgutil
from typing import Any


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        for found in pkgutil.iter_modules(__path__):
            module = importlib.import_module(f".{found.name}", __name__)
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
