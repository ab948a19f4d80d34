"""Writes a runtime's final path into the files that name it, as conda does when it installs a package.

It travels in the runtime's archive and is run by the Python there: `python relocate.py FINAL_PATH`.
"""

import os
import re
import sys
from pathlib import Path

# Longer than any final path, because a string in a binary file cannot grow.
PLACEHOLDER = "/poolform" + "_placeholder" * 20
# In the runtime: the names of the files that hold the placeholder.
LISTING = "relocate.txt"


def relocated(data: bytes, path: bytes) -> bytes:
    placeholder = PLACEHOLDER.encode()
    if b"\0" not in data:
        return data.replace(placeholder, path)
    return re.sub(
        placeholder + rb"[^\0]*", lambda text: text[0].replace(placeholder, path).ljust(len(text[0]), b"\0"), data
    )


def main(path: bytes) -> None:
    if len(path) > len(PLACEHOLDER):
        sys.exit(f"the path {os.fsdecode(path)} is too long. Choose a shorter folder.")
    runtime = Path(__file__).parent
    for name in (runtime / LISTING).read_text().splitlines():
        # A new file, because this very process runs from some of the old ones.
        file, new = runtime / name, runtime / f"{name}.new"
        new.write_bytes(relocated(file.read_bytes(), path))
        new.chmod(file.stat().st_mode)
        new.replace(file)


if __name__ == "__main__":
    main(os.fsencode(sys.argv[1]))
