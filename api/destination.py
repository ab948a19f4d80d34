"""The folder that artifacts are fetched to. Nothing that a job names or links to leads a write out of it."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from ..model.errors import PoolformError
from ..worker import archive
from ..worker.archive import File
from ..worker.files import fingerprint, status_of
from ..worker.layout import is_out_of_room

# Gets how many bytes have been written, and how many there are in all.
Progress = Callable[[int, int], None]


def local_link(name: str, rank: int, file: File) -> str | None:
    """What a link says once it is fetched. None if it leads out of the job's home."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(file["path"]), file.get("link", "")))
    if target.startswith("/") or target.partition("/")[0] == "..":
        return None
    target_name = posixpath.normpath(f"node-{rank}/" * bool(rank) + archive.name_of(f"{target}/"))
    return posixpath.relpath(f"/{target_name}", posixpath.dirname(f"/{name}"))


class Destination:
    def __init__(self, folder: Path, say: Callable[[str], None], on_progress: Progress | None) -> None:
        self._folder, self._say, self._on_progress = folder, say, on_progress
        self._done = self._total = 0
        # Set from another thread, to end a write.
        self.is_abandoned = False

    def has(self, job: int, name: str, file: File) -> bool:
        """As an earlier fetch left it."""
        with contextlib.suppress(OSError, ValueError):
            status = status_of(self._folder / str(job) / name)
            return bool(
                status and stat.S_ISREG(status.st_mode) and fingerprint(status) == [file["size"], file["mtime"]]
            )
        return False

    def expect(self, size: int) -> None:
        self._total = self._done + size

    def write(self, job: int, name: str, rank: int, file: File, pieces: Iterator[bytes]) -> str | None:
        """Returns why this one file could not be written. Raises if no other could be either."""
        if not {"", ".", ".."}.isdisjoint(parts := name.split("/")) or "\0" in name:
            return f'Job {job}: "{name}" is not the name of a file within a folder, so it was left out.'
        if "link" in file:
            if (link := local_link(name, rank, file)) is None:
                self._say(f"Job {job}: {name} is left out. It is a link to {file['link']}, outside the job's home.")
                return None
            file = {**file, "link": link}
        try:
            (folder := self._folder / str(job)).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PoolformError(
                f"Nothing can be fetched to {self._folder}: {error.strerror}. Give another --to."
            ) from None
        try:
            for part in parts[:-1]:
                # An earlier fetch may have left a link where there is a folder now.
                if os.path.islink(folder := folder / part):
                    folder.unlink()
                folder.mkdir(exist_ok=True)
            archive.write(file, self._counted(pieces), folder / parts[-1])
        except OSError as error:
            if is_out_of_room(error):
                raise PoolformError(
                    f"The disk of {self._folder} is full. Make room, or give another --to or a --path, and fetch again."
                ) from None
            return f"Job {job}: {name} could not be fetched: {error.strerror or error}."
        return None

    def _counted(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            if self.is_abandoned:
                raise PoolformError("The fetch was interrupted.")
            yield piece
            self._done += len(piece)
            if self._on_progress:
                self._on_progress(self._done, self._total)
