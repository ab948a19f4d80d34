"""How each queue is timed. A job prints the time, which is read from its output afterwards.

A queue has `submit()`, which returns a handle, and `stamps(handles)`, which waits for those jobs. This module needs
only the standard library, since HyperQueue runs it in an environment of its own.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

STAMP = "date +%s.%N"
SLOTS = 2


def start_delay(queue, times, rest=0.1):
    """The median time from just before a submit to the job's first instruction, on an idle queue."""
    delays = []
    for _ in range(times):
        began = time.time()
        handle = queue.submit()
        # Looking for the result would compete with the job for a core.
        time.sleep(rest)
        delays.append(queue.stamps([handle])[0] - began)
    return statistics.median(delays)


def rate(queue, jobs):
    """Jobs a second, from the first submit to the last start."""
    began = time.time()
    return jobs / (max(queue.stamps([queue.submit() for _ in range(jobs)])) - began)


class FileQueue:
    """A queue whose jobs each print into a file."""

    def __init__(self, folder, start):
        self._folder, self._start, self._count = Path(folder), start, 0

    def submit(self):
        self._count += 1
        self._start(output := self._folder / f"{self._count}.out")
        return output

    def stamps(self, outputs):
        deadline = time.monotonic() + 600
        for output in reversed(outputs):
            while not (output.exists() and output.stat().st_size):
                assert time.monotonic() < deadline, f"no job wrote {output}"
                time.sleep(0.05)
        return [float(output.read_text()) for output in outputs]


def hyperqueue(times, jobs):
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def start(output):
        job = Job()
        job.program(["bash", "-c", STAMP], stdout=str(output), stderr=None)
        client.submit(job)

    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=SLOTS)) as cluster:
        client, queue = cluster.client(), FileQueue(folder, start)
        start_delay(queue, 1)
        return start_delay(queue, times), rate(queue, jobs)


if __name__ == "__main__":
    print(json.dumps(hyperqueue(*map(int, sys.argv[1:]))))
