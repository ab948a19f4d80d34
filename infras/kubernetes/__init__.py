"""`infra: kubernetes`: each node is a pod, reached only through the API server."""

from .infra import KubernetesInfra

INFRA = KubernetesInfra
