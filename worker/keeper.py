"""One process for each rank of an attempt. It runs the scripts, keeps the log, and ends the whole process tree.

It outlives Ray, the runner and the scheduler, but not the node's daemon.
"""

import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NotRequired, TypedDict

from . import mounts, processes
from .buckets import trouble_file
from .environment import CONDA_FUNCTION
from .layout import AttemptFolder, NodeFolder, Outcome, RankState, ended, room
from .rclone import BucketOrder

CANCEL = signal.SIGUSR1
MAX_LOG_BYTES = 2 * 1024**3
KEPT_TAIL_BYTES = 1024**2
# Seconds from SIGTERM to SIGKILL: for a job that is stopped, and for what a finished job left running.
GRACE = 10
LEFTOVER_GRACE = 2
# How long the last writes of a job that was stopped may take to reach their bucket.
FLUSH_GRACE = 120


class Orders(TypedDict):
    setup: str
    run: str
    cwd: str
    env: dict[str, str]
    timeout: float | None
    # Seconds until the warning that the machine is about to be taken back, and from then until SIGKILL.
    expiry: tuple[float, float] | None
    # For a pool's set-up, whose servers stay up.
    linger: bool
    buckets: NotRequired[list[BucketOrder]]


class Log:
    """The start of the output, up to a limit, and then its end."""

    def __init__(self, descriptor: int, limit: int = MAX_LOG_BYTES) -> None:
        self.descriptor = descriptor
        self._room = limit
        self._tail = bytearray()
        self._overflow = 0

    def write(self, data: bytes) -> None:
        written = 0
        # A full disk costs the job a stretch of its log, not its life.
        with contextlib.suppress(OSError):
            if self._overflow and min(self._room, room(self.descriptor)) > 2 * KEPT_TAIL_BYTES:
                self.finish()
            written = os.write(self.descriptor, data[: self._room]) if self._room and not self._overflow else 0
        self._room -= written
        self._overflow += len(data) - written
        self._tail += data[written:]
        del self._tail[:-KEPT_TAIL_BYTES]

    def finish(self) -> None:
        """Writes what was held back."""
        dropped = self._overflow - len(self._tail)
        note = f"\n[poolform: the log was full, and {dropped:,} bytes were dropped here]\n".encode() if dropped else b""
        with contextlib.suppress(OSError):
            self._room = max(0, self._room - os.write(self.descriptor, note + self._tail))
            self._tail, self._overflow = bytearray(), 0


