"""What the fleet remembers of failures, and when it may try again. A user's next command wipes the slate."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..model.faults import CloudError, Fault
from ..stacks.intent import Worker
from ..stacks.state import State, receipts

# The key of a failure that no worker or volume is to blame for.
WHOLE_UPDATE = ""
_LONGEST_PAUSE = 300


def is_time_to_retry(failed_at: float, failures: int, first_pause: float) -> bool:
    return time.monotonic() >= failed_at + min(first_pause * 2 ** min(failures - 1, 16), _LONGEST_PAUSE)


@dataclass(frozen=True)
class _Setback:
    # What was being tried. When that changes, the setback is void.
    subject: object
    count: int
    at: float
    error: CloudError | None = None


class Setbacks:
    def __init__(self) -> None:
        self._of_engine: dict[str, _Setback] = {}
        # By worker: the times that every offer was tried in vain.
        self._droughts: dict[str, _Setback] = {}

    def error(self, key: str) -> CloudError | None:
        return self._of_engine[key].error if key in self._of_engine else None

    def is_due(self, key: str, may_retry: bool) -> bool:
        setback = self._of_engine.get(key)
        return not setback or (may_retry and is_time_to_retry(setback.at, setback.count, 5))

    def keep_current(self, state: State, unsettled: Collection[str]) -> None:
        wanted = receipts(state.intent)
        self._of_engine = {
            key: setback
            for key, setback in self._of_engine.items()
            if key == WHOLE_UPDATE or (key in unsettled and setback.subject == wanted.get(key))
        }

    def note_update(self, state: State, errors: Mapping[str, CloudError], unfinished: Collection[str]) -> None:
        """What was left unfinished without an error of its own was stopped by something that it depends on."""
        earlier = dict(self._of_engine)
        self._of_engine.pop(WHOLE_UPDATE, None)
        causes = sorted(errors.items(), key=lambda item: item[0] in state.intent.workers)
        cause = ": ".join(filter(None, map(str, causes[0]))) if causes else "the engine left it unfinished"
        wanted = receipts(state.intent)
        for key in unfinished or [WHOLE_UPDATE] * bool(errors):
            count = earlier[key].count + 1 if key in earlier else 1
            error = errors.get(key) or CloudError(Fault.UNAVAILABLE, cause)
            self._of_engine[key] = _Setback(wanted.get(key), count, time.monotonic(), error)

    def may_try_offers_again(self, name: str, worker: Worker, is_ready: bool) -> bool:
        if is_ready:
            self._droughts.pop(name, None)
        if worker.offer:
            return False
        drought = self._droughts.get(name)
        if not drought or drought.subject != worker.incarnation:
            count = drought.count + 1 if drought else 1
            drought = self._droughts[name] = _Setback(worker.incarnation, count, time.monotonic())
        return is_time_to_retry(drought.at, drought.count, 15)
