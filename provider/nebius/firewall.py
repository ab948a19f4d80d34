"""A security group. Without one, a VM with a public address shows all of Ray's ports to the world."""

import asyncio
from typing import Any

from nebius.api.nebius.vpc import v1 as vpc

from ...infras.nebius.client import SECURITY_GROUP, SECURITY_RULE, SUBNET, Client
from ...model.faults import CloudError, Fault
from ...model.infras.nebius.names import cloud_name
from ..base import Difference, Existing, Properties, Resource
from .common import find, in_project, labels

_PORTS_PER_RULE = 8


def _rules(group: str, ports: list[int]) -> dict[str, vpc.SecurityRuleSpec]:
    def allow(protocol: vpc.RuleProtocol, **match: Any) -> vpc.SecurityRuleSpec:
        return vpc.SecurityRuleSpec(access=vpc.RuleAccessAction.ALLOW, protocol=protocol, **match)

    rules = {
        "out": allow(vpc.RuleProtocol.ANY, egress=vpc.RuleEgress()),
        "members": allow(vpc.RuleProtocol.ANY, ingress=vpc.RuleIngress(source_security_group_id=group)),
    }
    public = sorted({22, *ports})
    for first in range(0, len(public), _PORTS_PER_RULE):
        ingress = vpc.RuleIngress(destination_ports=public[first : first + _PORTS_PER_RULE])
        rules[f"port-{public[first]}"] = allow(vpc.RuleProtocol.TCP, ingress=ingress)
    return rules


async def _subnet(client: Client, inputs: Properties) -> Any:
    if asked := inputs.get("askedSubnet"):
        subnet = await client.get(SUBNET, asked)
    else:
        await client.region()
        subnet = min(await client.all(SUBNET), key=lambda found: found.metadata.created_at, default=None)
    if subnet is None:
        message = f"The project {client.project} has no subnet {asked or 'at all'}. Name one in nebius: {{subnet: ID}}."
        raise CloudError(Fault.REFUSED, message)
    return subnet


async def _group(client: Client, inputs: Properties) -> str | None:
    found = await find(client, SECURITY_GROUP, cloud_name(inputs["mark"], inputs["key"]), inputs)
    return None if found is None else found.metadata.id


async def _missing_rules(client: Client, group: str, inputs: Properties) -> dict[str, vpc.SecurityRuleSpec]:
    present = {rule.metadata.name for rule in await client.all(SECURITY_RULE, group)}
    return {name: spec for name, spec in _rules(group, inputs["ports"]).items() if name not in present}


async def _complete(client: Client, inputs: Properties) -> Existing:
    subnet = await _subnet(client, inputs)
    spec = vpc.SecurityGroupSpec(network_id=subnet.spec.network_id)
    name = cloud_name(inputs["mark"], inputs["key"])
    group = await _group(client, inputs) or await client.create(SECURITY_GROUP, name, labels(inputs), spec)
    missing = await _missing_rules(client, group, inputs)
    await asyncio.gather(*(client.create(SECURITY_RULE, name, {}, rule, group) for name, rule in missing.items()))
    return Existing(SECURITY_GROUP.locator(client.project, group), {"group": group, "subnet": subnet.metadata.id})


class Firewall(Resource):
    def check(self, old: Properties, new: Properties) -> None:
        if not old:
            in_project(new, _subnet)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        repair = frozenset({"ports"} if "drift" in existing.outputs else ())
        return Difference(update=repair, replace=super().diff(existing, old, new).replace)

    def create(self, inputs: Properties) -> Existing:
        return in_project(inputs, _complete)

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        async def look(client: Client, inputs: Properties) -> Existing | None:
            if await client.get(SECURITY_GROUP, group := existing.outputs["group"]) is None:
                return None
            missing = await _missing_rules(client, group, inputs)
            drift = {"drift": f"the firewall lost its rule {', '.join(missing)}"} if missing else {}
            return Existing(existing.id, {key: existing.outputs[key] for key in ("group", "subnet")} | drift)

        return in_project(inputs, look)

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        return in_project(new | {"askedSubnet": existing.outputs["subnet"]}, _complete).outputs

    def delete(self, existing: Existing, inputs: Properties) -> None:
        in_project(inputs, lambda client, _: client.delete(SECURITY_GROUP, existing.outputs["group"]))
