"""Finding things again, in few calls: on a refresh, before a create, and after a create that gave no answer."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable

from ...infras.runpod.account import Kind
from ...infras.runpod.client import Client, Json, NoAnswer, client
from ...model.faults import CloudError
from .. import base

# Before each look for what an unanswered create may have made, since lists lag.
SEARCH_PAUSES = (0.5, 2.0, 2.0, 2.0, 4.0)
_SHARED_SECONDS = 15.0


class _SharedListing:
    """One listing for the many resources that ask at once. Asking twice means a later run, so it is then renewed."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._lock = threading.Lock()
        self._things: list[Json] | CloudError = []
        self._expires = 0.0
        self._served: set[Hashable] = set()

    def get(self, asker: Hashable) -> list[Json]:
        asked = time.monotonic()
        with self._lock:
            if asker in self._served or asked >= self._expires:
                self._served.clear()
                try:
                    self._things = self._kind.all()
                    self._expires = time.monotonic() + _SHARED_SECONDS
                except CloudError as error:
                    # Only for those who are waiting now, who would otherwise each sit through the retries in turn.
                    self._things, self._expires = error, time.monotonic()
            self._served.add(asker)
            if isinstance(self._things, CloudError):
                raise self._things
            return self._things


_listings: dict[tuple[Client, Kind, str], _SharedListing] = {}


def _listed(kind: Kind, purpose: str, asker: Hashable) -> list[Json]:
    return _listings.setdefault((client(), kind, purpose), _SharedListing(kind)).get(asker)


def refreshed(kind: Kind, id: str) -> Json | None:
    """None only if RunPod says so of this very id: a list may lag."""
    return next((thing for thing in _listed(kind, "refresh", id) if thing["id"] == id), None) or kind.find(id)


def left_behind(kind: Kind, key: str, matches: Callable[[Json], bool]) -> list[Json]:
    """What earlier tries to create the worker or volume `key` made, and is still there."""
    candidates = [thing for thing in _listed(kind, "create", key) if matches(thing)]
    return [found for thing in candidates if (found := kind.find(thing["id"]))]


def search(kind: Kind, key: str, matches: Callable[[Json], bool]) -> str | None:
    """The id of what a create may have made, though it did not say so."""
    for pause in SEARCH_PAUSES:
        base.cancelled.wait(pause)
        with contextlib.suppress(CloudError):
            for thing in _listed(kind, "create", key):
                if matches(thing):
                    return thing["id"]
    return None


def create_once(kind: Kind, key: str, matches: Callable[[Json], bool], create: Callable[[], str]) -> str:
    """A create that fails without an answer is never repeated here. The next run looks again before it buys."""
    try:
        return create()
    except NoAnswer:
        if found := search(kind, key, matches):
            return found
        raise
