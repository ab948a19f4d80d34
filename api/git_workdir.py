"""A `workdir` that is a git repository. It is fetched once, with the user's own credentials, so every attempt has the
same commit and no node needs a key."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Generator
from pathlib import Path

from ..model.errors import PoolformError
from ..model.job import Repository


@contextlib.contextmanager
def checked_out(repository: Repository) -> Generator[Path]:
    # In a git hook these name the user's own repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
    with tempfile.TemporaryDirectory() as folder:
        for words in (
            ["init", "--quiet"],
            ["remote", "add", "--", "origin", repository.url],
            ["fetch", "--quiet", "--depth=1", "--", "origin", repository.ref],
            ["checkout", "--quiet", "FETCH_HEAD"],
            ["submodule", "update", "--quiet", "--init", "--recursive", "--depth=1"],
        ):
            done = subprocess.run(
                ["git", *words], cwd=folder, env=env, capture_output=True, text=True, errors="replace"
            )
            if done.returncode:
                cause = " ".join(done.stderr.split()).rstrip(".")
                raise PoolformError(
                    f'workdir: git cannot fetch "{repository.ref}": {cause}. '
                    "Check the url, and that ref is a branch, a tag or a commit's whole id."
                )
        # All of it is tracked, so .gitignore must leave nothing out.
        if not Path(folder, ".skyignore").exists():
            Path(folder, ".poolformignore").touch()
        yield Path(folder)
