"""What a keeper has done about an attempt's buckets: `attach` before its scripts, and `flush` or `finish` after.

It runs as a process of its own, so that a cancel can end it. Its orders come on standard input, as they hold secrets.
"""

import json
import os
import sys
from pathlib import Path

from .files import resolve_target
from .layout import AttemptFolder, NodeFolder
from .mounts import Mount
from .rclone import BucketError, BucketOrder, Remote
from .tools import NotFetched

# In a bucket that is not persistent: a mark that we made it, and one for each rank that has yet to succeed.
_MARKS = ".poolform"


def trouble_file(attempt: AttemptFolder) -> Path:
    return attempt.path / "bucket-trouble"


def _attach(node: NodeFolder, attempt: str, remote: Remote, home: Path, rank: str) -> None:
    order = remote.order
    mounted = order["mode"] != "COPY"
    if mounted and not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise BucketError(
            f"{order['source']} cannot be mounted, because this node has no FUSE (/dev/fuse). "
            'Use "mode: COPY", or give its container that device.'
        )
    made = (mounted or order["create"]) and remote.reach()
    if not order["persistent"]:
        for mark in (*["made"] * made, f"{order['user']}-{rank}"):
            remote.run("written", "touch", f"{remote.name}/{_MARKS}/{mark}")
    if order["upload"]:
        remote.upload(resolve_target(order["upload"], home))
    if mounted:
        Mount.of(node, remote).join(remote, attempt, resolve_target(order["path"], home))
    else:
        remote.copy_to(resolve_target(order["path"], home))


def _discard(remote: Remote, rank: str) -> None:
    marks = f"{remote.name}/{_MARKS}"
    remote.run("deleted", "deletefile", f"{marks}/{remote.order['user']}-{rank}")
    if remote.order["last_use"] and remote.run("deleted", "lsf", marks).split() == ["made"]:
        markers = ("--s3-directory-markers", "--gcs-directory-markers")
        remote.run("deleted", "purge", *markers, remote.name)
        print(f"poolform: deleted {remote.order['source']}, which was not persistent")


def _carry_out(verb: str, folder: AttemptFolder, orders: list[BucketOrder], env: dict[str, str]) -> None:
    node, attempt = NodeFolder(folder.path.parent.parent), folder.path.name
    home, rank = Path(env["HOME"]), env["POOLFORM_NODE_RANK"]
    remotes = [Remote(order, node.root, home, env) for order in orders]
    for remote in remotes:
        if verb == "attach":
            _attach(node, attempt, remote, home, rank)
        elif remote.order["mode"] != "COPY" and not remote.order["read_only"]:
            Mount.of(node, remote).flush(remote.order["source"], attempt)
    temporary = {remote.name: remote for remote in remotes if not remote.order["persistent"]}
    for remote in temporary.values() if verb == "finish" else ():
        try:
            _discard(remote, rank)
        except BucketError as error:
            # The job's work is done, and must not be run again for this.
            print(f"poolform: {error}")


def main() -> None:
    verb, folder, given = sys.argv[1], AttemptFolder(Path(sys.argv[2])), json.load(sys.stdin)
    try:
        _carry_out(verb, folder, given["buckets"], given["env"])
    except (BucketError, NotFetched, OSError) as error:
        trouble_file(folder).write_text(str(error), "utf-8")
        sys.exit(f"poolform: {error}")


if __name__ == "__main__":
    main()
