"""What the runner does on one node: in its own process on the head, and as a Ray actor on the others."""

import contextlib
import errno
import json
import os
import select
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from . import processes, switch
from .environment import QUIET_RAY, job_variables
from .files import Blobs, remove_tree, resolve_target
from .keeper import Orders
from .layout import LEAST_ROOM, SETUP, Launch, NodeFolder, RankState, ended, is_out_of_room, read_json, room, write_json
from .rclone import BucketOrder

_BLOB_LIFETIME = 86400


class Rank(TypedDict):
    node: int
    env: dict[str, str]
    # Where this node has each volume, by mount path. Only the pool's set-up has any.
    volumes: dict[str, str]


class Request(TypedDict):
    """An attempt, as the scheduler sends it."""

    id: str
    # Comes back in reports. For the pool's set-up it is the revision.
    tag: str
    ranks: list[Rank]
    env: dict[str, str]
    secrets: dict[str, str]
    setup: str
    run: str
    # The name of a manifest, by the path it is unpacked at.
    files: dict[str, str]
    buckets: NotRequired[list[BucketOrder]]
    # Whether it gets a home and a working folder of its own.
    private: bool
    # Whether `ray.init()` joins the worker's Ray.
    ray: bool
    timeout: float | None
    expiry: tuple[float, float] | None


