"""What all commands share: their options, and how they print."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..model.errors import PoolformError

if TYPE_CHECKING:
    from ..api import Stack
    from ..api.context import Context

File = Annotated[
    Path | None, typer.Option("--file", "-f", help="The spec. Default: poolform.yaml here or in a parent folder.")
]
StackName = Annotated[str | None, typer.Option("--stack", "-s", help="The stack. Default: $POOLFORM_STACK, or dev.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", "--auto-approve", help="Do not ask first.")]

_COLOURS = {
    "green": ("READY", "SUCCEEDED", "RUNNING"),
    "yellow": ("PROVISIONING", "SETTING_UP", "DRAINING", "STARTING", "RECOVERING", "CANCELLING", "CHANGING"),
    "red": ("LOST", "FAILED", "FAILED_SETUP", "FAILED_NO_RESOURCE"),
}


class ChangesPending(Exception):
    """Ends `plan --detailed-exitcode` with status 2."""


def open_stack(file: Path | None, stack: str | None) -> "Stack":
    from ..api import Stack

    return Stack(file, stack, progress=say)


def open_context(file: Path | None, stack: str | None) -> "Context":
    from ..api.context import Context

    return Context(file, stack, say)


def say(line: str) -> None:
    print(printable(line, keep_lines=True), file=sys.stderr, flush=True)


def printable(text: str, keep_lines: bool = False) -> str:
    """Users' and clouds' text, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (keep_lines and c == "\n") else ascii(c)[1:-1] for c in text)


def paint(text: str, colour: str | None) -> str:
    return typer.style(text, fg=colour) if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def print_json(value: object) -> None:
    import json
    from datetime import datetime

    def plain(item: Any) -> Any:
        return item.isoformat(timespec="microseconds") if isinstance(item, datetime) else vars(item)

    print(json.dumps(value, default=plain, indent=2 if sys.stdout.isatty() else None))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column is not padded, so it can be long."""
    cells = [list(header), *([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    colours = {word: colour for colour, words in _COLOURS.items() for word in words}
    for row in cells:
        padded = (
            paint(cell, colours.get(cell)) + " " * (width - len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def require_terminal(yes: bool, command: str) -> None:
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise PoolformError(f"There is no terminal to ask on. Pass --yes to {command} without asking.")


def ask(question: str) -> bool:
    sys.stdout.flush()
    print(f'\n{question} Only "yes" approves: ', end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip() == "yes"
