"""Learns Kepler's third law from six planets, and tries it on the two that he did not know."""

import json
import math
import statistics
import sys
from pathlib import Path

# Mercury to Neptune: the distance from the sun in astronomical units, and the period in years.
PLANETS = [(0.387, 0.241), (0.723, 0.615), (1, 1), (1.524, 1.881), (5.203, 11.86), (9.537, 29.45)]
UNSEEN = [(19.19, 84.02), (30.07, 164.8)]


def prepare():
    Path("data.json").write_text(json.dumps([[math.log(value) for value in planet] for planet in PLANETS]))
    print(f"prepared {len(PLANETS)} planets")


def fit():
    line = statistics.linear_regression(*zip(*json.loads(Path("data.json").read_text()), strict=True))
    Path("model.json").write_text(json.dumps(line))
    print(f"period = distance ^ {line.slope:.2f}")


def evaluate():
    slope, intercept = json.loads(Path("model.json").read_text())
    worst = max(abs(math.exp(intercept) * distance**slope / period - 1) for distance, period in UNSEEN)
    print(f"Uranus and Neptune are off by at most {worst:.2%}")
    if worst > 0.01:
        sys.exit("The model is too poor to use.")


{"prepare": prepare, "fit": fit, "evaluate": evaluate}[sys.argv[1]]()
