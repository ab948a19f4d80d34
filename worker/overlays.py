"""Passes on what a job writes in an overlay to the volume or cache behind it."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path
from typing import TypedDict

from .credentials import is_credential
from .files import fingerprint, status_of, walk
from .layout import AttemptFolder, read_json, write_json


class Overlay(TypedDict):
    """A folder of a job's home that stands for a shared one, because the job mounts something inside it."""

    path: str
    shared: str
    is_volume: bool
    # The names in it that are the job's mounts, or lead to them.
    own: list[str]


def save(attempt: AttemptFolder, overlays: list[Overlay]) -> None:
    write_json(attempt.path / "overlays.json", overlays)


class WriteBack:
    def __init__(self, attempt: AttemptFolder) -> None:
        self._attempt = attempt
        self._overlays: list[Overlay] = read_json(attempt.path / "overlays.json") or []
        # Each copy that was made, with the fingerprint that it has in common with the job's file.
        self._copies: dict[Path, list[int]] = {}

    def run(self, final: bool) -> None:
        """Copies to volumes, so that a lost worker loses little. The `final` run moves, and to caches too."""
        current: set[Path] = set()
        for overlay in (overlay for overlay in self._overlays if final or overlay["is_volume"]):
            folder = self._attempt.home / overlay["path"]
            for path, status in list(walk(folder, lambda name, own=overlay["own"]: name not in own)):
                source, target = folder / path, Path(overlay["shared"], path)
                if path in overlay["own"] or (is_credential(f"{overlay['path']}/{path}") and not overlay["is_volume"]):
                    continue
                current.add(target)
                with contextlib.suppress(FileNotFoundError):
                    self._pass_on(source, target, status, final)
        # Such as old checkpoints, of which the job keeps only the last few.
        for target in self._copies.keys() - current:
            if (status := status_of(target)) and fingerprint(status) == self._copies[target]:
                target.unlink()
            del self._copies[target]

    def _pass_on(self, source: Path, target: Path, status: os.stat_result, final: bool) -> None:
        if stat.S_ISDIR(status.st_mode):
            return target.mkdir(exist_ok=True)
        is_link = stat.S_ISLNK(status.st_mode)
        if not (stat.S_ISREG(status.st_mode) or (is_link and Path(os.readlink(source)) != target)):
            return None
        if final:
            try:
                return os.replace(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        if self._copies.get(target) != fingerprint(status):
            draft = target.with_name(f".poolform-{self._attempt.path.name}")
            draft.unlink(missing_ok=True)
            shutil.copy2(source, draft, follow_symlinks=False)
            # One that is being written would replace a whole copy with a torn one.
            if fingerprint(source.lstat()) != fingerprint(status):
                return draft.unlink()
            draft.replace(target)
            self._copies[target] = fingerprint(status)
        return source.unlink() if final else None
