"""The daemons of a local worker, and the folder of a local volume."""

from pathlib import Path

from ..infras.local import folders, gpus
from ..model.errors import PoolformError
from ..model.project import home, private_folder
from .base import Difference, Existing, Properties, Resource


def _is_here(existing: Existing) -> bool:
    return existing.outputs["host"] == folders.host()


def _require_here(existing: Existing) -> None:
    if not _is_here(existing):
        raise PoolformError(f"it is on the machine {existing.outputs['host']}. Run this command there.")


def _folder(existing: Existing, inputs: Properties) -> Path:
    return folders.locate(existing.id, inputs["mark"])


def _bring(folder: Path, inputs: Properties) -> Properties:
    """Starts or stops the nodes, as the inputs ask."""
    if inputs["stopped"]:
        folders.stop_nodes(folder, inputs["nodes"])
    else:
        with gpus.claim(folder, inputs.get("gpus", ())):
            folders.start_nodes(private_folder(folder) if folder.is_relative_to(home()) else folder, inputs["nodes"])
    return {"host": folders.host(), "folder": str(folder)}


class Nodes(Resource):
    updatable = frozenset({"stopped", "restarts"})

    def create(self, inputs: Properties) -> Existing:
        folder = folders.worker_folder(inputs["mark"], inputs["key"], inputs["incarnation"])
        return Existing(str(folder), _bring(private_folder(folder) if inputs["stopped"] else folder, inputs))

    def read(self, existing: Existing, inputs: Properties) -> Existing:
        outputs = {key: existing.outputs[key] for key in ("host", "folder")}
        if _is_here(existing) and not inputs["stopped"]:
            folder = _folder(existing, inputs)
            if not folder.is_dir():
                outputs["drift"] = "its folder is gone"
            elif None in (pids := folders.node_pids(folder, inputs["nodes"])):
                outputs |= {"drift": f"node {pids.index(None)} has died", "repair": "it starts again, with its files"}
        return Existing(existing.id, outputs)

    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        # The state of a worker that 0.1.0 made does not name its GPUs.
        asked = super().diff(existing, {"gpus": new.get("gpus")} | old, new)
        if "repair" in existing.outputs:
            return Difference(asked.update | {"restarts"}, asked.replace)
        return Difference(replace=frozenset({"incarnation"})) if "drift" in existing.outputs else asked

    def update(self, existing: Existing, old: Properties, new: Properties) -> Properties:
        _require_here(existing)
        return _bring(_folder(existing, old), new)

    def delete(self, existing: Existing, inputs: Properties) -> None:
        _require_here(existing)
        folders.remove(_folder(existing, inputs), is_worker=True)


class Folder(Resource):
    updatable = frozenset({"useExisting"})

    def create(self, inputs: Properties) -> Existing:
        name = inputs["key"].removeprefix("volume.")
        path = folders.volumes_folder(inputs["mark"]) / name
        if path.is_symlink() and not path.is_dir():
            raise PoolformError(f"{path} is a link to {path.readlink()}, where there is no folder. Mend or remove it.")
        if inputs["useExisting"] and not path.exists():
            path = home() / "volumes" / name
            if not path.is_dir():
                raise PoolformError(f"use_existing is set, but there is no folder {path}. Make it, or link it there.")
        else:
            private_folder(path)
        return Existing(str(path), {"host": folders.host(), "path": str(path)})

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        return None if _is_here(existing) and not _folder(existing, inputs).is_dir() else existing

    def delete(self, existing: Existing, inputs: Properties) -> None:
        if not inputs["useExisting"] and Path(existing.id).parent.name == inputs["mark"]:
            _require_here(existing)
            folders.remove(_folder(existing, inputs), is_worker=False)


RESOURCES = {"Nodes": Nodes(), "Folder": Folder()}
