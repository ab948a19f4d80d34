"""The client's end of a connection to a worker's runner."""

import asyncio
import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..infras.base import Link, Unreachable
from ..model.errors import PoolformError
from ..worker.agent import Request
from ..worker.layout import LEAST_ROOM, room
from ..worker.wire import Channel
from .bucket import BucketError
from .uploads import AT_ONCE

_LOG_PIECE = 1024**2
_PATIENCE = 60
_PATIENCE_WITH_FILES = 3600


class Connection:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        # Gets what the runner sends unasked.
        self.on_news: Callable[[dict[str, Any]], None] = lambda _: None
        self.closed = asyncio.Event()
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def open(cls, link: Link, port: int, token: str) -> "Connection":
        channel = Channel(*await link.connect(port))
        try:
            await asyncio.wait_for(channel.authenticate(token, as_runner=False), _PATIENCE)
        except Exception as error:
            channel.close()
            raise Unreachable(f"its runner does not answer: {error or 'timed out'}") from error
        return cls(channel)

    async def _listen(self) -> None:
        # Each kind of link has its own exceptions for a broken stream, and all mean the same.
        with contextlib.suppress(Exception):
            while True:
                message = await self._channel.receive()
                if "reply" not in message:
                    self.on_news(message)
                elif (future := self._waiting.get(message["reply"])) and not future.done():
                    future.set_result(message)
        self.close()

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._listener.cancel()
            self._channel.close()
            for future in self._waiting.values():
                if not future.done():
                    future.set_result({"error": "the connection broke"})

    async def call(self, method: str, *arguments: Any, patience: float = _PATIENCE) -> Any:
        """Raises Unreachable if there is no answer. The call may or may not have been carried out."""
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            if self.closed.is_set():
                raise ConnectionError("the connection broke")
            async with asyncio.timeout(patience):
                await self._channel.send({"call": method, "arguments": arguments, "number": number})
                message = await reply
        except Exception as error:
            raise Unreachable(f"its runner does not answer: {str(error) or 'timed out'}") from error
        finally:
            del self._waiting[number]
        if "error" in message:
            raise Unreachable(message["error"])
        return message["result"]

    async def keeps_files(self) -> bool:
        """Whether the runner is of a version that has artifacts."""
        return (await self.call("hello"))["protocol"] >= 2

    async def call_about_files(self, method: str, *arguments: Any) -> Any:
        return await self.call(method, *arguments, patience=_PATIENCE_WITH_FILES)

    async def launch(self, method: str, request: Request, sources: Sequence[Callable[[str], bytes | None]]) -> None:
        """Calls `start` or `set_up`, after sending whichever of the request's files the worker lacks."""

        def fetch(name: str) -> bytes | None:
            return next((data for source in sources if (data := source(name)) is not None), None)

        while missing := await self.call(method, request, patience=_PATIENCE_WITH_FILES):
            for start in range(0, len(missing), AT_ONCE):
                names = missing[start : start + AT_ONCE]
                try:
                    contents = await asyncio.gather(*(asyncio.to_thread(fetch, name) for name in names))
                except BucketError as error:
                    raise Unreachable(str(error)) from None
                for name, data in zip(names, contents, strict=True):
                    if data is None:
                        raise PoolformError("its uploaded files are no longer there")
                    await self._put(name, data)

    async def _put(self, name: str, data: bytes) -> None:
        try:
            await self.call("put", name, data, patience=_PATIENCE_WITH_FILES)
        except Unreachable as error:
            if f"[Errno {errno.ENOSPC}]" in str(error):
                raise PoolformError("its files do not fit on the worker's disk") from None
            raise

    async def copy_log(self, attempt: str, node: int, size: int, copy: Path) -> None:
        """Extends our copy of a log to `size` bytes. Raises OSError rather than take the job store's last room."""
        if size:
            # Not appended: a scheduler that was frozen may wake to write what its successor has written.
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(0, os.SEEK_END)
                while (have := file.tell()) < size:
                    if room(file.fileno()) < LEAST_ROOM:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(copy))
                    if not (data := await self.call("read_log", attempt, node, have, min(size - have, _LOG_PIECE))):
                        break
                    file.write(data)
                    file.flush()
