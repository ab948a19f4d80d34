"""From a resource's inputs to its name and the body of its create call."""

import json
from pathlib import Path

from ...infras.runpod.account import MARK_VARIABLE, WorkerName
from ...infras.runpod.client import Json
from ...model.fields import digest
from ...model.infras.runpod.hardware import parse_instance
from ..base import Properties


def name_of(inputs: Properties) -> WorkerName:
    settings = {key: value for key, value in inputs.items() if key not in ("stopped", "username", "password")}
    return WorkerName(inputs["mark"], inputs["key"], inputs["incarnation"], digest(settings)[:6])


def pod_body(inputs: Properties) -> Json:
    body = _container(inputs) | {"cloud": "COMMUNITY" if inputs.get("community") else "SECURE"}
    if "gpu" in inputs:
        cuda = {"minCudaVersion": inputs["cuda"]} if "cuda" in inputs else {}
        body["gpu"] = {"id": inputs["gpu"], "count": inputs["gpuCount"], **cuda}
    else:
        instance = parse_instance(inputs["instanceType"])
        body["cpu"] = {"id": instance.flavor, "vcpuCount": instance.vcpus}
    if "registryId" in inputs:
        body["registry"] = inputs["registryId"]
    return body


def cluster_body(inputs: Properties) -> Json:
    compute = {"gpuTypeId": inputs["gpu"], "gpuCountPerPod": inputs["gpuCount"], "podCount": inputs["nodes"]}
    # Not RAY, where RunPod would start a Ray of its own choosing.
    return _container(inputs) | {"type": "TRAINING", "compute": compute}


def _container(inputs: Properties) -> Json:
    body: Json = {
        "name": str(name_of(inputs)),
        "image": inputs["image"],
        "disk": inputs["diskGb"],
        "ports": list(inputs.get("ports", [])),
        "env": inputs.get("env", {}) | {MARK_VARIABLE: inputs["mark"]},
        "startSsh": "publicKey" in inputs,
    }
    if "publicKey" in inputs:
        script = Path(__file__).with_name("boot.sh").read_text()
        body["args"] = json.dumps({"entrypoint": ["/bin/sh", "-c"], "cmd": [script]})
        body["env"]["PUBLIC_KEY"] = inputs["publicKey"]
        body["ports"] = list(dict.fromkeys(["22/tcp", *body["ports"]]))
    if "dataCenter" in inputs:
        body["dataCenterIds"] = [inputs["dataCenter"]]
    if "volumeId" in inputs:
        body["mounts"] = {"network": [{"volumeId": inputs["volumeId"], "path": inputs["volumePath"]}]}
    return body
