"""Spells a manifest as the API server stores it. Pulumi compares the two as text, and would plan a change for ever."""

import math
from typing import Any

from ...quantities import format_size

# The server leaves these out when they are false or empty.
_OMITTED = {
    *("readOnly", "hostNetwork", "hostPID", "hostIPC", "stdin", "tty", "value", "subPath", "medium"),
    *("labels", "annotations", "nodeSelector", "requests", "limits"),
}


def cpu_quantity(cpus: float) -> str:
    millis = round(cpus * 1000)
    return f"{millis}m" if millis % 1000 else _decimal(millis // 1000)


def size_quantity(size: int) -> str:
    return _decimal(size) if size % 1024 else format_size(size)


def _decimal(number: int) -> str:
    power = next((power for power in range(4, 0, -1) if number and number % 1000**power == 0), 0)
    return f"{number // 1000**power}{' kMGT'[power]}".strip()


def _quantity(value: object) -> object:
    """The units are Kubernetes's own here: 1G is 10**9. What is no quantity is left for the server to refuse."""
    from lightkube.utils.quantity import parse_quantity

    try:
        number = parse_quantity(str(value)) or 0
    except (ValueError, ArithmeticError):
        return value
    if str(value).endswith("i") and number and not number % 1:
        return size_quantity(int(number))
    return cpu_quantity(math.ceil(number * 1000) / 1000) if number % 1 else _decimal(int(number))


def with_stored_quantities(value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [with_stored_quantities(item) for item in value]
    if not isinstance(value, dict):
        return _quantity(value) if key == "sizeLimit" and value is not None else value
    if key in ("requests", "limits"):
        return {name: None if item is None else _quantity(item) for name, item in value.items()}
    return {name: with_stored_quantities(item, name) for name, item in value.items()}


def without_omitted(value: Any) -> Any:
    if isinstance(value, list):
        return [without_omitted(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: without_omitted(item) for key, item in value.items() if item or not (key in _OMITTED or item == [])}
