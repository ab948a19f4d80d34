"""Reads this job's shard of noisy pictures of digits, by the nearest template, and saves what it read.

A job may run again after its worker is lost, so a shard's file is written whole or not at all.
"""

import os
import random
from pathlib import Path

FONT = """
###  .#.  ###  ###  #.#  ###  #..  ###  ###  ###
#.#  ##.  ..#  ..#  #.#  #..  #..  ..#  #.#  #.#
#.#  .#.  ###  .##  ###  ###  ###  .#.  ###  ###
#.#  .#.  #..  ..#  ..#  ..#  #.#  .#.  #.#  ..#
###  ###  ###  ###  ..#  ###  ###  .#.  ###  ..#
"""
ROWS = [line.split() for line in FONT.strip().splitlines()]
TEMPLATES = [[float(dot == "#") for dot in "".join(glyph)] for glyph in zip(*ROWS, strict=True)]


def picture(number):
    """Stands for a data set: picture N shows the last digit of N."""
    noise = random.Random(number)
    return [dot + noise.gauss(0, 0.25) for dot in TEMPLATES[number % 10]]


def classify(dots):
    return min(range(10), key=lambda digit: sum((a - b) ** 2 for a, b in zip(dots, TEMPLATES[digit], strict=True)))


images, rank, shards = (int(os.environ[name]) for name in ("IMAGES", "POOLFORM_JOB_RANK", "POOLFORM_NUM_JOBS"))
read = {number: classify(picture(number)) for number in range(images * rank // shards, images * (rank + 1) // shards)}

output = Path(f"~/results/digits/{rank}.csv").expanduser()
output.parent.mkdir(exist_ok=True)
output.with_suffix(".new").write_text("".join(f"{number},{digit}\n" for number, digit in read.items()))
output.with_suffix(".new").replace(output)
right = sum(digit == number % 10 for number, digit in read.items())
print(f"shard {rank} on {os.environ['POOLFORM_WORKER']}: {right} of {len(read)} right")
