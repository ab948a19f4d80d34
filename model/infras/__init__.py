"""Each module or package here that defines `RULES` is an infra. Its name is the infra's name in every layer."""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Rules


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(m.name for m in pkgutil.iter_modules(__path__) if m.name != "base" and not m.name.startswith("_"))


def rules(infra: str) -> "Rules":
    return importlib.import_module(f".{infra}", __name__).RULES
