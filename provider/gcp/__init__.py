"""What holds accelerators or data on Google Cloud. pulumi-gcp makes the rest."""

from .disk import Disk
from .queue import MachineType, ResizeRequest
from .tpu import Tpu
from .vms import Vms

RESOURCES = {"Disk": Disk(), "MachineType": MachineType(), "ResizeRequest": ResizeRequest(), "Tpu": Tpu(), "Vms": Vms()}
