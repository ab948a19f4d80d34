"""Checks bodies: always by our own account of the v2 requests, and by RunPod's OpenAPI file where there is one."""

import functools
import json
import os
from pathlib import Path

from jsonschema import Draft202012Validator

from tests.tools import ROOT

OPENAPI = Path(os.environ.get("RUNPOD_OPENAPI", ROOT.parent / "shared/data/runpod/openapi-v2.json"))


def _closed(*required, **properties):
    return {"type": "object", "additionalProperties": False, "required": list(required), "properties": properties}


def _list(item, **limits):
    return {"type": "array", "items": item, **limits}


def _whole(least, **limits):
    return {"type": "integer", "minimum": least, **limits}


TEXT = {"type": "string"}
NAME = {"type": "string", "minLength": 1}
FLAG = {"type": "boolean"}
CUDA = {"type": "string", "pattern": r"^\d+\.\d+$"}
VOLUME_SIZE = _whole(10, maximum=4096)
REGISTRY = {"type": ["string", "null"]}
CONTAINER = {
    "name": NAME,
    "image": TEXT,
    "args": TEXT,
    "disk": _whole(1),
    "env": {"type": "object", "additionalProperties": TEXT},
    "ports": _list(TEXT),
    "mounts": _closed(
        network=_list(_closed("volumeId", "path", volumeId=TEXT, path=TEXT), maxItems=1),
        persistent=_closed("size", "path", size=_whole(10), path=TEXT),
    ),
}
LAUNCH = {"dataCenterIds": _list(TEXT), "startSsh": FLAG, "startJupyter": FLAG}

REQUESTS = {
    "POST /v2/pods": _closed(
        "name",
        "image",
        **CONTAINER,
        **LAUNCH,
        registry=REGISTRY,
        cloud={"enum": ["SECURE", "COMMUNITY"]},
        globalNetworking=FLAG,
        gpu=_closed("id", id=TEXT, count=_whole(1), minCudaVersion=CUDA, allowedCudaVersions=_list(CUDA)),
        cpu=_closed("id", "vcpuCount", id=NAME, vcpuCount=_whole(2)),
    ),
    "PATCH /v2/pods/{id}": _closed(**CONTAINER, registry=REGISTRY, locked=FLAG, globalNetworking=FLAG),
    "POST /v2/pods/{id}/action": _closed("action", action={"enum": ["start", "stop", "restart", "terminate"]}),
    "POST /v2/clusters": _closed(
        "name",
        "type",
        "compute",
        **CONTAINER,
        **LAUNCH,
        type={"enum": ["APPLICATION", "TRAINING", "SLURM", "RAY"]},
        compute=_closed(
            "gpuTypeId",
            "gpuCountPerPod",
            "podCount",
            gpuTypeId=NAME,
            gpuCountPerPod=_whole(1),
            podCount=_whole(2, maximum=250),
        ),
    ),
    "PATCH /v2/clusters/{id}": _closed("name", name=NAME),
    "POST /v2/network-volumes": _closed(
        "name",
        "size",
        "dataCenter",
        name=NAME,
        size=VOLUME_SIZE,
        dataCenter=NAME,
        type={"enum": ["STANDARD", "HIGH_PERFORMANCE"]},
    ),
    "PATCH /v2/network-volumes/{id}": _closed(name=NAME, size=VOLUME_SIZE) | {"minProperties": 1},
    "POST /v2/registries": _closed("name", "username", "password", name=NAME, username=NAME, password=NAME),
    "PUT /v2/account/ssh-keys": _closed("keys", keys=_list(TEXT)),
}


def _complaints(validator, body):
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(body)]


def request_errors(route, body):
    if route not in REQUESTS:
        return []
    return _complaints(Draft202012Validator(REQUESTS[route]), body) + _published_errors(route, None, body)


def reply_errors(route, status, body):
    return _published_errors(route, status, body)


def _published_errors(route, status, body):
    return _complaints(_published(route, status), body) if OPENAPI.exists() else []


@functools.cache
def _document():
    return json.loads(OPENAPI.read_text())


@functools.cache
def _published(route, status):
    """The validator of a route's request (no status) or of its reply."""
    if status and status >= 400:
        schema = {"$ref": "#/components/schemas/ErrorResponse"}
    else:
        method, path = route.split()
        operation = _document()["paths"][path][method.lower()]
        part = operation["responses"][str(status)] if status else operation["requestBody"]
        schema = part["content"]["application/json"]["schema"]
    return Draft202012Validator({**schema, "components": _document()["components"]})
