"""The names and labels by which poolform knows its objects."""

import re

from ...fields import digest

MARK_LABEL = "poolform-mark"
KEY_LABEL = "poolform-key"
INCARNATION_LABEL = "poolform-incarnation"
# Nebius does not let root log in.
USER = "poolform"


def cloud_name(mark: str, key: str) -> str:
    """Differs for every key, and leaves room for an incarnation and a rank within a host name's 63 characters."""
    readable = re.sub(r"[^a-z0-9]+", "-", key.lower())[:24].strip("-")
    return f"{mark}-{readable}" if readable == key else f"{mark}-{readable}-{digest(key)[:6]}"


def device_id(disk: str) -> str:
    """The disk appears as /dev/disk/by-id/virtio-ID, where at most 20 characters count."""
    return digest(disk)
