"""Commands, tunnels and copies on a node, over its link: the client's end of `worker.visit`."""

import asyncio
import contextlib
import functools
import re
import secrets
import shlex
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Mapping
from dataclasses import dataclass, field

from ..infras.base import Link, Reader, Site, Unreachable, Writer
from ..infras.remote.shell import checked
from ..model.errors import PoolformError
from ..worker import transfer, visit
from ..worker.visit import Emit, Message, Visit
from ..worker.wire import Channel

# A session that was forgotten must not keep a paid machine for ever, even if it prints, as `top` does.
_LONGEST_SILENCE = 3600
_LONGEST_WITHOUT_INPUT = 24 * 3600


@dataclass
class Traffic:
    """When a session last carried something to the node, and from it. The clock is one that counts a laptop's sleep."""

    sent_at: float = field(default_factory=time.time)
    received_at: float = 0

    def sent(self) -> None:
        self.sent_at = time.time()

    def received(self) -> None:
        self.received_at = time.time()

    def is_in_use(self, now: float) -> bool:
        return now < min(max(self.sent_at, self.received_at) + _LONGEST_SILENCE, self.sent_at + _LONGEST_WITHOUT_INPUT)


@dataclass(frozen=True)
class Door:
    """A node that is ready to be visited."""

    name: str
    link: Link
    site: Site
    env: Mapping[str, str] = field(default_factory=dict[str, str], repr=False)
    # The running attempt whose folder and environment commands get.
    attempt: str | None = None
    traffic: Traffic = field(default_factory=Traffic)

    async def run(
        self, argv: list[str], messages: AsyncIterator[Message], emit: Emit, terminal: tuple[int, int] | None = None
    ) -> int:
        """The command's exit code. The messages are those of `worker.visit`."""
        request: Visit = {
            "root": self.site.root,
            "argv": argv,
            "env": dict(self.env),
            "attempt": self.attempt,
            "terminal": terminal,
        }
        token = secrets.token_hex(32)
        started = await self.link.run(shlex.join([self.site.python, "-P", "-m", visit.__name__]), token.encode())
        channel = Channel(*await self.link.connect(int(checked(started, f"run a command on {self.name}"))))

        async def feed() -> None:
            with contextlib.suppress(OSError, Unreachable):  # the receiving side reports it
                async for message in messages:
                    self.traffic.sent()
                    await channel.send(message)

        with contextlib.closing(channel):
            with self._losses():
                await channel.authenticate(token, as_runner=False)
                await channel.send(dict(request))
            feeding = asyncio.create_task(feed())
            try:
                while True:
                    with self._losses():
                        message = await channel.receive()
                    if "refused" in message:
                        raise PoolformError(f"Could not run it on {self.name}: {message['refused']}.")
                    if "exit" in message:
                        return message["exit"]
                    self.traffic.received()
                    await emit(message)
            finally:
                feeding.cancel()

    @contextlib.contextmanager
    def _losses(self) -> Generator[None]:
        try:
            yield
        except OSError as error:
            raise Unreachable(f"The connection to {self.name} broke: {error}.") from error


@dataclass(frozen=True)
class Forward:
    """A port on this machine's loopback that leads to one on the node's. A local port of 0 is any free one."""

    local: int
    remote: int

    @classmethod
    def parse(cls, text: str) -> "Forward":
        match = re.fullmatch(r"(?:(\d{1,5}):(?:(?:localhost|127\.0\.0\.1):)?)?(\d{1,5})", text, re.ASCII)
        if not match or not 0 < int(match[2]) < 65536 or int(match[1] or 0) >= 65536:
            raise PoolformError(f'"{text}" is not a port to forward. Write 8888, or 9000:8888 to have it at 9000 here.')
        return cls(int(match[1] or match[2]), int(match[2]))


@contextlib.asynccontextmanager
async def forwarding(door: Door, forward: Forward, warn: Callable[[str], None]) -> AsyncGenerator[int]:
    """Gives the local port. Each connection opens its own tunnel, so the port outlives a break of the link."""
    carriers: set[asyncio.Task[None]] = set()

    async def carry(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(near_writer):
            try:
                far_reader, far_writer = await door.link.connect(forward.remote)
            except PoolformError as error:
                warn(str(error))
                return
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    _pour(near_reader, far_writer, door.traffic.sent),
                    _pour(far_reader, near_writer, door.traffic.received),
                )

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        carriers.add(carrier := asyncio.create_task(carry(reader, writer)))
        carrier.add_done_callback(carriers.discard)

    try:
        server = await asyncio.start_server(accept, "127.0.0.1", forward.local)
    except OSError as error:
        raise PoolformError(
            f"Port {forward.local} of this machine is taken or not allowed. Choose another: -L 9000:{forward.remote}."
        ) from error
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for carrier in carriers:
            carrier.cancel()


async def _pour(reader: Reader, writer: Writer, note: Callable[[], None]) -> None:
    try:
        while data := await reader.read(1 << 18):
            note()
            writer.write(data)
            await writer.drain()
        # Not every link can close one direction alone.
        getattr(writer, "write_eof", writer.close)()
    except (OSError, Unreachable):
        writer.close()


@dataclass(frozen=True)
class Location:
    """One end of a copy: a path on a node, or without a door on this machine."""

    path: str
    door: Door | None = None

    def transfer(self, verb: str) -> Callable[[AsyncIterator[Message], Emit], Awaitable[int]]:
        arguments = ["-P", "-m", transfer.__name__, verb, self.path]
        if self.door:
            return functools.partial(self.door.run, [self.door.site.python, *arguments])
        return functools.partial(visit.run_piped, [sys.executable, *arguments])

    def __str__(self) -> str:
        return self.door.name if self.door else "this machine"


async def copy(source: Location, destination: Location) -> None:
    """Streams a file or folder, holding little of it in memory."""
    stream: asyncio.Queue[Message] = asyncio.Queue(8)

    async def queued() -> AsyncIterator[Message]:
        while True:
            yield await stream.get()

    async def nothing() -> AsyncIterator[Message]:
        yield {"in": b""}

    async def work(end: Location, verb: str, purpose: str, messages: AsyncIterator[Message]) -> None:
        complaint = bytearray()

        async def emit(message: Message) -> None:
            if "out" in message:
                await stream.put({"in": message["out"]})
            else:
                complaint.extend(message["err"])

        if code := await end.transfer(verb)(messages, emit):
            cause = complaint.decode(errors="replace").strip() or f"exit code {code}"
            raise PoolformError(f"Could not {purpose} {end}: {cause}")

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(work(destination, "unpack", "copy to", queued()))
            await work(source, "pack", "copy from", nothing())
            await stream.put({"in": b""})
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
