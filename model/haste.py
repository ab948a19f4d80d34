"""For our own short-lived processes. A program that imports poolform keeps its interpreter as it has set it."""

import gc
import sys
from typing import Any


def hurry() -> None:
    # Otherwise much of the time goes on seeking garbage in what was just imported.
    gc.set_threshold(50_000)
    # httpx would load a command line of its own, with rich and pygments. It does without if that cannot be imported.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("httpx._main", None)
