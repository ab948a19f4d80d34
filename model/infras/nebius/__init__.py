"""`infra: nebius[/REGION]`: workers that are VMs in a Nebius project."""

from .rules import NebiusRules

RULES = NebiusRules()
