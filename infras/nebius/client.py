"""Calls to Nebius through its SDK, within one project. Every failure is a CloudError that names its cause."""

import contextlib
import logging
import os
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Self

import grpc
from nebius.aio.cli_config import Config
from nebius.aio.service_error import RequestError
from nebius.api.nebius.common import v1 as common
from nebius.api.nebius.compute import v1 as compute
from nebius.api.nebius.iam import v2 as iam
from nebius.api.nebius.vpc import v1 as vpc
from nebius.base.error import SDKError
from nebius.sdk import SDK

from ...model.faults import CloudError, Fault

# The SDK logs a traceback for each try that fails, and then raises the same error.
logging.getLogger("nebius").setLevel(logging.CRITICAL)

# Its default would wait a quarter of an hour for a login in a browser.
_PATIENCE: dict[str, Any] = {"auth_timeout": 90}
_OPERATION_SECONDS = 1800
_LOGIN = "Set NEBIUS_IAM_TOKEN or NEBIUS_CREDENTIALS_FILE, or run `nebius profile create`."

Code = grpc.StatusCode


@dataclass(frozen=True)
class Kind:
    """A kind of resource. The SDK names each one's service and requests by the same pattern."""

    module: Any
    name: str
    noun: str

    def locator(self, project: str, id: str) -> str:
        """The id in the state and in listings by mark. A sweep deletes a firewall whose two ids differ."""
        return f"{project}/{self.name}/{id}"

    def request(self, pattern: str, **fields: Any) -> Any:
        return getattr(self.module, pattern.format(self.name) + "Request")(**fields)


INSTANCE = Kind(compute, "Instance", "VM")
DISK = Kind(compute, "Disk", "disk")
GPU_CLUSTER = Kind(compute, "GpuCluster", "GPU cluster")
SUBNET = Kind(vpc, "Subnet", "subnet")
SECURITY_GROUP = Kind(vpc, "SecurityGroup", "security group")
SECURITY_RULE = Kind(vpc, "SecurityRule", "security rule")
PROJECT = Kind(iam, "Project", "project")


class Refusal(CloudError):
    def __init__(self, code: Code, said: str, purpose: str) -> None:
        fault, advice = Fault.REFUSED, ""
        if code == Code.UNAUTHENTICATED:
            advice = f"The credentials are wrong or have expired. {_LOGIN}"
        elif code == Code.PERMISSION_DENIED:
            advice = "Check the project's id, and that the account is an editor of it."
        elif "quota" in said.lower():
            fault, advice = Fault.REGION_QUOTA, "Ask for more quota in Nebius's console."
        elif code == Code.RESOURCE_EXHAUSTED and "too many requests" not in said.lower():
            fault = Fault.STOCK
        elif code in (
            Code.RESOURCE_EXHAUSTED,
            Code.UNAVAILABLE,
            Code.DEADLINE_EXCEEDED,
            Code.INTERNAL,
            Code.UNKNOWN,
            Code.ABORTED,
            Code.CANCELLED,
        ):
            fault, advice = Fault.UNAVAILABLE, "Try again."
        super().__init__(fault, f"Nebius could not {purpose}: {said.rstrip('.')} ({code.name}). {advice}".strip())
        self.code = code


@contextlib.contextmanager
def _trying_to(purpose: str) -> Generator[None]:
    try:
        yield
    except RequestError as error:
        raise Refusal(error.status.code, error.status.message or "no reason given", purpose) from None
    except TimeoutError:
        raise Refusal(Code.DEADLINE_EXCEEDED, "no answer in time", purpose) from None
    except (SDKError, grpc.RpcError, OSError) as error:
        raise Refusal(Code.UNAVAILABLE, str(error), purpose) from None


