"""Prints the length and the start of the longest Collatz chain in this job's share of the numbers below a limit."""

import os
import sys


def steps(number):
    count = 0
    while number > 1:
        number, count = 3 * number + 1 if number % 2 else number // 2, count + 1
    return count


rank, shares = int(os.environ["POOLFORM_JOB_RANK"]), int(os.environ["POOLFORM_NUM_JOBS"])
print(*max((steps(start), start) for start in range(1 + rank, int(sys.argv[1]), shares)))
