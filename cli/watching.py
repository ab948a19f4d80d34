"""Showing something again and again, until Ctrl-C."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from itertools import groupby

from ..model.errors import PoolformError
from .common import printable, say

_PAUSE = 2


def _frames(look: Callable[[], str]) -> Iterator[tuple[str, bool]]:
    """Each text, and whether it is an error. Only the first look's error ends the watch, as outages pass."""
    yield look(), False
    while True:
        time.sleep(_PAUSE)
        try:
            yield look(), False
        except PoolformError as error:
            yield f"Error: {printable(str(error), keep_lines=True)}", True


def watch(look: Callable[[], str], as_json: bool) -> None:
    """A terminal is redrawn in place. Anything else gets the text each time it has changed."""
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not as_json:
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            for text, _ in _frames(look):
                live.update(Text.from_ansi(f"{text}\n\nAs of {time.strftime('%H:%M:%S')}. Ctrl-C ends."), refresh=True)
    else:
        for (text, failed), _ in groupby(_frames(look)):
            say(text) if failed else print(text, end="\n" if as_json else "\n\n", flush=True)
