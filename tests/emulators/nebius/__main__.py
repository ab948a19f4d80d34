"""Runs a command while Nebius is emulated: scripts/offline .venv/bin/python -m tests.emulators.nebius bash"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulators.nebius.server import Nebius

with tempfile.TemporaryDirectory() as folder, Nebius(Path(folder)) as nebius:
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **nebius.environment}))
