"""Prints the area of a circle of radius 1, to as many digits as this version of the package has."""

import math

from . import DIGITS

print(f"{math.pi:.{DIGITS}f}")
