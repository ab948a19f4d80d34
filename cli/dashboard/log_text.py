"""A job's output as text: what a terminal would leave on its lines, with nothing in it that acts."""

import re

# A control sequence, a string such as a title or a link, or a short escape. The last line may end inside one.
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]?|[\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~]?)")
# With the marks that would turn the rest of a line around.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(output: bytes) -> str:
    lines = _ESCAPE.sub("", output.decode(errors="replace")).split("\n")
    # A progress bar draws itself again after each carriage return.
    return _CONTROL.sub("", "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
