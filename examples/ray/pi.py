"""Estimates pi by throwing darts, with one Ray task on each node of the worker."""

import random
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

DARTS = 2_000_000


@ray.remote
def throw(seed: int) -> tuple[int, str]:
    darts = random.Random(seed)
    hits = sum(darts.random() ** 2 + darts.random() ** 2 < 1 for _ in range(DARTS))
    print(f"counted {hits:,} hits")
    return hits, ray.get_runtime_context().get_node_id()


ray.init()
nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
placed = [throw.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)) for node in nodes]
hits, used = zip(*ray.get([task.remote(seed) for seed, task in enumerate(placed)]), strict=True)
# Ray passes on the tasks' output a moment later.
time.sleep(2)
print(f"on {len(set(used))} nodes: pi is about {4 * sum(hits) / (DARTS * len(hits)):.4f}")
