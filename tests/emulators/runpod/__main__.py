"""Serves until interrupted. With --pods, run it and poolform inside one `scripts/offline bash`."""

import argparse
import contextlib
import signal

from . import Containers, RunPod

parser = argparse.ArgumentParser(description="Emulates RunPod on loopback, and prints the variables that lead to it.")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--pods", metavar="FOLDER", help="run pods for real, with their disks here")
arguments = parser.parse_args()

signal.signal(signal.SIGTERM, signal.default_int_handler)
with RunPod(arguments.pods and Containers(arguments.pods), arguments.port) as api:
    print("export", *(f"{name}={value}" for name, value in api.env.items()), flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        api.closing.wait()