class Agent:
    def __init__(self, root: str | None = None) -> None:
        # An actor learns its node's folder from the Ray that started it.
        self._node = NodeFolder(Path(root or os.environ[processes.MARK]))
        self._launch: Launch = read_json(self._node.launch)
        self._home = self._node.home(self._launch)
        self._info: dict[str, Any] = read_json(self._node.info)
        self._base_env: dict[str, str] = json.loads(os.environ["POOLFORM_BASE_ENVIRONMENT"])
        self._blobs = Blobs(self._node.blobs)
        self._events = os.open(self._node.events, os.O_RDWR | os.O_NONBLOCK)
        self._one_writer = threading.Lock()
        self._pruned_at = time.monotonic()
        # Attempts that ended before they started, on a disk too full to record it.
        self._turned_away: dict[str, RankState] = {}
        # A runner that was killed while it made or deleted an attempt's folder left one that nothing would report.
        for id in {*os.listdir(self._node.attempts)} - {SETUP, *self._node.states()}:
            with contextlib.suppress(OSError):
                remove_tree(self._node.attempt(id).path)

    def describe(self) -> dict[str, Any]:
        from .ray_start import node_cpus, node_memory

        return {"cpus": node_cpus(self._launch), "memory": node_memory(self._launch)}

    def states(self) -> dict[str, RankState]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._events, 1 << 16)
        return self._node.states() | self._turned_away

    def is_full(self) -> bool:
        return room(self._node.root) < LEAST_ROOM

    def wait(self, longest: float) -> None:
        """Returns as soon as an attempt has started or ended."""
        select.select([self._events], [], [], longest)

    def keep_on(self) -> None:
        switch.hold_off()

    def fileno(self) -> int:
        return self._events

    def missing(self, manifests: list[str]) -> list[str]:
        return self._blobs.missing(manifests)

    def put(self, name: str, data: bytes) -> None:
        if room(self._node.root) - len(data) < LEAST_ROOM:
            # Half an upload must not keep the disk full. Whatever is needed again is sent again.
            self._blobs.prune(0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._blobs.put(name, data)

    def prepare(self, request: Request, rank: int) -> int:
        """Claims the attempt's id and lays out its files, unless that was done. Returns a free port."""
        folder = self._node.attempt(request["id"])
        if not folder.state() and request["id"] not in self._turned_away:
            state: RankState = {"phase": "prepared", "nodes": [r["node"] for r in request["ranks"]]}
            state["tag"] = request["tag"]
            remove_tree(folder.path)
            try:
                folder.path.mkdir()
                state = self._laid_out(request, rank, state)
                folder.write(state)
            except OSError as error:
                if not is_out_of_room(error):
                    raise
                remove_tree(folder.path)
                lost = ended(state, "lost", detail="its worker's disk is full")
                self._turned_away[request["id"]] = state if state["phase"] == "ended" else lost
        with socket.socket() as probe:
            probe.bind(("", 0))
            return probe.getsockname()[1]

    def _laid_out(self, request: Request, rank: int, state: RankState) -> RankState:
        was_full = self.is_full()
        try:
            self._lay_out(request, request["ranks"][rank], self._node.attempt(request["id"]).path)
        except OSError as error:
            if was_full and is_out_of_room(error) and request["id"] != SETUP:
                # That is the worker's fault, not the job's.
                raise
            return ended(state, "failed_setup", detail=f"its files cannot be put in place: {error}")
        return state

    def _lay_out(self, request: Request, rank: Rank, folder: Path) -> None:
        if request["id"] == SETUP:
            processes.kill_all(lambda: processes.marked(folder))
            return self._lay_out_pool(request, rank)
        if request["ray"]:
            # `ray.init()` joins the cluster that this file names. A job's own `ray start` writes over it.
            (folder / "ray").mkdir()
            port = self._launch.get("ray_port", self._info["ray_port"])
            (folder / "ray/ray_current_cluster").write_text(f"{self._launch['addresses'][0]}:{port}")
        if request["private"]:
            home = folder / "home"
            home.mkdir()
            own = {"~/sky_workdir", *request["files"], *(bucket["path"] for bucket in request.get("buckets", ()))}
            for entry in self._home.iterdir():
                if f"~/{entry.name}" not in own:
                    (home / entry.name).symlink_to(entry)
            if "~/sky_workdir" not in request["files"]:
                shutil.copytree(self._home / "sky_workdir", home / "sky_workdir", symlinks=True)
            for target, manifest in sorted(request["files"].items()):
                self._blobs.unpack(manifest, resolve_target(target, home))
        return None

    def _lay_out_pool(self, request: Request, rank: Rank) -> None:
        """Replaces the files and links of the last revision, and leaves what jobs have written."""
        record = self._node.root / "placed.json"
        for path in map(Path, read_json(record) or ()):
            if path.is_symlink() or path.is_file():
                path.unlink()
        placed: list[Path] = []
        try:
            for target, source in rank["volumes"].items():
                if (link := resolve_target(target, self._home)) != Path(source):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(OSError):
                        link.rmdir()
                    link.symlink_to(source)
                    placed.append(link)
            for target, manifest in sorted(request["files"].items()):
                placed += self._blobs.unpack(manifest, resolve_target(target, self._home))
        finally:
            # What was copied onto a volume is data from then on, and is never deleted.
            mounts = [resolve_target(target, self._home) for target in rank["volumes"]]
            write_json(record, [str(path) for path in placed if not any(m in path.parents for m in mounts)])

    def start(self, request: Request, rank: int, master_port: int) -> None:
        if request["id"] in self._turned_away:
            return
        folder = self._node.attempt(request["id"]).path
        home = folder / "home" if request["private"] else self._home
        python = job_variables(
            self._base_env | self._launch["envs"], self._node.environment, self._launch["prefer_image_python"]
        )
        shared = {"MASTER_PORT": str(master_port)} | request["env"]
        own = {"HOME": str(home), processes.MARK: str(folder)}
        env = python | self._ray_env(request, shared) | shared | request["ranks"][rank]["env"]
        # For a shell that wants to see what the job sees.
        with contextlib.suppress(OSError):
            write_json(folder / "orders.json", {"cwd": str(home / "sky_workdir"), "env": env | {"HOME": str(home)}})
        orders: Orders = {
            "setup": request["setup"],
            "run": request["run"],
            "cwd": str(home / "sky_workdir"),
            "env": env | request["secrets"] | own,
            "timeout": request["timeout"],
            "expiry": request["expiry"],
            "linger": request["id"] == SETUP,
        }
        orders["buckets"] = request.get("buckets", [])
        self._tell_daemon({"start": request["id"], "orders": orders})

    def _ray_env(self, request: Request, shared: dict[str, str]) -> dict[str, str]:
        env = QUIET_RAY | {"RAY_TMPDIR": f"{self._info['short']}/attempts/{request['id']}"}
        if self._launch["addresses"][0] == "127.0.0.1":
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        if request["ray"]:
            # Tasks run in the job's Python, not ours. Secrets stay out: Ray puts these on its command lines.
            runtime_env = {"py_executable": "python", "env_vars": shared}
            env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self._node.token)}
            env["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": runtime_env})
            env["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
        return env

    def release(self, id: str) -> None:
        self._node.attempt(id).go.touch()

    def cancel(self, id: str, nodes: list[int]) -> None:
        if id in self._turned_away or (self.is_full() and not self._node.attempt(id).state()):
            self._turned_away.setdefault(id, ended({"phase": "prepared", "nodes": nodes}, "cancelled"))
        else:
            self._tell_daemon({"cancel": id, "nodes": nodes})

    def read_log(self, id: str, offset: int, size: int) -> bytes:
        return self._node.attempt(id).read_log(offset, size)

    def forget(self, id: str) -> None:
        self._turned_away.pop(id, None)
        folder = self._node.attempt(id)
        if (state := folder.state()) and state["phase"] == "ended":
            remove_tree(folder.path)
        if time.monotonic() > self._pruned_at + 3600:
            self._pruned_at = time.monotonic()
            self._blobs.prune(_BLOB_LIFETIME)

    def _tell_daemon(self, command: dict[str, Any]) -> None:
        with self._one_writer:
            self._node.tell_daemon(command)
