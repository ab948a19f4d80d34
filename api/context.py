"""What every operation on a stack starts from."""

import functools
import getpass
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.errors import PoolformError
from ..model.project import Project, find_spec, load_project
from ..model.quantities import parse_duration

if TYPE_CHECKING:
    from ..jobs.store import Store


class Context:
    def __init__(self, file: str | os.PathLike[str] | None, stack: str | None, say: Callable[[str], None]) -> None:
        file = file or os.environ.get("POOLFORM_FILE")
        self.file = Path(file) if file else find_spec(Path.cwd())
        self.stack = stack or os.environ.get("POOLFORM_STACK") or "dev"
        # Takes a line of progress or a notice.
        self.say = say

    @functools.cached_property
    def project(self) -> Project:
        return load_project(self.file, self.stack)

    @functools.cached_property
    def store(self) -> "Store":
        """Made if there is none."""
        from ..jobs.store import Store

        return Store.open(self.project)

    @property
    def existing_store(self) -> "Store | None":
        return self.store if (self.project.folder / "jobs.db").exists() else None

    @functools.cached_property
    def user(self) -> str:
        return getpass.getuser()


def seconds(flag: str, given: str | float | None) -> float | None:
    try:
        return None if given is None else parse_duration(given)
    except ValueError as error:
        raise PoolformError(f"{flag}: {error}") from None
