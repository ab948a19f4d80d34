"""What pulumi-kubernetes cannot do for us: pin and check a namespace, and keep a claim safe."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from lightkube.utils.quantity import parse_quantity

from ..infras.kubernetes.access import verify
from ..infras.kubernetes.claims import CLAIMS, delete_claim
from ..infras.kubernetes.client import Client, Object, Refusal
from ..model.faults import CloudError, Fault
from ..model.infras.kubernetes.names import KEY_ANNOTATION, MARK_LABEL
from ..model.infras.kubernetes.spelling import size_quantity
from .base import Difference, Existing, Properties, Resource

T = TypeVar("T")


def _with_client(context: str, namespace: str, work: Callable[[Client], Awaitable[T]]) -> T:
    async def session() -> T:
        async with Client(context, namespace) as client:
            return await work(client)

    return asyncio.run(session())


class Access(Resource):
    """Records which context and namespace were meant, so that `kubectl config use-context` moves no worker."""

    def check(self, old: Properties, new: Properties) -> None:
        if not old:
            _with_client(new["askedContext"], new["askedNamespace"], verify)

    def create(self, inputs: Properties) -> Existing:
        async def pin(client: Client) -> Existing:
            outputs = {"context": client.context, "namespace": client.namespace}
            return Existing(f"{client.context}/{client.namespace}", outputs)

        return _with_client(inputs["askedContext"], inputs["askedNamespace"], pin)

    def read(self, existing: Existing, inputs: Properties) -> Existing:
        # Gives an unreachable cluster or a lapsed login our message, beside the other plugin's.
        _with_client(existing.outputs["context"], existing.outputs["namespace"], lambda c: c.request("GET", "/api"))
        return existing

    def delete(self, existing: Existing, inputs: Properties) -> None:
        return None


def _size(claim: Object) -> int:
    return int(parse_quantity(claim["spec"]["resources"]["requests"]["storage"]) or 0)


def _is_ours(claim: Object, inputs: Properties) -> bool:
    return claim["metadata"].get("labels", {}).get(MARK_LABEL) == inputs["mark"]


def _described(claim: Object, inputs: Properties) -> Existing:
    size = _size(claim)
    outputs = {key: inputs[key] for key in ("context", "namespace", "claim")}
    outputs |= {"size": size, "bound": claim["status"]["phase"] == "Bound"}
    if inputs.get("size", size) != size and (inputs["useExisting"] or size > inputs["size"]):
        outputs["warning"] = (
            f"the claim has {size_quantity(size)}, not {size_quantity(inputs['size'])}, and stays as it is"
        )
    return Existing(f"{inputs['namespace']}/{inputs['claim']}", outputs)


def _refused(inputs: Properties, problem: str) -> CloudError:
    return CloudError(Fault.REFUSED, f'The claim "{inputs["claim"]}" in namespace "{inputs["namespace"]}" {problem}')


class Claim(Resource):
    """It does not wait to be bound: most storage classes bind only when the first pod is scheduled."""

    updatable = frozenset({"size", "labels", "accessMode", "useExisting"})

    def check(self, old: Properties, new: Properties) -> None:
        if new["useExisting"] and {"context", "namespace"} <= new.keys() and old != new:
            self._adopt(new)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        difference = super().diff(existing, old, new)
        if new["useExisting"] and old["useExisting"]:
            return difference
        if fixed := difference.replace | (difference.update & {"accessMode"}):
            problem = f"cannot change its {' or '.join(sorted(fixed))} without losing its data."
            raise _refused(old, f"{problem} Undo the change, or add a new volume and copy the files.")
        if not new["useExisting"] and new["size"] > existing.outputs["size"]:
            if not existing.outputs["bound"]:
                raise _refused(old, "can grow only once a pod has used it. Undo the change until then.")
            return Difference(update=difference.update | {"size"})
        return difference

    def create(self, inputs: Properties) -> Existing:
        if inputs["useExisting"]:
            return self._adopt(inputs)
        if claim := self._find(inputs):
            if not _is_ours(claim, inputs):
                raise _refused(inputs, "exists, but is not this stack's. Rename the volume, or use use_existing.")
            return Existing(_described(claim, inputs).id, self.update(_described(claim, inputs), {}, inputs))
        metadata = {
            "name": inputs["claim"],
            "labels": inputs["labels"] | {MARK_LABEL: inputs["mark"]},
            "annotations": {KEY_ANNOTATION: inputs["key"]},
        }
        spec = {
            "accessModes": [inputs["accessMode"]],
            "storageClassName": inputs.get("storageClass"),
            "resources": {"requests": {"storage": size_quantity(inputs["size"])}},
        }
        body = {"metadata": metadata, "spec": spec}
        try:
            return _described(self._call(inputs, lambda c: c.request("POST", c.path(CLAIMS), body)), inputs)
        except Refusal as refusal:
            # A try whose answer was lost may have got through.
            if refusal.status == 409 and (claim := self._find(inputs)) and _is_ours(claim, inputs):
                return _described(claim, inputs)
            raise

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        claim = self._find(inputs)
        return _described(claim, inputs) if claim else None

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        if new["useExisting"]:
            return self._adopt(new).outputs
        patch: Object = {"metadata": {"labels": dict.fromkeys(old.get("labels", ())) | new["labels"]}}
        if new["size"] > existing.outputs["size"]:
            patch["spec"] = {"resources": {"requests": {"storage": size_quantity(new["size"])}}}
        claim = self._call(new, lambda c: c.request("PATCH", c.path(CLAIMS, new["claim"]), patch))
        return _described(claim, new).outputs

    def delete(self, existing: Existing, inputs: Properties) -> None:
        if inputs["useExisting"] or not (claim := self._find(inputs)) or not _is_ours(claim, inputs):
            return
        self._call(inputs, lambda client: delete_claim(client, inputs["claim"]))

    def _adopt(self, inputs: Properties) -> Existing:
        if not (claim := self._find(inputs)):
            raise _refused(inputs, "does not exist. Check its name, or remove use_existing to create one.")
        modes = claim["spec"]["accessModes"]
        if inputs["accessMode"].endswith("Many") and inputs["accessMode"] not in modes:
            raise _refused(inputs, f"is {' and '.join(modes)}, not {inputs['accessMode']}. Correct access_mode.")
        return _described(claim, inputs)

    def _find(self, inputs: Properties) -> Object | None:
        return self._call(inputs, lambda client: client.find(CLAIMS, inputs["claim"]))

    def _call(self, inputs: Properties, work: Callable[[Client], Awaitable[T]]) -> T:
        return _with_client(inputs["context"], inputs["namespace"], work)


RESOURCES = {"Access": Access(), "Claim": Claim()}
