"""One trial of a sweep: smooths a noisy sine with the bandwidth that this job's rank picks, and scores it."""

import math
import os
import random
from pathlib import Path

BANDWIDTHS = [0.003, 0.02, 0.15, 0.6, 1.5, 4.0]


def samples(seed, count):
    source = random.Random(seed)
    return [(x, math.sin(x) + source.gauss(0, 0.3)) for x in (source.uniform(0, 10) for _ in range(count))]


def predict(known, x, bandwidth):
    weights = [math.exp(-abs(x - near) / bandwidth) for near, _ in known]
    return sum(weight * y for weight, (_, y) in zip(weights, known, strict=True)) / sum(weights)


rank = int(os.environ["POOLFORM_JOB_RANK"])
bandwidth, known, unseen = BANDWIDTHS[rank], samples(1, 500), samples(2, 500)
error = sum((predict(known, x, bandwidth) - y) ** 2 for x, y in unseen) / len(unseen)

result = f"error {error:.4f} with bandwidth {bandwidth}"
Path(f"~/results/trial-{rank}.txt").expanduser().write_text(result + "\n")
print(result)
