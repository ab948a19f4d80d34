"""Uploaded files, as blobs named by their SHA-256, and how they become folders again.

A manifest is a blob of JSON that lists a folder. A file is a list of chunks, so a changed file costs only its changes.
"""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NotRequired, TypedDict


class Entry(TypedDict):
    """A file has chunks, a symbolic link has a target, and a folder has neither."""

    chunks: NotRequired[list[str]]
    executable: NotRequired[bool]
    link: NotRequired[str]
    mode: NotRequired[int]
    mtime: NotRequired[int]


# By path within the folder. A single file has the path "".
Manifest = dict[str, Entry]


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def put(self, name: str, data: bytes) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self.folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
        except OSError:
            os.unlink(draft)
            raise
        os.replace(draft, self.folder / name)

    def touch(self, name: str) -> bool:
        """Marks a blob as used just now. False if it is not here."""
        try:
            os.utime(f"{self.folder}/{name}")
        except FileNotFoundError:
            return False
        return True

    def manifest(self, name: str) -> Manifest:
        return json.loads(self.get(name))

    def needed_by(self, manifests: Iterable[str]) -> set[str]:
        """The manifests themselves, and the chunks of those that are here."""
        names = set(manifests)
        here = [self.manifest(name) for name in names if self.touch(name)]
        return names | {chunk for manifest in here for entry in manifest.values() for chunk in entry.get("chunks", ())}

    def missing(self, manifests: Iterable[str]) -> list[str]:
        return [name for name in self.needed_by(manifests) if not self.touch(name)]

    def prune(self, unused_for: float, keep: Iterable[str] = ()) -> None:
        kept = self.needed_by(keep)
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.name not in kept and path.stat().st_mtime < time.time() - unused_for:
                    path.unlink()

    def unpack(self, name: str, target: Path) -> list[Path]:
        """Writes a manifest's files under `target`, beside what is there. Returns the files and links it wrote."""
        written: list[Path] = []
        manifest = self.manifest(name)
        make_folder(target.parent if manifest.get("") else target)
        for relative, entry in sorted(manifest.items()):
            path = target / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            if "chunks" not in entry and "link" not in entry:
                if not path.is_dir():
                    path.unlink(missing_ok=True)
                    path.mkdir()
                continue
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            path.unlink(missing_ok=True)
            written.append(path)
            if "link" in entry:
                path.symlink_to(entry["link"])
                continue
            with path.open("wb") as file:
                file.writelines(map(self.get, entry.get("chunks", ())))
            if entry.get("executable"):
                path.chmod(0o755)
        return written


def resolve_target(target: str, home: Path) -> Path:
    return home / target.removeprefix("~/")


def make_folder(path: Path) -> None:
    """A cloud's login user is not root but has sudo, and tasks name paths such as /data."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except PermissionError as refusal:
        _with_sudo(refusal, "install", "-d", f"-o{os.getuid()}", f"-g{os.getgid()}", "--", path)
    except FileExistsError:
        # A file, which whoever writes there replaces or reports.
        pass


def make_link(link: Path, target: Path) -> None:
    """In place of a link or an empty folder, if there is one."""
    make_folder(link.parent)
    try:
        if link.is_symlink():
            link.unlink()
        elif link.is_dir():
            link.rmdir()
        link.symlink_to(target)
    except PermissionError as refusal:
        script = 'if [ -L "$1" ]; then rm "$1"; elif [ -d "$1" ]; then rmdir "$1"; fi && ln -s "$2" "$1"'
        _with_sudo(refusal, "sh", "-c", script, "sh", link, target)


def _with_sudo(refusal: PermissionError, *command: str | Path) -> None:
    sudo = shutil.which("sudo")
    if not sudo or subprocess.run([sudo, "-n", *command], stdin=subprocess.DEVNULL, capture_output=True).returncode:
        raise refusal


def remove_tree(folder: Path) -> None:
    """Deletes a folder even if a job made parts of it read-only. Links are not followed."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
