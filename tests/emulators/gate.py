"""One way for a test to stand between every emulated cloud and its clients.

Each emulator has a `gate`: a function from a Call to a context manager, inside which the call has its effect.
It may block, before or after the effect, and it may raise Refuse, which the emulator answers in its cloud's own words.
"""

import contextlib
import threading
from typing import NamedTuple


class Call(NamedTuple):
    cloud: str
    # Without ids, so that it is the same in every run.
    name: str
    writes: bool


class Refuse(Exception):
    """`status` is HTTP's 400, 429 or 503."""

    def __init__(self, status):
        super().__init__(f"the test answers {status}")
        self.status = status


def open_gate(call):
    return contextlib.nullcontext()


class Work:
    """Counts the requests that a stand-in plugin is busy with."""

    def __init__(self):
        self._count, self._changed = 0, threading.Condition()

    def __enter__(self):
        with self._changed:
            self._count += 1

    def __exit__(self, *_):
        with self._changed:
            self._count -= 1
            self._changed.notify_all()

    def await_end(self):
        with self._changed:
            assert self._changed.wait_for(lambda: not self._count, 120), "a plugin does not give up"
