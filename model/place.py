"""Where things run: `gcp/us-central1/us-central1-a`, `runpod/EU-RO-1`, `kubernetes/CONTEXT`, `local`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from . import infras
from .errors import suggest

ALIASES = {"k8s": "kubernetes"}


@dataclass(frozen=True)
class Place:
    infra: str
    # What follows the first slash, in the infra's canonical spelling.
    within: str = ""

    @property
    def region(self) -> str | None:
        return self._part(0)

    @property
    def zone(self) -> str | None:
        return self._part(1)

    def _part(self, index: int) -> str | None:
        parts = self.within.split("/")
        return parts[index] if index < len(parts) and parts[index] not in ("", "*") else None

    def __str__(self) -> str:
        return f"{self.infra}/{self.within}" if self.within else self.infra


def parse_place(value: object) -> Place:
    if isinstance(value, Place):
        return value
    name, _, within = str(value).strip().partition("/")
    infra = ALIASES.get(name.lower(), name.lower())
    if infra not in infras.names():
        raise ValueError(f'"{name}" is not an infra that poolform serves.{suggest(name, infras.names())}')
    parts = within.split("/")
    while parts and parts[-1].strip() in ("", "*"):
        parts.pop()
    within = "/".join(parts).rstrip()
    return Place(infra, infras.rules(infra).canonical_place(within) if within else "")


PlaceField = Annotated[Place, PlainValidator(parse_place), PlainSerializer(str), WithJsonSchema({"type": "string"})]
