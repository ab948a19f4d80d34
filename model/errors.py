"""The one error type that users see, and the problems it carries."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Problem:
    """One thing that is wrong in a file. `line` is 0 when it concerns the whole file."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


class PoolformError(Exception):
    """Something the user can act on. The message gives the cause and what to do."""


class InvalidFile(PoolformError):
    """Everything that is wrong with a spec or a job file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word or else lists them."""
    by_lower = {name.lower(): name for name in sorted(known)}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f' Did you mean "{by_lower[near[0]]}"?'
    return f" Choose from: {', '.join(by_lower.values())}." if by_lower else ""