def _open_sdk() -> SDK:
    try:
        if token := os.environ.get("NEBIUS_IAM_TOKEN"):
            login: dict[str, Any] = {"credentials": token}
        elif file := os.environ.get("NEBIUS_CREDENTIALS_FILE"):
            login = {"credentials_file_name": file}
        else:
            login = {"config_reader": Config(client_id="poolform", no_parent_id=True)}
        return SDK(
            domain=os.environ.get("NEBIUS_ENDPOINT") or None,
            # gRPC's own roots: the SDK looks for the system's in a few fixed places, which a Mac may lack.
            tls_credentials=grpc.ssl_channel_credentials(),
            user_agent_prefix="poolform",
            federation_invitation_no_browser_open=True,
            **login,
        )
    except (SDKError, OSError, KeyError, TypeError, ValueError) as error:
        raise CloudError(Fault.REFUSED, f"There are no usable credentials for Nebius ({error}). {_LOGIN}") from None


class Client:
    """Methods that change something return when Nebius has finished the operation."""

    def __init__(self, project: str) -> None:
        self.project = project
        self._sdk = _open_sdk()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._sdk.close()

    async def region(self) -> str:
        if (project := await self.get(PROJECT, self.project)) is None:
            raise CloudError(Fault.REFUSED, f'Nebius has no project "{self.project}". Copy its id from the console.')
        return project.spec.region

    async def get(self, kind: Kind, id: str) -> Any | None:
        """None only when Nebius says that there is no such thing."""
        with _unless_missing():
            return await self._call(kind, "get", kind.request("Get{}", id=id), f"look up the {kind.noun} {id}")

    async def named(self, kind: Kind, name: str) -> Any | None:
        where: dict[str, Any] = {"parent_id": self.project, "name": name}
        request = kind.request("Get{}ByName", **where) if kind.module is vpc else common.GetByNameRequest(**where)
        with _unless_missing():
            return await self._call(kind, "get_by_name", request, f"look up the {kind.noun} {name}")

    async def all(self, kind: Kind, parent: str | None = None) -> list[Any]:
        items: list[Any] = []
        token = ""
        while True:
            request = kind.request("List{}s", parent_id=parent or self.project, page_size=500, page_token=token)
            page = await self._call(kind, "list", request, f"list the {kind.noun}s of {self.project}")
            items += page.items
            if not (token := page.next_page_token):
                return items

    async def create(self, kind: Kind, name: str, labels: dict[str, str], spec: Any, parent: str | None = None) -> str:
        metadata = common.ResourceMetadata(parent_id=parent or self.project, name=name, labels=labels)
        return await self._operate(kind, "create", name, metadata=metadata, spec=spec)

    async def update(self, kind: Kind, resource: Any) -> None:
        await self._operate(kind, "update", resource.metadata.name, metadata=resource.metadata, spec=resource.spec)

    async def switch(self, instance: Any, on: bool) -> None:
        await self._operate(INSTANCE, "start" if on else "stop", instance.metadata.name, id=instance.metadata.id)

    async def delete(self, kind: Kind, id: str) -> None:
        """Already gone is success."""
        with _unless_missing():
            if kind is SECURITY_GROUP:
                for rule in await self.all(SECURITY_RULE, id):
                    await self.delete(SECURITY_RULE, rule.metadata.id)
            await self._operate(kind, "delete", id, id=id)

    async def _call(self, kind: Kind, method: str, request: Any, purpose: str) -> Any:
        service = getattr(kind.module, f"{kind.name}ServiceClient")(self._sdk)
        with _trying_to(purpose):
            return await getattr(service, method)(request, **_PATIENCE)

    async def _operate(self, kind: Kind, verb: str, subject: str, **fields: Any) -> str:
        purpose = f"{verb} the {kind.noun} {subject}"
        operation = await self._call(kind, verb, kind.request(verb.title() + "{}", **fields), purpose)
        with _trying_to(purpose):
            await operation.wait(interval=0.5, timeout=_OPERATION_SECONDS)
        return operation.resource_id


@contextlib.contextmanager
def _unless_missing() -> Generator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.code != Code.NOT_FOUND:
            raise
