"""Pairs the Terraform provider's schema with the names and shapes that the pulumi-gcp SDK has for it."""

import collections.abc
import json
import typing

import pulumi._types

RESOURCES = {
    "Firewall": "google_compute_firewall",
    "InstanceGroupManager": "google_compute_instance_group_manager",
    "Network": "google_compute_network",
    "RegionInstanceTemplate": "google_compute_region_instance_template",
}
_SINGLE = 1


def _camel(name):
    first, *rest = name.split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


def _pair(name, sdk):
    """The SDK's name and type for a field. It puts the names of lists in the plural."""
    camel = _camel(name)
    found = next((n for n in (camel, camel + "s", camel + "es", camel[:-1] + "ies") if n in sdk), None)
    return found, pulumi._types.unwrap_type(sdk[found]) if found else None


def _is_sequence(sdk_type):
    return typing.get_origin(sdk_type) in (collections.abc.Sequence, list)


def fields(block, sdk):
    """{Terraform's name: what the bridge needs to know of it}. `pulumi` is None where the SDK lacks the field."""
    result = {}
    for attribute in block.attributes:
        (name, sdk_type), kind = _pair(attribute.name, sdk), json.loads(attribute.type)
        result[attribute.name] = {
            "pulumi": name,
            "type": kind,
            "flat": kind[0] in ("list", "set") and not _is_sequence(sdk_type),
            "computed": attribute.computed,
        }
    for nested in block.block_types:
        name, sdk_type = _pair(nested.type_name, sdk)
        element = typing.get_args(sdk_type)[0] if _is_sequence(sdk_type) else sdk_type
        result[nested.type_name] = {
            "pulumi": name,
            "fields": fields(nested.block, pulumi._types.output_type_types(element) if element else {}),
            "list": nested.nesting != _SINGLE,
            "flat": not _is_sequence(sdk_type),
        }
    return result


def name_map(schema):
    from pulumi_gcp import compute

    resources = {
        name: fields(schema.resource_schemas[theirs].block, pulumi._types.resource_types(getattr(compute, name)))
        for name, theirs in RESOURCES.items()
    }
    return resources | {"Provider": fields(schema.provider.block, {})}
