"""Pods that only RunPod's deprecated GraphQL API can ask for. All use of it and of the SDK is here."""

import json
import re
import time
from typing import Any

from .client import Json, NoAnswer, Refusal, rate_limited

# The SDK hides the reply's headers, and Retry-After with them.
RATE_PAUSES = (5.0, 15.0, 45.0, 0.0)


class Declined(Exception):
    """An error in a GraphQL reply. It has no code, and an unfamiliar one does not prove that no pod was made."""


def needed(pod: Json) -> bool:
    # Without a public address, which v2 cannot ask for, a Community pod could not be reached.
    return any(pod.get(key) for key in ("bidPerGpu", "community", "minVcpus", "minMemoryGb"))


def mutation(pod: Json, body: Json) -> str:
    """The mutation for a pod's inputs. `body` is the v2 request for as much of them as v2 knows."""
    fields = {
        "name": body["name"],
        "imageName": body["image"],
        "dockerArgs": body.get("args"),
        "containerDiskInGb": body["disk"],
        "containerRegistryAuthId": pod.get("registryId"),
        "env": [{"key": key, "value": value} for key, value in body["env"].items()],
        "ports": ",".join(body["ports"]),
        "startSsh": body["startSsh"],
        "supportPublicIp": True,
        "gpuTypeId": pod["gpu"],
        "gpuCount": pod["gpuCount"],
        "minCudaVersion": pod.get("cuda"),
        "minVcpuCount": pod.get("minVcpus"),
        "minMemoryInGb": pod.get("minMemoryGb"),
        "bidPerGpu": pod.get("bidPerGpu"),
        "countryCode": pod.get("country"),
        "dataCenterId": pod.get("dataCenter"),
        "volumeInGb": 0,
        "networkVolumeId": pod.get("volumeId"),
        "volumeMountPath": pod.get("volumePath"),
    }
    name = "podRentInterruptable" if pod.get("bidPerGpu") else "podFindAndDeployOnDemand"
    cloud = "COMMUNITY" if pod.get("community") else "SECURE"
    return f"mutation {{ pod: {name}(input: {{cloudType: {cloud}, {_fields(fields)}}}) {{ id }} }}"


def _fields(fields: Json) -> str:
    return ", ".join(f"{name}: {_literal(value)}" for name, value in fields.items() if value is not None)


def _literal(value: Any) -> str:
    """The SDK takes no variables, and pastes text unescaped. A JSON string is a valid GraphQL string."""
    if isinstance(value, dict):
        return f"{{{_fields(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value)


def create_pod(key: str, query: str) -> str:
    """The new pod's id."""
    for pause in RATE_PAUSES:
        reply = _run(key, query)
        if reply.get("status") != 429:
            break
        time.sleep(pause)
    else:
        raise rate_limited(60)
    if pod := (reply.get("data") or {}).get("pod"):
        return pod["id"]
    raise NoAnswer(reply.get("detail", "a reply without a pod"))


def _run(key: str, query: str) -> Json:
    # Half a second and a hundred packages, so only for those who need it.
    from runpod.api.graphql import run_graphql_query
    from runpod.error import AuthenticationError, QueryError

    try:
        return run_graphql_query(query, api_key=key)
    except AuthenticationError:
        raise Refusal(401, "unauthorized") from None
    except QueryError as error:
        if re.search(r"balance|add funds", str(error)):
            raise Refusal(402, str(error)) from None
        raise Declined(str(error)) from None
    except (OSError, ValueError, TypeError) as error:
        raise NoAnswer(type(error).__name__) from None
