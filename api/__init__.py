"""poolform from Python. `Stack` does what the commands do; the other names are what it returns and raises."""

import importlib
from typing import TYPE_CHECKING, Any

from ..model.errors import PoolformError
from .stack import Stack

if TYPE_CHECKING:
    from ..jobs.lifecycle import JobStatus
    from ..jobs.listing import Job
    from ..stacks.plan import Plan

__all__ = ["Job", "JobStatus", "Plan", "PoolformError", "Stack"]

_HEAVY = {"Job": "..jobs.listing", "JobStatus": "..jobs.lifecycle", "Plan": "..stacks.plan"}


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HEAVY[name], __name__), name)