class Keeper:
    def __init__(self, folder: AttemptFolder, state: RankState, orders: Orders, daemon_alive: int) -> None:
        self._folder, self._state, self._orders = folder, state, orders
        self._node, self._buckets = NodeFolder(folder.path.parent.parent), orders.get("buckets", [])
        # Reads end-of-file when the daemon dies.
        self._daemon_alive = daemon_alive
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, CANCEL):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        processes.adopt_orphans()

        self._log = Log(os.open(folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        self._output, self._output_end = os.pipe()
        self._watched = [self._signals, self._output, daemon_alive]
        self._shells: list[subprocess.Popen[bytes]] = []
        self._codes: dict[int, int] = {}
        self._childless = True
        self._stopped: Outcome | None = None
        self._kill_at = math.inf
        now = time.monotonic()
        self._timeout_at = now + (orders["timeout"] or math.inf)
        self._expiry_at = now + orders["expiry"][0] if orders["expiry"] else math.inf

    def run(self) -> None:
        if self._orders["linger"]:
            # Those of the last set-up.
            mounts.release(self._node, self._folder.path.name)
        attached = not (self._buckets and self._tend_buckets("attach"))
        outcome, code = self._stages() if attached else (self._stopped or "failed_setup", None)
        if outcome != "succeeded" or not self._orders["linger"]:
            self._end_the_rest()
        if self._buckets:
            outcome, code = self._settle_buckets(outcome, code, attached)
        while select.select([self._output], [], [], 0)[0]:
            self._log.write(os.read(self._output, 1 << 16))
        self._log.finish()
        trouble = trouble_file(self._folder)
        detail = trouble.read_text("utf-8").rstrip(".") if code is None and trouble.exists() else ""
        self._record(ended(self._state, outcome, code, detail))

    def _settle_buckets(self, outcome: Outcome, code: int | None, attached: bool) -> tuple[Outcome, int | None]:
        """Nothing has succeeded until its writes are in their buckets."""
        if attached and outcome != "lost":
            self._kill_at = time.monotonic() + FLUSH_GRACE if self._stopped else math.inf
            if self._tend_buckets("finish" if outcome == "succeeded" else "flush") and outcome == "succeeded":
                outcome, code = self._stopped or "failed", None
        if self._stopped == "lost":
            mounts.stop_all(self._node)
        elif outcome != "succeeded" or not self._orders["linger"]:
            mounts.release(self._node, self._folder.path.name)
        return outcome, code

    def _tend_buckets(self, verb: str) -> int:
        command = [sys.executable, "-P", "-m", f"{__package__}.buckets", verb, self._folder.path]
        given = json.dumps({"buckets": self._buckets, "env": self._orders["env"]}).encode()
        return self._call(command, self._folder.path, os.environ | {processes.MARK: str(self._folder.path)}, given)

    def _stages(self) -> tuple[Outcome, int | None]:
        if self._orders["setup"]:
            if (code := self._script("setup", self._orders["setup"])) or self._stopped:
                return (self._stopped, None) if self._stopped else ("failed_setup", code)
            if len(self._state["nodes"]) > 1:
                self._record({**self._state, "phase": "ready"})
                while not (self._folder.go.exists() or self._stopped):
                    self._wait(0.02)
            self._record({**self._state, "phase": "run"})
        code = self._script("run", self._orders["run"]) if self._orders["run"] and not self._stopped else 0
        if self._stopped:
            return self._stopped, None
        return "failed" if code else "succeeded", code

    def _script(self, name: str, text: str) -> int:
        path = self._folder.path / f"{name}.sh"
        # On the script's first line, so that bash's line numbers are the user's.
        path.write_text(f"[ ! -f ~/.bashrc ] || . ~/.bashrc; {CONDA_FUNCTION}; {text}\n", "utf-8")
        return self._call(["bash", path], Path(self._orders["cwd"]), self._orders["env"])

    def _call(self, command: list[str | Path], cwd: Path, env: dict[str, str], given: bytes = b"") -> int:
        output = self._log.descriptor if self._orders["linger"] else self._output_end
        try:
            shell = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.PIPE if given else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            self._log.write(f"poolform: cannot start {command[0]}: {error}\n".encode())
            return 127
        if shell.stdin:
            with contextlib.suppress(BrokenPipeError), shell.stdin:
                shell.stdin.write(given)
        self._shells.append(shell)
        self._childless = False
        while shell.pid not in self._codes:
            self._wait()
        code = self._codes[shell.pid]
        if code in (128 + signal.SIGKILL, 128 + signal.SIGTERM) and not self._stopped:
            # A machine that goes down kills the job a moment before the daemon. That is not the job's failure.
            until = time.monotonic() + 0.5
            while not self._stopped and time.monotonic() < until:
                self._wait(0.05)
        return code

    def _wait(self, longest: float = 60) -> None:
        """Handles one round of output, signals and deadlines."""
        due = self._kill_at if self._stopped else min(self._timeout_at, self._expiry_at, self._kill_at)
        readable, _, _ = select.select(self._watched, [], [], max(0, min(longest, due - time.monotonic())))
        if self._output in readable:
            self._log.write(os.read(self._output, 1 << 16))
        received = os.read(self._signals, 256) if self._signals in readable else b""
        if signal.SIGTERM in received:
            self._stop("lost", GRACE)
        if CANCEL in received:
            self._stop("cancelled", GRACE)
        if self._daemon_alive in readable:
            self._watched.remove(self._daemon_alive)
            self._stop("lost", 0)
        now = time.monotonic()
        if now >= self._timeout_at:
            self._stop("timeout", GRACE)
        if self._orders["expiry"] and now >= self._expiry_at:
            self._stop("expired", self._orders["expiry"][1])
        if now >= self._kill_at:
            processes.send(self._tree(), signal.SIGKILL)
            self._kill_at = now + 0.1
        self._reap()

    def _reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(child[1])
                if any(shell.pid == child[0] for shell in self._shells):
                    self._codes[child[0]] = 128 - code if code < 0 else code
        except ChildProcessError:
            self._childless = True

    def _tree(self) -> set[int]:
        """Without the mounts, which others may share, and which must take a stopped job's last checkpoint."""
        tree = processes.descendants(shell.pid for shell in self._shells)
        return tree - processes.marked(mounts.mounts_folder(self._node)) if self._buckets else tree

    def _stop(self, why: Outcome, grace: float) -> None:
        if not self._stopped:
            self._stopped = why
            self._terminate(grace)

    def _terminate(self, grace: float) -> None:
        if grace:
            processes.send(self._tree(), signal.SIGTERM)
        self._kill_at = time.monotonic() + grace

    def _end_the_rest(self) -> None:
        if not self._stopped and self._anything_left():
            self._terminate(LEFTOVER_GRACE)
        while self._anything_left():
            self._wait(0.05)

    def _anything_left(self) -> bool:
        if not self._childless:
            return not self._buckets or bool(self._tree())
        # Without a subreaper, orphans can be found only by their group.
        for shell in self._shells:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(shell.pid, 0)
                return True
        return False

    def _record(self, state: RankState) -> None:
        while True:
            try:
                return self._folder.write(state)
            except FileNotFoundError:
                return None
            except OSError:
                # A full disk: the result must not be lost, so wait for room.
                time.sleep(1)
