"""One package for each infra, behind the interface in `base`. The package defines `INFRA`, its `Infra` class."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Infra


def infra_class(name: str) -> "type[Infra]":
    return importlib.import_module(f".{name}", __name__).INFRA
