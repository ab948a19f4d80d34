"""The `resources` block of a pool or a job, with SkyPilot's field names and spellings."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .fields import Cpus, Devices, Dollars, Memory, Model, Port, Several, Size, Text, one_of
from .place import PlaceField


class AcceleratorArgs(Model):
    """Settings of a TPU slice."""

    runtime_version: str | None = Field(default=None, description="The TPU software. The default suits the slice.")
    tpu_vm: bool = Field(default=True, description="false is refused: Google has retired that architecture.")
    gcp_queued_resource: bool = Field(default=False, description="Wait for capacity where a create would fail.")


def _one_accelerator(data: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `gpus` as `accelerators`, and several accelerators as alternatives that name one each."""
    data = dict(data)
    if (gpus := data.pop("gpus", None)) is not None:
        if data.get("accelerators") is not None:
            raise ValueError('"gpus" and "accelerators" are the same key. Keep one.')
        data["accelerators"] = gpus
    given = data.get("accelerators")
    if isinstance(given, dict):
        # YAML reads {H100:8, A100:8} as keys without values.
        kind = "any_of"
        named = sorted((name if count is None else f"{name}:{count}" for name, count in given.items()), key=str.lower)
    elif isinstance(given, list):
        kind, named = "ordered", given
    else:
        return data
    if len(named) <= 1:
        return data | {"accelerators": named[0] if named else None}
    if data.get("any_of") or data.get("ordered"):
        raise ValueError('several accelerators cannot stand beside "any_of" or "ordered". Name one in each entry.')
    return data | {"accelerators": None, kind: [{"accelerators": name} for name in named]}


class Resources(Model):
    """What one node has or needs."""

    accelerators: Devices | None = Field(default=None, description="Devices on each node: H100:8, or a TPU slice.")
    cpus: Cpus | None = Field(default=None, description="CPUs on each node: 2, 0.5, 500m, or 2+ for at least two.")
    memory: Memory | None = Field(default=None, description="Memory on each node: 16Gi, or 16+ for at least 16 GB.")
    disk_size: Size | None = Field(default=None, description="Size of each node's disk.")
    disk_tier: (
        Annotated[Literal["low", "medium", "high", "ultra", "best"], one_of("low", "medium", "high", "ultra", "best")]
        | None
    ) = Field(default=None, description="Speed of that disk.")
    network_tier: Annotated[Literal["standard", "best"], one_of("standard", "best")] = Field(
        default="standard", description="best asks for InfiniBand."
    )
    instance_type: str | None = Field(default=None, description="The cloud's own name for the machine.")
    image_id: str | None = Field(default=None, description="A cloud's image, or docker:IMAGE.")
    ports: Annotated[Several[Port], AfterValidator(lambda ports: tuple(sorted(set(ports))))] = Field(
        default=(), description="Ports to open to the world: 8080 or 8000-8010."
    )
    labels: dict[str, Text] = Field(default={}, description="Labels for the cloud's objects.")
    accelerator_args: AcceleratorArgs | None = Field(default=None, description="Settings of a TPU slice.")
    max_hourly_cost: Dollars | None = Field(default=None, description="The most that one worker may cost an hour.")

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        return _one_accelerator(data) if isinstance(data, dict) else data


class Alternative(Resources):
    """One entry of `any_of` or `ordered`."""

    infra: PlaceField | None = Field(default=None, description="Where this alternative runs.")
    use_spot: bool | None = Field(default=None, description="Another way to write provisioning: spot.")


class ResourceChoices(Alternative):
    any_of: tuple[Alternative, ...] = Field(
        default=(), description="Alternatives, of which the cheapest available wins."
    )
    ordered: tuple[Alternative, ...] = Field(default=(), description="Alternatives, tried in order.")

    @model_validator(mode="after")
    def _one_kind_of_list(self) -> Self:
        if self.any_of and self.ordered:
            raise ValueError('"any_of" and "ordered" cannot be combined. Keep one.')
        return self

    def alternatives(self) -> list[Alternative]:
        """Each entry, completed by the fields beside the list."""
        shared = {key: value for key, value in self.canonical().items() if key in Alternative.model_fields}
        return [
            Alternative.model_validate(shared | entry.canonical() | {"labels": self.labels | entry.labels})
            for entry in self.any_of or self.ordered or (Alternative(),)
        ]
