"""`infra: kubernetes[/CONTEXT]`: workers that are StatefulSets in a cluster that exists."""

from .rules import KubernetesRules

RULES = KubernetesRules()
