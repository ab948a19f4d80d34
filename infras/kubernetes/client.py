"""Calls to the API server, within one namespace. Every failure is a CloudError that names its cause."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self

import httpx
from websockets import InvalidStatus, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from ...model.faults import CloudError, Fault
from . import kubeconfig

Object = dict[str, Any]

# Version 5 adds only a way to close a command's input, and needs Kubernetes 1.30.
_PROTOCOL = Subprotocol("v4.channel.k8s.io")
TIMEOUT = 30
# Before each further try of a call that the server is too busy for, unless it asks for longer.
RETRY_PAUSES = (0.5, 1.0, 2.0)
_LONGEST_PAUSE = 10
_WATCH_SECONDS = 60
_DELETE_SECONDS = 600


class Refusal(CloudError):
    """The server answered, with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(Fault.UNAVAILABLE if status >= 500 or status in (410, 429) else Fault.REFUSED, message)
        self.status = status


class Client:
    """Empty names mean the kubeconfig's current context, and that context's namespace."""

    def __init__(self, context: str, namespace: str) -> None:
        config = kubeconfig.load(context)
        self.context = config.context_name
        self.namespace = namespace or config.namespace
        self.server = config.cluster.server.rstrip("/")
        self._credentials = kubeconfig.Credentials(config)
        self._http = httpx.AsyncClient(base_url=self.server, verify=self._credentials.tls)

    def __str__(self) -> str:
        return f'namespace "{self.namespace}" of context "{self.context}"'

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    def path(self, kind: str, *more: str) -> str:
        group = "/apis/apps/v1" if kind == "statefulsets" else "/api/v1"
        return "/".join((group, "namespaces", self.namespace, kind, *more))

    async def request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        async with self._response(method, path, body, query, TIMEOUT) as response:
            return json.loads(await response.aread())

    async def find(self, kind: str, name: str) -> Object | None:
        """None only when the API server itself says that there is no such object."""
        try:
            return await self.request("GET", self.path(kind, name))
        except Refusal as refusal:
            if refusal.status == 404:
                return None
            raise

    async def items(self, kind: str, **query: str) -> list[Object]:
        return (await self.request("GET", self.path(kind), None, **query))["items"]

    async def delete(self, kind: str, name: str) -> None:
        """Returns when the object, and all that it owns, is gone."""
        try:
            await self.request("DELETE", self.path(kind, name), propagationPolicy="Foreground")
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        deadline = time.monotonic() + _DELETE_SECONDS
        while found := await self.find(kind, name):
            if time.monotonic() > deadline:
                held = ", ".join(found["metadata"].get("finalizers", ())) or "its node"
                raise CloudError(Fault.UNAVAILABLE, f"{kind}/{name} in {self} is still held by {held}. Try again.")
            await asyncio.sleep(0.25)

    async def watch(self, kind: str, **query: str) -> AsyncGenerator[tuple[str, Object]]:
        """Changes, for a minute: a connection that has died in silence shows by outlasting that."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        async with self._response("GET", self.path(kind), None, query, _WATCH_SECONDS + 15) as response:
            async for line in response.aiter_lines():
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise self._refusal(event["object"]["code"], json.dumps(event["object"]).encode())
                yield event["type"], event["object"]

    async def channel(self, pod: str, action: str, query: Mapping[str, str | Sequence[str]]) -> ClientConnection:
        """A WebSocket to a pod's `exec` or `portforward`."""
        url = httpx.URL(self.server.replace("http", "ws", 1) + self.path("pods", pod, action), params=query)
        tls = self._credentials.tls if url.scheme == "wss" else None
        with self._reaching():
            try:
                return await connect(
                    str(url),
                    ssl=tls,
                    additional_headers=await self._credentials.headers(),
                    subprotocols=[_PROTOCOL],
                    compression=None,
                    open_timeout=30,
                    ping_timeout=120,
                    close_timeout=1,
                )
            except InvalidStatus as error:
                if error.response.status_code == 401:
                    self._credentials.expire()
                raise self._refusal(error.response.status_code, bytes(error.response.body)) from None

    @contextlib.asynccontextmanager
    async def _response(
        self, method: str, path: str, body: Object | None, query: Mapping[str, str], timeout: float
    ) -> AsyncGenerator[httpx.Response]:
        kind = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        pauses, may_log_in = list(RETRY_PAUSES), True
        with self._reaching():
            while True:
                headers = kind | await self._credentials.headers()
                async with self._http.stream(
                    method, path, json=body, params=query, headers=headers, timeout=timeout
                ) as response:
                    if response.is_success:
                        yield response
                        return
                    status, said = response.status_code, await response.aread()
                if status == 401 and may_log_in:
                    self._credentials.expire()
                    may_log_in = False
                elif (status == 429 or status >= 500) and pauses:
                    asked = response.headers.get("Retry-After", "")
                    await asyncio.sleep(max(pauses.pop(0), min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0))
                else:
                    raise self._refusal(status, said)

    @contextlib.contextmanager
    def _reaching(self) -> Generator[None]:
        try:
            yield
        except (httpx.TransportError, OSError, WebSocketException, json.JSONDecodeError) as error:
            raise self._unreachable(str(error) or type(error).__name__) from None

    def _unreachable(self, cause: str) -> CloudError:
        return CloudError(
            Fault.UNAVAILABLE,
            f'The cluster of context "{self.context}" cannot be reached at {self.server} ({cause}). '
            "Check the network or VPN, and try again.",
        )

    def _refusal(self, status: int, body: bytes) -> CloudError:
        if status == 401:
            return Refusal(status, f'The cluster refuses the credentials of context "{self.context}". Log in again.')
        try:
            answer = json.loads(body)
            said = answer["message"] if answer["kind"] == "Status" else None
        except (KeyError, TypeError, ValueError):
            said = None
        if said is None:
            # Something in between has answered. Its 404 says nothing about our objects.
            return self._unreachable(f"HTTP {status}: {body[:200].decode(errors='replace').strip()}")
        advice = " Ask for the Role in poolform's manual." if status == 403 and " cannot " in said else ""
        return Refusal(status, f"Kubernetes, {self}: {said}.{advice}")
