"""Runs a command while a cluster is up: scripts/offline .venv/bin/python -m tests.emulators.kubernetes bash"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulators.kubernetes.cluster import Cluster

with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
    path = f"{cluster.plugins}{os.pathsep}{os.environ['PATH']}"
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **cluster.environment, "PATH": path}))
