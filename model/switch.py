"""The dead man's switch: a machine shuts itself down unless `worker.switch` keeps touching a file on it.

It is a shell script, because it must work on a machine that poolform never got to log in to.
"""

from pathlib import Path


def boot_script(seconds: float) -> str:
    return f"#!/bin/sh\nseconds={round(seconds)}\n{Path(__file__).with_suffix('.sh').read_text()}"
