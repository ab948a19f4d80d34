"""RunPod's REST API, version 2. The SDK does not speak it."""

import contextlib
import functools
import json
import math
import os
import re
import threading
import time
import tomllib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

from ...model.faults import CloudError, Fault

Json = dict[str, Any]

TIMEOUT = 60.0
RETRY_PAUSES = (0.5, 2.0)
# A longer wait means that the hour's or the day's allowance is spent, which the user should hear of.
LONGEST_RATE_WAIT = 90.0
_RATE_WAITS = 5
# A log stream never ends, so it is taken to be over when it falls silent.
LOG_SILENCE = 5.0
_LOG_SECONDS = 10.0
_KEY_HELP = "Make one in RunPod's console under Settings, API Keys, and export it as RUNPOD_API_KEY."


class Refusal(CloudError):
    """RunPod itself said no, so the call had no effect."""

    def __init__(self, status: int, detail: str) -> None:
        explained = {
            401: f"RunPod does not accept the API key ({detail}). {_KEY_HELP}",
            402: f"RunPod account has too little credit ({detail}) Add funds: a pod needs an hour's worth.",
            403: f"RunPod denied access ({detail}). Give the API key permission to read and write.",
        }
        super().__init__(Fault.REFUSED, explained.get(status, f"RunPod refused: {detail}"))
        self.status = status
        self.detail = detail


class NoAnswer(CloudError):
    """The call may have had its effect, or not."""

    def __init__(self, what: str) -> None:
        super().__init__(Fault.UNAVAILABLE, f"RunPod's API is not answering ({what}). Try again later.")


def rate_limited(seconds: float) -> CloudError:
    return CloudError(Fault.UNAVAILABLE, f"RunPod's rate limit is used up. Try again in {seconds:.0f} seconds.")


def api_key() -> str:
    """From the environment, or else from where `runpod config` keeps it."""
    key = os.environ.get("RUNPOD_API_KEY", "").strip()
    if not key:
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
            key = str(tomllib.loads((Path.home() / ".runpod/config.toml").read_text())["default"]["api_key"])
    if not key:
        raise CloudError(Fault.REFUSED, f"No RunPod API key is set. {_KEY_HELP}")
    # Checked here because an HTTP library's complaint about a header would quote the key.
    if not re.fullmatch(r"[!-~]+", key):
        raise CloudError(Fault.REFUSED, f"The RunPod API key has characters that no key has. {_KEY_HELP}")
    return key


class Client:
    """Safe to use from many threads, which then keep to the account's rate limit together."""

    def __init__(self, origin: str, key: str) -> None:
        self.key = key
        # How many more calls the rate limit allowed at the last reply.
        self.calls_left: float = math.inf
        self._not_before = 0.0
        self._http = httpx.Client(base_url=f"{origin}/v2", headers={"Authorization": f"Bearer {key}"})

    def create(self, path: str, body: Json) -> Json:
        """Never repeated, since RunPod has no idempotency key: after NoAnswer, look before trying again."""
        return self._call("POST", path, body)

    def call(self, method: str, path: str, body: Json | None = None, query: Mapping[str, str] | None = None) -> Json:
        """For calls that do no harm when repeated."""
        for pause in RETRY_PAUSES:
            with contextlib.suppress(NoAnswer):
                return self._call(method, path, body, query)
            time.sleep(pause)
        return self._call(method, path, body, query)

    def find(self, path: str) -> Json | None:
        try:
            return self.call("GET", path)
        except Refusal as refusal:
            if refusal.status == 404:
                return None
            raise

    def listing(self, path: str, key: str, query: Mapping[str, str] | None = None) -> list[Json]:
        """Every page, or an error."""
        items: list[Json] = []
        query = {**(query or {}), "limit": "1000"}
        while True:
            page = self.call("GET", path, query=query)
            items += page[key]
            pagination: Json = page.get("pagination") or {}
            if not pagination.get("hasNextPage"):
                return items
            query["cursor"] = pagination["nextCursor"]

    def log(self, pod_id: str, source: str) -> Iterator[str]:
        """The last lines of a pod's "container" or "system" log. Stop reading early to save the wait for silence."""
        timeout = httpx.Timeout(TIMEOUT, read=LOG_SILENCE)
        request = self._http.build_request("GET", f"/pods/{pod_id}/logs", params={"source": source}, timeout=timeout)
        with self._reply(request) as reply, contextlib.suppress(httpx.TransportError):
            deadline = time.monotonic() + _LOG_SECONDS
            for line in reply.iter_lines():
                with contextlib.suppress(ValueError, KeyError):
                    yield json.loads(line.removeprefix("data:"))["line"]
                if time.monotonic() > deadline:
                    return

    def _call(self, method: str, path: str, body: Json | None, query: Mapping[str, str] | None = None) -> Json:
        with self._reply(self._http.build_request(method, path, json=body, params=query, timeout=TIMEOUT)) as reply:
            try:
                return {} if reply.status_code == 204 else json.loads(reply.read())
            except ValueError:
                raise NoAnswer("a reply that is not JSON") from None

    @contextlib.contextmanager
    def _reply(self, request: httpx.Request) -> Generator[httpx.Response]:
        """A successful reply, with its body still to be read."""
        for _ in range(_RATE_WAITS):
            if (wait := self._not_before - time.monotonic()) > LONGEST_RATE_WAIT:
                break
            time.sleep(max(wait, 0))
            try:
                with contextlib.closing(self._http.send(request, stream=True)) as reply:
                    self._note_limits(reply)
                    if reply.is_success:
                        yield reply
                        return
                    if reply.status_code != 429:
                        raise _failure(reply)
            except httpx.RequestError as error:
                raise NoAnswer(f"{type(error).__name__}: {error}") from None
        raise rate_limited(self._not_before - time.monotonic())

    def _note_limits(self, reply: httpx.Response) -> None:
        windows = re.findall(r"r=(\d+);\s*t=(\d+)", reply.headers.get("RateLimit", ""))
        self.calls_left = min((int(left) for left, _ in windows), default=math.inf)
        waits = [int(reset) for left, reset in windows if int(left) == 0]
        if reply.status_code == 429:
            after = reply.headers.get("Retry-After", "")
            waits.append(int(after) if after.isdecimal() else 5)
        if waits:
            self._not_before = max(self._not_before, time.monotonic() + max(waits))


def _failure(reply: httpx.Response) -> CloudError:
    try:
        problem = json.loads(reply.read())
        detail = " ".join([problem["detail"], *(problem.get("errors") or [])])
    except (ValueError, KeyError, TypeError):
        # A page from Cloudflare says nothing about the request: even its 404 does not prove that a pod is gone.
        return NoAnswer(f"HTTP {reply.status_code}")
    if reply.status_code >= 500:
        return NoAnswer(f"HTTP {reply.status_code}: {detail}")
    return Refusal(reply.status_code, detail)


def client() -> Client:
    """The client for the account that the environment names. The SDK reads the same RUNPOD_API_BASE_URL."""
    # Threads that ask at once must get the same one, or each would list the account and count calls by itself.
    with _making:
        return _shared(os.environ.get("RUNPOD_API_BASE_URL", "https://api.runpod.io").rstrip("/"), api_key())


_shared = functools.cache(Client)
_making = threading.Lock()
