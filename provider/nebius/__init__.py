"""Nebius's resources. Each is found by a name that follows from its inputs, so every step can be repeated."""

from .disk import Disk
from .firewall import Firewall
from .machines import Machines

RESOURCES = {"Disk": Disk(), "Firewall": Firewall(), "Machines": Machines()}
