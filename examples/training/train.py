"""Data-parallel training in plain Python: a logistic model learns which points lie inside a circle.

Each rank has its own data, and rank 0 averages the gradients. The checkpoint is named after SKYPILOT_TASK_ID, which
stays the same through a recovery, so a job that lost a node goes on where it was.
"""

import json
import math
import os
import random
import socket
import time
from pathlib import Path

STEPS = 150
RANK, RANKS = int(os.environ["NODE_RANK"]), int(os.environ["SKYPILOT_NUM_NODES"])
MASTER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
CHECKPOINT = Path(os.environ["CHECKPOINTS"]).expanduser() / f"{os.environ['SKYPILOT_TASK_ID']}.json"


def examples(seed, count):
    source = random.Random(seed)
    points = [(source.uniform(-1, 1), source.uniform(-1, 1)) for _ in range(count)]
    return [([1, x, y, x * x, y * y], x * x + y * y < 0.6) for x, y in points]


def predict(weights, features):
    return 1 / (1 + math.exp(-sum(w * f for w, f in zip(weights, features, strict=True))))


def gradient(weights, data):
    errors = [(predict(weights, features) - label, features) for features, label in data]
    return [sum(error * features[i] for error, features in errors) / len(data) for i in range(len(weights))]


def connect():
    """Rank 0 gets a line to each other rank, and each of those a line to rank 0."""
    if RANK == 0:
        server = socket.create_server(MASTER)
        return [server.accept()[0].makefile("rw") for _ in range(RANKS - 1)]
    while True:
        try:
            return [socket.create_connection(MASTER).makefile("rw")]
        except ConnectionRefusedError:
            time.sleep(0.1)


def send(peers, value):
    for peer in peers:
        print(json.dumps(value), file=peer, flush=True)


def lead(peers, data):
    state = json.loads(CHECKPOINT.read_text()) if CHECKPOINT.exists() else {"step": 0, "weights": [0.0] * 5}
    weights = state["weights"]
    print(f"starting at step {state['step']}")
    for step in range(state["step"] + 1, STEPS + 1):
        send(peers, weights)
        gradients = [gradient(weights, data), *(json.loads(peer.readline()) for peer in peers)]
        weights = [w - 2 * sum(parts) / RANKS for w, *parts in zip(weights, *gradients, strict=True)]
        if step % 10 == 0:
            # Written whole or not at all.
            CHECKPOINT.with_suffix(".new").write_text(json.dumps({"step": step, "weights": weights}))
            CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)
            print(f"saved step {step}")
        # Stands for a real model's time, and leaves you a moment to kill a node.
        time.sleep(0.1)
    send(peers, None)
    unseen = examples(-1 - RANKS, 1000)
    print(f"accuracy {sum((predict(weights, f) > 0.5) == label for f, label in unseen) / len(unseen):.3f}")


def follow(peers, data):
    while weights := json.loads(peers[0].readline()):
        send(peers, gradient(weights, data))


(lead if RANK == 0 else follow)(connect(), examples(RANK, 500))
