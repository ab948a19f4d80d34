"""Counts the primes in this job's share of the numbers below LIMIT."""

import math
import os
from pathlib import Path

limit, rank, shares = (int(os.environ[name]) for name in ("LIMIT", "POOLFORM_JOB_RANK", "POOLFORM_NUM_JOBS"))
low, high = max(2, limit * rank // shares), limit * (rank + 1) // shares

is_prime = bytearray([1]) * (high - low)
for factor in range(2, math.isqrt(high) + 1):
    first = max(factor * factor, -(-low // factor) * factor)
    is_prime[first - low :: factor] = bytes(len(range(first, high, factor)))

count = sum(is_prime)
Path(f"~/results/{rank}.count").expanduser().write_text(f"{count}\n")
print(f"{os.environ['POOLFORM_WORKER']}: {count:,} primes from {low:,} to {high:,}")
