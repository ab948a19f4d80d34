"""Snapshots of the user's files, as the blobs that `worker.files` unpacks."""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..model.errors import PoolformError
from ..model.project import Project, cache, home, private_folder
from ..model.quantities import GIB, approximate_size
from ..worker.files import Blobs, Manifest
from ..worker.layout import read_json, write_json
from .bucket import shared_files

MAX_BYTES = 2 * GIB
MAX_FILES = 100_000
# Transfers to or from a bucket.
AT_ONCE = 16
_CHUNK_BYTES = 4 * 1024**2
# If a folder has one of these, it alone says what is left out. Otherwise git's rules do.
_OWN_IGNORE_FILES = (".poolformignore", ".skyignore")

_Rules = list[tuple[Path, GitIgnoreSpec]]


class Uploads(Blobs):
    """This machine's blobs, in front of the team's if there is a bucket."""

    def __init__(self, project: Project) -> None:
        super().__init__(project.uploads)
        self._project = project

    def fetch(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self.get(name)
        data = bucket.get(f"uploads/{name}") if (bucket := shared_files(self._project)) else None
        if data is not None:
            private_folder(self.folder)
            self.put(name, data)
        return data

    def is_whole(self, manifest: str) -> bool:
        bucket = shared_files(self._project)
        return bucket.has(f"uploads/{manifest}") if bucket else not self.missing([manifest])

    def share(self, manifest: str) -> None:
        """The manifest goes last, so that one which is there has all its chunks."""
        if not (bucket := shared_files(self._project)) or self.is_whole(manifest):
            return

        def send(name: str) -> None:
            if not bucket.has(f"uploads/{name}"):
                bucket.put(f"uploads/{name}", self.get(name))

        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(send, self.needed_by([manifest]) - {manifest}))
        send(manifest)


def uploads(project: Project) -> Uploads:
    return Uploads(project)


def snapshot(project: Project, source: Path, keep: bool) -> str:
    """The name of the manifest of a file or folder. Unless `keep`, nothing is written."""
    source = source.resolve()
    blobs = uploads(project)
    # The chunks of each file when it last had this size and time, which saves reading it again.
    memo_path = project.folder / "seen" / hashlib.sha256(os.fsencode(source)).hexdigest()[:24]
    memo: dict[str, list[str]] = read_json(memo_path) or {}
    seen: dict[str, list[str]] = {}

    def store(data: bytes) -> str:
        name = hashlib.sha256(data).hexdigest()
        if keep and not blobs.touch(name):
            blobs.put(name, data)
        return name

    if keep:
        private_folder(blobs.folder)
    manifest: Manifest = {}
    try:
        for path, status in _within_limits(source):
            relative = "" if path == source else str(path.relative_to(source))
            if stat.S_ISLNK(status.st_mode):
                manifest[relative] = {"link": os.readlink(path)}
            elif stat.S_ISDIR(status.st_mode):
                manifest[relative] = {}
            else:
                identity = f"{relative} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                chunks = memo.get(identity)
                if chunks is None or (keep and not all(map(blobs.touch, chunks))):
                    with path.open("rb") as file:
                        chunks = [store(chunk) for chunk in iter(lambda: file.read(_CHUNK_BYTES), b"")]
                # A file written this instant may be written again within the same tick of the clock.
                if status.st_ctime < time.time() - 2:
                    seen[identity] = chunks
                manifest[relative] = {"chunks": chunks, "executable": bool(status.st_mode & stat.S_IXUSR)}
    except OSError as error:
        raise PoolformError(f"{error.filename or source} cannot be uploaded: {error.strerror}.") from error
    if keep:
        write_json(private_folder(memo_path.parent) / memo_path.name, seen)
    name = store(json.dumps(manifest, sort_keys=True).encode())
    if keep:
        blobs.share(name)
    return name


def _within_limits(source: Path) -> list[tuple[Path, os.stat_result]]:
    entries = [(source, source.stat())]
    size = entries[0][1].st_size
    for entry in _walk(source, *_rules_above(source)) if source.is_dir() else ():
        entries.append(entry)
        size += entry[1].st_size
        if size > MAX_BYTES or len(entries) > MAX_FILES:
            break
    if size > MAX_BYTES or len(entries) > MAX_FILES:
        largest, status = max(entries, key=lambda entry: entry[1].st_size)
        raise PoolformError(
            f"{source} is over the upload limit of {MAX_BYTES // GIB} GiB or {MAX_FILES:,} files ({largest.name} has "
            f"{approximate_size(status.st_size)}). List what jobs do not need in .skyignore, and put data on a volume."
        )
    return entries


def _read_rules(file: Path, base: Path) -> _Rules:
    if not file.is_file():
        return []
    try:
        return [(base, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig").splitlines()))]
    except UnicodeDecodeError:
        raise PoolformError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise PoolformError(f"{file}: {error}. Correct that line.") from None


def _rules_above(source: Path) -> tuple[_Rules, bool]:
    """The rules that hold at the top of `source`, and whether .gitignore files count."""
    for name in _OWN_IGNORE_FILES:
        if rules := _read_rules(source / name, source):
            return rules, False
    top = next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), source)
    rules = _read_rules(top / ".git/info/exclude", top)
    for folder in reversed(source.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder / ".gitignore", folder)
    # The user named this folder, so rules that leave out the folder itself do not apply.
    return [] if source != top and _is_ignored(source, True, rules) else rules, True


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(base)}{'/' * is_folder}").include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: Path, rules: _Rules, use_git: bool) -> Iterator[tuple[Path, os.stat_result]]:
    if use_git:
        rules = rules + _read_rules(folder / ".gitignore", folder)
    for path in sorted(folder.iterdir()):
        status = path.lstat()
        is_folder = stat.S_ISDIR(status.st_mode)
        if path.name == ".git" or _is_ignored(path, is_folder, rules):
            continue
        if is_folder and path not in (home().resolve(), cache().resolve()):
            yield path, status
            yield from _walk(path, rules, use_git)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield path, status
