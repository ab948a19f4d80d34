"""`infra: runpod`."""

from .infra import RunPodInfra

INFRA = RunPodInfra
